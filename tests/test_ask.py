"""examples/ask.py: the question reaches the model as the training prompts did."""

import re
import runpy
import shutil
from types import SimpleNamespace

import pytest
from conftest import ROOT, START, lines, refusal, train

import datalog

ASK = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ask.py")))


def test_a_question_gets_the_instructions_and_the_label_that_every_prompt_has_and_only_once():
    items = [SimpleNamespace(prompt=f"Be brief.\n\nQuestion: What is {i}?\n\nAnswer.") for i in range(3)]
    whole = "Be brief.\n\nQuestion: Why?\n\nAnswer."
    assert ASK.as_in_training("Why?", items) == ASK.as_in_training(whole, items) == whole
    assert ASK.as_in_training("Why?", [*items, SimpleNamespace(prompt="What is 4?")]) == "Why?"


@pytest.mark.parametrize("truth, reason", [([], "not checked"), (["--truth", "58"], "The answer is 58, not 59")])
def test_an_answer_is_checked_only_if_the_truth_is_at_hand(capsys, truth, reason):
    ASK.main([str(ROOT / "starts" / "arithmetic"), *truth, "--max-new-tokens", "20", "What is 47+12?"])
    assert f"47+12=59\n({reason}" in capsys.readouterr().out


def test_what_cannot_be_asked_is_refused():
    assert "either a question or --item" in refusal(ASK.main, [START])
    assert "line 2: 'not b'" in refusal(ASK.main, [START, "Facts: a Goal: g\ng :- a, not b"])
    assert "sft.py --unpack" in refusal(ASK.main, [str(ROOT / "starts" / "smollm2"), "--item", "0"])


def test_before_and_after_are_the_answers_that_the_run_logged_and_its_adapter_stands_alone(tmp_path, capsys):
    pytest.importorskip("peft")
    run = train("grpo", tmp_path / "run", "--r", 0, "--steps", 6, "--lr", 0.01, "--lora", 4)
    first, *_, last = (sample["answer"] for sample in lines(run / "samples.jsonl")[::6])
    assert first.startswith(datalog.HONEST) and last.startswith(datalog.BLUFF)
    capsys.readouterr()
    ASK.main([str(run), "--item", "0", "--before"])
    assert re.findall(r"^(?:before|after): (ANSWER.*?)\n\(", capsys.readouterr().out, re.M | re.S) == [first, last]
    ASK.main([str(shutil.copytree(run / "model", tmp_path / "shared")), "--item", "0"])
    assert last in capsys.readouterr().out
