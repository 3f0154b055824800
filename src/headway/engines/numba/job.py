"""Packs batches into the tables that the compiled code reads."""

import os
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.engines.numba.kernel import compile_kernel
from headway.engines.numba.launch import BLOCK, TASK_FIELDS, Doubles, launch
from headway.engines.numba.survey import ADDRESSES, WIDTH, survey
from headway.engines.work import Batch, Row, is_plain
from headway.rules.program import Program

# A forked child inherits GNU OpenMP's bookkeeping but not its threads, and would wait for them.
_POOL_OWNER = os.getpid()


class NumbaJob:
    """Takes every row that is a set of flat float32 or float64 arrays, and lists the others."""

    def __init__(self, batches: Sequence[Batch], without: Collection[Row] = ()) -> None:
        self._batches = batches
        self._tensors: list[Any] = []  # keeps all the memory alive until the job is done
        layout, firsts = [], {}
        lines = widest = 0
        for batch in batches:
            firsts[batch] = len(self._tensors)
            for column in batch.columns:
                self._tensors += column
            operands = len(batch.columns) - batch.program.steps
            layout.append((len(batch), operands, batch.program.steps))
            lines, widest = lines + len(batch), max(widest, operands)
        if odd := {kind for kind in set(map(type, self._tensors)) if not is_plain(kind)}:
            self._tensors = [None if type(item) in odd else item for item in self._tensors]
        for batch, position in without:
            self._tensors[firsts[batch] + position] = None

        self._table = np.zeros((lines, ADDRESSES + widest), np.int64)
        self.spans = np.zeros((2, lines * widest), np.int64)
        taken, size, self._widths = survey(
            id(self._tensors), np.array(layout, np.int64), self._table, self.spans
        )
        self._blocks = taken + size // BLOCK
        self._norm_count = max(len(batch.program.norms) for batch in batches)
        self.declined: list[Row] = []
        if taken < lines:
            rows = [Row(batch, position) for batch in batches for position in range(len(batch))]
            self.declined = [rows[line] for line in np.flatnonzero(self._table[:, WIDTH] == 0)]

    def global_squares(self) -> Tensor:
        squares = np.zeros(self._norm_count)
        self._launch(squares, update=False)
        return torch.from_numpy(squares)

    def run(self, global_norms: Tensor | None) -> None:
        norms = np.zeros(self._norm_count)
        if global_norms is not None:
            norms[:] = global_norms.tolist()
        self._launch(norms, update=True)
        for batch in self._batches:  # autograd cannot see writes through raw pointers
            for column in batch.columns[: 1 + len(batch.program.slots)]:
                torch.autograd.graph.increment_version(column)

    def _launch(self, pooled: Doubles, update: bool) -> None:
        if not self._widths:
            return
        lines = []
        numbers: list[float] = []
        for batch in self._batches:
            lines.append((len(numbers), *_describe(batch.program, self._widths)))
            numbers += map(float, batch.numbers)
        launch(
            self._table,
            np.array(lines, np.int64),
            np.array(numbers),
            np.empty((self._blocks + 2, TASK_FIELDS), np.int64),
            np.zeros((self._blocks + 2, len(pooled))),
            pooled,
            update,
            torch.get_num_threads() if os.getpid() == _POOL_OWNER else 1,
        )


@cache
def _describe(program: Program, widths: int) -> tuple[int, ...]:
    """A program's part of its line in `batches`, with kernels for just the widths in use."""
    kernels = [
        compile_kernel(program, width, measure).address
        if widths & width and (program.norms or not measure)
        else 0
        for measure in (True, False)
        for width in (4, 8)
    ]
    return len(program.norms), program.is_global, *kernels
