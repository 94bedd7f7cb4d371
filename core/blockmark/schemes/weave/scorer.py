"""Turns the kernel's looks into readings. A stream's state is only what has been concluded so far."""

import functools
import math

import msgspec
import numpy as np

from blockmark.schemes.base import (
    BLOCK_MAP_LENGTH,
    NO_TOKEN,
    PAYLOAD_CERTAINTY,
    Question,
    Reading,
    Span,
    Window,
    add_span,
)
from blockmark.schemes.weave.kernel import BLOCK, FIRST_BLOCK_PRIOR, REACH, cipher_inputs, density, weigh
from blockmark.schemes.weave.pattern import Pattern
from blockmark.text.tokenizer import Tokens

# Spans and blocks are credited only above this evidence.
SUPPORTED = 1e4
# A longer list is used only to name ids: searching it would cost much, and gain under 8 nats at 24 bits.
MAX_SEARCHED_IDS = 10_000
# Looks per call of the kernel, which bounds its memory.
_LOOKS_AT_ONCE = 256


class _State(msgspec.Struct, array_like=True):
    blocks: int = 0
    previous: float = 0.0
    """The evidence at the last look."""
    evidence: float = 0.0
    """The highest so far."""
    symbols: int | None = None
    """Those of the id that was named last."""
    confidence: float = 0.0
    """In that id, at the highest evidence."""
    two_ids: bool = False
    matched: int = 0
    recent: int = 0
    """Bit k is set if the k-th block from the last matches."""
    spans: tuple[Span, ...] = ()


class _Pool(msgspec.Struct, array_like=True):
    """Posts are read as one stream, in which each starts with no context.

    So a repost or a signature counts once within any run, and a run may start after any amount of history.
    """

    state: _State = msgspec.field(default_factory=_State)
    first: int = 0
    recent: bytes = b""
    tokens: int = 0


def _first_needed(look: int) -> int:
    """A look needs the blocks within reach, and the contexts within reach of those."""
    return max((look + 1 - 2 * REACH) * BLOCK - 2, 0)


class WeaveScorer:
    block_length = BLOCK

    def __init__(self, pattern: Pattern, question: Question) -> None:
        self._cipher, self._sizes = pattern.cipher, pattern.sizes
        self._threshold, self._enough = question.threshold, min(SUPPORTED, question.threshold / 2)
        ids = int(self._sizes[:-1].prod())
        self._issued = None if question.issued is None else {payload for payload in question.issued if payload < ids}
        searched = sorted(self._issued) if self._issued and len(self._issued) <= MAX_SEARCHED_IDS else []
        self._searched = pattern.symbols_of(np.array(searched, np.int64)) if searched else np.empty((0, 0), np.uint8)
        self._payload_of = functools.lru_cache(1 << 16)(
            lambda symbols: pattern.payload_of(symbols.to_bytes(len(self._sizes) - 1, "little"))
        )
        needed = question.threshold * (len(searched) or ids) / FIRST_BLOCK_PRIOR
        self.shortest = 1 << 62 if self._issued == set() else math.ceil(math.log(needed, density(255)))
        self.read_whole(Window(np.frombuffer(bytes(4), np.uint32), 0, int))  # loads the kernels

    def read_whole(self, window: Window) -> Reading:
        return self._read(_State(), window, final=True, each_block=False)[0]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = msgspec.msgpack.decode(state, type=_State) if state else _State()
        readings = self._read(known, window, final=final, each_block=True)
        # The last block is looked at again if the text ends with it.
        return readings, msgspec.msgpack.encode(known), _first_needed(known.blocks - 1)

    def pool(self, state: bytes, post: Tokens) -> tuple[Reading, bytes]:
        pool = msgspec.msgpack.decode(state, type=_Pool) if state else _Pool()
        joined = pool.recent + np.append(post, NO_TOKEN).astype("<u4").tobytes()
        reading = self._read(
            pool.state, Window(np.frombuffer(joined, "<u4"), pool.first, int), final=True, each_block=False
        )[0]
        first = _first_needed(pool.state.blocks - 1)
        pool.first, pool.recent, pool.tokens = first, joined[4 * (first - pool.first) :], pool.tokens + len(post)
        return msgspec.structs.replace(reading, tokens=pool.tokens), msgspec.msgpack.encode(pool)

    def _read(self, state: _State, window: Window, *, final: bool, each_block: bool) -> list[Reading]:
        total = window.first + len(window.tokens)
        goal = total if final else total // BLOCK * BLOCK
        readings: list[Reading] = []
        spans: tuple[Span, ...] = ()  # in tokens, since finding their characters is slow
        while goal:
            first_look = min(state.blocks, (goal - 1) // BLOCK)
            end = min((first_look + _LOOKS_AT_ONCE) * BLOCK, goal)
            first = _first_needed(first_look)
            tokens = window.tokens[first - window.first : end - window.first]
            inputs, places = cipher_inputs(tokens, first, max(first_look + 1 - REACH, 0) * BLOCK)
            outputs = self._cipher.encrypt(inputs) if len(places) else b""
            closes = final and end == total
            looks, findings, confidences = weigh(
                outputs, places, self._sizes, self._searched, first_look, end, closes, state.previous, self._enough
            )
            if not (each_block or len(findings) or state.recent):  # nearly every text
                evidence = looks.tolist()
                state.blocks, state.previous, state.evidence = (
                    end // BLOCK,
                    evidence[-1],
                    max(state.evidence, *evidence),
                )
            else:
                found = {row[0]: (row, sure) for row, sure in zip(findings.tolist(), confidences.tolist(), strict=True)}
                for look, here in enumerate(looks.tolist(), first_look):
                    new_block = state.blocks <= look < end // BLOCK
                    if new_block:
                        state.blocks, state.recent = look + 1, state.recent << 1 & (1 << BLOCK_MAP_LENGTH) - 1
                    if look in found:
                        (_, start, stop, matched, symbols), confidence = found[look]
                        spans = add_span(spans, start, stop)
                        _credit(state, matched >> look + 1 - state.blocks)
                        _note_id(state, symbols, confidence, here)
                    state.previous, state.evidence = here, max(state.evidence, here)
                    if each_block and new_block:
                        readings.append(self._reading(state, window, state.blocks * BLOCK, spans))
            if end == goal:
                break
        if final:
            readings.append(self._reading(state, window, total, spans))
        state.spans = readings[-1].spans
        return readings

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
        payload = None if state.two_ids or not state.confidence else self._payload_of(state.symbols)
        if payload is None or (self._issued is not None and payload not in self._issued):
            return Reading(tokens, evidence, state.blocks, state.matched, block_map, spans)
        confidence = math.floor(min(state.confidence, 1) * 1e6) / 1e6
        return Reading(tokens, evidence, state.blocks, state.matched, block_map, spans, payload, confidence)


def _credit(state: _State, matched: int) -> None:
    state.matched += (matched & ~state.recent).bit_count()
    state.recent |= matched


def _note_id(state: _State, symbols: int, confidence: float, evidence: float) -> None:
    """The id is that of the strongest run, unless another run has named a different one."""
    certain = confidence >= PAYLOAD_CERTAINTY
    if certain:
        state.two_ids |= state.symbols not in (None, symbols)
        state.symbols = symbols
    if evidence > state.evidence:
        state.confidence = confidence if certain else 0.0
