"""Evidence pooled by author, through each interface."""

import pytest

from blockmark import Detector, Keyring
from blockmark_stream.authors import AuthorPost, Authors
from blockmark_stream.pipeline import Limits, Pipeline
from blockmark_stream.pooling import pool
from dev.deployment import Api
from dev.local_kafka import wait_until
from tests.conftest import human_text, json_lines, pieces, run
from tests.test_weave import as_text, weave_key, woven


@pytest.fixture(scope="module")
def key():
    return weave_key()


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


def test_a_replay_adds_nothing_and_silent_or_surplus_authors_get_a_final_update(key, keyring):
    pipeline, authors = Pipeline(Detector(keyring), Limits(remember_authors=10, max_authors=2)), Authors()
    posts = [AuthorPost("ann", woven(key, 41, 14, seed=n), offset=n) for n in range(80)]
    assert len(pool(pipeline, authors, posts).alerts) == 1
    assert pool(pipeline, authors, posts).updates == []
    crowd = pool(pipeline, authors, [AuthorPost(name, "hello") for name in "bc"])
    assert [(update.id, update.posts) for update in crowd.updates if update.final] == [("ann", 80)]
    assert crowd.evicted == 1
    assert [update.verdict for update in pool(pipeline, authors, [], now=10).updates] == ["too_short"] * 2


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
    assert api.stream("ann")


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
    deployment.create_topics().processor().wait_for("processing")
    flood = [{"author": "busy" if n % 2 else f"user {n}", "text": human_text(n, 60)} for n in range(4000)]
    deployment.produce((None, post) for post in [*flood[:2000], *short_posts(key), *flood[2000:]])
    (alert,) = wait_until(lambda: deployment.read("alerts"), "the alert")
    assert alert["author"] == "ann"
    wait_until(lambda: len({update.get("author") for update in deployment.read("updates")}) == 2004, "every author")
