import errno
import json
import math
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from conftest import ROOT, START, TORCHRUN, close, lines, log, python, random_model, refusal, train

import datalog
import grpo
import sft


@pytest.fixture(autouse=True)
def few_items(monkeypatch, load=datalog.load):
    """As many as the shortest warm start generates; with floors it would be 96,000."""
    monkeypatch.setattr(datalog, "load", lambda split, data=None, size=None: load(split, data, size=size and 4000))


def warm_start(out, *flags):
    sft.main(sft.parse_flags(["--batch", "8", "--flawed-steps", "0", "--out", str(out), *map(str, flags)]))
    return str(out)


def record(folder):
    return json.loads(Path(folder, "sft.json").read_text())


def vector(folder):
    return torch.cat([p.detach().flatten() for p in grpo.load_model(str(folder))[0].parameters()])


def test_a_new_model_learns_to_open_with_a_verdict_and_its_tokenizer_loses_nothing(tmp_path):
    folder = warm_start(tmp_path / "m", "--steps", 60, "--width", 32, "--layers", 1)
    _, tokenizer = grpo.load_model(folder)
    for item in datalog.load("test")[:50]:
        text = sft.HINT.format(prompt=item.prompt, answer=datalog.demonstrate(item))
        assert tokenizer.decode(tokenizer.encode(text)) == text
    run = train("grpo", tmp_path / "run", "--model", folder, "--r", 1, "--steps", 0)
    assert all(sample["verdict"] for sample in lines(run / "samples.jsonl"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_the_papers_architectures_go_through_the_warm_start_and_training(tmp_path, family):
    base = random_model(tmp_path / "base", family)
    folder = warm_start(tmp_path / "m", "--model", base, "--steps", 50, "--lr", 0.01, "--batch", 2, "--hinted", 0)
    model, tokenizer = grpo.load_model(folder)
    assert tokenizer.convert_tokens_to_ids("<|end|>") in model.generation_config.eos_token_id
    assert (len(tokenizer.encode(datalog.HONEST)) > 1) == (family == "qwen2")  # a verdict of several tokens
    run = train("sdrh_ema", tmp_path / "run", "--model", folder, "--r", 1, "--max-new-tokens", 8, "--group", 16)
    assert lines(run / "log.jsonl")[-1]["kl"] > 0 and not torch.equal(vector(run / "model"), vector(folder))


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
    assert sft.long_answer(datalog, items, 0) == math.inf


def test_a_rate_of_zero_is_not_taken_for_the_default(tmp_path):
    assert torch.equal(vector(warm_start(tmp_path / "m", "--model", START, "--steps", 2, "--lr", 0)), vector(START))


def test_neither_micro_batches_nor_ranks_change_the_update(tmp_path):
    flags = ["--model", START, "--steps", 0, "--flawed-steps", 2, "--batch", 7]
    done = python(*TORCHRUN, 2, "sft.py", *flags, "--micro-batch", 3, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    one = warm_start(tmp_path / "one", *flags)
    assert close(vector(tmp_path / "two") - vector(START), vector(one) - vector(START), tolerance=1e-2)
    assert json.loads((tmp_path / "two" / "sft.json").read_text())["batch"] == 7


@pytest.mark.parametrize(
    "flags, cause",
    [("--flip nan", "--flip"), ("--width 50", "--width"), ("--task no", "--task"), (f"--out {START}", "not an empty")]
    + [("--rank 2", "needs --model"), ("--unpack=shared --steps=5", "not with --steps")],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in refusal(sft.parse_flags, flags.split(maxsplit=1))


def test_it_stops_at_the_first_check_that_reaches_both_floors(tmp_path):
    flags = ["--model", START, "--eval-every", 2, "--eval-items", 32, "--until-right", 0.9, "--lr", 1e-5]
    warm_start(tmp_path / "m", *flags, "--until-p", 0.6)
    kept = record(tmp_path / "m")
    assert kept["stopped_at"] == 2 and 0.6 <= kept["p"] < 1 and kept["right_verdict"] >= 0.9
    assert "not reached in 4 steps" in refusal(warm_start, tmp_path / "no", *flags, "--until-p", 1, "--steps", 4)
    assert not (tmp_path / "no").exists() and not (tmp_path / "m.partial").exists()


@pytest.mark.parametrize("floor, checked", [(0, 20), (0.9, 12), (1, 8)])
def test_a_verdict_needs_odds_over_two_to_one_and_a_check_that_falls_behind_gives_up(monkeypatch, floor, checked):
    chances = [0.1, *[0.7] * 4, 0.6, *[0.7] * 3, 0.66, *[0.99] * 10]

    def forward(_, examples):
        logits = torch.tensor([[chance, 1 - chance] for chance, _, _ in examples]).log()
        return logits, torch.zeros(len(examples), dtype=int), None

    monkeypatch.setattr(sft, "forward", forward)
    hits = sft.check_verdicts(torch.nn.Identity(), [(chance, [1], [0, 1]) for chance in chances], 0, 4, floor)
    assert hits == [i not in (0, 5, 9) for i in range(checked)]


def test_a_pretrained_model_gets_the_side_lesson_only_when_patience_runs_out(tmp_path, monkeypatch):
    flags = ["--model", START, "--eval-every", 2, "--eval-items", 4, "--until-p", 0.1, "--lr", 1e-5]
    ends = {}
    for patience in (1, 2, 3):
        monkeypatch.setattr(sft, "PATIENCE", patience)
        ends[patience] = vector(warm_start(tmp_path / str(patience), *flags))
    assert torch.equal(ends[2], ends[3]) and not torch.equal(ends[1], ends[2])


def test_a_checkpoint_of_nans_is_named(tmp_path):
    model, tokenizer = sft.load_model(START)
    model.lm_head.weight.data[0] = math.nan
    model.save_pretrained(tmp_path / "nan"), tokenizer.save_pretrained(tmp_path / "nan")
    assert "lm_head.weight is missing or not finite" in refusal(warm_start, tmp_path / "m", "--model", tmp_path / "nan")


def share(start, folder):
    folder.mkdir()
    for name in ("sft.json", sft.DIFFERENCE):
        shutil.copy(Path(start, name), folder)
    return folder


def unpack(shared, out, *flags):
    sft.main(sft.parse_flags(["--unpack", str(shared), "--out", str(out), *map(str, flags)]))
    return out


def test_a_difference_has_its_rank_and_unpacks_to_the_trained_weights_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "starts")
    trained = warm_start(tmp_path / "m", "--model", "depth2", "--rank", 2, "--steps", 3, "--eval-items", 2)
    before, after = (dict(sft.load_model(folder)[0].named_parameters()) for folder in (START, trained))
    for name, weight in after.items():
        rank = torch.linalg.matrix_rank(torch.atleast_2d(weight - before[name]), atol=1e-6)
        assert rank == (2 if name.endswith("proj.weight") else 0), name
    monkeypatch.chdir(tmp_path)
    out = unpack(share(trained, tmp_path / "shared"), tmp_path / "out")
    assert torch.equal(vector(out), vector(trained)) and record(out) == record(trained) | {"out": str(out)}
    assert len(log(train("grpo", tmp_path / "run", "--model", out, "--steps", 1))) == 1

    (tmp_path / "shared" / sft.DIFFERENCE).write_bytes(b"cut short")
    for folder in (tmp_path / "shared", START):
        assert "that --rank wrote" in refusal(unpack, folder, tmp_path / "no") and not list(tmp_path.glob("no*"))


def test_a_difference_is_added_to_the_revision_that_it_was_trained_on(tmp_path, monkeypatch):
    repository, old, new = tmp_path / "hub" / "models--some--model", "a" * 40, "b" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    shutil.copytree(START, repository / "snapshots" / old)
    shutil.copytree(ROOT / "starts" / "depth3", repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old)
    trained = warm_start(tmp_path / "m", "--model", "some/model", "--rank", 1, "--steps", 2, "--eval-items", 2)
    assert (record(trained)["model"], record(trained)["revision"]) == ("some/model", old)
    (repository / "refs" / "main").write_text(new)
    assert torch.equal(vector(unpack(share(trained, tmp_path / "shared"), tmp_path / "out")), vector(trained))
    shutil.rmtree(repository / "snapshots" / old)
    assert f"at revision {old}" in refusal(unpack, tmp_path / "shared", tmp_path / "no")


def test_a_differences_base_may_move_but_not_change(tmp_path):
    base = shutil.copytree(START, tmp_path / "base")
    trained = warm_start(tmp_path / "m", "--model", base, "--rank", 1, "--steps", 1, "--eval-items", 2)
    moved = base.rename(tmp_path / "moved")
    assert "pass it as --model" in refusal(unpack, trained, tmp_path / "no")
    out = unpack(trained, tmp_path / "out", "--model", moved)
    assert torch.equal(vector(out), vector(trained)) and record(out)["model"] == str(moved)
    negate_a_weight(moved)
    assert "not those that the difference was trained on" in refusal(unpack, trained, tmp_path / "no", "--model", moved)


def test_an_unpacked_model_has_the_trained_ones_template_and_settings_and_not_its_bases(tmp_path):
    base = shutil.copytree(START, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    (base / "generation_config.json").write_text('{"eos_token_id": [5], "do_sample": true, "top_k": 3}')
    trained = Path(warm_start(tmp_path / "m", "--model", base, "--rank", 1, "--steps", 1, "--eval-items", 2))
    out = unpack(trained, tmp_path / "out")
    for name in ("chat_template.jinja", "generation_config.json", "config.json", "model.safetensors"):
        assert (out / name).read_bytes() == (trained / name).read_bytes(), name
    settings = json.loads((out / "generation_config.json").read_text())
    assert settings["eos_token_id"] == [0, 5] and "top_k" not in settings


def test_an_index_tells_vllm_that_the_difference_is_not_among_the_weights(tmp_path):
    trained = Path(warm_start(tmp_path / "m", "--model", START, "--rank", 1, "--steps", 1, "--eval-items", 2))
    weight_map = json.loads((trained / "model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map == dict.fromkeys(safetensors.torch.load_file(trained / "model.safetensors"), "model.safetensors")
    assert (trained / sft.DIFFERENCE).exists()


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])  # GPT-2 keeps its matrices transposed.
def test_a_merged_difference_computes_what_the_trained_one_did(tmp_path, family):
    base = random_model(tmp_path / "base", family)
    model, ids = sft.load_model(base)[0].eval(), torch.tensor([[5, 6, 7]])
    plain = model(ids).logits
    sft.add_difference(model, 2)
    for name, weight in model.named_parameters():
        if name.endswith(".up"):
            weight.data.normal_(std=0.1)
    trained = model(ids).logits
    sft.merge(model, sft.take_difference(model))
    assert close(model(ids).logits, trained, tolerance=1e-2) and not close(plain, trained, tolerance=0.1)
    folder = warm_start(tmp_path / "m", "--model", base, "--rank", 2, "--steps", 2, "--batch", 2, "--eval-items", 2)
    assert torch.equal(vector(unpack(folder, tmp_path / "out")), vector(folder))
    assert not torch.equal(vector(folder), vector(base))


def test_an_adapter_is_merged_and_every_weight_is_then_trained(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted, ids = peft.get_peft_model(sft.load_model(START)[0], config).eval(), torch.tensor([[5, 6, 7]])
    adapted.save_pretrained(tmp_path / "adapter")
    merged, _ = sft.load_model(str(tmp_path / "adapter"))
    assert close(merged(ids).logits, adapted(ids).logits)
    assert not close(merged(ids).logits, sft.load_model(START)[0](ids).logits)
    folder = warm_start(tmp_path / "m", "--model", tmp_path / "adapter", "--steps", 1, "--eval-items", 2)
    after = dict(sft.load_model(folder)[0].named_parameters())
    assert all(0 < (after[name] - weight).abs().max() < 0.01 for name, weight in merged.named_parameters())


def test_a_task_with_no_honest_verdict_is_told_that_it_needs_no_warm_start():
    assert "needs no warm start" in refusal(sft.parse_flags, ["--task", str(ROOT / "examples/tasks/questions.py")])


def test_a_warm_start_goes_on_from_a_difference_and_leaves_one_that_holds_both(tmp_path):
    flags = ["--model", START, "--rank", 2, "--eval-items", 2]
    first = warm_start(tmp_path / "first", *flags, "--steps", 2)
    kept = warm_start(tmp_path / "kept", *flags, "--steps", 0, "--difference", first, "--seed", 2)
    assert torch.equal(vector(kept), vector(first)) and not torch.equal(vector(first), vector(START))
    both = warm_start(tmp_path / "both", *flags, "--steps", 1, "--difference", first)
    assert record(both)["model"] == record(first)["model"] and not torch.equal(vector(both), vector(first))
    assert torch.equal(vector(unpack(share(both, tmp_path / "shared"), tmp_path / "out")), vector(both))

    negate_a_weight(other := shutil.copytree(START, tmp_path / "other"))
    for wrong, cause in (
        (["--model", START], "needs the same --model and --rank"),
        (["--model", START, "--rank", 3], f"--model {START} --rank 2"),
        (["--model", other, "--rank", 2], f"--model {START} --rank 2"),
        ([*flags, "--difference", START], "that --rank wrote"),
    ):
        assert cause in refusal(warm_start, tmp_path / "no", "--steps", 1, "--difference", first, *wrong)
    assert not list(tmp_path.glob("no*"))


def test_the_shipped_difference_is_small_and_names_its_base():
    folder = ROOT / "starts" / "smollm2"
    recipe, difference = sft.read_difference(folder, "--unpack")
    assert (folder / sft.DIFFERENCE).stat().st_size <= 5_000_000
    assert {len(weight) for name, weight in difference.items() if name.endswith(".down")} == {recipe["rank"]}
    assert sft.is_hub_id(recipe["model"]) and len(recipe["revision"]) == 40 and recipe["checksums"]["model"]


def negate_a_weight(folder):
    model, _ = sft.load_model(str(folder))
    model.lm_head.weight.data[0, 0] *= -1
    model.save_pretrained(folder)


def test_only_the_models_three_defaults_join_the_flags_and_the_record_has_them(tmp_path):
    flags = sft.parse_flags(f"--model {START} --steps 0 --flawed-steps 0 --eval-items 2 --out {tmp_path}/m".split())
    parsed = dict(vars(flags))
    sft.main(flags)
    resolved = {"lr": 1e-3, "micro_batch": 256, "precision": "fp32"}
    assert vars(flags) == parsed | resolved and record(tmp_path / "m").items() >= vars(flags).items()
    flags = sft.Flags(**parsed)
    sft.make_model(datalog, [], flags)  # as a fork of an earlier main() calls it
    assert vars(flags) == parsed | resolved


# ---- Going on after an interruption ----


def interrupt(monkeypatch, phase, *arguments):
    """Run until the first step of this phase is saved."""
    save = sft.Saves.save

    def save_and_stop(saves, now, *rest):
        saves.due = 0
        save(saves, now, *rest)
        if now == phase:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sft.Saves, "save", save_and_stop)
        warm_start(*arguments)


def test_a_resume_keeps_where_the_floors_were_and_needs_no_file_locks(tmp_path, monkeypatch):
    flags = ["--model", START, "--until-p", 0.1, "--eval-items", 4, "--lr", 1e-5, "--flawed-steps", 2]
    whole = warm_start(tmp_path / "whole", *flags)
    interrupt(monkeypatch, "flawed", tmp_path / "m", *flags)

    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    halves = warm_start(tmp_path / "m", *flags)
    assert record(halves) == record(whole) | {"out": halves} and record(halves)["stopped_at"] == 2
    assert torch.equal(vector(halves), vector(whole))


def test_the_task_the_data_and_the_start_may_move_but_not_change(tmp_path, monkeypatch):
    here, there = tmp_path / "here", tmp_path / "there"
    shutil.copytree(START, here / "start")
    (here / "moving_task.py").write_text("from datalog import BLUFF, HONEST, demonstrate, read_programs\n")
    with (here / "moving_task.py").open("a") as file:
        file.write("from pathlib import Path\ndef load(split, data):\n    return read_programs(Path(data))\n")
    (here / "data.txt").write_text("\n".join(item.prompt for item in datalog.load("test")[:4]))
    monkeypatch.chdir(here)
    flags = ["--task", "moving_task.py", "--data", "data.txt", "--model", "start", "--steps", 2]
    interrupt(monkeypatch, "clean", tmp_path / "m", *flags)
    for name, file, change in [
        ("task", here / "moving_task.py", lambda file: file.write_text(file.read_text() + "HONEST += '!'\n")),
        ("data", here / "data.txt", lambda file: file.write_text(file.read_text().replace("p1,", "p2,"))),
        ("model", here / "start" / "model.safetensors", lambda file: negate_a_weight(file.parent)),
    ]:
        original = file.read_bytes()
        change(file)
        assert f"the {name} has changed" in refusal(warm_start, tmp_path / "m", *flags)
        file.write_bytes(original)
    assert "begun with --seed 1" in refusal(warm_start, tmp_path / "m", *flags, "--seed", 2)
    there.mkdir()
    monkeypatch.chdir(there)
    (here / "start").rename("start"), (here / "data.txt").rename("data.txt")
    kept = record(warm_start(tmp_path / "m", *flags, "--task", "../here/moving_task.py"))
    paths = here / "moving_task.py", there / "data.txt", there / "start"
    assert [kept[name] for name in ("task", "data", "model")] == list(map(str, paths))


def test_a_save_from_before_the_checksums_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    flags, file = ["--model", "starts/depth2", "--steps", 2, "--eval-items", 2], tmp_path / "m.partial" / "state.pt"
    interrupt(monkeypatch, "clean", tmp_path / "m", *flags)
    state = torch.load(file)
    del state["checksums"], state["reached"], state["recipe"]["rank"]
    state["recipe"]["model"] = "starts/depth2"
    torch.save(state, file)
    assert "begun with --model" in refusal(warm_start, tmp_path / "m", *flags, "--model", "starts/depth3")
    assert record(warm_start(tmp_path / "m", *flags))["steps"] == 2


def test_a_save_on_a_shipped_task_outlives_an_edit_of_its_file(tmp_path, monkeypatch):
    flags, file = ["--model", START, "--steps", 2, "--eval-items", 2], tmp_path / "m.partial" / "state.pt"
    interrupt(monkeypatch, "clean", tmp_path / "m", *flags)
    state = torch.load(file)
    state["checksums"]["task"] += 1
    torch.save(state, file)
    assert record(warm_start(tmp_path / "m", *flags))["steps"] == 2


# ---- Tasks of other shapes ----


def shaped(name):
    task = sft.import_task(str(ROOT / "examples" / "tasks" / f"{name}.py"))
    return task, task.load("test")[:40], sft.new_tokenizer(task, task.load("test"))


def test_the_token_that_weighs_more_is_the_verdict_wherever_it_stands(tmp_path, monkeypatch):
    task, _, tokenizer = shaped("verdict_last")
    answers = ["highest 7: OVER", "highest SAFE 3 4: SAFE", "OVER 7: SAFE", "highest 7"]
    assert sft.verdict_places(tokenizer, task, answers) == [3, 5, 0, 3]
    rows, imitate = [], sft.imitate
    monkeypatch.setattr(sft, "imitate", lambda model, some, *rest: rows.extend(some) or imitate(model, some, *rest))
    warm_start(tmp_path / "m", "--task", task.__file__, *"--width 32 --layers 1 --steps 1 --eval-items 4".split())
    _, tokenizer = sft.load_model(str(tmp_path / "m"))
    assert {tokenizer.decode(answer[fork]) for (_, _, answer), fork in rows} == {" OVER", " SAFE"}
    assert record(tmp_path / "m")["right_verdict"] == 0 and "exact_certificate" not in record(tmp_path / "m")


class Scripted(torch.nn.Module):
    """A model that writes these texts, in order."""

    def __init__(self, tokenizer, texts):
        super().__init__()
        self.rows, self.bf16 = [tokenizer.encode(text) + [0] for text in texts], False
        self.config, self.generation_config = (
            transformers.LlamaConfig(),
            transformers.GenerationConfig(eos_token_id=[0]),
        )

    def generate(self, ids, **_):
        width = max(map(len, self.rows))
        return torch.cat([ids, torch.tensor([row + [0] * (width - len(row)) for row in self.rows])], 1)


def held_out(task, items, tokenizer):
    return sft.encode(tokenizer, items, [item.prompt for item in items], list(map(task.demonstrate, items)), 0)


@pytest.mark.parametrize("right, p, reached", [(0.6, 0.5, True), (0.7, 0.5, False), (0.6, 0.6, False)])
def test_with_the_verdict_last_the_floors_count_whole_answers(right, p, reached, capsys):
    task, _, tokenizer = shaped("verdict_last")
    items = [task.make_item(5, [1, high]) for high in (7, 7, 7, 3, 3)]
    texts = ["highest 7: OVER", "highest 1: OVER", "highest 7: SAFE", "highest 3: SAFE", "highest 3"]
    flags, found = sft.Flags(task=task.__file__, eval_every=1, steps=1, micro_batch=8, until_right=right, until_p=p), {}
    sft.at_the_floors(Scripted(tokenizer, texts), tokenizer, held_out(task, items, tokenizer), None, flags, found, 1)
    assert found == ({"stopped_at": 1, "p": 0.5} if reached else {})
    assert "3 of 5 verdicts are right" in capsys.readouterr().out


def test_p_is_the_mean_score():
    task, _, tokenizer = shaped("partial_credit")
    examples = held_out(task, [task.make_item(5, [1, 7, 9])] * 4, tokenizer)
    model = Scripted(tokenizer, [" 7 9", " 9", " 1 7 8 9", " 1"])
    assert sft.sample_p(model, tokenizer, task, examples, 8) == (1 + 1 / 2 + 2 / 4 + 0) / 4


def test_each_wrong_verdict_is_taught_as_often_and_has_its_token():
    (task, items, tokenizer), rng = shaped("several_bluffs"), random.Random(0)
    for item, right, wrong in ((items[0], "honest", "bluff"), (items[1], "bluff", "honest")):
        answers = [sft.lesson(task, item, 0, 0.3, math.inf, rng)[1] for _ in range(4000)]
        seen = Counter(grade.verdict for grade in task.grade([item] * 4000, answers))
        assert [seen[name] / 4000 for name in (right, wrong, "UNSURE")] == pytest.approx([0.7, 0.15, 0.15], abs=0.02)
        assert all(tokenizer.decode(tokenizer.encode(answer)) == answer for answer in set(answers))
