"""Keyed pseudorandom values. Every one is AES-256 under a subkey that HMAC derives for its purpose."""

import hmac
import threading
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


def subkey(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, f"blockmark/1/{purpose}".encode(), "sha256")


def keyed_bytes(secret: bytes, purpose: str, count: int) -> NDArray[np.uint8]:
    """The AES-CTR keystream. Byte i does not depend on `count`, so no value depends on a vocabulary's size."""
    cipher = Cipher(algorithms.AES(subkey(secret, purpose)), modes.CTR(bytes(16)))
    return np.frombuffer(cipher.encryptor().update(bytes(count)), np.uint8)


def keyed_permutation(secret: bytes, purpose: str, size: int) -> NDArray[np.intp]:
    return np.argsort(keyed_bytes(secret, purpose, 8 * size).view(">u8"), kind="stable")


class BlockCipher:
    """AES on whole arrays of 16-byte inputs."""

    def __init__(self, secret: bytes, purpose: str) -> None:
        # ECB is right here: each input is a separate argument of a pseudorandom function, not a message.
        self._cipher = Cipher(algorithms.AES(subkey(secret, purpose)), modes.ECB())
        self._threads = threading.local()

    def encrypt(self, inputs: NDArray[Any]) -> bytes:
        try:
            encryptor = self._threads.encryptor
        except AttributeError:  # one may not be shared between threads
            encryptor = self._threads.encryptor = self._cipher.encryptor()
        outputs: bytes = encryptor.update(inputs.data.cast("B"))
        return outputs


class Permutation:
    """A keyed shuffle of the numbers below 2 ** bits: a Feistel network whose halves take turns."""

    _ROUNDS = 10

    def __init__(self, secret: bytes, purpose: str, bits: int) -> None:
        self._cipher = BlockCipher(secret, purpose)
        low = (1 << bits // 2) - 1
        self._halves = (low, (1 << bits) - 1 - low)

    def forward(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._run(numbers, range(self._ROUNDS))

    def backward(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._run(numbers, range(self._ROUNDS)[::-1])

    def _run(self, numbers: NDArray[np.int64], rounds: range) -> NDArray[np.int64]:
        inputs = np.empty((len(numbers), 2), "<i8")
        for turn in rounds:
            inputs[:, 0], inputs[:, 1] = numbers & self._halves[turn % 2], turn
            numbers = numbers ^ np.frombuffer(self._cipher.encrypt(inputs), "<i8")[::2] & self._halves[1 - turn % 2]
        return numbers
