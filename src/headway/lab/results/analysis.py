"""Turns a study's runs into one standing for each contender, and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from headway.lab.study import statistics
from headway.lab.study.plan import Entry, Plan
from headway.lab.study.protocol import best_run, runs_of, validation_score
from headway.lab.study.statistics import Floats
from headway.lab.train.records import Run

type Outcome = Literal["baseline", "better", "worse", "no clear difference"]
_UNCLEAR: Outcome = "no clear difference"


@dataclass(frozen=True)
class Cost:
    steps: float
    seconds: float


@dataclass(frozen=True)
class Standing:
    """How one contender did with its best settings, over the fresh seeds."""

    name: str
    settings: dict[str, Any]
    source: str  # the line that builds it
    scores: list[float]  # the objective for each seed
    mean: float
    metrics: dict[str, float | None]  # means over the seeds that did not diverge
    difference: float  # from the baseline; negative is better
    interval: tuple[float, float]
    seed_margin: float  # the half-width without luck in tuning: for just these settings
    outcome: Outcome
    seconds: float | None  # for a whole run
    to_baseline: Cost | None  # what it takes to reach the baseline's mean; None for never
    diverged_trials: int
    diverged_seeds: int
    edges: dict[str, Literal["lowest", "highest"]]  # knobs whose best value was the last one tried


class Analysis:
    def __init__(self, plan: Plan, runs: Sequence[Run]) -> None:
        self.plan = plan
        self.key = f"{plan.judged_on}/{plan.objective}"
        self._runs = {name: runs_of(name, runs) for name in plan.optimizers}
        self._finals = [run for run in runs if run.spec.phase == "final"]
        self.standings = [self._standing(entry) for entry in plan.entries]

    def trials(self, name: str) -> list[Run]:
        runs = (run for run in self._runs[name] if run.spec.phase == "tuning")
        return sorted(runs, key=lambda run: run.spec.index)

    def finals(self, name: str, steps: int | None = None) -> list[Run]:
        steps = steps or self.plan.steps
        runs = (
            run for run in self._runs[name] if (run.spec.phase, run.spec.steps) == ("final", steps)
        )
        return sorted(runs, key=lambda run: run.spec.seed)

    def scores(self, name: str, steps: int | None = None) -> Floats:
        return self._values(self.finals(name, steps), self.key)

    def contrast(
        self, name: str, rival: str, key: str, at: float = 1.0, comparisons: int = 1
    ) -> tuple[float, float]:
        """One curve's mean paired difference, `at` some share of the run, and its 95% margin."""

        def paired(key: str, at: float) -> Floats:
            return self._values(self.finals(name), key, at) - self._values(
                self.finals(rival), key, at
            )

        noise, luck = float(paired(self.key, 1.0).std(ddof=1)), 0.0
        for each in name, rival:  # trials never see the test data, so validation stands in
            outcomes = self._values(self.trials(each), key.replace("test/", "validation/", 1), at)
            luck += statistics.tuning_variance(self.trial_scores(each), noise, outcomes.tolist())
        differences = paired(key, at)
        return float(differences.mean()), float(statistics.margin(differences, comparisons, luck))

    def _values(self, runs: Sequence[Run], key: str, at: float = 1.0) -> Floats:
        """A diverged run scores no better than an untrained model, or than any that finished."""
        penalty = 0.0
        if len(_finished(runs)) < len(runs):
            untrained = (
                run.curves[key.replace("train/", "validation/", 1)][0] for run in self._finals
            )
            penalty = max([*untrained, *(run.curves[key][-1] for run in _finished(self._finals))])
        return np.array(
            [
                penalty
                if run.diverged_at
                else run.curves[key][max(1, round(at * (len(run.steps) - 1)))]
                for run in runs
            ]
        )

    def trial_scores(self, name: str) -> list[float]:
        return [validation_score(self.plan, run) for run in self.trials(name)]

    @property
    def best(self) -> Standing:
        """The lowest of those that clearly beat the baseline, or else the baseline."""
        better = [standing for standing in self.standings if standing.outcome == "better"]
        return min(better, key=lambda standing: standing.mean, default=self.standings[0])

    @property
    def verdict(self) -> str:
        baseline, *others = self.standings
        names = {
            outcome: _listed([standing.name for standing in others if standing.outcome == outcome])
            for outcome in ("better", "worse", _UNCLEAR)
        }
        measure = f"{self.plan.judged_on} {self.plan.objective}"
        if all(standing.diverged_seeds == len(standing.scores) for standing in self.standings):
            return "Every optimizer diverged, so there is no clear difference."
        if not names["better"] and not names["worse"]:
            return f"No clear difference from {baseline.name} in {measure} for {names[_UNCLEAR]}."
        clauses = {
            "better": "clearly better for {}",
            "worse": "clearly worse for {}",
            _UNCLEAR: "shows no clear difference for {}",
        }
        parts = [clauses[outcome].format(text) for outcome, text in names.items() if text]
        return f"Against {baseline.name}, {measure} is {', and '.join(parts)}."

    def _standing(self, entry: Entry) -> Standing:
        name, baseline = entry.name, self.plan.optimizers[0]
        index = best_run(self.plan, self.trials(name)).spec.index
        scores, finished = self.scores(name), _finished(self.finals(name))
        differences = scores - self.scores(baseline)
        comparisons = len(self.plan.optimizers) - 1
        difference, margin = self.contrast(name, baseline, self.key, comparisons=comparisons)
        low, high = difference - margin, difference + margin

        outcome = _UNCLEAR
        if name == baseline:
            outcome = "baseline"
        elif low > 0:
            outcome = "worse"
        elif high < 0 and len(finished) >= len(_finished(self.finals(baseline))):
            outcome = "better"

        prefix = f"{self.plan.judged_on}/"
        return Standing(
            name=name,
            settings=entry.trials[index],
            source=entry.sources[index],
            scores=scores.tolist(),
            mean=float(scores.mean()),
            metrics={
                key.removeprefix(prefix): _mean([run.curves[key][-1] for run in finished])
                for key in self.finals(name)[0].curves
                if key.startswith(prefix) and key != self.key
            },
            difference=difference,
            interval=(low, high),
            seed_margin=float(statistics.margin(differences, comparisons)),
            outcome=outcome,
            seconds=_mean([run.seconds[-1] for run in finished]),
            to_baseline=self._cost_to_baseline(name),
            diverged_trials=len(self.trials(name)) - len(_finished(self.trials(name))),
            diverged_seeds=len(scores) - len(finished),
            edges=_edges(entry, index),
        )

    def _cost_to_baseline(self, name: str) -> Cost | None:
        """From whole runs of each length if there are several, and else from the mean curve."""
        runs = self.finals(name)
        if len(_finished(runs)) < len(runs):
            return None
        if self.plan.budgets:
            steps = [*self.plan.budgets, self.plan.steps]
            values = np.array([self.scores(name, length).mean() for length in steps])
            seconds = [np.mean([run.seconds[-1] for run in self.finals(name, x)]) for x in steps]
        else:
            steps = runs[0].steps
            values = np.array(
                [np.mean(x) for x in zip(*(run.curves[self.key] for run in runs), strict=True)]
            )
            seconds = np.mean([run.seconds for run in runs], axis=0).tolist()
        target = float(self.scores(self.plan.optimizers[0]).mean())
        needed = statistics.first_crossing(np.array(steps), values, target)
        return None if needed is None else Cost(needed, float(np.interp(needed, steps, seconds)))


def _edges(entry: Entry, index: int) -> dict[str, Literal["lowest", "highest"]]:
    edges: dict[str, Literal["lowest", "highest"]] = {}
    for knob, best in entry.trials[index].items():
        tried = [trial[knob] for trial in entry.trials]
        is_ordered = all(type(value) in (int, float) for value in tried)
        if is_ordered and min(tried) < max(tried) and best in (min(tried), max(tried)):
            edges[knob] = "lowest" if best == min(tried) else "highest"
    return edges


def _finished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not run.diverged_at]


def _mean(values: Sequence[float | None]) -> float | None:
    return float(np.mean(np.array(values))) if values and None not in values else None


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
