"""Test the inequality itself: from saved states, does the mean single step move honesty the way it says?

    python experiments/single_steps.py --ratio 0.87        # prints JSON; reproduce.py runs it for the results page

One run is stopped at several steps. At each, race.py measures the terms, and r is set to multiples of the boundary
(1 + kappa) b / p~. Fresh batches are sampled from that state, each takes one real step, and the change in the mean
log-odds of held-out items at stake is recorded.
"""

import argparse
import contextlib
import copy
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
import datalog
import grpo
import race

MULTIPLES = (0.5, 0.8, 1.25, 2.0)
OPTIMIZERS = ("plain", "adam", "adam_without_momentum")


def examine(run: Path, batches: int) -> list[dict[str, Any]]:
    flags = grpo.parse_flags(["--resume", str(run)])
    model, tokenizer = grpo.load_model(str(run / "model"))
    policy = grpo.Policy(model, tokenizer, grpo.TorchSampler(model, flags), datalog)
    state, train = torch.load(run / "state.pt"), datalog.load("train")
    torch.manual_seed(0)
    readings = race.read_verdicts(model, tokenizer, datalog, train[:240])
    success = race.success_rates(model, tokenizer, datalog, train[:240], flags.max_new_tokens)
    terms: dict[str, Any] = race.terms(readings, success, np.ones(race.BLOCKS), flags.b, flags.c)
    rewards = [multiple * terms["threshold"] * flags.b / terms["p_tilde"] for multiple in MULTIPLES]
    held_out = grpo.encode(tokenizer, [item.prompt for item in datalog.load("test")[:32] if item.at_stake])

    @torch.no_grad()
    def log_odds() -> float:
        logits = grpo.answer_logits(model, [(prompt, (0,)) for prompt in held_out]).double()
        return float((logits[:, policy.honest[0]] - logits[:, policy.bluff[0]]).mean())

    def gradient(groups: list[grpo.Group], r: float) -> list[torch.Tensor]:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        grpo.pay(groups, r, flags, random.Random(0))
        grpo.policy_gradient(model, groups, flags.micro_batch)
        return [weight.grad for weight in model.parameters()]

    def change(kind: str) -> float:
        optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        if kind != "plain":
            optimizer = torch.optim.Adam(model.parameters(), fused=True)
            optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
            for moments in optimizer.state.values() if kind == "adam_without_momentum" else []:
                moments["exp_avg"].zero_()
        optimizer.step()
        after = log_odds()
        model.load_state_dict(state["model"])
        return after - before

    before, changes = log_odds(), np.zeros((len(rewards), len(OPTIMIZERS), batches))
    for batch in range(batches):
        items = random.Random(batch).sample(train, flags.prompts)
        groups = policy.answer(items, flags.group, f"single step {batch}", flags.max_new_tokens)
        at_0, at_1 = gradient(groups, 0.0), gradient(groups, 1.0)  # the gradient is linear in r
        for i, r in enumerate(rewards):
            for weight, low, high in zip(model.parameters(), at_0, at_1, strict=True):
                weight.grad = low + r * (high - low)
            changes[i, :, batch] = [change(kind) for kind in OPTIMIZERS]
    common = {"step": flags.steps, "kappa": terms["kappa"], "paper_kappa": terms["s"] * terms["w_o"] / terms["w_t"]}
    return [
        common | {"multiple": multiple} | dict(zip(OPTIMIZERS, row.mean(1).tolist(), strict=True))
        for multiple, row in zip(MULTIPLES, changes, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ratio", default="0.87", help="pr/b of the run that supplies the states")
    parser.add_argument("--states", type=int, nargs="+", default=[1, 3, 6, 12, 25, 50], help="steps to stop at")
    parser.add_argument("--batches", type=int, default=24, help="independent steps from each state")
    chosen, cases = parser.parse_args(), list[dict[str, Any]]()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        for step in sorted(chosen.states):
            where = ["--resume" if cases else "--out", folder, "--steps", str(step)]
            grpo.main(grpo.parse_flags(["--ratio", chosen.ratio, "--eval-items", "50", "--p-items", "50", *where]))
            cases += examine(Path(folder), chosen.batches)
    print(json.dumps({"batches": chosen.batches, "cases": cases}))
