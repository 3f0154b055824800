"""Turns a validated step into jobs, one or more for each engine."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headway.engines.dispatch.validation import Validated, validate
from headway.engines.matrices.job import MatrixJob
from headway.engines.portable.job import portable_jobs
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.job import Job
from headway.engines.tensors.norms import Squares
from headway.rules.projections import TOTAL_NORM


class Plan(NamedTuple):
    """A step that has passed every check, and so far has changed nothing."""

    batches: Sequence[Batch]
    jobs: list[Job]
    is_one_call: bool  # if so, no interrupt can leave it half done

    def run(self) -> None:
        must_pool = False
        for batch in self.batches:
            must_pool |= batch.program.is_global or bool(batch.dtensors and batch.program.norms)
            if batch.dtensors:
                torch.autograd.graph.increment_version(batch.dtensors)
        squares = self.measure() if must_pool and self.jobs else None
        for job in self.jobs:
            job.run(squares)

    def measure(self) -> Squares:
        squares = Squares(self.batches)
        for job in self.jobs:
            job.measure(squares)
        squares.pool()
        return squares


def plan(step: Validated, grad_norm: Tensor | None = None) -> Plan:
    """`grad_norm` is for the batches that clip."""
    batches = step.batches if grad_norm is None else [_given(x, grad_norm) for x in step.batches]
    jobs: list[Job] = [step.table.job(batches)] if step.table else []
    for part, fused in step.rest:
        if not part.program.stages:
            part = part if grad_norm is None else _given(part, grad_norm)
            jobs += [fused.copying_job(part)] if fused else portable_jobs(part)
    for batch in batches:
        if stages := batch.program.stages:
            jobs.append(MatrixJob(batch, stages, partial(_run_stage, engine=step.engine)))
    return Plan(batches, jobs, len(jobs) == 1 and bool(step.table and step.table.is_one_call))


def gradient_norm(checked: Sequence[Batch], engine: str) -> Tensor:
    """The Euclidean norm of all the gradients in batches that have been validated."""
    grads = [Batch(TOTAL_NORM, [], [x.grads], dtensors=x.dtensors) for x in checked]
    return plan(validate(grads, engine, is_checked=True)).measure().total[0, 0].sqrt()


def _given(batch: Batch, grad_norm: Tensor) -> Batch:
    if not batch.program.clips:
        return batch
    number = grad_norm.item() if grad_norm.is_cpu and not batch.capturable else grad_norm
    return batch._replace(numbers=[*batch.numbers, number])


def _run_stage(stage: Batch, engine: str) -> None:
    plan(validate([stage], engine, is_checked=True)).run()
