"""`blockmark keygen` and `blockmark keys`."""

import sys
from pathlib import Path

import click

from blockmark import Detector, Key, Keyring
from blockmark.codes import DEFAULT_CODE
from blockmark.keys import Status
from blockmark.schemes import SCHEMES, block, codebook, create_scheme
from blockmark_stream.cli import options
from blockmark_stream.cli.options import option
from blockmark_stream.cli.output import printable, write_lines


@click.command()
@options.keys
@option("--tokenizer", required=True, help="The hub name or folder of the tokenizer of the model to mark.")
@option("--scheme", type=click.Choice(list(SCHEMES)), default="block", help="The README compares them.")
@option(
    "--delta",
    type=float,
    help=f"The bias on logits: {block.DEFAULT_DELTA:g} for block and {codebook.DEFAULT_DELTA:g} for codebook, "
    "by default. More is easier to find and reads worse.",
)
@option("--hard", is_flag=True, help="Forbid the rest of the vocabulary instead of biasing against it.")
@option("--code", help=f"block: bch, rs, ldpc or conv, then :N,K. {DEFAULT_CODE} by default.")
@option("--payload-bits", type=int, help="The size of an id, 24 by default: up to 24 for codebook and 48 for weave.")
@option("--staged", is_flag=True, help="Only detect, until `keys activate`.")
def keygen(
    keys_path: Path,
    tokenizer: str,
    scheme: str,
    delta: float | None,
    hard: bool,
    code: str | None,
    payload_bits: int | None,
    staged: bool,
) -> None:
    """Add a key to a keyring, creating the file if needed."""
    parameters = create_scheme(scheme, delta=delta, hard=hard or None, code=code, payload_bits=payload_bits)
    key = Key.generate(tokenizer, parameters, staged=staged)
    detector = Detector(Keyring([key]))
    with Keyring.edit(keys_path, create=True) as keyring:
        keyring.add(key)
    count = key.scheme.payload_count
    click.echo(f"Added {key.status} key {key.id} ({scheme}, {parameters.describe()}) to {printable(str(keys_path))}.")
    click.echo(f"It holds {count} ids, 0 to {count - 1}.")
    click.echo(
        f"The shortest text that it can detect has {detector.shortest} tokens, "
        f"at alpha {detector.alpha:g} with a flawless mark."
    )
    click.echo(parameters.advice)
    if parameters.warning:
        click.echo(f"Warning: {parameters.warning}", err=True)


@click.group()
def keys() -> None:
    """List, activate, retire and revoke keys."""


@keys.command("list")
@options.keys
def list_keys(keys_path: Path) -> None:
    """Show the keys, without their secrets."""
    keyring = Keyring.load(keys_path)
    marking = {key.tokenizer.fingerprint: key.id for key in keyring.keys if key.status == "active"}
    rows = [
        {
            "id": key.id,
            "status": key.status,
            "marks": key.id in marking.values(),
            "scheme": key.scheme.name,
            "parameters": key.scheme.describe(),
            "ids": key.scheme.payload_count,
            "tokenizer": key.tokenizer.name,
            "created": key.created.date().isoformat(),
        }
        for key in keyring.keys
    ]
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


def _add_status_command(name: str, status: Status, summary: str) -> None:
    @keys.command(name, help=summary)
    @options.keys
    @click.argument("key_id")
    def change(keys_path: Path, key_id: str) -> None:
        with Keyring.edit(keys_path) as keyring:
            keyring.set_status(key_id, status)
        click.echo(f"Key {key_id} is {status}.")
        active = [key for key in keyring.keys if key.status == "active"]
        click.echo(f"The newest active key is {active[-1].id}." if active else "No key is active, so none marks.")


_add_status_command("activate", "active", "Let a key mark. Of a tokenizer's active keys, the newest does.")
_add_status_command("retire", "retired", "Stop a key from marking. It still detects.")
_add_status_command("revoke", "revoked", "Stop a key from marking and detecting, for good.")


COMMANDS = [keygen, keys]
