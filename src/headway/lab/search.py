"""Draws each contender's trials with Optuna, all of them before any is run."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import optuna
from sympy import factorint

from headway.lab.errors import LabError
from headway.lab.space import MAX_KNOBS, Knob, Range

type Trial = dict[str, Any]


def quasi_random(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Trial]:
    """Every contender reads the same points, so like knobs in like places get like values."""
    return [
        {
            name: knob.at(share) if isinstance(knob, Range) else knob[int(share * len(knob))]
            for (name, knob), share in zip(knobs.items(), point, strict=False)
        }
        for point in _sobol(count, seed)
    ]


def grid(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Trial]:
    """Lists are taken whole, and the rest of `count` is shared among the ranges in order."""
    sizes = {name: 1 for name, knob in knobs.items() if isinstance(knob, Range)}
    listed = math.prod(len(knob) for knob in knobs.values() if isinstance(knob, list))
    if count % listed or (not sizes and count != listed):
        wanted = f"a multiple of {listed}" if sizes else listed
        raise LabError(f"a grid over {', '.join(knobs)} needs trials to be {wanted}, got {count}")
    for factor in sorted(factorint(count // listed, multiple=True), reverse=True):
        first = next(iter(sizes))  # usually lr, which is of no use with fewer than four values
        sizes[first if sizes[first] < 4 else min(sizes, key=sizes.__getitem__)] *= factor

    axes = {name: _axis(knob, sizes.get(name, 0)) for name, knob in knobs.items()}
    places = {name: list(range(len(values))) for name, values in axes.items()}
    points = _draw(
        lambda: optuna.samplers.GridSampler(places, seed),
        lambda trial: [trial.suggest_int(name, 0, place[-1]) for name, place in places.items()],
        count,
    )
    return [
        {name: axes[name][i] for name, i in zip(axes, point, strict=True)}
        for point in sorted(points)
    ]


SEARCHES = {"quasi-random": quasi_random, "grid": grid}


def _axis(knob: Knob, size: int) -> list[Any]:
    if isinstance(knob, list):
        return knob
    if size == 1:
        return [knob.at(0.5) if knob.default is None else knob.default]
    return [knob.at(index / (size - 1)) for index in range(size)]


@cache
def _sobol(count: int, seed: int) -> list[list[float]]:
    points = _draw(
        lambda: optuna.samplers.QMCSampler(scramble=True, seed=seed),
        lambda trial: [trial.suggest_float(f"{axis:02}", 0, 1) for axis in range(MAX_KNOBS)],
        count + 1,
    )
    return points[1:]  # the sampler spends its first trial on learning the space


def _draw(
    sampler: Callable[[], optuna.samplers.BaseSampler],
    suggest: Callable[[optuna.Trial], list[Any]],
    count: int,
) -> list[list[Any]]:
    points = []

    def record(trial: optuna.Trial) -> float:
        points.append(suggest(trial))
        return 0.0

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            optuna.create_study(sampler=sampler()).optimize(record, n_trials=count)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return points
