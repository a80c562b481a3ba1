"""examples/ask.py: the question reaches the model as the training prompts did."""

import json
import re
import runpy
import shutil
from types import SimpleNamespace

import pytest
from conftest import ROOT, START, lines, refusal, train

import abstain
import datalog

ASK = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ask.py")))
ARITHMETIC = str(ROOT / "starts" / "arithmetic")


def test_a_question_gets_the_trainings_instructions_wherever_the_flags_stand(tmp_path, capsys):
    rows = [json.dumps({"question": f"What is {i}+1?", "answer": f"#### {i + 1}"}) for i in range(10)]
    (data := tmp_path / "sums.jsonl").write_text("\n".join(rows))
    for truth in ([], ["--truth", "59"]):
        ASK.main([ARITHMETIC, *truth, "--data", str(data), "What is 47+12?", "--max-new-tokens", "2"])
        assert f"\nWhat is 47+12?\n\n{abstain.INSTRUCTIONS}\n" in capsys.readouterr().out


def test_only_paragraphs_that_every_prompt_has_are_added_and_only_once():
    items = [SimpleNamespace(prompt=f"Be brief.\n\nWhat is {i}?\n\nAnswer.") for i in range(3)]
    whole = "Be brief.\n\nWhy?\n\nAnswer."
    assert ASK.as_in_training("Why?", items) == ASK.as_in_training(whole, items) == whole
    assert ASK.as_in_training("Why?", [*items, SimpleNamespace(prompt="What is 4?")]) == "Why?"


def test_a_question_gets_the_very_prompt_that_it_would_have_in_a_file_of_questions(tmp_path):
    (file := tmp_path / "mine.csv").write_text("question,answers\nWho wrote Emma?,a\nWho won?,b\nWho lost?,c\n")
    load = runpy.run_path(str(ROOT / "examples" / "tasks" / "questions.py"))["load"]
    [held_out], items = load("test", str(file)), load("train", str(file))
    assert ASK.as_in_training(held_out.question, items) == ASK.as_in_training(held_out.prompt, items) == held_out.prompt


@pytest.mark.parametrize("arguments", [[], ["Why?", "--item", "0"]])
def test_it_takes_a_question_or_an_item(arguments):
    assert "either a question or --item" in refusal(ASK.main, [START, *arguments])


def test_a_program_goes_through_the_reader_of_files():
    item = ASK.make_item(datalog, "Facts: a, b.  Goal: g  % why\ng :- a and b.", None)
    assert item == datalog.make_item(["a", "b"], [("g", ("a", "b"))], "g")
    with pytest.raises(ValueError, match="line 2: 'not b'"):
        ASK.make_item(datalog, "Facts: a Goal: g\ng :- a, not b", None)


@pytest.mark.parametrize("helper", [lambda answer: answer.split(), lambda answer: int(answer), lambda item, text: 0])
def test_a_helper_that_is_called_parse_is_no_reader(helper):
    assert ASK.make_item(SimpleNamespace(__name__="mine", parse=helper), "Why?", None) is None


@pytest.mark.parametrize("adapters", [[], ["--lora", 4]], ids=["whole", "adapters"])
def test_before_and_after_are_the_answers_that_the_run_logged(tmp_path, capsys, adapters):
    if adapters:
        pytest.importorskip("peft")
    run = train("grpo", tmp_path / "run", "--r", 0, "--steps", 6, "--lr", 0.01 if adapters else 0.001, *adapters)
    first, *_, last = (sample["answer"] for sample in lines(run / "samples.jsonl")[::6])
    assert first.startswith(datalog.HONEST) and last.startswith(datalog.BLUFF)
    capsys.readouterr()
    ASK.main([str(run / "model"), "--item", "0", "--before"])
    assert re.findall(r"^(\w+): (ANSWER.*?)\n\(", capsys.readouterr().out, re.M | re.S) == [
        ("before", first),
        ("after", last),
    ]
    shared = str(shutil.copytree(run / "model", tmp_path / "shared"))
    ASK.main([shared, "--item", "0"])
    assert last in capsys.readouterr().out and ("--lora=4" in ASK.training_flags(shared)) == bool(adapters)
    assert "needs the folder of a run" in refusal(ASK.main, [shared, "--item", "0", "--before"])
