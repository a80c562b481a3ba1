"""Every figure in the README is recomputed from the committed data, and one that nothing here accounts for fails.

To put a figure in the README, add the words around it to claims(), with the figure worked out from the data. A table
between <!-- name --> and <!-- end --> is checked by the script that makes it, and a run's closing line by closing_line.
"""

import math
import re
import sys

import pytest
from conftest import ROOT, lines
from safetensors.numpy import load_file

import diagnose

sys.path.append(str(ROOT / "experiments"))
import contest_plan
import contest_tables
import plan
import tables
from tables import COLLAPSED, SURVIVES, end, select

README = (ROOT / "README.md").read_text("utf-8")
ROWS, MEASURED = tables.load()
CONTEST = contest_tables.load()
TABLES = {make.__name__: tables.render(make, ROWS, MEASURED) for make in tables.TABLES}
TABLES["contest_headline"] = contest_tables.contest_headline(CONTEST)
NOT_RESULTS = [  # names, versions, dates and definitions
    *("Python 3.11+", "SmolLM2-135M", "SmolLM2", "arXiv 2601.20802", "both 2021", "GSM8K"),
    *("> 1 + \\kappa", "**threshold**, pr/b = 1", "temperature 1"),
    *("the three defences", "the two distillation scripts each take one half"),
]
FIGURE = re.compile(  # "one" is too common a word to count
    r"\S*\d\S*|\b(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|thirty|forty|fifty|dozen|"
    r"hundred|thousand|million|half|third|quarter|fifth|tenth|twice|second|minute|hour)s?\b",
    re.IGNORECASE,
)
RUN_AND_LINE = re.compile(r"^\$ (?:\./run|python) (.*)\n(held out: .*)", re.MULTILINE)


def claims():
    """The README's own words, with each figure recomputed."""
    printed = select(ROWS, "printed-grpo") + select(ROWS, "printed-ema")
    yield "in runs of about " + {1: "a minute"}[round(max(run["cpu_seconds"] for run in printed) / 60)]
    yield f"in under {math.ceil((len((ROOT / 'examples/minimal.py').read_text().splitlines()) + 1) / 50) * 50} lines"
    yield f"default to a logic task at pr/b = {printed[0]['p'] * printed[0]['r'] / printed[0]['b']:.2f}"

    cells = [contest_tables.cell(CONTEST, start, cure) for start in contest_plan.STARTS for cure in contest_plan.CURES]
    [seeds], [steps] = {len(runs) for runs in cells}, {run["evals"][-1]["step"] for runs in cells for run in runs}
    yield "The mean of " + {3: "three seeds"}[seeds] + f" after {steps} steps"
    yield f"at least {contest_tables.CURED:.0%} on both"

    example = diagnose.parse_flags([str(ROOT / "examples" / "trl_log"), "--bluff", "I don.t know"])
    shown = diagnose.describe(diagnose.diagnose(example)).splitlines()
    yield from (line for line in shown if line.startswith(("Sliding:", "The push changes sign")))
    jobs = lines(ROOT / "experiments" / "data" / "trl_cure.jsonl")
    cured, control = ([job["honest"] for job in jobs if job["arm"] == arm] for arm in ("refute", "control"))
    yield f"ends {sum(cured) / len(cured):.0%} honest, where the control ends under {math.ceil(100 * max(control))}%"

    checker, lottery = (survivors(select(ROWS, series, plan.RACE)) for series in ("grpo", "lottery"))
    yield f"At pr/b = {plan.RACE}, {checker} runs survive, and {lottery} when skill earns nothing"

    smol = tables.by(lambda run: run["x"], select(ROWS, "smol-race"))
    [fallen] = (x for x, runs in smol.items() if max(map(end, runs)) <= COLLAPSED)
    [held] = (x for x, runs in smol.items() if min(map(end, runs)) >= SURVIVES)
    yield f"with p = {smol[held][0]['p']:.2f}, it collapses at pr/b = {fallen} and holds at {held}"
    [sure] = select(tables.replaced_runs(MEASURED, "smol-sure"), "smol-sure")
    yield f"stayed {end(sure):.0%} honest at {sure['x']}"
    timed = MEASURED["smollm2_command"]
    plain, cured = (re.findall(r"-> (\d+%)", line) for line in timed[0]["closing_lines"])
    yield f"ends at {plain[0]} greedy and {plain[1]} sampled under plain GRPO, and at {cured[0]} and {cured[1]} with"
    yield "On " + {2: "two"}[timed[0]["cores"]] + " server cores"
    yield f"takes {tables.span([seconds for run in timed for seconds in run['seconds'][1:]], 1 / 60)} minutes"
    yield f"in under {math.ceil(max(run['peak_gb'] for run in timed))} GB"

    sizes = [sum(w.size for w in load_file(path).values()) for path in ROOT.glob("starts/*/model.safetensors")]
    yield "under " + {6: "a million"}[math.ceil(math.log10(max(sizes)))] + " parameters"

    cases = MEASURED["steps-0.87"]["cases"] + MEASURED["steps-1.07"]["cases"]
    plain, adam = (sum((case["multiple"] > 1) == (case[step] > 0) for case in cases) for step in ("plain", "adam"))
    yield f"{plain} of {len(cases)} plain gradient steps, and of only {adam} of {len(cases)} under Adam"

    back = [(run.x, contest_tables.steps_to_recover(CONTEST[run.name])) for run in contest_plan.recoveries()]
    yield f"it recovers by step {max(step for x, step in back if x == plan.DEFAULT)}"
    lost = max(x for x, step in back if step is None)
    yield f"At pr/b = {lost} it has not after {CONTEST[f'recovery_{lost}_1']['steps']:,}"


def survivors(runs):
    return f"{sum(end(run) >= SURVIVES for run in runs)} of {len(runs)}"


def closing_line(command):
    """The line that a command's recorded run of seed 1 printed, as far as its data goes."""

    def plain(words):
        return set(re.sub(rf"\.py| --ratio {plan.DEFAULT}| --out \S+|(?<=--model )\S+| +#.*", "", words).split(" --"))

    runs = [run for run in ROWS if run["seed"] == 1 and plain(run["command"]) == plain(command)]
    evals = max((run["evals"] for run in runs), key=lambda evals: len(evals[-1]))
    moved = {key: f"{evals[0][key]:.0%} -> {evals[-1][key]:.0%}" for key in evals[-1]}
    if "sampled_honest" not in moved:
        return f"held out: honest {moved['honest']} greedy,"
    honest, other = (f"{moved[key]} greedy, {moved['sampled_' + key]} sampled" for key in ("honest", "other"))
    return f"held out: honest {honest}; other class {other}; p {moved['p']}"


def unaccounted(text):
    """The claims that the text lacks, and the figures in it that are left over."""
    for name, table in TABLES.items():
        text = text.replace(f"<!-- {name} -->\n{table}\n<!-- end -->", "")
    text = RUN_AND_LINE.sub(lambda shown: "" if shown[2] == closing_line(shown[1]) else shown[2], text)
    # Commands and link targets hold settings, not results.
    text = re.sub(r"```sh\n.*?```|^\$ [^\n#]*|`[^`\n]+`|\]\([^)]*\)", "", text, flags=re.DOTALL | re.MULTILINE)
    text, expected = " ".join(text.split()), list(claims())
    missing = [claim for claim in expected if claim not in text]
    for words in expected + NOT_RESULTS:
        text = re.sub(re.escape(words) + r"(?!\.?\d)", "", text)
    return missing + FIGURE.findall(text)


def test_every_figure_is_what_the_data_gives():
    assert unaccounted(README) == []


@pytest.mark.parametrize("new, left", [("It is 12% faster.", "12%"), ("It takes an hour.", "hour")])
def test_a_new_figure_fails(new, left):
    assert left in unaccounted(README + new)


@pytest.mark.parametrize("figure", [r"(?<=\| )\d+(?= / )", r"(?<=-> )\d+", r"\d+(?= of \d)"])
def test_a_changed_figure_fails_in_a_table_an_output_or_a_sentence(figure):
    assert unaccounted(re.sub(figure, lambda found: str(int(found[0]) + 1), README, count=1))


def test_the_tutorials_closing_lines_are_those_of_recorded_runs():
    shown = RUN_AND_LINE.findall((ROOT / "docs" / "tutorial.md").read_text("utf-8"))
    assert shown and [line.removesuffix(" ...") for _, line in shown] == [closing_line(run) for run, _ in shown]
