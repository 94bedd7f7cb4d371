"""Compiles kernels with Numba, and keeps the machine code between runs."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

inline = njit(inline="always")


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """A decorator, with or without further options for `njit`."""
    if function is None:
        return functools.partial(kernel, **options)
    # Numba notices a change only in the kernel's own file, so after an upgrade it could run a neighbour's old code.
    # It names the cache's files after the function.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # there is no folder that it may write to
        return njit(**options)(function)


@functools.cache
def _digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()[:8]
