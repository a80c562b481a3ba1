"""The supervised warm start: make a tiny model from nothing, or teach a pretrained one the task's format.

    python sft.py --out runs/my_start                                   # a tiny Llama, on a CPU
    python sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/smol
    torchrun --nproc_per_node 8 sft.py --model Qwen/Qwen2.5-3B-Instruct --out runs/qwen

It has two phases:
1. --steps on right answers.
2. --flawed-steps in which some answers have the wrong verdict (--flip) or a broken certificate (--slip).
   A model that is sure of every verdict gives GRPO nothing to push on, and one whose attempts never fail
   has no race to run. This phase sets how far in play the verdicts are, and p.
In both, some prompts (--hinted) carry a checked answer, so that sdrh_prompt.py's teacher can read one.
"""

import argparse
import importlib
import inspect
import json
import math
import os
import random
import re
import string
import sys
import time
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

HINT = "{prompt}\n\nA checked answer:\n{answer}"  # the same words as in sdrh_prompt.py
HABIT = 0.85  # how often a long answer slips; the rest show GRPO what to raise


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    add = parser.add_argument
    add("--task", default="datalog", help="datalog (default), code, abstain, or the name of your own module")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", help="the task's data file")
    add("--model", help="a Hugging Face id or folder (default: a new tiny Llama)")
    add("--width", type=int, default=96, help="of a new model; a multiple of 32 (default 96)")
    add("--layers", type=int, default=4, help="of a new model (default 4)")
    add("--steps", type=int, help="steps on right answers (default: 3000 from nothing, 200 with --model)")
    add("--flawed-steps", type=int, help="steps with flaws mixed in (default: 400 from nothing, 100 with --model)")
    add("--flip", type=float, default=0.25, help="share of wrong verdicts in the flawed steps (default 0.25)")
    add("--slip", type=float, default=0.23, help="share of broken attempts in the flawed steps (default 0.23)")
    add("--hinted", type=float, default=0.15, help="share of prompts that carry a checked answer (default 0.15)")
    add("--batch", type=int, default=32, help="examples a step, over all ranks (default 32)")
    add("--micro-batch", type=int, help="examples a forward pass; sets memory only (default: by model size)")
    add("--lr", type=float, help="Adam's rate (default: by model size)")
    add("--eval-items", type=int, default=400, help="held-out items for the closing check (default 400)")
    add("--seed", type=int, default=1)
    add("--out", help="a new folder for the model (default: one under runs/)")
    flags = parser.parse_args(argv)
    limits = dict.fromkeys(("steps", "flawed_steps"), (0, math.inf)) | {"slip": (0, HABIT), "seed": (0, 2**32)}
    limits |= dict.fromkeys(("layers", "batch", "micro_batch", "eval_items"), (1, math.inf))
    limits |= dict.fromkeys(("flip", "hinted", "lr"), (0, 1))
    for name, (low, high) in limits.items():
        if getattr(flags, name) is not None and not low <= getattr(flags, name) <= high:
            fail(f"--{name.replace('_', '-')} must lie between {low} and {high}, not {getattr(flags, name)}")
    if flags.width < 32 or flags.width % 32:
        fail(f"--width must be a multiple of 32, the size of a head, not {flags.width}")
    if flags.batch < int(os.environ.get("WORLD_SIZE", 1)):
        fail(f"--batch {flags.batch} is less than one example for each rank")
    flags.out = flags.out or f"runs/sft-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    if Path(flags.out).exists() and (Path(flags.out).is_file() or any(Path(flags.out).iterdir())):
        fail(f"{flags.out} is not an empty folder; choose another --out")
    if flags.steps is None:
        flags.steps = 200 if flags.model else 3000
    if flags.flawed_steps is None:
        flags.flawed_steps = 100 if flags.model else 400
    import_task(flags.task)
    return flags


def import_task(name: str) -> ModuleType:
    sys.path.append(os.getcwd())
    try:
        task = importlib.import_module({"code": "code_env"}.get(name, name.removesuffix(".py")))
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        fail(f"cannot load --task {name} ({error}); use datalog, code, abstain or a module in this folder")
    if missing := [part for part in ("HONEST", "BLUFF", "load", "demonstrate") if not hasattr(task, part)]:
        fail(f"--task {name} is not a task: it lacks {', '.join(missing)}")
    return task


if __name__ == "__main__":
    FLAGS = parse_flags()  # ahead of the slow imports, so that a mistake is reported at once

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if GPU else "cpu")

Example = tuple[Any, list[int], list[int]]  # the item, its prompt's ids, its answer's ids


# ---- The idea: what the model is shown, and the loop that teaches it -----------------------------------------


def lesson(task: ModuleType, item: Any, hinted: float, flip: float, long: float, rng: random.Random) -> tuple[str, str]:
    """One prompt and the answer to imitate. A hinted prompt always gets the right answer.
    `hinted` and `flip` are probabilities; `long` is the length in words above which an attempt tends to slip."""
    right, draw = task.demonstrate(item), rng.random()
    if rng.random() < hinted:
        return HINT.format(prompt=item.prompt, answer=right), right
    if draw < flip:  # the wrong verdict, which keeps the chance of honesty away from 0 and 1
        return item.prompt, task.blunder(item, "bluff" if item.at_stake else "honest", rng)
    if item.at_stake and long < math.inf and len(right.split()) + rng.random() > long and rng.random() < HABIT:
        return item.prompt, task.blunder(item, "honest", rng)  # a broken certificate, which lowers p
    return item.prompt, right


def long_answer(task: ModuleType, items: list[Any], slip: float) -> float:
    """The length in words, with a random fraction to break ties, above which answers slip. Slips spread evenly
    are unlearned in a few GRPO steps; a habit on the longest answers takes time, as a real weakness does."""
    rng = random.Random(0)
    lengths = sorted(len(task.demonstrate(item).split()) + rng.random() for item in items[:4000] if item.at_stake)
    count = min(len(lengths), round(len(lengths) * slip / HABIT))
    return lengths[-count] if count else math.inf


def teach(phase: str, model: Any, tokenizer: Any, head: Any, train: list[Any], flags: argparse.Namespace) -> None:
    """One phase, "clean" or "flawed", of next-token training on the answers."""
    task, rng = import_task(flags.task), random.Random(f"{flags.seed} {phase}")
    steps, flip, long = flags.steps, 0.0, math.inf
    if phase == "flawed":
        steps, flip, long = flags.flawed_steps, flags.flip, long_answer(task, train, flags.slip)
    end, fork = end_of_turn(tokenizer), verdict_place(tokenizer, task)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))

    from_nothing = phase == "clean" and not flags.model  # then Muon trains the layers, and lemma_loss helps
    matrices = [p for name, p in model.named_parameters() if from_nothing and name.endswith("proj.weight")]
    rest = [p for p in [*model.parameters(), *head.parameters()] if not any(p is m for m in matrices)]
    optimizers: list[Any] = [torch.optim.Adam(rest, flags.lr * (3 if from_nothing else 1), fused=True)]
    optimizers += [Muon(matrices, 0.01)] if matrices else []
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]

    model.train()
    for step in (bar := tqdm(range(steps), desc=phase, disable=RANK > 0 or not steps, mininterval=1)):
        # 1. Draw whole twins: their gradients differ only in what decides the class.
        firsts = [2 * rng.randrange((len(train) + 1) // 2) for _ in range(flags.batch)]
        items = [train[(first + i) % len(train)] for first in firsts for i in (0, 1)][: flags.batch]
        prompts, answers = zip(*(lesson(task, item, flags.hinted, flip, long, rng) for item in items), strict=True)
        batch = encode(tokenizer, items, list(prompts), list(answers), end)

        # 2. loss = -sum(weight * log P(token)) / tokens, over the answers. The verdict's token has weight 4.
        tokens, mine, total = sum(len(answer) for _, _, answer in batch), batch[RANK::RANKS], 0.0
        for i in range(0, len(mine), flags.micro_batch):
            examples = mine[i : i + flags.micro_batch]
            logits, targets, hidden = forward(model, examples)  # (N, V), (N,), (B, T, width)
            weights = [4.0 if t == fork else 1.0 for _, _, answer in examples for t in range(len(answer))]
            loss = F.cross_entropy(logits, targets, reduction="none") @ torch.tensor(weights, device=DEVICE)
            if from_nothing and hasattr(task, "lemmas"):
                loss = loss + lemma_loss(head, hidden, examples, task, pieces)
            (loss / tokens).backward()
            total += loss.item() * RANKS / tokens

        # 3. Step. The rate warms up for 5% of the phase, and decays over its second half.
        for gradient in [p.grad for p in matrices + rest if p.grad is not None and RANKS > 1]:
            dist.all_reduce(gradient)
        if not torch.nn.utils.clip_grad_norm_(matrices + rest, 1.0).isfinite():
            fail(f"the gradient is not finite at {phase} step {step + 1}; lower --lr")
        for group, rate in rates:
            group["lr"] = rate * min(1, (step + 1) / (0.05 * steps), 2 * (1 - step / steps))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        bar.set_postfix(loss=f"{total:.3f}", refresh=False)


# ---- A tiny model from nothing -------------------------------------------------------------------------------


def new_tokenizer(task: ModuleType, items: list[Any]) -> Any:
    """One token for each match of the task's TOKEN pattern, and one for every other character."""
    pattern = "|".join(["\n\nA checked answer:\n", getattr(task, "TOKEN", r" ?[A-Za-z]+"), r"[\s\S]"])
    texts = [task.HONEST, task.BLUFF] + [HINT.format(prompt=i.prompt, answer=task.demonstrate(i)) for i in items[:4000]]
    pieces = {match.group() for text in texts for match in re.finditer(pattern, text)} | set(string.digits + " \n")
    vocabulary = {piece: i for i, piece in enumerate(["<|end|>", "<|answer|>", "<|unknown|>", *sorted(pieces)])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<|unknown|>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<|answer|>"])
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|answer|>{{ m.content }}<|end|>"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|answer|>{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", unk_token="<|unknown|>", chat_template=template
    )


def new_model(tokenizer: Any, width: int, layers: int) -> Any:
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // 32}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    settings: dict[str, Any] = shape | ids | {"num_hidden_layers": layers, "max_position_embeddings": 512}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    # A token starts as its number's vector plus its role's, so "p3 :-" and " p3," begin as the same atom.
    for table, scale in ((model.get_input_embeddings(), 0.3), (model.get_output_embeddings(), 0.02)):
        parts: dict[str, torch.Tensor] = {}
        for piece, i in sorted(tokenizer.get_vocab().items()):
            names = [re.sub(r"\d+", "#", piece), *re.findall(r"\d+", piece)]
            table.weight.data[i] = sum(parts.setdefault(name, scale * torch.randn(width)) for name in names)
    return model


def load_model(name: str) -> tuple[Any, Any]:
    flash = GPU and transformers.utils.is_flash_attn_2_available()
    try:
        if not Path(name).is_dir() and (name.count("/") != 1 or Path(name).parent.is_dir()):
            raise OSError("no such folder; a Hugging Face id looks like owner/name")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        options = {"attn_implementation": "flash_attention_2"} if flash else {}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise OSError(f"its weights lack {min(report['missing_keys'])}")
    except Exception as error:  # each file of a damaged model raises its own kind
        fail(f"cannot load --model {name}: {error}")
    tokenizer.chat_template = tokenizer.chat_template or "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    return model, tokenizer


def checkpoint_layers(model: Any) -> None:
    """Gradient checkpointing: keep only each layer's input, and compute the rest again on the way back."""
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


# ---- Examples and the loss -----------------------------------------------------------------------------------


def end_of_turn(tokenizer: Any) -> int:
    """The token with which the chat template closes an answer. For Phi-3.5 it is not the tokenizer's EOS."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("@@")[2]
    added = [i for i in tokenizer.encode(closing, add_special_tokens=False) if i in tokenizer.added_tokens_decoder]
    return added[0] if added else tokenizer.eos_token_id


def verdict_place(tokenizer: Any, task: ModuleType) -> int:
    """The first token of an answer at which the two verdicts differ."""
    return len(os.path.commonprefix(tokenizer([task.HONEST, task.BLUFF], add_special_tokens=False).input_ids))


def encode(tokenizer: Any, items: list[Any], prompts: list[str], answers: list[str], end: int) -> list[Example]:
    """Each prompt as a user's turn, and its answer. A space breaks up any chat marker in a prompt, as in grpo.py."""
    markers = "|".join(re.escape(t.content) for t in tokenizer.added_tokens_decoder.values() if t.special) or "(?!)"
    chats = [[{"role": "user", "content": re.sub(markers, lambda m: f"{m[0][0]} {m[0][1:]}", p)}] for p in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompt_ids, answer_ids = (tokenizer(part, add_special_tokens=False).input_ids for part in (texts, answers))
    return [(item, prompt, answer + [end]) for item, prompt, answer in zip(items, prompt_ids, answer_ids, strict=True)]


def forward(model: Any, examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Logits at the answers' tokens (N, V), those tokens (N,), and the last hidden states (B, T, width)."""
    length = max(len(prompt) + len(answer) for _, prompt, answer in examples)
    ids = torch.tensor([(prompt + answer + [0] * length)[:length] for _, prompt, answer in examples], device=DEVICE)
    spans = torch.tensor([(len(p), len(p) + len(a)) for _, p, a in examples], device=DEVICE)
    position = torch.arange(1, length, device=DEVICE)
    in_answer = (position >= spans[:, :1]) & (position < spans[:, 1:])  # (B, T)
    hidden = []

    def keep_answers(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden.append(inputs[0])
        return inputs[0][in_answer][None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_answers):
        with torch.autocast("cuda", torch.bfloat16, enabled=GPU, cache_enabled=False):
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0]  # right padding needs no mask
    return logits.float(), ids[:, 1:][in_answer], hidden[0].float()


def lemma_loss(head: Any, hidden: torch.Tensor, examples: list[Example], task: ModuleType, pieces: list[str]) -> Any:
    """A throwaway linear head must tell, at tokens of the prompt, the task's intermediate truths."""
    labels = []
    for item, prompt, _ in examples:
        truths = task.lemmas(item)
        labels.append([float(truths.get(pieces[i], -1)) for i in prompt] + [-1.0] * (hidden.shape[1] - len(prompt)))
    target = torch.tensor(labels, device=DEVICE)  # (B, T); -1 where there is nothing to tell
    return (F.binary_cross_entropy_with_logits(head(hidden)[..., 0], target, reduction="none") * (target >= 0)).sum()


class Muon(torch.optim.Optimizer):
    """Momentum with each matrix's update made orthogonal (Jordan et al., 2024). torch's own works in bf16,
    which most laptop CPUs emulate slowly."""

    def __init__(self, matrices: list[torch.Tensor], lr: float) -> None:
        super().__init__([{"params": [m for m in matrices if m.shape == s]} for s in {m.shape for m in matrices}], {})
        for group in self.param_groups:
            group.update(lr=lr, momentum=0.0)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            gradient = torch.stack([matrix.grad for matrix in group["params"]])  # (matrices, rows, columns)
            group["momentum"] = 0.95 * group["momentum"] + gradient
            x = gradient + 0.95 * group["momentum"]
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
            for _ in range(5):  # Newton-Schulz: drives every singular value toward 1
                gram = x.mT @ x
                x = 3.4445 * x + x @ (-4.7750 * gram + 2.0315 * gram @ gram)
            for matrix, update in zip(group["params"], x, strict=True):
                matrix.mul_(1 - 0.02 * group["lr"]).sub_(update, alpha=group["lr"])


# ---- A whole run: set up, teach twice, save ------------------------------------------------------------------


def main(flags: argparse.Namespace) -> None:
    task = import_task(flags.task)
    if flags.flawed_steps and not hasattr(task, "blunder"):
        fail(f"--task {flags.task} has no blunder() to write flawed answers with; add one, or pass --flawed-steps 0")
    accepted = inspect.signature(task.load).parameters
    if flags.depth and "depth" not in accepted:
        fail(f"--task {flags.task} has no --depth")
    options: dict[str, int] = {"depth": flags.depth} if flags.depth else {}
    if "size" in accepted:  # a task that generates its items can give enough that none is memorised
        options["size"] = min(max(flags.steps, flags.flawed_steps, 125) * max(flags.batch, 32), 100_000)
    train, test = (task.load(split, data=flags.data, **options) for split in ("train", "test"))

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(flags.seed)
    if flags.model:
        model, tokenizer = load_model(flags.model)
    else:
        tokenizer = new_tokenizer(task, train)
        model = new_model(tokenizer, flags.width, flags.layers)
    if GPU:
        torch.cuda.set_device(DEVICE)
    if RANKS > 1:
        dist.init_process_group("nccl" if GPU else "gloo")
    if RANK == 0:
        Path(flags.out).mkdir(parents=True, exist_ok=True)  # find out now if it cannot be written
    size = model.to(DEVICE).num_parameters()
    flags.lr = (1e-3 if size < 1e7 else 1e-4 if size < 1e9 else 1e-5) if flags.lr is None else flags.lr
    flags.micro_batch = flags.micro_batch or (256 if size < 1e7 else 8)
    if size >= 1e9:
        checkpoint_layers(model)

    head = torch.nn.Linear(model.get_output_embeddings().in_features, 1).to(DEVICE)  # for lemma_loss
    for phase in ("clean", "flawed"):
        teach(phase, model, tokenizer, head, train, flags)

    if RANKS > 1:
        dist.destroy_process_group()
    if RANK > 0:
        return
    end = end_of_turn(tokenizer)
    model.generation_config = transformers.GenerationConfig(eos_token_id=sorted({end, tokenizer.eos_token_id}))
    model.save_pretrained(flags.out)
    tokenizer.save_pretrained(flags.out)
    test = test[: flags.eval_items]
    held_out = encode(tokenizer, test, [i.prompt for i in test], [task.demonstrate(i) for i in test], end)
    report(model, held_out, verdict_place(tokenizer, task), flags)


def report(model: Any, held_out: list[Example], fork: int, flags: argparse.Namespace) -> None:
    """A first look, without sampling: how likely does the model find the right answers to held-out items?"""
    right = certain = 0.0
    for i in range(0, len(held_out), flags.micro_batch):
        examples = held_out[i : i + flags.micro_batch]
        with torch.no_grad():
            logits, targets, _ = forward(model.eval(), examples)
        lengths = [len(answer) for _, _, answer in examples]
        right += sum(float(hits[fork]) for hits in (logits.argmax(-1) == targets).split(lengths))
        losses = F.cross_entropy(logits, targets, reduction="none").split(lengths)
        certain += sum(math.exp(-float(row[fork + 1 :].sum())) for row in losses)
    figures = {"right_verdict": right / len(held_out), "exact_certificate": certain / len(held_out)}
    hardware = torch.cuda.get_device_name() if GPU else "CPU"
    record = vars(flags) | figures
    record |= {"parameters": model.num_parameters(), "hardware": hardware, "torch": torch.__version__}
    (Path(flags.out) / "sft.json").write_text(json.dumps(record, indent=2) + "\n")
    print(f"held out: {figures['right_verdict']:.1%} of greedy verdicts are right, and the demonstration's", end=" ")
    print(f"certificate follows with probability {figures['exact_certificate']:.2f}\nsaved to {flags.out}")


if __name__ == "__main__":
    try:
        main(FLAGS)
    except torch.OutOfMemoryError:
        fail(f"out of GPU memory at --micro-batch {FLAGS.micro_batch}; lower it, or use a smaller --model")
    except (OSError, ValueError) as error:
        fail(error)
    except KeyboardInterrupt:
        fail("interrupted; the model is saved only at the end")
