"""The bounds of the paper's Appendix D. They describe its detection rule, and assume independent symbols.

n is a block's length, k its message symbols, t the code's radius, and q the alphabet's size.
"""

import math

from blockmark.errors import ConfigError


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ConfigError(rule)


def ball_volume(n: int, t: int, q: int = 2) -> int:
    """Equation 2: the words within distance t of one word."""
    _require(0 <= t <= n and q >= 2, f"a ball needs 0 <= t <= n and q >= 2, not n={n}, t={t}, q={q}")
    return sum(math.comb(n, errors) * int((q - 1) ** errors) for errors in range(t + 1))


def any_codeword_chance(n: int, k: int, t: int, q: int = 2) -> float:
    """Theorem 1: that an unmarked block decodes to some codeword."""
    return min(ball_volume(n, t, q) / int(q ** (n - k)), 1.0)


def designated_chance(n: int, t: int, q: int = 2, shifts: int = 0) -> float:
    """Theorem 2 and Equation 6: that it decodes to the designated one, at a rotation of up to `shifts` either way."""
    single = ball_volume(n, t, q) / int(q**n)
    return 1.0 if single == 1 else -math.expm1(min(2 * shifts + 1, n) * math.log1p(-single))


def designated_union_bound(n: int, t: int, q: int = 2, shifts: int = 0) -> float:
    """Equation 5: the same, with no assumption that rotations are independent."""
    return min((2 * shifts + 1) * designated_chance(n, t, q), 1.0)


def entropy_bound(n: int, t: int, q: int = 2, shifts: int = 0) -> float:
    """Equation 7: the same again, through the q-ary entropy."""
    _require(t / n <= 1 - 1 / q, f"the entropy bound needs t / n <= 1 - 1 / q, not {t} / {n} with q={q}")
    return min((2 * shifts + 1) * math.exp(-n * divergence(t / n, 1 - 1 / q)), 1.0)


def divergence(a: float, b: float) -> float:
    """D(a || b), in nats, between two coins."""
    _require(0 <= a <= 1 and 0 <= b <= 1, f"chances are from 0 to 1, not {a} and {b}")
    return sum(x * math.log(x / y) if y else math.inf for x, y in ((a, b), (1 - a, 1 - b)) if x)


def false_alarm_bound(blocks: int, threshold: float, chance: float) -> float:
    """Theorem 3: that an unmarked text's match ratio reaches `threshold`. It is 1 unless that exceeds `chance`."""
    return math.exp(-blocks * divergence(threshold, chance)) if threshold > chance else 1.0


def miss_bound(blocks: int, threshold: float, success: float) -> float:
    """Theorem 5: that a marked text's ratio stays below `threshold`. It is 1 unless that is below `success`."""
    return math.exp(-blocks * divergence(threshold, success)) if threshold < success else 1.0


def at_least(count: int, trials: int, chance: float) -> float:
    """The binomial tail that Theorems 3 and 5 bound."""
    hits = range(max(count, 0), trials + 1)
    return min(sum(math.comb(trials, hit) * chance**hit * (1 - chance) ** (trials - hit) for hit in hits), 1.0)


def block_success(n: int, t: int, error: float) -> float:
    """Equation 12: that a marked block with this rate of symbol errors matches."""
    return at_least(n - t, n, 1 - error)


def embedding_error(delta: float, mass: float = 0.5) -> float:
    """Theorem 4: that a token is off target, when the target side had `mass` before the bias."""
    return (1 - mass) / (mass * math.exp(delta) + 1 - mass)


def delta_for(error: float, mass: float = 0.5) -> float:
    """Equation 11: the least bias that keeps `embedding_error` within `error`."""
    _require(0 < error < 1 and 0 < mass < 1, f"error and mass are between 0 and 1, not {error} and {mass}")
    return math.log((1 - error) / error * (1 - mass) / mass)


def balanced_threshold(chance: float, success: float) -> float:
    """Remark 5: the match ratio at which the exponents of Theorems 3 and 5 are equal."""
    _require(0 < chance < success < 1, f"a threshold needs 0 < chance < success < 1, not {chance} and {success}")
    missed = math.log((1 - chance) / (1 - success))
    return missed / (missed + math.log(success / chance))


def shifts_for(n: int, edit_rate: float, margin: float = 1.5) -> int:
    """Equation 1: the shift range for this rate of insertions and deletions."""
    _require(0 <= edit_rate <= 1, f"an edit rate is from 0 to 1, not {edit_rate}")
    return math.ceil(round(margin * n * edit_rate, 9))
