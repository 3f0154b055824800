"""Makes one launch for each form in a surveyed table, whatever its rows' groups."""

from collections.abc import Sequence
from ctypes import py_object
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.engines.fused.cells import COUNTER, Integers
from headway.engines.fused.job import FusedJob
from headway.engines.fused.native import loading
from headway.engines.fused.table import Table
from headway.engines.fused.triton.kernels import FIRST_SQUARE, NUMBERS
from headway.engines.fused.triton.launch import BLOCK, IS_INTERPRETED, Launch
from headway.engines.tensors.batch import Batch, rows_of
from headway.engines.tensors.norms import Squares

_count_step = loading.function("survey", "count_step", py_object)


class TritonTable(Table):
    name, block, device_type = "triton", BLOCK, "cpu" if IS_INTERPRETED else "cuda"
    is_capturable = needs_self_check = True

    def job(self, batches: Sequence[Batch]) -> "TritonJob":
        return TritonJob(self, batches)


class TritonJob(FusedJob[TritonTable]):
    _launches: list[Launch] | None = None
    _moved: Sequence[Tensor] = ()  # numbers whose addresses the launches have

    def measure(self, squares: Squares) -> None:
        for launch in self._launches_for(squares):
            launch.measure(squares.on(launch.device))

    def _update(self, squares: Squares | None) -> None:
        for launch in self._launches_for(squares):
            own = squares.on(launch.device) if squares else None
            if launch.norms and not squares:
                own = launch.empty(len(self._table.cells) * self._table.norms, torch.float64)
                launch.measure(own)
            launch.update(own)
        _count_step(self._table.cells)

    def _launches_for(self, squares: Squares | None) -> list[Launch]:
        """Made on first use, which shows whether the norms are pooled."""
        if self._launches is None:
            cells, (numbers, starts) = self._table.cells.copy(), self._numbers()
            if self._table.norms:
                height, width = squares.shape if squares else (len(cells), self._table.norms)
                firsts = np.arange(0, height * width, width)
                cells[:, FIRST_SQUARE.value] = firsts[self._rows] if squares else firsts
            places = zip(rows_of(self._batches), starts, strict=True)
            for batch, (rows, start) in zip(self._batches, places, strict=True):
                own = cells[rows.start : rows.stop]
                stride = 2 * len(batch.numbers) if batch.rates else 0
                own[:, NUMBERS.value] = 2 * start + (stride and stride * np.arange(len(own)))
                if not batch.capturable:
                    own[:, COUNTER] = 0
            self._launches = [
                Launch(form, cells[rows], self._words(numbers, form.device))
                for form, rows in self._table.forms.items()
            ]
        return self._launches

    def _words(self, numbers: list[Any], device: torch.device) -> Integers:
        """Two for each number, as `kernels.number` reads them."""
        words = np.zeros(2 * len(numbers), np.int64)
        words.view(np.float64)[::2] = [x if type(x) is float else 0.0 for x in numbers]
        tensors = {id(x): x for x in numbers if type(x) is not float}
        for key, x in tensors.items():
            tensors[key] = x.to(device, x.dtype if x.dtype == torch.float32 else torch.float64)
        self._moved = [*self._moved, *tensors.values()]
        for index, number in enumerate(numbers if tensors else ()):
            if (x := tensors.get(id(number))) is not None:
                words[2 * index : 2 * index + 2] = x.data_ptr(), x.itemsize
        return words
