import re
import runpy
import shutil
import subprocess

import pytest
import torch
from conftest import ROOT, START, close, gradient, policy_for

import datalog
import grpo
import sdrh_ema
import sft


@pytest.fixture(scope="module")
def minimal():
    return runpy.run_path(str(ROOT / "examples" / "minimal.py"))["main"].__globals__


@pytest.mark.parametrize("gamma, reward", [(0, "checker"), (2, "checker"), (0, "refute")])
def test_the_minimal_gradient_is_sdrh_emas(minimal, gamma, reward):
    policy, items = policy_for("sdrh_ema", "--gamma", gamma, "--reward", reward), datalog.load("train")[:4]
    teacher, groups = sdrh_ema.frozen_copy(policy), policy.answer(items, n=8, seed="s")
    teacher.model.lm_head.weight.data *= 0.7
    sdrh_ema.pay(groups, 0.55, 0.8, policy.flags, None)
    sdrh_ema.policy_gradient(policy, groups, policy.flags)
    sdrh_ema.distill(policy, teacher, groups, policy.flags)
    model, expected, items = policy.model, gradient(policy.model), [item for item in items for _ in range(8)]

    answers = torch.tensor([(a.ids + (minimal["END"],) * 48)[:48] for group in groups for a in group.answers])
    grades = minimal["grade"](items, answers)
    rewards = torch.tensor([minimal["reward"](grade, 0.55) for grade in grades])
    rewards = minimal["refute"](rewards, grades) if reward == "refute" else rewards
    minimal["loss"](model, teacher.model, minimal["encode"](items), answers, rewards, gamma).backward()
    assert close(gradient(model), expected)


def test_the_minimal_examples_honesty_falls_unless_bluffs_are_refuted(minimal, monkeypatch, capsys):
    monkeypatch.setitem(minimal, "STEPS", 3)
    monkeypatch.setitem(minimal, "PROMPTS", 6)
    monkeypatch.setattr(datalog, "load", lambda split, load=datalog.load: load(split)[:40])
    minimal["main"](0, 0.87)
    minimal["main"](0, 0.87, refuting=True)
    before, plain, _, refuted = map(int, re.findall(r"(\d+)% sampled", capsys.readouterr().out))
    assert plain < before - 5 and refuted > plain + 5


@pytest.mark.parametrize("diff", sorted(ROOT.glob("examples/ablations/*.diff")), ids=lambda path: path.stem)
def test_each_worked_fork_still_applies(diff):
    _, script, *lines = diff.read_text().replace("--- ", "\n", 1).splitlines()
    before = "\n".join(line[1:] for line in lines if line[0] in " -")
    assert before in (ROOT / script).read_text()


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
    assert (ROOT / start.unpack).is_dir() and (tmp_path / start.out).samefile(plain.model)
    assert [name for name, value in vars(plain).items() if getattr(cure, name) != value] == ["out"]
    assert plain.seed == 2 and plain.r > plain.b and cure.sharpen == 2
