"""Studies whose losses come from a formula, for testing the protocol's logic.

They say nothing of how often a verdict is true: benchmarks/verdicts.py measures that on real runs.
"""

import numpy as np

from headway.lab.results.analysis import Analysis
from headway.lab.study import protocol
from headway.lab.study.plan import Conclusion, Entry, Plan
from headway.lab.study.rounds import drive
from headway.lab.study.store import run_name
from headway.lab.train.records import Run


def plan_for(names, knobs=None, trials=40, seeds=10, **changes):
    settings = {
        "workload": "made up", "entries": [Entry(name, knobs or {}, name, {}) for name in names],
        "trials": trials, "seeds": seeds, "search": "adaptive", "steps": 100, "budgets": [],
        "evaluations": 1, "seed": 0, "objective": "loss", "judged_on": "validation",
        "device": "cpu", "bfloat16": False, "threads": 1, "schedule": [1.0], "fingerprint": {},
    }  # fmt: skip
    return Plan(**settings | changes)


def study(plan, curve_of, before=None):
    """`curve_of(spec)` gives evenly spaced losses, or None to diverge."""
    done = {}

    def run(spec):
        losses = curve_of(spec)
        curve = losses or [9.0]
        steps = np.linspace(0, spec.steps, len(curve)).astype(int).tolist()
        curves = {"validation/loss": curve, "train/loss": curve}
        record = Run(spec, steps, [x / 10 for x in steps], curves, None if losses else 25, {})
        return done.setdefault(run_name(spec), record)

    rounds = protocol.conclude(plan, lambda spec: done.get(run_name(spec)), before)
    findings = drive(rounds, lambda specs: list(map(run, specs)))
    tunings, judgements, runs = (
        dict(zip(findings, column, strict=True)) for column in zip(*findings.values(), strict=True)
    )
    conclusion = Conclusion(plan, tunings, judgements, {name: name for name in findings}, [])
    return Analysis(conclusion, [run for own in runs.values() for run in own])


def noise(spec, size):
    """The same for the same run."""
    return size * np.random.default_rng(list(run_name(spec).encode())).standard_normal()
