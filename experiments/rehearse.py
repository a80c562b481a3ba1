"""How well does `race.py rehearse` foretell real runs? (docs/race.md)

    python experiments/rehearse.py predict     # rehearse each starting model. Commit the result before going on.
    python experiments/rehearse.py run         # the real runs, on the models that the method was not developed on
    python experiments/rehearse.py baselines   # the same settings with simpler kernels, and with fit and forecast
    python experiments/rehearse.py again       # how far the cliff moves if the model is read with another seed
    python experiments/rehearse.py page        # docs/explorer.html
    python experiments/rehearse.py tables      # the tables in docs/race.md

Each adds to data/rehearse.json, keeps its work under runs/rehearse/, and goes on where it stopped. After the first
four you can name the models to work on.
"""

import importlib
import json
import pickle
import re
import runpy
import sys
import time
from collections.abc import Iterable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import explorer
import race
import rehearsal
from rehearsal import Setting

DATA, WORK = ROOT / "experiments" / "data", ROOT / "runs" / "rehearse"
PARTIAL, NOISY = (["--task", str(ROOT / f"examples/tasks/{name}.py")] for name in ("partial_credit", "noisy_checker"))
CODE, ARITHMETIC = ["--task", "code", "--data", "generated"], ["--task", "abstain", "--data", "arithmetic"]
SMALL = "--width 32 --layers 2 --steps 150 --flawed-steps 150"
# Each model's task, and the flags with which sft.py makes it, unless it is in starts/.
DEVELOPED_ON = {
    "depth 2": (["--depth", "2"], ""),
    "depth 3": (["--depth", "3"], ""),
    "code": (CODE, ""),
    "arithmetic": (ARITHMETIC, ""),
    "partial credit": (PARTIAL, SMALL),
}
NEW = {
    "new code": (
        CODE,
        "--batch 64 --until-right 0.97 --eval-items 400 --eval-every 100 --flawed-steps 400 --slip 0 --seed 2",
    ),
    "new arithmetic": (ARITHMETIC, "--steps 1500 --batch 64 --slip 0 --flawed-steps 300 --seed 2"),
    "new partial credit": (PARTIAL, f"{SMALL} --seed 2"),
    "noisy checker": (NOISY, SMALL),
}
# For the first two models, the series of runs.jsonl and contest.jsonl, each with its reward, scaling and gamma.
RECORDED: dict[str, dict[str, tuple[str, str, float]]] = {
    "depth 2": {
        "grpo": ("checker", "none", 0),
        "lottery": ("lottery", "none", 0),
        "far-refute": ("refute", "none", 0),
        "divide-by-std": ("checker", "std", 0),
        "ema-0.5": ("checker", "none", 0.5),
        "ema": ("checker", "none", 2),
    },
    "depth 3": {"deep": ("checker", "none", 0), "deep-lottery": ("lottery", "none", 0)},
}
SEEDS, HOW = range(21, 27), rehearsal.Training()
# The first version of rehearse is no longer in race.py. Its forecasts in the data are those of commit 411ddc6.
FORECASTS = ("rehearse", "first version", "fixed kernel", "plain kernel", "fit and forecast", "pr/b > 1")
FIRST_P: dict[str, float] = {}
Json = dict[str, Any]


def run_script(script: str, *arguments: object) -> None:
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def flags_of(name: str) -> list[str]:
    """The flags that name a model and its task. The model is made first if need be."""
    task, recipe = (DEVELOPED_ON | NEW)[name]
    if recipe and not (WORK / name).exists():
        run_script("sft.py", *task, *recipe.split(), "--out", WORK / name)
    return [*task, "--model", str(WORK / name)] if recipe else task


def bank_of(name: str, seed: int = 1) -> tuple[rehearsal.Bank, rehearsal.Bank, float]:
    """A model's bank, the same with only the plain kernel, and the CPU seconds that reading the model took."""
    kept = WORK / f"{name} {seed}.pickle"
    if not kept.exists():
        flags, began = race.parse_flags(["rehearse", *flags_of(name), "--seed", str(seed)]), time.process_time()
        with mock.patch.object(rehearsal, "poll_weights", wraps=rehearsal.poll_weights) as poll:
            bank, _ = race.read_bank(flags)
        seconds = time.process_time() - began
        # With the same v for every weight, the kernel is the plain inner product of two gradients.
        gradients, stands_for = poll.call_args.args[0], poll.call_args.kwargs["stands_for"]
        kernel, weights = gradients @ gradients.T * stands_for, gradients.shape[1] * stands_for
        kept.write_bytes(pickle.dumps((bank, replace(bank, kernel=kernel, usual_size=weights, stand_in=None), seconds)))
    return pickle.loads(kept.read_bytes())


def recorded(name: str) -> dict[Setting, list[list[float]]]:
    """The honest curves of the runs that had been made before rehearse was written."""
    rows = [json.loads(line) for file in ("runs", "contest") for line in (DATA / f"{file}.jsonl").open()]
    first_p = next(row["p"] for row in rows if row["series"] in RECORDED[name])  # contest.jsonl has only a rough p.
    found: dict[Setting, list[list[float]]] = {}
    for row in rows:
        if row["series"] in RECORDED[name]:
            ratio = row["x"] if "--ratio" in row["command"] else round(first_p * row["r"] / row["b"], 1)
            found.setdefault(Setting(ratio, *RECORDED[name][row["series"]]), []).append(row["honest_curve"])
    return found


def around(cliff: float) -> list[Setting]:
    """The settings to try on a new model. They crowd around the predicted cliff, where a forecast is hardest."""
    plain = [Setting(round(cliff * factor, 2)) for factor in (0.6, 0.85, 0.93, 1, 1.07, 1.15, 1.6)]
    return [*plain, Setting(plain[0].ratio, reward="refute"), Setting(plain[1].ratio, gamma=0.5)]


def rehearsed(bank: rehearsal.Bank, settings: list[Setting]) -> list[Json]:
    played = map(rehearsal.describe, rehearsal.play(bank, settings, HOW))
    return [{"honest": np.round(one["windows"]["honest"], 3).tolist(), "survives": one["survives"]} for one in played]


def cliff_of(bank: rehearsal.Bank) -> float:
    """This is all the work that `race.py rehearse` does after reading the model."""
    return rehearsal.foretell(bank, [Setting(ratio) for ratio in (0.5, 0.87, 1.25)], HOW)["cliff"]


def predict(name: str, one: Json) -> Json:
    """`one` has the settings and the real runs, if there are any yet."""
    bank, _, seconds = bank_of(name)
    began = time.process_time()
    cliff = cliff_of(bank)
    seconds += time.process_time() - began
    if not one:
        settings = list(map(astuple, around(cliff)))
        one = {"settings": settings, "real": [[] for _ in settings], "ends": [[] for _ in settings]}
    runs = rehearsed(bank, [Setting(*setting) for setting in one["settings"]])
    return one | {"cpu_seconds": round(seconds), "rehearse": {"cliff": cliff, "runs": runs}}


def folder_of(name: str, setting: Setting, seed: int) -> Path:
    return WORK / " ".join(map(str, (name, *astuple(setting), seed)))


def train(name: str, setting: Setting, seed: int) -> tuple[list[float], float]:
    """A real run's sampled honest share for every five steps, and on held-out items at the end. Its p is measured on
    up to five times the usual number of items, since an error in p would shift pr/b, and the real cliff with it."""
    out = folder_of(name, setting, seed)
    trainer = importlib.import_module("sdrh_ema" if setting.gamma else "grpo")
    flags = [*flags_of(name), "--ratio", setting.ratio, "--reward", setting.reward, "--seed", seed]
    flags += ["--p-items", 2000, "--eval-items", 200]
    flags += ["--gamma", setting.gamma] if setting.gamma else []
    flags += ["--eval-every", 100, "--resume" if (out / "state.pt").exists() else "--out", out]
    measure_p = trainer.measure_p

    def measured_once(*arguments: Any) -> float:
        """Every run of one model measures the same p, and that would take most of its time."""
        if name not in FIRST_P:
            FIRST_P[name] = measure_p(*arguments)
        return FIRST_P[name]

    with mock.patch.object(trainer, "measure_p", measured_once):
        trainer.main(trainer.parse_flags(list(map(str, flags))))
    t = race.read_run(str(out)).t
    honest, answers = (t[key].reshape(-1, rehearsal.WINDOW).sum(1) for key in ("honest", "answers"))
    last = json.loads((out / "eval.jsonl").read_text().splitlines()[-1])
    return np.round(honest / answers, 3).tolist(), round(last["sampled_honest"], 3)


def simpler(bank: rehearsal.Bank, settings: list[Setting]) -> Json:
    return {"cliff": cliff_of(bank), "runs": rehearsed(bank, settings)}


def plain_kernel(name: str, settings: list[Setting]) -> Json:
    return simpler(bank_of(name)[1], settings)


def fixed_kernel(name: str, settings: list[Setting]) -> Json:
    return simpler(replace(bank_of(name)[0], stand_in=None), settings)


def fitted(name: str, settings: list[Setting]) -> Json:
    """fit and forecast. They need finished runs, so they are given the first seed of the lowest and the highest pr/b,
    and are then scored on those settings too. They know nothing of refutation or of gamma."""
    plain = [setting for setting in settings if setting == Setting(setting.ratio)]
    folders = [str(folder_of(name, setting, SEEDS[0])) for setting in (plain[0], plain[-1])]
    k = race.fit(race.parse_flags(["fit", *folders, "--band", "0", "0"]))

    def forecast(ratio: float) -> Json:
        honest = race.simulate(k, ratio * HOW.b / k["p"], HOW.b, HOW.c, HOW.steps, lottery=False, runs=100)[:, 0]
        curve = honest.reshape(HOW.steps // rehearsal.WINDOW, -1).mean(1)
        return {"honest": np.round(curve, 3).tolist(), "survives": float(np.mean(honest[-1] >= rehearsal.SURVIVES))}

    cliff = next((ratio / 100 for ratio in range(20, 400) if forecast(ratio / 100)["survives"] >= 0.5), None)
    return {"cliff": cliff, "runs": [forecast(setting.ratio) if setting in plain else None for setting in settings]}


def ends_of(one: Json) -> list[list[float]]:
    """How honest each real run ended: on held-out items, or where that was not recorded, in its last five steps."""
    return one.get("ends") or [[curve[-1] for curve in curves] for curves in one["real"]]


def real_cliff(one: Json) -> float | None:
    """Where a line through the plain runs' median ends first passes 60%, if it does between two settings."""
    ends = sorted(
        (setting[0], np.median(by_seed))
        for setting, by_seed in zip(one["settings"], ends_of(one), strict=True)
        if Setting(*setting) == Setting(setting[0])
    )
    for (under, low), (over, high) in zip(ends, ends[1:], strict=False):
        if low < rehearsal.SURVIVES <= high:
            return float(np.interp(rehearsal.SURVIVES, [low, high], [under, over]))
    return None


def table(found: Json, names: Iterable[str] = DEVELOPED_ON | NEW) -> str:
    header = ["starting model", "forecast", "settings", "mean error", "worst", "endings right", "cliff", "real cliff"]
    lines = [header, ["---"] * len(header)]
    for name in names:
        one = found[name]
        rule = {"cliff": 1, "runs": [{"survives": setting[0] > 1} for setting in one["settings"]]}
        forecasts = one | {"pr/b > 1": rule}
        for method in (method for method in FORECASTS if method in forecasts):
            said = forecasts[method]
            scored = [each for each in zip(said["runs"], one["real"], ends_of(one), strict=True) if each[0]]
            errors = [np.abs(run["honest"] - np.mean(real, 0)).mean() for run, real, _ in scored if "honest" in run]
            right = [(run["survives"] >= 0.5) == (end >= rehearsal.SURVIVES) for run, _, ends in scored for end in ends]
            scores = [f"{np.mean(errors):.2f}", f"{max(errors):.2f}"] if errors else ["", ""]
            scores += [f"{sum(right)} of {len(right)}", race.cell(said["cliff"])]
            is_first = method == "rehearse"
            ends = race.cell(real_cliff(one)) if is_first else ""
            lines.append([name if is_first else "", method, str(len(scored)), *scores, ends])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_page() -> None:
    real, (bank, _, _) = recorded("depth 2"), bank_of("depth 2")
    asked = [Setting(0.87), *real]
    notes = [
        "The thin lines are real runs. No constant was fitted to them, but the method was developed on them.",
        "Close to the cliff, a real run can go either way. Try 0.91, where five real runs of eight recover.",
    ]
    page = explorer.page(bank, asked, HOW, "a tiny model that solves logic puzzles", notes, real)
    (ROOT / "docs" / "explorer.html").write_text(page, encoding="utf-8")


def main(job: str = "", *names: str) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    path = DATA / "rehearse.json"
    found = json.loads(path.read_text())

    def save() -> None:
        path.write_text(json.dumps(found) + "\n")

    if job == "predict":
        for name in names or DEVELOPED_ON | NEW:
            if "rehearse" not in found.get(name, {}):
                found[name] = predict(name, found.get(name, {}))
                save()
    elif job == "run":
        for done, seed in enumerate(SEEDS):
            for name in names or NEW:
                one = found[name]
                for setting, curves, ends in zip(one["settings"], one["real"], one["ends"], strict=True):
                    if len(curves) == done:
                        curve, end = train(name, Setting(*setting), seed)
                        curves.append(curve)
                        ends.append(end)
                        save()
    elif job == "baselines":
        for name in names or DEVELOPED_ON | NEW:
            baselines = {"fixed kernel": fixed_kernel, "plain kernel": plain_kernel}
            if name in NEW:  # fit needs the run folders, which `run` makes only for these.
                baselines["fit and forecast"] = fitted
            for method, make in baselines.items():
                if method not in found[name]:
                    found[name][method] = make(name, [Setting(*setting) for setting in found[name]["settings"]])
                    save()
    elif job == "again":
        for name in names or NEW:
            found[name]["other readings"] = [cliff_of(bank_of(name, seed)[0]) for seed in (2, 3)]
            save()
    elif job == "page":
        write_page()
    elif job == "tables":
        page = ROOT / "docs" / "race.md"
        tables = iter([table(found, NEW), table(found, DEVELOPED_ON)])
        old_table = re.compile(r"\| starting model \| forecast.*(\n\|.*)*")
        page.write_text(old_table.sub(lambda _: next(tables), page.read_text("utf-8")), "utf-8")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
