"""What the runs show of the difference between two contenders."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headway.lab.study import statistics
from headway.lab.study.plan import Outcome, Plan, Tuning
from headway.lab.study.statistics import Floats
from headway.lab.train.records import Run


class Contrast(NamedTuple):
    """One contender's value minus another's, so that below zero it is ahead."""

    difference: float
    low: float
    high: float
    error: float  # the part of each side that is chance, as opposed to unfinished tuning
    samples: int  # the independent searches, or else the seeds


class Evidence:
    def __init__(self, plan: Plan, tunings: Mapping[str, Tuning], runs: Iterable[Run]) -> None:
        self.plan, self.tunings = plan, tunings
        self._runs: dict[tuple[str, str, int], list[Run]] = defaultdict(list)
        self._fresh = []
        for run in runs:
            self._runs[run.spec.contender, run.spec.phase, run.spec.steps].append(run)
            self._fresh += [run] * (run.spec.phase != "tuning")

    def trials(self, name: str) -> list[Run]:
        return self._runs[name, "tuning", self.plan.steps]

    def finals(self, name: str, steps: int | None = None) -> list[Run]:
        runs = self._runs[name, "final", steps or self.plan.steps]
        return sorted(runs, key=lambda run: run.spec.seed)

    def replicates(self, name: str) -> list[Run]:
        """The runs of the searches' winners, or the finals if it had only one search."""
        runs = self._runs[name, "replicate", self.plan.steps] or self.finals(name)
        return sorted(runs, key=lambda run: run.spec.seed)

    def scores(self, name: str, steps: int | None = None) -> Floats:
        return self.values(self.finals(name, steps), self.plan.key)

    def trial_scores(self, name: str) -> list[float]:
        return [run.score(self.plan.objective) for run in self.trials(name)]

    def untrained(self, name: str) -> float:
        return float(np.mean([run.start(self.plan.key) for run in self.finals(name)]))

    @property
    def margin(self) -> float:
        """By default, 1% of the baseline's result, or of what training gained if that is less."""
        if self.plan.margin is not None:
            return self.plan.margin
        result = float(self.scores(baseline := self.plan.optimizers[0]).mean())
        return 0.01 * min(abs(result), abs(self.untrained(baseline) - result))

    def values(self, runs: Sequence[Run], key: str, at: float = 1.0) -> Floats:
        """`at` a share of each run. One that diverged scores the worst of any, trained or not."""
        penalty = 0.0
        if any(run.diverged_at for run in runs):
            starts = (run.start(key) for run in self._fresh)
            ends = (run.curves[key][-1] for run in finished(self._fresh))
            penalty = max([*starts, *ends])
        return np.array(
            [
                penalty if x.diverged_at else x.curves[key][max(1, round(at * (len(x.steps) - 1)))]
                for x in runs
            ]
        )

    def contrast(self, name: str, rival: str, key: str, risk: float, at: float = 1.0) -> Contrast:
        """At the end of one curve or `at` a share of it, on the seeds that both have had.

        The difference is between their best settings. Its error comes from the searches, each of
        which counts once. A space that is harder to search holds all of its searches back alike, so
        the interval also reaches around the difference between the searches' own winners.
        """
        pair = name, rival
        seeds = min(len(self.finals(each)) for each in pair)

        def paired(runs_of: Callable[[str], list[Run]], key: str, at: float) -> Floats:
            ours, theirs = (self.values(runs_of(each)[:seeds], key, at) for each in pair)
            return ours - theirs

        tuned_key = key.replace("test/", "validation/", 1)  # trials never see the test data
        noise = float(paired(self.finals, self.plan.key, 1.0).std(ddof=1))
        luck = sum(self._luck(each, tuned_key, at, noise) for each in pair)
        count = min(seeds, max(len(self.tunings[each].winners) for each in pair) or seeds)
        by_seed = paired(self.replicates, key, at)
        samples = np.array([by_seed[k::count].mean() for k in range(count)])
        error = float(statistics.half_width(samples, risk, luck))

        difference = float(paired(self.finals, key, at).mean())
        least, most = sorted([difference, float(samples.mean())])
        shortfalls = (self.tunings[each].shortfall for each in pair)
        ours, theirs = (math.inf if x is None else x.get(tuned_key, 0.0) for x in shortfalls)
        return Contrast(difference, least - error - ours, most + error + theirs, error, count)

    def _luck(self, name: str, key: str, at: float, noise: float) -> float:
        """The variance from the choice among its trials, if no other searches show that."""
        if self.tunings[name].winners:
            return 0.0
        trials = [run for run in self.trials(name) if run.spec.seed == self.plan.tuning_seed()]
        scores = [run.score(self.plan.objective) for run in trials]
        return statistics.tuning_variance(scores, noise, self.values(trials, key, at).tolist())

    def judge(self, name: str, risk: float) -> tuple[Contrast, Outcome]:
        """Against the baseline, with `risk` shared out among all the contenders by Bonferroni."""
        baseline, *others = self.plan.optimizers
        contrast = self.contrast(name, baseline, self.plan.key, risk / len(others))
        ours = self.finals(name)
        failures = [len(x) - len(finished(x)) for x in (ours, self.finals(baseline)[: len(ours)])]
        outcome: Outcome = "undecided"
        if -self.margin <= contrast.low and contrast.high <= self.margin and not any(failures):
            outcome = "equivalent"
        elif contrast.low > 0:
            outcome = "worse"
        elif contrast.high < 0 and failures[0] <= failures[1]:
            outcome = "better"
        return contrast, outcome


def finished(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if not run.diverged_at]
