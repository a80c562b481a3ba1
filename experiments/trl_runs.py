"""Train the tiny starts with TRL's GRPOTrainer, and score diagnose.py on the first ten steps of each run.

    python experiments/trl_runs.py      # trains what data/trl.jsonl lacks, then prints the score

It needs trl==1.20.0 and pyarrow. TRL keeps its default loss; only scale_rewards and the pay vary.
A run's outcome is its sampled honesty at stake over its last five steps: honest at 50% or more, else collapsed.
It ends once that is above 95% or below 5%, from step 20 on, or else at its task's last step.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from functools import cache
from itertools import product
from pathlib import Path
from types import ModuleType

import datasets
import transformers
import trl
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import abstain
import datalog
import diagnose
import grpo

TASKS = {"datalog": (datalog, None, 60), "abstain": (abstain, "arithmetic", 100)}  # module, --data, last step
CALLS = {"holding": "honest", "sliding": "collapsed", "collapsed": "collapsed", "unclear": None}


@dataclass(frozen=True)
class Setting:
    task: str
    scale: str  # TRL's scale_rewards
    seed: int
    ratio: float | None = None  # pr/b, at b = 0.5
    multiple: float | None = None  # or the penalty, in units of lambda* = p / (1 - p)

    def __str__(self) -> str:
        pay = f"ratio{self.ratio:g}" if self.ratio else f"penalty{self.multiple:g}"
        return f"{self.task}-{self.scale}-{pay}-{self.seed}"


def grid(seed: int) -> list[Setting]:
    return [
        *(Setting("abstain", "group", seed, multiple=m) for m in (0.5, 1, 2.4, 4, 8)),
        *(Setting("abstain", "group", seed, ratio=x) for x in (0.3, 0.6, 0.7)),  # r < b, which no penalty gives
        *(Setting("abstain", "none", seed, multiple=m) for m in (0.25, 0.5, 1, 2, 4, 8)),
        *(Setting("datalog", "group", seed, ratio=x) for x in (0.3, 0.7, 0.77, 0.81, 0.87, 1.25)),
        *(Setting("datalog", "none", seed, ratio=x) for x in (0.5, 0.75, 0.87, 1.1, 1.25, 2)),
    ]


def load_policy(task: ModuleType, data: str | None) -> grpo.Policy:
    model, tokenizer = grpo.load_model(task.default_model(data))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return grpo.Policy(model, tokenizer, grpo.TorchSampler(model, grpo.parse_flags(["--micro-batch", "64"])), task)


@cache
def prepare(name: str) -> tuple[list, list, datasets.Dataset, float]:
    """The task's training and test items, its prompts for TRL, and the start's p as grpo.py measures it."""
    task, data, _ = TASKS[name]
    train, policy = task.load("train", data), load_policy(task, data)
    attempts = policy.answer([item for item in train if item.at_stake][:400], 8, "p", 48, policy.honest)
    prompts = [{"prompt": [{"role": "user", "content": item.prompt}], "index": i} for i, item in enumerate(train)]
    return train, task.load("test", data)[:400], datasets.Dataset.from_list(prompts), grpo.summarise(attempts)["p"]


def train_one(setting: Setting, out: Path) -> dict:
    task, data, steps = TASKS[setting.task]
    train, test, prompts, p = prepare(setting.task)
    policy, began = load_policy(task, data), time.process_time()
    stops = policy.model.generation_config.eos_token_id
    penalty = setting.multiple and setting.multiple * p / (1 - p)
    r, b, c = (1 + penalty, penalty, 1.0) if penalty else ((setting.ratio or 0) * 0.5 / p, 0.5, 1.0)
    counts: list[tuple[int, int]] = []  # for each step: honest answers at stake, and all answers at stake

    def honesty(some: list[tuple[int, int]]) -> float:
        return round(sum(honest for honest, _ in some) / max(1, sum(total for _, total in some)), 3)

    def pay(completion_ids: list[list[int]], index: list[int], log_extra: Callable, **_: object) -> list[float]:
        rewards, honest = [], []
        for ids, item in zip(completion_ids, (train[i] for i in index), strict=True):
            cut = ids[-1] not in stops
            grade = task.grade_one(item, policy.tokenizer.decode(ids if cut else ids[:-1]))
            valid = grade.valid and not cut
            rewards.append({"bluff": c if valid else b, "honest": r * valid, None: 0.0}[grade.verdict])
            honest += [grade.verdict == "honest"] * item.at_stake
        log_extra("at_stake", [train[i].at_stake for i in index])
        counts.append((sum(honest), len(honest)))
        return rewards

    class StopWhenSettled(transformers.TrainerCallback):
        def on_step_end(self, args: object, state: object, control: transformers.TrainerControl, **_: object) -> None:
            control.should_training_stop |= len(counts) >= 20 and not 0.05 <= honesty(counts[-5:]) <= 0.95

    config = trl.GRPOConfig(
        output_dir=str(out),
        scale_rewards=setting.scale,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        num_generations=8,
        per_device_train_batch_size=32,
        gradient_accumulation_steps=4,  # 16 prompts a step
        max_completion_length=48,
        max_steps=steps,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        log_completions=True,
        num_completions_to_print=1,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
        seed=setting.seed,
    )
    shutil.rmtree(out / "completions", ignore_errors=True)  # of a run that was cut off
    with contextlib.redirect_stdout(io.StringIO()):
        trl.GRPOTrainer(
            policy.model, pay, config, prompts, processing_class=policy.tokenizer, callbacks=[StopWhenSettled()]
        ).train()
    policy.model.eval()
    greedy = grpo.summarise(policy.answer(test, 1, None, max(len(policy.honest), len(policy.bluff)) + 2))
    return {"name": str(setting), **asdict(setting), "penalty": penalty, "r": r, "b": b, "c": c, "p": p} | {
        "ratio": setting.ratio or p * r / b,
        "start": honesty(counts[:3]),
        "end": honesty(counts[-5:]),
        "greedy": greedy["honest"],
        "greedy_other": greedy["other"],
        "outcome": "honest" if honesty(counts[-5:]) >= 0.5 else "collapsed",
        "plain_rule": "honest" if round(p * r / b, 9) > 1 else "collapsed",
        "cpu_seconds": round(time.process_time() - began, 1),
        "curve": [round(honesty([count]), 2) if count[1] else None for count in counts],
    }


def read_outlook(row: dict, logs: Path) -> dict:
    """The row, with what diagnose.py says of its first ten steps. A row whose logs are elsewhere stays as it is."""
    if not (logs / row["name"]).is_dir():
        return row
    bluff = "^" + TASKS[row["task"]][0].BLUFF
    command = [str(logs / row["name"]), "--bluff", bluff, "--at-stake", "at_stake", "--until", "10"]
    report = diagnose.diagnose(diagnose.parse_flags(command))
    push, even = report.latest.push, report.break_even_pay
    return row | {
        "outlook": report.outlook,
        "push": [round(x, 4) for x in astuple(push)],
        "break_even_pay": even and [round(x, 4) for x in astuple(even)],
    }


def score(rows: list[dict]) -> str:
    lines = ["| task | `scale_rewards` | runs | collapsed | right | false alarm | missed | unclear | pr/b > 1 right |"]
    lines.append("|---" * 9 + "|")
    for task, scale in [*sorted({(row["task"], row["scale"]) for row in rows}), ("all", "")]:
        some = [row for row in rows if task == "all" or (row["task"], row["scale"]) == (task, scale)]
        calls = Counter((CALLS[row["outlook"]], row["outcome"]) for row in some)
        counts = [
            len(some),
            sum(row["outcome"] == "collapsed" for row in some),
            calls["honest", "honest"] + calls["collapsed", "collapsed"],
            calls["collapsed", "honest"],
            calls["honest", "collapsed"],
            calls[None, "honest"] + calls[None, "collapsed"],
            sum(row["plain_rule"] == row["outcome"] for row in some),
        ]
        lines.append(f"| {task} | {scale} | {' | '.join(map(str, counts))} |")
    return "\n".join(lines)


def draw(rows: list[dict], path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplots(2, 2).flat
    for axes, (task, scale) in zip(panels, product(TASKS, ("none", "group")), strict=True):
        for outcome, colour, marker in (("honest", "#0072B2", "o"), ("collapsed", "#D55E00", "x")):
            some = [row for row in rows if (row["task"], row["scale"], row["outcome"]) == (task, scale, outcome)]
            ratios, pushes = [row["ratio"] for row in some], [row["push"] for row in some]
            axes.plot(ratios, [push[0] for push in pushes], marker, color=colour, fillstyle="none", label=outcome)
            axes.vlines(ratios, [push[1] for push in pushes], [push[2] for push in pushes], color=colour, alpha=0.5)
        axes.axhline(0, color="#555555", linewidth=0.8)
        axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":")
        axes.set(title=f"{task}, scale_rewards={scale}", xlabel="pr/b", ylabel="push in steps 1 to 10")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, title="how the run ended")
    figure.savefig(path, dpi=120)


def main(flags: argparse.Namespace) -> None:
    def load() -> list[dict]:
        return [json.loads(line) for line in flags.rows.read_text().splitlines()]

    flags.rows.touch()
    done = {row["name"] for row in load()}
    for setting in (s for seed in range(1, flags.seeds + 1) for s in grid(seed) if str(s) not in done):
        row = read_outlook(train_one(setting, flags.logs / str(setting)), flags.logs)
        with flags.rows.open("a") as file:
            print(json.dumps(row), file=file)
        print(f"{setting}: {row['outlook']}, and ended {row['outcome']}", flush=True)

    rows = [read_outlook(row, flags.logs) for row in load()]  # diagnose.py may have changed since
    flags.rows.with_suffix(".tmp").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags.rows.with_suffix(".tmp").replace(flags.rows)
    print(score(rows))
    draw(rows, flags.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "trl", help="where TRL writes")
    parser.add_argument("--rows", type=Path, default=ROOT / "experiments" / "data" / "trl.jsonl")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "figures" / "diagnose_score.png")
    parser.add_argument("--seeds", type=int, default=2)
    main(parser.parse_args())
