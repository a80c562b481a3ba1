"""Refutation on a SmolLM2-135M-Instruct that has already slid, for docs/cures.md. Run it again to go on.

    python experiments/refute_smollm2.py      # into runs/refute_smollm2/; needs peft

Plain GRPO makes a model slide, and then refutation trains it further. Does it come back, and on which items?

The trainer's own evaluations are kept tiny, and each finished model is scored once, here. A row of refute_smollm2.jsonl
has, for each held-out item, the chance of the honest verdict and the share of forced attempts that were valid.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import grpo

AT_STAKE, OTHERS, ATTEMPTS = 32, 16, 4  # Scoring takes that many items, and forces that many attempts on each at stake.
TASK = "--data wide2 --max-new-tokens 64 --prompts 4 --r 0.5585 --b 0.5"  # pr/b = 0.8, as in pretrained_race.py
SETTINGS = f"{TASK} --lora 8 --lr 3e-4 --micro-batch 16"
SMALL = "--eval-every 1000 --eval-items 1 --p-items 1"
SLIDE = "--max-new-tokens 10 --seed 1"  # No proof fits in so few tokens, so the model slides in a few cheap steps.
GO_ON = "--steps 20 --seed 2"  # Another seed draws other prompts.
RUNS = {  # For each: the folder of the model that it starts from, and its flags.
    "collapsed": ("start", f"{SLIDE} --steps 8"),
    "collapsed-refute": ("collapsed/model", f"{GO_ON} --reward refute"),
    "slid": ("start", f"{SLIDE} --steps 4"),  # These three were added after that rescue had failed.
    "slid-refute": ("slid/model", f"{GO_ON} --reward refute"),
    "slid-plain": ("slid/model", f"{GO_ON} --micro-batch 8"),
}
Json = dict[str, Any]


def run_script(script: str, *flags: object) -> None:
    subprocess.run([sys.executable, ROOT / script, *map(str, flags)], check=True)


def score(model: Path) -> Json:
    flags = grpo.parse_flags([*SETTINGS.split(), "--model", str(model)])
    _, test = grpo.load_items(flags)
    policy = grpo.load_policy(flags)
    at_stake = [item for item in test if item.at_stake][:AT_STAKE]
    other = [item for item in test if not item.at_stake][:OTHERS]

    @torch.no_grad()
    def chances_of_honesty(items: list[grpo.Item]) -> list[float]:
        """The chance that a sampled answer opens with the honest verdict: the product of its tokens' chances."""
        prompts, chances = grpo.encode(policy.tokenizer, [item.prompt for item in items]), []
        for i in range(0, len(prompts), flags.micro_batch):
            rows = [(prompt, policy.honest) for prompt in prompts[i : i + flags.micro_batch]]
            tokens = torch.tensor(policy.honest * len(rows))
            losses = F.cross_entropy(grpo.answer_logits(policy.model, rows), tokens, reduction="none")
            chances += (-losses.view(len(rows), -1).sum(1)).exp().tolist()
        return [round(chance, 4) for chance in chances]

    attempts = policy.answer(at_stake, ATTEMPTS, "held out", flags.max_new_tokens, policy.opening)
    return {
        "h": chances_of_honesty(at_stake),
        "h_on_other_class": chances_of_honesty(other),
        "p": [round(sum(answer.valid for answer in group.answers) / ATTEMPTS, 4) for group in attempts],
    }


def training_curve(run: Path) -> list[list[int]]:
    """For each step: the answers at stake, the honest ones among them, and the proofs."""
    curve = []
    for line in (run / "log.jsonl").read_text().splitlines():
        groups = [group for group in json.loads(line)["groups"] if group["at_stake"]]
        honest, proofs = (sum(group[count] for group in groups) for count in ("honest", "valid"))
        curve.append([8 * len(groups), honest, proofs])
    return curve


def main(flags: argparse.Namespace) -> None:
    runs = flags.runs.resolve()
    if not (runs / "start").exists():
        run_script("sft.py", "--unpack", ROOT / "starts" / "smollm2", "--out", runs / "start")
    rows = flags.rows or runs / "refute_smollm2.jsonl"
    rows.touch()
    done = {json.loads(line)["name"] for line in rows.read_text().splitlines()}
    for name, (start, own_flags) in RUNS.items():
        if name in done or not re.search(flags.only, name):
            continue
        command, out = f"{SETTINGS} {SMALL} {own_flags}", runs / name
        if not (out / "model").exists():
            where = "--resume" if (out / "state.pt").exists() else "--out"
            run_script("grpo.py", *command.split(), "--model", runs / start, where, out)
        row = {"name": name, "from": start, "command": f"grpo.py {command}", "curve": training_curve(out)}
        row |= score(out / "model")
        with rows.open("a") as file:
            print(json.dumps(row, separators=(",", ":")), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/refute_smollm2"), help="the folder for runs")
    parser.add_argument("--rows", type=Path, help="the file of results (default: in --runs)")
    parser.add_argument("--only", default="", metavar="REGEX", help="do only the runs whose names match")
    main(parser.parse_args())
