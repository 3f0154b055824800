"""Makes state that fits its parameter's device, order in memory and dtype."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from headway.engines.portable.narrow import convert
from headway.engines.shards import wrappers
from headway.engines.tensors import checks
from headway.engines.tensors.dtypes import compute_dtype, slot_dtypes
from headway.rules.matrices.recipe import WHITENING, Recipe
from headway.rules.trace.program import Program

CPU = torch.device("cpu")


def new_state(
    param: Tensor, program: Program, state_dtype: torch.dtype | None, capturable: bool
) -> dict[str, Tensor]:
    try:
        checks.check_param(shard := wrappers.local(param))
    except checks.MisfitError as misfit:
        misfit.param = param
        raise
    dtypes = zip(program.slots, slot_dtypes(program, param.dtype, state_dtype), strict=True)
    with _outside_inference():
        state = {name: torch.zeros_like(shard, dtype=dtype) for name, dtype in dtypes}
        if shard is not param:
            state = {name: wrappers.wrap(zeros, param) for name, zeros in state.items()}
    if program.stages and program.stages.recipe.whiten:
        state[WHITENING] = whitening_for(param, program.stages.recipe)
    return {"step": step_count(0, shard.device if capturable else CPU), **state}


def whitening_for(
    param: Tensor, recipe: Recipe, values: Any = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Zeros, or a copy of `values`, however they are sharded."""
    shape = recipe.whitening_shape(param.shape, param.is_complex())
    if not (
        values is None
        or (isinstance(values, Tensor) and values.shape == shape and values.is_floating_point())
    ):
        raise checks.MisfitError(
            f"has shape {tuple(param.shape)}, so its {WHITENING!r} must be floats of shape "
            f"{shape}; after pruning or growing it, set that to None to start it afresh",
            param,
        )
    with _outside_inference(), torch.no_grad():
        zeros: Tensor = wrappers.spread_zeros(shape, dtype or whitening_dtype(param), param)
        if values is not None:
            wrappers.local(zeros).copy_(wrappers.local_like(values, zeros))
    return zeros


def whitening_dtype(param: Tensor) -> torch.dtype:
    """Never 16 bits, in which a factor's small changes would be lost."""
    return compute_dtype(param.dtype).to_real()


def step_count(value: Any, device: torch.device = CPU) -> Tensor:
    """An int64: torch's float32 would stop counting at 2²⁴."""
    with _outside_inference():
        return torch.full((), checks.checked_count(value), dtype=torch.int64, device=device)


def copy_slot(slot: Tensor, param: Tensor) -> Tensor:
    with _outside_inference():
        return torch.empty_like(param, dtype=slot.dtype).copy_(slot.detach())


def in_dtypes(
    slots: Sequence[Tensor], program: Program, dtypes: tuple[torch.dtype, ...]
) -> Sequence[Tensor]:
    """One parameter's slots, rounded as a step would round them."""
    if (old := tuple(slot.dtype for slot in slots)) == dtypes:
        return slots
    with _outside_inference(), torch.no_grad():
        if torch.int8 in old or torch.bfloat16 in dtypes:
            narrow = (x if x in (torch.int8, torch.bfloat16) else torch.float32 for x in dtypes)
            slots = convert(program, slots, tuple(narrow))
        return [slot.to(dtype) for slot, dtype in zip(slots, dtypes, strict=True)]


def _outside_inference() -> Any:
    """State made in inference mode could not be updated outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
