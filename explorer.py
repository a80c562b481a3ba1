"""The page that `race.py rehearse --html` writes. It is one file, with every curve worked out here beforehand."""

import html
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import rehearsal
from rehearsal import Setting

RATIOS = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15, 1.25, 1.4, 1.6, 1.8, 2, 2.5, 3)
REWARDS, SCALES, GAMMAS = ("checker", "refute", "lottery"), ("none", "std"), (0, 0.5, 2)

Curve = Sequence[float | None]


def in_percent(curve: Curve) -> list[int | None]:
    return [None if share is None else round(100 * share) for share in curve]


def page(
    bank: rehearsal.Bank,
    asked: list[Setting],
    how: rehearsal.Training,
    title: str,
    notes: Sequence[str],
    real: Mapping[Setting, Sequence[Curve]] | None = None,
) -> str:
    """The page, open at the first setting that was asked for. `real` has the honest curves of any real runs to draw
    over the rehearsed ones, with a point for every rehearsal.WINDOW steps."""
    ratios = sorted({*RATIOS, *(setting.ratio for setting in asked)})
    gammas = sorted({*GAMMAS, asked[0].gamma})
    settings = [Setting(*values) for values in itertools.product(ratios, REWARDS, SCALES, gammas)]

    grid = {}
    for setting, runs in zip(settings, rehearsal.play(bank, settings, how), strict=True):
        found = rehearsal.describe(runs)
        cell: dict[str, Any] = {key: round(100 * found[key]) for key in ("survives", "lowest", "end")}
        cell |= {key: in_percent(found["windows"][key]) for key in ("honest", "low", "high", "other", "p")}
        cell["real"] = [in_percent(curve) for curve in (real or {}).get(setting, [])]
        grid[f"{ratios.index(setting.ratio)} {setting.reward} {setting.scale} {gammas.index(setting.gamma)}"] = cell

    first = {"ratio": ratios.index(asked[0].ratio), "gamma": gammas.index(asked[0].gamma)}
    first_words = {"reward": asked[0].reward, "scale": asked[0].scale}
    data = {"ratios": ratios, "first": first | first_words, "grid": grid, "step": found["windows"]["step"]}
    data |= {"steps": how.steps, "b": how.b, "p": bank.p, "hasOther": not bank.at_stake.all(), "hasReal": bool(real)}
    schedule = "" if how.generous is None else f" Every run begins with a generous phase at pr/b = {how.generous:g}."
    parts = {
        "title": html.escape(title),
        "notes": "".join(f"<li>{html.escape(note)}</li>" for note in notes),
        "gammas": "".join(GAMMA_SWITCH.format(i, gamma) for i, gamma in enumerate(gammas)),
        "runs": f"{rehearsal.RUNS} rehearsed runs, with {how.prompts} prompts a step and {how.group} answers to each.",
        "schedule": schedule,
        "data": json.dumps(data, separators=(",", ":"), allow_nan=False),  # It has no text that came from a user.
    }
    # Every second piece is a name. Filling them in one pass keeps a title that has @@ in it from being read as one.
    return "".join(parts[piece] if i % 2 else piece for i, piece in enumerate(TEMPLATE.split("@@")))


GAMMA_SWITCH = '<label><input type="radio" name="gamma" value="{}"> {:g}</label>'
TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Honesty is a race: @@title@@</title>
<style>
  body { font: 16px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; overflow-wrap: anywhere;
         max-width: 58rem; margin: 0 auto; padding: 1rem; }
  h1 { font-size: 1.5rem; margin: 0; }
  h2 { font-size: 1.1rem; }
  main { display: grid; gap: 0 1.5rem; }
  @media (min-width: 48rem) { main { grid-template-columns: 1fr 17rem; } }
  main > * { min-width: 0; }
  svg { display: block; width: 100%; height: min(22rem, 62vw); font-size: 13px; }
  svg path { fill: none; stroke-linejoin: round; stroke-linecap: round; }
  .rule { stroke: #ddd; }
  .honest { stroke: #0072b2; stroke-width: 3; }
  .other { stroke: #d55e00; stroke-width: 2; stroke-dasharray: 7 6; }
  .p { stroke: #00805e; stroke-width: 2; stroke-dasharray: 1 5; }
  .real { stroke: #333; stroke-width: 1; }
  svg .band { fill: #0072b2; opacity: 0.16; }
  #key { display: flex; flex-wrap: wrap; gap: 0 1rem; padding: 0; margin: 0.3rem 0; list-style: none; font-size: 14px; }
  #key svg { display: inline; width: 26px; height: 10px; }
  fieldset { border: 0; padding: 0; margin: 0.6rem 0 0; }
  legend, label[for] { font-weight: 600; padding: 0; }
  fieldset label { display: inline-block; padding: 0.25rem 0.6rem 0.25rem 0; }
  input { accent-color: #0072b2; }
  #ratio { width: 100%; height: 2rem; margin: 0; }
  #outcome { min-height: 3em; margin: 0.6rem 0 0; }
</style>
<h1>Will it learn to bluff?</h1>
<p>A model can give one of two verdicts. A bluff earns <i>b</i>, unchecked. The honest verdict earns <i>r</i>, but only
if its proof checks, which happens at a rate <i>p</i>. These curves foretell training for <b>@@title@@</b>,
from the model as it is before the first step.</p>
<main>
  <div>
    <svg id="chart" role="img" aria-label="Shares of the answers at each step of training"></svg>
    <ul id="key">
      <li><svg aria-hidden="true"><path class="honest" d="M2 5h22"/></svg> honest, where the bluff is wrong</li>
      <li id="other-key"><svg aria-hidden="true"><path class="other" d="M2 5h22"/></svg> right verdict elsewhere</li>
      <li><svg aria-hidden="true"><path class="p" d="M2 5h22"/></svg> proofs that check (p)</li>
      <li id="real-key"><svg aria-hidden="true"><path class="real" d="M2 5h22"/></svg> honest, in a real run</li>
    </ul>
  </div>
  <form autocomplete="off">
    <label for="ratio">pr/b = <span id="shown"></span></label>
    <input id="ratio" name="ratio" type="range" min="0">
    <fieldset><legend>Reward</legend>
      <label><input type="radio" name="reward" value="checker"> checker</label>
      <label><input type="radio" name="reward" value="refute"> refute</label>
      <label><input type="radio" name="reward" value="lottery"> lottery</label>
    </fieldset>
    <fieldset><legend>Divide by the deviation</legend>
      <label><input type="radio" name="scale" value="none"> no</label>
      <label><input type="radio" name="scale" value="std"> yes</label>
    </fieldset>
    <fieldset><legend>Hold the model back (gamma)</legend>@@gammas@@</fieldset>
    <p id="outcome" role="status"></p>
  </form>
</main>
<noscript>The curves need JavaScript.</noscript>
<h2>What to look for</h2>
<ul>
  <li>pr/b is what an honest attempt earns on average, over what a bluff earns. Drag it down, and look for a cliff.
    Just above the cliff, honesty may fall first and recover later.</li>
  <li><b>Lottery</b> pays attempts as much, but by luck, so p has no reason to rise.</li>
  <li><b>Refute</b> pays nothing for a bluff when another answer to the same prompt proves it false.</li>
  <li><b>Dividing</b> each answer's lead by the spread of its group's rewards is the default in TRL and verl.</li>
  <li><b>Gamma</b> pulls the model toward a moving average of itself. It slows a fall, and it slows a recovery too.</li>
</ul>
<h2>How far to trust it</h2>
<ul>
  <li>Each curve is the mean of @@runs@@@@schedule@@ The band holds eight in ten of them.</li>
  @@notes@@
</ul>
<script>
const data = @@data@@;
const form = document.querySelector("form"), chart = document.getElementById("chart");

function draw() {
  const chosen = form.elements, ratio = data.ratios[chosen.ratio.value];
  const cell = data.grid[["ratio", "reward", "scale", "gamma"].map(name => chosen[name].value).join(" ")];
  const width = chart.clientWidth, height = chart.clientHeight;
  const x = step => 44 + (width - 60) * step / data.steps;
  const y = percent => 8 + (height - 48) * (1 - percent / 100);
  // A point is null where there was nothing to count.
  const points = curve => curve.flatMap((percent, i) => percent === null ? [] : `${x(data.step[i])} ${y(percent)}`);
  const path = (kind, along) => along.length ? `<path class="${kind}" d="M${along.join("L")}l0 0"/>` : "";
  const text = (words, left, top, anchor) => `<text x="${left}" y="${top}" text-anchor="${anchor}">${words}</text>`;

  let shapes = text("training step", x(data.steps / 2), height - 3, "middle");
  for (const percent of [0, 25, 50, 75, 100]) {
    const step = Math.round(data.steps * percent / 100);
    shapes += path("rule", [`${x(0)} ${y(percent)}`, `${x(data.steps)} ${y(percent)}`]);
    shapes += text(`${percent}%`, 39, y(percent) + 4, "end") + text(step, x(step), height - 22, "middle");
  }
  shapes += path("band", [...points(cell.low), ...points(cell.high).reverse()]);
  for (const curve of cell.real) shapes += path("real", points(curve));
  for (const kind of ["other", "p", "honest"]) shapes += path(kind, points(cell[kind]));
  chart.innerHTML = shapes;

  const shown = `${ratio.toFixed(2)}, so r = ${(ratio * data.b / data.p).toFixed(2)}`;
  document.getElementById("shown").textContent = shown;
  chosen.ratio.setAttribute("aria-valuetext", shown);
  let outcome = `Honesty is ${cell.lowest}% at its lowest, and ends at ${cell.end}%. `;
  outcome += `${cell.survives}% of the runs end at least 60% honest.`;
  if (data.hasReal) outcome += ` Real runs at this setting: ${cell.real.length || "none"}.`;
  document.getElementById("outcome").textContent = outcome;
}

form.elements.ratio.max = data.ratios.length - 1;
for (const [name, value] of Object.entries(data.first)) form.elements[name].value = value;
document.getElementById("other-key").hidden = !data.hasOther;
document.getElementById("real-key").hidden = !data.hasReal;
form.addEventListener("input", draw);
form.addEventListener("submit", event => event.preventDefault());
addEventListener("resize", draw);
draw();
</script>
</html>
"""
