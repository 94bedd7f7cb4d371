"""Library decoders, for the codes with too many payloads to try each one."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from blockmark.codes.code import Code, matrix
from blockmark.codes.families import algebraic
from blockmark.errors import ConfigError

# From votes of shape (length, alphabet) to a message, or None. The message may be wrong.
Decoder = Callable[[NDArray[np.int64]], int | None]

# The odds, in nats, that one vote is right.
_VOTE = 2.0


def decoder_for(code: Code) -> Decoder:
    return _by_belief_propagation(code) if code.checks else _by_algebra(code)


def _by_algebra(code: Code) -> Decoder:
    reference = algebraic(code.family, *code.shape)

    def decode(votes: NDArray[np.int64]) -> int | None:
        word, errors = reference.decode(reference.field(votes.argmax(axis=1)), output="codeword", return_errors=True)
        return code.message_of(np.asarray(word, np.uint8)) if errors >= 0 else None

    return decode


def _by_belief_propagation(code: Code) -> Decoder:
    try:
        from ldpc import BpOsdDecoder
    except ModuleNotFoundError:
        raise ConfigError(f"finding the ids of {code.name} blind needs a decoder: install blockmark[ldpc]") from None
    checks, lock = matrix(code.checks), threading.Lock()
    order = min(code.message_bits, 20)
    reference = BpOsdDecoder(checks, error_rate=0.1, max_iter=20, osd_method="OSD_CS", osd_order=order)

    def decode(votes: NDArray[np.int64]) -> int:
        word = votes.argmax(axis=1).astype(np.uint8)
        with lock:
            reference.update_channel_probs(1 / (1 + np.exp(_VOTE * np.ptp(votes, axis=1) + 0.01)))
            return code.message_of(word ^ reference.decode(checks @ word % 2))

    return decode
