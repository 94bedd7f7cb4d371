"""Writes the mark: one session for a request, in NumPy, and beside it the adapters that connect engines to it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from blockmark.keys import Keyring
from blockmark.marking.extra import generate_extra
from blockmark.marking.session import Session

if TYPE_CHECKING:
    from blockmark.ledger import Ledger

__all__ = ["Session", "marking"]


def marking(
    keyring: Keyring,
    payloads: int | Iterable[int] = 0,
    *,
    tokenizer: str | None = None,
    accounts: str | Iterable[str | None] | None = None,
    ledger: Ledger | None = None,
) -> dict[str, Any]:
    """Returns keyword arguments that make transformers' `model.generate` mark its output. They may be reused.

    `payloads` is one id for all prompts, or one for each. The mark is that of the newest active key for
    the model's tokenizer. `tokenizer` is that tokenizer's folder or hub name, if it is not the model's.
    With a `ledger`, each text gets a receipt, and `accounts` may take the place of `payloads`.

        model.generate(**inputs, **blockmark.marking(keyring, payloads=[7, 8]))
    """
    with generate_extra():
        from blockmark.marking.transformers_adapter import MarkingConfig

    return {"watermarking_config": MarkingConfig.create(keyring, payloads, tokenizer, accounts, ledger)}
