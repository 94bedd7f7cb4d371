"""The keyed hashes that stand for a generation's words. This is part of the ledger's format.

A *tag* is 15 bits of a word's hash. A receipt has every word's, in order and encrypted, for comparing a text with.
A *phrase* is the hash of four words in a row. A receipt has a few, by which it is found.
"""

import functools
import hashlib
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from blockmark.ledger.words import generated_words
from blockmark.prf import BlockCipher, subkey

Tags = NDArray[np.uint16]
Hashes = NDArray[np.uint64]

TAG_BITS = 0x7FFF
# Set beside the tag of a word that a copy may lack.
OPTIONAL = 0x8000
PHRASE_WORDS = 4
# A receipt has about this many phrases, or one for every LONGEST_STRIDE words if that is more.
_PHRASES, LONGEST_STRIDE = 12, 12
_PHRASE_BYTES = 6
_NONCE_BYTES = 12
_SURPRISE = struct.Struct("<f")


class Contents(NamedTuple):
    """What a sealed receipt holds."""

    tags: Tags
    surprise: float
    """How unlikely the generation was under its model, in nats, or 0 if that is not known."""


class Hasher:
    def __init__(self, secret: bytes) -> None:
        keyed = hashlib.blake2b(key=subkey(secret, "receipt/word"), digest_size=8)

        @functools.lru_cache(maxsize=1 << 16)
        def hash_of(word: str) -> bytes:
            digest = keyed.copy()
            digest.update(word.encode())
            return digest.digest()

        self._hash_of = hash_of
        self._phrase_cipher = BlockCipher(secret, "receipt/phrase")
        self._seal = AESGCM(subkey(secret, "receipt/seal"))

    def hashes(self, words: Sequence[str]) -> Hashes:
        return np.frombuffer(b"".join(map(self._hash_of, words)), "<u8")

    def phrases(self, hashes: Hashes, starts: Sequence[int]) -> list[int]:
        """Returns the phrases that start at these words. A shorter text than one phrase is filled with zeros."""
        filled = np.zeros(len(hashes) + PHRASE_WORDS, "<u4")
        filled[: len(hashes)] = hashes >> np.uint64(32)
        blocks = self._phrase_cipher.encrypt(filled[np.array(starts, np.intp)[:, None] + np.arange(PHRASE_WORDS)])
        phrases = np.frombuffer(blocks, "<u8")[::2] >> np.uint64(65 - 8 * _PHRASE_BYTES)
        return list(dict.fromkeys(phrases.tolist()))

    def seal(self, text: str, surprise: float, payload: int, time: float) -> tuple[bytes, list[int]]:
        """Returns a generation's sealed contents and its phrases. They cannot be moved to another id or time."""
        words, optional = generated_words(text)
        hashes, nonce = self.hashes(words), os.urandom(_NONCE_BYTES)
        tags = tags_of(hashes)
        tags[optional] |= OPTIONAL
        sealed = self._seal.encrypt(nonce, _SURPRISE.pack(surprise) + tags.tobytes(), _bound_to(payload, time))
        last, stride = max(len(words) - PHRASE_WORDS, 0), min(len(words) // _PHRASES + 1, LONGEST_STRIDE)
        return nonce + sealed, self.phrases(hashes, [*range(0, last, stride), last]) if words else []

    def unseal(self, sealed: bytes, payload: int, time: float) -> Contents | None:
        """Returns None for a receipt that was not made with this key, or has been changed."""
        try:
            plain = self._seal.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], _bound_to(payload, time))
        except InvalidTag, ValueError:
            return None
        return Contents(np.frombuffer(plain, "<u2", offset=_SURPRISE.size).copy(), *_SURPRISE.unpack_from(plain))


hasher_for = functools.lru_cache(maxsize=16)(Hasher)


def tags_of(hashes: Hashes) -> Tags:
    return (hashes & np.uint64(TAG_BITS)).astype("<u2")


def pack_phrases(phrases: Sequence[int]) -> bytes:
    return b"".join([phrase.to_bytes(_PHRASE_BYTES) for phrase in phrases])


def unpack_phrases(packed: bytes) -> list[int]:
    return [int.from_bytes(packed[at : at + _PHRASE_BYTES]) for at in range(0, len(packed), _PHRASE_BYTES)]


def _bound_to(payload: int, time: float) -> bytes:
    return struct.pack("<qd", payload, time)
