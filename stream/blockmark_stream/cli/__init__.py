"""The `blockmark` command. Exit status: 0 all input read, 1 some records rejected, 2 a wrong call."""

import logging
import sys

import click

from blockmark import BlockmarkError
from blockmark_stream.cli import accounts, demo, detect, evaluate, generate, kafka, keys, serve, vllm
from blockmark_stream.cli.output import printable

_NEWLINE = "\n"


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="blockmark")
def cli() -> None:
    """Mark LLM output with an id, and find that mark in live text.

    Any option can also come from a variable: --keys from BLOCKMARK_KEYS, and so on.
    """


for _module in (keys, accounts, generate, vllm, detect, serve, kafka, evaluate, demo):
    for _command in _module.COMMANDS:
        cli.add_command(_command)


def main() -> None:
    logging.basicConfig(format="blockmark: %(message)s", level=logging.WARNING)
    # Its connection errors repeat on every retry, and ours name the cause once.
    logging.getLogger("kafka").propagate = False
    try:
        cli(prog_name="blockmark")
    except (BlockmarkError, OSError) as error:  # such as a full disk
        click.echo(f"Error: {printable(str(error), keep=_NEWLINE)}", err=True)
        sys.exit(2)
