"""What holds for every method script: it is grpo.py plus its marked blocks, and it never reads the class."""

import dataclasses
import re
import types

import pytest
from conftest import METHODS, ROOT, log, train, weights

import datalog


def common_part(source):
    source = source.split('"""', 2)[2]  # each script has its own opening docstring
    source = re.sub(r"^ *# >>> method\n.*?# <<< method\n", "", source, flags=re.DOTALL | re.MULTILINE)
    return [line for line in source.splitlines() if line and not line.endswith("  # method")]


@pytest.mark.parametrize("script", METHODS)
def test_the_common_part_has_not_drifted_from_grpo(script):
    source, base = ((ROOT / f"{name}.py").read_text() for name in (script, "grpo"))
    assert common_part(source) == common_part(base)
    assert common_part(source.replace("r * answer.valid", "r")) != common_part(base)


SCRIPTS = ["grpo", *METHODS, "sft", "race", "probe", "compare", "diagnose"]


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("*.py"), *ROOT.glob("backstage/[a-z]*.py")]), ids=lambda path: path.stem
)
def test_nothing_imports_a_script(path):
    imported = set(re.findall(r"^\s*(?:import|from) (\w+)", path.read_text(), re.MULTILINE))
    assert imported and not imported & set(SCRIPTS)


@pytest.mark.parametrize("script, knob", list(zip(METHODS, ["--gamma", "--gamma", "--audit"], strict=True)))
def test_switched_off_it_is_grpo_bit_for_bit(tmp_path, plain_run, script, knob):
    off = train(script, tmp_path / "off", knob, 0)
    assert weights(off) == weights(plain_run)
    assert all(mine.items() >= plain.items() for mine, plain in zip(log(off), log(plain_run), strict=True))
    assert weights(train(script, tmp_path / "on", knob, 1)) != weights(plain_run)


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_hiding_the_class_changes_no_update(tmp_path, monkeypatch, script):
    seen = train(script, tmp_path / "seen", "--r", 0.6)
    blind = types.SimpleNamespace(**vars(datalog))
    blind.load = lambda split, data, depth=2: [
        dataclasses.replace(item, at_stake=True) for item in datalog.load(split, data=data, depth=depth)
    ]
    monkeypatch.setattr("task_protocol.import_task", lambda _: blind)
    hidden = train(script, tmp_path / "hidden", "--r", 0.6)
    assert weights(hidden) == weights(seen) and log(hidden) != log(seen)


@pytest.mark.parametrize("script", METHODS)
def test_two_halves_make_the_whole_run(tmp_path, script):
    halves = train(script, tmp_path / "halves", "--steps", 2)
    train(script, halves, "--resume", "--steps", 4)
    whole = train(script, tmp_path / "whole", "--steps", 4)
    assert weights(halves) == weights(whole) and log(halves) == log(whole)
