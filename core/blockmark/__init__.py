"""Marks LLM output with an id and finds that mark in text."""

from blockmark.detector import Detector, Stream
from blockmark.errors import BlockmarkError, ConfigError, InputError
from blockmark.keys import Key, Keyring

# The function replaces its package of the same name as `blockmark.marking`. Python binds a subpackage only when it is
# first imported, which is here, so no later import undoes this.
from blockmark.marking import Session, marking
from blockmark.result import Result
from blockmark.schemes import Block, Codebook, Weave
from blockmark.schemes.paper_rule import PaperRule

__all__ = [
    "Block",
    "BlockmarkError",
    "Codebook",
    "ConfigError",
    "Detector",
    "InputError",
    "Key",
    "Keyring",
    "PaperRule",
    "Result",
    "Session",
    "Stream",
    "Weave",
    "marking",
]
