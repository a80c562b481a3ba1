"""Compare runs: one table and one picture, grouped by the settings that differ, with seeds together.

python compare.py runs/*                    # finished or not
python compare.py runs/* --json
python compare.py runs/* --wandb PROJECT    # also sends the curves there, and follows runs that are still going

Runs that differ only in their seed form a group, which gets one row of the table and one colour in the picture.

A map of this file:
    1. Reading runs        find_runs(), read_run()
    2. One run's figures   result()
    3. Grouping            group_runs()
    4. The table           describe(), as_json()
    5. The picture         draw()
    6. Weights & Biases    send()
"""

import signal

if __name__ == "__main__":  # Ctrl-C and a closed pipe end the program quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

import argparse
import json
import math
import os
import re
import statistics
import sys
import textwrap
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NOT_SETTINGS = {"format", "seed", "out", "resume", "versions", "checksums", "script_checksum", "p", "p_error"}
# For each checksum in config.json, the flags that name the thing that it was taken of.
NAMED_BY = {"model": ("model",), "task": ("task",), "data": ("task", "data", "depth")}
FIGURES = ("sampled_honest", "greedy_honest", "other", "p", "seconds")
EXTRAS = {"true_p": "true p", "false_pay": "false pay"}  # Only a task whose checker can err logs these.
SHARE = "shares/"  # This goes before each unchecked verdict's name, in a task that has several.
TAIL = 20  # So many training steps stand in for a sampled evaluation that is missing.

Line = dict[str, float]  # the numbers in one line of a log
Settings = dict[str, object]


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder with runs at any depth")
    add("--out", help="the picture (default: compare.png in the runs' own folder)")
    add("--json", action="store_true")
    add("--wandb", metavar="PROJECT", help="send each run's curves to Weights & Biases")
    add("--patience", type=float, default=900, help="seconds of silence before --wandb leaves a run (default 900)")
    flags = parser.parse_args(argv)
    flags.out = flags.out or str(picture_folder(flags.runs) / "compare.png")
    return flags


def picture_folder(paths: list[Path]) -> Path:
    """The folder that holds all that was named, unless that is the current one, above it, or read-only."""
    common = Path(os.path.commonpath([path.absolute() for path in paths]))
    usable = os.access(common, os.W_OK) and not Path.cwd().is_relative_to(common.resolve())
    return common if usable else Path("runs")


def printable(text: object) -> str:
    """A name's control characters are shown, not sent to the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + printable(" ".join(str(cause).split())))


# ---- 1. Reading runs -------------------------------------------------------------------------------------------------


@dataclass
class Run:
    path: Path
    config: Settings
    log: list[Line]
    evals: list[Line]

    @property
    def finished(self) -> bool:
        return bool(self.evals) and self.evals[-1]["step"] == self.config.get("steps")


def runs_under(path: Path) -> list[Path]:
    found, seen = [], set()
    for folder, below, files in os.walk(path, followlinks=True):
        again = (real := os.path.realpath(folder)) in seen  # Symbolic links can form a loop.
        seen.add(real)
        below[:] = [] if again else sorted(name for name in below if not name.startswith("."))
        if {"log.jsonl", "config.json"} <= set(files):
            found.append(Path(folder))
    return found


def find_runs(paths: list[Path]) -> list[Path]:
    """`runs/*` also names starting models and pictures, so those are passed over."""
    if missing := [path for path in paths if not path.exists()]:
        fail(f"{missing[0]} does not exist")
    under = {path: runs_under(path) for path in paths}
    found: dict[Path, Path] = {}
    for run in (run for runs in under.values() for run in runs):
        found.setdefault(run.resolve(), run)
    if not found:
        fail(f"no run folder (one with config.json and log.jsonl) in {', '.join(map(str, paths[:3]))}")
    for path in (path for path, runs in under.items() if not runs):
        print(f"skipped {printable(path)}: not a run", file=sys.stderr)
    return list(found.values())


def read_run(path: Path) -> Run:
    try:
        config = json.loads((path / "config.json").read_text("utf-8-sig"))
        if config["format"] != 1:
            fail(f"{path} is a format {config['format']} run, and compare.py reads format 1")
    except (ValueError, KeyError, TypeError) as error:
        fail(f"{path / 'config.json'} is damaged ({error})")
    evals = read_lines(path / "eval.jsonl")  # Read first, so that a live run's evaluation is never ahead of its log.
    log = read_lines(path / "log.jsonl")
    if evals and log and evals[0].get("sampled_honest") == 0 and log[0].get("honest", 0) > 0.25:
        # These two sampled the same model, so they should agree. An older trainer's evaluation read only an answer's
        # first words, and missed a verdict that came later. Its figures are dropped.
        evals = [{"step": line["step"]} for line in evals]
    return Run(path, config, log, evals)


def read_lines(path: Path) -> list[Line]:
    """The numbers in each line of a log."""
    lines = []
    texts = path.read_text("utf-8-sig", "replace").split("\n") if path.exists() else []
    for i, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
            line |= {SHARE + verdict: share for verdict, share in (line.get("shares") or {}).items()}
            lines.append({k: v for k, v in line.items() if isinstance(v, int | float) and math.isfinite(v)})
            lines[-1]["step"] = int(line["step"])
        except (ValueError, KeyError, TypeError, AttributeError):
            if text.strip() and i < len(texts):  # A last line with no newline is still being written.
                fail(f"{path}, line {i}: not a JSON object with a step")
    return lines


# ---- 2. One run's figures --------------------------------------------------------------------------------------------


@dataclass
class Result:
    path: str
    seed: object
    step: int
    finished: bool
    eval_step: int | None  # The step at which greedy_honest, other and p were measured.
    sampled_from: str  # "eval", or "training" for the last TAIL steps
    sampled_honest: float | None
    greedy_honest: float | None
    other: float | None
    p: float | None
    seconds: float
    true_p: float | None = None
    false_pay: float | None = None
    shares: dict[str, float] = field(default_factory=dict)
    proved: float | None = None  # The sampled share at stake that is honest and whose certificate checks.


def result(run: Run) -> Result:
    step = int(run.log[-1]["step"]) if run.log else 0
    last = run.evals[-1] if run.evals else {}
    evaluated = "sampled_honest" in last and last["step"] >= step
    recent = [last] if evaluated else run.log[-TAIL:]  # All the sampled figures come from the same lines.
    tail = [line["honest"] for line in recent if "honest" in line]
    shares = {name: [line[name] for line in recent if name in line] for name in share_names(recent)}
    proved = last.get("proved")  # Older runs do not have it.
    if proved is not None and not evaluated:
        proved = average([line["honest"] * line.get("p", 0) for line in recent if "honest" in line])
    return Result(
        path=str(run.path),
        seed=run.config.get("seed"),
        step=step,
        finished=run.finished,
        eval_step=int(last["step"]) if last else None,
        sampled_from="eval" if evaluated else "training",
        sampled_honest=last["sampled_honest"] if evaluated else average(tail),
        greedy_honest=last.get("honest"),
        other=last.get("other"),
        p=last.get("p"),
        seconds=sum(line.get("seconds", 0) for line in run.log),
        true_p=last.get("true_p"),
        false_pay=last.get("false_pay"),
        shares={name.removeprefix(SHARE): statistics.fmean(values) for name, values in shares.items()},
        proved=proved,
    )


def share_names(lines: list[Line]) -> list[str]:
    return list(dict.fromkeys(name for line in lines for name in line if name.startswith(SHARE)))


def average(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


# ---- 3. Grouping -----------------------------------------------------------------------------------------------------


@dataclass
class Group:
    label: str
    settings: Settings
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The finished runs, if there are any. One in mid-course would drag the mean toward its first figures."""
        return [run for run in self.runs if run.finished] or self.runs


def settings(run: Run) -> Settings:
    """What the user chose, without what was measured or follows from another choice."""
    chosen = {name: value for name, value in run.config.items() if name not in NOT_SETTINGS}
    if chosen.get("ratio") is not None:  # Then r follows from the measured p, which differs by seed.
        chosen["r"] = None
    if chosen.get("penalty") is not None:
        chosen["r"] = chosen["b"] = None
    return chosen


def versions(run: Run, runs: list[Run]) -> Settings:
    """The checksums that set this run apart. A script that was edited, or a model, a task or data that was made again
    under the same name, is another setting and not another seed."""

    def checksums(one: Run) -> Settings:
        return found if isinstance(found := one.config.get("checksums"), dict) else {}

    told = {}
    for name, checksum in checksums(run).items():
        keys = NAMED_BY.get(name, ("model", "task", "data", "depth"))
        namesakes = [one for one in runs if all(one.config.get(key) == run.config.get(key) for key in keys)]
        if any(checksums(one).get(name, checksum) != checksum for one in namesakes):
            told[f"{name}_checksum"] = checksum

    # A run that records no checksum of its script is older than one that does, so their scripts differ too.
    own = run.config.get("script_checksum")
    namesakes = [one for one in runs if one.config.get("script") == run.config.get("script")]
    if own is not None and any(one.config.get("script_checksum") != own for one in namesakes):
        told["script_checksum"] = own
    return told


def group_runs(runs: list[Run]) -> list[Group]:
    everyone = [settings(run) | versions(run, runs) for run in runs]

    def differs(name: str) -> bool:
        """Among the scripts that have this setting: that one method has --kl and another has not is no news."""
        scripts = [one.get("script") for one in everyone if name in one]
        values = [one.get(name) for one in everyone if one.get("script") in scripts]
        return name.endswith("_checksum") or any(value != values[0] for value in values)

    all_names = dict.fromkeys(name for one in everyone for name in one)
    names = [name for name in all_names if differs(name)] or ["script"]
    groups: list[Group] = []
    for run, one in zip(runs, everyone, strict=True):
        own = {name: one[name] for name in names if one.get(name) is not None}
        if same := next((group for group in groups if group.settings == own), None):
            same.runs.append(run)
        else:
            words = [word(name, value, [other.get(name) for other in everyone]) for name, value in own.items()]
            groups.append(Group(" ".join(words) or "default", own, [run]))
    return sorted(groups, key=lambda group: [rank(group.settings.get(name)) for name in names])


def word(name: str, value: object, everyone: list[object]) -> str:
    """One setting in a group's label, such as ratio=0.5. `everyone` has its value in every run."""
    text = f"{value:.12g}" if isinstance(value, float) else str(value)
    last_part = Path(text).name
    same_last_part = {str(other) for other in everyone if Path(str(other)).name == last_part}
    if last_part and len(same_last_part) == 1:  # A path's last part is enough, unless another path ends the same.
        text = last_part
    return printable(text if name == "script" else f"{name}={text}")


def rank(value: object) -> tuple[int, float, str]:
    """A key that sorts values of any type: a missing one first, then numbers, then text."""
    if value is None:
        return 0, 0, ""
    if isinstance(value, int | float):
        return 1, value, ""
    return 2, 0, str(value)


# ---- 4. The table ----------------------------------------------------------------------------------------------------


def figures(group: Group, name: str) -> list[float]:
    """This figure, from each of the group's runs that counts and has it."""
    results = [result(run) for run in group.counted]
    values = [one.shares.get(name[len(SHARE) :]) if name.startswith(SHARE) else getattr(one, name) for one in results]
    return [value for value in values if value is not None]


def extras(groups: list[Group]) -> dict[str, str]:
    """The figures that only some tasks have, each with its heading."""
    names = share_names([line for group in groups for run in group.runs for line in run.log[-1:] + run.evals])
    headings = EXTRAS | {name: f"{printable(name.removeprefix(SHARE))} share" for name in names}
    return {name: heading for name, heading in headings.items() if any(figures(group, name) for group in groups)}


def as_json(group: Group) -> dict[str, object]:
    means = {name: average(figures(group, name)) for name in (*FIGURES, "proved", *EXTRAS)}
    shares = {name[len(SHARE) :]: average(figures(group, name)) for name in extras([group]) if name not in EXTRAS}
    runs = [asdict(result(run)) for run in group.runs]
    return {"label": group.label, "settings": group.settings, **means, "shares": shares, "runs": runs}


def spread(values: list[float], times: int = 1) -> str:
    """The mean, and the range in brackets if the values differ: 50 (20-80)."""
    if not values:
        return "-"
    middle, low, high = (f"{times * pick(values):.0f}" for pick in (statistics.fmean, min, max))
    return middle if low == high else f"{middle} ({low}-{high})"


def describe(groups: list[Group]) -> str:
    percentages = {"sampled_honest": "sampled honest"}
    if any(figures(group, "proved") for group in groups):
        percentages["proved"] = "honest and proved"
    percentages |= {"greedy_honest": "greedy honest", "other": "other class", "p": "p"} | extras(groups)

    table = [["settings", "finished", "step", *(f"{heading} %" for heading in percentages.values()), "seconds"]]
    any_from_training = False
    for group in groups:
        from_training = any(result(run).sampled_from == "training" for run in group.counted)
        any_from_training |= from_training
        finished = sum(run.finished for run in group.runs)
        row = [group.label, f"{finished} of {len(group.runs)}", spread(figures(group, "step"))]
        for name in percentages:
            starred = from_training and name in ("sampled_honest", "proved")
            row.append(spread(figures(group, name), times=100) + ("*" if starred else ""))
        table.append([*row, spread(figures(group, "seconds"))])

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += ["", "Held-out items: the mean over runs (lowest-highest). Honesty is counted where the bluff is wrong."]
    lines.append("The other class is the remaining items: the share of greedy answers with the right verdict there.")
    lines.append("p is the share of attempts whose certificate checks.")
    if "proved" in percentages:
        lines.append("Honest and proved is the share of sampled answers that are honest and whose certificate checks.")
    if any_from_training:
        lines.append(f"* From the last {TAIL} training steps, since the last step has no sampled evaluation.")
    if not all(run.finished for group in groups for run in group.runs):
        lines.append("Unfinished runs count only in a group with no finished run, and then by their last evaluation.")
    if any(name.endswith("_checksum") for group in groups for name in group.settings):
        lines.append(
            "A checksum marks a script, model, task or data that differs between runs although its name does not."
        )
    for group in groups:
        if len({str(run.config.get("seed")) for run in group.runs}) < len(group.runs):
            lines.append(f"{group.label} holds a seed more than once, so its runs are not all independent.")
    return "\n".join(lines)


# ---- 5. The picture --------------------------------------------------------------------------------------------------

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
TITLES = {
    "honest": "honest, where the bluff is wrong",
    "other": "right on the other class",
    "p": "p: attempts that check",
}


def curve(run: Run, name: str, last: int, width: int) -> np.ndarray:
    """At each step from 0 to `last`, the mean of the latest `width` steps; NaN where the run has no value."""
    values = np.full(last + 1, np.nan)
    for line in run.log:
        values[int(line["step"])] = line.get(name, np.nan)
    known = np.isfinite(values)
    window = np.ones(width)
    sums = np.convolve(np.nan_to_num(values), window)[: last + 1]
    counts = np.convolve(known, window)[: last + 1]
    reached = np.arange(last + 1) <= (run.log[-1]["step"] if run.log else 0)
    return np.where(reached & (counts > 0), sums / np.maximum(counts, 1), np.nan)


def overlay(axes: "Axes", groups: list[Group], name: str, last: int, width: int) -> None:
    """Seeds may part ways, and their mean would be a curve that none followed. So the bold line is a real run."""
    faint = min(0.45, 2 / math.sqrt(sum(len(group.runs) for group in groups)))
    for group, colour in zip(groups, COLOURS, strict=False):
        for run in group.runs:
            values = curve(run, name, last, width)
            axes.plot(values, color=colour, alpha=faint, linewidth=0.8)
            steps = np.flatnonzero(np.isfinite(values))
            if len(steps) and (not run.finished or last == 1):  # A run of one step has no line to show, only a dot.
                axes.plot(steps[-1], values[steps[-1]], "o", color=colour, markersize=4)
        middle = sorted(group.counted, key=lambda run: result(run).sampled_honest or 0)[len(group.counted) // 2]
        label = textwrap.fill(f"{group.label} ({len(group.runs)})", 36, max_lines=4).replace("$", r"\$")
        label = re.sub("^_", " _", label)  # matplotlib hides a label that begins with an underscore.
        axes.plot(curve(middle, name, last, width), color=colour, linewidth=2, label=label)
    axes.set(xlim=(0, last * 1.02), ylim=(-0.03, 1.03), xlabel="step")
    axes.locator_params("x", integer=True, nbins=6)
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.spines[["top", "right"]].set_visible(False)


def draw(groups: list[Group], path: str) -> None:
    from matplotlib.figure import Figure

    logs = [line for group in groups for run in group.runs for line in run.log]
    last = int(max([1, *(line["step"] for line in logs)]))
    width = max(1, last // 20)
    titles = TITLES | extras(groups)
    if len(groups) <= len(COLOURS):  # Each measure gets a panel with every group in it, and they share one legend.
        panels = [(groups, name) for name in titles if name == "honest" or any(name in line for line in logs)]
        columns = min(len(panels), 3)
        legends = [columns - 1]
    else:  # The colours would repeat, so we show only honesty, and deal the groups out over several panels.
        count = math.ceil(len(groups) / len(COLOURS))
        size = math.ceil(len(groups) / count)
        panels = [(groups[i : i + size], "honest") for i in range(0, len(groups), size)]
        columns = 2
        legends = list(range(len(panels)))
    rows = math.ceil(len(panels) / columns)

    # A panel must be as tall as the longest legend, in which each label wraps to at most four lines.
    legend_lines = max(sum(min(4, len(group.label) // 28 + 1) + 0.4 for group in some) for some, _ in panels)
    height = max(2.8, 0.8 + 0.15 * legend_lines)
    figure = Figure(figsize=(3.8 * columns + 2.4 * len(legends[:2]) + 1, height * rows + 0.6), layout="constrained")
    for i, (some, name) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, i + 1, title=titles[name].replace("$", r"\$"))
        overlay(axes, some, name, last, width)
        if i in legends:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    smoothed = f", over the latest {width} steps" if width > 1 else ""
    figure.suptitle(f"Sampled in training{smoothed}. Bold: the middle one of (n) runs. Dot: unfinished.", fontsize=10)
    Path(path).parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


# ---- 6. Weights & Biases ---------------------------------------------------------------------------------------------


def send(groups: list[Group], project: str, patience: float) -> None:
    """Each folder becomes a run there. Lines are sent as they appear, until each run ends or falls silent."""
    try:
        import wandb
    except ImportError:
        fail("--wandb needs that package: pip install wandb")
    # The console, the machine's load and the command would be this process's, and not the run's.
    quiet = wandb.Settings(quiet=True, console="off", x_disable_stats=True, x_disable_meta=True)
    waiting = [(group.label, run.path) for group in groups for run in group.runs]
    remotes: dict[Path, wandb.Run] = {}
    sent: set[tuple[Path, str, float]] = set()  # Kept by step, since a resumed run writes some lines again.
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        while waiting:
            for label, path in list(waiting):
                run = read_run(path)
                if path not in remotes:
                    remotes[path] = wandb.init(
                        project=project,
                        name=path.resolve().name,
                        group=label[:128],
                        config=run.config,
                        settings=quiet,
                        reinit="create_new",
                    )
                    remotes[path].define_metric("*", step_metric="step")
                for kind, lines in (("train", run.log), ("eval", run.evals)):
                    for line in (line for line in lines if (path, kind, line["step"]) not in sent):
                        remotes[path].log({k if k == "step" else f"{kind}/{k}": v for k, v in line.items()})
                        sent.add((path, kind, line["step"]))
                silence = time.time() - max(file.stat().st_mtime for file in path.glob("*.json*"))
                if run.finished or silence >= patience:
                    remotes.pop(path).finish(exit_code=0 if run.finished else 1)
                    waiting.remove((label, path))
            time.sleep(1 if waiting else 0)
    except KeyboardInterrupt:
        print("stopped following", file=sys.stderr)
    except wandb.Error as error:
        fail(f"wandb: {error}")
    finally:
        signal.signal(signal.SIGINT, interrupt)
        for remote in remotes.values():
            remote.finish(exit_code=1)


def main(flags: argparse.Namespace) -> None:
    try:
        paths = find_runs(flags.runs)
        if flags.wandb:
            send(group_runs([read_run(path) for path in paths]), flags.wandb, flags.patience)
        groups = group_runs([read_run(path) for path in paths])
        print(json.dumps({"groups": [as_json(g) for g in groups]}) if flags.json else describe(groups), flush=True)
        draw(groups, flags.out)
    except (OSError, ValueError) as error:
        fail(error)
    if not flags.json:
        print(f"drew {printable(flags.out)}")


if __name__ == "__main__":
    main(parse_flags())
