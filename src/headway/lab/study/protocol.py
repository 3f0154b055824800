"""Which runs a study consists of: tuning, then fresh seeds, with looks that may end either early.

Every look at the results is another chance of a false verdict, so the looks share out the 5%.
"""

from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from headway.lab.study import statistics
from headway.lab.study.evidence import Evidence
from headway.lab.study.plan import Conclusion, Judgement, Plan, Tuning
from headway.lab.study.rounds import Rounds, together
from headway.lab.study.tuning import Finder, Tuned, Tuner, search_count
from headway.lab.train.records import Run, RunSpec, key_of

_EARLY, _FIRST = 0.001, 0.04  # for each of two early looks, and for the planned end
_LATER = 0.0076  # for all the times that a study may grow; with their early looks, 0.008
_TRAILING = 0.01  # the chance of wasting an early look on a contender that is no worse


class Finding(NamedTuple):
    """All that the protocol ends with for one contender."""

    tuning: Tuning
    judgement: Judgement
    runs: list[Run]


def risk_at(look: int) -> float:
    return _LATER / 2**look if look else _FIRST


def conclude(plan: Plan, find: Finder, before: Conclusion | None) -> Rounds[dict[str, Finding]]:
    """`before` is what the study concluded before it grew, if it has."""
    (baseline, *others), half = plan.optimizers, plan.trials // 2
    tuners = {name: Tuner(plan, name, find) for name in plan.optimizers}
    leaders = yield from together({name: x.leaders(half) for name, x in tuners.items()})
    trailing = [name for name in others if _trails(plan, leaders[name], leaders[baseline])]
    tuned = yield from together(
        {name: x.tune(half if name in trailing else plan.trials) for name, x in tuners.items()}
    )
    if trailing:  # what the baseline gained from its other trials, so might they
        ends = yield from tuners[baseline].leaders(plan.trials)
        gain = (_scores(plan, leaders[baseline]) - _scores(plan, ends)).mean()
        shortfall = {key_of(plan.objective): float(gain)}
        for name in trailing:
            tuned[name] = Tuned(
                replace(tuned[name].tuning, shortfall=shortfall), tuned[name].trials
            )

    duels = {name: _duel(plan, name, tuners[name], tuned, before) for name in others}
    findings = yield from together(duels)
    seeds = max(sum(run.spec.phase == "final" for run in x.runs) for x in findings.values())
    finals = yield _fresh(plan, baseline, tuned[baseline].tuning, seeds)
    first = Finding(tuned[baseline].tuning, Judgement(_FIRST), tuned[baseline].trials + finals)
    findings = {baseline: first} | findings
    shorter = yield from together({name: _shorter(plan, x.runs) for name, x in findings.items()})
    return {name: x._replace(runs=x.runs + shorter[name]) for name, x in findings.items()}


def _trails(plan: Plan, ours: list[Run], theirs: list[Run]) -> bool:
    """Whether its searches are clearly behind the baseline's, after as many trials."""
    if not (plan.stop_early and ours and theirs):
        return False
    scores = np.array([_scores(plan, ours), _scores(plan, theirs)])
    if not np.isfinite(scores).all():
        return False
    gaps = scores[0] - scores[1]
    return bool(gaps.mean() > statistics.half_width(gaps, _TRAILING))


def _duel(
    plan: Plan, name: str, tuner: Tuner, tuned: dict[str, Tuned], before: Conclusion | None
) -> Rounds[Finding]:
    """Run a contender and the baseline on fresh seeds, until a look decides or none is left."""
    baseline, own, early_seeds = plan.optimizers[0], tuned[name], search_count(plan.trials)
    earlier = before.judgements.get(name) if before else None
    has_grown = before and (before.plan.trials, before.plan.seeds) != (plan.trials, plan.seeds)

    def look(seeds: int, risk: float, index: int) -> Rounds[Finding]:
        pair = {name: own.tuning, baseline: tuned[baseline].tuning}
        runs = yield [spec for each, x in pair.items() for spec in _fresh(plan, each, x, seeds)]
        evidence = Evidence(plan, pair, [*own.trials, *tuned[baseline].trials, *runs])
        judgement = Judgement(risk, index, evidence.judge(name, risk)[1])
        return Finding(
            own.tuning, judgement, own.trials + [x for x in runs if x.spec.contender == name]
        )

    def planned(index: int) -> Rounds[Finding]:
        nonlocal own
        risk = risk_at(index) * _EARLY / _FIRST
        if own.tuning.was_cut_short:
            finding = yield from look(min(early_seeds, plan.seeds), risk, index)
            if finding.judgement.outcome == "worse":
                return finding
            own = yield from tuner.tune(plan.trials)
        if plan.stop_early and early_seeds < plan.seeds:
            finding = yield from look(early_seeds, risk, index)
            if finding.judgement.outcome != "undecided":
                return finding
        return (yield from look(plan.seeds, risk_at(index), index))

    finding = yield from planned(earlier.look if earlier else 0)
    # To repeat an earlier decision adds no risk. Anything else in a grown study is a new look.
    if earlier and has_grown:
        outcomes = {earlier.outcome, finding.judgement.outcome}
        if "undecided" in outcomes or len(outcomes) > 1:
            finding = yield from planned(earlier.look + 1)
    return finding


def _fresh(plan: Plan, name: str, tuning: Tuning, seeds: int) -> list[RunSpec]:
    """Each seed is run with the best settings, and with the searches' winners in turn."""
    finals = [
        RunSpec("final", name, tuning.best, seed, plan.steps, plan.evaluations)
        for seed in plan.final_seeds[:seeds]
    ]
    turns = zip(finals, cycle(tuning.winners), strict=False)
    return finals + [replace(spec, phase="replicate", point=point) for spec, point in turns]


def _shorter(plan: Plan, runs: list[Run]) -> Rounds[list[Run]]:
    finals = [run.spec for run in runs if run.spec.phase == "final"]
    return (yield [replace(spec, steps=steps) for steps in plan.budgets for spec in finals])


def _scores(plan: Plan, runs: list[Run]) -> statistics.Floats:
    return np.array([run.score(plan.objective) for run in runs])
