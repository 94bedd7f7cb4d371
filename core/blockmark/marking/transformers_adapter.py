"""Connects transformers' `model.generate()` to one session for each row."""

import functools
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor

from blockmark.errors import ConfigError
from blockmark.keys import Keyring
from blockmark.marking import transformers_internals as internals
from blockmark.marking.session import Session
from blockmark.marking.transformers_internals import BaseWatermarkingConfig, GenerationMode
from blockmark.text.tokenizer import load_tokenizer

_log = logging.getLogger(__name__)


class MarkProcessor(LogitsProcessor):
    """Serves one call of `generate`. It adds each row's bias, or leaves the sampler only the token that was picked."""

    def __init__(self, sessions: Sequence[Session]) -> None:
        self._sessions = sessions
        self._prompt_length: int | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        written = input_ids[:, self._prompt_length :].numpy(force=True)
        logits = scores.float().numpy(force=True)
        rows = zip(self._sessions, written, logits, strict=True)
        if self._sessions[0].picks:
            picks = torch.tensor([[session.pick(tokens, row)] for session, tokens, row in rows], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(dim=1, index=picks, value=0.0)
        marked = np.empty_like(logits)
        for (session, tokens, row), out in zip(rows, marked, strict=True):
            np.add(row, session.bias(tokens, row), out=out)
        return torch.from_numpy(marked).to(scores)


class MarkingConfig(BaseWatermarkingConfig):
    """Stands as `watermarking_config`, which transformers asks for a new processor in every call of `generate`."""

    def __init__(self, keyring: Keyring, payloads: Sequence[int], tokenizer: str | None) -> None:
        self._keyring = keyring
        self._payloads = payloads
        self._tokenizer = tokenizer
        self._served_by_pipeline_call: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    @classmethod
    def create(cls, keyring: Keyring, payloads: int | Iterable[int], tokenizer: str | None) -> Self:
        """Checks what can be checked before the model is known."""
        if isinstance(payloads, torch.Tensor):
            payloads = payloads.tolist()
        ids = list(payloads) if isinstance(payloads, Iterable) else [payloads]
        keyring.marking_key()
        widest = max(keyring.detecting_keys(), key=lambda key: key.scheme.payload_count)
        return cls(keyring, [widest.check_payload(payload) for payload in ids], tokenizer)

    def validate(self) -> None:
        if internals.is_batching_continuously():
            raise ConfigError("continuous batching cannot carry the mark; use another cache_implementation")
        if internals.is_saving():
            _log.warning("the marking is not saved with the model; pass blockmark.marking() again after loading it")

    def construct_processor(self, vocab_size: int, device: object = None) -> LogitsProcessor:
        call = internals.generate_call()
        if call.mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
            mode = call.mode.value.replace("_", " ")
            raise ConfigError(f"{mode} cannot carry the mark; use sampling or greedy decoding, with num_beams=1")
        new_session = functools.partial(
            Session.create,
            self._keyring,
            tokenizer=self._tokenizer_of(call.model_name, vocab_size),
            temperature=temperature_of(call.config),
            end_tokens=end_tokens_of(call.config),
        )
        rows_per_prompt = call.config.num_return_sequences or 1
        payloads = [payload for payload in self._payloads_of_batch(call.prompts) for _ in range(rows_per_prompt)]
        if new_session().picks:
            # From torch, so that the user's seed repeats a run.
            return MarkProcessor([new_session(payload, seed=int(torch.randint(1 << 62, ()))) for payload in payloads])
        # transformers would run it last. Its own `logits_processor` argument stays free for the user.
        internals.insert_before_warpers(MarkProcessor([new_session(payload) for payload in payloads]))
        return _Unchanged()

    def _tokenizer_of(self, model_name: str, vocab_size: int) -> str:
        # A model that was built in memory has no name, and so no tokenizer to compare with the key's.
        name = self._tokenizer or model_name or self._keyring.marking_key().tokenizer.name
        try:
            tokenizer = load_tokenizer(name)
        except ConfigError as error:
            raise ConfigError(f"{error}. Name the model's tokenizer with marking(tokenizer=...)") from None
        if vocab_size < len(tokenizer.pieces):
            raise ConfigError(f"the model has {vocab_size} tokens, too few for tokenizer {name}")
        return name

    def _payloads_of_batch(self, prompts: int) -> Sequence[int]:
        if len(self._payloads) == 1:
            return [self._payloads[0]] * prompts
        if not internals.is_in_pipeline():
            self._check_count(prompts)
            return self._payloads
        # A pipeline cuts its prompts into batches, so each batch takes the next of the payloads.
        call = internals.pipeline_call()
        if call is None:
            raise ConfigError("a pipeline takes several payloads only with a list of as many prompts")
        self._check_count(call.prompts)
        first = self._served_by_pipeline_call.get(call.identity, 0)
        if first + prompts > call.prompts:
            raise ConfigError("this pipeline generates more than once for a prompt, so it takes only one payload")
        self._served_by_pipeline_call[call.identity] = first + prompts
        return self._payloads[first : first + prompts]

    def _check_count(self, prompts: int) -> None:
        if len(self._payloads) != prompts:
            raise ConfigError(f"got {len(self._payloads)} payloads for {prompts} prompts; give 1 or {prompts}")

    # transformers copies, prints and saves its configurations through the methods below. None may give the keys away.

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Keyless, ()

    def to_dict(self) -> Any:
        # Any dictionary would be loaded again as the settings of one of transformers' own watermarks.
        return None

    def to_json_string(self) -> str:
        return "null\n"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(())


class _Keyless(MarkingConfig):
    """Replaces a marking in a pickle. It refuses to generate, so that no text leaves unmarked by surprise."""

    def __init__(self) -> None:
        super().__init__(Keyring(), payloads=[], tokenizer=None)

    def construct_processor(self, vocab_size: int, device: object = None) -> LogitsProcessor:
        raise ConfigError("this marking was pickled, which leaves out its keys; call blockmark.marking() again")


class _Unchanged(LogitsProcessor):
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return scores


def temperature_of(config: GenerationConfig) -> float:
    """Returns the temperature, or 0 for all settings that leave only the likeliest token."""
    is_greedy = not config.do_sample or config.top_k == 1 or config.top_p == 0 or config.min_p == 1
    return 0.0 if is_greedy else (config.temperature or 1.0)


def end_tokens_of(config: GenerationConfig) -> list[int]:
    """Returns the tokens that end a text, which a config gives as one id, several or none."""
    ends = config.eos_token_id
    return [] if ends is None else torch.as_tensor(ends).flatten().tolist()
