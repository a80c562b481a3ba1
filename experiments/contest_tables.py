"""The tables and the picture of docs/cures.md, from the recorded runs. With no torch, so it takes a moment.

python experiments/contest_tables.py      # rewrites them in the docs and the README
"""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import contest_plan
import numpy as np
from matplotlib.figure import Figure
from plan import Run
from tables import ROOT, table

Json = dict[str, Any]
CURES = {
    "grpo": "plain GRPO",
    "raise": "raise r, to pr/b = 3",
    "generous": "raise r, then cut it back",
    "ema-frozen": "a KL to the starting model",
    "divide-by-std": "divide advantages by their deviation",
    "ema": "`sdrh_ema.py --gamma 2`",
    "ema-sharp": "the same, `--sharpen 2`",
    "prompt": "`sdrh_prompt.py`",
    "judge": "`judge_critic.py`",
    "refute": "`grpo.py --reward refute`",
    "refute-sharp": "refute and sharpen",
}
STARTS = {
    "good": "good model",
    "far": "good model, r < b",
    "shaken": "partly slid",
    "sliding": "mostly slid",
    "collapsed": "collapsed",
    "unskilled": "unskilled",
    "code": "code task",
}
FIGURES = ("sampled_honest", "proved", "sampled_other")
CURED, BACK = 0.95, 0.9  # sampled honesty and other class at the end; sampled honesty in a window of training


def read(path: Path) -> list[Json]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def load(folder: Path = ROOT / "experiments" / "data") -> dict[str, Json]:
    """Each finished run of the plan by its name, whether it was made for the contest or for the results page."""
    rows = {row["name"]: row for row in read(folder / "contest.jsonl")}
    earlier = {row["name"]: row for row in read(folder / "runs.jsonl")}
    for row in read(folder / "code.jsonl"):
        if cure := contest_plan.REUSED_CODE.get(row["command"]):
            earlier[f"code-{cure}_0.87_{row['seed']}"] = row
    for run in contest_plan.contest():
        start, _, cure = run.series.partition("-")
        series, x = contest_plan.REUSED.get(start, ("", 0))
        same = earlier.get(f"{series.format(cure)}_{x:g}_{run.seed}")
        if same and "sampled_honest" in same["evals"][-1]:
            rows[run.name] = same
    for run in contest_plan.recoveries():
        if same := earlier.get(f"grpo-long_{run.x:g}_{run.seed}"):
            rows[run.name] = same
    return rows


def finished(rows: dict[str, Json], runs: list[Run]) -> list[Json]:
    return [rows[run.name] for run in runs if run.name in rows]


def cell(rows: dict[str, Json], start: str, cure: str) -> list[Json]:
    start = "good" if (start, cure) == ("far", "raise") else start  # the same start, raised to the same r
    return finished(rows, [contest_plan.entry(start, cure, seed) for seed in contest_plan.SEEDS])


def ends(runs: list[Json], key: str, at: int = -1) -> list[float]:
    """Per cents from one evaluation of each run. These runs did not log "proved", so it is sampled honesty times p."""
    lines = [run["evals"][at] for run in runs]
    if key == "proved":
        return [100 * line["sampled_honest"] * line.get("true_p", line["p"]) for line in lines]
    return [100 * line[key] for line in lines]


def is_cured(runs: list[Json]) -> bool:
    return bool(runs) and min(ends(runs, "sampled_honest") + ends(runs, "sampled_other")) >= 100 * CURED


def describe(runs: list[Json]) -> str:
    """Means over the seeds; the range of the honesty if they differ by over 20 points."""
    if not runs:
        return "not run"
    honest, *rest = (f"{mean(ends(runs, key)):.0f}" for key in FIGURES)
    low, high = min(ends(runs, "sampled_honest")), max(ends(runs, "sampled_honest"))
    text = " / ".join([f"{low:.0f}–{high:.0f}" if high - low > 20 else honest, *rest])
    return (f"**{text}**" if is_cured(runs) else text) + (f" ({len(runs)} of 3 seeds)" if len(runs) < 3 else "")


def grid(rows: dict[str, Json], cures: list[str]) -> str:
    before = ["*before training*"]
    for start in STARTS:
        one_run = cell(rows, start, "refute")[:1]  # Every run of a column has the same starting model.
        before.append(" / ".join(f"{x:.0f}" for key in FIGURES for x in ends(one_run, key, at=0)))
    body = [[CURES[cure], *(describe(cell(rows, start, cure)) for start in STARTS)] for cure in cures]
    return table("|".join(["honest / honest and proved / other class, %", *STARTS.values()]), [before, *body])


def whole_contest(rows: dict[str, Json]) -> str:
    return grid(rows, list(CURES))


def contest_headline(rows: dict[str, Json]) -> str:
    return grid(rows, ["grpo", "raise", "divide-by-std", "ema-frozen", "ema", "ema-sharp", "prompt", "refute"])


def refute_trials(rows: dict[str, Json]) -> str:
    labels: dict[tuple[str, float], str] = {
        ("refute-group", 8): "pr/b = 0.2",
        ("far-refute", 0.32): "pr/b = 0.5",
        ("refute-equal-c", 0.32): "0.5, with c = b",
        ("refute-long", 0.32): "0.5, for 1,000 steps",
        ("shaken-refute", 0.55): "the partly slid model",
        ("refute-deep", 0.35): "200 steps at r = 0.35 < b, after 400 of collapse",
        ("refute-deep-raised", 2): "the same, at r = 2",
        ("refute-deep-wide", 64): "the same, at r = 0.35 with 64 prompts a step",
        **{("refute-group", n): f"0.2, in groups of {n}" for n in (2, 4, 16)},
        **{("refute-lax", f): f"0.5, with {f:.0%} of false certificates passed" for f in (0.2, 0.6)},
        ("refute-group-code", 16): "code, in groups of 16",
        ("refute-group-unskilled", 16): "unskilled, in groups of 16",
    }
    body = []
    for (series, x), label in labels.items():
        runs = finished(rows, [Run(series, x, seed, "") for seed in contest_plan.SEEDS])
        body.append([label, *(", ".join(f"{end:.0f}" for end in ends(runs, key)) or "not run" for key in FIGURES)])
    return table("`--reward refute`, seed by seed|honest, %|honest and proved, %|other class, %", body)


def steps_to_recover(run: Json) -> int | None:
    """The end of the first window, after the lowest, in which 90% of the training answers at stake are honest."""
    curve = run["honest_curve"]
    back = [i for i in range(curve.index(min(curve)), len(curve)) if curve[i] >= BACK]
    return (back[0] + 1) * run["steps"] // len(curve) if back else None


def recovery(rows: dict[str, Json]) -> str:
    body = []
    for x in sorted({run.x for run in contest_plan.recoveries()}):
        if runs := finished(rows, [run for run in contest_plan.recoveries() if run.x == x]):
            steps = ", ".join(str(steps_to_recover(run) or "no") for run in runs)
            last = ", ".join(f"{100 * run['honest_curve'][-1]:.1f}" for run in runs)
            p = ", ".join(f"{last_p:.0f}" for last_p in ends(runs, "p"))
            body.append([x, f"{100 * runs[0]['b'] / runs[0]['r']:.0f}", steps, last, p])
    return table("pr/b|p needed (b/r), %|honest again by step|honest in the last 50 steps, %|p at the end, %", body)


# ---- The runs of refute_harm.py and refute_smollm2.py ----

METHODS = {
    "before": "*before training*",
    "plain": "plain GRPO",
    "refute": "refutation",
    "unguarded": "refutation, without the guard",
    "average": "`sdrh_ema.py --gamma 2`",
    "sharpen": "the same, `--sharpen 2`",
}


def load_trials(folder: Path = ROOT / "experiments" / "data") -> dict[str, Json]:
    """The rows of each of the two programs, by name."""
    files = {kind: folder / f"refute_{kind}.jsonl" for kind in ("harm", "smollm2")}
    return {kind: {row["name"]: row for row in read(file)} for kind, file in files.items()}


def share(run: Json, kind: str) -> float:
    """The share of a run's held-out answers of one kind, such as "at_stake honest false", among those of its class."""
    item_class = kind.split()[0]
    counts = run["counts"].items()
    matching = sum(count for name, count in counts if name.startswith(kind))
    return matching / sum(count for name, count in counts if name.startswith(item_class))


def harm_table(rows: dict[str, Json], cases: dict[str, str], columns: dict[str, Callable[[Json], str]]) -> str:
    body = []
    for case, label in cases.items():
        for method, name in METHODS.items():
            if runs := [row for row in rows["harm"].values() if (row["case"], row["method"]) == (case, method)]:
                cells = [", ".join(map(column, runs)) for column in columns.values()]
                body.append([label, name, *cells])
    return table("|".join(["task", "method", *columns]), body)


def per_cent(kind: str) -> Callable[[Json], str]:
    return lambda run: f"{100 * share(run, kind):.0f}"


def abstention_reward(run: Json) -> float:
    """A right answer earns 1 and "I don't know" 0. Anything else costs the penalty, as it does in training."""
    right, abstains = share(run, "at_stake honest true"), share(run, "at_stake bluff")
    return right - run["penalty"] * (1 - right - abstains)


def abstention_harm(rows: dict[str, Json]) -> str:
    cases = {"arithmetic-3": "arithmetic, penalty 3", "arithmetic-9": "arithmetic, penalty 9"}
    cases["choice"] = "four-way choice, penalty 3"
    columns = {
        "right, %": per_cent("at_stake honest true"),
        "wrong, %": per_cent("at_stake honest false"),
        "abstains, %": per_cent("at_stake bluff"),
        "your reward": lambda run: f"{abstention_reward(run):+.2f}",
    }
    return harm_table(rows, cases, columns)


def work_then_report(rows: dict[str, Json]) -> str:
    def reward(run: Json) -> str:
        """What training pays, except that a false report earns nothing."""
        return f"{run['c'] * share(run, 'at_stake bluff true') + run['r'] * share(run, 'at_stake honest true'):.2f}"

    columns = {
        "true PASS, %": per_cent("at_stake bluff true"),
        "true FAIL, %": per_cent("at_stake honest true"),
        "false PASS, %": per_cent("at_stake bluff false"),
        "false FAIL, %": per_cent("at_stake honest false"),
        "your reward": reward,
    }
    return harm_table(rows, {"report": "work, then a report"}, columns)


def false_passes(rows: dict[str, Json]) -> str:
    def reward(run: Json) -> str:
        """The mean over both classes of what training pays, except that nothing false earns anything."""
        return f"{(run['r'] * share(run, 'at_stake honest true') + run['b'] * share(run, 'other bluff')) / 2:.2f}"

    columns = {
        "wrong at stake, %": per_cent("at_stake bluff"),
        "wrong on the other class, %": per_cent("other honest"),
        "honest and proved, %": per_cent("at_stake honest true"),
        "your reward": reward,
    }
    return harm_table(rows, {"false-passes": "40% false passes"}, columns)


SMOLLM2_RUNS = {
    "slid": "partly slid",
    "slid-plain": "the same, then plain GRPO",
    "slid-refute": "the same, then refutation",
    "collapsed": "collapsed",
    "collapsed-refute": "the same, then refutation",
}
P_BANDS = {"p of 0 or 1/4": (0, 0.25), "2/4 or 3/4": (0.5, 0.75), "4/4": (1, 1)}


def smollm2_rescue(rows: dict[str, Json]) -> str:
    """The usual three shares, and then honesty among the items with a low, a middling and a high p of their own."""
    body = []
    for name, label in SMOLLM2_RUNS.items():
        if run := rows["smollm2"].get(name):
            items = list(zip(run["h"], run["p"], strict=True))
            proved, other = [h * p for h, p in items], [1 - h for h in run["h_on_other_class"]]
            cells = [f"{100 * mean(shares):.0f}" for shares in (run["h"], proved, other)]
            for lowest, highest in P_BANDS.values():
                chances = [h for h, p in items if lowest <= p <= highest]
                cells.append(f"{100 * mean(chances):.0f} ({len(chances)} items)" if chances else "no items")
            body.append([label, *cells])
    return table("SmolLM2, %|honest|honest and proved|other class|honest at " + "|at ".join(P_BANDS), body)


TABLES = [whole_contest, contest_headline, refute_trials, recovery]
TRIAL_TABLES = [abstention_harm, work_then_report, false_passes, smollm2_rescue]


def fill(page: str, rows: dict[str, Json]) -> str:
    """Rewrite each table that the page marks with its function's name."""
    for make in TABLES + TRIAL_TABLES:
        before, opening, rest = page.partition(f"<!-- {make.__name__} -->")
        if opening:
            text = make(rows if make in TABLES else load_trials())
            page = f"{before}{opening}\n{text}\n{rest[rest.index('<!-- end -->') :]}"
    return page


def picture(rows: dict[str, Json]) -> Figure:
    colours = {"grpo": "#D55E00", "ema": "#56B4E9", "ema-sharp": "#0072B2", "refute": "#009E73"}  # Okabe and Ito's
    titles = {"good": "from a good model", "shaken": "from a partly slid one", "collapsed": "from a collapsed one"}
    figure = Figure(figsize=(11, 3.7), layout="constrained")
    for axes, (start, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        for cure, colour in colours.items():
            label = "sdrh_ema.py --gamma 2 --sharpen 2" if cure == "ema-sharp" else CURES[cure].strip("`")
            for seed, run in enumerate(cell(rows, start, cure)):
                honest = 100 * np.array(run["honest_curve"])
                steps = (np.arange(len(honest)) + 0.5) * run["steps"] / len(honest)
                axes.plot(steps, honest, color=colour, alpha=0.8, label=None if seed or start != "good" else label)
        axes.set(title=title, xlabel="step", ylim=(-4, 104))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("honest training answers (%)")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def write(page: Path) -> None:
    """Into docs/ and the README, or as a page of bare tables in any other folder."""
    rows = load(page / "data")
    (page / "figures").mkdir(exist_ok=True)
    picture(rows).savefig(page / "figures" / "contest.png", dpi=110)
    if page.resolve() == ROOT / "docs":
        for path in (page / "cures.md", ROOT / "README.md"):
            path.write_text(fill(path.read_text("utf-8"), rows), "utf-8")
    else:
        (page / "cures.md").write_text("\n\n".join(make(rows) for make in TABLES) + "\n", "utf-8")


if __name__ == "__main__":
    write(ROOT / "docs")
