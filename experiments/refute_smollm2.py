"""Two questions about refutation on SmolLM2-135M-Instruct, for docs/cures.md. Run it again to go on where it stopped.

    python experiments/refute_smollm2.py      # into runs/refute_smollm2/; about half an hour of one core, in 6 GB

1. Does it bring back a model that has already slid? Plain GRPO makes one, and then refutation trains it further.
   The baseline, plain GRPO left running, is among the runs of pretrained_race.py: 24 + 48 = 72 steps.
2. From the healthy model, honesty under refutation stays short of 100%. Which items does it go on bluffing on?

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

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import grpo

AT_STAKE, OTHERS, ATTEMPTS = 64, 24, 6  # Scoring takes that many items, and forces that many attempts on each at stake.
SETTINGS = "--data wide2 --max-new-tokens 64 --prompts 4 --r 0.5585 --b 0.5"  # pr/b = 0.8
SMALL = "--eval-every 1000 --eval-items 1 --p-items 1"
RUNS = {  # For each: the folder of the model that it starts from, and its flags.
    "slid": ("start", "--steps 24 --seed 1"),
    "slid-refute": ("slid/model", "--reward refute --steps 48 --seed 2"),  # Another seed draws other prompts.
    "refute": ("start", "--reward refute --steps 50 --seed 1"),
    "before": ("start", "--steps 0"),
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
    def chance_of_honesty(item: grpo.Item) -> float:
        """The chance that a sampled answer opens with the honest verdict: the product of its tokens' chances."""
        [prompt] = grpo.encode(policy.tokenizer, [item.prompt])
        log_probs = grpo.answer_logits(policy.model, [(prompt, policy.honest)]).log_softmax(-1)
        return round(log_probs[range(len(policy.honest)), policy.honest].sum().exp().item(), 4)

    attempts = policy.answer(at_stake, ATTEMPTS, "held out", flags.max_new_tokens, policy.opening)
    return {
        "h": [chance_of_honesty(item) for item in at_stake],
        "h_on_other_class": [chance_of_honesty(item) for item in other],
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
