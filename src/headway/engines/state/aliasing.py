"""Finds tensors that lie in the same memory, which a step would otherwise write twice."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import numpy.typing as npt
from torch import Tensor

from headway.engines.state.repair import Repair
from headway.engines.tensors.batch import Batch, rows_of
from headway.engines.tensors.memory import extent, is_addressed

# [0] holds each first byte's address, and [1] each last's plus one.
type Spans = npt.NDArray[np.int64]


class Addresses:
    """Finds the spans of tensors, which are comparable for as long as those tensors live."""

    def __init__(self) -> None:
        self._storages: dict[int, int] = {}

    def spans_of(self, alike: Sequence[Tensor]) -> Spans:
        """For tensors of one class on one device. Those with no memory get empty spans."""
        if not is_addressed(first := alike[0]):
            return np.zeros((2, len(alike)), np.int64)
        address = Tensor.data_ptr if first.is_cpu or first.is_cuda else self._made_up
        spans = np.array([list(map(address, alike)), list(map(extent, alike))], np.int64)
        spans[1] += spans[0]
        return spans

    def _made_up(self, tensor: Tensor) -> int:
        """Other devices' pointers may be handles, as Apple's are. These are all negative."""
        number = self._storages.setdefault(id(tensor.untyped_storage()), len(self._storages))
        return (~number << 42) + int(tensor.storage_offset()) * tensor.itemsize


def any_overlap(parts: Sequence[Spans]) -> bool:
    """Whether any two spans meet. A lone part is sorted in place, since every step asks."""
    if not parts:
        return False
    spans = parts[0] if len(parts) == 1 else np.hstack(parts)
    spans.sort()
    return 1 in (spans[0, 1:] < spans[1, :-1]).tobytes()  # a third of the cost of `any`


def untangle(batches: Sequence[Batch]) -> tuple[list[Repair], set[int]]:
    """Copies for state and gradients that share memory, and the rows of parameters that do."""
    cells = [
        (index, column, row)
        for index, batch in enumerate(batches)
        for column, row in product(range(len(batch.columns)), range(len(batch.params)))
    ]
    tensors = [batches[index].columns[column][row] for index, column, row in cells]
    addresses = Addresses()
    starts, ends = np.hstack([addresses.spans_of([tensor]) for tensor in tensors])
    names = np.array([batches[index].program.columns[column] for index, column, _ in cells])
    is_param, is_grad = names == "param", names == "grad"
    meets_param, meets_any = (_meets(starts, ends, x) for x in (is_param, np.ones_like(is_param)))

    copied = np.flatnonzero(np.where(is_grad, meets_param, meets_any) & ~is_param).tolist()
    shared, rows = (cells[at] for at in np.flatnonzero(meets_param & is_param)), rows_of(batches)
    repairs = [Repair(*cells[at], tensors[at].clone()) for at in copied]
    return repairs, {rows[index][row] for index, _, row in shared}


def _meets(starts: Spans, ends: Spans, others: npt.NDArray[np.bool_]) -> npt.NDArray[np.bool_]:
    """For each span, whether it meets one of the `others`, itself aside."""
    begun = np.searchsorted(np.sort(starts[others]), ends, side="left")
    ended = np.searchsorted(np.sort(ends[others]), starts, side="right")
    return np.asarray(begun - ended > others)
