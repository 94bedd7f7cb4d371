"""Puts a running service together: the engine, its backend, and the ports that it answers on."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockmark_stream.broker.connection import Broker
from blockmark_stream.engine import Engine
from blockmark_stream.events import Fields
from blockmark_stream.web.access import Access
from blockmark_stream.web.backend import Backend
from blockmark_stream.web.local import LocalBackend
from blockmark_stream.web.routes import Routes, health_routes
from blockmark_stream.web.server import listening
from blockmark_stream.web.store import Retention, Store


@dataclass(frozen=True)
class Service:
    engine: Engine
    fields: Fields
    access: Access
    retention: Retention
    port: int | None
    metrics_port: int | None

    async def run_alone(self, state: Path, stop: asyncio.Event) -> None:
        backend = LocalBackend(self.engine, self.fields, Store(state / "state.sqlite", self.retention))
        await self._run(stop.wait(), backend, lambda: backend.ready)

    async def run_on_kafka(
        self, broker: Broker, group: str, topics: list[str], stop: asyncio.Event, *, from_latest: bool
    ) -> None:
        from blockmark_stream.broker import runner
        from blockmark_stream.broker.processor import Processor
        from blockmark_stream.broker.view import BrokerBackend

        processor = Processor(broker, group, topics, self.engine, self.fields, from_latest=from_latest)
        # Following the whole group's updates is work, so only a processor that is asked for the routes does it.
        view = None
        if self.port is not None:
            view = BrokerBackend(self.engine, self.fields, Store(None, self.retention), broker, processor)
        await self._run(runner.run(processor, stop), view, lambda: processor.ready)

    async def _run(self, main: Coroutine[Any, Any, Any], backend: Backend | None, is_ready: Callable[[], bool]) -> None:
        self.engine.metrics.ready.set_function(is_ready)
        async with contextlib.AsyncExitStack() as stack:
            work = [asyncio.create_task(main)]
            if backend and self.port is not None:
                stack.push_async_callback(backend.close)
                await stack.enter_async_context(listening(self.access, self.port, Routes(backend).all()))
                work.append(asyncio.create_task(backend.run()))
                stack.callback(work[-1].cancel)
            if self.metrics_port is not None:
                routes = health_routes(self.engine.metrics.registry, is_ready)
                await stack.enter_async_context(listening(self.access, self.metrics_port, routes))
            done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
