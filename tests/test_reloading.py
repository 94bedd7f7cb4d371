"""Several keyrings and issuers, and keys that change under a running service."""

import json
import shutil

import msgspec
import pytest
from huggingface_hub import hf_hub_download

from blockmark import Keyring
from blockmark_stream.inputs.reloading import Reloading
from dev.local_kafka import wait_until
from tests.conftest import GPT2, SMOL, json_lines, make_key, marked_text, run
from tests.test_weave import as_text, weave_key, woven


def revoke(path, key):
    with Keyring.edit(path) as keyring:
        keyring.set_status(key.id, "revoked")


def result_for(api, text):
    return api.post({"text": text})["updates"][0]


@pytest.fixture
def two_issuers(key, tmp_path):
    """The options that name two keyrings, and a post with id 7 under each."""
    other = make_key("other")
    Keyring([msgspec.structs.replace(key, issuer="north")]).save(tmp_path / "keys.json")
    Keyring([msgspec.structs.replace(other, issuer="south")]).save(tmp_path / "south.json")
    (tmp_path / "north.csv").write_text("7,of the north\n")
    (tmp_path / "south.csv").write_text("7,of the south\n")
    posts = [{"text": marked_text(key, 7)}, {"text": marked_text(other, 7)}]
    return ["--keys", tmp_path / "keys.json", "--keys", tmp_path / "south.json"], posts


def test_detect_uses_every_keyring_and_gives_a_list_to_its_issuer_alone(two_issuers, tmp_path):
    keys, posts = two_issuers

    def found(*options):
        done = run("detect", *keys, *options, "-", stdin=json_lines(posts))
        return [(record["issuer"], record["payload"], record["label"]) for record in done.records] or done.err

    north, south = (["--payloads", f"{name}={tmp_path / name}.csv"] for name in ("north", "south"))
    assert found(*north) == [("north", 7, "of the north"), ("south", 7, None)]
    assert found(*north, *south) == [("north", 7, "of the north"), ("south", 7, "of the south")]
    assert found("--payload", "south=8", "--payload", "north=7", "--payload", "north=9") == [
        ("north", 7, None),
        ("south", None, None),
    ]
    assert "several issuers (north, south)" in found("--payloads", tmp_path / "north.csv")
    assert "one keyring" in run("keys", "list", *keys).err


def test_the_service_follows_every_keyring_and_a_broken_one_holds_up_no_other(serve, two_issuers, tmp_path):
    keys, posts = two_issuers
    api = serve(*keys[2:])
    assert [update["issuer"] for update in api.post(posts)["updates"]] == ["north", "south"]
    (tmp_path / "keys.json").write_text("{broken")
    revoke(tmp_path / "south.json", make_key("other"))
    wait_until(lambda: [update["issuer"] for update in api.post(posts)["updates"]] == ["north", None], "the revocation")
    assert api.metric("keyring_broken") == 1


def test_a_list_stays_with_its_issuer_when_another_is_added_or_its_own_is_renamed(serve, key, tmp_path):
    (tmp_path / "ids.csv").write_text("7,ours\n")
    api, other = serve("--payloads", tmp_path / "ids.csv"), make_key("other")
    with Keyring.edit(tmp_path / "keys.json") as keyring:
        keyring.set_issuer(key.id, "north")
    api.service.wait_for("reloaded the list")
    with Keyring.edit(tmp_path / "keys.json") as keyring:
        keyring.add(msgspec.structs.replace(other, issuer="south"))
    (tmp_path / "ids.csv").write_text("7,still ours\n")
    api.service.wait_for("reloaded the list", 2).wait_for("reloaded the keyring", 2)
    results = [result_for(api, marked_text(own, 7)) for own in (key, other)]
    assert [(result["issuer"], result["label"]) for result in results] == [("north", "still ours"), ("south", None)]


@pytest.mark.parametrize("removed", [False, True], ids=["revoked", "removed"])
def test_a_list_beyond_the_remaining_keys_range_stops_nothing(serve, tmp_path, removed):
    wide, narrow = weave_key("wide"), weave_key("narrow", bits=8)
    Keyring([wide, narrow]).save(tmp_path / "keys.json")
    (tmp_path / "ids.csv").write_text("1001\n5,five\n")
    options = ["--payloads", tmp_path / "ids.csv", "--decoy-share", 1]
    api = serve(*options)
    if removed:
        Keyring([Keyring([wide, narrow]).keys[1]]).save(tmp_path / "keys.json")
        api.service.wait_for("reloaded the keyring")
    else:
        revoke(tmp_path / "keys.json", wide)
        api.service.kill()
        api = serve(*options)
    assert result_for(api, as_text(woven(narrow, 5)))["label"] == "five"
    assert result_for(api, as_text(woven(wide, 1001)))["verdict"] == "not_detected"
    assert api.metric("decoy_trials_total") == 2


def test_a_key_whose_tokenizer_cannot_be_read_holds_up_no_revocation_and_is_taken_up_later(serve, key, tmp_path):
    folder, spare = tmp_path / "tokenizer", make_key("spare")
    folder.mkdir()
    shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), folder)
    new = make_key("new", str(folder))
    text, api = marked_text(new, 3), serve()
    (folder / "tokenizer.json").rename(folder / "elsewhere")
    (folder / "tokenizer.json").mkdir()  # which not even root can read
    Keyring([key, new, spare]).save(tmp_path / "keys.json")
    api.service.wait_for(f"going on without key {new.id}")
    revoke(tmp_path / "keys.json", key)
    wait_until(lambda: result_for(api, marked_text(key, 1))["verdict"] == "not_detected", "the revocation")
    assert (result_for(api, marked_text(spare, 2))["payload"], api.metric("keyring_broken")) == (2, 1)

    (folder / "tokenizer.json").rmdir()
    (folder / "elsewhere").rename(folder / "tokenizer.json")
    wait_until(lambda: not api.metric("keyring_broken"), "the retry")
    assert result_for(api, text)["key_id"] == new.id


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), RuntimeError("quotes a secret")], ids=repr)
def test_no_error_in_building_stops_later_revocations_or_shows_a_secret(key, tmp_path, caplog, error):
    path, bad = tmp_path / "keys.json", make_key("bad", GPT2)

    def build(keyring):
        if any(one.id == bad.id for one in keyring.keys):
            raise error
        return [one.id for one in keyring.detecting_keys()]

    Keyring([key]).save(path)
    keys = Reloading([path], build, lambda keyring: bool(keyring.detecting_keys()))
    Keyring([key, bad]).save(path)
    wait_until(lambda: keys.broken, "the reload")
    assert keys.current == [key.id]
    revoke(path, key)
    wait_until(lambda: keys.current is None, "the revocation")
    assert "secret" not in caplog.text


def test_a_key_of_an_unknown_format_is_announced_and_holds_up_no_revocation(serve, key, tmp_path):
    path, spare, api = tmp_path / "keys.json", make_key("spare"), serve()
    Keyring([msgspec.structs.replace(key, status="revoked"), spare, make_key("future")]).save(tmp_path / "new.json")
    file = json.loads((tmp_path / "new.json").read_text())
    file["keys"][2]["format"] = 99
    path.write_text(json.dumps(file))
    wait_until(lambda: api.metric("keyring_broken"), "the reload")
    assert [result_for(api, marked_text(own, 1))["key_id"] for own in (key, spare)] == [None, spare.id]
    api.service.wait_for(make_key("future").id)


def test_tokens_beyond_the_remaining_keys_vocabulary_do_not_crash_a_restart(serve, key, tmp_path):
    Keyring([key, make_key("smol", SMOL)]).save(tmp_path / "keys.json")
    api = serve()
    assert api.post({"id": "x", "seq": 1, "tokens": [50000]})["accepted"] == 1
    api.service.kill()
    revoke(tmp_path / "keys.json", key)
    api = serve("--idle-timeout", 0.5)
    assert wait_until(lambda: api.stream("x"), "the timeout").items() >= {"final": True, "tokens": 1}.items()
