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
        if not (self.groups is None or callable(self.groups)):
            raise LabError("groups must be a function of the model, such as `headway.muon_groups`")
        if not isinstance(self.metrics, Mapping):
            raise LabError('metrics must be a dictionary, such as {"accuracy": accuracy}')
        if self.metrics.get(self.objective) is accuracy:
            raise LabError("the objective is minimised, so use `error_rate` in place of `accuracy`")
        if "loss" in self.metrics:
            raise LabError("a metric cannot be called 'loss'")
        look_up("objective", self.objective, {"loss": self.loss, **self.metrics})
        self.multiplier(0.0)

    def compute_loss(self, model: nn.Module, batch: Any) -> Tensor:
        if getattr(self.loss, "__module__", "").startswith("torch.nn."):
            inputs, targets = _pair(batch, "one of torch's criteria")
            return self.loss(model(inputs), targets)
        return self.loss(model, batch)

    def multiplier(self, progress: float) -> float:
        if callable(self.schedule):
            return self.schedule(progress)
        return look_up("schedule", self.schedule, SCHEDULES)(progress)


def accuracy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """A metric for batches of inputs and class indices, shaped as for `cross_entropy`.

    Targets of -100 are padding, and do not count.
    """
    inputs, targets = _pair(batch, "this metric")
    scores: Tensor = model(inputs)
    if scores.ndim < 2 or scores.size(1) < 2 or scores[:, 0].shape != targets.shape:
        raise LabError(
            f"accuracy needs a score for each class along dimension 1, and class indices, but got "
            f"shapes {tuple(scores.shape)} and {tuple(targets.shape)}; write a metric of your own"
        )
    return (scores.argmax(dim=1) == targets).sum() / (targets.long() != -100).sum()


def error_rate(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """One minus `accuracy`, which can serve as an objective."""
    return 1 - accuracy(model, batch)


def _pair(batch: Any, user: str) -> Any:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise LabError(
            f"{user} needs batches of (inputs, targets), and this {type(batch).__name__} is not; "
            "write a function of the model and the batch"
        )
    return batch
