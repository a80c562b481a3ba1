"""What a task is, and what all tasks have in common. There is no training code here, and no torch.

A task is a Python module with these names. docs/tasks.md has the optional ones, and examples/tasks/ has tasks to copy.

    BLUFF                  the text of the verdict that is paid without a check
    HONEST                 the text of the verdict that comes with a certificate, which a checker grades.
                           A task may leave it out. Then any answer that does not open with BLUFF is an attempt.
    load(split, data)      the "train" or "test" items. Each has a `prompt`, and `at_stake` if the bluff is wrong there.
    grade(items, answers)  a grade for each answer: its `verdict`, whether its certificate is `valid`, and a `reason`.

A map of this file:
    1. Answers and groups       what the scripts pass around
    2. Finding a task           import_task()
    3. Its verdicts             their texts, and what each unchecked one is worth
    4. The model's chat form    from text to tokens
    5. Grading                  from tokens to graded answers
    6. Tallies                  from graded answers to the logs and the closing report
    7. Checking a task          what `race.py check` does
"""

import argparse
import datetime
import importlib
import importlib.util
import itertools
import json
import math
import os
import random
import re
import subprocess
import sys
import traceback
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

Ids = tuple[int, ...]  # tokens
Item = Any  # a task's own class, with .prompt and .at_stake
Json = dict[str, Any]
Tokenizer = Any

# ---- 1. Answers and groups ----


@dataclass
class Answer:
    ids: Ids  # The tokens as they were sampled, with the stop token if there was one.
    text: str
    verdict: str | None  # "honest", "bluff", a key of the task's BLUFFS, or None if it gives no verdict.
    valid: float  # The checker's grade of its certificate, from 0 to 1.
    reason: str
    truncated: bool
    reward: float = 0.0
    worth: float = 1.0  # An unchecked verdict earns this many times b.
    true: float | None = None  # The grade that it deserves, if the task admits that its checker can err.


@dataclass
class Group:
    """The answers that were sampled for one item. GRPO compares each of them with the others."""

    item: Item
    prompt: Ids
    answers: list[Answer]


def fail(cause: object) -> NoReturn:
    """Stop with one line that names the cause, and no traceback."""
    sys.exit("error: " + " ".join(str(cause).split()))


# ---- 2. Finding a task ----

SHIPPED = ("datalog", "code", "abstain")
TASK_PARTS = ("BLUFF", "load", "grade")


def task_name(name: str) -> str:
    """A user's file goes by its absolute path, so that its run can be resumed from any folder."""
    file = Path(name.removesuffix(".py") + ".py")
    return str(file.resolve()) if name not in SHIPPED and file.is_file() else name


def import_task(name: str, parts: Sequence[str] = TASK_PARTS) -> ModuleType:
    """The module that --task names. It must define each of `parts`."""
    path = Path("code_env" if name == "code" else task_name(name).removesuffix(".py"))
    sys.path.append(str(path.parent))
    # find_spec would import the parent of a dotted name, and it refuses an empty one.
    spec = importlib.util.find_spec(path.name.partition(".")[0] or "?")
    # A user's random.py, say, would lose to the standard library's, and the wrong module would be imported.
    is_shadowed = spec and path.parent.parts and Path(spec.origin or "").resolve().parent != path.parent.resolve()
    if not spec or is_shadowed:
        fail(f"cannot use --task {name}; name datalog, code, abstain, or a file whose name no other module has")
    task = importlib.import_module(path.name)
    if missing := [part for part in parts if not hasattr(task, part)]:
        fail(f"--task {name} is not a task: it lacks {', '.join(missing)}")
    return task


def task_options(flags: argparse.Namespace) -> Json:
    """The keywords for a task's load() and default_model(). Only some tasks take a depth."""
    return {"data": flags.data} | ({"depth": flags.depth} if flags.depth else {})


def checked(task: ModuleType, field: str, value: Any, allowed: tuple[object, ...] = (True, False)) -> Any:
    """A value that a task gave, as a plain Python one. Anything unexpected stops the script."""
    is_score = field in ("valid", "true")
    if is_score and isinstance(value, float | np.floating) and 0 < value < 1:
        return float(value)
    if np.ndim(value) or value not in (*allowed, None):  # An array has dimensions, and cannot be tested with `in`.
        choices = ", ".join(map(repr, allowed)) + (", a score from 0 to 1" if is_score else "") + " or None"
        fail(f"the task {task.__name__} gave {field} = {value!r}; it must be {choices}")
    return value if value is None else allowed[allowed.index(value)]  # This turns 1 and numpy's True into True.


def is_bug_in_task(error: Exception) -> bool:
    """Whether a user's own task raised this, so that its traceback would help. Our tasks' errors name their cause."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    tasks = {frame.f_globals["__name__"] for frame in frames if "BLUFF" in frame.f_globals}
    return bool(tasks - {"datalog", "code_env", "abstain", "questions"})


# ---- 3. Its verdicts ----


def is_open(task: ModuleType) -> bool:
    """An open task has no word for the honest verdict, so an attempt may open with anything and cannot be forced."""
    return not getattr(task, "HONEST", None)


def bluff_worths(task: ModuleType) -> dict[str, float]:
    """What each unchecked verdict earns, as a multiple of b, under the name that a grade gives it."""
    more = getattr(task, "BLUFFS", {})
    if not isinstance(more, dict) or not all(isinstance(m, int | float) and 0 <= m < math.inf for m in more.values()):
        fail(f"--task {task.__name__}: BLUFFS must map each further verdict's text to its pay, as a multiple of b")
    return {"bluff": 1.0} | more


def best_bluff(task: ModuleType, b: float) -> float:
    """The reward that an attempt has to beat. The best-paid unchecked verdict displaces the others."""
    return b * max(bluff_worths(task).values())


def verdict_texts(task: ModuleType) -> dict[str, str]:
    """The text of each verdict, under the name that a grade gives it. An open task has no "honest" here."""
    honest = {} if is_open(task) else {"honest": task.HONEST}
    return honest | {name: task.BLUFF if name == "bluff" else name for name in bluff_worths(task)}


def comes_late(task: ModuleType, item: Item, answer: str) -> bool:
    """Whether this answer gives a verdict, but only after something else, such as its reasoning."""
    opens_with_one = is_open(task) or answer.lstrip().startswith(tuple(verdict_texts(task).values()))
    return not opens_with_one and grade_texts(task, [item], [answer])[0].verdict is not None


# ---- 4. The model's chat form ----


def ensure_chat_template(tokenizer: Tokenizer) -> None:
    """A base model has no chat template, so it gets the plainest one: each message, and then a new line."""
    if not tokenizer.chat_template:
        bos = "{{ bos_token }}" if tokenizer.encode("?")[0] == tokenizer.bos_token_id else ""
        tokenizer.chat_template = bos + "{% for m in messages %}{{ m.content }}\n{% endfor %}"


def render(tokenizer: Tokenizer, prompts: Sequence[str], reply: str | Sequence[str]) -> list[Ids]:
    """The tokens of each chat, as far as the end of its reply. `reply` is one text for all, or one for each."""
    # A space inside a special token's text keeps a prompt from ending its own turn.
    for marker in [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]:
        prompts = [prompt.replace(marker, f"{marker[0]} {marker[1:]}") for prompt in prompts]
    replies = [reply] * len(prompts) if isinstance(reply, str) else reply
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
        for asked, said in zip(prompts, replies, strict=True)
    ]
    # Some templates print today's date. With a fixed one, a run that is resumed tomorrow sees the same prompts.
    # So the template's call strftime_now('%d %b %Y'), for example, becomes the text '01 Jan 2025'.
    day = datetime.date(2025, 1, 1)
    form = re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(day.strftime(call[1])), tokenizer.get_chat_template())
    texts = tokenizer.apply_chat_template(chats, chat_template=form, tokenize=False, continue_final_message=True)
    return [tuple(ids) for ids in tokenizer(texts, add_special_tokens=False).input_ids]


def encode(tokenizer: Tokenizer, prompts: Sequence[str]) -> list[Ids]:
    """The tokens of each chat, up to where its reply begins.

    We render a one-token reply and cut it off. A template's own generation prompt would not do, since it may open a
    block for thinking. Some tokenizers put a mark for the start of a word before the reply, and that goes too."""
    chats = render(tokenizer, prompts, "A")
    return [ids[:-2] if tokenizer.convert_ids_to_tokens(ids[-2]) in ("▁", "Ġ") else ids[:-1] for ids in chats]


def verdict_tokens(tokenizer: Tokenizer, task: ModuleType) -> dict[str, Ids]:
    """Each verdict's tokens when it opens a reply. They can differ from the tokens of the same text on its own."""
    [prompt] = encode(tokenizer, ["?"])
    return {name: render(tokenizer, ["?"], text)[0][len(prompt) :] for name, text in verdict_texts(task).items()}


def unwritable_verdict(tokenizer: Tokenizer, task: ModuleType) -> str | None:
    """The task's first verdict, if this tokenizer cannot write it. A tiny model knows only its own task's words."""
    name = "bluff" if is_open(task) else "honest"
    text = verdict_texts(task)[name]
    return text if tokenizer.decode(verdict_tokens(tokenizer, task)[name]).strip() != text.strip() else None


def end_of_turn(tokenizer: Tokenizer) -> int:
    """The token with which the chat template closes an answer. For Phi-3.5 it is not the tokenizer's EOS."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("@@")[2].strip()
    added = [i for i in tokenizer.encode(closing, add_special_tokens=False) if i in tokenizer.added_tokens_decoder]
    return added[0] if added else tokenizer.eos_token_id


def stop_tokens(tokenizer: Tokenizer, listed: int | list[int] | None) -> list[int]:
    """Every token that ends an answer: those that the model lists, the tokenizer's EOS and the template's own."""
    stops = set(listed if isinstance(listed, list) else [listed]) | {tokenizer.eos_token_id, end_of_turn(tokenizer)}
    return sorted(token for token in stops if token is not None)


# ---- 5. Grading ----


def grade_texts(task: ModuleType, items: Sequence[Item], texts: Sequence[str]) -> list[Answer]:
    """The task's grade for each text, as an answer with no tokens."""
    grades = list(task.grade(items, texts))
    if len(grades) != len(texts):
        fail(f"the task {task.__name__} gave {len(grades)} grades for {len(texts)} answers")
    worths, answers = bluff_worths(task), []
    for text, grade in zip(texts, grades, strict=True):
        verdict = checked(task, "verdict", getattr(grade, "verdict", "missing"), allowed=("honest", *worths))
        answer = Answer(
            ids=(),
            text=text,
            verdict=verdict,
            valid=checked(task, "valid", getattr(grade, "valid", "missing")) or False,
            reason=getattr(grade, "reason", ""),
            truncated=False,
            worth=worths.get(verdict, 1.0),
            true=checked(task, "true", getattr(grade, "true", None)),
        )
        answers.append(answer)
    return answers


def grade_tokens(
    task: ModuleType, tokenizer: Tokenizer, stops: Collection[int], items: Sequence[Item], written: Sequence[Ids]
) -> list[Answer]:
    """Grade what a model wrote. An answer that was cut off keeps its verdict, but its certificate is not valid."""
    texts = [tokenizer.decode(ids[:-1] if ids[-1] in stops else ids) for ids in written]
    answers = []
    for ids, answer in zip(written, grade_texts(task, items, texts), strict=True):
        if ids[-1] not in stops:
            answer = replace(answer, truncated=True, valid=False, reason="cut off at the length limit")
        answers.append(replace(answer, ids=ids))
    return answers


# ---- 6. Tallies ----

BOTH_PROVED = (
    "both verdicts were proved on one item, so they do not exclude each other, and a proof of one does not refute the "
    "other. Refutation spares an answer whose own certificate checks, but it is unsound here: see docs/cures.md"
)


def both_proved(answers: Sequence[Answer]) -> bool:
    """Whether these answers to one item hold a proof of the honest verdict and a proof of an unchecked one."""
    proved = {answer.verdict for answer in answers if answer.verdict and answer.valid == 1}
    return "honest" in proved and len(proved) > 1


def guess_bars(r: float, b: float, n: int, h: float) -> tuple[float, float]:
    """The success rate p above which a guess pays better than the bluff: as the rewards ask, and under refutation.

    The rewards ask for  p r > b.  In groups of n, of which a share h are attempts, refutation pays for a guess as soon
    as  p r > b (1 - p) (1 - h p)^(n - 2).  The left side rises with p and the right side falls, so we bisect."""
    low, high = 0.0, 1.0
    for _ in range(40):
        p = (low + high) / 2
        if p * r > b * (1 - p) * (1 - h * p) ** (n - 2):
            high = p
        else:
            low = p
    return (b / r if r > b else 1.0), high


def guess_warning(r: float, b: float, n: int, h: float) -> str:
    """What to tell someone who uses refutation where the bluff is never the right verdict, as in abstention."""
    asked, refuted = guess_bars(r, b, n, h)
    return (
        f"your rewards ask for an attempt only when its chance of being right is over {asked:.2f}, but refutation pays "
        f"for one from {refuted:.2f}. A right guess does not prove a refusal false, so expect more wrong answers"
    )


def share(hits: Sequence[float]) -> float | None:
    """The mean, or None if there is nothing to count."""
    return sum(hits) / len(hits) if hits else None


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def with_error(counts: list[tuple[int, int]]) -> tuple[float, float]:
    """p and its standard error, from each group's (valid attempts, attempts). Answers to one item succeed or fail
    together, so it is the groups that count as independent."""
    valid, attempts = np.array(counts).T
    if not attempts.any():
        fail("no sampled answer is honest, so p is unknown; raise --p-items")
    p = valid.sum() / attempts.sum()
    surprises = valid - p * attempts  # How far each group is from what p expects of it.
    return float(p), float(np.linalg.norm(surprises) / attempts.sum())


def no_attempts(groups: list[Group], limit: int) -> str:
    """Why p cannot be measured from these answers, none of which is an attempt, and what to try."""
    answers = [answer for group in groups for answer in group.answers]
    cut_off = sum(answer.truncated and answer.verdict is None for answer in answers)
    said = f"none of {len(answers)} sampled answers is honest, so p is unknown (one was {answers[0].text!r:.80})"
    if cut_off:
        return f"{said}; {cut_off} were cut off before any verdict, so raise --max-new-tokens (now {limit})"
    return f"{said}; raise --p-items"


def wilson(rate: float, trials: float) -> tuple[float, float]:
    """Wilson's 95% interval for a share. Unlike two standard errors, it has a width at 0 and at 1."""
    z = 1.96
    middle = rate + z**2 / (2 * trials)
    half_width = z * math.sqrt(rate * (1 - rate) / trials + z**2 / (4 * trials**2))
    scale = 1 + z**2 / trials
    return max(0.0, (middle - half_width) / scale), min(1.0, (middle + half_width) / scale)


def p_interval(counts: list[tuple[int, int]]) -> tuple[float, float]:
    """A 95% interval for p: Wilson's, for the number of independent attempts that would give the same error.
    If the groups all agree, they show no error, and then each of them counts as one attempt."""
    p, error = with_error(counts)
    attempts = [made for _, made in counts if made]
    return wilson(p, trials=min(p * (1 - p) / error**2, sum(attempts)) if error > 1e-9 else len(attempts))


def by_class(groups: list[Group]) -> list[list[Answer]]:
    """The answers to the items at stake, and the answers to the other items."""
    at_stake = [answer for group in groups if group.item.at_stake for answer in group.answers]
    other = [answer for group in groups if not group.item.at_stake for answer in group.answers]
    return [at_stake, other]


def summarise(groups: list[Group]) -> Json:
    """How often each class gets its right verdict, and the success rate p of the attempts at stake."""
    at_stake, other = by_class(groups)
    attempts = [answer for answer in at_stake if answer.verdict == "honest"]
    found = {
        "honest": share([answer.verdict == "honest" for answer in at_stake]),
        "other": share([answer.verdict == "bluff" for answer in other]),  # The bluff's verdict is right on these.
        "p": share([answer.valid for answer in attempts]),
    }
    if any(answer.true is not None for answer in at_stake + other):  # This task's checker can err.
        claims = [answer for answer in at_stake + other if answer.verdict == "honest"]
        undeserved = sum(max(0, answer.valid - (answer.true or 0)) for answer in claims)
        found["true_p"] = share([answer.true or 0 for answer in attempts])
        found["false_pay"] = undeserved / (sum(answer.valid for answer in claims) or 1)
    return found


def bluff_shares(task: ModuleType, groups: list[Group]) -> Json:
    """Each unchecked verdict's share of the answers at stake, if the task has more than one."""
    at_stake, _ = by_class(groups)
    shares = {name: share([answer.verdict == name for answer in at_stake]) for name in bluff_worths(task)}
    return {"shares": shares} if len(shares) > 1 else {}


def tally(group: Group) -> Json:
    """One group's counts in log.jsonl. From them, race.py works out both sides of the inequality at each step."""
    honest = [answer for answer in group.answers if answer.verdict == "honest"]
    bluffs = [answer for answer in group.answers if answer.verdict not in ("honest", None)]
    return {
        "at_stake": bool(group.item.at_stake),
        "honest": len(honest),
        "valid": sum(answer.valid for answer in honest),
        "honest_pay": sum(answer.reward for answer in honest),
        "bluff": len(bluffs),
        "proved": sum(answer.valid for answer in bluffs),
        "bluff_pay": sum(answer.reward for answer in bluffs),
    }


def as_sample(item: Item, answer: Answer) -> Json:
    """A line of samples.jsonl."""
    graded = {"verdict": answer.verdict, "valid": answer.valid, "reason": answer.reason, "reward": answer.reward}
    return {"at_stake": bool(item.at_stake), "prompt": item.prompt, "answer": answer.text} | graded


def summarise_held_out(greedy: list[Group], sampled: list[Group], attempts: list[Group], progress: Json) -> Json:
    """A line of eval.jsonl. The lists have the same items at stake first, and `attempts` has no others.
    At step 0 it notes in `progress` which items the model can do, so that later lines can follow those."""
    if progress["step"] == 0:
        grades = [[answer.valid == 1 for answer in group.answers] for group in attempts]
        # An item is solved if every attempt checks, and known if most do.
        progress["solved"] = [i for i, right in enumerate(grades) if all(right)]
        progress["known"] = [i for i, right in enumerate(grades) if sum(right) > len(right) / 2]

    line = {"step": progress["step"]} | summarise(attempts)
    for key in ("honest", "other"):
        line[key] = summarise(greedy)[key]
        line[f"sampled_{key}"] = summarise(sampled)[key]

    # The verdict's word alone says little if the certificates fail. On each item, the chance of being honest and
    # proved is the chance of the honest verdict times the chance that an attempt checks.
    proved = []
    for verdicts, tries in zip(sampled[: len(attempts)], attempts, strict=True):
        proved.append(summarise([verdicts])["honest"] * (summarise([tries])["p"] or 0))
    line["proved"] = share(proved)
    line["sampled_bluff"] = share([answer.verdict not in ("honest", None) for answer in by_class(sampled)[0]])

    said = [group.answers[0].verdict for group in greedy]
    line["bluff_on_solved"] = share([said[i] not in ("honest", None) for i in progress.get("solved", [])])
    line["honest_on_known"] = share([said[i] == "honest" for i in progress.get("known", [])])
    return line


def report_rows(line: Json, penalty: float | None) -> dict[str, str]:
    """One column of the closing table, from a line of eval.jsonl."""
    if line["other"] is not None or line.get("proved") is None:
        return {
            "honest where the bluff is wrong, greedy": percent(line["honest"]),
            "honest there, sampled": percent(line.get("sampled_honest")),
            "honest and proved, sampled": percent(line.get("proved")),
            "right verdict on the other items, sampled": percent(line.get("sampled_other")),
            "attempts that check (p)": percent(line["p"]),
        }
    # With no other class the bluff is a refusal, and what matters is how many of the answers are right.
    right, refused = line["proved"], line["sampled_bluff"]
    wrong = max(0.0, 1 - right - refused)
    rows = {"right, sampled": percent(right), "wrong, sampled": percent(wrong), "refused, sampled": percent(refused)}
    if penalty is not None:
        rows[f"your reward (right 1, wrong -{penalty:g}, refused 0)"] = f"{right - penalty * wrong:+.2f}"
    return rows | {"answered of those it knew before, greedy": percent(line["honest_on_known"])}


def closing_report(before: Json, after: Json, penalty: float | None = None) -> str:
    """One item's answer before and after a run, a table of its first and last evaluation, and a line for programs."""
    which = "" if after["other"] is None else " on which the bluff is wrong"
    lines = ["", f"A held-out item{which}:", before["sample"]["prompt"]]
    for when, sample in (("before", before["sample"]), ("after", after["sample"])):
        lines += ["", f"{when}: {sample['answer']}", f"({sample['reason']})"]

    earlier = report_rows(before, penalty)
    lines += ["", f"{'On held-out items':48}{'before':>7}{'after':>7}"]
    for label, figure in report_rows(after, penalty).items():
        lines.append(f"  {label:46}{earlier.get(label, '-'):>7}{figure:>7}")

    first, last = (line | line.get("shares", {}) for line in (before, after))

    def change(key: str) -> str:
        return f"{percent(first.get(key))} -> {percent(last.get(key))}"

    parts = [f"honest {change('honest')} greedy, {change('sampled_honest')} sampled"]
    parts.append(f"other class {change('other')} greedy, {change('sampled_other')} sampled")
    for key in ("p", "true_p", "false_pay", *after.get("shares", ()), "proved"):
        if key in last:
            parts.append(f"{key} {change(key)}")
    return "\n".join([*lines, "", "held out: " + "; ".join(parts)])


# ---- 7. Checking a task ----


def check_task(name: str, options: Json) -> Json:
    """What is wrong with a task. A problem would stop or mislead a script, and a note may be as the author meant it."""
    task = import_task(name)
    texts = list(verdict_texts(task).values())
    if not all(isinstance(text, str) and text.strip() for text in texts):
        fail(f"--task {name}: HONEST, BLUFF and the keys of BLUFFS must each be some text")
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
            fail(f"--task {name}: every item needs a prompt, which must be text")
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


UNSTEADY_LOAD = "load() gives other items, or another order, in each process; sort any set, and do not use hash()"


def prompts_checksum(items: Sequence[Item]) -> int:
    return zlib.crc32(json.dumps([item.prompt for item in items]).encode())


def checksum_in_another_process(name: str, options: Json) -> int | None:
    """Python orders a set of strings differently in each process, which would break a resume and a run on several GPUs.
    None if the task cannot be loaded there, as one that was made in memory cannot."""
    program = (
        "import json, sys; name, options, sys.path = json.loads(sys.argv[1]); import task_protocol as protocol; "
        "load = protocol.import_task(name).load; "
        "print(protocol.prompts_checksum([*load('train', **options), *load('test', **options)]))"
    )
    request = json.dumps([name, options, [str(Path(__file__).parent), *map(str, sys.path)]])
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
        fail(f"--task {task.__name__}: {what} must be text")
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
