"""Feasible sets that parameters are projected onto after each step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from headway.engines.tensors.batch import Batch
from headway.rules.projections import BALL, BOX
from headway.rules.trace.settings import POSITIVE, SCOPE, Number


@dataclass(frozen=True)
class Box:
    """Keeps every element in [low, high]; real and imaginary parts count as two elements.

    Examples:
        >>> weights = torch.nn.Parameter(torch.zeros(3))
        >>> optimizer = headway.Acutum([weights], projection=headway.Box(-1, 1))
    """

    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        low, high = self.batch([]).numbers
        if low > high:
            raise ValueError(f"low must be at most high, got low={low} and high={high}")

    def batch(self, params: list[Tensor]) -> Batch:
        numbers: list[float] = []
        _LOW.read("low", self.low, numbers)
        _HIGH.read("high", self.high, numbers)
        return Batch(BOX, numbers, [params]).to_shards()


@dataclass(frozen=True)
class Ball:
    """Keeps the Euclidean norm at most `radius`: each "tensor"'s, or the "global" one of them all.

    Examples:
        >>> weights = torch.nn.Parameter(torch.zeros(3))
        >>> optimizer = headway.Acutum([weights], projection=headway.Ball(10, norm="global"))
    """

    radius: float
    norm: Literal["tensor", "global"] = "tensor"

    def __post_init__(self) -> None:
        self.batch([])

    def batch(self, params: list[Tensor]) -> Batch:
        numbers: list[float] = []
        POSITIVE.read("radius", self.radius, numbers)
        SCOPE.read("norm", self.norm, numbers)
        return Batch(BALL[self.norm], numbers, [params]).to_shards()


torch.serialization.add_safe_globals([Box, Ball])  # ZeroRedundancyOptimizer saves its arguments

_LOW, _HIGH = Number("[-inf, inf)"), Number("(-inf, inf]")

type ProjectionFunction = Callable[[list[Tensor]], Sequence[Tensor] | None]
type Projection = Box | Ball | ProjectionFunction
