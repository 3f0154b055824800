"""Draws each contender's trials, all of them before any is run."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from scipy.stats import qmc

from headway.lab.define.space import MAX_KNOBS, Knob, Range, Trial
from headway.lab.errors import LabError


def quasi_random(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Trial]:
    """Every contender reads the same points, so like knobs in like places get like values."""
    return [
        {
            name: knob.at(share) if isinstance(knob, Range) else knob[int(share * len(knob))]
            for (name, knob), share in zip(knobs.items(), point, strict=False)
        }
        for point in qmc.Sobol(MAX_KNOBS, seed=seed)
        .random_base2(count.bit_length())[:count]
        .tolist()
    ]


def grid(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Trial]:
    """Lists are taken whole, and the rest of `count` is shared among the ranges in order."""
    sizes = {name: 1 for name, knob in knobs.items() if isinstance(knob, Range)}
    listed = math.prod(len(knob) for knob in knobs.values() if isinstance(knob, list))
    if count % listed or (not sizes and count != listed):
        wanted = f"a multiple of {listed}" if sizes else listed
        raise LabError(f"a grid over {', '.join(knobs)} needs trials to be {wanted}, got {count}")
    for factor in reversed(_prime_factors(count // listed)):
        first = next(iter(sizes))  # usually lr, which is of no use with fewer than four values
        sizes[first if sizes[first] < 4 else min(sizes, key=sizes.__getitem__)] *= factor

    axes = {name: _axis(knob, sizes.get(name, 0)) for name, knob in knobs.items()}
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]


SEARCHES = {"quasi-random": quasi_random, "grid": grid}


def _axis(knob: Knob, size: int) -> list[Any]:
    if isinstance(knob, list):
        return knob
    if size == 1:
        return [knob.start]
    return [knob.at(index / (size - 1)) for index in range(size)]


def _prime_factors(number: int) -> list[int]:
    factor = next((x for x in range(2, number + 1) if number % x == 0), None)
    return [factor, *_prime_factors(number // factor)] if factor else []
