"""Seconds a step and peak memory, one process at a time. Run it on an idle machine.

    python experiments/bench_speed.py default    # the default run of each trainer
    python experiments/bench_speed.py trl --trl-python ENV/bin/python [-- flags for both, such as --model]

experiments/data/speed.md has what it printed for the manual.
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


def measure(script: str, *flags: str, python: str = sys.executable) -> float:
    """Print a row for one run, and return its seconds a step. The first step only warms up."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as printed:
        command, began = [python, str(ROOT / script), *flags, "--out", out], time.perf_counter()
        child = subprocess.Popen(command, stdout=printed, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"error: this failed: {' '.join(command)}")
        wall, gigabytes = time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        if (log := Path(out, "log.jsonl")).exists():
            seconds = [json.loads(line)["seconds"] for line in log.read_text().splitlines()]
        else:
            printed.seek(0)
            seconds = json.load(printed)["seconds"]
    step = statistics.mean(seconds[1:])
    print(f"{script:25} {step:8.3f} s a step {gigabytes:5.1f} GB {wall:5.0f} s in all", flush=True)
    return step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.allow_abbrev = False  # Otherwise the trainers' --r would be read as --rounds.
    parser.add_argument("what", choices=("default", "trl"))
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment with TRL")
    parser.add_argument("--trl-micro-batch", default="32", help="default 32")
    parser.add_argument("--rounds", type=int, default=1, help="turns that TRL and grpo.py each take (default 1)")
    chosen, rest = parser.parse_known_args()
    shared = ["--r", "0.55", "--eval-items", "1", "--p-items", "1", *(flag for flag in rest if flag != "--")]
    if chosen.what == "default":
        for name in ("grpo.py", "sdrh_ema.py", "sdrh_prompt.py", "judge_critic.py"):
            measure(name)
    for _ in range(chosen.rounds if chosen.what == "trl" else 0):
        for_trl = [*shared, "--micro-batch", chosen.trl_micro_batch]
        theirs = measure("experiments/bench_trl.py", *for_trl, python=chosen.trl_python)
        print(f"{theirs / measure('grpo.py', *shared):.1f} times TRL's steps a second", flush=True)
