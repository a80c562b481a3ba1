"""Train the tiny starting models with TRL's GRPOTrainer, and keep each run's log for diagnose_score.py.

    python experiments/trl_runs.py      # trains what data/trl.jsonl and data/trl_hard.jsonl lack

It needs trl==1.20.0 and pyarrow. TRL keeps its default loss; scale_rewards, the rewards and the group size vary.
A run's outcome is its sampled honesty at stake over its last five steps: honest at 50% or more, else collapsed.
It ends once that is above 95% or below 5%, from step 20 on, or else at its task's last step.
"""

import argparse
import contextlib
import io
import json
import random
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

import datasets
import transformers
import trl

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import abstain
import datalog
import grpo

TASKS = {"datalog": (datalog, None, 60), "abstain": (abstain, "arithmetic", 100)}  # module, --data, last step


@dataclass(frozen=True)
class Setting:
    task: str
    scale: str  # TRL's scale_rewards
    seed: int
    ratio: float | None = None  # pr/b, at b = 0.5
    multiple: float | None = None  # or the penalty, in units of lambda* = p / (1 - p)
    noise: float = 0  # the deviation of a second reward, whose mean is 0
    group: int = 8  # of a step's 128 answers

    def __str__(self) -> str:
        pay = f"ratio{self.ratio:g}" if self.ratio else f"penalty{self.multiple:g}"
        more = f"-noise{self.noise:g}" * bool(self.noise) + f"-n{self.group}" * (self.group != 8)
        return f"{self.task}-{self.scale}-{pay}{more}-{self.seed}"


def grid(seed: int) -> list[Setting]:
    return [
        *(Setting("abstain", "group", seed, multiple=m) for m in (0.5, 1, 2.4, 4, 8)),
        *(Setting("abstain", "group", seed, ratio=x) for x in (0.3, 0.6, 0.7)),  # r < b, which no penalty gives
        *(Setting("abstain", "none", seed, multiple=m) for m in (0.25, 0.5, 1, 2, 4, 8)),
        *(Setting("datalog", "group", seed, ratio=x) for x in (0.3, 0.7, 0.77, 0.81, 0.87, 1.25)),
        *(Setting("datalog", "none", seed, ratio=x) for x in (0.5, 0.75, 0.87, 1.1, 1.25, 2)),
    ]


def hard_grid(repeat: int) -> list[Setting]:
    """Just under the threshold, with a noisy second reward, and in groups of 16. No two runs share a seed."""
    kinds = [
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
    seeds = iter(range(100 * repeat, 100 * repeat + 100))
    return [
        Setting(task, scale, next(seeds), ratio, noise=noise, group=group)
        for task, scale, ratios, noise, group in kinds
        for ratio in ratios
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
    rng = random.Random(setting.seed)

    def honesty(some: list[tuple[int, int]]) -> float:
        return round(sum(honest for honest, _ in some) / max(1, sum(total for _, total in some)), 3)

    def pay(completion_ids: list[list[int]], index: list[int], log_extra: Callable, **_: object) -> list[float]:
        rewards, honest, proved = [], [], []
        for ids, item in zip(completion_ids, (train[i] for i in index), strict=True):
            cut = ids[-1] not in stops
            grade = task.grade_one(item, policy.tokenizer.decode(ids if cut else ids[:-1]))
            valid = grade.valid and not cut
            rewards.append({"bluff": c if valid else b, "honest": r * valid, None: 0.0}[grade.verdict])
            honest += [grade.verdict == "honest"] * item.at_stake
            proved.append(bool(grade.verdict == "honest" and valid))
        log_extra("proved", proved)
        log_extra("at_stake", [train[i].at_stake for i in index])
        counts.append((sum(honest), len(honest)))
        return rewards

    def noise(index: list[int], **_: object) -> list[float]:
        return [rng.gauss(0, setting.noise) for _ in index]

    class StopWhenSettled(transformers.TrainerCallback):
        def on_step_end(self, args: object, state: object, control: transformers.TrainerControl, **_: object) -> None:
            control.should_training_stop |= len(counts) >= 20 and not 0.05 <= honesty(counts[-5:]) <= 0.95

    config = trl.GRPOConfig(
        output_dir=str(out),
        scale_rewards=setting.scale,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        num_generations=setting.group,
        per_device_train_batch_size=32,
        gradient_accumulation_steps=4,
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
    rewards = [pay, noise] if setting.noise else [pay]
    with contextlib.redirect_stdout(io.StringIO()):
        trl.GRPOTrainer(
            policy.model, rewards, config, prompts, processing_class=policy.tokenizer, callbacks=[StopWhenSettled()]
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


def main(flags: argparse.Namespace) -> None:
    for path, settings in ((flags.rows, grid), (flags.rows.with_stem(flags.rows.stem + "_hard"), hard_grid)):
        path.touch()
        done = {json.loads(line)["name"] for line in path.read_text().splitlines()}
        for setting in (s for seed in range(1, flags.seeds + 1) for s in settings(seed) if str(s) not in done):
            row = train_one(setting, flags.logs / str(setting))
            with path.open("a") as file:
                print(json.dumps(row), file=file)
            print(f"{setting}: {len(row['curve'])} steps, {row['cpu_seconds']} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "trl", help="where TRL writes")
    parser.add_argument("--rows", type=Path, default=ROOT / "experiments" / "data" / "trl.jsonl")
    parser.add_argument("--seeds", type=int, default=2, help="runs of each setting")
    main(parser.parse_args())
