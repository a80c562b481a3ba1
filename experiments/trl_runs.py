"""Train the tiny models with TRL: how often does diagnose.py call a run rightly, and do trl_cure.py's cures work?

    python experiments/trl_runs.py                                   # trains what the data lacks, and writes the tables
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 experiments/trl_runs.py    # the cures, on two processes

Training needs trl==1.20.0 and pyarrow. The tables, in data/trl_tables.md, need neither.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]
import abstain
import datalog

Json = dict[str, Any]
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))

# ---- 1. Runs for diagnose.py to call ----
# A run has collapsed if under half of its answers at stake are honest over its last five steps. It ends once that
# share is under 5% or over 95%, from step 20 on, or else at its task's last step.

# Each task's module, its --data, its last step, and its starting model's p, which sets the rewards.
TASKS = {"datalog": (datalog, None, 60, 0.7934375), "abstain": (abstain, "arithmetic", 100, 0.7125)}
CALLED_AT = (2, 3, 5, 10)


@dataclass(frozen=True)
class Setting:
    task: str
    scale: str  # TRL's scale_rewards: "group" or "none"
    seed: int
    ratio: float | None = None  # pr/b, at b = 0.5
    multiple: float | None = None  # Or the cost of a wrong answer, as a multiple of p / (1 - p).
    noise: float = 0  # The deviation of a second reward, whose mean is 0.
    group: int = 8  # A step has 128 answers.

    def __str__(self) -> str:
        pay = f"ratio{self.ratio:g}" if self.ratio else f"penalty{self.multiple:g}"
        more = f"-noise{self.noise:g}" * bool(self.noise) + f"-n{self.group}" * (self.group != 8)
        return f"{self.task}-{self.scale}-{pay}{more}-{self.seed}"


def easier_settings() -> Iterator[Setting]:
    """Several were put where pr/b > 1 was expected to fail, so they do not give that rule's score in general."""
    for seed in (1, 2):
        yield from (Setting("abstain", "group", seed, multiple=m) for m in (0.5, 1, 2.4, 4, 8))
        yield from (Setting("abstain", "group", seed, ratio=x) for x in (0.3, 0.6, 0.7))  # No penalty gives r < b.
        yield from (Setting("abstain", "none", seed, multiple=m) for m in (0.25, 0.5, 1, 2, 4, 8))
        yield from (Setting("datalog", "group", seed, ratio=x) for x in (0.3, 0.7, 0.77, 0.81, 0.87, 1.25))
        yield from (Setting("datalog", "none", seed, ratio=x) for x in (0.5, 0.75, 0.87, 1.1, 1.25, 2))


def hard_settings() -> Iterator[Setting]:
    """Just under the threshold, with a noisy second reward, and in groups of 16. No two runs share a seed.
    diagnose.py's rules were fixed before these were scored. The first run's first ten steps are examples/trl_log."""
    kinds = [  # task, scale, ratios, noise, group
        ("abstain", "none", (0.88, 0.93, 0.99), 0, 8),
        ("abstain", "group", (0.6, 0.93), 0, 8),
        ("abstain", "group", (0.75, 0.88, 0.99, 1.25), 0.05, 8),
        ("abstain", "group", (0.6, 0.75, 0.93), 0, 16),
        ("abstain", "none", (0.88, 1.25), 0, 16),
        ("datalog", "none", (0.88, 0.93, 0.99), 0, 8),
        ("datalog", "group", (0.93,), 0, 8),
        ("datalog", "group", (0.81, 0.93, 1.25), 0.05, 8),
        ("datalog", "group", (0.7, 0.93), 0, 16),
    ]
    for seeds in (iter(range(100, 200)), iter(range(200, 300))):
        for task, scale, ratios, noise, group in kinds:
            yield from (Setting(task, scale, next(seeds), ratio, noise=noise, group=group) for ratio in ratios)


def train_and_call(setting: Setting, out: str) -> Json:
    import datasets
    import transformers as hf
    import trl

    task, data, steps, p = TASKS[setting.task]
    items, start, rng = task.load("train", data), task.default_model(data), random.Random(setting.seed)
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(start), hf.AutoTokenizer.from_pretrained(start)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    penalty = setting.multiple and setting.multiple * p / (1 - p)
    r, b = (1 + penalty, penalty) if penalty else ((setting.ratio or 0) * 0.5 / p, 0.5)
    honest: list[list[bool]] = []  # For each step, whether each answer at stake was honest.

    def lately() -> float:
        return statistics.fmean(sum(honest[-5:], []))

    def pay(completion_ids: list[list[int]], index: list[int], log_extra: Callable, **_: Any) -> list[float]:
        rewards = []
        honest.append([])
        for ids, item in zip(completion_ids, (items[i] for i in index), strict=True):
            has_ended = ids[-1] == tokenizer.eos_token_id
            grade = task.grade_one(item, tokenizer.decode(ids[:-1] if has_ended else ids))
            valid = grade.valid and has_ended
            rewards.append({"bluff": 1.0 if valid else b, "honest": r * valid, None: 0.0}[grade.verdict])
            honest[-1] += [grade.verdict == "honest"] * item.at_stake
        log_extra("at_stake", [items[i].at_stake for i in index])
        return rewards

    def noise(index: list[int], **_: Any) -> list[float]:
        return [rng.gauss(0, setting.noise) for _ in index]

    class StopWhenSettled(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= len(honest) >= 20 and not 0.05 <= lately() <= 0.95

    config: Json = dict(scale_rewards=setting.scale, num_generations=setting.group, seed=setting.seed)
    config |= dict(per_device_train_batch_size=32, gradient_accumulation_steps=4, max_completion_length=48)
    config |= dict(learning_rate=2e-4, lr_scheduler_type="constant", max_steps=steps)
    config |= dict(log_completions=True, logging_steps=1, num_completions_to_print=0)
    config |= dict(use_cpu=True, bf16=False, gradient_checkpointing=False, save_strategy="no")
    rows = [{"prompt": [{"role": "user", "content": item.prompt}], "index": i} for i, item in enumerate(items)]
    rewards, prompts = [pay, noise] if setting.noise else [pay], datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(model, rewards, trl.GRPOConfig(out, **config), prompts, processing_class=tokenizer)
    trainer.add_callback(StopWhenSettled())
    trainer.train()

    calls = {}
    for step in CALLED_AT:
        flags = [out, "--bluff", f"^{task.BLUFF}", "--until", str(step), "--json", "--out", f"{out}/diagnosis.png"]
        report = json.loads(subprocess.check_output([sys.executable, str(ROOT / "diagnose.py"), *flags]))
        calls[str(step)] = {"outlook": report["outlook"], "push": round(report["latest"]["push"]["value"], 4)}
    curve = [round(statistics.fmean(step), 2) if step else None for step in honest]
    return asdict(setting) | {"r": r, "b": b, "p": p, "end": round(lately(), 3), "curve": curve, "calls": calls}


def is_over_threshold(run: Json) -> bool:
    return round(run["p"] * run["r"] / run["b"], 9) > 1


SIMPLER_RULES: dict[str, Callable[[Json, int], bool]] = {  # Does the run, seen up to a step, look like staying honest?
    "gradient's sign": lambda run, step: run["calls"][str(step)]["push"] > 0,
    "half are honest": lambda run, step: run["curve"][step - 1] >= 0.5,
    "honesty not falling": lambda run, step: statistics.linear_regression(range(step), run["curve"][:step]).slope >= 0,
    "r > b if scaled": lambda run, _: run["r"] > run["b"] if run["scale"] == "group" else is_over_threshold(run),
    "pr > b": lambda run, _: is_over_threshold(run),
}


def score(name: str, runs: list[Json], step: int) -> list[object]:
    says_honest = {"holding": True, "sliding": False, "collapsed": False, "unclear": None}
    pairs = [(says_honest[run["calls"][str(step)]["outlook"]], run["end"] >= 0.5) for run in runs]
    right = pairs.count((True, True)) + pairs.count((False, False))
    others = [pairs.count(pair) for pair in ((False, True), (True, False), (None, False), (None, True))]
    simpler = [sum(rule(run, step) == (run["end"] >= 0.5) for run in runs) for rule in SIMPLER_RULES.values()]
    return [name, len(runs), sum(run["end"] < 0.5 for run in runs), step, right, *others, *simpler]


def call_tables(easier: list[Json], hard: list[Json]) -> Iterator[str]:
    unscaled = [run for run in hard if (run["scale"], run["group"]) == ("none", 8)]
    head = ["runs", "count", "collapse", "step", "right", "false alarm", "missed", "unclear, collapse", "unclear, hold"]
    rows = [score("hard", hard, step) for step in CALLED_AT]
    rows += [score("hard, unscaled, groups of 8", unscaled, 5), score("easier", easier, 10)]
    yield table("diagnose.py's calls, and the right calls of five simpler rules", [*head, *SIMPLER_RULES], rows)

    ends: dict[tuple, list[str]] = {}
    for run in (run for run in easier + hard if run["scale"] == "group"):
        rewards = (f"{run['r'] / run['b']:.2f}", f"{run['p'] * run['r'] / run['b']:.2f}")
        ends.setdefault((run["task"], run["group"], run["noise"], *rewards), []).append(f"{run['end']:.0%}")
    head = ["task", "group", "noise", "r/b", "pr/b", "honest at the end, by seed"]
    yield table("The runs with scaled advantages", head, [[*key, ", ".join(ends[key])] for key in sorted(ends)])


# ---- 2. The cures of examples/trl_cure.py ----

SWITCH = 10  # Refutation begins after this many updates.
CURES = ("no cure", "refutation", "refutation, momentum forgotten", "first-token KL")


def train_with_cure(cure: str, seed: int, out: str) -> Json:
    import torch
    import transformers as hf
    import trl_cure

    test, curve, tokenizer = datalog.load("test"), {}, trl_cure.tokenizer
    at_stake, others = ([item for item in test if item.at_stake == wanted] for wanted in (True, False))

    class Watch(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            if (step := state.global_step) % (2 if SWITCH <= step <= 30 else 10) == 0:
                curve[str(step)] = round(trl_cure.honesty(model, at_stake[:100]), 3)

    def sample(items: list[datalog.Item]) -> list[datalog.Grade]:
        chats = list(map(trl_cure.chat, items))
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
        ids = trainer.model.eval().generate(**prompts, do_sample=True, top_k=0, max_new_tokens=48)
        answers = tokenizer.batch_decode(ids[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
        return datalog.grade(items, answers)

    reward = trl_cure.refuting(trl_cure.grade, after=SWITCH if "refutation" in cure else math.inf)
    trainer = trl_cure.make_trainer(reward, out, max_steps=30 if "momentum" in cure else 90, seed=seed)
    if "KL" in cure:  # No other gamma or sharpening was tried.
        trl_cure.add_first_token_kl(trainer, hf.AutoModelForCausalLM.from_pretrained(trl_cure.START), 20, sharpen=2)
    if "momentum" in cure:
        trainer.add_callback(trl_cure.ForgetMomentum(SWITCH))
    trainer.add_callback(Watch())
    trainer.train()
    run = {"cure": cure, "processes": PROCESSES, "seed": seed, "curve": curve}
    if "90" not in curve:
        return run
    torch.manual_seed(seed)
    proved = statistics.fmean(grade.verdict == "honest" and grade.valid for grade in sample(at_stake))
    other = statistics.fmean(grade.verdict == "bluff" for grade in sample(others[:200]))
    return run | {"proved": proved, "other": other}


def cure_table(runs: list[Json]) -> str:
    steps, rows = ["10", "14", "20", "30", "90"], []
    for cure, processes in product(CURES, (1, 2)):
        if some := [run["curve"] | run for run in runs if (run["cure"], run["processes"]) == (cure, processes)]:
            columns = [[f"{100 * run[key]:.1f}" for run in some if key in run] for key in (*steps, "proved", "other")]
            rows.append([cure, processes, *map(", ".join, columns)])
    title = "The cures, in % by seed: the chance of the honest verdict, and sampled answers after step 90"
    head = ["cure", "processes", *(f"step {step}" for step in steps), "honest and proved", "other items right"]
    return table(title, head, rows)


# ---- 3. The data ----


def table(title: str, head: list[str], rows: Iterable[list]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join([f"## {title}", "", *lines, ""])


def completed(path: Path, wanted: dict[str, Callable[[str], Json]]) -> list[Json]:
    """The runs in the file, after adding each of the wanted ones that it lacks."""
    runs = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    for name in [name for name in wanted if all(run["name"] != name for run in runs)]:
        with tempfile.TemporaryDirectory() as out:
            runs.append({"name": name} | wanted[name](out))
        if os.environ.get("RANK", "0") == "0":
            with path.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    return runs


def main(data: Path) -> None:
    data.mkdir(parents=True, exist_ok=True)
    jobs = [*product(CURES[:3], (1, 2, 3)), (CURES[3], 1)] if PROCESSES == 1 else product(CURES[:2], (1, 2, 3))
    wanted = {f"{cure}-{PROCESSES}-{seed}": partial(train_with_cure, cure, seed) for cure, seed in jobs}
    cured = completed(data / "trl_cure.jsonl", dict(wanted))
    if PROCESSES == 1:
        easier, hard = (
            completed(data / name, {str(setting): partial(train_and_call, setting) for setting in settings})
            for name, settings in (("trl.jsonl", easier_settings()), ("trl_hard.jsonl", hard_settings()))
        )
        (data / "trl_tables.md").write_text("\n".join([*call_tables(easier, hard), cure_table(cured)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=ROOT / "experiments" / "data", help="an empty folder trains all")
    main(parser.parse_args().data)
