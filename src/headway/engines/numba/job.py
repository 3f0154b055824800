"""Packs batches into the tables that the compiled code reads."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.engines.numba import carry
from headway.engines.numba.launch import BLOCK, TASK_FIELDS, launch
from headway.engines.numba.survey import ADDRESSES, CARRIED, FIRST_ELEMENT, VARIANT, survey
from headway.engines.numba.variants import HAS_FLOAT16, ROUNDED, Variants, variants_of
from headway.engines.storage import first_element
from headway.engines.work import Batch, Row, is_plain


class NumbaJob:
    """Takes every row that is a set of flat arrays of the right dtypes, and lists the others."""

    has_float16 = HAS_FLOAT16

    def __init__(self, batches: Sequence[Batch], without: Collection[Row] = ()) -> None:
        self._lines: dict[Batch, range] = {}
        self._tensors: list[Any] = []  # keeps all the memory alive until the job is done
        self._variants: list[Variants] = []
        layout: list[int] = []
        lines = widest = norms = 0
        for batch in batches:
            params, program = batch.columns[0], batch.program
            if without:
                params = [None if (batch, i) in without else p for i, p in enumerate(params)]  # type: ignore[misc]
            for column in params, *batch.columns[1:]:
                self._tensors += column
            operands = len(batch.columns) - program.steps
            self._variants.append(variants := variants_of(program, batch.state_dtype))
            layout += len(params), operands, program.steps, variants.address
            self._lines[batch] = range(lines, lines := lines + len(params))
            widest, norms = max(widest, operands), max(norms, len(program.norms))
        if odd := [kind for kind in set(map(type, self._tensors)) if not is_plain(kind)]:
            self._tensors = [None if type(item) in odd else item for item in self._tensors]

        self._table = np.zeros((lines, ADDRESSES + widest), np.int64)
        self._squares = np.zeros((lines, norms))
        self._carrying = self._recall() if norms else []
        self.spans = np.zeros((2, lines * widest), np.int64)
        taken, size, self._kinds = survey(
            id(self._tensors), np.array(layout, np.int64), self._table, self.spans
        )
        self._blocks = taken + size // BLOCK
        self.declined: list[Row] = []
        if taken < lines:
            rows = [Row(batch, position) for batch in batches for position in range(len(batch))]
            self.declined = [rows[line] for line in np.flatnonzero(self._table[:, VARIANT] == 0)]
            self._squares[self._table[:, VARIANT] == 0] = 0

    def global_squares(self) -> Tensor:
        self._launch(update=False)
        total = np.zeros(self._squares.shape[1])
        for lines in self._global_lines():
            total += self._squares[lines].sum(axis=0)
        return torch.from_numpy(total)

    def run(self, global_squares: Tensor | None) -> None:
        if global_squares is not None:
            for lines in self._global_lines():
                self._squares[lines] = global_squares.tolist()
        written = []
        for batch in self._lines:
            for column in batch.columns[: len(batch.program.outputs)]:
                written += column
        torch.autograd.graph.increment_version(written)  # autograd cannot see raw writes
        self._launch(update=True)
        for line, slots in self._carrying:
            if self._table[line, VARIANT]:
                for norm, slot in slots.items():
                    carry.remember(slot, float(self._squares[line, norm]))

    def _recall(self) -> list[tuple[int, dict[int, Tensor]]]:
        """Enter the squares that the last step left, and list the slots worth that trouble."""
        carrying = []
        for batch, lines in self._lines.items():
            carried, columns = batch.program.carried, batch.columns
            if not carried or max(map(Tensor.numel, columns[0])) < carry.SMALLEST:
                continue
            for position, param in enumerate(columns[0]):
                if param.numel() >= carry.SMALLEST:
                    slots = {norm: columns[column][position] for norm, column in carried.items()}
                    carrying.append((line := lines[position], slots))
                    if None not in (squares := list(map(carry.recall, slots.values()))):
                        self._table[line, CARRIED] = 1
                        for norm, value in zip(slots, squares, strict=True):
                            self._squares[line, norm] = value
        return carrying

    def _global_lines(self) -> list[slice]:
        return [
            slice(r.start, r.stop) for batch, r in self._lines.items() if batch.program.is_global
        ]

    def _launch(self, update: bool) -> None:
        if not self._kinds:
            return
        lines = []
        numbers: list[float] = []
        for (batch, rows), variants in zip(self._lines.items(), self._variants, strict=True):
            variants.compile(self._kinds)
            lines.append((len(numbers), batch.program.is_global))
            numbers += map(float, batch.numbers)
            if batch.ordinals and (batch.state_dtype or self._kinds & ROUNDED):
                starts = first_element(np.array(batch.ordinals))
                self._table[rows.start : rows.stop, FIRST_ELEMENT] = starts
        launch(
            self._table,
            np.array(lines, np.int64),
            np.array(numbers),
            self._squares,
            np.empty((self._blocks + 2, TASK_FIELDS), np.int64),
            np.zeros((self._blocks, self._squares.shape[1])),
            update,
            torch.get_num_threads(),
        )
