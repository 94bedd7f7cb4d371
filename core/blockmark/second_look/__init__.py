"""Scores a text again, staking more on the tokens that a language model takes for free choices.

Bets may depend on the text in any way, so alpha holds whatever the model says.
"""

import functools
from collections.abc import Callable, Sequence

import msgspec

from blockmark.checks import Pass
from blockmark.judge import Judge
from blockmark.result import Result
from blockmark.schemes.base import AdvisedScorer, Reading, Window
from blockmark.second_look.model import Forecast, advice_for, load_model
from blockmark.text.folding import fold
from blockmark.text.markup import undo_markup
from blockmark.text.tokenizer import Tokens
from blockmark.whole import read_texts


class SecondLook:
    def __init__(self, model: str, judge: Judge, first_passes: Sequence[Pass]) -> None:
        self._judge, self._parts = judge, 2 * len(first_passes)
        # Each key reads only the text without its markup, and so needs no share for another form.
        self._passes = [
            Pass(one.check, one.without_markup().reader if one.reader.form == "sent" else one.reader, share=1.0)
            for one in first_passes
            if isinstance(one.check.scorer, AdvisedScorer)
        ]
        self._model = load_model(model)

    def result(self, head: str | Tokens, first: Result) -> Result:
        """Returns the better of the two looks' results. `head` is the start of the text that `first` is about."""
        forecast = functools.cache(self._model.forecast)
        readings = [self._read(one, head, forecast) for one in self._passes]
        blocks = max((first.blocks, *(reading.blocks for reading in readings)))
        readings = [reading.followed_by_nothing(max(first.tokens, reading.tokens), blocks) for reading in readings]
        second = self._judge.result(self._passes, readings, self._parts, final=True)
        return msgspec.structs.replace(second if second.p_value < first.p_value else first, second_look=True)

    @staticmethod
    def _read(one: Pass, head: str | Tokens, forecast: Callable[[str], Forecast]) -> Reading:
        tokenizer, scorer = one.reader.tokenizer, one.check.scorer
        assert isinstance(scorer, AdvisedScorer)
        if isinstance(head, str):
            window, text = read_texts(one.reader, [head]).window(0), fold(undo_markup(head))[0]
        else:
            window, text = Window.of_tokens(head), tokenizer.reference.decode(head.tolist())
        return scorer.read_advised(window, advice_for(window.tokens, tokenizer, forecast(text)))
