"""What a fused engine does around its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from headway.engines.fused.survey import Integers
from headway.engines.fused.table import Table
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.norms import Squares


class FusedJob[T: Table](ABC):
    """Runs the rows that a table has taken, with the numbers that `batches` have for them."""

    def __init__(self, table: T, batches: Sequence[Batch]) -> None:
        self._table, self._batches = table, batches

    def run(self, squares: Squares | None) -> None:
        if not self._table.taken:
            return
        written = []
        for batch in self._batches:
            for column in batch.written:
                written += column
        torch.autograd.graph.increment_version(written)  # autograd cannot see raw writes
        self._update(squares)

    @abstractmethod
    def measure(self, squares: Squares) -> None: ...

    @abstractmethod
    def _update(self, squares: Squares | None) -> None:
        """Write the new values, and count the step."""

    @property
    def _rows(self) -> slice | Integers:
        """Which of the step's rows the table has: all of them, unless it is of a few copies."""
        rows = self._batches[0].rows
        return np.array(rows) if rows else slice(None)
