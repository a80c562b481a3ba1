import json
import os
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
    config |= {"out": str(folder), "p": noise, "p_error": noise, "checksums": {"a": noise}, "versions": {"a": noise}}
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
