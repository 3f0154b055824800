"""Turns a study's runs into one standing for each contender."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from headway.lab.define.space import Point, Range, values_at
from headway.lab.study import statistics
from headway.lab.study.evidence import Contrast, Evidence, finished
from headway.lab.study.plan import DEFAULT_TRIALS, Conclusion, Entry, Outcome
from headway.lab.study.protocol import risk_at
from headway.lab.study.tuning import search_count
from headway.lab.train.records import Run

type Edge = Literal["lowest", "highest"]

_GROWTH_FACTORS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64


@dataclass(frozen=True)
class Cost:
    """What it takes to reach the baseline's result. An interval is open if it may never."""

    steps: float
    seconds: float
    steps_interval: tuple[float, float]
    seconds_interval: tuple[float, float]


@dataclass(frozen=True)
class Growth:
    """About how large a study would have to be to decide, and how many more runs that takes."""

    trials: int
    seeds: int
    runs: int


@dataclass(frozen=True)
class Standing:
    """How one contender did on the fresh seeds, and the settings to use it with."""

    name: str
    settings: dict[str, Any]
    source: str  # the line that builds it
    scores: list[float]  # the objective for each seed
    mean: float
    metrics: dict[str, float | None]  # means over the seeds that did not diverge
    difference: float  # from the baseline; negative is better
    interval: tuple[float, float]
    seed_margin: float  # the half-width that the seeds alone would give
    outcome: Outcome
    to_decide: Growth | None  # if it is undecided, and a study of up to 64 times the size would do
    seconds: float | None  # for a whole run
    to_baseline: Cost | None  # None for never
    trials: int
    diverged_trials: int
    diverged_seeds: int
    edges: dict[str, Edge]  # knobs whose best value lies where the search could go no further


class Analysis(Evidence):
    def __init__(self, conclusion: Conclusion, runs: Sequence[Run]) -> None:
        super().__init__(conclusion.plan, conclusion.tunings, runs)
        self.conclusion = conclusion
        self.standings = [self._standing(entry) for entry in self.plan.entries]

    def _standing(self, entry: Entry) -> Standing:
        name, key, (baseline, *others) = entry.name, self.plan.key, self.plan.optimizers
        risk, best = self.conclusion.judgements[name].risk, self.tunings[name].best
        contrast, outcome = (
            Contrast(0.0, 0.0, 0.0, 0.0, 0),
            self.conclusion.judgements[name].outcome,
        )
        if name != baseline:
            contrast, outcome = self.judge(name, risk)
        scores, whole = self.scores(name), finished(self.finals(name))
        differences = scores - self.scores(baseline)[: len(scores)]
        prefix = f"{self.plan.judged_on}/"
        return Standing(
            name=name,
            settings=values_at(entry.knobs, best),
            source=self.conclusion.sources[name],
            scores=scores.tolist(),
            mean=float(scores.mean()),
            metrics={
                other.removeprefix(prefix): _mean([run.curves[other][-1] for run in whole])
                for other in self.finals(name)[0].curves
                if other.startswith(prefix) and other != key
            },
            difference=contrast.difference,
            interval=(contrast.low, contrast.high),
            seed_margin=float(statistics.half_width(differences, risk / len(others))),
            outcome=outcome,
            to_decide=self._growth(name, contrast) if outcome == "undecided" else None,
            seconds=_mean([run.seconds[-1] for run in whole]),
            to_baseline=self.cost_to_reach(name, baseline, contrast),
            trials=len(self.trials(name)),
            diverged_trials=len(self.trials(name)) - len(finished(self.trials(name))),
            diverged_seeds=len(scores) - len(whole),
            edges=_edges(entry, best),
        )

    def _growth(self, name: str, contrast: Contrast) -> Growth | None:
        """If the difference stays as it is, and its error shrinks with the root of the runs."""
        plan, judgement, (baseline, *others) = (
            self.plan,
            self.conclusion.judgements[name],
            self.plan.optimizers,
        )
        tuned = sum(bool(plan.knobs_of(each)) for each in (name, baseline))

        is_searched = any(self.tunings[each].winners for each in (name, baseline))

        def grown(trials: int, seeds: int) -> Growth:
            return Growth(
                trials, seeds, tuned * (trials - plan.trials) + (2 + tuned) * (seeds - plan.seeds)
            )

        if math.isinf(contrast.high - contrast.low):
            trials = max(DEFAULT_TRIALS, 2 * plan.trials)
            return grown(trials, max(plan.seeds, 2 * search_count(trials)))
        error = contrast.error / statistics.quantile(judgement.risk / len(others), contrast.samples)
        shortfall = (contrast.high - contrast.low) / 2 - contrast.error
        room = max(abs(contrast.difference), self.margin - abs(contrast.difference))
        for factor in _GROWTH_FACTORS:
            trials, seeds = plan.trials * factor if tuned else plan.trials, plan.seeds * factor
            samples = min(seeds, search_count(trials)) if is_searched else seeds
            quantile = statistics.quantile(risk_at(judgement.look + 1) / len(others), samples)
            if quantile * error / math.sqrt(factor) + shortfall / factor < room:
                return grown(trials, seeds)
        return None

    def cost_to_reach(self, name: str, baseline: str, contrast: Contrast) -> Cost | None:
        """From whole runs of each length if there are several, and else from the curves.

        The interval runs from where the contender might be level with the baseline's final result
        to where it surely is.
        """
        runs, plan = self.finals(name), self.plan
        if len(finished(runs)) < len(runs):
            return None
        if plan.budgets:
            steps = [*plan.budgets, plan.steps]
            values = np.array([self.scores(name, length) for length in steps]).T
            seconds = np.array([[run.seconds[-1] for run in self.finals(name, x)] for x in steps]).T
        else:
            steps, seconds = runs[0].steps, np.array([run.seconds for run in runs])
            values = np.array([[run.start(plan.key), *run.curves[plan.key][1:]] for run in runs])
        gaps = values - self.scores(baseline)[: len(runs), None]
        gap, error = gaps.mean(axis=0), statistics.half_width(gaps)
        # The seeds alone would leave out what the verdict's interval knows about tuning.
        below = np.maximum(error, contrast.difference - contrast.low)
        above = np.maximum(error, contrast.high - contrast.difference)
        needed, least, most = (
            statistics.first_crossing(np.array(steps), x, 0)
            for x in (gap, gap - below, gap + above)
        )
        if needed is None:
            return None
        interval = least or 0.0, math.inf if most is None else most

        def time(at: float, side: int) -> float:
            curve = seconds.mean(axis=0) + side * statistics.half_width(seconds)
            return at if math.isinf(at) else max(0.0, float(np.interp(at, steps, curve)))

        return Cost(
            needed, time(needed, 0), interval, (time(interval[0], -1), time(interval[1], 1))
        )


def _edges(entry: Entry, best: Point) -> dict[str, Edge]:
    """A range with limits widens by itself, so it has no edge to speak of."""
    edges: dict[str, Edge] = {}
    for name, knob in entry.knobs.items():
        if isinstance(knob, Range):
            share = 0.5 if knob.limits else knob.share_of(best[name])
        elif all(type(x) in (int, float) for x in knob) and min(knob) < max(knob):
            share = {min(knob): 0.0, max(knob): 1.0}.get(knob[int(best[name])], 0.5)
        else:
            continue
        if not 0.02 < share < 0.98:
            edges[name] = "lowest" if share < 0.5 else "highest"
    return edges


def _mean(values: Sequence[float | None]) -> float | None:
    return float(np.mean(np.array(values))) if values and None not in values else None
