"""Refuses rows that cannot be stepped, and finds replacements for state that no longer fits."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engines.state.creation import CPU, copy_slot, in_dtypes, step_count
from headway.engines.tensors import checks
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.dtypes import slot_dtypes
from headway.engines.tensors.memory import dense_strides, extent
from headway.rules.trace.program import Program

_FORM = attrgetter("layout", "shape", "device")


class Repair(NamedTuple):
    """A tensor to use in one cell of one batch."""

    batch: int
    column: int
    row: int
    tensor: Tensor


def find_repairs(index: int, batch: Batch, rows: Sequence[int]) -> Iterator[Repair]:
    """For these rows of the batch at `index`. Raises `MisfitError` for one that is past repair."""
    table, program = list(zip(*batch.columns, strict=True)), batch.program
    for row in rows:
        param, *others = table[row]
        try:
            checks.check_param(param)
            if not program.steps:
                continue
            *operands, step = others
            dtypes = slot_dtypes(program, param.dtype, batch.state_dtype)
            if not _are_like(param, operands, (*dtypes, param.dtype)):
                for column, slot in enumerate(_refitted(program, param, operands, dtypes), 1):
                    if slot is not table[row][column]:
                        yield Repair(index, column, row, slot)
            if not _is_step_count(step, home := param.device if batch.capturable else CPU):
                yield Repair(index, -1, row, step_count(step, home))
        except checks.MisfitError as misfit:
            misfit.param = batch.owners[row]
            raise


def repaired(batches: Sequence[Batch], repairs: Sequence[Repair]) -> list[Batch]:
    copies = [batch._replace(columns=list(map(list, batch.columns))) for batch in batches]
    for index, column, row, tensor in repairs:
        copies[index].columns[column][row] = tensor
    return copies


def _refitted(
    program: Program, param: Tensor, operands: list[Tensor], dtypes: tuple[torch.dtype, ...]
) -> Sequence[Tensor]:
    *old, grad = operands
    checks.check_grad(grad, param)
    try:
        for name, slot in zip(program.slots, old, strict=True):
            checks.check_slot(name, slot, param, name in program.ratios)
        checks.check_codes([x for x, dtype in zip(old, dtypes, strict=True) if dtype == torch.int8])
    except checks.MisfitError as misfit:
        names = ", ".join(sorted(program.slots))
        raise checks.MisfitError(f"{misfit}; code that edits state must cover {names}") from None
    placed = [slot if _lies_like(slot, param) else copy_slot(slot, param) for slot in old]
    return in_dtypes(placed, program, dtypes)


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
