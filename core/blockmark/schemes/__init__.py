"""The watermark schemes. Code outside this package never branches on a scheme's name."""

import inspect
from typing import Any, TypeIs

import msgspec

from blockmark.errors import ConfigError
from blockmark.schemes.block import Block
from blockmark.schemes.codebook import Codebook
from blockmark.schemes.vllm import Vllm
from blockmark.schemes.weave import Weave, Weave1

OwnScheme = Block | Codebook | Weave | Weave1
"""Those that write a mark as well as reading it."""
Scheme = OwnScheme | Vllm

FORMATS: dict[tuple[str, int], type[Scheme]] = {
    ("block", 1): Block,
    ("codebook", 1): Codebook,
    ("vllm", 1): Vllm,
    ("weave", 1): Weave1,
    ("weave", 2): Weave,
}
"""Every scheme that a key may have, by name and format. One with no `marker` method only reads marks."""

SCHEMES: dict[str, type[OwnScheme]] = {"block": Block, "codebook": Codebook, "weave": Weave}
"""The schemes that new keys are made for: by name, the latest format that marks."""

__all__ = [
    "FORMATS",
    "SCHEMES",
    "Block",
    "Codebook",
    "OwnScheme",
    "Scheme",
    "Vllm",
    "Weave",
    "create_scheme",
    "format_of",
    "has_marker",
    "vary_scheme",
]


def format_of(scheme: Scheme) -> int:
    return next(number for (_, number), kind in FORMATS.items() if type(scheme) is kind)


def has_marker(scheme: Scheme) -> TypeIs[OwnScheme]:
    return hasattr(scheme, "marker")


def create_scheme(name: str, **parameters: Any) -> OwnScheme:
    """Makes the latest format of a scheme. Parameters that are None take its defaults."""
    return SCHEMES[name].create(**_given(name, SCHEMES[name], parameters))


def vary_scheme(scheme: OwnScheme, **parameters: Any) -> OwnScheme:
    """Makes a scheme of the same format and settings, but for the parameters that are not None."""
    return scheme.create(**(msgspec.structs.asdict(scheme) | _given(scheme.name, type(scheme), parameters)))


def _given(name: str, kind: type[Scheme], parameters: dict[str, Any]) -> dict[str, Any]:
    given = {parameter: value for parameter, value in parameters.items() if value is not None}
    for parameter in sorted(given.keys() - inspect.signature(kind.create).parameters.keys()):
        takers = [
            other for other, latest in SCHEMES.items() if parameter in inspect.signature(latest.create).parameters
        ]
        own = f"the {name} scheme" if kind is SCHEMES.get(name) else f"this format of {name}"
        remedy = f"; give --scheme {' or '.join(takers)}" if takers else ""
        raise ConfigError(f"{own} has no {parameter} option{remedy}")
    return given
