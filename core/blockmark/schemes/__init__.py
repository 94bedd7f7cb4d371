"""The watermark schemes. Code outside this package never branches on a scheme's name."""

import inspect
from typing import Any

from blockmark.errors import ConfigError
from blockmark.schemes.block import Block
from blockmark.schemes.codebook import Codebook
from blockmark.schemes.weave import Weave

Scheme = Block | Codebook | Weave
SCHEMES: dict[str, type[Scheme]] = {"block": Block, "codebook": Codebook, "weave": Weave}

__all__ = ["SCHEMES", "Block", "Codebook", "Scheme", "Weave", "create_scheme"]


def create_scheme(name: str, **parameters: Any) -> Scheme:
    """Parameters that are None take the scheme's defaults."""
    given = {parameter: value for parameter, value in parameters.items() if value is not None}
    for parameter in sorted(given.keys() - inspect.signature(SCHEMES[name].create).parameters.keys()):
        raise ConfigError(f"the {name} scheme has no {parameter} option")
    return SCHEMES[name].create(**given)
