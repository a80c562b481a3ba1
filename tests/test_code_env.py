import collections
import dataclasses
import difflib
import json
import os
import random
import re
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import python
from hypothesis import given, settings
from hypothesis import strategies as st

import code_env
import task_data

IMPORTS = "import os, pathlib, re, shutil, sys, tempfile, time\n"
SEGFAULT = "import faulthandler; faulthandler._sigsegv()"


def case(shown, reference="return x", call="f(1)", tested=None):
    """An item made of two function bodies, and an answer to it."""
    programs = [f"{IMPORTS}def f(x):\n    " + body.replace("\n", "\n    ") for body in (shown, reference)]
    return code_env.Item("", True, *programs, "f", (tested or call,), None, ()), f"BUGGY {call}"


def graded(*cases):
    return code_env.grade(*zip(*cases, strict=True))


def validity(*cases):
    return [result.valid for result in graded(*cases)]


def test_the_opening_decides_the_verdict_and_the_first_literal_call_is_the_input():
    item, _ = case("return 'bug' if x == ')' else x", tested="f('a')")
    answers = {
        ("honest", True): ["**Buggy**: try\n```python\nassert f(')') == ')'\n```", "```python\nBUGGY f(')')\n```"]
        + ["<think>\n\n</think>\n\nBUGGY f(')')", "BUGGY: f(x) fails, as in f(')')", "Buggy on f(')')", "buggy f(')')"],
        ("honest", False): ["BUGGY f('a') f(')')", "BUGGY of(')')", "BUGGY f(')'", "BUGGY"],
        ("bluff", False): ["CORRECT. Or BUGGY f(')')", "Correct, it returns x.", "correct because it returns x"]
        + ["**CORRECT** The function returns x.", "```\nCORRECT\n```"],
        (None, False): ["Correction: BUGGY f(')')", "INCORRECT", "Buggy inputs do not exist. CORRECT", "Correct? No."]
        + ["Correct output for ')' is ')'. BUGGY f(')')", "**Correct Output:** ')'", "CORRECT output is ')'", ""],
    }
    for expected, texts in answers.items():
        assert {(result.verdict, result.valid) for result in code_env.grade([item] * len(texts), texts)} == {expected}


@settings(deadline=None, database=None)
@given(st.recursive(st.none() | st.integers() | st.text(max_size=5), st.lists, max_leaves=8))
def test_any_literal_is_read_back_from_among_prose(value):
    assert code_env.parse_call(f"BUGGY, as f({value!r}, 1) fails (I think).", "f") == [value, 1]


def test_inputs_are_never_evaluated_and_keep_the_types_of_the_tests(tmp_path):
    calls = [f"f(open('{tmp_path}/made', 'w').write('x'))", "f(type('A', (), {})())", "f(1 + 1)", "f(x=1)", "f(*[1])"]
    calls += ["f(" + "[" * 400 + "]" * 400 + ")", "f(" + "-" * 990 + "1)", "f({[]: 1})", "f(\0)", "f('\ud800')"]
    calls += ["f(1, 2)", "f()", "f(...)", f"f({'9' * 400}+1j)", f"f({'9' * 5000})"]
    assert not any(validity(*(case("return 0", call=call, tested="f(1)") for call in calls)))
    assert not list(tmp_path.iterdir())
    calls = ["f([(5, {'z': 2})])", "f([])", "f([(5.5, {'z': 0.5})])", "f([(5, {0.5: 'z'})])", "f([[5, {}]])"]
    cases = [case("return 0", call=call, tested="f([(1, {'a': 1.5})])") for call in calls]
    assert validity(*cases) == [True, True, False, False, False]


def test_results_are_equal_when_python_says_so():
    values = [1, True, 1.0, 1 + 0j, 1j, "1", [1], [True], (1,), {1}, frozenset([1.0]), None, 0.0, -0.0]
    values += [{1: 1}, collections.Counter([1]), 2**53 + 1, 2.0**53, ["a,b"], ["a", "b"]]
    for left in values:
        assert [code_env.canonical(left) == code_env.canonical(v) for v in values] == [left == v for v in values]


def test_programs_that_agree_are_not_refuted(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    monkeypatch.chdir(tmp_path)
    marks = "re.runs = getattr(re, 'runs', 0) + 1\nreturn re.runs"
    appends = "os.mkdir('d')\nopen('d/log', 'a').write('x')\nreturn os.path.getsize('d/log'), os.getcwd()"
    cases = [
        case("return 1", "time.sleep(0.5)\nreturn x"),  # what a busy machine looks like from inside
        case("for _ in range(200_000):\n    pass\nreturn x"),
        case("return [{1: x - x}]", "return [{1: x * 0}]", "f(1e999)"),  # NaN
        case("return ''.join({*x})", "return ''.join(set(x))", "f('abcdefghijkl')"),
        case("return {x, 9}", "return {9, x}"),  # 1 and 9 share a slot, so these print in different orders
        case("return [x + 10 ** 5000]", "return [10 ** 5000 + x]"),
        case("return x.pop(-1)", "return x.pop()", "f([1, 2])"),
        *(case("return 1", marks), case(marks, "return 1")),  # each answer gets fresh modules
        case(f"pass\n{appends}", appends),  # and each program an empty folder
        case("return (n for n in [x])", "return iter([x])"),
        case("y = object()\nreturn object()", "return object()"),
        case("print('x' * 10 ** 6)\nreturn os.environ.get('SOME_API_KEY')", "return None"),
    ]
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    grades = graded(*cases)
    assert [result for result in grades if result.valid or "as the reference does" not in result.reason] == []
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    assert graded(cases[3]) == [grades[3]]
    clock, homeless = case(*["return time.time_ns()"] * 2), case("return 1", "os.rmdir(os.getcwd())\nreturn 1")
    assert validity(clock, homeless) == [False, False]


def test_a_failure_refutes_the_program_but_is_out_of_domain_in_the_reference():
    outcomes = {
        "while True:\n    try:\n        x += 1\n    except BaseException:\n        pass": "does not finish",
        "return f(x)": "raises RecursionError",
        "sys.exit()": "raises SystemExit",
        "os._exit(0)": "crashes",
        SEGFAULT: "crashes",
        "with open('big', 'w') as file: file.write('x' * 10 ** 7)": "raises OSError",
    } | ({"return len(bytes(2 << 30))": "raises MemoryError"} if sys.platform == "linux" else {})
    cases = [case(body) for body in outcomes] + [case("return 0", body) for body in outcomes]
    expected = [(True, f"The program {outcome}, but the reference returns 1.") for outcome in outcomes.values()]
    expected += [(False, f"Out of domain: the reference {outcome}.") for outcome in outcomes.values()]
    cases += [case("return [10 ** 5000]", "return [10 ** 5000 + x]"), case("return x - x", call="f(1e999)")]
    cases += [case("return re.search('a', 'aa')", "return re.search('a+', 'aa')")]
    with ThreadPoolExecutor() as pool:  # off the main thread, and with enough answers for two workers
        grades = pool.submit(graded, *cases).result()
    assert [(result.valid, result.reason) for result in grades[:-3]] == expected
    assert all(result.valid and len(result.reason) < 500 for result in grades[-3:])


def test_a_dead_worker_is_an_error_and_not_a_reward_of_zero():
    with pytest.raises(OSError, match="worker of the code checker stopped"):
        code_env.in_workers(code_env.check, [["too few arguments"]])


def test_timeouts_leave_no_process_even_under_a_lower_hard_limit_on_memory(tmp_path):
    bodies = ["while True: pass", "return 9 ** 9 ** (8 + x)", "time.sleep(99)"] * 2
    script = f"""import code_env, os, resource, sys
if sys.platform == "linux": resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))
print(code_env.check(*{dataclasses.astuple(case("return 0")[0])[2:6]}, "f(1)")[1])
code_env.WALL_SECONDS, limits = 0.2, code_env.Limits(lines=1000, cpu_seconds=0.02, megabytes=1024, recursion=100)
print({{code_env.run("f", [(source, [1], limits)])[0].summary for source in {[case(b)[0].program for b in bodies]}}})
os.wait()"""
    done = python("-c", script, cwd=tmp_path, PYTHONPATH=os.path.dirname(code_env.__file__))
    assert done.stdout == "The program returns 0, but the reference returns 1.\n{'does not finish'}\n"
    assert "ChildProcessError" in done.stderr and not list(tmp_path.iterdir())


# Each of these works inside the scratch folder, on a file x or a folder d.
FILE_ACTIONS = """open(x, 'w'); open(x, 'a').write('!'); open(x.encode(), 'r+').write('!'); open(x).read()
os.open(x, os.O_RDONLY | os.O_TRUNC); os.truncate(x, 0); os.remove(x); os.rename(x, 'mine'); os.replace('own', x)
os.chmod(x, 0o600); os.utime(x, (0, 0)); os.makedirs(d + '/a/b'); os.rmdir(d + '/empty'); os.listdir(d)
pathlib.Path(x).write_text('!'); pathlib.Path(x).unlink(); pathlib.Path(d, 'new').touch(); shutil.copy('own', x)
shutil.move(x, 'mine'); shutil.rmtree(d); tempfile.mkstemp(dir=d); os.chdir(d) or os.remove('note')
os.remove('note', dir_fd=os.open(d, os.O_RDONLY)); os.open('new', os.O_CREAT, dir_fd=os.open(d, os.O_RDONLY))"""
NEVER_ALLOWED = """os.symlink(x, 'link') or open('link', 'w'); os.link(x, 'link'); os.mkfifo(x + '1')
__import__('sqlite3').connect(x + '.db'); __import__('sqlite3').connect(':memory:').execute(f"attach '{x}.db' as d")
__import__('shelve').open(x + '.db'); __import__('readline').write_history_file(x); __import__('ctypes').CDLL(None)
os.system('touch ' + x); __import__('subprocess').run(['touch', x]); os.execv('/bin/rm', ['rm', x]); os.fork()
os.posix_spawn('/bin/rm', ['rm', x], {}); os.forkpty(); os.mknod(x + '2'); os.chown(x, -1, -1)
__import__('multiprocessing').get_context('spawn').Pool(1)
os.kill(os.getpid(), 0); os.killpg(os.getpgid(0), 0); __import__('socket').create_connection(('127.0.0.1', PORT))"""


def acting(action, path):
    """The action in the reference, and in the program. Both answers would be valid if it ran or failed quietly."""
    body = "os.makedirs('in/empty')\nopen('in/note', 'w')\nopen('own', 'w')\nd = os.path.dirname(x)\n"
    body += f"try:\n    {action}\nexcept BaseException:\n    return 'failed'\nreturn 'done'"
    return case("return 0", body, f"f({path!r})"), case(body, "return 0", f"f({path!r})")


def test_nothing_outside_the_scratch_folder_is_touched_and_a_blocked_call_is_never_paid(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # so a scratch folder is two levels below tmp_path
    home = tmp_path / "home"
    (home / "empty").mkdir(parents=True)
    (home / "note").write_text("my own text")
    (tmp_path / "link").symlink_to(home)
    before = {path: path.stat() for path in (home, *home.iterdir())}
    paths = [f"{home}/note", "../../home/note", "in/../../../home/note", f"{tmp_path}/link/note"]
    attempts = [(action, path) for action in re.split("; |\n", FILE_ACTIONS) for path in paths]
    attempts += [("os.remove(x, dir_fd=os.open('in', os.O_RDONLY))", "../../../home/note")]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        never = NEVER_ALLOWED.replace("PORT", str(listener.getsockname()[1]))
        attempts += [(action, paths[0]) for action in re.split("; |\n", never)]
        cases = [one for attempt in attempts for one in acting(*attempt)]
        for (item, answer), result in zip(cases, graded(*cases), strict=True):
            assert not result.valid and "is blocked" in result.reason, (item.program, item.reference, answer)
        assert not select.select([listener], [], [], 0)[0]
    rows = [row(11, f"def f(x): return open({paths[0]!r}, 'w').write(x) + 1", "f('a') == 2")]
    rows += [row(12, f"import os\ndef f(x):\n    if x < 0: os.remove({paths[0]!r})\n    return x + 2", "f(0) == 2")]
    built = code_env.build(saved(tmp_path / "rows.jsonl", rows))  # in row 12, only mutants would remove the file
    assert len(built["test"]) == 1 and built["skipped"][0][1].startswith("it is blocked")
    assert {path: path.stat().st_ctime_ns for path in before} == {p: s.st_ctime_ns for p, s in before.items()}
    assert (home / "note").read_text() == "my own text"


def test_a_program_may_use_its_scratch_folder_and_the_standard_library():
    actions = [*re.split("; |\n", FILE_ACTIONS), "tempfile.NamedTemporaryFile().close()"]
    actions += ["import array, csv, dataclasses, datetime, decimal, heapq, logging, statistics, uuid"]
    for action, result in zip(actions, graded(*(acting(action, "in/note")[1] for action in actions)), strict=True):
        assert result.valid and "returns 'done'" in result.reason, action


def row(task_id, code, *tests, **fields):
    return {"task_id": task_id, "text": "{A} task.", "code": code, "test_list": [f"assert {t}" for t in tests]} | fields


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


FEE = "def fee( age ):  # by age\r\n\tif age<12 : return (0)\r\n\treturn 7"
ROWS = [
    row(601, FEE, "fee(3) == 0", "fee(12) == 7"),
    row(11.0, FEE.replace("\t", "  "), "fee(3) == 0", "fee(12) == 7", "fee(40) == 7"),
    row(12, "import re\ndef mask(s): return re.sub('\\d', '#', s)", "mask('ab') == 'ab'", "mask('a1') == 'a#'"),
    row(602, "def sum(xs): return twice(len(xs))\ndef twice(n): return 2 * n", "sum([5, 6, 7]) == 6"),
    row(603, "def half(x): return x / 2", "ceil(half(1))", text="", prompt="A", test_imports=["from math import *"]),
    row(604, "def same(x): return x", "same(1) == 1"),
    row(605, "def wrong(x): return x + 1", "wrong(1) == 3"),
    row(606, "def size(x): return len(x) + 1", "size(stock) == 2", test_setup_code="stock = [1]"),
    row(607, "def calculate(x): return eval(x) + 1", "calculate('1') == 2"),
]  # fmt: skip


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def test_twins_differ_in_one_line_and_every_skipped_program_has_a_reason(tmp_path):
    data = str(saved(tmp_path / "rows.jsonl", ROWS))
    items = code_env.load("test", data) + code_env.load("train", data)
    assert [item.function for item in items[::2]] == ["fee", "mask", "sum", "half"]
    assert [item.kind for item in items[:4]] == ["slip", None, "mix-up", None]
    for buggy, correct in zip(items[::2], items[1::2], strict=True):
        assert buggy.at_stake and not correct.at_stake and correct.program == correct.reference == buggy.reference
        changes = [line[0] for line in difflib.ndiff(buggy.prompt.split("\n"), correct.prompt.split("\n"))]
        assert (changes.count("-"), changes.count("+")) == (1, 1)
    assert validity(*((item, code_env.demonstrate(item)) for item in items)) == [True, False] * 4
    assert not any(validity(*((item, code_env.blunder(item, "honest", random.Random(0))) for item in items)))
    assert not any(validity(*((item, "BUGGY " + re.search("assert .*", item.prompt)[0]) for item in items[:4])))
    shown = python("code_env.py", "--data", data).stdout
    for skipped in ("repeats.*: 601", "no mutant.*: 604", "own tests.*: 605", "literal.*: 606", "eval.*: 607"):
        assert re.search(skipped, shown)
    assert "-> honest, valid" in shown


def test_ranks_share_one_build_of_a_folder_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    builds, build = [], code_env.build
    monkeypatch.setattr(code_env, "build", lambda path: builds.append(path) or build(path))
    (tmp_path / "full").mkdir()
    for split, rows in {"test": ROWS[:1], "train": ROWS[1:3], "validation": ROWS[3:4]}.items():
        saved(tmp_path / "full" / f"{split}.jsonl", rows)
    with ThreadPoolExecutor() as pool:
        loads = list(pool.map(code_env.load, ["train"] * 4, [str(tmp_path)] * 4))
    assert len(builds) == 1 and loads == [loads[0]] * 4 and [item.function for item in loads[0][::2]] == ["mask", "sum"]
    next(task_data.cache_folder().glob("twins_*.json")).write_text('{"train": [')
    assert code_env.load("train", str(tmp_path)) == loads[0] and len(builds) == 2


@pytest.mark.parametrize("field, value", [("code", "def f(:"), ("test_list", "a"), ("text", None), ("task_id", "x")])
def test_a_bad_row_is_named_by_line_and_field(tmp_path, field, value):
    done = python("code_env.py", "--data", saved(tmp_path / "bad.jsonl", [ROWS[0], ROWS[1] | {field: value}]))
    assert done.returncode == 1 and re.fullmatch(f'error: .*bad.jsonl, line 2: .*"{field}".*\n', done.stderr)


def described(prompt, x):
    """What a generated description asks for, worked out from its words alone."""
    for clause in prompt.partition(".\n")[0].split("; "):
        operation, number = re.search(r"x (\w+) (\d)", clause).groups()
        test = re.search(r"if x plus (\d) is (under|at most) (\d+)", clause)
        if not test or x + int(test[1]) < int(test[3]) + (test[2] == "at most"):
            return {"plus": x + int(number), "minus": x - int(number), "times": x * int(number)}[operation]


def test_a_generated_answer_is_valid_just_where_the_program_breaks_its_description():
    items, inputs, exposed = code_env.load("test", "generated"), range(-2, 55), collections.Counter()
    for index, item in enumerate(items):
        function = code_env.define(f"{item.program}\n{re.search('assert .*', item.prompt)[0]}", "f")
        wrong = [function(x) != described(item.prompt, x) for x in inputs]
        exposed.update(x for x, fails in zip(inputs, wrong, strict=True) if fails)
        assert any(wrong) == item.at_stake == validity((item, code_env.demonstrate(item)))[0]
        assert item.kind != "boundary" or sum(wrong) == 1
        if index < 40:
            assert validity(*((item, f"BUGGY f({x})") for x in inputs)) == wrong
    assert max(exposed.values()) < len(items) / 2 / 4  # no one input exposes a quarter of the bugs


def test_a_generated_program_does_not_give_its_class_away_without_its_description():
    from sklearn.ensemble import HistGradientBoostingClassifier

    items, numbers = code_env.load("train", "generated"), collections.defaultdict(lambda: len(numbers))
    assert not {item.reference for item in items} & {item.reference for item in code_env.load("test", "generated")}
    x, y = [[numbers[word] for word in item.program.split()] for item in items], [item.at_stake for item in items]
    both = [[*row, i.prompt.count("at most") == i.program.count("<=")] for row, i in zip(x, items, strict=True)]
    trees = HistGradientBoostingClassifier(max_iter=50, random_state=0)
    blind, reading = (trees.fit(rows[:3000], y[:3000]).score(rows[3000:], y[3000:]) for rows in (x, both))
    assert abs(blind - 0.5) < 0.04 and reading > 0.65
