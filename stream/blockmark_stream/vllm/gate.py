"""Admits or refuses each generation, gives it its ticket, and records what it wrote."""

import asyncio
import contextlib
import copy
import functools
import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.sampling_params import RequestOutputKind

from blockmark import BlockmarkError, ConfigError, Detector, InputError, Key, LedgerError
from blockmark.key import check_account
from blockmark.ledger import Owner
from blockmark.ledger.writer import Draft
from blockmark_stream.inputs.ledgers import open_ledger
from blockmark_stream.inputs.reloading import Reloading
from blockmark_stream.monitoring.metrics import VllmMetrics
from blockmark_stream.vllm import ACCOUNT_HEADER, PAYLOAD_HEADER, PROCESSOR, choice, tickets
from blockmark_stream.vllm.settings import Settings, tokenizer_of

Headers = Sequence[tuple[bytes, bytes]]
Outputs = AsyncGenerator[Any]


class _Admission(NamedTuple):
    key: Key
    detector: Detector | None
    """It is None if the text goes unmarked."""
    account: str | None
    payload: int


@dataclass
class _Answer:
    tokens: list[int] = field(default_factory=list)
    surprise: float = 0.0


class Gate:
    def __init__(self, config: Any, settings: Settings, metrics: VllmMetrics) -> None:
        if PROCESSOR not in (config.model_config.logits_processors or ()):
            raise ConfigError(f"nothing would be marked without --logits-processors {PROCESSOR}")
        self._settings, self._metrics = settings, metrics
        self._model, self._tokenizer = config.model_config.model, tokenizer_of(config)
        self._keys = Reloading(
            [Path(settings.keys)],
            functools.partial(choice.marking_keys, tokenizer=self._tokenizer),
            functools.partial(choice.has_key, tokenizer=self._tokenizer),
        )
        self._ledger = open_ledger(settings.ledger, receipt_days=settings.receipt_days) if settings.ledger else None
        self._checker = ThreadPoolExecutor(1, "self-check")

    def update_gauges(self) -> None:
        self._metrics.keyring_broken.set(self._keys.broken or self._keys.current is None)
        self._metrics.ledger_up.set(not (self._ledger and self._ledger.problem))
        self._metrics.waiting_receipts.set(self._ledger.waiting if self._ledger else 0)

    def generate(self, headers: Headers, prompt: Any, params: Any, start: Callable[[Any], Outputs]) -> Outputs:
        """Takes the place of the engine's own. It refuses at once where it can, before a stream's status is sent."""
        with self._refusing():
            admission = self._admit(headers, params)
        return self._run(admission, prompt, params, start)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except BlockmarkError as error:
            self._metrics.requests.labels("refused").inc()
            if isinstance(error, InputError):
                raise VLLMValidationError(str(error)) from None
            # A ledger's message names its host, which is not for clients.
            cause = "its ledger cannot be reached" if isinstance(error, LedgerError) else str(error)
            raise GracefulHTTPError(f"the server cannot mark now: {cause}", HTTPStatus.SERVICE_UNAVAILABLE) from None

    def _admit(self, headers: Headers, params: Any) -> _Admission:
        account, payload = self._caller(headers)
        keys = self._keys.current
        if keys is None:
            raise ConfigError("its keyring has no active key for this model")
        if choice.is_beam_step(params):
            key, refusal = None, "beam search"
        elif setting := choice.greedy_setting(params):
            key, refusal = keys.greedy, f"greedy decoding, such as with {setting}"
        else:
            key, refusal = keys.sampling, ""
        if key:
            return _Admission(key, keys.detectors[key.id], account, key.check_payload(payload))
        if self._settings.allow_unmarked:
            return _Admission(keys.sampling, None, account, keys.sampling.check_payload(payload))
        raise InputError("bad_field", f"this server marks its answers, and cannot do so under {refusal}")

    def _caller(self, headers: Headers) -> tuple[str | None, int]:
        """Returns the account or the id. A second header could be the client's own, so neither is believed."""
        names = {name.lower().encode(): name for name in (ACCOUNT_HEADER, PAYLOAD_HEADER)}
        given = [(names[name], value.decode(errors="surrogateescape")) for name, value in headers if name in names]
        if not given and self._settings.payload is not None:
            return None, self._settings.payload
        if len(given) != 1:
            raise InputError("bad_account", f"a request needs one {ACCOUNT_HEADER} or {PAYLOAD_HEADER} header")
        ((name, value),) = given
        if name == PAYLOAD_HEADER:
            if not (value.isascii() and value.isdecimal() and len(value) < 40):
                raise InputError("bad_payload", f"{PAYLOAD_HEADER} must be a whole number")
            return None, int(value)
        if self._ledger is None:
            raise InputError("bad_account", f"{ACCOUNT_HEADER} needs a ledger, and this server has none")
        return check_account(value), 0

    async def _run(self, admission: _Admission, prompt: Any, asked: Any, start: Callable[[Any], Outputs]) -> Outputs:
        (key, detector, account, payload), owner, began = admission, None, time.time()
        if self._ledger:
            with self._refusing():
                owner = await asyncio.to_thread(self._ledger.owner_for, key, account, payload)
            payload = owner.payload
        params = _with_ticket(asked, tickets.Ticket(key.id, payload if detector else None, nonce_of(prompt)), key)
        # The ledger tells an echo from its source by the model's surprise.
        only_for_ledger = owner is not None and params.num_logprobs is None
        if only_for_ledger:
            params.logprobs, params.flat_logprobs = 0, True
        answers: dict[int, _Answer] = {}
        try:
            async with contextlib.aclosing(start(params)) as outputs:
                async for output in outputs:
                    for part in output.outputs:
                        _add(answers.setdefault(part.index, _Answer()), part, params.output_kind)
                        if only_for_ledger:
                            part.logprobs = part.cumulative_logprob = None
                    yield output
        finally:  # also when the client has gone
            if written := [answer for answer in answers.values() if answer.tokens]:
                self._record(key, owner, began, written)
                self._checker.submit(self._count, detector, written)

    def _record(self, key: Key, owner: Owner | None, began: float, answers: list[_Answer]) -> None:
        if self._ledger and owner:
            for answer in answers:
                tokens = np.array(answer.tokens, np.uint32)
                self._ledger.writer.add(
                    Draft(key, *owner, self._model, began, self._tokenizer, tokens, answer.surprise)
                )

    def _count(self, detector: Detector | None, answers: list[_Answer]) -> None:
        outcome = "unmarked"
        if detector:
            results = detector.detect_batch(self._tokenizer.reference.decode(answer.tokens) for answer in answers)
            outcome = "marked" if all(result.verdict == "watermarked" for result in results) else "weak"
        self._metrics.requests.labels(outcome).inc()


def _with_ticket(asked: Any, ticket: tickets.Ticket, key: Key) -> Any:
    """Returns a copy, since some routes show their own parameters to the client."""
    params = copy.copy(asked)
    params.extra_args = (asked.extra_args or {}) | {tickets.FIELD: tickets.sign(ticket, key)}
    # vLLM gives each of `n` answers the next seed. All workers, and a preempted request, must agree on it.
    if params.seed is None:
        params.seed = secrets.randbits(62)
    return params


def nonce_of(prompt: Any) -> bytes:
    tokens = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None
    return hashlib.sha256(np.array(tokens or (), np.int64)).digest()


def _add(answer: _Answer, part: Any, kind: Any) -> None:
    if kind == RequestOutputKind.DELTA:
        answer.tokens += part.token_ids
    else:
        answer.tokens = list(part.token_ids)
    if part.cumulative_logprob is not None:
        answer.surprise = -part.cumulative_logprob
