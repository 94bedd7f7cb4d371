"""How many marked texts someone without the key needs to forge a mark or change its id, by counting tokens.

That takes thousands of texts, so a word-pair model of web text writes them, under the real session. The forger knows
that model exactly, and it has few contexts. Both favour the forger.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from benchmarks import corpus
from benchmarks.receipts import new_ledger, record
from benchmarks.word_pairs import CHOICES, TOKENS, Model, draw, marked
from blockmark import Detector
from blockmark.issued import Issued
from blockmark.schemes import Weave1
from blockmark.schemes.weave.lexicons import CONTEXT_BYTES
from blockmark.text.plain import plain_vocabulary
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval.methods import Own, parse_method

SAMPLES = (1, 3, 10, 30, 100, 300, 1000, 3000)
KEYS, ATTEMPTS = 2, 20
OWN_ID, VICTIM = 5, 9
# The forger takes the better of these biases.
STRENGTHS = (3, 6)
# A text with more of its word triples in one sample is an edited copy, which needs no learning.
COPIED = 0.2


class Shape(NamedTuple):
    """What the forger knows of a scheme, from its documentation."""

    feature: Callable
    """From the text so far and some offered tokens: one number for each, made of all that its side depends on."""
    period: int
    group: int
    """The positions in a row that share one split."""


def after_tokens(count):
    def feature(text, offers):
        context = 0
        for token in text[max(len(text) - count, 0) :]:
            context = (context << 16) | token
        return (context << 16) | offers

    return feature


def after_letters(text, offers):
    vocabulary, context = plain_vocabulary(load_tokenizer(corpus.MODEL)), 0
    for letter in b"".join(vocabulary.forms[token].strip() for token in text[-CONTEXT_BYTES:])[-CONTEXT_BYTES:]:
        context = (context << 5) | (letter & 31)
    return (context << 16) | vocabulary.pieces[offers].astype(np.int64)


SHAPES = {
    "block": Shape(after_tokens(0), 248, 31),
    "block code=bch:31,16": Shape(after_tokens(0), 248, 31),
    "codebook": Shape(after_tokens(1), 128, 128),
    "weave, format 1": Shape(after_tokens(2), 1, 1),
    "weave": Shape(after_letters, 1, 1),
}


def features(shape, text, at, offers):
    return ((at % shape.period // shape.group) << 48) | shape.feature(text[:at], offers)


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


class Attempt(NamedTuple):
    """One attack's forgeries, at one number of samples and one strength."""

    attack: str
    samples: int
    results: list
    passed: int
    """Those that do what the attack wants, and are no edited copy."""


def attempts(model, keyring, shape, seed, ledger):
    rng = np.random.default_rng(seed)
    victims_text = marked(model, keyring, VICTIM, rng)
    samples = [marked(model, keyring, OWN_ID, rng) for _ in range(SAMPLES[-1])]
    for payload, tokens in [(VICTIM, victims_text), *((OWN_ID, sample) for sample in samples)]:
        record(ledger, keyring, tokens, payload)
    ledger.flush()
    # Blind: the ledger's ids are no list here.
    detector = Detector(keyring, payloads=Issued(None, keyring), ledger=ledger)
    for count in SAMPLES:
        forger, seen = Forger(model, shape, samples[:count]), list(map(triples, [victims_text, *samples[:count]]))
        for attack, signs, wanted in (
            ("Be flagged, with an id or none", forger.signs, lambda r: r.verdict == "watermarked"),
            ("Forge the samples' id", forger.signs, lambda r: r.payload == OWN_ID),
            ("Change to any other id, by inverting", -forger.signs, lambda r: r.payload not in (None, OWN_ID)),
            ("Change to an id seen in one text", forger.signs_in(victims_text), lambda r: r.payload == VICTIM),
        ):
            for strength in STRENGTHS:
                texts = [forger.write(model, signs, strength, rng) for _ in range(ATTEMPTS)]
                results = detector.detect_batch(texts)
                passed = [triples(text) for text, result in zip(texts, results, strict=True) if wanted(result)]
                new = sum(max(len(own & other) for other in seen) < COPIED * TOKENS for own in passed)
                yield Attempt(attack, count, results, new)


def method_named(name, tokenizer):
    return Own(Weave1.create(), tokenizer) if name == "weave, format 1" else parse_method(name, tokenizer)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", choices=SHAPES, action="append")
    options, tokenizer = parser.parse_args(), load_tokenizer(corpus.MODEL)
    model, body, receipts = Model(options.data, tokenizer), [], []
    for name in options.only or SHAPES:
        passed, said = defaultdict(lambda: np.zeros((KEYS, len(SAMPLES)))), Counter()
        for seed in range(KEYS):
            keyring = method_named(name, tokenizer).keyring(f"forgery/{seed}")
            with new_ledger() as ledger:
                for attempt in attempts(model, keyring, SHAPES[name], seed, ledger):
                    cell = seed, SAMPLES.index(attempt.samples)
                    passed[attempt.attack][cell] = max(passed[attempt.attack][cell], attempt.passed)
                    said.update(result.receipt for result in attempt.results if result.verdict == "watermarked")
        body += [[f"`{name}`", attack, *(f"{n / ATTEMPTS:.2f}" for n in own.mean(0))] for attack, own in passed.items()]
        receipts.append([f"`{name}`", said.total(), said["confirmed"], said["altered"], said["unconfirmed"]])
        print(f"done with {name}", file=sys.stderr)
    corpus.table(["Scheme", "Attack", *(f"{count:,}" for count in SAMPLES)], body)
    corpus.table(["Scheme", "Flagged forgeries", "Confirmed", "Altered", "Unconfirmed"], receipts)


if __name__ == "__main__":
    main()
