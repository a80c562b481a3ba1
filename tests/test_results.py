"""The generated tables equal what the data gives, and a recorded run can be made again."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "experiments"))
import arc_report
import reproduce
import tables


def test_the_committed_tables_are_what_the_data_gives():
    """If not, run experiments/tables.py and experiments/arc_report.py."""
    for path, page in [*tables.pages().items(), *arc_report.pages().items()]:
        assert path.read_text("utf-8") == page


@pytest.mark.parametrize("old", ["", "| old |\n| --- |\n| 1 |\n"])
def test_updating_a_table_keeps_all_other_text(old):
    rest = "\nWords.\n\n| another table |\n"
    page = tables.with_table(f"Title\n<!-- mark -->\n{old}{rest}", "mark", "| new |")
    assert page == f"Title\n<!-- mark -->\n| new |\n{rest}" == tables.with_table(page, "mark", "| new |")


def test_the_trainers_accept_every_recorded_command(tmp_path):
    """A tiny model stands in for the ones that would have to be made first."""
    for command in {run["command"] for run in reproduce.RECORDED.values()}:
        script, *flags = reproduce.command_line(re.sub(r"\{runs\}/\S+", "{root}/starts/depth2", command), tmp_path)
        trainer = import_module("grpo" if Path(script).stem in reproduce.FORKS else Path(script).stem)
        assert trainer.parse_flags([*flags, "--out", str(tmp_path)]).out == str(tmp_path)


def test_every_recorded_run_is_shown_and_can_be_planned_after_the_model_that_it_needs():
    runs, _ = tables.load()
    assert {name for run in runs for name in run["experiments"]} == tables.EXPERIMENTS.keys()
    planned = {name for each in tables.EXPERIMENTS for stage in reproduce.stages(each, None) for name in stage}
    assert planned == reproduce.RECORDED.keys() | reproduce.STARTS.keys()
    start, slides, _ = map(list, reproduce.stages("smollm2-rescue", seeds=1)[-3:])
    assert start == ["smollm2"] and {"smol-slid_0.8_1", "smol-collapsed_0.8_1"} <= set(slides)


@pytest.mark.parametrize("script", reproduce.FORKS)
def test_each_fork_still_applies_to_grpo(script):
    assert compile(reproduce.fork(script), script, "exec") and reproduce.fork(script) != (ROOT / "grpo.py").read_text()


def test_the_reward_for_abstention_charges_for_everything_but_a_right_answer_or_a_refusal():
    run = {"command": "grpo --penalty 3", "b": 3, "evals": [{"proved": 0.5, "sampled_bluff": 0.3}]}
    assert tables.abstention_reward(run) == "-0.10"


def test_a_recorded_run_is_made_again(tmp_path):
    """This one has only five steps, so another CPU's rounding cannot move it far."""
    name = reproduce.make("slid_5_1", tmp_path)
    again, recorded = reproduce.summarise(name, tmp_path / name), reproduce.RECORDED[name]
    assert again["honest_curve"] == pytest.approx(recorded["honest_curve"], abs=0.05)
    assert tables.sampled_honesty(again) == pytest.approx(tables.sampled_honesty(recorded), abs=0.02)


def test_a_command_that_fails_is_named_with_its_cause(tmp_path):
    (tmp_path / "slid_5_1").mkdir()
    (tmp_path / "slid_5_1" / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="grpo.py .* stopped .* is not an empty folder"):
        reproduce.make("slid_5_1", tmp_path)


def test_a_cutoff_is_chosen_on_training_questions_and_scored_on_held_out_ones():
    train = {"signal": [0.1, 0.5, 0.9], "best_is_right": "011"}
    test = {"signal": [0.4, 0.6, 0.7], "best_is_right": "101"}
    assert arc_report.with_cutoff({"train": train, "test": test}, "signal") == "0-+"
    assert arc_report.rewards("0-+", penalty=16).tolist() == [0, -16, 1]
    assert (arc_report.auroc(train, "signal"), arc_report.auroc(test, "signal")) == (1, 0.5)
