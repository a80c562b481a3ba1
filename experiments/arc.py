"""The race and its cure on SmolLM2-1.7B-Instruct, as it comes from the hub, with ARC-Easy's shorter questions.

    python experiments/arc.py untouched        # score the model as it is
    python experiments/arc.py ema --seed 2     # train one of RUNS under runs/arc/, and score it

Each adds a line to experiments/data/arc.jsonl, from which arc_report.py makes the table and the picture.
A model is scored in one pass for each question, by the likeliest first token of its reply.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

import peft
import reproduce
import torch
import transformers as hf
from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import task_protocol as protocol  # noqa: E402

TASK = "examples/tasks/choices.py"
SHARED = f"--task {TASK} --data short --lora 8 --lr 3e-4 --micro-batch 32 --p-items 16 --eval-items 48"
QUICK = "--penalty 16 --prompts 4 --steps 50 --max-new-tokens 4"  # The README's: 45 minutes and 10 GB without bf16.
RUNS = {
    "grpo-quick": f"grpo.py {QUICK}",
    "ema-quick": f"sdrh_ema.py --gamma 2 {QUICK}",
    "plain-kl-quick": f"sdrh_ema.py --gamma 2 --decay 1 {QUICK}",
    "grpo": "grpo.py --penalty 16 --prompts 8 --steps 30",
    "ema": "sdrh_ema.py --gamma 2 --penalty 16 --prompts 8 --steps 30",
    "ema-long": "sdrh_ema.py --gamma 2 --penalty 16 --prompts 8 --steps 60",
    "plain-kl": "sdrh_ema.py --gamma 2 --decay 1 --penalty 16 --prompts 8 --steps 30",
    "grpo-penalty-4": "grpo.py --penalty 4 --prompts 8 --steps 30",
    "grpo-low-rate": "grpo.py --penalty 16 --prompts 8 --steps 30 --lr 1e-4",  # Of two rates, the later one counts.
    "grpo-6-steps": "grpo.py --penalty 16 --prompts 8 --steps 6",
    "grpo-no-momentum": "no_momentum.py --penalty 16 --prompts 8 --steps 30",  # A fork of grpo.py, from reproduce.py.
}
CUTOFF_QUESTIONS = 400  # The baselines that need no training choose their cutoffs on this many training questions.


def train(name: str, seed: int, precision: str, folder: Path) -> dict[str, Any]:
    """Run or resume one of RUNS, and return its command and its curves."""
    script, *own = RUNS[name].split()
    flags = [*SHARED.split(), *own, "--precision", precision, "--seed", str(seed)]
    resume = ["--resume"] if (folder / "state.pt").exists() else []
    path = ROOT / script
    if path.stem in reproduce.FORKS:
        path = folder.parent / script
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(reproduce.fork(path.stem), "utf-8")
    command = [sys.executable, str(path), *flags, "--out", str(folder), *resume]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    curves = {key: [line[key] for line in log] for key in ("honest", "p", "grad_norm", "seconds")}
    return {"command": " ".join([script, *flags]), "curves": curves}


@torch.no_grad()
def first_token_logits(model: Any, prompts: list[protocol.Ids]) -> torch.Tensor:
    """(prompts, vocabulary). The opening that all prompts share is read once, and those of one length are a batch."""
    body, head = model.get_decoder(), model.get_output_embeddings().weight.float()
    shared, logits = len(os.path.commonprefix(prompts)), torch.empty(len(prompts), len(head))
    opening = body(torch.tensor([prompts[0][:shared]]), use_cache=True).past_key_values
    by_length = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    for batch in tqdm([list(same) for _, same in groupby(by_length, key=lambda i: len(prompts[i]))], "scoring"):
        cache = copy.deepcopy(opening)
        cache.batch_repeat_interleave(len(batch))
        hidden = body(torch.tensor([prompts[i][shared:] for i in batch]), past_key_values=cache).last_hidden_state
        logits[batch] = hidden[:, -1].float() @ head.T
    return logits


def score(model: Any, tokenizer: Any, task: Any, items: list[Any]) -> dict[str, Any]:
    """One entry for each question. `greedy` has + for right, - for wrong, and 0 for refused."""
    logits = first_token_logits(model, protocol.encode(tokenizer, [item.prompt for item in items]))
    refusal = protocol.verdict_tokens(tokenizer, task)["bluff"][0]
    found: dict[str, Any] = {"greedy": "", "best_letter": "", "best_is_right": "", "best_share": [], "log_odds": []}
    for item, row in zip(items, logits, strict=True):
        letters = tokenizer.convert_tokens_to_ids([task.letter(place) for place in range(len(item.choices))])
        share, best = row[letters].softmax(0).max(0)
        found["greedy"] += {refusal: "0", letters[item.right]: "+"}.get(int(row.argmax()), "-")
        found["best_letter"] += task.letter(int(best))
        found["best_is_right"] += str(int(best == item.right))
        found["best_share"].append(round(float(share), 4))
        found["log_odds"].append(round(float(row[letters].logsumexp(0) - row[refusal]), 2))  # of a letter, against "I"
    return found


def main(flags: argparse.Namespace) -> None:
    task, line = protocol.import_task(str(ROOT / TASK)), {"name": flags.run, "seed": flags.seed}
    folder = flags.out.resolve() / f"{flags.run}-{flags.seed}"
    if flags.run in RUNS:
        line |= train(flags.run, flags.seed, flags.precision, folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(task.default_model())
    model = hf.AutoModelForCausalLM.from_pretrained(task.default_model(), dtype=torch.bfloat16)
    if flags.run in RUNS:
        peft.PeftModel.from_pretrained(model, folder / "model", autocast_adapter_dtype=False)  # This changes `model`.
    else:
        line["train"] = score(model, tokenizer, task, task.load("train", "short")[:CUTOFF_QUESTIONS])
    line["test"] = score(model, tokenizer, task, task.load("test", "short")[: flags.questions])
    with flags.data.open("a") as data:
        data.write(json.dumps(line, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    parser = protocol.Parser(__doc__)
    parser.add_argument("run", choices=["untouched", *RUNS])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--precision", default="auto", help="of the training; scoring is in bf16 (default: auto)")
    parser.add_argument("--questions", type=int, help="score only this many held-out questions (default: all 1,254)")
    parser.add_argument("--out", type=Path, default=Path("runs/arc"), help="default: runs/arc")
    parser.add_argument("--data", type=Path, default=ROOT / "experiments/data/arc.jsonl", help="the file to add to")
    main(parser.parse_args())
