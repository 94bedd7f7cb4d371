"""The compiled kernel against a slow, obvious version, and the facts that the p-value rests on."""

import numpy as np
import pytest

from blockmark.codes import build_code
from blockmark.schemes.lattice import paths
from blockmark.schemes.lattice.forward import STRIDE, UNIT
from blockmark.schemes.lattice.paths import GENERAL, GENERAL_SHARE, SPECIAL, Channel, Lattice, lane_masks
from blockmark.schemes.lattice.scorer import LAST_TOKEN_WEIGHT, look_weights
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, make_key, marked_tokens


def key_and_schedule(code="bch:31,6"):
    key = make_key("tests", code=build_code(code), hard=code.startswith("rs"))
    return key, key.scheme.schedule(key.secret, load_tokenizer(GPT2))


def slow_totals(schedule, tokens, channel, payloads):
    prior, size, places = Lattice(schedule, (64, 64)), schedule.block_length, np.arange(schedule.length)
    cells = np.tile(prior._first.astype(float) / UNIT, (len(payloads), 1))
    wanted, skips = schedule.wanted(payloads), places - places[:, None]
    skipping = np.where(skips >= 0, channel.deletion ** np.abs(skips).astype(float), 0)
    ended, totals = 0, []
    for index, token in enumerate(tokens):
        moved = (
            cells
            @ skipping
            * np.where(schedule.splits[token, places // size] == wanted, *channel.hit_and_miss(schedule))
        )
        cells = cells * channel.insertion + np.pad(moved[:, :-1], ((0, 0), (1, 0)))
        ended = ended + moved[:, -1]
        look = index % size == size - 1 or index == len(tokens) - 1
        if look or index % size % STRIDE == STRIDE - 1:
            cells += prior._later.astype(float) / UNIT
        if look:
            totals.append(cells.sum(axis=1) + ended)
            ended = 0
    return np.array(totals)


def fast_totals(schedule, tokens, carry=False):
    masks = lane_masks(schedule.wanted(range(64)), schedule.alphabet)
    return Lattice(schedule, (64, 64)).run(schedule.sides(np.array(tokens, np.uint32), 0), masks, None, carry=carry)


@pytest.mark.parametrize(
    ("code", "count", "agreement", "skip"),
    [
        ("bch:31,6", 1, 0.5, 0),
        ("bch:31,6", 33, 0.5, 0),
        ("bch:31,6", 248, 0.5, 0),
        ("bch:31,6", 130, 0.9, 0),
        ("bch:31,6", 90, 1.0, 180),
        ("bch:63,7", 100, 0.9, 5),
        ("rs:15,2", 40, 0.7, 20),
    ],
)
def test_the_kernel_equals_the_formula(code, count, agreement, skip):
    key, schedule = key_and_schedule(code)
    tokens = marked_tokens(key, 11, skip + count, agreement)[skip:]
    general = slow_totals(schedule, tokens, GENERAL, range(64))
    promising = (general > paths.PROMISING) & (general < paths.DECISIVE)
    assert promising[:, 11].any() == (agreement > 0.5)
    expected = GENERAL_SHARE * general
    for payload in np.flatnonzero(promising.any(axis=0)).tolist():
        special = np.mean([slow_totals(schedule, tokens, channel, [payload])[:, 0] for channel in SPECIAL], axis=0)
        expected[:, payload] += (1 - GENERAL_SHARE) * promising[:, payload] * special
    np.testing.assert_allclose(fast_totals(schedule, tokens)[0], expected, rtol=1e-3)


@pytest.mark.parametrize("code", ["bch:31,6", "rs:7,2", "bch:127,92"])
@pytest.mark.parametrize("channel", [GENERAL, *SPECIAL[5:12:2]])
def test_the_mean_total_never_exceeds_one(code, channel):
    # A fair pad makes each factor 1 on average, which is the same as a strength of 0.
    schedule = key_and_schedule(code)[1]
    means = slow_totals(schedule, [0] * 620, Channel(0, channel.insertion, channel.deletion), [0])
    assert 0.8 < means.max() <= 1
    hit, miss = channel.hit_and_miss(schedule)
    assert (hit + (schedule.alphabet - 1) * miss) / schedule.alphabet <= 1 - channel.insertion


def test_the_weights_of_all_looks_sum_to_at_most_one():
    assert 0.99 < LAST_TOKEN_WEIGHT + look_weights(0, 1_000_000).sum() <= 1
    assert np.array_equal(look_weights(8, 8), look_weights(0, 16)[8:])


@pytest.mark.parametrize("code", ["bch:31,6", "rs:15,2"])
def test_a_flawless_mark_stays_finite_and_carries_few_cells(code):
    key, schedule = key_and_schedule(code)
    totals, cells = fast_totals(schedule, marked_tokens(key, 1, 248, 1.0), carry=True)
    assert 1e45 < totals.max() < np.inf
    assert cells.shape[1] <= 1024
