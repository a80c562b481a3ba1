"""Run folders of format 1 keep opening. The first release wrote those in format1/, so never regenerate them.

Each stopped after step 2, and NAME-resumed.jsonl is the log that release wrote when it went on to step 5.
"""

import importlib
import shutil
import signal

import pytest
from conftest import ROOT, lines

import race


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "fixtures" / "format1", tmp_path / "copy"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.mark.parametrize("script", ["sdrh_ema", "judge_critic"])
def test_it_resumes_as_the_release_that_wrote_it_did(script):
    module = importlib.import_module(script)
    module.main(module.parse_flags(["--resume", script, "--steps", "5"]))
    for now, then in zip(lines(f"{script}/log.jsonl"), lines(f"{script}-resumed.jsonl"), strict=True):
        assert now.get("kl", 0) == pytest.approx(then.get("kl", 0), rel=0.01, abs=1e-6)
        assert all(now[key] == then[key] for key in then.keys() - {"seconds", "kl"})
    assert [line["step"] for line in lines(f"{script}/eval.jsonl")] == [0, 2, 5]


def test_race_reads_it():
    [run] = race.trace(race.parse_flags(["trace", "sdrh_ema", "--s", "1"]))["runs"]
    assert len(run["honest"]) == 2
