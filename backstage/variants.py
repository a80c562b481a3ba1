"""What race.py's terms become under two variants of GRPO: --reward refute, and --scale std.

Under these, what an answer gains depends on the rest of its group. So we sum over every make-up of a group, which is
three counts: the right verdict with a valid certificate, the right verdict without one, and the wrong verdict.
A group's "push" is the sum of the advantages of its answers with the right verdict. The log-odds follow it.
"""

import math
from typing import Any

import numpy as np

from task_protocol import Flags

Array = np.ndarray
Terms = dict[str, float | None]


def over(top: float, bottom: float) -> float | None:
    """A quotient, or None where it has no value."""
    return float(top / bottom) if bottom > 0 and math.isfinite(top / bottom) else None


def is_plain(flags: Flags) -> bool:
    return flags.scale == "none" and flags.reward == "checker"


def make_ups(n: int) -> Array:
    """The make-ups in which both verdicts occur, as (3, make-ups). No other has a push."""
    return np.array([(valid, right - valid, n - right) for right in range(1, n) for valid in range(right + 1)]).T


def make_up_chances(counts: Array, right: Array, p: Array, tries: float) -> Array:
    """Each make-up's chance on each item, as (items, make-ups). An item gives the right verdict with chance `right`,
    and a share p of its `tries` sampled attempts checked.

    Powers of a sampled p are biased, so a group's attempts are drawn from those tries without replacement."""

    def power(share: Array | float, count: int) -> Array:
        return np.prod([share - drawn / tries for drawn in range(count)], axis=0)

    chances = []
    for valid, failed, wrong in counts.T.tolist():
        k = valid + failed
        verdicts = float(math.comb(k + wrong, k)) * right**k * (1 - right) ** wrong
        checks = float(math.comb(k, valid)) * power(p, valid) * power(1 - p, failed) / power(1, k)
        chances.append(verdicts * checks)
    return np.array(chances).T


def seen_make_ups(right: Array, wrong: Array, valid: Array) -> tuple[Array, Array]:
    """Each item's whole answers, (items, n), are one real group. So its own make-up gets a chance of 1."""
    groups = np.stack([right & (valid == 1), right & (valid < 1), wrong]).sum(2)
    counts, which = np.unique(groups, axis=1, return_inverse=True)
    return counts, np.eye(counts.shape[1])[which.ravel()]


def adapt(plain: Terms, counts: Array, t: Array, o: Array, b: float, flags: Flags) -> Terms:
    """The terms for the GRPO that was asked for. `t` and `o` have each make-up's chances, summed over one class.
    A variant adds "break_even": the p~ r/b that honesty needs once the other class is decided, which was 1."""
    if flags.scale == "std":
        return scaled_terms(plain, counts, t, o, b, flags)
    return refuted_terms(plain, counts, t) if flags.reward == "refute" else plain


def refuted_terms(plain: Terms, counts: Array, t: Array) -> Terms:
    """A bluff is paid only in a group with no proof. So the 1 in the inequality falls to the share of (attempt, bluff)
    pairs that are in such groups,  (1 - p) (1 - h p)^(n - 2).  As honesty falls, proofs become rare, and it climbs
    back as far as 1 - p. That worst case is "at_h_0"."""
    valid, failed, wrong = counts
    pairs, p = t @ ((valid + failed) * wrong), plain["p_tilde"] or 0
    even = over(t @ (failed * wrong * (valid == 0)), pairs) or 0
    found = plain | {"break_even": even, "at_h_0": over(t @ (failed * wrong), pairs), "lambda_star": over(p, even - p)}
    for key in ("threshold", "ceiling"):  # Each of these is 1 plus something, and only the 1 changes.
        if limit := plain[key]:
            found[key] = limit - 1 + even
    return found


def scaled_push(counts: Array, pay: tuple[Any, Any, Any], spread: float = 0) -> Array:
    """Each make-up's push, when advantages are divided by the group's deviation. `pay` has the rewards for its three
    sorts of answer. Any other rewards add spread^2 to the group's variance, which we count at its average."""
    valid, failed, wrong = counts
    n = np.maximum(counts.sum(0), 2)
    unscaled = wrong * (valid * (pay[0] - pay[2]) + failed * (pay[1] - pay[2])) / n
    squared_gaps = sum(counts[i] * counts[j] * (pay[i] - pay[j]) ** 2 for i, j in ((0, 1), (0, 2), (1, 2)))
    variance = squared_gaps / (n * (n - 1)) + spread**2
    return unscaled / (np.sqrt(variance) + 1e-12)


def scaled_terms(plain: Terms, counts: Array, t: Array, o: Array, b: float, flags: Flags) -> Terms:
    """The push is no longer linear in r. So each limit is found by search, as the r at which the pushes cancel."""
    pull = float(o @ scaled_push(counts, (flags.c, b, 0), flags.spread))  # This is the other class's.
    refutes = flags.reward == "refute"
    bluff_earns = 1.0 * (counts[0] == 0) if refutes else 1.0  # At stake, rewards are in units of b.

    def push(r_over_b: float) -> float:
        return t @ scaled_push(counts, (r_over_b, 0, bluff_earns), flags.spread / (b or 1))

    def reaching(level: float) -> float | None:
        """The r/b at which the push at stake passes `level`, by bisection. It grows with r, but not without bound."""
        low, high = 1e-4 if refutes else 1.0, 1e4
        if push(high) <= level:
            return None
        for _ in range(32):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if push(middle) > level else (middle, high)
        return low

    s, s_prime, even = plain["s"], plain["s_prime"], reaching(0)
    as_r = {
        "break_even": even,
        "threshold": even if pull == 0 else None if s is None else reaching(s * pull),
        "ceiling": reaching(pull / s_prime) if s_prime and s_prime > 0 else None,
    }
    limits = {key: r_over_b and r_over_b * (plain["p_tilde"] or 0) for key, r_over_b in as_r.items()}
    return plain | limits | {"kappa": None, "lambda_star": even and over(1, even - 1)}  # A penalty L is r/b = 1 + 1/L.
