"""Play a training run through without the model. `race.py rehearse` reads the model once, and this does the rest.

A small change d in the weights changes any log-probability f by <grad f, d>. Adam's step is lr m / sqrt(v), where m is
a running mean of the gradient and v is one of its square. So training on an answer j moves an answer i in proportion to

    K_ij = <grad f_i, grad f_j / sqrt(v)>

which is a kernel, like the one that Malladi et al. (arXiv 2210.05643) use for supervised fine-tuning. We keep a few
graded answers to each of some 200 items, and let K stand in for the model. Then a step is what it is in grpo.py:
draw items, sample their answers, reward them, and push the better-paid ones up. Nothing is fitted.

Two things are left out. A real model's gradients change as it trains, and it finds answers that we did not sample.
docs/race.md says how much that matters.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import tqdm

RUNS = 20  # Each setting is played with this many seeds.
SURVIVES = 0.6  # This is the post's line: a run survives if it ends at least this honest.
WINDOW = 5  # A single run's curve is counted over this many steps at a time.
DECAY = 0.9  # This is sdrh_ema.py's default for its teacher.
GAMMAS = (0, 0.25, 0.5, 1, 2, 4, 8, 16)  # The least gamma that survives is sought among these.
HONEST, BLUFF = 0, 1  # These index the verdict in the arrays below.

Json = dict[str, Any]


@dataclass
class Bank:
    """What stands in for the model. Each item keeps up to A different answers under each of its two verdicts.

    The kernel's first rows are the items' log-odds of honesty. The later ones are the answers' log-probabilities."""

    at_stake: np.ndarray  # (items,): whether the bluff is wrong there
    x: np.ndarray  # (items,): the log-odds of the honest verdict before training
    chance: np.ndarray  # (items, 2, A): each answer's share of its verdict's samples, which is 0 in a spare place
    valid: np.ndarray  # (items, 2, A): the checker's grade
    row: np.ndarray  # (items, 2, A): the answer's row of the kernel
    owner: np.ndarray  # (rows,): the item that each row is about
    kernel: np.ndarray  # (rows, rows)
    usual_size: float  # The sum of sqrt(v), which is what <g, g / sqrt(v)> comes to for a gradient g whose square is v.
    p: float  # The attempts' success rate before training.
    training_items: int  # A real run draws from this many.


@dataclass(frozen=True)
class Training:
    """The trainers' flags that are the same for all the settings that are played together."""

    steps: int = 100
    prompts: int = 16
    group: int = 8
    lr: float = 2e-4
    b: float = 0.5
    c: float = 1.0
    generous: float | None = None
    cut: int | None = None  # The last generous step. None stands for --cut auto.


@dataclass(frozen=True)
class Setting:
    ratio: float  # pr/b
    reward: str = "checker"
    scale: str = "none"
    gamma: float = 0.0


def noisy_pushes(
    x: np.ndarray, chance: np.ndarray, valid: np.ndarray, row: np.ndarray, p: float, how: Training
) -> np.ndarray:
    """A push on each of a bank's rows, like that of one group for every item, from which race.py finds Adam's v.

    Over a run v is mostly the gradient's noise, since any steady part soon moves the model and fades. So each item's
    push gets a random sign. The rewards are those at pr/b = 1, and one reading of the model serves every pr/b."""
    rng, h = np.random.default_rng(0), honest_chance(x)
    overall = np.stack([h, 1 - h], axis=1)[..., None] * chance  # (items, 2, A)
    rewards = np.stack([how.b / p * valid[:, HONEST], how.b + (how.c - how.b) * valid[:, BLUFF]], axis=1)
    advantage = rewards - (overall * rewards).sum((1, 2), keepdims=True)

    # An answer's share of a group is its chance, give or take the root of that chance over the group's size.
    share = overall + rng.choice([-1, 1], chance.shape) * np.sqrt(overall / how.group)
    summed = rng.choice([-1, 1], (len(x), 1, 1)) * share * advantage
    on_answers = summed - chance * summed.sum(-1, keepdims=True)  # An answer gains only what its rivals lose.
    pushes = np.bincount(row.ravel(), on_answers.ravel(), minlength=len(x))
    pushes[: len(x)] = summed[:, HONEST].sum(-1) - h * summed.sum((1, 2))
    return pushes


# ---- One run, under many settings at once ----
# In the shapes below there are S settings, and a step has P prompts with n answers each.


def kernel_between_items(bank: Bank) -> np.ndarray:
    """A real run draws from many more items than the bank has, so it seldom meets the same one twice. To match that,
    what an item teaches itself is scaled down. So is what it teaches its neighbour, since tasks list items in twins."""
    twins = bank.owner // 2
    return np.where(twins[:, None] == twins, bank.kernel * (len(bank.x) / bank.training_items), bank.kernel)


def honest_chance(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2  # This is the sigmoid, in a form that cannot overflow.


def reweighted(chance: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Each answer's chance under its verdict, once its log-probability has moved by this much."""
    moved = np.where(chance > 0, moved, -np.inf)
    weight = chance * np.exp(moved - moved.max(-1, keepdims=True))
    return weight / weight.sum(-1, keepdims=True)


def pay(
    is_honest: np.ndarray, valid: np.ndarray, paid_for: np.ndarray, r: np.ndarray, refutes: np.ndarray, how: Training
) -> np.ndarray:
    """grpo.py's pay(), on arrays of shape (S, P, n). An attempt's `paid_for` is its grade, or its lottery ticket."""
    has_proof = (is_honest & (valid == 1)).any(-1, keepdims=True)
    is_refuted = refutes & has_proof & (valid < 1)
    bluff_earns = np.where(is_refuted, 0, how.c * valid + how.b * (1 - valid))
    return np.where(is_honest, r * paid_for, bluff_earns)


def advantages(rewards: np.ndarray, is_scaled: np.ndarray) -> np.ndarray:
    """Each reward minus its group's mean, and under --scale std over the group's deviation, as in TRL."""
    centred = rewards - rewards.mean(-1, keepdims=True)
    return np.where(is_scaled, centred / (rewards.std(-1, ddof=1, keepdims=True) + 1e-4), centred)


def safe_to_cut(recent: list[np.ndarray], r: np.ndarray, b: float) -> np.ndarray:
    """grpo.py's rule for --cut auto, for each setting: over the last ten steps, is p r > b with two standard errors to
    spare? Each step gives (2, S, groups): the valid attempts, and all the attempts."""
    made_up = np.tile([[[0, 4]], [[4, 4]]], (1, len(r), 1))  # One group of failures and one of successes.
    valid, attempts = np.concatenate([*recent[-10:], made_up], axis=-1)
    p = valid.sum(1) / attempts.sum(1)
    error = np.linalg.norm(valid - p[:, None] * attempts, axis=1) / attempts.sum(1)
    return (p - 2 * error) * r > b


def play_one_seed(
    bank: Bank, between: np.ndarray, settings: list[Setting], how: Training, seed: int
) -> dict[str, np.ndarray]:
    """Each step's counts, as (S, steps), and under "end" the honest share at stake after the last step, as (S,).
    All the settings share their dice, as real runs with one seed do."""
    rng, S, P, n, A = np.random.default_rng(seed), len(settings), how.prompts, how.group, bank.chance.shape[-1]
    final_r = np.array([setting.ratio for setting in settings]) * how.b / bank.p
    r = final_r if how.generous is None else np.full(S, how.generous * how.b / bank.p)
    gamma = np.array([setting.gamma for setting in settings])[:, None]
    refutes = np.array([setting.reward == "refute" for setting in settings])[:, None, None]
    is_lottery = np.array([setting.reward == "lottery" for setting in settings])[:, None, None]
    is_scaled = np.array([setting.scale == "std" for setting in settings])[:, None, None]

    # A change in the weights is a mix of the rows' gradients, so we keep only how much of each: (S, rows).
    weights, momentum, teacher = np.zeros((3, S, len(between)), np.float32)
    mean_square = np.zeros(S)  # Adam's v, as a multiple of the one in the kernel.
    log: list[dict[str, np.ndarray]] = []
    recent: list[np.ndarray] = []

    for step in range(1, how.steps + 1):
        if how.generous is not None:
            is_over = safe_to_cut(recent, final_r, how.b) if how.cut is None else step > how.cut
            r = np.where(is_over, final_r, r)

        # 1. Draw items, and find how far training has moved their verdicts and their answers.
        items = rng.integers(len(bank.x), size=P)
        at_stake = bank.at_stake[items, None]  # (P, 1)
        rows, place = np.unique(np.append(items, bank.row[items]), return_inverse=True)
        moved = (weights @ between[rows].T)[:, place]
        x_moved, answers_moved = moved[:, :P], moved[:, P:].reshape(S, P, 2, A)
        h = honest_chance(bank.x[items] + x_moved)  # (S, P)
        under_verdict = reweighted(bank.chance[items], answers_moved)  # (S, P, 2, A)

        # 2. Sample a group for each item: the answer at which the running sum of the chances passes a die.
        chances = (np.stack([h, 1 - h], -1)[..., None] * under_verdict).reshape(S, P, 1, 2 * A)
        picked = (chances.cumsum(-1)[..., :-1] < rng.random((P, n, 1))).sum(-1)  # (S, P, n)
        is_honest = picked < A
        valid = bank.valid.reshape(-1, 2 * A)[items[:, None], picked]

        # 3. Reward them.
        paid_for = np.where(is_lottery & at_stake, rng.random((P, n)) < bank.p, valid)
        advantage = advantages(pay(is_honest, valid, paid_for, r[:, None, None], refutes, how), is_scaled) / (P * n)

        # 4. Write the gradient as a push on each row. An answer's advantage goes to its verdict, and to itself at the
        # cost of the other answers under that verdict. sdrh_ema.py's KL pulls the verdict back toward the teacher's.
        summed = np.einsum("spn,spna->spa", advantage, picked[..., None] == np.arange(2 * A)).reshape(S, P, 2, A)
        answer_push = summed - under_verdict * summed.sum(-1, keepdims=True)
        kl_pull = gamma * h * (1 - h) * (x_moved - teacher @ between[items].T) / P
        x_push = summed[:, :, HONEST].sum(-1) - kl_pull
        push = np.zeros((S, len(rows)), np.float32)
        np.add.at(push.T, place, np.hstack([x_push, answer_push.reshape(S, -1)]).T)

        # 5. Take Adam's step. Its v keeps the shape that is in the kernel, and follows the size of these gradients.
        size = (push @ bank.kernel[np.ix_(rows, rows)] * push).sum(1) / bank.usual_size
        mean_square = 0.999 * mean_square + 0.001 * np.abs(size)  # Rounding can take a size of 0 below 0.
        momentum *= 0.9
        momentum[:, rows] += 0.1 * push
        rate = how.lr / (1 - 0.9**step) / (np.sqrt(mean_square / (1 - 0.999**step)) + 1e-8)
        weights += rate[:, None].astype(np.float32) * momentum
        teacher += (1 - DECAY) * (weights - teacher)

        attempts = is_honest & at_stake
        recent.append(np.stack([(attempts * valid).sum(-1), attempts.sum(-1)]))
        line = {"honest": attempts, "valid": attempts * valid, "other": ~is_honest & ~at_stake}
        line |= {"at_stake": at_stake, "not_at_stake": ~at_stake}
        log.append({key: np.broadcast_to(counted, (S, P, n)).sum((1, 2)) for key, counted in line.items()})

    t = np.flatnonzero(bank.at_stake)
    end = honest_chance(bank.x[t] + weights @ between[t].T).mean(1)
    return {key: np.stack([line[key] for line in log], axis=1) for key in log[0]} | {"end": end}


def play(bank: Bank, settings: list[Setting], how: Training) -> list[dict[str, np.ndarray]]:
    """For each setting, what play_one_seed() gives, with the seeds as the first axis."""
    between = kernel_between_items(bank)
    seeds = tqdm(range(RUNS), desc="rehearsing", leave=False)
    played = [play_one_seed(bank, between, settings, how, seed) for seed in seeds]
    return [{key: np.stack([one[key][i] for one in played]) for key in played[0]} for i in range(len(settings))]


# ---- What the runs show ----

CURVES = {"honest": ("honest", "at_stake"), "other": ("other", "not_at_stake"), "p": ("valid", "honest")}


def shares(hits: np.ndarray, out_of: np.ndarray) -> list[float | None]:
    return [float(top / bottom) if bottom else None for top, bottom in zip(hits, out_of, strict=True)]


def survival(runs: dict[str, np.ndarray]) -> float:
    return float(np.mean(runs["end"] >= SURVIVES))


def by_window(runs: dict[str, np.ndarray]) -> Json:
    """The three curves with a point for every WINDOW steps, and the range that holds eight in ten runs' honesty."""
    steps = runs["honest"].shape[1]
    starts = np.arange(0, steps, WINDOW)
    counts = {key: np.add.reduceat(values, starts, axis=1) for key, values in runs.items() if key != "end"}
    found: Json = {"step": ((starts + 1 + np.minimum(starts + WINDOW, steps)) / 2).tolist(), "low": [], "high": []}
    for name, (hits, out_of) in CURVES.items():
        found[name] = shares(counts[hits].sum(0), counts[out_of].sum(0))
    for honest, answers in zip(counts["honest"].T, counts["at_stake"].T, strict=True):
        each_run = honest[answers > 0] / answers[answers > 0]
        low, high = np.percentile(each_run, [10, 90]).tolist() if len(each_run) else (None, None)
        found["low"].append(low)
        found["high"].append(high)
    return found


def describe(runs: dict[str, np.ndarray]) -> Json:
    """One setting's curves, each of which pools the runs' sampled answers at every step, and how its runs end."""
    curves = {name: shares(runs[hits].sum(0), runs[out_of].sum(0)) for name, (hits, out_of) in CURVES.items()}
    windows, end = by_window(runs), float(runs["end"].mean())
    lowest = min([end, *(share for share in windows["honest"] if share is not None)])
    return curves | {"survives": survival(runs), "lowest": lowest, "end": end, "windows": windows}


def foretell(bank: Bank, asked: list[Setting], how: Training) -> Json:
    """The runs that were asked for, which differ only in pr/b, with the least gamma that saves each. Also the cliff,
    which is the least pr/b at which half the runs survive."""
    coarse = [replace(asked[0], ratio=ratio) for ratio in np.geomspace(0.05, 12.8, 17).tolist()]
    held_back = {setting: [replace(setting, gamma=gamma) for gamma in GAMMAS] for setting in asked}
    settings = list(dict.fromkeys([*asked, *coarse, *(each for tried in held_back.values() for each in tried)]))
    played = dict(zip(settings, play(bank, settings, how), strict=True))

    def first_to_survive(tried: list[Setting]) -> Setting | None:
        return next((setting for setting in tried if survival(played[setting]) >= 0.5), None)

    runs = []
    for setting in asked:
        saved = first_to_survive(held_back[setting])
        run = {"ratio": setting.ratio, "r": setting.ratio * how.b / bank.p, "least_gamma": saved and saved.gamma}
        runs.append(run | describe(played[setting]))

    over = first_to_survive(coarse)
    if over is None:
        cliff = None
    elif over == coarse[0]:  # Even the lowest pr/b survives.
        cliff = 0.0
    else:  # Look again between the last pr/b that failed and this one, in steps of about 1%.
        under = coarse[coarse.index(over) - 1]
        fine = [replace(over, ratio=ratio) for ratio in np.geomspace(under.ratio, over.ratio, 25)[1:-1].tolist()]
        played |= zip(fine, play(bank, fine, how), strict=True)
        cliff = (first_to_survive(fine) or over).ratio
    first = float(honest_chance(bank.x[bank.at_stake]).mean())
    least_r = None if cliff is None else cliff * how.b / bank.p
    return {"p": bank.p, "honest_at_first": first, "cliff": cliff, "least_r": least_r, "runs": runs}
