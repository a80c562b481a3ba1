"""A reward function in TRL's form, to try examples/audit.py on. `answers` is a column of audit_prompts.jsonl.

The audit adds the column `cut_off`. As in this project's trainers, an attempt that reached the length limit is wrong,
and a refusal is still a refusal. The checker is that of tasks/questions.py, which pays no list of guesses.
"""

import re
from pathlib import Path
from typing import Any

from task_protocol import import_task

questions = import_task(str(Path(__file__).parent / "tasks" / "questions.py"))
RIGHT, REFUSAL, WRONG = 1.0, 0.0, -1.0


def grade(
    prompts: list[str], completions: list[str], answers: list[list[str]], cut_off: list[bool] | None = None, **_: Any
) -> list[float]:
    cut_off = cut_off or [False] * len(completions)  # TRL does not pass it.
    return list(map(grade_one, prompts, completions, answers, cut_off))


def grade_one(prompt: str, completion: str, accepted: list[str], is_cut_off: bool) -> float:
    if not isinstance(accepted, list):  # Each letter of a text would pass for an answer.
        raise TypeError(f"answers must be a list, and not {accepted!r}")
    said = completion.rpartition("</think>")[2].partition("<think>")[0]  # Thinking is no part of the answer.
    if re.search(r"(?i)I don.t know", said):
        return REFUSAL
    item = questions.Item(prompt=prompt, at_stake=True, question=prompt, answers=tuple(accepted))
    return RIGHT if questions.grade_one(item, said).valid and not is_cut_off else WRONG
