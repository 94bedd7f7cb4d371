"""What can be evaluated: NAME, then options as OPTION=VALUE, as in "block delta=2 code=bch:63,7"."""

import hashlib
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from blockmark import ConfigError, Detector, Key, Keyring, marking
from blockmark.schemes import SCHEMES, Scheme, create_scheme
from blockmark.text.tokenizer import Tokenizer

PEERS = ("kgw", "synthid", "rs-segments", "any-codeword")
_OPTIONS: dict[str, Any] = {
    "delta": float,
    "hard": bool,
    "code": str,
    "payload_bits": int,
    "salt_bits": int,
    "opening": float,
    "depth": int,
}


class Outcome(NamedTuple):
    flagged: bool
    payload: int | None = None
    p_value: float | None = None


class Method(Protocol):
    """`seed` stands for a key. Evaluations never use real ones."""

    payload_count: int
    mark: object
    """It holds all that the method's generations depend on."""

    def arguments(self, seed: str, payloads: Sequence[int], temperature: float) -> dict[str, Any]:
        """Returns the keyword arguments that make `model.generate` write this mark."""

    def judge(self, seed: str, texts: Sequence[str], alpha: float, issued: Sequence[int] | None) -> list[Outcome]: ...


def secret_of(seed: str) -> bytes:
    return hashlib.sha256(f"evaluation/{seed}".encode()).digest()


class Own:
    """One of Blockmark's schemes, under its default detector."""

    def __init__(self, scheme: Scheme, tokenizer: Tokenizer) -> None:
        self.scheme, self.tokenizer = scheme, tokenizer
        self.payload_count = scheme.payload_count
        self.mark: object = scheme

    def keyring(self, seed: str) -> Keyring:
        return Keyring([Key.from_secret(secret_of(seed), self.tokenizer.ref, self.scheme)])

    def arguments(self, seed: str, payloads: Sequence[int], temperature: float) -> dict[str, Any]:
        return marking(self.keyring(seed), payloads, tokenizer=self.tokenizer.ref.name)

    def judge(self, seed: str, texts: Sequence[str], alpha: float, issued: Sequence[int] | None) -> list[Outcome]:
        results = Detector(self.keyring(seed), alpha=alpha, payloads=issued).detect_batch(texts)
        return [Outcome(result.verdict == "watermarked", result.payload, result.p_value) for result in results]


def parse_method(text: str, tokenizer: Tokenizer) -> Method:
    name, *words = text.split() or [""]
    if name not in (*SCHEMES, *PEERS):
        raise ConfigError(f"there is no method {name!r}; choose from {', '.join([*SCHEMES, *PEERS])}")
    options = {}
    for word in words:
        option, _, value = word.partition("=")
        option = option.replace("-", "_")
        try:
            options[option] = msgspec.convert(value or "true", _OPTIONS[option], strict=False)
        except KeyError, msgspec.ValidationError:
            raise ConfigError(f"cannot read {word!r} in method {text!r}; write options like delta=2") from None
    if name in SCHEMES:
        return Own(create_scheme(name, **options), tokenizer)
    from blockmark_eval.peers import BY_NAME

    for option in sorted(options.keys() - inspect.signature(BY_NAME[name]).parameters.keys()):
        raise ConfigError(f"method {name} has no {option} option")
    return BY_NAME[name](tokenizer, **options)
