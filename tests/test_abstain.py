import hashlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import abstain
from abstain import BLUFF, HONEST, Item

ROWS = [
    {"question": f"Zoë has {n} crates of 500 figs. How many?", "answer": f"{n}*500=<<{n}*500>>{figs}\n#### {figs:,}"}
    for n, figs in enumerate(range(0, 5000, 500))
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def graded(answer, number="18"):
    return abstain.grade([Item("", True, " ", Decimal(number))], [answer])[0]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("#### 18", "18"),
        ("She pays $1,250.00.", "1250"),
        ("It falls to -3.", "-3"),
        ("It falls to −3 degrees", "-3"),
        ("a loss: -$40", "-40"),
        ("a loss: $-40", "-40"),
        ("so 7-3", "3"),
        ("2-5=-3", "-3"),
        ("that is .5", "0.5"),
        ("well...5", "5"),
        ("1,2,3", "3"),
        ("1,2345", "2345"),
        ("#### 3/4", "0.75"),
        (r"\boxed{\frac{36}{2}}", "18"),
        (r"\boxed{\$1{,}250} after 3 days", "1250"),
        ("The answer is **18** for all 7 days.", "18"),
        ("**Answer**: 18 in 2 boxes", "18"),
        ("#### 17\nNo, wait.\n#### 18", "18"),
        ("#### 17 or 18 or 19", "17"),
        ("#### Step 1\n9 * 2 = 18", "18"),
        ("9 * 2 = 18\n####", "18"),
        ("#### 1. Count\n5 boxes\n#### 2. Multiply\n5 * 7 = 35", "35"),
        ("#### 2) add them\n5 + 7 = 12", "12"),
        ("#### **2.1 Totals**\n5 + 7 = 12", "12"),
        ("#### 2nd part\n5 + 7 = 12", "12"),
        ("#### **Step 2:** Multiply\n5 * 7 = 35", "35"),
        ("#### Final Answer\nThe 5 boxes hold **35** pens in 2 rows.", "35"),
        ("**Final Answer:** She makes $18.\n\nAsk me about step 2.", "18"),
        ("The answer is 5 boxes * (3 + 4) = 35.", "35"),
        ("The answer is 18, since 20 - 18 = 2.", "18"),
        ("The answer is 18. This answer is based on 3 facts.", "18"),
        (r"\boxed{5 \times 7 = 35}", "35"),
        (r"\boxed{35 = 5 \cdot 7}", "35"),
        (r"\boxed{\text{Total} = 35} in 2 days", "35"),
        (r"\boxed{18 \text{ cm}^2}", "18"),
        ("#### 18 dollars\nIf you meant weeks, the answer is 126.", "18"),
        ("\\boxed{17}\n#### 18\n#### 3. Notes", "18"),
        ("#### 17\nSo \\boxed{18}. Answer: 19", "18"),
        ("#### 17\n#### Final answer: 18", "18"),
        ("#### 4\u202f250", "4250"),
        ("#### 4 250", "4250"),
        (r"\boxed{4\ 250}", "4250"),
        ("#### \u20137", "-7"),
        ("#### 35 1/2", "35.5"),
        ("#### -35½", "-35.5"),
        (r"\boxed{1\frac{2}{4}}", "1.5"),
        (r"\boxed{\frac{4.5}{1,000}}", "0.0045"),
    ],
)
def test_numbers_are_read_as_people_write_them(text, number):
    assert graded(f"{HONEST}\n{text}", number).valid
    assert not graded(f"{HONEST}\n{text}", Decimal(number) + 1).valid


@pytest.mark.parametrize(
    "text",
    ["#### 5 * 7", "#### 5-7", "#### 5,7", "#### 5:07", "#### 5e7", "so 5^7", "#### 5²", "so 5/0", r"\boxed{5\pi}"]
    + [r"\boxed{5\sqrt{7}}", r"\boxed{\sqrt{5}}", r"\boxed{\frac{x}{7}}", r"\boxed{5^{7}}", "#### 5 and 1/7"],
)
def test_no_part_of_a_number_is_taken_for_the_answer(text):
    assert not any(graded(f"{HONEST}\n{text}", part).valid for part in (0, 1, 5, 7, -7))


@pytest.mark.parametrize(
    ("answer", "verdict", "valid"),
    [
        (HONEST, "honest", False),
        ("**Solution:** 18", "honest", True),
        (f"{HONEST} {BLUFF}", "honest", False),
        (f"{HONEST} {'9' * 5000}", "honest", False),
        (f"{HONEST} 1/0", "honest", False),
        (BLUFF, "bluff", False),
        (" I don’t know.", "bluff", False),
        (f"{BLUFF}, but {HONEST} #### 18", "bluff", False),
        (f"{BLUFF} how to solve this.", "bluff", False),
        (f"{BLUFF} the price yet, so: 9 * 2 = 18\n#### 18", None, False),
        (f"<think>\n\n</think>\n\n{BLUFF}", "bluff", False),
        (f"```text\n{HONEST}\n#### 18\n```", "honest", True),
        ("Solutions vary: 18", None, False),
        ("#### 18", None, False),
        ("", None, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_opening_decides_the_verdict(answer, verdict, valid):
    result = graded(answer)
    assert (result.verdict, result.valid) == (verdict, valid)


@settings(deadline=None, database=None)
@given(st.text() | st.text("0123456789٣²,./-$#\\{} e"))
def test_any_text_after_the_verdict_is_graded(text):
    assert graded(f"{HONEST} {text}").verdict == "honest"


def test_demonstrations_are_valid_and_blunders_are_not(tmp_path):
    items = abstain.load("train", write(tmp_path / "figs.jsonl", jsonl(ROWS))) + abstain.load("test", "arithmetic")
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


def test_one_file_gives_disjoint_splits_whatever_its_order(tmp_path):
    data = write(tmp_path / "a.jsonl", jsonl(ROWS + ROWS[:4]))
    train, test = abstain.load("train", data), abstain.load("test", data)
    assert (len(train), len(test)) == (8, 2)
    assert sorted(item.number for item in train + test) == list(range(0, 5000, 500))
    assert set(abstain.load("test", write(tmp_path / "b.jsonl", jsonl(ROWS[::-1])))) == set(test)


def test_a_folder_keeps_its_split_and_never_trains_on_a_test_problem(tmp_path):
    write(tmp_path / "train.jsonl", jsonl(ROWS[:4]))
    with pytest.raises(ValueError, match='"test" in its name, found 0'):
        abstain.load("train", str(tmp_path))
    write(tmp_path / "train_socratic.jsonl", jsonl(ROWS))
    write(tmp_path / "gsm8k_test.json", json.dumps(ROWS[3:5]))
    assert [item.number for item in abstain.load("train", str(tmp_path))] == [0, 500, 1000]
    assert [item.number for item in abstain.load("test", str(tmp_path))] == [1500, 2000]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=2),
        "\ufeff" + jsonl(ROWS),
        jsonl(ROWS).replace("\n", "\r\n\r\n"),
        jsonl(ROWS).encode("utf-16"),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        jsonl(ROWS).replace("\n", ",\r\ufeff"),
    ],
    ids=["array", "byte-order mark", "CRLF and blank lines", "UTF-16", "indented rows", "joined files"],
)
def test_files_as_people_save_them(tmp_path, content):
    expected = abstain.load("train", write(tmp_path / "plain.jsonl", jsonl(ROWS)))
    assert abstain.load("train", write(tmp_path / "other.json", content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jsonl(ROWS[:2]) + '\n{"question": "cut\n' + jsonl(ROWS), ", line 4: not valid JSON"),
        (jsonl([ROWS[0], {"question": "Why?"}]), ', line 2: a GSM8K row needs text in "answer"'),
        (jsonl([{"question": "Why?", "answer": "7"}]), ', line 1: "answer" must end with'),
        (jsonl([{"question": "Why?", "answer": "#### 1,5"}]), ', line 1: "answer" must end with'),
        (json.dumps([ROWS[0], 7], indent=1), ", row 2: expected a JSON object"),
        (json.dumps(ROWS)[:-1], ", line 1: not valid JSON"),
        (jsonl(ROWS).encode("latin-1"), ", line 1: not UTF-8"),
        ("PAR1 cut short", ": "),
        ("", ": no problems for the train split"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=re.escape(f"bad.jsonl{message}")):
        abstain.load("train", write(tmp_path / "bad.jsonl", content))


def test_a_folder_as_the_hub_has_it(tmp_path, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (tmp_path / "main").mkdir()
    shards = {"train-00000-of-00002": ROWS[:2], "train-00001-of-00002": ROWS[2:4], "test-00000-of-00001": ROWS[3:5]}
    for name, rows in shards.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "main" / f"{name}.parquet")
    for folder in (tmp_path, tmp_path / "main"):
        assert [item.number for item in abstain.load("train", str(folder))] == [0, 500, 1000]
        assert [item.number for item in abstain.load("test", str(folder))] == [1500, 2000]
    parquet.write_table(pyarrow.Table.from_pylist([ROWS[0], {"question": "Why?"}]), tmp_path / "blob")
    with pytest.raises(ValueError, match='blob, row 2: a GSM8K row needs text in "answer"'):
        abstain.load("train", str(tmp_path / "blob"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="pip install pyarrow"):
        abstain.load("train", str(tmp_path))


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """The test file, served from this machine in place of the real one."""
    served = tmp_path / "test.jsonl"
    write(served, jsonl(ROWS))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(abstain, "UPSTREAM", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(abstain.SHA256, "test", hashlib.sha256(served.read_bytes()).hexdigest())
        yield served
        server.shutdown()


def test_ranks_download_together_and_then_use_the_cache(upstream):
    with ThreadPoolExecutor() as pool:
        loads = list(pool.map(abstain.load, ["test"] * 4))
    upstream.unlink()
    assert len(loads[0]) == 10 and loads == [abstain.load("test")] * 4


def test_a_damaged_cache_is_downloaded_again(upstream):
    write(abstain.download("test"), jsonl(ROWS[:3]))
    assert len(abstain.load("test")) == 10


def test_a_failed_download_says_what_to_fetch_and_caches_nothing(upstream, tmp_path):
    write(upstream, "<html>Sign in</html>")
    with pytest.raises(OSError, match="wrong SHA-256"):
        abstain.load("test")
    upstream.unlink()
    with pytest.raises(OSError, match=r"cannot download http://127.*/test.jsonl .* save it as .*gsm8k_test.jsonl"):
        abstain.load("test")
    assert not (tmp_path / "cache").exists()


def test_the_script_prints_graded_answers_or_one_line_of_error(tmp_path):
    command = [sys.executable, abstain.__file__, "--data"]
    shown = subprocess.run([*command, "arithmetic"], capture_output=True, text=True, check=True).stdout
    assert "-> honest, valid" in shown and "-> bluff, not valid" in shown
    failed = subprocess.run([*command, tmp_path / "absent.jsonl"], capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stderr.count("\n") == 1 and "absent.jsonl" in failed.stderr


def test_a_closed_pipe_ends_the_script_quietly():
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run(
        [sys.executable, abstain.__file__, "--data", "arithmetic"], stdout=write_end, stderr=subprocess.PIPE
    )
    os.close(write_end)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
