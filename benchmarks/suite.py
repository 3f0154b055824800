"""How many steps and seconds each optimizer needs to reach a tuned AdamW's loss.

python benchmarks/suite.py DATA OUT
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from headway import lab
from headway.lab.define.presets import BUILT_IN
from headway.lab.study import statistics
from headway.lab.zoo import suite
from headway.lab.zoo import workloads as built_in

# With few trials, a narrow space tunes everyone better. Runs this short hardly feel the decay.
SPACE = {
    "lr": lab.Range(1e-3, 6e-2),
    "betas": (lab.Range(0.6, 0.97, "momentum"), 0.999),
    "weight_decay": 0.01,
}
OWN = {
    "adamw": {"fused": True},
    "nadamw": {"decoupled_weight_decay": True, "foreach": True},
    "adamwt": {},
    "muon": {},
    "muont": {"precision": "bfloat16"},  # as in torch's Muon
}
EQUALS = [replace(BUILT_IN[name], space=SPACE | own) for name, own in OWN.items()]
# In runs this short, the default β₂ holds AdamW back, so it also gets two more searches.
HARDER = [
    replace(
        EQUALS[0],
        name=f"adamw-{beta}",
        space=EQUALS[0].space | {"betas": (lab.Range(0.3, 0.93, "momentum"), beta)},
    )
    for beta in (0.9, 0.99)
]
OPTIONS = {"trials": 12, "seeds": 5, "seed": 100, "evaluations": 1, "workers": 2, "threads": 1}
OPTIONS |= {"search": "quasi-random", "stop_early": False}
BUDGETS, SHORTEST = (0.4, 0.6, 0.8), 0.15
MUONS = "muon", "muont"


def shorter_runs(workload, equal, out):
    """The Muons' winners again, at a quarter of the length and at the shortest."""
    pinned = []
    for each in filter(lambda x: x.name in MUONS, EQUALS):
        best = equal.standings[each.name].settings
        space = each.space | {"lr": [best["lr"]], "betas": (best["betas[0]"], 0.999)}
        pinned.append(replace(each, space=space))
    options = OPTIONS | {"trials": 1, "steps": workload.steps // 4, "budgets": [4 * SHORTEST]}
    return lab.compare(workload, pinned, out=out, **options)


def speed_up(studies, name, target):
    """In steps and in seconds, over an AdamW whose whole run ends at `target`."""
    runs = [
        (
            length,
            x.analysis.scores(name, length).mean(),
            np.mean([r.seconds[-1] for r in x.analysis.finals(name, length)]),
        )
        for x in studies
        if name in x.standings
        for length in (*x.plan.budgets, x.plan.steps)
    ]
    lengths, losses, seconds = np.array(runs).T
    steps = statistics.first_crossing(lengths, losses, target)
    if steps is None:
        return np.nan, np.nan, False
    whole = studies[-1].standings["adamw"].seconds
    return lengths[-1] / steps, whole / np.interp(steps, lengths, seconds), steps == lengths[0]


def written(gain):
    steps, seconds, is_bound = gain
    bound = "≥ " * bool(is_bound)
    return "not reached" if np.isnan(steps) else f"{bound}{steps:.2f} / {bound}{seconds:.2f}"


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for name, cells in rows.items():
        print(f"| `{name}` | {' | '.join(cells)} |")


def draw(gains, path):
    figure = Figure((8, 2.8), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 2, sharex=True, sharey=True)):
        for offset, name in zip((-0.19, 0.19), MUONS, strict=True):
            values = [each[name][index] for each in gains.values()]
            axes.barh(np.arange(len(values)) + offset, values, 0.36, label=name * (not index))
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel(f"Times fewer {('steps', 'seconds')[index]}")
        axes.set_yticks(range(len(gains)), list(gains))
    axes.invert_yaxis()
    figure.suptitle("To reach the best AdamW's loss, in small and short runs", fontsize="medium")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main(data, out):
    losses, equal_gains, hard_gains = {}, {}, {}
    for name in suite.WORKLOADS:
        workload = built_in.workload(name, data)
        equal = lab.compare(workload, EQUALS, out=Path(out, name), budgets=BUDGETS, **OPTIONS)
        harder = lab.compare(workload, HARDER, out=Path(out, f"{name}-harder"), **OPTIONS)
        studies = shorter_runs(workload, equal, Path(out, f"{name}-shorter")), equal
        adamws = [(equal, "adamw"), *((harder, each.name) for each in HARDER)]
        study, chosen = min(adamws, key=lambda x: min(x[0].analysis.trial_scores(x[1])))
        (adamw, *others), best = equal.standings.values(), study.standings[chosen].mean

        equal_gains[name] = {x.name: speed_up(studies, x.name, adamw.mean) for x in others}
        hard_gains[name] = {x: speed_up(studies, x, best) for x in MUONS}
        gaps = [(x.difference, x.interval[1] - x.difference) for x in others]
        between = equal.analysis.contrast("muont", "muon", "test/loss", statistics.RISK)
        gaps.append((between.difference, between.high - between.difference))
        losses[name] = [f"{adamw.mean:#.4g}", f"{best:#.4g}"]
        losses[name] += (f"{gap:+.3f} ± {margin:.3f}" for gap, margin in gaps)

    names = list(OWN)[1:]
    gains = {x: map(written, [*equal_gains[x].values(), *hard_gains[x].values()]) for x in losses}
    print_table(["Steps / seconds", *names, "muon, over the best", "muont, over the best"], gains)
    print_table(["Test loss", "adamw", "The best AdamW", *names, "muont − muon"], losses)
    draw(hard_gains, Path(out, "suite.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
