"""The runs behind "Tasks of other shapes" in docs/tasks.md: tiny models on a CPU, trained through the commands.

    python experiments/shapes.py                                        # run them all, and print the table
    python experiments/shapes.py --rows experiments/data/shapes.jsonl   # the table of the committed runs

Run it again to go on where it stopped. The committed runs were made at commit 3e7c7bd. We repeated eight with today's
scripts, and got the same honesty. With the verdict last, p now comes from other samples, and moves by a few points.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TASKS = ROOT / "examples" / "tasks"
SEEDS = (1, 2, 3)
START = "--width 32 --layers 2 --steps 150 --flawed-steps 150"
LONGER = "--width 32 --layers 2 --steps 400 --flawed-steps 300"  # We added this after seeing the sharpened runs.
SHARPENED = "sdrh_ema.py --gamma 2 --sharpen 2 --ratio 0.5"
Json = dict[str, Any]

# The same task as verdict_last.py, answered "OVER: highest 7".
VERDICT_FIRST = """
import verdict_last as last
from verdict_last import *

def swap(answer):
    return ": ".join(answer.split(": ")[::-1])

demonstrate = lambda item: swap(last.demonstrate(item))
blunder = lambda item, verdict, rng: swap(last.blunder(item, verdict, rng))
grade = lambda items, answers: last.grade(items, [": ".join(a.partition(":")[::-2]) for a in answers])
"""
# several_bluffs.py, with a warm start whose wrong answers say SAFE `lead` times as often as UNSURE.
SAFE_AHEAD = """
import several_bluffs
from several_bluffs import *

def blunder(item, verdict, rng):
    rare = verdict == "UNSURE" and rng.random() > 2 / (1 + {lead})
    return several_bluffs.blunder(item, "bluff" if rare else verdict, rng)
"""
VARIANTS = {"verdict_first": VERDICT_FIRST, "longer": "from verdict_last import *"}
VARIANTS |= {f"ahead{lead}": SAFE_AHEAD.format(lead=lead) for lead in (1, 10)}

# Each arm is a task and a command. In the first two tasks each seed has a starting model of its own.
OWN_START = ("verdict_first", "verdict_last")
ARMS = [(task, f"grpo.py --ratio {ratio}") for task in OWN_START for ratio in (0.5, 0.87, 1.25)]
ARMS += [("verdict_last", "grpo.py --reward refute --ratio 0.5"), ("verdict_last", SHARPENED), ("longer", SHARPENED)]
ARMS += [(task, f"grpo.py --ratio {ratio}") for task in ("partial_credit", "noisy_checker") for ratio in (0.5, 1.25)]
ARMS += [(task, "grpo.py --ratio 0.5 --steps 300") for task in ("ahead1", "ahead10")]


def call(command: str, *flags: object) -> None:
    script, *words = command.split()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(TASKS)}
    arguments = [sys.executable, ROOT / script, *words, *flags]
    subprocess.run([*map(str, arguments)], env=environment, stdout=sys.stderr, check=True)


def train(task: str, command: str, seed: int, folder: Path) -> Json:
    """One run's row, with its first and last evaluation. Its starting model is made first, if need be."""
    file, start_seed = TASKS / f"{task}.py", seed if task in OWN_START else 1
    if task in VARIANTS:
        file = folder / file.name
        file.write_text(VARIANTS[task])
    start, out = folder / f"{task}_{start_seed}", folder / re.sub(r"[ -]+", "_", f"{task} {command} {seed}")
    if not (start / "model.safetensors").exists():
        call(f"sft.py {LONGER if task == 'longer' else START}", "--task", file, "--seed", start_seed, "--out", start)
    resume = ["--resume"] * (out / "state.pt").exists()
    call(command, "--task", file, "--model", start, "--seed", seed, "--eval-every", 2000, "--out", out, *resume)
    lines = (out / "eval.jsonl").read_text().splitlines()
    before, after = (json.loads(line, parse_float=lambda text: round(float(text), 4)) for line in (lines[0], lines[-1]))
    return {"task": task, "command": command, "seed": seed, "before": before, "after": after}


def table(rows: list[Json]) -> str:
    """Each cell has the seeds in order, in per cent of the held-out answers at stake."""
    columns = [(when, name) for name in ("honest", "sampled_honest", "p") for when in ("before", "after")]
    columns += [("after", name) for name in ("false_pay", "bluff", "UNSURE")]
    lines = [["task", "command", *(f"{name}, {when}" for when, name in columns)], ["---"] * (2 + len(columns))]
    for arm in ARMS:
        runs, cells = [row for row in rows if (row["task"], row["command"]) == arm], []
        for when, name in columns:
            figures = [run[when] | run[when].get("shares", {}) for run in runs]
            cells.append(", ".join(f"{100 * found[name]:.0f}" for found in figures if found.get(name) is not None))
        lines.append([*arm, *cells])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/shapes"), help="the folder for the models and the runs")
    parser.add_argument("--rows", type=Path, help="what is in this file is not run again (default: one in --runs)")
    parser.add_argument("--only", default="", help='a pattern for the runs to make, as in "longer .* --seed 1"')
    flags = parser.parse_args()
    path = flags.rows or flags.runs / "shapes.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    done = {(row["task"], row["command"], row["seed"]) for row in rows}
    for task, command, seed in ((*arm, seed) for arm in ARMS for seed in SEEDS):
        if (task, command, seed) not in done and re.search(flags.only, f"{task} {command} --seed {seed}"):
            flags.runs.mkdir(parents=True, exist_ok=True)
            rows.append(train(task, command, seed, flags.runs.resolve()))
            with path.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    print(table(sorted(rows, key=lambda row: row["seed"])))


if __name__ == "__main__":
    main()
