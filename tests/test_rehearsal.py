"""race.py rehearse: the kernel against real steps, the simulation against the trainer and the algebra, and the page."""

import json
import random
import re
import runpy
import shutil
import subprocess
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, START, refusal

import datalog
import explorer
import grpo
import race
import rehearsal
from rehearsal import Setting, Training
from task_protocol import Answer, Group


@pytest.fixture(autouse=True)
def few_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(rehearsal, "RUNS", 3)
    monkeypatch.chdir(tmp_path)


def toy_bank(p=0.5, learns=0.0, items=8):
    """Items at stake whose verdicts all share one weight. An attempt checks or fails, and if `learns` is not 0, that
    choice has a weight too. A full Adam step at lr = 1 moves the verdicts' log-odds by 1."""
    chance, valid = np.zeros((2, items, 2, 2))
    chance[:, 0], chance[:, 1, 0], valid[:, 0, 0] = [p, 1 - p], 1, 1
    row = np.arange(items).repeat(4).reshape(items, 2, 2)
    row[:, 0] += [items, 2 * items]
    gradients = np.repeat([[1, 0], [0, learns], [0, 0]], items, axis=0).astype(np.float32)
    owner, kernel = np.tile(np.arange(items), 3), gradients @ gradients.T
    return rehearsal.Bank(np.ones(items, bool), np.zeros(items), chance, valid, row, owner, kernel, 1.0, p, items)


def log_odds_at_end(bank, setting, **how):
    [runs] = rehearsal.play(bank, [setting], Training(**{"lr": 0.05, "prompts": 256} | how))
    return float(np.log(runs["end"] / (1 - runs["end"])).mean())


def verdicts_and_an_answer(policy, items):
    """A function for each row: the items' verdicts, and then one answer to the first item."""
    groups, verdicts = policy.answer(items, 1, "kernel", 30), race.verdict_tokens(policy.tokenizer, datalog)
    rows = [(group.prompt, ()) for group in groups] + [(groups[0].prompt, groups[0].answers[0].ids)]
    return lambda k: race.row_values(policy.model, list(rows[k][0]), [rows[k][1]], verdicts)[0]


@pytest.mark.parametrize("kept_numbers", [2**27, 2**19])
def test_the_stand_in_moves_as_the_model_does_under_a_small_adam_step(policy, monkeypatch, kept_numbers):
    monkeypatch.setattr(race, "KEPT_NUMBERS", kept_numbers)  # The smaller one keeps a quarter of the weights.
    torch.manual_seed(0)
    value, pushes = verdicts_and_an_answer(policy, datalog.load("train")[:2]), np.float32([[1.0, 0.5, -0.25]])
    stand_in, rows = race.read_gradients(policy.model, value, 3, np.ones(2, bool)), np.arange(3)
    before = torch.stack([value(k) for k in rows])
    (before @ torch.tensor(pushes[0])).backward()
    torch.optim.Adam(policy.model.parameters(), lr=1e-6, maximize=True).step()
    real = torch.stack([value(k) for k in rows]) - before
    step = 1e-6 * np.sign(stand_in.gradient(np.zeros((1, rehearsal.WEIGHTS)), rows, pushes))
    assert stand_in.moved(step, rows)[0] == pytest.approx(real.tolist(), rel=0.1) and not stand_in.turns.any()


def test_the_turn_foretells_the_end_of_the_stride_better_than_a_straight_line_does(policy):
    torch.manual_seed(0)
    items, rows = datalog.load("train")[:16], np.arange(16)
    value, at_stake = verdicts_and_an_answer(policy, items), np.array([item.at_stake for item in items])
    before = np.array([value(k).item() for k in rows])
    stand_in = race.read_gradients(policy.model, value, 17, at_stake)
    real = np.array([value(k).item() for k in rows]) - before
    straight, [bent] = stand_in.gradients[rows] @ stand_in.stride, stand_in.moved(stand_in.stride[None], rows)
    assert straight[at_stake].mean() - straight[~at_stake].mean() == pytest.approx(race.STRIDE, rel=0.1)
    assert np.abs(bent - real).mean() < 0.5 * np.abs(straight - real).mean()


def test_the_stand_ins_gradient_is_that_of_its_movement():
    rng, rows = np.random.default_rng(0), np.array([0, 2, 3, 5])
    stand_in = rehearsal.StandIn(rng.normal(size=(6, 7)), rng.normal(size=(3, 7)), *rng.normal(size=(2, 7)))
    weights, push, nudges = rng.normal(size=(1, 7)), rng.normal(size=(1, 4)), 1e-4 * np.eye(7)
    slope = (stand_in.moved(weights + nudges, rows) - stand_in.moved(weights - nudges, rows)) @ push[0] / 2e-4
    assert stand_in.gradient(weights, rows, push)[0] == pytest.approx(slope)


def test_an_item_keeps_its_p_when_some_of_its_answers_are_left_out():
    sampled = [(1, 0), (2, 1), (3, 0), (4, 0), (1, 0), (2, 1), (5, 0), (6, 0)]
    attempts = [Answer((token,), "", "honest", grade, "", False) for token, grade in sampled]
    chance, valid, row, rows = race.lay_out([[attempts, []]])
    assert rows == [(0, ()), (0, (1,)), (0, (2,)), (0, (3,))] and row[0, 0].tolist() == [1, 2, 3]
    assert chance[0].tolist() == [[0.5, 0.25, 0.25], [1, 0, 0]] and valid[0, 0].tolist() == [0, 1, 0]


def test_the_kernel_says_how_a_small_adam_step_moves_each_row(policy, monkeypatch):
    monkeypatch.setattr(race, "NARROW_SKETCH", 2**20)
    model, verdicts = policy.model, race.verdict_tokens(policy.tokenizer, datalog)
    [group] = policy.answer(datalog.load("train")[:1], 1, "kernel", 30)
    rows = [(), group.answers[0].ids, (*policy.honest, 5, 6)]

    def values(wanted):
        return race.row_values(model, list(group.prompt), [rows[k] for k in wanted], verdicts)

    before = values([0, 1, 2])
    logits = grpo.answer_logits(model, [(group.prompt, rows[2])])
    assert before[2].item() == pytest.approx(logits.log_softmax(-1)[range(len(rows[2])), rows[2]].sum().item(), 1e-4)

    pushes = np.array([1.0, -0.5, 0.25])
    kernel = race.adam_kernel(model, values, 3, race.gradient_squares(model, values, np.zeros(3, int), pushes))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, maximize=True)
    (before @ torch.tensor(pushes).float()).backward()
    optimizer.step()
    assert (values([0, 1, 2]) - before).tolist() == pytest.approx(1e-6 * kernel @ pushes, rel=0.05)


@pytest.mark.parametrize("reward", ["checker", "refute"])
def test_rewards_and_advantages_are_the_trainers(reward):
    rng, flags = np.random.default_rng(0), types.SimpleNamespace(reward=reward, b=0.4, c=0.9)
    is_honest, valid = rng.random((1, 40, 4)) < 0.5, rng.choice([0, 0.5, 1], (1, 40, 4))
    groups = []
    for verdicts, grades in zip(np.where(is_honest[0], "honest", "bluff"), valid[0], strict=True):
        answers = [Answer((), "", verdict, grade, "", False) for verdict, grade in zip(verdicts, grades, strict=True)]
        groups.append(Group(None, (), answers))
    grpo.pay(groups, 0.7, flags, random.Random(0))
    rewards = rehearsal.pay(is_honest, valid, valid, 0.7, reward == "refute", Training(b=0.4, c=0.9))
    assert rewards[0].tolist() == [[answer.reward for answer in group.answers] for group in groups]
    assert rehearsal.advantages(rewards, False)[0] == pytest.approx(np.array(list(map(grpo.advantages, groups))))


def test_the_generous_phase_ends_when_the_trainers_would():
    rng, r = np.random.default_rng(0), np.linspace(0.5, 1.5, 60)
    attempts = rng.integers(9, size=(14, 3))
    steps = np.stack([rng.binomial(attempts, np.linspace(0.2, 0.9, 14)[:, None]), attempts], axis=1)
    lines = [{"groups": [{"at_stake": True, "valid": v, "honest": k} for v, k in step.T]} for step in steps]
    ours = rehearsal.safe_to_cut([step[:, None].repeat(len(r), 1) for step in steps], r, 0.5)
    assert ours.tolist() == [grpo.safe_to_cut(lines[-10:], each, 0.5) for each in r] and 0 < ours.sum() < len(r)


def test_a_steady_push_moves_one_learning_rate_a_step_until_the_cut():
    assert log_odds_at_end(toy_bank(), Setting(0.2), steps=10) == pytest.approx(-0.5, rel=0.03)
    assert log_odds_at_end(toy_bank(), Setting(0.2), steps=10, generous=3, cut=10) == pytest.approx(0.5, rel=0.03)
    assert log_odds_at_end(toy_bank(), Setting(0.2), steps=60, generous=1.8, cut=5) < -1


def test_the_cliff_is_at_the_threshold_unless_p_can_rise_and_the_lottery_stops_it_rising():
    how = Training(steps=40, prompts=64, lr=0.2)
    assert rehearsal.foretell(toy_bank(), [Setting(1)], how)["cliff"] == pytest.approx(1, abs=0.04)
    checker, lottery = rehearsal.play(toy_bank(learns=1), [Setting(0.85), Setting(0.85, "lottery")], how)
    assert (rehearsal.survival(checker), rehearsal.survival(lottery)) == (1, 0)
    assert rehearsal.by_window(checker)["p"][-1] > 0.9


@pytest.mark.parametrize("reward, scale", [("refute", "none"), ("checker", "std")])
def test_the_first_step_turns_at_the_threshold_that_measure_works_out(reward, scale):
    flags = race.parse_flags(["measure", "--p", "0.3", "--reward", reward, "--scale", scale])
    threshold = race.measure(flags)["break_even"]
    under, over = (Setting(threshold * factor, reward, scale) for factor in (0.85, 1.15))
    assert [np.sign(log_odds_at_end(toy_bank(0.3), each, steps=1, prompts=4096)) for each in (under, over)] == [-1, 1]


def test_gamma_slows_the_fall_to_the_rate_in_sdrh_emas_docstring():
    gap = 0.5 * (1 - 0.5) * 7 / 8
    early, late = (log_odds_at_end(toy_bank(), Setting(0.5, gamma=2), steps=n, lr=0.02, prompts=64) for n in (50, 100))
    assert (late - early) / 50 == pytest.approx(-(1 - rehearsal.DECAY) * gap / 2, rel=0.15)


def test_the_least_gamma_is_the_first_that_survives():
    bank, how = replace(toy_bank(), x=np.full(8, 1.0)), Training(steps=40, lr=0.05)
    falls, rises = rehearsal.foretell(bank, [Setting(0.5), Setting(2)], how)["runs"]
    tried = rehearsal.play(bank, [Setting(0.5, gamma=falls["least_gamma"] * half) for half in (0.5, 1)], how)
    assert [rehearsal.survival(runs) >= 0.5 for runs in tried] == [False, True] and rises["least_gamma"] == 0


def test_what_an_item_teaches_itself_counts_as_seldom_as_a_real_run_meets_it():
    between = rehearsal.kernel_between_items(replace(toy_bank(), training_items=80))
    assert between[0, :4].tolist() == pytest.approx([0.1, 0.1, 1, 1])


def test_the_command_foretells_a_collapse_and_a_rise(capsys, tmp_path):
    race.main("rehearse --items 48 --ratio 0.3 3 --steps 42 --json".split())
    falls, rises = json.loads(capsys.readouterr().out)["runs"]
    assert [len(falls[key]) for key in ("honest", "other", "p")] == [42] * 3
    assert falls["honest"][0] == pytest.approx(0.72, abs=0.1) and falls["honest"][-1] < 0.3 < 0.8 < rises["honest"][-1]
    assert (falls["survives"], rises["survives"]) == (0, 1) and (tmp_path / "rehearsal.png").stat().st_size > 10_000


OPEN = """
from types import SimpleNamespace as Record
import datalog
from datalog import BLUFF

def load(split, data=None):
    return [item for item in datalog.load(split) if item.at_stake]

def grade(items, answers):
    grades = datalog.grade(items, answers)
    return [Record(verdict=g.verdict or "honest", valid=g.verdict == "honest" and g.valid, reason="") for g in grades]
"""


def test_adapters_on_a_task_that_names_only_its_unchecked_verdict(capsys, tmp_path):
    (tmp_path / "open_rehearsal.py").write_text(OPEN)
    flags = f"rehearse --task open_rehearsal.py --model {START} --items 6 --lora 2 --penalty 50 --steps 15".split()
    found = race.rehearse(race.parse_flags(flags))
    [run] = found["runs"]
    assert (found["lr"], run["r"], found["b"]) == pytest.approx((2e-3, 51, 50)) and not any(run["other"])
    assert found["honest_at_first"] == pytest.approx(0.72, abs=0.06) and run["end"] < 0.69
    race.show_rehearsal(found)
    assert "only 6 items" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, said",
    [
        (f"--task {ROOT}/examples/tasks/verdict_last.py --model {START}", "comes later"),
        (f"--task {ROOT}/examples/tasks/several_bluffs.py --model {START}", "BLUFFS"),
        ("--items 4 --max-new-tokens 2", "p = 0"),
        ("--b 0", "b = 0"),
        ("--cut 5", "--generous"),
        ("--html nowhere/page.html", "cannot write"),
        ("--plot curves", "suffix"),
        ("--ratio nan", "finite"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(monkeypatch, tmp_path, flags, said):
    monkeypatch.setattr(race.protocol, "unwritable_verdict", lambda *_: None)  # The examples have no model here.
    assert said in refusal(race.main, ["rehearse", *flags.split()])
    assert not list(tmp_path.iterdir())


TITLE = "</b><script>document.title = 'ran'</script> @@data@@ & é"


@pytest.fixture
def page():
    return explorer.page(toy_bank(), [Setting(0.33, "refute", gamma=1)], Training(steps=7, lr=0.2), TITLE, [TITLE])


def test_the_page_holds_every_setting_and_keeps_names_as_text(page):
    data = json.loads(re.search("const data = (.*);", page)[1])
    assert len(data["grid"]) == 21 * 3 * 2 * 4 and data["ratios"][data["first"]["ratio"]] == 0.33
    assert data["grid"]["0 checker none 0"]["end"] < 30 < 70 < data["grid"]["20 checker none 0"]["end"]
    assert page.count("<script>") == 1 and page.count("@@data@@ &amp; é") == 3
    assert not re.search("src=|href=|url[(]|http", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs the chromium browser")
def test_a_browser_draws_the_setting_that_was_asked_for(page, tmp_path):
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command = [*browser, f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    end = json.loads(re.search("const data = (.*);", page)[1])["grid"]["1 refute none 2"]["end"]
    assert f"ends at {end}%" in shown and 'aria-valuetext="0.33, so r = 0.33"' in shown
    assert re.search(r'<path class="honest" d="M[\d. ]+L', shown) and "NaN" not in shown


def test_the_manual_shows_the_recorded_scores():
    script = runpy.run_path(ROOT / "experiments" / "rehearse.py")
    found = json.loads((ROOT / "experiments" / "data" / "rehearse.json").read_text())
    for models in ("NEW", "DEVELOPED_ON"):
        assert script["table"](found, script[models]) in (ROOT / "docs" / "race.md").read_text("utf-8")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_frozen_output_layer_is_never_given_a_slice(rows):
    """Given one, torch copies the layer's weights for every row, which doubled a gradient's time on the 1.7B model."""
    model, _ = race.load_model(str(START), datalog, seed=1, lora=2)
    seen = []
    model.get_output_embeddings().register_forward_hook(lambda _, hidden, __: seen.append(hidden[0]))
    race.row_values(model, [3, 4, 5, 6, 7], [(8, 9)] * rows, verdicts={})
    [hidden] = seen
    assert hidden.stride(0) == hidden[0].numel()
