"""Packs batches into the table of addresses that a fused engine runs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from ctypes import c_int64, py_object
from functools import cached_property
from itertools import chain
from typing import ClassVar

import numpy as np
import torch

from headway.engines.fused.cells import (
    ADDRESSES,
    AHEAD,
    BATCH,
    DEVICE,
    FIRST_ELEMENT,
    KIND,
    ON_DEVICE,
    Integers,
)
from headway.engines.fused.copying import CopyingJob
from headway.engines.fused.native import libtorch, loading
from headway.engines.fused.variants import (
    ALL_KINDS,
    KINDS,
    ROUNDED,
    WITHOUT_FLOAT16,
    Form,
    Variants,
    variants_of,
)
from headway.engines.tensors.batch import Batch, rows_of
from headway.engines.tensors.job import Job
from headway.engines.tensors.memory import is_plain

_DEVICE_TYPES = {name: libtorch.constant(f"device_type_{name}") for name in ("cpu", "cuda")}
_survey = loading.function("survey", "survey", *[py_object] * 3, *[c_int64] * 2, *[py_object] * 4)
_bump_versions = loading.function("survey", "bump_versions", py_object, py_object)


class Table(ABC):
    """Takes every row that is a set of flat arrays of the right dtypes, and declines the others.

    It also declines the rows in `shared` memory. `cells.py` describes the `cells`.
    """

    name: ClassVar[str]
    device_type: ClassVar[str]
    block: ClassVar[int]  # the elements that its kernels take at a time
    needs_self_check: ClassVar[bool] = False  # before each form's first use
    is_capturable: ClassVar[bool] = False  # whether it can count steps on the device
    is_one_call: ClassVar[bool] = False  # whether its job's update never returns to Python midway
    has_float16: ClassVar[bool] = True

    # The ids of the plain classes of tensor that have been met, which `is_plain` keeps alive.
    _classes = np.array([id(torch.Tensor), id(torch.nn.Parameter), 0], np.int64)

    def __init__(self, batches: Sequence[Batch], shared: Collection[int] = ()) -> None:
        self.variants: list[Variants] = []
        self.declined: Mapping[int, list[int]] = {}  # each batch's rows
        self._batches = batches  # which keep all the memory alive until the job is done
        layout: list[int] = []
        columns, has_stages = [], False
        height = widest = self.norms = 0
        for batch in batches:
            program, own = batch.program, batch.columns
            self.variants.append(variants := variants_of(program, batch.state_dtype))
            rows, operands = len(own[0]), len(own) - program.steps
            counts = ON_DEVICE if batch.capturable else program.steps
            layout += rows, operands, len(program.outputs), counts, variants.address
            columns.append(own)
            height, widest = height + rows, max(widest, operands)
            self.norms, has_stages = (
                max(self.norms, len(program.norms)),
                has_stages or bool(program.stages),
            )

        self.cells = cells = np.zeros((height, ADDRESSES + widest), np.int64)
        self.spans = np.zeros((2, height * (widest + 1)), np.int64)
        self._notes = np.zeros(AHEAD * (ADDRESSES + widest) + height * widest + 1, np.int64)
        allowed, found = ALL_KINDS if self.has_float16 else WITHOUT_FLOAT16, [0] * 5
        _survey(
            columns,
            np.array(layout, np.int64),
            Table._classes,
            _DEVICE_TYPES[self.device_type],
            allowed,
            cells,
            self.spans,
            self._notes,
            found,
        )
        self.taken, self.size, self.kinds, self._devices, self._uncounted = found
        if batches[0].seeds and (batches[0].state_dtype or self.kinds & ROUNDED):
            cells[:, FIRST_ELEMENT] = np.concatenate([x.first_elements() for x in batches])
        if self.taken < height and self._meets_new_classes():
            Table.__init__(self, batches, shared)
        elif shared or has_stages or self.taken < height:
            self._set_aside(shared)

    def bump_versions(self) -> None:
        """Of what the job will write, since autograd cannot see raw writes."""
        if libtorch.CAN_COUNT_VERSIONS and not self._uncounted:
            _bump_versions(self.cells, self._notes)
        else:
            written = (x for batch in self._batches for column in batch.written for x in column)
            torch.autograd.graph.increment_version(list(written))

    def _meets_new_classes(self) -> bool:
        kinds = set(map(type, chain(*(column for x in self._batches for column in x.columns))))
        known = Table._classes.tolist()
        new = [id(kind) for kind in kinds if id(kind) not in known and is_plain(kind)]
        Table._classes = np.array([*known[:-1], *new, 0], np.int64)
        return bool(new)

    def _set_aside(self, shared: Collection[int]) -> None:
        cells, self.declined = self.cells, defaultdict(list)
        cells[list(shared), KIND] = -1
        numbers = rows_of(self._batches)
        for row in np.flatnonzero(cells[:, KIND] < 0).tolist():
            self.declined[index := int(cells[row, BATCH])].append(row - numbers[index].start)
        for batch, rows in zip(self._batches, numbers, strict=True):
            if batch.program.stages:  # checked here, but run a stage at a time by another job
                cells[rows.start : rows.stop, KIND] = -1
        self.taken = int(np.count_nonzero(cells[:, KIND] >= 0))

    @cached_property
    def forms(self) -> dict[Form, slice | Integers]:
        """The rows that were taken, in sets that share their kernels."""
        cells, distinct = self.cells, list(dict.fromkeys(self.variants))
        counts = len(distinct), self.kinds.bit_count(), self._devices.bit_count()
        if self.taken == len(cells) and counts == (1, 1, 1):  # the usual case
            return {self._form(0): slice(None)}
        programs = np.array(list(map(distinct.index, self.variants)))[cells[:, BATCH]]
        keys = ((cells[:, DEVICE] + 1) * len(distinct) + programs) * len(KINDS) + cells[:, KIND]
        keys[cells[:, KIND] < 0] = -1
        sets = (np.flatnonzero(keys == key) for key in sorted(set(keys.tolist()) - {-1}))
        return {self._form(rows[0]): rows for rows in sets}

    def _form(self, row: int) -> Form:
        cells = self.cells[row].tolist()
        device = torch.device(self.device_type, *[cells[DEVICE]] * (cells[DEVICE] >= 0))
        return Form(self.variants[cells[BATCH]], cells[KIND], device)

    @abstractmethod
    def job(self, batches: Sequence[Batch]) -> Job:
        """What runs the rows that were taken. The batches may have gained a number since."""

    @classmethod
    def copying_job(cls, declined: Batch) -> Job:
        def job_for(copied: Batch) -> Job:
            if (table := cls([copied])).declined:
                raise RuntimeError('a fused engine cannot address this tensor; use engine="torch"')
            return table.job([copied])

        return CopyingJob(declined, job_for)
