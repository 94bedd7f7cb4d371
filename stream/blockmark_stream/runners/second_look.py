"""Gives a service's posts in doubt their second look, one at a time, on a thread that holds up nothing else."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

from blockmark import Result
from blockmark_stream.runners.live import LiveStep
from blockmark_stream.step.formats import Doubt

_IDLE_SECONDS = 0.1

_log = logging.getLogger(__name__)


class Waiting(NamedTuple):
    doubt: Doubt
    settle: Callable[[Result | None], Awaitable[None]]
    """Takes the second look's result, or None if that failed, back to the runner."""


NextDoubt = Callable[[], Awaitable[Waiting | None]]


async def work_off_doubts(step: LiveStep, next_doubt: NextDoubt) -> NoReturn:
    thread = ThreadPoolExecutor(1, "second look")
    while True:
        if step.ready and (waiting := await next_doubt()):
            await waiting.settle(await asyncio.wrap_future(thread.submit(_look, step, waiting.doubt)))
        else:
            await asyncio.sleep(_IDLE_SECONDS)


def _look(step: LiveStep, doubt: Doubt) -> Result | None:
    try:
        with step.metrics.second_look_seconds.time():
            return step.detector.look_again(doubt.head, doubt.result)
    except Exception as error:
        # The error's message could quote the post.
        where = "".join(traceback.format_tb(error.__traceback__))
        _log.error("a second look raised %s, so its post keeps the first result:\n%s", type(error).__name__, where)
        return None
