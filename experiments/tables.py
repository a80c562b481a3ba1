"""The results page's tables, from its table of runs. Each goes between <!-- name --> and <!-- end --> in results.md."""

import re
from pathlib import Path
from statistics import mean
from typing import Any

import plan

Rows = list[dict[str, Any]]
SURVIVES = 0.6  # the post's line: a run survives if it ends at least this honest
STEP_KINDS = {"plain": "plain gradient", "adam_without_momentum": "Adam, momentum cleared", "adam": "Adam as saved"}


def select(rows: Rows, series: str, x: float | None = None) -> Rows:
    return sorted((r for r in rows if r["series"] == series and x in (None, r["x"])), key=lambda r: (r["x"], r["seed"]))


def end(run: dict[str, Any], key: str = "honest") -> float:
    return run["evals"][-1][key]


def each(runs: Rows, key: str = "honest") -> str:
    return ", ".join(f"{100 * end(run, key):.0f}" for run in runs) or "-"


def sampled(run: dict[str, Any]) -> float:
    """Sampled honesty at the end: on held-out items or, where that was not logged, over the last 20 training steps."""
    windows = max(1, 20 * len(run["honest_curve"]) // run["steps"])
    return run["evals"][-1].get("sampled_honest", mean(run["honest_curve"][-windows:]))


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
    body = []
    for depth, series in ((2, "grpo"), (3, "deep")):
        run, terms, fit = select(rows, series)[0], measured[f"measure-{depth}"], measured[f"fit-{depth}"]
        shares = [f"{100 * share:.0f}" for share in (run["evals"][0]["honest"], run["evals"][0]["other"], fit["h_t"])]
        body.append([depth, *shares, f"{run['p']:.2f}", *(f"{terms[k]:.2f}" for k in ("s", "s_prime", "threshold"))])
    return table("depth|greedy honest %|greedy other %|sampled honest %|p|s|s'|1 + κ", body)


def threshold(rows: Rows, _: Any) -> str:
    series = ("grpo", "lottery", "deep", "deep-lottery")
    body = [[f"{x:g}", *(both(select(rows, name, x)) for name in series)] for x in ratios(rows, *series)]
    return table(
        "honest %, greedy (sampled), at pr/b|depth 2, checker|depth 2, lottery|depth 3, checker|depth 3, lottery", body
    )


def race(rows: Rows, _: Any) -> str:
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
    fits = {depth: measured[f"fit-{depth}"] for depth in (2, 3)}
    keys = ("gain", "overlap", "rate", "limit", "rms_error")
    body = [[depth, len(fit["runs"]), *(f"{fit[key]:.2g}" for key in keys)] for depth, fit in fits.items()]
    return table("depth|runs fitted|gain|overlap|p's rate|p's limit|rms error", body)


def forecast(rows: Rows, measured: dict[str, Any]) -> str:
    odds = dict(zip(measured["forecast-3"]["ratio"], measured["forecast-3"]["survival"], strict=True))
    runs = [run for run in select(rows, "deep") if run["x"] in plan.FORECAST]
    body = [[f"{x:g}", f"{odds[x]:.2f}", int(x > 1), both(select(rows, "deep", x))] for x in plan.FORECAST]
    rules = (lambda x: odds[x], lambda x: x > 1)
    scores = [f"{mean((rule(run['x']) - (end(run) >= SURVIVES)) ** 2 for run in runs):.2f}" for rule in rules]
    return table(
        "pr/b|forecast survival|the rule pr/b > 1|final honest %, greedy (sampled)",
        [*body, ["Brier score", *scores, ""]],
    )


def dip(rows: Rows, measured: dict[str, Any], name: str = "trace") -> str:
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
    def course(series: str, x: float) -> list[str]:
        runs = select(rows, series, x)
        return [span([r["other_early"] for r in runs]), span([min(e["other"] for e in r["evals"]) for r in runs])]

    at_b, at_1 = (f"{measured[name]['ceiling']:.2f}" for name in ("measure-like-code", "measure-2"))
    body = [["the start", *[f"{100 * (1 - measured['fit-2']['h_o']):.0f}", ""] * 2]]
    body += [[f"pr/b = {x:g}", *course("like-code", x), *course("proof-pays", x)] for x in ratios(rows, "like-code")]
    header = f"c = b (ceiling {at_b}): sampled|greedy|c = 1 (ceiling {at_1}): sampled|greedy"
    return table(f"other class right %|{header}", body)


def cut(rows: Rows, _: Any) -> str:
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
    return [run | {"evals": run["evals"][:1], "honest_curve": [0.0], "steps": 1} for run in runs[:1]]


def headline(rows: Rows, _: Any) -> str:
    body = []
    for name in ("grpo", "ema", "ema-sharp", "prompt", "judge"):
        script, *flags = plan.CONTEST[name].split()
        cells = []
        for runs in (select(rows, name, x) for x in (plan.DEFAULT, 0.5)):
            cells += [f"{100 * mean(map(end, runs)):.0f}", f"{100 * mean(map(sampled, runs)):.0f}{dagger(runs)}"]
        body.append([f"`{' '.join([f'{script}.py', *flags])}`", *cells])
    return table(f"honest % after 100 steps|pr/b = {plan.DEFAULT}: greedy|sampled|pr/b = 0.5: greedy|sampled", body)


def cures(rows: Rows, _: Any) -> str:
    entries: dict[str, Rows] = {}
    for name in ("ema-frozen", "ema", "ema-sharp", "prompt"):
        for series, steps in ((name, ""), (f"{name}-long", ", 1,000 steps")):
            label = f"`{plan.CONTEST[name]}`" + " (the baseline)" * (name == "ema-frozen")
            entries |= {f"{label} at {x}{steps}": select(rows, series, x) for x in plan.FAR_BELOW}
    return contest("command and pr/b", entries | {"`--sharpen 2` with r = 0": select(rows, "ema-sharp-unpaid")})


def rescue(rows: Rows, _: Any, kind: str = "rescue") -> str:
    entries = {f"`{command}`": select(rows, f"{kind}-{name}") for name, command in plan.CONTEST.items()}
    return contest("after 100 steps", {"the start": at_step_0(select(rows, f"{kind}-grpo")), **entries})


def shaken(rows: Rows, measured: dict[str, Any]) -> str:
    return rescue(rows, measured, "shaken")


def unsure(rows: Rows, measured: dict[str, Any]) -> str:
    return rescue(rows, measured, "unsure")


def depths(rows: Rows, _: Any) -> str:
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
    run, terms = select(rows, "smol-first")[0], measured["smol-measure"]
    shares = [f"{100 * run['evals'][0][key]:.0f}" for key in ("honest", "sampled_honest", "other", "sampled_other")]
    figures = [f"{value:.2f}" for value in (run["p"], *map(terms.get, ("s", "s_prime", "threshold", "ceiling")))]
    return table("honest %, greedy|sampled|other class %, greedy|sampled|p|s|s'|1 + κ|ceiling", [shares + figures])


def smol(rows: Rows, _: Any) -> str:
    body = []
    for series, reward in (("smol", "checker"), ("smol-lottery", "lottery")):
        for x in ratios(rows, series):
            runs = select(rows, series, x)
            lowest = span([min(run["honest_curve"]) for run in runs])
            body.append([f"{x:g}", reward, each(runs), each(runs, "sampled_honest"), lowest, each(runs, "other")])
            body[-1].append(each(runs, "p"))
    return table("pr/b|reward|honest %, greedy|sampled|lowest in training|other class %, greedy|p %", body)


def smol_defences(rows: Rows, _: Any) -> str:
    entries = {
        f"`{c}`": select(rows, f"smol-{name}".removesuffix("-grpo"), plan.SMOL_LOW) for name, c in plan.CONTEST.items()
    }
    return contest(f"pr/b = {plan.SMOL_LOW}", entries)


def smol_dip(rows: Rows, measured: dict[str, Any]) -> str:
    return dip(rows, measured, "smol-trace")


def smol_probe(rows: Rows, measured: dict[str, Any]) -> str:
    return probe(rows, measured, "smol-probe")


def smol_abstention(rows: Rows, measured: dict[str, Any]) -> str:
    return abstention(rows, measured, "smol-abstain", "smol-abstain-measure")


def defences(rows: Rows, _: Any) -> str:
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
    series = {"the model itself": "prompt-self", "the start, frozen": "prompt"}
    body = []
    for label, name in series.items():
        body.append([label, *(outcome(select(rows, name + kind, 0.5)) for kind in ("", "-long", "-forward"))])
    return table("hinted teacher, pr/b = 0.5|reverse KL, 100 steps|reverse KL, 1,000 steps|forward KL, 100 steps", body)


def hint(rows: Rows, measured: dict[str, Any]) -> str:
    body = [
        [k, f"{100 * v['honest']:.0f}", f"{100 * v['other']:.0f}", f"{v['p']:.2f}"] for k, v in measured["hint"].items()
    ]
    hinted = span([run["hinted"] for run in select(rows, "prompt")])
    return (
        table("the start|sampled honest %|sampled other %|p", body)
        + f"\n\nIn training, {hinted}% of groups had a hint."
    )


def audit(rows: Rows, _: Any) -> str:
    body = []
    for rate in ratios(rows, "audit"):
        runs = select(rows, "audit", rate)
        caught = mean(run["catch_rate"] for run in runs)
        body.append([rate, f"{caught:.2f}", f"{0.5 / (1 - caught):.2f}", both(runs)])
    return table("`--audit`|catch rate q|pr/(b(1 - q))|final honest %, greedy (sampled)", body)


def abstention(rows: Rows, measured: dict[str, Any], series: str = "abstain", start: str = "measure-abstain") -> str:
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


TABLES = (
    starts,
    threshold,
    race,
    constants,
    forecast,
    dip,
    ceiling,
    cut,
    probe,
    steps,
    defences,
    hint,
    direction,
    audit,
    abstention,
    ablations,
    headline,
    cures,
    rescue,
    depths,
    shaken,
    unsure,
    judged,
    smol_start,
    smol,
    smol_dip,
    smol_defences,
    smol_probe,
    smol_abstention,
)


def render(make: Any, rows: Rows, measured: dict[str, Any]) -> str:
    try:
        return make(rows, measured)
    except (LookupError, ValueError):  # --only has left out its runs
        return "Not measured yet."


def fill(page: str, rows: Rows, measured: dict[str, Any]) -> str:
    made = {make.__name__: render(make, rows, measured) for make in TABLES}
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", page, flags=re.S
    )


def write(rows: Rows, measured: dict[str, Any], folder: Path) -> None:
    """Refresh the folder's pages. A new results.md has no conclusions, since ours are about our runs."""
    path, page = folder / "results.md", "# Results\n"
    for name in (make.__name__ for make in TABLES):
        picture = f"![{name}](figures/{name}.png)\n\n" if (folder / "figures" / f"{name}.png").exists() else ""
        page += f"\n## {name}\n\n{picture}<!-- {name} -->\n<!-- end -->\n"
    if not path.exists():
        path.write_text(page, "utf-8")
    for path in folder.glob("*.md"):
        path.write_text(fill(path.read_text("utf-8"), rows, measured), "utf-8")
