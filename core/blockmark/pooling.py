"""Pools an author's posts under every key that can, and judges the author."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from blockmark.checks import Pass
from blockmark.content import head_of
from blockmark.judge import Judge
from blockmark.result import UNREAD, Result
from blockmark.schemes.base import Reading
from blockmark.schemes.pooling import format_1
from blockmark.schemes.pooling.pooler import KeyPooler, lasting_evidence
from blockmark.schemes.pooling.records import Pool, Post, Run
from blockmark.schemes.weave.scorer import SUPPORTED, WeaveScorer
from blockmark.schemes.weave.terms import HOPELESS
from blockmark.text.reader import Reader
from blockmark.text.tokenizer import Tokens


class Case(msgspec.Struct, gc=False):
    """What one key says of an author."""

    result: Result
    posts: tuple[int, ...] = ()
    """If that is flagged, the numbers of the posts that it rests on."""


class Pooler:
    """`passes` are those of the keys that pool."""

    def __init__(self, judge: Judge, alpha: float, passes: Sequence[Pass]) -> None:
        self._judge, self._threshold = judge, 1 / alpha
        self._least_shown = min(HOPELESS, self._threshold)
        self._passes = {one.name: Pass(one.check, one.reader, share=1.0) for one in passes}
        self._by_key: dict[str, KeyPooler] = {}
        for key_id, one in self._passes.items():
            assert isinstance(one.check.scorer, WeaveScorer)
            digest = one.check.list_digest if one.check.uses_list else ""
            self._by_key[key_id] = KeyPooler(
                key_id, one.check.scorer, keys=len(passes), threshold=self._threshold, list_digest=digest
            )

    def posts(self, contents: Sequence[str | Tokens]) -> list[Post]:
        """Reduces checked posts to what a pool needs of them."""
        texts = [head_of(content) for content in contents if isinstance(content, str)]
        rows = [head_of(content) for content in contents if not isinstance(content, str)]
        readers = {one.reader for one in self._passes.values()}
        from_texts = self._posts_of({reader: reader.read_whole(texts) for reader in readers}) if texts else []
        if not rows:
            return from_texts
        joined = np.concatenate(rows), np.cumsum([0, *map(len, rows)]).tolist()
        both = {True: iter(from_texts), False: iter(self._posts_of(dict.fromkeys(readers, joined)))}
        return [next(both[isinstance(content, str)]) for content in contents]

    def _posts_of(self, read: dict[Reader, tuple[Tokens, list[int]]]) -> list[Post]:
        by_key = [read[one.reader] for one in self._passes.values()]
        sketches = (pooler.sketches(*own) for pooler, own in zip(self._by_key.values(), by_key, strict=True))
        return list(map(Post, np.diff(by_key[0][1]).tolist(), zip(*sketches, strict=True), strict=True))

    def add(self, pool: Pool, post: Post) -> None:
        """Gives a post the number `pool.posts`. A key that it was not sketched under passes over it."""
        number = pool.posts
        pool.posts, pool.tokens = number + 1, pool.tokens + post.tokens
        for sketch in post.sketches:
            pooler = self._by_key.get(sketch.key_id)
            if pooler and (pool.runs or pooler.may_start_run(sketch)):
                own, others = [], []
                for run in pool.runs:
                    if run.key_id == sketch.key_id and run.entries:
                        own.append(run)
                    elif run.key_id in self._by_key:
                        others.append(run)
                pool.runs = (*others, *pooler.add(own, sketch, number))

    def remove(self, pool: Pool, number: int) -> None:
        """Takes a post out of the runs, which then pass over it."""
        runs = (self._by_key[run.key_id].without(run, number) for run in pool.runs if run.key_id in self._by_key)
        pool.runs = tuple(filter(None, runs))

    def cases(self, pool: Pool) -> list[Case]:
        """Returns at least one, from the strongest down. Each key that has flagged the author has its own."""
        by_key: dict[str, list[Run]] = {}
        for run in pool.runs:
            if run.evidence >= self._least_shown and run.key_id in self._by_key:
                by_key.setdefault(run.key_id, []).append(run)
        if not by_key:
            return [Case(msgspec.structs.replace(UNREAD, tokens=pool.tokens))]
        cases = [self._case(pool, key_id, runs) for key_id, runs in by_key.items()]
        return sorted(cases, key=lambda case: case.result.p_value)

    def _case(self, pool: Pool, key_id: str, runs: list[Run]) -> Case:
        evidence = max(run.evidence if _takes_latest(run, pool) else lasting_evidence(run) for run in runs)
        supported = [run for run in runs if run.evidence >= min(SUPPORTED, self._threshold)]
        payload, confidence = next(((run.payload, run.confidence) for run in supported if run.payload), (None, None))
        reading = Reading(pool.tokens, evidence, payload=payload, payload_confidence=confidence)
        result = self._judge.result([self._passes[key_id]], [reading], parts=1, final=False)
        numbers = {entry.number for run in supported for entry in run.entries} if result.key_id else ()
        return Case(result, tuple(sorted(numbers)))

    def decode(self, state: bytes, counts: Pool | None = None) -> Pool:
        """Reads a pool that this or any earlier version stored. One of format 1 goes on from the `counts` of posts."""
        if not state:
            return Pool()
        if not format_1.is_format_1(state):
            return msgspec.msgpack.decode(state, type=Pool)
        pool = counts or Pool()
        for key_id, old in format_1.read(state).items():
            if key_id in self._by_key:
                own = self._pool_again(key_id, old)
                pool = Pool(max(pool.posts, own.posts), max(pool.tokens, old.tokens), pool.runs + own.runs)
        return pool

    def _pool_again(self, key_id: str, old: format_1.OldPool) -> Pool:
        pool, pooler = Pool(), self._by_key[key_id]
        for tokens in old.posts:
            self.add(pool, Post(len(tokens), (*pooler.sketches(tokens, [0, len(tokens)]),)))
        if old.evidence >= self._threshold:  # its posts may have left those tokens, so the case is a run with none
            payload = None if old.symbols is None else str(pooler.payload_of(old.symbols))
            confidence = math.floor(min(old.confidence, 1) * 1e6) / 1e6
            pool.runs += (Run(key_id, "id", 1, (), evidence=old.evidence, payload=payload, confidence=confidence),)
        return pool


def _takes_latest(run: Run, pool: Pool) -> bool:
    """Tells whether the author's latest post is in the run, and would be flagged alone."""
    return bool(run.entries and run.entries[-1].number == pool.posts - 1 and run.entries[-1].excess)
