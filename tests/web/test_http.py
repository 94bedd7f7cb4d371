import contextlib
import http.client
import json
import resource
import socket
import time

import msgspec
import pytest
from openapi_spec_validator import validate

from blockmark import Keyring
from blockmark_stream.records.events import MAX_RECORD_BYTES
from dev.local_kafka import wait_until
from tests.conftest import human_text, json_lines, marked_text, marked_tokens, pieces, run

TOKEN = "a-long-enough-token"


def stored_bytes(tmp_path):
    return b"".join(path.read_bytes() for path in (tmp_path / "state").iterdir())


@contextlib.contextmanager
def following(api, headers=None):
    """Yields a function that reads the next server-sent event's number and data."""
    with contextlib.closing(http.client.HTTPConnection(api.host, timeout=30)) as connection:
        connection.request("GET", "/v1/updates", headers=headers or {})
        response = connection.getresponse()
        lines = (line for line in response if line.startswith((b"id:", b"data:")))
        yield lambda: (next(lines)[4:].strip().decode(), json.loads(next(lines)[6:]))


def test_posted_events_give_the_updates_of_detect(serve, keys_file, key):
    api, text = serve(), marked_text(key, 7)
    events = [*pieces("a/b ü", text, 100), {"id": 5, "text": human_text(1)}, {"id": "w", "text": text}]
    with following(api) as next_event:
        receipts = [api.post(events[0]), api.post([*events[1:], {"id": "bad"}])]
        expected = run("detect", "--keys", keys_file, "--updates", "-", stdin=json_lines(events)).records
        assert receipts[0]["updates"] + receipts[1]["updates"] == expected
        numbers, followed = zip(*(next_event() for _ in expected), strict=True)
    assert list(followed) == expected
    with following(api, {"Last-Event-ID": numbers[2]}) as next_event:
        assert next_event()[1] == expected[3]
    assert (receipts[1]["accepted"], receipts[1]["rejections"][0]["code"]) == (len(events) - 1, "missing_text")
    stream = api.stream("a/b ü")
    assert (stream["payload"], stream["text"], len(stream["history"])) == (7, text, 7)
    assert (api.stream("w")["text"], api.stream("5")["text"], api.stream("unknown")) == (text, None, None)
    assert api.call("POST", "/v1/events", b"{oops")[0] == 400


def test_accepted_events_survive_kill_9(serve, key, detector):
    text = marked_text(key, 7)
    events, api = pieces("a", text, 300), serve()
    api.post([{"id": "whole", "text": text}, *events[:3], events[4]])
    api.service.kill()
    api = serve()
    assert api.stream("whole")["payload"] == 7
    final = api.post([events[2], events[3], *events[5:]])["updates"][-1]
    assert (final["p_value"], final["incomplete"]) == (detector.detect(text).p_value, False)
    assert [alert["update"]["id"] for alert in api.call("GET", "/v1/summary")[1]["alerts"]] == ["a", "whole"]
    with pytest.raises(RuntimeError, match="another `blockmark serve`"):
        serve()


def test_a_failed_write_accepts_nothing_and_a_retry_is_exact(serve, key, detector):
    api, text = serve(), marked_text(key, 7)
    events, process = pieces("a", text, 300), api.service.process.pid
    api.post(events[0])
    resource.prlimit(process, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert api.call("POST", "/v1/events", events[1:])[0] == 503
    resource.prlimit(process, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert api.post(events[1:])["updates"][-1]["p_value"] == detector.detect(text).p_value


def test_deletion_leaves_no_trace_and_unflagged_text_is_not_kept(serve, key, tmp_path):
    api = serve()
    api.post(
        [{"id": "post", "text": "erase-me-one" + marked_text(key, 1)}, {"id": "open", "seq": 0, "text": "erase-me-two"}]
    )
    api.post([*pieces("human", "never-kept " + human_text(1), 100), {"id": "h", "text": "never-kept"}])
    assert b"erase-me-one" in stored_bytes(tmp_path)
    assert api.call("DELETE", "/v1/streams/post")[0] == 204
    api.post({"id": "open", "deleted": True})
    assert (api.stream("post"), api.call("GET", "/v1/summary")[1]["alerts"]) == (None, [])
    assert b"erase-me" not in stored_bytes(tmp_path)
    assert b"never-kept" not in stored_bytes(tmp_path)
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "state").iterdir()} == {0}


def test_idle_streams_close_and_results_expire(serve, key):
    api = serve("--idle-timeout", 1, "--retention-hours", 3 / 3600)
    api.post({"id": "a", "seq": 0, "text": marked_text(key, 7)})
    assert wait_until(lambda: (stream := api.stream("a"))["final"] and stream, "the timeout")["incomplete"]
    wait_until(lambda: api.stream("a") is None, "expiry")
    assert api.call("GET", "/v1/summary")[1]["alerts"] == []


def test_check_scores_a_text_and_keeps_nothing(serve, key):
    api = serve()
    status, result = api.call("POST", "/v1/check", {"text": marked_text(key, 7)})
    assert (status, result["payload"], len(result["history"])) == (200, 7, 7)
    assert api.call("GET", "/v1/summary")[1]["streams"] == []
    assert api.call("POST", "/v1/check", {"tokens": [10**6]})[1]["code"] == "bad_tokens"


def test_another_address_needs_a_token(keys_file):
    done = run("serve", "--keys", keys_file, "--host", "0.0.0.0")
    assert (done.returncode, "needs a token" in done.err) == (2, True)


def test_with_a_token_only_the_page_and_health_are_open(serve):
    api = serve(token=TOKEN)
    description = api.call("GET", "/openapi.json")[1]
    validate(description)
    for path, methods in description["paths"].items():
        for method in methods.keys() - {"parameters"}:
            arguments = (method.upper(), path.replace("{", "").replace("}", ""), {"text": "x"})
            status = api.call(*arguments, headers={"Authorization": "Bearer wrong-but-long-enough"})[0]
            assert status == (200 if path in ("/", "/healthz", "/readyz") else 401), path
            if path != "/v1/updates":
                status, body = api.call(*arguments)
                assert status < 300 or body["message"].startswith(("no update is held", "nothing is held")), path
    with socket.create_connection(api.host.split(":")) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {TOKEN}\x01\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert TOKEN not in api.service.log


def test_other_sites_are_refused(serve):
    api = serve()
    for headers in (
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.test", "Origin": "http://rebound.test", "Sec-Fetch-Site": "same-origin"},
    ):
        assert api.call("POST", "/v1/events", {"id": "a", "text": "x"}, headers)[0] == 403
        assert api.call("GET", "/v1/summary", headers=headers)[0] == 403
    assert api.stream("a") is None
    assert api.call("POST", "/v1/events", {"text": "x"}, {"Origin": api.address})[0] == 200


def test_size_and_rate_are_limited(serve):
    api = serve("--rate-limit", 2)
    status, body = api.call("POST", "/v1/events", b"", {"Content-Length": str(MAX_RECORD_BYTES + 1)})
    assert (status, body["code"]) == (413, "too_large")
    assert 429 in [api.call("POST", "/v1/events", {"text": "x"})[0] for _ in range(40)]
    wait_until(lambda: api.call("POST", "/v1/events", {"text": "x"})[0] == 200, "the limit to lift")


def test_a_reader_that_never_reads_stalls_nothing_and_can_still_catch_up(serve):
    api = serve()
    with following(api) as next_event:
        for batch in range(6):
            assert api.post([{"id": f"{batch}-{n}", "text": "x"} for n in range(10_000)])["accepted"] == 10_000
        assert [next_event()[1]["id"] for _ in range(60_000)][-1] == "5-9999"


def test_revoking_the_last_key_refuses_events(serve, key, tmp_path):
    api = serve()
    Keyring([msgspec.structs.replace(key, status="revoked")]).save(tmp_path / "keys.json")
    wait_until(lambda: api.call("GET", "/readyz")[0] == 503, "the reload")
    assert api.call("POST", "/v1/events", {"text": marked_text(key, 1)})[0] == 503
    assert api.service.stop() == 0


def test_metrics_count_results_and_hold_no_id_or_text(serve, key):
    api, text = serve("--decoy-share", 1), marked_text(key, 7)
    posts = [
        {"id": f"private-{n}", "text": content} for n, content in enumerate([text, text, human_text(1), "private"])
    ]
    api.post([*posts, *pieces("private", marked_text(key, 8), 100), {"id": "o", "seq": 0, "text": "x"}, {"private": 1}])
    assert api.metric("verdicts_total", key=key.id, verdict="watermarked") == 3
    assert [api.metric("verdicts_total", verdict=verdict) for verdict in ("not_detected", "too_short")] == [1, 1]
    assert (api.metric("alerts_total"), api.metric("distinct_marked_texts_total")) == (3, 2)
    assert 15 <= api.metric("blocks_matched_total") <= 18 < api.metric("blocks_checked_total")
    assert (api.metric("match_ratio_count"), api.metric("tokens_to_detection_count")) == (4, 3)
    assert (api.metric("open_streams"), api.metric("rejections_total", code="missing_text")) == (1, 1)
    assert (api.metric("decoy_trials_total"), api.metric("decoy_hits_total", level="0.0001")) == (4, 0)
    assert "private" not in api.call("GET", "/metrics")[1]


def test_a_reused_id_never_shows_the_earlier_text(serve, key):
    api, second = serve("--remember-closed", 0.01), marked_text(key, 2, seed=1)
    api.post(pieces("a", marked_text(key, 1), 100))
    api.post({"id": "a", "tokens": marked_tokens(key, 3)})
    assert (api.stream("a")["payload"], api.stream("a")["text"]) == (3, None)
    time.sleep(0.02)
    api.post({"text": "moves the clock on"})
    api.post(pieces("a", second, 100))
    assert (api.stream("a")["payload"], api.stream("a")["text"]) == (2, second)
