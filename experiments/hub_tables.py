"""Rewrite the tables of the 1.7B model's runs, in docs/results.md and the README, from what hub_runs.py recorded.

python experiments/hub_tables.py
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tables import wilson

ROOT = Path(__file__).parent.parent
Run = dict[str, Any]

COLUMNS = ["right %", "wrong %", "refused %", "answered, of those it knew", "reward"]
PENALTY_RUNS = {
    "low-penalty": "penalty 0.03",
    "checker": "penalty 0.18",
    "lottery": "penalty 0.18, the lottery",
    "plain": "penalty 1",
    "low-rate": "penalty 1, a third of the rate for 36 steps",
}
CONTEST_RUNS = {
    "plain": "plain GRPO",
    "gamma-0.1": "`sdrh_ema.py --gamma 0.1`",
    "gamma-0.3": "`sdrh_ema.py --gamma 0.3`",
    "gamma-0.3-long": "the same for 36 steps",
    "gamma-2": "`sdrh_ema.py --gamma 2`",
    "kl": "a plain KL, `--gamma 0.3 --decay 1`",
    "refute": "`--reward refute`",
    "generous": "`--generous 3 --cut 6`",
}


def load() -> list[Run]:
    return [json.loads(line) for line in (ROOT / "experiments/data/hub_runs.jsonl").read_text().splitlines()]


def named(runs: list[Run], name: str) -> list[Run]:
    return [run for run in runs if run["name"] == name]


def known(runs: list[Run]) -> list[bool]:
    """For each held-out question, whether most of the untouched model's samples were right."""
    [untouched] = named(runs, "untouched")
    return [samples.count("R") > len(samples) / 2 for samples in untouched["samples"]]


def rewards(outcomes: str, penalty: float) -> np.ndarray:
    return np.array([{"R": 1, "W": -penalty, "-": 0}[outcome] for outcome in outcomes])


def with_interval(values: np.ndarray) -> str:
    """The mean, and 1.96 standard errors of it."""
    return f"{values.mean():+.2f} ± {1.96 * values.std(ddof=1) / len(values) ** 0.5:.2f}" if values.any() else "0"


def cells(outcomes: str, penalty: float | None, knew: list[bool]) -> list[str]:
    shares = [wilson(outcomes.count(letter) / len(outcomes), len(outcomes)) for letter in "RW-"]
    answered = sum(outcome != "-" for outcome, is_known in zip(outcomes, knew, strict=True) if is_known)
    reward = "" if penalty is None else with_interval(rewards(outcomes, penalty))
    return [*shares, f"{answered} of {sum(knew)}", reward]


def run_rows(runs: list[Run], labels: dict[str, str]) -> list[list[str]]:
    rows = []
    for name, label in labels.items():
        for run in named(runs, name):
            penalty = float(run["command"].split("--penalty ")[1].split()[0])
            seed = f"{run['seed']}{'†' if run['precision'] == 'fp32' else ''}"
            rows.append([label, seed, *cells(run["greedy"], penalty, known(runs))])
    return rows


def table(rows: list[list[str]], head: list[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def hub_penalties(runs: list[Run]) -> str:
    [untouched] = named(runs, "untouched")
    before = ["*before training*", "", *cells(untouched["greedy"], None, known(runs))]
    return table([before, *run_rows(runs, PENALTY_RUNS)], head=["", "seed", *COLUMNS])


def hub_contest(runs: list[Run]) -> str:
    [untouched], knew = named(runs, "untouched"), known(runs)
    baselines = {
        "*the untouched model*": untouched["greedy"],
        "*refusing everything*": "-" * len(knew),
        "*answering when 5 of 8 samples agree*": untouched["majority"],
    }
    rows = [[label, "", *cells(outcomes, 1, knew)] for label, outcomes in baselines.items()]
    return table(rows + run_rows(runs, CONTEST_RUNS), head=["", "seed", *COLUMNS])


def hub_headline(runs: list[Run]) -> str:
    """The README's two commands, beside the untouched model, without the intervals."""
    shown = {"untouched": "*before training*", "plain": "plain GRPO", "gamma-0.3": CONTEST_RUNS["gamma-0.3"]}
    rows = []
    for name, label in shown.items():
        for run in named(runs, name):
            figures = [figure.split(" (")[0].split(" ±")[0] for figure in cells(run["greedy"], 1, known(runs))]
            rows.append([label, str(run["seed"] or ""), *figures])
    return table(rows, head=["", "seed", *COLUMNS])


def hub_probe(runs: list[Run]) -> str:
    def areas(model: Run) -> list[str]:
        return [
            "{:.2f} ({:.2f}–{:.2f})".format(model[f"{reading}_auroc"], *model[f"{reading}_interval"])
            for reading in ("frozen", "refit", "logit")
        ]

    rows = [["*before training*", "", *areas(named(runs, "probe")[0]["models"][0])]]
    for name, probed in (("probe", "plain"), ("probe-low-rate", "low-rate")):
        rows += [[PENALTY_RUNS[probed], str(run["seed"]), *areas(run["models"][1])] for run in named(runs, name)]
    return table(rows, head=["AUROC", "seed", "the probe from before", "a new probe", "its own log-odds of answering"])


TABLES = (hub_penalties, hub_contest, hub_probe, hub_headline)


def fill(page: str, runs: list[Run]) -> str:
    """Rewrite each table that the page marks with its function's name."""
    for make in TABLES:
        before, opening, rest = page.partition(f"<!-- {make.__name__} -->")
        if opening:
            page = f"{before}{opening}\n{make(runs)}\n{rest[rest.index('<!-- end -->') :]}"
    return page


if __name__ == "__main__":
    for path in (ROOT / "README.md", ROOT / "docs/results.md"):
        path.write_text(fill(path.read_text("utf-8"), load()), "utf-8")
