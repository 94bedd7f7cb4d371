"""`blockmark vllm`."""

import importlib.util
import os
import sys
from pathlib import Path

import click

from blockmark import ConfigError, Keyring
from blockmark_stream.cli import options
from blockmark_stream.cli.options import option
from blockmark_stream.vllm import MIDDLEWARE, PROCESSOR


@click.command()
@options.keys
@options.ledger
@options.receipt_days
@option("--payload", type=click.IntRange(0), help="The id for requests that name nobody, which are otherwise refused.")
@option("--allow-unmarked", is_flag=True, help="Answer requests that no key can mark, such as greedy ones.")
@click.argument("arguments", nargs=-1, required=True)
def vllm(keys_path: Path, arguments: tuple[str, ...], **settings: object) -> None:
    """Run `vllm serve ARGUMENTS`, and mark each answer for its caller. Put `--` before the arguments."""
    if importlib.util.find_spec("vllm") is None:
        raise ConfigError("this needs vllm: install blockmark[vllm]")
    Keyring.load(keys_path).marking_key()
    given = {"keys": keys_path.absolute(), **settings}
    os.environ.update({f"BLOCKMARK_{name.upper()}": str(value) for name, value in given.items() if value is not None})
    plugin = ["--logits-processors", PROCESSOR, "--middleware", MIDDLEWARE]
    os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments, *plugin])


COMMANDS = [vllm]
