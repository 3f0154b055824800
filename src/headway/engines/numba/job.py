"""Hands a surveyed table, with each row's kernels, to the compiled launcher."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numba.core.registry import cpu_target

from headway.engines.flat.job import FlatJob
from headway.engines.flat.survey import CARRIED, Integers
from headway.engines.flat.variants import KINDS, Variants
from headway.engines.norms import Squares
from headway.engines.numba.kernel import Pass, compile_kernel
from headway.engines.numba.launch import BLOCK, TASK_FIELDS, launch
from headway.engines.numba.operations import IS_X86
from headway.engines.work import Batch

_CPU = torch.device("cpu")


class NumbaJob(FlatJob):
    device_type = "cpu"
    # An x86 without F16C would need a conversion routine that Numba does not link.
    has_float16 = not IS_X86 or "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]

    def __init__(self, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self._squares = np.zeros((len(self._table), self._norms))

    def measure(self, squares: Squares) -> None:
        if self._taken:
            self._launch(measure=True, update=False)
            squares.on(_CPU).numpy()[self._plan_lines, : self._norms] += self._squares

    def _update(self, squares: Squares | None) -> None:
        if squares:
            self._squares[:] = squares.on(_CPU).numpy()[self._plan_lines, : self._norms]
        self._launch(measure=not squares, update=True)

    def _carried_sums(self, line: int) -> Any:
        return self._squares[line].tolist()

    def _launch(self, measure: bool, update: bool) -> None:
        for carrier in self._carriers if measure else ():
            if carrier.sums is not None:
                self._table[carrier.line, CARRIED], self._squares[carrier.line] = 1, carrier.sums
        lines = []
        numbers: list[float] = []
        for batch, variants in zip(self._batches, self._variants, strict=True):
            lines.append((len(numbers), _kernels(variants, self._kinds)[1]))
            numbers += map(float, batch.numbers)
        blocks = self._taken + self._size // BLOCK
        launch(
            self._table,
            np.array(lines, np.int64),
            np.array(numbers),
            self._squares,
            np.empty((blocks + 2, TASK_FIELDS), np.int64),
            np.zeros((blocks, self._norms)),
            measure,
            update,
            torch.get_num_threads(),
        )


@cache
def _kernels(variants: Variants, kinds: int) -> tuple[Integers, int]:
    """Each pass's kernel for each kind that has a bit set, and the address of that table."""
    table = np.zeros((len(KINDS), len(Pass)), np.int64)
    for kind in range(len(KINDS)):
        if kinds >> kind & 1:
            program, formats = variants[kind]
            needed = program.norms, program.carried, True
            for each in filter(needed.__getitem__, Pass):
                table[kind, each] = compile_kernel(program, formats, each).address
    return table, table.ctypes.data
