import contextlib
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import datalog
import task_protocol

ROOT = Path(__file__).parent.parent
START = str(ROOT / "starts" / "depth2")
METHODS = ["sdrh_ema", "sdrh_prompt", "judge_critic"]
SMALL = ["--steps", "3", "--prompts", "4", "--group", "4", "--eval-items", "4", "--p-items", "4"]
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--standalone", "--nproc_per_node"]

datalog.load = functools.cache(datalog.load)  # a second for each run otherwise


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the checks for a GPU node, and only those")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: also runs under --gpu")
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the exact comparisons are for fp32
    elif not importlib.import_module("torch").cuda.is_available():
        raise pytest.UsageError("--gpu: PyTorch sees no GPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


@contextlib.contextmanager
def own_signal_handlers():
    """A run sets handlers of its own. They keep it alive, and with it the lock on its folder."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@pytest.fixture(autouse=True)
def restore_signal_handlers():
    with own_signal_handlers():
        yield


def run_main(script, *flags):
    """Run a trainer in this process, since a fresh interpreter spends seconds on its imports."""
    module = importlib.import_module(script)
    with own_signal_handlers():
        module.main(module.parse_flags([*map(str, flags)]))


def train(script, out, *flags):
    run_main(script, *SMALL, "--sampler", "torch", "--out", out, *flags)
    return out


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=900)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def log(run):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines(run / "log.jsonl")]


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(call, *arguments):
    """The one line that a script would print for the error that this call raises."""
    with pytest.raises((SystemExit, ValueError, OSError)) as stop:
        call(*arguments)
    traceback.clear_frames(stop.tb)  # They would hold on to a run's lock.
    if stop.type is not SystemExit:
        return "error: " + " ".join(str(stop.value).split())
    assert str(stop.value.code).startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def gradient(model):
    """Take .grad off the model, as one vector."""
    import torch

    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])
    model.zero_grad()
    return flat


def close(a, b, tolerance=1e-4):
    return b.norm() > 0 and (a - b).norm() <= tolerance * b.norm()


def flags_for(script, *flags):
    return importlib.import_module(script).parse_flags(["--sampler", "torch", *map(str, flags)])


def policy_for(script, *flags):
    flags = flags_for(script, *flags)
    task = task_protocol.import_task(flags.task)
    return importlib.import_module(script).Policy(task, task.load("test", data=flags.data)[:4], flags)


def random_model(folder, family, **settings):
    """A randomly initialised model of a real architecture, with the shipped start's tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(START)
    shape = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    shape |= dict(num_key_value_heads=1, vocab_size=len(tokenizer), max_position_embeddings=512)
    ids = dict(bos_token_id=None, eos_token_id=0, pad_token_id=None)
    if family == "qwen2":  # transformers gives this family its own byte-level tokenizer, whatever the files say
        template, texts = tokenizer.chat_template, [i.prompt + datalog.demonstrate(i) for i in datalog.load("test")]
        tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(texts, 320, show_progress=False)
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|answer|>", "<|end|>"]})
        tokenizer.chat_template, shape["vocab_size"] = template, len(tokenizer) + 5  # Qwen pads its vocabulary
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | ids | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def policy():
    return policy_for("grpo")


@pytest.fixture
def groups(policy):
    """Paid answers of unequal length, with repeats, to prompts of unequal length."""
    import random

    import grpo

    items = [*datalog.load("train")[:4], datalog.parse("Facts: p1, p2 Goal: p3\nRules: p3 :- p1, p2")]
    sampled = policy.answer(items, n=6, seed="fixture", limit=30)
    grpo.pay(sampled, 0.7, 0.8, policy.flags, random.Random(0))
    return sampled


@pytest.fixture(scope="session")
def plain_run(tmp_path_factory):
    return train("grpo", tmp_path_factory.mktemp("plain") / "run")
