"""Other marks and detectors, for comparison only."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import binom
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    SynthIDTextWatermarkingConfig,
    WatermarkingConfig,
)

from blockmark import Block, ConfigError
from blockmark.codes import DEFAULT_CODE, Code, build_code, decoder_for
from blockmark.marking.session import Mark, Session
from blockmark.marking.transformers_adapter import MarkProcessor
from blockmark.marking.transformers_internals import SynthIdOverCandidates
from blockmark.prf import keyed_bytes
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.bias import check_delta
from blockmark.schemes.block import ENUMERATED_BITS
from blockmark.schemes.codebook.words import Words
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import Tokenizer, Tokens
from blockmark_eval.methods import Method, Outcome, Own, secret_of

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _rows(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Tokens]:
    tokens, bounds = tokenizer.encode(texts)
    return np.split(tokens, bounds[1:-1]) if texts else []


def _binomial(hits: float, trials: float, chance: float, alpha: float) -> Outcome:
    """Judges by the exact tail, so that a peer is held to the same alpha."""
    p_value = float(binom.sf(hits - 1, trials, chance))
    return Outcome(p_value <= alpha, None, p_value)


class Kgw:
    """transformers' green-list watermark, with its defaults. It carries no payload."""

    payload_count = 1

    def __init__(self, tokenizer: Tokenizer, delta: float = 2.0) -> None:
        check_delta(delta)
        self._tokenizer, self._delta = tokenizer, delta
        self.mark: object = ("kgw", delta)

    def _config(self, seed: str) -> Any:
        return WatermarkingConfig(bias=self._delta, hashing_key=int.from_bytes(secret_of(seed)[:3]) | 1)

    def arguments(self, seed: str, payloads: Sequence[int], temperature: float) -> dict[str, Any]:
        return {"watermarking_config": self._config(seed)}

    def judge(self, seed: str, texts: Sequence[str], alpha: float, issued: Sequence[int] | None) -> list[Outcome]:
        config = self._config(seed)
        model: PreTrainedConfig = AutoConfig.from_pretrained(self._tokenizer.ref.name).get_text_config()
        processor = config.construct_processor(model.vocab_size, _DEVICE)
        no_scores = torch.zeros(1, model.vocab_size, device=_DEVICE)
        # Each distinct pair counts once, and each green list is drawn once for all texts.
        pairs = [set(zip(row[:-1].tolist(), row[1:].tolist(), strict=True)) for row in _rows(self._tokenizer, texts)]
        followers: dict[int, list[int]] = {}
        for before, token in set().union(*pairs):
            followers.setdefault(before, []).append(token)
        green = set()
        for before, tokens in followers.items():
            listed = processor(torch.tensor([[before]], device=_DEVICE), no_scores)[0].numpy(force=True) > 0
            green |= {(before, token) for token in tokens if listed[token]}
        return [_binomial(len(own & green), len(own), config.greenlist_ratio, alpha) for own in pairs]


class _SparseSynthId(SynthIdOverCandidates):
    """Gives the same scores sooner. transformers hashes the whole vocabulary, though top-k leaves only a few tokens."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        kept, self.candidates = scores.topk(int(scores.isfinite().sum(dim=1).max()))
        return torch.full_like(scores, -torch.inf).scatter(1, self.candidates, super().__call__(input_ids, kept))


class _SynthIdConfig(SynthIDTextWatermarkingConfig):
    def construct_processor(self, vocab_size: int, device: Any) -> Any:  # type: ignore[override]
        return _SparseSynthId(**self.to_dict(), device=device)


class SynthId:
    """transformers' SynthID, scored by its mean g-value, which needs no training. It carries no payload."""

    payload_count = 1
    _NGRAM = 5

    def __init__(self, tokenizer: Tokenizer, depth: int = 9) -> None:
        if not 1 <= depth <= 64:
            raise ConfigError(f"depth must be from 1 to 64, not {depth}")
        self._tokenizer, self._depth = tokenizer, depth
        self.mark: object = ("synthid", depth)

    def _config(self, seed: str) -> Any:
        rng = random.Random(seed)
        return _SynthIdConfig(
            self._NGRAM, rng.sample(range(1 << 16), self._depth), sampling_table_seed=rng.getrandbits(31)
        )

    def arguments(self, seed: str, payloads: Sequence[int], temperature: float) -> dict[str, Any]:
        return {"watermarking_config": self._config(seed)}

    def judge(self, seed: str, texts: Sequence[str], alpha: float, issued: Sequence[int] | None) -> list[Outcome]:
        processor, outcomes = self._config(seed).construct_processor(self._tokenizer.size, _DEVICE), []
        for row in _rows(self._tokenizer, texts):
            values = torch.zeros(0)
            if len(row) >= self._NGRAM:
                tokens = torch.tensor(row.astype(np.int64), device=_DEVICE)[None]
                values = processor.compute_g_values(tokens)[processor.compute_context_repetition_mask(tokens)]
            outcomes.append(_binomial(int(values.sum()), values.numel(), 0.5, alpha))
        return outcomes


class _Segments:
    """The previous token picks one symbol of the payload's codeword, and with its value a green half of the tokens."""

    def __init__(self, seed: str, code: Code, vocabulary: int, delta: float) -> None:
        self.delta, self._code, self._vocabulary = delta, code, vocabulary
        self._lists = [Words(secret_of(f"{seed}/{value}"), 1, delta) for value in range(code.alphabet)]
        self._segments = keyed_bytes(secret_of(seed), "segments", 4 * vocabulary).view("<u4") % code.length

    def favoured(self, payload: int, place: int, before: int) -> NDArray[np.uint8]:
        before = before if place else 0
        value = int(self._code.encode([payload])[0, self._segments[before]])
        return self._lists[value].split(before, self._vocabulary)

    def votes(self, tokens: Tokens) -> NDArray[np.int64]:
        segments, length = self._segments[np.append(0, tokens)[:-1]], self._code.length
        counts = [np.bincount(segments, words.bits(tokens, 0), length) for words in self._lists]
        return np.array(counts, np.int64).T


class RsSegments:
    """A small mark in the manner of the paper's baseline. It flags a text whenever Reed-Solomon decoding succeeds."""

    def __init__(self, tokenizer: Tokenizer, delta: float = 3.0) -> None:
        check_delta(delta)
        self.code = build_code("rs:7,5")
        self._tokenizer, self._delta, self.payload_count = tokenizer, delta, 1 << self.code.message_bits
        self.mark: object = ("rs-segments", delta)

    def _marker(self, seed: str) -> _Segments:
        return _Segments(seed, self.code, self._tokenizer.size, self._delta)

    def arguments(self, seed: str, payloads: Sequence[int], temperature: float) -> dict[str, Any]:
        mark = Mark(self._marker(seed), key_id=seed, tokenizer=self._tokenizer, reader=reader_for(self._tokenizer))
        sessions = [Session(mark, payload, temperature=temperature) for payload in payloads]
        return {"logits_processor": [MarkProcessor(sessions)]}

    def judge(self, seed: str, texts: Sequence[str], alpha: float, issued: Sequence[int] | None) -> list[Outcome]:
        marker, decode = self._marker(seed), decoder_for(self.code)
        tokens, bounds = reader_for(self._tokenizer).read_whole(texts)
        messages = (decode(marker.votes(row)) for row in np.split(tokens, bounds[1:-1]))
        return [Outcome(message is not None, message) for message in messages]


class AnyCodeword(Own):
    """The block mark under the paper's naive detector, which flags a text if any block decodes to any codeword."""

    def __init__(self, tokenizer: Tokenizer, delta: float = 3.0, hard: bool = False, code: str = DEFAULT_CODE) -> None:
        self._block = Block.create(delta=delta, hard=hard, code=code)
        if self._block.code.message_bits > ENUMERATED_BITS:
            raise ConfigError(f"any-codeword tries every codeword, so it takes codes of up to {ENUMERATED_BITS} bits")
        super().__init__(self._block, tokenizer)

    def judge(self, seed: str, texts: Sequence[str], alpha: float, issued: Sequence[int] | None) -> list[Outcome]:
        schedule = self._block.schedule(secret_of(seed), self.tokenizer)
        wanted, size, outcomes = schedule.wanted(range(self.payload_count)), schedule.block_length, []
        tokens, bounds = reader_for(self.tokenizer).read_whole(texts)
        for row in np.split(tokens, bounds[1:-1]):
            places = np.arange(len(row) // size * size) % schedule.length
            symbols = schedule.sides(row, NO_TOKEN)[np.arange(len(places)), places // size]
            errors = (wanted[:, places] != symbols).reshape(len(wanted), len(places) // size, size).sum(axis=2)
            decoded = (errors <= schedule.radius).sum(axis=1)
            outcomes.append(Outcome(True, int(decoded.argmax())) if decoded.any() else Outcome(False))
        return outcomes


def diverse_codewords(code: Code, count: int, rng: random.Random) -> NDArray[np.uint8]:
    """The paper's Algorithm 3, for small binary codes. As printed it can give the zero word; here that is redrawn."""
    words = code.encode(range(1 << code.message_bits))
    heaviest, chosen = words[words.sum(axis=1).argmax()], list[NDArray[np.uint8]]()
    while len(chosen) < count:
        first = words[rng.randrange(1, len(words))]
        if (word := rng.choice([first, first ^ heaviest])).any():
            chosen.append(word)
    return np.array(chosen)


BY_NAME: dict[str, Callable[..., Method]] = {
    "kgw": Kgw,
    "synthid": SynthId,
    "rs-segments": RsSegments,
    "any-codeword": AnyCodeword,
}
