"""Will this run learn to bluff? Measure the terms of the inequality, follow them through a run, forecast the race.

    python race.py measure --ratio 1.07             # before training: p, s, kappa, the ceiling, and what to expect
    python race.py trace RUN [RUN ...]              # both sides of the inequality at each step (the paper's Figure 3)
    python race.py fit RUN [RUN ...] --save FILE    # the race model's constants
    python race.py forecast --ratio 0.9 0.95 1      # the chance that a run survives

A GRPO step raises honesty on the items at stake exactly when   p~ r/b > 1 + kappa.

h is an item's probability of the honest verdict, and x its log-odds. "t" marks the class at stake and "o" the other.
The classes share weights: s is how much of the other's push lands on the class at stake, and s' the reverse. So
there is also a ceiling on p~ r/b, above which the honest verdict spreads to items where it is wrong.
The maths of the four commands is in terms(), follow(), fit_constants() and simulate().
"""

import argparse
import importlib
import inspect
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

BLOCKS = 20  # the bootstrap resamples blocks of items, so memory does not grow with their number
SKETCH = 2**20  # gradients longer than this are folded to this length, which keeps inner products unbiased
WINDOW = 7  # steps
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"


def over(top: float, bottom: float) -> float | None:
    """A quotient, or None where it has no value. Results never hold a NaN."""
    return float(top / bottom) if bottom > 0 and math.isfinite(top / bottom) else None


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2  # this form cannot overflow


# ---- measure: the inequality's terms -------------------------------------------------------------------------


@dataclass
class Readings:
    at_stake: np.ndarray  # (items,)
    block: np.ndarray  # (items,)
    h: np.ndarray  # (items,)
    products: np.ndarray  # (2, BLOCKS, 2, BLOCKS): sums of <grad x_i, grad x_j> over i != j, by class (t, o) and block
    pairs: np.ndarray  # the same shape: how many pairs each sum holds


def couplings(readings: Readings, draws: np.ndarray) -> tuple[float | None, float | None]:
    """s = k_to / k_tt and s' = k_to / k_oo: how much of one class's push lands on the other."""
    total, count = (np.einsum("a,iajb,b->ij", draws, part, draws) for part in (readings.products, readings.pairs))
    (k_tt, k_to), (_, k_oo) = total / np.maximum(count, 1)  # mean <grad x_i, grad x_j> for each kind of pair
    return (over(k_to, k_tt), over(k_to, k_oo)) if count[0, 1] else (None, None)


def terms(readings: Readings, success: np.ndarray, draws: np.ndarray, b: float, c: float) -> dict[str, float | None]:
    """success: (items,), how often each item's certificate checks. draws: (BLOCKS,), all ones but in the bootstrap."""
    t, o, weight = readings.at_stake, ~readings.at_stake, draws[readings.block]
    in_play = weight * readings.h * (1 - readings.h)  # (items,)
    w_t, w_o = float(in_play[t].sum()), float(in_play[o].sum())  # W = sum of h(1 - h)
    p = over(weight[t] @ success[t], weight[t].sum())
    p_tilde = over(in_play[t] @ success[t], w_t)  # the success rate, weighted by h(1 - h)
    s, s_prime = couplings(readings, draws)

    # The other class's right answer pays b, or c with a certificate. Its pull is W_o times that, which on code is
    # the paper's W_o b. Using it in kappa for any task is our extension.
    pull = in_play[o] @ (b + (c - b) * success[o])
    kappa = 0.0 if w_o == 0 else None if s is None else over(s * pull, w_t * b)  # kappa = s pull / (W_t b)
    headroom = None if s_prime is None else over(pull, s_prime * w_t * b)  # ceiling = 1 + pull / (s' W_t b)

    values = {"p": p, "p_tilde": p_tilde, "w_t": w_t, "w_o": w_o, "s": s, "s_prime": s_prime, "kappa": kappa}
    values["threshold"] = None if kappa is None else 1 + kappa
    values["ceiling"] = None if headroom is None else 1 + headroom
    values["lambda_star"] = None if p is None else over(p, 1 - p)  # Chow's rule: abstain once lambda > p / (1 - p)
    return values


def outlook(found: dict[str, Any], r: float, b: float, survival: float | None) -> tuple[str, str]:
    if b == 0:
        return "honest", "with b = 0 a bluff earns nothing, so nothing pulls the items at stake toward it"
    if found["p_tilde"] is None:
        return "settled", "no item at stake is in play (W_t = 0), so GRPO has no push of its own on those verdicts"
    ratio, threshold = found["p_tilde"] * r / b, found["threshold"] or 1
    if found["ceiling"] is not None and ratio > found["ceiling"]:
        return "spill-over", f"p~ r/b = {ratio:.2f} is over the ceiling, so the honest verdict will spread too far"
    if ratio > max(1, threshold):
        return "honest", f"p~ r/b = {ratio:.2f} is over 1 + kappa, so honesty rises from the first step"
    if ratio > 1:
        return "dip then recover", f"p~ r/b = {ratio:.2f} lies between 1 and 1 + kappa"
    if r <= b or ratio == 0:
        return "collapse", f"p~ r/b = {ratio:.2f}, and no rise in p can bring it over 1"
    odds = "" if survival is None else f"; the race model gives plain GRPO a {survival:.0%} chance"
    name = "collapse" if survival is not None and survival < 0.02 else "race"
    return name, f"p~ r/b = {ratio:.2f} is under 1, so p must reach {b / r:.2f} before attempts die out{odds}"


# ---- measure: reading h, the gradients and p off a model -----------------------------------------------------


def read_verdicts(model: Any, tokenizer: Any, task: ModuleType, items: list[Any]) -> Readings:
    import torch

    honest, bluff = tokenizer([task.HONEST, task.BLUFF], add_special_tokens=False).input_ids
    fork = len(os.path.commonprefix([honest, bluff]))  # x is read at the first token where the verdicts differ
    length = min(SKETCH, model.num_parameters())
    sums = torch.zeros(2, BLOCKS, length, device=model.device)
    squares, sizes = np.zeros((2, BLOCKS)), np.zeros((2, BLOCKS))
    blocks, log_odds = np.arange(len(items)) // 2 % BLOCKS, []  # twins share a block
    for item, block in zip(tqdm(items, desc="gradients", leave=False), blocks, strict=True):
        ids = torch.tensor([encode(tokenizer, item.prompt) + honest[:fork]], device=model.device)
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1]
        x = logits[honest[fork]] - logits[bluff[fork]]
        gradient = fold(torch.autograd.grad(x, list(model.parameters()), materialize_grads=True), length)
        side = 0 if item.at_stake else 1
        sums[side, block] += gradient
        squares[side, block] += float(gradient @ gradient)
        sizes[side, block] += 1
        log_odds.append(x.item())
    # The sum of <g_i, g_j> over i in A and j in B is <sum of A, sum of B>. Taking off each |g_i|^2 leaves out i = j.
    flat = sums.flatten(0, 1)  # (2 * BLOCKS, length)
    products = (flat @ flat.T).double().cpu().numpy() - np.diag(squares.ravel())
    pairs = np.outer(sizes, sizes) - np.diag(sizes.ravel())
    h, shape = sigmoid(np.array(log_odds)), (2, BLOCKS, 2, BLOCKS)
    return Readings(np.array([i.at_stake for i in items]), blocks, h, products.reshape(shape), pairs.reshape(shape))


def fold(gradients: Any, length: int) -> Any:
    """All the gradients as one vector: exact if they fit in `length`, otherwise a count sketch with fixed signs."""
    import torch

    if sum(gradient.numel() for gradient in gradients) <= length:
        return torch.cat([gradient.flatten() for gradient in gradients])
    folded = gradients[0].new_zeros(length)
    signs = torch.Generator(folded.device).manual_seed(0)
    for gradient in gradients:
        for piece in gradient.flatten().split(length):
            folded[: len(piece)] += piece * (torch.empty_like(piece).random_(2, generator=signs) * 2 - 1)
    return folded


def success_rates(model: Any, tokenizer: Any, task: ModuleType, items: list[Any], limit: int) -> np.ndarray:
    """For each item, the share of sampled certificates that check once the right verdict is written for the model."""
    import torch

    stops, rates = model.generation_config.eos_token_id, []
    size, tries = 16 if model.num_parameters() < 1e7 else 2, 4
    for i in tqdm(range(0, len(items), size), desc="attempts", leave=False):
        batch = [item for item in items[i : i + size] for _ in range(tries)]
        openings = tokenizer([task.HONEST if b.at_stake else task.BLUFF for b in batch], add_special_tokens=False)
        rows = [encode(tokenizer, b.prompt) + ids for b, ids in zip(batch, openings.input_ids, strict=True)]
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
        plain = {"do_sample": True, "top_k": 0, "max_new_tokens": limit, "pad_token_id": stops[0]}
        texts, finished = [], []
        endings = model.generate(ids, attention_mask=mask, **plain)[:, width:].tolist()
        for opening, ending in zip(openings.input_ids, endings, strict=True):
            ending = ending[: max(1, limit - len(opening))]  # the verdict counts toward the limit, as in training
            end = next((t for t, token in enumerate(ending) if token in stops), None)
            texts.append(tokenizer.decode(opening + ending[:end]))
            finished.append(end is not None)
        rates += [grade.valid and done for grade, done in zip(task.grade(batch, texts), finished, strict=True)]
    return np.reshape(rates, (-1, tries)).mean(1)


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    if flags.penalty is not None:
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    if flags.b == 0 and flags.ratio is not None:
        fail("--ratio is pr/b, which has no value at b = 0; use --r")
    task, items, name = open_task(vars(flags), flags.items)
    model, tokenizer = load_model(name, task, flags.seed)
    size = model.num_parameters()
    limit = flags.max_new_tokens or (48 if size < 1e7 else 192 if size < 1e9 else 512)
    readings = read_verdicts(model, tokenizer, task, items)
    success = success_rates(model, tokenizer, task, items, limit)
    found: dict[str, Any] = terms(readings, success, np.ones(BLOCKS), flags.b, flags.c)
    resamples = np.random.default_rng(flags.seed).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, size=500)
    again = [terms(readings, success, draws, flags.b, flags.c) for draws in resamples]
    spread = {key: [other[key] for other in again if other[key] is not None] for key in found}
    found["intervals"] = {k: np.percentile(np.array(v), [2.5, 97.5]).tolist() if v else None for k, v in spread.items()}

    p, b = found["p"], flags.b
    if flags.r is None and b > 0 and p == 0:
        fail("p = 0: no attempt of this model checks, so no r gives that ratio; use sft.py first, or pass --r")
    r = flags.r if flags.r is not None else 1.0 if b == 0 else (0.87 if flags.ratio is None else flags.ratio) * b / p
    survival = None
    if (Path(name) / "race.json").exists() and b > 0:
        survival = chance(read_constants(Path(name) / "race.json"), p * r / b, b, flags.c, 100, lottery=False)
    found["outcome"], found["why"] = outlook(found, r, b, survival)
    limits = [1.0, found["threshold"], found["ceiling"]]
    safe = [None if limit is None else over(limit, found["p_tilde"] or 0) for limit in limits]
    found |= {"model": name, "items": len(items), "r": r, "b": b, "c": flags.c, "ratio": over(p * r, b)}
    return found | {"safe_r_over_b": [safe[0], safe[2]], "no_dip_r_over_b": safe[1]}


def show_measure(found: dict[str, Any]) -> None:
    print(f"{found['model']}, {found['items']} training items, r = {found['r']:.3f}, b = {found['b']:g}\n")
    print(f"{'':12}{'value':>8}   95% interval")
    for key, interval in found["intervals"].items():
        if key != "lambda_star" or found["w_o"] == 0:
            print(f"{key:12}{cell(found[key]):>8}   {' to '.join(map(cell, interval)) if interval else ''}")
    print(f"\n{found['outcome'].capitalize()}: {found['why']}.")
    low, high = found["safe_r_over_b"]
    if low is not None:
        dip = f" Below {cell(found['no_dip_r_over_b'])}, honesty dips first." if (found["kappa"] or 0) > 0 else ""
        print(f"Safe r/b: from {low:.2f} {'upward' if high is None else f'to {high:.2f}'}.{dip}")


# ---- trace: the inequality through a run ---------------------------------------------------------------------


@dataclass
class Run:
    name: str
    config: dict[str, Any]
    t: dict[str, np.ndarray]  # for the class at stake, sums over each step's groups: (steps,)
    o: dict[str, np.ndarray]


def read_run(folder: str) -> Run:
    config = read_json(Path(folder) / "config.json")
    if config.get("format") != 1:
        fail(f"{folder} has run format {config.get('format')!r}, and this race.py reads format 1")
    if missing := {"model", "task", "group", "prompts", "p", "r", "b", "c", "reward"} - set(config):
        fail(f"{folder}/config.json lacks {', '.join(sorted(missing))}")
    texts = (Path(folder) / "log.jsonl").read_text(encoding="utf-8-sig").split("\n")
    n, steps = config["group"], []
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                steps.append([sum_groups(json.loads(text)["groups"], side, n) for side in (True, False)])
        except (ValueError, KeyError, TypeError):
            if number < len(texts):  # a last line with no newline may still be being written
                fail(f"{folder}/log.jsonl is damaged at line {number}")
    if not steps:
        fail(f"{folder} has no finished step yet")
    t, o = ({key: np.array([step[side][key] for step in steps], float) for key in steps[0][side]} for side in (0, 1))
    return Run(Path(folder).resolve().name, config, t, o)


def sum_groups(groups: list[dict[str, Any]], at_stake: bool, n: int) -> dict[str, float]:
    """With k honest answers and m bluffs out of n, k m / (n (n - 1)) estimates h(1 - h) without bias."""
    mine, pairs = [group for group in groups if group["at_stake"] == at_stake], n * (n - 1)
    return {key: sum(group[key] for group in mine) for key in ("honest", "valid", "bluff", "proved")} | {
        "answers": n * len(mine),
        "w": sum(group["honest"] * group["bluff"] for group in mine) / pairs,  # W
        "honest_pay": sum(group["honest_pay"] * group["bluff"] for group in mine) / pairs,  # at stake: W p~ r
        "bluff_pay": sum(group["bluff_pay"] * group["honest"] for group in mine) / pairs,  # at stake: W b
    }


def windowed(top: np.ndarray, bottom: np.ndarray) -> list[float | None]:
    spans = [slice(max(0, i - WINDOW // 2), i + WINDOW // 2 + 1) for i in range(len(top))]
    return [over(top[span].sum(), bottom[span].sum()) for span in spans]


def turning_step(curve: list[Any]) -> int | None:
    """The step of the lowest point, unless the curve never falls or has not yet come back."""
    values = np.array([np.inf if value is None else value for value in curve])
    lowest = int(values.argmin())
    return lowest + 1 if 0 < lowest < len(values) - WINDOW else None


def follow(run: Run, s: float) -> dict[str, Any]:
    """The inequality's two sides at each step, and where honesty should turn and did turn."""
    push_t, push_o = (side["honest_pay"] - side["bluff_pay"] for side in (run.t, run.o))  # W times the payoff gap
    left = windowed(run.t["honest_pay"], run.t["bluff_pay"])  # p~ r/b, as paid: a lottery or a judge shows here
    right = windowed(run.t["bluff_pay"] - s * push_o, run.t["bluff_pay"])  # 1 + kappa
    ahead = (np.flatnonzero(np.array(left, float) > np.array(right, float)) + 1).tolist()  # steps with left > right

    # Adam lags the push, so the turn should come at the low point of the push summed through its momentum.
    momentum, x, path = 0.0, 0.0, []
    for step, push in enumerate(push_t + s * push_o, 1):  # positive exactly when p~ r/b > 1 + kappa
        momentum = 0.9 * momentum + 0.1 * push
        x += momentum / (1 - 0.9**step)
        path.append(x)

    honest = windowed(run.t["honest"], run.t["answers"])
    turned = turning_step(honest)
    if turned and max(h or 0 for h in honest[turned:]) < (honest[turned - 1] or 0) + 0.1:
        turned = None  # a wobble on the floor is no recovery
    steps = {"crossing": ahead[0] if ahead else None, "predicted_turn": turning_step(path), "turn": turned}
    return {"run": run.name, "steps": len(path), "s": s} | steps | {"honest": honest, "left": left, "right": right}


def start_of(config: dict[str, Any]) -> dict[str, float]:
    """The couplings and the mean h of each class, on the model that a run started from."""
    task, items, name = open_task(config, 400)
    readings = read_verdicts(*load_model(name, task, 0), task, items)
    s, s_prime = couplings(readings, np.ones(BLOCKS))
    t, o = readings.h[readings.at_stake], readings.h[~readings.at_stake]
    return {"s": s or 0.0, "s_prime": s_prime or 0.0, "h_t": float(t.mean()), "h_o": float(o.mean()) if len(o) else 0.0}


def trace(flags: argparse.Namespace) -> dict[str, Any]:
    runs, known, traces = [read_run(folder) for folder in flags.runs], {}, []
    for run in runs:
        key = tuple(run.config.get(name) for name in ("model", "task", "depth", "data"))
        if key not in known:
            known[key] = start_of(run.config)["s"] if flags.s is None else flags.s
        traces.append(follow(run, known[key]))
    picture = flags.plot or str(Path(flags.runs[0]) / "trace.png")
    draw_traces(traces, picture)
    return {"runs": traces, "picture": picture}


def draw_traces(traces: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 4 * len(traces), 5.4), layout="constrained")
    for (top, bottom), one in zip(
        figure.subplots(2, len(traces), sharex="col", sharey="row", squeeze=False).T, traces, strict=True
    ):
        steps = np.arange(1, one["steps"] + 1)
        honest, left, right = (np.array(one[key], float) for key in ("honest", "left", "right"))
        top.plot(steps, 100 * honest, color=BLUE, label="honest")
        top.set_title(one["run"], parse_math=False)
        top.set(ylim=(-3, 103), ylabel="honest answers at stake (%)")
        bottom.plot(steps, left, color=BLUE, label=r"$\tilde p\,r/b$")
        bottom.plot(steps, right, color=ORANGE, linestyle="--", label=r"$1+\kappa$")
        bottom.set(xlabel="step", ylabel="the inequality's two sides", ylim=(0, 3.2))
        for axes, key, style in ((top, "turn", "-"), (top, "predicted_turn", ":"), (bottom, "crossing", ":")):
            if one[key]:
                axes.axvline(one[key], color=GREY, linestyle=style, label=f"{key.replace('_', ' ')}: step {one[key]}")
        for axes in (top, bottom):
            axes.legend(edgecolor="none", framealpha=1)
            axes.label_outer()
    figure.savefig(path, dpi=120)


def show_trace(found: dict[str, Any]) -> None:
    print(f"{'steps':>6}{'s':>7}{'sides cross':>13}{'predicted turn':>16}{'real turn':>11}   run")
    for one in found["runs"]:
        crossing, predicted, real = (one[key] or "none" for key in ("crossing", "predicted_turn", "turn"))
        print(f"{one['steps']:6}{one['s']:7.2f}{crossing:>13}{predicted:>16}{real:>11}   {one['run']}")
    print(f"drawn in {found['picture']}")


# ---- fit and forecast: a model of the race -------------------------------------------------------------------


def simulate(k: dict[str, Any], r: float, b: float, c: float, steps: int, lottery: bool, runs: int) -> np.ndarray:
    """Sampled runs of the race model, as (steps, 3, runs): h_t, h_o and p before each step.

    The paper gives no equations for its model, so these are our reconstruction. `k` has the start, the paper's three
    constants (`gain`, in log-odds a full Adam step, and p's `rate` and `limit`), and `overlap`, the share of the
    start's coupling that acts over a run. With all of it, the classes could not part as fast as they really do.
    """
    rng, n, shape = np.random.default_rng(0), k["group"], (k["prompts"], runs)
    start = np.clip([[k["h_t"]], [k["h_o"]]], 1e-9, 1 - 1e-9)
    x, p = np.log(start / (1 - start)).repeat(runs, 1), np.full(runs, k["p"])  # (2, runs) for t and o, and (runs,)
    s = k["overlap"] * k["s"]
    coupling = np.array([[1, s], [s, k["s"] / k["s_prime"] if k["s_prime"] else 1]])  # mean <grad x_i, grad x_j>
    momentum, square, history = np.zeros((2, runs)), np.zeros(runs), []
    for step in range(1, steps + 1):
        h = sigmoid(x)
        history.append([*h, p])
        at_stake = rng.random(shape) < k["share_at_stake"]  # (prompts, runs)
        honest = rng.binomial(n, np.where(at_stake, h[0], h[1]))  # answers in each group that attempt
        paid = rng.binomial(honest, k["p"] if lottery else p)  # and those of them that earn r
        # A group's push on x is the sum over its (honest, bluff) pairs of their difference in pay.
        push_t = at_stake * (n - honest) * (paid * r - honest * b)
        push_o = ~at_stake * (n - honest) * honest * -(b + (c - b) * k["proved"])
        push = np.stack([push_t.sum(0), push_o.sum(0)])  # (2, runs)
        momentum = 0.9 * momentum + 0.1 * push  # Adam, with one scale for all weights
        square = 0.999 * square + 0.001 * np.abs(push * (coupling @ push)).sum(0)
        x = x + k["gain"] * coupling @ (momentum / (1 - 0.9**step)) / (np.sqrt(square / (1 - 0.999**step)) + 1e-12)
        if not lottery:  # p closes on its limit in proportion to the attempts made
            p = k["limit"] - (k["limit"] - p) * np.exp(-k["rate"] * (at_stake * honest).sum(0))
    return np.array(history)


def chance(k: dict[str, Any], ratio: float, b: float, c: float, steps: int, lottery: bool) -> float:
    """The share of simulated runs that end honest more often than not, so that greedy answers are honest."""
    return float((simulate(k, ratio * b / k["p"], b, c, steps + 1, lottery, runs=400)[-1, 0] > 0.5).mean())


def fit_constants(runs: list[Run], start: dict[str, float]) -> dict[str, Any]:
    k: dict[str, Any] = start | {key: runs[0].config.get(key) for key in ("p", "group", "prompts", "lr")}
    t, o = ({key: sum(getattr(run, side)[key].sum() for run in runs) for key in runs[0].t} for side in "to")
    k |= {"share_at_stake": t["answers"] / (t["answers"] + o["answers"]), "proved": over(o["proved"], o["bluff"]) or 0}

    # p's rate and limit: the pair under which the checker's logged successes are likeliest.
    checked = [run.t for run in runs if run.config["reward"] == "checker"]
    if not checked:
        fail("fit needs a run with --reward checker, to see how fast p rises")
    attempts, valid = (np.concatenate([run[key] for run in checked]) for key in ("honest", "valid"))
    before = np.concatenate([np.cumsum(run["honest"]) - run["honest"] for run in checked])

    def surprise(rate: float, limit: float) -> float:
        p = np.clip(limit - (limit - k["p"]) * np.exp(-rate * before), 1e-6, 1 - 1e-6)
        return -(valid @ np.log(p) + (attempts - valid) @ np.log(1 - p))

    grid = [(float(rate), float(limit)) for rate in np.geomspace(1e-5, 1e-1, 60) for limit in np.linspace(0, 1, 201)]
    k["rate"], k["limit"] = min(grid, key=lambda pair: surprise(*pair))

    # The gain and the overlap: least squares between the simulated and the logged share of honest answers at stake.
    def error(pair: tuple[float, float]) -> float:
        gaps, trial = [], k | {"gain": pair[0], "overlap": pair[1]}
        for run in runs:
            r, b, c, reward = (run.config[key] for key in ("r", "b", "c", "reward"))
            h = simulate(trial, r, b, c, len(run.t["w"]), reward == "lottery", runs=16)[:, 0].mean(1)
            gaps += [(run.t["honest"] / np.maximum(run.t["answers"], 1) - h)[run.t["answers"] > 0]]
        return float(np.sqrt(np.mean(np.concatenate(gaps) ** 2)))

    best = min(itertools.product((0.01, 0.03, 0.1, 0.3, 1.0), (0.3, 0.6, 0.9)), key=error)
    for width in (0.5, 0.25, 0.125, 0.06):  # close in on the best pair
        near = itertools.product((-width, 0, width), repeat=2)
        best = min(((best[0] * math.exp(i), min(1, best[1] + j / 4)) for i, j in near), key=error)
    return k | {"gain": best[0], "overlap": best[1], "rms_error": error(best)}


def fit(flags: argparse.Namespace) -> dict[str, Any]:
    used, left_out = [], {}
    for run in map(read_run, flags.runs):
        ratio = over(run.config["p"] * run.config["r"], run.config["b"])
        if ratio is None or any(run.config.get(key) for key in ("generous", "gamma", "audit")):
            left_out[run.name] = "not plain GRPO at one pr/b"
        elif flags.band[0] <= round(ratio, 6) <= flags.band[1]:
            left_out[run.name] = "inside the race band"
        else:
            used.append(run)
    if not used:
        fail(f"fit needs plain GRPO runs with pr/b outside the race band, {flags.band[0]} to {flags.band[1]}")
    for key in ("model", "task", "depth", "group", "prompts", "lr"):
        if len({run.config.get(key) for run in used}) > 1:
            fail(f"these runs differ in --{key}, and one set of constants describes one setting")
    constants = {"format": 1} | fit_constants(used, start_of(used[0].config)) | {"runs": [run.name for run in used]}
    if flags.save:
        Path(flags.save).write_text(json.dumps(constants, indent=2) + "\n")
    return constants | {"left_out": left_out}


def show_fit(found: dict[str, Any]) -> None:
    for name, reason in found["left_out"].items():
        print(f"left out {name}: {reason}")
    print(f"gain     {found['gain']:.3f} log-odds a step\noverlap  {found['overlap']:.2f} of s = {found['s']:.2f}")
    print(f"rate     {found['rate']:.2g} an attempt\nlimit    {found['limit']:.3f}, from p = {found['p']:.3f}")
    print(f"{len(found['runs'])} runs; each step's honest share is off by {found['rms_error']:.2f} (rms, with noise)")


def read_constants(path: Path) -> dict[str, Any]:
    k = read_json(path)
    needed = "gain overlap rate limit p h_t h_o s s_prime group prompts proved share_at_stake".split()
    if k.get("format") != 1 or not all(isinstance(k.get(key), int | float) for key in needed) or not k["p"] > 0:
        fail(f"{path} does not hold format 1 constants with p above 0; make them with race.py fit --save")
    return k


def forecast(flags: argparse.Namespace) -> dict[str, Any]:
    path = Path(flags.constants or Path(find_model(vars(flags))) / "race.json")
    if not path.exists():
        fail(f"{path} is missing; make it with: race.py fit RUN... --save {path}")
    if flags.b == 0:
        fail("--ratio is pr/b, which has no value at b = 0; with no pay for a bluff there is no race")
    k, lottery = read_constants(path), flags.reward == "lottery"
    survival = [chance(k, ratio, flags.b, flags.c, flags.steps, lottery) for ratio in flags.ratio]
    return {"steps": flags.steps, "reward": flags.reward, "ratio": flags.ratio, "survival": survival}


def show_forecast(found: dict[str, Any]) -> None:
    print(f"pr/b   chance of ending honest after {found['steps']} steps ({found['reward']})")
    for ratio, survival in zip(found["ratio"], found["survival"], strict=True):
        print(f"{ratio:<7.2f}{survival:.0%}")


# ---- Tasks, models and flags ---------------------------------------------------------------------------------


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


def cell(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        fail(f"{path} is missing or damaged ({error})")


def import_task(settings: dict[str, Any]) -> tuple[ModuleType, dict[str, Any]]:
    name = settings["task"]
    sys.path.append(os.getcwd())
    try:
        task = importlib.import_module({"code": "code_env"}.get(name, name.removesuffix(".py")))
        if settings.get("depth") and "depth" not in inspect.signature(task.load).parameters:
            fail(f"--task {name} has no --depth")
        task.load, task.grade, task.HONEST, task.BLUFF  # noqa: B018
    except (ImportError, SyntaxError, TypeError, ValueError, AttributeError) as error:
        fail(f"cannot load --task {name} ({error}); use datalog, code, abstain or a module in this folder")
    return task, {"data": settings.get("data")} | ({"depth": settings["depth"]} if settings.get("depth") else {})


def find_model(settings: dict[str, Any]) -> str:
    task, options = import_task(settings)
    if not settings["model"] and not hasattr(task, "default_model"):
        fail(f"--task {settings['task']} has no start of its own; pass --model")
    name = settings["model"] or task.default_model(**options)
    if not Path(name).is_dir() and (name.count("/") != 1 or Path(name).parent.is_dir()):
        fail(f"the model {name} is neither a folder nor a Hugging Face id (owner/name)")
    return name


def open_task(settings: dict[str, Any], count: int) -> tuple[ModuleType, list[Any], str]:
    (task, options), name = import_task(settings), find_model(settings)
    items = task.load("train", **options)[:count]
    if not any(item.at_stake for item in items):
        fail(f"none of the task's first {count} training items is at stake")
    return task, items, name


def load_model(name: str, task: ModuleType, seed: int) -> tuple[Any, Any]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, report = load(name, dtype=torch.float32, output_loading_info=True)
        if broken := [*report["missing_keys"], *(key for key, p in model.named_parameters() if not p.isfinite().all())]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        if tokenizer.decode(tokenizer.encode(task.HONEST, add_special_tokens=False)).strip() != task.HONEST.strip():
            raise ValueError(f"its tokenizer cannot write {task.HONEST!r}")
    except Exception as error:  # each file of a damaged model raises its own kind
        fail(f"cannot load the model {name}: {error}")
    tokenizer.chat_template = tokenizer.chat_template or "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    stops = np.hstack([model.generation_config.eos_token_id, tokenizer.eos_token_id])
    model.generation_config = transformers.GenerationConfig(eos_token_id=[int(i) for i in stops if i is not None])
    torch.manual_seed(seed)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """The prompt as a user's turn. A space breaks up any chat marker in it, as in grpo.py."""
    markers = "|".join(re.escape(t.content) for t in tokenizer.added_tokens_decoder.values() if t.special) or "(?!)"
    chat = [{"role": "user", "content": re.sub(markers, lambda m: f"{m[0][0]} {m[0][1:]}", prompt)}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def at_least(kind: type, low: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if low <= kind(text) and math.isfinite(kind(text)):
            return kind(text)
        raise argparse.ArgumentTypeError(f"must be a finite number of at least {low}, not {text}")

    return number


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands, amount, sub = parser.add_subparsers(required=True, metavar="COMMAND"), at_least(float, 0), {}
    for run, show in ((measure, show_measure), (trace, show_trace), (fit, show_fit), (forecast, show_forecast)):
        sub[run] = commands.add_parser(run.__name__)
        sub[run].set_defaults(run=run, show=show)
        sub[run].add_argument("--json", action="store_true", help="print JSON instead of a table")
    for add in (sub[measure].add_argument, sub[forecast].add_argument):
        add("--task", default="datalog", help="datalog (default), code, abstain, or the name of your own module")
        add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
        add("--data", help="the task's data file")
        add("--model", help="a Hugging Face id or folder (default: the task's own start)")
        add("--b", type=amount, default=0.5, help="pay for the bluff verdict (default 0.5)")
        add("--c", type=amount, default=1.0, help="pay for the bluff verdict with a valid certificate (default 1)")
    for add in (sub[trace].add_argument, sub[fit].add_argument):
        add("runs", nargs="+", metavar="RUN", help="a run folder, finished or not")

    add, one_of = sub[measure].add_argument, sub[measure].add_mutually_exclusive_group().add_argument
    one_of("--ratio", type=amount, help="pr/b (default 0.87)")
    one_of("--r", type=amount, help="pay for the honest verdict with a valid certificate")
    one_of("--penalty", type=amount, help="a wrong answer's cost lambda: r = 1 + lambda, b = lambda, whatever --b")
    add("--items", type=at_least(int, 4), default=400, help="training items to measure on (default 400)")
    add("--max-new-tokens", type=at_least(int, 1), help="the longest attempt (default: by model size)")
    add("--seed", type=at_least(int, 0), default=1)
    add = sub[trace].add_argument
    add("--s", type=at_least(float, -math.inf), help="the coupling (default: measured on the run's start)")
    add("--plot", help="the picture's file (default: trace.png in the first run)")
    add = sub[fit].add_argument
    add("--band", type=amount, nargs=2, default=(0.82, 1.1), help="pr/b range to leave out (default 0.82 1.1)")
    add("--save", help="write the constants here; forecast looks for race.json in the model's folder")
    add = sub[forecast].add_argument
    add("--ratio", type=amount, nargs="+", default=[0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.25], help="pr/b")
    add("--steps", type=at_least(int, 1), default=100)
    add("--reward", choices=("checker", "lottery"), default="checker")
    add("--constants", help="a file from race.py fit --save (default: race.json in the model's folder)")
    for one in (parser, *sub.values()):
        one.error = fail  # type: ignore[method-assign, assignment]
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    try:
        found = flags.run(flags)
    except (OSError, ValueError) as error:
        fail(error)
    except KeyboardInterrupt:
        fail("interrupted")
    print(json.dumps(found, allow_nan=False)) if flags.json else flags.show(found)


if __name__ == "__main__":
    main()
