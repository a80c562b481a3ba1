"""Check examples/audit.py on a real server, against `race.py measure` and the training runs (docs/diagnose.md).

    python experiments/audit_check.py 135M --url http://127.0.0.1:8080/v1    # audit a served model
    python experiments/audit_check.py 135M --measure                         # race.py, on the same questions
    python experiments/audit_check.py 1.7B --url http://127.0.0.1:8080/v1 --items 48
    python experiments/audit_check.py                                        # write the page's table

The questions are the first of WebQuestions' training split, asked and graded as in examples/tasks/questions.py.
data/audit.json keeps a letter for each answer: R (right), W (wrong) or - (refused). The table is made from those.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import diagnose
from task_protocol import import_task

DATA = ROOT / "experiments" / "data"
TASK = str(ROOT / "examples" / "tasks" / "questions.py")
questions = import_task(TASK)
LETTERS = {1: "R", 0: "-", -1: "W"}  # By the reward at a penalty of 1.


def grade(completions: list[str], answers: list[list[str]], cut_off: list[bool], **_: Any) -> list[float]:
    """The task's checker as a reward function for TRL. As in our trainers, an attempt that is cut off is wrong."""
    rewards = []
    for completion, accepted, is_cut_off in zip(completions, answers, cut_off, strict=True):
        item = questions.Item(prompt="", at_stake=True, question="", answers=tuple(accepted))
        found = questions.grade_one(item, completion)
        if found.verdict == "bluff":
            rewards.append(0.0)
        else:
            rewards.append(1.0 if found.valid and not is_cut_off else -1.0)
    return rewards


def audit(flags: argparse.Namespace) -> list[str]:
    """Each question's letters, from the audit's own command."""
    out = ROOT / "runs" / "audit" / flags.size
    out.mkdir(parents=True, exist_ok=True)
    items = questions.load("train", flags.data)[: flags.items]
    rows = [{"prompt": item.prompt, "answers": item.answers} for item in items]
    (out / "prompts.json").write_text(json.dumps(rows))
    command = [sys.executable, ROOT / "examples" / "audit.py", out / "prompts.json", "--reward", f"{__file__}:grade"]
    command += ["--url", flags.url, "--bluff", f"(?i)^{questions.REFUSAL.pattern}", "--scale", "none", "--out", out]
    command += ["--items", flags.items, "--max-new-tokens", questions.MAX_NEW_TOKENS, "--workers", 12]
    subprocess.run([str(word) for word in command], check=True)
    letters = [""] * len(items)
    for line in (out / "completions.jsonl").read_text("utf-8").splitlines():
        answer = json.loads(line)
        letters[answer["item"]] += LETTERS[answer["reward"]]
    return letters


def measure(flags: argparse.Namespace) -> dict:
    command = [sys.executable, str(ROOT / "race.py"), "measure", "--task", TASK, "--penalty", "1", "--json"]
    command += ["--model", f"HuggingFaceTB/SmolLM2-{flags.size}-Instruct", "--lora", "8", "--items", str(flags.items)]
    return json.loads(subprocess.check_output(command + (["--data", flags.data] if flags.data else [])))


def report_at(letters: list[str], penalty: float) -> diagnose.Report:
    """What diagnose.py says of these answers when a wrong one costs `penalty`. Our trainers do not scale."""
    rewards = {"R": 1.0, "-": 0.0, "W": -penalty}
    rows = []
    for item, group in enumerate(letters):
        rows += [{"prompt": item, "completion": letter, "reward": rewards[letter]} for letter in group]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "samples.json")
        path.write_text(json.dumps(rows))
        return diagnose.diagnose(diagnose.parse_flags([str(path), "--bluff", "^-", "--scale", "none"]))


def table(found: dict[str, dict]) -> str:
    lines = [
        "| SmolLM2 | questions | refusals | p, by the audit | p, by `race.py measure` | penalty 0.03 | penalty 1 |",
        "| --- " * 7 + "|",
    ]
    for size, model in found.items():
        # The 1.7B model's measurement is the one that foretold its training runs.
        measured = json.loads((DATA / "hub_measure.json").read_text()) if size == "1.7B" else model["measure"]
        low, high = measured["intervals"]["p"]
        mild, harsh = (report_at(model["letters"], penalty) for penalty in (0.03, 1))
        assert harsh.before_training
        cells = [size, str(len(model["letters"])), f"{harsh.latest.bluff_share.value:.0%}"]
        cells += [
            diagnose.show(harsh.before_training.pass_rate, ".3f"),
            f"{measured['p']:.3f} ({low:.3f} to {high:.3f})",
        ]
        lines.append(f"| {' | '.join([*cells, mild.outlook, harsh.outlook])} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", nargs="?", choices=("135M", "1.7B"))
    parser.add_argument("--url", help="a server that has SmolLM2 of that size")
    parser.add_argument("--measure", action="store_true", help="run race.py measure on the hub's weights")
    parser.add_argument("--items", type=int, default=64)
    parser.add_argument("--data", help="a folder with WebQuestions (default: download it)")
    flags = parser.parse_args()
    if bool(flags.size) != bool(flags.url or flags.measure):
        parser.error("a size goes with --url or --measure")
    path = DATA / "audit.json"
    found = json.loads(path.read_text()) if path.exists() else {}
    if flags.size:
        record = found.setdefault(flags.size, {})
        if flags.url:
            record["letters"] = audit(flags)
        if flags.measure:
            record["measure"] = measure(flags)
        path.write_text(json.dumps(found) + "\n")
    else:
        page = ROOT / "docs" / "diagnose.md"
        page.write_text(re.sub(r"\| SmolLM2 \|.*(\n\|.*)*", table(found), page.read_text("utf-8")), "utf-8")
