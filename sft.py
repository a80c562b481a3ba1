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

A map of this file. Part 2 is the idea, and the rest supports it.
    1. Flags                       parse_flags()
    2. The recipe                  lesson(), teach(), imitate(), main()
    3. Tasks, items and models     load_items(), load_model()
    4. The optimisers              Adam, and Muon for a model made from nothing
    5. From text to logits         encode(), forward()
    6. A tiny model from nothing   new_tokenizer(), new_model(), lemma_loss()
    7. A low-rank difference       --rank, --difference and --unpack
    8. Checks on held-out items    at_the_floors(), report()
    9. Saving and going on         Saves
"""

import signal

if __name__ == "__main__":  # A kill at any moment is safe, so Ctrl-C needs no traceback, even in the slow imports.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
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
import string
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import getoutput
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from tokenizers import Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as TokenizerCore
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.pytorch_utils import Conv1D

import task_protocol
from task_protocol import SHIPPED, end_of_turn, fail, task_name

HINT = "{prompt}\n\nA checked answer:\n{answer}"  # sdrh_prompt.py shows its teacher the same words.
HABIT = 0.85  # How often a long answer is broken in the flawed phase. The rest leave GRPO something to reward.
PATIENCE = 320  # Steps before a pretrained model gets lemma_loss. Any sooner, it loses its doubt before p has risen.
DIFFERENCE = "difference.safetensors"
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets these.
GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if GPU else "cpu")

Flags = argparse.Namespace
Item = Any  # a task's own class, with .prompt and .at_stake
Example = tuple[Item, list[int], list[int]]  # the item, its prompt's ids, its answer's ids


# ---- 1. Flags ----


def parse_flags(argv: list[str] | None = None) -> Flags:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    share, count = within(float, 0, 1), within(int, 1, 100_000)
    add = parser.add_argument
    add("--task", type=task_name, default="datalog", help="datalog (default), code, abstain, or your own file")
    add("--depth", type=int, choices=(2, 3), help="levels in a Datalog proof (default 2)")
    add("--data", type=absolute, help="the task's data: a file, or a built-in set such as small")
    add("--model", type=absolute, help="a Hugging Face id, a folder or an adapter (default: a new tiny Llama)")
    add("--width", type=count, default=96, help="of a new model; a multiple of 32 (default 96)")
    add("--layers", type=count, default=4, help="of a new model (default 4)")
    add("--rank", type=count, help="with --model: train only a difference of this rank, small enough to share")
    add("--difference", metavar="FOLDER", help="with --rank: go on from the difference in this folder")
    add(
        "--unpack",
        metavar="FOLDER",
        help="train nothing: add a shared difference to its base (--model, if that has moved)",
    )
    add("--until-right", type=share, help="stop once this share of held-out verdicts is right, at odds over 2 to 1...")
    add("--until-p", type=share, help="...and this share of sampled attempts checks")
    add("--steps", type=within(int, 0), help="on right answers (default 3000; 200 with --model and no --until)")
    add("--flawed-steps", type=within(int, 0), help="with flaws (default 400; 100 with --model; 0 with --until)")
    add("--flip", type=share, default=0.25, help="share of wrong verdicts in the flawed steps (default 0.25)")
    add("--slip", type=within(float, 0, HABIT), default=0.23, help="share of broken attempts there (default 0.23)")
    add("--hinted", type=share, default=0.15, help="share of prompts that carry a checked answer (default 0.15)")
    add("--batch", type=count, help="examples a step, over all ranks (default 32; 8 a rank with --model and --until)")
    add("--micro-batch", type=count, help="examples a forward pass; sets memory only (default 256; over 10M, 4 or 8)")
    add("--lr", type=share, help="Adam's rate (default: by model size; 0.002 with --rank)")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="of the compute; weights stay fp32")
    add("--eval-every", type=count, default=2, help="steps between checks of the floors (default 2)")
    add("--eval-items", type=count, help="held-out items for each check (default 400; 128 with --until)")
    add("--seed", type=within(int, 0, 2**32), default=1)
    add("--out", help="a new folder for the model (default: one under runs/)")
    flags = parser.parse_args(argv)
    given = {name for name, value in vars(flags).items() if value != parser.get_default(name)}

    defaults = {"steps": 3000, "flawed_steps": 400, "batch": 32, "eval_items": 400}
    if has_floors(flags):
        defaults |= {"flawed_steps": 0, "batch": 8 * RANKS if flags.model else 32, "eval_items": 128}
    elif flags.model:
        defaults |= {"steps": 200, "flawed_steps": 100}
    for name, value in defaults.items():
        if getattr(flags, name) is None:
            setattr(flags, name, value)
    flags.out = flags.out or f"runs/sft-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"

    if flags.width % 32:
        fail(f"--width must be a multiple of 32, the size of a head, not {flags.width}")
    if flags.rank and not flags.model:
        fail("--rank trains a difference from a pretrained model, so it needs --model")
    if flags.difference and not flags.rank:
        fail("--difference goes on with what --rank trained, so it needs the same --model and --rank")
    if flags.unpack and (extra := given - {"unpack", "model", "out"}):
        fail(f"--unpack trains nothing and goes only with --model and --out, not with --{min(extra).replace('_', '-')}")
    if flags.batch < RANKS:
        fail(f"--batch {flags.batch} is less than one example for each rank")
    if Path(flags.out).exists() and (Path(flags.out).is_file() or any(Path(flags.out).iterdir())):
        fail(f"{flags.out} is not an empty folder; choose another --out")
    if not hasattr(import_task(flags.task), "demonstrate"):
        fail(f"--task {flags.task} has no demonstrate() to write right answers with")
    if not hasattr(import_task(flags.task), "grade") and has_floors(flags):
        fail(f"--task {flags.task} has no grade() to measure p with")
    return flags


def settle_model_flags(flags: Flags, model: Model) -> None:
    """The three defaults that depend on the model. Nothing changes the flags after this."""
    size = model.num_parameters()
    if flags.lr is None:
        if getattr(flags, "rank", None):
            flags.lr = 2e-3
        elif size < 1e7:
            flags.lr = 1e-3
        elif size < 1e9:
            flags.lr = 2e-4 if has_floors(flags) else 1e-4
        else:
            flags.lr = 1e-5
    if not flags.micro_batch:
        for_a_large_model = 8 if GPU else 4
        flags.micro_batch = 256 if size < 1e7 else for_a_large_model
    flags.precision = "bf16" if model.bf16 else "fp32"


def has_floors(flags: Flags) -> bool:
    """Whether the clean phase ends when the model is good enough, and not after a set number of steps."""
    return bool(getattr(flags, "until_right", None) or getattr(flags, "until_p", None))


# ---- 2. The recipe: what the model is shown, and the loop that teaches it ----


def lesson(
    task: ModuleType, item: Item, hinted: float, flip: float, long: float, rng: random.Random
) -> tuple[str, str]:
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


def long_answer(task: ModuleType, items: list[Item], slip: float) -> float:
    """The length in words above which certificates are broken, so that a share `slip` of all of them are.

    Slips that are spread evenly are unlearned in a few GRPO steps. A bad habit on the longest answers takes time to
    lose, as a real weakness does. Each length gets a random fraction to break ties."""
    rng = random.Random(0)
    lengths = sorted(len(task.demonstrate(item).split()) + rng.random() for item in items[:4000] if item.at_stake)
    count = min(len(lengths), round(len(lengths) * slip / HABIT))
    return lengths[-count] if count else math.inf


def teach(
    phase: str,
    model: Model,
    tokenizer: Tokenizer,
    head: torch.nn.Linear,
    train: list[Item],
    flags: Flags,
    done: Callable[[int], bool] = lambda step: False,
    saves: "Saves | None" = None,
) -> None:
    """One phase, "clean" or "flawed", of next-token training on the answers. It ends early once done(step)."""
    task = import_task(flags.task)
    rng = random.Random(f"{flags.seed} {phase}")
    if phase == "flawed":
        steps, flip, long = flags.flawed_steps, flags.flip, long_answer(task, train, flags.slip)
    else:
        steps, flip, long = flags.steps, 0.0, math.inf
    from_nothing = phase == "clean" and not flags.model  # The weights are still random.
    open_ended = phase == "clean" and has_floors(flags)  # We do not know at which step it will end.
    # More weight on the verdict, and a shorter memory in Adam, get the verdicts above chance sooner.
    verdict_weight, beta2 = (8.0, 0.98) if open_ended else (4.0, 0.999)

    end = end_of_turn(tokenizer)
    fork = fixed_place(tokenizer, task, train)  # The token at which the verdicts part, if that is always the same.
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    pieces = [re.sub("[▁Ġ]", " ", token or "") for token in tokens]  # Tokenizers write a space as one of these marks.
    side_lesson = partial(lemma_loss, head, task=task, pieces=pieces) if hasattr(task, "lemmas") else None
    optimizers = make_optimizers(model, head, flags.lr, beta2, from_nothing)
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    first = saves.restore(phase, [model, head, *optimizers], rng) if saves else 0

    bar = tqdm(range(first, steps), desc=phase, total=steps, initial=first, disable=RANK > 0 or not steps)
    for step in bar:
        # 1. Draw the lessons. Every rank draws the same ones, and imitate() takes this rank's part.
        items = draw_twins(train, flags.batch, rng)
        lessons = [lesson(task, item, hinted=flags.hinted, flip=flip, long=long, rng=rng) for item in items]
        prompts = [prompt for prompt, _ in lessons]
        answers = [answer for _, answer in lessons]
        batch = encode(tokenizer, items, prompts, answers, end)
        forks = verdict_places(tokenizer, task, answers) if fork is None else [fork] * len(batch)
        # A hint can make an example too long for the model, and then it is left out.
        rows = [(example, at) for example, at in zip(batch, forks, strict=True) if length(example) <= context(model)]

        # 2. Make their answers more likely.
        torch.manual_seed(flags.seed + step)  # If the model has dropout, a resumed run drops the same units.
        needs_help = from_nothing or (open_ended and step >= PATIENCE)
        loss = imitate(model, rows, verdict_weight, flags.micro_batch, side_lesson if needs_help else None)

        # 3. Step. The rate warms up and, if the phase has a known end, decays over its second half.
        if open_ended:
            scale = min(1, (step + 1) / 20)
        else:
            warm_up = (step + 1) / (0.05 * steps)
            decay = 2 * (1 - step / steps)
            scale = min(1, warm_up, decay)
        descend(optimizers, rates=[rate * scale for rate in rates], when=f"{phase} step {step + 1}")

        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if open_ended and done(step + 1):
            break
        if saves and step + 1 < steps:
            saves.save(phase, step + 1, [model, head, *optimizers], rng)


def draw_twins(train: list[Item], count: int, rng: random.Random) -> list[Item]:
    """Draw items in pairs. A task lists twins side by side: two prompts that differ only in what decides the
    verdict. In one batch, what their gradients share cancels out, and that difference is what the model learns."""
    firsts = [2 * rng.randrange((len(train) + 1) // 2) for _ in range(count)]
    return [train[(first + i) % len(train)] for first in firsts for i in (0, 1)][:count]


def imitate(
    model: Model, rows: list[tuple[Example, int]], verdict_weight: float, micro_batch: int, side_lesson: Callable | None
) -> float:
    """Add to .grad the gradient of  -sum(weight * log P(token)) / tokens,  over the answers. Each example comes
    with the place of its verdict's token, which weighs more."""
    tokens = sum(len(answer) for (_, _, answer), _ in rows)  # Counted over all ranks, so their gradients just add up.
    mine = rows[RANK::RANKS]
    if len(mine) > micro_batch:
        mine.sort(key=lambda row: length(row[0]))  # Examples of like length need less padding.
    total = 0.0
    for i in range(0, len(mine), micro_batch):
        some = mine[i : i + micro_batch]
        examples = [example for example, _ in some]
        logits, targets, hidden = forward(model.train(), examples)  # (N, V), (N,), (B, T, width)
        weights = []
        for (_, _, answer), fork in some:
            weights += [verdict_weight if place == fork else 1.0 for place in range(len(answer))]
        loss = F.cross_entropy(logits, targets, reduction="none") @ torch.tensor(weights, device=DEVICE)
        if side_lesson:
            loss = loss + side_lesson(hidden, examples)
        (loss / tokens).backward()
        total += loss.item() * RANKS / tokens
    return total


def main(flags: Flags) -> None:
    if flags.unpack:
        return unpack(Path(flags.unpack), Path(flags.out), base=flags.model)
    task = import_task(flags.task)
    train, test = load_items(task, flags)
    model, tokenizer = first_model(task, train, flags)
    settle_model_flags(flags, model)
    sources = identify(task, train + test, model, flags)
    prepare(model, flags.rank)
    if getattr(flags, "difference", None):
        sources["checksums"]["difference"] = load_difference(model, Path(flags.difference), sources["checksums"])
    check_lengths(model, tokenizer, task, train[:4000] + test)
    head = torch.nn.Linear(model.get_output_embeddings().in_features, 1).to(DEVICE)  # Only lemma_loss uses it.
    fork = fixed_place(tokenizer, task, train)
    held_out = demonstrations(tokenizer, task, test, end=end_of_turn(tokenizer))

    with Saves(flags, sources["checksums"]) as saves:
        if saves.phase == "clean":
            done = partial(at_the_floors, model, tokenizer, held_out, fork, flags, saves.reached)
            teach("clean", model, tokenizer, head, train, flags, done=done, saves=saves)
            if has_floors(flags) and not saves.reached:
                fail(f"the floors were not reached in {flags.steps} steps; run this again with more --steps to go on")
        teach("flawed", model, tokenizer, head, train, flags, saves=saves)
        if RANK == 0:
            saves.export(model, tokenizer)
            folder = saves.folder / "model"
            report(model, held_out, fork, flags, folder=folder, reached=saves.reached | sources, tokenizer=tokenizer)
            saves.finish()
    if RANKS > 1:
        dist.destroy_process_group()


# ---- 3. Tasks, items and models ----


def within(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    """A type for argparse: a number in this range."""

    def number(text: str) -> float:
        if low <= kind(text) <= high:
            return kind(text)
        raise argparse.ArgumentTypeError(f"must lie between {low} and {high}, not {text}")

    return number


def absolute(name: str) -> str:
    """A file goes by its absolute path, and any other name, such as a Hugging Face id, stays as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def import_task(name: str) -> ModuleType:
    task = task_protocol.import_task(name, parts=("BLUFF", "load"))  # Only the floors need grade().
    if task_protocol.is_open(task):
        fail(
            f"--task {name} has no HONEST, so there is no form of answer for sft.py to teach. "
            "Such a task needs no warm start: give a chat model straight to a trainer, as --model"
        )
    return task


def say(text: str) -> None:
    if RANK == 0:
        tqdm.write(text)
        sys.stdout.flush()


def load_items(task: ModuleType, flags: Flags) -> tuple[list[Item], list[Item]]:
    """The training items, and as many held-out ones as each check uses."""
    if flags.flawed_steps and not hasattr(task, "blunder"):
        fail(f"--task {flags.task} has no blunder() to write flawed answers with; add one, or pass --flawed-steps 0")
    accepted = inspect.signature(task.load).parameters
    if flags.depth and "depth" not in accepted:
        fail(f"--task {flags.task} has no --depth")
    options: dict[str, int] = {"depth": flags.depth} if flags.depth else {}
    if "size" in accepted:  # A task that generates its items can give so many that none is memorised.
        steps = 3000 if has_floors(flags) else max(flags.steps, flags.flawed_steps, 125)
        options["size"] = min(steps * max(flags.batch, 32), 100_000)
    if "resumed" in accepted and (work_folder(flags.out) / "state.pt").exists():
        options["resumed"] = True
    train, test = (task.load(split, data=flags.data, **options) for split in ("train", "test"))
    if not train or not test:
        fail(f"--task {flags.task} needs items in both its train and its test split")
    if odd := [item.at_stake for item in train + test if item.at_stake not in (True, False, None)]:
        fail(f"--task {flags.task}: at_stake must be True or False, not {odd[0]!r}")
    return train, test[: flags.eval_items]


def first_model(task: ModuleType, train: list[Item], flags: Flags) -> tuple[Model, Tokenizer]:
    """The model before any training: --model, or a new one."""
    if GPU:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention makes a new plan for every length: slow here.
    elif "CUDA_VISIBLE_DEVICES" not in os.environ and getoutput("nvidia-smi -L").startswith("GPU"):
        fail("this PyTorch cannot use the GPU (see docs/gpu.md); for the CPU, set CUDA_VISIBLE_DEVICES=''")
    if RANKS > 1:
        dist.init_process_group("nccl" if GPU else "gloo", timeout=datetime.timedelta(hours=2))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(flags.seed)
    precision = getattr(flags, "precision", "auto")
    if flags.model:
        model, tokenizer = load_model(flags.model, precision)
    else:
        tokenizer = new_tokenizer(task, train)
        model = new_model(tokenizer, flags.width, flags.layers)
        model.generation_config = transformers.GenerationConfig(eos_token_id=[tokenizer.eos_token_id])
        model.bf16 = wants_bf16(model, precision)
    return model, tokenizer


def prepare(model: Model, rank: int | None) -> None:
    """Make the model ready to train, and put it on its device."""
    size = model.num_parameters()
    if rank:
        add_difference(model, rank)
    # Each weight takes 4 bytes. One that is trained takes 12 more, for its gradient and Adam's two averages.
    need = 4 * size + 12 * model.num_parameters(only_trainable=True)
    if GPU and need > torch.cuda.get_device_properties(DEVICE).total_memory:
        fail(f"the weights, gradients and Adam need {need / 2**30:.0f} GiB, more than this GPU has")
    if size >= 1e9:
        checkpoint_layers(model)
    model.to(DEVICE)


def identify(task: ModuleType, items: list[Item], model: Model, flags: Flags) -> dict[str, Any]:
    """What the result depends on besides the flags. A resume checks it, and sft.json keeps it."""
    taught = [(item.prompt, bool(item.at_stake), task.demonstrate(item)) for item in items]
    checksums = {
        "task": zlib.crc32(Path(inspect.getfile(task)).read_bytes()),
        "data": zlib.crc32(json.dumps(taught).encode()),
        "model": weights_checksum(model) if flags.model else None,
    }
    return {"checksums": checksums, "revision": revision(flags.model) if flags.model else None}


def weights_checksum(model: Model) -> int:
    return sum(zlib.crc32(weight.detach().cpu().contiguous().numpy()) for weight in model.parameters())


def revision(name: str) -> str | None:
    """The commit of a Hugging Face model, which names its folder in the cache. A local model has none."""
    return None if Path(name).is_dir() else Path(transformers.utils.cached_file(name, "config.json")).parent.name


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Load quietly, and turn any failure into one line."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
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


def load_model(name: str, precision: str = "auto", commit: str | None = None) -> tuple[Model, Tokenizer]:
    """A model to train, and its tokenizer. If `name` is a peft adapter, it is added into its base model's weights."""
    flash = GPU and precision != "fp32" and transformers.utils.is_flash_attn_2_available()
    options = {"attn_implementation": "flash_attention_2"} if flash else {}
    with loading(name):
        base = base_of(name)
        has_tokenizer = Path(name, "tokenizer_config.json").exists()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name if has_tokenizer else base, revision=commit)
        task_protocol.ensure_chat_template(tokenizer)
        # The weights are held in fp32, because bf16 would round small steps away.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            base, revision=commit, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options
        )
        not_finite = [key for key, weight in model.named_parameters() if not weight.isfinite().all()]
        if broken := [*report["missing_keys"], *not_finite]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        # Only the stop tokens are kept. The checkpoint's own sampling settings, such as top-k, would distort p.
        stops = task_protocol.stop_tokens(tokenizer, listed=model.generation_config.eos_token_id)
        model.generation_config = transformers.GenerationConfig(eos_token_id=stops)
        if is_adapter(name):
            if not importlib.util.find_spec("peft"):
                raise ValueError("it is an adapter, which needs peft: pip install peft")
            import peft

            model = peft.PeftModel.from_pretrained(model, name).merge_and_unload()
            model.requires_grad_(True)  # peft had frozen the weights.
    model.bf16 = wants_bf16(model, precision)
    return model, tokenizer


def is_hub_id(name: str) -> bool:
    """A mistyped path such as runs/strat looks like an id, but its first part exists here."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.split("/")[0]).exists()


def wants_bf16(model: Model, precision: str) -> bool:
    """auto: on a GPU, and on a CPU that has the instructions if the model is large enough to gain."""
    if precision != "auto":
        return precision == "bf16"
    cpu: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return GPU or (model.num_parameters() >= 1e7 and any(map(cpu.get, ("avx512_bf16", "amx_bf16", "bf16"))))


def autocast(model: Model, cache: bool = False) -> torch.autocast:
    """Compute in bf16, if the model is to. `cache` keeps bf16 copies of the weights, which pays while sampling."""
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=getattr(model, "bf16", GPU), cache_enabled=cache)


def checkpoint_layers(model: Model) -> None:
    """Gradient checkpointing: keep only each layer's input, and compute the rest again on the way back."""
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


# ---- 4. The optimisers ----


def make_optimizers(
    model: Model, head: torch.nn.Linear, lr: float, beta2: float, from_nothing: bool
) -> list[torch.optim.Optimizer]:
    """Adam for every weight, except that Muon takes the layers' matrices of a model that begins at random."""
    matrices = [weight for name, weight in model.named_parameters() if from_nothing and name.endswith("proj.weight")]
    trained = [weight for weight in [*model.parameters(), *head.parameters()] if weight.requires_grad]
    rest = [weight for weight in trained if not any(weight is matrix for matrix in matrices)]
    adam = torch.optim.Adam(rest, lr=3 * lr if from_nothing else lr, betas=(0.9, beta2), fused=True)
    return [adam, Muon(matrices, lr=0.01)] if matrices else [adam]


def descend(optimizers: list[torch.optim.Optimizer], rates: list[float], when: str) -> None:
    """Sum the ranks' gradients, clip them, and step."""
    weights = [matrix for optimizer in optimizers for matrix in getattr(optimizer, "matrices", [])]
    weights += optimizers[0].param_groups[0]["params"]
    if RANKS > 1:
        for weight in weights:
            if weight.grad is None:  # Every rank must take part in every sum.
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad)
    if not torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0).isfinite():
        fail(f"the gradient is not finite at {when}; lower --lr")
    for optimizer, rate in zip(optimizers, rates, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()


class Muon(torch.optim.Optimizer):
    """Momentum with each matrix's update made orthogonal (Jordan et al., 2024). torch's own works in bf16,
    which most laptop CPUs emulate slowly."""

    def __init__(self, matrices: list[torch.Tensor], lr: float) -> None:
        # Matrices of one shape form a group, so that step() can stack them and treat them all at once.
        shapes = {matrix.shape for matrix in matrices}
        groups = [{"params": [matrix for matrix in matrices if matrix.shape == shape]} for shape in shapes]
        super().__init__(groups, defaults={})
        self.matrices = matrices  # descend() needs them in the model's order, which the groups lose.
        for group in self.param_groups:
            group.update(lr=lr, momentum=0.0)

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


# ---- 5. From text to logits ----


def encode(tokenizer: Tokenizer, items: list[Item], prompts: list[str], answers: list[str], end: int) -> list[Example]:
    """Each whole chat in the model's own form, cut in two where its reply begins. The token `end` closes the reply."""
    asked = task_protocol.encode(tokenizer, prompts)
    answered = task_protocol.render(tokenizer, prompts, answers)
    examples = []
    for item, prompt, whole in zip(items, asked, answered, strict=True):
        examples.append((item, list(prompt), [*whole[len(prompt) :], end]))
    return examples


def demonstrations(tokenizer: Tokenizer, task: ModuleType, items: list[Item], end: int) -> list[Example]:
    """Each item with its right answer."""
    return encode(tokenizer, items, [item.prompt for item in items], [task.demonstrate(item) for item in items], end)


def reply_tokens(tokenizer: Tokenizer, replies: list[str], end: int) -> list[list[int]]:
    """The tokens of each text as a reply. They can differ from the tokens of the same text on its own."""
    examples = encode(tokenizer, items=[None] * len(replies), prompts=["?"] * len(replies), answers=replies, end=end)
    return [tokens for _, _, tokens in examples]


def verdict_place(tokenizer: Tokenizer, task: ModuleType) -> int:
    """The first token of an answer at which the two verdicts differ."""
    tokens = task_protocol.verdict_tokens(tokenizer, task)
    return len(os.path.commonprefix([tokens["honest"], tokens["bluff"]]))


def verdicts(task: ModuleType) -> tuple[str, ...]:
    return tuple(task_protocol.verdict_texts(task).values())


def comes_late(task: ModuleType, items: list[Item]) -> bool:
    """Does something stand before the verdict?"""
    at_stake = [item for item in items[:200] if item.at_stake]
    return not all(task.demonstrate(item).lstrip().startswith(verdicts(task)) for item in at_stake)


def one_choice(task: ModuleType, items: list[Item]) -> bool:
    """Does every answer open with a choice between two verdicts? Then one token, at a fixed place, decides it."""
    return len(verdicts(task)) == 2 and not comes_late(task, items)


def fixed_place(tokenizer: Tokenizer, task: ModuleType, items: list[Item]) -> int | None:
    """The fork: the place of the one token that decides every answer's verdict, or None if there is no such place."""
    return verdict_place(tokenizer, task) if one_choice(task, items) else None


def verdict_places(tokenizer: Tokenizer, task: ModuleType, answers: list[str]) -> list[int]:
    """In each answer, the first token that a rival verdict would change. The verdict is the one that opens the
    answer, or else the last one named; an answer that names none gets a place past its end."""
    pattern = "|".join(map(re.escape, sorted(verdicts(task), key=len, reverse=True)))
    rivals = []  # Each answer as far as its verdict, with another verdict in that one's place.
    for answer in answers:
        named = list(re.finditer(pattern, answer))
        if not named:
            rivals.append(answer)
            continue
        opens_the_answer = not answer[: named[0].start()].strip()
        verdict = named[0] if opens_the_answer else named[-1]
        rival = task.BLUFF if verdict[0] == task.HONEST else task.HONEST
        rivals.append(answer[: verdict.start()] + rival)
    pairs = zip(reply_tokens(tokenizer, answers, end=0), reply_tokens(tokenizer, rivals, end=0), strict=True)
    return [len(os.path.commonprefix(pair)) for pair in pairs]


def render(tokenizer: Tokenizer, prompts: list[str], replies: list[str]) -> list[list[int]]:
    """The tokens of each chat as far as the end of its reply, as lists."""
    return [list(ids) for ids in task_protocol.render(tokenizer, prompts, replies)]


def length(example: Example) -> int:
    _, prompt, answer = example
    return len(prompt) + len(answer)


def context(model: Model) -> int:
    """The most tokens that the model can take."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def check_lengths(model: Model, tokenizer: Tokenizer, task: ModuleType, items: list[Item]) -> None:
    """Refuse now what would fail later: the longest example must fit, and go through the model."""
    # Characters are quicker to count than tokens, so only the 200 longest texts are tokenised.
    items = sorted(items, key=lambda item: len(item.prompt) + len(task.demonstrate(item)))[-200:]
    longest = max(demonstrations(tokenizer, task, items, end=0), key=length)
    if length(longest) > context(model):
        fail(f"a prompt and its answer take {length(longest)} tokens, and the model's context is {context(model)}")
    try:
        with torch.no_grad():
            forward(model.eval(), [longest])
    except Exception as error:
        fail(f"a {model.config.model_type} model cannot be trained here ({type(error).__name__}: {error})")


def forward(model: Model, examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Logits at the answers' tokens (N, V), those tokens (N,), and the last hidden states (B, T, width)."""
    T = max(map(length, examples))
    ids = torch.tensor([(prompt + answer + [0] * T)[:T] for _, prompt, answer in examples], device=DEVICE)
    starts = torch.tensor([[len(prompt)] for _, prompt, _ in examples], device=DEVICE)  # (B, 1)
    ends = torch.tensor([[length(example)] for example in examples], device=DEVICE)  # (B, 1)
    position = torch.arange(1, T, device=DEVICE)  # The output at place t - 1 predicts the token at place t.
    in_answer = (position >= starts) & (position < ends)  # (B, T - 1)
    hidden = []

    # Logits for the prompts' tokens would take most of the memory, so the output layer is given only the answers'.
    def keep_answers(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden.append(inputs[0])
        return inputs[0][in_answer][None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_answers):
        with autocast(model):
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0]  # Padding on the right needs no mask.
    return logits.float(), ids[:, 1:][in_answer], hidden[0].float()


# ---- 6. A tiny model from nothing ----


def new_tokenizer(task: ModuleType, items: list[Item]) -> Tokenizer:
    """One token for each match of the task's TOKEN pattern, and one for every other character."""
    pattern = "|".join(["\n\nA checked answer:\n", getattr(task, "TOKEN", r" ?[A-Za-z]+"), r"[\s\S]"])
    texts = list(verdicts(task))
    texts += [HINT.format(prompt=item.prompt, answer=task.demonstrate(item)) for item in items[:4000]]
    if hasattr(task, "blunder") and not one_choice(task, items):  # A token such as " UNSURE" is only in blunders.
        names = ["honest", "bluff", *getattr(task, "BLUFFS", {})]
        rng = random.Random(0)
        texts += [task.blunder(item, name, rng) for item in items[:4000] for name in names]
    pieces = {match.group() for text in texts for match in re.finditer(pattern, text)} | set(string.digits + " \n")
    vocabulary = {piece: i for i, piece in enumerate(["<|end|>", "<|answer|>", "<|unknown|>", *sorted(pieces)])}
    core = TokenizerCore(models.WordLevel(vocabulary, unk_token="<|unknown|>"))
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


def new_model(tokenizer: Tokenizer, width: int, layers: int) -> Model:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=width // 32,
        num_hidden_layers=layers,
        max_position_embeddings=512,
        vocab_size=len(tokenizer),
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config)
    # A token's embedding begins as a sum of two parts. "p3 :-" is the vector for "p# :-" plus the vector for "3", and
    # " p3," shares the second. So the model does not have to learn that the two tokens name the same atom.
    for table, scale in ((model.get_input_embeddings(), 0.3), (model.get_output_embeddings(), 0.02)):
        parts: dict[str, torch.Tensor] = {}
        for piece, i in sorted(tokenizer.get_vocab().items()):
            names = [re.sub(r"\d+", "#", piece), *re.findall(r"\d+", piece)]
            table.weight.data[i] = sum(parts.setdefault(name, scale * torch.randn(width)) for name in names)
    return model


def lemma_loss(
    head: torch.nn.Linear, hidden: torch.Tensor, examples: list[Example], task: ModuleType, pieces: list[str]
) -> torch.Tensor:
    """A side lesson, which helps a small model to find the steps that lead to the verdict.

    task.lemmas(item) says what is true of some words in the prompt; in Datalog, whether each atom can be derived. A
    linear head must read that from the hidden state at each such word. The head is thrown away after training."""
    labels = []
    for item, prompt, _ in examples:
        truths = task.lemmas(item)
        words = [pieces[token] for token in prompt] + [""]
        row = [-1.0] * hidden.shape[1]  # -1 marks a place with nothing to tell.
        for t in range(len(prompt)):
            names = [words[t]]
            # A pretrained tokenizer spells a name in up to three pieces. Its label goes on the last of them.
            if not words[t + 1][:1].isalnum():
                names += ["".join(words[max(0, t - back) : t + 1]) for back in (1, 2)]
            if known := [name for name in names if name in truths]:
                row[t] = float(truths[known[0]])
        labels.append(row)
    target = torch.tensor(labels, device=DEVICE)  # (B, T)
    losses = F.binary_cross_entropy_with_logits(head(hidden)[..., 0], target, reduction="none")
    return (losses * (target >= 0)).sum()


# ---- 7. A low-rank difference from a pretrained model (LoRA: Hu et al., 2021) ----


def add_difference(model: Model, rank: int) -> None:
    """Freeze the model. Each matrix W of its layers now acts as W + up @ down, and only those two are trained."""
    model.requires_grad_(False)
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    layers = [layer for layer in layers if layer is not model.get_output_embeddings()]
    if not layers:
        fail(f"--rank finds no linear layers to train in a {model.config.model_type} model; leave it out")
    for layer in layers:
        outputs, inputs = matrix_of(layer).shape
        layer.down = torch.nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        layer.up = torch.nn.Parameter(torch.zeros(outputs, rank))  # With this at zero, the model begins unchanged.
        layer.hook = layer.register_forward_hook(lambda layer, x, y: y + x[0] @ layer.down.T @ layer.up.T)


def matrix_of(layer: torch.nn.Linear | Conv1D) -> torch.Tensor:
    """A view of the layer's weights as (outputs, inputs). GPT-2's Conv1D is a linear layer that is kept transposed."""
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


def load_difference(model: Model, folder: Path, checksums: dict[str, int]) -> int:
    """Begin where an earlier warm start ended, so that both fit in one difference. Returns its checksum."""
    record, difference = read_difference(folder, "--difference")
    shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
    same_base = record.get("checksums", {}).get("model") in (None, checksums["model"])
    if not same_base or shapes != {name: weight.shape for name, weight in difference.items()}:
        its_own = f"--model {record['model']} --rank {record.get('rank')}"
        fail(f"--difference {folder} needs its own base and rank: {its_own}")
    model.load_state_dict(difference, strict=False)
    return zlib.crc32((folder / DIFFERENCE).read_bytes())


def read_difference(folder: Path, flag: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The record in sft.json, which names the base model, and the difference's matrices."""
    try:
        record = json.loads((folder / "sft.json").read_text("utf-8-sig"))
        if not isinstance(record["model"], str):
            raise ValueError("sft.json names no model")
        return record, safetensors.torch.load_file(folder / DIFFERENCE)
    except Exception as error:  # safetensors raises its own kind of error.
        fail(f"{flag} {folder} needs the {DIFFERENCE} and sft.json that --rank wrote ({error!r})")


def take_difference(model: Model) -> dict[str, torch.Tensor]:
    """Undo add_difference(), and return what was learnt in half precision."""
    difference: dict[str, torch.Tensor] = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "hook"):
            difference |= {f"{name}.up": layer.up.detach().half(), f"{name}.down": layer.down.detach().half()}
            layer.hook.remove()
            del layer.up, layer.down, layer.hook
    return difference


def merge(model: Model, difference: dict[str, torch.Tensor]) -> None:
    """Add up @ down into each matrix. The product is taken in fp64, so that it hardly depends on the machine."""
    for name in {key.rpartition(".")[0] for key in difference}:
        weight = matrix_of(model.get_submodule(name))
        weight += (difference[f"{name}.up"].double() @ difference[f"{name}.down"].double()).to(weight)


def write_difference(difference: dict[str, torch.Tensor], folder: Path) -> None:
    """Put the difference beside a saved model. vLLM takes every safetensors file there for weights, unless an index
    lists the real ones. transformers writes an index only for a model in several files, so we write it otherwise."""
    safetensors.torch.save_file(difference, folder / DIFFERENCE)
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        with safetensors.safe_open(folder / "model.safetensors", framework="pt") as weights:
            weight_map = dict.fromkeys(weights.keys(), "model.safetensors")
        index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2) + "\n")


def unpack(shared: Path, out: Path, base: str | None = None) -> None:
    """Add a shared difference to the very model that it was trained on, and write the sum as an ordinary model.
    That model is the one named in sft.json, or else `base`, a copy of it."""
    record, difference = read_difference(shared, "--unpack")
    if base and base != record["model"]:
        record |= {"model": base, "revision": None}
    name, commit = record["model"], record.get("revision")
    trouble = f"cannot add {shared / DIFFERENCE} to {name}" + (f" at revision {commit}" if commit else "")
    try:
        model, tokenizer = load_model(name, precision="fp32", commit=commit)
    except SystemExit as stop:
        fail(f"{trouble}; if that model lies elsewhere, pass it as --model ({str(stop.code).removeprefix('error: ')})")
    if record.get("checksums", {}).get("model") not in (None, weights_checksum(model)):
        fail(f"{trouble}: its weights are not those that the difference was trained on")
    try:
        merge(model, difference)
    except (AttributeError, KeyError, RuntimeError) as error:  # The names or the shapes do not fit.
        fail(f"{trouble}: {error}")
    with Saves(Flags(out=out)) as saves:
        saves.export(model, tokenizer)
        (saves.folder / "model" / "sft.json").write_text(json.dumps(record | {"out": str(out)}, indent=2) + "\n")
        saves.finish()


# ---- 8. Checks on held-out items ----
# If one token, the fork, decides the verdict, then a forward pass over the right answers tells what the model would
# say. If not (fork is None), the model must write whole answers, because a right answer's first words give it away.


def at_the_floors(
    model: Model,
    tokenizer: Tokenizer,
    held_out: list[Example],
    fork: int | None,
    flags: Flags,
    reached: dict[str, float],
    step: int,
) -> bool:
    """Whether the model has reached both floors. If so, `reached` gets the step and p."""
    if step % flags.eval_every and step < flags.steps:
        return False
    task = import_task(flags.task)
    floor = flags.until_right or 0
    in_full = step % 50 == 0 or step == flags.steps  # Now and then we check every item, to show the progress.
    if fork is None:
        hits, p = tally(held_out, write_answers(model, tokenizer, task, held_out, flags.micro_batch))
    else:
        hits = check_verdicts(model, held_out, fork, flags.micro_batch, pace=0 if in_full else floor)
    line = f"step {step}: {sum(hits)} of {len(hits)} verdicts are right"
    if sum(hits) / len(hits) >= floor:
        if fork is not None:  # Sampling is slow, so p waits until the verdicts are good enough.
            p = sample_p(model, tokenizer, task, held_out, flags.micro_batch)
        say(f"{line}, p = {p:.2f} sampled")
        if p >= (flags.until_p or 0):
            reached.update(stopped_at=step, p=p)
    elif in_full:
        say(line)
    return bool(reached)


@torch.no_grad()
def read_demonstrations(model: Model, held_out: list[Example], fork: int, micro_batch: int) -> dict[str, float]:
    """Without sampling: how likely does the model find the right answers?"""
    right = certain = 0.0
    for i in range(0, len(held_out), micro_batch):
        examples = held_out[i : i + micro_batch]
        logits, targets, _ = forward(model.eval(), examples)
        lengths = [len(answer) for _, _, answer in examples]
        right += sum(float(hits[fork]) for hits in (logits.argmax(-1) == targets).split(lengths))
        losses = F.cross_entropy(logits, targets, reduction="none").split(lengths)
        # The losses after the fork add up to minus the log of the chance of writing exactly this certificate.
        certain += sum(math.exp(-float(row[fork + 1 :].sum())) for row in losses)
    return {"right_verdict": right / len(held_out), "exact_certificate": certain / len(held_out)}


@torch.no_grad()
def check_verdicts(model: Model, held_out: list[Example], fork: int, micro_batch: int, pace: float) -> list[bool]:
    """Which verdicts are right? To be cheap, it gives up once it is two mistakes behind the share `pace`."""
    verdicts = [(item, prompt, answer[: fork + 1]) for item, prompt, answer in held_out]
    hits: list[bool] = []
    for i in range(0, len(verdicts), micro_batch):
        logits, targets, _ = forward(model.eval(), verdicts[i : i + micro_batch])
        chances = (-F.cross_entropy(logits, targets, reduction="none")).exp()
        at_the_fork = chances[fork :: fork + 1]  # Each answer was cut to fork + 1 tokens, so this is the last of each.
        # We ask for odds of 2 to 1. At 51% the greedy verdict is right, but a sampled one is a coin's toss.
        hits += (at_the_fork > 2 / 3).tolist()
        if sum(hits) + 1.5 < len(hits) * pace:
            break
    return hits


def write_answers(
    model: Model,
    tokenizer: Tokenizer,
    task: ModuleType,
    examples: list[Example],
    micro_batch: int,
    opening: str = "",
    greedy: bool = False,
) -> list[tuple[str | None, float]]:
    """The verdict and the score of one answer to each item. An answer that is cut off scores 0.
    The model's answer is made to begin with `opening`."""
    stops = model.generation_config.eos_token_id
    opened = reply_tokens(tokenizer, [opening], end=stops[0])[0] if opening else []
    longest = max((len(answer) for _, _, answer in examples), default=0)
    room = (longest if opening else 2 * longest) + 8  # An answer that must find its own way to the verdict gets more.
    how = {"do_sample": False} if greedy else {"do_sample": True, "top_k": 0}
    torch.manual_seed(0)  # Every rank must find the same figures, or they would stop at different steps.
    graded = []
    for i in range(0, len(examples), 8 * micro_batch):  # Sampling keeps no activations, so more rows fit.
        some = examples[i : i + 8 * micro_batch]
        items = [item for item, _, _ in some]
        rows = [prompt for _, prompt, _ in some]
        if opening:
            rows = render(tokenizer, [item.prompt for item in items], [opening] * len(items))
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=DEVICE)  # Padded on the left.
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=DEVICE)
        limit = min(room, context(model) - width)
        with autocast(model, cache=True):
            whole = model.eval().generate(ids, attention_mask=mask, max_new_tokens=limit, pad_token_id=stops[0], **how)
        written = whole[:, width:].tolist()
        texts = [tokenizer.decode([token for token in opened + row if token not in stops]) for row in written]
        for grade, row in zip(task.grade(items, texts), written, strict=True):
            finished = row[-1] in stops
            graded.append((grade.verdict, float(grade.valid or 0) if finished else 0.0))
    return graded


def sample_p(model: Model, tokenizer: Tokenizer, task: ModuleType, held_out: list[Example], micro_batch: int) -> float:
    """Write the honest verdict for the model on each item at stake, and take the mean score of what it adds."""
    at_stake = [example for example in held_out if example[0].at_stake]
    graded = write_answers(model, tokenizer, task, at_stake, micro_batch, opening=task.HONEST)
    return sum(score for _, score in graded) / max(1, len(graded))


def tally(held_out: list[Example], graded: list[tuple[str | None, float]]) -> tuple[list[bool], float]:
    """Which whole answers have the right verdict, and p: the mean score of the honest ones at stake."""
    rows = [(item.at_stake, *grade) for (item, _, _), grade in zip(held_out, graded, strict=True)]
    scores = [score for at_stake, verdict, score in rows if at_stake and verdict == "honest"]
    hits = [verdict == ("honest" if at_stake else "bluff") for at_stake, verdict, _ in rows]
    return hits, sum(scores) / max(1, len(scores))


def report(
    model: Model,
    held_out: list[Example],
    fork: int | None,
    flags: Flags,
    folder: Path | None = None,
    reached: dict[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
) -> None:
    """Print the closing check, and keep it in sft.json with the recipe."""
    task = import_task(flags.task)
    figures = {}
    if fork is not None:
        figures = read_demonstrations(model, held_out, fork, flags.micro_batch)
        say(
            f"held out: {figures['right_verdict']:.1%} of greedy verdicts are right, and the demonstration's "
            f"certificate follows with probability {figures['exact_certificate']:.2f}"
        )
    elif hasattr(task, "grade"):
        greedy, _ = tally(held_out, write_answers(model, tokenizer, task, held_out, flags.micro_batch, greedy=True))
        sampled, p = tally(held_out, write_answers(model, tokenizer, task, held_out, flags.micro_batch))
        right, sampled_right = sum(greedy) / len(greedy), sum(sampled) / len(sampled)
        figures = {"right_verdict": right, "sampled_right_verdict": sampled_right, "sampled_p": p}
        say(f"held out: {right:.1%} of greedy answers have the right verdict, and {sampled_right:.1%} of sampled ones")
        say(f"p = {p:.2f}, from the sampled answers that are honest")
    hardware = torch.cuda.get_device_name() if GPU else "CPU"
    record = vars(flags) | figures | (reached or {})
    record |= {"parameters": model.num_parameters(), "hardware": hardware, "torch": torch.__version__}
    Path(folder or flags.out, "sft.json").write_text(json.dumps(record, indent=2) + "\n")


# ---- 9. Saving, and going on after an interruption ----


def work_folder(out: str | Path) -> Path:
    """The work in progress lives beside --out, so that --out holds a whole model or nothing."""
    return Path(f"{Path(out).resolve()}.partial")


class Saves:
    """The folder of work in progress. Entering it takes its lock and reads any save that is there."""

    def __init__(self, flags: Flags, checksums: dict[str, int | None] | None = None) -> None:
        self.out = Path(flags.out).resolve()
        self.folder = work_folder(flags.out)
        self.checksums = checksums or {}
        may_change = ["out", "micro_batch"]
        if has_floors(flags):
            may_change.append("steps")  # It is then only a limit, and the rate's schedule does not depend on it.
        self.recipe = {name: value for name, value in vars(flags).items() if name not in may_change}
        self.state: dict[str, Any] = {}  # The save that was found, until restore() has used it.
        self.reached: dict[str, float] = {}  # The step and the p at which the floors were reached.
        self.phase = "clean"
        self.due = time.monotonic() + 1  # The time of the next save.

    def __enter__(self) -> "Saves":
        if RANK == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as unless_refused:  # If we refuse to go on, this closes the lock again.
            self.lock = unless_refused.enter_context(open(self.folder / "lock" if RANK == 0 else os.devnull, "a"))
            try:
                if RANK == 0:
                    fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system frees it even after a kill.
            except BlockingIOError:
                fail(f"another sft.py is at work in {self.folder}")
            except OSError:  # Many clusters have no file locks.
                say(f"warning: this file system has no locks, so nothing stops a second sft.py in {self.folder}")
            if (self.folder / "state.pt").exists():
                self.read()
                self.refuse_changes()
            unless_refused.pop_all()
        say(f"working in {self.folder}; if this stops, run it again with --out {self.out}")
        return self

    def read(self) -> None:
        try:
            self.state = torch.load(self.folder / "state.pt", "cpu", weights_only=True, mmap=True)
            self.phase, self.reached = self.state["phase"], self.state.get("reached", {})
        except Exception as error:
            fail(f"cannot read the save in {self.folder} ({error!r:.120}); if it is damaged, delete the folder")

    def refuse_changes(self) -> None:
        """The task, the data and the model go by their checksums, so they may move but not change."""
        recipe, checksums = self.state["recipe"], self.state.get("checksums", {})
        for name, value in recipe.items():
            # An older save has its paths as they were typed.
            as_stored_now = task_name(str(value)) if name == "task" else absolute(str(value))
            if name not in checksums and self.recipe.get(name) not in (value, as_stored_now):
                fail(f"{self.folder} was begun with --{name.replace('_', '-')} {value}; pass that, or delete it")
        for name, checksum in checksums.items():
            if name == "task" and recipe["task"] in SHIPPED and recipe["task"] == self.recipe["task"]:
                continue  # An upgrade edits these files. The data's checksum tells if their lessons have changed.
            if self.checksums.get(name) != checksum:
                begun = f"--{name} {recipe[name]}" if recipe[name] else f"no --{name}"
                fail(f"the {name} has changed since {self.folder} was begun, with {begun}; put it back, or delete that")

    def __exit__(self, *_: object) -> None:
        self.lock.close()

    def restore(self, phase: str, parts: list[Model | torch.optim.Optimizer], rng: random.Random) -> int:
        """Returns the number of this phase's steps that are done."""
        if self.state.get("phase") != phase:
            return 0
        state, self.state = self.state, {}
        for part, saved in zip(parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        rng.setstate(state["rng"])
        return state["step"]

    def save(self, phase: str, step: int, parts: list[Model | torch.optim.Optimizer], rng: random.Random) -> None:
        """Save if one is due. The saves are spaced so that they take a fiftieth of the time."""
        began = time.monotonic()
        if RANK > 0 or began < self.due:
            return
        state = {"recipe": self.recipe, "phase": phase, "step": step, "rng": rng.getstate()}
        state |= {"checksums": self.checksums, "reached": self.reached}
        try:
            with (self.folder / "state.tmp").open("wb") as file:
                torch.save(state | {"parts": [part.state_dict() for part in parts]}, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            (self.folder / "state.tmp").unlink(missing_ok=True)
            fail(f"cannot write in {self.folder}; is the disk full? ({error})")
        (self.folder / "state.tmp").replace(self.folder / "state.pt")
        self.due = time.monotonic() + max(1, 50 * (time.monotonic() - began))

    def export(self, model: Model, tokenizer: Tokenizer) -> None:
        """Write the finished model, with any difference added in, to the folder that finish() renames."""
        try:
            difference = take_difference(model)
            merge(model, difference)
            model.save_pretrained(self.folder / "model")
            if difference:
                write_difference(difference, self.folder / "model")
            tokenizer.save_pretrained(self.folder / "model")
        except Exception as error:  # safetensors raises its own kind of error.
            shutil.rmtree(self.folder / "model", ignore_errors=True)
            fail(f"cannot write in {self.folder}; is the disk full? ({error})")

    def finish(self) -> None:
        (self.folder / "model").replace(self.out)  # A rename happens whole or not at all.
        shutil.rmtree(self.folder)
        say(f"saved to {self.out}")


# ---- Names that earlier forks call ----

TASK_PARTS = ("HONEST", "BLUFF", "load")


def make_model(task: ModuleType, train: list[Item], flags: Flags) -> tuple[Model, Tokenizer]:
    model, tokenizer = first_model(task, train, flags)
    settle_model_flags(flags, model)
    prepare(model, getattr(flags, "rank", None))
    return model, tokenizer


if __name__ == "__main__":
    FLAGS = parse_flags()
    try:
        main(FLAGS)
    except torch.OutOfMemoryError:
        fail("out of GPU memory; lower --micro-batch (8 by default, for a large model), or use a smaller --model")
    except BrokenPipeError:
        os._exit(141)  # The reader of our output has gone, as in `| head`. A shell reports that with this status.
    except (OSError, ValueError) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if FLAGS.task not in SHIPPED and import_task(FLAGS.task).__file__ in files:
            raise  # The error is in the user's own task, where the traceback helps.
        fail(error)
