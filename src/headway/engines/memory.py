"""Where tensors lie in memory, and what to do when two lie in the same place."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headway.engines.work import Batch

type Spans = npt.NDArray[
    np.int64
]  # [0] holds each first byte's address, and [1] each last's plus one


def is_addressed(tensor: Tensor) -> bool:
    """Whether it has memory to speak of, unlike a subclass that wraps other tensors."""
    is_own = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_own and (tensor.is_cpu or tensor.is_cuda)


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def repeats_elements(tensor: Tensor) -> bool:
    """Whether some step along a dimension falls within what the shorter steps have covered."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of a copy with no gaps, whose dimensions lie in the same order."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def spans_of(alike: Sequence[Tensor]) -> Spans:
    """For tensors of one class on one device. Those with no address get empty spans."""
    if not is_addressed(alike[0]):
        return np.zeros((2, len(alike)), np.int64)
    spans = np.array([list(map(Tensor.data_ptr, alike)), list(map(extent, alike))], np.int64)
    spans[1] += spans[0]
    return spans


def any_overlap(parts: Sequence[Spans]) -> bool:
    """Whether any two spans meet. A lone part is sorted in place, since every step asks."""
    if not parts:
        return False
    spans = parts[0] if len(parts) == 1 else np.hstack(parts)
    spans.sort()
    return bool(np.count_nonzero(spans[0, 1:] < spans[1, :-1]))


def untangle(batches: Sequence[Batch]) -> set[int]:
    """Give state and gradients memory of their own; return the lines whose parameters have none."""
    cells = [
        (batch, column, position)
        for batch in batches
        for column, position in product(range(len(batch.columns)), range(len(batch)))
    ]
    starts, ends = np.hstack([spans_of([x.columns[column][at]]) for x, column, at in cells])
    names = np.array([batch.program.columns[column] for batch, column, _ in cells])
    is_param, is_grad = names == "param", names == "grad"
    meets_param, meets_any = (_meets(starts, ends, x) for x in (is_param, np.ones_like(is_param)))

    for cell in np.flatnonzero(np.where(is_grad, meets_param, meets_any) & ~is_param):
        batch, column, position = cells[cell]
        batch.mend(column, position, batch.columns[column][position].clone())
    shared = (cells[cell] for cell in np.flatnonzero(meets_param & is_param))
    return {batch.lines[position] for batch, _, position in shared}


def _meets(starts: Spans, ends: Spans, others: npt.NDArray[np.bool_]) -> npt.NDArray[np.bool_]:
    """For each span, whether it meets one of the `others`, itself aside."""
    begun = np.searchsorted(np.sort(starts[others]), ends, side="left")
    ended = np.searchsorted(np.sort(ends[others]), starts, side="right")
    return np.asarray(begun - ended > others)
