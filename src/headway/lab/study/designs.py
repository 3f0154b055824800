"""Sets of trials that are fixed before any of them is run."""

import math
import random
from collections.abc import Mapping
from itertools import product

from scipy.stats import qmc

from headway.lab.define.space import MAX_KNOBS, Knob, Point, Range
from headway.lab.errors import LabError


def quasi_random(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Point]:
    """Every contender reads the same points, so like knobs in like places get like values.

    The combinations of any lists take turns, so that each is tried before any is repeated.
    """
    shares = qmc.Sobol(MAX_KNOBS, rng=seed).random_base2(count.bit_length())[:count].tolist()
    ranges = {name: knob for name, knob in knobs.items() if isinstance(knob, Range)}
    choices = listed({name: x for name, x in knobs.items() if name not in ranges}, count, seed)
    return [
        {name: knob.at(share) for (name, knob), share in zip(ranges.items(), point, strict=False)}
        | choices[index % len(choices)]
        for index, point in enumerate(shares)
    ]


def listed(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Point]:
    """Up to `count` different combinations of the lists, in an order that `count` cannot change."""
    sizes = {name: len(knob) for name, knob in knobs.items() if isinstance(knob, list)}
    found: dict[tuple[int, ...], None] = {}
    generator = random.Random(seed)
    while len(found) < min(count, combinations(knobs)):
        found[tuple(map(generator.randrange, sizes.values()))] = None
    return [dict(zip(sizes, indices, strict=True)) for indices in found]


def combinations(knobs: Mapping[str, Knob]) -> int:
    return math.prod(len(knob) for knob in knobs.values() if isinstance(knob, list))


def check_grid(knobs: Mapping[str, Knob], count: int) -> None:
    choices, has_ranges = combinations(knobs), any(isinstance(x, Range) for x in knobs.values())
    if count % choices if has_ranges else count < choices:
        wanted = f"{'a multiple of' if has_ranges else 'at least'} {choices}"
        raise LabError(f"a grid over {', '.join(knobs)} needs trials to be {wanted}, got {count}")


def grid(knobs: Mapping[str, Knob], count: int, seed: int) -> list[Point]:
    """Lists are taken whole, and the rest of `count` is shared among the ranges in order."""
    sizes = {name: 1 for name, knob in knobs.items() if isinstance(knob, Range)}
    for factor in reversed(_prime_factors(count // combinations(knobs))):
        first = next(iter(sizes))  # usually lr, which is of no use with fewer than four values
        sizes[first if sizes[first] < 4 else min(sizes, key=sizes.__getitem__)] *= factor

    axes = {name: _axis(knob, sizes.get(name, 0)) for name, knob in knobs.items()}
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]


def _axis(knob: Knob, size: int) -> list[float]:
    if isinstance(knob, list):
        return list(range(len(knob)))
    if size == 1:
        return [knob.start]
    return [knob.at(index / (size - 1)) for index in range(size)]


def _prime_factors(number: int) -> list[int]:
    factor = next((x for x in range(2, number + 1) if number % x == 0), None)
    return [factor, *_prime_factors(number // factor)] if factor else []
