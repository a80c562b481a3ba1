"""The vLLM sampler, against the real engine where it is installed, and against a stand-in everywhere."""

import importlib.util
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
from conftest import ROOT, SMALL, TORCHRUN, close, lines, policy_for, python, random_model, refusal

import datalog
import grpo

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
MOST_GAP = 0.1 if grpo.GPU else 1e-4


def disturb(policy, by):
    for weight in policy.weights:
        weight.data += by * torch.randn_like(weight)


def follow_large_updates(*flags):
    policy, items = policy_for("grpo", "--sampler", "vllm", *flags), datalog.load("test")[:1] * 2
    samples = []
    for _ in range(3):  # The prompt is longer than a block of the prefix cache, so a stale block would show.
        samples.append({answer.ids for group in policy.answer(items, n=4, limit=12) for answer in group.answers})
        assert len(samples[-1]) == 8, "the checkpoint's top_k = 1 must be ignored"
        assert policy.log["sampler_gap"] < MOST_GAP
        disturb(policy, by=0.1)
    assert samples[0] != samples[1] != samples[2]


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--lora", 4]], ids=["every weight", "adapters"])
@pytest.mark.parametrize("family, tied", [("qwen2", True), ("qwen2", False), ("phi3", False)])
def test_after_a_large_update_the_engine_has_the_new_weights(tmp_path, family, tied, flags):
    """An engine changes its process, so each gets its own."""
    random_model(tmp_path, family, tie_word_embeddings=tied)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0, "do_sample": true, "top_k": 1}')
    done = python(__file__, "--model", tmp_path, *flags, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr[-3000:]


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("script", ["grpo", "judge_critic"])  # The judge samples with torch beside the engine.
def test_a_whole_run_with_one_engine_for_each_rank(tmp_path, script, ranks):
    if grpo.GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    launcher = [*TORCHRUN, ranks] if ranks > 1 else []
    done = python(*launcher, f"{script}.py", *SMALL, "--sampler", "vllm", "--lr", 1e-3, "--out", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    log = lines(tmp_path / "log.jsonl")
    assert len(log) == 3 and any(line["grad_norm"] for line in log)
    assert all(line["sampler_gap"] < MOST_GAP and line["truncated"] < 0.5 for line in log)


def test_the_engine_is_handed_each_adapter_whole_under_a_new_name_and_stale_weights_stop_the_run(monkeypatch):
    handed = []

    def generate(requests, settings, lora_request, **_):
        name, number, folder = lora_request
        handed.append((name, number, peft.load_peft_weights(folder)))
        said = SimpleNamespace(token_ids=[0], logprobs=[{0: SimpleNamespace(logprob=0.0)}])  # No model is this sure.
        return [SimpleNamespace(outputs=[said]) for _ in requests]

    stand_in = SimpleNamespace(SamplingParams=dict, LoRARequest=lambda *request: request)
    for module in ("vllm", "vllm.lora.request"):
        monkeypatch.setitem(sys.modules, module, stand_in)
    policy = policy_for("grpo", "--lora", 4)
    policy.engine = SimpleNamespace(generate=generate, wake_up=lambda: None, sleep=lambda level: None)
    policy.calls, policy.dtype = 0, torch.bfloat16
    for _ in range(2):
        disturb(policy, by=1e-5)  # Added to the frozen weights in bf16, this would round away.
        assert "stale" in refusal(policy.answer, datalog.load("test")[:1], 2)
        ours = peft.get_peft_model_state_dict(policy.model, save_embedding_layers=False)
        assert ours and all(close(handed[-1][2][name], weight, tolerance=0) for name, weight in ours.items())
    assert handed[0][0] != handed[1][0] and handed[0][1] != handed[1][1]


def test_without_vllm_the_message_says_what_to_change(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr("os.environ", dict(grpo.os.environ))
    assert "--sampler torch" in refusal(policy_for, "grpo", "--sampler", "vllm")


if __name__ == "__main__":
    follow_large_updates(*sys.argv[1:])
