"""Named changes to marked texts: NAME or NAME:AMOUNT, joined with + to apply several in turn."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from blockmark import ConfigError
from blockmark.text.tokenizer import Tokenizer
from blockmark_eval import edits
from blockmark_eval.cache import Cache
from blockmark_eval.synonyms import DEFAULT_WORDNET, LONGER, SAME, SHORTER, Thesaurus, read_wordnet

DEFAULT_PARAPHRASER = "google/flan-t5-base"

_EDITS = {"mixed": edits.MIXED} | {kind: (kind,) for kind in edits.MIXED}
_SYNONYMS = {
    "synonym-same": (SAME,),
    "synonym-shorter": (SHORTER,),
    "synonym-longer": (LONGER,),
    "synonym-mixed": (SAME, SHORTER, LONGER),
}
# A float is a share of the tokens, and a whole number is a count of them.
DEFAULT_AMOUNTS: dict[str, float | None] = (
    {"clean": None, "first": 64, "crop": None, "dilute": 1000, "paraphrase": None}
    | dict.fromkeys(_EDITS, 0.1)
    | dict.fromkeys(_SYNONYMS, 0.1)
)
_MAX_COUNT = 1_000_000


def parse(attack: str) -> list[tuple[str, float]]:
    steps = []
    for step in attack.split("+"):
        name, colon, given = step.strip().partition(":")
        if name not in DEFAULT_AMOUNTS:
            raise ConfigError(f"there is no attack {name!r}; choose from {', '.join(DEFAULT_AMOUNTS)}")
        default = DEFAULT_AMOUNTS[name]
        if default is None and colon:
            raise ConfigError(f"attack {name} takes no amount")
        counted = isinstance(default, int)
        try:
            amount = (int(given) if counted else float(given)) if colon else default or 0
        except ValueError:
            amount = -1
        if not 0 <= amount <= (_MAX_COUNT if counted else 1):
            kind = f"a number of tokens up to {_MAX_COUNT}" if counted else "a share from 0 to 1"
            raise ConfigError(f"attack {name} takes {kind}, not {given!r}")
        steps.append((name, amount))
    return steps


class Attacker:
    def __init__(
        self,
        tokenizer: Tokenizer,
        human: Sequence[str],
        cache: Cache,
        *,
        wordnet: Path = DEFAULT_WORDNET,
        paraphraser: str = DEFAULT_PARAPHRASER,
    ) -> None:
        self._tokenizer, self._cache, self._wordnet, self._paraphraser = tokenizer, cache, wordnet, paraphraser
        self._words, self._human = edits.common_words(tokenizer, human), tokenizer.encode(human)[0]

    def check(self, attack: str) -> None:
        """Raises ConfigError now for an attack that would fail after the texts are made."""
        if any(name in _SYNONYMS for name, _ in parse(attack)):
            read_wordnet(self._wordnet)

    def apply(self, attack: str, texts: list[str]) -> list[str]:
        rng = random.Random(attack)
        for name, amount in parse(attack):
            if name == "paraphrase":
                texts = self._cache.get(list[str], (self._paraphraser, texts), functools.partial(self._rewrite, texts))
            elif name in _SYNONYMS:
                texts = [self._thesaurus.substitute(text, rng, _SYNONYMS[name], amount) for text in texts]
            elif name != "clean":
                change = self._token_edit(name, amount, rng)
                rows = [change(self._tokenizer.encode([text])[0].tolist()) for text in texts]
                texts = self._tokenizer.reference.decode_batch(rows)
        return texts

    @functools.cached_property
    def _thesaurus(self) -> Thesaurus:
        return Thesaurus(self._tokenizer, self._wordnet)

    def _rewrite(self, texts: list[str]) -> list[str]:
        from blockmark_eval.paraphrase import paraphrase

        return paraphrase(self._paraphraser, texts)

    def _token_edit(self, name: str, amount: float, rng: random.Random) -> Callable[[list[int]], list[int]]:
        def dilute(tokens: list[int]) -> list[int]:
            start, cut = rng.randrange(len(self._human)), rng.randint(0, int(amount))
            around: list[int] = self._human.take(range(start, start + int(amount)), mode="wrap").tolist()
            return around[:cut] + tokens + around[cut:]

        if name in _EDITS:
            return lambda tokens: edits.edit(tokens, rng, self._words, _EDITS[name], amount)
        changes: dict[str, Callable[[list[int]], list[int]]] = {
            "first": lambda tokens: tokens[: int(amount)],
            "crop": lambda tokens: edits.crop(tokens, rng),
            "dilute": dilute,
        }
        return changes[name]
