import pytest
import torch
from conftest import close, flags_for, gradient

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
