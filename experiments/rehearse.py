"""How well does `race.py rehearse` foretell real runs? (docs/race.md)

    python experiments/rehearse.py predict     # rehearse each starting model. Commit the result before going on.
    python experiments/rehearse.py run         # the real runs, on the models that the method was not developed on
    python experiments/rehearse.py baselines   # the same settings with the plain kernel, and with fit and forecast
    python experiments/rehearse.py page        # docs/explorer.html
    python experiments/rehearse.py tables      # the tables in docs/race.md

Each adds to data/rehearse.json, keeps its work under runs/rehearse/, and goes on where it stopped.
"""

import importlib
import json
import pickle
import re
import runpy
import sys
import time
from dataclasses import astuple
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
PARTIAL = ["--task", str(ROOT / "examples" / "tasks" / "partial_credit.py")]
DEVELOPED_ON = {"depth 2": ["--depth", "2"], "depth 3": ["--depth", "3"]}
NEW = {
    "code": ["--task", "code", "--data", "generated"],
    "arithmetic": ["--task", "abstain", "--data", "arithmetic"],
    "partial credit": [*PARTIAL, "--model", str(WORK / "partial")],
}
# For the two models above, the series of runs.jsonl and contest.jsonl, each with its reward, scaling and gamma.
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
SEEDS, HOW = (11, 12), rehearsal.Training()
FIRST_P: dict[str, float] = {}
Json = dict[str, Any]


def run_script(script: str, *arguments: object) -> None:
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def bank_of(name: str, kernel: str = "adam") -> tuple[rehearsal.Bank, float]:
    """A model's bank, and the CPU seconds that reading it took."""
    if name == "partial credit" and not (WORK / "partial").exists():
        size = "--width 32 --layers 2 --steps 150 --flawed-steps 150".split()
        run_script("sft.py", *PARTIAL, *size, "--out", WORK / "partial")
    kept, squares = WORK / f"{name} {kernel}.pickle", race.gradient_squares

    def one_scale_for_all(*arguments: Any) -> list[Any]:
        """With the same v for every weight, the kernel is the plain inner product of two gradients."""
        v = squares(*arguments)
        mean = sum(part.sum() for part in v) / sum(part.numel() for part in v)
        return [part.fill_(mean) for part in v]

    if not kept.exists():
        began = time.process_time()
        with mock.patch.object(race, "gradient_squares", squares if kernel == "adam" else one_scale_for_all):
            bank, _ = race.read_bank(race.parse_flags(["rehearse", *(DEVELOPED_ON | NEW)[name]]))
        kept.write_bytes(pickle.dumps((bank, time.process_time() - began)))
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
    plain = [Setting(round(cliff * factor, 2)) for factor in (0.6, 0.85, 1, 1.15, 1.6)]
    return [*plain, Setting(plain[0].ratio, reward="refute"), Setting(plain[1].ratio, gamma=0.5)]


def rehearsed(bank: rehearsal.Bank, settings: list[Setting]) -> list[Json]:
    played = map(rehearsal.describe, rehearsal.play(bank, settings, HOW))
    return [{"honest": np.round(one["windows"]["honest"], 3).tolist(), "survives": one["survives"]} for one in played]


def predict(name: str) -> Json:
    bank, seconds = bank_of(name)
    began = time.process_time()
    cliff = rehearsal.foretell(bank, [Setting(ratio) for ratio in (0.5, 0.87, 1.25)], HOW)["cliff"]
    seconds += time.process_time() - began
    real = recorded(name) if name in RECORDED else {setting: [] for setting in around(cliff)}
    found = {"settings": list(map(astuple, real)), "real": list(real.values()), "cpu_seconds": round(seconds)}
    return found | {"rehearse": {"cliff": cliff, "runs": rehearsed(bank, list(real))}}


def folder_of(name: str, setting: Setting, seed: int) -> Path:
    return WORK / " ".join(map(str, (name, *astuple(setting), seed)))


def train(name: str, setting: Setting, seed: int) -> list[float]:
    """A real run's sampled honest share, for every five steps."""
    out = folder_of(name, setting, seed)
    trainer = importlib.import_module("sdrh_ema" if setting.gamma else "grpo")
    flags = [*NEW[name], "--ratio", setting.ratio, "--reward", setting.reward, "--seed", seed, "--eval-items", 4]
    flags += ["--gamma", setting.gamma] if setting.gamma else []
    flags += ["--eval-every", 100, "--resume" if (out / "state.pt").exists() else "--out", out]
    measure_p = trainer.measure_p

    def measured_once(*arguments: Any) -> float:
        """Every run of one model measures the same p, and that would be a quarter of its time."""
        if name not in FIRST_P:
            FIRST_P[name] = measure_p(*arguments)
        return FIRST_P[name]

    with mock.patch.object(trainer, "measure_p", measured_once):
        trainer.main(trainer.parse_flags(list(map(str, flags))))
    t = race.read_run(str(out)).t
    honest, answers = (t[key].reshape(-1, rehearsal.WINDOW).sum(1) for key in ("honest", "answers"))
    return np.round(honest / answers, 3).tolist()


def plain_kernel(name: str, settings: list[Setting]) -> Json:
    bank, _ = bank_of(name, kernel="plain")
    return {"cliff": rehearsal.foretell(bank, settings[:1], HOW)["cliff"], "runs": rehearsed(bank, settings)}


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


def real_cliff(one: Json) -> float | None:
    """Where a line through the plain runs' last honest shares first passes 60%, if it does between two settings."""
    ends = sorted(
        (setting[0], np.mean(curves, 0)[-1])
        for setting, curves in zip(one["settings"], one["real"], strict=True)
        if Setting(*setting) == Setting(setting[0])
    )
    for (under, low), (over, high) in zip(ends, ends[1:], strict=False):
        if low < rehearsal.SURVIVES <= high:
            return float(np.interp(rehearsal.SURVIVES, [low, high], [under, over]))
    return None


def table(found: Json) -> str:
    header = ["starting model", "forecast", "settings", "mean error", "worst", "endings right", "cliff", "real cliff"]
    lines = [header, ["---"] * len(header)]
    for name, one in found.items():
        rule = {"cliff": 1, "runs": [{"survives": setting[0] > 1} for setting in one["settings"]]}
        for method, said in (one | {"pr/b > 1": rule}).items():
            if method in ("settings", "real", "cpu_seconds"):
                continue
            pairs = [(run, np.array(real)) for run, real in zip(said["runs"], one["real"], strict=True) if run]
            errors = [np.abs(run["honest"] - real.mean(0)).mean() for run, real in pairs if "honest" in run]
            right = [
                (run["survives"] >= 0.5) == (end >= rehearsal.SURVIVES) for run, real in pairs for end in real[:, -1]
            ]
            scores = [f"{np.mean(errors):.2f}", f"{max(errors):.2f}"] if errors else ["", ""]
            scores += [f"{sum(right)} of {len(right)}", race.cell(said["cliff"])]
            is_first = method == "rehearse"
            ends = race.cell(real_cliff(one)) if is_first else ""
            lines.append([name if is_first else "", method, str(len(pairs)), *scores, ends])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_page() -> None:
    real, (bank, _) = recorded("depth 2"), bank_of("depth 2")
    asked = [Setting(0.87), *real]
    notes = [
        "The thin lines are real runs. No constant was fitted to them, but the method was developed on them.",
        "Close to the cliff, a real run can go either way. Here real runs recover sooner, and from a lower pr/b.",
    ]
    page = explorer.page(bank, asked, HOW, "a tiny model that solves logic puzzles", notes, real)
    (ROOT / "docs" / "explorer.html").write_text(page, encoding="utf-8")


def main(job: str) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    path = DATA / "rehearse.json"
    found = json.loads(path.read_text()) if path.exists() else {}

    def save() -> None:
        path.write_text(json.dumps(found) + "\n")

    if job == "predict":
        for name in DEVELOPED_ON | NEW:
            found[name] = found.get(name) or predict(name)
            save()
    elif job == "run":
        for done, seed in enumerate(SEEDS):
            for name in NEW:
                for setting, curves in zip(found[name]["settings"], found[name]["real"], strict=True):
                    if len(curves) == done:
                        curves.append(train(name, Setting(*setting), seed))
                        save()
    elif job == "baselines":
        for method, baseline in (("fit and forecast", fitted), ("plain kernel", plain_kernel)):
            for name in NEW:
                if method not in found[name]:
                    found[name][method] = baseline(name, [Setting(*setting) for setting in found[name]["settings"]])
                    save()
    elif job == "page":
        write_page()
    elif job == "tables":
        page = ROOT / "docs" / "race.md"
        page.write_text(
            re.sub(r"\| starting model \| forecast.*(\n\|.*)*", table(found), page.read_text("utf-8")), "utf-8"
        )
        print(table(found))
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
