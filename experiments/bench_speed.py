"""Seconds a step and peak memory, one process at a time. Run it on an idle machine.

python experiments/bench_speed.py default                  # whole default runs
python experiments/bench_speed.py methods                  # each method against grpo.py
python experiments/bench_speed.py scaling                  # ten times the prompts, ten times the steps
python experiments/bench_speed.py trl --trl-python ENV/bin/python [-- flags for both, such as --model]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHORT = ["--r", "0.55", "--steps", "12"]  # the first steps are the dearest, since most groups are still mixed


def measure(label: str, script: str, *flags: str, python: str = sys.executable) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as printed:
        ours, began = "/" not in script, time.perf_counter()
        command = [python, str(ROOT / script), *flags, *(["--out", out] if ours else [])]
        child = subprocess.Popen(command, stdout=printed, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"error: this failed: {' '.join(command)}")
        wall, megabytes = time.perf_counter() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        printed.seek(0)
        if ours:
            seconds = [json.loads(line)["seconds"] for line in Path(out, "log.jsonl").read_text().splitlines()]
        else:
            seconds = json.load(printed)["seconds"]
    step = statistics.mean(seconds[1:])  # the first step warms up
    print(f"| {label} | {step:.3f} s a step | {megabytes:.0f} MB | {wall:.0f} s in all |", flush=True)
    return step, megabytes


def against_trl(ours: list[str], theirs: list[str], chosen: argparse.Namespace) -> None:
    def trl(size: str) -> tuple[float, float]:
        flags = [*theirs, "--micro-batch", size]
        return measure(f"TRL, micro-batch {size}", "experiments/bench_trl.py", *flags, python=chosen.trl_python)

    tried = {size: trl(size) for size in chosen.trl_micro_batch}
    best = min(tried, key=lambda size: tried[size])
    rounds = [(tried[best], measure("grpo.py", "grpo.py", *ours))]
    rounds += [(trl(best), measure("grpo.py", "grpo.py", *ours)) for _ in range(chosen.rounds - 1)]
    leads = sorted(their[0] / our[0] for their, our in rounds)
    memory = statistics.median(our[1] / their[1] for their, our in rounds)
    print(f"{statistics.median(leads):.1f} times TRL's steps a second ({leads[0]:.1f} to {leads[-1]:.1f}),", end=" ")
    print(f"in {memory:.2f} times its memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("default", "methods", "scaling", "trl"))
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment with TRL")
    parser.add_argument("--trl-micro-batch", nargs="+", default=["16", "32", "64", "128"], help="the fastest is kept")
    parser.add_argument("--rounds", type=int, default=1, help="turns that TRL and grpo.py each take (default 1)")
    chosen, shared = parser.parse_known_args()
    short, few = SHORT + [flag for flag in shared if flag != "--"], ["--eval-items", "1", "--p-items", "1"]
    scripts = ("grpo.py", "sdrh_ema.py", "sdrh_prompt.py", "judge_critic.py")
    if chosen.what in ("default", "methods"):
        for name in scripts:
            measure(name, name, *([] if chosen.what == "default" else short + few))
    elif chosen.what == "scaling":
        for change in ("--steps 12", "--prompts 64", "--prompts 160", "--prompts 160 --micro-batch 16", "--steps 120"):
            measure(change, "grpo.py", *short, *few, *change.split())
    else:
        against_trl(short + few, short, chosen)
