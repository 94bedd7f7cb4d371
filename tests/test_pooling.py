"""Evidence pooled by author, through each interface."""

import json

import pytest

from blockmark import Detector, Keyring
from blockmark_stream.records.events import AuthorPost
from blockmark_stream.step import Limits, States, Step
from blockmark_stream.step.formats import hash_of
from dev.deployment import Api
from dev.local_kafka import wait_until
from tests.conftest import HUMAN, human_text, json_lines, make_key, pieces, run
from tests.test_step import Run
from tests.test_weave import as_text, pooling_key, woven


@pytest.fixture(scope="module")
def key():
    return pooling_key()


@pytest.fixture(scope="module")
def keyring(key):
    return Keyring([key])


def short_posts(key, count=10):
    """Of a marked author and a human one. No post can be judged alone, and one id is also an author's name."""
    marked = [{"id": f"m{n}", "author": "ann", "text": as_text(woven(key, 41, 14, seed=n))} for n in range(count)]
    human = [{"id": f"h{n}" if n else "ann", "author": 7, "text": human_text(n, 80)} for n in range(count)]
    return [post for pair in zip(marked, human, strict=True) for post in pair]


def test_detect_gives_a_result_for_each_author(key, keyring, tmp_path):
    keyring.save(tmp_path / "keys.json")
    posts = short_posts(key)
    events = [*pieces("s", posts[0]["text"], 9, author="ann"), *posts[1:], posts[2], {"author": {"n": 1}, "text": "x"}]
    done = run("detect", "--keys", tmp_path / "keys.json", "-", stdin=json_lines(events))
    assert "watermarked" not in {record["verdict"] for record in done.records if "id" in record}
    pooled = {r["author"]: (r["posts"], r["verdict"], r["payload"], r["final"]) for r in done.records if "id" not in r}
    assert (pooled, done.returncode) == (
        {"ann": (10, "watermarked", 41, True), "7": (10, "not_detected", None, True)},
        0,
    )


def test_a_replay_adds_nothing_and_silent_authors_get_a_final_update(key, keyring):
    step, states = Step(Detector(keyring), Limits(remember_authors=10)), States()

    def posts():
        return [AuthorPost("ann", woven(key, 41, 14, seed=n), str(n), offset=n) for n in range(80)]

    assert len(step.apply(states, posts()).alerts) == 1
    assert step.apply(states, posts()).updates == []
    states.authors.save()
    step.apply(states, [AuthorPost(name, "hello") for name in "bc"], silence=5)
    assert [(u.subject.name, u.posts, u.result.final) for u in step.apply(states, [], 5).updates] == [("ann", 80, True)]
    assert [update.result.verdict for update in step.apply(states, [], silence=5).updates] == ["too_short"] * 2
    states.authors.save()
    assert states.authors.author_of(hash_of("79")) is None


@pytest.mark.parametrize("make", [pooling_key, make_key], ids=["a weave key is left", "a block key is left"])
def test_an_authors_final_update_does_not_accuse_under_a_revoked_key(key, make):
    pooled = Run(Detector(Keyring([key, make("next")]))).feed(short_posts(key)[::2])
    assert pooled.updates[-1]["verdict"] == "watermarked"
    pooled.detector = Detector(Keyring([make("next")]))
    expected = {"author": "ann", "final": True, "verdict": "not_detected", "key_id": None, "tokens": 140}
    assert pooled.end().updates[-1].items() >= expected.items()


@pytest.mark.parametrize("revoked", [False, True])
def test_an_author_who_is_caught_under_a_new_key_raises_a_new_alert(key, keyring, revoked):
    pooled, new = Run(Detector(keyring)).feed(short_posts(key, 30)[::2]), pooling_key("next")
    pooled.detector = Detector(Keyring([new] if revoked else [key, new]))
    pooled.feed(short_posts(new, 12)[::2]).feed(short_posts(key, 35)[60::2])
    assert [(a["key_id"], a["verdict"]) for a in pooled.alerts] == [(key.id, "watermarked"), (new.id, "watermarked")]
    assert len({alert["alert_id"] for alert in pooled.alerts}) == 2


def assert_pooled_and_erasable(api):
    author = wait_until(
        lambda: (found := api.call("GET", "/v1/authors/ann")[1]).get("posts") == 10 and found, "the pool"
    )
    assert (author["payload"], len(author["history"]), api.stream("ann")["verdict"]) == (41, 10, "not_detected")
    (alert,) = wait_until(lambda: api.call("GET", "/v1/summary")[1]["alerts"], "the alert")
    assert (alert["update"]["author"], alert["update"]["verdict"]) == ("ann", "watermarked")
    assert api.call("DELETE", "/v1/authors/ann")[0] == 204
    assert api.call("GET", "/v1/authors/ann")[0] == 404
    api.post({"author": "ann", "text": "a fresh start"})
    wait_until(lambda: api.call("GET", "/v1/authors/ann")[1].get("posts") == 1, "a new pool")
    assert (api.stream("ann")["verdict"], api.stream("m1")) == ("not_detected", None)


def test_over_http_the_pool_survives_kill_9(serve, key):
    api, posts = serve(), short_posts(key)
    api.post(posts[:4])
    api.service.kill()
    api = serve()
    api.post(posts)
    assert (api.metric("author_alerts_total"), api.metric("pooled_posts_total"), api.metric("alerts_total")) == (
        1,
        16,
        0,
    )
    assert_pooled_and_erasable(api)


def test_over_http_an_erasure_leaves_nothing_in_the_files(serve, key, tmp_path):
    api, text = serve(), as_text(woven(key, 41, 100))
    stream = pieces("still open", "Somewhat confidential " * 20, 100, author="erased-author")
    api.post([{"id": "flagged", "author": "erased-author", "text": text}, *stream[:2], *short_posts(key)])

    def traces():
        stored = b"".join(path.read_bytes() for path in (tmp_path / "state").glob("state.sqlite*"))
        return [words.encode() in stored for words in (text[:60], "confidential")]

    assert (traces(), api.stream("flagged")["text"]) == ([True, True], text)
    assert api.call("DELETE", "/v1/authors/erased-author")[0] == 204
    api.service.kill()
    api = serve()
    api.post(stream[2:])
    assert (traces(), api.stream("flagged"), api.stream("still open")) == ([False, False], None, None)
    assert [alert["update"]["author"] for alert in api.call("GET", "/v1/summary")[1]["alerts"]] == ["ann"]
    for number in range(9):
        api.call("DELETE", f"/v1/streams/m{number}")
    assert api.call("GET", "/v1/authors/ann")[1].items() >= {"posts": 1, "verdict": "pending", "post_ids": []}.items()


def test_on_kafka_the_pool_survives_a_kill_and_a_rebalance(deployment, key):
    first, posts = deployment.create_topics().processor().wait_for("processing"), short_posts(key)
    deployment.produce((post["id"], post) for post in posts[:10])
    wait_until(lambda: any(update.get("posts") == 5 for update in deployment.read("updates")), "half of the posts")
    first.kill()
    api = Api(deployment.processor("--port", 0).wait_for("processing"))
    deployment.produce((post["id"], post) for post in posts[6:16])
    deployment.processor().wait_for("processing 2")
    deployment.produce((post["id"], post) for post in posts[16:])
    assert_pooled_and_erasable(api)
    assert len({alert["alert_id"] for alert in deployment.read("alerts")}) == 1


def test_an_author_with_half_of_the_traffic_does_not_hold_up_the_rest(deployment, key):
    """The delay is counted in the busy author's posts, which makes it the same on a slow machine and a quick one."""
    busy = [{"author": "busy", "text": HUMAN[50 * n :][:1500]} for n in range(4000)]
    others = [{"author": f"user {n}", "text": human_text(n, 60)} for n in range(4000)]
    flood = [(None, post) for pair in zip(busy, others, strict=True) for post in pair]
    # Each post alone names the id, so the first alert must, whichever is pooled first.
    marked = [(None, {"author": "ann", "text": as_text(woven(key, 41, 100, seed=seed))}) for seed in range(3)]
    deployment.create_topics().produce([*flood[:400], *marked, *flood[400:]], **{"sticky.partitioning.linger.ms": 0})
    deployment.processor()

    def pooled():
        records = deployment.raw(deployment.broker.topic("updates"))
        found = [(json.loads(record.value).get("author"), record.timestamp) for record in records]
        return found if sum(author is not None for author, _ in found) == 8003 else None

    updates = wait_until(pooled, "every post to be pooled")
    (alert,) = (r for r in deployment.raw(deployment.broker.topic("alerts")) if r.key == b"ann")
    assert json.loads(alert.value).items() >= {"author": "ann", "payload": 41, "posts": 1}.items()
    assert sum(author == "busy" and time <= alert.timestamp for author, time in updates) < len(busy) / 3
