"""The ASGI middleware. It notes who each request is from, and puts the gate in front of vLLM's engine."""

import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import REGISTRY

from blockmark import BlockmarkError
from blockmark_stream.monitoring.metrics import VllmMetrics
from blockmark_stream.vllm.gate import Gate, Headers
from blockmark_stream.vllm.settings import Settings

Send = Callable[[dict[str, Any]], Awaitable[None]]

# Tasks that a request starts inherit it.
_headers: contextvars.ContextVar[Headers] = contextvars.ContextVar("blockmark_headers", default=())


class MarkMiddleware:
    """It knows no route and reads no body. Every route that generates calls the engine's `generate`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._gate: Gate | None = None

    async def __call__(self, scope: dict[str, Any], receive: Callable[[], Awaitable[Any]], send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                self._install(scope["app"].state.engine_client)
            except BlockmarkError as error:
                await receive()
                await send({"type": "lifespan.startup.failed", "message": f"Blockmark: {error}"})
                return
        elif self._gate:
            self._gate.update_gauges()
        with _headers.set(scope.get("headers", ())):
            await self._app(scope, receive, send)

    def _install(self, engine: Any) -> None:
        gate = self._gate = Gate(engine.vllm_config, Settings.from_environment(), VllmMetrics(REGISTRY))
        generate = engine.generate

        def guarded(prompt: Any, sampling_params: Any, *arguments: Any, **named: Any) -> Any:
            def start(params: Any) -> Any:
                return generate(prompt, params, *arguments, **named)

            return gate.generate(_headers.get(), prompt, sampling_params, start)

        engine.generate = functools.wraps(generate)(guarded)
