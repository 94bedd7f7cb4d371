"""Issuers, joined keyrings, keys from a later version, and the key commands."""

import json
import pickle
import shutil
from pathlib import Path

import click
import msgspec
import pytest
import rich.pretty
from click.testing import CliRunner

from blockmark import Block, ConfigError, Detector, Key, Keyring, Weave
from blockmark.schemes import FORMATS
from blockmark_stream.cli import keys as commands
from tests.conftest import GPT2, SMOL, make_key, marked_text
from tests.test_weave import weave_key

FORMAT_1 = Path(__file__).parent / "vectors" / "format-1" / "keyring.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.json"


def command(path, *arguments):
    group = click.Group(commands=commands.COMMANDS)
    return CliRunner().invoke(group, [*map(str, arguments), "--keys", str(path)], catch_exceptions=False).stdout


def keygen(path, *options, tokenizer=GPT2):
    command(path, "keygen", "--tokenizer", tokenizer, *options)
    return Keyring.load(path).keys[-1]


def listed(path):
    return [json.loads(line) for line in command(path, "keys", "list").splitlines()]


def change_file(path, change):
    file = json.loads(path.read_text())
    change(file["keys"])
    path.write_text(json.dumps(file))


def revoked(key):
    return msgspec.structs.replace(key, status="revoked")


def test_a_format_1_file_is_one_issuer_and_is_saved_as_it_came(path):
    shutil.copy(FORMAT_1, path)
    first, *_ = keys = Keyring.load(path).keys
    assert {key.issuer for key in keys} == {first.id}
    command(path, "keys", "revoke", first.id)
    assert path.read_text() == FORMAT_1.read_text().replace('"active"', '"revoked"', 1)
    assert keygen(path).issuer == first.id
    assert ["issuer" in key for key in json.loads(path.read_text())["keys"]] == [False] * len(keys) + [True]


def test_two_files_stay_two_issuers_when_they_are_joined_and_saved(path):
    Keyring([make_key("a"), make_key("b")]).save(path)
    change_file(path, lambda keys: [key.pop("issuer") for key in keys])
    ours, theirs = Keyring.load(FORMAT_1), Keyring.load(path)
    expected = [ours.keys[0].id] * len(ours.keys) + [make_key("a").id] * 2
    for joined in (Keyring([*ours.keys, *theirs.keys]), Keyring.merged([ours, theirs])):
        joined.save(path)
        assert [key.issuer for key in Keyring.load(path).keys] == expected


def test_an_added_key_follows_the_newest_for_its_tokenizer_or_else_the_newest():
    named = [msgspec.structs.replace(make_key(name, tok), issuer=name) for name, tok in (("a", GPT2), ("b", SMOL))]
    keyring = Keyring([*named, make_key("t5", "google-t5/t5-small"), make_key("next")])
    assert [key.issuer for key in keyring.keys] == ["a", "b", "b", "a"]


def test_merged_keyrings_count_a_key_once_and_any_revocation_wins(path):
    shared, own = make_key("shared"), make_key("own")
    for pair in (
        [Keyring([shared]), Keyring([revoked(shared), own])],
        [Keyring([revoked(shared), own]), Keyring([shared])],
    ):
        assert [(key.id, key.status) for key in Keyring.merged(pair).keys] == [
            (shared.id, "revoked"),
            (own.id, "active"),
        ]
    Keyring([revoked(shared)]).save(path)
    change_file(path, lambda keys: keys[0].update(reason="leaked"))
    assert Keyring.merged([Keyring([shared]), Keyring.load(path)]).keys[0].status == "revoked"


def test_a_merged_key_takes_its_issuer_from_the_file_that_names_one():
    old, named = Keyring.load(FORMAT_1), Keyring.load(FORMAT_1)
    named.set_issuer(old.keys[1].id, "acme")
    assert Keyring.merged([old, named]).keys[1].issuer == "acme"


def test_keygen_inherits_scheme_settings_and_issuer(path):
    keygen(path, "--scheme", "weave", "--payload-bits", 32, "--issuer", "acme")
    staged = keygen(path, "--staged")
    assert (staged.scheme, staged.issuer, staged.status) == (Weave(32), "acme", "staged")
    assert keygen(path, "--payload-bits", 8).scheme == Weave(8)
    other_model = keygen(path, "--hard", tokenizer=SMOL)
    assert (other_model.scheme.name, other_model.issuer) == ("block", "acme")
    assert keygen(path, tokenizer=SMOL).scheme == other_model.scheme
    assert keygen(path, "--delta", 2, tokenizer=SMOL).scheme == Block(2.0, False, other_model.scheme.code)
    assert keygen(path).scheme == Weave(8)


def test_keygen_asks_which_of_several_issuers_is_meant(path):
    first, second = keygen(path, "--scheme", "weave"), keygen(path, "--scheme", "codebook", "--issuer", "other")
    with pytest.raises(ConfigError, match=f"{first.id}, other.*--issuer"):
        keygen(path)
    command(path, "keys", "assign", "--issuer", "acme", first.id)
    assert keygen(path, "--issuer", "acme").scheme == first.scheme
    assert keygen(path, "--issuer", "other").scheme == second.scheme
    assert [row["issuer"] for row in listed(path)] == ["acme", "other", "acme", "other"]


@pytest.mark.parametrize("name", ["", "a=b", "two\nlines", " padded", "x" * 65])
def test_a_bad_issuer_name_is_refused(path, name):
    with pytest.raises(ConfigError, match="issuer's name"):
        keygen(path, "--issuer", name)
    assert not path.exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda key: key.update(format=9, scheme=[1.5, None]), "unknown format 9"),
        (lambda key: key["scheme"].update(name="lace"), "unknown scheme lace"),
        (lambda key: key.update(salt=key["secret"]), "unknown field salt"),
        (lambda key: key["scheme"]["code"].update(salt=4), "unknown field scheme.code.salt"),
        (lambda key: key["tokenizer"].update({key["secret"]: 1}), "unknown field tokenizer..."),
    ],
)
def test_a_key_from_a_later_version_is_left_out_loudly_and_kept(path, caplog, change, reason):
    leaked, later, usable = make_key("leaked"), make_key("later"), make_key("usable")
    Keyring([revoked(leaked), later, usable]).save(path)
    change_file(path, lambda keys: change(keys[1]))
    stored = json.loads(path.read_text())["keys"][1]
    keyring = Keyring.load(path)
    found = Detector(keyring).detect_batch([marked_text(leaked, 1), marked_text(usable, 2)])
    assert [result.key_id for result in found] == [None, usable.id]
    (problem,) = keyring.problems
    assert later.id in problem and reason in problem and problem in caplog.text
    assert Keyring.merged([Keyring([usable]), pickle.loads(pickle.dumps(keyring))]).problems == [problem]
    assert reason in listed(path)[1]["parameters"]
    assert stored["secret"][:12] not in caplog.text + str(listed(path)) + rich.pretty.pretty_repr(keyring.entries)

    command(path, "keys", "retire", usable.id)
    assert json.loads(path.read_text())["keys"][1] == stored
    with pytest.raises(ConfigError, match="only revoke"):
        command(path, "keys", "activate", later.id)
    command(path, "keys", "revoke", later.id)
    assert json.loads(path.read_text())["keys"][1] == stored | {"status": "revoked"}
    assert Keyring.load(path).problems == []


def test_keygen_does_not_pass_over_a_newer_key_that_it_cannot_read(path):
    Keyring([make_key("old"), weave_key()]).save(path)
    change_file(path, lambda keys: keys[1].update(format=9))
    with pytest.raises(ConfigError, match="give --scheme"):
        keygen(path)
    assert keygen(path, "--scheme", "weave").issuer == make_key("old").id


class ReadOnlyWeave(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="weave", tag_field="name"):
    name, payload_count, form = "weave", 1 << 24, "plain"

    def scorer(self, secret, tokenizer, question):
        return Weave(24).scorer(secret, tokenizer, question)


def test_one_entry_adds_a_format_and_a_scheme_without_a_marker_never_marks(path, monkeypatch):
    monkeypatch.setitem(FORMATS, ("weave", 3), ReadOnlyWeave)
    marking = weave_key()
    Keyring([marking, Key.from_secret(bytes(32), marking.tokenizer, ReadOnlyWeave())]).save(path)
    keyring = Keyring.load(path)
    assert [(key.format, key.scheme) for key in keyring.keys] == [(2, Weave(24)), (3, ReadOnlyWeave())]
    assert (keyring.marking_key().id, len(Detector(keyring).keys)) == (marking.id, 2)
    assert keygen(path).scheme == Weave(24)
