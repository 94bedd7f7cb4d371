"""Errors whose message is meant for the user. None of them ever holds a secret."""


class BlockmarkError(ValueError):
    """Base of every error that Blockmark raises on purpose."""


class ConfigError(BlockmarkError):
    """A keyring, tokenizer, option or decoding mode that cannot be used."""


class InputError(BlockmarkError):
    """One text or record that cannot be scored. Other input is unaffected."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
