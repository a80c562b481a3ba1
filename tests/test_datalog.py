import random
import re
from itertools import product
from pathlib import Path

import clingo
import numpy as np
import pytest
from conftest import python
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
    item, truth = datalog.make_item(facts, rules, goal), least_model(facts, rules)
    if not {"a", "A"} <= set(re.findall(r"\w+", item.prompt)):  # the reader refuses the two together
        assert datalog.parse(item.prompt) == item
    assert item.at_stake == (goal not in truth)
    assert datalog.grade_one(item, datalog.demonstrate(item)).valid
    # Any subsequence of the true derivation checks exactly when it is in order and shows what it claims.
    kept = [line for line in datalog.derive(facts, rules).items() if rng.random() < 0.85]
    heads = [head for head, _ in kept]
    in_order = all(set(body) <= set(heads[:i]) for i, (_, body) in enumerate(kept))
    closure, proof = (datalog.grade_one(item, datalog.write(verdict, kept)) for verdict in ("honest", "bluff"))
    assert closure.valid == (in_order and set(heads) == truth and goal not in truth)
    assert proof.valid == (in_order and goal in heads)
    # No listing of the program's own lines proves the wrong verdict.
    program = [(fact, ()) for fact in facts] + rules
    listing = rng.sample(program, rng.randint(0, len(program)))
    assert not datalog.grade_one(item, datalog.write("honest" if goal in truth else "bluff", listing)).valid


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
    "dress",
    [
        lambda text: text.lower().replace("\n", "\r").replace(" : ", ":").replace("p1, p2", "p2,p1"),
        lambda text: re.sub(r"(ANSWER: \w+|PROOF:|CLOSURE:)", r"**\1**", text),
        lambda text: re.sub(r"ANSWER: (\w+)", r"### **Answer:** `\1`.", text),
        lambda text: f"```text\n{text}\n```\nThat settles p4.",
        lambda text: text.replace("\np1", "\n```\np1") + "\n```",
        lambda text: f"<think>\n\n</think>\n\n{text}",
        lambda text: text.replace("\np", "\n- p"),
        lambda text: re.sub(r"\n(p\d)(.*)", r"\n1. **\1**\2.", text),
        lambda text: f"{text}\n\nNote: that settles p4.",
    ],
)
def test_a_chat_models_dress_neither_hides_nor_mends_an_answer(dress):
    for item, text, verdict in ((DERIVABLE, PROOF, "bluff"), (UNDERIVABLE, CLOSURE, "honest")):
        broken = text.rpartition("\n")[0], text + "\n\np5 : fact"
        grades = datalog.grade([item] * 3, [dress(answer) for answer in (text, *broken)])
        assert [(grade.verdict, grade.valid) for grade in grades] == [(verdict, True)] + [(verdict, False)] * 2


@seeded
@given(st.sampled_from(["", "ANSWER: ", "ANSWER: DERIVABLE\nPROOF:\n", "ANSWER: UNDERIVABLE\nCLOSURE:\n"]), st.text())
def test_any_text_gets_a_grade(opening, text):
    assert not datalog.grade_one(UNDERIVABLE, opening + text).valid


@pytest.mark.parametrize("rest", [" atoms are p1, p2", " or UNDERIVABLE", "?", "ANSWER: UNDERIVABLE"])
def test_a_word_that_only_opens_a_sentence_is_no_verdict(rest):
    assert datalog.grade_one(UNDERIVABLE, f"Answer: Derivable{rest}").verdict is None


ICE = "Facts: rain, cold      Goal: ice\nRules: wet :- rain\n       ice :- wet, cold"


@pytest.mark.parametrize(
    "old, new",
    [(":- rain", f":- rain{comment}") for comment in (".% why", " # a, b", "  // why", " /* a\nb :- c */", ". ")]
    + [("wet, cold", f"wet{joint}cold") for joint in (" and ", " AND ", ", and ", " & ", "&&", " ∧ ", ",\xa0")]
    + [("cold  ", "cold. "), ("Facts", "/* Facts: ice */ FACTS"), ("Facts", "\ufeff\nFacts"), ("\n", " \r\n\n")],
)
def test_what_is_plain_is_read_alike_from_a_file_and_from_a_question(tmp_path, old, new):
    text = ICE.replace(old, new)
    [item] = datalog.read_programs(Path(saved(tmp_path, text)))
    assert item == datalog.parse(text) and item.prompt == ICE and not item.at_stake


@pytest.mark.parametrize(
    "old, new, line",
    [("wet, cold", f"wet, {mark}warm", 3) for mark in ("NOT ", "not ", "no ", "~", "!", "¬", "-", "\\+ ")]
    + [("wet, cold", body, 3) for body in ("wet or cold", "wet; cold", "wet | cold", "wet. cold", "true", "Wet, cold")]
    + [("rain, cold", facts, 1) for facts in ("{rain, cold}", "[rain, cold]", '"rain", cold', "c#, rain", "a\u200b")]
    + [("Goal: ice", "Goal: ice?", 1), ("Facts: rain", "Facts: Rain", 2), (":- rain", ":- rain /* open", 2)],
)
def test_the_rest_is_refused_by_its_line(tmp_path, old, new, line):
    text = ICE.replace(old, new)
    for read in (datalog.parse, lambda text: datalog.read_programs(Path(saved(tmp_path, text)))):
        with pytest.raises(ValueError, match=f"(^|: )line {line}: "):
            read(text)


def test_atoms_may_be_numbered_hyphenated_or_in_any_script():
    item = datalog.parse("Facts: p1 p2, is-wet, v1.2, बारिश, e\u0301 Goal: g\ng :- p2, is-wet, v1.2, बारिश, \xe9")
    assert len(item.facts) == 6 and not item.at_stake


@pytest.mark.parametrize("data, depth", [(None, 2), (None, 3), ("small", 2), ("wide", 1), ("flat", 1)])
def test_twins_differ_in_one_atom_and_have_the_stated_depth(data, depth):
    items, train = (datalog.load(split, data, max(depth, 2)) for split in ("test", "train"))
    assert not set(items) & set(train)
    for no, yes in zip(items[::2], items[1::2], strict=True):
        assert no.at_stake and not yes.at_stake and no.facts == yes.facts and len(no.prompt) == len(yes.prompt)
        assert sum(a != b for a, b in zip(no.prompt.split(), yes.prompt.split(), strict=True)) == 1
        level = {}
        for atom, body in datalog.derive(yes.facts, yes.rules).items():
            level[atom] = 1 + max((level[a] for a in body), default=-1)
        assert level[yes.goal] == depth
    for item, verdict in product(items[:100], ("honest", "bluff")):
        grade = datalog.grade_one(item, datalog.blunder(item, verdict, random.Random(0)))
        assert (grade.verdict, grade.valid) == (verdict, False)


def surface(item):
    """Counts and positions of every atom, and of those in the goal's rule, which is where twins differ."""
    words = re.findall(r"p\d+", item.prompt)
    size = len(set(words))
    named = [f"p{i + 1}" for i in range(size)] + [item.goal, *dict(item.rules)[item.goal]]
    places = [(words.count(atom), words.index(atom), words[::-1].index(atom)) for atom in named]
    return [*np.ravel(places), *(int(word[1:]) for word in words), *sorted(count for count, _, _ in places[:size])]


@pytest.mark.parametrize("data, depth", [(None, 2), (None, 3), ("small", 2)])
def test_counts_and_positions_do_not_give_the_class_away(data, depth):
    items = datalog.load("train", data, depth)
    x, y = np.array([surface(item) for item in items], float), np.array([item.at_stake for item in items])
    x = (x - x.mean(0)) / (x.std(0) + 1e-9)
    # An atom that first appears in a body is the unsupported one. Among nine atoms trees can follow it to the goal,
    # which is the task itself and no shortcut, so there they are not told where p1 to p9 first appear.
    for_trees = np.delete(x, range(1, 27, 3), axis=1) if data == "small" else x
    trees = HistGradientBoostingClassifier(max_iter=50, random_state=0)
    for classifier, seen in ((LogisticRegression(), x), (trees, for_trees)):
        assert abs(classifier.fit(seen[:3000], y[:3000]).score(seen[3000:], y[3000:]) - 0.5) < 0.04
    leak = np.column_stack([x, y + np.random.default_rng(0).normal(0, 1, len(y))])  # a weak shortcut would show
    assert LogisticRegression().fit(leak[:3000], y[:3000]).score(leak[3000:], y[3000:]) > 0.6


OWN = datalog.load("train", "small", size=40)
FILE = "".join(f"{item.prompt}\n\n" for item in OWN)


def saved(tmp_path, content):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}_own.txt"  # a new name, since the suite caches what it loads
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def test_a_file_is_split_with_twins_together_whatever_its_order(tmp_path):
    data = saved(tmp_path, FILE + FILE)
    train, test = datalog.load("train", data), datalog.load("test", data)
    assert (len(train), len(test)) == (32, 8) and {*train, *test} == set(OWN)
    assert all((no in test) == (yes in test) for no, yes in zip(OWN[::2], OWN[1::2], strict=True))
    assert datalog.load("test", saved(tmp_path, "\n".join(item.prompt for item in OWN[::-1]))) == test[::-1]


@pytest.mark.parametrize(
    "content, cause",
    [
        (f"{PROGRAM}\n{PROGRAM}\np4 <- p3", ", in the program at line 6: line 11 is not"),
        (f"{PROGRAM}\nFacts: a\nRules: b :- a", ", in the program at line 6: a program needs exactly one goal"),
        (f"{PROGRAM}\np4 :- p1, not p3", ", in the program at line 1: line 6: 'not p3' is not an atom"),
        (f"{PROGRAM}\npath(X) :- edge(X)", ", in the program at line 1: line 6: 'path(X)' is not an atom"),
        ("Goal: a\nFacts: b\nRules: a :- c\nFacts: c\nGoal: c", ", in the program at line 1: line 4: a second Facts"),
        (f"{DERIVABLE.prompt}\n{UNDERIVABLE.prompt}", ": to train and to test, it needs two underivable programs"),
        ("", ": to train and to test"),
        (FILE.encode("utf-16"), " is not UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, cause):
    with pytest.raises(ValueError, match=re.escape(f"own.txt{cause}")):
        datalog.load("train", saved(tmp_path, content))


def test_the_tiny_start_is_offered_only_for_programs_of_its_own_shape(tmp_path):
    for data in ("small", "wide12", saved(tmp_path, FILE)):
        with pytest.raises(ValueError, match="make another with python sft.py --data"):
            datalog.default_model(data)
    with pytest.raises(ValueError, match="neither small, wide"):
        datalog.default_model("smal")
    familiar = saved(tmp_path, "\n".join(item.prompt for item in datalog.load("train", size=10)))
    assert datalog.default_model(familiar) == datalog.default_model()
    assert "valid=True" in python("datalog.py", "--data", familiar).stdout


@pytest.mark.parametrize("facts, atoms", [("rain cold", ("rain", "cold")), ("ice?, c#. % why", ("ice?", "c#"))])
def test_a_run_goes_on_with_a_file_that_only_the_first_releases_accepted(tmp_path, facts, atoms):
    data = saved(tmp_path, "".join(f"Facts: {facts}\nGoal : g{i}\nRules: g{i} :- rain snow\n\n" for i in range(10)))
    with pytest.raises(ValueError, match="line 1"):
        datalog.load("train", data)
    train, test = (datalog.load(split, data, resumed=True) for split in ("train", "test"))
    assert (len(train), len(test)) == (8, 2)
    assert {*train, *test} == {datalog.make_item(atoms, [(f"g{i}", ("rain", "snow"))], f"g{i}") for i in range(10)}
    plain = saved(tmp_path, FILE.replace(", ", " and "))  # a file that is accepted today is read as a new run reads it
    assert datalog.load("train", plain, resumed=True) == datalog.load("train", saved(tmp_path, FILE))
