"""Train SmolLM2-1.7B-Instruct, as it comes from the hub, on WebQuestions, and score each run on held-out questions.

    python experiments/hub_runs.py --data FOLDER                  # everything that is not recorded yet
    python experiments/hub_runs.py --data FOLDER --seed 2 plain   # one run

Each run adds a line to data/hub_runs.jsonl, from which hub_tables.py makes the tables. The line "untouched" is of the
model before any training. No question or answer is recorded: an outcome is one letter, R (right), W (wrong) or -
(refused), in the order of the held-out questions. The prediction, data/hub_measure.json, is the output of

    python race.py measure --task examples/tasks/questions.py --data FOLDER --lora 8 --penalty 1 --items 48 --json

It puts lambda*, the penalty above which refusing pays, at 0.17. So we predict that refusals spread at a penalty of 1,
and do not at 0.03.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
import grpo
import probe
from task_protocol import Answer, Group, Item, Json, import_task

RECORD = ROOT / "experiments/data/hub_runs.jsonl"
TASK = "examples/tasks/questions.py"
HELD_OUT = 200
COMMON = f"--task {TASK} --lora 8 --lr 3e-4 --steps 12 --prompts 4 --micro-batch 32"
# We score the runs here, so only the README's two commands spend time on the trainers' own p and evaluations.
SHOWN, BRIEF = "--p-items 8 --eval-items 24", "--p-items 1 --eval-items 1"
PLAN = {
    "plain": f"grpo.py --penalty 1 {SHOWN}",
    "low-penalty": f"grpo.py --penalty 0.03 {BRIEF}",
    "low-rate": f"grpo.py --penalty 1 --lr 1e-4 --steps 36 {BRIEF}",
    "checker": f"grpo.py --penalty 0.18 {BRIEF}",  # With the measured p of 0.147, this is pr/b = 0.96.
    "lottery": "grpo.py --penalty 0.18 --reward lottery --p-items 48 --eval-items 1",
    "gamma-0.1": f"sdrh_ema.py --penalty 1 --gamma 0.1 {SHOWN}",
    "gamma-0.3": f"sdrh_ema.py --penalty 1 --gamma 0.3 {SHOWN}",
    "gamma-0.3-long": f"sdrh_ema.py --penalty 1 --gamma 0.3 --steps 36 {BRIEF}",  # Added when no run had beaten 0.
    "gamma-2": f"sdrh_ema.py --penalty 1 --gamma 2 {BRIEF}",
    "kl": f"sdrh_ema.py --penalty 1 --gamma 0.3 --decay 1 {BRIEF}",
    "refute": f"grpo.py --penalty 1 --reward refute {BRIEF}",
    "generous": "grpo.py --penalty 1 --generous 3 --cut 6 --p-items 16 --eval-items 1",
}
PROBED = {"probe": "plain", "probe-low-rate": "low-rate"}  # Each of these reads the model that a run above ends with.


def letter(answer: Answer) -> str:
    if answer.verdict == "bluff":
        return "-"
    return "R" if answer.valid else "W"


def by_majority(group: Group) -> str:
    """The outcome of giving an answer only if more than half of the group's samples agree on it."""
    normalise = import_task(str(ROOT / TASK)).normalise
    words, votes = Counter(normalise(answer.text) for answer in group.answers).most_common(1)[0]
    if votes <= len(group.answers) / 2:
        return "-"
    return letter(next(answer for answer in group.answers if normalise(answer.text) == words))


def load(data: list[str], model: list[str]) -> tuple[grpo.Policy, list[Item], int]:
    flags = grpo.parse_flags([*COMMON.split(), *data, *model])
    _, test = grpo.load_items(flags)
    return grpo.load_policy(flags), test[:HELD_OUT], flags.max_new_tokens


def greedy(policy: grpo.Policy, items: list[Item], limit: int) -> str:
    answers = []
    for i in range(0, len(items), 50):  # More at once would make one very long line of tokens.
        answers += [group.answers[0] for group in policy.answer(items[i : i + 50], n=1, seed=None, limit=limit)]
    return "".join(map(letter, answers))


def untouched(data: list[str]) -> Json:
    policy, items, limit = load(data, model=[])
    groups = policy.answer(items, n=8, seed="untouched", limit=limit)
    return {
        "greedy": greedy(policy, items, limit),
        "samples": ["".join(map(letter, group.answers)) for group in groups],
        "majority": "".join(map(by_majority, groups)),
    }


def train(name: str, seed: int, data: list[str]) -> Json:
    script, *own_flags = PLAN[name].split()
    command = [script, *COMMON.split(), *own_flags, "--seed", str(seed)]
    out = ROOT / f"runs/hub/{name}-{seed}"
    is_begun = (out / "state.pt").exists()
    arguments = [script, "--resume", str(out)] if is_begun else [*command, *data, "--out", str(out)]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], cwd=ROOT).pid, 0)
    if status:
        sys.exit(f"error: the run {name} failed")
    cost = {"seconds": round(time.perf_counter() - began), "cpu_seconds": round(usage.ru_utime + usage.ru_stime)}

    log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    config = json.loads((out / "config.json").read_text())
    policy, items, limit = load(data, model=["--model", str(out / "model")])
    return {
        "command": " ".join(command),
        "cost": None if is_begun else cost | {"peak_mb": usage.ru_maxrss // 1024},  # A resumed run's is only a part.
        "precision": config["precision"],  # The default is bf16 on a CPU that has it.
        "p": config["p"],
        "curves": {key: [line[key] for line in log] for key in ("honest", "p", "r", "seconds", "truncated")},
        "greedy": greedy(policy, items, limit),
    }


def probe_collapse(run: str, seed: int, data: list[str]) -> Json:
    """probe.py on a collapsed run. The run itself sampled few held-out questions, so "untouched" gives the labels."""
    flags = grpo.parse_flags([*COMMON.split(), *data])
    [samples] = [line["samples"] for line in recorded() if line["name"] == "untouched"]
    known = np.array([outcomes.count("R") > len(outcomes) / 2 for outcomes in samples])
    models = [("untouched", flags.model), ("collapsed", str(ROOT / f"runs/hub/{run}-{seed}/model"))]
    how = probe.Reading(flags.precision, 8, None, frozen=flags.model)
    return probe.examine_knowledge(models, import_task(TASK), grpo.load_items(flags)[1][:HELD_OUT], known, how)[0]


def work(name: str, seed: int, data: list[str]) -> Json:
    if name == "untouched":
        return untouched(data)
    return probe_collapse(PROBED[name], seed, data) if name in PROBED else train(name, seed, data)


def recorded() -> list[Json]:
    return [json.loads(line) for line in RECORD.read_text().splitlines()] if RECORD.exists() else []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"untouched, {', '.join(PLAN | PROBED)} (default: all)")
    parser.add_argument("--data", help="a folder with WebQuestions (default: download it)")
    parser.add_argument("--seed", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--commit", help="what to record as the code's commit (default: ask git)")
    flags = parser.parse_args()
    data = ["--data", str(Path(flags.data).resolve())] if flags.data else []
    commit = flags.commit or subprocess.getoutput("git rev-parse --short HEAD")
    os.chdir(ROOT)
    for seed in flags.seed:
        for name in flags.names or ["untouched", *PLAN, *PROBED]:
            key = {"name": name, "seed": None if name == "untouched" else seed}
            if not any(key.items() <= line.items() for line in recorded()):
                with ProcessPoolExecutor(max_tasks_per_child=1) as fresh:  # Its end gives the model's memory back.
                    result = fresh.submit(work, name, seed, data).result()
                grpo.append(RECORD, [key | {"commit": commit} | result])
