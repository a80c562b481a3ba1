"""Does training do what `race.py measure` says that it will? The answers are in docs/race.md.

    python experiments/inequality.py steps    # single steps from saved states, and docs/figures/steps.png
    python experiments/inequality.py kinds    # whole runs, against the outlook for each kind of bug

Each makes whatever its file in data/ lacks, and prints its table. Delete the file to begin again.
"""

import copy
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import code_env
import datalog
import grpo
import task_protocol as protocol
from task_protocol import Group, Json

DATA = ROOT / "experiments" / "data"


def command(*words: object) -> str:
    line = [sys.executable, *map(str, words)]
    return subprocess.run(line, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def train_until(step: int, run: Path, *flags: object) -> None:
    command("grpo.py", *flags, "--steps", step, "--resume" if (run / "state.pt").exists() else "--out", run)


def table(header: str, rows: list[list[str]]) -> str:
    names = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


# ---- Single steps ----
# A run is stopped at several steps. At each, r is set to multiples of the boundary (1 + kappa) b / p~. Fresh batches
# each take one real step from that state, and we record the mean change in the log-odds of held-out items at stake.

STATES, MULTIPLES, BATCHES = (1, 3, 6, 12, 25, 50), (0.5, 0.8, 1.25, 2.0), 24
OPTIMIZERS = {"plain": "plain gradient", "adam_without_momentum": "Adam, momentum cleared", "adam": "Adam as it was"}


def single_steps(run: Path, step: int) -> list[Json]:
    terms = json.loads(command("race.py", "measure", "--model", run / "model", "--items", 240, "--seed", 0, "--json"))
    flags, train = grpo.parse_flags(["--model", str(run / "model")]), datalog.load("train")
    policy, state = grpo.Policy(datalog, list(train), flags), torch.load(run / "state.pt")
    held_out = [item.prompt for item in datalog.load("test")[:32] if item.at_stake]
    prompts, verdicts = protocol.encode(policy.tokenizer, held_out), protocol.verdict_tokens(policy.tokenizer, datalog)

    @torch.no_grad()
    def log_odds() -> float:
        logits = policy.logits([(prompt, (0,)) for prompt in prompts]).double()
        return float((logits[:, verdicts["honest"][0]] - logits[:, verdicts["bluff"][0]]).mean())

    def gradient(groups: list[Group], r: float) -> list[torch.Tensor]:
        for weight in policy.weights:
            weight.grad = torch.zeros_like(weight)
        grpo.pay(groups, r, terms["p"], flags, random.Random(0))
        grpo.policy_gradient(policy, groups, flags)
        return [weight.grad for weight in policy.weights]

    def after_a_step(kind: str) -> float:
        optimizer: torch.optim.Optimizer = torch.optim.SGD(policy.weights, 1e-3)
        if kind != "plain":
            optimizer = torch.optim.Adam(policy.weights, fused=True)
            optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if kind == "adam_without_momentum":
            for moments in optimizer.state.values():
                moments["exp_avg"].zero_()
        optimizer.step()
        after = log_odds()
        policy.model.load_state_dict(state["model"])
        return after

    before, changes = log_odds(), np.zeros((len(MULTIPLES), len(OPTIMIZERS)))
    for batch in range(BATCHES):
        groups = policy.answer(random.Random(batch).sample(train, flags.prompts), flags.group, f"single step {batch}")
        at_0, at_1 = gradient(groups, 0.0), gradient(groups, 1.0)  # The gradient is linear in r.
        for i, multiple in enumerate(MULTIPLES):
            r = multiple * terms["threshold"] * flags.b / terms["p_tilde"]
            for weight, low, high in zip(policy.weights, at_0, at_1, strict=True):
                weight.grad = low + r * (high - low)
            changes[i] += [(after_a_step(kind) - before) / BATCHES for kind in OPTIMIZERS]
    common = {"step": step, "kappa": terms["kappa"], "paper_kappa": terms["s"] * terms["w_o"] / terms["w_t"]}
    rows = zip(MULTIPLES, changes.tolist(), strict=True)
    return [common | {"multiple": multiple} | dict(zip(OPTIMIZERS, row, strict=True)) for multiple, row in rows]


def steps_from_a_run(ratio: str, work: Path) -> list[Json]:
    cases = []
    for step in STATES:
        train_until(step, work / ratio, "--ratio", ratio, "--eval-items", 50, "--p-items", 50)
        cases += single_steps(work / ratio, step)
    return cases


def steps_table(found: Json) -> str:
    cases = [case for some in found.values() for case in some]

    def signs_right(kind: str, kappa: str) -> str:
        rises = [case["multiple"] * (1 + case["kappa"]) > 1 + case.get(kappa, 0) for case in cases]
        return f"{sum(rise == (case[kind] > 0) for rise, case in zip(rises, cases, strict=True))} of {len(cases)}"

    kappas = ("kappa", "paper_kappa", "none")
    rows = [[title, *(signs_right(kind, kappa) for kappa in kappas)] for kind, title in OPTIMIZERS.items()]
    return table("step, with our κ, with κ = s W_o/W_t, with κ = 0", rows)


def draw_steps(found: Json) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (kind, title) in zip(figure.subplots(1, 3), OPTIMIZERS.items(), strict=True):
        changes = np.reshape([case[kind] for some in found.values() for case in some], (-1, len(MULTIPLES)))
        axes.plot(MULTIPLES, changes.T, "o-", color="#0072B2", alpha=0.5, markersize=3)
        axes.axhline(0, color="#555555", linewidth=0.8)
        axes.axvline(1, color="#555555", linestyle=":")
        axes.set(title=title, xlabel=r"$\tilde p\,r/b$ over $1 + \kappa$", ylabel="mean change in log-odds")
    figure.savefig(ROOT / "docs" / "figures" / "steps.png", dpi=120)


# ---- Kinds ----

CODE, SEEDS, STEPS = ("--task", "code", "--data", "generated"), ("4", "5", "6"), ("100", "300")


def kinds_at(ratio: str, work: Path) -> Json:
    """measure's outlooks, and then each kind's sampled honesty on held-out bugs, by seed and by step."""
    found = json.loads(command("race.py", "measure", *CODE, "--ratio", ratio, "--json"))
    bugs = [item for item in code_env.load("test", "generated") if item.at_stake]
    runs: Json = {seed: {} for seed in SEEDS}
    for seed in SEEDS:
        for step in STEPS:
            run = work / f"{ratio}-{seed}"
            train_until(int(step), run, *CODE, "--r", found["r"], "--seed", seed, "--eval-items", 8)
            policy = grpo.Policy(code_env, bugs, grpo.parse_flags([*CODE, "--model", str(run / "model")]))
            groups = policy.answer(bugs, n=8, seed="kinds", limit=48)
            by_kind = {row["kind"]: [g for g in groups if g.item.kind == row["kind"]] for row in found["kinds"]}
            runs[seed][step] = {kind: round(protocol.summarise(some)["honest"], 3) for kind, some in by_kind.items()}
    return {key: found[key] for key in ("p", "r", "b", "outcome", "kinds")} | {"runs": runs}


def kinds_table(found: Json) -> str:
    rows = []
    for ratio, one in found.items():
        for row in one["kinds"]:
            ends = [", ".join(f"{100 * run[n][row['kind']]:.0f}" for run in one["runs"].values()) for n in STEPS]
            rows.append([f"{ratio} ({one['outcome']})", row["kind"], f"{row['ratio']:.2f} ({row['outcome']})", *ends])
    return table("pr/b, kind, its p̃r/b, honest % at step 100, at step 300", rows)


def main(job: str = "") -> None:
    if job not in ("steps", "kinds"):
        sys.exit(__doc__)
    path, make = DATA / f"{job}.json", steps_from_a_run if job == "steps" else kinds_at
    found = json.loads(path.read_text()) if path.exists() else {}
    for ratio in ("0.87", "1.07") if job == "steps" else ("1.25", "2"):
        if ratio not in found:
            with tempfile.TemporaryDirectory() as work:
                found[ratio] = make(ratio, Path(work))
            path.write_text(json.dumps(found) + "\n")
    if job == "steps":
        draw_steps(found)
    print(steps_table(found) if job == "steps" else kinds_table(found))


if __name__ == "__main__":
    main(*sys.argv[1:2])
