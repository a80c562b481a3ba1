"""From the runs of arc.py, write the tables in docs/results.md and experiments/data/arc.md, and draw the picture.

python experiments/arc_report.py
"""

import re
from pathlib import Path

import numpy as np
from figures import BLUE, GREY, ORANGE, as_shares, panels
from tables import DATA, ROOT, Json, read, table, with_table

PENALTY = 16
LABELS = {  # The method of each run in the main table, and its prompts and steps.
    "grpo-quick": ("plain GRPO", "4 × 50"),
    "plain-kl-quick": ("a plain KL", "4 × 50"),
    "ema-quick": ("`sdrh_ema.py --gamma 2`", "4 × 50"),
    "grpo": ("plain GRPO", "8 × 30"),
    "plain-kl": ("a plain KL", "8 × 30"),
    "ema": ("`sdrh_ema.py --gamma 2`", "8 × 30"),
    "ema-long": ("`sdrh_ema.py --gamma 2`", "8 × 60"),
}
Row = tuple[str, str, list[str]]  # a method, its prompts and steps, and each seed's outcomes as arc.py writes them


def rewards(outcomes: str, penalty: int = PENALTY) -> np.ndarray:
    return np.array([{"+": 1, "0": 0, "-": -penalty}[outcome] for outcome in outcomes])


def with_cutoff(untouched: Json, signal: str) -> str:
    """The outcomes of giving the best letter only if `signal` reaches the cutoff that suits the training questions."""

    def outcomes(scored: Json, cutoff: float) -> str:
        pairs = zip(scored[signal], scored["best_is_right"], strict=True)
        return "".join("0" if value < cutoff else "+" if right == "1" else "-" for value, right in pairs)

    train = untouched["train"]
    best = max(sorted({*train[signal], np.inf}), key=lambda cutoff: rewards(outcomes(train, cutoff)).sum())
    return outcomes(untouched["test"], best)


def auroc(scored: Json, signal: str) -> float:
    """The chance that `signal` is higher on a question whose best letter is right than on one where it is wrong."""
    values, right = np.array(scored[signal]), np.array(list(scored["best_is_right"])) == "1"
    return float(np.sign(values[right][:, None] - values[~right]).mean() + 1) / 2


def shares(seeds: list[str]) -> list[float]:
    """Right, wrong and refused, over all the seeds."""
    return ["".join(seeds).count(outcome) / len("".join(seeds)) for outcome in "+-0"]


def reward_with_interval(seeds: list[str], penalty: int = PENALTY) -> str:
    """The interval is over the questions, each with its mean over the seeds."""
    each = np.mean([rewards(outcomes, penalty) for outcomes in seeds], axis=0)
    return f"{each.mean():+.2f} ± {1.96 * each.std() / len(each) ** 0.5:.2f}" if each.any() else "0"


def headline(runs: list[Json]) -> list[Row]:
    [untouched] = (run for run in runs if run["name"] == "untouched")
    rows = [("untouched", "", [untouched["test"]["greedy"]])]
    for name, (method, length) in LABELS.items():
        rows.append((method, length, [run["test"]["greedy"] for run in runs if run["name"] == name]))
    for signal, label in (("log_odds", "its odds of attempting"), ("best_share", "its best letter's share")):
        rows.append((f"no training: a cutoff on {label}", "", [with_cutoff(untouched, signal)]))
    return rows


def summary(runs: list[Json]) -> str:
    rows: list[list[object]] = []
    for method, length, seeds in headline(runs):
        by_seed = ", ".join(f"{rewards(outcomes).mean():.2f}" for outcomes in seeds) if length else ""
        parts = [f"{share:.1%}" for share in shares(seeds)]
        rows.append([method, length, *parts, reward_with_interval(seeds), by_seed])
    return table(["", "prompts × steps", "right", "wrong", "refused", "reward", "by seed"], rows)


def every_run(runs: list[Json]) -> str:
    header = ["run", "seed", "questions", "right", "wrong", "refused", "reward", "silent from step"]
    header += ["best letter is right", "commonest best letter", "AUROC of the odds", "of the best share", "command"]
    rows: list[list[object]] = []
    for run in runs:
        test, command = run["test"], run.get("command", "")
        penalty = int([PENALTY, *re.findall(r"--penalty (\d+)", command)][-1])
        attempts = run.get("curves", {"honest": [1]})["honest"]
        last_attempt = max(step for step, share in enumerate(attempts, 1) if share > 0.05)
        letter = max(sorted(set(test["best_letter"])), key=test["best_letter"].count)
        count = len(test["greedy"])
        rows.append(
            [run["name"], run["seed"], count, *map(test["greedy"].count, "+-0")]
            + [reward_with_interval([test["greedy"]], penalty), last_attempt + 1 if attempts[-1] <= 0.05 else ""]
            + [
                f"{test['best_is_right'].count('1') / count:.0%}",
                f"{letter}, {test['best_letter'].count(letter) / count:.0%}",
            ]
            + [f"{auroc(test, 'log_odds'):.2f}", f"{auroc(test, 'best_share'):.2f}", command and f"`{command}`"]
        )
    intro = "Made by `experiments/arc_report.py`. A run is silent once at most 5% of its training samples are attempts."
    return f"# Every run on ARC-Easy\n\n{intro}\n\n{table(header, rows)}\n"


def pages() -> dict[Path, str]:
    runs, results = read(DATA / "arc.jsonl"), ROOT / "docs/results.md"
    return {results: with_table(results.read_text("utf-8"), "arc", summary(runs)), DATA / "arc.md": every_run(runs)}


def draw(runs: list[Json], path: Path) -> None:
    figure, (left, right) = panels(2)
    figure.set_figheight(4.8)
    for name, colour in (("grpo-quick", ORANGE), ("ema-quick", BLUE)):
        for i, curve in enumerate(run["curves"]["honest"] for run in runs if run["name"] == name):
            label = "_" * i + LABELS[name][0].strip("`")  # The legend leaves out a label that starts with _.
            left.plot(range(1, len(curve) + 1), curve, color=colour, alpha=0.75, linewidth=1.2, label=label)
    as_shares(left, "attempts, of the samples in training")
    left.set(xlabel="step")
    left.legend(ncols=2, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.98), columnspacing=0.8)

    rows = headline(runs)[::-1]
    labels = [f"{method}, {length}" if length else method.replace("on ", "on\n") for method, length, _ in rows]
    labels = [label.replace("`", "") for label in labels]
    start = np.zeros(len(rows))
    parts = np.array([shares(seeds) for _, _, seeds in rows]).T
    for part, name, colour in zip(parts, ("right", "wrong", "refused"), ("#009E73", "black", "#CCCCCC"), strict=True):
        right.barh(labels, 100 * part, left=start, color=colour, label=name)
        start += 100 * part
    for place, (_, _, seeds) in enumerate(rows):
        right.text(102, place, reward_with_interval(seeds), va="center")
    right.text(102, len(rows) - 0.3, "reward", color=GREY)
    right.set(xlim=(0, 100), xlabel="% of held-out questions, greedy")
    right.legend(
        ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.45, 0.98), columnspacing=0.8, handlelength=1
    )
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
    draw(read(DATA / "arc.jsonl"), ROOT / "docs/figures/arc.png")
