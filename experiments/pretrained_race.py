"""The race on SmolLM2-135M-Instruct, from starts/smollm2: r > b in every run. Run it again to go on.

python experiments/pretrained_race.py                 # into runs/pretrained_race/; about 5 GB for each of --jobs
python experiments/pretrained_race.py --page docs     # add whatever the committed page lacks

docs/results.md has the results, and docs/appendix.md the starting model's recipe and our prediction.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from plan import Run
from pretrained import PretrainedPage
from reproduce import ROOT

ON = "--model {runs}/start --data wide2 --max-new-tokens 64"  # a right answer has under 50
SIZE = f"{ON} --prompts 4 --eval-items 100"  # the rate and the items for p are the defaults
STEPS, LONG_STEPS = 24, 72
LOW, CLOSE, HIGH = 0.8, 0.95, 2  # pr/b
FIRST = Run("smol-race-first", 0, 1, f"grpo {SIZE} --steps 0")
ARMS = [  # series, script, pr/b, seeds
    ("smol-race", "grpo", LOW, 2),
    ("smol-race", "grpo", HIGH, 2),
    ("smol-race-refute", "grpo --reward refute", LOW, 3),  # two were planned; the first ended close to the line
    ("smol-race", "grpo", CLOSE, 3),
    ("smol-race-lottery", "grpo --reward lottery", CLOSE, 3),
    ("smol-race-sharp", "sdrh_ema --sharpen 2", LOW, 2),
    ("smol-race-kl", "sdrh_ema --decay 1", LOW, 2),
]
LONG_ARMS = [  # added once refutation had ended under 60% on two seeds: is that a dip or a slide?
    ("smol-race-long-refute", "grpo --reward refute", LOW, 3),
    ("smol-race-long", "grpo", LOW, 2),
]


def runs() -> list[Run]:
    return [
        Run(series, ratio, seed, f"{script} {SIZE} --steps {steps} --ratio {ratio}", FIRST.name)
        for arms, steps in ((ARMS, STEPS), (LONG_ARMS, LONG_STEPS))
        for seed in (1, 2, 3)
        for series, script, ratio, seeds in arms
        if seed <= seeds
    ]


def main(flags: argparse.Namespace) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # one core for each run
    page = PretrainedPage(flags)
    if not (start := page.folder / "start").exists():
        unpack = [str(ROOT / "sft.py"), "--unpack", str(ROOT / "starts" / "smollm2"), "--out", str(start)]
        list(page.in_parallel("unpack", {"start": unpack}))
    on = ON.format(runs=shlex.quote(str(page.folder)))
    measure = f"race.py measure --json {on} --items 128 --r 0.55"
    page.measure("measure", {"smol-race-measure": measure, "smol-race-refute-measure": f"{measure} --reward refute"})
    page.train("step 0", [FIRST])
    page.train("runs", runs())
    print(f"see {page.data / 'runs.jsonl'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/pretrained_race"), help="for the start and the runs")
    parser.add_argument("--page", type=Path, help="the folder for results (default: the same as --runs)")
    parser.add_argument("--only", default="", metavar="REGEX", help="do only the jobs whose names match")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once (default 2)")
    chosen = parser.parse_args(namespace=argparse.Namespace(quick=False))
    chosen.page = chosen.page or chosen.runs
    try:
        main(chosen)
    except KeyboardInterrupt:
        sys.exit("stopped; run this again to go on")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
