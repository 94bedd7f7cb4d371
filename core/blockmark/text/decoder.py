"""Turns a model's tokens into text, one token at a time."""

from blockmark.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class Decoder:
    """Gives, in pieces, the text that the tokenizer would decode from the whole row without its special tokens.

    Any row is accepted, also one whose bytes are not UTF-8. A piece is never taken back, so text is held while a later
    token could still change it. With byte fallback that is a whole run of byte tokens, because one bad byte turns all
    of its run into replacement characters. Last tokens that end within a character give no text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.held = ""
        """The text after the last piece, if the row were to end here."""
        self.unfinished = False
        """Whether the row ends within a character."""
        self._tokenizer = tokenizer
        # Decoders treat a text's first token specially, so the last settled one is decoded again in front.
        self._window: tuple[int, ...] = ()
        self._settled_length = 0

    def step(self, token: int) -> str:
        """Adds a token, and returns the text that is now certain."""
        tokenizer = self._tokenizer
        if not tokenizer.is_text(token):
            return ""
        self._window += (token,)
        text = tokenizer.reference.decode(self._window)[self._settled_length :]
        self.unfinished = text.endswith(_REPLACEMENT)
        if self.unfinished:
            return ""
        if token in tokenizer.byte_tokens:
            self.held = text
            return ""
        self.held = ""
        self._window = (token,)
        self._settled_length = len(tokenizer.reference.decode(self._window))
        return text
