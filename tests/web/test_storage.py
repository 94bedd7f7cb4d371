"""The service with no broker, when it is short of time or of room."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from blockmark import Keyring
from dev.deployment import BLOCKMARK, Api, Service
from dev.local_kafka import wait_until
from tests.conftest import HUMAN, human_text, json_lines, marked_text, pieces, run, skip_or_fail
from tests.test_weave import weave_key

MEGABYTE = 1 << 20


def plain_posts(label, count=2000):
    return [{"id": f"{label}-{number}", "text": "x"} for number in range(count)]


def alerted(api):
    return [alert["update"]["id"] for alert in api.call("GET", "/v1/summary")[1]["alerts"]]


@pytest.mark.parametrize("outage", ["killed", "suspended", "without a key"])
def test_an_outage_longer_than_the_idle_timeout_closes_no_stream(serve, key, detector, tmp_path, outage):
    text = marked_text(key, 7)
    events, api = pieces("a", text, 300), serve("--idle-timeout", 4)
    api.post(events[:2])
    if outage == "killed":
        api.service.kill()
        time.sleep(4.5)
        api = serve("--idle-timeout", 4)
    elif outage == "suspended":
        api.service.process.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        api.service.process.send_signal(signal.SIGCONT)
    else:
        Keyring([msgspec.structs.replace(key, status="revoked")]).save(tmp_path / "keys.json")
        api.service.wait_for("pausing")
        time.sleep(4.5)
        assert api.call("DELETE", "/v1/streams/other")[0] == 204
        Keyring([key]).save(tmp_path / "keys.json")
        api.ready()
    final = api.post(events[2:])["updates"][-1]
    assert (final["p_value"], final["incomplete"]) == (detector.detect(text).p_value, False)


def test_an_open_streams_text_outlasts_the_retention_time(serve, key):
    api, text = serve("--retention-hours", 2 / 3600), marked_text(key, 7)
    events = pieces("a", text, 300)
    api.post([*events[:2], {"id": "other", "text": "x"}])
    wait_until(lambda: api.stream("other") is None, "expiry")
    api.post(events[2:])
    assert api.stream("a")["text"] == text


def test_at_the_size_cap_unflagged_updates_and_pools_go_before_alerts_and_open_streams(serve, key, tmp_path):
    Keyring([key, weave_key()]).save(tmp_path / "keys.json")
    api, text = serve("--retention-mb", 2), marked_text(key, 7)
    events = pieces("open", text, 100)
    api.post([{"id": "whole", "text": text}, *pieces("ended", text, 100), *events[:3]])
    for batch in range(5):
        api.post(plain_posts(batch))
    assert (api.stream("0-0"), api.stream("4-1999")["verdict"], api.metric("evictions_total")) == (None, "too_short", 0)

    api.post([{"author": number, "text": HUMAN[10 * number :][:40]} for number in range(20_000)])
    api.post(plain_posts("last", 500))
    assert api.stream("last-0")  # the pools have left room
    assert api.metric("evictions_total") == api.metric("evictions_total", kind="author") > 500
    assert "authors' pools are being ended" in api.service.log
    api.post(events[3:])
    assert [api.stream(name)["text"] for name in ("whole", "ended", "open")] == [text] * 3
    assert (alerted(api), len(api.stream("ended")["history"])) == (["open", "ended", "whole"], 7)
    assert api.service.stop() == 0
    assert (tmp_path / "state" / "state.sqlite").stat().st_size < 3 * MEGABYTE


def test_alerts_and_open_streams_that_must_go_are_announced_and_neither_floods_out_the_other(serve, key):
    api, text = serve("--retention-mb", 1), marked_text(key, 7)
    api.post([{"id": "first", "text": text}])
    for number in range(40):
        api.post({"id": f"open {number}", "seq": 1, "text": HUMAN[:50_000]})
    assert (alerted(api), api.metric("evictions_total", kind="stream") > 20) == (["first"], True)
    assert "streams are being ended" in api.service.log

    events = pieces("last", text, 100)
    api.post(events[:3])
    api.post([{"id": f"marked {number}", "text": text} for number in range(600)])
    assert (api.stream("first"), api.stream("marked 599")["text"]) == (None, text)
    kept = sum(api.stream(f"marked {number}") is not None for number in range(600))
    assert api.metric("evictions_total", kind="alert") == 601 - kept
    assert "oldest alerts are being dropped" in api.service.log
    api.post(events[3:])
    assert api.stream("last")["text"] == text


@pytest.fixture
def on_small_disk(keys_file, tmp_path):
    """Starts the service with a disk of its own, and returns its client and that disk's folder."""
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode:
        skip_or_fail("support for user namespaces")
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    command = [BLOCKMARK, "serve", "--keys", keys_file, "--state", tmp_path / "disk" / "state", "--port", 0]
    with contextlib.ExitStack() as cleanup:

        def start(*options):
            service = Service([*private, "sh", "-c", script, tmp_path / "disk", *command, *options], tmp_path / "log")
            cleanup.callback(service.kill)
            return Api(service), Path(f"/proc/{service.process.pid}/root{tmp_path}/disk")

        yield start


def post_until_refused(api):
    """Twice in a row, since it recovers at once if it was only its log that filled the disk."""
    for batch in range(100):
        if all(api.call("POST", "/v1/events", plain_posts(batch))[0] == 503 for _ in range(2)):
            return
    raise AssertionError("the disk never filled")


def test_on_a_disk_that_something_else_fills_it_says_so_still_deletes_and_recovers(on_small_disk, key, detector):
    (api, disk), text = on_small_disk(), marked_text(key, 7)
    events = pieces("open", text, 300)
    api.post([{"id": "a", "text": "erase-me" + text}, {"id": "b", "text": text}, events[0]])
    (disk / "filler").write_bytes(bytes(os.statvfs(disk).f_bavail * os.statvfs(disk).f_bsize))
    post_until_refused(api)
    status, body = api.call("GET", "/readyz")
    assert (status, "disk is full" in body["reason"], api.metric("disk_full")) == (503, True, 1)
    assert api.call("DELETE", "/v1/streams/a")[0] == 204
    assert all(b"erase-me" not in path.read_bytes() for path in (disk / "state").iterdir())
    assert api.call("POST", "/v1/events", events[1:])[0] == 503

    (disk / "filler").unlink()
    assert api.ready().post(events[1:])["updates"][-1]["p_value"] == detector.detect(text).p_value
    assert (alerted(api), api.metric("disk_full")) == (["open", "b"], 0)


@pytest.mark.parametrize("options", [[], ["--retention-hours", 6 / 3600]], ids=["by dropping updates", "by expiry"])
def test_on_a_disk_that_it_fills_itself_it_recovers_alone(on_small_disk, key, options):
    api, disk = on_small_disk(*options)
    api.post({"id": "a", "text": marked_text(key, 7)})
    if options:  # so that it fills before anything expires, on any machine
        (disk / "filler").write_bytes(bytes(6 * MEGABYTE))
    post_until_refused(api)
    assert api.ready().post(plain_posts("after", 100))["accepted"] == 100
    assert (api.stream("0-0"), api.metric("disk_full")) == (None, 1)
    assert alerted(api) == ([] if options else ["a"])


LARGE = {
    "many posts": lambda: [
        {"id": n, "text": human_text(n % 3000, 80), "author": n % 50 or None} for n in range(15_000)
    ],
    "one text": lambda: [{"id": "book", "text": HUMAN * 12}],
    "long pieces": lambda: pieces("book", HUMAN * 5, 1_000_000),
}


@pytest.mark.parametrize("kind", LARGE)
def test_small_requests_are_answered_beside_a_large_one_whose_results_are_those_of_detect(serve, tmp_path, key, kind):
    """benchmarks.http_speed measures how soon."""
    Keyring([key, weave_key()]).save(tmp_path / "keys.json")
    api, events, answered = serve(), LARGE[kind](), []
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        started, large = time.monotonic(), thread.submit(api.post, events)
        while not large.done():
            assert api.post({"id": "small", "seq": len(answered), "text": " x"})["accepted"] == 1
            answered.append(time.monotonic() - started)
    longest_wait = max(later - earlier for earlier, later in zip([0, *answered], answered, strict=False))
    assert longest_wait < answered[-1] / 2
    expected = run("detect", "--keys", tmp_path / "keys.json", "--updates", "-", stdin=json_lines(events)).records
    assert {update["update_id"] for update in large.result()["updates"]} == {
        update["update_id"] for update in expected if not (update["final"] and "posts" in update)
    }


def test_a_stream_that_a_large_request_is_scoring_takes_other_requests_in_turn(serve, detector):
    api, events = serve(), pieces("book", HUMAN * 3, 20_000)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(api.post, [events[:-2], events[:-2], events[-2], events[-1]]))
    whole = detector.detect(HUMAN * 3)
    assert api.stream("book").items() >= {"final": True, "tokens": whole.tokens, "incomplete": False}.items()


def test_a_stream_does_not_fall_silent_within_one_large_request(serve, key, detector):
    api, text = serve("--idle-timeout", 1), marked_text(key, 7)
    first, *rest = pieces("a", text, 300)
    updates = api.post([first, *({"text": human_text(number % 300)} for number in range(10_000)), *rest])["updates"]
    assert (updates[-1]["p_value"], updates[-1]["incomplete"]) == (detector.detect(text).p_value, False)
