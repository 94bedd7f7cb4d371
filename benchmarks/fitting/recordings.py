"""Unmarked texts, with the distribution that each token was drawn from."""

import collections
import itertools
import pickle
import random
import sys
from typing import NamedTuple

import numpy as np
from transformers import LogitsProcessor

from benchmarks import corpus
from benchmarks.quick_cpu import quicken
from blockmark.generation import Generator, Sampling
from blockmark.marking.growing import GrowingText
from blockmark.schemes.weave.contexts import EARLY_TOKENS
from blockmark.schemes.weave.race import DRAWS, LIKELY
from blockmark.text.plain import BLANK, plain_vocabulary
from blockmark.text.reader import reader_for

_BATCH = 64
_TOP_K = 50
_SUBJECTS = (
    *("a local bakery", "remote work", "the night bus", "a phone update", "school uniforms", "rent prices"),
    *("a football transfer", "wind farms", "a hospital's waiting list", "the library's hours", "an airline"),
    *("a film sequel", "a pension reform", "street parking", "a budgeting app", "the harbour festival"),
    *("coffee", "volcanoes", "inflation", "vaccines", "black holes", "the Roman Empire", "sleep", "the internet"),
)
_POSTS = (
    "Write a tweet about {subject}, as {person}.",
    "As {person}, leave a brief comment complaining about {subject}. Give only the comment.",
    "Draft a two-sentence forum post in favour of {subject}. You are {person}.",
    "Give me a short Facebook update on {subject}, written by {person}. No preamble.",
)
_PEOPLE = ("a tired nurse", "a proud grandparent", "a sarcastic teenager", "a shop owner")
_QUESTIONS = (
    "Why do people care about {subject}?",
    "Explain {subject} to a child.",
    "What are the good and bad sides of {subject}?",
    "i dont really get {subject} , can someone tell me how it works ?",
    "What is often misunderstood about {subject}?",
    "How has {subject} changed over time? Keep it simple.",
)


class Recording(NamedTuple):
    tokens: np.ndarray
    candidates: np.ndarray
    """(tokens, 50): the likeliest tokens at each step."""
    chances: np.ndarray


class _Recorder(LogitsProcessor):
    def __init__(self, temperature):
        self.temperature, self.steps = temperature, []

    def __call__(self, _tokens, logits):
        best = logits.topk(_TOP_K)
        self.steps.append((best.indices.numpy(), (best.values / self.temperature).softmax(1).numpy()))
        return logits


def _sources(data):
    """For each kind of text: the model, its sampling and the prompts."""
    posts = [form.format(subject=s, person=p) for form, s, p in itertools.product(_POSTS, _SUBJECTS, _PEOPLE)]
    questions = [form.format(subject=subject) for form, subject in itertools.product(_QUESTIONS, _SUBJECTS)]
    random.Random(0).shuffle(posts)
    web = [row["prompt"] for row in corpus.rows(data, "c4")[:384]]
    return {
        "posts": (corpus.CHAT_MODEL, Sampling(max_tokens=64, temperature=0.7), posts),
        "answers": (corpus.CHAT_MODEL, Sampling(max_tokens=300, temperature=0.7), questions[:128]),
        "prose": (corpus.MODEL, Sampling(max_tokens=200, min_tokens=200), web),
    }


def recordings(data, kind):
    path = corpus.CACHE / f"recorded-{kind}.pickle"
    if not path.exists():
        model, sampling, prompts = _sources(data)[kind]
        generator = Generator(model, sampling, chat=model != corpus.MODEL, seed=0)
        quicken(generator.model)
        made = []
        for first in range(0, len(prompts), _BATCH):
            made += _record(generator, prompts[first : first + _BATCH])
            print(f"recorded {len(made)} of {len(prompts)} {kind}", file=sys.stderr)
        path.write_bytes(pickle.dumps([tuple(recording) for recording in made]))
    return [Recording(*fields) for fields in pickle.loads(path.read_bytes())]


def _record(generator, prompts):
    recorder, rows = _Recorder(generator.sampling.temperature), [[] for _ in prompts]
    encoded = [generator.encode_prompt(prompt)[: 50 if generator.name == corpus.MODEL else None] for prompt in prompts]
    generator.run(encoded, {"logits_processor": [recorder]}, lambda row, token, _: rows[row].append(token))
    candidates, chances = (np.stack(part, axis=1) for part in zip(*recorder.steps, strict=True))
    # Each row ends with None.
    return [
        Recording(np.array(row[:-1]), candidates[index, : len(row) - 1], chances[index, : len(row) - 1])
        for index, row in enumerate(rows)
    ]


def chances_of_pieces(recording, tokenizer):
    """Returns the text, its plain reading, and at each of its pieces the chances that the marker would have had.

    There are none, which leaves no mark, where the model chose another piece than the one that a detector reads.
    """
    vocabulary, reader = plain_vocabulary(tokenizer), reader_for(tokenizer, "plain")
    growing, races = GrowingText(tokenizer, reader), {}
    for token, candidates, chances in zip(*recording, strict=True):
        piece, offered = vocabulary.pieces[token], vocabulary.pieces[candidates]
        likely = chances >= LIKELY
        if len(growing.tokens) < EARLY_TOKENS and likely.any():
            # One likely token runs for them all: the chosen one, if that is among them.
            runner = candidates == token if likely[candidates == token].any() else candidates == candidates[0]
            chances = np.where(likely, chances[likely].sum() * runner, chances)
        if piece != BLANK:
            race, total = collections.defaultdict(float), chances[offered != BLANK].sum()
            for other, chance in zip(offered.tolist(), (chances / total).tolist(), strict=True):
                race[other] += chance
            race[piece] += (1 - race[piece]) / DRAWS
            races[vocabulary.lengths[growing.tokens].sum(), piece] = race
        growing.written.append(token)
    text = tokenizer.reference.decode(recording.tokens)
    tokens = reader.read_whole([text])[0]
    lengths = vocabulary.lengths[tokens]
    found = zip(lengths.cumsum() - lengths, vocabulary.pieces[tokens], strict=True)
    return text, tokens, [races.get((place, piece), {piece: 1.0}) for place, piece in found]
