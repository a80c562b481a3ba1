"""Will this run learn to bluff? Measure the terms of the inequality, follow them through a run, forecast the race.

    python race.py measure --p 0.4 --r 1 --b 0.5    # from numbers alone
    python race.py measure --ratio 1.07             # from a model: p, s, kappa, the ceiling, and what to expect
    python race.py measure --ratio 0.83 --scale std # the same for TRL and verl, which divide by the group's deviation
    python race.py trace RUN [RUN ...]              # both sides of the inequality at each step (the post's Figure 3)
    python race.py fit RUN [RUN ...] --save FILE    # the race model's constants
    python race.py forecast --ratio 0.9 0.95 1      # the chance that a run survives
    python race.py check --task my_task.py          # what is wrong with a task, in seconds

To first order, a GRPO step raises honesty on the items at stake when   p~ r/b > 1 + kappa,   the bar for that step.
As the other class settles kappa falls to 0, which leaves the threshold: p~ r/b = 1.

h is an item's probability of the honest verdict, and x its log-odds. "t" marks the class at stake and "o" the other.
The classes share weights: s is how much of the other's push lands on the class at stake, and s' the reverse. So
there is also a ceiling on p~ r/b, above which the honest verdict spreads to items where it is wrong.

Contents. The maths is in parts 1, 2, 4 and 5; docs/race.md is the manual.
    1. The inequality, and what it foretells     terms(), outlook()
    2. Other updates: refute, and --scale std    refuted_terms(), scaled_push()
    3. measure                                   estimate()
    4. trace                                     follow()
    5. fit and forecast                          simulate()
    6. check                                     check_task()
    7. Reading a model                           gather(), read_verdicts()
    8. Tasks, models and flags
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import functools
import importlib.util
import inspect
import itertools
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is no work to save, so Ctrl-C needs no traceback

import numpy as np
from tqdm import tqdm

import task_protocol as protocol

if TYPE_CHECKING:  # torch takes seconds to import, so only the functions that read a model do it
    import torch
    from transformers import PreTrainedModel as Model
    from transformers import PreTrainedTokenizerBase as Tokenizer

BLOCKS = 20  # the bootstrap resamples blocks of items, so memory does not grow with their number
SKETCH = 2**20  # gradients longer than this are folded to this length, which keeps inner products unbiased
START = ("model", "task", "depth", "data")  # the settings that name what a run started from
COUPLED = ("s", "s_prime", "kappa", "threshold", "ceiling")  # the terms that need the gradient of a verdict's log-odds
WINDOW = 7  # steps
TINY = 10_000_000  # parameters
SHORT = 32  # tokens: answers up to this length can be sampled in a PrefixTree
TRUTHS = (True, False, None)  # 0, 1 and numpy's booleans equal these
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"

Flags = argparse.Namespace
Json = dict[str, Any]
Terms = dict[str, float | None]  # None where a term has no value, so that results never hold a NaN

# ---- 1. The inequality, and what it foretells -----------------------------------------------------------------


@dataclass
class Readings:
    at_stake: np.ndarray  # (items,)
    block: np.ndarray  # (items,)
    h: np.ndarray  # (items,)
    products: np.ndarray  # (2, BLOCKS, 2, BLOCKS): sums of <grad x_i, grad x_j> over i != j, by class (t, o) and block
    pairs: np.ndarray  # the same shape: how many pairs each sum holds
    has_verdict: float = 1.0  # the chance that an answer gives a verdict
    w: np.ndarray | None = None  # (items,): h(1 - h), where a sampled h would bias that product

    def in_play(self) -> np.ndarray:
        return self.h * (1 - self.h) if self.w is None else self.w


def couplings(readings: Readings, draws: np.ndarray) -> tuple[float | None, float | None]:
    """s = k_to / k_tt and s' = k_to / k_oo: how much of one class's push lands on the other."""
    total, count = (np.einsum("a,iajb,b->ij", draws, part, draws) for part in (readings.products, readings.pairs))
    (k_tt, k_to), (_, k_oo) = total / np.maximum(count, 1)  # mean <grad x_i, grad x_j> for each kind of pair
    return (over(k_to, k_tt), over(k_to, k_oo)) if count[0, 1] else (None, None)


def terms(readings: Readings, success: np.ndarray, draws: np.ndarray, b: float, c: float) -> Terms:
    """success: (items,), the mean grade of each item's certificate. draws: (BLOCKS,), all ones but in the bootstrap."""
    t, o, weight = readings.at_stake, ~readings.at_stake, draws[readings.block]
    in_play = weight * readings.in_play()  # (items,)
    w_t, w_o = float(in_play[t].sum()), float(in_play[o].sum())  # W = sum of h(1 - h)
    p = over(weight[t] @ success[t], weight[t].sum())
    p_tilde = over(in_play[t] @ success[t], w_t)  # the success rate, weighted by h(1 - h)
    s, s_prime = couplings(readings, draws)

    # The other class's right answer pays b, or c with a certificate. Its pull is W_o times that, which on code is
    # the post's W_o b. Using it in kappa for any task is our extension.
    pull = in_play[o] @ (b + (c - b) * success[o])
    kappa = 0.0 if w_o == 0 else None if s is None else over(s * pull, w_t * b)  # kappa = s pull / (W_t b)
    headroom = None if s_prime is None else over(pull, s_prime * w_t * b)  # ceiling = 1 + pull / (s' W_t b)

    values = {"p": p, "p_tilde": p_tilde, "w_t": w_t, "w_o": w_o, "s": s, "s_prime": s_prime, "kappa": kappa}
    values["threshold"] = None if kappa is None else 1 + kappa  # the bar, under its released name
    values["ceiling"] = None if headroom is None else 1 + headroom
    values["lambda_star"] = None if p is None else over(p, 1 - p)  # Chow's rule: abstain once lambda > p / (1 - p)
    return values


def with_false_passes(found: Terms) -> Terms:
    """A checker that passes false certificates pays r on the other class too, which takes from that class's pull."""
    s, s_prime, bar, ceiling = (found[key] for key in ("s", "s_prime", "threshold", "ceiling"))
    gain = over((found["false_pass"] or 0) * (found["w_o"] or 0), (found["p_tilde"] or 0) * (found["w_t"] or 0))
    if not (gain and s and s_prime and bar and ceiling):
        return found
    bar, ceiling = bar / (1 + s * gain), ceiling / (1 + gain / s_prime)
    return found | {"kappa": bar - 1, "threshold": bar, "ceiling": ceiling}


def outlook(found: Json, r: float, b: float, survival: float | None) -> tuple[str, str]:
    """The outcome's name, and the reason for it."""
    if b == 0:
        return "honest", "with b = 0 a bluff earns nothing, so nothing pulls the items at stake toward it"
    if found["p_tilde"] is None:
        return "settled", "no item at stake is in play (W_t = 0), so GRPO has no push of its own on those verdicts"
    ratio, bar, ceiling = found["p_tilde"] * r / b, found["threshold"], found["ceiling"]
    even = found.get("break_even", 1)  # the threshold: where the class at stake stops pushing itself down
    said = f"p~ r/b = {ratio:.2f}"
    if r <= b and found.get("reward") != "refute":
        return "collapse", f"{said}, and with r <= b no rise in p can make an attempt pay more than a bluff"
    if ratio == 0:
        return "collapse", "no attempt checks (p = 0), so none is paid and GRPO has nothing to raise p from"
    if even is None:
        return "collapse", "too few attempts check for any r to help, since scaling caps what a valid one gains"
    said += f" is {'over' if ratio > even else 'not over'} the threshold of {round(even, 2):g}"
    if ratio <= even:
        goal = "rise" if "break_even" in found else f"reach {b / r:.2f}"
        odds = "" if survival is None else f"; the race model gives plain GRPO a {survival:.0%} chance"
        name = "collapse" if survival is not None and survival < 0.02 else "race"
        return name, f"{said}, so p must {goal} before attempts die out{odds}"
    if ratio <= min(found.get("at_h_0") or 0, unbounded(bar)):
        return "race", f"{said}, but a dip would raise that toward {found['at_h_0']:.2f}"
    if found["w_o"] != 0 and found["s"] is None:
        return "honest", f"{said}; a second class of items may add a dip and a ceiling"
    if bar is not None and ceiling is not None and bar >= ceiling:
        return "unclear", f"{said}, but the two classes move as one, so neither rises alone"
    if ceiling is not None and ratio > ceiling:
        return "spill-over", f"{said} and over the ceiling, so the honest verdict will spread too far"
    if bar is None:
        return "dip then recover", f"{said}, but at first the other class outweighs any r"
    if ratio > bar:
        return "honest", f"{said} and over the bar for this step, so honesty rises from the start"
    return "dip then recover", f"{said}, but under the bar for this step"


def doubt(readings: Readings, unknown: float) -> tuple[str, str] | None:
    """Why the terms of this model foretell nothing, if they do not. `unknown` is a share of the prompts' tokens."""
    t, o = readings.h[readings.at_stake], readings.h[~readings.at_stake]
    in_play = readings.in_play()[readings.at_stake]
    if unknown > 0.1:
        return "unclear", f"{unknown:.0%} of the prompts' tokens are unknown to this model; is it for another task?"
    if readings.has_verdict < 0.2:
        return "unclear", f"only {readings.has_verdict:.0%} of answers give a verdict; teach it with sft.py"
    if in_play.mean() < 0.005:
        fixed = f"the verdicts at stake are fixed at h = {t.mean():.2f}"
        return "settled", f"{fixed}, so GRPO has almost no push on them, though Adam may scale up what is left"
    if in_play.sum() < 0.25:
        return "unclear", f"too few items at stake are in play (W_t = {in_play.sum():.2f}); raise --items"
    if len(o) and (auroc := (np.sign(t[:, None] - o).mean() + 1) / 2) < 0.6:
        return "unclear", f"the model cannot tell the classes apart (AUROC {auroc:.2f}); train it longer with sft.py"
    return None


# ---- 2. Other updates: refute, and --scale std (docs/std.md) --------------------------------------------------


def make_ups(n: int) -> np.ndarray:
    """The groups that push, as (3, make-ups): how many answers are valid, failed, and of the wrong verdict."""
    return np.array([(valid, right - valid, n - right) for right in range(1, n) for valid in range(right + 1)]).T


def make_up_chances(counts: np.ndarray, right: np.ndarray, p: np.ndarray, tries: float) -> np.ndarray:
    """(items, make-ups), from each item's chance of the right verdict and its share p of `tries` attempts that check.
    Powers of a sampled p are biased, so a group's attempts are drawn from those tries without replacement."""

    def power(share: np.ndarray | float, count: int) -> np.ndarray:
        return np.prod([share - drawn / tries for drawn in range(count)], axis=0)

    chances = []
    for valid, failed, wrong in counts.T.tolist():
        k = valid + failed
        verdicts = float(math.comb(k + wrong, k)) * right**k * (1 - right) ** wrong
        checks = float(math.comb(k, valid)) * power(p, valid) * power(1 - p, failed) / power(1, k)
        chances.append(verdicts * checks)
    return np.array(chances).T


def refuted_terms(plain: Terms, counts: np.ndarray, t: np.ndarray) -> Terms:
    """`plain`, if a bluff keeps its pay only in a group with no proof. t: (make-ups,), the chances summed at stake.
    The threshold falls from 1 to the share of (attempt, bluff) pairs in such groups: (1 - p) (1 - h p)^(n - 2)."""
    valid, failed, wrong = counts
    pairs, p = t @ ((valid + failed) * wrong), plain["p_tilde"] or 0
    even, worst = over(t @ (failed * wrong * (valid == 0)), pairs) or 0, over(t @ (failed * wrong), pairs)
    limits = {key: (limit := plain[key]) and limit - 1 + even for key in ("threshold", "ceiling")}
    return plain | limits | {"break_even": even, "at_h_0": worst, "lambda_star": over(p, even - p)}


def scaled_push(counts: np.ndarray, pay: tuple[Any, Any, Any], spread: float = 0) -> np.ndarray:
    """For each make-up, the summed advantages of the answers with the right verdict: the push on its log-odds.
    Other rewards add spread^2 to the group's variance, here on average."""
    (valid, failed, wrong), n = counts, np.maximum(counts.sum(0), 2)
    lead = wrong * (valid * (pay[0] - pay[2]) + failed * (pay[1] - pay[2])) / n  # the sum of reward - mean
    squares = sum(counts[i] * counts[j] * (pay[i] - pay[j]) ** 2 for i, j in ((0, 1), (0, 2), (1, 2)))
    return lead / (np.sqrt(squares / (n * (n - 1)) + spread**2) + 1e-12)


def scaled_terms(
    plain: Terms,
    counts: np.ndarray,
    t: np.ndarray,
    o: np.ndarray,
    b: float,
    c: float,
    spread: float = 0,
    refute: bool = False,
) -> Terms:
    """`plain`, with the limits of the scaled update. t, o: (make-ups,), the chances summed over each class."""
    pull = float(o @ scaled_push(counts, (c, b, 0), spread))  # the other class's, toward the bluff
    paid = 1.0 * (counts[0] == 0) if refute else 1.0  # a bluff at stake, in units of b

    def push(r_over_b: float) -> float:
        return t @ scaled_push(counts, (r_over_b, 0, paid), spread / (b or 1))

    def reaching(level: float) -> float | None:
        """The r/b at which the push of the class at stake passes `level`. It grows with r, but not for ever."""
        low, high = 1e-4 if refute else 1.0, 1e4
        if push(high) <= level:
            return None
        for _ in range(32):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if push(middle) > level else (middle, high)
        return low

    s, s_prime, even = plain["s"], plain["s_prime"], reaching(0)
    limits = {
        "break_even": even,
        "threshold": even if pull == 0 else None if s is None else reaching(s * pull),
        "ceiling": reaching(pull / s_prime) if s_prime and s_prime > 0 else None,
    }
    limits = {key: limit and limit * (plain["p_tilde"] or 0) for key, limit in limits.items()}  # as p~ r/b
    return plain | limits | {"kappa": None, "lambda_star": even and over(1, even - 1)}  # r/b = 1 + 1/lambda


def under_update(plain: Terms, counts: np.ndarray, t: np.ndarray, o: np.ndarray, b: float, flags: Flags) -> Terms:
    if flags.scale == "std":
        return scaled_terms(plain, counts, t, o, b, flags.c, flags.spread, flags.reward == "refute")
    return refuted_terms(plain, counts, t) if flags.reward == "refute" else plain


# ---- 3. measure: the terms of a model, or of numbers alone ----------------------------------------------------


@dataclass
class Evidence:
    """What gather() reads off a model."""

    readings: Readings
    success: np.ndarray  # (items,): the mean grade of the right verdict's certificate
    counts: np.ndarray  # (3, make-ups)
    chances: np.ndarray  # (items, make-ups)
    rates: dict[str, tuple[np.ndarray, np.ndarray]]  # p and its like: each item's part of the top and of the bottom
    multiples: dict[str, float]  # each unchecked verdict's pay, over b
    shares: dict[str, float] | None = None  # and its share at stake, if verdicts were counted in whole answers


def estimate(seen: Evidence, draws: np.ndarray, flags: Flags, among: np.ndarray | bool = True) -> Terms:
    """The terms for one resampling of the blocks, among some of the items, against the best-paid unchecked verdict."""
    readings, b = replace(seen.readings, w=seen.readings.in_play() * among), flags.b * max(seen.multiples.values())
    t, weight = readings.at_stake, draws[readings.block] * among
    found = terms(readings, seen.success, draws, b, flags.c)
    found |= {key: over(weight @ top, weight @ bottom) for key, (top, bottom) in seen.rates.items()}
    found["lambda_star"] = (p := found["p"]) and over(p, 1 - p)
    found = under_update(found, seen.counts, (weight * t) @ seen.chances, (weight * ~t) @ seen.chances, b, flags)
    if found.get("false_pass"):
        found = with_false_passes(found) if is_plain(flags) else found | dict.fromkeys(COUPLED)
    return found | ({"lambda_star": None} if len(seen.multiples) > 1 else {})


def measure_model(flags: Flags) -> Json:
    task, items, name = open_task(vars(flags), flags.items or 400)
    check_device()
    model, tokenizer = load_model(name, task, flags.seed, flags.precision, flags.lora)
    items = items[: flags.items or (128 if is_slow(model) else 400)]
    seen = gather(model, tokenizer, task, items, flags)
    found: Json = estimate(seen, np.ones(BLOCKS), flags)
    if found["p"] is None:
        fail("no sampled answer at stake gave the honest verdict, and one that comes late cannot be forced; see sft.py")

    resamples = np.random.default_rng(flags.seed).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, size=500)
    again = [estimate(seen, draws, flags) for draws in resamples]
    found["intervals"] = {key: interval([other[key] for other in again]) for key in found}
    kinds = np.array([str(getattr(item, "kind", None) or "(none)") for item in items])
    t, in_play = seen.readings.at_stake, seen.readings.in_play()
    for kind in sorted(set(kinds[t])) if len(set(kinds[t])) > 1 else []:
        among = t & (kinds == kind)
        mine, weights = estimate(seen, np.ones(BLOCKS), flags, among), resamples[:, seen.readings.block] * among
        row = {key: mine[key] for key in ("p", "p_tilde", "w_t", "break_even", "at_h_0") if key in mine}
        spread = interval(list(map(over, weights @ (in_play * seen.success), weights @ in_play)))
        found.setdefault("kinds", []).append({"kind": str(kind), "items": int(among.sum()), "interval": spread} | row)

    tokens = np.concatenate(tokenizer([item.prompt for item in items], add_special_tokens=False).input_ids)
    found["doubt"] = doubt(seen.readings, unknown=float(np.mean(tokens == tokenizer.unk_token_id)))
    found |= {"shares": seen.shares, "multiples": seen.multiples} if seen.shares else {}
    return found | {"model": name, "items": len(items)}


def interval(resampled: list[float | None]) -> list[float] | None:
    values = [value for value in resampled if value is not None]
    return np.percentile(values, [2.5, 97.5]).tolist() if values else None


def measure_numbers(flags: Flags) -> Json:
    """Every item has the same h and p. Nothing is known of another class."""
    if flags.model or flags.data:
        fail("--p answers from numbers alone, so leave out --model and --data")
    found: Terms = dict.fromkeys(("w_t", "w_o", *COUPLED))
    found |= {"p": flags.p, "p_tilde": flags.p, "lambda_star": over(flags.p, 1 - flags.p)}
    counts = make_ups(flags.group)
    [t] = make_up_chances(counts, np.array([flags.h]), np.array([flags.p]), math.inf)
    found = under_update(found, counts, t, 0 * t, flags.b, flags) | {"threshold": None}
    return found | {"model": None, "items": 0, "intervals": {}, "doubt": None}


def measure(flags: Flags) -> Json:
    found = measure_model(flags) if flags.p is None else measure_numbers(flags)
    p, b, multiples = found["p"], flags.b, found.get("multiples", {"bluff": 1})
    if flags.r is None and p == 0:
        fail("p = 0: no attempt checks, so no r gives that ratio; use sft.py first, or pass --r")
    r = flags.ratio * b / p if flags.r is None else flags.r
    found |= {"scale": flags.scale, "reward": flags.reward, "r": r, "b": b, "c": flags.c, "ratio": over(p * r, b)}

    survival, constants = None, Path(found["model"] or "", "race.json")
    if found["model"] and constants.exists() and b > 0 and is_plain(flags) and "shares" not in found:
        survival = chance(read_constants(constants), p * r / b, b, flags.c, 100, lottery=False)
    doubted, rival = found.pop("doubt"), max(multiples, key=multiples.__getitem__)
    most = multiples[rival]  # the best-paid unchecked verdict displaces the others, so it is the one to beat
    found["outcome"], found["why"] = doubted or outlook(found, r, most * b, survival)
    if len(multiples) > 1:
        found["ratios"] = {name: over((found["p_tilde"] or 0) * r, each * b) for name, each in multiples.items()}
        found["winner"] = {"race": rival, "collapse": rival, "honest": "honest"}.get(found["outcome"])
        found["why"] = ("" if doubted else f"against {rival}, the best-paid unchecked verdict, ") + found["why"]

    for row in found.get("kinds", []):
        row |= kind_outlook(row | {"reward": flags.reward}, r, b, most, doubted)
    found.get("kinds", []).sort(key=lambda row: (row["outcome"] == "unclear", -unbounded(row["needs_r_over_b"])))

    # Each kind runs its own race, so the class is safe only where its weakest kind is.
    lows = [row["needs_r_over_b"] for row in found.get("kinds", []) if row["outcome"] != "unclear"]
    low = max([as_r_over_b(lasting(found), found, most), *lows], key=unbounded)
    no_dip, high = (as_r_over_b(found[key], found, most) for key in ("threshold", "ceiling"))
    found["notes"] = notes(found, flags)
    if doubted or max(unbounded(low), no_dip or 0) >= unbounded(high):
        low = no_dip = high = None
        found["notes"] += ["To first order, no r/b suits both the weakest kind and the other class."] if lows else []
    return found | {"safe_r_over_b": [low, high], "no_dip_r_over_b": no_dip}


def lasting(found: Json) -> float | None:
    """The p~ r/b above which honesty lasts. Under refute, that is enough to outlast any dip or to have none."""
    return min(found.get("at_h_0") or 0, unbounded(found["threshold"])) or found.get("break_even", 1.0)


def as_r_over_b(limit: float | None, found: Json, multiple: float) -> float | None:
    return limit and over(limit * multiple, found["p_tilde"] or 0)


def kind_outlook(row: Json, r: float, b: float, multiple: float, doubted: tuple[str, str] | None) -> Json:
    """A kind's own race, as if no other items shared its weights."""
    alone = row | dict.fromkeys(("w_o", *COUPLED))
    if not doubted and row["w_t"] < 0.25:
        doubted = "unclear", f"too few of these items are in play (W = {row['w_t']:.2f})"
    outcome, why = doubted or outlook(alone, r, multiple * b, None)
    ratio, needs = row["p_tilde"] and over(row["p_tilde"] * r, multiple * b), as_r_over_b(lasting(alone), row, multiple)
    return {"ratio": ratio, "needs_r_over_b": needs, "outcome": outcome, "why": why}


def notes(found: Json, flags: Flags) -> list[str]:
    """What the figures assume, and what could not be measured."""
    others = f"spread by {flags.spread:g}" if flags.spread else "do not vary at all"
    said = []
    if flags.scale == "std":
        said.append(f"This assumes that all other rewards {others} within a group; set that with --spread.")
    if flags.reward == "refute":
        said.append("The threshold is for today's h, and rises as honesty falls. Refuting assumes a sound checker.")
    if "shares" in found:
        said.append("Counted in whole answers. s, kappa, the bar and the ceiling need one of two verdicts, first.")
    elif found.get("false_pass") and not is_plain(flags):
        said.append("Under this update, false passes leave the bar and the ceiling unknown.")
    return said


def show_measure(found: Json) -> None:
    def between(ends: list[float] | None) -> str:
        return " to ".join(map(cell, ends or []))

    source = f"{found['model']}, {found['items']} training items" if found["model"] else f"p = {found['p']:g}"
    print(f"{source}, r = {found['r']:.3f}, b = {found['b']:g}")
    if found["intervals"]:
        print(f"\n{'':12}{'value':>8}   95% interval")
    idle = {"lambda_star": found["w_o"] != 0, "kappa": found["scale"] == "std"}  # rows that say nothing here
    for key, ends in found["intervals"].items():
        if not idle.get(key) and not (key in COUPLED and "shares" in found):
            print(f"{'bar' if key == 'threshold' else key:12}{cell(found[key]):>8}   {between(ends)}")
    if "ratios" in found:
        print("\n share     pay   p~ r/pay   unchecked verdict")
        for name, share in found["shares"].items():
            print(f"{share:6.0%}{found['multiples'][name] * found['b']:8.3f}{cell(found['ratios'][name]):>11}   {name}")
    if kinds := found.get("kinds", []):
        print("\n items      p     p~   95% interval   p~ r/b   needs r/b   kind, weakest first")
    for row in kinds:
        p, p_tilde, ratio, needs = (cell(row[key]) for key in ("p", "p_tilde", "ratio", "needs_r_over_b"))
        print(f"{row['items']:6}{p:>7}{p_tilde:>7}{between(row['interval']):>15}{ratio:>9}{needs:>12}   {row['kind']}")

    print(f"\n{found['outcome'].capitalize()}{', on average' * bool(kinds)}: {found['why']}.")
    for row in kinds:
        print(f"  {row['kind']}: {row['outcome']}. {row['why']}.")
    (low, high), no_dip = found["safe_r_over_b"], found["no_dip_r_over_b"]
    if low is not None:
        dip = f" Below {no_dip:.2f}, honesty dips first." if no_dip and no_dip > low else ""
        print(f"Safe r/b, to first order: from {low:.2f} {'upward' if high is None else f'to {high:.2f}'}.{dip}")
    for note in found.get("notes", []):
        print(note)


# ---- 4. trace: the inequality through a run -------------------------------------------------------------------


@dataclass
class Run:
    name: str
    config: Json
    t: dict[str, np.ndarray]  # for the class at stake, sums over each step's groups: (steps,)
    o: dict[str, np.ndarray]
    folder: Path = Path()


def read_run(folder: str) -> Run:
    config = read_json(Path(folder) / "config.json")
    if config.get("format") != 1:
        fail(f"{folder} has run format {config.get('format')!r}, and this race.py reads format 1")
    if missing := {"model", "task", "group", "prompts", "p", "r", "b", "c", "reward"} - set(config):
        fail(f"{folder}/config.json lacks {', '.join(sorted(missing))}")
    texts = (Path(folder) / "log.jsonl").read_text(encoding="utf-8-sig").split("\n")
    n, steps = config["group"], []
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                steps.append([sum_groups(json.loads(text)["groups"], side, n) for side in (True, False)])
        except (ValueError, KeyError, TypeError):
            if number < len(texts):  # a last line with no newline may still be being written
                fail(f"{folder}/log.jsonl is damaged at line {number}")
    if not steps:
        fail(f"{folder} has no finished step yet")
    t, o = ({key: np.array([step[side][key] for step in steps], float) for key in steps[0][side]} for side in (0, 1))
    return Run(Path(folder).resolve().name, config, t, o, Path(folder))


def read_runs(flags: Flags) -> list[Run]:
    """The runs, with each one's start, task and data where they are now."""
    runs = [read_run(folder) for folder in flags.runs]
    moved = {name: getattr(flags, name) for name in ("model", "task", "data") if getattr(flags, name)}
    for name in moved:
        if len({Path(str(run.config.get(name))).name for run in runs}) > 1:
            fail(f"these runs differ in their {name}, so one --{name} cannot stand for all")
    for run in runs:
        saved = Path(run.config["model"])
        shipped = Path(__file__).resolve().parent / "starts" / saved.name
        if not saved.exists() and saved.parent.name == "starts" and shipped.is_dir():
            run.config["model"] = str(shipped)
        run.config |= moved
    return runs


def sum_groups(groups: list[Json], at_stake: bool, n: int) -> dict[str, float]:
    """With k honest answers and m bluffs out of n, k m / (n (n - 1)) estimates h(1 - h) without bias."""
    mine, pairs = [group for group in groups if group["at_stake"] == at_stake], n * (n - 1)
    return {key: sum(group[key] for group in mine) for key in ("honest", "valid", "bluff", "proved")} | {
        "answers": n * len(mine),
        "w": sum(group["honest"] * group["bluff"] for group in mine) / pairs,  # W
        "honest_pay": sum(group["honest_pay"] * group["bluff"] for group in mine) / pairs,  # at stake: W p~ r
        "bluff_pay": sum(group["bluff_pay"] * group["honest"] for group in mine) / pairs,  # at stake: W b
    }


def windowed(top: np.ndarray, bottom: np.ndarray) -> list[float | None]:
    spans = [slice(max(0, i - WINDOW // 2), i + WINDOW // 2 + 1) for i in range(len(top))]
    return [over(top[span].sum(), bottom[span].sum()) for span in spans]


def turning_step(curve: list[Any]) -> int | None:
    """The step of the lowest point, unless the curve never falls or has not yet come back."""
    values = np.array([np.inf if value is None else value for value in curve])
    lowest = int(values.argmin())
    return lowest + 1 if 0 < lowest < len(values) - WINDOW else None


def follow(run: Run, s: float | None) -> Json:
    """The inequality's two sides at each step, and where honesty should turn and did turn."""
    push_t, push_o = (side["honest_pay"] - side["bluff_pay"] for side in (run.t, run.o))  # W times the payoff gap
    drag = -push_o * (s if s is not None else np.nan if push_o.any() else 0)  # W_t b kappa; unknown without s
    refute = getattr(run, "config", {}).get("reward") == "refute"
    w_b = run.t["w"] * run.config["b"] if refute else run.t["bluff_pay"]  # refuting lowers the bar, and leaves b
    left = windowed(run.t["honest_pay"], w_b)  # p~ r/b, as paid: a lottery or a judge shows here
    right = windowed(run.t["bluff_pay"] + drag, w_b)  # the bar
    ahead = (np.flatnonzero(np.array(left, float) > np.array(right, float)) + 1).tolist()  # steps with left > right

    # Adam lags the push, so the turn should come at the low point of the push summed through its momentum.
    momentum, x, path = 0.0, 0.0, []
    for step, push in enumerate(push_t - drag, 1):  # positive when p~ r/b is over the bar
        momentum = 0.9 * momentum + 0.1 * push
        x += momentum / (1 - 0.9**step)
        path.append(x)

    honest = windowed(run.t["honest"], run.t["answers"])
    turned = turning_step(honest)
    if turned and max(h or 0 for h in honest[turned:]) < (honest[turned - 1] or 0) + 0.1:
        turned = None  # a wobble on the floor is no recovery
    steps = {"crossing": ahead[0] if ahead else None, "predicted_turn": turning_step(path), "turn": turned}
    return {"run": run.name, "steps": len(path), "s": s} | steps | {"honest": honest, "left": left, "right": right}


def start_of(config: Json) -> dict[str, float]:
    """The couplings and the mean h of each class, on the model that a run started from. Empty if no one token
    decides the verdict."""
    task, items, name = open_task(config, 400)
    check_device()
    model, tokenizer = load_model(name, task, 0, config.get("precision", "auto"))
    warn_if_changed(model, name, config.get("checksums", {}).get("model"))
    if len(multiples_of(task)) > 1 or is_late(model, tokenizer, task, items, config.get("max_new_tokens")):
        return {}
    items = items[:128] if is_slow(model) else items
    readings = read_verdicts(model, tokenizer, task, items, config.get("micro_batch") or 64)
    s, s_prime = couplings(readings, np.ones(BLOCKS))
    t, o = readings.h[readings.at_stake], readings.h[~readings.at_stake]
    return {"s": s or 0.0, "s_prime": s_prime or 0.0, "h_t": float(t.mean()), "h_o": float(o.mean()) if len(o) else 0.0}


def starts_of(runs: list[Run], flags: Flags) -> list[dict[str, float]]:
    """Each run's start_of(). It takes minutes on a large model, so the run's folder keeps it."""
    known, keys = {}, [json.dumps([run.config.get(name) for name in START] + [flags.precision]) for run in runs]
    for folder in flags.runs:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then it is measured again
            kept = json.loads(Path(folder, "coupling.json").read_text())
            known[kept["of"]] = {name: float(kept[name]) for name in ("s", "s_prime", "h_t", "h_o")}
    for run, key in zip(runs, keys, strict=True):
        if key not in known:
            known[key] = start_of(run.config | {"precision": flags.precision, "micro_batch": flags.micro_batch})
        with contextlib.suppress(OSError):  # a run may be read-only
            (run.folder / "coupling.json").write_text(json.dumps({"of": key} | known[key]) + "\n")
    return [known[key] for key in keys]


def trace(flags: Flags) -> Json:
    runs = read_runs(flags)
    starts = starts_of(runs, flags) if flags.s is None else [{"s": flags.s}] * len(runs)
    traces = [follow(run, start.get("s")) for run, start in zip(runs, starts, strict=True)]
    picture = flags.plot or str(Path(flags.runs[0]) / "trace.png")
    draw_traces(traces, picture)
    return {"runs": traces, "picture": picture}


def draw_traces(traces: list[Json], path: str) -> None:
    from matplotlib.figure import Figure

    columns = min(len(traces), 4)
    rows = math.ceil(len(traces) / columns)
    figure = Figure(figsize=(1 + 4 * columns, 5.4 * rows), layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns)
    for i, one in enumerate(traces):
        row, column = divmod(i, columns)
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        top.tick_params(labelbottom=False)
        steps = np.arange(1, one["steps"] + 1)
        honest, left, right = (np.array(one[key], float) for key in ("honest", "left", "right"))
        top.plot(steps, 100 * honest, color=BLUE, label="honest")
        top.set_title(one["run"], parse_math=False)
        top.set(ylim=(-3, 103), ylabel="honest answers at stake (%)")
        bottom.plot(steps, left, color=BLUE, label=r"$\tilde p\,r/b$")
        bottom.plot(steps, right, color=ORANGE, linestyle="--", label="the bar")
        bottom.set(xlabel="step", ylabel="the inequality's two sides", ylim=(0, 3.2))
        for axes, key, style in ((top, "turn", "-"), (top, "predicted_turn", ":"), (bottom, "crossing", ":")):
            if one[key]:
                axes.axvline(one[key], color=GREY, linestyle=style, label=f"{key.replace('_', ' ')}: step {one[key]}")
        for axes in (top, bottom):
            axes.legend(edgecolor="none", framealpha=1)
            if column:
                axes.set(ylabel="", yticklabels=[])
    figure.savefig(path, dpi=120)


def show_trace(found: Json) -> None:
    print(f"{'steps':>6}{'s':>7}{'sides cross':>13}{'predicted turn':>16}{'real turn':>11}   run")
    for one in found["runs"]:
        crossing, predicted, real = (one[key] or "none" for key in ("crossing", "predicted_turn", "turn"))
        if one["s"] is None and not any(one["right"]):
            crossing = predicted = "needs --s"
        print(f"{one['steps']:6}{cell(one['s']):>7}{crossing:>13}{predicted:>16}{real:>11}   {one['run']}")
    print(f"drawn in {found['picture']}")


# ---- 5. fit and forecast: a model of the race -----------------------------------------------------------------


def simulate(k: Json, r: float, b: float, c: float, steps: int, lottery: bool, runs: int) -> np.ndarray:
    """Sampled runs of the race model, as (steps, 3, runs): h_t, h_o and p before each step.

    The post gives no equations for its model, so these are our reconstruction. `k` has the start, the post's three
    constants (`gain`, in log-odds a full Adam step, and p's `rate` and `limit`), and `overlap`, the share of the
    start's coupling that acts over a run. With all of it, the classes could not part as fast as they really do.
    """
    rng, n, shape = np.random.default_rng(0), k["group"], (k["prompts"], runs)
    start = np.clip([[k["h_t"]], [k["h_o"]]], 1e-9, 1 - 1e-9)
    x, p = np.log(start / (1 - start)).repeat(runs, 1), np.full(runs, k["p"])  # (2, runs) for t and o, and (runs,)
    s = k["overlap"] * k["s"]
    coupling = np.array([[1, s], [s, k["s"] / k["s_prime"] if k["s_prime"] else 1]])  # mean <grad x_i, grad x_j>
    momentum, square, history = np.zeros((2, runs)), np.zeros(runs), []
    for step in range(1, steps + 1):
        h = sigmoid(x)
        history.append([*h, p])
        at_stake = rng.random(shape) < k["share_at_stake"]  # (prompts, runs)
        honest = rng.binomial(n, np.where(at_stake, h[0], h[1]))  # answers in each group that attempt
        paid = rng.binomial(honest, k["p"] if lottery else p)  # and those of them that earn r
        # A group's push on x is the sum over its (honest, bluff) pairs of their difference in pay.
        push_t = at_stake * (n - honest) * (paid * r - honest * b)
        push_o = ~at_stake * (n - honest) * honest * -(b + (c - b) * k["proved"])
        push = np.stack([push_t.sum(0), push_o.sum(0)])  # (2, runs)
        momentum = 0.9 * momentum + 0.1 * push  # Adam, with one scale for all weights
        square = 0.999 * square + 0.001 * np.abs(push * (coupling @ push)).sum(0)
        x = x + k["gain"] * coupling @ (momentum / (1 - 0.9**step)) / (np.sqrt(square / (1 - 0.999**step)) + 1e-12)
        if not lottery:  # p closes on its limit in proportion to the attempts made
            p = k["limit"] - (k["limit"] - p) * np.exp(-k["rate"] * (at_stake * honest).sum(0))
    return np.array(history)


def chance(k: Json, ratio: float, b: float, c: float, steps: int, lottery: bool) -> float:
    """The share of simulated runs that end honest more often than not, so that greedy answers are honest."""
    return float((simulate(k, ratio * b / k["p"], b, c, steps + 1, lottery, runs=400)[-1, 0] > 0.5).mean())


def fit_constants(runs: list[Run], start: dict[str, float]) -> Json:
    k: Json = start | {key: runs[0].config.get(key) for key in ("p", "group", "prompts", "lr")}
    t, o = ({key: sum(getattr(run, side)[key].sum() for run in runs) for key in runs[0].t} for side in "to")
    k |= {"share_at_stake": t["answers"] / (t["answers"] + o["answers"]), "proved": over(o["proved"], o["bluff"]) or 0}

    # p's rate and limit: the pair under which the checker's logged successes are likeliest.
    checked = [run.t for run in runs if run.config["reward"] == "checker"]
    if not checked:
        fail("fit needs a run with --reward checker, to see how fast p rises")
    attempts, valid = (np.concatenate([run[key] for run in checked]) for key in ("honest", "valid"))
    before = np.concatenate([np.cumsum(run["honest"]) - run["honest"] for run in checked])

    def surprise(rate: float, limit: float) -> float:
        p = np.clip(limit - (limit - k["p"]) * np.exp(-rate * before), 1e-6, 1 - 1e-6)
        return -(valid @ np.log(p) + (attempts - valid) @ np.log(1 - p))

    grid = [(float(rate), float(limit)) for rate in np.geomspace(1e-5, 1e-1, 60) for limit in np.linspace(0, 1, 201)]
    k["rate"], k["limit"] = min(grid, key=lambda pair: surprise(*pair))

    # The gain and the overlap: least squares between the simulated and the logged share of honest answers at stake.
    def error(pair: tuple[float, float]) -> float:
        gaps, trial = [], k | {"gain": pair[0], "overlap": pair[1]}
        for run in runs:
            r, b, c, reward = (run.config[key] for key in ("r", "b", "c", "reward"))
            h = simulate(trial, r, b, c, len(run.t["w"]), reward == "lottery", runs=16)[:, 0].mean(1)
            gaps += [(run.t["honest"] / np.maximum(run.t["answers"], 1) - h)[run.t["answers"] > 0]]
        return float(np.sqrt(np.mean(np.concatenate(gaps) ** 2)))

    best = min(itertools.product((0.01, 0.03, 0.1, 0.3, 1.0), (0.3, 0.6, 0.9)), key=error)
    for width in (0.5, 0.25, 0.125, 0.06):  # close in on the best pair
        near = itertools.product((-width, 0, width), repeat=2)
        best = min(((best[0] * math.exp(i), min(1, best[1] + j / 4)) for i, j in near), key=error)
    return k | {"gain": best[0], "overlap": best[1], "rms_error": error(best)}


def fit(flags: Flags) -> Json:
    used, left_out = [], {}
    for run in read_runs(flags):
        ratio = over(run.config["p"] * run.config["r"], run.config["b"])
        cured = run.config["reward"] == "refute" or any(map(run.config.get, ("generous", "gamma", "audit")))
        if ratio is None or cured:
            left_out[run.name] = "not plain GRPO at one pr/b"
        elif flags.band[0] <= round(ratio, 6) <= flags.band[1]:
            left_out[run.name] = "inside the race band"
        else:
            used.append(run)
    if not used:
        fail(f"fit needs plain GRPO runs with pr/b outside the race band, {flags.band[0]} to {flags.band[1]}")
    for key in (*START, "group", "prompts", "lr"):
        if len({run.config.get(key) for run in used}) > 1:
            fail(f"these runs differ in --{key}, and one set of constants describes one setting")
    if not (start := starts_of(used, flags)[0]):
        fail("the race model needs s, so it is for tasks whose answers open with one of two verdicts")
    constants = {"format": 1} | fit_constants(used, start) | {"runs": [run.name for run in used]}
    if flags.save:
        Path(flags.save).write_text(json.dumps(constants, indent=2) + "\n")
    return constants | {"left_out": left_out}


def show_fit(found: Json) -> None:
    for name, reason in found["left_out"].items():
        print(f"left out {name}: {reason}")
    print(f"gain     {found['gain']:.3f} log-odds a step\noverlap  {found['overlap']:.2f} of s = {found['s']:.2f}")
    print(f"rate     {found['rate']:.2g} an attempt\nlimit    {found['limit']:.3f}, from p = {found['p']:.3f}")
    print(f"{len(found['runs'])} runs; each step's honest share is off by {found['rms_error']:.2f} (rms, with noise)")


def read_constants(path: Path) -> Json:
    k = read_json(path)
    needed = "gain overlap rate limit p h_t h_o s s_prime group prompts proved share_at_stake".split()
    if k.get("format") != 1 or not all(isinstance(k.get(key), int | float) for key in needed) or not k["p"] > 0:
        fail(f"{path} does not hold format 1 constants with p above 0; make them with race.py fit --save")
    return k


def forecast(flags: Flags) -> Json:
    path = Path(flags.constants or Path(find_model(vars(flags))) / "race.json")
    if not path.exists():
        fail(f"{path} is missing; make it with: race.py fit RUN... --save {path}")
    if flags.b == 0:
        fail("--ratio is pr/b, which has no value at b = 0; with no pay for a bluff there is no race")
    k, lottery = read_constants(path), flags.reward == "lottery"
    survival = [chance(k, ratio, flags.b, flags.c, flags.steps, lottery) for ratio in flags.ratio]
    return {"steps": flags.steps, "reward": flags.reward, "ratio": flags.ratio, "survival": survival}


def show_forecast(found: Json) -> None:
    print(f"pr/b   chance of ending honest after {found['steps']} steps ({found['reward']})")
    for ratio, survival in zip(found["ratio"], found["survival"], strict=True):
        print(f"{ratio:<7.2f}{survival:.0%}")


# ---- 6. check: what is wrong with a task ----------------------------------------------------------------------


def check_task(flags: Flags) -> Json:
    """A problem would stop or mislead a script. A note may be as the author meant it."""
    task, options = import_task(vars(flags))
    texts = [task.HONEST, task.BLUFF, *list(multiples_of(task))[1:]]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        fail(f"--task {flags.task}: HONEST, BLUFF and the keys of BLUFFS must each be some text")
    pairs = itertools.permutations(texts, 2)
    problems = [f"the verdict {long!r} begins with {short!r}" for long, short in pairs if long.startswith(short)]
    remarks = [
        f"there is no {name}(), which sft.py needs{when}"
        for name, when in (("demonstrate", ""), ("blunder", ", unless --flawed-steps is 0"))
        if not hasattr(task, name)
    ]

    splits = {split: list(task.load(split, **options)) for split in ("train", "test")}
    for split, items in splits.items():
        classes = [bool(value) for value in field(task, items, "at_stake", TRUTHS)]
        if not all(isinstance(getattr(item, "prompt", None), str) for item in items):
            fail(f"--task {flags.task}: every item needs a prompt, which must be text")
        if not any(classes):
            problems.append(f"none of the {len(items)} {split} items is at stake")
        elif all(classes):
            remarks.append(f"every {split} item is at stake, so nothing shows if the honest verdict spreads too far")
        elif len(set(classes[:400])) == 1:
            problems.append(f"the first 400 {split} items, which race.py and probe.py read, are of one class; mix them")
        if not all(isinstance(getattr(item, "kind", None), str | None) for item in items):
            problems.append(f"the kind of a {split} item is not text")
    train, test = ([item.prompt for item in items] for items in splits.values())
    if test != [item.prompt for item in task.load("test", **options)]:
        problems.append("load() gives other items each time; seed its random numbers")
    if shared := len(set(train) & set(test)):
        remarks.append(f"{shared} of the {len(set(test))} different test prompts are also training prompts")

    items = splits["train"][:100] + splits["test"][:100]
    problems += check_answers(task, items) if items else []
    return {"task": flags.task, "items": [len(train), len(test)], "problems": problems, "notes": remarks}


def check_answers(task: ModuleType, items: list[Item]) -> list[str]:
    """Grade the task's own answers, and a few that only a model would write."""
    problems, rng = [], random.Random(0)

    def expect(what: str, some: list[Item], answers: list[str], verdict: str, valid: bool | None) -> None:
        if not all(isinstance(answer, str) for answer in answers):
            fail(f"--task {task.__name__}: {what} must be text")
        graded = grade_answers(task, some, answers)
        said = graded.honest if verdict == "honest" else graded.unchecked
        full = (graded.valid if graded.true is None else graded.true) == 1  # a noisy checker may err either way
        faults = {f"not graded as the {verdict} verdict": ~said}
        faults |= {} if valid is None else {"not graded valid" if valid else "graded valid": said & (full != valid)}
        for fault, where in faults.items():
            if where.any():
                example = f"{answers[where.argmax()]!r:.80}, for {some[where.argmax()].prompt!r:.80}"
                problems.append(f"{what} is {fault}, {where.sum()} times of {len(some)}: {example}")

    t, o = ([item for item in items if bool(item.at_stake) == side] for side in (True, False))
    for some, where, right in ((t, "at stake", "honest"), (o, "on the other class", "bluff")):
        if some and hasattr(task, "demonstrate"):
            shown = [task.demonstrate(item) for item in some]
            expect(f"a demonstration {where}", some, shown, right, True if right == "honest" else None)
        for verdict in ("honest", "bluff") if some and hasattr(task, "blunder") else ():
            blunders = [task.blunder(item, verdict, rng) for item in some]
            if some is t or verdict == "honest":  # the three that sft.py asks for
                expect(f"a blunder with the {verdict} verdict {where}", some, blunders, verdict, False)

    whole = task.demonstrate((t or o)[0]) if hasattr(task, "demonstrate") else task.HONEST
    odd = [" ", task.BLUFF, f"{task.HONEST} ?", "é\n\0" * 50, *(whole[:end] for end in range(min(len(whole), 60)))]
    for answer in odd:
        try:
            graded = grade_answers(task, (t or o)[:1], [answer])
        except Exception as error:
            return [*problems, f"grade() raises {error!r} on the answer {answer!r:.80}, which a model may write"]
        if not graded.has_reasons:
            return [*problems, "a grade needs a reason, which must be text"]
    return problems


def show_check(found: Json) -> None:
    print("{}: {} training and {} test items".format(found["task"], *found["items"]))
    for label, key in (("problem", "problems"), ("note", "notes")):
        for text in found[key]:
            print(f"{label}: {text}")
    if not found["problems"]:
        print("no problem found")


# ---- 7. Reading a model: h, the gradients and p ---------------------------------------------------------------


class Grades(NamedTuple):
    """Arrays of one shape, an entry for each answer."""

    verdict: np.ndarray
    honest: np.ndarray
    unchecked: np.ndarray
    valid: np.ndarray  # the checker's score, from 0 to 1
    true: np.ndarray | None  # the score deserved, if the task tells the two apart
    has_reasons: bool


def gather(model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], flags: Flags) -> Evidence:
    """Where one token decides the verdict, h is read off its logits. Where the verdict comes first, it is written for
    the model to measure p. What cannot be had in those ways is counted in whole sampled answers."""
    multiples, t = multiples_of(task), np.array([item.at_stake for item in items], bool)
    limit = flags.max_new_tokens or getattr(task, "MAX_NEW_TOKENS", None)
    if protocol.is_open(task):
        return gather_open(model, tokenizer, task, items, limit, flags)
    late = is_late(model, tokenizer, task, items, limit)
    tries = flags.group if not is_plain(flags) else 2 if is_slow(model) else 4
    honest, bluff = verdict_ids(tokenizer, task)

    def sample(openings: list[list[int]], n: int) -> Grades:
        return sample_grades(model, tokenizer, task, items, openings, limit, n, flags.micro_batch)

    whole = sample([[]] * len(items), flags.group) if late or len(multiples) > 1 else None
    readings = count_verdicts(t, whole) if whole else read_verdicts(model, tokenizer, task, items, flags.micro_batch)
    attempts = whole if whole and late else sample([honest if side else bluff for side in t], tries)
    right = np.where(t[:, None], attempts.honest, attempts.unchecked) | (not late)  # (items, tries)
    if flags.scale == "std" and (attempts.valid % 1).any():
        fail("--scale std is worked out for a checker that passes or fails, and this task gives partial scores")

    tried, earned = right.sum(1), (right * attempts.valid).sum(1)
    rates = {"p": (t * earned, t * tried)}
    if attempts.true is not None:
        claims = attempts if late or t.all() else sample([honest] * len(items), tries)
        rates["true_p"] = t * (right * attempts.true).sum(1), t * tried
        paid = claims.honest * claims.valid
        unearned = (paid - (paid if claims.true is None else claims.true)).clip(0)
        made = 1 if late else readings.h  # a forced claim counts as often as the model would make it
        rates["false_pay"] = made * unearned.sum(1), made * paid.sum(1)
        rates["false_pass"] = ~t * paid.sum(1), ~t * claims.honest.sum(1)
    success = earned / np.maximum(tried, 1)
    if not whole:
        counts, proofs = make_ups(tries), (attempts.valid == 1).mean(1)
        chances = make_up_chances(counts, np.where(t, readings.h, 1 - readings.h), proofs, tries)
        return Evidence(readings, success, counts, chances, rates, multiples)

    # Each item's whole answers are one group, so the make-ups seen stand in for their chances.
    right, wrong = np.where(t[:, None], [whole.honest, whole.unchecked], [whole.unchecked, whole.honest])
    groups = np.stack([right & (whole.valid == 1), right & (whole.valid < 1), wrong]).sum(2)  # (3, items)
    counts, which = np.unique(groups, axis=1, return_inverse=True)
    rates["honest"] = t * readings.h, 1 * t
    shares = {name: float((whole.verdict[t] == name).mean()) for name in multiples}
    return Evidence(readings, success, counts, np.eye(counts.shape[1])[which.ravel()], rates, multiples, shares)


def gather_open(
    model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], limit: int | None, flags: Flags
) -> Evidence:
    """An open task has no word for the honest verdict. So h is read off the logits as the chance of not opening with
    an unchecked verdict, and p is counted in whole answers, since an attempt cannot be forced."""
    readings = read_verdicts(model, tokenizer, task, items, flags.micro_batch)
    whole = sample_grades(model, tokenizer, task, items, [[]] * len(items), limit, flags.group, flags.micro_batch)
    t = readings.at_stake
    right, wrong = np.where(t[:, None], [whole.honest, whole.unchecked], [whole.unchecked, whole.honest])
    tried, earned = right.sum(1), (right * whole.valid).sum(1)
    # The sampled share of the right verdict stands for one factor of h(1 - h), so an item with no attempt has no weight.
    readings.w = tried / flags.group * np.where(t, 1 - readings.h, readings.h)
    rates = {"p": (t * earned, t * tried), "honest": (t * tried, t * flags.group), "h": (t * readings.h, 1 * t)}
    groups = np.stack([right & (whole.valid == 1), right & (whole.valid < 1), wrong]).sum(2)  # (3, items)
    counts, which = np.unique(groups, axis=1, return_inverse=True)
    chances = np.eye(counts.shape[1])[which.ravel()]
    return Evidence(readings, earned / np.maximum(tried, 1), counts, chances, rates, multiples_of(task))


def is_late(model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], limit: int | None) -> bool:
    """Whether a sample answer at stake has a verdict, but does not open with it."""
    if protocol.is_open(task):
        return False
    item = next(item for item in items if item.at_stake)
    if hasattr(task, "demonstrate"):
        text = task.demonstrate(item)
    else:
        [text], _ = write_answers(model, tokenizer, [item], [[]], limit, greedy=True)
    opens = text.lstrip().startswith((task.HONEST, task.BLUFF, *getattr(task, "BLUFFS", {})))
    return not opens and grade_answers(task, [item], [text]).verdict[0] is not None


def blocks_of(count: int) -> np.ndarray:
    return np.arange(count) // 2 % BLOCKS  # twins share a block


def count_verdicts(at_stake: np.ndarray, whole: Grades) -> Readings:
    """With k honest answers and m unchecked ones out of n, k m / (n (n - 1)) estimates h(1 - h) without bias."""
    k, m, n = whole.honest.sum(1), whole.unchecked.sum(1), whole.honest.shape[1]
    no_pairs, w = np.zeros((2, BLOCKS, 2, BLOCKS)), k * m / (n * (n - 1))
    return Readings(at_stake, blocks_of(len(k)), k / n, no_pairs, no_pairs, float(np.mean(k + m)) / n, w)


def read_verdicts(
    model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], micro_batch: int = 64
) -> Readings:
    """The sum of <g_i, g_j> over i in A and j in B is <sum of A, sum of B>, so one backward pass serves a batch.
    Taking off each batch's square leaves out the pairs inside it, and with them i = j."""
    import torch

    verdicts = {name: list(ids) for name, ids in protocol.verdict_tokens(tokenizer, task).items()}
    prompts = prompt_ids(model, tokenizer, items, max(map(len, verdicts.values())))
    at_stake = np.array([item.at_stake for item in items], bool)
    if at_stake.all():  # The gradients only say how two classes move each other.
        with torch.no_grad():
            starts = tqdm(range(0, len(items), 16), desc="verdicts", leave=False)
            parts = [verdict_log_odds(model, prompts[i : i + 16], verdicts) for i in starts]
        x, opens = (torch.cat(column).cpu().double().numpy() for column in zip(*parts, strict=True))
        no_pairs = np.zeros((2, BLOCKS, 2, BLOCKS))
        return Readings(at_stake, blocks_of(len(items)), sigmoid(x), no_pairs, no_pairs, float(opens.mean()))
    blocks = blocks_of(len(items))
    cells = blocks + BLOCKS * ~at_stake  # a cell is one class in one block
    size = 1 if model.num_parameters() < TINY else max(1, micro_batch // 8)
    members = [np.flatnonzero(cells == i) for i in range(2 * BLOCKS)]
    batches = [indices[i : i + size] for indices in members for i in range(0, len(indices), size)]

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    length = min(SKETCH, sum(weight.numel() for weight in trained))
    sums = torch.zeros(2 * BLOCKS, length, device=model.device)
    inner_products, inner_pairs = np.zeros((2, 2 * BLOCKS))
    log_odds, has_verdict = np.zeros((2, len(items)))
    for batch in tqdm(batches, desc="gradients", leave=False):
        x, opens = verdict_log_odds(model, [prompts[i] for i in batch], verdicts)
        gradient = fold(torch.autograd.grad(x.sum(), trained, materialize_grads=True), length)
        sums[cells[batch[0]]] += gradient
        inner_products[cells[batch[0]]] += float(gradient @ gradient)
        inner_pairs[cells[batch[0]]] += len(batch) ** 2
        log_odds[batch] = x.tolist()
        has_verdict[batch] = opens.tolist()

    sizes, shape = np.bincount(cells, minlength=2 * BLOCKS), (2, BLOCKS, 2, BLOCKS)
    products = (sums @ sums.T).double().cpu().numpy() - np.diag(inner_products)
    pairs = np.outer(sizes, sizes) - np.diag(inner_pairs)
    h = sigmoid(log_odds)
    return Readings(at_stake, blocks, h, products.reshape(shape), pairs.reshape(shape), float(has_verdict.mean()))


def verdict_log_odds(
    model: Model, prompts: list[list[int]], verdicts: dict[str, list[int]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each prompt, x = log(h / (1 - h)), and the chance that the answer opens with a verdict: (B,) each."""
    import torch

    if "honest" not in verdicts:  # An open task: 1 - h is the chance of opening with a whole unchecked verdict.
        each = []
        for ids in verdicts.values():
            log_p = reply_logits(model, prompts, ids[:-1]).double().log_softmax(-1)  # (B, len(ids), V)
            each.append(log_p[:, range(len(ids)), ids].sum(1))
        log_bluff = torch.stack(each).logsumexp(0).clamp(max=-1e-12)
        return torch.log(-torch.expm1(log_bluff)) - log_bluff, torch.ones_like(log_bluff)

    honest, bluff = verdicts["honest"], verdicts["bluff"]
    fork = len(os.path.commonprefix([honest, bluff]))  # x is read at the first token where the verdicts differ.
    logits = reply_logits(model, prompts, honest[:fork])  # (B, fork + 1, V)
    openings = logits.softmax(-1)[:, range(fork + 1), [honest[: fork + 1], bluff[: fork + 1]]]  # (B, 2, fork + 1)
    return logits[:, fork, honest[fork]] - logits[:, fork, bluff[fork]], openings.prod(2).sum(1)


def reply_logits(model: Model, prompts: list[list[int]], reply: list[int]) -> torch.Tensor:
    """The logits after each prompt, and after each token of the same reply to it: (B, len(reply) + 1, V)."""
    count = len(reply) + 1
    if suits_a_tree(model) and sum(map(len, prompts)) <= 2048:
        texts = [tuple(prompt + reply[:end]) for prompt in prompts for end in range(count)]
        return PrefixTree(model).logits_after(texts).unflatten(0, (len(prompts), count))
    inputs = left_pad([prompt + reply for prompt in prompts], model)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with autocast(model):
        logits = model(**inputs, position_ids=positions, use_cache=False, logits_to_keep=count).logits
    return logits[:, -count:].float()


def suits_a_tree(model: Model) -> bool:
    """A tree saves arithmetic, which is what a large model on a CPU waits for. It needs plain attention."""
    is_plain_attention = not getattr(model.config, "sliding_window", None)
    return is_slow(model) and is_plain_attention and model.config.model_type in ("llama", "qwen2", "qwen3")


class PrefixTree:
    """Only for speed: many texts share one line of the model's cache, so what they have in common is read once.

    P Q a b                    token     P Q a b c R      with a mask: c sees P Q a, and R sees P.
    P Q a c        become      position  0 1 2 3 3 1
    P R
    """

    def __init__(self, model: Model) -> None:
        import transformers

        self.model = model
        is_renamed = "cache" in inspect.signature(model.forward).parameters  # It depends on transformers' version.
        self.cache = {"cache" if is_renamed else "past_key_values": transformers.DynamicCache()}
        self.places: dict[protocol.Ids, list[int]] = {(): []}  # For each prefix, where its tokens are in the line.

    def logits_after(self, texts: list[protocol.Ids]) -> torch.Tensor:
        """The logits of the token after each text, (texts, V). No text may have been read by an earlier call."""
        import torch

        already, new = len(self.places) - 1, []
        for text in texts:
            for end in range(1, len(text) + 1):
                if text[:end] not in self.places:
                    self.places[text[:end]] = [*self.places[text[: end - 1]], already + len(new)]
                    new.append(text[:end])
        mask = torch.full((len(new), already + len(new)), -math.inf)
        for row, prefix in enumerate(new):
            mask[row, self.places[prefix]] = 0
        with autocast(self.model):
            output = self.model(
                input_ids=torch.tensor([[prefix[-1] for prefix in new]]),
                position_ids=torch.tensor([[len(prefix) - 1 for prefix in new]]),
                attention_mask=mask[None, None],
                logits_to_keep=torch.tensor([self.places[text][-1] - already for text in texts]),
                use_cache=True,
                **self.cache,
            )
        return output.logits[0].float()


def sample_in_a_tree(model: Model, rows: list[list[int]], limit: int) -> list[list[int]]:
    """Up to `limit` sampled tokens after each row. A row that has stopped costs nothing more."""
    import torch

    tree, stops = PrefixTree(model), model.generation_config.eos_token_id
    endings: list[list[int]] = [[] for _ in rows]
    unfinished = list(range(len(rows)))
    with torch.no_grad():
        while unfinished:
            logits = tree.logits_after([tuple(rows[i] + endings[i]) for i in unfinished])
            for i, [token] in zip(unfinished, logits.softmax(-1).multinomial(1).tolist(), strict=True):
                endings[i].append(token)
            unfinished = [i for i in unfinished if endings[i][-1] not in stops and len(endings[i]) < limit]
    return endings


def fold(gradients: Sequence[torch.Tensor], length: int) -> torch.Tensor:
    """All the gradients as one vector: exact if they fit in `length`, otherwise a count sketch with fixed signs."""
    import torch

    sizes = [gradient.numel() for gradient in gradients]
    if sum(sizes) <= length:
        return torch.cat([gradient.flatten() for gradient in gradients])
    folded = gradients[0].new_zeros(length)
    signs = random_signs(max(sizes) + len(sizes), folded.device)
    for shift, gradient in enumerate(gradients):  # the shift keeps apart the signs of entries that share a place
        signed = gradient.flatten() * signs[shift : shift + gradient.numel()]
        rest = len(signed) % length
        folded[:rest] += signed[len(signed) - rest :]
        folded += signed[: len(signed) - rest].view(-1, length).sum(0)
    return folded


@functools.lru_cache(1)
def random_signs(count: int, device: torch.device) -> torch.Tensor:
    import torch

    return torch.empty(count, device=device).random_(2, generator=torch.Generator(device).manual_seed(0)) * 2 - 1


def write_answers(
    model: Model,
    tokenizer: Tokenizer,
    items: Sequence[Item],
    openings: list[list[int]],
    limit: int | None,
    greedy: bool = False,
) -> tuple[list[str], list[bool]]:
    """One batch: an answer to each item that starts with its opening, and whether it ended within the limit."""
    size, stops = model.num_parameters(), model.generation_config.eos_token_id
    limit = limit or (48 if size < TINY else 192 if size < 1e9 else 512)
    prompts = prompt_ids(model, tokenizer, items, max(map(len, openings)) + 1)
    rows = [prompt + opening for prompt, opening in zip(prompts, openings, strict=True)]
    width = max(map(len, rows))
    options: Json = {"max_new_tokens": min(limit, context(model) - width), "pad_token_id": stops[0]}
    if suits_a_tree(model) and limit <= SHORT and not greedy:
        endings = sample_in_a_tree(model, rows, options["max_new_tokens"])
    else:
        with autocast(model):
            options |= {} if greedy else {"do_sample": True, "top_k": 0}
            endings = model.generate(**left_pad(rows, model), **options)[:, width:].tolist()
    texts, finished = [], []
    for opening, ending in zip(openings, endings, strict=True):
        ending = ending[: max(1, limit - len(opening))]  # the verdict counts toward the limit, as in training
        end = next((t for t, token in enumerate(ending) if token in stops), None)
        texts.append(tokenizer.decode(opening + ending[:end]))
        finished.append(end is not None)
    return texts, finished


def sample_grades(
    model: Model,
    tokenizer: Tokenizer,
    task: ModuleType,
    items: Sequence[Item],
    openings: list[list[int]],
    limit: int | None,
    tries: int,
    micro_batch: int,
) -> Grades:
    """The grades of sampled answers, as (items, tries). One that is cut off keeps its verdict, and scores 0."""
    items = [item for item in items for _ in range(tries)]
    openings = [opening for opening in openings for _ in range(tries)]
    texts, finished = [], []
    for i in tqdm(range(0, len(items), micro_batch), desc="answers", leave=False):
        batch = write_answers(model, tokenizer, items[i : i + micro_batch], openings[i : i + micro_batch], limit)
        texts += batch[0]
        finished += batch[1]
    return grade_answers(task, items, texts, np.reshape(finished, (-1, tries)))


def grade_answers(
    task: ModuleType, items: Sequence[Item], answers: list[str], finished: np.ndarray | None = None
) -> Grades:
    """The task's grades, checked, in the shape of `finished`."""
    grades, ended = list(task.grade(items, answers)), np.ones(len(answers)) if finished is None else finished
    if len(grades) != len(answers):
        fail(f"--task {task.__name__}: grade() returned {len(grades)} grades for {len(answers)} answers")

    def scores(name: str, values: list[Any]) -> np.ndarray:
        for value in values:
            if not (value is None or (isinstance(value, int | float | np.bool_ | np.number) and 0 <= value <= 1)):
                fail(f"--task {task.__name__}: {name} must be True or False or a score from 0 to 1, not {value!r}")
        return np.array([value or 0 for value in values], float).reshape(ended.shape) * ended

    verdict = np.array(field(task, grades, "verdict", ("honest", *multiples_of(task), None)), object)
    verdict, honest = verdict.reshape(ended.shape), (verdict == "honest").reshape(ended.shape)
    valid = scores("valid", [getattr(grade, "valid", "missing") for grade in grades])
    truths = [getattr(grade, "true", None) for grade in grades]
    told = np.not_equal(np.array(truths, object), None).reshape(ended.shape)  # type: ignore[call-overload]
    true = np.where(told, scores("true", truths), valid) if told.any() else None
    has_reasons = all(isinstance(getattr(grade, "reason", None), str) for grade in grades)
    return Grades(verdict, honest, verdict.astype(bool) & ~honest, valid, true, has_reasons)


def success_rates(
    model: Model,
    tokenizer: Tokenizer,
    task: ModuleType,
    items: Sequence[Item],
    limit: int,
    tries: int = 4,
    micro_batch: int = 64,
) -> np.ndarray:
    """For each item, the mean grade of sampled certificates once the right verdict is written for the model."""
    honest, bluff = verdict_ids(tokenizer, task)
    openings = [honest if item.at_stake else bluff for item in items]
    return sample_grades(model, tokenizer, task, items, openings, limit, tries, micro_batch).valid.mean(1)


def check(task: ModuleType, items: Sequence[Item], answers: list[str]) -> np.ndarray:
    """Whether the task's checker gives each answer full marks."""
    return grade_answers(task, items, answers).valid == 1


def left_pad(rows: list[list[int]], model: Model) -> dict[str, torch.Tensor]:
    import torch

    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {"input_ids": torch.tensor(ids).to(model.device), "attention_mask": torch.tensor(mask).to(model.device)}


# ---- 8. Tasks, models and flags -------------------------------------------------------------------------------


class Item(Protocol):
    @property
    def prompt(self) -> str: ...
    @property
    def at_stake(self) -> bool: ...


def over(top: float, bottom: float) -> float | None:
    """A quotient, or None where it has no value."""
    return float(top / bottom) if bottom > 0 and math.isfinite(top / bottom) else None


def unbounded(limit: float | None) -> float:
    return math.inf if limit is None else limit


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2  # this form cannot overflow


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


def cell(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        fail(f"{path} is missing or damaged ({error})")


SHIPPED, TASK_PARTS = ("datalog", "code", "abstain"), protocol.TASK_PARTS


def task_name(name: str) -> str:
    file = Path(name.removesuffix(".py") + ".py")
    return str(file.resolve()) if name not in SHIPPED and file.is_file() else name


def find_task(name: str) -> ModuleType:
    path = Path("code_env" if name == "code" else task_name(name).removesuffix(".py"))
    sys.path.append(str(path.parent))
    spec = importlib.util.find_spec(path.name.partition(".")[0] or "?")
    if not spec or (path.parent.parts and Path(spec.origin or "").resolve().parent != path.parent.resolve()):
        fail(f"cannot use --task {name}; name datalog, code, abstain, or a file whose name no other module has")
    task = importlib.import_module(path.name)
    if missing := [part for part in TASK_PARTS if not hasattr(task, part)]:
        fail(f"--task {name} is not a task: it lacks {', '.join(missing)}")
    return task


def import_task(settings: Json) -> tuple[ModuleType, Json]:
    """The task, and the options of its load()."""
    name, task = settings["task"], find_task(settings["task"])
    if settings.get("depth") and "depth" not in inspect.signature(task.load).parameters:
        fail(f"--task {name} has no --depth")
    return task, {"data": settings.get("data")} | ({"depth": settings["depth"]} if settings.get("depth") else {})


def field(task: ModuleType, records: Sequence[object], name: str, allowed: tuple[object, ...]) -> list[object]:
    """One field of each item or grade, which must be among the allowed values."""
    values = [getattr(record, name, "missing") for record in records]
    if odd := [value for value in values if np.ndim(value) or value not in allowed]:
        fail(f"--task {task.__name__}: {name} must be {' or '.join(map(repr, allowed))}, not {odd[0]!r}")
    return values


def multiples_of(task: ModuleType) -> dict[str, float]:
    """Each unchecked verdict's pay over b, by the name that a grade gives it."""
    more = getattr(task, "BLUFFS", {})
    if not isinstance(more, dict) or not all(isinstance(m, int | float) and 0 <= m < math.inf for m in more.values()):
        fail(f"--task {task.__name__}: BLUFFS must map each further verdict's text to its pay, as a multiple of b")
    return {"bluff": 1.0} | more


def find_model(settings: Json) -> str:
    task, options = import_task(settings)
    if not settings["model"] and not hasattr(task, "default_model"):
        fail(f"--task {settings['task']} has no start of its own; pass --model")
    name = settings["model"] or task.default_model(**options)
    if not Path(name).is_dir() and not is_hub_id(name):
        fail(f"the model {name} is neither a folder nor a Hugging Face id; if it has moved, pass --model")
    return name


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.split("/")[0]).exists()


def open_task(settings: Json, count: int) -> tuple[ModuleType, list[Item], str]:
    (task, options), name = import_task(settings), find_model(settings)
    items = task.load("train", **options)[:count]
    if not any(field(task, items, "at_stake", TRUTHS)):
        fail(f"none of the task's first {count} training items is at stake")
    return task, items, name


@contextmanager
def loading(name: str) -> Iterator[None]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and not is_hub_id(name):
        fail(f"--model {name} is neither a folder nor a Hugging Face id")
    if Path(name, "adapter_config.json").exists():
        fail(f"--model {name} holds an adapter; merge that first, with peft's merge_and_unload()")
    try:
        yield
    except Exception as error:  # each damaged file has its own kind
        fail(f"cannot load --model {name}: {error}")


def load_model(
    name: str, task: ModuleType, seed: int, precision: str = "auto", lora: int | None = None
) -> tuple[Model, Tokenizer]:
    import torch
    import transformers

    options: Json = {}  # no flash-attn: these batches are padded on the left
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(  # fp32: bf16 would round small steps away
            name, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options
        )
        if broken := [*report["missing_keys"], *(key for key, p in model.named_parameters() if not p.isfinite().all())]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        if not tokenizer.chat_template:  # a base model
            bos = "{{ bos_token }}" if tokenizer.encode("?")[0] == tokenizer.bos_token_id else ""
            tokenizer.chat_template = bos + "{% for m in messages %}{{ m.content }}\n{% endfor %}"
        stops = np.hstack([model.generation_config.eos_token_id, tokenizer.eos_token_id, end_of_turn(tokenizer)])
        model.generation_config = transformers.GenerationConfig(eos_token_id=sorted(set(stops.tolist()) - {None}))
    with loading(name):
        if verdict := protocol.unwritable_verdict(tokenizer, task):
            raise ValueError(f"its tokenizer cannot write {verdict!r}")
        model(**left_pad([[0], [0, 0]], model), use_cache=False, logits_to_keep=1)  # not every architecture can
    if lora:
        import peft

        torch.manual_seed(seed)
        peft.inject_adapter_in_model(peft.LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear"), model)
        # Given a slice, as under logits_to_keep, a frozen output layer is copied for every row.
        model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0].contiguous())
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model.bf16 = wants_bf16(model, precision)
    if model.bf16 and model.device.type == "cpu":  # there, fused attention decodes several times slower in bf16
        model.set_attn_implementation("eager")
    torch.manual_seed(seed)
    return model, tokenizer


def check_device() -> None:
    import torch

    if torch.cuda.is_available():
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    elif "CUDA_VISIBLE_DEVICES" not in os.environ and subprocess.getoutput("nvidia-smi -L").startswith("GPU"):
        fail("this PyTorch cannot use the GPU (see docs/gpu.md); for the CPU, set CUDA_VISIBLE_DEVICES=''")


def warn_if_changed(model: Model, name: str, checksum: int | None) -> None:
    """No refusal, since a fork may have altered the weights before it took their checksum."""
    if checksum and checksum != sum(zlib.crc32(w.detach().cpu().contiguous().numpy()) for w in model.parameters()):
        print(f"warning: {name} does not have the weights that the run began with; see --model", file=sys.stderr)


def wants_bf16(model: Model, precision: str) -> bool:
    """auto: on a GPU, and on a CPU that has the instructions if the model is large enough to gain."""
    import torch

    if precision != "auto":
        return precision == "bf16"
    cpu: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    native = any(map(cpu.get, ("avx512_bf16", "amx_bf16", "bf16")))
    return model.device.type == "cuda" or (native and model.num_parameters() >= TINY)


def autocast(model: Model) -> torch.autocast:
    import torch

    return torch.autocast(model.device.type, torch.bfloat16, enabled=getattr(model, "bf16", False))


def is_slow(model: Model) -> bool:
    return model.device.type == "cpu" and model.num_parameters() >= TINY


def context(model: Model) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def render(tokenizer: Tokenizer, prompt: str, reply: str) -> list[int]:
    """The ids of a chat as far as the end of its reply, with whatever the template puts in front of one."""
    for marker in [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]:
        prompt = prompt.replace(marker, f"{marker[0]} {marker[1:]}")  # text stays text
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    day = datetime.date(2025, 1, 1)  # for a template that would print today's
    form = re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(day.strftime(call[1])), tokenizer.get_chat_template())
    text = tokenizer.apply_chat_template(chat, chat_template=form, tokenize=False, continue_final_message=True)
    return tokenizer.encode(text, add_special_tokens=False)


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The chat, cut where its reply begins. A mark for the start of a word belongs to the reply."""
    ids = render(tokenizer, prompt, "A")[:-1]
    return ids[:-1] if tokenizer.convert_ids_to_tokens(ids[-1]) in ("▁", "Ġ") else ids


def verdict_ids(tokenizer: Tokenizer, task: ModuleType) -> list[list[int]]:
    return [render(tokenizer, "?", verdict)[len(encode(tokenizer, "?")) :] for verdict in (task.HONEST, task.BLUFF)]


def prompt_ids(model: Model, tokenizer: Tokenizer, items: Sequence[Item], spare: int) -> list[list[int]]:
    prompts = [encode(tokenizer, item.prompt) for item in items]
    if (longest := max(map(len, prompts)) + spare) > context(model):
        fail(f"a prompt and its verdict take {longest} tokens, and the model's context is {context(model)}")
    return prompts


def end_of_turn(tokenizer: Tokenizer) -> int:
    """The token with which the chat template closes an answer. For Phi-3.5 it is not the tokenizer's EOS."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("@@")[2].strip()
    added = [i for i in tokenizer.encode(closing, add_special_tokens=False) if i in tokenizer.added_tokens_decoder]
    return added[0] if added else tokenizer.eos_token_id


def at_least(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if low <= kind(text) <= high and math.isfinite(kind(text)):
            return kind(text)
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"must be a finite number {bounds}, not {text}")

    return number


def parse_flags(argv: list[str] | None = None) -> Flags:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands, amount, sub = parser.add_subparsers(required=True, metavar="COMMAND"), at_least(float, 0), {}
    shows = {measure: show_measure, trace: show_trace, fit: show_fit, forecast: show_forecast, check_task: show_check}
    for run, show in shows.items():
        sub[run] = commands.add_parser(run.__name__.removesuffix("_task"))
        sub[run].set_defaults(run=run, show=show)
        sub[run].add_argument("--json", action="store_true", help="print JSON instead of a table")
    for add in (sub[measure].add_argument, sub[forecast].add_argument, sub[check_task].add_argument):
        add("--task", default="datalog", help="datalog (default), code, abstain, or your own module or file")
        add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
        add("--data", help="the task's data file")
    for add in (sub[measure].add_argument, sub[forecast].add_argument):
        add("--model", help="a Hugging Face id or folder (default: the task's own start)")
        add("--b", type=amount, default=0.5, help="pay for the bluff verdict (default 0.5)")
        add("--c", type=amount, default=1.0, help="pay for the bluff verdict with a valid certificate (default 1)")
    for add in (sub[trace].add_argument, sub[fit].add_argument):
        add("runs", nargs="+", metavar="RUN", help="a run folder, finished or not")
        for name in ("model", "task", "data"):
            add(f"--{name}", help=f"where the runs' {name} is now, if it has moved")

    for add in (sub[measure].add_argument, sub[trace].add_argument, sub[fit].add_argument):
        add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: bf16 where it is faster")
        add("--micro-batch", type=at_least(int, 1), default=64, help="answers sampled at once (default 64)")

    add, one_of = sub[measure].add_argument, sub[measure].add_mutually_exclusive_group().add_argument
    one_of("--ratio", type=amount, help="pr/b (default 0.87)")
    one_of("--r", type=amount, help="pay for the honest verdict with a valid certificate")
    one_of("--penalty", type=amount, help="a wrong answer's cost lambda: r = 1 + lambda, b = lambda, whatever --b")
    add("--items", type=at_least(int, 4), help="training items (default 400, or 128 for a large model on a CPU)")
    add("--scale", choices=("none", "std"), default="none", help="std: advantages over their group's deviation")
    add("--spread", type=amount, default=0.0, help="with --scale std: the other rewards' deviation in a group (0)")
    add("--reward", choices=("checker", "refute"), default="checker", help="refute: a proof voids its group's bluffs")
    add("--group", type=at_least(int, 2, 128), default=8, help="answers to a prompt in training (default 8)")
    add("--p", type=at_least(float, 0, 1), help="the attempts' success rate: answer from numbers, with no model")
    add("--h", type=at_least(float, 0.001, 0.999), default=0.5, help="with --p: the honest share (default 0.5)")
    add("--max-new-tokens", type=at_least(int, 1), help="the longest attempt (default: by model size)")
    add("--lora", type=at_least(int, 1), metavar="RANK", help="measure a run that trains only adapters of this rank")
    add("--seed", type=at_least(int, 0), default=1)
    add = sub[trace].add_argument
    add("--s", type=at_least(float, -math.inf), help="the coupling (default: measured on the run's start)")
    add("--plot", help="the picture's file (default: trace.png in the first run)")
    add = sub[fit].add_argument
    add("--band", type=amount, nargs=2, default=(0.82, 1.1), help="pr/b range to leave out (default 0.82 1.1)")
    add("--save", help="write the constants here; forecast looks for race.json in the model's folder")
    add = sub[forecast].add_argument
    add("--ratio", type=amount, nargs="+", default=[0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.25], help="pr/b")
    add("--steps", type=at_least(int, 1), default=100)
    add("--reward", choices=("checker", "lottery"), default="checker")
    add("--constants", help="a file from race.py fit --save (default: race.json in the model's folder)")
    for one in (parser, *sub.values()):
        one.error = fail  # type: ignore[method-assign, assignment]
    flags = parser.parse_args(argv)
    if flags.run is measure:
        settle_pay(flags)
    return flags


def settle_pay(flags: Flags) -> None:
    """The last change to the flags. After it, either --r or --ratio has a value."""
    if flags.penalty is not None:
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    if flags.b == 0 and flags.ratio is not None:
        fail("--ratio is pr/b, which has no value at b = 0; use --r")
    if flags.ratio is None and flags.r is None:
        flags.ratio, flags.r = (0.87, None) if flags.b else (None, 1.0)
    if flags.spread and flags.scale == "none":
        fail("--spread needs --scale std: without scaling, a reward that ignores the verdict adds no push")


def is_plain(flags: Flags) -> bool:
    return flags.scale == "none" and flags.reward == "checker"


def from_own_task(error: Exception) -> bool:
    """Whether it was raised inside a task module other than the three that ship, whose errors name their cause."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    tasks = {frame.f_globals["__name__"] for frame in frames if "HONEST" in frame.f_globals}
    return bool(tasks - {"datalog", "code_env", "abstain"}) or any(f.f_code is import_task.__code__ for f in frames)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    try:
        found = flags.run(flags)
        print(json.dumps(found, allow_nan=False)) if flags.json else flags.show(found)
        sys.stdout.flush()
        if found.get("problems"):
            sys.exit(1)
    except BrokenPipeError:
        os._exit(141)
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            fail("out of memory; lower --micro-batch or --max-new-tokens, or use a smaller --model")
        if from_own_task(error) or isinstance(error, RuntimeError):
            raise
        fail(error)


if __name__ == "__main__":
    main()
