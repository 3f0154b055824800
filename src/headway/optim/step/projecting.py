"""The projection that ends a step."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from headway.engines.dispatch.planning import plan
from headway.engines.dispatch.validation import validate
from headway.optim.projection import Ball, Box, Projection, ProjectionFunction
from headway.optim.step.groups import Group


def plan_projection(
    projection: Projection | None, groups: Sequence[Group], engine: str
) -> Callable[[], None] | None:
    """Check the trainable parameters, and return what projects them."""
    if projection is None:
        return None
    everything = dict.fromkeys(param for group in groups for param in group["params"])
    params = [param for param in everything if param.requires_grad or param.grad is not None]
    if not isinstance(projection, Box | Ball):
        return lambda: _apply_function(projection, params)
    step = validate([batch := projection.batch(params)], engine)
    if step.shared and batch.program.is_global:
        return lambda: _project_untied(projection, params, step.shared, engine)
    return plan(step).run


def _project_untied(
    projection: Box | Ball, params: list[Tensor], tied: Collection[int], engine: str
) -> None:
    """Through copies, since memory that two parameters share would be scaled twice."""
    untied = [param.clone() if index in tied else param for index, param in enumerate(params)]
    plan(validate([projection.batch(untied)], engine)).run()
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
