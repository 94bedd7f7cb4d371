"""The second look, with a real model, through each interface."""

import functools

import msgspec
import numpy as np
import pytest

from blockmark import ConfigError, Detector, Key, Keyring, Weave
from blockmark.detector import DOUBT
from blockmark.schemes.weave import Weave1
from blockmark.second_look.model import LanguageModel, advice_for, load_model
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.records.events import Event
from blockmark_stream.step import Limits, Patience, States, Step, follow_ups
from dev.deployment import Api
from dev.local_kafka import wait_until
from tests.conftest import GPT2, SMOL, human_text, json_lines, pieces, run
from tests.test_weave import as_text, weave_key, woven
from tests.test_weave_2 import MARKS, VECTORS


@pytest.fixture(scope="module")
def keyring():
    return Keyring(Keyring.load(VECTORS / "keyring.json").keys[:1])


@pytest.fixture(scope="module")
def detector(keyring):
    return Detector(keyring, second_look=SMOL)


@pytest.fixture(scope="module")
def starts(keyring):
    """The first words of a chat model's marked answers, at every third length."""
    texts = (mark["text"].split(" ") for mark in MARKS["marks"] if mark["key_id"] == keyring.keys[0].id)
    return [" ".join(words[:count]) for words in texts for count in range(9, 60, 3)]


@pytest.fixture(scope="module")
def doubtful(detector, starts):
    """A text that only the second look finds, and one that it leaves unfound."""
    looked = [(text, result) for text, result in zip(starts, detector.detect_batch(starts), strict=True)]
    verdicts = {result.verdict: text for text, result in looked if result.second_look}
    return verdicts["watermarked"], verdicts["not_detected"]


def test_it_finds_more_and_both_looks_share_alpha(keyring, detector, starts):
    alone, first, both = (
        Detector(keyring).detect_batch(starts),
        detector.first_looks(starts),
        detector.detect_batch(starts),
    )
    for without, before, after in zip(alone, first, both, strict=True):
        assert before.p_value == pytest.approx(min(2 * without.p_value, 1), rel=2e-3)
        assert after.p_value <= before.p_value
        assert after.second_look == (before.verdict == "not_detected" and before.p_value <= 2 * DOUBT)
        assert bool(after.spans) == (after.verdict == "watermarked")
    assert sum(r.verdict == "watermarked" for r in both) > sum(r.verdict == "watermarked" for r in alone)


def test_streams_token_ids_and_html_get_the_same_look(detector, doubtful):
    text, stream = doubtful[0], detector.stream()
    for at in range(0, len(text), 7):
        assert not stream.feed(text[at : at + 7]).second_look
    assert stream.close() == detector.detect(text)
    for content in (load_tokenizer(SMOL).encode([text])[0].tolist(), f"<b>{text}</b>"):
        assert detector.detect(content).p_value < 10 * stream.result.p_value


@pytest.mark.parametrize("scheme", [Weave(24), Weave1(24)], ids=["format 2", "format 1"])
def test_false_alarms_stay_within_its_share_when_every_text_gets_it(scheme, monkeypatch):
    monkeypatch.setattr(LanguageModel, "forecast", functools.cache(LanguageModel.forecast))
    texts, p_values = [human_text(number, 250) for number in range(15)], []
    for number in range(100):
        key = Key.from_secret(str(number).encode().ljust(32), load_tokenizer(SMOL).ref, scheme)
        detector = Detector(Keyring([key]), second_look=SMOL)
        firsts = (msgspec.structs.replace(first, p_value=1.0) for first in detector.first_looks(texts))
        p_values += [detector.look_again(text, first).p_value for text, first in zip(texts, firsts, strict=True)]
    assert np.mean(np.array(p_values) <= 0.02) <= 0.01


@pytest.mark.parametrize("tokenizer", [SMOL, GPT2])
def test_no_rival_shares_a_keyed_number_with_a_token_or_another_rival(tokenizer, monkeypatch):
    text, loaded = "The the THE cat, the Cat. " * 5 + human_text(3, 600), load_tokenizer(tokenizer)
    pattern, tokens = Weave(24).pattern(bytes(32), loaded), reader_for(loaded, "plain").read_whole([text])[0]
    used, numbers = [], pattern.numbers
    monkeypatch.setattr(pattern, "numbers", lambda inputs: used.extend(map(bytes, inputs)) or numbers(inputs))
    _, densities = pattern.advised(tokens, advice_for(tokens, loaded, load_model(SMOL).forecast(text)))
    assert len(set(used)) == len(used) > 2 * len(tokens)
    assert densities.min() > 0 and densities.mean(axis=1).max() <= 1


def test_a_model_with_another_tokenizer_advises_and_a_long_text_keeps_its_length():
    detector = Detector(Keyring([weave_key()]), second_look=SMOL)
    text = as_text(woven(weave_key(), 3, 40, choices=50)) + " " + human_text(0, 3000)
    first = msgspec.structs.replace(detector.first_looks([text])[0], p_value=1.0)
    second = detector.look_again(text, first)
    assert (second.verdict, second.tokens, second.blocks) == ("watermarked", first.tokens, first.blocks)


def test_misuse_is_refused(keyring, detector):
    with pytest.raises(ConfigError, match="no model"):
        Detector(keyring).look_again("text", detector.detect("text"))
    with pytest.raises(ConfigError, match="does not exist"):
        Detector(keyring, second_look="/no/such/model")


def test_a_doubt_ends_with_its_posts_erasure_or_edit_and_the_queue_is_bounded(keyring, detector, doubtful):
    step, states = Step(detector, Limits(max_doubts=3), patience=Patience()), States()
    output = step.apply(states, [Event(name, doubtful[0], "") for name in "abcd"])
    assert (output.alerts, output.evicted, list(states.doubts)) == ([], {"doubt": 1}, ["b", "c", "d"])
    waiting = {name: states.doubts.get(name) for name in states.doubts}
    lent = states.lend(batch := [Event("b", "", "", deleted=True), Event("c", "An edit", "", revision=1)])
    step.apply(lent, batch)
    states.take_back(lent)
    result = detector.look_again(waiting["d"].excerpt.content, waiting["d"].result)
    posts = (*waiting.items(), ("d", waiting["d"]))
    settled = [follow_ups.settle_doubt(states, name, doubt, (result, result)) for name, doubt in posts]
    assert [len(output.alerts) for output in settled] == [0, 0, 1, 0]
    assert not any(state for subject, state in states.take_changes().items() if subject.kind == "doubt")

    # A stream that opened with all of alpha has none left for a second look.
    Step(Detector(keyring)).apply(states, [Event("s", doubtful[0], "", seq=0)])
    step.apply(states, [Event("s", "", "", seq=1, final=True)])
    assert not states.doubts


def events_for(doubtful):
    found, unfound = doubtful
    return [{"id": "whole", "text": found}, *pieces("stream", found, 40), {"id": "unfound", "text": unfound}]


def test_detect_prints_one_result_a_text(keyring, doubtful, tmp_path):
    keyring.save(tmp_path / "keys.json")
    events = json_lines([*events_for(doubtful), {"id": "human", "text": human_text(0)}])
    done = run("detect", "--keys", tmp_path / "keys.json", "--second-look", SMOL, "-", stdin=events)
    assert [(record["verdict"], record["second_look"]) for record in done.records] == [
        *[("watermarked", True)] * 2,
        ("not_detected", True),
        ("not_detected", False),
    ]


def assert_settled(api, doubtful):
    def settled():
        latest = [api.stream(name) for name in ("whole", "stream", "unfound")]
        return all(update and update["second_look"] for update in latest) and latest

    latest = wait_until(settled, "the second looks")
    assert [(update["verdict"], update["text"]) for update in latest] == [
        *[("watermarked", doubtful[0])] * 2,
        ("not_detected", None),
    ]
    wait_until(lambda: len(api.call("GET", "/v1/summary")[1]["alerts"]) == 2, "the alerts")


def test_over_http_it_is_a_later_update_that_outlasts_kill_9(serve, doubtful):
    api = serve("--second-look", SMOL)
    backlog = [{"id": f"earlier {number}", "text": doubtful[1]} for number in range(10)]
    updates = api.post(backlog + events_for(doubtful))["updates"]
    api.service.kill()
    assert not any(update["second_look"] or update["verdict"] == "watermarked" for update in updates)
    api = serve("--second-look", SMOL)
    assert_settled(api, doubtful)
    assert (api.metric("alerts_total"), api.metric("second_look_queue")) == (2, 0)
    api.post(events_for(doubtful))
    wait_until(lambda: api.metric("second_looks_total", outcome="watermarked") == 3, "the replay's look")
    assert_settled(api, doubtful)
    assert api.call("POST", "/v1/check", {"text": doubtful[0]})[1].items() >= {"verdict": "watermarked"}.items()


def test_on_kafka_it_outlasts_a_stop_and_a_replay_raises_no_new_alert(deployment, doubtful):
    backlog = [{"id": f"earlier {number}", "text": doubtful[1]} for number in range(20)]
    deployment.partitions, events = 1, backlog + events_for(doubtful)
    deployment.create_topics().produce((event["id"], event) for event in events)
    first = deployment.processor("--second-look", SMOL)
    wait_until(lambda: any(update["id"] == "unfound" for update in deployment.read("updates")), "the first looks")
    assert first.stop() == 0
    assert_settled(Api(deployment.processor("--second-look", SMOL, "--port", 0).wait_for("processing")), doubtful)
    deployment.produce((event["id"], event) for event in events_for(doubtful))
    alerts = wait_until(lambda: len(found := deployment.read("alerts")) >= 3 and found, "the replay's alert")
    assert len({alert["alert_id"] for alert in alerts}) == 2
