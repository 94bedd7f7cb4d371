"""Replaces words with WordNet synonyms that keep, lower or raise the number of tokens."""

import collections
import functools
import random
import re
from collections.abc import Sequence
from pathlib import Path

from blockmark import ConfigError
from blockmark.text.tokenizer import Tokenizer

# Where Debian's wordnet-base puts it.
DEFAULT_WORDNET = Path("/usr/share/wordnet")
SAME, SHORTER, LONGER = 0, -1, 1

_WORD = re.compile(r"(?<= )[A-Za-z]{3,}\b(?!')")


@functools.cache
def read_wordnet(folder: Path) -> dict[str, set[str]]:
    """A line of a data file is: offset, file, type, a hex count, and that many pairs of a word and a number."""
    synonyms: dict[str, set[str]] = collections.defaultdict(set)
    for part in ("noun", "verb", "adj", "adv"):
        try:
            lines = (folder / f"data.{part}").read_text(encoding="utf-8").splitlines()
        except OSError:
            raise ConfigError(
                f"{folder} has no WordNet file data.{part}; install wordnet-base, or name a folder with --wordnet"
            ) from None
        for fields in (line.split() for line in lines if not line.startswith(" ")):
            words = [re.sub(r"\(.*", "", word).replace("_", " ") for word in fields[4 : 4 + 2 * int(fields[3], 16) : 2]]
            for word in words:
                synonyms[word.lower()].update(other for other in words if other.lower() != word.lower())
    return dict(synonyms)


class Thesaurus:
    def __init__(self, tokenizer: Tokenizer, folder: Path = DEFAULT_WORDNET) -> None:
        self._tokenizer, self._synonyms = tokenizer, read_wordnet(folder)
        self._options = functools.cache(self._find_options)

    def _find_options(self, word: str, change: int) -> list[str]:
        others = sorted(self._synonyms.get(word.lower(), ()))
        others = [other[0].upper() + other[1:] for other in others] if word[0].isupper() else others
        _, bounds = self._tokenizer.encode([f" {spelling}" for spelling in (word, *others)])
        growths = (bounds[number + 2] - bounds[number + 1] - bounds[1] for number in range(len(others)))
        return [other for other, growth in zip(others, growths, strict=True) if (growth > 0) - (growth < 0) == change]

    def substitute(self, text: str, rng: random.Random, changes: Sequence[int], share: float) -> str:
        """Replaces `share` times as many words as the text has tokens, or all that have a fitting synonym."""
        wanted = round(share * len(self._tokenizer.encode([text])[0]))
        words, chosen = list(_WORD.finditer(text)), {}
        for number, change in enumerate(changes):
            free = [word for word in words if word.start() not in chosen and self._options(word[0], change)]
            for word in rng.sample(free, min(len(free), len(range(number, wanted, len(changes))))):
                chosen[word.start()] = rng.choice(self._options(word[0], change))
        return _WORD.sub(lambda word: chosen.get(word.start(), word[0]), text)
