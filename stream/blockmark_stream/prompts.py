"""Prompt records, as `generate` and the worker read them."""

from typing import TYPE_CHECKING, Any, NamedTuple

from blockmark import InputError, Key
from blockmark_stream.events import Rejection, kind_of, read_id
from blockmark_stream.sources import Layout

if TYPE_CHECKING:
    from blockmark.generation import Generator

# Far beyond any model's context, and small enough to tokenise at once.
MAX_PROMPT_CHARACTERS = 1 << 22
LAYOUT = Layout("prompt", "id", typed=("payload",), one_a_line=True)


class Prompt(NamedTuple):
    id: str
    tokens: list[int]
    payload: int


def check_prompt(record: Any) -> tuple[str | None, str, int | None]:
    """A record's id, prompt and payload, as far as they can be checked without a model or a key."""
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
    return read_id(record.get("id"), "id"), text, payload


def read_prompt(record: Any, origin: str, generator: "Generator", key: Key, payload: int) -> Prompt | Rejection:
    """`payload` is for a record that names none."""
    prompt_id = None
    try:
        prompt_id, text, own = check_prompt(record)
        checked = key.check_payload(payload if own is None else own)
        return Prompt(prompt_id or origin, generator.encode_prompt(text), checked)
    except InputError as error:
        return Rejection(error.code, error.message, origin, prompt_id)
