"""Scores whole texts in batches. Nearly all hold no evidence, and the result of those follows from their length."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from blockmark.checks import Pass
from blockmark.judge import Judge
from blockmark.result import Result
from blockmark.schemes.base import Reading, Texts, Window, blank
from blockmark.text.markup import may_have_markup, undo_markup
from blockmark.text.reader import Locator, Reader
from blockmark.text.tokenizer import Tokens

_REMEMBERED_LENGTHS = 4096


class WholeTexts:
    """`passes` has each key's first pass, and `markup_passes` those for texts with markup. `parts` is the judge's."""

    def __init__(self, judge: Judge, passes: list[Pass], markup_passes: list[Pass], parts: int) -> None:
        self._judge, self._passes, self._markup_passes, self._parts = judge, passes, markup_passes, parts
        self._readers = list(dict.fromkeys(one.reader for one in passes))
        self._blank_results: dict[tuple[int, ...], Result] = {}
        """By the number of tokens under each reader."""

    def of_texts(self, texts: Sequence[str]) -> list[Result]:
        batches = {reader: read_texts(reader, texts) for reader in self._readers}
        return self._results(batches, self._without_markup(texts) if self._markup_passes else {})

    def of_tokens(self, rows: Sequence[Tokens]) -> list[Result]:
        bounds = np.array([0, *itertools.accumulate(map(len, rows))])
        batch = Texts(np.concatenate(rows), bounds, lambda index: Window.of_tokens(rows[index]))
        return self._results(dict.fromkeys(self._readers, batch), {})

    def _results(self, batches: dict[Reader, Texts], without_markup: dict[int, list[Reading]]) -> list[Result]:
        found = [one.check.scorer.read_whole(batches[one.reader]) for one in self._passes]
        lengths = zip(*(np.diff(batch.bounds).tolist() for batch in batches.values()), strict=True)
        notable, results = {index for index, more in without_markup.items() if more}.union(*found), []
        for index, counts in enumerate(lengths):
            if index not in notable:
                results.append(self._blank_results.get(counts) or self._blank_result(counts))
                continue
            readings = [
                readings.get(index) or self._blank(one, counts)
                for one, readings in zip(self._passes, found, strict=True)
            ]
            more = without_markup.get(index)
            passes = self._passes + self._markup_passes if more else self._passes
            results.append(
                self._judge.result(passes, readings + (more or []), self._parts, final=True, one_form=more is None)
            )
        return results

    def _without_markup(self, texts: Sequence[str]) -> dict[int, list[Reading]]:
        """Returns the further readings of the texts that may have markup: none, if one would only read the same."""
        readings: dict[int, list[Reading]] = {index: [] for index, text in enumerate(texts) if may_have_markup(text)}
        chosen = [index for index in readings if undo_markup(texts[index]) != texts[index]]
        read = functools.cache(lambda reader: read_texts(reader, [texts[index] for index in chosen]))
        for one in self._markup_passes if chosen else ():
            batch, scorer = read(one.reader), one.check.scorer
            found = scorer.read_whole(batch)
            for place, count in enumerate(np.diff(batch.bounds).tolist()):
                readings[chosen[place]].append(found.get(place) or blank(scorer, count))
        return readings

    def _blank(self, one: Pass, counts: tuple[int, ...]) -> Reading:
        return blank(one.check.scorer, counts[self._readers.index(one.reader)])

    def _blank_result(self, counts: tuple[int, ...]) -> Result:
        readings = [self._blank(one, counts) for one in self._passes]
        result = self._judge.result(self._passes, readings, self._parts, final=True)
        if len(self._blank_results) < _REMEMBERED_LENGTHS:
            self._blank_results[counts] = result
        return result


def read_texts(reader: Reader, texts: Sequence[str]) -> Texts:
    tokens, bounds = reader.read_whole(texts)

    def window(index: int) -> Window:
        own = tokens[bounds[index] : bounds[index + 1]]
        return Window(own, 0, Locator(reader, texts[index], len(own)), "text")

    return Texts(tokens, np.array(bounds), window)
