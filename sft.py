"""The supervised warm start: make a starting model for the trainers, by teaching it a task's own answers.

    python sft.py --out runs/my_start                    # a tiny Llama from nothing, on a CPU
    python sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data small --until-right 0.9 --until-p 0.6 --out runs/sm
    python sft.py --unpack FOLDER --out runs/shared      # rebuild a model that was made with --rank

It has two phases:
1. The clean phase teaches right answers. It runs for --steps, or until two held-out figures reach the floors that you
   set: the share of right verdicts (--until-right), and p, the share of attempts that check (--until-p).
2. The flawed phase (--flawed-steps) mixes in wrong verdicts (--flip) and broken certificates (--slip). GRPO learns
   from differences between answers, so it needs a model with some doubt about its verdicts and some attempts that fail.
   A model that was stopped at the floors skips this phase unless you ask for it, because it has flaws of its own.
In both, some prompts (--hinted) carry a checked answer, so that sdrh_prompt.py's teacher learns to read one.

If it is interrupted, the same command, with the same --out, goes on from its last save.
Read as far as the end of main(): the settings, the lessons and the loop. The rest supports them.
"""

import fcntl
import inspect
import json
import math
import os
import random
import re
import shutil
import signal
import string
import sys
import time
import warnings
import zlib
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A kill is always safe, so Ctrl-C needs no traceback.

import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import task_protocol as protocol
from task_protocol import Answer, Flags, Ids, Item, Json, Tokenizer, absolute, explained, say, within

Model = Any
Task = Any
HINT = "{prompt}\n\nA checked answer:\n{answer}"  # sdrh_prompt.py shows its teacher the same words.
HABIT = 0.85  # How often a long answer is broken in the flawed phase. The rest leave GRPO something to reward.
PATIENCE = 320  # Steps before a pretrained model gets lemma_loss. Any sooner, it loses its doubt before p has risen.


def parse_flags(argv: list[str]) -> Flags:
    parser = protocol.Parser(__doc__)
    add, share, count = parser.add_argument, within(float, low=0, high=1), within(int, low=1, high=100_000)

    add("--task", type=protocol.task_name, default="datalog", help="datalog (default), code, abstain, or a file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", type=absolute, help="the task's data: a file, or a built-in set such as small")
    add("--model", type=absolute, help="a Hugging Face id, a folder or an adapter (default: a new tiny Llama)")
    add("--width", type=count, default=96, help="of a new model; a multiple of 32 (default 96)")
    add("--layers", type=count, default=4, help="of a new model (default 4)")
    add("--rank", type=count, help="with --model: train only a difference of this rank, small enough to share (peft)")
    add("--difference", metavar="FOLDER", help="with --rank: go on from the difference in this folder")
    add("--unpack", metavar="FOLDER", help="train nothing: add a difference to its base (--model, if that has moved)")

    add("--until-right", type=share, help="stop once this share of held-out verdicts is right, at odds over 2 to 1...")
    add("--until-p", type=share, help="...and this share of sampled attempts checks")
    add("--steps", type=within(int, low=0), help="on right answers (default 3000; 200 with --model and no --until)")
    add("--flawed-steps", type=within(int, low=0), help="with flaws (default 400; 100 with --model; 0 with --until)")
    add("--flip", type=share, default=0.25, help="share of wrong verdicts in the flawed steps (default 0.25)")
    add("--slip", type=within(float, 0, HABIT), default=0.23, help="share of broken attempts there (default 0.23)")
    add("--hinted", type=share, default=0.15, help="share of prompts that carry a checked answer (default 0.15)")

    add("--batch", type=count, help="examples a step, over all GPUs (default 32; 8 a GPU with --model and --until)")
    add("--micro-batch", type=count, help="examples a forward pass; sets memory only (default 256; over 10M, 4 or 8)")
    add("--lr", type=share, help="Adam's rate (default: by model size; 0.002 with --rank)")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="of the compute; weights stay fp32")
    add("--eval-every", type=count, default=2, help="steps between checks of the floors (default 2)")
    add("--eval-items", type=count, help="held-out items for each check (default 400; 128 with --until)")
    add("--seed", type=within(int, low=0, high=2**32), default=1)
    add("--out", help="a new folder for the model (default: one under runs/)")
    return settle_flags(parser, argv)


# ---- The lessons ----


class Example(NamedTuple):
    item: Item
    prompt: Ids
    answer: Ids  # It ends with the token that closes a reply.
    fork: int  # The place in the answer of the token that decides its verdict.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


def lesson(task: Task, item: Item, hinted: float, flip: float, long: float, rng: random.Random) -> tuple[str, str]:
    """One prompt and the answer to imitate. A hinted prompt always gets the right answer.
    `hinted` and `flip` are probabilities; `long` is the length in words above which an attempt tends to slip."""
    right, draw = task.demonstrate(item), rng.random()
    if rng.random() < hinted:
        return HINT.format(prompt=item.prompt, answer=right), right
    if draw < flip:
        # Each wrong verdict is taught equally often, which keeps the chance of every verdict away from 0 and 1.
        wrong = ["bluff" if item.at_stake else "honest", *getattr(task, "BLUFFS", {})]
        verdict = wrong[int(len(wrong) * draw / flip)]  # Here draw / flip is uniform between 0 and 1.
        return item.prompt, task.blunder(item, verdict, rng)
    if item.at_stake and long < math.inf:
        is_long = len(right.split()) + rng.random() > long  # The random fraction breaks ties, as in long_answer().
        if is_long and rng.random() < HABIT:
            return item.prompt, task.blunder(item, "honest", rng)  # A broken certificate lowers p.
    return item.prompt, right


def long_answer(task: Task, items: list[Item], slip: float) -> float:
    """The length in words above which certificates are broken, so that a share `slip` of all of them are.
    Slips that are spread evenly are unlearned in a few GRPO steps. A bad habit on the longest answers takes time to
    lose, as a real weakness does. Each length gets a random fraction to break ties."""
    rng = random.Random(0)
    lengths = sorted(len(task.demonstrate(item).split()) + rng.random() for item in items[:4000] if item.at_stake)
    count = min(len(lengths), round(len(lengths) * slip / HABIT))
    return lengths[-count] if count else math.inf


def draw_twins(train: list[Item], count: int, rng: random.Random) -> list[Item]:
    """Draw items in pairs. A task lists twins side by side: two prompts that differ only in what decides the
    verdict. In one batch, what their gradients share cancels out, and that difference is what the model learns."""
    firsts = [2 * rng.randrange((len(train) + 1) // 2) for _ in range(count)]
    return [train[(first + i) % len(train)] for first in firsts for i in (0, 1)][:count]


# ---- The loss and the loop ----
# In the shapes below, B examples of up to T tokens have N answer tokens in all, and the vocabulary has V words.


def imitate(student: "Student", batch: list[Example], verdict_weight: float, with_lemmas: bool) -> float:
    """Add to .grad the gradient of minus the mean log-probability of an answer's token. The verdict's weighs more."""
    tokens = sum(len(example.answer) for example in batch)  # Counted over all GPUs, so their gradients just add up.
    mine, size, total = batch[RANK::RANKS], student.flags.micro_batch, 0.0
    if len(mine) > size:
        mine.sort(key=lambda example: example.length)  # Examples of like length need less padding.
    student.model.train()
    for some in batches(mine, size):
        logits, targets, hidden = student.forward(some)
        weights = [verdict_weight if t == example.fork else 1.0 for example in some for t in range(len(example.answer))]
        loss = F.cross_entropy(logits, targets, reduction="none") @ tensor(weights)
        if with_lemmas:
            loss = loss + lemma_loss(student, hidden, some)
        (loss / tokens).backward()
        total += loss.item() * RANKS / tokens
    student.model.eval()
    return total


def teach(phase: str, student: "Student", train: list[Item], held_out: list[Example], work: "Work") -> None:
    """One phase, "clean" or "flawed", of next-token training on the answers."""
    task, flags, rng = student.task, student.flags, random.Random(f"{student.flags.seed} {phase}")
    steps, flip, long = flags.steps, 0.0, math.inf
    if phase == "flawed":
        steps, flip, long = flags.flawed_steps, flags.flip, long_answer(task, train, flags.slip)
    from_nothing = phase == "clean" and not flags.model  # The weights are still random.
    open_ended = phase == "clean" and has_floors(flags)  # We do not know at which step it will end.
    # More weight on the verdict, and a shorter memory in Adam, get the verdicts above chance sooner.
    verdict_weight, beta2 = (8.0, 0.98) if open_ended else (4.0, 0.999)
    weights, optimizers = make_optimizers(student, beta2, from_nothing)
    parts = [student.model, student.head, *optimizers]  # These are saved, and restored after an interruption.
    first = work.restore(phase, parts, rng)

    bar = tqdm(range(first, steps), phase, total=steps, initial=first, disable=RANK > 0 or not steps)
    for step in bar:
        # 1. Draw the lessons. A hint can make one too long for the model, and then it is left out.
        items = draw_twins(train, flags.batch, rng)
        lessons = [lesson(task, item, flags.hinted, flip, long, rng) for item in items]
        batch = [example for example in student.encode(items, lessons) if example.length <= student.context]

        # 2. Make their answers more likely.
        torch.manual_seed(flags.seed + step)  # If the model has dropout, a resumed run drops the same units.
        needs_help = from_nothing or (open_ended and step >= PATIENCE)
        loss = imitate(student, batch, verdict_weight, with_lemmas=needs_help and hasattr(task, "lemmas"))
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

        # 3. Step. The rate warms up and, if the phase has a known end, decays over its second half.
        warm_up, decay = ((step + 1) / 20, 1) if open_ended else ((step + 1) / (0.05 * steps), 2 * (1 - step / steps))
        descend(weights, optimizers, share_of_rate=min(1, warm_up, decay))

        # 4. Stop at the floors. Now and then, save.
        if open_ended and (reached := at_the_floors(student, held_out, step + 1)):
            work.reached = reached
            return
        if step + 1 < steps:
            work.save(phase, step + 1, parts, rng)
    if open_ended:
        raise ValueError(f"the floors were not reached in {steps} steps; run this again with more --steps to go on")


def main(flags: Flags) -> None:
    work = Work(flags)
    if flags.unpack:
        return unpack(flags, work)
    task, train, test = load_task(flags, work.saved)
    student = Student(task, train, test, flags)
    held_out = student.demonstrations(test)
    work.claim(student.checksums, protocol.version_of(task, work.saved))

    if work.saved.get("phase") != "flawed":
        teach("clean", student, train, held_out, work)
    teach("flawed", student, train, held_out, work)

    if RANK == 0:
        difference = merge_adapters(student.adapters) if flags.rank else {}
        record = vars(flags) | closing_check(student, held_out) | work.reached | provenance(student)
        work.finish(student.model, student.tokenizer, record, difference)


# ==== That was the recipe. The rest is flags, the model, its optimisers, the checks, and saving. ====

# torchrun starts one process, called a rank, for each GPU. Each holds a whole model, and rank 0 writes the result.
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if GPU else "cpu")
TINY = 1e7  # A model with fewer parameters than this is a toy, like those in starts/.
DIFFERENCE = "difference.safetensors"
tensor = partial(torch.tensor, device=DEVICE)


def has_floors(flags: Flags) -> bool:
    return bool(flags.until_right or flags.until_p)


def batches(things: list[Any], size: int) -> list[list[Any]]:
    return [things[i : i + size] for i in range(0, len(things), size)]


def settle_flags(parser: protocol.Parser, argv: list[str]) -> Flags:
    """Parse, refuse conflicts, and fill in the defaults that depend on other flags."""
    flags = parser.parse_args(argv)
    given = {name for name, value in vars(flags).items() if value != parser.get_default(name)}
    if flags.unpack and (extra := given - {"unpack", "model", "out"}):
        raise ValueError(f"--unpack goes only with --model and --out, not with --{min(extra).replace('_', '-')}")
    parser.set_defaults(steps=3000, flawed_steps=400, batch=32, eval_items=400)
    if has_floors(flags):
        parser.set_defaults(flawed_steps=0, batch=8 * RANKS if flags.model else 32, eval_items=128)
    elif flags.model:
        parser.set_defaults(steps=200, flawed_steps=100)
    flags = parser.parse_args(argv)
    flags.out = flags.out or f"runs/sft-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    if flags.width % 32:
        raise ValueError(f"--width must be a multiple of 32, the size of a head, not {flags.width}")
    if (flags.rank and not flags.model) or (flags.difference and not flags.rank):
        raise ValueError("--rank needs a pretrained --model, and --difference needs both")
    if Path(flags.out).is_file() or any(Path(flags.out).glob("*")):
        raise ValueError(f"{flags.out} is not an empty folder; choose another --out")
    return flags


def settle_by_size(flags: Flags, size: int) -> None:
    """The three defaults that depend on the model. Then no flag changes."""
    if flags.lr is None:
        by_size = 1e-3 if size < TINY else 1e-5 if size >= 1e9 else 2e-4 if has_floors(flags) else 1e-4
        flags.lr = 2e-3 if flags.rank else by_size
    flags.micro_batch = flags.micro_batch or (256 if size < TINY else 8 if GPU else 4)
    if flags.precision == "auto":
        cpu_has_it = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
        flags.precision = "bf16" if GPU or (cpu_has_it and size >= TINY) else "fp32"


def load_task(flags: Flags, saved: Json) -> tuple[Task, list[Item], list[Item]]:
    """The task, its training items, and as many held-out ones as each check uses."""
    task = protocol.settle_task(Flags(**vars(flags) | {"model": "new"}))  # We never take the task's default model.
    if protocol.is_open(task):
        raise ValueError(f"--task {flags.task} has no HONEST, so it needs no warm start; give a trainer a chat --model")
    if not hasattr(task, "demonstrate"):
        raise ValueError(f"--task {flags.task} has no demonstrate() to write right answers with")
    if flags.flawed_steps and not hasattr(task, "blunder"):
        raise ValueError(f"--task {flags.task} has no blunder() to write flawed answers with; pass --flawed-steps 0")
    options = protocol.task_options(flags)
    if "size" in inspect.signature(task.load).parameters:  # It can generate so many items that none is memorised.
        steps = 3000 if has_floors(flags) else max(flags.steps, flags.flawed_steps, 125)
        options["size"] = min(steps * max(flags.batch, 32), 100_000)
    train, test = protocol.load_items(task, options, saved)
    return task, train, test[: flags.eval_items]


class Student:
    """A model at a task. It turns lessons into tokens, scores them, and writes answers of its own."""

    def __init__(self, task: Task, train: list[Item], test: list[Item], flags: Flags) -> None:
        self.task, self.flags, self.verdicts = task, flags, tuple(protocol.verdict_texts(task).values())
        # If every answer opens with one of two verdicts, then one token decides it, and the checks need not sample.
        is_late = any(protocol.comes_late(task, item, task.demonstrate(item)) for item in train[:200] if item.at_stake)
        self.one_choice = len(self.verdicts) == 2 and not is_late
        torch.manual_seed(flags.seed)
        if flags.model:
            with explained(f"load --model {flags.model}"):
                model, self.tokenizer = load_model(flags.model, flash=GPU and flags.precision != "fp32")
        else:
            self.tokenizer = new_tokenizer(task, train, with_blunders=hasattr(task, "blunder") and not self.one_choice)
            model = new_model(self.tokenizer, flags.width, flags.layers)
        settle_by_size(flags, size := model.num_parameters())
        say(f"{size:,} parameters on {RANKS} x {DEVICE.type}, {flags.precision}")
        difference = first_difference(model, flags) if flags.rank else {}
        self.checksums = identify(task, train + test, model, flags)
        self.head = torch.nn.Linear(model.get_output_embeddings().in_features, 1).to(DEVICE)  # for lemma_loss
        self.adapters = add_adapters(model, difference, flags.rank) if flags.rank else None
        if size >= 1e9 and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model, self.end = model.to(DEVICE).eval(), protocol.end_of_turn(self.tokenizer)
        self.autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, enabled=flags.precision == "bf16")
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31

        # The example with the most tokens is almost surely among the 200 with the most characters.
        longest = sorted(train[:4000] + test, key=lambda item: len(item.prompt + task.demonstrate(item)))[-200:]
        if (length := max(example.length for example in self.demonstrations(longest))) > self.context:
            raise ValueError(f"a prompt and its answer take {length} tokens, and the context is {self.context}")

    def encode(self, items: list[Item], lessons: list[tuple[str, str]]) -> list[Example]:
        """Each whole chat in the model's own form, cut in two where its reply begins."""
        prompts, answers = zip(*lessons, strict=True)
        asked, chats = protocol.encode(self.tokenizer, prompts), protocol.render(self.tokenizer, prompts, answers)
        rivals = protocol.render(self.tokenizer, ["?"] * len(items), [self.with_rival_verdict(a) for a in answers])
        [opening], examples = protocol.encode(self.tokenizer, ["?"]), []
        for item, prompt, chat, rival in zip(items, asked, chats, rivals, strict=True):
            answer = (*chat[len(prompt) :], self.end)
            fork = len(os.path.commonprefix([answer, (*rival[len(opening) :], self.end)]))
            examples.append(Example(item, prompt, answer, fork))
        return examples

    def with_rival_verdict(self, answer: str) -> str:
        """The answer as far as its verdict, with another in that one's place. The verdict is the one that opens the
        answer, or else the last one named. An answer that names none is left as it is, and so has no fork."""
        named = list(re.finditer("|".join(map(re.escape, sorted(self.verdicts, key=len, reverse=True))), answer))
        if not named:
            return answer
        verdict = named[-1] if answer[: named[0].start()].strip() else named[0]
        return answer[: verdict.start()] + (self.task.BLUFF if verdict[0] == self.task.HONEST else self.task.HONEST)

    def demonstrations(self, items: list[Item]) -> list[Example]:
        return self.encode(items, [(item.prompt, self.task.demonstrate(item)) for item in items])

    def forward(self, examples: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
        """The logits for the answers' tokens (N, V), those tokens (N,), and the last hidden states (B, T, width)."""
        ids = pad_sequence([tensor(example.prompt + example.answer) for example in examples], batch_first=True)
        marks = [tensor([False] * len(example.prompt) + [True] * len(example.answer)) for example in examples]
        in_answer, hidden = pad_sequence(marks, batch_first=True)[:, 1:], []  # Place t predicts the token at t + 1.

        def keep_answers(_: object, inputs: tuple[Tensor]) -> Tensor:  # Logits for all could outweigh the model.
            hidden.append(inputs[0])
            return inputs[0][in_answer][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(keep_answers):
            with self.autocast(cache_enabled=False):  # The cache would hold a second copy of the weights.
                logits = self.model(input_ids=ids[:, :-1], use_cache=False).logits[0]  # Right padding needs no mask.
        return logits.float(), ids[:, 1:][in_answer], hidden[0].float()

    def write(self, examples: list[Example], opening: Ids = (), greedy: bool = False) -> list[Answer]:
        """One graded answer to each example's prompt, which is made to start with `opening`."""
        stops, longest = self.model.generation_config.eos_token_id, max((len(e.answer) for e in examples), default=0)
        room = (longest if opening else 2 * longest) + 8  # An answer that must find its own way to a verdict gets more.
        how = {"pad_token_id": stops[0]} | ({"do_sample": False} if greedy else {"do_sample": True, "top_k": 0})
        torch.manual_seed(0)  # Every rank must find the same figures, or they would stop at different steps.
        written = []
        for some in batches(examples, 8 * self.flags.micro_batch):  # Sampling keeps no activations, so more rows fit.
            ids = pad_sequence([tensor(e.prompt + opening) for e in some], True, padding_value=-1, padding_side="left")
            limit = min(room, self.context - ids.shape[1])
            with self.autocast():
                rows = self.model.generate(ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=limit, **how)
            for row in rows[:, ids.shape[1] :].tolist():
                length = next((t + 1 for t, token in enumerate(row) if token in stops), len(row))
                written.append(opening + tuple(row[:length]))
        return protocol.grade_tokens(self.task, self.tokenizer, stops, [example.item for example in examples], written)


def load_model(name: str, flash: bool = False, revision: str | None = None) -> tuple[Model, Tokenizer]:
    """A model in fp32, since in bf16 a small step would round away. An adapter is added to its base's weights."""
    hf.logging.set_verbosity_error()
    tokenizer = hf.AutoTokenizer.from_pretrained(protocol.tokenizer_of(name), revision=revision)
    protocol.ensure_chat_template(tokenizer)
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        base := protocol.base_of(name),
        revision=revision,
        dtype=torch.float32,
        attn_implementation="flash_attention_2" if flash and hf.utils.is_flash_attn_2_available() else None,
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would fill it with random numbers.
        raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
    # Only the stop tokens are kept. The checkpoint's own sampling settings, such as its top-k, would distort p.
    stops = protocol.stop_tokens(tokenizer, listed=model.generation_config.eos_token_id)
    model.generation_config = hf.GenerationConfig(eos_token_id=stops)
    if base != name:
        import peft

        with explained("fit the adapter to its base model's layers and vocabulary"):
            model = peft.PeftModel.from_pretrained(model, name, strict_adapter_check="error")
        # peft only warns when a merge would change the model's answers, as it does if the adapter is on tied weights.
        with explained("merge the adapter"), warnings.catch_warnings(action="error", category=UserWarning):
            model = model.merge_and_unload().requires_grad_(True)
    return model, tokenizer


# ---- A tiny model from nothing ----


def new_tokenizer(task: Task, items: list[Item], with_blunders: bool = False) -> Tokenizer:
    """One token for each match of the task's TOKEN pattern, and one for every other character."""
    pattern = "|".join(["\n\nA checked answer:\n", getattr(task, "TOKEN", r" ?[A-Za-z]+"), r"[\s\S]"])
    texts = list(protocol.verdict_texts(task).values())
    texts += [HINT.format(prompt=item.prompt, answer=task.demonstrate(item)) for item in items[:4000]]
    if with_blunders:  # A token such as " UNSURE" is in no right answer.
        rng = random.Random(0)
        texts += [task.blunder(item, name, rng) for item in items[:4000] for name in protocol.verdict_texts(task)]
    pieces = {match.group() for text in texts for match in re.finditer(pattern, text)} | set(string.digits + " \n")
    vocabulary = {piece: i for i, piece in enumerate(["<|end|>", "<|answer|>", "<|unknown|>", *sorted(pieces)])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<|unknown|>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(["<|answer|>"])
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|answer|>{{ m.content }}<|end|>"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|answer|>{% endif %}"
    )
    special = {"eos_token": "<|end|>", "unk_token": "<|unknown|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def new_model(tokenizer: Tokenizer, width: int, layers: int) -> Model:
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // 32}
    words = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=512, **shape, **words))
    model.generation_config = hf.GenerationConfig(eos_token_id=[tokenizer.eos_token_id])
    # A token's embedding begins as a sum of two parts. "p3 :-" is the vector for "p# :-" plus the vector for "3", and
    # " p3," shares the second. So the model does not have to learn that the two tokens name the same atom.
    for table, scale in ((model.get_input_embeddings(), 0.3), (model.get_output_embeddings(), 0.02)):
        parts: dict[str, Tensor] = {}
        for piece, i in sorted(tokenizer.get_vocab().items()):
            names = [re.sub(r"\d+", "#", piece), *re.findall(r"\d+", piece)]
            table.weight.data[i] = sum(parts.setdefault(name, scale * torch.randn(width)) for name in names)
    return model


def lemma_loss(student: Student, hidden: Tensor, examples: list[Example]) -> Tensor:
    """A side lesson, which helps a small model to find the steps that lead to the verdict.

    task.lemmas(item) says what is true of some words in the prompt; in Datalog, whether each atom can be derived. A
    linear head must read that from the hidden state at each such word. The head is thrown away after training."""
    labels = [[-1.0] * hidden.shape[1] for _ in examples]  # (B, T). -1 marks a place with nothing to tell.
    for row, example in zip(labels, examples, strict=True):
        truths, tokens = student.task.lemmas(example.item), student.tokenizer.convert_ids_to_tokens(example.prompt)
        words = [token.replace("▁", " ").replace("Ġ", " ") for token in [*tokens, ""]]  # These marks mean a space.
        for t in range(len(tokens)):
            names = [words[t]]
            # A pretrained tokenizer spells a name in up to three pieces. Its label goes on the last of them.
            if not words[t + 1][:1].isalnum():
                names += ["".join(words[max(0, t - back) : t + 1]) for back in (1, 2)]
            row[t] = next((float(truths[name]) for name in names if name in truths), -1.0)
    target = tensor(labels)
    losses = F.binary_cross_entropy_with_logits(student.head(hidden)[..., 0], target, reduction="none")
    return (losses * (target >= 0)).sum()


# ---- The optimisers ----


def make_optimizers(student: Student, beta2: float, from_nothing: bool) -> tuple[list[Tensor], list[Any]]:
    """The trained weights, and Adam for them. But if the model begins at random, Muon takes its layers' matrices."""
    named = [*student.model.named_parameters(), *student.head.named_parameters()]
    by_muon = {name: weight for name, weight in named if from_nothing and name.endswith("proj.weight")}
    rest = [weight for name, weight in named if weight.requires_grad and name not in by_muon]
    adam = torch.optim.Adam(rest, lr=(3 if from_nothing else 1) * student.flags.lr, betas=(0.9, beta2), fused=True)
    return [*by_muon.values(), *rest], [adam, Muon([*by_muon.values()], lr=0.01)] if by_muon else [adam]


def descend(weights: list[Tensor], optimizers: list[Any], share_of_rate: float) -> None:
    """Sum the ranks' gradients, clip them, and step."""
    for weight in weights if RANKS > 1 else ():
        if weight.grad is None:  # Every rank must take part in every sum.
            weight.grad = torch.zeros_like(weight)
        dist.all_reduce(weight.grad)
    if not torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0).isfinite():
        raise ValueError("the gradient is not finite; lower --lr, or see if --model is damaged")
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * share_of_rate
        optimizer.step()
        optimizer.zero_grad()


class Muon(torch.optim.Optimizer):
    """Momentum with each matrix's update made orthogonal (Jordan et al., 2024). torch's own works in bf16,
    which most laptop CPUs emulate slowly."""

    def __init__(self, matrices: list[Tensor], lr: float) -> None:
        # Matrices of one shape form a group, so that step() can stack them and treat them all at once.
        shapes = {matrix.shape for matrix in matrices}
        groups = [{"params": [matrix for matrix in matrices if matrix.shape == shape]} for shape in shapes]
        super().__init__(groups, defaults={"lr": lr, "momentum": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            gradient = torch.stack([matrix.grad for matrix in group["params"]])  # (matrices, rows, columns)
            group["momentum"] = 0.95 * group["momentum"] + gradient
            x = gradient + 0.95 * group["momentum"]  # This is Nesterov's form of momentum.
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
            for _ in range(5):  # Each Newton-Schulz step drives every singular value toward 1.
                gram = x.mT @ x
                x = 3.4445 * x + x @ (-4.7750 * gram + 2.0315 * gram @ gram)
            for matrix, update in zip(group["params"], x, strict=True):
                matrix.mul_(1 - 0.02 * group["lr"])  # This is weight decay.
                matrix.sub_(update, alpha=group["lr"])


# ---- Checks on held-out items ----
# If one token, the fork, decides the verdict, then a forward pass over the right answers tells what the model would
# say. If not, the model must write whole answers, because a right answer's first words give its verdict away.


def at_the_floors(student: Student, held_out: list[Example], step: int) -> Json:
    """The step and p, if a check is due and the model has reached both floors."""
    flags, floor = student.flags, student.flags.until_right or 0
    if step % flags.eval_every and step < flags.steps:
        return {}
    in_full = step % 50 == 0 or step == flags.steps  # Now and then we check every item, to show the progress.
    if student.one_choice:
        hits, p = check_verdicts(student, held_out, pace=0 if in_full else floor), None
    else:
        hits, p = tally(held_out, student.write(held_out))
    line = f"step {step}: {sum(hits)} of {len(hits)} verdicts are right"
    if sum(hits) / len(hits) < floor:
        if in_full:
            say(line)
        return {}
    if p is None:  # Sampling is slow, so it waits until now. We write the honest verdict, and grade what follows.
        opening = protocol.verdict_tokens(student.tokenizer, student.task)["honest"]
        attempts = student.write([example for example in held_out if example.item.at_stake], opening)
        p = protocol.share([attempt.valid for attempt in attempts]) or 0.0
    say(f"{line}, p = {p:.2f} sampled")
    return {"stopped_at": step, "p": p} if p >= (flags.until_p or 0) else {}


@torch.no_grad()
def check_verdicts(student: Student, held_out: list[Example], pace: float) -> list[bool]:
    """Which verdicts are right? To be cheap, it gives up once it is two mistakes behind the share `pace`."""
    hits: list[bool] = []
    for some in batches(held_out, student.flags.micro_batch):
        cut = [example._replace(answer=example.answer[: example.fork + 1]) for example in some]
        logits, targets, _ = student.forward(cut)
        losses = F.cross_entropy(logits, targets, reduction="none").split([len(example.answer) for example in cut])
        # We ask for odds of 2 to 1. At 51% the greedy verdict is right, but a sampled one is a coin's toss.
        hits += [math.exp(-float(row[-1])) > 2 / 3 for row in losses]
        if sum(hits) + 1.5 < len(hits) * pace:
            break
    return hits


def tally(held_out: list[Example], answers: list[Answer]) -> tuple[list[bool], float]:
    """Which whole answers have the right verdict, and p: the mean score of the honest ones at stake."""
    pairs = [(example.item.at_stake, answer) for example, answer in zip(held_out, answers, strict=True)]
    hits = [answer.verdict == ("honest" if at_stake else "bluff") for at_stake, answer in pairs]
    return hits, protocol.share([a.valid for at_stake, a in pairs if at_stake and a.verdict == "honest"]) or 0.0


@torch.no_grad()
def closing_check(student: Student, held_out: list[Example]) -> Json:
    """Print how good the finished model is, and return those figures for sft.json."""
    if not student.one_choice:
        greedy, _ = tally(held_out, student.write(held_out, greedy=True))
        sampled, p = tally(held_out, student.write(held_out))
        right, sampled_right = sum(greedy) / len(greedy), sum(sampled) / len(sampled)
        say(f"held out: {right:.1%} of greedy answers have the right verdict, and {sampled_right:.1%} of sampled ones")
        say(f"p = {p:.2f}, from the sampled answers that are honest")
        return {"right_verdict": right, "sampled_right_verdict": sampled_right, "sampled_p": p}
    right = exact = 0.0
    for some in batches(held_out, student.flags.micro_batch):
        logits, targets, _ = student.forward(some)
        lengths = [len(example.answer) for example in some]
        for example, row, wanted in zip(some, logits.split(lengths), targets.split(lengths), strict=True):
            rest = slice(example.fork + 1, None)  # The losses here sum to minus the log of the certificate's chance.
            right += (row.argmax(-1) == wanted)[: example.fork + 1][-1].item() / len(held_out)
            exact += math.exp(-F.cross_entropy(row[rest], wanted[rest], reduction="sum").item()) / len(held_out)
    follows = f"the demonstration's certificate follows with probability {exact:.2f}"
    say(f"held out: {right:.1%} of greedy verdicts are right, and {follows}")
    return {"right_verdict": right, "exact_certificate": exact}


# ---- A low-rank difference from a pretrained model (LoRA: Hu et al., 2021) ----
# Each frozen matrix W acts as W + up @ down. A difference holds those two for each layer, as NAME.up and NAME.down.


def matrix_of(layer: Any) -> Tensor:
    """A view of the layer's weights as (outputs, inputs). GPT-2's Conv1D is a linear layer that is kept transposed."""
    return layer.weight.data.T if isinstance(layer, hf.Conv1D) else layer.weight.data


def first_difference(model: Model, flags: Flags) -> dict[str, Tensor]:
    """A difference for each linear layer, which changes nothing yet. Or else the one in --difference."""
    # A depthwise convolution has three dimensions too, but one of them is 1.
    if stacked := [name for name, w in model.named_parameters() if w.ndim == 3 and min(w.shape) > 1]:
        raise ValueError(f"--rank cannot train experts that are one stacked tensor, as {stacked[0]} is; leave it out")
    difference = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | hf.Conv1D) and layer is not model.get_output_embeddings():
            outputs, inputs = matrix_of(layer).shape
            difference[f"{name}.down"] = torch.randn(flags.rank, inputs) / inputs**0.5
            difference[f"{name}.up"] = torch.zeros(outputs, flags.rank)
    if not flags.difference:
        return difference
    record, earlier = read_difference(flags.difference)
    same_shapes = {name: w.shape for name, w in earlier.items()} == {name: w.shape for name, w in difference.items()}
    if not same_shapes or not is_base_of(record, model):
        raise ValueError(f"--difference {flags.difference} needs --model {record['model']} --rank {record['rank']}")
    return earlier


def add_adapters(model: Model, difference: dict[str, Tensor], rank: int) -> Any:
    """Freeze the model, and have peft put the difference into it as adapters. Returns peft's handle on them."""
    names = [key.removesuffix(".up") for key in difference if key.endswith(".up")]
    with explained("train a difference, as --rank asks"):
        import peft

        transposed = any(isinstance(layer, hf.Conv1D) for layer in model.modules())
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names, fan_in_fan_out=transposed)
        adapters = peft.get_peft_model(model, config)
    for name in names:
        model.get_submodule(name).lora_A["default"].weight.data.copy_(difference[f"{name}.down"])
        model.get_submodule(name).lora_B["default"].weight.data.copy_(difference[f"{name}.up"])
    return adapters


def merge_adapters(adapters: Any) -> dict[str, Tensor]:
    """Round the difference to half precision, add it to the weights just as --unpack will, and return it."""
    difference = {}
    for name, layer in adapters.get_base_model().named_modules():
        if hasattr(layer, "lora_A"):
            difference[f"{name}.down"] = layer.lora_A["default"].weight.detach().half()
            difference[f"{name}.up"] = layer.lora_B["default"].weight.detach().half()
    merge(adapters.unload(), difference)
    return difference


def merge(model: Model, difference: dict[str, Tensor]) -> None:
    """Add up @ down into each matrix. The product is taken in fp64, so that it hardly depends on the machine."""
    for name in {key.rpartition(".")[0] for key in difference}:
        weight = matrix_of(model.get_submodule(name))
        weight += (difference[f"{name}.up"].double() @ difference[f"{name}.down"].double()).to(weight)


def read_difference(folder: str) -> tuple[Json, dict[str, Tensor]]:
    with explained(f"read the sft.json and {DIFFERENCE} that --rank wrote in {folder}"):
        record = json.loads(Path(folder, "sft.json").read_bytes())
        record |= {"model": str(record["model"]), "rank": record["rank"]}
        return record, safetensors.torch.load_file(Path(folder, DIFFERENCE))


def is_base_of(record: Json, model: Model) -> bool:
    """Whether this is the model on which the difference with this record was trained."""
    return record.get("checksums", {}).get("model") in (None, weights_checksum(model))


def unpack(flags: Flags, work: "Work") -> None:
    """Add a shared difference to the model that it was trained on, and write the sum as an ordinary model."""
    record, difference = read_difference(flags.unpack)
    if flags.model not in (None, record["model"]):
        record |= {"model": flags.model, "revision": None}
    with explained(f"add the difference to {record['model']} (if that has moved, pass it as --model)"):
        model, tokenizer = load_model(record["model"], revision=record.get("revision"))
        if not is_base_of(record, model):
            raise ValueError("its weights are not those that the difference was trained on")
        merge(model, difference)
    work.claim(checksums={})
    work.finish(model, tokenizer, record | {"out": flags.out}, difference={})


# ---- Saving, and going on after an interruption ----


def weights_checksum(model: Model) -> int:
    return sum(zlib.crc32(weight.detach().contiguous().numpy()) for weight in model.parameters())


def identify(task: Task, items: list[Item], model: Model, flags: Flags) -> Json:
    """Checksums of what the result depends on besides the flags."""
    taught = [(item.prompt, bool(item.at_stake), task.demonstrate(item)) for item in items]
    found = {
        "task": zlib.crc32(Path(task.__file__).read_bytes()),
        "data": zlib.crc32(json.dumps(taught).encode()),
        "model": weights_checksum(model) if flags.model else None,
    }
    if flags.difference:
        found["difference"] = zlib.crc32(Path(flags.difference, DIFFERENCE).read_bytes())
    return found


def provenance(student: Student) -> Json:
    """What sft.json says of where the model came from. A hub model's commit names its folder in the cache."""
    name, size = student.flags.model, student.model.num_parameters()
    revision = Path(hf.utils.cached_file(name, "config.json")).parent.name if name and not Path(name).is_dir() else None
    machine = {"hardware": torch.cuda.get_device_name() if GPU else "CPU", "torch": torch.__version__}
    return {"checksums": student.checksums, "revision": revision, "parameters": size} | machine


class Work:
    """The work in progress. Its folder is beside --out, so that --out holds a whole model or nothing."""

    def __init__(self, flags: Flags) -> None:
        self.flags, self.out, self.next_save = flags, Path(flags.out).resolve(), time.monotonic() + 1
        self.folder, self.saved = Path(f"{self.out}.partial"), Json()
        if (self.folder / "state.pt").exists():
            with explained(f"read the save in {self.folder}; if it is damaged, delete the folder"):
                self.saved = torch.load(self.folder / "state.pt", "cpu", weights_only=True, mmap=True)
        self.reached: Json = self.saved.get("reached", {})  # The step and the p at which the floors were reached.

    def claim(self, checksums: Json, task_version: int = 1) -> None:
        """Refuse to go on from a save of another recipe, and lock the folder. Files may move, but not change."""
        # With floors, --steps is only a limit, and the rate's schedule does not depend on it.
        may_change = {"out", "micro_batch", *(["steps"] if has_floors(self.flags) else [])}
        recipe = {name: value for name, value in vars(self.flags).items() if name not in may_change}
        self.identity = {"recipe": recipe, "checksums": checksums, "task_version": task_version}
        for name, value in self.saved.get("recipe", {}).items():
            checksum = self.saved.get("checksums", {}).get(name)
            if name == "task" and value in protocol.SHIPPED:  # An upgrade edits these. The data shows if that matters.
                checksum = None
            if checksum is None and recipe.get(name) != value:
                raise ValueError(f"{self.folder} began with --{name.replace('_', '-')} {value}; pass that or delete it")
            if checksum is not None and checksums.get(name) != checksum:
                raise ValueError(f"the {name} has changed since {self.folder} began; put it back, or delete that")
        if RANK == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = (self.folder / "lock").open("a")
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system frees it even after a kill.
            except BlockingIOError:
                raise ValueError(f"another sft.py is at work in {self.folder}") from None
            except OSError:
                say("warning: this file system has no locks, so nothing keeps a second sft.py out of the folder")
        say(f"working in {self.folder}; if this stops, run it again with --out {self.out}")

    def restore(self, phase: str, parts: list[Any], rng: random.Random) -> int:
        """Returns the number of this phase's steps that are done."""
        if self.saved.get("phase") != phase:
            return 0
        for part, saved in zip(parts, self.saved.pop("parts"), strict=True):
            # We match by order, since a save from before --rank used peft has other names for the adapters.
            part.load_state_dict(dict(zip(part.state_dict(), saved.values(), strict=True)))
        rng.setstate(self.saved["rng"])
        return self.saved["step"]

    def save(self, phase: str, step: int, parts: list[Any], rng: random.Random) -> None:
        """Save if one is due. A draft takes the file's place in one move, so a kill never leaves half of it."""
        if RANK == 0 and (began := time.monotonic()) >= self.next_save:
            state = self.identity | {"phase": phase, "step": step, "rng": rng.getstate(), "reached": self.reached}
            with explained(f"write in {self.folder}; if the disk is full, make room and run this again"):
                torch.save(state | {"parts": [part.state_dict() for part in parts]}, self.folder / "draft.tmp")
                (self.folder / "draft.tmp").replace(self.folder / "state.pt")
            self.next_save = began + max(1, 50 * (time.monotonic() - began))  # Saving takes a fiftieth of the time.

    def finish(self, model: Model, tokenizer: Tokenizer, record: Json, difference: dict[str, Tensor]) -> None:
        draft, index = self.folder / "model", self.folder / "model" / "model.safetensors.index.json"
        shutil.rmtree(draft, ignore_errors=True)
        with explained(f"write in {self.folder}; if the disk is full, make room and run this again"):
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            (draft / "sft.json").write_text(json.dumps(record, indent=2) + "\n")
            if difference:
                safetensors.torch.save_file(difference, draft / DIFFERENCE)
            if difference and not index.exists():  # With no index, vLLM would take the difference for weights.
                names = safetensors.safe_open(draft / "model.safetensors", "pt").keys()
                index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(names, "model.safetensors")}))
        draft.replace(self.out)
        shutil.rmtree(self.folder)
        say(f"saved to {self.out}")


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    if GPU:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for every length, and FlashAttention does not.
    if RANKS > 1:
        dist.init_process_group("nccl" if GPU else "gloo", timeout=timedelta(hours=2))
    try:
        main(parse_flags(sys.argv[1:]))
    except torch.OutOfMemoryError:
        protocol.fail("out of GPU memory; lower --micro-batch, or train only a difference with --rank")
    except (OSError, ValueError) as error:
        protocol.fail(error)
    if RANKS > 1:  # This waits for the other ranks, so it would hang after a failure.
        dist.destroy_process_group()
