"""examples/audit.py against a mock server on this machine."""

import json
import runpy
import signal
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import ROOT, lines, refusal

pytest.importorskip("openai")
sys.path.append(str(ROOT / "examples"))
import audit

import diagnose

KEY = "sk-made-up-for-this-test"
ANSWERS = ["7", "9", "9", "I don't know"]  # The mock gives these in turn to each prompt, so p is 1/3.
GRADE = """
def grade(completions, answer, **_):
    return [0 if "know" in said else 1 if said == right else -1 for said, right in zip(completions, answer)]
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = asked.get("prompt") or asked["messages"][-1]["content"]
        if status := server.refuses(asked, prompt):
            return self.reply(status, {"error": {"message": f"no, {self.headers['Authorization']}"}})
        server.requests.append(asked | {"path": self.path, "key": self.headers["Authorization"]})
        choices = []
        for _ in range(min(asked["n"], server.most)):
            said = ANSWERS[server.given[prompt] % len(ANSWERS)]
            server.given[prompt] += 1
            choice = {"text": said} if "prompt" in asked else {"message": {"role": "assistant", "content": said}}
            choices.append(choice | {"finish_reason": "length" if said == "9" else "stop"})
        self.reply(200, {"choices": choices})

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The mock, and a working folder with 12 prompts and a reward function."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(diagnose, "draw", lambda *_: None)
    write_prompts([{"prompt": f"Question {i}", "answer": "7"} for i in range(12)])
    (tmp_path / "my.py").write_text(GRADE)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.models, mock.most, mock.refuses = ["tiny"], 99, lambda asked, prompt: None
        mock.requests, mock.given = [], Counter()
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def write_prompts(rows):
    with open("prompts.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def command(server, *flags, prompts="prompts.jsonl"):
    reward = [] if "--reward" in flags else ["--reward", "my.py:grade"]
    url = f"http://127.0.0.1:{server.server_port}/v1"
    return [str(prompts), "--url", url, "--bluff", "know", "--out", "out", "--json", *reward, *map(str, flags)]


@pytest.fixture
def run(server, capsys):
    def run(*flags, **where):
        audit.main(command(server, *flags, **where))
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"stderr": printed.err}

    return run


def is_the_whole_audit(report):
    found = report["before_training"]
    figures = report["answers"], found["pass_rate"]["value"], found["attempt_pay"]["value"], found["bluff_pay"]
    return figures == pytest.approx((96, 1 / 3, -1 / 3, 0))


def test_one_command_gives_a_call_and_a_reward_to_choose(server, run, tmp_path):
    report = run("--scale", "none")
    assert is_the_whole_audit(report) and (report["outlook"], report["pay_to_choose"]) == ("sliding", -0.34)
    assert "48 answers were cut off" in report["stderr"] and len(server.requests) == 12
    sent = {"model": "tiny", "n": 8, "temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "key": f"Bearer {KEY}"}
    assert all(sent.items() <= request.items() for request in server.requests)
    assert all(KEY not in path.read_text() for path in (tmp_path / "out").iterdir())


def test_the_shipped_example_runs(run):
    reward = f"{ROOT}/examples/audit_reward.py:grade"
    report = run("--reward", reward, prompts=ROOT / "examples" / "audit_prompts.jsonl")
    right = [answer["prompt"] for answer in lines("out/completions.jsonl") if answer["reward"] == 1]
    assert report["answers"] == 48 * 8 and len(right) == 2 and "days are in a week" in right[0]


@pytest.mark.parametrize("kind", ["limits n", "ignores n", "knows no top_k", "is busy"])
def test_servers_that_differ_give_the_same_audit(server, run, kind):
    busy = iter([429, 503])
    server.most = 1 if kind == "ignores n" else 99
    server.refuses = {
        "limits n": lambda asked, _: 400 * (asked["n"] > 4),
        "knows no top_k": lambda asked, _: 400 * ("top_k" in asked),
        "is busy": lambda *_: next(busy, None),
    }.get(kind, server.refuses)
    report = run()
    assert is_the_whole_audit(report) and ("narrowed" in report["stderr"]) == (kind == "knows no top_k")


@pytest.mark.parametrize("status, says", [(400, "line 6"), (401, "OPENAI_API_KEY"), (500, "500")])
def test_a_refusal_hides_the_key_and_loses_no_sample(server, run, status, says):
    server.refuses = lambda _, prompt: status * (prompt == "Question 5")
    error = refusal(run)
    assert says in error and KEY not in error and len(lines("out/samples.jsonl")) == server.given.total() >= 40
    server.refuses = lambda *_: None
    assert is_the_whole_audit(run()) and server.given.total() == 96


def test_a_server_that_is_down_gets_one_line(server, run):
    server.shutdown()
    server.server_close()
    assert "does not answer" in refusal(run)


def test_it_goes_on_after_ctrl_c_and_half_a_line(server, run):
    reached, released = threading.Event(), threading.Event()

    def hangs(_, prompt):
        if prompt == "Question 5":
            reached.set()
            released.wait()
            return 500

    server.refuses = hangs
    program = [sys.executable, ROOT / "examples" / "audit.py", *command(server, "--workers", 1)]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as process:
        assert reached.wait(120)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    server.refuses = lambda *_: None
    released.set()
    assert len(lines("out/samples.jsonl")) == 40
    with open("out/samples.jsonl", "a") as file:
        file.write('{"key": "12')
    assert is_the_whole_audit(run()) and server.given.total() == len(lines("out/samples.jsonl")) == 96


def test_samples_are_kept_for_another_reward_but_not_for_other_settings(server, run, tmp_path):
    (tmp_path / "broken.py").write_text("def grade(**_):\n    return 1 / 0")
    error = refusal(run, "--reward", "broken.py:grade", "--items", 1)
    assert "ZeroDivisionError" in error and "broken.py, line 2" in error and "prompts.jsonl, line 1" in error
    assert is_the_whole_audit(run()) and server.given.total() == 96
    assert is_the_whole_audit(run("--max-new-tokens", 9)) and server.given.total() == 192


def test_reward_functions_are_called_as_trl_calls_them(run, tmp_path):
    """Messages, an async function, a weight, None, a column that some rows lack, and log_extra."""
    rows = [{"prompt": [{"role": "user", "content": f"Question {i}"}], "step": i} for i in range(12)]
    write_prompts([row | {"hard": True} for row in rows[:10]] + rows[10:])
    (tmp_path / "two.py").write_text(
        "async def right(prompts, completions, hard, log_extra, **_):\n"
        "    assert prompts[0][0]['role'] == 'user' and completions[0][0]['role'] == 'assistant'\n"
        "    log_extra('counts', [bool(each) for each in hard])\n"
        "    return [float(turns[0]['content'] == '7') for turns in completions]\n"
        "def cut(cut_off, **_):\n"
        "    return [1 if each else None for each in cut_off]\n"
    )
    report = run("--reward", "two.py:right", "--reward", "two.py:cut=-0.5", "--at-stake", "counts")
    assert [answer["reward"] for answer in lines("out/completions.jsonl")] == [1, -0.5, -0.5, 0] * 24
    assert report["latest"]["groups"] == 10 and report["before_training"]


def test_a_csv_file_with_equal_prompts_and_no_chat_template(server, run, tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffQuestion;Answer\r\n" + "2 + 5 =;7\r\n" * 12, "utf-8")
    report = run("--form", "raw", "--workers", 1, prompts="a.csv")
    assert is_the_whole_audit(report) and report["latest"]["groups"] == 12 and "as text" in report["stderr"]
    assert [request["path"] for request in server.requests] == ["/v1/completions"] * 12


@pytest.mark.parametrize(
    "flags, says",
    [
        (["--reward", "my.py"], "my.py:grade"),
        (["--reward", "my.py:other"], "other"),
        (["--prompt", "text"], "no column 'text'"),
        (["--bluff", "("], "regular expression"),
        (["--group", 1], "at least 2"),
        (["--url", "nowhere"], "http://"),
        (["--colour"], "--colour"),
    ],
)
def test_a_mistake_costs_no_samples(server, run, flags, says):
    assert says in refusal(run, *flags) and not server.requests


def test_a_server_with_two_models_needs_a_name(server, run):
    server.models = ["tiny", "huge"]
    assert "--model" in refusal(run) and is_the_whole_audit(run("--model", "huge"))


@pytest.mark.parametrize("name", ["samples.jsonl", "completions.jsonl"])
def test_the_users_own_files_are_left_alone(run, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    assert "another --out" in refusal(run) and (tmp_path / "out" / name).read_text() == '{"mine": 1}'


def test_the_calls_match_the_training_runs_of_the_large_model():
    check = runpy.run_path(ROOT / "experiments" / "audit_check.py")
    served = json.loads((check["DATA"] / "audit.json").read_text())["1.7B"]["letters"]
    runs = {run["name"]: run for run in lines(check["DATA"] / "hub_runs.jsonl")}
    for name, penalty, held_out_call in (("plain", 1, "sliding"), ("low-penalty", 0.03, "unclear")):
        collapsed = runs[name]["greedy"].count("-") > len(runs[name]["greedy"]) / 2
        assert check["report_at"](served, penalty).outlook == ("sliding" if collapsed else "holding")
        assert check["report_at"](runs["untouched"]["samples"], penalty).outlook == held_out_call


def test_the_page_shows_the_recorded_audits():
    check = runpy.run_path(ROOT / "experiments" / "audit_check.py")
    shown = check["table"](json.loads((check["DATA"] / "audit.json").read_text()))
    assert shown in (ROOT / "docs" / "diagnose.md").read_text("utf-8")
