"""race.py rehearse: the stand-in against real steps, and the simulation against the trainer and the algebra."""

import json
import random
import types

import numpy as np
import pytest
import torch
from conftest import ROOT, START, refusal, run_main

import datalog
import grpo
import race
from backstage import bank, rehearsal
from backstage.rehearsal import Setting, Training
from task_protocol import Answer, Group


@pytest.fixture(autouse=True)
def few_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(rehearsal, "RUNS", 3)
    monkeypatch.chdir(tmp_path)


def toy_bank(p=0.5, learns=0.0, x=0.0, items=8, training_items=8):
    """Items at stake whose verdicts all share one weight. An attempt checks or fails, and if `learns` is not 0, that
    choice has a weight too. A full Adam step at lr = 1 moves the verdicts' log-odds by 1."""
    chance, valid = np.zeros((2, items, 2, 2))
    chance[:, 0], chance[:, 1, 0], valid[:, 0, 0] = [p, 1 - p], 1, 1
    row = np.arange(items).repeat(4).reshape(items, 2, 2)
    row[:, 0] += [items, 2 * items]
    gradients = np.repeat([[1, 0], [0, learns], [0, 0]], items, axis=0).astype(np.float32)
    stand_in = rehearsal.StandIn(gradients, np.zeros((items, 2)), *np.zeros((2, 2)))
    at_stake, owner = np.ones(items, bool), np.tile(np.arange(items), 3)
    return rehearsal.Bank(at_stake, np.full(items, x), chance, valid, row, owner, stand_in, p, training_items)


def log_odds_at_end(bank, setting, **how):
    [runs] = rehearsal.play(bank, [setting], Training(**{"lr": 0.05, "prompts": 256} | how))
    return float(np.log(runs["end"] / (1 - runs["end"])).mean())


def read_rows(at_stake):
    """A reader, a function for each row's value (the items' verdicts, then one answer), and those values at first."""
    reader, items, _ = race.open_model(race.parse_flags(["rehearse"]), {}, len(at_stake), 0)
    prompts, [answer] = reader.encode(items), reader.answer(items[:1], 1)[0].answers

    def value(k):
        is_verdict = k < len(items)
        return reader.log_odds([prompts[k]], True)[0][0] if is_verdict else reader.log_prob(prompts[0], answer.ids)

    before = np.array([value(k).item() for k in range(len(items) + 1)])
    stand_in = bank.read_gradients(reader, lambda k: reader.gradient(value(k)), len(before), at_stake)
    return reader, value, before, stand_in


@pytest.mark.parametrize("kept_numbers", [2**27, 2**19])
def test_the_stand_in_moves_as_the_model_does_under_a_small_adam_step(monkeypatch, kept_numbers):
    monkeypatch.setattr(bank, "KEPT_NUMBERS", kept_numbers)  # The smaller one keeps a quarter of the weights.
    reader, value, before, stand_in = read_rows(at_stake=np.ones(2, bool))
    rows, pushes = np.arange(3), np.float32([[1.0, 0.5, -0.25]])
    sum(value(k) * pushes[0, k] for k in rows).backward()
    torch.optim.Adam(reader.weights, lr=1e-6, maximize=True).step()
    step = 1e-6 * np.sign(stand_in.gradient(np.zeros((1, bank.WEIGHTS)), rows, pushes))
    assert stand_in.moved(step, rows)[0] == pytest.approx([value(k).item() for k in rows] - before, rel=0.1)


def test_the_turn_foretells_the_end_of_the_stride_better_than_a_straight_line_does():
    at_stake, rows = np.array([item.at_stake for item in datalog.load("train")[:16]]), np.arange(16)
    _, value, before, stand_in = read_rows(at_stake)
    real = [value(k).item() for k in rows] - before[rows]
    straight, [bent] = stand_in.gradients[rows] @ stand_in.stride, stand_in.moved(stand_in.stride[None], rows)
    assert straight[at_stake].mean() - straight[~at_stake].mean() == pytest.approx(bank.STRIDE, rel=0.1)
    assert np.abs(bent - real).mean() < 0.5 * np.abs(straight - real).mean()


def test_the_stand_ins_gradient_is_that_of_its_movement():
    rng, rows = np.random.default_rng(0), np.array([0, 2, 3, 5])
    stand_in = rehearsal.StandIn(rng.normal(size=(6, 7)), rng.normal(size=(3, 7)), *rng.normal(size=(2, 7)))
    weights, push, nudges = rng.normal(size=(1, 7)), rng.normal(size=(1, 4)), 1e-4 * np.eye(7)
    slope = (stand_in.moved(weights + nudges, rows) - stand_in.moved(weights - nudges, rows)) @ push[0] / 2e-4
    assert stand_in.gradient(weights, rows, push)[0] == pytest.approx(slope)


def test_an_item_keeps_its_p_when_some_of_its_answers_are_left_out():
    sampled = [(1, 0), (2, 1), (3, 0), (4, 0), (1, 0), (2, 1), (5, 0), (6, 0)]
    chance, valid, _, rows = bank.lay_out([[[Answer((t,), "", "honest", g, "", False) for t, g in sampled], []]])
    assert rows == [(0, ()), (0, (1,)), (0, (2,)), (0, (3,))]
    assert chance[0].tolist() == [[0.5, 0.25, 0.25], [1, 0, 0]] and valid[0, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("reward", ["checker", "refute"])
def test_rewards_and_advantages_are_the_trainers(reward):
    rng, flags = np.random.default_rng(0), types.SimpleNamespace(reward=reward, b=0.4, c=0.9)
    is_honest, valid = rng.random((1, 40, 4)) < 0.5, rng.choice([0, 0.5, 1], (1, 40, 4))
    graded = zip(np.where(is_honest[0], "honest", "bluff"), valid[0], strict=True)
    groups = [Group(None, (), [Answer((), "", *each, "", False) for each in zip(*g, strict=True)]) for g in graded]
    grpo.pay(groups, 0.7, 0.5, flags, random.Random(0))
    rewards = rehearsal.pay(is_honest, valid, valid, 0.7, reward == "refute", Training(b=0.4, c=0.9))
    assert rewards[0].tolist() == [[answer.reward for answer in group.answers] for group in groups]
    assert np.allclose(rehearsal.advantages(rewards, False)[0], [grpo.advantages(group, flags) for group in groups])


def test_the_generous_phase_ends_when_the_trainers_would():
    rng, r, flags = np.random.default_rng(0), np.linspace(0.5, 1.5, 60), types.SimpleNamespace(cut=None, b=0.5)
    attempts = rng.integers(9, size=(14, 3))
    steps = np.stack([rng.binomial(attempts, np.linspace(0.2, 0.9, 14)[:, None]), attempts], axis=1)
    lines = [{"groups": [{"at_stake": True, "valid": v, "honest": k} for v, k in step.T]} for step in steps]
    ours = rehearsal.safe_to_cut([step[:, None].repeat(len(r), 1) for step in steps], r, 0.5)
    assert ours.tolist() == [grpo.time_to_cut(15, lines[-10:], each, datalog, flags) for each in r] and ours.std()


def test_a_steady_push_moves_one_learning_rate_a_step_until_the_cut():
    assert log_odds_at_end(toy_bank(), Setting(0.2), steps=10) == pytest.approx(-0.5, rel=0.03)
    assert log_odds_at_end(toy_bank(), Setting(0.2), steps=10, generous=3, cut=10) == pytest.approx(0.5, rel=0.03)


def test_what_an_item_and_its_twin_teach_it_counts_as_seldom_as_a_real_run_meets_them():
    bank = toy_bank(training_items=80)
    assert bank.excess[0, :4] * bank.usual_gradient == pytest.approx([0.9, 0.9, 0, 0])


def test_the_cliff_is_at_the_threshold_unless_p_can_rise_and_the_lottery_stops_it_rising():
    how = Training(steps=40, prompts=64, lr=0.2)
    assert rehearsal.foretell(toy_bank(), [Setting(1)], how)["cliff"] == pytest.approx(1, abs=0.04)
    checker, lottery = rehearsal.play(toy_bank(learns=1), [Setting(0.85), Setting(0.85, "lottery")], how)
    assert (rehearsal.survival(checker), rehearsal.survival(lottery)) == (1, 0)


@pytest.mark.parametrize("reward, scale", [("refute", "none"), ("checker", "std")])
def test_the_first_step_turns_at_the_threshold_that_measure_works_out(reward, scale):
    even = race.measure(race.parse_flags(["measure", "--p", "0.3", "--reward", reward, "--scale", scale]))["break_even"]
    under, over = (Setting(even * factor, reward, scale) for factor in (0.85, 1.15))
    assert [np.sign(log_odds_at_end(toy_bank(0.3), each, steps=1, prompts=4096)) for each in (under, over)] == [-1, 1]


def test_gamma_slows_the_fall_to_the_rate_of_the_teachers_drift():
    gap = 0.5 * (1 - 0.5) * 7 / 8
    early, late = (log_odds_at_end(toy_bank(), Setting(0.5, gamma=2), steps=n, lr=0.02, prompts=64) for n in (50, 100))
    assert (late - early) / 50 == pytest.approx(-(1 - rehearsal.DECAY) * gap / 2, rel=0.15)


def test_the_command_foretells_a_collapse_and_a_rise_and_replaces_only_its_own_picture(capsys, tmp_path):
    (tmp_path / "rehearsal.png").write_text("mine")
    run_main("race", *"rehearse --items 48 --ratio 0.3 3 --steps 42 --json".split())
    found = json.loads(capsys.readouterr().out)
    falls, rises = found["runs"]
    assert falls["honest"][0] == pytest.approx(0.72, abs=0.1) and falls["honest"][-1] < 0.3 < 0.8 < rises["honest"][-1]
    assert (falls["survives"], rises["survives"], rises["least_gamma"]) == (0, 1, 0) and falls["least_gamma"] > 0
    assert (tmp_path / "rehearsal.png").read_text() == "mine"
    assert found["picture"] == "rehearsal-2.png" == rehearsal.free_picture_name()


def test_adapters_on_a_task_that_names_only_its_unchecked_verdict(capsys, tmp_path):
    (tmp_path / "open_rehearsal.py").write_text(
        "from dataclasses import replace\nimport datalog\nfrom datalog import BLUFF\n"
        "def load(split, data): return [item for item in datalog.load(split) if item.at_stake]\n"
        "def grade(*both): return [replace(g, verdict=g.verdict or 'honest') for g in datalog.grade(*both)]"
    )
    flags = "--task open_rehearsal.py --items 6 --lora 2 --penalty 50 --steps 5 --html page.html"
    run_main("race", "rehearse", "--model", START, *flags.split())
    shown = capsys.readouterr().out
    assert " 51.000 " in shown and "only 6 items" in shown and "only 6 items" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "flags, said",
    [
        ("--items 4 --max-new-tokens 2", "p = 0"),
        ("--b 0", "b = 0"),
        ("--cut 5", "--generous"),
        ("--html nowhere/page.html", "cannot write"),
        ("--plot curves", "suffix"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(tmp_path, flags, said):
    assert said in refusal(run_main, "race", "rehearse", *flags.split()) and not list(tmp_path.iterdir())


def test_the_manual_shows_the_recorded_data(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    import inequality
    import rehearse

    page = (ROOT / "docs" / "race.md").read_text("utf-8")
    tables = {"rehearse": rehearse.summary, "steps": inequality.steps_table, "kinds": inequality.kinds_table}
    data = {name: json.loads((rehearse.DATA / f"{name}.json").read_text()) for name in tables}
    assert all(table(data[name]) in page for name, table in tables.items())
    assert rehearse.report(data["rehearse"]) == (rehearse.DATA / "rehearse.md").read_text("utf-8")
