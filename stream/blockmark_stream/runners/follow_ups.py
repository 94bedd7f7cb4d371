"""Works off a service's doubts and claims, each on a thread that holds up nothing else."""

import asyncio
import functools
import logging
import random
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from blockmark import Result
from blockmark_stream.runners.live import LiveStep
from blockmark_stream.step import Output, States, follow_ups
from blockmark_stream.step.formats import FollowUp

if TYPE_CHECKING:
    from blockmark import Ledger

_IDLE_SECONDS = 0.1
_CLAIMS_AT_ONCE = 100
_SWEEP_SECONDS = 600

_log = logging.getLogger(__name__)

Posts = list[tuple[str, FollowUp]]


class Queue(NamedTuple):
    """What was chosen from one source's states."""

    posts: Posts
    length: int
    """That of the whole queue, for a metric."""


Choose = Callable[[States], Queue]
# Runs some work on those states, and stores or publishes its output. It does nothing if they have moved.
Settle = Callable[[Callable[[States], Output]], Awaitable[None]]
# A runner's way to choose from each of its sources' states.
Queues = Callable[[Choose], Awaitable[list[tuple[Queue, Settle]]]]


async def work_off_doubts(step: LiveStep, queues: Queues) -> NoReturn:
    thread = ThreadPoolExecutor(1, "second look")
    while True:
        ((name, doubt),), settle = await _next_work(step, queues, _oldest_doubt, step.metrics.doubts.set)
        results = await asyncio.wrap_future(thread.submit(_look, step, doubt))
        await settle(functools.partial(_settle_doubt, step, name, doubt, results))


async def work_off_claims(step: LiveStep, queues: Queues) -> NoReturn:
    thread = ThreadPoolExecutor(1, "claims")
    while True:
        claims, settle = await _next_work(step, queues, _due_claims, step.metrics.pending_receipts.set)
        answers = await asyncio.wrap_future(thread.submit(_trace, step, claims))
        if answers:
            await settle(functools.partial(_settle_claims, step, claims, answers))
        else:
            await asyncio.sleep(1)


async def sweep_receipts(ledger: Ledger) -> NoReturn:
    """Expired receipts go even while nothing is being generated."""
    thread = ThreadPoolExecutor(1, "expiry")
    while True:
        more = await asyncio.wrap_future(thread.submit(ledger.sweep))
        await asyncio.sleep(_IDLE_SECONDS if more else _SWEEP_SECONDS)


async def _next_work(
    step: LiveStep, queues: Queues, choose: Choose, note_length: Callable[[float], None]
) -> tuple[Posts, Settle]:
    while True:
        found = await queues(choose) if step.ready else []
        note_length(sum(queue.length for queue, _ in found))
        if ready := [(queue.posts, settle) for queue, settle in found if queue.posts]:
            return random.choice(ready)
        await asyncio.sleep(_IDLE_SECONDS)


def _oldest_doubt(states: States) -> Queue:
    oldest = next(states.doubts.items(), None)
    return Queue([oldest] if oldest else [], len(states.doubts))


def _due_claims(states: States) -> Queue:
    now, claims = time.time(), list(states.claims.items())
    due = [(name, claim) for name, claim in claims if claim.due <= now]
    return Queue(due[:_CLAIMS_AT_ONCE], sum(claim.published is None for _, claim in claims))


def _look(step: LiveStep, doubt: FollowUp) -> tuple[Result, Result] | None:
    detector = step.detector
    try:
        with step.metrics.second_look_seconds.time():
            result = detector.look_again(doubt.excerpt.content, doubt.result)
        traces = detector.traces(result)
        return result, step.patience.spend(
            functools.partial(detector.trace, result, doubt.excerpt)
        ) if traces else result
    except Exception as error:
        _log_bug("a second look", error)
        return None


def _trace(step: LiveStep, claims: Posts) -> list[Result]:
    """Returns the answers for the first few claims, up to one that the ledger leaves unanswered."""
    answers = []
    for _, claim in claims:
        try:
            traced = step.detector.trace(claim.result, claim.excerpt)
        except Exception as error:
            _log_bug("a look-up in the ledger", error)
            traced = claim.result
        if traced.receipt == "pending":
            break
        answers.append(traced)
    return answers


def _settle_doubt(
    step: LiveStep, name: str, doubt: FollowUp, results: tuple[Result, Result] | None, states: States
) -> Output:
    output = follow_ups.settle_doubt(states, name, doubt, results)
    step.metrics.observe_second_look(results[0] if results else None, output)
    return output


def _settle_claims(step: LiveStep, claims: Posts, answers: list[Result], states: States) -> Output:
    output = Output()
    for (name, claim), traced in zip(claims, answers, strict=False):
        follow_ups.settle_claim(states, name, claim, traced, time.time(), output)
    step.metrics.observe_receipts(update.result for update in output.finals())
    return output


def _log_bug(work: str, error: Exception) -> None:
    # The error's message could quote the post.
    where = "".join(traceback.format_tb(error.__traceback__))
    _log.error("%s raised %s, so its post keeps the first result:\n%s", work, type(error).__name__, where)
