"""Loads a Hugging Face tokenizer, fingerprints it, and encodes batches."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import fastokens
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from blockmark.errors import ConfigError

Tokens = NDArray[np.uint32]
TOKEN_BYTES = 4

# Part of the fingerprint, so part of the key format: never edit it.
_PROBE = (
    "Marked text isn't plain: it's 12345.67% KEYED,  with\ttabs\n\nand unbelievably_long_identifiers()! "
    "Na\u00efve caf\u00e9 \u041f\u0440\u0438\u0432\u0435\u0442 \u4e2d\u6587\u3002\U0001f600 end"
)
# Part of `splitting`, so never edit these either. Tokenizers differ most where one kind of character meets another.
_KINDS = (
    *("the", "The", "IT", "'s", "'LL", "7", "2024", "\u00b2", "\u0663", ".", "(", "/"),
    *(" ", "  ", "\n", "\n\n", "\t", "\u00e9", "e\u0301", "\ufb01", "\u4e2d\u6587", "\U0001f600"),
)
_SAMPLED_PIECES = 1000
# A byte-level vocabulary spells the bytes that are not printable Latin-1 with the letters from U+0100 on.
_BYTE_OF_LETTER = [*range(256), *range(33), *range(127, 161), 173]

_log = logging.getLogger(__name__)


class TokenizerRef(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Holds what a key remembers of its tokenizer."""

    name: str
    fingerprint: str
    """It identifies the vocabulary, and so the models that a key can mark."""
    splitting: str | None = None
    """It identifies how text is split into that vocabulary, which can change when transformers saves a tokenizer
    again. Keys from version 0.1 lack it."""


class Tokenizer:
    """Wraps one tokenizer.json. `reference` is the tokenizers library's own object for it."""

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
        added = self.reference.get_added_tokens_decoder()
        self.size: int = 1 + max([*vocabulary.values(), *added])
        self._special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        spelled_bytes = (f"<0x{byte:02X}>" for byte in range(256))
        self.byte_tokens = frozenset(vocabulary[piece] for piece in spelled_bytes if piece in vocabulary)
        """A tokenizer with byte fallback spells the characters that it lacks with these."""
        self.byte_level = isinstance(self.reference.decoder, tokenizers.decoders.ByteLevel)
        probe_tokens = self.reference.encode(_PROBE, add_special_tokens=False).ids
        # Added tokens stay out, so that giving a model a padding token keeps its fingerprint.
        fingerprint = _digest([self.pieces, probe_tokens])
        self.ref = TokenizerRef(name=name, fingerprint=fingerprint, splitting=self._splitting())
        self._path, self._probe_tokens = path, probe_tokens

    def _splitting(self) -> str:
        """Hashes what the tokenizer does and not its file, which is laid out anew whenever it is saved."""
        pairs = ["".join(pair) for pair in itertools.product(_KINDS, repeat=2)]
        texts = [first + first.join(pairs) for first in _KINDS]
        stride = max(len(self.pieces) // _SAMPLED_PIECES, 1)
        texts.append(self.reference.decode(range(0, len(self.pieces), stride)))
        rows = [row.ids for row in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        added = self.reference.get_added_tokens_decoder()
        added_words = sorted((token, entry.content) for token, entry in added.items() if not entry.special)
        return _digest([rows, added_words])

    @functools.cached_property
    def _fast(self) -> fastokens.Tokenizer | None:
        """fastokens, for the family on which the tests show it equal to the reference. It is slow to load."""
        if not (self.byte_level and isinstance(self.reference.model, tokenizers.models.BPE)):
            return None
        try:
            fast = fastokens.Tokenizer.from_file(str(self._path))
        except ValueError:
            return None
        fast.no_truncation()
        return fast if fast.encode(_PROBE).ids == self._probe_tokens else None

    def is_text(self, token: int) -> bool:
        """Says whether a token shows in decoded text. Special tokens and the ids that pad a model's logits do not."""
        is_known = 0 <= token < self.size and self.reference.id_to_token(token) is not None
        return is_known and token not in self._special_tokens

    def token_bytes(self) -> list[bytes]:
        """Returns the UTF-8 that each token stands for within a text, which may hold only part of a character."""
        added = self.reference.get_added_tokens_decoder()
        pieces = ["" if token in added else self.reference.id_to_token(token) or "" for token in range(self.size)]
        if self.byte_level:
            written = [piece.translate(_BYTE_OF_LETTER).encode("latin-1", errors="ignore") for piece in pieces]
        else:
            written = [piece.replace("\u2581", " ").encode() for piece in pieces]
        for token, entry in added.items():
            written[token] = b"" if entry.special else entry.content.encode()
        for token in self.byte_tokens:
            written[token] = bytes.fromhex(self.pieces[token][3:5])
        return written

    def encode(self, texts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """Returns all tokens in a row, and bounds such that text i has `tokens[bounds[i]:bounds[i + 1]]`."""
        if self._fast is not None:
            tokens, bounds = self._fast.encode_batch_flat(texts, split_special_tokens=True)
            return np.frombuffer(tokens, "<u4"), np.frombuffer(bounds, "<u8").tolist()
        rows = [row.ids for row in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        flat = np.fromiter(itertools.chain.from_iterable(rows), np.uint32)
        return flat, list(itertools.accumulate(map(len, rows), initial=0))


def load_tokenizer(name: str, *, download: bool = True) -> Tokenizer:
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
        path = _from_hub(name, download=download)
    return _load_file(name, path, path.stat().st_mtime_ns)


def find_tokenizer(ref: TokenizerRef, copies: Sequence[str] = ()) -> Tokenizer:
    """Loads the tokenizer that a key was made for: one of `copies`, or else the one that the key names.

    A copy that splits text differently is passed over, so that marking and detection read a text alike.
    """
    for name in (*copies, ref.name):
        tokenizer = load_tokenizer(name)
        if tokenizer.ref.fingerprint == ref.fingerprint and _splits_as(ref, tokenizer.ref):
            return tokenizer
    if tokenizer.ref.fingerprint == ref.fingerprint:
        cause = "it has the same vocabulary, but splits text differently, as it may after being saved again"
    else:
        cause = f"its fingerprint starts with {tokenizer.ref.fingerprint[:12]}, the key's with {ref.fingerprint[:12]}"
    raise ConfigError(
        f"tokenizer {ref.name} is not the one that the key was made for: {cause}. "
        "Name a copy of the original with --tokenizer"
    )


def _splits_as(ref: TokenizerRef, found: TokenizerRef) -> bool:
    if ref.splitting is not None:
        return found.splitting == ref.splitting
    if found.name == ref.name:
        return True
    # The key does not say how it splits, so the tokenizer that it names decides, wherever that is at hand.
    original = _at_hand(ref.name)
    if original is None or original.ref.fingerprint != ref.fingerprint:
        _warn_unchecked(found.name, ref.name)
        return True
    return found.splitting == original.ref.splitting


def _at_hand(name: str) -> Tokenizer | None:
    """Loads a tokenizer if that needs no network. Copies are for machines that may have none."""
    try:
        return load_tokenizer(name, download=False)
    except ConfigError, OSError:
        return None


@functools.cache
def _warn_unchecked(copy: str, original: str) -> None:
    _log.warning(
        "cannot check that tokenizer %s splits text as %s does, since that is not on this machine and the key does "
        "not record it; give marking and detection the same tokenizer.json, or make a new key",
        copy,
        original,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


@functools.lru_cache(maxsize=16)
def _load_file(name: str, path: Path, _modified: int) -> Tokenizer:
    return Tokenizer(name, path)


def _from_hub(name: str, *, download: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "tokenizer.json")
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(name, "tokenizer.json", local_files_only=not download))
    except Exception as error:  # the hub client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"tokenizer {name!r} is not a folder, and the Hugging Face hub gave no tokenizer.json: {cause}"
        ) from None
