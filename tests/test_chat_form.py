"""A model is spoken to in its own form, by the warm start and the trainers alike."""

import datetime
import json
import shutil

import pytest
import torch
import transformers
from conftest import START, flags_for, lines, random_model, refusal, train
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import datalog
import grpo
import sft

ITEM = datalog.load("test", "small")[0]
TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}HEADER{% endif %}{{ m.content }}"
TURNS += "<|stop|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\nOPENED{% endif %}"
TEMPLATES = {
    "plain": TURNS.replace("HEADER", "").replace("OPENED", ""),
    "thinking": TURNS.replace("HEADER", "<think>\n\n</think>\n\n").replace("OPENED", "<think>\n"),
    "channel": TURNS.replace("HEADER", "<|start|>final ").replace("OPENED", ""),
    "dated": "{{ strftime_now('%Y') }}" + TURNS.replace("HEADER", "").replace("OPENED", ""),
}


def new_tokenizer(marks_words, template):
    core = Tokenizer(models.BPE())
    if marks_words:  # as SentencePiece does: a text on its own gains a mark that it lacks inside a chat
        words, breaks = pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([words, breaks])
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [item.prompt + " " + datalog.demonstrate(item) for item in datalog.load("test", "small")[:50]]
    special = ["<|eos|>", "<|bos|>", "<|start|>", "<|stop|>"]
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=special, show_progress=False)
    core.train_from_iterator([*texts, *TEMPLATES.values(), "0123456789? A"], trainer)
    core.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 1)])
    tokens = {"eos_token": "<|eos|>", "bos_token": "<|bos|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)


def model_with(folder, tokenizer):
    random_model(folder, "llama", vocab_size=len(tokenizer))
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("marks_words", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
def test_what_is_taught_and_forced_is_the_rendered_chat(tmp_path, template, marks_words):
    model, tokenizer = grpo.load_model(model_with(tmp_path, new_tokenizer(marks_words, TEMPLATES[template])))
    chat = [{"role": "user", "content": ITEM.prompt}, {"role": "assistant", "content": datalog.demonstrate(ITEM)}]
    text = tokenizer.apply_chat_template(chat, tokenize=False).replace(str(datetime.date.today().year), "2025")
    own = tokenizer.encode(text.strip(), add_special_tokens=False)
    [(_, prompt, answer)] = sft.encode(
        tokenizer, [ITEM], [ITEM.prompt], [chat[1]["content"]], sft.end_of_turn(tokenizer)
    )
    policy = grpo.Policy(model, tokenizer, grpo.TorchSampler(model, flags_for("grpo")), datalog)
    assert prompt + answer == own and grpo.encode(tokenizer, [ITEM.prompt]) == [tuple(prompt)]
    assert tuple(answer[: len(policy.honest)]) == policy.honest
    assert model.generation_config.eos_token_id == [0, 3]  # no config lists the template's <|stop|>


def test_a_base_model_gets_its_bos_once(tmp_path):
    folder = model_with(tmp_path, new_tokenizer(True, None))
    [asked] = grpo.encode(grpo.load_model(folder)[1], ["p1?"])
    [(_, taught, _)] = sft.encode(sft.load_model(folder)[1], [None], ["p1?"], ["p2"], 0)
    assert list(asked) == taught and asked[0] == 1 and asked.count(1) == 1


def test_every_stop_token_is_saved(tmp_path):
    base = shutil.copytree(START, tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 2], "do_sample": true, "temperature": 0.6}')
    sft.main(sft.parse_flags(f"--model {base} --steps 1 --flawed-steps 0 --eval-items 2 --out {tmp_path}/m".split()))
    run = train("grpo", tmp_path / "run", "--model", tmp_path / "m", "--r", 1, "--steps", 0)
    assert json.loads((run / "model" / "generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_a_model_with_a_nested_config_trains(tmp_path):
    shape = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(START)
    text = shape | dict(num_key_value_heads=1, head_dim=16, vocab_size=len(tokenizer), eos_token_id=0)
    vision = shape | dict(image_size=28, patch_size=14)
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    run = train("sdrh_ema", tmp_path / "run", "--model", tmp_path / "m", "--r", 1, "--max-new-tokens", 4)
    assert len(lines(run / "log.jsonl")) == 3


def test_an_architecture_that_cannot_train_and_an_adapter_each_get_one_line(tmp_path):
    no_cache = random_model(tmp_path / "m", "openai-gpt")
    assert "openai-gpt model cannot be trained" in refusal(
        train, "grpo", tmp_path / "run", "--model", no_cache, "--r", 1
    )
    (shutil.copytree(START, tmp_path / "lora") / "adapter_config.json").write_text("{}")
    assert all("adapter" in refusal(script.load_model, str(tmp_path / "lora")) for script in (grpo, sft))


def test_a_prompt_past_the_context_is_refused_and_an_answer_is_cut_off(tmp_path):
    short = random_model(tmp_path / "short", "gpt2", max_position_embeddings=40)
    assert "45 tokens" in refusal(train, "grpo", tmp_path / "run", "--model", short, "--r", 1)
    assert "context is 40" in refusal(sft.main, sft.parse_flags(["--model", short, "--out", str(tmp_path / "m")]))
    assert not (tmp_path / "run").exists()
    tight = random_model(tmp_path / "tight", "gpt2", max_position_embeddings=50)
    run = train("sdrh_prompt", tmp_path / "run", "--model", tight, "--r", 1)
    assert max(line["length"] for line in lines(run / "log.jsonl")) == 6


@pytest.mark.parametrize(
    "precision, kind", [("auto", torch.float32), ("fp32", torch.float32), ("bf16", torch.bfloat16)]
)
def test_precision_sets_the_compute_and_never_the_weights(precision, kind):
    for script in (grpo, sft):
        model, seen = script.load_model(START, precision)[0], []
        model.lm_head.register_forward_hook(lambda _, __, logits, seen=seen: seen.append(logits.dtype))
        if script is grpo:
            grpo.TorchSampler(model, flags_for("grpo"))([(5, 6)], 2, [0], 2)
            grpo.answer_logits(model, [((5, 6), (7,))]).sum().backward()
        else:
            sft.forward(model, [(None, [5, 6], [7])])[0].sum().backward()
        assert set(seen) == {kind} and {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}


@pytest.mark.parametrize("instructions", [False, True])
def test_auto_is_bf16_for_a_large_model_where_the_cpu_has_it(tmp_path, monkeypatch, instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": instructions}, raising=False)
    monkeypatch.setattr(transformers.PreTrainedModel, "num_parameters", lambda *_, **__: 10**7)
    assert grpo.load_model(START)[0].bf16 == sft.load_model(START)[0].bf16 == instructions
    run = train("grpo", tmp_path, "--steps", 0, "--max-new-tokens", 2, "--r", 1)
    config = json.loads((run / "config.json").read_text())
    assert config.pop("precision") == ("bf16" if instructions else "fp32")
    (run / "config.json").write_text(json.dumps(config))  # as it was saved before there was a choice
    assert not grpo.load_policy(grpo.parse_flags(["--resume", str(run)])).model.bf16
