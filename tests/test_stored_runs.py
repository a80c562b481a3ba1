"""What earlier releases logged and saved. They wrote these fixtures, so never regenerate them.

format1/ is from the first release, and 3e7c7bd/ from that commit. Each run folder stopped after step 2, and
NAME-resumed.jsonl is the log that its release wrote when it went on to step 5.
"""

import shutil

import pytest
from conftest import METHODS, ROOT, lines, run_main, train

FIXTURES = ROOT / "tests" / "fixtures"


def assert_same_log(now, then):
    for new, old in zip(lines(now), lines(then), strict=True):
        rounded = {"kl", "grad_norm"} & old.keys()
        assert all(new[key] == pytest.approx(old[key], rel=0.01, abs=1e-6) for key in rounded)
        assert all(new[key] == old[key] for key in old.keys() - rounded - {"seconds"})


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_a_seeded_run_logs_what_it_always_has(tmp_path, script):
    assert_same_log(train(script, tmp_path, "--steps", 5) / "log.jsonl", FIXTURES / "3e7c7bd" / f"{script}.jsonl")


@pytest.mark.parametrize(
    "release, script", [("format1", "sdrh_ema"), ("format1", "judge_critic"), ("3e7c7bd", "sdrh_ema")]
)
def test_a_saved_run_resumes_as_it_did_in_its_own_release(tmp_path, monkeypatch, release, script):
    """The last of these has adapters, and names a start in a clone that has since moved."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / release, tmp_path / "copy"))
    run_main(script, "--resume", script, "--steps", 5)
    assert_same_log(f"{script}/log.jsonl", f"{script}-resumed.jsonl")
    assert [line["step"] for line in lines(f"{script}/eval.jsonl")] == [0, 2, 5]
