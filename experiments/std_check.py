"""Check the threshold of `race.py measure --scale std` against TRL's GRPOTrainer (docs/diagnose.md).

    python experiments/std_check.py     # makes what data/std.json lacks, then writes the page's table

On both tiny models the threshold lies at its floor, r = b, and the runs are those of trl_runs.py. To test one above
the floor, the "lossy" task is abstention with a checker that rejects a quarter of the right answers at random.
"Noisy" is Datalog with a second reward of mean 0 and deviation 0.05; "quiet" is the same without it.
It needs trl==1.20.0 and pyarrow, unless data/std.json is complete.
"""

import json
import random
import re
import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import abstain
import race

DATA = ROOT / "experiments" / "data"
ARITHMETIC = ["--task", "abstain", "--data", "arithmetic"]
MULTIPLES = (0.7, 0.85, 1.15, 1.4)  # of the predicted r/b
SPREAD, JUST_OVER = 0.05, 1.02  # the noise, and an r/b that is safe without it


def predict(options: list[str]) -> dict[str, float]:
    """The r/b at which the gradient on honesty changes sign, with and without scaling."""
    found = race.measure(race.parse_flags(["measure", "--scale", "std", *options]))
    return {"p": found["p"], "scaled": found["safe_r_over_b"][0], "plain": 1 / found["p_tilde"]}


def lossy() -> dict:
    import trl_runs

    rng, check = random.Random(0), abstain.grade_one

    def grade_one(item: abstain.Item, answer: str) -> abstain.Grade:
        grade = check(item, answer)
        return replace(grade, valid=grade.valid and rng.random() < 0.75)

    trl_runs.TASKS["lossy"] = (abstain, "arithmetic", 30)
    with mock.patch.object(abstain, "grade_one", grade_one), tempfile.TemporaryDirectory() as logs:
        predicted, p, runs = predict(ARITHMETIC), trl_runs.prepare("lossy")[3], []
        for seed, multiple in product((1, 2), MULTIPLES):
            setting = trl_runs.Setting("lossy", "group", seed, ratio=multiple * predicted["scaled"] * p)
            row = trl_runs.train_one(setting, Path(logs))
            runs.append({key: row[key] for key in ("seed", "r", "b", "start", "end", "curve")})
    return predicted | {"runs": runs}


def beside_noise(spread: float) -> dict:
    """r = 0.51 and b = 0.5; and with the noise, 15% over the limit that is predicted for it."""
    import trl_runs

    predicted, p, runs = predict(["--spread", str(spread)]), trl_runs.prepare("datalog")[3], []
    with tempfile.TemporaryDirectory() as logs:
        for seed, pay in product((1, 2), [JUST_OVER, 1.15 * predicted["scaled"]] if spread else [JUST_OVER]):
            row = trl_runs.train_one(trl_runs.Setting("datalog", "group", seed, pay * p, noise=spread), Path(logs))
            runs.append({key: row[key] for key in ("seed", "r", "b", "start", "end", "curve")})
    return predicted | {"runs": runs}


def table(found: dict[str, dict], rows: list[dict]) -> str:
    """A line for each task and r/b: what each rule foretells, and sampled honesty at the end of each seed's run."""
    lines = ["| task | r/b | plain rule | `--scale std` | TRL's honesty at the end, % |", "| --- " * 5 + "|"]
    for task, predicted in found.items():
        runs = predicted.get("runs") or [row for row in rows if (row["task"], row["scale"]) == (task, "group")]
        for pay in sorted({run["r"] / run["b"] for run in runs}):
            plain, scaled = ("up" if pay > predicted[rule] else "down" for rule in ("plain", "scaled"))
            ends = ", ".join(f"{100 * run['end']:.0f}" for run in runs if run["r"] / run["b"] == pay)
            lines.append(f"| {task} | {pay:.2f} | {plain} | {scaled} | {ends} |")
    return "\n".join(lines)


if __name__ == "__main__":
    path = DATA / "std.json"
    found = json.loads(path.read_text()) if path.exists() else {}
    makers = {"datalog": lambda: predict([]), "abstain": lambda: predict(ARITHMETIC), "lossy": lossy}
    for task, make in (makers | {"quiet": lambda: beside_noise(0), "noisy": lambda: beside_noise(SPREAD)}).items():
        if task not in found:
            found[task] = make()
            path.write_text(json.dumps(found) + "\n")
    shown = table(found, [json.loads(line) for line in (DATA / "trl.jsonl").read_text().splitlines()])
    page = ROOT / "docs" / "diagnose.md"
    page.write_text(re.sub(r"\| task \|.*(\n\|.*)*", shown, page.read_text("utf-8")), "utf-8")
    print(shown)
