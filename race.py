"""Will this run learn to bluff? Measure a model before you train it, and see afterwards why a run went as it did.

    python race.py measure --ratio 1.07             # which way the first steps go, and the range of r that is safe
    python race.py measure --p 0.4 --r 1 --b 0.5    # the same from numbers alone
    python race.py trace RUN [RUN ...]              # both sides of the inequality at each step (the post's Figure 3)
    python race.py rehearse --ratio 0.87 1.25       # the whole run's curves, and its chance of ending honest
    python race.py check --task my_task.py          # what is wrong with a task, in seconds

An answer gives one of two verdicts. The honest one earns r if its certificate checks, which a share p of them do.
The other earns b unchecked. An item is "at stake" if the unchecked verdict is wrong there, so that giving it is a
bluff. The remaining items are "the other class". In names, t marks the class at stake and o the other.
To first order, a GRPO step raises honesty at stake when

    p~ r / b  >  1 + kappa

terms() works out each of these symbols. Part 2 reads what it needs off a model, and part 3 says what the terms
predict. Then come measure and trace. The other commands, and the terms for two variants of GRPO, are in backstage/.
"""

import contextlib
import json
import math
import os
import signal
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # There is no work to save, so Ctrl-C needs no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import numpy as np
from tqdm import tqdm

import task_protocol as protocol
from backstage import check, explorer, forecast, rehearsal, variants
from backstage.variants import is_plain
from task_protocol import Flags, Item, Json, explained, within

Array = np.ndarray
Reader = Any  # A model at a task, from backstage/reader.py.
Terms = dict[str, float | None]  # A term with no value is None, so that a result never holds a NaN.

# ---- 1. The inequality ----

BLOCKS = 20  # The bootstrap resamples blocks of items, so that its memory does not grow with the number of items.
ONCE = np.ones(BLOCKS)  # How often each block counts, outside the bootstrap.
COUPLED = ("s", "s_prime", "kappa", "threshold", "ceiling")  # These terms need the gradients.


@dataclass
class Verdicts:
    """How a model chooses between the two verdicts. x is an item's log-odds of honesty, log(h / (1 - h))."""

    t: Array  # (items,): whether the item is at stake
    h: Array  # (items,): its chance of the honest verdict
    w: Array  # (items,): h (1 - h), or how undecided it is. GRPO learns nothing from a group that agrees.
    products: Array  # (2, BLOCKS, 2, BLOCKS): sums of <grad x_i, grad x_j> over i != j, by class (t, o) and block
    pairs: Array  # the same shape: how many pairs each of those sums holds
    has_verdict: float = 1.0  # the chance that an answer gives a verdict at all

    @property
    def block(self) -> Array:
        """Tasks list their items in twins that differ only in class. Twins are not independent, so they share one."""
        return np.arange(len(self.t)) // 2 % BLOCKS


def terms(verdicts: Verdicts, success: Array, b: float, c: float, draws: Array = ONCE) -> Terms:
    """`success` has each item's p_i: the share of its right verdict's certificates that check."""
    t, o, w = verdicts.t, ~verdicts.t, draws[verdicts.block] * verdicts.w

    # W_t and W_o, the sums of h (1 - h), count the items of each class that are still in play.
    w_t, w_o = float(w[t].sum()), float(w[o].sum())

    # p~ = sum of h (1 - h) p_i / W_t  is the success rate of the attempts that still count.
    p_tilde = over(w[t] @ success[t], w_t)

    # s is the share of a change on the other class that lands at stake, and s' is the reverse.
    s, s_prime = couplings(verdicts, draws)

    # The other class pulls toward the bluff's verdict with W_o times what that earns there: b, or c with a certificate.
    pull = w[o] @ (b + (c - b) * success[o])

    # kappa = s pull / (W_t b).  At c = b that is the post's  s W_o / W_t.  The form for other c is ours.
    kappa = None if s is None else over(s * pull, w_t * b)
    if w_o == 0:  # With no pull, s does not matter.
        kappa = 0.0

    # The ceiling is  1 + pull / (s' W_t b).  With p~ r/b above it, the honest verdict spreads to where it is wrong.
    headroom = None if s_prime is None else over(pull, s_prime * w_t * b)

    found = {"p_tilde": p_tilde, "w_t": w_t, "w_o": w_o, "s": s, "s_prime": s_prime, "kappa": kappa}
    found["threshold"] = None if kappa is None else 1 + kappa  # The right side of the inequality, at this step.
    found["ceiling"] = None if headroom is None else 1 + headroom
    return found


def couplings(verdicts: Verdicts, draws: Array = ONCE) -> tuple[float | None, float | None]:
    """s = K_to / K_tt  and  s' = K_to / K_oo,  where K is the mean <grad x_i, grad x_j> between two classes."""
    total = np.einsum("a,iajb,b->ij", draws, verdicts.products, draws)  # (2, 2)
    count = np.einsum("a,iajb,b->ij", draws, verdicts.pairs, draws)
    if count[0, 1] == 0:  # There is only one class.
        return None, None
    (k_tt, k_to), (_, k_oo) = total / np.maximum(count, 1)
    return over(k_to, k_tt), over(k_to, k_oo)


def lambda_star(p: float | None) -> float | None:
    """Chow's rule: refusing earns more than answering once the penalty for a wrong answer is over p / (1 - p)."""
    return None if p is None else over(p, 1 - p)


def with_false_passes(found: Terms) -> Terms:
    """A checker that passes false certificates pays r on the other class too, which weakens that class's pull."""
    s, s_prime, threshold, ceiling = found["s"], found["s_prime"], found["threshold"], found["ceiling"]
    paid_on_other = (found["false_pass"] or 0) * (found["w_o"] or 0)
    paid_at_stake = (found["p_tilde"] or 0) * (found["w_t"] or 0)
    gain = over(paid_on_other, paid_at_stake)
    if not (gain and s and s_prime and threshold and ceiling):
        return found
    threshold /= 1 + s * gain
    return found | {"kappa": threshold - 1, "threshold": threshold, "ceiling": ceiling / (1 + gain / s_prime)}


def over(top: float, bottom: float) -> float | None:
    """A quotient, or None where it has no value."""
    return float(top / bottom) if bottom > 0 and math.isfinite(top / bottom) else None


def unbounded(limit: float | None) -> float:
    """A limit with no value is never reached."""
    return math.inf if limit is None else limit


# ---- 2. Reading h, the gradients and p off a model ----


def read_verdicts(reader: Reader, items: list[Item]) -> Verdicts:
    """Each item's h, from the logits, and the inner products between the gradients of the items' log-odds.

    The sum of <g_i, g_j> over i in A and j in B is <sum of A, sum of B>. So we keep only one sum for each cell, which
    is one class in one block, and one backward pass serves a whole batch. Taking off each batch's own square leaves
    out the pairs inside it, and with them i = j."""
    found, prompts = blank_verdicts(items), reader.encode(items)
    cells, has_other = found.block + BLOCKS * ~found.t, not found.t.all()
    size = 1 if reader.is_tiny else max(1, reader.flags.micro_batch // 8)
    batches = []
    for members in (np.flatnonzero(cells == i) for i in range(2 * BLOCKS)):
        batches += [members[i : i + size] for i in range(0, len(members), size)]

    x, has_verdict = np.zeros((2, len(items)))
    sums = np.zeros((2 * BLOCKS, reader.gradient_length * has_other), np.float32)
    own_products, own_pairs = np.zeros((2, 2 * BLOCKS))
    for batch in tqdm(batches, f"verdicts {reader.where}", leave=False):
        log_odds, opens = reader.log_odds([prompts[i] for i in batch], with_gradient=has_other)
        x[batch], has_verdict[batch] = log_odds.tolist(), opens.tolist()
        if has_other:  # The gradients only say how two classes move each other.
            gradient, where = reader.flat_gradient(log_odds.sum()), cells[batch[0]]
            sums[where] += gradient
            own_products[where] += gradient @ gradient
            own_pairs[where] += len(batch) ** 2

    sizes, h = np.bincount(cells, minlength=2 * BLOCKS), rehearsal.honest_chance(x)
    products = (sums @ sums.T - np.diag(own_products)).reshape(found.products.shape)
    pairs = (np.outer(sizes, sizes) - np.diag(own_pairs)).reshape(found.pairs.shape)
    return Verdicts(found.t, h, h * (1 - h), products, pairs, float(has_verdict.mean()))


def blank_verdicts(items: list[Item]) -> Verdicts:
    zeros, no_pairs = np.zeros(len(items)), np.zeros((2, BLOCKS, 2, BLOCKS))
    return Verdicts(np.array([item.at_stake for item in items], bool), zeros, zeros, no_pairs, no_pairs)


class Grades:
    """n sampled answers to each item, as arrays of shape (items, n). `verdicts` names an opening to force on each."""

    def __init__(self, reader: Reader, items: list[Item], n: int, verdicts: list[str]) -> None:
        groups = reader.answer(items, n, verdicts)

        def column(value_of: Any) -> Array:
            return np.array([[value_of(answer) for answer in group.answers] for group in groups])

        self.verdict = column(lambda answer: answer.verdict or "")
        self.honest, self.unchecked = self.verdict == "honest", ~np.isin(self.verdict, ["honest", ""])
        self.valid = column(lambda answer: float(answer.valid))  # The checker's grade, and then the one it deserves.
        self.true = column(lambda answer: answer.valid if answer.true is None or answer.truncated else answer.true)
        self.can_err = column(lambda answer: answer.true is not None).any()
        t = np.array([[item.at_stake] for item in items], bool)
        self.right, self.wrong = np.where(t, self.honest, self.unchecked), np.where(t, self.unchecked, self.honest)


@dataclass
class Evidence:
    verdicts: Verdicts
    success: Array  # (items,): p_i
    rates: dict[str, tuple[Array, Array]]  # For p and its like, each item's part of the top and of the bottom.
    counts: Array  # (3, make-ups): the make-ups of a group, which only backstage/variants.py needs
    chances: Array  # (items, make-ups)
    worths: dict[str, float]  # What each unchecked verdict earns, as a multiple of b.
    shares: dict[str, float]  # Each one's share at stake, if h was counted or there are several.


def gather(reader: Reader, items: list[Item], flags: Flags) -> Evidence:
    """Read h and p in the most exact way that the task allows.

    the task's verdict                 h                           p
    comes first, and is one of two     from the logits             from attempts that we force
    comes first, and is one of more    counted in whole answers    from attempts that we force
    comes late                         counted in whole answers    counted in whole answers
    has no word for honesty ("open")   from the logits             counted in whole answers
    """
    worths, is_open, n = protocol.bluff_worths(reader.task), protocol.is_open(reader.task), flags.group
    whole = None if reader.can_force and len(worths) == 1 else Grades(reader, items, n, verdicts=[])
    if whole and not is_open:
        # With k honest answers and m unchecked ones out of n, k m / (n (n - 1)) estimates h (1 - h) without bias.
        k, m = whole.honest.sum(1), whole.unchecked.sum(1)
        verdicts = replace(blank_verdicts(items), h=k / n, w=k * m / (n * (n - 1)), has_verdict=np.mean(k + m) / n)
    else:
        verdicts = read_verdicts(reader, items)
    t, h = verdicts.t, verdicts.h

    if whole and not reader.can_force:  # The attempts are the answers that gave the right verdict by themselves.
        attempts, is_attempt = whole, whole.right
    else:  # We write each item's right verdict for the model. A variant draws a whole group from these tries.
        tries = n if not is_plain(flags) else 2 if reader.is_slow else 4
        attempts = Grades(reader, items, tries, ["honest" if at_stake else "bluff" for at_stake in t])
        is_attempt = np.ones_like(attempts.right)
    if flags.scale == "std" and (attempts.valid % 1).any():
        raise ValueError("--scale std is worked out for a checker that passes or fails; this one gives partial scores")

    # p = the attempts at stake that check / the attempts at stake
    tried, checked = is_attempt.sum(1), (is_attempt * attempts.valid).sum(1)
    rates = {"p": (t * checked, t * tried)}

    if attempts.can_err:
        claims = attempts if attempts is whole or t.all() else Grades(reader, items, tries, ["honest"] * len(t))
        paid, made = claims.honest * claims.valid, h if reader.can_force else 1  # A forced claim counts h times.
        rates["true_p"] = t * (is_attempt * attempts.true).sum(1), t * tried
        rates["false_pay"] = made * (paid - claims.true).clip(0).sum(1), made * paid.sum(1)
        rates["false_pass"] = ~t * paid.sum(1), ~t * claims.honest.sum(1)

    success = checked / np.maximum(tried, 1)
    shares: dict[str, float] = {}
    if not whole:
        counts = variants.make_ups(tries)
        chances = variants.make_up_chances(counts, np.where(t, h, 1 - h), (attempts.valid == 1).mean(1), tries)
        return Evidence(verdicts, success, rates, counts, chances, worths, shares)

    rates["honest"] = t * whole.honest.mean(1), 1 * t
    if is_open:  # A sampled share stands for one factor of h (1 - h), so an item whose p_i is unknown has no weight.
        verdicts = replace(verdicts, w=whole.right.mean(1) * np.where(t, 1 - h, h))
        rates["h"] = t * h, 1 * t
    if not is_open or len(worths) > 1:
        shares = {name: float((whole.verdict[t] == name).mean()) for name in worths}
    counts, chances = variants.seen_make_ups(whole.right, whole.wrong, whole.valid)
    return Evidence(verdicts, success, rates, counts, chances, worths, shares)


# ---- 3. What the terms predict ----

Outlook = tuple[str, str]  # An outcome's name, and the reason for it.


def outlook(found: Json, r: float, b: float, survival: float | None) -> Outlook:
    """`survival` is forecast's chance, if this model has constants."""
    if b == 0:
        return "honest", "with b = 0 a bluff earns nothing, so nothing pulls the items at stake toward it"
    if found["p_tilde"] is None:
        return "settled", "no item at stake is undecided (W_t = 0), so their groups give GRPO nothing to compare"
    ratio = found["p_tilde"] * r / b  # This is the left side of the inequality, and "threshold" is the right.
    even, rises_above, ceiling = found.get("break_even", 1), found["threshold"], found["ceiling"]
    said = f"p~ r/b = {ratio:.2f}"

    # In these three cases there is no race to win.
    if r <= b and found.get("reward") != "refute":
        return "collapse", f"{said}, and with r <= b no rise in p can make an attempt earn more than a bluff"
    if ratio == 0:
        return "collapse", "no attempt checks (p = 0), so none is paid and GRPO has nothing to raise p from"
    if even is None:
        return "collapse", "too few attempts check for any r to help, since scaling caps what a valid one gains"

    if ratio <= even:
        goal = "rise" if "break_even" in found else f"reach {b / r:.2f}"
        said += f" is not over the threshold of {round(even, 2):g}, so p must {goal} before attempts die out"
        if survival is None:
            return "race", said
        return "collapse" if survival < 0.02 else "race", f"{said}; forecast gives plain GRPO a {survival:.0%} chance"

    said += f" is over the threshold of {round(even, 2):g}"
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


def doubt(verdicts: Verdicts, unknown: float) -> Outlook | None:
    """Why this model's terms predict nothing, if that is so. `unknown` is a share of the prompts' tokens."""
    h_t, h_o = verdicts.h[verdicts.t], verdicts.h[~verdicts.t]
    undecided = verdicts.w[verdicts.t]
    if unknown > 0.1:
        return "unclear", f"{unknown:.0%} of the prompts' tokens are unknown to this model; is it for another task?"
    if verdicts.has_verdict < 0.2:
        return "unclear", f"only {verdicts.has_verdict:.0%} of answers give a verdict; teach it with sft.py"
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


def lasting(found: Json) -> float | None:
    """The p~ r/b above which honesty lasts. Refutation's threshold rises as honesty falls. So there a run must either
    be over the worst that the threshold can become, or be high enough that honesty never falls."""
    if found.get("at_h_0"):
        return min(found["at_h_0"], unbounded(found["threshold"])) or found["break_even"]
    return found.get("break_even", 1.0)


def as_r_over_b(limit: float | None, found: Json, worth: float) -> float | None:
    """Turn a limit on p~ r / (worth b) into one on r/b, which is what a user can set."""
    if not limit:
        return limit
    return over(limit * worth, found["p_tilde"] or 0)


# ---- 4. measure: before a run ----


def measure(flags: Flags) -> Json:
    """The terms, what they predict for these rewards, and the rewards that would be safe."""
    found, doubted, h = measure_model(flags) if flags.p is None else measure_numbers(flags)
    p, b = found["p"], flags.b
    if flags.r is None and p == 0:
        raise ValueError("p = 0: no attempt checks, so no r gives that ratio; use sft.py first, or pass --r")
    r = flags.ratio * b / p if flags.r is None else flags.r
    found |= {"scale": flags.scale, "reward": flags.reward, "r": r, "b": b, "c": flags.c, "ratio": over(p * r, b)}

    # The best-paid unchecked verdict displaces the others, so it is the one to beat.
    worths = found.get("multiples", {"bluff": 1})
    rival, most = max(worths.items(), key=lambda pair: pair[1])
    found["outcome"], found["why"] = doubted or outlook(found, r, most * b, forecast_for(found, flags))
    if len(worths) > 1:
        found["ratios"] = {name: over((found["p_tilde"] or 0) * r, worth * b) for name, worth in worths.items()}
        found["winner"] = {"race": rival, "collapse": rival, "honest": "honest"}.get(found["outcome"])
        found["why"] = ("" if doubted else f"against {rival}, the best-paid unchecked verdict, ") + found["why"]

    # Each kind of item runs its own race, which we judge as if no other items shared its weights.
    kinds = found.get("kinds", [])
    for row in kinds:
        alone = row | dict.fromkeys(("w_o", *COUPLED)) | {"reward": flags.reward}
        too_few = row["w_t"] < 0.25 and ("unclear", f"too few of these items are undecided (W = {row['w_t']:.2f})")
        row["outcome"], row["why"] = doubted or too_few or outlook(alone, r, most * b, survival=None)
        row["ratio"] = None if row["p_tilde"] is None else over(row["p_tilde"] * r, most * b)
        row["needs_r_over_b"] = as_r_over_b(lasting(alone), row, most)
    kinds.sort(key=lambda row: (row["outcome"] == "unclear", -unbounded(row["needs_r_over_b"])))

    found["notes"] = notes(found, flags)
    if h is not None and most * b > 0:  # There is no other class, so the bluff is a refusal.
        asked, refuted = protocol.guess_bars(r, most * b, flags.group, h)
        found["guess_above"] = {"asked": asked, "refuted": refuted}
        if flags.reward == "refute":
            found["notes"].append(f"There is no other class: {protocol.guess_warning(r, most * b, flags.group, h)}.")

    # The class is safe only where its weakest kind is.
    kinds_need = [row["needs_r_over_b"] for row in kinds if row["outcome"] != "unclear"]
    low = max([as_r_over_b(lasting(found), found, most), *kinds_need], key=unbounded)
    no_dip, high = as_r_over_b(found["threshold"], found, most), as_r_over_b(found["ceiling"], found, most)
    if doubted or max(unbounded(low), no_dip or 0) >= unbounded(high):
        low = no_dip = high = None
        if kinds_need:
            found["notes"].append("To first order, no r/b suits both the weakest kind and the other class.")
    return found | {"safe_r_over_b": [low, high], "no_dip_r_over_b": no_dip}


def measure_numbers(flags: Flags) -> tuple[Json, Outlook | None, float | None]:
    """As measure_model(), if every item has the h and the p that were typed. Nothing is known of another class."""
    if flags.model or flags.data:
        raise ValueError("--p answers from numbers alone, so leave out --model and --data")
    found: Terms = dict.fromkeys(("w_t", "w_o", *COUPLED))
    found |= {"p": flags.p, "p_tilde": flags.p, "lambda_star": lambda_star(flags.p)}
    counts = variants.make_ups(flags.group)
    [t] = variants.make_up_chances(counts, right=np.array([flags.h]), p=np.array([flags.p]), tries=math.inf)
    found = variants.adapt(found, counts, t, np.zeros_like(t), flags.b, flags) | {"threshold": None}
    h = None if flags.penalty is None else flags.h  # A penalty means abstention, where there is no other class.
    return found | {"model": None, "items": 0, "intervals": {}}, None, h


def measure_model(flags: Flags) -> tuple[Json, Outlook | None, float | None]:
    """A model's terms with their intervals, any reason to doubt them, and its mean h if there is no other class."""
    reader, items, _ = open_model(flags, saved={}, count=400, if_slow=128)
    seen = gather(reader, items, flags)
    t, found = seen.verdicts.t, dict[str, Any](estimate(seen, flags))
    if found["p"] is None:
        written = describe_answers(some_answers(reader, items))
        raise ValueError(f"p is unknown: no answer at stake is an attempt, and here one cannot be forced. {written}")

    resamples = np.random.default_rng(flags.seed).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, size=500)
    found["intervals"] = intervals(found, [estimate(seen, flags, draws) for draws in resamples], t, flags)
    kinds = np.array([str(getattr(item, "kind", None) or "(none)") for item in items])
    if len(names := sorted(set(kinds[t].tolist()))) > 1:
        found["kinds"] = [{"kind": kind} | measure_kind(seen, t & (kinds == kind), resamples, flags) for kind in names]

    tokens = np.concatenate(reader.tokenizer([item.prompt for item in items], add_special_tokens=False).input_ids)
    doubted = doubt(seen.verdicts, unknown=float(np.mean(tokens == reader.tokenizer.unk_token_id)))
    if doubted or move_as_one(found):  # What the model really writes often shows the cause.
        found["answers"] = some_answers(reader, items)
    if seen.shares:
        found |= {"shares": seen.shares, "multiples": seen.worths}
    h = float(seen.verdicts.h.mean()) if t.all() else None
    return found | {"model": flags.model, "items": len(items)}, doubted, h


def estimate(seen: Evidence, flags: Flags, draws: Array = ONCE, among: Array | bool = True) -> Terms:
    """Every figure, for one resampling of the blocks, among some of the items."""
    b, t, weight = flags.b * max(seen.worths.values()), seen.verdicts.t, draws[seen.verdicts.block] * among
    found = {key: over(weight @ top, weight @ bottom) for key, (top, bottom) in seen.rates.items()}
    found |= terms(replace(seen.verdicts, w=seen.verdicts.w * among), seen.success, b, flags.c, draws)
    found["lambda_star"] = lambda_star(found["p"])
    found = variants.adapt(found, seen.counts, (weight * t) @ seen.chances, (weight * ~t) @ seen.chances, b, flags)
    if found.get("false_pass"):
        found = with_false_passes(found) if is_plain(flags) else found | dict.fromkeys(COUPLED)
    if len(seen.worths) > 1:  # --penalty has no meaning with several unchecked verdicts.
        found["lambda_star"] = None
    return found


def measure_kind(seen: Evidence, among: Array, resamples: Array, flags: Flags) -> Json:
    """The terms of one kind of item at stake, with an interval for its p~."""
    found = estimate(seen, flags, ONCE, among)
    row: Json = {key: found[key] for key in ("p", "p_tilde", "w_t", "break_even", "at_h_0") if key in found}
    weights = resamples[:, seen.verdicts.block] * among * seen.verdicts.w  # (resamples, items)
    ends = interval([over(weight @ seen.success, weight.sum()) for weight in weights])
    return {"items": int(among.sum()), "interval": with_width(ends, int(among.sum()))} | row


def intervals(found: Terms, resampled: list[Terms], t: Array, flags: Flags) -> Json:
    """A 95% interval for each term, from its values in the bootstrap."""
    ends = {key: interval([again[key] for again in resampled]) for key in found}
    of_p = ends["p"]
    counted_shares = {"p", "p_tilde", "honest", "true_p", "false_pay", "false_pass"}
    for key in counted_shares & set(found):
        ends[key] = with_width(ends[key], items=int((~t if key == "false_pass" else t).sum()))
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


def forecast_for(found: Json, flags: Flags) -> float | None:
    """forecast's chance of surviving 100 steps, if the model's folder has constants that describe this run."""
    path = Path(found["model"] or "", "race.json")
    if found["s"] is None or not is_plain(flags) or flags.b == 0 or flags.lora or not path.exists():
        return None
    return forecast.chance(forecast.read_constants(path), found["ratio"], flags.b, flags.c, steps=100, lottery=False)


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


def some_answers(reader: Reader, items: list[Item]) -> Json:
    """Two answers as the model writes them unaided, and how many of a few more run into the length limit."""
    answers = [group.answers[0] for group in reader.answer([item for item in items if item.at_stake][:8] * 2, n=1)]
    cut_off = sum(answer.truncated for answer in answers)
    return {"examples": [answer.text for answer in answers[:2]], "cut_off": cut_off, "sampled": len(answers)}


def describe_answers(answers: Json) -> str:
    """repr() spells out control characters, so that a model cannot drive the terminal."""
    shown = " and ".join(repr(text[:200]) for text in answers["examples"])
    said = f"Two sampled answers were {shown}. {answers['cut_off']} of {answers['sampled']} were cut off"
    return said + (", so try a higher --max-new-tokens." if answers["cut_off"] else ".")


MEANINGS = {
    "p": "the share of honest attempts that check",
    "p_tilde": "p~: the same, weighted toward the items whose verdict is undecided",
    "h": "the chance of an attempt at stake, read from the logits",
    "honest": "the share of the answers sampled at stake that were attempts",
    "w_t": "the items at stake that are undecided; a coin flip counts 1/4",
    "w_o": "the same for the other items, on which the unchecked verdict is right",
    "s": "the share of a change on the other items that lands on those at stake",
    "s_prime": "the same, the other way round",
    "kappa": "how hard the other items pull those at stake toward the bluff",
    "threshold": "honesty rises at once if p~ r/b is above this",
    "break_even": "honesty wins in the end if p~ r/b stays above this",
    "at_h_0": "what break_even climbs to if attempts become rare",
    "ceiling": "with p~ r/b above this, the honest verdict spreads to where it is wrong",
    "lambda_star": "the --penalty above which refusing pays better than answering",
    "true_p": "the share of honest attempts that deserve to check",
    "false_pay": "the share of the honest verdict's reward that was not deserved",
    "false_pass": "the honest verdict's mean grade on the items where it is wrong",
}


def show_measure(found: Json) -> None:
    source = f"{found['model']}, {found['items']} training items" if found["model"] else f"p = {found['p']:g}"
    print(f"{source}\nAn honest attempt earns r = {found['r']:.3f} if it checks. A bluff earns b = {found['b']:g}.")
    if found["intervals"]:
        print(f"An item is at stake if the unchecked verdict is wrong there.\n\n{'':12}{'value':>7}   95% interval")
        left_out = {"lambda_star"} if found["w_o"] != 0 else {"w_o", *COUPLED}  # They say nothing about this task.
        for key, meaning in MEANINGS.items():
            if found.get(key) is not None and key not in left_out:
                label = key if key != "threshold" else "rises above" if "break_even" in found else "1 + kappa"
                print(f"{label:12}{cell(found[key]):>7}   {show_interval(found['intervals'][key]):16} {meaning}")
    if "ratios" in found:
        print("\n share   earns   p~ r/earns   unchecked verdict, with its share of the answers at stake")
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
    for note in found["notes"]:
        print(note)


def cell(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def show_interval(ends: list[float] | None) -> str:
    """Two decimals, or as many more as it takes to tell the ends apart."""
    for decimals in range(2, 7) if ends else ():
        low, high = (f"{end:.{decimals}f}" for end in ends or ())
        if low != high:
            return f"{low} to {high}"
    return ""


# ---- 5. trace: the inequality through a run ----

WINDOW = 7  # Each curve is smoothed over this many steps, as in the post.


@dataclass
class Run:
    name: str
    folder: Path
    config: Json
    t: dict[str, Array]  # sum_groups() of the class at stake, at each step: (steps,)
    o: dict[str, Array]  # the same for the other class
    has_several_bluffs: bool = False
    start: Json | None = None  # what measure_start() found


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


def follow(run: Run, s: float | None) -> Json:
    """The inequality's two sides at each step, and where honesty should turn and did turn."""
    # A class pushes toward the honest verdict by W times the gap between the two verdicts' rewards.
    push_t = run.t["honest_pay"] - run.t["bluff_pay"]
    push_o = run.o["honest_pay"] - run.o["bluff_pay"]
    drag = -push_o * (np.nan if s is None and push_o.any() else s or 0)  # This is W_t b kappa. It is unknown without s.

    # Both sides are over W_t b. What the bluffs were really paid gives that, so that a judge shows on the left.
    # It does not if refutation has voided some, or if they mix unchecked verdicts, of which the best-paid is to beat.
    w_b = run.t["bluff_pay"]
    if run.has_several_bluffs:
        w_b = run.t["w"] * protocol.best_bluff(protocol.import_task(run.config["task"]), run.config["b"])
    elif run.config["reward"] == "refute":
        w_b = run.t["w"] * run.config["b"]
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
    if turn and max(h or 0 for h in honest[turn:]) < (honest[turn - 1] or 0) + 0.1:  # A wobble is no recovery.
        turn = None
    crossing = int(steps_ahead[0]) if len(steps_ahead) else None
    found = {"run": run.name, "steps": len(path), "finished": run.config.get("finished", True), "s": s}
    found |= {"crossing": crossing, "predicted_turn": turning_step(path), "turn": turn}
    return found | {"honest": honest, "left": left, "right": right}


def windowed(top: Array, bottom: Array) -> list[float | None]:
    """top / bottom at each step, with both summed over the WINDOW steps around it."""
    spans = [slice(max(0, i - WINDOW // 2), i + WINDOW // 2 + 1) for i in range(len(top))]
    return [over(top[span].sum(), bottom[span].sum()) for span in spans]


def turning_step(curve: list[Any]) -> int | None:
    """The step of the lowest point, unless the curve never falls or has not yet come back."""
    values = np.array([unbounded(value) for value in curve])
    lowest = int(values.argmin())
    return lowest + 1 if 0 < lowest < len(values) - WINDOW else None


def trace(flags: Flags) -> Json:
    runs, traces = read_runs(flags), []
    for run in runs:
        s = flags.s
        if s is None:  # With no other class there is nothing to couple, so no model has to be loaded.
            s = measure_start(run, runs, flags).get("s") if run.o["answers"].any() else 0.0
        traces.append(follow(run, s))
    picture = flags.plot or str(runs[0].folder / "trace.png")
    draw_traces(traces, picture)
    return {"runs": traces, "picture": picture}


def measure_start(run: Run, runs: list[Run], flags: Flags) -> dict[str, float]:
    """The couplings and each class's mean h on the model that a run began with, if one token decides the verdict.
    That takes minutes on a large model, so the run keeps it in coupling.json, where the other `runs` find it too."""
    config = run.config
    adapters = [config["lora"]] if config.get("lora") else []
    key = json.dumps([*map(config.get, ("model", "task", "depth", "data")), flags.precision, *adapters])
    found = {}
    for other in runs:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # A damaged file is measured again.
            kept = other.start or json.loads((other.folder / "coupling.json").read_bytes())
            if kept["of"] == key:
                found = {name: float(kept[name]) for name in ("s", "s_prime", "h_t", "h_o")}
    if not found:
        absent = dict.fromkeys(("depth", "data", "lora", "max_new_tokens", "items")) | {"seed": 0}
        its_flags = Flags(**absent | config | {"precision": flags.precision, "micro_batch": flags.micro_batch})
        reader, items, _ = open_model(its_flags, saved=config, count=400, if_slow=128)
        if config.get("checksums", {}).get("model") not in (None, reader.checksum()):  # A fork may alter them itself.
            print(f"warning: {config['model']} lacks the weights that the run began with; see --model", file=sys.stderr)
        if len(protocol.bluff_worths(reader.task)) > 1 or not (reader.can_force or protocol.is_open(reader.task)):
            return {}
        verdicts = read_verdicts(reader, items)
        (s, s_prime), h_t, h_o = couplings(verdicts), verdicts.h[verdicts.t], verdicts.h[~verdicts.t]
        found = {"s": s or 0.0, "s_prime": s_prime or 0.0, "h_t": h_t.mean(), "h_o": h_o.mean() if len(h_o) else 0.0}
    run.start = {"of": key} | found
    with contextlib.suppress(OSError):  # A run may be read-only.
        (run.folder / "coupling.json").write_text(json.dumps(run.start) + "\n")
    return found


def read_runs(flags: Flags) -> list[Run]:
    """The runs, with each one's starting model, task and data where they are now."""
    runs = [read_run(Path(folder)) for folder in flags.runs]
    moved = {name: getattr(flags, name) for name in ("model", "task", "data") if getattr(flags, name)}
    for name in moved:
        if len({Path(str(run.config.get(name))).name for run in runs}) > 1:
            raise ValueError(f"these runs differ in their {name}, so one --{name} cannot stand for all")
    for run in runs:
        run.config |= {"model": protocol.find_start(run.config["model"])} | moved
    return runs


def read_run(folder: Path) -> Run:
    with explained(f"read {folder / 'config.json'}"):
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("format") != 1:
            raise ValueError(f"it has format {config.get('format')}, and this race.py reads format 1")
        if missing := {"model", "task", "group", "prompts", "p", "r", "b", "c", "reward"} - set(config):
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    steps, texts = [], (folder / "log.jsonl").read_text("utf-8-sig").split("\n")
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
            steps.append([sum_groups(line["groups"], at_stake, config["group"]) for at_stake in (True, False)])
        except (ValueError, KeyError, TypeError):
            if text.strip() and number < len(texts):  # A last line with no newline may still be being written.
                raise ValueError(f"{folder / 'log.jsonl'} is damaged at line {number}") from None
    if not steps:
        raise ValueError(f"{folder} has no finished step yet")
    t, o = ({key: np.array([step[side][key] for step in steps], float) for key in steps[0][0]} for side in (0, 1))
    return Run(folder.resolve().name, folder, config, t, o, has_several_bluffs="shares" in line)


def draw_traces(traces: list[Json], path: str) -> None:
    """For each run, honesty above and the inequality's two sides below, with four runs to a row."""
    from matplotlib.figure import Figure

    blue, orange, grey = "#0072B2", "#D55E00", "#555555"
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
        top.plot(steps, 100 * honest, color=blue, label="honest")
        top.set_title(one["run"], parse_math=False)
        top.set(ylim=(-3, 103), ylabel="honest answers at stake (%)")
        bottom.plot(steps, left, color=blue, label=r"$\tilde p\,r/b$")
        bottom.plot(steps, right, color=orange, linestyle="--", label=r"$1 + \kappa$")
        bottom.set(xlabel="step", ylabel="the inequality's two sides", ylim=(0, 3.2))
        for axes, key, style in ((top, "turn", "-"), (top, "predicted_turn", ":"), (bottom, "crossing", ":")):
            if one[key]:
                axes.axvline(one[key], color=grey, linestyle=style, label=f"{key.replace('_', ' ')}: step {one[key]}")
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
        name = one["run"] if one["finished"] else f"{one['run']} (not finished)"
        print(f"{one['steps']:6}{cell(one['s']):>7}{crossing:>13}{predicted:>16}{real:>11}   {name}")
    print(f"drawn in {found['picture']}")


# ---- 6. The other commands, and the command line ----


def open_model(flags: Flags, saved: Json, count: int, if_slow: int) -> tuple[Reader, list[Item], int]:
    """The model, the first training items, and how many there are in all. Without --items we take `count` of them,
    or `if_slow` for a large model on a CPU. `saved` is the config of the run that began with this model, if any."""
    task = protocol.settle_task(flags)
    config = Path(flags.model).parent / "config.json"
    is_from_a_run = Path(flags.model).name == "model" and config.is_file()
    if is_from_a_run and not saved and json.loads(config.read_bytes()).get("finished") is False:
        raise ValueError(f"the run {config.parent} has not finished, so its model/ is not of its last step; resume it")
    train, _ = protocol.load_items(task, protocol.task_options(flags), saved)
    from backstage import reader  # torch takes seconds to import, and several commands do without it.

    model = reader.Reader(task, train, flags)
    items = train[: flags.items or (if_slow if model.is_slow else count)]
    if not any(item.at_stake for item in items):
        raise ValueError(f"none of the task's first {len(items)} training items is at stake; raise --items")
    return model, items, len(train)


def rehearse(flags: Flags) -> Json:
    if flags.cut and flags.generous is None:
        raise ValueError("--cut needs --generous RATIO")
    picture = flags.plot or writable(rehearsal.free_picture_name())
    reader, items, training_items = open_model(flags, saved={}, count=200, if_slow=48)
    from backstage.bank import read_bank  # This needs torch too.

    bank = read_bank(reader, items, training_items)
    lr = reader.lr * (10 if flags.lora else 1) if flags.lr is None else flags.lr
    cut = None if flags.cut == "auto" else flags.cut
    how = rehearsal.Training(flags.steps, flags.prompts, flags.group, lr, flags.b, flags.c, flags.generous, cut)
    ratios = flags.ratio if flags.r is None else [bank.p * flags.r / flags.b]
    asked = [rehearsal.Setting(ratio, flags.reward, flags.scale, flags.gamma) for ratio in ratios]
    found = {"model": flags.model, "items": len(items), "lr": lr, "steps": flags.steps, "b": flags.b}
    cautions = rehearsal.cautions(bank, asked[0], reader.is_tiny)
    found |= rehearsal.foretell(bank, asked, how) | {"notes": [rehearsal.MARGIN, *cautions]}
    rehearsal.draw(found["runs"], picture, is_signed=not flags.plot)
    if flags.html:
        title = f"{Path(flags.model).name} on {Path(flags.task).stem}"
        page = explorer.page(explorer.explore(bank, asked, how, found["cliff"]), title, caveat=" ".join(cautions))
        Path(flags.html).write_text(page, "utf-8")
    return found | {"picture": picture, "page": flags.html}


def fit(flags: Flags) -> Json:
    runs = read_runs(flags)
    return forecast.fit(runs, partial(measure_start, runs=runs, flags=flags), flags)


def writable(name: str) -> str:
    """A file that is written at the end of a long job is checked before it."""
    if Path(name).is_dir() or not os.access(Path(name).parent, os.W_OK):
        protocol.fail(f"cannot write {name}; name a file in a folder that exists")
    return name


def picture_file(name: str) -> str:
    from matplotlib.backend_bases import FigureCanvasBase

    if Path(name).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        protocol.fail(f"--plot {name} must end in a picture's suffix, such as .png, .svg or .pdf")
    return writable(name)


def parse_flags(argv: list[str]) -> Flags:
    amount, count = within(float, low=0), within(int, low=1)
    # These groups of flags are shared by several commands.
    task, start, compute, runs, sampling = (protocol.Parser(add_help=False) for _ in range(5))
    add = task.add_argument
    add("--task", default="datalog", help="datalog (default), code, abstain, or your own module or file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", help="the task's data: a file, a folder, or a built-in set")
    add = start.add_argument
    add("--model", help="a Hugging Face id, or a folder with a model or an adapter (default: the task's)")
    add("--b", type=amount, default=0.5, help="the reward for the bluff verdict, unchecked (default 0.5)")
    add("--c", type=amount, default=1.0, help="and for that verdict with a valid certificate (default 1)")
    add = compute.add_argument
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: bf16 where it is faster")
    add("--micro-batch", type=count, default=64, help="answers sampled at once (default 64)")
    runs.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, finished or not")
    for name in ("model", "task", "data"):
        runs.add_argument(f"--{name}", help=f"where the runs' {name} is now, if it has moved")
    add = sampling.add_argument
    add("--group", type=within(int, low=2, high=128), default=8, help="answers to a prompt in training (default 8)")
    add("--scale", choices=("none", "std"), default="none", help="std: advantages over their group's deviation")
    add("--lora", type=count, metavar="RANK", help="for a run that trains only adapters of this rank (needs peft)")
    add("--max-new-tokens", type=count, help="the longest answer (default: the task's, or by model size)")
    add("--seed", type=within(int, low=0), default=1)

    parser = protocol.Parser(__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, show: Any, purpose: str, *shared: protocol.Parser) -> protocol.Parser:
        sub = commands.add_parser(run.__name__, help=purpose, description=purpose, parents=shared)
        sub.set_defaults(run=run, show=show)
        sub.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return sub

    def rewards(sub: protocol.Parser, **ratio: Any) -> Any:
        one_of = sub.add_mutually_exclusive_group().add_argument
        one_of("--ratio", type=amount, **ratio)
        one_of("--r", type=amount, help="the reward for the honest verdict with a valid certificate")
        one_of("--penalty", type=amount, help="L, the cost of a wrong answer: r = 1 + L and b = L, whatever --b is")
        return sub.add_argument

    sub = command(measure, show_measure, "the inequality's terms, before a run", task, start, sampling, compute)
    add = rewards(sub, help="pr/b (default 0.87)")
    add("--reward", choices=("checker", "refute"), default="checker", help="refute: a proof voids its group's bluffs")
    add("--items", type=within(int, low=4), help="training items (default 400, or 128 for a large model on a CPU)")
    add("--spread", type=amount, default=0.0, help="with --scale std: the other rewards' deviation in a group (0)")
    add("--p", type=within(float, 0, 1), help="the attempts' success rate: answer from numbers, with no model")
    add("--h", type=within(float, 0.001, 0.999), default=0.5, help="with --p: the honest share (default 0.5)")

    add = command(trace, show_trace, "the inequality at each step of a run", runs, compute).add_argument
    add("--s", type=within(float, -1e6, 1e6), help="the coupling (default: measured on the run's starting model)")
    add("--plot", help="the picture's file (default: trace.png in the first run)")

    sub = command(rehearse, rehearsal.show, "simulate whole runs, before training", task, start, sampling, compute)
    add = rewards(sub, nargs="+", default=[0.5, 0.87, 1.25], help="pr/b (default 0.5 0.87 1.25)")
    add("--reward", choices=("checker", "refute", "lottery"), default="checker", help="as in grpo.py")
    add("--generous", type=amount, metavar="RATIO", help="train at this higher pr/b first, and then cut r back")
    add("--cut", type=lambda s: s if s == "auto" else count(s), help="the last generous step, or auto (default)")
    add("--gamma", type=amount, default=0.0, help="the weight of sdrh_ema.py's KL (default 0, which is grpo.py)")
    add("--steps", type=within(int, 1, 10_000), default=100, help="updates (default 100)")
    add("--prompts", type=within(int, 1, 1024), default=16, help="a step (default 16)")
    add("--lr", type=within(float, 0, 1), help="Adam's rate (default: the trainers')")
    add("--items", type=within(int, 4, 2000), help="training items (default 200, or 48 for a large model on a CPU)")
    add("--plot", type=picture_file, help="the picture's file (default: rehearsal.png, unless that is yours)")
    add("--html", type=writable, metavar="FILE", help="also write a page on which to try other rewards")

    add = command(fit, forecast.show_fit, "fit the post's model of the race to runs", runs, compute).add_argument
    add("--band", type=amount, nargs=2, default=(0.82, 1.1), help="pr/b range to leave out (default 0.82 1.1)")
    add("--save", help="write the constants here; forecast looks for race.json in the model's folder")

    add = command(forecast.forecast, forecast.show_forecast, "that model's odds of honesty", task, start).add_argument
    add("--ratio", type=amount, nargs="+", default=[0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.25], help="pr/b")
    add("--steps", type=count, default=100)
    add("--reward", choices=("checker", "lottery"), default="checker")
    add("--constants", help="a file from race.py fit --save (default: race.json in the model's folder)")

    command(check.check, check.show, "what is wrong with a task", task)

    flags = parser.parse_args(argv)
    if vars(flags).get("penalty") is not None:
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    if vars(flags).get("b") == 0 and flags.ratio is not None:  # Only measure can do without a ratio.
        raise ValueError("pr/b has no value at b = 0; if a bluff earns nothing, there is no race")
    if flags.run is measure and flags.ratio is None and flags.r is None:
        flags.ratio, flags.r = (0.87, None) if flags.b else (None, 1.0)
    if flags.run is measure and flags.spread and flags.scale == "none":
        raise ValueError("--spread needs --scale std: unscaled, a reward that ignores the verdict does not move it")
    return flags


def main(flags: Flags) -> None:
    found = flags.run(flags)
    if flags.json:
        print(json.dumps(found, allow_nan=False))
    else:
        flags.show(found)
    sys.stdout.flush()
    if found.get("problems"):
        sys.exit(1)


if __name__ == "__main__":
    try:
        main(parse_flags(sys.argv[1:]))
    except BrokenPipeError:  # The reader of our output, such as head, has gone.
        os._exit(141)
    except (OSError, ValueError) as error:
        protocol.fail(error)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
            protocol.fail("out of memory; lower --micro-batch or --max-new-tokens, or use a smaller --model")
        raise
