"""Marking with real models."""

import base64

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList, SuppressTokensLogitsProcessor

import blockmark
from blockmark import BlockmarkError, Detector, InputError, Keyring
from blockmark.codes import build_code
from blockmark.generation import Generator, Sampling
from blockmark.generation.processor import BiasProcessor, GrowingText
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, SMOL, make_key
from tests.test_codebook import codebook_key
from tests.test_weave import weave_key

SMALL = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "After a long and very tiring day at the office, she finally decided to"]
LONG = {"max_new_tokens": 110, "min_new_tokens": 110, "do_sample": True}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMALL)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL, padding_side="left", pad_token="<|endoftext|>")


def continuations(model, tokenizer, prompts=PROMPTS, **arguments):
    torch.manual_seed(0)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    output = model.generate(**inputs, pad_token_id=tokenizer.pad_token_id, **arguments)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def payloads_of(detector, texts):
    return [result.payload for result in detector.detect_batch(texts)]


def test_each_row_gets_its_payload_and_the_arguments_can_be_reused(model, tokenizer, keyring, detector):
    marking = blockmark.marking(keyring, payloads=[7, 8])
    assert payloads_of(detector, continuations(model, tokenizer, **LONG, **marking)) == [7, 8]
    again = continuations(model, tokenizer, ["Yesterday", "In 1990 the"], **LONG, **marking, num_return_sequences=2)
    assert payloads_of(detector, again) == [7, 7, 8, 8]
    unmarked = detector.detect_batch(continuations(model, tokenizer, **LONG))
    assert [result.verdict for result in unmarked] == ["not_detected"] * 2


@pytest.mark.parametrize(
    "decoding",
    [{"do_sample": False}, {"top_k": 1}, {"temperature": 0.3, "top_p": 0.5}, {"temperature": 1.5, "top_k": 0}],
    ids=str,
)
def test_every_sampler_carries_the_mark(model, tokenizer, decoding):
    keyring, arguments = Keyring([make_key("strong", delta=5.0)]), LONG | decoding | {"no_repeat_ngram_size": 3}
    texts = continuations(model, tokenizer, **arguments, **blockmark.marking(keyring, 5))
    assert payloads_of(Detector(keyring), texts) == [5, 5]


def test_a_row_that_ends_early_leaves_the_others_marked(model, tokenizer, keyring, detector):
    def stop_first_row(input_ids, scores, **_):
        return torch.tensor([input_ids.shape[1] > 25, False])

    marking = blockmark.marking(keyring, [1, 2])
    texts = continuations(model, tokenizer, **LONG, **marking, stopping_criteria=[stop_first_row])
    assert [(r.verdict, r.payload) for r in detector.detect_batch(texts)] == [("too_short", None), ("watermarked", 2)]


def test_half_precision_wide_logits_and_the_users_own_processor(tokenizer, keyring, detector):
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16)
    model.resize_token_embeddings(50304, mean_resizing=False)
    no_commas = LogitsProcessorList([SuppressTokensLogitsProcessor([11])])
    marking = blockmark.marking(keyring, torch.tensor([3, 4]))
    texts = continuations(model, tokenizer, **LONG, **marking, logits_processor=no_commas)
    assert payloads_of(detector, texts) == [3, 4]
    assert all(11 not in tokenizer.encode(text) for text in texts)


def test_the_hard_variant_matches_every_block(model, tokenizer):
    keyring = Keyring([make_key("hard", hard=True)])
    results = Detector(keyring).detect_batch(continuations(model, tokenizer, **LONG, **blockmark.marking(keyring)))
    assert [(result.payload, result.match_ratio) for result in results] == [(0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("payloads", "arguments", "cause"),
    [
        (0, {"num_beams": 2}, "beam search"),
        (0, {"num_beams": 2, "do_sample": True}, "beam sample"),
        (0, {"prompt_lookup_num_tokens": 3}, "assisted"),
        (0, {"cache_implementation": "paged"}, "continuous batching"),
        ([1, 2, 3], {}, "3 payloads for 1 prompts"),
        ([64], {}, "from 0 to 63"),
        ([1.5], {}, "whole number"),
    ],
)
def test_what_cannot_carry_the_mark_is_refused(model, tokenizer, keyring, payloads, arguments, cause):
    with pytest.raises(BlockmarkError, match=cause):
        continuations(
            model, tokenizer, PROMPTS[:1], max_new_tokens=3, **arguments, **blockmark.marking(keyring, payloads)
        )


def test_the_key_is_chosen_by_the_models_tokenizer(model, tokenizer, key, detector):
    other = make_key("smol", SMOL)
    with pytest.raises(BlockmarkError, match="fingerprint"):
        continuations(model, tokenizer, max_new_tokens=3, **blockmark.marking(Keyring([other])))
    texts = continuations(model, tokenizer, **LONG, **blockmark.marking(Keyring([key, other]), 6))
    assert payloads_of(detector, texts) == [6, 6]


def test_the_arguments_show_no_secret(keyring, key):
    config = blockmark.marking(keyring)["watermarking_config"]
    shown = repr(config) + repr(config.to_dict()) + repr(dict(config))
    assert repr(key.secret) not in shown
    assert base64.b64encode(key.secret).decode() not in shown


def processor_for(key, temperature=1.0):
    tokenizer = load_tokenizer(GPT2)
    marker = key.scheme.marker(key.secret, tokenizer)
    return BiasProcessor(marker, reader_for(tokenizer), range(8), temperature=temperature, end_tokens=[50256])


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_marking_keeps_the_chance_of_ending(hard, temperature):
    scores = torch.randn(8, 50257, generator=torch.Generator().manual_seed(0))
    scores[:, 50256] = 10
    marked = processor_for(make_key("end", hard=hard), temperature)(torch.zeros(8, 1), scores)
    chances = [(logits / temperature).softmax(1)[:, 50256] for logits in (marked, scores)]
    torch.testing.assert_close(*chances, rtol=1e-3, atol=0)


@pytest.mark.parametrize("only", [5, 50256])
def test_a_forced_token_survives_the_hard_variant_and_nan_is_refused(only):
    scores = torch.full((8, 50257), -torch.inf)
    scores[:, only] = 0
    assert processor_for(make_key("hard", hard=True))(torch.zeros(8, 1), scores).softmax(1)[:, only].tolist() == [1] * 8
    scores[3, 9] = torch.nan
    with pytest.raises(BlockmarkError, match="NaN"):
        processor_for(make_key("hard"))(torch.zeros(8, 1), scores)


def test_the_generator_counts_tokens_as_the_detector_will(tokenizer, detector):
    text, growing = "I don’t know, “she” said.\n\nIt’s 😀 fine", GrowingText(reader_for(load_tokenizer(GPT2)))
    for token in tokenizer.encode(text):
        growing.advance(token)
    assert len(growing.tokens) == detector.detect(text).tokens != len(tokenizer.encode(text))


def test_a_chat_model_of_another_family():
    keyring, streamed = Keyring([make_key("smol", SMOL)]), []
    generator = Generator(SMOL, Sampling(max_tokens=150, min_tokens=150), chat=True, seed=0)
    prompt = generator.encode_prompt("Tell me a story about a lighthouse.")
    assert "<|im_start|>" in load_tokenizer(SMOL).reference.decode(prompt, skip_special_tokens=False)
    (text,) = generator.generate([prompt], keyring, [12], lambda _row, _token, piece: streamed.append(piece))
    assert Detector(keyring).detect(text).payload == 12
    assert "".join(streamed) == text
    with pytest.raises(InputError, match="context"):
        generator.encode_prompt("word " * 9000)


@pytest.mark.parametrize("decoding", [{}, {"top_k": 0, "top_p": 0.95, "temperature": 0.9}], ids=str)
def test_weave_marks_each_row_and_one_prompt_gives_different_texts(model, tokenizer, decoding):
    keyring = Keyring([weave_key()])
    marking = blockmark.marking(keyring, [2**24 - 1, 8])
    # Left alone, this small model soon repeats itself, which leaves weave nothing to mark.
    arguments = LONG | decoding | {"max_new_tokens": 180, "min_new_tokens": 180, "no_repeat_ngram_size": 3}
    texts = continuations(model, tokenizer, **arguments, **marking, num_return_sequences=2)
    assert payloads_of(Detector(keyring), texts) == [2**24 - 1, 2**24 - 1, 8, 8]
    assert len(set(texts)) == 4


def test_weave_draws_from_the_final_distribution_and_follows_the_seed(model, tokenizer):
    marking = blockmark.marking(Keyring([weave_key()]))
    inputs = tokenizer(PROMPTS[:1], return_tensors="pt")
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        options = {"max_new_tokens": 30, "do_sample": True, "top_k": 2, "output_logits": True}
        outputs.append(model.generate(**inputs, **options, **marking, return_dict_in_generate=True))
    chosen = outputs[0].sequences[0, -30:]
    assert all(token in logits.topk(2).indices for token, logits in zip(chosen, outputs[0].logits, strict=True))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)


@pytest.mark.parametrize("decoding", [{"do_sample": False}, {"do_sample": True, "top_k": 1}], ids=str)
def test_weave_refuses_greedy_decoding(model, tokenizer, decoding):
    with pytest.raises(BlockmarkError, match="greedy decoding cannot carry"):
        continuations(model, tokenizer, max_new_tokens=3, **decoding, **blockmark.marking(Keyring([weave_key()])))


@pytest.mark.parametrize("sample", [False, True])
def test_codebook_marks_greedy_and_sampled_rows(model, tokenizer, sample):
    keyring, arguments = Keyring([codebook_key()]), LONG | {"do_sample": sample}
    texts = continuations(model, tokenizer, **arguments, **blockmark.marking(keyring, [2**24 - 1, 8]))
    assert payloads_of(Detector(keyring), texts) == [2**24 - 1, 8]


def test_a_sixteen_way_split_carries_its_id(model, tokenizer):
    keyring = Keyring([make_key("rs", delta=8.0, code=build_code("rs:15,5"))])
    texts = continuations(model, tokenizer, **LONG, **blockmark.marking(keyring, [2**20 - 1, 8]))
    assert payloads_of(Detector(keyring), texts) == [2**20 - 1, 8]
