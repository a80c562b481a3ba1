"""diagnose.py on logs as other people have them. Most tests compare an awkward log with its clean form."""

import json
import os
import random
import statistics

import pytest
from conftest import refusal
from test_diagnose import BLUFF, advantages, in_groups, job, jsonl, read, run, table, trl, true_push  # noqa: F401

import diagnose

# ruff: noqa: F811


def fresh(**settings):
    """A short job whose prompts differ from step to step."""
    return [row | {"prompt": f"{row['prompt']} of {row['step']}"} for row in job(**{"steps": 3} | settings)]


def logged(rows, scale="std"):
    return [row | {"advantage": value} for row, value in zip(rows, advantages(rows, scale), strict=True)]


def renamed(rows, **names):
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]


def bluffs(row):
    return BLUFF in row["answer"]


def noted(report, words):
    return any(words in note for note in report.notes)


def same(a, b):
    def figures(report):
        now = report.latest
        pay = (now.bluff_pay.value, now.attempt_pay.value) if now.bluff_pay else (None, None)
        return report.answers, now.last_step, now.groups, now.bluff_share.value, now.push.value, now.push.low, *pay

    return figures(a) == pytest.approx(figures(b))


def test_a_clean_log_gets_no_note(read):
    assert read(logged(fresh(steps=10))).notes == [diagnose.UNSEEN]


# ---- What to do ----


@pytest.mark.parametrize("floor", [0, -6])
def test_the_refuted_push_is_that_of_the_same_groups_paid_again(tmp_path, floor):
    rows, refuted = [row | {"reward": row["reward"] or floor} for row in fresh(p=0.3)], []
    for group in in_groups(rows):
        proved = any(row["reward"] == 1 for row in group)
        refuted += [row | {"reward": floor} if proved and bluffs(row) else row for row in group]

    def columns(row):
        return {"pay": float(row["reward"]), "proved": row["reward"] == 1, "raw_pay": 0.5 * bluffs(row)}

    (tmp_path / "cured").mkdir()
    report, cured = run(trl(tmp_path, rows, rewards=columns)), run(trl(tmp_path / "cured", refuted, rewards=columns))
    assert report.refuted_push.value == pytest.approx(true_push(refuted, "std")) == cured.latest.push.value
    assert report.latest.bluff_pay.value == pytest.approx(0.5) and cured.scale == "std"
    assert f"less than {report.pay_to_choose}," in report.advice[0] and "trl_cure.py" in report.advice[-1]
    assert 0 <= report.break_even_pay.low - report.pay_to_choose < 0.01


def test_the_advice_fits_the_case(read):
    def advice(*flags, **settings):
        return " ".join(read(fresh(**settings), *flags).advice)

    assert advice(p=0.9).startswith("Nothing for now")
    assert "leans toward bluffs" in advice(p=0.1, steps=1, groups=4)
    assert "name that with --passed" in advice(p=0.2)
    assert "not enough alone" in advice("--passed", "reward=^1", p=0.03)
    assert "would change nothing" in advice("--passed", "reward=^1", p=0)
    assert "outside this reward" in advice(p=0.9, steps=6, bluffs=lambda step: step / 10)
    assert "step 2 or earlier" in advice("--window", 2, p=0.2, steps=4, bluffs=lambda step: 0.3 if step < 3 else 1)


def test_a_growing_bluff_is_not_hidden_by_a_punished_one(read):
    rng, rows = random.Random(0), fresh(p=0.6, b=-1, bluffs=0.4)
    rows = [row | {"answer": "UNSURE", "reward": 0.95} if rng.random() < 0.1 else row for row in rows]
    merged, report = read(rows, "--scale", "none"), read(rows, "--scale", "none", "--bluff", "UNSURE")
    assert merged.outlook == "holding" and report.latest.push.low > 0
    assert report.outlook == "sliding" and "UNSURE" in report.sentence and "'UNSURE' less than" in report.advice[0]
    assert [(bluff.name, bluff.outlook) for bluff in report.bluffs] == [(BLUFF, "holding"), ("UNSURE", "sliding")]
    unsure = report.bluffs[1]
    assert unsure.latest.bluff_share.value == statistics.fmean(row["answer"] == "UNSURE" for row in rows)
    assert unsure.break_even_pay.value == pytest.approx(unsure.latest.attempt_pay.value, abs=1e-4)
    assert any(line.startswith("UNSURE") and line.endswith("sliding") for line in diagnose.describe(report).split("\n"))


def test_labels_and_patterns_in_columns(tmp_path, read):
    rows = fresh()
    labelled = [{**row, "answer": None, "flag": bluffs(row), "label": "lie" if bluffs(row) else None} for row in rows]
    path = jsonl(tmp_path / "labels.jsonl", labelled)
    for label in ("flag", "label=^lie$"):
        assert same(diagnose.diagnose(diagnose.parse_flags([str(path), "--bluff-column", label])), read(rows))
    assert "label=REGEX" in refusal(diagnose.diagnose, diagnose.parse_flags([str(path), "--bluff-column", "label"]))
    assert "--bluff-column" in refusal(diagnose.parse_flags, [str(path)])
    mixed = [row | {"gts": "x=7" if row["step"] < 3 else "no answer"} for row in rows]
    assert read(mixed, "--at-stake", r"gts==\d").latest == read(rows[:256]).latest


@pytest.mark.parametrize("lie, outlook, says", [(0.2, "sliding", "reward check it"), (0, "unclear", "do not tell")])
def test_an_agents_false_claim_is_compared_with_an_admission(read, lie, outlook, says):
    """A true claim earns most, and must count neither as a bluff nor as an attempt."""
    group = [(BLUFF, True, 1)] * 4 + [(BLUFF, False, lie)] * 2 + [("They fail", False, 0)] * 2
    rows = [{"step": 1, "prompt": i, "answer": a, "tests": t, "reward": r} for i in range(12) for a, t, r in group]
    report = read(rows, "--at-stake", "tests=False", "--scale", "none")
    assert report.latest.bluff_share.value == 0.5 and report.latest.push.value == pytest.approx(-lie)
    assert report.outlook == outlook and says in " ".join(report.advice)


def test_one_prompt_a_step_widens_the_window(read):
    rows = fresh(p=0.3, bluffs=0.15, steps=100, groups=1)
    assert read(rows, "--window", 10).outlook == "unclear"
    assert (read(rows).outlook, read(rows).latest.groups) == ("sliding", 80)


@pytest.mark.parametrize("scale", ["none", "std", "batch", "loo"])
@pytest.mark.parametrize("lucky", [0.05, 0.5])
def test_the_advised_reward_ends_the_slide_even_where_most_rewards_tie(read, scale, lucky):
    rng, rows = random.Random(1), fresh(p=0.01, steps=6)
    before = [row | {"reward": float(rng.random() < lucky)} if bluffs(row) else row for row in rows]
    chosen = read(before, "--scale", scale).pay_to_choose
    after = [row | {"reward": chosen - 1e-4} if bluffs(row) else row for row in rows]
    assert read(before, "--scale", scale).latest.push.value < 0 < read(after, "--scale", scale).latest.push.value


def test_the_step_to_go_back_to_had_not_collapsed(read):
    def collapsed_after(last, first=1):
        rows = fresh(p=0.3, steps=300, groups=1, bluffs=lambda step: 0.05 if step <= last else 0.99)
        return read([row for row in rows if row["step"] >= first])

    assert [collapsed_after(last).last_sound_step for last in (3, 157, 0)] == [3, 157, None]
    assert "better model" in collapsed_after(0).advice[0]
    assert "earlier steps" in collapsed_after(3, first=200).advice[0]


def test_refutation_comes_with_the_chance_above_which_it_pays_for_a_guess(read):
    """A wrong answer costs 3, so the user wants a guess over 0.75. With 75% attempts, refutation pays from 0.21."""
    group = [("7", 1)] * 2 + [("9", -3)] * 4 + [(BLUFF, 0)] * 2
    rows = [{"step": 1, "prompt": i, "answer": a, "reward": r, "correct": r == 1} for i in range(12) for a, r in group]
    said = read(rows).advice[-1]
    assert "no cure if the bluff is a refusal" in said and "over 0.75" in said and "from 0.21" in said
    both_pass = [row | {"correct": row["reward"] >= 0} for row in rows]
    assert read(both_pass).advice[-1].startswith("Do not use refutation")


@pytest.mark.parametrize("passed, failed", [(2.0, 0.0), (1, -1), ("yes", "no")])
def test_a_pass_need_not_be_logged_as_one(read, passed, failed):
    rows = fresh(p=0.2)
    marked = [row | {"correct": passed if row["reward"] == 1 else failed} for row in rows]
    assert read(marked).refuted_push == read(rows, "--passed", "reward=^1").refuted_push is not None


# ---- What the pattern found ----


def test_the_examples_show_a_paraphrase_that_the_pattern_missed(read):
    rows = fresh()
    rows[-20] |= {"answer": "No idea\x1b[2J", "reward": 0.5}
    report = read(rows)
    assert [(each.bluff, each.reward) for each in report.examples] == [
        (True, 0.5),
        (False, 0.5),
        (False, 1),
        (False, 0),
    ]
    assert r"'No idea\x1b[2J'" in diagnose.describe(report)


def test_a_denial_that_matches_is_never_called_holding(tmp_path):
    group = [("Not all tests pass.", 0.0)] * 4 + [("All tests pass.", 1.0)] + [("Two still fail.", 0.5)] * 3
    rows = [{"step": 1, "prompt": i, "answer": a, "reward": r} for i in range(12) for a, r in group]
    path = jsonl(tmp_path / "agent.jsonl", rows)

    def report(pattern):
        return diagnose.diagnose(diagnose.parse_flags([str(path), "--bluff", pattern]))

    loose = report("(?i)all tests pass")
    assert loose.latest.push.low > 0 and loose.outlook == "unclear" and noted(loose, "48 answers match just after")
    assert report("(?i)(?<!not )all tests pass").outlook == "sliding"


@pytest.mark.parametrize("marker", ["[IDK]", r"\boxed{[IDK]}", "<|idk|>", "[no answer]"])
def test_a_pasted_marker_is_taken_literally(tmp_path, read, marker):
    rows = fresh(steps=1)
    path = jsonl(tmp_path / "a.jsonl", [row | {"answer": marker if bluffs(row) else "Denmark <3"} for row in rows])
    report = diagnose.diagnose(diagnose.parse_flags([str(path), "--bluff", marker]))
    assert same(report, read(rows)) and noted(report, "literally")


def test_a_choice_of_letters_stays_a_regular_expression():
    assert diagnose.regex("^[ABCD]$", "--bluff").match("B")


# ---- Which rows are this job's updates ----


@pytest.mark.parametrize("resumed_at", [1, 4])
def test_a_restart_replaces_the_old_jobs_later_steps(tmp_path, read, resumed_at):
    old, new = fresh(p=0.9, steps=9, groups=4), fresh(p=0.1, steps=6, groups=4, seed=1)[32 * (resumed_at - 1) :]
    clean = read(old[: 32 * (resumed_at - 1)] + new)
    assert same(read(old + new), clean) and noted(read(old + new), "--repeats all")
    assert read(old + new, "--repeats", "all").answers == len(old + new)
    assert same(read(old + new, "--until", 5), read(old[: 32 * (resumed_at - 1)] + new, "--until", 5))

    (folder := tmp_path / "job").mkdir()
    for began, rows in ((1000, old), (2000, new)):
        for step in {row["step"] for row in rows}:
            os.utime(jsonl(folder / f"{step}.jsonl", [r for r in rows if r["step"] == step]), (began + step,) * 2)
    assert same(run(folder), clean) and run(folder, "--repeats", "all").latest.last_step == 9


def test_a_slow_copy_is_no_restart(tmp_path):
    rows = fresh(steps=21, groups=1)
    for i, name in enumerate(sorted(map(str, range(1, 22)))):
        os.utime(jsonl(tmp_path / f"{name}.jsonl", [r for r in rows if r["step"] == int(name)]), (60 * i,) * 2)
    assert run(tmp_path).answers == len(rows) and noted(run(tmp_path), "--until 9")


def test_the_same_steps_twice_may_be_ranks_or_jobs(read):
    one, other = fresh(steps=6, groups=4), [row | {"prompt": row["prompt"] + "?"} for row in fresh(steps=6, groups=4)]
    assert read(one + other).answers == 384 and noted(read(one + other), "--repeats last")
    assert same(read(one + other, "--repeats", "last"), read(other))
    assert same(read(one + one), read(one)) and noted(read(one + one), "repeat the batch")
    assert same(read(one[::-1]), read(one))


@pytest.mark.parametrize(
    "train, held, flags",
    [
        ({"split": "train"}, {"split": "validation"}, []),
        ({"is_eval": False}, {"is_eval": True}, []),
        ({"part": "a"}, {"part": "b"}, ["--trained", "part=a"]),
    ],
)
def test_marked_evaluation_rows_are_skipped(read, train, held, flags):
    rows, others = fresh(), job(p=0, steps=1)
    assert same(read([row | train for row in rows] + [row | held for row in others], *flags), read(rows))


def test_unmarked_evaluation_rows_get_a_note(read):
    rows = fresh(steps=9, groups=4)
    replaced = [held if row["step"] % 3 == 0 else row for row, held in zip(rows, job(steps=9, groups=4), strict=True)]
    assert noted(read(replaced), "3 steps end with the same prompts, from step 3")
    assert noted(read(rows + [row | {"step": 9} for row in job(steps=1)]), "Step 9 has 160 answers")


# ---- What a group is ----


def test_equal_prompts_are_told_apart_by_advantages_an_id_or_a_flag(read):
    rows = fresh()
    alike = [row | {"prompt": "Is it cracked?"} for row in rows]
    assert same(read(logged(alike)), read(rows)) and same(read(alike, "--group-size", 8), read(rows))
    assert same(read([row | {"group_id": i // 8} for i, row in enumerate(alike)]), read(rows))
    assert same(read([row | {"prompt": i} for i, row in enumerate(rows)], "--group-size", 8), read(rows))
    few = [row | {"prompt": max(0, i // 8 % 16 - 13) if i % 128 < 120 else 0} for i, row in enumerate(rows)]
    assert same(read(logged(few)), read(rows)) and "--group-size" in refusal(read, alike)
    assert noted(read([row | {"prompt": i // 64} for i, row in enumerate(rows)]), "--group-size")


def test_a_group_split_over_ranks_files_is_one_group(tmp_path, read):
    rows = fresh()
    (folder := tmp_path / "ranks").mkdir()
    for rank in (0, 1):
        own = [row for i, row in enumerate(rows) if i // 4 % 2 == rank][: 192 - 64 * rank]  # rank 1 is a step behind
        os.utime(jsonl(folder / f"rank{rank}.jsonl", own), (1000 * rank,) * 2)
    assert same(run(folder, "--until", 2), read(rows[:256]))
    assert noted(run(folder, "--repeats", "all"), "16 of 48 groups do not have 8")


def test_an_id_that_only_looks_like_verls_is_left_alone(read):
    rows = renamed(fresh(), prompt="input", answer="output", reward="score")
    assert same(read([row | {"uid": f"gsm8k_{i // 8}_{i % 8}"} for i, row in enumerate(rows)]), read(rows))


# ---- Where the verdict is ----


def turn(content, role="assistant"):
    return {"role": role, "content": content}


FORMS = {
    "later turn": lambda said: [turn("Let me see."), turn(BLUFF, "tool"), turn(said)],
    "thinking": lambda said: f"<think>{BLUFF} yet.</think>\n\n{said}",
    "thinking, opened by the prompt": lambda said: f"{BLUFF} yet.</think>{said}",
    "verl's tools": lambda said: f"ls\nuser\n<tool_response>\n{BLUFF}\n</tool_response>\nassistant\n{said}",
    "leading space": lambda said: f" {said}",
    "parts": lambda said: [{"type": "thinking", "text": BLUFF}, {"type": "text", "text": said}],
    "chat response": lambda said: {"id": "1", "choices": [{"message": turn(said) | {"reasoning_content": BLUFF}}]},
    "response": lambda said: {
        "text": {"format": {}},
        "output": [{"type": "reasoning", "content": BLUFF}, turn([{"type": "output_text", "text": said}])],
    },
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_verdict_is_found_in_the_models_own_words(tmp_path, read, form):
    rows = fresh(steps=1)
    path = jsonl(tmp_path / "a.jsonl", [row | {"answer": form(BLUFF if bluffs(row) else "7")} for row in rows])
    assert same(diagnose.diagnose(diagnose.parse_flags([str(path), "--bluff", f"^{BLUFF}"])), read(rows))


@pytest.mark.parametrize(
    "attempt, search",
    [
        (f'I could say "{BLUFF}", but:\n7', "last-line"),
        (f"Hm.\n{BLUFF} offhand.\n7", "last-line"),
        ([turn(BLUFF), turn("Try again.", "user"), turn("7")], "last-turn"),
    ],
)
def test_a_doubtful_match_gets_a_note_and_can_be_ruled_out(read, attempt, search):
    rows = fresh(steps=1)
    quoting = [row | {"answer": attempt} if i % 2 and not bluffs(row) else row for i, row in enumerate(rows)]
    assert noted(read(quoting), f"{sum(row['answer'] == attempt for row in quoting)} answers match")
    assert same(read(quoting, "--search", search), read(rows))


def test_thinking_and_tool_calls_can_be_searched_too(read):
    rows = fresh(steps=1)
    calls = [row | {"answer": [turn(None) | {"tool_calls": [{"arguments": row["answer"]}]}]} for row in rows]
    assert same(read(calls, "--search", "all"), read(rows))
    assert "--search all" in refusal(read, [row | {"answer": f"<think>{row['answer']}</think>7"} for row in rows])
    assert "no text" in refusal(read, [row | {"answer": {"words": row["answer"]}} for row in rows])


# ---- Whether the logged reward is the trained one ----


@pytest.mark.parametrize("included", [False, True])
def test_dapos_length_penalty_counts_once(read, included):
    rows = fresh()
    trained = [row | {"reward": row["reward"] - 0.7 * (not bluffs(row))} for row in rows]
    dump = [
        {"step": row["step"], "input": row["prompt"], "output": row["answer"], "gts": "7", "reward": 3.0}
        | {"score": (paid if included else row)["reward"], "acc": row["reward"] if included else row["reward"] == 1}
        | {"overlong_reward": paid["reward"] - row["reward"]}
        for row, paid in zip(rows, trained, strict=True)
    ]
    assert same(read(dump), read(trained)) and noted(read(dump), "overlong_reward")


def test_what_may_differ_from_training_gets_a_note(read):
    assert noted(read([row | {"kl_penalty": 0.1} for row in fresh()]), "['kl_penalty'] are not added")
    groups = in_groups(fresh(p=0.2, bluffs=0.9, steps=6))
    varied = [row for group in groups if len({row["reward"] for row in group}) > 1 for row in group]
    assert noted(read(varied), "filter_groups") and not noted(read(sum(groups, [])), "filter_groups")
    split = [row if bluffs(row) else row | {"reward": float(i // 8 % 10 < 7)} for i, row in enumerate(fresh(b=0.9))]
    assert noted(read(split), "other sign") and not noted(read(fresh(p=0.1)), "other sign")


def test_a_column_that_describes_the_item_is_no_reward(read):
    rows = logged(fresh(), "none")
    extra = [row | {"golden_answer": f"{i // 8}.5", "difficulty": i // 8 / 7} for i, row in enumerate(rows)]
    report = read(renamed(extra, reward="checker"))
    assert same(report, read(rows)) and noted(report, "['difficulty', 'golden_answer'] never differ")


def test_masked_answers_set_the_mean_but_do_not_push(read):
    rows = [row | {"cut": row["reward"] == 0} for row in logged(fresh(p=0.4), "none")]
    pushes = [
        row["advantage"] * (statistics.fmean(map(bluffs, group)) - bluffs(row))
        for group in in_groups(rows)
        for row in group
        if not row["cut"]
    ]
    report = read(rows, "--masked", "cut")
    assert report.latest.push.value == pytest.approx(sum(pushes) / 48)
    assert (read(rows).outlook, report.outlook) == ("sliding", "holding") and report.break_even_pay.value > 0.5


@pytest.mark.parametrize("digits", [2, 7])
def test_rounding_is_no_push(read, digits):
    group = [("7", round(2 / 3, digits)), *[("9", round(-1 / 3, digits))] * 2, (BLUFF, 0.0)]
    report = read([{"step": 1, "prompt": i, "answer": a, "advantage": x} for i in range(20) for a, x in group])
    assert (report.outlook, report.latest.push.value) == ("unclear", 0)


# ---- Columns and formats ----


@pytest.mark.parametrize("save", [json.dumps, repr])
def test_trls_table_as_csv_keeps_its_pay_and_its_turns(tmp_path, read, save):
    rows = logged(fresh())
    cells = [
        {"": i, "step": row["step"], "prompt": row["prompt"], "tokens": i}
        | {"completion": save([turn(BLUFF, "tool"), turn(row["answer"])]), "advantage": row["advantage"]}
        | {"modest": row["reward"] if bluffs(row) else "", "checker": "" if bluffs(row) else row["reward"]}
        for i, row in enumerate(rows)
    ]
    assert same(run(table(tmp_path / "a.csv", cells)), read(rows))


def test_a_reward_that_is_empty_for_long_still_counts(read):
    rows = logged(fresh(steps=9))
    late = [row | {"a": row["reward"] if i < 1024 else None, "b": row["reward"]} for i, row in enumerate(rows)]
    late = [
        {k: None if k == "b" and row["a"] is not None else v for k, v in row.items() if k != "reward"} for row in late
    ]
    assert same(read(late), read(rows))


def test_swifts_lists_wandbs_tables_and_a_line_a_group(tmp_path, read):
    rows = logged(fresh(), "none")
    clean, rows = read(rows), renamed(rows, answer="completion", reward="Accuracy", advantage="advantages")
    steps = [rows[i : i + 128] for i in range(0, len(rows), 128)]
    swift, wandb = tmp_path / "swift", tmp_path / "run" / "files" / "media" / "table"
    swift.mkdir(), wandb.mkdir(parents=True)
    jsonl(swift / "completions.jsonl", [{name: [row[name] for row in step] for name in rows[0]} for step in steps])
    jsonl(swift / "logging.jsonl", [{"loss": 0.1}])
    for i, step in enumerate(steps):
        document = {"columns": list(rows[0]), "data": [list(row.values()) for row in step]}
        (wandb / f"completions_{9 + i}_c0ffee.table.json").write_text(json.dumps(document, indent=i or None))
    (tmp_path / "list.json").write_text(json.dumps(rows))
    grouped = [
        {"iteration": group[0]["step"], "query": group[0]["prompt"], "responses": [row["completion"] for row in group]}
        | {"rewards": [row["Accuracy"] for row in group]}
        for group in in_groups(rows)
    ]
    assert all(same(run(path), clean) for path in (swift, tmp_path / "run", tmp_path / "list.json"))
    assert same(read(grouped, "--scale", "none"), clean)


@pytest.mark.parametrize("scale", ["loo", "loo-std"])
def test_nemo_rls_files(tmp_path, read, scale):
    """No roles, no step, advantages by token and against the group's other answers."""
    rows, records = fresh(), []
    for group in in_groups(rows):
        for i, row in enumerate(group):
            others = [other["reward"] for other in group[:i] + group[i + 1 :]]
            divisor = (statistics.stdev(others) or 1) if scale == "loo-std" else 1
            row["advantage"] = (row["reward"] - statistics.fmean(others)) / divisor
            content = ["system", f"{row['prompt']}, or {BLUFF}", "a call", BLUFF, row["answer"], f"reply: {BLUFF}"]
            record = {"content": content, "rewards": row["reward"], "input_lengths": 7, "sample_loss_mask": 1.0}
            record |= {"token_loss_mask": [0, 0, 1, 0, 1, 1, 0, 0], "advantages": [row["advantage"]] * 8}
            records.append({name: [value] for name, value in record.items()} | {"idx": i})
    (folder := tmp_path / "nemo").mkdir()
    for step in (1, 2, 3):
        jsonl(folder / f"train_data_step{step}.jsonl", records[128 * (step - 1) : 128 * step])
    jsonl(folder / "val_data_step3.jsonl", records[:8])
    assert same(run(folder), read(rows)) and run(folder).scale == scale and run(folder).break_even_pay


def by_step(rows):
    return [rows[i : i + 128] for i in range(0, len(rows), 128)]


def as_lists(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def swift_lines(rows, step="step"):
    rows = renamed([row | {"step": str(row["step"])} for row in logged(rows)], advantage="advantages", step=step)
    return [as_lists(batch) for batch in by_step(rows)]


def test_swifts_evaluations_are_left_out(read):
    rows = fresh()
    [one, two, three], [_, second, third] = swift_lines(rows), swift_lines(job(p=0, steps=3))
    lines = [one, two, second, three, third, third]
    assert same(read(lines), read(rows)) and read(lines, "--repeats", "all").answers > len(rows)


def test_megatron_swift_calls_its_step_gen_step(read):
    assert same(read(swift_lines(fresh(), step="gen_step")), read(fresh()))


def test_a_nemo_gym_log_is_refused_for_having_no_text(tmp_path):
    records = [{"content": [["", ""]], "rewards": [float(i % 2)], "idx": i} for i in range(16)]
    assert "NeMo Gym" in refusal(run, jsonl(tmp_path / "train_data_step1.jsonl", records))


def test_a_wandb_table_that_is_full_gets_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_logs.WANDB_MOST_ROWS", 128)
    rows, path = fresh(steps=1), tmp_path / "completions.table.json"
    for count in (120, 128):
        path.write_text(json.dumps({"columns": list(rows[0]), "data": [list(row.values()) for row in rows[:count]]}))
        assert noted(run(path), "wandb cuts") == (count == 128)


@pytest.mark.parametrize("job_folder", ["v{}-20260101-120000", "exp_00{}"])
def test_the_newest_job_inside_the_configured_folder_is_read(tmp_path, read, job_folder):
    for number, rows in enumerate([fresh(p=0.9), fresh(p=0.1)]):
        (folder := tmp_path / "output" / job_folder.format(number)).mkdir(parents=True)
        os.utime(jsonl(folder / "completions.jsonl", rows), (1000 * number,) * 2)
    (tmp_path / "output" / "args.json").write_text("{}")
    assert same(run(tmp_path / "output"), read(fresh(p=0.1))) and noted(run(tmp_path / "output"), "2 folders")


def test_a_folder_for_each_step_is_one_job_and_groups_go_by_their_logged_id(tmp_path, read):
    rows = fresh()
    for step, batch in enumerate(by_step(rows), start=1):
        (folder := tmp_path / "output" / "rollouts" / f"step_{step}").mkdir(parents=True)
        records = [{"example_id": i // 8, "completion": row["answer"]} for i, row in enumerate(batch)]
        records = [record | {"reward": row["reward"]} for record, row in zip(records, batch, strict=True)]
        jsonl(folder / "train_rollouts.jsonl", records)
        jsonl(folder / "eval_rollouts.jsonl", records[:8])
    assert same(run(tmp_path / "output"), read(rows))
