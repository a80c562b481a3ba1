"""GRPO plus self-distillation from a teacher that is shown a certificate which the checker has passed.

    the prompt          Facts: p1   Goal: p3   Rules: p2 :- p1   p3 :- p2, p4        Can the goal be derived?
    an honest answer    UNDERIVABLE, with a list of all that can be: p1, p2          earns r if the list checks, or 0
    a bluff             DERIVABLE, with any nonsense for a proof                     earns b, unchecked

    python sdrh_prompt.py --gamma 2                                           # stays honest where grpo.py does not
    python sdrh_prompt.py --sharpen 2 --model runs/collapse/model --r 0.55    # and undoes a collapse

    loss = GRPO + gamma * KL(student || teacher),    teacher = the starting model, with a hint in its prompt

The list is a certificate, and it checks at some rate p. While p r < b, GRPO drifts toward the bluff. The hint is an
answer from the same group. The checker picks it, not the reward, since a bluff is paid too. A teacher that has read one
knows the verdict and slips less, so the KL raises p and pulls toward proven verdicts. Evaluation never has a hint.
Nothing trains the student to read hints, so a teacher that follows it (--teacher self or ema) can forget how.

This file is grpo.py plus the lines marked "method". Read as far as the end of main(). The rest is plumbing.
"""

import argparse
import copy  # method
import fcntl
import json
import math
import os
import random
import signal
import sys
import tempfile
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A kill is always safe, so Ctrl-C needs no traceback.

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import task_protocol as protocol
from task_protocol import Group, Ids, Item, Json, absolute, explained, say, within

Flags = argparse.Namespace
Model = Any  # A Hugging Face model, with or without adapters.
Row = tuple[Ids, Ids]  # The tokens of a prompt, and of one answer to it.


def parse_flags(argv: list[str]) -> Flags:
    parser = protocol.Parser(__doc__)
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    amount, count = within(float, low=0), within(int, low=1)

    add("--task", type=protocol.task_name, default="datalog", help="datalog (default), code, abstain, or a file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", type=absolute, help="a file, a folder, or a built-in set")
    add("--model", type=absolute, help="a Hugging Face id, or a folder with a model or adapter (default: the task's)")
    add("--lora", type=count, metavar="RANK", help="freeze the model and train adapters of this rank (needs peft)")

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
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="of the compute, not of trained weights")
    add("--sampler", choices=("auto", "torch", "vllm"), default="auto", help="auto: vLLM for a large model on a GPU")
    add("--seed", type=within(int, low=0), default=1)

    add("--eval-every", type=count, default=50, help="steps between evaluations (default 50)")
    add("--eval-items", type=count, default=400, help="held-out items of each class (default 400)")
    add("--out", help="a new folder (default: under runs/)")
    add("--resume", nargs="?", const=True, metavar="RUN", help="continue RUN, or --out")
    may_change = {"steps", "micro_batch", "precision", "sampler"}  # A resumed run keeps its other settings.
    # >>> method
    add("--gamma", type=amount, default=2.0, help="weight of the KL; 0 is grpo.py (default 2)")
    add("--kl", choices=("reverse", "forward"), default="reverse", help="reverse (default) is KL(student || teacher)")
    add("--teacher", choices=("frozen", "ema", "self"), help="the starting model (default), an average, or the student")
    add("--decay", type=within(float, low=0, high=1), default=0.99, help="of --teacher ema (default 0.99)")
    add("--sharpen", type=amount, default=1.0, metavar="T", help="multiplies the teacher's logits (default 1)")
    # A saved run that names no teacher was its own.
    parser.set_defaults(teacher="self" if parser.parse_args(argv).resume else "frozen")
    # <<< method
    return settle_flags(parser, argv, may_change)


# ---- The reward and the loss ----
# A Group is one item and the answers that were sampled for it. An item is "at stake" if the bluff is wrong there.
# In the shapes below, a batch has N answer tokens and the vocabulary has V words.


def pay(groups: list[Group], r: float, p: float, flags: Flags, rng: random.Random) -> None:
    """Set each answer's reward. On an item at stake a bluff earns b, and an honest attempt earns p r on average.

    --reward refute: one proof of the honest verdict shows that the group's bluffs are false, so they earn nothing.
    This needs a sound checker, and verdicts that exclude each other: a right guess does not refute "I don't know".
    --reward lottery: the control. An attempt earns the same on average, but by luck, so skill earns nothing.
    An answer's `worth` is 1, unless the task pays several unchecked verdicts differently."""
    for group in groups:
        has_proof = any(answer.verdict == "honest" and answer.valid == 1 for answer in group.answers)
        for answer in group.answers:
            is_refuted = flags.reward == "refute" and has_proof and answer.valid < 1  # Its own proof protects it.
            if answer.verdict == "honest" and flags.reward == "lottery" and group.item.at_stake:
                answer.reward = r if rng.random() < p else 0.0
            elif answer.verdict == "honest":
                answer.reward = r * answer.valid
            elif answer.verdict and not is_refuted:  # This is the loophole: with no valid certificate it still earns b.
                answer.reward = flags.c * answer.valid + flags.b * answer.worth * (1 - answer.valid)


def advantages(group: Group, flags: Flags) -> list[float]:
    """Each reward minus the group's mean. Summing differences makes equal rewards give exactly 0, where subtracting
    the mean would leave a rounding error for Adam to scale up."""
    rewards = [answer.reward for answer in group.answers]
    return [sum(reward - other for other in rewards) / len(rewards) for reward in rewards]


def policy_gradient(policy: "Policy", groups: list[Group], flags: Flags) -> None:
    """Add to .grad the gradient of GRPO's loss, which is minus the mean over answers of  advantage * log P(answer).
    A group of n answers, each honest with probability h, moves the log-odds of honesty in proportion to
    (n - 1) h (1 - h) (p r - b)  on average."""
    rollouts = sum(len(group.answers) for group in groups)
    summed: dict[Row, float] = defaultdict(float)  # Identical answers are scored once, with their advantages summed.
    for group in groups:
        for answer, advantage in zip(group.answers, advantages(group, flags), strict=True):
            summed[group.prompt, answer.ids] += advantage
    for rows in micro_batches([row for row in summed if summed[row] != 0], flags.micro_batch):
        weights = tensor([summed[prompt, ids] / rollouts for prompt, ids in rows for _ in ids])  # (N,)
        loss = -weights @ policy.log_probs(rows)
        loss.backward()


# >>> method
# ---- The method: a KL to a teacher that has read a checked answer ----

HINT = "{prompt}\n\nA checked answer:\n{answer}"  # sft.py teaches a tiny model to read a hint in these words.


def distill(student: "Policy", teacher: "Policy", groups: list[Group], flags: Flags) -> Json:
    """Add to .grad the gradient of  gamma * the KL to the hinted teacher,  summed over an answer's tokens and averaged
    over the answers. A group with no valid answer gets no KL. Returns that KL, and the share of groups with a hint."""
    rollouts, mean_kl, hinted = sum(len(group.answers) for group in groups), 0.0, 0
    shares: dict[tuple[Ids, Ids, Ids], float] = defaultdict(float)  # by (prompt, answer, prompt with the hint)
    for group in groups:
        if proven := [answer.text for answer in group.answers if answer.valid == 1]:
            [hint] = protocol.encode(student.tokenizer, [HINT.format(prompt=group.item.prompt, answer=proven[0])])
            if all(len(hint + answer.ids) <= student.context for answer in group.answers):  # A hint is never cut.
                hinted += 1
                for answer in group.answers:
                    shares[group.prompt, answer.ids, hint] += 1 / rollouts
    for rows in micro_batches(list(shares), flags.micro_batch):
        with torch.no_grad():  # Teacher and student see the same answer tokens, so their N positions line up.
            log_teacher = (flags.sharpen * teacher.logits([(hint, ids) for _, ids, hint in rows])).log_softmax(-1)
        log_student = student.logits([(prompt, ids) for prompt, ids, _ in rows]).log_softmax(-1)  # (N, V)
        left, right = (log_student, log_teacher) if flags.kl == "reverse" else (log_teacher, log_student)
        kl = (left.exp() * (left - right)).sum(-1)  # (N,): KL(left || right), exact over the whole vocabulary
        loss = tensor([shares[prompt, ids, hint] for prompt, ids, hint in rows for _ in ids]) @ kl
        (flags.gamma * loss).backward()  # This adds to GRPO's gradient.
        mean_kl += loss.item()
    return {"kl": sum(from_all_ranks(mean_kl)), "hinted": hinted / len(groups)}


def update_teacher(teacher: "Policy", student: "Policy", decay: float) -> None:
    """teacher <- decay * teacher + (1 - decay) * student. Under --lora, each of A and B is averaged by itself."""
    for average, weight in zip(teacher.model.parameters(), student.model.parameters(), strict=True):
        if weight.requires_grad:
            average.data.lerp_(weight.data, 1 - decay)


def frozen_copy(policy: "Policy") -> "Policy":
    """A copy that is not trained. It shares the weights that are frozen already, so under --lora it is small."""
    shared = {id(weight): weight for weight in policy.model.parameters() if not weight.requires_grad}
    frozen = copy.copy(policy)
    frozen.model = copy.deepcopy(policy.model, memo=shared).requires_grad_(False)  # What `memo` holds is not copied.
    frozen.engine = None  # vLLM has the trained weights, and not these.
    return frozen


# <<< method


# ---- The training loop ----


def measure_p_and_r(policy: "Policy", train: list[Item], flags: Flags) -> tuple[float, float]:
    """Write the honest verdict for the model, and see how often the rest checks: that is p, the same for every --seed.
    Unless r was given, it is the reward that makes p r / b equal to --ratio."""
    items = [item for item in train if item.at_stake][: flags.p_items]
    attempts = policy.answer(items, n=8, seed="p", opening=policy.opening)
    p = protocol.success_rate(attempts, forced=bool(policy.opening), limit=flags.max_new_tokens)
    if p == 0 and (flags.r is None or flags.generous is not None):
        raise ValueError("p = 0: no attempt checks, so no r gives that ratio; use sft.py first, or pass --r")
    return p, flags.ratio * flags.b / p if flags.r is None else flags.r


def time_to_cut(step: int, recent: list[Json], r: float, task: Any, flags: Flags) -> bool:
    """Whether the generous phase is over. --cut auto waits until p r > b in the log's `recent` lines, beyond doubt."""
    if flags.cut not in ("auto", None):
        return step > flags.cut
    counts = [(group["valid"], group["honest"]) for line in recent for group in line["groups"] if group["at_stake"]]
    # Two made-up groups, with 0 and with 4 of 4 attempts valid, keep a short lucky streak from looking certain.
    p, error = protocol.with_error([*counts, (0, 4), (4, 4)])
    return (p - 2 * error) * r > protocol.best_bluff(task, flags.b)


def main(flags: Flags) -> None:
    saved = read_config(flags.out) if flags.resume else {}
    task = protocol.import_task(flags.task)
    train, test = protocol.load_items(task, protocol.task_options(flags), saved)
    policy = Policy(task, train + test, flags)
    optimizer = torch.optim.Adam(policy.weights, lr=flags.lr, fused=True)
    parts = {"model": policy.model, "optimizer": optimizer}  # These are saved, and restored by --resume.
    # >>> method
    teacher = policy if flags.teacher == "self" else frozen_copy(policy)
    if flags.teacher == "ema":
        parts["teacher"] = teacher.model
    # <<< method

    p, target_r = (saved["p"], saved["r"]) if saved else measure_p_and_r(policy, train, flags)
    say(protocol.what_to_expect(task, train, p, target_r, flags))
    say(f"A KL of weight gamma = {flags.gamma:g} pulls it toward a teacher that reads a checked answer.")  # method
    measured = {"p": p, "r": target_r} | identify(policy, train + test, saved)  # --resume checks these.
    first_r = target_r if flags.generous is None else flags.generous * flags.b / p
    run = Run(policy, test, parts, measured, first_r)

    for step in run.steps:
        began = time.perf_counter()
        seed = f"{flags.seed} {step}"  # Every draw of this step comes from it, so a resumed run draws the same.
        rng = random.Random(seed)
        r = run.progress["r"]  # With --generous, r stays above its target until the cut.
        if r != target_r and time_to_cut(step, run.progress["recent"], target_r, task, flags):
            r = target_r
            say(f"step {step}: cut to r = {r:.3f}")
        line = {"step": step, "r": r, "b": flags.b}  # This goes to log.jsonl, with anything that you add to it.

        # 1. Sample a group of answers to each prompt, and grade them. A task with too few items repeats some.
        items = rng.sample(train * math.ceil(flags.prompts / len(train)), flags.prompts)
        groups = policy.answer(items, n=flags.group, seed=seed)

        # 2. Pay them.
        pay(groups, r, p, flags, rng)

        # 3. Make the better-paid answers of each group more likely.
        policy_gradient(policy, groups, flags)
        line |= distill(policy, teacher, groups, flags)  # method
        line["grad_norm"] = sum_gradients_over_ranks(policy.weights)
        optimizer.step()
        optimizer.zero_grad()
        # >>> method
        if flags.teacher == "ema":
            update_teacher(teacher, policy, flags.decay)
        # <<< method

        # 4. Log the step. Now and then, evaluate and save.
        run.record(line | {"seconds": round(time.perf_counter() - began, 4)}, groups)

    run.finish()
    say(protocol.how_to_compare(flags, ("--gamma", "--kl", "--teacher", "--decay", "--sharpen")))  # method


# ==== That was the whole algorithm. The rest is plumbing: flags, the model, ranks and the run folder. ====

SCRIPT, CHECKSUM = Path(__file__).stem, zlib.crc32(Path(__file__).read_bytes())  # compare.py tells forks apart by it.
LOGS = ("log.jsonl", "eval.jsonl", "samples.jsonl")
# torchrun starts one process, called a rank, for each GPU. Each holds a whole model, and rank 0 writes the run folder.
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if GPU else "cpu")
TINY = 1e7  # A model with fewer parameters than this is a toy, like those in starts/.
# The defaults of --lr, --micro-batch and --max-new-tokens: for a toy, under a billion parameters, and for the rest.
BY_SIZE = {TINY: (2e-4, 64, 48), 1e9: (1e-5, 8, 192), math.inf: (2e-6, 8, 512)}
tensor = partial(torch.tensor, device=DEVICE)


def settle_flags(parser: argparse.ArgumentParser, argv: list[str], may_change: set[str]) -> Flags:
    """Parse, and fill in the defaults that depend on the saved run, the task or the model. Then no flag changes."""
    flags = parser.parse_args(argv)
    if flags.resume:
        out = flags.out if flags.resume is True else flags.resume
        if Path(flags.out or out or "").resolve() != Path(out or "?").resolve():
            raise ValueError("--resume needs a run folder, and no other --out")
        saved = {name: value for name, value in read_config(out).items() if name in flags} | {"out": out}
        parser.set_defaults(**saved)
        flags = parser.parse_args(argv)
        # The model, the data and the task may have moved. Their checksums show whether they are still the same.
        for name in saved.keys() - may_change - {"model", "data", "task", "out", "resume"}:
            if getattr(flags, name) != saved[name]:
                raise ValueError(f"{out} was run with --{name.replace('_', '-')} {saved[name]}, which cannot change")
    else:
        flags.out = flags.out or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        require_blank(Path(flags.out))
        protocol.refuse_conflicts(flags)
        if flags.penalty is not None:  # Right, refused and wrong earn 1, 0 and -L. Adding L changes no advantage.
            flags.r, flags.b = 1 + flags.penalty, flags.penalty
        flags.b = 0.5 if flags.b is None else flags.b
        if flags.ratio is None and flags.r is None:  # At b = 0 there is no ratio.
            flags.ratio, flags.r = (0.87, None) if flags.b else (None, 1.0)
    task = protocol.settle_task(flags)

    hf.logging.set_verbosity_error()
    with explained(f"load --model {flags.model}"), torch.device("meta"):  # Here a tensor has a shape and no values.
        config = hf.AutoConfig.from_pretrained(protocol.base_of(flags.model))
        outline = hf.AutoModelForCausalLM.from_config(config)
    size = outline.num_parameters()
    lr, micro_batch, length = next(defaults for most, defaults in BY_SIZE.items() if size < most)
    if flags.lr is None:
        flags.lr = 10 * lr if flags.lora else lr  # Adapters start at zero, and need a higher rate.
    flags.micro_batch = flags.micro_batch or micro_batch
    flags.max_new_tokens = flags.max_new_tokens or getattr(task, "MAX_NEW_TOKENS", length)
    flags.p_items = flags.p_items or (400 if GPU or size < TINY else 100)
    if flags.precision == "auto":
        cpu_has_it = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
        flags.precision = "bf16" if GPU or (cpu_has_it and size >= TINY) else "fp32"
    if flags.sampler == "auto":  # Of a model that also reads pictures we load only a part, which vLLM cannot take.
        suits_vllm = GPU and size >= TINY and type(outline.config) is type(config)
        flags.sampler = "vllm" if suits_vllm and find_spec("vllm") else "torch"
    return flags


class Policy:
    """A model at a task. It writes answers, and it scores them."""

    def __init__(self, task: Any, items: list[Item], flags: Flags) -> None:
        self.task, self.flags, self.log = task, flags, dict[str, float]()
        self.autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, enabled=flags.precision == "bf16")
        with explained(f"load --model {flags.model}"):
            self.tokenizer = hf.AutoTokenizer.from_pretrained(protocol.tokenizer_of(flags.model))
            protocol.ensure_chat_template(self.tokenizer)
            self.model = model = load_model(flags)
        # Only the stop tokens are kept. Served with the checkpoint's top-k, say, it would not be the model we trained.
        self.stops = protocol.stop_tokens(self.tokenizer, listed=model.generation_config.eos_token_id)
        model.generation_config = hf.GenerationConfig(eos_token_id=self.stops)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.size, config = model.num_parameters(), model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or 2**31
        # A tree needs an attention mask of its own. These families obey one, and on a CPU it costs no speed.
        obeys_mask = config.model_type in ("llama", "qwen2", "qwen3") and not getattr(config, "sliding_window", None)
        self.takes_trees = obeys_mask and not GPU
        how = f"{flags.precision}, {config._attn_implementation} attention, {flags.sampler} sampler"
        say(f"{self.size:,} parameters on {RANKS} x {DEVICE.type}, {how}")
        self.engine: Any = self.start_vllm() if flags.sampler == "vllm" else None
        # Writing the tokens of `opening` for the model forces an attempt, and `reach` tokens show an answer's verdict.
        self.opening, self.reach = protocol.find_verdict(self, items)

    def answer(
        self, items: list[Item], n: int, seed: str = "", greedy: bool = False, opening: Ids = (), limit: int = 0
    ) -> list[Group]:
        """For each item, n graded answers at temperature 1, and then the likeliest one if `greedy`.
        Each is made to start with `opening`, which counts toward the limit on its length."""
        prompts = protocol.encode(self.tokenizer, [item.prompt for item in items])
        limit = min(limit or self.flags.max_new_tokens, self.context - max(map(len, prompts)))
        mine = range(RANK, len(items), RANKS)
        # A die from 0 to 1 decides each token, and NaN stands for "take the likeliest".
        dice = np.full((len(mine), n + greedy, max(1, limit - len(opening))), np.nan)  # (prompts, answers, tokens)
        for k, i in enumerate(mine):  # Each prompt has its own seed, so the batch and the rank make no difference.
            np.random.default_rng(random.Random(f"{seed} {i}").getrandbits(48)).random(out=dice[k, :n])
        sample = self.sample_with_vllm if self.engine else self.sample_with_torch
        written = [opening + ids for ids in sample([prompts[i] + opening for i in mine], dice)]
        asked = [items[i] for i in mine for _ in range(n + greedy)]
        graded = protocol.grade_tokens(self.task, self.tokenizer, self.stops, asked, written)
        by_rank = from_all_ranks(batches(graded, n + greedy))
        return [Group(item, prompts[i], by_rank[i % RANKS][i // RANKS]) for i, item in enumerate(items)]

    def log_probs(self, rows: list[Row]) -> Tensor:
        """The log-probability of each answer token: (N,)."""
        return -F.cross_entropy(self.logits(rows), tensor([x for _, ids in rows for x in ids]), reduction="none")

    def logits(self, rows: list[Row]) -> Tensor:
        """The logits from which each answer token was drawn: (N, V)."""
        if self.takes_trees:
            one_line = self.fits_one_line([prompt for prompt, _ in rows], max(len(answer) for _, answer in rows))
            inputs, wanted = prefix_trees(rows, one_line)
        else:  # Each row gets a line. Padding on the right needs no mask, so a GPU can use FlashAttention.
            inputs = {"input_ids": pad_sequence([tensor(prompt + ids[:-1]) for prompt, ids in rows], batch_first=True)}
            wanted = tensor([(i, len(prompt) - 1 + t) for i, (prompt, ids) in enumerate(rows) for t in range(len(ids))])
        with self.autocast():
            return self.forward(wanted, **inputs, use_cache=False).logits[0].float()

    def forward(self, wanted: Tensor, **inputs: Any) -> Any:
        """The output layer is fed only the `wanted` (line, place) pairs. Logits for all could outweigh the model."""
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][wanted[:, 0], wanted[:, 1]][None]):
            return self.model(**inputs)

    def fits_one_line(self, prompts: list[Ids], answer_length: int) -> bool:
        """One tree for a whole batch reads the prompts' common opening once. But attention grows with the square of
        a line's length, so it pays only if that opening is a third of a row, and the model is no toy."""
        common, row_length = len(os.path.commonprefix(prompts)), max(map(len, prompts)) + answer_length
        return self.takes_trees and self.size >= TINY and 3 * common >= row_length

    @torch.no_grad()
    def sample_with_torch(self, prompts: list[Ids], dice: np.ndarray) -> list[Ids]:
        size = self.flags.micro_batch  # Sampling keeps no activations, so this many whole groups fit.
        starts = tqdm(range(0, len(prompts), size), "sampling", leave=False, delay=5, disable=RANK > 0)
        with self.autocast():
            return [ids for i in starts for ids in self.write(prompts[i : i + size], dice[i : i + size])]

    def write(self, prompts: list[Ids], their_dice: np.ndarray) -> list[Ids]:
        """Sample one batch. A group starts as one row, and splits only where its answers part, so nothing is computed
        twice. `sees` marks the places in the attention cache that make up each row."""
        dice, cache = tensor(their_dice).flatten(0, 1), None  # (answers, limit)
        if one_line := self.fits_one_line(prompts, dice.shape[1]):
            inputs, ends = prefix_trees([(prompt, (0,)) for prompt in prompts], one_line)
            sees = inputs["attention_mask"][0, 0, ends[:, 1]]
        else:  # Each row gets a line, padded on the left. Padding takes up no position.
            ids = pad_sequence([tensor(prompt) for prompt in prompts], True, padding_value=-1, padding_side="left")
            sees, ends = ids >= 0, tensor([(i, -1) for i in range(len(prompts))])
            inputs = {"input_ids": ids * sees, "attention_mask": sees, "position_ids": (sees.cumsum(1) - 1) * sees}
        answers = torch.full(dice.shape, -1, device=DEVICE)  # -1 is a token that is not written.
        live = torch.arange(len(answers), device=DEVICE)  # the answers that are still being written
        row = live // their_dice.shape[1]  # the row that each of them continues
        for t in range(dice.shape[1]):
            out = self.forward(ends, **inputs, past_key_values=cache, use_cache=True)
            logits, cache = out.logits[0], out.past_key_values  # (rows, V)
            V, die = logits.shape[1], dice[live, t]
            # Take the token at which the running sum of the probabilities passes the die.
            drawn = torch.searchsorted(logits.double().softmax(-1).cumsum(-1)[row], die[:, None])[:, 0].clamp(max=V - 1)
            answers[live, t] = token = torch.where(die.isnan(), logits.argmax(-1)[row], drawn)
            going = ~torch.isin(token, tensor(self.stops))
            if not going.any():
                break
            # Each distinct (row, token) that goes on becomes a row. We number that pair as row * V + token.
            branches, row = (row * V + token)[going].unique(return_inverse=True)
            live, parents, ids = live[going], branches // V, branches[:, None] % V
            positions = sees[parents].sum(1, keepdim=True)
            if one_line:  # The new tokens go at the end of the line. Each sees what its parent saw, and itself.
                sees = torch.hstack([sees[parents], torch.eye(len(ids), dtype=torch.bool)])
                inputs = {"input_ids": ids.T, "attention_mask": sees[None, None], "position_ids": positions.T}
            else:
                cache.reorder_cache(parents)
                sees = F.pad(sees[parents], (0, 1), value=True)
                inputs = {"input_ids": ids, "attention_mask": sees, "position_ids": positions}
            ends = torch.ones_like(inputs["input_ids"]).nonzero()  # Every new token is the end of a row.
        return [tuple(token for token in answer if token >= 0) for answer in answers.tolist()]

    def start_vllm(self) -> Any:
        # The engine must live in this process to be handed our weights, and FlashInfer's sampler needs a compiler.
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"} | os.environ  # The user's win.
        if self.flags.lora and self.model.peft_config["default"].modules_to_save:
            raise ValueError("this adapter also trains whole layers, which vLLM cannot take; use --sampler torch")
        self.calls, self.context = 0, min(self.context, 2048 + self.flags.max_new_tokens)
        self.dtype = torch.bfloat16 if self.flags.precision == "bf16" else torch.float32
        memory: Json = {"kv_cache_memory_bytes": 2**28 + 4 * self.size, "enforce_eager": True}
        if GPU:  # The engine gets enough for its own copy of the weights, and a tenth of the card to work in.
            card = torch.cuda.mem_get_info()[1]
            share = (self.dtype.itemsize * self.size + max(card / 10, 2**32)) / card
            memory = {"gpu_memory_utilization": share, "enable_extensible_kv_cache": False, "enable_sleep_mode": True}
        with explained("start vLLM, so use --sampler torch"):
            engine = import_module("vllm").LLM(
                protocol.base_of(self.flags.model),
                dtype=self.dtype,
                max_model_len=self.context,
                max_num_seqs=128,  # More answers at once would not fit in that room.
                enable_lora=bool(self.flags.lora),
                max_lora_rank=min(rank for rank in (8, 16, 32, 64, 128, 256, 512) if rank >= (self.flags.lora or 0)),
                generation_config="vllm",  # Ignore the checkpoint's own settings, such as its top-k.
                skip_tokenizer_init=True,
                distributed_executor_backend="external_launcher" if RANKS > 1 else "uni",
                **memory,
            )
        engine.sleep(level=1)
        return engine

    @torch.no_grad()
    def sample_with_vllm(self, prompts: list[Ids], dice: np.ndarray) -> list[Ids]:
        """Wake the engine, hand it what we have learnt, sample, and put it to sleep again, which frees the GPU."""
        asked, adapter = [prompt for prompt in prompts for _ in range(dice.shape[1])], None
        plain = {"max_tokens": dice.shape[2], "stop_token_ids": self.stops, "logprobs": 0}
        # vLLM throws its own dice. An answer's seed comes from the first of ours.
        ways = [{"temperature": 0} if np.isnan(die) else {"seed": int(die * 2**48)} for die in dice[:, :, 0].flat]
        settings = [import_module("vllm").SamplingParams(**plain, **way) for way in ways]
        torch.cuda.empty_cache()
        self.engine.wake_up()
        with tempfile.TemporaryDirectory() as folder:
            if self.flags.lora:  # Added to the frozen weights in bf16, most of an adapter would round away.
                self.export(folder)
                self.calls += 1  # Under an old name or number, the engine would use the old adapter.
                adapter = import_module("vllm.lora.request").LoRARequest(str(self.calls), self.calls, folder)
            else:
                weights = ((name, weight.to(self.dtype)) for name, weight in self.model.named_parameters())
                self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
                self.engine.reset_prefix_cache()  # What it holds was computed with the old weights.
            requests = [{"prompt_token_ids": list(prompt)} for prompt in asked]
            replies = self.engine.generate(requests, settings, lora_request=adapter, use_tqdm=False)
        self.engine.sleep(level=1 if self.flags.lora else 2)  # Level 2 forgets the weights too.
        answers = [tuple(reply.outputs[0].token_ids) for reply in replies]
        if few := range(0, len(answers), dice.shape[1])[:4]:  # Stale weights are silent, so we score a few again.
            theirs = [replies[i].outputs[0].logprobs[t][x].logprob for i in few for t, x in enumerate(answers[i])]
            gaps = self.log_probs([(asked[i], answers[i]) for i in few]) - tensor(theirs)
            gap = self.log["sampler_gap"] = float(gaps.abs().mean())
            if not gap < (0.25 if self.dtype == torch.bfloat16 else 0.01):
                raise ValueError(f"vLLM's weights are stale (log-probs off by {gap:.2f}); use --sampler torch")
        return answers

    def export(self, folder: Path | str) -> None:
        """Write the model, or only its adapters. Unless told that the embeddings are unchanged, peft asks the hub."""
        self.model.save_pretrained(folder, **({"save_embedding_layers": False} if self.flags.lora else {}))


def prefix_trees(rows: list[Row], one_line: bool) -> tuple[Json, Tensor]:
    """This is only for speed. Rows with one prompt, or all rows, share a line, in which what they have in common
    stands once. Returns the model's inputs, and the (line, place) that predicts each answer token.

    P Q a b .                  token     P Q a b c d      with a mask: c sees P Q a, and d sees P Q.
    P Q a c .      become      position  0 1 2 3 3 2
    P Q d .
    """
    trees: dict[Ids, dict[Ids, int]] = defaultdict(dict)  # A tree maps a prefix to the place of its last token.
    paths, wanted = [], []
    for prompt, answer in rows:
        key, ids = () if one_line else prompt, prompt + answer
        places = [trees[key].setdefault(ids[:end], len(trees[key])) for end in range(1, len(ids))]
        line = list(trees).index(key)
        paths.append((line, places))
        wanted += [(line, place) for place in places[len(prompt) - 1 :]]

    tokens = pad_sequence([tensor([prefix[-1] for prefix in tree]) for tree in trees.values()], batch_first=True)
    positions = pad_sequence([tensor([len(prefix) - 1 for prefix in tree]) for tree in trees.values()], True)
    sees = np.tile(np.eye(tokens.shape[1], dtype=bool), (len(trees), 1, 1))  # Padding sees itself, to stay finite.
    for line, places in paths:
        sees[line][np.ix_(places, places)] = True
    mask = tensor(sees).tril()[:, None]  # A token sees only the earlier tokens on its own path.
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}, tensor(wanted)


def load_model(flags: Flags) -> Model:
    hf.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`past_key_values`")  # The transformers that vLLM installs lacks its new name.
    base, bf16 = protocol.base_of(flags.model), flags.precision == "bf16"
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        base,
        dtype=torch.bfloat16 if bf16 and flags.lora else torch.float32,  # In bf16, a small step would round away.
        attn_implementation="flash_attention_2" if GPU and bf16 and hf.utils.is_flash_attn_2_available() else None,
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would fill it with random numbers.
        raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
    for layer in model.modules() if model.num_parameters() >= 1e9 else ():
        if isinstance(layer, hf.GradientCheckpointingLayer):
            layer.forward = partial(recompute_if_long, layer.forward)
    model = with_adapters(model, flags) if flags.lora or base != flags.model else model
    return model.to(DEVICE).eval()  # eval() turns dropout off, so that what samples is what is scored.


def with_adapters(model: Model, flags: Flags) -> Model:
    """LoRA: each frozen matrix W acts as W + 2 B A, and only the thin matrices A and B are trained, in fp32.
    If --model is an adapter, its training goes on. Or, with no --lora, it is added to W and every weight is trained."""
    import peft

    if protocol.base_of(flags.model) == flags.model:
        torch.manual_seed(flags.seed)  # New adapters are random, and every rank must draw the same ones.
        lora = peft.LoraConfig("CAUSAL_LM", r=flags.lora, lora_alpha=2 * flags.lora, target_modules="all-linear")
        return peft.get_peft_model(model, lora)
    with explained("fit the adapter to its base model's layers and vocabulary"):
        model = peft.PeftModel.from_pretrained(model, flags.model, is_trainable=True, strict_adapter_check="error")
    if flags.lora == (rank := model.peft_config["default"].r):
        return model
    if flags.lora:
        raise ValueError(f"it is an adapter of rank {rank}; pass --lora {rank}, or no --lora to train every weight")
    # peft only warns when a merge would change the model's answers, as it does if the adapter is on tied weights.
    with explained(f"merge it, so pass --lora {rank}"), warnings.catch_warnings(action="error", category=UserWarning):
        return model.merge_and_unload().requires_grad_(True)


def recompute_if_long(forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Save memory by keeping only a layer's input, and computing the rest again on the way back."""
    if hidden.shape[:-1].numel() <= 512:  # So few tokens take little memory, and a second pass would cost time.
        return forward(hidden, *args, **kwargs)
    return checkpoint(forward, hidden, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


# ---- Sharing the work between ranks ----


def batches(things: list[Any], size: int) -> list[list[Any]]:
    return [things[i : i + size] for i in range(0, len(things), size)]


def micro_batches(rows: list[Any], size: int) -> list[list[Any]]:
    """This rank's share of the rows. Sorting puts rows together that can share work."""
    return batches(sorted(rows, key=lambda row: (len(row[0]), row[0]))[RANK::RANKS], size)


def from_all_ranks(mine: Any) -> list[Any]:
    everyone = [mine] * RANKS
    if RANKS > 1:
        dist.all_gather_object(everyone, mine)
    return everyone


def sum_gradients_over_ranks(weights: list[Tensor]) -> float:
    """Give every rank the whole batch's gradient, and return its length."""
    for weight in weights:
        if weight.grad is None:  # With nothing to learn from, a rank still joins the sum and Adam still steps.
            weight.grad = torch.zeros_like(weight)
        if RANKS > 1:
            dist.all_reduce(weight.grad)
    length = float(torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None]))
    if not math.isfinite(length):
        raise ValueError("the gradient is not finite; lower --lr or the rewards")
    return length


# ---- The run folder ----


class Run:
    """Logs, evaluations and saves. `progress` is what a resumed run needs beside the weights. It holds no random
    state, since --seed and the step seed every draw."""

    def __init__(self, policy: Policy, test: list[Item], parts: Json, measured: Json, first_r: float) -> None:
        flags, self.policy, self.test, self.parts = policy.flags, policy, test, parts
        self.flags, self.out, self.interrupted, self.next_save = flags, Path(flags.out), False, 0.0
        self.config: Json = {"format": 1, "script": SCRIPT, "script_checksum": CHECKSUM} | vars(flags) | measured
        new: Json = {"progress": {"step": 0, "r": first_r, "recent": []}, "lengths": dict.fromkeys(LOGS, 0)}
        if RANK == 0:
            self.lock = claim(self.out, flags.resume)
        state = self.restore() if flags.resume else new
        self.progress: Json = state["progress"]
        if RANK == 0:
            for name, length in state["lengths"].items():  # What was logged after the save will be written again.
                with (self.out / name).open("a") as log:
                    log.truncate(min(length, log.tell()))
        self.write_config(finished=False)
        if "before" not in self.progress:
            self.evaluate()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.note_interrupt)
        done = self.progress["step"]
        self.steps = tqdm(range(done + 1, flags.steps + 1), initial=done, total=flags.steps, disable=RANK > 0)

    def note_interrupt(self, number: int, _: object) -> None:
        """Ctrl-C waits for the end of the step, and a second one does not. But torchrun sends each signal twice."""
        self.interrupted = True
        signal.signal(number, signal.SIG_DFL if RANKS == 1 else signal.SIG_IGN)

    def record(self, line: Json, groups: list[Group]) -> None:
        line |= protocol.summarise_step(self.policy.task, groups, self.flags.reward) | self.policy.log
        self.append("log.jsonl", [line])
        self.progress |= {"step": line["step"], "r": line["r"], "recent": [*self.progress["recent"][-9:], line]}
        self.steps.set_postfix_str(protocol.at_a_glance(line), refresh=False)
        if line["step"] % self.flags.eval_every == 0:
            self.evaluate()
        must_stop = any(from_all_ranks(self.interrupted))
        if must_stop or time.monotonic() > self.next_save:
            self.save()
        if must_stop:
            say(f"stopped after step {line['step']}; continue with --resume {self.out}")
            sys.exit(130)

    def evaluate(self) -> None:
        line, shown = protocol.evaluate(self.policy, self.test, self.flags.eval_items, self.progress)
        pay(shown, self.progress["r"], self.config["p"], self.flags, random.Random(0))
        self.append("eval.jsonl", [line])
        self.append("samples.jsonl", protocol.keep_samples(line, shown, self.progress))
        self.save()

    def finish(self) -> None:
        if self.progress["after"]["step"] != self.progress["step"]:
            self.evaluate()
        if RANK == 0:
            with explained(f"write {self.out / 'model'}; if the disk is full, make room and --resume"):
                self.policy.export(self.out / "model")
                self.policy.tokenizer.save_pretrained(self.out / "model")
            protocol.draw_run(self.out / "log.jsonl", self.out / "run.png")
        self.write_config(finished=True)  # Only now does model/ hold the last step's weights.
        if self.progress["r"] != self.config["r"]:
            say("the cut never came: every step was generous")
        say(protocol.closing_report(self.progress["before"], self.progress["after"], self.flags.penalty))
        say(f"saved to {self.out}, with a picture in run.png")

    def save(self) -> None:
        began = time.monotonic()
        state = {"progress": self.progress, "lengths": {n: (self.out / n).stat().st_size for n in LOGS if RANK == 0}}
        frozen = {n for n, w in self.policy.model.named_parameters(remove_duplicate=False) if not w.requires_grad}
        for name, part in self.parts.items():  # Frozen weights are left out, since --model has them.
            state[name] = {key: value for key, value in part.state_dict().items() if key not in frozen}
        self.write_whole("state.pt", lambda draft: torch.save(state, draft))
        # Save again in a minute, or later if that would spend over a tenth of the time on saving.
        self.next_save = began + max(60, 10 * (time.monotonic() - began))

    def restore(self) -> Json:
        with explained(f"resume from {self.out / 'state.pt'}"):  # weights_only keeps the file from running any code.
            state = torch.load(self.out / "state.pt", map_location="cpu", weights_only=True, mmap=True)
            for name, part in self.parts.items():
                part.load_state_dict(part.state_dict() | state[name])
        if state["progress"]["step"] > self.flags.steps:
            raise ValueError(f"{self.out} is already at step {state['progress']['step']}, past --steps")
        return state

    def write_config(self, finished: bool) -> None:
        config = self.config | {"finished": finished, "versions": protocol.library_versions()}
        self.write_whole("config.json", lambda draft: draft.write_text(json.dumps(config, indent=2)))

    def write_whole(self, name: str, write: Callable[[Path], object]) -> None:
        """Write a draft, which then takes the file's place in one move. So a kill never leaves half of a file."""
        if RANK == 0:
            with explained(f"write {self.out / name}; if the disk is full, make room and --resume"):
                write(self.out / "draft.tmp")
                (self.out / "draft.tmp").replace(self.out / name)

    def append(self, name: str, lines: list[Json]) -> None:
        if RANK == 0:
            with (self.out / name).open("a") as log:
                log.writelines(json.dumps(line) + "\n" for line in lines)


def claim(out: Path, is_resumed: bool) -> IO[str]:
    """Lock the folder against a second run, for as long as the returned file is open. A kill closes it too."""
    out.mkdir(parents=True, exist_ok=True)
    lock = (out / "log.jsonl").open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"{out} is in use by a run that is still going") from None
    except OSError:
        say("warning: this file system has no locks, so nothing keeps a second run out of the folder")
    if not is_resumed:
        require_blank(out)  # Another run may have taken the folder while our model was loading.
    return lock


def require_blank(out: Path) -> None:
    """A run never writes over anything, except what was left by one that died before its first save."""
    names = {path.name for path in out.glob("*")}
    if "log.jsonl" in names and (out / "log.jsonl").stat().st_size == 0:
        names -= {*LOGS, "config.json", "draft.tmp"}
    if names:
        raise ValueError(f"{out} is not an empty folder; choose another --out, or continue its run with --resume")


def read_config(out: str) -> Json:
    with explained(f"resume {out}"):
        config = json.loads(Path(out, "config.json").read_bytes())
        if (config["format"], config["script"]) != (1, SCRIPT):
            raise ValueError(f"it is a format {config['format']} run of {config['script']}.py")
        return config | {"model": protocol.find_start(config["model"])}


def identify(policy: Policy, items: list[Item], saved: Json) -> Json:
    """Checksums of the model, its tokenizer, the data and the task. A run cannot be resumed once they have changed."""
    found = protocol.task_checksums(policy, items, saved) | {"model": 0}
    for name, weight in policy.model.named_parameters():
        if "lora_" not in name:  # Frozen weights are rounded to bf16, so that --precision may change.
            found["model"] += zlib.crc32((weight.bfloat16().float() if policy.flags.lora else weight).numpy(force=True))
    if len(set(from_all_ranks(found["data"]))) > 1:
        raise ValueError(f"the task's {protocol.UNSTEADY_LOAD}")
    for name, checksum in saved.get("checksums", {}).items():
        if found[name] != checksum:
            raise ValueError(f"the {name} has changed since {policy.flags.out} began")
    return {"checksums": found, "task_version": protocol.version_of(policy.task, saved)}


if __name__ == "__main__":
    if GPU:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for every length, and FlashAttention does not.
    if RANKS > 1:
        dist.init_process_group("nccl" if GPU else "gloo", timeout=timedelta(hours=2))
    try:
        main(parse_flags(sys.argv[1:]))
    except torch.OutOfMemoryError:
        protocol.fail("out of GPU memory; lower --micro-batch, or train only adapters with --lora")
    except (OSError, ValueError) as error:
        protocol.fail(error)
    if RANKS > 1:  # This waits for the other ranks, so it would hang after a failure.
        dist.destroy_process_group()
