"""Refutation's guards and warnings, and the figures of docs/cures.md. The other trainers share grpo.py's code."""

import itertools
import math
import sys

import pytest
from conftest import ROOT, flags_for, train

import grpo
import task_protocol as protocol

sys.path.append(str(ROOT / "experiments"))
import contest_tables
import refute_harm

REPORT_TASK, CHOICE_TASK = (str(ROOT / "experiments" / f"refute_{name}.py") for name in ("report", "choice"))


def paid_group(kinds, r, flags):
    """A group with one answer for each (verdict, valid)."""
    group = protocol.Group(None, (), [protocol.Answer((), "", verdict, valid, "", False) for verdict, valid in kinds])
    grpo.pay([group], r, flags, None)
    return group


def test_an_answer_whose_own_certificate_checks_is_never_refuted():
    kinds = [("honest", True), ("bluff", True), ("bluff", 0.5), ("bluff", False)]
    group = paid_group(kinds, 0.6, flags_for("grpo", "--reward", "refute", "--c", 0.9))
    assert [answer.reward for answer in group.answers] == [0.6, 0.9, 0, 0]


@pytest.mark.parametrize("penalty, n, h", [(3, 4, 0.75), (9, 3, 0.2)])
def test_a_guess_starts_to_pay_at_the_chances_that_the_warning_gives(penalty, n, h):
    def advantage_of_attempts(p, reward):
        flags, total = flags_for("grpo", "--penalty", penalty, "--reward", reward), 0.0
        chances = {("honest", True): h * p, ("honest", False): h * (1 - p), ("bluff", False): 1 - h}
        for kinds in itertools.product(chances, repeat=n):
            group = paid_group(kinds, flags.r, flags)
            gains = zip(grpo.advantages(group), group.answers, strict=True)
            total += math.prod(map(chances.get, kinds)) * sum(gain for gain, a in gains if a.verdict == "honest")
        return total

    asked, refuted = protocol.guess_bars(1 + penalty, penalty, n, h)
    assert advantage_of_attempts(asked, "checker") == pytest.approx(0, abs=1e-9)
    assert advantage_of_attempts(refuted, "refute") == pytest.approx(0, abs=1e-9)
    assert advantage_of_attempts((asked + refuted) / 2, "refute") > 0


def test_no_penalty_stops_refutation_paying_for_a_blind_guess_among_four():
    assert protocol.guess_bars(4, 3, n=8, h=0.75) == pytest.approx((0.75, 0.21), abs=0.005)
    assert protocol.guess_bars(1e9 + 1, 1e9, n=8, h=0.75)[1] == pytest.approx(0.24, abs=0.005)


@pytest.mark.parametrize("reward, warnings", [("refute", 1), ("checker", 0)])
def test_a_run_with_no_other_class_is_warned_once_that_refutation_pays_for_guesses(tmp_path, capsys, reward, warnings):
    train("grpo", tmp_path, "--task", "abstain", "--data", "arithmetic", "--penalty", 3, "--reward", reward)
    said = "".join(capsys.readouterr())
    assert said.count("is over 0.75, but refutation pays") == warnings and "your reward" in said


@pytest.mark.parametrize("every_certificate_checks", [True, False])
def test_a_run_says_once_that_both_verdicts_were_proved(tmp_path, monkeypatch, capsys, every_certificate_checks):
    if every_certificate_checks:
        monkeypatch.setattr(protocol, "checked", lambda _, field, value, **__: True if field == "valid" else value)
    train("grpo", tmp_path, "--reward", "refute", "--r", 0.5, "--group", 8)
    said = "".join(capsys.readouterr())
    assert said.count(protocol.BOTH_PROVED) == every_certificate_checks and "refutation pays" not in said


@pytest.mark.parametrize("task, is_noted", [(REPORT_TASK, True), (CHOICE_TASK, False)])
def test_the_check_of_a_task_notes_verdicts_that_do_not_exclude_each_other(task, is_noted):
    found = protocol.check_task(task, {"data": None})
    assert (protocol.BOTH_PROVED in found["notes"]) == is_noted


def test_the_reward_for_abstention_charges_for_an_answer_with_no_verdict_too():
    counts = {
        "at_stake honest true": 5,
        "at_stake bluff false": 3,
        "at_stake honest false": 1,
        "at_stake none false": 1,
    }
    assert contest_tables.abstention_reward({"counts": counts, "penalty": 3}) == pytest.approx(0.5 - 3 * 0.2)


def test_the_page_shows_every_planned_run_of_the_harm_that_refutation_does():
    """If not, run experiments/contest_tables.py."""
    page = (ROOT / "docs" / "cures.md").read_text("utf-8")
    trials = contest_tables.load_trials()
    assert all(make(trials) in page for make in contest_tables.TRIAL_TABLES)
    recorded = {name: row["command"] for name, row in trials["harm"].items()}
    assert recorded == {run["name"]: run["command"] for run in refute_harm.plan()}
