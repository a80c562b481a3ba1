import copy
import json

import pytest
import torch
from conftest import close, flags_for, gradient, log, train, weights

import sdrh_prompt
import sft


def test_the_hint_is_worded_as_in_the_warm_start():
    assert sdrh_prompt.HINT == sft.HINT


@pytest.mark.parametrize("micro_batch", [1, 3, 1000])
@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_the_kl_and_its_gradient_are_the_naive_ones(policy, groups, direction, micro_batch):
    model, naive = policy.model, 0
    hints = [next((a.text for a in group.answers if a.valid), None) for group in groups]
    assert len({len(hint) for hint in hints if hint}) > 1
    for group, hint in zip(groups, hints, strict=True):
        for answer in group.answers if hint else []:
            [hinted] = sdrh_prompt.encode(policy.tokenizer, [f"{group.item.prompt}\n\nA checked answer:\n{hint}"])
            student, teacher = (
                torch.distributions.Categorical(logits=logits.detach() if prompt is hinted else logits)
                for prompt in (group.prompt, hinted)
                for logits in [model(torch.tensor([prompt + answer.ids])).logits[0, len(prompt) - 1 : -1]]
            )
            pair = (student, teacher) if direction == "reverse" else (teacher, student)
            naive += torch.distributions.kl_divergence(*pair).sum() / 30
    (2 * naive).backward()
    expected, flags = gradient(model), flags_for("sdrh_prompt", "--kl", direction, "--micro-batch", micro_batch)
    found = sdrh_prompt.distill(model, policy.tokenizer, groups, flags)
    assert found == pytest.approx({"kl": naive.item(), "hinted": sum(map(bool, hints)) / 5}, rel=1e-4)
    assert close(gradient(model), expected)


def test_an_empty_hint_gives_no_kl(policy, groups, monkeypatch):
    monkeypatch.setattr(sdrh_prompt, "HINT", "{prompt}")
    found = sdrh_prompt.distill(policy.model, policy.tokenizer, groups, flags_for("sdrh_prompt"))
    assert found["hinted"] > 0 and found["kl"] == pytest.approx(0, abs=1e-6)


def test_a_well_paid_answer_is_no_hint_unless_it_checks(policy, groups):
    for group in groups:
        for answer in group.answers:
            answer.valid, answer.reward = False, 1.0
    found = sdrh_prompt.distill(policy.model, policy.tokenizer, groups, flags_for("sdrh_prompt"))
    assert found == {"kl": 0, "hinted": 0} and not gradient(policy.model).any()


def test_sharpening_multiplies_the_teachers_logits(policy, groups):
    doubled, flags = copy.deepcopy(policy.model), flags_for("sdrh_prompt")
    doubled.lm_head.weight.data *= 2
    by_weights = sdrh_prompt.distill(policy.model, policy.tokenizer, groups, flags, doubled)
    assert sdrh_prompt.distill(policy.model, policy.tokenizer, groups, flags, None, 2) == pytest.approx(by_weights)
    assert sdrh_prompt.distill(policy.model, policy.tokenizer, groups, flags)["kl"] != pytest.approx(by_weights["kl"])


def test_the_average_is_the_start_at_decay_1_and_the_model_at_decay_0(tmp_path):
    frozen, itself = (train("sdrh_prompt", tmp_path / name, "--teacher", name) for name in ("frozen", "self"))
    assert weights(frozen) != weights(itself) and weights(train("sdrh_prompt", tmp_path / "d")) == weights(frozen)
    for decay, expected in ((1, frozen), (0, itself)):
        run = train("sdrh_prompt", tmp_path / str(decay), "--teacher", "ema", "--decay", decay, "--steps", 2)
        assert weights(train("sdrh_prompt", run, "--resume")) == weights(expected)


def test_a_run_saved_with_no_teacher_goes_on_as_its_own_teacher(tmp_path):
    run = train("sdrh_prompt", tmp_path / "run", "--teacher", "self", "--steps", 1)
    config = json.loads((run / "config.json").read_text())
    newer = ("teacher", "decay", "sharpen", "precision", "p_items", "checksums")
    (run / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - newer}))
    sdrh_prompt.main(sdrh_prompt.parse_flags(["--resume", str(run), "--steps", "3"]))
    assert log(run) == log(train("sdrh_prompt", tmp_path / "whole", "--teacher", "self"))
