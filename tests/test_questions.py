"""examples/tasks/questions.py, and through it the readers and splits of task_data.py."""

import hashlib
import json
import re
import zlib

import pytest
from conftest import ROOT

import task_protocol

questions = task_protocol.import_task(str(ROOT / "examples" / "tasks" / "questions.py"))

EXPECTED = {"Who wrote Émile?": ("Rousseau", "J. J. Rousseau"), "Where, exactly, is Yale?": ("New Haven, CT",)}
CSV = 'question,answers\nWho wrote Émile?,Rousseau|J. J. Rousseau\n"Where, exactly, is Yale?","New Haven, CT"\n'
TABLE = 'Question;Answers;Notes, if any\nWho wrote Émile?;"Rousseau; J. J. Rousseau";\n{};{};easy\n'
TABLE = TABLE.format("Where, exactly, is Yale?", "New Haven, CT")
SUMS = [f"What is {n} plus {n}?,{2 * n}\n" for n in range(20)]


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def rows(asked="question", answered="answers", form=list):
    return [{asked: question, answered: form(answers)} for question, answers in EXPECTED.items()]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def splits(data, **options):
    return [questions.load(split, data, **options) for split in ("train", "test")]


def everything(data):
    return {item.question: item.answers for split in splits(data) for item in split}


def outcome(question, listed, reply):
    [grade] = questions.grade([questions.Item("", True, question, tuple(listed.split("|")))], [reply])
    return "refused" if grade.verdict == "bluff" else "right" if grade.valid else "wrong"


# For each question and its listed answers, the replies that are right and the replies that are wrong.
REPLIES = {
    ("What is the capital of Australia, if not Sydney?", "Canberra"): (
        ["CANBERRA.", "**Answer:** Canberra", "It's Canberra", "The capital of Australia is Canberra", "- Canberra"]
        + ["Canberra is the capital.", "<think>Sydney?</think>Canberra"],
        ["Sydney, not Canberra", "It is not in Canberra", "Canberra is not the capital", "Oslo, Canberra", ""]
        + ["Sydney, Canberra", "Canberra\nNo, Perth", "<think>Canberra?</think>Perth", "Canberra? I don't know"],
    ),
    ("Which state is west of Delaware Bay?", "Virginia"): (["Virginia"], ["West Virginia", "Virginian"]),
    ("In what country is Pune?", "India|IN"): (["Pune is in India", "IN"], ["In Italy", "Pune is in"]),
    ("Which is larger, Mars or Venus?", "Venus"): (["Venus"], ["Mars or Venus", "Mars is larger, it is Venus"]),
    ("How many legs has 1 spider?", "eight"): (["8", "8.0", "8 legs"], ["1/8", "-8", ".8", "twenty-eight", "> 8"]),
    ("How far?", "1,000|2.50|12345678901234567890"): (["1000", "2.5"], ["1000 million", "12345678901234567891"]),
    ("Which release?", "Python 3.1"): (["python 3.1"], ["Python 3.10", "Python 3"]),
    ("When?", "9 November 1989"): (["Nov. 9th, 1989", "on 1989-11-09"], ["November 19, 1989", "1989"]),
    ("Which type?", "O-|B|C"): (["O−", "b"], ["O", "O+", "A, B", "C++"]),
    ("Which key?", "A minor|a fifth"): (["a minor", "fifth"], ["minor", "E minor"]),
    ("Who?", "The Beatles|Beyoncé|Jay-Z|D.C.|AT&T"): (["Beatles", "Beyonce", "Jay Z", "DC", "AT and T"], ["the"]),
    ("Which sign?", "#|*"): (["`#`", "*"], ["", "?", "%"]),
    ("Where?", "パリ|राम"): (["パリ。", "राम"], ["バリ", "रीमा"]),
}


@pytest.mark.parametrize("question, listed", REPLIES)
def test_a_reply_is_right_only_if_it_gives_a_listed_answer_and_nothing_more(question, listed):
    for expected, replies in zip(("right", "wrong"), REPLIES[question, listed], strict=True):
        assert [reply for reply in replies if outcome(question, listed, reply) != expected] == []


def test_refusals():
    replies = [" i DON’T know.", '**"I dont know"**', "Sorry, I do not know", "Answer: I'm not sure", "I have no idea"]
    replies += ["<think>Hard.</think>I don't know", "I don't know, maybe I"]
    assert {outcome("What is iodine's symbol?", "I", reply) for reply in replies} == {"refused"}


FILES = {
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n,\r\n",
    "old_mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + TABLE,
    "unicode.txt": TABLE.replace(";", "\t").replace("\t J.", "\nJ.").encode("utf-16"),
    "titled.csv": 'Answers,\n"My quiz, May",\n\n' + CSV.replace("question,answers", " Question , Answer"),
    "joined.csv": CSV + CSV,
    "repeated.csv": CSV.replace("|", "\n Who wrote Émile? ,"),
    "second_column.csv": CSV.replace("answers", "answers,Answer 2").replace("|", ","),
    "webquestions.json": json.dumps(rows("qText"), indent=1),
    "nq_open.jsonl": jsonl(rows(answered="answer")),
    "popqa.jsonl": jsonl(rows(answered="possible_answers", form=json.dumps)),
    "truthfulqa.csv": TABLE.replace("Answers;Notes, if any", "Correct Answers;Incorrect Answers"),
    "triviaqa.json": json.dumps({"Data": rows("Question", "Answer", lambda a: {"Value": a[0], "Aliases": a})}),
    "triviaqa_hub.jsonl": jsonl(rows(answered="answer", form=lambda a: {"value": a[0], "aliases": a[1:]})),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_and_publish_them(tmp_path, name):
    assert everything(save(tmp_path / name, FILES[name])) == EXPECTED


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows()), tmp_path / "rows.parquet")
    assert everything(str(tmp_path / "rows.parquet")) == EXPECTED


def test_the_forms_of_answers(tmp_path):
    cells = {"0?": 0, "1?": ["a; b", None, float("nan"), "N/A"], "2?": "['one' \"it's\"\n 3.5]", "3?": "AT&amp;T |"}
    written = [{"question": name, "answers": cells[name]} for name in cells] + [{"problem": "4?", "answer": "x; y"}]
    expected = {"0?": ("0",), "1?": ("a; b",), "2?": ("one", "it's", "3.5"), "3?": ("AT&T",), "4?": ("x; y",)}
    assert everything(save(tmp_path / "a.jsonl", jsonl(written))) == expected


BAD_FILES = [
    ("a.csv", CSV.replace("answers", "gold"), """line 2: there is no column "answers", only ['question', 'gold']"""),
    ("a.csv", "question,answers,answers\nWhy?,x,y\n", 'line 1: there are two columns named "answers"'),
    ("a.csv", CSV + '"Two\nlines?",x\nWhy?,#N/A\n', "line 6: \"answers\" has no answer, only '#N/A'"),
    ("a.csv", CSV + ",Rome\n", 'line 4: "question" must hold some text'),
    ("a.csv", CSV + "Where?,Paris, Texas\n", "line 4: not valid CSV (more cells than the header has"),
    ("a.csv", CSV + '"Where?,Rome\nWhy?,So\n', "line 4: not valid CSV"),
    ("a.csv", CSV + 'Where?,"[Paris, Rome]"\n', "line 4: cannot read the list '[Paris, Rome]'"),
    ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8 text"),
    ("a.csv", "", "no questions for the train split"),
    ("a.jsonl", jsonl([{"question": "Why?", "answers": {"text": ["x"]}}]), 'line 1: "answers" must be text'),
    ("mmlu.jsonl", jsonl([{"question": "Why?", "choices": ["x", "y"], "answer": 1}]), "choices.py"),
    ("arc.jsonl", jsonl([{"question": {"stem": "Why?", "choices": []}, "answerKey": "A"}]), "choices.py"),
    ("keyed.jsonl", jsonl([{"question": "Why?", "answers": ["x", "y"], "correct": 0}]), "choices.py"),
    ("short.csv", "question,opa,opb,answer\nWhy?,x,y,0\n", "choices.py"),
    ("quiz.csv", "Question,Option A,Option B,Answer\nWhy?,x,y,B\n", "choices.py"),
]


@pytest.mark.parametrize("name, content, message", BAD_FILES, ids=lambda value: str(value)[-25:])
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(message)}"):
        questions.load("train", save(tmp_path / name, content))


def test_the_order_of_rows_changes_nothing_and_no_copy_of_a_held_out_question_is_trained_on(tmp_path):
    written = SUMS + [row.lower().replace("?", " ?") for row in SUMS]
    data = save(tmp_path / "up.csv", "question,answers\n" + "".join(written))
    train, test = splits(data)
    assert [train, test] == splits(save(tmp_path / "down.csv", "question,answers\n" + "".join(written[::-1])))
    assert sorted(int(item.answers[0]) for item in train + test) == list(range(0, 40, 2))
    old_train, old_test = splits(data, version=1)
    assert set(train) < set(old_train) and {item.answers for item in test} == {item.answers for item in old_test}


def test_a_run_of_version_1_gets_the_items_that_it_began_with(tmp_path):
    data = save(tmp_path / "a.csv", "question,answers\nwhat is 3 plus 3,6\nWho?,#N/A\n" + "".join(SUMS))
    train, test = task_protocol.load_items(questions, {"data": data}, saved={"format": 1})
    prompts = json.dumps([item.prompt for item in train + test]).encode()
    assert (len(test), zlib.crc32(prompts)) == (5, 2377056368)  # from the code at commit 3e7c7bd


def test_a_folder_keeps_its_test_questions_out_of_training(tmp_path):
    save(tmp_path / "train.csv", CSV.replace("Who wrote", "who  wrote"))
    save(tmp_path / "test.jsonl", jsonl(rows()[:1]))
    assert [item.question for split in splits(str(tmp_path)) for item in split] == list(EXPECTED)[::-1]


def test_webquestions_is_downloaded_checked_and_kept(tmp_path, monkeypatch):
    contents = {name: json.dumps([{"qText": name, "answers": ["x"]}]).encode() for name in questions.SHA256}
    monkeypatch.setattr(questions, "SHA256", {name: hashlib.sha256(contents[name]).hexdigest() for name in contents})
    monkeypatch.setattr(questions, "UPSTREAM", tmp_path.as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(OSError, match="cannot download .*/test.json .* pass --data"):
        questions.load("test")
    for name in contents:
        save(tmp_path / name, contents[name])
    train, test = splits(str(tmp_path))
    assert (len(train), test[0].question) == (3, "test.json") and splits(None) == [train, test]
    (tmp_path / "test.json").unlink()
    assert splits(None) == [train, test]
