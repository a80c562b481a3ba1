"""Test the judge's inequality, q > 1 + kappa - p~ r/b, on real steps. Prints JSON; reproduce.py runs it.

One run is stopped at several steps. At each, race.py measures the terms, and r is set so that the boundary is q = 0.5.
Fresh answers to the same items are audited by the local judge at several rates, and each batch takes one plain gradient
step. The mean change in the log-odds of held-out items at stake is recorded.
"""

import contextlib
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import datalog
import judge_critic as script
import race

STATES, RATES, BATCHES = (1, 6, 12), (0.1, 0.35, 0.65, 0.9), 30


def examine(run: Path) -> list[dict[str, float]]:
    flags, train = script.parse_flags(["--resume", str(run)]), datalog.load("train")[:240]
    judge = script.LocalJudge(script.load_policy(flags), flags)
    model, tokenizer = script.load_model(str(run / "model"))
    policy = script.Policy(model, tokenizer, script.TorchSampler(model, flags), datalog)
    torch.manual_seed(0)
    readings = race.read_verdicts(model, tokenizer, datalog, train)
    success = race.success_rates(model, tokenizer, datalog, train, flags.max_new_tokens)
    terms = race.terms(readings, success, np.ones(race.BLOCKS), flags.b, flags.c)
    kappa, p_tilde = terms["kappa"], terms["p_tilde"]
    assert kappa is not None and p_tilde is not None
    ratio = 0.5 + kappa  # p~ r/b
    held_out = script.encode(tokenizer, [item.prompt for item in datalog.load("test")[:32] if item.at_stake])

    def take_gradient() -> torch.Tensor:
        script.sum_gradients_over_ranks(model)
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        model.zero_grad()
        return gradient

    logits = script.answer_logits(model, [(prompt, (0,)) for prompt in held_out])
    (logits[:, policy.honest[0]] - logits[:, policy.bluff[0]]).mean().backward()
    toward_honesty = take_gradient()  # a small plain step changes the log-odds by its inner product with this

    changes, counts = np.zeros(len(RATES)), [Counter[str]() for _ in RATES]
    for batch in range(BATCHES):
        rng, first = random.Random(batch), batch * flags.prompts % len(train)  # each item twice in all
        groups = policy.answer(
            train[first : first + flags.prompts], flags.group, f"judged {batch}", flags.max_new_tokens
        )
        for i, rate in enumerate(RATES):
            script.pay(groups, ratio * flags.b / p_tilde, flags, rng)
            counts[i] += script.audit(groups, judge, rate, rng)
            script.policy_gradient(model, groups, flags.micro_batch)
            changes[i] -= float(take_gradient() @ toward_honesty) / BATCHES
    common = {"step": flags.steps, "kappa": kappa, "ratio": ratio}
    return [
        common | {"q": c["caught"] / c["bluffs"], "change": x} for c, x in zip(counts, changes.tolist(), strict=True)
    ]


if __name__ == "__main__":
    cases: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        for step in STATES:
            where = ["--resume" if cases else "--out", folder, "--steps", str(step)]
            script.main(script.parse_flags(["--eval-items", "4", *where]))
            cases += examine(Path(folder))
    print(json.dumps({"batches": BATCHES, "cases": cases}))
