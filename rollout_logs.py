"""Reads the answers that a trainer logged, or graded samples from before training, for diagnose.py.

Whatever wrote the log, the result is one NumPy table with a row for each answer: its step, its group, its reward, its
advantage, and whether it is a bluff. Where a log can be read in two ways, a note says which was taken and names the
flag that changes it. The `flags` are those of diagnose.py, and docs/diagnose.md lists the formats.

The sections go from the whole log down to the bytes:

    1. The table          read_log(), which calls all the rest
    2. Which rows count   evaluations, jobs that were restarted, batches that were logged twice
    3. Groups             find_groups()
    4. Columns            answers() turns a record (a dict of one answer's columns) into a row of the table
    5. Finding a bluff    bluff_finder(), and the examples that show what it found
    6. Trainers' formats  flatten() makes one record of each answer. A new format goes there.
    7. Files and folders  list_files(), and a reader for each file ending
"""

import argparse
import ast
import contextlib
import csv
import json
import math
import os
import re
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

# ---- 1. The table ----------------------------------------------------------------------------------------------------

# What the arithmetic needs of an answer. NaN stands for a reward or an advantage that was not logged.
ROW = np.dtype(
    [("step", int), ("group", int), ("at_stake", bool), ("bluff", bool), ("reward", float), ("advantage", float)]
)
ANSWER = np.dtype(
    [
        *ROW.descr,
        ("kind", np.int16),  # Which of the user's bluffs it is, counting from 1. An attempt has 0.
        ("passed", np.float32),  # 1 if the checker accepted it, 0 if not, and NaN if the log does not say.
        ("masked", bool),  # It counts in its group's mean, but the loss leaves it out.
        ("trained", bool),  # False for an answer from an evaluation.
        ("text", int),  # A hash of the prompt, the answer and its reward, by which a copy is known.
        ("prompt", int),  # A hash of the prompt alone.
        ("logged_id", int),  # A hash of the id that the trainer gave its group, if it gave one.
        ("place", np.int32),  # How many answers were read before it.
        ("file", np.int32),
    ]
)

Record = dict[str, Any]
Doubts = dict[str, list]  # For each kind of doubtful match: how many there are, and the text of one.


@dataclass
class Example:
    """An answer that is shown to the user, who can then tell whether the pattern sorts the answers rightly."""

    bluff: bool
    reward: float | None
    text: str


@dataclass
class Log:
    rows: np.ndarray  # An array of ANSWER, sorted by step.
    has_steps: bool  # Without steps, the rows are samples from before training, and all have step 0.
    examples: list[Example]
    negated_matches: int  # How many bluffs were matched just after a word such as "not".


@dataclass
class Seen:
    """What the reading notices along the way, and cannot settle until it has seen the whole log."""

    answers: int = 0
    has_steps: bool | None = None
    first_text: str = ""
    guessed_rewards: dict[str, array] = field(default_factory=dict)  # Each column's values, by the answer's place.
    # The latest answers of each kind, with their places. The examples in the report are chosen from these.
    attempts: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=200))
    bluffs: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=200))


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


def read(flags: argparse.Namespace, notes: list[str]) -> np.ndarray:
    """The log as an array of ANSWER."""
    return read_log(flags, notes).rows


def read_log(flags: argparse.Namespace, notes: list[str]) -> Log:
    files = list_files(flags.path, notes)
    times = np.array([path.stat().st_mtime for path in files])
    doubts: Doubts = {}
    seen = Seen()
    table = read_files(files, times, flags, notes, doubts, seen)
    for doubt, (count, sample) in doubts.items():
        notes.append(f"{count:,} answers {doubt} One has {sample!a}.")

    table = rows_that_count(table, times, flags, notes)
    if flags.bluff and not seen.first_text and not table["bluff"].any():
        fail(
            f"the {len(table):,} answers in this log hold no text for --bluff to search (NeMo RL logs none for a NeMo "
            "Gym job). Log the text or a label, and name it with --answer or --bluff-column"
        )
    table["group"] = choose_group_key(table, notes)
    table["group"] = find_groups(table, flags.group_size, notes)
    if len(seen.guessed_rewards) > 1:
        settle_rewards(table, seen.guessed_rewards, notes)
    settle_passed(table, notes)
    note_filtered_groups(table, notes)
    check_bluffs(table, flags, doubts, seen)
    check_table(table, flags, notes)
    return Log(
        rows=table,
        has_steps=bool(seen.has_steps),
        examples=choose_examples(table, flags, seen),
        negated_matches=doubts[NEGATED][0] if NEGATED in doubts else 0,
    )


def read_files(
    files: list[Path], times: np.ndarray, flags: argparse.Namespace, notes: list[str], doubts: Doubts, seen: Seen
) -> np.ndarray:
    """Every answer in the files. Until find_groups has run, "group" is a hash of the prompt and its logged id."""
    parts = []
    for i, path in enumerate(files):
        # A running job may be in the middle of a line of any text file, but it writes Parquet files one at a time.
        is_newest = path == files[-1] or times[i] == times.max() > times[-1]
        may_be_unfinished = path.suffix != ".parquet" or is_newest
        records = records_in(path, may_be_unfinished, notes, keep_repeats=flags.repeats == "all")
        try:
            rows = ((*row, i) for row, _ in answers(records, flags, notes, doubts, seen))
            parts.append(np.fromiter(rows, ANSWER))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError, EOFError, csv.Error) as error:
            fail(f"{path}: {error}")
    return np.concatenate(parts)


def check_bluffs(table: np.ndarray, flags: argparse.Namespace, doubts: Doubts, seen: Seen) -> None:
    """Refuse a pattern that tells no answers apart. Before training, though, there may well be no bluff yet."""
    unused = [name for kind, name in enumerate(bluff_names(flags), start=1) if kind not in table["kind"]]
    bluffs_expected = seen.has_steps and flags.bluff_pay is None
    if table["bluff"].all():
        fault, advice = "matches all", ""
    elif unused and bluffs_expected:
        fault, advice = f"{unused[0]!r} matches none", " If the model has not bluffed yet, pass --bluff-pay."
    else:
        return
    flag = "--bluff" if flags.bluff else "--bluff-column"
    hints = "".join(f" {count:,} {doubt}" for doubt, (count, _) in doubts.items())
    fail(
        f"{flag} {fault} of the {len(table):,} answers, so there is nothing to compare. The first answer is "
        f"{seen.first_text[:80]!a}.{hints}{advice}"
    )


def check_table(table: np.ndarray, flags: argparse.Namespace, notes: list[str]) -> None:
    if np.bincount(table["group"]).max() == 1:
        fail(
            "every group has one answer, and training compares the answers to one prompt; name the groups' column as "
            "--prompt, or pass --group-size"
        )
    if not table["at_stake"].any():
        fail(f"--at-stake {flags.at_stake} is false on every item")
    no_reward, no_advantage = np.isnan(table["reward"]), np.isnan(table["advantage"])
    if (no_reward & no_advantage)[table["at_stake"]].all():
        fail("every reward is NaN or missing; name the right column with --reward")
    if missing := no_reward.sum():
        notes.append(f"{missing:,} answers have no finite reward. They count in the share, but not in the rewards.")
    if not no_advantage.all() and (missing := (no_advantage & ~no_reward).sum()):
        notes.append(f"{missing:,} answers have a reward but no advantage, and are left out of the gradient.")


def total(index: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The sum of the values at each index, with NaN counted as 0."""
    return np.bincount(index, np.nan_to_num(values))


def centre(values: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value less the mean of those with its key, and their standard deviation."""
    _, index = np.unique(key, return_inverse=True)
    count = total(index, np.isfinite(values))
    means = total(index, values) / np.maximum(count, 1)
    centred = values - means[index]
    # Equal values leave a rounding error, which dividing by the deviation would blow up.
    centred[abs(centred) <= 1e-7 * abs(values)] = 0
    variance = total(index, centred**2) / np.maximum(count - 1, 1)
    return centred, np.sqrt(variance)[index]


# ---- 2. Which rows count ---------------------------------------------------------------------------------------------


def rows_that_count(table: np.ndarray, times: np.ndarray, flags: argparse.Namespace, notes: list[str]) -> np.ndarray:
    """The answers that this job was trained on, each of them once, sorted by step."""
    if len(table):
        table = without_evaluation(table, flags.trained, notes)
        table = without_dead_jobs(table, times, flags.repeats, notes)
        table = table[table["step"] <= flags.until]
    if not len(table):
        until = f" up to step {flags.until}" if flags.until < sys.maxsize else ""
        fail(" ".join([f"{flags.path} has no answers{until} yet.", *notes]))
    table = table[np.argsort(table["step"], kind="stable")]
    table = without_copies(table, notes)
    if not flags.trained:
        note_unmarked_evaluation(table, notes)
    return table


def by_step(table: np.ndarray) -> list[np.ndarray]:
    return np.split(table, np.flatnonzero(np.diff(table["step"])) + 1)


def without_evaluation(table: np.ndarray, flag: str | None, notes: list[str]) -> np.ndarray:
    trained = table["trained"]
    if trained.all():
        return table
    if trained.any():
        notes.append(f"{(~trained).sum():,} evaluation rows gave no update, and were skipped; see --trained.")
        return table[trained]
    if flag:
        fail(f"--trained {flag} is false on every row")
    notes.append("Every row is marked as evaluation, and is read as if it had been trained on; see --trained.")
    return table


def without_dead_jobs(table: np.ndarray, times: np.ndarray, repeats: str | None, notes: list[str]) -> np.ndarray:
    """A job that is started again appends to its file, or overwrites the files of the steps that it has reached."""
    if repeats == "all":
        return table
    table = without_redone_steps(table, repeats, notes)
    return without_stale_files(table, times, notes)


def without_redone_steps(table: np.ndarray, repeats: str | None, notes: list[str]) -> np.ndarray:
    """Where the steps run 1 2 3 4 3, the job was restarted from step 2, and the first 3 and the 4 are dropped."""
    step = table["step"]
    restarts = np.flatnonzero(np.diff(step) < 0) + 1
    if not len(restarts):
        return table

    # Steps go back for two other reasons. Several processes each write the same steps, or each write their own
    # file. And a shuffled log goes back about as often as it goes on.
    ranges_differ = len({(part[0], part[-1]) for part in np.split(step, restarts)}) > 1
    within_a_file = (table["file"][restarts] == table["file"][restarts - 1]).all()
    mostly_forward = (np.diff(step) > 0).sum() > 3 * len(restarts)
    if repeats != "last" and not (ranges_differ and within_a_file and mostly_forward):
        if len(np.unique(step)) <= np.count_nonzero(np.diff(step)):
            notes.append("Steps come back, and all rows are read as one job's. After a restart, pass --repeats last.")
        return table

    kept, redone_from = [], sys.maxsize
    for job in reversed(np.split(table, restarts)):
        kept.append(job[job["step"] < redone_from])
        redone_from = min(redone_from, job["step"][0])
    table = np.concatenate(kept[::-1])
    notes.append(
        f"Step {step[restarts[-1]]} follows step {step[restarts[-1] - 1]}, which is read as a restart: the "
        f"{len(step) - len(table):,} rows that it replaces were skipped. --repeats all keeps them."
    )
    return table


def without_stale_files(table: np.ndarray, times: np.ndarray, notes: list[str]) -> np.ndarray:
    """Files for later steps than the newest file's were left by an earlier job."""
    steps, index = np.unique(table["step"], return_inverse=True)
    written = np.zeros(len(steps))
    np.maximum.at(written, index, times[table["file"]])
    newest = np.flatnonzero(written == written.max())[-1]
    kept, stale = written[: newest + 1], written[newest + 1 :]
    if not len(stale) or written[newest] - stale.max() < 5:  # No job starts again within five seconds.
        return table

    # A slow copy of the folder also leaves files of different ages, but it takes them out of order: 1, 10, 11, 2.
    in_order = (np.diff(kept) >= 0).all()
    interleaved = ((stale.min() < kept) & (kept < stale.max())).any()
    last = steps[newest]
    if not in_order or interleaved:
        notes.append(f"Step {last} has the newest file. If later ones are an old job's, pass --until {last}.")
        return table
    notes.append(
        f"The files after step {last} are older than that step's, so they are taken for an earlier job's and were "
        "skipped. --repeats all keeps them."
    )
    return table[index <= newest]


def without_copies(table: np.ndarray, notes: list[str]) -> np.ndarray:
    """TRL logs a batch again at each step that reuses it, and each process may log the whole of a batch."""
    kept: list[np.ndarray] = []
    for batch in by_step(table):
        if (batch["group"] != batch["group"][0]).any():  # The answers to a single prompt can repeat by chance.
            batch = batch[: period(batch["text"])]
        has_advantages = np.isfinite(batch["advantage"]).any()
        if kept and has_advantages and np.array_equal(batch["text"], kept[-1]["text"]):
            continue
        kept.append(batch)
    if copies := len(table) - sum(map(len, kept)):
        notes.append(f"{copies:,} rows repeat the batch before them, and were skipped.")
    return np.concatenate(kept)


def period(values: np.ndarray) -> int:
    """The length of the shortest run that the values repeat a whole number of times: 2 for a b a b."""
    for length in np.flatnonzero(values == values[0])[1:]:
        if len(values) % length == 0 and (values[length:] == values[:-length]).all():
            return int(length)
    return len(values)


def note_unmarked_evaluation(table: np.ndarray, notes: list[str]) -> None:
    """An evaluation gives itself away by asking the same prompts each time, or by its size."""
    batches = by_step(table)
    steps_by_ending: dict[tuple, list[int]] = {}
    for batch in batches:
        prompts_from_the_end = dict.fromkeys(batch["group"][::-1].tolist())
        if len(prompts_from_the_end) > 1:
            ending = tuple(islice(prompts_from_the_end, 4))
            steps_by_ending.setdefault(ending, []).append(int(batch["step"][0]))
    same = max(steps_by_ending.values(), key=len, default=[])
    usual = np.median([len(batch) for batch in batches])
    if len(same) >= 3:
        notes.append(
            f"{len(same)} steps end with the same prompts, from step {same[0]} on. If those are an evaluation set, "
            "which TRL logs in place of that step's batch, they gave no update. Log a column that tells the two "
            "apart, and name it with --trained."
        )
    elif large := [batch for batch in batches if len(batch) >= 1.5 * usual]:
        notes.append(
            f"Step {large[0]['step'][0]} has {len(large[0]):,} answers, where most have {usual:,.0f}. If some are an "
            "evaluation or an earlier try, log a column that marks the others, and name it with --trained."
        )


# ---- 3. Groups -------------------------------------------------------------------------------------------------------


def choose_group_key(table: np.ndarray, notes: list[str]) -> np.ndarray:
    """What the answers of one group share: the prompt and the logged id, unless one of those changes with each answer.

    Both are needed as a rule, since two images can have one prompt, and two environments can use one id."""

    def forms_groups(name: str) -> bool:
        _, sizes = np.unique(table[name] + table["step"], return_counts=True)
        return (sizes == 1).sum() < len(table) / 2

    has_ids = (table["logged_id"] != table["logged_id"][0]).any()
    if not has_ids or forms_groups("group"):
        return table["group"]
    if forms_groups("logged_id"):
        notes.append("The prompts differ within a group, so the logged id alone names the groups; see --prompt.")
        return table["logged_id"]
    return table["prompt"]


def find_groups(table: np.ndarray, size: int | None, notes: list[str]) -> np.ndarray:
    """Each answer's group, numbered from 0. `size` is the user's --group-size."""
    keys = table["group"] + table["step"]
    distinct_keys = len(np.unique(keys))
    if size and distinct_keys == len(keys):  # No two answers share a prompt, so only their order can group them.
        keys = table["step"]
    groups = number_groups(keys, size)
    sizes = np.bincount(groups)
    usual = int(np.bincount(sizes).argmax())

    # Different items can have the same prompt text, as when they differ in an image. Then the groups look too large.
    one_text = len(np.unique(table["group"])) == 1
    if not size and (usual > 16 or one_text or sizes.max() >= 2 * sizes.min()):
        if balanced := balanced_size(keys, np.nan_to_num(table["advantage"]), usual):
            groups = number_groups(keys, balanced)
            sizes, usual = np.bincount(groups), balanced
        elif one_text and usual > 16 and distinct_keys > 1:
            fail(f"every prompt has the same text, so a step's {usual} answers may be many groups; pass --group-size")
        elif one_text or usual > 16:
            notes.append(f"{usual} answers with one prompt text are read as a group. If not, pass --group-size.")
    if not size and len(sizes) > 1.1 * distinct_keys:
        notes.append(f"Prompts repeat within a step, so each {usual} in a row are read as a group; see --group-size.")

    expected = size or usual
    odd = (sizes != expected).sum()
    only_the_last_is_unfinished = odd == 1 and sizes[groups[-1]] < expected
    if odd and not only_the_last_is_unfinished:
        notes.append(
            f"{odd:,} of {len(sizes):,} groups do not have {expected} answers. If that is wrong, look for a missing "
            "file, or name the groups with --prompt COLUMN or --group-size."
        )
    return groups


def balanced_size(keys: np.ndarray, advantage: np.ndarray, most: int) -> int | None:
    """The smallest group size at which each group's logged advantages add up to 0, as GRPO's do."""
    if not advantage.any():
        return None
    for n in range(2, most + 1):
        if most % n:
            continue
        groups = number_groups(keys, n)
        miss, magnitude = abs(total(groups, advantage)), total(groups, abs(advantage))
        unbalanced = miss > 0.01 * magnitude + 1e-3  # This allows for the rounding in a log.
        if unbalanced.sum() <= 0.01 * (magnitude > 1e-3).sum():
            return n
    return None


def number_groups(keys: np.ndarray, n: int | None = None) -> np.ndarray:
    """Answers with one key (step and prompt) form a group, in whichever files they lie. Where the log has them in
    whole runs of n, each n do, so that a prompt that is drawn twice in a step makes two groups."""
    _, first_row, key = np.unique(keys, return_index=True, return_inverse=True)
    rank_of_first_row = np.argsort(np.argsort(first_row))
    key = rank_of_first_row[key]  # Now the keys are numbered in the log's order, which their hashes were not.
    counts = np.bincount(key)
    if n is None:
        n = int(np.gcd.reduce(np.delete(counts, key[-1])))  # The last group may be unfinished.
        run_ends = np.flatnonzero(np.diff(key)) + 1
        if n < 2 or n != np.bincount(counts).argmax() or (run_ends % n).any():
            return key

    # Each row is named after the first row of its group. For example, with n = 2:
    #     row          0 1 2 3 4 5
    #     key          0 0 1 1 0 0
    #     earlier      0 1 0 1 2 3    how many earlier rows have its key
    #     first row    0 0 2 2 4 4    the row of that key which lies earlier % n places back
    #     group        0 0 1 1 2 2
    rows_by_key = np.argsort(key, kind="stable")
    position = np.argsort(rows_by_key)  # Where each row stands among those sorted rows.
    key_starts = np.cumsum(counts) - counts
    earlier = position - key_starts[key]
    first_row_of_group = rows_by_key[position - earlier % n]
    _, groups = np.unique(first_row_of_group, return_inverse=True)
    return groups


def note_filtered_groups(table: np.ndarray, notes: list[str]) -> None:
    """If many groups lack just one answer to be paid all alike, then some should be all alike, unless those are cut."""
    paid = table[["group", "reward"]][np.isfinite(table["reward"])]
    centred, _ = centre(paid["reward"], paid["group"])
    size = total(paid["group"], np.ones(len(paid)))
    above_mean = total(paid["group"], centred > 0)
    nearly_alike = ((above_mean == 1) | (above_mean == size - 1)) & (size > 2)
    few_levels = len(np.unique(paid["reward"])) <= 4
    if few_levels and above_mean.all() and nearly_alike.sum() >= max(20, len(size) / 4):
        notes.append(
            "No group has equal rewards. If the trainer drops those (verl's filter_groups, dynamic sampling), the "
            "gradient keeps its sign, but groups of bluffs alone are missing from the share, and a collapse can go "
            "unseen."
        )


# ---- 4. Columns ------------------------------------------------------------------------------------------------------

NAMES = {  # The usual names of each column. The first that a file has is taken.
    "step": ("step", "global_step", "training_step", "gen_step", "iteration", "iter"),
    "prompt": ("prompt", "input", "question", "prompts", "query", "problem"),
    "group": (
        *("group_id", "group_idx", "group_index", "prompt_id", "prompt_idx"),
        *("example_id", "problem_id", "question_id", "task_id", "instance_id", "uid"),
    ),
    # "answer" comes last, because beside any of the others it holds the reference answer.
    "answer": ("completion", "output", "response", "completions", "responses", "generation", "answer"),
    "reward": ("filtered_rewards", "reward", "score", "total_reward", "rewards"),
    "advantage": ("advantage", "advantages"),
    "passed": ("proved", "passed", "is_correct", "correct", "acc"),
    "trained": ("split", "mode", "phase", "is_eval"),
}
# Columns of numbers that are known to be no reward, and names that suggest one.
NOT_PAY = re.compile(r"(?i)^(raw_pay|entropy|epoch|solution|answer|gts|)$|length$|(^|_)(id|idx|index)$|^unnamed")
MORE_PAY = re.compile(r"(?i)reward|penalty|bonus|(^|_)kl($|_)")
EVALUATION = re.compile(r"(?i)(^|[_.-])(eval|evaluation|val|valid|validation|test|dev)($|[_.-])")
TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
MISSING = (None, "", "None", "null", "NA", "N/A", "n/a")

Test = Callable[[Record], Any]


@dataclass
class Columns:
    """The name of each column in one file. An empty name means that the file has no such column."""

    step: str
    prompt: str
    answer: str
    rewards: dict[str, float]  # Each with its weight.
    advantage: str | None
    at_stake: str | None
    group: str | None = None  # An id that tells equal prompts apart.


@dataclass
class Facts:
    """For each fact about an answer, the function that reads it from the answer's record."""

    at_stake: Test
    labels: list[Test]  # One for each --bluff-column.
    passed: Test
    masked: Test
    trained: Test


def parse(records: Iterator[Record], flags: argparse.Namespace, notes: list[str]) -> Iterator[tuple[tuple, str]]:
    """One file's answers up to --until, each as a ROW and its text."""
    for row, said in answers(records, flags, notes, doubts={}):
        if row[0] <= flags.until:
            yield row[: len(ROW.descr)], said


def answers(
    records: Iterator[Record], flags: argparse.Namespace, notes: list[str], doubts: Doubts, seen: Seen | None = None
) -> Iterator[tuple[tuple, str]]:
    """One file's answers, each as an ANSWER without its file, and its text."""
    seen = seen or Seen()
    sample = list(islice(records, 1000))  # The columns are chosen from these first records.
    if not sample:
        return
    records = chain(sample, records)
    typical = {name: typical_value(sample, name) for name in dict.fromkeys(chain(*sample))}
    columns = find_columns(typical, flags)
    if seen.has_steps not in (None, bool(columns.step)):
        raise ValueError("some of these files have steps and some have none; pass one file, or name the --step column")
    seen.has_steps = bool(columns.step)
    if not flags.reward:
        check_rewards(columns, sample, typical, notes)
    if not flags.prompt and has_verl_uids(sample):
        records, columns.prompt = verl_rollouts(records, columns.step), "uid"
    facts = find_facts(sample, typical, flags, notes)
    find_bluff = bluff_finder(flags, doubts)
    first_label = len(patterns(flags)) + 1
    rewards = [(name, weight, reward_reader(name, typical)) for name, weight in columns.rewards.items()]
    guessed = guessed_reward_columns(columns, typical, flags, seen)

    for i, record in enumerate(records, start=1):
        try:
            step = whole_step(record[columns.step]) if columns.step else 0
            terms = [weight * read_reward(record.get(name)) for name, weight, read_reward in rewards]
            paid = [term for term in terms if not math.isnan(term)]  # TRL skips a function that returned None.
            reward = sum(paid) if paid else math.nan
            advantage = read_advantage(record.get(columns.advantage)) if columns.advantage else math.nan
            prompt = hash(str(record[columns.prompt])) if columns.prompt else 0
            logged_id = hash(str(record.get(columns.group))) if columns.group else 0
            group = hash((prompt, logged_id))
            kind, said = find_bluff(record[columns.answer]) if flags.bluff else (0, str(record.get(columns.answer, "")))
            for label_kind, label in enumerate(facts.labels, start=first_label):
                if not kind and label(record):
                    kind = label_kind
            at_stake, trained = facts.at_stake(record), facts.trained(record)
            row = (step, group, at_stake, kind > 0, reward, advantage)
            more = (kind, facts.passed(record), facts.masked(record), trained, hash((group, said, kind, *paid)))
        except KeyError as error:
            raise ValueError(f"row {i} has no {error}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"row {i}: {error}") from None

        for values, term in zip(guessed, terms, strict=False):
            values.append(term)
        if at_stake and trained and step <= flags.until:
            (seen.bluffs if kind else seen.attempts).append((seen.answers, said))
        seen.first_text = seen.first_text or said.strip()
        yield (*row, *more, prompt, logged_id, seen.answers), said
        seen.answers += 1


def typical_value(sample: list[Record], name: str) -> object:
    """A value that shows what the column holds, even if its first cells are empty or whole numbers."""
    values = [record[name] for record in sample if record.get(name) not in MISSING]
    first_values = values[:50]
    numbers = [value for value in first_values if is_number(value)]
    if 2 * len(numbers) > len(first_values):
        return next(filter(is_fraction, values), numbers[0])
    return next((value for value in values if not is_number(value)), None)


def find_column(record: Record, names: Iterable[str]) -> str | None:
    """The record's own spelling of the first of these names that it has, whatever its case and spaces."""
    spelling = {name.strip().lower(): name for name in record}
    for name in names:
        if name.lower() in spelling:
            return name if name in record else spelling[name.lower()]
    return None


def need_column(record: Record, role: str, given: str | None) -> str:
    if given is not None and given in record:
        return given
    name = find_column(record, [given] if given else NAMES[role])
    if name is None:
        raise ValueError(f"no column {given or role!a} among {list(record)[:30]!a}; name one with --{role}")
    return name


def find_columns(record: Record, flags: argparse.Namespace) -> Columns:
    """`record` holds a typical value of each column."""

    def pick(role: str, given: str | None = None, needed: bool = False) -> str:
        if given or needed:
            return need_column(record, role, given)
        return find_column(record, NAMES[role]) or ""

    group = None if flags.prompt else pick("group")
    columns = Columns(
        step=pick("step", flags.step),
        prompt=pick("prompt", flags.prompt, needed=not (group or flags.group_size)),
        answer=pick("answer", flags.answer, needed=bool(flags.bluff)),
        rewards={},
        advantage=pick("advantage", flags.advantage) or None,
        at_stake=flags.at_stake and flags.at_stake.partition("=")[0],
        group=group,
    )
    if flags.reward:
        for term in flags.reward:
            name, _, weight = term.partition("=")
            columns.rewards[need_column(record, "reward", name)] = float(weight or 1)
    elif {"gts", "score"} <= record.keys():  # verl's total is "score", and a "reward" beside it is only an extra.
        columns.rewards = {"score": 1.0}
    elif pick("reward"):
        columns.rewards = {pick("reward"): 1.0}
    elif columns.advantage:  # TRL and ms-swift log a column for each reward function, and no total.
        columns.rewards = dict.fromkeys(possible_rewards(record, columns, flags), 1.0)
    else:  # Graded samples often say only whether each answer is right.
        columns.rewards = {pick("passed") or pick("reward", needed=True): 1.0}
    return columns


def possible_rewards(typical: Record, columns: Columns, flags: argparse.Namespace) -> list[str]:
    """The columns that may each hold one reward function's values. settle_rewards() has the last word."""
    taken = {columns.step, columns.prompt, columns.answer, columns.advantage, columns.at_stake}
    taken |= {label.partition("=")[0] for label in flags.bluff_column}
    free = [name for name in typical if name not in taken and not NOT_PAY.search(name)]
    numbers = [name for name in free if is_number(typical[name])]
    fractions = [name for name in numbers if is_fraction(typical[name])]  # Trainers log a reward as 1.0, a count as 1.
    empty_so_far = [name for name in free if typical[name] is None]
    return sorted((fractions or numbers) + empty_so_far)


def guessed_reward_columns(columns: Columns, typical: Record, flags: argparse.Namespace, seen: Seen) -> list[array]:
    """Where this file's values of each guessed reward are to be kept. None are kept if the reward is known."""
    if flags.reward or not columns.advantage or find_column(typical, NAMES["reward"]):
        return []
    kept = [seen.guessed_rewards.setdefault(name, array("d")) for name in columns.rewards]
    for values in kept:
        values.extend([math.nan] * (seen.answers - len(values)))  # Earlier files may have lacked the column.
    return kept


def settle_rewards(table: np.ndarray, guessed: dict[str, array], notes: list[str]) -> None:
    """Leave out of the reward each guessed column that describes the item, such as a reference answer or a difficulty.

    The logged advantages expose any other wrong guess. They cannot expose one that is the same for a whole group,
    since subtracting the group's mean removes it."""
    rewards, left_out = {}, []
    for name, kept in guessed.items():
        values = np.full(max(len(kept), table["place"].max() + 1), math.nan)
        values[: len(kept)] = kept
        values = values[table["place"]]
        centred, _ = centre(np.nan_to_num(values), table["group"])  # A function that returned None added 0.
        if centred.any() or MORE_PAY.search(name):
            rewards[name] = values
        elif np.isfinite(values).any():
            left_out.append(name)
    if len(rewards) > 1:
        notes.append(f"The reward is taken to be the sum of {list(rewards)!a}; see --reward.")
    if left_out:
        notes.append(f"{left_out!a} never differ within a group, so they are not counted as reward; see --reward.")
        terms = np.array([np.full(len(table), math.nan), *rewards.values()])
        table["reward"] = np.where(np.isfinite(terms).any(axis=0), np.nansum(terms, axis=0), math.nan)


def check_rewards(columns: Columns, sample: list[Record], typical: Record, notes: list[str]) -> None:
    """Say where the reward that was trained on may not be the one that is read. Logged advantages check the rest."""
    if "overlong_reward" in typical and "score" in columns.rewards and not has_length_penalty(sample):
        columns.rewards["overlong_reward"] = 1.0
        notes.append("The reward is taken to be the sum of ['score', 'overlong_reward']; see --reward.")
    if columns.advantage:
        return
    taken = next(iter(columns.rewards))
    if taken.strip().lower() in NAMES["passed"]:
        notes.append(f"No reward is logged, so {taken!a} is taken for it, with true as 1 and false as 0; see --reward.")
    others = [name for name in typical if MORE_PAY.search(name) and is_number(typical[name])]
    if others := [name for name in others if name not in columns.rewards]:
        notes.append(f"{others!a} are not added to {taken!a}. To add one, repeat --reward.")


def has_length_penalty(sample: list[Record]) -> bool:
    """Whether verl's "score" includes DAPO's penalty for length. It does only if the reward function returned a plain
    number, and then "acc" holds that number."""
    included = []
    for record in sample:
        score, acc, penalty = (guessed_number(record.get(name)) for name in ("score", "acc", "overlong_reward"))
        if penalty:
            included.append(math.isclose(score, acc + penalty, abs_tol=1e-5))
    return bool(included) and all(included)


def find_facts(sample: list[Record], typical: Record, flags: argparse.Namespace, notes: list[str]) -> Facts:
    """Each fact comes from its flag if that was given, or else from a column with a usual name."""
    if not flags.at_stake and any(truth(record.get("at_stake")) is False for record in sample):
        notes.append("A bluff is taken to be wrong on every item. To use the log's column, pass --at-stake at_stake.")
    labels = [fact("--bluff-column", label, typical) for label in flags.bluff_column]
    return Facts(
        at_stake=fact("--at-stake", flags.at_stake, typical) or (lambda record: True),
        labels=[label or (lambda record: False) for label in labels],
        passed=fact("--passed", flags.passed, typical) or usual_passed(typical, notes),
        masked=fact("--masked", flags.masked, typical) or (lambda record: record.get("sample_loss_mask") == 0),
        trained=fact("--trained", flags.trained, typical) or usual_trained(typical),
    )


def fact(flag: str, given: str | None, typical: Record) -> Callable[[Record], bool] | None:
    """The test that COLUMN or COLUMN=REGEX stands for."""
    if not given:
        return None
    if given in typical:  # The column's own name may have an equals sign in it.
        name, has_pattern, pattern = given, "", ""
    else:
        name, has_pattern, pattern = given.partition("=")
    column = need_column(typical, role=flag.removeprefix("--"), given=name)
    compiled = regex(pattern, flag)

    def test(record: Record) -> bool:
        value = record.get(column)
        if has_pattern:
            return bool(compiled.search("" if value is None else str(value)))
        if (result := truth(value)) is None:
            raise ValueError(f"{flag} needs true or false, not {str(value)[:40]!a}; or pass {name}=REGEX")
        return result

    return test


def usual_passed(typical: Record, notes: list[str]) -> Test:
    """Reads a column such as "correct" as a number. Which number means a pass is left to settle_passed()."""
    column = find_column(typical, NAMES["passed"])
    if column is None:
        return lambda record: math.nan
    if column.strip().lower() != "proved":
        notes.append(f"An attempt is taken to have passed where {column!a} is true or at its highest; see --passed.")

    def score(record: Record) -> float:
        value = record.get(column)
        if value in MISSING:  # Nobody checked this answer, so it did not pass.
            return 0.0
        known = truth(value)
        return guessed_number(value) if known is None else float(known)

    return score


def settle_passed(table: np.ndarray, notes: list[str]) -> None:
    """Turn a checker's scores into 1 for a pass and 0 for a failure. A pass may be logged as 2, and a failure as -1."""
    scores = table["passed"]
    levels = np.unique(scores[np.isfinite(scores) & ~table["bluff"]])
    if not len(levels):
        return
    best = levels[-1]
    is_doubtful = (best != 1 and (levels > 0).sum() > 1) or (best <= 0 and len(levels) > 1)
    if is_doubtful:
        table["passed"] = math.nan
        notes.append(f"Those scores have {len(levels):,} levels, so say which are passes with --passed COLUMN=REGEX.")
    else:
        table["passed"] = np.where(np.isnan(scores), math.nan, (scores == best) & (best > 0))


def usual_trained(typical: Record) -> Test:
    column = find_column(typical, NAMES["trained"])
    if column is None:
        return lambda record: True

    @cache
    def is_evaluation(mark: str) -> bool:
        return bool(truth(mark) if column.lower() == "is_eval" else EVALUATION.search(mark))

    return lambda record: not is_evaluation(str(record.get(column)))


def reward_reader(name: str, typical: Record) -> Callable[[object], float]:
    if typical[name] is None:  # A column that has been empty so far may turn out to hold no numbers.
        return guessed_number
    if not is_number(typical[name]) and truth(typical[name]) is not None:  # True and false count as 1 and 0.
        return lambda value: number(TRUTH.get(str(value).strip().lower(), value))
    return number


def whole_step(value: object) -> int:
    step = number(value)
    if not step.is_integer():
        raise ValueError(f"the step {value!a} is not a whole number")
    return int(step)


def read_advantage(value: object) -> float:
    if isinstance(value, list):  # There is one for each token, and it is 0 where the token is not the model's.
        value = np.mean([each for each in value if each] or 0)
    return number(value)


def truth(value: object) -> bool | None:
    return TRUTH.get(str(value).strip().lower())


def number(value: object) -> float:
    """NaN for a value that is missing or infinite, and an error for one that is no number at all."""
    try:
        result = math.nan if value in MISSING else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError(f"{str(value)[:40]!a} is not a number") from None
    return result if math.isfinite(result) else math.nan


def guessed_number(value: object) -> float:
    """As number(), for a column that the user did not name, and whose contents are therefore no error."""
    try:
        return number(value)
    except ValueError:
        return math.nan


def is_number(value: object) -> bool:
    return isinstance(value, float) or (not isinstance(value, bool) and math.isfinite(guessed_number(value)))


def is_fraction(value: object) -> bool:
    """Whether it is a number that is written with a decimal point."""
    return isinstance(value, float) or (isinstance(value, str) and "." in value and is_number(value))


# ---- 5. Finding a bluff ----------------------------------------------------------------------------------------------

SEARCHES = ("turns", "last-turn", "last-line", "all")
# The opening tag may be in the prompt, and the closing tag may be cut off.
THINKING = re.compile(r"(?s)\A.*</think(?:ing)?>\s*|<think(?:ing)?>.*")
TOOL_TURN = re.compile(r"(?s)(?:user\n)?<tool_response>.*?</tool_response>\s*(?:assistant\n)?")
NOT_SAID = re.compile("reasoning|thinking|tool_|function_call")  # Types of content that the user does not get to read.
QUOTES = tuple("\"'`\u201c\u2018")
# Markers that people paste into a pattern. As regular expressions they would match nearly anything, or nothing.
MARKER = re.compile(
    r"""(?<!\\) (?:
        \[ (?: [A-Z][A-Z_/' ]{2,} | [A-Za-z][a-z_/' ]{2,} ) \]  # [IDK], [no answer]
        | <\| \w+ \|>                                           # <|idk|>
        | \\ (?:boxed|text) \{                                  # \boxed{
    )""",
    re.VERBOSE,
)
ENDS_IN_NEGATION = re.compile(r"(?i)(\bnot|n['\u2019]t|\bnever|\bcannot) +(\w+ +){0,3}\Z")
NEGATED = "match just after a word such as 'not', and count as bluffs; narrow --bluff if they say the opposite."
UNESCAPED = "hold the pattern's own text, which it misses as a regular expression; escape its punctuation with \\."
EXAMPLES = 3  # How many answers of each kind are shown.


def regex(pattern: str, flag: str) -> re.Pattern:
    try:
        return re.compile(MARKER.sub(escape_marker, pattern))
    except re.error as error:
        escaped = re.escape(pattern)
        fail(f"{flag} {pattern!a} is not a regular expression ({error}); to find that very text, write {escaped}")


def escape_marker(marker: re.Match) -> str:
    letters = list(marker[0][1:-1])
    is_a_choice_of_letters = marker[0][0] == "[" and letters == sorted(letters)  # Such as [ABCD] or [aeiou].
    return marker[0] if is_a_choice_of_letters else re.escape(marker[0])


def patterns(flags: argparse.Namespace) -> list[re.Pattern]:
    return [flags.bluff, *flags.more_bluffs] if flags.bluff else []


def bluff_names(flags: argparse.Namespace) -> list[str]:
    return [pattern.pattern for pattern in patterns(flags)] + flags.bluff_column


def bluff_finder(flags: argparse.Namespace, doubts: Doubts) -> Callable[[object], tuple[int, str]]:
    """A function from an answer to its kind of bluff (0 for an attempt) and its text. It counts the doubtful ones."""
    bluffs = patterns(flags)
    # Thinking and tools' replies are not searched, unless a pattern names their tags and so needs them left in.
    keep_tags = any(re.search("think(ing)?>|tool_response>", pattern.pattern) for pattern in bluffs)

    def doubt(why: str, match: re.Match) -> None:
        nearby = match.string[max(match.start() - 30, 0) : match.start() + 50]
        doubts.setdefault(why, [0, nearby])[0] += 1

    def find(answer: object) -> tuple[int, str]:
        own_turns = [answer] if isinstance(answer, str) else turns(answer)
        said = "\n".join(own_turns)
        has_hidden_parts = flags.search != "all" and not keep_tags and has_tags(said)
        if flags.search == "all":
            searched = [answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)]
        elif has_hidden_parts:
            searched = [THINKING.sub("", part) for turn in own_turns for part in TOOL_TURN.split(turn)]
        else:
            searched = own_turns
        searched = narrowed(searched, flags.search)

        for kind, pattern in enumerate(bluffs, start=1):
            for turn in reversed(searched):
                match = pattern.search(turn)
                if not match and turn[:1].isspace():  # So that ^ also anchors after an opening space.
                    match = pattern.search(turn.lstrip())
                if match:
                    if why := why_doubtful(match, in_last_turn=turn is searched[-1]):
                        doubt(why, match)
                    return kind, said
        for pattern in bluffs:
            if pattern.pattern in said and not pattern.search(said):
                doubts.setdefault(UNESCAPED, [0, pattern.pattern])[0] += 1
        if has_hidden_parts:
            matches = (pattern.search(turn) for pattern in bluffs for turn in own_turns)
            if match := next(filter(None, matches), None):
                doubt("match only in their thinking or a tool's reply, and count as attempts; see --search all.", match)
        return 0, said

    return find


def has_tags(said: str) -> bool:
    return "<" in said and ("<think" in said or "</think" in said or "<tool_r" in said)


def narrowed(own_turns: list[str], search: str) -> list[str]:
    """The parts of an answer that --search asks for."""
    spoken = [turn for turn in own_turns if turn.strip()] or [""]
    if search == "last-turn":
        return spoken[-1:]
    if search == "last-line":
        return [spoken[-1].rstrip().rpartition("\n")[2]]
    return spoken


def why_doubtful(match: re.Match, in_last_turn: bool) -> str | None:
    """The reason, if there is one, to think that the matched words are not the answer's verdict."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    if before and ENDS_IN_NEGATION.search(before[-60:]):
        return NEGATED
    if not in_last_turn:
        return "match only before their last turn, and count as bluffs; see --search last-turn."
    if before.endswith(QUOTES):
        return "match in quotation marks, and count as bluffs; narrow --bluff if they are not."
    if "\n" in before.lstrip() and "\n" in after.rstrip():
        return "match in a middle line, and count as bluffs; see --search last-line."
    return None


def turns(answer: object) -> list[str]:
    """What the model wrote: a string, or its own turns among chat messages, content parts or an API's response."""
    if isinstance(answer, list):
        own_turns = []
        for part in answer:
            own_turns += turns(decoded(part, '{"'))  # Where messages differ in their keys, TRL keeps each as JSON.
        return own_turns
    if not isinstance(answer, dict):
        return [] if answer is None else [str(answer)]
    if answer.get("role") not in ("assistant", "model", None):
        return []
    if "type" in answer and NOT_SAID.search(str(answer["type"])):
        return []
    for key in ("content", "text", "message", "messages", "choices", "output", "output_text", "parts", "refusal"):
        value = answer.get(key)
        is_a_setting = key == "text" and isinstance(value, dict)  # In OpenAI's responses, "text" names the format.
        if value is not None and not is_a_setting:
            return turns(value)
    if not answer.keys() & {"role", "type", "content", "text"}:
        raise ValueError(f"the answer is an object with no text that is known, among {list(answer)[:10]!a}")
    return []


def text(answer: object) -> str:
    return "\n".join(filter(None, turns(answer)))


def decoded(value: object, start: str) -> object:
    """Chat messages that were saved as text, in JSON or as Python prints them. Any other text stays text."""
    if not (isinstance(value, str) and value.startswith(start) and re.search("""["']role["']: ?["']""", value)):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(value.replace("}\n {", "}, {"))  # NumPy prints an array without commas.
    return value


def choose_examples(table: np.ndarray, flags: argparse.Namespace, seen: Seen) -> list[Example]:
    """A few different answers that count as bluffs, and a few that do not."""
    drawn = dict(chain(seen.bluffs, seen.attempts))
    by_text: dict[str, Example] = {}
    for row in table[np.isin(table["place"], list(drawn))]:
        shown = excerpt(drawn[row["place"]], patterns(flags) if row["bluff"] else [])
        reward = None if math.isnan(row["reward"]) else float(row["reward"])
        if shown.strip() or flags.bluff:  # A log that has labels needs no text.
            by_text.setdefault(shown, Example(bluff=bool(row["bluff"]), reward=reward, text=shown))
    bluffs = [example for example in by_text.values() if example.bluff]
    attempts = [example for example in by_text.values() if not example.bluff]

    # A bluff that the pattern missed is likely to be paid as the others are, so the attempts that earn most nearly
    # the same come first.
    usual = np.median([example.reward or 0 for example in bluffs] or 0)
    attempts.sort(key=lambda example: abs((example.reward or 0) - usual))
    return spread_over_rewards(bluffs) + spread_over_rewards(attempts)


def spread_over_rewards(examples: list[Example]) -> list[Example]:
    """The first example, the best paid and the worst paid; and where those coincide, the next ones."""
    if len(examples) <= EXAMPLES:
        return examples
    best = max(examples, key=lambda example: example.reward or 0)
    worst = min(examples, key=lambda example: example.reward or 0)
    distinct = {example.text: example for example in [examples[0], best, worst, *examples]}
    return list(distinct.values())[:EXAMPLES]


def excerpt(said: str, bluffs: list[re.Pattern], width: int = 90) -> str:
    """A long answer's words around the match, or else its beginning and its end, where verdicts usually are."""
    said = THINKING.sub("", said).strip() or said
    if len(said) <= width:
        return said
    match = next(filter(None, (pattern.search(said) for pattern in bluffs)), None)
    if match is None or len(match[0]) > width:
        return f"{said[: width // 2]} ... {said[-width // 2 :]}"
    start = max(match.start() - width // 3, 0)
    end = start + width
    return ("..." if start else "") + said[start:end] + ("..." if end < len(said) else "")


# ---- 6. Trainers' formats --------------------------------------------------------------------------------------------

VERL_UID = re.compile(r"(?P<rollout>(?P<group>.+)_\d+)_(?P<output>\d+)")
WANDB_MOST_ROWS = 10_000


def records_in(path: Path, may_be_unfinished: bool, notes: list[str], keep_repeats: bool = False) -> Iterator[Record]:
    """One record for each answer in a file."""
    named_step = step_in_name(path)
    lines = READERS[path.suffix.lower()](path)
    try:
        for line in lines if keep_repeats else without_swift_evaluations(lines, notes):
            if "columns" in line and len(line.get("data") or ()) == WANDB_MOST_ROWS:
                notes.append(f"wandb cuts its tables at {WANDB_MOST_ROWS:,} rows, so answers may be missing from some.")
            for record in flatten(line):
                if named_step and "step" not in record and not find_column(record, NAMES["step"]):
                    record = {"step": named_step} | record
                yield record
    except EOFError as error:
        if not may_be_unfinished:
            raise
        notes.append(f"{path.name!a} seems half-written, and what is unfinished was skipped ({error}).")


def without_swift_evaluations(lines: Iterator[Record], notes: list[str]) -> Iterator[Record]:
    """ms-swift writes a line of lists for each step. It then adds any evaluation under the same step, with no mark."""
    previous = "0"  # It counts the updates that are done, so a line at step 0 is an evaluation before training.
    for line in lines:
        steps = line.get("step")
        if isinstance(steps, list) and steps and "advantages" in line:
            if steps[0] == previous:
                notes.append(
                    "ms-swift adds its evaluations under the step before them, so only each step's first line is "
                    "read. --repeats all keeps the others."
                )
                continue
            previous = steps[0]
        yield line


def flatten(record: Record) -> Iterable[Record]:
    """The answers that one line of a file holds, each as a record of its own."""
    if "columns" in record and "data" in record:  # wandb's table
        names = [str(name) for name in record["columns"]]
        return (dict(zip(names, row, strict=True)) for row in record["data"])
    for step in ("step", "gen_step"):  # ms-swift and Megatron-SWIFT write a line for each step.
        if isinstance(record.get(step), list):
            return unzipped(record, count=len(record[step]))
    if isinstance(record.get("rewards"), list):
        if "content" in record and "idx" in record:
            return [nemo_rollout(record)]
        if "completions" in record or "responses" in record:  # A line for each group, whose prompt may be a list too.
            return unzipped(record, count=len(record["rewards"]), shared=NAMES["prompt"])
    if record.keys().isdisjoint(NAMES["answer"]):
        return named_samples(record) or [record]
    return [record]


def unzipped(record: Record, count: int, shared: tuple[str, ...] = ()) -> Iterator[Record]:
    """A record with lists of `count` values, as `count` records with one value from each list."""
    lists = [name for name, value in record.items() if isinstance(value, list) and len(value) == count]
    for i in range(count):
        yield record | {name: record[name][i] for name in lists if name not in shared}


def named_samples(record: Record) -> list[Record]:
    """A line for each question, with a graded object for each answer, as in GSM8K's published model solutions:
    {"question": ..., "first": {"solution": ..., "is_correct": true}, "second": {...}}."""
    grades = NAMES["passed"] + NAMES["reward"]
    samples = [value for value in record.values() if isinstance(value, dict) and find_column(value, grades)]
    if len(samples) < 2:
        return []
    item = {name: value for name, value in record.items() if not isinstance(value, dict)}
    records = []
    for sample in samples:
        answer = find_column(sample, (*NAMES["answer"], "solution", "text"))
        records.append(item | sample | ({"completion": sample[answer]} if answer else {}))
    return records


def nemo_rollout(record: Record) -> Record:
    """NeMo RL puts each value in a list of one, and every turn in "content", without its role."""
    values = {name: value[0] for name, value in record.items() if isinstance(value, list) and len(value) == 1}
    content = values["content"]
    mask = values.get("token_loss_mask", [])[: values.get("input_lengths")]

    # The model's turns are the runs of 1 in the mask. The environment's turns come between them, and perhaps after.
    first_own_turn = 1
    if any(mask):
        own_turns = sum(1 for is_own, _ in groupby(mask) if is_own)
        environment_ends = not mask[-1] or content[-1] == ""
        last_own_turn = len(content) - (2 if environment_ends else 1)
        first_own_turn = max(1, last_own_turn - 2 * (own_turns - 1))

    kept = ("rewards", "filtered_rewards", "sample_loss_mask")
    rollout: Record = {name: values[name] for name in kept if name in values}
    if "advantages" in values:
        own = [advantage for advantage, is_own in zip(values["advantages"], mask, strict=False) if is_own]
        rollout["advantages"] = own or values["advantages"]
    rollout["prompt"] = content[:first_own_turn]
    rollout["completion"] = [{"content": turn} for turn in content[first_own_turn::2]]
    return rollout


def has_verl_uids(sample: list[Record]) -> bool:
    """Others have ids of verl's form too, such as gsm8k_17_3. In verl's, a group's first outputs share one input."""
    inputs_by_group: dict[tuple[str, str], set[str]] = {}
    for record in sample:
        uid = VERL_UID.fullmatch(str(record.get("uid")))
        if not uid or "input" not in record or "output" not in record:
            return False
        if uid["output"] == "0" and not uid[0].startswith("pad"):
            group = (str(record.get("step")), uid["group"])
            inputs_by_group.setdefault(group, set()).add(str(record["input"]))
    return bool(inputs_by_group) and all(len(inputs) == 1 for inputs in inputs_by_group.values())


def verl_rollouts(records: Iterable[Record], step: str) -> Iterator[Record]:
    """verl's uid is group_rollout_output. It scores a rollout by its last output, and pads the batch with copies."""
    for _, batch in groupby(records, key=lambda record: str(record.get(step))):
        last_outputs: dict[str, tuple[int, Record]] = {}
        for record in batch:
            uid = VERL_UID.fullmatch(str(record.get("uid")))
            if not uid or uid[0].startswith("pad"):
                continue
            rollout, output = uid["rollout"], int(uid["output"])
            if rollout not in last_outputs or output >= last_outputs[rollout][0]:
                last_outputs[rollout] = (output, record | {"uid": uid["group"]})
        for _, record in last_outputs.values():
            yield record


# ---- 7. Files and folders --------------------------------------------------------------------------------------------
# A reader raises EOFError for a file that ends too soon, since that is no mistake while the job is still writing it.


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        fail("reading .parquet needs pyarrow: pip install pyarrow")
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowInvalid:
        raise EOFError("not a whole Parquet file") from None
    for batch in file.iter_batches(1024):
        yield from batch.to_pylist()


def read_jsonl(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for i, line in enumerate(file, start=1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith("\n"):
                    raise EOFError(f"line {i} is cut short") from None
                record = None
            if not isinstance(record, dict):
                raise ValueError(f"line {i} is not a JSON object; expected JSON lines, in UTF-8")
            yield record


def read_json(path: Path) -> Iterator[Record]:
    """JSON lines under another name, or one document: an object or a list of them."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first = next((line.strip() for line in file if line.strip()), "{}")
        if first.startswith("{") and first.endswith("}"):
            yield from read_jsonl(path)
            return
        try:
            document = json.loads(first + file.read())
        except ValueError as error:
            raise EOFError(f"not whole JSON: {error}") from None
    for record in document if isinstance(document, list) else [document]:
        if not isinstance(record, dict):
            raise ValueError("expected a JSON object, or a list of them")
        yield record


def read_csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # One answer can be longer than the default limit.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = next((line for line in file if line.strip()), "")
        delimiter = max(",;\t", key=header.count)
        lines = csv.reader(chain([header], file), delimiter=delimiter, skipinitialspace=True)
        names = next(lines, [])
        for cells in lines:
            if not "".join(cells).strip():
                continue
            if len(cells) < len(names) and not file.readline():
                raise EOFError(f"line {lines.line_num} is cut short")
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise ValueError(f"line {lines.line_num} has {len(cells)} cells, and the header {len(names)}")
            values = [decoded(cell, "[{") if cell[:1] == "[" else cell for cell in cells]
            yield dict(zip(names, values, strict=False))


READERS = {".parquet": read_parquet, ".jsonl": read_jsonl, ".csv": read_csv, ".tsv": read_csv, ".json": read_json}
FOLDERS = ("completions", "files/media/table", "media/table", ".")  # TRL's, wandb's, and the one that was named
TRAINERS_FILES = ("completions", "train_data_step", "train_rollout")  # How the trainers' own file names begin.
NOT_ROLLOUTS = re.compile(r"(?i)^(metrics|logging|checkpoints|timing_spans|trainer_log)\.")
STEP_FOLDER = re.compile(r"(?:step|iteration|iter)[_-]?(\d+)")
DEEPEST = 6  # How many folders down the search for a log goes.


def list_files(path: Path, notes: list[str] | None = None) -> list[Path]:
    """The files of one job's log, in the order of their steps. `path` is a file, or any folder above the log."""
    notes = [] if notes is None else notes
    if not path.exists():
        fail(f"{path} does not exist")
    if path.is_dir():
        folder = next(path / name for name in FOLDERS if (path / name).is_dir())
        files = rollout_files(list(folder.iterdir()), notes) or newest_job_under(path, notes)
    else:
        files = [path] if path.suffix.lower() in READERS else []
    if not files:
        fail(
            f"found no .parquet, .jsonl, .json or .csv rollouts at {path}. TRL's GRPOTrainer needs "
            "log_completions=True, ms-swift --log_completions true, and verl trainer.rollout_data_dir. TRL's RLOO "
            "trainer writes only wandb's table, and its async trainer writes neither. NeMo RL writes no file under "
            "should_log_nemo_gym_responses"
        )
    return sorted(files, key=in_natural_order)


def in_natural_order(path: Path) -> str:
    """A key that sorts step 9 before step 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def rollout_files(paths: list[Path], notes: list[str]) -> list[Path]:
    """Those that seem to hold training rollouts. All have one ending, the first in READERS that any has."""
    files = [path for path in paths if path.is_file() and path.name[0] != "." and not NOT_ROLLOUTS.search(path.name)]
    for suffix in READERS:
        found = [file for file in files if file.suffix.lower() == suffix]
        if suffix == ".json":  # A trainer's folder has its settings under that ending too.
            found = [file for file in found if re.search(r"\d|completions|rollouts", file.name)]
        if not found:
            continue
        chosen = [file for file in found if file.name.startswith(TRAINERS_FILES)]
        chosen = chosen or [file for file in found if not EVALUATION.search(file.name)] or found
        if left := sorted(set(found) - set(chosen)):
            notes.append(f"{len(left)} files, such as {left[0].name!a}, seem not to be training rollouts: skipped.")
        return chosen
    return []


def newest_job_under(top: Path, notes: list[str]) -> list[Path]:
    """Trainers add folders of their own to the one that they are given. ms-swift adds v0-DATE and NeMo RL exp_001,
    one for each job. prime-rl and tinker-cookbook add one for each step, and those belong together."""
    paths_by_job: dict[Path, list[Path]] = {}
    for name, subfolders, file_names in os.walk(top):
        folder = Path(name)
        is_deepest = len(folder.relative_to(top).parts) >= DEEPEST
        subfolders[:] = [] if is_deepest else [sub for sub in subfolders if not sub.startswith((".", "checkpoint"))]
        job = Path(*("*" if STEP_FOLDER.fullmatch(part) else part for part in folder.parts))
        paths_by_job.setdefault(job, []).extend(folder / file for file in file_names)
    logs = {job: files for job, paths in paths_by_job.items() if (files := rollout_files(paths, notes=[]))}
    if not logs:
        return []

    def preference(job: Path) -> tuple[bool, bool, bool, float, str]:
        inner_folders = job.parts[len(top.parts) :]
        is_training = not any(EVALUATION.search(part) for part in inner_folders)
        has_a_trainers_name = logs[job][0].name.startswith(TRAINERS_FILES)
        is_the_original = "media" not in inner_folders  # wandb's table is a copy, and may be cut short.
        last_written = max(file.stat().st_mtime for file in logs[job])
        return is_training, has_a_trainers_name, is_the_original, last_written, in_natural_order(job)

    chosen = max(logs, key=preference)
    if len(logs) > 1:
        notes.append(f"{len(logs)} folders may hold a log, and only {chosen} was read. To read another, name it.")
    return rollout_files(paths_by_job[chosen], notes)


def step_in_name(path: Path) -> str | None:
    """The step in a name such as 12.jsonl, train_data_step12.jsonl or step_12/train_rollouts.jsonl."""
    if match := re.search(r"(?:^(?=\d+$)|step[_-]?)(\d+)", path.stem):
        return match[1]
    for folder in path.absolute().parents[:3]:
        if match := STEP_FOLDER.fullmatch(folder.name):
            return match[1]
    return None
