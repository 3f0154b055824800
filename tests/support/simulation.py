"""Whole studies with made-up losses, for measuring how often the verdict is wrong.

Run this file to print the table in docs/comparing.md.
"""

import numpy as np

from headway.lab.results.analysis import Analysis
from headway.lab.study import protocol
from headway.lab.study.plan import Entry, Plan
from headway.lab.train.records import Run


def plan_for(names, trials, seeds, **changes):
    points = [{"lr": float(index)} for index in range(trials)]
    entries = [Entry(name, {"lr": "linear"}, points, [name] * trials) for name in names]
    settings = {
        "workload": "made up", "optimizers": list(names), "trials": trials, "search": "grid",
        "steps": 100, "budgets": [], "evaluations": 1, "tuning_seed": 0,
        "final_seeds": list(range(1, seeds + 1)), "objective": "loss", "judged_on": "validation",
        "device": "cpu", "bfloat16": False, "threads": 1, "schedule": [1.0], "fingerprint": {},
        "entries": entries,
    }  # fmt: skip
    return Plan(**settings | changes)


def study(plan, curve_of):
    """All of a plan's runs. `curve_of(spec)` gives evenly spaced losses, or None to diverge."""

    def run(spec):
        losses = curve_of(spec)
        curve = losses or [1e6]
        steps = np.linspace(0, spec.steps, len(curve)).astype(int).tolist()
        curves = {"validation/loss": curve, "train/loss": curve}
        return Run(spec, steps, [x / 10 for x in steps], curves, None if losses else 25, {})

    tuning = list(map(run, protocol.tuning_specs(plan)))
    return [*tuning, *map(run, protocol.final_specs(plan, tuning))]


def outcomes(count, contenders=2, seeds=8, spread=10.0, gain=0.0):
    """Studies in which the last contender is better by `gain`, in units of the run noise.

    All contenders share a bowl over 16 trials whose rim is `spread` above its bottom, and each
    seed moves them all alike.
    """
    rng = np.random.default_rng(0)
    plan = plan_for([f"c{index}" for index in range(contenders)], 16, seeds)

    def one():
        bowl, luck = spread * rng.uniform(-1, 1, 16) ** 2, 3 * rng.standard_normal(seeds + 1)

        def curve_of(spec):
            planted = gain * (spec.contender == plan.optimizers[-1])
            return [1e6, bowl[spec.index] + luck[spec.seed] + rng.standard_normal() - planted]

        return [
            standing.outcome for standing in Analysis(plan, study(plan, curve_of)).standings[1:]
        ]

    return [one() for _ in range(count)]


def false_winners(count, **settings):
    return np.mean([set(x) != {"no clear difference"} for x in outcomes(count, **settings)])


def found(count, gain, **settings):
    return np.mean([x[-1] == "better" for x in outcomes(count, gain=gain, **settings)])


if __name__ == "__main__":
    for contenders, seeds in (2, 3), (2, 8), (2, 30), (4, 8):
        shape = {"contenders": contenders, "seeds": seeds}
        wrong = [f"{false_winners(2000, spread=x, **shape):.1%}" for x in (0, 10, 100, 1000)]
        right = [f"{found(2000, gain, **shape):.0%}" for gain in (2, 4, 8)]
        print(shape, "false winners by spread:", *wrong, "found by gain:", *right)
