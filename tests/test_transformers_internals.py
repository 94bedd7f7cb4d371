"""Each private name of transformers that marking uses is really renamed here, and marking must then refuse."""

import inspect

import pytest
import torch
from transformers import (
    GenerationConfig,
    GenerationMixin,
    GPT2Config,
    GPT2LMHeadModel,
    Pipeline,
    TextGenerationPipeline,
    pipeline,
)
from transformers.generation import logits_process

import blockmark
from blockmark import ConfigError
from blockmark.marking.transformers_internals import SynthIdOverCandidates
from tests.conftest import GPT2


@pytest.fixture(scope="module")
def generate(keyring):
    """Runs a pipeline with several payloads and a bias, which needs every name."""
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    writer = pipeline("text-generation", model=model, tokenizer=GPT2)

    def generate():
        return writer(["One", "Two"], max_new_tokens=1, **blockmark.marking(keyring, [7, 8]))

    assert len(generate()) == 2
    return generate


def rename_variable(monkeypatch, method, name):
    function = inspect.unwrap(method)
    code = function.__code__
    assert name in code.co_varnames + code.co_cellvars
    renamed = {
        field: tuple("renamed" if old == name else old for old in getattr(code, field))
        for field in ("co_varnames", "co_cellvars")
    }
    monkeypatch.setattr(function, "__code__", code.replace(**renamed))


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *((GenerationMixin.generate, name) for name in ("self", "generation_mode", "batch_size", "kwargs")),
        (GenerationMixin._get_logits_processor, "processors"),
        (Pipeline.__call__, "inputs"),
        (Pipeline.__call__, "final_iterator"),
    ],
)
def test_a_renamed_variable_is_an_error(generate, monkeypatch, method, name):
    rename_variable(monkeypatch, method, name)
    with pytest.raises(ConfigError, match=f"has no variable {name}"):
        generate()


def test_a_renamed_generation_config_is_an_error(keyring, monkeypatch):
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    rename_variable(monkeypatch, GenerationMixin.generate, "generation_config")
    with pytest.raises(ConfigError, match="has no variable generation_config"):
        model.generate(torch.tensor([[1]]), max_new_tokens=1, **blockmark.marking(keyring))


@pytest.mark.parametrize(
    ("owner", "name", "users"),
    [
        (GenerationMixin, "_get_logits_processor", GPT2LMHeadModel),
        (GenerationMixin, "generate", GPT2LMHeadModel),
        (GenerationConfig, "save_pretrained", None),
        (Pipeline, "forward", TextGenerationPipeline),
        (logits_process, "TemperatureLogitsWarper", None),
        (logits_process, "TopKLogitsWarper", None),
    ],
)
def test_a_moved_attribute_is_an_error(generate, monkeypatch, owner, name, users):
    if users:  # transformers' own calls must still find it
        monkeypatch.setattr(users, name, getattr(owner, name), raising=False)
    monkeypatch.delattr(owner, name)
    with pytest.raises(ConfigError, match=f"has no .*{name}"):
        generate()


def test_a_renamed_method_of_synthid_is_an_error(monkeypatch):
    monkeypatch.delattr(logits_process.SynthIDTextWatermarkLogitsProcessor, "_compute_keys")
    with pytest.raises(ConfigError, match="_compute_keys"):
        SynthIdOverCandidates()


def test_a_processor_is_refused_outside_generate(keyring):
    with pytest.raises(ConfigError, match="only inside"):
        blockmark.marking(keyring)["watermarking_config"].construct_processor(50257)
