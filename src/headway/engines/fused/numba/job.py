"""Hands a surveyed table, with each row's kernels, to the compiled launcher."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import torch
from numba.core.registry import cpu_target

from headway.engines.fused.job import FusedJob
from headway.engines.fused.numba import cached_norms
from headway.engines.fused.numba.kernel import Pass, compile_kernel
from headway.engines.fused.numba.launch import BLOCK, TASK_FIELDS, Doubles, launch
from headway.engines.fused.numba.operations import IS_X86
from headway.engines.fused.survey import KIND, Integers
from headway.engines.fused.table import Table
from headway.engines.fused.variants import KINDS, Variants
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.norms import Squares

_CPU = torch.device("cpu")


class NumbaTable(Table):
    name, block, device_type, is_one_call = "numba", BLOCK, "cpu", True
    # An x86 without F16C would need a conversion routine that Numba does not link.
    has_float16 = not IS_X86 or "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]

    def __init__(self, batches: Sequence[Batch], shared: Collection[int] = ()) -> None:
        cached = cached_norms.recall(batches)
        super().__init__(batches, shared)
        self.cached = [x for x in cached if self.cells[x.row, KIND] >= 0] if cached else cached

    def job(self, batches: Sequence[Batch]) -> "NumbaJob":
        return NumbaJob(self, batches)


class NumbaJob(FusedJob[NumbaTable]):
    def measure(self, squares: Squares) -> None:
        if self._table.taken:
            self._launch(own := self._cached_squares(), measure=True, update=False)
            squares.on(_CPU).numpy()[self._rows, : self._table.norms] += own

    def _update(self, squares: Squares | None) -> None:
        own = self._cached_squares()
        if squares:
            own[:] = squares.on(_CPU).numpy()[self._rows, : self._table.norms]
        self._launch(own, measure=not squares, update=True)
        for cached in self._table.cached:
            cached.remember(own[cached.row].tolist())

    def _cached_squares(self) -> Doubles:
        squares = np.zeros((len(self._table.cells), self._table.norms))
        for cached in self._table.cached:
            squares[cached.row] = cached.sums or 0
        return squares

    def _launch(self, squares: Doubles, measure: bool, update: bool) -> None:
        table, flush = self._table, True
        batches: list[int] = []
        numbers: list[float] = []
        for index, batch in enumerate(self._batches):
            kinds = 0 if batch.program.stages else table.kinds
            batches += len(numbers), _kernels(table.variants[index], kinds)[1]
            flush &= not batch.program.needs_denormals
            numbers += map(float, batch.numbers)
        blocks = table.taken + table.size // BLOCK
        launch(
            table.cells,
            np.array(batches, np.int64),
            np.array(numbers),
            squares,
            np.empty((blocks + 2, TASK_FIELDS), np.int64),
            np.zeros((blocks, table.norms)),
            measure,
            update,
            flush,
            torch.get_num_threads(),
        )


@cache
def _kernels(variants: Variants, kinds: int) -> tuple[Integers, int]:
    """Each pass's kernel for each kind that has a bit set, and the address of that table."""
    table = np.zeros((len(KINDS), len(Pass)), np.int64)
    for kind in range(len(KINDS)):
        if kinds >> kind & 1:
            program, formats = variants[kind]
            needed = program.norms, cached_norms.cacheable(program), True
            for each in filter(needed.__getitem__, Pass):
                table[kind, each] = compile_kernel(program, formats, each).address
    return table, table.ctypes.data
