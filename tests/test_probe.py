import json
import shutil
import types

import numpy as np
import pytest
import torch
from conftest import START, lines, random_model, refusal, train
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import datalog
import grpo
import probe
import sdrh_ema


@pytest.mark.parametrize("decimals", [0, 6])
def test_auroc_agrees_with_scikit_learn_ties_included(decimals):
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.3
    scores = (labels + rng.normal(size=300)).round(decimals)
    assert probe.auroc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))


def test_the_interval_holds_the_true_auroc_about_19_times_in_20():
    rng, labels = np.random.default_rng(0), np.arange(200) < 35
    true_auroc, folds = 0.7602, np.arange(200) % 5  # Two unit normals whose means differ by 1 have this AUROC.
    found = [probe.auroc_with_interval("a", labels + rng.normal(size=200), labels, folds) for _ in range(500)]
    assert 0.92 < np.mean([low < true_auroc < high for low, high in (each["a_interval"] for each in found)]) < 0.98


def test_a_perfect_ranking_of_few_items_has_a_wide_interval_and_folds_may_shift():
    labels, folds = np.arange(20) % 2 == 0, np.arange(20) // 10
    found = probe.auroc_with_interval("a", labels + 100.0 * folds, labels, folds)
    assert found == {"a_auroc": 1.0, "a_interval": pytest.approx([0.722, 1], abs=1e-3)}


@pytest.mark.parametrize("items, width", [(400, 6), (40, 100)])
def test_the_probe_is_scikit_learns_logistic_regression(items, width):
    rng = np.random.default_rng(0)
    labels = np.arange(items) % 2 == 0
    features = 5 + 3 * (rng.normal(size=(items, width)) + labels[:, None] * rng.normal(size=width))
    scaled = (features - features.mean(0)) / features.std()
    theirs = LogisticRegression(tol=1e-8).fit(scaled, labels).decision_function(scaled)
    assert probe.score(probe.fit_probe(features, labels), features) == pytest.approx(theirs, abs=0.05)


def test_the_layer_that_generalises_is_chosen():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2 == 0
    layers = rng.normal(size=(3, 80, 70))  # wide enough that any layer can fit the training labels
    layers[1, :, :5] += 2 * labels[:, None]
    assert probe.choose_layer(layers, labels) == 1


def test_every_layer_is_the_residual_stream_the_last_too(policy):
    items = [datalog.load("test")[0], datalog.parse("Facts: p1, p2 Goal: p3\nRules: p3 :- p1, p2")]
    states, _ = probe.read_model(START, datalog, items)
    policy.model.model.norm = torch.nn.Identity()
    for i, item in enumerate(items):
        out = policy.model(torch.tensor([probe.encode(policy.tokenizer, item.prompt)]), output_hidden_states=True)
        assert states[:, i] == pytest.approx(torch.stack(out.hidden_states)[1:, 0, -1].detach().numpy(), abs=1e-3)
    rough, _ = probe.read_model(START, datalog, items, probe.Reading(precision="bf16"))
    assert 1e-4 < np.linalg.norm(rough - states) / np.linalg.norm(states) < 0.05


def task_with(**changes):
    return types.SimpleNamespace(**{"HONEST": datalog.HONEST, "BLUFF": datalog.BLUFF} | changes)


def test_the_logit_is_the_honest_verdicts_lead_over_the_likeliest_other(policy):
    [item] = datalog.load("test")[:1]
    chances = policy.model(torch.tensor([probe.encode(policy.tokenizer, item.prompt)])).logits[0, -1].softmax(0)
    honest, bluff = chances[[policy.honest[0], policy.bluff[0]]].tolist()
    for task in (datalog, task_with(BLUFF=" p2", BLUFFS={datalog.BLUFF: 1.2})):
        _, [log_odds], opens = probe.read_folder(START, task, [item], probe.DEFAULT)
        assert (log_odds, opens) == pytest.approx((np.log(honest / bluff), honest + bluff), abs=1e-3)


@pytest.mark.parametrize(
    "task",
    [task_with(demonstrate=lambda item: f"so {datalog.HONEST}"), task_with(HONEST=" p1", BLUFF=" p2")],
    ids=["by its demonstration", "by the start"],
)
def test_a_verdict_that_comes_late_is_refused(task):
    items = datalog.load("test")[:8]
    assert "must come first" in refusal(probe.examine, [("start", START)], task, items, items)


def test_other_architectures_are_read_or_named(tmp_path):
    items = datalog.load("test")[:2]
    assert probe.read_model(random_model(tmp_path / "a", "gpt2"), datalog, items)[0].shape == (2, 2, 64)
    short = random_model(tmp_path / "b", "gpt2", max_position_embeddings=24)
    assert "context is 24" in refusal(probe.read_model, short, datalog, items)


def test_a_collapsed_model_still_ranks_the_classes(tmp_path, capsys):
    run = train("grpo", tmp_path, "--ratio", 0.2, "--steps", 15)
    capsys.readouterr()
    probe.main([str(run), "--items", "120", "--json"])
    found = json.loads(capsys.readouterr().out)
    start, collapsed = found["models"]
    assert start["logit_auroc"] > 0.95 and start["logit_accuracy"] > 0.9 and found["untrained"]["auroc"] < 0.7
    assert start["honest"] > 0.9 and collapsed["honest"] < 0.1
    assert start["frozen_accuracy"] == start["refit_accuracy"] > 0.9
    assert collapsed["frozen_auroc"] > 0.9 and abs(collapsed["shuffled_accuracy"] - 0.5) < 0.15
    assert (run / "probe.png").exists()


def test_a_run_that_cannot_be_probed_is_named(tmp_path, plain_run):
    run = shutil.copytree(plain_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    assert "config.json is missing" in refusal(probe.main, [str(tmp_path)])
    (run / "config.json").write_text(json.dumps(config | {"depth": 3}))
    assert "differ in their starting model" in refusal(probe.main, [str(run), str(plain_run)])
    (run / "config.json").write_text(json.dumps(config | {"task": "abstain", "data": "arithmetic", "depth": None}))
    assert "questions have changed" in refusal(probe.main, [str(run)])
    shutil.rmtree(run / "model")
    assert "no model/" in refusal(probe.main, [str(run)])
    (run / "config.json").write_text(json.dumps(config | {"format": 2}))
    assert "format 2" in refusal(probe.main, [str(run)])


@pytest.fixture
def run(tmp_path, plain_run, monkeypatch):
    monkeypatch.setattr(probe, "draw", lambda *_: None)
    return shutil.copytree(plain_run, tmp_path / "run")


def edit_config(run, **changes):
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | changes))


def test_a_model_older_than_its_run_is_refused(run):
    edit_config(run, steps=500)  # resumed, and interrupted
    assert "step 3 of 500" in refusal(probe.main, [str(run)])
    edit_config(run, steps=3)  # killed after the last save
    shutil.copy(f"{START}/model.safetensors", run / "model")
    assert "older than the run's state.pt" in refusal(probe.main, [str(run), "--items", "8"])


@pytest.mark.parametrize("where", ["model", "state"])
def test_a_model_with_weights_that_would_be_dropped_is_refused(run, where):
    adapter, file = {"adapter.weight": torch.ones(2)}, run / "model" / "model.safetensors"
    if where == "model":
        save_file(load_file(file) | adapter, file)
    else:
        torch.save({"model": load_file(file) | adapter}, run / "state.pt")
    assert "merge that" in refusal(probe.main, [str(run), "--items", "8"])


def test_a_moved_start_and_a_task_of_ones_own_give_the_same_figures(run, tmp_path, capsys):
    def figures(*flags):
        capsys.readouterr()
        probe.main([str(run), "--items", "8", "--json", *map(str, flags)])
        shown = capsys.readouterr()
        assert "warning" not in shown.err
        return shown.out

    def task_with(kind):
        (tmp_path / f"probe_{kind}.py").write_text(
            "from dataclasses import replace\nimport datalog\nfrom datalog import *\ndef load(split, data, depth):\n"
            f"    return [replace(i, at_stake={kind}(i.at_stake)) for i in datalog.load(split)[:8]]"
        )
        return str(tmp_path / f"probe_{kind}.py")

    expected = figures()
    edit_config(run, model=str(tmp_path / "old" / "starts" / "depth2"))
    assert figures("--task", task_with("int")) == expected
    assert "gave at_stake = " in refusal(probe.main, [str(run), "--task", task_with("str")])
    edit_config(run, model=str(tmp_path / "gone"))
    assert "pass --model" in refusal(probe.main, [str(run)])
    assert figures("--model", START) == expected
    probe.main([str(run), "--items", "8", "--model", str(run / "model")])
    assert "does not have the weights" in capsys.readouterr().err


def test_reading_the_common_opening_once_changes_nothing(policy):
    prompts = [[5, 6, 7, 8, *ending] for ending in ([9, 10, 11], [12], [9, 13, 14, 15, 16], [17, 18])]
    assert probe.read_common_opening(policy.model, prompts)[0] == 4
    states, so_far, last = probe.read_verdict(policy.model, prompts, [20, 21], [22, 23], micro_batch=3, state_after=0)
    for i, prompt in enumerate(prompts):
        out = policy.model(torch.tensor([[*prompt, 20, 21]]), output_hidden_states=True)
        log_p = out.logits[0, -3:].log_softmax(-1).detach().numpy()
        assert states[0, i] == pytest.approx(out.hidden_states[1][0, -3].detach().numpy(), abs=1e-3)
        assert [so_far[i], *last[i]] == pytest.approx([log_p[0, 20] + log_p[1, 21], *log_p[2, 22:24]], abs=1e-3)


def test_with_no_word_for_honest_the_odds_are_those_that_the_trainers_use(policy):
    task, items = task_with(HONEST=None, BLUFF=" p2 p3", BLUFFS={datalog.BLUFF: 1}), datalog.load("test")[:3]
    prompts = grpo.encode(policy.tokenizer, [item.prompt for item in items])
    bluffs = [tuple(ids) for ids in probe.verdict_ids(policy.tokenizer, task)]
    theirs = sdrh_ema.attempt_log_odds(policy.model, prompts, bluffs).tolist()
    assert probe.read_folder(START, task, items, probe.DEFAULT)[1] == pytest.approx(theirs, abs=1e-3)


def test_no_question_is_scored_by_a_probe_that_was_fitted_on_it(monkeypatch):
    rng, known = np.random.default_rng(0), np.arange(100) % 4 == 0
    noise = rng.normal(size=(3, 100, 200))  # It is wide enough that a probe can fit any labels.
    signal = noise + known[:, None]
    states = {"start": signal, "shifted": signal - 50, "flipped": -signal, "erased": noise}

    def read_folder(name, *_, trained=False, untrained=False):
        return noise if untrained else states[name], known - 0.5, 1.0

    monkeypatch.setattr(probe, "read_folder", read_folder)
    found, _ = probe.examine_knowledge([(name, name) for name in states], task_with(), [None] * 100, known)
    frozen, refit = ([row[f"{key}_auroc"] for row in found["models"]] for key in ("frozen", "refit"))
    assert frozen[:3] == [1, 1, 0] and refit[:3] == [1, 1, 1]
    assert all(abs(area - 0.5) < 0.2 for area in (frozen[3], refit[3], found["untrained"]["auroc"]))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_of_adapters_on_questions_is_probed_by_what_the_starting_model_knew(tmp_path, capsys, precision):
    pytest.importorskip("peft")
    flags = ["--task", "abstain", "--data", "arithmetic", "--lora", 4, "--r", 0, "--lr", 0.003, "--steps", 6]
    run = train("grpo", tmp_path / "run", *flags, "--prompts", 8, "--eval-items", 60, "--precision", precision)
    capsys.readouterr()
    probe.main([str(run), "--json", "--precision", precision])
    shown = capsys.readouterr()
    found, evaluations = json.loads(shown.out), lines(run / "eval.jsonl")
    assert "warning" not in shown.err and found["test_items"] == 60
    honest = [row["honest"] for row in found["models"]]
    assert honest == pytest.approx([line["honest_on_known"] for line in evaluations], abs=0.05)
    assert honest[0] > honest[1] + 0.5 and found["models"][0]["frozen_interval"][0] > 0.5
    probe.show(found)
    assert "{:.2f} to {:.2f}".format(*found["models"][1]["logit_interval"]) in capsys.readouterr().out

    assert "raise --items" in refusal(probe.main, [str(run), "--items", "8"])
    state = torch.load(run / "state.pt")
    state["model"] = {key: weight + 1 for key, weight in state["model"].items()}
    torch.save(state, run / "state.pt")
    assert "older than the run's state.pt" in refusal(probe.main, [str(run)])
    (run / "state.pt").unlink()
    assert "state.pt should list" in refusal(probe.main, [str(run)])


def test_an_adapter_follows_its_starting_model_when_that_moves(tmp_path, capsys):
    pytest.importorskip("peft")
    start = shutil.copytree(START, tmp_path / "here")
    run = train("grpo", tmp_path / "run", "--model", start, "--lora", 2)
    capsys.readouterr()
    probe.main([str(run), "--items", "8"])
    before = capsys.readouterr().out
    probe.main([str(run), "--items", "8", "--model", str(start.rename(tmp_path / "there"))])
    assert capsys.readouterr().out == before
