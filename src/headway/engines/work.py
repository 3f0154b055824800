"""What front ends hand to engines."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headway.engines.shards import layout, wrappers
from headway.rules.program import Program


@dataclass(eq=False, slots=True)
class Batch:
    """Parameters that share a program and its numbers, as one list for each `program.columns`.

    A row is one parameter with its state and its gradient. It has a position in these lists, a
    line among all the rows of a plan, and an ordinal in the optimizer that lasts from step to step.
    """

    program: Program
    numbers: list[Any]  # floats, or one-element tensors on an accelerator
    columns: list[list[Tensor]]
    state_dtype: torch.dtype | None = None
    ordinals: Sequence[int] = ()  # which seed the rows' rounding
    capturable: bool = False  # whether the step counts are on the parameters' device
    dtensors: Sequence[Tensor] = ()  # the parameters, if the columns hold shards of DTensors
    lines: Sequence[int] = ()  # which the plan sets
    mended: list[tuple[int, int]] = field(default_factory=list)  # (column, position)

    def __len__(self) -> int:
        return len(self.columns[0])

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

    def mend(self, column: int, position: int, tensor: Tensor) -> None:
        """Use `tensor` in place of one that does not fit, and note that for its owner."""
        self.columns[column][position] = tensor
        self.mended.append((column, position))

    def to_shards(self) -> "Batch":
        """Put this rank's shards in place of any DTensors."""
        if wrappers.any_sharded(params := self.columns[0]):
            self.dtensors = params
            self.columns[: len(self.written)] = map(wrappers.locals_of, self.written)
            if self.program.steps:
                self.grads[:] = wrappers.local_grads(self.grads, params)
        return self

    def select(self, positions: Sequence[int]) -> "Batch":
        def pick[T](items: Sequence[T]) -> list[T]:
            return [items[position] for position in positions] if items else []

        return replace(
            self,
            columns=list(map(pick, self.columns)),
            ordinals=pick(self.ordinals),
            dtensors=pick(self.dtensors),
            lines=pick(self.lines),
            mended=[],
        )

    def first_elements(self) -> npt.NDArray[np.int64]:
        """Where each row's elements start counting, for their rounding noise. It wraps at 2³²."""
        starts = np.array(self.ordinals, np.int64) * 0x9E3779B9
        return (starts + (layout.offsets(self.dtensors) if self.dtensors else 0)) % 2**32


@cache
def is_plain(kind: type) -> bool:
    """Whether operations on this class of tensor mean just what they do on its memory."""
    return kind is Tensor or (
        issubclass(kind, Tensor)
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    )
