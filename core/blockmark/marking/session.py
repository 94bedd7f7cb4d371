"""Marks one request, whatever engine runs the model."""

import functools
import hashlib
import math
import secrets
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from blockmark.errors import ConfigError
from blockmark.keys import Key, Keyring
from blockmark.marking import biasing
from blockmark.marking.biasing import Array
from blockmark.marking.growing import GrowingText
from blockmark.marking.history import History
from blockmark.marking.picking import Turns, catch_up
from blockmark.marking.recording import Recording
from blockmark.schemes import has_marker
from blockmark.schemes.base import DRAW_BITS, BiasMarker, Marker, SamplingMarker
from blockmark.text.reader import Reader, reader_for
from blockmark.text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer

if TYPE_CHECKING:
    from blockmark.ledger import Ledger
    from blockmark.marking.recent import RecentTexts

NO_DISTRIBUTION = "the model gave NaN logits or ruled out every token; try it in float32"


class Mark:
    """Holds what all requests under one key and model share.

    `tokenizer` is the model's, and `reader` reads text as the key's detectors do.
    """

    def __init__(self, marker: Marker, *, key_id: str, tokenizer: Tokenizer, reader: Reader) -> None:
        self.key_id = key_id
        self.tokenizer = tokenizer
        self.reader = reader
        self.biaser: BiasMarker | None = marker if isinstance(marker, BiasMarker) else None
        self.sampler: SamplingMarker | None = None if isinstance(marker, BiasMarker) else marker

    def new_history(self, payload: int, seed: int | None) -> History:
        if self.sampler is None:
            return GrowingText(self.tokenizer, self.reader)
        from blockmark.marking.recent import NO_TEXT  # it imports Numba, which takes half a second

        randomness = secrets.token_bytes() if seed is None else hashlib.sha256(str(seed).encode()).digest()
        return Turns(self.sampler.first_turn(payload, randomness), NO_TEXT)

    @functools.cached_property
    def recent_texts(self) -> RecentTexts:
        from blockmark.marking.recent import recent_texts_for

        return recent_texts_for(self.tokenizer, self.reader)


@functools.lru_cache(maxsize=16)
def mark_for(key: Key, tokenizer: Tokenizer) -> Mark:
    if not has_marker(key.scheme):
        raise ConfigError(f"key {key.id} only reads marks")
    reader = reader_for(find_tokenizer(key.tokenizer, [tokenizer.ref.name]), key.scheme.form)
    return Mark(key.scheme.marker(key.secret, tokenizer), key_id=key.id, tokenizer=tokenizer, reader=reader)


class Session:
    """Marks one generation. Given its tokens so far and the next logits, it returns a token or a bias.

    An answer depends only on the call's arguments and on what the session was created with. Calls are quickest when
    each one's tokens extend the last one's. Any other tokens, as after a preemption or a rejected draft, are replayed.

        session = Session.create(keyring, 7, tokenizer="openai-community/gpt2")
        if session.picks:
            token = session.pick(tokens, final_logits)
        else:
            logits += session.bias(tokens, logits)
    """

    def __init__(
        self,
        mark: Mark,
        payload: int,
        *,
        temperature: float = 1.0,
        end_tokens: Iterable[int] = (),
        seed: int | None = None,
        recording: Recording | None = None,
    ) -> None:
        _check_temperature(mark, temperature)
        self.key_id = mark.key_id
        self.payload = payload
        self.picks = mark.sampler is not None
        """Whether the mark is written with `pick`. Otherwise it is written with `bias`."""
        # The rest serves this package's adapters, which mark many sessions at once.
        self.mark, self.recording = mark, recording
        self.temperature = float(temperature)
        self.end_tokens = [int(token) for token in end_tokens]
        self.history = mark.new_history(payload, seed)

    @classmethod
    def create(
        cls,
        keyring: Keyring,
        payload: int = 0,
        *,
        tokenizer: str,
        temperature: float = 1.0,
        end_tokens: Iterable[int] = (),
        seed: int | None = None,
        account: str | None = None,
        ledger: Ledger | None = None,
        model: str | None = None,
    ) -> Self:
        """Starts a session under the newest active key for `tokenizer`, the model's folder or hub name.

        `temperature` is the request's, with 0 for any greedy decoding. `end_tokens` are those that end its text.
        `seed` makes `pick` repeatable, and fixes the salt. With a `ledger`, an `account` may take the payload's place,
        and the generation gets a receipt. That names the `model`, or else the tokenizer.
        """
        if account is not None and (ledger is None or payload):
            raise ConfigError("an account needs a ledger, and takes the place of a payload")
        loaded = load_tokenizer(tokenizer)
        key = keyring.marking_key(loaded.ref.fingerprint)
        mark, payload, recording = mark_for(key, loaded), key.check_payload(payload), None
        _check_temperature(mark, temperature)  # before an account is given an id
        if ledger:
            recording = Recording(ledger, key, loaded, account=account, payload=payload, model=model or tokenizer)
            payload = recording.payload
        return cls(mark, payload, temperature=temperature, end_tokens=end_tokens, seed=seed, recording=recording)

    def pick(self, tokens: ArrayLike, logits: ArrayLike, *, candidates: ArrayLike | None = None) -> int:
        """Draws the token that follows `tokens`, which are the generated ones without the prompt.

        `logits` are final: the temperature and all filters have been applied. There is one for each token of the
        vocabulary, or for each of `candidates`. Over keys, every token keeps its probability.
        """
        logits, offered = _as_rows(logits, candidates)
        possible = (logits != -np.inf).nonzero()[0]
        totals = np.exp(logits[possible] - logits.max()).cumsum(dtype=np.float64)
        self.history.follow(_as_tokens(tokens))
        picking = Picking([self])
        drawn = totals.searchsorted(picking.numbers[:, :, 0] * (totals[-1] / 2**DRAW_BITS), side="right")
        return int(picking.choose(offered[possible[drawn]].astype(np.int32))[0])

    def bias(self, tokens: ArrayLike, logits: ArrayLike, *, candidates: ArrayLike | None = None) -> NDArray[np.float32]:
        """Returns what to add to the logits that follow `tokens`, which are the generated ones without the prompt.

        `logits` come after penalties and constraints, but before temperature, top-k and top-p. Those would often
        leave no second token to prefer. There is one for each token of the vocabulary, or for each of `candidates`.
        """
        logits, offered = _as_rows(logits, candidates)
        self.history.follow(_as_tokens(tokens))
        favoured = np.unpackbits(self.favoured(), bitorder="little").view(np.bool_).take(offered[None], mode="clip")
        ends = [int(place) for token in self.end_tokens for place in np.flatnonzero(offered == token)]
        temperature, padding = np.full((1, 1), self.temperature, np.float32), offered >= self.mark.tokenizer.size
        with np.errstate(over="ignore", invalid="ignore"):  # tokens that are ruled out have no finite logit
            return np.asarray(bias_for(np, self, favoured, logits[None], temperature, padding, ends)[0])

    def favoured(self) -> NDArray[np.uint8]:
        """Returns a bit for each token, which is set if it would carry the mark after the history."""
        biaser, text = self.mark.biaser, self.history
        if biaser is None or not isinstance(text, GrowingText):
            raise ConfigError(f"key {self.key_id} marks by drawing the token: call `pick`, not `bias`")
        if self.recording:
            self.recording.note(text.written)
        return biaser.favoured(self.payload, *text.end())

    def finish(self, tokens: ArrayLike) -> None:
        """Gives the ledger, if there is one, the receipt for these generated tokens. It does not wait for that.

        Only the first call counts. A session that is dropped without one records the last tokens that it knew.
        """
        if self.recording:
            self.recording.finish(_as_tokens(tokens).tolist())

    def copy(self) -> Self:
        """Returns an independent session in the same state, for trying a draft without a replay afterwards."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), history=self.history.copy())
        return other

    __copy__ = copy

    def __deepcopy__(self, _memo: object) -> Self:
        return self.copy()


class Picking:
    """One step of some sessions under one key. The caller turns `numbers` into draws, and `choose` picks among them."""

    def __init__(self, sessions: Sequence[Session]) -> None:
        marker = sessions[0].mark.sampler
        if marker is None:
            raise ConfigError(f"key {sessions[0].key_id} marks by adding to the logits: call `bias`, not `pick`")
        self._sessions, self._marker = sessions, marker
        histories = cast("list[Turns]", [session.history for session in sessions])
        catch_up(histories, marker, sessions[0].mark.recent_texts)
        self._turns = [history.turn for history in histories]
        self._unused = [history.unused for history in histories]
        self.numbers = marker.random_numbers(self._turns)

    def choose(self, draws: NDArray[np.int32]) -> NDArray[np.int32]:
        picks = self._marker.pick(self._turns, self._unused, draws)
        if self._sessions[0].recording:
            surprises = -np.log((draws == picks[:, None]).mean(axis=1))
            for session, token, surprise in zip(self._sessions, picks.tolist(), surprises.tolist(), strict=True):
                if session.recording:
                    session.recording.note(session.history.written, token, surprise)
        return picks


def bias_for(
    xp: ModuleType, first: Session, favoured: Array, logits: Array, temperatures: Array, padding: Array, ends: list[int]
) -> Array:
    """Returns the bias of some rows under the `first` one's key. The columns `padding` stand for no token."""
    assert first.mark.biaser is not None
    bias = biasing.favour(xp, favoured, first.mark.biaser.delta, temperatures)
    bias[:, padding] = -math.inf
    biasing.spare_forced_tokens(xp, bias, logits)
    biasing.keep_chance_of_ending(xp, bias, logits, ends, temperatures)
    return bias


def _check_temperature(mark: Mark, temperature: float) -> None:
    if not 0 <= temperature < math.inf:
        raise ConfigError(f"temperature must be 0 or more, not {temperature}")
    if mark.sampler and temperature == 0:
        raise ConfigError(
            f"greedy decoding cannot carry the mark of key {mark.key_id}, which lives in the sampler's choices; "
            "sample with a temperature above 0 and a top-k other than 1, or use a block or codebook key"
        )


def _as_tokens(tokens: ArrayLike) -> NDArray[np.int64]:
    written = np.array(tokens, np.int64)
    if written.ndim != 1:
        raise ConfigError(f"tokens must be one row of ids, not an array of shape {written.shape}")
    return written


def _as_rows(logits: ArrayLike, candidates: ArrayLike | None) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    row = np.asarray(logits, np.float32)
    if row.ndim != 1:
        raise ConfigError(f"logits must be one row of numbers, not an array of shape {row.shape}")
    ids = np.arange(len(row)) if candidates is None else np.asarray(candidates, np.intp)
    if ids.shape != row.shape:
        raise ConfigError(f"got {len(row)} logits for candidates of shape {ids.shape}; give one for each")
    if not math.isfinite(row.max(initial=-np.inf)):
        raise ConfigError(NO_DISTRIBUTION)
    return row, ids
