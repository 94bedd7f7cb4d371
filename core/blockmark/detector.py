"""Scores whole texts and streams under every key of a keyring."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from blockmark.errors import ConfigError, InputError
from blockmark.issued import Issued, Payloads, ids_in
from blockmark.keys import Key, Keyring
from blockmark.progress import Pool, Progress, Tape, Track
from blockmark.result import Result, Verdict
from blockmark.schemes.base import BLOCK_MAP_LENGTH, PoolingScorer, Question, Reading, Scorer, Window
from blockmark.schemes.paper_rule import PaperRule
from blockmark.text.reader import Locator, Reader, reader_for
from blockmark.text.tokenizer import Tokens, find_tokenizer

DEFAULT_ALPHA = 1e-6
MIN_ALPHA = 1e-30
# In characters or tokens. The longest novels have under 10 million characters.
MAX_CONTENT = 1 << 24

Content = str | Sequence[int] | Tokens
Rule = Literal["calibrated", "paper"] | PaperRule


class _Check(NamedTuple):
    key: Key
    reader: Reader
    scorer: Scorer
    pooler: PoolingScorer | None


# Shared between detectors, so that the streams which opened with earlier lists do not suffer from each reload.
@functools.lru_cache(maxsize=128)
def _check_for(key: Key, reader: Reader, threshold: float, searched: bytes, paper: PaperRule | None) -> _Check:
    scorer = key.scheme.scorer(key.secret, reader.tokenizer, Question(threshold, ids_in(searched), paper))
    return _Check(key, reader, scorer, scorer if isinstance(scorer, PoolingScorer) else None)


class Detector:
    """Flags a text that was written without the keys with probability at most `alpha`.

    `payloads` are the ids that were issued, or a mapping from them to labels; without them every id is considered.
    `tokenizers` are folders with copies of the keys' tokenizers, for a machine that lacks the ones which they name.
    """

    def __init__(
        self,
        keyring: Keyring,
        *,
        alpha: float = DEFAULT_ALPHA,
        payloads: Payloads | None = None,
        rule: Rule = "calibrated",
        tokenizers: Sequence[str] = (),
    ) -> None:
        keys = keyring.detecting_keys()[::-1]
        if not keys:
            raise ConfigError("the keyring has no key that detects; run `blockmark keygen`")
        if not MIN_ALPHA <= alpha < 1:
            raise ConfigError(f"alpha must be at least {MIN_ALPHA:g} and below 1, not {alpha}")
        if rule not in ("calibrated", "paper") and not isinstance(rule, PaperRule):
            raise ConfigError(f"rule must be calibrated or paper, not {rule!r}")
        self.keys = keys
        self.alpha = alpha
        self.paper = PaperRule() if rule == "paper" else rule if isinstance(rule, PaperRule) else None
        """None under the calibrated rule."""
        self._issued = Issued(payloads, keyring.keys)
        self._readers = {
            key.tokenizer.fingerprint: reader_for(find_tokenizer(key.tokenizer, tokenizers)) for key in keys
        }
        self._checks = self._checks_for(self._issued.searched)
        pooling = sorted(key for key, check in self._checks.items() if check.pooler)
        self._pool_settings = hashlib.sha256(repr(pooling).encode() + self._issued.searched).digest()[:8]
        self.pools = bool(pooling)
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

    def _checks_for(self, searched: bytes) -> dict[str, _Check]:
        question = (len(self.keys) / self.alpha, searched, self.paper)
        return {key.id: _check_for(key, self._readers[key.tokenizer.fingerprint], *question) for key in self.keys}

    def detect(self, content: Content) -> Result:
        """The result for one text, or for its token ids."""
        return self.detect_batch([content])[0]

    def detect_batch(self, contents: Iterable[Content]) -> list[Result]:
        if isinstance(contents, str):
            raise InputError("bad_content", "detect_batch takes a list of texts; use detect for one")
        checked = [self.check(content) for content in contents]
        texts = [content for content in checked if isinstance(content, str)]
        from_texts = iter(self._detect_texts(texts))
        windows = [Window(content, 0, int) for content in checked if not isinstance(content, str)]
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
        content, checks, readings = self.check(post), [], []
        old = msgspec.msgpack.decode(state, type=Pool) if state else Pool()
        share = old.share_under(self._pool_settings) / sum(bool(check.pooler) for check in self._checks.values())
        new = Pool(old.settings, old.changes)
        for key, check in self._checks.items():
            if check.pooler:
                tokens = check.reader.read_whole([content])[0] if isinstance(content, str) else content
                reading, new.states[key] = check.pooler.pool(old.states.get(key, b""), tokens)
                new.evidence[key] = max(old.evidence.get(key, 0.0), share * reading.evidence)
                checks.append(check)
                readings.append(msgspec.structs.replace(reading, evidence=new.evidence[key]))
        result = self._judge(checks, readings, 1, final=False)
        return msgspec.structs.replace(result, spans=()), msgspec.msgpack.encode(new)

    def check(self, content: Content) -> str | Tokens:
        """Raises InputError unless this is a text or token ids that can be scored."""
        if isinstance(content, bytes | bytearray) or not hasattr(content, "__len__"):
            raise InputError("bad_content", f"expected a string or token ids, not {type(content).__name__}")
        if len(content) > MAX_CONTENT:
            raise InputError("too_large", f"{len(content)} characters or tokens exceed the limit of {MAX_CONTENT}")
        if isinstance(content, str):
            return content
        try:
            tokens = np.asarray(content)
        except ValueError:  # ragged
            tokens = np.array(None)
        whole = tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size)
        # As unsigned numbers, negative ids are too large as well.
        unsigned = tokens.astype(np.uint64) if whole and tokens.dtype.kind != "u" else tokens
        if not whole or (len(tokens) and unsigned[unsigned.argmax()] >= self._vocabulary):
            raise InputError("bad_tokens", f"tokens must be a flat list of ids from 0 to {self._vocabulary - 1}")
        return tokens.astype(np.uint32)

    def _detect_texts(self, texts: list[str]) -> list[Result]:
        if not texts:
            return []
        encoded = {reader: reader.read_whole(texts) for reader in self._readers.values()}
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
        """The state of a new stream, for callers that store it themselves. Others use `stream`."""
        tracks: dict[str, Track | None] = {key: Track() for key in self._checks}
        return Progress(tracks, {name: Tape() for name in self._readers}, self._issued.searched)

    def advance(self, progress: Progress, piece: Content, *, final: bool = False) -> list[Result]:
        """Adds a piece. Returns a result for each block that it completes, and a last one if `final`."""
        self._extend_tapes(progress, self.check(piece), final)
        # A key that has been revoked since the stream opened keeps its share of alpha, and adds nothing.
        for key in progress.tracks.keys() - self._checks.keys():
            progress.tracks[key] = None
        own = self._checks if progress.searched == self._issued.searched else self._checks_for(progress.searched)
        live = [(own[key], track) for key, track in progress.tracks.items() if track]
        shares = len(progress.tracks)
        latest = [track.reading for _, track in live]
        fresh = [self._read(check, track, progress, final) for check, track in live]
        if not final and not any(fresh):
            return []
        for name, tape in progress.tapes.items():
            needs = (track.needs_from for check, track in live if check.key.tokenizer.fingerprint == name)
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
    def _read(check: _Check, track: Track, progress: Progress, final: bool) -> list[Reading]:
        tape = progress.tapes[check.key.tokenizer.fingerprint]
        if not final and tape.count // check.scorer.block_length == track.reading.blocks:
            return []
        readings, track.state, track.needs_from = check.scorer.read(track.state, tape.window(), final=final)
        track.reading = readings[-1]
        return readings

    def _judge(self, checks: list[_Check], readings: Sequence[Reading], shares: int, *, final: bool) -> Result:
        """Each key has an equal share of alpha, so the p-value is that of the strongest, times their number."""
        strongest, lead, leader, long_enough = 0.0, readings[0] if readings else Reading(), 0, not readings
        for index, reading in enumerate(readings):
            strongest = max(strongest, reading.evidence)
            long_enough |= reading.tokens >= checks[index].scorer.shortest
            if reading.spans and (reading.evidence > lead.evidence or not lead.spans):
                lead, leader = reading, index
        p_value = float(f"{shares / strongest:.4g}") if strongest > shares else 1.0
        flagged = self.paper.accepts(lead.blocks_matched, lead.blocks) if self.paper else p_value <= self.alpha
        verdict: Verdict = "pending" if not final else "not_detected" if long_enough else "too_short"
        key = checks[leader].key if flagged else None
        payload = int(lead.payload) if key and lead.payload and not self._issued.withholds(int(lead.payload)) else None
        return Result(
            final,
            "watermarked" if key else verdict,
            p_value,
            lead.tokens,
            key.id if key else None,
            key.scheme.name if key else None,
            payload,
            None if payload is None else lead.payload_confidence,
            None if payload is None else self._issued.labels.get(payload),
            lead.blocks,
            lead.blocks_matched,
            round(lead.blocks_matched / lead.blocks, 4) if lead.blocks else None,
            lead.block_map or "0" * min(lead.blocks, BLOCK_MAP_LENGTH),
            lead.spans if key else (),
        )


def _window(reader: Reader, text: str, tokens: Tokens) -> Window:
    return Window(tokens, 0, Locator(reader, text, len(tokens)))


class Stream:
    """One text that arrives in pieces, in order. The final result does not depend on how it was cut."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._progress = detector.open()
        self.result = Result(False, "pending", 1.0, 0, None, None, None, None, None, 0, 0, None, "", ())
        """The result as of the last completed block."""

    def feed(self, piece: Content) -> Result:
        """Adds the next characters or token ids, and returns `result`."""
        if self.result.final:
            raise InputError("stream_closed", "the stream is closed")
        self.result = [self.result, *self._detector.advance(self._progress, piece)][-1]
        return self.result

    def close(self) -> Result:
        if not self.result.final:
            self.result = self._detector.advance(self._progress, "", final=True)[-1]
        return self.result
