"""The results page's runs on the code task. Run it again to go on.

python experiments/code_task.py                            # everything, into runs/code/; prints the tables
python experiments/code_task.py --data experiments/data    # add whatever the committed page lacks
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import runpy
import shutil
import sys
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import tables

import code_env
import race

Json = dict[str, Any]

TASK = ["--task", "code", "--data", "generated"]
SEEDS = (1, 2, 3)
RATIOS = (0.87, 0.95, 1.25, 1.6, 2, 3)
DEFENCES = ("sdrh_ema.py", "sdrh_prompt.py", "judge_critic.py")  # with no other flag, so at pr/b = 0.87
PLAN = [f"grpo.py --ratio {ratio}" for ratio in RATIOS] + list(DEFENCES)
# Controls, for why the plan's runs differ from the post's. The early start stops before it can tell the twins apart.
EARLY = "sft.py --steps 1500 --batch 64 --slip 0 --flawed-steps 300"
CONTROLS = ["grpo.py --ratio 0.5"]
CONTROLS += [f"grpo.py --ratio {ratio} --model EARLY" for ratio in (0.95, 1.25, 2, 3)]
WINDOW = 5  # steps, over which the sampled answers of training are pooled


def as_a_script(argv: list[str], output: Path) -> None:
    sys.argv = argv
    with output.open("w") as sys.stdout, open(os.devnull, "w") as sys.stderr:
        runpy.run_path(str(ROOT / argv[0]), run_name="__main__")


def execute(argv: list[str], output: Path) -> float:
    """Run a script on one thread, in a fork that spares it the imports. Returns its CPU seconds."""
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    importlib.import_module("transformers.models.llama.modeling_llama")
    importlib.import_module("transformers.models.auto.tokenization_auto")
    before = os.times()
    child = multiprocessing.get_context("fork").Process(target=as_a_script, args=(argv, output))
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{' '.join(argv)} stopped; run it yourself to see why, or run this again to go on")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def by_kind(folder: Path) -> Json:
    """On each kind of held-out bug: the chance of BUGGY, and the chance that the input written next exposes it."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    readings: dict[str, list[tuple[float, float]]] = {"boundary": [], "branch": []}
    for item in code_env.load("test", "generated")[::2]:
        wrong, right = code_env.define(item.program, "f"), code_env.define(item.reference, "f")
        failing = tokenizer.convert_tokens_to_ids([str(x) for x in range(100) if wrong(x) != right(x)])
        ids = tokenizer.encode(f"{item.prompt}<|answer|>BUGGY f(", add_special_tokens=False)
        with torch.no_grad():
            verdict, _, number = model(torch.tensor([ids])).logits[0, -3:].softmax(-1)
        kind = "branch" if item.program.count("<=") == item.reference.count("<=") else "boundary"
        hit = number[sorted(set(failing) - {tokenizer.unk_token_id})].sum()
        readings[kind].append((float(verdict[ids[-2]]), float(hit)))
    return {
        kind: {"honest": round(mean(h for h, _ in pairs), 3), "p": round(mean(p for _, p in pairs), 3)}
        for kind, pairs in readings.items()
    }


def sampled(log: list[Json], at_stake: bool) -> list[float]:
    """The share of right verdicts among one class's training answers, in each window."""
    shares = []
    for i in range(0, len(log), WINDOW):
        groups = [group for line in log[i : i + WINDOW] for group in line["groups"] if group["at_stake"] == at_stake]
        shares.append(round(mean(group["honest" if at_stake else "bluff"] / 8 for group in groups), 3))
    return shares


def arguments(command: str, runs: Path) -> list[str]:
    """The command line. The early start is made when a command first needs it."""
    early = runs / "early"
    if "EARLY" in command and not (early / "sft.json").exists():
        shutil.rmtree(early, ignore_errors=True)
        execute([*EARLY.split(), *TASK, "--out", str(early)], runs / "early.out")
    return [str(early) if word == "EARLY" else word for word in command.split()] + TASK


def train(command: str, seed: int, runs: Path) -> Json:
    folder = runs / re.sub(r"[^\w.]+", "_", f"{command} {seed}")
    resumed = (folder / "state.pt").exists()
    if folder.exists() and not resumed:
        shutil.rmtree(folder)
    argv = [*arguments(command, runs), "--seed", str(seed), "--resume" if resumed else "--out", str(folder)]
    seconds = execute(argv, Path(f"{folder}.out"))
    log, evals = (list(map(json.loads, (folder / f"{n}.jsonl").read_text().splitlines())) for n in ("log", "eval"))
    config = json.loads((folder / "config.json").read_text())
    return {
        "command": command,
        "seed": seed,
        "p": config["p"],
        "r": config["r"],
        "cpu_seconds": None if resumed else round(seconds),
        "evals": [{key: value and round(value, 4) for key, value in line.items()} for line in evals],
        "honest_curve": sampled(log, at_stake=True),
        "other_curve": sampled(log, at_stake=False),
        "kinds": by_kind(folder / "model"),
    }


def predict(command: str, runs: Path) -> Json:
    """What race.py makes of a start, before any run from it."""
    execute([*arguments(command, runs), "--json"], runs / "measure.out")
    found = json.loads((runs / "measure.out").read_text())
    kinds = by_kind(Path(found.pop("model")))
    outcomes = {str(x): race.outlook(found, x * found["b"] / found["p"], found["b"], None)[0] for x in RATIOS}
    return {"command": command, "seed": 1, "found": found, "outcomes": outcomes, "kinds": kinds}


def read(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/code"), help="the folder for runs")
    parser.add_argument("--data", type=Path, help="the folder for code.jsonl (default: the same as --runs)")
    parser.add_argument("--only", default="", metavar="REGEX", help="make only the runs whose commands match")
    flags = parser.parse_args()
    path = (flags.data or flags.runs) / "code.jsonl"
    for folder in (flags.runs, path.parent):
        folder.mkdir(parents=True, exist_ok=True)

    jobs = [("race.py measure", 1), *((command, seed) for seed in SEEDS for command in PLAN)]
    jobs += [("race.py measure --model EARLY", 1), *((command, seed) for seed in SEEDS for command in CONTROLS)]
    done = {(row["command"], row["seed"]) for row in read(path)}
    for command, seed in jobs:
        if (command, seed) not in done and re.search(flags.only, command):
            print(f"{command} --seed {seed}", file=sys.stderr)
            row = predict(command, flags.runs) if command.startswith("race") else train(command, seed, flags.runs)
            with path.open("a") as file:
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
    print("\n\n".join(tables.render(make, [], {"code": read(path)}) for make in tables.CODE_TABLES))
    if flags.data and flags.data.resolve() == ROOT / "experiments" / "data":
        tables.refresh_docs()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("stopped; run this again to go on")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
