"""The docs' commands and code run, at a small size, and the results page says what its data says."""

import json
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import ROOT, SMALL, lines, python

SMALLER = {"race.py measure": ["--items", "8"], "race.py trace": ["--s", "1"], "probe.py": ["--items", "16"]}
SMALLER |= {"race.py forecast": [], "datalog.py": [], "sft.py": ["--steps", "150", "--flawed-steps", "5"]}
SMALLER["compare.py"] = []


def run_command(command, monkeypatch):
    program, *arguments = shlex.split(command, comments=True)
    if program not in ("python", "./run"):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == (program == "diff") and not done.stderr, command
    elif arguments[:2] != ["-m", "pytest"] and arguments[0] != "examples/minimal.py":  # test_examples.py has that
        smaller = next((flags for start, flags in SMALLER.items() if " ".join(arguments).startswith(start)), SMALL)
        monkeypatch.setattr(sys, "argv", arguments + smaller)
        runpy.run_path(arguments[0], run_name="__main__")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/forking.md"])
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


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_resolve_and_tables_match_the_data(monkeypatch, page):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    import code_task
    import tables

    text, data = page.read_text("utf-8"), ROOT / "experiments" / "data"
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    assert tables.fill(text, lines(data / "runs.jsonl"), json.loads((data / "measurements.json").read_text())) == text
    assert code_task.fill(text, lines(data / "code.jsonl")) == text and "Not measured yet" not in text


def test_the_readmes_closing_lines_are_those_of_recorded_runs():
    rows = {row["name"]: row["evals"] for row in lines(ROOT / "experiments/data/runs.jsonl")}
    shown = re.findall(r"^\$ ./run (.*)\nheld out: (.*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    series = {"grpo.py": "grpo", "sdrh_ema.py --gamma 2": "ema", "sdrh_ema.py --gamma 2 --sharpen 2": "ema-sharp"}
    assert [command for command, _ in shown] == list(series)
    for command, line in shown:
        after = dict(zip(("honest", "sampled_honest"), re.findall(r"-> (\d+%)", line), strict=False))
        recorded = rows[f"{series[command]}_0.87_1"][-1]
        assert all(after[key] == f"{recorded[key]:.0%}" for key in after.keys() & recorded.keys())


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
    command = ["experiments/reproduce.py", "--runs", tmp_path, "--only", "^hint$"]
    assert python(*command).returncode == 0
    hint = json.loads((tmp_path / "data" / "measurements.json").read_text())["hint"]
    assert hint["hinted"]["honest"] > hint["plain"]["honest"] + 0.1 and hint["hinted"]["p"] > hint["plain"]["p"]
    (tmp_path / "hint.out").unlink()
    assert python(*command).returncode == 0 and not (tmp_path / "hint.out").exists()
    assert "| hinted |" in (tmp_path / "results.md").read_text("utf-8") and list(tmp_path.glob("figures/*.png"))
