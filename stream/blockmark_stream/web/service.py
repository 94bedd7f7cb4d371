"""Puts a running service together: its runner, and the ports that it answers on."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockmark_stream.alerts.database import Database
from blockmark_stream.alerts.retention import Retention
from blockmark_stream.broker.connection import Broker
from blockmark_stream.records.fields import Fields
from blockmark_stream.runners.follow_ups import Queues, sweep_receipts, work_off_claims, work_off_doubts
from blockmark_stream.runners.live import LiveStep
from blockmark_stream.runners.sqlite import SqliteRunner
from blockmark_stream.web.access import Access
from blockmark_stream.web.backend import Backend
from blockmark_stream.web.routes import Routes, health_routes
from blockmark_stream.web.server import listening

if TYPE_CHECKING:
    from blockmark_stream.runners.kafka.notices import Layout

# A small request gives up the interpreter at every call of SQLite or a socket. Beside a thread that is scoring,
# it would wait Python's default of 5 ms for it each time.
_SWITCH_SECONDS = 0.0002


@dataclass(frozen=True)
class Service:
    step: LiveStep
    fields: Fields
    access: Access
    retention: Retention
    port: int | None
    metrics_port: int | None

    async def run_alone(self, state: Path, stop: asyncio.Event) -> None:
        runner = SqliteRunner(self.step, self.fields, Database(state / "state.sqlite"), self.retention)
        await self._run(stop.wait(), runner, runner.problem, runner.queues)

    async def run_on_kafka(
        self, broker: Broker, group: str, layout: Layout, state: Path, stop: asyncio.Event, *, from_latest: bool
    ) -> None:
        from blockmark_stream.runners.kafka.disk import Disk
        from blockmark_stream.runners.kafka.follower import Follower
        from blockmark_stream.runners.kafka.processor import Processor

        disk, follower = Disk(state), None
        processor = Processor(broker, group, layout, disk, self.step, self.fields, from_latest=from_latest)
        results = disk.new_file("results.sqlite")
        # Following the whole group's updates is work, so only a processor that is asked for the routes does it.
        if self.port is not None:
            follower = Follower(self.step, self.fields, Database(results), self.retention, broker, processor)
        await self._run(processor.run(stop), follower, (follower or processor).problem, processor.queues)

    async def _run(
        self,
        main: Coroutine[Any, Any, Any],
        backend: Backend | None,
        problem: Callable[[], str | None],
        queues: Queues,
    ) -> None:
        self.step.metrics.ready.set_function(lambda: problem() is None)
        async with contextlib.AsyncExitStack() as stack:
            work = [asyncio.create_task(main)]

            def start(task: Coroutine[Any, Any, None]) -> None:
                sys.setswitchinterval(_SWITCH_SECONDS)
                work.append(asyncio.create_task(task))
                stack.callback(work[-1].cancel)

            if self.step.detector.looks > 1:
                start(work_off_doubts(self.step, queues))
            if ledger := self.step.detector.ledger:
                start(work_off_claims(self.step, queues))
                start(sweep_receipts(ledger))
            if backend and self.port is not None:
                stack.push_async_callback(backend.close)
                await stack.enter_async_context(listening(self.access, self.port, Routes(backend).all()))
                start(backend.run())
            if self.metrics_port is not None:
                routes = health_routes(self.step.metrics.registry, problem)
                await stack.enter_async_context(listening(self.access, self.metrics_port, routes))
            done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
