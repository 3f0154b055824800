"""Cuts rows into chunks of bounded size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from headway.engines.work import Batch, is_plain

# Elements in flight at once. On the CPU the temporaries then stay in cache; elsewhere this
# bounds their memory while each launch still has plenty to do.
CPU_CHUNK, ACCELERATOR_CHUNK = 1 << 18, 1 << 25


class Chunk(NamedTuple):
    """One piece from each of some consecutive rows that are at one step count."""

    t: int
    rows: slice
    first: int  # the number, within its row, of the first piece's first element
    columns: dict[str, Sequence[Tensor]]


def cut(batch: Batch, steps: list[int]) -> Iterator[Chunk]:
    """`steps` has each row's step number."""
    names = batch.program.columns[: len(batch.columns) - batch.program.steps]
    limit = CPU_CHUNK if batch.columns[0][0].is_cpu else ACCELERATOR_CHUNK
    rows = zip(*batch.columns[: len(names)], strict=True)
    pieces = [(i, piece) for i, row in enumerate(rows) for piece in split(row, limit)]
    first = size = done = 0
    for last, (position, piece) in enumerate(pieces, 1):
        size += piece[0].numel()
        following = pieces[last][0] if last < len(pieces) else None
        if (
            size >= limit // 2
            or following != position + 1
            or steps[position + 1] != steps[position]
        ):
            columns = zip(*(piece for _, piece in pieces[first:last]), strict=True)
            span = slice(pieces[first][0], position + 1)
            yield Chunk(steps[position], span, done, dict(zip(names, columns, strict=True)))
            done = (
                (done if last - first == 1 else 0) + piece[0].numel()
                if following == position
                else 0
            )
            first, size = last, 0


def split(row: Sequence[Tensor], limit: int) -> list[Sequence[Tensor]]:
    """Matching views of a row's tensors with at most `limit` elements, and none if it is empty."""
    param = row[0]
    if (numel := param.numel()) <= limit or not all(is_plain(type(x)) for x in row):
        return [row] if numel else []
    outermost = max(range(param.ndim), key=lambda dim: (param.shape[dim] > 1, param.stride(dim)))
    length = max(1, limit * param.size(outermost) // numel)
    slices = zip(*(x.split(length, outermost) for x in row), strict=True)
    return [piece for part in slices for piece in split(part, limit)]
