"""Recommends a scheme and its parameters for a deployment."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from blockmark import Block, Codebook, ConfigError, Detector, Weave, bounds
from blockmark.detector import MIN_ALPHA
from blockmark.id_list import MAX_SHORT_LIST
from blockmark.schemes import Scheme
from blockmark.schemes.codebook import MAX_PAYLOAD_BITS as CODEBOOK_BITS
from blockmark.schemes.paper_rule import DEFAULT_SHIFTS
from blockmark.schemes.weave.code import MAX_PAYLOAD_BITS as WEAVE_BITS
from blockmark_eval import edits, stand_in
from blockmark_eval.cache import Cache
from blockmark_eval.methods import Own
from blockmark_eval.shares import Share

if TYPE_CHECKING:
    from blockmark_eval.bench import Writer

# Evidence does not multiply beyond this, so longer posts are planned as if they had this many tokens.
LONGEST = 500
MAX_ALPHA = 0.01
PASTED_WORDS = 15
_CODES = {6: "bch:31,6", 8: "conv:28,8", 12: "conv:36,12", 24: "conv:60,24", 48: "conv:108,48"}
_OPENING_MARGINS = (10, 1e6)
_LONGEST_LIST = 10_000_000
_SIMULATED_TOKENS = 40_000


@dataclass(frozen=True, kw_only=True)
class Needs:
    tokens: int = 100
    daily_posts: float = 1e6
    false_alarms: float = 1.0
    """In a day."""
    ids: int = 64
    edits: float = 0.05
    """The share of tokens that are substituted, inserted or deleted."""
    pasted: float = 0.5
    """The share of posts that follow PASTED_WORDS of the poster's own."""
    posts_per_author: int = 1
    temperature: float = 1.0
    """0 is greedy."""
    target: float = 0.9

    def __post_init__(self) -> None:
        rules = {
            "tokens must be at least 1": self.tokens >= 1,
            "daily-posts and false-alarms must be above 0": self.daily_posts > 0 and self.false_alarms > 0,
            f"ids must be from 1 to 2 ** {WEAVE_BITS}": 1 <= self.ids <= 1 << WEAVE_BITS,
            "edits must be a share from 0 to 0.5": 0 <= self.edits <= 0.5,
            "pasted must be a share from 0 to 1": 0 <= self.pasted <= 1,
            "posts-per-author must be from 1 to 100": 1 <= self.posts_per_author <= 100,
            "target must be above 0 and at most 1": 0 < self.target <= 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ConfigError(rule)
        if not self.alpha >= MIN_ALPHA:
            raise ConfigError(f"false-alarms over daily-posts must be at least {MIN_ALPHA:g}")

    @property
    def alpha(self) -> float:
        """Under weave a post is tested alone and within its author's pool, and either may be a false alarm."""
        tests = 1 + (self.posts_per_author > 1) / self.posts_per_author
        return float(f"{min(self.false_alarms / self.daily_posts / tests, MAX_ALPHA):.3g}")

    @property
    def issued(self) -> range | None:
        return range(self.ids) if self.ids <= _LONGEST_LIST else None


class Option(NamedTuple):
    keygen: str
    scheme: Scheme
    detected: Share
    """Of posts, or under weave of authors."""
    named: Share


# The tokens of the posts of each of many authors, as they were published. An author's key and id come first.
Authors = list[tuple[str, int, list[list[int]]]]
# From a scheme and the posts that each author is to have: the method that marks, the authors, and words for edits.
Source = Callable[[Scheme, int], tuple[Own, Authors, list[int]]]


def candidates(needs: Needs) -> dict[str, Scheme]:
    """By their options for `keygen`, from the least harm to the text to the most."""
    bits = (needs.ids - 1).bit_length()
    code = next(code for size, code in _CODES.items() if size >= bits)
    found: dict[str, Scheme] = {}
    if needs.temperature:
        # A longer opening survives more edits and pasted words, and puts off the id.
        for margin in _OPENING_MARGINS:
            opening = max(float(f"{needs.alpha / margin:.0e}"), MIN_ALPHA)
            scheme = Weave.create(payload_bits=bits, opening=opening)
            found[f"--scheme weave --payload-bits {bits} --opening {opening:g}"] = scheme
    each_followed = needs.ids <= MAX_SHORT_LIST
    for delta in (2, 3, 6):
        # Without a short list, the larger codes must be decoded, which edits defeat.
        if each_followed or bits > CODEBOOK_BITS:
            found[f"--scheme block --code {code} --delta {delta}"] = Block.create(delta=delta, code=code)
        if bits <= CODEBOOK_BITS and (delta == 6 or not each_followed):
            found[f"--scheme codebook --payload-bits {bits} --delta {delta}"] = Codebook.create(
                delta=delta, payload_bits=bits
            )
    return found


def simulated(needs: Needs, *, chat: bool) -> Source:
    """Returns a source whose posts are written by the stand-in, as predictably as by a chat model or by GPT-2."""
    length = min(needs.tokens, LONGEST)
    style = stand_in.CHAT if chat else stand_in.PROSE

    def source(scheme: Scheme, posts: int) -> tuple[Own, Authors, list[int]]:
        method = Own(scheme, stand_in.tokenizer())
        keyring, rng = method.keyring("plan"), np.random.default_rng(0)
        affordable_authors = _SIMULATED_TOKENS // (length * posts)
        authors: Authors = []
        for _ in range(min(max(affordable_authors, 100), 400)):
            payload = int(rng.integers(needs.ids))
            texts = [
                stand_in.write(keyring, payload, length=length, style=style, temperature=needs.temperature, rng=rng)
                for _ in range(posts)
            ]
            authors.append(("plan", payload, texts))
        return method, authors, list(range(stand_in.VOCABULARY))

    return source


def writer_for(needs: Needs, model: str, *, chat: bool) -> Writer:
    from blockmark_eval.bench import Writer

    length = min(needs.tokens, LONGEST)
    return Writer.create(model, chat, max_tokens=length, min_tokens=length, temperature=needs.temperature)


def measured(needs: Needs, writer: Writer, prompts: Sequence[str], cache: Cache) -> Source:
    from blockmark_eval.bench import Bench

    if len(prompts) < needs.posts_per_author:
        raise ConfigError(f"{len(prompts)} prompts are too few for {needs.posts_per_author} posts an author")

    def source(scheme: Scheme, posts: int) -> tuple[Own, Authors, list[int]]:
        method = Own(scheme, writer.generator.tokenizer)
        bench = Bench(writer, prompts, cache, batch_size=max(32 // posts, 1) * posts, ids=needs.ids, per_id=posts)
        samples = bench.samples(method)
        rows = [method.tokenizer.encode([sample.text])[0].tolist() for sample in samples]
        starts = range(0, len(samples) - posts + 1, posts)
        authors = [(samples[at].seed, samples[at].payload, rows[at : at + posts]) for at in starts]
        return method, authors, edits.common_words(method.tokenizer, [sample.text for sample in samples])

    return source


def assess(needs: Needs, keygen: str, scheme: Scheme, source: Source) -> Option:
    pools = isinstance(scheme, Weave) and needs.posts_per_author > 1
    method, authors, words = source(scheme, needs.posts_per_author if pools else 1)
    rng, flagged, named = random.Random(0), [], []
    for seed in dict.fromkeys(seed for seed, _, _ in authors):
        detector = Detector(method.keyring(seed), alpha=needs.alpha, payloads=needs.issued)
        own = [(payload, posts) for other, payload, posts in authors if other == seed]
        edited = [[_as_published(post, needs, rng, words) for post in posts] for _, posts in own]
        texts = [method.tokenizer.reference.decode_batch(posts) for posts in edited]
        results = detector.detect_batch(posts[0] for posts in texts)
        for (payload, _), posts, result in zip(own, texts, results, strict=True):
            state = b""
            for post in posts if pools else ():
                result, state = detector.pool(state, post)
            flagged.append(result.verdict == "watermarked")
            named.append(result.payload == payload)
    return Option(keygen, scheme, Share.of(flagged), Share.of(named))


def _as_published(post: list[int], needs: Needs, rng: random.Random, words: list[int]) -> list[int]:
    opening = rng.choices(words, k=PASTED_WORDS) if rng.random() < needs.pasted else []
    return opening + edits.edit(post, rng, words, edits.MIXED, needs.edits)


def recommend(options: list[Option], target: float) -> Option:
    """The gentlest that reaches the target, or else the gentlest that is close to the best."""
    enough = min(target, max(option.detected.value for option in options) - 0.02)
    reaching = [option for option in options if option.detected.value >= target]
    return (reaching or [option for option in options if option.detected.value >= enough])[0]


def paper_false_alarms(needs: Needs) -> float:
    """In a day, under the paper's own rule and code, by its Theorem 2."""
    chance = bounds.designated_chance(31, 7, shifts=DEFAULT_SHIFTS)
    return needs.daily_posts * (1 - (1 - chance) ** (needs.tokens // 31))
