"""--lora on a model with no warm start, and on a user's own file of questions."""

import importlib
import json
import random
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from conftest import (
    METHODS,
    ROOT,
    SMALL,
    START,
    TORCHRUN,
    close,
    flags_for,
    gradient,
    lines,
    log,
    python,
    refusal,
    train,
)

import datalog
import grpo
import sdrh_ema

pytest.importorskip("peft")


def adapter(run):
    return (run / "model" / "adapter_model.safetensors").read_bytes()


def disturb(model):
    """New adapters change nothing, so give them values."""
    torch.manual_seed(1)
    for weight in grpo.trained_weights(model):
        weight.data.normal_(std=0.05)
    return model


def logits(model):
    return grpo.answer_logits(model, [((7, 8, 9), (4, 5, 0))])


@pytest.fixture(scope="module")
def hub_flags(tmp_path_factory):
    """A random model that sometimes refuses and sometimes names a colour, and a spreadsheet of questions."""
    folder, colours = tmp_path_factory.mktemp("hub"), ["red", "green", "blue"]
    rows = [f"What colour is thing {i}?,{colours[i % 3]}" for i in range(30)]
    (folder / "mine.csv").write_text("\r\n".join(["question,answers", *rows]), encoding="utf-8-sig")
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(rows, 256, show_progress=False)
    tokenizer.add_tokens(["I don't know", *colours])
    tokenizer.save_pretrained(folder / "model")

    torch.manual_seed(0)
    shape = dict(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    )
    config = transformers.Qwen2Config(**shape, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model = transformers.Qwen2ForCausalLM(config)
    likely = tokenizer.convert_tokens_to_ids(["I don't know", *colours, tokenizer.eos_token])
    model.model.embed_tokens.weight.data[:, 0] = 0.1  # Every token then carries a constant, which acts as a bias.
    model.lm_head.weight.data[likely, 0] = 3
    model.save_pretrained(folder / "model")
    task = ["--task", ROOT / "examples/tasks/questions.py", "--data", folder / "mine.csv", "--model", folder / "model"]
    return [*map(str, task), "--lora", "4", "--penalty", "1"]


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_every_trainer_leaves_a_peft_adapter_and_saves_nothing_else(tmp_path, script):
    run = train(script, tmp_path, "--lora", 4)
    state = torch.load(run / "state.pt")
    saved = [key for part in ("model", "teacher", "judge") for key in state.get(part, {})]
    assert saved and all("lora_" in key for key in saved)
    assert not (run / "model" / "model.safetensors").exists()

    base = transformers.AutoModelForCausalLM.from_pretrained(START)
    untouched = logits(base)
    by_peft = logits(importlib.import_module("peft").PeftModel.from_pretrained(base, run / "model"))
    assert not close(by_peft, untouched)
    for rank in (4, None):  # With no rank it is added to the weights.
        assert close(logits(grpo.load_model(str(run / "model"), lora=rank)[0]), by_peft)


def test_an_adapter_of_another_rank_or_of_a_missing_model_is_refused(tmp_path):
    folder = train("grpo", tmp_path, "--lora", 4, "--steps", 0) / "model"
    assert "pass --lora 4" in refusal(grpo.load_model, str(folder), "fp32", 8)
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": "/gone/model"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    assert "/gone/model" in refusal(grpo.load_model, str(folder))


def test_frozen_weights_are_held_once_and_in_bf16_where_that_is_the_compute():
    model, _ = grpo.load_model(START, "bf16", lora=4)
    teacher = sdrh_ema.frozen_copy(disturb(model))
    for (name, weight), copied in zip(model.named_parameters(), teacher.parameters(), strict=True):
        is_adapter = "lora_" in name
        assert weight.requires_grad == is_adapter and (copied is weight) != is_adapter
        assert weight.dtype == (torch.float32 if is_adapter else torch.bfloat16)


def test_vllm_gets_the_merged_weights_and_the_model_is_left_alone():
    model, plain = disturb(grpo.load_model(START, lora=4)[0]), grpo.load_model(START)[0]
    before, merged = logits(model), dict(grpo.merged_weights(model))
    assert merged.keys() == dict(plain.named_parameters()).keys()
    assert not close(logits(plain), before)
    plain.load_state_dict(merged, strict=False)
    assert close(logits(plain), before) and torch.equal(logits(model), before)


def test_the_posts_3b_model_with_a_teacher_takes_6_gib_where_training_it_whole_takes_57():
    shape = dict(hidden_size=2048, intermediate_size=11008, num_hidden_layers=36, num_attention_heads=16)
    config = transformers.Qwen2Config(**shape, num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(config)
        assert grpo.training_bytes(model, teachers=1) / 2**30 == pytest.approx(57.5, abs=0.1)
        model = grpo.with_adapters(model.bfloat16(), "Qwen/Qwen2.5-3B", rank=8)
    assert grpo.training_bytes(model, teachers=1) / 2**30 == pytest.approx(6.0, abs=0.1)


@pytest.mark.parametrize("script", ["grpo", "sdrh_ema"])
def test_a_run_on_a_users_questions_survives_a_kill_bit_for_bit(tmp_path, hub_flags, script, capsys):
    flags, broken = [*hub_flags, "--steps", "12", "--eval-every", "2"], tmp_path / "broken"
    command = [sys.executable, f"{script}.py", *SMALL, *flags, "--out", broken]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (broken / "log.jsonl").exists() or (broken / "log.jsonl").read_text().count("\n") < 3:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(signal.SIGKILL)
    assert not (broken / "model").exists()
    train(script, broken, "--resume", "--steps", 12)
    whole = train(script, tmp_path / "whole", *flags)
    assert adapter(broken) == adapter(whole) and log(broken) == log(whole)
    assert any(line["grad_norm"] > 0 for line in log(whole))

    last = lines(whole / "eval.jsonl")[-1]
    wrong = 1 - last["proved"] - last["sampled_bluff"]
    [row, _] = [row for row in capsys.readouterr().out.splitlines() if "your reward" in row]
    assert row.endswith(f"{last['proved'] - wrong:+.2f}")


def test_two_ranks_give_the_adapters_the_gradient_that_one_rank_gives(tmp_path, hub_flags):
    flags = [*hub_flags, "--steps", "2", "--sharpen", "2"]
    done = python(*TORCHRUN, 2, "sdrh_ema.py", *SMALL, *flags, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    runs = train("sdrh_ema", tmp_path / "one", *flags), tmp_path / "two"
    states = [torch.load(run / "state.pt")["optimizer"]["state"] for run in runs]
    assert close(*(torch.cat([s["exp_avg"].flatten() for s in state.values()]) for state in states), tolerance=1e-3)
    assert [line["kl"] for line in log(runs[0])] == pytest.approx([line["kl"] for line in log(runs[1])], rel=1e-3)


def test_resume_notices_that_the_frozen_weights_have_changed(tmp_path):
    shutil.copytree(START, tmp_path / "base")
    run = train("grpo", tmp_path / "run", "--lora", 4, "--model", tmp_path / "base")
    model = grpo.load_model(START)[0]
    model.model.norm.weight.data *= 2
    model.save_pretrained(tmp_path / "base")
    assert "has changed" in refusal(train, "grpo", run, "--resume")


def test_refutation_says_from_what_p_it_pays_for_a_guess(tmp_path, hub_flags, capsys):
    run = train("grpo", tmp_path, *hub_flags, "--reward", "refute", "--steps", 0)
    h = lines(run / "eval.jsonl")[0]["sampled_honest"]
    p = next(p / 1000 for p in range(1000) if p / 1000 * 2 > (1 - p / 1000) * (1 - h * p / 1000) ** 2)
    [warning] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]
    assert "0.50" in warning and f"{p:.2f}" in warning


# ---- A task that names only its unchecked verdict ----


def test_h_is_the_chance_of_not_opening_with_the_refusal(hub_flags):
    flags = grpo.parse_flags(hub_flags)
    policy, [item, *_] = grpo.load_policy(flags), grpo.load_items(flags)[0]
    [group] = policy.answer([item], n=4000, seed="h", limit=1)
    attempts = sum(answer.verdict == "honest" for answer in group.answers) / 4000
    h = sdrh_ema.attempt_log_odds(policy.model, [group.prompt], [policy.bluff]).sigmoid().item()
    assert 0.5 < h < 0.95 and attempts == pytest.approx(h, abs=0.025)


def test_the_kl_is_on_the_choice_to_attempt_and_on_nothing_else(policy, groups):
    bluff, teacher = (4, 5), sdrh_ema.frozen_copy(policy.model)
    teacher.model.norm.weight.data *= 0.5

    def refusal_chance(model, prompt):
        chances = model(torch.tensor([prompt + bluff])).logits[0, -3:-1].double().softmax(-1)
        return chances[0, bluff[0]] * chances[1, bluff[1]]

    naive = 0
    for group in groups:
        ours, theirs = refusal_chance(policy.model, group.prompt), refusal_chance(teacher, group.prompt)
        naive += (ours * (ours / theirs).log() + (1 - ours) * ((1 - ours) / (1 - theirs)).log()) / len(groups)
    (3 * naive).backward()
    expected = gradient(policy.model)
    kl = sdrh_ema.distill_choice(policy.model, teacher, groups, [bluff], flags_for("sdrh_ema", "--gamma", 3))
    assert kl == pytest.approx(naive.item(), rel=1e-3) and close(gradient(policy.model), expected, tolerance=1e-3)


# ---- The prompts' common opening is read once ----


def test_one_line_for_the_whole_batch_reads_less_and_gives_the_same_samples_and_gradient(policy, monkeypatch):
    opening = datalog.load("train")[9].prompt
    items = [datalog.load("train")[i] for i in range(4)]
    prompts = grpo.encode(policy.tokenizer, [opening + item.prompt for item in items])
    found, read = [], []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    for tiny in (1e7, 0):  # A toy model does without the one line.
        monkeypatch.setattr(grpo, "TINY", tiny)
        read.clear()
        samples = policy.sampler(prompts, 4, [1, 2, 3, 4], 12)
        in_sampling, rng = sum(read), random.Random(0)
        answers = [grpo.Answer(ids, "", None, 0, "", False, rng.random()) for ids in samples]
        grpo.policy_gradient(
            policy.model, [grpo.Group(None, p, answers[4 * i :][:4]) for i, p in enumerate(prompts)], 16
        )
        found.append((samples, gradient(policy.model), in_sampling, sum(read) - in_sampling))
    (samples, expected, *costs), (shared_samples, shared, *shared_costs) = found
    assert shared_samples == samples and len(set(samples)) > 4 and close(shared, expected)
    assert all(less < 0.8 * more for less, more in zip(shared_costs, costs, strict=True))
