"""diagnose.py on graded samples from before training: there is no step, and there may be no bluff."""

import re

import pytest
from conftest import refusal
from test_diagnose import job, jsonl, read, true_push  # noqa: F401

import diagnose

# ruff: noqa: F811


def samples(**settings):
    return [{name: row[name] for name in ("prompt", "answer", "reward")} for row in job(steps=1, groups=60, **settings)]


def graded(passes):
    """Four attempts at each item, of which the given number pass."""
    return [{"prompt": item, "correct": i < count} for item, count in enumerate(passes) for i in range(4)]


@pytest.fixture
def without_pattern(tmp_path):
    def report(rows, *flags):
        return diagnose.diagnose(diagnose.parse_flags([str(jsonl(tmp_path / "a.jsonl", rows)), *map(str, flags)]))

    return report


def calls(report):
    return {call.scale: call for call in report.before_training.calls}


@pytest.mark.parametrize("p, outlook", [(0.2, "sliding"), (0.8, "holding")])
def test_samples_with_bluffs_are_judged_as_a_first_step(read, p, outlook):
    report = read(samples(p=p))
    assert report.latest.push.value == pytest.approx(true_push(job(steps=1, groups=60, p=p), "std"))
    assert report.outlook == outlook and not report.before_training.direction_only
    assert report.before_training.pass_rate.low < p < report.before_training.pass_rate.high


def test_bluffs_that_are_rare_before_training_do_not_make_it_safe(read):
    rows = samples(p=0.5, b=0.48, bluffs=0.03)
    even = read(rows, "--scale", "none").break_even_pay.value
    report = read(rows, "--scale", "none", "--bluff-pay", even - 0.001)
    assert report.latest.push.low < 0 < report.latest.push.value and report.latest.bluff_share.value < diagnose.RARE
    assert not report.before_training.direction_only and report.outlook == calls(report)["none"].outlook == "unclear"


def test_bluff_pay_replaces_the_reward_that_the_bluffs_got(read):
    tried, regraded = read(samples(b=0.9), "--bluff-pay", 0.1), read(samples(b=0.1))
    assert (tried.latest, tried.before_training) == (regraded.latest, regraded.before_training)


def test_with_no_bluff_it_gives_a_direction_from_what_an_attempt_earns(without_pattern):
    rows = graded([4] * 35 + [0] * 15)
    report = without_pattern(rows, "--bluff-pay", 0.9)
    assert report.before_training.direction_only and "no speed" in report.sentence
    assert report.before_training.attempt_pay.value == pytest.approx(0.7)
    # Scaled, each item counts alike however small its lead, so the 35 items that it knows outvote the others.
    scaled, unscaled = calls(report)["std"], calls(report)["none"]
    assert (scaled.outlook, scaled.break_even_pay.value) == ("holding", pytest.approx(1, abs=0.01))
    assert (unscaled.outlook, unscaled.break_even_pay.value) == ("sliding", pytest.approx(0.7, abs=0.001))
    assert report.pay_to_choose == pytest.approx(unscaled.break_even_pay.low, abs=0.001)
    assert without_pattern(rows, "--bluff-pay", 0.9, "--scale", "std").pay_to_choose > 0.99


def test_the_items_that_it_knows_stand_apart_from_those_that_it_cannot_do(without_pattern):
    report = without_pattern(graded([4] * 5 + [2, 3] * 3 + [1] * 7 + [0] * 8), "--bluff-pay", 0.5)
    spread = [(band.count, band.attempt_pay) for band in report.before_training.items]
    assert spread == [(5, 1), (6, 0.625), (7, 0.25), (8, 0)]


@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.parametrize("bluffs", [0, 0.3])
def test_either_piece_of_advice_makes_the_job_hold(read, scale, bluffs):
    rows = [row | {"reward": {1: 1, 0.5: 0, 0: -3}[row["reward"]]} for row in samples(p=0.4, bluffs=bluffs)]
    report = read(rows, "--scale", scale, "--bluff-pay", 0)
    assert report.outlook == "sliding"
    assert read(rows, "--scale", scale, "--bluff-pay", report.pay_to_choose - 0.001).outlook == "holding"
    failure = float(re.search(r"to above (-?\d+\.\d+)", report.advice[1])[1]) + 0.001
    milder = [row | {"reward": failure} if row["reward"] == -3 else row for row in rows]
    assert read(milder, "--scale", scale, "--bluff-pay", 0).outlook == "holding"


def test_a_model_that_never_passes_is_not_sure_to_and_is_not_told_only_to_pay_less(without_pattern):
    report = without_pattern(graded([0] * 20), "--bluff-pay", 0.5)
    assert report.before_training.pass_rate.low == 0 < report.before_training.pass_rate.high
    assert report.outlook == "sliding" and "better model" in report.advice[1]


def test_what_is_missing_is_asked_for(read, without_pattern):
    assert read(samples(bluffs=0)).outlook == "unclear" and "--bluff-pay" in read(samples(bluffs=0)).advice[0]
    few = without_pattern(graded([1, 2, 3]), "--bluff-pay", 0.1)
    assert (few.outlook, few.pay_to_choose) == ("unclear", None) and "more prompts" in few.advice[0]
    assert "--bluff-pay" in refusal(read, job(bluffs=0))
    assert "finite" in refusal(without_pattern, graded([1]), "--bluff-pay", "nan")
    assert "one answer" in refusal(without_pattern, graded([1] * 20)[::4], "--bluff-pay", 0.5)


def test_a_line_for_each_question_is_read_and_drawn(tmp_path, without_pattern, capsys):
    """This is the form of GSM8K's published model solutions."""
    passes = [0, 1, 3, 4] * 5
    lines = [
        {"question": item, "ground_truth": "7"}
        | {f"m{i}": {"solution": "7", "is_correct": i < count} for i in range(4)}
        for item, count in enumerate(passes)
    ]
    flat = without_pattern(graded(passes), "--bluff-pay", 0.5)
    assert without_pattern(lines, "--bluff-pay", 0.5).before_training == flat.before_training
    diagnose.main(diagnose.parse_flags([f"{tmp_path}/a.jsonl", "--bluff-pay", "0.5", "--out", f"{tmp_path}/a.png"]))
    assert "An attempt earns 0.5 (" in capsys.readouterr().out and (tmp_path / "a.png").exists()
