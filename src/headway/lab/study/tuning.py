"""Spends one contender's trials, and says how far its result may be from its best.

A pilot finds the scale of the learning rate. Several searches then go on from there, each on its
own seed and blind to the others, so that the spread among their winners shows how much is luck.
The last few trials learn from all the others, to find the settings to use.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from headway.lab.define.space import Point, Range
from headway.lab.define.workload import TRAINING_LOSS
from headway.lab.study import designs
from headway.lab.study.plan import Plan, Tuning
from headway.lab.study.rounds import Rounds, together
from headway.lab.study.surrogate import Surrogate
from headway.lab.train.records import Run, RunSpec, key_of

type Finder = Callable[[RunSpec], Run | None]

_LEAST_DEPTH = 2  # trials in each search, below which the winners all but repeat the pilot's
_MOST_LEAPS = 3  # so that a search has trials left for its model, however many knobs there are
_POOLED, _POOLED_FROM = 3, 24  # trials that learn from all the others, in studies of this many
# At each quarter of a run, the share of the best trial's gain that a trial needs in order to go on.
# Each is less than steady progress would have made.
_LEAST_SHARES = 0.15, 0.4, 0.7


def search_count(trials: int) -> int:
    """Both it and the searches' depth grow with a study."""
    return max(5, math.isqrt(trials * 3 // 5))


class Tuned(NamedTuple):
    tuning: Tuning
    trials: list[Run]


class Tuner:
    """`find` gives a trial that has been run before, whatever point its spec names."""

    def __init__(self, plan: Plan, name: str, find: Finder) -> None:
        self._plan, self._name, self._find = plan, name, find
        self._knobs, self._searches = plan.knobs_of(name), search_count(plan.trials)
        self._ranges = [name for name, knob in self._knobs.items() if isinstance(knob, Range)]
        self._lead = "lr" if "lr" in self._knobs else next(iter(self._ranges), "")

    @property
    def is_adaptive(self) -> bool:
        return self._plan.search == "adaptive" and bool(self._ranges)

    def tune(self, trials: int) -> Rounds[Tuned]:
        """With fewer `trials` than the plan's, it does the first of the same ones."""
        if not self.is_adaptive:
            return (yield from self._try_design())
        pilot, searches = yield from self._explore(trials)
        pooled = self._pooled(trials)
        runs = [*pilot, *(run for turn in zip_longest(*searches) for run in turn if run)]
        for index in range(pooled):
            choose = Surrogate.promising if index < pooled - 1 else Surrogate.safest
            propose = partial(self._ask, choose, runs, index)
            runs.append((yield from self._trial(f"all{trials}", index, index, propose, runs)))
        best = self._model(runs).best_tried
        if min(map(len, searches)) < _LEAST_DEPTH:
            return Tuned(Tuning(best, [], self._left_by(pilot)), runs)
        winners = [self._ask(Surrogate.safest, pilot + own, k) for k, own in enumerate(searches)]
        return Tuned(Tuning(best, winners, {}, trials < self._plan.trials), runs)

    def leaders(self, trials: int) -> Rounds[list[Run]]:
        """Each search's best trial among the first `trials`, or none if that is too few."""
        _, searches = (yield from self._explore(trials)) if self.is_adaptive else ([], [[]])
        is_deep = min(map(len, searches)) >= _LEAST_DEPTH
        return [min(own, key=self._score) for own in searches if is_deep]

    def _explore(self, trials: int) -> Rounds[tuple[list[Run], list[list[Run]]]]:
        pilot: list[Run] = []
        trials -= self._pooled(trials)
        while len(pilot) < trials and (value := self._next_lead(pilot)) is not None:
            propose = (self._start | {self._lead: value}).copy
            pilot.append((yield from self._trial("pilot", len(pilot), 0, propose, pilot)))
        left, count = range(trials - len(pilot)), self._searches
        tasks = {k: self._search(k, len(left[k::count]), pilot) for k in range(count)}
        return pilot, list((yield from together(tasks)).values())

    def _pooled(self, trials: int) -> int:
        return _POOLED if _POOLED_FROM <= trials == self._plan.trials else 0

    def _search(self, k: int, trials: int, pilot: list[Run]) -> Rounds[list[Run]]:
        runs, others = list(pilot), [x for x in self._knobs if x != self._lead][:_MOST_LEAPS]
        for index in range(trials):
            propose = partial(self._ask, Surrogate.promising, runs, k, index)
            if index == 0:
                propose = partial(self._opening, k, pilot)
            elif index <= len(others):
                propose = partial(self._leap, others[index - 1], runs[len(pilot) :])
            runs.append((yield from self._trial(f"own{k}", index, k, propose, runs)))
        return runs[len(pilot) :]

    def _trial(
        self, search: str, index: int, k: int, propose: Callable[[], Point], earlier: list[Run]
    ) -> Rounds[Run]:
        plan, points = self._plan, len(_LEAST_SHARES) + 1
        if plan.objective == TRAINING_LOSS:  # which must be a mean over the same steps in all runs
            points = plan.evaluations
        spec = RunSpec(
            "tuning", self._name, {}, plan.tuning_seed(k), plan.steps, points, search, index
        )
        if not (run := self._find(spec)):
            (run,) = yield [replace(spec, point=propose(), least_gains=self._least_gains(earlier))]
        return run

    @property
    def _start(self) -> Point:
        return {
            name: min(max(knob.start, knob.low), knob.high) if isinstance(knob, Range) else 0
            for name, knob in self._knobs.items()
        }

    def _next_lead(self, pilot: list[Run]) -> float | None:
        """Walk downhill by factors of ten, and then halve the gaps on both sides of the best."""
        knob, tried = self._knobs[self._lead], [run.spec.point[self._lead] for run in pilot]
        if isinstance(knob, list):
            return len(pilot) if len(pilot) < len(knob) else None
        if not pilot:
            return self._start[self._lead]
        stride = min(math.log(10) / knob.width, 1 / 3) if knob.scale == "log" else 1 / 3
        below, best, above = self._bracket(pilot)
        at = knob.share_of(best.spec.point[self._lead])
        for neighbour, step in (above, stride), (below, -stride):
            is_futile = step > 0 and best.diverged_at
            if not (neighbour or is_futile) and (value := knob.at(at + step)) not in tried:
                return value
        gaps = [knob.share_of(x.spec.point[self._lead]) - at for x in (below, above) if x]
        widest = max(gaps, key=abs, default=0.0)
        value = knob.at(at + widest / 2)
        return value if abs(widest) > 0.65 * stride and value not in tried else None

    def _bracket(self, pilot: list[Run]) -> tuple[Run | None, Run, Run | None]:
        """The best trial between its neighbours. Of equals, the lowest rate is the safest."""
        ordered = sorted(pilot, key=lambda run: run.spec.point[self._lead])
        index = ordered.index(best := min(ordered, key=self._score))
        padded = [None, *ordered, None]
        return padded[index], best, padded[index + 2]

    def _opening(self, k: int, pilot: list[Run]) -> Point:
        """Near the pilot's best rate, with the searches spread out over all the other knobs."""
        point = designs.quasi_random(self._knobs, k + 1, self._plan.seed)[k]
        knob, best = self._knobs[self._lead], self._bracket(pilot)[1].spec.point[self._lead]
        if isinstance(knob, Range):
            room = min(1 / knob.width, 0.15) if knob.scale == "log" else 0.15
            best = knob.at(knob.share_of(best) + room * (knob.share_of(point[self._lead]) - 0.5))
        return point | {self._lead: best}

    def _leap(self, name: str, own: list[Run]) -> Point:
        """The best point with one knob moved far, which shows the model whether it matters."""
        point, knob = min(own, key=self._score).spec.point, self._knobs[name]
        if isinstance(knob, list):
            return point | {name: (point[name] + 1) % len(knob)}
        return point | {name: knob.at((knob.share_of(point[name]) + 0.5) % 1)}

    def _least_gains(self, earlier: list[Run]) -> tuple[float | None, ...]:
        best = min(earlier, key=self._score, default=None)
        if not (self._plan.stop_early and best and len(best.steps) > len(_LEAST_SHARES) + 1):
            return ()
        start, *later = best.curves[key_of(self._plan.objective)]
        if start is None:  # the training loss has no value before the first step
            return ()
        gains = (start - max(value, later[-1]) for value in later)
        return tuple(
            x * gain if gain > 0 else None for x, gain in zip(_LEAST_SHARES, gains, strict=False)
        )

    def _left_by(self, pilot: list[Run]) -> dict[str, float] | None:
        """On a bowl, the bottom is no further below the best trial than a neighbour is above it."""
        below, best, above = self._bracket(pilot)
        knob, at = self._knobs[self._lead], best.spec.point[self._lead]
        ends = knob.bounds if isinstance(knob, Range) else (0, len(knob) - 1)
        if len(pilot) < 3 or not (below or at == ends[0]) or not (above or at == ends[1]):
            return None
        return _gaps(best, max(filter(None, [below, above]), key=self._score))

    def _try_design(self) -> Rounds[Tuned]:
        plan, knobs = self._plan, self._knobs
        if not knobs:
            return Tuned(Tuning({}, [], {}), [])
        draw = designs.grid if plan.search == "grid" else designs.quasi_random
        points = (draw if self._ranges else designs.listed)(knobs, plan.trials, plan.seed)
        spec = partial(RunSpec, "tuning", self._name)
        runs = yield [spec(x, plan.tuning_seed(), plan.steps, plan.evaluations) for x in points]
        best = min(runs, key=lambda run: run.rank(plan.objective))
        shortfall: dict[str, float] | None = None
        if not self._ranges and len(runs) == designs.combinations(knobs):
            shortfall = {}
        elif len(runs) > 3:  # the most that a search of a fifth as many trials would have left
            order, count = self._generator().permutation(len(runs)).tolist(), min(5, len(runs))
            parts = ([runs[i] for i in order[k::count]] for k in range(count))
            shortfall = _gaps(best, max((min(x, key=self._score) for x in parts), key=self._score))
        return Tuned(Tuning(best.spec.point, [], shortfall), runs)

    def _ask(
        self, choose: Callable[[Surrogate, np.random.Generator], Point], runs: list[Run], *key: int
    ) -> Point:
        return choose(self._model(runs), self._generator(*key))

    def _model(self, runs: Sequence[Run]) -> Surrogate:
        return Surrogate(self._knobs, self._lead, runs, self._plan.objective)

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self._plan.seed, *key])

    def _score(self, run: Run) -> float:
        return run.score(self._plan.objective)


def _gaps(best: Run, other: Run) -> dict[str, float] | None:
    """Between the ends of their curves. One that diverged is no worse than an untrained model."""
    gaps = {}
    for key, curve in best.curves.items():
        end = best.start(key) if other.diverged_at else other.curves[key][-1]
        if None not in (end, curve[-1]):
            gaps[key] = abs(end - curve[-1])
    return None if best.diverged_at else gaps
