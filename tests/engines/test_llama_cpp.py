"""The llama.cpp example, on a real model."""

import json
import subprocess
import sys

import gguf
import pytest
from transformers import AutoModelForCausalLM

from blockmark import Block, Detector, Key, Keyring, Weave
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import SMOL
from tests.test_docs import ROOT

PROMPT = "<|im_start|>user\nWrite a very long and strange story about a fox.<|im_end|>\n<|im_start|>assistant\nOnce"


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("gguf") / "model.gguf", AutoModelForCausalLM.from_pretrained(SMOL)
    config, tokenizer, writer = model.config, load_tokenizer(SMOL), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.pieces)
    kinds = (
        gguf.TokenType.NORMAL if tokenizer.is_text(token) else gguf.TokenType.CONTROL for token in range(tokenizer.size)
    )
    writer.add_token_types(list(kinds))
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.reference.to_str())["model"]["merges"]])
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers rotates halves
            weights = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "scheme", [Weave.create(payload_bits=6), Block.create(delta=5)], ids=lambda scheme: scheme.name
)
def test_the_example_writes_a_mark_that_is_found(model_file, tmp_path, scheme):
    keyring = Keyring([Key.generate(SMOL, scheme)])
    keyring.save(tmp_path / "keys.json")
    command = [
        sys.executable,
        ROOT / "examples" / "llama_cpp_marking.py",
        tmp_path / "keys.json",
        SMOL,
        model_file,
        "7",
        PROMPT,
    ]
    # The example takes no seed, and a story may end before it has shown its id.
    texts = (subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(5))
    named = (result.payload for result in map(Detector(keyring).detect, texts) if result.payload is not None)
    assert next(named, None) == 7
