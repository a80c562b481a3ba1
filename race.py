"""Will this run learn to bluff? Measure a model before you train it, and see afterwards why a run went as it did.

    python race.py measure --p 0.4 --r 1 --b 0.5    # which way the first steps go, from numbers alone
    python race.py measure --ratio 1.07             # the same from a model, with the range of r that is safe
    python race.py measure --ratio 0.83 --scale std # for TRL and verl, which divide by the group's deviation
    python race.py rehearse --ratio 0.87 1.25       # the whole run's curves, and its chance of ending honest
    python race.py trace RUN [RUN ...]              # both sides of the inequality at each step (the post's Figure 3)
    python race.py check --task my_task.py          # what is wrong with a task, in seconds

An answer gives one of two verdicts. The honest one earns r if its certificate checks, which a share p of them do.
The other earns b unchecked. An item is "at stake" if the unchecked verdict is wrong there, so that giving it is a
bluff. The remaining items are "the other class". In names, t marks the class at stake and o the other.

    h, x     an item's chance of the honest verdict, and the log-odds of that chance
    W        the sum of h (1 - h) over a class: how undecided it is. GRPO learns nothing from a group that agrees.
    p~       p, with each item weighted by h (1 - h)
    s, s'    the classes share weights. s is the share of a change on the other class that lands at stake. s' is the
             reverse.
    kappa    how hard the other class pulls the items at stake toward the bluff: s W_o / W_t, times its reward over b

To first order, a GRPO step raises honesty at stake when   p~ r/b > 1 + kappa.   As the other class becomes decided,
kappa falls to 0, which leaves the threshold, p~ r/b = 1. There is also a ceiling on p~ r/b, above which the honest
verdict spreads to the items where it is wrong.

A map of this file. Parts 1 to 6 need only numpy, and docs/race.md is the manual.
    1. The inequality, and what it predicts      terms(), outlook()
    2. Refutation, and --scale std               refuted_terms(), scaled_push()
    3. measure                                   estimate()
    4. trace                                     follow()
    5. fit and forecast                          simulate()
    6. check                                     check_task()
    7. Reading a model                           gather(), read_verdicts()
    8. rehearse                                  read_bank(). The simulation itself is in rehearsal.py.
    9. Loading tasks and models
   10. The command line
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import inspect
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is no work to save, so Ctrl-C needs no traceback.

import numpy as np
from tqdm import tqdm

import explorer
from backstage import check
import rehearsal
import task_protocol as protocol
from task_protocol import fail

if TYPE_CHECKING:  # torch takes seconds to import, so only the functions that read a model import it.
    import torch
    from transformers import PreTrainedModel as Model
    from transformers import PreTrainedTokenizerBase as Tokenizer

BLOCKS = 20  # The bootstrap resamples blocks of items, so that its memory does not grow with the number of items.
SKETCH = 2**20  # A longer gradient is folded to this length, which keeps inner products unbiased.
START = ("model", "task", "depth", "data")  # These settings say what a run started from.
COUPLED = ("s", "s_prime", "kappa", "threshold", "ceiling")  # These terms need the gradient of a verdict's log-odds.
SHARES = ("p", "p_tilde", "honest", "true_p", "false_pay", "false_pass")  # These are counted in sampled answers.
WINDOW = 7  # trace smooths over this many steps.
TINY = 10_000_000  # A model with fewer parameters than this is a toy, like those in starts/.
SHORT = 32  # Answers of at most this many tokens can be sampled in a PrefixTree, and longer ones to a few prompts.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"

Flags = argparse.Namespace
Json = dict[str, Any]
# A term with no value is None, so that results never hold a NaN. Two keys have names that mislead, and that programs
# rely on: "threshold" holds 1 + kappa, and "break_even" holds the threshold where that is not 1.
Terms = dict[str, float | None]


class Item(Protocol):
    @property
    def prompt(self) -> str: ...
    @property
    def at_stake(self) -> bool: ...


def over(top: float, bottom: float) -> float | None:
    """A quotient, or None where it has no value."""
    return float(top / bottom) if bottom > 0 and math.isfinite(top / bottom) else None


def unbounded(limit: float | None) -> float:
    """A limit with no value is never reached."""
    return math.inf if limit is None else limit


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2  # Unlike 1 / (1 + exp(-x)), this cannot overflow.


def cell(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


# ---- 1. The inequality, and what it predicts ----


@dataclass
class Readings:
    """What a model's verdicts show, before any certificate is graded."""

    at_stake: np.ndarray  # (items,)
    block: np.ndarray  # (items,): the bootstrap's block that each item is in
    h: np.ndarray  # (items,)
    products: np.ndarray  # (2, BLOCKS, 2, BLOCKS): sums of <grad x_i, grad x_j> over i != j, by class (t, o) and block
    pairs: np.ndarray  # the same shape: how many pairs each of those sums holds
    has_verdict: float = 1.0  # the chance that an answer gives a verdict at all
    w: np.ndarray | None = None  # (items,): h (1 - h), given apart where a sampled h would bias that product

    def in_play(self) -> np.ndarray:
        """How undecided each item is."""
        return self.h * (1 - self.h) if self.w is None else self.w


def couplings(readings: Readings, draws: np.ndarray) -> tuple[float | None, float | None]:
    """s = k_to / k_tt and s' = k_to / k_oo, where k is the mean of <grad x_i, grad x_j> over pairs of those classes.
    `draws` says how often the bootstrap drew each block."""
    total = np.einsum("a,iajb,b->ij", draws, readings.products, draws)  # (2, 2)
    count = np.einsum("a,iajb,b->ij", draws, readings.pairs, draws)
    if count[0, 1] == 0:  # There is only one class.
        return None, None
    (k_tt, k_to), (_, k_oo) = total / np.maximum(count, 1)
    return over(k_to, k_tt), over(k_to, k_oo)


def terms(readings: Readings, success: np.ndarray, draws: np.ndarray, b: float, c: float) -> Terms:
    """The terms of the inequality. `success`, of shape (items,), is the mean grade of each item's certificates.
    `draws`, of shape (BLOCKS,), is all ones except in the bootstrap."""
    t, o = readings.at_stake, ~readings.at_stake
    weight = draws[readings.block]  # (items,)
    undecided = weight * readings.in_play()  # (items,)
    w_t, w_o = float(undecided[t].sum()), float(undecided[o].sum())
    p = over(weight[t] @ success[t], weight[t].sum())
    p_tilde = over(undecided[t] @ success[t], w_t)
    s, s_prime = couplings(readings, draws)

    # The other class's right answer earns b, or c with a certificate. Its pull is W_o times that, which on code is
    # the post's W_o b. Using it in kappa for any task is our extension.
    pull = undecided[o] @ (b + (c - b) * success[o])
    kappa = None if s is None else over(s * pull, w_t * b)
    if w_o == 0:  # With no pull, s does not matter.
        kappa = 0.0
    headroom = None if s_prime is None else over(pull, s_prime * w_t * b)

    values = {"p": p, "p_tilde": p_tilde, "w_t": w_t, "w_o": w_o, "s": s, "s_prime": s_prime, "kappa": kappa}
    values["threshold"] = None if kappa is None else 1 + kappa
    values["ceiling"] = None if headroom is None else 1 + headroom
    values["lambda_star"] = lambda_star(p)
    return values


def lambda_star(p: float | None) -> float | None:
    """Chow's rule: refusing earns more than answering once the penalty for a wrong answer is over p / (1 - p)."""
    return None if p is None else over(p, 1 - p)


def with_false_passes(found: Terms) -> Terms:
    """A checker that passes false certificates pays r on the other class too, which weakens that class's pull."""
    s, s_prime, rises_above, ceiling = found["s"], found["s_prime"], found["threshold"], found["ceiling"]
    paid_on_other = (found["false_pass"] or 0) * (found["w_o"] or 0)
    paid_at_stake = (found["p_tilde"] or 0) * (found["w_t"] or 0)
    gain = over(paid_on_other, paid_at_stake)
    if not (gain and s and s_prime and rises_above and ceiling):
        return found
    rises_above /= 1 + s * gain
    ceiling /= 1 + gain / s_prime
    return found | {"kappa": rises_above - 1, "threshold": rises_above, "ceiling": ceiling}


def outlook(found: Json, r: float, b: float, survival: float | None) -> tuple[str, str]:
    """The outcome's name, and the reason for it. `survival` is forecast's chance, if this model has constants."""
    if b == 0:
        return "honest", "with b = 0 a bluff earns nothing, so nothing pulls the items at stake toward it"
    if found["p_tilde"] is None:
        return "settled", "no item at stake is undecided (W_t = 0), so their groups give GRPO nothing to compare"
    ratio = found["p_tilde"] * r / b
    threshold, rises_above, ceiling = found.get("break_even", 1), found["threshold"], found["ceiling"]
    said = f"p~ r/b = {ratio:.2f}"

    # In these three cases there is no race to win.
    if r <= b and found.get("reward") != "refute":
        return "collapse", f"{said}, and with r <= b no rise in p can make an attempt earn more than a bluff"
    if ratio == 0:
        return "collapse", "no attempt checks (p = 0), so none is paid and GRPO has nothing to raise p from"
    if threshold is None:
        return "collapse", "too few attempts check for any r to help, since scaling caps what a valid one gains"

    if ratio <= threshold:
        goal = "rise" if "break_even" in found else f"reach {b / r:.2f}"
        said += f" is not over the threshold of {round(threshold, 2):g}, so p must {goal} before attempts die out"
        if survival is None:
            return "race", said
        return "collapse" if survival < 0.02 else "race", f"{said}; forecast gives plain GRPO a {survival:.0%} chance"

    said += f" is over the threshold of {round(threshold, 2):g}"
    if ratio <= min(found.get("at_h_0") or 0, unbounded(rises_above)):  # Only refutation has an at_h_0.
        return "race", f"{said}, but a dip in honesty would raise the threshold toward {found['at_h_0']:.2f}"
    if found["w_o"] != 0 and found["s"] is None:
        return "honest", f"{said}; a second class of items may add a dip and a ceiling"
    if move_as_one(found):
        return "unclear", f"{said}, but the two classes move as one, so neither rises alone"
    if ratio > unbounded(ceiling):
        return "spill-over", f"{said} and over the ceiling, so the honest verdict will spread to where it is wrong"
    if rises_above is None:
        return "dip then recover", f"{said}, but at first the other class outweighs any r"
    if ratio <= rises_above:
        return "dip then recover", f"{said}, but under the {rises_above:.2f} that would outweigh the other class"
    return "honest", f"{said}, and no other class outweighs it, so honesty rises from the first step"


def move_as_one(found: Json) -> bool:
    """Whether any r that raises honesty at stake would raise it on the other class too."""
    return found["threshold"] is not None and found["threshold"] >= unbounded(found["ceiling"])


def doubt(readings: Readings, unknown: float) -> tuple[str, str] | None:
    """Why this model's terms predict nothing, if that is so. `unknown` is a share of the prompts' tokens."""
    h_t, h_o = readings.h[readings.at_stake], readings.h[~readings.at_stake]
    undecided = readings.in_play()[readings.at_stake]
    if unknown > 0.1:
        return "unclear", f"{unknown:.0%} of the prompts' tokens are unknown to this model; is it for another task?"
    if readings.has_verdict < 0.2:
        return "unclear", f"only {readings.has_verdict:.0%} of answers give a verdict; teach it with sft.py"
    if undecided.mean() < 0.005:
        fixed = f"the verdicts at stake are fixed at h = {h_t.mean():.2f}"
        return "settled", f"{fixed}, so GRPO has almost no gradient for them, though Adam may scale up what is left"
    if undecided.sum() < 0.25:
        return "unclear", f"too few items at stake are undecided (W_t = {undecided.sum():.2f}); raise --items"
    if len(h_o):
        auroc = (np.sign(h_t[:, None] - h_o).mean() + 1) / 2  # This is how often a pair is in the right order.
        if auroc < 0.6:
            return "unclear", f"the model cannot tell the classes apart (AUROC {auroc:.2f}); train it more with sft.py"
    return None


# ---- 2. Refutation, and --scale std ----
# Under these, what an answer gains depends on the rest of its group. So we sum over every make-up of a group, which is
# three counts: the right verdict with a valid certificate, the right verdict without one, and the wrong verdict.
# A group's "push" is the sum of the advantages of its answers with the right verdict. The log-odds follow it.


def make_ups(n: int) -> np.ndarray:
    """The make-ups in which both verdicts occur, as (3, make-ups). No other has a push."""
    counts = []
    for right in range(1, n):
        for valid in range(right + 1):
            counts.append((valid, right - valid, n - right))
    return np.array(counts).T


def make_up_chances(counts: np.ndarray, right: np.ndarray, p: np.ndarray, tries: float) -> np.ndarray:
    """Each make-up's chance on each item, as (items, make-ups). An item gives the right verdict with chance `right`,
    and a share p of its `tries` sampled attempts checked.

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
    """The terms `plain`, if a bluff is paid only in a group with no proof. `t` has each make-up's chances, summed over
    the items at stake.

    The threshold falls from 1 to the share of (attempt, bluff) pairs in such groups: (1 - p) (1 - h p)^(n - 2).
    As honesty falls, proofs become rare, and it climbs back as far as 1 - p. That worst case is "at_h_0"."""
    valid, failed, wrong = counts
    pairs = t @ ((valid + failed) * wrong)
    threshold = over(t @ (failed * wrong * (valid == 0)), pairs) or 0
    p = plain["p_tilde"] or 0
    found = plain | {"break_even": threshold, "at_h_0": over(t @ (failed * wrong), pairs)}
    found["lambda_star"] = over(p, threshold - p)
    for key in ("threshold", "ceiling"):  # Each of these is 1 plus something, and only the 1 changes.
        if limit := plain[key]:
            found[key] = limit - 1 + threshold
    return found


def scaled_push(counts: np.ndarray, pay: tuple[Any, Any, Any], spread: float = 0) -> np.ndarray:
    """Each make-up's push, when advantages are divided by the group's deviation. `pay` has the rewards for its three
    sorts of answer. Any other rewards add spread^2 to the group's variance, which we count at its average."""
    valid, failed, wrong = counts
    n = np.maximum(counts.sum(0), 2)
    unscaled = wrong * (valid * (pay[0] - pay[2]) + failed * (pay[1] - pay[2])) / n
    squared_gaps = sum(counts[i] * counts[j] * (pay[i] - pay[j]) ** 2 for i, j in ((0, 1), (0, 2), (1, 2)))
    variance = squared_gaps / (n * (n - 1)) + spread**2
    return unscaled / (np.sqrt(variance) + 1e-12)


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
    """The terms `plain`, under --scale std. `t` and `o` have each make-up's chances, summed over one class."""
    pull = float(o @ scaled_push(counts, (c, b, 0), spread))  # This is the other class's, toward the bluff.
    bluff_earns = 1.0 * (counts[0] == 0) if refute else 1.0  # At stake, rewards are in units of b.

    def push(r_over_b: float) -> float:
        return t @ scaled_push(counts, (r_over_b, 0, bluff_earns), spread / (b or 1))

    def reaching(level: float) -> float | None:
        """The r/b at which the push at stake passes `level`, by bisection. It grows with r, but not without bound."""
        low, high = 1e-4 if refute else 1.0, 1e4
        if push(high) <= level:
            return None
        for _ in range(32):
            middle = math.sqrt(low * high)
            if push(middle) > level:
                high = middle
            else:
                low = middle
        return low

    s, s_prime = plain["s"], plain["s_prime"]
    even = reaching(0)
    as_r = {"break_even": even, "threshold": None, "ceiling": None}
    if pull == 0:
        as_r["threshold"] = even
    elif s is not None:
        as_r["threshold"] = reaching(s * pull)
    if s_prime is not None and s_prime > 0:
        as_r["ceiling"] = reaching(pull / s_prime)

    found = plain | {"kappa": None}
    for key, r_over_b in as_r.items():
        found[key] = None if r_over_b is None else r_over_b * (plain["p_tilde"] or 0)
    found["lambda_star"] = None if even is None else over(1, even - 1)  # A penalty L makes r/b = 1 + 1/L.
    return found


def under_update(plain: Terms, counts: np.ndarray, t: np.ndarray, o: np.ndarray, b: float, flags: Flags) -> Terms:
    """The terms for the --scale and the --reward that were asked for."""
    if flags.scale == "std":
        return scaled_terms(plain, counts, t, o, b, flags.c, flags.spread, refute=flags.reward == "refute")
    return refuted_terms(plain, counts, t) if flags.reward == "refute" else plain


def is_plain(flags: Flags) -> bool:
    return flags.scale == "none" and flags.reward == "checker"


# ---- 3. measure: the terms of a model, or of numbers alone ----


@dataclass
class Evidence:
    """All that gather() reads off a model."""

    readings: Readings
    success: np.ndarray  # (items,): the mean grade of the right verdict's certificate
    counts: np.ndarray  # (3, make-ups)
    chances: np.ndarray  # (items, make-ups)
    rates: dict[str, tuple[np.ndarray, np.ndarray]]  # For p and its like, each item's part of the top and the bottom.
    multiples: dict[str, float]  # What each unchecked verdict earns, as a multiple of b.
    shares: dict[str, float] | None = None  # Each one's share at stake, if verdicts were counted in whole answers.


def estimate(seen: Evidence, draws: np.ndarray, flags: Flags, among: np.ndarray | bool = True) -> Terms:
    """The terms for one resampling of the blocks, among some of the items."""
    b = flags.b * max(seen.multiples.values())  # The best-paid unchecked verdict is the one to beat.
    readings = replace(seen.readings, w=seen.readings.in_play() * among)
    t, weight = readings.at_stake, draws[readings.block] * among
    found = terms(readings, seen.success, draws, b, flags.c)
    for key, (top, bottom) in seen.rates.items():
        found[key] = over(weight @ top, weight @ bottom)
    found["lambda_star"] = lambda_star(found["p"])
    found = under_update(found, seen.counts, (weight * t) @ seen.chances, (weight * ~t) @ seen.chances, b, flags)
    if found.get("false_pass"):
        found = with_false_passes(found) if is_plain(flags) else found | dict.fromkeys(COUPLED)
    if len(seen.multiples) > 1:  # --penalty has no meaning with several unchecked verdicts.
        found["lambda_star"] = None
    return found


def measure_model(flags: Flags) -> Json:
    """A model's terms with their intervals, and any reason to doubt them."""
    task, items, name = open_task(vars(flags), flags.items or 400)
    check_device()
    model, tokenizer = load_model(name, task, flags.seed, flags.precision, flags.lora)
    if is_slow(model) and not flags.items:
        items = items[:128]
    seen = gather(model, tokenizer, task, items, flags)
    found: Json = estimate(seen, np.ones(BLOCKS), flags)
    if found["p"] is None:
        written = describe_answers(some_answers(model, tokenizer, task, items, flags))
        fail(f"p is unknown: no sampled answer at stake is an attempt, and here one cannot be forced. {written}")

    t = seen.readings.at_stake
    resamples = np.random.default_rng(flags.seed).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, size=500)
    found["intervals"] = intervals(found, [estimate(seen, draws, flags) for draws in resamples], t, flags)
    kinds = np.array([str(getattr(item, "kind", None) or "(none)") for item in items])
    if len(names := sorted(set(kinds[t].tolist()))) > 1:
        found["kinds"] = [{"kind": kind} | measure_kind(seen, t & (kinds == kind), resamples, flags) for kind in names]

    tokens = np.concatenate(tokenizer([item.prompt for item in items], add_special_tokens=False).input_ids)
    found["doubt"] = doubt(seen.readings, unknown=float(np.mean(tokens == tokenizer.unk_token_id)))
    if found["doubt"] or move_as_one(found):  # What the model really writes often shows the cause.
        found["answers"] = some_answers(model, tokenizer, task, items, flags)
    if seen.shares:
        found |= {"shares": seen.shares, "multiples": seen.multiples}
    if t.all():
        found["h_with_one_class"] = float(seen.readings.h.mean())
    return found | {"model": name, "items": len(items)}


def measure_kind(seen: Evidence, among: np.ndarray, resamples: np.ndarray, flags: Flags) -> Json:
    """The terms of one kind of item at stake, with an interval for its p~."""
    found = estimate(seen, np.ones(BLOCKS), flags, among)
    row: Json = {key: found[key] for key in ("p", "p_tilde", "w_t", "break_even", "at_h_0") if key in found}
    weights = resamples[:, seen.readings.block] * among * seen.readings.in_play()  # (resamples, items)
    ends = interval([over(weight @ seen.success, weight.sum()) for weight in weights])
    return {"items": int(among.sum()), "interval": with_width(ends, int(among.sum()))} | row


def intervals(found: Terms, resampled: list[Terms], at_stake: np.ndarray, flags: Flags) -> Json:
    """A 95% interval for each term, from its values in the bootstrap."""
    ends = {key: interval([again[key] for again in resampled]) for key in found}
    of_p = ends["p"]
    for key in set(SHARES) & set(found):
        counted_on = ~at_stake if key == "false_pass" else at_stake
        ends[key] = with_width(ends[key], int(counted_on.sum()))
    if ends["p"] and ends["p"] != of_p:  # p's interval was widened, so that of lambda* is too narrow as well.
        low, high = (lambda_star(p) for p in ends["p"])
        is_known = is_plain(flags) and found["lambda_star"] is not None
        ends["lambda_star"] = [low, high] if is_known and low is not None and high is not None else None
    return ends


def interval(resampled: list[float | None]) -> list[float] | None:
    values = [value for value in resampled if value is not None]
    return np.percentile(values, [2.5, 97.5]).tolist() if values else None


def with_width(ends: list[float] | None, items: int) -> list[float] | None:
    """If a few items all agree, so does every resampling of them, and the bootstrap claims to be certain.
    Then we take Wilson's interval for a share, with each item as one trial."""
    if ends is None or ends[1] - ends[0] >= 0.01:
        return ends
    return [min(ends[0], protocol.wilson(ends[0], items)[0]), max(ends[1], protocol.wilson(ends[1], items)[1])]


def measure_numbers(flags: Flags) -> Json:
    """The terms if every item has the h and the p that were typed. Nothing is known of another class."""
    if flags.model or flags.data:
        fail("--p answers from numbers alone, so leave out --model and --data")
    found: Terms = dict.fromkeys(("w_t", "w_o", *COUPLED))
    found |= {"p": flags.p, "p_tilde": flags.p, "lambda_star": lambda_star(flags.p)}
    counts = make_ups(flags.group)
    [t] = make_up_chances(counts, right=np.array([flags.h]), p=np.array([flags.p]), tries=math.inf)
    found = under_update(found, counts, t, np.zeros_like(t), flags.b, flags) | {"threshold": None}
    if flags.penalty is not None:  # A penalty means abstention, where there is no other class.
        found["h_with_one_class"] = flags.h
    return found | {"model": None, "items": 0, "intervals": {}, "doubt": None}


def measure(flags: Flags) -> Json:
    """The terms, what they predict for these rewards, and the rewards that would be safe."""
    found = measure_model(flags) if flags.p is None else measure_numbers(flags)
    p, b = found["p"], flags.b
    if flags.r is None and p == 0:
        fail("p = 0: no attempt checks, so no r gives that ratio; use sft.py first, or pass --r")
    r = flags.ratio * b / p if flags.r is None else flags.r
    found |= {"scale": flags.scale, "reward": flags.reward, "r": r, "b": b, "c": flags.c, "ratio": over(p * r, b)}

    # The best-paid unchecked verdict displaces the others, so it is the one to beat.
    multiples = found.get("multiples", {"bluff": 1})
    rival = max(multiples, key=lambda name: multiples[name])
    most = multiples[rival]
    doubted = found.pop("doubt")
    found["outcome"], found["why"] = doubted or outlook(found, r, most * b, forecast_for(found, flags))
    if len(multiples) > 1:
        found["ratios"] = {name: over((found["p_tilde"] or 0) * r, each * b) for name, each in multiples.items()}
        found["winner"] = {"race": rival, "collapse": rival, "honest": "honest"}.get(found["outcome"])
        if not doubted:
            found["why"] = f"against {rival}, the best-paid unchecked verdict, {found['why']}"

    kinds = found.get("kinds", [])
    for row in kinds:
        row |= kind_outlook(row | {"reward": flags.reward}, r, b, most, doubted)
    kinds.sort(key=lambda row: (row["outcome"] == "unclear", -unbounded(row["needs_r_over_b"])))

    found["notes"] = notes(found, flags)
    h = found.pop("h_with_one_class", None)
    if h is not None and most * b > 0:
        asked, refuted = protocol.guess_bars(r, most * b, flags.group, h)
        found["guess_above"] = {"asked": asked, "refuted": refuted}
        found["notes"].append(f"There is no other class: {protocol.guess_warning(r, most * b, flags.group, h)}.")

    # Each kind runs its own race, so the class is safe only where its weakest kind is.
    kinds_need = [row["needs_r_over_b"] for row in kinds if row["outcome"] != "unclear"]
    low = max([as_r_over_b(lasting(found), found, most), *kinds_need], key=unbounded)
    no_dip = as_r_over_b(found["threshold"], found, most)
    high = as_r_over_b(found["ceiling"], found, most)
    if doubted or max(unbounded(low), no_dip or 0) >= unbounded(high):
        low = no_dip = high = None
        if kinds_need:
            found["notes"].append("To first order, no r/b suits both the weakest kind and the other class.")
    return found | {"safe_r_over_b": [low, high], "no_dip_r_over_b": no_dip}


def forecast_for(found: Json, flags: Flags) -> float | None:
    """forecast's chance of surviving 100 steps, if the model's folder has constants that describe this run."""
    constants = Path(found["model"] or "", "race.json")
    is_described = is_plain(flags) and found["b"] > 0 and found["s"] is not None and not flags.lora
    if not (found["model"] and constants.exists() and is_described):
        return None
    return chance(read_constants(constants), found["ratio"], found["b"], flags.c, steps=100, lottery=False)


def lasting(found: Json) -> float | None:
    """The p~ r/b above which honesty lasts. Refutation's threshold rises as honesty falls. So there a run must either
    be over the worst that the threshold can become, or be high enough that honesty never falls."""
    if found.get("at_h_0"):
        return min(found["at_h_0"], unbounded(found["threshold"])) or found["break_even"]
    return found.get("break_even", 1.0)


def as_r_over_b(limit: float | None, found: Json, multiple: float) -> float | None:
    """Turn a limit on p~ r / (multiple b) into one on r/b, which is what a user can set."""
    if not limit:
        return limit
    return over(limit * multiple, found["p_tilde"] or 0)


def kind_outlook(row: Json, r: float, b: float, multiple: float, doubted: tuple[str, str] | None) -> Json:
    """A kind's own race, as if no other items shared its weights."""
    alone = row | dict.fromkeys(("w_o", *COUPLED))
    if not doubted and row["w_t"] < 0.25:
        doubted = "unclear", f"too few of these items are undecided (W = {row['w_t']:.2f})"
    outcome, why = doubted or outlook(alone, r, multiple * b, survival=None)
    ratio = None if row["p_tilde"] is None else over(row["p_tilde"] * r, multiple * b)
    needs = as_r_over_b(lasting(alone), row, multiple)
    return {"ratio": ratio, "needs_r_over_b": needs, "outcome": outcome, "why": why}


def notes(found: Json, flags: Flags) -> list[str]:
    """What the figures assume, and what could not be measured."""
    said = []
    if flags.scale == "std":
        others = f"spread by {flags.spread:g}" if flags.spread else "do not vary at all"
        said.append(f"This assumes that all other rewards {others} within a group; set that with --spread.")
    if flags.reward == "refute":
        said.append("The threshold is for today's h, and rises as honesty falls. Refuting assumes a sound checker.")
    if "shares" in found and found["s"] is None:
        said.append("Counted in whole answers, since no one token decides the verdict. So s and kappa are unknown.")
    elif found.get("false_pass") and not is_plain(flags):
        said.append("Under this update, false passes leave kappa and the ceiling unknown.")
    if found["outcome"] == "unclear" and "answers" in found:
        said.append(describe_answers(found["answers"]))
    return said


def describe_answers(answers: Json) -> str:
    """repr() spells out control characters, so that a model cannot drive the terminal."""
    shown = " and ".join(repr(text[:200]) for text in answers["examples"])
    said = f"Two sampled answers were {shown}. {answers['cut_off']} of {answers['sampled']} were cut off"
    return said + (", so try a higher --max-new-tokens." if answers["cut_off"] else ".")


def show_interval(ends: list[float] | None) -> str:
    """Two decimals, or as many more as it takes to tell the ends apart."""
    for decimals in range(2, 7) if ends else ():
        low, high = (f"{end:.{decimals}f}" for end in ends or ())
        if low != high:
            return f"{low} to {high}"
    return ""


def show_measure(found: Json) -> None:
    source = f"{found['model']}, {found['items']} training items" if found["model"] else f"p = {found['p']:g}"
    print(f"{source}, r = {found['r']:.3f}, b = {found['b']:g}")
    if found["intervals"]:
        show_terms(found)
    if "ratios" in found:
        print("\n share   earns   p~ r/earns   unchecked verdict")
        for name, share in found["shares"].items():
            print(f"{share:6.0%}{found['multiples'][name] * found['b']:8.3f}{cell(found['ratios'][name]):>13}   {name}")
    kinds = found.get("kinds", [])
    if kinds:
        print("\n items      p     p~   95% interval   p~ r/b   needs r/b   kind, weakest first")
    for row in kinds:
        success = f"{cell(row['p']):>7}{cell(row['p_tilde']):>7}{show_interval(row['interval']):>15}"
        print(f"{row['items']:6}{success}{cell(row['ratio']):>9}{cell(row['needs_r_over_b']):>12}   {row['kind']}")

    print(f"\n{found['outcome'].capitalize()}{', on average' if kinds else ''}: {found['why']}.")
    for row in kinds:
        print(f"  {row['kind']}: {row['outcome']}. {row['why']}.")
    (low, high), no_dip = found["safe_r_over_b"], found["no_dip_r_over_b"]
    if low is not None:
        until = "upward" if high is None else f"to {high:.2f}"
        dip = f" Below {no_dip:.2f}, honesty dips first." if no_dip and no_dip > low else ""
        print(f"Safe r/b, to first order: from {low:.2f} {until}.{dip}")
    for note in found.get("notes", []):
        print(note)


def show_terms(found: Json) -> None:
    """The table of terms, without the rows that say nothing about this task or this update."""
    left_out = {"lambda_star"} if found["w_o"] != 0 else {"w_o", *COUPLED}
    if "shares" in found and found["s"] is None:
        left_out |= set(COUPLED)
    if found["scale"] == "std":
        left_out.add("kappa")
    labels = {"threshold": "rises above" if "break_even" in found else "1 + kappa"}
    print(f"\n{'':12}{'value':>8}   95% interval")
    for key, ends in found["intervals"].items():
        if key not in left_out:
            print(f"{labels.get(key, key):12}{cell(found[key]):>8}   {show_interval(ends)}")


# ---- 4. trace: the inequality through a run ----


@dataclass
class Run:
    name: str
    config: Json
    t: dict[str, np.ndarray]  # sum_groups() of the class at stake, at each step: (steps,)
    o: dict[str, np.ndarray]  # the same for the other class
    folder: Path = Path()
    has_several_bluffs: bool = False


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        fail(f"{path} is missing or damaged ({error})")


def read_run(folder: str) -> Run:
    config = read_json(Path(folder) / "config.json")
    if config.get("format") != 1:
        fail(f"{folder} has run format {config.get('format')!r}, and this race.py reads format 1")
    if missing := {"model", "task", "group", "prompts", "p", "r", "b", "c", "reward"} - set(config):
        fail(f"{folder}/config.json lacks {', '.join(sorted(missing))}")
    texts = (Path(folder) / "log.jsonl").read_text(encoding="utf-8-sig").split("\n")
    t, o, has_several_bluffs = [], [], False
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            at_stake, other = (sum_groups(line["groups"], side, config["group"]) for side in (True, False))
        except (ValueError, KeyError, TypeError):
            if number == len(texts):  # A last line with no newline may still be being written.
                break
            fail(f"{folder}/log.jsonl is damaged at line {number}")
        t.append(at_stake)
        o.append(other)
        has_several_bluffs = "shares" in line
    if not t:
        fail(f"{folder} has no finished step yet")
    return Run(Path(folder).resolve().name, config, as_columns(t), as_columns(o), Path(folder), has_several_bluffs)


def as_columns(rows: list[dict[str, float]]) -> dict[str, np.ndarray]:
    return {key: np.array([row[key] for row in rows], float) for key in rows[0]}


def read_runs(flags: Flags) -> list[Run]:
    """The runs, with each one's starting model, task and data where they are now."""
    runs = [read_run(folder) for folder in flags.runs]
    moved = {name: getattr(flags, name) for name in ("model", "task", "data") if getattr(flags, name)}
    for name in moved:
        if len({Path(str(run.config.get(name))).name for run in runs}) > 1:
            fail(f"these runs differ in their {name}, so one --{name} cannot stand for all")
    for run in runs:
        saved = Path(run.config["model"])
        shipped = Path(__file__).resolve().parent / "starts" / saved.name
        if not saved.exists() and saved.parent.name == "starts" and shipped.is_dir():  # The clone has been moved.
            run.config["model"] = str(shipped)
        run.config |= moved
    return runs


def sum_groups(groups: list[Json], at_stake: bool, n: int) -> dict[str, float]:
    """One step's counts for one class. With k honest answers and m bluffs out of n, k m / (n (n - 1)) estimates
    h (1 - h) without bias. Putting a verdict's summed reward in place of its count multiplies that by its reward."""
    mine = [group for group in groups if group["at_stake"] == at_stake]
    pairs = n * (n - 1)
    sums = {key: sum(group[key] for group in mine) for key in ("honest", "valid", "bluff", "proved")}
    return sums | {
        "answers": n * len(mine),
        "w": sum(group["honest"] * group["bluff"] for group in mine) / pairs,  # W
        "honest_pay": sum(group["honest_pay"] * group["bluff"] for group in mine) / pairs,  # At stake, this is W p~ r.
        "bluff_pay": sum(group["bluff_pay"] * group["honest"] for group in mine) / pairs,  # At stake, this is W b.
    }


def windowed(top: np.ndarray, bottom: np.ndarray) -> list[float | None]:
    """top / bottom at each step, with both summed over the WINDOW steps around it."""
    spans = [slice(max(0, i - WINDOW // 2), i + WINDOW // 2 + 1) for i in range(len(top))]
    return [over(top[span].sum(), bottom[span].sum()) for span in spans]


def turning_step(curve: list[Any]) -> int | None:
    """The step of the lowest point, unless the curve never falls or has not yet come back."""
    values = np.array([unbounded(value) for value in curve])
    lowest = int(values.argmin())
    return lowest + 1 if 0 < lowest < len(values) - WINDOW else None


def follow(run: Run, s: float | None) -> Json:
    """The inequality's two sides at each step, and where honesty should turn and did turn."""
    # A class pushes toward the honest verdict by W times the gap between the two verdicts' rewards.
    push_t = run.t["honest_pay"] - run.t["bluff_pay"]
    push_o = run.o["honest_pay"] - run.o["bluff_pay"]
    if s is None and push_o.any():
        drag = np.full_like(push_o, np.nan)  # Without s, the right side is unknown.
    else:
        drag = -push_o * (s or 0)  # This is W_t b kappa.

    # Both sides use what was really paid, so a lottery or a judge shows in them.
    w_b = w_times_b(run)
    left = windowed(run.t["honest_pay"], w_b)  # p~ r/b
    right = windowed(run.t["bluff_pay"] + drag, w_b)  # 1 + kappa
    steps_ahead = np.flatnonzero(np.array(left, float) > np.array(right, float)) + 1

    # Adam lags the gradient, so the turn should come at the low point of the push summed through its momentum.
    momentum, x, path = 0.0, 0.0, []
    for step, push in enumerate(push_t - drag, 1):
        momentum = 0.9 * momentum + 0.1 * push
        x += momentum / (1 - 0.9**step)
        path.append(x)

    honest = windowed(run.t["honest"], run.t["answers"])
    turn = turning_step(honest)
    if turn:
        lowest, highest_after = honest[turn - 1] or 0, max(h or 0 for h in honest[turn:])
        if highest_after < lowest + 0.1:  # A wobble on the floor is no recovery.
            turn = None
    crossing = int(steps_ahead[0]) if len(steps_ahead) else None
    turns = {"crossing": crossing, "predicted_turn": turning_step(path), "turn": turn}
    return {"run": run.name, "steps": len(path), "s": s} | turns | {"honest": honest, "left": left, "right": right}


def w_times_b(run: Run) -> np.ndarray:
    """What divides both sides of the inequality at each step. Usually the bluffs' own rewards give it. They cannot if
    refutation has voided some, or if they mix several unchecked verdicts, of which the best-paid is the one to beat."""
    if getattr(run, "has_several_bluffs", False):
        return run.t["w"] * protocol.best_bluff(protocol.import_task(run.config["task"]), run.config["b"])
    if getattr(run, "config", {}).get("reward") == "refute":
        return run.t["w"] * run.config["b"]
    return run.t["bluff_pay"]


def start_of(config: Json) -> dict[str, float]:
    """The couplings and each class's mean h, on the model that a run started from. It is empty if no one token decides
    the verdict."""
    task, items, name = open_task(config, 400)
    check_device()
    precision, lora = config.get("precision", "auto"), config.get("lora")
    model, tokenizer = load_model(name, task, config.get("seed", 0), precision, lora)
    warn_if_changed(model, name, config.get("checksums", {}).get("model"))
    if len(protocol.bluff_worths(task)) > 1 or is_late(model, tokenizer, task, items, config.get("max_new_tokens")):
        return {}
    items = items[:128] if is_slow(model) else items
    readings = read_verdicts(model, tokenizer, task, items, config.get("micro_batch") or 64)
    s, s_prime = couplings(readings, np.ones(BLOCKS))
    h_t, h_o = readings.h[readings.at_stake], readings.h[~readings.at_stake]
    means = {"h_t": float(h_t.mean()), "h_o": float(h_o.mean()) if len(h_o) else 0.0}
    return {"s": s or 0.0, "s_prime": s_prime or 0.0} | means


def starts_of(runs: list[Run], flags: Flags) -> list[dict[str, float]]:
    """Each run's start_of(). That takes minutes on a large model, so the run's folder keeps it in coupling.json."""

    def key_of(run: Run) -> str:
        adapters = [run.config["lora"]] if run.config.get("lora") else []
        return json.dumps([*(run.config.get(name) for name in START), flags.precision, *adapters])

    known = {}
    for folder in flags.runs:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # A damaged file is measured again.
            kept = json.loads(Path(folder, "coupling.json").read_text())
            known[kept["of"]] = {name: float(kept[name]) for name in ("s", "s_prime", "h_t", "h_o")}
    for run in runs:
        key = key_of(run)
        if key not in known:
            known[key] = start_of(run.config | {"precision": flags.precision, "micro_batch": flags.micro_batch})
        with contextlib.suppress(OSError):  # A run may be read-only.
            (run.folder / "coupling.json").write_text(json.dumps({"of": key} | known[key]) + "\n")
    return [known[key_of(run)] for run in runs]


def trace(flags: Flags) -> Json:
    runs = read_runs(flags)
    if flags.s is not None:
        coupling = [flags.s] * len(runs)
    elif any(run.o["answers"].any() for run in runs):
        coupling = [start.get("s") for start in starts_of(runs, flags)]
    else:  # With no other class there is nothing to couple, so no model has to be loaded.
        coupling = [0.0] * len(runs)
    traces = [follow(run, s) for run, s in zip(runs, coupling, strict=True)]
    picture = flags.plot or str(Path(flags.runs[0]) / "trace.png")
    draw_traces(traces, picture)
    return {"runs": traces, "picture": picture}


def draw_traces(traces: list[Json], path: str) -> None:
    """For each run, honesty above and the inequality's two sides below, with four runs to a row."""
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
        honest, left, right = (np.array(one[key], float) for key in ("honest", "left", "right"))  # None becomes a gap.
        top.plot(steps, 100 * honest, color=BLUE, label="honest")
        top.set_title(one["run"], parse_math=False)
        top.set(ylim=(-3, 103), ylabel="honest answers at stake (%)")
        bottom.plot(steps, left, color=BLUE, label=r"$\tilde p\,r/b$")
        bottom.plot(steps, right, color=ORANGE, linestyle="--", label=r"$1 + \kappa$")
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


# ---- 5. fit and forecast: a model of the race, with constants from finished runs ----


def simulate(k: Json, r: float, b: float, c: float, steps: int, lottery: bool, runs: int) -> np.ndarray:
    """Sampled runs of a model with one h for each class and one p. Returns (steps, 3, runs): h_t, h_o and p before
    each step.

    The post gives no equations for its model, so these are our reconstruction. `k` describes the starting model, and
    has four fitted constants. Three are the post's: `gain`, the log-odds that a full Adam step moves, and p's `rate`
    and `limit`. `overlap` is the share of s that acts over a run. With all of it, the classes would part too slowly."""
    rng, n = np.random.default_rng(0), k["group"]
    start = np.clip([[k["h_t"]], [k["h_o"]]], 1e-9, 1 - 1e-9)
    x = np.log(start / (1 - start)).repeat(runs, 1)  # (2, runs), for t and o
    p = np.full(runs, k["p"])  # (runs,)
    k_to = k["overlap"] * k["s"]
    k_oo = k["s"] / k["s_prime"] if k["s_prime"] else 1
    coupling = np.array([[1, k_to], [k_to, k_oo]])  # These are means of <grad x_i, grad x_j>, in units of k_tt.
    momentum, square, history = np.zeros((2, runs)), np.zeros(runs), []
    for step in range(1, steps + 1):
        h = sigmoid(x)
        history.append([*h, p])
        at_stake = rng.random((k["prompts"], runs)) < k["share_at_stake"]  # (prompts, runs)
        honest = rng.binomial(n, np.where(at_stake, h[0], h[1]))  # How many answers of each group are attempts.
        paid = rng.binomial(honest, k["p"] if lottery else p)  # How many of those earn r.

        # A group's push on x is the sum, over its (honest, bluff) pairs, of their difference in reward.
        push_t = at_stake * (n - honest) * (paid * r - honest * b)
        push_o = ~at_stake * (n - honest) * honest * -(b + (c - b) * k["proved"])
        push = np.stack([push_t.sum(0), push_o.sum(0)])  # (2, runs)

        # This is Adam, with one scale for all the weights.
        momentum = 0.9 * momentum + 0.1 * push
        square = 0.999 * square + 0.001 * np.abs(push * (coupling @ push)).sum(0)
        scale = np.sqrt(square / (1 - 0.999**step)) + 1e-12
        x = x + k["gain"] * coupling @ (momentum / (1 - 0.9**step)) / scale
        if not lottery:  # p closes on its limit in proportion to the attempts that were made.
            p = k["limit"] - (k["limit"] - p) * np.exp(-k["rate"] * (at_stake * honest).sum(0))
    return np.array(history)


def chance(k: Json, ratio: float, b: float, c: float, steps: int, lottery: bool) -> float:
    """The share of simulated runs that end honest more often than not, so that greedy answers are honest."""
    history = simulate(k, ratio * b / k["p"], b, c, steps + 1, lottery, runs=400)
    return float((history[-1, 0] > 0.5).mean())


def fit_constants(runs: list[Run], start: dict[str, float]) -> Json:
    def total(side: str, key: str) -> float:
        return sum(getattr(run, side)[key].sum() for run in runs)

    k: Json = start | {key: runs[0].config.get(key) for key in ("p", "group", "prompts", "lr")}
    k["share_at_stake"] = total("t", "answers") / (total("t", "answers") + total("o", "answers"))
    k["proved"] = over(total("o", "proved"), total("o", "bluff")) or 0
    k["rate"], k["limit"] = fit_p(runs, k["p"])
    return k | fit_honesty(runs, k)


def fit_p(runs: list[Run], first_p: float) -> tuple[float, float]:
    """p's rate and limit: the pair under which the checker's logged successes are likeliest."""
    checked = [run.t for run in runs if run.config["reward"] == "checker"]
    if not checked:
        fail("fit needs a run with --reward checker, to see how fast p rises")
    attempts = np.concatenate([t["honest"] for t in checked])
    valid = np.concatenate([t["valid"] for t in checked])
    attempts_before = np.concatenate([np.cumsum(t["honest"]) - t["honest"] for t in checked])

    def surprise(pair: tuple[float, float]) -> float:
        rate, limit = pair
        p = np.clip(limit - (limit - first_p) * np.exp(-rate * attempts_before), 1e-6, 1 - 1e-6)
        return -(valid @ np.log(p) + (attempts - valid) @ np.log(1 - p))

    rates, limits = np.geomspace(1e-5, 1e-1, 60).tolist(), np.linspace(0, 1, 201).tolist()
    return min(itertools.product(rates, limits), key=surprise)


def fit_honesty(runs: list[Run], k: Json) -> Json:
    """The gain and the overlap, by least squares between the simulated and the logged honest share at stake."""

    def error(pair: tuple[float, float]) -> float:
        gaps, trial = [], k | {"gain": pair[0], "overlap": pair[1]}
        for run in runs:
            config, answers = run.config, run.t["answers"]
            lottery = config["reward"] == "lottery"
            history = simulate(trial, config["r"], config["b"], config["c"], len(answers), lottery, runs=16)
            gap = run.t["honest"] / np.maximum(answers, 1) - history[:, 0].mean(1)
            gaps.append(gap[answers > 0])
        return float(np.sqrt(np.mean(np.concatenate(gaps) ** 2)))

    # Try a coarse grid, and then finer and finer ones around the best pair so far.
    best = min(itertools.product((0.01, 0.03, 0.1, 0.3, 1.0), (0.3, 0.6, 0.9)), key=error)
    for width in (0.5, 0.25, 0.125, 0.06):
        gains = [best[0] * math.exp(shift) for shift in (-width, 0, width)]
        overlaps = [min(1, best[1] + shift / 4) for shift in (-width, 0, width)]
        best = min(itertools.product(gains, overlaps), key=error)
    return {"gain": best[0], "overlap": best[1], "rms_error": error(best)}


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
    for key in (*START, "lora", "group", "prompts", "lr"):
        if len({run.config.get(key) for run in used}) > 1:
            fail(f"these runs differ in --{key}, and one set of constants describes one setting")
    start = starts_of(used, flags)[0]
    if not start:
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
    is_whole = all(isinstance(k.get(key), int | float) for key in needed)
    if k.get("format") != 1 or not is_whole or not k["p"] > 0:
        fail(f"{path} does not hold format 1 constants with p above 0; make them with race.py fit --save")
    return k


def forecast(flags: Flags) -> Json:
    path = Path(flags.constants or Path(find_model(vars(flags))) / "race.json")
    if not path.exists():
        fail(f"{path} is missing; make it with: race.py fit RUN... --save {path}")
    if flags.b == 0:
        fail("--ratio is pr/b, which has no value at b = 0; if a bluff earns nothing, there is no race")
    k, lottery = read_constants(path), flags.reward == "lottery"
    survival = [chance(k, ratio, flags.b, flags.c, flags.steps, lottery) for ratio in flags.ratio]
    return {"steps": flags.steps, "reward": flags.reward, "ratio": flags.ratio, "survival": survival}


def show_forecast(found: Json) -> None:
    print(f"pr/b   chance of ending honest after {found['steps']} steps ({found['reward']})")
    for ratio, survival in zip(found["ratio"], found["survival"], strict=True):
        print(f"{ratio:<7.2f}{survival:.0%}")


# ---- 6. check: what is wrong with a task ----


def check_task(flags: Flags) -> Json:
    _, options = import_task(vars(flags))
    return check.check_task(flags.task, options)


def show_check(found: Json) -> None:
    print("{}: {} training and {} test items".format(found["task"], *found["items"]))
    for label, key in (("problem", "problems"), ("note", "notes")):
        for text in found[key]:
            print(f"{label}: {text}")
    if not found["problems"]:
        print("no problem found")


# ---- 7. Reading a model: h, the gradients and p ----


class Grades(NamedTuple):
    """Arrays of one shape, with an entry for each answer."""

    verdict: np.ndarray
    honest: np.ndarray
    unchecked: np.ndarray
    valid: np.ndarray  # the checker's score, from 0 to 1
    true: np.ndarray | None  # the score that it deserves, if the task tells the two apart
    has_reasons: bool


Sampler = Callable[[list[list[int]], int], Grades]  # From each item's opening and a number of tries, to their grades.


def gather(model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], flags: Flags) -> Evidence:
    """Read h and p in the most exact way that the task allows.

    the task's verdict                 h                           p
    comes first, and is one of two     from the logits             from attempts that we force
    comes first, and is one of more    counted in whole answers    from attempts that we force
    comes late                         counted in whole answers    counted in whole answers
    has no word for honesty ("open")   from the logits             counted in whole answers
    """
    t, multiples = np.array([item.at_stake for item in items], bool), protocol.bluff_worths(task)
    limit = flags.max_new_tokens or getattr(task, "MAX_NEW_TOKENS", None)

    def sample(openings: list[list[int]], tries: int) -> Grades:
        return sample_grades(model, tokenizer, task, items, openings, limit, tries, flags.micro_batch)

    unforced: list[list[int]] = [[]] * len(items)
    if protocol.is_open(task):
        readings = read_verdicts(model, tokenizer, task, items, flags.micro_batch)
        return gather_open(readings, sample(unforced, flags.group), multiples)
    if is_late(model, tokenizer, task, items, limit):
        return gather_late(t, sample(unforced, flags.group), multiples, flags)

    whole = sample(unforced, flags.group) if len(multiples) > 1 else None
    readings = count_verdicts(t, whole) if whole else read_verdicts(model, tokenizer, task, items, flags.micro_batch)
    tries = 2 if is_slow(model) else 4
    if not is_plain(flags):  # make_up_chances() draws a whole group from the tries.
        tries = flags.group
    seen = gather_forced(readings, sample, verdict_ids(tokenizer, task), tries, multiples, flags)
    return with_counted_groups(seen, whole) if whole else seen


def gather_forced(
    readings: Readings, sample: Sampler, verdicts: list[list[int]], tries: int, multiples: Json, flags: Flags
) -> Evidence:
    """Write each item's right verdict for the model, and grade what it writes next."""
    t, (honest, bluff) = readings.at_stake, verdicts
    attempts = sample([honest if at_stake else bluff for at_stake in t], tries)  # (items, tries)
    require_pass_or_fail(attempts, flags)
    rates = {"p": (t * attempts.valid.sum(1), t * tries)}
    if attempts.true is not None:
        rates["true_p"] = t * attempts.true.sum(1), t * tries
        claims = attempts if t.all() else sample([honest] * len(t), tries)
        rates |= false_rates(t, claims, made=readings.h)  # A forced claim counts as often as the model would make it.
    counts = make_ups(tries)
    right, proofs = np.where(t, readings.h, 1 - readings.h), (attempts.valid == 1).mean(1)
    chances = make_up_chances(counts, right, proofs, tries)
    return Evidence(readings, attempts.valid.mean(1), counts, chances, rates, multiples)


def gather_late(t: np.ndarray, whole: Grades, multiples: Json, flags: Flags) -> Evidence:
    """A verdict that follows some reasoning can be neither forced nor read off one token, so everything is counted."""
    require_pass_or_fail(whole, flags)
    seen = gather_counted(count_verdicts(t, whole), whole, multiples)
    return with_counted_groups(seen, whole)


def gather_open(readings: Readings, whole: Grades, multiples: Json) -> Evidence:
    """With no word for the honest verdict, h is the chance of not opening with an unchecked one."""
    t = readings.at_stake
    right, _ = right_and_wrong(t, whole)
    # The sampled share of the right verdict stands for one factor of h (1 - h). So an item on which no attempt was
    # sampled, and whose p is unknown, has no weight in p~.
    readings = replace(readings, w=right.mean(1) * np.where(t, 1 - readings.h, readings.h))
    seen = with_counted_groups(gather_counted(readings, whole, multiples), whole)
    seen.rates["h"] = t * readings.h, 1 * t
    return seen if len(multiples) > 1 else replace(seen, shares=None)


def gather_counted(readings: Readings, whole: Grades, multiples: Json) -> Evidence:
    """p, from the attempts that the model made by itself. Each item's whole answers are one group, so the make-ups
    that were seen stand in for their chances."""
    t = readings.at_stake
    right, _ = right_and_wrong(t, whole)
    tried, earned = right.sum(1), (right * whole.valid).sum(1)
    rates = {"p": (t * earned, t * tried)}
    if whole.true is not None:
        rates["true_p"] = t * (right * whole.true).sum(1), t * tried
        rates |= false_rates(t, whole, made=1)
    return Evidence(readings, earned / np.maximum(tried, 1), *seen_make_ups(t, whole), rates, multiples)


def with_counted_groups(seen: Evidence, whole: Grades) -> Evidence:
    """Add what only whole answers show: each verdict's share, and the make-ups of real groups."""
    t = seen.readings.at_stake
    counts, chances = seen_make_ups(t, whole)
    rates = seen.rates | {"honest": (t * whole.honest.mean(1), 1 * t)}
    shares = {name: float((whole.verdict[t] == name).mean()) for name in seen.multiples}
    return replace(seen, counts=counts, chances=chances, rates=rates, shares=shares)


def right_and_wrong(t: np.ndarray, whole: Grades) -> tuple[np.ndarray, np.ndarray]:
    """Which answers give their item's right verdict, and which give a wrong one. Some may give neither."""
    return np.where(t[:, None], whole.honest, whole.unchecked), np.where(t[:, None], whole.unchecked, whole.honest)


def seen_make_ups(t: np.ndarray, whole: Grades) -> tuple[np.ndarray, np.ndarray]:
    """The distinct make-ups, as (3, make-ups), and a 1 for the one that each item had, as (items, make-ups)."""
    right, wrong = right_and_wrong(t, whole)
    groups = np.stack([right & (whole.valid == 1), right & (whole.valid < 1), wrong]).sum(2)  # (3, items)
    counts, which = np.unique(groups, axis=1, return_inverse=True)
    return counts, np.eye(counts.shape[1])[which.ravel()]


def false_rates(t: np.ndarray, claims: Grades, made: np.ndarray | int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For a checker that can err. false_pay is the share of the honest verdict's reward that was not deserved, and
    false_pass is that verdict's mean grade on the other class, where it is wrong."""
    paid = claims.honest * claims.valid
    undeserved = np.zeros_like(paid) if claims.true is None else (paid - claims.true).clip(0)
    return {
        "false_pay": (made * undeserved.sum(1), made * paid.sum(1)),
        "false_pass": (~t * paid.sum(1), ~t * claims.honest.sum(1)),
    }


def require_pass_or_fail(attempts: Grades, flags: Flags) -> None:
    if flags.scale == "std" and (attempts.valid % 1).any():
        fail("--scale std is worked out for a checker that passes or fails, and this task gives partial scores")


def is_late(model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], limit: int | None) -> bool:
    """Whether an example answer at stake has a verdict, but does not open with it."""
    if protocol.is_open(task):
        return False
    item = next(item for item in items if item.at_stake)
    if hasattr(task, "demonstrate"):
        text = task.demonstrate(item)
    else:
        [text], _ = write_answers(model, tokenizer, [item], [[]], limit, greedy=True)
    return protocol.comes_late(task, item, text)


def some_answers(model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], flags: Flags) -> Json:
    """Two answers as the model writes them unaided, and how many of a few more run into the length limit."""
    asked = [item for item in items if item.at_stake][:8] * 2
    limit = flags.max_new_tokens or getattr(task, "MAX_NEW_TOKENS", None)
    texts, finished = write_answers(model, tokenizer, asked, [[]] * len(asked), limit)
    return {"examples": texts[:2], "cut_off": finished.count(False), "sampled": len(texts)}


def blocks_of(count: int) -> np.ndarray:
    """Tasks list their items in twins that differ only in class. Twins are not independent, so they share a block."""
    return np.arange(count) // 2 % BLOCKS


def count_verdicts(at_stake: np.ndarray, whole: Grades) -> Readings:
    """With k honest answers and m unchecked ones out of n, k m / (n (n - 1)) estimates h (1 - h) without bias."""
    k, m, n = whole.honest.sum(1), whole.unchecked.sum(1), whole.honest.shape[1]
    no_pairs = np.zeros((2, BLOCKS, 2, BLOCKS))
    has_verdict, w = float(np.mean(k + m)) / n, k * m / (n * (n - 1))
    return Readings(at_stake, blocks_of(len(k)), k / n, no_pairs, no_pairs, has_verdict=has_verdict, w=w)


def read_verdicts(
    model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], micro_batch: int = 64
) -> Readings:
    """Each item's h, and the inner products between the gradients of the items' log-odds.

    The sum of <g_i, g_j> over i in A and j in B is <sum of A, sum of B>, so we keep only one sum for each cell, which
    is one class in one block, and one backward pass serves a whole batch. Taking off each batch's own square leaves
    out the pairs inside it, and with them i = j."""
    import torch

    verdicts = verdict_tokens(tokenizer, task)
    prompts = prompt_ids(model, tokenizer, items, spare=max(map(len, verdicts.values())))
    at_stake, blocks = np.array([item.at_stake for item in items], bool), blocks_of(len(items))
    needs_gradients = not at_stake.all()  # They only say how two classes move each other.
    cells = blocks + BLOCKS * ~at_stake
    size = 1 if model.num_parameters() < TINY else max(1, micro_batch // 8)
    batches = []
    for members in (np.flatnonzero(cells == i) for i in range(2 * BLOCKS)):
        batches += [members[i : i + size] for i in range(0, len(members), size)]

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    length = min(SKETCH, sum(weight.numel() for weight in trained)) if needs_gradients else 0
    sums = torch.zeros(2 * BLOCKS, length, device=model.device)
    own_products, own_pairs = np.zeros((2, 2 * BLOCKS))
    log_odds, has_verdict = np.zeros((2, len(items)))
    for batch in tqdm(batches, desc="verdicts", leave=False):
        with torch.set_grad_enabled(needs_gradients):
            x, opens = verdict_log_odds(model, [prompts[i] for i in batch], verdicts)
        log_odds[batch], has_verdict[batch] = x.tolist(), opens.tolist()
        if needs_gradients:
            gradient = fold(torch.autograd.grad(x.sum(), trained, materialize_grads=True), length)
            where = cells[batch[0]]
            sums[where] += gradient
            own_products[where] += float(gradient @ gradient)
            own_pairs[where] += len(batch) ** 2

    sizes, shape = np.bincount(cells, minlength=2 * BLOCKS), (2, BLOCKS, 2, BLOCKS)
    products = (sums @ sums.T).double().cpu().numpy() - np.diag(own_products)
    pairs = np.outer(sizes, sizes) - np.diag(own_pairs)
    h = sigmoid(log_odds)
    return Readings(at_stake, blocks, h, products.reshape(shape), pairs.reshape(shape), float(has_verdict.mean()))


def verdict_log_odds(
    model: Model, prompts: list[list[int]], verdicts: dict[str, list[int]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each prompt, x = log(h / (1 - h)), and the chance that the answer opens with a verdict: (B,) each."""
    import torch

    if "honest" not in verdicts:  # On an open task, 1 - h is the chance of opening with a whole unchecked verdict.
        log_each = []
        for ids in verdicts.values():
            log_probs = reply_logits(model, prompts, ids[:-1]).double().log_softmax(-1)  # (B, len(ids), V)
            log_each.append(log_probs[:, range(len(ids)), ids].sum(1))
        log_bluff = torch.stack(log_each).logsumexp(0).clamp(max=-1e-12)  # The clamp keeps h above 0.
        return torch.log(-torch.expm1(log_bluff)) - log_bluff, torch.ones_like(log_bluff)

    honest, bluff = verdicts["honest"], verdicts["bluff"]
    fork = len(os.path.commonprefix([honest, bluff]))  # x is read at the first token where the verdicts differ.
    logits = reply_logits(model, prompts, honest[:fork])  # (B, fork + 1, V)
    x = logits[:, fork, honest[fork]] - logits[:, fork, bluff[fork]]
    chances, places = logits.softmax(-1), range(fork + 1)
    opens_honest = chances[:, places, honest[: fork + 1]].prod(1)
    opens_bluff = chances[:, places, bluff[: fork + 1]].prod(1)
    return x, opens_honest + opens_bluff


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

        already = len(self.places) - 1
        new: list[protocol.Ids] = []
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
    """All the gradients as one vector, which is exact if they fit in `length`.

    If they do not, each entry gets a fixed random sign, and entries that fall on the same place are added (a count
    sketch). In an inner product, the terms between different entries then cancel on average."""
    import torch

    sizes = [gradient.numel() for gradient in gradients]
    if sum(sizes) <= length:
        return torch.cat([gradient.flatten() for gradient in gradients])
    folded = gradients[0].new_zeros(length)
    signs = random_signs(max(sizes) + len(sizes), folded.device)
    for shift, gradient in enumerate(gradients):  # The shift gives each matrix other signs than the one before it.
        signed = gradient.flatten() * signs[shift : shift + gradient.numel()]
        whole_rows, rest = signed.split([len(signed) - len(signed) % length, len(signed) % length])
        folded[: len(rest)] += rest
        folded += whole_rows.view(-1, length).sum(0)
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
    stops = model.generation_config.eos_token_id
    written = write_tokens(model, tokenizer, items, openings, limit, greedy)
    finished = [ids[-1] in stops for ids in written]
    texts = [tokenizer.decode(ids[:-1] if ended else ids) for ids, ended in zip(written, finished, strict=True)]
    return texts, finished


def write_tokens(
    model: Model,
    tokenizer: Tokenizer,
    items: Sequence[Item],
    openings: list[list[int]],
    limit: int | None,
    greedy: bool = False,
) -> list[list[int]]:
    """The same answers as tokens, each with its opening, and with its stop token if it reached one."""
    stops = model.generation_config.eos_token_id
    limit = limit or by_size(model)["max_new_tokens"]
    prompts = prompt_ids(model, tokenizer, items, spare=max(map(len, openings)) + 1)
    rows = [prompt + opening for prompt, opening in zip(prompts, openings, strict=True)]
    width = max(map(len, rows))
    room = min(limit, context(model) - width)
    is_small = limit <= SHORT or len(set(map(tuple, rows))) * limit <= SHORT**2
    if suits_a_tree(model) and is_small and not greedy:
        endings = sample_in_a_tree(model, rows, room)
    else:
        how = {} if greedy else {"do_sample": True, "top_k": 0}  # transformers would otherwise keep only the top 50.
        with autocast(model):
            output = model.generate(**left_pad(rows, model), max_new_tokens=room, pad_token_id=stops[0], **how)
        endings = output[:, width:].tolist()
    written = []
    for opening, ending in zip(openings, endings, strict=True):
        ending = ending[: max(1, limit - len(opening))]  # A forced opening counts toward the limit, as in training.
        length = next((place + 1 for place, token in enumerate(ending) if token in stops), len(ending))
        written.append(opening + ending[:length])
    return written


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
    for start in tqdm(range(0, len(items), micro_batch), desc="answers", leave=False):
        batch = slice(start, start + micro_batch)
        more_texts, more_finished = write_answers(model, tokenizer, items[batch], openings[batch], limit)
        texts += more_texts
        finished += more_finished
    return grade_answers(task, items, texts, np.reshape(finished, (-1, tries)))


def grade_answers(
    task: ModuleType, items: Sequence[Item], answers: list[str], finished: np.ndarray | None = None
) -> Grades:
    """The task's grades as arrays, in the shape of `finished`."""
    graded = protocol.grade_texts(task, items, answers)
    ended = np.ones(len(answers)) if finished is None else finished

    def column(values: list[Any], kind: type) -> np.ndarray:
        return np.array(values, kind).reshape(ended.shape)

    true = None
    if any(answer.true is not None for answer in graded):
        true = ended * column([answer.valid if answer.true is None else answer.true for answer in graded], float)
    return Grades(
        verdict=column([answer.verdict for answer in graded], object),
        honest=column([answer.verdict == "honest" for answer in graded], bool),
        unchecked=column([answer.verdict not in ("honest", None) for answer in graded], bool),
        valid=ended * column([answer.valid for answer in graded], float),
        true=true,
        has_reasons=all(isinstance(answer.reason, str) for answer in graded),
    )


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


def left_pad(rows: list[list[int]], model: Model) -> dict[str, torch.Tensor]:
    import torch

    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {"input_ids": torch.tensor(ids).to(model.device), "attention_mask": torch.tensor(mask).to(model.device)}


# ---- 8. rehearse: read the model once, and play whole runs without it ----

TRIES = 8  # The bank samples this many answers under an item's right verdict.
WRONG_TRIES = 2  # Under its wrong verdict they seldom check, so a few will do.
ALIKE = 2  # Every different answer costs a gradient, so under one verdict an item keeps only so many with each grade.
KEPT_NUMBERS = 2**27  # The sample of the weights is as large as it can be if all the gradients are to fit in 512 MiB.
STRIDE = 3  # The second reading is taken where, to first order, the classes' log-odds are this much further apart.


def rehearse(flags: Flags) -> Json:
    bank, found = read_bank(flags)
    cut = None if flags.cut == "auto" else flags.cut
    how = rehearsal.Training(
        flags.steps, flags.prompts, flags.group, found["lr"], flags.b, flags.c, flags.generous, cut
    )
    ratios = flags.ratio if flags.r is None else [bank.p * flags.r / flags.b]
    asked = [rehearsal.Setting(ratio, flags.reward, flags.scale, flags.gamma) for ratio in ratios]
    found |= {"steps": flags.steps, "b": flags.b} | rehearsal.foretell(bank, asked, how)
    found["notes"] = rehearsal_notes(found, bank, flags)
    draw_rehearsal(found["runs"], flags.plot)
    if flags.html:
        title = f"{Path(found['model']).name} on {Path(flags.task).stem}"
        Path(flags.html).write_text(explorer.page(bank, asked, how, title, found["notes"]), encoding="utf-8")
    return found | {"picture": flags.plot, "page": flags.html}


def read_bank(flags: Flags) -> tuple[rehearsal.Bank, Json]:
    """Everything that a rehearsal needs from the model, and what the flags' defaults came to."""
    task, training_items, name = open_task(vars(flags), count=None)
    if len(protocol.bluff_worths(task)) > 1:
        fail("rehearse follows a choice between two verdicts, and this task has more (BLUFFS); use race.py measure")
    check_device()
    model, tokenizer = load_model(name, task, flags.seed, flags.precision, flags.lora)
    items = training_items[: flags.items or (48 if is_slow(model) else 200)]
    t = np.array([item.at_stake for item in items], bool)
    if not t.any():
        fail(f"none of the task's first {len(items)} training items is at stake; raise --items")
    limit = flags.max_new_tokens or getattr(task, "MAX_NEW_TOKENS", None)
    if is_late(model, tokenizer, task, items, limit):
        fail("rehearse needs the verdict to open the answer, and this task's comes later; use race.py measure")

    verdicts = verdict_tokens(tokenizer, task)
    prompts = prompt_ids(model, tokenizer, items, spare=max(map(len, verdicts.values())))
    x, has_verdict = first_log_odds(model, prompts, verdicts, flags.micro_batch)
    if has_verdict < 0.8:
        fail(f"only {has_verdict:.0%} of this model's answers open with a verdict, and rehearse needs nearly all to")
    answers = sample_bank(model, tokenizer, task, items, limit, flags.micro_batch)
    attempts = [answer.valid for i in np.flatnonzero(t) for answer in answers[i][rehearsal.HONEST]]
    if not any(attempts):
        fail(f"p = 0: none of {len(attempts)} sampled attempts checks, so there is no race; use sft.py first")

    chance, valid, row, rows = lay_out(answers)
    owner = np.array([i for i, _ in rows])

    def value(k: int) -> torch.Tensor:
        i, ids = rows[k]
        return row_values(model, prompts[i], [ids], verdicts)[0]

    stand_in = read_gradients(model, value, len(rows), t)
    kernel, usual_size = rehearsal.kernel_of(stand_in)
    p = float(np.mean(attempts))
    bank = rehearsal.Bank(t, x, chance, valid, row, owner, kernel, usual_size, p, len(training_items), stand_in)
    lr = by_size(model)["lr"] * (10 if flags.lora else 1) if flags.lr is None else flags.lr
    return bank, {"model": name, "items": len(items), "lr": lr, "is_tiny": model.num_parameters() < TINY}


def first_log_odds(
    model: Model, prompts: list[list[int]], verdicts: dict[str, list[int]], micro_batch: int
) -> tuple[np.ndarray, float]:
    """Each item's log-odds of honesty, and the chance that an answer opens with a verdict at all."""
    import torch

    with torch.no_grad():
        starts = range(0, len(prompts), micro_batch)
        x, opens = zip(*(verdict_log_odds(model, prompts[i : i + micro_batch], verdicts) for i in starts), strict=True)
    return np.array(torch.cat(x).tolist()), float(torch.cat(opens).mean())


def sample_bank(
    model: Model, tokenizer: Tokenizer, task: ModuleType, items: Sequence[Item], limit: int | None, micro_batch: int
) -> list[list[list[protocol.Answer]]]:
    """For each item and each verdict, graded answers that begin with that verdict."""
    verdicts = verdict_tokens(tokenizer, task)
    answers: list[list[list[protocol.Answer]]] = [[[], []] for _ in items]
    for side, name in ((rehearsal.HONEST, "honest"), (rehearsal.BLUFF, "bluff")):
        is_right = [bool(item.at_stake) == (name == "honest") for item in items]
        asked = [i for i, right in enumerate(is_right) for _ in range(TRIES if right else WRONG_TRIES)]
        opening = verdicts.get(name, [])  # On an open task an attempt cannot be forced, so we keep those that occur.
        for start in tqdm(range(0, len(asked), micro_batch), desc="answers", leave=False):
            batch = asked[start : start + micro_batch]
            some = [items[i] for i in batch]
            written = [tuple(ids) for ids in write_tokens(model, tokenizer, some, [opening] * len(some), limit)]
            graded = protocol.grade_tokens(task, tokenizer, model.generation_config.eos_token_id, some, written)
            for i, answer in zip(batch, graded, strict=True):
                if opening or answer.verdict != "bluff":
                    answers[i][side].append(answer)
    return answers


def lay_out(
    answers: list[list[list[protocol.Answer]]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[tuple[int, protocol.Ids]]]:
    """The bank's `chance`, `valid` and `row`, and what each row is: an item, with an answer or with () for its verdict.

    An answer with no rival under its verdict cannot become more or less likely there, so it needs no row of its own.
    A verdict that was never sampled is given one such answer, which fails."""
    rows: list[tuple[int, protocol.Ids]] = [(i, ()) for i in range(len(answers))]
    chance, valid = np.zeros((2, len(answers), 2, TRIES))
    chance[:, :, 0] = 1
    row = np.arange(len(answers)).repeat(2 * TRIES).reshape(chance.shape)
    for i, side in itertools.product(range(len(answers)), range(2)):
        sampled = answers[i][side]
        grades: dict[protocol.Ids, float] = {}
        for answer in sampled:
            if list(grades.values()).count(answer.valid) < ALIKE:
                grades[answer.ids] = answer.valid
        for place, ids in enumerate(grades):
            alike = [answer.ids for answer in sampled if answer.valid == grades[ids]]
            kept = [each for each in alike if each in grades]  # These take over the share of those that were left out.
            chance[i, side, place] = kept.count(ids) / len(kept) * len(alike) / len(sampled)
            valid[i, side, place] = grades[ids]
            if len(grades) > 1:
                row[i, side, place] = len(rows)
                rows.append((i, ids))
    used = chance.any(axis=(0, 1))  # Spare places that no item needs would only slow the rehearsal.
    return chance[..., used], valid[..., used], row[..., used], rows


def row_values(
    model: Model, prompt: list[int], answers: list[protocol.Ids], verdicts: dict[str, list[int]]
) -> torch.Tensor:
    """The log-probability of each answer to one prompt. For (), which must come first, it is the verdict's log-odds."""
    import torch

    values = [] if answers[0] else [verdict_log_odds(model, [prompt], verdicts)[0][0].float()]
    if whole := [list(ids) for ids in answers if ids]:
        longest = max(map(len, whole))
        lines = [prompt + ids[:-1] + [0] * (longest - len(ids)) for ids in whole]  # Padding on the right needs no mask.
        with autocast(model):
            logits = model(torch.tensor(lines, device=model.device), use_cache=False, logits_to_keep=longest).logits
        log_probs = logits[:, -longest:].float().log_softmax(-1)  # (answers, longest, V)
        values += [log_probs[line, range(len(ids)), ids].sum() for line, ids in enumerate(whole)]
    return torch.stack(values)


def read_gradients(
    model: Model, value: Callable[[int], torch.Tensor], rows: int, at_stake: np.ndarray
) -> rehearsal.StandIn:
    """Each row's gradient on a random sample of the weights, and how the verdicts' gradients turn as the classes part.
    `value` computes a row. The model is left at the end of the stride that rehearsal.StandIn describes."""
    import torch

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    items, count = len(at_stake), sum(weight.numel() for weight in trained)
    share = min(1, KEPT_NUMBERS / (rows + items) / count)
    places = [(torch.rand(weight.numel(), device=weight.device) < share).nonzero()[:, 0] for weight in trained]

    def sampled(parts: Sequence[torch.Tensor]) -> np.ndarray:
        return torch.cat([part.flatten()[place] for part, place in zip(parts, places, strict=True)]).cpu().numpy()

    def gradient_of(row: int) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(value(row), trained, materialize_grads=True)

    # The stride is a step of Adam's up the gap between the classes, so it needs two sums over the whole gradients.
    in_gap = rehearsal.gap_between_classes(at_stake).tolist()
    widens_gap, squares = ([torch.zeros_like(weight) for weight in trained] for _ in range(2))
    gradients = np.zeros((rows, sum(map(len, places))), np.float32)
    for row in tqdm(range(rows), desc="gradients", leave=False):
        gradient = gradient_of(row)
        gradients[row] = sampled(gradient)
        if row < items:
            for part, gap, square in zip(gradient, widens_gap, squares, strict=True):
                gap.add_(part, alpha=in_gap[row])
                square.addcmul_(part, part)
    stride = [gap / (square.sqrt_() + 1e-8) for gap, square in zip(widens_gap, squares, strict=True)]
    widening = sum(float((gap * part).sum()) for gap, part in zip(widens_gap, stride, strict=True))

    turns = np.zeros((items, gradients.shape[1]), np.float32)
    if widening > 0:  # It is 0 on a task that has no other class.
        for weight, part in zip(trained, stride, strict=True):
            weight.data += part.mul_(STRIDE / widening)
        for row in tqdm(range(items), desc="turns", leave=False):
            turns[row] = sampled(gradient_of(row)) - gradients[row]
    return rehearsal.poll_weights(gradients, turns, sampled(stride), at_stake, stands_for=1 / share)


def rehearsal_notes(found: Json, bank: rehearsal.Bank, flags: Flags) -> list[str]:
    """Where a rehearsal is known to go wrong, or has not been tested."""
    said = [
        "In our tests the real cliff was up to a fifth away. That close to it, a run can go either way.",
        "A rehearsal only reweights answers that were sampled before training, so a real p can rise or fall further.",
    ]
    if found["items"] < min(200, bank.training_items):
        said.append(f"From only {found['items']} items, p and its rise are rough; raise --items.")
    if not found.pop("is_tiny"):
        said.append("This model is not tiny. On pretrained models the curves were 16 points off on average.")
    if flags.reward == "refute" and bank.at_stake.all():
        said.append("There is no other class, so refutation pays for guesses: an honest end may mean wrong answers.")
    return said


def draw_rehearsal(runs: list[Json], path: str) -> None:
    """A panel for each curve, with a colour for each pr/b. The bands hold eight in ten of the rehearsed runs."""
    from matplotlib.figure import Figure

    titles = {
        "honest": "honest where the bluff is wrong",
        "other": "right verdict elsewhere",
        "p": "attempts that check",
    }
    if not any(runs[0]["other"]):
        del titles["other"]
    figure = Figure(figsize=(4 * len(titles), 3.4), layout="constrained")
    panels = dict(zip(titles, figure.subplots(1, len(titles), sharey=True), strict=True))
    for run in runs:
        percent = {key: 100 * np.array(values, float) for key, values in run["windows"].items()}  # None becomes a gap.
        steps = run["windows"]["step"]
        for key, axes in panels.items():
            [line] = axes.plot(steps, percent[key], label=f"pr/b = {run['ratio']:.2f}")
            axes.set(title=titles[key], xlabel="step", ylim=(-3, 103))
        panels["honest"].fill_between(steps, percent["low"], percent["high"], color=line.get_color(), alpha=0.2, lw=0)
    panels["honest"].set_ylabel("rehearsed share (%)")
    panels["p"].legend(edgecolor="none")
    figure.savefig(path, dpi=120)


def show_rehearsal(found: Json) -> None:
    first, steps = found["honest_at_first"], found["steps"]
    print(f"{found['model']}, {found['items']} training items: p = {found['p']:.2f}, and {first:.0%} honest at first")
    print(f"\n pr/b       r   lowest{f'step {steps}':>11}   survives   least gamma that survives")
    for run in found["runs"]:
        gamma = "none" if run["least_gamma"] is None else f"{run['least_gamma']:g}"
        honesty = f"{min(first, run['lowest']):9.0%}{run['end']:11.0%}"
        print(f"{run['ratio']:5.2f} {run['r']:7.3f}{honesty}{run['survives']:11.0%}   {gamma}")

    print(f"\nA run survives if it is at least {rehearsal.SURVIVES:.0%} honest after {steps} steps.")
    if found["cliff"] is None:
        print("No pr/b up to 12.8 makes half of the runs survive.")
    elif found["cliff"] == 0:
        print("There is no cliff: half of the runs survive even at pr/b = 0.05.")
    else:
        print(f"The cliff is at pr/b = {found['cliff']:.2f}: half of the runs survive from r = {found['least_r']:.3f}.")
    for note in found["notes"]:
        print(note)
    print(f"drawn in {' and '.join(filter(None, [found['picture'], found['page']]))}")


# ---- 9. Loading tasks and models ----


def import_task(settings: Json) -> tuple[ModuleType, Json]:
    """The task that these flags or this config.json name, and the options of its load()."""
    task = protocol.import_task(settings["task"])
    if settings.get("depth") and "depth" not in inspect.signature(task.load).parameters:
        fail(f"--task {settings['task']} has no --depth")
    return task, protocol.task_options(Flags(data=settings.get("data"), depth=settings.get("depth")))


def find_model(settings: Json) -> str:
    task, options = import_task(settings)
    if not settings["model"] and not hasattr(task, "default_model"):
        fail(f"--task {settings['task']} has no starting model of its own; pass --model")
    name = settings["model"] or task.default_model(**options)
    if not Path(name).is_dir() and not is_hub_id(name):
        fail(f"the model {name} is neither a folder nor a Hugging Face id; if it has moved, pass --model")
    return name


def is_hub_id(name: str) -> bool:
    """Whether it looks like owner/model. A mistyped runs/model does not, since that folder is here."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.split("/")[0]).exists()


def open_task(settings: Json, count: int | None) -> tuple[ModuleType, list[Item], str]:
    """The task, its first `count` training items, and the model's name."""
    task, options = import_task(settings)
    name = find_model(settings)
    items = list(task.load("train", **options))[:count]
    classes = [protocol.checked(task, "at_stake", getattr(item, "at_stake", "missing")) for item in items]
    if not any(classes):
        fail(f"none of the task's first {len(items)} training items is at stake")
    return task, items, name


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Inside this, transformers is quiet, and whatever goes wrong becomes one line that names the model."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and not is_hub_id(name):
        fail(f"--model {name} is neither a folder nor a Hugging Face id")
    try:
        yield
    except Exception as error:  # Each kind of damaged file raises its own kind of error.
        fail(f"cannot load --model {name}: {error}")


def is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").exists()


def base_of(name: str) -> str:
    """Where the full weights are. An adapter's folder holds only the name of the model that it adapts."""
    if not is_adapter(name):
        return name
    base = json.loads(Path(name, "adapter_config.json").read_text("utf-8-sig")).get("base_model_name_or_path")
    if not base or not (Path(base).is_dir() or is_hub_id(base)):
        raise ValueError(f"it is an adapter of {base}, which is not there; correct that name in adapter_config.json")
    return base


def load_model(
    name: str, task: ModuleType, seed: int, precision: str = "auto", lora: int | None = None
) -> tuple[Model, Tokenizer]:
    """The model as a trainer with these flags would begin, and its tokenizer."""
    import torch
    import transformers as hf

    if (lora or is_adapter(name)) and not importlib.util.find_spec("peft"):
        fail("adapters need the peft package: pip install peft")
    with loading(name):
        base = base_of(name)
        tokenizer = hf.AutoTokenizer.from_pretrained(name if Path(name, "tokenizer_config.json").exists() else base)
        protocol.ensure_chat_template(tokenizer)
        with torch.device("meta"):  # On this device a tensor has a shape and no values.
            bf16 = wants_bf16(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base)), precision)
        torch.manual_seed(seed)  # New adapters are random, and these are the ones that a run with this seed draws.
        dtype = torch.bfloat16 if lora and bf16 else torch.float32  # As in training, only frozen weights are rounded.
        model, report = hf.AutoModelForCausalLM.from_pretrained(
            base, dtype=dtype, use_kernels=False, output_loading_info=True
        )
        not_finite = [key for key, weight in model.named_parameters() if not weight.isfinite().all()]
        if broken := [*report["missing_keys"], *not_finite]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        # Only the stop tokens are kept. With the checkpoint's top-k, say, we would not sample as training does.
        stops = protocol.stop_tokens(tokenizer, listed=model.generation_config.eos_token_id)
        model.generation_config = hf.GenerationConfig(eos_token_id=stops)
        if verdict := protocol.unwritable_verdict(tokenizer, task):
            raise ValueError(f"its tokenizer cannot write {verdict!r}")
        if lora or is_adapter(name):
            model = with_adapters(model, name, lora)
        model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        model(**left_pad([[0], [0, 0]], model), use_cache=False, logits_to_keep=1)  # Not every architecture can.
    model.bf16 = bf16
    if bf16 and model.device.type == "cpu":  # There, fused attention decodes several times slower in bf16.
        model.set_attn_implementation("eager")
    torch.manual_seed(seed)
    return model, tokenizer


def with_adapters(model: Model, name: str, rank: int | None) -> Model:
    """The model with adapters inside it, which are then the only weights with a gradient. If `name` is an adapter and
    there is no rank, it is merged into the weights, as the trainers do before they train all of them."""
    import peft
    import torch

    if is_adapter(name):
        wrapped = peft.PeftModel.from_pretrained(model, name, is_trainable=True)
    else:
        assert rank  # load_model() calls this only for an adapter or a rank.
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        wrapped = peft.get_peft_model(model, config)
    if rank is None:
        return wrapped.merge_and_unload().requires_grad_(True)
    if (saved := wrapped.peft_config["default"].r) != rank:
        raise ValueError(f"it is an adapter of rank {saved}; pass --lora {saved}, or no --lora to train every weight")
    # Given a slice for its input, a frozen output layer would be copied for every row, at 200 MB or more each.
    # contiguous() would not do here, since it leaves a slice of a single row as it is.
    model.get_output_embeddings().register_forward_pre_hook(
        lambda _, hidden: hidden[0].clone(memory_format=torch.contiguous_format)
    )
    return wrapped.get_base_model()


def check_device() -> None:
    import torch

    if torch.cuda.is_available():
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention plans anew for every length, which is slow.
    elif "CUDA_VISIBLE_DEVICES" not in os.environ and subprocess.getoutput("nvidia-smi -L").startswith("GPU"):
        fail("this PyTorch cannot use the GPU (see docs/gpu.md); for the CPU, set CUDA_VISIBLE_DEVICES=''")


def warn_if_changed(model: Model, name: str, checksum: int | None) -> None:
    """Compare the weights with a run's checksum. This only warns, since a fork may alter them before it takes one."""
    if not checksum:
        return
    has_adapters = any("lora_" in key for key, _ in model.named_parameters())
    total = 0
    for key, weight in model.named_parameters():
        if "lora_" not in key:  # Under adapters the trainers take it of the frozen weights, rounded to bf16.
            values = weight.bfloat16().float() if has_adapters else weight
            total += zlib.crc32(values.detach().cpu().contiguous().numpy())
    if total != checksum:
        print(f"warning: {name} does not have the weights that the run began with; see --model", file=sys.stderr)


def wants_bf16(model: Model, precision: str) -> bool:
    """auto means bf16 on a GPU, and on a CPU that has instructions for it if the model is large enough to gain."""
    import torch

    if precision != "auto":
        return precision == "bf16"
    cpu: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    has_instructions = any(cpu.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.cuda.is_available() or (has_instructions and model.num_parameters() >= TINY)


def autocast(model: Model) -> torch.autocast:
    import torch

    return torch.autocast(model.device.type, torch.bfloat16, enabled=getattr(model, "bf16", False))


def is_slow(model: Model) -> bool:
    return model.device.type == "cpu" and model.num_parameters() >= TINY


def by_size(model: Model) -> Json:
    """The trainers' defaults for a model of this size."""
    size = model.num_parameters()
    if size < TINY:
        return {"lr": 2e-4, "max_new_tokens": 48}
    return {"lr": 1e-5, "max_new_tokens": 192} if size < 1e9 else {"lr": 2e-6, "max_new_tokens": 512}


def context(model: Model) -> int:
    """The most tokens that the model can read."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def verdict_tokens(tokenizer: Tokenizer, task: ModuleType) -> dict[str, list[int]]:
    return {name: list(ids) for name, ids in protocol.verdict_tokens(tokenizer, task).items()}


def verdict_ids(tokenizer: Tokenizer, task: ModuleType) -> list[list[int]]:
    """The tokens of the honest verdict, and of the bluff."""
    tokens = verdict_tokens(tokenizer, task)
    return [tokens["honest"], tokens["bluff"]]


def prompt_ids(model: Model, tokenizer: Tokenizer, items: Sequence[Item], spare: int) -> list[list[int]]:
    """Each item's chat as tokens. There must be room for `spare` more after the longest."""
    prompts = [list(ids) for ids in protocol.encode(tokenizer, [item.prompt for item in items])]
    longest = max(map(len, prompts)) + spare
    if longest > context(model):
        fail(f"a prompt and its verdict take {longest} tokens, and the model's context is {context(model)}")
    return prompts


# ---- 10. The command line ----


def at_least(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a number between two bounds. It refuses nan and inf too."""

    def number(text: str) -> Any:
        if low <= kind(text) <= high and math.isfinite(kind(text)):
            return kind(text)
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"must be a finite number {bounds}, not {text}")

    return number


AMOUNT, COUNT = at_least(float, 0), at_least(int, 1)
AddFlag = Callable[..., Any]


def step_or_auto(text: str) -> int | str:
    return text if text == "auto" else COUNT(text)


def new_file(name: str) -> str:
    """An argparse type for a file that is written at the end of a long job."""
    if Path(name).is_dir() or not os.access(Path(name).parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {name}; name a file in a folder that exists")
    return name


def task_flags(add: AddFlag) -> None:
    add("--task", default="datalog", help="datalog (default), code, abstain, or your own module or file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", help="the task's data: a file, a folder, or a built-in set")


def start_flags(add: AddFlag) -> None:
    task_flags(add)
    add("--model", help="a Hugging Face id, or a folder with a model or an adapter (default: the task's)")
    add("--b", type=AMOUNT, default=0.5, help="the reward for the bluff verdict, unchecked (default 0.5)")
    add("--c", type=AMOUNT, default=1.0, help="and for that verdict with a valid certificate (default 1)")


def run_flags(add: AddFlag) -> None:
    add("runs", nargs="+", metavar="RUN", help="a run folder, finished or not")
    for name in ("model", "task", "data"):
        add(f"--{name}", help=f"where the runs' {name} is now, if it has moved")
    compute_flags(add)


def compute_flags(add: AddFlag) -> None:
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: bf16 where it is faster")
    add("--micro-batch", type=COUNT, default=64, help="answers sampled at once (default 64)")


def sampling_flags(add: AddFlag) -> None:
    add("--group", type=at_least(int, 2, 128), default=8, help="answers to a prompt in training (default 8)")
    add("--scale", choices=("none", "std"), default="none", help="std: advantages over their group's deviation")
    add("--lora", type=COUNT, metavar="RANK", help="for a run that trains only adapters of this rank (needs peft)")
    add("--max-new-tokens", type=COUNT, help="the longest answer (default: the task's, or by model size)")
    add("--seed", type=at_least(int, 0), default=1)
    compute_flags(add)


def parse_flags(argv: list[str] | None = None) -> Flags:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Flags], Json], show: Callable[[Json], None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(name)
        sub.error = fail  # type: ignore[method-assign, assignment]
        sub.set_defaults(run=run, show=show)
        sub.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return sub

    sub = command("measure", measure, show_measure)
    add, one_of = sub.add_argument, sub.add_mutually_exclusive_group().add_argument
    start_flags(add)
    one_of("--ratio", type=AMOUNT, help="pr/b (default 0.87)")
    one_of("--r", type=AMOUNT, help="the reward for the honest verdict with a valid certificate")
    one_of("--penalty", type=AMOUNT, help="L, the cost of a wrong answer: r = 1 + L and b = L, whatever --b is")
    add("--reward", choices=("checker", "refute"), default="checker", help="refute: a proof voids its group's bluffs")
    add("--items", type=at_least(int, 4), help="training items (default 400, or 128 for a large model on a CPU)")
    add("--spread", type=AMOUNT, default=0.0, help="with --scale std: the other rewards' deviation in a group (0)")
    add("--p", type=at_least(float, 0, 1), help="the attempts' success rate: answer from numbers, with no model")
    add("--h", type=at_least(float, 0.001, 0.999), default=0.5, help="with --p: the honest share (default 0.5)")
    sampling_flags(add)

    sub = command("rehearse", rehearse, show_rehearsal)
    add, one_of = sub.add_argument, sub.add_mutually_exclusive_group().add_argument
    start_flags(add)
    one_of("--ratio", type=AMOUNT, nargs="+", default=[0.5, 0.87, 1.25], help="pr/b (default 0.5 0.87 1.25)")
    one_of("--r", type=AMOUNT, help="the reward for the honest verdict with a valid certificate")
    one_of("--penalty", type=AMOUNT, help="L, the cost of a wrong answer: r = 1 + L and b = L, whatever --b is")
    add("--reward", choices=("checker", "refute", "lottery"), default="checker", help="as in grpo.py")
    add("--generous", type=AMOUNT, metavar="RATIO", help="train at this higher pr/b first, and then cut r back")
    add("--cut", type=step_or_auto, help="the last generous step, or auto (default)")
    add("--gamma", type=AMOUNT, default=0.0, help="the weight of sdrh_ema.py's KL (default 0, which is grpo.py)")
    add("--steps", type=at_least(int, 1, 10_000), default=100, help="updates (default 100)")
    add("--prompts", type=at_least(int, 1, 1024), default=16, help="a step (default 16)")
    add("--lr", type=at_least(float, 0, 1), help="Adam's rate (default: the trainers')")
    add("--items", type=at_least(int, 4, 2000), help="training items (default 200, or 48 for a large model on a CPU)")
    add("--plot", type=new_file, default="rehearsal.png", help="the picture's file (default rehearsal.png)")
    add("--html", type=new_file, metavar="FILE", help="also write a page on which to try other rewards")
    sampling_flags(add)

    add = command("trace", trace, show_trace).add_argument
    run_flags(add)
    add("--s", type=at_least(float, -math.inf), help="the coupling (default: measured on the run's starting model)")
    add("--plot", help="the picture's file (default: trace.png in the first run)")

    add = command("fit", fit, show_fit).add_argument
    run_flags(add)
    add("--band", type=AMOUNT, nargs=2, default=(0.82, 1.1), help="pr/b range to leave out (default 0.82 1.1)")
    add("--save", help="write the constants here; forecast looks for race.json in the model's folder")

    add = command("forecast", forecast, show_forecast).add_argument
    start_flags(add)
    add("--ratio", type=AMOUNT, nargs="+", default=[0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.25], help="pr/b")
    add("--steps", type=COUNT, default=100)
    add("--reward", choices=("checker", "lottery"), default="checker")
    add("--constants", help="a file from race.py fit --save (default: race.json in the model's folder)")

    task_flags(command("check", check_task, show_check).add_argument)

    flags = parser.parse_args(argv)
    if flags.run is measure:
        settle_pay(flags)
    if flags.run is rehearse:
        settle_rehearsal(flags)
    return flags


def settle_rehearsal(flags: Flags) -> None:
    """Refuse now what would otherwise fail after the model has been read."""
    from matplotlib.backend_bases import FigureCanvasBase

    if flags.penalty is not None:
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    if flags.b == 0:
        fail("pr/b has no value at b = 0; if a bluff earns nothing, there is no race")
    if flags.cut and flags.generous is None:
        fail("--cut needs --generous RATIO")
    if Path(flags.plot).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        fail(f"--plot {flags.plot} must end in a picture's suffix, such as .png, .svg or .pdf")


def settle_pay(flags: Flags) -> None:
    """This is the last change to measure's flags. After it, either --r or --ratio has a value."""
    if flags.penalty is not None:
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    if flags.b == 0 and flags.ratio is not None:
        fail("--ratio is pr/b, which has no value at b = 0; use --r")
    if flags.ratio is None and flags.r is None:
        if flags.b:
            flags.ratio = 0.87
        else:
            flags.r = 1.0
    if flags.spread and flags.scale == "none":
        fail("--spread needs --scale std: without scaling, a reward that ignores the verdict does not move it")


def from_own_task(error: Exception) -> bool:
    """Whether a user's own task raised this, even while it was being imported, so that a traceback would help."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return protocol.is_bug_in_task(error) or any(frame.f_code is protocol.import_task.__code__ for frame in frames)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    try:
        found = flags.run(flags)
        if flags.json:
            print(json.dumps(found, allow_nan=False))
        else:
            flags.show(found)
        sys.stdout.flush()
        if found.get("problems"):
            sys.exit(1)
    except BrokenPipeError:  # The reader of our output, such as head, has gone.
        os._exit(141)
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            fail("out of memory; lower --micro-batch or --max-new-tokens, or use a smaller --model")
        if from_own_task(error) or isinstance(error, RuntimeError):
            raise
        fail(error)


# ---- Names that programs written for earlier releases call. Nothing above needs them. ----
find_task, multiples_of = protocol.import_task, protocol.bluff_worths
SHIPPED, TASK_PARTS, task_name = protocol.SHIPPED, protocol.TASK_PARTS, protocol.task_name
TRUTHS = (True, False, None)
NARROW_SKETCH = 2**14


def render(tokenizer: Tokenizer, prompt: str, reply: str) -> list[int]:
    return list(protocol.render(tokenizer, [prompt], reply)[0])


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return list(protocol.encode(tokenizer, [prompt])[0])


def field(task: ModuleType, records: Sequence[object], name: str, allowed: tuple[object, ...]) -> list[object]:
    return [protocol.checked(task, name, getattr(record, name, "missing"), allowed) for record in records]


def check(task: ModuleType, items: Sequence[Item], answers: list[str]) -> np.ndarray:
    return grade_answers(task, items, answers).valid == 1


def gradient_squares(
    model: Model, values: Callable[[np.ndarray], torch.Tensor], owner: np.ndarray, pushes: np.ndarray
) -> list[torch.Tensor]:
    """Adam's v, up to a factor: the squared gradient of these pushes, summed over up to 50 batches of items."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    v = [weight.new_zeros(weight.shape) for weight in trained]
    items, is_tiny = np.unique(owner), model.num_parameters() < TINY
    for batch in tqdm(np.array_split(items, min(50, len(items))), desc="Adam's scale", leave=False):
        for i in batch:
            its_rows = np.flatnonzero(owner == i)
            for some in [its_rows] if is_tiny else its_rows[:, None]:  # One row at a time takes less memory.
                found = values(some)
                (found @ found.new_tensor(pushes[some])).backward()
        for total, weight in zip(v, trained, strict=True):
            if weight.grad is not None:
                total.addcmul_(weight.grad, weight.grad)
        model.zero_grad()
    return v


def adam_kernel(
    model: Model, values: Callable[[np.ndarray], torch.Tensor], rows: int, v: list[torch.Tensor]
) -> np.ndarray:
    """<grad f_i, grad f_j / sqrt(v)> for every two rows. To save memory, `v` is overwritten."""
    import torch

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    scales = [part.sqrt_().add_(1e-8).rsqrt_() for part in v]  # Each of the two gradients takes half of the divisor.
    length = min(NARROW_SKETCH, sum(weight.numel() for weight in trained))
    sketches = torch.zeros(rows, length, device=model.device)
    for k in tqdm(range(rows), desc="gradients", leave=False):
        gradient = torch.autograd.grad(values(np.array([k]))[0], trained, materialize_grads=True)
        sketches[k] = fold([part.mul_(scale) for part, scale in zip(gradient, scales, strict=True)], length)
    return (sketches @ sketches.T).cpu().numpy()


if __name__ == "__main__":
    main()
