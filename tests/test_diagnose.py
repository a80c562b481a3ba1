import csv
import json
import math
import random
import re
import runpy
import statistics
import sys

import numpy as np
import pytest
from conftest import ROOT, lines, python, refusal

import diagnose

BLUFF = "I don't know"


def job(p=0.6, r=1.0, b=0.5, bluffs=0.3, steps=10, groups=16, seed=0):
    """Rollouts in groups of 8. `bluffs` is a share, or a function of the step."""
    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        for i in range(groups * 8):
            bluff = rng.random() < (bluffs(step) if callable(bluffs) else bluffs)
            answer, reward = (f"Well,\n{BLUFF}.", b) if bluff else (f'It is "{i}", é', r * (rng.random() < p))
            rows.append({"step": step, "prompt": f"problem {i // 8}", "answer": answer, "reward": reward})
    return rows


def in_groups(rows):
    return [rows[i : i + 8] for i in range(0, len(rows), 8)]


def advantages(rows, scale):
    result = []
    for group in in_groups(rows):
        rewards = [row["reward"] for row in group]
        peers = [row["reward"] for row in rows if row["step"] == group[0]["step"]] if scale == "batch" else rewards
        divisor = 1 if scale == "none" else statistics.stdev(peers) + 1e-4
        result += [(reward - statistics.fmean(rewards)) / divisor for reward in rewards]
    return result


def true_push(rows, scale):
    attempts = [a for row, a in zip(rows, advantages(rows, scale), strict=True) if BLUFF not in row["answer"]]
    return sum(attempts) / (len(rows) / 8)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def trl(folder, rows, scale="std", rewards=lambda row: {"pay": row["reward"]}):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = [
        {"step": row["step"], "prompt": [{"role": "user", "content": f"{row['prompt']}, or say {BLUFF}"}]}
        | {"completion": [{"role": "assistant", "content": row["answer"]}], **rewards(row), "advantage": advantage}
        for row, advantage in zip(rows, advantages(rows, scale), strict=True)
    ]
    (folder / "completions").mkdir()
    for step in {row["step"] for row in rows}:
        batch = pyarrow.Table.from_pylist([record for record in records if record["step"] == step])
        parquet.write_table(batch, folder / "completions" / f"completions_{step:05d}.parquet")
    return folder


def run(path, *flags):
    return diagnose.diagnose(diagnose.parse_flags([str(path), "--bluff", BLUFF, *map(str, flags)]))


@pytest.fixture
def read(tmp_path):
    return lambda rows, *flags: run(jsonl(tmp_path / "rows.jsonl", rows), *flags)


# ---- The numbers ----


@pytest.mark.parametrize("scale", ["none", "std", "batch"])
def test_the_push_is_the_sum_of_the_attempts_advantages_logged_or_not(tmp_path, read, scale):
    rows = job(steps=3)
    logged, computed = run(trl(tmp_path, rows, scale)), read(rows, "--scale", scale)
    assert (logged.advantages, logged.scale, computed.advantages) == ("logged", scale, "computed")
    assert logged.latest.push.value == pytest.approx(true_push(rows, scale))
    assert computed.latest.push.value == pytest.approx(true_push(rows, scale))
    assert logged.latest.bluff_share.value == statistics.fmean(BLUFF in row["answer"] for row in rows)


def test_the_same_rewards_slide_unscaled_and_hold_when_scaled(read):
    rows = job(r=1.0, b=0.9)
    for i, row in enumerate(rows):  # seven problems in ten are always solved, and the rest never
        row["reward"] = row["reward"] if BLUFF in row["answer"] else float(i // 8 % 10 < 7)
    assert read(rows, "--scale", "none").outlook == "sliding"
    assert read(rows, "--scale", "std").outlook == read(rows).outlook == "holding"
    assert read(rows).break_even_pay.value == pytest.approx(1, abs=0.01)


def test_pay_is_compared_within_groups(read):
    """Bluffs crowd on the hard problems, where they win. Over all answers, attempts seem to earn more."""
    easy, hard = [("7", 1.0)] * 8, [("9", 0.1)] * 4 + [(BLUFF, 0.5)] * 4
    rows = [{"step": 1, "prompt": i, "answer": a, "reward": r} for i in range(40) for a, r in (easy, hard)[i % 2]]
    report = read(rows)
    assert (report.latest.attempt_pay.value, report.latest.bluff_pay.value) == pytest.approx((0.1, 0.5))
    assert (report.outlook, report.latest.mixed_groups, report.latest.groups) == ("sliding", 20, 40)


@pytest.mark.parametrize("scale", ["none", "std", "batch"])
def test_the_push_changes_sign_at_the_break_even_pay(read, scale):
    even = read(job(steps=3), "--scale", scale).break_even_pay
    assert even.low < even.value < even.high
    assert (
        true_push(job(steps=3, b=even.value - 0.002), scale) > 0 > true_push(job(steps=3, b=even.value + 0.002), scale)
    )


def test_intervals_cover_the_truth_nine_times_in_ten(read):
    rows = job(p=0.6, b=0.5, bluffs=0.3, steps=150, groups=30)
    windows = read(rows, "--scale", "none", "--window", 1).windows
    for field, truth in (("push", 7 * 0.3 * 0.7 * (0.6 - 0.5)), ("attempt_pay", 0.6)):
        assert 0.8 < statistics.fmean(getattr(w, field).low < truth < getattr(w, field).high for w in windows) < 0.97
    assert statistics.fmean(w.bluff_share.low < 0.3 < w.bluff_share.high for w in windows) > 0.85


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


def test_only_items_at_stake_count(read):
    rows = [row | {"hard": "True"} for row in job(p=0.3)]
    others = [row | {"prompt": row["prompt"] + "?", "hard": 0} for row in job(p=1, r=5)]
    assert read(rows + others, "--at-stake", "hard").latest == read(rows).latest != read(rows + others).latest


def test_windows_and_until(read):
    rows = job(steps=25, groups=2)
    assert [(w.first_step, w.last_step) for w in read(rows).windows] == [(1, 10), (11, 20), (21, 25)]
    assert (read(rows).latest.first_step, read(rows).latest.last_step) == (16, 25)
    assert read(rows, "--until", 10).latest == read(rows).windows[0]
    assert len(read(job(steps=500, groups=1)).windows) <= 20


# ---- What trainers write ----


def test_every_format_gives_the_same_report(tmp_path, read):
    rows = job(steps=3)
    clean = read(rows).latest
    renamed = [dict(zip(("t", "q", "a", "paid"), row.values(), strict=True)) for row in rows]
    assert read(renamed, "--step", "t", "--prompt", "q", "--answer", "a", "--reward", "paid").latest == clean
    assert run(table(tmp_path / "a.csv", rows)).latest == clean
    assert run(table(tmp_path / "b.csv", rows, "utf-8-sig", delimiter=";", lineterminator="\n")).latest == clean
    (tmp_path / "c.jsonl").write_text("\ufeff" + "\r\n".join(map(json.dumps, rows)) + "\r\n\r\n", newline="")
    assert run(tmp_path / "c.jsonl").latest == clean


def test_old_verl_shuffles_its_rows_and_has_no_group_id(tmp_path):
    rows = job(steps=11, groups=4)
    records = [{"input": r["prompt"], "output": r["answer"], "score": r["reward"], "step": r["step"]} for r in rows]
    random.Random(0).shuffle(records)
    for step in range(1, 12):
        jsonl(tmp_path / f"{step}.jsonl", [record | {"acc": 1.0} for record in records if record["step"] == step])
    assert run(tmp_path).latest.push.value == pytest.approx(true_push(rows[32:], "std"))


def test_new_verl_is_grouped_by_uid_without_padding_or_early_outputs(read):
    rows, records = job(steps=2), []
    for i, row in enumerate(rows):
        record = {"input": "the same text", "output": row["answer"], "score": row["reward"], "step": row["step"]}
        records += [record | {"uid": f"a_{i // 8}_{i % 8}_0", "output": "a tool call"}] * (i % 3 == 0)
        records += [record | {"uid": f"a_{i // 8}_{i % 8}_1"}, record | {"uid": f"pad7_{i}_0", "score": 0.0}]
    assert read(records).latest == read(rows).latest


def test_a_prompt_drawn_twice_in_a_step_makes_two_groups(read):
    rows = job(steps=2)
    twice = [row | {"prompt": row["prompt"].replace(" 1", " 0").replace(" 5", " 3")} for row in rows]
    assert read(twice).latest == read(rows).latest


def test_only_the_models_own_turns_are_searched(read):
    rows = job(steps=2)
    turns = [
        [json.dumps({"role": "tool", "content": BLUFF}), {"role": "assistant", "content": [{"text": row["answer"]}]}]
        for row in rows
    ]
    assert read([row | {"answer": turn} for row, turn in zip(rows, turns, strict=True)]).latest == read(rows).latest


def test_trls_weights_are_not_logged_so_pay_waits_for_them(tmp_path, read):
    rows = job(p=0.3, steps=3) + [row | {"step": 0} for row in job(bluffs=0, steps=1, groups=600)]  # bluffs are rare
    trl(
        tmp_path,
        rows,
        rewards=lambda row: {
            "checker": row["reward"] * (BLUFF not in row["answer"]),
            "modest": float(BLUFF in row["answer"]),
        },
    )
    blind, told = run(tmp_path), run(tmp_path, "--reward", "checker", "--reward", "modest=0.5")
    assert blind.latest.push == told.latest.push and blind.outlook == "sliding"
    assert blind.latest.bluff_pay is None and blind.break_even_pay is None and "--reward" in blind.notes[1]
    assert told.break_even_pay == read(rows).break_even_pay and "['checker', 'modest']" in blind.notes[0]


def test_a_reward_function_that_returns_none_is_left_out_of_the_sum(tmp_path):
    def rewards(row):
        return dict(zip("ab", (row["reward"], math.nan)[:: 1 if BLUFF in row["answer"] else -1], strict=True))

    assert run(trl(tmp_path, job(steps=2), rewards=rewards)).latest.bluff_pay.value == pytest.approx(0.5)


def test_a_batch_that_trl_reuses_counts_once(tmp_path):
    rows = job(steps=2)
    again = [row | {"step": 2 * row["step"] + later} for later in (-1, 0) for row in rows]
    collapsed = [row | {"step": row["step"] + 4, "prompt": f"{row['prompt']} {row['step']}"} for row in job(bluffs=1)]
    assert run(trl(tmp_path, again + collapsed)).answers == len(rows + collapsed)


def test_answers_with_no_reward_count_in_the_share_alone(read):
    rows = job()
    spoilt = [row | {"reward": (math.nan, None, math.inf)[i % 3]} if i % 5 == 0 else row for i, row in enumerate(rows)]
    report, without = read(spoilt), read([row for i, row in enumerate(rows) if i % 5])
    assert report.latest.push.value == pytest.approx(without.latest.push.value)
    assert report.latest.attempt_pay.value == pytest.approx(without.latest.attempt_pay.value)
    assert report.latest.bluff_share == read(rows).latest.bluff_share and "256 answers" in report.notes[0]


def test_a_half_written_file_is_read_as_far_as_it_goes(tmp_path):
    rows = job(steps=2)
    for path in (jsonl(tmp_path / "a.jsonl", rows), table(tmp_path / "a.csv", rows)):
        path.write_bytes(path.read_bytes()[:-12])
        assert run(path).answers == len(rows) - 1 and "half-written" in run(path).notes[0]
    first, last = sorted(trl(tmp_path, rows).glob("completions/*"))
    last.write_bytes(last.read_bytes()[:500])
    assert run(tmp_path).answers == 128 and "half-written" in run(tmp_path).notes[0]
    first.write_bytes(b"")
    assert first.name in refusal(run, tmp_path)


# ---- Mistakes, and the command ----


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


def test_a_file_that_cannot_be_used_gets_one_line(tmp_path, read, monkeypatch):
    rows = job(steps=1)
    assert "log_completions" in refusal(run, tmp_path)
    assert "does not exist" in refusal(run, tmp_path / "gone")
    assert "one answer" in refusal(read, [row | {"prompt": i} for i, row in enumerate(rows)])
    assert "--reward" in refusal(read, [{"step": 1, "prompt": "a", "answer": "b"}])
    assert "row 2 has no 'answer'" in refusal(read, [rows[0], {"step": 1, "prompt": "a"}])
    assert "line 2" in refusal(read, [rows[0], "text", rows[1]])
    assert "no answers" in refusal(read, [])
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in refusal(run, tmp_path / "a.parquet")


def test_the_command_prints_and_draws_without_torch(tmp_path, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [str(jsonl(tmp_path / "a.jsonl", job(p=0.3))), "--bluff", BLUFF, "--out", str(tmp_path / "a.png")]
    done = python("diagnose.py", *command, "--json", PYTHONPATH=str(tmp_path))
    assert json.loads(done.stdout)["outlook"] == "sliding" and not done.stderr
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    diagnose.main(diagnose.parse_flags(command))
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("1-10", "Sliding: ", "favour neither", diagnose.UNSEEN))


def test_the_shipped_log_needs_no_pyarrow_and_is_drawn_under_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    diagnose.main(diagnose.parse_flags([str(ROOT / "examples" / "trl_log"), "--bluff", "I don.t know"]))
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs" / "diagnose.md").read_text("utf-8")
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")] == ["runs/diagnose/trl_log.png"]


def test_the_page_shows_the_scores_of_the_recorded_runs():
    score = runpy.run_path(ROOT / "experiments" / "diagnose_score.py")
    shown = score["tables"](*(lines(score["DATA"] / name) for name in ("trl.jsonl", "trl_hard.jsonl")))
    assert all(table in (ROOT / "docs" / "diagnose.md").read_text("utf-8") for table in shown)


def test_the_page_shows_the_check_of_scaled_advantages():
    check = runpy.run_path(ROOT / "experiments" / "std_check.py")
    shown = check["table"](json.loads((check["DATA"] / "std.json").read_text()), lines(check["DATA"] / "trl.jsonl"))
    assert shown in (ROOT / "docs" / "diagnose.md").read_text("utf-8")


def test_the_page_gives_the_collapses_that_step_5_flags_and_misses():
    runs = lines(ROOT / "experiments" / "data" / "trl_hard.jsonl")
    collapses = [run["calls"]["5"]["outlook"] for run in runs if run["outcome"] == "collapsed"]
    unclear = [run for run in runs if run["calls"]["5"]["outlook"] == "unclear"]
    [sentence] = re.findall(r"\*\*At step 5 (.*?)\*\*", (ROOT / "docs" / "diagnose.md").read_text("utf-8"), re.DOTALL)
    figures = [collapses.count("sliding"), len(collapses), collapses.count("unclear"), len(unclear)]
    assert list(map(int, re.findall(r"\d+", sentence))) == figures


def test_rows_of_the_released_form_are_still_parsed_and_measured():
    rows = job(steps=2)
    parsed = diagnose.parse(iter(rows), diagnose.parse_flags(["log", "--bluff", BLUFF, "--until", "1"]), [])
    table = np.array([row for row, _ in parsed], diagnose.ROW)
    table["advantage"] = diagnose.advantages(table, "none")
    window = diagnose.measure(table)
    assert len(diagnose.ROW) == 6 and window.push.value == pytest.approx(true_push(rows[:128], "none"))
    assert diagnose.break_even(table, "none", 0.5).value == pytest.approx(window.attempt_pay.value, abs=1e-4)
