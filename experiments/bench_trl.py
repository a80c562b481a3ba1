"""One side of the speed benchmark, and a check on our maths: TRL's GRPOTrainer, set to grpo.py's loss.

It takes grpo.py's flags. Run it with the Python of an environment that also has trl==1.20.0.

    python experiments/bench_trl.py --r 0.55 --steps 10           # train, and print each step's seconds as JSON
    python experiments/bench_trl.py --r 0.55 --compare-gradient   # the relative gap between its gradient and ours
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

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import grpo
import task_protocol as protocol


def main(flags: argparse.Namespace, compares_gradient: bool, folder: str) -> dict[str, Any]:
    task = protocol.import_task(flags.task)
    train, _ = protocol.load_items(task, protocol.task_options(flags), saved={})
    policy = grpo.Policy(task, train, flags)  # So TRL trains the very same model, and the same adapters.
    model, tokenizer = policy.model, policy.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for layer in model.modules():  # We recompute long rows to save memory. TRL is faster without that.
        vars(layer).pop("forward", None)
    if flags.lora:  # Given a slice, a frozen output layer is copied for every row. We avoid that, so TRL should too.
        model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0].contiguous())
    groups: list[protocol.Group] = []
    found: dict[str, Any] = {"seconds": []}

    def reward(completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        items = [train[i] for i in index]
        graded = protocol.grade_tokens(task, tokenizer, policy.stops, items, [tuple(ids) for ids in completion_ids])
        groups[:] = [
            protocol.Group(items[i], (), graded[i : i + flags.group]) for i in range(0, len(items), flags.group)
        ]
        grpo.pay(groups, flags.r, p=0, flags=flags, rng=random.Random(0))  # Only the lottery uses p.
        return [answer.reward for answer in graded]

    def take_gradient() -> torch.Tensor:
        gradient = torch.cat([weight.grad.flatten() for weight in policy.weights])
        model.zero_grad()
        return gradient

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            if compares_gradient:
                theirs = (
                    take_gradient() * flags.max_new_tokens
                )  # dr_grpo divides by this constant, and Adam ignores it.
                for group in groups:  # This is done here, so that TRL's timed steps do not pay for it.
                    [group.prompt] = protocol.encode(tokenizer, [group.item.prompt])
                grpo.policy_gradient(policy, groups, flags)
                found["gradient_gap"] = float((take_gradient() - theirs).norm() / theirs.norm())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            found["seconds"].append(time.perf_counter() - self.began)

    answers = flags.prompts * flags.group
    config = trl.GRPOConfig(
        output_dir=folder,
        loss_type="dr_grpo",  # With the next three: no scaling by length or deviation, no KL, and no clipping.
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
        max_steps=1 if compares_gradient else flags.steps,
        use_cpu=True,
        bf16=flags.precision == "bf16",
        gradient_checkpointing=False,  # It is on by default, and slow on a CPU.
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        seed=flags.seed,
    )
    prompts = [{"prompt": [{"role": "user", "content": item.prompt}], "index": i} for i, item in enumerate(train)]
    data = datasets.Dataset.from_list(prompts)
    trl.GRPOTrainer(model, reward, config, train_dataset=data, processing_class=tokenizer, callbacks=[Watch()]).train()
    return found


if __name__ == "__main__":
    parser = protocol.Parser(__doc__, allow_abbrev=False)
    parser.add_argument("--compare-gradient", action="store_true")
    parser.add_argument("--r", required=True, help="as in grpo.py; p is not measured here, so there is no --ratio")
    own, shared = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        result = main(grpo.parse_flags([*shared, "--r", own.r]), own.compare_gradient, scratch)
    print(json.dumps(result))
