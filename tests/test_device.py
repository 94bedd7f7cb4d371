"""Marking a batch of torch logits where they are."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from blockmark import Detector, Keyring
from blockmark.marking import device
from blockmark.marking.transformers_adapter import MarkProcessor
from blockmark.schemes.weave.marker import TURN
from blockmark.schemes.weave.race import DRAWS, form_teams
from blockmark.text.plain import BLANK
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, make_key, plain_words
from tests.test_session import END, KEYS, WIDTH, session_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_numbers(rows):
    return torch.from_numpy(np.random.default_rng(0).integers(1 << 31, size=(rows, 512, 2), dtype=np.int32)).to(DEVICE)


@pytest.mark.parametrize("width", [7, 64, 1001])
def test_draws_have_the_chances_of_the_logits(width):
    logits = torch.from_numpy(np.random.default_rng(0).normal(size=width)).float()
    logits[::3] = -torch.inf
    draws = device.draw(logits.to(DEVICE).repeat(400, 1), random_numbers(400)).cpu()
    counts, chances = np.bincount(draws.ravel(), minlength=width), logits.double().softmax(0).numpy()
    assert counts[::3].sum() == 0
    assert chisquare(counts[chances > 0], chances[chances > 0] * counts.sum()).pvalue > 1e-3


@given(allowed=st.sets(st.integers(0, 99), min_size=1), spread=st.floats(0, 60), number=st.sampled_from([0, 2**31 - 1]))
def test_no_number_draws_a_token_that_is_ruled_out(allowed, spread, number):
    logits = torch.full((1, 100), -torch.inf)
    logits[0, sorted(allowed)] = torch.from_numpy(np.random.default_rng(0).normal(0, spread, len(allowed))).float()
    numbers = torch.cat([random_numbers(1), torch.full((1, 1, 2), number, dtype=torch.int32, device=DEVICE)], dim=1)
    assert set(device.draw(logits.to(DEVICE), numbers).ravel().tolist()) <= allowed


@pytest.mark.parametrize("width", [WIDTH, WIDTH + 200])
@pytest.mark.parametrize("make", [KEYS["block"], KEYS["codebook"], lambda: make_key("hard", hard=True)])
def test_a_batch_gets_the_biases_of_its_sessions(make, width):
    logits = np.random.default_rng(0).normal(size=(4, width)).astype(np.float32)
    logits[1:3, END] = 10
    logits[3, 6:] = -np.inf
    sessions = [session_for(make(), row, temperature=t, end_tokens=[END]) for row, t in enumerate([1, 0, 1.5, 0.7])]
    expected = [session.bias([262] * row, logits[row]) for row, session in enumerate(sessions)]
    np.testing.assert_allclose(device.biases(sessions, torch.from_numpy(logits).to(DEVICE)).cpu(), expected, atol=1e-4)


@pytest.mark.parametrize("scheme", KEYS)
def test_each_row_gets_its_own_id_and_little_leaves_the_device(scheme):
    key, rng, rows, moved = KEYS[scheme](), np.random.default_rng(0), 6, []
    processor = MarkProcessor([session_for(key, row, seed=row) for row in range(rows)])
    tokens, numpy = torch.zeros(rows, 1, dtype=torch.long, device=DEVICE), torch.Tensor.numpy

    def watched(tensor, **options):
        moved.append(tensor.nbytes)
        return numpy(tensor, **options)

    for _ in range(150):
        offered = torch.from_numpy(rng.choice(plain_words(GPT2), (rows, 16)).astype(int)).to(DEVICE)
        logits = torch.full((rows, WIDTH), -torch.inf, device=DEVICE).scatter_(1, offered, 0.0)
        with mock.patch.object(torch.Tensor, "numpy", watched):
            marked = processor(tokens, logits)
        tokens = torch.hstack([tokens, offered.gather(1, marked.gather(1, offered).argmax(1, keepdim=True))])
    texts = load_tokenizer(GPT2).reference.decode_batch(tokens[:, 1:].tolist())
    assert [result.payload for result in Detector(Keyring([key])).detect_batch(texts)] == list(range(rows))
    assert sum(moved) <= 150 * rows * 2048


@pytest.mark.parametrize("lead", [0.0, 0.3, 0.9, 1.0])
@pytest.mark.parametrize("leader", [3, 45, 50])
def test_teams_are_the_draws_of_each_piece_in_order(lead, leader):
    rng, pieces = np.random.default_rng(0), np.array([*range(40), *range(10), BLANK], np.uint32)
    draws = np.where(rng.random((30, DRAWS)) < lead, leader, rng.integers(51, size=(30, DRAWS))).astype(np.int32)
    expected = [
        (row, piece, own[pieces[own] == piece][0], weight)
        for row, own in enumerate(draws)
        for piece, weight in Counter(pieces[own].tolist()).items()
        if BLANK not in (piece, pieces[own[0]])
    ]
    assert form_teams(np.zeros(30, TURN), np.ones(30, np.bool_), draws, pieces)[0].tolist() == expected
