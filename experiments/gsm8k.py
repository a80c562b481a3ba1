"""Abstention on public data: SmolLM2-360M-Instruct on GSM8K's two-step problems. Run it again to go on.

python experiments/gsm8k.py                    # downloads GSM8K; into runs/gsm8k/, in about 9 GB
python experiments/gsm8k.py --data FOLDER      # with GSM8K's train and test files

The model is the smallest that can do some of it: its card gives 7.4% on GSM8K, and the 135M's gives 1.4%.
Short problems keep the answers short, and p off the floor.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

from plan import Run
from pretrained import PretrainedPage
from reproduce import ROOT

sys.path.insert(0, str(ROOT))
import abstain

TASK = "--task abstain --data {runs}/two-step"
WARM_START = (  # a quarter of its answers are "I don't know", whatever the problem
    f"--model HuggingFaceTB/SmolLM2-360M-Instruct {TASK} --rank 8 --steps 0 --flawed-steps 30 --batch 4 --slip 0 "
    "--hinted 0 --eval-items 32"
)
GRPO = f"grpo --model {{runs}}/start {TASK} --prompts 4 --lr 3e-5 --max-new-tokens 96 --p-items 32 --eval-items 24"
FIRST = Run("smol-gsm8k-first", 0, 1, f"{GRPO} --steps 0 --penalty 1")  # measures p; no step is paid
STEPS, MULTIPLES = 10, (4, 0.25)  # of lambda*


def write_two_step_problems(data: Path | None, folder: Path) -> None:
    """Those with two lines of working, from the whole test split and the first 1,000 of the training split."""
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 1000), ("test", None)):
        files = abstain.split_files(data, split) if data else [abstain.download(split)]
        rows = [row for file in files for _, row in abstain.read_rows(file)][:count]
        short = [row for row in rows if str(row.get("answer")).strip().count("\n") == 2]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in short))


def runs(p: float) -> list[Run]:
    """The prediction: the model abstains over a penalty of lambda* = p / (1 - p), and answers under it."""
    command = f"{GRPO} --steps {STEPS} --penalty"
    return [Run("smol-gsm8k", x, 1, f"{command} {x * p / (1 - p):.3f}", FIRST.name) for x in MULTIPLES]


def main(flags: argparse.Namespace) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    page = PretrainedPage(flags)
    write_two_step_problems(flags.data, page.folder / "two-step")
    answers = Counter(item.number for item in abstain.load("test", str(page.folder / "two-step")))
    print(f"the baseline: the commonest answer solves {max(answers.values())} of {answers.total()} test problems")
    if not (page.folder / "start").exists():
        options = shlex.split(WARM_START.format(runs=shlex.quote(str(page.folder))))
        list(
            page.in_parallel("warm start", {"start": [str(ROOT / "sft.py"), *options, "--out", f"{page.folder}/start"]})
        )
    page.train("p", [FIRST])
    if FIRST.name in page.rows:
        page.train("either side of lambda*", runs(page.rows[FIRST.name]["p"]))
    print(f"see {page.data / 'runs.jsonl'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with GSM8K's train and test files (default: download them)")
    parser.add_argument("--runs", type=Path, default=Path("runs/gsm8k"), help="the folder for the start and the runs")
    parser.add_argument("--page", type=Path, help="the folder for results (default: the same as --runs)")
    parser.add_argument("--only", default="", metavar="REGEX", help="do only the jobs whose names match")
    chosen = parser.parse_args(namespace=argparse.Namespace(quick=False, jobs=1))
    chosen.page = chosen.page or chosen.runs
    try:
        main(chosen)
    except KeyboardInterrupt:
        sys.exit("stopped; run this again to go on")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
