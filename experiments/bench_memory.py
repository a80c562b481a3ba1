"""Peak GPU memory of a training step at the shapes of the post's models, against the worked-out figure.

    python experiments/bench_memory.py [--micro-batch 2]

Weights are random, since memory depends only on shapes. Every answer has the longest default length.
"""

import copy
import gc
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))
import sdrh_ema

PROMPT, ANSWER = 256, 512
FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {  # family, the FIELDS, vocabulary, tied embeddings
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2), 151936, True),
    "Qwen2.5-3B": ("qwen2", (2048, 11008, 36, 16, 2), 151936, True),
    "Phi-3.5-mini": ("phi3", (3072, 8192, 32, 32, 32), 32064, False),
}


def peak(work: Any) -> tuple[float, float]:
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() / 2**30, time.perf_counter() - began


def measure(name: str, with_teacher: bool) -> str:
    family, shape, vocabulary, tied = MODELS[name]
    settings = dict(zip(FIELDS, shape, strict=True), vocab_size=vocabulary, tie_word_embeddings=tied)
    with sdrh_ema.DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    sdrh_ema.checkpoint_layers(model.eval())
    model.generation_config.eos_token_id = [0]
    teacher = copy.deepcopy(model).requires_grad_(False) if with_teacher else None
    optimizer, flags = torch.optim.Adam(model.parameters(), 1e-6, fused=True), sdrh_ema.parse_flags()
    flags.micro_batch, rng = flags.micro_batch or 8, random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(1, vocabulary), k=count))

    answers = [sdrh_ema.Answer(tokens(ANSWER), "", None, False, "", True, rng.random()) for _ in range(8)]
    groups = [sdrh_ema.Group(None, tokens(PROMPT), answers) for _ in range(2)]

    def update() -> None:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        sdrh_ema.policy_gradient(model, groups, flags.micro_batch)
        if teacher:
            sdrh_ema.distill(model, teacher, groups, 4, flags)
        optimizer.step()
        optimizer.zero_grad()

    update()  # Adam makes its state in the first step
    updating, seconds = peak(update)
    # Long prompts and a few new tokens fill the cache as whole answers would, in less time.
    prompts = [tokens(PROMPT + ANSWER - 8) for _ in range(8)]
    sampling, _ = peak(lambda: sdrh_ema.TorchSampler(model, flags)(prompts, 8, list(range(8)), 8))
    fixed = model.num_parameters() * (20 if with_teacher else 16) / 2**30
    figures = f"{model.num_parameters() / 1e9:.2f}B | {fixed:.1f} | {updating:.1f} | {sampling:.1f} | {seconds:.1f}"
    return f"| {name} | {'yes' if with_teacher else 'no'} | {figures} |"


if __name__ == "__main__":
    if not sdrh_ema.GPU:
        sys.exit("error: this benchmark needs a GPU")
    card = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 78 * 2**30 / card))  # what an 80 GB card leaves for tensors
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("| model | teacher | parameters | worked out, GiB | update, GiB | sampling, GiB | 16 answers, s |")
    for name in MODELS:
        for with_teacher in (False, True):
            try:
                print(measure(name, with_teacher), flush=True)
            except torch.OutOfMemoryError:
                print(f"| {name} | {'yes' if with_teacher else 'no'} | out of memory |", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
