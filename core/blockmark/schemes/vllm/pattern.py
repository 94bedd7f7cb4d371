"""Presents vLLM's mark as a weave opening that never ends. Both choose a token by the Gumbel-max rule."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.schemes.vllm.philox import uniform
from blockmark.schemes.weave import lexicons
from blockmark.schemes.weave.bets import fitted_bets
from blockmark.schemes.weave.code import Code
from blockmark.schemes.weave.contexts import Lexicon
from blockmark.schemes.weave.pattern import Numbers, Pattern, Scored
from blockmark.schemes.weave.terms import LAST_LOOK_SHARE, Terms
from blockmark.text.tokenizer import Tokenizer, Tokens

_NUMBER_SHIFT = np.uint64(56)


class VllmPattern(Pattern):
    has_opening, reads_pieces, cautious_spans = True, False, True

    def __init__(self, key: bytes, tokenizer: Tokenizer, width: int, dual_alpha: float | None) -> None:
        super().__init__(key)
        self.table = np.zeros(2, np.uint8)
        self.code = Code(key, 0, symbol_bits=1, checks=1)
        self.lexicon, (self.opening_bets, self.bets) = _lexicon_of(tokenizer, width), fitted_bets()
        derived = [hashlib.sha256(name + key).digest()[: len(key)] for name in (b"key_a", b"key_b")]
        self._keys = np.array([int.from_bytes(own) for own in ([key, key] if dual_alpha is None else derived)], "u8")
        self._second_share = float(dual_alpha or 0)

    def scored(self, tokens: Tokens, bounds: NDArray[np.int64], first: int, start: int) -> Scored:
        """An input's top byte is the token's finished number, since that depends on more than the rest holds."""
        scored = super().scored(tokens, bounds, first, start)
        width = self.lexicon.context_tokens
        count = _keep_marked(scored, tokens, bounds, first, width, self._keys, self._second_share)
        inputs, places, bets, own_bounds = scored
        return inputs[:count], places[:count], bets[:count], own_bounds

    def numbers(self, inputs: NDArray[np.uint64]) -> Numbers:
        no_symbols, no_rows = np.zeros(len(inputs), np.uint8), np.zeros(len(inputs), np.int64)
        return Numbers(no_symbols, no_rows, self.table, (inputs[:, 1] >> _NUMBER_SHIFT).astype(np.uint8))

    def hashes(self, inputs: NDArray[np.uint64]) -> NDArray[np.uint16]:
        return super().hashes(inputs << np.array([0, 64 - _NUMBER_SHIFT], np.uint64))

    def terms(self, enough: float = math.inf) -> Terms:
        return super().terms(enough)._replace(opening_share=1 - LAST_LOOK_SHARE, lead_share=0.0, run_share=0.0)


def _lexicon_of(tokenizer: Tokenizer, width: int) -> Lexicon:
    """Has format 2's stakes. A context keeps a few bits of each token, which is enough to see that it has recurred."""
    fitted, shift = lexicons.of_pieces(tokenizer), 64 // width
    entries = fitted.entries.copy()
    entries["piece"] = np.arange(len(entries))
    entries["tail"], entries["shift"] = entries["piece"].astype(np.uint64) << np.uint64(64 - shift), shift
    mask = np.uint64(((1 << shift * width) - 1) << (64 - shift * width))
    return fitted._replace(entries=entries, context_mask=mask, early_stake=0, context_tokens=width)


@kernel
def _keep_marked(scored: Any, tokens: Any, bounds: Any, first: int, width: int, keys: Any, second_share: float) -> int:
    """Keeps, in place, the tokens that vLLM would have marked: those with a whole context that is new.

    Returns how many they are.
    """
    inputs, places, bets, own_bounds = scored
    count, low = 0, 0
    for text in range(len(bounds) - 1):
        for index in range(low, own_bounds[text + 1]):
            at, is_new = bounds[text] + places[index] - first, inputs[index, 1] >> np.uint64(40) == 0
            if is_new and at - width >= bounds[text]:
                number = np.uint64(256 * _number(keys, second_share, tokens, at, width))
                inputs[count, 0], inputs[count, 1] = inputs[index, 0], inputs[index, 1] | (number << _NUMBER_SHIFT)
                places[count], bets[count] = places[index], bets[index]
                count += 1
        low, own_bounds[text + 1] = own_bounds[text + 1], count
    return count


@kernel
def _number(keys: Any, second_share: float, tokens: Any, at: int, width: int) -> float:
    """Returns a uniform number that is near 1 if either key's is.

    Each key's distance from 1 is divided by its share. The result is the chance that the smaller would be larger.
    """
    number = uniform(keys[0], tokens, at, width)
    if not second_share:
        return float(number)
    first_share, second = 1 - second_share, uniform(keys[1], tokens, at, width)
    least = min((1 - number) / first_share, (1 - second) / second_share)
    return float((1 - first_share * least) * (1 - second_share * least))
