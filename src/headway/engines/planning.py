"""Turns batches into jobs: checks every row, and hands it to its engine."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from headway.engines import choice, fitting
from headway.engines.memory import Spans, any_overlap, spans_of, untangle
from headway.engines.norms import Squares
from headway.engines.portable.job import portable_jobs
from headway.engines.work import Batch
from headway.rules.projections import TOTAL_NORM

if TYPE_CHECKING:
    from headway.engines.flat.job import FlatJob


class Job(Protocol):
    """Some rows, checked and ready to run on one engine. Nothing changes before `run`."""

    def measure(self, squares: Squares) -> None:
        """Add the rows' squared norms to their lines."""

    def run(self, squares: Squares | None) -> None:
        """Update the rows and count the step, with pooled norms or else with their own."""


@dataclass(slots=True)
class Plan:
    """A step that has passed every check, and so far has changed nothing."""

    batches: Sequence[Batch]
    jobs: list[Job]
    spans: list[Spans]  # of every tensor, in no order
    shared: Collection[int] = ()  # the lines of parameters that share memory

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


def plan(batches: Sequence[Batch], engine: str, inspect: bool = True) -> Plan:
    """Mend the batches' state where it no longer fits, or raise `MisfitError`.

    Only rows that an earlier plan of the same step has seen can do without `inspect`.
    """
    planned = _assign(batches, engine, inspect)
    if any_overlap(planned.spans):
        return _assign(batches, engine, inspect=False, shared=untangle(batches))
    return planned


def gradient_norm(batches: Sequence[Batch], engine: str) -> Tensor:
    """The Euclidean norm of all the gradients in batches that a plan has already checked."""
    grads = [Batch(TOTAL_NORM, [], [x.grads], dtensors=x.dtensors) for x in batches]
    return _assign(grads, engine, inspect=False).measure().total[0, 0].sqrt()


def _assign(
    batches: Sequence[Batch], engine: str, inspect: bool, shared: Collection[int] = ()
) -> Plan:
    """One fused job takes all the rows that it can vouch for. Python looks at the rest."""
    lines = 0
    for batch in batches:
        batch.lines = range(lines, lines := lines + len(batch))
    rest: Mapping[Batch, Sequence[int]]
    if fused := _fused_job(batches, engine):
        planned, rest = Plan(batches, [fused], [fused.spans]), fused.decline(shared)
    else:
        planned, rest = Plan(batches, [], []), {batch: range(len(batch)) for batch in batches}
    planned.shared = shared

    parts: list[Batch] = []
    for batch, positions in rest.items():
        if inspect:
            fitting.inspect(batch, positions)
        parts += _alike(batch, positions, shared)
    for part in sorted(parts, key=lambda part: [*part.ordinals[:1]]):
        planned.jobs += _jobs_for(part, engine)
        planned.spans += map(spans_of, part.columns)
    return planned


def _fused_job(batches: Sequence[Batch], engine: str) -> "FlatJob | None":
    for batch in batches:
        for param in batch.params:
            if (name := choice.wanted(engine, param)) != "torch":
                job = choice.load(name)
                return None if isinstance(job, str) else job(batches)
    return None


def _alike(batch: Batch, positions: Sequence[int], shared: Collection[int]) -> Iterator[Batch]:
    """Parameters in `shared` memory stand alone, so that they are updated in turn."""
    kinds = list(zip(*(map(type, column) for column in batch.operands), strict=True))
    alike = defaultdict(list)
    for position in positions:
        param, line = batch.params[position], batch.lines[position]
        alone = line if line in shared else None
        alike[kinds[position], param.device, param.dtype, alone].append(position)
    return map(batch.select, alike.values())


def _jobs_for(batch: Batch, engine: str) -> Sequence[Job]:
    name, reason = choice.choose(batch.params[0], [type(x[0]) for x in batch.operands], engine)
    if name != "torch" and not isinstance(job := choice.load(name), str):
        from headway.engines.flat.copying import CopyingJob

        return [CopyingJob(batch, job)]
    if engine not in ("auto", "torch"):
        raise RuntimeError(f'engine="{engine}" cannot run this step: {reason}; use engine="auto"')
    return portable_jobs(batch)
