"""The main job from a real installation, in an empty environment outside the checkout."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.conftest import GPT2, json_lines, marked_text, require

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv"]
# Root may write anywhere until it gives up that right.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


def call(*command, env=None, **options):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA"))}
    done = subprocess.run(list(map(str, command)), env=clean | (env or {}), capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.fixture
def folder(monkeypatch):
    """Not under pytest's own, which would keep gigabytes of libraries from every run."""
    with tempfile.TemporaryDirectory() as name:
        for part in ("core", "evaluation", "stream"):
            shutil.copytree(ROOT / part, Path(name, "source", part), ignore=shutil.ignore_patterns("__pycache__"))
        for part in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / part, Path(name, "source"))
        monkeypatch.chdir(name)
        call(*UV, "venv", "--python", sys.executable, "env")
        yield Path(name)


def install(requirement):
    call(*UV, "pip", "install", "--python", "env/bin/python", requirement)
    shutil.rmtree("source")


def test_a_wheel_detects_without_torch_offline_and_read_only(folder, keys_file, key):
    call(*UV, "build", "--wheel", "--out-dir", ".", "source")
    install(*folder.glob("*.whl"))
    assert not list(folder.glob("env/lib/*/site-packages/torch"))
    refused = subprocess.run(
        ["env/bin/blockmark", "serve", "--keys", keys_file, "--broker", "127.0.0.1:9"], capture_output=True
    )
    assert (refused.returncode, b"install blockmark[kafka]" in refused.stderr) == (2, True)
    assert len(list(folder.glob("env/lib/*/site-packages/blockmark_stream/web/page/*"))) == 4
    for path in (folder, *(path for path in folder.rglob("*") if path.is_dir() and not path.is_symlink())):
        path.chmod(0o555)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_CACHE": HF_HUB_CACHE}
        env |= dict.fromkeys(["HOME", "XDG_CACHE_HOME", "HF_HOME"], str(folder / "no home"))
        command = [*UNPRIVILEGED, "env/bin/blockmark", "detect", "--keys", keys_file, "-"]
        assert json.loads(call(*command, input=json_lines([{"text": marked_text(key, 7)}]), env=env))["payload"] == 7
        assert not list(folder.rglob("*.nbi"))
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_git_url_with_the_generate_extra_marks_and_detects(folder):
    require("git")
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        call("git", "-C", "source", *arguments.split())
    install(f"blockmark[generate] @ git+{(folder / 'source').as_uri()}")
    call("env/bin/blockmark", "keygen", "--keys", "keys.json", "--tokenizer", GPT2, "--hard")
    options = ["--keys", "keys.json", "--model", "distilbert/distilgpt2", "--min-tokens", 120, "--max-tokens", 120]
    marked = call("env/bin/blockmark", "generate", *options, "--payload", 7, "-", input=b"The council met to\n")
    assert json.loads(call("env/bin/blockmark", "detect", "--keys", "keys.json", "-", input=marked))["payload"] == 7


@pytest.mark.parametrize("extras", ["", "[generate]"])
def test_it_resolves_beside_vllm_and_holds_back_none_of_its_libraries(folder, extras):
    def resolved(*requirements):
        lines = call(*UV, "pip", "compile", "--no-header", "--no-annotate", "-", input="\n".join(requirements).encode())
        return dict(line.split("==") for line in lines.decode().splitlines() if "==" in line)

    alone, beside = resolved("vllm==0.36.0"), resolved("vllm==0.36.0", f"./source{extras}")
    for name in ("click", "huggingface-hub", "transformers"):
        assert beside[name] == alone[name]
