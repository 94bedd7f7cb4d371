"""A word-pair model of web text, which writes thousands of texts under the real session in minutes."""

import collections

import numpy as np

from benchmarks import corpus
from blockmark import Session

TOKENS, CHOICES = 200, 50


class Model:
    """Whole words only, so that a text keeps its tokens."""

    def __init__(self, data, tokenizer):
        words = np.array(
            [piece[0] == "\u0120" and piece[1:].isascii() and piece[1:].isalpha() for piece in tokenizer.pieces]
        )
        tokens = tokenizer.encode([row["text"] for name in ("c4", "wikitext") for row in corpus.rows(data, name)])[0]
        self.tokens = tokens[words[tokens]].tolist()
        common, followers = collections.Counter(self.tokens).most_common(CHOICES), collections.defaultdict(dict)
        for (before, token), count in collections.Counter(zip(self.tokens, self.tokens[1:], strict=False)).items():
            followers[before][token] = count
        prior, self.next = {token: count / common[0][1] for token, count in common}, {}
        for before in set(self.tokens):
            offers, weights = zip(*collections.Counter(prior | followers[before]).most_common(CHOICES), strict=True)
            self.next[before] = np.array(offers), np.array(weights) / sum(weights)

    def write(self, choose, rng):
        text, before = [], self.tokens[rng.integers(len(self.tokens))]
        while len(text) < TOKENS:
            text.append(before := int(choose(text, *self.next[before])))
        return text


def draw(offers, weights, rng):
    totals = weights.cumsum()
    return offers[totals.searchsorted(rng.random() * totals[-1])]


def session_for(keyring, payload, rng):
    return Session.create(keyring, payload, tokenizer=corpus.MODEL, seed=int(rng.integers(1 << 62)))


def marked(model, keyring, payload, rng):
    session = session_for(keyring, payload, rng)

    def choose(text, offers, chances):
        logits = np.log(chances)
        if session.picks:
            return session.pick(text, logits, candidates=offers)
        return draw(offers, chances * np.exp(session.bias(text, logits, candidates=offers)), rng)

    return model.write(choose, rng)
