"""The runs behind "Tasks of other shapes" in docs/appendix.md, on a CPU. Run it again to go on where it stopped.

python experiments/shapes.py                              # into runs/shapes/, and print the tables
python experiments/shapes.py --rows experiments/data/shapes.jsonl     # the committed rows' tables
python experiments/shapes.py --only ^cure --last my_task.py           # the cures, on your own verdict-last task
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import runpy
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TASKS = ROOT / "examples" / "tasks"
SEEDS, RATIOS, LEADS = (1, 2, 3), (0.5, 0.7, 0.87, 1.25), (1, 10, 100)
START = "--width 32 --layers 2 --steps 150 --flawed-steps 150"
LONGER = "--width 32 --layers 2 --steps 400 --flawed-steps 300"  # added once the first seed's cures were seen
CURES = {"plain": "grpo.py", "refute": "grpo.py --reward refute", "sharpen": "sdrh_ema.py --gamma 2 --sharpen 2"}
Json = dict[str, Any]

VERDICT_FIRST = """
import verdict_last as last
from verdict_last import *

def swap(answer):
    return ": ".join(answer.split(": ")[::-1])

demonstrate = lambda item: swap(last.demonstrate(item))
blunder = lambda item, verdict, rng: swap(last.blunder(item, verdict, rng))
grade = lambda items, answers: last.grade(items, [": ".join(a.partition(":")[::-2]) for a in answers])
"""
SAFE_AHEAD = """
import several_bluffs
from several_bluffs import *

def blunder(item, verdict, rng):
    rare = verdict == "UNSURE" and rng.random() > 2 / (1 + {lead})
    return several_bluffs.blunder(item, "bluff" if rare else verdict, rng)
"""
VARIANTS = {"verdict_first": VERDICT_FIRST, "longer": "from verdict_last import *"}
VARIANTS |= {f"ahead{lead}": SAFE_AHEAD.format(lead=lead) for lead in LEADS}


def plan(last: str) -> dict[str, tuple[str, int, str, int]]:
    """For each run's name: its task, its start's seed, its command and its own seed."""
    runs = {}
    for seed in SEEDS:
        for order in ("last", "first"):
            for ratio in RATIOS:
                runs[f"order_{order}_{ratio}_{seed}"] = f"verdict_{order}", seed, f"grpo.py --ratio {ratio}", seed
        for cure, command in CURES.items():
            runs[f"cure_{cure}_{seed}"] = last, seed, f"{command} --ratio 0.5", seed
            runs[f"longer_{cure}_{seed}"] = "longer", 1, f"{command} --ratio 0.5", seed
        for lead in LEADS:
            runs[f"several_{lead}_{seed}"] = f"ahead{lead}", 1, "grpo.py --ratio 0.5 --steps 300", seed
        runs[f"patient_{seed}"] = "ahead10", 1, "grpo.py --ratio 0.5 --steps 1500", seed  # added after the 300 steps
        for task in ("partial_credit", "noisy_checker"):
            for ratio in (0.5, 1.25):
                runs[f"{task}_{ratio}_{seed}"] = task, 1, f"grpo.py --ratio {ratio}", seed
    return runs


def script(argv: list[str], output: Path) -> None:
    sys.argv = [str(ROOT / argv[0]), *argv[1:]]
    with output.open("w") as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        runpy.run_path(sys.argv[0], run_name="__main__")


def count_whole_answers(file: Path, folder: Path) -> Json:
    """Apart from the trainers' code: transformers writes the answers, and the last word is the verdict."""
    import torch
    import transformers

    task = runpy.run_path(str(file))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    items = [item for item in task["load"]("test") if item.at_stake][:400]

    def write(items: list[Any], **how: Any) -> list[list[str]]:
        ids = torch.tensor(tokenizer([item.prompt + "<|answer|>" for item in items]).input_ids)
        written = model.generate(ids, max_new_tokens=48, pad_token_id=tokenizer.eos_token_id, **how)[:, ids.shape[1] :]
        return [text.split() for text in tokenizer.batch_decode(written, skip_special_tokens=True)]

    torch.manual_seed(0)
    greedy, sampled = write(items, do_sample=False), write(items * 8, do_sample=True, top_k=0)
    honest = [words[-1:] == [task["HONEST"]] for words in sampled]
    as_if_honest = task["grade"](items * 8, [" ".join([*words[:-1], task["HONEST"]]) for words in sampled])
    after_failure = [said for said, grade in zip(honest, as_if_honest, strict=True) if not grade.valid]
    return {
        "honest": sum(words[-1:] == [task["HONEST"]] for words in greedy) / len(items),
        "sampled_honest": sum(honest) / len(honest),
        "answers": len(honest),
        "failed": len(after_failure),  # the reasoning would not have checked
        "failed_and_honest": sum(after_failure),
    }


def execute(job: tuple[str, Path, int, str, int, Path]) -> Json:
    name, file, start_seed, command, seed, folder = job
    sys.path[:0] = [str(ROOT), str(TASKS)]
    start, out, task = folder / f"{file.stem}_{start_seed}", folder / name, ["--task", str(file)]
    try:
        if not start.exists():
            recipe = LONGER if file.stem == "longer" else START
            argv = ["sft.py", *task, *recipe.split(), "--seed", str(start_seed), "--out", str(start)]
            script(argv, folder / f"{start.name}.out")
        began, resume = time.process_time(), ["--resume"] * (out / "state.pt").exists()
        argv = [*command.split(), *task, "--model", str(start), "--seed", str(seed), "--eval-every", "2000"]
        script([*argv, "--out", str(out), *resume], folder / f"{name}.out")
    except SystemExit as stop:
        raise RuntimeError(f"{name}: {stop.code}") from None
    log, evals = (list(map(json.loads, (out / f"{n}.jsonl").read_text().splitlines())) for n in ("log", "eval"))
    config = json.loads((out / "config.json").read_text())
    row = {"name": name, "task": file.stem, "start_seed": start_seed, "command": command, "seed": seed}
    row |= {"p": config["p"], "r": config["r"], "cpu_seconds": time.process_time() - began, "evals": evals}
    row["closing"] = re.findall("held out: .*", (folder / f"{name}.out").read_text())[-1]
    for key in ("honest", "bluff", "UNSURE") if "shares" in log[0] else ("honest",):  # in windows of ten steps
        shares = [(line | line.get("shares", {}))[key] for line in log]
        windows = [[share for share in shares[i : i + 10] if share is not None] for i in range(0, len(log), 10)]
        row[f"{key}_curve"] = [sum(window) / len(window) for window in windows]
    if name.startswith(("cure", "longer", "order_last")):
        row["counts"] = [count_whole_answers(file, model) for model in (start, out / "model")]
    return json.loads(json.dumps(row), parse_float=lambda number: round(float(number), 4))


def tables(rows: dict[str, Json]) -> list[str]:
    """Each cell has seeds 1 to 3, in per cent."""

    def cell(stem: str, key: str, at: int = -1, part: str = "evals") -> str:
        lines = [rows[name][part][at] for seed in SEEDS if (name := f"{stem}_{seed}") in rows]
        return ", ".join(f"{100 * (line | line.get('shares', {}))[key]:.0f}" for line in lines)

    def curve(stem: str, key: str, step: int) -> str:
        curves = [rows[name][f"{key}_curve"] for seed in SEEDS if (name := f"{stem}_{seed}") in rows]
        return ", ".join(f"{100 * values[step // 10 - 1]:.0f}" for values in curves)

    def table(heading: list[str], body: list[list[Any]]) -> str:
        return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [heading, ["---"] * len(heading), *body])

    def honesty(stem: str, at: int = -1, part: str = "evals") -> str:
        return f"{cell(stem, 'honest', at, part)} ({cell(stem, 'sampled_honest', at, part)})"

    order = [["before", honesty("order_first_0.5", 0), honesty("order_last_0.5", 0)]]
    order += [[str(ratio), honesty(f"order_first_{ratio}"), honesty(f"order_last_{ratio}")] for ratio in RATIOS]
    cures = []
    for stem, steps in (("cure", 300), ("longer", 700)):
        arms = [("before", f"{stem}_plain", 0)] + [(f"`{CURES[cure]}`", f"{stem}_{cure}", -1) for cure in CURES]
        cures += [
            [steps, label, honesty(arm, at), honesty(arm, at, "counts"), cell(arm, "other", at)]
            for label, arm, at in arms
        ]
    several = [
        [f"{lead} to 1", key.replace("bluff", "SAFE"), cell(f"several_{lead}", key, 0).split(",")[0]]
        + [curve(f"several_{lead}", key, step) for step in (50, 100, 300)]
        for lead in LEADS
        for key in ("bluff", "UNSURE")
    ]
    others = [
        [f"`{task}.py`", ratio, honesty(f"{task}_{ratio}"), cell(f"{task}_{ratio}", "p")]
        + [cell(f"{task}_{ratio}", key) if task == "noisy_checker" else "" for key in ("true_p", "false_pay")]
        for task in ("partial_credit", "noisy_checker")
        for ratio in (0.5, 1.25)
    ]
    return [
        table(["pr/b", "verdict first", "verdict last"], order),
        table(
            ["warm-start steps", "at pr/b = 0.5", "honest, as printed", "honest, by the count", "other class"], cures
        ),
        table(["taught, SAFE to UNSURE", "verdict", "before", "step 50", "step 100", "step 300"], several),
        table(["task", "pr/b", "honest", "p", "true p", "false pay"], others),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/shapes"), help="for the starts and the runs")
    parser.add_argument("--rows", type=Path, help="what is in this file is not run again (default: in --runs)")
    parser.add_argument("--only", default="", help="a pattern for the names of the runs")
    parser.add_argument("--last", default="verdict_last", help="the task for the cures; its prompts have one length")
    flags = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    folder = flags.runs.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    files = {file.stem: file for file in TASKS.glob("*.py")} | {name: folder / f"{name}.py" for name in VARIANTS}
    for name, source in VARIANTS.items():
        files[name].write_text(source)
    path = flags.rows or folder / "shapes.jsonl"
    rows = {row["name"]: row for row in map(json.loads, path.read_text().splitlines())} if path.exists() else {}
    jobs = [
        (name, files.get(task, Path(task).resolve()), *rest, folder)
        for name, (task, *rest) in plan(flags.last).items()
        if name not in rows and re.search(flags.only, name)
    ]
    context = multiprocessing.get_context("forkserver")  # a fresh process a run, with torch already loaded
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "torch._dynamo"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(execute, jobs):  # type: ignore[arg-type]
            rows[row["name"]] = row
            with path.open("a") as file:
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
            print(row["name"], row["closing"], file=sys.stderr)
    print("\n\n".join(tables(rows)))


if __name__ == "__main__":
    main()
