"""Scores whole texts, streams and pools under every key of a keyring."""

import copy
import functools
import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np

from blockmark.checks import MARKUP_SHARE, Check, Pass, check_for, suffix_of
from blockmark.content import Content, check_content, head_of, is_checked
from blockmark.errors import ConfigError, InputError, LedgerError
from blockmark.excerpt import Excerpt
from blockmark.issued import IdList, Issued, Payloads
from blockmark.judge import Judge
from blockmark.keys import Key, Keyring
from blockmark.marking.extra import generate_extra
from blockmark.progress import Progress, Tape, Track
from blockmark.result import Result
from blockmark.schemes.base import NO_TOKEN, Question, Reading
from blockmark.schemes.paper_rule import PaperRule
from blockmark.stream import Stream
from blockmark.text.markup import may_have_markup
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import Tokenizer, Tokens, find_tokenizer
from blockmark.whole import WholeTexts

if TYPE_CHECKING:
    from blockmark.ledger import Ledger
    from blockmark.ledger.tracing import Tracer
    from blockmark.pooling import Pooler
    from blockmark.second_look import SecondLook

__all__ = ["DEFAULT_ALPHA", "MIN_ALPHA", "Content", "Detector", "Rule", "Stream"]

DEFAULT_ALPHA = 1e-6
MIN_ALPHA = 1e-30
# At most this share of unmarked texts is given a second look.
DOUBT = 3e-3
# The longest wait for one look-up in the ledger.
TRACE_SECONDS = 10.0

Rule = Literal["calibrated", "paper"] | PaperRule

_NO_LISTS: Mapping[str, IdList] = MappingProxyType({})

_log = logging.getLogger(__name__)


class Detector:
    """Flags a text that was written without the keys with probability at most `alpha`.

    `payloads` are the ids that were issued, a mapping from them to labels, or a mapping from issuers' names to either.
    They make those ids easier to find, and no other id is named. An `Issued` is taken with no further check.
    `tokenizers` are folders with copies of the keys' tokenizers, for a machine that lacks the ones which they name.
    `second_look` is a small language model's hub name or folder. It helps to judge the texts that are left in doubt.
    With a `ledger`, a flagged result has its account and receipt. The ledger's ids count as issued.
    """

    def __init__(
        self,
        keyring: Keyring,
        *,
        alpha: float = DEFAULT_ALPHA,
        payloads: Payloads | Issued | None = None,
        rule: Rule = "calibrated",
        tokenizers: Sequence[str] = (),
        second_look: str | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        keys = keyring.detecting_keys()[::-1]
        if not keys:
            causes = "; ".join(keyring.problems) or "run `blockmark keygen`"
            raise ConfigError(f"the keyring has no key that detects; {causes}")
        if not MIN_ALPHA <= alpha < 1:
            raise ConfigError(f"alpha must be at least {MIN_ALPHA:g} and below 1, not {alpha}")
        if rule not in ("calibrated", "paper") and not isinstance(rule, PaperRule):
            raise ConfigError(f"rule must be calibrated or paper, not {rule!r}")
        self.keys = keys
        self.alpha = alpha
        self.paper = PaperRule() if rule == "paper" else rule if isinstance(rule, PaperRule) else None
        """None under the calibrated rule."""
        self._issued = payloads if isinstance(payloads, Issued) else _issued_under(keyring, payloads, ledger)
        self._tokenizers = tuple(tokenizers)
        self.looks = 1 if second_look is None else 2
        """They have equal shares of alpha."""
        first_passes = [self._first_pass(key) for key in keys]
        markup_passes = [one.without_markup() for one in first_passes if one.share < 1]
        self._first_passes = first_passes
        self._passes = {one.name: one for one in first_passes + markup_passes}
        self._readers = {one.tape: one.reader for one in self._passes.values()}
        self._judge = Judge(alpha, self._issued, self.paper)
        self._whole = WholeTexts(self._judge, first_passes, markup_passes, len(keys) * self.looks)
        self._second_look = None if second_look is None else self._load_second_look(second_look)
        self._tracer = None if ledger is None or self.paper else self._tracer_for(ledger)
        self.ledger = ledger if self._tracer else None
        self.lists: Mapping[str, IdList] = {
            one.check.issued.digest: one.check.issued for one in first_passes if one.check.issued is not None
        }
        """The lists that new streams open with, by digest."""
        self._kept_checks: set[Check] = set()
        """Checks under long lists last only while a detector holds them, and must not be rebuilt for each piece."""
        self.pools = any(one.check.pools for one in first_passes)
        """Whether `pool` can be used."""
        self._vocabulary = max(reader.tokenizer.size for reader in self._readers.values())
        self.shortest = min(one.check.scorer.shortest for one in first_passes)
        """The fewest tokens in which a mark can be found."""

    def _first_pass(self, key: Key) -> Pass:
        tokenizer = find_tokenizer(key.tokenizer, self._tokenizers)
        check = self._check_under(key, tokenizer, self._issued.lists.get(key.issuer))
        share = 1 - MARKUP_SHARE if key.scheme.form == "sent" and not self.paper else 1.0
        return Pass(check, reader_for(tokenizer, key.scheme.form), share)

    def _check_under(self, key: Key, tokenizer: Tokenizer, issued: IdList | None, *, list_lost: bool = False) -> Check:
        question = Question(threshold=len(self.keys) / self.alpha, issued=issued, paper=self.paper, list_lost=list_lost)
        return check_for(key, tokenizer, question)

    def _load_second_look(self, model: str) -> SecondLook:
        if self.paper:
            raise ConfigError("a second look belongs to the calibrated rule, not to the paper's")
        with generate_extra():
            from blockmark.second_look import SecondLook
        return SecondLook(model, self._judge, self._first_passes)

    def _tracer_for(self, ledger: Ledger) -> Tracer:
        from blockmark.ledger.tracing import Tracer

        keys = {one.check.key.id: (one.check.key, one.reader.tokenizer) for one in self._first_passes}
        return Tracer(ledger.database, keys, self._issued)

    def decoy(self) -> Detector:
        """Returns a detector with the same settings and lists under new random keys, so all that it flags is false."""
        keyring = Keyring(
            Key.from_secret(secrets.token_bytes(32), key.tokenizer, key.scheme, issuer=key.issuer)
            for key in reversed(self.keys)
        )
        rule: Rule = self.paper or "calibrated"
        return Detector(keyring, alpha=self.alpha, payloads=self._issued, rule=rule, tokenizers=self._tokenizers)

    def detect(self, content: Content) -> Result:
        """Returns the result for one text, or for its token ids."""
        return self.detect_batch([content])[0]

    def detect_batch(self, contents: Iterable[Content]) -> list[Result]:
        if isinstance(contents, str):
            raise InputError("bad_content", "detect_batch takes a list of texts; use detect for one")
        given = list(contents)
        results = self.first_looks(given)
        if self._second_look is None and self._tracer is None:
            return results
        for index in [index for index, result in enumerate(results) if result.p_value < 1]:
            content, result = given[index], results[index]
            result = self.look_again(content, result) if self.in_doubt(result) else result
            results[index] = self.trace(result, Excerpt.of(content, result)) if self.traces(result) else result
        return results

    def first_looks(self, contents: Iterable[Content]) -> list[Result]:
        """Does what `detect_batch` does, but leaves any second look and the ledger to the caller."""
        checked = [self.check(content) for content in contents]
        texts = [content for content in checked if isinstance(content, str)]
        if len(texts) == len(checked):
            return self._whole.of_texts(texts) if texts else []
        from_texts = iter(self._whole.of_texts(texts) if texts else ())
        from_tokens = iter(self._whole.of_tokens([content for content in checked if not isinstance(content, str)]))
        return [next(from_texts if isinstance(item, str) else from_tokens) for item in checked]

    def in_doubt(self, first: Result) -> bool:
        """Tells whether a text with this result is to get a second look."""
        # The p-value has been doubled, for the two looks.
        return self.looks > 1 and first.verdict == "not_detected" and first.p_value <= DOUBT * self.looks

    def look_again(self, content: Content, first: Result) -> Result:
        """Returns the result of both looks, given that of the first. It takes far longer than that did."""
        if self._second_look is None:
            raise ConfigError("this detector has no model for a second look; pass second_look=MODEL")
        return self._second_look.result(check_content(head_of(content), NO_TOKEN), first)

    def traces(self, result: Result) -> bool:
        """Tells whether this result is to be looked up in the ledger."""
        return result.key_id is not None and self._tracer is not None

    def trace(self, result: Result, excerpt: Excerpt | None, seconds: float = TRACE_SECONDS) -> Result:
        """Returns a flagged result with its account and receipt.

        The receipt is pending if the text has no `excerpt` yet, or if the ledger does not answer within `seconds`.
        """
        return self._tracer.trace(result, excerpt, seconds) if self._tracer else result

    def stream(self) -> Stream:
        return Stream(self)

    def pool(self, state: bytes, post: Content) -> tuple[Result, bytes]:
        """Adds a post to one author's evidence. Returns the result over all of their posts so far, and the new state.

        The state starts empty, and stays small. Alpha holds for the author.
        """
        if not self.pools:
            raise ConfigError("pooling needs a weave key; run `blockmark keygen --scheme weave`")
        pool = self.pooler.decode(state)
        self.pooler.add(pool, *self.pooler.posts([self.check(post)]))
        return self.trace_pool(self.pooler.cases(pool)[0].result), msgspec.msgpack.encode(pool)

    def trace_pool(self, result: Result, seconds: float = TRACE_SECONDS) -> Result:
        """Gives a pool's result the account of its id. It has no one text, and so no receipt."""
        if result.payload is None or self._tracer is None:
            return result
        return msgspec.structs.replace(self.trace(result, None, seconds), receipt=None)

    @functools.cached_property
    def pooler(self) -> Pooler:
        """It does what `pool` does in steps, for callers that pool in batches and ask the ledger themselves."""
        from blockmark.pooling import Pooler  # it imports Numba, which takes half a second

        return Pooler(self._judge, self.alpha, [one for one in self._first_passes if one.check.pools])

    def check(self, content: Content) -> str | Tokens:
        """Raises InputError unless this is a text, or token ids that one of the keys' tokenizers has."""
        return check_content(content, self._vocabulary)

    def open(self) -> Progress:
        """Returns the state of a new stream, for callers that store it themselves. Others use `stream`."""
        tracks: dict[str, Track | None] = {
            one.name: Track(list_digest=one.check.list_digest) for one in self._first_passes
        }
        return Progress(tracks, {one.tape: Tape() for one in self._first_passes}, looks=self.looks)

    def advance(
        self, progress: Progress, piece: Content, *, final: bool = False, kept_lists: Mapping[str, IdList] = _NO_LISTS
    ) -> list[Result]:
        """Adds a piece. Returns a result for each block that it completes, and a last one if `final`.

        These are first looks. A stream keeps the lists that it opened with. `kept_lists` holds, by digest, those that
        have been replaced. Token ids are not held to the keys' vocabulary, which may have shrunk since `check`
        accepted them.
        """
        checked = piece if is_checked(piece) else check_content(piece, NO_TOKEN)
        progress.expect(checked)
        # A key that has been revoked since the stream opened keeps its share of alpha, and adds nothing.
        for name in progress.tracks.keys() - self._passes.keys():
            progress.tracks[name] = None
        if isinstance(checked, str) and may_have_markup(checked):
            self._begin_markup_passes(progress)
        self._extend_tapes(progress, checked, final)
        live = [
            (self._opening_pass(name, track, kept_lists), track) for name, track in progress.tracks.items() if track
        ]
        latest = [track.reading for _, track in live]
        fresh = [self._read(one, track, progress, final) for one, track in live]
        if not final and not any(fresh):
            return []
        for name, tape in progress.tapes.items():
            tape.forget_before(min((track.needs_from for one, track in live if one.tape == name), default=tape.count))
        passes = [one for one, _ in live]
        keys = sum(not name.endswith(suffix_of("no markup")) for name in progress.tracks)
        parts = progress.looks * keys
        last = [readings.pop() for readings in fresh] if final else []
        # Passes may have blocks of different lengths. One's block is worth an update if it changes the result.
        by_end = [{reading.tokens: reading for reading in readings} for readings in fresh]
        previous = self._judge.result(passes, latest, parts, final=False) if len(passes) > 1 else None
        results = []
        for end in sorted({end for readings in by_end for end in readings}):
            latest = [readings.get(end, old) for readings, old in zip(by_end, latest, strict=True)]
            if (result := self._judge.result(passes, latest, parts, final=False)) != previous:
                results.append(previous := result)
        if final:
            results.append(self._judge.result(passes, last, parts, final=True, one_form=keys == len(progress.tracks)))
        return results

    def _begin_markup_passes(self, progress: Progress) -> None:
        """Until a stream's first markup both forms are the same, so the second starts as a copy of the first."""
        for first in self._first_passes:
            track, second = progress.tracks.get(first.name), self._passes.get(first.name + suffix_of("no markup"))
            if track and second and second.name not in progress.tracks:
                progress.tracks[second.name] = copy.copy(track)
                progress.tapes.setdefault(second.tape, copy.deepcopy(progress.tapes[first.tape]))

    def _opening_pass(self, name: str, track: Track, kept_lists: Mapping[str, IdList]) -> Pass:
        """Returns a pass under the list that a stream opened with."""
        current, digest = self._passes[name], track.list_digest
        if digest == current.check.list_digest:
            return current
        issued = self.lists.get(digest) or kept_lists.get(digest)
        lost = bool(digest) and issued is None
        check = self._check_under(current.check.key, current.reader.tokenizer, issued, list_lost=lost)
        if issued is not None and not issued.is_short:
            self._kept_checks.add(check)
        return Pass(check, current.reader, current.share)

    def _extend_tapes(self, progress: Progress, piece: str | Tokens, final: bool) -> None:
        for name, tape in progress.tapes.items():
            if name not in self._readers:
                continue
            if progress.is_text:
                text = piece if isinstance(piece, str) else ""
                tape.append(*self._readers[name].read(tape.cursor, text, final=final))
                if final and tape.tokens:
                    tape.end_at(tape.cursor.characters)
            elif not isinstance(piece, str):
                tape.append(piece, np.arange(tape.count + 1, tape.count + 1 + len(piece)))

    @staticmethod
    def _read(one: Pass, track: Track, progress: Progress, final: bool) -> list[Reading]:
        tape, scorer = progress.tapes[one.tape], one.check.scorer
        if not final and tape.count // scorer.block_length == track.reading.blocks:
            return []
        window = tape.window("text" if progress.is_text else "tokens")
        readings, track.state, track.needs_from = scorer.read(track.state, window, final=final)
        if one.check.list_lost:
            readings = [_no_weaker_than(track.reading, reading) for reading in readings]
        track.reading = readings[-1]
        return readings


def _issued_under(keyring: Keyring, payloads: Payloads | None, ledger: Ledger | None) -> Issued:
    issued = Issued(payloads, keyring)
    try:
        return issued.with_ledger(ledger.lists(keyring)) if ledger else issued
    except LedgerError as error:
        _log.warning("%s; detecting without its list of ids", error)
        return issued


def _no_weaker_than(earlier: Reading, reading: Reading) -> Reading:
    """Keeps what a stream had shown with its list's help, until the blind half of the prior shows more."""
    return (
        reading if reading.evidence >= earlier.evidence else earlier.followed_by_nothing(reading.tokens, reading.blocks)
    )
