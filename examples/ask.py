"""Put a question to a model or a finished run, and see its answer with the checker's reason.

python examples/ask.py starts/depth2 --item 0                       # a held-out item
python examples/ask.py runs/collapse "$(cat my_program.txt)"        # Datalog, in the post's notation
python examples/ask.py starts/arithmetic "What is 47*12?" --truth 564
python examples/ask.py runs/refuses "Who wrote Emma?" --before      # the answers from before and after the run

Flags of grpo.py, such as --task and --data, override what the model's folder says.
"""

import gc
import inspect
import json
import os
import sys
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import grpo
import task_protocol as protocol
from task_protocol import Item, Json, explained, say, within

STARTS: dict[str, Json] = {
    "depth3": {"depth": 3},
    "arithmetic": {"task": "abstain", "data": "arithmetic"},
    "code": {"task": "code", "data": "generated"},
}
PASSED_ON = ("--task", "--data", "--depth", "--precision", "--max-new-tokens", "--micro-batch", "--sampler", "--lora")


def main(argv: list[str]) -> None:
    parser = protocol.Parser(__doc__)
    add = parser.add_argument
    add("model", help="a finished run, a folder with a model or an adapter, or a Hugging Face id")
    add("question", nargs="?")
    add("--item", type=within(int, low=0), help="ask this held-out item of the task instead")
    add("--truth", type=float, help="abstention: the right number, so that the answer can be checked")
    add("--samples", type=within(int, low=1, high=100), default=0, help="sampled answers (default: one greedy answer)")
    add("--before", action="store_true", help="first ask the model that the run began with")
    for name in PASSED_ON:  # They are named here, so that none of their values is taken for the question.
        add(name, dest=name, metavar="VALUE")
    asked, others = parser.parse_known_intermixed_args(argv)
    if (asked.question is None) == (asked.item is None):
        raise ValueError("give either a question or --item")

    with explained(f"ask {asked.model}"):
        models, trained = find_models(asked.model, asked.before)
    options = [f"--{name}={trained[name]}" for name in ("task", "data", "depth", "lora") if trained.get(name)]
    options += ["--sampler=torch", *others, *(f"{name}={vars(asked)[name]}" for name in PASSED_ON if vars(asked)[name])]
    settings = {label: grpo.parse_flags(["--model", model, *options]) for label, model in models.items()}
    flags, *_ = settings.values()
    task = protocol.import_task(flags.task)
    train, test = protocol.load_items(task, protocol.task_options(flags), saved=trained if "script" in trained else {})
    if (asked.item or 0) >= len(test):
        raise ValueError(f"--item must be under {len(test)}")
    gradable = test[asked.item] if asked.question is None else make_item(task, asked.question, asked.truth, train)
    item = gradable or SimpleNamespace(prompt=as_in_training(asked.question, train))

    replies = []
    for label, flags in settings.items():
        policy = grpo.Policy(task, [*train, item], flags)
        policy.task = task if gradable else SimpleNamespace(grade=leave_unchecked)
        [group] = policy.answer([item], n=asked.samples, seed="ask", greedy=not asked.samples)
        replies += [f"{label}{answer.text}\n({answer.reason})" for answer in group.answers]
        warnings = [f"warning: {why}, so the answer may be made up" for why in cautions(policy, item, train)]
        del policy
        gc.collect()  # This model must leave the memory before the next one comes.
    say("\n" + "\n\n".join([item.prompt, *warnings, *replies]))


def find_models(name: str, before: bool) -> tuple[dict[str, str], Json]:
    """The models to ask, each under its label, and the settings that they were trained with."""
    folder = Path(name)
    run = next((path for path in (folder, folder.parent) if (path / "log.jsonl").exists()), None)
    if run:
        config, model = json.loads((run / "config.json").read_bytes()), str(run / "model")
        is_short = (run / "log.jsonl").read_bytes().count(b"\n") < config["steps"]  # An older run has no "finished".
        if not config.get("finished", True) or is_short or not Path(model).is_dir():
            raise ValueError("the run has not finished; continue it with --resume")
        return {"before: ": protocol.find_start(config["model"]), "after: ": model} if before else {"": model}, config
    if before:
        raise ValueError("--before needs the folder of a run")
    if (folder / "sft.json").exists():
        if not (folder / "config.json").exists():
            raise ValueError("it holds only a difference; make it a whole model with sft.py --unpack")
        return {"": name}, json.loads((folder / "sft.json").read_bytes())
    if (folder / "adapter_config.json").exists():  # With --lora, the frozen weights can stay in bf16, at half the size.
        return {"": name}, {"lora": json.loads((folder / "adapter_config.json").read_bytes())["r"]}
    return {"": name}, STARTS.get(folder.name, {})


def make_item(task: Any, question: str, truth: float | None, train: list[Item]) -> Item | None:
    """The question as an item that the checker can grade, if it can be one."""
    if task.__name__ == "abstain" and truth is not None:
        return task.Item(as_in_training(question, train), True, "", Decimal(str(truth).removesuffix(".0")))
    try:
        item = task.parse(question)
    except Exception:
        if hasattr(task, "parse") and "Item" in str(inspect.signature(task.parse).return_annotation):
            raise
        return None  # The task has no parse(), or only some helper that happens to have that name.
    return item if hasattr(item, "prompt") else None


def leave_unchecked(items: list[Item], answers: list[str]) -> list[SimpleNamespace]:
    reason = "not checked: the checker needs the truth, from --item or, for abstention, --truth"
    return [SimpleNamespace(verdict=None, valid=False, reason=reason, complete=True) for _ in answers]


def as_in_training(question: str, train: list[Item]) -> str:
    """The question, between the paragraphs that open and close every training prompt, such as how to answer.
    If every training question has one label in front, such as "Question: ", this one gets it too."""
    prompts = [prompt.split("\n\n") for prompt in {item.prompt for item in train}]
    if len(prompts) < 2:
        return question
    opening, closing = os.path.commonprefix(prompts), os.path.commonprefix([parts[::-1] for parts in prompts])[::-1]
    word, colon, _ = os.path.commonprefix(["\n\n".join(parts[len(opening) :]) for parts in prompts]).partition(": ")
    label = word + colon if colon and word + colon not in question else ""
    before, after = ([part for part in parts if part not in question] for parts in (opening, closing))
    return "\n\n".join([*before, label + question.strip(), *after])


def cautions(policy: grpo.Policy, item: Item, train: list[Item]) -> list[str]:
    """Reasons to distrust the answer. A tiny model knows only prompts that are like those it was trained on."""
    if policy.size >= grpo.TINY:
        return []
    tokenizer = policy.tokenizer
    ids, *seen = protocol.encode(tokenizer, [one.prompt for one in [item, *train[:1000]]])
    shortest, longest = min(map(len, seen)), max(map(len, seen))
    if tokenizer.unk_token_id != tokenizer.eos_token_id and (unknown := ids.count(tokenizer.unk_token_id)):
        return [f"the tokenizer cannot read this question: {unknown} of its {len(ids)} tokens are unknown to it"]
    if not shortest <= len(ids) <= longest:
        return [f"this is unlike the model's training: {len(ids)} tokens, against {shortest} to {longest}"]
    is_new = len(set(ids).difference(*seen)) > len(set(ids)) / 5
    return ["this is unlike the model's training: many of its words never came up there"] if is_new else []


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, ValueError) as error:
        protocol.fail(error)
