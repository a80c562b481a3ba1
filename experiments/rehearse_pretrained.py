"""How well does `race.py rehearse` foretell runs of pretrained models, and what does it cost there? (docs/race.md)

    python experiments/rehearse_pretrained.py predict 135M                # Commit the result before going on.
    python experiments/rehearse_pretrained.py predict 1.7B --data FOLDER  # FOLDER has WebQuestions.
    python experiments/rehearse_pretrained.py run --seed 11               # the real runs of the 135M model
    python experiments/rehearse_pretrained.py steps 135M                  # times training steps; also takes 1.7B
    python experiments/rehearse_pretrained.py table                       # the table in docs/race.md

All but the last add lines to data/rehearse_pretrained.jsonl. The 1.7B model's real runs are those of hub_runs.py.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hub_tables
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import grpo
import race
import rehearsal
from rehearsal import Setting, Training
from task_protocol import Json

RECORD, WORK = ROOT / "experiments/data/rehearse_pretrained.jsonl", ROOT / "runs/rehearse"
SMALL = ["--model", str(WORK / "smollm2"), *"--data wide2 --max-new-tokens 64 --prompts 4 --steps 160".split()]
SMALL_P, RATIOS = 0.71625, (0.95, 1.25)  # This p is the one that pretrained_race.py measured.
LARGE = ["--task", str(ROOT / "examples/tasks/questions.py"), *"--lora 8 --penalty 1".split()]
LARGE_RUNS = {  # For each run of hub_runs.py: its penalty, its reward and its gamma.
    "low-penalty": (0.03, "checker", 0),
    "checker": (0.18, "checker", 0),
    "lottery": (0.18, "lottery", 0),
    "plain": (1, "checker", 0),
    "refute": (1, "refute", 0),
    "gamma-0.1": (1, "checker", 0.1),
    "gamma-0.3": (1, "checker", 0.3),
    "gamma-2": (1, "checker", 2),
}


def unpack_small_model() -> None:
    if not (WORK / "smollm2").exists():
        unpack = [sys.executable, "sft.py", "--unpack", "starts/smollm2", "--out", str(WORK / "smollm2")]
        subprocess.run(unpack, cwd=ROOT, check=True)


def foretold(bank: rehearsal.Bank, setting: Setting, how: Training) -> Json:
    [said] = map(rehearsal.describe, rehearsal.play(bank, [setting], how))
    return {"honest": np.round(said["windows"]["honest"], 3).tolist(), "survives": said["survives"]}


def predict(model: str, data: list[str]) -> Json:
    if model == "135M":
        unpack_small_model()
    began = time.process_time()
    bank, found = race.read_bank(race.parse_flags(["rehearse", *(SMALL if model == "135M" else LARGE + data)]))
    if model == "135M":
        how = Training(steps=160, prompts=4, lr=found["lr"])
        cliff = rehearsal.foretell(bank, [Setting(RATIOS[0])], how)["cliff"]
        runs = {str(ratio): foretold(bank, Setting(ratio), how) for ratio in RATIOS}
    else:
        cliff, runs = None, {}
        for name, (penalty, reward, gamma) in LARGE_RUNS.items():
            setting = Setting(bank.p * (1 + penalty) / penalty, reward, gamma=gamma)
            runs[name] = foretold(bank, setting, Training(steps=12, prompts=4, lr=3e-4, b=penalty))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    cost = {"cpu_seconds": round(time.process_time() - began), "peak_mb": peak_mb}
    return {"model": model, "items": found["items"], "p": bank.p, "cliff": cliff, "runs": runs} | cost


def train(ratio: float, seed: int) -> Json:
    """A real run of the 135M model: its sampled honest share for every five steps, and its last evaluation."""
    unpack_small_model()
    out = WORK / f"135M {ratio} {seed}"
    flags = [*SMALL, "--r", ratio * 0.5 / SMALL_P, "--seed", seed, "--p-items", 1, "--eval-items", 24]
    flags += ["--eval-every", 160, "--resume" if (out / "state.pt").exists() else "--out", out]
    subprocess.run([sys.executable, "grpo.py", *map(str, flags)], cwd=ROOT, check=True)
    counts = race.read_run(str(out)).t
    honest, answers = (counts[key].reshape(-1, rehearsal.WINDOW).sum(1) for key in ("honest", "answers"))
    log, evals = ([json.loads(line) for line in (out / name).open()] for name in ("log.jsonl", "eval.jsonl"))
    return {
        "ratio": ratio,
        "seed": seed,
        "honest": np.round(honest / answers, 3).tolist(),
        "step_seconds": round(np.mean([line["seconds"] for line in log]), 1),
        "held_out": {key: value for key, value in evals[-1].items() if isinstance(value, int | float)},
    }


def time_steps(model: str, data: list[str]) -> Json:
    """The mean seconds of a run's first three steps, at the default of 16 prompts and at 4."""
    if model == "135M":
        unpack_small_model()
    seconds = {}
    for prompts in (16, 4):
        with tempfile.TemporaryDirectory() as folder:
            flags = (
                [*SMALL, "--r", 0.5 / SMALL_P]
                if model == "135M"
                else [*LARGE, *data, "--lr", 3e-4, "--micro-batch", 32]
            )
            flags += ["--prompts", prompts, "--steps", 3, "--p-items", 2, "--eval-items", 1, "--out", f"{folder}/run"]
            subprocess.run([sys.executable, "grpo.py", *map(str, flags)], cwd=ROOT, check=True)
            log = Path(folder, "run/log.jsonl").read_text().splitlines()
        seconds[prompts] = round(np.mean([json.loads(line)["seconds"] for line in log]), 1)
    return {"model": model, "seconds_a_step": seconds}


def real_curves(model: str, run: str, recorded: list[Json]) -> list[list[float]]:
    """For each seed, the sampled honest share of every five steps."""
    if model == "135M":
        return [line["honest"] for line in recorded if str(line.get("ratio")) == run]
    by_step = [line["curves"]["honest"] for line in hub_tables.named(hub_tables.load(), run)]
    size = rehearsal.WINDOW
    return [[float(np.mean(steps[i : i + size])) for i in range(0, len(steps), size)] for steps in by_step]


def table() -> str:
    recorded, rows = [json.loads(line) for line in RECORD.read_text().splitlines()], []
    for prediction in (line for line in recorded if "runs" in line and "first_version" not in line):
        model = prediction["model"]
        for run, said in prediction["runs"].items():
            real = np.array(real_curves(model, run, recorded))
            if model == "135M":
                label, ratio = "plain GRPO", float(run)
            else:
                label = (hub_tables.CONTEST_RUNS | hub_tables.PENALTY_RUNS)[run]
                penalty = LARGE_RUNS[run][0]
                ratio = prediction["p"] * (1 + penalty) / penalty
            foretold_end = [f"{said['survives']:.0%}", f"{said['honest'][-1]:.0%}"]
            real_end = ", ".join(f"{share:.0%}" for share in real[:, -1])
            error = np.abs(said["honest"] - real.mean(0)).mean()
            rows.append([model, label, f"{ratio:.2f}", *foretold_end, real_end, f"{error:.2f}"])
    head = ["model", "run", "pr/b", "foretold to survive", "foretold end", "real end, by seed", "mean error"]
    return hub_tables.table(rows, head)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("predict", "run", "steps", "table"))
    parser.add_argument("model", nargs="?", choices=("135M", "1.7B"), default="135M")
    parser.add_argument("--data", help="a folder with WebQuestions (default: download it)")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--ratio", type=float, nargs="+", choices=RATIOS, default=RATIOS)
    flags = parser.parse_args()
    data = ["--data", flags.data] if flags.data else []
    if flags.job == "predict":
        grpo.append(RECORD, [predict(flags.model, data)])
    elif flags.job == "steps":
        grpo.append(RECORD, [time_steps(flags.model, data)])
    elif flags.job == "table":
        page = ROOT / "docs/race.md"
        page.write_text(re.sub(r"\| model \| run .*(\n\|.*)*", table(), page.read_text("utf-8")), "utf-8")
    else:
        for ratio in flags.ratio:
            grpo.append(RECORD, [train(ratio, flags.seed)])
