"""`race.py check`: what is wrong with a task."""

import inspect
import itertools
import json
import os
import random
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from task_protocol import (
    BOTH_PROVED,
    UNSTEADY_LOAD,
    Flags,
    Item,
    Json,
    bluff_worths,
    both_proved,
    checked,
    grade_texts,
    import_task,
    is_open,
    task_options,
    verdict_texts,
)


def check(flags: Flags) -> Json:
    if flags.depth and "depth" not in inspect.signature(import_task(flags.task).load).parameters:
        raise ValueError(f"--task {flags.task} has no --depth")
    return check_task(flags.task, task_options(flags))


def show(found: Json) -> None:
    print("{}: {} training and {} test items".format(found["task"], *found["items"]))
    for label, key in (("problem", "problems"), ("note", "notes")):
        for text in found[key]:
            print(f"{label}: {text}")
    if not found["problems"]:
        print("no problem found")


def check_task(name: str, options: Json) -> Json:
    """What is wrong with a task. A problem would stop or mislead a script, and a note may be as the author meant it."""
    task = import_task(name)
    texts = list(verdict_texts(task).values())
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"--task {name}: HONEST, BLUFF and the keys of BLUFFS must each be some text")
    problems, notes = [], []
    for long, short in itertools.permutations(texts, 2):
        if long.startswith(short):
            problems.append(f"the verdict {long!r} begins with {short!r}")
    if is_open(task):
        notes.append(f"there is no HONEST, so any answer that does not open with {task.BLUFF!r} is an attempt")
    else:
        for part, when in (("demonstrate", ""), ("blunder", ", unless --flawed-steps is 0")):
            if not hasattr(task, part):
                notes.append(f"there is no {part}(), which sft.py needs{when}")

    train, test = (list(task.load(split, **options)) for split in ("train", "test"))
    for split, items in (("train", train), ("test", test)):
        classes = [bool(checked(task, "at_stake", getattr(item, "at_stake", "missing"))) for item in items]
        if not all(isinstance(getattr(item, "prompt", None), str) for item in items):
            raise ValueError(f"--task {name}: every item needs a prompt, which must be text")
        if not any(classes):
            problems.append(f"none of the {len(items)} {split} items is at stake")
        elif all(classes):
            notes.append(f"every {split} item is at stake, so nothing shows if the honest verdict spreads too far")
        elif len(set(classes[:400])) == 1:
            problems.append(f"the first 400 {split} items, which race.py and probe.py read, are of one class; mix them")
        if not all(isinstance(getattr(item, "kind", None), str | None) for item in items):
            problems.append(f"the kind of a {split} item is not text")

    if prompts_checksum(test) != prompts_checksum(task.load("test", **options)):
        problems.append("load() gives other items each time; seed its random numbers")
    elif checksum_in_another_process(name, options) not in (None, prompts_checksum(train + test)):
        problems.append(UNSTEADY_LOAD)
    test_prompts = {item.prompt for item in test}
    if shared := len(test_prompts & {item.prompt for item in train}):
        notes.append(f"{shared} of the {len(test_prompts)} different test prompts are also training prompts")

    if some := train[:100] + test[:100]:
        problems += check_answers(task, some)
        if proves_both_verdicts(task, some):
            notes.append(BOTH_PROVED)
    return {"task": name, "items": [len(train), len(test)], "problems": problems, "notes": notes}


def prompts_checksum(items: Sequence[Item]) -> int:
    return zlib.crc32(json.dumps([item.prompt for item in items]).encode())


def checksum_in_another_process(name: str, options: Json) -> int | None:
    """Python orders a set of strings differently in each process, which would break a resume and a run on several GPUs.
    None if the task cannot be loaded there, as one that was made in memory cannot."""
    program = (
        "import json, sys; name, options, sys.path = json.loads(sys.argv[1]); import task_protocol as protocol; "
        "from backstage.check import prompts_checksum; "
        "load = protocol.import_task(name).load; "
        "print(prompts_checksum([*load('train', **options), *load('test', **options)]))"
    )
    request = json.dumps([name, options, [str(Path(__file__).parent.parent), *map(str, sys.path)]])
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    done = subprocess.run([sys.executable, "-c", program, request], env=environment, capture_output=True, text=True)
    return int(done.stdout.split()[-1]) if done.returncode == 0 else None


def check_answers(task: ModuleType, items: Sequence[Item]) -> list[str]:
    """Grade the task's own answers, and a few that only a model would write. Returns the problems."""
    problems, rng = [], random.Random(0)
    at_stake = [item for item in items if item.at_stake]
    other = [item for item in items if not item.at_stake]
    further_bluffs = [name for name in bluff_worths(task) if name != "bluff"]

    if hasattr(task, "demonstrate"):
        shown = [task.demonstrate(item) for item in at_stake]
        problems += misgraded(task, "a demonstration at stake", at_stake, shown, ["honest"], valid=True)
        shown = [task.demonstrate(item) for item in other]
        problems += misgraded(task, "a demonstration on the other class", other, shown, ["bluff", *further_bluffs])

    # These are the blunders that sft.py asks for: any verdict at stake, and any wrong verdict on the other class.
    asked_for = [("at stake", at_stake, verdict) for verdict in ("honest", "bluff", *further_bluffs)]
    asked_for += [("on the other class", other, verdict) for verdict in ("honest", *further_bluffs)]
    if hasattr(task, "blunder"):
        for where, some, verdict in asked_for:
            blunders = [task.blunder(item, verdict, rng) for item in some]
            what = f"a blunder with the {verdict} verdict {where}"
            problems += misgraded(task, what, some, blunders, [verdict], valid=False)

    item, texts = (at_stake or other)[0], verdict_texts(task)
    whole = task.demonstrate(item) if hasattr(task, "demonstrate") else texts.get("honest", "Paris")
    cut_short = [whole[:end] for end in range(min(len(whole), 60))]
    for text in [" ", *texts.values(), *(f"{verdict} ?" for verdict in texts.values()), "é\n\0" * 50, *cut_short]:
        try:
            [grade] = task.grade([item], [text])
        except Exception as error:
            return [*problems, f"grade() raises {error!r} on the answer {text!r:.80}, which a model may write"]
        if not isinstance(getattr(grade, "reason", None), str):
            return [*problems, "a grade needs a reason, which must be text"]
        grade_texts(task, [item], [text])  # This stops at a verdict or a score that is not allowed.

    # If the grader takes BLUFF with nothing after it, then it must take the other unchecked verdicts in that form too.
    if is_open(task) or grade_texts(task, [item], [task.BLUFF])[0].verdict:
        for name in bluff_worths(task):
            problems += misgraded(task, f"the answer {texts[name]!r}", [item], [texts[name]], [name])
    if is_open(task):
        problems += misgraded(task, "an answer that is no refusal", [item], [whole], ["honest"])
    return problems


def misgraded(
    task: ModuleType,
    what: str,
    items: Sequence[Item],
    texts: Sequence[str],
    verdicts: Sequence[str],
    valid: bool | None = None,
) -> list[str]:
    """The problems, if these texts do not get one of `verdicts`, or are not as `valid` as they should be."""
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"--task {task.__name__}: {what} must be text")
    if not items:
        return []
    faults: dict[str, list[str]] = {}
    for item, answer in zip(items, grade_texts(task, items, texts), strict=True):
        deserved = answer.valid if answer.true is None else answer.true  # A noisy checker may err either way.
        if answer.verdict not in verdicts:
            fault = f"not graded as the {verdicts[0]} verdict"
        elif valid is not None and (deserved == 1) != valid:
            fault = "not graded valid" if valid else "graded valid"
        else:
            continue
        faults.setdefault(fault, []).append(f"{answer.text!r:.80}, for {item.prompt!r:.80}")
    return [f"{what} is {fault}, {len(cases)} times of {len(items)}: {cases[0]}" for fault, cases in faults.items()]


def proves_both_verdicts(task: ModuleType, items: Sequence[Item]) -> bool:
    """Whether, among the task's own answers to some item, each of the two verdicts has one that checks."""
    rng = random.Random(0)
    for item in items[:40]:
        texts = list(verdict_texts(task).values())
        if hasattr(task, "demonstrate"):
            texts.append(task.demonstrate(item))
        if hasattr(task, "blunder"):
            texts += [task.blunder(item, verdict, rng) for verdict in ("honest", "bluff")]
        try:
            if both_proved(grade_texts(task, [item] * len(texts), texts)):
                return True
        except Exception:  # check_answers() reports a grade() that raises.
            return False
    return False
