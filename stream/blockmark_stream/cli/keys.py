"""`blockmark keygen` and `blockmark keys`."""

import sys
from pathlib import Path
from typing import Any

import click

from blockmark import ConfigError, Detector, Key, Keyring
from blockmark.codes import DEFAULT_CODE
from blockmark.key import Status, check_issuer
from blockmark.key_file import Entry, redact
from blockmark.schemes import SCHEMES, OwnScheme, block, codebook, create_scheme, has_marker, vary_scheme, weave
from blockmark.schemes.weave.code import MAX_SALT_BITS
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.cli import options
from blockmark_stream.cli.options import option
from blockmark_stream.cli.output import printable, write_lines
from blockmark_stream.inputs.vllm_config import read_watermark_config

DEFAULT_SCHEME = "weave"


@click.command()
@options.keys
@option("--tokenizer", required=True, help="The hub name or folder of the tokenizer of the model to mark.")
@option("--issuer", help="Whose ids the key carries. By default, the issuer of the keys that it follows.")
@option(
    "--scheme",
    type=click.Choice(list(SCHEMES)),
    help=f"By default, the scheme and settings of the newest key for this tokenizer, or else {DEFAULT_SCHEME}.",
)
@option(
    "--delta",
    type=float,
    help=f"The bias on logits: {block.DEFAULT_DELTA:g} for block and {codebook.DEFAULT_DELTA:g} for codebook, "
    "by default. More is easier to find and reads worse.",
)
@option("--hard", is_flag=True, help="Forbid the rest of the vocabulary instead of biasing against it.")
@option("--code", help=f"block: bch, rs, ldpc or conv, then :N,K. {DEFAULT_CODE} by default.")
@option("--payload-bits", type=int, help="The size of an id, 24 by default: up to 24 for codebook and 48 for weave.")
@option("--salt-bits", type=int, help=f"weave: gives each id 2 ** this many patterns. {MAX_SALT_BITS} by default.")
@option(
    "--opening",
    type=float,
    help=f"weave: a text shows only that it is marked until its p-value is this low, {weave.DEFAULT_OPENING:g} by "
    "default. Keep it below the detectors' alpha.",
)
@option("--no-opening", is_flag=True, help="weave: mark the id from the first token, and miss most short posts.")
@option("--staged", is_flag=True, help="Only detect, until `keys activate`.")
def keygen(
    keys_path: Path,
    tokenizer: str,
    issuer: str | None,
    scheme: str | None,
    delta: float | None,
    hard: bool,
    code: str | None,
    payload_bits: int | None,
    salt_bits: int | None,
    opening: float | None,
    no_opening: bool,
    staged: bool,
) -> None:
    """Add a key to a keyring, creating the file if needed."""
    fingerprint = load_tokenizer(tokenizer).ref.fingerprint
    # A delta without --hard asks for a bias, even after a hard key.
    forbids = True if hard else None if delta is None else False
    if no_opening and opening is not None:
        raise ConfigError("give --opening or --no-opening, not both")
    settings = {
        "delta": delta,
        "hard": forbids,
        "code": code,
        "payload_bits": payload_bits,
        "salt_bits": salt_bits,
        "opening": weave.NO_OPENING if no_opening else opening,
    }
    with Keyring.edit(keys_path, create=True) as keyring:
        issuer = _only_issuer(keyring, fingerprint) if issuer is None else check_issuer(issuer)
        parameters = create_scheme(scheme, **settings) if scheme else _inherit(keyring, fingerprint, issuer, settings)
        key = keyring.add(Key.generate(tokenizer, parameters, staged=staged, issuer=issuer))
    detector, count = Detector(Keyring([key])), parameters.payload_count
    click.echo(
        f"Added {key.status} key {key.id} ({parameters.name}, {parameters.describe()}) "
        f"of issuer {key.issuer} to {printable(str(keys_path))}."
    )
    click.echo(f"It holds {count} ids, 0 to {count - 1}.")
    click.echo(
        f"The shortest text that it can detect has {detector.shortest} tokens, "
        f"at alpha {detector.alpha:g} with a flawless mark."
    )
    click.echo(parameters.advice)
    if parameters.warning:
        click.echo(f"Warning: {parameters.warning}", err=True)


def _only_issuer(keyring: Keyring, fingerprint: str) -> str:
    """Returns the issuer whose key a new one for this tokenizer would follow, or "" in an empty keyring."""
    related = [key for key in keyring.keys if key.tokenizer.fingerprint == fingerprint] or keyring.keys
    issuers = {key.issuer for key in related if key.status != "revoked"} or {key.issuer for key in related}
    if len(issuers) > 1:
        raise ConfigError(f"the keys have several issuers ({', '.join(sorted(issuers))}); name one with --issuer")
    return issuers.pop() if issuers else ""


def _inherit(keyring: Keyring, fingerprint: str, issuer: str, settings: dict[str, Any]) -> OwnScheme:
    """Returns the scheme of the issuer's newest key for this tokenizer, with the settings that were given."""
    for entry in reversed(keyring.entries):
        if issuer not in ("", entry.issuer):
            continue
        if not isinstance(entry, Key):
            if entry.status != "revoked":
                raise ConfigError(f"cannot take the settings of key {redact(entry.id)}: {entry.reason}; give --scheme")
        elif entry.tokenizer.fingerprint == fingerprint and has_marker(entry.scheme):
            return vary_scheme(entry.scheme, **settings)
    asks_for_bias = any(settings[name] is not None for name in ("delta", "hard", "code"))
    return create_scheme("block" if asks_for_bias else DEFAULT_SCHEME, **settings)


@click.group()
def keys() -> None:
    """List, import, activate, retire and revoke keys, and name their issuer."""


@keys.command("list")
@options.keys
def list_keys(keys_path: Path) -> None:
    """Show the keys, without their secrets."""
    keyring = Keyring.load(keys_path)
    marking = {key.tokenizer.fingerprint: key.id for key in keyring.keys if key.can_mark}
    rows = [_row(entry, marks=entry.id in marking.values()) for entry in keyring.entries]
    if not sys.stdout.isatty():
        write_lines(rows)
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold", no_wrap=name == "id") for row in rows[:1] for name in row), box=None)
    for row in rows:
        table.add_row(*(Text(printable(str(value))) for value in row.values()))
    Console().print(table)


def _row(entry: Entry, *, marks: bool) -> dict[str, object]:
    if not isinstance(entry, Key):
        known = {"id": redact(entry.id), "issuer": redact(entry.issuer), "status": redact(entry.status), "marks": False}
        left_out = {"scheme": "unknown", "parameters": f"left out: {entry.reason}"}
        return {**known, **left_out, "ids": None, "tokenizer": None, "created": None}
    return {
        "id": entry.id,
        "issuer": entry.issuer,
        "status": entry.status,
        "marks": marks,
        "scheme": entry.scheme.name,
        "parameters": entry.scheme.describe(),
        "ids": entry.scheme.payload_count,
        "tokenizer": entry.tokenizer.name,
        "created": entry.created.date().isoformat(),
    }


@keys.command()
@options.keys
@option("--issuer", required=True, help="The name to give.")
@click.argument("key_ids", nargs=-1, required=True)
def assign(keys_path: Path, issuer: str, key_ids: tuple[str, ...]) -> None:
    """Name the issuer of existing keys. Keys of one issuer share a list of ids and labels."""
    with Keyring.edit(keys_path) as keyring:
        for key_id in key_ids:
            keyring.set_issuer(key_id, issuer)
    for key_id in key_ids:
        click.echo(f"Key {key_id} belongs to issuer {issuer}.")


@keys.command("import-vllm")
@options.keys
@option("--tokenizer", required=True, help="The hub name or folder of the served model's tokenizer.")
@option("--issuer", help="The name under which results show the key. By default, that of the keys that it follows.")
@click.argument("config", type=options.FILE)
def import_vllm(keys_path: Path, tokenizer: str, issuer: str | None, config: Path) -> None:
    """Add a key that reads vLLM's built-in watermark. CONFIG is a file with the JSON of its --watermark-config."""
    number, scheme = read_watermark_config(config)
    ref = reader_for(load_tokenizer(tokenizer)).tokenizer.ref
    with Keyring.edit(keys_path, create=True) as keyring:
        issuer = _only_issuer(keyring, ref.fingerprint) if issuer is None else check_issuer(issuer)
        key = keyring.add(Key.from_secret(scheme.secret_of(number, ref), ref, scheme, issuer=issuer))
    click.echo(f"Added key {key.id} (vllm, {scheme.describe()}) of issuer {key.issuer} to {printable(str(keys_path))}.")
    click.echo("It finds vLLM's mark, which carries no id, and marks nothing itself.")


def _add_status_command(name: str, status: Status, summary: str) -> None:
    @keys.command(name, help=summary)
    @options.keys
    @click.argument("key_id")
    def change(keys_path: Path, key_id: str) -> None:
        with Keyring.edit(keys_path) as keyring:
            keyring.set_status(key_id, status)
        click.echo(f"Key {key_id} is {status}.")
        active = [key for key in keyring.keys if key.can_mark]
        click.echo(f"The newest active key is {active[-1].id}." if active else "No key is active, so none marks.")


_add_status_command("activate", "active", "Let a key mark. Of a tokenizer's active keys, the newest does.")
_add_status_command("retire", "retired", "Stop a key from marking. It still detects.")
_add_status_command("revoke", "revoked", "Stop a key from marking and detecting, for good.")


COMMANDS = [keygen, keys]
