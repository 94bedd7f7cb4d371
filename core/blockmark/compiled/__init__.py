"""Compiles kernels with Numba, and keeps the machine code between runs."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

from blockmark.compiled.internals import NO_REFERENCE_COUNTS, compile_with_cache

inline = njit(inline="always")


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles the function that it decorates. It may be given further options for `njit`."""
    if function is None:
        return functools.partial(kernel, **options)
    options |= {"nogil": True, "error_model": "numpy"}
    # Numba notices a change only in the kernel's own file, so after an upgrade it could run the old code of a
    # neighbour, of the constants that schemes share, of the plain reading, or of an instruction from this package.
    folder = Path(function.__code__.co_filename).parent
    version = _digest(folder, folder.parent, Path(__file__).parent.with_name("text"), Path(__file__).parent)
    try:
        return compile_with_cache(function, version, options)
    except RuntimeError:  # there is no folder that it may write to
        return njit(**options)(function)


def tight_loop(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles a kernel that makes no array. Counting references to its arguments can take half of its time."""
    return kernel(function, **(options | NO_REFERENCE_COUNTS))


@functools.cache
def _digest(*folders: Path) -> str:
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8]
