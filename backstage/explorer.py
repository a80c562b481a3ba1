"""The page that `race.py rehearse --html` writes. Every curve is worked out here, and explorer.html only draws them."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from backstage import rehearsal
from backstage.rehearsal import Bank, Setting, Training
from task_protocol import Json

REWARDS, SCALES, GAMMAS = ("checker", "refute", "lottery"), ("none", "std"), (0, 0.5, 2)
STOPS = 30  # The slider has this many, evenly spaced.


def explore(bank: Bank, asked: list[Setting], how: Training, cliff: float | None) -> Json:
    """The page's data: for each way to set the switches, its cliff and a rehearsal at each of the slider's stops.
    The page opens with the switches of asked[0], whose `cliff` is known already."""
    highest = max(1.5, 1.25 * (cliff or 0), *(setting.ratio for setting in asked))
    spacing = 0.05 * math.ceil(highest / STOPS / 0.05 - 1e-9)
    stops = [round(spacing * stop, 2) for stop in range(1, STOPS + 1)]
    first, gammas = replace(asked[0], ratio=0), sorted({*GAMMAS, asked[0].gamma})
    switched = [Setting(0, *switches) for switches in itertools.product(REWARDS, SCALES, gammas)]

    def rehearse(settings: list[Setting]) -> dict[Setting, Json]:
        return dict(zip(settings, map(as_cell, rehearsal.play(bank, settings, how)), strict=True))

    def least_to_survive(switches: Setting) -> float | None:
        its_cells = (setting for setting in cells if replace(setting, ratio=0) == switches)
        return min((setting.ratio for setting in its_cells if cells[setting]["survives"] >= 50), default=None)

    on_stops = [replace(switches, ratio=ratio) for switches in switched for ratio in stops]
    cells = rehearse(list(dict.fromkeys([*on_stops, *asked, replace(first, ratio=cliff or stops[0])])))
    # A cliff lies just under the first stop that survives, so we look there again in steps a fifth as long.
    rough = {switches: least_to_survive(switches) for switches in switched if switches != first}
    tries = [(switches, over - spacing * k / 5) for switches, over in rough.items() if over for k in range(1, 5)]
    if finer := [replace(switches, ratio=round(ratio, 2)) for switches, ratio in tries if ratio > stops[0]]:
        cells |= rehearse(finer)

    variants = {}
    for switches in switched:
        its_cliff = cliff if switches == first else least_to_survive(switches)
        its_asked = sorted(setting.ratio for setting in asked if replace(setting, ratio=0) == switches)
        ratios = sorted({*stops, *its_asked, its_cliff or stops[0]})
        variants[name_of(switches)] = {
            "cliff": 0 if its_cliff == stops[0] else its_cliff,  # 0 says that even the lowest pr/b survives.
            "asked": its_asked,
            "cells": [{"ratio": ratio} | cells[replace(switches, ratio=ratio)] for ratio in ratios],
        }
    training = {"runs": rehearsal.RUNS, "p": bank.p, "window": rehearsal.WINDOW} | vars(how)
    return training | {
        "stops": stops,
        "gammas": list(map(spelt, gammas)),
        "first": name_of(first),
        "variants": variants,
    }


def name_of(setting: Setting) -> str:
    return f"{setting.reward} {setting.scale} {spelt(setting.gamma)}"


def spelt(gamma: float) -> str:
    return str(gamma).removesuffix(".0")


def as_cell(runs: Json) -> Json:
    """What the page shows of one setting, in whole percent."""
    found = rehearsal.describe(runs)
    curves = found["windows"] | {"p": rehearsal.measurable_p(found["windows"])}
    cell: Json = {key: round(100 * found[key]) for key in ("survives", "lowest", "end")}
    for key in ("honest", "low", "high", "other", "p"):
        cell[key] = [None if share is None else round(100 * share) for share in curves[key]]
    return cell


def add_real_runs(data: Json, setting: Setting, r: float, curves: list[list[float]]) -> None:
    """Set real runs beside a setting that explore() was asked for. They measured their own p, so they have their own r.
    Each curve has the honest share of every rehearsal.WINDOW steps."""
    [cell] = [cell for cell in data["variants"][name_of(setting)]["cells"] if cell["ratio"] == setting.ratio]
    percent = 100 * np.array(curves)  # (runs, windows)
    cell["real"] = {
        "r": r,
        "curves": percent.round().astype(int).tolist(),
        "survived": sum(curve[-1] >= rehearsal.SURVIVES for curve in curves),
        "lowest": round(percent.mean(0).min()),
        "end": round(percent[:, -1].mean()),
    }
    data["has_real_runs"] = True


def page(data: Json, title: str, caveat: str, notes: Sequence[str] = ()) -> str:
    """`data` is explore()'s. The caveat stands beside the cliff, and the notes under the chart."""
    text = json.dumps(data | {"title": title, "caveat": caveat, "notes": notes}, separators=(",", ":"), allow_nan=False)
    template = Path(__file__).with_suffix(".html").read_text("utf-8")
    return template.replace("DATA_GOES_HERE", text.replace("<", r"\u003c"))  # So that no text can end the script.
