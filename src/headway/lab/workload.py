"""A training problem, described once for all contenders."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from headway.lab.errors import LabError, look_up

Data = Iterable[Any] | Callable[[], Iterable[Any]]
Measure = Callable[[Any, Any], Tensor | float]


def _warm_up(progress: float) -> float:
    return min(1.0, progress / 0.05)


SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: min(_warm_up(progress), (1 - progress) / 0.95),
    "cosine": lambda progress: _warm_up(progress) * (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Workload:
    """What to train, on what, and for how long.

    Args:
        model: Builds a new model. Torch, NumPy and `random` are seeded before each call.
        loss: `loss(model, batch)`, a mean over the batch. One of torch's own criteria, such as
            `cross_entropy`, is applied to `model(inputs)` and `targets` for batches of those two.
        train: A DataLoader, a list, or a function that returns an iterator of batches. It is
            started again whenever it ends.
        validation: Batches that settings are chosen on.
        test: Batches that the winners are judged on. Without them, validation serves.
        metrics: More things to report, each a mean over the batch like `loss`.
        objective: What to minimise: "loss", or one of the metrics.
        schedule: The learning rate's multiplier as a function of progress from 0 to 1, or
            "constant", or "linear" or "cosine", which warm up for 5% of the steps.
        steps: The length of a run, unless `compare` is given another.
        groups: What the optimizer is given, if not `model.parameters()`.
        name: Shown in reports.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    train: Data
    validation: Data
    test: Data | None = None
    metrics: Mapping[str, Measure] = field(default_factory=dict)
    objective: str = "loss"
    schedule: str | Callable[[float], float] = "constant"
    steps: int = 1000
    groups: Callable[[Any], ParamsT] | None = None
    name: str = "workload"

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise LabError(
                "model must be a function that builds a new model, such as `lambda: Net()`"
            )
        if "loss" in self.metrics:
            raise LabError("a metric cannot be called 'loss'")
        look_up("objective", self.objective, {"loss": self.loss, **self.metrics})
        self.multiplier(0.0)

    def compute_loss(self, model: nn.Module, batch: Any) -> Tensor:
        if getattr(self.loss, "__module__", "").startswith("torch.nn."):
            inputs, targets = batch
            return self.loss(model(inputs), targets)
        return self.loss(model, batch)

    def multiplier(self, progress: float) -> float:
        schedule = self.schedule
        return (schedule if callable(schedule) else look_up("schedule", schedule, SCHEDULES))(
            progress
        )


def accuracy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """A metric for batches of inputs and class indices."""
    inputs, targets = batch
    correct: Tensor = model(inputs).argmax(dim=1) == targets
    return correct.float().mean()
