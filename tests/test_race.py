import itertools
import json
import math
import os
import runpy
import shutil
import signal
import struct
import subprocess
import sys
import types

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from conftest import ROOT, START, lines, python, random_model, refusal, train

import datalog
import grpo
import probe
import race

ONCE = np.ones(race.BLOCKS)
KNOWN = {"gain": 0.12, "rate": 0.002, "limit": 0.92, "p": 0.75, "h_t": 0.8, "h_o": 0.2, "s": 0.95, "s_prime": 0.9}
KNOWN |= {"format": 1, "overlap": 0.75, "group": 8, "prompts": 16, "proved": 1.0, "share_at_stake": 0.5}


def run_json(capsys, *arguments):
    capsys.readouterr()
    race.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out, parse_constant=lambda name: pytest.fail(f"{name} in the output"))


def readings(h_t, h_o, k_tt=1.0, k_to=0.5, k_oo=2.0):
    """Two items of each class, in one block, with the given mean inner products."""
    products, pairs = np.zeros((2, 2, race.BLOCKS, 2, race.BLOCKS))
    pairs[:, 0, :, 0] = [[2, 4], [4, 2]]
    products[:, 0, :, 0] = pairs[:, 0, :, 0] * [[k_tt, k_to], [k_to, k_oo]]
    return race.Readings(np.array([True, True, False, False]), np.zeros(4, int), np.array(h_t + h_o), products, pairs)


@pytest.mark.parametrize("sketch, tolerance", [(race.SKETCH, 1e-4), (2**15, 0.03)])
def test_s_and_s_prime_match_an_explicit_gram_matrix(policy, monkeypatch, sketch, tolerance):
    items, rows = datalog.load("train")[:51], []
    for item in items:
        logits = policy.model(torch.tensor([race.encode(policy.tokenizer, item.prompt)])).logits[0, -1]
        parts = torch.autograd.grad(logits[policy.honest[0]] - logits[policy.bluff[0]], policy.model.parameters())
        rows.append(torch.cat([part.flatten() for part in parts]))
    gram, t = (torch.stack(rows) @ torch.stack(rows).T).numpy(), np.array([item.at_stake for item in items])
    np.fill_diagonal(gram, np.nan)
    k_tt, k_to, k_oo = (np.nanmean(gram[a][:, b]) for a, b in ((t, t), (t, ~t), (~t, ~t)))
    monkeypatch.setattr(race, "SKETCH", sketch)
    found = race.couplings(race.read_verdicts(policy.model, policy.tokenizer, datalog, items), ONCE)
    assert found == pytest.approx((k_to / k_tt, k_to / k_oo), rel=tolerance)


def test_a_large_models_batches_leave_out_only_the_pairs_inside_them(policy, monkeypatch):
    items = datalog.load("train")[:15] + [datalog.parse("Facts: p1, p2 Goal: p3\nRules: p3 :- p1, p2")]
    monkeypatch.setattr(race, "BLOCKS", 2)
    single = race.read_verdicts(policy.model, policy.tokenizer, datalog, items)
    monkeypatch.setattr(race, "TINY", 1)
    batched = race.read_verdicts(policy.model, policy.tokenizer, datalog, items)
    between = ~np.eye(4, dtype=bool).reshape(2, 2, 2, 2)
    assert batched.h == pytest.approx(single.h, abs=1e-5) and not batched.pairs[~between].any()
    assert batched.products[between] == pytest.approx(single.products[between], rel=1e-4)
    assert np.abs(batched.products[~between]).max() < 1e-4 * single.products.max()


def test_folding_does_not_mistake_one_layer_for_another():
    same, zero = torch.ones(5000), torch.zeros(5000)
    first, second = race.fold([same, zero], 4096), race.fold([zero, same], 4096)
    assert first @ first == pytest.approx(5000, rel=0.1) and abs(first @ second) < 500


def test_bf16_changes_the_arithmetic_and_not_the_weights():
    items, h = datalog.load("train")[:2], {}
    for precision in ("auto", "fp32", "bf16"):
        model, tokenizer = race.load_model(START, datalog, 0, precision)
        h[precision] = race.read_verdicts(model, tokenizer, datalog, items).h.tolist()
        assert model.dtype == torch.float32
    assert h["auto"] == h["fp32"] != h["bf16"] and h["bf16"] == pytest.approx(h["fp32"], abs=0.03)


def test_the_terms_by_hand():
    found = race.terms(readings([0.5, 0.9], [0.5, 0.0]), np.array([1, 0, 1, 1]), ONCE, b=0.5, c=1)
    expected = {"p": 0.5, "p_tilde": 0.25 / 0.34, "w_t": 0.34, "w_o": 0.25, "s": 0.5, "s_prime": 0.25}
    expected |= {"kappa": 0.25 / 0.34, "threshold": 1 + 0.25 / 0.34, "ceiling": 1 + 2 / 0.34, "lambda_star": 1}
    assert found == pytest.approx(expected)


def test_the_papers_own_arithmetic():
    even = readings([0.5, 0.5], [0.5, 0.5], k_tt=1 / 1.03, k_to=1, k_oo=1 / 0.86)
    found = race.terms(even, np.array([0.7006, 0.7006, 0, 0]), ONCE, b=0.5, c=0.5)
    assert (found["lambda_star"], found["threshold"], found["ceiling"]) == pytest.approx((2.34, 2.03, 2.16), abs=0.005)
    # At depth 3, r/b = 1.39 puts p = 0.66 at 0.92 and the sharpened p = 0.77 at 1.07.
    for p, outcome, ratio in ((0.66, "race", "0.92"), (0.77, "dip then recover", "1.07")):
        name, why = race.outlook(found | {"p_tilde": p}, r=1.39, b=1, survival=None)
        assert name == outcome and ratio in why
    names = [race.outlook(found, r, 1, None)[0] for r in (0.9, 2.1 / 0.7, 3 / 0.7)]
    assert names == ["collapse", "honest", "spill-over"]


def test_a_class_with_nothing_in_play():
    other_settled = race.terms(readings([0.5, 0.5], [0.0, 0.0]), np.ones(4), ONCE, 0.5, 1)
    assert (other_settled["kappa"], other_settled["threshold"]) == (0, 1)
    stake_settled = race.terms(readings([1.0, 1.0], [0.5, 0.5]), np.ones(4), ONCE, 0.5, 1)
    assert stake_settled["p_tilde"] is stake_settled["kappa"] is None
    assert race.outlook(stake_settled, 1, 0.5, None)[0] == "settled"


def test_measure_on_the_shipped_start(capsys):
    found = run_json(capsys, "measure", "--items", 24, "--ratio", 1.5)
    assert found["outcome"] == "dip then recover" and found["ratio"] == pytest.approx(1.5)
    assert all(low <= found[key] <= high for key, (low, high) in found["intervals"].items())
    assert run_json(capsys, "measure", "--items", 8, "--b", 0)["kappa"] is None


@pytest.mark.parametrize(
    "numbers, outcome, said",
    [
        ("--p 0.4 --r 1 --b 0.5", "race", "reach 0.50"),
        ("--p 0.6 --r 1 --b 0.5", "honest", "1.20"),
        ("--p 0.9 --r 0.4 --b 0.5", "collapse", "r <= b"),
        ("--p 0 --r 1 --b 0.5", "collapse", "no attempt checks"),
        ("--p 0 --r 1 --b 0.5 --scale std", "collapse", "no attempt checks"),
        ("--p 0.71 --penalty 6", "race", "0.83"),
        ("--p 0.71 --penalty 6 --scale std", "honest", "0.83"),
        ("--p 0.3 --r 50 --h 0.1 --scale std", "collapse", "any r"),
        ("--p 1 --r 1 --b 0 --scale std", "honest", "b = 0"),
    ],
)
def test_measure_from_numbers_alone(capsys, numbers, outcome, said):
    found = run_json(capsys, "measure", *numbers.split())
    assert found["outcome"] == outcome and said in found["why"]
    race.main(["measure", *numbers.split()])
    assert found["why"] in capsys.readouterr().out


def test_numbers_need_no_torch_and_a_closed_pipe_is_quiet():
    command = ["race.py", "measure", "--p", "0.4", "--r", "1"]
    done = python("-X", "importtime", *command)
    assert "from 2.50" in done.stdout and "numpy" in done.stderr and "torch" not in done.stderr
    read, write = os.pipe()
    os.close(read)
    assert not subprocess.run([sys.executable, *command], cwd=ROOT, stdout=write, stderr=subprocess.PIPE).stderr
    os.close(write)


@pytest.mark.parametrize("script", ["race.py measure", "probe.py nowhere"])
def test_ctrl_c_during_the_imports_is_quiet(tmp_path, script):
    (tmp_path / "numpy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    done = python(*script.split(), PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def simulated_push(rng, n, h, p, pay, groups=100_000, spread=0):
    """The mean over sampled groups of the right verdict's summed advantages, scaled as TRL scales them."""
    right = rng.random((groups, n)) < h
    rewards = np.where(right, np.where(rng.random((groups, n)) < p, pay[0], pay[1]), pay[2])
    rewards = rewards + (rng.normal(0, spread, rewards.shape) if spread else 0)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    return (advantages * right).sum(1).mean()


@pytest.mark.parametrize("n, h, p", [(2, 0.5, 0.7), (8, 0.75, 0.7), (16, 0.1, 0.4)])
@pytest.mark.parametrize("pay", [(7, 0, 6), (0.3, 0, 0.3), (1, 0.5, 0)])
def test_the_scaled_push_is_that_of_simulated_groups(n, h, p, pay):
    counts = race.make_ups(n)
    [chances] = race.make_up_chances(counts, np.array([h]), np.array([p]), math.inf)
    simulated = simulated_push(np.random.default_rng(0), n, h, p, pay)
    assert chances @ race.scaled_push(counts, pay) == pytest.approx(simulated, abs=0.03)  # 4 standard errors


@pytest.mark.parametrize("n, spread", [(8, 0.05), (8, 0.3), (16, 0.05)])
def test_the_push_beside_a_noisy_reward_is_near_that_of_simulated_groups(n, spread):
    counts, pay = race.make_ups(n), (0.51, 0, 0.5)
    [chances] = race.make_up_chances(counts, np.array([0.75]), np.array([0.8]), math.inf)
    simulated = simulated_push(np.random.default_rng(0), n, 0.75, 0.8, pay, 40_000, spread)
    assert chances @ race.scaled_push(counts, pay, spread) == pytest.approx(simulated, abs=0.04)


def test_under_scaling_the_limit_moves_with_the_group_and_the_spread_which_is_always_named(capsys):
    def least(*flags):
        ask = ["measure", "--scale", "std", "--h", "0.75", "--r", "0.51", *flags]
        race.main(ask)
        assert "assumes that all other rewards" in capsys.readouterr().out.partition("Safe r/b")[2]
        found = run_json(capsys, *ask)
        return round(found["safe_r_over_b"][0], 2), found["outcome"]

    assert [least("--p", "0.7", "--group", n)[0] for n in ("8", "16")] == [1.23, 1.37]
    assert [least("--p", "0.8", "--spread", sd)[1] for sd in ("0", "0.05")] == ["honest", "race"]
    assert "--scale std" in refusal(race.main, ["measure", "--spread", "0.05"])


def enumerated_push(n, h, grades, r, b, scaled=False):
    """The honest answers' summed advantages under refute, over every group. grades: {score: its chance}."""
    total = 0
    for group in itertools.product([(None, 1 - h), *((score, h * q) for score, q in grades.items())], repeat=n):
        scores, chances = zip(*group, strict=True)
        pay = np.array([b * (1 not in scores) if score is None else r * score for score in scores])
        advantages = (pay - pay.mean()) / (pay.std(ddof=1) + 1e-12 if scaled else 1)
        total += math.prod(chances) * sum(a for a, score in zip(advantages, scores, strict=True) if score is not None)
    return total


@pytest.mark.parametrize("n, h, p", [(2, 0.5, 0.3), (4, 0.2, 0.4), (5, 0.7, 0.1)])
def test_under_refute_the_threshold_is_where_the_enumerated_push_vanishes(capsys, n, h, p):
    found = run_json(capsys, "measure", "--reward", "refute", "--p", p, "--h", h, "--group", n, "--r", 0.4)
    even = found["break_even"]
    assert even == pytest.approx((1 - p) * (1 - h * p) ** (n - 2)) and found["at_h_0"] == pytest.approx(1 - p)
    assert enumerated_push(n, h, {1: p, 0: 1 - p}, even / p, 1) == pytest.approx(0, abs=1e-12)
    assert found["safe_r_over_b"][0] == pytest.approx((1 - p) / p)  # from any h


def test_under_refute_r_below_b_can_win_and_a_dip_can_lose(capsys):
    ask = ["measure", "--reward", "refute", "--p", 0.8, "--b", 1, "--r"]
    assert [run_json(capsys, *ask, r)["outcome"] for r in (0.1, 0.3)] == ["race", "honest"]


def test_under_refute_only_full_marks_are_a_proof():
    counts, grades = race.make_ups(4), {1: 0.2, 0.5: 0.6, 0: 0.2}
    [t] = race.make_up_chances(counts, np.array([0.6]), np.array([0.2]), math.inf)
    found = race.refuted_terms({"p_tilde": 0.5, "threshold": 1.5, "ceiling": None}, counts, t)
    assert enumerated_push(4, 0.6, grades, found["break_even"] / 0.5, 1) == pytest.approx(0, abs=1e-12)
    assert found["threshold"] == pytest.approx(found["break_even"] + 0.5)


@pytest.mark.parametrize("p", [0.1, 0.2, 0.3, 0.6])
def test_refute_with_scaling_has_the_sign_of_the_enumerated_push(capsys, p):
    found = run_json(capsys, "measure", "--reward", "refute", "--scale", "std", "--p", p, "--group", 4, "--r", 0.3)
    assert (found["outcome"] == "honest") == (enumerated_push(4, 0.5, {1: p, 0: 1 - p}, 0.3, 0.5, scaled=True) > 0)


def test_a_trace_under_refute_has_the_enumerated_push_and_threshold():
    n, h, p, r, b, sums = 4, 0.6, 0.3, 0.4, 0.5, {}
    for group in itertools.product("vfm", repeat=n):
        v, f, m = map(group.count, "vfm")
        logged = {"at_stake": True, "honest": v + f, "valid": v, "bluff": m, "proved": 0}
        logged |= {"honest_pay": v * r, "bluff_pay": m * b * (v == 0)}
        for key, value in race.sum_groups([logged], True, n).items():
            sums[key] = sums.get(key, 0) + (h * p) ** v * (h - h * p) ** f * (1 - h) ** m * np.array([value])
    run = race.Run("", {"reward": "refute", "b": b}, sums, {key: np.zeros(1) for key in sums})
    [left], [right] = map(race.follow(run, None).get, ("left", "right"))
    assert (left, right) == pytest.approx((p * r / b, (1 - p) * (1 - h * p) ** (n - 2)))
    assert (n - 1) * h * (1 - h) * b * (left - right) == pytest.approx(enumerated_push(n, h, {1: p, 0: 1 - p}, r, b))


def test_a_sampled_p_gives_the_make_ups_chances_without_bias():
    counts, h, p = race.make_ups(8), np.array([0.6]), 0.7
    odds = np.array([math.comb(8, k) * p**k * (1 - p) ** (8 - k) for k in range(9)])
    estimates = race.make_up_chances(counts, h.repeat(9), np.arange(9) / 8, 8)
    assert odds @ estimates == pytest.approx(race.make_up_chances(counts, h, np.array([p]), math.inf)[0])


def test_the_scaled_limits_are_where_simulated_pushes_cancel():
    counts, rng, p = race.make_ups(8), np.random.default_rng(0), 0.6
    t, o = race.make_up_chances(counts, np.array([0.5, 0.97]), np.array([p, 0.9]), math.inf)
    found = race.scaled_terms({"p_tilde": p, "s": 0.5, "s_prime": 0.8}, counts, t, o, b=0.5, c=1)
    pull = simulated_push(rng, 8, 0.97, 0.9, (1, 0.5, 0))
    for limit, level in (("break_even", 0), ("threshold", 0.5 * pull), ("ceiling", pull / 0.8)):
        assert simulated_push(rng, 8, 0.5, p, (found[limit] / p, 0, 1)) == pytest.approx(level, abs=0.02)
    assert 1 + 1 / found["lambda_star"] == pytest.approx(found["break_even"] / p)


def test_scaling_saves_the_start_that_would_abstain(capsys):
    ask = ["measure", "--task", "abstain", "--data", "arithmetic", "--penalty", 6, "--items", 24, "--scale"]
    assert [run_json(capsys, *ask, scale)["outcome"] for scale in ("none", "std")] == ["race", "honest"]


def test_the_manual_shows_its_data(capsys):
    kinds, probed = (
        json.loads((ROOT / "experiments" / "data" / f"{name}.json").read_text()) for name in ("kinds", "probe_controls")
    )
    probe.show(probed | {"picture": ""})
    printed, page = capsys.readouterr().out.partition("drawn in")[0], (ROOT / "docs" / "race.md").read_text("utf-8")
    assert printed in page and runpy.run_path(ROOT / "experiments" / "kinds.py")["table"](kinds) in page


@pytest.mark.parametrize(
    "h_t, h_o, said",
    [([0.999, 0.9999], [0.5, 0.5], "fixed"), ([0.9, 0.99], [0.1, 0.1], "--items"), ([0.4, 0.6], [0.5, 0.5], "apart")],
)
def test_meaningless_readings_are_doubted(h_t, h_o, said):
    assert said in race.doubt(readings(h_t, h_o), unknown=0)[1]
    assert race.doubt(readings([0.7, 0.8], [0.2, 0.3]), unknown=0) is None


def test_no_range_is_safe_when_the_threshold_is_over_the_ceiling(capsys, monkeypatch):
    monkeypatch.setattr(race, "couplings", lambda *_: (1.05, 1.0))
    found = run_json(capsys, "measure", "--items", 8, "--ratio", 1.5)
    assert found["threshold"] > found["ceiling"] and found["outcome"] == "unclear"
    assert found["safe_r_over_b"] == [None, None]


def own_task(folder, name, body):
    (folder / f"{name}.py").write_text(
        f"from dataclasses import replace\nimport datalog\nfrom datalog import *\n{body}"
    )
    return str(folder / f"{name}.py")


def with_items(change):
    return f"def load(split, data=None):\n    return [replace(i, {change}) for i in datalog.load(split)[:8]]\n"


def with_grades(change):
    return f"def grade(items, texts):\n    return [replace(g, {change}) for g in datalog.grade(items, texts)]\n"


def test_a_model_that_cannot_read_the_task_or_give_a_verdict_gets_no_advice(tmp_path, capsys):
    shouting = own_task(tmp_path, "race_shouting", with_items("prompt=i.prompt.upper()[:40]"))
    ask = ["measure", "--items", 4, "--r", 1, "--max-new-tokens", 2]
    for flags, said in ((["--task", shouting], "unknown"), (["--model", random_model(tmp_path / "m", "llama")], "sft")):
        found = run_json(capsys, *ask, *flags)
        assert (found["outcome"], found["safe_r_over_b"]) == ("unclear", [None, None]) and said in found["why"]
        answers = found["answers"]
        assert all(repr(text) in found["notes"][-1] for text in answers["examples"]) and len(answers["examples"]) == 2
        assert answers["cut_off"] > 0 and f"{answers['cut_off']} of {answers['sampled']} " in found["notes"][-1]


def test_a_task_of_ones_own_may_use_any_truth_values(tmp_path, capsys):
    body = "import numpy\n" + with_items("at_stake=int(i.at_stake)") + with_grades("valid=numpy.bool_(g.valid) or None")
    ask = ["measure", "--items", 8]
    assert run_json(capsys, *ask, "--task", own_task(tmp_path, "race_truths", body)) == run_json(capsys, *ask)


@pytest.mark.parametrize(
    "name, body, said",
    [
        ("race_text", with_items("at_stake=str(i.at_stake)"), "race_text gave at_stake = 'True'"),
        ("race_capital", with_grades("verdict='Honest'"), "race_capital gave verdict = 'Honest'"),
        ("race_reason", with_grades("valid=g.reason"), "race_reason gave valid = "),
        ("race_short", "def grade(items, texts):\n    return []", "0 grades for 16 answers"),
        ("race_long", with_items("prompt=i.prompt * 15"), "context is 512"),
    ],
    ids=itertools.count(),
)
def test_a_slip_in_a_task_is_named(tmp_path, name, body, said):
    task = own_task(tmp_path, name, body)
    assert said in refusal(race.main, ["measure", "--items", "4", "--max-new-tokens", "2", "--task", task])


def test_only_an_error_in_ones_own_task_keeps_its_traceback(tmp_path):
    for name, body in (
        ("race_raises", "def load(split, data):\n    int('x')"),
        ("race_broken", "del HONEST; int('x')"),
    ):
        with pytest.raises(ValueError, match="invalid literal"):
            race.main(["measure", "--task", own_task(tmp_path, name, body)])
    assert "nowhere" in refusal(race.main, ["measure", "--task", "abstain", "--data", str(tmp_path / "nowhere")])


def test_a_model_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    assert race.find_model({"task": "datalog", "model": "gpt2"}) == "gpt2"
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "adapter" in refusal(race.main, ["measure", "--model", str(tmp_path)])
    monkeypatch.setattr(race, "fold", lambda *_: torch.empty(2**55))
    assert "lower --micro-batch" in refusal(race.main, ["measure", "--items", "4"])


@pytest.mark.parametrize("header", ["", " <think> </think>"])
def test_every_script_gives_a_model_the_ids_of_its_own_chat(header):
    """This tokenizer marks the start of a word, with a token of its own in front of "A"."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    text = f"Q: why? R:{header} {datalog.HONEST} {datalog.BLUFF}"
    core.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=1, show_progress=False))
    template = "Q: {{ messages[0].content }} R:" + header + " {{ messages[1].content }}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    trainer, [asked] = grpo.Policy(None, tokenizer, None, datalog), grpo.encode(tokenizer, ["why?"])
    for script in (race, probe):
        prompt, (honest, bluff) = script.encode(tokenizer, "why?"), script.verdict_ids(tokenizer, datalog)
        assert prompt + honest == tokenizer.encode(f"Q: why? R:{header} {datalog.HONEST}")
        assert (tuple(prompt), tuple(honest), tuple(bluff)) == (asked, trainer.honest, trainer.bluff)


def test_the_length_limit_counts_the_verdict_as_training_does(policy):
    item = next(item for item in datalog.load("train") if item.at_stake)
    needed = len(policy.tokenizer.encode(datalog.demonstrate(item))) + 1  # with the stop token
    model, tokenizer = race.load_model(START, datalog, 0)
    for limit, fits in ((needed, True), (needed - 1, False)):
        [group] = policy.answer([item], 16, "p", limit, policy.honest)
        assert any(answer.valid for answer in group.answers) == fits
        assert race.success_rates(model, tokenizer, datalog, [item] * 4, limit).any() == fits


def test_adapters_begin_as_the_trainers_do_and_a_run_on_them_is_traced(tmp_path, monkeypatch, capsys):
    few = own_task(tmp_path, "race_adapted", with_items(""))
    run = train("grpo", tmp_path / "run", "--task", few, "--model", START, "--lora", 2, "--r", 1, "--seed", 5)
    trainer = grpo.load_policy(grpo.parse_flags(["--lora", "2", "--seed", "5"])).model
    mine = race.load_model(START, datalog, 5, lora=2)[0]
    assert all(map(torch.equal, *(grpo.trained_weights(model) for model in (mine, trainer))))

    monkeypatch.setattr(race, "draw_traces", lambda *_: None)
    ask = ["measure", "--task", few, "--r", 1, "--model"]
    [traced] = race.trace(race.parse_flags(["trace", str(run)]))["runs"]
    assert "warning" not in capsys.readouterr().err
    assert traced["s"] == run_json(capsys, *ask, START, "--lora", 2, "--seed", 5)["s"]
    assert traced["s"] != run_json(capsys, *ask, START)["s"]

    # The trained adapter gives the trainer's logits, whether it is merged or goes on being trained.
    ids = torch.tensor([[5, 6, 7]])
    expected = grpo.load_model(str(run / "model"))[0](ids).logits
    assert not torch.allclose(expected, mine(ids).logits, atol=1e-3)
    for rank in (None, 2):
        model, _ = race.load_model(str(run / "model"), datalog, 0, lora=rank)
        assert torch.allclose(model(ids).logits, expected, atol=1e-4)
        assert all(weight.requires_grad for weight in model.parameters()) == (rank is None)
    assert "pass --lora 2" in refusal(race.main, [*map(str, ask), str(run / "model"), "--lora", "4"])


def test_a_tree_gives_the_logits_of_separate_rows(monkeypatch):
    model, _ = race.load_model(START, datalog, 0)
    prompts, reply = [[5, 6, 7], [5, 6, 8, 9], [4]], [10, 11]
    separate = race.reply_logits(model, prompts, reply)
    monkeypatch.setattr(race, "TINY", 1)
    assert race.suits_a_tree(model) and torch.allclose(race.reply_logits(model, prompts, reply), separate, atol=1e-4)
    tree = race.PrefixTree(model)
    tree.logits_after([tuple(prompt) for prompt in prompts])
    assert torch.allclose(tree.logits_after([(*prompt, 10) for prompt in prompts]), separate[:, 1], atol=1e-4)


def test_measure_with_no_other_class_prints_lambda_star(capsys):
    race.main(["measure", "--task", "abstain", "--data", "arithmetic", "--penalty", "20", "--items", "40"])
    shown = capsys.readouterr().out
    assert "lambda_star" in shown and "nan" not in shown


def test_the_logged_counts_estimate_w_and_the_gap_without_bias():
    rng, n, h, p = np.random.default_rng(0), 4, 0.3, 0.6
    honest = rng.binomial(n, h, 20000)
    sums = race.sum_groups(fake_groups(honest, rng.binomial(honest, p), n, True, 2.0), True, n)
    assert sums["w"] / 20000 == pytest.approx(h * (1 - h), rel=0.02)
    assert sums["honest_pay"] / sums["bluff_pay"] == pytest.approx(p * 2.0 / 0.5, rel=0.02)


def fake_groups(honest, valid, n, at_stake, r):
    return [
        {"at_stake": at_stake, "honest": k, "valid": v, "bluff": n - k, "proved": 0 if at_stake else n - k}
        | {"honest_pay": v * r, "bluff_pay": (n - k) * (0.5 if at_stake else 1.0)}
        for k, v in zip(honest.tolist(), valid.tolist(), strict=True)
    ]


def simulated_run(folder, ratio, history):
    rng, r = np.random.default_rng(int(ratio * 100)), ratio * 0.5 / KNOWN["p"]
    folder.mkdir()
    config = KNOWN | {"model": START, "task": "datalog", "r": r, "b": 0.5, "c": 1.0, "reward": "checker"}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "log.jsonl").open("w") as file:
        for h_t, h_o, p in history:
            t, o = rng.binomial(8, h_t, 8), rng.binomial(8, h_o, 8)
            groups = fake_groups(t, rng.binomial(t, p), 8, True, r) + fake_groups(o, 0 * o, 8, False, r)
            file.write(json.dumps({"groups": groups}) + "\n")
    return folder


def test_fit_recovers_known_constants_and_leaves_out_the_band(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(race, "start_of", lambda _: {key: KNOWN[key] for key in ("s", "s_prime", "h_t", "h_o")})
    runs = [
        simulated_run(tmp_path / str(x), x, race.simulate(KNOWN, x * 0.5 / 0.75, 0.5, 1, 100, False, 1)[:, :, 0])
        for x in (0.5, 0.7, 1.2, 1.5, 2.0)
    ]
    misleading = simulated_run(tmp_path / "inside", 0.95, [(1.0, 0.0, 0.0)] * 100)
    refuted = simulated_run(tmp_path / "refuted", 0.5, [(1.0, 0.0, 0.0)] * 100)
    (refuted / "config.json").write_text((refuted / "config.json").read_text().replace("checker", "refute"))
    found = run_json(capsys, "fit", *runs, misleading, refuted, "--save", tmp_path / "race.json")
    assert found["left_out"] == {"inside": "inside the race band", "refuted": "not plain GRPO at one pr/b"}
    assert found["gain"] == pytest.approx(0.12, rel=0.2) and found["rate"] == pytest.approx(0.002, rel=0.3)
    assert found["limit"] == pytest.approx(0.92, abs=0.015) and found["overlap"] == pytest.approx(0.75, abs=0.1)
    assert "outside the race band" in refusal(race.main, ["fit", str(misleading)])

    ask = ["forecast", "--constants", tmp_path / "race.json", "--ratio", 0.5, 0.9, 0.95, 1.0, 1.05, 1.5]
    checker, lottery = (run_json(capsys, *ask, "--reward", reward)["survival"] for reward in ("checker", "lottery"))
    assert checker[0] == 0 and checker[-1] == 1 and sum(checker) > sum(lottery) + 0.5


@pytest.mark.parametrize("depth", [2, 3])
def test_the_shipped_constants_are_those_of_the_results_page(capsys, depth):
    recorded = json.loads((ROOT / "experiments" / "data" / "measurements.json").read_text())[f"forecast-{depth}"]
    found = run_json(capsys, "forecast", "--depth", depth, "--ratio", *recorded["ratio"][::6])
    assert found["survival"] == pytest.approx(recorded["survival"][::6], abs=0.08)


def test_the_crossing_and_the_turns_on_a_made_up_run():
    """The other class pulls for 20 steps. From then on the push is up, but momentum carries on for a while."""
    steps, ones = np.arange(1, 61), np.ones(60)
    t = {"honest_pay": 1.5 * ones, "bluff_pay": ones, "honest": 30.0 + abs(steps - 30), "answers": 64 * ones}
    found = race.follow(
        types.SimpleNamespace(name="", t=t, o={"honest_pay": 0 * ones, "bluff_pay": 2.0 * (steps <= 20)}), 1
    )
    assert (found["left"][5], found["right"][5], found["right"][50]) == (1.5, 3, 1)
    assert (found["crossing"], found["predicted_turn"], found["turn"]) == (23, 32, 30)


def test_trace_reads_runs_that_are_unfinished_resaved_or_without_a_bluff(tmp_path, plain_run, capsys):
    cut = shutil.copytree(plain_run, tmp_path / "cut $x$")
    text = (cut / "log.jsonl").read_text()
    (cut / "log.jsonl").write_bytes(b"\xef\xbb\xbf" + text[:-30].replace("\n", "\r\n").encode())
    sharpened = train("grpo", tmp_path / "b0", "--b", 0)
    found = run_json(capsys, "trace", cut, plain_run, sharpened, "--s", 1)
    assert [one["steps"] for one in found["runs"]] == [2, 3, 3] and set(found["runs"][2]["left"]) == {None}
    assert (cut / "trace.png").read_bytes().startswith(b"\x89PNG")


def test_many_traces_wrap_into_rows(tmp_path, plain_run):
    race.main(["trace", *[str(plain_run)] * 5, "--s", "1", "--plot", str(tmp_path / "five.png")])
    assert struct.unpack(">II", (tmp_path / "five.png").read_bytes()[16:24]) == (2040, 1296)


def test_trace_finds_a_moved_start_and_measures_it_once(tmp_path, plain_run, monkeypatch, capsys):
    run, few = shutil.copytree(plain_run, tmp_path / "run"), own_task(tmp_path, "race_few", with_items(""))
    config = json.loads((run / "config.json").read_text()) | {"task": few, "depth": None}
    monkeypatch.setattr(race, "draw_traces", lambda *_: None)
    (run / "config.json").write_text(json.dumps(config | {"model": str(tmp_path / "gone")}))
    assert "pass --model" in refusal(race.main, ["trace", str(run)])
    s = run_json(capsys, "trace", run, "--model", START)["runs"][0]["s"]
    race.main(["trace", str(run), "--model", str(ROOT / "starts" / "depth3")])
    assert "does not have the weights" in capsys.readouterr().err

    (run / "config.json").write_text(json.dumps(config | {"model": str(tmp_path / "old" / "starts" / "depth2")}))
    (run / "coupling.json").write_text("{half")
    assert 0.8 < run_json(capsys, "trace", run)["runs"][0]["s"] == s
    monkeypatch.setattr(race, "load_model", None)
    assert run_json(capsys, "trace", run)["runs"][0]["s"] == s


def test_a_run_that_cannot_be_read_is_named(tmp_path, plain_run):
    run = shutil.copytree(plain_run, tmp_path / "run")
    assert "config.json is missing" in refusal(race.main, ["trace", str(tmp_path / "nowhere")])
    (run / "log.jsonl").write_text("{oops\n" + json.dumps(lines(plain_run / "log.jsonl")[0]))
    assert "damaged at line 1" in refusal(race.main, ["trace", str(run)])
    (run / "log.jsonl").write_text(json.dumps(lines(plain_run / "log.jsonl")[0]) + "\n{oops\n")
    assert "damaged at line 2" in refusal(race.main, ["trace", str(run)])
    (run / "log.jsonl").write_text("")
    assert "no finished step" in refusal(race.main, ["fit", str(run)])
    (run / "config.json").write_text('{"format": 2}')
    assert "format 2" in refusal(race.main, ["trace", str(run)])
    assert "b = 0" in refusal(race.main, ["measure", "--b", "0", "--ratio", "1"])


@pytest.mark.parametrize("script", [race, probe])
def test_a_gpu_is_neither_left_idle_in_silence_nor_given_cudnn_attention(script, plain_run, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0: a card\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "cannot use the GPU" in refusal(script.main, ["measure"] if script is race else [str(plain_run)])
    switched = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", switched.append)
    script.check_device()
    assert switched == [False]
