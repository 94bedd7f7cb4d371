"""`blockmark serve`."""

import asyncio

import click

from blockmark_stream.broker.connection import Broker
from blockmark_stream.cli import options
from blockmark_stream.cli.options import DetectorSource, option
from blockmark_stream.events import Fields
from blockmark_stream.pipeline import Limits


@click.command()
@options.detection
@options.broker(required=True)
@option("--topic", "sources", multiple=True, help="A topic to read instead of PREFIX.events.")
@option("--group", default="blockmark", help="Processors in one group share the partitions.")
@options.start_from
@options.partitions
@options.fields
@options.limits
def serve(
    source: DetectorSource,
    broker: Broker,
    sources: tuple[str, ...],
    group: str,
    start: str,
    partitions: int,
    fields: Fields,
    limits: Limits,
) -> None:
    """Detect marks in the events of Kafka topics."""
    from blockmark_stream.broker import runner
    from blockmark_stream.broker.processor import Processor
    from blockmark_stream.broker.topics import check_group, ensure_topics
    from blockmark_stream.reloading import Reloading
    from blockmark_stream.service import Engine
    from blockmark_stream.supervisor import supervise

    options.log_progress()
    detectors = Reloading(source.keys_path, source.build, lambda keyring: bool(keyring.detecting_keys()))
    engine = Engine(detectors, limits, fields.passed)
    topics = list(dict.fromkeys(sources)) or [broker.topic("events")]

    def prepare_topics() -> None:
        ensure_topics(broker, ["updates", "alerts", "rejected"], partitions=partitions, sources=topics, group=group)
        check_group(broker, group)

    async def process(stop: asyncio.Event) -> None:
        processor = Processor(broker, group, topics, engine, fields, from_latest=start == "latest")
        await runner.run(processor, stop)

    prepare_topics()
    supervise(process, prepare_topics)


COMMANDS = [serve]
