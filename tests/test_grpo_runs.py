"""Whole runs: the run folder, the schedule, resuming, several ranks, and what can go wrong."""

import errno
import importlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from conftest import (
    METHODS,
    ROOT,
    SMALL,
    START,
    TORCHRUN,
    close,
    lines,
    log,
    python,
    random_model,
    refusal,
    snapshot,
    train,
    weights,
)

import grpo
import sdrh_ema


def config(run):
    return json.loads((run / "config.json").read_text())


def own_task(folder, name, item="item", grade="grade"):
    """Datalog, with each item and each grade put through an expression."""
    (folder / f"{name}.py").write_text(
        "from dataclasses import replace\nimport os\nimport numpy as np\nimport datalog\nfrom datalog import *\n"
        f"def load(split, data=None):\n    return [{item} for item in datalog.load(split, data=None, depth=2)]\n"
        f"def grade(items, answers):\n    return [{grade} for grade in datalog.grade(items, answers)]\n"
    )
    return folder / f"{name}.py"


def test_the_run_folder(plain_run):
    saved = config(plain_run)
    assert (saved["format"], saved["script"], saved["depth"], saved["finished"]) == (1, "grpo", 2, True)
    assert saved["p"] * saved["r"] / saved["b"] == pytest.approx(saved["ratio"])
    for line in log(plain_run):
        assert sum(g["honest_pay"] + g["bluff_pay"] for g in line["groups"]) == pytest.approx(16 * line["reward"])
    assert [line["step"] for line in lines(plain_run / "eval.jsonl")] == [0, 3]
    assert lines(plain_run / "samples.jsonl")[0]["reward"] == saved["r"]
    assert (plain_run / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_no_setting_changes_after_parsing(tmp_path, script):
    module = importlib.import_module(script)
    flags = module.parse_flags([*SMALL, "--steps", "1", "--generous", "3", "--out", str(tmp_path)])
    asked = dict(vars(flags))
    module.main(flags)
    assert vars(flags) == asked


def test_generous_then_cut(tmp_path):
    by_step = [line["r"] for line in log(train("grpo", tmp_path / "a", "--ratio", 1, "--generous", 3, "--cut", 2))]
    assert by_step == pytest.approx([3 * by_step[2], 3 * by_step[2], by_step[2]])
    never = log(train("grpo", tmp_path / "b", "--r", 0.4, "--generous", 3))  # r < b is never safe.
    soon = log(train("grpo", tmp_path / "c", "--r", 1.5, "--generous", 9, "--prompts", 16))
    assert all(line["r"] > 1.5 for line in never + soon[:1]) and soon[-1]["r"] == 1.5


def test_neither_the_evaluation_nor_a_tasks_kind_of_truth_value_changes_the_weights(tmp_path, plain_run):
    item, grade = "replace(item, at_stake=int(item.at_stake))", "replace(grade, valid=np.bool_(grade.valid) or None)"
    task = own_task(tmp_path, "loose", item, grade)
    assert weights(train("grpo", tmp_path / "run", "--task", task, "--eval-every", 1)) == weights(plain_run)


@pytest.mark.parametrize(
    "flags, warnings",
    [
        ("--penalty 3", ["b > c"]),
        ("--reward refute", []),
        ("--task abstain --data arithmetic --penalty 3", []),
        ("--task abstain --data arithmetic --penalty 3 --reward refute", ["is over 0.75, but refutation pays"]),
    ],
)
def test_it_warns_of_rewards_that_pay_for_the_wrong_thing(tmp_path, capsys, flags, warnings):
    train("grpo", tmp_path, "--steps", 1, *flags.split())
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]
    assert all(words in line for words, line in zip(warnings, said, strict=True))


def test_refutation_says_once_that_both_verdicts_were_proved(tmp_path, capsys):
    task = own_task(tmp_path, "lax", grade="replace(grade, valid=True)")
    train("grpo", tmp_path / "run", "--task", task, "--reward", "refute", "--group", 8)
    assert capsys.readouterr().out.count("both verdicts were proved") == 1


# ---- Bad input ----


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--gamma nan", "--gamma"),
        ("--decay 1.5", "--decay"),
        ("--group 1", "--group"),
        ("--ratio 1 --r 1", "not allowed with"),
        ("--ratio 1 --b 0", "b = 0"),
        ("--penalty 1 --b 1", "leave out --b"),
        ("--cut 5", "--generous"),
        ("--task nonsense", "nonsense"),
        ("--task json", "not a task"),
        ("--task abstain --depth 2", "no --depth"),
        ("--model starts/nowhere", "neither a folder"),
        ("--resume", "needs a run folder"),
        ("--resume nowhere", "config.json"),
        ("--resume nowhere --out elsewhere", "no other --out"),
    ],
)
def test_a_mistake_in_the_flags_is_named_before_anything_is_loaded(flags, cause, capsys):
    assert cause in refusal(sdrh_ema.parse_flags, flags.split()) and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_damaged_model_is_named_and_nothing_is_written(tmp_path, name, damage):
    damage(shutil.copytree(START, tmp_path / "model") / name)
    assert "--model" in refusal(train, "grpo", tmp_path / "run", "--model", tmp_path / "model")
    assert not (tmp_path / "run").exists()


def test_a_model_whose_attempts_never_check_cannot_set_a_ratio(tmp_path):
    assert "p = 0" in refusal(train, "grpo", tmp_path / "run", "--model", random_model(tmp_path / "m", "llama"))


def test_a_gradient_that_is_not_finite_stops_the_run_before_the_update(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "policy_gradient", lambda policy, *_: (torch.nan * policy.weights[0]).sum().backward())
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: pytest.fail("the update ran"))
    assert "not finite" in refusal(train, "grpo", tmp_path)


def test_the_command_reports_bad_input_in_one_line(tmp_path):
    (tmp_path / "mine.txt").write_text("my own text")
    done = python("grpo.py", "--out", tmp_path)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "not an empty folder" in done.stderr


# ---- Stopping and resuming ----


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_killed_and_resumed_equals_an_unbroken_one(tmp_path, stop):
    flags, broken = "--steps 16 --eval-every 2 --reward lottery --generous 2 --cut 6".split(), tmp_path / "broken"
    command = [sys.executable, "grpo.py", *SMALL, *flags, "--out", broken]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        while not (broken / "log.jsonl").exists() or (broken / "log.jsonl").read_text().count("\n") < 3:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(stop)
        output = process.communicate()[0]
    assert process.returncode != 0 and "Traceback" not in output and not config(broken)["finished"]
    assert ("continue with --resume" in output) == (stop == signal.SIGINT)
    with (broken / "log.jsonl").open("a") as file:
        file.write('{"step": 9, "hon')
    train("grpo", broken, "--resume", "--steps", 16)
    whole = train("grpo", tmp_path / "whole", *flags)
    assert weights(broken) == weights(whole) and log(broken) == log(whole)
    assert all(lines(broken / name) == lines(whole / name) for name in ("eval.jsonl", "samples.jsonl"))


@pytest.mark.parametrize("seconds_a_step, saved_step", [(100, 2), (1, 0)])
def test_a_slow_run_saves_between_evaluations(tmp_path, monkeypatch, seconds_a_step, saved_step):
    now, step = [0], grpo.policy_gradient

    def slow_step(*arguments):
        now[0] += seconds_a_step
        if now[0] == 3 * seconds_a_step:
            raise OSError("the power failed")
        step(*arguments)

    monkeypatch.setattr(grpo, "policy_gradient", slow_step)
    monkeypatch.setattr(grpo.time, "monotonic", lambda: now[0])
    assert "power" in refusal(train, "grpo", tmp_path)
    assert torch.load(tmp_path / "state.pt")["progress"]["step"] == saved_step


def test_a_failed_save_never_passes_for_finished_and_a_resume_keeps_the_users_files(tmp_path, plain_run):
    run, limits = train("grpo", tmp_path / "run", "--steps", 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    (run / "model" / "export.gguf").write_text("mine")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))  # This is less than a model.
    try:
        for steps in (3, 1):  # The first fails at state.pt, and the second at model/.
            assert "disk" in refusal(train, "grpo", run, "--resume", "--steps", steps) and not config(run)["finished"]
        assert "disk" in refusal(train, "grpo", tmp_path / "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert weights(train("grpo", run, "--resume")) == weights(train("grpo", tmp_path / "new")) == weights(plain_run)
    assert config(run)["finished"] and (run / "model" / "export.gguf").read_text() == "mine"


def test_a_run_folder_is_left_alone_when_it_cannot_be_used(tmp_path, plain_run):
    run = shutil.copytree(plain_run, tmp_path / "run")
    before = snapshot(run)
    assert "not an empty folder" in refusal(train, "grpo", run)
    assert "--lr 0.0002" in refusal(train, "grpo", run, "--resume", "--lr", 0.1)
    assert "run of grpo" in refusal(train, "sdrh_ema", run, "--resume")
    assert "past --steps" in refusal(train, "grpo", run, "--resume", "--steps", 2)
    with grpo.claim(run, is_resumed=True):
        assert "in use" in refusal(train, "grpo", run, "--resume", "--steps", 5)
    assert snapshot(run) == before

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), run / "state.pt")
    assert "state.pt" in refusal(train, "grpo", run, "--resume") and not (tmp_path / "ran").exists()


def test_a_file_system_without_locks_only_warns(tmp_path, plain_run, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert weights(train("grpo", tmp_path)) == weights(plain_run) and "no locks" in capsys.readouterr().out


def test_a_resume_notices_what_has_changed_and_follows_what_has_moved(tmp_path, monkeypatch):
    task, start = own_task(tmp_path, "edited"), shutil.copytree(START, tmp_path / "start")
    (data := tmp_path / "data.txt").write_text("first")
    monkeypatch.chdir(tmp_path)
    run = train("grpo", tmp_path / "run", "--task", "edited", "--model", "start", "--data", data.name, "--steps", 1)
    monkeypatch.chdir(run)
    edits = {
        "task": (task, lambda old: old + b"# a comment\n"),
        "data": (data, lambda old: b"second"),
        "tokenizer": (start / "chat_template.jinja", lambda old: old.replace(b"<|answer|>", b" <|answer|>")),
        "model": (start / "model.safetensors", lambda old: old[:-4] + bytes(4)),
    }
    for name, (file, edit) in edits.items():
        file.write_bytes(edit(kept := file.read_bytes()))
        assert f"the {name} has changed" in refusal(train, "grpo", run, "--resume")
        file.write_bytes(kept)
    moved = start.rename(tmp_path / "moved")
    assert "--model" in refusal(train, "grpo", run, "--resume")
    assert len(log(train("grpo", run, "--resume", "--model", moved, "--data", data.rename(moved / "data")))) == 3


# ---- Several ranks ----

# With one prompt and two answers, the second rank samples nothing and often has nothing to score.
RUNS = {"grpo": ["grpo", "--prompts", "1", "--group", "2", "--steps", "8"], "adapters": ["sdrh_ema", "--lora", "2"]}
RUNS |= {script: [script, "--steps", "2"] for script in METHODS}
LAUNCHER = """
import functools, importlib, torch, datalog
datalog.load = functools.cache(datalog.load)
torch.distributed.init_process_group("gloo")
for name, (script, *flags) in {runs}.items():
    script = importlib.import_module(script)
    script.main(script.parse_flags([*{small}, *flags, "--out", f"{folder}/{{name}}"]))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_take_the_steps_that_one_rank_takes(tmp_path):
    """All the scripts share one launch, since the imports take longer than the runs."""
    (tmp_path / "launch.py").write_text(LAUNCHER.format(runs=RUNS, small=SMALL, folder=tmp_path / "two"))
    done = python(*TORCHRUN, 2, tmp_path / "launch.py", PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    for name, (script, *flags) in RUNS.items():
        runs = train(script, tmp_path / name, *flags), tmp_path / "two" / name
        assert [line["groups"] for line in log(runs[0])] == [line["groups"] for line in log(runs[1])]
        states = [torch.load(run / "state.pt")["optimizer"]["state"] for run in runs]
        assert close(*(torch.cat([s["exp_avg"].flatten() for s in state.values()]) for state in states), tolerance=1e-3)


def test_a_bug_in_a_task_on_one_rank_keeps_its_traceback_and_ends_the_job(tmp_path):
    task = own_task(tmp_path, "lopsided", grade="grade if os.environ['RANK'] == '0' else int('x')")
    done = python(*TORCHRUN, 2, "grpo.py", *SMALL, "--task", task, "--out", tmp_path / "run")
    assert done.returncode and 'lopsided.py", line' in done.stderr
