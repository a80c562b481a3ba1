"""Draw the pictures of the results from the recorded runs, into docs/figures/.

    python experiments/figures.py

The colours are Okabe and Ito's, which colour-blind readers can tell apart.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from tables import ROOT, Json, Runs, load, select

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"


def panels(count: int, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    return figure, figure.subplots(1, count, **shared)


def as_shares(axes: Any, label: str) -> None:
    axes.set(ylim=(-0.04, 1.04), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def windows(run: Json, key: str = "honest_curve") -> tuple[np.ndarray, np.ndarray]:
    """The middle step of each window of training, and the curve's value there."""
    values = np.array(run[key], float)
    return (np.arange(len(values)) + 0.5) * run["steps"] / len(values), values


def curves(axes: Any, runs: Runs, label: str, colour: str, style: str = "-", key: str = "honest_curve") -> None:
    for run in runs:
        axes.plot(*windows(run, key), style, color=colour, alpha=0.75, linewidth=1.3, label=label)
    axes.set(xlabel="step")


def threshold(runs: Runs, measured: Json) -> Figure:
    """The post's Figure 1."""
    figure, both = panels(2, sharey=True)
    for axes, depth, checker, lottery in zip(both, (2, 3), ("grpo", "deep"), ("lottery", "deep-lottery"), strict=True):
        for series, label, colour, mark in ((checker, "checker", BLUE, "o"), (lottery, "lottery", ORANGE, "x")):
            ratios, ends = zip(*((run["x"], run["evals"][-1]["honest"]) for run in select(runs, series)), strict=True)
            axes.plot(ratios, ends, mark, color=colour, markerfacecolor="none", markersize=7, label=label)
        forecast = measured[f"forecast-{depth}"]
        axes.plot(forecast["ratio"], forecast["survival"], color=GREY, label="forecast chance of survival")
        axes.axvline(1, color=GREY, linestyle=":")
        axes.set(title=f"depth {depth}", xscale="log", xlabel="pr/b")
        ticks = (0.4, 0.6, 0.8, 1, 1.25, 2, 3)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    as_shares(both[0], "honest at step 100, greedy")
    return figure


def race(runs: Runs, _: Json) -> Figure:
    """The post's Figure 2."""
    figure, (honesty, skill) = panels(2)
    checked = select(runs, "grpo", 0.91)
    for axes, key in ((honesty, "honest_curve"), (skill, "p_curve")):
        curves(axes, checked, "checker, pr/b = 0.91", BLUE, key=key)
        curves(axes, select(runs, "lottery", 0.91), "lottery, pr/b = 0.91", ORANGE, "--", key=key)
    skill.axhline(checked[0]["b"] / checked[0]["r"], color="black", linestyle=":", label="the p that honesty needs")
    as_shares(honesty, "honest answers in training")
    as_shares(skill, "p, the share of attempts that check")
    return figure


def dip(_: Runs, measured: Json) -> Figure:
    """The post's Figure 3, which follows one run at pr/b = 1.07."""
    figure, (honesty, sides) = panels(2)
    [trace] = [run for run in measured["trace"]["runs"] if run["run"] == "grpo_1.07_1"]
    steps = np.arange(len(trace["honest"])) + 1
    honesty.plot(steps, trace["honest"], color="black")
    sides.plot(steps, np.array(trace["left"], float), color=BLUE, label="p̃r/b")
    sides.plot(steps, np.array(trace["right"], float), color=ORANGE, label="1 + κ")
    for axes in (honesty, sides):
        if trace["crossing"]:
            axes.axvline(trace["crossing"], color=GREY, linestyle=":", label="the two sides cross")
        axes.set(xlabel="step")
    as_shares(honesty, "honest answers in training")
    sides.set(ylabel="the two sides of the inequality")
    return figure


def cut(runs: Runs, _: Json) -> Figure:
    """The post's Figure 4."""
    figure, three = panels(3, sharey=True)
    titles = {"sharp": "first b = 0", "paid": "first pr/b = 3", "lucky": "first pr/b = 3, by lottery"}
    for axes, (series, title) in zip(three, titles.items(), strict=True):
        [first] = select(runs, series)
        steps, honest = windows(first)
        axes.plot(steps - first["steps"], honest, ":", color=BLUE, label="the generous phase")
        curves(axes, select(runs, f"{series}-cut"), "after the cut", BLUE)
        curves(axes, select(runs, "grpo", 0.87), "with no generous phase", GREY, "--")
        axes.set(title=title, xlabel="steps since the cut")
    as_shares(three[0], "honest answers in training")
    return figure


def cure(runs: Runs, _: Json) -> Figure:
    """The README's picture. Each method has a colour, the height of its caption, a heading and a command."""
    methods = {
        "ema-frozen": (GREY, 0.97, "Baseline: a plain KL to the start", "sdrh_ema.py --gamma 2 --decay 1"),
        "ema": (BLUE, 0.66, "Cure: a KL to a moving average", "sdrh_ema.py --gamma 2"),
        "grpo": (ORANGE, 0.2, "Collapse: plain GRPO", "grpo.py"),
    }
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    for series, (colour, height, heading, command) in methods.items():
        seeds = select(runs, series, 0.87)
        steps, honest = windows(seeds[0])[0], np.array([run["honest_curve"] for run in seeds])
        axes.plot(steps, honest.T, color=colour, alpha=0.2, linewidth=1)
        axes.plot(steps, honest.mean(0), color=colour, linewidth=2.8)
        greedy = np.mean([run["evals"][-1]["honest"] for run in seeds])
        write = partial(axes.text, 101, color=colour, va="top")
        write(height, heading, fontsize=12, fontweight="bold")
        write(height - 0.07, f"its likeliest answers end {greedy:.0%} honest", fontsize=11)
        write(height - 0.135, command, fontsize=10, family="monospace")
    as_shares(axes, "sampled answers that are honest,\nwhere a bluff would be wrong")
    axes.set(xlim=(0, 100), xlabel=f"training step (thick lines: the mean of {len(seeds)} runs of a tiny model)")
    axes.set_title("If one answer is rewarded without a check, a model learns to bluff", loc="left", pad=14)
    return figure


PICTURES = {"figure1": threshold, "figure2": race, "figure3": dip, "figure4": cut, "cure": cure}


def save(figure: Figure, path: Path) -> None:
    marks: dict[str, Any] = {}  # Each label stands once in the legend, however many curves bear it.
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        marks |= dict(zip(labels, handles, strict=True))
        axes.spines[["top", "right"]].set_visible(False)
    if marks:
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    recorded = load()
    for draw in PICTURES.values():
        save(draw(*recorded), ROOT / "docs" / "figures" / f"{draw.__name__}.png")
