"""The one timer of every benchmark."""

import gc
from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

type Action = Callable[[], object]


def seconds(action: Action) -> float:
    """For one call, with the garbage collector held off."""
    gc.disable()
    try:
        start = perf_counter()
        action()
        return perf_counter() - start
    finally:
        gc.enable()


def race[Label](
    actions: Mapping[Label, Action], rounds: int, prepare: Action = tuple, turn: float = 0.1
) -> dict[Label, float]:
    """Each action's median seconds. They take turns, so that a slow machine slows all alike.

    A turn repeats its action for `turn` seconds, and at least once, with an untimed `prepare`
    before each call. One untimed call comes first, to create state and compile.
    """
    times: dict[Label, list[float]] = {label: [] for label in actions}
    for action in actions.values():
        prepare()
        action()
    for label, action in [*actions.items()] * rounds:
        deadline, is_first = perf_counter() + turn, True
        while is_first or perf_counter() < deadline:
            prepare()
            times[label].append(seconds(action))
            is_first = False
    return {label: median(samples) for label, samples in times.items()}
