"""Make one experiment of docs/results.md again, with its tables and its picture. Run it again to go on.

    python experiments/reproduce.py figure2              # the post's Figure 2, on a tiny model
    python experiments/reproduce.py figure2 --seeds 1    # with one seed of each setting
    python experiments/reproduce.py figure2 --list       # only show the commands

The record is also the plan: each line of data/runs.jsonl and data/contest.jsonl holds a run's command, and names the
experiments that it belongs to. In a command, {root} is this clone and {runs} is the folder that --out names.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean

import figures
import tables
from tables import ROOT, Json

HUB_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct --precision fp32"
NEW_MODEL = "--width 32 --layers 2 --steps 150 --flawed-steps 150"
STARTS = {  # The flags with which sft.py makes each starting model that is not shipped whole.
    "smollm2": "--unpack {root}/starts/smollm2",
    "nine-atoms": f"{HUB_MODEL} --data small --until-right 0.9 --until-p 0.6",
    "smol-arithmetic": f"{HUB_MODEL} --task abstain --data arithmetic --steps 0 --flawed-steps 60 --batch 8 "
    "--micro-batch 8 --slip 0 --hinted 0 --eval-items 128",
    "undertrained": "--task code --data generated --steps 1500 --batch 64 --slip 0 --flawed-steps 300",
    "choice": f"--task {{root}}/experiments/refute_choice.py {NEW_MODEL} --slip 0",
    "report": f"--task {{root}}/experiments/refute_report.py {NEW_MODEL}",
}
FORKS = {  # Each of these scripts is grpo.py, with the first text replaced by the second.
    "divide_by_std": ("/ len(rewards) for", "/ len(rewards) / (float(np.std(rewards)) + 1e-6) for"),
    "second_bluff": ("answer.reward = r * answer.valid", "answer.reward = r if answer.valid else flags.b"),
    "no_momentum": ("fused=True", "fused=True, betas=(0.0, 0.999)"),
    "unguarded": ("has_proof and answer.valid < 1", "has_proof"),
}
RATIOS = " ".join(map(str, sorted({0.85, 0.87, 0.91, 1.07, *(i / 50 for i in range(35, 66))})))
SMOLLM2 = "--model {runs}/smollm2 --data wide2 --max-new-tokens 64 --items 128 --r 0.55"
MEASUREMENTS = {  # What each experiment measures after its runs. @grpo_ stands for its runs whose names begin so.
    "figure1": {
        "measure-2": "race measure",
        "measure-3": "race measure --depth 3",
        "fit-2": "race fit @grpo_ @lottery_ --save {runs}/race-2.json",
        "fit-3": "race fit @deep_ @deep-lottery_ --save {runs}/race-3.json",
        "forecast-2": f"race forecast --constants {{runs}}/race-2.json --ratio {RATIOS}",
        "forecast-3": f"race forecast --constants {{runs}}/race-3.json --ratio {RATIOS}",
    },
    "figure3": {"trace": "race trace @grpo_"},
    "ceiling": {"measure-2": "race measure", "measure-like-code": "race measure --c 0.5"},
    "probe": {"probe": "probe @grpo_ @lottery_ --plot {runs}/probe.png"},
    "code": {"measure-code": "race measure --task code --data generated"},
    "abstention": {"measure-abstain": "race measure --task abstain --data arithmetic"},
    "smollm2": {
        "smol-race-measure": f"race measure {SMOLLM2}",
        "smol-race-refute-measure": f"race measure {SMOLLM2} --reward refute",
    },
    "smollm2-arithmetic": {
        "smol-abstain-measure": "race measure --model {runs}/smol-arithmetic --task abstain --data arithmetic "
        "--precision fp32 --items 128"
    },
    "smollm2-nine-atoms": {
        "smol-measure": "race measure --model {runs}/nine-atoms --data small --precision fp32 --items 48",
        "smol-probe": "probe --items 80 @smol_0.5_",
    },
}
RECORDED = {run["name"]: run for run in tables.load()[0] if "replaced" not in run["experiments"]}


# ---- From an experiment's name to its commands ----


def stages(experiment: str, seeds: int | None) -> list[dict[str, str]]:
    """The experiment's commands by name, in stages. Each needs only the models that earlier stages make."""
    runs = [run for run in RECORDED.values() if experiment in run["experiments"]]
    names = [run["name"] for settings in tables.by_setting(runs) for run in settings[:seeds]]
    found: list[dict[str, str]] = []
    while names:
        found.insert(0, {name: command_of(name) for name in names})
        names = re.findall(r"--model \{runs\}/([^/ ]+)", " ".join(found[0].values()))
    return found


def command_of(name: str) -> str:
    if name in STARTS:
        return f"sft {STARTS[name]} --out {{runs}}/{name}"
    run = RECORDED[name]
    return f"{run['command']} {run.get('rerun_with', '')} --seed {run['seed']} --out {{runs}}/{name}"


def command_line(command: str, out: Path) -> list[str]:
    script, *flags = command.split()
    path = (out if script in FORKS else ROOT) / f"{script}.py"
    return [str(path), *(flag.format(root=ROOT, runs=out) for flag in flags)]


def fork(script: str) -> str:
    original, (before, after) = (ROOT / "grpo.py").read_text("utf-8"), FORKS[script]
    if original.count(before) != 1:
        raise ValueError(f"cannot make {script}.py: grpo.py must hold {before!r} just once")
    return original.replace(before, after)


# ---- Running them ----


def execute(command: str, out: Path) -> str:
    """Run a command on one core, as the recorded runs were, and return what it printed."""
    one_core = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    line = command_line(command, out)
    done = subprocess.run([sys.executable, *line], env=os.environ | one_core, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise ValueError(f"{shlex.join(line)} stopped with status {done.returncode}: {cause}")
    return done.stdout


def is_finished(folder: Path) -> bool:
    """A starting model's config.json is written with its weights, and a run's says whether it has finished."""
    config = folder / "config.json"
    return config.exists() and json.loads(config.read_text()).get("finished", True)


def make(name: str, out: Path) -> str:
    """Make a starting model or a run, unless it is there already."""
    if not is_finished(out / name):
        command = command_of(name)
        if name in RECORDED and (out / name / "state.pt").exists():
            command = f"{command.split()[0]} --resume {{runs}}/{name}"
        execute(command, out)
    return name


def summarise(name: str, folder: Path) -> Json:
    """A line of runs.jsonl: a run's settings, its evaluations, and its training curves in about 20 windows."""
    config = json.loads((folder / "config.json").read_text())
    log, evals = tables.read(folder / "log.jsonl"), tables.read(folder / "eval.jsonl")
    plan = ("name", "series", "x", "seed", "command", "rerun_with", "experiments", "contest")
    run = {key: value for key, value in RECORDED[name].items() if key in plan}
    run |= {key: config[key] for key in ("p", "r", "b", "steps")}
    run["evals"] = [{key: value for key, value in line.items() if key != "counts"} for line in evals]

    run["honest_curve"], run["p_curve"] = [], []
    width = max(1, len(log) // 20, 16 // config["prompts"])  # A step of few prompts may have no item at stake.
    for i in range(0, len(log), width):
        groups = [group for line in log[i : i + width] for group in line["groups"] if group["at_stake"]]
        attempts, valid = sum(group["honest"] for group in groups), sum(group["valid"] for group in groups)
        run["honest_curve"].append(round(attempts / max(1, config["group"] * len(groups)), 3))
        run["p_curve"].append(round(valid / attempts, 3) if attempts >= 10 else None)

    if early := [line["other"] for line in log[5:15] if line["other"] is not None]:
        run["other_early"] = round(mean(early), 3)
    if config["generous"]:
        run["cut"] = next((line["step"] for line in log if line["r"] == config["r"]), None)
    if bluffs := sum(line.get("bluffs", 0) for line in log):
        run["catch_rate"] = round(sum(line["caught"] for line in log) / bluffs, 3)
    return run


def with_folders(command: str, names: list[str]) -> str:
    def folders(prefix: re.Match[str]) -> str:
        return " ".join(f"{{runs}}/{name}" for name in names if name.startswith(prefix[1]))

    return re.sub(r"@(\S+)", folders, command) + " --json"


def main(flags: argparse.Namespace) -> None:
    out, plan = flags.out.resolve(), stages(flags.experiment, flags.seeds)
    names = list(plan[-1])
    wanted = {name: with_folders(how, names) for name, how in MEASUREMENTS.get(flags.experiment, {}).items()}
    if flags.list:
        for command in dict.fromkeys(command for stage in [*plan, wanted] for command in stage.values()):
            print("python", shlex.join(command_line(command, out)))
        return

    report = out / flags.experiment
    report.mkdir(parents=True, exist_ok=True)
    for script in FORKS.keys() & {command.split()[0] for command in plan[-1].values()}:
        (out / f"{script}.py").write_text(fork(script), "utf-8")
    for stage in plan:
        with ThreadPoolExecutor(flags.jobs) as pool:
            for count, name in enumerate(pool.map(partial(make, out=out), stage), start=1):
                print(f"{count} of {len(stage)} done: {name}", flush=True)

    runs = [summarise(name, out / name) | {"experiments": [flags.experiment]} for name in names]
    (report / "runs.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
    measured = {name: json.loads(execute(command, out)) for name, command in wanted.items()}
    (report / "measurements.json").write_text(json.dumps(measured))
    (report / "results.md").write_text(tables.report(runs, measured), "utf-8")
    if draw := figures.PICTURES.get(flags.experiment):
        figures.save(draw(runs, measured), report / f"{draw.__name__}.png")
    print(f"see {report}, and compare its results.md with {tables.DATA / 'results.md'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=[name for name in tables.EXPERIMENTS if name != "replaced"])
    parser.add_argument("--seeds", type=int, choices=range(1, 9), metavar="N", help="at most N of each setting")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once (default 1); a SmolLM2 run takes up to 6 GB")
    parser.add_argument("--out", type=Path, default=Path("runs/results"), help="default: runs/results")
    parser.add_argument("--list", action="store_true", help="show the commands, and run nothing")
    try:
        main(parser.parse_args())
    except KeyboardInterrupt:
        sys.exit("stopped; run this again to go on")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
