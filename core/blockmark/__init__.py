"""Marks LLM output with an id and finds that mark in text."""

from typing import TYPE_CHECKING

from blockmark.detector import Detector, Stream
from blockmark.errors import BlockmarkError, ConfigError, InputError, LedgerError
from blockmark.keys import Key, Keyring

# The function replaces its package of the same name as `blockmark.marking`. Python binds a subpackage only when it is
# first imported, which is here, so no later import undoes this.
from blockmark.marking import Session, marking
from blockmark.result import Result
from blockmark.schemes import Block, Codebook, Weave
from blockmark.schemes.paper_rule import PaperRule

if TYPE_CHECKING:
    from blockmark.ledger import Ledger

__all__ = [
    "Block",
    "BlockmarkError",
    "Codebook",
    "ConfigError",
    "Detector",
    "InputError",
    "Key",
    "Keyring",
    "Ledger",
    "LedgerError",
    "PaperRule",
    "Result",
    "Session",
    "Stream",
    "Weave",
    "marking",
]


def __getattr__(name: str) -> object:
    """Importing SQLAlchemy takes a quarter of a second, which only those who use a ledger should pay."""
    if name == "Ledger":
        from blockmark.ledger import Ledger

        return Ledger
    raise AttributeError(f"module 'blockmark' has no attribute {name!r}")
