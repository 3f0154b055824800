"""What front ends hand to engines, and what they get back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headway.rules.program import Program


@dataclass(eq=False, slots=True)
class Batch:
    """Parameters that share a program and its numbers, as one list for each `program.columns`."""

    program: Program
    numbers: list[Any]  # floats, or one-element tensors on an accelerator
    columns: list[list[Tensor]]
    state_dtype: torch.dtype | None = None
    ordinals: Sequence[int] = ()  # of the parameters in the optimizer, which seed their rounding

    def __len__(self) -> int:
        return len(self.columns[0])

    def select(self, positions: Sequence[int]) -> "Batch":
        columns = [[column[position] for position in positions] for column in self.columns]
        ordinals = [self.ordinals[position] for position in positions] if self.ordinals else ()
        return Batch(self.program, self.numbers, columns, self.state_dtype, ordinals)


class Row(NamedTuple):
    """One parameter of a batch."""

    batch: Batch
    position: int

    @property
    def param(self) -> Tensor:
        return self.batch.columns[0][self.position]

    @property
    def operands(self) -> list[Tensor]:
        """The parameter, its slots and its gradient: all that is shaped like the parameter."""
        columns = self.batch.columns
        return [c[self.position] for c in (columns[:-1] if self.batch.program.steps else columns)]


class Job(Protocol):
    """Some rows, checked and ready to run on one engine. Nothing changes before `run`."""

    def global_squares(self) -> Tensor:
        """The sums of squares that these rows add to the global norms."""

    def run(self, global_squares: Tensor | None) -> None:
        """Update the rows and count the step, given the sum of all jobs' `global_squares`."""


@cache
def is_plain(kind: type) -> bool:
    """Whether operations on this class of tensor mean just what they do on its memory."""
    return kind is Tensor or (
        issubclass(kind, Tensor)
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    )
