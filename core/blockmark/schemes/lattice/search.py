"""Which payloads the lattice follows, and what share of the prior each one has."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.id_list import IdList
from blockmark.schemes.base import BLIND_SHARE, Question
from blockmark.schemes.lattice import Finder, Symbols

# With this few payloads all are followed, issued or not, so that an unlisted one is seen for what it is.
FEW_PAYLOADS = 256


class Search(NamedTuple):
    payloads: Sequence[int]
    """One for each lane. With a finder the lanes change, and this holds only an example."""
    priors: Sequence[float] | NDArray[np.float64]
    """Those of the first lanes, and 0 for the rest. Over all payloads they sum to at most 1."""
    sharing: tuple[int, int]
    """The fewest and the most payloads that a lane's total may be divided among."""
    finder: Finder | None = None
    """Names each segment's payloads. All have the example's prior."""

    # These play no part in the evidence, only in naming the payload.
    naming_share: float = 1.0
    """The part of the whole prior that `priors` divide."""
    spare_odds: float = BLIND_SHARE
    """The odds of a lane that has no prior."""
    unfollowed_odds: float = 0.0
    """The odds of all payloads that have no lane."""
    rival_odds: float | None = None
    """If set, these replace each lane's own when the text is tested for a second payload."""
    former_lanes: Sequence[int] | None = None
    """The lanes that replace those of a state in format 1, which put the listed payloads first."""


def every_payload(count: int, question: Question) -> Search:
    """Follows all payloads exactly as a blind check does. A list changes only their priors."""
    blind = Search(range(count), np.full(count, 1 / count), sharing=(count, count))
    if question.issued is None and not question.list_lost:
        return blind
    priors, former_lanes = np.full(count, BLIND_SHARE / count), []
    if question.issued is not None:
        listed = question.issued.below(count).tolist()
        priors[listed] += (1 - BLIND_SHARE) / len(listed)
        former_lanes = listed + sorted(set(range(count)) - set(listed))
    # With its own prior, a listed rival could make the check withhold a payload that it would name blind.
    return blind._replace(priors=priors, rival_odds=1 / count, former_lanes=former_lanes)


def found_payloads(count: int, finder: Finder) -> Search:
    """Follows the payloads that a finder names. Each is charged its share of all, so the choice costs no alpha."""
    return Search([0], [1 / count], sharing=(count, count), finder=finder, unfollowed_odds=1.0)


def listed_payloads(count: int, issued: IdList) -> Search:
    """Spends all evidence on a short list. In naming, the unlisted keep half of the prior: the list may be stale."""
    listed = issued.below(count).tolist()
    unlisted = sorted(set(range(count)) - set(listed)) if count <= FEW_PAYLOADS else []
    return Search(
        payloads=listed + unlisted,
        priors=[1 / len(listed)] * len(listed),
        sharing=(len(listed), len(listed)),
        naming_share=1 - BLIND_SHARE,
        spare_odds=BLIND_SHARE / max(len(unlisted), 1),
        unfollowed_odds=0.0 if len(listed) + len(unlisted) == count else BLIND_SHARE,
    )


def list_half(count: int, issued: IdList, finder: Finder) -> Search:
    """Follows a list beside `found_payloads`: all of a short one, and of a long one what the finder names."""
    listed = len(issued.below(count))
    if issued.is_short:
        return listed_payloads(count, issued)._replace(sharing=(listed, count))

    def find_listed(sides: Symbols) -> list[int]:
        return [payload for payload in finder(sides) if payload in issued]

    return Search(
        payloads=[0],
        priors=[1 / listed],
        sharing=(listed, count),
        finder=find_listed,
        naming_share=1 - BLIND_SHARE,
        unfollowed_odds=1.0,
    )
