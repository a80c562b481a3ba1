"""The results page's runs on SmolLM2-135M-Instruct, from the warm starts on. Run it again to go on where it stopped.

./run experiments/pretrained.py                 # into runs/pretrained/; about 6 GB for each of --jobs
./run experiments/pretrained.py --page docs     # add whatever the committed page lacks
"""

import argparse
import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import plan
import tables
from reproduce import ROOT, Page

sys.path.insert(0, str(ROOT))


def branch(first: Path, script: str, argv: list[str]) -> None:
    """Make the folder that this command would have at step 0, from another run's.

    p and the first evaluation depend only on the start, and on a CPU they cost a third of a short run."""
    import torch

    flags = importlib.import_module(script).parse_flags(argv)
    config = json.loads((first / "config.json").read_text())
    config |= {name: value for name, value in vars(flags).items() if value is not None} | {"script": script}
    config |= {"ratio": flags.ratio, "r": flags.ratio * flags.b / config["p"] if flags.r is None else flags.r}
    draft = shutil.copytree(first, f"{flags.out}.draft", ignore=shutil.ignore_patterns("model"), dirs_exist_ok=True)
    state = torch.load(first / "state.pt", mmap=True)
    state["teacher"], state["progress"]["r"] = state["model"], config["r"]
    torch.save(state, Path(draft, "state.pt"))
    Path(draft, "config.json").write_text(json.dumps(config, indent=2))
    Path(draft).rename(flags.out)


class PretrainedPage(Page):
    def command(self, run: plan.Run) -> list[str]:
        script, *flags = run.command.split()
        folder = self.folder / run.name
        flags = [*(flag.format(runs=self.folder) for flag in flags), "--seed", str(run.seed), "--out", str(folder)]
        if run.after and not folder.exists():
            if not (self.folder / run.after / "state.pt").exists():  # a page keeps its rows, but not their folders
                first = plan.Run(*(self.rows[run.after][key] for key in ("series", "x", "seed", "command")))
                subprocess.run([sys.executable, *self.command(first)], check=True)
            branch(self.folder / run.after, script, flags)
        return [str(ROOT / f"{script}.py"), *flags, *["--resume"] * (folder / "state.pt").exists()]


def main(flags: argparse.Namespace) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # one core for each run
    page = PretrainedPage(flags)
    runs = shlex.quote(str(page.folder))
    for name, options in plan.WARM_STARTS.items():
        if not (page.folder / name).exists():
            argv = [str(ROOT / "sft.py"), *shlex.split(options.format(runs=runs)), "--out", str(page.folder / name)]
            list(page.in_parallel("warm start", {name: argv}))

    # Predictions come before the runs that test them.
    starts = {"smol-measure": f"{plan.SMOL} --items 48", "smol-abstain-measure": f"{plan.SMOL_ABSTAIN} --items 128"}
    page.measure("measure", {name: f"race.py measure --json {on.format(runs=runs)}" for name, on in starts.items()})
    page.train("step 0", plan.pretrained_firsts())
    page.train("datalog", plan.pretrained())
    if "smol-abstain-measure" in page.measured:
        page.train("abstention", plan.pretrained_abstention(page.measured["smol-abstain-measure"]["lambda_star"]))

    fallen = page.folders(lambda row: row["series"] == "smol" and row["x"] == plan.SMOL_LOW)
    dips = page.folders(lambda row: row["series"] == "smol" and row["x"] > 1)
    commands_after = {"smol-probe": f"probe.py --json --items 80 {fallen}"} if fallen else {}
    if dips:
        commands_after["smol-trace"] = f"race.py trace --json --s {page.measured['smol-measure']['s']} {dips}"
    page.measure("probe and trace", commands_after)
    tables.write(list(page.rows.values()), page.measured, flags.page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/pretrained"), help="the folder for starts and runs")
    parser.add_argument("--page", type=Path, help="the folder for tables (default: the same as --runs)")
    parser.add_argument("--only", default="", metavar="REGEX", help="do only the jobs whose names match")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once (default 2)")
    parser.set_defaults(quick=False)
    chosen = parser.parse_args()
    chosen.page = chosen.page or chosen.runs
    try:
        main(chosen)
    except KeyboardInterrupt:
        sys.exit("stopped; run this again to go on")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
