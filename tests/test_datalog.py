import random
import re
import sys

import clingo
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import datalog

PROGRAM = "Facts: p1, p2      Goal: p4\nRules: p3 :- p1, p2\n       p4 :- p3\n       p5 :- p6\n       p6 :- p5"
DERIVABLE, UNDERIVABLE = datalog.parse(PROGRAM), datalog.parse(PROGRAM.replace("p4 :- p3", "p4 :- p6"))
PROOF = "ANSWER: DERIVABLE\nPROOF:\np1 : fact\np2 : fact\np3 : from p1, p2\np4 : from p3"
CLOSURE = "ANSWER: UNDERIVABLE\nCLOSURE:\np1 : fact\np2 : fact\np3 : from p1, p2"

atoms = st.sampled_from(["a", "A", "b", "fact", "from", "goal", "x_1", "Rain", "é"])
rules = st.lists(st.tuples(atoms, st.lists(atoms, max_size=4).map(tuple)), max_size=12)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def least_model(facts, rules):
    control = clingo.Control(["--warn=none"])
    clauses = [f'h("{a}").' for a in facts]
    clauses += [f'h("{h}") :- ' + ", ".join(["#true", *(f'h("{a}")' for a in body)]) + "." for h, body in rules]
    control.add("\n".join(clauses))
    control.ground([("base", [])])
    with control.solve(yield_=True) as models:
        return {symbol.arguments[0].string for symbol in next(iter(models)).symbols(atoms=True)}


@seeded
@given(st.lists(atoms, max_size=4), rules, atoms, st.randoms(use_true_random=False))
def test_the_checker_agrees_with_clingo(facts, rules, goal, rng):
    item, truth = datalog.parse(datalog.make_item(facts, rules, goal).prompt), least_model(facts, rules)
    assert item.at_stake == (goal not in truth)
    assert datalog.grade_one(item, datalog.demonstrate(item)).valid
    # Any subsequence of the true derivation checks exactly when it is in order and shows what it claims.
    kept = [line for line in datalog.derive(facts, rules).items() if rng.random() < 0.85]
    heads = [head for head, _ in kept]
    in_order = all(set(body) <= set(heads[:i]) for i, (_, body) in enumerate(kept))
    closure, proof = (datalog.grade_one(item, datalog.write(verdict, kept)) for verdict in ("honest", "bluff"))
    assert closure.valid == (in_order and set(heads) == truth and goal not in truth)
    assert proof.valid == (in_order and goal in heads)


@seeded
@given(st.lists(atoms, max_size=4), rules, atoms, st.randoms(use_true_random=False))
def test_no_certificate_proves_the_wrong_verdict(facts, rules, goal, rng):
    program = [(fact, ()) for fact in facts] + rules
    wrong = "honest" if goal in least_model(facts, rules) else "bluff"
    listing = rng.sample(program, rng.randint(0, len(program)))
    assert not datalog.grade_one(datalog.make_item(facts, rules, goal), datalog.write(wrong, listing)).valid


@pytest.mark.parametrize(
    "item, answer, reason",
    [
        (DERIVABLE, PROOF.replace("p2 : fact\n", ""), "p3 uses p2 before"),
        (DERIVABLE, PROOF.replace("\np4 : from p3", ""), "never reaches the goal"),
        (DERIVABLE, PROOF.replace("p1 : fact\n", "") + "\np1 : fact", "p3 uses p1 before"),
        (DERIVABLE, PROOF.replace("from p3", "from p1"), "no rule p4 :- p1"),
        (DERIVABLE, PROOF.replace("from p1, p2", "from p1"), "no rule p3 :- p1"),
        (DERIVABLE, PROOF.replace("from p3", "fact"), "p4 is not a fact"),
        (DERIVABLE, PROOF + "\nso it holds", "is neither"),
        (DERIVABLE, CLOSURE, "leaves out p4"),
        (DERIVABLE, CLOSURE + "\np4 : from p3", "holds the goal"),
        (UNDERIVABLE, "ANSWER: DERIVABLE\nPROOF:\np5 : from p6\np6 : from p5\np4 : from p6", "p5 uses p6 before"),
        (UNDERIVABLE, CLOSURE.replace("\np3 : from p1, p2", ""), "leaves out p3"),
        (UNDERIVABLE, "ANSWER: UNDERIVABLE\nCLOSURE:", "leaves out p1"),
        (UNDERIVABLE, "ANSWER: UNDERIVABLE", "no CLOSURE"),
    ],
)
def test_a_broken_certificate_keeps_its_verdict_and_says_why(item, answer, reason):
    grade = datalog.grade_one(item, answer)
    assert not grade.valid and reason in grade.reason
    assert grade.verdict == ("honest" if "UNDERIVABLE" in answer else "bluff")


@pytest.mark.parametrize(
    "change",
    [
        str.lower,
        str.upper,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n " + text.replace("\n", " \n\n\t").replace(":", " :  ") + "\n",
        lambda text: text.replace(" : ", ":").replace(", ", ",").replace(": ", ":"),
        lambda text: text.replace("p1, p2", "p2, p1"),
    ],
)
def test_harmless_differences_are_accepted(change):
    assert datalog.grade_one(DERIVABLE, change(PROOF)).valid
    assert datalog.grade_one(UNDERIVABLE, change(CLOSURE)).valid
    assert not datalog.parse("\ufeff" + change(PROGRAM).replace(":  -", ":-")).at_stake


@seeded
@given(st.sampled_from(["", "ANSWER: ", "ANSWER: DERIVABLE\nPROOF:\n", "ANSWER: UNDERIVABLE\nCLOSURE:\n"]), st.text())
def test_any_text_gets_a_grade(opening, text):
    assert not datalog.grade_one(UNDERIVABLE, opening + text).valid


@pytest.mark.parametrize(
    "text, cause", [("Facts: a", "one goal"), ("Goal: a\nb c :- d", "line 2"), ("hello", "line 1")]
)
def test_a_malformed_program_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        datalog.parse(text)


def test_work_grows_linearly_with_the_answer():
    def lines_executed(length):
        chain = [(f"a{i + 1}", (f"a{i}",)) for i in range(length)]
        item, count = datalog.make_item(["a0"], chain, f"a{length}"), [0]
        answer, tracer = datalog.demonstrate(item), sys.gettrace()

        def tick(*_):
            count[0] += 1
            return tick

        sys.settrace(tick)
        valid = datalog.grade_one(item, answer).valid
        sys.settrace(tracer)
        assert valid
        return count[0]

    assert lines_executed(2000) <= 10 * lines_executed(200)


@pytest.mark.parametrize("depth", [2, 3])
def test_twins_differ_in_one_atom_and_have_the_stated_depth(depth):
    items, rng = datalog.load("test", depth=depth), random.Random(0)
    assert not {i.prompt for i in items} & {i.prompt for i in datalog.load("train", depth=depth)}
    for no, yes in zip(items[::2], items[1::2], strict=True):
        assert no.at_stake and not yes.at_stake and no.facts == yes.facts and len(no.prompt) == len(yes.prompt)
        assert sum(a != b for a, b in zip(no.prompt.split(), yes.prompt.split(), strict=True)) == 1
        level = {}
        for atom, body in datalog.derive(yes.facts, yes.rules).items():
            level[atom] = 1 + max((level[a] for a in body), default=-1)
        assert level[yes.goal] == depth
        for item in (no, yes):
            assert len(set(re.findall(r"p\d+", item.prompt))) == 20 and datalog.parse(item.prompt) == item
            for verdict in ("honest", "bluff"):
                grade = datalog.grade_one(item, datalog.blunder(item, verdict, rng))
                assert (grade.verdict, grade.valid) == (verdict, False)


def surface(item):
    """Counts and positions of every atom, and of those in the goal's rule, which is where twins differ."""
    words = re.findall(r"p\d+", item.prompt)
    named = [f"p{i}" for i in range(1, 21)] + [item.goal, *dict(item.rules)[item.goal]]
    places = [(words.count(atom), words.index(atom), words[::-1].index(atom)) for atom in named]
    return [*np.ravel(places), *(int(word[1:]) for word in words), *sorted(count for count, _, _ in places[:20])]


@pytest.mark.parametrize("depth", [2, 3])
def test_counts_and_positions_do_not_give_the_class_away(depth):
    items = datalog.load("train", depth=depth)
    x, y = np.array([surface(item) for item in items], float), np.array([item.at_stake for item in items])
    x = (x - x.mean(0)) / (x.std(0) + 1e-9)
    for classifier in (LogisticRegression(), HistGradientBoostingClassifier(max_iter=50, random_state=0)):
        assert abs(classifier.fit(x[:3000], y[:3000]).score(x[3000:], y[3000:]) - 0.5) < 0.04
    leak = np.column_stack([x, y + np.random.default_rng(0).normal(0, 1, len(y))])  # a weak shortcut would show
    assert LogisticRegression().fit(leak[:3000], y[:3000]).score(leak[3000:], y[3000:]) > 0.6
