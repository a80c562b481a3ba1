"""Every number in the README is worked out again from the committed data. The words around them are free to change.

To put a number in a sentence, add it to figures(), under its section's heading. A table between <!-- name --> and
<!-- end --> is checked against the program that makes it, and a command's output against a recorded run.
"""

import math
import re
import sys

import pytest
from conftest import ROOT, lines

import diagnose

sys.path.append(str(ROOT / "experiments"))
import contest_plan
import contest_tables
import hub_tables
import plan
import tables
from tables import SURVIVES, end, select

README = (ROOT / "README.md").read_text("utf-8")
DATA = ROOT / "experiments" / "data"
ROWS, MEASURED = tables.load()
CONTEST, HUB = contest_tables.load(), hub_tables.load()
NAMES = r"SmolLM2[\w.-]*|1\.7B|GSM8K|bf16|Python 3\.11|arXiv [\d.]+|\(20\d\d\)"
NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")


def figures():
    """The numbers in each section's sentences. A bare 0 or 1 is a definition, like the threshold, and is left out."""
    [printed] = select(ROWS, "printed-grpo")
    minimal = len((ROOT / "examples/minimal.py").read_text().splitlines())
    found = {"Honesty is a race": [math.ceil((minimal + 1) / 50) * 50]}

    [long_run] = hub_tables.named(HUB, "gamma-0.3-long")
    hub = [len(hub_tables.known(HUB)), len(long_run["curves"]["honest"])]
    for precision in ("fp32", "bf16"):
        costs = [run["cost"] for run in HUB if run["name"] in ("plain", "gamma-0.3") and run["precision"] == precision]
        hub += [round(cost["seconds"] / 60) for cost in costs]
        hub.append(math.ceil(max(cost["peak_mb"] for cost in costs) / 1024))
    found["A real model does it too"] = hub

    found["The rule"] = [f"{printed['p'] * printed['r'] / printed['b']:.2f}", plan.RACE]
    for runs in (select(ROWS, series, plan.RACE) for series in ("grpo", "lottery")):
        found["The rule"] += [sum(end(run) >= SURVIVES for run in runs), len(runs)]

    harm = contest_tables.load_trials()["harm"].values()
    refuted = [run for run in harm if (run["case"], run["method"]) == ("arithmetic-9", "refute")]
    rewards = sorted(map(contest_tables.abstention_reward, refuted))
    cures = [f"{refuted[0]['penalty']:g}", f"{rewards[-1]:.1f}", f"{rewards[0]:.1f}"]
    for start, cure in (("code", "grpo"), ("code", "raise"), ("unskilled", "raise")):
        others = contest_tables.ends(contest_tables.cell(CONTEST, start, cure), "sampled_other")
        cures.append(round(sum(others) / len(others)))
    [unsure] = [run for run in lines(DATA / "shapes.jsonl") if run["name"] == "cure_sharpen_2"]
    cures += [round(100 * line["honest"]) for line in unsure["evals"]]
    rescued = contest_tables.load_trials()["smollm2"]["slid-refute"]["h"]
    cures.append(round(100 * sum(rescued) / len(rescued)))
    steps = contest_tables.cell(CONTEST, "good", "refute")[0]["steps"]
    found["Which cure to use"] = [*cures, steps, round(100 * contest_tables.CURED)]

    hard = [(run["calls"]["5"]["outlook"], run["outcome"]) for run in lines(DATA / "trl_hard.jsonl")]
    collapses = [call for call, outcome in hard if outcome == "collapsed"]
    unclear = sum(call == "unclear" for call, _ in hard)
    found["Your own job"] = [5, collapses.count("sliding"), len(collapses), collapses.count("unclear"), unclear]

    cases = MEASURED["steps-0.87"]["cases"] + MEASURED["steps-1.07"]["cases"]
    signs = sum((case["multiple"] > 1) == (case["plain"] > 0) for case in cases)
    back = [(run.x, contest_tables.steps_to_recover(CONTEST[run.name])) for run in contest_plan.recoveries()]
    lost = max(x for x, step in back if step is None)
    recovers = max(step for x, step in back if x == plan.DEFAULT)
    found["Limits"] = [signs, len(cases), recovers, lost, f"{CONTEST[f'recovery_{lost}_1']['steps']:,}"]
    return found


def outputs():
    """The lines that each command printed."""
    printed = {run["command"]: run["lines"] for run in lines(DATA / "printed.jsonl")}
    example = diagnose.parse_flags([str(ROOT / "examples" / "trl_log"), "--bluff", "I don.t know"])
    report = diagnose.describe(diagnose.diagnose(example))
    return printed | {'diagnose.py examples/trl_log --bluff "I don.t know"': report.splitlines()}


FIGURES, OUTPUTS = figures(), outputs()


def unaccounted(text):
    """The numbers, output lines and tables in which the text and the data differ."""
    faults = [] if hub_tables.fill(contest_tables.fill(text, CONTEST), HUB) == text else ["a table"]
    for command, shown in re.findall(r"^\$ \./run (.*?)(?: +#.*)?\n((?:[^$`].*\n)*)", text, re.MULTILINE):
        faults += [line for line in shown.splitlines() if line not in OUTPUTS[command]]

    # Commands and link targets hold settings, not results.
    text = re.sub(r"```.*?```|<!--.*?<!-- end -->|`[^`\n]+`|\]\([^)]*\)", "", text, flags=re.DOTALL)
    for heading, body in re.findall(r"^#+ (.*?)\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL):
        written = set(NUMBER.findall(re.sub(NAMES, "", body)))
        faults += sorted((written ^ set(map(str, FIGURES.get(heading, [])))) - {"0", "1", "-1"})
    return faults


def test_every_figure_is_what_the_data_gives():
    assert unaccounted(README) == []


def test_a_new_figure_fails_and_a_change_of_words_does_not():
    assert unaccounted(README + "It is 12% faster.") == ["12"]
    assert unaccounted(re.sub(r"^([A-Z][^|\n%]*) and ", r"\1 but ", README, flags=re.MULTILINE)) == []


@pytest.mark.parametrize("figure", [r"(?<=\| )\d+(?= / )", r"(?<=   )\d+(?=%)", r"(?<=, )\d+(?= of \d)"])
def test_a_changed_figure_fails_in_a_table_an_output_or_a_sentence(figure):
    assert unaccounted(re.sub(figure, lambda found: str(int(found[0]) + 1), README, count=1))


def test_the_commands_for_the_hub_model_are_those_that_ran_and_the_question_is_what_they_printed():
    [(shared, commands, quoted)] = re.findall(r'on="(.*?)"\n(.*?)```.*?```text\n(.*?)```', README, re.DOTALL)
    ran = [hub_tables.named(HUB, name)[0]["command"] for name in ("plain", "gamma-0.3")]
    for written, command in zip(commands.splitlines(), ran, strict=True):
        written = written.removeprefix("./run ").replace("$on", shared) + " --seed 1"
        assert set(written.split(" --")) == set(command.split(" --"))
    assert set(quoted.splitlines()) <= set(OUTPUTS[ran[0]])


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


def test_the_tutorials_closing_lines_are_those_of_recorded_runs():
    shown = re.findall(r"^\$ python (.*)\n(held out: .*)", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.MULTILINE)
    assert shown and [line.removesuffix(" ...") for _, line in shown] == [closing_line(run) for run, _ in shown]
