"""The README's quick commands run as they are written, and the manual's links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, SMALL

README = (ROOT / "README.md").read_text("utf-8")


def shell(commands, folder, more_for_trainers=()):
    """Run in a copy of the project, whose ./run is this Python."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "runs", "tests", "docs"), dirs_exist_ok=True)
    more = f'[ "$1" = compare.py ] || set -- "$@" {" ".join(more_for_trainers)}'
    (folder / "run").write_text(f'#!/bin/sh\n{more}\nexec "{sys.executable}" "$@"\n')
    done = subprocess.run(["sh", "-ec", commands], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def percentages(line):
    return [int(figure) for figure in re.findall(r"(\d+)%", line)]


def test_the_collapse_and_the_cure_print_the_readmes_figures(tmp_path):
    (collapse, collapsed), (cure, cured) = re.findall(r"^\$ (.*)\n(held out: .*)", README, re.MULTILINE)
    printed = re.findall(r"^held out: .*", shell(f"{collapse}\n{cure}", tmp_path), re.MULTILINE)
    for line, shown in zip(printed, (collapsed, cured), strict=True):
        # Another CPU rounds differently, and so draws other samples in time.
        assert percentages(line)[:4] == pytest.approx(percentages(shown), abs=7)


def test_the_lines_that_fork_sweep_and_compare_give_three_rows(tmp_path):
    [commands] = re.findall(r"```sh\n(sed .*?)```", README, re.DOTALL)
    table = shell(commands, tmp_path, more_for_trainers=SMALL).rpartition("compare.py")[2]
    assert "betas" in (tmp_path / "no_momentum.py").read_text()
    assert all(name in table for name in ("no_momentum", "0.5", "sdrh_ema")), table


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*.md")], ids=os.path.basename
)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
