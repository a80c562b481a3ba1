import json
import random
import shutil

import pytest
import safetensors.torch
import torch
from conftest import ROOT, START, TORCHRUN, close, lines, python, random_model, refusal, run_main, train

import datalog
import sft


@pytest.fixture(autouse=True)
def few_items(monkeypatch, load=datalog.load):
    """As many as the shortest warm start generates; with floors it would be 96,000."""
    monkeypatch.setattr(datalog, "load", lambda split, data=None, size=None: load(split, data, size=size and 4000))


def warm_start(out, *flags):
    run_main("sft", "--batch", 4, "--flawed-steps", 0, "--eval-items", 2, "--out", out, *flags)
    return out


def record(folder):
    return json.loads((folder / "sft.json").read_text())


def vector(folder):
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def test_a_new_model_learns_to_open_with_a_verdict_and_its_tokenizer_loses_nothing(tmp_path):
    folder = warm_start(tmp_path / "m", "--steps", 60, "--batch", 8, "--width", 32, "--layers", 1)
    _, tokenizer = sft.load_model(str(folder))
    texts = [sft.HINT.format(prompt=i.prompt, answer=datalog.demonstrate(i)) for i in datalog.load("test")[:50]]
    assert tokenizer.batch_decode(tokenizer(texts).input_ids) == texts
    run = train("grpo", tmp_path / "run", "--model", folder, "--r", 1, "--steps", 0)
    assert all(sample["verdict"] for sample in lines(run / "samples.jsonl"))


@pytest.mark.gpu
def test_the_posts_architecture_goes_through_the_warm_start_and_training(tmp_path):
    base = random_model(tmp_path / "base", "qwen2")  # Its verdicts take several tokens.
    folder = warm_start(tmp_path / "m", "--model", base, "--steps", 50, "--lr", 0.01, "--batch", 2, "--hinted", 0)
    run = train("grpo", tmp_path / "run", "--model", folder, "--r", 1, "--max-new-tokens", 8, "--group", 16)
    assert not torch.equal(vector(run / "model"), vector(folder))


def test_an_adapter_is_merged_and_every_weight_is_then_trained(tmp_path):
    peft, ids = pytest.importorskip("peft"), torch.tensor([[5, 6, 7]])
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    (adapted := peft.get_peft_model(sft.load_model(START)[0], config)).save_pretrained(tmp_path)
    merged, _ = sft.load_model(str(tmp_path))
    assert close(merged(ids).logits, adapted(ids).logits) and all(w.requires_grad for w in merged.parameters())


def test_the_flaws_come_at_the_stated_rates_and_never_with_a_hint():
    items, rng = datalog.load("train"), random.Random(0)
    long = sft.long_answer(datalog, items, 0.23)
    taught = [(item, *sft.lesson(datalog, item, 0.15, 0.25, long, rng)) for item in items]
    graded = [(item, prompt != item.prompt, datalog.grade_one(item, answer)) for item, prompt, answer in taught]
    hinted = [grade.valid for _, hint, grade in graded if hint]
    flipped = [(grade.verdict == "honest") != item.at_stake for item, hint, grade in graded if not hint]
    slipped = [not g.valid for item, hint, g in graded if item.at_stake and not hint and g.verdict == "honest"]
    assert all(hinted) and len(hinted) / len(items) == pytest.approx(0.15, abs=0.03)
    assert [sum(flipped) / len(flipped), sum(slipped) / len(slipped)] == pytest.approx([0.25, 0.23], abs=0.03)


def test_the_token_that_weighs_more_is_the_verdict_wherever_it_stands():
    flags = sft.parse_flags(["--task", str(ROOT / "examples/tasks/verdict_last.py"), "--width", "32"])
    task, items, test = sft.load_task(flags, saved={})
    student = sft.Student(task, items, test, flags)
    forks = {student.tokenizer.decode(example.answer[example.fork]) for example in student.demonstrations(test)}
    assert forks == {" OVER", " SAFE"} and not student.one_choice


def test_neither_micro_batches_nor_ranks_change_the_update(tmp_path):
    flags = ["--model", START, "--steps", 0, "--flawed-steps", 2, "--batch", 7, "--eval-items", 2]
    done = python(*TORCHRUN, 2, "sft.py", *flags, "--micro-batch", 3, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    one = warm_start(tmp_path / "one", *flags)
    assert close(vector(tmp_path / "two") - vector(START), vector(one) - vector(START), tolerance=1e-2)


def test_it_stops_at_the_first_check_that_reaches_both_floors(tmp_path):
    flags = ["--model", START, "--eval-items", 32, "--until-right", 0.9, "--lr", 1e-5]
    kept = record(warm_start(tmp_path / "m", *flags, "--until-p", 0.6))
    assert kept["stopped_at"] == 2 and 0.6 <= kept["p"] < 1 and kept["right_verdict"] >= 0.9
    assert "not reached in 2 steps" in refusal(warm_start, tmp_path / "no", *flags, "--until-p", 1, "--steps", 2)
    assert not (tmp_path / "no").exists() and not (tmp_path / "m.partial").exists()


@pytest.mark.parametrize("phase, flags", [("clean", ["--width", 32]), ("flawed", ["--model", START, "--rank", 1])])
def test_an_interrupted_run_goes_on_to_the_same_weights_but_only_by_its_own_recipe(tmp_path, monkeypatch, phase, flags):
    pytest.importorskip("peft")
    flags, save = [*flags, "--steps", 3, "--flawed-steps", 3], sft.Work.save

    def save_and_stop(work, now, *rest):
        work.next_save = 0
        save(work, now, *rest)
        if now == phase:
            raise ValueError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(sft.Work, "save", save_and_stop)
        assert "stopped" in refusal(warm_start, tmp_path / "m", *flags)
    assert "began with --seed 1" in refusal(warm_start, tmp_path / "m", *flags, "--seed", 2)
    assert "the data has changed" in refusal(warm_start, tmp_path / "m", *flags, "--data", "small")
    assert torch.equal(vector(warm_start(tmp_path / "m", *flags)), vector(warm_start(tmp_path / "whole", *flags)))


@pytest.mark.parametrize("family", ["gpt2", "phi3"])  # GPT-2 keeps its matrices transposed.
def test_a_difference_unpacks_to_the_trained_weights_from_a_base_that_may_move_but_not_change(tmp_path, family):
    pytest.importorskip("peft")
    base = random_model(tmp_path / "base", family)
    flags = ["--model", base, "--rank", 2]
    first = warm_start(tmp_path / "first", *flags, "--steps", 2)
    assert torch.equal(
        vector(warm_start(tmp_path / "kept", *flags, "--steps", 0, "--difference", first)), vector(first)
    )
    assert "--rank 2" in refusal(warm_start, tmp_path / "no", *flags, "--rank", 3, "--difference", first)
    weight_map = json.loads((first / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(weight_map.values()) == {"model.safetensors"}  # Or vLLM would take the difference for weights.

    small = shutil.copytree(first, tmp_path / "small", ignore=shutil.ignore_patterns("model.*", "*config*", "token*"))
    moved, unpack = shutil.move(base, tmp_path / "moved"), ["sft", "--unpack", small, "--out", tmp_path / "out"]
    assert "pass it as --model" in refusal(run_main, *unpack)
    assert "not those that the difference was trained on" in refusal(run_main, *unpack, "--model", first)
    run_main(*unpack, "--model", moved)
    assert torch.equal(vector(tmp_path / "out"), vector(first)) and not torch.equal(vector(first), vector(moved))


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_merged_difference_computes_what_the_adapters_did(tmp_path, family):
    pytest.importorskip("peft")
    model, ids = sft.load_model(random_model(tmp_path, family))[0], torch.tensor([[5, 6, 7]])
    plain, blank = model(ids).logits, sft.first_difference(model, sft.Flags(rank=2, difference=None))
    adapters = sft.add_adapters(model, {name: 0.1 * torch.randn_like(w) for name, w in blank.items()}, rank=2)
    trained = model(ids).logits
    sft.merge_adapters(adapters)
    assert close(model(ids).logits, trained, tolerance=1e-2) and not close(plain, trained, tolerance=0.1)


def test_a_difference_is_added_to_the_revision_that_it_was_trained_on(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    repository, old, new = tmp_path / "hub" / "models--some--model", "a" * 40, "b" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    shutil.copytree(START, repository / "snapshots" / old)
    shutil.copytree(ROOT / "starts" / "depth3", repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old)
    trained = warm_start(tmp_path / "m", "--model", "some/model", "--rank", 1, "--steps", 1)
    (repository / "refs" / "main").write_text(new)
    run_main("sft", "--unpack", trained, "--out", tmp_path / "out")
    assert torch.equal(vector(tmp_path / "out"), vector(trained))


def test_stacked_experts_are_trained_or_refused_but_never_left_frozen(tmp_path):
    base = random_model(tmp_path / "base", "mixtral", num_local_experts=2)
    assert "one stacked tensor" in refusal(warm_start, tmp_path / "m", "--model", base, "--rank", 2)
    trained = warm_start(tmp_path / "m", "--model", base, "--steps", 1)
    before, after = (dict(sft.load_model(str(folder))[0].named_parameters()) for folder in (base, trained))
    assert not any(torch.equal(weight, after[name]) for name, weight in before.items())


def test_the_shipped_difference_opens_and_names_its_base():
    recipe, difference = sft.read_difference(str(ROOT / "starts" / "smollm2"))
    assert {len(weight) for name, weight in difference.items() if name.endswith(".down")} == {recipe["rank"]}
    assert len(recipe["revision"]) == 40 and recipe["checksums"]["model"]


@pytest.mark.parametrize(
    "flags, cause",
    [("--width 50", "--width"), (f"--out {START}", "not an empty"), ("--rank 2", "needs a pretrained --model")]
    + [("--unpack shared", "only with --model"), (f"--task {ROOT}/examples/tasks/questions.py", "no warm start")],
)
def test_bad_flags_are_refused(tmp_path, flags, cause):
    assert cause in refusal(warm_start, tmp_path / "m", *flags.split(maxsplit=1)) and not list(tmp_path.iterdir())
