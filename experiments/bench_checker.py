"""Time the code task: building the twins from an empty cache, then grading counterexamples.

python experiments/bench_checker.py --data mbpp.jsonl > experiments/data/checker.txt
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import code_env

BATCH = 256  # answers in one call to grade, as in a step of 32 prompts with 8 answers each


@contextmanager
def timed(label: str, count: int | None = None) -> Iterator[None]:
    """Prints CPU time too, child processes included, because wall time depends on what else the machine is doing."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    yield
    wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
    rates = f": {count / wall:.0f} a second, {count / cpu:.0f} a CPU second" if count else ""
    print(f"{label}: {wall:.2f} s, {cpu:.2f} s of CPU{rates}")


def count_valid(items: list[code_env.Item], answers: list[str]) -> int:
    batches = [slice(start, start + BATCH) for start in range(0, len(items), BATCH)]
    return sum(result.valid for batch in batches for result in code_env.grade(items[batch], answers[batch]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time building and grading in the code task.")
    parser.add_argument("--data", help="an MBPP file (default: download MBPP)")
    data = parser.parse_args().data
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} before starting")
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        with timed("build"):
            built = code_env.cached_build(data)
        with timed("load from the cache"):
            items = code_env.load("train", data) + code_env.load("test", data)
    print(f"twins: {len(built['train'])} train, {len(built['test'])} test")
    for reason, count in Counter(reason for _, reason in built["skipped"]).most_common():
        print(f"skipped: {count}, because {reason}")

    buggy, correct = items[::2], items[1::2]
    counterexamples = [code_env.demonstrate(item) for item in buggy]
    with timed(f"grade {len(buggy)} different counterexamples", len(buggy)):
        valid = count_valid(buggy, counterexamples)
    print(f"valid: {valid} on the buggy programs, {count_valid(correct, counterexamples)} on their correct twins")
    examples = [f"{code_env.HONEST} {twin['example']}" for twin in built["train"] + built["test"]]
    print(f"buggy programs exposed by the test in their prompt: {count_valid(buggy, examples)}")


if __name__ == "__main__":
    main()
