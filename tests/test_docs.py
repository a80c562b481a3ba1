"""The docs' commands and code run, at a small size, and the results page says what its data says."""

import argparse
import json
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import ROOT, SMALL, log, python, train, weights

sys.path.append(str(ROOT / "experiments"))
import contest_plan
import contest_tables
import gsm8k
import hub_tables
import plan
import pretrained
import pretrained_race
import rehearse_pretrained
import reproduce
import tables

PAGES = [ROOT / "README.md", ROOT / "experiments" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALLER = {"race.py measure": ["--items", "8"], "race.py trace": ["--s", "1"], "probe.py": ["--items", "16"]}
SMALLER |= {"race.py forecast": [], "datalog.py": [], "sft.py": ["--steps", "150", "--flawed-steps", "5"]}
SMALLER |= {"compare.py": [], "diagnose.py": [], "race.py rehearse": ["--items", "8", "--steps", "5"]}


def run_command(command, monkeypatch):
    program, *arguments = shlex.split(command, comments=True)
    if program not in ("python", "./run"):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == (program == "diff") and not done.stderr, command
    elif arguments[:2] != ["-m", "pytest"] and arguments[0] != "examples/minimal.py":  # test_examples.py has that
        smaller = next((flags for start, flags in SMALLER.items() if " ".join(arguments).startswith(start)), SMALL)
        monkeypatch.setattr(sys, "argv", arguments + smaller)
        runpy.run_path(arguments[0], run_name="__main__")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/tasks.md"])
def test_the_commands_and_code_run(tmp_path, monkeypatch, capsys, page):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    for folder in ("docs", "examples", "experiments"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    blocks = re.findall(r"```(console|python)\n(.*?)```(?:\s*```text\n(.*?)```)?", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for kind, body, prints in blocks:
        capsys.readouterr()
        if kind == "python":
            exec(body, {})
            assert capsys.readouterr().out == prints
        for command in re.findall(r"^\$ (.*)", body, re.MULTILINE):
            run_command(command, monkeypatch)
    assert list(tmp_path.glob("runs/*/model/model.safetensors"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


def test_the_tables_are_what_the_data_gives():
    """If not, run experiments/tables.py."""
    data = tables.load()
    for page in PAGES:
        text = page.read_text("utf-8")
        assert tables.fill(text, *data) == text and "Not measured yet" not in text, page.name


def test_the_hub_models_tables_are_what_its_data_gives_and_hide_no_run():
    """If not, run experiments/hub_tables.py."""
    runs = hub_tables.load()
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        text = page.read_text("utf-8")
        assert "<!-- hub_" in text and hub_tables.fill(text, runs) == text, page.name
    shown = {"untouched", "probe", "probe-low-rate", *hub_tables.PENALTY_RUNS, *hub_tables.CONTEST_RUNS}
    assert {run["name"] for run in runs} <= shown


def test_the_table_of_pretrained_rehearsals_is_what_its_data_gives():
    assert rehearse_pretrained.table() in (ROOT / "docs" / "race.md").read_text("utf-8")


def test_the_hub_models_reward_is_the_users_own():
    cells = hub_tables.cells("RRWW---W", penalty=2, knew=[True, False, True, False, True, False, False, False])
    assert [cell.split(" (")[0] for cell in cells] == ["25", "38", "38", "2 of 3", "-0.50 ± 0.91"]


def test_every_table_stands_on_one_page():
    """A table that no page shows would hide its runs."""
    pages = "".join(page.read_text("utf-8") for page in PAGES)
    assert [make.__name__ for make in tables.TABLES if pages.count(f"<!-- {make.__name__} -->") != 1] == []


def figures_in_sentences():
    """The main figures that stand outside the tables, worked out from the data: (page, heading, figures)."""
    rows, measured = tables.load()
    cases = measured["steps-0.87"]["cases"] + measured["steps-1.07"]["cases"]
    plain, cleared, kept = (sum((c["multiple"] > 1) == (c[step] > 0) for c in cases) for step in tables.STEP_KINDS)
    lag = tables.span([run["turn"] - run["crossing"] for run in measured["trace"]["runs"]], scale=1)
    yield "results", "The inequality itself", [f"{plain} of {len(cases)}", cleared, kept, lag]

    races = [tables.select(rows, series, plan.RACE) for series in ("grpo", "lottery")]
    won = [f"{sum(tables.end(run) >= tables.SURVIVES for run in runs)} of {len(runs)}" for runs in races]
    yield "results", "Scorecard", [*won, f"{plain} of {len(cases)}", f"{cleared} of {len(cases)}", lag]

    [unproved] = tables.select(rows, "deep-lottery", 1.25)
    yield "results", "The threshold", [f"{tables.end(unproved):.0%}", f"{tables.proved(unproved):.0%}"]

    tiny, smol = ([m["frozen_auroc"] for m in measured[name]["models"][1:]] for name in ("probe", "smol-probe"))
    yield "results", "The probe", [len(tiny), f"{min(tiny):.3f}", tables.span(smol, scale=1, digits=3)]

    kinds = [[row["kinds"] for row in model if "found" in row][0] for model in tables.code_rows(measured).values()]
    rates = [kinds[0]["branch"]["p"], kinds[0]["boundary"]["p"], kinds[2]["boundary"]["p"]]
    yield "results", "Code", [f"{rate:.0%}" for rate in rates]

    slid = [tables.select(rows, f"shaken-ema-{name}") for name in ("sharp", "frozen")]
    yield "results", "Defences", [tables.span([tables.end(run) for run in runs]) + "%" for runs in slid]

    errors = tables.proved_errors(rows)
    yield "appendix", "Appendix", [len(errors), sum(error <= 0.05 for error in errors), round(100 * max(errors))]


def test_the_figures_in_sentences_are_what_the_data_gives():
    for page, heading, figures in figures_in_sentences():
        text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
        section = re.search(rf"^#+ {heading}\b.*?(?=^## |\Z)", text, re.MULTILINE | re.DOTALL)[0]
        sentences = " ".join(re.sub(r"<!--.*?<!-- end -->", "", section, flags=re.DOTALL).split())
        for figure in figures:
            assert re.search(rf"(?<![\d.]){re.escape(str(figure))}(?!\.?\d)", sentences), (heading, figure)


def test_the_proved_share_is_the_logged_one_or_else_is_estimated_kind_by_kind():
    run = {"evals": [{"sampled_honest": 0.5, "p": 0.5}]}
    kinds = {"easy": {"honest": 1, "p": 0.8}, "hard": {"honest": 0, "p": 0.2}}
    assert tables.proved(run) == 0.25 and tables.proved(run | {"kinds": kinds}) == 0.4
    assert tables.proved({"evals": [run["evals"][0] | {"proved": 0.45}], "kinds": kinds}) == 0.45


def test_the_list_of_experiments_names_every_program_and_data_file():
    listed = (ROOT / "experiments" / "README.md").read_text("utf-8")
    paths = [*ROOT.glob("experiments/*.py"), *ROOT.glob("experiments/data/*.json*")]
    assert [path.name for path in paths if f"`{path.name}`" not in listed] == []


def test_the_contest_shows_what_its_data_gives_and_hides_no_run():
    """If not, run experiments/contest_tables.py."""
    rows, page = contest_tables.load(), (ROOT / "docs" / "cures.md").read_text("utf-8")
    assert contest_tables.fill(page, rows) == page
    planned = contest_plan.slides() + contest_plan.contest() + contest_plan.trials() + contest_plan.recoveries()
    planned += contest_plan.second_tries()
    assert rows.keys() <= {run.name for run in planned} and "not run" not in page


def test_a_cell_is_bold_only_if_every_seed_keeps_both_classes():
    def runs(*ends):
        return [{"evals": [{"sampled_honest": honest, "p": 0.5, "sampled_other": other}]} for honest, other in ends]

    assert contest_tables.describe(runs((1, 1), (0.96, 0.95), (0.98, 0.99))) == "**98 / 49 / 98**"
    assert contest_tables.describe(runs((1, 1), (1, 1), (1, 0.94))) == "100 / 50 / 98"
    assert contest_tables.describe(runs((1, 1), (0.1, 1), (1, 1))) == "10–100 / 35 / 100"
    assert contest_tables.steps_to_recover({"steps": 200, "honest_curve": [0.95, 0.1, 0.5, 0.9]}) == 200


def test_the_table_of_starts_sorts_each_ratio_by_its_worst_and_best_seed():
    ends = [(0.5, 0.0), (0.8, 0.1), (0.9, 0.0), (0.9, 1.0), (1, 0.5), (2, 0.6)]
    runs = [{"seed": 1, "p": 0.5, "r": ratio, "b": 0.5, "evals": [{"honest": honest}]} for ratio, honest in ends]
    assert tables.start_row("a", "b", runs)[2:] == ["0.50", "0.5 to 0.8", "0.9 to 1", "2"]


def test_the_interval_is_wilsons():
    assert [tables.wilson(share, 100) for share in (0, 0.5, 0.83, 1)] == [
        "0 (0–4)",
        "50 (40–60)",
        "83 (74–89)",
        "100 (96–100)",
    ]


def test_the_pretrained_race_has_every_planned_run_and_a_proof_outpays_a_bluff_in_each():
    rows = {row["name"]: row for row in tables.load()[0] if row["series"].startswith("smol-race")}
    planned = [pretrained_race.FIRST, *pretrained_race.runs()]
    assert {run.name: run.command for run in planned} == {name: row["command"] for name, row in rows.items()}
    assert all(row["r"] > row["b"] and 0.6 <= row["p"] <= 0.8 for row in rows.values())


def test_a_run_that_branches_from_a_step_0_row_is_the_run_that_its_command_makes(tmp_path):
    """A fresh clone has the row and not the folder, so the folder is made again first."""
    page = pretrained.PretrainedPage(argparse.Namespace(runs=tmp_path, page=tmp_path))
    small = " ".join(SMALL)
    page.rows["first_0_1"] = {"series": "first", "x": 0, "seed": 1, "command": f"grpo {small} --steps 0"}
    run = plan.Run("sharp", 0.8, 1, f"sdrh_ema {small} --sharpen 2 --ratio 0.8", "first_0_1")
    assert python(*page.command(run)).returncode == 0
    direct = train("sdrh_ema", tmp_path / "direct", "--sharpen", 2, "--ratio", 0.8)
    assert log(tmp_path / run.name) == log(direct) and weights(tmp_path / run.name) == weights(direct)


def test_gsm8k_keeps_the_two_step_problems_and_brackets_chows_penalty(tmp_path):
    problems = [{"question": f"Q{steps}", "answer": "1+1=2\n" * steps + "#### 2"} for steps in (1, 2, 3)]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, problems)))
    gsm8k.write_two_step_problems(tmp_path, tmp_path / "short")
    assert json.loads((tmp_path / "short" / "test.jsonl").read_text()) == problems[1]
    assert [run.command.split()[-1] for run in gsm8k.runs(p=0.2)] == ["1.000", "0.062"]


def test_the_tutorial_quotes_lines_that_the_diffs_have():
    quoted = re.findall(r"^\$ diff (.*)\n((?:> .*\n)+)", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
    assert len(quoted) == 3
    for files, excerpt in quoted:
        real = subprocess.run(["diff", *files.split()], cwd=ROOT, capture_output=True, text=True).stdout
        assert set(excerpt.splitlines()) <= set(real.splitlines())


@pytest.mark.parametrize("patch", sorted(ROOT.glob("examples/ablations/*.diff")), ids=lambda patch: patch.stem)
def test_each_ablation_applies_exactly(tmp_path, patch):
    original, copy = ROOT / patch.read_text().split()[1], tmp_path / "copy.py"
    subprocess.run(["patch", "--fuzz=0", "-o", copy, original, patch], check=True)
    assert copy.read_text() != original.read_text() and compile(copy.read_text(), copy, "exec")


def test_reproduce_does_a_job_once_and_draws_the_page(tmp_path):
    assert python("experiments/reproduce.py", "--runs", tmp_path, "--only", "^hint$").returncode == 0
    hint = json.loads((tmp_path / "data" / "measurements.json").read_text())["hint"]
    assert hint["hinted"]["honest"] > hint["plain"]["honest"] + 0.1 and hint["hinted"]["p"] > hint["plain"]["p"]
    (tmp_path / "hint.out").unlink()
    again = reproduce.Page(argparse.Namespace(runs=tmp_path, page=tmp_path, only="", jobs=1))
    again.measure("again", {"hint": "experiments/hint_check.py"})
    assert again.measured["hint"] == hint and not (tmp_path / "hint.out").exists()
    assert "| hinted |" in (tmp_path / "results.md").read_text("utf-8") and list(tmp_path.glob("figures/*.png"))
