"""Marking with real models."""

import base64

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    LogitsProcessorList,
    PreTrainedTokenizerFast,
    SuppressTokensLogitsProcessor,
    pipeline,
)

import blockmark
from blockmark import Block, BlockmarkError, Detector, InputError, Key, Keyring, Weave
from blockmark.codes import build_code
from blockmark.generation import Generator, Sampling
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, SMOL, make_key, plain_words
from tests.families import tokenizer_name
from tests.test_codebook import codebook_key
from tests.test_weave import weave_key

SMALL = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "After a long and very tiring day at the office, she finally decided to"]
# Left alone, this small model now and then falls into a loop, which leaves nothing to mark.
LONG = {"max_new_tokens": 110, "min_new_tokens": 110, "do_sample": True, "no_repeat_ngram_size": 3}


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


def tiny_model(vocabulary):
    """Random weights, for tests of what happens around a model."""
    config = GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=2)
    return GPT2LMHeadModel(config).eval()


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
def test_every_sampler_carries_the_default_mark(model, tokenizer, keyring, key, detector, decoding):
    assert key.scheme.delta == Block.create().delta
    arguments = LONG | decoding | {"max_new_tokens": 140, "min_new_tokens": 140}
    texts = continuations(model, tokenizer, **arguments, **blockmark.marking(keyring, 5))
    assert payloads_of(detector, texts) == [5, 5]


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


def test_a_saved_model_holds_no_secret_and_loads_again(keyring, key, tmp_path, caplog):
    model = tiny_model(50257)
    model.generation_config.update(max_new_tokens=2, **blockmark.marking(keyring))
    model.generate(torch.tensor([[1]]))
    assert "not saved" not in caplog.text
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (loaded.generation_config.watermarking_config, loaded.generation_config.max_new_tokens) == (None, 2)
    torch.save(model, tmp_path / "pickled.pt")
    assert "not saved" in caplog.text
    for path in tmp_path.iterdir():
        assert key.secret not in path.read_bytes() and base64.b64encode(key.secret) not in path.read_bytes()
    with pytest.raises(BlockmarkError, match="pickled"):
        torch.load(tmp_path / "pickled.pt", weights_only=False).generate(torch.tensor([[1]]))


@pytest.fixture(scope="module")
def writer(tokenizer):
    return pipeline("text-generation", model=tiny_model(50257), tokenizer=tokenizer)


@pytest.mark.parametrize(("batch_size", "sequences"), [(1, 1), (2, 2), (3, 1), (4, 1)])
def test_each_prompt_of_a_pipeline_gets_its_own_payload(writer, keyring, detector, batch_size, sequences):
    arguments = {"max_new_tokens": 60, "min_new_tokens": 60, "do_sample": True, "top_k": 0, "return_full_text": False}
    # Random weights would mostly write tokens that do not survive decoding.
    others = sorted(set(range(50257)) - set(plain_words(GPT2).tolist()))
    arguments |= {"suppress_tokens": others, "batch_size": batch_size, "num_return_sequences": sequences}
    marking = blockmark.marking(keyring, [7, 8, 9, 10])
    torch.manual_seed(0)
    writer(PROMPTS * 2, **arguments | {"max_new_tokens": 1, "min_new_tokens": 1}, **marking)
    texts = [one["generated_text"] for some in writer(PROMPTS * 2, **arguments, **marking) for one in some]
    assert payloads_of(detector, texts) == sorted([7, 8, 9, 10] * sequences)


@pytest.mark.parametrize(
    "prompts", [lambda: PROMPTS * 2, lambda: (prompt for prompt in PROMPTS * 2)], ids=["list", "lazy"]
)
def test_a_pipeline_does_not_hand_out_payloads_twice(writer, keyring, prompts):
    with pytest.raises(BlockmarkError, match="payloads"):
        list(writer(prompts(), batch_size=2, max_new_tokens=1, **blockmark.marking(keyring, [7, 8])))
    assert len(list(writer(prompts(), batch_size=2, max_new_tokens=1, **blockmark.marking(keyring, 7)))) == 4


@pytest.mark.parametrize("scheme", [Block.create(), Weave.create()], ids=["block", "weave"])
def test_broken_bytes_cost_neither_the_batch_nor_any_text(tmp_path, scheme):
    PreTrainedTokenizerFast(tokenizer_file=tokenizer_name("mistral")).save_pretrained(tmp_path)
    tiny_model(32000).save_pretrained(tmp_path)
    generator, pieces = Generator(str(tmp_path), Sampling(max_tokens=7)), []
    reference = generator.tokenizer.reference
    row = [*map(reference.token_to_id, ["▁A", "<0x0A>", "<0xF0>", "<0x9F>", "▁word", "▁end", "<0x0A>"])]
    arguments = blockmark.marking(Keyring([Key.generate(str(tmp_path), scheme)]))
    arguments["prefix_allowed_tokens_fn"] = lambda _row, tokens: [row[len(tokens) - 1]]
    texts = generator.run([[5]], arguments, lambda _row, _token, piece: pieces.append(piece))
    assert texts == ["".join(pieces)] == [reference.decode(row)]


def test_an_encoder_decoder_model_writes_marked_text():
    name = "google/flan-t5-small"
    keyring = Keyring([make_key("t5", name, delta=6.0)])
    generator = Generator(name, Sampling(max_tokens=90, min_tokens=90), seed=0)
    prompts = [generator.encode_prompt(f"Write a long story that begins: {prompt}") for prompt in PROMPTS]
    assert payloads_of(Detector(keyring), generator.generate(prompts, keyring, [7, 8])) == [7, 8]
    generator.sampling = Sampling(max_tokens=8, temperature=0)
    assert generator.generate(prompts, None) == [generator.generate([prompt], None)[0] for prompt in prompts]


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
    arguments = LONG | decoding | {"max_new_tokens": 180, "min_new_tokens": 180}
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
