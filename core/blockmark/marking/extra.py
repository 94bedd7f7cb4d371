"""Says what to install when torch or transformers is missing."""

import contextlib
from collections.abc import Iterator

from blockmark.errors import ConfigError


@contextlib.contextmanager
def generate_extra() -> Iterator[None]:
    """Wraps imports that need the `generate` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        raise ConfigError(
            "generating text and the second look need torch and transformers: install blockmark[generate]"
        ) from None
