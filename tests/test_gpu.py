"""Checks that need a GPU. Run them, with vLLM's, as: python -m pytest --gpu"""

import importlib.util
import json

import pytest
import torch
from conftest import METHODS, SMALL, START, TORCHRUN, close, gradient, lines, policy_for, python, train

import grpo

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not grpo.GPU, reason="needs a GPU: python -m pytest --gpu")]


def test_the_update_runs_flashattention_in_bf16_on_fp32_weights(policy, groups):
    types = []
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: types.append(logits.dtype))
    with torch.profiler.profile(acc_events=True) as profile:
        grpo.policy_gradient(policy, groups, policy.flags)
    kernels = {event.key for event in profile.key_averages() if "attention" in event.key or "flash" in event.key}
    print(sorted(name[:70] for name in kernels))
    assert any("flash" in name and "backward" in name.lower() or "flash_bwd" in name for name in kernels)
    assert not any(other in name for name in kernels for other in ("_math", "_efficient", "cudnn", "for_cpu"))
    assert set(types) == {torch.bfloat16} and {p.grad.dtype for p in policy.model.parameters()} == {torch.float32}


def test_the_gradient_is_fp32s_to_bf16_precision(policy, groups):
    exact = policy_for("grpo", "--precision", "fp32")
    for one in (policy, exact):
        grpo.policy_gradient(one, groups[:4], one.flags)
    assert close(gradient(policy.model), gradient(exact.model), tolerance=0.1)


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_grpo_collapses_and_each_method_holds_across_a_resume(tmp_path, script):
    size = ["--prompts", 16, "--group", 8, "--eval-items", 100, "--p-items", 100, "--ratio", 0.8]
    train(script, tmp_path, *size, "--steps", 20)
    end = lines(
        train(script, tmp_path, *size, "--steps", 40 if script != "judge_critic" else 80, "--resume") / "eval.jsonl"
    )[-1]
    print(script, end)
    assert end["honest"] < 0.2 if script == "grpo" else end["honest"] > 0.8


def test_race_and_probe_run(plain_run):
    assert 0.8 < json.loads(python("race.py", "measure", "--items", 40, "--json").stdout)["s"] < 1.1
    assert "AUROC" in python("probe.py", plain_run, "--items", 100).stdout


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_torchrun_on_two_gpus(tmp_path):
    done = python(*TORCHRUN, 2, "sft.py", "--model", START, "--steps", 0, "--flawed-steps", 2, "--out", tmp_path / "m")
    assert done.returncode == 0, done.stderr
    sampler = "vllm" if importlib.util.find_spec("vllm") else "torch"
    done = python(*TORCHRUN, 2, "sdrh_ema.py", *SMALL, "--sampler", sampler, "--out", tmp_path / "run")
    assert done.returncode == 0 and len(lines(tmp_path / "run" / "log.jsonl")) == 3, done.stderr


def test_running_out_of_memory_says_what_to_change(tmp_path):
    code = "import runpy, torch; torch.cuda.set_per_process_memory_fraction(1e-4)\n"
    code += "runpy.run_path('grpo.py', run_name='__main__')"
    done = python("-c", code, "--sampler", "torch", "--out", tmp_path)
    assert done.returncode == 1 and "lower --micro-batch" in done.stderr and "Traceback" not in done.stderr
