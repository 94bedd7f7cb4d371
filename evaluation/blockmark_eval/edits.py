"""Edits on random tokens. New tokens are common whole words."""

import collections
import random
import re
from collections.abc import Sequence

from blockmark.text.tokenizer import Tokenizer

MIXED = ("substitute", "insert", "delete")


def common_words(tokenizer: Tokenizer, texts: Sequence[str], count: int = 2000) -> list[int]:
    tokens, _ = tokenizer.encode(texts)
    ranked = [token for token, _ in collections.Counter(tokens.tolist()).most_common()]
    # After another token, since some tokenizers drop the space of a text's first.
    words = [token for token in ranked if re.search(r" [^\W\dA-Z_]+$", tokenizer.reference.decode([token, token]))]
    return (words or ranked)[:count]


def edit(tokens: list[int], rng: random.Random, words: Sequence[int], kinds: Sequence[str], share: float) -> list[int]:
    places = rng.sample(range(len(tokens)), round(share * len(tokens)))
    plan = {place: kinds[number % len(kinds)] for number, place in enumerate(places)}
    edited = []
    for place, token in enumerate(tokens):
        kind = plan.get(place)
        if kind in ("substitute", "insert"):
            edited.append(rng.choice(words))
        if kind in (None, "insert"):
            edited.append(token)
    return edited


def crop(tokens: list[int], rng: random.Random) -> list[int]:
    return tokens[rng.randint(10, 59) :]
