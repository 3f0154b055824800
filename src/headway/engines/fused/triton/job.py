"""Sorts a surveyed table's rows into sets that one launch can serve, whatever their groups."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.engines.fused.job import FusedJob
from headway.engines.fused.survey import BATCH, DEVICE, KIND, Integers, count_step
from headway.engines.fused.table import Table
from headway.engines.fused.triton.kernels import FIRST_SQUARE, NUMBERS
from headway.engines.fused.triton.launch import IS_INTERPRETED, Form, Launch
from headway.engines.fused.variants import KINDS
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.dtypes import format_names
from headway.engines.tensors.norms import Squares


class TritonTable(Table):
    device_type = "cpu" if IS_INTERPRETED else "cuda"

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
            firsts = np.arange(len(self._table.cells)) * self._table.norms
            if squares:
                firsts = np.arange(squares.shape[0])[self._rows] * squares.shape[1]
            self._launches = [self._launch(form, rows, firsts) for form, rows in self._sets()]
        return self._launches

    def _sets(self) -> Iterator[tuple[Form, Integers]]:
        """The rows that have one form, device and kind."""
        table, forms = self._table.cells, dict[Form, int]()
        form_of = [
            forms.setdefault(Form(variants, _pointers(batch.numbers), batch.capturable), len(forms))
            for batch, variants in zip(self._batches, self._table.variants, strict=True)
        ]
        keys = (table[:, DEVICE] + 1) * len(forms) + np.array(form_of)[table[:, BATCH]]
        keys = np.where(table[:, KIND] < 0, -1, keys * len(KINDS) + table[:, KIND])
        for key in sorted(set(keys.tolist()) - {-1}):
            yield list(forms)[key // len(KINDS) % len(forms)], np.flatnonzero(keys == key)

    def _launch(self, form: Form, rows: Integers, first_squares: Integers) -> Launch:
        cells = self._table.cells[rows]
        kind, index = cells[0, [KIND, DEVICE]].tolist()
        device = torch.device("cpu" if IS_INTERPRETED else f"cuda:{index}")
        batches = sorted(set(cells[:, BATCH].tolist()))
        words = self._words([x for batch in batches for x in self._batches[batch].numbers], device)
        cells[:, NUMBERS.value] = np.searchsorted(batches, cells[:, BATCH]) * len(form.pointers)
        cells[:, FIRST_SQUARE.value] = first_squares[rows]
        return Launch(form, kind, device, cells, words)

    def _words(self, numbers: list[Any], device: torch.device) -> Integers:
        """The bits of each float, and the address on `device` of each tensor."""
        words = np.array([x if type(x) is float else 0.0 for x in numbers]).view(np.int64)
        tensors = {id(x): x for x in numbers if type(x) is not float}
        moved = {key: x.to(device, _readable(x)) for key, x in tensors.items()}
        self._table.tensors += moved.values()
        for index, number in enumerate(numbers if moved else ()):
            if id(number) in moved:
                words[index] = moved[id(number)].data_ptr()
        return words


def _readable(number: Tensor) -> torch.dtype:
    return torch.float32 if number.dtype == torch.float32 else torch.float64


def _pointers(numbers: list[Any]) -> tuple[str | None, ...]:
    return tuple([None if type(x) is float else format_names((_readable(x),))[0] for x in numbers])
