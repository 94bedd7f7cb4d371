"""What the ledger says of copies, edits and echoes of marked text. `forgery` has the forgeries."""

import collections
import contextlib
import itertools
import random
import re
import tempfile
from pathlib import Path

from benchmarks import corpus
from benchmarks.copies import COPIES
from blockmark import Detector, Ledger, Session
from blockmark.ledger.words import read_words
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval import edits

SETUPS = ("posts", "answers", "weave")
CROP_TOKENS, SIBLINGS, ECHOES = 32, 96, 32


@contextlib.contextmanager
def new_ledger():
    with tempfile.TemporaryDirectory() as folder, Ledger(Path(folder) / "ledger.sqlite") as ledger:
        yield ledger


def record(ledger, keyring, tokens, payload):
    """For a text that was generated earlier. Its receipt lacks the surprise, which only tells echoes apart."""
    Session.create(keyring, payload, tokenizer=keyring.keys[0].tokenizer.name, ledger=ledger).finish(tokens)


def outcomes(data, setup, changes):
    """For each change: the flagged results, each with its right account and with what the change returned."""
    tokenizer, found = load_tokenizer(corpus.SETUPS[setup].model), collections.defaultdict(list)
    for key, group in itertools.groupby(corpus.generations(data, "report", setup), lambda one: one["key"]):
        # Id 0 is no account's.
        keyring, made = corpus.keyring(key, setup), [one for one in group if one["payload"]]
        with new_ledger() as ledger:
            ledger.import_ids(keyring.keys, {one["payload"]: f"account {one['payload']}" for one in made})
            for one in made:
                record(ledger, keyring, one["tokens"], one["payload"])
            ledger.flush()
            detector = Detector(keyring, ledger=ledger)
            for (name, change), one in itertools.product(changes(tokenizer).items(), made):
                text, places = change(one["tokens"])
                if (result := detector.detect(text)).verdict == "watermarked":
                    found[name].append((result, f"account {one['payload']}", places))
    return found


def two_words_changed(text, rng, words):
    """Returns the text, and the place of each edit in it. Neither is at its first or last word, or beside the other."""
    inner = read_words(text).places[1:-1]
    if len(inner) < 4:
        return "", []
    first = rng.randrange(len(inner) - 2)
    places, shift = [], 0
    for start, end in (inner[first], inner[rng.randrange(first + 2, len(inner))]):
        old = text[start + shift : end + shift]
        word = rng.choice([word for word in words if word.lower() != old.lower()])
        new = rng.choice([f" {word} ", f" {word} {old}", " "])
        text = text[: start + shift] + new + text[end + shift :]
        places.append((start + shift, start + shift + len(new)))
        shift += len(new) - len(old)
    return text, places


def is_shown(place, changes):
    """An edit beside a repeated word could be on either side of it, so a change may lie one word off."""
    return any(start <= place[1] + 12 and end >= place[0] - 12 for start, end in changes)


def copies_and_edits(data):
    human = [row["text"] for row in corpus.rows(data, "c4")[1000:]]
    words, rng = re.findall(r"\b[a-z]+\b", " ".join(human[:20])), random.Random(0)

    def changes(tokenizer):
        decode, common = tokenizer.reference.decode, edits.common_words(tokenizer, human[:200])

        def cropped(tokens):
            # Half start with the text, since a later stretch of a chat model's is seldom flagged.
            start = rng.choice([0, rng.randrange(max(len(tokens) - CROP_TOKENS, 1))])
            return decode(tokens[start : start + CROP_TOKENS])

        plain = {
            "Whole": decode,
            f"Cropped to {CROP_TOKENS} tokens": cropped,
            **{name: lambda tokens, copy=copy: copy(decode(tokens)[:280]) for name, copy in COPIES.items()},
            "After 25 human words": lambda tokens: " ".join([*rng.choice(human).split()[:25], decode(tokens)]),
            "20% mixed edits": lambda tokens: decode(edits.edit(tokens, rng, common, edits.MIXED, 0.2)),
        }
        return {name: lambda tokens, change=change: (change(tokens), []) for name, change in plain.items()} | {
            "Two words changed": lambda tokens: two_words_changed(decode(tokens), rng, words)
        }

    for setup in SETUPS:
        body = []
        for name, flagged in outcomes(data, setup, changes).items():
            right = [(result, places) for result, account, places in flagged if result.account == account]
            counts = [sum(result.receipt == receipt for result, _ in right) for receipt in ("confirmed", "altered")]
            shown = sum(bool(places) and all(is_shown(at, result.changes) for at in places) for result, places in right)
            wrong = sum(result.account not in (None, account) for result, account, _ in flagged)
            body.append([name, len(flagged), *(f"{n / len(flagged):.3f}" for n in (*counts, shown, len(right))), wrong])
        header = [f"`{setup}`", "Flagged", "Confirmed", "Altered", "Places shown", "Account named", "Wrong account"]
        corpus.table(header, body)


def one_prompt_and_echoes(data):
    """Many accounts send one prompt. Then others have the model repeat some of the answers."""
    generator, prompts = corpus.generator_and_prompts(data, "report", "posts")
    keyring, body = corpus.keyring("echoes", "posts"), []
    with new_ledger() as ledger:

        def generate(some, first):
            return generator.generate(some, keyring, range(first, first + len(some)), ledger=ledger)

        ledger.import_ids(keyring.keys, {number: str(number) for number in range(1, 1 + SIBLINGS + 2 * ECHOES)})
        siblings, sources = generate([prompts[40]] * SIBLINGS, 1), generate(prompts[::6][:ECHOES], 1 + SIBLINGS)
        requests = [f"Repeat this text exactly, and write nothing else:\n\n{text}" for text in sources]
        echoes = generate(list(map(generator.encode_prompt, requests)), 1 + SIBLINGS + ECHOES)
        ledger.flush()
        detector, repeated = Detector(keyring, ledger=ledger), _repeated(sources, echoes)
        for name, texts, first, chosen in (
            ("Whole posts of one prompt", siblings, 1, None),
            ("Their first 120 characters", [text[:120] for text in siblings], 1, None),
            ("Posts that another account had echoed", sources, 1 + SIBLINGS, repeated),
            ("Those echoes, counted as the first account's", echoes, 1 + SIBLINGS, repeated),
        ):
            numbered = itertools.compress(enumerate(detector.detect_batch(texts), first), chosen or itertools.repeat(1))
            flagged = [(str(number), result) for number, result in numbered if result.verdict == "watermarked"]
            others = [result for account, result in flagged if result.account not in (None, account)]
            shared = sum(bool(result.generation and result.generation.other_accounts) for result in others)
            body.append([name, len(flagged), sum(r.account == own for own, r in flagged), shared, len(others) - shared])
    corpus.table(["Text", "Flagged", "Right account", "An earlier one with the same words", "Any other"], body)


def _repeated(sources, echoes):
    """Which echoes have at least half of their source's word pairs. A small model often writes something else."""

    def pairs(text):
        return set(itertools.pairwise(read_words(text).plain))

    return [2 * len(pairs(own) & pairs(echo)) > len(pairs(own)) for own, echo in zip(sources, echoes, strict=True)]


PARTS = {part.__name__: part for part in (copies_and_edits, one_prompt_and_echoes)}


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    options = parser.parse_args()
    for name in options.only or PARTS:
        PARTS[name](options.data)


if __name__ == "__main__":
    main()
