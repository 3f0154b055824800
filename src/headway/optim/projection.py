"""Feasible sets that parameters are projected onto after each step."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from headway.engines import planning
from headway.engines.work import Batch
from headway.optim.naming import Group
from headway.rules.projections import BALL, BOX
from headway.rules.settings import POSITIVE, SCOPE, Number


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


def plan_projection(
    projection: Projection | None, groups: Sequence[Group], engine: str
) -> Callable[[], None]:
    """Check the trainable parameters, and return what projects them."""
    if projection is None:
        return lambda: None
    everything = dict.fromkeys(param for group in groups for param in group["params"])
    params = [param for param in everything if param.requires_grad or param.grad is not None]
    if not isinstance(projection, Box | Ball):
        return lambda: _apply_function(projection, params)
    plan = planning.plan([batch := projection.batch(params)], engine)
    if plan.shared and batch.program.is_global:
        return lambda: _project_untied(projection, params, plan.shared, engine)
    return plan.run


def _project_untied(
    projection: Box | Ball, params: list[Tensor], tied: Collection[int], engine: str
) -> None:
    """Through copies, since memory that two parameters share would be scaled twice."""
    untied = [param.clone() if index in tied else param for index, param in enumerate(params)]
    planning.plan([projection.batch(untied)], engine).run()
    for index in tied:
        params[index].copy_(untied[index])


def _apply_function(function: ProjectionFunction, params: list[Tensor]) -> None:
    """Run a user's projection, which changes `params` in place or returns their new values."""
    results = function(list(params))
    if results is None:
        return
    values = [] if isinstance(results, Tensor) else list(results)
    if [getattr(value, "shape", None) for value in values] != [param.shape for param in params]:
        raise TypeError(
            "a projection must change the parameters in place and return None, "
            "or return a list with a tensor of the same shape for each"
        )
    torch._foreach_copy_(params, values)
