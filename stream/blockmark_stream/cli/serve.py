"""`blockmark serve`."""

import functools
from pathlib import Path

import click

from blockmark import ConfigError
from blockmark_stream.broker.connection import Broker
from blockmark_stream.cli import options
from blockmark_stream.cli.options import DetectorSource, bundle, option
from blockmark_stream.events import Fields
from blockmark_stream.pipeline import Limits
from blockmark_stream.web.access import Access
from blockmark_stream.web.store import Retention

DEFAULT_PORT = 8470


@click.command()
@options.detection
@option("--port", type=options.PORT, help=f"For the routes and the page. {DEFAULT_PORT} with no broker; with one, off.")
@options.metrics_port
@options.access
@option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    default="blockmark-state",
    help="With no broker, the folder for stream states and results.",
)
@bundle(
    "retention",
    lambda retention_hours, retention_mb: Retention(retention_hours, retention_mb),
    option("--retention-hours", default=Retention.hours, help="How long results and flagged text are kept."),
    option("--retention-mb", default=Retention.megabytes, help="The oldest go first above this size."),
)
@option("--decoy-share", type=click.FloatRange(0, 1), default=0.01, help="The traffic that checks calibration.")
@options.broker(required=False)
@option("--topic", "sources", multiple=True, help="A topic to read instead of PREFIX.events.")
@option("--group", default="blockmark", help="Processors in one group share the partitions.")
@options.start_from
@options.partitions
@options.fields
@options.limits
def serve(
    source: DetectorSource,
    port: int | None,
    metrics_port: int | None,
    access: Access,
    state: Path,
    retention: Retention,
    decoy_share: float,
    broker: Broker | None,
    sources: tuple[str, ...],
    group: str,
    start: str,
    partitions: int,
    fields: Fields,
    limits: Limits,
) -> None:
    """Detect marks in events that arrive over HTTP, or in Kafka topics."""
    from blockmark_stream.engine import Engine
    from blockmark_stream.reloading import Companion, Reloading
    from blockmark_stream.service import Service
    from blockmark_stream.supervisor import supervise

    if sources and not broker:
        raise ConfigError("--topic needs --broker")
    options.log_progress()
    issued = Companion(source.issued_path, source.rebuild) if source.issued_path else None
    detectors = Reloading(source.keys_path, source.build, lambda keyring: bool(keyring.detecting_keys()), issued)
    engine = Engine(detectors, source.build, decoy_share, limits, fields.passed)
    service = Service(
        engine, fields, access, retention, DEFAULT_PORT if port is None and not broker else port, metrics_port
    )
    if broker is None:
        supervise(functools.partial(service.run_alone, state), lambda: None)
    from blockmark_stream.broker.topics import check_group, ensure_topics

    topics = list(dict.fromkeys([*(sources or [broker.topic("events")]), broker.topic("authors")]))

    def prepare_topics() -> None:
        ensure_topics(broker, ["updates", "alerts", "rejected"], partitions=partitions, sources=topics, group=group)
        check_group(broker, group)

    prepare_topics()
    supervise(
        functools.partial(service.run_on_kafka, broker, group, topics, from_latest=start == "latest"), prepare_topics
    )


COMMANDS = [serve]
