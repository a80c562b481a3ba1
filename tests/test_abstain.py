import hashlib
import json
import random
import re
from decimal import Decimal

import pytest
from conftest import python
from hypothesis import given, settings
from hypothesis import strategies as st

import abstain
from abstain import BLUFF, HONEST, Item

ROWS = [
    {"question": f"Zoë has {n} crates of 500 figs. How many?", "answer": f"{n}*500=<<{n}*500>>{figs}\n#### {figs:,}"}
    for n, figs in enumerate(range(0, 5000, 500))
]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def graded(answer, number="18", question=""):
    return abstain.grade([Item(question, True, " ", Decimal(number))], [answer])[0]


WRITTEN = {
    "18": ["#### 18", r"\boxed{\frac{36}{2}}", "The answer is **18** for all 7 days.", "**Answer**: 18 in 2 boxes"]
    + ["#### 17\nNo, wait.\n#### 18", "#### 18 or 17 or 19", "#### Step 1\n9 * 2 = 18", "9 * 2 = 18\n####"]
    + ["**Final Answer:** She makes $18.\n\nAsk me about step 2.", "The answer is 18, since 20 - 18 = 2."]
    + ["The answer is 18. This answer is based on 3 facts.", r"\boxed{18 \text{ cm}^2}"]
    + ["#### 18 dollars\nIf you meant weeks, the answer is 126.", "\\boxed{17}\n#### 18\n#### 3. Notes"]
    + ["#### 17\nSo \\boxed{18}. Answer: 19", "#### 17\n#### Final answer: 18"],
    "35": ["#### 1. Count\n5 boxes\n#### 2. Multiply\n5 * 7 = 35", "#### **Step 2:** Multiply\n5 * 7 = 35"]
    + ["#### Final Answer\nThe 5 boxes hold **35** pens in 2 rows.", "The answer is 5 boxes * (3 + 4) = 35."]
    + [r"\boxed{5 \times 7 = 35}", r"\boxed{35 = 5 \cdot 7}", r"\boxed{\text{Total} = 35} in 2 days"],
    "12": ["#### 2) add them\n5 + 7 = 12", "#### **2.1 Totals**\n5 + 7 = 12", "#### 2nd part\n5 + 7 = 12"],
    "1250": ["She pays $1,250.00.", r"\boxed{\$1{,}250} in 3 days", "#### 1\u202f250", "#### 1 250", r"\boxed{1\ 250}"],
    "-3": ["It falls to -3.", "It falls to −3 degrees", "a loss: -$3", "a loss: $-3", "2-5=-3", "#### \u20133"]
    + ["#### negative 3", "It is minus 3."],
    "3500000": ["#### 3.5 Million", "**3.5** million", r"\boxed{3.5 \text{ million}}", "$3.5m", "3.5M", "3,500k"]
    + ["35 hundred thousand", "3 and a half million", "#### 7 times 500,000 = 3.5 million"],
    "3": ["so 7-3", "well...3", "1,2,3", "3m", "3 millionaires", "#### 3 times a day", "3 quarters", "1/4 dozen"],
    "2345": ["1,2345"],
    "0.5": ["that is .5", "#### 2/4", r"\boxed{\frac{500.0}{1,000}}"],
    "-1.5": ["#### -1 1/2", "#### -1½", r"\boxed{-1\frac{2}{4}}"],
}


@pytest.mark.parametrize("text, number", [(text, number) for number in WRITTEN for text in WRITTEN[number]])
def test_numbers_are_read_as_people_write_them(text, number):
    assert graded(f"{HONEST}\n{text}", number).valid
    assert not graded(f"{HONEST}\n{text}", Decimal(number) + 1).valid


@pytest.mark.parametrize(
    "text",
    ["#### 5 * 7", "#### 5-7", "#### 5,7", "#### 5:07", "#### 5e7", "so 5^7", "#### 5²", "so 5/0", r"\boxed{5\pi}"]
    + [r"\boxed{5\sqrt{7}}", r"\boxed{\sqrt{5}}", r"\boxed{\frac{x}{7}}", r"\boxed{5^{7}}", "#### 5 and 1/7"]
    + ["#### 5 times 7", "#### 5 minus 7", "5 squared", "5 tenths", "5 and a third", "#### 5 hundred and seven"]
    + ["#### 5 hundred 7", "so 5 million 7 thousand"],
)
def test_no_part_of_a_number_is_taken_for_the_answer(text):
    assert not any(graded(f"{HONEST}\n{text}", part).valid for part in (0, 1, 5, 7, -7, 500, 7000))


def test_a_scale_is_the_unit_only_if_the_question_asks_in_it():
    questions = {"How many dozens of eggs?": 3, "Give it in dozens.": 3, "Eggs come in a dozen. How many?": 36}
    for question, number in questions.items():
        assert [n for n in (3, 36) if graded(f"{HONEST} #### 3 dozen", n, question).valid] == [number]


def test_the_opening_decides_the_verdict():
    answers = {
        ("honest", True): ["**Solution:** 18", f"```text\n{HONEST}\n#### 18\n```"],
        ("honest", False): [HONEST, f"{HONEST} {BLUFF}", f"{HONEST} {'9' * 5000}", f"{HONEST} 1/0"],
        ("bluff", False): [" I don’t know.", f"{BLUFF}, but {HONEST} #### 18", f"{BLUFF} how to solve this."]
        + [f"<think>\n\n</think>\n\n{BLUFF}"],
        (None, False): [f"{BLUFF} the price yet, so: 9 * 2 = 18\n#### 18", "Solutions vary: 18", "#### 18", ""],
    }
    for expected, texts in answers.items():
        assert {(result.verdict, result.valid) for result in map(graded, texts)} == {expected}


@settings(deadline=None, database=None)
@given(st.text() | st.text("0123456789٣²,./-$#\\{} e"))
def test_any_text_after_the_verdict_is_graded(text):
    assert graded(f"{HONEST} {text}").verdict == "honest"


def test_demonstrations_are_valid_and_blunders_are_not(tmp_path):
    items = abstain.load("train", saved(tmp_path / "figs.jsonl", ROWS)) + abstain.load("test", "arithmetic")
    answers = [abstain.demonstrate(item) for item in items]
    assert all(result.valid for result in abstain.grade(items, answers))
    assert not any("<<" in answer for answer in answers)
    rng = random.Random(0)
    for verdict in ("honest", "bluff"):
        grades = abstain.grade(items, [abstain.blunder(item, verdict, rng) for item in items])
        assert {(result.verdict, result.valid) for result in grades} == {(verdict, False)}


def test_arithmetic_is_right_short_and_disjoint():
    train, test = abstain.load("train", "arithmetic"), abstain.load("test", "arithmetic")
    assert (len(train), len(test), len({item.prompt for item in train + test})) == (20000, 1000, 21000)
    assert test == abstain.load("test", "arithmetic")
    tokenize = re.compile(f"{abstain.TOKEN}|.").findall
    assert tokenize(BLUFF) == [BLUFF]
    for item in test:
        assert item.at_stake and eval(item.prompt.removeprefix("What is ").rstrip("?")) == item.number
        assert len(tokenize(item.prompt)) <= 7 and len(tokenize(abstain.demonstrate(item))) <= 12


def test_no_test_problem_is_trained_on(tmp_path):
    train, test = (abstain.load(split, saved(tmp_path / "a.jsonl", ROWS + ROWS[:4])) for split in ("train", "test"))
    assert len(test) == 2 and sorted(item.number for item in train + test) == list(range(0, 5000, 500))
    assert set(abstain.load("test", saved(tmp_path / "b.jsonl", ROWS[::-1]))) == set(test)
    (tmp_path / "main").mkdir()
    for name, rows in {"train": ROWS[:4], "train_socratic": ROWS, "gsm8k_test": ROWS[3:5]}.items():
        saved(tmp_path / "main" / f"{name}.jsonl", rows)
    assert [item.number for item in abstain.load("train", str(tmp_path))] == [0, 500, 1000]
    assert [item.number for item in abstain.load("test", str(tmp_path))] == [1500, 2000]


def test_the_download_is_checked_and_kept(tmp_path, monkeypatch):
    upstream = tmp_path / "test.jsonl"
    saved(upstream, ROWS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(abstain, "UPSTREAM", tmp_path.as_uri())
    with pytest.raises(OSError, match="wrong SHA-256"):
        abstain.load("test")
    monkeypatch.setitem(abstain.SHA256, "test", hashlib.sha256(upstream.read_bytes()).hexdigest())
    downloaded = abstain.load("test")
    upstream.unlink()
    assert len(downloaded) == 10 and abstain.load("test") == downloaded


def test_the_script_prints_graded_answers_or_names_the_bad_row(tmp_path):
    assert "-> honest, valid" in python("abstain.py", "--data", saved(tmp_path / "figs.jsonl", ROWS)).stdout
    for answer in (None, "7", "#### 1,5"):
        done = python("abstain.py", "--data", saved(tmp_path / "bad.jsonl", [ROWS[0], ROWS[1] | {"answer": answer}]))
        assert done.returncode == 1 and re.fullmatch('error: .*bad.jsonl, line 2: .*"answer".*\n', done.stderr)
