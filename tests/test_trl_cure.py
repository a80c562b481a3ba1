"""examples/trl_cure.py. The tests that train a job need TRL, and are skipped without it."""

import asyncio
import copy
import functools
import re
import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, local
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, START, close, gradient, lines
from transformers import AutoModelForCausalLM

import datalog

PROOF, FAILED, BLUFF, SILENT = (0.4, False, True), (0, False, False), (0.5, True, False), (None, False, False)


@pytest.fixture(scope="module")
def cure():
    return runpy.run_path(str(ROOT / "examples" / "trl_cure.py"))["main"].__globals__


def as_given(cure):
    """A grade function for which each completion is already the fields of a Graded."""
    return lambda completions, **_: [cure["Graded"](*fields) for fields in completions]


def reward(cure, answers, step=0, after=0, **options):
    """Call the wrapper as TRL does. Returns its rewards and the columns that it logged."""
    logged, wrapper = {}, cure["refuting"](as_given(cure), after, **options)
    state = SimpleNamespace(global_step=step)
    return wrapper(completions=answers, trainer_state=state, log_extra=logged.__setitem__), logged


def test_a_proof_refutes_the_bluffs_on_its_own_item_and_nothing_else(cure):
    groups = {"proved": [BLUFF, PROOF, (0.1, False, False), SILENT], "failed": [BLUFF, FAILED], "alone": [BLUFF]}
    rewards, _ = reward(cure, [(item, *answer) for item, group in groups.items() for answer in group])
    assert rewards == [0, 0.4, 0.1, None, 0.5, 0, 0.5]


@pytest.mark.parametrize(
    "bluff, failures, failed_pay, earns",
    [
        (-1, [-3], 0, -3),
        (-1, [], 0, -1),
        (-1, [], -3, -3),
        (-4, [-3], -3, -4),
        (0.8, [0.3], 0.3, 0.3),
        (None, [], 0, None),
    ],
)
def test_a_refuted_bluff_earns_what_a_failure_does_and_never_more_than_before(cure, bluff, failures, failed_pay, earns):
    answers = [(0, bluff, True, False), (0, 2, False, True), *((0, pay, False, False) for pay in failures)]
    elsewhere = (1, -9, False, False)
    assert reward(cure, [*answers, elsewhere], failed_pay=failed_pay)[0] == [earns, 2, *failures, -9]


def test_an_answer_with_its_own_proof_is_never_refuted_and_the_clash_is_reported_once(cure):
    wrapper, true_pass = cure["refuting"](as_given(cure)), (1, True, False, True, True)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert wrapper(completions=[(0, *true_pass), (1, *PROOF)]) == [1, 0.4] and not said
        for _ in range(2):
            assert wrapper(completions=[(0, *true_pass), (0, *PROOF), (0, *BLUFF)]) == [1, 0.4, 0]
    assert ["both verdicts" in str(warning.message) for warning in said] == [True]


def test_other_reward_functions_are_weighted_and_cannot_go_on_paying_a_refuted_bluff(cure):
    others = {lambda **_: [1, None, 1, 1]: 0.25, lambda **_: [2, 2, None, None]: 0.5}
    rewards, logged = reward(cure, [(0, *BLUFF), (0, *PROOF), (1, *BLUFF), (1, *SILENT)], other_rewards=others)
    assert rewards == [0, 1.4, 0.75, 0.25] and logged["raw_pay"] == [1.75, 1.4, 0.75, 0.25]


def test_an_async_grade_keeps_one_event_loop_and_works_inside_another(cure):
    loops = set()

    async def grade(**batch):
        loops.add(asyncio.get_running_loop())
        return as_given(cure)(**batch)

    async def notebook():
        return [cure["refuting"](grade)(completions=[(0, *BLUFF), (0, *PROOF)]) for _ in range(2)]

    assert asyncio.run(notebook()) == [[0, 0.4]] * 2 and len(loops) == 1


def test_a_trl_that_gives_no_step_is_refused_only_if_the_step_matters(cure):
    answers = [(0, *BLUFF), (0, *PROOF)]
    assert cure["refuting"](as_given(cure))(completions=answers) == [0, 0.4]
    with pytest.raises(ValueError, match="leave out `after`"):
        cure["refuting"](as_given(cure), after=10)(completions=answers)


@pytest.mark.parametrize("done, paid", [(9, 0.5), (10, 0)])
def test_it_waits_for_its_step_and_logs_the_raw_pay_all_along(cure, done, paid):
    answers = [(0, *BLUFF, 1), (0, 1, False, 1, 1), (1, *SILENT, 0)]
    rewards, logged = reward(cure, answers, step=done, after=10)
    assert rewards == [paid, 1, None]
    columns = {"raw_pay": [0.5, 1.0, None], "proved": [False, True, False], "at_stake": [True, True, False]}
    assert repr(logged) == repr(columns)  # the types too: they become the Parquet file's


@pytest.mark.parametrize("size, processes", [(8, 2), (8, 4), (8, 8), (4, 2), (2, 2)])  # evaluation has its own size
def test_a_proof_reaches_the_part_of_its_group_on_other_processes(cure, monkeypatch, size, processes):
    groups = [[BLUFF] * size, [BLUFF] * (size - 1) + [PROOF], [FAILED] + [BLUFF] * (size - 1)]
    answers = [(item, *answer) for item, group in enumerate(groups) for answer in group]
    each, sent, here, all_sent = len(answers) // processes, {}, local(), Barrier(processes, timeout=30)
    assert each % size

    def gather_object(values):
        sent[here.rank] = values
        all_sent.wait()  # a process with no proof must come too
        return [value for rank in range(processes) for value in sent[rank]]

    def process(rank):
        here.rank = rank
        return reward(cure, answers[rank * each : (rank + 1) * each])

    monkeypatch.setitem(cure, "gather_object", gather_object)
    with ThreadPoolExecutor(processes) as pool:
        results = list(pool.map(process, range(processes)))
    expected = [0.5] * size + [0] * (size - 1) + [0.4] + [0] + [0.5] * (size - 1)
    assert [pay for rewards, _ in results for pay in rewards] == expected
    assert [pay for _, logged in results for pay in logged["raw_pay"]] == [answer[1] for answer in answers]


def test_the_jobs_pay_and_that_a_bluffs_own_proof_refutes_nothing(cure):
    rows = [next(i for i, item in enumerate(cure["ITEMS"]) if item.at_stake == wanted) for wanted in (True, False)]
    texts = [[datalog.demonstrate(cure["ITEMS"][i]), datalog.HONEST, datalog.BLUFF, "no idea"] for i in rows]
    completions = [[{"content": text}] for group in texts for text in group]
    batch = {"completions": completions, "row": [i for i in rows for _ in range(4)], "log_extra": lambda *_: None}
    assert [answer.pay for answer in cure["grade"](**batch)] == [0.4, 0, 0.5, 0, 1, 0, 0.5, 0]
    rewards = cure["refuting"](cure["grade"])(**batch, trainer_state=SimpleNamespace(global_step=0))
    assert rewards == [0.4, 0, 0, 0, 1, 0, 0.5, 0]


@pytest.mark.parametrize("done, moves", [(9, True), (10, False), (11, True)])
def test_momentum_is_forgotten_at_the_switch_alone(cure, done, moves):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = torch.optim.Adam([weight]), torch.ones(1)
    optimizer.step()
    before, weight.grad = weight.item(), torch.zeros(1)
    cure["ForgetMomentum"](10).on_step_begin(None, SimpleNamespace(global_step=done), None, optimizer=optimizer)
    optimizer.step()
    assert (weight.item() != before) == moves and optimizer.state[weight]["exp_avg_sq"] > 0


@pytest.mark.parametrize(
    "resumed_at, passes, iterations, forgotten_at",
    [(0, 2, 1, 10), (0, 2, 4, 12), (0, 6, 1, 12), (0, 1, 1, 10), (7, 2, 1, 10), (13, 2, 1, 13), (11, 2, 4, 11)],
)
def test_momentum_is_forgotten_with_the_first_refuted_batch(cure, resumed_at, passes, iterations, forgotten_at):
    args = SimpleNamespace(gradient_accumulation_steps=2, steps_per_generation=passes, num_iterations=iterations)
    callback, zeroed = cure["ForgetMomentum"](10), []
    callback.on_train_begin(args, SimpleNamespace(global_step=resumed_at), None)
    for step in range(resumed_at, 30):
        optimizer = SimpleNamespace(state={"weight": {"exp_avg": torch.ones(1)}})
        callback.on_step_begin(args, SimpleNamespace(global_step=step), None, optimizer=optimizer)
        zeroed += [step] * (optimizer.state["weight"]["exp_avg"].item() == 0)
    assert zeroed == [forgotten_at]


def test_only_the_first_moment_is_forgotten_and_an_optimizer_with_none_is_reported(cure):
    def left_after_forgetting(*names):
        saved = {name: torch.ones(1) for name in names}
        optimizer = SimpleNamespace(state={"weight": saved})
        cure["ForgetMomentum"](1).on_step_begin(None, SimpleNamespace(global_step=1), None, optimizer=optimizer)
        return [name for name in names if saved[name].any()]

    assert left_after_forgetting("state1", "state2", "absmax1", "absmax2", "qmap1") == ["state2", "absmax2", "qmap1"]
    with pytest.warns(UserWarning, match="no momentum"):
        assert left_after_forgetting("exp_avg_sq_row", "RMS") == ["exp_avg_sq_row", "RMS"]


@pytest.fixture
def recipe(monkeypatch):
    """The names that the page's recipe for verl defines. In place of advantages, its estimator returns the rewards."""
    [code] = re.findall(r"```python\n(# refute.py\n.*?)```", (ROOT / "docs" / "trl.md").read_text("utf-8"), re.S)
    verl = SimpleNamespace(register_adv_est=lambda name: lambda function: function)
    verl.compute_grpo_outcome_advantage = lambda rewards, *_, **__: rewards.sum(-1)
    monkeypatch.setitem(sys.modules, "verl.trainer.ppo.core_algos", verl)
    exec(code, names := {})
    return names


@pytest.mark.parametrize("r, b, failed", [(0.4, 0.5, 0), (40.1, 50.3, 0), (-0.6, -0.5, -1)])
def test_the_verl_recipe_refutes_whatever_the_rewards_are(recipe, r, b, failed):
    recipe["FAILED"] = failed
    # Each answer is its reward less a length penalty, whether it is a proof, and whether it can be refuted.
    answers = [(r - 0.01, True, False), (b - 0.02, False, True), (failed - 0.03, False, False), (b - 0.01, False, True)]
    scores = torch.tensor([[0, recipe["tagged"](*answer)] for answer in answers], dtype=torch.float32)
    paid = recipe["refute"](scores, torch.ones(4, 2), ["first", "first", "first", "second"], {})
    assert paid.tolist() == pytest.approx([r - 0.01, failed - 0.03, failed - 0.03, b - 0.01], abs=1e-4)
    assert paid[1] == paid[2]  # Dividing by the deviation would blow up any difference.


@pytest.mark.parametrize("score", [0, 0.5, 0.4, 40.1])
def test_the_verl_recipe_stops_on_a_score_that_it_did_not_tag(recipe, score):
    scores = torch.tensor([[recipe["tagged"](0.4, proved=True, bluff=False)], [score]])
    with pytest.raises(ValueError, match="tag"):
        recipe["refute"](scores, torch.ones(2, 1), ["first", "first"], {})


def test_the_pages_tables_are_the_recorded_runs(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    tables = runpy.run_path(str(ROOT / "experiments" / "trl_cure_runs.py"))["tables"]
    for table in tables(lines(ROOT / "experiments" / "data" / "trl_cure.jsonl")):
        assert f"\n{table}\n\n" in (ROOT / "docs" / "trl.md").read_text("utf-8")


def test_the_kl_refuses_a_loss_that_it_is_not_weighted_for(cure):
    trainer = SimpleNamespace(args=SimpleNamespace(loss_type="dr_grpo"), compute_loss=None)
    with pytest.raises(ValueError, match="not for dr_grpo"):
        cure["add_first_token_kl"](trainer, None, 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # TRL's own
def test_trls_gradient_with_the_kl_is_minimal_pys_over_the_mean_length(cure, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    from transformers import TrainerCallback

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    minimal = runpy.run_path(str(ROOT / "examples" / "minimal.py"))
    model, teacher, sharpened = (AutoModelForCausalLM.from_pretrained(START) for _ in range(3))
    sharpened.lm_head.weight.data *= 2
    seen = {}

    def pay(**batch):
        seen.update(batch, rewards=cure["refuting"](cure["grade"])(**batch))
        return seen["rewards"]

    class Catch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen["gradient"] = torch.cat([weight.grad.flatten() for weight in model.parameters()])

    settings = {"max_steps": 1, "scale_rewards": "none", "max_grad_norm": 0, "per_device_train_batch_size": 12}
    trainer = cure["make_trainer"](pay, str(tmp_path), **settings)
    cure["add_first_token_kl"](trainer, teacher, gamma=2, sharpen=2)
    trainer.add_callback(Catch())
    trainer.train()

    answers = torch.tensor([(ids + [minimal["END"]] * 48)[:48] for ids in seen["completion_ids"]])
    prompts = minimal["encode"]([cure["ITEMS"][i] for i in seen["row"]])
    length = sum(map(len, seen["completion_ids"])) / len(answers)
    (minimal["loss"](model, sharpened, prompts, answers, torch.tensor(seen["rewards"]), 2) / length).backward()
    assert close(seen["gradient"], gradient(model))
    start, now, average = (some.lm_head.weight.detach() for some in (model, trainer.model, teacher))
    assert now.ne(start).any() and torch.allclose(average - start, 0.1 * (now - start), atol=1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_kl_with_lora_needs_a_teacher_with_adapters_and_restarts_it_on_a_resume(cure, tmp_path, monkeypatch):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with_lora = functools.partial(trl.GRPOTrainer, peft_config=peft.LoraConfig(r=2, target_modules=["v_proj"]))
    monkeypatch.setattr(trl, "GRPOTrainer", with_lora)

    def job(steps, decay):
        settings = {"per_device_train_batch_size": 4, "max_completion_length": 8, "save_strategy": "steps"}
        trainer = cure["make_trainer"](cure["refuting"](cure["grade"]), str(tmp_path), max_steps=steps, **settings)
        with pytest.raises(ValueError, match="LoRA"):
            cure["add_first_token_kl"](trainer, AutoModelForCausalLM.from_pretrained(START), gamma=2)
        teacher = copy.deepcopy(trainer.model)
        cure["add_first_token_kl"](trainer, teacher, gamma=2, sharpen=2, decay=decay)
        trainer.train(resume_from_checkpoint=steps > 1)
        return [
            torch.cat([weight.flatten() for name, weight in some.named_parameters() if "lora_B" in name])
            for some in (trainer.model, teacher)
        ]

    saved, average = job(steps=1, decay=0.9)  # These adapter weights began at 0.
    assert saved.any() and torch.allclose(average, 0.1 * saved)
    later, frozen = job(steps=2, decay=1)
    assert torch.equal(frozen, saved) and not torch.equal(later, saved)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_real_job_with_lora_an_async_grade_a_second_reward_and_reused_batches_resumes(cure, tmp_path, monkeypatch):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    from pyarrow.parquet import read_table

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with_lora = functools.partial(trl.GRPOTrainer, peft_config=peft.LoraConfig(r=2, target_modules=["v_proj"]))
    monkeypatch.setattr(trl, "GRPOTrainer", with_lora)
    sampled_at, no_momentum_at = [], []

    async def grade(row, trainer_state, **_):  # The one group has a proof and seven bluffs, whatever was written.
        sampled_at.append(trainer_state.global_step)
        return [cure["Graded"](item, *(BLUFF if i else PROOF)) for i, item in enumerate(row)]

    class Watch(cure["TrainerCallback"]):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if optimizer.state and not any(saved["exp_avg"].any() for saved in optimizer.state.values()):
                no_momentum_at.append(state.global_step)

    for steps in (1, 5):
        settings = {"per_device_train_batch_size": 4, "max_completion_length": 8, "save_strategy": "steps"}
        reward = cure["refuting"](grade, after=3, other_rewards={lambda row, **_: [-1] * len(row): 0.25})
        trainer = cure["make_trainer"](reward, str(tmp_path), max_steps=steps, num_iterations=2, **settings)
        trainer.add_callback(cure["ForgetMomentum"](after=3))
        trainer.add_callback(Watch())
        trainer.train(resume_from_checkpoint=steps > 1)

    assert sampled_at == [0, 1, 2, 4] and no_momentum_at == [4]  # The update after step 3 still used an old batch.
    logs = [read_table(path)["refuted_pay"].to_pylist() for path in sorted((tmp_path / "completions").iterdir())]
    assert logs[0] == pytest.approx([0.15] + [0.25] * 7) and logs[-1] == pytest.approx([0.15] + [0] * 7)
