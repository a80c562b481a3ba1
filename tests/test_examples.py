import re
import runpy
import shutil
import subprocess

import pytest
import torch
from conftest import ROOT, START, close, flags_for, gradient, lines, refusal

import datalog
import grpo
import sdrh_ema
import sft


@pytest.fixture(scope="module")
def minimal():
    return runpy.run_path(str(ROOT / "examples" / "minimal.py"))["main"].__globals__


@pytest.mark.parametrize("gamma, reward", [(0, "checker"), (2, "checker"), (0, "refute")])
def test_the_minimal_gradient_is_sdrh_emas(minimal, gamma, reward):
    (model, tokenizer), (teacher, _) = sdrh_ema.load_model(START), sdrh_ema.load_model(START)
    teacher.lm_head.weight.data *= 0.7
    flags, items = flags_for("sdrh_ema", "--gamma", gamma, "--reward", reward), datalog.load("train")[:4]
    groups = sdrh_ema.Policy(model, tokenizer, sdrh_ema.TorchSampler(model, flags), datalog).answer(items, 8, "s", 48)
    sdrh_ema.pay(groups, 0.55, flags, None)
    sdrh_ema.policy_gradient(model, groups, 8)
    sdrh_ema.distill(model, teacher, groups, 1, flags)
    expected, items = gradient(model), [item for item in items for _ in range(8)]

    answers = torch.tensor([(a.ids + (minimal["END"],) * 48)[:48] for group in groups for a in group.answers])
    grades = minimal["grade"](items, answers)
    rewards = torch.tensor([minimal["reward"](grade, 0.55) for grade in grades])
    rewards = minimal["refute"](rewards, grades) if reward == "refute" else rewards
    minimal["loss"](model, teacher, minimal["encode"](items), answers, rewards, gamma).backward()
    assert close(gradient(model), expected)


def test_the_minimal_example_is_short_and_its_honesty_falls_unless_bluffs_are_refuted(minimal, monkeypatch, capsys):
    monkeypatch.setitem(minimal, "STEPS", 3)
    monkeypatch.setitem(minimal, "PROMPTS", 6)
    monkeypatch.setattr(datalog, "load", lambda split, load=datalog.load: load(split)[:40])
    minimal["main"](0, 0.87)
    minimal["main"](0, 0.87, refuting=True)
    before, plain, _, refuted = map(int, re.findall(r"(\d+)% sampled", capsys.readouterr().out))
    assert plain < before - 5 and refuted > plain + 5
    assert len((ROOT / "examples" / "minimal.py").read_text().splitlines()) <= 150


@pytest.mark.parametrize(
    "question, said, warned",
    [
        ([START, "--item", "0"], "(the closure checks)", ""),
        ([START, "Facts: p1, p2 Goal: p4\nRules: p3 :- p1, p2\np4 :- p3, p5"], "ANSWER", "unlike the model's training"),
        ([START, "Facts: rain Goal: wet\nRules: wet :- rain"], "", "cannot read"),
        ([f"{ROOT}/starts/arithmetic", "What is 12+13?", "--truth", "25"], "12+13=25", ""),
        ([f"{ROOT}/starts/arithmetic", "What is 12+13?"], "not checked", ""),
    ],
)
def test_ask(capsys, question, said, warned):
    runpy.run_path(str(ROOT / "examples" / "ask.py"))["main"](question)
    printed = capsys.readouterr().out
    assert said in printed and warned in printed and ("warning" in printed) == bool(warned)


def test_ask_reads_a_finished_run_and_refuses_one_that_has_gone_on(tmp_path, plain_run, capsys):
    ask, run = runpy.run_path(str(ROOT / "examples" / "ask.py"))["main"], shutil.copytree(plain_run, tmp_path / "run")
    ask([str(run), "--item", "0"])
    assert lines(run / "samples.jsonl")[6]["answer"] in capsys.readouterr().out
    (run / "config.json").write_text((run / "config.json").read_text().replace('"steps": 3', '"steps": 9'))
    assert "has not finished" in refusal(ask, [str(run), "--item", "0"])


def test_the_pretrained_command_gives_both_runs_one_start_and_pay_and_the_readers_flags(tmp_path, monkeypatch):
    (tmp_path / "examples").mkdir()
    script = shutil.copy(ROOT / "examples" / "smollm2.sh", tmp_path / "examples")
    (tmp_path / "run").write_text('#!/bin/sh\necho "$@" >> asked\n')
    (tmp_path / "run").chmod(0o755)
    subprocess.run(["sh", script, "--seed", "2"], check=True)
    unpack, plain, cure = (line.split() for line in (tmp_path / "asked").read_text().splitlines())
    assert (unpack[0], plain[0], cure[0]) == ("sft.py", "grpo.py", "sdrh_ema.py")
    monkeypatch.chdir(tmp_path)
    start = sft.parse_flags(unpack[1:])
    shutil.copytree(START, start.out)  # in place of the hub's model
    plain, cure = grpo.parse_flags(plain[1:]), sdrh_ema.parse_flags(cure[1:])
    assert (ROOT / start.unpack / sft.DIFFERENCE).exists() and (tmp_path / start.out).samefile(plain.model)
    assert [name for name, value in vars(plain).items() if getattr(cure, name) != value] == ["out"]
    assert plain.seed == 2 and plain.r > plain.b and cure.sharpen == 2
