"""Turns the kernel's looks into readings. A stream's state is only what has been concluded so far."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from blockmark.schemes.base import (
    BLIND_SHARE,
    BLOCK_MAP_LENGTH,
    NO_TOKEN,
    PAYLOAD_CERTAINTY,
    Question,
    Reading,
    Span,
    Window,
    add_span,
)
from blockmark.schemes.weave.bets import WEIGHTS, token_kinds
from blockmark.schemes.weave.contexts import BLOCK, HISTORY, REACH, cipher_inputs
from blockmark.schemes.weave.kernel import FIRST_BLOCK_PRIOR, MIXED, screen, weigh
from blockmark.schemes.weave.pattern import Pattern
from blockmark.text.tokenizer import Tokenizer, Tokens

# Spans and blocks are credited only above this evidence.
SUPPORTED = 1e4
# Looks per call of the kernel, which bounds its memory.
_LOOKS_AT_ONCE = 256
# Whole texts are screened in groups whose keyed numbers stay in the processor's cache.
_TEXTS_AT_ONCE = 16
_SHOWN_BLOCKS = (1 << BLOCK_MAP_LENGTH) - 1
_NO_LIST, _BLIND = np.empty(0, np.int64), (1.0, 0.0)


_Shares = tuple[float, float]
"""The parts of the prior that are spread over all payloads, and over the listed ones."""


class _State(msgspec.Struct, array_like=True):
    blocks: int = 0
    previous: float = 0.0
    """The evidence at the last look."""
    evidence: float = 0.0
    """The highest so far."""
    symbols: int | None = None
    """The symbols of the payload that was named last."""
    confidence: float = 0.0
    """The probability of that payload at the highest evidence, or 0 if it was in doubt."""
    two_payloads: bool = False
    matched: int = 0
    recent: int = 0
    """Bit k is set if the k-th block from the last matches."""
    spans: tuple[Span, ...] = ()
    blind: "_State | None" = None
    """Beside a list: what the blind check makes of the payload, which it names first."""


class _Pool(msgspec.Struct, array_like=True):
    """Posts are read as one stream, in which each starts with no context.

    So a repost or a signature counts once within any run, and a run may start after any amount of history.
    """

    state: _State = msgspec.field(default_factory=_State)
    first: int = 0
    recent: bytes = b""
    tokens: int = 0


class _Finding(NamedTuple):
    """What a look with enough evidence says of its best run. `weigh` describes the fields."""

    start: int
    end: int
    matched: int
    symbols: int
    confidence: float


def _first_needed(look: int) -> int:
    return max((look + 1 - REACH) * BLOCK - HISTORY, 0)


class WeaveScorer:
    block_length = BLOCK

    def __init__(self, pattern: Pattern, tokenizer: Tokenizer, question: Question) -> None:
        self._cipher, self._sizes, self._kinds = pattern.cipher, pattern.sizes, token_kinds(tokenizer)
        self._threshold, self._enough = question.threshold, min(SUPPORTED, question.threshold / 2)
        count = int(self._sizes[:-1].prod())
        self._listed = _NO_LIST if question.issued is None else pattern.packed_symbols(question.issued.below(count))
        self._shares = (BLIND_SHARE, 1 - BLIND_SHARE) if len(self._listed) or question.list_lost else _BLIND
        # It must not refer to `self`: that cycle would keep a replaced list in memory.
        self._payload_of = functools.lru_cache(1 << 16)(
            lambda symbols: pattern.payload_of(symbols.to_bytes(len(pattern.sizes) - 1, "little"))
        )
        largest_prior = BLIND_SHARE / count + (1 - BLIND_SHARE) / (len(self._listed) or count)
        needed = question.threshold / largest_prior / FIRST_BLOCK_PRIOR
        self.shortest = math.ceil(math.log(needed, WEIGHTS.sum(axis=1).max()))
        self.read_whole([Window.of_tokens(np.zeros(1, np.uint32))] * 2)  # loads the kernels
        self.pool(b"", np.zeros(1, np.uint32), list_share=1.0)

    def read_whole(self, windows: Sequence[Window]) -> list[Reading]:
        readings = []
        for at in range(0, len(windows), _TEXTS_AT_ONCE):
            some = windows[at : at + _TEXTS_AT_ONCE]
            for window, evidence in zip(some, self._screen([window.tokens for window in some]), strict=True):
                count = len(window.tokens)
                if evidence < self._enough:  # nearly every text
                    readings.append(Reading(count, evidence, count // BLOCK))
                else:
                    readings += self._read(_State(), window, self._shares, final=True, each_block=False)
        return readings

    def _screen(self, texts: list[Tokens]) -> list[float]:
        """Returns each text's evidence, or infinity for all if they are better read one by one."""
        lengths = [len(tokens) for tokens in texts]
        if len(texts) == 1 or max(lengths) > _LOOKS_AT_ONCE * BLOCK:
            return [math.inf] * len(texts)
        keyed = self._keyed(np.concatenate(texts), [0, *itertools.accumulate(lengths)], 0, 0)
        highest = screen(*keyed, np.array(lengths), self._sizes, self._listed, self._shares, self._enough)
        return list(highest.tolist())

    def _keyed(self, tokens: Tokens, bounds: list[int], first: int, start: int) -> tuple[Any, ...]:
        """Returns what `cipher_inputs` does, with the AES outputs in place of its inputs."""
        inputs, *scored = cipher_inputs(tokens, np.array(bounds), self._kinds, first, start)
        outputs = np.frombuffer(self._cipher.encrypt(inputs) if len(inputs) else b"", np.uint8)
        return outputs.reshape(len(inputs), 16 * inputs.shape[1]), *scored

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = msgspec.msgpack.decode(state, type=_State) if state else _State()
        readings = self._read(known, window, self._shares, final=final, each_block=True)
        # The last block is looked at again if the text ends with it.
        return readings, msgspec.msgpack.encode(known), _first_needed(known.blocks - 1)

    def pool(self, state: bytes, post: Tokens, list_share: float) -> tuple[Reading, bytes]:
        pool = msgspec.msgpack.decode(state, type=_Pool) if state else _Pool()
        joined = pool.recent + np.append(post, NO_TOKEN).astype("<u4").tobytes()
        window = Window.of_tokens(np.frombuffer(joined, "<u4"), pool.first)
        shares = (self._shares[0], self._shares[1] * list_share)
        (reading,) = self._read(pool.state, window, shares, final=True, each_block=False)
        first = _first_needed(pool.state.blocks - 1)
        pool.first, pool.recent, pool.tokens = first, joined[4 * (first - pool.first) :], pool.tokens + len(post)
        return msgspec.structs.replace(reading, tokens=pool.tokens), msgspec.msgpack.encode(pool)

    def pooled(self, state: bytes) -> Reading:
        pool = msgspec.msgpack.decode(state, type=_Pool)
        window = Window.of_tokens(np.frombuffer(pool.recent, "<u4"), pool.first)
        reading = self._reading(pool.state, window, pool.first + len(window.tokens), ())
        return msgspec.structs.replace(reading, tokens=pool.tokens)

    def _read(self, state: _State, window: Window, shares: _Shares, *, final: bool, each_block: bool) -> list[Reading]:
        if shares == _BLIND:
            state.blind = None
        elif state.blind is None:
            # A pool may have been blind until now.
            state.blind = msgspec.structs.replace(state, spans=())
        total = window.first + len(window.tokens)
        goal = total if final else total // BLOCK * BLOCK
        readings: list[Reading] = []
        spans: tuple[Span, ...] = ()  # in tokens, since finding their characters is slow
        while goal:
            first_look = min(state.blocks, (goal - 1) // BLOCK)
            end = min((first_look + _LOOKS_AT_ONCE) * BLOCK, goal)
            first = _first_needed(first_look)
            tokens = window.tokens[first - window.first : end - window.first].copy()  # writable, like a batch
            *keyed, _ = self._keyed(tokens, [0, len(tokens)], first, max(first_look + 1 - REACH, 0) * BLOCK)
            closes = final and end == total
            stretch = (first_look, end, closes)
            looks, found = self._weigh(keyed, self._listed, shares, stretch, state.previous)
            blind_looks = [0.0] * len(looks)
            blind_found: dict[int, _Finding] = {}
            # Only then can the blind check have a finding. Until it does, its evidence plays no part.
            if state.blind and max(looks) >= BLIND_SHARE * self._enough:
                blind_looks, blind_found = self._weigh(keyed, _NO_LIST, _BLIND, stretch, state.blind.previous)
            if not (each_block or found or blind_found or state.recent):  # nearly every text
                state.blocks, state.previous, state.evidence = end // BLOCK, looks[-1], max(state.evidence, *looks)
                if state.blind:
                    state.blind.previous = blind_looks[-1]
                    state.blind.evidence = max(state.blind.evidence, *blind_looks)
            else:
                for look, here in enumerate(looks, first_look):
                    new_block = state.blocks <= look < end // BLOCK
                    if new_block:
                        state.blocks, state.recent = look + 1, (state.recent << 1) & _SHOWN_BLOCKS
                    if finding := found.get(look):
                        spans = add_span(spans, finding.start, finding.end)
                        # A look at an unfinished block has a bit for it, which `recent` has not.
                        _credit(state, finding.matched >> (look + 1 - state.blocks))
                    _note_look(state, here, finding)
                    if state.blind:
                        _note_look(state.blind, blind_looks[look - first_look], blind_found.get(look))
                    if each_block and new_block:
                        readings.append(self._reading(state, window, state.blocks * BLOCK, spans))
            if end == goal:
                break
        if final:
            readings.append(self._reading(state, window, total, spans))
        state.spans = readings[-1].spans
        return readings

    def _weigh(
        self, keyed: list[Any], listed: Any, shares: _Shares, stretch: tuple[int, int, bool], previous: float
    ) -> tuple[list[float], dict[int, _Finding]]:
        """Returns the evidence at each look, and the findings by look. The arguments are those of `weigh`."""
        looks, rows, confidences = weigh(*keyed, self._sizes, listed, shares, *stretch, previous, self._enough)
        if not len(rows):
            return looks.tolist(), {}
        findings = zip(rows.tolist(), confidences.tolist(), strict=True)
        return looks.tolist(), {look: _Finding._make([*row, confidence]) for (look, *row), confidence in findings}

    def _reading(self, state: _State, window: Window, tokens: int, new_spans: tuple[Span, ...]) -> Reading:
        evidence, spans = state.evidence, state.spans
        if tokens < self.shortest:
            # A freak text can beat a flawless mark by a few tokens. `too_short` promises that none does.
            evidence = min(evidence, self._threshold / 2)
        if not (spans or new_spans):
            return Reading(tokens, evidence, state.blocks)
        for start, end in new_spans:
            spans = add_span(spans, window.locate(start), window.locate(end))
        shown = min(state.blocks, BLOCK_MAP_LENGTH)
        block_map = f"{state.recent:0{shown}b}" if shown else ""
        reading = Reading(tokens, evidence, state.blocks, state.matched, block_map, spans)
        for naming in (state.blind, state):
            if naming and naming.confidence and not naming.two_payloads:
                return msgspec.structs.replace(
                    reading,
                    payload=str(self._payload_of(naming.symbols)),
                    payload_confidence=math.floor(min(naming.confidence, 1) * 1e6) / 1e6,
                )
        return reading


def _credit(state: _State, matched: int) -> None:
    state.matched += (matched & ~state.recent).bit_count()
    state.recent |= matched


def _note_look(state: _State, evidence: float, finding: _Finding | None) -> None:
    """The payload is that of the strongest run, unless a later run mixes it with another, or any names another."""
    if finding:
        certain = finding.confidence >= PAYLOAD_CERTAINTY
        state.two_payloads |= finding.confidence == MIXED and state.symbols is not None
        if certain:
            state.two_payloads |= state.symbols not in (None, finding.symbols)
            state.symbols = finding.symbols
        if evidence > state.evidence:
            state.confidence = finding.confidence if certain else 0.0
    state.previous, state.evidence = evidence, max(state.evidence, evidence)
