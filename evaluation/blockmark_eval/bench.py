"""Generates texts once, and scores them under attack."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from blockmark.generation import Generator, Sampling
from blockmark_eval.cache import Cache
from blockmark_eval.methods import Method, Outcome
from blockmark_eval.shares import Share


class Sample(NamedTuple):
    seed: str
    payload: int
    prompt: str
    text: str


@dataclass(frozen=True)
class Writer:
    """All that decides a model's texts."""

    model: str
    sampling: Sampling
    chat: bool = False
    seed: int = 0

    @classmethod
    def create(cls, model: str, chat: bool = False, seed: int | None = None, **sampling: Any) -> Self:
        return cls(model, Sampling(**sampling), chat, seed or 0)

    @functools.cached_property
    def generator(self) -> Generator:
        """Loaded only if some text is not in the cache."""
        return Generator(self.model, self.sampling, chat=self.chat)


class Bench:
    """Each batch of prompts has a key of its own."""

    def __init__(
        self,
        writer: Writer,
        prompts: Sequence[str],
        cache: Cache,
        *,
        batch_size: int = 32,
        ids: int | None = None,
        per_id: int = 1,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        """With `ids`, texts carry that many issued ids, which the detector is told. `per_id` texts in a row share one.

        `on_progress` is called with the texts, or parts of one, that have just been added.
        """
        self.writer, self.cache, self._ids, self._per_id, self._on_progress = writer, cache, ids, per_id, on_progress
        self._batches = [prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size)]

    def issued(self, method: Method) -> range | None:
        return range(min(self._ids, method.payload_count)) if self._ids else None

    def samples(self, method: Method | None) -> list[Sample]:
        """Unmarked texts if there is no method."""
        samples: list[Sample] = []
        for number, prompts in enumerate(self._batches):
            seed = f"{self.writer.seed}/{number}"
            count = min(self._ids or method.payload_count, method.payload_count) if method else 1
            payloads = [random.Random(f"{seed}/{row // self._per_id}").randrange(count) for row in range(len(prompts))]
            inputs = (dataclasses.asdict(self.writer), method and method.mark, seed, prompts, payloads)
            made: list[float] = []
            generate = functools.partial(self._generate, method, seed, prompts, payloads, made)
            texts = self.cache.get(list[str], inputs, generate)
            self._on_progress(len(texts) - sum(made))
            samples += map(Sample, itertools.repeat(seed), payloads, prompts, texts)
        return samples

    def _generate(
        self, method: Method | None, seed: str, prompts: Sequence[str], payloads: list[int], made: list[float]
    ) -> list[str]:
        generator, sampling = self.writer.generator, self.writer.sampling

        def on_token(_row: int, token: int | None, _piece: str) -> None:
            made.append((token is not None) / sampling.max_tokens)
            self._on_progress(made[-1])

        generator.seed(random.Random(f"{seed}/{method and method.mark}").getrandbits(63))
        arguments = method.arguments(seed, payloads, sampling.temperature) if method else {}
        return generator.run([generator.encode_prompt(prompt) for prompt in prompts], arguments, on_token)

    def judge(self, method: Method, samples: Sequence[Sample], texts: Sequence[str], alpha: float) -> list[Outcome]:
        """`texts` are the samples' after an attack."""
        outcomes = []
        for seed, pairs in itertools.groupby(zip(samples, texts, strict=True), lambda pair: pair[0].seed):
            outcomes += method.judge(seed, [text for _, text in pairs], alpha, self.issued(method))
        return outcomes

    def false_alarms(self, method: Method, human: Sequence[str], alpha: float, keys: int) -> Share:
        outcomes = (method.judge(f"null/{key}", human, alpha, self.issued(method)) for key in range(keys))
        return Share.of(outcome.flagged for some in outcomes for outcome in some)
