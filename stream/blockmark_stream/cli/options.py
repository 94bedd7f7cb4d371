"""Options that several commands share. Each group hands its command one ready object."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockmark import ConfigError
from blockmark.detector import DEFAULT_ALPHA
from blockmark.marking.recording import RECEIPT_DAYS
from blockmark_stream.broker.connection import DEFAULT_PARTITIONS, SASL_MECHANISMS, Broker
from blockmark_stream.inputs.detectors import DetectorSource
from blockmark_stream.inputs.files import FORMATS
from blockmark_stream.inputs.ledgers import open_ledger
from blockmark_stream.records.fields import Fields
from blockmark_stream.step import Limits
from blockmark_stream.web.access import Access

if TYPE_CHECKING:
    from blockmark.generation import Generator

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(dir_okay=False, path_type=Path)


def option(flag: str, *names: str, **settings: Any) -> Decorator:
    variable = "BLOCKMARK_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **settings)


def bundle(name: str, build: Callable[..., Any], *options: Decorator) -> Decorator:
    """Adds options to a command, and passes it `build` of their values as the argument `name`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def call(**values: Any) -> Any:
            built = build(**{parameter: values.pop(parameter) for parameter in parameters})
            return command(**values, **{name: built})

        for add in reversed(options):
            add(call)
        parameters = [parameter.name for parameter in call.__dict__["__click_params__"][-len(options) :]]
        return call

    return decorate


def _only_keyring(_context: click.Context, _parameter: click.Parameter, paths: tuple[Path, ...]) -> Path:
    """click would silently keep the last of several."""
    if len(set(paths)) > 1:
        raise click.BadParameter("this command works on one keyring; only detect and serve take several")
    return paths[0]


keys = option(
    "--keys", "keys_path", type=FILE, multiple=True, required=True, callback=_only_keyring, help="The keyring file."
)
input_format = option(
    "--format",
    "form",
    type=click.Choice(FORMATS),
    default="auto",
    help="'text' is one text a file, 'lines' one a line.",
)


detection = bundle(
    "source",
    DetectorSource,
    option("--keys", "keys_paths", type=FILE, multiple=True, required=True, help="A keyring file. Repeat it for more."),
    option("--alpha", type=float, default=DEFAULT_ALPHA, help="The chance that an unmarked text is flagged."),
    option("--payload", "single_payloads", multiple=True, metavar="[ISSUER=]ID", help="An id that was issued."),
    option(
        "--payloads",
        "list_files",
        type=FILE,
        multiple=True,
        metavar="[ISSUER=]FILE",
        help="A file of issued ids: lines of id[,label].",
    ),
    option("--tokenizer", "tokenizers", multiple=True, help="A folder with a copy of a key's tokenizer."),
    option("--second-look", metavar="MODEL", help="A small language model that helps to judge texts left in doubt."),
    option(
        "--ledger", metavar="DB", help="A SQLite file or a PostgreSQL URL, for flagged texts' accounts and receipts."
    ),
)


def _fields(id_field: str, text_field: str, author_field: str, pass_fields: tuple[str, ...]) -> Fields:
    passed = [name.strip() for names in pass_fields for name in names.split(",")]
    return Fields(id_field, text_field, author_field, passed)


fields = bundle(
    "fields",
    _fields,
    option("--id-field", default="id", help="Where records keep their id, as a dotted path."),
    option("--text-field", default="text", help="Where records keep their text."),
    option("--author-field", default="author", help="Where records keep their author."),
    option("--pass-fields", multiple=True, help="Fields to copy into updates, separated by commas."),
)

limits = bundle(
    "limits",
    Limits,
    option("--idle-timeout", default=Limits.idle_timeout, help="Seconds of silence that close a stream."),
    option("--remember-authors", default=Limits.remember_authors, help="Seconds of silence that end an author's pool."),
    option("--remember-closed", default=Limits.remember_closed, help="Seconds that a closed id is remembered."),
)


def _generator(model: str, chat: bool, seed: int | None, **sampling: Any) -> Callable[[], Generator]:
    def load() -> Generator:
        from blockmark.generation import Generator, Sampling

        return Generator(model, Sampling(**sampling), chat=chat, seed=seed)

    return load


_WRITING = (
    option("--model", required=True, help="A causal language model's hub name or folder."),
    option("--max-tokens", default=200, help="The most new tokens in a text."),
    option("--min-tokens", default=0, help="The fewest."),
    option("--temperature", default=1.0, help="0 is greedy."),
    option("--top-k", default=50, help="0 turns it off."),
    option("--top-p", default=1.0),
    option("--seed", type=click.IntRange(0, 2**63 - 1), help="Makes a run repeatable."),
    option("--chat", is_flag=True, help="Wrap each prompt in the model's chat template."),
)
generation = bundle("load_generator", _generator, *_WRITING)
writing = bundle("writing", dict, *_WRITING)
ledger = option("--ledger", metavar="DB", help="A SQLite file or a PostgreSQL URL, which gives ids and keeps receipts.")
receipt_days = option("--receipt-days", default=RECEIPT_DAYS, help="How long a receipt is kept.")
recording = bundle(
    "ledger",
    lambda ledger, receipt_days: open_ledger(ledger, receipt_days=receipt_days) if ledger else None,
    ledger,
    receipt_days,
)
default_payload = option("--payload", default=0, help="The id for prompts that name none.")
batch_size = option("--batch-size", type=click.IntRange(1, 1024), default=16, help="Prompts generated at once.")


def _broker(address: str | None, sasl_password_file: Path | None, **settings: Any) -> Broker | None:
    # There is no option for the password itself, since every user can read a command line.
    password = read_secret(sasl_password_file, "BLOCKMARK_SASL_PASSWORD")
    return Broker(address, sasl_password=password, **settings) if address is not None else None


def _pairs(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("give it as NAME=VALUE")  # not echoed, since it may be a secret
    return dict(pair.split("=", 1) for pair in pairs)


def _named_values(flag: str, name: str, help: str) -> Decorator:
    return option(flag, name, multiple=True, metavar="NAME=VALUE", callback=_pairs, help=help)


def read_secret(path: Path | None, variable: str) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig").strip("\r\n") if path else os.environ.get(variable)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}") from None


def broker(*, required: bool) -> Decorator:
    return bundle(
        "broker",
        _broker,
        option("--broker", "address", required=required, metavar="HOST:PORT", help="Kafka's bootstrap servers."),
        option("--prefix", default="blockmark", help="The start of the names of Blockmark's own topics."),
        option("--tls", is_flag=True, help="Connect with TLS."),
        option("--tls-ca", type=FILE, help="The authority that signed the broker's certificate. Implies --tls."),
        option("--tls-cert", type=FILE, help="A client certificate."),
        option("--tls-key", type=FILE, help="Its private key."),
        option("--sasl-mechanism", type=click.Choice(SASL_MECHANISMS, case_sensitive=False)),
        option("--sasl-username"),
        option("--sasl-password-file", type=FILE, help="Or set BLOCKMARK_SASL_PASSWORD."),
        option("--sasl-token-file", type=FILE, help="For OAUTHBEARER: a token, read again for each connection."),
        option("--sasl-token-url", metavar="URL", help="Or where the user name and password get OAuth tokens."),
        option("--sasl-scope", help="The scope to ask that URL for."),
        _named_values("--sasl-extension", "sasl_extensions", "Sent with the token. Repeat it for more."),
        _named_values("--client-setting", "client_settings", "Such as compression.type=gzip. Repeat it for more."),
    )


start_from = option(
    "--from", "start", type=click.Choice(["earliest", "latest"]), default="earliest", help="Where a first run starts."
)
partitions = option(
    "--partitions", type=click.IntRange(1, 10_000), default=DEFAULT_PARTITIONS, help="For topics that are created."
)


def _access(host: str, token_file: Path | None, rate_limit: float) -> Access:
    return Access(host, read_secret(token_file, "BLOCKMARK_TOKEN"), rate_limit)


access = bundle(
    "access",
    _access,
    option("--host", default=Access.host, help="The address to listen on. Any but loopback needs a token."),
    option("--token-file", type=FILE, help="A file with the bearer token. Or set BLOCKMARK_TOKEN."),
    option("--rate-limit", default=Access.rate_limit, help="Requests a second from one address."),
)
PORT = click.IntRange(0, 65535)
metrics_port = option("--metrics-port", type=PORT, help="Serve only /metrics, /healthz and /readyz on this port.")


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Surrounds the imports of libraries that only an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f"this needs {error.name}: install blockmark[{extra}]") from None


def log_progress() -> None:
    """For the commands that run until they are stopped."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, force=True)
    logging.getLogger("blockmark_stream").setLevel(logging.INFO)
    # Faust's services log under the module of the class that extends them.
    for chatty in ("faust", "mode", "aiokafka", "blockmark_stream.runners.kafka.faust_adapter"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
