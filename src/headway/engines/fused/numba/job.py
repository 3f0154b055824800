"""Hands a surveyed table, with each row's kernels, to the compiled launcher."""

from collections.abc import Collection, Sequence
from ctypes import c_int64, py_object
from functools import cache

import numpy as np
import numpy.typing as npt
import torch

from headway.engines.fused.cells import KIND, Integers
from headway.engines.fused.job import FusedJob
from headway.engines.fused.native import loading
from headway.engines.fused.numba import cached_norms
from headway.engines.fused.numba.tasks import (
    BLOCK,
    FLUSHES,
    IS_X86,
    MEASURES,
    TASK_FIELDS,
    UPDATES,
    Pass,
)
from headway.engines.fused.table import Table
from headway.engines.fused.variants import KINDS, Variants
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.norms import Squares
from headway.rules.trace.program import Program

type Doubles = npt.NDArray[np.float64]

_CPU = torch.device("cpu")
_launch = loading.function(
    "numba.launch", "launch", *[py_object] * 5, *[c_int64] * 3, holds_lock=False
)
_WORKER = loading.address_of("numba.launch", "worker")


class NumbaTable(Table):
    name, block, device_type, is_one_call = "numba", BLOCK, "cpu", True
    # An x86 without F16C would need a conversion routine that Numba does not link.
    has_float16 = not IS_X86 or "+f16c" in loading.processor_features()

    def __init__(self, batches: Sequence[Batch], shared: Collection[int] = ()) -> None:
        cached = cached_norms.recall(batches)
        super().__init__(batches, shared)
        self.cached = [x for x in cached if self.cells[x.row, KIND] >= 0] if cached else cached

    def job(self, batches: Sequence[Batch]) -> "NumbaJob":
        return NumbaJob(self, batches)


class NumbaJob(FusedJob[NumbaTable]):
    def measure(self, squares: Squares) -> None:
        if self._table.taken:
            self._launch(own := self._cached_squares(), MEASURES)
            squares.on(_CPU).numpy()[self._rows, : self._table.norms] += own

    def _update(self, squares: Squares | None) -> None:
        own = self._cached_squares()
        if squares:
            own[:] = squares.on(_CPU).numpy()[self._rows, : self._table.norms]
        self._launch(own, UPDATES if squares else MEASURES | UPDATES)
        for cached in self._table.cached:
            cached.remember(own[cached.row].tolist())

    def _cached_squares(self) -> Doubles:
        squares = np.zeros((len(self._table.cells), self._table.norms))
        for cached in self._table.cached:
            squares[cached.row] = cached.sums or 0
        return squares

    def _launch(self, squares: Doubles, flags: int) -> None:
        table, (numbers, starts) = self._table, self._numbers()
        fields: list[int] = []
        flags, first = flags | FLUSHES, 0
        for batch, variants, start in zip(self._batches, table.variants, starts, strict=True):
            kinds = 0 if batch.program.stages else table.kinds
            stride = len(batch.numbers) if batch.rates else 0
            fields += start - first * stride, stride, _kernels(variants, kinds)[1]
            first += len(batch.columns[0])
            if batch.program.needs_denormals:
                flags &= ~FLUSHES
        scratch = np.empty((table.taken + table.size // BLOCK + 2, TASK_FIELDS + table.norms))
        arrays = table.cells, np.array(fields, np.int64), np.array(list(map(float, numbers)))
        _launch(*arrays, squares, scratch, flags, torch.get_num_threads(), _WORKER)


@cache
def _kernels(variants: Variants, kinds: int) -> tuple[Integers, int]:
    """Each pass's kernel for each kind that has a bit set, and the address of that table."""
    table = np.zeros((len(KINDS), len(Pass)), np.int64)
    for kind in range(len(KINDS)):
        if kinds >> kind & 1:
            program, formats = variants[kind]
            needed = program.norms, cached_norms.cacheable(program), True
            for each in filter(needed.__getitem__, Pass):
                table[kind, each] = compile_kernel(program, formats, each)
    return table, table.ctypes.data


@cache
def compile_kernel(program: Program, formats: tuple[str, ...], kind: Pass) -> int:
    detail = f"{program.as_text()} {formats} {kind}"
    return loading.address_of("numba.kernel", "kernel", program, formats, kind, detail=detail)
