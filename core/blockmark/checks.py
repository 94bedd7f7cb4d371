"""A key made ready to score texts. That is slow, so detectors share the ones that they have in common."""

import functools
import weakref

from blockmark.key import Key
from blockmark.schemes.base import PoolingScorer, Question
from blockmark.text.reader import Reader


class Check:
    """One key's reader and scorer, for one question."""

    def __init__(self, key: Key, reader: Reader, question: Question) -> None:
        self.key, self.reader = key, reader
        self.issued, self.list_lost = question.issued, question.list_lost
        self.uses_list = self.issued is not None and len(self.issued.below(key.scheme.payload_count)) > 0
        """A list with no payload in the key's range leaves it blind."""
        asked = question if self.uses_list else question._replace(issued=None)
        self.scorer = key.scheme.scorer(key.secret, reader.tokenizer, asked)
        self.pooler = self.scorer if isinstance(self.scorer, PoolingScorer) else None


# Streams that opened with earlier lists outlive their detector, and should not suffer from each reload.
_recent = functools.lru_cache(maxsize=128)(Check)
# A long list takes too much memory to keep once no detector uses it.
_in_use: weakref.WeakValueDictionary[tuple[Key, Reader, Question], Check] = weakref.WeakValueDictionary()


def check_for(key: Key, reader: Reader, question: Question) -> Check:
    if question.issued is None or question.issued.is_short:
        return _recent(key, reader, question)
    check = _in_use.get((key, reader, question))
    if check is None:
        check = _in_use[key, reader, question] = Check(key, reader, question)
    return check
