"""How many marked texts someone without the key needs to forge a mark or change its id, by counting tokens.

That takes thousands of texts, so a word-pair model of web text writes them, under the real session. The forger knows
that model exactly, and it has few contexts. Both favour the forger.
"""

import collections
from typing import NamedTuple

import numpy as np
from scipy import sparse

from benchmarks import corpus
from blockmark import Detector, Session
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval.methods import parse_method

SAMPLES = (1, 3, 10, 30, 100, 300, 1000, 3000)
TOKENS, CHOICES, KEYS, ATTEMPTS = 200, 50, 2, 20
OWN_ID, VICTIM = 5, 9
# The forger takes the better of these biases.
STRENGTHS = (3, 6)
# A text with more of its word triples in one sample is an edited copy, which needs no learning.
COPIED = 0.2


class Shape(NamedTuple):
    """What the forger knows of a scheme, from its documentation."""

    context: int
    """The earlier tokens that a token's side depends on."""
    period: int
    group: int
    """The positions in a row that share one split."""


SHAPES = {
    "block": Shape(0, 248, 31),
    "block code=bch:31,16": Shape(0, 248, 31),
    "codebook": Shape(1, 128, 128),
    "weave": Shape(2, 1, 1),
}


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


def features(shape, text, at, offers):
    """One number for each offered token, made of all that its side depends on."""
    key = at % shape.period // shape.group
    for token in text[max(at - shape.context, 0) : at]:
        key = (key << 16) | token
    return (key << 16) | offers


class Forger:
    """Counts each token at each position against its chance. That surplus is a position's sign times a token's side."""

    def __init__(self, model, shape, samples):
        self.shape, steps = (
            shape,
            [(text, at, *model.next[text[at - 1]]) for text in samples for at in range(1, TOKENS)],
        )
        self.keys, columns = np.unique([features(shape, *step[:3]) for step in steps], return_inverse=True)
        chances = np.array([step[3] for step in steps]).ravel()
        taken = np.array([offers == text[at] for text, at, offers, _ in steps]).ravel()
        places, columns = np.repeat([at % shape.period for _, at, *_ in steps], CHOICES), columns.ravel()
        spread = np.sqrt(np.bincount(columns, chances) + 1)
        surplus = sparse.csr_array(
            ((taken - chances) / spread[columns], (places, columns)), (shape.period, len(spread))
        )
        self.signs = np.random.default_rng(0).normal(size=shape.period)
        for _ in range(30):  # the power method, for each group of positions
            self.signs = self._levelled(surplus @ (self.signs @ surplus))
        self.sides = self.signs @ surplus

    def _levelled(self, signs):
        groups = signs.reshape(-1, self.shape.group)
        return (groups / (np.linalg.norm(groups, axis=1, keepdims=True) + 1e-12)).ravel()

    def sides_of(self, text, at, offers):
        keys = features(self.shape, text, at, offers)
        found = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[found] == keys, self.sides[found], 0)

    def signs_in(self, text):
        """Another id's, from one text of theirs."""
        sides = [self.sides_of(text, at, np.array([token]))[0] for at, token in enumerate(text)]
        return np.bincount(np.arange(len(text)) % self.shape.period, sides, self.shape.period)

    def write(self, model, signs, strength, rng):
        def choose(text, offers, chances):
            favour = np.sign(signs[len(text) % self.shape.period] * self.sides_of(text, len(text), offers))
            return draw(offers, chances * np.exp(strength / 2 * favour), rng)

        return model.write(choose, rng)


def triples(text):
    return set(zip(text, text[1:], text[2:], strict=False))


def successes(model, method, shape, seed):
    """Counts the forgeries that pass, by attack and number of samples."""
    keyring, rng, found = method.keyring(f"forgery/{seed}"), np.random.default_rng(seed), {}
    detector = Detector(keyring)
    victims_text = marked(model, keyring, VICTIM, rng)
    # Bias marks fall long before the largest number.
    counts = SAMPLES if session_for(keyring, OWN_ID, rng).picks else SAMPLES[:-1]
    samples = [marked(model, keyring, OWN_ID, rng) for _ in range(counts[-1])]
    for count in counts:
        forger, seen = Forger(model, shape, samples[:count]), list(map(triples, [victims_text, *samples[:count]]))
        for attack, signs, wanted in (
            ("Forge the samples' id", forger.signs, {OWN_ID}.__contains__),
            ("Change to any other id, by inverting", -forger.signs, lambda payload: payload not in (None, OWN_ID)),
            ("Change to an id seen in one text", forger.signs_in(victims_text), {VICTIM}.__contains__),
        ):
            for strength in STRENGTHS:
                texts = [forger.write(model, signs, strength, rng) for _ in range(ATTEMPTS)]
                passed = [
                    triples(t) for t, r in zip(texts, detector.detect_batch(texts), strict=True) if wanted(r.payload)
                ]
                new = sum(max(len(own & other) for other in seen) < COPIED * TOKENS for own in passed)
                found[attack, count] = max(found.get((attack, count), 0), new)
    return found


def main():
    tokenizer = load_tokenizer(corpus.MODEL)
    model, body = Model(corpus.arguments(__doc__).parse_args().data, tokenizer), []
    for name, shape in SHAPES.items():
        runs = [successes(model, parse_method(name, tokenizer), shape, seed) for seed in range(KEYS)]
        for attack in dict.fromkeys(attack for attack, _ in runs[0]):
            cells = [(attack, count) for count in SAMPLES]
            shares = (f"{sum(run[c] for run in runs) / KEYS / ATTEMPTS:.2f}" if c in runs[0] else "" for c in cells)
            body.append([f"`{name}`", attack, *shares])
    corpus.table(["Scheme", "Attack", *(f"{count:,}" for count in SAMPLES)], body)


if __name__ == "__main__":
    main()
