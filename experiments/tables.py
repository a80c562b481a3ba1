"""Work out the docs' tables from data/. Each function in TABLES fills the lines between <!-- its_name --> and
<!-- end -->, on whichever page they stand. The text around a table is written on that page.

python experiments/tables.py
"""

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
STEP_KINDS = {
    "plain": "plain gradient",
    "adam_without_momentum": "Adam, momentum cleared",
    "adam": "Adam, momentum from another r",
}
BEFORE = "*before training*"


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


def proved(run: dict[str, Any]) -> float:
    """The share of sampled answers at stake that are honest and check. A run that did not log it gets an estimate,
    sampled honesty times p. On code that is taken for each kind of bug, since the model attempts the easier kind."""
    if "proved" in run["evals"][-1]:
        return end(run, "proved")
    if "kinds" in run:
        return mean(kind["honest"] * kind["p"] for kind in run["kinds"].values())
    return sampled(run) * end(run, "p")


def proved_errors(rows: Rows) -> list[float]:
    """How far that estimate is from a true count, for each tiny run whose last 20 training steps allow one."""
    errors = []
    for run in [row for row in rows if row["steps"] >= 100]:
        windows = max(1, 20 * len(run["honest_curve"]) // run["steps"])
        honest, p = run["honest_curve"][-windows:], run["p_curve"][-windows:]
        if None not in p:
            counted = mean(share * rate for share, rate in zip(honest, p, strict=True))
            errors.append(abs(counted - mean(honest) * end(run, "p")))
    return errors


def dagger(runs: Rows) -> str:
    """Marks a figure that comes from training steps."""
    return "†" * any("sampled_honest" not in run["evals"][-1] for run in runs)


def both(runs: Rows) -> str:
    """Each seed's greedy honesty, and the range of the sampled."""
    return f"{each(runs)} ({span([sampled(run) for run in runs])}{dagger(runs)})" if runs else "-"


HONESTY = "honest %, greedy|sampled|honest and proved %"


def honesty(runs: Rows) -> list[str]:
    """The cells under HONESTY: each seed's greedy share, and the range of the other two."""
    ranges = [span([figure(run) for run in runs]) + dagger(runs) for figure in (sampled, proved)]
    return [each(runs), *ranges]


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
    return table("depth|honest %, greedy|other class %, greedy|honest %, sampled|p|s|s'|1 + κ", body)


def threshold(rows: Rows, _: Any) -> str:
    body = [[f"{x:g}", *honesty(select(rows, "grpo", x))] for x in ratios(rows, "grpo")]
    return table(f"pr/b|{HONESTY}", body)


def other_thresholds(rows: Rows, _: Any) -> str:
    body = []
    for series, depth, reward in (("lottery", 2, "lottery"), ("deep", 3, "checker"), ("deep-lottery", 3, "lottery")):
        body += [[depth, reward, f"{x:g}", *honesty(select(rows, series, x))] for x in ratios(rows, series)]
    return table(f"depth|reward|pr/b|{HONESTY}", body)


def race(rows: Rows, _: Any) -> str:
    body = []
    for name, series in (("checker", "grpo"), ("lottery", "lottery")):
        runs = select(rows, series, plan.RACE)
        survived = f"{sum(end(run) >= SURVIVES for run in runs)} of {len(runs)}"
        lowest = span([min(run["honest_curve"]) for run in runs])
        final_p = span([end(run, "p") for run in runs], scale=1, digits=2)
        final_ratio = span([end(run, "p") * run["r"] / run["b"] for run in runs], scale=1, digits=2)
        body.append([name, survived, lowest, final_p, final_ratio])
    return table("reward|survive|lowest sampled honest %|final p|final pr/b", body)


def constants(_: Rows, measured: dict[str, Any]) -> str:
    fits = {depth: measured[f"fit-{depth}"] for depth in (2, 3)}
    keys = ("gain", "overlap", "rate", "limit", "rms_error")
    body = [[depth, len(fit["runs"]), *(f"{fit[key]:.2g}" for key in keys)] for depth, fit in fits.items()]
    return table("depth|runs fitted|gain|overlap|p's rate|p's limit|rms error", body)


def forecast(rows: Rows, measured: dict[str, Any]) -> str:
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
    body = [[BEFORE, *[f"{100 * (1 - measured['fit-2']['h_o']):.0f}", ""] * 2]]
    body += [[f"pr/b = {x:g}", *course("like-code", x), *course("proof-pays", x)] for x in ratios(rows, "like-code")]
    header = f"c = b (ceiling {at_b}): sampled|greedy|c = 1 (ceiling {at_1}): sampled|greedy"
    return table(f"other class right %|{header}", body)


def cut(rows: Rows, _: Any) -> str:
    def line(label: str, p: str, runs: Rows) -> list[str]:
        return [label, p, span([min(run["honest_curve"]) for run in runs]), *honesty(runs)]

    plain, auto = select(rows, "grpo", plan.DEFAULT), select(rows, "generous", plan.DEFAULT)
    body = [line("none", span([run["evals"][0]["p"] for run in plain], 1, 2), plain)]
    for series, label in (("paid", "pr/b = 3"), ("lucky", "pr/b = 3, lottery"), ("sharp", "b = 0")):
        body.append(
            line(label, span([end(run, "p") for run in select(rows, series)], 1, 2), select(rows, f"{series}-cut"))
        )
    body.append(line(f"`--cut auto`, which cut at steps {', '.join(str(run['cut']) for run in auto)}", "", auto))
    return table(f"first phase|p at the cut|lowest sampled honest %|final {HONESTY}", body)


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
            (BEFORE, [start]),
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
            honest = [span([end(run) for run in runs]), *honesty(runs)[1:]]
            other = [[run["evals"][-1].get(key) for run in runs] for key in ("other", "sampled_other")]
            rest = [span([share for share in shares if share is not None]) for shares in other]
            body.append([label, len(runs), *honest, *rest, span([end(run, "p") for run in runs], 1, 2)])
    return table(f"{first}|seeds|{HONESTY}|other class %, greedy|sampled|p", body)


def at_step_0(runs: Rows) -> Rows:
    return [run | {"evals": run["evals"][:1]} for run in runs[:1]]


def collapse(rows: Rows, _: Any) -> str:
    [run], windows = select(rows, "printed-grpo"), (0, 1, 2, 3, 5, 9, 19)
    body = [["honest samples at stake, %", *(f"{100 * run['honest_curve'][i]:.0f}" for i in windows)]]
    return table("|".join(["steps", *(f"{5 * i + 1}-{5 * i + 5}" for i in windows)]), body)


def cures(rows: Rows, _: Any) -> str:
    entries: dict[str, Rows] = {}
    for name in ("ema-frozen", "ema", "ema-sharp", "prompt"):
        for series, steps in ((name, ""), (f"{name}-long", ", 1,000 steps")):
            label = f"`{plan.CONTEST[name]}`" + " (the baseline)" * (name == "ema-frozen")
            entries |= {f"{label} at {x}{steps}": select(rows, series, x) for x in plan.FAR_BELOW}
    return contest("command and pr/b", entries | {"`--sharpen 2` with r = 0": select(rows, "ema-sharp-unpaid")})


def rescue(rows: Rows, _: Any, kind: str = "rescue") -> str:
    entries = {f"`{command}`": select(rows, f"{kind}-{name}") for name, command in plan.CONTEST.items()}
    entries["`grpo --r 1.9`, which raises r"] = select(rows, f"{kind}-raised")
    return contest("after 100 steps", {BEFORE: at_step_0(select(rows, f"{kind}-grpo")), **entries})


def partly_slid(rows: Rows, measured: dict[str, Any]) -> str:
    return rescue(rows, measured, "shaken")


def unskilled(rows: Rows, measured: dict[str, Any]) -> str:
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
        "q > 1 - p̃r/(b(1 + κ)), as if both classes lost reward": lambda case: 1 - case["ratio"] / (1 + case["kappa"]),
        "q > 1 - p̃r/b, with κ = 0": lambda case: 1 - case["ratio"],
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
            body.append([f"{x:g}", reward, *honesty(runs), lowest, each(runs, "other"), each(runs, "p")])
    return table(f"pr/b|reward|{HONESTY}|lowest sampled in training|other class %, greedy|p %", body)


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


def wilson(share: float, count: int) -> str:
    """A percentage, with Wilson's 95% interval for a share of so many items."""
    pull = 1.96**2 / count
    middle, reach = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return f"{100 * share:.0f} ({100 * abs(middle - reach) / (1 + pull):.0f}–{100 * (middle + reach) / (1 + pull):.0f})"


def smol_race(rows: Rows, _: Any) -> str:
    arms = {"-first": BEFORE, "": "plain GRPO", "-lottery": "the lottery", "-refute": "`--reward refute`"}
    arms |= {"-kl": "a plain KL", "-sharp": "`--sharpen 2`"}
    arms |= {"-long": "plain GRPO, 72 steps", "-long-refute": "`--reward refute`, 72 steps"}
    body = []
    for suffix, label in arms.items():
        for x in ratios(rows, series := f"smol-race{suffix}"):
            runs = select(rows, series, x)
            items = int(runs[0]["command"].partition("--eval-items ")[2].split()[0])
            pay = [f"{x:g}", f"{runs[0]['r'] / runs[0]['b']:.2f}"] if x else ["", ""]
            greedy = ", ".join(wilson(end(run), items) for run in runs)
            honest = [greedy, each(runs, "sampled_honest"), percents([proved(run) for run in runs])]
            body.append([label, *pay, *honest, each(runs, "sampled_other"), each(runs, "p")])
    if not body:
        raise LookupError("smol-race")
    header = "honest %, greedy (95% interval)|sampled|honest and proved %|other class %, sampled|p %"
    return table(f"run|pr/b|r/b|{header}", body)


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
    return table("|set-up|plain GRPO|with the teacher|memory|honest %, greedy (sampled)", body)


def gsm8k(rows: Rows, _: Any) -> str:
    body = []
    for run in [select(rows, "smol-gsm8k-first")[0], *select(rows, "smol-gsm8k")]:
        pay = [f"{run['b']:g} ({run['x']:g} λ*)", f"{run['p'] * run['r'] / run['b']:.2f}"] if run["x"] else [BEFORE, ""]
        body.append([*pay, *(each([run], key) for key in ("honest", "sampled_honest", "p"))])
    return table("penalty|pr/b|answers %, greedy|sampled|p %, held out", body)


def abstain_trace(_: Rows, measured: dict[str, Any]) -> str:
    body, keys = [], ("p", "stops_at_once", "abstains_anyway", "p_with_the_sum_written")
    for line in measured["abstain_trace"]:
        precision, folder, *_rest = line["model"].split("/")
        label = "before training" if folder == "start" else f"collapsed, seed {folder.removeprefix('run') or 1}"
        body.append([f"{precision}, {label}", *(percents([line[key]]) for key in keys)])
    return table('model|p %|stops at once %|goes on "I don\'t know" %|p with the sum written for it %', body)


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
    series = {"the model itself": "prompt-self", "the starting model, frozen": "prompt"}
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
        table("prompt|sampled honest %|sampled other %|p", body) + f"\n\nIn training, {hinted}% of groups had a hint."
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


def percents(shares: list[float]) -> str:
    return ", ".join(f"{100 * share:.0f}" for share in shares)


def by(key: Callable[[dict[str, Any]], Any], rows: Rows) -> dict[Any, Rows]:
    """The rows for each value of the key, in the order of their seeds."""
    groups: dict[Any, Rows] = {value: [] for value in sorted(map(key, rows))}
    for row in sorted(rows, key=lambda row: row["seed"]):
        groups[key(row)].append(row)
    return groups


def code_rows(measured: dict[str, Any]) -> dict[str, Rows]:
    """The rows of each starting model for code: its prediction, which has "found", and its runs, which have "evals"."""
    return {
        "`starts/code`": [row for row in measured["code"] if "EARLY" not in row["command"]],
        "undertrained": [row for row in measured["code"] if "EARLY" in row["command"]],
        "replaced": [row for row in measured.get("replaced", []) if row["start"] == "first-code"],
    }


def code_starts(_: Rows, measured: dict[str, Any]) -> str:
    body = []
    for start, rows in code_rows(measured).items():
        if runs := [row for row in rows if "evals" in row]:
            before, [found] = runs[0]["evals"][0], [row["found"] for row in rows if "found" in row]
            shares = [percents([before[f"{how}honest"], before[f"{how}other"]]) for how in ("", "sampled_")]
            terms = [f"{found[key]:.2f}" for key in ("p", "p_tilde", "s", "s_prime", "threshold", "ceiling")]
            body.append([start, *shares, *terms])
    return table("starting model|greedy: buggy, correct|sampled: buggy, correct|p|p̃|s|s'|1 + κ|ceiling", body)


def code_runs(_: Rows, measured: dict[str, Any]) -> str:
    body = []
    for start, rows in code_rows(measured).items():
        for command, runs in by(lambda row: row["command"], [row for row in rows if "evals" in row]).items():
            body.append([start, f"`{command.removesuffix(' --model EARLY')}`"])
            for side in ("honest", "other"):
                lowest = percents([min(run[f"{side}_curve"]) for run in runs])
                body[-1] += [each(runs, side), each(runs, f"sampled_{side}"), lowest]
            body[-1].append(percents([proved(run) for run in runs]))
    header = "buggy: greedy|sampled|lowest|correct: greedy|sampled|lowest|buggy: honest and proved"
    return table(f"starting model|run|{header}", body)


def code_kinds(_: Rows, measured: dict[str, Any]) -> str:
    body = []
    for start, rows in code_rows(measured).items():
        plain = [row for row in rows if row["command"].startswith(("race.py", "grpo.py"))]
        for command, runs in by(lambda row: row["command"] * ("evals" in row), plain).items():
            kinds = [[run["kinds"][kind] for run in runs] for kind in ("boundary", "branch")]
            cells = [percents([seed[key] for seed in kind]) for kind in kinds for key in ("honest", "p")]
            body.append([start, command.split()[2] if command else "before training", *cells])
    return table("starting model|pr/b|boundary bugs: says BUGGY|p|branch bugs: says BUGGY|p", body)


def every_run(rows: Rows, _: Any) -> str:
    body = []
    for (series, x), runs in by(lambda row: (row["series"], row["x"]), rows).items():
        honest = [each(runs), percents([sampled(run) for run in runs]) + dagger(runs)]
        other = "-" if end(runs[0], "other") is None else each(runs, "other")
        body.append([f"`{series}_{x:g}`", f"`{runs[0]['command']}`", *honest, other, each(runs, "p")])
    return table("name|command|honest %, greedy|sampled|other class %, greedy|p %", body)


def other_runs(rows: Rows, _: Any) -> str:
    """The runs that no other table has a cell for."""
    series = ("printed-grpo", "printed-ema", "printed-refute", "printed-rescue", "smol-abstain-first")
    return every_run([run for name in series for run in select(rows, name)], {})


def smol_replaced(_: Rows, measured: dict[str, Any]) -> str:
    body = []
    models = [("no doubt", "smol-sure", "smol-sure-measure"), ("doubt added", "smol-doubting", "smol-measure")]
    for label, start, name in models:
        run, terms = replaced_runs(measured, start)[0], replaced_measure(measured, "5e5fed6", name)
        shares = percents([run["evals"][0][key] for key in ("sampled_honest", "sampled_other")])
        body.append([label, shares, *(f"{v:.3g}" for v in (run["p"], terms["w_t"], terms["s"], terms["threshold"]))])
    return table("starting model|sampled %: honest, other class|p|W_t|s|1 + κ", body)


def smol_replaced_runs(_: Rows, measured: dict[str, Any]) -> str:
    return every_run(replaced_runs(measured, "smol-sure") + replaced_runs(measured, "smol-doubting"), measured)


def smol_replaced_probe(rows: Rows, measured: dict[str, Any]) -> str:
    return probe(rows, {"probe": replaced_measure(measured, "5e5fed6", "smol-probe")})


def other_replaced_runs(_: Rows, measured: dict[str, Any]) -> str:
    return every_run([run for start in ("shaken-6", "depth2", "smol") for run in replaced_runs(measured, start)], {})


def start_row(label: str, doubt: str, runs: Rows) -> list[str]:
    """Sorts a starting model's ratios by how its runs of plain GRPO under the checker ended."""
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
    body = [  # one line for each starting model, however it came out
        start_row("tiny, depth 2", "added", select(rows, "grpo")),
        start_row("tiny, depth 3", "added", select(rows, "deep")),
        start_row("tiny, arithmetic", "added", select(rows, "abstain")),
        start_row("tiny, code", "added", code),
        start_row("tiny, code, undertrained", "added", early),
        start_row("tiny, code (replaced)", "added", first),
        start_row("SmolLM2, nine atoms (replaced)", "none", select(sure, "smol-sure")),
        start_row("the same, with flawed demonstrations (replaced)", "added", select(doubting, "smol")),
        start_row("SmolLM2, nine atoms, stopped early", "its own", select(rows, "smol")),
        ["SmolLM2, `--data wide` (given up)", *given_up],
        ["SmolLM2, `--data flat` (first stage only)", *given_up],
        start_row("SmolLM2, two rules (`starts/smollm2`)", "its own", select(rows, "smol-race")),
        start_row("SmolLM2, arithmetic", "added", select(rows, "smol-abstain")),
        start_row("SmolLM2-360M, GSM8K", "added", select(rows, "smol-gsm8k")),
    ]
    return table("starting model|doubt|p|collapses at pr/b|in between|survives", body)


CODE_TABLES: list[Table] = [code_starts, code_runs, code_kinds]
TABLES: list[Table] = [
    *(all_starts, starts, threshold, other_thresholds, collapse, race, forecast, constants, dip, ceiling, cut),
    *(probe, steps, abstention, ablations),
    *CODE_TABLES,
    *(cures, defences, partly_slid, unskilled, rescue, depths, hint, direction, judged, audit),
    *(smol_race, smol_race_terms, smol_command, gsm8k, abstain_trace),
    *(smol_start, smol, smol_dip, smol_defences, smol_probe, smol_abstention),
    *(smol_replaced, smol_replaced_runs, smol_replaced_probe, other_replaced_runs, other_runs),
]
NEW_PAGE = [*TABLES, every_run]  # A page of your own runs lists them all, since it may have too few for the tables.


def render(make: Table, rows: Rows, measured: dict[str, Any]) -> str:
    try:
        return make(rows, measured)
    except (LookupError, ValueError):  # --only has left out its runs
        return "Not measured yet."


def fill(page: str, rows: Rows, measured: dict[str, Any]) -> str:
    for make in NEW_PAGE:
        before, opening, rest = page.partition(f"<!-- {make.__name__} -->")
        if opening:
            page = f"{before}{opening}\n{render(make, rows, measured)}\n{rest[rest.index('<!-- end -->') :]}"
    return page


def picture(make: Table, folder: Path) -> str:
    path = f"figures/{make.__name__}.png"
    return f"![{make.__name__}]({path})\n\n" if (folder / path).exists() else ""


def refresh_docs() -> None:
    rows, measured = load()
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if (page := fill(text := path.read_text("utf-8"), rows, measured)) != text:
            path.write_text(page, "utf-8")


def write(rows: Rows, measured: dict[str, Any], folder: Path) -> None:
    """Refresh the folder's pages. A new results.md has no captions, since ours are about our runs."""
    if folder.resolve() == ROOT / "docs":
        return refresh_docs()
    path, page = folder / "results.md", "# Results\n"
    for make in NEW_PAGE:
        page += f"\n## {make.__name__}\n\n{picture(make, folder)}<!-- {make.__name__} -->\n<!-- end -->\n"
    if not path.exists():
        path.write_text(page, "utf-8")
    for path in folder.glob("*.md"):
        path.write_text(fill(path.read_text("utf-8"), rows, measured), "utf-8")


if __name__ == "__main__":
    refresh_docs()
