"""The evaluation and the planner, with real models."""

import json
import random
import shlex

import numpy as np
import pytest
import torch
from transformers import SynthIDTextWatermarkingConfig

from blockmark import ConfigError, Keyring, bounds
from blockmark.codes import build_code
from blockmark.generation import Sampling
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval import planner
from blockmark_eval.attacks import Attacker
from blockmark_eval.bench import Bench, Writer
from blockmark_eval.cache import Cache
from blockmark_eval.methods import parse_method
from blockmark_eval.peers import diverse_codewords
from blockmark_eval.shares import Share
from blockmark_eval.synonyms import DEFAULT_WORDNET
from tests.conftest import GPT2, human_text, json_lines, run, skip_or_fail

SMALL = "distilbert/distilgpt2"
HUMAN = [human_text(number, 900) for number in range(200)]
PROMPTS = ["The town council met on Tuesday to", "Scientists studying the deep ocean have found", "My brother said"]


@pytest.fixture
def attacker(tmp_path):
    return Attacker(load_tokenizer(GPT2), HUMAN, Cache(tmp_path), paraphraser="google/flan-t5-small")


def lengths(texts):
    return np.diff(load_tokenizer(GPT2).encode(texts)[1])


@pytest.mark.parametrize(
    ("attack", "low", "high"),
    [
        ("synonym-same", 0, 0),
        ("synonym-shorter", -30, -0.1),
        ("synonym-longer", 8, 40),
        ("insert:0.2", 18, 22),
        ("delete", -12, -8),
        ("crop", -59, -10),
        ("dilute:300", 295, 305),
    ],
)
def test_attacks_change_the_length_as_they_say(attacker, attack, low, high):
    if "synonym" in attack and not DEFAULT_WORDNET.exists():
        skip_or_fail("WordNet")
    before = attacker.apply("first:100", HUMAN[:30])
    after = attacker.apply(f"first:100+{attack}", HUMAN[:30])
    assert low <= np.mean(lengths(after) - lengths(before)) <= high
    assert before != after == attacker.apply(f"first:100+{attack}", HUMAN[:30])


def test_a_real_model_paraphrases(attacker):
    texts = ["The council met on Tuesday to discuss the new budget. Nobody was happy with it!\nThey left early.", ""]
    rewritten = attacker.apply("paraphrase", texts)
    assert rewritten[0] != texts[0] and "\n" in rewritten[0] and rewritten[1] == ""


@pytest.mark.parametrize("attack", ["shuffle", "delete:2", "delete:nan", "first:0.5", "clean:1", "crop+"])
def test_a_wrong_attack_is_refused(attacker, attack):
    with pytest.raises(ConfigError, match="attack"):
        attacker.check(attack)


@pytest.mark.parametrize("method", ["", "gumbel", "weave delta=2", "block delta=x", "kgw code=rs", "synthid depth=0"])
def test_a_wrong_method_is_refused(method):
    with pytest.raises(ConfigError):
        parse_method(method, load_tokenizer(GPT2))


def test_an_interval_covers_the_truth():
    intervals = [Share(hits, 50).interval for hits in np.random.default_rng(0).binomial(50, 0.9, 2000).tolist()]
    assert 0.93 < np.mean([low <= 0.9 <= high for low, high in intervals]) < 0.99


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    writer = Writer(GPT2, Sampling(max_tokens=70, min_tokens=70))  # the smaller model often falls into a loop
    return Bench(writer, [*PROMPTS, "The recipe calls for"], Cache(tmp_path_factory.mktemp("cache")))


@pytest.mark.parametrize(
    ("name", "false_alarms"),
    [
        ("kgw delta=5", 0.01),
        ("synthid", 0.01),
        ("rs-segments delta=8", bounds.any_codeword_chance(7, 5, 1, 8)),
        ("any-codeword delta=6", 1 - (1 - bounds.any_codeword_chance(31, 6, 7)) ** 6),
    ],
)
def test_each_peer_finds_its_own_mark_and_flags_human_text_as_theory_says(bench, attacker, name, false_alarms):
    method = parse_method(name, load_tokenizer(GPT2))
    samples = bench.samples(method)
    outcomes = bench.judge(method, samples, [sample.text for sample in samples], 0.01)
    assert sum(o.flagged and o.payload in (None, s.payload) for o, s in zip(outcomes, samples, strict=True)) >= 3
    human = [text for text in attacker.apply("first:200", HUMAN) if lengths([text])[0] >= 186]
    assert bench.false_alarms(method, human, 0.01, 2).value == pytest.approx(false_alarms, abs=0.02 + false_alarms / 6)


def test_synthid_gives_the_chances_of_transformers_own():
    config = parse_method("synthid", load_tokenizer(GPT2)).arguments("seed", [0], 1)["watermarking_config"]
    ours, theirs = (
        c.construct_processor(999, "cpu") for c in (config, SynthIDTextWatermarkingConfig(**config.to_dict()))
    )
    torch.manual_seed(0)
    for tokens in torch.randint(3, (20, 2, 1)):
        scores = torch.randn(2, 999).where(torch.rand(2, 999) < 0.05, -torch.inf)
        assert torch.allclose(ours(tokens, scores).exp(), theirs(tokens, scores).exp(), atol=1e-5)


def test_algorithm_3_gives_codewords_and_never_zero():
    code = build_code("bch:31,6")
    words = diverse_codewords(code, 2000, random.Random(0))
    assert set(map(bytes, words)) == set(map(bytes, code.encode(range(1, 64))))


def test_evaluate_writes_a_report_and_a_second_run_reuses_its_generations(tmp_path):
    prompts = [{"prompt": prompt, "text": text} for prompt, text in zip(PROMPTS, HUMAN, strict=False)]
    (tmp_path / "prompts.jsonl").write_bytes(json_lines([*prompts, {"prompt": "word " * 2000}]))
    (tmp_path / "human.txt").write_text("\n".join(HUMAN[:20]))
    command = shlex.split(
        f"evaluate --model {SMALL} --min-tokens 90 --max-tokens 90 --encoder distilbert/distilbert-base-uncased "
        "--method 'block delta=8' --method weave --attack clean --attack first:20 --null-keys 2"
    )
    command += ["--human", tmp_path / "human.txt", "--out", tmp_path / "out", tmp_path / "prompts.jsonl"]
    done = run(*command)
    assert (done.returncode, [error["code"] for error in done.errors]) == (1, ["prompt_too_long"])
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["exact_id"]["block delta=8"] == {"clean": [3, 3], "first:20": [0, 3]}
    assert results["false_alarms"]["weave"] == [0, 40]
    quality = results["quality"]
    assert quality["block delta=8"]["Perplexity"][0] > quality["unmarked"]["Perplexity"][0] > 1
    assert 0.4 < quality["weave"]["BERTScore"][0] < 1 and 0 < quality["weave"]["BLEU"][0] < 100
    assert "1.00 (0.44 to 1.00)" in done.out and (tmp_path / "out" / "report.md").read_text().startswith(done.out[:99])
    assert all((tmp_path / "out" / name).read_bytes()[1:4] == b"PNG" for name in ("detection.png", "tradeoff.png"))
    cached = {path: path.stat().st_mtime_ns for path in (tmp_path / "out" / "cache").iterdir()}
    assert run(*command).out == done.out
    assert cached == {path: path.stat().st_mtime_ns for path in (tmp_path / "out" / "cache").iterdir()}


def predicted(**given):
    needs = planner.Needs(**given)
    return planner.assess(needs, *next(iter(planner.candidates(needs).items())), planner.simulated(needs, chat=False))


def test_the_planner_expects_less_of_harder_jobs():
    plain = predicted(tokens=25).detected.value
    for harder in ({"pasted": 1}, {"edits": 0.2}, {"daily_posts": 1e10}):
        assert predicted(tokens=25, **harder).detected.value < plain - 0.1
    # More ids make a text harder to name, and an opening is no harder to find.
    assert predicted(tokens=60, ids=2**30).named.value < predicted(tokens=60).named.value - 0.1
    assert predicted(tokens=25, posts_per_author=4).detected.value > plain + 0.1


CLEAN = ["--edits", 0, "--pasted", 0]


@pytest.mark.parametrize(
    ("options", "scheme", "heading"),
    [
        (["--ids", 5000, "--daily-posts", "1e8"], "weave", "Alpha is 1e-08"),
        (
            ["--temperature", 0, "--model", SMALL, "--prompts", "-", "--target", 1, "--tokens", 50, *CLEAN],
            "block",
            "Measured on",
        ),
    ],
)
def test_plan_prints_a_keygen_line_that_works(tmp_path, options, scheme, heading):
    done = run("plan", *options, "--cache", tmp_path, stdin="\n".join(PROMPTS).encode())
    assert (done.returncode, heading in done.out) == (0, True)
    line = next(line for line in done.out.splitlines() if line.startswith("blockmark keygen"))
    made = run(*shlex.split(line.replace("MODEL", GPT2).replace("keys.json", str(tmp_path / "keys.json")))[1:])
    assert (Keyring.load(tmp_path / "keys.json").keys[0].scheme.name, made.err) == (scheme, "")


@pytest.mark.parametrize("given", [{"ids": 0}, {"ids": 2**49}, {"edits": 0.9}, {"daily_posts": float("inf")}])
def test_impossible_needs_are_refused(given):
    with pytest.raises(ConfigError):
        planner.Needs(**given)
