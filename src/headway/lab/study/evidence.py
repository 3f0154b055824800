"""What the runs show of the difference between two contenders."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
        self._finals = []
        for run in runs:
            self._runs[run.spec.contender, run.spec.phase, run.spec.steps].append(run)
            self._finals += [run] * (run.spec.phase == "final")

    def trials(self, name: str) -> list[Run]:
        return self._runs[name, "tuning", self.plan.steps]

    def finals(self, name: str, steps: int | None = None) -> list[Run]:
        runs = self._runs[name, "final", steps or self.plan.steps]
        return sorted(runs, key=lambda run: run.spec.seed)

    def scores(self, name: str, steps: int | None = None) -> Floats:
        return self.values(self.finals(name, steps), self.plan.key)

    def trial_scores(self, name: str) -> list[float]:
        return [run.score(self.plan.objective) for run in self.trials(name)]

    def untrained(self, name: str) -> float:
        return float(np.mean([run.curves[self.plan.key][0] for run in self.finals(name)]))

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
            starts = (x.curves[key.replace("train/", "validation/", 1)][0] for x in self._finals)
            ends = (run.curves[key][-1] for run in finished(self._finals))
            penalty = max([*starts, *ends])
        return np.array(
            [
                penalty if x.diverged_at else x.curves[key][max(1, round(at * (len(x.steps) - 1)))]
                for x in runs
            ]
        )

    def samples(self, by_seed: Floats, *names: str) -> Floats:
        """Independent values: the mean over each search's seeds, if there were several."""
        count = min(len(by_seed), max(len(self.tunings[name].winners) for name in names))
        return (
            np.array([by_seed[k::count].mean(axis=0) for k in range(count)])
            if count > 1
            else by_seed
        )

    def contrast(self, name: str, rival: str, key: str, risk: float, at: float = 1.0) -> Contrast:
        """On the seeds that both have had, at the end of one curve or `at` a share of it."""
        ours, theirs = self.finals(name), self.finals(rival)
        ours, theirs = ours[: len(theirs)], theirs[: len(ours)]

        def paired(key: str, at: float) -> Floats:
            return self.values(ours, key, at) - self.values(theirs, key, at)

        tuned_key = key.replace("test/", "validation/", 1)  # trials never see the test data
        noise, luck, shortfalls = float(paired(self.plan.key, 1.0).std(ddof=1)), 0.0, []
        for each in name, rival:
            shortfall = (tuning := self.tunings[each]).shortfall
            shortfalls.append(math.inf if shortfall is None else shortfall.get(tuned_key, 0.0))
            if len(tuning.winners) == 1:  # whose luck no other search shows
                trials = [x for x in self.trials(each) if x.spec.seed == self.plan.tuning_seed()]
                scores = [run.score(self.plan.objective) for run in trials]
                outcomes = self.values(trials, tuned_key, at).tolist()
                luck += statistics.tuning_variance(scores, noise, outcomes)
        samples = self.samples(paired(key, at), name, rival)
        mean, error = float(samples.mean()), float(statistics.half_width(samples, risk, luck))
        low, high = mean - error - shortfalls[0], mean + error + shortfalls[1]
        return Contrast(mean, low, high, error, len(samples))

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
