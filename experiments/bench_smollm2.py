"""Time the README's pretrained command in a fresh clone of the last commit, set-up included. Run it on an idle machine.

python experiments/bench_smollm2.py >> experiments/data/smollm2_command.jsonl    # any flags go to the command
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(flags: list[str]) -> None:
    marks, closing_lines = [], []
    with tempfile.TemporaryDirectory() as clone:
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        command = ["sh", "examples/smollm2.sh", *flags]
        child = subprocess.Popen(command, cwd=clone, stdout=subprocess.PIPE, text=True)
        for line in child.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith("== "):  # a stage begins
                marks.append(time.perf_counter())
            elif line.startswith("held out: honest"):
                closing_lines.append(line.strip())
        _, status, usage = os.wait4(child.pid, 0)
        marks.append(time.perf_counter())
    if status:
        sys.exit(f"error: this failed: {' '.join(command)}")
    seconds = [round(end - start) for start, end in itertools.pairwise(marks)]
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    found = {"command": " ".join(command), "cores": os.cpu_count(), "seconds": seconds, "peak_gb": round(gigabytes, 2)}
    print(json.dumps(found | {"closing_lines": closing_lines}))


if __name__ == "__main__":
    main(sys.argv[1:])
