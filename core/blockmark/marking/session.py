"""Marks one request, whatever engine runs the model."""

import copy
import functools
import math
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from blockmark.errors import ConfigError
from blockmark.keys import Key, Keyring
from blockmark.marking import biasing
from blockmark.marking.biasing import Logits
from blockmark.marking.growing import GrowingText
from blockmark.marking.recording import Recording
from blockmark.schemes.base import BiasMarker, Context, Marker, SamplingMarker, Turn
from blockmark.text.reader import Reader, reader_for
from blockmark.text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer

if TYPE_CHECKING:
    from blockmark.ledger import Ledger

# The position whose random numbers give a text its salt.
_BEFORE_TEXT = (1 << 63) - 1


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


@functools.lru_cache(maxsize=16)
def _mark_for(key: Key, tokenizer: Tokenizer) -> Mark:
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
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ConfigError(f"temperature must be 0 or more, not {temperature}")
        if mark.sampler and temperature == 0:
            raise ConfigError(
                f"greedy decoding cannot carry the mark of key {mark.key_id}, which lives in the sampler's choices; "
                "sample with a temperature above 0 and a top-k other than 1, or use a block or codebook key"
            )
        self.key_id = mark.key_id
        self.payload = payload
        self.picks = mark.sampler is not None
        """Whether the mark is written with `pick`. Otherwise it is written with `bias`."""
        self._mark = mark
        self._temperature = float(temperature)
        self._end_tokens = np.fromiter(end_tokens, np.intp)
        self._randomness = _Randomness(secrets.randbits(128) if seed is None else seed)
        self._history = self._new_history()
        self._recording: Recording | None = None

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
        mark = _mark_for(key, loaded)
        session = cls(mark, key.check_payload(payload), temperature=temperature, end_tokens=end_tokens, seed=seed)
        if ledger:
            recording = Recording(
                ledger, key, loaded, account=account, payload=session.payload, model=model or tokenizer
            )
            session._recording, session.payload = recording, recording.payload
        return session

    def pick(self, tokens: ArrayLike, logits: ArrayLike, *, candidates: ArrayLike | None = None) -> int:
        """Draws the token that follows `tokens`, which are the generated ones without the prompt.

        `logits` are final: the temperature and all filters have been applied. There is one for each token of the
        vocabulary, or for each of `candidates`. Over keys, every token keeps its probability.
        """
        sampler = self._mark.sampler
        if sampler is None:
            raise ConfigError(f"key {self.key_id} marks by adding to the logits: call `bias`, not `pick`")
        logits, candidates = _as_rows(logits, candidates)
        possible = (logits != -np.inf).nonzero()[0]
        offered = possible if candidates is None else candidates[possible]
        logits = logits.take(possible)
        logits -= logits[_place_of_best(logits)]
        chances = np.exp(logits).astype(np.float64)
        chances *= 1 / chances.sum()
        history = self._follow(tokens)
        rng = self._randomness.at(len(history.written))
        assert history.turn is not None
        if history.turn.context in history.used_contexts:  # marking it again would repeat the choice, and loop
            token = int(rng.choice(offered, p=chances))
        else:
            token = sampler.pick(self.payload, history.turn, offered, chances, rng)
        if self._recording:
            self._recording.note(history.written, token, -math.log(chances[offered == token].sum()))
        return token

    def bias(self, tokens: ArrayLike, logits: ArrayLike, *, candidates: ArrayLike | None = None) -> Logits:
        """Returns what to add to the logits that follow `tokens`, which are the generated ones without the prompt.

        `logits` come after penalties and constraints, but before temperature, top-k and top-p. Those would often
        leave no second token to prefer. There is one for each token of the vocabulary, or for each of `candidates`.
        """
        biaser = self._mark.biaser
        if biaser is None:
            raise ConfigError(f"key {self.key_id} marks by drawing the token: call `pick`, not `bias`")
        logits, candidates = _as_rows(logits, candidates)
        best = _place_of_best(logits)
        history = self._follow(tokens)
        if self._recording:
            self._recording.note(history.written)
        favoured = biaser.favoured(self.payload, history.text.tokens)
        # Padding makes logits wider than the vocabulary, and unused added tokens make them narrower.
        if candidates is None:
            bias = biasing.favour(favoured[: len(logits)], biaser.delta, self._temperature)
            if len(bias) < len(logits):
                bias = np.concatenate([bias, np.full(len(logits) - len(bias), -np.inf, np.float32)])
        else:
            bias = biasing.favour(favoured.take(candidates, mode="clip"), biaser.delta, self._temperature)
            bias[candidates >= len(favoured)] = -np.inf
        biasing.spare_forced_tokens(bias, logits, best)
        if len(self._end_tokens):
            ends = _places_of(self._end_tokens, candidates, len(logits))
            biasing.keep_chance_of_ending(bias, logits, best=best, ends=ends, temperature=self._temperature)
        return bias

    def finish(self, tokens: ArrayLike) -> None:
        """Gives the ledger, if there is one, the receipt for these generated tokens. It does not wait for that.

        Only the first call counts. A session that is dropped without one records the last tokens that it knew.
        """
        if self._recording:
            self._recording.finish(_as_tokens(tokens))

    def copy(self) -> Self:
        """Returns an independent session in the same state, for trying a draft without a replay afterwards."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _history=self._history.copy(), _randomness=_Randomness(self._randomness.seed))
        return other

    __copy__ = copy

    def __deepcopy__(self, _memo: object) -> Self:
        return self.copy()

    def _new_history(self) -> _History:
        sampler = self._mark.sampler
        return _History(self._mark, sampler.first_turn(self._randomness.at(_BEFORE_TEXT)) if sampler else None)

    def _follow(self, tokens: ArrayLike) -> _History:
        written = _as_tokens(tokens)
        if not written.tobytes().startswith(self._history.written.tobytes()):
            self._history = self._new_history()
        self._history.extend_to(written)
        return self._history


class _History:
    """Holds all that a session has worked out from the tokens so far."""

    def __init__(self, mark: Mark, turn: Turn | None) -> None:
        self.written: NDArray[np.int64] = np.empty(0, np.int64)
        self.text = GrowingText(mark.tokenizer, mark.reader)
        self.turn = turn
        self.used_contexts: set[Context] = set()
        self._sampler = mark.sampler

    def extend_to(self, written: NDArray[np.int64]) -> None:
        for token in written[len(self.written) :].tolist():
            self.text.advance(token)
            if self._sampler and self.turn:
                if self._sampler.carries(token):
                    self.used_contexts.add(self.turn.context)
                self.turn = self._sampler.next_turn(self.turn, self.text.tokens)
        self.written = written

    def copy(self) -> Self:
        other = copy.copy(self)
        other.text = self.text.copy()
        other.used_contexts = self.used_contexts.copy()
        return other


class _Randomness:
    """Gives each position of a text its own random numbers, so that they do not depend on earlier calls."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._rng = np.random.Generator(np.random.Philox(seed))
        self._start = self._rng.bit_generator.state

    def at(self, position: int) -> np.random.Generator:
        # Drawing counts up from the counter's first word, and never reaches its last.
        self._start["state"]["counter"][-1] = position
        self._rng.bit_generator.state = self._start
        return self._rng


def _as_tokens(tokens: ArrayLike) -> NDArray[np.int64]:
    written = np.array(tokens, np.int64)
    if written.ndim != 1:
        raise ConfigError(f"tokens must be one row of ids, not an array of shape {written.shape}")
    return written


def _as_rows(logits: ArrayLike, candidates: ArrayLike | None) -> tuple[Logits, NDArray[np.intp] | None]:
    row = np.asarray(logits, np.float32)
    ids = None if candidates is None else np.asarray(candidates, np.intp)
    if row.ndim != 1:
        raise ConfigError(f"logits must be one row of numbers, not an array of shape {row.shape}")
    if ids is not None and ids.shape != row.shape:
        raise ConfigError(f"got {len(row)} logits for candidates of shape {ids.shape}; give one for each")
    return row, ids


def _place_of_best(logits: Logits) -> int:
    if len(logits):
        best = int(logits.argmax())  # NaN counts as the highest
        if math.isfinite(logits[best]):
            return best
    raise ConfigError("the model gave NaN logits or ruled out every token; try it in float32")


def _places_of(tokens: NDArray[np.intp], candidates: NDArray[np.intp] | None, width: int) -> NDArray[np.intp]:
    return tokens[tokens < width] if candidates is None else np.flatnonzero(np.isin(candidates, tokens))
