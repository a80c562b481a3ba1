"""--lora: our own adapters, and those that other programs made."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from conftest import METHODS, START, close, log, policy_for, random_model, refusal, train

import sdrh_ema

ROW = ((7, 8, 9), (4, 5, 0))


def plain_logits(model):
    return model(torch.tensor([ROW[0] + ROW[1]])).logits[0, 2:-1]


def foreign_adapter(folder, base=START, vocabulary=None, **settings):
    """An adapter with values of its own, saved with no tokenizer. Returns the logits that it gives."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=4, init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return plain_logits(model)


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_a_run_resumes_bit_for_bit_and_leaves_only_an_adapter_that_peft_loads(tmp_path, script):
    run = train(script, train(script, tmp_path / "run", "--lora", 4, "--steps", 2), "--resume")
    whole, file = train(script, tmp_path / "whole", "--lora", 4), "model/adapter_model.safetensors"
    assert (run / file).read_bytes() == (whole / file).read_bytes() and log(run) == log(whole)
    state = torch.load(run / "state.pt")
    assert all("lora_" in key for key in [*state["model"], *state.get("teacher", ())])
    by_peft = plain_logits(peft.AutoPeftModelForCausalLM.from_pretrained(run / "model"))
    assert close(policy_for("grpo", "--model", run / "model").logits([ROW]), by_peft)
    assert not close(policy_for("grpo").logits([ROW]), by_peft)


@pytest.mark.parametrize("settings", [{"use_rslora": True}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize("flags", [[], ["--lora", 4]], ids=["merged", "trained on"])
def test_another_programs_adapter_gives_its_own_logits(tmp_path, settings, flags):
    expected = foreign_adapter(tmp_path, **settings)
    assert close(policy_for("grpo", "--model", tmp_path, *flags).logits([ROW]), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_would_silently_become_another_model_is_refused(tmp_path):
    def refused(name, *flags):
        return refusal(policy_for, "grpo", "--model", tmp_path / name, *flags)

    tied = random_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    foreign_adapter(tmp_path / "tied", tied, target_modules=["lm_head"])
    assert "pass --lora 4" in refused("tied")
    foreign_adapter(tmp_path / "larger", vocabulary=999)
    assert "vocabulary" in refused("larger")

    foreign_adapter(tmp_path / "plain")
    assert "pass --lora 4" in refused("plain", "--lora", 8)
    file = tmp_path / "plain" / "adapter_model.safetensors"
    renamed = {key.replace("layers", "blocks"): x.clone() for key, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(renamed, file)
    assert "layers" in refused("plain")
    (tmp_path / "plain" / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/gone/model"}))
    assert "/gone/model" in refused("plain")


def test_frozen_weights_are_held_once_and_in_bf16_where_that_is_the_compute():
    policy = policy_for("sdrh_ema", "--lora", 4, "--precision", "bf16")
    copies = sdrh_ema.frozen_copy(policy).model.parameters()
    for (name, weight), copied in zip(policy.model.named_parameters(), copies, strict=True):
        is_adapter = "lora_" in name
        assert weight.requires_grad == is_adapter and (copied is weight) != is_adapter
        assert weight.dtype == (torch.float32 if is_adapter else torch.bfloat16)


def test_a_resume_notices_that_the_frozen_weights_have_changed(tmp_path):
    file = shutil.copytree(START, tmp_path / "base") / "model.safetensors"
    run = train("grpo", tmp_path / "run", "--lora", 4, "--model", tmp_path / "base", "--steps", 1)
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert "the model has changed" in refusal(train, "grpo", run, "--resume")
