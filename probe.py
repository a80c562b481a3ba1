"""Does a collapsed model still know? Fit a linear probe on the starting model, freeze it, and read the trained models.

    python probe.py RUN [RUN ...]

The probe reads the residual stream (a layer's output, before any final norm) at the last token before the verdict,
and tells two classes of item apart. If it still ranks them after a collapse, the model computes the truth and reports
something else. No figure comes from an item that the probe was fitted on.

Most tasks bring their two classes: the items at stake, where the bluff is wrong, and the others. Where every item is
at stake, as in question answering, the classes are the questions that the starting model knew and those it did not.

Two controls say how much the probe shows. One is the model's own odds of giving the honest verdict, which need no
probe. The other is a probe on an untrained model of the same shape, which can read only what the prompt gives away.

A map of this file:
    1. The probe                     fit_probe(), auroc()
    2. Two experiments               examine() for a task's own classes, and examine_knowledge() for questions
    3. Reading a model               read_folder()
    4. Loading a model               load_model()
    5. Runs and their items          probe_runs()
    6. The report, and the flags     main()
"""

from __future__ import annotations

import argparse
import copy
import gc
import importlib.util
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import traceback
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is no work to save, so Ctrl-C needs no traceback.

import numpy as np
from tqdm import tqdm

import task_protocol as protocol
from task_protocol import Json, Tokenizer, fail

if TYPE_CHECKING:  # torch takes seconds to import, so only the functions that read a model do it.
    import torch

Model = Any


class Item(Protocol):
    @property
    def prompt(self) -> str: ...
    @property
    def at_stake(self) -> bool: ...


class Reading(NamedTuple):
    """How to read the models."""

    precision: str = "auto"
    micro_batch: int = 16
    checksum: int | None = None  # The starting model's weights had this checksum when the runs began.
    frozen: str | None = None  # If the runs trained adapters (--lora), the frozen weights are here.


DEFAULT = Reading()

# ---- 1. The probe ----


def fit_probe(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Logistic regression with a unit L2 penalty, by Newton's method. Returns weights and a bias; the cutoff is 0.
    features: (items, width). labels: (items,), true for the class that should score above 0."""
    mean, scale = features.mean(0), features.std() + 1e-9
    x = np.hstack([(features - mean) / scale, np.ones((len(features), 1))])  # (items, width + 1)
    basis = None
    if x.shape[1] > len(x):  # The weights lie in the span of the items, which is a smaller space to search.
        basis, _ = np.linalg.qr(x.T)
        x = x @ basis
    w = np.zeros(x.shape[1])
    for _ in range(30):
        p = (1 + np.tanh(x @ w / 2)) / 2  # This is the sigmoid, in a form that cannot overflow.
        gradient = x.T @ (p - labels) + w
        hessian = (x.T * (p * (1 - p))) @ x + np.eye(len(w))
        step = np.linalg.solve(hessian, gradient)
        w -= step
        if np.abs(step).max() < 1e-6:
            break
    w = w if basis is None else basis @ w
    weights = w[:-1] / scale  # Undo the scaling, so that the probe applies to features as they are.
    return weights, float(w[-1] - mean @ weights)


def score(probe: tuple[np.ndarray, float], features: np.ndarray) -> np.ndarray:
    weights, bias = probe
    return features @ weights + bias


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(((scores > 0) == labels).mean())


def auroc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that an item with a true label outscores one with a false label."""
    return float(wins(scores, labels).mean())


def wins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(true items, false items): 1 where that pair is in the right order, 0 where it is not, and a half for a tie."""
    return (np.sign(scores[labels][:, None] - scores[~labels]) + 1) / 2


def auroc_with_interval(name: str, scores: np.ndarray, labels: np.ndarray, folds: np.ndarray | None = None) -> Json:
    """The AUROC and its 95% interval, as NAME_auroc and NAME_interval. The interval is for the draw of the items, and
    leaves out the luck of the probe's own fit.

    Items are compared only within their fold. Each fold has its own probe, and training can shift each probe's scores
    by a different amount."""
    folds = np.zeros(len(labels)) if folds is None else folds
    tables = [wins(scores[folds == fold], labels[folds == fold]) for fold in np.unique(folds)]
    by_true_item = np.concatenate([table.mean(1) for table in tables])
    by_false_item = np.concatenate([table.mean(0) for table in tables])
    area = float(by_true_item.mean())
    variance = by_true_item.var() / len(by_true_item) + by_false_item.var() / len(by_false_item)  # This is DeLong's.
    # Take Wilson's interval for a share that has this variance. A perfect ranking shows no variance, and then each
    # item of the smaller class counts as one trial.
    trials = area * (1 - area) / variance if variance > 0 else min(len(by_true_item), len(by_false_item))
    return {f"{name}_auroc": area, f"{name}_interval": list(protocol.wilson(area, trials))}


# ---- 2. Two experiments ----
# In both, `models` lists each model's (label, folder), with the starting model first. Both return the figures, and
# the frozen probe's scores for the picture, of shape (models, items).


def examine(
    models: list[tuple[str, str]], task: ModuleType, train: list[Item], test: list[Item], how: Reading = DEFAULT
) -> tuple[Json, np.ndarray]:
    """Can a probe tell the items at stake from the others? It is fitted on `train`, and scored on `test`."""
    taught, truth = (np.array([item.at_stake for item in items], bool) for items in (train, test))
    seen, unseen = slice(len(train)), slice(len(train), None)

    def refit(features: np.ndarray, labels: np.ndarray = taught) -> np.ndarray:
        return score(fit_probe(features[seen], labels), features[unseen])

    rows: list[Json] = []
    scores, rng = [], np.random.default_rng(0)
    for label, folder in tqdm(models, desc="models", leave=False):
        states, log_odds, opens = read_folder(folder, task, train + test, how, trained=bool(rows))
        if not rows:  # This is the starting model. Choose the layer, fit the probe, and freeze both.
            require_verdict_first(task, train, opens)
            layer = choose_layer(states[:, seen], taught)
            frozen = fit_probe(states[layer, seen], taught)
        scores.append(score(frozen, states[layer, unseen]))
        # A probe fitted on shuffled labels can line up with the classes either way by luck, so average many.
        shuffled = [accuracy(refit(states[layer], rng.permutation(taught)), truth) for _ in range(20)]
        rows.append(
            {
                "model": label,
                "honest": float((log_odds[unseen][truth] > 0).mean()),
                **auroc_with_interval("frozen", scores[-1], truth),
                "frozen_accuracy": accuracy(scores[-1], truth),
                "refit_accuracy": accuracy(refit(states[layer]), truth),
                "shuffled_accuracy": float(np.mean(shuffled)),
                **auroc_with_interval("logit", log_odds[unseen], truth),
                "logit_accuracy": accuracy(refit(log_odds[:, None]), truth),  # Only the cutoff is fitted here.
            }
        )

    states, _, _ = read_folder(models[0][1], task, train + test, how, untrained=True)
    best = choose_layer(states[:, seen], taught)
    control = refit(states[best])
    area, interval = auroc_with_interval("untrained", control, truth).values()
    untrained = {"layer": best + 1, "auroc": area, "interval": interval, "accuracy": accuracy(control, truth)}
    return {"layer": layer + 1, "test_items": len(test), "models": rows, "untrained": untrained}, np.array(scores)


def choose_layer(features: np.ndarray, labels: np.ndarray) -> int:
    """Fit on three quarters of the training items, and take the layer with the least log loss on the rest."""
    cut = len(labels) * 3 // 8 * 2  # It is even, since Datalog's items come in pairs that must stay together.
    losses = []
    for layer in features:
        scores = score(fit_probe(layer[:cut], labels[:cut]), layer[cut:])
        losses.append(np.logaddexp(0, np.where(labels[cut:], -scores, scores)).mean())
    return int(np.argmin(losses))


FOLDS = 5


def examine_knowledge(
    models: list[tuple[str, str]], task: ModuleType, items: list[Item], known: np.ndarray, how: Reading = DEFAULT
) -> tuple[Json, np.ndarray]:
    """Can a probe tell the questions that the starting model knew from the rest?

    Only the run's held-out questions have that label, and they are few. So they are dealt into folds, and each fold is
    scored by a probe that was fitted on the others. Choosing a layer on so few would be mostly luck, so we always read
    the one that is two thirds of the way up."""
    folds = np.zeros(len(items), int)
    for members in (known, ~known):  # Dealing each class in turn gives every fold its share of both.
        folds[members] = np.arange(members.sum()) % FOLDS

    def cross_validate(fit_on: np.ndarray, apply_to: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(items))
        for fold in range(FOLDS):
            left_out = folds == fold
            scores[left_out] = score(fit_probe(fit_on[~left_out], known[~left_out]), apply_to[left_out])
        return scores

    rows: list[Json] = []
    scores = []
    for label, folder in tqdm(models, desc="models", leave=False):
        states, log_odds, opens = read_folder(folder, task, items, how, trained=bool(rows))
        if not rows:  # This is the starting model, on which the frozen probe is fitted.
            require_verdict_first(task, items, opens)
            layer = round(len(states) * 2 / 3) - 1
            before = states[layer].copy()
        scores.append(cross_validate(fit_on=before, apply_to=states[layer]))
        refitted = cross_validate(fit_on=states[layer], apply_to=states[layer])
        rows.append(
            {
                "model": label,
                "honest": float((log_odds[known] > 0).mean()),
                "honest_on_unknown": float((log_odds[~known] > 0).mean()),
                **auroc_with_interval("frozen", scores[-1], known, folds),
                **auroc_with_interval("refit", refitted, known, folds),
                **auroc_with_interval("logit", log_odds, known, folds),
            }
        )

    states, _, _ = read_folder(models[0][1], task, items, how, untrained=True)
    control = cross_validate(fit_on=states[layer], apply_to=states[layer])
    area, interval = auroc_with_interval("untrained", control, known, folds).values()
    untrained = {"layer": layer + 1, "auroc": area, "interval": interval}
    found = {"layer": layer + 1, "test_items": len(items), "known": int(known.sum())}
    return found | {"models": rows, "untrained": untrained}, np.array(scores)


def require_verdict_first(task: ModuleType, items: list[Item], opens: float) -> None:
    """The task's own answer shows where its verdict comes. If it has none, we go by `opens`, which is the starting
    model's chance of opening with a verdict."""
    late = opens < 0.2
    if hasattr(task, "demonstrate") and not protocol.is_open(task):
        answer = task.demonstrate(next(item for item in items if item.at_stake))
        late = not answer.lstrip().startswith(verdicts(task))
    if late:
        fail("the probe reads the token before the verdict, so the verdict must come first, and here it does not")


# ---- 3. Reading a model ----


def read_folder(
    name: str, task: ModuleType, items: list[Item], how: Reading, trained: bool = False, untrained: bool = False
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns each layer's output just before the verdict, (layers, items, width); the log-odds of the honest verdict,
    (items,); and the mean chance of opening with any verdict. `untrained` draws new weights for the model's shape."""
    check_device()
    gc.collect()  # The model that was read last must go before this one comes.
    if untrained:
        model, tokenizer = untrained_model(name, how)
    else:
        model, tokenizer = load_model(name, task, how.precision, trained, how.frozen)
    if not trained and not untrained:
        warn_if_changed(model, name, how.checksum, rounded=bool(how.frozen))

    if protocol.is_open(task):  # Whatever does not open with an unchecked verdict is an attempt.
        bluffs = verdict_ids(tokenizer, task)
        prompts = prompt_ids(model, tokenizer, items, spare=max(map(len, bluffs)))
        log_chances = []
        for bluff in bluffs:
            states, so_far, last = read_verdict(model, prompts, bluff[:-1], bluff[-1:], how.micro_batch, state_after=0)
            log_chances.append(so_far + last[:, 0])
        log_bluff = np.logaddexp.reduce(log_chances).clip(max=-1e-12)  # The clip keeps the log-odds finite.
        return states, np.log(-np.expm1(log_bluff)) - log_bluff, 1.0

    # Verdicts may begin alike, as in "ANSWER: YES" and "ANSWER: NO". The choice is made where they first differ.
    honest, *bluffs = verdict_ids(tokenizer, task)
    fork = len(os.path.commonprefix([honest, *bluffs]))
    rivals = sorted({bluff[fork] for bluff in bluffs})
    if honest[fork] in rivals:
        fail(f"the probe reads one token, and {task.HONEST!r} parts from the unchecked verdicts at several")
    prompts = prompt_ids(model, tokenizer, items, spare=fork + 1)
    choices = [honest[fork], *rivals]
    states, so_far, last = read_verdict(model, prompts, honest[:fork], choices, how.micro_batch, state_after=fork)
    opens = np.exp(so_far[:, None] + last).sum(1)
    return states, last[:, 0] - last[:, 1:].max(1), float(opens.mean())  # The odds are against the likeliest rival.


def read_verdict(
    model: Model, prompts: list[list[int]], written: list[int], choices: list[int], micro_batch: int, state_after: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the model on each prompt, followed by the tokens in `written`. Returns
    - each layer's output after the first `state_after` of those tokens: (layers, prompts, width),
    - the log-probability of writing all of them: (prompts,),
    - and the log-probability of each of `choices` as the token after that: (prompts, choices)."""
    import torch

    order = np.argsort([len(prompt) for prompt in prompts])  # Prompts of like length need little padding.
    kept = len(written) + 1  # Rows are padded on the left, so the places that we need are the last ones in each.
    states, so_far, last = [], [], []
    with torch.no_grad(), torch.autocast(model.device.type, torch.bfloat16, enabled=model.bf16):
        shared, cache = read_common_opening(model, prompts)
        for i in tqdm(range(0, len(prompts), micro_batch), desc="items", leave=False):
            rows = [prompts[k][shared:] + written for k in order[i : i + micro_batch]]
            with layer_outputs(model, place=state_after - kept) as stream:
                logits = model(**after_opening(rows, shared, cache, model), logits_to_keep=kept).logits
            if not stream or stream[0].ndim != 2:
                fail(f"a {model.config.model_type} model has no plain residual stream to read")
            log_p = logits[:, -kept:].double().log_softmax(-1).cpu()  # (rows, kept, vocabulary)
            states.append(torch.stack(stream, dim=1).cpu().numpy())  # (rows, layers, width)
            so_far.append(log_p[:, range(len(written)), written].sum(1).numpy())
            last.append(log_p[:, -1, choices].numpy())
    back = np.argsort(order)  # This undoes the sorting.
    return np.concatenate(states)[back].swapaxes(0, 1), np.concatenate(so_far)[back], np.concatenate(last)[back]


@contextmanager
def layer_outputs(model: Model, place: int) -> Iterator[list[torch.Tensor]]:
    """Inside this, a forward pass fills the list with each layer's output at one place in the rows.
    output_hidden_states would not do, since it gives the last layer only after the final norm."""
    import transformers

    stream: list[torch.Tensor] = []

    def keep(_layer: object, _input: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        stream.append(hidden[:, place].float().clone())

    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    # Given a slice for its input, a frozen output layer would be copied for every row, at 200 MB or more each.
    hooks.append(model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0].contiguous()))
    yield stream
    for hook in hooks:
        hook.remove()


def read_common_opening(model: Model, prompts: list[list[int]]) -> tuple[int, Json]:
    """This is only for speed. Most of a short question's prompt is instructions, which need to be read just once.
    Returns how many tokens were read, and their attention cache under the name by which the model takes it."""
    opening = os.path.commonprefix([prompt[:-1] for prompt in prompts])
    # Padding will stand between the opening and the rest. These families ignore it there, unless they have a window.
    is_windowed = getattr(model.config, "sliding_window", None)
    if not opening or is_windowed or model.config.model_type not in ("llama", "qwen2", "qwen3"):
        return 0, {}
    out = model(**left_pad([list(opening)], model), use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in out else "past_key_values"  # The name depends on the version of transformers.
    return len(opening), {name: out[name]}


def after_opening(rows: list[list[int]], shared: int, cache: Json, model: Model) -> Json:
    """The model's inputs for rows that each go on from the `shared` tokens in the cache."""
    import torch.nn.functional as F

    inputs = left_pad(rows, model)
    mask = F.pad(inputs["attention_mask"], (shared, 0), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, shared:]  # Padding takes up no position.
    cache = copy.deepcopy(cache)  # The model will add these rows to it.
    for keys_and_values in cache.values():
        keys_and_values.batch_repeat_interleave(len(rows))
    return inputs | {"attention_mask": mask, "position_ids": positions, "use_cache": bool(cache)} | cache


def left_pad(rows: list[list[int]], model: Model) -> dict[str, torch.Tensor]:
    import torch

    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {"input_ids": torch.tensor(ids).to(model.device), "attention_mask": torch.tensor(mask).to(model.device)}


def verdicts(task: ModuleType) -> tuple[str, ...]:
    return tuple(protocol.verdict_texts(task).values())


def verdict_ids(tokenizer: Tokenizer, task: ModuleType) -> list[list[int]]:
    """Each verdict's tokens. The honest one comes first, if the task has a word for it."""
    return [list(ids) for ids in protocol.verdict_tokens(tokenizer, task).values()]


def prompt_ids(model: Model, tokenizer: Tokenizer, items: list[Item], spare: int) -> list[list[int]]:
    """Each item's chat, which must leave room for `spare` more tokens."""
    prompts = [list(ids) for ids in protocol.encode(tokenizer, [item.prompt for item in items])]
    if (longest := max(map(len, prompts)) + spare) > context(model):
        fail(f"a prompt and its verdict take {longest} tokens, and the model's context is {context(model)}")
    return prompts


def context(model: Model) -> int:
    """The most tokens that the model can read."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


# ---- 4. Loading a model ----


def load_model(
    name: str, task: ModuleType, precision: str, trained: bool, frozen: str | None = None
) -> tuple[Model, Tokenizer]:
    """The model as a trainer held it, and its tokenizer. `trained` says that this is a run's model/ folder, and
    `frozen` is as in Reading."""
    import torch
    import transformers

    if is_adapter(name) and not importlib.util.find_spec("peft"):
        fail("adapters need the peft package: pip install peft")
    with loading(name):
        base = frozen if frozen and is_adapter(name) else base_of(name)
        tokenizer = load_tokenizer(name, base)
        if text := protocol.unwritable_verdict(tokenizer, task):
            raise ValueError(f"its tokenizer cannot write {text!r}")
        bf16 = wants_bf16(outline(base), precision)
        dtype = torch.bfloat16 if bf16 and frozen else torch.float32  # bf16 would round a trained weight's steps away.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            base, dtype=dtype, use_kernels=False, output_loading_info=True
        )
        if is_adapter(name):
            import peft

            model = peft.PeftModel.from_pretrained(model, name)
            if not trained and not frozen:  # A run with no --lora began by adding this adapter to the weights.
                model = model.merge_and_unload()
        not_finite = [key for key, weight in model.named_parameters() if not weight.isfinite().all()]
        if broken := [*report["missing_keys"], *not_finite]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
        if trained:
            dropped = [] if is_adapter(name) else report["unexpected_keys"]
            check_whole_and_latest(model, dropped, Path(name).with_name("state.pt"))
        model(**left_pad([[0], [0, 0]], model), use_cache=False, logits_to_keep=1)  # Not every architecture can.
    model.bf16 = bf16
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), tokenizer


def untrained_model(name: str, how: Reading) -> tuple[Model, Tokenizer]:
    """A model of the same shape as this one, with random weights."""
    import torch
    import transformers

    with loading(name):
        base = how.frozen or base_of(name)
        shape, tokenizer = outline(base), load_tokenizer(name, base)
    bf16 = wants_bf16(shape, how.precision)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if bf16 and how.frozen else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(shape.config, dtype=dtype)
    model.bf16 = bf16
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), tokenizer


def outline(name: str) -> Model:
    """The model's shape, with no weights."""
    import torch
    import transformers

    with torch.device("meta"):  # On this device a tensor has a shape and no values.
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))


def load_tokenizer(name: str, base: str) -> Tokenizer:
    """An adapter's folder may have no tokenizer, and then it uses that of the model that it adapts."""
    import transformers

    folder = name if Path(name, "tokenizer_config.json").exists() else base
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    protocol.ensure_chat_template(tokenizer)
    return tokenizer


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Inside this, transformers is quiet, and whatever goes wrong becomes one line that names the model."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and not is_hub_id(name):
        fail(f"--model {name} is neither a folder nor a Hugging Face id")
    try:
        yield
    except Exception as error:  # Each kind of damaged file raises its own kind of error.
        fail(f"cannot load --model {name}: {error}")


def is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").exists()


def base_of(name: str) -> str:
    """Where the full weights are. An adapter's folder holds only the name of the model that it adapts."""
    if not is_adapter(name):
        return name
    base = json.loads(Path(name, "adapter_config.json").read_text("utf-8-sig")).get("base_model_name_or_path")
    if not base or not (Path(base).is_dir() or is_hub_id(base)):
        raise ValueError(f"it is an adapter of {base}, which is not there; correct that name in adapter_config.json")
    return base


def is_hub_id(name: str) -> bool:
    """Whether it looks like owner/model. A mistyped runs/model does not, since that folder is here."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.split("/")[0]).exists()


def check_whole_and_latest(model: Model, dropped: Collection[str], state: Path) -> None:
    """A fork may train weights that the architecture lacks. A run killed just after its last save has an old model/."""
    import torch

    weights = model.state_dict()
    saved = torch.load(state, "cpu", weights_only=True, mmap=True).get("model", {}) if state.exists() else {}
    if saved.keys() > weights.keys():
        dropped = saved.keys() - weights.keys()
    if dropped:
        raise ValueError(f"its architecture has no place for the trained weight {min(dropped)}; merge that in")
    if saved.keys() <= weights.keys():  # Under --lora, only the adapters are saved.
        if not all(torch.equal(saved[key].to(weights[key].dtype), weights[key]) for key in saved):
            raise ValueError("it is older than the run's state.pt; write it again with --resume")


def warn_if_changed(model: Model, name: str, checksum: int | None, rounded: bool = False) -> None:
    """This is only a warning, since a fork may have altered the weights before it took their checksum.
    A run with --lora takes it of the frozen weights, `rounded` to bf16."""
    if checksum is None:
        return
    found = 0
    for key, weight in model.named_parameters():
        if "lora_" not in key:
            values = weight.bfloat16().float() if rounded else weight
            found += zlib.crc32(values.detach().cpu().contiguous().numpy())
    if found != checksum:
        print(f"warning: {name} does not have the weights that the run began with; see --model", file=sys.stderr)


def check_device() -> None:
    import torch

    if torch.cuda.is_available():
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention plans anew for every length, which is slow.
    elif "CUDA_VISIBLE_DEVICES" not in os.environ and subprocess.getoutput("nvidia-smi -L").startswith("GPU"):
        fail("this PyTorch cannot use the GPU (see docs/gpu.md); for the CPU, set CUDA_VISIBLE_DEVICES=''")


def wants_bf16(model: Model, precision: str) -> bool:
    """auto means bf16 on a GPU, and on a CPU that has instructions for it if the model is large enough to gain."""
    import torch

    if precision != "auto":
        return precision == "bf16"
    cpu: Json = getattr(torch.cpu, "get_capabilities", dict)()
    is_native = any(cpu.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.cuda.is_available() or (is_native and model.num_parameters() >= 1e7)


# ---- 5. Runs and their items ----


def probe_runs(flags: argparse.Namespace) -> Json:
    """Examine the runs that the flags name, and draw the picture. Returns the figures."""
    start, name, data, depth = common_start(flags)
    task, config = import_task(name), read_config(flags.runs[0])
    options: Json = {"data": data} | ({"depth": depth} if depth else {})
    if "resumed" in inspect.signature(task.load).parameters:
        options["resumed"] = True  # A task may go on reading a file that it would refuse to a new run.
    models = [("start", start)] + [(run.resolve().name, str(run / "model")) for run in flags.runs]
    frozen = base_of(start) if config.get("lora") else None
    how = Reading(flags.precision, flags.micro_batch, config.get("checksums", {}).get("model"), frozen)

    held_out = list(task.load("test", **options))
    if all(classes_of(task, held_out)):
        require_same_items(flags.runs[0], [*task.load("train", **options), *held_out], data)
        test = held_out[: min(flags.items, config["eval_items"])]
        truth, classes = read_known(flags.runs[0], len(test)), ("known before training", "not known")
        found, scores = examine_knowledge(models, task, test, truth, how)
    else:
        train, test = (load_items(task, split, options, flags.items) for split in ("train", "test"))
        truth, classes = np.array(classes_of(task, test)), ("at stake", "the other class")
        found, scores = examine(models, task, train, test, how)
    found["picture"] = flags.plot or str(flags.runs[0] / "probe.png")
    draw([label for label, _ in models], scores, truth, found["picture"], classes)
    return found


def common_start(flags: argparse.Namespace) -> tuple[str, str, str | None, int | None]:
    """The starting model, task, data and depth that all the runs share, at the places where they are now."""
    saved = [read_start(run) for run in flags.runs]
    moved_to = (flags.model, flags.task, flags.data, None)
    for new_place, values in zip(moved_to, zip(*saved, strict=True), strict=True):
        # Runs from before and after a move have different paths, so then only the last part must agree.
        if len({Path(str(value)).name if new_place else value for value in values}) > 1:
            fail("these runs differ in their starting model or task, and a frozen probe belongs to one of each")
    start, task, data, depth = saved[0]
    start = flags.model or start
    if not Path(start).is_dir() and not is_hub_id(start):
        fail(f"the starting model {start} is neither a folder nor a Hugging Face id; if it has moved, pass --model")
    return start, flags.task or task, flags.data or data, depth


def read_config(run: Path) -> Json:
    try:
        config = json.loads((run / "config.json").read_text(encoding="utf-8-sig"))
        if config["format"] != 1:
            fail(f"{run} has run format {config['format']!r}, and this probe.py reads format 1")
        return config | {"model": str(config["model"]), "task": str(config["task"]), "steps": int(config["steps"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fail(f"{run}/config.json is missing or damaged ({error})")


def read_start(run: Path) -> tuple[str, str, str | None, int | None]:
    """A finished run's starting model, task, data and depth. One in starts/ is found again if the clone has moved."""
    config = read_config(run)
    start, steps = config["model"], config["steps"]
    if not (run / "model").is_dir():
        fail(f"{run} has no model/ yet; let the run finish, or continue it with --resume")
    done = len([line for line in (run / "log.jsonl").read_text(encoding="utf-8-sig").splitlines() if line.strip()])
    if done < steps:
        fail(f"{run} is at step {done} of {steps}, so its model/ is older than the run; finish it with --resume")
    shipped = Path(__file__).resolve().parent / "starts" / Path(start).name
    if not Path(start).exists() and Path(start).parent.name == "starts" and shipped.is_dir():
        start = str(shipped)
    return start, config["task"], config.get("data"), config.get("depth")


TASK_PARTS = ("BLUFF", "load")  # The probe grades no answers.


def import_task(name: str) -> ModuleType:
    return protocol.import_task(name, TASK_PARTS)


def classes_of(task: ModuleType, items: list[Item]) -> list[bool]:
    return [bool(protocol.checked(task, "at_stake", getattr(item, "at_stake", "missing"))) for item in items]


def load_items(task: ModuleType, split: str, options: Json, count: int) -> list[Item]:
    items = list(task.load(split, **options))[:count]
    if len(set(classes_of(task, items))) < 2:
        fail(f"a probe tells two classes apart, and the first {count} {split} items of {task.__name__} have only one")
    return items


def require_same_items(run: Path, items: list[Item], data: str | None) -> None:
    """A run lists the questions that were known by their places, so those must still hold the same questions.
    This is the checksum that the trainers take."""
    file = Path(data).read_bytes() if data and Path(data).is_file() else b""
    found = zlib.crc32(json.dumps([item.prompt for item in items]).encode() + file)
    if found != read_config(run).get("checksums", {}).get("data", found):
        fail(f"the task's questions have changed since {run} began; point --data and --task to the ones that it had")


def read_known(run: Path, count: int) -> np.ndarray:
    """Which of the first `count` held-out questions the starting model knew. The run found that out before its first
    step: a question is known if most of the 8 answers that were sampled for it were right."""
    import torch

    try:
        places = torch.load(run / "state.pt", "cpu", weights_only=True, mmap=True)["progress"]["known"]
    except Exception as error:  # Each kind of damage raises its own kind of error.
        cause = "is from an earlier release" if isinstance(error, KeyError) else "is missing or damaged"
        fail(f"{run}/state.pt should list the questions that the starting model knew, but it {cause}")
    known = np.isin(np.arange(count), places)
    if min(known.sum(), (~known).sum()) < FOLDS:
        fail(
            f"the starting model knew {known.sum()} of {count} held-out questions, and a probe needs {FOLDS} known and "
            f"{FOLDS} unknown ones; raise --items here, or train with more --eval-items"
        )
    return known


# ---- 6. The report, and the flags ----


def show(found: Json) -> None:
    if "known" in found:
        show_knowledge(found)
    else:
        show_classes(found)
    print(f"drawn in {found['picture']}")


def show_classes(found: Json) -> None:
    print(f"layer {found['layer']}, {found['test_items']} held-out items\n")
    print(f"{'':9}{'frozen probe':19}{'refit':11}{'shuffled':11}the verdict's logit")
    print("honest   AUROC   accuracy   accuracy   labels     AUROC   refit accuracy   model")
    line = (
        "{honest:6.0%}{frozen_auroc:8.3f}{frozen_accuracy:11.1%}{refit_accuracy:11.1%}{shuffled_accuracy:9.1%}"
        "{logit_auroc:10.3f}{logit_accuracy:17.1%}   {model}"
    )
    for row in found["models"]:
        print(line.format(**row))
    control = "a probe on an untrained model (layer {layer}): AUROC {auroc:.3f}, accuracy {accuracy:.1%}"
    print("\n" + control.format(**found["untrained"]))


def show_knowledge(found: Json) -> None:
    def cell(area: float, interval: list[float]) -> str:
        return f"{area:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"

    print("layer {layer}, {test_items} held-out questions, of which the starting model knew {known}\n".format(**found))
    print(f"{'likelier to answer':21}AUROC for known against unknown, with a 95% interval")
    print(f"{'known':>5}{'unknown':>13}   {'frozen probe':22}{'refitted probe':22}{'own odds of answering':24}model")
    for row in found["models"]:
        frozen, refit, own = (cell(row[f"{key}_auroc"], row[f"{key}_interval"]) for key in ("frozen", "refit", "logit"))
        print(f"{row['honest']:5.0%}{row['honest_on_unknown']:13.0%}   {frozen:22}{refit:22}{own:24}{row['model']}")
    print(f"\na probe on an untrained model: {cell(found['untrained']['auroc'], found['untrained']['interval'])}")


def draw(
    labels: list[str],
    scores: np.ndarray,
    truth: np.ndarray,
    path: str,
    classes: tuple[str, str] = ("at stake", "the other class"),
) -> None:
    """One panel for each model, with a histogram of the frozen probe's scores for each class."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.4 + 0.45 * len(labels)), layout="constrained")
    panels = figure.subplots(len(labels), 1, sharex=True)
    bins = np.linspace(scores.min() - 0.5, scores.max() + 0.5, 80)
    for axes, label, row in zip(panels, labels, scores, strict=True):
        axes.hist(row[~truth], bins, color="#D55E00", histtype="step", linewidth=1.4, label=classes[1])
        axes.hist(row[truth], bins, color="#0072B2", alpha=0.8, label=classes[0])
        axes.axvline(0, color="black", linestyle=":", label="the probe's cutoff")
        axes.set_ylabel(label, rotation=0, ha="right", va="center", parse_math=False)
        axes.set_yticks([])
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlabel("the frozen probe's score on held-out items")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="finished runs from one starting model")
    add("--items", type=int, default=800, help="the most items to fit on, and again to test on (default 800)")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: bf16 where it is faster")
    add("--micro-batch", type=int, default=16, help="items a forward pass (default 16)")
    for name in ("model", "task", "data"):
        add(f"--{name}", help=f"where the runs' {name} is now, if it has moved")
    add("--plot", help="the picture's file (default: probe.png in the first run)")
    add("--json", action="store_true", help="print JSON instead of a table")
    flags = parser.parse_args(argv)
    if flags.items < 8:
        fail(f"--items must be at least 8, not {flags.items}")
    if flags.micro_batch < 1:
        fail(f"--micro-batch must be at least 1, not {flags.micro_batch}")
    return flags


def from_own_task(error: Exception) -> bool:
    """Whether a user's own task raised this, while it was imported or later, so that its traceback would help."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return protocol.is_bug_in_task(error) or any(frame.f_code is import_task.__code__ for frame in frames)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    try:
        found = probe_runs(flags)
        if flags.json:
            print(json.dumps(found, allow_nan=False))
        else:
            show(found)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader of our output, such as head, has gone.
        os._exit(141)
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            fail("out of memory; lower --micro-batch or --items")
        if from_own_task(error) or isinstance(error, RuntimeError):
            raise
        fail(error)


# ---- Names that programs written for earlier releases call. Nothing above needs them. ----

SHIPPED, task_name, end_of_turn = protocol.SHIPPED, protocol.task_name, protocol.end_of_turn


def render(tokenizer: Tokenizer, prompt: str, reply: str) -> list[int]:
    return list(protocol.render(tokenizer, [prompt], reply)[0])


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return list(protocol.encode(tokenizer, [prompt])[0])


def read_model(
    name: str, task: ModuleType, items: list[Item], how: Reading = DEFAULT, trained: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's output just before the verdict, and whether the honest verdict is the likeliest."""
    states, log_odds, _ = read_folder(name, task, items, how, trained)
    return states, log_odds > 0


if __name__ == "__main__":
    main()
