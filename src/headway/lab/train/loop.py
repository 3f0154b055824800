"""The one training loop."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from headway.lab.define.batches import copy_of
from headway.lab.define.contenders import Contender, set_mode
from headway.lab.define.workload import Data, Workload
from headway.lab.errors import LabError
from headway.lab.train.data import endless, one_pass
from headway.lab.train.environment import describe
from headway.lab.train.failures import is_divergence
from headway.lab.train.model import build_model, evaluating
from headway.lab.train.randomness import own_randomness, restore_generators, seed_everything
from headway.lab.train.records import Curves, Run, RunSpec, key_of
from headway.lab.train.snapshots import Snapshots

CHECK_EVERY = 25  # steps between looks at the loss, each of which waits for the device
BLOW_UP = 1e4  # a training loss this many times the untrained one has diverged


@dataclass(frozen=True)
class Setup:
    """All that a worker needs in order to do any of a study's runs."""

    workload: Workload
    contenders: dict[str, Contender]
    bfloat16: bool
    threads: int
    snapshot_path: Callable[[RunSpec], Path] | None = None
    copies_batches: bool = False  # for a workload that writes to them


def run(
    setup: Setup,
    spec: RunSpec,
    device: torch.device,
    advance: Callable[[int], object] = int,
    build: Callable[[int], nn.Module] | None = None,
) -> Run:
    """Train one model, which `build` gives for a seed. `advance` is told of the steps taken."""
    build = build or partial(build_model, setup.workload, device=device)
    with isolated(device, setup.threads):
        trainer = _Trainer(setup, spec, device, build(spec.seed))
        try:
            trainer.train(advance)
        except Exception as error:
            untrained = partial(build, spec.seed)
            if not (trainer.step and is_divergence(error, trainer.model, untrained, trainer.retry)):
                line = setup.contenders[spec.contender].source(spec.point, "...")
                error.add_note(
                    f"At step {trainer.step} of {spec.contender}, seed {spec.seed}: {line}"
                )
                raise
            trainer.diverged_at = trainer.step
    return Run(
        spec, trainer.steps, trainer.seconds, trainer.curves, trainer.diverged_at, describe(device)
    )


@contextmanager
def isolated(device: torch.device, threads: int) -> Iterator[None]:
    """With its own threads, generators and current GPU, which `.cuda()` in a workload means."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    try:
        with current, own_randomness(device), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)


class _Trainer:
    def __init__(self, setup: Setup, spec: RunSpec, device: torch.device, model: nn.Module) -> None:
        self.setup, self.workload, self.spec, self.device = setup, setup.workload, spec, device
        self.model, self.params = model, list(model.parameters())
        self.step = 0  # the one in hand, counting from 1
        self.retry: Callable[[], object] = tuple  # repeats the last call of the workload's code
        contender = setup.contenders[spec.contender]
        self.optimizer = contender.build(contender.params_of(self.model, self.workload), spec.point)
        self.base_lrs: list[float] = []
        if self.workload.schedule != "constant" or self.workload.warmup:
            if any(group.get("lr") is None for group in self.optimizer.param_groups):
                raise LabError(f"{contender.name} has no lr for the schedule to scale")
            self.base_lrs = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.batches = self._own(endless(self.workload.train, spec.seed, device))
        self.steps: list[int] = []
        self.seconds: list[float] = []
        self.curves: Curves = defaultdict(list)
        self.diverged_at: int | None = None

    def train(self, advance: Callable[[int], object]) -> None:
        total, count, path = self.spec.steps, self.spec.evaluations, self.setup.snapshot_path
        snapshots = Snapshots(path(self.spec) if path else None, self.device)
        self._record(0, 0.0, None)
        limit = BLOW_UP * max(1.0, abs(self.curves["validation/loss"][0]))
        step, seconds, losses = self._resume(saved) if (saved := snapshots.load()) else (0, 0.0, [])

        for stop in sorted({math.ceil(total * index / count) for index in range(1, count + 1)}):
            if stop <= self.steps[-1]:
                continue
            while step < stop:
                if step and snapshots.is_due:
                    snapshots.save(self._state((step, seconds, losses)))
                first, step, began = step, min(step + CHECK_EVERY, stop), perf_counter()
                losses += (latest := self._take_steps(first, step))
                seconds += perf_counter() - began
                advance(step - first)
                if not -math.inf < sum(latest) <= limit * len(latest):
                    self.diverged_at = step
                    return
            if not self._record(stop, seconds, fmean(losses) if losses else None):
                self.diverged_at = stop
            if self.diverged_at or self._is_hopeless():
                return
            losses = []

    def _is_hopeless(self) -> bool:
        start, *later = self.curves[key_of(self.workload.objective)]
        (least,) = self.spec.least_gains[len(later) - 1 : len(later)] or [None]
        return least is not None and start - later[-1] < least

    def _state(self, position: tuple[int, float, list[float]]) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "evaluations": (self.steps, self.seconds, dict(self.curves)),
            "position": position,
        }

    def _resume(self, saved: dict[str, Any]) -> tuple[int, float, list[float]]:
        """Return the step, the seconds so far, and the losses since the last evaluation."""
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.steps, self.seconds, self.curves = saved["evaluations"]
        step, seconds, losses = saved["position"]
        deque(
            islice(self.batches, step * self.workload.accumulate), maxlen=0
        )  # no iterable can seek, so replay
        restore_generators(saved["generators"], self.device)
        return step, seconds, losses

    def _take_steps(self, first: int, last: int) -> list[float]:
        """Return their losses, less any NaN that did no harm, as from a batch of padding."""
        workload, optimizer, losses = self.workload, self.optimizer, []
        for step in range(first + 1, last + 1):
            self.step = step
            if self.base_lrs:
                multiplier = workload.multiplier(self.step, self.spec.steps)
                for group, lr in zip(optimizer.param_groups, self.base_lrs, strict=True):
                    group["lr"] = lr * multiplier
            self.model.zero_grad()
            for batch in islice(self.batches, workload.accumulate):
                self.retry = partial(self._backward, batch)
                losses.append(self._backward(batch))
            if workload.max_grad_norm:
                nn.utils.clip_grad_norm_(self.params, workload.max_grad_norm)
            optimizer.step()
        values: list[float] = torch.stack(losses).flatten().tolist()
        numbers = [value for value in values if not math.isnan(value)]
        is_harmed = numbers != values and any(x.isnan().any() for x in self.model.parameters())
        return values if is_harmed else numbers

    def _backward(self, batch: Any) -> Tensor:
        with self._precision():
            loss = self.workload.compute_loss(self.model, batch)
        (loss / count if (count := self.workload.accumulate) > 1 else loss).backward()
        return loss.detach()

    def _record(self, step: int, seconds: float, train_loss: float | None) -> bool:
        """Evaluate, and add a point to the curves unless the model has diverged."""
        set_mode(self.optimizer, "eval")
        point = self._evaluate("validation", self.workload.validation)
        if self.workload.test is not None and self.spec.phase != "tuning":
            point |= self._evaluate("test", self.workload.test)
        set_mode(self.optimizer, "train")
        judged = [
            x
            for name, x in point.items()
            if name.split("/", 1)[1] in ("loss", self.workload.objective)
        ]
        if not all(map(math.isfinite, judged)):
            if step == 0:
                raise LabError(f"the untrained model's loss is not finite: {point}")
            return False
        self.steps.append(step)
        self.seconds.append(seconds)
        for name, value in {"train/loss": train_loss, **point}.items():
            self.curves[name].append(value if value is not None and math.isfinite(value) else None)
        return True

    def _evaluate(self, role: str, data: Data) -> dict[str, float]:
        sums, totals = (dict.fromkeys(self.workload.measures, 0.0) for _ in range(2))
        with own_randomness(self.device), self._precision(), evaluating(self.model):
            seed_everything(self.spec.seed, 0, 1)
            for batch in self._own(one_pass(data, role, self.device, is_first=not self.steps)):
                for name, weight in self.workload.weights_of(batch).items():
                    if weight:
                        self.retry = partial(self._measure, name, batch)
                        sums[name] += weight * self.workload.evaluate(name, self.model, batch)
                        totals[name] += weight
        if not all(totals.values()):
            raise LabError(f"nothing in the {role} data counts: every batch has weight 0")
        return {f"{role}/{name}": sums[name] / total for name, total in totals.items()}

    def _measure(self, name: str, batch: Any) -> None:
        with self._precision(), evaluating(self.model):
            self.workload.evaluate(name, self.model, batch)

    def _own(self, batches: Iterator[Any]) -> Iterator[Any]:
        return map(copy_of, batches) if self.setup.copies_batches else batches

    def _precision(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self.device.type, torch.bfloat16)
            if self.setup.bfloat16
            else nullcontext()
        )
