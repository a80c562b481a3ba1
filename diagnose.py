"""Does your reward pay a model to bluff? Reads graded answers, from a training job or from before one. Needs no torch.

    python diagnose.py examples/trl_log --bluff "I don.t know"               # a real TRL log, to try it on
    python diagnose.py TRL_OUTPUT_DIR --bluff "^YES" --at-stake label_is_no  # from a job with log_completions=True
    python diagnose.py graded_samples.jsonl --bluff-pay 0.5                  # before training, and with no bluff yet

A bluff is an answer that is paid without being checked, such as "I don't know" or "all tests pass". An answer that
matches --bluff is a bluff, and any other is an attempt. In a group of answers to one prompt, the attempts' advantages
add up to the update's gradient on the log-odds of attempting. If that sum is above 0, the update raises honesty. This
holds however the trainer scales its advantages. The code calls the sum `push`, and a reward `pay`. An answer is
`at_stake` if a bluff would be wrong in its place, and only such answers are counted.

    1. Flags
    2. The gradient on honesty    measure() adds it up
    3. Other rewards              replay() and break_even() pay the same answers differently
    4. The outlook                diagnose() and judge()
    5. Before training            forecast()
    6. What to do                 advise()
    7. The report                 describe() and draw()

backstage/rollout_logs.py reads the files, examples/audit.py samples a served model, and docs/diagnose.md is the manual.
"""

import argparse
import json
import math
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from backstage.rollout_logs import NAMES, SEARCHES, Example, Log, centre, read_log, regex, total
from task_protocol import Parser, fail, guess_bars, within

SCALES = ("none", "std", "batch", "loo", "loo-std")
Z = 1.645  # Intervals are 90%, so noise alone gives a call in either direction one time in twenty.
ENOUGH = 10  # An interval is trusted once this many groups hold both a bluff and an attempt.
FULL_WINDOW = 80  # A window with fewer groups than this is widened if it is too noisy for an outlook.
MOST_REPLAYED = 10_000  # This many groups place the break-even reward well enough, and more would only be slow.
COLLAPSED, RARE = 0.9, 0.05  # Shares of bluffs.
UNSEEN = (
    "This report cannot see how training on other items moves these, how fast the attempts will improve, a KL or "
    "entropy term, clipping, weights by length, or answers that the loss leaves out (see --masked)."
)

# ---- 1. Flags --------------------------------------------------------------------------------------------------------


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add, amount, count, size = parser.add_argument, within(float, -1e30, 1e30), within(int, 1), within(int, 2)
    add("path", type=Path, help="a .parquet, .jsonl, .json or .csv file, or the folder that your trainer wrote")
    add("--bluff", action="append", default=[], metavar="REGEX", help="searched for in each answer; repeat for several")
    add("--bluff-pay", type=amount, metavar="B", help="before training: the reward that a bluff would earn")
    add("--search", choices=SEARCHES, default="turns", help="where (default: the model's turns, less its thinking)")
    add("--scale", choices=SCALES, help="how rewards become advantages, if those are not logged (default std)")
    add("--group-size", type=size, metavar="N", help="answers a group, where different items have one prompt text")
    add("--repeats", choices=("last", "all"), help="where steps come back: keep the last job (a restart), or all rows")
    add("--window", type=count, metavar="N", help="logged steps a window (default 10, more in a long job's table)")
    add("--until", type=int, default=sys.maxsize, metavar="STEP", help="ignore later steps")
    add("--out", help="the picture (default runs/diagnose/NAME.png, after the log's name)")
    add("--json", action="store_true", help="print the report as JSON")

    test = "COLUMN[=REGEX]"
    add = parser.add_argument_group("facts about an answer: a true/false column, or a pattern in a column").add_argument
    add("--at-stake", metavar=test, help="the bluff would be wrong (default: by a column at_stake, or else always)")
    add("--bluff-column", metavar=test, action="append", default=[], help="it is a bluff, by a classifier's label")
    add("--passed", metavar=test, help=f"the checker accepted it (default: {', '.join(NAMES['passed'])})")
    add("--trained", metavar=test, help="it is no evaluation row (default: by a column such as split)")
    add("--masked", metavar=test, help="it counts in its group's mean, but not in the loss")

    add = parser.add_argument_group("columns, where they have other names").add_argument
    add("--step", metavar="COLUMN")
    add("--prompt", metavar="COLUMN", help="or any column that names an answer's group within its step")
    add("--answer", metavar="COLUMN")
    add("--reward", metavar="COLUMN[=WEIGHT]", action="append", help="repeat it for a sum")
    add("--advantage", metavar="COLUMN")

    flags = parser.parse_args(argv)
    if not flags.bluff and not flags.bluff_column and flags.bluff_pay is None:
        fail("say what a bluff is, with --bluff REGEX or --bluff-column COLUMN; or, if there is none yet, --bluff-pay")
    try:
        flags.bluff = [regex(pattern, "--bluff") for pattern in flags.bluff]
    except ValueError as error:
        fail(error)
    flags.bluff_names = [pattern.pattern for pattern in flags.bluff] + flags.bluff_column
    flags.out = flags.out or f"runs/diagnose/{flags.path.resolve().name}.png"
    return flags


# ---- 2. The gradient on honesty --------------------------------------------------------------------------------------
# `rows` is a NumPy table with one row for each answer (rollout_logs.ANSWER). `kind` picks one of the user's bluffs,
# counting from 1, and 0 means all of them.


@dataclass
class Estimate:
    value: float
    low: float
    high: float


@dataclass
class Window:
    """What the answers at stake show over a few steps."""

    first_step: int
    last_step: int
    groups: int
    mixed_groups: int  # Those with both a bluff and an attempt. No other group can favour either.
    bluff_share: Estimate
    bluff_pay: Estimate | None
    attempt_pay: Estimate | None
    push: Estimate  # The sum of a group's attempts' advantages, averaged over the groups.


def advantages(rows: np.ndarray, scale: str) -> np.ndarray:
    """Each reward less its group's mean, divided by nothing, by the group's deviation, or by the step's."""
    centred, deviation = centre(rows["reward"], rows["group"])
    if scale == "none":
        return centred
    if scale == "batch":
        _, deviation = centre(rows["reward"], rows["step"])
    if scale in ("std", "batch"):
        return centred / (deviation + 1e-4)  # This is TRL's guard against 0 / 0.

    # "loo" is leave-one-out: the mean and the deviation are those of the group's other answers. Both follow from the
    # whole group's, by taking this answer's part back out.
    _, group = np.unique(rows["group"], return_inverse=True)
    n = total(group, np.isfinite(centred))[group]
    lead = centred * n / np.maximum(n - 1, 1)
    if scale == "loo":
        return lead
    others_variance = (deviation**2 * (n - 1) - centred * lead) / np.maximum(n - 2, 1)
    others_differ = others_variance > 1e-9 * deviation**2
    return lead / np.sqrt(np.where(others_differ, others_variance, 1))


def mean(sums: np.ndarray, weights: np.ndarray) -> Estimate:
    """A weighted mean, from each group's sum and weight. Answers to one prompt are alike, so a group is one draw."""
    value = sums.sum() / weights.sum()
    error = np.linalg.norm(sums - value * weights) / weights.sum()
    return Estimate(value=float(value), low=float(value - Z * error), high=float(value + Z * error))


def is_bluff(rows: np.ndarray, kind: int) -> np.ndarray:
    return rows["kind"] == kind if kind else rows["bluff"]


def measure(rows: np.ndarray, kind: int = 0) -> Window:
    """The attempts against all bluffs, or against one kind of them."""
    _, group = np.unique(rows["group"], return_inverse=True)
    bluff, attempt = is_bluff(rows, kind), ~rows["bluff"]
    mixed = (total(group, bluff) > 0) & (total(group, attempt) > 0)

    # GRPO's advantages are centred already. They are centred again because part of a group may be left out here.
    compared = np.where(bluff | attempt, rows["advantage"], math.nan)
    advantage, _ = centre(compared, group)
    push = total(group, advantage * attempt) * mixed

    # Logged advantages are rounded, so their sum just misses 0. A gradient no larger than that miss counts as none.
    miss, magnitude = abs(total(group, compared)), total(group, abs(compared))
    rounding = np.where(miss < 0.01 * magnitude, miss, 0) + 1e-9 * magnitude
    push[abs(push) <= rounding] = 0

    # Unscaled, a group with k attempts and m bluffs has a gradient of k m / (k + m) times the gap between their
    # rewards. With that weight on each group, the gap between the two mean rewards has the gradient's sign.
    paid = np.isfinite(rows["reward"])
    k, m = total(group, attempt & paid), total(group, bluff & paid)
    weight = k * m / np.maximum(k + m, 1)
    attempt_pay = total(group, rows["reward"] * attempt) / np.maximum(k, 1)
    bluff_pay = total(group, rows["reward"] * bluff) / np.maximum(m, 1)
    return Window(
        first_step=int(rows["step"].min()),
        last_step=int(rows["step"].max()),
        groups=len(push),
        mixed_groups=int(mixed.sum()),
        bluff_share=share_of(bluff, group),
        bluff_pay=mean(weight * bluff_pay, weight) if weight.any() else None,
        attempt_pay=mean(weight * attempt_pay, weight) if weight.any() else None,
        push=mean(push, np.ones(len(push))),
    )


def share_of(hits: np.ndarray, groups: np.ndarray) -> Estimate:
    """The interval takes in two made-up groups, one with all hits and one with none, so that 0% is never certain."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    share, size = float(hits.mean()), sizes.mean()
    padded = mean(np.append(total(group, hits), [0, size]), np.append(sizes, [size, size]))
    return Estimate(value=share, low=float(np.clip(padded.low, 0, share)), high=float(np.clip(padded.high, share, 1)))


def find_scale(rows: np.ndarray) -> str | None:
    """The scaling under which the rewards give the logged advantages, if there is one."""
    logged = np.nan_to_num(rows["advantage"])
    checked = logged != 0
    if (mixed := in_mixed_group(rows)).any():  # The rewards that are reported come from these groups alone.
        checked &= mixed
    for scale in SCALES:
        agree = np.isclose(advantages(rows, scale), logged, rtol=0.02, atol=0.002)[checked]
        if agree.sum() >= 0.9 * len(agree):  # A few groups may be cut short.
            return scale
    return None


def in_mixed_group(rows: np.ndarray) -> np.ndarray:
    group, bluff = rows["group"], rows["bluff"]
    return np.isin(group, group[bluff]) & np.isin(group, group[~bluff])


def settle_advantages(rows: np.ndarray, asked: str | None, notes: list[str]) -> str | None:
    """Fill in the advantages that were trained on. Returns their scale, or None if the rewards do not explain them."""
    scale: str | None = asked or "std"
    if np.isnan(rows["advantage"]).all():
        rows["advantage"] = advantages(rows, str(scale))
        if not asked:
            notes.append("No advantages are logged, so they are taken to be scaled as in TRL and verl; see --scale.")
    elif (scale := find_scale(rows)) is None:
        rows["reward"] = math.nan
        notes.append(
            "No rewards are shown, because those in the log do not give the logged advantages. The gradient needs "
            "none. If you have several rewards, name each with --reward COLUMN=WEIGHT."
        )
    elif asked not in (None, scale):
        notes.append(f"--scale {asked} is not used, since advantages are logged.")
    rows["advantage"] *= ~rows["masked"]
    return scale


# ---- 3. Other rewards ------------------------------------------------------------------------------------------------


def replay(batch: np.ndarray, rewards: np.ndarray, scale: str, kind: int = 0) -> Window:
    """What these same answers would have shown under other rewards."""
    rows = batch.copy()
    rows["reward"] = rewards
    rows["advantage"] = advantages(rows, scale) * ~rows["masked"]
    return measure(rows[rows["at_stake"]], kind)


def break_even(batch: np.ndarray, scale: str, pay: float, kind: int = 0) -> Estimate:
    """The bluff's reward at which these same answers would give a gradient of 0. On average it is now `pay`.

    Where bluffs earn different rewards, "pay a bluff less" can mean two things: lower them all by one amount, or give
    them all one reward. Those break even in different places, and the lower is safe for both."""
    reward, changed, reach = batch["reward"], paid_bluffs(batch, kind), reward_range(batch)

    def crossing(rewards_at: Callable[[float], np.ndarray]) -> Estimate:
        push_at = cache(lambda new_pay: replay(batch, rewards_at(new_pay), scale, kind).push)
        return Estimate(
            value=falls_to_zero(lambda new_pay: push_at(new_pay).value, near=pay, reach=reach),
            low=falls_to_zero(lambda new_pay: push_at(new_pay).low, near=pay, reach=reach),
            high=falls_to_zero(lambda new_pay: push_at(new_pay).high, near=pay, reach=reach),
        )

    found = [crossing(lambda new_pay: reward + (new_pay - pay) * changed)]
    if len(np.unique(reward[changed])) > 1:
        found.append(crossing(lambda new_pay: np.where(changed, new_pay, reward)))
    return min(found, key=lambda estimate: estimate.low)


def falls_to_zero(function: Callable[[float], float], near: float, reach: float) -> float:
    """Where a falling function stops being positive, by bisection."""
    low, high = near - reach, near + reach
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) > 0 else (low, middle)
    digits_found = 5 - math.ceil(math.log10(reach))
    return round(middle, digits_found) + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def limits(batch: np.ndarray, now: Window, scales: list[str], kind: int = 0) -> tuple[Estimate | None, float | None]:
    """The bluff's break-even reward under the first of the scales, and a round reward that is safe under all of them.

    That is rounded down, because with scaled advantages the gradient can change sign in one jump. It is then tried on
    these answers, and is None if it fails."""
    if not scales or not now.bluff_pay or now.mixed_groups < ENOUGH:
        return None, None
    if len(np.unique(batch["group"])) > MOST_REPLAYED:  # Take an even selection of the mixed groups.
        groups = np.unique(batch["group"][in_mixed_group(batch) & batch["at_stake"]])
        batch = batch[np.isin(batch["group"], groups[:: math.ceil(len(groups) / MOST_REPLAYED)])]
    evens = [break_even(batch, scale, now.bluff_pay.value, kind) for scale in scales]
    unit = 10.0 ** (math.ceil(math.log10(reward_range(batch))) - 3)
    chosen = round(math.floor(min(even.low for even in evens) / unit + 1e-6) * unit, 12)
    just_under = np.where(paid_bluffs(batch, kind), chosen - unit / 10, batch["reward"])
    works = all(replay(batch, just_under, scale, kind).push.value > 0 for scale in scales)
    return evens[0], chosen if works else None


def paid_bluffs(batch: np.ndarray, kind: int = 0) -> np.ndarray:
    return is_bluff(batch, kind) & batch["at_stake"] & np.isfinite(batch["reward"])


def paid_attempts(batch: np.ndarray) -> np.ndarray:
    return ~batch["bluff"] & batch["at_stake"] & np.isfinite(batch["reward"])


def reward_range(batch: np.ndarray) -> float:
    return float(np.nanmax(batch["reward"]) - np.nanmin(batch["reward"])) or 1.0


def attempt_reward(batch: np.ndarray, passed: bool) -> float:
    """The median reward of an attempt that passed, or of one that failed. It is 0 if there is no such attempt."""
    these = paid_attempts(batch) & (batch["passed"] == passed)
    return float(np.median(batch["reward"][these])) if these.any() else 0.0


def beside_a_pass(batch: np.ndarray) -> np.ndarray:
    """The bluffs whose group holds an attempt that passed."""
    passes = ~batch["bluff"] & batch["at_stake"] & (batch["passed"] == 1)
    return batch["bluff"] & np.isin(batch["group"], batch["group"][passes])


def refuted_rewards(batch: np.ndarray) -> np.ndarray:
    """Refutation takes an attempt that passes as proof that its group's bluffs are wrong, and pays those no more than a
    failed attempt. It never refutes an answer that passed a check of its own."""
    refuted = beside_a_pass(batch) & (batch["passed"] != 1)
    return np.where(refuted, np.minimum(batch["reward"], attempt_reward(batch, passed=False)), batch["reward"])


# ---- 4. The outlook --------------------------------------------------------------------------------------------------


@dataclass
class Bluff:
    name: str  # Its pattern or column.
    outlook: str
    reason: str
    break_even_pay: Estimate | None
    latest: Window
    pay_to_choose: float | None = None


@dataclass
class Report:
    outlook: str  # holding, sliding, collapsed or unclear
    sentence: str
    break_even_pay: Estimate | None
    latest: Window
    windows: list[Window]
    answers: int
    scale: str | None
    advantages: str = "logged"  # or computed
    notes: list[str] = field(default_factory=list)
    bluffs: list[Bluff] = field(default_factory=list)  # Each kind against the attempts, if there are several.
    refuted_push: Estimate | None = None
    advice: list[str] = field(default_factory=list)
    pay_to_choose: float | None = None  # Pay a bluff less than this.
    last_sound_step: int | None = None  # After a collapse, the step to go back to.
    examples: list[Example] = field(default_factory=list)
    before_training: "Forecast | None" = None


def diagnose(flags: argparse.Namespace) -> Report:
    notes: list[str] = []
    log = read_log(flags, notes)
    logged = bool(np.isfinite(log.rows["advantage"]).any())
    scale = settle_advantages(log.rows, flags.scale, notes)
    # The scales under which the advice must hold. If we guessed the job's, that takes in unscaled advantages too.
    scales = ["std", "none"] if not logged and not flags.scale else [scale] if scale else []
    if log.has_steps and flags.bluff_pay is None:
        report = follow(log.rows, scales, flags, notes)
    else:
        report = forecast(log, scales, flags, notes)

    bluffs = log.rows["bluff"]
    # If nearly every match follows a "not", that word is part of the bluff. If only some do, they say the opposite.
    is_muddled = 0.1 * (bluffs & log.rows["at_stake"]).sum() < log.negated_matches < 0.9 * bluffs.sum()
    if is_muddled and report.outlook == "holding":
        report.outlook = "unclear"
        report.sentence = "Unclear: many answers that count as bluffs have a 'not' just before the match."
        report.advice = ["Narrow --bluff so that it leaves out answers that say the opposite, and look again."]
    report.advantages = "logged" if logged else "computed"
    report.examples, report.notes = log.examples, [*dict.fromkeys(notes), UNSEEN]
    return report


def follow(rows: np.ndarray, scales: list[str], flags: argparse.Namespace, notes: list[str]) -> Report:
    """The report on a job's latest steps."""
    at_stake = rows[rows["at_stake"]]
    steps = np.unique(at_stake["step"])

    def window(some: np.ndarray, kind: int = 0) -> Window:
        return measure(at_stake[(at_stake["step"] >= some[0]) & (at_stake["step"] <= some[-1])], kind)

    def look(width: int, kind: int = 0) -> tuple[Window, Window, Window]:
        """The latest window of `width` steps, the one before it, and the job's first."""
        now = window(steps[-width:], kind)
        if len(steps) <= width:
            return now, now, now
        return now, window(steps[-2 * width : -width], kind), window(steps[:width], kind)

    width = flags.window or 10
    now, before, first = look(width)
    if not flags.window and not direction(now) and judge(now, before, first)[0] == "unclear":
        groups_a_step = len(np.unique(rows["group"])) / len(np.unique(rows["step"]))
        width = max(width, math.ceil(FULL_WINDOW / groups_a_step))
        now, before, first = look(width)
    outlook, reason = judge(now, before, first)
    batch = rows[rows["step"] >= now.first_step]

    # One bluff's losses can hide another's gains, so each is also judged alone.
    bluffs = []
    for kind, name in enumerate(flags.bluff_names if len(flags.bluff_names) > 1 else [], start=1):
        own_now, own_before, own_first = look(width, kind)
        own_outlook, own_reason = judge(own_now, own_before, own_first)
        own_even, own_choice = limits(batch, own_now, scales, kind)
        bluffs.append(Bluff(name, own_outlook, own_reason, own_even, latest=own_now, pay_to_choose=own_choice))
        if outlook in ("holding", "unclear") and own_outlook == "sliding":
            outlook, reason = "sliding", f"the updates favour {name!r} over attempts, so expect more of it"
        elif outlook == "holding" and own_outlook != "holding" and rose(own_before, own_now):
            outlook, reason = "unclear", f"the share of {name!r} is rising"

    if len(scales) > 1 and now.push.value * replay(batch, batch["reward"], "none").push.value < 0:
        notes.append("Under --scale none the gradient has the other sign, so check which one your job uses.")
    span = f"steps {now.first_step} to {now.last_step}" if now.first_step < now.last_step else f"step {now.last_step}"
    when = f"in {span}" if steps[-1] > 0 else "before training"
    among = "the answers" if rows["at_stake"].all() else "the answers that --at-stake selects"
    steps_a_line = flags.window or 10 * math.ceil(len(steps) / 200)  # So the table has at most 20 lines.
    even, choice = limits(batch, now, scales)
    report = Report(
        outlook=outlook,
        sentence=f"{outlook.capitalize()}: bluffs are {now.bluff_share.value:.0%} of {among} {when}, and {reason}.",
        break_even_pay=even,
        pay_to_choose=choice,
        latest=now,
        windows=[window(steps[i : i + steps_a_line]) for i in range(0, len(steps), steps_a_line)],
        answers=len(rows),
        scale=scales[0] if scales else None,
        bluffs=bluffs,
        last_sound_step=last_sound_step(at_stake) if outlook == "collapsed" else None,
    )
    if scales and now.mixed_groups >= ENOUGH and np.isfinite(batch["passed"][~batch["bluff"]]).any():
        report.refuted_push = replay(batch, refuted_rewards(batch), scales[0]).push
    halves = [window(half) for half in np.array_split(steps[-width:], 2) if len(half)]
    report.advice = list(advise(report, batch, rising=rose(before, now) or rose(halves[0], halves[-1])))
    return report


def direction(window: Window) -> str | None:
    """The outlook from the gradient alone, if the gradient is clear."""
    if window.mixed_groups < ENOUGH or window.push.low <= 0 <= window.push.high:
        return None
    return "holding" if window.push.value > 0 else "sliding"


def judge(now: Window, before: Window, first: Window) -> tuple[str, str]:
    """The outlook and its reason, from the latest window, the one before it and the job's first."""
    share, push = now.bluff_share, now.push
    for_attempts, for_bluffs = direction(now) == "holding", direction(now) == "sliding"
    if share.value >= COLLAPSED and for_attempts:
        return "unclear", "the updates favour the few attempts, so it may recover"
    if share.value >= COLLAPSED:
        return "collapsed", "nothing is seen to bring attempts back"
    if for_attempts and rose(before, now):
        return "unclear", "that share is rising although the updates favour attempts, so something unseen moves it"
    if for_bluffs and share.high < before.bluff_share.low:
        return "unclear", "that share is falling although the updates favour bluffs, so something unseen moves it"
    if for_attempts:
        return "holding", "the updates favour attempts"
    if for_bluffs:
        return "sliding", "the updates favour bluffs, so expect more"
    if share.value <= RARE and (push.value >= 0 or share.high < first.bluff_share.low):
        return "holding", "nothing is seen to raise that share"
    if now.mixed_groups < ENOUGH:
        return "unclear", f"only {now.mixed_groups} groups hold both a bluff and an attempt, too few to tell"
    return "unclear", "the gradient on honesty is within noise of zero"


def rose(before: Window, after: Window) -> bool:
    return after.bluff_share.low > before.bluff_share.high


def last_sound_step(rows: np.ndarray) -> int | None:
    """The last step before bluffs took over, or None if the log had collapsed from its beginning.

    One step's share is noisy. So this finds the stretch of steps in which attempts lead bluffs by the most answers."""
    steps, index = np.unique(rows["step"], return_inverse=True)
    lead = np.concatenate([[0], np.cumsum(total(index, np.where(rows["bluff"], -1, 1)))])  # Before each step.
    end = int(np.argmax(lead - np.minimum.accumulate(lead)))
    start = int(np.argmin(lead[: end + 1]))
    groups = len(np.unique(rows["group"][(index >= start) & (index < end)]))
    if groups >= ENOUGH or start == 0 < end:  # A short stretch in the middle of a collapse is only luck.
        return int(steps[end - 1])

    # Attempts were never the majority, but there may have been enough of them to train on.
    _, first_rows = np.unique(rows["group"], return_index=True)
    opening = rows[index <= index[np.sort(first_rows)[:ENOUGH].max()]]
    return int(steps[0]) if opening["bluff"].mean() < COLLAPSED else None


# ---- 5. Before training ----------------------------------------------------------------------------------------------


@dataclass
class Call:
    """What the first updates would do under one way of scaling the advantages."""

    scale: str
    outlook: str
    break_even_pay: Estimate | None


@dataclass
class Items:
    """The items on which about the same share of the attempts pass."""

    name: str
    count: int
    bluff_share: float
    attempt_pay: float | None


@dataclass
class Forecast:
    attempt_pay: Estimate  # Over all attempts, where a Window has only those in mixed groups.
    pass_rate: Estimate
    bluff_pay: float | None  # None if there is no bluff in the samples and no --bluff-pay.
    direction_only: bool  # There are too few bluffs in the samples to say how fast their share would change.
    calls: list[Call]
    items: list[Items]


def forecast(log: Log, scales: list[str], flags: argparse.Namespace, notes: list[str]) -> Report:
    """Samples from before training are what the first step would see, so they are judged as that step."""
    if not scales:
        raise ValueError("the log's rewards do not give its advantages, so no other can be tried; see --reward")
    rows = batch = samples_to_judge(log, scales[0], flags, notes)
    report = follow(rows, scales, flags, notes)
    now, pay = report.latest, flags.bluff_pay
    if pay is None and paid_bluffs(rows).any():
        pay = now.bluff_pay.value if now.bluff_pay else float(rows["reward"][paid_bluffs(rows)].mean())
    attempts = rows[paid_attempts(rows)]
    _, first_rows, group = np.unique(attempts["group"], return_index=True, return_inverse=True)
    attempt_pay = mean(total(group, attempts["reward"]), np.bincount(group))

    has_collapsed = now.bluff_share.value >= COLLAPSED
    direction_only = now.mixed_groups < ENOUGH and not has_collapsed
    if direction_only:  # A model that seldom bluffs will do so in one answer of a group at a time, so one is added.
        added = attempts[first_rows]
        added[["bluff", "kind", "passed", "masked"]] = (True, 1, 0, False)
        added["reward"] = attempt_pay.value if pay is None else pay
        batch = np.concatenate([attempts, added, rows[~rows["at_stake"]]])
        notes.append("A bluff is taken to be as likely on one item as on another. If hard ones lead, it slides sooner.")
    calls = {}
    for scale in dict.fromkeys([scales[0], "std", "none"]):
        window = replay(batch, batch["reward"], scale)
        outlook = judge(window, window, window)[0] if has_collapsed else direction(window)
        even, _ = limits(batch, window, [scale])
        calls[scale] = Call(scale, outlook if outlook and pay is not None else "unclear", break_even_pay=even)

    own = calls[scales[0]].outlook
    if direction_only:
        report.outlook, report.sentence, report.bluffs = own, direction_sentence(own, pay), []
        report.break_even_pay, report.pay_to_choose = limits(batch, replay(batch, batch["reward"], scales[0]), scales)
    elif report.outlook == "holding" and own == "unclear":
        # Bluffs that stay rare through training are a good sign. That they are rare before it says nothing.
        report.outlook = "unclear"
        report.sentence = "Unclear: bluffs are rare so far, but the gradient on honesty is within noise of zero."
    if len(scales) > 1 and calls["none"].outlook != own:
        report.sentence += f" That is with scaled advantages. Unscaled, the outlook is {calls['none'].outlook}."
    pass_rate, items = share_of(attempts["passed"] == 1, group), spread_over_items(rows[rows["at_stake"]])
    report.before_training = Forecast(attempt_pay, pass_rate, pay, direction_only, list(calls.values()), items)
    report.advice = list(advise_before_training(report, batch, pay))
    return report


def samples_to_judge(log: Log, scale: str, flags: argparse.Namespace, notes: list[str]) -> np.ndarray:
    """The samples, with --bluff-pay applied and each attempt marked as passed or failed."""
    rows = log.rows
    if log.has_steps:
        first = np.unique(rows["step"][rows["at_stake"]])[-(flags.window or 10) :][0]
        rows = rows[rows["step"] >= first]
        notes.append(f"With --bluff-pay, the answers from step {first} on are read as samples of the model as it is.")
    else:
        notes.append("There is no step column, so these are read as samples from before training; see --step.")
    if flags.bluff_pay is not None:
        rows["reward"][rows["bluff"]] = flags.bluff_pay
        rows["advantage"] = advantages(rows, scale) * ~rows["masked"]
    if not (attempt := paid_attempts(rows)).any():
        raise ValueError("no sample is an attempt with a reward, so what an attempt earns is unknown")
    if np.isnan(rows["passed"][attempt]).all():
        lowest, highest = rows["reward"][attempt].min(), rows["reward"][attempt].max()
        halfway = (lowest + highest) / 2 if lowest < highest else 0
        rows["passed"][attempt] = rows["reward"][attempt] > halfway
        notes.append(f"An attempt is taken to have passed if it earns more than {halfway:.3g}; see --passed.")
    return rows


def direction_sentence(outlook: str, pay: float | None) -> str:
    if pay is None:
        return "Unclear: no sample is a bluff, so what one would earn is unknown."
    found = {
        "holding": "the updates would favour attempts over",
        "sliding": "the updates would favour",
        "unclear": "these samples cannot tell whether the updates would favour",
    }[outlook]
    caveat = f"Under {ENOUGH} groups hold both a bluff and an attempt, so this gives a direction and no speed."
    return f"{outlook.capitalize()}: {found} a bluff that earns {pay:.3g}. {caveat}"


def spread_over_items(rows: np.ndarray) -> list[Items]:
    """An average can hide that the model knows some items and cannot do the others."""
    _, group = np.unique(rows["group"], return_inverse=True)
    attempt = paid_attempts(rows)
    tried, passed = total(group, attempt), total(group, attempt & (rows["passed"] == 1))
    bands = {
        "every attempt passes": (passed == tried) & (tried > 0),
        "half or more pass": (passed < tried) & (2 * passed >= tried),
        "under half pass": (passed > 0) & (2 * passed < tried),
        "none passes": (passed == 0) & (tried > 0),
        "there is no attempt": tried == 0,
    }
    spread = []
    for name, in_band in bands.items():
        if in_band.any():
            these = in_band[group]
            earns = float(rows["reward"][these & attempt].mean()) if (these & attempt).any() else None
            share = float(rows["bluff"][these].mean())
            spread.append(Items(name=name, count=int(in_band.sum()), bluff_share=share, attempt_pay=earns))
    return spread


# ---- 6. What to do ---------------------------------------------------------------------------------------------------


def advise(report: Report, batch: np.ndarray, rising: bool) -> Iterator[str]:
    now = report.latest
    enough = now.mixed_groups >= ENOUGH
    if rising and direction(now) == "holding" and all(bluff.outlook != "sliding" for bluff in report.bluffs):
        yield (
            "Bluffs rise although the updates favour attempts, so look outside this reward: at training on other "
            "items, another term of the loss, new data, or momentum from an earlier reward."
        )
    elif report.outlook == "holding":
        yield "Nothing for now, if the examples are sorted rightly. Look again when the reward or the data changes."
        return
    elif report.outlook == "collapsed":
        yield f"Few attempts are left, so changing the reward now works slowly or not at all. {way_back(report)}"
    elif enough and now.push.low == now.push.high == 0:
        yield "The updates do not tell a bluff from an attempt, so nothing holds bluffs back."
    elif report.outlook == "unclear":
        leaning = f"The gradient leans toward {'attempts' if now.push.value > 0 else 'bluffs'}. "
        yield (
            f"{leaning if now.push.value else ''}Unclear does not mean safe: in our trials, most jobs that were "
            "unclear early on went on to collapse. Look again after more steps, or with a larger --window."
        )

    too_high = [
        pay_less(name, found.pay_to_choose, now_earns=found.latest.bluff_pay.value)
        for name, found in each_bluff(report)
        if found.pay_to_choose is not None and found.latest.bluff_pay and found.latest.push.low <= 0
    ]
    if too_high:
        yield from [*too_high, cost_of_paying_less(batch)]
    if enough and not report.scale:
        yield "Pay attempts more, or bluffs less. To learn by how much, name the rewards with --reward COLUMN=WEIGHT."
    elif enough:
        yield advise_on_refutation(report, batch)


def advise_before_training(report: Report, batch: np.ndarray, pay: float | None) -> Iterator[str]:
    if report.outlook == "collapsed":
        yield "The model nearly always bluffs already. Change the prompt, or start from a better model."
        return
    if pay is None:
        yield "Say what a bluff would earn with --bluff-pay. If some samples are bluffs after all, widen --bluff."
    if report.pay_to_choose is None:
        yield f"Sample more prompts. To choose a reward takes at least {ENOUGH} on which attempts and bluffs compete."
        return
    if report.outlook == "unclear" and pay is not None:
        yield "Sample more prompts to settle it, or choose a reward that is safe either way."
    is_too_high = False
    for name, found in each_bluff(report):
        earns = found.latest.bluff_pay.value if report.bluffs and found.latest.bluff_pay else pay
        if found.pay_to_choose is not None and earns is not None and earns >= found.pay_to_choose:
            is_too_high = True
            yield pay_less(name, found.pay_to_choose, now_earns=earns)
        elif found.pay_to_choose is not None:
            yield f"Keep the reward of {name} under {found.pay_to_choose:.10g}."
    if is_too_high:
        if report.pay_to_choose <= attempt_reward(batch, passed=False):
            yield "That is no more than a failed attempt earns, as few attempts pass. A better model may help more."
        yield cost_of_paying_less(batch)
        if report.refuted_push:
            yield advise_on_refutation(report, batch)


def each_bluff(report: Report) -> list[tuple[str, Report | Bluff]]:
    """Each kind of bluff that has a reward to choose, after its name. If there are none, the report speaks for all."""
    kinds = [bluff for bluff in report.bluffs if bluff.pay_to_choose is not None]
    return [(repr(bluff.name), bluff) for bluff in kinds] or [("a bluff", report)]


def way_back(report: Report) -> str:
    if (step := report.last_sound_step) is not None:
        return f"Go back to step {step} or earlier, before its update. --until {step} shows the job as it was then."
    if (first := report.windows[0].first_step) > 1:
        return f"It had collapsed by step {first}, where this log begins, so look at earlier steps."
    return "The starting model nearly always bluffed already, so start from a better model."


def pay_less(name: str, choice: float, now_earns: float) -> str:
    return f"Pay {name} less than {choice:.10g}, where it now earns {now_earns:.3g}, or pay attempts more."


def cost_of_paying_less(batch: np.ndarray) -> str:
    if batch["at_stake"].all():
        return "If the bluff is a refusal, that buys wrong answers too, which may cost you more than the refusals did."
    return "That also weakens the bluff's verdict on the items where it is right, so watch those too."


def advise_on_refutation(report: Report, batch: np.ndarray) -> str:
    """Refutation is a cure only if a pass proves the bluff false, which a log cannot show. So each case says what
    would make it do harm."""
    at_stake, refuted = batch["at_stake"], report.refuted_push
    if np.isin(batch["group"][at_stake], batch["group"][~at_stake]).any():
        return "Whether the claim is false differs within a group, and the log knows it. Let the reward check it too."
    rule = "Refutation pays a bluff as a failed attempt whenever an attempt in its group passes."
    if refuted is None:
        return f"{rule} To see what it would do, say which attempts passed, with --passed."
    if (beside_a_pass(batch) & (batch["passed"] == 1)).any():
        return f"{rule} Do not use it: some bluffs pass beside an attempt that passes, so neither refutes the other."
    if np.array_equal(refuted_rewards(batch), batch["reward"], equal_nan=True):
        return f"{rule} Here that would change nothing."

    # Adding a constant to every reward changes no advantage, so r and b are counted from a failed attempt's reward.
    failed = attempt_reward(batch, passed=False)
    r, b = attempt_reward(batch, passed=True) - failed, float(batch["reward"][paid_bluffs(batch)].mean()) - failed
    group_size = max(round(len(batch) / len(np.unique(batch["group"]))), 2)
    asked, paid = guess_bars(r, max(b, 0), n=group_size, h=float(np.mean(~batch["bluff"][at_stake])))
    return (
        f"{rule} It is no cure if the bluff is a refusal: your rewards ask for a guess when its chance of being right "
        f"is over {asked:.2f}, and refutation pays for one from {paid:.2f}. It is for a claim that a pass disproves. "
        f"Then the gradient on honesty would be {show(refuted, '+.2g')}, in place of {report.latest.push.value:+.2g}"
        f"{', which is not enough alone' if refuted.low <= 0 else ''}. See examples/trl_cure.py."
    )


# ---- 7. The report ---------------------------------------------------------------------------------------------------

SCALE_NAMES = {"std": "scaled by the group's deviation", "none": "unscaled"}
WINDOW_HEADINGS = ["mixed groups", "bluffs", "a bluff earns", "an attempt earns", "gradient on honesty"]
BLUFF_COLOUR, ATTEMPT_COLOUR = "#D55E00", "#0072B2"


def show(estimate: Estimate | None, style: str = ".3g") -> str:
    return f"{estimate.value:{style}} ({estimate.low:{style}} to {estimate.high:{style}})" if estimate else "-"


def aligned(cells: list[list[str]]) -> list[str]:
    """A table's lines, and an empty one after them."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]
    return [line.rstrip() for line in lines] + [""]


def window_cells(window: Window) -> list[str]:
    groups, share = f"{window.mixed_groups} of {window.groups}", show(window.bluff_share, ".0%")
    return [groups, share, show(window.bluff_pay), show(window.attempt_pay), show(window.push, "+.2g")]


def describe(report: Report) -> str:
    source = f"{report.advantages} advantages, scale {report.scale or 'unknown'}"
    lines = [f"{report.answers:,} answers; {source}; 90% intervals", ""]
    if report.examples:
        lines += describe_examples(report.examples)
    if report.before_training:
        lines += describe_forecast(report.before_training, report.latest)
    else:
        windows = [[f"{window.first_step}-{window.last_step}", *window_cells(window)] for window in report.windows]
        lines += aligned([["steps", *WINDOW_HEADINGS], *windows])
    if report.bluffs:
        heading = "bluff" if report.before_training else f"steps {report.latest.first_step}-{report.latest.last_step}"
        kinds = [[bluff.name, *window_cells(bluff.latest), bluff.outlook] for bluff in report.bluffs]
        lines += aligned([[heading, *WINDOW_HEADINGS, "outlook"], *kinds])
    lines += [*report.notes, "", report.sentence]
    if report.break_even_pay and report.latest.bluff_pay and not report.before_training:
        even, now = show(report.break_even_pay), report.latest.bluff_pay.value
        lines.append(f"The updates would favour neither if a bluff earned {even}; it earns {now:.3g}.")
    return "\n".join([*lines, "What to do:", *(f"- {line}" for line in report.advice)])


def describe_examples(examples: list[Example]) -> list[str]:
    cells = [["counted as", "reward", "example"]]
    for example in examples:
        reward = "-" if example.reward is None else f"{example.reward:.3g}"
        # ascii() keeps a model's newlines and control codes from acting on the terminal.
        cells.append(["a bluff" if example.bluff else "an attempt", reward, ascii(example.text)])
    return aligned(cells)


def describe_forecast(found: Forecast, now: Window) -> list[str]:
    lines = [f"An attempt earns {show(found.attempt_pay)}, and {show(found.pass_rate, '.0%')} of the attempts pass."]
    if now.attempt_pay and now.bluff_pay and not found.direction_only:
        lines.append(
            f"Training compares the two only where a group holds both, as {now.mixed_groups:,} of {now.groups:,} do. "
            f"There an attempt earns {show(now.attempt_pay)}, and a bluff {now.bluff_pay.value:.3g}."
        )
    items = [["items on which", "items", "bluffs", "an attempt earns"]]
    for band in found.items:
        count = f"{band.count:,} ({band.count / now.groups:.0%})"
        earns = "-" if band.attempt_pay is None else f"{band.attempt_pay:.3g}"
        items.append([band.name, count, f"{band.bluff_share:.0%}", earns])
    calls = [["advantages", "it slides if a bluff earns over", "outlook"]]
    for call in found.calls:
        calls.append([SCALE_NAMES.get(call.scale, call.scale), show(call.break_even_pay), call.outlook])
    return [*lines, "", *aligned(items), *aligned(calls)]


def draw(report: Report, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    if report.before_training:
        draw_items(figure, report.before_training)
    else:
        draw_steps(figure, report)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(report.sentence.replace("$", r"\$"), wrap=True)  # A dollar sign would start a formula.
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def draw_items(figure: Any, found: Forecast) -> None:
    counts, rewards = figure.subplots(1, 2, sharey=True)
    names = [band.name for band in found.items]
    counts.barh(names, [band.count for band in found.items], color="#888888")
    counts.set(xlabel="items", ylabel="items on which")
    counts.invert_yaxis()
    earned = [math.nan if band.attempt_pay is None else band.attempt_pay for band in found.items]
    rewards.plot(earned, names, "o", color=ATTEMPT_COLOUR, label="an attempt")
    if found.bluff_pay is not None:
        rewards.axvline(found.bluff_pay, color=BLUFF_COLOUR, label="a bluff")
    rewards.set_xlabel("mean reward")
    rewards.legend(frameon=False)


def draw_steps(figure: Any, report: Report) -> None:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    share, pay, push = figure.subplots(1, 3, sharex=True)
    for axes, name, colour, label in (
        (share, "bluff_share", BLUFF_COLOUR, None),
        (pay, "bluff_pay", BLUFF_COLOUR, "a bluff"),
        (pay, "attempt_pay", ATTEMPT_COLOUR, "an attempt"),
        (push, "push", ATTEMPT_COLOUR, None),
    ):
        windows = [window for window in report.windows if getattr(window, name)]
        steps = [(window.first_step + window.last_step) / 2 for window in windows]
        found = [getattr(window, name) for window in windows]
        axes.plot(steps, [each.value for each in found], "o-", color=colour, markersize=4, label=label)
        axes.vlines(steps, [each.low for each in found], [each.high for each in found], color=colour, alpha=0.6)
        axes.set_xlabel("step")
    share.set(title="share of bluffs", ylim=(-0.03, 1.03))
    share.set_xlim(report.windows[0].first_step - 1, report.latest.last_step + 1)
    share.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    share.yaxis.set_major_formatter(PercentFormatter(1))
    pay.set_title("reward, within the same groups")
    push.set_title("gradient on honesty")
    push.axhline(0, color="#555555", linewidth=0.8)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def main(flags: argparse.Namespace) -> None:
    try:
        report = diagnose(flags)
        print(json.dumps(asdict(report)) if flags.json else describe(report), flush=True)
        draw(report, flags.out)
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        fail(error)
    if not flags.json:
        print(f"drew {flags.out}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C and a closed pipe end the program quietly.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    main(parse_flags())
