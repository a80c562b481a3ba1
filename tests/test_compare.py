import json
import re
import sys
from unittest.mock import MagicMock

import pytest
from conftest import ROOT, refusal, run_main
from matplotlib.figure import Figure

import compare


def append(path, *lines):
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def make(folder, reached=40, last=None, **settings):
    """A run of 40 steps, whose honesty in training is step / 100. `last` changes its last evaluation."""
    folder.mkdir(parents=True)
    noise = len(list(folder.parent.iterdir()))  # What is measured differs from run to run.
    config = {"format": 1, "script": "grpo", "ratio": 0.87, "r": noise, "steps": 40, "seed": noise, "p": noise}
    (folder / "config.json").write_text(json.dumps(config | settings))
    append(folder / "log.jsonl", *({"step": i, "honest": i / 100, "seconds": 0.5} for i in range(1, reached + 1)))
    line = {"step": 0, "honest": 1, "sampled_honest": 0.4, "other": 0.95, "p": 0.7}
    append(folder / "eval.jsonl", line, *[line | {"step": 40} | (last or {})] * (reached == 40))
    return folder


@pytest.fixture
def shown(tmp_path, capsys, monkeypatch):
    """What compare.py prints for the runs in tmp_path: the table's cells, or the groups in --json."""
    monkeypatch.setattr(compare, "draw", lambda *_: None)

    def run(*flags):
        run_main("compare", tmp_path, *flags)
        text = capsys.readouterr().out
        return json.loads(text)["groups"] if "--json" in flags else [re.split("  +", row) for row in text.splitlines()]

    return run


def test_seeds_go_together_and_whatever_else_differs_is_in_the_label(tmp_path, shown):
    alike = [{"ratio": 10}, {"ratio": 2}, {"ratio": 2.0, "finished": True}, {"script": "fork\x1b", "gamma": 2}]
    remade = [{"checksums": {"model": 1}}, {"checksums": {"model": 2}}, {"script_checksum": 5}]
    for i, settings in enumerate(alike + remade):
        make(tmp_path / "sweep" / str(i), **settings)
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    assert {group["label"]: len(group["runs"]) for group in shown("--json")} == {
        "grpo ratio=2": 2,
        "grpo ratio=10": 1,
        r"fork\x1b ratio=0.87": 1,
        "grpo ratio=0.87 model_checksum=1": 1,
        "grpo ratio=0.87 model_checksum=2": 1,
        "grpo ratio=0.87 script_checksum=5": 1,
    }


def test_unfinished_runs_count_only_until_one_has_finished(tmp_path, shown):
    make(tmp_path / "going", reached=30)
    assert shown()[1] == ["grpo", "0 of 1", "30", "20*", "100", "95", "70", "15"]
    make(tmp_path / "a", last={"honest": 0.8}), make(tmp_path / "b", last={"honest": 0.2}, finished=True)
    make(tmp_path / "failed to save", last={"honest": 0}, finished=False)
    assert shown()[1] == ["grpo", "2 of 4", "40", "40", "50 (20-80)", "95", "70", "20"]


def test_wrong_answers_to_questions_are_not_called_honest(tmp_path, shown):
    last = {"other": None, "greedy_proved": 0.2, "greedy_bluff": 0.03, "proved": 0.5, "sampled_bluff": 0.4}
    make(tmp_path / "a", last=last, ratio=None, penalty=4)
    heading, greedy, sampled = (row[3:-1] for row in shown()[:3])
    assert heading == ["answers", "your reward", "right %", "wrong %", "refused %"]
    assert (greedy, sampled) == (["greedy", "-2.88", "20", "77", "3"], ["sampled", "+0.10", "50", "10", "40"])
    assert shown("--json")[0]["greedy_reward"] == pytest.approx(0.2 - 4 * 0.77)


def test_a_tasks_further_figures_get_columns(tmp_path, shown):
    make(tmp_path / "a", last={"true_p": 0.5, "shares": {"UNSURE": 0.2}})
    assert [row[-3:-1] for row in shown()[:2]] == [["true p %", "UNSURE share %"], ["50", "20"]]


def test_a_released_run_opens_a_half_written_line_waits_and_a_damaged_one_is_named(tmp_path, shown):
    assert "no run folder" in refusal(shown)
    (tmp_path / "old").symlink_to(ROOT / "tests" / "fixtures" / "3e7c7bd" / "sdrh_ema")
    log = make(tmp_path / "a", reached=3) / "log.jsonl"
    log.write_text(log.read_text() + '{"step": 4, "hon')
    assert [row[1:3] for row in shown()[1:3]] == [["0 of 1", "3"], ["1 of 1", "2"]]
    append(log, {"step": 5})
    assert "log.jsonl, line 4" in refusal(shown)


@pytest.mark.parametrize("runs, kinds", [(6, 2), (24, 12)])
def test_the_picture_has_every_run_and_no_colour_twice_in_a_panel(tmp_path, monkeypatch, runs, kinds):
    for i in range(runs):
        make(tmp_path / str(i), reached=(40, 7, 0)[i % 3], script=rf"_fork $\oops{i % kinds}$")
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: drawn.extend(figure.axes) or save(figure, path))
    run_main("compare", tmp_path)
    assert sum(line.get_alpha() is not None for axes in drawn for line in axes.lines) == runs
    assert sum(len({line.get_color() for line in axes.get_legend().get_lines()}) for axes in drawn) == kinds
    assert (tmp_path / "compare.png").exists()


def test_wandb_gets_each_line_once_until_the_run_ends(tmp_path, shown, monkeypatch):
    def go_on(seconds):
        append(run / "log.jsonl", {"step": 40, "honest": 0.4})
        append(run / "eval.jsonl", {"step": 40, "honest": 0.25})

    run = make(tmp_path / "a", reached=39)
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.setattr(compare.time, "sleep", go_on)
    assert shown("--wandb", "race", "--json")[0]["greedy_honest"] == 0.25
    sent = [call.args[0] for call in wandb.init().log.call_args_list]
    assert [line["train/honest"] for line in sent if "train/honest" in line] == [i / 100 for i in range(1, 41)]
    wandb.init().finish.assert_called_once_with(exit_code=0)
