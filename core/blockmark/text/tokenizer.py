"""Loads a Hugging Face tokenizer, fingerprints it, and encodes batches."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import fastokens
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from blockmark.errors import ConfigError

Tokens = NDArray[np.uint32]

# Part of the fingerprint, so part of the key format: never edit it.
_PROBE = (
    "Marked text isn't plain: it's 12345.67% KEYED,  with\ttabs\n\nand unbelievably_long_identifiers()! "
    "Na\u00efve caf\u00e9 \u041f\u0440\u0438\u0432\u0435\u0442 \u4e2d\u6587\u3002\U0001f600 end"
)


class TokenizerRef(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a key remembers of its tokenizer."""

    name: str
    fingerprint: str


class Tokenizer:
    def __init__(self, name: str, path: Path) -> None:
        try:
            self.reference = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises the base class
            raise ConfigError(f"{path} is not a usable tokenizer file: {error}") from None
        self.reference.no_truncation()
        self.reference.no_padding()
        # A post that spells out "<|endoftext|>" is text like any other.
        self.reference.encode_special_tokens = True
        vocabulary = self.reference.get_vocab(with_added_tokens=False)
        self.pieces: list[str] = sorted(vocabulary, key=vocabulary.__getitem__)
        self.size: int = 1 + max([*vocabulary.values(), *self.reference.get_added_tokens_decoder()])
        self.byte_level = isinstance(self.reference.decoder, tokenizers.decoders.ByteLevel)
        probe_tokens = self.reference.encode(_PROBE, add_special_tokens=False).ids
        # Added tokens stay out, so that giving a model a padding token keeps its fingerprint.
        digest = hashlib.sha256(msgspec.json.encode([self.pieces, probe_tokens]))
        self.ref = TokenizerRef(name, digest.hexdigest())
        self._fast = self._load_fast(path, probe_tokens)

    def _load_fast(self, path: Path, probe_tokens: list[int]) -> "fastokens.Tokenizer | None":
        """fastokens, for the family on which the tests show it equal to the reference."""
        if not (self.byte_level and isinstance(self.reference.model, tokenizers.models.BPE)):
            return None
        try:
            fast = fastokens.Tokenizer.from_file(str(path))
        except ValueError:
            return None
        fast.no_truncation()
        return fast if fast.encode(_PROBE).ids == probe_tokens else None

    def encode(self, texts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """All tokens in a row, and bounds such that text i has `tokens[bounds[i]:bounds[i + 1]]`."""
        if self._fast is not None:
            tokens, bounds = self._fast.encode_batch_flat(texts, split_special_tokens=True)
            return np.frombuffer(tokens, "<u4"), np.frombuffer(bounds, "<u8").tolist()
        rows = [row.ids for row in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        flat = np.fromiter(itertools.chain.from_iterable(rows), np.uint32)
        return flat, list(itertools.accumulate(map(len, rows), initial=0))


def load_tokenizer(name: str) -> Tokenizer:
    """Loads a folder, a tokenizer.json or a hub name. The hub is asked only if its cache lacks the file."""
    local = Path(name).expanduser()
    if local.exists():
        name = str(local.absolute())
        path = local / "tokenizer.json" if local.is_dir() else local
        if not path.exists():
            raise ConfigError(f"{local} has no tokenizer.json; write one with tokenizer.save_pretrained()")
    elif local.is_absolute():
        raise ConfigError(f"tokenizer {name} does not exist; name a copy of it with --tokenizer")
    else:
        path = _from_hub(name)
    return _load_file(name, path, path.stat().st_mtime_ns)


def find_tokenizer(ref: TokenizerRef, copies: Sequence[str] = ()) -> Tokenizer:
    """The tokenizer that a key was made for: one of `copies`, or else the one that the key names."""
    for name in (*copies, ref.name):
        tokenizer = load_tokenizer(name)
        if tokenizer.ref.fingerprint == ref.fingerprint:
            return tokenizer
    raise ConfigError(
        f"tokenizer {ref.name} is not the one that the key was made for: its fingerprint starts with "
        f"{tokenizer.ref.fingerprint[:12]}, the key's with {ref.fingerprint[:12]}. "
        "Name a copy of the original with --tokenizer"
    )


@functools.lru_cache(maxsize=16)
def _load_file(name: str, path: Path, _modified: int) -> Tokenizer:
    return Tokenizer(name, path)


def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "tokenizer.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # the hub client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"tokenizer {name!r} is not a folder, and the Hugging Face hub gave no tokenizer.json: {cause}"
        ) from None
