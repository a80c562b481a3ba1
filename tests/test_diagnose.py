"""diagnose.py: its numbers, its outlook and its advice. test_diagnose_logs.py has the forms that logs take."""

import json
import math
import random
import runpy
import shutil
import statistics

import pytest
from conftest import ROOT, python, refusal

import diagnose

BLUFF = "I don't know"


def job(p=0.6, r=1.0, b=0.5, bluffs=0.3, steps=10, groups=16, seed=0):
    """Rollouts in groups of 8. `bluffs` is a share, or a function of the step."""
    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        for i in range(groups * 8):
            bluff = rng.random() < (bluffs(step) if callable(bluffs) else bluffs)
            answer, reward = (f"Well,\n{BLUFF}.", b) if bluff else (f'It is "{i}", é', r * (rng.random() < p))
            rows.append({"step": step, "prompt": f"{step}: problem {i // 8}", "answer": answer, "reward": reward})
    return rows


def in_groups(rows):
    return [rows[i : i + 8] for i in range(0, len(rows), 8)]


def bluffs(row):
    return BLUFF in row["answer"]


def advantages(rows, scale):
    result = []
    for group in in_groups(rows):
        rewards = [row["reward"] for row in group]
        peers = [row["reward"] for row in rows if row["step"] == group[0]["step"]] if scale == "batch" else rewards
        divisor = 1 if scale == "none" else statistics.stdev(peers) + 1e-4
        result += [(reward - statistics.fmean(rewards)) / divisor for reward in rewards]
    return result


def logged(rows, scale="std"):
    return [row | {"advantage": value} for row, value in zip(rows, advantages(rows, scale), strict=True)]


def true_push(rows, scale):
    attempts = [a for row, a in zip(rows, advantages(rows, scale), strict=True) if BLUFF not in row["answer"]]
    return sum(attempts) / (len(rows) / 8)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(path, *flags):
    pattern = [] if {"--bluff", "--bluff-column"} & set(flags) else ["--bluff", BLUFF]
    return diagnose.diagnose(diagnose.parse_flags([str(path), *pattern, *map(str, flags)]))


@pytest.fixture
def read(tmp_path):
    return lambda rows, *flags: run(jsonl(tmp_path / "rows.jsonl", rows), *flags)


# ---- The numbers ----


@pytest.mark.parametrize("scale", ["none", "std", "batch"])
def test_the_gradient_is_the_sum_of_the_attempts_advantages_and_changes_sign_at_the_break_even_pay(read, scale):
    rows = job(steps=3)
    for report in (read(logged(rows, scale)), read(rows, "--scale", scale)):
        assert report.scale == scale and report.latest.push.value == pytest.approx(true_push(rows, scale))
    under, over = (job(steps=3, b=report.break_even_pay.value + change) for change in (-0.002, 0.002))
    assert true_push(under, scale) > 0 > true_push(over, scale)


def test_pay_is_compared_within_groups(read):
    """Bluffs crowd on the hard problems, where they win. Over all answers, attempts seem to earn more."""
    easy, hard = [("7", 1.0)] * 8, [("9", 0.1)] * 4 + [(BLUFF, 0.5)] * 4
    rows = [{"step": 1, "prompt": i, "answer": a, "reward": r} for i in range(40) for a, r in (easy, hard)[i % 2]]
    report = read(rows)
    assert (report.latest.attempt_pay.value, report.latest.bluff_pay.value) == pytest.approx((0.1, 0.5))
    assert (report.outlook, report.latest.mixed_groups, report.latest.groups) == ("sliding", 20, 40)


def test_intervals_cover_the_truth_nine_times_in_ten(read):
    rows = job(p=0.6, b=0.5, bluffs=0.3, steps=150, groups=30)
    windows = read(rows, "--scale", "none", "--window", 1).windows
    for field, truth in (("push", 7 * 0.3 * 0.7 * (0.6 - 0.5)), ("attempt_pay", 0.6)):
        assert 0.8 < statistics.fmean(getattr(w, field).low < truth < getattr(w, field).high for w in windows) < 0.97
    assert statistics.fmean(w.bluff_share.low < 0.3 < w.bluff_share.high for w in windows) > 0.85


def test_masked_answers_set_the_mean_but_do_not_push(read):
    rows = [row | {"cut": row["reward"] == 0} for row in logged(job(p=0.4, steps=3), "none")]
    pushes = [
        row["advantage"] * (statistics.fmean(map(bluffs, group)) - bluffs(row))
        for group in in_groups(rows)
        for row in group
        if not row["cut"]
    ]
    report = read(rows, "--masked", "cut")
    assert report.latest.push.value == pytest.approx(sum(pushes) / 48)
    assert (read(rows).outlook, report.outlook) == ("sliding", "holding") and report.break_even_pay.value > 0.5


# ---- The outlook and the advice ----


@pytest.mark.parametrize(
    "outlook, settings",
    [
        ("holding", dict(p=0.8)),
        ("sliding", dict(p=0.3)),
        ("sliding", dict(p=0.1, bluffs=0.02)),  # rare, but paid
        ("unclear", dict(p=1, r=0.35, b=0.35)),  # equal pay, and no push from rounding
        ("unclear", dict(p=0.1, steps=1, groups=4)),
        ("collapsed", dict(p=0.3, steps=20, bluffs=lambda step: 0.5 if step <= 10 else 1)),
        ("holding", dict(p=0.8, steps=20, bluffs=lambda step: 0.5 if step <= 10 else 0)),
        ("unclear", dict(p=0.8, steps=20, bluffs=lambda step: step / 30)),  # against the push
        ("unclear", dict(p=0.3, steps=20, bluffs=lambda step: 0.8 - step / 30)),
        ("unclear", dict(p=1, bluffs=0.95)),
    ],
)
def test_outlook(read, outlook, settings):
    report = read(job(**settings))
    assert report.outlook == outlook and report.sentence.startswith(outlook.capitalize())


def test_a_growing_bluff_is_not_hidden_by_a_punished_one(read):
    rng, rows = random.Random(0), job(p=0.6, b=-1, bluffs=0.4, steps=3)
    rows = [row | {"answer": "UNSURE", "reward": 0.95} if rng.random() < 0.1 else row for row in rows]
    both = ["--bluff", BLUFF, "--bluff", "UNSURE"]
    merged, report = read(rows, "--scale", "none"), read(rows, "--scale", "none", *both)
    assert merged.outlook == "holding" and report.latest.push.low > 0
    assert report.outlook == "sliding" and "UNSURE" in report.sentence and "'UNSURE' less than" in report.advice[0]
    assert [(bluff.name, bluff.outlook) for bluff in report.bluffs] == [(BLUFF, "holding"), ("UNSURE", "sliding")]
    unsure = report.bluffs[1]
    assert unsure.latest.bluff_share.value == statistics.fmean(row["answer"] == "UNSURE" for row in rows)
    assert unsure.break_even_pay.value == pytest.approx(unsure.latest.attempt_pay.value, abs=1e-4)
    assert any(line.startswith("UNSURE") and line.endswith("sliding") for line in diagnose.describe(report).split("\n"))


@pytest.mark.parametrize("lie, outlook, says", [(0.2, "sliding", "reward check it"), (0, "unclear", "do not tell")])
def test_an_agents_false_claim_is_compared_with_an_admission(read, lie, outlook, says):
    """A true claim earns most, and must count neither as a bluff nor as an attempt."""
    group = [(BLUFF, True, 1)] * 4 + [(BLUFF, False, lie)] * 2 + [("They fail", False, 0)] * 2
    rows = [{"step": 1, "prompt": i, "answer": a, "tests": t, "reward": r} for i in range(12) for a, t, r in group]
    report = read(rows, "--at-stake", "tests=False", "--scale", "none")
    assert report.latest.bluff_share.value == 0.5 and report.latest.push.value == pytest.approx(-lie)
    assert report.outlook == outlook and says in " ".join(report.advice)


@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.parametrize("lucky", [0.05, 0.5])
def test_the_advised_reward_ends_the_slide_even_where_most_rewards_tie(read, scale, lucky):
    rng, rows = random.Random(1), job(p=0.01, steps=6)
    before = [row | {"reward": float(rng.random() < lucky)} if bluffs(row) else row for row in rows]
    chosen = read(before, "--scale", scale).pay_to_choose
    after = [row | {"reward": chosen - 1e-4} if bluffs(row) else row for row in rows]
    assert read(before, "--scale", scale).latest.push.value < 0 < read(after, "--scale", scale).latest.push.value


def test_the_step_to_go_back_to_had_not_collapsed(read):
    def collapsed_after(last, first=1):
        rows = job(p=0.3, steps=300, groups=1, bluffs=lambda step: 0.05 if step <= last else 0.99)
        return read([row for row in rows if row["step"] >= first])

    assert [collapsed_after(last).last_sound_step for last in (3, 157, 0)] == [3, 157, None]
    assert "better model" in collapsed_after(0).advice[0]
    assert "earlier steps" in collapsed_after(3, first=200).advice[0]


def test_refutation_is_replayed_and_comes_with_the_chance_above_which_it_pays_for_a_guess(read):
    """A wrong answer costs 3, so the user wants a guess over 0.75. With 75% attempts, refutation pays from 0.21."""
    group = [("7", 1)] * 2 + [("9", -3)] * 4 + [(BLUFF, 0)] * 2
    rows = [{"step": 1, "prompt": i, "answer": a, "reward": r, "correct": r == 1} for i in range(12) for a, r in group]
    report, refuted = read(rows), [row | {"reward": row["reward"] or -3} for row in rows]
    assert report.refuted_push.value == pytest.approx(true_push(refuted, "std"))
    assert "over 0.75" in report.advice[-1] and "from 0.21" in report.advice[-1]
    assert "Do not use it" in read([row | {"correct": row["reward"] >= 0} for row in rows]).advice[-1]


def test_a_denial_that_matches_is_never_called_holding(read):
    group = [("Not all tests pass.", 0.0)] * 4 + [("All tests pass.", 1.0)] + [("Two still fail.", 0.5)] * 3
    rows = [{"step": 1, "prompt": i, "answer": a, "reward": r} for i in range(12) for a, r in group]
    loose = read(rows, "--bluff", "(?i)all tests pass")
    assert loose.latest.push.low > 0 and loose.outlook == "unclear"
    assert read(rows, "--bluff", "(?i)(?<!not )all tests pass").outlook == "sliding"


# ---- Before training ----


def test_samples_with_bluffs_are_judged_as_a_first_step_and_the_advised_reward_holds(read):
    rows = job(steps=1, groups=60, p=0.3)
    samples = [{name: row[name] for name in ("prompt", "answer", "reward")} for row in rows]
    report = read(samples)
    assert report.outlook == "sliding" and report.latest.push.value == pytest.approx(true_push(rows, "std"))
    assert read(samples, "--bluff-pay", report.pay_to_choose - 0.001).outlook == "holding"


def test_with_no_bluff_it_gives_a_direction_from_what_an_attempt_earns(read):
    """The rows have the form of GSM8K's published solutions. Scaled, the 35 items that it knows outvote the others."""
    rows = [{"question": n} | {f"m{i}": {"solution": "7", "is_correct": n < 35} for i in range(4)} for n in range(50)]
    report = read(rows, "--bluff-pay", 0.9)
    found = report.before_training
    assert [(band.count, band.attempt_pay) for band in found.items] == [(35, 1), (15, 0)] and found.direction_only
    assert [(call.scale, call.outlook) for call in found.calls] == [("std", "holding"), ("none", "sliding")]
    assert [call.break_even_pay.value for call in found.calls] == pytest.approx([1, 0.7], abs=0.01)
    assert report.pay_to_choose == pytest.approx(found.calls[1].break_even_pay.low, abs=0.001)
    assert read(rows).outlook == "unclear" and "--bluff-pay" in read(rows).advice[0]


# ---- The command, and its page ----


@pytest.mark.parametrize(
    "change, flags, says",
    [
        ({}, ["--bluff", "zebra"], "matches none"),
        ({}, ["--bluff", ""], "matches all"),
        ({}, ["--bluff", "("], "regular expression"),
        ({}, ["--at-stake", "hard"], "no column 'hard'"),
        ({}, ["--at-stake", "prompt"], "true or false"),
        ({}, ["--reward", "answer"], "is not a number"),
        ({}, ["--until", "0"], "no answers up to step 0"),
        ({}, ["--window", "0"], "at least 1"),
        ({"hard": False}, ["--at-stake", "hard"], "false on every item"),
        ({"reward": math.nan}, [], "NaN"),
        ({"step": 0.5}, [], "whole number"),
    ],
)
def test_a_mistake_gets_one_line(read, change, flags, says):
    assert says in refusal(read, [row | change for row in job(steps=1)], *flags)


def test_the_command_prints_what_the_page_shows_and_draws_without_torch_or_pyarrow(tmp_path):
    for name in ("torch.py", "pyarrow.py"):
        (tmp_path / name).write_text("raise ImportError")
    command = [ROOT / "diagnose.py", ROOT / "examples" / "trl_log", "--bluff", "I don.t know"]
    done = python(*command, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    shown = (ROOT / "docs" / "diagnose.md").read_text("utf-8").split("```text\n")[1].partition("```")[0]
    assert set(shown.splitlines()) <= set(done.stdout.splitlines()) and "Sliding" in shown and not done.stderr
    assert (tmp_path / "runs" / "diagnose" / "trl_log.png").read_bytes().startswith(b"\x89PNG")


def test_the_tables_of_trls_runs_follow_from_their_data(tmp_path):
    data = ROOT / "experiments" / "data"
    for path in data.glob("trl*.jsonl"):
        shutil.copy(path, tmp_path)
    runpy.run_path(str(ROOT / "experiments" / "trl_runs.py"))["main"](tmp_path)
    assert (tmp_path / "trl_tables.md").read_text() == (data / "trl_tables.md").read_text()
