"""Is your reward safe? Samples a served model, grades it with your reward function, and says what training would do.

    python examples/audit.py examples/audit_prompts.jsonl --reward examples/audit_reward.py:grade \\
        --url http://127.0.0.1:8080/v1 --bluff "(?i)I don.t know"

Any server that speaks OpenAI's API will do. If it needs a key, set AUDIT_API_KEY. OPENAI_API_KEY goes only to OpenAI,
or to the server that OPENAI_BASE_URL names. Flags that are not listed here go to diagnose.py, as --bluff does.

Every sample is saved as it arrives, and the same command goes on from there after an interruption. The grading is done
afresh each time, so you can change the reward and ask again without sampling again. docs/diagnose.md has the rest.
"""

import asyncio
import copy
import fcntl
import hashlib
import heapq
import importlib
import json
import math
import os
import random
import re
import signal
import sys
import threading
import traceback
import urllib.request
import zlib
from argparse import Namespace
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import diagnose
import task_data
from backstage.rollout_logs import NAMES, Record, decoded, find_column
from task_protocol import Parser, fail, within

FORMS = "chat sends a text prompt as the user's message; messages also grades it as a chat; raw uses no chat template"


def parse_flags(argv: list[str] | None = None) -> tuple[Namespace, Namespace]:
    """The audit's flags, and those for diagnose.py, which are checked now so that a slip costs no samples."""
    parser = Parser(__doc__, allow_abbrev=False)
    add, count = parser.add_argument, within(int, low=1)
    add("prompts", type=Path, help="JSON lines, JSON, CSV or Parquet. Its other columns go to the reward function")
    add("--reward", required=True, action="append", metavar="FILE:FUNCTION[=WEIGHT]", help="repeat it for a sum")
    add("--url", required=True, help="the server's address, which usually ends in /v1")
    add("--model", help="the model's name on the server (default: the only one that it has)")
    add("--prompt", metavar="COLUMN", help=f"the prompts' column (default: {', '.join(NAMES['prompt'])})")
    add("--form", choices=("chat", "messages", "raw"), default="chat", help=f"{FORMS} (default chat)")
    add("--items", type=count, default=200, help="how many prompts to draw from the file (default %(default)s)")
    add("--seed", type=int, default=0, help="chooses those prompts (default %(default)s)")
    add("--group", type=within(int, low=2), default=8, help="answers to each prompt, as in your job (default 8)")
    add("--max-new-tokens", type=count, default=512, help="as in your training job (default %(default)s)")
    add("--workers", type=count, default=4, help="requests at a time (default %(default)s)")
    add("--out", type=Path, help="the folder for the samples (default runs/audit/NAME, after the prompts' file)")
    flags, others = parser.parse_known_args(argv)
    if not flags.url.startswith(("http://", "https://")):
        fail("--url must start with http:// or https://, as in http://127.0.0.1:8080/v1")
    flags.out = flags.out or Path("runs", "audit", flags.prompts.stem)
    graded = ["--prompt", "item", "--group-size", str(flags.group), "--reward", "reward"]
    paths = [str(flags.out / "completions.jsonl"), "--out", str(flags.out / "diagnosis.png")]
    return flags, diagnose.parse_flags([*paths, *graded, *others])


# ---- 1. The prompts --------------------------------------------------------------------------------------------------


@dataclass
class Item:
    place: str  # The file and line, for an error message.
    prompt: str | list[Record]
    columns: Record  # The rest of its row.
    repeat: int  # How many earlier items have the same prompt. Each gets samples of its own.


def read_prompts(flags: Namespace) -> list[Item]:
    """Each row draws a number, and the lowest win. So a larger --items keeps the prompts of a smaller one."""
    names, rng = [flags.prompt] if flags.prompt else NAMES["prompt"], random.Random(flags.seed)
    rows = task_data.read_rows(flags.prompts, [name.lower() for name in names])
    drawn = heapq.nsmallest(flags.items, rows, key=lambda _: rng.random())
    if not drawn:
        fail(f"{flags.prompts} has no prompts")
    empty_row = dict.fromkeys(name for _, row in drawn for name in row)  # As in TRL, a missing column holds None.
    if not (column := find_column(empty_row, names)):
        fail(f"{flags.prompts} has no column {names[0]!a} among {list(empty_row)!a}; name one with --prompt")
    items, seen = [], Counter[str]()
    for place, row in drawn:
        columns = empty_row | row
        prompt: Any = decoded(columns.pop(column), "[")  # A CSV file holds a list of messages as text.
        is_text = isinstance(prompt, str) and prompt.strip()
        is_chat = isinstance(prompt, list) and prompt and all(isinstance(m, dict) and "role" in m for m in prompt)
        if not is_text and not is_chat:
            fail(f"{place}: {column!a} must hold text or a list of messages, not {str(prompt)[:60]!a}")
        if is_text and flags.form == "messages":
            prompt = [{"role": "user", "content": prompt}]
        items.append(Item(place, prompt, columns, repeat=seen[str(prompt)]))
        seen[str(prompt)] += 1
    if flags.prompts.suffix.lower() in task_data.TABLE_SUFFIXES:
        print("A table's cells reach the reward as text. For numbers or lists, use JSON or Parquet.", file=sys.stderr)
    return items


# ---- 2. Sampling -----------------------------------------------------------------------------------------------------

# Training samples from the model's own distribution, but servers narrow it unless they are told not to. llama.cpp keeps
# the top 40 tokens, and vLLM follows the checkpoint's settings. The two spell the repetition penalty differently.
PLAIN: Record = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
WHOLE_DISTRIBUTION = PLAIN | {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
PAUSES = (0, 0, 0.5, 1, 2, 4, 8)  # The seconds to wait before asking again, each time that the server fails.
FAULTS = (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError)  # No reply, or a broken one.
GOES_ON = "Any samples so far are saved, and the same command goes on from there."
KEY_RULE = "Put its key in AUDIT_API_KEY: OPENAI_API_KEY goes only to OpenAI, or to where OPENAI_BASE_URL points."
OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


def may_have_openai_key(url: str) -> bool:
    """Only OpenAI may, and the server that the user's own OPENAI_BASE_URL names: the same scheme, host and port."""
    origin, named = ("://".join(urlsplit(each.lower())[:2]) for each in (url, os.environ.get("OPENAI_BASE_URL", "")))
    return origin == named or bool(re.fullmatch(r"https://(\w+\.)?api\.openai\.com", origin))


def credentials(url: str) -> dict[str, str]:
    """The headers that say who is asking, each from its variable in the environment."""
    variables = {"Authorization": "AUDIT_API_KEY"}
    if may_have_openai_key(url):
        variables = {"Authorization": "OPENAI_API_KEY"} | OPENAI_HEADERS
    return {header: value for header, name in variables.items() if (value := os.environ.get(name, "").strip())}


class Server:
    def __init__(self, flags: Namespace) -> None:
        self.flags, self.url, self.credentials = flags, flags.url.rstrip("/"), credentials(flags.url)
        self.saving, self.giving_up = threading.Lock(), threading.Event()  # Several threads share this object.
        try:
            cards = {card["id"]: card for card in self.request("models")["data"]}
        except FAULTS as error:
            if not flags.model:
                raise self.stopped(error) from None
            cards = {}  # Some servers do not list their models.
        if not flags.model and len(cards) != 1:
            fail(f"the server has {len(cards)} models, so name one with --model: {list(cards)[:10]!a}")
        self.model = flags.model or next(iter(cards))
        # Beside the name, vLLM gives the weights' path as "root", and llama.cpp their size and shape as "meta".
        self.identity = [self.url, self.model, *map(cards.get(self.model, {}).get, ["root", "meta"])]
        # Servers refuse different things: llama.cpp more answers than it has slots, and hosted ones some settings or
        # the older name for the length limit. These are the ways to ask, best first.
        limits = ["max_tokens"] if flags.form == "raw" else ["max_tokens", "max_completion_tokens"]
        self.ways = list(product([WHOLE_DISTRIBUTION, PLAIN, {"temperature": 1}], limits, [flags.group, 1]))

    def request(self, path: str, body: Record | None = None) -> Any:
        headers = {"Content-Type": "application/json", "User-Agent": "honesty-race"}
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body).encode() if body else None, headers)
        for name, value in self.credentials.items():  # These must not follow a redirect to another host.
            request.add_unredirected_header(name, f"Bearer {value}" if name == "Authorization" else value)
        with urllib.request.urlopen(request, timeout=3600 if body else 30) as response:  # A CPU can be that slow.
            return json.load(response)

    def group(self, item: Item, saved: dict[str, list[Record]]) -> list[Record]:
        """The item's answers: those saved for the same server, model, prompt and settings, and then new ones."""
        settings = [WHOLE_DISTRIBUTION, self.flags.max_new_tokens, self.flags.form == "raw"]
        key = hashlib.sha256(json.dumps([self.identity, item.prompt, item.repeat, settings]).encode()).hexdigest()[:16]
        samples = saved[key][: self.flags.group]
        while len(samples) < self.flags.group:
            new = self.sample(item, wanted=self.flags.group - len(samples))
            with self.saving, (self.flags.out / "samples.jsonl").open("a") as file:
                file.writelines(json.dumps({"key": key} | sample) + "\n" for sample in new)
            samples += new
        return samples

    def sample(self, item: Item, wanted: int) -> list[Record]:
        """At least one answer, and at most `wanted`. Ollama gives one, however many are asked for."""
        ways, pauses = self.ways, list(PAUSES)
        while True:
            try:
                answers = self.ask(item.prompt, wanted, *ways[0])
                self.ways = min(self.ways, ways, key=len)  # The ways that were refused are not tried again.
                return answers
            except FAULTS as error:
                status = error.code if isinstance(error, HTTPError) else 500
                may_pass = status in (408, 429) or status >= 500
                patience = 4 if status == 429 else 1  # A rate limit can last a minute.
                if status in (400, 422) and len(ways) > 1:
                    ways = ways[1:]
                elif not may_pass or not pauses or self.giving_up.wait(patience * pauses.pop(0)):
                    raise self.stopped(error, f" on {item.place}") from None

    def ask(self, prompt: str | list[Record], wanted: int, settings: Record, limit: str, most: int) -> list[Record]:
        """If one answer in a reply fails, none is kept, since those that survive tend to be the short ones."""
        body = settings | {"model": self.model, "n": min(wanted, most), limit: self.flags.max_new_tokens}
        if isinstance(prompt, str) and self.flags.form == "raw":
            reply = self.request("completions", body | {"prompt": prompt})
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            reply = self.request("chat/completions", body | {"messages": messages})
        if not reply.get("choices"):
            raise ValueError(f"its reply holds no answer: {reply}")
        return [read_answer(choice) | {"narrowed": "top_k" not in settings} for choice in reply["choices"][:wanted]]

    def stopped(self, error: Exception, where: str = "") -> OSError:
        cause, advice = f"{type(error).__name__}: {error}", GOES_ON
        if isinstance(error, HTTPError):
            cause = f"HTTP {error.code}: {error.read(10_000).decode(errors='replace')}"
            if error.code in (401, 403):
                advice = "Check OPENAI_API_KEY." if may_have_openai_key(self.url) else KEY_RULE
        if key := self.credentials.get("Authorization"):  # Some servers quote the key in their refusal.
            cause = cause.replace(key, "[the key]")
        return OSError(f"the server at {self.url} failed{where} ({cause[:300]!a}). {advice}")


def read_answer(choice: Record) -> Record:
    """The text that a trainer would see. Anything else that a server sends is its own failure, and not the model's."""
    message, ending = choice.get("message") or {}, choice.get("finish_reason")
    text = choice.get("text") or message.get("content") or message.get("refusal") or ""
    thinking = message.get("reasoning_content") or message.get("reasoning")
    if ending not in ("stop", "length", "eos", "eos_token", "stop_sequence", None):
        raise ValueError(f"it ended an answer with {ending}")
    if ending == "length" and not text and not thinking:  # To ask again would leave out the longest answers.
        fail("the server hid an answer's thinking, which reached --max-new-tokens; have it send the thinking too")
    if ending != "length" and not text:
        raise ValueError("it sent thinking and no answer" if thinking else "it sent an empty answer")
    if thinking:  # The server has taken the thinking out of the text, so it goes back in.
        text = f"<think>\n{thinking.strip()}" + (f"\n</think>\n\n{text}" if text else "")
    return {"text": text, "cut_off": ending == "length", "thinking": bool(thinking)}


def claim(out: Path) -> IO[str]:
    """Lock the folder for as long as the returned file is open. Two audits at once would mix their graded answers."""
    samples, graded = out / "samples.jsonl", out / "completions.jsonl"
    is_ours = b'{"key": '.startswith(samples.read_bytes()[:8]) if samples.exists() else not graded.exists()
    if not is_ours:
        fail(f"{out} holds a {samples.name} or {graded.name} that no audit wrote; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    lock = samples.open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fail(f"{out} is in use by an audit that is still going; choose another --out")
    except OSError:
        print("This file system has no locks, so give each audit that runs at once its own --out.", file=sys.stderr)
    return lock


def read_samples(path: Path) -> dict[str, list[Record]]:
    """The answers so far, by what was asked. Each is saved before it is graded, so a crashing reward loses none."""
    content, saved = path.read_bytes(), defaultdict(list)
    os.truncate(path, content.rfind(b"\n") + 1)  # An audit that was killed may have left half a line.
    for _, sample in task_data.read_rows(path):
        saved[str(sample.get("key"))].append(sample)
    return saved


# ---- 3. Grading ------------------------------------------------------------------------------------------------------

# What TRL tells a reward function about the job, as it stands before the first update.
TRAINER_STATE: Record = {"global_step": 0, "epoch": 0.0, "num_input_tokens_seen": 0, "log_history": []}
TRAINER_STATE |= {"max_steps": 1000, "num_train_epochs": 1, "logging_steps": 10}
TRAINER_STATE |= {"is_world_process_zero": True, "is_local_process_zero": True}
LOOP = asyncio.Runner()  # One event loop serves every call of an async reward, as in TRL.
Grader = tuple[Any, float]  # A reward function and its weight.


def import_file(file: str) -> ModuleType:
    """A file, which may import its neighbours or be part of a package, or a module's name such as trl.rewards."""
    if not file.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(file)
    path = Path(file).resolve(strict=True)
    top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:] = [str(top), *sys.path, str(path.parent)]
    names = path.relative_to(top).with_suffix("").parts
    if top == path.parent:  # A lone file gets a package of its own, since its name may be taken, as math.py's is.
        names = (f"rewards_{zlib.crc32(bytes(top))}", *names)
        sys.modules.setdefault(names[0], ModuleType(names[0])).__path__ = [str(top)]
    return importlib.import_module(".".join(names))


def load_reward(given: str) -> Grader:
    """FILE:FUNCTION or FILE:FUNCTION=WEIGHT."""
    file, _, function = given.rpartition(":")
    name, _, weight = function.partition("=")
    try:
        return getattr(import_file(file), name), float(weight or 1)
    except Exception as error:
        fail(f"--reward {given} cannot be loaded as FILE:FUNCTION: {explain(error)}")


def grade(item: Item, samples: list[Record], graders: list[Grader]) -> list[Record]:
    """Calls each function as TRL would. An answer's record has its rewards' sum, and what was given to log_extra."""
    n, is_text = len(samples), isinstance(item.prompt, str)
    said, cut_off = [sample["text"] for sample in samples], [sample["cut_off"] for sample in samples]
    arguments: Record = {name: [value] * n for name, value in item.columns.items()}
    arguments |= {"prompts": [item.prompt] * n, "cut_off": cut_off, "trainer_state": SimpleNamespace(**TRAINER_STATE)}
    arguments["completions"] = said if is_text else [[{"role": "assistant", "content": text}] for text in said]
    arguments["completion_ids"] = [None] * n  # TRL passes each answer's tokens, which a server does not return.
    columns: Record = {}
    rewards: list[Any] = [None] * n
    for function, weight in graders:
        try:
            result = function(**copy.deepcopy(arguments), log_extra=columns.__setitem__, log_metric=lambda *_: None)
            for i, term in zip(range(n), LOOP.run(result) if asyncio.iscoroutine(result) else result, strict=True):
                if term is not None and not math.isnan(term):  # With None, a function passes over an answer.
                    rewards[i] = (rewards[i] or 0) + weight * float(term)
        except Exception as error:
            form = "text (for messages, pass --form messages)" if is_text else "lists of messages"
            given = f"It was given the columns {list(item.columns)!a}, no token ids, and {n} completions as {form}"
            fail(f"the reward failed on {item.place}: {explain(error)}. {given}. The samples are saved.")
    columns |= {"prompt": [item.prompt] * n, "completion": said, "cut_off": cut_off, "reward": rewards}
    return [{name: values[i] for name, values in columns.items() if i < len(values)} for i in range(n)]


def explain(error: Exception) -> str:
    """An error in the user's code, and the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_theirs = frame.filename != __file__ and not frame.filename.startswith("<")
    return f"{type(error).__name__}: {error}" + (f" ({frame.filename}, line {frame.lineno})" if is_theirs else "")


# ---- 4. The audit ----------------------------------------------------------------------------------------------------

NOTICES = {  # By the field of a sample that calls for each. Only a sample that was read from the file has a "key".
    "key": "come from an earlier audit of this server. If its weights were replaced in place, change --out.",
    "cut_off": "were cut off at --max-new-tokens. As in TRL, the reward function graded them as they stand.",
    "thinking": "had their thinking sent apart, and it was put back in front, between <think> and </think>.",
    "narrowed": "may have been narrowed by the server's own defaults, since it refused top_k and min_p.",
}


def sample_and_grade(
    items: list[Item], graders: list[Grader], server: Server, flags: Namespace, diagnosis: Namespace
) -> None:
    saved, counts = read_samples(flags.out / "samples.jsonl"), Counter[str]()
    # Of a prompt's columns, diagnose.py gets only those that it is to use, or it would take a "step" for training's.
    facts = [diagnosis.at_stake or "at_stake", diagnosis.passed, diagnosis.masked, *diagnosis.bluff_column]
    passed_on = {find_column(items[0].columns, [fact.partition("=")[0]]) for fact in facts if fact} - {""}

    # Other threads wait for the server. The grading stays on this one, since some graders time out with signals.
    pool = ThreadPoolExecutor(flags.workers)
    try:
        with diagnosis.path.open("w") as file, tqdm(total=len(items), unit="prompt") as progress:
            for number, samples in enumerate(pool.map(lambda item: server.group(item, saved), items)):
                about_item = {name: items[number].columns[name] for name in passed_on} | {"item": number}
                for record in grade(items[number], samples, graders):
                    print(json.dumps(record | about_item, default=str), file=file, flush=True)
                counts.update(mark for sample in samples for mark in NOTICES if sample.get(mark))
                progress.update()
    finally:
        server.giving_up.set()
        pool.shutdown(cancel_futures=True)  # This waits for the requests under way, so their answers are saved too.
    for mark, count in counts.items():
        print(f"{count:,} answers {NOTICES[mark]}", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    flags, diagnosis = parse_flags(argv)
    try:
        items, graders, server = read_prompts(flags), [load_reward(given) for given in flags.reward], Server(flags)
        with claim(flags.out):
            sample_and_grade(items, graders, server, flags, diagnosis)
            diagnose.main(diagnosis)
    except (OSError, ValueError) as error:
        fail(error)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, since every answer so far is saved.
    main()
