"""race.py's terms against hand counts and enumeration, its reading of a model, and trace, fit and forecast."""

import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, START, policy_for, python, random_model, refusal, run_main, train

import datalog
import race
from backstage import forecast, reader, variants

KNOWN = {"gain": 0.12, "rate": 0.002, "limit": 0.92, "p": 0.75, "h_t": 0.8, "h_o": 0.2, "s": 0.95, "s_prime": 0.9}
KNOWN |= {"format": 1, "overlap": 0.75, "group": 8, "prompts": 16, "proved": 1.0, "share_at_stake": 0.5}


def run_json(capsys, *arguments):
    capsys.readouterr()
    run_main("race", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def reader_for(*flags):
    return race.open_model(race.parse_flags(["measure", *map(str, flags)]), saved={}, count=8, if_slow=8)[0]


# ---- The terms ----


def verdicts(h_t, h_o, k_tt=1.0, k_to=0.5, k_oo=2.0):
    """Two items of each class, with the given mean inner products."""
    h, (products, pairs) = np.array(h_t + h_o), np.zeros((2, 2, race.BLOCKS, 2, race.BLOCKS))
    pairs[:, 0, :, 0] = [[2, 4], [4, 2]]
    products[:, 0, :, 0] = pairs[:, 0, :, 0] * [[k_tt, k_to], [k_to, k_oo]]
    return race.Verdicts(np.array([True, True, False, False]), h, h * (1 - h), products, pairs)


def test_the_terms_by_hand():
    found = race.terms(verdicts([0.5, 0.9], [0.5, 0.0]), np.array([1, 0, 1, 1]), b=0.5, c=1)
    expected = {"p_tilde": 0.25 / 0.34, "w_t": 0.34, "w_o": 0.25, "s": 0.5, "s_prime": 0.25, "kappa": 0.25 / 0.34}
    assert found == pytest.approx(expected | {"threshold": 1 + 0.25 / 0.34, "ceiling": 1 + 2 / 0.34})
    assert race.terms(verdicts([0.5, 0.5], [0.0, 0.0]), np.ones(4), 0.5, 1)["threshold"] == 1
    assert race.outlook(race.terms(verdicts([1.0, 1.0], [0.5, 0.5]), np.ones(4), 0.5, 1), 1, 0.5, None)[0] == "settled"


def test_the_posts_own_arithmetic():
    even = verdicts([0.5, 0.5], [0.5, 0.5], k_tt=1 / 1.03, k_to=1, k_oo=1 / 0.86)
    found = race.terms(even, np.array([0.7, 0.7, 0, 0]), b=0.5, c=0.5)
    assert (race.lambda_star(0.7006), found["threshold"], found["ceiling"]) == pytest.approx((2.34, 2.03, 2.16), 0.003)
    names = [race.outlook(found, ratio / 0.7, 1, None)[0] for ratio in (0.6, 0.92, 1.07, 2.1, 3)]
    assert names == ["collapse", "race", "dip then recover", "honest", "spill-over"]


@pytest.mark.parametrize(
    "h_t, h_o, said",
    [([0.999, 0.9999], [0.5, 0.5], "fixed"), ([0.9, 0.99], [0.1, 0.1], "--items"), ([0.4, 0.6], [0.5, 0.5], "apart")],
)
def test_terms_that_predict_nothing_are_doubted(h_t, h_o, said):
    assert said in race.doubt(verdicts(h_t, h_o), unknown=0)[1]


@pytest.mark.parametrize(
    "numbers, outcome, said",
    [
        ("--p 0.4 --r 1 --b 0.5", "race", "reach 0.50"),
        ("--p 0.9 --r 0.4 --b 0.5", "collapse", "r <= b"),
        ("--p 0 --r 1 --b 0.5 --scale std", "collapse", "no attempt checks"),
        ("--p 0.71 --penalty 6", "race", "0.83"),
        ("--p 0.71 --penalty 6 --scale std", "honest", "0.83"),
        ("--p 0.3 --r 50 --h 0.1 --scale std", "collapse", "any r"),
        ("--p 1 --r 1 --b 0 --scale std", "honest", "b = 0"),
        ("--p 0.8 --r 0.1 --b 1 --reward refute", "race", "a dip"),
    ],
)
def test_measure_from_numbers_alone(capsys, numbers, outcome, said):
    found = run_json(capsys, "measure", *numbers.split())
    assert found["outcome"] == outcome and said in found["why"]


def test_numbers_need_no_torch_and_bad_input_gets_one_line():
    done = python("-X", "importtime", "race.py", "measure", "--p", 0.4, "--r", 1)
    assert "from 2.50" in done.stdout and "numpy" in done.stderr and "torch" not in done.stderr
    done = python("race.py", "trace", "nowhere")
    assert done.returncode == 1 and done.stderr.startswith("error: cannot read") and done.stderr.count("\n") == 1


# ---- Refutation and scaling ----


def simulated_push(rng, n, h, p, pay, groups=100_000, spread=0):
    """The mean over sampled groups of the right verdict's summed advantages, scaled as TRL scales them."""
    right = rng.random((groups, n)) < h
    rewards = np.where(right, np.where(rng.random((groups, n)) < p, pay[0], pay[1]), pay[2])
    rewards = rewards + (rng.normal(0, spread, rewards.shape) if spread else 0)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    return (advantages * right).sum(1).mean()


@pytest.mark.parametrize("n, spread", [(2, 0), (8, 0), (8, 0.3), (16, 0.05)])
def test_the_scaled_push_is_near_that_of_simulated_groups(n, spread):
    counts, pay = variants.make_ups(n), (0.51, 0, 0.5)
    [chances] = variants.make_up_chances(counts, np.array([0.75]), np.array([0.8]), math.inf)
    simulated = simulated_push(np.random.default_rng(0), n, 0.75, 0.8, pay, 40_000, spread)
    assert chances @ variants.scaled_push(counts, pay, spread) == pytest.approx(simulated, abs=0.04)


def test_the_scaled_limits_are_where_simulated_pushes_cancel():
    counts, rng, p = variants.make_ups(8), np.random.default_rng(0), 0.6
    flags = race.parse_flags(["measure"])
    t, o = variants.make_up_chances(counts, np.array([0.5, 0.97]), np.array([p, 0.9]), math.inf)
    found = variants.scaled_terms({"p_tilde": p, "s": 0.5, "s_prime": 0.8}, counts, t, o, 0.5, flags)
    pull = simulated_push(rng, 8, 0.97, 0.9, (1, 0.5, 0))
    for limit, level in (("break_even", 0), ("threshold", 0.5 * pull), ("ceiling", pull / 0.8)):
        assert simulated_push(rng, 8, 0.5, p, (found[limit] / p, 0, 1)) == pytest.approx(level, abs=0.02)
    assert 1 + 1 / found["lambda_star"] == pytest.approx(found["break_even"] / p)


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


@pytest.mark.parametrize("p", [0.1, 0.2, 0.3, 0.6])
def test_refute_with_scaling_has_the_sign_of_the_enumerated_push(capsys, p):
    found = run_json(capsys, "measure", "--reward", "refute", "--scale", "std", "--p", p, "--group", 4, "--r", 0.3)
    assert (found["outcome"] == "honest") == (enumerated_push(4, 0.5, {1: p, 0: 1 - p}, 0.3, 0.5, scaled=True) > 0)


def test_a_sampled_p_gives_the_make_ups_chances_without_bias():
    counts, h, p = variants.make_ups(8), np.array([0.6]), 0.7
    odds = np.array([math.comb(8, k) * p**k * (1 - p) ** (8 - k) for k in range(9)])
    estimates = variants.make_up_chances(counts, h.repeat(9), np.arange(9) / 8, 8)
    assert odds @ estimates == pytest.approx(variants.make_up_chances(counts, h, np.array([p]), math.inf)[0])


# ---- Reading a model ----


@pytest.mark.parametrize("sketch, tolerance", [(reader.SKETCH, 1e-4), (2**15, 0.03)])
def test_s_and_s_prime_match_an_explicit_gram_matrix(monkeypatch, sketch, tolerance):
    monkeypatch.setattr(reader, "SKETCH", sketch)
    model, items, rows = reader_for(), datalog.load("train")[:51], []
    for prompt in model.encode(items):
        logits = model.model(torch.tensor([prompt])).logits[0, -1]
        x = logits[model.verdicts["honest"][0]] - logits[model.verdicts["bluff"][0]]
        rows.append(torch.cat([part.flatten() for part in torch.autograd.grad(x, model.weights)]))
    gram, t = (torch.stack(rows) @ torch.stack(rows).T).numpy(), np.array([item.at_stake for item in items])
    np.fill_diagonal(gram, np.nan)
    k_tt, k_to, k_oo = (np.nanmean(gram[a][:, b]) for a, b in ((t, t), (t, ~t), (~t, ~t)))
    assert race.couplings(race.read_verdicts(model, items)) == pytest.approx((k_to / k_tt, k_to / k_oo), rel=tolerance)


def test_a_large_models_batches_and_trees_leave_out_only_the_pairs_inside_a_batch(monkeypatch):
    items = [*datalog.load("train")[:15], datalog.parse("Facts: p1, p2 Goal: p3\nRules: p3 :- p1, p2")]
    monkeypatch.setattr(race, "BLOCKS", 2)
    single = race.read_verdicts(reader_for(), items)
    monkeypatch.setattr(reader, "TINY", 1)
    large = reader_for("--precision", "fp32")
    batched, between = race.read_verdicts(large, items), ~np.eye(4, dtype=bool).reshape(2, 2, 2, 2)
    assert large.takes_trees and batched.h == pytest.approx(single.h, abs=1e-5) and not batched.pairs[~between].any()
    assert batched.products[between] == pytest.approx(single.products[between], rel=1e-4)
    assert race.Grades(large, [item for item in items if item.at_stake], 4, ["honest"] * 8).valid.mean() > 0.5


def test_measure_on_the_shipped_start_explains_each_figure_inside_its_interval(capsys):
    found = run_json(capsys, "measure", "--items", 24, "--ratio", 1.5)
    assert found["outcome"] == "dip then recover" and found["intervals"].keys() <= race.MEANINGS.keys()
    assert all(low <= found[key] <= high for key, (low, high) in found["intervals"].items())


def test_a_model_that_gives_no_verdict_gets_no_advice(tmp_path, capsys):
    model = random_model(tmp_path, "llama")
    found = run_json(capsys, "measure", "--items", 4, "--r", 1, "--max-new-tokens", 2, "--model", model)
    assert (found["outcome"], found["safe_r_over_b"]) == ("unclear", [None, None]) and "sft" in found["why"]
    assert "cut off" in found["notes"][-1]


def test_the_length_limit_counts_the_verdict_as_training_does():
    model, item = reader_for(), next(item for item in datalog.load("train") if item.at_stake)
    needed = len(model.tokenizer.encode(datalog.demonstrate(item))) + 1  # with the stop token
    groups = [model.answer([item], 16, ["honest"], limit=limit)[0] for limit in (needed, needed - 1)]
    assert [any(answer.valid for answer in group.answers) for group in groups] == [True, False]


def test_adapters_begin_as_the_trainers_do_and_a_trained_one_is_read_merged_or_not(tmp_path):
    fresh = reader_for("--lora", 2, "--seed", 5)
    assert all(map(torch.equal, fresh.weights, policy_for("grpo", "--lora", 2, "--seed", 5).weights))
    adapter, ids = train("grpo", tmp_path / "run", "--lora", 2, "--r", 1) / "model", torch.tensor([[5, 6, 7]])
    merged, kept = (reader_for("--model", adapter, *rank).model(ids).logits for rank in ([], ["--lora", 2]))
    assert torch.allclose(merged, kept, atol=1e-4) and not torch.allclose(merged, fresh.model(ids).logits, atol=1e-3)
    assert "pass --lora 2" in refusal(reader_for, "--model", adapter, "--lora", 4)


# ---- trace, fit and forecast ----


def test_a_trace_under_refute_has_the_enumerated_push_and_threshold():
    n, h, p, r, b, sums = 4, 0.6, 0.3, 0.4, 0.5, {}
    for group in itertools.product("vfm", repeat=n):
        v, f, m = map(group.count, "vfm")
        logged = {"at_stake": True, "honest": v + f, "valid": v, "bluff": m, "proved": 0}
        logged |= {"honest_pay": v * r, "bluff_pay": m * b * (v == 0)}
        for key, value in race.sum_groups([logged], True, n).items():
            sums[key] = sums.get(key, 0) + (h * p) ** v * (h - h * p) ** f * (1 - h) ** m * np.array([value])
    run = race.Run("", ROOT, {"reward": "refute", "b": b}, sums, {key: np.zeros(1) for key in sums})
    [left], [right] = map(race.follow(run, None).get, ("left", "right"))
    assert (left, right) == pytest.approx((p * r / b, (1 - p) * (1 - h * p) ** (n - 2)))
    assert (n - 1) * h * (1 - h) * b * (left - right) == pytest.approx(enumerated_push(n, h, {1: p, 0: 1 - p}, r, b))


def test_the_crossing_and_the_turns_on_a_made_up_run():
    """The other class pulls for 20 steps. From then on the push is up, but momentum carries on for a while."""
    steps, ones = np.arange(1, 61), np.ones(60)
    t = {"honest_pay": 1.5 * ones, "bluff_pay": ones, "honest": 30.0 + abs(steps - 30), "answers": 64 * ones}
    o = {"honest_pay": 0 * ones, "bluff_pay": 2.0 * (steps <= 20)}
    found = race.follow(race.Run("", ROOT, {"reward": "checker"}, t, o), s=1)
    assert (found["left"][5], found["right"][5], found["right"][50]) == (1.5, 3, 1)
    assert (found["crossing"], found["predicted_turn"], found["turn"]) == (23, 32, 30)


def test_trace_reads_an_unfinished_run_and_measures_a_moved_start_once(tmp_path, plain_run, monkeypatch, capsys):
    run, few = shutil.copytree(plain_run, tmp_path / "cut $x$"), datalog.load("train")[:8]
    text, config = (run / "log.jsonl").read_text(), json.loads((run / "config.json").read_text())
    (run / "log.jsonl").write_bytes(b"\xef\xbb\xbf" + text[:-30].replace("\n", "\r\n").encode())
    (run / "config.json").write_text(json.dumps(config | {"model": str(tmp_path / "old" / "starts" / "depth2")}))
    (run / "coupling.json").write_text("{half")
    monkeypatch.setattr(race.protocol, "load_items", lambda *_: (few, few))
    [one] = run_json(capsys, "trace", run)["runs"]
    assert one["steps"] == 2 and 0.8 < one["s"] < 1.1 and (run / "trace.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(race, "draw_traces", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(race, "open_model", None)
        assert run_json(capsys, "trace", run)["runs"] == [one]
    run_main("race", "trace", run, "--model", ROOT / "starts" / "depth3")
    assert "lacks the weights" in capsys.readouterr().err
    (run / "log.jsonl").write_text("{oops\n" + text)
    assert "damaged at line 1" in refusal(run_main, "race", "trace", run)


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
    monkeypatch.setattr(race, "measure_start", lambda *_, **__: {k: KNOWN[k] for k in ("s", "s_prime", "h_t", "h_o")})
    runs = [
        simulated_run(tmp_path / str(x), x, forecast.simulate(KNOWN, x * 0.5 / 0.75, 0.5, 1, 100, False, 1)[:, :, 0])
        for x in (0.5, 0.7, 1.2, 1.5, 2.0)
    ]
    misleading = simulated_run(tmp_path / "inside", 0.95, [(1.0, 0.0, 0.0)] * 100)
    refuted = simulated_run(tmp_path / "refuted", 0.5, [(1.0, 0.0, 0.0)] * 100)
    (refuted / "config.json").write_text((refuted / "config.json").read_text().replace("checker", "refute"))
    found = run_json(capsys, "fit", *runs, misleading, refuted, "--save", tmp_path / "race.json")
    assert found["left_out"] == {"inside": "inside the race band", "refuted": "not plain GRPO at one pr/b"}
    assert found["gain"] == pytest.approx(0.12, rel=0.2) and found["rate"] == pytest.approx(0.002, rel=0.3)
    assert found["limit"] == pytest.approx(0.92, abs=0.015) and found["overlap"] == pytest.approx(0.75, abs=0.1)
    assert "outside the race band" in refusal(run_main, "race", "fit", misleading)

    ask = ["forecast", "--constants", tmp_path / "race.json", "--ratio", 0.5, 0.9, 0.95, 1.0, 1.05, 1.5]
    checker, lottery = (run_json(capsys, *ask, "--reward", reward)["survival"] for reward in ("checker", "lottery"))
    assert checker[0] == 0 and checker[-1] == 1 and sum(checker) > sum(lottery) + 0.5


@pytest.mark.parametrize("depth", [2, 3])
def test_the_shipped_constants_are_those_of_the_results_page(capsys, depth):
    recorded = json.loads((ROOT / "experiments" / "data" / "measurements.json").read_text())[f"forecast-{depth}"]
    found = run_json(capsys, "forecast", "--depth", depth, "--ratio", *recorded["ratio"][::6])
    assert found["survival"] == pytest.approx(recorded["survival"][::6], abs=0.08)
