"""Sorts a surveyed table's rows into sets that one launch can serve, whatever their groups."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.engines.flat.job import FlatJob
from headway.engines.flat.survey import BATCH, CARRIED, DEVICE, KIND, Integers
from headway.engines.flat.variants import KINDS
from headway.engines.norms import Squares
from headway.engines.storage import format_names
from headway.engines.triton.kernels import LINE, NUMBERS
from headway.engines.triton.launch import IS_INTERPRETED, Form, Launch


class _BlockSums(NamedTuple):
    """Where an update left a row's sums of squares, on its device."""

    address: int
    owner: Tensor


class TritonJob(FlatJob):
    device_type = "cpu" if IS_INTERPRETED else "cuda"

    _launches: list[Launch] | None = None

    def measure(self, squares: Squares) -> None:
        for launch in self._launches_for(squares):
            launch.measure(squares.on(launch.device))

    def _update(self, squares: Squares | None) -> None:
        for launch in self._launches_for(squares):
            own = squares.on(launch.device) if squares else None
            if launch.norms and not squares:
                launch.measure(own := launch.empty(len(self._table) * self._norms, torch.float64))
            launch.update(own)

    def _carried_sums(self, line: int) -> _BlockSums:
        launch = next(x for x in self._launches or () if line in x.first_blocks)
        address = launch.sums.data_ptr() + 8 * launch.norms * launch.first_blocks[line]
        return _BlockSums(address, launch.sums)

    def _carry_context(self, param: Tensor) -> Hashable:
        # On another stream, the sums could be freed while they are still being read.
        return torch.cuda.current_stream(param.device).cuda_stream if param.is_cuda else None

    def _launches_for(self, squares: Squares | None) -> list[Launch]:
        """Made on first use, since the gradients' norm joins the numbers after the survey."""
        if self._launches is None:
            for carrier in self._carriers:
                self._table[carrier.line, CARRIED] = carrier.sums.address if carrier.sums else 0
            cells = np.arange(len(self._table)) * self._norms
            if squares:
                cells = np.arange(squares.shape[0])[self._plan_lines] * squares.shape[1]
            self._launches = [self._launch(form, lines, cells) for form, lines in self._sets()]
        return self._launches

    def _sets(self) -> Iterator[tuple[Form, Integers]]:
        """The lines that have one form, device and kind."""
        table, forms = self._table, dict[Form, int]()
        form_of = [
            forms.setdefault(Form(variants, _pointers(batch.numbers), batch.capturable), len(forms))
            for batch, variants in zip(self._batches, self._variants, strict=True)
        ]
        keys = (table[:, DEVICE] + 1) * len(forms) + np.array(form_of)[table[:, BATCH]]
        keys = np.where(table[:, KIND] < 0, -1, keys * len(KINDS) + table[:, KIND])
        for key in sorted(set(keys.tolist()) - {-1}):
            yield list(forms)[key // len(KINDS) % len(forms)], np.flatnonzero(keys == key)

    def _launch(self, form: Form, lines: Integers, cells: Integers) -> Launch:
        """`cells` has where each of the job's rows has its first squared norm."""
        rows = self._table[lines]
        kind, index = rows[0, [KIND, DEVICE]].tolist()
        device = torch.device("cpu" if IS_INTERPRETED else f"cuda:{index}")
        batches = sorted(set(rows[:, BATCH].tolist()))
        words = self._words([x for batch in batches for x in self._batches[batch].numbers], device)
        rows[:, NUMBERS.value] = np.searchsorted(batches, rows[:, BATCH]) * len(form.pointers)
        rows[:, LINE.value] = cells[lines]
        return Launch(form, kind, device, lines, rows, words)

    def _words(self, numbers: list[Any], device: torch.device) -> Integers:
        """The bits of each float, and the address on `device` of each tensor."""
        words = np.array([x if type(x) is float else 0.0 for x in numbers]).view(np.int64)
        tensors = {id(x): x for x in numbers if type(x) is not float}
        moved = {key: x.to(device, _readable(x)) for key, x in tensors.items()}
        self._tensors += moved.values()
        for index, number in enumerate(numbers if moved else ()):
            if id(number) in moved:
                words[index] = moved[id(number)].data_ptr()
        return words


def _readable(number: Tensor) -> torch.dtype:
    return torch.float32 if number.dtype == torch.float32 else torch.float64


def _pointers(numbers: list[Any]) -> tuple[str | None, ...]:
    return tuple([None if type(x) is float else format_names((_readable(x),))[0] for x in numbers])
