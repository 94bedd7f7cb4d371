"""A key made ready to score texts. That is slow, so detectors share the ones that they have in common."""

import functools
import weakref
from dataclasses import dataclass

from blockmark.key import Key
from blockmark.schemes.base import PoolingScorer, Question
from blockmark.text.reader import Form, Reader, reader_for
from blockmark.text.tokenizer import Tokenizer

# The share of its alpha that a key which marks a text as it is sent gives to the text with its markup undone.
MARKUP_SHARE = 0.1


class Check:
    """One key's scorer, for one question."""

    def __init__(self, key: Key, tokenizer: Tokenizer, question: Question) -> None:
        self.key = key
        self.issued, self.list_lost = question.issued, question.list_lost
        self.list_digest = "" if self.issued is None else self.issued.digest
        self.uses_list = self.issued is not None and len(self.issued.below(key.scheme.payload_count)) > 0
        """A list with no payload in the key's range leaves it blind."""
        asked = question if self.uses_list else question._replace(issued=None)
        self.scorer = key.scheme.scorer(key.secret, tokenizer, asked)
        self.pools = isinstance(self.scorer, PoolingScorer)


@dataclass(frozen=True)
class Pass:
    """One key's check of one form of a text."""

    check: Check
    reader: Reader
    share: float
    """Of the key's alpha."""

    @functools.cached_property
    def name(self) -> str:
        return self.check.key.id + suffix_of(self.reader.form)

    @functools.cached_property
    def tape(self) -> str:
        """Passes share a text's tokens only if their tokenizers have one vocabulary and split text alike."""
        ref, form = self.check.key.tokenizer, self.reader.form
        return ref.fingerprint + (ref.splitting or "") + ("" if form == "sent" else f"/{form}")

    def without_markup(self) -> Pass:
        """Returns the pass that stands beside one over the text as sent."""
        return Pass(self.check, reader_for(self.reader.tokenizer, "no markup"), MARKUP_SHARE)


def suffix_of(form: Form) -> str:
    """A key's first pass is named by the key's id alone."""
    return "/no markup" if form == "no markup" else ""


# Streams that opened with earlier lists outlive their detector, and should not suffer from each reload.
_recent = functools.lru_cache(maxsize=128)(Check)
# A long list takes too much memory to keep once no detector uses it.
_in_use: weakref.WeakValueDictionary[tuple[Key, Tokenizer, Question], Check] = weakref.WeakValueDictionary()


def check_for(key: Key, tokenizer: Tokenizer, question: Question) -> Check:
    if question.issued is None or question.issued.is_short:
        return _recent(key, tokenizer, question)
    check = _in_use.get((key, tokenizer, question))
    if check is None:
        check = _in_use[key, tokenizer, question] = Check(key, tokenizer, question)
    return check
