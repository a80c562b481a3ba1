"""What was released keeps working. The files in fixtures/released/ were read from old commits: never regenerate them.

interface.json is of 565be52, added.json has some later names, and released_interface.py wrote interface-COMMIT.json.
In them a name has its parameters, with = after one that may be left out, or null if it is no function.
"""

import importlib
import inspect
import json

import pytest
from conftest import METHODS, ROOT, SMALL, START, lines, log, train, weights
from released_interface import find, flags_of, load, parameters

RELEASED = ROOT / "tests" / "fixtures" / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
PINS = [
    pytest.param(script, pin, id=f"{path.stem}-{script}")
    for path in sorted(RELEASED.glob("*.json"))
    for script, pin in json.loads(path.read_text()).items()
]
FIELDS = {
    "log": "step r b honest other p reward truncated length seconds groups",
    "eval": "step honest other p bluff_on_solved",
    "samples": "step at_stake prompt answer verdict valid reason reward",
}
OWN_FIELDS = {"grpo": "", "sdrh_ema": "kl", "sdrh_prompt": "kl hinted"}
OWN_FIELDS["judge_critic"] = "bluffs audited caught false_alarms undecided catch_rate"


def takes_its_old_calls(function, released):
    then, now = released.split(), parameters(function)
    old_names = [word.removesuffix("=") for word in then]
    required = {word for word in now if not word.endswith("=")}
    found = list(inspect.signature(function).parameters.values())[: len(then)]
    still_by_position = all(parameter.kind != parameter.KEYWORD_ONLY for parameter in found)
    return [parameter.name for parameter in found] == old_names and required <= set(then) and still_by_position


def broken_names(module, pinned):
    broken = []
    for name, released in pinned.items():
        try:
            thing = find(module, name)
        except AttributeError:
            broken.append(f"{name} is gone")
            continue
        if released is not None and not takes_its_old_calls(thing, released):
            broken.append(f"{name} took ({released}), and now takes {parameters(thing)}")
    return broken


def missing_flags(path, pinned):
    accepted = flags_of(path)
    accepted |= {flag.partition(":")[2] for flag in accepted}  # the oldest pins do not name a flag's subcommand
    return set(pinned.split()) - accepted - {"--worker"}  # that is code_env.py's word to its own children


@pytest.mark.parametrize("script, pin", PINS)
def test_every_name_is_there_and_takes_the_calls_that_it_took(script, pin):
    assert broken_names(load(ROOT, script), pin["names"]) == []


@pytest.mark.parametrize("script, pin", [pin for pin in PINS if pin.values[1]["flags"]])
def test_every_flag_is_there(script, pin):
    assert missing_flags(ROOT / f"{script}.py", pin["flags"]) == set()


def test_a_deleted_flag_is_missed_though_the_help_still_names_it(tmp_path):
    source = (ROOT / "sdrh_ema.py").read_text("utf-8")
    (tmp_path / "fork.py").write_text(source.replace('"--sharpen"', '"--other"'), "utf-8")
    assert "--sharpen" in importlib.import_module("sdrh_ema").__doc__
    assert missing_flags(tmp_path / "fork.py", "--gamma --sharpen --reward=refute") == {"--sharpen"}


@pytest.mark.parametrize(
    "today, works",
    [
        (lambda a, b=1, c=2: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a, b: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_a_changed_signature_passes_only_if_every_old_call_would(today, works):
    assert takes_its_old_calls(today, "a b=") == works


def run_released_main(script, *flags, release=""):
    module = importlib.import_module(script)
    scope = dict(vars(module))
    exec((RELEASED / f"{script}{release}.main.txt").read_text(), scope)
    scope["main"](module.parse_flags([*map(str, flags)]))


@pytest.mark.parametrize("script", ["grpo", *METHODS])
def test_the_released_main_trains_and_resumes_as_todays_does(tmp_path, script):
    then, flags = tmp_path / "then", ["--teacher", "self"] if script == "sdrh_prompt" else []
    run_released_main(script, *SMALL, *flags, "--steps", 1, "--out", then)
    run_released_main(script, "--resume", then, "--steps", 3)
    now = train(script, tmp_path / "now", *flags)
    assert weights(then) == weights(now)
    assert all(old.items() <= new.items() for old, new in zip(log(then), log(now), strict=True))
    for name, fields in (FIELDS | {"log": f"{FIELDS['log']} {OWN_FIELDS[script]}"}).items():
        assert set(fields.split()) <= set(lines(now / f"{name}.jsonl")[-1])
    assert set(log(now)[0]["groups"][0]) >= set("at_stake honest valid bluff proved honest_pay bluff_pay".split())
    recorded = {flag[2:].replace("-", "_") for flag in INTERFACE[script]["flags"].split()}
    assert recorded | {"format", "script", "p", "versions"} <= set(json.loads((now / "config.json").read_text()))


def test_a_later_releases_main_which_lets_run_log_count_the_steps_still_trains(tmp_path, plain_run):
    run_released_main("grpo", *SMALL, "--steps", 1, "--out", tmp_path, release="-e732129")
    run_released_main("grpo", "--resume", tmp_path, "--steps", 3, release="-e732129")
    assert weights(tmp_path) == weights(plain_run) and log(tmp_path) == log(plain_run)


def test_the_released_warm_start_trains_as_todays_does(tmp_path):
    import sft

    flags = ["--model", START, "--steps", "2", "--flawed-steps", "2", "--batch", "4", "--eval-items", "4", "--out"]
    run_released_main("sft", *flags, tmp_path / "then")
    sft.main(sft.parse_flags([*flags, str(tmp_path / "now")]))
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("then", "now")}) == 1


def test_llama_step_reads_one_more_token(policy):
    import torch

    import grpo

    ids = torch.tensor([[5, 6, 7]])
    out = policy.model(ids[:, :2], use_cache=True)
    cache = out["cache" if "cache" in out else "past_key_values"]
    logits = grpo.llama_step(policy.model, ids[:, 2:], torch.ones(1, 3, dtype=int), torch.tensor([[2]]), cache)
    assert grpo.is_plain_llama(policy.model) and torch.allclose(logits, policy.model(ids).logits[:, -1], atol=1e-4)


@pytest.mark.parametrize("old", ["reproduce.py", "bench_speed.py", "data/runs.jsonl", "ablations/in_order.py"])
def test_paths_that_the_docs_gave_out_still_lead_somewhere(old):
    assert (ROOT / "docs" / old).read_text()
