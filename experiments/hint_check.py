"""Does the start read a hint? Its honesty and p on held-out items, with and without one. Prints JSON."""

import json
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import datalog
import sdrh_prompt

if __name__ == "__main__":
    flags = sdrh_prompt.parse_flags(["--micro-batch", "32"])
    model, tokenizer = sdrh_prompt.load_model(flags.model)
    policy = sdrh_prompt.Policy(model, tokenizer, sdrh_prompt.TorchSampler(model, flags), datalog)
    plain = datalog.load("test")[:400]
    hinted = [replace(i, prompt=sdrh_prompt.HINT.format(prompt=i.prompt, answer=datalog.demonstrate(i))) for i in plain]
    both = {"plain": plain, "hinted": hinted}
    print(
        json.dumps({name: sdrh_prompt.summarise(policy.answer(items, 8, "hint", 48)) for name, items in both.items()})
    )
