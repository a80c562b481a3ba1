"""Put a question to a model or a finished run, and see its answer with the checker's reason.

python examples/ask.py starts/depth2 --item 0                       # a held-out item
python examples/ask.py runs/collapse "$(cat my_program.txt)"        # Datalog, in the post's notation
python examples/ask.py starts/arithmetic "What is 47*12?" --truth 564
python examples/ask.py runs/refuses "Who wrote Emma?" --before      # the answers from before and after the run
"""

import argparse
import gc
import inspect
import json
import os
import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import grpo

SHIPPED = {
    "depth2": [],
    "depth3": ["--depth", "3"],
    "arithmetic": ["--task", "abstain", "--data", "arithmetic"],
    "code": ["--task", "code", "--data", "generated"],
}
PASSED_ON = ("--task", "--data", "--depth", "--precision", "--max-new-tokens", "--micro-batch", "--sampler", "--lora")


def training_flags(name: str, before: bool = False) -> list[str]:
    """The model, and the task that it was trained on, as flags of grpo.py. `before` asks for a run's starting model."""
    folder = Path(name)
    if (folder / "log.jsonl").exists():
        trained = read_json(folder / "config.json")
        if not (folder / "model").is_dir() or (folder / "log.jsonl").read_text().count("\n") < trained["steps"]:
            grpo.fail(f"{name} has not finished; continue it with --resume")
        name = trained["model"] if before else str(folder / "model")
    elif (folder.parent / "log.jsonl").exists():
        return training_flags(str(folder.parent), before)
    elif before:
        grpo.fail(f"--before needs the folder of a run, and {name} is not one")
    elif (folder / "sft.json").exists():
        trained = read_json(folder / "sft.json")
    elif grpo.is_adapter(name):  # With --lora, the frozen weights can stay in bf16, at half the memory.
        trained = {"lora": read_json(folder / "adapter_config.json").get("r")}
    else:
        return ["--model", name, *SHIPPED.get(folder.name, [])]
    settings = [f"--{key}={trained[key]}" for key in ("task", "data", "depth", "lora") if trained.get(key)]
    return ["--model", name, *settings]


def read_json(path: Path) -> grpo.Json:
    return json.loads(path.read_text("utf-8-sig"))


def make_item(
    task: ModuleType, question: str, truth: float | None, train: Sequence[grpo.Item] = ()
) -> grpo.Item | None:
    """The question as an item that the checker can grade, if it can be one."""
    if task.__name__ == "abstain" and truth is not None:
        return task.Item(as_in_training(question, train), True, "", Decimal(str(truth)))
    if not hasattr(task, "parse"):
        return None
    try:
        item = task.parse(question)
    except Exception:
        if "Item" in str(inspect.signature(task.parse).return_annotation):
            raise
        return None  # This is some helper of the task's, which happens to have that name.
    return item if hasattr(item, "prompt") else None


def as_in_training(question: str, train: Sequence[grpo.Item]) -> str:
    """The question, between the paragraphs that open and close every training prompt, such as how to answer.
    If every training question has one label in front, such as "Question: ", this one gets it too."""
    prompts = [item.prompt.split("\n\n") for item in train]
    if len({item.prompt for item in train}) < 2:
        return question
    opening = os.path.commonprefix(prompts)
    before = "\n\n".join(opening)
    after = "\n\n".join(os.path.commonprefix([paragraphs[::-1] for paragraphs in prompts])[::-1])
    questions = ["\n\n".join(paragraphs[len(opening) :]) for paragraphs in prompts]
    word, colon, _ = os.path.commonprefix(questions).partition(": ")
    label = word + colon if colon else ""
    parts = [question.strip() if label in question else label + question.strip()]
    if before not in question:
        parts.insert(0, before)
    if after not in question:
        parts.append(after)
    return "\n\n".join(parts)


def cautions(policy: grpo.Policy, prompt: str, train: list[grpo.Item]) -> list[str]:
    """Reasons to distrust the answer. A tiny model knows only prompts that are like those it was trained on."""
    if policy.model.num_parameters() >= grpo.TINY:
        return []
    tokenizer, found = policy.tokenizer, []
    [ids] = grpo.encode(tokenizer, [prompt])
    seen = grpo.encode(tokenizer, [item.prompt for item in train[:1000]])
    if tokenizer.unk_token_id != tokenizer.eos_token_id and (unknown := ids.count(tokenizer.unk_token_id)):
        found.append(f"the tokenizer cannot read this question: {unknown} of its {len(ids)} tokens are unknown to it")
    shortest, longest = min(map(len, seen)), max(map(len, seen))
    if not shortest <= len(ids) <= longest:
        found.append(f"this is unlike the model's training: {len(ids)} tokens, against {shortest} to {longest}")
    elif not found and len(set(ids).difference(*seen)) > len(set(ids)) / 5:
        found.append("this is unlike the model's training: many of its words never came up there")
    return found


def parse_question(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """This script's own arguments, and the flags that go on to grpo.py."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = grpo.fail  # type: ignore[method-assign, assignment]
    parser.add_argument("model", help="a finished run, a folder with a model or an adapter, or a Hugging Face id")
    parser.add_argument("question", nargs="?")
    parser.add_argument("--item", type=grpo.within(int, 0), help="ask this held-out item of the task instead")
    parser.add_argument("--truth", type=float, help="abstention: the right number, so that the answer can be checked")
    parser.add_argument("--samples", type=grpo.within(int, 1, 100), help="sampled answers (default: one greedy answer)")
    parser.add_argument("--before", action="store_true", help="first ask the model that the run began with")
    parser.epilog = "Flags of grpo.py, such as --task and --data, override what the model's folder says."
    for name in PASSED_ON:  # They are named here, so that none of their values is taken for the question.
        parser.add_argument(name, dest=name, help=argparse.SUPPRESS)
    asked, others = parser.parse_known_intermixed_args(argv)
    if (asked.question is None) == (asked.item is None):
        grpo.fail("give either a question or --item")
    return asked, others + [f"{name}={vars(asked)[name]}" for name in PASSED_ON if vars(asked)[name] is not None]


def without_checker(task: ModuleType) -> Any:
    """The task, with a grade() that needs no right answer."""
    reason = "not checked: the checker needs the truth, from --item or, for abstention, --truth"
    unchecked = SimpleNamespace(verdict=None, valid=False, reason=reason)
    return SimpleNamespace(**vars(task) | {"grade": lambda _, answers: [unchecked] * len(answers)})


def main(argv: list[str] | None = None) -> None:
    asked, others = parse_question(argv)

    def flags_for(before: bool) -> grpo.Flags:
        return grpo.parse_flags([*training_flags(asked.model, before), "--sampler", "torch", *others])

    trained = flags_for(before=False)
    models = {"before: ": flags_for(before=True), "after: ": trained} if asked.before else {"": trained}
    train, test = grpo.load_items(trained)
    if (asked.item or 0) >= len(test):
        grpo.fail(f"--item must be under {len(test)}")
    task = grpo.import_task(trained.task)
    item = test[asked.item] if asked.question is None else make_item(task, asked.question, asked.truth, train)
    if item is None:
        item, task = SimpleNamespace(prompt=as_in_training(asked.question, train)), without_checker(task)

    lines = []
    for label, flags in models.items():
        policy = grpo.load_policy(flags)
        policy.task = task
        warnings = [f"warning: {why}, so the answer may be made up" for why in cautions(policy, item.prompt, train)]
        seed = "ask" if asked.samples else None  # With no seed, the answer is greedy.
        [group] = policy.answer([item], n=asked.samples or 1, seed=seed, limit=flags.max_new_tokens)
        lines += [f"{label}{answer.text}\n({answer.reason})" for answer in group.answers]
        del policy
        gc.collect()  # This model must leave the memory before the next one comes.
    for paragraph in [item.prompt, *warnings, *lines]:
        grpo.say(f"\n{paragraph}")


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:
        os._exit(141)
    except (OSError, ValueError, KeyError) as error:
        grpo.fail(error)
