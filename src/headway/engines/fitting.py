"""Makes state that fits its parameter's device, order in memory and dtype."""

from collections.abc import Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from headway.engines import checks
from headway.engines.memory import dense_strides, extent
from headway.engines.portable.narrow import convert
from headway.engines.shards import wrappers
from headway.engines.storage import slot_dtypes
from headway.engines.work import Batch
from headway.rules.program import Program

_CPU = torch.device("cpu")
_FORM = attrgetter("layout", "shape", "device")


def new_state(
    param: Tensor, program: Program, state_dtype: torch.dtype | None, capturable: bool
) -> dict[str, Tensor]:
    checks.check_param(shard := wrappers.local(param))
    dtypes = zip(program.slots, slot_dtypes(program, param.dtype, state_dtype), strict=True)
    with _outside_inference():
        state = {name: torch.zeros_like(shard, dtype=dtype) for name, dtype in dtypes}
        if shard is not param:
            state = {name: wrappers.wrap(zeros, param) for name, zeros in state.items()}
    return {"step": step_count(0, shard.device if capturable else _CPU), **state}


def step_count(value: Any, device: torch.device = _CPU) -> Tensor:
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


def inspect(batch: Batch, positions: Sequence[int]) -> None:
    """Refuse rows that cannot be stepped, and mend those whose state no longer fits."""
    rows, program = list(zip(*batch.columns, strict=True)), batch.program
    for position in positions:
        param, *others = rows[position]
        try:
            checks.check_param(param)
            if not program.steps:
                continue
            *operands, step = others
            dtypes = slot_dtypes(program, param.dtype, batch.state_dtype)
            if not _are_like(param, operands, (*dtypes, param.dtype)):
                _refit(batch, position, dtypes)
            if not _is_step_count(step, home := param.device if batch.capturable else _CPU):
                batch.mend(-1, position, step_count(step, home))
        except checks.MisfitError as misfit:
            misfit.param = batch.owners[position]
            raise


def _refit(batch: Batch, position: int, dtypes: tuple[torch.dtype, ...]) -> None:
    param, *old, grad = (column[position] for column in batch.operands)
    checks.check_grad(grad, param)
    try:
        for name, slot in zip(batch.program.slots, old, strict=True):
            checks.check_slot(name, slot, param, name in batch.program.ratios)
        checks.check_codes([x for x, dtype in zip(old, dtypes, strict=True) if dtype == torch.int8])
    except checks.MisfitError as misfit:
        names = ", ".join(sorted(batch.program.slots))
        raise checks.MisfitError(f"{misfit}; code that edits state must cover {names}") from None
    placed = [slot if _lies_like(slot, param) else copy_slot(slot, param) for slot in old]
    for index, slot in enumerate(in_dtypes(placed, batch.program, dtypes)):
        if slot is not old[index]:
            batch.mend(1 + index, position, slot)


def _are_like(param: Tensor, others: Sequence[Any], dtypes: Sequence[torch.dtype]) -> bool:
    """The usual case, in few calls: all lie just as the parameter does, in memory that they own."""
    form, strides, reach = _FORM(param), param.stride(), extent(param) // param.itemsize
    for x, dtype in zip(others, dtypes, strict=True):
        if (
            type(x) is not Tensor
            or x.dtype is not dtype
            or _FORM(x) != form
            or x.stride() != strides
            or x.is_inference()
            or x.untyped_storage().nbytes() < (x.storage_offset() + reach) * dtype.itemsize
        ):
            return False
    return True


def _lies_like(slot: Tensor, param: Tensor) -> bool:
    if slot.device != param.device or slot.is_inference():
        return False
    return (slot.is_contiguous() and param.is_contiguous()) or slot.stride() == dense_strides(param)


def _is_step_count(value: Any, device: torch.device) -> bool:
    return (
        type(value) is Tensor
        and value.dtype is torch.int64
        and _FORM(value) == (torch.strided, (), device)
        and not value.is_inference()
        and value.untyped_storage().nbytes() > value.storage_offset() * value.itemsize
        and (not value.is_cpu or value.item() >= 0)
    )


def _outside_inference() -> Any:
    """State made in inference mode could not be updated outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
