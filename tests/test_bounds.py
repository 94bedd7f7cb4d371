"""Each bound against a simulation, and the paper's examples as corrected."""

import itertools

import numpy as np
import pytest

from blockmark import ConfigError, bounds
from blockmark.codes import build_code

TRIALS = 200_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def close_to(chance):
    return pytest.approx(chance, abs=4 * (chance / TRIALS) ** 0.5)


def test_a_ball_is_counted_exactly():
    words = np.array(list(itertools.product(range(4), repeat=5)))
    assert bounds.ball_volume(5, 2, 4) == (np.count_nonzero(words, axis=1) <= 2).sum()


@pytest.mark.parametrize("name", ["bch:15,5", "rs:7,2"])
def test_theorems_1_and_2(name, rng):
    code = build_code(name)
    (n, k), t, q = code.shape, code.radius, code.alphabet
    blocks, words = rng.integers(q, size=(TRIALS, n), dtype="u1"), code.encode(range(1 << code.message_bits))
    decodes = np.array([(blocks != word).sum(axis=1) <= t for word in words])
    assert decodes.any(axis=0).mean() == close_to(bounds.any_codeword_chance(n, k, t, q))
    assert decodes[5].mean() == close_to(bounds.designated_chance(n, t, q))
    shifted = np.any([(np.roll(blocks, s, axis=1) != words[5]).sum(axis=1) <= t for s in range(-2, 3)], axis=0).mean()
    assert shifted == pytest.approx(bounds.designated_chance(n, t, q, shifts=2), rel=0.2)
    assert shifted <= 1.05 * bounds.designated_union_bound(n, t, q, 2) <= bounds.entropy_bound(n, t, q, 2)


@pytest.mark.parametrize("threshold", [0.05, 0.25, 0.5, 0.9])
def test_theorems_3_and_5_hold_on_both_sides_of_their_conditions(threshold, rng):
    success = bounds.block_success(31, 3, 0.08)
    marked = (rng.binomial(31, 0.08, (TRIALS, 8)) <= 3).mean(axis=1)
    unmarked = rng.binomial(8, 0.1, TRIALS) / 8
    assert marked.mean() == close_to(success)
    assert np.mean(marked < threshold) <= bounds.miss_bound(8, threshold, success) <= 1
    assert np.mean(unmarked >= threshold) <= bounds.false_alarm_bound(8, threshold, 0.1) <= 1
    assert np.mean(unmarked >= threshold) == close_to(bounds.at_least(int(np.ceil(8 * threshold)), 8, 0.1))
    assert (bounds.false_alarm_bound(8, threshold, 0.1) < 1, bounds.miss_bound(8, threshold, success) < 1) == (
        threshold > 0.1,
        threshold < success,
    )


@pytest.mark.parametrize("mass", [0.5, 0.1])
def test_theorem_4_and_its_inverse(mass, rng):
    logits = np.log([mass / 2, mass / 2, 1 - mass]) + np.array([2.5, 2.5, 0])
    error = bounds.embedding_error(2.5, mass)
    assert np.mean((logits + rng.gumbel(size=(TRIALS, 3))).argmax(axis=1) == 2) == close_to(error)
    assert bounds.delta_for(error, mass) == pytest.approx(2.5)


def test_the_balanced_threshold_equalises_the_exponents():
    threshold = bounds.balanced_threshold(0.02, 0.8)
    assert bounds.divergence(threshold, 0.02) == pytest.approx(bounds.divergence(threshold, 0.8))


def test_the_papers_examples():
    assert (bounds.ball_volume(31, 3), bounds.ball_volume(31, 7)) == (4992, 3_572_224)
    assert bounds.any_codeword_chance(31, 16, 3) == pytest.approx(0.152, abs=1e-3)
    assert bounds.designated_chance(31, 7, shifts=10) == pytest.approx(3.44e-2, 1e-2)
    assert bounds.designated_chance(127, 5) == pytest.approx(1.56e-30, 1e-2, 0)
    assert [bounds.embedding_error(delta) for delta in (2, 2.5, 3)] == pytest.approx([0.1192, 0.0759, 0.0474], 1e-3)
    assert bounds.block_success(31, 3, 0.0759) == pytest.approx(0.79, abs=0.01)
    assert bounds.shifts_for(31, 0.2) == 10
    with pytest.raises(ConfigError, match="chance < success"):
        bounds.balanced_threshold(0.5, 0.4)
