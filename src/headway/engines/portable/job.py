"""Loads a chunk at a time, runs the program on it, and stores the results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engines.portable.foreach import Columns, copy_all, evaluate, most_temporaries
from headway.engines.portable.narrow import joined_temporaries, run_joined, widen
from headway.engines.portable.scalars import scalars_of
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.chunks import chunk_size, pack, split
from headway.engines.tensors.devices import widest_dtype
from headway.engines.tensors.dtypes import compute_dtype, stored_program
from headway.engines.tensors.memory import is_plain
from headway.engines.tensors.norms import Squares, as_slices
from headway.rules.trace.symbols import Value

_SWEEP_EVERY = 16  # steps between sweeps for denormals, which slow a CPU down twentyfold
_ONE_THREADS_SUM, _ROW = 1 << 14, 1 << 10  # elements; torch starts sharing at 2¹⁵


class _Chunk(NamedTuple):
    """Some consecutive rows, or a piece of one that starts at its `first` element."""

    rows: slice
    first: int
    columns: Columns
    is_last: bool = True  # of its row's pieces


def portable_jobs(batch: Batch) -> list["PortableJob"]:
    """For rows whose parameters have one class, device and dtype."""
    if not batch.program.steps:
        return [PortableJob(batch, 0)]
    alike = defaultdict(list)
    for row, count in enumerate(batch.steps):
        alike[int(count.item()) + 1, tuple(batch.rates[row : row + 1])].append(row)
    return [
        PortableJob(batch.select(rows)._replace(numbers=[*lr, *batch.numbers[len(lr) :]]), t)
        for (t, lr), rows in alike.items()
    ]


class PortableJob:
    """Rows that are all about to take step `t`."""

    def __init__(self, batch: Batch, t: int) -> None:
        self._batch, self._t, self._like = batch, t, batch.params[0]
        self._program = stored_program(batch.program, self._like.dtype, batch.state_dtype)
        self._chunks = list(_cut(batch, chunk_size(self._like, self._temporaries())))

    def measure(self, squares: Squares) -> None:
        if self._program.norms:
            views = self._views(squares)
            copy_all(views, self._squares().T.split([len(view) for view in views]))

    def run(self, squares: Squares | None) -> None:
        batch, program, t, norms = self._batch, self._program, self._t, {}
        if program.norms:
            own = torch.cat(self._views(squares)).T if squares else self._squares()
            norms = dict(zip(program.norms, own.sqrt(), strict=True))
        scalars = scalars_of(program.outputs, self._like, t, batch.numbers, norms)
        is_rounded = program is not batch.program
        starts = batch.first_elements().tolist() if is_rounded and program.steps else []

        for chunk in self._chunks:
            written = [chunk.columns[name] for name in ("param", *program.slots)]
            known = _for_rows(scalars, chunk.rows)
            if is_rounded:
                firsts = [start + chunk.first for start in starts[chunk.rows]]
                run_joined(program.outputs, chunk.columns, written, known, firsts, t)
            else:
                self._run_in_place(chunk.columns, known)
            if t % _SWEEP_EVERY == 0 and self._like.is_cpu and not program.needs_denormals:
                _sweep_denormals([slot for column in written[1:] for slot in column])
            if program.steps and chunk.is_last:  # now, in case a later chunk runs out of memory
                torch._foreach_add_(batch.steps[chunk.rows], 1)

    def _temporaries(self) -> int:
        """How many copies of a chunk are held at once. Measuring may need one in float64."""
        program, grads = self._program, self._batch.operands[-1]
        measuring = most_temporaries(program.measured) + 2 if program.norms else 0
        if program is not self._batch.program:
            return max(joined_temporaries(program.outputs), measuring + len(program.columns))
        is_loaded = self._like.is_complex() or {x.dtype for x in grads} != {self._like.dtype}
        updating = most_temporaries(program.outputs, ("param", *program.slots))
        return max(updating, measuring) + is_loaded

    def _run_in_place(self, columns: Columns, scalars: dict[Value, Any]) -> None:
        names, loaded = ("param", *self._program.slots), self._load(columns)
        outputs = evaluate(self._program.outputs, loaded, scalars, writable=names)
        results = dict(zip(names, outputs, strict=True))
        for name, result in results.items():  # set aside what lies in another column's memory
            if any(result is column for other, column in loaded.items() if other != name):
                results[name] = [x.clone() for x in result]
        for name, result in results.items():
            if self._like.is_complex():
                result = [torch.view_as_complex(x) for x in result]
            if result is not columns[name]:
                copy_all(columns[name], result)

    def _load(self, columns: Columns) -> Columns:
        """As real tensors of the dtype to compute in: the same ones, or views, where possible."""
        dtype = compute_dtype(self._like.dtype)

        def load(column: Sequence[Tensor]) -> Sequence[Tensor]:
            if dtype.is_complex:
                return [torch.view_as_real(x.to(dtype).resolve_conj()) for x in column]
            is_ready = {x.dtype for x in column} == {dtype} and not any(map(Tensor.is_neg, column))
            return column if is_ready else [widen(x, dtype) for x in column]

        return {name: load(column) for name, column in columns.items()}

    def _squares(self) -> Tensor:
        """Each measured value's sum of squares over each row, kept on the device."""
        measured, device = self._program.measured, self._like.device
        wide = widest_dtype(device)
        squares = torch.zeros(len(measured), len(self._batch.params), dtype=wide, device=device)
        scalars = scalars_of(measured, self._like, self._t, self._batch.numbers)
        for chunk in self._chunks:
            values = evaluate(measured, self._load(chunk.columns), scalars)
            parts = [_by_rows(x) for column in values for x in column]
            norms = torch._foreach_norm(parts, 2, dtype=wide)
            squares[:, chunk.rows] += torch.stack(norms).square().view(len(measured), -1)
        return squares

    def _views(self, squares: Squares) -> list[Tensor]:
        """The part of the table for these rows, in their order here."""
        table = squares.on(self._like.device)[:, : len(self._program.norms)]
        return [table[span] for span in as_slices([[row] for row in self._batch.rows])]


def _cut(batch: Batch, limit: int) -> Iterator[_Chunk]:
    names = batch.program.columns
    for rows in pack(
        list(map(Tensor.numel, batch.params)), limit // 2 if batch.params[0].is_cpu else limit
    ):
        columns = [column[rows] for column in batch.operands]
        if len(columns[0]) > 1:
            yield _Chunk(rows, 0, dict(zip(names, columns, strict=False)))
            continue
        first = 0
        for piece in split([column[0] for column in columns], limit):
            views, end = zip(names, piece, strict=False), first + piece[0].numel()
            yield _Chunk(
                rows, first, {name: [x] for name, x in views}, end == columns[0][0].numel()
            )
            first = end


def _for_rows(scalars: dict[Value, Any], rows: slice) -> dict[Value, Any]:
    """Turn each scalar that differs by row into a tuple with an entry for each of these."""
    return {key: x[rows].unbind() if getattr(x, "ndim", 0) else x for key, x in scalars.items()}


def _by_rows(x: Tensor) -> Tensor:
    """Something with the same norm, and too small for torch to share its sum among threads.

    Threads then take whole rows, so no sum depends on how many there are.
    """
    while x.is_cpu and x.numel() > _ONE_THREADS_SUM:
        rows, rest = x.reshape(-1).tensor_split([x.numel() // _ROW * _ROW])
        norms = torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1, dtype=torch.float64)
        x = torch.cat([norms, rest])
    return x


def _sweep_denormals(slots: list[Tensor]) -> None:
    for slot in slots:
        if slot.dtype != torch.int8 and is_plain(type(slot)) and not slot.is_conj():
            real = torch.view_as_real(slot) if slot.is_complex() else slot
            real.copy_(real.hardshrink(torch.finfo(real.dtype).tiny))
