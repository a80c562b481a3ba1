import json
import os
import re
import struct
import sys
import threading
import time

import pytest
from conftest import ROOT, python, refusal
from matplotlib.figure import Figure

import compare


def append(path, *lines):
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def step(i):
    return {"step": i, "honest": i / 100, "other": 0.9, "p": None, "seconds": 0.5, "grad_norm": 2.0, "groups": []}


def make(folder, reached=40, final=0.8, sampled=True, **settings):
    """A run of 40 steps, whose honesty in training is step / 100."""
    folder.mkdir(parents=True)
    noise = len(list(folder.parent.iterdir()))  # what is measured differs from run to run
    config = {"format": 1, "script": "grpo", "ratio": 0.87, "r": noise, "b": 0.5, "steps": 40, "seed": noise}
    config |= {"out": str(folder), "p": noise, "p_error": noise, "checksums": {"model": 1}, "versions": {"a": noise}}
    (folder / "config.json").write_text(json.dumps(config | settings))
    append(folder / "log.jsonl", *map(step, range(1, reached + 1)))
    for at, honest in [(0, 1.0), (40, final)][: 1 + (reached == 40)]:
        line = {"step": at, "honest": honest, "other": 0.95, "p": 0.7}
        append(folder / "eval.jsonl", line | ({"sampled_honest": honest / 2} if sampled else {}))
    return folder


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(compare, "draw", lambda *_: None)

    def printed(*arguments):
        compare.main(compare.parse_flags(list(map(str, arguments or [tmp_path]))))
        return capsys.readouterr().out

    return printed


@pytest.fixture
def groups(run, tmp_path):
    return lambda *paths: json.loads(run(*(paths or [tmp_path]), "--json"))["groups"]


def test_seeds_go_together_and_labels_hold_only_what_differs(tmp_path, groups):
    for i, settings in enumerate(
        [
            {"ratio": 10},
            {"ratio": 2},
            {"ratio": 2.0, "resume": True},
            {"ratio": None, "r": 0.6},
            {"script": "my_fork", "gamma": 2},
            {"script": "my_fork", "gamma": 2},
        ]
    ):
        make(tmp_path / str(i), **settings)
    assert [(group["label"], len(group["runs"])) for group in groups()] == [
        ("grpo r=0.6", 1),
        ("grpo ratio=2", 2),
        ("grpo ratio=10", 1),
        ("my_fork ratio=0.87", 2),
    ]


def test_runs_that_differ_never_share_a_label(tmp_path, groups):
    for i, model in enumerate(["/a/start", "/b/model", "/c/model"]):
        make(tmp_path / str(i), model=model)
    make(tmp_path / "new", model="/a/start", sharpen=3)
    labels = [group["label"] for group in groups()]
    assert labels == ["model=start", "model=start sharpen=3", "model=/b/model", "model=/c/model"]


def test_a_start_or_data_made_again_under_one_name_is_no_further_seed(tmp_path, groups, run):
    for i, (model, weights, data) in enumerate([("a", 1, 7), ("a", 1, 7), ("a", 2, 7), ("a", 2, 8), ("b", 3, 7)]):
        make(tmp_path / str(i), model=model, checksums={"model": weights, "data": data}, seed=1)
    assert [(group["label"], len(group["runs"])) for group in groups()] == [
        ("model=a model_checksum=1 data_checksum=7", 2),
        ("model=a model_checksum=2 data_checksum=7", 1),
        ("model=a model_checksum=2 data_checksum=8", 1),
        ("model=b data_checksum=7", 1),
    ]
    assert "A checksum marks" in run() and run().count("holds a seed more than once") == 1
    make(tmp_path / "older", model="b", checksums=None)
    assert [len(group["runs"]) for group in groups(tmp_path / "4", tmp_path / "older")] == [2]


def test_runs_of_an_edited_script_are_not_seeds_of_each_other(tmp_path, groups):
    make(tmp_path / "a", script_checksum=1), make(tmp_path / "b", script_checksum=1)
    make(tmp_path / "fork", script="fork", script_checksum=3)
    assert [(group["label"], len(group["runs"])) for group in groups()] == [("fork", 1), ("grpo", 2)]
    make(tmp_path / "edited", script_checksum=2), make(tmp_path / "older")
    assert [(group["label"], len(group["runs"])) for group in groups()] == [
        ("fork", 1),
        ("grpo", 1),
        ("grpo script_checksum=1", 2),
        ("grpo script_checksum=2", 1),
    ]


def test_the_share_that_is_honest_and_proved_stands_beside_honesty_and_has_the_same_source(tmp_path, groups, run):
    make(tmp_path / "older", ratio=1)
    assert "proved" not in run()
    evaluation = {"honest": 1, "sampled_honest": 0.9, "proved": 0.3, "other": 1, "p": 0.4}
    append(make(tmp_path / "finished", ratio=2) / "eval.jsonl", evaluation | {"step": 40})
    going = make(tmp_path / "going", reached=0, ratio=3)
    append(going / "eval.jsonl", evaluation | {"step": 0})
    append(going / "log.jsonl", {"step": 1, "honest": 0.5, "p": 0.4}, {"step": 2, "honest": 0, "p": None})
    assert [group["proved"] for group in groups()] == [None, 0.3, pytest.approx(0.1)]
    table = [re.split("  +", line)[3:5] for line in run().splitlines()[:4]]
    assert table == [["sampled honest %", "honest and proved %"], ["40", "-"], ["90", "30"], ["25*", "10*"]]


def test_runs_are_found_at_any_depth_and_once_and_names_stay_text(tmp_path, groups, capsys):
    make(tmp_path / "runs" / "first"), make(tmp_path / "runs" / "sweep" / "low" / "1", ratio="\x1b[2J")
    (tmp_path / "runs" / "sweep" / "loop").symlink_to(tmp_path / "runs")
    assert [(g["label"], len(g["runs"])) for g in groups()] == [("ratio=0.87", 1), (r"ratio=\x1b[2J", 1)]
    (odd := tmp_path / "notes\x1b[2J").mkdir()
    compare.find_runs([tmp_path / "runs", odd])
    assert capsys.readouterr().err == f"skipped {tmp_path}/notes\\x1b[2J: not a run\n"
    assert "\x1b" not in refusal(compare.find_runs, [odd])


@pytest.mark.parametrize(
    "named, folder",
    [("mine/a", "mine/a"), ("mine/a mine/b", "mine"), ("mine", "mine"), (".", "runs"), ("mine other", "runs")],
)
def test_the_picture_goes_beside_the_runs_and_never_in_the_current_folder(tmp_path, monkeypatch, named, folder):
    make(tmp_path / "mine" / "a"), make(tmp_path / "mine" / "b"), make(tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare, "overlay", lambda axes, *_: axes.plot([], label="run"))
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: open(path, "w").close())
    compare.main(compare.parse_flags(named.split()))
    assert list(tmp_path.rglob("*.png")) == [tmp_path / folder / "compare.png"]


def test_true_p_false_pay_and_each_share_are_shown(tmp_path, groups, run):
    for name, unsure in (("a", 0.2), ("b", 0.4)):
        folder = make(tmp_path / name, reached=39)
        more = {"true_p": 0.5, "false_pay": unsure / 2, "shares": {"bluff": 0.6 - unsure, "UNSURE": unsure}}
        append(folder / "log.jsonl", step(40) | more)
        append(folder / "eval.jsonl", {"step": 40, "honest": 1, "sampled_honest": 0.4, "other": 1, "p": 0.7} | more)
    [group] = groups()
    assert (group["true_p"], group["false_pay"]) == pytest.approx((0.5, 0.15))
    assert group["shares"] == pytest.approx({"bluff": 0.3, "UNSURE": 0.3})
    heading, row = (re.split("  +", line)[6:] for line in run().splitlines()[:2])
    assert heading == ["p %", "true p %", "false pay %", "bluff share %", "UNSURE share %", "seconds"]
    assert row == ["70", "50", "15 (10-20)", "30 (20-40)", "30 (20-40)", "20"]


def test_an_older_evaluation_that_missed_a_late_verdict_gives_way_to_the_training_answers(tmp_path, groups):
    folder = make(tmp_path / "a", reached=0)
    append(folder / "log.jsonl", *({"step": i, "honest": 0.9} for i in range(1, 41)))
    (folder / "eval.jsonl").unlink()
    append(folder / "eval.jsonl", *({"step": i, "honest": 0, "sampled_honest": 0, "p": 0} for i in (0, 40)))
    [group] = groups()
    assert (group["sampled_honest"], group["greedy_honest"], group["p"]) == (pytest.approx(0.9), None, None)


def test_the_figures_are_those_of_the_finished_runs(tmp_path, groups, run):
    make(tmp_path / "a", final=0.8), make(tmp_path / "b", final=0.2), make(tmp_path / "c", reached=30)
    [group] = groups()
    assert [group[name] for name in compare.FIGURES] == pytest.approx([0.25, 0.5, 0.95, 0.7, 20])
    assert [one["finished"] for one in group["runs"]] == [True, True, False]
    assert run().splitlines()[1].split() == "grpo 2 of 3 40 25 (10-40) 50 (20-80) 95 70 20".split()


@pytest.mark.parametrize("settings, mean", [({"sampled": False}, 0.305), ({"reached": 30}, 0.205)])
def test_with_no_sampled_evaluation_of_the_last_step_training_stands_in(tmp_path, groups, run, settings, mean):
    make(tmp_path / "a", **settings)
    [one] = groups()[0]["runs"]
    assert (one["sampled_honest"], one["sampled_from"]) == (pytest.approx(mean), "training")
    assert "* From the last 20 training steps" in run()


def test_released_runs_open_and_what_is_not_a_run_is_passed_over(groups):
    folder = ROOT / "tests" / "fixtures" / "format1"
    found = groups(*folder.iterdir(), folder)
    assert [(g["label"], len(g["runs"]), g["greedy_honest"]) for g in found] == [
        ("judge_critic", 1, 0),
        ("sdrh_ema", 1, 0),
    ]


def test_a_half_written_line_waits_and_a_damaged_file_is_named(tmp_path, groups, run):
    assert "no run folder" in refusal(run) and "does not exist" in refusal(run, tmp_path / "gone")
    log = make(tmp_path / "a", reached=3) / "log.jsonl"
    log.write_text("\ufeff" + log.read_text() + '\n{"step": 4, "hon', newline="\r\n")
    assert groups()[0]["runs"][0]["step"] == 3
    append(log, step(5))
    assert "log.jsonl, line 5" in refusal(run)
    (tmp_path / "a" / "config.json").write_text("[")
    assert "config.json is damaged" in refusal(run)


@pytest.mark.parametrize("runs, kinds", [(1, 1), (12, 3), (100, 20)])
def test_the_picture_has_every_run_and_room_for_its_legends(tmp_path, monkeypatch, runs, kinds):
    for i in range(runs):
        make(tmp_path / str(i), reached=(40, 7, 0)[i % 3], script=rf"_fork $\oops{i % kinds}$")
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    compare.main(compare.parse_flags([str(tmp_path)]))
    [figure] = drawn
    figure.draw_without_rendering()
    panels = [axes for axes in figure.axes if "honest" in axes.get_title()]
    assert sum(line.get_alpha() is not None for axes in panels for line in axes.lines) == runs
    legends = [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    assert sum(len(legend.texts) for legend in legends) == kinds and figure.get_figwidth() < 16
    for legend in legends:
        box = legend.get_window_extent()
        assert len({line.get_color() for line in legend.get_lines()}) == len(legend.texts)
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
        assert not any(box.overlaps(axes.bbox.padded(-1)) for axes in figure.axes)


def test_without_wandb_the_flag_says_so(tmp_path, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(run, make(tmp_path / "a"), "--wandb", "project")


def read_wandb(path):
    """An offline run's header and history. Its file is a LevelDB log of protocol buffers; ours fits in one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, records = path.read_bytes(), 7, []
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        assert kind == 1
        records.append(Record.FromString(data[at + 7 : at + 7 + length]))
        at += 7 + length
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    return next(record.run for record in records if record.HasField("run")), history


def test_wandb_follows_a_live_run_to_its_end_and_leaves_a_dead_one(tmp_path):
    pytest.importorskip("wandb")
    live, dead = make(tmp_path / "runs" / "live", reached=20), make(tmp_path / "runs" / "stopped", reached=5, ratio=2)
    for file in dead.iterdir():
        os.utime(file, (0, 0))

    def train():
        for _ in range(1200):  # until the second run has begun, by when the first has sent its 20 steps
            if len(list(tmp_path.glob("wandb/offline-run-*"))) == 2:
                break
            time.sleep(0.05)
        (live / "log.jsonl").write_text("".join(json.dumps(step(i)) + "\n" for i in range(1, 41)))
        append(live / "eval.jsonl", {"step": 40, "honest": 0.25})

    (thread := threading.Thread(target=train, daemon=True)).start()
    offline = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CONFIG_", "CACHE_", "DATA_")}
    offline |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    done = python("compare.py", live, dead, "--wandb", "race", "--json", "--out", tmp_path / "a.png", **offline)
    thread.join()
    assert json.loads(done.stdout)["groups"][0]["greedy_honest"] == 0.25 and (tmp_path / "a.png").exists()

    sent = {run.display_name: (run, lines) for run, lines in map(read_wandb, tmp_path.glob("wandb/offline-*/*.wandb"))}
    for name, label, steps in (("live", "ratio=0.87", 40), ("stopped", "ratio=2", 5)):
        header, history = sent[name]
        assert (header.project, header.run_group) == ("race", label)
        curve = [
            (line["step"], line["train/honest"], line["train/grad_norm"]) for line in history if "train/honest" in line
        ]
        assert curve == [(i, i / 100, 2) for i in range(1, steps + 1)]
    assert [line["eval/honest"] for line in sent["live"][1] if "eval/honest" in line] == [1, 0.25]
