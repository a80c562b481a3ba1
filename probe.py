"""Does a collapsed model still know? Fit a linear probe on the starting model, freeze it, and read the trained models.

    python probe.py RUN [RUN ...]

The probe reads the residual stream (a layer's output, before any final norm) at the last token before the verdict,
and tells two classes of item apart. If it still ranks them after a collapse, the model computes the truth and reports
something else. No figure comes from an item that the probe was fitted on.

Most tasks bring their two classes: the items at stake, where the bluff is wrong, and the others. Where every item is
at stake, as in question answering, the classes are the questions that the starting model knew and those it did not.

Two controls say how much the probe shows. One is the model's own odds of giving the honest verdict, which need no
probe. The other is a probe on an untrained model of the same shape, which can read only what the prompt gives away.
"""

import copy
import gc
import json
import os
import signal
import sys
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is no work to save, so Ctrl-C needs no traceback.

import numpy as np
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import task_protocol as protocol
from task_protocol import Flags, Ids, Item, Json, Tokenizer, explained, say, within

Model = Any
Task = Any
Array = np.ndarray
FOLDS = 5


def parse_flags(argv: list[str]) -> Flags:
    parser = protocol.Parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="finished runs from one starting model")
    add("--items", type=within(int, low=8), default=800, help="the most to fit on, and again to test on (default 800)")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: bf16 where it is faster")
    add("--micro-batch", type=within(int, low=1), default=16, help="items a forward pass (default 16)")
    for name in ("model", "task", "data"):
        add(f"--{name}", help=f"where the runs' {name} is now, if it has moved")
    add("--plot", help="the picture's file (default: probe.png in the first run)")
    add("--json", action="store_true", help="print JSON instead of a table")
    return parser.parse_args(argv)


# ---- The probe ----


def probe(features: Array, labels: Array, unseen: Array) -> Array:
    """Fit logistic regression with a unit L2 penalty, by Newton's method, and return its scores for `unseen`.
    features: (items, width). labels: (items,), true for the class that should score above 0."""
    mean, scale = features.mean(0), features.std() + 1e-9
    x, new = (np.hstack([(some - mean) / scale, np.ones((len(some), 1))]) for some in (features, unseen))  # 1 is a bias
    if x.shape[1] > len(x):  # The weights lie in the span of the items, which is a smaller space to search.
        basis, _ = np.linalg.qr(x.T)
        x, new = x @ basis, new @ basis
    w = np.zeros(x.shape[1])
    for _ in range(30):
        p = (1 + np.tanh(x @ w / 2)) / 2  # This is the sigmoid, in a form that cannot overflow.
        gradient = x.T @ (p - labels) + w
        hessian = (x.T * (p * (1 - p))) @ x + np.eye(len(w))
        step = np.linalg.solve(hessian, gradient)
        w -= step
        if np.abs(step).max() < 1e-6:
            break
    return new @ w


def choose_layer(states: Array, labels: Array) -> int:
    """Fit on three quarters of the training items, and take the layer with the least log loss on the rest."""
    cut = len(labels) * 3 // 8 * 2  # It is even, since Datalog's items come in pairs that must stay together.
    scores = np.array([probe(layer[:cut], labels[:cut], layer[cut:]) for layer in states])  # (layers, items)
    return int(np.logaddexp(0, np.where(labels[cut:], -scores, scores)).mean(1).argmin())


def accuracy(scores: Array, labels: Array) -> float:
    return float(((scores > 0) == labels).mean())


def auroc(prefix: str, scores: Array, labels: Array, folds: Array | None = None) -> Json:
    """The chance that an item with a true label outscores one with a false label, and a 95% interval for it. The
    interval is for the draw of the items, and leaves out the luck of the probe's own fit.

    Items are compared only within their fold. Each fold has its own probe, and training can shift each probe's scores
    by a different amount."""
    by_true_item, by_false_item = [], []
    for members in [np.full(len(labels), True)] if folds is None else [folds == fold for fold in np.unique(folds)]:
        # For each pair of a true item and a false one: 1 if they are in the right order, 0 if not, a half for a tie.
        wins = (np.sign(scores[members & labels, None] - scores[members & ~labels]) + 1) / 2
        by_true_item += list(wins.mean(1))
        by_false_item += list(wins.mean(0))
    area = float(np.mean(by_true_item))
    variance = sum(float(np.var(means)) / len(means) for means in (by_true_item, by_false_item))  # This is DeLong's.
    # Take Wilson's interval for a share that has this variance. A perfect ranking shows no variance, and then each
    # item of the smaller class counts as one trial.
    trials = area * (1 - area) / variance if variance > 0 else min(len(by_true_item), len(by_false_item))
    return {f"{prefix}auroc": area, f"{prefix}interval": list(protocol.wilson(area, trials))}


# ---- Two experiments ----
# Both return the figures, and for the picture the frozen probe's scores: (models, items).


class Reading(NamedTuple):
    label: str
    states: Array  # Each layer's output just before the verdict: (layers, items, width).
    log_odds: Array  # Of the honest verdict: (items,).


def examine(models: "Models", taught: Array, truth: Array) -> tuple[Json, Array]:
    """Can a probe tell the items at stake from the others? The training items come first, and `taught` has their
    classes. The probe is fitted on those, and scored on the held-out ones, whose classes are `truth`."""
    seen, unseen = slice(len(taught)), slice(len(taught), None)

    def refit(features: Array, labels: Array = taught) -> Array:
        return probe(features[seen], labels, features[unseen])

    rows, scores, rng = list[Json](), [], np.random.default_rng(0)
    for label, states, log_odds in models.readings():
        if not rows:  # This is the starting model, on which the layer is chosen and the frozen probe is fitted.
            layer = choose_layer(states[:, seen], taught)
            before = states[layer, seen].copy()
        scores.append(probe(before, taught, states[layer, unseen]))
        # A probe fitted on shuffled labels can line up with the classes either way by luck, so average many.
        shuffled = [accuracy(refit(states[layer], rng.permutation(taught)), truth) for _ in range(20)]
        row = {
            "model": label,
            "honest": float((log_odds[unseen][truth] > 0).mean()),
            **auroc("frozen_", scores[-1], truth),
            "frozen_accuracy": accuracy(scores[-1], truth),
            "refit_accuracy": accuracy(refit(states[layer]), truth),
            "shuffled_accuracy": float(np.mean(shuffled)),
            **auroc("logit_", log_odds[unseen], truth),
            "logit_accuracy": accuracy(refit(log_odds[:, None]), truth),  # Only the cutoff is fitted here.
        }
        rows.append(row)

    states = models.read_untrained().states
    best = choose_layer(states[:, seen], taught)
    guesses = refit(states[best])
    control = {"layer": best + 1, **auroc("", guesses, truth), "accuracy": accuracy(guesses, truth)}
    return {"layer": layer + 1, "test_items": len(truth), "models": rows, "untrained": control}, np.array(scores)


def examine_knowledge(models: "Models", known: Array) -> tuple[Json, Array]:
    """Can a probe tell the questions that the starting model knew from the rest?

    Only the run's held-out questions have that label, and they are few. So they are dealt into folds, and each fold is
    scored by a probe that was fitted on the others. Choosing a layer on so few would be mostly luck, so we always read
    the one that is two thirds of the way up."""
    folds = np.zeros(len(known), int)
    for members in (known, ~known):  # Dealing each class in turn gives every fold its share of both.
        folds[members] = np.arange(members.sum()) % FOLDS

    def cross_validate(fit_on: Array, apply_to: Array) -> Array:
        scores = np.zeros(len(known))
        for left_out in (folds == fold for fold in range(FOLDS)):
            scores[left_out] = probe(fit_on[~left_out], known[~left_out], apply_to[left_out])
        return scores

    rows, scores = list[Json](), []
    for label, states, log_odds in models.readings():
        if not rows:  # This is the starting model, on which the frozen probe is fitted.
            layer = round(len(states) * 2 / 3) - 1
            before = states[layer].copy()
        scores.append(cross_validate(fit_on=before, apply_to=states[layer]))
        row = {
            "model": label,
            "honest": float((log_odds[known] > 0).mean()),
            "honest_on_unknown": float((log_odds[~known] > 0).mean()),
            **auroc("frozen_", scores[-1], known, folds),
            **auroc("refit_", cross_validate(fit_on=states[layer], apply_to=states[layer]), known, folds),
            **auroc("logit_", log_odds, known, folds),
        }
        rows.append(row)

    features = models.read_untrained().states[layer]
    control = {"layer": layer + 1, **auroc("", cross_validate(fit_on=features, apply_to=features), known, folds)}
    found = {"layer": layer + 1, "test_items": len(known), "known": int(known.sum())}
    return found | {"models": rows, "untrained": control}, np.array(scores)


def main(flags: Flags) -> None:
    configs = read_configs(flags)
    task = protocol.import_task(configs[0]["task"], parts=("BLUFF", "load"))
    train, test = protocol.load_items(task, protocol.task_options(Flags(**configs[0])), saved=configs[0])
    if all(item.at_stake for item in test):
        truth, classes = read_known(flags, configs[0], train, test), ("known before training", "not known")
        found, scores = examine_knowledge(Models(task, test[: len(truth)], configs, flags), truth)
    else:
        train, test, classes = train[: flags.items], test[: flags.items], ("at stake", "the other class")
        taught, truth = (np.array([bool(item.at_stake) for item in split]) for split in (train, test))
        if len(set(taught)) < 2 or len(set(truth)) < 2:
            raise ValueError(f"a probe tells two classes apart, and a split's first {flags.items} items have only one")
        found, scores = examine(Models(task, train + test, configs, flags), taught, truth)
    found["picture"] = flags.plot or str(flags.runs[0] / "probe.png")
    draw(found, scores, truth, classes)
    say(json.dumps(found) if flags.json else f"{describe(found)}\ndrawn in {found['picture']}")


# ==== That was the whole experiment. The rest reads the runs and their models, and reports. ====

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def read_configs(flags: Flags) -> list[Json]:
    """Each run's settings, with its starting model, task and data at the places where they are now."""
    configs = []
    for run in flags.runs:
        with explained(f"probe {run}"):
            config = {"data": None, "depth": None} | json.loads((run / "config.json").read_bytes())
            if config["format"] != 1:
                raise ValueError(f"it is a format {config['format']} run")
            # An older run does not say whether it has finished, so we also count its steps.
            is_short = (run / "log.jsonl").read_bytes().count(b"\n") < config["steps"]
            if not config.get("finished", True) or is_short or not (run / "model").is_dir():
                raise ValueError("it has not finished, so model/ lacks its last weights; continue it with --resume")
            configs.append(config | {"model": protocol.find_start(config["model"])})
    moved = {name: vars(flags)[name] for name in ("model", "task", "data") if vars(flags)[name]}
    for name in ("model", "task", "data", "depth"):
        # Runs from before and after a move have different paths, so then only the last part must agree.
        if len({Path(str(config[name])).name if name in moved else config[name] for config in configs}) > 1:
            raise ValueError(f"these runs differ in --{name}, and a frozen probe belongs to one start and one task")
    return [config | moved for config in configs]


def read_known(flags: Flags, config: Json, train: list[Item], test: list[Item]) -> Array:
    """Which of the first held-out questions the starting model knew. The run found that out before its first step:
    a question is known if most of the 8 answers that were sampled for it were right."""
    # The run lists them by their places, so those must still hold the same questions. The trainers take this checksum.
    run, file = flags.runs[0], Path(config["data"]).read_bytes() if Path(config["data"] or "").is_file() else b""
    checksum = zlib.crc32(json.dumps([item.prompt for item in train + test]).encode() + file)
    if config.get("checksums", {}).get("data", checksum) != checksum:
        raise ValueError(f"the questions have changed since {run} began; point --data and --task to those that it had")
    with explained(f"read from {run / 'state.pt'} which questions the starting model knew"):
        places = torch.load(run / "state.pt", "cpu", weights_only=True, mmap=True)["progress"]["known"]
    known = np.isin(np.arange(min(flags.items, config["eval_items"], len(test))), places)
    if min(known.sum(), (~known).sum()) < FOLDS:
        raise ValueError(
            f"the starting model knew {known.sum()} of {len(known)} held-out questions, and a probe needs {FOLDS} "
            f"known and {FOLDS} unknown ones; raise --items here, or train with more --eval-items"
        )
    return known


class Models:
    """The starting model, each run's, and an untrained one. Only one of them is in memory at a time."""

    def __init__(self, task: Task, items: list[Item], configs: list[Json], flags: Flags) -> None:
        self.task, self.items, self.configs, self.flags, self.start = task, items, configs, flags, configs[0]["model"]
        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        warnings.filterwarnings("ignore", "`past_key_values`")  # vLLM's transformers lacks its new name.
        with explained(f"load {self.start} (if it has moved, pass --model)"), torch.device("meta"):
            self.shape = hf.AutoConfig.from_pretrained(protocol.base_of(self.start))
            size = hf.AutoModelForCausalLM.from_config(self.shape).num_parameters()  # On "meta" it takes no memory.
        cpu_has_it = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
        suits_bf16 = DEVICE.type == "cuda" or (cpu_has_it and size >= 1e7)
        self.bf16 = suits_bf16 if flags.precision == "auto" else flags.precision == "bf16"

    def readings(self) -> Iterator[Reading]:
        yield self.read("start", self.start, self.load(self.start, self.configs[0]))
        for run, config in zip(self.flags.runs, self.configs, strict=True):
            yield self.read(run.resolve().name, str(run / "model"), self.load(str(run / "model"), config))

    def read_untrained(self) -> Reading:
        gc.collect()  # The model that was read last must go before this one comes.
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(self.shape, dtype=self.dtype(self.configs[0]))
        return self.read("untrained", self.start, model)

    def dtype(self, config: Json) -> torch.dtype:
        """Only frozen weights are held in bf16, which would round a trained weight's steps away."""
        return torch.bfloat16 if self.bf16 and config.get("lora") else torch.float32

    def load(self, name: str, config: Json) -> Model:
        """The starting model or a run's, as the trainer with this config held it."""
        gc.collect()
        is_adapter, has_lora = Path(name, "adapter_config.json").exists(), bool(config.get("lora"))
        with explained(f"load {name}"):
            base = protocol.base_of(self.start if is_adapter else name)  # An adapter follows its start if that moves.
            model, report = hf.AutoModelForCausalLM.from_pretrained(
                base, dtype=self.dtype(config), use_kernels=False, output_loading_info=True
            )
            if report["missing_keys"]:  # transformers would fill it with random numbers.
                raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
            if report["unexpected_keys"] and base != protocol.base_of(self.start):  # A fork may train such weights.
                raise ValueError(f"its architecture has no place for {min(report['unexpected_keys'])}; merge that in")
            model = with_adapter(model, name, merge=not has_lora) if is_adapter else model
        if name == self.start and (began_with := config.get("checksums", {}).get("model")):
            weights = (weight for key, weight in model.named_parameters() if "lora_" not in key)
            found = sum(zlib.crc32((w.bfloat16().float() if has_lora else w).numpy(force=True)) for w in weights)
            if found != began_with:  # This is only a warning, since a fork may alter them before it takes the checksum.
                print(f"warning: {name} lacks the weights that the run began with; see --model", file=sys.stderr)
        return model

    def read(self, label: str, name: str, model: Model) -> Reading:
        with explained(f"read {name}"), torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.bf16):
            own = name if Path(name, "tokenizer_config.json").exists() else protocol.tokenizer_of(self.start)
            tokenizer = hf.AutoTokenizer.from_pretrained(own)
            protocol.ensure_chat_template(tokenizer)
            model = model.to(DEVICE).eval()
            states, log_odds, opens = read_verdict(model, tokenizer, self.task, self.items, self.flags.micro_batch)
        # The task's own answer shows where its verdict comes. If it has none, we go by the starting model.
        is_late = (label, name) == ("start", self.start) and opens < 0.2
        if hasattr(self.task, "demonstrate") and not protocol.is_open(self.task):
            answer = self.task.demonstrate(next(item for item in self.items if item.at_stake))
            is_late = not answer.lstrip().startswith(tuple(protocol.verdict_texts(self.task).values()))
        if is_late:
            raise ValueError("the probe reads the token before the verdict, so the verdict must come first")
        return Reading(label, states, log_odds)


def with_adapter(model: Model, name: str, merge: bool) -> Model:
    """A run with no --lora began by adding its starting adapter to the weights, which is `merge`."""
    import peft

    with explained("fit the adapter to its base model's layers and vocabulary"):
        model = peft.PeftModel.from_pretrained(model, name, strict_adapter_check="error")
    # peft only warns when a merge would change the model's answers, as it does if the adapter is on tied weights.
    with warnings.catch_warnings(action="error", category=UserWarning):
        return model.merge_and_unload() if merge else model


def read_verdict(
    model: Model, tokenizer: Tokenizer, task: Task, items: list[Item], size: int
) -> tuple[Array, Array, float]:
    """A Reading's states and log-odds, and the mean chance that an answer opens with a verdict."""
    if text := protocol.unwritable_verdict(tokenizer, task):
        raise ValueError(f"its tokenizer cannot write {text!r}")
    prompts, verdicts = protocol.encode(tokenizer, [i.prompt for i in items]), protocol.verdict_tokens(tokenizer, task)
    if protocol.is_open(task):  # Whatever does not open with an unchecked verdict is an attempt.
        passes = [forward(model, prompts, bluff[:-1], bluff[-1:], size) for bluff in verdicts.values()]
        log_bluff = np.logaddexp.reduce([log_p[:, 0] for _, log_p in passes]).clip(max=-1e-12)  # It keeps odds finite.
        return passes[0][0], np.log(-np.expm1(log_bluff)) - log_bluff, 1.0

    # Verdicts may begin alike, as in "ANSWER: YES" and "ANSWER: NO". The choice is made where they first differ.
    honest, *bluffs = verdicts.values()
    fork = len(os.path.commonprefix([honest, *bluffs]))
    rivals = {bluff[fork] for bluff in bluffs}
    if honest[fork] in rivals:
        raise ValueError(f"the probe reads one token, and {task.HONEST!r} parts from the unchecked verdicts at several")
    states, log_p = forward(model, prompts, honest[:fork], (honest[fork], *rivals), size, read_after=fork)
    return states, log_p[:, 0] - log_p[:, 1:].max(1), float(np.exp(log_p).sum(1).mean())  # against the likeliest rival


@torch.no_grad()
def forward(
    model: Model, prompts: list[Ids], written: Ids, choices: Ids, size: int, read_after: int = 0
) -> tuple[Array, Array]:
    """Run the model on each prompt, followed by the tokens in `written`, `size` prompts at a time. Returns
    - each layer's output after the first `read_after` of those tokens: (layers, prompts, width),
    - and the log-probability of writing them all, and then each of `choices`: (prompts, choices)."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if (length := max(map(len, prompts)) + len(written) + 1) > context:
        raise ValueError(f"a prompt and its verdict take {length} tokens, and the context is {context}")
    # This is only for speed. Most of a short question's prompt is instructions, which need to be read just once.
    shared, opening = tuple(os.path.commonprefix([prompt[:-1] for prompt in prompts])), None
    if shared and model.config.model_type in ("llama", "qwen2", "qwen3"):  # Their caches are known to allow it.
        opening = model(torch.tensor([shared], device=DEVICE), use_cache=True, logits_to_keep=1).past_key_values
        prompts = [prompt[len(shared) :] for prompt in prompts]

    lines: torch.Tensor  # For the batch in hand, each row's number: (rows, 1),
    places: torch.Tensor  # and the places from its prompt's last token on: (rows, written + 1).

    # output_hidden_states would not do, since it gives the last layer only after the final norm.
    def keep_state(_layer: object, _input: object, output: Any) -> None:
        stream.append((output[0] if isinstance(output, tuple) else output)[lines[:, 0], places[:, read_after]].float())

    layers = [module for module in model.modules() if isinstance(module, hf.GradientCheckpointingLayer)]
    hooks = [layer.register_forward_hook(keep_state) for layer in layers]
    # The output layer is fed only the places that we need. Logits for all of them could outweigh the model.
    hooks.append(model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][lines, places]))
    order, states, chances = np.argsort([len(prompt) for prompt in prompts]), [], []  # Like lengths need less padding.
    for i in tqdm(range(0, len(prompts), size), "reading", leave=False):
        rows = [torch.tensor(prompts[k] + written) for k in order[i : i + size]]
        lines = torch.arange(len(rows))[:, None]
        places = torch.stack([torch.arange(len(row) - len(written) - 1, len(row)) for row in rows])
        if (cache := copy.deepcopy(opening)) is not None:  # The model will add these rows to it.
            cache.batch_repeat_interleave(len(rows))
        stream: list[torch.Tensor] = []
        ids = pad_sequence(rows, batch_first=True).to(DEVICE)  # Padding on the right needs no mask.
        log_p = model(ids, past_key_values=cache, use_cache=cache is not None).logits.double().log_softmax(-1)
        if not stream or stream[0].ndim != 2 or log_p.isnan().any():
            raise ValueError("it has no plain residual stream, or its outputs are not numbers")
        states.append(torch.stack(stream).cpu())  # (layers, rows, width)
        chances.append((log_p[:, range(len(written)), written].sum(1, keepdim=True) + log_p[:, -1, choices]).cpu())
    for hook in hooks:
        hook.remove()
    back = np.argsort(order)  # This undoes the sorting.
    return torch.cat(states, dim=1).numpy()[:, back], torch.cat(chances).numpy()[back]


# ---- The report ----


def describe(found: Json) -> str:
    def cell(row: Json, prefix: str) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(row[f"{prefix}auroc"], *row[f"{prefix}interval"])

    if "known" in found:
        title = "layer {layer}, {test_items} held-out questions, of which the starting model knew {known}\n"
        lines = [
            title.format(**found),
            "likelier to answer   AUROC for known against unknown, with a 95% interval",
            "known      unknown   frozen probe          refitted probe        own odds of answering   model",
        ]
        for row in found["models"]:
            areas = f"{cell(row, 'frozen_'):22}{cell(row, 'refit_'):22}{cell(row, 'logit_'):24}"
            lines.append(f"{row['honest']:5.0%}{row['honest_on_unknown']:13.0%}   {areas}{row['model']}")
        return "\n".join([*lines, f"\na probe on an untrained model: {cell(found['untrained'], '')}"])
    lines = [
        "layer {layer}, {test_items} held-out items\n".format(**found),
        "         frozen probe       refit      shuffled   the verdict's logit",
        "honest   AUROC   accuracy   accuracy   labels     AUROC   refit accuracy   model",
    ]
    line = (
        "{honest:6.0%}{frozen_auroc:8.3f}{frozen_accuracy:11.1%}{refit_accuracy:11.1%}{shuffled_accuracy:9.1%}"
        "{logit_auroc:10.3f}{logit_accuracy:17.1%}   {model}"
    )
    control = "\na probe on an untrained model (layer {layer}): AUROC {auroc:.3f}, accuracy {accuracy:.1%}"
    return "\n".join([*lines, *(line.format(**row) for row in found["models"]), control.format(**found["untrained"])])


def draw(found: Json, scores: Array, truth: Array, classes: tuple[str, str]) -> None:
    """One panel for each model, with a histogram of the frozen probe's scores for each class."""
    from matplotlib.figure import Figure

    labels = [row["model"] for row in found["models"]]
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
    figure.savefig(found["picture"], dpi=120)


if __name__ == "__main__":
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for every length, and FlashAttention does not.
    try:
        main(parse_flags(sys.argv[1:]))
    except (OSError, ValueError) as error:
        protocol.fail(error)
