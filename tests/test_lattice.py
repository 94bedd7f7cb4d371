"""The compiled kernels against slow, obvious versions, and the facts that the p-value rests on."""

import numpy as np
import pytest

from blockmark import Detector
from blockmark.codes import build_code
from blockmark.keys import Keyring
from blockmark.schemes.lattice import paths, screen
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


def slow_scores(schedule, tokens, wanted, cells):
    """Each payload's best score at first, and after each STRIDE tokens. `cells` is (payloads, positions)."""
    places, scores = np.arange(schedule.length), [cells.max(axis=1)]
    for index, token in enumerate(tokens):
        reach = np.maximum.accumulate(cells - screen.DELETE * places, axis=1) + screen.DELETE * places
        moved = reach + np.where(
            schedule.splits[token, places // schedule.block_length] == wanted, screen.HIT, screen.MISS
        )
        cells = cells + screen.INSERT
        cells[:, 1:] = np.maximum(cells[:, 1:], moved[:, :-1])
        if index % STRIDE == STRIDE - 1:
            cells = np.maximum(cells, screen.FLOOR)
            scores.append(cells[:, 1:].max(axis=1))
            cells[:, :STRIDE] = np.maximum(cells[:, :STRIDE], screen.LATER_AT_START)
    return np.array(scores)


@pytest.mark.parametrize(
    ("code", "count", "agreement", "skip"),
    [
        ("bch:31,6", 3, 0.5, 0),
        ("bch:31,6", 33, 0.5, 0),
        ("bch:31,6", 248, 0.5, 0),
        ("bch:31,6", 130, 0.8, 0),
        ("bch:31,6", 200, 1.0, 180),
        ("bch:63,7", 102, 0.8, 5),
    ],
)
def test_the_screen_equals_its_formula(code, count, agreement, skip):
    key, schedule = key_and_schedule(code)
    tokens, wanted = marked_tokens(key, 11, skip + count, agreement)[skip:], schedule.wanted(range(40))
    own, carried = (
        screen.Screen(wanted, np.full(40, 1 / 64)),
        np.array([[35 * schedule.length + 9], [UNIT]], np.float32),
    )
    cells = np.tile(own._first.astype(int), (40, 1))
    cells[35, 9] = int(screen.FLOOR - screen.PER_NAT * np.log(screen.FLOOR_WEIGHT))
    slow = slow_scores(schedule, tokens, wanted, cells)
    ends = [*range(schedule.block_length, count, schedule.block_length), count]
    expected = np.array([*(slow[: end // STRIDE + 1].max(axis=0) for end in ends), slow[-1]])
    fast = screen.best_scores(schedule.sides(np.array(tokens, np.uint32), 0), own._gains, own._first, carried)[:, :40]
    # Scores saturate, but only far above any bar.
    top = 127 - STRIDE * (screen.HIT - screen.INSERT)
    exact = expected[-2] <= top
    assert np.array_equal(fast[:, exact], expected[:, exact])
    assert np.array_equal(np.minimum(fast[:-1], top), np.minimum(expected[:-1], top))
    assert top > screen.BAR


def screened_and_whole(schedule, tokens, carried=None, priors=(1 / 64,) * 64):
    wanted, sides = schedule.wanted(range(64)), schedule.sides(np.array(tokens, np.uint32), 0)
    lattice, masks = Lattice(schedule, (64, 64)), lane_masks(wanted, 2)
    screened = lattice.run_screened(sides, masks, screen.Screen(wanted, np.array(priors)), carried, carry=True)
    return screened, lattice.run(sides, masks, carried, carry=True)


def test_the_screen_only_drops_totals_and_keeps_a_mark_across_segments():
    key, schedule = key_and_schedule()
    tokens, carried = marked_tokens(key, 3, 228, 0.5) + marked_tokens(key, 43, 140, 0.95)[50:], None
    for segment, marked in ((tokens[:248], False), (tokens[248:], True)):
        (totals, carried), (whole, whole_cells) = screened_and_whole(schedule, segment, carried)
        kept = totals > 0
        assert np.array_equal(totals[kept], whole[kept])
        assert (kept[1:] >= kept[:-1]).all()
        assert kept[-1].sum() < 8
        assert kept[:, 43].all() == marked
        assert np.array_equal(carried[:, carried[1].argmax()], whole_cells[:, whole_cells[1].argmax()])


def test_a_carried_mark_counts_in_a_last_segment_of_one_token():
    key, schedule = key_and_schedule()
    tokens = marked_tokens(key, 3, 188, 0.5) + marked_tokens(key, 43, 61, 1.0)
    (totals, _), (whole, _) = screened_and_whole(
        schedule, tokens[248:], screened_and_whole(schedule, tokens[:248])[0][1]
    )
    assert totals[0, 43] == whole[0, 43] > 1e6


def test_a_payload_with_much_of_the_prior_is_never_screened_out():
    key, schedule = key_and_schedule()
    (totals, _), (whole, _) = screened_and_whole(schedule, marked_tokens(key, 3, 200, 0.5), priors=[0.5] + [0] * 63)
    assert np.array_equal(totals[:, 0], whole[:, 0])


def test_a_list_keeps_all_that_a_blind_screen_keeps():
    key, schedule = key_and_schedule()
    for seed in range(10):
        tokens = marked_tokens(key, 3, 248, 0.5, seed)
        (blind, blind_cells), _ = screened_and_whole(schedule, tokens)
        (listed, cells), _ = screened_and_whole(schedule, tokens, priors=[0.25] + [0.05] * 8 + [1 / 256] * 55)
        assert np.array_equal(listed[blind > 0], blind[blind > 0])
        assert np.array_equal(cells, blind_cells)


def weak_marks(key, count):
    """Marks near the limit of detection, half of them with deletions, and some that start in the middle of a text."""
    rng = np.random.default_rng(0)
    for seed in range(count):
        tokens = np.array(marked_tokens(key, seed % 64, 120, 0.8 + seed % 2 * 0.08, seed))
        tokens = tokens[rng.random(len(tokens)) >= seed % 2 * 0.1]
        yield [*rng.integers(300, 5000, seed % 3 * 100).tolist(), *tokens.tolist()]


def test_the_screen_passes_barely_detectable_marks_and_few_unmarked_payloads():
    (key, schedule), rng = key_and_schedule(), np.random.default_rng(0)
    pairs = [screened_and_whole(schedule, tokens[:248]) for tokens in weak_marks(key, 60)]
    kept = [np.array_equal(t[-1, w[-1] > 1e4], w[-1, w[-1] > 1e4]) for (t, _), (w, _) in pairs if w[-1].max() > 1e4]
    assert len(kept) > 20
    assert all(kept)
    own = screen.Screen(schedule.wanted(range(64)), np.full(64, 1 / 64))
    unmarked = rng.integers(2, size=(200, 200, schedule.blocks), dtype=np.uint8)
    assert np.mean([len(own.choose(sides, None, carry=False).lanes) for sides in unmarked]) < 1.5


def test_a_screened_stream_gives_the_same_results_however_it_is_cut():
    key = key_and_schedule()[0]
    detector = Detector(Keyring([key]), alpha=1e-2)
    for tokens in weak_marks(key, 18):
        cuttings = []
        for size in (7, 100, len(tokens)):
            progress = detector.open()
            pieces = [tokens[at : at + size] for at in range(0, len(tokens), size)]
            cuttings.append(
                [r for piece in pieces for r in detector.advance(progress, piece, final=piece is pieces[-1])]
            )
        assert cuttings[0] == cuttings[1] == cuttings[2]
        assert cuttings[0][-1] == detector.detect(tokens)
