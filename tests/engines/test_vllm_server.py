"""A real vLLM server, asked through the OpenAI client."""

import contextlib
import functools
import http.client
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
)

from blockmark import Block, Detector, Key, Keyring, Ledger, Session
from blockmark.marking.transformers_adapter import MarkProcessor
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.vllm import ACCOUNT_HEADER, PAYLOAD_HEADER, tickets
from blockmark_stream.vllm.gate import nonce_of
from dev.deployment import BLOCKMARK, Api, Service
from dev.local_kafka import free_port, wait_until
from dev.local_vllm import LocalVllm
from tests.conftest import SMOL, require, run
from tests.test_docs import ROOT, blocks

ANIMALS = "fox owl bear crab deer frog goat hare lynx mole newt otter seal swan toad wolf".split()  # noqa: SIM905
# A prompt of several chunks, whose answer repeats it enough for drafts to be accepted and rejected.
RECITAL = "Repeat this, and go on: " + "The red fox ran over the green hill, and the old dog sat by the gate. " * 4
LIVELY = {"temperature": 1.2, "max_tokens": 44, "extra_body": {"min_tokens": 44}}
# The engines round differently, which would now and then move a draw between the rarest tokens.
TOP_K = 20
FEW = {"extra_body": {"top_k": TOP_K}}


def messages(prompt):
    return [{"role": "user", "content": prompt}]


def story(animal="fox"):
    return f"Write a strange story about a {animal}."


def ask(client, prompt=None, **options):
    return client.chat.completions.create(model=SMOL, messages=messages(prompt or story()), **options)


def text_of(answer):
    return answer.choices[0].message.content


def weave_key(label):
    return Key.from_secret(label.encode().ljust(32), load_tokenizer(SMOL).ref, Key.generate(SMOL).scheme, issuer="us")


def block_key():
    return Key.from_secret(bytes(range(32)), load_tokenizer(SMOL).ref, Block.create(delta=6), issuer="us")


def all_at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def vllm_metric(server, name):
    return sum(map(float, re.findall(rf"(?m)^vllm:{name}_total\S* (\S+)", server.call("GET", "/metrics")[1])))


def under_transformers(key, payload, prompt, seed, *, temperature, max_tokens):
    """Returns the text that the same session writes under another engine."""
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    inputs = tokenizer.apply_chat_template(messages(prompt), add_generation_prompt=True, return_tensors="pt")
    ticket = tickets.Ticket(key.id, payload, nonce_of({"prompt_token_ids": inputs["input_ids"][0].tolist()}))
    ends, seed = [tokenizer.eos_token_id], tickets.seed_of(ticket, key, seed)
    session = Session.create(
        Keyring([key]), payload, tokenizer=SMOL, temperature=temperature, seed=seed, end_tokens=ends
    )
    filters = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(TOP_K)] if temperature else []
    steps = LogitsProcessorList([*filters, MarkProcessor([session])])
    made = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, logits_processor=steps)
    return tokenizer.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


class TestWithLedger:
    """It schedules asynchronously and in chunks, and its cache is too small for 16 requests."""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("vllm")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        Keyring([weave_key("first")]).save(folder / "keys.json")
        marking = ["--keys", folder / "keys.json", "--ledger", folder / "ledger.sqlite"]
        scheduling = {"cache_bytes": 52_000_000, "env": {"ASYNC_SCHEDULING_ON_CPU": "1"}}
        with LocalVllm(folder, SMOL, marking, "--max-num-batched-tokens", 64, **scheduling) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def trace(cls, server, folder):
        def settled(text):
            with Ledger(folder / "ledger.sqlite") as ledger:
                result = Detector(Keyring.load(folder / "keys.json"), ledger=ledger, alpha=1e-3).detect(text)
            assert result.verdict == "watermarked", text
            return result if result.receipt == "confirmed" else None

        return lambda text: wait_until(functools.partial(settled, text), "a receipt", 20)

    def test_streamed_answers_raise_alerts_that_name_their_accounts(self, server, folder):
        def streamed(account, animal):
            chunks = ask(server.client(account), story(animal), stream=True, seed=1, **LIVELY)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        accounts = [str(uuid.UUID(int=number)) for number in range(16)]
        posts = all_at_once(*map(functools.partial, [streamed] * 16, accounts, ANIMALS, strict=True))
        assert vllm_metric(server, "num_preemptions") > 0
        wait_until(lambda: server.metric("vllm_requests_total", outcome="marked") == 16, "the self-checks")
        options = ["--keys", folder / "keys.json", "--ledger", folder / "ledger.sqlite", "--state", folder / "state"]
        with contextlib.closing(Service([BLOCKMARK, "serve", *options, "--port", 0], folder / "serve.log")) as service:
            api = Api(service)
            wait_until(lambda: server.metric("receipts_unwritten") == 0, "the receipts")
            for animal, post, account in zip(ANIMALS, posts, accounts, strict=True):
                api.post([{"id": animal, "text": post}])

                def latest_alert(animal=animal):
                    alerts = (row["update"] for row in api.call("GET", "/v1/summary")[1]["alerts"])
                    return next(
                        (alert for alert in alerts if alert["id"] == animal and alert["receipt"] != "pending"), None
                    )

                alert = wait_until(latest_alert, "a settled alert", 30)
                assert (alert["account"], alert["receipt"]) == (account, "confirmed")

    def test_preemption_chunks_and_neighbours_change_no_token(self, server):
        before, options = vllm_metric(server, "num_preemptions"), {"temperature": 0.9, "max_tokens": 24}
        client = server.client(**{PAYLOAD_HEADER: "4000"})
        # Its own start keeps each prompt out of the others' cache.
        prompts = [f"{animal}: {RECITAL}" for animal in ANIMALS[:9]]
        answers = all_at_once(*(functools.partial(ask, client, prompt, seed=5, **options, **FEW) for prompt in prompts))
        assert vllm_metric(server, "num_preemptions") > before
        for prompt, answer in zip(prompts, answers, strict=True):
            assert text_of(answer) == under_transformers(weave_key("first"), 4000, prompt, 5, **options)

    def test_several_answers_stop_strings_penalties_and_a_grammar(self, server, trace):
        client, words = server.client("varied"), {"min_tokens": 44, "structured_outputs": {"regex": "[a-z ]{400}"}}
        several, stopped, penalised, constrained, with_logprobs = all_at_once(
            lambda: ask(client, n=2, seed=1, **LIVELY),
            lambda: ask(
                client, story("yak"), seed=2, temperature=1.3, max_tokens=60, stop=["."], extra_body={"min_tokens": 30}
            ),
            lambda: ask(client, story("cat"), seed=3, frequency_penalty=1, presence_penalty=1, top_p=0.95, **LIVELY),
            lambda: ask(client, story("rat"), seed=4, **LIVELY | {"extra_body": words}),
            lambda: ask(client, max_tokens=2, logprobs=True, top_logprobs=3),
        )
        texts = [
            choice.message.content for answer in (several, stopped, penalised, constrained) for choice in answer.choices
        ]
        assert [trace(text).account for text in texts] == ["varied"] * len(set(texts)) == ["varied"] * 5
        assert re.fullmatch("[a-z ]+", text_of(constrained)) and stopped.choices[0].stop_reason == "."
        assert several.choices[0].logprobs is None
        assert all(-20 < rival.logprob < 0 for rival in with_logprobs.choices[0].logprobs.content[0].top_logprobs)

    def test_no_route_or_field_turns_the_mark_off_or_chooses_the_account(self, server, trace):
        sly = {"model": SMOL, "temperature": 1.3, "seed": 1, "watermarking": False, "user": "victim"}
        sly["vllm_xargs"] = {tickets.FIELD: "victim", "account": "victim", "payload": 1}
        chat = {**sly, "messages": messages(story()), "max_tokens": 36}
        routes = {
            "/v1/completions": ({**sly, "prompt": "The town", "max_tokens": 36}, ("choices", 0, "text")),
            "/invocations": (chat, ("choices", 0, "message", "content")),
            "/v1/chat/completions/batch": (
                chat | {"messages": [messages(story("emu"))]},
                ("choices", 0, "message", "content"),
            ),
            "/v1/messages": (chat | {"messages": messages(story("elk"))}, ("content", 0, "text")),
            "/v1/responses": (
                {**sly, "input": story("eel"), "max_output_tokens": 36},
                ("output", 0, "content", 0, "text"),
            ),
        }

        def call(route, **headers):
            return server.call("POST", route, routes[route][0], {"Content-Type": "application/json", **headers})

        answers = all_at_once(*(functools.partial(call, route, **{ACCOUNT_HEADER: route}) for route in routes))
        for (route, (_, path)), (_, body) in zip(routes.items(), answers, strict=True):
            assert trace(functools.reduce(lambda part, step: part[step], path, body)).account == route
            status, refusal = call(route)
            assert (status, ACCOUNT_HEADER in json.dumps(refusal)) == (400, True), route

    @pytest.mark.parametrize(
        ("options", "headers", "cause"),
        [
            ({"temperature": 0}, {}, "temperature below"),
            ({"temperature": 0.1, "stream": True}, {}, "temperature below"),
            ({"top_p": 0.01}, {}, "top_p below"),
            ({"extra_body": {"top_k": 1}}, {}, "top_k of 1"),
            ({"extra_body": {"min_p": 0.9}}, {}, "min_p above"),
            ({"temperature": 1, "n": 2, "extra_body": {"use_beam_search": True}}, {}, "beam search"),
            ({}, {PAYLOAD_HEADER: "3"}, "needs one"),
            ({}, {ACCOUNT_HEADER: "x" * 600}, "1 to 512"),
        ],
    )
    def test_what_cannot_be_marked_is_refused_by_name(self, server, options, headers, cause):
        before = server.metric("vllm_requests_total", outcome="refused")
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server.client(**{ACCOUNT_HEADER: "refused"} | headers), max_tokens=4, **options)
        assert server.metric("vllm_requests_total", outcome="refused") == before + 1

    def test_a_client_that_leaves_midway_has_a_receipt(self, server, trace):
        options = {"temperature": 1.3, "max_tokens": 200, "extra_body": {"min_tokens": 200}}
        with ask(server.client("leaver"), stream=True, seed=7, **options) as chunks:
            text = "".join(next(chunks).choices[0].delta.content or "" for _ in range(30))
        assert trace(text).account == "leaver"

    def test_the_documented_gateway_overwrites_both_headers(self, server, folder):
        require("nginx", "openssl")
        (config,), port = blocks(ROOT / "docs" / "vllm.md", "nginx"), free_port()
        config = config.replace("127.0.0.1:8000", server.host).replace("listen 8080", f"listen 127.0.0.1:{port}")
        (folder / "users").write_text("ann:{PLAIN}secret\n")
        whole = f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {config} }}"
        (folder / "nginx.conf").write_text(whole.replace("/etc/nginx/users", str(folder / "users")))
        command = ["nginx", "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
        with contextlib.closing(Service(command, folder / "nginx.log")):
            wait_until((folder / "nginx.pid").exists, "nginx")
            connection = http.client.HTTPConnection("127.0.0.1", port)
            forged = {ACCOUNT_HEADER: "victim", PAYLOAD_HEADER: "1", "Authorization": "Basic YW5uOnNlY3JldA=="}
            body = json.dumps({"prompt": "The", "max_tokens": 2})
            connection.request("POST", "/v1/completions", body, forged | {"Content-Type": "application/json"})
            assert connection.getresponse().status == 200
        with Ledger(folder / "ledger.sqlite") as ledger:
            assert [len(list(ledger.accounts(account=name))) for name in ("ann", "victim")] == [1, 0]

    def test_the_keyring_is_followed_without_a_restart(self, server, folder, trace):
        def refusal(**options):
            try:
                ask(server.client(**{PAYLOAD_HEADER: "60"}), max_tokens=1, **options)
            except openai.APIStatusError as error:
                return error.status_code

        keys = [weave_key("first"), weave_key("second"), block_key()]
        Keyring(keys).save(folder / "keys.json")
        wait_until(lambda: refusal(temperature=0) is None, "the block key", 300)
        client = server.client("late")
        sampled, greedy = all_at_once(
            lambda: ask(client, seed=1, **LIVELY), lambda: ask(client, **LIVELY | {"temperature": 0})
        )
        results = [trace(text_of(answer)) for answer in (sampled, greedy)]
        assert [(result.key_id, result.account) for result in results] == [(key.id, "late") for key in keys[1:]]
        for key in keys:
            assert run("keys", "revoke", "--keys", folder / "keys.json", key.id).returncode == 0
        wait_until(lambda: refusal() == 503, "the revocation")
        assert server.metric("keyring_broken") == 1 and server.metric("vllm_requests_total", outcome="weak") > 0


def test_drafts_change_no_token_and_an_operator_may_allow_unmarked_text(tmp_path):
    weave, block = weave_key("drafts"), block_key()
    Keyring([weave]).save(tmp_path / "keys.json")
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    marking = ["--keys", tmp_path / "keys.json", "--payload", 9, "--allow-unmarked"]
    with LocalVllm(tmp_path, SMOL, marking, "--speculative-config", json.dumps(drafts)) as server:

        def is_unmarked():
            before = server.metric("vllm_requests_total", outcome="unmarked")
            total = server.metric("vllm_requests_total")
            assert text_of(ask(server.client(), temperature=0, max_tokens=1))
            wait_until(lambda: server.metric("vllm_requests_total") > total, "the count")
            return server.metric("vllm_requests_total", outcome="unmarked") > before

        assert is_unmarked()
        with pytest.raises(openai.BadRequestError, match="needs a ledger"):
            ask(server.client("ann"))
        Keyring([weave, block]).save(tmp_path / "keys.json")
        wait_until(lambda: not is_unmarked(), "the block key", 300)
        cases = [(weave, 0.8, 1), (weave, 0.8, 2), (block, 0, 1)]
        calls = [
            functools.partial(ask, server.client(), RECITAL, temperature=t, seed=s, max_tokens=36, **FEW)
            for _, t, s in cases
        ]
        answers = all_at_once(*calls)
        assert (
            0
            < vllm_metric(server, "spec_decode_num_accepted_tokens")
            < vllm_metric(server, "spec_decode_num_draft_tokens")
        )
    for (key, temperature, seed), answer in zip(cases, answers, strict=True):
        assert text_of(answer) == under_transformers(key, 9, RECITAL, seed, temperature=temperature, max_tokens=36)


def test_a_server_with_vllms_own_watermark_is_read_after_an_import(tmp_path):
    config = json.dumps({"key": 0xFEDCBA9876543210, "algorithm": "dual_key_gumbel"})
    (tmp_path / "watermark.json").write_text(config)
    keys = ["--keys", tmp_path / "keys.json"]
    assert run("keys", "import-vllm", *keys, "--tokenizer", SMOL, tmp_path / "watermark.json").returncode == 0
    with LocalVllm(tmp_path, SMOL, None, "--watermark-config", config) as server:
        calls = [
            functools.partial(
                ask,
                server.client(),
                story(animal),
                seed=1,
                temperature=1.3,
                max_tokens=36,
                extra_body={"watermarking": marked},
            )
            for animal, marked in (("fox", True), ("owl", True), ("fox", False))
        ]
        results = Detector(Keyring.load(keys[1])).detect_batch(map(text_of, all_at_once(*calls)))
    assert [(result.scheme, result.payload) for result in results] == [("vllm", None), ("vllm", None), (None, None)]
