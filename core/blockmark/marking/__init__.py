"""Writes the mark: one session for a request, in NumPy, and beside it the adapters that connect engines to it."""

from collections.abc import Iterable
from typing import Any

from blockmark.keys import Keyring
from blockmark.marking.extra import generate_extra
from blockmark.marking.session import Session

__all__ = ["Session", "marking"]


def marking(keyring: Keyring, payloads: int | Iterable[int] = 0, *, tokenizer: str | None = None) -> dict[str, Any]:
    """Returns keyword arguments that make transformers' `model.generate` mark its output. They may be reused.

    `payloads` is one id for all prompts, or one for each. The mark is that of the newest active key for
    the model's tokenizer. `tokenizer` is that tokenizer's folder or hub name, if it is not the model's.

        model.generate(**inputs, **blockmark.marking(keyring, payloads=[7, 8]))
    """
    with generate_extra():
        from blockmark.marking.transformers_adapter import MarkingConfig

    return {"watermarking_config": MarkingConfig.create(keyring, payloads, tokenizer)}
