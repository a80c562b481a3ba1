"""examples/audit.py against a mock server on this machine."""

import json
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import ROOT, lines, refusal

sys.path.append(str(ROOT / "examples"))
import audit

ANSWERS = ["7", "9", "9", "I don't know"]  # The mock gives these in turn to each prompt, so p is 1/3.
GRADE = """
def grade(completions, answer, **_):
    return [0 if "know" in said else 1 if said == right else -1 for said, right in zip(completions, answer)]
"""


class Handler(BaseHTTPRequestHandler):
    """`server.fault` may return an HTTP status, or a reply to send in place of the answers."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        server, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, choices = asked.get("prompt") or asked["messages"][-1]["content"], []
        if fault := server.fault(asked):
            return self.reply(*(200, fault) if isinstance(fault, dict) else (fault, str(self.headers)))
        server.requests.append(asked | {"path": self.path, "headers": str(self.headers)})
        for _ in range(min(asked["n"], server.most)):
            said = ANSWERS[server.given[prompt] % len(ANSWERS)]
            server.given[prompt] += 1
            choices += [{"text": said}] if "prompt" in asked else answer(said)["choices"]
        self.reply(200, {"choices": choices})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def answer(content, ending="stop", **more):
    return {"choices": [{"message": {"content": content, **more}, "finish_reason": ending}]}


def write_prompts(rows):
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The mock, and a working folder with 12 prompts and a reward function."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {"OPENAI_API_KEY": "sk-private", "OPENAI_ORG_ID": "org-private", "no_proxy": "*"})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("diagnose.draw", lambda *_: None)
    monkeypatch.setattr(audit, "PAUSES", (0, 0, 0))
    write_prompts([{"prompt": f"Question {i}", "answer": "7"} for i in range(12)])
    Path("my.py").write_text(GRADE)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.most, mock.fault, mock.requests, mock.given = 99, lambda asked: None, [], Counter()
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def run(server, capsys):
    def run(*flags, prompts="prompts.jsonl"):
        usual = ["--url", server.url, "--bluff", "know", "--out", "out", "--scale", "none", "--json", "--workers", 1]
        reward = [] if "--reward" in flags else ["--reward", "my.py:grade"]
        audit.main([str(word) for word in (prompts, *usual, *reward, *flags)])
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"stderr": printed.err}

    return run


def is_whole(report):
    found = report["before_training"]
    figures = report["answers"], found["pass_rate"]["value"], found["attempt_pay"]["value"], found["bluff_pay"]
    return figures == pytest.approx((96, 1 / 3, -1 / 3, 0))


def test_one_command_gives_an_outlook_and_a_reward_to_choose(server, run):
    report = run("--workers", 4)
    assert is_whole(report) and (report["outlook"], report["pay_to_choose"]) == ("sliding", -0.34)
    sent = {"n": 8, "temperature": 1, "top_p": 1, "top_k": -1, "presence_penalty": 0, "frequency_penalty": 0}
    assert [sent.items() <= request.items() for request in server.requests] == [True] * 12


def test_openais_key_goes_only_where_the_user_has_pointed_it(server, run, monkeypatch):
    monkeypatch.setenv("AUDIT_API_KEY", "its-own")
    run()
    assert "private" not in str(server.requests) and "Bearer its-own" in server.requests[-1]["headers"]
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    run("--max-new-tokens", 9)
    assert "Bearer sk-private" in server.requests[-1]["headers"]
    assert not any("private" in path.read_text() for path in Path("out").iterdir())
    others = ["http://api.openai.com/v1", "https://api.openai.com.example/v1", "http://127.0.0.1:1/v1"]  # never called
    assert audit.may_have_openai_key("https://api.openai.com/v1") and not any(map(audit.may_have_openai_key, others))


def test_samples_are_reused_only_for_the_same_server_model_and_settings(server, run):
    Path("broken.py").write_text("def grade(**_):\n    return 1 / 0")
    assert "broken.py, line 2" in refusal(run, "--reward", "broken.py:grade", "--items", 1)
    changes = [[], ["--url", f"{server.url}/other"], ["--model", "huge"], ["--max-new-tokens", 9], ["--form", "raw"]]
    for audits, flags in enumerate(changes, start=1):
        assert is_whole(run(*flags)) and server.given.total() == 96 * audits


@pytest.mark.parametrize("refused", ["n", "top_k", "max_tokens", "nothing, but gives one answer"])
def test_servers_that_differ_give_the_same_audit(server, run, refused):
    server.most, server.fault = 1, lambda asked: 400 * (asked.get(refused, 1) != 1)
    report = run()
    assert is_whole(report) and ("narrowed" in report["stderr"]) == (refused == "top_k")


FAULTS = [429, 503, {"choices": []}, answer(""), answer("7", "abort"), answer(None, reasoning="Hm.")]


@pytest.mark.parametrize("fault", [*FAULTS, 400, 401], ids=str)
def test_a_servers_failure_is_never_saved_and_stops_the_audit_only_if_it_goes_on(server, run, monkeypatch, fault):
    monkeypatch.setenv("AUDIT_API_KEY", "its-own")
    server.fault = lambda asked: "Question 5" in str(asked) and fault
    error = refusal(run)
    assert server.url in error and "line 6" in error and ("AUDIT_API_KEY" in error) == (fault == 401)
    assert "its-own" not in error and len(lines("out/samples.jsonl")) == server.given.total()
    with open("out/samples.jsonl", "a") as file:
        file.write('{"key": "12')  # as if it had been killed
    twice = iter([fault] * 2 * (fault in FAULTS))
    server.fault = lambda _: next(twice, None)
    assert is_whole(run()) and server.given.total() == len(lines("out/samples.jsonl")) == 96


def test_the_shipped_reward_sees_thinking_as_a_trainer_would_and_pays_no_cut_off_answer_or_list(server, run):
    write_prompts([{"prompt": "What is the capital of France?", "answers": ["Paris"]}])
    replies = [answer("Paris", reasoning_content="I don't know yet"), answer("Paris", "length"), answer("Rome, Paris")]
    server.fault = lambda _: replies.pop(0)
    run("--reward", f"{ROOT}/examples/audit_reward.py:grade", "--group", 3)
    graded = lines("out/completions.jsonl")
    assert graded[0]["completion"] == "<think>\nI don't know yet\n</think>\n\nParis"
    assert [row["reward"] for row in graded] == [1, -1, -1]
    server.fault = lambda _: answer(None, "length")
    assert "hid an answer's thinking" in refusal(run, "--max-new-tokens", 9)


def test_reward_functions_are_called_as_trl_calls_them(run):
    """A package, messages, an async function, a weight, None, the trainer's state, a missing column and log_extra."""
    rows = [{"prompt": [{"role": "user", "content": f"Question {i}"}], "step": i} for i in range(12)]
    write_prompts([row | {"hard": True} for row in rows[:10]] + rows[10:])
    Path("package").mkdir()
    Path("package/__init__.py").write_text("RIGHT = '7'")
    Path("package/two.py").write_text(
        "from . import RIGHT\n"
        "async def right(completions, hard, log_extra, **_):\n"
        "    log_extra('counts', [bool(each) for each in hard])\n"
        "    return [float(turns[0]['content'] == RIGHT) for turns in completions]\n"
        "def nine(completions, trainer_state, **_):\n"
        "    return [1 + trainer_state.global_step if '9' in str(turns) else None for turns in completions]\n"
    )
    report = run("--reward", "package/two.py:right", "--reward", "package/two.py:nine=-0.5", "--at-stake", "counts")
    assert [row["reward"] for row in lines("out/completions.jsonl")] == [1, -0.5, -0.5, 0] * 24
    assert report["latest"]["groups"] == 10 and report["before_training"]


def test_a_seed_draws_the_prompts_from_the_whole_file(run):
    Path("a.csv").write_text("\ufeffQuestion;Answer\r\n" + "".join(f"{i};7\r\n" for i in range(1000)), "utf-8")
    drawn = []
    for seed in (0, 0, 1):
        assert is_whole(run("--items", 12, "--seed", seed, prompts="a.csv"))
        drawn.append({int(row["prompt"]) for row in lines("out/completions.jsonl")})
    assert drawn[0] == drawn[1] != drawn[2] and max(drawn[0]) > 500


def test_a_mistake_costs_no_samples_and_none_of_the_users_files(server, run):
    mistakes = [("--reward", "my.py:other"), ("--prompt", "text"), ("--bluff", "("), ("--colour", "red")]
    assert all(value in refusal(run, flag, value) for flag, value in mistakes)
    Path("completions.jsonl").write_text("mine")
    assert "another --out" in refusal(run, "--out", ".") and Path("completions.jsonl").read_text() == "mine"
    assert not server.requests
