"""Ids, erasure, expiry and the database itself, on SQLite and on PostgreSQL."""

import pickle
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from blockmark import ConfigError, Detector, InputError, Keyring, Ledger, LedgerError, Session
from blockmark.ledger import database, tables, writer
from tests.conftest import GPT2, PASSWORD, json_lines, run
from tests.ledger.conftest import receipts_of, write, written
from tests.test_weave import as_text, weave_key

ASKS_FOR_IDS = """
import json, random, sys
from blockmark import Keyring, Ledger
names = [f"account {number}" for number in range(60)]
random.shuffle(names)
key, _ = Keyring.load(sys.argv[1]).keys[0], input()
ledger = Ledger(sys.argv[2])
print(json.dumps({name: ledger.owner_for(key, name).payload for name in names}))
"""


def rows_in(ledger, table):
    return ledger.database.read(lambda connection: connection.scalar(sa.select(sa.func.count()).select_from(table)))


def test_the_migrations_make_the_tables(ledger):
    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": database.VERSION_TABLE})
        return context.get_current_revision(), compare_metadata(context, tables.metadata)

    assert ledger.database.read(differences) == (database.LATEST_REVISION, [])


def test_processes_that_start_on_a_new_ledger_at_once_agree_on_every_id(location, keyring, tmp_path):
    keyring.save(tmp_path / "keys.json")
    command = [sys.executable, "-c", ASKS_FOR_IDS, tmp_path / "keys.json", location]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    answers = [msgspec.json.decode(process.communicate()[0]) for process in processes]
    assert answers == answers[:1] * 4
    assert sorted(answers[0].values()) == list(range(1, 61))


def test_any_string_is_an_account_and_no_two_are_confused(ledger, keyring):
    names = ["a", "A", "a ", "a\0", "é", "e\u0301", "'; DROP TABLE blockmark_ids; --", "%s", "7", "😀" * 512]
    assert [ledger.owner_for(keyring.keys[0], name).payload for name in names * 2] == [*range(1, 11)] * 2
    assert [own.account for own in ledger.accounts()] == names
    for bad in ("", "x" * 513, "\ud800", 7):
        with pytest.raises(InputError, match="an account must be"):
            ledger.owner_for(keyring.keys[0], bad)


def test_ids_that_are_imported_or_named_by_a_prompt_go_to_nobody_else_and_then_they_run_out(ledger):
    (key,) = Keyring([weave_key(bits=3)]).keys
    assert ledger.import_ids([key], {1: "old", 2: None, 5: "old", 6: "other"}) == 4
    assert ledger.owner_for(key, None, 3).payload == 3
    assert [ledger.owner_for(key, name).payload for name in ("old", "new", "newer")] == [1, 4, 7]
    with pytest.raises(InputError, match=r"all 7 ids .* are taken") as refusal:
        ledger.owner_for(key, "one too many")
    assert refusal.value.code == "out_of_ids"
    with pytest.raises(ConfigError, match="id 4 belongs to another account"):
        ledger.import_ids([key], {2: "named later", 4: "thief"})
    assert not list(ledger.accounts(account="named later"))
    assert ledger.import_ids([key], {1: "old", 2: "named later"}) == 1


def test_renaming_an_issuer_hands_out_no_id_again(location, keyring):
    text = written(keyring, Ledger(location), "first", 120)
    renamed = Keyring([msgspec.structs.replace(keyring.keys[0], issuer="renamed")])
    with Ledger(location) as ledger:
        assert ledger.owner_for(renamed.keys[0], "second").payload == 2
        assert Detector(renamed, ledger=ledger).detect(text).account == "first"


def test_erasure_takes_the_name_and_the_receipts_and_frees_no_id(ledger, location, keyring):
    name = "ad0a6c1e-erased"
    text, other = written(keyring, ledger, name, 120), written(keyring, ledger, "stays", 120, prompt=1)
    phrases = rows_in(ledger, tables.phrases)
    unfinished = Session.create(keyring, account=name, ledger=ledger, tokenizer=GPT2)
    with Ledger(location) as another:
        assert another.erase(name) == (1, 1)
    unfinished.finish([100, 200, 300])
    ledger.flush()
    assert (rows_in(ledger, tables.receipts), 2 * rows_in(ledger, tables.phrases)) == (1, phrases)
    gone, kept = Detector(keyring, ledger=ledger).detect_batch([text, other])
    assert (gone.payload, gone.account, gone.receipt, kept.account) == (1, None, "unconfirmed", "stays")
    if location.endswith(".sqlite"):
        files = list(Path(location).parent.glob("ledger.sqlite*"))
        assert not any(name.encode() in file.read_bytes() for file in files)
        assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert ledger.owner_for(keyring.keys[0], name).payload == 3
    with pytest.raises(InputError, match="erased"):
        ledger.owner_for(keyring.keys[0], None, 1)


def test_a_receipt_expires_and_is_swept(ledger, location, keyring):
    with Ledger(location, receipt_days=1e-6) as brief:
        text = written(keyring, brief, "a", 120)
    time.sleep(1.1)
    result = Detector(keyring, ledger=ledger).detect(text)
    assert (result.account, result.receipt) == ("a", "unconfirmed")
    while ledger.sweep():
        pass
    assert rows_in(ledger, tables.receipts) == rows_in(ledger, tables.phrases) == 0


def test_the_ledger_is_the_issued_list_and_that_seldom_changes(ledger, keyring):
    (key,), texts = keyring.keys, [written(keyring, None, None, 120, payload=number) for number in (1, 9, 900, 901)]
    assert [result.payload for result in Detector(keyring, ledger=ledger).detect_batch(texts)] == [1, 9, 900, 901]
    ledger.owner_for(key, "a")
    ledger.import_ids([key], {900: "imported"})
    results = Detector(keyring, ledger=ledger).detect_batch(texts)
    assert [(r.payload, r.account) for r in results] == [(1, "a"), (None, None), (900, "imported"), (None, None)]
    assert {result.verdict for result in results} == {"watermarked"}
    assert results[0].p_value < Detector(keyring).detect(texts[0]).p_value / 1000
    joined = Detector(keyring, payloads={901: "from a file"}, ledger=ledger).detect_batch(texts)
    assert [(r.payload, r.label) for r in joined] == [(1, None), (None, None), (900, None), (901, "from a file")]
    listings = set()
    for number in range(200):
        payload = ledger.owner_for(key, str(number)).payload
        listings.add(listing := ledger.listings()[key.issuer])
        assert payload < listing.room
    assert len(listings) <= 6


def test_an_outage_defers_receipts_and_lets_only_known_accounts_generate(postgres, keyring, monkeypatch, caplog):
    monkeypatch.setattr("blockmark.ledger._REST_SECONDS", 0.2)
    monkeypatch.setattr(writer, "MOST_WAITING", 2)
    with Ledger(postgres.new_database()) as ledger:
        first = written(keyring, ledger, "known")
        with postgres.stopped():
            with pytest.raises(LedgerError, match=r"cannot use the ledger 127.0.0.1/run"):
                write(keyring, ledger, "new")
            later = [written(keyring, ledger, "known", prompt=number) for number in (1, 2)]
            with pytest.raises(LedgerError, match="2 receipts wait"):
                write(keyring, ledger, "known")
            with pytest.raises(LedgerError):
                ledger.flush(0.2)
            result = Detector(keyring, ledger=ledger).detect(first)
            assert (result.verdict, result.receipt, ledger.waiting) == ("watermarked", "pending", 2)
        ledger.flush()
        results = Detector(keyring, ledger=ledger).detect_batch([first, *later])
        assert {(result.account, result.receipt) for result in results} == {("known", "confirmed")}
    assert "receipts wait in memory" in caplog.text and PASSWORD not in caplog.text


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://blockmark:{secret}@127.0.0.1:{port}/postgres",
        "postgresql://blockmark@127.0.0.1:{port}/postgres?password={secret}",
        "postgresql://blockmark:a@{secret}@127.0.0.1:{port}/postgres",
        "postgresql://blockmark:{secret}/postgres",
        "postgresql:/blockmark:{secret}@127.0.0.1:{port}/postgres",
        "mysql://blockmark:{secret}@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password={secret}",
    ],
)
def test_no_password_is_shown(postgres, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = form.format(secret="hunter2", port=postgres.port)
    with pytest.raises((ConfigError, LedgerError)) as refusal:
        ledger = Ledger(location)
        assert "hunter2" not in repr(ledger)
        list(ledger.accounts())
    assert "hunter2" not in f"{refusal.value} {refusal.value.__context__}"
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_no_usable_ledger_is_refused_and_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with pytest.raises(ConfigError, match="not a SQLite file"):
        Ledger(notes)
    assert notes.read_text() == "Not a database. " * 100
    with pytest.raises(ConfigError, match="No such file"):
        Ledger(tmp_path / "absent" / "ledger.sqlite")
    with Ledger(later := tmp_path / "later.sqlite") as ledger, pytest.raises(TypeError, match="pickled"):
        pickle.dumps(ledger)
    with sqlite3.connect(later) as connection:
        connection.execute(f"UPDATE {database.VERSION_TABLE} SET version_num = '999'")
    with pytest.raises(ConfigError, match="later version"):
        Ledger(later)


def test_the_accounts_command(location, ledger, keyring, tmp_path):
    keyring.save(keys := tmp_path / "keys.json")
    (tmp_path / "ids.csv").write_text("\ufeffid;account\r\n0;nobody\r\n7;zoë\r\n8;\r\n", encoding="utf-8")
    imported = run("accounts", "import", "--ledger", location, "--keys", keys, tmp_path / "ids.csv")
    assert (imported.returncode, "Imported 2 ids" in imported.out, "id 0" in imported.err) == (0, True, True)
    tokens = write(keyring, ledger, "zoë")
    listed = run("accounts", "list", "--ledger", location).records
    assert [(row["payload"], row["account"]) for row in listed] == [(7, "zoë"), (8, None)]
    assert run("accounts", "show", "--ledger", location, "--payload", 7).records == [listed[0] | {"receipts": 1}]
    post = json_lines([{"text": as_text(tokens)}])
    assert run("detect", "--keys", keys, "--ledger", location, "-", stdin=post).records[0]["account"] == "zoë"
    assert "its 1 receipts" in run("accounts", "erase", "--ledger", location, "zoë").out
    assert (run("accounts", "show", "--ledger", location, "zoë").returncode, receipts_of(ledger, "zoë")) == (1, 0)
    assert "there is no ledger" in run("accounts", "erase", "--ledger", tmp_path / "typo", "zoë").err
