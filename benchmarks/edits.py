"""Edits on random tokens. New tokens are common whole words."""

import collections
import re


def common_words(tokenizer, texts, count=2000):
    tokens, _ = tokenizer.encode(texts)
    ranked = (token for token, _ in collections.Counter(tokens.tolist()).most_common())
    return [token for token in ranked if re.fullmatch(r" [a-z]+", tokenizer.reference.decode([token]))][:count]


def edit(tokens, rng, words, kinds, share):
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


def conditions(rng, words, openings):
    """Named functions from tokens to tokens. `openings` are human texts of at least 100 tokens."""
    return {
        "Clean": lambda tokens: tokens,
        "First 64 tokens": lambda tokens: tokens[:64],
        "10% substituted": lambda tokens: edit(tokens, rng, words, ["substitute"], 0.1),
        "10% inserted": lambda tokens: edit(tokens, rng, words, ["insert"], 0.1),
        "10% deleted": lambda tokens: edit(tokens, rng, words, ["delete"], 0.1),
        "20% mixed": lambda tokens: edit(tokens, rng, words, ["substitute", "insert", "delete"], 0.2),
        "Cropped": lambda tokens: tokens[rng.randint(10, 59) :],
        "After 100 human tokens": lambda tokens: rng.choice(openings)[:100] + tokens,
    }
