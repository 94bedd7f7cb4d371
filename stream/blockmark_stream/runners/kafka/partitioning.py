"""Where Kafka's clients put a key."""

import zlib
from collections.abc import Sequence
from typing import Any

from blockmark.compiled import kernel

_MULTIPLIER, _WORD = 0x5BD1E995, 0xFFFFFFFF


@kernel
def murmur2(key: Any) -> int:
    """Returns the hash of Java's and aiokafka's partitioners. Theirs, in Python, is as slow as a short post."""
    value, whole = 0x9747B28C ^ len(key), len(key) // 4 * 4
    for at in range(0, whole, 4):
        word = (key[at] | key[at + 1] << 8 | key[at + 2] << 16 | key[at + 3] << 24) * _MULTIPLIER & _WORD
        value = (value * _MULTIPLIER ^ (word ^ word >> 24) * _MULTIPLIER) & _WORD
    for at in range(whole, len(key)):
        value ^= key[at] << 8 * (at - whole)
    if whole < len(key):
        value = value * _MULTIPLIER & _WORD
    value = (value ^ value >> 13) * _MULTIPLIER & _WORD
    return int((value ^ value >> 15) & 0x7FFFFFFF)


def _fnv1a(key: bytes) -> int:
    """That of Go's Sarama and kafka-go, which take it as a signed number."""
    value = 0x811C9DC5
    for byte in key:
        value = (value ^ byte) * 0x01000193 & _WORD
    return min(value, _WORD + 1 - value)


def former_partition(key: bytes, partition: int, counts: Sequence[int]) -> int:
    """Returns where a key was before its topic last gained partitions. `counts` are those that it has had."""
    before, now = counts[-2:]
    if now % before == 0:  # then it does not matter which hash its producer takes
        return partition % before
    hashes = (hash_of(key) for hash_of in (murmur2, zlib.crc32, _fnv1a))
    return next((value % before for value in hashes if value % now == partition), partition)
