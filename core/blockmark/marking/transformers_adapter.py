"""Connects transformers' `model.generate()` to one session for each row."""

import functools
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria

from blockmark.errors import ConfigError
from blockmark.key import check_account
from blockmark.keys import Keyring
from blockmark.marking import device, history
from blockmark.marking import transformers_internals as internals
from blockmark.marking.session import NO_DISTRIBUTION, Session
from blockmark.marking.transformers_internals import BaseWatermarkingConfig, GenerationMode
from blockmark.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from blockmark.ledger import Ledger

_log = logging.getLogger(__name__)


class _Recipient(NamedTuple):
    """Whom one prompt's text is marked for."""

    payload: int
    account: str | None


class MarkProcessor(LogitsProcessor):
    """Serves one call of `generate`. It adds each row's bias, or leaves the sampler only the token that was picked."""

    def __init__(self, sessions: Sequence[Session], ends: Sequence[int] | None = None) -> None:
        """Given the tokens that end a text, it also finishes each session."""
        self._sessions, self._ends = sessions, ends
        self._prompt_length: int | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
            if self._ends is not None:
                internals.watch_tokens(_Finisher(self._sessions, self._ends))
        elif (place := input_ids.shape[1] - self._prompt_length - 1) >= 0:
            history.put_all((session.history for session in self._sessions), place, input_ids[:, -1].tolist())
        if self._sessions[0].picks:
            picks = device.pick_tokens(self._sessions, scores)
            if (picks == device.NO_PICK).any():
                raise ConfigError(NO_DISTRIBUTION)
            return device.leave_only(torch.empty_like(scores), picks)
        if not scores.amax(1).isfinite().all():
            raise ConfigError(NO_DISTRIBUTION)
        return scores + device.biases(self._sessions, scores).to(scores)


class _Finisher(StoppingCriteria):
    """Stops nothing. It finishes a row's session at its end token, and the others once `generate` lets go of it."""

    def __init__(self, sessions: Sequence[Session], ends: Sequence[int]) -> None:
        self._sessions, self._ends = sessions, ends
        self._rows: list[list[int]] = [[] for _ in sessions]
        weakref.finalize(self, _finish_all, sessions, self._rows)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        for session, row, token in zip(self._sessions, self._rows, input_ids[:, -1].tolist(), strict=True):
            if not row or row[-1] not in self._ends:
                row.append(token)
                if token in self._ends:
                    session.finish(row)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _finish_all(sessions: Sequence[Session], rows: list[list[int]]) -> None:
    for session, row in zip(sessions, rows, strict=True):
        session.finish(row)


class MarkingConfig(BaseWatermarkingConfig):
    """Stands as `watermarking_config`, which transformers asks for a new processor in every call of `generate`."""

    def __init__(
        self, keyring: Keyring, recipients: Sequence[_Recipient], tokenizer: str | None, ledger: Ledger | None = None
    ) -> None:
        self._keyring = keyring
        self._recipients = recipients
        self._ledger = ledger
        self._tokenizer = tokenizer
        self._served_by_pipeline_call: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    @classmethod
    def create(
        cls,
        keyring: Keyring,
        payloads: int | Iterable[int],
        tokenizer: str | None,
        accounts: str | Iterable[str | None] | None,
        ledger: Ledger | None,
    ) -> Self:
        """Checks what can be checked before the model is known."""
        if isinstance(payloads, torch.Tensor):
            payloads = payloads.tolist()
        ids = list(payloads) if isinstance(payloads, Iterable) else [payloads]
        keyring.marking_key()
        widest = max(keyring.detecting_keys(), key=lambda key: key.scheme.payload_count)
        ids = [widest.check_payload(payload) for payload in ids]
        given = list(accounts) if isinstance(accounts, Iterable) and not isinstance(accounts, str) else [accounts]
        names = [None if account is None else check_account(account) for account in given]
        if len(ids) != len(names) and 1 not in (len(ids), len(names)):
            raise ConfigError(f"got {len(ids)} payloads and {len(names)} accounts; give one of each for each prompt")
        recipients = list(map(_Recipient._make, np.broadcast(np.array(ids, object), np.array(names, object))))
        if any(one.account and (ledger is None or one.payload) for one in recipients):
            raise ConfigError("an account needs a ledger, and takes the place of a payload")
        return cls(keyring, recipients, tokenizer, ledger)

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
        picks = new_session().picks
        sessions = [
            # The seed comes from torch, so that the user's own repeats a run.
            new_session(
                payload,
                account=account,
                ledger=self._ledger,
                model=call.model_name,
                seed=int(torch.randint(1 << 62, ())) if picks else None,
            )
            for payload, account in self._recipients_of_batch(call.prompts)
            for _ in range(rows_per_prompt)
        ]
        processor = MarkProcessor(sessions, end_tokens_of(call.config) if self._ledger else None)
        if picks:
            return processor
        # transformers would run it last. Its own `logits_processor` argument stays free for the user.
        internals.insert_before_warpers(processor)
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

    def _recipients_of_batch(self, prompts: int) -> Sequence[_Recipient]:
        if len(self._recipients) == 1:
            return [self._recipients[0]] * prompts
        if not internals.is_in_pipeline():
            self._check_count(prompts)
            return self._recipients
        # A pipeline cuts its prompts into batches, so each batch takes the next of the payloads.
        call = internals.pipeline_call()
        if call is None:
            raise ConfigError("a pipeline takes several payloads only with a list of as many prompts")
        self._check_count(call.prompts)
        first = self._served_by_pipeline_call.get(call.identity, 0)
        if first + prompts > call.prompts:
            raise ConfigError("this pipeline generates more than once for a prompt, so it takes only one payload")
        self._served_by_pipeline_call[call.identity] = first + prompts
        return self._recipients[first : first + prompts]

    def _check_count(self, prompts: int) -> None:
        if len(self._recipients) != prompts:
            kind = "accounts" if any(one.account for one in self._recipients) else "payloads"
            raise ConfigError(f"got {len(self._recipients)} {kind} for {prompts} prompts; give 1 or {prompts}")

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
        super().__init__(Keyring(), recipients=[], tokenizer=None)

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
