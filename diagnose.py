"""Is your own training job paying its model to bluff? Reads the rollouts that it logs. Needs no torch and no model.

    python diagnose.py TRL_OUTPUT_DIR --bluff "I don.t know"                # log_completions=True
    python diagnose.py VERL_ROLLOUT_DIR --bluff "(?i)cannot be solved"      # trainer.rollout_data_dir
    python diagnose.py rollouts.csv --bluff "^YES" --at-stake label_is_no   # step, prompt, answer, reward

An answer that matches --bluff is a bluff, and any other is an attempt. The push of a group is the sum of its
attempts' advantages: the update's gradient on the log-odds of attempting. Above 0 it favours honesty. Unlike the
rule pr/b > 1, that holds however the trainer scales its advantages.
"""

import signal

if __name__ == "__main__":  # Ctrl-C and a closed pipe end the program quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

import argparse
import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import NoReturn

import numpy as np

SCALES = ("none", "std", "batch")
Z = 1.645  # 90% intervals, so a call in either direction has a 5% chance of being noise
ENOUGH = 10  # groups with both kinds of answer, before an interval is trusted
COLLAPSED, RARE = 0.9, 0.05  # shares of bluffs
UNSEEN = (
    "Not seen: the coupling (training on other items moves these too), a KL or entropy term, clipping, "
    "weights by length, and how fast the attempts will improve."
)


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    add = parser.add_argument
    add("path", type=Path, help="a .parquet, .jsonl or .csv file, or a folder of them")
    add("--bluff", required=True, metavar="REGEX", help="searched for in each answer's text")
    add("--at-stake", metavar="COLUMN", help="true where the bluff is wrong (default: on every item)")
    add("--scale", choices=SCALES, help="what divides the advantages, if they are not logged (default std)")
    add("--window", type=int, metavar="N", help="logged steps a window (default 10, more in a long job's table)")
    add("--until", type=int, default=sys.maxsize, metavar="STEP", help="ignore later steps")
    add("--out", default="diagnose.png", help="the picture (default %(default)s)")
    add("--json", action="store_true")

    add = parser.add_argument_group("columns, where they have other names").add_argument
    add("--step", metavar="COLUMN")
    add("--prompt", metavar="COLUMN", help="or any column that names an answer's group within its step")
    add("--answer", metavar="COLUMN")
    add("--reward", metavar="COLUMN[=WEIGHT]", action="append", help="repeat it for a sum")
    add("--advantage", metavar="COLUMN")

    flags = parser.parse_args(argv)
    if flags.window is not None and flags.window < 1:
        fail(f"--window must be at least 1, not {flags.window}")
    try:
        flags.bluff = re.compile(flags.bluff)
    except re.error as error:
        fail(f"--bluff is not a regular expression: {error}")
    return flags


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


# ---- The idea: add up the attempts' advantages ---------------------------------------------------------------
# `rows` is an array of ROW, one for each answer. NaN stands for a reward or an advantage that was not logged.

ROW = np.dtype(
    [("step", int), ("group", int), ("at_stake", bool), ("bluff", bool), ("reward", float), ("advantage", float)]
)


@dataclass
class Estimate:
    value: float
    low: float
    high: float


@dataclass
class Window:
    first_step: int
    last_step: int
    groups: int
    mixed_groups: int  # with a bluff and an attempt: no other group can push
    bluff_share: Estimate
    bluff_pay: Estimate | None
    attempt_pay: Estimate | None
    push: Estimate


def advantages(rows: np.ndarray, scale: str) -> np.ndarray:
    """Reward - group mean, divided by nothing, by the group's deviation, or by the step's."""
    centred, deviation = centre(rows["reward"], rows["group"])
    if scale == "batch":
        _, deviation = centre(rows["reward"], rows["step"])
    return centred if scale == "none" else centred / (deviation + 1e-4)  # TRL's guard against 0 / 0


def centre(values: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value less the mean of those with its key, and their standard deviation."""
    _, index = np.unique(key, return_inverse=True)
    n = total(index, np.isfinite(values))
    centred = values - (total(index, values) / np.maximum(n, 1))[index]
    centred[abs(centred) <= 1e-12 * abs(values)] = 0  # equal values leave rounding error, which is no push
    variance = total(index, centred**2) / np.maximum(n - 1, 1)
    return centred, np.sqrt(variance)[index]


def total(index: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(index, np.nan_to_num(values))


def mean(sums: np.ndarray, weights: np.ndarray) -> Estimate:
    """Its interval is by group, since answers to one prompt are alike."""
    value = sums.sum() / weights.sum()
    error = np.linalg.norm(sums - value * weights) / weights.sum()
    return Estimate(float(value), float(value - Z * error), float(value + Z * error))


def measure(rows: np.ndarray) -> Window:
    _, group = np.unique(rows["group"], return_inverse=True)
    bluff, attempt, paid = rows["bluff"], ~rows["bluff"], np.isfinite(rows["reward"])
    size, bluffs = np.bincount(group), total(group, bluff)
    mixed = (bluffs > 0) & (bluffs < size)
    advantage, _ = centre(rows["advantage"], group)  # GRPO's are centred already, unless the group is cut short
    push = total(group, advantage * attempt) * mixed

    # Unscaled, a group with k attempts and m bluffs pushes by k m / (k + m) times their gap in pay. So weigh by that.
    k, m = total(group, attempt & paid), total(group, bluff & paid)
    weight = k * m / np.maximum(k + m, 1)
    attempt_pay = total(group, rows["reward"] * attempt) / np.maximum(k, 1)
    bluff_pay = total(group, rows["reward"] * bluff) / np.maximum(m, 1)

    # Two made-up groups, of bluffs only and of attempts only, keep a share of 0 or 1 in doubt.
    share = float(bluff.mean())
    padded = mean(np.append(bluffs, [0, size.mean()]), np.append(size, [size.mean()] * 2))
    return Window(
        first_step=int(rows["step"].min()),
        last_step=int(rows["step"].max()),
        groups=len(size),
        mixed_groups=int(mixed.sum()),
        bluff_share=Estimate(share, float(np.clip(padded.low, 0, share)), float(np.clip(padded.high, share, 1))),
        bluff_pay=mean(weight * bluff_pay, weight) if weight.any() else None,
        attempt_pay=mean(weight * attempt_pay, weight) if weight.any() else None,
        push=mean(push, np.ones(len(push))),
    )


def judge(now: Window, before: Window, first: Window) -> tuple[str, str]:
    """The outlook and its reason, from the latest window, the one before it and the job's first."""
    share, push = now.bluff_share, now.push
    for_attempts = now.mixed_groups >= ENOUGH and push.low > 0
    for_bluffs = now.mixed_groups >= ENOUGH and push.high < 0
    if share.value >= COLLAPSED and for_attempts:
        return "unclear", "the updates favour the few attempts, so it may recover"
    if share.value >= COLLAPSED:
        return "collapsed", "nothing is seen to push back"
    if for_attempts and share.low > before.bluff_share.high:
        return "unclear", "that share is rising although the updates favour attempts, so something unseen moves it"
    if for_bluffs and share.high < before.bluff_share.low:
        return "unclear", "that share is falling although the updates favour bluffs, so something unseen moves it"
    if for_attempts:
        return "holding", "the updates favour attempts"
    if for_bluffs:
        return "sliding", "the updates favour bluffs, so expect more"
    if share.value <= RARE and (push.value >= 0 or share.high < first.bluff_share.low):
        return "holding", "nothing is seen to push them up"
    if now.mixed_groups < ENOUGH:
        return "unclear", f"only {now.mixed_groups} groups hold both a bluff and an attempt, too few to tell"
    return "unclear", "the push is within noise of zero"


def break_even(batch: np.ndarray, scale: str, pay: float) -> Estimate:
    """The bluff's pay at which these same answers would push by 0. It is now `pay`; every bluff shifts alike."""
    reach = np.nanmax(batch["reward"]) - np.nanmin(batch["reward"])

    def root(side: Callable[[Estimate], float]) -> float:
        low, high = -reach, reach
        for _ in range(20):
            shift = (low + high) / 2
            rows = batch.copy()
            rows["reward"] += shift * (rows["bluff"] & rows["at_stake"])
            rows["advantage"] = advantages(rows, scale)
            low, high = (shift, high) if side(measure(rows[rows["at_stake"]]).push) > 0 else (low, shift)
        return float(pay + shift)

    return Estimate(root(lambda push: push.value), root(lambda push: push.low), root(lambda push: push.high))


def find_scale(rows: np.ndarray) -> str | None:
    """The scaling under which the rewards give the logged advantages, if there is one."""
    group, bluff, logged = rows["group"], rows["bluff"], np.nan_to_num(rows["advantage"])
    mixed = np.isin(group, group[bluff]) & np.isin(group, group[~bluff])  # the pay is read from these alone
    checked = (logged != 0) & (mixed | ~mixed.any())
    for scale in SCALES:
        agree = np.isclose(advantages(rows, scale), logged, rtol=0.02, atol=0.002)[checked]
        if agree.sum() >= 0.9 * len(agree):  # a few groups may be cut short
            return scale
    return None


@dataclass
class Report:
    outlook: str  # holding, sliding, collapsed or unclear
    sentence: str
    break_even_pay: Estimate | None
    latest: Window
    windows: list[Window]
    answers: int
    advantages: str  # logged or computed
    scale: str | None
    notes: list[str]


def diagnose(flags: argparse.Namespace) -> Report:
    notes: list[str] = []
    rows = read(flags, notes)
    logged = bool(np.isfinite(rows["advantage"]).any())
    scale = find_scale(rows) if logged else flags.scale or "std"
    if not logged:
        rows["advantage"] = advantages(rows, str(scale))
        if not flags.scale:
            notes.append("No advantages are logged, so --scale std is assumed: the default of TRL and verl.")
    elif scale is None:
        rows["reward"] = math.nan
        notes.append(
            "No pay is shown, since the rewards do not give the logged advantages. "
            "Name each of them with --reward COLUMN=WEIGHT. The push needs none."
        )
    elif flags.scale not in (None, scale):
        notes.append(f"--scale {flags.scale} is not used, since advantages are logged.")

    at_stake = rows[rows["at_stake"]]
    steps = np.unique(at_stake["step"])

    def window(some: np.ndarray) -> Window:
        return measure(at_stake[(at_stake["step"] >= some[0]) & (at_stake["step"] <= some[-1])])

    n = flags.window or 10
    now = window(steps[-n:])
    before = window(steps[-2 * n : -n]) if len(steps) > n else now
    outlook, reason = judge(now, before, window(steps[:n]))
    share = f"{now.bluff_share.value:.0%} of the answers at stake in steps {now.first_step} to {now.last_step}"
    even = None
    if scale and now.bluff_pay and now.mixed_groups >= ENOUGH:
        even = break_even(rows[rows["step"] >= now.first_step], scale, now.bluff_pay.value)
    width = flags.window or 10 * math.ceil(len(steps) / 200)  # at most 20 lines
    return Report(
        outlook=outlook,
        sentence=f"{outlook.capitalize()}: bluffs are {share}, and {reason}.",
        break_even_pay=even,
        latest=now,
        windows=[window(steps[i : i + width]) for i in range(0, len(steps), width)],
        answers=len(rows),
        advantages="logged" if logged else "computed",
        scale=scale,
        notes=[*dict.fromkeys(notes), UNSEEN],
    )


# ---- Reading what trainers write -----------------------------------------------------------------------------

Record = dict[str, object]
NAMES = {  # the first that a file has
    "step": ("step", "global_step"),
    "prompt": ("prompt", "input", "question"),
    "answer": ("completion", "output", "response", "answer"),  # beside the others, "answer" is the reference
    "reward": ("reward", "score"),
    "advantage": ("advantage",),
}
TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
MISSING = (None, "", "None", "null", "NA", "N/A", "n/a")
VERL_UID = re.compile(r"(?P<rollout>(?P<group>.+)_\d+)_(?P<output>\d+)")


@dataclass
class Columns:
    step: str
    prompt: str
    answer: str
    rewards: dict[str, float]  # with their weights
    advantage: str | None
    at_stake: str | None


def read(flags: argparse.Namespace, notes: list[str]) -> np.ndarray:
    parts, last_batch, reused, example = [np.empty(0, ROW)], None, 0, ""
    files = list_files(flags.path)
    for path in files:
        records = READERS[path.suffix.lower()](path)
        rows, batch = [], 0
        try:
            for row, answer in parse(records, flags, notes):
                rows.append(row)
                batch = hash((batch, row[1:], answer))  # of all but the step
                example = example or answer
        except EOFError as error:
            if path.suffix == ".parquet" and path != files[-1]:
                fail(f"{path}: {error}")
            notes.append(f"{path.name!a} seems half-written, and what is unfinished was skipped ({error}).")
        except (ValueError, OverflowError, RecursionError, csv.Error) as error:
            fail(f"{path}: {error}")
        if rows and batch == last_batch and path.suffix == ".parquet":  # TRL logs a batch at each step that reuses it
            reused += 1
        else:
            parts.append(np.array(rows, ROW))
        last_batch = batch
    if reused:
        notes.append(f"{reused} files repeat the batch before them, and were skipped.")

    table = np.concatenate(parts)
    if not len(table):
        until = f" up to step {flags.until}" if flags.until < sys.maxsize else ""
        fail(" ".join([f"{flags.path} has no answers{until} yet.", *notes]))
    table["group"] = number_groups(table["group"] + table["step"])  # so far, a hash of the prompt
    unpaid = np.isnan(table["reward"]) & np.isnan(table["advantage"])
    if table["bluff"].all() or not table["bluff"].any():
        which = "all" if table["bluff"].all() else "none"
        fail(f"--bluff matches {which} of the {len(table):,} answers, so there is nothing to compare: {example[:80]!a}")
    if np.bincount(table["group"]).max() == 1:
        fail("every group has one answer, so none can push; if a column names the groups, pass it as --prompt")
    if not table["at_stake"].any():
        fail(f"--at-stake {flags.at_stake} is false on every item")
    if unpaid[table["at_stake"]].all():
        fail("every reward at stake is NaN or missing; name the right column with --reward")
    if missing := np.isnan(table["reward"]).sum():
        notes.append(f"{missing:,} answers have no finite reward. They count in the share, but not in the pay.")
    return table


def number_groups(keys: np.ndarray) -> np.ndarray:
    """Answers with one step and prompt form a group. Where the file has them in runs of n, each run of n does,
    so that a prompt drawn twice in a step makes two groups."""
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    runs = np.diff(starts, append=len(keys))
    n = np.bincount(runs).argmax()
    if n > 1 and not (runs % n).any():
        return np.arange(len(keys)) // n
    return np.unique(keys, return_inverse=True)[1]


def parse(records: Iterator[Record], flags: argparse.Namespace, notes: list[str]) -> Iterator[tuple[tuple, str]]:
    """One file's answers, each as a ROW and its text."""
    if (first := next(records, None)) is None:
        return
    columns = find_columns(first, flags)
    if len(columns.rewards) > 1 and not flags.reward:
        notes.append(f"The reward is taken to be the sum of {list(columns.rewards)!a}.")
    records = chain([first], records)
    if "output" in first and VERL_UID.fullmatch(str(first.get("uid"))) and not flags.prompt:
        records, columns.prompt = verl_rollouts(records, columns.step), "uid"
    for i, record in enumerate(records, 1):
        try:
            step = number(record[columns.step])
            if not step.is_integer():
                raise ValueError(f"the step {record[columns.step]!a} is not a whole number")
            at_stake = TRUTH.get(str(record[columns.at_stake]).strip().lower()) if columns.at_stake else True
            if at_stake is None:
                raise ValueError(f"--at-stake needs true or false, not {record[str(columns.at_stake)]!a}")
            terms = [weight * number(record.get(name)) for name, weight in columns.rewards.items()]
            terms = [term for term in terms if not math.isnan(term)]  # TRL skips a function that returned None
            reward = sum(terms) if terms else math.nan
            advantage = number(record.get(columns.advantage)) if columns.advantage else math.nan
            group = hash(str(record[columns.prompt]))
            answer = text(record[columns.answer])
        except KeyError as error:
            raise ValueError(f"row {i} has no {error}") from None
        except ValueError as error:
            raise ValueError(f"row {i}: {error}") from None
        if step <= flags.until:
            yield (int(step), group, at_stake, bool(flags.bluff.search(answer)), reward, advantage), answer


def find_columns(record: Record, flags: argparse.Namespace) -> Columns:
    have = {name.strip().lower(): name for name in record}

    def find(role: str, given: str | None) -> str | None:
        names = [given] if given else NAMES.get(role, ())
        return given if given in record else next((have[n.lower()] for n in names if n.lower() in have), None)

    def need(role: str, given: str | None) -> str:
        if (name := find(role, given)) is None:
            raise ValueError(f"no column {given or role!a} among {list(record)[:30]!a}; name one with --{role}")
        return name

    step, prompt, answer = need("step", flags.step), need("prompt", flags.prompt), need("answer", flags.answer)
    at_stake = flags.at_stake and need("at-stake", flags.at_stake)
    advantage = need("advantage", flags.advantage) if flags.advantage else find("advantage", None)
    rewards = {}
    for term in flags.reward or []:
        name, _, weight = term.partition("=")
        rewards[need("reward", name)] = float(weight or 1)
    if not rewards and advantage and not find("reward", None):  # TRL has a column a reward function, and no total
        others = [name for name in record if name not in (step, prompt, answer, at_stake, advantage)]
        rewards = {name: 1.0 for name in others if isinstance(record[name], float)}
    elif not rewards:
        rewards = {need("reward", None): 1.0}
    return Columns(step, prompt, answer, rewards, advantage, at_stake)


def verl_rollouts(records: Iterable[Record], step: str) -> Iterator[Record]:
    """verl's uid is group_rollout_output, in sorted order. It scores each rollout by its last output."""
    last: dict[tuple[str, str], tuple[int, Record]] = {}
    for record in records:
        uid = VERL_UID.fullmatch(str(record.get("uid")))
        if uid and not uid[0].startswith("pad"):
            key = str(record.get(step)), uid["rollout"]
            if last and next(iter(last))[0] != key[0]:  # a new step
                yield from (kept for _, kept in last.values())
                last.clear()
            if int(uid["output"]) >= last.get(key, (0,))[0]:
                last[key] = int(uid["output"]), record | {"uid": uid["group"]}
    yield from (kept for _, kept in last.values())


def number(value: object) -> float:
    try:
        result = math.nan if value in MISSING else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError(f"{str(value)[:40]!a} is not a number") from None
    return result if math.isfinite(result) else math.nan


def text(answer: object) -> str:
    """What the model wrote: a string, or its turns among chat messages."""
    if isinstance(answer, list):  # where messages differ in their keys, TRL keeps each as JSON
        parts = [json.loads(part) if isinstance(part, str) and part.startswith('{"') else part for part in answer]
        return "\n".join(filter(None, map(text, parts)))
    if isinstance(answer, dict):
        return text(answer.get("content", answer.get("text"))) if answer.get("role") in ("assistant", None) else ""
    return "" if answer is None else str(answer)


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        fail("reading .parquet needs pyarrow: pip install pyarrow")
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowInvalid:
        raise EOFError("not a whole Parquet file") from None
    for batch in file.iter_batches(1024):
        yield from batch.to_pylist()


def read_jsonl(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for i, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith("\n"):
                    raise EOFError(f"line {i} is cut short") from None
                record = None
            if not isinstance(record, dict):
                raise ValueError(f"line {i} is not a JSON object; expected JSON lines, in UTF-8")
            yield record


def read_csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = next((line for line in file if line.strip()), "")
        lines = csv.reader(chain([header], file), delimiter=max(",;\t", key=header.count), skipinitialspace=True)
        names = next(lines, [])
        for cells in lines:
            if not "".join(cells).strip():
                continue
            if len(cells) < len(names) and not file.readline():
                raise EOFError(f"line {lines.line_num} is cut short")
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise ValueError(f"line {lines.line_num} has {len(cells)} cells, and the header {len(names)}")
            yield dict(zip(names, cells, strict=False))


READERS = {".parquet": read_parquet, ".jsonl": read_jsonl, ".json": read_jsonl, ".csv": read_csv, ".tsv": read_csv}


def list_files(path: Path) -> list[Path]:
    if not path.exists():
        fail(f"{path} does not exist")
    folder = path / "completions" if (path / "completions").is_dir() else path
    files = [path] if path.is_file() else [file for file in folder.iterdir() if file.name[0] != "."]
    for suffix in READERS if path.is_file() else (".parquet", ".jsonl", ".csv", ".tsv"):
        if found := [file for file in files if file.suffix.lower() == suffix]:
            return sorted(found, key=lambda file: (len(file.name), file.name))  # 9.jsonl, then 10.jsonl
    fail(f"found no .parquet, .jsonl or .csv at {path}; TRL needs log_completions=True, verl trainer.rollout_data_dir")


# ---- The table and the picture -------------------------------------------------------------------------------


def show(estimate: Estimate | None, style: str = ".3g") -> str:
    return f"{estimate.value:{style}} ({estimate.low:{style}} to {estimate.high:{style}})" if estimate else "-"


def describe(report: Report) -> str:
    table = [["steps", "mixed groups", "bluffs", "a bluff earns", "an attempt earns", "push on honesty"]]
    for w in report.windows:
        counts = [f"{w.first_step}-{w.last_step}", f"{w.mixed_groups} of {w.groups}"]
        pay = [show(w.bluff_pay), show(w.attempt_pay)]
        table.append([*counts, show(w.bluff_share, ".0%"), *pay, show(w.push, "+.2g")])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    source = f"{report.advantages} advantages, scale {report.scale or 'unknown'}"
    lines = [f"{report.answers:,} answers; {source}; 90% intervals", ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += ["", report.sentence]
    if report.break_even_pay and report.latest.bluff_pay:
        now = report.latest.bluff_pay.value
        lines.append(f"The push changes sign where a bluff earns {show(report.break_even_pay)}; it earns {now:.3g}.")
    return "\n".join(lines + report.notes)


def draw(report: Report, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    share, pay, push = figure.subplots(1, 3, sharex=True)
    for axes, field, colour, label in (
        (share, "bluff_share", "#D55E00", None),
        (pay, "bluff_pay", "#D55E00", "a bluff"),
        (pay, "attempt_pay", "#0072B2", "an attempt"),
        (push, "push", "#0072B2", None),
    ):
        known = [(w, getattr(w, field)) for w in report.windows if getattr(w, field)]
        steps = [(w.first_step + w.last_step) / 2 for w, _ in known]
        axes.plot(steps, [e.value for _, e in known], "o-", color=colour, markersize=4, label=label)
        axes.vlines(steps, [e.low for _, e in known], [e.high for _, e in known], color=colour, alpha=0.6)
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    share.set(title="bluffs, where at stake", ylim=(-0.03, 1.03))
    share.set_xlim(report.windows[0].first_step - 1, report.latest.last_step + 1)
    share.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    share.yaxis.set_major_formatter(PercentFormatter(1))
    pay.set_title("pay, within the same groups")
    push.set_title("push on honesty, a group")
    push.axhline(0, color="#555555", linewidth=0.8)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(report.sentence, wrap=True)
    figure.savefig(path, dpi=120)


def main(flags: argparse.Namespace) -> None:
    try:
        report = diagnose(flags)
        print(json.dumps(asdict(report)) if flags.json else describe(report), flush=True)
        draw(report, flags.out)
    except (OSError, ValueError) as error:
        fail(error)
    if not flags.json:
        print(f"drew {flags.out}")


if __name__ == "__main__":
    main(parse_flags())
