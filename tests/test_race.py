import json
import shutil
import types

import numpy as np
import pytest
import torch
from conftest import ROOT, START, lines, refusal, train

import datalog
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
    found = run_json(capsys, "measure", "--items", 60, "--ratio", 1.5)
    assert found["outcome"] == "dip then recover" and found["ratio"] == pytest.approx(1.5)
    assert all(low <= found[key] <= high for key, (low, high) in found["intervals"].items())
    assert run_json(capsys, "measure", "--items", 8, "--b", 0)["kappa"] is None


def test_the_length_limit_counts_the_verdict_as_training_does(policy):
    item = next(item for item in datalog.load("train") if item.at_stake)
    needed = len(policy.tokenizer.encode(datalog.demonstrate(item))) + 1  # with the stop token
    model, tokenizer = race.load_model(START, datalog, 0)
    for limit, fits in ((needed, True), (needed - 1, False)):
        [group] = policy.answer([item], 16, "p", limit, policy.honest)
        assert any(answer.valid for answer in group.answers) == fits
        assert race.success_rates(model, tokenizer, datalog, [item] * 4, limit).any() == fits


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
    found = run_json(capsys, "fit", *runs, misleading, "--save", tmp_path / "race.json")
    assert found["left_out"] == {"inside": "inside the race band"}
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
