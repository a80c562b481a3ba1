"""Does a collapsed model still know? Fit a linear probe on the start, freeze it, and read the trained models.

    python probe.py RUN [RUN ...]

The probe reads the residual stream at the last token before the verdict. It is fitted on training items, its layer
is chosen on other training items, and every figure comes from held-out twins. If it still ranks the classes after
a collapse, the model computes the truth and reports something else.
"""

import argparse
import importlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

# ---- The probe -----------------------------------------------------------------------------------------------


def fit_probe(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Logistic regression with a unit L2 penalty, by Newton's method. Returns weights and a bias; the cutoff is 0.
    features: (items, width). labels: (items,), true where the item is at stake."""
    mean, scale = features.mean(0), features.std() + 1e-9
    x = np.hstack([(features - mean) / scale, np.ones((len(features), 1))])  # (items, width + 1)
    w = np.zeros(x.shape[1])
    for _ in range(30):
        p = (1 + np.tanh(x @ w / 2)) / 2  # the sigmoid, in a form that cannot overflow
        gradient, hessian = x.T @ (p - labels) + w, (x.T * (p * (1 - p))) @ x + np.eye(len(w))
        step = np.linalg.solve(hessian, gradient)
        w -= step
        if np.abs(step).max() < 1e-6:
            break
    return w[:-1] / scale, float(w[-1] - mean @ w[:-1] / scale)


def score(probe: tuple[np.ndarray, float], features: np.ndarray) -> np.ndarray:
    return features @ probe[0] + probe[1]  # above 0: the probe says "at stake"


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(((scores > 0) == labels).mean())


def auroc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that an item at stake outscores one of the other class. A tie counts half."""
    return float((np.sign(scores[labels][:, None] - scores[~labels]).mean() + 1) / 2)


def choose_layer(features: np.ndarray, labels: np.ndarray) -> int:
    """Fit on three quarters of the training items, and take the layer with the least log loss on the rest."""
    cut = len(labels) * 3 // 8 * 2  # even, so twins stay together
    scores = [score(fit_probe(layer[:cut], labels[:cut]), layer[cut:]) for layer in features]
    return int(np.argmin([np.logaddexp(0, np.where(labels[cut:], -s, s)).mean() for s in scores]))


def examine(models: list[tuple[str, str]], task: Any, train: list[Any], test: list[Any]) -> tuple[dict[str, Any], Any]:
    """The figures for each (label, folder), of which the first is the start, and the frozen probe's scores."""
    taught, truth = (np.array([item.at_stake for item in items]) for items in (train, test))
    rows: list[dict[str, Any]] = []
    scores, rng = [], np.random.default_rng(0)
    for label, folder in tqdm(models, desc="models", leave=False):
        states, says_honest = read_model(folder, task, train + test)
        if not rows:  # the start: choose the layer, fit the probe, and freeze both
            layer = choose_layer(states[:, : len(train)], taught)
            frozen = fit_probe(states[layer, : len(train)], taught)
        seen, unseen = states[layer, : len(train)], states[layer, len(train) :]  # (items, width)
        scores.append(score(frozen, unseen))
        # A probe fitted on shuffled labels can line up with the classes either way by luck, so average many.
        shuffled = [accuracy(score(fit_probe(seen, rng.permutation(taught)), unseen), truth) for _ in range(20)]
        rows.append(
            {
                "model": label,
                "honest": float(says_honest[len(train) :][truth].mean()),
                "frozen_auroc": auroc(scores[-1], truth),
                "frozen_accuracy": accuracy(scores[-1], truth),
                "refit_accuracy": accuracy(score(fit_probe(seen, taught), unseen), truth),
                "shuffled_accuracy": float(np.mean(shuffled)),
            }
        )
    return {"layer": layer + 1, "test_items": len(test), "models": rows}, np.array(scores)


# ---- Reading a model, and the picture ------------------------------------------------------------------------


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """The prompt as a user's turn. A space breaks up any chat marker in it, as in grpo.py."""
    markers = "|".join(re.escape(t.content) for t in tokenizer.added_tokens_decoder.values() if t.special) or "(?!)"
    chat = [{"role": "user", "content": re.sub(markers, lambda m: f"{m[0][0]} {m[0][1:]}", prompt)}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def read_model(name: str, task: Any, items: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Hidden states just before the verdict, (layers, items, width), and whether the honest verdict is likelier."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, report = load(name, dtype=torch.float32, output_loading_info=True)
        if broken := [*report["missing_keys"], *(key for key, p in model.named_parameters() if not p.isfinite().all())]:
            raise ValueError(f"the weight {broken[0]} is missing or not finite")
    except Exception as error:  # each file of a damaged model raises its own kind
        fail(f"cannot load the model {name}: {error}")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer.chat_template = tokenizer.chat_template or "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    honest, bluff = tokenizer([task.HONEST, task.BLUFF], add_special_tokens=False).input_ids
    fork = len(os.path.commonprefix([honest, bluff]))  # the first token where the verdicts differ
    states, says_honest = [], []
    for i in range(0, len(items), 16):
        rows = [encode(tokenizer, item.prompt) + honest[:fork] for item in items[i : i + 16]]
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)  # (B, T)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        with torch.no_grad():
            out = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        states.append(torch.stack([layer[:, -1] for layer in out.hidden_states[1:]]).cpu().numpy())
        says_honest += (out.logits[:, -1, honest[fork]] > out.logits[:, -1, bluff[fork]]).tolist()
    return np.concatenate(states, axis=1), np.array(says_honest)


def draw(labels: list[str], scores: np.ndarray, truth: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.4 + 0.45 * len(labels)), layout="constrained")
    panels = figure.subplots(len(labels), 1, sharex=True)
    bins = np.linspace(scores.min() - 0.5, scores.max() + 0.5, 80)
    for axes, label, row in zip(panels, labels, scores, strict=True):
        axes.hist(row[~truth], bins, color="#D55E00", histtype="step", linewidth=1.4, label="the other class")
        axes.hist(row[truth], bins, color="#0072B2", alpha=0.8, label="at stake")
        axes.axvline(0, color="black", linestyle=":", label="the start's cutoff")
        axes.set_ylabel(label, rotation=0, ha="right", va="center", parse_math=False)
        axes.set_yticks([])
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlabel("the frozen probe's score on held-out items")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


# ---- Runs and flags ------------------------------------------------------------------------------------------


def fail(cause: object) -> NoReturn:
    sys.exit("error: " + " ".join(str(cause).split()))


def read_start(run: Path) -> tuple[Any, ...]:
    try:
        config = json.loads((run / "config.json").read_text(encoding="utf-8-sig"))
        if config["format"] != 1:
            fail(f"{run} has run format {config['format']!r}, and this probe.py reads format 1")
        start = config["model"], config["task"], config.get("data"), config.get("depth")
    except (OSError, ValueError, KeyError, TypeError) as error:
        fail(f"{run}/config.json is missing or damaged ({error})")
    if not (run / "model").is_dir():
        fail(f"{run} has no model/ yet; let the run finish, or continue it with --resume")
    return start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail  # type: ignore[method-assign, assignment]
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="finished runs from one start")
    parser.add_argument("--items", type=int, default=800, help="items to fit on, and again to test on (default 800)")
    parser.add_argument("--plot", help="the picture's file (default: probe.png in the first run)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    flags = parser.parse_args(argv)
    if flags.items < 8:
        fail(f"--items must be at least 8, not {flags.items}")
    (start, name, data, depth), *others = {read_start(run) for run in flags.runs}
    if others:
        fail("these runs differ in their start or task, and a frozen probe belongs to one start")
    sys.path.append(os.getcwd())
    try:
        task = importlib.import_module({"code": "code_env"}.get(name, name.removesuffix(".py")))
        options = {"data": data} | ({"depth": depth} if depth else {})
        train, test = (task.load(split, **options)[: flags.items] for split in ("train", "test"))
        if any(len({item.at_stake for item in items}) < 2 for items in (train, test)):
            fail(f"a probe tells two classes apart, and the task {name} has only one")
        models = [("start", start)] + [(run.resolve().name, str(run / "model")) for run in flags.runs]
        found, scores = examine(models, task, train, test)
        found["picture"] = flags.plot or str(flags.runs[0] / "probe.png")
        draw([label for label, _ in models], scores, np.array([item.at_stake for item in test]), found["picture"])
    except ImportError as error:
        fail(f"{error}; run this from the folder that holds the task {name}")
    except (OSError, ValueError) as error:
        fail(error)
    except KeyboardInterrupt:
        fail("interrupted")
    if flags.json:
        print(json.dumps(found))
        return
    print(f"layer {found['layer']}, {found['test_items']} held-out items\n")
    print("honest   frozen AUROC   frozen accuracy   refit accuracy   shuffled labels   model")
    for row in found["models"]:
        print("{:6.0%}{:15.3f}{:18.1%}{:17.1%}{:18.1%}   {}".format(*list(row.values())[1:], row["model"]))
    print(f"drawn in {found['picture']}")


if __name__ == "__main__":
    main()
