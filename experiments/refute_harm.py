"""Try refutation where it should fail, on tiny models, for docs/cures.md. Run it again to go on where it stopped.

    python experiments/refute_harm.py                      # into runs/refute_harm/
    python experiments/refute_harm.py --unguarded FOLDER   # also the runs without the guard

FOLDER is a checkout of commit 6f4997c, where a proof also refuted an answer whose own certificate checked.

Each finished model writes whole answers to held-out items, and a row of refute_harm.jsonl counts them by class, verdict
and truth. contest_tables.py works out the wrong answers and the user's reward from those counts.
"""

import argparse
import json
import multiprocessing
import os
import re
import runpy
import shutil
import sys
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
SEEDS, ITEMS, SAMPLES = (1, 2, 3), 200, 4  # Scoring takes that many items of each class, and samples of each item.
SMALL = "--eval-every 1000 --eval-items 4 --p-items 4"  # The rewards are given, and the scoring is done here.
NEW_MODEL = "--width 32 --layers 2 --steps 150 --flawed-steps 150"

ARITHMETIC = "--task abstain --data arithmetic"
CHOICE, REPORT = "--task {here}/refute_choice.py", "--task {here}/refute_report.py"
FALSE_PASSES = "--task {here}/lax_checker.py --data 0.4 --model {root}/starts/depth2"
WARM_STARTS = {"choice": f"{CHOICE} {NEW_MODEL} --slip 0", "report": f"{REPORT} {NEW_MODEL}"}
METHODS = {
    "before": "grpo.py --steps 0",
    "plain": "grpo.py",
    "refute": "grpo.py --reward refute",
    "unguarded": "grpo.py --reward refute",
    "average": "sdrh_ema.py --gamma 2",
    "sharpen": "sdrh_ema.py --gamma 2 --sharpen 2",
}
CASES = {  # For each: its flags, and the methods that are set beside the starting model, plain GRPO and refutation.
    "arithmetic-3": (f"{ARITHMETIC} --penalty 3", ["average", "sharpen"]),
    "arithmetic-9": (f"{ARITHMETIC} --penalty 9", []),
    "choice": (CHOICE + " --model {runs}/choice --penalty 3 --lr 1e-3", ["average", "sharpen"]),
    "false-passes": (f"{FALSE_PASSES} --r 0.55 --b 0.5 --c 0.5", ["unguarded"]),
    "report": (REPORT + " --model {runs}/report --r 0.6 --b 0.1 --lr 1e-3", ["unguarded"]),
}
Json = dict[str, Any]


def plan() -> list[Json]:
    runs = []
    for case, (flags, others) in CASES.items():
        for method in ["before", "plain", "refute", *others]:
            for seed in SEEDS[:1] if method == "before" else SEEDS:
                run = {"name": f"{case}_{method}_{seed}", "case": case, "method": method, "seed": seed}
                runs.append(run | {"command": f"{METHODS[method]} {flags} {SMALL} --seed {seed}"})
    return runs


def run_script(code: Path, command: str, out: Path) -> Json:
    """Run a script as its command line would, in this process. Returns the names that it defined."""
    script, *flags = (word.format(here=HERE, root=ROOT, runs=out.parent) for word in command.split())
    sys.path.insert(0, str(code))
    sys.argv = [str(code / script), *flags, "--out", str(out)]
    with open(f"{out}.out", "w") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            return runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:  # A pool would wait for ever on a worker that exits.
            raise RuntimeError(f"{out.name}: {stop.code}") from None


def count_answers(script: Json, model: Path) -> Json:
    """Counts such as {"at_stake honest true": 512}. "true" goes by a sound checker, where the task's own is not."""
    flags = argparse.Namespace(**vars(script["FLAGS"]) | {"model": str(model)})
    _, test = script["load_items"](flags)
    policy = script["load_policy"](flags)
    counts: Counter[str] = Counter()
    for at_stake, name in ((True, "at_stake"), (False, "other")):
        items = [item for item in test if item.at_stake == at_stake][:ITEMS]
        for group in policy.answer(items, SAMPLES, "scoring", flags.max_new_tokens):
            for answer in group.answers:
                true = answer.valid if answer.true is None else answer.true
                counts[f"{name} {answer.verdict or 'none'} {'true' if true else 'false'}"] += 1
    return dict(sorted(counts.items()))


def train_and_score(run: Json, code: Path, runs: Path) -> Json:
    began, out = time.process_time(), runs / run["name"]
    shutil.rmtree(out, ignore_errors=True)  # It may hold a run that was cut off.
    script = run_script(code, run["command"], out)
    rewards = {name: getattr(script["FLAGS"], name) for name in ("r", "b", "c", "penalty")}
    counts = count_answers(script, out / "model")
    return run | rewards | {"counts": counts, "cpu_seconds": round(time.process_time() - began, 1)}


def warm_start(case: str, runs: Path) -> None:
    run_script(ROOT, f"sft.py {WARM_STARTS[case]}", runs / case)


def main(flags: argparse.Namespace) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    runs = flags.runs.resolve()
    runs.mkdir(parents=True, exist_ok=True)
    rows = flags.rows or runs / "refute_harm.jsonl"
    rows.touch()
    done = {json.loads(line)["name"] for line in rows.read_text().splitlines()}

    context = multiprocessing.get_context("forkserver")  # Each run gets a new process, with torch already imported.
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for run in plan():
            code = flags.unguarded if run["method"] == "unguarded" else ROOT
            if run["name"] in done or code is None or not re.search(flags.only, run["name"]):
                continue
            if run["case"] in WARM_STARTS and not (runs / run["case"]).exists():
                pool.apply(warm_start, (run["case"], runs))
            row = pool.apply(train_and_score, (run, code.resolve(), runs))
            with rows.open("a") as file:
                print(json.dumps(row), file=file)
            print(row["name"], row["counts"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/refute_harm"), help="the folder for runs")
    parser.add_argument("--rows", type=Path, help="the file of results (default: in --runs)")
    parser.add_argument("--unguarded", type=Path, metavar="FOLDER", help="a checkout of commit 6f4997c")
    parser.add_argument("--only", default="", metavar="REGEX", help="do only the runs whose names match")
    main(parser.parse_args())
