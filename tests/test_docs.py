"""The commands and examples of the README and the docs, as they are written."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import blockmark
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.topics import ensure_topics
from blockmark_stream.cli import cli
from dev.deployment import BLOCKMARK, Api, Deployment
from tests.conftest import GPT2, human_text, json_lines, require
from tests.test_weave import weave_key

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "dashboards" / "RUNBOOK.md"]
# What each command that keeps running prints once it works. test_install.py installs, and Docker is not run.
READY = {"serve": "listening on", "worker": "reading prompts", "tail": "the test's alert"}
NOT_RUN = re.compile(r"$|make |pip |.*docker")
# These shorten the runs without touching their command lines.
SHORT = {
    "PORT": "0",
    "TEXTS": "2",
    "MAX_TOKENS": "150",
    "NULL_KEYS": "1",
    "ENCODER": "distilbert/distilbert-base-uncased",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def with_blocks(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name)


@pytest.fixture
def folder(tmp_path, keyring, monkeypatch):
    keyring.save(tmp_path / "keys.json")
    (tmp_path / "prompts.jsonl").write_bytes(json_lines([{"prompt": "The council met to"}]))
    (tmp_path / "posts.jsonl").write_bytes(json_lines({"text": human_text(number)} for number in range(5)))
    for name in ("posts.csv", "export.csv", "essay.txt"):
        (tmp_path / name).write_text("id,text\n1,hello\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@with_blocks("sh")
def test_commands(page, folder, kafka):
    require("curl")
    env = {f"BLOCKMARK_{name}": value for name, value in SHORT.items()}
    env["PATH"], address = f"{Path(BLOCKMARK).parent}:{os.environ['PATH']}", ""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    with Deployment(kafka, None, folder) as deployment:
        if "--topic posts" in page.read_text():
            deployment.create_platform_topics("posts")
        for line in (
            re.sub("127.0.0.1:9092|kafka:9093", kafka.address, line) for line in lines if not NOT_RUN.match(line)
        ):
            words = shlex.split(line, comments=True)
            if words[0] == "blockmark" and words[1] in READY:
                if words[1] == "tail":
                    deployment.produce([(None, {"id": READY["tail"]})], words[words.index("--topic") + 1])
                service = deployment.start(words, env).wait_for(READY[words[1]])
                address = Api(service).address if words[1] == "serve" else address
                continue
            line = line.replace("curl", "curl --fail").replace("http://127.0.0.1:8470", address)
            done = subprocess.run(line, shell=True, env=os.environ | env, capture_output=True, text=True)
            assert done.returncode == 0, (line, done.stderr)


@with_blocks("python")
def test_examples(page, folder, keyring, kafka):
    blockmark.Keyring([weave_key(), *keyring.keys]).save("keys.json")
    post = type("Post", (), {"id": 1, "text": human_text(0)})
    given = {
        "text": post.text,
        "posts": [post],
        **dict.fromkeys(["texts", "pieces", "posts_of_one_author"], (post.text,)),
    }
    source = "".join(blocks(page, "python")).replace("127.0.0.1:9092", kafka.address)
    if "model." in source:
        given["model"] = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        given["inputs"] = AutoTokenizer.from_pretrained(GPT2)(["The council", "My brother"], return_tensors="pt")
    if "Producer" in source:
        ensure_topics(Broker(kafka.address), ["events"], partitions=1)  # as `serve` would have
    exec(source, {"blockmark": blockmark, **given})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_options_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    if page.name not in ("figures.md", "paper.md", "vllm.md"):  # these have the benchmarks' options, and vLLM's
        known = {name for command in cli.commands.values() for option in command.params for name in option.opts}
        assert set(re.findall(r"`(--[a-z-]+)", page.read_text())) <= known
