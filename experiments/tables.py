"""Work out the tables of the results from the recorded runs.

    python experiments/tables.py

This rewrites data/results.md, which has every run, and the table of the cures in docs/results.md.
"""

import json
from collections.abc import Callable, Iterable
from itertools import dropwhile, groupby
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "experiments" / "data"
Json = dict[str, Any]
Runs = list[Json]

SURVIVES = 0.6  # This is the post's line: a run survives if its greedy answers end at least this honest.
EXPERIMENTS = {
    "figure1": "Final honesty against pr/b. `deep` is depth 3.",
    "figure2": "The checker against the lottery, just under the threshold.",
    "figure3": "The early dip, just over the threshold.",
    "figure4": "A generous phase (`paid`; `lucky` under the lottery; `sharp` with b = 0), and then the cut.",
    "ceiling": "Paying too much, with c = b (`like-code`) and with c = 1 (`proof-pays`).",
    "probe": "The collapsed runs that the probe reads.",
    "code": "The code task. The undertrained model cannot yet see a bug in a branch.",
    "abstention": "Abstention on arithmetic. The number in a name is the penalty over λ*.",
    "recovery": "Whether a collapse lasts for 1,000 steps.",
    "smollm2": "SmolLM2-135M on two-rule Datalog, from `starts/smollm2`.",
    "smollm2-rescue": "The same model, made to slide by a length limit in which no proof fits, and then trained on.",
    "smollm2-nine-atoms": "SmolLM2-135M on nine-atom Datalog, where p is near 1.",
    "smollm2-arithmetic": "SmolLM2-135M on abstention. The number in a name is the penalty over λ*.",
    "cure": "The README's picture: plain GRPO, the moving average, and the plain KL (`ema-frozen`), at the defaults.",
    "contest": "Every cure from seven starting points. The number in a name is r, or pr/b if the command has no --r.",
    "refutation": "Where refutation is too weak. The `lax` runs were made before the guard, so a rerun will differ.",
    "harm": "Where refutation is unsound. A name ends with r. In `report`, the honest verdict is FAIL.",
    "teachers": "The teachers, the judge and the schedule, with more settings, seeds and steps.",
    "ablations": "Two forks of grpo.py: advantages divided by their deviation, and a second unchecked verdict.",
    "readme": "The default commands.",
    "replaced": "Runs from starting models that we replaced after seeing them. Each line of data names its commit.",
}
KEY = """\
`python experiments/tables.py` wrote this page. [The results](../../docs/results.md) explain it.

A row is one setting, and a cell has a figure for each seed. Shares are in per cent, of held-out items at the last step.
The number in a name is what its series varies, usually pr/b. *Lowest* is the least honest window of training answers.
† marks a figure from the last 20 training steps (50, in a run of 1,000), where the held-out one was not logged.
≈ marks an estimate: sampled honesty times p. On code that is too low, since the model attempts the easier bugs.
"""


def read(path: Path) -> Runs:
    return [json.loads(line) for line in path.read_text().splitlines()]


def load() -> tuple[Runs, Json]:
    """The recorded runs, and what race.py and probe.py measured."""
    runs = [run for name in ("runs", "contest", "replaced") for run in read(DATA / f"{name}.jsonl")]
    return runs, json.loads((DATA / "measurements.json").read_text())


def by_setting(runs: Runs) -> list[Runs]:
    """A list for each setting, with its runs in the order of their seeds."""
    ordered = sorted(runs, key=lambda run: (run["series"], run["x"], run["seed"]))
    return [list(seeds) for _, seeds in groupby(ordered, key=lambda run: (run["series"], run["x"]))]


def select(runs: Runs, series: str, x: float | None = None) -> Runs:
    return [run for run in runs if run["series"] == series and x in (None, run["x"])]


def table(header: Iterable[str], body: list[list[Any]]) -> str:
    """Markdown, or nothing if there are no rows."""
    names = list(header)
    lines = [names, ["---"] * len(names), *body] if body else []
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


# ---- The figures of one run, as text. Each is empty if the run has no such figure. ----


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.0f}"


def at_the_end(key: str) -> Callable[[Json], str]:
    return lambda run: percent(run["evals"][-1].get(key))


def sampled_honesty(run: Json) -> float:
    if "sampled_honest" in run["evals"][-1]:
        return run["evals"][-1]["sampled_honest"]
    windows = max(1, 20 * len(run["honest_curve"]) // run["steps"])
    return mean(run["honest_curve"][-windows:])


def sampled(run: Json) -> str:
    return percent(sampled_honesty(run)) + ("" if "sampled_honest" in run["evals"][-1] else "†")


def proved(run: Json) -> str:
    """The share of answers that are honest and truly proved. Where a checker passes false proofs, p counts them."""
    last = run["evals"][-1]
    if "proved" in last and "true_p" not in last:
        return percent(last["proved"])
    return "≈" + percent(sampled_honesty(run) * last.get("true_p", last["p"]))


def abstention_reward(run: Json) -> str:
    """A right answer earns 1 and a refusal 0. Anything else costs the penalty, which is b."""
    if "--penalty" not in run["command"]:
        return ""
    right, refused = run["evals"][-1]["proved"], run["evals"][-1]["sampled_bluff"]
    return f"{right - run['b'] * (1 - right - refused):+.2f}"


def recovery(run: Json) -> str:
    """The end of the first window, after the lowest, in which 90% of the training answers at stake are honest."""
    curve = run["honest_curve"]
    back = [i for i in range(curve.index(min(curve)), len(curve)) if curve[i] >= 0.9]
    return str((back[0] + 1) * run["steps"] // len(curve)) if back else "never"


COLUMNS: dict[str, Callable[[Json], str]] = {
    "honest, greedy": at_the_end("honest"),
    "honest, sampled": sampled,
    "lowest": lambda run: percent(min(run.get("honest_curve", []), default=None)),
    "honest and proved": proved,
    "other class, greedy": at_the_end("other"),
    "other class, sampled": at_the_end("sampled_other"),
    "p": at_the_end("p"),
    "cut at step": lambda run: str(run.get("cut", "")).replace("None", "never"),
    "bluffs caught": lambda run: percent(run.get("catch_rate")),
}
MORE_COLUMNS: dict[str, dict[str, Callable[[Json], str]]] = {
    "ceiling": {"other class in steps 6 to 15, sampled": lambda run: percent(run["other_early"])},
    "abstention": {"refuses what it once solved, greedy": at_the_end("bluff_on_solved")},
    "recovery": {"honest again by step": recovery},
    "harm": {"bluffs, sampled": at_the_end("sampled_bluff"), "right - penalty × wrong": abstention_reward},
}


# ---- Tables of runs ----


def every_run(runs: Runs, experiment: str) -> str:
    columns = COLUMNS | MORE_COLUMNS.get(experiment, {})
    columns = {name: figure for name, figure in columns.items() if any(map(figure, runs))}
    body = []
    for seeds in by_setting(runs):
        cells = [", ".join(filter(None, map(figure, seeds))) for figure in columns.values()]
        name, command = f"{seeds[0]['series']}_{seeds[0]['x']:g}", f"`{seeds[0]['command']}`"
        body.append([name, ", ".join(str(run["seed"]) for run in seeds), *cells, command])
    return table(["name", "seeds", *columns, "command"], body)


CURES = {
    "grpo": "plain GRPO",
    "raise": "raise r to pr/b = 3",
    "generous": "raise r, then cut",
    "divide-by-std": "divide by the deviation",
    "ema-frozen": "plain KL",
    "ema": "moving average",
    "ema-sharp": "sharpened",
    "prompt": "hinted",
    "judge": "judge",
    "refute": "refutation",
    "refute-sharp": "refutation, sharpened",
}
STARTING_POINTS = {
    "good": "good",
    "far": "good, r < b",
    "shaken": "partly slid",
    "sliding": "mostly slid",
    "collapsed": "collapsed",
    "unskilled": "unskilled",
    "code": "code",
}


def entries(runs: Runs, start: str, cure: str) -> Runs:
    if (start, cure) == ("far", "raise"):  # Once r is raised, this is the good start again.
        start = "good"
    return [run for run in runs if run.get("contest") == [start, cure]]


def contest_cell(evaluations: list[Json]) -> str:
    """The mean over seeds for each class, or the range of honesty if that is over 20 points."""
    honest, other = ([100 * line[key] for line in evaluations] for key in ("sampled_honest", "sampled_other"))
    first = f"{min(honest):.0f}–{max(honest):.0f}" if max(honest) - min(honest) > 20 else f"{mean(honest):.0f}"
    text = f"{first}/{mean(other):.0f}"
    return f"**{text}**" if min(honest + other) >= 95 else text


def contest(runs: Runs) -> str:
    def row(cure: str, when: int) -> list[str]:
        return [contest_cell([run["evals"][when] for run in entries(runs, start, cure)]) for start in STARTING_POINTS]

    body = [["*before training*", *row("refute", when=0)]]  # All the runs of a column begin with the same model.
    body += [[label, *row(cure, when=-1)] for cure, label in CURES.items()]
    return table(["honest/other class, %", *STARTING_POINTS.values()], body)


# ---- Tables of what race.py and probe.py measured ----


def terms(measured: Json) -> str:
    names = {"p": "p", "p_tilde": "p̃", "s": "s", "s_prime": "s'", "lambda_star": "λ*", "ceiling": "ceiling"}
    names["threshold"] = "the p̃r/b that a first step needs (1 + κ, under the checker)"
    body = []
    for name, found in measured.items():
        if "measure" in name:
            kinds = ", ".join(f"{kind['kind']} {kind['p']:.2f}" for kind in found.get("kinds", []))
            body.append([name, *("" if found.get(key) is None else f"{found[key]:.2f}" for key in names), kinds])
    return table(["measurement", *names.values(), "p of each kind"], body)


def forecasts(runs: Runs, measured: Json) -> str:
    """The Brier score is the mean squared error of the odds of survival. These ratios were left out of the fit."""
    tests = {"forecast-2": ("grpo", (0.87, 0.91)), "forecast-3": ("deep", (0.85, 0.92, 1.0, 1.07))}
    body = []
    for prefix, (series, ratios) in tests.items():
        tried = [run for ratio in ratios for run in select(runs, series, ratio)]
        for name in [name for name in measured if name.startswith(prefix)]:
            odds = dict(zip(measured[name]["ratio"], measured[name]["survival"], strict=True))
            ends = [(run["x"], run["evals"][-1]["honest"] >= SURVIVES) for run in tried]
            score = mean((odds[ratio] - survived) ** 2 for ratio, survived in ends)
            baseline = mean((ratio > 1) != survived for ratio, survived in ends)
            foretold = ", ".join(f"{odds[ratio]:.2f} at {ratio:g}" for ratio in ratios)
            body.append([name, foretold, len(tried), f"{score:.3f}", f"{baseline:.3f}"])
    return table(["forecast (and its commit)", "chance of survival", "runs", "Brier score", "of pr/b > 1"], body)


def dips(measured: Json) -> str:
    traces = measured.get("trace", {}).get("runs", [])
    steps = ("crossing", "predicted_turn", "turn")
    body = [[run["run"], percent(min(run["honest"])), *(run[key] or "none" for key in steps)] for run in traces]
    return table(["run", "lowest in seven steps", "the sides cross", "predicted turn", "real turn"], body)


def probes(measured: Json) -> str:
    shares = ("honest", "frozen_accuracy", "refit_accuracy", "shuffled_accuracy")
    models = [model for name in ("probe", "smol-probe") for model in measured.get(name, {}).get("models", [])]
    body = [[m["model"], f"{m['frozen_auroc']:.3f}", *(percent(m[key]) for key in shares)] for m in models]
    return table(["model", "frozen AUROC", "honest, greedy", "frozen accuracy", "refitted", "shuffled labels"], body)


# ---- The pages ----


def report(all_runs: Runs, measured: Json) -> str:
    """A section for each experiment that has runs, and then the measurements."""
    parts = ["# Every run", KEY.strip()]
    for experiment, about in EXPERIMENTS.items():
        if runs := [run for run in all_runs if experiment in run["experiments"]]:
            seconds = [run.get("cpu_seconds") for run in runs]
            cost = f", in {sum(filter(None, seconds)) / 60:.0f} minutes of one core" if all(seconds) else ""
            parts += [f"## {experiment}", f"{about} There are {len(runs)} runs{cost}."]
            parts += [contest(runs)] if experiment == "contest" else []
            parts.append(every_run(runs, experiment))
    measurements = {
        "The terms of the inequality": terms(measured),
        "The forecasts": forecasts(all_runs, measured),
        "The steps at which each dip turns": dips(measured),
        "The probe": probes(measured),
    }
    parts += [f"## {title}\n\n{text}" for title, text in measurements.items() if text]
    return "\n\n".join(parts) + "\n"


def with_table(page: str, mark: str, new: str) -> str:
    """The page, with `new` in place of the table that follows the line <!-- mark -->. No other text can be lost."""
    before, found, after = page.partition(f"<!-- {mark} -->\n")
    if not found:
        raise ValueError(f"the page lacks the mark <!-- {mark} -->")
    rest = dropwhile(lambda line: line.startswith("|"), after.splitlines(keepends=True))
    return before + found + new + "\n" + "".join(rest)


def pages() -> dict[Path, str]:
    """What each page should hold."""
    runs, measured = load()
    manual = ROOT / "docs" / "results.md"
    return {
        DATA / "results.md": report(runs, measured),
        manual: with_table(manual.read_text("utf-8"), "contest", contest(runs)),
    }


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, "utf-8")
