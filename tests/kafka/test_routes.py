"""The HTTP routes with a broker."""

from dev.deployment import Api
from dev.local_kafka import wait_until
from tests.conftest import human_text, marked_text, pieces


def test_every_processor_answers_for_the_whole_group(deployment, key):
    services = [deployment.create_topics().processor("--port", 0), deployment.processor("--port", 0)]
    first, second = (Api(service.wait_for("processing 2")).ready() for service in services)
    texts = {f"stream {number}": marked_text(key, number, seed=number) for number in range(8)}
    events = [event for name, text in texts.items() for event in pieces(name, text, 200)]
    receipt = first.post([*events, {"id": "plain", "text": human_text(1)}, {"id": "bad"}])
    assert (receipt["accepted"], len(receipt["rejections"])) == (len(events) + 1, 1)
    texts["own producer"] = marked_text(key, 8)
    deployment.produce([(None, [{"text": "another"}, {"id": "own producer", "text": texts["own producer"]}])])

    def summary(api):
        return api.call("GET", "/v1/summary")[1]

    for api in (first, second):
        wait_until(lambda api=api: sum(bucket["posts"] for bucket in summary(api)["traffic"]) == 11, "every result")
        assert [(api.stream(name)["payload"], api.stream(name)["text"]) for name in texts] == list(
            enumerate(texts.values())
        )
        assert len(wait_until(lambda api=api: summary(api)["alerts"][8:], "every alert")) == 1
        assert 0 < api.metric("verdicts_total") < 11

    assert second.call("DELETE", "/v1/streams/stream%203")[0] == 204
    wait_until(lambda: first.stream("stream 3") is None, "the erasure")
    later = Api(deployment.processor("--port", 0)).ready()
    wait_until(lambda: len(summary(later)["alerts"]) == 8 and later.stream("stream 4"), "the history")
    assert later.stream("stream 3") is None
