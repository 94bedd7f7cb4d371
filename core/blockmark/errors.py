"""Errors whose message is meant for the user. None of them ever holds a secret."""

from typing import Literal

ErrorCode = Literal[
    "bad_account", "bad_content", "bad_csv", "bad_encoding", "bad_field", "bad_json", "bad_payload", "bad_record",
    "bad_tokens", "conflicting_piece", "empty_prompt", "internal_error", "late_piece", "missing_id", "missing_text",
    "mixed_content", "out_of_ids", "prompt_too_long", "stream_closed", "too_large", "unreadable", "unsupported_format",
    "wrong_key",
]  # fmt: skip


class BlockmarkError(ValueError):
    """Base of every error that Blockmark raises on purpose."""


class ConfigError(BlockmarkError):
    """A keyring, tokenizer, option or decoding mode that cannot be used."""


class LedgerError(BlockmarkError):
    """The ledger cannot be used at the moment. The same call may work later."""


class InputError(BlockmarkError):
    """One text or record that cannot be scored. Other input is unaffected."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
