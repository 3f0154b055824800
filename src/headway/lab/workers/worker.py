"""Does runs in this process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from headway.lab.train import loop
from headway.lab.train.frozen import ModelCache
from headway.lab.train.loop import Setup
from headway.lab.train.records import Run, RunSpec

type Advance = Callable[[int], object]
type Runner = Callable[[Sequence[RunSpec], Advance], Iterator[Run]]  # yields runs as they finish


class Worker:
    """Does runs on one device, each after an untimed step that pays for any compiling."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        parts = {role: getattr(setup.workload, role) for role in ("train", "validation", "test")}
        moved = {role: data.to(device) for role, data in parts.items() if hasattr(data, "to")}
        self._setup = replace(setup, workload=replace(setup.workload, **moved))
        self._device, self._models = device, ModelCache(self._setup.workload, device)
        self._warm: set[str] = set()

    def warm_up(self, spec: RunSpec) -> None:
        if spec.contender not in self._warm:
            self._run(replace(spec, steps=1, least_gains=()), int)
            self._warm.add(spec.contender)

    def run(self, spec: RunSpec, advance: Advance = int) -> Run:
        self.warm_up(spec)
        return self._run(spec, advance)

    def run_all(self, specs: Sequence[RunSpec], advance: Advance) -> Iterator[Run]:
        return (self.run(spec, advance) for spec in specs)

    def _run(self, spec: RunSpec, advance: Advance) -> Run:
        run = loop.run(self._setup, spec, self._device, advance, self._models.build)
        return run if self._models.gave_a_true_copy() else self._run(spec, int)
