"""Keyed pseudorandom values. Every one is AES-256 under a subkey that HMAC derives for its purpose."""

import hmac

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
