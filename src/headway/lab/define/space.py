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

    Args:
        default: Where a search starts, and where a small grid stays. By default, the middle.
        limits: How far a search may go beyond `low` and `high` when its best value lies at one of
            them. By default, not at all.
    """

    low: float
    high: float
    scale: Literal["linear", "log", "momentum"] = "log"
    default: float | None = None
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        look_up("scale", self.scale, SCALES)
        for name in "low", "high", "default", "limits":  # NumPy's numbers could not be stored
            if (value := getattr(self, name)) is not None:
                plain = tuple(map(float, value)) if name == "limits" else float(value)
                object.__setattr__(self, name, plain)
        floor = 0 if self.scale == "log" else -math.inf
        ceiling = 1 if self.scale == "momentum" else math.inf
        if not floor < self.low < self.high < ceiling:
            raise LabError(
                f"a {self.scale} range needs {floor} < low < high < {ceiling}, got {self}"
            )
        if not floor < self.bounds[0] <= self.low < self.high <= self.bounds[1] < ceiling:
            raise LabError(f"limits must enclose their range and suit its scale, got {self}")

    @property
    def bounds(self) -> tuple[float, float]:
        return self.limits or (self.low, self.high)

    @property
    def start(self) -> float:
        return self.at(0.5) if self.default is None else self.default

    @property
    def width(self) -> float:
        """In the units of its scale."""
        forward = SCALES[self.scale][0]
        return forward(self.high) - forward(self.low)

    def share_of(self, value: float) -> float:
        """How far along a value lies, once it is brought within the bounds."""
        forward, (floor, ceiling) = SCALES[self.scale][0], self.bounds
        return (forward(min(max(value, floor), ceiling)) - forward(self.low)) / self.width

    def at(self, share: float) -> float:
        """The value `share` of the way along, rounded before use so that it pastes exactly."""
        (forward, back), (floor, ceiling) = SCALES[self.scale], self.bounds
        exact = min(max(back(forward(self.low) + share * self.width), floor), ceiling)
        rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
        for value in rounded:
            is_inside = floor <= value <= ceiling
            if is_inside and abs(forward(value) - forward(exact)) <= min(self.width, 10) / 500:
                return value
        return exact


type Knob = Range | list[Any]
type Point = dict[str, float]  # for each knob: a range's value, or the index of a list's
type Space = Mapping[str, Any]


def knobs(space: Space) -> dict[str, Knob]:
    """The parts of a space that vary, such as "lr" and "betas[0]", in their order."""
    return {name: value for name, value in _leaves(space) if isinstance(value, Range | list)}


def middle(space: Space) -> Point:
    """Where each range starts, and each list's first choice."""
    return {name: x.start if isinstance(x, Range) else 0 for name, x in knobs(space).items()}


def values_at(tuned: Mapping[str, Knob], point: Point) -> dict[str, Any]:
    return {
        name: knob[int(point[name])] if isinstance(knob, list) else point[name]
        for name, knob in tuned.items()
    }


def fill(space: Space, point: Point) -> dict[str, Any]:
    """The keyword arguments that `space` stands for at a point."""
    values = values_at(knobs(space), point)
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
