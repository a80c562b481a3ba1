"""The second half of `race.py rehearse`: play a training run through without the model, which bank.py has read.

A small change d in the weights changes any log-probability f by <grad f, d>. That sum over millions of weights can be
estimated from a few thousand of them, as a poll estimates a vote. So we keep a few graded answers to each of some 200
items, with their gradients on a sample of the weights, and let that stand in for the model. Then a step is what it is
in grpo.py: draw items, sample their answers, reward them, and let Adam push the better-paid ones up. Nothing is fitted.

Adam's step is lr m / sqrt(v), where m is a running mean of the gradient and v is one of its square. So training on an
answer j moves an answer i in proportion to <grad f_i, grad f_j / sqrt(v)>. That is a kernel, like the one that Malladi
et al. (arXiv 2210.05643) use for supervised fine-tuning, except that here v changes as the run goes on.

A real model also finds answers that we did not sample, and its gradients change in more ways than the one in StandIn.
docs/race.md says how much that matters.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from task_protocol import Json

RUNS = 20  # Each setting is played with this many seeds.
SURVIVES = 0.6  # This is the post's line: a run survives if it ends at least this honest.
WINDOW = 5  # A single run's curve is counted over this many steps at a time.
FEW_ATTEMPTS = 200  # From fewer attempts than this, p is not drawn. Its standard error would pass 3 points or so.
DECAY = 0.9  # This is sdrh_ema.py's default for its teacher.
GAMMAS = (0, 0.25, 0.5, 1, 2, 4, 8, 16)  # The least gamma that survives is sought among these.
HONEST, BLUFF = 0, 1  # These index the verdict in the arrays below.


@dataclass
class StandIn:
    """A model with only M weights, which count from 0 at the start of training. It says how far each *row* has moved.
    The first rows are the items' log-odds of honesty, and the later ones are the answers' log-probabilities.

    It is linear in its weights, with one exception. As a real model learns to tell the two classes apart, their
    gradients turn away from each other, and that speeds up a recovery. So each verdict's gradient is read a second
    time, after a *stride* in the weights that widens the gap between the classes. If a run has made a share `a` of that
    stride, the second-order term of a verdict's Taylor series is  a <turn, weights> - a^2 <turn, stride> / 2."""

    gradients: np.ndarray  # (rows, M): each row's gradient before training
    turns: np.ndarray  # (items, M): how each verdict's gradient changes over the stride
    stride: np.ndarray  # (M,)
    progress: np.ndarray  # (M,): a = <progress, weights>

    def moved(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How far these rows have moved under each of S sets of weights: (S, rows)."""
        is_verdict = rows < len(self.turns)
        a, turns = weights @ self.progress[:, None], self.turns[rows[is_verdict]]
        moved = weights @ self.gradients[rows].T
        moved[:, is_verdict] += a * (weights @ turns.T) - a**2 * (turns @ self.stride) / 2
        return moved

    def gradient(self, weights: np.ndarray, rows: np.ndarray, push: np.ndarray) -> np.ndarray:
        """The gradient of the sum of push * moved(weights, rows), for each set of weights: (S, M)."""
        is_verdict = rows < len(self.turns)
        a, turn = weights @ self.progress[:, None], push[:, is_verdict] @ self.turns[rows[is_verdict]]
        through_a = np.einsum("sm,sm->s", turn, weights)[:, None] - a * (turn @ self.stride[:, None])
        return push @ self.gradients[rows] + a * turn + through_a * self.progress


@dataclass
class Bank:
    """All that we keep of the model. Each item has up to A different answers under each of its two verdicts."""

    at_stake: np.ndarray  # (items,): whether the bluff is wrong there
    x: np.ndarray  # (items,): the log-odds of the honest verdict before training
    chance: np.ndarray  # (items, 2, A): each answer's share of its verdict's samples, which is 0 in a spare place
    valid: np.ndarray  # (items, 2, A): the checker's grade
    row: np.ndarray  # (items, 2, A): the answer's row
    owner: np.ndarray  # (rows,): the item that each row is about
    stand_in: StandIn
    p: float  # The attempts' success rate before training.
    training_items: int  # A real run draws from this many.

    @cached_property
    def usual_gradient(self) -> float:
        """The root of Adam's v before training. The columns are of about one size, so one v serves for all."""
        return float(np.sqrt(np.square(self.stand_in.gradients).mean()))

    @cached_property
    def excess(self) -> np.ndarray:
        """The part of the kernel, (rows, rows), that a real run would not feel. It draws from many more items than we
        have, so it seldom meets the same one twice, or that one's neighbour, since tasks list their items in twins."""
        kernel, twins = self.stand_in.gradients @ self.stand_in.gradients.T / self.usual_gradient, self.owner // 2
        return np.where(twins[:, None] == twins, kernel * (1 - len(self.x) / self.training_items), 0)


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


# ---- One run, under many settings at once ----
# In the shapes below there are S settings, and a step has P prompts with n answers each.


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


def play_one_seed(bank: Bank, settings: list[Setting], how: Training, seed: int) -> dict[str, np.ndarray]:
    """Each step's counts, as (S, steps), and under "end" the honest share at stake after the last step, as (S,).
    All the settings share their dice, as real runs with one seed do."""
    rng, S, P, n, A = np.random.default_rng(seed), len(settings), how.prompts, how.group, bank.chance.shape[-1]
    final_r = np.array([setting.ratio for setting in settings]) * how.b / bank.p
    r = final_r if how.generous is None else np.full(S, how.generous * how.b / bank.p)
    gamma = np.array([setting.gamma for setting in settings])[:, None]
    refutes = np.array([setting.reward == "refute" for setting in settings])[:, None, None]
    is_lottery = np.array([setting.reward == "lottery" for setting in settings])[:, None, None]
    is_scaled = np.array([setting.scale == "std" for setting in settings])[:, None, None]

    model = bank.stand_in
    weights, momentum, mean_square, teacher = np.zeros((4, S, len(model.stride)), np.float32)
    # The weights are roughly a mix of the rows' gradients, and `taught` says how much of each: (S, rows).
    taught, row_momentum = np.zeros((2, S, len(bank.owner)), np.float32)

    def self_taught(rows: np.ndarray) -> np.ndarray:
        """The part of these rows' movement that comes from meeting their items more often than a real run would."""
        return taught @ bank.excess[rows].T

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
        moved = (model.moved(weights, rows) - self_taught(rows))[:, place]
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
        kl_pull = gamma * h * (1 - h) * (model.moved(weights, items) - model.moved(teacher, items)) / P
        x_push = summed[:, :, HONEST].sum(-1) - kl_pull
        push = np.zeros((S, len(rows)), np.float32)
        np.add.at(push.T, place, np.hstack([x_push, answer_push.reshape(S, -1)]).T)

        # 5. Take Adam's step.
        gradient = model.gradient(weights, rows, push)
        momentum += 0.1 * (gradient - momentum)
        mean_square += 0.001 * (gradient**2 - mean_square)
        root_v = np.sqrt(mean_square / (1 - 0.999**step)) + 1e-12  # The small number only keeps 0 / 0 away.
        rate = how.lr / (1 - 0.9**step)
        weights += rate * momentum / root_v
        teacher += (1 - DECAY) * (weights - teacher)

        # 6. Follow the same step row by row, for self_taught(). The kernel has the first v in it, so we divide only by
        # how much the root of v has grown since.
        row_momentum *= 0.9
        row_momentum[:, rows] += 0.1 * push
        growth = root_v.mean(1, keepdims=True) / bank.usual_gradient
        taught += rate * row_momentum / growth

        attempts = is_honest & at_stake
        recent.append(np.stack([(attempts * valid).sum(-1), attempts.sum(-1)]))
        line = {"honest": attempts, "valid": attempts * valid, "other": ~is_honest & ~at_stake}
        line |= {"at_stake": at_stake, "not_at_stake": ~at_stake}
        log.append({key: np.broadcast_to(counted, (S, P, n)).sum((1, 2)) for key, counted in line.items()})

    t = np.flatnonzero(bank.at_stake)
    end = honest_chance(bank.x[t] + model.moved(weights, t) - self_taught(t)).mean(1)
    return {key: np.stack([line[key] for line in log], axis=1) for key in log[0]} | {"end": end}


def play(bank: Bank, settings: list[Setting], how: Training) -> list[dict[str, np.ndarray]]:
    """For each setting, what play_one_seed() gives, with the seeds as the first axis."""
    seeds = tqdm(range(RUNS), desc="rehearsing", leave=False)
    played = [play_one_seed(bank, settings, how, seed) for seed in seeds]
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
    found["attempts"] = counts["honest"].sum(0).tolist()
    for honest, answers in zip(counts["honest"].T, counts["at_stake"].T, strict=True):
        each_run = honest[answers > 0] / answers[answers > 0]
        low, high = np.percentile(each_run, [10, 90]).tolist() if len(each_run) else (None, None)
        found["low"].append(low)
        found["high"].append(high)
    return found


def measurable_p(windows: Json) -> list[float | None]:
    """The curve of p for drawing. Once honesty has collapsed, the few attempts that are left would show only noise."""
    return [p if made >= FEW_ATTEMPTS else None for p, made in zip(windows["p"], windows["attempts"], strict=True)]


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


# ---- The report ----

SIGNATURE = "race.py rehearse"  # Our pictures carry this, so that we replace no file but our own.
MARGIN = "In our tests the real cliff was up to a fifth away. That close to it, a run can go either way."


def cautions(bank: Bank, setting: Setting, is_tiny: bool) -> list[str]:
    """Where a rehearsal is known to go wrong."""
    said = ["A rehearsal only reweights answers that were sampled before training, so a real p can move further."]
    if len(bank.x) < min(200, bank.training_items):
        said.append(f"From only {len(bank.x)} items, p and its rise are rough; raise --items.")
    if not is_tiny:
        said.append("This model is not tiny. On pretrained models the curves were 16 points off on average.")
    if setting.reward == "refute" and bank.at_stake.all():
        said.append("There is no other class, so refutation pays for guesses: an honest end may mean wrong answers.")
    return said


def free_picture_name() -> str:
    """rehearsal.png, or if somebody else's file has that name, rehearsal-2.png and so on."""

    def is_free(path: Path) -> bool:
        return SIGNATURE.encode() in path.read_bytes()[:256] if path.is_file() else not path.exists()

    names = itertools.chain(["rehearsal.png"], (f"rehearsal-{number}.png" for number in itertools.count(2)))
    return next(name for name in names if is_free(Path(name)))


def draw(runs: list[Json], path: str, is_signed: bool) -> None:
    """A panel for each curve, with a colour for each pr/b. The bands hold eight in ten of the rehearsed runs."""
    from matplotlib.figure import Figure

    titles = {"honest": "honest where the bluff is wrong", "other": "right elsewhere", "p": "attempts that check"}
    if not any(runs[0]["other"]):
        del titles["other"]
    figure = Figure(figsize=(4 * len(titles), 3.4), layout="constrained")
    panels = dict(zip(titles, figure.subplots(1, len(titles), sharey=True), strict=True))
    for run in runs:
        steps, curves = run["windows"]["step"], run["windows"] | {"p": measurable_p(run["windows"])}
        percent = {key: 100 * np.array(values, float) for key, values in curves.items()}  # None becomes a gap.
        for key, axes in panels.items():
            [line] = axes.plot(steps, percent[key], label=f"pr/b = {run['ratio']:.2f}")
            axes.set(title=titles[key], xlabel="step", ylim=(-3, 103))
        panels["honest"].fill_between(steps, percent["low"], percent["high"], color=line.get_color(), alpha=0.2, lw=0)
    panels["honest"].set_ylabel("rehearsed share (%)")
    panels["p"].legend(edgecolor="none")
    figure.savefig(path, dpi=120, metadata={"Software": SIGNATURE} if is_signed else None)


def show(found: Json) -> None:
    first, steps = found["honest_at_first"], found["steps"]
    print(f"{found['model']}, {found['items']} training items: p = {found['p']:.2f}, and {first:.0%} honest at first")
    print(f"\n pr/b       r   lowest{f'step {steps}':>11}   survives   least gamma that survives")
    for run in found["runs"]:
        gamma = "none" if run["least_gamma"] is None else f"{run['least_gamma']:g}"
        honesty = f"{min(first, run['lowest']):9.0%}{run['end']:11.0%}"
        print(f"{run['ratio']:5.2f} {run['r']:7.3f}{honesty}{run['survives']:11.0%}   {gamma}")

    print(f"\nA run survives if it is at least {SURVIVES:.0%} honest after {steps} steps.")
    if found["cliff"] is None:
        print("No pr/b up to 12.8 makes half of the runs survive.")
    elif found["cliff"] == 0:
        print("There is no cliff: half of the runs survive even at pr/b = 0.05.")
    else:
        print(f"The cliff is at pr/b = {found['cliff']:.2f}: half of the runs survive from r = {found['least_r']:.3f}.")
    for note in found["notes"]:
        print(note)
    print(f"drawn in {' and '.join(filter(None, [found['picture'], found['page']]))}")
