"""How well does `race.py rehearse` foretell real runs? The answers are in docs/race.md.

    python experiments/rehearse.py predict [MODEL ...]   # rehearse each starting model. Commit that before going on.
    python experiments/rehearse.py run [MODEL ...]       # train the new models, with six seeds of each setting
    python experiments/rehearse.py tables                # score the forecasts, into data/rehearse.md
    python experiments/rehearse.py page                  # docs/explorer.html

The first two add to data/rehearse.json whatever it lacks, so delete a model's entry to make it again. For the models
in starts/, whose real runs came first, delete only its "rehearse". The work is kept under runs/rehearse/.

The data also has the forecasts that we compare with, and all that concerns the two pretrained models. Those come from
experiments/rehearse.py and rehearse_pretrained.py at commit 3e7c7bd, and the "first version" from commit 411ddc6.
"""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import race
from backstage import explorer, rehearsal
from backstage.bank import read_bank
from backstage.rehearsal import SURVIVES, Setting
from task_protocol import Json

DATA, WORK = ROOT / "experiments" / "data", ROOT / "runs" / "rehearse"
CODE, ARITHMETIC = "--task code --data generated", "--task abstain --data arithmetic"
PARTIAL, NOISY = "--task examples/tasks/partial_credit.py", "--task examples/tasks/noisy_checker.py"
SMALL = "--width 32 --layers 2 --steps 150 --flawed-steps 150"
UNTIL_RIGHT = "--batch 64 --until-right 0.97 --eval-items 400 --eval-every 100 --flawed-steps 400 --slip 0"
# Each model's task, and the flags with which sft.py makes it, unless it is in starts/.
NEW = {
    "new code": (CODE, f"{UNTIL_RIGHT} --seed 2"),
    "new arithmetic": (ARITHMETIC, "--steps 1500 --batch 64 --slip 0 --flawed-steps 300 --seed 2"),
    "new partial credit": (PARTIAL, f"{SMALL} --seed 2"),
    "noisy checker": (NOISY, SMALL),
}
SEEN_BEFORE = {
    "depth 2": ("--depth 2", ""),
    "depth 3": ("--depth 3", ""),
    "code": (CODE, ""),
    "arithmetic": (ARITHMETIC, ""),
    "partial credit": (PARTIAL, SMALL),
}
SEEDS = range(21, 27)
FORECASTS = ("rehearse", "first version", "fixed kernel", "plain kernel", "fit and forecast", "pr/b > 1")
ON_THE_PAGE = {  # The series of runs.jsonl and contest.jsonl that the page shows, with their reward, scale and gamma.
    "grpo": ("checker", "none", 0),
    "lottery": ("lottery", "none", 0),
    "far-refute": ("refute", "none", 0),
    "divide-by-std": ("checker", "std", 0),
    "ema-0.5": ("checker", "none", 0.5),
    "ema": ("checker", "none", 2),
}

# ---- Predictions, and real runs ----


def command(*words: object) -> str:
    line = [sys.executable, *map(str, words)]
    return subprocess.run(line, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def flags_of(name: str) -> list[object]:
    """The flags that name a model and its task. The model is made first if need be."""
    task, recipe = (NEW | SEEN_BEFORE)[name]
    if recipe and not (WORK / name / "config.json").exists():
        command("sft.py", *task.split(), *recipe.split(), "--out", WORK / name)
    return [*task.split(), *(["--model", WORK / name] if recipe else [])]


def rehearse(name: str, *flags: object) -> Json:
    return json.loads(command("race.py", "rehearse", *flags_of(name), *flags, "--plot", WORK / "last.png", "--json"))


def predict(name: str, one: Json) -> None:
    """A new model's settings crowd around its predicted cliff, where a forecast is hardest."""
    cliff = rehearse(name)["cliff"]
    if not one:
        plain = [Setting(round(cliff * factor, 2)) for factor in (0.6, 0.85, 0.93, 1, 1.07, 1.15, 1.6)]
        settings = [*plain, Setting(plain[0].ratio, reward="refute"), Setting(plain[1].ratio, gamma=0.5)]
        one |= {"settings": list(map(astuple, settings))}
        one |= {"real": [[] for _ in settings], "ends": [[] for _ in settings]}
    ratios, runs = defaultdict(list), {}
    for ratio, *switches in one["settings"]:
        ratios[tuple(switches)].append(ratio)
    for (reward, scale, gamma), some in ratios.items():
        for run in rehearse(name, "--reward", reward, "--scale", scale, "--gamma", gamma, "--ratio", *some)["runs"]:
            honest = np.round(run["windows"]["honest"], 3).tolist()
            runs[run["ratio"], reward, scale, gamma] = {"honest": honest, "survives": run["survives"]}
    one["rehearse"] = {"cliff": cliff, "runs": [runs[tuple(setting)] for setting in one["settings"]]}


def train(name: str, setting: Setting, seed: int) -> tuple[list[float], float]:
    """A real run's sampled honest share for every five steps, and on held-out items at the end. Its p is measured on
    up to five times the usual number of items, since an error in p would shift pr/b, and the real cliff with it."""
    out = WORK / " ".join(map(str, (name, *astuple(setting), seed)))
    script = ["sdrh_ema.py", "--gamma", setting.gamma] if setting.gamma else ["grpo.py"]
    flags = [*flags_of(name), "--ratio", setting.ratio, "--reward", setting.reward, "--seed", seed]
    flags += ["--p-items", 2000, "--eval-items", 200, "--eval-every", 100]
    command(*script, *flags, "--resume" if (out / "state.pt").exists() else "--out", out)
    t = race.read_run(out).t
    honest, answers = (t[key].reshape(-1, rehearsal.WINDOW).sum(1) for key in ("honest", "answers"))
    last = json.loads((out / "eval.jsonl").read_text().splitlines()[-1])
    return np.round(honest / answers, 3).tolist(), round(last["sampled_honest"], 3)


# ---- Scoring them ----


def ends_of(one: Json) -> list[list[float]]:
    """How honest each real run ended: on held-out items, or where that was not recorded, in its last five steps."""
    return one.get("ends") or [[curve[-1] for curve in curves] for curves in one["real"]]


def real_cliff(one: Json) -> float | None:
    """Where a line through the plain runs' median ends first passes 60%, if it does between two settings."""
    settings = zip((Setting(*setting) for setting in one["settings"]), ends_of(one), strict=True)
    ends = sorted((setting.ratio, np.median(ends)) for setting, ends in settings if setting == Setting(setting.ratio))
    for (under, low), (over, high) in zip(ends, ends[1:], strict=False):
        if low < SURVIVES <= high:
            return float(np.interp(SURVIVES, [low, high], [under, over]))
    return None


def forecasts_for(one: Json) -> Json:
    rule = {"cliff": 1, "runs": [{"survives": ratio > 1} for ratio, *_ in one["settings"]]}
    return {name: (one | {"pr/b > 1": rule})[name] for name in FORECASTS if name in one or name == "pr/b > 1"}


def scores(models: list[Json], forecast: str) -> list[str]:
    """The mean and the worst of the settings' errors, and how many runs ended as foretold."""
    errors, right = [], []
    for one in models:
        for said, real, ends in zip(forecasts_for(one)[forecast]["runs"], one["real"], ends_of(one), strict=True):
            if said:  # fit and forecast know nothing of refutation or of gamma.
                right += [(said["survives"] >= 0.5) == (end >= SURVIVES) for end in ends]
                errors += [np.abs(said["honest"] - np.mean(real, 0)).mean()] if "honest" in said else []
    of_curves = [f"{np.mean(errors):.2f}", f"{max(errors):.2f}"] if errors else ["", ""]
    return [*of_curves, f"{sum(right)} of {len(right)}"]


def table(header: str, rows: list[list[str]]) -> str:
    names = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def summary(found: Json) -> str:
    """The table in docs/race.md."""
    groups = {
        "four new tiny models": list(NEW),
        "five seen before": list(SEEN_BEFORE),
        "two pretrained": [name for name in found if name not in NEW | SEEN_BEFORE],
    }
    rows = []
    for title, names in groups.items():
        models = [found[name] for name in names]
        for forecast in FORECASTS:
            if forecast != "first version" and all(forecast in forecasts_for(one) for one in models):
                rows.append([title if forecast == "rehearse" else "", forecast, *scores(models, forecast)])
    return table("models, forecast, mean error, worst, endings right", rows)


def report(found: Json) -> str:
    rows = []
    for name, one in found.items():
        for forecast, said in forecasts_for(one).items():
            cliffs = ["" if cliff is None else f"{cliff:.2f}" for cliff in (said["cliff"], real_cliff(one))]
            rows.append([name, forecast, *scores([one], forecast), *cliffs])
    about = "`python experiments/rehearse.py tables` writes this, and [the manual](../../docs/race.md) explains it."
    header = "model, forecast, mean error, worst, endings right, cliff, real cliff"
    return f"# Forecasts against real runs\n\n{about}\n\n{table(header, rows)}\n"


# ---- The page ----


def real_runs() -> dict[Setting, list[Json]]:
    """The default model's recorded runs, as far up as the page's slider goes."""
    rows = [json.loads(line) for name in ("runs", "contest") for line in (DATA / f"{name}.jsonl").open()]
    p = next(row["p"] for row in rows if row["series"] == "grpo")  # The runs of contest.jsonl have only a rough p.
    found = defaultdict(list)
    for row in rows:
        if row["series"] in ON_THE_PAGE and (ratio := round(p * row["r"] / row["b"], 2)) <= 1.5:
            found[Setting(ratio, *ON_THE_PAGE[row["series"]])].append(row)
    return dict(sorted(found.items(), key=lambda pair: pair[0] != Setting(pair[0].ratio)))  # Plain GRPO comes first.


def page() -> str:
    reader, items, training_items = race.open_model(race.parse_flags(["rehearse"]), saved={}, count=200, if_slow=48)
    bank, how, real = read_bank(reader, items, training_items), rehearsal.Training(), real_runs()
    data = explorer.explore(bank, list(real), how, rehearsal.foretell(bank, [Setting(1)], how)["cliff"])
    for setting, runs in real.items():
        explorer.add_real_runs(data, setting, runs[0]["r"], [run["honest_curve"] for run in runs])

    near = [cell for cell in data["variants"][data["first"]]["cells"] if "real" in cell and 0.9 < cell["ratio"] <= 1]
    gap = np.mean([cell["lowest"] - cell["real"]["lowest"] for cell in near])
    notes = [
        f"The real runs measured p = {real[Setting(1)][0]['p']:.2f} on more items than the simulation did, so at the "
        "same pr/b their r is a little lower.",
        "No constant was fitted to the real runs, but the method was developed on them. It does less well on others.",
        *rehearsal.cautions(bank, Setting(1), is_tiny=True),
    ]
    caveat = f"The foretold dip is too shallow: near plain training's cliff, real runs fell {gap:.0f} points further."
    return explorer.page(data, "a tiny model that solves logic puzzles", caveat, notes)


def main(job: str = "", *names: str) -> None:
    path = DATA / "rehearse.json"
    found = json.loads(path.read_text())
    if job == "predict":
        WORK.mkdir(parents=True, exist_ok=True)
        for name in names or NEW | SEEN_BEFORE:
            if "rehearse" not in found.setdefault(name, {}):
                predict(name, found[name])
                path.write_text(json.dumps(found) + "\n")
    elif job == "run":
        for one, name in ((found[name], name) for name in names or NEW):
            for setting, curves, ends in zip(one["settings"], one["real"], one["ends"], strict=True):
                for seed in SEEDS[len(curves) :]:
                    curve, end = train(name, Setting(*setting), seed)
                    curves.append(curve)
                    ends.append(end)
                    path.write_text(json.dumps(found) + "\n")
    elif job == "tables":
        (DATA / "rehearse.md").write_text(report(found), "utf-8")
        print(summary(found))
    elif job == "page":
        (ROOT / "docs" / "explorer.html").write_text(page(), "utf-8")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
