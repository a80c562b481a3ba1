"""Reads the answers that a trainer logged, or graded samples from before training, for diagnose.py.

Whatever wrote the log, the result is one NumPy table with a row for each answer: its step, its group, its reward, its
advantage, and whether it is a bluff. Where a log can be read in two ways, a note says which was taken and names the
flag that changes it. A log that cannot be used raises ValueError. The `flags` are those of diagnose.py.

    1. The table          read_log(), which calls all the rest
    2. Which rows count   evaluations, jobs that were restarted, batches that were logged twice
    3. Groups             find_groups()
    4. Columns            Columns turns a record (a dict of one answer's columns) into a row of the table
    5. Finding a bluff    BluffFinder, and the examples that show what it found
    6. Trainers' formats  flatten() makes one record of each answer. A new format goes there.
    7. Folders            list_files()
"""

import ast
import contextlib
import json
import math
import os
import re
import sys
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

import task_data

# ---- 1. The table ----------------------------------------------------------------------------------------------------

ANSWER = [
    ("step", int),
    ("group", int),
    ("at_stake", bool),
    ("bluff", bool),
    ("kind", np.int16),  # Which of the user's bluffs it is, counting from 1. An attempt has 0.
    ("reward", float),  # NaN stands for a reward, an advantage or a pass that was not logged.
    ("advantage", float),
    ("passed", np.float32),  # 1 if the checker accepted it, and 0 if not.
    ("masked", bool),  # It counts in its group's mean, but the loss leaves it out.
    ("trained", bool),  # False for an answer from an evaluation.
    ("prompt", int),  # A hash of the prompt.
    ("logged_id", int),  # A hash of the id that the trainer gave its group, if it gave one.
    ("text", int),  # A hash of the prompt, the answer and its reward, by which a copy is known.
    ("place", np.int32),  # How many answers were read before it.
    ("file", np.int32),
]
SAMPLE = 1000  # What a column holds is judged from this many records.
Record = dict[str, Any]


@dataclass
class Example:
    """An answer that is shown to the user, who can then tell whether the pattern sorts the answers rightly."""

    bluff: bool
    reward: float | None
    text: str


@dataclass
class Log:
    rows: np.ndarray  # A table of ANSWER, sorted by step.
    has_steps: bool  # Without steps, the rows are samples from before training, and all have step 0.
    examples: list[Example]
    negated_matches: int  # How many bluffs were matched just after a word such as "not".


def read_log(flags: Namespace, notes: list[str]) -> Log:
    files = list_files(flags.path, notes)
    times = np.array([path.stat().st_mtime for path in files])
    damaged: list[str] = []
    sample = [record for _, _, record in islice(records_in(files, flags, notes, damaged), SAMPLE)]
    if not sample:
        raise ValueError(f"{flags.path} has no answers yet. {' '.join(damaged[:1])}")
    columns, damaged = Columns(sample, flags, notes), []

    rows = columns.rows(records_in(files, flags, notes, damaged))
    table = np.fromiter(rows, [*ANSWER, ("terms", float, (len(columns.rewards),))])  # The reward is the terms' sum.
    if damaged:  # Each killed job tears one line. More than a few could leave out one kind of answer.
        if len(damaged) > max(5, len(table) / 1000):
            raise ValueError(f"{damaged[0]}. In all, {len(damaged):,} lines cannot be read.")
        notes.append(f"Damaged or half-written lines were skipped, {len(damaged)} in all. The first is {damaged[0]}.")
    notes += columns.finder.notes()

    table = rows_that_count(table, times, flags, notes)
    table["group"] = find_groups(table, flags.group_size, notes)
    table["reward"] = columns.add_terms(table, notes)
    settle_passed(table, notes)
    note_filtered_groups(table, notes)
    check_bluffs(table, columns, flags)
    check_table(table, notes)
    examples = choose_examples(table, columns.latest_texts, flags.bluff)
    return Log(table, bool(columns.step), examples, negated_matches=columns.finder.doubts[NEGATED])


def check_bluffs(table: np.ndarray, columns: "Columns", flags: Namespace) -> None:
    """Refuse a pattern that tells no answers apart. Before training, though, there may well be no bluff yet."""
    unused = [name for kind, name in enumerate(flags.bluff_names, start=1) if kind not in table["kind"]]
    if flags.bluff and not columns.first_text and not table["bluff"].any():
        raise ValueError("this log has no text for --bluff to search, as in a NeMo Gym job; use --bluff-column")
    if table["bluff"].all():
        fault, advice = "the bluff matches all", ""
    elif unused and columns.step and flags.bluff_pay is None:
        fault, advice = f"the bluff {unused[0]!r} matches none", "If the model has not bluffed yet, pass --bluff-pay."
    else:
        return
    hints = " ".join([f"The first answer is {columns.first_text[:80]!a}.", *columns.finder.notes(), advice])
    raise ValueError(f"{fault} of the {len(table):,} answers, so there is nothing to compare. {hints}")


def check_table(table: np.ndarray, notes: list[str]) -> None:
    no_reward, no_advantage = np.isnan(table["reward"]), np.isnan(table["advantage"])
    if np.bincount(table["group"]).max() == 1:
        raise ValueError("every group has one answer; name the groups' column as --prompt, or pass --group-size")
    if not table["at_stake"].any():
        raise ValueError("--at-stake is false on every item")
    if (no_reward & no_advantage)[table["at_stake"]].all():
        raise ValueError("every reward is NaN or missing; name the right column with --reward")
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


def rows_that_count(table: np.ndarray, times: np.ndarray, flags: Namespace, notes: list[str]) -> np.ndarray:
    """The answers that this job was trained on, each of them once, sorted by step. `times` date the files."""
    evaluated = ~table["trained"]
    if evaluated.all() and flags.trained:
        raise ValueError(f"--trained {flags.trained} is false on every row")
    if evaluated.all():
        notes.append("Every row is marked as evaluation, and is read as if it had been trained on; see --trained.")
    elif evaluated.any():
        notes.append(f"{evaluated.sum():,} evaluation rows gave no update, and were skipped; see --trained.")
        table = table[~evaluated]
    if flags.repeats != "all":  # A job that is started again appends to its file, or overwrites each step's file.
        table = without_stale_files(without_redone_steps(table, flags.repeats, notes), times, notes)
    table = table[table["step"] <= flags.until]
    if not len(table):
        raise ValueError(f"{flags.path} has no answers up to step {flags.until}")
    table = without_copies(table[np.argsort(table["step"], kind="stable")], notes)
    if not flags.trained:
        note_unmarked_evaluation(table, notes)
    return table


def by_step(table: np.ndarray) -> list[np.ndarray]:
    return np.split(table, np.flatnonzero(np.diff(table["step"])) + 1)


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
    batches, steps_by_ending = by_step(table), defaultdict(list)
    for batch in batches:
        last_prompts = tuple(dict.fromkeys(batch["group"][::-1].tolist()))[:4]
        if len(last_prompts) > 1:
            steps_by_ending[last_prompts].append(batch["step"][0])
    same = max(steps_by_ending.values(), key=len, default=[])
    usual = np.median([len(batch) for batch in batches])
    advice = "If some are an evaluation, log a column that marks the others, and name it with --trained."
    if len(same) >= 3:
        notes.append(f"{len(same)} steps end with the same prompts, from step {same[0]} on. {advice}")
    elif large := [batch for batch in batches if len(batch) >= 1.5 * usual]:
        notes.append(f"Step {large[0]['step'][0]} has {len(large[0]):,} answers, and most have {usual:,.0f}. {advice}")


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
    table["group"] = choose_group_key(table, notes)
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
            raise ValueError(f"all prompts are alike, so a step's {usual} answers may be many groups; see --group-size")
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
    group, reward = table["group"], table["reward"]
    size, above_mean = total(group, np.isfinite(reward)), total(group, centre(reward, group)[0] > 0)
    nearly_alike = ((above_mean == 1) | (above_mean == size - 1)) & (size > 2)
    few_levels = len(np.unique(reward[np.isfinite(reward)])) <= 4
    if few_levels and above_mean.all() and nearly_alike.sum() >= max(20, len(size) / 4):
        notes.append(
            "No group has equal rewards. If the trainer drops those (verl's filter_groups), the gradient keeps its "
            "sign, but groups of bluffs alone are missing from the share, and a collapse can go unseen."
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
    "at-stake": ("at_stake",),
    "passed": ("proved", "passed", "is_correct", "correct", "acc"),
    "trained": ("split", "mode", "phase", "is_eval"),
}
# Columns of numbers that are known to be no reward, and names that suggest one.
NOT_PAY = re.compile(r"(?i)^(raw_pay|entropy|epoch|solution|answer|gts|)$|length$|(^|_)(id|idx|index)$|^unnamed")
MORE_PAY = re.compile(r"(?i)reward|penalty|bonus|(^|_)kl($|_)")
EVALUATION = re.compile(r"(?i)(^|[_.-])(eval|evaluation|val|valid|validation|test|dev)($|[_.-])")
TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
MISSING = (None, "", "None", "null", "NA", "N/A", "n/a")


class Columns:
    """Which column holds what: the one that a flag names, or else the first with a usual name."""

    def __init__(self, sample: list[Record], flags: Namespace, notes: list[str]) -> None:
        self.flags, self.finder = flags, BluffFinder(flags.bluff, flags.search)
        names = dict.fromkeys(chain(*sample))
        self.values = {name: [row[name] for row in sample if row.get(name) not in MISSING] for name in names}
        self.group = "" if flags.prompt else self.find("group")  # An id that tells equal prompts apart.
        self.step = self.find("step", flags.step)
        self.prompt = self.find("prompt", flags.prompt, needed=not (self.group or flags.group_size))
        self.answer = self.find("answer", flags.answer, needed=bool(flags.bluff))
        self.advantage = self.find("advantage", flags.advantage)
        self.rewards_are_guessed = False
        self.rewards = self.find_rewards(sample, notes)  # Each with its weight.

        # Each fact about an answer is a function of its record.
        self.labels = [self.fact("bluff-column", label) for label in flags.bluff_column]
        self.at_stake = self.fact("at-stake", flags.at_stake) if flags.at_stake else self.usual_at_stake(notes)
        self.passed = self.fact("passed", flags.passed) if flags.passed else self.usual_passed(notes)
        self.trained = self.fact("trained", flags.trained) if flags.trained else self.usual_trained()
        self.masked = self.fact("masked", flags.masked) if flags.masked else masked_by_nemo

        self.first_text = ""
        self.latest_texts: list[deque] = [deque(maxlen=200), deque(maxlen=200)]  # Of attempts, and of bluffs.

    def rows(self, records: Iterable[tuple[int, str, Record]]) -> Iterator[tuple]:
        """Each record as an ANSWER and its reward's terms. Its "group" is only a hash, until find_groups() has run."""
        read_term = guessed_number if self.rewards_are_guessed else number
        for place, (file, line, record) in enumerate(records):
            try:
                step = whole_step(record[self.step]) if self.step else 0
                terms = [weight * read_term(record.get(name)) for name, weight in self.rewards.items()]
                advantage = read_advantage(record.get(self.advantage)) if self.advantage else math.nan
                prompt = hash(str(record[self.prompt])) if self.prompt else 0
                logged_id = hash(str(record.get(self.group))) if self.group else 0
                kind, said = self.kind_and_text(record)
                at_stake, trained = self.at_stake(record), self.trained(record)
                facts = (self.passed(record), self.masked(record), trained)
            except KeyError as error:
                raise ValueError(f"{line} has no {error}") from None
            except (ValueError, TypeError) as error:
                raise ValueError(f"{line}: {error}") from None
            if at_stake and trained and step <= self.flags.until:
                self.latest_texts[kind > 0].append((place, said))
            self.first_text = self.first_text or said.strip()
            group = hash((prompt, logged_id))
            hashes = (prompt, logged_id, hash((group, said, kind, str(terms))))
            yield step, group, at_stake, kind > 0, kind, math.nan, advantage, *facts, *hashes, place, file, terms

    def kind_and_text(self, record: Record) -> tuple[int, str]:
        patterns = self.flags.bluff
        kind, said = self.finder.find(record[self.answer]) if patterns else (0, str(record.get(self.answer) or ""))
        for label_kind, label in enumerate(self.labels, start=len(patterns) + 1):
            if not kind and label(record):
                kind = label_kind
        return kind, said

    def find(self, role: str, given: str | None = None, needed: bool = False) -> str:
        """The column's name, or an empty one if the log can do without it."""
        name = find_column(self.values, [given] if given else NAMES[role])
        if not name and (given or needed):
            raise ValueError(f"no column {given or role!a} among {list(self.values)[:30]!a}; name one with --{role}")
        return name

    def find_rewards(self, sample: list[Record], notes: list[str]) -> dict[str, float]:
        if self.flags.reward:
            terms = [term.partition("=") for term in self.flags.reward]
            return {self.find("reward", name): float(weight or 1) for name, _, weight in terms}
        numeric = [name for name, values in self.values.items() if all(map(is_number, values))]
        is_verls = {"gts", "score"} <= self.values.keys()  # There a "reward" beside the "score" is only an extra.
        name = "score" if is_verls else self.find("reward")
        if not name and self.advantage:  # TRL and ms-swift log a column for each reward function, and no total.
            self.rewards_are_guessed = True
            return dict.fromkeys(self.possible_rewards(numeric), 1.0)
        if not name:  # Graded samples often say only whether each answer is right.
            name = self.find("passed") or self.find("reward", needed=True)
            notes.append(f"No reward is logged, so {name!a} is taken for it, with true as 1; see --reward.")
        rewards = {name: 1.0}
        if name == "score" and "overlong_reward" in self.values and not has_length_penalty(sample):
            rewards["overlong_reward"] = 1.0
        others = [other for other in numeric if MORE_PAY.search(other) and other not in rewards]
        if others and not self.advantage:  # Logged advantages would show whether they belong.
            notes.append(f"{others!a} are not added to {name!a}. To add one, repeat --reward.")
        return rewards

    def possible_rewards(self, numeric: list[str]) -> list[str]:
        """The columns that may each hold one reward function's values. add_terms() has the last word."""
        facts = [self.flags.at_stake or "at_stake", *self.flags.bluff_column]
        taken = {self.step, self.prompt, self.answer, self.advantage, *(fact.partition("=")[0] for fact in facts)}
        free = [name for name in numeric if name not in taken and not NOT_PAY.search(name)]
        empty_so_far = [name for name in free if not self.values[name]]
        fractions = [name for name in free if "." in str(self.values[name])]  # A reward is logged as 1.0, a count as 1.
        return sorted(fractions + empty_so_far if fractions else free)

    def add_terms(self, table: np.ndarray, notes: list[str]) -> np.ndarray:
        """Each answer's reward. A guessed column that describes the item, such as a reference answer, is left out.

        The logged advantages expose any other wrong guess. They cannot expose one that is the same for a whole group,
        since subtracting the group's mean removes it."""
        names, terms = np.array(list(self.rewards), str), table["terms"]
        counts = np.isfinite(terms).any(axis=0)
        if self.rewards_are_guessed and len(names) > 1:
            varies = [centre(np.nan_to_num(term), table["group"])[0].any() for term in terms.T]
            describes_item = counts & ~np.array(varies) & [not MORE_PAY.search(name) for name in names]
            if left_out := names[describes_item].tolist():
                notes.append(f"{left_out!a} never differ within a group, so they are no reward; see --reward.")
            counts &= ~describes_item
        if counts.sum() > 1 and not self.flags.reward:
            notes.append(f"The reward is taken to be the sum of {names[counts].tolist()!a}; see --reward.")
        terms = terms[:, counts]  # As in TRL, a function that returned None adds nothing.
        return np.where(np.isfinite(terms).any(axis=1), np.nansum(terms, axis=1), math.nan)

    def fact(self, flag: str, given: str) -> Callable[[Record], bool]:
        """The test that COLUMN or COLUMN=REGEX stands for. A column's own name may have an equals sign in it."""
        name, has_pattern, pattern = (given, "", "") if given in self.values else given.partition("=")
        column, compiled = self.find(flag, name or given), regex(pattern, f"--{flag}")

        def test(record: Record) -> bool:
            value = record.get(column)
            if has_pattern:
                return bool(compiled.search("" if value is None else str(value)))
            if (result := truth(value)) is None:
                raise ValueError(f"--{flag} needs true or false, not {str(value)[:40]!a}; or pass {name}=REGEX")
            return result

        return test

    def usual_at_stake(self, notes: list[str]) -> Callable[[Record], bool]:
        column = self.find("at-stake")
        if any(truth(value) is False for value in self.values.get(column, [])):
            notes.append(f"Answers are not counted where {column!a} is false; see --at-stake.")
        return lambda record: not column or truth(record.get(column)) is not False

    def usual_passed(self, notes: list[str]) -> Callable[[Record], float]:
        """Reads a column such as "correct" as a number. Which number means a pass is left to settle_passed()."""
        if not (column := self.find("passed")):
            return lambda record: math.nan
        if column != "proved":
            notes.append(f"An attempt is taken to pass where {column!a} is true or at its highest; see --passed.")
        return lambda record: 0.0 if record.get(column) in MISSING else guessed_number(record[column])

    def usual_trained(self) -> Callable[[Record], bool]:
        column = self.find("trained")
        is_evaluation = truth if column.lower() == "is_eval" else EVALUATION.search
        return lambda record: not column or not is_evaluation(str(record.get(column)))


def find_column(columns: Iterable[str], names: Iterable[str]) -> str:
    """The file's own spelling of the first of these names that it has, whatever its case and spaces, or else ""."""
    spelling = {column.strip().lower(): column for column in columns} | {column: column for column in columns}
    return next(filter(None, (spelling.get(name) or spelling.get(name.lower()) for name in names)), "")


def masked_by_nemo(record: Record) -> bool:
    return record.get("sample_loss_mask") == 0


def has_length_penalty(sample: list[Record]) -> bool:
    """Whether verl's "score" includes DAPO's penalty for length. It does only if the reward function returned a plain
    number, and then "acc" holds that number."""
    included = []
    for record in sample:
        score, acc, penalty = (guessed_number(record.get(name)) for name in ("score", "acc", "overlong_reward"))
        if penalty:
            included.append(math.isclose(score, acc + penalty, abs_tol=1e-5))
    return bool(included) and all(included)


def settle_passed(table: np.ndarray, notes: list[str]) -> None:
    """Turn a checker's scores into 1 for a pass and 0 for a failure. A pass may be logged as 2, and a failure as -1."""
    scores = table["passed"]
    levels = np.unique(scores[np.isfinite(scores) & ~table["bluff"]])
    best = levels[-1] if len(levels) else 1
    if (best != 1 and (levels > 0).sum() > 1) or (best <= 0 and len(levels) > 1):
        table["passed"] = math.nan
        notes.append(f"Those scores have {len(levels):,} levels, so say which are passes with --passed COLUMN=REGEX.")
    else:
        table["passed"] = np.where(np.isnan(scores), math.nan, (scores == best) & (best > 0))


def whole_step(value: Any) -> int:
    if not (step := number(value)).is_integer():
        raise ValueError(f"the step {value!a} is not a whole number")
    return int(step)


def read_advantage(value: object) -> float:
    if isinstance(value, list):  # There is one for each token, and it is 0 where the token is not the model's.
        value = np.mean([each for each in value if each] or 0)
    return number(value)


def truth(value: object) -> bool | None:
    return TRUTH.get(str(value).strip().lower())


def number(value: Any) -> float:
    """True is 1 and false is 0. A value that is missing or infinite is NaN, and any other text is an error."""
    try:
        result = math.nan if value in MISSING else float(value)
    except (TypeError, ValueError):
        if (known := truth(value)) is None:
            raise ValueError(f"{str(value)[:40]!a} is not a number") from None
        result = float(known)
    return result if math.isfinite(result) else math.nan


def guessed_number(value: object) -> float:
    """As number(), for a column that the user did not name, and whose contents are therefore no error."""
    try:
        return number(value)
    except ValueError:
        return math.nan


def is_number(value: object) -> bool:
    """Whether it is written as one. A true/false column is not."""
    return bool(re.fullmatch(r"(?i)\s*[-+]?([\d.]+(e[-+]?\d+)?|nan|inf)\s*", str(value)))


# ---- 5. Finding a bluff ----------------------------------------------------------------------------------------------

SEARCHES = ("turns", "last-turn", "last-line", "all")
# The opening tag may be in the prompt, and the closing tag may be cut off.
THINKING = re.compile(r"(?s)\A.*</think(?:ing)?>\s*|<think(?:ing)?>.*")
TOOL_TURN = re.compile(r"(?s)(?:user\n)?<tool_response>.*?</tool_response>\s*(?:assistant\n)?")
HIDING_TAG = re.compile(r"</?think|<tool_r")
NOT_SAID = re.compile("reasoning|thinking|tool_|function_call")  # Types of content that the user does not get to read.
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
HIDDEN = "match only in their thinking or a tool's reply, and count as attempts; see --search all."


def regex(pattern: str, flag: str) -> re.Pattern:
    def escape(marker: re.Match) -> str:
        letters = list(marker[0][1:-1])
        is_a_choice_of_letters = marker[0][0] == "[" and letters == sorted(letters)  # Such as [ABCD] or [aeiou].
        return marker[0] if is_a_choice_of_letters else re.escape(marker[0])

    try:
        return re.compile(MARKER.sub(escape, pattern))
    except re.error as error:
        advice = f"to find that very text, write {re.escape(pattern)}"
        raise ValueError(f"{flag} {pattern!a} is not a regular expression ({error}); {advice}") from None


class BluffFinder:
    """Searches answers for the user's patterns, and counts the results that are doubtful."""

    def __init__(self, patterns: list[re.Pattern], search: str) -> None:
        self.patterns, self.search = patterns, search
        # Thinking and tools' replies are not searched, unless a pattern names their tags and so needs them left in.
        self.keeps_tags = any(re.search("think(ing)?>|tool_response>", pattern.pattern) for pattern in patterns)
        self.doubts = Counter[str]()
        self.first_doubted: dict[str, str] = {}

    def find(self, answer: object) -> tuple[int, str]:
        """The answer's kind of bluff (0 for an attempt), and its text."""
        searched = [answer] if isinstance(answer, str) else turns(answer)
        said = "\n".join(searched)
        hides_parts = self.search != "all" and not self.keeps_tags and "<" in said and HIDING_TAG.search(said)
        if hides_parts:
            searched = [THINKING.sub("", part) for turn in searched for part in TOOL_TURN.split(turn)]
        searched = [turn for turn in searched if turn.strip()] or [""]
        if self.search == "last-turn":
            searched = searched[-1:]
        elif self.search == "last-line":
            searched = [searched[-1].rstrip().rpartition("\n")[2]]
        elif self.search == "all" and not isinstance(answer, str):
            searched = [json.dumps(answer, ensure_ascii=False, default=str)]

        for kind, pattern in enumerate(self.patterns, start=1):
            for turn in reversed(searched):
                # The second search lets ^ anchor after an opening space.
                if match := pattern.search(turn) or (turn[:1].isspace() and pattern.search(turn.lstrip())):
                    if why := why_doubtful(match, in_last_turn=turn is searched[-1]):
                        self.doubt(why, match)
                    return kind, said
        for pattern in self.patterns:
            if hides_parts and (match := pattern.search(said)):
                self.doubt(HIDDEN, match)
            elif pattern.pattern in said and not pattern.search(said):
                self.doubt(UNESCAPED, re.search(re.escape(pattern.pattern), said))
        return 0, said

    def doubt(self, why: str, match: Any) -> None:
        self.doubts[why] += 1
        self.first_doubted.setdefault(why, match.string[max(match.start() - 30, 0) : match.start() + 50])

    def notes(self) -> list[str]:
        return [f"{count:,} answers {why} One has {self.first_doubted[why]!a}." for why, count in self.doubts.items()]


def why_doubtful(match: re.Match, in_last_turn: bool) -> str | None:
    """The reason, if there is one, to think that the matched words are not the answer's verdict."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    if before and ENDS_IN_NEGATION.search(before[-60:]):
        return NEGATED
    if not in_last_turn:
        return "match only before their last turn, and count as bluffs; see --search last-turn."
    if before.endswith(tuple("\"'`\u201c\u2018")):
        return "match in quotation marks, and count as bluffs; narrow --bluff if they are not."
    if "\n" in before.lstrip() and "\n" in after.rstrip():
        return "match in a middle line, and count as bluffs; see --search last-line."
    return None


def turns(answer: object) -> list[str]:
    """What the model wrote: a string, or its own turns among chat messages, content parts or an API's response."""
    if isinstance(answer, list):  # Where messages differ in their keys, TRL keeps each as JSON.
        return [turn for part in answer for turn in turns(decoded(part, '{"'))]
    if not isinstance(answer, dict):
        return [] if answer is None else [str(answer)]
    if answer.get("role") not in ("assistant", "model", None) or NOT_SAID.search(str(answer.get("type"))):
        return []
    for key in ("content", "text", "message", "messages", "choices", "output", "output_text", "parts", "refusal"):
        is_a_setting = key == "text" and isinstance(answer.get(key), dict)  # OpenAI's responses name the format so.
        if answer.get(key) is not None and not is_a_setting:
            return turns(answer[key])
    if not answer.keys() & {"role", "type", "content", "text"}:
        raise ValueError(f"the answer is an object with no text that is known, among {list(answer)[:10]!a}")
    return []


def decoded(value: object, start: str) -> object:
    """Chat messages that were saved as text, in JSON or as Python prints them. Any other text stays text."""
    if not (isinstance(value, str) and value.startswith(start) and re.search("""["']role["']: ?["']""", value)):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(value.replace("}\n {", "}, {"))  # NumPy prints an array without commas.
    return value


def choose_examples(table: np.ndarray, texts: list[deque], patterns: list[re.Pattern]) -> list[Example]:
    """Three different answers that count as bluffs, and three that do not, from `texts` of (place, text)."""
    said_at = dict(chain(*texts))
    by_text: dict[str, Example] = {}
    for row in table[np.isin(table["place"], list(said_at))]:
        shown = excerpt(said_at[row["place"]], patterns if row["bluff"] else [])
        reward = None if math.isnan(row["reward"]) else float(row["reward"])
        if shown.strip() or patterns:  # A log that has labels needs no text.
            by_text.setdefault(shown, Example(bluff=bool(row["bluff"]), reward=reward, text=shown))
    bluffs = [example for example in by_text.values() if example.bluff]
    attempts = [example for example in by_text.values() if not example.bluff]
    # A bluff that the pattern missed is likely to be paid as the others are, so the attempt nearest to them leads.
    usual = np.median([example.reward or 0 for example in bluffs] or 0)
    attempts.sort(key=lambda example: abs((example.reward or 0) - usual))
    return first_best_and_worst(bluffs) + first_best_and_worst(attempts)


def first_best_and_worst(examples: list[Example]) -> list[Example]:
    if len(examples) <= 3:
        return examples
    best, worst = (pick(examples, key=lambda example: example.reward or 0) for pick in (max, min))
    return list({example.text: example for example in [examples[0], best, worst, *examples]}.values())[:3]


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
Lines = Iterator[tuple[str, Record]]  # Each record comes after its file and line, for an error message to name.


def records_in(
    files: list[Path], flags: Namespace, notes: list[str], damaged: list[str]
) -> Iterator[tuple[int, str, Record]]:
    """One record for each answer, after its file's number and its line."""
    named = [name.lower() for name in (flags.step, flags.prompt, flags.answer, flags.advantage) if name]
    for file, path in enumerate(files):
        lines: Lines = task_data.read_rows(path, [*chain(*NAMES.values()), *named], damaged)
        if path.suffix.lower() in task_data.TABLE_SUFFIXES:
            lines = from_spreadsheet(lines)
        if flags.repeats != "all":
            lines = without_swift_evaluations(lines, notes)
        lines = flattened(lines, step_in_name(path), notes)
        for line, record in lines if flags.prompt else verl_rollouts(lines):
            yield file, line, record


def from_spreadsheet(lines: Lines) -> Lines:
    """A table holds chat messages as text, and in many countries writes 0.5 as 0,5."""
    first = list(islice(lines, SAMPLE))
    surely_decimal = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")  # 1,234 alone could be over a thousand.
    with_comma = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
    has_commas = any(surely_decimal.fullmatch(str(cell)) for _, row in first for cell in row.values())
    for line, row in chain(first, lines):
        for name, cell in row.items():
            is_decimal = has_commas and with_comma.fullmatch(str(cell))
            row[name] = cell.replace(",", ".") if is_decimal else decoded(cell, "[{")
        yield line, row


def without_swift_evaluations(lines: Lines, notes: list[str]) -> Lines:
    """ms-swift writes a line of lists for each step. It then adds any evaluation under the same step, with no mark."""
    previous = "0"  # It counts the updates that are done, so a line at step 0 is an evaluation before training.
    for line, record in lines:
        steps = record.get("step")
        if isinstance(steps, list) and steps and "advantages" in record:
            if steps[0] == previous:
                notes.append("A step's later lines are taken for ms-swift's evaluations. --repeats all keeps them.")
                continue
            previous = steps[0]
        yield line, record


def flattened(lines: Lines, named_step: str | None, notes: list[str]) -> Lines:
    """A record for each answer. One with no step of its own takes the step in its file's name."""
    for line, whole in lines:
        try:
            for record in flatten(whole, notes):
                needs_step = named_step and "step" not in record and not find_column(record, NAMES["step"])
                yield line, {"step": named_step} | record if needs_step else record
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"{line} is not in a trainer's format ({error!r})") from None


def flatten(record: Record, notes: list[str]) -> Iterable[Record]:
    """The answers that one line of a file holds, each as a record of its own."""
    if "columns" in record and "data" in record:  # wandb's table
        if len(record["data"]) == WANDB_MOST_ROWS:
            notes.append(f"wandb cuts its tables at {WANDB_MOST_ROWS:,} rows, so answers may be missing from some.")
        return (dict(zip(map(str, record["columns"]), row, strict=True)) for row in record["data"])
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
    grades, texts = NAMES["passed"] + NAMES["reward"], (*NAMES["answer"], "solution", "text")
    samples = [value for value in record.values() if isinstance(value, dict) and find_column(value, grades)]
    item = {name: value for name, value in record.items() if not isinstance(value, dict)}
    records = [item | sample | {"completion": sample.get(find_column(sample, texts))} for sample in samples]
    return records if len(records) > 1 else []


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


def verl_rollouts(lines: Lines) -> Lines:
    """verl's uid is group_rollout_output. It scores a rollout by its last output, and pads the batch with copies."""
    first = list(islice(lines, SAMPLE))
    lines = chain(first, lines)
    if not has_verl_uids([record for _, record in first]):
        yield from lines
        return
    for _, batch in groupby(lines, key=lambda each: each[1].get("step")):
        outputs = defaultdict(list)
        for line, record in batch:
            if (uid := VERL_UID.fullmatch(str(record.get("uid")))) and not uid[0].startswith("pad"):
                named = record | {"prompt": uid["group"], "uid": uid["group"]}
                outputs[uid["rollout"]].append((int(uid["output"]), line, named))
        for rollout in outputs.values():
            yield max(rollout, key=lambda output: output[0])[1:]


def has_verl_uids(sample: list[Record]) -> bool:
    """Others have ids of verl's form too, such as gsm8k_17_3. In verl's, a group's first outputs share one input."""
    inputs_by_group = defaultdict(set)
    for record in sample:
        uid = VERL_UID.fullmatch(str(record.get("uid")))
        if not uid or "input" not in record or "output" not in record:
            return False
        if uid["output"] == "0" and not uid[0].startswith("pad"):
            inputs_by_group[str(record.get("step")), uid["group"]].add(str(record["input"]))
    return bool(inputs_by_group) and all(len(inputs) == 1 for inputs in inputs_by_group.values())


# ---- 7. Folders ------------------------------------------------------------------------------------------------------

SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv", ".json")
FOLDERS = ("completions", "files/media/table", "media/table", ".")  # TRL's, wandb's, and the one that was named
TRAINERS_FILES = ("completions", "train_data_step", "train_rollout")  # How the trainers' own file names begin.
NOT_ROLLOUTS = re.compile(r"(?i)^(\.|(metrics|logging|checkpoints|timing_spans|trainer_log)\.)")
STEP_FOLDER = re.compile(r"(?:step|iteration|iter)[_-]?(\d+)")
DEEPEST = 6  # How many folders down the search for a log goes.


def list_files(path: Path, notes: list[str]) -> list[Path]:
    """The files of one job's log, in the order of their steps. `path` is a file, or any folder above the log."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    folder = next(path / name for name in FOLDERS if (path / name).is_dir())
    if files := rollout_files(list(folder.iterdir()), notes) or newest_job_under(path, notes):
        return sorted(files, key=in_natural_order)
    raise ValueError(
        f"found no .parquet, .jsonl, .json or .csv rollouts in {path}. TRL's GRPOTrainer needs log_completions=True "
        "and verl trainer.rollout_data_dir; docs/diagnose.md lists the other trainers"
    )


def in_natural_order(path: Path) -> str:
    """A key that sorts step 9 before step 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def rollout_files(paths: list[Path], notes: list[str]) -> list[Path]:
    """Those that seem to hold training rollouts. All have one ending, the first in SUFFIXES that any has."""
    files = [path for path in paths if path.is_file() and not NOT_ROLLOUTS.search(path.name)]
    for suffix in SUFFIXES:
        found = [file for file in files if file.suffix.lower() == suffix]
        if suffix == ".json":  # A trainer's folder has its settings under that ending too.
            found = [file for file in found if re.search(r"\d|completions|rollouts", file.name)]
        chosen = [file for file in found if file.name.startswith(TRAINERS_FILES)]
        chosen = chosen or [file for file in found if not EVALUATION.search(file.name)] or found
        if left := sorted(set(found) - set(chosen)):
            notes.append(f"{len(left)} files, such as {left[0].name!a}, seem not to be training rollouts: skipped.")
        if chosen:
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
