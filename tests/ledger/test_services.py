"""Accounts and receipts through the commands, HTTP, the step's queue and Kafka."""

import time

from blockmark import Detector, Ledger
from blockmark_stream.records.events import Event
from blockmark_stream.step import Limits, Output, Patience, States, Step, follow_ups
from dev.deployment import Api
from dev.local_kafka import wait_until
from tests.conftest import PASSWORD, human_text, json_lines, pieces, run
from tests.ledger.conftest import receipts_of, written

UUID = "0b9d6c52-7f3e-4a41-9c55-1d2e8f6a7b30"
MODEL = ["--model", "distilbert/distilgpt2", "--min-tokens", 80, "--max-tokens", 80, "--seed", 1]


def found(update):
    return update["account"], update["receipt"]


def settled(api, name):
    return wait_until(lambda: (u := api.stream(name)) and u["final"] and u["receipt"] != "pending" and u, name)


def alerts_in(api):
    return {row["update"]["id"]: found(row["update"]) for row in api.call("GET", "/v1/summary")[1]["alerts"]}


def test_generate_then_detect(keyring, tmp_path):
    keyring.save(keys := tmp_path / "keys.json")
    options = ["--keys", keys, "--ledger", tmp_path / "ledger.sqlite"]
    (prompts := tmp_path / "prompts.csv").write_text(
        f"prompt,account,payload\nThe council met to,{UUID},\nDivers have found,,\nA dog,007,\nA cat,both,3\n"
    )
    made = run("generate", *options, *MODEL, prompts)
    assert [(record["payload"], record.get("account")) for record in made.records] == [(1, UUID), (0, None), (2, "007")]
    assert [error["code"] for error in made.errors] == ["bad_account"]
    text = made.records[0]["text"]
    events = [*made.records, *pieces("cut", text[:200], 30)]
    results = run("detect", *options, "-", stdin=json_lines(events)).records
    assert list(map(found, results)) == [(account, "confirmed") for account in (UUID, None, "007", UUID)]
    assert found(run("detect", "--keys", keys, "-", stdin=made.stdout).records[0]) == (None, None)


def test_a_claim_is_held_back_then_settled_once_and_ends_with_its_post(file_ledger, keyring):
    written(keyring, file_ledger, "a", prompt=9)
    text, detector = written(keyring, None, None, 120, payload=1), Detector(keyring, ledger=file_ledger)
    step, states = Step(detector, Limits(max_claims=3), patience=Patience()), States()
    first = step.apply(states, [Event(name, text, "") for name in "abcd"])
    assert {(update.result.account, update.result.receipt) for update in first.updates} == {("a", "pending")}
    assert first.evicted == {"claim": 1}
    step.apply(states, [Event("b", "", "", deleted=True), Event("c", "An edit", "", revision=1)])
    said, now = [], 0
    while claims := list(states.claims.items()):
        ((name, claim),) = claims
        now, output = claim.due, Output()
        if now > 100:
            written(keyring, file_ledger, "a", 120)
        follow_ups.settle_claim(states, name, claim, detector.trace(claim.result, claim.excerpt), now, output)
        said += [(now, a.update.result.receipt, a.update.update_seq, a.alert_id) for a in output.alerts]
    alert_id, number = first.alerts[3].alert_id, first.updates[3].update_seq
    assert said == [(15, "unconfirmed", number + 1, alert_id), (375, "confirmed", number + 2, alert_id)]


def test_over_http_a_post_before_its_receipt_is_settled_later_across_kill_9(serve, keyring, tmp_path):
    api = serve()
    with Ledger(tmp_path / "state" / "ledger.sqlite", create=False) as ledger:
        known, early = written(keyring, ledger, UUID), written(keyring, None, None, 120, prompt=1, payload=1)
        forged = written(keyring, None, None, 120, prompt=2, payload=1)
        assert found(api.call("POST", "/v1/check", {"text": known})[1]) == (UUID, "confirmed")
        posts = [{"id": "known", "text": known}, {"id": "early", "text": early}, {"id": "forged", "text": forged}]
        updates = api.post(posts + pieces("stream", known, 40))["updates"]
        assert [update["receipt"] for update in updates if update["final"]] == [
            "confirmed",
            "pending",
            "pending",
            "confirmed",
        ]
        api.service.kill()
        assert written(keyring, ledger, UUID, 120, prompt=1) == early
    api = serve()
    later = settled(api, "early")
    assert (found(later), later["follow_up"], later["text"]) == ((UUID, "confirmed"), "receipt", early)
    assert found(settled(api, "forged")) == (UUID, "unconfirmed")
    confirmed = dict.fromkeys(["known", "early", "stream"], (UUID, "confirmed"))
    assert alerts_in(api) == confirmed | {"forged": (UUID, "unconfirmed")}
    assert (api.metric("alerts_total"), api.metric("receipts_total", outcome="unconfirmed")) == (0, 1)


def test_a_frozen_or_stopped_ledger_stops_no_detection(serve, postgres, keyring):
    with Ledger(url := postgres.new_database()) as ledger:
        text = written(keyring, ledger, UUID)
    with postgres.stopped():
        api = serve("--ledger", url)
        assert found(api.post({"id": "at start", "text": text})["updates"][0]) == (None, "pending")
        assert api.metric("ledger_up") == 0
    assert found(settled(api, "at start")) == (UUID, "confirmed")
    with postgres.frozen():
        for number in range(40):
            answer = api.post([{"id": number, "text": text}, {"id": "human", "text": human_text(number)}])
            assert [(u["verdict"], u["receipt"]) for u in answer["updates"]] == [
                ("watermarked", "pending"),
                ("not_detected", None),
            ]
        wait_until(lambda: api.metric("ledger_up") == 0, "the gauge")
        assert api.call("GET", "/readyz")[0] == 200
    assert [found(settled(api, str(number))) for number in range(40)] == [(UUID, "confirmed")] * 40
    wait_until(lambda: (api.metric("receipts_pending"), api.metric("ledger_up")) == (0, 1), "the gauges")
    assert "cannot use the ledger" in api.service.log and PASSWORD not in api.service.log


def test_on_kafka_prompts_wait_out_an_outage_and_their_alerts_name_the_account(deployment, postgres, keyring):
    def last_alerts():
        return {alert["id"]: found(alert) for alert in deployment.read("alerts")}

    deployment.create_topics()
    url, prompts = postgres.new_database(), deployment.broker.topic("prompts")
    api = Api(deployment.processor("--ledger", url, "--port", 0))
    worker = deployment.worker("--ledger", url, *MODEL, "--events", "tokens")
    deployment.produce([("a", {"id": "a", "prompt": "The council met to", "account": UUID})], prompts)
    wait_until(lambda: last_alerts() == {"a": (UUID, "confirmed")}, "the first alert")
    forged = written(keyring, None, None, 120, payload=1)
    with postgres.stopped():
        deployment.produce([("b", {"id": "b", "prompt": "Divers have found", "account": "new"})], prompts)
        deployment.produce([("forged", {"id": "forged", "text": forged})])
        worker.wait_for("the batch will be tried again")
        wait_until(lambda: last_alerts().get("forged") == (None, "pending"), "the pending alert")
        time.sleep(2)  # a checkpoint
        api.service.kill()
        assert {event["id"] for record in deployment.read("events") for event in _each(record)} == {"a", "forged"}
    api = Api(deployment.processor("--ledger", url, "--port", 0))
    expected = {"a": (UUID, "confirmed"), "b": ("new", "confirmed"), "forged": (UUID, "unconfirmed")}
    wait_until(lambda: last_alerts() == expected == alerts_in(api), "the settled alerts")
    assert len({alert["alert_id"] for alert in deployment.read("alerts")}) == 3
    assert settled(api, "forged")["text"] == forged
    assert receipts_of(Ledger(url), "new") == 1
    assert PASSWORD not in worker.log + api.service.log


def _each(record):
    return record if isinstance(record, list) else [record]
