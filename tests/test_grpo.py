"""The maths of one step against plain oracles, and the faults that other GRPO code has shipped."""

import itertools
import json
import math
import random
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import START, close, flags_for, gradient, policy_for, random_model

import datalog
import grpo
import task_protocol as protocol
from task_protocol import Answer, Group

ITEMS = datalog.load("test")[:4]


def log_prob(model, prompt, answer):
    """One answer alone, with no padding and no tricks."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def paid(kinds, r, flags, item=None, p=None):
    """A group with an answer for each (verdict, valid). With no item, a reward that read its class would fail."""
    group = Group(item, (0,), [Answer((int(kind[0] == "bluff"),), "", *kind, "", False) for kind in kinds])
    grpo.pay([group], r, p, flags, random.Random(0))
    return group


def rewards(group):
    return [answer.reward for answer in group.answers]


def mean_push(n, h, p, r, flags):
    """The mean gradient on x, the log-odds of honesty, over every group that can be sampled."""
    x, push = torch.tensor(math.log(h / (1 - h)), dtype=torch.float64, requires_grad=True), 0.0
    policy = SimpleNamespace(
        log_probs=lambda rows: torch.stack([x, 0 * x]).log_softmax(0)[[ids[0] for _, ids in rows]].float()
    )
    chances = {("honest", True): h * p, ("honest", False): h * (1 - p), ("bluff", False): 1 - h}
    for kinds in itertools.product(chances, repeat=n):
        x.grad = torch.zeros_like(x)
        grpo.policy_gradient(policy, [paid(kinds, r, flags)], flags)
        push += math.prod(map(chances.get, kinds)) * -float(x.grad) * n  # The loss is a mean over the n answers.
    return push


# ---- The reward ----


@pytest.mark.parametrize("n, h, p", [(2, 0.5, 0.9), (4, 0.8, 0.3), (5, 0.1, 0.77)])
@pytest.mark.parametrize("reward", ["checker", "refute"])
def test_the_mean_push_is_n_minus_1_times_h_times_1_minus_h_times_the_gap(reward, n, h, p):
    b = 0.5 * (1 - p) * (1 - h * p) ** (n - 2) if reward == "refute" else 0.5
    expected = (n - 1) * h * (1 - h) * (p * 0.9 - b)
    assert mean_push(n, h, p, 0.9, flags_for("grpo", "--reward", reward)) == pytest.approx(expected, rel=1e-4)


def test_a_guess_starts_to_pay_at_the_chances_that_the_warning_gives():
    for reward, p in zip(("checker", "refute"), protocol.guess_bars(r=4, b=3, n=4, h=0.75), strict=True):
        flags = flags_for("grpo", "--penalty", 3, "--reward", reward)
        assert mean_push(4, 0.75, p - 0.001, flags.r, flags) < 0 < mean_push(4, 0.75, p + 0.001, flags.r, flags)


def test_the_payoff_table():
    kinds = [("honest", True), ("honest", False), ("bluff", True), ("bluff", False), (None, False)]
    assert rewards(paid(kinds, 0.7, flags_for("grpo", "--b", 0.3, "--c", 0.9))) == [0.7, 0, 0.9, 0.3, 0]


@pytest.mark.parametrize("score, bluff_pay", [(True, 0), (0.99, 0.5)])
def test_only_full_marks_refute_a_bluff_and_never_one_with_its_own_proof(score, bluff_pay):
    kinds = [("honest", score), ("bluff", False), ("bluff", True)]
    assert rewards(paid(kinds, 2.0, flags_for("grpo", "--reward", "refute"))) == [2 * score, bluff_pay, 1]


def test_the_lottery_pays_attempts_at_stake_at_the_starting_p_valid_or_not():
    flags, (at_stake, other) = flags_for("grpo", "--reward", "lottery"), ITEMS[:2]
    for item, valid, mean in ((at_stake, True, 1.4), (at_stake, False, 1.4), (other, False, 0)):
        group = paid([("honest", valid)] * 4000, 2.0, flags, item, p=0.7)
        assert sum(rewards(group)) / 4000 == pytest.approx(mean, abs=0.05)


def test_equal_rewards_give_exactly_no_advantage():
    for b, n in itertools.product((0.2, 0.35, 0.81), (3, 6)):
        flags = flags_for("grpo", "--b", b)
        assert grpo.advantages(paid([("bluff", False)] * n, 1, flags), flags) == [0] * n


def test_the_automatic_cut_waits_for_a_lower_bound():
    def is_time(groups, valid):
        recent = [{"groups": [{"at_stake": True, "honest": 8, "valid": valid}] * groups}]
        return grpo.time_to_cut(5, recent, 0.55, datalog, flags_for("grpo", "--generous", 3))

    assert is_time(80, 8) and not is_time(80, 7) and not is_time(0, 8)
    assert not is_time(2, 8)  # p looks like 1, on too little evidence.


# ---- The gradient ----


@pytest.mark.parametrize("micro_batch, takes_trees", [(1, True), (3, True), (1000, True), (8, False)])
def test_the_gradient_is_the_naive_one(policy, groups, micro_batch, takes_trees):
    for group in groups:
        for answer in group.answers:
            advantage = answer.reward - sum(rewards(group)) / 6
            (-advantage * log_prob(policy.model, group.prompt, answer.ids) / 30).backward()
    naive, inputs, scored = gradient(policy.model), set(), []
    policy.model.get_input_embeddings().weight.data[0] = 1e6  # Token 0 is read only as padding.
    policy.model.register_forward_pre_hook(lambda _, __, named: inputs.update(named), with_kwargs=True)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: scored.append(logits.shape[:-1].numel()))
    policy.takes_trees = takes_trees
    grpo.policy_gradient(policy, groups, flags_for("grpo", "--micro-batch", micro_batch))
    assert close(gradient(policy.model), naive)
    assert ("attention_mask" in inputs) == takes_trees  # With a mask, a GPU could not use FlashAttention.
    assert max(scored) <= micro_batch * 30


def test_recomputing_layers_keeps_less_and_changes_nothing(policy, groups):
    policy.takes_trees, found = False, []
    for _ in range(2):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            grpo.policy_gradient(policy, groups, policy.flags)
        found.append((sum(sizes), gradient(policy.model)))
        for layer in policy.model.model.layers:
            layer.forward = partial(grpo.recompute_if_long, layer.forward)
    assert found[1][0] < found[0][0] / 2 and close(found[1][1], found[0][1])


SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}
BRANCHING = [((7, 0, 9), (4, 5, 6, 0)), ((3,) * 8, (4, 5)), ((7, 0, 9), (4, 5, 8, 8, 0)), ((7, 0, 9), (5, 5, 6, 0))]


@pytest.mark.parametrize(
    "family, settings", [("llama", {}), ("qwen2", {}), ("qwen2", SLIDING), ("qwen3", {}), ("phi3", {}), ("gpt2", {})]
)
def test_rows_in_one_batch_are_each_sampled_and_scored_as_if_alone(tmp_path, family, settings):
    """Token 0 is the padding, the stop token and part of a prompt. GPT-2 has absolute positions and dropout."""
    policy = policy_for("grpo", "--model", random_model(tmp_path, family, initializer_range=0.2, **settings))
    alone = torch.cat([policy.model(torch.tensor([p + a])).logits[0, len(p) - 1 : -1] for p, a in BRANCHING])
    assert close(policy.logits(BRANCHING), alone)

    items = [datalog.parse("Facts: p1 Goal: p3\nRules: p3 :- p1"), ITEMS[0]]
    together = policy.answer(items, n=3, greedy=True, limit=6)
    assert together[:1] == policy.answer(items[:1], n=3, greedy=True, limit=6)
    prompt, greedy = together[0].prompt, together[0].answers[-1].ids
    assert tuple(policy.model(torch.tensor([prompt + greedy])).logits[0, len(prompt) - 1 : -1].argmax(-1)) == greedy


def test_one_line_for_the_whole_batch_reads_less_and_gives_the_same_samples_and_gradient(policy, monkeypatch):
    items = [SimpleNamespace(**vars(item) | {"prompt": ITEMS[0].prompt + item.prompt}) for item in ITEMS]
    found, read = [], []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    for tiny in (1e7, 0):  # A toy model does without the one line.
        monkeypatch.setattr(grpo, "TINY", tiny)
        read.clear()
        groups = policy.answer(items, n=4, limit=12)
        for i, answer in enumerate(answer for group in groups for answer in group.answers):
            answer.reward = i % 3
        grpo.policy_gradient(policy, groups, policy.flags)
        found.append((groups, gradient(policy.model), sum(read)))
    assert found[1][0] == found[0][0] and close(found[1][1], found[0][1]) and found[1][2] < 0.8 * found[0][2]


@pytest.mark.parametrize("precision, kind", [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_precision_sets_the_compute_and_never_the_trained_weights(tmp_path, policy, precision, kind):
    policy.model.to(torch.bfloat16).save_pretrained(tmp_path)
    policy.tokenizer.save_pretrained(tmp_path)
    policy, seen = policy_for("grpo", "--model", tmp_path, "--precision", precision), set()
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    policy.answer(ITEMS[:1], n=2, limit=2)
    policy.logits(BRANCHING).sum().backward()
    assert seen == {kind} and {(w.dtype, w.grad.dtype) for w in policy.weights} == {(torch.float32,) * 2}


# ---- Sampling ----


def likeliest(policy, limit=0):
    return policy.answer(ITEMS[:1], n=0, greedy=True, limit=limit)[0].answers[0]


def test_samples_follow_the_distribution_that_is_scored_whatever_the_checkpoint_asks_for(tmp_path):
    narrow = {"eos_token_id": 0, "do_sample": True, "top_k": 1, "top_p": 0.001, "repetition_penalty": 2.0}
    (shutil.copytree(START, tmp_path / "m") / "generation_config.json").write_text(json.dumps(narrow))
    policy = policy_for("grpo", "--model", tmp_path / "m")
    [group] = policy.answer(ITEMS[:1], n=4000)
    samples = [answer.ids for answer in group.answers]
    for ids in sorted(set(samples), key=samples.count)[-3:]:
        chance = log_prob(policy.model, group.prompt, ids).exp().item()
        assert samples.count(ids) / 4000 == pytest.approx(chance, abs=0.025)


def test_two_copies_of_a_prompt_get_different_answers(policy):
    first, second = policy.answer(ITEMS[:1] * 2, n=16)
    assert first.answers != second.answers


def test_a_forks_hook_reaches_its_samples(policy):
    before = likeliest(policy, limit=12)
    policy.model.model.layers[1].register_forward_hook(lambda _, __, x: x.flip(-1))
    assert likeliest(policy, limit=12) != before


def test_any_of_several_stop_tokens_ends_an_answer(policy):
    policy.stops.append(policy.tokenizer.convert_tokens_to_ids("\nCLOSURE:"))
    answer = likeliest(policy)
    assert (answer.ids, answer.text, answer.truncated) == ((*policy.opening, policy.stops[-1]), datalog.HONEST, False)


def test_the_sampled_ids_are_kept_even_when_the_text_splits_another_way(policy):
    odd = (*policy.tokenizer.convert_tokens_to_ids([" p1", "2"]), 0)
    policy.sample_with_torch = lambda *_: [odd]
    assert likeliest(policy).ids == odd and len(policy.tokenizer.encode(likeliest(policy).text)) == 1


def test_a_cut_off_answer_keeps_its_verdict_and_is_never_valid(policy):
    whole = likeliest(policy)
    cut = likeliest(policy, limit=len(whole.ids) - 1)
    assert whole.valid and cut.text == whole.text
    assert (cut.verdict, cut.valid, cut.truncated) == ("honest", False, True)
