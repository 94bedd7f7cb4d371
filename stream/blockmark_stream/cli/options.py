"""Options that several commands share. Each group hands its command one ready object."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockmark import ConfigError, Detector, Keyring
from blockmark.detector import DEFAULT_ALPHA, Rule
from blockmark.issued import Payloads
from blockmark_stream.broker.connection import DEFAULT_PARTITIONS, SASL_MECHANISMS, Broker
from blockmark_stream.events import Fields
from blockmark_stream.issued import read_issued
from blockmark_stream.pipeline import Limits
from blockmark_stream.sources import FORMATS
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


keys = option("--keys", "keys_path", type=FILE, required=True, help="The keyring file.")
input_format = option(
    "--format",
    "form",
    type=click.Choice(FORMATS),
    default="auto",
    help="'text' is one text a file, 'lines' one a line.",
)


class DetectorSource:
    """Builds a detector for each version of the keyring and the issued list."""

    def __init__(
        self,
        keys_path: Path,
        alpha: float,
        payload: int | None,
        payloads: Path | None,
        tokenizer: tuple[str, ...],
    ) -> None:
        if payload is not None and payloads is not None:
            raise ConfigError("give --payload or --payloads, not both")
        self.keys_path, self.issued_path, self._alpha, self._tokenizers = keys_path, payloads, alpha, tokenizer
        self._issued: Payloads | None = read_issued(payloads) if payloads else None if payload is None else [payload]

    def build(self, keyring: Keyring, rule: Rule = "calibrated") -> Detector:
        return Detector(keyring, alpha=self._alpha, payloads=self._issued, rule=rule, tokenizers=self._tokenizers)

    def rebuild(self, keyring: Keyring) -> Detector:
        """Reads the issued list again, and keeps it if it can be used."""
        issued = read_issued(self.issued_path) if self.issued_path else self._issued
        detector = Detector(keyring, alpha=self._alpha, payloads=issued, tokenizers=self._tokenizers)
        self._issued = issued
        return detector


detection = bundle(
    "source",
    DetectorSource,
    keys,
    option("--alpha", type=float, default=DEFAULT_ALPHA, help="The chance that an unmarked text is flagged."),
    option("--payload", type=int, help="The one id that was issued."),
    option("--payloads", type=FILE, help="A file of issued ids: lines of id[,label]."),
    option("--tokenizer", multiple=True, help="A folder with a copy of a key's tokenizer."),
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


def _generator(model: str, chat: bool, seed: int | None, **sampling: Any) -> Callable[[], "Generator"]:
    def load() -> "Generator":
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
default_payload = option("--payload", default=0, help="The id for prompts that name none.")
batch_size = option("--batch-size", type=click.IntRange(1, 1024), default=16, help="Prompts generated at once.")


def _broker(address: str | None, sasl_password_file: Path | None, **settings: Any) -> Broker | None:
    # There is no option for the password itself, since every user can read a command line.
    password = read_secret(sasl_password_file, "BLOCKMARK_SASL_PASSWORD")
    return Broker(address, sasl_password=password, **settings) if address is not None else None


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


def log_progress() -> None:
    """For the commands that run until they are stopped."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, force=True)
    logging.getLogger("blockmark_stream").setLevel(logging.INFO)
    # Faust's services log under the module of the class that extends them.
    for chatty in ("faust", "mode", "aiokafka", "blockmark_stream.broker.app", "blockmark_stream.broker.table"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
