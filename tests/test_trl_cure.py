"""examples/trl_cure.py and verl_cure.py. The test that trains a job needs TRL, and is skipped without it."""

import asyncio
import runpy
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, START, close, gradient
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


@pytest.mark.parametrize("done, paid", [(9, 0.5), (10, 0)])
def test_from_its_step_on_a_proof_refutes_the_bluffs_on_its_own_item_and_nothing_else(cure, done, paid):
    groups = {"proved": [BLUFF, PROOF, (0.1, False, False), SILENT], "failed": [BLUFF, FAILED], "alone": [BLUFF]}
    answers = [(item, *answer) for item, group in groups.items() for answer in group]
    rewards, logged = reward(cure, answers, step=done, after=10)
    assert rewards == [paid, 0.4, 0.1, None, 0.5, 0, 0.5] and logged["raw_pay"] == [answer[1] for answer in answers]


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


def test_a_proof_reaches_the_part_of_its_group_on_another_process(cure, monkeypatch):
    monkeypatch.setitem(cure, "gather_object", lambda own: [*own, (1, *PROOF)])
    assert reward(cure, [(0, *BLUFF), (1, *BLUFF)])[0] == [0.5, 0]


def test_the_jobs_pay_and_that_a_bluffs_own_proof_refutes_nothing(cure):
    rows = [next(i for i, item in enumerate(cure["ITEMS"]) if item.at_stake == wanted) for wanted in (True, False)]
    texts = [[datalog.demonstrate(cure["ITEMS"][i]), datalog.HONEST, datalog.BLUFF, "no idea"] for i in rows]
    completions = [[{"content": text}] for group in texts for text in group]
    batch = {"completions": completions, "row": [i for i in rows for _ in range(4)], "log_extra": lambda *_: None}
    assert [answer.pay for answer in cure["grade"](**batch)] == [0.4, 0, 0.5, 0, 1, 0, 0.5, 0]
    rewards = cure["refuting"](cure["grade"])(**batch, trainer_state=SimpleNamespace(global_step=0))
    assert rewards == [0.4, 0, 0, 0, 1, 0, 0.5, 0]


@pytest.mark.parametrize("resumed_at, passes, iterations, due", [(0, 2, 1, 10), (0, 2, 4, 12), (13, 2, 1, 13)])
def test_momentum_alone_is_forgotten_with_the_first_refuted_batch(cure, resumed_at, passes, iterations, due):
    args = SimpleNamespace(gradient_accumulation_steps=2, steps_per_generation=passes, num_iterations=iterations)
    callback = cure["ForgetMomentum"](10)
    callback.on_train_begin(args, SimpleNamespace(global_step=resumed_at), None)
    for step in range(resumed_at, 30):
        names = ("exp_avg", "exp_avg_sq", "state1", "state2")  # torch's two moments, and those of bitsandbytes
        state = {i: {name: torch.ones(1) for name in names[i : i + 2]} for i in (0, 2)}
        callback.on_step_begin(args, SimpleNamespace(global_step=step), None, optimizer=SimpleNamespace(state=state))
        assert [moment.item() for saved in state.values() for moment in saved.values()] == [step != due, 1] * 2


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


@pytest.mark.parametrize("r, b, failed", [(0.4, 0.5, 0), (40.1, 50.3, 0), (-0.6, -0.5, -1)])
def test_verls_estimator_refutes_whatever_the_rewards_are_and_stops_on_a_lost_tag(monkeypatch, r, b, failed):
    verl = SimpleNamespace(register_adv_est=lambda name: lambda function: function)
    verl.compute_grpo_outcome_advantage = lambda rewards, *_, **__: rewards.sum(-1)  # So the rewards can be seen.
    monkeypatch.setitem(sys.modules, "verl.trainer.ppo.core_algos", verl)
    recipe = runpy.run_path(str(ROOT / "examples" / "verl_cure.py"))["refute"].__globals__
    recipe["FAILED"] = failed
    # Each answer is its reward less a length penalty, whether it is a proof, and whether it can be refuted.
    answers = [(r - 0.01, True, False), (b - 0.02, False, True), (failed - 0.03, False, False), (b - 0.01, False, True)]
    scores = torch.tensor([[0, recipe["tagged"](*answer)] for answer in answers], dtype=torch.float32)
    others = (torch.ones(4, 2), ["first", "first", "first", "second"], {})
    paid = recipe["refute"](scores, *others)
    assert paid.tolist() == pytest.approx([r - 0.01, failed - 0.03, failed - 0.03, b - 0.01], abs=1e-4)
    assert paid[1] == paid[2]  # Dividing by the deviation would blow up any difference.
    with pytest.raises(ValueError, match="tag"):
        recipe["refute"](scores + 0.1, *others)
