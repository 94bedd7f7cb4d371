"""Prompt records, as `generate` and the worker read them."""

from typing import TYPE_CHECKING, Any, NamedTuple

from blockmark import InputError, Key
from blockmark.key import check_account
from blockmark_stream.records.events import Rejection
from blockmark_stream.records.json_values import kind_of, read_name

if TYPE_CHECKING:
    from blockmark import Ledger
    from blockmark.generation import Generator

# Far beyond any model's context, and small enough to tokenise at once.
MAX_PROMPT_CHARACTERS = 1 << 22


class Prompt(NamedTuple):
    name: str
    tokens: list[int]
    payload: int
    account: str | None = None


def check_prompt(record: Any) -> tuple[str | None, str, int | None, str | None]:
    """Returns a record's name, prompt, payload and account, as far as they can be checked without a model or key."""
    if isinstance(record, InputError):
        raise record
    if type(record) is not dict:
        raise InputError("bad_record", f"a record must be a JSON object, not {kind_of(record)}")
    text, payload = record.get("prompt"), record.get("payload")
    if type(text) is not str:
        raise InputError("bad_field", f"'prompt' must be a string, not {kind_of(text)}")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError("too_large", f"the prompt exceeds the limit of {MAX_PROMPT_CHARACTERS} characters")
    if type(payload) is float and payload.is_integer():
        payload = int(payload)
    if type(payload) not in (int, type(None)):
        raise InputError("bad_payload", f"'payload' must be a whole number, not {kind_of(payload)}")
    account = record.get("account")
    if account is not None:
        account = check_account(str(account) if type(account) is int else account)
        if payload is not None:
            raise InputError("bad_account", "a prompt has an 'account' or a 'payload', not both")
    return read_name(record.get("id"), "id"), text, payload, account


def read_prompt(
    record: Any, origin: str, generator: Generator, key: Key, payload: int, ledger: Ledger | None
) -> Prompt | Rejection:
    """Checks a record against the model and the key, and gets its account's id. `payload` is for one with neither."""
    name = None
    try:
        name, text, own, account = check_prompt(record)
        checked, tokens = key.check_payload(payload if own is None else own), generator.encode_prompt(text)
        if ledger:
            checked = ledger.owner_for(key, account, checked).payload
        elif account is not None:
            raise InputError("bad_account", "a prompt with an 'account' needs a ledger; give --ledger")
        return Prompt(name or origin, tokens, checked, account)
    except InputError as error:
        return Rejection.of(error, origin, name)
