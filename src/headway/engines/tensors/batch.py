"""What front ends hand to engines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headway.engines.shards import layout, wrappers
from headway.rules.trace.program import Program


class Batch(NamedTuple):
    """A table of tensors that share a program and its numbers. Nothing changes one once it is made.

    A row is one parameter with its state and its gradient, in the order of `program.columns`.
    """

    program: Program
    numbers: list[Any]  # floats, or one-element tensors on an accelerator
    columns: list[list[Tensor]]
    state_dtype: torch.dtype | None = None
    seeds: Sequence[int] = ()  # of each row's rounding; they rise in the order of the groups
    capturable: bool = False  # whether the step counts are on the parameters' device
    dtensors: Sequence[Tensor] = ()  # the parameters, if the columns hold shards of DTensors
    rows: Sequence[int] = ()  # which of a whole step's rows these are, if they were set apart
    rates: Sequence[float] = ()  # each row's first number, its lr, if they differ
    whitening: Sequence[Tensor] = ()  # each row's factors, if the program whitens its matrices

    @property
    def params(self) -> list[Tensor]:
        return self.columns[0]

    @property
    def grads(self) -> list[Tensor]:
        return self.columns[-2]

    @property
    def steps(self) -> list[Tensor]:
        return self.columns[-1]

    @property
    def owners(self) -> Sequence[Tensor]:
        """The parameters as the user knows them."""
        return self.dtensors or self.columns[0]

    @property
    def operands(self) -> list[list[Tensor]]:
        """The columns that are shaped like the parameters: all but the step counts."""
        return self.columns[:-1] if self.program.steps else self.columns

    @property
    def written(self) -> list[list[Tensor]]:
        """The columns of the parameters and their slots."""
        return self.columns[: len(self.program.outputs)]

    def to_shards(self) -> "Batch":
        """With this rank's shards in place of any DTensors."""
        if not wrappers.any_sharded(params := self.columns[0]):
            return self
        columns = list(map(wrappers.locals_of, self.written))
        if self.program.steps:
            columns += wrappers.local_grads(self.grads, params), self.steps
        return self._replace(columns=columns, dtensors=params)

    def select(self, rows: Sequence[int]) -> "Batch":
        def pick[T](items: Sequence[T]) -> list[T]:
            return [items[row] for row in rows] if items else []

        return self._replace(
            columns=list(map(pick, self.columns)),
            seeds=pick(self.seeds),
            dtensors=pick(self.dtensors),
            rows=pick(self.rows),
            rates=pick(self.rates),
            whitening=pick(self.whitening),
        )

    def first_elements(self) -> npt.NDArray[np.int64]:
        """Where each row's elements start counting, for their rounding noise. It wraps at 2³²."""
        starts = np.array(self.seeds, np.int64) * 0x9E3779B9
        return (starts + (layout.offsets(self.dtensors) if self.dtensors else 0)) % 2**32


def rows_of(batches: Sequence[Batch]) -> list[range]:
    """Each batch's rows, when all of them are counted in turn."""
    end = 0
    return [range(end, end := end + len(batch.params)) for batch in batches]
