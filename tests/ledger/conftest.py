import numpy as np
import pytest

from blockmark import Keyring, Ledger, Session
from tests.conftest import GPT2, plain_words
from tests.test_weave import as_text, weave_key


@pytest.fixture(scope="session")
def keyring():
    return Keyring([weave_key()])


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "ledger.sqlite")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def ledger(location):
    with Ledger(location) as opened:
        yield opened


@pytest.fixture
def file_ledger(tmp_path):
    with Ledger(tmp_path / "ledger.sqlite") as opened:
        yield opened


def write(keyring, ledger, account, count=60, *, prompt=0, seed=0, recite=(), finish=True, **options):
    """A real session on a stand-in model. That first recites some tokens, and then offers eight words at a time."""
    session = Session.create(keyring, account=account, ledger=ledger, tokenizer=GPT2, seed=seed, **options)
    rng, tokens = np.random.default_rng(prompt), []
    for place in range(count):
        words = [recite[place]] if place < len(recite) else rng.choice(plain_words(GPT2), 8, replace=False)
        logits = np.zeros(len(words))
        if session.picks:
            tokens.append(session.pick(tokens, logits, candidates=words))
        else:
            tokens.append(int(words[np.argmax(session.bias(tokens, logits, candidates=words))]))
    if finish:
        session.finish(tokens)
    del session
    if ledger and not ledger.problem:
        ledger.flush()
    return tokens


def written(*arguments, **options):
    return as_text(write(*arguments, **options))


def receipts_of(ledger, account):
    return sum(map(ledger.count_receipts, ledger.accounts(account=account)))
