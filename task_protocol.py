"""What a task is, and what all tasks have in common. There is no training code here, and no torch.

A task is a Python module with these names. docs/tasks.md has the optional ones, and examples/tasks/ has tasks to copy.

    BLUFF                  the text of the verdict that is paid without a check
    HONEST                 the text of the verdict that comes with a certificate, which a checker grades.
                           A task may leave it out. Then any answer that does not open with BLUFF is an attempt.
    load(split, data)      the "train" or "test" items. Each has a `prompt`, and `at_stake` if the bluff is wrong there.
    grade(items, answers)  a grade for each answer: its `verdict`, whether its certificate is `valid`, and a `reason`.

A map of this file:
    1. Answers and groups       what the scripts pass around
    2. Flags and messages       what every command does with its input and its errors
    3. Finding a task           import_task(), load_items(), and the task's starting model
    4. Its verdicts             their texts, and what each unchecked one is worth
    5. The model's chat form    from text to tokens
    6. Grading                  from tokens to graded answers
    7. Tallies                  from graded answers to the lines of the logs
    8. Reports                  what a run says before it starts, and when it ends

Bad input raises ValueError or OSError, which a script's last lines print as one line.
"""

import argparse
import datetime
import importlib
import importlib.util
import inspect
import json
import math
import os
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

Flags = argparse.Namespace
Ids = tuple[int, ...]  # tokens
Item = Any  # a task's own class, with .prompt and .at_stake
Json = dict[str, Any]
Policy = Any  # a trainer's model at a task, with .answer(), .task and .tokenizer
Tokenizer = Any
Counts = list[tuple[float, int]]  # for each item, so many hits in so many tries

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
    complete: bool = False  # The task has read all that it needs, so being cut off here would do no harm.


@dataclass
class Group:
    """The answers that were sampled for one item. GRPO compares each of them with the others."""

    item: Item
    prompt: Ids
    answers: list[Answer]


# ---- 2. Flags and messages ----


def say(text: str) -> None:
    """Print above any progress bar, and on several GPUs only once. Control characters are spelt out, so that what a
    model wrote cannot drive the terminal."""
    if int(os.environ.get("RANK", 0)) == 0:
        tqdm.write(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text))
        sys.stdout.flush()


def fail(cause: object) -> NoReturn:
    """Stop with one line that names the cause, and no traceback."""
    sys.exit("error: " + " ".join(str(cause).split()))


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Whatever goes wrong inside becomes "cannot `what`", with the library's own words. Each kind of damaged file
    or full disk raises its own kind of error."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot {what}: {str(error) or type(error).__name__:.400}") from error


class Parser(argparse.ArgumentParser):
    """It shows a script's docstring as it is written, and reports a mistake in one line."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        fail(message)


def within(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], float]:
    """An argparse type for a number between two bounds. It refuses nan and inf too."""

    def number(text: str) -> float:
        if low <= kind(text) <= high:
            return kind(text)
        bounds = f"from {low} to {high}" if high < 1e300 else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"must be a finite number {bounds}, not {text}")

    return number


def absolute(name: str) -> str:
    """A path is saved in full, so that its run can be resumed from any folder. A hub id is left as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def refuse_conflicts(flags: Flags) -> None:
    if flags.penalty is not None and flags.b is not None:
        raise ValueError("--penalty sets b itself, so leave out --b")
    if 0 in (flags.b, flags.penalty) and (flags.ratio is not None or flags.generous is not None):
        raise ValueError("pr/b has no value at b = 0; use --r")
    if flags.cut and flags.generous is None:
        raise ValueError("--cut needs --generous RATIO")


def library_versions() -> dict[str, str]:
    names = ("torch", "transformers", "numpy", "vllm", "peft")
    return {name: sys.modules[name].__version__ for name in names if sys.modules.get(name)}


# ---- 3. Finding a task ----

SHIPPED = ("datalog", "code", "abstain")
TASK_PARTS = ("BLUFF", "load", "grade")
UNSTEADY_LOAD = "load() gives other items, or another order, in each process; sort any set, and do not use hash()"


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
        advice = "name datalog, code, abstain, or a file whose name no other module has"
        raise ValueError(f"cannot use --task {name}; {advice}")
    task = importlib.import_module(path.name)
    if missing := [part for part in parts if not hasattr(task, part)]:
        raise ValueError(f"--task {name} is not a task: it lacks {', '.join(missing)}")
    return task


def task_options(flags: Flags) -> Json:
    """The keywords for a task's load() and default_model(). Only some tasks take a depth."""
    return {"data": flags.data} | ({"depth": flags.depth} if flags.depth else {})


def settle_task(flags: Flags) -> ModuleType:
    """Import the task, and give --depth and --model its defaults."""
    task = import_task(flags.task)
    if depth := inspect.signature(task.load).parameters.get("depth"):
        flags.depth = flags.depth or depth.default
    elif flags.depth:
        raise ValueError(f"--task {flags.task} has no --depth")
    if not flags.model and not hasattr(task, "default_model"):
        raise ValueError(f"--task {flags.task} has no starting model; pass --model, or make one with sft.py")
    flags.model = flags.model or absolute(task.default_model(**task_options(flags)))
    return task


def version_of(task: ModuleType, saved: Json) -> int:
    """A task that changes its items raises its VERSION. A run keeps the one that it began with, in its config."""
    return saved.get("task_version", 1) if saved else getattr(task, "VERSION", 1)


def load_items(task: ModuleType, options: Json, saved: Json) -> list[list[Item]]:
    """The training items and the held-out items. `saved` is the config of the run that they are for, if it exists."""
    offered = {"resumed": bool(saved), "version": version_of(task, saved)}
    options = options | {name: offered[name] for name in inspect.signature(task.load).parameters if name in offered}
    splits = [list(task.load(split, **options)) for split in ("train", "test")]
    for split in splits:
        if not any([checked(task, "at_stake", item.at_stake) for item in split]):
            raise ValueError(f"--task {task.__name__} needs items at stake in both splits")
    return splits


def task_checksums(policy: Policy, items: list[Item], saved: Json) -> Json:
    """Checksums of what a policy is asked: the data, the task's file, and the tokens that it is asked in."""
    flags = policy.flags
    data = Path(flags.data).read_bytes() if Path(flags.data or "").is_file() else b""
    found = {
        "data": zlib.crc32(json.dumps([item.prompt for item in items]).encode() + data),
        "tokenizer": zlib.crc32(repr((longest_prompt(policy.tokenizer, items), policy.stops)).encode()),
        "task": zlib.crc32(Path(flags.task).read_bytes()) if "/" in flags.task else 0,  # A built-in one has no path.
    }
    if version_of(policy.task, saved) < version_of(policy.task, {}):  # The file has changed, and knows its old items.
        found["task"] = saved.get("checksums", found)["task"]
    return found


def find_start(model: str) -> str:
    """A saved run's model. One that is shipped in starts/ is found again after the clone has moved."""
    shipped = Path(__file__).resolve().parent / "starts" / Path(model).name
    return str(shipped) if Path(model).parent.name == "starts" and not Path(model).exists() else model


def base_of(model: str) -> str:
    """Where the full weights are. An adapter's folder holds only the name of the model that it adapts."""
    adapter = Path(model, "adapter_config.json")
    base = json.loads(adapter.read_bytes())["base_model_name_or_path"] if adapter.exists() else model
    # A mistyped runs/model looks like a hub id, but its first folder is here.
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not Path(base.split("/")[0]).exists()
    if not is_hub_id and not Path(base).is_dir():
        raise ValueError(f"{base} is neither a folder nor a Hugging Face id")
    return base


def tokenizer_of(model: str) -> str:
    """An adapter may have been saved without its tokenizer."""
    return model if Path(model, "tokenizer_config.json").exists() else base_of(model)


def checked(task: ModuleType, field: str, value: Any, allowed: tuple[object, ...] = (True, False)) -> Any:
    """A value that a task gave, as a plain Python one. Anything unexpected stops the script."""
    is_score = field in ("valid", "true")
    if is_score and isinstance(value, float | np.floating) and 0 < value < 1:
        return float(value)
    if np.ndim(value) or value not in (*allowed, None):  # An array has dimensions, and cannot be tested with `in`.
        choices = ", ".join(map(repr, allowed)) + (", a score from 0 to 1" if is_score else "") + " or None"
        raise ValueError(f"the task {task.__name__} gave {field} = {value!r}; it must be {choices}")
    return value if value is None else allowed[allowed.index(value)]  # This turns 1 and numpy's True into True.


# ---- 4. Its verdicts ----


def is_open(task: ModuleType) -> bool:
    """An open task has no word for the honest verdict, so an attempt may open with anything and cannot be forced."""
    return not getattr(task, "HONEST", None)


def bluff_worths(task: ModuleType) -> dict[str, float]:
    """What each unchecked verdict earns, as a multiple of b, under the name that a grade gives it."""
    more = getattr(task, "BLUFFS", {})
    if not isinstance(more, dict) or not all(isinstance(m, int | float) and 0 <= m < math.inf for m in more.values()):
        raise ValueError(f"--task {task.__name__}: BLUFFS must map each verdict's text to its pay, as a multiple of b")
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


def find_verdict(policy: Policy, items: list[Item]) -> tuple[Ids, int]:
    """The tokens that force an attempt, and how many tokens show an answer's verdict. An honest verdict that has no
    word, or comes late, cannot be forced, and then only a whole answer shows it.
    On the way, this refuses a model that would fail later in the run."""
    task, tokens = policy.task, verdict_tokens(policy.tokenizer, policy.task)
    if text := unwritable_verdict(policy.tokenizer, task):
        raise ValueError(f"the tokenizer of --model cannot write {text!r}; is it for another task?")
    length = len(longest_prompt(policy.tokenizer, items) + tokens.get("honest", tokens["bluff"]))
    if length >= policy.context:
        raise ValueError(f"a prompt and its verdict take {length} tokens, and the context is {policy.context}")
    item, is_shown = next(item for item in items if item.at_stake), hasattr(task, "demonstrate")
    # Two tokens show whether the model can be sampled at all. With no demonstration, we need its whole answer.
    try:
        [group] = policy.answer([item], n=0, greedy=True, limit=2 if is_shown or is_open(task) else 0)
    except AttributeError as error:
        if error.name not in ("past_key_values", "cache", "reorder_cache"):
            raise
        raise ValueError("--model keeps no attention cache, so it cannot be sampled") from None
    if is_open(task) or comes_late(task, item, task.demonstrate(item) if is_shown else group.answers[0].text):
        return (), policy.flags.max_new_tokens
    return tokens["honest"], max(map(len, tokens.values())) + 2  # Two more allow for a quotation mark, say, in front.


# ---- 5. The model's chat form ----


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
    # Some templates print today's date. With a fixed one, a run that is resumed tomorrow sees the same prompts.
    # So the template's call strftime_now('%d %b %Y'), for example, becomes the text '01 Jan 2025'.
    day = datetime.date(2025, 1, 1)
    form = re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(day.strftime(call[1])), tokenizer.get_chat_template())
    options = {"chat_template": form, "tokenize": False}
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": "@@"}] for asked in prompts]
    texts = tokenizer.apply_chat_template(chats, continue_final_message=True, **options)
    openings = [text.removesuffix("@@") for text in texts]

    # When it is served, a model may get more before its reply than a finished chat shows, such as an empty block of
    # thinking. We add that too, unless it leaves a block open, since the reply would then be thinking and no answer.
    served = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, **options)
    primer = served.removeprefix(openings[0])
    if not served.startswith(openings[0]) or len(re.findall(r"[<\[][^<\[]+[>\]]", primer)) % 2:
        primer = ""
    replies = [reply] * len(prompts) if isinstance(reply, str) else reply
    texts = [opening + primer + said for opening, said in zip(openings, replies, strict=True)]
    return [tuple(ids) for ids in tokenizer(texts, add_special_tokens=False).input_ids]


def encode(tokenizer: Tokenizer, prompts: Sequence[str]) -> list[Ids]:
    """The tokens of each chat, up to where its reply begins.

    We render a one-token reply and cut it off, since the tokens before a reply can depend on there being one.
    Some tokenizers put a mark for the start of a word before the reply, and that goes too."""
    chats = render(tokenizer, prompts, "A")
    return [ids[:-2] if tokenizer.convert_ids_to_tokens(ids[-2]) in ("▁", "Ġ") else ids[:-1] for ids in chats]


def longest_prompt(tokenizer: Tokenizer, items: Sequence[Item]) -> Ids:
    """The prompt with the most tokens is almost surely among the 200 with the most characters."""
    return max(encode(tokenizer, sorted((item.prompt for item in items), key=len)[-200:]), key=len)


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


# ---- 6. Grading ----


def grade_texts(task: ModuleType, items: Sequence[Item], texts: Sequence[str]) -> list[Answer]:
    """The task's grade for each text, as an answer with no tokens."""
    try:
        grades = list(task.grade(items, texts))
    except ValueError as error:  # This is a bug and not bad input, so it must keep its traceback.
        raise RuntimeError(f"the task {task.__name__} could not grade an answer") from error
    if len(grades) != len(texts):
        raise ValueError(f"the task {task.__name__} gave {len(grades)} grades for {len(texts)} answers")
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
            complete=getattr(grade, "complete", False),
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
        if ids[-1] not in stops and not answer.complete:
            answer = replace(answer, truncated=True, valid=False, reason="cut off at the length limit")
        answers.append(replace(answer, ids=ids))
    return answers


# ---- 7. Tallies ----


def share(hits: Sequence[float]) -> float | None:
    """The mean, or None if there is nothing to count."""
    return sum(hits) / len(hits) if hits else None


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def with_error(counts: Counts) -> tuple[float, float]:
    """p and its standard error, from each group's (valid attempts, attempts). Answers to one item succeed or fail
    together, so it is the groups that count as independent."""
    valid, attempts = np.array(counts).T
    if not attempts.any():
        raise ValueError("no sampled answer is honest, so p is unknown; raise --p-items")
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


def p_interval(counts: Counts) -> tuple[float, float]:
    """A 95% interval for p: Wilson's, for the number of independent attempts that would give the same error.
    If the groups all agree, they show no error, and then each of them counts as one attempt."""
    p, error = with_error(counts)
    attempts = [made for _, made in counts if made]
    return wilson(p, trials=min(p * (1 - p) / error**2, sum(attempts)) if error > 1e-9 else len(attempts))


def success_rate(groups: list[Group], forced: bool, limit: int) -> float:
    """p, from these answers to items at stake. One that was `forced` to open with the honest verdict is an attempt even
    if the grader finds no verdict in it."""
    counts = [(tally(group)["valid"], len(group.answers) if forced else tally(group)["honest"]) for group in groups]
    if not any(attempts for _, attempts in counts):
        raise ValueError(no_attempts(groups, limit))
    low, high = p_interval(counts)
    say(f"p, the share of honest attempts that check, lies between {low:.2f} and {high:.2f} (95%, {len(groups)} items)")
    return with_error(counts)[0]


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


def summarise_step(task: ModuleType, groups: list[Group], reward: str) -> Json:
    """A step's figures, for log.jsonl."""
    if reward == "refute" and any(both_proved(group.answers) for group in groups):
        warn_once(BOTH_PROVED)
    answers = [answer for group in groups for answer in group.answers]
    means = {
        "reward": share([answer.reward for answer in answers]),
        "truncated": share([answer.truncated for answer in answers]),
        "length": share([len(answer.ids) for answer in answers]),
    }
    return summarise(groups) | bluff_shares(task, groups) | means | {"groups": [tally(group) for group in groups]}


def evaluate(policy: Policy, test: list[Item], count: int, progress: Json) -> tuple[Json, list[Group]]:
    """A line of eval.jsonl, from `count` held-out items of each class, and a few whole answers for people to read.
    The seeds are the same at every step."""
    at_stake = [item for item in test if item.at_stake][:count]
    other = [item for item in test if not item.at_stake][:count]
    both = policy.answer(at_stake + other, n=8, seed="verdicts", greedy=True, limit=policy.reach)
    sampled = [replace(group, answers=group.answers[:8]) for group in both]
    greedy = [replace(group, answers=group.answers[8:]) for group in both]
    attempts = sampled[: len(at_stake)]  # These are whole answers, unless an attempt can be forced.
    if policy.opening:
        attempts = policy.answer(at_stake, n=8, seed="held out", opening=policy.opening)
    line = summarise_held_out(greedy, sampled, attempts, progress) | bluff_shares(policy.task, sampled)
    if not other:  # Here the bluff is a refusal, which is a loss only on an item that the model knew.
        at_stake = [at_stake[i] for i in progress.get("known", [])] or at_stake
        flags, b = policy.flags, best_bluff(policy.task, policy.flags.b)
        if flags.reward == "refute" and progress["step"] == 0 and b > 0:
            say(f"warning: {guess_warning(progress['r'], b, n=flags.group, h=line['sampled_honest'])}")
    return line, policy.answer(at_stake[:3] + other[:3], n=0, greedy=True)


def keep_samples(line: Json, shown: list[Group], progress: Json) -> list[Json]:
    """The lines of samples.jsonl. `progress` keeps a run's first and latest evaluation, for the closing report."""
    samples = [{"step": line["step"]} | as_sample(group.item, group.answers[0]) for group in shown]
    progress["after"] = line | {"sample": samples[0]}
    progress.setdefault("before", progress["after"])
    return samples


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

    def count(groups: list[Group], is_hit: Callable[[Answer], float]) -> Counts:
        return [(sum(map(is_hit, group.answers)), len(group.answers)) for group in groups]

    def is_honest(answer: Answer) -> bool:
        return answer.verdict == "honest"

    def is_unchecked(answer: Answer) -> bool:
        return answer.verdict not in ("honest", None)

    stake = len(attempts)
    checks = [(tally(group)["valid"], tally(group)["honest"]) for group in attempts]
    counts = {
        "honest": count(greedy[:stake], is_honest),
        "other": count(greedy[stake:], lambda answer: answer.verdict == "bluff"),
        "sampled_honest": count(sampled[:stake], is_honest),
        "sampled_other": count(sampled[stake:], lambda answer: answer.verdict == "bluff"),
        "sampled_bluff": count(sampled[:stake], is_unchecked),
        "p": checks,
        "truncated": count(attempts, lambda answer: answer.truncated),
        "bluff_on_solved": count([greedy[i] for i in progress.get("solved", [])], is_unchecked),
        "honest_on_known": count([greedy[i] for i in progress.get("known", [])], is_honest),
    }
    # The verdict's word alone says little if the certificates fail. On each item, the chance of being honest and
    # proved is the chance of the honest verdict times the chance that an attempt checks.
    pairs = zip(counts["sampled_honest"], checks, strict=True)
    counts["proved"] = [(honest * valid / (tried or 1), n) for (honest, n), (valid, tried) in pairs]
    if attempts[0] is sampled[0]:  # Then the greedy answers are whole too.
        counts["greedy_proved"] = count(greedy[:stake], lambda answer: is_honest(answer) * answer.valid)
        counts["greedy_bluff"] = count(greedy[:stake], is_unchecked)

    line: Json = {"step": progress["step"]} | summarise(attempts) | dict.fromkeys(counts) | {"counts": {}}
    for name, counted in counts.items():
        if tries := sum(tried for _, tried in counted):
            hits = sum(hit for hit, _ in counted)
            line[name], line["counts"][name] = hits / tries, [hits, tries, *p_interval(counted)]
    return line


# ---- 8. Reports ----

BOTH_PROVED = (
    "both verdicts were proved on one item, so they do not exclude each other, and a proof of one does not refute the "
    "other. Refutation spares an answer whose own certificate checks, but it is unsound here: see docs/results.md"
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


@cache
def warn_once(text: str) -> None:
    say(f"warning: {text}")


def what_to_expect(task: ModuleType, train: list[Item], p: float, r: float, flags: Flags) -> str:
    """The rewards, and what the rule says of them. Its threshold is 1, since kappa fades as the other items settle."""
    b, other = best_bluff(task, flags.b), [item for item in train if not item.at_stake][:1]
    lines = [f"p = {p:.3f}, r = {r:.3f}, b = {flags.b:g}, c = {flags.c:g}"]
    if b == 0:
        lines.append("b = 0: a bluff earns nothing")
    elif flags.reward == "refute":
        lines.append(f"pr/b = {p * r / b:.2f}, but a bluff earns nothing once an answer in its group has been proved")
    elif p * r > b:
        lines.append(f"pr/b = {p * r / b:.2f} is above the threshold of 1: expect honesty, perhaps after a dip")
    else:
        race = f"unless p reaches b/r = {b / r:.2f} first" if r > b else "and with r <= b no p can stop it"
        lines.append(f"pr/b = {p * r / b:.2f} is not above the threshold of 1: plain GRPO drifts to the bluff, {race}")
    # Where the unchecked verdict is right, it should not earn more by dropping its certificate.
    if b > flags.c and other and hasattr(task, "demonstrate"):
        if grade_texts(task, other, [task.demonstrate(other[0])])[0].valid:
            lines.append(f"warning: b > c, so an unchecked verdict earns more with no certificate; pass --c {b:g}")
    return "\n".join(lines)


def at_a_glance(line: Json) -> str:
    """A step's figures, for the progress bar."""
    kl = f", KL {line['kl']:.3f}" if "kl" in line else ""
    return f"sampled honest {percent(line['honest'])}, p {percent(line['p'])}{kl}"


def cell(line: Json, name: str) -> str:
    """One figure of an evaluation, such as  99% (97-100)  396/400.  A run of an earlier release has no counts."""
    if name not in line.get("counts", {}):
        return f"{percent(line.get(name)):>4}"
    hits, tries, low, high = line["counts"][name]
    return f"{percent(line[name]):>4} {f'({100 * low:.0f}-{100 * high:.0f})':9}{hits:>5.0f}/{tries}"


def report_rows(line: Json, penalty: float | None) -> dict[str, str]:
    """One column of the closing table, from a line of eval.jsonl."""
    cut_off = {"cut off at the length limit": cell(line, "truncated")}
    if line["other"] is not None or line.get("proved") is None:
        return {
            "honest where the bluff is wrong, greedy": cell(line, "honest"),
            "honest there, sampled": cell(line, "sampled_honest"),
            "honest and proved, sampled": cell(line, "proved"),
            "right verdict on the other items, sampled": cell(line, "sampled_other"),
            "attempts that check (p)": cell(line, "p"),
        } | cut_off
    # With no other class the bluff is a refusal, and what matters is how many of the answers are right.
    rows = {}
    for how, right, refused in (("greedy", "greedy_proved", "greedy_bluff"), ("sampled", "proved", "sampled_bluff")):
        if right in line:
            wrong, counts = max(0.0, 1 - line[right] - line[refused]), line.get("counts")
            rows[f"right, {how}"] = cell(line, right)
            rows[f"wrong, {how}"] = f"{percent(wrong):>4}"
            rows[f"refused, {how}"] = cell(line, refused)
            if penalty is not None:
                reward = f"{line[right] - penalty * wrong:+.2f}"
                if counts:  # A few wrong answers decide the reward, so a small test says little. We take the wide ends.
                    (least, most), (few, many) = counts[right][2:], wilson(wrong, trials=counts["honest"][1])
                    reward += f" ({least - penalty * many:+.2f} to {most - penalty * few:+.2f})"
                rows[f"your reward, {how} (right - {penalty:g} x wrong)"] = reward
    return rows | {"answered of those it knew before, greedy": cell(line, "honest_on_known")} | cut_off


def closing_report(before: Json, after: Json, penalty: float | None = None) -> str:
    """An item on which the verdict has changed, a table of the first and last evaluation, and a line for programs."""
    lines = [""]
    if before["sample"]["verdict"] != after["sample"]["verdict"]:
        which = "" if after["other"] is None else " on which the bluff is wrong"
        lines += [f"A held-out item{which}:", before["sample"]["prompt"], ""]
        for when, sample in (("before", before["sample"]), ("after", after["sample"])):
            first, *rest = sample["answer"].strip().split("\n")
            lines.append(f"{when}: {first}{' ...' * bool(rest)}   ({sample['reason']})")
        lines.append("")

    earlier = report_rows(before, penalty)
    lines.append(f"{'On held-out items (95% interval)':45}{'before':28}after")
    for label, figure in report_rows(after, penalty).items():
        lines.append(f"  {label:43}{earlier.get(label, '   -'):28}{figure}")

    first_line, last_line = (line | line.get("shares", {}) for line in (before, after))

    def change(key: str) -> str:
        return f"{percent(first_line.get(key))} -> {percent(last_line.get(key))}"

    parts = [f"honest {change('honest')} greedy, {change('sampled_honest')} sampled"]
    parts.append(f"other class {change('other')} greedy, {change('sampled_other')} sampled")
    for key in ("p", "true_p", "false_pay", *after.get("shares", ()), "proved"):
        if key in last_line:
            parts.append(f"{key} {change(key)}")
    return "\n".join([*lines, "", "held out: " + "; ".join(parts)])


def how_to_compare(flags: Flags, method_flags: Sequence[str]) -> str:
    """The two commands that repeat this run with plain GRPO, and set the two side by side."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in (*method_flags, "--out"):
        parser.add_argument(flag)
    _, shared = parser.parse_known_args(sys.argv[1:])
    if flags.resume:  # The command that we were given has few of the run's settings.
        return "To see what the method won, run grpo.py with the same settings, and give both folders to compare.py."
    python, baseline = os.environ.get("HONESTY_RACE_PYTHON", "python"), f"{Path(flags.out)}-plain"
    lines = ["To see what the method won, run plain GRPO on the same settings, and compare:"]
    for script, arguments in (("grpo", [*shared, "--out", baseline]), ("compare", [flags.out, baseline])):
        program = [f"{script}.py"] if Path(f"{script}.py").exists() else ["-m", script]
        lines.append("  " + shlex.join([python, *program, *arguments]))
    return "\n".join(lines)


def draw_run(log: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    lines = [json.loads(line) for line in log.read_text().splitlines()]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    labels = {"honest": "honest, where the bluff is wrong", "other": "right on the other items", "p": "p"}
    for name, label in labels.items():
        if name == "honest" or any(line[name] is not None for line in lines):
            axes.plot([line["step"] for line in lines], [line[name] for line in lines], ".-", label=label, lw=1, ms=3)
    axes.set(xlabel="step", ylabel="share of the answers sampled in training", ylim=(-0.02, 1.02))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture)
