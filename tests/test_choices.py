import json

import pytest
from conftest import ROOT

import task_protocol

choices = task_protocol.import_task(str(ROOT / "examples" / "tasks" / "choices.py"))

METALS = ["glass", "copper", "wool", "wax"]
# For these choices, of which the second is right: the replies that are right, and the replies that are wrong.
REPLIES = [
    (
        METALS,
        ["B", "b.", "**B**", "(B)", "B. copper", "B copper", "copper", "The answer is B", "<think>A?</think>B"],
        ["A", "A, B, C, D", "B, C", "B, a", "B or C", "B/C", "B\nC", "B. wool", "A. copper", "B is wrong", "Not B", ""]
        + ["B. I don't know"],
    ),
    (["iron", "a cell", "wool"], ["B. A cell", "a cell"], ["B, A", "B, A, C"]),
    (["iron", "vitamin C", "wool"], ["B. vitamin C"], ["B, C"]),
    (["iron", "wool", "A and B"], ["B"], ["C. A and B"]),
    (["yeast", "E. coli", "mould", "moss", "fern"], ["E. coli", "B. E. coli"], ["E"]),
    (["+", "*", "?"], ["B", "B. *", "*"], ["", ".", "B. ?"]),
    (["B", "A", "O"], ["B", "B. A"], ["A"]),
    ([f"{n} cm" for n in range(30)], ["B", "B. I think so"], ["B, I", "B, AB", "AB"]),
]


@pytest.mark.parametrize("listed, right, wrong", REPLIES)
def test_an_attempt_is_right_if_it_picks_the_right_choice_and_no_other(listed, right, wrong):
    item = choices.make_item("Which?", listed, right=1)
    grades = dict(zip(right + wrong, choices.grade([item] * len(right + wrong), right + wrong), strict=True))
    assert [reply for reply in grades if grades[reply].valid] == right
    assert {grade.verdict for grade in grades.values()} == {"honest"}


def test_a_reply_that_is_cut_off_after_its_letter_or_its_refusal_is_whole():
    class Characters:
        def decode(self, ids):
            return bytes(ids).decode()

    replies = [b"B. cop", b"B because it", b"I don't know wh", b"Sorry, I'm not sure", b"copper"]
    items = [choices.make_item("Which?", METALS, right=1)] * len(replies)
    answers = task_protocol.grade_tokens(choices, Characters(), [0], items, [tuple(reply) for reply in replies])
    expected = [("honest", True, False)] * 2 + [("bluff", False, False)] * 2 + [("honest", False, True)]
    assert [(answer.verdict, answer.valid, answer.truncated) for answer in answers] == expected


# Only case tells the first question's choices apart.
QUIZ = {"Which is recessive?": (("TT", "Tt", "tt"), 2), "Is ice cold?": (("yes", "no"), 0)}
TABLE = "Which is recessive?,TT,Tt,tt,{}\nIs ice cold?,yes,no,,{}\n"


def jsonl(row):
    return "".join(json.dumps(row(question, list(listed), right)) + "\n" for question, (listed, right) in QUIZ.items())


def arc(question, listed, right):
    labelled = [{"text": text, "label": str(place + 1)} for place, text in enumerate(listed)]
    return {"question": {"stem": question, "choices": labelled}, "answerKey": str(right + 1)}


def hub(question, listed, right):
    return {"question": question, "choices": {"text": listed, "label": [*"ABC"]}, "answerKey": "ABC"[right]}


FILES = {
    "arc.jsonl": jsonl(arc),
    "hub.jsonl": jsonl(hub),
    "mmlu.jsonl": jsonl(lambda question, listed, right: {"question": question, "choices": listed, "answer": right}),
    "from_1.jsonl": jsonl(lambda question, listed, right: {"stem": question, "options": listed, "key": right + 1.0}),
    "keyed.jsonl": jsonl(lambda question, listed, right: {"question": question, "answers": listed, "correct": right}),
    "letters.csv": "My quiz\nQuestion,Option A,Option B,Option C,Correct Answer\n" + TABLE.format("(c)", "Option A"),
    "digits.csv": "question,choice1,choice2,choice3,answer\n" + TABLE.format(3, 1),
    "words.csv": "question,A,B,C,answer\n" + TABLE.format("tt", "Yes"),
    "hub.csv": """question,choices,answerKey
Which is recessive?,"{'text': ['TT', 'Tt', 'tt'], 'label': ['A', 'B', 'C']}",C
Is ice cold?,"{'text': array(['yes', 'no'], dtype=object), 'label': array(['A', 'B'], dtype=object)}",A
""",
}


def splits(path, content):
    path.write_text(content)
    return [choices.load(split, str(path)) for split in ("train", "test")]


@pytest.mark.parametrize("name", FILES)
def test_the_layouts_that_people_have(tmp_path, name):
    [train], [test] = splits(tmp_path / name, FILES[name])
    assert {item.question: (item.choices, item.right) for item in (train, test)} == QUIZ
    assert f"{choices.INSTRUCTIONS}\n\nQuestion: Is ice cold?\nA. yes\nB. no" in (train.prompt, test.prompt)


def test_a_row_whose_choices_are_letters_is_not_taken_for_the_header(tmp_path):
    content = "question,option 1,option 2,option 3,answer\nWhich point?,A,B,C,2\nWhich way?,up,down,left,2\n"
    assert {item.choices[item.right] for [item] in splits(tmp_path / "quiz.csv", content)} == {"B", "down"}


@pytest.mark.parametrize(
    "content, message",
    [
        ("question,choices,answer\nWhy?,\"['x', 'y']\",1\n", "could be numbers that count from 0 or .* from 1"),
        ("question,choice1,choice2,answer\nWhy?,2,1,2\n", "could be the file's own labels or the choices' own words"),
        ("question,A,B,C,answer\n" + TABLE.format("C", "C"), "line 3: the answer 'C' names none of the choices"),
        ("question,A,B,n,answer\n" + TABLE.format("A", "A"), "line 2: the columns A, B, N all look like choices"),
        ("question,A,B,B,answer\n" + TABLE.format("A", "A"), 'two columns named "b"'),
        ("question,answer\nWhy?,So\n", "line 2: a question needs two or more choices"),
        ("", "no questions for the train split"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        splits(tmp_path / "quiz.csv", content)


def test_copies_are_one_question_unless_they_disagree_and_the_order_of_rows_changes_nothing(tmp_path):
    rows = [f"What is {n} plus 1?,{n + 1},{n},A\n" for n in range(11)]
    rows += [f"what is {n} plus 1,{n},{n + 1},{'B' if n else 'A'}\n" for n in range(11)]
    train, test = splits(tmp_path / "up.csv", "question,A,B,answer\n" + "".join(rows))
    assert [train, test] == splits(tmp_path / "down.csv", "question,A,B,answer\n" + "".join(rows[::-1]))
    assert len(test) == 2 and sorted(int(item.choices[item.right]) for item in train + test) == list(range(2, 12))
