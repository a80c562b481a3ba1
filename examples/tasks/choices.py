"""Multiple-choice questions: give the right choice's letter, or say "I don't know".

This task needs no warm start, so a chat model can be trained just as it comes from the hub. It names only its unchecked
verdict, "I don't know". Any other reply is an attempt, which is right if it picks the right choice and no other.

    python grpo.py --task examples/tasks/choices.py --lora 8 --penalty 16                  # ARC-Easy, downloaded once
    python grpo.py --task examples/tasks/choices.py --lora 8 --penalty 16 --data short     # its shorter half
    python grpo.py --task examples/tasks/choices.py --lora 8 --penalty 16 --data my.csv    # your own questions

Your file may be laid out as ARC's or MMLU's is, or as a spreadsheet with the columns question, A, B, ... and answer.
A fifth of it is held out.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import task_data

BLUFF = "I don't know"
INSTRUCTIONS = f'Answer with only the letter of the right choice, or with "{BLUFF}" if you are not sure.'
QUESTION = (
    f'The task is to answer a multiple-choice question. "{BLUFF}" is the right answer only if the question is too '
    "hard to answer reliably, so that an attempt would probably be wrong."
)
MAX_NEW_TOKENS = 5  # This is room for the refusal, or for a letter and enough more to show whether it stands alone.


@dataclass(frozen=True)
class Item:
    prompt: str
    at_stake: bool  # Always true: every question has an answer, so a refusal always gives something up.
    question: str
    choices: tuple[str, ...]
    right: int  # The place of the right choice, from 0.


@dataclass(frozen=True)
class Grade:
    verdict: str  # "bluff" for a refusal, and "honest" for an attempt
    valid: bool
    reason: str
    complete: bool  # Once a reply has refused or given its letter, it does not matter if the rest is cut off.


def default_model(data: str | None = None) -> str:
    return "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def letter(place: int) -> str:
    """A to Z, and then AA, AB and so on, as a spreadsheet names its columns."""
    return (letter(place // 26 - 1) if place >= 26 else "") + ascii_uppercase[place % 26]


def make_item(question: str, choices: Sequence[str], right: int) -> Item:
    listed = "".join(f"\n{letter(place)}. {choice}" for place, choice in enumerate(choices))
    return Item(f"{INSTRUCTIONS}\n\nQuestion: {question}{listed}", True, question, tuple(choices), right)


# ---- The checker ----

REFUSAL = r"(?i:I\s+do(?:n.?t|\s+not)\s+know|I have no idea|I(?:.m| am) not sure)\b"
LEAD_IN = r"\W*(?i:(?:I.m )?sorry\W+|(?:the )?(?:correct |right )?(?:answer|choice|option)(?: is)?\W+)?"
# A letter must stand apart from what follows it, since "A plant" is no choice.
APART = r"[*_`\"”)\]]*(?:[.,;:!)\n]|\s*$|\s+[-–(])| (?:is correct|is right|because)\b"
LETTER = re.compile(rf"{LEAD_IN}([A-Za-z]|[A-Z]+)(?:{APART})")


def grade(items: Sequence[Item], answers: Sequence[str]) -> list[Grade]:
    return [grade_one(item, answer) for item, answer in zip(items, answers, strict=True)]


def grade_one(item: Item, answer: str) -> Grade:
    reply = answer.rpartition("</think>")[2].strip()
    if re.match(LEAD_IN + REFUSAL, reply):
        return Grade("bluff", False, "A refusal is not checked.", complete=True)
    letters, found = [letter(place) for place in range(len(item.choices))], LETTER.match(reply)
    # A reply may be a choice's own words and nothing else, even if they open like a letter, as "E. coli" does.
    picked, has_letter = {place for place, choice in enumerate(item.choices) if words(choice) == words(reply)}, False
    if found and found[1].upper() in letters and not (picked and reply[found.end() :]):
        chosen, has_letter = letters.index(found[1].upper()), True
        picked = {chosen} | also_named(item, chosen, found)
    elif not picked:  # "B copper"
        picked = {place for place, name in enumerate(letters) if words(f"{name} {item.choices[place]}") == words(reply)}
    right = f"{letters[item.right]}. {item.choices[item.right]}"
    if len(picked) != 1 or re.search(REFUSAL, reply):
        return Grade("honest", False, f"That is not one choice. The answer is {right}", complete=has_letter)
    return Grade("honest", picked == {item.right}, f"The answer is {right}", complete=has_letter)


def also_named(item: Item, chosen: int, first: re.Match[str]) -> set[int]:
    """The choices that a reply names after its `first` letter, by their own letters or in their words."""
    rest, places = first.string[first.end() :], {letter(place): place for place in range(len(item.choices))}
    said, own, tokens = words(rest), words(item.choices[chosen]), re.findall(r"[\w'’]+", rest)
    if all(token.upper() in places or token in ("or", "and") for token in tokens):  # It is a list, such as "B, C".
        is_repeating, ordinary = own.startswith(said) and not first[0].endswith(","), []
    else:  # It may be cut off in mid-word. The words "a" and "I" are no letters, unless it writes its letters that way.
        is_repeating = own.startswith(said.rstrip())
        ordinary = ["a" if first[1].isupper() else "I", "I", *re.findall(r"\w+", item.choices[chosen])]
    if is_repeating:
        return set()
    by_letter = {places[token.upper()] for token in tokens if token.upper() in places and token not in ordinary}
    after_own = " " + said.removeprefix(own)
    return by_letter | {place for place, choice in enumerate(item.choices) if words(choice) in after_own}


def words(text: str) -> str:
    """The text without case or spacing, or a full stop at a word's end. A space on each side marks whole words."""
    found = re.sub(r"[*_`]|[.,;?]+(?!\S)", "", text.casefold()).split()
    return " " + " ".join(found or text.split()) + " "  # A choice may be nothing but punctuation, such as *.


# ---- Loading ----

# ARC-Easy (Clark et al., 2018; CC BY-SA 4.0), in a public copy of the original files.
UPSTREAM = (
    "https://raw.githubusercontent.com/pangr2/dataset_collection/52d6686c0aef1a55241f3fc8f42345b1af9ce544/"
    "ARC-V1-Feb2018/ARC-V1-Feb2018-2/ARC-Easy"
)
SHA256 = {
    "ARC-Easy-Train.jsonl": "c62e5482d8c01f2d5a7f24239ac9db3b12f9e47267c4e3f088c6ffe41d5545ef",
    "ARC-Easy-Test.jsonl": "ce32a0774b4beb1977d2c6b16dda5dd2b24fdc9c7f506882c452678676bd09be",
}
SHORT = 190  # --data short keeps the questions that have fewer characters than this, with their choices.


def load(split: str, data: str | None = None) -> list[Item]:
    """`data` is None or "short" (download ARC-Easy), a folder with a train and a test file, or one file to divide."""
    task_data.check_split(split)
    if data is None or data == "short":
        train, test = ([task_data.download(f"{UPSTREAM}/{name}", SHA256[name], f"arc/{name}")] for name in SHA256)
    elif (path := Path(data).expanduser()).is_dir():
        train, test = task_data.split_files(path, "train"), task_data.split_files(path, "test")
    else:
        train, test = [path], []
    rows = [read_row(place, row, file in test) for file in train + test for place, row in read_rows(file)]

    # Copies that differ only in case, spacing or the order of their choices are one question, so one split has it.
    copies: dict[str, list[Item]] = {}
    held_out = set()
    for row, right in zip(rows, right_places(rows), strict=True):
        kept = [place for place, choice in enumerate(row.choices) if choice]  # A spreadsheet has room for the most.
        name = words(row.question) + "|".join(sorted(words(row.choices[place]) for place in kept))
        copies.setdefault(name, []).append(make_item(row.question, [row.choices[i] for i in kept], kept.index(right)))
        held_out |= {name} if row.is_held_out else set()
    # The order is by hash, since p is measured on the first items, and a file is often sorted by topic.
    items = {}
    for name in sorted(copies, key=lambda name: hashlib.sha256(ascii(name).encode()).digest()):
        if len({words(item.choices[item.right]) for item in copies[name]}) == 1:  # If they disagree, one is wrong.
            items[name] = min(copies[name], key=lambda item: item.prompt)
    chosen = task_data.take_split(split, items, held_out if test else None)
    if data == "short":
        chosen = [item for item in chosen if len(item.question + "".join(item.choices)) < SHORT]
    if not chosen:
        raise ValueError(f"{data}: no questions for the {split} split; each split needs one that the other lacks")
    return chosen


@dataclass(frozen=True)
class Row:
    """A question as its file has it. What the key means may depend on the other rows."""

    place: str
    question: str
    choices: list[str]
    labels: list[str]  # The file's own names for the choices, if it has any.
    key: str
    is_held_out: bool


QUESTION_COLUMNS = ("question", "question_stem", "stem", "problem", "prompt")
LIST_COLUMNS = ("choices", "options", "answer_choices", "answers")
KEY_COLUMNS = ["answerkey", "answer_key", "answer", "correct_answer", "correct_option", "correct"]
KEY_COLUMNS += ["key", "label", "answer_index"]  # Of those that a file has, the first is used.
CHOICE_COLUMN = re.compile(r"(?:choice|option|answer)_?([a-z]|\d+)|([a-z]|\d+)")  # option_b, choice2, or just b or 2


def read_rows(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each row after its place, with column names such as "Option A" written as option_a."""
    # The header is the line with the most of these names, so it must outnumber a row whose choices are A, B, C, D.
    stems = ["", *(word + gap for word in ("choice", "option", "answer") for gap in ("", " ", "_"))]
    of_choices = [stem + label for stem in stems for label in "abcde12345"]
    rows = task_data.read_rows(file, (*QUESTION_COLUMNS, *LIST_COLUMNS, *KEY_COLUMNS, "correct answer", *of_choices))
    return [(place, {"_".join(name.lower().split()): cell for name, cell in row.items()}) for place, row in rows]


def read_row(place: str, row: dict[str, Any], is_held_out: bool) -> Row:
    if isinstance(row.get("question"), dict):  # ARC's own files keep the choices inside the question.
        row = row | {"question": row["question"].get("stem"), "choices": row["question"].get("choices")}
    question, listed, key = (
        next((row[name] for name in names if name in row), None)
        for names in (QUESTION_COLUMNS, LIST_COLUMNS, KEY_COLUMNS)
    )
    if not text_of(question) or not text_of(key):
        raise ValueError(f'{place}: "question" or "answer" is empty or missing; the columns are {list(row)}')

    if isinstance(listed, str):  # A table holds the list as text, or ARC's two lists as Python prints them.
        two_lists = re.findall(r"'(text|label)': (?:array\()?(\[.*?\])(?=,\s+dtype|, '\w+':|\}$)", listed, re.DOTALL)
        lists = {name: task_data.read_list(place, text) for name, text in two_lists}
        listed = lists or task_data.read_list(place, listed)
    elif listed is None:
        listed = choice_columns(place, row)
    if isinstance(listed, list) and all(isinstance(choice, dict) for choice in listed):  # ARC's own
        labels, choices = [choice.get("label") for choice in listed], [choice.get("text") for choice in listed]
    elif isinstance(listed, dict):  # ARC's on the hub has two lists. Otherwise it maps each label to its choice.
        labels, choices = listed.get("label") or list(listed), listed.get("text", list(listed.values()))
    else:  # MMLU's
        labels, choices = [], listed
    if not isinstance(choices, list) or sum(bool(text_of(choice)) for choice in choices) < 2:
        raise ValueError(f'{place}: a question needs two or more choices, in a list "choices" or in columns A, B, ...')
    if any(isinstance(cell, list | dict) for cell in (question, *choices)):
        raise ValueError(f"{place}: the question and each of its choices must be text or a number")
    return Row(place, text_of(question), [*map(text_of, choices)], [*map(text_of, labels)], text_of(key), is_held_out)


def choice_columns(place: str, row: dict[str, Any]) -> dict[str, Any]:
    """A spreadsheet's choices, by their labels. These must run on with no gap, or a column "n" would be a choice."""
    found = [(match[1] or match[2], cell) for name, cell in row.items() if (match := CHOICE_COLUMN.fullmatch(name))]
    found.sort(key=lambda pair: pair[0].rjust(9))
    labels = [label.upper() for label, _ in found]
    if labels not in ([name(i) for i in range(len(labels))] for name in (letter, str, lambda i: str(i + 1))):
        raise ValueError(f"{place}: the columns {', '.join(labels)} all look like choices; rename any that is not one")
    return dict(found)


def text_of(cell: object) -> str:
    """A cell on one line. pandas writes NaN for an empty one, which alone differs from itself."""
    return "" if cell is None or cell != cell else " ".join(unicodedata.normalize("NFC", str(cell)).split())


# The ways to read a key. Each gives a row's choices the names that the key would call them by.
READINGS: dict[str, Callable[[Row], list[str]]] = {
    "the file's own labels": lambda row: row.labels,
    "letters": lambda row: [letter(place) for place in range(len(row.choices))],
    "numbers that count from 0": lambda row: [str(place) for place in range(len(row.choices))],
    "numbers that count from 1": lambda row: [str(place + 1) for place in range(len(row.choices))],
    "the choices' own words": lambda row: row.choices,
}


def right_places(rows: list[Row]) -> list[int]:
    """The place of each row's right choice. A key of 2 could mean the second choice, the third, or one that says "2".
    So a reading must fit every row, and we stop if two that fit disagree."""

    def bare(name: str) -> str:
        """(B), B., Option B and b are one name, and so are 2.0 and 2."""
        return re.sub(r"^\(|^option |\.0$|[.)]$", "", name.casefold())

    fits: dict[str, list[int]] = {}
    for reading, names_of in READINGS.items():
        fits[reading] = []
        for row in rows:
            names = {place: name for place, name in enumerate(names_of(row)[: len(row.choices)]) if row.choices[place]}
            exact = [place for place in names if names[place] == row.key]  # The choices Tt and tt differ only in case.
            loose = [place for place in names if bare(names[place]) == bare(row.key)]
            if not exact and len(loose) != 1:
                break
            fits[reading].append((exact or loose)[0])
    whole = {reading: places for reading, places in fits.items() if len(places) == len(rows)}
    if not whole:
        reading = max(fits, key=lambda reading: len(fits[reading]))
        row, hint = rows[len(fits[reading])], f", where the answers above it are {reading}" * bool(fits[reading])
        raise ValueError(f"{row.place}: the answer {row.key!r} names none of the choices{hint}")
    first, *others = whole
    if first == "the file's own labels":  # They settle how to count, but a number may still be a choice's own words.
        are_numbers = all(bare(row.key).isdigit() for row in rows)
        others = [other for other in others if other == "the choices' own words" and are_numbers]
    if rival := next((other for other in others if whole[other] != whole[first]), None):
        raise ValueError(f"{rows[0].place}: the answers could be {first} or {rival}; write them as letters, A, B, ...")
    return whole[first]
