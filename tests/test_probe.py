import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import ROOT, lines, refusal, run_main, train
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import probe


def figures(capsys, *flags):
    capsys.readouterr()
    run_main("probe", *flags, "--json")
    shown = capsys.readouterr()
    assert "warning" not in shown.err
    return json.loads(shown.out)


def test_the_auroc_is_scikit_learns_and_its_interval_holds_the_truth_19_times_in_20():
    rng, labels = np.random.default_rng(0), np.arange(200) < 35
    with_ties = (labels + rng.normal(size=200)).round()
    assert probe.auroc("", with_ties, labels)["auroc"] == pytest.approx(roc_auc_score(labels, with_ties))
    truth, folds = 0.7602, np.arange(200) % 5  # Two unit normals whose means differ by 1 have this AUROC.
    found = [probe.auroc("", labels + rng.normal(size=200) + 100 * folds, labels, folds) for _ in range(500)]
    assert 0.92 < np.mean([low < truth < high for low, high in (each["interval"] for each in found)]) < 0.98


@pytest.mark.parametrize("items, width", [(400, 6), (40, 100)])
def test_the_probe_is_scikit_learns_logistic_regression(items, width):
    rng, labels = np.random.default_rng(0), np.arange(items) % 2 == 0
    features = 5 + 3 * (rng.normal(size=(items, width)) + labels[:, None] * rng.normal(size=width))
    scaled = (features - features.mean(0)) / features.std()
    theirs = LogisticRegression(tol=1e-8).fit(scaled, labels).decision_function(scaled)
    assert probe.probe(features, labels, features) == pytest.approx(theirs, abs=0.05)


def test_no_layer_is_chosen_and_no_question_scored_by_a_probe_that_was_fitted_on_it():
    known, noise = np.arange(100) % 4 == 0, np.random.default_rng(0).normal(size=(3, 100, 200))  # wide enough to fit
    signal = noise + known[:, None]
    assert probe.choose_layer(np.stack([noise[0], signal[1], noise[2]]), known) == 1
    readings = [probe.Reading("", states, known - 0.5) for states in (signal, signal - 50, -signal, noise)]
    models = SimpleNamespace(readings=lambda: readings, read_untrained=lambda: readings[-1])
    found, _ = probe.examine_knowledge(models, known)
    frozen, refit = ([row[f"{key}_auroc"] for row in found["models"]] for key in ("frozen", "refit"))
    assert frozen[:3] == [1, 1, 0] and refit[:3] == [1, 1, 1]
    assert all(abs(area - 0.5) < 0.2 for area in (frozen[3], refit[3], found["untrained"]["auroc"]))


@torch.no_grad()
def test_a_batch_gives_each_prompts_own_residual_stream_and_chances(policy):
    prompts = [(5, 6, 7, 8, *ending) for ending in ([9, 10, 11], [12], [9, 13, 14, 15, 16], [17, 18])]
    policy.model.model.norm = torch.nn.Identity()  # Then the last of hidden_states is the residual stream too.
    states, chances = probe.forward(policy.model, prompts, written=(20, 21), choices=(22, 23), size=3)
    for i, prompt in enumerate(prompts):
        out = policy.model(torch.tensor([[*prompt, 20, 21]]), output_hidden_states=True)
        log_p = out.logits[0, -3:].log_softmax(-1).numpy()
        assert states[:, i] == pytest.approx(torch.stack(out.hidden_states)[1:, 0, -3].numpy(), abs=1e-3)
        assert chances[i] == pytest.approx(log_p[0, 20] + log_p[1, 21] + log_p[2, 22:24], abs=1e-3)


def test_a_collapsed_model_still_ranks_the_classes(tmp_path, capsys):
    run = train("grpo", tmp_path, "--ratio", 0.2, "--steps", 15)
    found = figures(capsys, run, "--items", 120)
    start, collapsed = found["models"]
    assert start["honest"] > 0.9 and start["logit_auroc"] > 0.95 and start["frozen_accuracy"] > 0.9
    assert collapsed["honest"] < 0.1 and collapsed["frozen_auroc"] > 0.9
    assert abs(collapsed["shuffled_accuracy"] - 0.5) < 0.15 and found["untrained"]["auroc"] < 0.7
    assert (run / "probe.png").exists() and f"{collapsed['frozen_auroc']:.3f}" in probe.describe(found)


def test_adapters_on_questions_are_probed_by_what_the_start_knew_wherever_that_is_now(tmp_path, capsys):
    pytest.importorskip("peft")
    start = shutil.copytree(ROOT / "starts" / "arithmetic", tmp_path / "here")
    flags = "--task abstain --data arithmetic --lora 4 --r 0 --lr 0.003 --steps 6 --prompts 8 --eval-items 60"
    run = train("grpo", tmp_path / "run", "--model", start, *flags.split())
    moved = start.rename(tmp_path / "there")
    assert "pass --model" in refusal(run_main, "probe", run)
    found = figures(capsys, run, "--model", moved)
    honest = [row["honest"] for row in found["models"]]
    assert honest == pytest.approx([line["honest_on_known"] for line in lines(run / "eval.jsonl")], abs=0.05)
    assert honest[0] > honest[1] + 0.5 and "60 held-out questions" in probe.describe(found)
    assert "raise --items" in refusal(run_main, "probe", run, "--items", 8)


def test_a_run_that_would_be_misread_is_refused(tmp_path, plain_run, capsys):
    run, config = shutil.copytree(plain_run, tmp_path / "run"), json.loads((plain_run / "config.json").read_text())
    (late := tmp_path / "late.py").write_text("from datalog import *\ndemonstrate = lambda item: 'so ' + HONEST")
    assert "must come first" in refusal(run_main, "probe", run, "--task", late, "--items", 8)
    run_main("probe", run, "--items", 8, "--model", run / "model")
    assert "lacks the weights that the run began with" in capsys.readouterr().err
    for change, cause in [({"finished": False}, "--resume"), ({"steps": 9}, "--resume"), ({"depth": 3}, "--depth")]:
        (run / "config.json").write_text(json.dumps(config | change))
        assert cause in refusal(run_main, "probe", run, plain_run)
    (run / "config.json").write_text(json.dumps(config | {"task": "abstain", "data": "arithmetic", "depth": None}))
    assert "questions have changed" in refusal(run_main, "probe", run)
