"""Starts a processor, watches it for failure, and drains it on request."""

import asyncio
import logging

from aiokafka import errors

from blockmark import ConfigError
from blockmark_stream.broker.processor import Processor

_DRAIN_SECONDS = 25
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)

_log = logging.getLogger(__name__)


async def run(processor: Processor, stop: asyncio.Event) -> None:
    app = processor.app
    starting = asyncio.create_task(app.start())
    while not stop.is_set():
        failure = processor.failure or app._crash_reason or (starting.exception() if starting.done() else None)
        if isinstance(failure, _REFUSALS):
            raise ConfigError(f"the broker refuses this user: {failure}. docs/kafka.md lists the rights it needs")
        if failure:
            raise failure
        processor.check_progress()
        await asyncio.sleep(0.1)
    try:
        async with asyncio.timeout(_DRAIN_SECONDS):
            await processor.on_revoked()
            await app.leave_group()
    except Exception as error:
        processor.failure = error
    if processor.failure:
        _log.warning("stopped without a checkpoint, so the last records will be replayed: %r", processor.failure)
