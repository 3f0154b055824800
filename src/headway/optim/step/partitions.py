"""Refuses what would go silently wrong where each rank's optimizer sees only a part of the model.

The checks look at settings alone and run on construction, so every rank refuses and none waits.
"""

import sys
import traceback
from collections.abc import Sequence

import torch

from headway.optim.projection import Ball, Box
from headway.optim.step.config import Config
from headway.optim.step.groups import Group

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def is_built_by_zero() -> bool:
    """Whether ZeroRedundancyOptimizer is calling. It leaves no mark on what it builds."""
    frames = traceback.walk_stack(None) if _ZERO in sys.modules else ()
    return any(frame.f_globals.get("__name__") == _ZERO for frame, _ in frames)


def is_flattened_by_fsdp1(group: Group) -> bool:
    return any(getattr(param, "_fsdp_flattened", False) for param in group["params"])


def check(config: Config, groups: Sequence[Group]) -> None:
    for group in groups:
        if is_flattened_by_fsdp1(group):
            _check("FSDP1", "flat slices", config, group, whole_tensors=False)
        elif config.is_partitioned:
            _check("ZeroRedundancyOptimizer", "some tensors", config, group, whole_tensors=True)


def _check(wrapper: str, share: str, config: Config, group: Group, whole_tensors: bool) -> None:
    program, projection = config.rule.read(group)[0], config.projection
    is_local = isinstance(projection, Box | None) or (
        whole_tensors and isinstance(projection, Ball) and projection.norm == "tensor"
    )
    if group.get("max_grad_norm") is not None:
        fault, remedy = "max_grad_norm would miss the rest", "clip before the step"
    elif program.is_global and whole_tensors:
        fault, remedy = "a global norm would miss the rest", 'use norm="tensor"'
    elif program.stages and not whole_tensors:
        fault, remedy = "a slice cannot be orthogonalized", "use AdamWT"
    elif program.norms and not whole_tensors:
        fault, remedy = f"{config.rule.name}'s norms would miss the rest", "use AdamWT"
    elif not is_local:
        fault, remedy = "the projection would miss the rest", "project after the step"
    elif config.state_dtype == torch.int8 and not whole_tensors:
        fault, remedy = "it cannot save 8-bit state", "use state_dtype=torch.bfloat16"
    else:
        return
    raise RuntimeError(
        f"{wrapper} gives each rank only {share}, and {fault}; {remedy}, "
        "or shard with torch.distributed.fsdp.fully_shard"
    )
