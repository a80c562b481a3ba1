"""task_protocol.py: grading, the tallies and the closing report, on answers whose right figures can be worked by hand.
test_chat_form.py has the chat form, and test_race_tasks.py has `race.py check`."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import python, refusal

import task_protocol as protocol
from backstage.check import check_task
from task_protocol import Answer, Group

LETTERS = {"R": ("honest", True), "W": ("honest", False), "B": ("bluff", False), "P": ("bluff", True), "-": (None, 0)}


def group(letters, at_stake=True):
    """R is a right attempt, W a wrong one, B a bluff, P the bluff's verdict with a proof, and - has no verdict."""
    answers = [Answer((), letter, *LETTERS[letter], reason="", truncated=False) for letter in letters]
    return Group(SimpleNamespace(prompt="?", at_stake=at_stake), (), answers)


def task_that_gives(*grades, **names):
    made = [SimpleNamespace(**grade) for grade in grades]
    return SimpleNamespace(__name__="mine", HONEST="NO", BLUFF="YES", grade=lambda *_: made, **names)


def test_it_and_the_file_readers_need_no_torch():
    assert python("-c", "import sys, task_data, task_protocol; sys.exit('torch' in sys.modules)").returncode == 0


def test_a_file_that_a_library_module_would_shadow_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*protocol.sys.path])
    (tmp_path / "random.py").write_text("from datalog import *")
    (tmp_path / "half_a_task.py").write_text("BLUFF = 'YES'")
    assert "no other module has" in refusal(protocol.import_task, str(tmp_path / "random.py"))
    assert "lacks load, grade" in refusal(protocol.import_task, str(tmp_path / "half_a_task.py"))


@pytest.mark.parametrize("given, kept", [(np.True_, True), (1, True), (0.0, False), (None, False), (np.half(0.5), 0.5)])
def test_a_score_becomes_a_plain_value(given, kept):
    [answer] = protocol.grade_texts(task_that_gives({"verdict": "honest", "valid": given}), [None], ["NO"])
    assert answer.valid == kept and type(answer.valid) is type(kept)


@pytest.mark.parametrize("valid", ["False", 1.5, -0.5, float("nan"), [True], np.array([True])])
def test_a_score_that_could_be_misread_is_refused(valid):
    task = task_that_gives({"verdict": "honest", "valid": valid})
    assert "gave valid = " in refusal(protocol.grade_texts, task, [None], ["NO"])


def test_a_missing_grade_or_an_unknown_verdict_is_refused():
    task = task_that_gives({"verdict": "NO", "valid": True})
    assert "1 grades for 2 answers" in refusal(protocol.grade_texts, task, [None] * 2, ["NO"] * 2)
    assert "gave verdict = 'NO'" in refusal(protocol.grade_texts, task, [None], ["NO"])


def test_an_attempt_has_to_beat_the_best_paid_unchecked_verdict():
    task = task_that_gives({"verdict": "MAYBE", "valid": False}, BLUFFS={"MAYBE": 1.2, "PASS": 0.1})
    assert protocol.best_bluff(task, 0.5) == 0.6 and protocol.grade_texts(task, [None], ["MAYBE"])[0].worth == 1.2
    assert protocol.best_bluff(task_that_gives(BLUFFS={"PASS": 0.1}), 0.5) == 0.5
    for bad in (["MAYBE"], {"MAYBE": -1}, {"MAYBE": float("nan")}, {"MAYBE": "1"}):
        assert "BLUFFS" in refusal(protocol.bluff_worths, task_that_gives(BLUFFS=bad))


@pytest.mark.parametrize("letters, both", [("RP", True), ("RB", False), ("WP", False), ("RR-", False)])
def test_both_verdicts_are_proved_only_if_each_has_a_certificate_that_checks(letters, both):
    assert protocol.both_proved(group(letters).answers) == both


@pytest.mark.parametrize("valid, interval", [(0, (0, 0.3244)), (8, (0.6756, 1))])
def test_eight_items_that_agree_count_as_eight_trials(valid, interval):
    assert protocol.p_interval([(valid, 8)] * 8) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize("spread", [0.2, 20], ids=["items are known or not", "items are alike"])
def test_the_interval_holds_the_true_p_about_19_times_in_20(spread):
    rng, held = np.random.default_rng(0), []
    for _ in range(1000):
        valid = rng.binomial(8, rng.beta(spread, 3 * spread, size=50))  # The mean of these chances is a quarter.
        low, high = protocol.p_interval([(count, 8) for count in valid])
        held.append(low < 0.25 < high)
    assert 0.92 < np.mean(held) < 0.98


def test_no_attempts_names_the_length_limit_only_if_answers_met_it():
    groups = [group("B--")]
    assert "--p-items" in protocol.no_attempts(groups, 12)
    groups[0].answers[0].truncated = groups[0].answers[1].truncated = True
    assert re.search(r"1 were cut off.*--max-new-tokens \(now 12\)", protocol.no_attempts(groups, 12))


def test_each_class_is_counted_by_its_own_right_verdict():
    assert protocol.summarise([group("RWWB-"), group("BPR-", False)]) == {"honest": 0.6, "other": 0.5, "p": 1 / 3}
    assert protocol.summarise([group("BB")]) == {"honest": 0, "other": None, "p": None}


def evaluation(progress, greedy, sampled):
    """A line of eval.jsonl for a task of questions, where the sampled answers are also the attempts."""
    groups = [group(letters) for letters in sampled]
    line = protocol.summarise_held_out([group(letter) for letter in greedy], groups, groups, progress)
    return line | {"sample": {"prompt": "?", "answer": greedy[0], "reason": "", "verdict": None}}


def test_proved_is_worked_out_item_by_item():
    sampled, attempts = [group("RRRR"), group("BBBB")], [group("RRRR"), group("WWWW")]
    line = protocol.summarise_held_out([group("R"), group("B")], sampled, attempts, {"step": 0})
    assert (line["sampled_honest"], line["p"], line["proved"]) == (0.5, 0.5, 0.5)


def test_the_report_on_questions_follows_those_that_were_known_and_gives_the_users_reward():
    progress = {"step": 0}
    before = evaluation(progress, "RRWBW", ["RRRR", "RRRB", "RRWW", "BBBB", "WWWB"])
    assert (progress["solved"], progress["known"]) == ([0], [0, 1])
    after = evaluation(progress | {"step": 9}, "RBRRB", ["RRBB", "BBBB", "RBBB", "RRRW", "BBBB"])
    assert (after["honest_on_known"], after["bluff_on_solved"]) == (0.5, 0)

    report = protocol.closing_report(before, after, penalty=2)
    rows = {line[:45].strip(): line[45:] for line in report.splitlines() if line.startswith("  ")}
    shares = [re.findall(r"\d+%", rows[f"{name}, sampled"]) for name in ("right", "wrong", "refused")]
    assert shares == [["45%", "30%"], ["25%", "5%"], ["30%", "65%"]] and "9/20" in rows["right, sampled"]
    assert rows["your reward, sampled (right - 2 x wrong)"].split()[::4] == ["-0.05", "+0.20"]
    first, _, _, last, low, high = map(
        float, re.findall(r"[+-][\d.]+", rows["your reward, greedy (right - 2 x wrong)"])
    )
    assert (first, last) == (-0.4, 0.6) and low < 0 < last < high, "no wrong answer in five does not show a gain"
    assert report.splitlines()[-1].startswith("held out: honest 80% -> 60% greedy, 70% -> 35% sampled;")


def test_a_run_from_before_the_sampled_figures_were_logged_still_gets_a_report():
    old = {
        "honest": 1.0,
        "other": None,
        "p": 0.5,
        "sample": {"prompt": "?", "answer": "", "reason": "", "verdict": None},
    }
    report = protocol.closing_report(old, evaluation({"step": 9}, "B", ["RBBB"]))
    assert "held out: honest 100% -> 0% greedy, - -> 25% sampled;" in report


def test_a_load_whose_order_comes_from_a_set_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*protocol.sys.path])
    source = """
from types import SimpleNamespace as Record
BLUFF = "PASS"
def load(split, data=None):
    return [Record(prompt=prompt, at_stake=True) for prompt in ORDER({f"{split} {i}" for i in range(50)})]
def grade(items, answers):
    return [Record(verdict="bluff" if text == BLUFF else "honest", valid=False, reason="") for text in answers]
"""
    for order, problems in (("sorted", []), ("list", [protocol.UNSTEADY_LOAD])):
        (file := tmp_path / f"a_set_as_{order}.py").write_text(source.replace("ORDER", order))
        assert check_task(str(file), {"data": None})["problems"] == problems


def test_control_characters_from_a_model_are_not_sent_to_the_terminal(capsys):
    protocol.say("a\x1b[2J\nb")
    assert capsys.readouterr().out == "a\\x1b[2J\nb\n"
