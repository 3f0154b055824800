"""A Gaussian process over the trials so far, which says where to try next and what is best."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from headway.lab.define.space import Knob, Point, Range
from headway.lab.study.statistics import Floats
from headway.lab.train.records import Run

_MOST_TRIALS = 300  # the best of them; a fit's time grows with the cube
_CANDIDATES = 256
_FAR = 1e5  # a length scale over which nothing changes


class Surrogate:
    """Each range is measured in shares of itself, and each list by its index."""

    def __init__(self, knobs: Mapping[str, Knob], lead: str, runs: Sequence[Run], objective: str):
        runs = sorted(runs, key=lambda run: run.score(objective))[:_MOST_TRIALS]
        self._knobs, self._runs = knobs, runs
        self._reach = np.array([_reach(knob, name == lead) for name, knob in knobs.items()])
        self._tried = np.array([self._coordinates(run.spec.point) for run in runs])
        seeds = np.unique([run.spec.seed for run in runs], return_inverse=True)[1]
        scores = _evened_out(np.array([run.score(objective) for run in runs]))
        self._process = _fit(np.column_stack([self._tried, seeds]), scores, self._reach)
        self._leader = int(self._predict(self._tried)[0].argmin())

    @property
    def best_tried(self) -> Point:
        """By the model's mean, which is less taken in by one lucky run than the lowest score is."""
        return self._runs[self._leader].spec.point

    def promising(self, generator: np.random.Generator) -> Point:
        """A new point near the best, which might well beat it."""
        nearby = self._around(self._tried[self._leader], self._reach, generator)
        mean, spread = self._predict(nearby)
        tried = [run.spec.point for run in self._runs]
        points = (self._point(nearby[index]) for index in np.argsort(mean - 1.5 * spread))
        return next((point for point in points if point not in tried), self.best_tried)

    def safest(self, generator: np.random.Generator) -> Point:
        """The point, tried or not, that is surest to be good."""
        best = self._tried[self._leader]
        for _ in range(2):
            nearby = np.vstack([best, self._around(best, self._reach / 2, generator)])
            best = nearby[np.add(*self._predict(nearby)).argmin()]
        return self._point(best)

    def _around(self, centre: Floats, reach: Floats, generator: np.random.Generator) -> Floats:
        """A range opens out to its limit on the side where the centre has reached its end."""
        sizes = generator.choice([0.05, 0.15, 0.4], (_CANDIDATES, 1))
        points = centre + reach * sizes * generator.standard_normal((_CANDIDATES, len(centre)))
        for values, at, knob in zip(points.T, centre, self._knobs.values(), strict=True):
            if isinstance(knob, list):
                is_changed = generator.random(_CANDIDATES) < 0.25
                values[:] = np.where(
                    is_changed, generator.integers(len(knob), size=len(values)), at
                )
            else:
                floor, ceiling = map(knob.share_of, knob.bounds)
                values[:] = values.clip(floor if at < 0.05 else 0, ceiling if at > 0.95 else 1)
        return points

    def _predict(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and its uncertainty, for a seed that no trial has had."""
        process, inputs = self._process, np.column_stack([points, np.full(len(points), -1)])
        mean, spread = process.predict(inputs, return_std=True)
        noise = np.exp(process.kernel_.theta[-2:]).sum()  # between seeds, and between runs
        return mean, np.sqrt(np.maximum(spread**2 - noise, 0))

    def _coordinates(self, point: Point) -> list[float]:
        knobs = self._knobs.items()
        return [
            x.share_of(point[name]) if isinstance(x, Range) else point[name] for name, x in knobs
        ]

    def _point(self, coordinates: Floats) -> Point:
        pairs = zip(self._knobs.items(), coordinates.tolist(), strict=True)
        return {name: x.at(at) if isinstance(x, Range) else round(at) for (name, x), at in pairs}


def _reach(knob: Knob, is_lead: bool) -> float:
    """The distance over which a knob is first expected to matter."""
    if isinstance(knob, list):
        return len(knob) / 2 if all(type(x) in (int, float) for x in knob) else 1.0
    if not is_lead:
        return 1.0
    return min(2 / knob.width, 0.5) if knob.scale == "log" else 0.5


def _evened_out(scores: Floats) -> Floats:
    """On a scale that spreads out the good ones, and on which an untried point is a poor one."""
    finished = scores[np.isfinite(scores)]
    if len(finished) == 0:
        return np.zeros_like(scores)
    gaps = np.minimum(scores, finished.max() + (np.ptp(finished) or 1)) - finished.min()
    logs = np.log(gaps + (0.3 * np.quantile(gaps, 0.25) or 1e-3 * gaps.max() or 1))
    return np.asarray((logs - np.quantile(logs, 0.75)) / (logs.std() or 1))


def _fit(inputs: Floats, scores: Floats, reach: Floats) -> Any:
    """The last input is the seed. A dozen trials cannot settle a kernel, so it has a prior."""
    smooth = ConstantKernel() * Matern([*reach, _FAR], nu=2.5)
    by_seed = ConstantKernel(0.1) * RBF([*[_FAR] * len(reach), 1 / _FAR], "fixed")
    deviations = np.array([1.0, *[0.7] * len(reach), 1e-3, 1.5, 1.5])  # of the logs, in order

    def most_probable(likelihood: Any, prior: Floats, bounds: object) -> tuple[Floats, float]:
        def cost(theta: Floats) -> tuple[float, Floats]:
            (value, slope), distance = likelihood(theta), (theta - prior) / deviations
            return value + distance @ distance / 2, slope + distance / deviations

        room = list(zip(prior - 4 * deviations, prior + 4 * deviations, strict=True))
        found = minimize(cost, prior, jac=True, bounds=room, options={"ftol": 1e-2})
        return found.x, found.fun

    kernel = smooth + by_seed + WhiteKernel(0.02)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of bounds unused
        return GaussianProcessRegressor(kernel, optimizer=most_probable).fit(inputs, scores)
