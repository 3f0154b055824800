"""Remembers a large slot's sum of squares from the step that wrote it, which saves reading it.

A remembered sum is only as good as the knowledge that nobody has written to the slot since, and
the version counter misses writes through `.data`, NumPy or a collective. So the slot's storage is
marked copy-on-write, with no copy alive. Torch clears that mark whenever it hands out a pointer
that could be written through, and it costs nothing to clear. Storage that is already visible
from outside is never marked. The mark is private to torch, so it is used only if a probe passes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from headway.engines.tensors.batch import Batch
from headway.rules.trace.program import Program

SMALLEST = 1 << 19  # elements; a smaller slot is read from the cache for less than this costs

_NOTE = "_headway_squares"


@cache
def cacheable(program: Program) -> dict[int, int]:
    """The norms of bare slots, which one step can sum for the next: {norm: its column}."""
    return {
        index: program.columns.index(value.name)
        for index, value in enumerate(program.measured)
        if value.op == "tensor" and value.name in program.slots and value.name not in program.ratios
    }


class CachedSums:
    """One row's. It must be made before the slots' addresses are taken, which clears the mark."""

    def __init__(self, row: int, slots: list[Tensor], context: object) -> None:
        self.row, self._slots, self._context = row, slots, context
        first, *others = map(self._recall, range(len(slots)))
        # What the last step remembered, or None if it no longer holds.
        self.sums: Any = first if all(x is first for x in others) else None

    def remember(self, sums: Any) -> None:
        for index, slot in enumerate(self._slots):
            storage = slot.untyped_storage()
            owners = slot._use_count(), torch._C._storage_Use_Count(storage._cdata)
            if owners == (1, 2) and storage.resizable() and not storage.is_shared():
                setattr(storage, _NOTE, (self._identity(index), sums))
                slot._lazy_clone()

    def _recall(self, index: int) -> Any:
        slot = self._slots[index]
        is_dense = type(slot) is Tensor and slot.layout == torch.strided
        if not is_dense or not torch._C._is_cow_tensor(slot):
            return None
        identity, sums = getattr(slot.untyped_storage(), _NOTE, (None, None))
        return sums if identity == self._identity(index) else None

    def _identity(self, index: int) -> tuple[object, ...]:
        slot = self._slots[index]
        return self._context, index, slot.dtype, slot.storage_offset(), slot.numel(), slot._version


def recall(batches: Sequence[Batch]) -> list[CachedSums]:
    """For each row that is worth it."""
    first, found = 0, []
    for batch in batches:
        columns = batch.program.norms and cacheable(batch.program)
        if columns and max(sizes := list(map(Tensor.numel, batch.params))) >= SMALLEST:
            widest = max(len(x.program.norms) for x in batches)  # the length of the sums
            for row in (i for i, size in enumerate(sizes) if size >= SMALLEST and is_reliable()):
                slots = [batch.columns[column][row] for column in columns.values()]
                found.append(CachedSums(first + row, slots, (batch.program, widest)))
        first += len(batch.params)
    return found


@cache
@torch.inference_mode(False)
def is_reliable() -> bool:
    """Whether this torch has the mark, and clears it on a write that the version counter misses."""
    slots = [torch.zeros(1, device="cpu")]
    try:
        CachedSums(0, slots, None).remember(True)
        is_kept = CachedSums(0, slots, None).sums
        slots[0].data.fill_(1)
        return bool(is_kept and not CachedSums(0, slots, None).sums)
    except (AttributeError, RuntimeError, TypeError):
        return False
