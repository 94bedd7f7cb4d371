"""The payloads that each issuer has handed out, and their labels."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from blockmark.errors import ConfigError
from blockmark.id_list import IdList
from blockmark.key import Key, check_payload
from blockmark.key_file import redact
from blockmark.keys import Keyring

__all__ = ["IdList", "Issued", "IssuerPayloads", "Payloads"]

IssuerPayloads = Iterable[int] | Mapping[int, str | None]
Payloads = IssuerPayloads | Mapping[str, IssuerPayloads]

# Stands in for the range of a key that this version does not know. No scheme carries more.
_MOST_PAYLOADS = 1 << 128


class Issued:
    """Lists and labels by issuer, checked against a keyring once. Detectors for later keyrings take them as they are.

    `payloads` are one issuer's payloads, a mapping from those to labels, or a mapping from issuers' names to either.
    An issuer with no list is detected blind.
    """

    def __init__(self, payloads: Payloads | None, keyring: Keyring) -> None:
        self.lists: dict[str, IdList] = {}
        """By issuer."""
        self._labels: dict[str, dict[int, str]] = {}
        for issuer, given in _by_issuer(payloads, keyring).items():
            self.lists[issuer] = _checked_list(given, _payload_count(issuer, keyring))
            self._labels[issuer] = _checked_labels(given) if isinstance(given, Mapping) else {}
        self._given = self.lists
        self._in_ledger: frozenset[str] = frozenset()

    def with_ledger(self, lists: Mapping[str, NDArray[Any]]) -> Self:
        """Returns these lists joined with a ledger's. Whether one of its issuers' ids is named is then up to it."""
        joined = copy.copy(self)
        joined.lists, joined._in_ledger = dict(self._given), frozenset(lists)
        for issuer, payloads in lists.items():
            given = self._given[issuer].below(_MOST_PAYLOADS) if issuer in self._given else np.empty(0, np.uint64)
            joined.lists[issuer] = IdList(np.concatenate([given, payloads.astype(given.dtype)]))
        return joined

    def was_given(self, issuer: str, payload: int) -> bool:
        """Tells whether the payload is on a list other than a ledger's."""
        return issuer in self._given and payload in self._given[issuer]

    def label(self, issuer: str, payload: int) -> str | None:
        return self._labels.get(issuer, {}).get(payload)

    def lacks(self, issuer: str, payload: int) -> bool:
        """Tells whether the issuer has a list, and this payload is not on it."""
        return issuer in self.lists and issuer not in self._in_ledger and payload not in self.lists[issuer]


def _by_issuer(payloads: Any, keyring: Keyring) -> Mapping[str, IssuerPayloads]:
    if payloads is None:
        return {}
    if isinstance(payloads, Mapping) and isinstance(next(iter(payloads), None), str):
        known = {entry.issuer for entry in keyring.entries}
        for name in payloads:
            if name not in known:
                raise ConfigError(f"no key has the issuer {name!r}; the keyring's issuers are {_names(keyring, known)}")
        return payloads
    # A key that is left out counts too: the list might be its issuer's.
    issuers = {entry.issuer for entry in keyring.entries if entry.status != "revoked"}
    issuers = issuers or {entry.issuer for entry in keyring.entries}
    if not issuers:
        raise ConfigError("the keyring has no key that detects; run `blockmark keygen`")
    if len(issuers) > 1:
        raise ConfigError(
            f"the keys have several issuers ({_names(keyring, issuers)}), so say whose ids these are: "
            "--payloads ISSUER=FILE, or in Python payloads={ISSUER: ids}"
        )
    return {issuers.pop(): payloads}


def _names(keyring: Keyring, issuers: set[str]) -> str:
    checked = {key.issuer for key in keyring.keys}
    return ", ".join(name if name in checked else redact(name) for name in sorted(issuers))


def _payload_count(issuer: str, keyring: Keyring) -> int:
    """Returns the widest range of the issuer's keys. Revoked ones count, since their payloads were issued too."""
    own = [entry for entry in keyring.entries if entry.issuer == issuer]
    return max(entry.scheme.payload_count if isinstance(entry, Key) else _MOST_PAYLOADS for entry in own)


def _checked_list(given: IssuerPayloads, count: int) -> IdList:
    if isinstance(given, range) and max(abs(given.start), abs(given.stop)) < 1 << 63:
        given = np.arange(given.start, given.stop, given.step)
    payloads: Any = given if isinstance(given, np.ndarray) and given.ndim == 1 else list(given)
    if not len(payloads):
        raise ConfigError("the list of issued payloads is empty; leave it out to consider every id")
    # A list may have millions. If all are plain whole numbers, its ends speak for the rest.
    if isinstance(payloads, np.ndarray) and payloads.dtype.kind in "iu":
        suspects = [int(payloads.min()), int(payloads.max())]
    elif set(map(type, payloads)) == {int}:
        suspects = [min(payloads), max(payloads)]
    else:
        suspects = payloads
    for payload in suspects:
        check_payload(payload, count)
    return IdList(payloads)


def _checked_labels(given: Mapping[int, str | None]) -> dict[int, str]:
    labels = {int(payload): label for payload, label in given.items() if label is not None}
    if not all(isinstance(label, str) for label in labels.values()):
        raise ConfigError("a payload's label must be a string or None")
    return labels
