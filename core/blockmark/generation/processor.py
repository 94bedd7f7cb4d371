"""The logits processors that write the mark."""

import abc
import math
from collections.abc import Sequence

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from transformers import LogitsProcessor

from blockmark.errors import ConfigError
from blockmark.schemes.base import BiasMarker, Context, SamplingMarker
from blockmark.text.reader import Cursor, Reader

# An end token this many nats below the best token is too unlikely to affect the text's length.
_NEGLIGIBLE = 5.0


class GrowingText:
    """A text's tokens so far, as a detector will see them, after decoding, folding and tokenising again.

    A model may spell a word or a quote with other tokens than the tokenizer would. Going by the model's
    own tokens would make each such place look like an edit.
    """

    def __init__(self, reader: Reader) -> None:
        self.tokens: list[int] = []
        self._reader = reader
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._cursor = Cursor()
        self._certain = 0

    def advance(self, token: int) -> None:
        piece = self._decoder.step(self._reader.tokenizer.reference, token)
        if piece is None:  # part of a character
            self.tokens.append(token)
            return
        self.tokens[self._certain :] = self._reader.read(self._cursor, piece, final=False)[0].tolist()
        self._certain = len(self.tokens)
        self.tokens += self._reader.peek(self._cursor).tolist()


class MarkProcessor(LogitsProcessor, abc.ABC):
    """Serves one call of `generate`."""

    def __init__(self, reader: Reader, payloads: Sequence[int]) -> None:
        self._payloads = payloads
        self._texts = [GrowingText(reader) for _ in payloads]
        self._started = False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._started:
            for text, token in zip(self._texts, input_ids[:, -1].tolist(), strict=True):
                text.advance(token)
        self._started = True
        best = scores.amax(dim=1)
        if not best.isfinite().all():
            raise ConfigError("the model gave NaN logits or ruled out every token; try it in float32")
        return self._mark(scores, best)

    @abc.abstractmethod
    def _mark(self, scores: torch.Tensor, best: torch.Tensor) -> torch.Tensor: ...


class SamplingProcessor(MarkProcessor):
    """Runs last, and leaves the sampler only the token that the mark has drawn."""

    def __init__(self, marker: SamplingMarker, reader: Reader, payloads: Sequence[int]) -> None:
        super().__init__(reader, payloads)
        self._marker = marker
        self._seen: list[set[Context]] = [set() for _ in payloads]
        # From torch, so that the user's seed repeats a run.
        self._rng = np.random.default_rng(int(torch.randint(1 << 62, ())))

    def _mark(self, scores: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
        picks = []
        rows = zip(scores.float().cpu().numpy(), best.tolist(), self._payloads, self._texts, self._seen, strict=True)
        for logits, top, payload, text, seen in rows:
            tokens = np.flatnonzero(logits > -np.inf)
            chances = np.exp(logits[tokens] - top, dtype=np.float64)
            chances /= chances.sum()
            context = self._marker.context(text.tokens)
            if context in seen:  # marking it again would repeat the choice, and loop
                picks.append(int(self._rng.choice(tokens, p=chances)))
            else:
                picks.append(self._marker.pick(payload, context, tokens, chances, self._rng))
                seen.add(context)
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.tensor(picks, device=scores.device)[:, None], 0.0)


class BiasProcessor(MarkProcessor):
    """Runs before temperature, top-k and top-p, which then act on the marked logits. After them, a low
    temperature or a narrow nucleus would often leave no second token to prefer, and no mark.
    """

    def __init__(
        self,
        marker: BiasMarker,
        reader: Reader,
        payloads: Sequence[int],
        *,
        temperature: float,
        end_tokens: Sequence[int],
    ) -> None:
        super().__init__(reader, payloads)
        self._marker = marker
        self._temperature = temperature
        # A temperature above 1 would otherwise divide the mark away.
        self._delta = marker.delta * max(temperature, 1)
        self._end_tokens = list(end_tokens)

    def _mark(self, scores: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
        favoured = np.zeros(scores.shape, np.bool_)
        for row, (payload, text) in enumerate(zip(self._payloads, self._texts, strict=True)):
            # Padding makes logits wider than the vocabulary, and unused added tokens make them narrower.
            own = self._marker.favoured(payload, text.tokens)[: scores.shape[1]]
            favoured[row, : len(own)] = own
        mask = torch.from_numpy(favoured).to(scores.device)
        if math.isinf(self._delta):
            marked = torch.where(mask, scores, -torch.inf)
        else:
            marked = torch.add(scores, mask.view(torch.uint8), alpha=self._delta)
        marked[:, len(own) :] = -torch.inf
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
