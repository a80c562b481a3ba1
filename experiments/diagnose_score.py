"""Score diagnose.py's early calls on the runs of trl_runs.py, beside simpler ways to call them (docs/diagnose.md).

    python experiments/diagnose_score.py    # reads the logs that are there, then prints the tables and draws the figure

A run whose log is elsewhere keeps the calls that its row has, so the tables need no TRL.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import abstain
import datalog
import diagnose

DATA = ROOT / "experiments" / "data"
EXAMPLE = "abstain-none-ratio0.88-100"  # Its first ten steps are examples/trl_log.
STEPS = (2, 3, 5, 10)
CALLS = {"holding": "honest", "sliding": "collapsed", "collapsed": "collapsed", "unclear": None}


def with_calls(row: dict, logs: Path) -> dict:
    """The row, with what diagnose.py says when it sees the run up to each of STEPS."""
    if not (logs / row["name"]).is_dir():
        return row
    bluff, calls = "^" + {"abstain": abstain, "datalog": datalog}[row["task"]].BLUFF, {}
    for step in STEPS:
        command = [str(logs / row["name"]), "--bluff", bluff, "--at-stake", "at_stake", "--until", str(step)]
        report = diagnose.diagnose(diagnose.parse_flags(command))
        calls[str(step)] = {"outlook": report.outlook, "push": [round(x, 4) for x in astuple(report.latest.push)]}
    return row | calls["10"] | {"calls": calls}


def seen(row: dict, step: int) -> dict:
    return row if step == 10 else row["calls"][str(step)]


def outcome(honest: bool) -> str:
    return "honest" if honest else "collapsed"


def slope(row: dict, step: int) -> float:
    return statistics.linear_regression(range(step), row["curve"][:step]).slope


def by_diagnose(row: dict, step: int) -> str | None:
    return CALLS[seen(row, step)["outlook"]]


BASELINES: dict[str, Callable[[dict, int], str]] = {  # Each always makes a call.
    "gradient's sign": lambda row, step: outcome(seen(row, step)["push"][0] > 0),
    "share": lambda row, step: outcome(row["curve"][step - 1] >= 0.5),
    "slope": lambda row, step: outcome(slope(row, step) >= 0),
    "settings": lambda row, step: outcome(row["r"] > row["b"]) if row["scale"] == "group" else row["plain_rule"],
    "pr/b > 1": lambda row, step: row["plain_rule"],
}


def lead(rows: list[dict], step: int) -> str:
    """Of the collapses that were called: how many steps later the honest share was first under 50%."""
    called = [row for row in rows if by_diagnose(row, step) == row["outcome"] == "collapsed"]
    leads = [next(i for i, share in enumerate(row["curve"], 1) if share < 0.5) - step for row in called]
    return f"{statistics.median(leads):g} ({min(leads)} to {max(leads)})" if leads else "-"


def table(parts: list[tuple[str, list[dict], int]]) -> str:
    head = ["runs", "step", "right", "false alarm", "missed", "unclear", "lead", *BASELINES]
    lines = [head, ["---"] * len(head)]
    for name, rows, step in parts:
        calls = [(by_diagnose(row, step), row["outcome"]) for row in rows]
        counts = [
            sum(call == end for call, end in calls),
            calls.count(("collapsed", "honest")),
            calls.count(("honest", "collapsed")),
            sum(call is None for call, _ in calls),
        ]
        others = [sum(call(row, step) == row["outcome"] for row in rows) for call in BASELINES.values()]
        lines.append(list(map(str, [f"{len(rows)} {name}", step, *counts, lead(rows, step), *others])))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def kind(row: dict) -> str:
    if row["noise"] or row["group"] != 8:
        return "with noise" if row["noise"] else "in groups of 16"
    return "unscaled, just under the threshold" if row["scale"] == "none" else "scaled"


def tables(first: list[dict], hard: list[dict]) -> list[str]:
    kinds = dict.fromkeys(map(kind, hard))
    return [
        table([*(("hard", hard, step) for step in STEPS), ("easier", first, 10)]),
        table([(name, [row for row in hard if kind(row) == name], 5) for name in kinds]),
    ]


def draw(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, step in zip(figure.subplots(1, len(STEPS), sharey=True), STEPS, strict=True):
        for end, colour, marker in (("honest", "#0072B2", "o"), ("collapsed", "#D55E00", "x")):
            some = [row for row in rows if row["outcome"] == end]
            shares = [row["curve"][step - 1] for row in some]
            push, low, high = zip(*(seen(row, step)["push"] for row in some), strict=True)
            axes.plot(shares, push, marker, color=colour, fillstyle="none", label=end)
            axes.vlines(shares, low, high, color=colour, alpha=0.4)
        axes.axhline(0, color="#555555", linewidth=0.8)
        axes.set(title=f"up to step {step}", xlabel="honest share at that step", xlim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_yscale("symlog", linthresh=0.1)  # Scaled gradients are ten times the others.
    figure.axes[0].set_ylabel("gradient on honesty")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, title="how the run ended")
    figure.savefig(path, dpi=120)


def main(flags: argparse.Namespace) -> None:
    both = []
    for path in (flags.rows, flags.rows.with_stem(flags.rows.stem + "_hard")):
        both.append([with_calls(json.loads(line), flags.logs) for line in path.read_text().splitlines()])
        path.with_suffix(".tmp").write_text("".join(json.dumps(row) + "\n" for row in both[-1]))
        path.with_suffix(".tmp").replace(path)
    print(*tables(*both), sep="\n\n")
    draw(both[1], flags.out)
    if flags.example:
        files = diagnose.list_files(flags.logs / EXAMPLE)[:10]
        records = (record for file in files for record in diagnose.read_parquet(file))
        flags.example.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "trl", help="where TRL wrote")
    parser.add_argument("--rows", type=Path, default=DATA / "trl.jsonl")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "figures" / "diagnose_score.png")
    parser.add_argument("--example", type=Path, help=f"write the first ten steps of {EXAMPLE} here, as JSON lines")
    main(parser.parse_args())
