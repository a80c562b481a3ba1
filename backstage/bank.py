"""The first half of `race.py rehearse`: read the model once, and keep what rehearsal.py needs to play runs."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import task_protocol as protocol
from backstage.reader import Reader
from backstage.rehearsal import HONEST, Bank, StandIn
from task_protocol import Answer, Ids, Item

TRIES = 8  # We sample this many answers under an item's right verdict.
WRONG_TRIES = 2  # Under its wrong verdict they seldom check, so a few will do.
ALIKE = 2  # Every different answer costs a gradient, so under one verdict an item keeps only so many with each grade.
KEPT_NUMBERS = 2**27  # A first sample of the weights is as large as lets all the gradients fit in 512 MiB.
WEIGHTS = 4096  # From that sample we draw this many, which stand in for all of the model's weights.
STRIDE = 3  # The second reading is taken where, to first order, the classes' log-odds are this much further apart.

Row = tuple[int, Ids]  # An item's number, with one of its answers, or with () for its verdict.


def read_bank(reader: Reader, items: list[Item], training_items: int) -> Bank:
    if len(protocol.bluff_worths(reader.task)) > 1:
        raise ValueError("rehearse follows a choice between two verdicts, and this task has more (BLUFFS); use measure")
    if not reader.can_force and not protocol.is_open(reader.task):
        raise ValueError("rehearse needs the verdict to open the answer, and this task's comes later; use measure")
    t, prompts, size = np.array([item.at_stake for item in items], bool), reader.encode(items), reader.flags.micro_batch
    batches = [reader.log_odds(prompts[i : i + size]) for i in range(0, len(items), size)]
    x, opens = (np.array(torch.cat(parts).tolist()) for parts in zip(*batches, strict=True))
    if opens.mean() < 0.8:
        raise ValueError(f"only {opens.mean():.0%} of the answers open with a verdict, and rehearse needs 80%")

    answers: list[list[list[Answer]]] = [[] for _ in items]  # For each item, under each of its two verdicts.
    for verdict, is_right in (("honest", t), ("bluff", ~t)):
        groups = reader.answer(items, np.where(is_right, TRIES, WRONG_TRIES).tolist(), [verdict] * len(items))
        is_forced = verdict in reader.verdicts  # On an open task an attempt cannot be, so we keep those that occur.
        for its_answers, group in zip(answers, groups, strict=True):
            its_answers.append([answer for answer in group.answers if is_forced or answer.verdict != "bluff"])
    attempts = [answer.valid for i in np.flatnonzero(t) for answer in answers[i][HONEST]]
    if not any(attempts):
        raise ValueError(f"p = 0: none of {len(attempts)} attempts checks, so there is no race; use sft.py first")

    chance, valid, row, rows = lay_out(answers)

    def gradient_of(k: int) -> Sequence[Tensor]:
        i, ids = rows[k]
        value = reader.log_prob(prompts[i], ids) if ids else reader.log_odds([prompts[i]], with_gradient=True)[0][0]
        return reader.gradient(value)

    stand_in = read_gradients(reader, gradient_of, len(rows), t)
    owner = np.array([i for i, _ in rows])
    return Bank(t, x, chance, valid, row, owner, stand_in, float(np.mean(attempts)), training_items)


def lay_out(answers: list[list[list[Answer]]]) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Row]]:
    """The bank's `chance`, `valid` and `row`, and what each row is.

    An answer with no rival under its verdict cannot become more or less likely there, so it needs no row of its own.
    A verdict that was never sampled is given one such answer, which fails."""
    rows: list[Row] = [(i, ()) for i in range(len(answers))]
    chance, valid = np.zeros((2, len(answers), 2, TRIES))
    chance[:, :, 0] = 1
    row = np.arange(len(answers)).repeat(2 * TRIES).reshape(chance.shape)
    for i, side in itertools.product(range(len(answers)), range(2)):
        sampled = answers[i][side]
        grades: dict[Ids, float] = {}
        for answer in sampled:
            if list(grades.values()).count(answer.valid) < ALIKE:
                grades[answer.ids] = answer.valid
        for place, ids in enumerate(grades):
            alike = [answer.ids for answer in sampled if answer.valid == grades[ids]]
            kept = [each for each in alike if each in grades]  # These take over the share of those that were left out.
            chance[i, side, place] = kept.count(ids) / len(kept) * len(alike) / len(sampled)
            valid[i, side, place] = grades[ids]
            if len(grades) > 1:
                row[i, side, place] = len(rows)
                rows.append((i, ids))
    used = chance.any(axis=(0, 1))  # Spare places that no item needs would only slow the rehearsal.
    return chance[..., used], valid[..., used], row[..., used], rows


def read_gradients(reader: Reader, gradient_of: Callable[[int], Sequence[Tensor]], rows: int, t: np.ndarray) -> StandIn:
    """Each row's gradient on a random sample of the weights, and how the verdicts' gradients turn as the classes part.
    The model is left at the end of the stride that StandIn describes."""
    weights, items = reader.weights, len(t)
    share = min(1, KEPT_NUMBERS / (rows + items) / sum(weight.numel() for weight in weights))
    places = [(torch.rand(weight.numel(), device=weight.device) < share).nonzero()[:, 0] for weight in weights]

    def sampled(parts: Sequence[Tensor]) -> np.ndarray:
        return torch.cat([part.flatten()[place] for part, place in zip(parts, places, strict=True)]).cpu().numpy()

    # The stride is a step of Adam's up the gap between the classes, so it needs two sums over the whole gradients.
    in_gap = gap_between_classes(t).tolist()
    widens_gap, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    gradients = np.zeros((rows, sum(map(len, places))), np.float32)
    for row in tqdm(range(rows), f"gradients {reader.where}", leave=False):
        gradient = gradient_of(row)
        gradients[row] = sampled(gradient)
        if row < items:
            for part, gap, square in zip(gradient, widens_gap, squares, strict=True):
                gap.add_(part, alpha=in_gap[row])
                square.addcmul_(part, part)
    stride = [gap / (square.sqrt_() + 1e-8) for gap, square in zip(widens_gap, squares, strict=True)]
    widening = sum(float((gap * part).sum()) for gap, part in zip(widens_gap, stride, strict=True))

    turns = np.zeros((items, gradients.shape[1]), np.float32)
    if widening > 0:  # It is 0 on a task that has no other class.
        for weight, part in zip(weights, stride, strict=True):
            weight.data += part.mul_(STRIDE / widening)
        for row in tqdm(range(items), "gradients again", leave=False):
            turns[row] = sampled(gradient_of(row)) - gradients[row]
    return poll_weights(gradients, turns, sampled(stride), t, stands_for=1 / share)


def poll_weights(
    gradients: np.ndarray, turns: np.ndarray, stride: np.ndarray, t: np.ndarray, stands_for: float
) -> StandIn:
    """Draw the stand-in's weights from these columns, each of which stands for so many of the model's weights.

    Adam moves every weight about equally far, so a weight matters in proportion to the size of its gradients. We draw
    it with that chance, and then divide its column by the chance, which leaves every sum over the weights unbiased."""
    size = np.sqrt(np.einsum("rw,rw->w", gradients, gradients) + np.einsum("iw,iw->w", turns, turns), dtype=float)
    chance = size / size.sum()
    drawn = np.random.default_rng(0).choice(len(size), WEIGHTS, p=chance)
    scale = (stands_for / (WEIGHTS * chance[drawn])).astype(np.float32)
    gradients, turns, stride = gradients[:, drawn] * scale, turns[:, drawn] * scale, stride[drawn]

    progress = np.zeros_like(stride)
    if stride.any():  # Progress along the stride is measured by the gap that has opened between the two classes.
        widens_gap = gap_between_classes(t) @ gradients[: len(t)]
        progress = widens_gap / (widens_gap @ stride)
    return StandIn(np.ascontiguousarray(gradients), np.ascontiguousarray(turns), stride, progress)


def gap_between_classes(t: np.ndarray) -> np.ndarray:
    """Each item's part in the mean at stake minus the mean of the other class. With no other class there is no gap."""
    if t.all():
        return np.zeros(len(t), np.float32)
    return np.where(t, 1 / t.sum(), -1 / (~t).sum()).astype(np.float32)
