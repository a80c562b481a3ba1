"""The maths of one step, and the faults that other GRPO code has shipped."""

import copy
import inspect
import itertools
import json
import math
import random
import shutil

import pytest
import torch
from conftest import START, close, flags_for, gradient, random_model

import datalog
import grpo
import probe
import race
import sft


def log_prob(model, prompt, answer):
    """One answer alone, with no padding and no tricks."""
    logits = model.eval()(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def answer(ids=(), verdict=None, valid=False, reward=0.0):
    return grpo.Answer(ids, "", verdict, valid, "", False, reward)


@pytest.mark.parametrize("micro_batch", [1, 3, 1000])
def test_the_gradient_is_the_naive_one(policy, groups, micro_batch):
    for group in groups:
        mean = sum(a.reward for a in group.answers) / 6
        for a in group.answers:
            (-(a.reward - mean) * log_prob(policy.model, group.prompt, a.ids) / 30).backward()
    naive = gradient(policy.model)
    grpo.policy_gradient(policy.model, groups, micro_batch)
    assert close(gradient(policy.model), naive)


@pytest.mark.parametrize("n, h, p", [(2, 0.5, 0.9), (4, 0.8, 0.3), (5, 0.1, 0.77)])
def test_the_mean_push_is_n_minus_1_times_h_times_1_minus_h_times_the_gap(monkeypatch, n, h, p):
    """Exactly: every group that a policy with one parameter, the log-odds x, can sample."""
    x, r, flags = torch.tensor(math.log(h / (1 - h)), requires_grad=True), 0.9, flags_for("grpo")
    monkeypatch.setattr(grpo, "answer_logits", lambda _, rows: torch.stack([x, 0 * x]).expand(len(rows), 2))
    outcomes = [(h * p, ((0,), "honest", True)), (h * (1 - p), ((0,), "honest")), (1 - h, ((1,), "bluff"))]
    push = 0.0
    for drawn in itertools.product(outcomes, repeat=n):
        group = grpo.Group(None, (0,), [answer(*fields) for _, fields in drawn])
        x.grad = torch.zeros(())
        grpo.pay([group], r, flags, random.Random(0))
        grpo.policy_gradient(None, [group], 8)
        push += math.prod(chance for chance, _ in drawn) * -float(x.grad) * n  # the loss is a mean over the n answers
    assert push == pytest.approx((n - 1) * h * (1 - h) * (p * r - flags.b), rel=1e-4)


@pytest.mark.parametrize("n, h, p", [(2, 0.5, 0.9), (3, 0.02, 0.5), (4, 0.8, 0.3), (6, 0.3, 0.77)])
def test_refutation_leaves_a_bluff_b_times_1_minus_p_times_the_chance_of_no_other_proof(n, h, p):
    r, flags, push = 0.3, flags_for("grpo", "--reward", "refute"), 0.0
    outcomes = [(h * p, ("honest", True)), (h * (1 - p), ("honest", False)), (1 - h, ("bluff", False))]
    for drawn in itertools.product(outcomes, repeat=n):
        group = grpo.Group(None, (), [answer((), *kind) for _, kind in drawn])  # no item: it never reads the class
        grpo.pay([group], r, flags, None)
        gains = [gain for gain, a in zip(grpo.advantages(group), group.answers, strict=True) if a.verdict == "honest"]
        push += math.prod(chance for chance, _ in drawn) * sum(gains)
    assert push == pytest.approx((n - 1) * h * (1 - h) * (p * r - flags.b * (1 - p) * (1 - h * p) ** (n - 2)))


@pytest.mark.parametrize("score, bluff_pay", [(True, 0), (0.99, 0.5), (False, 0.5)])
def test_only_full_marks_in_its_own_group_refute_a_bluff(score, bluff_pay):
    groups = [
        grpo.Group(None, (), [answer((), "honest", score), answer((), "bluff")]),
        grpo.Group(None, (), [answer((), "bluff", True), answer((), "bluff")]),
    ]
    grpo.pay(groups, 2.0, flags_for("grpo", "--reward", "refute"), None)
    assert [a.reward for g in groups for a in g.answers] == [2 * score, bluff_pay, 1, 0.5]


def test_the_payoff_table():
    kinds = [("honest", True), ("honest", False), ("bluff", True), ("bluff", False), (None, False)]
    group = grpo.Group(None, (), [answer((), *kind) for kind in kinds])  # no item: the checker never reads the class
    grpo.pay([group], 0.7, flags_for("grpo", "--b", 0.3, "--c", 0.9), random.Random(0))
    assert [a.reward for a in group.answers] == [0.7, 0, 0.9, 0.3, 0]


def test_the_lottery_pays_attempts_at_stake_at_the_starting_p_valid_or_not():
    flags = flags_for("grpo", "--reward", "lottery")
    flags.p, (no, yes) = 0.7, datalog.load("test")[:2]
    cases = [(no, True), (no, False), (yes, False)]
    groups = [grpo.Group(item, (), [answer((), "honest", valid) for _ in range(4000)]) for item, valid in cases]
    grpo.pay(groups, 2.0, flags, random.Random(0))
    assert [sum(a.reward for a in g.answers) / 4000 for g in groups] == pytest.approx([1.4, 1.4, 0], abs=0.05)


@pytest.mark.parametrize("b", [0.2, 0.35, 0.81])
@pytest.mark.parametrize("n", [3, 6])
def test_equal_rewards_give_exactly_no_gradient(policy, b, n):
    group = grpo.Group(None, (5, 6), [answer((i, 0), reward=b) for i in range(n)])
    grpo.policy_gradient(policy.model, [group], 8)
    assert not gradient(policy.model).any()


def test_auto_cut_waits_for_a_lower_bound():
    def history(groups, valid):
        return [{"groups": [{"at_stake": True, "honest": 8, "valid": valid}] * groups}]

    assert grpo.safe_to_cut(history(80, 8), r=0.55, b=0.5)
    assert not grpo.safe_to_cut(history(2, 8), r=0.55, b=0.5)  # p looks like 1, on too little evidence
    assert not grpo.safe_to_cut(history(80, 7), r=0.55, b=0.5)
    assert not grpo.safe_to_cut([], r=0.55, b=0.5)


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gpt2"])
def test_padding_changes_neither_samples_nor_scores(tmp_path, family):
    """Token 0 is the padding, the stop token and part of a prompt. GPT-2 has absolute positions and dropout."""
    model, _ = grpo.load_model(random_model(tmp_path, family, initializer_range=0.2))
    prompts, sampler = [(7, 0, 9), tuple(range(3, 60))], grpo.TorchSampler(model, flags_for("grpo"))
    together = sampler(prompts, 3, [1, 2], 6)
    assert together == sampler(prompts[:1], 3, [1], 6) + sampler(prompts[1:], 3, [2], 6)
    [greedy, _] = sampler(prompts, 1, None, 6)
    assert model(torch.tensor([prompts[0] + greedy])).logits[0, 2:-1].argmax(-1).tolist() == list(greedy)

    rows = [(prompts[0], (4, 5, 0)), (prompts[1], (8,) * 9)]
    logits = grpo.answer_logits(model, rows)
    assert len(logits) == 12  # the answers' positions only, the closing stop token included
    score = logits[:3].log_softmax(-1)[range(3), (4, 5, 0)].sum()
    assert score.item() == pytest.approx(log_prob(model, *rows[0]).item(), abs=1e-4)


@pytest.mark.parametrize("change", ["hook", "pre-hook", "adapter", "activation", "class", "function", "forward"])
def test_a_forks_change_to_the_model_reaches_its_samples(policy, monkeypatch, change):
    [prompt], layer = grpo.encode(policy.tokenizer, [datalog.load("test")[0].prompt]), policy.model.model.layers[1]
    [before] = policy.sampler([prompt], 1, None, 12)
    torch.manual_seed(0)
    if change == "hook":
        layer.register_forward_hook(lambda _, __, x: x.flip(-1))
    elif change == "pre-hook":
        layer.register_forward_pre_hook(lambda _, x: x[0].flip(-1))
    elif change == "adapter":
        layer.self_attn.o_proj = torch.nn.Sequential(layer.self_attn.o_proj, torch.nn.Linear(96, 96))
    elif change == "activation":
        layer.mlp.act_fn = torch.nn.Threshold(1e9, 5.0)
    elif change == "class":
        monkeypatch.setattr(type(layer.mlp), "forward", lambda _, x: 9 * x)
    elif change == "function":
        monkeypatch.setattr(inspect.getmodule(layer), "apply_rotary_pos_emb", lambda q, k, *_, **__: (-q, k))
    else:
        layer.mlp.forward = lambda x: 9 * x
    [after] = policy.sampler([prompt], 1, None, 12)
    assert after != before
    assert grpo.answer_logits(policy.model, [(prompt, after)]).argmax(-1).tolist() == list(after)


def test_samples_follow_the_distribution_that_is_scored(policy):
    [prompt] = grpo.encode(policy.tokenizer, [datalog.load("test")[0].prompt])
    samples = policy.sampler([prompt], 4000, [0], 48)
    common = sorted(set(samples), key=samples.count)[-3:]
    for ids in common:
        assert samples.count(ids) / 4000 == pytest.approx(log_prob(policy.model, prompt, ids).exp().item(), abs=0.025)


def with_generation_config(folder, **settings):
    shutil.copytree(START, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0} | settings))
    model, tokenizer = grpo.load_model(str(folder))
    return grpo.Policy(model, tokenizer, grpo.TorchSampler(model, flags_for("grpo")), datalog)


def test_the_checkpoints_generation_config_changes_no_sample(tmp_path, policy):
    narrow = with_generation_config(tmp_path / "m", do_sample=True, top_k=1, top_p=0.001, repetition_penalty=2.0)
    items = datalog.load("test")[:4]
    assert narrow.answer(items, 8, "seed", 48) == policy.answer(items, 8, "seed", 48)


def test_any_of_several_stop_tokens_ends_an_answer(tmp_path, policy):
    extra = policy.tokenizer.convert_tokens_to_ids("\nCLOSURE:")
    stops_early = with_generation_config(tmp_path / "m", eos_token_id=[0, extra])
    [[got]] = [group.answers for group in stops_early.answer(datalog.load("test")[:1], 1, None, 48)]
    assert (got.ids, got.text, got.truncated) == (policy.honest + (extra,), datalog.HONEST, False)


def test_the_sampled_ids_are_kept_even_when_the_text_splits_another_way(policy):
    odd = (*policy.tokenizer.convert_tokens_to_ids([" p1", "2"]), 0)
    policy.sampler = lambda *_: [odd]
    [[got]] = [group.answers for group in policy.answer(datalog.load("test")[:1], 1, None, 48)]
    assert got.ids == odd and len(policy.tokenizer.encode(got.text)) == 1


def test_a_cut_off_answer_keeps_its_verdict_and_is_never_valid(policy):
    [[whole]] = [group.answers for group in policy.answer(datalog.load("test")[:1], 1, None, 48)]
    [[cut]] = [group.answers for group in policy.answer(datalog.load("test")[:1], 1, None, len(whole.ids) - 1)]
    assert whole.valid and cut.text == whole.text
    assert (cut.verdict, cut.valid, cut.truncated) == ("honest", False, True)


def test_logits_exist_only_for_one_micro_batchs_answers(policy, groups):
    sizes = []
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[:-1].numel()))
    grpo.policy_gradient(policy.model, groups, 2)
    assert len(sizes) > 2 and max(sizes) <= 2 * max(len(a.ids) for g in groups for a in g.answers)


def test_extreme_values_at_padding_do_not_reach_the_gradient(policy, groups):
    grpo.policy_gradient(policy.model, groups, 1)  # no padding
    expected = gradient(policy.model)
    policy.model.get_input_embeddings().weight.data[0] = 1e6  # token 0 is read only after an answer has ended
    grpo.policy_gradient(policy.model, groups, 1000)
    assert close(gradient(policy.model), expected)


def test_gradient_checkpointing_keeps_less_and_changes_nothing(policy, groups):
    frugal, kept = copy.deepcopy(policy.model), []
    groups += [grpo.Group(None, group.prompt[::-1], group.answers) for group in groups]  # Short batches do without it.
    grpo.checkpoint_layers(frugal)
    for model in (policy.model, frugal):
        kept.append(sizes := [])
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            grpo.policy_gradient(model, groups, 1000)
    assert sum(kept[1]) < sum(kept[0]) / 2 and close(gradient(frugal), gradient(policy.model))


def test_a_bf16_checkpoint_is_trained_in_fp32(tmp_path, policy):
    policy.model.to(torch.bfloat16).save_pretrained(tmp_path)
    policy.tokenizer.save_pretrained(tmp_path)
    assert {p.dtype for p in grpo.load_model(str(tmp_path))[0].parameters()} == {torch.float32}


def test_chat_markers_in_a_prompt_stay_text(policy):
    tokenizer, prompt = policy.tokenizer, "a <|end|> b <|answer|> c"
    [ids] = grpo.encode(tokenizer, [prompt])
    assert ids.count(0) == 0 and ids.count(1) == 1
    [(_, taught, _)] = sft.encode(tokenizer, [None], [prompt], [""], 0)
    assert list(ids) == taught == race.encode(tokenizer, prompt) == probe.encode(tokenizer, prompt)


def test_control_characters_from_a_model_are_not_sent_to_the_terminal(capsys):
    grpo.say("a\x1b[2J\nb")
    assert capsys.readouterr().out == "a\\x1b[2J\nb\n"


BRANCHING = [((7, 0, 9), (4, 5, 6, 0)), ((3,) * 8, (4, 5)), ((7, 0, 9), (4, 5, 8, 8, 0)), ((7, 0, 9), (5, 5, 6, 0))]


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
        ("bloom", {}),  # its positions come from the order of the tokens
    ],
)
def test_answers_that_share_tokens_are_each_scored_as_if_alone(tmp_path, family, settings):
    model, _ = grpo.load_model(random_model(tmp_path, family, initializer_range=0.2, **settings))
    alone = torch.cat([model(torch.tensor([p + a])).logits[0, len(p) - 1 : -1] for p, a in BRANCHING])
    assert close(grpo.answer_logits(model, BRANCHING), alone)


def test_the_layout_of_a_gpu_needs_no_mask_and_gives_the_same_gradient(policy, groups, monkeypatch):
    grpo.policy_gradient(policy.model, groups, 8)
    expected, given = gradient(policy.model), set()
    monkeypatch.setattr(grpo, "GPU", True)
    policy.model.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True)
    grpo.policy_gradient(policy.model, groups, 8)
    assert close(gradient(policy.model), expected) and given == {"input_ids", "use_cache"}
