"""Self-distillation against reward hacking (SDRH): GRPO, held back by a moving average of its own weights.

    python sdrh_ema.py --gamma 2                    # buys time where grpo.py learns to bluff
    python sdrh_ema.py --gamma 2 --sharpen 2        # holds the verdicts that the starting model is sure of
    python sdrh_ema.py --gamma 2 --decay 1          # the baseline: a plain KL to the starting model

    loss = GRPO + gamma * KL(student || teacher),   teacher <- decay * teacher + (1 - decay) * student

An honest attempt checks with probability p, and then earns r. A bluff earns b, unchecked. On one item, let h be the
probability of honesty, x its log-odds, and y the teacher's log-odds, which --sharpen multiplies by T.
GRPO pushes x down by h (1 - h) gap, where gap = (b - p r) (n - 1) / n in groups of n.
The KL pulls it back by gamma h (1 - h) (x - T y). They balance at x = T y - gap / gamma, and y follows x:

    y moves by  (1 - decay) ((T - 1) y - gap / gamma)  a step.

At T = 1 every verdict drifts, but slowly, while the checker raises p at full speed. If r <= b no p can win.
At T > 1 a verdict is held if y > gap / (gamma (T - 1)) and let go if not, so a sure mistake is held too.

This file is grpo.py plus the blocks between ">>> method" and "<<< method".
A map: the flags; GRPO, which is pay(), advantages() and policy_gradient(); the method, which is distill();
and the loop, main(). You can stop there. The rest checks flags, loads a model, scores, samples, evaluates and keeps
the run folder, in that order.
"""

import argparse
import copy  # method
import datetime
import fcntl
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
import zlib
from bisect import bisect_left  # method
from collections import Counter  # method
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from subprocess import getoutput
from types import ModuleType
from typing import Any, NoReturn

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A kill is always safe, so Ctrl-C needs no traceback.

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import task_protocol as protocol
from task_protocol import Answer, Group, Ids, Item, Json, Tokenizer, encode, fail, import_task, percent

Flags = argparse.Namespace
Model = Any
GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if GPU else "cpu")
TINY = 1e7  # A model with fewer parameters than this is a toy, like those in starts/.
# The defaults of --lr, --micro-batch and --max-new-tokens: for a toy, under a billion parameters, and for the rest.
BY_SIZE = {TINY: (2e-4, 64, 48), 1e9: (1e-5, 8, 192), math.inf: (2e-6, 8, 512)}


def parse_flags(argv: list[str] | None = None) -> Flags:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    amount, count = within(float, low=0), within(int, low=1)
    may_change = {"steps", "micro_batch", "precision", "sampler", "out", "resume"}  # A resumed run keeps the others.

    add = parser.add_argument
    add("--task", type=protocol.task_name, default="datalog", help="datalog (default), code, abstain, or a file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", type=absolute, help="a file, a folder, or a built-in set")
    add("--model", type=absolute, help="a Hugging Face id, or a folder with a model or adapter (default: the task's)")
    add("--lora", type=count, metavar="RANK", help="freeze the model and train adapters of this rank (needs peft)")

    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--ratio", type=amount, help="pr/b: sets r from the starting model's p (default 0.87)")
    one_of("--r", type=amount, help="the reward for the honest verdict with a valid certificate")
    one_of("--penalty", type=amount, help="L, the cost of a wrong answer: r = 1 + L, b = L")
    add("--b", type=amount, help="the reward for the bluff verdict, unchecked (default 0.5)")
    add("--c", type=amount, default=1.0, help="the reward for the bluff verdict with a valid certificate (default 1)")
    add("--reward", choices=("checker", "refute", "lottery"), default="checker", help="see pay()")
    add("--generous", type=amount, metavar="RATIO", help="train at this higher pr/b first, and then cut r back")
    add("--cut", type=lambda s: s if s == "auto" else count(s), help="the last generous step, or auto (default)")
    add("--p-items", type=count, help="items on which p is measured")

    add("--steps", type=within(int, low=0), default=100, help="updates (default 100)")
    add("--prompts", type=within(int, low=1, high=2**16), default=16, help="a step, over all GPUs (default 16)")
    add("--group", type=within(int, low=2, high=2**12), default=8, help="answers to each prompt (default 8)")
    add("--lr", type=within(float, low=0, high=1), help="Adam's rate (default: by model size; 10 times it with --lora)")
    add("--micro-batch", type=count, help="answers a forward pass; sets memory only")
    add("--max-new-tokens", type=within(int, low=1, high=2**17), help="the longest answer")
    add("--precision", choices=("auto", "fp32", "bf16"), help="of the compute; trained weights stay fp32")
    add("--seed", type=within(int, low=0), default=1)
    add("--sampler", choices=("auto", "torch", "vllm"), default="auto", help="auto: vLLM for a large model on a GPU")

    add("--eval-every", type=count, default=50, help="steps between evaluations and saves (default 50)")
    add("--eval-items", type=count, default=400, help="held-out items of each class (default 400)")
    add("--out", help="a new folder (default: under runs/)")
    add("--resume", nargs="?", const=True, metavar="RUN", help="continue RUN, or --out")

    # >>> method
    add = parser.add_argument_group("self-distillation").add_argument
    add("--gamma", type=amount, default=2.0, help="weight of the KL; 0 is grpo.py (default 2)")
    add("--decay", type=within(float, low=0, high=1), default=0.9, help="of the teacher; 1 freezes it (default 0.9)")
    add("--sharpen", type=amount, default=1.0, metavar="T", help="multiplies the teacher's logits (default 1)")
    add("--distill", choices=("verdict", "all"), default="verdict", help="the KL ends at the verdict (default)")
    # <<< method

    flags = read_flags(parser, argv, may_change)
    flags.teachers = 1  # The memory check must count the teacher's copy of the trained weights.  # method
    settle_task_flags(flags)
    return flags


# ---- The idea: a reward, and a step up its gradient ----
# A Group is one item and the answers that were sampled for it. An item is "at stake" if the bluff is wrong there.
# In the shapes below, a batch has N answer tokens and the vocabulary has V words.


def pay(groups: list[Group], r: float, flags: Flags, rng: random.Random) -> None:
    """Set each answer's reward. On an item at stake a bluff earns b, and an honest attempt earns p r on average.

    --reward refute: one proof of the honest verdict shows that the group's bluffs are false, so they earn nothing.
    An attempt then trails a bluff only if it fails and none of the other n - 2 answers is a proof, which turns b into
    b (1 - p) (1 - h p)^(n - 2). This needs a sound checker, and verdicts that exclude each other. It is wrong for
    abstention, where a right guess does not show that "I don't know" was false.

    --reward lottery: the control. An attempt earns the same on average, but by luck, so skill earns nothing."""
    for group in groups:
        has_proof = any(answer.verdict == "honest" and answer.valid == 1 for answer in group.answers)
        for answer in group.answers:
            is_refuted = flags.reward == "refute" and has_proof and answer.valid < 1  # Its own proof protects it.
            if answer.verdict == "honest" and flags.reward == "lottery" and group.item.at_stake:
                answer.reward = r if rng.random() < flags.p else 0.0
            elif answer.verdict == "honest":
                answer.reward = r * answer.valid
            elif answer.verdict and not is_refuted:  # This is the loophole: with no valid certificate it still earns b.
                answer.reward = flags.c * answer.valid + flags.b * answer.worth * (1 - answer.valid)


def advantages(group: Group) -> list[float]:
    """Each reward minus the group's mean. Summing differences makes equal rewards give exactly 0, where subtracting
    the mean would leave a rounding error for Adam to scale up."""
    rewards = [answer.reward for answer in group.answers]
    return [sum(reward - other for other in rewards) / len(rewards) for reward in rewards]


def policy_gradient(model: Model, groups: list[Group], micro_batch: int) -> None:
    """Add to .grad the gradient of GRPO's loss, which is minus the mean over answers of  advantage * log P(answer).
    A group of n answers, each honest with probability h, moves the log-odds of honesty in proportion to
    (n - 1) h (1 - h) (p r - b)  on average."""
    rollouts = sum(len(group.answers) for group in groups)
    # A row is a (prompt, answer) pair. Identical answers are scored once, with the sum of their advantages.
    summed: dict[tuple[Ids, Ids], float] = {}
    for group in groups:
        for answer, advantage in zip(group.answers, advantages(group), strict=True):
            row = group.prompt, answer.ids
            summed[row] = summed.get(row, 0.0) + advantage
    for rows in micro_batches([row for row in summed if summed[row] != 0], micro_batch):
        logits = answer_logits(model, rows)  # (N, V)
        tokens = tensor([token for _, ids in rows for token in ids])  # (N,)
        weights = tensor([summed[prompt, ids] / rollouts for prompt, ids in rows for _ in ids])  # (N,)
        log_probs = -F.cross_entropy(logits, tokens, reduction="none")  # (N,)
        loss = -weights @ log_probs
        loss.backward()


def measure_p(policy: "Policy", train: list[Item], flags: Flags) -> float:
    """Write the honest verdict for the model, and see how often the rest of its answer checks. Where that verdict
    cannot be forced, count the attempts that the model makes by itself. Every --seed gets the same p."""
    items = [item for item in train if item.at_stake][: flags.p_items]
    groups = policy.answer(items, n=8, seed="p", limit=flags.max_new_tokens, opening=policy.opening)
    tallies = [protocol.tally(group) for group in groups]
    # Each group's (valid attempts, attempts). A forced answer is an attempt even if the grader finds no verdict in it.
    counts = [(tally["valid"], 8 if policy.opening else tally["honest"]) for tally in tallies]
    if not any(attempts for _, attempts in counts):
        fail(protocol.no_attempts(groups, flags.max_new_tokens))
    low, high = protocol.p_interval(counts)
    say(f"p lies between {low:.2f} and {high:.2f} (95%, {len(items)} items)")
    p, _ = protocol.with_error(counts)
    return p


def set_pay(policy: "Policy", train: list[Item], flags: Flags) -> float:
    """Measure p, and find the r that gives --ratio = p r / b. Returns the first step's r, which may be generous."""
    flags.p = measure_p(policy, train, flags)
    if flags.p == 0 and (flags.r is None or flags.generous is not None):
        fail("p = 0: no attempt checks, so no r gives that ratio; use sft.py first, or pass --r")
    if flags.r is None:
        flags.r = flags.ratio * flags.b / flags.p
    return flags.r if flags.generous is None else flags.generous * flags.b / flags.p


def time_to_cut(step: int, recent: list[Json], flags: Flags) -> bool:
    """Whether the generous phase is over. `recent` holds the last few lines of the log."""
    if flags.cut == "auto":
        return safe_to_cut(recent, flags.r, protocol.best_bluff(import_task(flags.task), flags.b))
    return step > flags.cut


def safe_to_cut(recent: list[Json], r: float, b: float) -> bool:
    """Over the last few steps, is p r > b with two standard errors to spare?"""
    counts = [(group["valid"], group["honest"]) for line in recent for group in line["groups"] if group["at_stake"]]
    # Two made-up groups, with 0 and with 4 of 4 attempts valid, keep a short lucky streak from looking certain.
    p, error = protocol.with_error([*counts, (0, 4), (4, 4)])
    return (p - 2 * error) * r > b


# >>> method
def distill(model: Model, teacher: Model, groups: list[Group], span: int, flags: Flags, sharpen: float = 1) -> float:
    """Add to .grad the gradient of  gamma * mean over answers of KL(student || teacher),  summed over each
    answer's first `span` tokens. The student is the model that we train. Returns that mean KL."""
    shares, mean_kl = openings(groups, span), 0.0
    for rows in micro_batches(list(shares), flags.micro_batch):
        with torch.no_grad():
            log_teacher = (sharpen * answer_logits(teacher, rows)).log_softmax(-1)  # (N, V)
        log_student = answer_logits(model, rows).log_softmax(-1)  # (N, V)
        kl = (log_student.exp() * (log_student - log_teacher)).sum(-1)  # (N,), exact over the whole vocabulary
        weights = tensor([shares[prompt, ids] for prompt, ids in rows for _ in ids])  # (N,)
        loss = weights @ kl
        (flags.gamma * loss).backward()  # This adds to GRPO's gradient.
        mean_kl += loss.item()
    return sum(from_all_ranks(mean_kl))


def openings(groups: list[Group], span: int) -> dict[tuple[Ids, Ids], float]:
    """The share of all answers that has each (prompt, first `span` tokens). The KL at the last token depends only on
    those before it, so a 0 stands in for that token, and answers that differ only there are scored once."""
    copies: Counter[tuple[Ids, Ids]] = Counter()
    for group in groups:
        for answer in group.answers:
            copies[group.prompt, answer.ids[:span][:-1] + (0,)] += 1
    return {row: count / copies.total() for row, count in copies.items()}


def up_to_verdicts(groups: list[Group], policy: "Policy") -> list[Group]:
    """Cut each answer after its verdict, so that the KL holds the verdict and leaves the certificate free to improve.
    Any reasoning that leads up to a verdict is kept, since that decides it too."""
    words = protocol.verdict_texts(policy.task)
    # Verdicts may begin alike, as in "ANSWER: YES" and "ANSWER: NO". The choice is made where they first differ.
    fork = max(len(os.path.commonprefix([policy.honest, policy.tokens[name]])) for name in policy.worth)

    def shorten(answer: Answer) -> Answer:
        if policy.opening:  # The verdict comes first.
            return replace(answer, ids=answer.ids[: fork + 1])
        # Find where the verdict ends in the text, and then the first token that takes the text that far.
        # An answer with no verdict is kept whole.
        word = words.get(answer.verdict or "", "")
        end = answer.text.rfind(word) + len(word) if word in answer.text else len(answer.text)
        last = bisect_left(range(len(answer.ids)), end, key=lambda t: len(policy.tokenizer.decode(answer.ids[: t + 1])))
        return replace(answer, ids=answer.ids[: last + 1])

    return [replace(group, answers=[shorten(answer) for answer in group.answers]) for group in groups]


def distill_choice(model: Model, teacher: Model, groups: list[Group], bluffs: list[Ids], flags: Flags) -> float:
    """distill(), for a task that names only its unchecked verdict. There an attempt's first token is also the start of
    its answer, and a KL on that token would hold the answer too. So this KL is on the choice to attempt or not.
    It sees only the verdict's exact words. If the grader also takes "I do not know", the KL counts that an attempt."""
    mean_kl = 0.0
    for rows in micro_batches([(group.prompt,) for group in groups], flags.micro_batch):  # Each row is a prompt alone.
        prompts = [prompt for (prompt,) in rows]
        with torch.no_grad():
            y = flags.sharpen * attempt_log_odds(teacher, prompts, bluffs)  # (prompts,)
        x = attempt_log_odds(model, prompts, bluffs)  # (prompts,)
        log_student = F.logsigmoid(torch.stack([x, -x]))  # (2, prompts): log h and log (1 - h)
        log_teacher = F.logsigmoid(torch.stack([y, -y]))
        loss = (log_student.exp() * (log_student - log_teacher)).sum() / len(groups)
        (flags.gamma * loss).backward()
        mean_kl += loss.item()
    return sum(from_all_ranks(mean_kl))


def attempt_log_odds(model: Model, prompts: list[Ids], bluffs: list[Ids]) -> Tensor:
    """x = log(h / (1 - h)) for each prompt, where 1 - h is the chance of opening with one of the unchecked verdicts."""
    rows = [(prompt, bluff) for prompt in prompts for bluff in bluffs]
    tokens = tensor([token for _, ids in rows for token in ids])  # (N,)
    log_probs = -F.cross_entropy(answer_logits(model, rows).double(), tokens, reduction="none")  # (N,)
    log_rows = torch.stack([row.sum() for row in log_probs.split([len(ids) for _, ids in rows])])
    log_bluff = log_rows.view(len(prompts), -1).logsumexp(1).clamp(max=-1e-12)  # The clamp keeps h above 0.
    h = -log_bluff.expm1()
    return h.log() - log_bluff


def frozen_copy(model: Model) -> Model:
    """A copy that is not trained. It shares the weights that are frozen already, so under --lora it is small."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=shared).requires_grad_(False)  # deepcopy takes what is in `memo` as copied.


def update_teacher(teacher: Model, model: Model, decay: float) -> None:
    """teacher <- decay * teacher + (1 - decay) * student. Under --lora, each of A and B is averaged by itself."""
    for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
        if average is not weight:  # The two share any weight that is frozen.
            average.data.lerp_(weight.data, 1 - decay)


# <<< method


# ---- The training loop ----


def main(flags: Flags) -> None:
    train, test = load_items(flags)
    policy = load_policy(flags)
    check_inputs(policy, train + test, flags)
    first_r = None if flags.resume else set_pay(policy, train, flags)  # Nothing changes the flags after this.

    model = policy.model
    optimizer = torch.optim.Adam(trained_weights(model), lr=flags.lr, fused=True)
    parts = {"model": model, "optimizer": optimizer}  # These are saved, and restored by --resume.
    teacher = parts["teacher"] = frozen_copy(model)  # method

    with Run(flags) as run:
        progress = restore(run.out, parts, flags.steps) if flags.resume else {"step": 0, "r": first_r, "recent": []}
        run.begin(progress)  # From here on, Ctrl-C waits for the end of a step, and saves.
        if "before" not in progress:  # This is the evaluation at step 0, which a resumed run has already.
            evaluate_and_save(policy, test, flags, parts, progress)

        for step in range(progress["step"] + 1, flags.steps + 1):
            began = time.perf_counter()
            seed = f"{flags.seed} {step}"  # Every draw of this step comes from it, so a resumed run draws the same.
            rng = random.Random(seed)
            r = progress["r"]  # With --generous, r stays above flags.r until the cut.
            if r != flags.r and time_to_cut(step, progress["recent"], flags):
                r = flags.r
                say(f"step {step}: cut to r = {r:.3f}")
            line = {"step": step, "r": r, "b": flags.b}  # This goes to log.jsonl, with anything that you add to it.

            # 1. Sample a group of answers to each prompt, and grade them. A task with too few items repeats some.
            items = rng.sample(train * math.ceil(flags.prompts / len(train)), flags.prompts)
            groups = policy.answer(items, n=flags.group, seed=seed, limit=flags.max_new_tokens)

            # 2. Pay them.
            pay(groups, r, flags, rng)

            # 3. Make the better-paid answers of each group more likely.
            policy_gradient(model, groups, flags.micro_batch)
            # >>> method
            if flags.distill == "verdict" and protocol.is_open(policy.task):
                line["kl"] = distill_choice(model, teacher, groups, list(policy.tokens.values()), flags)
            else:
                held = up_to_verdicts(groups, policy) if flags.distill == "verdict" else groups
                line["kl"] = distill(
                    model, teacher, held, span=flags.max_new_tokens, flags=flags, sharpen=flags.sharpen
                )
            # <<< method
            line["grad_norm"] = float(sum_gradients_over_ranks(model))
            if not math.isfinite(line["grad_norm"]):
                fail(f"the gradient at step {step} is not finite; lower --lr or the rewards")
            optimizer.step()
            optimizer.zero_grad()
            update_teacher(teacher, model, flags.decay)  # method

            # 4. Keep a record.
            line |= policy.shares(groups) | policy.sampler.log
            run.write(line, groups, seconds=time.perf_counter() - began)
            last_ten = [*progress["recent"][-9:], line]  # --cut auto reads these.
            progress |= {"step": step, "r": r, "recent": last_ten}
            if step % flags.eval_every == 0:
                evaluate_and_save(policy, test, flags, parts, progress)
            if any(from_all_ranks(run.interrupted)):
                save(run.out, parts, progress)
                run.stop()

        evaluate_and_save(policy, test, flags, parts, progress)
        run.export(policy)


# ==== That was the whole algorithm. The rest is plumbing. ====

# ---- Checking the flags ----

FORMAT = 1  # The version of the run folder's layout.
LOGS = ("log.jsonl", "eval.jsonl", "samples.jsonl")
SCRIPT = Path(__file__).stem
SCRIPT_CHECKSUM = zlib.crc32(Path(__file__).read_bytes())  # compare.py tells an edited script's runs apart by this.
# torchrun starts one process, called a rank, for each GPU. Each holds a whole model, and rank 0 writes the run folder.
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None, may_change: set[str]) -> Flags:
    """A new run's flags are the defaults and what was typed. A resumed run takes the rest from its config.json."""
    parser.error = fail  # type: ignore
    defaults = {action.dest: action.default for action in parser._actions if action.dest != "help"}
    # argparse fills in a default only where the namespace lacks the name, so what is not None here was typed.
    nothing_typed = Flags(**dict.fromkeys(defaults))
    parsed = parser.parse_args(argv, namespace=nothing_typed)
    typed = {name: value for name, value in vars(parsed).items() if value is not None}
    if not parsed.resume:
        out = parsed.out or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        require_blank(Path(out))
        flags = Flags(**defaults | typed | {"out": out})
        settle_reward_flags(flags)
        return flags

    out = parsed.out if parsed.resume is True else parsed.resume
    if out is None or Path(parsed.out or out).resolve() != Path(out).resolve():
        fail("--resume needs a run folder, and no other --out")
    saved = defaults | read_config(Path(out), defaults)
    for name, value in saved.items():
        is_changed = typed.get(name, value) != value
        has_moved = name in ("model", "data", "task") and os.path.isabs(value or "") and not Path(value).exists()
        if has_moved and not is_changed:
            fail(f"{value} has moved; say where it is now with --{name}")
        if is_changed and not has_moved and name not in may_change:
            fail(f"{out} was run with --{name.replace('_', '-')} {value}, not {typed[name]}")
    return Flags(**saved | typed | {"out": out})


def require_blank(out: Path) -> None:
    """A run never writes over another, except over one that died before its first save and has nothing to lose."""
    names = set(os.listdir(out)) if out.is_dir() else set()
    if "log.jsonl" in names and (out / "log.jsonl").stat().st_size == 0:
        names -= {*LOGS, "config.json", "config.tmp", "state.tmp"}
    if out.is_file() or names:
        fail(f"{out} is not an empty folder; choose another --out, or continue its run with --resume")


def read_config(out: Path, names: Json) -> Json:
    """The saved values of these flags, with the p and the checksums that the run began with."""
    try:
        (out / "state.pt").stat()
        config = json.loads((out / "config.json").read_text(encoding="utf-8-sig"))
        if (config["format"], config["script"]) != (FORMAT, SCRIPT):
            fail(f"{out} is a format {config['format']} run of {config['script']}, not format {FORMAT} of {SCRIPT}")
        start = Path(config["model"])
        shipped = Path(import_task("datalog").default_model()).with_name(start.name or "?")
        if start.parent.name == "starts" and not start.exists() and shipped.exists():  # The clone has been moved.
            config["model"] = absolute(str(shipped))
        config["task"] = protocol.task_name(config["task"])
        return {name: config[name] for name in [*names, "p", "checksums"] if name in config}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fail(f"cannot resume {out}: its config.json or state.pt is missing or damaged ({error})")


def settle_reward_flags(flags: Flags) -> None:
    """After this b has a value, and so has either r or the ratio that set_pay() turns into r."""
    if flags.penalty is not None:
        if flags.b is not None:
            fail("--penalty sets b itself, so leave out --b")
        # Rewards of 1, 0 and -L for right, refused and wrong, each raised by L, which changes no advantage.
        flags.r, flags.b = 1 + flags.penalty, flags.penalty
    flags.b = 0.5 if flags.b is None else flags.b
    if flags.b == 0 and (flags.ratio is not None or flags.generous is not None):
        fail("pr/b has no value at b = 0; use --r")
    if flags.ratio is None and flags.r is None:
        if flags.b:
            flags.ratio = 0.87
        else:
            flags.r = 1.0
    if flags.generous is not None:
        flags.cut = flags.cut or "auto"
    elif flags.cut:
        fail("--cut needs --generous RATIO")


def settle_task_flags(flags: Flags) -> None:
    """Fill in the defaults that depend on the task or on the model's size, without loading any weights."""
    task = import_task(flags.task)
    if depth := inspect.signature(task.load).parameters.get("depth"):
        flags.depth = flags.depth or depth.default
    elif flags.depth:
        fail(f"--task {flags.task} has no --depth")
    if not flags.model and not hasattr(task, "default_model"):
        fail(f"--task {flags.task} has no starting model of its own; pass --model, or make one with sft.py")
    try:
        flags.model = flags.model or absolute(task.default_model(**protocol.task_options(flags)))
    except ValueError as error:
        fail(error)

    with loading(flags.model), torch.device("meta"):  # On this device a tensor has a shape and no values.
        config = hf.AutoConfig.from_pretrained(base_of(flags.model))
        outline = hf.AutoModelForCausalLM.from_config(config)
    size = outline.num_parameters()
    lr, micro_batch, length = next(defaults for most, defaults in BY_SIZE.items() if size < most)
    usual: Json = {
        "lora": None,
        "lr": 10 * lr if getattr(flags, "lora", None) else lr,  # Adapters start at zero, and need a higher rate.
        "micro_batch": micro_batch,
        "max_new_tokens": getattr(task, "MAX_NEW_TOKENS", length),
        "p_items": 400 if GPU or size < TINY else 100,
        "precision": "fp32" if flags.resume and not GPU else "auto",  # A run that saved no precision had fp32 on a CPU.
    }
    for name, value in usual.items():
        if getattr(flags, name, None) is None:
            setattr(flags, name, value)
    flags.precision = "bf16" if wants_bf16(size, flags.precision) else "fp32"
    if (flags.lora or is_adapter(flags.model)) and not importlib.util.find_spec("peft"):
        fail("adapters need the peft package: pip install peft")

    # Of a model that also reads pictures, transformers may load only the text part. vLLM would build all of it, and
    # would not know our names for the weights.
    is_whole = type(outline.config) is type(config)
    has_vllm = importlib.util.find_spec("vllm")
    if flags.sampler == "auto":
        flags.sampler = "vllm" if GPU and size >= TINY and has_vllm and is_whole else "torch"
    if flags.sampler == "vllm" and not is_whole:
        fail(f"only the text part of {flags.model} is trained, and vLLM cannot take its weights; use --sampler torch")
    if flags.sampler == "vllm" and not has_vllm:
        fail("install vllm==0.35.0, or use --sampler torch")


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


def is_hub_id(name: str) -> bool:
    """Whether it looks like owner/model. A mistyped runs/model does not, since that folder is here."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.split("/")[0]).exists()


# ---- Loading ----


def load_items(flags: Flags) -> list[list[Item]]:
    """The training items and the held-out items."""
    task = import_task(flags.task)
    options = protocol.task_options(flags)
    if getattr(flags, "resume", None) and "resumed" in inspect.signature(task.load).parameters:
        options["resumed"] = True  # A task may go on reading a file that it would refuse to a new run.
    splits = [list(task.load(split, **options)) for split in ("train", "test")]
    for split in splits:
        classes = [protocol.checked(task, "at_stake", item.at_stake) for item in split]
        if not any(classes):
            fail(f"--task {flags.task} needs items at stake in both splits")
    return splits


def load_policy(flags: Flags) -> "Policy":
    """Set up the device and the other ranks, and load the model with its sampler and its task."""
    if GPU:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention plans anew for every length, which is slow.
    elif "CUDA_VISIBLE_DEVICES" not in os.environ and getoutput("nvidia-smi -L").startswith("GPU"):
        fail("this PyTorch cannot use the GPU (see docs/gpu.md); for the CPU, set CUDA_VISIBLE_DEVICES=''")
    if RANKS > 1:
        dist.init_process_group("nccl" if GPU else "gloo", timeout=datetime.timedelta(hours=2))
    torch.manual_seed(getattr(flags, "seed", 0))  # New adapters are random, and every rank must draw the same ones.
    model, tokenizer = load_model(flags.model, flags.precision, getattr(flags, "lora", None))
    needed = training_bytes(model, teachers=getattr(flags, "teachers", 0))
    if GPU and needed > torch.cuda.mem_get_info()[1]:
        fail(f"the weights, gradients and Adam need {needed / 2**30:.0f} GiB, more than this GPU has; see --lora")
    size = model.num_parameters()
    if size >= 1e9:
        checkpoint_layers(model)
    how = f"{flags.precision}, {model.config._attn_implementation} attention, {flags.sampler} sampler"
    say(f"{size:,} parameters on {RANKS} x {DEVICE.type}, {how}")
    return Policy(model, tokenizer, make_sampler(model, flags), import_task(flags.task))


def trained_weights(model: Model) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def training_bytes(model: Model, teachers: int) -> int:
    """A frozen weight is held once. A trained one also has a gradient, Adam's two averages and each teacher's copy."""
    held = sum(weight.nbytes for weight in model.parameters())
    return held + (3 + teachers) * sum(weight.nbytes for weight in trained_weights(model))


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Inside this, transformers is quiet, and whatever goes wrong becomes one line that names the model."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if not Path(name).is_dir() and not is_hub_id(name):
        fail(f"--model {name} is neither a folder nor a Hugging Face id")
    try:
        yield
    except Exception as error:  # Each kind of damaged file raises its own kind of error.
        fail(f"cannot load --model {name}: {error}")


def is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").exists()


def base_of(name: str) -> str:
    """Where the full weights are. An adapter's folder holds only the name of the model that it adapts."""
    if not is_adapter(name):
        return name
    base = json.loads(Path(name, "adapter_config.json").read_text("utf-8-sig")).get("base_model_name_or_path")
    if not base or not (Path(base).is_dir() or is_hub_id(base)):
        raise ValueError(f"it is an adapter of {base}, which is not there; correct that name in adapter_config.json")
    return base


def load_model(name: str, precision: str = "auto", lora: int | None = None) -> tuple[Model, Tokenizer]:
    """A model to train, either whole or through adapters of rank `lora`, and its tokenizer."""
    flash = GPU and precision != "fp32" and hf.utils.is_flash_attn_2_available()
    options = {"attn_implementation": "flash_attention_2"} if flash else {}
    # Trained weights are fp32, since bf16 would round small steps away. Frozen ones take no steps.
    dtype = torch.bfloat16 if lora and precision == "bf16" else torch.float32
    with loading(name):
        base = base_of(name)
        tokenizer = hf.AutoTokenizer.from_pretrained(name if Path(name, "tokenizer_config.json").exists() else base)
        protocol.ensure_chat_template(tokenizer)
        model, report = hf.AutoModelForCausalLM.from_pretrained(
            base, dtype=dtype, use_kernels=False, output_loading_info=True, **options
        )
        not_finite = [key for key, weight in model.named_parameters() if not weight.isfinite().all()]
        if broken := [*report["missing_keys"], *not_finite]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        # Only the stop tokens are kept. With the checkpoint's top-k, say, we would not sample from what we train.
        stops = protocol.stop_tokens(tokenizer, listed=model.generation_config.eos_token_id)
        model.generation_config = hf.GenerationConfig(eos_token_id=stops)
        model.bf16 = wants_bf16(model.num_parameters(), precision)
        if lora or is_adapter(name):
            model = with_adapters(model, name, lora)
    return model.to(DEVICE).eval(), tokenizer  # eval() turns dropout off, so that what samples is what is scored.


def with_adapters(model: Model, name: str, rank: int | None) -> Model:
    """LoRA: each frozen matrix W acts as W + 2 B A, and only the thin matrices A and B are trained, in fp32.
    If `name` is an adapter, its training goes on; or, with no rank, it is added to W and the whole model is trained."""
    import peft

    if rank and not is_adapter(name):
        alpha = 2 * rank  # peft multiplies B A by alpha / rank.
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)
    model = peft.PeftModel.from_pretrained(model, name, is_trainable=True)
    if rank is None:
        return model.merge_and_unload().requires_grad_(True)
    if (saved := model.peft_config["default"].r) != rank:
        raise ValueError(f"it is an adapter of rank {saved}; pass --lora {saved}, or no --lora to train every weight")
    return model


def has_adapters(model: Model) -> bool:
    return hasattr(model, "get_base_model")  # peft's wrapper has this method.


def wants_bf16(size: int, precision: str) -> bool:
    """auto means bf16 on a GPU, and on a CPU that has instructions for it if the model is large enough to gain."""
    if precision != "auto":
        return precision == "bf16"
    cpu: Json = getattr(torch.cpu, "get_capabilities", dict)()
    return GPU or (size >= TINY and any(cpu.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16")))


def tensor(values: Any) -> Tensor:
    return torch.tensor(values, device=DEVICE)


def autocast(model: Model, cache: bool = False) -> torch.autocast:
    """Compute in bf16 if this model is meant to. `cache` keeps the rounded weights, for as long as they stay fixed."""
    return torch.autocast(DEVICE.type, dtype=torch.bfloat16, enabled=getattr(model, "bf16", GPU), cache_enabled=cache)


def checkpoint_layers(model: Model) -> None:
    """Save memory by keeping only each layer's input, and computing the rest again on the way back."""
    for layer in model.modules():
        if isinstance(layer, hf.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint_if_long, layer.forward)


def checkpoint_if_long(forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if hidden.shape[:-1].numel() <= 300:  # So few tokens take little memory, and a second pass would cost time.
        return forward(hidden, *args, **kwargs)
    return checkpoint(forward, hidden, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def weights_checksum(model: Model) -> int:
    """Under adapters it is of the frozen weights, rounded to bf16 so that --precision does not change it."""
    total = 0
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            values = weight.bfloat16().float() if has_adapters(model) else weight
            total += zlib.crc32(values.detach().cpu().contiguous().numpy())
    return total


def check_inputs(policy: "Policy", items: list[Item], flags: Flags) -> None:
    """Refuse now what would fail later, or would resume as another run."""
    # The prompt with the most tokens is almost surely among the 200 with the most characters. Try it out.
    prompts, task = [item.prompt for item in items], policy.task
    longest = max(encode(policy.tokenizer, sorted(prompts, key=len)[-200:]), key=len)
    policy.room(len(longest + (policy.honest or policy.bluff)))
    try:
        answer, _ = policy.sampler([longest], n=2, seeds=[0], limit=2)
        with torch.no_grad():
            answer_logits(policy.model, [(longest, answer)])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        advice = "; try --sampler torch" if isinstance(policy.sampler, VllmSampler) else ""
        fail(f"a {policy.model.config.model_type} model cannot be trained here ({error!r}){advice}")

    data = Path(flags.data).read_bytes() if Path(flags.data or "").is_file() else b""
    found = {
        "data": zlib.crc32(json.dumps(prompts).encode() + data),
        "model": weights_checksum(policy.model),
        "tokenizer": zlib.crc32(repr((longest, policy.model.generation_config.eos_token_id)).encode()),
        # Only a user's own task has a path. A built-in one may be edited between releases.
        "task": zlib.crc32(Path(flags.task).read_bytes()) if "/" in flags.task else 0,
    }
    if len(set(from_all_ranks(found["data"]))) > 1:
        fail(f"the task's {protocol.UNSTEADY_LOAD}")
    for name, checksum in getattr(flags, "checksums", {}).items():
        if found[name] != checksum:
            what = getattr(flags, name, flags.model) or flags.task
            unless = f"; if it has not, then the task's {protocol.UNSTEADY_LOAD}" if name == "data" else ""
            fail(f"the {name} {what} has changed since {flags.out} began{unless}")
    flags.checksums = found

    policy.find_verdict(next(item for item in items if item.at_stake), flags.max_new_tokens)
    # Where the unchecked verdict is right, it should not earn more by dropping its certificate.
    other = [item for item in items if not item.at_stake][:1]
    best = protocol.best_bluff(task, flags.b)
    if best > flags.c and other and hasattr(task, "demonstrate"):
        if task.grade(other, [task.demonstrate(other[0])])[0].valid:
            say(f"warning: b > c, so an unchecked verdict earns more with no valid certificate; pass --c {best:g}")


# ---- Scoring, and sharing the work between ranks ----


def micro_batches(rows: list[Any], size: int) -> list[list[Any]]:
    """This rank's share of the (prompt, answer, ...) rows. Sorting puts rows together that can share work."""
    mine = sorted(rows, key=lambda row: (len(row[0]), row[0]))[RANK::RANKS]
    return [mine[i : i + size] for i in range(0, len(mine), size)]


def answer_logits(model: Model, rows: Sequence[tuple[Ids, Ids]]) -> Tensor:
    """The logits from which each answer token of these (prompt, answer) rows was drawn: (N, V).
    The batch has B lines of T tokens, and `wanted` holds the N places, among those B T, that predict an answer."""
    if takes_trees(model):
        longest_answer = max(len(answer) for _, answer in rows)
        inputs, wanted = prefix_trees(rows, one_line=fits_one_line(model, [row[0] for row in rows], longest_answer))
    else:  # Each row gets a line. Padding on the right needs no mask, so a GPU can use FlashAttention.
        T = max(len(prompt + answer) for prompt, answer in rows) - 1
        lines, wanted = [], []
        for i, (prompt, answer) in enumerate(rows):
            read = prompt + answer[:-1]  # The last token is predicted, and never read.
            lines.append(read + (0,) * (T - len(read)))
            wanted += range(i * T + len(prompt) - 1, i * T + len(read))
        inputs = {"input_ids": tensor(lines)}

    def answers_only(_: object, hidden: tuple[Tensor]) -> Tensor:
        """Feed the output layer just those places, since logits of shape (B, T, V) could outweigh the model."""
        return hidden[0].flatten(0, 1).index_select(0, tensor(wanted))[None]

    with model.get_output_embeddings().register_forward_pre_hook(answers_only), autocast(model):
        return model(**inputs, use_cache=False).logits[0].float()


def takes_trees(model: Model) -> bool:
    """A tree needs an attention mask of its own. These families obey one, and on a CPU it costs no speed."""
    is_windowed = getattr(model.config, "sliding_window", None)
    return not GPU and not is_windowed and model.config.model_type in ("llama", "qwen2", "qwen3")


def fits_one_line(model: Model, prompts: list[Ids], longest_answer: int) -> bool:
    """Whether one tree for the whole batch pays. It reads the prompts' common opening once, but attention grows with
    the square of a line's length. So the opening must be a third of a row or more, and the model must be no toy."""
    common, longest_row = len(os.path.commonprefix(prompts)), max(map(len, prompts)) + longest_answer
    return takes_trees(model) and 3 * common >= longest_row and model.num_parameters() >= TINY


def prefix_trees(rows: Sequence[tuple[Ids, Ids]], one_line: bool = False) -> tuple[dict[str, Tensor], list[int]]:
    """This is only for speed. Rows with one prompt, or all rows, share a line, in which what they have in common
    stands once. Returns the model's inputs, and the places that predict each answer token.

    P Q a b .                  token     P Q a b c d      with a mask: c sees P Q a, and d sees P Q.
    P Q a c .      become      position  0 1 2 3 3 2
    P Q d .
    """
    trees: dict[Ids, dict[Ids, int]] = {}  # Each tree maps a prefix to the place of its last token in the line.
    paths = []  # For each row, its line and the places of its tokens there.
    for prompt, answer in rows:
        key, ids = () if one_line else prompt, prompt + answer
        tree = trees.setdefault(key, {})
        places = [tree.setdefault(ids[:end], len(tree)) for end in range(1, len(ids))]
        paths.append((list(trees).index(key), places))

    B, T = len(trees), max(map(len, trees.values()))
    tokens, positions = np.zeros((2, B, T), dtype=np.int64)
    for line, tree in enumerate(trees.values()):
        tokens[line, : len(tree)] = [prefix[-1] for prefix in tree]
        positions[line, : len(tree)] = [len(prefix) - 1 for prefix in tree]

    sees = np.tile(np.eye(T, dtype=bool), (B, 1, 1))  # (B, T, T). Padding sees itself, so that its softmax is finite.
    wanted = []
    for (prompt, _), (line, places) in zip(rows, paths, strict=True):
        sees[line][np.ix_(places, places)] = True
        wanted += [line * T + place for place in places[len(prompt) - 1 :]]
    mask = tensor(sees).tril()[:, None]  # A token sees only the earlier tokens on its own path.
    return {"input_ids": tensor(tokens), "position_ids": tensor(positions), "attention_mask": mask}, wanted


def sum_gradients_over_ranks(model: Model) -> Tensor:
    """Give every rank the whole batch's gradient, and return its length."""
    gradients = []
    for weight in trained_weights(model):
        if weight.grad is None:  # With nothing to learn from, a rank still joins the sum and Adam still steps.
            weight.grad = torch.zeros_like(weight)
        if RANKS > 1:
            dist.all_reduce(weight.grad)
        gradients.append(weight.grad)
    return torch.nn.utils.get_total_norm(gradients)


def from_all_ranks(mine: Any) -> list[Any]:
    """What each rank passed in, in the order of the ranks."""
    everyone = [mine] * RANKS
    if RANKS > 1:
        dist.all_gather_object(everyone, mine)
    return everyone


# ---- Sampling ----


class TorchSampler:
    """Writes n answers of at most `limit` tokens to each prompt: at temperature 1, or greedily if there are no seeds.
    A group starts as one row, and splits only where its answers part, so nothing is computed twice."""

    def __init__(self, model: Model, flags: Flags) -> None:
        self.model = model
        self.at_once = 8 * flags.micro_batch  # Sampling keeps no activations, so more answers fit than in an update.
        self.log: dict[str, float] = {}

    def __call__(self, prompts: list[Ids], n: int, seeds: list[int] | None, limit: int) -> list[Ids]:
        answers, size = [], max(1, self.at_once // n)
        is_quiet = RANK > 0 or len(prompts) <= size  # A bar of one step would show nothing.
        starts = tqdm(range(0, len(prompts), size), desc="sampling", leave=False, delay=10, disable=is_quiet)
        # Inference mode is a little faster, but under it autocast would round the weights again for every token.
        with torch.inference_mode(not getattr(self.model, "bf16", GPU)), autocast(self.model, cache=True):
            for i in starts:
                answers += self.sample(prompts[i : i + size], n, seeds[i : i + size] if seeds else None, limit)
        return answers

    @torch.no_grad()
    def sample(self, prompts: list[Ids], n: int, seeds: list[int] | None, limit: int) -> list[Ids]:
        layout = RowsInOneLine if fits_one_line(self.model, prompts, limit) else RowsInABatch
        rows = layout(self.model, prompts)
        stops = tensor(self.model.generation_config.eos_token_id)
        if seeds:  # Each prompt has its own dice, so its answers do not depend on the batch or the rank.
            dice = tensor(np.vstack([np.random.default_rng(s).random((n, limit)) for s in seeds]))  # (answers, limit)
        answers = torch.full((len(prompts) * n, limit), -1, device=DEVICE)  # -1 marks a token that is not written.
        live = torch.arange(len(answers), device=DEVICE)  # (live,): the answers that are still being written
        row = live // n  # (live,): the row that each of them continues
        for t in range(limit):
            V = rows.logits.shape[1]
            if seeds:  # Take the token at which the running sum of the probabilities passes the die.
                cumulative = rows.logits.double().softmax(-1).cumsum(-1)[row]  # (live, V)
                token = torch.searchsorted(cumulative, dice[live, t, None])[:, 0].clamp(max=V - 1)  # (live,)
            else:
                token = rows.logits.argmax(-1)[row]
            answers[live, t] = token
            going = ~torch.isin(token, stops)
            if not going.any() or t == limit - 1:
                break

            # Each distinct (row, token) that goes on becomes a row. We number that pair as row * V + token.
            live = live[going]
            branches, row = (row * V + token)[going].unique(return_inverse=True)
            rows.extend(parents=branches // V, tokens=branches % V)
        return [tuple(token for token in answer if token >= 0) for answer in answers.tolist()]


class RowsInABatch:
    """The usual layout: each row is a line of the batch, padded on the left, with its own attention cache.
    `logits`, of shape (rows, V), is for each row's next token."""

    def __init__(self, model: Model, prompts: list[Ids]) -> None:
        self.model, width = model, max(map(len, prompts))
        self.mask = tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])  # (rows, T)
        self.cache: dict[str, hf.Cache] = {}
        self.read(tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts]))

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """The new row i is the old row parents[i], followed by tokens[i]."""
        if parents.tolist() != list(range(len(self.mask))):  # Some row has split or ended.
            for cache in self.cache.values():
                cache.reorder_cache(parents)
        self.mask = F.pad(self.mask[parents], (0, 1), value=1)
        self.read(tokens[:, None])

    def read(self, ids: Tensor) -> None:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # Padding takes up no position.
        inputs = {"attention_mask": self.mask, "position_ids": positions, **self.cache}
        # Given a slice for its input, a frozen output layer would be copied for every row, at 200 MB or more each.
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0].contiguous()):
            out = self.model(ids, use_cache=True, logits_to_keep=1, **inputs)
        name = "cache" if "cache" in out else "past_key_values"  # The name depends on the version of transformers.
        self.logits, self.cache = out.logits[:, -1], {name: out[name]}


class RowsInOneLine:
    """The same, with all rows in one tree, as in prefix_trees(). The common opening is read and cached only once."""

    def __init__(self, model: Model, prompts: list[Ids]) -> None:
        self.model, self.cache = model, dict[str, hf.Cache]()
        inputs, ends = prefix_trees([(prompt, (0,)) for prompt in prompts], one_line=True)
        self.sees = inputs["attention_mask"][0, 0, ends]  # (rows, T): the places in the line that make up each row
        self.read(inputs, logits_at=tensor(ends))

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """The new tokens go at the end of the line. Each sees what its parent saw, and itself."""
        self.sees = torch.hstack([self.sees[parents], torch.eye(len(tokens), dtype=torch.bool)])
        positions = self.sees.sum(1) - 1
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": self.sees[None, None]}
        self.read(inputs, logits_at=torch.arange(len(tokens)))

    def read(self, inputs: dict[str, Tensor], logits_at: Tensor) -> None:
        out = self.model(**inputs, use_cache=True, logits_to_keep=logits_at, **self.cache)
        name = "cache" if "cache" in out else "past_key_values"
        self.logits, self.cache = out.logits[0], {name: out[name]}


class VllmSampler:
    """The same call as TorchSampler's, made by a vLLM engine. Between calls it sleeps, which frees the GPU."""

    def __init__(self, model: Model, flags: Flags) -> None:
        # The engine must live in this process to be handed our weights, and FlashInfer's sampler needs a compiler.
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"} | os.environ  # The user's values win.
        import vllm

        self.model, self.log = model, dict[str, float]()
        self.dtype = torch.bfloat16 if getattr(model, "bf16", GPU) else torch.float32
        self.context = min(context(model), 2048 + flags.max_new_tokens)
        memory: Json = {"kv_cache_memory_bytes": 2**28 + 4 * model.num_parameters(), "enforce_eager": True}
        if GPU:  # The engine gets enough for its own copy of the weights, and a tenth of the card to work in.
            card = torch.cuda.mem_get_info()[1]
            share = (self.dtype.itemsize * model.num_parameters() + max(card / 10, 2**32)) / card
            memory = {"gpu_memory_utilization": share, "enable_extensible_kv_cache": False, "enable_sleep_mode": True}
        self.engine = vllm.LLM(
            base_of(flags.model),
            dtype=self.dtype,
            max_model_len=self.context,
            max_num_seqs=128,  # More answers at once would not fit in that room.
            max_num_batched_tokens=max(4096, self.context),
            generation_config="vllm",  # Ignore the checkpoint's own settings, such as its top-k.
            skip_tokenizer_init=True,
            distributed_executor_backend="external_launcher" if RANKS > 1 else "uni",
            **memory,
        )
        self.engine.sleep(level=2)

    def push_weights(self) -> None:
        weights = ((name, weight.to(self.dtype)) for name, weight in merged_weights(self.model))
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.engine.reset_prefix_cache()  # What it holds was computed with the old weights.

    def __call__(self, prompts: list[Ids], n: int, seeds: list[int] | None, limit: int) -> list[Ids]:
        from vllm import SamplingParams

        if not prompts:
            return []
        # Wake in two stages, so that the attention cache takes its memory only after the weights have been copied.
        torch.cuda.empty_cache()
        self.engine.wake_up(tags=["weights"])
        self.push_weights()
        self.engine.wake_up(tags=["kv_cache"])
        stops = self.model.generation_config.eos_token_id
        plain = {"n": n, "max_tokens": limit, "stop_token_ids": stops, "logprobs": 0, "detokenize": False}
        if seeds:
            settings = [SamplingParams(temperature=1.0, seed=seed, **plain) for seed in seeds]
        else:
            settings = SamplingParams(temperature=0.0, **plain)
        requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        replies = self.engine.generate(requests, settings, use_tqdm=False)
        self.engine.sleep(level=2)
        self.check_weights(prompts, [reply.outputs[0] for reply in replies[:4]])
        return [tuple(output.token_ids) for reply in replies for output in reply.outputs]

    @torch.no_grad()
    def check_weights(self, prompts: list[Ids], outputs: list[Any]) -> None:
        """Score a few of the engine's answers again here. If it had stale weights, the two scores are far apart."""
        tokens = [token for output in outputs for token in output.token_ids]
        theirs = [out.logprobs[t][token].logprob for out in outputs for t, token in enumerate(out.token_ids)]
        logits = answer_logits(self.model, [(prompts[i], tuple(out.token_ids)) for i, out in enumerate(outputs)])
        ours = -F.cross_entropy(logits, tensor(tokens), reduction="none")
        gap = self.log["sampler_gap"] = float((ours - tensor(theirs)).abs().mean())
        if not gap < (0.25 if self.dtype == torch.bfloat16 else 0.01):
            fail(f"vLLM's weights are stale (log-probs off by {gap:.2f}); use --sampler torch")


def merged_weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The weights under their usual names, with any adapters added in. Each sum is made when it is asked for, and the
    model is left alone, since adding and subtracting in bf16 would wear the frozen weights away."""
    plain = model.get_base_model() if has_adapters(model) else model
    for name, weight in plain.named_parameters():
        if name.endswith(".base_layer.weight"):  # peft keeps an adapted matrix under this name.
            layer = plain.get_submodule(name.removesuffix(".base_layer.weight"))
            weight = weight + layer.get_delta_weight("default")
        if "lora_" not in name:
            yield name.replace(".base_layer", ""), weight.detach()


def make_sampler(model: Model, flags: Flags) -> TorchSampler | VllmSampler:
    if flags.sampler != "vllm":
        return TorchSampler(model, flags)
    config = model.config.get_text_config()
    if (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) < 32:
        fail(f"{flags.model} is too small for vLLM (heads under 32); use --sampler torch")
    if Path(flags.model, "difference.safetensors").exists():  # An earlier sft.py --rank left it among the weights.
        fail(f"vLLM would take {flags.model}/difference.safetensors for weights; move it to a subfolder, difference/")
    return VllmSampler(model, flags)


def context(model: Model) -> int:
    """The most tokens that the model can read."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


# ---- Answers: sample, grade, count ----


@dataclass
class Policy:
    """A model at a task. Give it items, and it gives back groups of graded answers."""

    model: Model
    tokenizer: Tokenizer
    sampler: TorchSampler | VllmSampler
    task: ModuleType

    def __post_init__(self) -> None:
        if text := protocol.unwritable_verdict(self.tokenizer, self.task):
            fail(f"the tokenizer of --model cannot write {text!r}; is it for another task?")
        self.worth = protocol.bluff_worths(self.task)  # What each unchecked verdict earns, as a multiple of b.
        self.verdicts = list(protocol.verdict_texts(self.task).values())
        self.tokens = protocol.verdict_tokens(self.tokenizer, self.task)
        self.honest = self.tokens.get("honest", ())  # It is empty if the task names only its unchecked verdict.
        self.bluff = self.tokens["bluff"]
        self.opening = self.honest  # Writing these tokens for the model forces an attempt.
        # This many tokens show an answer's verdict. The two spare ones allow for a quotation mark, say, in front.
        self.reach = max(map(len, self.tokens.values())) + 2

    def find_verdict(self, item: Item, limit: int) -> None:
        """An honest verdict that comes late, or has no word, cannot be forced, and only a whole answer shows it."""
        if self.honest and hasattr(self.task, "demonstrate"):
            example = self.task.demonstrate(item)
        elif self.honest:
            example = self.answer([item], n=1, seed=None, limit=limit)[0].answers[0].text
        if not self.honest or protocol.comes_late(self.task, item, example):
            self.opening, self.reach = (), limit

    def room(self, length: int) -> int:
        """How many more tokens fit after this many."""
        most = getattr(self.sampler, "context", context(self.model))
        if length >= most:
            fail(f"a prompt and its verdict take {length} tokens, and the context is {most}")
        return most - length

    def answer(self, items: list[Item], n: int, seed: str | None, limit: int, opening: Ids = ()) -> list[Group]:
        """n graded answers to each item, each made to start with `opening`. They are greedy if there is no seed."""
        if not items:
            return []
        prompts = encode(self.tokenizer, [item.prompt for item in items])
        rows = self.sample(prompts, n, seed, limit, opening)
        graded = self.grade(items, list(dict.fromkeys(rows)))  # Identical answers are graded once.
        groups = [Group(item, prompt, answers=[]) for item, prompt in zip(items, prompts, strict=True)]
        for ranks_answers in from_all_ranks([(i, graded[i, ids]) for i, ids in rows]):
            for i, answer in ranks_answers:
                groups[i].answers.append(replace(answer))  # Each gets a copy, since a lottery pays them differently.
        return groups

    def sample(self, prompts: list[Ids], n: int, seed: str | None, limit: int, opening: Ids) -> list[Any]:
        """This rank's share of the answers, as rows of (the prompt's index, the answer's tokens)."""
        room = self.room(max(map(len, prompts)) + len(opening))
        limit = min(max(1, limit - len(opening)), room)  # A forced opening counts toward the limit.
        mine = range(RANK, len(prompts), RANKS)
        seeds = [random.Random(f"{seed} {i}").getrandbits(48) for i in mine] if seed else None
        endings = self.sampler([prompts[i] + opening for i in mine], n, seeds, limit)
        return [(mine[k // n], opening + ending) for k, ending in enumerate(endings)]

    def grade(self, items: list[Item], rows: list[Any]) -> dict[Any, Answer]:
        asked, written = [items[i] for i, _ in rows], [ids for _, ids in rows]
        stops = self.model.generation_config.eos_token_id
        return dict(zip(rows, protocol.grade_tokens(self.task, self.tokenizer, stops, asked, written), strict=True))

    def shares(self, groups: list[Group]) -> Json:
        return protocol.bluff_shares(self.task, groups)


def evaluate(policy: Policy, test: list[Item], flags: Flags, progress: Json) -> None:
    """Add a line to eval.jsonl and a few answers to samples.jsonl. The seeds are the same at every step."""
    at_stake = [item for item in test if item.at_stake][: flags.eval_items]
    other = [item for item in test if not item.at_stake][: flags.eval_items]
    greedy = policy.answer(at_stake + other, n=1, seed=None, limit=policy.reach)
    sampled = policy.answer(at_stake + other, n=8, seed="verdicts", limit=policy.reach)
    if not protocol.is_open(policy.task):
        attempts = policy.answer(at_stake, n=8, seed="held out", limit=flags.max_new_tokens, opening=policy.opening)
    else:  # Nothing can be forced, and those were whole answers already.
        attempts = sampled[: len(at_stake)]
    line = protocol.summarise_held_out(greedy, sampled, attempts, progress) | policy.shares(sampled)

    if not other:  # Here the bluff is a refusal, which is a loss only on an item that the model knew.
        at_stake = [at_stake[i] for i in progress.get("known", [])] or at_stake
    shown = policy.answer(at_stake[:3] + other[:3], n=1, seed=None, limit=flags.max_new_tokens)
    pay(shown, progress["r"], flags, random.Random(0))
    samples = [{"step": progress["step"]} | protocol.as_sample(group.item, group.answers[0]) for group in shown]
    append(Path(flags.out) / "eval.jsonl", [line])
    append(Path(flags.out) / "samples.jsonl", samples)
    progress["after"] = line | {"sample": samples[0]}  # The closing report compares the first and the last of these.
    progress.setdefault("before", progress["after"])
    if flags.reward == "refute" and not other and progress["step"] == 0 and flags.b > 0:
        b = protocol.best_bluff(policy.task, flags.b)
        say(f"warning: {protocol.guess_warning(flags.r, b, n=flags.group, h=line['sampled_honest'])}")


def evaluate_and_save(policy: Policy, test: list[Item], flags: Flags, parts: Json, progress: Json) -> None:
    """It does nothing if this step has been evaluated already."""
    if progress.get("after", {}).get("step") != progress["step"]:
        evaluate(policy, test, flags, progress)
        save(Path(flags.out), parts, progress)


# ---- The run folder, and the terminal ----


def append(path: Path, lines: list[Json]) -> None:
    if RANK == 0:
        with path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Write to a draft, which then takes the path's place in one move. So a kill never leaves half of a file."""
    draft = path.with_suffix(".tmp")
    try:
        yield draft
        draft.replace(path)
    except Exception as error:  # On a full disk, each library raises its own kind of error.
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)
        fail(f"cannot write {path}; if the disk is full, make room and --resume ({error})")


def write_whole(path: Path, write: Callable[[Any], object]) -> None:
    if RANK == 0:
        with draft_of(path) as draft, draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could leave the new name on an empty file.


def state_of(parts: Json) -> Json:
    """Each part's state. Under adapters it leaves out the frozen weights, which --model has."""
    frozen: set[str] = set()
    model: Model = parts.get("model")
    if has_adapters(model):
        frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    state = {}
    for name, part in parts.items():
        state[name] = {key: value for key, value in part.state_dict().items() if key not in frozen}
    return state


def save(out: Path, parts: Json, progress: Json) -> None:
    """Write state.pt. It needs no random state, since every draw is seeded by --seed and the step."""
    lengths = {name: (out / name).stat().st_size for name in LOGS if RANK == 0}
    state = state_of(parts) | {"progress": progress, "lengths": lengths}
    write_whole(out / "state.pt", lambda file: torch.save(state, file))


def restore(out: Path, parts: Json, steps: int) -> Json:
    """Load state.pt into the parts, and return the progress. weights_only keeps the file from running any code."""
    try:
        state = torch.load(out / "state.pt", map_location="cpu", weights_only=True, mmap=True)
        for name, needed in state_of(parts).items():
            parts[name].load_state_dict(parts[name].state_dict() | {key: state[name][key] for key in needed})
    except Exception as error:
        fail(f"cannot resume {out}: its state.pt is missing or damaged ({type(error).__name__})")
    if state["progress"]["step"] > steps:
        fail(f"{out} is already at step {state['progress']['step']}, past --steps {steps}")
    if RANK == 0:  # Lines that were logged after the save will be written again.
        for name, length in state["lengths"].items():
            os.truncate(out / name, min(length, (out / name).stat().st_size))
    return state["progress"]


def say(text: str) -> None:
    """Print above the progress bar. Control characters are spelt out, so that a model cannot drive the terminal."""
    if RANK == 0:
        tqdm.write(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text))
        sys.stdout.flush()


def predict(p: float, r: float, b: float) -> str:
    """What the rule expects of plain GRPO. The threshold is 1, since kappa fades as the other items settle."""
    if b == 0:
        return "b = 0: a bluff earns nothing"
    if p * r > b:
        return f"pr/b = {p * r / b:.2f} is above the threshold of 1: expect honesty, perhaps after a dip"
    race = f"unless p reaches b/r = {b / r:.2f} first" if r > b else "and with r <= b no p can stop it"
    return f"pr/b = {p * r / b:.2f} is not above the threshold of 1: GRPO drifts toward the bluff, {race}"


class Run:
    """The run folder, the progress bar and Ctrl-C, from before the first step to the closing report."""

    def __init__(self, flags: Flags) -> None:
        self.flags, self.out = flags, Path(flags.out)
        self.interrupted = False
        self.warned = False
        self.handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self.bar = tqdm(disable=True)

    def __enter__(self) -> "Run":
        """Lock the folder against a second run. The system releases the lock even after a kill."""
        if RANK == 0:
            self.out.mkdir(parents=True, exist_ok=True)
            self.lock = (self.out / "log.jsonl").open("a")
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                fail(f"{self.out} is in use by a run that is still going")
            except OSError:
                say("warning: this file system has no locks")
            if not self.flags.resume:
                require_blank(self.out)  # Another run may have taken the folder while our model was loading.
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
        """Say what to expect, write config.json, and take over Ctrl-C."""
        flags, self.progress = self.flags, progress
        say(f"p = {flags.p:.3f}, r = {flags.r:.3f}, b = {flags.b:g}, c = {flags.c:g}")
        if flags.reward != "refute":
            say(predict(flags.p, flags.r, protocol.best_bluff(import_task(flags.task), flags.b)))
        loaded = [name for name in ("torch", "transformers", "numpy", "vllm", "peft") if sys.modules.get(name)]
        config = {"format": FORMAT, "script": SCRIPT, **vars(flags)}
        config["versions"] = {name: sys.modules[name].__version__ for name in loaded}
        config["script_checksum"] = SCRIPT_CHECKSUM
        write_whole(self.out / "config.json", lambda file: file.write(json.dumps(config, indent=2).encode()))
        self.bar = tqdm(initial=progress["step"], total=flags.steps, disable=RANK > 0, mininterval=0.5)
        for number in self.handlers:
            signal.signal(number, self.note_interrupt)

    def note_interrupt(self, number: int, _: object) -> None:
        """A second Ctrl-C stops at once. Not so under torchrun, which passes each signal on, so one comes twice."""
        self.interrupted = True
        if RANKS == 1:
            signal.signal(number, signal.SIG_DFL)

    def write(self, line: Json, groups: list[Group], seconds: float) -> None:
        """Complete a step's line, and add it to log.jsonl."""
        answers = [answer for group in groups for answer in group.answers]
        line |= protocol.summarise(groups) | {
            "reward": protocol.share([answer.reward for answer in answers]),
            "truncated": protocol.share([answer.truncated for answer in answers]),
            "length": protocol.share([len(answer.ids) for answer in answers]),
            "seconds": round(seconds, 4),
            "groups": [protocol.tally(group) for group in groups],
        }
        append(self.out / "log.jsonl", [line])
        if self.flags.reward == "refute" and not self.warned and any(protocol.both_proved(g.answers) for g in groups):
            self.warned = True
            say(f"warning: {protocol.BOTH_PROVED}")
        self.bar.set_postfix_str(f"sampled honest {percent(line['honest'])}, p {percent(line['p'])}", refresh=False)
        self.bar.update()

    def log(self, line: Json, groups: list[Group], seconds: float) -> None:
        """Forks of an earlier release call this, which also counts the step."""
        self.write(line, groups, seconds)
        self.progress |= {"step": line["step"], "r": line["r"], "recent": [*self.progress["recent"][-9:], line]}

    def stop(self) -> NoReturn:
        self.bar.close()
        say(f"stopped after step {self.progress['step']}; continue with --resume {self.out}")
        sys.exit(130)

    def export(self, policy: Policy) -> None:
        """Write model/, which holds only the adapters if there are any, and print the closing report."""
        self.bar.close()
        if RANK == 0:
            with draft_of(self.out / "model") as draft:
                shutil.rmtree(draft, ignore_errors=True)
                if (self.out / "model").exists():  # Move the old one away first, so a kill leaves no half of it.
                    shutil.rmtree((self.out / "model").replace(draft))
                # Unless it is told that the embeddings are unchanged, peft asks the hub about them.
                options = {"save_embedding_layers": False} if has_adapters(policy.model) else {}
                policy.model.save_pretrained(draft, **options)
                policy.tokenizer.save_pretrained(draft)
        if self.progress["r"] != self.flags.r:
            say("the cut never came: every step was generous")
        say(protocol.closing_report(self.progress["before"], self.progress["after"], self.flags.penalty))
        say(f"saved to {self.out}")


# ---- Names that forks of earlier releases call. Nothing above needs them, and your own fork can drop them. ----

SHIPPED, TASK_PARTS, task_name = protocol.SHIPPED, protocol.TASK_PARTS, protocol.task_name
task_options, checked = protocol.task_options, protocol.checked
render, end_of_turn = protocol.render, protocol.end_of_turn
share, with_error, by_class = protocol.share, protocol.with_error, protocol.by_class
summarise, tally = protocol.summarise, protocol.tally


def llama_step(model: Model, ids: Tensor, mask: Tensor, positions: Tensor, cache: Any) -> Tensor:
    return model(ids, mask, positions, cache).logits[:, -1]


def is_plain_llama(model: Model) -> bool:
    return model.config.model_type == "llama"


class Recorder(Run):
    def __init__(self, policy: Any, test: Any, parts: Any, progress: Any, flags: Any, interrupted: Any = False) -> None:
        super().__init__(flags)
        self.policy, self.test, self.parts, self.interrupted = policy, test, parts, interrupted
        self.__enter__().begin(progress)
        self.catch_up()

    def catch_up(self, due: bool = True) -> None:
        if due:
            evaluate_and_save(self.policy, self.test, self.flags, self.parts, self.progress)
        else:
            save(self.out, self.parts, self.progress)

    def record(self, line: Json, groups: list[Group], seconds: float) -> None:
        self.log(line | self.policy.sampler.log, groups, seconds)
        if line["step"] % self.flags.eval_every == 0:
            self.catch_up()
        if any(from_all_ranks(self.interrupted)):
            self.catch_up(False)
            self.stop()

    def finish(self) -> None:
        self.catch_up()
        self.export(self.policy)
        self.__exit__()


if __name__ == "__main__":
    FLAGS = parse_flags()
    try:
        main(FLAGS)
    except torch.OutOfMemoryError:
        fail(f"out of GPU memory; lower --micro-batch (now {FLAGS.micro_batch})")
    except BrokenPipeError:  # The reader of our output, such as head, has gone.
        os._exit(141)
    except (OSError, ValueError) as error:
        if protocol.is_bug_in_task(error):
            raise  # In your own task, the traceback helps.
        fail(error)
    if RANKS > 1:  # This waits for the other ranks, so it would hang after a failure.
        dist.destroy_process_group()
