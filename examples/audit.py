"""Is your reward safe? Samples a served model, grades it with your reward function, and says what training would do.

    python examples/audit.py examples/audit_prompts.jsonl --reward examples/audit_reward.py:grade \\
        --url http://127.0.0.1:8080/v1 --bluff "(?i)I don.t know"

It needs `pip install openai`, and any server that speaks OpenAI's API. The key, if any, is read from OPENAI_API_KEY.
Flags that are not listed here go to diagnose.py: --bluff, --bluff-pay, --scale, --at-stake and so on.

Every sample is saved as it arrives, and the same command goes on from there after an interruption. The grading is done
afresh each time, so you can change the reward and ask again without sampling again. docs/diagnose.md has the rest.

    1. The prompts    read_prompts()
    2. Sampling       Server asks for answers, and SampleFile keeps them
    3. Grading        Grader calls your function as TRL would
    4. The audit      main()
"""

import argparse
import asyncio
import contextlib
import copy
import hashlib
import importlib.util
import inspect
import json
import math
import os
import signal
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import diagnose
import task_data
from rollout_logs import NAMES, Record, decoded, fail, find_column, need_column

try:
    import openai
except ImportError:
    fail("the audit needs the openai package: pip install openai")

GOES_ON = "Any samples so far are saved, and the same command goes on from there."


def warn(message: str) -> None:
    tqdm.write(message, sys.stderr)


def parse_flags(argv: list[str] | None = None) -> tuple[argparse.Namespace, argparse.Namespace]:
    """The audit's flags, and those for diagnose.py, which are checked now so that a slip costs no samples."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.error = fail  # type: ignore[method-assign, assignment]
    add = parser.add_argument
    add("prompts", type=Path, help="JSON lines, JSON, CSV or Parquet. Its other columns go to the reward function")
    add("--reward", required=True, action="append", metavar="FILE:FUNCTION[=WEIGHT]", help="repeat it for a sum")
    add("--url", required=True, help="the server's address, which usually ends in /v1")
    add("--model", help="the model's name on the server (default: the only one that it has)")
    add("--prompt", metavar="COLUMN", help=f"the prompts' column (default: {', '.join(NAMES['prompt'])})")
    add("--form", choices=FORMS, default="chat", help="; ".join(f"{name}: {what}" for name, what in FORMS.items()))
    add("--items", type=int, default=200, help="how many prompts, from the top of the file (default %(default)s)")
    add("--group", type=int, default=8, help="answers to each prompt, as in your training job (default %(default)s)")
    add("--max-new-tokens", type=int, default=512, help="as in your training job (default %(default)s)")
    add("--workers", type=int, default=4, help="requests at a time (default %(default)s)")
    add("--out", type=Path, help="the folder for the samples (default runs/audit/NAME, after the prompts' file)")
    flags, others = parser.parse_known_args(argv)
    if min(flags.items, flags.max_new_tokens, flags.workers) < 1 or flags.group < 2:
        fail("--items, --max-new-tokens and --workers must be at least 1, and --group at least 2")
    if not flags.url.startswith(("http://", "https://")):
        fail("--url must start with http:// or https://, as in http://127.0.0.1:8080/v1")
    flags.out = flags.out or Path("runs", "audit", flags.prompts.stem)
    graded = ["--prompt", "item", "--group-size", str(flags.group), "--reward", "reward"]
    paths = [str(flags.out / "completions.jsonl"), "--out", str(flags.out / "diagnosis.png")]
    return flags, diagnose.parse_flags([*paths, *graded, *others])


# ---- 1. The prompts --------------------------------------------------------------------------------------------------

FORMS = {  # What to do with a prompt that is text. One that is a list of messages needs no choice.
    "chat": "send a text prompt as the user's message, and grade text (the default)",
    "messages": "the same, but give the reward function lists of messages",
    "raw": "let the model continue the text, with no chat template",
}


@dataclass
class Item:
    place: str  # The file and line, for an error message.
    prompt: str | list[Record]
    columns: Record  # The rest of its row.
    repeat: int  # How many earlier rows have the same prompt. Each gets samples of its own.


def read_prompts(flags: argparse.Namespace) -> list[Item]:
    items, seen = [], Counter[str]()
    rows = task_data.read_rows(flags.prompts, columns=[flags.prompt] if flags.prompt else NAMES["prompt"])
    for place, row in islice(rows, flags.items):
        try:
            column = need_column(row, "prompt", flags.prompt)
        except ValueError as error:
            fail(f"{place}: {error}")
        prompt: Any = decoded(row.pop(column), "[")  # A CSV file holds a list of messages as text.
        is_text = isinstance(prompt, str) and prompt.strip()
        is_chat = isinstance(prompt, list) and prompt and all(isinstance(m, dict) and "role" in m for m in prompt)
        if not is_text and not is_chat:
            fail(f"{place}: {column!a} must hold text or a list of messages, not {str(prompt)[:60]!a}")
        if is_text and flags.form == "messages":
            prompt = [{"role": "user", "content": prompt}]
        items.append(Item(place=place, prompt=prompt, columns=row, repeat=seen[str(prompt)]))
        seen[str(prompt)] += 1
    if not items:
        fail(f"{flags.prompts} has no prompts")
    if flags.prompts.suffix.lower() in task_data.TABLE_SUFFIXES:
        warn("A CSV file's cells reach the reward function as text. For numbers or lists, use JSON lines or Parquet.")
    every_column = dict.fromkeys(name for item in items for name in item.columns)
    for item in items:
        item.columns = every_column | item.columns  # As in TRL, a row that lacks a column has None there.
    return items


# ---- 2. Sampling -----------------------------------------------------------------------------------------------------

# Training samples from the model's own distribution, but servers narrow it unless they are told not to. llama.cpp keeps
# the top 40 tokens, and vLLM follows the checkpoint's settings. The two spell the repetition penalty differently.
WHOLE_DISTRIBUTION = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}


class Server:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        # The client tries again by itself, with pauses, when the server is busy or the connection drops.
        patience = openai.Timeout(3600, connect=10)  # A server on a CPU may need more than the usual ten minutes.
        key = os.environ.get("OPENAI_API_KEY") or "none"
        self.client = openai.OpenAI(base_url=flags.url, api_key=key, timeout=patience)
        self.model = flags.model or self.only_model()
        # Servers refuse different things: llama.cpp more answers than it has slots, and hosted ones the settings
        # that OpenAI's API lacks. These are the ways to ask, best first, as (most answers a request, extra settings).
        self.ways = [(n, extra) for extra in (WHOLE_DISTRIBUTION, {}) for n in (flags.group, 1)]

    def only_model(self) -> str:
        names = [model.id for model in self.client.models.list()]
        if len(names) != 1:
            fail(f"the server has {len(names)} models, so name one with --model: {names[:10]!a}")
        return names[0]

    def sample(self, item: Item, wanted: int) -> list[Record]:
        """At least one answer, and at most `wanted`. Ollama gives one, however many are asked for."""
        ways = self.ways
        for i, (most, extra) in enumerate(ways):
            try:
                answers = self.ask(item.prompt, min(wanted, most), extra)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                refusal = error
                continue
            if i:
                self.ways = ways[i:]  # The ways that were refused are not tried again.
            return answers[:wanted]
        raise ValueError(f"the server refused the prompt at {item.place} ({refusal}). {GOES_ON}")

    def ask(self, prompt: str | list[Record], n: int, extra: Record) -> list[Record]:
        settings: Record = dict(model=self.model, n=n, max_tokens=self.flags.max_new_tokens, temperature=1, top_p=1)
        if isinstance(prompt, str) and self.flags.form == "raw":
            reply: Any = self.client.completions.create(prompt=prompt, extra_body=extra, **settings)
        else:
            messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            reply = self.client.chat.completions.create(messages=messages, extra_body=extra, **settings)
        if not getattr(reply, "choices", None):
            raise ValueError(f"the server's reply holds no answer; check that --url is its API: {str(reply)[:200]!a}")
        answers = []
        for choice in reply.choices:
            message = getattr(choice, "message", None)
            text = (message.content or message.refusal) if message else choice.text
            answers.append({"text": text or "", "cut_off": choice.finish_reason == "length", "narrowed": not extra})
        return answers


class SampleFile:
    """The answers so far, each saved before it is graded, so that a reward function that crashes loses none."""

    def __init__(self, path: Path, server: Server) -> None:
        self.server, self.lock = server, threading.Lock()
        self.saved: dict[str, list[Record]] = defaultdict(list)
        self.file = path.open("a+b")
        self.file.seek(0)
        for number, line in enumerate(self.file.readlines(), start=1):
            if not line.endswith(b"\n") and b'{"key": '.startswith(line[:8]):  # A job that was killed left half a line.
                self.file.truncate(path.stat().st_size - len(line))
                break
            try:
                sample = json.loads(line)
                self.saved[sample["key"]].append(sample)
            except (ValueError, KeyError, TypeError):
                fail(f"{path}, line {number}, was not written by an audit; choose another --out")

    def group(self, item: Item) -> list[Record]:
        """The item's answers: those that are saved, and as many new ones as are missing."""
        flags = self.server.flags
        # A sample is used again only for the same prompt, model and settings.
        asked = [item.prompt, item.repeat, self.server.model, flags.max_new_tokens, flags.form == "raw"]
        key = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
        samples = self.saved[key][: flags.group]
        while len(samples) < flags.group:
            new = self.server.sample(item, wanted=flags.group - len(samples))
            with self.lock:
                self.file.writelines(json.dumps({"key": key} | sample).encode() + b"\n" for sample in new)
                self.file.flush()
            samples += new
        return samples


# ---- 3. Grading ------------------------------------------------------------------------------------------------------


class Grader:
    """One reward function, given as FILE:FUNCTION or FILE:FUNCTION=WEIGHT."""

    def __init__(self, given: str, loop: asyncio.Runner) -> None:
        self.given, self.loop = given, loop
        file, _, function = given.rpartition(":")
        name, _, weight = function.partition("=")
        spec = importlib.util.spec_from_file_location(f"reward_{Path(file).stem}", file)
        if not (spec and spec.loader and Path(file).is_file()):
            fail(f"--reward {given} must name a Python file that exists and a function in it, as in my.py:grade")
        sys.path.insert(0, str(Path(file).resolve().parent))  # The file may import its neighbours.
        try:
            if spec.name not in sys.modules or sys.modules[spec.name].__file__ != spec.origin:
                sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[spec.name])
            self.function: Callable = getattr(sys.modules[spec.name], name)
            self.weight = float(weight or 1)
        except Exception as error:
            fail(f"--reward {given} cannot be loaded: {explain(error)}")

    def rewards(self, item: Item, samples: list[Record], log_extra: Callable) -> list[float]:
        """A reward for each answer. NaN stands for None, with which a function passes over an answer."""
        n, completions = len(samples), [sample["text"] for sample in samples]
        if not isinstance(item.prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        arguments = {name: [value] * n for name, value in item.columns.items()}
        arguments |= {"prompts": [item.prompt] * n, "completions": completions}
        arguments["completion_ids"] = [None] * n  # TRL passes each answer's tokens, which a server does not return.
        arguments["cut_off"] = [sample["cut_off"] for sample in samples]
        trainer = {"trainer_state": SimpleNamespace(global_step=0, epoch=0.0), "log_metric": lambda name, value: None}
        try:
            result = self.function(**copy.deepcopy(arguments), **trainer, log_extra=log_extra)
            if inspect.iscoroutine(result):
                result = self.loop.run(result)
            rewards = [math.nan if reward is None else self.weight * float(reward) for reward in result]
        except Exception as error:
            form = "text (for messages, pass --form messages)" if isinstance(item.prompt, str) else "lists of messages"
            given = f"It was given the columns {list(item.columns)!a}, no token ids, and completions as {form}"
            fail(f"{self.given} failed on {item.place}: {explain(error)}. {given}. The samples are saved.")
        if len(rewards) != n:
            fail(f"{self.given} returned {len(rewards)} rewards for {n} answers. The samples are saved.")
        return rewards


def explain(error: Exception) -> str:
    """An error in the user's code, and the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_theirs = frame.filename != __file__ and not frame.filename.startswith("<")
    return f"{type(error).__name__}: {error}" + (f" ({frame.filename}, line {frame.lineno})" if is_theirs else "")


def grade(item: Item, samples: list[Record], graders: list[Grader]) -> list[Record]:
    """A record for each answer, with the sum of its rewards and whatever the functions passed to log_extra."""
    extras: dict[str, list] = {}
    each = [grader.rewards(item, samples, log_extra=extras.__setitem__) for grader in graders]
    records = []
    for i, sample in enumerate(samples):
        terms = [rewards[i] for rewards in each if not math.isnan(rewards[i])]
        record = {name: values[i] for name, values in extras.items() if i < len(values)}
        record |= {"prompt": item.prompt, "completion": sample["text"], "cut_off": sample["cut_off"]}
        records.append(record | {"reward": sum(terms) if terms else None})
    return records


# ---- 4. The audit ----------------------------------------------------------------------------------------------------


def named_columns(item: Item, diagnosis: argparse.Namespace) -> Record:
    """The columns that diagnose.py's flags name. The others stay out, or it would take a "step" for training's."""
    tests = [diagnosis.at_stake, diagnosis.passed, diagnosis.masked, *diagnosis.bluff_column]
    names = [find_column(item.columns, [test.partition("=")[0]]) for test in tests if test]
    return {name: item.columns[name] for name in names if name}


def sample_and_grade(flags: argparse.Namespace, diagnosis: argparse.Namespace, loop: asyncio.Runner) -> None:
    items = read_prompts(flags)
    graders = [Grader(given, loop) for given in flags.reward]
    server = Server(flags)
    flags.out.mkdir(parents=True, exist_ok=True)
    if diagnosis.path.exists() and not (flags.out / "samples.jsonl").exists():
        fail(f"{diagnosis.path} was not written by an audit, and would be replaced; choose another --out")
    saved = SampleFile(flags.out / "samples.jsonl", server)
    if saved.saved:
        warn(f"Using the samples in {flags.out} again. If the server has new weights under one name, change --out.")

    # Other threads wait for the server. The grading stays on this one, since some graders time out with signals.
    pool, cut_off, narrowed = ThreadPoolExecutor(flags.workers), 0, 0
    try:
        with diagnosis.path.open("w", encoding="utf-8") as file, tqdm(total=len(items), unit="prompt") as progress:
            for number, (item, samples) in enumerate(zip(items, pool.map(saved.group, items), strict=True)):
                for record in grade(item, samples, graders):
                    line = named_columns(item, diagnosis) | record | {"item": number}
                    print(json.dumps(line, default=str), file=file, flush=True)
                cut_off += sum(sample["cut_off"] for sample in samples)
                narrowed += sum(sample["narrowed"] for sample in samples)
                progress.update()
    finally:
        pool.shutdown(cancel_futures=True)  # This waits for the requests under way, so their answers are saved too.
        saved.file.close()
    if cut_off:
        warn(f"{cut_off:,} answers were cut off at {flags.max_new_tokens} tokens; see --max-new-tokens.")
    if narrowed:
        warn("The server refused top_k and min_p, so its own defaults may have narrowed the samples.")


def main(argv: list[str] | None = None) -> None:
    flags, diagnosis = parse_flags(argv)
    try:
        with contextlib.closing(asyncio.Runner()) as loop:  # One loop serves every call, as in TRL.
            sample_and_grade(flags, diagnosis, loop)
    except (openai.OpenAIError, OSError, ValueError) as error:
        if isinstance(error, openai.APIConnectionError):
            cause = f"the server at --url does not answer ({error.__cause__ or error}). {GOES_ON}"
        elif isinstance(error, openai.APIStatusError):
            cause = f"the server refused ({error}). Check --url, --model and OPENAI_API_KEY. {GOES_ON}"
        else:
            cause = str(error)
        key = os.environ.get("OPENAI_API_KEY")
        fail(cause.replace(key, "[the key]") if key else cause)  # Some servers quote the key in their refusal.
    diagnose.main(diagnosis)


def interrupted(*_: object) -> None:
    print(f"\nInterrupted. {GOES_ON}", file=sys.stderr, flush=True)
    os._exit(130)  # An ordinary exit would wait for the requests under way.


if __name__ == "__main__":
    signal.signal(signal.SIGINT, interrupted)
    main()
