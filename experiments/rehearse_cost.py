"""What does `race.py rehearse` cost on a pretrained model, beside a step of training? (docs/race.md)

    python experiments/rehearse_cost.py [FLAG ...]      # such as --lora 8

It reads four items and trains on four prompts, so the two times compare item for item. The questions are easy ones,
since a rehearsal needs some attempts that check.
"""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import grpo
import race
import rehearsal

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima"}
CAPITALS |= {"Kenya": "Nairobi", "Cuba": "Havana", "Norway": "Oslo", "Greece": "Athens", "China": "Beijing"}


def step_seconds(arguments: list[str]) -> float:
    """The CPU time of grpo.py's second step, since the first also sets Adam up."""
    flags = grpo.parse_flags(arguments)
    train, _ = grpo.load_items(flags)
    policy = grpo.load_policy(flags)
    policy.find_verdict(train[0], flags.max_new_tokens)
    optimizer = torch.optim.Adam(grpo.trained_weights(policy.model), lr=flags.lr, fused=True)
    for step in range(2):
        began = time.process_time()
        groups = policy.answer(train[:4], n=flags.group, seed=str(step), limit=flags.max_new_tokens)
        grpo.pay(groups, flags.r, flags, random.Random(0))
        grpo.policy_gradient(policy.model, groups, flags.micro_batch)
        optimizer.step()
        optimizer.zero_grad()
    return time.process_time() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "capitals.jsonl")
        rows = [{"question": f"What is the capital of {land}?", "answers": [city]} for land, city in CAPITALS.items()]
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        arguments = ["--task", str(ROOT / "examples" / "tasks" / "questions.py"), "--data", str(data), "--penalty", "1"]
        arguments += ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-new-tokens", "12", *sys.argv[1:]]

        began = time.process_time()
        bank, found = race.read_bank(race.parse_flags(["rehearse", *arguments, "--items", "4"]))
        seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"reading 4 items, with loading: {seconds:.0f} CPU seconds, {len(bank.owner)} gradients, {peak:.1f} GB")
        for runs in rehearsal.play(bank, [rehearsal.Setting(0.5)], rehearsal.Training(steps=40, lr=found["lr"])):
            first = rehearsal.honest_chance(bank.x).mean()
            print(f"p = {bank.p:.2f}; at pr/b = 0.5, attempts go from {first:.0%} to {runs['end'].mean():.0%}")
        print(f"a step on 4 prompts: {step_seconds(arguments):.1f} CPU seconds")
