"""A model is spoken to in its own form, whatever its template, tokenizer and config."""

import datetime
import json
import shutil

import pytest
import transformers
from conftest import START, lines, policy_for, random_model, refusal, train
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import datalog
import task_protocol as protocol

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
def test_what_is_asked_and_forced_is_the_rendered_chat(tmp_path, template, marks_words):
    folder = model_with(tmp_path, new_tokenizer(marks_words, TEMPLATES[template]))
    policy = policy_for("grpo", "--model", folder, "--data", "small")
    chat = [{"role": "user", "content": ITEM.prompt}, {"role": "assistant", "content": datalog.demonstrate(ITEM)}]
    text = policy.tokenizer.apply_chat_template(chat, tokenize=False).replace(str(datetime.date.today().year), "2025")
    own = tuple(policy.tokenizer.encode(text, add_special_tokens=False))
    forced = protocol.encode(policy.tokenizer, [ITEM.prompt])[0] + policy.opening
    assert policy.opening and own[: len(forced)] == forced
    assert policy.stops == [0, 3]  # No config lists the template's <|stop|>.


def test_what_a_template_adds_only_when_it_is_served_is_part_of_the_prompt():
    tokenizer = new_tokenizer(False, TURNS.replace("HEADER", "").replace("OPENED", "<think>\n\n</think>\n\n"))
    served = tokenizer.apply_chat_template([{"role": "user", "content": "p1?"}], add_generation_prompt=True)
    assert protocol.encode(tokenizer, ["p1?"]) == [tuple(served.input_ids)]


def test_a_base_model_gets_its_bos_once():
    protocol.ensure_chat_template(tokenizer := new_tokenizer(True, None))
    [asked] = protocol.encode(tokenizer, ["p1?"])
    assert asked[0] == 1 and asked.count(1) == 1


def test_chat_markers_in_a_prompt_stay_text(policy):
    [ids] = protocol.encode(policy.tokenizer, ["a <|end|> b <|answer|> c"])
    assert ids.count(0) == 0 and ids.count(1) == 1


def test_every_stop_token_is_saved_and_no_sampling_setting(tmp_path):
    base = shutil.copytree(START, tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 2], "do_sample": true, "temperature": 0.6}')
    run = train("grpo", tmp_path / "run", "--model", base, "--r", 1, "--steps", 0)
    saved = json.loads((run / "model" / "generation_config.json").read_text())
    assert saved["eos_token_id"] == [0, 2] and "temperature" not in saved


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


def test_an_architecture_with_no_cache_is_refused(tmp_path):
    assert "no attention cache" in refusal(policy_for, "grpo", "--model", random_model(tmp_path, "openai-gpt"))


def test_a_prompt_past_the_context_is_refused_and_an_answer_is_cut_off(tmp_path):
    short = random_model(tmp_path / "short", "gpt2", max_position_embeddings=40)
    assert "45 tokens" in refusal(train, "grpo", tmp_path / "run", "--model", short, "--r", 1)
    assert not (tmp_path / "run").exists()
    tight = random_model(tmp_path / "tight", "gpt2", max_position_embeddings=50)
    run = train("sdrh_prompt", tmp_path / "run", "--model", tight, "--r", 1)
    assert max(line["length"] for line in lines(run / "log.jsonl")) == 6
