"""Streams a recording through the service, interleaved, and shows the updates on the terminal."""

import asyncio
import itertools
import random
import time

from rich.console import Console, Group
from rich.live import Live

from blockmark import Detector, Keyring, Result
from blockmark_stream.alerts.database import Database
from blockmark_stream.alerts.retention import Retention
from blockmark_stream.cli.output import printable
from blockmark_stream.cli.view import progress_line
from blockmark_stream.demo.recordings import Recording, Sample
from blockmark_stream.inputs.reloading import Following
from blockmark_stream.records.events import Event
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.updates import Update
from blockmark_stream.runners.live import LiveStep
from blockmark_stream.runners.sqlite import SqliteRunner
from blockmark_stream.web.access import Access
from blockmark_stream.web.routes import Routes
from blockmark_stream.web.server import listening

_SECONDS_PER_ROUND = 0.15
_PIECE_CHARACTERS = 23


async def show(console: Console, recording: Recording, keyring: Keyring, port: int, stay: float) -> None:
    step = LiveStep(Following(Detector(keyring)))
    backend = SqliteRunner(step, Fields(), Database(None), Retention())
    names = [f"{sample.kind}-{number}" for number, sample in enumerate(recording.samples, 1)]
    async with listening(Access(), port, Routes(backend).all()) as address:
        console.print(f"Live page: {address}")
        console.print("weave is the default key. block is the paper's: each 31 tokens are checked against a codeword.")
        console.print(f"The bar crosses | at the false-alarm rate {step.detector.alpha:g}. ■ is a matched block.\n")
        results = await _stream_once(console, backend, dict(zip(names, recording.samples, strict=True)))
        for name, sample in zip(names, recording.samples, strict=True):
            console.print(f"{name}: {_outcome(results[name].result, sample)}")
            console.print(
                f"  {printable(' '.join(sample.text.split()))}", style="dim", no_wrap=True, overflow="ellipsis"
            )
        if stay:
            console.print(f"\nThese texts go on arriving, in parts and joined, at {address}. Ctrl-C stops it.")
            housekeeping = asyncio.create_task(backend.run())
            await _keep_streaming(backend, recording.samples, time.monotonic() + stay)
            housekeeping.cancel()


def _outcome(result: Result, sample: Sample) -> str:
    verdict = result.verdict.replace("_", " ")
    if sample.payload is None:
        return verdict
    named = "too short to name its id" if result.payload is None else f"id {result.payload}"
    return f"{verdict}, {named} (marked with {sample.payload})"


def _pieces(name: str, text: str) -> list[Event]:
    """They split words, as real pieces do."""
    starts = range(0, len(text), _PIECE_CHARACTERS)
    return [
        Event(name, text[at : at + starts.step], "demo", seq=n, final=at == starts[-1]) for n, at in enumerate(starts)
    ]


async def _stream_once(console: Console, backend: SqliteRunner, samples: dict[str, Sample]) -> dict[str, Update]:
    alpha, latest = backend.step.detector.alpha, {}
    with Live(console=console) as live:
        for events in itertools.zip_longest(*(_pieces(name, sample.text) for name, sample in samples.items())):
            await asyncio.sleep(_SECONDS_PER_ROUND)
            for update in (await backend.apply([event for event in events if event])).output.updates:
                if isinstance(update, Update):
                    latest[update.subject.name] = update
                    if not console.is_terminal:
                        console.print(progress_line(update, alpha))
            if console.is_terminal:
                live.update(Group(*(progress_line(latest[name], alpha) for name in samples if name in latest)))
    console.print()
    return latest


async def _keep_streaming(backend: SqliteRunner, samples: list[Sample], until: float) -> None:
    plain = [sample.text for sample in samples if sample.payload is None]
    streams: list[list[Event]] = []
    for number in itertools.count(1):
        if time.monotonic() > until:
            return
        batch = [stream.pop(0) for stream in streams]
        streams = [stream for stream in streams if stream]
        if random.random() < 0.12:
            sample = random.choice(samples)
            text = random.choice(plain)[: random.randrange(400)] + sample.text[: random.randrange(450, 1000)]
            streams.append(_pieces(f"{sample.kind}-stream-{number}", text))
        if random.random() < 0.2:
            batch.append(Event(f"unmarked-post-{number}", random.choice(plain)[: random.randrange(40, 500)], "demo"))
        await backend.apply(batch)
        await asyncio.sleep(_SECONDS_PER_ROUND)
