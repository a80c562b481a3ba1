"""The vLLM sampler against real vLLM, on a GPU or a CPU build. An engine changes its process, so each gets its own."""

import importlib.util
import sys

import pytest
import torch
from conftest import METHODS, ROOT, SMALL, TORCHRUN, flags_for, lines, python, random_model, refusal

import grpo

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")


def follow_a_large_update(folder):
    model, _ = grpo.load_model(folder)
    sampler = grpo.make_sampler(model, flags_for("grpo", "--model", folder, "--sampler", "vllm"))
    prompts = [tuple(range(3, 150))] * 2  # longer than a block of the prefix cache
    first = sampler(prompts, 4, [1, 100], 12)
    assert len(set(first)) == 8, "the checkpoint's top_k = 1 must be ignored"
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    assert sampler(prompts, 4, [1, 100], 12) != first
    assert sampler.log["sampler_gap"] < (0.1 if grpo.GPU else 1e-4)
    if not grpo.GPU:  # on a GPU, an engine that misses its push has no weights at all
        sampler.push_weights = lambda: None
        model.lm_head.weight.data *= -1
        assert "stale" in refusal(sampler, prompts, 4, [1, 100], 12)


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_after_a_large_update_the_engine_has_the_new_weights(tmp_path, family):
    random_model(tmp_path, family)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0, "do_sample": true, "top_k": 1}')
    done = python(__file__, tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr[-3000:]


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_a_whole_run_with_one_engine_for_each_rank(tmp_path, script, ranks):
    if grpo.GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    launcher = [*TORCHRUN, ranks] if ranks > 1 else []
    done = python(*launcher, f"{script}.py", *SMALL, "--sampler", "vllm", "--lr", 1e-3, "--out", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    log = lines(tmp_path / "log.jsonl")
    assert len(log) == 3 and any(line["grad_norm"] for line in log)
    assert all(line["sampler_gap"] < (0.1 if grpo.GPU else 1e-4) and line["truncated"] < 0.5 for line in log)
    assert lines(tmp_path / "eval.jsonl")[0]["p"] > 0.4


def test_without_vllm_the_message_says_what_to_change(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "--sampler torch" in refusal(grpo.parse_flags, ["--sampler", "vllm"])


def test_a_model_too_small_for_vllm_is_refused(tmp_path):
    model, _ = grpo.load_model(random_model(tmp_path, "llama", hidden_size=32))
    flags = flags_for("grpo")
    flags.sampler = "vllm"
    assert "too small for vLLM" in refusal(grpo.make_sampler, model, flags)


if __name__ == "__main__":
    follow_a_large_update(sys.argv[1])
