"""Packs batches into the table of addresses that a fused engine runs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from headway.engines.fused import libtorch as lib
from headway.engines.fused.copying import CopyingJob
from headway.engines.fused.survey import (
    ADDRESSES,
    BATCH,
    DEVICE,
    FIRST_ELEMENT,
    KIND,
    ON_DEVICE,
    Integers,
    survey,
)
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

_DEVICE_TYPES = {name: lib.constant(f"device_type_{name}") for name in ("cpu", "cuda")}


class Table(ABC):
    """Takes every row that is a set of flat arrays of the right dtypes, and declines the others.

    It also declines the rows in `shared` memory. `survey` describes the `cells`.
    """

    name: ClassVar[str]
    device_type: ClassVar[str]
    block: ClassVar[int]  # the elements that its kernels take at a time
    needs_self_check: ClassVar[bool] = False  # before each form's first use
    is_capturable: ClassVar[bool] = False  # whether it can count steps on the device
    is_one_call: ClassVar[bool] = False  # whether its job's update never returns to Python midway
    has_float16: ClassVar[bool] = True

    def __init__(self, batches: Sequence[Batch], shared: Collection[int] = ()) -> None:
        self.variants: list[Variants] = []
        self.tensors: list[Any] = []  # keeps all the memory alive until the job is done
        layout: list[int] = []
        height = widest = self.norms = 0
        for batch in batches:
            self.variants.append(variants := variants_of(batch.program, batch.state_dtype))
            program, rows, operands = batch.program, len(batch.params), len(batch.operands)
            for column in batch.columns:
                self.tensors += column
            counts = ON_DEVICE if batch.capturable else program.steps
            layout += rows, operands, counts, variants.address
            height, widest = height + rows, max(widest, operands)
            self.norms = max(self.norms, len(program.norms))
        if odd := [kind for kind in set(map(type, self.tensors)) if not is_plain(kind)]:
            self.tensors = [None if type(x) in odd else x for x in self.tensors]

        self.cells = cells = np.zeros((height, ADDRESSES + widest), np.int64)
        self.spans = np.zeros((2, height * (widest + 1)), np.int64)
        self.taken, self.size, self.kinds = survey(
            id(self.tensors),
            np.array(layout, np.int64),
            _DEVICE_TYPES[self.device_type],
            ALL_KINDS if self.has_float16 else WITHOUT_FLOAT16,
            cells,
            self.spans,
        )
        if batches[0].seeds and (batches[0].state_dtype or self.kinds & ROUNDED):
            cells[:, FIRST_ELEMENT] = np.concatenate([x.first_elements() for x in batches])

        self.declined: dict[int, list[int]] = defaultdict(list)  # each batch's rows
        if shared or self.taken < height:
            cells[list(shared), KIND] = -1
            starts = [rows.start for rows in rows_of(batches)]
            for row in np.flatnonzero(cells[:, KIND] < 0).tolist():
                self.declined[index := int(cells[row, BATCH])].append(row - starts[index])
            self.taken = np.count_nonzero(cells[:, KIND] >= 0)
        for index, batch in enumerate(batches):
            if batch.program.stages:  # checked here, but run a stage at a time by another job
                cells[cells[:, BATCH] == index, KIND] = -1
                self.taken = np.count_nonzero(cells[:, KIND] >= 0)

    @cached_property
    def forms(self) -> dict[Form, slice | Integers]:
        """The rows that were taken, in sets that share their kernels."""
        cells, distinct = self.cells, list(dict.fromkeys(self.variants))
        if self.taken == len(cells) > 0 and len(distinct) == self.kinds.bit_count() == 1:
            indices = cells[:, DEVICE].tobytes()
            if indices[8:] == indices[:-8]:  # the usual case, at a tenth of the cost
                return {self._form(0): slice(None)}
        programs = np.array(list(map(distinct.index, self.variants)))[cells[:, BATCH]]
        keys = ((cells[:, DEVICE] + 1) * len(distinct) + programs) * len(KINDS) + cells[:, KIND]
        keys[cells[:, KIND] < 0] = -1
        sets = (np.flatnonzero(keys == key) for key in sorted(set(keys.tolist()) - {-1}))
        return {self._form(rows[0]): rows for rows in sets}

    def _form(self, row: int) -> Form:
        cells = self.cells[row].tolist()
        device = torch.device(self.device_type, None if cells[DEVICE] < 0 else cells[DEVICE])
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
