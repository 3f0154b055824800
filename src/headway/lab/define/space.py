"""Search spaces as data, and the trials that are drawn from them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from headway.lab.errors import LabError, look_up

type _Transform = Callable[[float], float]
SCALES: dict[str, tuple[_Transform, _Transform]] = {
    "linear": (float, float),
    "log": (math.log, math.exp),
    "momentum": (lambda x: -math.log(1 - x), lambda y: 1 - math.exp(-y)),
}
MAX_KNOBS = 16


@dataclass(frozen=True)
class Range:
    """From `low` to `high`, spread evenly in x ("linear"), log x, or log(1 − x) ("momentum").

    A grid with too few trials to vary this knob holds it at `default`, or else in the middle.
    """

    low: float
    high: float
    scale: Literal["linear", "log", "momentum"] = "log"
    default: float | None = None

    def __post_init__(self) -> None:
        look_up("scale", self.scale, SCALES)
        floor = 0 if self.scale == "log" else -math.inf
        ceiling = 1 if self.scale == "momentum" else math.inf
        if not floor < self.low < self.high < ceiling:
            raise LabError(
                f"a {self.scale} range needs {floor} < low < high < {ceiling}, got {self}"
            )

    @property
    def start(self) -> float:
        return self.at(0.5) if self.default is None else self.default

    def at(self, share: float) -> float:
        """The value `share` of the way along, rounded before use so that it pastes exactly."""
        forward, back = SCALES[self.scale]
        start, end = forward(self.low), forward(self.high)
        exact = back(start + share * (end - start))
        rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
        for value in rounded:
            if (
                self.low <= value <= self.high
                and abs(forward(value) - forward(exact)) <= (end - start) / 500
            ):
                return value
        return min(max(exact, self.low), self.high)


type Knob = Range | list[Any]
type Trial = dict[str, Any]  # a value for each knob
type Space = Mapping[str, Any]


def knobs(space: Space) -> dict[str, Knob]:
    """The parts of a space that vary, such as "lr" and "betas[0]", in their order."""
    return {name: value for name, value in _leaves(space) if isinstance(value, Range | list)}


def middle(space: Space) -> Trial:
    """Each range's default, or else its middle, and each list's first choice."""
    return {name: x.start if isinstance(x, Range) else x[0] for name, x in knobs(space).items()}


def fill(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that `space` stands for, given a value for each knob."""
    return {
        name: tuple(values.get(f"{name}[{index}]", part) for index, part in enumerate(entry))
        if isinstance(entry, tuple)
        else values.get(name, entry)
        for name, entry in space.items()
    }


def _leaves(space: Space) -> Iterator[tuple[str, Any]]:
    for name, entry in space.items():
        if isinstance(entry, tuple):
            yield from ((f"{name}[{index}]", part) for index, part in enumerate(entry))
        else:
            yield name, entry
