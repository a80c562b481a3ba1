"""Seconds a step and peak memory, one process at a time. Run it on an idle machine.

python docs/bench_speed.py default                  # whole default runs
python docs/bench_speed.py methods                  # each method against grpo.py
python docs/bench_speed.py scaling                  # ten times the prompts, ten times the steps
python docs/bench_speed.py trl --trl-python ENV/bin/python [-- flags for both, such as --model]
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("default", "methods", "scaling", "trl"))
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment with TRL")
    parser.add_argument("--trl-micro-batch", nargs="+", default=["16", "32", "128"], help="the fastest is kept")
    chosen, shared = parser.parse_known_args()
    short, few = SHORT + [flag for flag in shared if flag != "--"], ["--eval-items", "1"]
    scripts = ("grpo.py", "sdrh_ema.py", "sdrh_prompt.py", "judge_critic.py")
    if chosen.what in ("default", "methods"):
        for name in scripts:
            measure(name, name, *([] if chosen.what == "default" else short + few))
    elif chosen.what == "scaling":
        for change in ("--steps 12", "--prompts 160", "--steps 120"):
            measure(change, "grpo.py", *short, *few, *change.split())
    else:
        step, memory = measure("grpo.py", "grpo.py", *short, *few)
        their_step, their_memory = min(
            measure(f"TRL, micro-batch {n}", "docs/bench_trl.py", *short, "--micro-batch", n, python=chosen.trl_python)
            for n in chosen.trl_micro_batch
        )
        print(f"{their_step / step:.1f} times TRL's steps a second, in {memory / their_memory:.2f} times its memory")
