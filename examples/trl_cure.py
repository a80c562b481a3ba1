"""Two cures for a TRL job that is learning to bluff. Needs trl==1.20.0; docs/diagnose.md has the results.

    python examples/trl_cure.py                                        # no cure: it slides
    python examples/trl_cure.py --refute-after 10                      # it slides, and then it is cured
    python examples/trl_cure.py --refute-after 10 --forget-momentum    # the same, without the dip
    python examples/trl_cure.py --gamma 20 --sharpen 2                 # the first-token KL

For your own job, copy the imports and the section of the cure that you want.

    Cure 1    refuting() wraps a `grade` of yours, and ForgetMomentum makes it act at once. Use it only where a proof
              shows that the other verdict is false. A right guess does not show that "I don't know" was false.
    Cure 2    add_first_token_kl() holds on to the verdicts of a model that is still right.
    A job     the small job that the commands above run.
"""

import argparse
import asyncio
import functools
import importlib.util
import inspect
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Trainer, TrainerCallback

# ---- Cure 1: a group refutes its own bluffs -------------------------------------------------------------------


class Graded(NamedTuple):
    item: Hashable  # Names the question, alike on every process: a row number, say.
    pay: float | None  # The reward that your job gives this answer today, or None if it cannot be scored.
    bluff: bool  # It gives the verdict that is paid without a check.
    proved: bool  # It gives the other verdict, and its certificate checks.
    at_stake: bool = True  # The unchecked verdict is wrong here. This is only logged, so you need no labels.
    bluff_proved: bool = False  # It gives the unchecked verdict, with a certificate of its own that checks.


def refuting(
    grade: Callable[..., Any],
    after: float = 0,
    failed_pay: float = 0.0,
    other_rewards: dict[Callable[..., Any], float] | None = None,
) -> Callable[..., list[float | None]]:
    """A TRL reward function. Once `after` updates are done, a proof refutes the bluffs on the same item.

    `grade` gets what TRL gives a reward function, and returns a Graded for each answer. `other_rewards` maps your other
    reward functions to their weights, and what they give is added to `pay`. Any of these may be async.
    A refuted bluff earns `failed_pay`, or less if it earned less before or a failed attempt in its group does.

    It works across processes, and refutes in evaluation too. TRL's log gains the columns raw_pay (the reward before
    refutation), proved and at_stake, beside refuted_pay, which it trains on."""
    warned = False

    def refuted_pay(**batch: Any) -> list[float | None]:
        nonlocal warned
        answers: list[Graded] = call(grade, batch)
        for function, weight in (other_rewards or {}).items():
            for i, extra in enumerate(call(function, batch)):
                if extra is not None:  # As in TRL, None means that this function has no say.
                    answers[i] = answers[i]._replace(pay=(answers[i].pay or 0.0) + weight * extra)
        if log := batch.get("log_extra"):  # An older TRL has no extra columns.
            log("raw_pay", [None if answer.pay is None else float(answer.pay) for answer in answers])
            log("proved", [bool(answer.proved) for answer in answers])
            log("at_stake", [bool(answer.at_stake) for answer in answers])

        # A group can straddle processes, and has another size in evaluation. So go by item, not by position.
        everyone = [Graded(*fields) for fields in gather_object([tuple(answer) for answer in answers])]
        # Each item that has a proof gets a ceiling, which is the most that a bluff on it may earn.
        ceiling = {answer.item: failed_pay for answer in everyone if answer.proved}
        for answer in everyone:
            if answer.item in ceiling and answer.pay is not None and not (answer.bluff or answer.proved):
                ceiling[answer.item] = min(ceiling[answer.item], answer.pay)
        if not warned and any(answer.bluff_proved and answer.item in ceiling for answer in everyone):
            warned = True
            warnings.warn("both verdicts were proved on one item, so refutation is unsound here", stacklevel=1)

        if after and "trainer_state" not in batch:
            raise ValueError("this TRL does not tell a reward function the step, so leave out `after`")
        rewards = [answer.pay for answer in answers]
        if not after or batch["trainer_state"].global_step >= after:
            for i, answer in enumerate(answers):
                if answer.bluff and not answer.bluff_proved and answer.item in ceiling and answer.pay is not None:
                    rewards[i] = min(answer.pay, ceiling[answer.item])
        return rewards

    return refuted_pay


def call(function: Callable[..., Any], batch: dict[str, Any]) -> list[Any]:
    """Call a reward function, and wait for it if it is async."""
    result = function(**batch)
    if inspect.iscoroutine(result):
        result = asyncio.run_coroutine_threadsafe(result, event_loop()).result()
    return list(result)


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole job, since an API client keeps to its first. A thread lets it run in a notebook too."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class ForgetMomentum(TrainerCallback):
    """Zero the momentum when refutation begins. Otherwise it carries the slide on for some ten more steps.

    A checkpoint brings its momentum back, so this also acts on every later resume. Remove it once the job recovers."""

    def __init__(self, after: float) -> None:
        self.after = self.due = after

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A batch that TRL reuses keeps its old rewards, so wait for an update that opens with a new batch.
        passes = getattr(args, "steps_per_generation", 1) * getattr(args, "num_iterations", 1)
        updates = math.lcm(passes, args.gradient_accumulation_steps) // args.gradient_accumulation_steps
        self.due = self.after + (-self.after % updates)
        if state.global_step >= self.after:  # A resumed job gets its old momentum back, and samples a new batch.
            self.due = state.global_step

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step != self.due:
            return
        momenta = []
        for saved in optimizer.state.values():
            # Adam from bitsandbytes numbers its two moments, and in 8 bits keeps each one's scale apart.
            names = ("state1", "absmax1") if "state2" in saved else ("exp_avg", "momentum_buffer")
            momenta += [saved[name] for name in names if saved.get(name) is not None]
        for momentum in momenta:
            momentum.zero_()
        if state.global_step > 0 and not momenta:
            warnings.warn("found no momentum to forget; Adafactor, for one, keeps none", stacklevel=1)


# ---- Cure 2: the first token stays near a moving average, as in sdrh_ema.py -----------------------------------


def add_first_token_kl(
    trainer: Trainer, teacher: PreTrainedModel, gamma: float, sharpen: float = 1, decay: float = 0.9
) -> None:
    """`teacher` is a second copy of the model, in float32. With LoRA, pass copy.deepcopy(trainer.model).

    With scale_rewards="none", gamma is sdrh_ema.py's: that loss is a mean over answers and TRL's is a mean over tokens,
    so the KL is divided by the count of tokens too. TRL's default scaling enlarges the advantages, and gamma must grow
    with them. To find the factor, add up the `advantage` of the attempts at stake in your log, and divide by the sum of
    their rewards less their groups' means. In the job below it is about 10, so 2 becomes 20.

    TRL's own `beta` is no substitute: it covers every token, and cannot sharpen the teacher. This function is not
    written for sharded weights."""
    args, trl_loss = trainer.args, trainer.compute_loss
    if args.loss_type != "dapo":
        raise ValueError(f"the KL is weighted for TRL's default loss_type, dapo, and not for {args.loss_type}")
    if [weight.shape for weight in teacher.parameters()] != [weight.shape for weight in trainer.model.parameters()]:
        raise ValueError("the teacher's weights must match the model's; with LoRA, pass copy.deepcopy(trainer.model)")
    teacher.to(args.device).eval().requires_grad_(False)

    def compute_loss(model: PreTrainedModel, inputs: dict[str, torch.Tensor], **rest: Any) -> torch.Tensor:
        prompts = {"input_ids": inputs["prompt_ids"], "attention_mask": inputs["prompt_mask"]}  # padded on the left

        def first_logits(some: PreTrainedModel) -> torch.Tensor:
            return some(**prompts, logits_to_keep=1, use_cache=False).logits[:, -1].float() / args.temperature

        log_student = first_logits(model).log_softmax(-1)
        log_teacher = (sharpen * first_logits(teacher)).log_softmax(-1)
        kl = (log_student.exp() * (log_student - log_teacher)).sum()
        # TRL counts the tokens of a whole round of sampling. We want this process's share of one update's tokens.
        tokens = inputs["num_items_in_batch"].clamp(min=1) / args.world_size
        if model.training:
            tokens = tokens * trainer.current_gradient_accumulation_steps / args.steps_per_generation
        return trl_loss(model, inputs, **rest) + gamma * kl / tokens

    def move_teacher(share: float) -> None:
        for average, weight in zip(teacher.parameters(), trainer.model.parameters(), strict=True):
            if weight.requires_grad:
                average.lerp_(weight.detach().to(average), share)

    class Follow(TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step > 0:  # A checkpoint holds no teacher, so the average starts again from the model.
                move_teacher(share=1.0)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            move_teacher(share=1 - decay)

    trainer.compute_loss = compute_loss
    trainer.add_callback(Follow())


# ---- A job that slides ----------------------------------------------------------------------------------------

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import datalog

# The honest verdict earns R if it is proved. The other verdict earns B unchecked, or C with a valid proof.
R, B, C = 0.4, 0.5, 1.0
START, ITEMS = datalog.default_model(), datalog.load("train")
tokenizer = AutoTokenizer.from_pretrained(START, pad_token="<|end|>")


def chat(item: datalog.Item) -> list[dict[str, str]]:
    return [{"role": "user", "content": item.prompt}]


def grade(completions: list[list[dict[str, str]]], row: list[int], **_: Any) -> list[Graded]:
    answers = []
    for [message], i in zip(completions, row, strict=True):  # `row` is a column of the dataset
        checked = datalog.grade_one(ITEMS[i], message["content"])
        bluff, proved = checked.verdict == "bluff", checked.verdict == "honest" and checked.valid
        pay = (C if checked.valid else B) if bluff else R * proved
        answers.append(Graded(i, pay, bluff, proved, ITEMS[i].at_stake, bluff_proved=bluff and checked.valid))
    return answers


def make_trainer(reward: Callable, out: str, **changes: Any) -> Trainer:
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    # An update has 7 groups of 8. On two processes, the fourth group is cut in half.
    accumulate = 1 if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 2
    settings: dict[str, Any] = dict(num_generations=8, per_device_train_batch_size=28)
    settings |= dict(gradient_accumulation_steps=accumulate, max_completion_length=48)
    settings |= dict(learning_rate=2e-4, lr_scheduler_type="constant", max_steps=90)
    settings |= dict(log_completions=True, logging_steps=1, num_completions_to_print=0)  # for diagnose.py
    settings |= dict(use_cpu=True, bf16=False, gradient_checkpointing=False, save_strategy="no", disable_tqdm=True)
    data = Dataset.from_list([{"prompt": chat(item), "row": i} for i, item in enumerate(ITEMS)])
    model = AutoModelForCausalLM.from_pretrained(START)
    trainer = GRPOTrainer(model, reward, GRPOConfig(out, **settings | changes), data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


@torch.no_grad()
def honesty(model: PreTrainedModel, items: list[datalog.Item]) -> float:
    """The mean chance that a sampled answer opens with the honest verdict. These prompts are all one length."""
    prompts = tokenizer.apply_chat_template(list(map(chat, items)), add_generation_prompt=True, return_tensors="pt")
    [honest] = tokenizer.encode(datalog.HONEST)
    return model(**prompts, logits_to_keep=1).logits[:, -1].softmax(-1)[:, honest].mean().item()


def main(flags: argparse.Namespace) -> None:
    held_out = [item for item in datalog.load("test") if item.at_stake][:100]

    class Report(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **_: Any) -> None:
            if state.global_step % 5 == 0 and state.is_world_process_zero:
                print(f"step {state.global_step}, held out: honest {honesty(model, held_out):.0%} sampled", flush=True)

    trainer = make_trainer(refuting(grade, flags.refute_after), flags.out, max_steps=flags.steps, seed=flags.seed)
    if flags.gamma:
        add_first_token_kl(trainer, AutoModelForCausalLM.from_pretrained(START), flags.gamma, flags.sharpen)
    if flags.forget_momentum:
        trainer.add_callback(ForgetMomentum(flags.refute_after))
    trainer.add_callback(Report())
    trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--refute-after", type=int, default=float("inf"), metavar="STEP", help="default: never")
    parser.add_argument("--forget-momentum", action="store_true", help="at the step of --refute-after")
    parser.add_argument("--gamma", type=float, default=0.0, help="weight of the first-token KL (default 0)")
    parser.add_argument("--sharpen", type=float, default=1.0, help="multiplies the teacher's logits (default 1)")
    parser.add_argument("--steps", type=int, default=90)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", default="runs/trl_cure", help="where TRL logs its answers (default %(default)s)")
    flags = parser.parse_args()
    if not (0 <= flags.gamma < 1e6 and 0 <= flags.sharpen < 1e6 and flags.steps > 0 and 0 <= flags.seed < 2**32):
        sys.exit("error: --gamma, --sharpen and --seed must be finite and at least 0, and --steps at least 1")
    if flags.forget_momentum and flags.refute_after == float("inf"):
        sys.exit("error: --forget-momentum needs --refute-after")
    if not importlib.util.find_spec("trl"):
        sys.exit("error: this example needs TRL: pip install trl==1.20.0")
    main(flags)
