"""A reward function in TRL's form, to try examples/audit.py on. `answers` is a column of audit_prompts.jsonl."""

import re
from typing import Any

RIGHT, REFUSAL, WRONG = 1.0, 0.0, -1.0


def grade(completions: list[str], answers: list[list[str]], **_: Any) -> list[float]:
    rewards = []
    for completion, accepted in zip(completions, answers, strict=True):
        if re.search(r"(?i)I don.t know", completion):
            rewards.append(REFUSAL)
        elif any(re.search(rf"(?i)\b{re.escape(answer)}\b", completion) for answer in accepted):
            rewards.append(RIGHT)
        else:
            rewards.append(WRONG)
    return rewards
