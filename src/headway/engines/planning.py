"""Turns batches into jobs: checks every row, picks its engine, and pools the global norms."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from headway.engines.memory import any_overlap, spans_of, untangle
from headway.engines.portable.job import PortableJob
from headway.engines.work import Batch, Job, Row, is_plain
from headway.rules.projections import TOTAL_NORM

if TYPE_CHECKING:
    from headway.engines.numba.job import NumbaJob

ENGINES = ("auto", "torch", "numba")


@dataclass(slots=True)
class Plan:
    """A step that has passed every check, and so far has changed nothing."""

    jobs: list[Job]
    is_global: bool
    inspected: list[Row]  # rows whose state tensors may have been replaced by better-fitting ones

    def run(self) -> None:
        squares = self.global_squares() if self.is_global and self.jobs else None
        for job in self.jobs:
            job.run(squares)

    def global_squares(self) -> Tensor:
        first, *rest = (job.global_squares() for job in self.jobs)
        return sum((part.to(first) for part in rest), first)


def plan(batches: Sequence[Batch], engine: str, inspect: Callable[[Row], None]) -> Plan:
    """`inspect` sees each row that the native survey does not vouch for, to mend or refuse it."""
    rows = (Row(batch, position) for batch in batches for position in range(len(batch)))
    fused = _fused_job(batches, engine)
    inspected = loose = fused.declined if fused else list(rows)
    for row in loose:
        inspect(row)

    spans = fused.spans if fused else spans_of(())
    if loose:
        spans = np.hstack([spans, spans_of(tensor for row in loose for tensor in row.operands)])
    shared: set[Row] = set()
    if any_overlap(spans):
        inspected = list(rows) if fused else loose
        shared = untangle(inspected)
        fused = _fused_job(batches, engine, shared)
        loose = fused.declined if fused else inspected

    jobs: list[Job] = [fused] if fused else []
    if loose:
        jobs += _jobs_for(loose, engine, shared)
    return Plan(jobs, any(batch.program.is_global for batch in batches), inspected)


def total_norm(tensors: list[Tensor], engine: str) -> Tensor:
    """The Euclidean norm of tensors that a plan has already checked."""
    measuring = plan([Batch(TOTAL_NORM, [], [tensors])], engine, lambda row: None)
    return measuring.global_squares()[0].sqrt()


def choose(tensors: Sequence[Tensor], engine: str) -> tuple[str, str]:
    """The engine for a parameter and the tensors that go with it, and the reason."""
    if engine == "torch":
        return "torch", 'engine="torch" was asked for'
    for kind in map(type, tensors):
        if not is_plain(kind):
            return "torch", f"{kind.__name__} is a tensor subclass with operations of its own"
    if not tensors[0].is_cpu:
        return "torch", f"the Numba engine cannot reach device {tensors[0].device}"
    if isinstance(job := _load_numba(), str):
        return "torch", job
    if tensors[0].dtype == torch.float16 and not job.has_float16:
        return "torch", "this processor cannot convert float16"
    return "numba", "plain tensors on the CPU"


@cache
def _load_numba() -> "type[NumbaJob] | str":
    """The engine's job class, or why it cannot run in this process."""
    try:
        from headway.engines.numba.job import NumbaJob
    except ImportError as error:
        return f"the Numba engine cannot be loaded ({error})"
    return NumbaJob


def _fused_job(
    batches: Sequence[Batch], engine: str, without: Collection[Row] = ()
) -> "NumbaJob | None":
    if engine == "torch" or not any(p.is_cpu for batch in batches for p in batch.columns[0]):
        return None
    job = _load_numba()
    return None if isinstance(job, str) else job(batches, without)


def _jobs_for(rows: Sequence[Row], engine: str, shared: set[Row]) -> list[Job]:
    """Parameters in `shared` memory get a job each, so that they are updated in turn."""
    jobs: list[Job] = []
    alike = defaultdict(list)
    for row in rows:
        batch, param = row.batch, row.param
        chosen, reason = choose(row.operands, engine)
        if chosen == "numba":
            from headway.engines.numba.staging import StagedJob

            jobs.append(StagedJob(batch.select([row.position])))
        elif engine == "numba":
            raise RuntimeError(f'engine="numba" cannot run this step: {reason}; use engine="auto"')
        elif row in shared:
            jobs.append(PortableJob(batch.select([row.position])))
        else:
            alike[batch, type(param), param.device, param.dtype].append(row.position)
    return jobs + [PortableJob(batch.select(positions)) for (batch, *_), positions in alike.items()]
