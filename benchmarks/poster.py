"""The poster's table for the codebook scheme, and the search beside a NumPy scan."""

import numpy as np

from benchmarks import corpus, timing
from blockmark import Detector
from blockmark.schemes.base import Question, Window
from blockmark.schemes.codebook.search import nearest
from blockmark.schemes.codebook.words import WORD_BITS, chances_within
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer

# The first is that of alpha 1e-6, and the others are the poster's.
THRESHOLDS = (23, 26, 28, 30, 32, 37)
IDS = 1 << 24


def luck_of_the_true_id(data, setup):
    """For token ids and for text: the chance of a random word as near as the nearest, or 1 if that is not the id's."""
    tokenizer = load_tokenizer(corpus.SETUPS[setup].model)
    made, chances = corpus.generations(data, "report", setup), {"token ids": [], "text": []}
    for label in dict.fromkeys(one["key"] for one in made):
        key, some = corpus.keyring(label, setup).keys[0], [one for one in made if one["key"] == label]
        scorer, words = (
            key.scheme.scorer(key.secret, tokenizer, Question(1e6)),
            key.scheme.schedule(key.secret, tokenizer),
        )
        texts = tokenizer.reference.decode_batch([one["tokens"] for one in some])
        for way, rows in (
            ("token ids", [scorer.opening_bits(Window.of_tokens(np.array(one["tokens"], "u4"))) for one in some]),
            ("text", [words.bits(reader_for(tokenizer).read_whole([text])[0][:WORD_BITS]) for text in texts]),
        ):
            for one, bits, (payload, distance) in zip(some, rows, nearest(words, rows), strict=True):
                chances[way].append(chances_within(len(bits))[distance] if payload == one["payload"] else 1)
    return chances


def poster_table(data):
    distances, body = THRESHOLDS, []
    limits = [chances_within(WORD_BITS)[distance] for distance in distances]
    for setup in ("codebook", "codebook-chat"):
        for way, chances in luck_of_the_true_id(data, setup).items():
            shares = (f"{np.mean(np.array(chances) <= limit):.3f}" for limit in limits)
            body.append([f"{corpus.SETUPS[setup].model.split('/')[1]}, {len(chances)} texts, from {way}", *shares])
    bounds = ["Bound on false alarms", *(f"{min(limit * IDS, 1):.1e}" for limit in limits)]
    corpus.table(["Threshold", *distances], [bounds, *body])


def search_speed(data):
    timing.use_one_core()
    keyring, tokenizer = corpus.keyring("search", "codebook"), load_tokenizer(corpus.MODEL)
    words, passages = keyring.keys[0].scheme.schedule(keyring.keys[0].secret, tokenizer), timing.human_passages(data)
    texts = [words.bits(tokens[:WORD_BITS]) for tokens in passages[:256]]
    lows, highs = np.concatenate([chunk.copy() for chunk in words.table()]).T.copy()

    def scan(bits):
        low, high = np.packbits(bits, bitorder="little").view("<u8")
        distances = np.bitwise_count(lows ^ low) + np.bitwise_count(highs ^ high)
        return int(best := distances.argmin()), int(distances[best])

    if nearest(words, texts[:8]) != list(map(scan, texts[:8])):
        raise RuntimeError("the two searches disagree")
    theirs, detector = timing.seconds(lambda: list(map(scan, texts[:8]))) / 8, Detector(keyring)
    costs = {f"Blockmark, {n} at once": timing.seconds(lambda n=n: nearest(words, texts[:n])) / n for n in (1, 32, 256)}
    costs["`detect_batch`, 256 at once"] = timing.seconds(lambda: detector.detect_batch(passages[:256])) / 256
    body = [[name, f"{cost * 1e3:.1f}", f"{theirs / cost:.1f}x"] for name, cost in ({"NumPy": theirs} | costs).items()]
    corpus.table(["Search of 16.8 million words", "Milliseconds a text", "Ratio"], body)


def main():
    data = corpus.arguments(__doc__).parse_args().data
    poster_table(data)
    search_speed(data)


if __name__ == "__main__":
    main()
