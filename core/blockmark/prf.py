"""Keyed pseudorandom values. Every one is AES-256 under a subkey that HMAC derives for its purpose."""

import hmac
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray


def subkey(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, f"blockmark/1/{purpose}".encode(), "sha256")


def keystream(secret: bytes, purpose: str) -> CipherContext:
    """AES-CTR from counter 0. Encrypting zeros reads it."""
    return Cipher(algorithms.AES(subkey(secret, purpose)), modes.CTR(bytes(16))).encryptor()


def keyed_bytes(secret: bytes, purpose: str, count: int) -> NDArray[np.uint8]:
    """The keystream's start. Byte i does not depend on `count`, so no value depends on a vocabulary's size."""
    return np.frombuffer(keystream(secret, purpose).update(bytes(count)), np.uint8)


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
        outputs: bytes = encryptor.update(inputs.reshape(-1).view(np.uint8).data)
        return outputs


class Permutation:
    """A keyed shuffle of the numbers below 2 ** bits, for up to 128 bits: a Feistel network whose halves take turns."""

    _ROUNDS = 10

    def __init__(self, secret: bytes, purpose: str, bits: int) -> None:
        self._cipher = BlockCipher(secret, purpose)
        self._low_bits = bits // 2
        self._masks = ((1 << self._low_bits) - 1, (1 << (bits - self._low_bits)) - 1)

    def forward(self, numbers: Sequence[int], variant: int = 0) -> list[int]:
        """Shuffles each number. Each variant is an unrelated shuffle, and `backward` undoes variant 0."""
        return self._run(numbers, range(variant * self._ROUNDS, (variant + 1) * self._ROUNDS))

    def backward(self, numbers: Sequence[int]) -> list[int]:
        return self._run(numbers, range(self._ROUNDS)[::-1])

    def forward_array(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Does what `forward` does, for up to 64 bits, with no Python object for each number."""
        halves = np.array([numbers & np.uint64(self._masks[0]), numbers >> np.uint64(self._low_bits)])
        low, high = self._mix(halves, range(self._ROUNDS))
        shuffled: NDArray[np.uint64] = (high << np.uint64(self._low_bits)) | low
        return shuffled

    def _run(self, numbers: Sequence[int], rounds: range) -> list[int]:
        if not numbers:
            return []
        halves = np.array([[n & self._masks[0] for n in numbers], [n >> self._low_bits for n in numbers]], np.uint64)
        return [(high << self._low_bits) | low for low, high in zip(*self._mix(halves, rounds).tolist(), strict=True)]

    def _mix(self, halves: NDArray[np.uint64], rounds: range) -> NDArray[np.uint64]:
        """Applies the rounds in place to the low and high halves, of shape (2, n)."""
        inputs = np.empty((halves.shape[1], 2), "<u8")
        for turn in rounds:
            read, changed = turn % 2, 1 - turn % 2
            inputs[:, 0], inputs[:, 1] = halves[read], turn
            halves[changed] ^= np.frombuffer(self._cipher.encrypt(inputs), "<u8")[::2] & self._masks[changed]
        return halves
