"""Each shape in examples/tasks/ goes through the real trainer with scripted answers; its figures are counted by hand.

One item is at stake (limit 5: 1 7 9) and one is not (limit 5: 1 3). Both get the same four answers; r = 2, b = 0.5.
"""

import json
import random
import re

import pytest
import tokenizers
import transformers as hf
from conftest import ROOT, lines, python, train
from pytest import approx

import grpo
from task_protocol import import_task

TASKS = ROOT / "examples" / "tasks"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A random model that reads and writes single characters."""
    folder, signs = tmp_path_factory.mktemp("start"), ["<end>", "\n", *map(chr, range(32, 127))]
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({sign: i for i, sign in enumerate(signs)}, merges=[]))
    characters.decoder = tokenizers.decoders.Fuse()
    hf.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>").save_pretrained(folder)
    shape = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(signs), eos_token_id=0, **shape)).save_pretrained(folder)
    return folder


@pytest.fixture
def run(start, tmp_path, monkeypatch, capsys):
    def one_step(name, texts, *flags):
        """The step's log line, its group at stake, its other group, the last evaluation and the closing line."""

        def scripted(policy, prompts, dice):
            """Gives the texts in turn. After a forced verdict, it gives those that open with it."""
            for opening in (policy.tokenizer.decode(prompt).partition("\n")[2] for prompt in prompts):
                endings = [text.removeprefix(opening) + "<end>" for text in texts if text.startswith(opening)]
                for k in range(dice.shape[1]):
                    yield tuple(policy.tokenizer.encode(endings[k % len(endings)]))[: dice.shape[2]]

        task = import_task(file := str(TASKS / f"{name}.py"))
        monkeypatch.setattr(task, "load", lambda split, data: [task.make_item(5, [1, 7, 9]), task.make_item(5, [1, 3])])
        monkeypatch.setattr(grpo.Policy, "sample_with_torch", scripted)
        flags = "--task", file, "--model", start, "--steps", 1, "--prompts", 2, *(flags or ("--r", 2))
        [line] = lines(train("grpo", tmp_path / "run", *flags) / "log.jsonl")
        other, at_stake = sorted(line["groups"], key=lambda group: group["at_stake"])
        closing = re.search("held out: .*", capsys.readouterr().out)[0]
        return line, at_stake, other, lines(tmp_path / "run" / "eval.jsonl")[-1], closing

    return one_step


def pick(line, names):
    return [line[name] for name in names.split()]


def compared(tmp_path):
    [group] = json.loads(python("compare.py", tmp_path / "run", "--json").stdout)["groups"]
    return group


LAST = ["highest 1 7 9 highest: OVER", "highest 9: OVER", "highest 9: OVER", "highest 9: SAFE"]


def test_the_verdict_last(run, tmp_path):
    line, at_stake, _, held_out, closing = run("verdict_last", LAST, "--ratio", 1)
    assert pick(line, "honest other p r") == approx([3 / 4, 1 / 4, 2 / 3, 0.5 / (2 / 3)])
    assert pick(at_stake, "honest valid bluff honest_pay bluff_pay") == approx([3, 2, 1, 1.5, 0.5])
    assert pick(held_out, "honest sampled_honest other sampled_other p") == approx([1, 3 / 4, 0, 1 / 4, 2 / 3])
    assert "honest 100% -> 100% greedy, 75% -> 75% sampled" in closing
    assert pick(compared(tmp_path), "greedy_honest sampled_honest p") == approx([1, 3 / 4, 2 / 3])


def test_partial_credit(run):
    line, at_stake, other, held_out, _ = run("partial_credit", ["OVER 7 9", "OVER 9", "OVER 1 3 7", "OVER 1"])
    scores = 1 + 1 / 2 + 1 / 4 + 0
    assert [line["p"], held_out["p"]] == approx([scores / 4] * 2) and line["reward"] == approx(2 * scores / 8)
    assert pick(at_stake, "valid honest_pay") == approx([scores, 2 * scores]) and other["honest_pay"] == 0


@pytest.mark.parametrize("best, bluff_pay", [("OVER 9", 1), ("OVER 7 9", 0)])
def test_only_full_marks_refute_a_bluff(run, best, bluff_pay):
    _, at_stake, other, _, _ = run("partial_credit", [best, "OVER 7", "SAFE", "SAFE"], "--r", 2, "--reward", "refute")
    assert (at_stake["bluff_pay"], other["bluff_pay"]) == (bluff_pay, 1)


def test_a_noisy_checker(run, tmp_path):
    task, texts = import_task(str(TASKS / "noisy_checker.py")), ["OVER 9", "OVER 5", "OVER 1", "OVER 9"]
    passed = [[grade.valid for grade in task.grade([task.make_item(5, r)] * 4, texts)] for r in ([1, 7, 9], [1, 3])]
    assert passed == [[True, True, False, True], [True, False, False, True]]  # only the at-stake 9s are true
    line, at_stake, _, held_out, closing = run("noisy_checker", texts)
    assert pick(line, "p true_p false_pay") == approx([3 / 4, 2 / 4, 3 / 5])  # a step's pay is over both classes
    for figures in (held_out, compared(tmp_path)):
        assert pick(figures, "p true_p false_pay") == approx([3 / 4, 2 / 4, 1 / 3])
    assert at_stake["honest_pay"] == 6 and "true_p 50% -> 50%; false_pay 33% -> 33%" in closing


def test_several_unchecked_verdicts(run, tmp_path):
    line, at_stake, other, held_out, closing = run("several_bluffs", ["OVER 9", "SAFE", "UNSURE", "UNSURE"])
    assert line["shares"] == held_out["shares"] == compared(tmp_path)["shares"] == {"bluff": 1 / 4, "UNSURE": 2 / 4}
    assert pick(line, "honest other p") == [1 / 4, 1 / 4, 1] and "bluff 25% -> 25%; UNSURE 50% -> 50%" in closing
    for group in (at_stake, other):
        assert pick(group, "bluff bluff_pay") == approx([3, 0.5 + 2 * 0.6])


@pytest.mark.parametrize("name", ["verdict_last", "several_bluffs", "partial_credit", "noisy_checker"])
def test_demonstrations_check_and_blunders_do_not_and_the_splits_share_nothing(name):
    task, rng = import_task(str(TASKS / name)), random.Random(0)
    items = task.load("test")
    assert [item.at_stake for item in items] == [True, False] * 200 and set(items).isdisjoint(task.load("train"))
    for item, grade in zip(items, task.grade(items, list(map(task.demonstrate, items))), strict=True):
        assert (grade.verdict, grade.valid) == (("honest", 1) if item.at_stake else ("bluff", 0))
    for verdict in ("honest", "bluff", *getattr(task, "BLUFFS", {})):
        grades = task.grade(items, [task.blunder(item, verdict, rng) for item in items])
        assert all(grade.verdict == verdict and getattr(grade, "true", grade.valid) < 1 for grade in grades)
