"""One side of the speed benchmark, and an outside witness: TRL's GRPOTrainer, set to grpo.py's loss.

Run it with the Python of an environment that has trl==1.20.0. It is never a dependency of this project.

    python experiments/bench_trl.py --ratio 0.5 --steps 40     # train, and print JSON
    python experiments/bench_trl.py --compare-gradient         # the relative gap between its gradient and ours
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

sys.path.insert(0, str(Path(__file__).parent.parent))
import datalog
import grpo
import task_protocol as protocol


def main(flags: argparse.Namespace, folder: str) -> dict[str, Any]:
    task = protocol.import_task(flags.task)
    model, tokenizer = grpo.load_model(flags.model, flags.precision, flags.lora)  # So TRL trains the same adapters.
    if flags.lora:  # Given a slice, a frozen output layer is copied for every row. We avoid that, so TRL should too.
        model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0].contiguous())
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ours = grpo.parse_flags(["--micro-batch", "64"])
    policy = grpo.Policy(model, tokenizer, grpo.TorchSampler(model, ours), task)
    train, stops = task.load("train", flags.data), model.generation_config.eos_token_id
    answers = flags.prompts * flags.group
    if flags.r is None:
        items = [item for item in train if item.at_stake][:400]
        flags.r = flags.ratio * ours.b / grpo.summarise(policy.answer(items, 8, "p", 48, policy.honest))["p"]
    groups: list[grpo.Group] = []
    found: dict[str, Any] = {"seconds": []}

    def reward(completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        groups.clear()
        items = [train[i] for i in index]
        graded = protocol.grade_tokens(task, tokenizer, stops, items, [tuple(ids) for ids in completion_ids])
        for i in range(0, len(items), flags.group):
            groups.append(grpo.Group(items[i], prompt=(), answers=graded[i : i + flags.group]))
        grpo.pay(groups, flags.r, ours, random.Random(0))
        return [answer.reward for group in groups for answer in group.answers]

    def take_gradient() -> torch.Tensor:
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
        model.zero_grad()
        return gradient

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            if flags.compare_gradient:
                theirs = take_gradient() * flags.max_new_tokens  # dr_grpo divides by this constant; Adam ignores it
                for group in groups:  # here, so that TRL's timed steps do not pay for it
                    [group.prompt] = grpo.encode(tokenizer, [group.item.prompt])
                grpo.policy_gradient(model, groups, 32)
                found["gradient_gap"] = float((take_gradient() - theirs).norm() / theirs.norm())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            found["seconds"].append(time.perf_counter() - self.began)

    config = trl.GRPOConfig(
        output_dir=folder,
        loss_type="dr_grpo",  # with the next three: no length or deviation scaling, no KL, no clipping of the gradient
        scale_rewards="none",
        beta=0.0,
        max_grad_norm=0.0,
        learning_rate=flags.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        num_generations=flags.group,
        per_device_train_batch_size=min(flags.micro_batch, answers),
        gradient_accumulation_steps=max(1, answers // flags.micro_batch),
        max_completion_length=flags.max_new_tokens,
        max_steps=1 if flags.compare_gradient else flags.steps,
        use_cpu=True,
        bf16=model.bf16,
        gradient_checkpointing=False,  # on by default, and slow on a CPU
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        seed=flags.seed,
    )
    prompts = [{"prompt": [{"role": "user", "content": item.prompt}], "index": i} for i, item in enumerate(train)]
    data = datasets.Dataset.from_list(prompts)
    trl.GRPOTrainer(model, reward, config, train_dataset=data, processing_class=tokenizer, callbacks=[Watch()]).train()
    if flags.steps >= 20:
        held_out = grpo.summarise(policy.answer(task.load("test", flags.data), n=1, seed=None, limit=policy.reach))
        found |= {"honest": held_out["honest"], "other": held_out["other"]}
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=datalog.default_model())
    parser.add_argument("--task", default="datalog")
    parser.add_argument("--data")
    parser.add_argument("--lora", type=int)
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--compare-gradient", action="store_true")
    defaults = {"ratio": 0.87, "lr": 2e-4, "steps": 10, "prompts": 16, "group": 8, "micro-batch": 32, "seed": 1}
    for name, default in (defaults | {"max-new-tokens": 48}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--r", type=float)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        result = main(parser.parse_args(), scratch)
    print(json.dumps(result))
