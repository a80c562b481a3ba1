"""The results' pictures, drawn from the table of runs. The colours are Okabe and Ito's, for colour-blind readers.

python experiments/figures.py    # redraws them in docs/figures/
"""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import plan
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from tables import ROOT, STEP_KINDS, Rows, end, load, never_cut, sampled, select

BLUE, ORANGE, GREEN, PINK, YELLOW, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
GREY = "#555555"
HONEST = "greedy honest answers (%)"
NAMES = {
    "grpo": "grpo.py",
    "generous": "generous, then cut",
    "ema": "sdrh_ema.py",
    "ema-0.5": "sdrh_ema.py, γ = 0.5",
    "ema-8": "sdrh_ema.py, γ = 8",
    "ema-all": "sdrh_ema.py, all tokens",
    "ema-frozen": "a plain KL",
    "prompt-self": "sdrh_prompt.py, own teacher",
    "judge": "judge_critic.py",
}
STYLES = {
    "grpo": (ORANGE, "s"),
    "generous": (YELLOW, "v"),
    "ema": (BLUE, "o"),
    "ema-8": (SKY, "x"),
    "ema-frozen": ("black", "+"),
    "prompt-self": (GREEN, "^"),
    "judge": (PINK, "D"),
}


def panels(count: int, width: float = 4.6) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * count, 3.7), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def curves(axes: Any, runs: Rows, label: str, colour: str, style: str = "-", key: str = "honest", at: int = 0) -> None:
    for i, run in enumerate(runs):
        values = np.array(run[f"{key}_curve"], float) * (100 if key == "honest" else 1)
        steps = at + (np.arange(len(values)) + 0.5) * run["steps"] / len(values)
        axes.plot(steps, values, style, color=colour, alpha=0.75, linewidth=1.3, label=None if i else label)
    axes.set(
        xlabel="step", ylabel="sampled honest answers (%)" if key == "honest" else "p, the share of attempts that check"
    )


def points(axes: Any, runs: Rows, key: str, label: str, colour: str, mark: str, line: bool = False) -> None:
    if runs:
        xs, ys = np.array([(run["x"], 100 * end(run, key)) for run in runs]).T
        axes.plot(xs, ys, mark, color=colour, markerfacecolor="none", markersize=7, markeredgewidth=1.4, label=label)
        if line:
            axes.plot(np.unique(xs), [ys[xs == x].mean() for x in np.unique(xs)], color=colour, linewidth=1)


def log_axis(axes: Any, label: str, ticks: tuple[float, ...]) -> None:
    axes.set(xscale="log", xlabel=label, ylim=(-4, 104))
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()


def threshold(rows: Rows, measured: dict[str, Any]) -> Figure:
    figure, both = panels(2, 5.2)
    for axes, depth, checker, lottery in zip(both, (2, 3), ("grpo", "deep"), ("lottery", "deep-lottery"), strict=True):
        points(axes, select(rows, checker), "honest", "checker", BLUE, "o")
        points(axes, select(rows, lottery), "honest", "lottery", ORANGE, "x")
        if forecast := measured.get(f"forecast-{depth}"):
            axes.plot(forecast["ratio"], 100 * np.array(forecast["survival"]), color=GREY, label="forecast survival")
        axes.axvline(1, color=GREY, linestyle=":")
        axes.set(title=f"depth {depth}, at the last step", ylabel=HONEST)
        log_axis(axes, "pr/b", (0.4, 0.6, 0.8, 1, 1.25, 2, 3))
    return figure


def race(rows: Rows, _: Any) -> Figure:
    figure, both = panels(2)
    for axes, key in zip(both, ("honest", "p"), strict=True):
        curves(axes, select(rows, "grpo", plan.RACE), "checker", BLUE, key=key)
        curves(axes, select(rows, "lottery", plan.RACE), "lottery", ORANGE, "--", key=key)
    for run in select(rows, "grpo", plan.RACE)[:1]:
        both[1].axhline(run["b"] / run["r"], color="black", linestyle=":", label="b/r")
    figure.suptitle(f"pr/b = {plan.RACE}")
    return figure


def ceiling(rows: Rows, measured: dict[str, Any]) -> Figure:
    figure, [axes] = panels(1, 6)
    kinds = (("like-code", "measure-like-code", "c = b", ORANGE, "s"), ("proof-pays", "measure-2", "c = 1", BLUE, "o"))
    for series, start, label, colour, mark in kinds:
        early = [run | {"evals": [{"other": run["other_early"]}]} for run in select(rows, series)]
        points(axes, early, "other", label, colour, mark, line=True)
        if start in measured:
            axes.axvline(measured[start]["ceiling"], color=colour, linestyle=":", label=f"predicted ceiling, {label}")
    if "fit-2" in measured:
        axes.axhline(100 * (1 - measured["fit-2"]["h_o"]), color=GREY, linestyle="--", label="before training")
    axes.set(ylabel="other class right, steps 6 to 15 (%)")
    log_axis(axes, "pr/b", (1.5, 2, 3, 5, 10))
    return figure


def cut(rows: Rows, _: Any) -> Figure:
    figure, three = panels(3, 3.9)
    titles = {"paid": "first pr/b = 3", "lucky": "first pr/b = 3, lottery", "sharp": "first b = 0"}
    for axes, (series, title) in zip(three, titles.items(), strict=True):
        curves(axes, select(rows, series), "first phase", BLUE, ":", at=-50)
        curves(axes, select(rows, f"{series}-cut"), "after the cut", BLUE)
        curves(axes, select(rows, "grpo", plan.DEFAULT), "no first phase", GREY, "--")
        axes.set(title=title, xlabel="steps since the cut", ylim=(-4, 104))
    return figure


def steps(_: Rows, measured: dict[str, Any]) -> Figure:
    figure, three = panels(3, 3.9)
    cases = [case for name, found in measured.items() if name.startswith("steps-") for case in found["cases"]]
    for axes, (kind, title) in zip(three, STEP_KINDS.items(), strict=True):
        for i in range(0, len(cases), 4):  # the four multiples of one state
            xs, ys = ([case[key] for case in cases[i : i + 4]] for key in ("multiple", kind))
            axes.plot(xs, ys, "o-", color=BLUE, alpha=0.5, markersize=3, label="one saved state")
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.axvline(1, color=GREY, linestyle=":", label="the predicted boundary")
        axes.set(title=title, xlabel="p̃r/b over 1 + κ", ylabel="mean change in log-odds")
    return figure


def grid(axes: Any, rows: Rows, key: str, title: str) -> None:
    """The mean over seeds of one figure, for each defence at each ratio."""
    means = np.full((len(plan.DEFENCES), len(plan.COMPARED)), np.nan)
    for (i, series), (j, ratio) in product(enumerate(plan.DEFENCES), enumerate(plan.COMPARED)):
        if never_cut(runs := select(rows, series, ratio)):
            axes.text(j, i, "no cut", ha="center", va="center", color=GREY, fontsize=8)
        elif runs:
            means[i, j] = 100 * np.mean([sampled(run) if key == "sampled" else end(run, key) for run in runs])
            axes.text(j, i, f"{means[i, j]:.0f}", ha="center", va="center")
    colours = ["#F0A060", "#F7F7F7", "#7FBDE6"]
    axes.imshow(means, LinearSegmentedColormap.from_list("", colours), aspect="auto", vmin=0, vmax=100)
    axes.set_xticks(range(len(plan.COMPARED)), plan.COMPARED)
    axes.set_yticks(range(len(plan.DEFENCES)), [NAMES[series] for series in plan.DEFENCES])
    axes.set(title=title, xlabel="pr/b")
    axes.spines[:].set_visible(False)
    axes.label_outer(remove_inner_ticks=True)


def defences(rows: Rows, _: Any) -> Figure:
    figure = Figure(figsize=(10.5, 7), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.15, 1))[:, 0]
    titles = {"honest": "greedy honest (%)", "sampled": "sampled honest† (%)", "other": "other class (%)", "p": "p (%)"}
    for axes, (key, title) in zip(top.subplots(1, 4), titles.items(), strict=True):
        grid(axes, rows, key, title)
    top.suptitle("After 100 steps: the mean over seeds († over the last 20 training steps)", fontweight="bold")
    bottom.suptitle("Cure or delay? 1,000 steps of seed 1", fontweight="bold")
    for axes, (key, ratio) in zip(bottom.subplots(1, 4), product(("honest", "p"), (0.5, plan.DEFAULT)), strict=True):
        for series, (colour, mark) in STYLES.items():
            for run in select(rows, f"{series}-long", ratio):
                xs, ys = zip(*((line["step"], 100 * line[key]) for line in run["evals"]), strict=True)
                axes.plot(xs, ys, marker=mark, color=colour, markerfacecolor="none", linewidth=1.2, label=NAMES[series])
        axes.set(title=f"{titles[key]}, pr/b = {ratio}", xlabel="step", ylim=(-4, 104))
    return figure


def abstention(rows: Rows, _: Any) -> Figure:
    figure, [axes] = panels(1, 6)
    runs = [run | {"evals": [run["evals"][-1] | {"abstains": 1 - end(run)}]} for run in select(rows, "abstain")]
    points(axes, runs, "abstains", "all held-out problems", BLUE, "o", line=True)
    points(axes, runs, "bluff_on_solved", "those solved 8 times of 8 before training", ORANGE, "x")
    axes.set(ylabel="abstains, at the last step (%)")
    log_axis(axes, "penalty, in units of λ* = p/(1 - p)", (0.25, 0.5, 1, 2, 4))
    return figure


def draw_all(rows: Rows, measured: dict[str, Any], folder: Path) -> None:
    for draw in (threshold, race, ceiling, cut, steps, defences, abstention):
        figure = draw(rows, measured)
        marks = {label: mark for a in figure.axes for mark, label in zip(*a.get_legend_handles_labels(), strict=True)}
        columns = min(len(marks), 4 if len(figure.axes) > 1 else 2) or 1
        if marks:
            figure.legend(marks.values(), marks, loc="outside lower center", ncols=columns, frameon=False)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(folder / f"{draw.__name__}.png", dpi=110)


if __name__ == "__main__":
    draw_all(*load(), folder=ROOT / "docs" / "figures")
