"""Makes one launch for each form in a surveyed table, whatever its rows' groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from headway.engines.fused.job import FusedJob
from headway.engines.fused.survey import BATCH, COUNTER, Integers, count_step
from headway.engines.fused.table import Table
from headway.engines.fused.triton.kernels import FIRST_SQUARE, NUMBERS
from headway.engines.fused.triton.launch import BLOCK, IS_INTERPRETED, Launch
from headway.engines.fused.variants import Form
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.norms import Squares


class TritonTable(Table):
    name, block, device_type = "triton", BLOCK, "cpu" if IS_INTERPRETED else "cuda"
    is_capturable = needs_self_check = True

    def job(self, batches: Sequence[Batch]) -> "TritonJob":
        return TritonJob(self, batches)


class TritonJob(FusedJob[TritonTable]):
    _launches: list[Launch] | None = None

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
        count_step(self._table.cells)

    def _launches_for(self, squares: Squares | None) -> list[Launch]:
        """Made on first use, which shows whether the norms are pooled."""
        if self._launches is None:
            cells = self._table.cells.copy()
            if self._table.norms:
                height, width = squares.shape if squares else (len(cells), self._table.norms)
                starts = np.arange(0, height * width, width)
                cells[:, FIRST_SQUARE.value] = starts[self._rows] if squares else starts
            forms = self._table.forms.items()
            self._launches = [self._launch(form, cells[rows]) for form, rows in forms]
        return self._launches

    def _launch(self, form: Form, cells: Integers) -> Launch:
        numbers: list[Any] = []
        starts, is_counted = np.zeros((2, len(self._batches)), np.int64)
        for index, batch in enumerate(self._batches):
            if self._table.variants[index] is form.variants:
                starts[index], is_counted[index] = 2 * len(numbers), batch.capturable
                numbers += batch.numbers
        cells[:, COUNTER] *= is_counted[cells[:, BATCH]]
        cells[:, NUMBERS.value] = starts[cells[:, BATCH]]
        return Launch(form, cells, self._words(numbers, form.device))

    def _words(self, numbers: list[Any], device: torch.device) -> Integers:
        """Two for each number, as `kernels.number` reads them."""
        words = np.zeros(2 * len(numbers), np.int64)
        words.view(np.float64)[::2] = [x if type(x) is float else 0.0 for x in numbers]
        tensors = {id(x): x for x in numbers if type(x) is not float}
        for key, x in tensors.items():
            tensors[key] = x.to(device, x.dtype if x.dtype == torch.float32 else torch.float64)
        self._table.tensors += tensors.values()
        for index, number in enumerate(numbers if tensors else ()):
            if (x := tensors.get(id(number))) is not None:
                words[2 * index : 2 * index + 2] = x.data_ptr(), x.itemsize
        return words
