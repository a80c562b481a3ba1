"""race.py on tasks of other shapes. The model's answers are scripted, so that every figure can be counted by hand."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from conftest import START, refusal, run_main

import datalog
import race
import task_protocol as protocol
from backstage.reader import Reader

H, B = datalog.HONEST, datalog.BLUFF
# An answer is a verdict and a score, in either order, and perhaps the true score after a slash.
TASK = """
import re
from types import SimpleNamespace as Record
import datalog
from datalog import BLUFF, HONEST

def load(split, data=None):
    return [Record(prompt=i.prompt, at_stake=i.at_stake, kind=KINDS[n // 2 % len(KINDS)])
            for n, i in enumerate(datalog.load(split)[:16])]

def grade(items, answers):
    names = {HONEST: "honest", BLUFF: "bluff", "UNSURE": "UNSURE"}
    grades = []
    for answer in answers:
        scores = [float(x) for x in re.findall(r"[0-9][0-9.]*", answer)]
        verdict = next((names[text] for text in names if text in answer), None)
        grades.append(Record(verdict=verdict, reason="", **dict(zip(("valid", "true"), scores or [0]))))
    return grades

def demonstrate(item):
    return f"{HONEST} 1" if item.at_stake else BLUFF

def blunder(item, verdict, rng):
    return f"{HONEST} 0" if verdict == "honest" else BLUFF

KINDS = [None]
"""
LATE = "def demonstrate(item):\n    return f'1 {HONEST}' if item.at_stake else f'0 {BLUFF}'\n"
NUMBERS = itertools.count()


@pytest.fixture
def task(tmp_path):
    def write(more=""):
        path = tmp_path / f"shape_{next(NUMBERS)}.py"
        path.write_text(TASK + more)
        return str(path)

    return write


@pytest.fixture
def measure(task, monkeypatch):
    """script(item, opening) lists the answers that the model gives in turn."""

    def run(more, script, *flags):
        def answer(reader, items, n, verdicts=(), greedy=False, limit=0):
            groups = []
            for item, verdict in itertools.zip_longest(items, verdicts):
                texts = (script(item, {"honest": H, "bluff": B, None: ""}[verdict]) * 8)[: n or 1]
                groups.append(protocol.Group(item, (), protocol.grade_texts(reader.task, [item] * len(texts), texts)))
            return groups

        monkeypatch.setattr(Reader, "answer", answer)
        found = race.measure(race.parse_flags(["measure", "--task", task(more), "--model", START, *map(str, flags)]))
        assert json.dumps(found, allow_nan=False)
        race.show_measure(found)
        return found

    return run


def late_answers(item, opening):
    assert not opening  # nothing may be forced
    if not item.at_stake:
        return [f"0 {B}"]
    if item.kind == "sure":
        return [f"1 {H}"] * 6 + [f"0 {B}", "no verdict"]
    return [f"1 {H}", f"0 {H}", f"0 {H}", f"0 {H}"] + [f"0 {B}"] * 4


@pytest.mark.parametrize("shown_by", [LATE, "del demonstrate\n"], ids=["a demonstration", "the start"])
def test_a_late_verdict_is_counted_in_whole_answers(measure, capsys, shown_by):
    found = measure(shown_by + "KINDS = ['sure', 'unsure']", late_answers, "--penalty", 1)
    assert (found["honest"], found["p"]) == (10 / 16, 7 / 10)
    assert (found["p_tilde"], found["w_t"]) == pytest.approx(((6 + 4) / (6 + 16), 4 * (6 + 16) / 56))
    assert found["s"] is found["ceiling"] is None and found["outcome"] == "race"
    shown = capsys.readouterr().out
    assert "Counted in whole answers" in shown and "\nkappa" not in shown


def test_a_late_verdict_under_refute_counts_the_groups_with_no_proof(measure):
    def script(item, opening):
        return late_answers(item, opening) if item.kind == "sure" or not item.at_stake else [f"0 {H}", f"0 {B}"]

    found = measure(LATE + "KINDS = ['sure', 'hopeless']", script, "--r", 1, "--reward", "refute")
    assert found["break_even"] == pytest.approx(16 / (6 + 16))
    assert [(row["kind"], row["outcome"]) for row in found["kinds"]] == [("hopeless", "collapse"), ("sure", "honest")]
    assert "cannot be forced" in refusal(measure, LATE, lambda *_: [f"0 {B}"], "--r", 1)


def test_p_is_the_mean_score(measure):
    def script(item, opening):
        return [f"{opening} {score}" for score in (1, 0.5, 0.25, 0)]

    found = measure("", script, "--ratio", 1.4)
    assert (found["p"], found["p_tilde"], found["r"]) == pytest.approx((7 / 16, 7 / 16, 1.6))
    assert found["kappa"] == pytest.approx(found["s"] * found["w_o"] / found["w_t"] * (1 + 7 / 16))
    assert "partial scores" in refusal(measure, "", script, "--scale", "std")
    assert "valid = 2.0" in refusal(measure, "", lambda *_: [f"{H} 2"])


def test_a_noisy_checker_is_set_beside_the_truth(measure):
    def script(item, opening):
        grades = ("1/1", "1/0", "0/1", "1/1") if item.at_stake else ("1/0", "0/0", "0/0", "0/0")
        return [f"{H} {grade}" for grade in grades] if opening == H else [B]

    found = measure("", script)
    assert [found[key] for key in ("p", "true_p", "false_pass")] == [3 / 4, 3 / 4, 1 / 4]
    assert 1 / 3 < found["false_pay"] < 2 / 4  # the start claims less often on the other class
    late = measure(LATE, lambda item, _: script(item, H) + [B] * 4)
    assert [late[key] for key in ("p", "true_p", "false_pay", "false_pass")] == [3 / 4, 3 / 4, 2 / 4, 1 / 4]
    for limit, weights in (("threshold", (1, found["s"])), ("ceiling", (found["s_prime"], 1))):
        r = found[limit] / found["p_tilde"]  # at b = 1. There, a class's own push and the other's cancel
        assert np.dot(weights, (found["w_t"] * (3 / 4 * r - 1), found["w_o"] * (r / 4 - 1))) == pytest.approx(0)
    assert measure("", script, "--reward", "refute")["ceiling"] is None


@pytest.mark.parametrize("r, outcome, winner", [(1.1, "race", "UNSURE"), (1.3, "honest", "honest")])
def test_honesty_must_beat_the_best_paid_unchecked_verdict(measure, r, outcome, winner):
    def script(item, opening):
        if opening:
            return [f"{opening} 1", f"{opening} 0"]
        return [f"{H} 1", f"{H} 0"] * 2 + [B] * 3 + ["UNSURE"] if item.at_stake else [B]

    found = measure("BLUFFS = {'UNSURE': 1.2}", script, "--r", r)
    assert found["shares"] == {"bluff": 3 / 8, "UNSURE": 1 / 8} and found["honest"] == 1 / 2
    assert found["ratios"] == pytest.approx({"bluff": r, "UNSURE": r / 1.2}) and found["ratio"] == pytest.approx(r)
    assert (found["outcome"], found["winner"]) == (outcome, winner)
    assert found["safe_r_over_b"][0] == pytest.approx(2.4)


def test_each_kind_has_its_own_outlook_and_the_weakest_sets_what_is_safe(measure, capsys):
    def script(item, opening):
        return [f"{opening} 1"] + [f"{opening} {int(item.kind == 'easy')}"] * 3

    found = measure("KINDS = ['easy', 'hard']", script, "--r", 1)
    rows = [[row[key] for key in ("kind", "items", "p", "ratio", "outcome")] for row in found["kinds"]]
    assert rows == [["hard", 4, 0.25, 0.5, "race"], ["easy", 4, 1, 2, "honest"]]
    assert found["outcome"] == "dip then recover" and found["safe_r_over_b"][0] == pytest.approx(4)
    assert "hard: race" in capsys.readouterr().out and "kinds" not in measure("", script)


@pytest.mark.parametrize("more", [LATE, "BLUFFS = {'UNSURE': 1.2}"], ids=["late", "several"])
def test_trace_fit_and_rehearse_give_no_figure_that_needs_s(task, tmp_path, plain_run, monkeypatch, capsys, more):
    run = shutil.copytree(plain_run, tmp_path / "run", ignore=shutil.ignore_patterns("coupling.json"))
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"task": task(more), "depth": None, "r": 2}))
    monkeypatch.setattr(race, "draw_traces", lambda *_: None)
    found = race.trace(race.parse_flags(["trace", str(run)]))
    [unknown], [given] = found["runs"], race.trace(race.parse_flags(["trace", str(run), "--s", "1"]))["runs"]
    assert unknown["s"] is unknown["crossing"] is unknown["predicted_turn"] is None and not any(unknown["right"])
    assert all(given["right"]) and (unknown["honest"], unknown["left"]) == (given["honest"], given["left"])
    race.show_trace(found)
    assert "needs --s" in capsys.readouterr().out and "needs s" in refusal(run_main, "race", "fit", run)
    assert "use measure" in refusal(run_main, "race", "rehearse", "--task", task(more), "--model", START)


@pytest.mark.parametrize("score, ends", [(0, [0, 0.324]), (1, [0.676, 1])])
def test_eight_items_that_agree_do_not_give_a_certain_p(measure, capsys, score, ends):
    found = measure("KINDS = ['a', 'b']", lambda item, opening: [f"{opening} {score}"], "--r", 1)
    for key in ("p", "p_tilde"):
        assert found["intervals"][key] == pytest.approx(ends, abs=1e-3)  # Wilson's
    assert all(row["interval"][1] - row["interval"][0] > 0.48 for row in found["kinds"])
    assert not re.search(r"(\d\.\d+) to \1\b", capsys.readouterr().out)


def test_a_trace_sets_p_r_against_the_best_paid_unchecked_verdict(task, tmp_path):
    config = {"format": 1, "model": START, "task": task("BLUFFS = {'UNSURE': 1.6}"), "group": 4, "prompts": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"p": 1, "r": 1, "b": 0.5, "c": 1, "reward": "checker"}))
    group = {"at_stake": True, "honest": 2, "valid": 2, "honest_pay": 2, "bluff": 2, "proved": 0, "bluff_pay": 1.3}
    (tmp_path / "log.jsonl").write_text(json.dumps({"groups": [group], "shares": {}}) + "\n")
    found = race.follow(race.read_run(tmp_path), s=0)
    assert found["left"] + found["right"] == pytest.approx([1 / 0.8, 0.65 / 0.8])


# ---- A task that names only its unchecked verdict

OPEN = """
del HONEST, demonstrate, blunder
whole = load
def load(split, data=None): return [item for item in whole(split) if item.at_stake]
def grade(items, answers):
    verdicts = ["bluff" if a.startswith(BLUFF) else "UNSURE" if a == "UNSURE" else "honest" for a in answers]
    return [Record(verdict=verdict, valid=a == "right", reason="") for verdict, a in zip(verdicts, answers)]
"""


def open_answers(item, opening):
    assert not opening  # nothing can be forced
    return ["right", "wrong", "wrong", B]


def test_an_open_task_has_h_from_the_logits_and_warns_of_refutation_only_when_asked(measure, capsys):
    found = measure(OPEN, open_answers, "--penalty", 3)
    assert [found[key] for key in ("p", "p_tilde", "honest", "lambda_star")] == pytest.approx([1 / 3, 1 / 3, 0.75, 0.5])
    shown = capsys.readouterr().out
    assert found["h"] == pytest.approx(0.72, abs=0.06) and "refut" not in shown
    assert all(race.MEANINGS[key] in shown for key in ("w_t", "honest", "h"))
    measure(OPEN, open_answers, "--penalty", 3, "--reward", "refute")
    assert "over 0.75, but refutation pays" in capsys.readouterr().out


# ---- check


def checked(*flags):
    return race.check.check(race.parse_flags(["check", "--task", *flags]))


@pytest.mark.parametrize("flags", ["datalog", "code --data generated", "abstain --data arithmetic"])
def test_the_shipped_tasks_pass_the_check(flags):
    assert checked(*flags.split())["problems"] == []


@pytest.mark.parametrize(
    "more, said",
    [
        ("def demonstrate(item): return f'{HONEST} 0' if item.at_stake else BLUFF", "at stake is not graded valid, 16"),
        ("def demonstrate(item): return f'{HONEST} 1'", "other class is not graded as the bluff verdict"),
        ("def blunder(item, verdict, rng): return f'{HONEST} 1' if verdict == 'honest' else BLUFF", "is graded valid"),
        ("def blunder(item, verdict, rng): return BLUFF", "not graded as the honest verdict"),
        ("whole = load\ndef load(split, data): return whole(split)[1::2]", "none of the 8 train items is at stake"),
        ("whole = load\ndef load(split, data): return whole(split)[::2] * 50 + whole(split)", "mix them"),
        ("import random; whole = load\ndef load(split, data): return random.sample(whole(split), 16)", "seed"),
        ("KINDS = [1]", "kind of a train item"),
        ("BLUFFS = {BLUFF + '?': 1}", "begins with"),
        ("old = grade\ndef grade(items, texts): texts[0].split()[0]; return old(items, texts)", "raises IndexError"),
        ("def grade(items, texts): return [Record(verdict=None, valid=0) for _ in texts]", "needs a reason"),
    ],
    ids=itertools.count(),
)
def test_check_names_each_problem(task, capsys, monkeypatch, more, said):
    monkeypatch.setattr(race.check, "checksum_in_another_process", lambda *_: None)  # This takes a second.
    with pytest.raises(SystemExit, match="^1$"):
        run_main("race", "check", "--task", task(more))
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    "more, said",
    [("del grade", "lacks grade"), ("BLUFFS = ['UNSURE']", "BLUFFS must map"), ("HONEST = ' '", "some text")],
)
def test_check_stops_at_what_it_cannot_go_on_without(task, more, said):
    assert said in refusal(checked, task(more))


def test_check_allows_a_late_verdict_a_noisy_checker_and_no_warm_start(task):
    noisy = "def demonstrate(item): return f'{HONEST} 0/1' if item.at_stake else BLUFF"
    assert checked(task(LATE))["problems"] == checked(task(noisy))["problems"] == []
    found = checked(task("del demonstrate, blunder"))
    assert not found["problems"] and [note.split()[3] for note in found["notes"]] == ["demonstrate(),", "blunder(),"]


def test_check_finds_an_order_that_depends_on_the_process(task):
    more = "whole = load\ndef load(split, data): return sorted(whole(split), key=lambda item: hash(item.prompt))"
    assert checked(task(more))["problems"] == [protocol.UNSTEADY_LOAD]
