"""Bounds the memory of temporaries, by packing small tensors together and splitting large ones."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from headway.engines.tensors.dtypes import compute_dtype
from headway.engines.tensors.memory import is_plain

_TEMPORARY_BYTES = 240_000_000


def chunk_size(like: Tensor, copies: int) -> int:
    """Elements in flight at once, for work that holds so many `copies` of them.

    That is what stays in a CPU's cache, or as much as a GPU may use, to keep its launches few.
    """
    return (
        1 << 18 if like.is_cpu else _TEMPORARY_BYTES // copies // compute_dtype(like.dtype).itemsize
    )


def pack(sizes: Sequence[float], limit: float) -> Iterator[slice]:
    """Runs of consecutive items that add up to at most `limit`, or else of one item."""
    first, total = 0, 0.0
    for index, size in enumerate(sizes):
        if index > first and total + size > limit:
            yield slice(first, index)
            first, total = index, 0.0
        total += size
    yield slice(first, len(sizes))


def split(row: Sequence[Tensor], limit: int) -> list[Sequence[Tensor]]:
    """Matching views of tensors of one shape, with at most `limit` elements each."""
    param = row[0]
    if (numel := param.numel()) <= limit or not all(is_plain(type(x)) for x in row):
        return [row]
    outermost = max(range(param.ndim), key=lambda dim: (param.shape[dim] > 1, param.stride(dim)))
    length = max(1, limit * param.size(outermost) // numel)
    slices = zip(*(x.split(length, outermost) for x in row), strict=True)
    return [piece for part in slices for piece in split(part, limit)]
