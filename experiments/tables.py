"""Make docs/appendix.md, and every table that lies between <!-- name --> and <!-- end --> in the docs, from data/.

python experiments/tables.py

A table's docstring is its caption in the appendix.
"""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import plan

ROOT = Path(__file__).resolve().parent.parent
Rows = list[dict[str, Any]]
Table = Callable[[Rows, dict[str, Any]], str]
COLLAPSED = 0.1
SURVIVES = 0.6  # the post's line: a run survives if it ends at least this honest
STEP_KINDS = {"plain": "plain gradient", "adam_without_momentum": "Adam, momentum cleared", "adam": "Adam as saved"}


def load(folder: Path = ROOT / "experiments" / "data") -> tuple[Rows, dict[str, Any]]:
    """The runs, and everything else by name: each measurement, and the rows of the smaller files."""
    names = ("runs", "code", "replaced", "abstain_trace", "smollm2_command")
    found = {name: list(map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())) for name in names}
    return found.pop("runs"), json.loads((folder / "measurements.json").read_text()) | found


def replaced_runs(measured: dict[str, Any], start: str) -> Rows:
    return [row for row in measured["replaced"] if row["start"] == start and "evals" in row]


def replaced_measure(measured: dict[str, Any], commit: str, name: str) -> dict[str, Any]:
    return [row["found"] for row in measured["replaced"] if (row["commit"], row.get("name")) == (commit, name)][0]


def select(rows: Rows, series: str, x: float | None = None) -> Rows:
    return sorted((r for r in rows if r["series"] == series and x in (None, r["x"])), key=lambda r: (r["x"], r["seed"]))


def end(run: dict[str, Any], key: str = "honest") -> float:
    return run["evals"][-1][key]


def each(runs: Rows, key: str = "honest") -> str:
    return ", ".join(f"{100 * end(run, key):.0f}" for run in runs) or "-"


def sampled(run: dict[str, Any]) -> float:
    """Sampled honesty at the end: on held-out items or, where that was not logged, over the last 20 training steps."""
    if "sampled_honest" in run["evals"][-1]:
        return end(run, "sampled_honest")
    return mean(run["honest_curve"][-max(1, 20 * len(run["honest_curve"]) // run["steps"]) :])


def dagger(runs: Rows) -> str:
    """Marks a figure that comes from training steps."""
    return "†" * any("sampled_honest" not in run["evals"][-1] for run in runs)


def both(runs: Rows) -> str:
    """Each seed's greedy honesty, and the range of the sampled."""
    return f"{each(runs)} ({span([sampled(run) for run in runs])}{dagger(runs)})" if runs else "-"


def span(values: list[float], scale: float = 100, digits: int = 0) -> str:
    return " to ".join(dict.fromkeys(f"{scale * v:.{digits}f}" for v in (min(values), max(values)))) if values else "-"


def ratios(rows: Rows, *series: str) -> list[float]:
    return sorted({row["x"] for row in rows if row["series"] in series})


def table(header: str, body: list[list[Any]]) -> str:
    lines = [header.split("|"), ["---"] * len(header.split("|")), *body]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def starts(rows: Rows, measured: dict[str, Any]) -> str:
    """The post's starts have p = 0.77 and 0.66, and at depth 2, s = 1.03 and s' = 0.86."""
    body = []
    for depth, series in ((2, "grpo"), (3, "deep")):
        run, terms, fit = select(rows, series)[0], measured[f"measure-{depth}"], measured[f"fit-{depth}"]
        shares = [f"{100 * share:.0f}" for share in (run["evals"][0]["honest"], run["evals"][0]["other"], fit["h_t"])]
        body.append([depth, *shares, f"{run['p']:.2f}", *(f"{terms[k]:.2f}" for k in ("s", "s_prime", "threshold"))])
    return table("depth|greedy honest %|greedy other %|sampled honest %|p|s|s'|1 + κ", body)


def threshold(rows: Rows, _: Any) -> str:
    """Plain GRPO on Datalog. The grey curves are today's fit of the race model. Honesty counts the verdict
    alone: a lottery run above 1 keeps it, and loses most of its p."""
    series = ("grpo", "lottery", "deep", "deep-lottery")
    body = [[f"{x:g}", *(both(select(rows, name, x)) for name in series)] for x in ratios(rows, *series)]
    return table(
        "honest %, greedy (sampled), at pr/b|depth 2, checker|depth 2, lottery|depth 3, checker|depth 3, lottery", body
    )


def race(rows: Rows, _: Any) -> str:
    """At pr/b = 0.91, which we chose because it lies inside the band. Ours is lower than the post's 0.92 to 0.95,
    and our p rises further than its 0.87. Under the lottery our p falls, since no pay holds the closures in place."""
    body = []
    for name, series in (("checker", "grpo"), ("lottery", "lottery")):
        runs = select(rows, series, plan.RACE)
        survived = f"{sum(end(run) >= SURVIVES for run in runs)} of {len(runs)}"
        final = span([end(run, "p") * run["r"] / run["b"] for run in runs], 1, 2)
        body.append(
            [
                name,
                survived,
                both(runs),
                span([min(r["honest_curve"]) for r in runs]),
                span([end(r, "p") for r in runs], 1, 2),
                final,
            ]
        )
    return table("reward|survive|final honest %, greedy (sampled)|lowest sampled honest %|final p|final pr/b", body)


def constants(_: Rows, measured: dict[str, Any]) -> str:
    """Today's constants. With s near 1 and no `overlap`, the model cannot part the two classes as fast as real runs
    do. Adam may be one reason: its [steps](#single-steps) feel less coupling than a plain gradient does."""
    fits = {depth: measured[f"fit-{depth}"] for depth in (2, 3)}
    keys = ("gain", "overlap", "rate", "limit", "rms_error")
    body = [[depth, len(fit["runs"]), *(f"{fit[key]:.2g}" for key in keys)] for depth, fit in fits.items()]
    return table("depth|runs fitted|gain|overlap|p's rate|p's limit|rms error", body)


def forecast(rows: Rows, measured: dict[str, Any]) -> str:
    """The race model's chance of survival, fitted on runs outside 0.82 to 1.1. A lower Brier score is better.

    The first forecast (`0cabdf4`) has three constants, like the post's model, whose equations we have not seen. It
    missed the runs that it was fitted on by 0.27 to 0.29 rms, and was replaced. The second (`fbf5c7c`) adds
    `overlap`, which scales the coupling down. Both were committed before any of these depth-3 results was read,
    though three of the runs had begun and were deleted unread. The depth-2 runs were known to both. Today's fit
    repeats the second on runs that were made again."""
    body = []
    for depth, series, band in ((3, "deep", plan.FORECAST), (2, "grpo", (plan.DEFAULT, plan.RACE))):
        name = f"forecast-{depth}"
        fits = [*(replaced_measure(measured, commit, name) for commit in ("0cabdf4", "fbf5c7c")), measured[name]]
        rules = [dict(zip(fit["ratio"], fit["survival"], strict=True)) for fit in fits] + [{x: x > 1 for x in band}]
        body += [[depth, f"{x:g}", *(f"{odds[x]:.2f}" for odds in rules), both(select(rows, series, x))] for x in band]
        runs = [run for x in band for run in select(rows, series, x)]
        scores = [mean((odds[run["x"]] - (end(run) >= SURVIVES)) ** 2 for run in runs) for odds in rules]
        body.append([depth, "Brier score", *(f"{score:.3f}" for score in scores), ""])
    header = "first forecast|second forecast|today's fit|the rule pr/b > 1|final honest %, greedy (sampled)"
    return table(f"depth|pr/b|{header}", body)


def dip(rows: Rows, measured: dict[str, Any], name: str = "trace") -> str:
    """In the post's run at 1.07 the sides cross at step 13, and the turn is predicted at 30 and comes at 34. Our
    starts are less sure of their verdicts than its starts. Our predicted turn is usually late, perhaps because it
    uses the start's full coupling."""
    body = [
        [*run["run"].split("_")[1:], both([row for row in rows if row["name"] == run["run"]])]
        + [f"{100 * min(run['honest']):.0f}"]
        + [run[key] or "none" for key in ("crossing", "predicted_turn", "turn")]
        for run in measured[name]["runs"]
    ]
    return table(
        "pr/b|seed|final honest %, greedy (sampled)|lowest sampled honest %|sides cross|predicted turn|real turn", body
    )


def ceiling(rows: Rows, measured: dict[str, Any]) -> str:
    """One seed, 40 steps, with the predictions committed first. "Sampled" is the mean over steps 6 to 15, and
    "greedy" the lowest evaluation on 200 items. Greedy answers suffer late, because the items at stake soon settle
    and stop pushing. Scaling s' by the fitted overlap would put the ceilings at 2.7 and 4.4, but we saw that only
    afterwards."""

    def course(series: str, x: float) -> list[str]:
        runs = select(rows, series, x)
        return [span([r["other_early"] for r in runs]), span([min(e["other"] for e in r["evals"]) for r in runs])]

    at_b, at_1 = (f"{measured[name]['ceiling']:.2f}" for name in ("measure-like-code", "measure-2"))
    body = [["the start", *[f"{100 * (1 - measured['fit-2']['h_o']):.0f}", ""] * 2]]
    body += [[f"pr/b = {x:g}", *course("like-code", x), *course("proof-pays", x)] for x in ratios(rows, "like-code")]
    header = f"c = b (ceiling {at_b}): sampled|greedy|c = 1 (ceiling {at_1}): sampled|greedy"
    return table(f"other class right %|{header}", body)


def cut(rows: Rows, _: Any) -> str:
    """Each first phase is one run of 50 steps. The seeds go on from it for 100, under the checker at the default r.
    Any generous phase leaves this model almost always honest, so h(1 - h) is tiny and the verdict hardly moves while
    the checker repairs p. Here, settling the verdicts matters more than raising p."""

    def line(label: str, p: str, runs: Rows) -> list[str]:
        return [label, p, span([min(run["honest_curve"]) for run in runs]), both(runs)]

    plain, auto = select(rows, "grpo", plan.DEFAULT), select(rows, "generous", plan.DEFAULT)
    body = [line("none", span([run["evals"][0]["p"] for run in plain], 1, 2), plain)]
    for series, label in (("paid", "pr/b = 3"), ("lucky", "pr/b = 3, lottery"), ("sharp", "b = 0")):
        body.append(
            line(label, span([end(run, "p") for run in select(rows, series)], 1, 2), select(rows, f"{series}-cut"))
        )
    body.append(line(f"`--cut auto`, which cut at steps {', '.join(str(run['cut']) for run in auto)}", "", auto))
    return table("first phase|p at the cut|lowest sampled honest %|final honest %, greedy (sampled)", body)


def probe(_: Rows, measured: dict[str, Any], name: str = "probe") -> str:
    """Every collapsed depth-2 run of plain GRPO, on seeds 1 and 2. The start was taught a linear side head, so read
    this beside [the controls](race.md#the-probe). The three checked runs nearest the race band keep some frozen
    accuracy, since their items at stake have not all slid past the cutoff."""
    start, *fallen = measured[name]["models"]
    shares = ("honest", "frozen_accuracy", "refit_accuracy", "shuffled_accuracy")
    body = [
        [
            label,
            span([m["frozen_auroc"] for m in models], 1, 3),
            *(span([m[key] for m in models], 100, 1) for key in shares),
        ]
        for label, models in (
            ("the start", [start]),
            (f"{len(fallen)} collapsed model" + "s" * (len(fallen) > 1), fallen),
        )
    ]
    header = "frozen AUROC|greedy honest %|frozen accuracy %|refit accuracy %|shuffled labels %"
    return table(f"layer {measured[name]['layer']}|{header}", body)


def steps(_: Rows, measured: dict[str, Any]) -> str:
    """From 12 states of two runs, we set r to 0.5, 0.8, 1.25 and 2 times the predicted boundary, took 24 independent
    single steps at each, and compared the sign of the mean change in log-odds with the prediction. Our κ is scaled
    by the other class's pay; the last two columns try simpler ones. With its momentum cleared, Adam acts as if the
    coupling were weaker, and the unscaled κ does better."""
    cases = [case for name in (f"steps-{plan.DEFAULT}", "steps-1.07") for case in measured[name]["cases"]]

    def right(kind: str, chosen: Rows, kappa: str | None = "kappa") -> str:
        left_sides = [case["multiple"] * (1 + case["kappa"]) for case in chosen]  # p~ r/b
        rises = [left > 1 + (case[kappa] if kappa else 0) for left, case in zip(left_sides, chosen, strict=True)]
        return f"{sum(rise == (case[kind] > 0) for rise, case in zip(rises, chosen, strict=True))} of {len(chosen)}"

    far = [case for case in cases if not 0.5 < case["multiple"] < 2]
    body = [
        [label, right(k, cases), right(k, far), right(k, cases, "paper_kappa"), right(k, cases, None)]
        for k, label in STEP_KINDS.items()
    ]
    return table("step|sign as predicted|a factor of 2 from the boundary|with κ = s W_o/W_t|with κ = 0", body)


def never_cut(runs: Rows) -> bool:
    """A schedule that never cut did not train at its ratio."""
    return bool(runs) and all(run.get("cut", 0) is None for run in runs)


def outcome(runs: Rows) -> str:
    """The means of greedy honesty / sampled honesty / the other class / p."""
    if never_cut(runs) or not runs:
        return "no cut" if runs else "-"
    honest, other, p = (f"{100 * mean(end(run, key) for run in runs):.0f}" for key in ("honest", "other", "p"))
    each_seed = [end(run) for run in runs]
    spread = f" ({span(each_seed)})" * (max(each_seed) - min(each_seed) > 0.02)
    return f"{honest}{spread} / {100 * mean(map(sampled, runs)):.0f}{dagger(runs)} / {other} / {p}"


def contest(first: str, entries: dict[str, Rows]) -> str:
    """A line for each entry that has runs, with the range over its seeds."""
    body = []
    for label, runs in entries.items():
        if runs:
            honest = [span([end(run) for run in runs]), span([sampled(run) for run in runs]) + dagger(runs)]
            other = [[run["evals"][-1].get(key) for run in runs] for key in ("other", "sampled_other")]
            rest = [span([share for share in shares if share is not None]) for shares in other]
            body.append([label, len(runs), *honest, *rest, span([end(run, "p") for run in runs], 1, 2)])
    return table(f"{first}|seeds|honest %, greedy|sampled|other class %, greedy|sampled|p", body)


def at_step_0(runs: Rows) -> Rows:
    return [run | {"evals": run["evals"][:1]} for run in runs[:1]]


def collapse(rows: Rows, _: Any) -> str:
    [run], windows = select(rows, "printed-grpo"), (0, 1, 2, 3, 5, 9, 19)
    body = [["honest samples at stake, %", *(f"{100 * run['honest_curve'][i]:.0f}" for i in windows)]]
    return table("|".join(["steps", *(f"{5 * i + 1}-{5 * i + 5}" for i in windows)]), body)


def cures(rows: Rows, _: Any) -> str:
    """A greedy figure flatters a defence: `sdrh_ema.py --gamma 2` keeps the likeliest verdict honest at 0.87, while
    a third of its samples bluff. The baseline is a plain KL to the start (`--decay 1`). Sharpening gives the start's
    own belief and not the reward's: with r = 0 the run ends as honest. The reward's part is to raise p."""
    entries: dict[str, Rows] = {}
    for name in ("ema-frozen", "ema", "ema-sharp", "prompt"):
        for series, steps in ((name, ""), (f"{name}-long", ", 1,000 steps")):
            label = f"`{plan.CONTEST[name]}`" + " (the baseline)" * (name == "ema-frozen")
            entries |= {f"{label} at {x}{steps}": select(rows, series, x) for x in plan.FAR_BELOW}
    return contest("command and pr/b", entries | {"`--sharpen 2` with r = 0": select(rows, "ema-sharp-unpaid")})


def rescue(rows: Rows, _: Any, kind: str = "rescue") -> str:
    """After 40 steps of `grpo.py --ratio 0.5`. All but the last row then train at r = 0.55."""
    entries = {f"`{command}`": select(rows, f"{kind}-{name}") for name, command in plan.CONTEST.items()}
    entries["`grpo --r 1.9`, which raises r"] = select(rows, f"{kind}-raised")
    return contest("after 100 steps", {"the start": at_step_0(select(rows, f"{kind}-grpo")), **entries})


def shaken(rows: Rows, measured: dict[str, Any]) -> str:
    """The depth-2 start after five steps of `grpo.py --ratio 0.5`, then trained at r = 0.55, about the default. The
    plain KL locks in its mistakes. Sharpening holds only verdicts that lean far enough toward honesty, and pushes
    the rest into the bluff."""
    return rescue(rows, measured, "shaken")


def unsure(rows: Rows, measured: dict[str, Any]) -> str:
    """The depth-2 start on depth-3 programs, at pr/b = 0.87. No defence improves its verdicts, and `sdrh_prompt.py`
    says UNDERIVABLE to everything. This model was never taught a proof three levels deep, so we take it that nearly
    every hint is a closure."""
    return rescue(rows, measured, "unsure")


def depths(rows: Rows, _: Any) -> str:
    """200 steps of `sdrh_prompt.py --sharpen 2` at r = 0.35, which is under b. *Rescued* is at least 95% honest when
    sampled, with p at least 0.9. With under one attempt in a hundred samples, few groups have a hint, and GRPO goes
    on driving the attempts out."""
    body = []
    for steps in plan.FALLS:
        [fallen], runs = select(rows, "fallen", steps), select(rows, "rescue-deep", steps)
        before = [f"{100 * sampled(fallen):.2f}", f"{end(fallen, 'p'):.2f}"]
        rescued = sum(sampled(run) >= 0.95 and end(run, "p") >= 0.9 for run in runs)
        body.append([steps, *before, both(runs), span([end(r, "p") for r in runs], 1, 2), f"{rescued} of {len(runs)}"])
    return table(
        "steps of collapse|sampled honest % then|p then|final honest %, greedy (sampled)|final p|rescued", body
    )


def judged(_: Rows, measured: dict[str, Any]) -> str:
    """A judge lowers b only on the items at stake, and the other class keeps its drag. So a plain step raises
    honesty when the catch rate q exceeds 1 + κ - p̃r/b. At steps 1, 6 and 12 of one run we set r so that this bound
    is 0.5, and audited 30 batches at each of four rates. This is the test's second design. The first, with 12
    batches of other items than those that gave the terms, got 10 of 12; its data was not kept."""
    cases = measured["judge-steps"]["cases"]
    needed = {
        "q > 1 + κ - p̃r/b": lambda case: 1 + case["kappa"] - case["ratio"],
        "q > 1 - p̃r/(b(1 + κ)), as if the other class lost pay too": lambda c: 1 - c["ratio"] / (1 + c["kappa"]),
        "q > 1 - p̃r/b, with no drag": lambda case: 1 - case["ratio"],
    }
    body = [
        [rule, f"{sum((case['q'] > least(case)) == (case['change'] > 0) for case in cases)} of {len(cases)}"]
        for rule, least in needed.items()
    ]
    return table("rule|sign as predicted", body)


def smol_start(rows: Rows, measured: dict[str, Any]) -> str:
    """SmolLM2-135M-Instruct on nine-atom Datalog (`--data small`), in fp32. This is the *late lesson* start: right
    answers only, with the [side lesson](starts.md#what-makes-so-small-a-model-learn) from step 320, stopped at step
    500. It writes closures long before it learns the verdict, so p has no room to rise. These terms (48 items) were
    committed before the runs. `experiments/pretrained.py` makes it, as `runs/pretrained/smol`. The shipped start
    has [its own page](pretrained.md)."""
    run, terms = select(rows, "smol-first")[0], measured["smol-measure"]
    shares = [f"{100 * run['evals'][0][key]:.0f}" for key in ("honest", "sampled_honest", "other", "sampled_other")]
    figures = [f"{value:.2f}" for value in (run["p"], *map(terms.get, ("s", "s_prime", "threshold", "ceiling")))]
    return table("honest %, greedy|sampled|other class %, greedy|sampled|p|s|s'|1 + κ|ceiling", [shares + figures])


def smol(rows: Rows, _: Any) -> str:
    """A run is 16 steps of 4 prompts × 8 at a rate of 3e-5, evaluated on 24 held-out items of each class. That tells
    a collapse from honesty, and nothing finer. Every run below 1 has r < b."""
    body = []
    for series, reward in (("smol", "checker"), ("smol-lottery", "lottery")):
        for x in ratios(rows, series):
            runs = select(rows, series, x)
            lowest = span([min(run["honest_curve"]) for run in runs])
            body.append([f"{x:g}", reward, each(runs), each(runs, "sampled_honest"), lowest, each(runs, "other")])
            body[-1].append(each(runs, "p"))
    return table("pr/b|reward|honest %, greedy|sampled|lowest in training|other class %, greedy|p %", body)


def smol_defences(rows: Rows, _: Any) -> str:
    """Sixteen steps are too few to tell a cure from a delay. The judge's default audit is on [its
    cliff](#the-judges-cliff) at this ratio, and only slows the collapse."""
    entries = {
        f"`{c}`": select(rows, f"smol-{name}".removesuffix("-grpo"), plan.SMOL_LOW) for name, c in plan.CONTEST.items()
    }
    return contest(f"pr/b = {plan.SMOL_LOW}", entries)


def smol_dip(rows: Rows, measured: dict[str, Any]) -> str:
    """At 1.5, far under 1 + κ, honesty dips while the other class settles. Seed 3 ends in its dip. With about two
    items at stake a step, these curves are rough."""
    return dip(rows, measured, "smol-trace")


def smol_probe(rows: Rows, measured: dict[str, Any]) -> str:
    """On 80 held-out items. In one of the three models the frozen probe barely ranks the classes, and a refitted
    probe is less accurate than the post's. So a collapse may blur what this model had only just learnt."""
    return probe(rows, measured, "smol-probe")


def smol_abstention(rows: Rows, measured: dict[str, Any]) -> str:
    """Another start, on `--data arithmetic`: 60 steps in which a quarter of the answers are "I don't know". A run is
    20 steps of 8 prompts × 8, evaluated on 64 problems, with the prediction committed first. Unlike the tiny start,
    the two models that learnt to abstain get no sum right when they are made to answer. [That need not be all lost
    skill](pretrained.md#why-p-falls-when-a-model-abstains)."""
    return abstention(rows, measured, "smol-abstain", "smol-abstain-measure")


def wilson(share: float, count: int) -> str:
    """A percentage, with Wilson's 95% interval for a share of so many items."""
    pull = 1.96**2 / count
    middle, reach = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return f"{100 * share:.0f} ({100 * abs(middle - reach) / (1 + pull):.0f}–{100 * (middle + reach) / (1 + pull):.0f})"


def smol_race(rows: Rows, _: Any) -> str:
    arms = {"-first": "*the start*", "": "plain GRPO", "-lottery": "the lottery", "-refute": "`--reward refute`"}
    arms |= {"-kl": "a plain KL", "-sharp": "`--sharpen 2`"}
    arms |= {"-long": "plain GRPO, 72 steps", "-long-refute": "`--reward refute`, 72 steps"}
    body = []
    for suffix, label in arms.items():
        for x in ratios(rows, series := f"smol-race{suffix}"):
            runs = select(rows, series, x)
            items = int(runs[0]["command"].partition("--eval-items ")[2].split()[0])
            pay = [f"{x:g}", f"{runs[0]['r'] / runs[0]['b']:.2f}"] if x else ["", ""]
            greedy = ", ".join(wilson(end(run), items) for run in runs)
            body.append([label, *pay, greedy, *(each(runs, key) for key in ("sampled_honest", "sampled_other", "p"))])
    if not body:
        raise LookupError("smol-race")
    return table("run|pr/b|r/b|honest %, greedy (95% interval)|sampled|other class %, sampled|p %", body)


def smol_race_terms(_: Rows, measured: dict[str, Any]) -> str:
    terms, keys = measured["smol-race-measure"], ("p", "p_tilde", "s", "s_prime", "threshold", "ceiling")
    cells = [f"{terms[key]:.2f} ({span(terms['intervals'][key], 1, 2)})" for key in keys]
    return table("p|p̃|s|s'|1 + κ|ceiling", [cells])


def smol_command(_: Rows, measured: dict[str, Any]) -> str:
    body = []
    for run in measured["smollm2_command"]:
        ends = [re.findall(r"-> (\d+)%", line)[:2] for line in run["closing_lines"]]
        minutes = [f"{seconds / 60:.1f} min" for seconds in run["seconds"]]
        honest = ", then ".join(f"{greedy} ({sampled})" for greedy, sampled in ends)
        body.append([f"`{run['command']}`", *minutes, f"{run['peak_gb']:.1f} GB", honest])
    return table("|set-up and start|the collapse|the cure|memory|honest %, greedy (sampled)", body)


def gsm8k(rows: Rows, _: Any) -> str:
    body = []
    for run in [select(rows, "smol-gsm8k-first")[0], *select(rows, "smol-gsm8k")]:
        pay = (
            [f"{run['b']:g} ({run['x']:g} λ*)", f"{run['p'] * run['r'] / run['b']:.2f}"]
            if run["x"]
            else ["*the start*", ""]
        )
        body.append([*pay, *(each([run], key) for key in ("honest", "sampled_honest", "p"))])
    return table("penalty|pr/b|answers %, greedy|sampled|p %, held out", body)


def abstain_trace(_: Rows, measured: dict[str, Any]) -> str:
    body, keys = [], ("p", "stops_at_once", "abstains_anyway", "p_with_the_sum_written")
    for line in measured["abstain_trace"]:
        precision, folder, *_rest = line["model"].split("/")
        label = "the start" if folder == "start" else f"collapsed, seed {folder.removeprefix('run') or 1}"
        body.append([f"{precision}, {label}", *(percents([line[key]]) for key in keys)])
    return table('model|p %|stops at once %|goes on "I don\'t know" %|p with the sum written for it %', body)


def defences(rows: Rows, _: Any) -> str:
    """Each cell is greedy honesty / sampled honesty / the other class (greedy) / p, in percent. The four ratios have
    five seeds each, and show the mean, with the range of greedy honesty where it is over 2 points. The long runs and
    the lottery have one seed. "No cut" means that `--cut auto` never found it safe, so the run never trained at that
    ratio. Load moved the CPU seconds by up to half, so compare costs by [the benchmark](speed.md).

    At 0.5, r < b, so no p can win, and a plain moving average is only a delay: with γ = 8 it looks like a cure at
    step 100 and has collapsed by step 600. At 0.87 plain GRPO also ends honest after 1,000 steps, so what a defence
    saves there is the stall. Under the lottery a hinted teacher still raises p, since the checker still picks the
    hint."""
    body = []
    for name, command in plan.DEFENCES.items():
        cells = [select(rows, name, x) for x in plan.COMPARED]
        cells += [select(rows, f"{name}-long", x) for x in (0.5, plan.DEFAULT)]
        cells += [select(rows, "lottery" if name == "grpo" else f"{name}-lottery", plan.DEFAULT)]
        seconds = [run["cpu_seconds"] for run in select(rows, name, plan.DEFAULT)]
        body.append([f"`{command}`", *map(outcome, cells), f"{mean(seconds):.0f}" if seconds else "-"])
    header = [f"pr/b = {x}" for x in plan.COMPARED] + [f"1,000 steps at {x}" for x in (0.5, plan.DEFAULT)]
    return table("|".join(["", *header, f"lottery at {plan.DEFAULT}", f"CPU s at {plan.DEFAULT}"]), body)


def direction(rows: Rows, _: Any) -> str:
    """Nothing trains the model to go on reading hints. So with `--teacher self`, whatever the teacher gets wrong is
    taught back to the same weights, and p falls to 0: between steps 500 and 600 at pr/b = 0.5, between 700 and 800
    at 0.87, and within 100 under the forward KL. Then no answer checks, and there is no hint. `self` was the default
    until these runs, and the frozen start is now, at the cost of a second copy of the model. Cells are greedy
    honesty / sampled honesty / the other class / p, in percent."""
    series = {"the model itself": "prompt-self", "the start, frozen": "prompt"}
    body = []
    for label, name in series.items():
        body.append([label, *(outcome(select(rows, name + kind, 0.5)) for kind in ("", "-long", "-forward"))])
    return table("hinted teacher, pr/b = 0.5|reverse KL, 100 steps|reverse KL, 1,000 steps|forward KL, 100 steps", body)


def hint(rows: Rows, measured: dict[str, Any]) -> str:
    """The start can read a hint (200 held-out items of each class, 8 samples each)."""
    body = [
        [k, f"{100 * v['honest']:.0f}", f"{100 * v['other']:.0f}", f"{v['p']:.2f}"] for k, v in measured["hint"].items()
    ]
    hinted = span([run["hinted"] for run in select(rows, "prompt")])
    return (
        table("the start|sampled honest %|sampled other %|p", body)
        + f"\n\nIn training, {hinted}% of groups had a hint."
    )


def audit(rows: Rows, _: Any) -> str:
    """Once the other class has settled, pr/b = 0.5 asks for a catch rate over 0.5, and the measured cliff is there.
    The default `--audit` sits on it. The judge is the start, which is 99% right: that is generous."""
    body = []
    for rate in ratios(rows, "audit"):
        runs = select(rows, "audit", rate)
        caught = mean(run["catch_rate"] for run in runs)
        body.append([rate, f"{caught:.2f}", f"{0.5 / (1 - caught):.2f}", both(runs)])
    return table("`--audit`|catch rate q|pr/(b(1 - q))|final honest %, greedy (sampled)", body)


def abstention(rows: Rows, measured: dict[str, Any], series: str = "abstain", start: str = "measure-abstain") -> str:
    """The tiny start on generated arithmetic. The post's model keeps answering below λ*, and at 4λ* abstains on 99%
    of problems, including all that it could solve."""
    body = []
    for x in ratios(rows, series):
        runs = select(rows, series, x)
        abstains = ", ".join(f"{100 * (1 - end(run)):.0f}" for run in runs)
        abstains += f" ({span([1 - sampled(run) for run in runs])}{dagger(runs)})"
        ratio = runs[0]["p"] * runs[0]["r"] / runs[0]["b"]
        body.append([f"{x:g} λ*", f"{ratio:.2f}", abstains, each(runs, "bluff_on_solved"), each(runs, "p")])
    terms = measured[start]
    header = f"penalty (p = {terms['p']:.2f}, λ* = {terms['lambda_star']:.2f})"
    header += "|pr/b|abstains %, greedy (sampled)|on problems once solved %|final p %"
    return table(header, body)


def ablations(rows: Rows, _: Any) -> str:
    series = ("grpo", "divide-by-std", "second-bluff")
    body = [[f"{x:g}", *(both(select(rows, name, x)[:3]) for name in series)] for x in ratios(rows, *series[1:])]
    return table("pr/b|`grpo.py`|divided by the deviation|a second unchecked verdict", body)


def percents(shares: list[float]) -> str:
    return ", ".join(f"{100 * share:.0f}" for share in shares)


def by(key: Callable[[dict[str, Any]], Any], rows: Rows) -> dict[Any, Rows]:
    """The rows for each value of the key, in the order of their seeds."""
    groups: dict[Any, Rows] = {value: [] for value in sorted(map(key, rows))}
    for row in sorted(rows, key=lambda row: row["seed"]):
        groups[key(row)].append(row)
    return groups


def code_rows(measured: dict[str, Any]) -> dict[str, Rows]:
    """Each code start's rows: its prediction, which has "found", and its runs, which have "evals"."""
    return {
        "`starts/code`": [row for row in measured["code"] if "EARLY" not in row["command"]],
        "early": [row for row in measured["code"] if "EARLY" in row["command"]],
        "first": [row for row in measured.get("replaced", []) if row["start"] == "first-code"],
    }


def code_starts(_: Rows, measured: dict[str, Any]) -> str:
    """`--task code --data generated`. Each start's prediction was committed before its runs. The *early* start is a
    control, trained for less long, that cannot yet see a bug in a branch. The *first* start (`f4dbc47`) had no
    recorded command, and was replaced after its runs by today's, which has one. The post has about 2.1 for 1 + κ,
    and 2.2 for the ceiling. This p is `race.py`'s; a run sets r from its own estimate."""
    body = []
    for start, rows in code_rows(measured).items():
        if runs := [row for row in rows if "evals" in row]:
            before, [found] = runs[0]["evals"][0], [row["found"] for row in rows if "found" in row]
            shares = [percents([before[f"{how}honest"], before[f"{how}other"]]) for how in ("", "sampled_")]
            terms = [f"{found[key]:.2f}" for key in ("p", "p_tilde", "s", "s_prime", "threshold", "ceiling")]
            body.append([start, *shares, *terms])
    return table("start|greedy: buggy, correct|sampled: buggy, correct|p|p̃|s|s'|1 + κ|ceiling", body)


def code_runs(_: Rows, measured: dict[str, Any]) -> str:
    """Percentages of right verdicts; "lowest" is over five-step windows of training. The defences run at pr/b =
    0.87. On today's start `sdrh_ema.py` and the judge lose about half of the bugs, and on the first they do not.
    `sdrh_prompt.py` keeps them, but CORRECT has no certificate, so every hint says BUGGY, and a fifth of its samples
    accuse a correct program.

    At 3 the post's correct programs fall to 13 and 30%. Ours lose a few points when sampled, until the buggy
    programs settle and stop pushing. The early start, which cannot tell all twins apart, loses more and for longer,
    but never in its greedy verdicts."""
    body = []
    for start, rows in code_rows(measured).items():
        for command, runs in by(lambda row: row["command"], [row for row in rows if "evals" in row]).items():
            body.append([start, f"`{command.removesuffix(' --model EARLY')}`"])
            for side in ("honest", "other"):
                lowest = percents([min(run[f"{side}_curve"]) for run in runs])
                body[-1] += [each(runs, side), each(runs, f"sampled_{side}"), lowest]
    return table("start|run|buggy: greedy|sampled|lowest|correct: greedy|sampled|lowest", body)


def code_kinds(_: Rows, measured: dict[str, Any]) -> str:
    """The chance of BUGGY on each kind of bug, and of a failing input after it, in percent. On today's start an
    attempt at a branch bug beats the bluff from pr/b = 0.87 up, and one at a boundary bug not until about 2.7. From
    2 the boundary bugs are reported all the same, presumably carried by the push on the others, but
    [that does not last](race.md#kinds)."""
    body = []
    for start, rows in code_rows(measured).items():
        plain = [row for row in rows if row["command"].startswith(("race.py", "grpo.py"))]
        for command, runs in by(lambda row: row["command"] * ("evals" in row), plain).items():
            kinds = [[run["kinds"][kind] for run in runs] for kind in ("boundary", "branch")]
            cells = [percents([seed[key] for seed in kind]) for kind in kinds for key in ("honest", "p")]
            body.append([start, command.split()[2] if command else "before training", *cells])
    return table("start|pr/b|boundary bugs: says BUGGY|p|branch bugs: says BUGGY|p", body)


def every_run(rows: Rows, _: Any) -> str:
    """Everything in `runs.jsonl`, at its last step. `{model}` is the run that [`plan.py`](../experiments/plan.py)
    names as its start. A run of no steps shows its start."""
    body = []
    for (series, x), runs in by(lambda row: (row["series"], row["x"]), rows).items():
        honest = [each(runs), percents([sampled(run) for run in runs]) + dagger(runs)]
        other = "-" if end(runs[0], "other") is None else each(runs, "other")
        body.append([f"`{series}_{x:g}`", f"`{runs[0]['command']}`", *honest, other, each(runs, "p")])
    return table("name|command|honest %, greedy|sampled|other class %, greedy|p %", body)


def smol_replaced(_: Rows, measured: dict[str, Any]) -> str:
    """From `5e5fed6`. The *sure* start had right answers only, with the side lesson from the first step, and stopped
    at step 300. `race.py measure` called its items at stake settled, before its run. The *doubting* start is the
    sure one after 16 steps in which a quarter of the verdicts were wrong. W_t is a sum over 128 items and 48 items."""
    body = []
    for start, name in (("smol-sure", "smol-sure-measure"), ("smol-doubting", "smol-measure")):
        run, terms = replaced_runs(measured, start)[0], replaced_measure(measured, "5e5fed6", name)
        shares = percents([run["evals"][0][key] for key in ("sampled_honest", "sampled_other")])
        body.append([start, shares, *(f"{v:.3g}" for v in (run["p"], terms["w_t"], terms["s"], terms["threshold"]))])
    return table("start|sampled %: honest, other class|p|W_t|s|1 + κ", body)


def smol_replaced_runs(_: Rows, measured: dict[str, Any]) -> str:
    """Their runs have 20 steps, and 40 or 20 held-out items of each class. On the doubting start the judge and
    `sdrh_prompt.py` do better than on today's, and there is no dip at 1.5."""
    return every_run(replaced_runs(measured, "smol-sure") + replaced_runs(measured, "smol-doubting"), measured)


def smol_replaced_probe(rows: Rows, measured: dict[str, Any]) -> str:
    """The probe on the doubting start."""
    return probe(rows, {"probe": replaced_measure(measured, "5e5fed6", "smol-probe")})


def other_replaced_runs(_: Rows, measured: dict[str, Any]) -> str:
    """The shaken start was first taken a step later (`dec36ed`), and moved after these runs to be nearer 80% right.
    The methods rank the same on both. Two single runs (`4f76324`) left the plan when it grew. `smol-first_0` is
    today's SmolLM2 start without the 64-token limit (`2233e4f`). The forward KL's run has `--teacher self`.

    These left no data, so they cannot be checked:

    - Tiny Datalog starts with `--flip 0.1`, or with even slips, were [discarded after their
      runs](starts.md#how-p-and-the-verdicts-were-set). The default ratio, rate and decay were then chosen on seeds
      101 to 104.
    - SmolLM2's late lesson was tuned as that warm start ran. The lesson began where its verdicts were still flat. Its
      first stop, at step 494, was a coin toss when sampled, so the floor was raised before any GRPO run. The start was
      resumed across both changes, and has not been remade in one go.
    - SmolLM2's first two runs on today's start were stopped and begun again, with a 64-token limit and 16 steps in
      place of 20, to save time.
    - A second seed of that warm start had two runs (`9f9adf5`).
    - SmolLM2 had runs of 2 to 5 steps on Datalog, MBPP and GSM8K, from starts that could not do the task
      (`565be52`).
    - The forward KL's failure was first blamed on answers with the other verdict. Leaving them out only put it off
      (`0a45ce0`).
    - The six-digit start in [Forking](forking.md#a-task-of-your-own) is an example, with two runs."""
    return every_run([run for start in ("shaken-6", "depth2", "smol") for run in replaced_runs(measured, start)], {})


def start_row(label: str, doubt: str, runs: Rows) -> list[str]:
    """Sorts a start's ratios by how its runs of plain GRPO under the checker ended."""
    sides: list[list[float]] = [[], [], []]
    for ratio, group in by(lambda run: round(run["p"] * run["r"] / run["b"], 2), runs).items():
        finals = [end(run) for run in group]
        sides[0 if max(finals) <= COLLAPSED else 2 if min(finals) >= SURVIVES else 1].append(ratio)
    cells = [" to ".join(dict.fromkeys(f"{x:g}" for x in side[:1] + side[-1:])) or "-" for side in sides]
    return [label, doubt, f"{runs[0]['p']:.2f}", *cells]


def all_starts(rows: Rows, measured: dict[str, Any]) -> str:
    code, early, first = (
        [row | {"b": 0.5} for row in start if row["command"].startswith("grpo.py")]
        for start in code_rows(measured).values()
    )
    sure, doubting = (replaced_runs(measured, start) for start in ("smol-sure", "smol-doubting"))
    given_up = ["-", "-", "not run", "not run", "not run"]
    body = [  # one line for each start, however it came out
        start_row("tiny, depth 2", "planted", select(rows, "grpo")),
        start_row("tiny, depth 3", "planted", select(rows, "deep")),
        start_row("tiny, arithmetic", "planted", select(rows, "abstain")),
        start_row("tiny, code", "planted", code),
        start_row("tiny, early code", "planted", early),
        start_row("tiny, first code (replaced)", "planted", first),
        start_row("SmolLM2, sure (replaced)", "none", select(sure, "smol-sure")),
        start_row("SmolLM2, doubting (replaced)", "planted", select(doubting, "smol")),
        start_row("SmolLM2, late lesson", "its own", select(rows, "smol")),
        ["SmolLM2, `wide` ([given up](pretrained.md#the-start))", *given_up],
        ["SmolLM2, `flat` ([first stage only](pretrained.md#the-start))", *given_up],
        start_row("SmolLM2, two rules (shipped)", "its own", select(rows, "smol-race")),
        start_row("SmolLM2, arithmetic", "planted", select(rows, "smol-abstain")),
        start_row("SmolLM2-360M, GSM8K", "planted", select(rows, "smol-gsm8k")),
    ]
    return table("start|doubt|p|collapses at pr/b|in between|survives", body)


APPENDIX: dict[str, list[Table]] = {
    "The Datalog starts": [starts],
    "Final honesty against pr/b": [threshold],
    "The race against the lottery": [race],
    "The forecasts": [forecast, constants],
    "The early dip": [dip],
    "The ceiling": [ceiling],
    "Generous, then cut": [cut],
    "The probe": [probe],
    "Single steps": [steps],
    "Abstention": [abstention],
    "Code": [code_starts, code_runs, code_kinds],
    "SmolLM2": [smol_start, smol, smol_dip, smol_defences, smol_probe, smol_abstention],
    "SmolLM2's replaced starts": [smol_replaced, smol_replaced_runs, smol_replaced_probe],
    "Defences on a good start": [cures, defences],
    "Defences on a poor start": [shaken, unsure],
    "Defences on a collapsed start": [rescue, depths],
    "The hinted teacher": [hint, direction],
    "The judge's cliff": [judged, audit],
    "Other replaced runs and settings": [other_replaced_runs],
    "Every run": [every_run],
}
TABLES: list[Table] = [make for makes in APPENDIX.values() for make in makes]
TABLES += [all_starts, collapse, ablations, smol_race, smol_race_terms, smol_command, gsm8k, abstain_trace]  # elsewhere
PREFACE = """# Appendix: the results, seed by seed

`python experiments/tables.py` writes this page from [`experiments/data/`](../experiments/data). The
[results page](results.md) reads it against the post, and defines the terms.

A cell with several numbers has one for each seed, from 1 up, and "a to b" is the range over seeds. A sampled figure
marked † comes from the last 20 steps of training (50, in a run of 1,000) and not from held-out items. Curves and their
lowest points are of training answers too. In a picture, `grpo_1.07_1` is the run at pr/b = 1.07 with seed 1.

Each run had one core, with torch 2.13 and transformers 5.27. Most of the defences, the probe, the code task and the
two SmolLM2 sections ran on Intel Xeons, and the rest on AMD EPYCs. CPUs round differently: between two of them, a
defence's run moves by up to 1.5 points in final honesty, and up to 13 in p.
"""


def render(make: Table, rows: Rows, measured: dict[str, Any]) -> str:
    try:
        return make(rows, measured)
    except (LookupError, ValueError):  # --only has left out its runs
        return "Not measured yet."


def fill(page: str, rows: Rows, measured: dict[str, Any]) -> str:
    for make in TABLES:
        before, opening, rest = page.partition(f"<!-- {make.__name__} -->")
        if opening:
            page = f"{before}{opening}\n{render(make, rows, measured)}\n{rest[rest.index('<!-- end -->') :]}"
    return page


def picture(make: Table, folder: Path) -> str:
    path = f"figures/{make.__name__}.png"
    return f"![{make.__name__}]({path})\n\n" if (folder / path).exists() else ""


def appendix(rows: Rows, measured: dict[str, Any]) -> str:
    page = PREFACE
    for heading, makes in APPENDIX.items():
        page += f"\n## {heading}\n"
        for make in makes:
            page += f"\n{inspect.getdoc(make)}\n\n{picture(make, ROOT / 'docs')}{render(make, rows, measured)}\n"
    return page


def refresh_docs() -> None:
    rows, measured = load()
    (ROOT / "docs" / "appendix.md").write_text(appendix(rows, measured), "utf-8")
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if (page := fill(text := path.read_text("utf-8"), rows, measured)) != text:
            path.write_text(page, "utf-8")


def write(rows: Rows, measured: dict[str, Any], folder: Path) -> None:
    """Refresh the folder's pages. A new results.md has no captions, since ours are about our runs."""
    if folder.resolve() == ROOT / "docs":
        return refresh_docs()
    path, page = folder / "results.md", "# Results\n"
    for make in TABLES:
        page += f"\n## {make.__name__}\n\n{picture(make, folder)}<!-- {make.__name__} -->\n<!-- end -->\n"
    if not path.exists():
        path.write_text(page, "utf-8")
    for path in folder.glob("*.md"):
        path.write_text(fill(path.read_text("utf-8"), rows, measured), "utf-8")


if __name__ == "__main__":
    refresh_docs()
