"""`blockmark accounts`."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockmark import ConfigError, Keyring
from blockmark_stream.cli import options
from blockmark_stream.cli.options import option
from blockmark_stream.cli.output import printable, write_lines
from blockmark_stream.inputs.issued import read_issued
from blockmark_stream.inputs.ledgers import open_ledger

if TYPE_CHECKING:
    from blockmark import Ledger

_LINES_AT_ONCE = 1000

ledger = option("--ledger", "location", required=True, metavar="DB", help="A SQLite file, or a PostgreSQL URL.")


@click.group()
def accounts() -> None:
    """List, look up, import and erase the accounts in a ledger."""


@accounts.command("list")
@ledger
def list_accounts(location: str) -> None:
    """Show every id that is taken, with its account."""
    _write(own._asdict() for own in _existing(location).accounts())


@accounts.command()
@ledger
@click.option("--payload", type=int, help="Look up this id instead of an account.")
@click.argument("account", required=False)
def show(location: str, payload: int | None, account: str | None) -> None:
    """Show an account's id, or an id's account, with the number of its receipts."""
    if (account is None) == (payload is None):
        raise ConfigError("give an account, or --payload")
    opened = _existing(location)
    found = [
        own._asdict() | {"receipts": opened.count_receipts(own)}
        for own in opened.accounts(account=account, payload=payload)
    ]
    if not found:
        raise click.ClickException(f"the ledger has no such {'id' if account is None else 'account'}")
    _write(found)


@accounts.command("import")
@ledger
@options.keys
@option("--issuer", help="Whose ids these are, if the keys have several issuers.")
@click.argument("file", type=options.FILE)
def import_list(location: str, keys_path: Path, issuer: str | None, file: Path) -> None:
    """Take in a list of issued ids, with lines of id[,account]. It can be run again."""
    keys = [key for key in Keyring.load(keys_path).keys if issuer in (None, key.issuer)]
    issuers = sorted({key.issuer for key in keys})
    if len(issuers) != 1:
        named = f"the keys have several issuers ({', '.join(issuers)}); name one with --issuer"
        raise ConfigError(named if issuers else "the keyring has no key of that issuer")
    given = read_issued(file)
    if given.pop(0, None) is not None:
        click.echo("blockmark: id 0 stands for no account, so its label is left out", err=True)
    count = open_ledger(location).import_ids(keys, given)
    click.echo(f"Imported {count} ids of issuer {issuers[0]}. The ledger had the other {len(given) - count} already.")


@accounts.command()
@ledger
@click.argument("account")
def erase(location: str, account: str) -> None:
    """Erase an account's name and receipts. Its id is never given out again."""
    ids, receipts = _existing(location).erase(account)
    if not ids:
        raise click.ClickException("the ledger has no such account")
    click.echo(f"Erased the account and its {receipts} receipts.")


def _existing(location: str) -> Ledger:
    """A mistyped name would otherwise make an empty ledger, which seems to have no such account."""
    return open_ledger(location, create=False)


def _write(records: Iterable[dict[str, Any]]) -> None:
    remaining = iter(records)
    while some := list(itertools.islice(remaining, _LINES_AT_ONCE)):
        if not sys.stdout.isatty():
            write_lines(some)
            continue
        for record in some:
            name = "(erased)" if record["erased"] else printable(record["account"] or "(no account)")
            receipts = f"  {record['receipts']} receipts" if "receipts" in record else ""
            click.echo(f"{printable(record['issuer'])}  {record['payload']:>8}  {name}{receipts}")


COMMANDS = [accounts]
