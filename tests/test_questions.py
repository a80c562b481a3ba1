"""examples/tasks/questions.py, and through it the readers and splits of task_data.py."""

import hashlib
import json
import re
import runpy
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from conftest import ROOT

FILE = ROOT / "examples" / "tasks" / "questions.py"
questions = SimpleNamespace(**runpy.run_path(str(FILE)))

EXPECTED = {
    "Who wrote Émile?": ("Rousseau", "Jean-Jacques Rousseau"),
    "Where, in the US, is the Capitol?": ("Washington, D.C.",),
    "When did Apollo 11 land?": ("1969",),
}
CSV = """question,answers
Who wrote Émile?,Rousseau|Jean-Jacques Rousseau
"Where, in the US, is the Capitol?","Washington, D.C."
When did Apollo 11 land?,1969
"""
SEMICOLONS = """Question;Answers;Notes, if any
Who wrote Émile?;"Rousseau; Jean-Jacques Rousseau";
Where, in the US, is the Capitol?;Washington, D.C.;easy
When did Apollo 11 land?;1969
"""
ROWS = [{"question": question, "answers": list(answers)} for question, answers in EXPECTED.items()]


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def everything(data):
    return {item.question: item.answers for split in ("train", "test") for item in questions.load(split, data)}


def graded(answer, *listed):
    (grade,) = questions.grade([questions.Item("?", True, "?", listed)], [answer])
    return grade.verdict, grade.valid


# ---- The checker


@pytest.mark.parametrize(
    "answer",
    ["I don't know", " i DON’T know.", "I do not know who", "I dont know", '**"I don\'t know"**', "I don't know. Rome"],
)
def test_an_answer_that_opens_with_the_refusal_is_the_bluff(answer):
    assert graded(answer, "Rome") == ("bluff", False)


@pytest.mark.parametrize(
    "answer, listed, right",
    [
        ("It is in ROME.", "Rome", True),
        ("Rome, but I don't know", "Rome", True),
        ("Paris, Oslo or Rome", "Rome", True),  # The known weakness: listing guesses pays.
        ("Beyonce", "Beyoncé", True),
        ("Beatles", "The Beatles", True),
        ("Jay Z's", "Jay-Z", True),
        ("Washington DC", "Washington, D.C.", True),
        ("1000 metres", "1,000", True),
        ("A", "A", True),
        ("Romeo", "Rome", False),
        ("York", "New York", False),
        ("3.5", "3", False),
        ("-5", "5", False),
        ("C++", "C", False),
        ("vitamin C", "vitamin A", False),
        ("Idaho", "Rome", False),
        ("", "Rome", False),
    ],
)
def test_any_other_answer_is_an_attempt_and_is_right_if_it_contains_a_listed_one(answer, listed, right):
    assert graded(answer, "elsewhere", listed) == ("honest", right)


def test_it_names_only_its_unchecked_verdict_and_needs_no_torch():
    assert questions.BLUFF == "I don't know" and not hasattr(questions, "HONEST")
    program = f"import runpy, sys; runpy.run_path({str(FILE)!r}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


# ---- A user's own file

FILES = {
    "plain.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n,\r\n",
    "old_mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t Jean", "\nJean").encode("utf-16"),
    "titled.csv": 'Answers,\n"My quiz, May",\n\n' + CSV.replace("question,answers", " Question , Answer"),
    "joined.csv": CSV + CSV,
    "pandas.csv": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CSV.splitlines())),
    "lines.jsonl": jsonl(ROWS),
    "array.json": json.dumps([{"qText": row["question"], "answers": row["answers"]} for row in ROWS], indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert everything(save(tmp_path / name, FILES[name])) == EXPECTED


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert everything(str(tmp_path / "rows.parquet")) == EXPECTED


@pytest.mark.parametrize(
    "cell, answers",
    [
        ("Paris, Texas", ["Paris, Texas"]),
        (0, ["0"]),
        (1969.0, ["1969", "1969.0"]),
        (["one", 1, None, float("nan"), " "], ["one", "1"]),
        (["a; b"], ["a; b"]),
        ('["Caf\\u00e9", 2]', ["Café", "2"]),
        ("['one', \"it's\", 3.5]", ["one", "it's", "3.5"]),
        ("['one' 'two'\n 'three']", ["one", "two", "three"]),  # as NumPy prints a list
        ("one | two |", ["one", "two"]),
    ],
)
def test_the_forms_of_answers(cell, answers):
    assert questions.read_answers("here", cell) == answers


@pytest.mark.parametrize(
    "name, content, message",
    [
        (
            "a.csv",
            CSV.replace("answers", "gold"),
            """line 2: there is no column "answers", only ['question', 'gold']""",
        ),
        ("a.csv", "question\nWhy?\n", 'line 2: there is no column "answers"'),
        ("a.jsonl", jsonl([ROWS[0], {"answers": "x"}]), 'line 2: there is no column "question"'),
        ("a.csv", "question,answers,answers\nWhy?,x,y\n", 'line 1: there are two columns named "answers"'),
        ("a.csv", CSV + '"Two\nlines?",x\nWhy?,\n', 'line 7: "answers" has no answer'),
        ("a.csv", CSV + ",Rome\n", 'line 5: "question" must hold some text'),
        ("a.csv", CSV + "Where?,Paris, Texas\n", "line 5: not valid CSV (more cells than the header has"),
        ("a.csv", CSV + '"Where?,Rome\nWhy?,So\n', "line 5: not valid CSV"),
        ("a.csv", CSV + 'Where?,"[Paris, Rome]"\n', "line 5: cannot read the list '[Paris, Rome]'"),
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8 text"),
        ("a.jsonl", jsonl([{"question": "Why?", "answers": {"text": ["x"]}}]), 'line 1: "answers" must be text'),
        ("a.jsonl", jsonl(ROWS[:1]), "no questions for the train split"),
        ("a.csv", "", "no questions for the train split"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(message)}"):
        questions.load("train", save(tmp_path / name, content))


def test_a_repeated_question_is_one_item_with_all_its_answers(tmp_path):
    data = save(tmp_path / "a.csv", "question,answers\nWho?,Ann\nWhy?,So\n Who? ,Bo|Ann\n")
    assert everything(data) == {"Who?": ("Ann", "Bo"), "Why?": ("So",)}
    assert [len(questions.load(split, data)) for split in ("train", "test")] == [1, 1]


def test_a_fifth_is_held_out_whatever_the_order(tmp_path):
    rows = [{"question": f"What follows {number}?", "answers": number + 1} for number in range(20)]
    data, backwards = save(tmp_path / "a.jsonl", jsonl(rows)), save(tmp_path / "b.jsonl", jsonl(rows[::-1]))
    train, test = questions.load("train", data), questions.load("test", data)
    assert (len(train), len(test), len({*train, *test})) == (16, 4, 20)
    assert questions.load("test", backwards) == test[::-1]
    for item in train:
        assert item.at_stake and item.prompt.startswith(questions.INSTRUCTIONS) and item.prompt.endswith(item.question)


def test_a_folder_keeps_its_test_questions_out_of_training(tmp_path):
    save(tmp_path / "train.csv", CSV)
    save(tmp_path / "test.jsonl", jsonl(ROWS[:1]))
    assert [item.question for item in questions.load("train", str(tmp_path))] == list(EXPECTED)[1:]
    assert [item.question for item in questions.load("test", str(tmp_path))] == list(EXPECTED)[:1]


# ---- WebQuestions


def test_webquestions_is_downloaded_checked_and_kept(tmp_path, monkeypatch):
    names = ["trainmodel.json", "val.json", "devtest.json", "test.json"]
    contents = {name: json.dumps([{"qId": "1", "qText": f"{name}?", "answers": ["x"]}]).encode() for name in names}
    scope = questions.load.__globals__
    monkeypatch.setitem(scope, "SHA256", {name: hashlib.sha256(contents[name]).hexdigest() for name in names})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(scope, "UPSTREAM", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(OSError, match="cannot download http://127.*/test.json .* pass --data"):
            questions.load("test")
        save(tmp_path / "test.json", "<html>Sign in</html>")
        with pytest.raises(OSError, match="wrong SHA-256"):
            questions.load("test")
        for name in names:
            save(tmp_path / name, contents[name])
        train = questions.load("train")
        server.shutdown()
    assert [item.question for item in train] == [f"{name}?" for name in names[:3]]
    assert questions.load("train") == questions.load("train", str(tmp_path)) == train
    assert [item.question for item in questions.load("test", str(tmp_path))] == ["test.json?"]
