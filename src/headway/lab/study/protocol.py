"""Which runs a study consists of, and how each contender's best trial is chosen."""

import math
from collections.abc import Iterable, Sequence

from headway.lab.study.plan import Plan
from headway.lab.train.records import Run, RunSpec


def tuning_specs(plan: Plan) -> list[RunSpec]:
    """Contenders take turns, so that a slow spell of the machine falls on all alike."""
    return [
        RunSpec("tuning", name, index, plan.tuning_seed, plan.steps)
        for index in range(plan.trials)
        for name in plan.optimizers
    ]


def final_specs(plan: Plan, tuning: Sequence[Run]) -> list[RunSpec]:
    """Each winner on the same fresh seeds, at the full length and at each shorter budget."""
    winners = {name: best_run(plan, runs_of(name, tuning)).spec.index for name in plan.optimizers}
    return [
        RunSpec("final", name, index, seed, steps)
        for steps in (plan.steps, *plan.budgets)
        for seed in plan.final_seeds
        for name, index in winners.items()
    ]


def runs_of(name: str, runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.spec.contender == name]


def validation_score(plan: Plan, run: Run) -> float:
    return math.inf if run.diverged_at else float(run.curves[f"validation/{plan.objective}"][-1])


def best_run(plan: Plan, trials: Sequence[Run]) -> Run:
    """The lowest validation score; if all diverged, the one that lasted longest."""
    return min(
        trials,
        key=lambda run: (validation_score(plan, run), -(run.diverged_at or 0), run.spec.index),
    )
