"""Kill the trainers and sft.py at random moments, run the command again as its message says, and compare the weights.

python experiments/kills.py             # 10 kills for each of the five scripts
"""

import argparse
import multiprocessing
import os
import random
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TRAINING = "--steps 12 --prompts 4 --group 4 --eval-items 4 --p-items 4 --eval-every 3"
COMMANDS = dict.fromkeys(("grpo", "sdrh_ema", "sdrh_prompt", "judge_critic"), TRAINING)
COMMANDS["sft"] = "--steps 120 --flawed-steps 120 --batch 4 --width 32 --layers 2 --eval-items 4"


def execute(argv: list[str], output: Path) -> None:
    sys.argv, sys.path[:0] = argv, [str(ROOT)]
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    runpy.run_path(argv[0], run_name="__main__")


def attempt(argv: list[str], output: Path, after: float | None = None, how: int = signal.SIGKILL) -> tuple[bool, str]:
    """Run a command, and signal it after so many seconds. Returns whether it was hit, and what it printed."""
    context = multiprocessing.get_context("forkserver")  # with torch loaded, so that kills fall on the work itself
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    output.write_text("")
    process = context.Process(target=execute, args=(argv, output))
    process.start()
    process.join(after)
    if (hit := process.is_alive()) and process.pid:
        os.kill(process.pid, how)
    process.join()
    return hit, output.read_text()


def survives(script: str, kills: int, seed: int, folder: Path) -> bool:
    rng, output = random.Random(f"{script} {seed}"), folder / "output"
    command = [str(ROOT / f"{script}.py"), *COMMANDS[script].split(), "--out"]
    weights = "model.safetensors" if script == "sft" else "model/model.safetensors"
    attempt([command[0], "--help"], output)  # starts the server
    began = time.perf_counter()
    attempt([*command, str(folder / "unbroken")], output)
    duration = time.perf_counter() - began
    while kills:
        out = Path(tempfile.mkdtemp(dir=folder))
        argv, finished = [*command, str(out)], False
        while not finished:
            moment = rng.uniform(0.05, 1) * duration if kills else None
            hit, printed = attempt(argv, output, moment, rng.choice([signal.SIGKILL, signal.SIGINT, signal.SIGTERM]))
            kills -= hit
            if "Traceback" in printed:
                return False
            if "continue its run with --resume" in printed:
                argv.append("--resume")
            else:
                finished = not hit
        if not (out / weights).exists() or (out / weights).read_bytes() != (folder / "unbroken" / weights).read_bytes():
            return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=list(COMMANDS), help="default: all five")
    parser.add_argument("--kills", type=int, default=10, help="for each script (default 10)")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in flags.scripts:
        with tempfile.TemporaryDirectory() as scratch:
            if not survives(name, flags.kills, flags.seed, Path(scratch)):
                sys.exit(f"{name}.py did not end in the unbroken run's weights:\n{Path(scratch, 'output').read_text()}")
        print(f"{name}.py: the same weights after {flags.kills} kills", flush=True)
