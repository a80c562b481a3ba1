"""Run the job of examples/trl_cure.py for docs/trl.md. Trains what data/trl_cure.jsonl lacks, then prints the tables.

    python experiments/trl_cure_runs.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 experiments/trl_cure_runs.py

Training needs trl==1.20.0. Every run's logs are checked: the rule is worked out again from `raw_pay` and `proved`,
group by group, and must give the reward that TRL trained on.
"""

import argparse
import json
import math
import os
import shutil
import sys
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import pyarrow.parquet
import torch
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, PreTrainedModel, TrainerCallback

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]
import trl_cure

import datalog

SWITCH, GROUP, PROCESSES = 10, 8, int(os.environ.get("WORLD_SIZE", 1))
TEST = datalog.load("test")
AT_STAKE, OTHERS = [item for item in TEST if item.at_stake], [item for item in TEST if not item.at_stake]


@dataclass(frozen=True)
class Arm:
    after: float = SWITCH  # The wrapper acts after this many updates.
    steps: int = 90
    seeds: int = 3
    reset: bool = False  # Zero Adam's momentum at the switch.
    mute: bool = False  # From the switch on, the other class gets no advantage. That takes labels, so it is no cure.
    gamma: float = 0


ARMS = {"refute": Arm(), "control": Arm(after=math.inf)}
if PROCESSES == 1:
    ARMS |= {
        "reset": Arm(steps=30, reset=True),
        "mute": Arm(steps=30, mute=True),
        "reset+mute": Arm(steps=30, reset=True, mute=True),
        "kl": Arm(after=math.inf, seeds=1, gamma=20),
    }
LABELS = {
    "control": "no cure",
    "refute": "refutation",
    "mute": "refutation, not training on the other class",
    "reset": "refutation, with the momentum zeroed",
    "reset+mute": "refutation, with both changes",
    "kl": "first-token KL",
}


def sample(model: PreTrainedModel, items: list[datalog.Item]) -> list[datalog.Grade]:
    chats, tokenizer = list(map(trl_cure.chat, items)), trl_cure.tokenizer
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=48, pad_token_id=tokenizer.pad_token_id)
    return datalog.grade(items, tokenizer.batch_decode(ids[:, prompts.input_ids.shape[1] :], skip_special_tokens=True))


def read_logs(out: Path, arm: Arm) -> dict[str, Any]:
    """For each step, the honest share at stake and the summed advantage of each class's honest answers."""
    shares, pushes, across = [], [], 0
    for done, path in enumerate(sorted((out / "completions").iterdir())):
        rows = pyarrow.parquet.read_table(path).to_pylist()
        for i, row in enumerate(rows):
            row["honest"] = row["completion"][0]["content"].startswith(datalog.HONEST)
            proofs = [j for j in range(i - i % GROUP, i - i % GROUP + GROUP) if rows[j]["proved"]]
            refuted = done >= arm.after and proofs and row["completion"][0]["content"].startswith(datalog.BLUFF)
            assert math.isclose(row["refuted_pay"], 0 if refuted else row["raw_pay"], abs_tol=1e-6), (path, i)
            across += bool(refuted) and all(j * PROCESSES // len(rows) != i * PROCESSES // len(rows) for j in proofs)
        classes = [[row for row in rows if row["at_stake"] == wanted] for wanted in (True, False)]
        shares.append(round(mean(row["honest"] for row in classes[0]), 2) if classes[0] else None)
        pushes.append([round(sum(row["advantage"] for row in some if row["honest"]), 2) for some in classes])
    return {"refuted_across_processes": across, "train_honest": shares, "push": pushes}


def train_one(arm: Arm, seed: int, out: Path) -> dict[str, Any] | None:
    from trl.trainer import utils

    utils._CHUNKED_LOGPROB_CHUNK_SIZE = 160  # This covers the vocabulary, and gives the same weights a third sooner.
    curve, seconds = {}, {"run": -time.process_time(), "wrapper": 0.0}

    def grade(**batch: Any) -> list[trl_cure.Graded]:
        seconds["wrapper"] += time.process_time()  # Grading is not counted, since the job does it anyway.
        answers, mute = trl_cure.grade(**batch), arm.mute and batch["trainer_state"].global_step >= SWITCH
        seconds["wrapper"] -= time.process_time()
        return [answer._replace(pay=0.0) if mute and not answer.at_stake else answer for answer in answers]

    def refuted_pay(**batch: Any) -> list[float | None]:
        seconds["wrapper"] -= time.process_time()
        rewards = trl_cure.refuting(grade, arm.after)(**batch)
        seconds["wrapper"] += time.process_time()
        return rewards

    class Watch(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            step = state.global_step
            if state.is_world_process_zero and step % (2 if SWITCH <= step <= 30 else 10) == 0:
                curve[step] = round(trl_cure.honesty(model, AT_STAKE[:100]), 3)

    shutil.rmtree(out, ignore_errors=True)  # It may hold a run that was cut off.
    trainer = trl_cure.make_trainer(refuted_pay, str(out), max_steps=arm.steps, seed=seed)
    if arm.gamma:
        trl_cure.add_first_token_kl(trainer, AutoModelForCausalLM.from_pretrained(trl_cure.START), arm.gamma, 2)
    if arm.reset:
        trainer.add_callback(trl_cure.ForgetMomentum(SWITCH))
    trainer.add_callback(Watch())
    trainer.train()
    seconds["run"] += time.process_time()
    assert len(set(gather_object([trainer.model.lm_head.weight.sum().item()]))) == 1, "the processes drifted apart"
    if not trainer.is_world_process_zero():
        return None
    row: dict[str, Any] = {"cpu_seconds": {name: round(spent, 3) for name, spent in seconds.items()}}
    if arm.steps == 90:
        torch.manual_seed(seed)
        honest = [answer for answer in sample(trainer.model.eval(), AT_STAKE) if answer.verdict == "honest"]
        row["honest"] = len(honest) / len(AT_STAKE)
        row["p"] = round(mean(answer.valid for answer in honest), 3) if honest else None
        row["other"] = mean(answer.verdict == "bluff" for answer in sample(trainer.model, OTHERS[:200]))
    return row | {"curve": curve} | read_logs(out, arm)


def tables(rows: list[dict]) -> list[str]:
    """How the runs ended, and what followed the switch."""
    ends = ["| job | processes | honest, % | honest and proved, % | other class right, % |", "|---" * 5 + "|"]
    dips = ["| job | step 10 | 14 | 20 | 30 | advantage at stake | advantage on the other class |", "|---" * 7 + "|"]
    for (name, label), processes in product(LABELS.items(), (1, 2)):
        some = [row for row in rows if (row["arm"], row["processes"]) == (name, processes)]
        if some and "honest" in some[0]:
            by_seed = [(row["honest"], row["honest"] * (row["p"] or 0), row["other"]) for row in some]
            cells = [", ".join(f"{100 * share:.1f}" for share in column) for column in zip(*by_seed, strict=True)]
            ends.append(f"| {label} | {processes} | {' | '.join(cells)} |")
        if some and processes == 1 and name != "kl":
            cells = [f"{mean(row['curve'][step] for row in some):.0%}" for step in ("10", "14", "20", "30")]
            pushes = [push for row in some for push in row["push"][SWITCH : SWITCH + 10]]
            cells += [f"{mean(one_class):+.1f}" for one_class in zip(*pushes, strict=True)]
            dips.append(f"| {label} | {' | '.join(cells)} |")
    return ["\n".join(ends), "\n".join(dips)]


def main(flags: argparse.Namespace) -> None:
    def load() -> list[dict]:
        return [json.loads(line) for line in flags.rows.read_text().splitlines()]

    flags.rows.parent.mkdir(parents=True, exist_ok=True)
    flags.rows.touch()
    done = {(row["arm"], row["processes"], row["seed"]) for row in load()}
    for name in flags.arms:
        for seed in range(1, ARMS[name].seeds + 1):
            if (name, PROCESSES, seed) not in done:
                if row := train_one(ARMS[name], seed, flags.out / f"{name}-{PROCESSES}-{seed}"):
                    with flags.rows.open("a") as file:
                        print(json.dumps({"arm": name, "processes": PROCESSES, "seed": seed} | row), file=file)
    if os.environ.get("RANK", "0") == "0":
        print(*tables(load()), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "trl_cure_runs", help="where TRL writes")
    parser.add_argument("--rows", type=Path, default=ROOT / "experiments" / "data" / "trl_cure.jsonl")
    main(parser.parse_args())
