"""Scores whole texts and streams under every key of a keyring."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from blockmark.errors import ConfigError, InputError
from blockmark.keys import Key, Keyring
from blockmark.progress import Progress, Tape, Track
from blockmark.result import Result, Verdict
from blockmark.schemes.base import BLOCK_MAP_LENGTH, PoolingScorer, Question, Reading, Rule, Scorer, Window
from blockmark.text.reader import Cursor, Reader, reader_for
from blockmark.text.tokenizer import Tokens, find_tokenizer

DEFAULT_ALPHA = 1e-6
MIN_ALPHA = 1e-30
# In characters or tokens. The longest novels have under 10 million characters.
MAX_CONTENT = 1 << 24

Content = str | Sequence[int] | Tokens


class _Check(NamedTuple):
    key: Key
    reader: Reader
    scorer: Scorer
    pooler: PoolingScorer | None


class Detector:
    """Flags a text that was written without the keys with probability at most `alpha`.

    `payloads` are the ids that were issued; without them every id is considered. `tokenizers` are folders
    with copies of the keys' tokenizers, for a machine that lacks the ones which the keys name.
    """

    def __init__(
        self,
        keyring: Keyring,
        *,
        alpha: float = DEFAULT_ALPHA,
        payloads: Iterable[int] | None = None,
        rule: Rule = "calibrated",
        tokenizers: Sequence[str] = (),
    ) -> None:
        keys = keyring.detecting_keys()[::-1]
        if not keys:
            raise ConfigError("the keyring has no key that detects; run `blockmark keygen`")
        if not MIN_ALPHA <= alpha < 1:
            raise ConfigError(f"alpha must be at least {MIN_ALPHA:g} and below 1, not {alpha}")
        if rule not in ("calibrated", "paper"):
            raise ConfigError(f"rule must be calibrated or paper, not {rule!r}")
        issued = None
        if payloads is not None:
            issued = set(map(max(keys, key=lambda key: key.scheme.payload_count).check_payload, payloads))
            if not issued:
                raise ConfigError("the list of issued payloads is empty; leave it out to consider every id")
        self.keys = keys
        self.alpha = alpha
        self.rule = rule
        question = Question(len(keys) / alpha, issued, rule)
        self._checks: dict[str, _Check] = {}
        self._readers: dict[str, Reader] = {}
        for key in keys:
            fingerprint = key.tokenizer.fingerprint
            if fingerprint not in self._readers:
                self._readers[fingerprint] = reader_for(find_tokenizer(key.tokenizer, tokenizers))
            reader = self._readers[fingerprint]
            scorer = key.scheme.scorer(key.secret, reader.tokenizer, question)
            self._checks[key.id] = _Check(key, reader, scorer, scorer if isinstance(scorer, PoolingScorer) else None)
        self.pools = any(check.pooler for check in self._checks.values())
        """Whether `pool` can be used."""
        self._vocabulary = max(reader.tokenizer.size for reader in self._readers.values())
        self.shortest = min(check.scorer.shortest for check in self._checks.values())
        """The fewest tokens in which a mark can be found."""
        # Most real posts are too short to hold any evidence, and their result depends on their length alone.
        blank = min(self.shortest, *(check.scorer.block_length for check in self._checks.values()))
        self._blank_results = [self._judge_whole([Reading(tokens=count)] * len(keys)) for count in range(blank)]

    def detect(self, content: Content) -> Result:
        """The result for one text, or for its token ids."""
        return self.detect_batch([content])[0]

    def detect_batch(self, contents: Iterable[Content]) -> list[Result]:
        if isinstance(contents, str):
            raise InputError("bad_content", "detect_batch takes a list of texts; use detect for one")
        checked = [self.check(content) for content in contents]
        texts = [content for content in checked if isinstance(content, str)]
        from_texts = iter(self._detect_texts(texts))
        return [next(from_texts) if isinstance(item, str) else self._detect_tokens(item) for item in checked]

    def stream(self) -> "Stream":
        return Stream(self)

    def pool(self, states: dict[str, bytes], post: Content) -> Result:
        """Adds a post to one author's evidence, and returns the result over all of their posts so far.

        `states` starts empty, is updated in place, and stays small. Alpha then holds for the author.
        """
        content, checks, readings = self.check(post), [], []
        for check in self._checks.values():
            if check.pooler:
                tokens = check.reader.read_whole([content])[0] if isinstance(content, str) else content
                reading, states[check.key.id] = check.pooler.pool(states.get(check.key.id, b""), tokens)
                checks.append(check)
                readings.append(reading)
        if not checks:
            raise ConfigError("pooling needs a weave key; run `blockmark keygen --scheme weave`")
        return msgspec.structs.replace(self._judge(checks, readings, len(checks), final=False), spans=())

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
        if not whole or tokens.astype(np.uint64).max(initial=0) >= self._vocabulary:
            raise InputError("bad_tokens", f"tokens must be a flat list of ids from 0 to {self._vocabulary - 1}")
        # Read-only, like the tokenizer's output, so that the kernels are compiled for one type.
        checked = tokens.astype(np.uint32)
        checked.setflags(write=False)
        return checked

    def _detect_texts(self, texts: list[str]) -> list[Result]:
        encoded = {reader: reader.read_whole(texts) for reader in self._readers.values()}
        counts = [np.diff(bounds) for _, bounds in encoded.values()]
        blank = self._blank_results
        results = []
        for index, (count, most) in enumerate(zip(counts[0].tolist(), np.max(counts, 0).tolist(), strict=True)):
            if most < len(blank):
                results.append(blank[count])
                continue
            windows = {}
            for reader, (tokens, bounds) in encoded.items():
                own = tokens[bounds[index] : bounds[index + 1]]
                windows[reader] = Window(own, 0, _locator(reader, texts[index], len(own)))
            readings = [check.scorer.read_whole(windows[check.reader]) for check in self._checks.values()]
            results.append(self._judge_whole(readings))
        return results

    def _detect_tokens(self, tokens: Tokens) -> Result:
        window = Window(tokens, 0, int)
        return self._judge_whole([check.scorer.read_whole(window) for check in self._checks.values()])

    def open(self) -> Progress:
        """The state of a new stream, for callers that store it themselves. Others use `stream`."""
        return Progress({key: Track() for key in self._checks}, {name: Tape() for name in self._readers})

    def advance(self, progress: Progress, piece: Content, *, final: bool = False) -> list[Result]:
        """Adds a piece. Returns a result for each block that it completes, and a last one if `final`."""
        self._extend_tapes(progress, self.check(piece), final)
        # A key that has been revoked since the stream opened keeps its share of alpha, and adds nothing.
        for key in progress.tracks.keys() - self._checks.keys():
            progress.tracks[key] = None
        live = [(self._checks[key], track) for key, track in progress.tracks.items() if track]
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
        by_block = [{reading.blocks: reading for reading in readings} for readings in fresh]
        reported = max((reading.blocks for reading in latest), default=0)
        results = []
        for block in sorted({block for readings in by_block for block in readings}):
            latest = [readings.get(block, old) for readings, old in zip(by_block, latest, strict=True)]
            if block > reported:
                results.append(self._judge(checks, latest, shares, final=False))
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

    def _judge_whole(self, readings: list[Reading]) -> Result:
        return self._judge(list(self._checks.values()), readings, len(readings), final=True)

    def _judge(self, checks: list[_Check], readings: list[Reading], shares: int, *, final: bool) -> Result:
        """Each key has an equal share of alpha, so the p-value is that of the strongest, times their number."""
        strongest, lead, leader, long_enough = 0.0, readings[0] if readings else Reading(), 0, not readings
        for index, reading in enumerate(readings):
            strongest = max(strongest, reading.evidence)
            long_enough |= reading.tokens >= checks[index].scorer.shortest
            if reading.spans and (reading.evidence > lead.evidence or not lead.spans):
                lead, leader = reading, index
        p_value = float(f"{shares / strongest:.4g}") if strongest > shares else 1.0
        flagged = p_value <= self.alpha if self.rule == "calibrated" else lead.blocks_matched > 0
        verdict: Verdict = "pending" if not final else "not_detected" if long_enough else "too_short"
        key = checks[leader].key if flagged else None
        return Result(
            final,
            "watermarked" if key else verdict,
            p_value,
            lead.tokens,
            key.id if key else None,
            key.scheme.name if key else None,
            lead.payload if key else None,
            lead.payload_confidence if key else None,
            lead.blocks,
            lead.blocks_matched,
            round(lead.blocks_matched / lead.blocks, 4) if lead.blocks else None,
            lead.block_map or "0" * min(lead.blocks, BLOCK_MAP_LENGTH),
            lead.spans if key else (),
        )


def _locator(reader: Reader, text: str, count: int) -> Callable[[int], int]:
    """Finds tokens in a whole text. Only a mark that starts or ends inside the text pays for this."""
    ends = None

    def locate(token: int) -> int:
        nonlocal ends
        if token in (0, count):
            return len(text) if token else 0
        if ends is None:
            ends = reader.read(Cursor(), text, final=True)[1]
        return int(ends[token - 1])

    return locate


class Stream:
    """One text that arrives in pieces, in order. The final result does not depend on how it was cut."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._progress = detector.open()
        self.result = Result(False, "pending", 1.0, 0, None, None, None, None, 0, 0, None, "", ())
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
