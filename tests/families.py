"""The tokenizers of Llama 3, Qwen and Mistral, converted by transformers from the files in their makers' packages.

The packages are unpacked under .cache and never imported, so their dependencies stay out of the environment.
"""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
from tokenizers import normalizers

CACHE = Path(__file__).parent.parent / ".cache" / "tokenizers-1"
PACKAGES = ["llama-models==0.3.0", "mistral-common==1.13.1", "qwen-agent==0.0.34"]


def _from_tiktoken(path, edit_pattern=lambda pattern: pattern):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(str(path), extra_special_tokens=["<|end|>"])
    converter.pattern = edit_pattern(converter.pattern)  # the default is Llama 3's
    return converter.converted()


def _llama(packages):
    return _from_tiktoken(packages / "llama_models/llama3/tokenizer.model")


def _qwen(packages):
    made = _from_tiktoken(packages / "qwen_agent/utils/qwen.tiktoken", lambda llama: llama.replace("{1,3}", ""))
    made.normalizer = normalizers.NFC()
    return made


def _tekken(packages):
    file = json.loads((packages / "mistral_common/data/tekken_240911.json").read_bytes())
    config = file["config"]
    entries = file["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    ranks = packages / "tekken.tiktoken"
    ranks.write_text("".join(f"{entry['token_bytes']} {entry['rank']}\n" for entry in entries))
    return _from_tiktoken(ranks, lambda _: config["pattern"])


def _mistral(packages):
    from transformers import LlamaTokenizer

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(packages / "mistral_common/data/tokenizer.model.v1", Path(folder, "tokenizer.model"))
        return LlamaTokenizer.from_pretrained(folder).backend_tokenizer


# "mistral" is the SentencePiece tokenizer with byte fallback, and "tekken" that of Mistral's later models.
CONVERTERS = {"llama3": _llama, "qwen": _qwen, "mistral": _mistral, "tekken": _tekken}


@functools.cache
def tokenizer_name(family):
    """Returns the file of one of these tokenizers, and any other name as it is."""
    if family not in CONVERTERS:
        return family
    CACHE.mkdir(parents=True, exist_ok=True)
    path, packages = CACHE / f"{family}.json", CACHE / "packages"
    with FileLock(CACHE / "lock"):
        if not path.exists():
            install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", packages]
            subprocess.run([sys.executable, "-m", "uv", *install, *PACKAGES], check=True)
            partial = path.with_suffix(".partial")
            CONVERTERS[family](packages).save(str(partial), pretty=False)
            partial.rename(path)
    return str(path)
