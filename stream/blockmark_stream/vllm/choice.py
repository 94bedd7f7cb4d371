"""Chooses the key for a request, by how freely it samples."""

from typing import Any, NamedTuple

from blockmark import ConfigError, Detector, Key, Keyring
from blockmark.marking.session import mark_for
from blockmark.text.tokenizer import Tokenizer

# Beyond these, a request leaves a key that picks too little choice.
LEAST_TEMPERATURE, LEAST_TOP_P, MOST_MIN_P = 0.3, 0.5, 0.5


class MarkingKeys(NamedTuple):
    sampling: Key
    """The newest key that picks, or else the newest."""
    greedy: Key | None
    """The newest key that biases."""
    detectors: dict[str, Detector]


def has_key(keyring: Keyring, tokenizer: Tokenizer) -> bool:
    return bool(keyring.marking_keys(tokenizer.ref.fingerprint))


def marking_keys(keyring: Keyring, tokenizer: Tokenizer) -> MarkingKeys:
    fingerprint = tokenizer.ref.fingerprint
    newest, active = keyring.marking_key(fingerprint), keyring.marking_keys(fingerprint)
    sampling = next((key for key in active if mark_for(key, tokenizer).sampler), newest)
    greedy = next((key for key in active if mark_for(key, tokenizer).biaser), None)
    used = [key for key in (sampling, greedy) if key]
    if len({key.issuer for key in used}) > 1:
        raise ConfigError(f"keys {used[0].id} and {used[1].id} have different issuers, so an id would mean two things")
    names = [tokenizer.ref.name]
    return MarkingKeys(sampling, greedy, {key.id: Detector(Keyring([key]), tokenizers=names) for key in used})


def greedy_setting(params: Any) -> str | None:
    """Names the setting that makes a request greedy or nearly so."""
    limits = {
        f"a temperature below {LEAST_TEMPERATURE}": params.temperature < LEAST_TEMPERATURE,
        "a top_k of 1": params.top_k == 1,
        f"a top_p below {LEAST_TOP_P}": params.top_p < LEAST_TOP_P,
        f"a min_p above {MOST_MIN_P}": params.min_p > MOST_MIN_P,
    }
    return next((name for name, beyond in limits.items() if beyond), None)


def is_beam_step(params: Any) -> bool:
    """Beam search asks for one token at a time, and then chooses by logprobs, which no key can mark."""
    return params.watermarking is False and not params.detokenize and params.logprob_token_ids is None
