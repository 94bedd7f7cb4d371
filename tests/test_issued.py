"""The list of issued ids: its file, its labels, and reloading it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, Keyring
from blockmark_stream.inputs.issued import read_issued
from blockmark_stream.records.events import Event
from blockmark_stream.step import States, Step
from dev.local_kafka import wait_until
from tests.conftest import marked_text, pieces


@pytest.mark.parametrize(
    "content",
    [
        '7,"Smith, Ann"\n8\n',
        "\ufeffid;label\r\n7;Smith, Ann\r\n8;\r\n;\r\n",
        '# issued\n"7"\t"Smith, Ann"\tnote\n8.0\n7\n',
        ' 7 , "Smith, Ann"\r8\t',
    ],
)
def test_a_list_as_people_save_it(tmp_path, content):
    (tmp_path / "ids").write_bytes(content.encode())
    assert read_issued(tmp_path / "ids") == {7: "Smith, Ann", 8: None}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("7,a\n7,b", "ids:2.*another label"),
        ("account,ID\n501,7", "ids:1.*first column"),
        ("7\n1e3", "ids:2.*whole number"),
    ],
)
def test_an_unclear_list_is_refused(tmp_path, content, cause):
    (tmp_path / "ids").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        read_issued(tmp_path / "ids")


@given(content=st.text('07,;\t" \n\r\0#a.', max_size=30) | st.text(max_size=30))
def test_any_file_gives_ids_or_a_clear_error(tmp_path, content):
    (tmp_path / "ids").write_bytes(content.encode())
    try:
        assert all(payload >= 0 and label != "" for payload, label in read_issued(tmp_path / "ids").items())
    except ConfigError as error:
        assert "ids:" in str(error)


def test_a_list_is_stored_once_and_only_while_a_stream_needs_it(keyring):
    states, stored = States(), {}

    def step(issued, *events):
        Step(Detector(keyring, payloads=issued)).apply(states, events)
        stored.update(states.take_changes())
        return sorted(state for state in stored.values() if state and state.startswith(b"["))

    assert step([1, 2], Event("a", "x", "", seq=0), Event("b", "x", "", seq=0)) == [b"[1,2]"]
    assert step([3], Event("a", "", "", seq=1, final=True), Event("c", "x", "", seq=0)) == [b"[1,2]", b"[3]"]
    assert step([4], Event("b", "", "", seq=1, final=True), Event("d", "x", "", seq=0)) == [b"[3]", b"[4]"]


def test_the_service_reloads_it_and_a_stream_keeps_its_own_through_a_restart(serve, tmp_path, key, keyring):
    def label_of(payload):
        return api.post({"text": marked_text(key, payload)})["updates"][0]["label"]

    path, events = tmp_path / "issued.csv", pieces("open", marked_text(key, 7), 100)
    path.write_text("7,<b>seven</b>\n")
    api = serve("--payloads", path)
    api.post(events[:2])
    assert (label_of(7), label_of(8)) == ("<b>seven</b>", None)
    path.write_text("8,eight\n9\n")
    wait_until(lambda: label_of(8) == "eight", "the reload")
    api.post(events[2:4])
    api.service.kill()
    api = serve("--payloads", path)
    final, expected = api.post(events[4:])["updates"][-1], Detector(keyring, payloads=[7]).detect(marked_text(key, 7))
    assert (final["payload"], final["p_value"], label_of(7)) == (7, expected.p_value, None)

    path.write_text("8\noops!\n")
    wait_until(lambda: api.metric("keyring_broken"), "the broken list")
    assert label_of(8) == "eight"
    with Keyring.edit(tmp_path / "keys.json") as edited:
        edited.set_status(key.id, "revoked")
    wait_until(lambda: api.call("GET", "/readyz")[0] == 503, "the revocation")


def test_on_kafka_a_stream_takes_its_list_to_another_processor(deployment, tmp_path, key):
    path, events = tmp_path / "issued.csv", pieces("open", marked_text(key, 7), 100)
    path.write_text("7\n")
    first = deployment.create_topics().processor("--payloads", path)
    deployment.produce(("open", event) for event in events[:4])
    wait_until(lambda: deployment.read("updates"), "an update")
    first.stop()
    path.write_text("8\n")
    deployment.processor("--payloads", path)
    deployment.produce([*(("open", event) for event in events[4:]), (None, {"id": "new", "text": marked_text(key, 7)})])
    assert {name: update["payload"] for name, update in deployment.finals(2).items()} == {"open": 7, "new": None}
