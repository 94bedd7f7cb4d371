"""The poster's blind check: one look, at a text's first 128 tokens or its end."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from blockmark.schemes.base import (
    BLOCK_MAP_LENGTH,
    NO_TOKEN,
    PAYLOAD_CERTAINTY,
    Question,
    Reading,
    Window,
    WindowScorer,
    add_span,
)
from blockmark.schemes.codebook.search import nearest
from blockmark.schemes.codebook.words import WORD_BITS, Words, chances_within
from blockmark.schemes.lattice import Symbols
from blockmark.schemes.lattice.scorer import State as LatticeState
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import Tokenizer

# Blocks are credited only above this evidence, since the nearest of all words matches by luck.
SUPPORTED = 1e3
BLOCK = Words.block_length


class _State(msgspec.Struct, array_like=True):
    reading: Reading = Reading()
    looked: bool = False
    payload: int | None = None
    """That of the word which later blocks are compared with."""
    shift: int = 0
    """How far the mark's positions are ahead of the tokens."""


def _decode(state: bytes) -> _State:
    try:
        return msgspec.msgpack.decode(state, type=_State)
    except msgspec.ValidationError:
        # The stream began on the lattice, under a list that is of no use now. Its first tokens may be gone.
        blocks = msgspec.msgpack.decode(state, type=LatticeState).reported
        return _State(Reading(tokens=blocks * BLOCK, blocks=blocks), looked=blocks * BLOCK >= WORD_BITS)


class NearestScorer(WindowScorer):
    block_length = BLOCK

    def __init__(self, words: Words, tokenizer: Tokenizer, question: Question) -> None:
        self._words, self._reader = words, reader_for(tokenizer)
        self._supported = min(SUPPORTED, question.threshold / 2)
        shortest = math.ceil(math.log2(question.threshold * words.payload_count))
        self.shortest = shortest if shortest <= WORD_BITS else 1 << 62

    def opening_bits(self, window: Window) -> Symbols:
        """Returns the bits of the first tokens, as the generator counted them.

        A model's own token ids may spell a word unusually, and here one extra token would shift all the rest.
        """
        tokenizer, tokens = self._reader.tokenizer, window.tokens[:WORD_BITS]
        if window.sent_as == "tokens" and len(tokens):
            tokens = self._reader.read_whole([tokenizer.reference.decode(tokens.tolist())])[0][:WORD_BITS]
        return self._words.bits(tokens)

    def read_windows(self, windows: Sequence[Window]) -> list[Reading]:
        states = [_State() for _ in windows]
        self._look(states, windows)
        return [self._follow(state, window, final=True)[-1] for state, window in zip(states, windows, strict=True)]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = _decode(state) if state else _State()
        total, readings = window.first + len(window.tokens), []
        if not known.looked:
            waited = range(known.reading.blocks + 1, min(total, WORD_BITS - 1) // BLOCK + 1)
            readings = [Reading(blocks * BLOCK, 0, blocks) for blocks in waited]
            known.reading = [known.reading, *readings][-1]
            if final or total >= WORD_BITS:
                self._look([known], [window])
                readings += [known.reading] * (total >= WORD_BITS)
        if known.looked:
            readings += self._follow(known, window, final=final)
        return readings, msgspec.msgpack.encode(known), max(known.reading.blocks * BLOCK - 1, 0) * known.looked

    def _look(self, states: list[_State], windows: Sequence[Window]) -> None:
        searched = []
        for state, window in zip(states, windows, strict=True):
            count = min(len(window.tokens), WORD_BITS)
            state.looked, state.reading = True, Reading(count, 0, count // BLOCK)
            if count >= self.shortest:
                searched.append((state, window, self.opening_bits(window)))
        found = nearest(self._words, [bits for *_, bits in searched])
        for (state, window, bits), (payload, distance) in zip(searched, found, strict=True):
            # The number of words that luck would bring as near: both the p-value, and the chance of a wrong id.
            doubt, count = chances_within(len(bits))[distance] * self._words.payload_count, state.reading.tokens
            state.reading = msgspec.structs.replace(state.reading, evidence=1 / doubt)
            if 1 / doubt >= self._supported:
                state.payload, state.shift = payload, len(bits) - count
                errors = bits != self._words.wanted([payload])[0, : len(bits)]
                matches = [errors[at : at + BLOCK].sum() <= Words.radius for at in range(0, count - BLOCK + 1, BLOCK)]
                block_map, spans = "".join("01"[bool(match)] for match in matches), ((0, window.locate(count)),)
                named = (str(payload), math.floor((1 - doubt) * 1e6) / 1e6) if 1 - doubt >= PAYLOAD_CERTAINTY else ()
                state.reading = Reading(count, 1 / doubt, len(matches), block_map.count("1"), block_map, spans, *named)

    def _follow(self, state: _State, window: Window, *, final: bool) -> list[Reading]:
        """Later blocks add no evidence. They show whether the mark goes on."""
        reading, total, readings = state.reading, window.first + len(window.tokens), []
        start, spans = reading.blocks * BLOCK, reading.spans
        errors = np.ones(total - start, np.bool_)
        if state.payload is not None and total > WORD_BITS:
            before = int(window.tokens[start - 1 - window.first]) if start else NO_TOKEN
            wanted = self._words.wanted([state.payload])[0].take(np.arange(start, total) + state.shift, mode="wrap")
            errors = self._words.bits(window.tokens[start - window.first :], before) != wanted
        for at in range(start, total - BLOCK + 1, BLOCK):
            match = bool(errors[at - start : at - start + BLOCK].sum() <= Words.radius)
            spans = add_span(spans, window.locate(at), window.locate(at + BLOCK)) if match else spans
            reading = msgspec.structs.replace(
                reading,
                tokens=at + BLOCK,
                blocks=reading.blocks + 1,
                blocks_matched=reading.blocks_matched + match,
                block_map=(reading.block_map + "01"[match])[-BLOCK_MAP_LENGTH:] if spans else "",
                spans=spans,
            )
            readings.append(reading)
        state.reading, rest = reading, errors[reading.blocks * BLOCK - start :]
        if final:
            if len(rest) and reading.block_map.endswith("1") and rest.mean() <= Words.radius / BLOCK:
                spans = add_span(spans, window.locate(total - len(rest)), window.locate(total))
            readings.append(msgspec.structs.replace(reading, tokens=total, spans=spans))
        return readings
