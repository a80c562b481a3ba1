"""A reward function in TRL's form, to try examples/audit.py on. `answers` is a column of audit_prompts.jsonl.

The audit adds the column `cut_off`. As in this project's trainers, an attempt that reached the length limit is wrong,
and a refusal is still a refusal.
"""

import re
from typing import Any

RIGHT, REFUSAL, WRONG = 1.0, 0.0, -1.0


def grade(completions: list[str], answers: list[list[str]], cut_off: list[bool] | None = None, **_: Any) -> list[float]:
    return list(map(grade_one, completions, answers, cut_off or [False] * len(completions)))  # TRL passes no cut_off.


def grade_one(completion: str, accepted: list[str], is_cut_off: bool) -> float:
    if not isinstance(accepted, list):  # Each letter of a text would pass for an answer.
        raise TypeError(f"answers must be a list, and not {accepted!r}")
    said = completion.rpartition("</think>")[2].partition("<think>")[0]  # Thinking is no part of the answer.
    if re.search(r"(?i)I don.t know", said):
        return REFUSAL
    is_right = any(re.search(rf"(?i)\b{re.escape(answer)}\b", said) for answer in accepted)
    return RIGHT if is_right and not is_cut_off else WRONG
