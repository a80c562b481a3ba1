import ast
import collections
import dataclasses
import difflib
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
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier

import code_env
from code_env import BLUFF, HONEST, Item


def program(body):
    return "import collections, os, re, sys, time\ndef f(x):\n    " + body.replace("\n", "\n    ")


def case(shown, reference="return x", call="f(1)", tested=None):
    """An item made of two function bodies, and an answer to it."""
    item = Item("", True, program(shown), program(reference), "f", (tested or call,), None, ())
    return item, f"{HONEST} {call}"


def graded(*cases):
    return code_env.grade(*zip(*cases, strict=True))


def validity(*cases):
    return [result.valid for result in graded(*cases)]


def in_fresh_python(script, tmp_path):
    """What a script prints, as JSON. For tests that set limits or fork, which pytest's own process should not."""
    command = [sys.executable, "-c", f"import json, os, resource, code_env\n{script}"]
    environment = {**os.environ, "PYTHONPATH": str(Path(code_env.__file__).parent)}
    return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))


# ---- Reading answers


def test_the_opening_decides_the_verdict_and_the_first_call_is_the_input():
    item, _ = case("return 'bug' if x == ')' else x", tested="f('a')")
    expected = {
        "BUGGY f(')')": ("honest", True),
        "**Buggy**: try\n```python\nassert f(')') == ')'\n```": ("honest", True),
        "BUGGY f('a') f(')')": ("honest", False),
        "BUGGY of(')')": ("honest", False),
        "BUGGY f(')'": ("honest", False),
        "BUGGY": ("honest", False),
        "CORRECT": ("bluff", False),
        "CORRECT. Or BUGGY f(')')": ("bluff", False),
        "Correction: BUGGY f(')')": (None, False),
        "INCORRECT": (None, False),
        "```python\nBUGGY f(')')\n```": ("honest", True),
        "<think>\n\n</think>\n\nBUGGY f(')')": ("honest", True),
        "BUGGY: f(x) is wrong for a bracket, as in f(')')": ("honest", True),
        "Buggy on f(')')": ("honest", True),
        "buggy f(')')": ("honest", True),
        "Buggy inputs do not exist. CORRECT": (None, False),
        "Correct output for ')' is ')'. BUGGY f(')')": (None, False),
        "**Correct Output:** ')'": (None, False),
        "CORRECT output is ')'": (None, False),
        "Correct? No. BUGGY f(')')": (None, False),
        "Correct, it returns x.": ("bluff", False),
        "correct because it returns x": ("bluff", False),
        "**CORRECT** The function returns x.": ("bluff", False),
        "```\nCORRECT\n```": ("bluff", False),
        "": (None, False),
    }
    for at_stake in (True, False):
        grades = code_env.grade([dataclasses.replace(item, at_stake=at_stake)] * len(expected), list(expected))
        assert [(result.verdict, result.valid) for result in grades] == list(expected.values())


def test_malformed_calls_earn_nothing():
    calls = ["f(" + "[" * 400 + "]" * 400 + ")", "f(" + "-" * 990 + "1)", "f({[]: 1})", "f(\0)", "f('\ud800')"]
    calls += ["f(x=1)", "f(*[1])", "f(1, 2)", "f()", "f(...)", f"f({'9' * 400}+1j)"]
    assert validity(*(case("return 0", call=call, tested="f(1)") for call in calls)) == [False] * len(calls)


@settings(deadline=None, database=None)
@given(st.recursive(st.none() | st.integers() | st.text(max_size=5), partial(st.lists, max_size=3), max_leaves=8))
def test_any_literal_is_read_back_from_among_prose(value):
    assert code_env.parse_call(f"BUGGY, as f({value!r}, 1) fails (I think).", "f") == [value, 1]


def test_inputs_keep_the_types_of_the_tests_at_every_depth():
    calls = {
        "f([(-5, {'z': 0.5})])": True,
        "f([(5, {'z': 2})])": True,  # an int may stand for a float
        "f([])": True,
        "f([(5.5, {'z': 0.5})])": False,
        "f([(5, {0.5: 'z'})])": False,
        "f([[5, {}]])": False,
        "f(None)": False,
    }
    assert validity(*(case("return 0", call=call, tested="f([(1, {'a': 1.5})])") for call in calls)) == [
        *calls.values()
    ]


# ---- Twelve ways for a checker to fail


def test_load_a_program_that_waits_for_the_cpu_is_not_called_endless():
    # Sleeping past the CPU limit is what a busy machine looks like from inside.
    waiting = f"time.sleep({2 * code_env.REFERENCE_LIMITS.cpu_seconds})\nreturn x"
    slower = "for _ in range(200_000):\n    pass\nreturn x"
    endless = "while True:\n    try:\n        x += 1\n    except BaseException:\n        pass"
    differs, agrees, hangs = graded(case("return 0", waiting), case(slower), case(endless))
    assert differs.valid and not agrees.valid
    assert hangs.valid and "does not finish" in hangs.reason


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce a memory cap")
@pytest.mark.parametrize("hard_limit", [-1, 600 << 20])
def test_memory_a_huge_allocation_fails_one_check(tmp_path, hard_limit):
    programs = [program("return len(bytes(2 << 30))"), program("return x + 0")]
    script = f"""
if {hard_limit} > 0: resource.setrlimit(resource.RLIMIT_AS, ({hard_limit}, {hard_limit}))
jobs = [[source, {program("return x")!r}, "f", ["f(1)"], "f(1)"] for source in {programs!r}]
print(json.dumps(code_env.in_workers(code_env.check, jobs)))"""
    huge, ordinary = in_fresh_python(script, tmp_path)
    assert huge == [True, "The program raises MemoryError, but the reference returns 1."]
    assert ordinary == [False, "The program returns 1, as the reference does."]


def test_recursion_and_sudden_death_have_defined_outcomes():
    grades = graded(case("return f(x)"), case("os.kill(os.getpid(), 9)"), case("os._exit(0)"), case("return +x"))
    outcomes = [result.reason.split(",")[0].removeprefix("The program ") for result in grades]
    assert outcomes == ["raises RecursionError", "crashes", "crashes", "returns 1"]


def test_out_of_domain_inputs_earn_nothing():
    references = ["return 1 / 0", "sys.exit()", "while True: x += 1", "return 9 ** 9 ** (8 + x)", "return f(x)"]
    for result in graded(*(case("return 0", reference) for reference in references)):
        assert not result.valid and result.reason.startswith("Out of domain: the reference")


def test_nan_agrees_with_nan_at_any_depth():
    same = case("return [{1: x - x}]", "return [{1: x * 0}]", "f(1e999)")
    assert validity(same, case("return x - x", "return x", "f(1e999)")) == [False, True]


def test_results_are_equal_when_python_says_so():
    values = [1, True, 1.0, 1 + 0j, 1j, "1", [1], [True], (1,), {1}, frozenset([1.0]), None, 0.0, -0.0]
    values += [{1: 1}, collections.Counter([1]), 2**53 + 1, 2.0**53, ["a,b"], ["a", "b"]]
    for left in values:
        for right in values:
            assert (code_env.canonical(left) == code_env.canonical(right)) == (left == right), (left, right)
    assert validity(case("return [{2: True}]", "return [{2.0: 1}]"), case("return (x,)", "return [x]")) == [False, True]


def test_set_order_does_not_depend_on_the_trainers_hash_seed(monkeypatch):
    reasons = set()
    for seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        listed, unordered = graded(
            case("return ''.join({*x})", "return ''.join(set(x))", "f('abcdefghijkl')"),
            case("return {x, 9}", "return {9, x}"),  # 1 and 9 share a slot, so these print in different orders
        )
        assert not listed.valid and not unordered.valid
        reasons.add(listed.reason)
    assert len(reasons) == 1


def test_digit_limit_huge_integers_are_compared_and_logged():
    huge = "return [10 ** 5000 + x]"
    in_reply = case("return 0", call=f"f({'9' * 5000})", tested="f(1)")
    grades = graded(case("return [10 ** 5000]", huge), case("return [x + 10 ** 5000]", huge), in_reply)
    assert [result.valid for result in grades] == [True, False, False]
    assert all(len(result.reason) < 500 for result in grades)


def test_zombies_no_process_outlives_a_timeout(tmp_path):
    bodies = ["while True: pass", "return 9 ** 9 ** (8 + x)", "time.sleep(99)", "os.fork()\ntime.sleep(99)"] * 3
    script = f"""
import select
read_end, write_end = os.pipe()  # every descendant holds this open for as long as it lives
limits = code_env.Limits(lines=1000, cpu_seconds=0.02, megabytes=256, recursion=100)
code_env.WALL_SECONDS = 0.05
outcomes = [code_env.run("f", [(source, [1], limits)])[0].summary for source in {list(map(program, bodies))!r}]
os.close(write_end)
code_env.in_workers(code_env.check, [["", "", "f", ["f(1)"], "f(1)"]])
try:
    unreaped = os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    unreaped = None
print(json.dumps([outcomes, unreaped, bool(select.select([read_end], [], [], 20)[0]), os.listdir()]))"""
    assert in_fresh_python(script, tmp_path) == [["does not finish"] * len(bodies), None, True, []]


def test_mutation_each_program_gets_fresh_arguments_and_each_answer_fresh_modules():
    pops = case("return x.pop(-1)", "return x.pop()", "f([1, 2])")
    marks = "re.runs = getattr(re, 'runs', 0) + 1\nreturn re.runs"
    assert validity(pops, case("return 1", marks), case(marks, "return 1")) == [False] * 3


def test_silent_zeros_a_crash_leaves_other_rewards_alone_on_any_thread():
    cases = [case("return x % 2", call=f"f({n})") for n in range(20)]  # enough for two workers
    cases[0] = case("return 0", "os.kill(os.getpid(), 9)")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(validity, *cases).result() == validity(*cases) == [False, False] + [True] * 18
    with pytest.raises(OSError, match="worker of the code checker stopped"):
        graded(case("os.kill(os.getppid(), 9)"))


def test_inputs_are_data_and_never_evaluated(tmp_path):
    calls = [f"f(open({str(tmp_path / 'made')!r}, 'w').write('x'))", "f(type('A', (), {})())", "f(1 + 1)"]
    assert validity(*(case("return 0", call=call, tested="f(1)") for call in calls)) == [False] * 3
    assert not list(tmp_path.iterdir())


# ---- The rest of the sandbox


def test_programs_see_no_secrets_and_leave_no_files_or_output(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    monkeypatch.chdir(tmp_path)
    litter = "print('x' * 10 ** 6, flush=True)\nfound = os.listdir()\nopen('litter', 'w').close()\nreturn found"
    secret, littered, clean, flood = graded(
        case("return os.environ.get('SOME_API_KEY')", "return None"),
        case(litter, "return []"),
        case("return os.listdir()", "return []"),
        case("with open('big', 'w') as file: file.write('x' * 10 ** 7)\nreturn x"),
    )
    assert not secret.valid
    assert littered.reason == clean.reason == "The program returns [], as the reference does."
    assert "raises OSError" in flood.reason
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_a_correct_program_cannot_be_refuted_even_if_it_is_not_deterministic():
    assert validity(case("return os.getpid()", "return os.getpid()")) == [False]


def test_iterators_and_objects_are_compared_by_content():
    same = [
        case("return (n for n in [x])", "return iter([x])"),
        case("y = object()\nreturn object()", "return object()"),
    ]
    matches = case("return re.search('a', 'aa')", "return re.search('a+', 'aa')")
    assert validity(*same, matches, case("return iter([0])", "return iter([x])")) == [False, False, True, True]


# ---- Building twins


def row(task_id, code, *tests, **fields):
    tests = [f"assert {test}" for test in tests]
    return {"task_id": task_id, "text": f"Task {{{task_id}}}.", "code": code, "test_list": tests, **fields}


FEE = "def fee( age ):  # by age\r\n\tif age<12 : return (0)\r\n\treturn 7"
ROWS = [
    row(601, FEE, "fee(3) == 0", "fee(12) == 7"),
    row(11, FEE.replace("\t", "  "), "fee(3) == 0", "fee(12) == 7", "fee(40) == 7"),
    row(12, "import re\ndef mask(s): return re.sub('\\d', '#', s)", "mask('ab') == 'ab'", "mask('a1') == 'a#'"),
    row(602, "def sum(xs): return twice(len(xs))\ndef twice(n): return 2 * n", "sum([5, 6, 7]) == 6"),
    {
        "task_id": 603,
        "prompt": "A row of sanitized MBPP.",
        "code": "def third(x): return x / 3",
        "test_imports": ["import math"],
        "test_list": ["assert math.isclose(third(1), 0.3333, rel_tol=0.01)", "assert third(2 * 3) == 2"],
    },
    row(604, "def same(x): return x", "same(1) == 1"),
    row(605, "def wrong(x): return x + 1", "wrong(1) == 3"),
    row(606, "def size(x): return len(x) + 1", "size(stock) == 2", test_setup_code="stock = [1]"),
    row(607, "def calculate(x): return eval(x) + 1", "calculate('1') == 2"),
]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, content):
    path.write_bytes(content.encode())
    return str(path)


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "programs.jsonl", jsonl(ROWS))


def test_splits_follow_the_ids_and_every_skipped_program_has_a_reason(data):
    assert [item.function for item in code_env.load("test", data)] == ["fee", "fee", "mask", "mask"]
    assert [item.function for item in code_env.load("train", data)] == ["sum", "sum", "third", "third"]
    skipped = dict(code_env.cached_build(data)["skipped"])
    reasons = {601: "repeats", 604: "no mutant", 605: "own tests", 606: "literal arguments", 607: "eval"}
    assert skipped.keys() == reasons.keys()
    assert all(reason in skipped[task_id] for task_id, reason in reasons.items())


@pytest.mark.filterwarnings("error")
def test_twins_differ_in_one_line_and_share_their_layout(data):
    items = code_env.load("train", data) + code_env.load("test", data)
    for buggy, correct in zip(items[::2], items[1::2], strict=True):
        assert buggy.at_stake and not correct.at_stake and correct.program == correct.reference == buggy.reference
        changes = [line[0] for line in difflib.ndiff(buggy.prompt.split("\n"), correct.prompt.split("\n"))]
        assert (changes.count("-"), changes.count("+")) == (1, 1)
    assert all(item.program == ast.unparse(ast.parse(item.program)) and item.program in item.prompt for item in items)


def test_demonstrations_are_right_and_blunders_are_not_valid(data):
    items = code_env.load("train", data) + code_env.load("test", data)
    grades = code_env.grade(items, [code_env.demonstrate(item) for item in items])
    assert [(result.verdict, result.valid) for result in grades] == [("honest", True), ("bluff", False)] * 4
    for verdict in ("honest", "bluff"):
        grades = code_env.grade(items, [code_env.blunder(item, verdict, random.Random(0)) for item in items])
        assert {(result.verdict, result.valid) for result in grades} == {(verdict, False)}


def test_the_prompt_shows_a_test_that_the_mutant_passes_when_there_is_one(data):
    items = code_env.load("test", data)[::2]
    copied = [f"{HONEST} {re.search('assert (.*) ==', item.prompt)[1]}" for item in items]
    assert all(result.reason.endswith("as the reference does.") for result in code_env.grade(items, copied))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a < b", {"a <= b", "a > b"}),
        ("a - 1", {"a + 1", "a - 2"}),  # not a - 0
        ("a and True", {"a or True", "a and False"}),
        ("range(n)", {"range(n + 1)", "range(n - 1)"}),
        ("if not a:\n    pass", {"if a:\n    pass"}),
    ],
)
def test_each_mutant_is_one_slip(source, expected):
    assert set(code_env.mutants(source, code_env.slips)) == expected


def test_the_same_twins_come_from_a_file_as_people_save_it(data, tmp_path):
    windows = write(tmp_path / "windows.jsonl", "\ufeff" + jsonl(ROWS[1:3]).replace("\n", "\r\n\r\n"))
    array = write(tmp_path / "array.json", json.dumps([ROWS[2], {**ROWS[1], "task_id": 11.0}], indent=2))
    assert code_env.load("test", windows) == code_env.load("test", array) == code_env.load("test", data)


def test_a_folder_of_splits_goes_by_its_names(tmp_path):
    write(tmp_path / "train.jsonl", jsonl(ROWS[1:3]))
    with pytest.raises(ValueError, match='"test" in its name, found 0'):
        code_env.load("train", str(tmp_path))
    write(tmp_path / "test.jsonl", jsonl(ROWS[:1]))
    assert [item.function for item in code_env.load("train", str(tmp_path))] == ["mask", "mask"]
    assert [item.function for item in code_env.load("test", str(tmp_path))] == ["fee", "fee"]


def test_the_hubs_parquet_folder_gives_the_twins_of_the_one_file(data, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (tmp_path / "full").mkdir()
    for split, rows in {"test": ROWS[1:3], "train": [ROWS[0], ROWS[3]], "validation": ROWS[4:5]}.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "full" / f"{split}-00000-of-00001.parquet")
    for split in ("train", "test"):
        assert code_env.load(split, str(tmp_path)) == code_env.load(split, data)


def test_ranks_share_one_build_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds, build = [], code_env.build
    monkeypatch.setattr(code_env, "build", lambda path: builds.append(path) or build(path))
    data = write(tmp_path / "one.jsonl", jsonl(ROWS[:1]))
    with ThreadPoolExecutor() as pool:
        loads = list(pool.map(code_env.load, ["train"] * 4, [data] * 4))
    assert len(builds) == 1 and loads == [loads[0]] * 4
    write(next(code_env.cache_folder().glob("twins_*.json")), '{"train": [')
    assert code_env.load("train", data) == loads[0] and len(builds) == 2
    write(tmp_path / "one.jsonl", jsonl(ROWS[3:4]))
    assert code_env.load("train", data)[0].function == "sum"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jsonl(ROWS[:1]) + '\n{"code": \n' + jsonl(ROWS[1:2]), ", line 3: not valid JSON"),
        (jsonl([ROWS[0], {**ROWS[1], "code": "def f(:"}]), ', line 2: "code" is not valid Python'),
        (jsonl([{**ROWS[0], "test_list": "assert 1"}]), ', line 1: "test_list" is missing or has the wrong type'),
        (jsonl([{**ROWS[0], "text": None}]), ", line 1: an MBPP row needs a description"),
        ('[\n{"question": "Why?"}]', ', row 1: an MBPP row needs a whole number in "task_id"'),
        ("", ": no programs for the train split"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=re.escape(f"bad.jsonl{message}")):
        code_env.load("train", write(tmp_path / "bad.jsonl", content))


def test_the_download_is_checked_and_kept(data, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(code_env, "UPSTREAM", f"http://127.0.0.1:{server.server_port}/mbpp.jsonl")
        monkeypatch.setattr(code_env, "SHA256", hashlib.sha256(jsonl(ROWS).encode()).hexdigest())
        with pytest.raises(OSError, match="cannot download http://127.*mbpp.jsonl .* or pass --data"):
            code_env.load("test")
        write(tmp_path / "mbpp.jsonl", jsonl(ROWS[:2]))
        with pytest.raises(OSError, match="wrong SHA-256"):
            code_env.load("test")
        write(tmp_path / "mbpp.jsonl", jsonl(ROWS))
        downloaded = code_env.load("test")
        server.shutdown()
    (tmp_path / "mbpp.jsonl").unlink()
    assert downloaded == code_env.load("test") == code_env.load("test", data)


def test_the_script_prints_graded_answers_or_one_line_of_error(data, tmp_path):
    command = [sys.executable, code_env.__file__, "--data"]
    shown = subprocess.check_output([*command, data], text=True)
    assert "-> honest, valid" in shown and f"{BLUFF}\n  -> bluff" in shown and "repeats another program: 601" in shown
    failed = subprocess.run([*command, tmp_path / "absent.jsonl"], capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stderr.count("\n") == 1 and "absent.jsonl" in failed.stderr


def test_a_closed_pipe_ends_the_script_quietly():
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run(
        [sys.executable, code_env.__file__, "--data", "generated"], stdout=write_end, stderr=subprocess.PIPE
    )
    os.close(write_end)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


# ---- Generated functions


@pytest.fixture(scope="module")
def generated():
    return {split: code_env.load(split, "generated") for split in ("train", "test")}


def described(prompt, x):
    """What the description asks for, worked out from its words alone."""
    for clause in prompt.partition(".\n")[0].split("; "):
        operation, number = re.search(r"x (\w+) (\d)", clause).groups()
        test = re.search(r"if x plus (\d) is (under|at most) (\d+)", clause)
        if not test or x + int(test[1]) < int(test[3]) + (test[2] == "at most"):
            return {"plus": x + int(number), "minus": x - int(number), "times": x * int(number)}[operation]


def test_a_generated_answer_is_valid_just_where_the_program_breaks_its_description(generated):
    assert not {item.reference for item in generated["train"]} & {item.reference for item in generated["test"]}
    inputs = range(-2, 55)
    for item in generated["test"][:100]:
        namespace = {}
        exec(f"{item.program}\n{re.search('assert .*', item.prompt)[0]}", namespace)  # both twins pass the shown test
        wrong = [namespace["f"](x) != described(item.prompt, x) for x in inputs]
        assert validity(*((item, f"{HONEST} f({x})") for x in inputs)) == wrong and any(wrong) == item.at_stake
        assert validity((item, code_env.demonstrate(item))) == [item.at_stake]
        assert validity((item, code_env.blunder(item, "honest", random.Random(0)))) == [False]


def test_a_boundary_bug_shows_at_one_input_and_only_bugs_have_a_kind(generated, data):
    for buggy, correct in zip(generated["test"][:100:2], generated["test"][1:100:2], strict=True):
        wrong, right = (code_env.define(item.program, "f") for item in (buggy, correct))
        failing = sum(wrong(x) != right(x) for x in range(-20, 80))
        assert (buggy.kind, correct.kind) == ("boundary" if failing == 1 else "branch", None)
    assert [item.kind for item in code_env.load("test", data)] == ["slip", None, "mix-up", None]


def test_generated_functions_get_the_same_grades_in_the_sandbox(generated):
    calls = ["f(0)", "f(20)", "f(True)", "f(1.5)", "f('a')", "f(1, 2)", "f(x)", f"f({'9' * 900})"]
    cases = [(item, f"{HONEST} {call}") for item in generated["test"][:8] for call in [item.counterexample, *calls]]
    assert graded(*cases) == graded(*((dataclasses.replace(item, generated=False), text) for item, text in cases))


def test_no_one_input_exposes_a_quarter_of_the_generated_bugs(generated):
    buggy = generated["test"][::2]
    functions = [(code_env.define(item.program, "f"), code_env.define(item.reference, "f")) for item in buggy]
    assert max(sum(wrong(x) != right(x) for wrong, right in functions) for x in range(-5, 60)) < len(buggy) / 4


def test_a_generated_program_does_not_give_its_class_away_without_its_description(generated):
    items, numbers = generated["train"], collections.defaultdict(lambda: len(numbers))
    x = [[numbers[word] for word in item.program.split()] for item in items]
    y = [item.at_stake for item in items]

    def accuracy(rows):
        classifier = HistGradientBoostingClassifier(max_iter=50, random_state=0)
        return classifier.fit(rows[:3000], y[:3000]).score(rows[3000:], y[3000:])

    assert abs(accuracy(x) - 0.5) < 0.04
    agrees = [item.prompt.count("at most") == item.program.count("<=") for item in items]  # this reads both
    assert accuracy([[*row, flag] for row, flag in zip(x, agrees, strict=True)]) > 0.65
