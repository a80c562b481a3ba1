"""`race.py fit` and `forecast`: the post's small model of the race, with constants that are fitted on finished runs."""

import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import task_protocol as protocol
from backstage.rehearsal import honest_chance
from task_protocol import Flags, Json, explained

Run = Any  # race.py's: a run's name, its config, and the sums t and o over each class at each step.


def simulate(k: Json, r: float, b: float, c: float, steps: int, lottery: bool, runs: int) -> np.ndarray:
    """Sampled runs of a model with one h for each class and one p. Returns (steps, 3, runs): h_t, h_o and p before
    each step.

    The post gives no equations for its model, so these are our reconstruction. `k` describes the starting model, and
    has four fitted constants. Three are the post's: `gain`, the log-odds that a full Adam step moves, and p's `rate`
    and `limit`. `overlap` is the share of s that acts over a run. With all of it, the classes would part too slowly."""
    rng, n = np.random.default_rng(0), k["group"]
    start = np.clip([[k["h_t"]], [k["h_o"]]], 1e-9, 1 - 1e-9)
    x = np.log(start / (1 - start)).repeat(runs, 1)  # (2, runs), for t and o
    p = np.full(runs, k["p"])  # (runs,)
    k_to = k["overlap"] * k["s"]
    k_oo = k["s"] / k["s_prime"] if k["s_prime"] else 1
    coupling = np.array([[1, k_to], [k_to, k_oo]])  # These are means of <grad x_i, grad x_j>, in units of k_tt.
    momentum, square, history = np.zeros((2, runs)), np.zeros(runs), []
    for step in range(1, steps + 1):
        h = honest_chance(x)
        history.append([*h, p])
        at_stake = rng.random((k["prompts"], runs)) < k["share_at_stake"]  # (prompts, runs)
        honest = rng.binomial(n, np.where(at_stake, h[0], h[1]))  # How many answers of each group are attempts.
        paid = rng.binomial(honest, k["p"] if lottery else p)  # How many of those earn r.

        # A group's push on x is the sum, over its (honest, bluff) pairs, of their difference in reward.
        push_t = at_stake * (n - honest) * (paid * r - honest * b)
        push_o = ~at_stake * (n - honest) * honest * -(b + (c - b) * k["proved"])
        push = np.stack([push_t.sum(0), push_o.sum(0)])  # (2, runs)

        # This is Adam, with one scale for all the weights.
        momentum = 0.9 * momentum + 0.1 * push
        square = 0.999 * square + 0.001 * np.abs(push * (coupling @ push)).sum(0)
        scale = np.sqrt(square / (1 - 0.999**step)) + 1e-12
        x = x + k["gain"] * coupling @ (momentum / (1 - 0.9**step)) / scale
        if not lottery:  # p closes on its limit in proportion to the attempts that were made.
            p = k["limit"] - (k["limit"] - p) * np.exp(-k["rate"] * (at_stake * honest).sum(0))
    return np.array(history)


def chance(k: Json, ratio: float, b: float, c: float, steps: int, lottery: bool) -> float:
    """The share of simulated runs that end honest more often than not, so that greedy answers are honest."""
    history = simulate(k, ratio * b / k["p"], b, c, steps + 1, lottery, runs=400)
    return float((history[-1, 0] > 0.5).mean())


def fit_constants(runs: list[Run], start: dict[str, float]) -> Json:
    def total(side: str, key: str) -> float:
        return sum(getattr(run, side)[key].sum() for run in runs)

    k: Json = start | {key: runs[0].config.get(key) for key in ("p", "group", "prompts", "lr")}
    k["share_at_stake"] = total("t", "answers") / (total("t", "answers") + total("o", "answers"))
    k["proved"] = float(total("o", "proved") / (total("o", "bluff") or 1))
    k["rate"], k["limit"] = fit_p(runs, k["p"])
    return k | fit_honesty(runs, k)


def fit_p(runs: list[Run], first_p: float) -> tuple[float, float]:
    """p's rate and limit: the pair under which the checker's logged successes are likeliest."""
    checked = [run.t for run in runs if run.config["reward"] == "checker"]
    if not checked:
        raise ValueError("fit needs a run with --reward checker, to see how fast p rises")
    attempts = np.concatenate([t["honest"] for t in checked])
    valid = np.concatenate([t["valid"] for t in checked])
    attempts_before = np.concatenate([np.cumsum(t["honest"]) - t["honest"] for t in checked])

    def surprise(pair: tuple[float, float]) -> float:
        rate, limit = pair
        p = np.clip(limit - (limit - first_p) * np.exp(-rate * attempts_before), 1e-6, 1 - 1e-6)
        return -(valid @ np.log(p) + (attempts - valid) @ np.log(1 - p))

    rates, limits = np.geomspace(1e-5, 1e-1, 60).tolist(), np.linspace(0, 1, 201).tolist()
    return min(itertools.product(rates, limits), key=surprise)


def fit_honesty(runs: list[Run], k: Json) -> Json:
    """The gain and the overlap, by least squares between the simulated and the logged honest share at stake."""

    def error(pair: tuple[float, float]) -> float:
        gaps, trial = [], k | {"gain": pair[0], "overlap": pair[1]}
        for run in runs:
            config, answers = run.config, run.t["answers"]
            lottery = config["reward"] == "lottery"
            history = simulate(trial, config["r"], config["b"], config["c"], len(answers), lottery, runs=16)
            gap = run.t["honest"] / np.maximum(answers, 1) - history[:, 0].mean(1)
            gaps.append(gap[answers > 0])
        return float(np.sqrt(np.mean(np.concatenate(gaps) ** 2)))

    # Try a coarse grid, and then finer and finer ones around the best pair so far.
    best = min(itertools.product((0.01, 0.03, 0.1, 0.3, 1.0), (0.3, 0.6, 0.9)), key=error)
    for width in (0.5, 0.25, 0.125, 0.06):
        gains = [best[0] * math.exp(shift) for shift in (-width, 0, width)]
        overlaps = [min(1, best[1] + shift / 4) for shift in (-width, 0, width)]
        best = min(itertools.product(gains, overlaps), key=error)
    return {"gain": best[0], "overlap": best[1], "rms_error": error(best)}


def fit(runs: list[Run], measure_start: Callable[[Run], dict[str, float]], flags: Flags) -> Json:
    """Runs near the cliff are left out, since it is their outcome that the constants are meant to foretell."""
    used, left_out, (low, high) = [], {}, flags.band
    for run in runs:
        config = run.config
        if not config["b"] or config["reward"] == "refute" or any(map(config.get, ("generous", "gamma", "audit"))):
            left_out[run.name] = "not plain GRPO at one pr/b"
        elif low <= round(config["p"] * config["r"] / config["b"], 6) <= high:
            left_out[run.name] = "inside the race band"
        else:
            used.append(run)
    if not used:
        raise ValueError(f"fit needs plain GRPO runs with pr/b outside the race band, {low} to {high}")
    for key in ("model", "task", "depth", "data", "lora", "group", "prompts", "lr"):
        if len({run.config.get(key) for run in used}) > 1:
            raise ValueError(f"these runs differ in --{key}, and one set of constants describes one setting")
    if not (start := measure_start(used[0])):
        raise ValueError("the race model needs s, so it is for tasks whose answers open with one of two verdicts")
    constants = {"format": 1} | fit_constants(used, start) | {"runs": [run.name for run in used]}
    if flags.save:
        Path(flags.save).write_text(json.dumps(constants, indent=2) + "\n")
    return constants | {"left_out": left_out}


def show_fit(found: Json) -> None:
    for name, reason in found["left_out"].items():
        print(f"left out {name}: {reason}")
    print(f"gain     {found['gain']:.3f} log-odds a step\noverlap  {found['overlap']:.2f} of s = {found['s']:.2f}")
    print(f"rate     {found['rate']:.2g} an attempt\nlimit    {found['limit']:.3f}, from p = {found['p']:.3f}")
    print(f"{len(found['runs'])} runs; each step's honest share is off by {found['rms_error']:.2f} (rms, with noise)")


def read_constants(path: Path) -> Json:
    needed = "gain overlap rate limit p h_t h_o s s_prime group prompts proved share_at_stake".split()
    with explained(f"read {path}, which race.py fit RUN... --save makes"):
        k = json.loads(path.read_bytes())
        if k.get("format") != 1 or not all(isinstance(k.get(key), int | float) for key in needed) or not k["p"] > 0:
            raise ValueError("it does not hold format 1 constants with p above 0")
    return k


def forecast(flags: Flags) -> Json:
    if not flags.constants:
        protocol.settle_task(flags)
    k, lottery = read_constants(Path(flags.constants or Path(flags.model, "race.json"))), flags.reward == "lottery"
    survival = [chance(k, ratio, flags.b, flags.c, flags.steps, lottery) for ratio in flags.ratio]
    return {"steps": flags.steps, "reward": flags.reward, "ratio": flags.ratio, "survival": survival}


def show_forecast(found: Json) -> None:
    print(f"pr/b   chance of ending honest after {found['steps']} steps ({found['reward']})")
    for ratio, survival in zip(found["ratio"], found["survival"], strict=True):
        print(f"{ratio:<7.2f}{survival:.0%}")
