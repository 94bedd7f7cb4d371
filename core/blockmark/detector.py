"""Scores whole texts, streams and pools under every key of a keyring."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal

import msgspec
import numpy as np

from blockmark.checks import Check, check_for
from blockmark.content import Content, check_content, is_checked
from blockmark.errors import ConfigError, InputError
from blockmark.issued import IdList, Issued, Payloads
from blockmark.keys import Key, Keyring
from blockmark.progress import Pool, Progress, Tape, Track
from blockmark.result import UNREAD, Result, Verdict
from blockmark.schemes.base import BLOCK_MAP_LENGTH, NO_TOKEN, Question, Reading, Window
from blockmark.schemes.paper_rule import PaperRule
from blockmark.text.reader import Locator, Reader, reader_for
from blockmark.text.tokenizer import Tokens, find_tokenizer

__all__ = ["DEFAULT_ALPHA", "MIN_ALPHA", "Content", "Detector", "Rule", "Stream"]

DEFAULT_ALPHA = 1e-6
MIN_ALPHA = 1e-30

Rule = Literal["calibrated", "paper"] | PaperRule

_NO_LISTS: Mapping[str, IdList] = MappingProxyType({})


class Detector:
    """Flags a text that was written without the keys with probability at most `alpha`.

    `payloads` are the ids that were issued, a mapping from them to labels, or a mapping from issuers' names to either.
    They make those ids easier to find, and no other id is named. An `Issued` is taken with no further check.
    `tokenizers` are folders with copies of the keys' tokenizers, for a machine that lacks the ones which they name.
    """

    def __init__(
        self,
        keyring: Keyring,
        *,
        alpha: float = DEFAULT_ALPHA,
        payloads: Payloads | Issued | None = None,
        rule: Rule = "calibrated",
        tokenizers: Sequence[str] = (),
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
        self._issued = payloads if isinstance(payloads, Issued) else Issued(payloads, keyring)
        self._tokenizers = tuple(tokenizers)
        self._readers = {_tape_name(key): reader_for(find_tokenizer(key.tokenizer, tokenizers)) for key in keys}
        self._checks = {key.id: self._check_under(key, self._issued.lists.get(key.issuer)) for key in keys}
        self.lists: Mapping[str, IdList] = {
            check.issued.digest: check.issued for check in self._checks.values() if check.issued is not None
        }
        """The lists that new streams open with, by digest."""
        self._kept_checks: set[Check] = set()
        """Checks under long lists last only while a detector holds them, and must not be rebuilt for each piece."""
        self._pooling = {key_id: check for key_id, check in self._checks.items() if check.pooler}
        self._pool_settings = _digest_of(self._pooling)
        self.pools = bool(self._pooling)
        """Whether `pool` can be used."""
        self._vocabulary = max(reader.tokenizer.size for reader in self._readers.values())
        self.shortest = min(check.scorer.shortest for check in self._checks.values())
        """The fewest tokens in which a mark can be found."""
        # Most real posts are too short to hold any evidence, and their result depends on their length alone.
        blank = min(self.shortest, *(check.scorer.block_length for check in self._checks.values()))
        self._blank_results = [
            self._judge([*self._checks.values()], [Reading(count)] * len(keys), len(keys), final=True)
            for count in range(blank)
        ]

    def _check_under(self, key: Key, issued: IdList | None, *, list_lost: bool = False) -> Check:
        question = Question(threshold=len(self.keys) / self.alpha, issued=issued, paper=self.paper, list_lost=list_lost)
        return check_for(key, self._readers[_tape_name(key)], question)

    def decoy(self) -> "Detector":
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
        checked = [self.check(content) for content in contents]
        texts = [content for content in checked if isinstance(content, str)]
        from_texts = iter(self._detect_texts(texts))
        windows = [Window.of_tokens(content) for content in checked if not isinstance(content, str)]
        from_tokens = iter(self._detect_windows(dict.fromkeys(self._readers.values(), windows)))
        return [next(from_texts if isinstance(item, str) else from_tokens) for item in checked]

    def stream(self) -> "Stream":
        return Stream(self)

    def pool(self, state: bytes, post: Content) -> tuple[Result, bytes]:
        """Adds a post to one author's evidence. Returns the result over all of their posts so far, and the new state.

        The state starts empty, and stays small. Alpha holds for the author.
        """
        if not self.pools:
            raise ConfigError("pooling needs a weave key; run `blockmark keygen --scheme weave`")
        content, readings = self.check(post), []
        pool = msgspec.msgpack.decode(state, type=Pool) if state else Pool()
        if pool.settings != self._pool_settings:
            pool.keep_only(self._pooling)
        share = pool.share_under(self._pool_settings) / len(self._pooling)
        for key_id, check in self._pooling.items():
            assert check.pooler
            tokens = check.reader.read_whole([content])[0] if isinstance(content, str) else content
            list_share = 0.0 if check.issued is None else pool.share_of_list(key_id, check.issued.digest)
            reading, pool.states[key_id] = check.pooler.pool(pool.states.get(key_id, b""), tokens, list_share)
            pool.evidence[key_id] = max(pool.evidence.get(key_id, 0.0), share * reading.evidence)
            readings.append(msgspec.structs.replace(reading, evidence=pool.evidence[key_id]))
        return self._judge_pool([*self._pooling.values()], readings), msgspec.msgpack.encode(pool)

    def pooled(self, state: bytes) -> list[Result]:
        """Returns a result for each detecting key that has read this author's posts, from the strongest down."""
        pool = msgspec.msgpack.decode(state, type=Pool) if state else Pool()
        readings = [
            (check, msgspec.structs.replace(check.pooler.pooled(pool.states[key_id]), evidence=pool.evidence[key_id]))
            for key_id, check in self._pooling.items()
            if check.pooler and key_id in pool.states
        ]
        readings.sort(key=lambda pair: -pair[1].evidence)
        return [self._judge_pool([check], [reading]) for check, reading in readings]

    def _judge_pool(self, checks: list[Check], readings: list[Reading]) -> Result:
        """A pool's evidence already includes each key's share of alpha, and its spans would point into no text."""
        return msgspec.structs.replace(self._judge(checks, readings, shares=1, final=False), spans=())

    def check(self, content: Content) -> str | Tokens:
        """Raises InputError unless this is a text, or token ids that one of the keys' tokenizers has."""
        return check_content(content, self._vocabulary)

    def _detect_texts(self, texts: list[str]) -> list[Result]:
        if not texts:
            return []
        encoded = {reader: reader.read_whole(texts) for reader in dict.fromkeys(self._readers.values())}
        counts = [np.diff(bounds) for _, bounds in encoded.values()]
        blank = self._blank_results
        results = [blank[count] for count in np.minimum(counts[0], len(blank) - 1).tolist()]
        judged = np.flatnonzero(np.max(counts, 0) >= len(blank)).tolist()
        windows = {
            reader: [_window(reader, texts[index], tokens[bounds[index] : bounds[index + 1]]) for index in judged]
            for reader, (tokens, bounds) in encoded.items()
        }
        for index, result in zip(judged, self._detect_windows(windows), strict=True):
            results[index] = result
        return results

    def _detect_windows(self, windows: dict[Reader, list[Window]]) -> list[Result]:
        checks = list(self._checks.values())
        by_key = [check.scorer.read_whole(windows[check.reader]) for check in checks]
        return [self._judge(checks, readings, len(checks), final=True) for readings in zip(*by_key, strict=True)]

    def open(self) -> Progress:
        """Returns the state of a new stream, for callers that store it themselves. Others use `stream`."""
        tracks: dict[str, Track | None] = {
            key_id: Track(list_digest=_list_digest(check)) for key_id, check in self._checks.items()
        }
        return Progress(tracks, {name: Tape() for name in self._readers})

    def advance(
        self, progress: Progress, piece: Content, *, final: bool = False, kept_lists: Mapping[str, IdList] = _NO_LISTS
    ) -> list[Result]:
        """Adds a piece. Returns a result for each block that it completes, and a last one if `final`.

        A stream keeps the lists that it opened with. `kept_lists` holds, by digest, those that have been replaced.
        Token ids are not held to the keys' vocabulary, which may have shrunk since `check` accepted them.
        """
        self._extend_tapes(progress, piece if is_checked(piece) else check_content(piece, NO_TOKEN), final)
        # A key that has been revoked since the stream opened keeps its share of alpha, and adds nothing.
        for key_id in progress.tracks.keys() - self._checks.keys():
            progress.tracks[key_id] = None
        live = [
            (self._opening_check(key_id, track, kept_lists), track)
            for key_id, track in progress.tracks.items()
            if track
        ]
        shares = len(progress.tracks)
        latest = [track.reading for _, track in live]
        fresh = [self._read(check, track, progress, final) for check, track in live]
        if not final and not any(fresh):
            return []
        for name, tape in progress.tapes.items():
            needs = (track.needs_from for check, track in live if _tape_name(check.key) == name)
            tape.forget_before(min(needs, default=tape.count))
        checks = [check for check, _ in live]
        last = [readings.pop() for readings in fresh] if final else []
        # Keys may have blocks of different lengths. One's block is worth an update if it changes the result.
        by_end = [{reading.tokens: reading for reading in readings} for readings in fresh]
        previous = self._judge(checks, latest, shares, final=False) if len(checks) > 1 else None
        results = []
        for end in sorted({end for readings in by_end for end in readings}):
            latest = [readings.get(end, old) for readings, old in zip(by_end, latest, strict=True)]
            if (result := self._judge(checks, latest, shares, final=False)) != previous:
                results.append(previous := result)
        if final:
            results.append(self._judge(checks, last, shares, final=True))
        return results

    def _opening_check(self, key_id: str, track: Track, kept_lists: Mapping[str, IdList]) -> Check:
        """Returns a key's check under the list that a stream opened with."""
        current, digest = self._checks[key_id], track.list_digest
        if digest == _list_digest(current):
            return current
        if not digest:
            return self._check_under(current.key, None)
        issued = self.lists.get(digest) or kept_lists.get(digest)
        check = self._check_under(current.key, issued, list_lost=issued is None)
        if issued is not None and not issued.is_short:
            self._kept_checks.add(check)
        return check

    def _extend_tapes(self, progress: Progress, piece: str | Tokens, final: bool) -> None:
        progress.expect(piece)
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
    def _read(check: Check, track: Track, progress: Progress, final: bool) -> list[Reading]:
        tape = progress.tapes[_tape_name(check.key)]
        if not final and tape.count // check.scorer.block_length == track.reading.blocks:
            return []
        window = tape.window("text" if progress.is_text else "tokens")
        readings, track.state, track.needs_from = check.scorer.read(track.state, window, final=final)
        if check.list_lost:
            readings = [_no_weaker_than(track.reading, reading) for reading in readings]
        track.reading = readings[-1]
        return readings

    def _judge(self, checks: list[Check], readings: Sequence[Reading], shares: int, *, final: bool) -> Result:
        """Joins the keys' readings.

        Each key has an equal share of alpha, so the p-value is that of the strongest, times their number.
        """
        strongest, lead, leader, long_enough = 0.0, readings[0] if readings else Reading(), 0, not readings
        for index, reading in enumerate(readings):
            strongest = max(strongest, reading.evidence)
            long_enough |= reading.tokens >= checks[index].scorer.shortest
            if reading.spans and (reading.evidence > lead.evidence or not lead.spans):
                lead, leader = reading, index
        p_value = float(f"{shares / strongest:.4g}") if strongest > shares else 1.0
        flagged = self.paper.accepts(lead.blocks_matched, lead.blocks) if self.paper else p_value <= self.alpha
        verdict: Verdict = "pending" if not final else "not_detected" if long_enough else "too_short"
        check = checks[leader] if flagged else None
        payload = self._nameable(check, lead) if check else None
        return Result(
            final=final,
            verdict="watermarked" if check else verdict,
            p_value=p_value,
            tokens=lead.tokens,
            key_id=check.key.id if check else None,
            scheme=check.key.scheme.name if check else None,
            payload=payload,
            payload_confidence=None if payload is None else lead.payload_confidence,
            label=self._issued.label(check.key.issuer, payload) if check and payload is not None else None,
            blocks=lead.blocks,
            blocks_matched=lead.blocks_matched,
            match_ratio=round(lead.blocks_matched / lead.blocks, 4) if lead.blocks else None,
            block_map=lead.block_map or "0" * min(lead.blocks, BLOCK_MAP_LENGTH),
            spans=lead.spans if check else (),
            issuer=check.key.issuer if check else None,
        )

    def _nameable(self, check: Check, reading: Reading) -> int | None:
        """Returns the reading's payload, unless the issuer's list and the text's opening list both lack it."""
        if reading.payload is None:
            return None
        payload = int(reading.payload)
        if self._issued.lacks(check.key.issuer, payload) and (check.issued is None or payload not in check.issued):
            return None
        return payload


def _tape_name(key: Key) -> str:
    """Keys share a text's tokens only if their tokenizers have one vocabulary and split text alike."""
    return key.tokenizer.fingerprint + (key.tokenizer.splitting or "")


def _list_digest(check: Check) -> str:
    return "" if check.issued is None else check.issued.digest


def _digest_of(pooling: dict[str, Check]) -> bytes:
    """Sums up what a pool's whole evidence depends on: the keys, and which of them split their prior with a list."""
    with_lists = sorted(key_id for key_id, check in pooling.items() if check.uses_list)
    return hashlib.sha256((repr(sorted(pooling)) + "".join(with_lists)).encode()).digest()[:8]


def _no_weaker_than(earlier: Reading, reading: Reading) -> Reading:
    """Keeps what a stream had shown with its list's help, until the blind half of the prior shows more."""
    if reading.evidence >= earlier.evidence:
        return reading
    block_map = (earlier.block_map + "0" * (reading.blocks - earlier.blocks))[-BLOCK_MAP_LENGTH:]
    return msgspec.structs.replace(
        earlier, tokens=reading.tokens, blocks=reading.blocks, block_map=block_map if earlier.block_map else ""
    )


def _window(reader: Reader, text: str, tokens: Tokens) -> Window:
    return Window(tokens, 0, Locator(reader, text, len(tokens)), "text")


class Stream:
    """One text that arrives in pieces, in order. The final result does not depend on how it was cut."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._progress = detector.open()
        self.result = UNREAD
        """The result as of the last completed block."""

    def feed(self, piece: Content) -> Result:
        """Adds the next characters or token ids, and returns `result`."""
        if self.result.final:
            raise InputError("stream_closed", "the stream is closed")
        if results := self._detector.advance(self._progress, self._detector.check(piece)):
            self.result = results[-1]
        return self.result

    def close(self) -> Result:
        if not self.result.final:
            self.result = self._detector.advance(self._progress, "", final=True)[-1]
        return self.result
