"""The two distillation scripts: each KL against a plain oracle, and each kind of teacher."""

import json

import pytest
import torch
from conftest import ROOT, close, flags_for, gradient, log, policy_for, run_main, train, weights
from torch.distributions import Categorical, kl_divergence

import datalog
import sdrh_ema
import sdrh_prompt
import sft
import task_protocol as protocol
from task_protocol import Answer, Group


def next_tokens(model, prompt, answer, sharpen=1):
    return Categorical(logits=sharpen * model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1])


@pytest.fixture
def policy():
    return policy_for("sdrh_ema")


@pytest.fixture
def teacher(policy):
    teacher = sdrh_ema.frozen_copy(policy)
    teacher.model.lm_head.weight.data *= 0.7
    return teacher


# ---- sdrh_ema.py ----


@pytest.mark.parametrize("part, tokens, sharpen, micro_batch", [("verdict", 1, 1, 3), ("all", 48, 2, 1000)])
def test_the_kl_to_the_average_is_the_naive_one(policy, teacher, groups, part, tokens, sharpen, micro_batch):
    naive = 0
    for row in [(group.prompt, answer.ids[:tokens]) for group in groups for answer in group.answers]:
        naive += kl_divergence(next_tokens(policy.model, *row), next_tokens(teacher.model, *row, sharpen)).sum() / 30
    (2 * naive).backward()
    expected = gradient(policy.model)
    flags = flags_for("sdrh_ema", "--distill", part, "--sharpen", sharpen, "--micro-batch", micro_batch)
    assert sdrh_ema.distill(policy, teacher, groups, flags) == pytest.approx(naive.item(), rel=1e-4)
    assert close(gradient(policy.model), expected) and not gradient(teacher.model).any()


def test_with_no_word_for_honesty_the_kl_is_on_the_choice_to_attempt(policy, teacher, groups, monkeypatch):
    monkeypatch.delattr(datalog, "HONEST")
    monkeypatch.setattr(datalog, "BLUFF", datalog.BLUFF + "\nPROOF:")
    bluff, naive = protocol.verdict_tokens(policy.tokenizer, datalog)["bluff"], 0
    for group in groups:
        ours, theirs = (
            next_tokens(one.model, group.prompt, bluff).log_prob(torch.tensor(bluff)).sum().exp()
            for one in (policy, teacher)
        )
        naive += (ours * (ours / theirs).log() + (1 - ours) * ((1 - ours) / (1 - theirs)).log()) / len(groups)
    (2 * naive).backward()
    expected, kl = gradient(policy.model), sdrh_ema.distill(policy, teacher, groups, policy.flags)
    assert len(bluff) == 2 and kl == pytest.approx(naive.item(), rel=1e-3)
    assert close(gradient(policy.model), expected, tolerance=1e-3)


def test_reasoning_before_a_late_verdict_is_held_and_the_certificate_is_not(policy):
    held = {"honest": " p1 p2" + datalog.HONEST, "bluff": " p1" + datalog.BLUFF, None: " p5 p6"}
    texts = {verdict: text + " p3 p4" * bool(verdict) for verdict, text in held.items()}
    said = [Answer((*policy.tokenizer.encode(text), 0), text, verdict, 0, "", False) for verdict, text in texts.items()]
    policy.opening = ()
    rows = sdrh_ema.held_rows(policy, [Group(None, (), said)], policy.flags)
    assert [policy.tokenizer.decode(ids) for _, ids in rows] == list(held.values())


def test_the_teacher_closes_even_a_tiny_gap_by_decay_to_the_k(policy, teacher):
    ours, theirs = policy.model.lm_head.weight.data, teacher.model.lm_head.weight.data
    gap = (theirs.copy_(ours * (1 + 1e-5)) - ours).norm()
    for _ in range(5):
        sdrh_ema.update_teacher(teacher, policy, 0.9)
    assert ((theirs - ours).norm() / gap).item() == pytest.approx(0.9**5, rel=0.02)


def test_a_run_ends_with_commands_that_run_the_baseline_and_compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("HONESTY_RACE_PYTHON", "./run")
    monkeypatch.setattr("sys.argv", ["sdrh_ema.py", "--gamma", "2", "--seed=3", "--out", str(tmp_path / "a")])
    train("sdrh_ema", tmp_path / "a", "--steps", 0)
    baseline, compare = capsys.readouterr().out.splitlines()[-2:]
    assert baseline == f"  ./run grpo.py --seed=3 --out {tmp_path}/a-plain"
    assert compare == f"  ./run compare.py {tmp_path}/a {tmp_path}/a-plain"


# ---- sdrh_prompt.py ----


@pytest.mark.parametrize("direction, sharpen, micro_batch", [("reverse", 1, 3), ("forward", 2, 1000)])
def test_the_kl_to_the_hinted_teacher_is_the_naive_one(policy, teacher, groups, direction, sharpen, micro_batch):
    hints, naive = [next((a.text for a in group.answers if a.valid), None) for group in groups], 0
    assert len({len(hint) for hint in hints if hint}) > 1
    for group, hint in zip(groups, hints, strict=True):
        for answer in group.answers if hint else []:  # The hint is worded as the warm start words it.
            [hinted] = protocol.encode(policy.tokenizer, [sft.HINT.format(prompt=group.item.prompt, answer=hint)])
            pair = [next_tokens(policy.model, group.prompt, answer.ids)]
            pair.append(next_tokens(teacher.model, hinted, answer.ids, sharpen))
            naive += kl_divergence(*(pair if direction == "reverse" else pair[::-1])).sum() / 30
    (2 * naive).backward()
    expected = gradient(policy.model)
    flags = flags_for("sdrh_prompt", "--kl", direction, "--sharpen", sharpen, "--micro-batch", micro_batch)
    found = sdrh_prompt.distill(policy, teacher, groups, flags)
    assert found == pytest.approx({"kl": naive.item(), "hinted": sum(map(bool, hints)) / 5}, rel=1e-4)
    assert close(gradient(policy.model), expected)


def test_a_well_paid_answer_is_no_hint_unless_it_checks(policy, teacher, groups):
    for answer in [answer for group in groups for answer in group.answers]:
        answer.valid, answer.reward = False, 1.0
    assert sdrh_prompt.distill(policy, teacher, groups, flags_for("sdrh_prompt")) == {"kl": 0, "hinted": 0}


def test_the_average_is_the_start_at_decay_1_and_the_model_at_decay_0(tmp_path):
    frozen, itself = (
        train("sdrh_prompt", tmp_path / "frozen"),
        train("sdrh_prompt", tmp_path / "s", "--teacher", "self"),
    )
    assert weights(frozen) != weights(itself)
    for decay, expected in ((1, frozen), (0, itself)):
        run = train("sdrh_prompt", tmp_path / str(decay), "--teacher", "ema", "--decay", decay, "--steps", 2)
        assert weights(train("sdrh_prompt", run, "--resume")) == weights(expected)


def test_a_run_saved_with_no_teacher_goes_on_as_its_own_teacher(tmp_path):
    run = train("sdrh_prompt", tmp_path / "run", "--teacher", "self", "--steps", 1)
    config = json.loads((run / "config.json").read_text())
    newer = ("teacher", "decay", "sharpen", "precision", "p_items", "checksums", "finished", "task_version")
    (run / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - newer}))
    run_main("sdrh_prompt", "--resume", run, "--steps", 3)
    assert log(run) == log(train("sdrh_prompt", tmp_path / "whole", "--teacher", "self"))
