"""The models, prompts and attacks that stand in for the paper's."""

import functools
from dataclasses import dataclass

from benchmarks import corpus
from benchmarks.quick_cpu import QUICK_TYPE, quicken
from blockmark import Detector, PaperRule
from blockmark.generation import Sampling
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval import paraphrase
from blockmark_eval.attacks import DEFAULT_PARAPHRASER, Attacker
from blockmark_eval.bench import Bench, Writer
from blockmark_eval.cache import Cache
from blockmark_eval.methods import parse_method
from blockmark_eval.shares import Share

DELTAS = ("delta=1.5", "delta=2", "delta=3", "delta=6")
STRENGTHS = (*DELTAS, "hard")
SHIFTS = (0, 1, 3, 5)
CODES = {15: "bch:15,5", 31: "bch:31,6", 63: "bch:63,7"}
ALPHA = 1e-6
# The texts that share a key. Side experiments take one batch.
BATCH = 50


class QuickWriter(Writer):
    @functools.cached_property
    def generator(self):
        generator = super().generator
        quicken(generator.model)
        return generator


@dataclass(frozen=True)
class Rig:
    """One model on one set of prompts, writing texts of one length."""

    data: object
    model: str = corpus.MODEL
    source: str = "c4"
    tokens: int = 500
    texts: int = 100

    @functools.cached_property
    def tokenizer(self):
        return load_tokenizer(self.model)

    @functools.cached_property
    def passages(self):
        """Prompts of 50 tokens, each with the 200 that people wrote next."""
        rows = corpus.rows(self.data, self.source)[corpus.SPLITS["report"] * (self.source == "c4") :]
        encoded = (self.tokenizer.encode([row["prompt"] + row["text"]])[0].tolist() for row in rows)
        decode = self.tokenizer.reference.decode
        return [(decode(tokens[:50]), decode(tokens[50:250])) for tokens in encoded if len(tokens) >= 250][: self.texts]

    @functools.cached_property
    def bench(self):
        writer = QuickWriter(self.model, Sampling(max_tokens=self.tokens, min_tokens=self.tokens))
        return Bench(writer, [prompt for prompt, _ in self.passages], Cache(corpus.CACHE / "paper"), batch_size=BATCH)

    @functools.cached_property
    def attacker(self):
        return Attacker(self.tokenizer, self.human(200), self.bench.cache)

    @functools.cached_property
    def second_model(self):
        return Rig(self.data, corpus.CHAT_MODEL, tokens=200, texts=BATCH)

    def human(self, tokens, count=1000):
        """Consecutive stretches of the source's texts."""
        flat = self.tokenizer.encode([row["text"] for row in corpus.rows(self.data, self.source)])[0]
        rows = flat[: len(flat) // tokens * tokens].reshape(-1, tokens)[-count:]
        return self.tokenizer.reference.decode_batch(rows.tolist())

    def method(self, name):
        return parse_method(name, self.tokenizer)

    def attacked(self, name, attack):
        """The method, its samples, and their texts after the attack."""
        method = self.method(name)
        samples = self.bench.samples(method)
        if "paraphrase" in attack:
            quick_paraphraser()
        return method, samples, self.attacker.apply(attack, [sample.text for sample in samples])

    def detected(self, name, attack):
        """By the method's own detector."""
        return Share.of(outcome.flagged for outcome in self.bench.judge(*self.attacked(name, attack), ALPHA))

    def exact(self, name, attack):
        """The texts whose id it reports."""
        method, samples, texts = self.attacked(name, attack)
        outcomes = self.bench.judge(method, samples, texts, ALPHA)
        return Share.of(outcome.payload == sample.payload for outcome, sample in zip(outcomes, samples, strict=True))

    def matches(self, name, attack):
        """For each shift range, each text's matching blocks under the paper's rule."""
        _, samples, texts = self.attacked(name, attack)
        return {
            shifts: [
                self._paper_detector(name, sample.seed, sample.payload, shifts).detect(text).blocks_matched
                for sample, text in zip(samples, texts, strict=True)
            ]
            for shifts in SHIFTS
        }

    @functools.lru_cache(1024)  # noqa: B019
    def _paper_detector(self, name, seed, payload, shifts):
        return Detector(self.method(name).keyring(seed), payloads=[payload], rule=PaperRule(shifts=shifts))


@functools.cache
def quick_paraphraser():
    paraphrase.load(DEFAULT_PARAPHRASER)[1].to(QUICK_TYPE)
