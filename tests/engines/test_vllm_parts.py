"""The processor beside vLLM's own sampler, and our reading of its watermark beside its own code."""

import os
import string
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  # as vLLM's CPU worker does
from scipy.stats import chisquare
from vllm import EngineArgs, SamplingParams
from vllm.v1.watermarking import gumbel
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from blockmark import ConfigError, Detector, Key, Keyring
from blockmark.schemes import Vllm
from blockmark.schemes.vllm.pattern import VllmPattern
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.vllm import PROCESSOR, tickets
from blockmark_stream.vllm.gate import Gate
from blockmark_stream.vllm.processor import MarkProcessor
from blockmark_stream.vllm.settings import Settings, check_engine
from tests.conftest import SMOL, plain_words

ROWS, WIDTH, END = 200, 2048, 2


def config_with(**arguments):
    return EngineArgs(SMOL, dtype="float32", max_model_len=64, enforce_eager=True, **arguments).create_engine_config()


@pytest.fixture(scope="module")
def config():
    return config_with()


@pytest.fixture
def key(tmp_path, monkeypatch):
    key = Key.from_secret(bytes(32), load_tokenizer(SMOL).ref, Key.generate(SMOL).scheme)
    Keyring([key]).save(tmp_path / "keys.json")
    monkeypatch.setitem(os.environ, "BLOCKMARK_KEYS", str(tmp_path / "keys.json"))
    return key


def states_of(rows):
    states = RequestState(rows, 64, 64, 0, WIDTH, torch.device("cpu"))
    states.prompt_len.np[:] = states.prefill_len.np[:] = 1
    return states


def context_at(position, inputs):
    slots, none = torch.arange(len(inputs), dtype=torch.int32), torch.zeros(len(inputs), dtype=torch.int32)
    return LogitsContext(slots, slots, slots.numpy(), none, inputs, none + position, none.numpy() + position + 1)


def ticketed(key, signer=None, **settings):
    signed = tickets.sign(tickets.Ticket(key.id, 7, b""), signer or key)
    return SamplingParams(extra_args={tickets.FIELD: signed}, **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.6}, {"temperature": 1.5, "top_k": 9}, {"temperature": 0.8, "top_p": 0.8, "min_p": 0.08}],
    ids=str,
)
def test_over_contexts_a_request_keeps_its_own_distribution(config, key, settings):
    rng, logits = np.random.default_rng(0), torch.full((1, WIDTH), -torch.inf)
    # With white space, and words that differ only in case.
    logits[0, [198, 216, 260, 378, 504, *range(1000, 1015)]] = torch.tensor(rng.normal(size=20), dtype=torch.float32)
    sampler = Sampler(config, 1, WIDTH, torch.device("cpu"), states_of(1))
    sampler.add_request(0, SamplingParams(**settings))
    sampler.apply_staged_writes()
    expected = sampler.apply_sampling_params(logits, **vars(context_at(0, torch.zeros(1))))[0].softmax(0).double()

    processor, counts = MarkProcessor(config, states_of(ROWS)), np.zeros(WIDTH)
    letters = load_tokenizer(SMOL).encode(list(string.ascii_lowercase))[0].astype(int)
    for slot in range(ROWS):
        processor.add_request(slot, ticketed(key, seed=slot, **settings))
    for position in range(60):
        marked = processor.apply(
            logits.repeat(ROWS, 1), context_at(position, torch.tensor(rng.choice(letters, ROWS)).int())
        )
        assert (marked.isfinite().sum(1) == 1).all()
        # A new context has new numbers, as a new key has. Those of a few letters are shared.
        counts += np.bincount(marked.argmax(1), minlength=WIDTH) * (position > 5)
    possible = expected.numpy() > 0
    assert counts[~possible].sum() == 0
    assert chisquare(counts[possible], (expected / expected.sum())[possible] * counts.sum()).pvalue > 1e-3


def test_a_request_without_a_true_ticket_is_refused_or_gets_no_text(config, key):
    unsigned = [SamplingParams(), SamplingParams(extra_args={tickets.FIELD: [key.id, 7]})]
    for params in unsigned:
        with pytest.raises(ValueError, match="--middleware"):
            MarkProcessor.validate_params(params)
    stranger, damaged = Key.generate(SMOL), SamplingParams(extra_args={tickets.FIELD: bytes(40)})
    requests = [
        *unsigned,
        damaged,
        ticketed(key, stranger),
        ticketed(stranger),
        ticketed(key, seed=1),
        ticketed(key, seed=1),
    ]
    processor, logits = MarkProcessor(config, states_of(7)), torch.zeros(7, WIDTH)
    for slot, params in enumerate(requests):
        assert processor.add_request(slot, params)
    logits[6] = torch.nan
    marked = processor.apply(logits, context_at(0, torch.zeros(7, dtype=torch.int32)))
    assert (marked.softmax(1)[:, END] == 1).tolist() == [True] * 5 + [False, True]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"logprobs_mode": "processed_logprobs"}, "--logprobs-mode"),
        ({"watermark_config": {"key": 1}}, "--watermark-config"),
        ({"enable_trace_replay": True}, "--enable-trace-replay"),
        (
            {
                "speculative_config": {
                    "method": "ngram",
                    "num_speculative_tokens": 1,
                    "rejection_sample_method": "synthetic",
                    "synthetic_acceptance_rates": [0.5],
                }
            },
            "rejection_sample_method",
        ),
    ],
)
def test_an_engine_that_would_lose_the_mark_does_not_start(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        MarkProcessor(config_with(**arguments), states_of(1))


def test_the_middleware_does_not_start_without_the_processor(config, key):
    check_engine(config)
    with pytest.raises(ConfigError, match=PROCESSOR):
        Gate(config, Settings.from_environment(), SimpleNamespace())


@pytest.mark.parametrize("width", [1, 3, 4, 5, 16])
@pytest.mark.parametrize("number", [42, 2**64 - 1])
def test_our_numbers_are_vllms(number, width):
    tokens = np.random.default_rng(width).choice(49_000, 300, replace=False).astype(np.uint32)
    contexts, targets = (
        torch.tensor(tokens[:-1].astype(int)).unfold(0, width, 1),
        torch.tensor(tokens[width:].astype(int)),
    )
    dual = gumbel.DualKeyGumbelWatermarker(number, width)
    markers = {None: gumbel.GumbelWatermarker(number, width), 0: dual.draft_watermarker, 1: dual.target_watermarker}
    for dual_alpha, marker in markers.items():
        pattern = VllmPattern(number.to_bytes(8), load_tokenizer(SMOL), width, dual_alpha)
        keyed, _ = pattern.keyed(tokens, np.array([0, len(tokens)]))
        theirs = marker.prf.uniform(contexts, targets[:, None])[:, 0].numpy()
        assert keyed.places.tolist() == list(range(width, len(tokens)))
        assert np.abs(theirs * 256 - keyed.opening - 0.5).max() < 0.5001


def test_text_from_vllms_single_key_sampler_is_found_as_by_its_own_detector():
    tokenizer, scheme, rng = load_tokenizer(SMOL), Vllm.create(), np.random.default_rng(0)
    words = plain_words(SMOL)[plain_words(SMOL) < WIDTH]
    tokens, marker = torch.tensor(rng.choice(words, (100, 4)).astype(int)), gumbel.GumbelWatermarker(42)
    for _ in range(40):
        offered = torch.tensor(rng.choice(words, (100, 3)).astype(int))
        logits = torch.full((100, WIDTH), -torch.inf).scatter_(1, offered, 0.0)
        tokens = torch.hstack([tokens, marker.sample(logits, tokens[:, -4:]).token_ids[:, None]])
    theirs = np.mean([gumbel.GumbelWatermarkDetector(42).detect(row).p_value <= 1e-6 for row in tokens.tolist()])
    detector = Detector(Keyring([Key.from_secret(scheme.secret_of(42, tokenizer.ref), tokenizer.ref, scheme)]))
    ours = np.mean([result.verdict == "watermarked" for result in detector.detect_batch(tokens.tolist())])
    assert 0.1 < theirs < 1 and ours >= theirs - 0.05
