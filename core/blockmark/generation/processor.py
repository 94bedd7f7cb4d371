"""The logits processor that writes the mark."""

from collections.abc import Sequence

import torch
from tokenizers.decoders import DecodeStream
from transformers import LogitsProcessor

from blockmark.errors import ConfigError
from blockmark.schemes.base import Marker
from blockmark.text.reader import Cursor, Reader

# An end token this many nats below the best token is too unlikely to affect the text's length.
_NEGLIGIBLE = 5.0


class Position:
    """Counts a growing text's tokens as a detector will, after decoding, folding and tokenising again.

    A model may spell a word or a quote with other tokens than the tokenizer would. Counting the model's
    own tokens would make each such place look like an edit.
    """

    def __init__(self, reader: Reader) -> None:
        self.value = 0
        self._reader = reader
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._cursor = Cursor()
        self._certain = 0

    def advance(self, token: int) -> None:
        piece = self._decoder.step(self._reader.tokenizer.reference, token)
        if piece is None:  # part of a character
            self.value += 1
            return
        self._certain += len(self._reader.read(self._cursor, piece, final=False)[0])
        self.value = self._certain + self._reader.count_waiting(self._cursor)


class MarkProcessor(LogitsProcessor):
    """Serves one call of `generate`.

    It runs before temperature, top-k and top-p, which then act on the marked logits. After them, a low
    temperature or a narrow nucleus would often leave no second token to prefer, and no mark.
    """

    def __init__(
        self,
        marker: Marker,
        reader: Reader,
        payloads: Sequence[int],
        *,
        temperature: float,
        end_tokens: Sequence[int],
    ) -> None:
        self._marker = marker
        self._payloads = payloads
        self._positions = [Position(reader) for _ in payloads]
        self._temperature = temperature
        # A temperature above 1 would otherwise divide the mark away.
        self._boosts = torch.from_numpy(marker.boosts) * max(temperature, 1)
        self._end_tokens = list(end_tokens)
        self._started = False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._started:
            for position, token in zip(self._positions, input_ids[:, -1].tolist(), strict=True):
                position.advance(token)
        else:
            self._started = True
            # Padding makes logits wider than the vocabulary, and unused added tokens make them narrower.
            extra = scores.shape[1] - self._boosts.shape[1]
            self._boosts = torch.nn.functional.pad(self._boosts, (0, extra), value=-torch.inf).to(scores.device)
        choices = self._marker.choose(self._payloads, [position.value for position in self._positions])
        best = scores.amax(dim=1)
        if not best.isfinite().all():
            raise ConfigError("the model gave NaN logits or ruled out every token; try it in float32")
        marked = self._boosts[choices].add_(scores)
        # The hard variant can forbid every token that the user's constraints allow. Such a token goes unmarked.
        for row in marked.amax(dim=1).isneginf().nonzero().flatten().tolist():
            marked[row] = scores[row]
        if self._end_tokens:
            may_end = scores[:, self._end_tokens].amax(dim=1) > best - _NEGLIGIBLE
            for row in may_end.nonzero().flatten().tolist():
                self._keep_chance_of_ending(scores[row].float().clone(), marked[row])
        return marked

    def _keep_chance_of_ending(self, plain: torch.Tensor, marked: torch.Tensor) -> None:
        """Without this, marked text runs on whenever the end token is on the wrong side of the split."""
        ends = plain[self._end_tokens]
        plain[self._end_tokens] = marked[self._end_tokens] = -torch.inf
        if marked.amax().isneginf():
            marked.copy_(plain)
        else:
            ends += self._total(marked) - self._total(plain)
        marked[self._end_tokens] = ends

    def _total(self, logits: torch.Tensor) -> torch.Tensor:
        if not self._temperature:
            return logits.amax()
        return (logits / self._temperature).logsumexp(0) * self._temperature
