"""Pools the squared norms that reach past one job: global ones, and those of sharded tensors."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import torch
from torch import Tensor

from headway.engines.shards.collectives import sum_over_ranks
from headway.engines.storage import widest_dtype
from headway.engines.work import Batch


class Squares:
    """A line for each row of a plan, and a column for each norm. Nothing here waits for a GPU."""

    total: Tensor  # once it is pooled

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = batches
        self.shape = sum(map(len, batches)), max([len(x.program.norms) for x in batches])
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        """Before `pool`, the table that jobs on `device` add to. After it, the table to use."""
        if device not in self._copies:
            dtype = widest_dtype(device)
            self._copies[device] = (
                self.total.to(device, dtype)
                if hasattr(self, "total")
                else torch.zeros(self.shape, dtype=dtype, device=device)
            )
        return self._copies[device]

    def pool(self) -> None:
        """Sum each line over devices and ranks, then give every global line the sum of them all."""
        total = reduce(lambda total, part: total + part.to(total), self._copies.values())
        if any(batch.dtensors for batch in self._batches):
            sum_over_ranks(total, list(chain(*(x.owners for x in self._batches))))
        table: Any = total.numpy() if total.is_cpu else total  # whose calls cost far less
        if spans := runs([x.lines for x in self._batches if x.program.is_global]):
            everything = reduce(add, [table[span].sum(0) for span in spans])
            for span in spans:
                table[span] = everything
        self.total, self._copies = total, {total.device: total}


def runs(groups: Sequence[Sequence[int]]) -> list[slice]:
    """Groups of consecutive lines, in order, as few slices. An index tensor would mean a wait."""
    spans: list[slice] = []
    for lines in filter(None, groups):
        start = spans.pop().start if spans and spans[-1].stop == lines[0] else lines[0]
        spans.append(slice(start, lines[-1] + 1))
    return spans
