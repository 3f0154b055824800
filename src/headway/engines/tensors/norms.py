"""Pools the squared norms that reach past one job: global ones, and those of sharded tensors."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import torch
from torch import Tensor

from headway.engines.shards.collectives import sum_over_ranks
from headway.engines.tensors.batch import Batch, rows_of
from headway.engines.tensors.devices import widest_dtype


class Squares:
    """A row for each of a step's rows, and a column for each norm. Nothing here waits for a GPU."""

    total: Tensor  # once it is pooled

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches, self._rows = batches, rows_of(batches)
        self.shape = self._rows[-1].stop, max([len(x.program.norms) for x in batches])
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
        """Sum each row over devices and ranks, then give every global row the sum of them all."""
        total = reduce(lambda total, part: total + part.to(total), self._copies.values())
        if any(batch.dtensors for batch in self._batches):
            sum_over_ranks(total, list(chain(*(x.owners for x in self._batches))))
        table: Any = total.numpy() if total.is_cpu else total  # whose calls cost far less
        pairs = zip(self._batches, self._rows, strict=True)
        if spans := as_slices([rows for batch, rows in pairs if batch.program.is_global]):
            everything = reduce(add, [table[span].sum(0) for span in spans])
            for span in spans:
                table[span] = everything
        self.total, self._copies = total, {total.device: total}


def as_slices(groups: Sequence[Sequence[int]]) -> list[slice]:
    """Groups of consecutive rows, in order, as few slices. An index tensor would mean a wait."""
    spans: list[slice] = []
    for rows in filter(None, groups):
        start = spans.pop().start if spans and spans[-1].stop == rows[0] else rows[0]
        spans.append(slice(start, rows[-1] + 1))
    return spans
