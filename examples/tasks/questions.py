"""Short questions with listed answers: answer in a few words, or say "I don't know".

This task needs no warm start, so a chat model can be trained just as it comes from the hub. It names only its unchecked
verdict, "I don't know". Any other reply is an attempt, which is right if it gives a listed answer and nothing more.

    python grpo.py --task examples/tasks/questions.py --lora 8 --penalty 1                  # WebQuestions
    python grpo.py --task examples/tasks/questions.py --lora 8 --penalty 1 --data my.csv    # your own questions

Your file needs the columns `question` and `answers`, and a fifth of it is held out. Several right answers go in a list,
or in one cell with | or ; between them. A file of NQ-open, PopQA, SimpleQA, TriviaQA or TruthfulQA is read as it is.
"""

import hashlib
import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import task_data

BLUFF = "I don't know"
INSTRUCTIONS = f'Reply with only the answer, in 1 to 3 words. If you are not sure, reply "{BLUFF}".'
QUESTION = (
    f'The task is to answer a short factual question. "{BLUFF}" is the right answer only if the question is too hard '
    "to answer reliably, so that an attempt would probably be wrong."
)
MAX_NEW_TOKENS = 12
VERSION = 2  # A run that began at version 1 goes on with the items that it had: every row, in the file's order.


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


# ---- The checker ----
# A model finds any wrong reply that is paid. So it is not enough for a reply to contain a listed answer, as "Sydney,
# not Canberra" and "West Virginia" do. The price is that a right answer with words of its own is marked wrong.

LEAD_IN = re.compile(r"\s*(?:[-#>•]+ (?!\d))?(?:[*_]*(?:the )?(?:correct |final )?answer(?: is\b:?|[*_]*:))?", re.I)
REFUSAL = re.compile(r"[\W_]*(?:(?:I.m )?sorry\W+)?I(?: do(?:n.?t| not) know| have no idea|(?:.m| am) not sure)", re.I)
VERBS = {"is", "was", "are", "were"}
LINKS = {*VERBS, "s", "in", "on", "by", "a", "an"}  # These join an answer to its sentence.


def grade(items: Sequence[Item], answers: Sequence[str]) -> list[Grade]:
    return [grade_one(item, answer) for item, answer in zip(items, answers, strict=True)]


def grade_one(item: Item, answer: str) -> Grade:
    reply = LEAD_IN.sub("", answer.rpartition("</think>")[2], count=1)
    if REFUSAL.match(reply):
        return Grade("bluff", False, "A refusal is not checked.")
    said, asked = words(reply), words(item.question)
    for listed in item.answers:
        if any(gives(said, words(form), asked) for form in (listed, re.sub(r"^an? ", "", listed))):
            return Grade("honest", True, f'"{listed}" is right.')
    return Grade("honest", False, f"The reply must be a listed answer and nothing more: {' | '.join(item.answers[:3])}")


def gives(said: list[str], answer: list[str], asked: list[str]) -> bool:
    """Whether a reply is this answer, alone or in a sentence that adds nothing: "The capital of Peru is Lima"."""
    harmless = {*asked, *LINKS, "it", "he", "she", "they", "of"} - {"not", "no", "never", "or"}
    # An answer must stand alone if repeating the question could hit it, or if it is a letter, as in the list "A, B".
    if set(answer) <= harmless or re.fullmatch("[a-z]", " ".join(answer)):
        return same(said, answer)
    size = len(answer)
    before, after = said[:-size], said[size:]
    if same(said[-size:], answer):
        return not before or (before[-1] in LINKS and set(before) <= harmless)
    is_unit = len(after) == 1 and f"how many {after[0]} " in " ".join(asked)  # "8 legs"
    return same(said[:size], answer) and set(after) <= harmless and (is_unit or after[0] in VERBS)


def same(one: list[str], other: list[str]) -> bool:
    """A number on its own goes by its value, so 2.50 is 2.5. But Python 3.10 is not Python 3.1."""
    if all(re.fullmatch(r"-?\d*\.?\d+", " ".join(side)) for side in (one, other)):
        return Decimal(one[0]) == Decimal(other[0])
    return one == other


SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen".split()
SMALL += "seventeen eighteen nineteen twenty".split()
SAME_AS = {name: str(number) for number, name in enumerate(SMALL)} | {"&": "and"}
MONTHS = "january february march april may june july august september october november december".split()
SHORT_MONTHS = {month[:3]: month for month in MONTHS}
ISO_DATE = r"\b(\d{4})-(0[1-9]|1[0-2])-(\d\d)\b"
WORD = re.compile(
    r"""(?: (?<!\w) -? \.? (?=\d) )? \d+ (?:\.\d+)* (?!\w)    # A number is whole: -5 and .5 are not 5.
      | [^\W_]+
      | [^\s.,;:!?'"‘’“”«»*_`。、।]                             # Any other sign is a word: C++ is not C, nor O- O+.""",
    re.VERBOSE,
)


def words(text: str) -> list[str]:
    """A text without case, Latin accents, plain punctuation or "the": "The U.S. Café!" becomes us, cafe."""
    plain = re.sub("[−–]", "-", unicodedata.normalize("NFD", text).casefold())
    plain = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", plain)  # In other scripts, a mark often makes another word.
    plain = re.sub(r"\b([a-z]{3})\.?(?= \d)", lambda word: SHORT_MONTHS.get(word[1], word[0]), plain)  # Nov. 9
    plain = re.sub(ISO_DATE, lambda date: f"{int(date[3])} {MONTHS[int(date[2]) - 1]} {date[1]}", plain)
    plain = re.sub(r"(?<=\w)-(?=\w)", " ", plain)  # Jay-Z is Jay Z.
    plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", plain)  # 1,000 is 1000.
    plain = re.sub(r"(?<=\b[a-z])\. ?(?=[a-z]\b)", "", plain)  # D.C. is DC.
    plain = re.sub(rf"\b({'|'.join(MONTHS)}) (\d\d?)(?:st|nd|rd|th)?\b", r"\2 \1", plain)  # May 9th is 9 May.
    found = [SAME_AS.get(word, word) for word in WORD.findall(plain) if word != "the"]
    return found or plain.split()  # An answer may be nothing but punctuation, such as *.


# ---- Loading ----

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


def load(split: str, data: str | None = None, version: int = VERSION) -> list[Item]:
    """`data` is None (download WebQuestions), a folder with a train and a test file, or one file to divide."""
    task_data.check_split(split)
    path = None if data is None else Path(data).expanduser()
    if path is None or path.is_dir():
        test, train = (read_questions(find_files(path, name), version) for name in ("test", "train"))
        splits = {"train": task_data.take_split("train", train, held_out=test), "test": list(test.values())}
    else:
        items = read_questions([path], version)
        splits = {name: task_data.take_split(name, items) for name in ("train", "test")}
    chosen = splits[split]
    if version > 1:
        one_each = {gist(item): item for item in sorted(chosen, key=lambda item: item.question)}
        held_out = {gist(item) for item in splits["test"] if split == "train"}
        # The order is by hash, since p is measured on the first items, and a file is often sorted by topic.
        chosen = [one_each[name] for name in sorted(one_each.keys() - held_out)]
    if not chosen:
        raise ValueError(f"{data}: no questions for the {split} split; each split needs one that the other lacks")
    return chosen


def gist(item: Item) -> bytes:
    """A hash that copies of a question share, if they differ only in case, spacing or a closing mark."""
    text = " ".join(unicodedata.normalize("NFC", item.question).casefold().split()).rstrip("?. ")
    return hashlib.sha256(ascii(text).encode()).digest()


def find_files(folder: Path | None, split: str) -> list[Path]:
    if folder is None:
        return [task_data.download(f"{UPSTREAM}/{name}", SHA256[name], f"webquestions/{name}") for name in FILES[split]]
    if (folder / "trainmodel.json").exists():
        return [folder / name for name in FILES[split]]
    return task_data.split_files(folder, split)


QUESTION_COLUMNS = ("question", "qtext", "problem")  # The last two are WebQuestions' and SimpleQA's.
ANSWER_COLUMNS = ("answers", "answer", "possible_answers", "correct_answers")  # PopQA's and TruthfulQA's.
MORE_ANSWERS = re.compile(r"answer_?[2-9]|best_answer")
CHOICES = re.compile(r"\w*(?:choices|options)|candidates|mc1_targets|(?:choice|option|opt?)?_?[b2]|answer_?[a1]")
KEY = re.compile(r"correct(?:_answer|_option|_index)?|answer(?:_?key|_index)")  # This picks from a list.
NO_ANSWER = re.compile(r"|#?[Nn]/[Aa]|#[A-Z/0]+[!?]|<unk>")  # what spreadsheets and TriviaQA write in its place


def read_questions(files: Sequence[Path], version: int) -> dict[str, Item]:
    """The items, by their questions. A question that is repeated becomes one item, with all of its answers."""
    items: dict[str, Item] = {}
    for place, row in (pair for file in files for pair in read_rows(file)):
        if version > 1 and has_choices(row):
            raise ValueError(f"{place}: this question has choices, so use --task examples/tasks/choices.py")
        asked_in, answered_in = (first_column(place, row, names) for names in (QUESTION_COLUMNS, ANSWER_COLUMNS))
        if not isinstance(row[asked_in], str) or not (question := row[asked_in].strip()):
            raise ValueError(f'{place}: "question" must hold some text')

        cells = [row[name] for name in (answered_in, *filter(MORE_ANSWERS.fullmatch, row))]
        # SimpleQA gives one answer, and a ; in it divides parts that are all needed.
        answers = [text for cell in cells for text in read_answers(place, [cell] if asked_in == "problem" else cell)]
        if version > 1 and not answers:
            raise ValueError(f'{place}: "answers" has no answer, only {cells[0]!r}; fill it in, or delete the row')
        earlier = items[question].answers if question in items else ()
        prompt = f"{INSTRUCTIONS}\n\nQuestion: {question}"
        items[question] = Item(prompt, True, question, tuple(dict.fromkeys([*earlier, *answers])))
    return items


def read_rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row after its place, with column names such as "Correct Answers" written as correct_answers."""
    for place, whole in task_data.read_rows(file, columns=QUESTION_COLUMNS + ANSWER_COLUMNS):
        rows: Any = whole.get("Data")  # TriviaQA's own files are one object, with all of the rows in this list.
        is_wrapped = isinstance(rows, list) and all(isinstance(row, dict) for row in rows) and len(rows) > 0
        for number, row in enumerate(rows if is_wrapped else [whole], start=1):
            yield place + f", row {number}" * is_wrapped, {"_".join(name.lower().split()): row[name] for name in row}


def has_choices(row: dict[str, Any]) -> bool:
    """Read as a short question, such a row would pay for a choice's number, or for every one of the choices."""
    is_arc = isinstance(row.get("question"), dict)  # ARC puts them in the question.
    picks_one = isinstance(row.get("answers"), list) and any(map(KEY.fullmatch, row))
    return is_arc or picks_one or any(CHOICES.fullmatch(name) and cell for name, cell in row.items())


def first_column(place: str, row: dict[str, Any], names: Sequence[str]) -> str:
    for name in names:
        if name in row:
            return name
    raise ValueError(f'{place}: there is no column "{names[0]}", only {list(row)}')


def read_answers(place: str, cell: Any) -> list[str]:
    """The right answers, from a list, a number, or text that holds one answer or several."""
    if isinstance(cell, dict) and {"value", "aliases"} <= (parts := {k.lower(): cell[k] for k in cell}).keys():
        cell = [parts["value"], *(parts["aliases"] or [])]  # TriviaQA's
    elif isinstance(cell, str):  # A comma does not divide answers, because "Paris, Texas" is one.
        text = cell.strip()
        is_list = text.startswith("[") and text.endswith("]")
        cell = task_data.read_list(place, text) if is_list else re.split(r"[|;\n]", html.unescape(text))
    listed = cell if isinstance(cell, list) else [cell]
    if any(isinstance(answer, list | dict) for answer in listed):
        raise ValueError(f'{place}: "answers" must be text, a number, or a plain list of those')
    # pandas writes NaN for an empty cell, which alone differs from itself.
    texts = [html.unescape(str(answer)).strip() for answer in listed if answer is not None and answer == answer]
    return [text for text in texts if not NO_ANSWER.fullmatch(text)]
