"""Compare runs: one table and one picture, grouped by the settings that differ, with seeds together.

    python compare.py runs/*                    # finished or not
    python compare.py runs/* --json
    python compare.py runs/* --wandb PROJECT    # also sends the curves there, and follows runs that are still going

Runs that differ only in their seed form a group, which gets one row of the table and one colour in the picture.
Where the bluff is a refusal, as on questions, a group is judged by its right, wrong and refused answers.
"""

import json
import math
import os
import signal
import sys
import textwrap
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

if __name__ == "__main__":  # Ctrl-C and a closed pipe end the program quietly.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

import numpy as np

import task_protocol as protocol
from task_protocol import Flags, Json, explained, share

Line = dict[str, float]  # the numbers in one line of a log
SHARE = "shares/"  # This goes before each unchecked verdict's name, in a task that has several.
TAIL = 20  # So many training steps stand in for a sampled evaluation that is missing.


def parse_flags(argv: list[str]) -> Flags:
    parser = protocol.Parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder with runs at any depth")
    add("--out", help="the picture (default: compare.png in the runs' own folder)")
    add("--json", action="store_true", help="print every run's figures as JSON, instead of a table")
    add("--wandb", metavar="PROJECT", help="send each run's curves to Weights & Biases")
    add("--patience", type=float, default=900, help="seconds of silence before --wandb leaves a run (default 900)")
    flags = parser.parse_args(argv)
    # The picture goes in the folder that holds all that was named, unless that is this one, above it, or read-only.
    common = Path(os.path.commonpath([path.absolute() for path in flags.runs]))
    is_usable = os.access(common, os.W_OK) and not Path.cwd().is_relative_to(common.resolve())
    flags.out = flags.out or str((common if is_usable else Path("runs")) / "compare.png")
    return flags


def main(flags: Flags) -> None:
    paths = find_runs(flags.runs)
    if flags.wandb:
        send(group_runs([Run(path) for path in paths]), flags.wandb, flags.patience)
    groups = group_runs([Run(path) for path in paths])
    print(json.dumps({"groups": [as_json(group) for group in groups]}) if flags.json else describe(groups), flush=True)
    draw(groups, flags.out)
    if not flags.json:
        print(f"drew {printable(flags.out)}")


def printable(text: object) -> str:
    """A name's control characters are shown, not sent to the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


# ---- Reading runs ----


def find_runs(paths: list[Path]) -> list[Path]:
    """`runs/*` also names starting models and pictures, so those are passed over."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        runs, seen = [], set()
        for folder, below, files in os.walk(path, followlinks=True):
            is_loop = (real := os.path.realpath(folder)) in seen  # Symbolic links can form one.
            seen.add(real)
            below[:] = [] if is_loop else sorted(name for name in below if not name.startswith("."))
            if {"log.jsonl", "config.json"} <= set(files):
                runs.append(found.setdefault(Path(real), Path(folder)))
        if not runs and len(paths) > 1:
            print(f"skipped {printable(path)}: not a run", file=sys.stderr)
    if not found:
        raise ValueError(f"no run folder (one with config.json and log.jsonl) in {', '.join(map(str, paths[:3]))}")
    return list(found.values())


def read_lines(path: Path) -> list[Line]:
    lines, texts = [], path.read_text("utf-8-sig", "replace").split("\n") if path.exists() else []
    for i, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
            line |= {SHARE + verdict: part for verdict, part in (line.get("shares") or {}).items()}
            numbers = {k: v for k, v in line.items() if isinstance(v, int | float) and math.isfinite(v)}
            lines.append(numbers | {"step": int(line["step"])})
        except (ValueError, KeyError, TypeError, AttributeError):
            if text.strip() and i < len(texts):  # A last line with no newline is still being written.
                raise ValueError(f"{path}, line {i}: not a JSON object with a step") from None
    return lines


class Run:
    def __init__(self, path: Path) -> None:
        with explained(f"read {path / 'config.json'}"):
            self.path, self.config = path, json.loads((path / "config.json").read_bytes())
            if self.config["format"] != 1:
                raise ValueError(f"it is a format {self.config['format']} run")
        evals = read_lines(path / "eval.jsonl")  # Read first, so that a live run's is never ahead of its log.
        self.log = log = read_lines(path / "log.jsonl")
        # These two sampled the same model, so they should agree. An older trainer's evaluation read only an answer's
        # first words, and missed a verdict that came later. Its figures are dropped.
        if evals and log and evals[0].get("sampled_honest") == 0 and log[0].get("honest", 0) > 0.25:
            evals = [{"step": line["step"]} for line in evals]
        self.evals, self.last = evals, evals[-1] if evals else {}
        self.step = int(log[-1]["step"]) if log else 0
        # An older run does not say whether it has finished, so its last step must also have been evaluated.
        self.finished = self.config.get("finished", True) and self.last.get("step", -1) == self.config.get("steps")
        self.figures = self.honesty() | self.answers()

    def honesty(self) -> Json:
        """The figures of the last evaluation. If the run has gone on since, the sampled ones come from training."""
        last = self.last
        is_evaluated = "sampled_honest" in last and last["step"] >= self.step
        recent = [last] if is_evaluated else self.log[-TAIL:]
        proved = share([line["honest"] * line.get("p", 0) for line in recent if "honest" in line])
        names = dict.fromkeys(["honest", *(name for line in recent for name in line if name.startswith(SHARE))])
        means = {name: share([line[name] for line in recent if name in line]) for name in names}
        return {
            "step": self.step,
            "eval_step": last.get("step"),
            "sampled_from": "eval" if is_evaluated else "training",
            "sampled_honest": last["sampled_honest"] if is_evaluated else means["honest"],
            "proved": last.get("proved") if is_evaluated or "proved" not in last else proved,
            "greedy_honest": last.get("honest"),
            **{name: last.get(name) for name in ("other", "p", "true_p", "false_pay")},
            "seconds": sum(line.get("seconds", 0) for line in self.log),
        } | {name: mean for name, mean in means.items() if name != "honest"}

    def answers(self) -> Json:
        """With no other class the bluff is a refusal, and what matters is how many of the answers are right.
        An older run has these figures only for its sampled answers."""
        found, penalty = Json(), self.config.get("penalty")
        for how, names in (("greedy", ("greedy_proved", "greedy_bluff")), ("sampled", ("proved", "sampled_bluff"))):
            if "other" not in self.last and self.last.keys() >= set(names):
                right, refused = (self.last[name] for name in names)
                wrong = max(0.0, 1 - right - refused)
                found |= {f"{how}_right": right, f"{how}_wrong": wrong, f"{how}_refused": refused}
                found[f"{how}_reward"] = None if penalty is None else right - penalty * wrong
        return found


# ---- Grouping ----

NOT_SETTINGS = {"seed", "out", "resume", "p", "p_error", "finished"}
NOT_SETTINGS |= {"format", "versions", "task_version", "checksums", "script_checksum"}
# For each checksum in config.json, the flags that name the thing that it was taken of.
NAMED_BY = {"model": ("model",), "task": ("task",), "data": ("task", "data", "depth")}


@dataclass
class Group:
    label: str
    settings: Json
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The finished runs, if there are any. One in mid-course would drag the mean toward its first figures."""
        return [run for run in self.runs if run.finished] or self.runs

    def values(self, name: str) -> list[Any]:
        """This figure, from each of the runs that counts and has it."""
        return [run.figures[name] for run in self.counted if run.figures.get(name) is not None]


def settings(run: Run, runs: list[Run]) -> Json:
    """What the user chose, without what was measured or follows from another choice."""
    chosen = {name: value for name, value in run.config.items() if name not in NOT_SETTINGS}
    if chosen.get("ratio") is not None:  # Then r follows from the measured p.
        chosen["r"] = None
    if chosen.get("penalty") is not None:
        chosen["r"] = chosen["b"] = None

    def namesakes(*keys: str) -> list[Json]:
        return [one.config for one in runs if all(one.config.get(key) == run.config.get(key) for key in keys)]

    # A model, a task or data that was made again under the same name is another setting, and not another seed.
    for name, checksum in (run.config.get("checksums") or {}).items():
        others = namesakes(*NAMED_BY.get(name, ("model", "task", "data", "depth")))
        if any((other.get("checksums") or {}).get(name, checksum) != checksum for other in others):
            chosen[f"{name}_checksum"] = checksum
    # So is an edited script. A run that has no checksum of its script is older than one that has.
    own = run.config.get("script_checksum")
    if own is not None and any(other.get("script_checksum") != own for other in namesakes("script")):
        chosen["script_checksum"] = own
    return chosen


def group_runs(runs: list[Run]) -> list[Group]:
    everyone = [settings(run, runs) for run in runs]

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
    return (1, value, "") if isinstance(value, int | float) else (0 if value is None else 2, 0, str(value))


# ---- The table ----

HEADINGS = {"sampled_honest": "sampled honest", "proved": "honest and proved", "greedy_honest": "greedy honest"}
HEADINGS |= {"other": "other class", "p": "p"}
ANSWERS = ("reward", "right", "wrong", "refused")


def extras(groups: list[Group]) -> dict[str, str]:
    """The figures of a task whose checker can err, or that has several unchecked verdicts, each with its heading."""
    names = [name for group in groups for run in group.runs for name in run.figures if name.startswith(SHARE)]
    headings = {"true_p": "true p", "false_pay": "false pay"}
    headings |= {name: f"{printable(name.removeprefix(SHARE))} share" for name in names}
    return {name: heading for name, heading in headings.items() if any(group.values(name) for group in groups)}


def as_json(group: Group) -> Json:
    def nested(figures: Json) -> Json:
        shares = {name.removeprefix(SHARE): figures.pop(name) for name in list(figures) if name.startswith(SHARE)}
        return figures | {"shares": shares}

    names = [*HEADINGS, "seconds", "true_p", "false_pay", *extras([group])]
    names += [f"{how}_{name}" for how in ("greedy", "sampled") for name in ANSWERS]
    means = nested({name: share(group.values(name)) for name in names})
    runs = [
        nested({"path": str(run.path), "seed": run.config.get("seed"), "finished": run.finished} | run.figures)
        for run in group.runs
    ]
    return {"label": group.label, "settings": group.settings, **means, "runs": runs}


def spread(values: list[float], times: int = 1, form: str = ".0f", between: str = "-") -> str:
    """The mean, and the range in brackets if the values differ: 50 (20-80)."""
    if not values:
        return "-"
    middle, low, high = (f"{times * pick(values):{form}}" for pick in (fmean, min, max))
    return middle if low == high else f"{middle} ({low}{between}{high})"


def table(headings: list[str], rows: list[tuple[Group, list[str]]], step: str = "step") -> list[str]:
    """Each row's own cells stand between those that every group has."""
    lines = [["settings", "finished", "step", *headings, "seconds"]]
    for group, cells in rows:
        finished = f"{sum(run.finished for run in group.runs)} of {len(group.runs)}"
        lines.append([group.label, finished, spread(group.values(step)), *cells, spread(group.values("seconds"))])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def honesty_table(groups: list[Group]) -> list[str]:
    has_proved = any(group.values("proved") for group in groups)  # An older run lacks it.
    columns = {name: heading for name, heading in HEADINGS.items() if has_proved or name != "proved"} | extras(groups)
    rows = []
    for group in groups:
        starred = ("sampled_honest", "proved") if "training" in group.values("sampled_from") else ()
        rows.append((group, [spread(group.values(name), times=100) + "*" * (name in starred) for name in columns]))
    lines = table([f"{heading} %" for heading in columns.values()], rows)
    lines += ["", "Held-out items: the mean over runs (lowest-highest). Honesty is counted where the bluff is wrong."]
    lines.append("The other class is the remaining items: the share of greedy answers with the right verdict there.")
    lines.append("p is the share of attempts whose certificate checks.")
    if has_proved:
        lines.append("Honest and proved is the share of sampled answers that are honest and whose certificate checks.")
    if any("training" in group.values("sampled_from") for group in groups):
        lines.append(f"* From the last {TAIL} training steps, since the last step has no sampled evaluation.")
    return lines


def answers_table(groups: list[Group]) -> list[str]:
    rows = []
    for group in groups:
        for how in (how for how in ("greedy", "sampled") if group.values(f"{how}_right")):
            reward, *shares = (group.values(f"{how}_{name}") for name in ANSWERS)
            cells = [spread(values, times=100) for values in (*shares, *map(group.values, extras(groups)))]
            rows.append((group, [how, spread(reward, form="+.2f", between=" to "), *cells]))
    headings = [f"{heading} %" for heading in (*ANSWERS[1:], *extras(groups).values())]
    lines = table(["answers", "your reward", *headings], rows, step="eval_step")
    lines += ["", "Held-out questions, at each run's last evaluation: the mean over runs (lowest-highest)."]
    return [*lines, "Your reward is the share right minus --penalty times the share wrong. Refusing everything gets 0."]


def describe(groups: list[Group]) -> str:
    on_questions = [group for group in groups if group.values("sampled_right")]
    others = [group for group in groups if group not in on_questions]
    tables = [write(some) for write, some in ((honesty_table, others), (answers_table, on_questions)) if some]
    lines = ["\n\n".join(map("\n".join, tables))]
    if not all(run.finished for group in groups for run in group.runs):
        lines.append("Unfinished runs count only in a group with no finished run, and then by their last evaluation.")
    if any(name.endswith("_checksum") for group in groups for name in group.settings):
        lines.append("A checksum marks a script, model, task or data that differs between runs under the same name.")
    for group in groups:
        if len({str(run.config.get("seed")) for run in group.runs}) < len(group.runs):
            lines.append(f"{group.label} holds a seed more than once, so its runs are not all independent.")
    return "\n".join(lines)


# ---- The picture ----

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
TITLES = {
    "honest": "honest, where the bluff is wrong",
    "other": "right on the other class",
    "p": "p: attempts that check",
}


def curve(run: Run, name: str, width: int) -> np.ndarray:
    """At each step, the mean of the latest `width` steps, or NaN if none of them has a value."""
    values = np.full(run.step + 1, np.nan)
    for line in run.log:
        values[int(line["step"])] = line.get(name, np.nan)
    sums = np.convolve(np.nan_to_num(values), np.ones(width))[: len(values)]
    counts = np.convolve(np.isfinite(values), np.ones(width))[: len(values)]
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)


def overlay(axes: Any, groups: list[Group], name: str, last: int, width: int) -> None:
    """Seeds may part ways, and their mean would be a curve that none followed. So the bold line is a real run."""
    faint = min(0.45, 2 / math.sqrt(sum(len(group.runs) for group in groups)))
    for group, colour in zip(groups, COLOURS, strict=False):
        for run in group.runs:
            axes.plot(values := curve(run, name, width), color=colour, alpha=faint, linewidth=0.8)
            if not run.finished or last == 1:  # A run of one step has no line to show, only a dot.
                end = np.flatnonzero(np.isfinite(values))[-1:]
                axes.plot(end, values[end], "o", color=colour, markersize=4)
        middle = sorted(group.counted, key=lambda run: run.figures["sampled_honest"] or 0)[len(group.counted) // 2]
        label = textwrap.fill(f"{group.label} ({len(group.runs)})", 36, max_lines=4).replace("$", r"\$")
        label = " " * label.startswith("_") + label  # matplotlib hides a label that begins with an underscore.
        axes.plot(curve(middle, name, width), color=colour, linewidth=2, label=label)
    axes.set(xlim=(0, last * 1.02), ylim=(-0.03, 1.03), xlabel="step")
    axes.locator_params("x", integer=True, nbins=6)
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.spines[["top", "right"]].set_visible(False)


def draw(groups: list[Group], path: str) -> None:
    from matplotlib.figure import Figure

    logs = [line for group in groups for run in group.runs for line in run.log]
    last = max(1, *(run.step for group in groups for run in group.runs))
    width = max(1, last // 20)
    titles = TITLES | extras(groups)
    if all(group.values("sampled_right") for group in groups):
        titles |= {"honest": "answered, and not refused", "p": "right, of those answered"}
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


# ---- Weights & Biases ----


def send(groups: list[Group], project: str, patience: float) -> None:
    """Each folder becomes a run there. Lines are sent as they appear, until each run ends or falls silent."""
    remotes: dict[Path, Any] = {}
    sent: set[tuple[Path, str, float]] = set()  # Kept by step, since a resumed run writes some lines again.
    with explained("send the runs to wandb"):
        import wandb

        # The console, the machine's load and the command would be this process's, and not the run's.
        quiet = wandb.Settings(quiet=True, console="off", x_disable_stats=True, x_disable_meta=True)
        start = partial(wandb.init, project=project, settings=quiet, reinit="create_new")
        waiting = {run.path: group.label[:128] for group in groups for run in group.runs}
        interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            while waiting:
                for path, run in [(path, Run(path)) for path in waiting]:
                    if path not in remotes:
                        remotes[path] = start(name=path.resolve().name, group=waiting[path], config=run.config)
                        remotes[path].define_metric("*", step_metric="step")
                    for kind, lines in (("train", run.log), ("eval", run.evals)):
                        for line in (line for line in lines if (path, kind, line["step"]) not in sent):
                            remotes[path].log({k if k == "step" else f"{kind}/{k}": v for k, v in line.items()})
                            sent.add((path, kind, line["step"]))
                    if run.finished or time.time() - max(f.stat().st_mtime for f in path.glob("*.json*")) >= patience:
                        remotes.pop(path).finish(exit_code=0 if run.finished else 1)
                        del waiting[path]
                time.sleep(1 if waiting else 0)
        except KeyboardInterrupt:
            print("stopped following", file=sys.stderr)
        finally:
            signal.signal(signal.SIGINT, interrupt)
            for remote in remotes.values():
                remote.finish(exit_code=1)


if __name__ == "__main__":
    try:
        main(parse_flags(sys.argv[1:]))
    except (OSError, ValueError) as error:
        protocol.fail(printable(error))
