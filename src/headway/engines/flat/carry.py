"""Remembers a large slot's sum of squares from the step that wrote it, which saves reading it.

A remembered sum is only as good as the knowledge that nobody has written to the slot since, and
the version counter misses writes through `.data`, NumPy or a collective. So the slot's storage is
marked copy-on-write, with no copy alive. Torch clears that mark whenever it hands out a pointer
that could be written through, and it costs nothing to clear. Storage that is already visible
from outside is never marked.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.engines.work import Batch

SMALLEST = 1 << 19  # elements; a smaller slot is read from the cache for less than this costs

_NOTE = "_headway_squares"


class Carrier:
    """A row whose slots carry their sums. It must be made before their addresses are taken."""

    def __init__(self, line: int, slots: list[Tensor], context: Hashable) -> None:
        self.line, self._slots, self._context = line, slots, context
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


def carriers(batches: Sequence[Batch], context: Callable[[Tensor], Hashable]) -> Iterator[Carrier]:
    """`context` gives what must be the same on the next step for a parameter's sums to serve it."""
    first = 0
    for batch in batches:
        # A graph's replay would change the slots without anyone seeing it.
        carried = not batch.capturable and batch.program.carried
        if carried and max(sizes := list(map(Tensor.numel, batch.params))) >= SMALLEST:
            for position in (i for i, size in enumerate(sizes) if size >= SMALLEST):
                slots = [batch.columns[column][position] for column in carried.values()]
                where = batch.program, context(batch.params[position])
                yield Carrier(first + position, slots, where)
        first += len(batch)
