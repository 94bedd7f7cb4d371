"""The compiled kernel against a slow, obvious version, and the facts that the p-value rests on."""

import numpy as np
import pytest
from blockmark.schemes.block.calibrated import LAST_TOKEN_WEIGHT, look_weights
from blockmark.schemes.block.forward import STRIDE, UNIT
from blockmark.schemes.block.lattice import GENERAL, GENERAL_SHARE, SPECIAL, Channel, Lattice

from blockmark.schemes.block import lattice
from blockmark.schemes.block.schedule import Schedule
from tests.conftest import marked_tokens


@pytest.fixture(scope="module")
def schedule(key):
    return Schedule(key.secret, key.scheme.code, 50257)


def slow_totals(schedule, tokens, channel, payloads):
    prior = Lattice(schedule)
    cells = np.tile(prior._first.astype(float) / UNIT, (len(payloads), 1))
    ended, totals = 0, []
    for index, token in enumerate(tokens):
        agrees = (schedule.splits[token] >> np.arange(248) // 31 & 1) == schedule.bits[payloads]
        skips = np.arange(248) - np.arange(248)[:, None]
        reach = cells @ np.where(skips >= 0, channel.deletion ** np.abs(skips).astype(float), 0)
        moved = reach * np.where(agrees, channel.hit, channel.miss)
        cells = cells * channel.insertion + np.pad(moved[:, :-1], ((0, 0), (1, 0)))
        ended = ended + moved[:, -1]
        look = index % 31 == 30 or index == len(tokens) - 1
        if look or index % 31 % STRIDE == STRIDE - 1:
            cells += prior._later.astype(float) / UNIT
        if look:
            totals.append(cells.sum(axis=1) + ended)
            ended = 0
    return np.array(totals)


@pytest.mark.parametrize(
    ("count", "agreement", "skip"), [(1, 0.5, 0), (33, 0.5, 0), (248, 0.5, 0), (130, 0.9, 0), (90, 1.0, 180)]
)
def test_the_kernel_equals_the_formula(schedule, key, count, agreement, skip):
    tokens = np.array(marked_tokens(key, 11, skip + count, agreement)[skip:], np.uint32)
    general = slow_totals(schedule, tokens, GENERAL, np.arange(64))
    promising = (general > lattice.PROMISING) & (general < lattice.DECISIVE)
    special = np.mean([slow_totals(schedule, tokens, channel, np.array([11])) for channel in SPECIAL], axis=0)
    assert promising[:, 11].any() == (agreement > 0.5)
    assert promising.sum() == promising[:, 11].sum()
    expected = GENERAL_SHARE * general + (1 - GENERAL_SHARE) * promising * special
    np.testing.assert_allclose(Lattice(schedule).run(tokens, None, carry=False)[0], expected, rtol=1e-3)


@pytest.mark.parametrize("channel", [GENERAL, *SPECIAL])
def test_the_mean_total_never_exceeds_one(schedule, channel):
    # A fair pad makes each factor 1 on average, which is the same as a strength of 0.
    means = slow_totals(schedule, [0] * 620, Channel(0, channel.insertion, channel.deletion), np.array([0]))
    assert 0.8 < means.max() <= 1


def test_the_weights_of_all_looks_sum_to_at_most_one():
    assert 0.99 < LAST_TOKEN_WEIGHT + look_weights(0, 1_000_000).sum() <= 1
    assert np.array_equal(look_weights(8, 8), look_weights(0, 16)[8:])


def test_a_flawless_mark_stays_finite_and_carries_few_cells(schedule, key):
    totals, cells = Lattice(schedule).run(np.array(marked_tokens(key, 1, 248, 1.0), np.uint32), None, carry=True)
    assert 1e45 < totals.max() < np.inf
    assert 0 < cells.shape[1] <= 1024
