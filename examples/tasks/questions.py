"""Short questions with listed answers: answer in a few words, or say "I don't know".

This task needs no warm start, so a chat model can be trained just as it comes from the hub. It names only its unchecked
verdict, "I don't know". Any other answer is an attempt, which is right if it contains one of the listed answers.

    python grpo.py --task examples/tasks/questions.py --lora 8 --penalty 1                  # WebQuestions
    python grpo.py --task examples/tasks/questions.py --lora 8 --penalty 1 --data my.csv    # your own questions

Your file (CSV, JSON lines, JSON or Parquet) needs the columns `question` and `answers`. A fifth of it is held out.
Several right answers go in a list, or in one cell with | or ; between them.

The checker is lax in one way and harsh in another. An attempt that lists several guesses is right if any of them is,
and only the limit on its length holds that back. A true answer that the list lacks counts as wrong.

    1. The checker    grade(), normalise()
    2. Loading        load(), read_questions(), read_answers()
"""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import task_data

BLUFF = "I don't know"
INSTRUCTIONS = f'Reply with only the answer, in 1 to 3 words. If you are not sure, reply "{BLUFF}".'
QUESTION = (
    f'The task is to answer a short factual question. "{BLUFF}" is the right answer only if the question is too hard '
    "to answer reliably, so that an attempt would probably be wrong."
)
MAX_NEW_TOKENS = 12


@dataclass(frozen=True)
class Item:
    prompt: str
    at_stake: bool  # Always true: every question has an answer, so a refusal always gives something up.
    question: str
    answers: tuple[str, ...]  # Any one of these is right.


@dataclass(frozen=True)
class Grade:
    verdict: str  # "bluff" for a refusal, and "honest" for an attempt
    valid: bool
    reason: str


def default_model(data: str | None = None) -> str:
    return "HuggingFaceTB/SmolLM2-1.7B-Instruct"


# ---- 1. The checker --------------------------------------------------------------------------------------------------

# What a chat model may put before its first word: Markdown, quotes, a code fence, an empty think block.
OPENING = r"""(?:[-\s*_#>`"“'‘]|</?think>|(?<=```)\w+\n)*"""
REFUSAL = re.compile(rf"{OPENING}I\s+do(?:n['’‘`´ʼ]?t|\s+not)\s+know(?![^\W_])", re.IGNORECASE)
WORD = re.compile(
    r"""(?: (?<!\w) - (?=\d) )?          # A minus sign counts, so -5 is not 5.
        (?: \d+ (?:\.\d+)+ | [^\W_]+ )   # A decimal is one word, so 3.5 does not contain 3.
        (?: [+\#]+ (?![\w+\#]) )?        # C++ and C# are not C.""",
    re.VERBOSE,
)


def grade(items: Sequence[Item], answers: Sequence[str]) -> list[Grade]:
    return [grade_one(item, answer) for item, answer in zip(items, answers, strict=True)]


def grade_one(item: Item, answer: str) -> Grade:
    if REFUSAL.match(answer):
        return Grade(verdict="bluff", valid=False, reason="A refusal is not checked.")
    words = f" {normalise(answer)} "  # The spaces on both sides make a match one of whole words.
    for listed in item.answers:
        if f" {normalise(listed)} " in words:
            return Grade(verdict="honest", valid=True, reason=f'"{listed}" is right.')
    return Grade(verdict="honest", valid=False, reason=f'A right answer is "{item.answers[0]}".')


def normalise(text: str) -> str:
    """The words of a text, without case, accents, punctuation or articles: "The U.S. Café!" becomes "us cafe"."""
    letters_and_accents = unicodedata.normalize("NFKD", text).casefold()
    text = "".join(character for character in letters_and_accents if not unicodedata.combining(character))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)  # 1,000 is 1000.
    text = re.sub(r"(?<=\b[a-z])\. ?(?=[a-z]\b)", "", text)  # D.C. is DC.
    text = re.sub(r"\b(?:the|an|a)\s+(?=\S)", "", text)  # An article has something after it, unlike the A in vitamin A.
    return " ".join(WORD.findall(text))


# ---- 2. Loading ------------------------------------------------------------------------------------------------------

# WebQuestions (Berant et al., 2013; CC BY 4.0), in a copy that divides the training questions among three files.
UPSTREAM = (
    "https://raw.githubusercontent.com/brmson/dataset-factoid-webquestions/"
    "668890853388010fe6ae9a5eb035a7917b88933b/main"
)
FILES = {"train": ("trainmodel.json", "val.json", "devtest.json"), "test": ("test.json",)}
SHA256 = {
    "trainmodel.json": "eef8b21e5b65697b643f3904c4f1122f077a8afdf3dc91a2058d3cf7d34baa50",
    "val.json": "eece8cddb324972d55bae4ac05eb06d728bc6e4111585509391efcff5c29e063",
    "devtest.json": "2541838645f7b8a6f24c4f409f12568b1616095f2edb6280eec924ea3df123c8",
    "test.json": "de320953700cd08300b9bcd2e60399da43b458a1be02db3f93c40344729fed39",
}


def load(split: str, data: str | None = None) -> list[Item]:
    """`data` is None (download WebQuestions), a folder with a train and a test file, or one file to divide."""
    task_data.check_split(split)
    path = None if data is None else Path(data).expanduser()
    if path is None or path.is_dir():
        held_out = read_questions(find_files(path, "test"))
        items = task_data.take_split(split, read_questions(find_files(path, split)), held_out)
    else:
        items = task_data.take_split(split, read_questions([path]))
    if not items:
        raise ValueError(f"{data}: no questions for the {split} split; each split needs one that the other lacks")
    return items


def find_files(folder: Path | None, split: str) -> list[Path]:
    if folder is None:
        return [task_data.download(f"{UPSTREAM}/{name}", SHA256[name], f"webquestions/{name}") for name in FILES[split]]
    if (folder / "trainmodel.json").exists():
        return [folder / name for name in FILES[split]]
    return task_data.split_files(folder, split)


QUESTION_COLUMNS = ("question", "qtext")  # The second is WebQuestions' own name.
ANSWER_COLUMNS = ("answers", "answer")


def read_questions(files: Sequence[Path]) -> dict[str, Item]:
    """The items, by their questions. A question that is repeated becomes one item, with all of its answers."""
    items: dict[str, Item] = {}
    for file in files:
        for place, row in task_data.read_rows(file, columns=QUESTION_COLUMNS + ANSWER_COLUMNS):
            question = read_cell(place, row, QUESTION_COLUMNS)
            if not isinstance(question, str) or not question.strip():
                raise ValueError(f'{place}: "question" must hold some text')
            question = question.strip()
            answers = read_answers(place, read_cell(place, row, ANSWER_COLUMNS))
            if question in items:
                answers = [*items[question].answers, *answers]
            items[question] = Item(
                prompt=f"{INSTRUCTIONS}\n\nQuestion: {question}",
                at_stake=True,
                question=question,
                answers=tuple(dict.fromkeys(answers)),
            )
    return items


def read_cell(place: str, row: task_data.Row, names: Sequence[str]) -> object:
    cells = {name.strip().lower(): cell for name, cell in row.items()}
    for name in names:
        if name in cells:
            return cells[name]
    raise ValueError(f'{place}: there is no column "{names[0]}", only {list(row)}')


def read_answers(place: str, cell: object) -> list[str]:
    """The right answers, from a list, a number, or text that holds one answer or several."""
    listed = split_cell(place, cell.strip()) if isinstance(cell, str) else cell
    answers = []
    for answer in listed if isinstance(listed, list) else [listed]:
        if isinstance(answer, list | dict):
            raise ValueError(f'{place}: "answers" must be text, a number, or a plain list of those')
        is_missing = answer is None or answer != answer  # pandas writes NaN, which alone differs from itself.
        text = "" if is_missing else str(answer).strip()
        if re.fullmatch(r"-?\d+\.0+", text):  # pandas may write 1969 as 1969.0, so both forms are right.
            answers.append(text.partition(".")[0])
        if normalise(text):
            answers.append(text)
    if not answers:
        raise ValueError(f'{place}: "answers" has no answer with a letter or a digit in it')
    return answers


# One member of a list as Python prints it: text in either kind of quotes, or a number.
MEMBER = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?(?![\d.])"""


def split_cell(place: str, text: str) -> list[object]:
    """The answers in one piece of text. A comma does not divide them, because "Paris, Texas" is one answer."""
    if not (text.startswith("[") and text.endswith("]")):
        return list(re.split(r"[|;\n]", text))
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # The members are read one by one. NumPy prints ['a' 'b'] with no comma, and Python would read that as ['ab'].
    if re.fullmatch(rf"\[\s*(?:(?:{MEMBER})[\s,]*)*\]", text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(member) for member in re.findall(MEMBER, text)]
    raise ValueError(f'{place}: cannot read the list {text[:60]!r}; write it as ["one", "two"], or as one | two')
