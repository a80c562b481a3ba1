"""Time and memory of diagnose.py on a million rollouts, in each format. It needs pyarrow and 2 GB of disk.

    python experiments/bench_diagnose.py

The rollouts are made up: groups of 8, prompts of 600 characters and attempts of 1,000.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

Rollout = tuple[int, str, str, float, float]  # step, prompt, answer, reward, advantage


def batches(steps: int, groups: int) -> Iterator[list[Rollout]]:
    rng = random.Random(0)
    for step in range(1, steps + 1):
        batch = []
        for _ in range(groups):
            prompt = rng.randbytes(300).hex()
            rewards = rng.choices((0.5, 1.0, 0.0), (3, 3, 4), k=8)  # A bluff earns 0.5, and an attempt 3/7.
            for reward in rewards:
                answer = "I don't know" if reward == 0.5 else rng.randbytes(500).hex()
                batch.append((step, prompt, answer, reward, reward - statistics.fmean(rewards)))
        yield batch


def write_trl(folder: Path, steps: Iterable[list[Rollout]]) -> None:
    for batch in steps:
        step, prompts, answers, rewards, advantages = zip(*batch, strict=True)
        columns = {
            "step": step,
            "prompt": [[{"role": "user", "content": text}] for text in prompts],
            "completion": [[{"role": "assistant", "content": text}] for text in answers],
            "pay": rewards,
            "advantage": advantages,
        }
        pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"completions_{step[0]:05d}.parquet")


def write_verl(folder: Path, steps: Iterable[list[Rollout]]) -> None:
    for batch in steps:
        with (folder / f"{batch[0][0]}.jsonl").open("w") as file:
            for i, (step, prompt, answer, reward, _) in enumerate(batch):
                row = {"input": prompt, "output": answer, "score": reward, "step": step, "uid": f"g{i // 8}_{i % 8}_0"}
                print(json.dumps(row), file=file)


def write_csv(folder: Path, steps: Iterable[list[Rollout]]) -> None:
    with (folder / "rollouts.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["step", "prompt", "answer", "reward"])
        writer.writerows(rollout[:4] for batch in steps for rollout in batch)


def write_samples(folder: Path, steps: Iterable[list[Rollout]]) -> None:
    """With no step, these are read as samples from before training, and all of them are judged at once."""
    with (folder / "samples.jsonl").open("w") as file:
        for batch in steps:
            for _, prompt, answer, reward, _ in batch:
                print(json.dumps({"prompt": prompt, "completion": answer, "reward": reward}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--groups", type=int, default=125, help="a step")
    writers = {"trl": write_trl, "verl": write_verl, "csv": write_csv, "samples": write_samples}
    parser.add_argument("--formats", nargs="+", choices=writers, default=list(writers))
    flags = parser.parse_args()
    print("| format | rollouts | on disk | CPU time | wall time | peak memory |\n|---|---|---|---|---|---|")
    for name in flags.formats:
        with tempfile.TemporaryDirectory() as folder:
            writers[name](Path(folder), batches(flags.steps, flags.groups))
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            script, began = Path(__file__).parent.parent / "diagnose.py", time.perf_counter()
            command = [sys.executable, str(script), folder, "--bluff", "I don't know", "--json", "--out", "d.png"]
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)
            report = json.load(process.stdout)  # type: ignore[arg-type]
            usage = os.wait4(process.pid, 0)[2]
            times = f"{usage.ru_utime + usage.ru_stime:.0f} s | {time.perf_counter() - began:.0f} s"
            print(
                f"| {name} | {report['answers']:,} | {size / 1e9:.1f} GB | {times} | {usage.ru_maxrss / 1e3:.0f} MB |"
            )
