"""The portable engine: any device and any tensor subclass, through torch's own operations."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engines.foreach import evaluate
from headway.engines.work import Batch, compute_dtype, is_plain
from headway.rules.program import schedule
from headway.rules.symbols import Value

# Elements in flight at once. On the CPU the temporaries then stay in cache; elsewhere this
# bounds their memory while each launch still has plenty to do.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 25
_FLUSH_EVERY = 16  # steps between sweeps for denormals, which slow a CPU down twentyfold

_FLOAT_OPS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": math.sqrt,
    "reciprocal": lambda x: 1 / x,
    "maximum": max,
    "minimum": min,
}


class _Chunk(NamedTuple):
    """One piece from each of some consecutive rows that are at one step count."""

    t: int
    rows: slice
    columns: dict[str, Sequence[Tensor]]


class PortableJob:
    """Rows of one batch whose parameters have one class, device and dtype."""

    def __init__(self, batch: Batch) -> None:
        self._program = batch.program
        steps = (
            [x.item() + 1 for x in batch.columns[-1]] if batch.program.steps else [0] * len(batch)
        )
        self._batch = batch.select(sorted(range(len(batch)), key=steps.__getitem__))
        self._first = batch.columns[0][0]
        self._dtype = compute_dtype(self._first.dtype)
        self._wide = torch.float32 if self._first.is_mps else torch.float64
        self._chunks = list(self._cut(sorted(map(int, steps))))

    def global_squares(self) -> Tensor:
        squares = self._squares() if self._program.is_global else self._no_squares()
        return squares.sum(dim=1)

    def run(self, global_squares: Tensor | None) -> None:
        program = self._program
        norms = None
        if program.is_global and global_squares is not None:
            norms = global_squares.to(self._first.device, self._wide).sqrt()
        elif program.norms:
            norms = self._squares().sqrt()

        written = program.columns[: len(program.outputs)]
        scalars = {t: self._scalars(program.outputs, t, norms) for t in {c.t for c in self._chunks}}
        for chunk in self._chunks:
            loaded = self._load(chunk)
            results = evaluate(
                program.outputs, loaded, _for_pieces(scalars[chunk.t], chunk), written
            )
            self._store(chunk, loaded, dict(zip(written, results, strict=True)))
        if program.steps:
            torch._foreach_add_(self._batch.columns[-1], 1)

    def _cut(self, steps: list[int]) -> Iterator[_Chunk]:
        names = self._program.columns[: len(self._program.columns) - self._program.steps]
        limit = _CPU_CHUNK if self._first.is_cpu else _ACCELERATOR_CHUNK
        rows = zip(*self._batch.columns[: len(names)], strict=True)
        pieces = [(i, piece) for i, row in enumerate(rows) for piece in _split(row, limit)]
        first = size = 0
        for last, (position, piece) in enumerate(pieces, 1):
            size += piece[0].numel()
            continues = last < len(pieces) and pieces[last][0] == position + 1
            if size >= limit // 2 or not continues or steps[position + 1] != steps[position]:
                columns = zip(*(piece for _, piece in pieces[first:last]), strict=True)
                span = slice(pieces[first][0], position + 1)
                yield _Chunk(steps[position], span, dict(zip(names, columns, strict=True)))
                first, size = last, 0

    def _load(self, chunk: _Chunk) -> dict[str, Sequence[Tensor]]:
        """The chunk as real tensors of the dtype to compute in: views of it where possible."""
        dtype = self._dtype
        if dtype.is_complex:
            return {
                name: [torch.view_as_real(x.to(dtype).resolve_conj()) for x in column]
                for name, column in chunk.columns.items()
            }
        return {
            name: column
            if all(x.dtype == dtype and not x.is_neg() for x in column)
            else [x.to(dtype).resolve_neg() for x in column]
            for name, column in chunk.columns.items()
        }

    def _store(
        self,
        chunk: _Chunk,
        loaded: dict[str, Sequence[Tensor]],
        results: dict[str, Sequence[Tensor]],
    ) -> None:
        for name, result in results.items():  # set aside what lies in another column's memory
            if any(result is column for other, column in loaded.items() if other != name):
                results[name] = [x.clone() for x in result]
        for name, result in results.items():
            if result is chunk.columns[name] and chunk.t % _FLUSH_EVERY:
                continue
            if name != "param" and self._first.is_cpu and chunk.t % _FLUSH_EVERY == 0:
                result = [x.hardshrink(torch.finfo(x.dtype).tiny) for x in result]
            if self._dtype.is_complex:
                result = [torch.view_as_complex(x) for x in result]
            moved = [(a, b) for a, b in zip(chunk.columns[name], result, strict=True) if a is not b]
            if any(target.is_conj() or target.is_neg() for target, _ in moved):
                for target, source in moved:  # foreach operations cannot write to these
                    target.copy_(source)
            elif moved:
                targets, sources = zip(*moved, strict=True)
                torch._foreach_copy_(targets, sources)

    def _squares(self) -> Tensor:
        """Each measured value's sum of squares over each row, kept on the device."""
        measured, squares = self._program.measured, self._no_squares()
        for chunk in self._chunks:
            scalars = _for_pieces(self._scalars(measured, chunk.t, None), chunk)
            values = [
                x for column in evaluate(measured, self._load(chunk), scalars) for x in column
            ]
            norms = torch.stack(torch._foreach_norm(values, 2, dtype=self._wide))
            if hasattr(norms, "full_tensor"):  # a DTensor, whose norm spans all its shards
                norms = norms.full_tensor()
            squares[:, chunk.rows] += norms.square().view(len(measured), -1)
        return squares

    def _no_squares(self) -> Tensor:
        shape = len(self._program.norms), len(self._batch)
        return torch.zeros(shape, dtype=self._wide, device=self._first.device)

    def _scalars(self, roots: tuple[Value, ...], t: int, norms: Tensor | None) -> dict[Value, Any]:
        """Floats, or tensors where they depend on something that lives on the device."""
        known: dict[Value, Any] = {}
        for value in _scalar_schedule(roots):
            if value.op == "constant":
                known[value] = value.constant
            elif value.op == "step":
                known[value] = float(t)
            elif value.op == "number":
                number = self._batch.numbers[value.index]
                is_float = isinstance(number, float)
                known[value] = number if is_float else self._on_device(number).reshape(())
            elif value.op == "norm":
                assert norms is not None
                known[value] = norms[self._program.norms.index(value)]
            elif all(isinstance(known[arg], float) for arg in value.args):
                known[value] = _FLOAT_OPS[value.op](*(known[arg] for arg in value.args))
            else:
                args = (self._on_device(known[arg]) for arg in value.args)
                known[value] = getattr(torch, value.op)(*args)
        real = self._dtype.to_real()
        return {value: x if isinstance(x, float) else x.to(real) for value, x in known.items()}

    def _on_device(self, x: Tensor | float) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(self._first.device, self._wide)
        return torch.full((), x, dtype=self._wide, device=self._first.device)


@cache
def _scalar_schedule(roots: tuple[Value, ...]) -> list[Value]:
    return [value for value in schedule(roots) if not value.elementwise]


def _for_pieces(scalars: dict[Value, Any], chunk: _Chunk) -> dict[Value, Any]:
    """Turn each scalar that differs by row into a list with an entry for each piece."""
    return {
        value: x[chunk.rows].unbind() if getattr(x, "ndim", 0) else x
        for value, x in scalars.items()
    }


def _split(row: Sequence[Tensor], limit: int) -> list[Sequence[Tensor]]:
    """Matching views of a row's tensors with at most `limit` elements, and none if it is empty."""
    param = row[0]
    if (numel := param.numel()) <= limit or not all(is_plain(type(x)) for x in row):
        return [row] if numel else []
    outermost = max(range(param.ndim), key=lambda dim: (param.shape[dim] > 1, param.stride(dim)))
    length = max(1, limit * param.size(outermost) // numel)
    slices = zip(*(x.split(length, outermost) for x in row), strict=True)
    return [piece for part in slices for piece in _split(part, limit)]
