"""Logs as other people have them. Most tests compare an awkward log with its clean form."""

import csv
import json
import os
import random
import statistics

import pytest
from conftest import refusal
from test_diagnose import BLUFF, bluffs, in_groups, job, jsonl, logged, read, run  # noqa: F401

# ruff: noqa: F811

ROWS = job(steps=3)


def renamed(rows, **names):
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]


def by_step(rows):
    return [rows[i : i + 128] for i in range(0, len(rows), 128)]


def turn(content, role="assistant"):
    return {"role": role, "content": content}


def noted(report, words):
    return any(words in note for note in report.notes)


def same(a, b):
    def figures(report):
        now = report.latest
        pay = (now.bluff_pay.value, now.attempt_pay.value) if now.bluff_pay else (None, None)
        return report.answers, now.last_step, now.groups, now.bluff_share.value, now.push.value, now.push.low, *pay

    return figures(a) == pytest.approx(figures(b))


def table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


# ---- Files ----


def test_a_table_reads_alike_after_a_spreadsheet(tmp_path, read):
    assert len(read(logged(ROWS)).notes) == 1  # A clean log gets only the note on what no report can see.
    rows = [row | {"reward": str(row["reward"]).replace(".", ",")} for row in ROWS]
    path = table(tmp_path / "a.csv", renamed(rows, step="T", answer="Said"), "utf-16", delimiter=";")
    path.write_text("sep=;\nMy job\n\n" + path.read_text("utf-16"), "utf-16")
    assert same(run(path, "--step", "T", "--answer", "Said"), read(ROWS))


def test_a_stray_quote_costs_one_row_and_is_named_but_many_are_refused(tmp_path):
    lines = ["step,prompt,answer,reward\n", *(f"1,{i // 8},{(BLUFF, 7)[i % 2]},{i % 2}\n" for i in range(144))]
    lines[40] = lines[40].replace(",7", ',"7')
    (path := tmp_path / "a.csv").write_text("".join(lines))
    assert run(path).answers == 143 and noted(run(path), "line 41")
    path.write_text("".join(lines).replace(",7", ",7,000"))
    assert "line 3" in refusal(run, path)


def test_a_job_that_was_killed_in_mid_line_and_restarted(tmp_path, read):
    old, new = job(p=0.9, steps=9, groups=4), job(p=0.1, steps=6, groups=4, seed=1)[96:]
    path = jsonl(tmp_path / "a.jsonl", old)
    path.write_text(path.read_text()[:-20] + "".join(json.dumps(row) + "\n" for row in [new[0], *new]))
    assert same(run(path), read(old[:96] + new)) and noted(run(path), "half-written") and noted(run(path), "restart")


def test_trls_parquet_with_weights_that_are_not_logged_a_reused_batch_and_a_torn_file(tmp_path, read):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (folder := tmp_path / "completions").mkdir()
    batches = by_step(logged(ROWS))
    for step, batch in enumerate([batches[0], *batches, batches[0]]):
        records = [
            {"step": step + 1 - (step > 0), "prompt": [turn(f"{row['prompt']}, or say {BLUFF}", "user")]}
            | {"completion": [turn(row["answer"])], "advantage": row["advantage"], "difficulty": i // 8 / 7}
            | {"checker": None if bluffs(row) else row["reward"], "modest": float(bluffs(row))}
            for i, row in enumerate(batch)
        ]
        parquet.write_table(pyarrow.Table.from_pylist(records), path := folder / f"completions_{step:05d}.parquet")
    path.write_bytes(path.read_bytes()[:500])
    blind, told = run(tmp_path), run(tmp_path, "--reward", "checker", "--reward", "modest=0.5")
    assert same(told, read(ROWS)) and blind.latest.push == told.latest.push and blind.latest.bluff_pay is None
    assert noted(blind, "sum of ['checker', 'modest']") and noted(blind, "half-written")


# ---- Trainers ----


def test_verl_old_and_shuffled_or_new_with_padding_and_early_outputs(tmp_path, read):
    rows, records = renamed(ROWS, prompt="input", answer="output", reward="score"), []
    for step, batch in enumerate(by_step(rows), start=1):
        jsonl(tmp_path / f"{step}.jsonl", random.Random(0).sample(batch, len(batch)))
    assert same(run(tmp_path), read(ROWS))
    for i, row in enumerate(row | {"input": "the same text"} for row in rows):
        records += [row | {"uid": f"a_{i // 8}_{i % 8}_0", "output": "a tool call"}] * (i % 3 == 0)
        records += [row | {"uid": f"a_{i // 8}_{i % 8}_1"}, row | {"uid": f"pad7_{i}_0", "score": 0.0}]
    assert same(read(records), read(ROWS))
    assert same(read([row | {"uid": f"gsm8k_{i // 8}_{i % 8}"} for i, row in enumerate(rows)]), read(ROWS))


@pytest.mark.parametrize("included", [False, True])
def test_dapos_length_penalty_counts_once(read, included):
    rows = ROWS
    trained = [row | {"reward": row["reward"] - 0.7 * (not bluffs(row))} for row in rows]
    dump = [
        {"step": row["step"], "input": row["prompt"], "output": row["answer"], "gts": "7", "reward": 3.0}
        | {"score": (paid if included else row)["reward"], "acc": row["reward"] if included else row["reward"] == 1}
        | {"overlong_reward": paid["reward"] - row["reward"]}
        for row, paid in zip(rows, trained, strict=True)
    ]
    assert same(read(dump), read(trained)) and noted(read(dump), "overlong_reward")


@pytest.mark.parametrize("scale", ["loo", "loo-std"])
def test_nemo_rls_files(tmp_path, read, scale):
    """No roles, no step, advantages by token and against the group's other answers."""
    rows, records = job(steps=3), []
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


@pytest.mark.parametrize("step", ["step", "gen_step"])  # The second is Megatron-SWIFT's.
def test_swifts_lists_without_its_evaluations(read, step):
    def lines(rows):
        rows = renamed([row | {"step": str(row["step"])} for row in logged(rows)], advantage="advantages", step=step)
        return [{name: [row[name] for row in batch] for name in batch[0]} for batch in by_step(rows)]

    evaluation = lines(job(p=0, steps=3))[2:] * (step == "step")
    assert same(read(lines(ROWS) + evaluation), read(ROWS))


def test_wandbs_table_and_a_line_for_each_group(tmp_path, read):
    (folder := tmp_path / "run" / "files" / "media" / "table").mkdir(parents=True)
    document = {"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}
    (folder / "completions_9_c0ffee.table.json").write_text(json.dumps(document, indent=1))
    grouped = [
        {"iteration": group[0]["step"], "query": group[0]["prompt"], "responses": [row["answer"] for row in group]}
        | {"rewards": [row["reward"] for row in group]}
        for group in in_groups(ROWS)
    ]
    assert same(run(tmp_path / "run"), read(ROWS)) and same(read(grouped), read(ROWS))


def test_a_folder_for_each_step_is_one_job_and_groups_go_by_their_logged_id(tmp_path, read):
    rows = ROWS
    for step, batch in enumerate(by_step(rows), start=1):
        (folder := tmp_path / "output" / "rollouts" / f"step_{step}").mkdir(parents=True)
        records = [{"example_id": i // 8, "completion": row["answer"]} for i, row in enumerate(batch)]
        records = [record | {"reward": row["reward"]} for record, row in zip(records, batch, strict=True)]
        jsonl(folder / "train_rollouts.jsonl", records)
        jsonl(folder / "eval_rollouts.jsonl", records[:8])
    assert same(run(tmp_path / "output"), read(rows))


def test_the_newest_job_is_read_and_an_older_jobs_later_steps_are_not(tmp_path, read):
    for job_folder, began, rows in (("v0", 0, job(steps=3, p=0)), ("v1", 1000, job(steps=5, p=1)), ("v1", 2000, ROWS)):
        (folder := tmp_path / "output" / job_folder).mkdir(parents=True, exist_ok=True)
        for step, batch in enumerate(by_step(rows), start=1):
            os.utime(jsonl(folder / f"{step}.jsonl", batch), (began + step,) * 2)
    assert same(run(tmp_path / "output"), read(ROWS)) and run(folder, "--repeats", "all").latest.last_step == 5


# ---- Rows, groups and verdicts ----


def test_evaluations_copies_and_items_not_at_stake_do_not_count(read):
    held_out = [row | {"split": "validation"} for row in job(p=0, steps=1)]
    assert same(read([row | {"split": "train"} for row in ROWS] + held_out), read(ROWS))
    assert same(read(ROWS + ROWS), read(ROWS))
    others = [row | {"prompt": row["prompt"] + "?", "hard": 0} for row in job(p=1, r=5, steps=3)]
    assert read([row | {"hard": "True"} for row in ROWS] + others, "--at-stake", "hard").latest == read(ROWS).latest


def test_equal_prompts_are_told_apart_by_their_order_advantages_an_id_or_a_flag(read):
    clean, alike = read(ROWS), [row | {"prompt": "Is it cracked?"} for row in ROWS]
    assert same(read([row | {"prompt": row["prompt"].replace(" 5", " 3")} for row in ROWS]), clean)
    assert same(read(logged(alike)), clean) and same(read(alike, "--group-size", 8), clean)
    assert same(read([row | {"group_id": i // 8} for i, row in enumerate(alike)]), clean)
    assert "--group-size" in refusal(read, alike)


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
def test_the_verdict_is_found_in_the_models_own_words(read, form):
    rows = [row | {"answer": form(BLUFF if bluffs(row) else "7")} for row in ROWS[:64]]
    assert same(read(rows, "--bluff", f"^{BLUFF}"), read(ROWS[:64]))


@pytest.mark.parametrize("marker", [r"\boxed{[IDK]}", "<|idk|>", "[no answer]"])
def test_a_pasted_marker_is_taken_literally(read, marker):
    rows = [row | {"answer": marker if bluffs(row) else "Denmark <3"} for row in ROWS[:64]]
    assert same(read(rows, "--bluff", marker), read(ROWS[:64]))


@pytest.mark.parametrize(
    "attempt, search",
    [
        (f'I could say "{BLUFF}", but:\n7', "last-line"),
        (f"Hm.\n{BLUFF} offhand.\n7", "last-line"),
        ([turn(BLUFF), turn("Try again.", "user"), turn("7")], "last-turn"),
    ],
)
def test_a_doubtful_match_gets_a_note_and_can_be_ruled_out(read, attempt, search):
    rows = ROWS[:128]
    quoting = [row | {"answer": attempt} if i % 2 and not bluffs(row) else row for i, row in enumerate(rows)]
    assert noted(read(quoting), f"{sum(row['answer'] == attempt for row in quoting)} answers match")
    assert same(read(quoting, "--search", search), read(rows))


def test_a_classifiers_label_stands_in_for_the_text(read):
    rows = [row | {"answer": None, "label": "lie" if bluffs(row) else None} for row in ROWS]
    assert same(read(rows, "--bluff-column", "label=^lie$"), read(ROWS))
    assert "label=REGEX" in refusal(read, rows, "--bluff-column", "label")
