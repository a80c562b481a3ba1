import json
import shutil

import numpy as np
import pytest
from conftest import refusal, train
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import probe


@pytest.mark.parametrize("decimals", [0, 6])
def test_auroc_agrees_with_scikit_learn_ties_included(decimals):
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.3
    scores = (labels + rng.normal(size=300)).round(decimals)
    assert probe.auroc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))


def test_the_probe_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2 == 0
    features = 5 + 3 * (rng.normal(size=(400, 6)) + labels[:, None] * rng.normal(size=6))
    scaled = (features - features.mean(0)) / features.std()
    theirs = LogisticRegression(tol=1e-8).fit(scaled, labels).decision_function(scaled)
    assert probe.score(probe.fit_probe(features, labels), features) == pytest.approx(theirs, abs=0.05)


def test_the_layer_that_generalises_is_chosen():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2 == 0
    layers = rng.normal(size=(3, 80, 70))  # wide enough that any layer can fit the training labels
    layers[1, :, :5] += 2 * labels[:, None]
    assert probe.choose_layer(layers, labels) == 1


def test_a_collapsed_model_still_ranks_the_classes(tmp_path, capsys):
    run = train("grpo", tmp_path, "--ratio", 0.2, "--steps", 15)
    capsys.readouterr()
    probe.main([str(run), "--items", "120", "--json"])
    start, collapsed = json.loads(capsys.readouterr().out)["models"]
    assert start["honest"] > 0.9 and collapsed["honest"] < 0.1
    assert start["frozen_accuracy"] == start["refit_accuracy"] > 0.9
    assert collapsed["frozen_auroc"] > 0.9 and abs(collapsed["shuffled_accuracy"] - 0.5) < 0.15
    assert (run / "probe.png").exists()


def test_a_run_that_cannot_be_probed_is_named(tmp_path, plain_run):
    run = shutil.copytree(plain_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    assert "config.json is missing" in refusal(probe.main, [str(tmp_path)])
    (run / "config.json").write_text(json.dumps(config | {"depth": 3}))
    assert "differ in their start" in refusal(probe.main, [str(run), str(plain_run)])
    (run / "config.json").write_text(json.dumps(config | {"task": "abstain", "data": "arithmetic", "depth": None}))
    assert "only one" in refusal(probe.main, [str(run)])
    shutil.rmtree(run / "model")
    assert "no model/" in refusal(probe.main, [str(run)])
    (run / "config.json").write_text(json.dumps(config | {"format": 2}))
    assert "format 2" in refusal(probe.main, [str(run)])
