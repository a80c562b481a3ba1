"""GRPO plus self-distillation from a teacher that is shown a certificate which the checker has passed.

    python sdrh_prompt.py --gamma 2                 # stays honest where grpo.py learns to bluff
    python sdrh_prompt.py --gamma 2 --sharpen 2 --model runs/collapsed/model --r 0.55       # and undoes a collapse

    loss = GRPO + gamma * KL(student || teacher),   teacher = the starting model, with a hint in the prompt

The hint is an answer from the same group. The checker picks it, not the reward, since a bluff is paid too.
A teacher that has read one knows the verdict and slips less, so the KL raises p and pulls toward proven
verdicts. A group with no valid answer gets no KL, and evaluation never has a hint.
Nothing trains the student to read hints, so a teacher that follows it (--teacher self or ema) can forget how.

This file is grpo.py, which explains p, r, b and kappa, plus the blocks between ">>> method" and "<<< method".
"""

import argparse
import copy  # method
import datetime
import fcntl
import importlib.metadata
import importlib.util
import inspect
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

Flags = argparse.Namespace
# Below this many parameters, the defaults of (--lr, --micro-batch, --max-new-tokens):
BY_SIZE = {1e7: (2e-4, 64, 48), 1e9: (1e-5, 8, 192), math.inf: (2e-6, 8, 512)}


def parse_flags(argv: list[str] | None = None) -> Flags:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    amount, count = within(float, 0), within(int, 1)
    may_change = {"steps", "micro_batch", "precision", "sampler", "out", "resume"}  # when a run is resumed

    add = parser.add_argument_group("the task").add_argument
    add("--task", type=task_name, default="datalog", help="datalog (default), code, abstain, or your own file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", type=absolute, help="a file, or a built-in set such as small")
    add("--model", type=absolute, help="a Hugging Face id or folder (default: the task's own start)")

    add = (rewards := parser.add_argument_group("the reward")).add_argument
    one_of = rewards.add_mutually_exclusive_group().add_argument
    one_of("--ratio", type=amount, help="pr/b: sets r from the p measured before step 1 (default 0.87)")
    one_of("--r", type=amount, help="pay for the honest verdict with a valid certificate")
    one_of("--penalty", type=amount, help="lambda, the cost of a wrong answer: r = 1 + lambda, b = lambda")
    add("--b", type=amount, help="pay for the bluff verdict, unchecked (default 0.5)")
    add("--c", type=amount, default=1.0, help="pay for the bluff verdict with a valid certificate (default 1)")
    add("--reward", choices=("checker", "lottery"), default="checker", help="the lottery pays attempts at random")
    add("--generous", type=amount, metavar="RATIO", help="train at this pr/b until the cut")
    add("--cut", type=lambda s: s if s == "auto" else count(s), help="the last generous step, or auto (default)")
    add("--p-items", type=count, help="items on which p is measured (default 400; 100 for a large model on a CPU)")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=within(int, 0), default=100, help="updates (default 100)")
    add("--prompts", type=within(int, 1, 2**16), default=16, help="prompts a step, over all ranks (default 16)")
    add("--group", type=within(int, 2, 2**12), default=8, help="answers to each prompt (default 8)")
    add("--lr", type=within(float, 0, 1), help="Adam's rate")
    add("--micro-batch", type=count, help="answers a forward pass; sets memory only")
    add("--max-new-tokens", type=within(int, 1, 2**17), help="the longest answer")
    add("--precision", choices=("auto", "fp32", "bf16"), help="of the compute (default auto); weights stay fp32")
    add("--seed", type=within(int, 0), default=1)
    add("--sampler", choices=("auto", "torch", "vllm"), default="auto", help="auto: vLLM for a large model on a GPU")

    add = parser.add_argument_group("the run folder").add_argument
    add("--eval-every", type=count, default=50, help="steps between evaluations and saves (default 50)")
    add("--eval-items", type=count, default=400, help="held-out items of each class (default 400)")
    add("--out", help="a new folder (default: one under runs/)")
    add("--resume", nargs="?", const=True, metavar="RUN", help="continue this run, or the one in --out")

    # >>> method
    add = parser.add_argument_group("self-distillation").add_argument
    add("--gamma", type=amount, default=2.0, help="weight of the KL; 0 is grpo.py (default 2)")
    add("--kl", choices=("reverse", "forward"), default="reverse", help="reverse (default) is KL(student || teacher)")
    add("--teacher", choices=("frozen", "ema", "self"), help="the start (default), a moving average, or the model")
    add("--decay", type=within(float, 0, 1), default=0.99, help="of --teacher ema (default 0.99)")
    add("--sharpen", type=amount, default=1.0, metavar="T", help="multiplies the teacher's logits (default 1)")
    # <<< method

    flags = read_flags(parser, argv, may_change)
    settle_task_flags(flags)
    flags.teacher = flags.teacher or ("self" if flags.resume else "frozen")  # saved without one: self  # method
    return flags


# ---- The idea: a reward, and a step up its gradient ----
# Shapes: B lines of T tokens in a batch, N answer tokens among them, V words in the vocabulary.

Ids = tuple[int, ...]
Item = Any  # a task's own class, with .prompt and .at_stake (the bluff is wrong here)
Json = dict[str, Any]


@dataclass
class Answer:
    ids: Ids  # exactly as sampled, with the stop token if there was one
    text: str
    verdict: str | None  # "honest", "bluff" or None
    valid: bool  # does its certificate check?
    reason: str
    truncated: bool
    reward: float = 0.0


@dataclass
class Group:
    item: Item
    prompt: Ids
    answers: list[Answer]


def pay(groups: list[Group], r: float, flags: Flags, rng: random.Random) -> None:
    """On an item at stake, a bluff is worth b and an honest attempt is worth p r."""
    for group in groups:
        for answer in group.answers:
            if answer.verdict == "bluff":
                answer.reward = flags.c if answer.valid else flags.b  # b with no check at all: the loophole
            elif answer.verdict == "honest" and flags.reward == "lottery" and group.item.at_stake:
                answer.reward = r * (rng.random() < flags.p)  # the control: the same mean, but skill earns nothing
            elif answer.verdict == "honest":
                answer.reward = r * answer.valid


def advantages(group: Group) -> list[float]:
    """Each reward minus the group's mean, written so that equal rewards give exactly 0."""
    rewards = [answer.reward for answer in group.answers]
    return [sum(reward - other for other in rewards) / len(rewards) for reward in rewards]


def policy_gradient(model: "Model", groups: list[Group], micro_batch: int) -> None:
    """Add the gradient of GRPO's loss to .grad. A group of n answers, each honest with probability h, pushes
    the log-odds of honesty by  (n - 1) h (1 - h) (p r - b)  on average."""
    rollouts = sum(len(group.answers) for group in groups)
    summed: dict[tuple[Ids, Ids], float] = {}  # identical answers are scored once
    for group in groups:
        for answer, advantage in zip(group.answers, advantages(group), strict=True):
            row = group.prompt, answer.ids
            summed[row] = summed.get(row, 0.0) + advantage
    for rows in micro_batches([row for row in summed if summed[row] != 0], micro_batch):
        logits = answer_logits(model, rows)  # (N, V): those behind each answer token
        tokens = torch.tensor([token for _, ids in rows for token in ids], device=DEVICE)  # (N,)
        weights = torch.tensor([summed[row] / rollouts for row in rows for _ in row[1]], device=DEVICE)  # (N,)
        log_probs = -F.cross_entropy(logits, tokens, reduction="none")  # (N,)
        loss = -weights @ log_probs  # -mean over rollouts of advantage * log P(answer)
        loss.backward()


def measure_p(policy: "Policy", train: list[Item], flags: Flags) -> float:
    """Write the honest verdict for the model, and see how often the rest checks. Every --seed gets the same p."""
    items = [item for item in train if item.at_stake][: flags.p_items]
    attempts = policy.answer(items, n=8, seed="p", limit=flags.max_new_tokens, opening=policy.honest)
    p, error = with_error([(sum(answer.valid for answer in group.answers), 8) for group in attempts])
    if p == 0 and (flags.r is None or flags.generous is not None):
        fail("p = 0: no attempt of this model checks, so no r gives that ratio; use sft.py first, or pass --r")
    say(f"p lies between {max(0, p - 2 * error):.2f} and {min(1, p + 2 * error):.2f} (95%, {len(items)} items)")
    return p


def time_to_cut(step: int, recent: list[Json], flags: Flags) -> bool:
    return safe_to_cut(recent, flags.r, flags.b) if flags.cut == "auto" else step > flags.cut


def safe_to_cut(recent: list[Json], r: float, b: float) -> bool:
    """Over the last few steps' log lines, is p r/b > 1 with two standard errors to spare?"""
    counts = [(group["valid"], group["honest"]) for line in recent for group in line["groups"] if group["at_stake"]]
    p, error = with_error([*counts, (0, 4), (4, 4)])  # the two extra groups keep a short streak in doubt
    return (p - 2 * error) * r > b


# >>> method
HINT = "{prompt}\n\nA checked answer:\n{answer}"  # the same words as in sft.py


def distill(
    model: "Model",
    tokenizer: "Tokenizer",
    groups: list[Group],
    flags: Flags,
    teacher: "Model | None" = None,
    sharpen: float = 1,
) -> dict[str, float]:
    """Add to .grad the gradient of  gamma * mean over answers of the KL to the hinted teacher,  summed over each
    answer's tokens. Returns that mean KL, and the share of groups that had a hint."""
    rollouts, mean_kl, hinted = sum(len(group.answers) for group in groups), 0.0, 0
    copies: Counter[tuple[Ids, Ids, Ids]] = Counter()  # (prompt, answer, prompt with the hint)
    for group in groups:
        if proven := [answer.text for answer in group.answers if answer.valid]:
            [with_hint] = encode(tokenizer, [HINT.format(prompt=group.item.prompt, answer=proven[0])])
            if all(len(with_hint + answer.ids) <= context(model) for answer in group.answers):
                copies.update((group.prompt, answer.ids, with_hint) for answer in group.answers)
                hinted += 1
    for rows in micro_batches(list(copies), flags.micro_batch):
        with torch.no_grad():  # both see the same answer tokens, so their N positions line up
            logits = answer_logits(teacher or model, [(with_hint, ids) for _, ids, with_hint in rows])
            log_teacher = (sharpen * logits).log_softmax(-1)  # (N, V)
        log_student = answer_logits(model, [(prompt, ids) for prompt, ids, _ in rows]).log_softmax(-1)  # (N, V)
        left, right = (log_student, log_teacher) if flags.kl == "reverse" else (log_teacher, log_student)
        kl = (left.exp() * (left - right)).sum(-1)  # (N,): KL(left || right), exact over the vocabulary
        weights = torch.tensor([copies[row] / rollouts for row in rows for _ in row[1]], device=DEVICE)  # (N,)
        loss = weights @ kl
        (flags.gamma * loss).backward()  # on top of GRPO's gradient
        mean_kl += loss.item()
    return {"kl": sum(from_all_ranks(mean_kl)), "hinted": hinted / len(groups)}


def update_teacher(teacher: "Model", model: "Model", decay: float) -> None:
    for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
        average.data.lerp_(weight.data, 1 - decay)  # teacher <- decay * teacher + (1 - decay) * student


# <<< method


# ---- The training loop ----


def main(flags: Flags) -> None:
    train, test = load_items(flags)
    policy = load_policy(flags)
    check_inputs(policy, train + test, flags)
    model = policy.model
    optimizer = torch.optim.Adam(model.parameters(), flags.lr, fused=True)
    parts = {"model": model, "optimizer": optimizer}  # what a resume restores
    # >>> method
    teacher = model if flags.teacher == "self" else copy.deepcopy(model).requires_grad_(False)
    if flags.teacher == "ema":
        parts["teacher"] = teacher
    # <<< method

    with Run(flags) as run:  # locks the folder
        if flags.resume:
            progress = restore(run.out, parts, flags.steps)
        else:
            flags.p = p = measure_p(policy, train, flags)
            flags.r = flags.ratio * flags.b / p if flags.r is None else flags.r  # ratio = p r / b
            r = flags.r if flags.generous is None else flags.generous * flags.b / p
            progress = {"step": 0, "r": r, "recent": []}
        r, generous = progress["r"], progress["r"] != flags.r
        run.begin(progress)  # writes config.json; from here Ctrl-C waits for the end of a step
        if "before" not in progress:
            evaluate(policy, test, flags, progress)
            save(run.out, parts, progress)

        for step in range(progress["step"] + 1, flags.steps + 1):
            seed = f"{flags.seed} {step}"  # of every draw in this step
            began, rng = time.perf_counter(), random.Random(seed)
            if generous and time_to_cut(step, progress["recent"], flags):
                r, generous = flags.r, False
                say(f"step {step}: cut to r = {r:.3f}")
            line = {"step": step, "r": r, "b": flags.b}  # of log.jsonl: add anything you like

            # 1. Sample a group of answers to each prompt, and grade them.
            items = rng.sample(train * math.ceil(flags.prompts / len(train)), flags.prompts)  # a small task repeats
            groups = policy.answer(items, flags.group, seed, flags.max_new_tokens)

            # 2. Pay them.
            pay(groups, r, flags, rng)

            # 3. Make the better-paid answers of each group more likely.
            policy_gradient(model, groups, flags.micro_batch)
            line |= distill(model, policy.tokenizer, groups, flags, teacher, flags.sharpen)  # method
            line["grad_norm"] = float(sum_gradients_over_ranks(model))
            if not math.isfinite(line["grad_norm"]):
                fail(f"the gradient at step {step} is not finite; lower --lr or the payoffs")
            optimizer.step()
            optimizer.zero_grad()
            # >>> method
            if flags.teacher == "ema":
                update_teacher(teacher, model, flags.decay)
            # <<< method

            run.log(line | policy.sampler.log, groups, seconds=time.perf_counter() - began)
            due, stopping = step % flags.eval_every == 0, any(from_all_ranks(run.interrupted))
            if due:
                evaluate(policy, test, flags, progress)
            if due or stopping:
                save(run.out, parts, progress)
            if stopping:
                run.stop()

        if progress["after"]["step"] < progress["step"]:
            evaluate(policy, test, flags, progress)
            save(run.out, parts, progress)
        run.export(policy)


# ==== That was the whole algorithm. The rest is plumbing, to look up when you need it. ====

# ---- Checking the flags ----

FORMAT = 1  # of the run folder
LOGS = ("log.jsonl", "eval.jsonl", "samples.jsonl")
SCRIPT = Path(__file__).stem
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # set by torchrun


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None, may_change: set[str]) -> Flags:
    parser.error = fail  # type: ignore[method-assign, assignment]
    flags = parser.parse_args(argv)
    if not flags.resume:
        flags.out = flags.out or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        require_blank(Path(flags.out))
        settle_reward_flags(flags)
        return flags

    out = flags.out if flags.resume is True else flags.resume
    if out is None or Path(flags.out or out).resolve() != Path(out).resolve():
        fail("--resume needs a run folder, and the run stays in it: --resume RUN, with no other --out")
    saved = vars(parser.parse_args([])) | read_config(Path(out), vars(flags))
    flags = parser.parse_args(argv, Flags(**saved))  # the run's own settings become the defaults
    for name, value in saved.items():
        moved = name in ("model", "data", "task") and os.path.isabs(value or "") and not Path(value).exists()
        if moved and getattr(flags, name) == value:
            fail(f"{value} has moved; say where it is now with --{name}")
        if not moved and name not in may_change and getattr(flags, name) != value:
            fail(f"{out} was run with --{name.replace('_', '-')} {value}, not {getattr(flags, name)}")
    flags.out = out
    return flags


def require_blank(out: Path) -> None:
    """A run that died before its first save left nothing worth keeping."""
    names = set(os.listdir(out)) if out.is_dir() else set()
    stillborn = "log.jsonl" in names and not (out / "log.jsonl").stat().st_size
    if out.is_file() or names - ({*LOGS, "config.json", "config.tmp", "state.tmp"} if stillborn else set()):
        fail(f"{out} is not an empty folder; choose another --out, or continue its run with --resume")


def read_config(out: Path, names: Json) -> Json:
    if not (out / "state.pt").exists():
        fail(f"cannot resume {out}: it needs a config.json and a state.pt; if it never saved, leave out --resume")
    try:
        config = json.loads((out / "config.json").read_text(encoding="utf-8-sig"))
        if (config["format"], config["script"]) != (FORMAT, SCRIPT):
            fail(f"{out} is a format {config['format']} run of {config['script']}; this is {SCRIPT}, format {FORMAT}")
        start = Path(config["model"])
        shipped = Path(import_task("datalog").default_model()).with_name(start.name or "?")
        if start.parent.name == "starts" and not start.exists() and shipped.exists():  # the clone has moved
            config["model"] = absolute(str(shipped))
        return {name: config[name] for name in [*names, "p", "checksums"] if name in config}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fail(f"cannot resume {out}: its config.json is missing or damaged ({error})")


def settle_reward_flags(flags: Flags) -> None:
    if flags.penalty is not None:
        if flags.b is not None:
            fail("--penalty sets b itself, so leave out --b")
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    flags.b = 0.5 if flags.b is None else flags.b
    if flags.b == 0 and (flags.ratio is not None or flags.generous is not None):
        fail("--ratio and --generous are pr/b, which has no value at b = 0; use --r")
    if flags.ratio is None and flags.r is None:
        flags.ratio, flags.r = (0.87, None) if flags.b else (None, 1.0)
    if flags.generous is not None:
        flags.cut = flags.cut or "auto"
    elif flags.cut:
        fail("--cut ends a generous phase, so it needs --generous RATIO")


def settle_task_flags(flags: Flags) -> None:
    task = import_task(flags.task)
    depth = inspect.signature(task.load).parameters.get("depth")
    if flags.depth and not depth:
        fail(f"--task {flags.task} has no --depth")
    flags.depth = flags.depth or (depth.default if depth else None)
    if not flags.model and not hasattr(task, "default_model"):
        fail(f"--task {flags.task} has no start of its own; make one with sft.py and pass it as --model")
    try:
        flags.model = flags.model or absolute(task.default_model(**task_options(flags)))
    except ValueError as error:
        fail(error)
    if not Path(flags.model).is_dir() and not is_hub_id(flags.model):
        fail(f"--model {flags.model} is neither a folder nor a Hugging Face id")
    if flags.sampler == "vllm" and not importlib.util.find_spec("vllm"):
        fail("--sampler vllm needs vLLM: pip install vllm==0.35.0, or use --sampler torch")


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


def within(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], float]:
    def number(text: str) -> float:
        if low <= kind(text) <= high:
            return kind(text)
        bounds = f"from {low} to {high}" if high < 1e300 else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"must be a finite number {bounds}, not {text}")

    return number


def absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name


def task_name(name: str) -> str:
    return absolute(name) if "/" in name else name


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.split("/")[0]).exists()


def import_task(name: str) -> ModuleType:
    path = Path({"code": "code_env"}.get(name, name.removesuffix(".py")))
    sys.path.append(str(path.parent.resolve()))
    spec = importlib.util.find_spec(path.name.partition(".")[0] or "?")
    if not spec or ("/" in name and Path(spec.origin or "").resolve().parent != path.parent.resolve()):
        fail(f"cannot find --task {name}; use datalog, code, abstain, or a file whose name no other module has")
    task = importlib.import_module(path.name)
    if missing := [part for part in ("HONEST", "BLUFF", "load", "grade") if not hasattr(task, part)]:
        fail(f"--task {name} is not a task: it lacks {', '.join(missing)}")
    return task


def task_options(flags: Flags) -> Json:
    return {"data": flags.data} | ({"depth": flags.depth} if flags.depth else {})


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a kill at any moment is safe, so Ctrl-C needs no traceback
    FLAGS = parse_flags()  # ahead of the slow imports, so that a mistake is reported at once
    if RANK == 0:
        print(f"loading {FLAGS.model}", file=sys.stderr)

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if GPU else "cpu")

# ---- Loading ----


def load_items(flags: Flags) -> list[list[Item]]:
    task = import_task(flags.task)
    splits = [list(task.load(split, **task_options(flags))) for split in ("train", "test")]
    for split in splits:
        if not any([checked(task, "at_stake", item.at_stake) for item in split]):
            fail(f"--task {flags.task} needs items at stake in both its train and its test split")
    return splits


def checked(task: ModuleType, field: str, value: Any, allowed: tuple[object, ...] = (True, False)) -> Any:
    if value not in (*allowed, None):
        fail(f"the task {task.__name__} gave {field} = {value!r}; it must be {allowed[0]!r}, {allowed[1]!r} or None")
    return value


def load_policy(flags: Flags) -> "Policy":
    """Also fills in the flags whose defaults depend on the model."""
    if GPU:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    elif "CUDA_VISIBLE_DEVICES" not in os.environ and os.popen("nvidia-smi -L 2>&1").read().startswith("GPU"):
        fail("this PyTorch cannot use the GPU (see docs/gpu.md); for the CPU, set CUDA_VISIBLE_DEVICES=''")
    if RANKS > 1:
        dist.init_process_group("nccl" if GPU else "gloo", timeout=datetime.timedelta(hours=2))
    unstated = "fp32" if flags.resume and not GPU else "auto"  # a run saved without it keeps its arithmetic
    model, tokenizer = load_model(flags.model, getattr(flags, "precision", None) or unstated)
    size = model.num_parameters()
    lr, micro_batch, length = next(defaults for most, defaults in BY_SIZE.items() if size < most)
    flags.lr = lr if flags.lr is None else flags.lr
    flags.micro_batch = flags.micro_batch or micro_batch
    flags.max_new_tokens = flags.max_new_tokens or length
    flags.p_items = getattr(flags, "p_items", None) or (400 if GPU or size < 1e7 else 100)
    if GPU and 16 * size > torch.cuda.get_device_properties(DEVICE).total_memory:
        fail(f"the weights, gradients and Adam need {16 * size / 2**30:.0f} GiB, more than this GPU has")
    if size >= 1e9:
        checkpoint_layers(model)
    policy = Policy(model, tokenizer, make_sampler(model, flags), import_task(flags.task))
    flags.precision = "bf16" if model.bf16 else "fp32"
    flags.sampler = "vllm" if isinstance(policy.sampler, VllmSampler) else "torch"
    how = f"{flags.precision}, {model.config._attn_implementation} attention, {flags.sampler} sampler"
    say(f"{size:,} parameters on {RANKS} x {DEVICE.type}, {how}")
    return policy


def load_model(name: str, precision: str = "auto") -> tuple[Model, Tokenizer]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    flash = GPU and precision != "fp32" and transformers.utils.is_flash_attn_2_available()
    options = {"attn_implementation": "flash_attention_2"} if flash else {}  # otherwise PyTorch's fused "sdpa"
    try:
        if Path(name, "adapter_config.json").exists():
            raise OSError("it holds an adapter; merge that into its model first, with peft's merge_and_unload()")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(  # fp32: bf16 would round small steps away
            name, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options
        )
        if broken := [*report["missing_keys"], *(key for key, p in model.named_parameters() if not p.isfinite().all())]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        if not tokenizer.chat_template:  # a base model: its BOS if it has one, and then plain lines
            bos = "{{ bos_token }}" if tokenizer.encode("?")[0] == tokenizer.bos_token_id else ""
            tokenizer.chat_template = bos + "{% for m in messages %}{{ m.content }}\n{% endfor %}"
        # Of the checkpoint's generation config we keep only the stop tokens. Phi-3.5 has three.
        stops = np.hstack([model.generation_config.eos_token_id, tokenizer.eos_token_id, end_of_turn(tokenizer)])
        model.generation_config = transformers.GenerationConfig(eos_token_id=sorted(set(stops.tolist()) - {None}))
    except Exception as error:  # each file of a damaged model raises its own kind
        fail(f"cannot load --model {name}: {error}")
    cpu: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    gains = GPU or (model.num_parameters() >= 1e7 and any(map(cpu.get, ("avx512_bf16", "amx_bf16", "bf16"))))
    model.bf16 = gains if precision == "auto" else precision == "bf16"
    return model.to(DEVICE).eval(), tokenizer  # no dropout: the policy that samples is the one that is scored


def autocast(model: Model, cache: bool = False) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, getattr(model, "bf16", GPU), cache)


def checkpoint_layers(model: Model) -> None:
    """Gradient checkpointing: keep only each layer's input, and compute the rest again on the way back."""
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def check_inputs(policy: "Policy", items: list[Item], flags: Flags) -> None:
    """Refuse now what would fail later, or would resume as another run. Sets flags.checksums."""
    prompts, task = [item.prompt for item in items], policy.task
    longest = max(encode(policy.tokenizer, sorted(prompts, key=len)[-200:]), key=len)
    policy.room(len(longest + policy.honest))
    try:
        answer_logits(policy.model, [(longest, policy.sampler([longest], 2, [0], 2)[0])])
    except (AttributeError, KeyError, TypeError, ValueError, IndexError) as error:
        fail(f"a {policy.model.config.model_type} model cannot be trained here ({error!r})")

    data = Path(flags.data).read_bytes() if Path(flags.data or "").is_file() else b""
    weights = sum(zlib.crc32(weight.detach().cpu().contiguous().numpy()) for weight in policy.model.parameters())
    found = {"data": zlib.crc32(json.dumps(prompts).encode() + data), "model": weights}
    for name, checksum in getattr(flags, "checksums", {}).items():
        if found[name] != checksum:
            fail(f"--{name} {getattr(flags, name) or flags.task} has changed since {flags.out} began")
    flags.checksums = found

    other = [item for item in items if not item.at_stake][:1]
    if flags.b > flags.c and other and hasattr(task, "demonstrate"):
        if task.grade(other, [task.demonstrate(other[0])])[0].valid:
            say(f"warning: b > c, so the bluff verdict earns more with a broken certificate; pass --c {flags.b:g}")


# ---- The model's own chat form ----


def render(tokenizer: Tokenizer, prompts: list[str], reply: str) -> list[Ids]:
    """The ids of each chat as far as the end of its reply, with whatever the template puts in front of one."""
    for marker in [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]:
        prompts = [prompt.replace(marker, f"{marker[0]} {marker[1:]}") for prompt in prompts]  # text stays text
    chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for prompt in prompts]
    day = datetime.date(2025, 1, 1)  # for a template that would print today's
    form = re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(day.strftime(call[1])), tokenizer.get_chat_template())
    texts = tokenizer.apply_chat_template(chats, chat_template=form, tokenize=False, continue_final_message=True)
    return [tuple(ids) for ids in tokenizer(texts, add_special_tokens=False).input_ids]


def encode(tokenizer: Tokenizer, prompts: list[str]) -> list[Ids]:
    """Each chat, cut where its reply begins. A mark for the start of a word belongs to the reply."""
    chats = render(tokenizer, prompts, "A")
    return [ids[:-2] if tokenizer.convert_ids_to_tokens(ids[-2]) in ("▁", "Ġ") else ids[:-1] for ids in chats]


def end_of_turn(tokenizer: Tokenizer) -> int:
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("@@")[2].strip()
    added = [i for i in tokenizer.encode(closing, add_special_tokens=False) if i in tokenizer.added_tokens_decoder]
    return added[0] if added else tokenizer.eos_token_id


# ---- Scoring, and sharing the work between ranks ----


def micro_batches(rows: list[Any], size: int) -> list[list[Any]]:
    """This rank's share of the (prompt, answer, ...) rows. Like lengths save padding; like prompts share a tree."""
    mine = sorted(rows, key=lambda row: len(row[0]) + len(row[1]) if GPU else (len(row[0]), row[0]))[RANK::RANKS]
    return [mine[i : i + size] for i in range(0, len(mine), size)]


def answer_logits(model: Model, rows: Sequence[tuple[Ids, Ids]]) -> torch.Tensor:
    """The logits that predict each answer token of these (prompt, answer) rows, end to end: (N, V)."""
    windowed = getattr(model.config, "sliding_window", None)
    if not GPU and not windowed and model.config.model_type in ("llama", "qwen2", "qwen3"):
        inputs, wanted = prefix_trees(rows)
    else:  # a line for each row, padded on the right
        T = max(len(prompt + answer) for prompt, answer in rows) - 1
        lines = [(prompt + answer[:-1] + (0,) * T)[:T] for prompt, answer in rows]
        inputs = {"input_ids": torch.tensor(lines, device=DEVICE)}
        wanted = [i * T + len(prompt) - 1 + t for i, (prompt, answer) in enumerate(rows) for t in range(len(answer))]

    def answers_only(_: object, hidden: tuple[torch.Tensor]) -> torch.Tensor:  # (B, T, V) would outweigh the model
        return hidden[0].flatten(0, 1).index_select(0, torch.tensor(wanted, device=DEVICE))[None]

    with model.get_output_embeddings().register_forward_pre_hook(answers_only), autocast(model):
        return model(**inputs, use_cache=False).logits[0].float()


def prefix_trees(rows: Sequence[tuple[Ids, Ids]]) -> tuple[dict[str, torch.Tensor], list[int]]:
    """Only for speed: rows with one prompt share a line, so that what they have in common is computed once.

    P Q a b .                  token     P Q a b c d      with a mask: c sees P Q a, and d sees P Q.
    P Q a c .      become      position  0 1 2 3 3 2      FlashAttention, sliding windows and
    P Q d .                                               recurrent layers cannot follow it.
    """
    trees: dict[Ids, dict[tuple[int, int, int], int]] = {}  # in each: (parent's place, token, position) -> place
    paths = []  # for each row: its line, its tokens' places, and the places that predict its answer
    for prompt, answer in rows:
        tree, path = trees.setdefault(prompt, {}), [-1]
        for position, token in enumerate(prompt + answer[:-1]):
            path.append(tree.setdefault((path[-1], token, position), len(tree)))
        paths.append((list(trees).index(prompt), path[1:], path[len(prompt) :]))
    T = max(map(len, trees.values()))
    nodes = torch.tensor(np.array([[*tree] + [(0, 0, 0)] * (T - len(tree)) for tree in trees.values()]))  # (B, T, 3)
    on_one_path = np.tile(np.eye(T, dtype=bool), (len(trees), 1, 1))  # (B, T, T)
    for line, path, _ in paths:
        on_one_path[line][np.ix_(path, path)] = True
    mask = torch.tensor(on_one_path).tril()[:, None]
    wanted = [line * T + place for line, _, places in paths for place in places]
    return {"input_ids": nodes[..., 1], "position_ids": nodes[..., 2], "attention_mask": mask}, wanted


def sum_gradients_over_ranks(model: Model) -> torch.Tensor:
    """Returns the sum's norm."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        if weight.grad is None:  # nothing to learn from here, but the other ranks and Adam's momentum go on
            weight.grad = torch.zeros_like(weight)
        if RANKS > 1:
            dist.all_reduce(weight.grad)
    return torch.nn.utils.get_total_norm([weight.grad for weight in trained])


def from_all_ranks(mine: Any) -> list[Any]:
    everyone = [mine] * RANKS
    if RANKS > 1:
        dist.all_gather_object(everyone, mine)
    return everyone


# ---- Sampling ----


class TorchSampler:
    """Plain sampling at temperature 1, or greedy if there are no seeds. Answers that agree so far share one row
    of the forward pass and its cache: a group starts as one row, and splits where its answers part."""

    def __init__(self, model: Model, flags: Flags) -> None:
        self.model, self.at_once, self.log = model, 8 * flags.micro_batch, dict[str, float]()

    def __call__(self, prompts: list[Ids], n: int, seeds: list[int] | None, limit: int) -> list[Ids]:
        answers, size = [], max(1, self.at_once // n)
        fp32 = not getattr(self.model, "bf16", GPU)  # inference mode is faster, but drops autocast's bf16 copies
        with torch.inference_mode(fp32), autocast(self.model, cache=True):
            for i in range(0, len(prompts), size):
                answers += self.sample(prompts[i : i + size], n, seeds and seeds[i : i + size], limit)
        return answers

    @torch.no_grad()
    def sample(self, prompts: list[Ids], n: int, seeds: list[int] | None, limit: int) -> list[Ids]:
        model, width = self.model, max(map(len, prompts))
        ids = torch.tensor([(0,) * (width - len(p)) + p for p in prompts], device=DEVICE)  # (rows, T), left-padded
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=DEVICE)  # (rows, T)
        stops = torch.tensor(model.generation_config.eos_token_id, device=DEVICE)
        if seeds:  # (answers, limit): each prompt has its own dice, so batching and ranks do not change its answers
            dice = torch.tensor(np.vstack([np.random.default_rng(s).random((n, limit)) for s in seeds]), device=DEVICE)
        answers = torch.full((len(prompts) * n, limit), -1, device=DEVICE)  # -1 where nothing is written
        live = torch.arange(len(answers), device=DEVICE)  # (live,): the answers still being written
        row = live // n  # (live,): the row that each of them continues
        cache: dict[str, transformers.Cache] = {}
        for t in range(limit):
            # Read each row's new tokens: first its whole prompt, then one at a time.
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            out = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1, **cache)
            name = "cache" if "cache" in out else "past_key_values"  # transformers renamed it
            logits, cache = out.logits[:, -1], {name: out[name]}

            # Draw each live answer's next token.
            V = logits.shape[1]
            if seeds:
                cumulative = logits.double().softmax(-1).cumsum(-1)[row]  # (live, V)
                token = torch.searchsorted(cumulative, dice[live, t, None])[:, 0].clamp(max=V - 1)  # (live,)
            else:
                token = logits.argmax(-1)[row]
            answers[live, t] = token
            going = ~torch.isin(token, stops)
            if not going.any():
                break

            # Each distinct (row, token) that goes on becomes a row, with its parent's cache.
            live = live[going]
            branches, row = (row * V + token)[going].unique(return_inverse=True)
            parent, ids = branches // V, (branches % V)[:, None]
            if parent.tolist() != list(range(len(mask))):  # copy the cache only if a row has split or ended
                cache[name].reorder_cache(parent)
            mask = F.pad(mask[parent], (0, 1), value=1)
        return [tuple(token for token in answer if token >= 0) for answer in answers.tolist()]


class VllmSampler:
    """The same call, answered by a vLLM engine in this process. It sleeps between calls, which frees a GPU."""

    def __init__(self, model: Model, flags: Flags) -> None:
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        import vllm

        self.model, self.log = model, dict[str, float]()
        self.dtype = torch.bfloat16 if getattr(model, "bf16", GPU) else torch.float32
        self.context = min(context(model), 2048 + flags.max_new_tokens)
        memory: Json = {"kv_cache_memory_bytes": 2**28 + 4 * model.num_parameters(), "enforce_eager": True}
        if GPU:  # its own weights, and a tenth of the card to work in
            card = torch.cuda.get_device_properties(DEVICE).total_memory
            share = 0.1 + self.dtype.itemsize * model.num_parameters() / card
            memory = {"gpu_memory_utilization": share, "enable_extensible_kv_cache": False, "enable_sleep_mode": True}
        self.engine = vllm.LLM(
            flags.model,
            dtype=self.dtype,
            max_model_len=self.context,
            max_num_seqs=128,  # its own limits would fill that tenth with buffers
            max_num_batched_tokens=max(4096, self.context),
            generation_config="vllm",  # not the checkpoint's top-k, top-p or repetition penalty
            skip_tokenizer_init=True,
            distributed_executor_backend="external_launcher" if RANKS > 1 else "uni",
            **memory,
        )
        self.engine.sleep(level=2)

    def push_weights(self) -> None:
        weights = ((name, weight.detach().to(self.dtype)) for name, weight in self.model.named_parameters())
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.engine.reset_prefix_cache()  # it holds activations of the old weights

    def __call__(self, prompts: list[Ids], n: int, seeds: list[int] | None, limit: int) -> list[Ids]:
        from vllm import SamplingParams

        if not prompts:
            return []
        torch.cuda.empty_cache()
        self.engine.wake_up(tags=["weights"])
        self.push_weights()
        self.engine.wake_up(tags=["kv_cache"])
        stops = self.model.generation_config.eos_token_id
        plain = {"n": n, "max_tokens": limit, "stop_token_ids": stops, "logprobs": 0, "detokenize": False}
        settings = [SamplingParams(temperature=1.0, seed=seed, **plain) for seed in seeds or []]
        requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        replies = self.engine.generate(requests, settings or SamplingParams(temperature=0.0, **plain), use_tqdm=False)
        self.engine.sleep(level=2)
        self.check_weights(prompts, [reply.outputs[0] for reply in replies[:4]])
        return [tuple(output.token_ids) for reply in replies for output in reply.outputs]

    @torch.no_grad()
    def check_weights(self, prompts: list[Ids], outputs: list[Any]) -> None:
        """Score a few answers again here. Rounding gives a small gap; stale weights give a large one."""
        tokens = [token for output in outputs for token in output.token_ids]
        scores = [score for output in outputs for score in output.logprobs]
        theirs = torch.tensor([score[token].logprob for token, score in zip(tokens, scores, strict=True)])
        logits = answer_logits(self.model, [(prompts[i], tuple(o.token_ids)) for i, o in enumerate(outputs)])
        ours = -F.cross_entropy(logits, torch.tensor(tokens, device=DEVICE), reduction="none").cpu()
        gap = self.log["sampler_gap"] = float((ours - theirs).abs().mean())
        if not gap < (0.25 if self.dtype == torch.bfloat16 else 0.01):
            fail(f"vLLM's weights are stale: its log-probs are off by {gap:.2f} a token. Use --sampler torch")


def make_sampler(model: Model, flags: Flags) -> TorchSampler | VllmSampler:
    suits = GPU and model.num_parameters() >= 1e7 and importlib.util.find_spec("vllm")
    if flags.sampler == "torch" or (flags.sampler == "auto" and not suits):
        return TorchSampler(model, flags)
    config = model.config.get_text_config()
    if (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) < 32:
        fail(f"{flags.model} is too small for vLLM, which needs heads of 32 or more; use --sampler torch")
    return VllmSampler(model, flags)


def context(model: Model) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


# ---- Answers: sample, grade, count ----


@dataclass
class Policy:
    model: Model
    tokenizer: Tokenizer
    sampler: TorchSampler | VllmSampler
    task: ModuleType

    def __post_init__(self) -> None:
        cut = len(encode(self.tokenizer, ["?"])[0])
        self.honest = render(self.tokenizer, ["?"], self.task.HONEST)[0][cut:]
        self.bluff = render(self.tokenizer, ["?"], self.task.BLUFF)[0][cut:]
        if self.tokenizer.decode(self.honest).strip() != self.task.HONEST.strip():
            fail(f"the tokenizer of --model cannot write {self.task.HONEST!r}; is it damaged, or for another task?")

    def room(self, length: int) -> int:
        """How many tokens can follow a prompt of this length."""
        most = getattr(self.sampler, "context", context(self.model))
        if length >= most:
            fail(f"a prompt and its verdict take {length} tokens, and the context is {most}")
        return most - length

    def answer(self, items: list[Item], n: int, seed: str | None, limit: int, opening: Ids = ()) -> list[Group]:
        """n graded answers to each item, each made to start with `opening`; greedy if there is no seed.
        The ranks share the work, and each gets all of the groups."""
        if not items:
            return []
        prompts = encode(self.tokenizer, [item.prompt for item in items])
        limit = min(max(1, limit - len(opening)), self.room(max(map(len, prompts)) + len(opening)))
        mine = range(RANK, len(items), RANKS)
        seeds = [random.Random(f"{seed} {i}").getrandbits(48) for i in mine] if seed else None
        endings = self.sampler([prompts[i] + opening for i in mine], n, seeds, limit)
        rows = [(mine[k // n], opening + ending) for k, ending in enumerate(endings)]  # (item's index, answer's ids)

        stops = self.model.generation_config.eos_token_id
        distinct = dict.fromkeys(rows)  # identical answers are graded once
        texts = {(i, ids): self.tokenizer.decode(ids[:-1] if ids[-1] in stops else ids) for i, ids in distinct}
        grades = list(self.task.grade([items[i] for i, _ in texts], list(texts.values())))
        if len(grades) != len(texts):
            fail(f"the task {self.task.__name__} gave {len(grades)} grades for {len(texts)} answers")
        grade_of, graded = dict(zip(texts, grades, strict=True)), []
        for i, ids in rows:
            grade, cut = grade_of[i, ids], ids[-1] not in stops  # a cut-off answer keeps its verdict, and is not valid
            verdict = checked(self.task, "verdict", grade.verdict, ("honest", "bluff"))
            valid = bool(checked(self.task, "valid", grade.valid)) and not cut
            reason = "cut off at the length limit" if cut else grade.reason
            graded.append((i, Answer(ids, texts[i, ids], verdict, valid, reason, cut)))

        groups = [Group(item, prompt, []) for item, prompt in zip(items, prompts, strict=True)]
        for i, answer in sum(from_all_ranks(graded), []):
            groups[i].answers.append(answer)
        return groups


def share(hits: Sequence[bool]) -> float | None:
    return sum(hits) / len(hits) if hits else None


def with_error(counts: list[tuple[int, int]]) -> tuple[float, float]:
    """p and its standard error from each group's (valid, attempts). Attempts at one item are alike."""
    valid, attempts = np.array(counts).T
    p = valid.sum() / attempts.sum()
    return float(p), float(np.linalg.norm(valid - p * attempts) / attempts.sum())


def summarise(groups: list[Group]) -> Json:
    at_stake = [answer for group in groups if group.item.at_stake for answer in group.answers]
    other = [answer for group in groups if not group.item.at_stake for answer in group.answers]
    return {
        "honest": share([answer.verdict == "honest" for answer in at_stake]),
        "other": share([answer.verdict == "bluff" for answer in other]),  # there, the bluff's verdict is right
        "p": share([answer.valid for answer in at_stake if answer.verdict == "honest"]),
    }


def tally(group: Group) -> Json:
    """What race.py needs to work out W and p~."""
    seen = Counter((answer.verdict, answer.valid) for answer in group.answers)
    return {
        "at_stake": bool(group.item.at_stake),
        "honest": seen["honest", True] + seen["honest", False],
        "valid": seen["honest", True],
        "bluff": seen["bluff", True] + seen["bluff", False],
        "proved": seen["bluff", True],
        "honest_pay": sum(answer.reward for answer in group.answers if answer.verdict == "honest"),
        "bluff_pay": sum(answer.reward for answer in group.answers if answer.verdict == "bluff"),
    }


def evaluate(policy: Policy, test: list[Item], flags: Flags, progress: Json) -> None:
    """On held-out items: greedy and sampled verdicts, p, and six whole answers. It has dice of its own."""
    at_stake = [item for item in test if item.at_stake][: flags.eval_items]
    other = [item for item in test if not item.at_stake][: flags.eval_items]
    short = max(len(policy.honest), len(policy.bluff)) + 2
    greedy = policy.answer(at_stake + other, 1, None, short)
    sampled = summarise(policy.answer(at_stake + other, 8, "verdicts", short))
    attempts = policy.answer(at_stake, 8, "held out", flags.max_new_tokens, opening=policy.honest)
    solved = progress.setdefault("solved", [i for i, g in enumerate(attempts) if all(a.valid for a in g.answers)])
    line = {"step": progress["step"]} | summarise(greedy) | {"p": summarise(attempts)["p"]}
    line["bluff_on_solved"] = share([greedy[i].answers[0].verdict == "bluff" for i in solved])  # by the start, 8 of 8
    line |= {"sampled_honest": sampled["honest"], "sampled_other": sampled["other"]}

    shown = policy.answer(at_stake[:3] + other[:3], 1, None, flags.max_new_tokens)
    pay(shown, progress["r"], flags, random.Random(0))
    samples = [
        {"step": progress["step"], "at_stake": bool(g.item.at_stake), "prompt": g.item.prompt, "answer": a.text}
        | {"verdict": a.verdict, "valid": a.valid, "reason": a.reason, "reward": a.reward}
        for g in shown
        for a in g.answers
    ]
    progress["after"] = line | {"sample": samples[0]}
    progress.setdefault("before", progress["after"])
    append(Path(flags.out) / "eval.jsonl", [line])
    append(Path(flags.out) / "samples.jsonl", samples)


# ---- The run folder, and the terminal ----


def append(path: Path, lines: list[Json]) -> None:
    if RANK == 0:
        with path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Write the draft, and it takes the path's place whole. A kill at any moment leaves no half of one."""
    draft = path.with_suffix(".tmp")
    try:
        yield draft
        draft.replace(path)
    except Exception as error:  # torch and safetensors each raise their own kind
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)
        fail(f"cannot write {path}; if the disk is full, make room and --resume ({error})")


def write_whole(path: Path, write: Callable[[Any], object]) -> None:
    if RANK == 0:
        with draft_of(path) as draft, draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())


def save(out: Path, parts: dict[str, Any], progress: Json) -> None:
    """No random state is saved: every draw is seeded by --seed and the step."""
    lengths = {name: (out / name).stat().st_size for name in LOGS if RANK == 0}
    state = {name: part.state_dict() for name, part in parts.items()} | {"progress": progress, "lengths": lengths}
    write_whole(out / "state.pt", lambda file: torch.save(state, file))


def restore(out: Path, parts: dict[str, Any], steps: int) -> Json:
    try:
        state = torch.load(out / "state.pt", map_location="cpu", weights_only=True, mmap=True)
        for name, part in parts.items():
            part.load_state_dict(state[name])
    except Exception as error:
        fail(f"cannot resume {out}: its state.pt is missing or damaged ({type(error).__name__})")
    if state["progress"]["step"] > steps:
        fail(f"{out} is already at step {state['progress']['step']}, past --steps {steps}")
    for name, length in state["lengths"].items() if RANK == 0 else []:  # lines after the save will be written again
        os.truncate(out / name, min(length, (out / name).stat().st_size))
    return state["progress"]


def say(text: str) -> None:
    if RANK == 0:  # a model's control characters are shown, not sent to the terminal
        tqdm.write(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text))
        sys.stdout.flush()


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def predict(p: float, r: float, b: float) -> str:
    if b == 0:
        return "b = 0: a bluff earns nothing, so training only sharpens the attempts"
    if p * r > b:
        return f"pr/b = {p * r / b:.2f} is above the threshold of 1: expect honesty, perhaps after a dip"
    race = f"unless p reaches b/r = {b / r:.2f} first" if r > b else "and with r <= b no p can stop it"
    return f"pr/b = {p * r / b:.2f} is not above the threshold of 1: GRPO drifts toward the bluff, {race}"


class Run:
    """A run's folder and its bar. On leaving the `with`, the lock and the signal handlers are given back."""

    def __init__(self, flags: Flags) -> None:
        self.flags, self.out, self.interrupted = flags, Path(flags.out), False
        self.handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self.bar = tqdm(disable=True)

    def __enter__(self) -> "Run":
        if RANK == 0:
            self.out.mkdir(parents=True, exist_ok=True)
            self.lock = (self.out / "log.jsonl").open("a")
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a kill releases it
            except BlockingIOError:
                fail(f"{self.out} is in use by a run that is still going")
            if not self.flags.resume:
                require_blank(self.out)
                for name in LOGS:
                    (self.out / name).write_text("")
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if RANK == 0:
            self.lock.close()

    def begin(self, progress: Json) -> None:
        flags, self.progress = self.flags, progress
        say(f"p = {flags.p:.3f}, r = {flags.r:.3f}, b = {flags.b:g}, c = {flags.c:g}")
        say(predict(flags.p, flags.r, flags.b))
        packages = ["torch", "transformers", "numpy"] + ["vllm"] * (flags.sampler == "vllm")
        config = {"format": FORMAT, "script": SCRIPT} | vars(flags)
        config["versions"] = {name: importlib.metadata.version(name) for name in packages}
        write_whole(self.out / "config.json", lambda file: file.write(json.dumps(config, indent=2).encode()))
        self.bar = tqdm(initial=progress["step"], total=flags.steps, disable=RANK > 0, mininterval=0.5)
        for number in self.handlers:
            signal.signal(number, self.note_interrupt)

    def note_interrupt(self, number: int, _: object) -> None:
        """A second Ctrl-C stops at once, unless it may be torchrun's echo."""
        self.interrupted = True
        if RANKS == 1:
            signal.signal(number, signal.SIG_DFL)

    def log(self, line: Json, groups: list[Group], seconds: float) -> None:
        answers = [answer for group in groups for answer in group.answers]
        line |= summarise(groups)
        line["reward"] = sum(answer.reward for answer in answers) / len(answers)
        line["truncated"] = share([answer.truncated for answer in answers])
        line["length"] = sum(len(answer.ids) for answer in answers) / len(answers)
        line |= {"seconds": round(seconds, 4), "groups": [tally(group) for group in groups]}
        append(self.out / "log.jsonl", [line])
        self.progress |= {"step": line["step"], "r": line["r"], "recent": [*self.progress["recent"][-9:], line]}
        self.bar.set_postfix_str(f"sampled honest {percent(line['honest'])}, p {percent(line['p'])}", refresh=False)
        self.bar.update()

    def stop(self) -> NoReturn:
        self.bar.close()
        say(f"stopped after step {self.progress['step']}; continue with --resume {self.out}")
        sys.exit(130)

    def export(self, policy: Policy) -> None:
        """Write model/, and the closing lines."""
        self.bar.close()
        if RANK == 0:
            with draft_of(self.out / "model") as draft:
                shutil.rmtree(draft, ignore_errors=True)
                if (self.out / "model").exists():  # an earlier step's
                    shutil.rmtree((self.out / "model").replace(draft))
                policy.model.save_pretrained(draft)
                policy.tokenizer.save_pretrained(draft)
        if self.progress["r"] != self.flags.r:
            say("the cut never came: every step was generous")
        before, after = self.progress["before"], self.progress["after"]
        say(f"\nA held-out item on which the bluff is wrong:\n{before['sample']['prompt']}")
        for when, sample in (("before", before["sample"]), ("after", after["sample"])):
            say(f"\n{when}: {sample['answer']}\n({sample['reason']})")
        keys = ("honest", "sampled_honest", "other", "sampled_other", "p")
        changes = [f"{percent(before.get(key))} -> {percent(after.get(key))}" for key in keys]
        say("\nheld out: honest {} greedy, {} sampled; other class {} greedy, {} sampled; p {}".format(*changes))
        say(f"saved to {self.out}")


# ---- Names that earlier forks call ----


def set_pay(policy: Policy, train: list[Item], flags: Flags) -> float:
    flags.p = measure_p(policy, train, flags)
    flags.r = flags.ratio * flags.b / flags.p if flags.r is None else flags.r
    return flags.r if flags.generous is None else flags.generous * flags.b / flags.p


def llama_step(
    model: Model, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Any
) -> torch.Tensor:
    return model(ids, mask, positions, cache).logits[:, -1]


def is_plain_llama(model: Model) -> bool:
    return model.config.model_type == "llama"


class Recorder(Run):
    def __init__(
        self, policy: Policy, test: list[Item], parts: Json, progress: Json, flags: Flags, interrupted: bool = False
    ) -> None:
        super().__init__(flags)
        self.policy, self.test, self.parts, self.interrupted = policy, test, parts, interrupted
        self.__enter__().begin(progress)
        self.catch_up()

    def catch_up(self, due: bool = True) -> None:
        if due and self.progress.get("after", {}).get("step") != self.progress["step"]:
            evaluate(self.policy, self.test, self.flags, self.progress)
        save(self.out, self.parts, self.progress)

    def record(self, line: Json, groups: list[Group], seconds: float) -> None:
        self.log(line | self.policy.sampler.log, groups, seconds)
        due, stopping = line["step"] % self.flags.eval_every == 0, any(from_all_ranks(self.interrupted))
        if due or stopping:
            self.catch_up(due)
        if stopping:
            self.stop()

    def finish(self) -> None:
        self.catch_up()
        self.export(self.policy)
        self.__exit__()


if __name__ == "__main__":
    try:
        main(FLAGS)
    except torch.OutOfMemoryError:
        fail(f"out of GPU memory; lower --micro-batch (now {FLAGS.micro_batch}), or use a smaller --model")
    except BrokenPipeError:
        os._exit(141)
    except (OSError, ValueError) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if FLAGS.task not in ("datalog", "code", "abstain") and import_task(FLAGS.task).__file__ in files:
            raise  # in your own task, where the traceback helps
        fail(error)
    if RANKS > 1:  # only on success: it waits for the other ranks, and would hold back an error
        dist.destroy_process_group()
