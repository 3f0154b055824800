"""What a fused engine does around its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from headway.engines.fused.cells import Integers
from headway.engines.fused.table import Table
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.norms import Squares


class FusedJob[T: Table](ABC):
    """Runs the rows that a table has taken, with the numbers that `batches` have for them."""

    def __init__(self, table: T, batches: Sequence[Batch]) -> None:
        self._table, self._batches = table, batches

    def run(self, squares: Squares | None) -> None:
        if self._table.taken:
            self._table.bump_versions()
            self._update(squares)

    @abstractmethod
    def measure(self, squares: Squares) -> None: ...

    @abstractmethod
    def _update(self, squares: Squares | None) -> None:
        """Write the new values, and count the step."""

    def _numbers(self) -> tuple[list[Any], list[int]]:
        """All the batches', and where each one's start. With rates, each row has its own set."""
        numbers: list[Any] = []
        starts = []
        for batch in self._batches:
            starts.append(start := len(numbers))
            numbers += batch.numbers * (len(batch.rates) or 1)
            if batch.rates:
                numbers[start :: len(batch.numbers)] = batch.rates
        return numbers, starts

    @property
    def _rows(self) -> slice | Integers:
        """Which of the step's rows the table has: all of them, unless it is of a few copies."""
        rows = self._batches[0].rows
        return np.array(rows) if rows else slice(None)
