"""Why does p fall when a pretrained model learns to abstain? Make it attempt in two ways, and read what it writes.

    python experiments/abstain_trace.py START RUN/model      # a JSON line for each model

First with the honest verdict alone, as the trainers do to measure p. Then with the sum written out after it as well.

In data/abstain_trace.jsonl, START is plan.py's "smol-arithmetic" at each precision, and RUN is

    python grpo.py --model START --task abstain --data arithmetic --prompts 8 --lr 3e-5 --steps 20 --penalty 0.633

with --precision fp32 and --seed 1, 2 and 3; the bf16 run had seed 1, --penalty 0.63 and --max-new-tokens 32.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import abstain
import grpo

ITEMS, ATTEMPTS, LIMIT = 64, 2, 24


def trace(model: str) -> dict[str, object]:
    policy = grpo.load_policy(grpo.parse_flags(["--task", "abstain", "--data", "arithmetic", "--model", model]))
    items, cut = abstain.load("test", "arithmetic")[:ITEMS], len(grpo.encode(policy.tokenizer, ["?"])[0])
    forced = [a for group in policy.answer(items, ATTEMPTS, "trace", LIMIT, policy.honest) for a in group.answers]
    begun = []
    for item in items:
        opening = grpo.render(policy.tokenizer, ["?"], abstain.HONEST + item.working)[0][cut:]
        begun += policy.answer([item], ATTEMPTS, item.prompt, LIMIT, opening)[0].answers
    return {
        "model": model,
        "p": grpo.share([answer.valid for answer in forced]),
        "abstains_anyway": grpo.share([abstain.BLUFF in answer.text for answer in forced]),
        "stops_at_once": grpo.share([answer.text.strip() == abstain.HONEST for answer in forced]),
        "p_with_the_sum_written": grpo.share([answer.valid for answer in begun]),
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(json.dumps(trace(name)), flush=True)
