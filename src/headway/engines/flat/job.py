"""Packs batches into the table that a fused engine runs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from headway.engines.flat import carry
from headway.engines.flat import libtorch as lib
from headway.engines.flat.survey import (
    ADDRESSES,
    BATCH,
    FIRST_ELEMENT,
    KIND,
    ON_DEVICE,
    Integers,
    count_step,
    survey,
)
from headway.engines.flat.variants import ALL_KINDS, ROUNDED, WITHOUT_FLOAT16, variants_of
from headway.engines.norms import Squares
from headway.engines.work import Batch, is_plain

_DEVICE_TYPES = {name: lib.constant(f"device_type_{name}") for name in ("cpu", "cuda")}


class FlatJob(ABC):
    """Takes every row that is a set of flat arrays of the right dtypes, and declines the others."""

    device_type: ClassVar[str]
    has_float16: ClassVar[bool] = True

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches, self._variants = batches, []
        self._tensors: list[Any] = []  # keeps all the memory alive until the job is done
        layout: list[int] = []
        lines = widest = self._norms = 0
        for batch in batches:
            program, rows, operands = batch.program, len(batch.params), len(batch.operands)
            for column in batch.columns:
                self._tensors += column
            self._variants.append(variants := variants_of(program, batch.state_dtype))
            counts = ON_DEVICE if batch.capturable else program.steps
            layout += rows, operands, counts, variants.address
            lines, widest = lines + rows, max(widest, operands)
            self._norms = max(self._norms, len(program.norms))
        if odd := [kind for kind in set(map(type, self._tensors)) if not is_plain(kind)]:
            self._tensors = [None if type(x) in odd else x for x in self._tensors]

        self._carriers = list(carry.carriers(batches, self._carry_context)) if self._norms else []
        self._table = np.zeros((lines, ADDRESSES + widest), np.int64)
        self.spans = np.zeros((2, lines * (widest + 1)), np.int64)
        self._taken, self._size, self._kinds = survey(
            id(self._tensors),
            np.array(layout, np.int64),
            _DEVICE_TYPES[self.device_type],
            ALL_KINDS if self.has_float16 else WITHOUT_FLOAT16,
            self._table,
            self.spans,
        )
        if batches[0].ordinals and (batches[0].state_dtype or self._kinds & ROUNDED):
            self._table[:, FIRST_ELEMENT] = np.concatenate([x.first_elements() for x in batches])

    def decline(self, lines: Collection[int] = ()) -> dict[Batch, list[int]]:
        """Give up these `lines` too, and return the positions of all the rows not taken."""
        if self._taken == len(self._table) and not lines:
            return {}
        table, rows = self._table, defaultdict(list)
        table[list(lines), KIND] = -1
        declined = np.flatnonzero(table[:, KIND] < 0)
        owners = table[declined, BATCH]
        positions = declined - np.searchsorted(table[:, BATCH], owners)
        for index, position in zip(owners.tolist(), positions.tolist(), strict=True):
            rows[self._batches[index]].append(position)
        self._taken = len(table) - len(declined)
        self._carriers = [x for x in self._carriers if table[x.line, KIND] >= 0]
        return rows

    def run(self, squares: Squares | None) -> None:
        if not self._taken:
            return
        written = []
        for batch in self._batches:
            for column in batch.written:
                written += column
        torch.autograd.graph.increment_version(written)  # autograd cannot see raw writes
        self._update(squares)
        count_step(self._table)
        for carrier in self._carriers:
            carrier.remember(self._carried_sums(carrier.line))

    @abstractmethod
    def measure(self, squares: Squares) -> None: ...

    @abstractmethod
    def _update(self, squares: Squares | None) -> None: ...

    @abstractmethod
    def _carried_sums(self, line: int) -> Any:
        """What the update has left that saves the next one from measuring this row's slots."""

    def _carry_context(self, param: Tensor) -> Hashable:
        return type(self), self._norms

    @property
    def _plan_lines(self) -> slice | Integers:
        """Where the table's lines stand among the plan's: all of them, unless a few were copied."""
        lines = self._batches[0].lines
        return slice(None) if isinstance(lines, range) else np.array(lines)
