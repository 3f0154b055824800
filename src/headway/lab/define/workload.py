"""A training problem, described once for all contenders."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.optim.optimizer import ParamsT

from headway.lab.define.batches import PADDING, count_examples, count_targets
from headway.lab.errors import LabError, check_count, check_number, look_up

type Data = Iterable[Any] | Callable[[], Iterable[Any]]
type Measure = Callable[[Any, Any], Tensor | float]

TRAINING_LOSS = "train/loss"  # the mean over the batches since the last evaluation

# Each takes the progress from 0 to 1 and the share of the run that warms up, and gives the decay.
SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "constant": lambda progress, warm: 1.0,
    "linear": lambda progress, warm: 1.0 if progress <= warm else (1 - progress) / (1 - warm),
    "cosine": lambda progress, warm: (1 + math.cos(math.pi * progress)) / 2,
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
        objective: What to minimise: "loss", one of the metrics, or "train/loss" to tune for and
            judge by the training loss alone.
        schedule: The learning rate's multiplier as a function of progress from 0 to 1, or
            "constant", "linear" or "cosine".
        steps: The optimizer steps in a run, unless `compare` is given another.
        groups: What the optimizer is given, if not `model.parameters()`.
        name: Shown in reports.
        weight: How much a batch counts in an evaluation's means. By default, its examples. For the
            loss, criteria and `accuracy`, its class indices other than -100, if it has any.
        warmup: For how long the learning rate rises from zero: a number of steps, or a share of the
            run if it is below 1. By default, 5% for "linear" and "cosine", and otherwise none.
        max_grad_norm: Clip the gradients to this norm before each step.
        accumulate: The batches in each step, whose losses are averaged.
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
    weight: Callable[[Any], float] | None = None
    warmup: float | None = None
    max_grad_norm: float | None = None
    accumulate: int = 1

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
        for name in {"loss", TRAINING_LOSS} & set(self.metrics):
            raise LabError(f"a metric cannot be called {name!r}")
        look_up("objective", self.objective, dict.fromkeys([*self.measures, TRAINING_LOSS]))
        check_count("accumulate", self.accumulate, 1, 100_000)
        if self.warmup is not None:
            check_number("warmup", self.warmup, "[0, inf)")
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, "(0, inf]")
        self.multiplier(1, 1)

    @property
    def measures(self) -> dict[str, Measure]:
        return {"loss": self.loss, **self.metrics}

    def compute_loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss: Tensor = _apply(self.loss, model, batch)
        return loss

    def evaluate(self, name: str, model: nn.Module, batch: Any) -> float:
        value = _apply(self.measures[name], model, batch)
        if math.prod(getattr(value, "shape", ())) != 1:
            raise LabError(f"the metric {name!r} must give one number for a batch")
        return float(value.item() if hasattr(value, "item") else value)

    def weights_of(self, batch: Any) -> dict[str, float]:
        """For each of the `measures`."""
        if self.weight:
            return dict.fromkeys(self.measures, float(self.weight(batch)))
        targets, examples = count_targets(batch), count_examples(batch)
        return {"loss": targets} | {
            name: targets if metric in (accuracy, error_rate) or _is_criterion(metric) else examples
            for name, metric in self.metrics.items()
        }

    def multiplier(self, step: int, steps: int) -> float:
        """The learning rate's, in the middle of one of a run's `steps`, counting from 1."""
        progress, warm = (step - 0.5) / steps, self.warmup
        if warm is None:
            warm = 0.05 * (self.schedule in ("linear", "cosine"))
        warm = warm / steps if warm >= 1 else warm
        if not callable(self.schedule):
            decay = look_up("schedule", self.schedule, SCHEDULES)(progress, warm)
        elif not 0 <= (decay := float(self.schedule(progress))) < math.inf:
            raise LabError(f"the schedule gives {decay:g} at {progress:g}, which cannot scale lr")
        return decay * progress / warm if progress < warm else decay


def _apply(measure: Measure, model: nn.Module, batch: Any) -> Any:
    """A loss or a metric, which can be one of torch's criteria."""
    if _is_criterion(measure):
        inputs, targets = _pair(batch, "one of torch's criteria")
        return measure(model(inputs), targets)
    return measure(model, batch)


def accuracy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """A metric for batches of inputs and class indices, shaped as for `cross_entropy`.

    Targets of -100 are padding, and do not count.
    """
    inputs, targets = _pair(batch, "this metric")
    scores: Tensor = model(inputs)
    fits = scores.ndim > 1 and scores.size(1) > 1 and scores[:, 0].shape == targets.shape
    if not fits or (scores.ndim > 2 and scores.shape[:-1] == targets.shape):  # or fits two ways
        raise LabError(
            "accuracy needs a score for each class, plainly along dimension 1, and class indices, "
            f"but got shapes {tuple(scores.shape)} and {tuple(targets.shape)}; write your own"
        )
    correct: Tensor = scores.argmax(dim=1) == targets
    counted: Tensor = targets.long() != PADDING
    return correct.sum() / counted.sum()


def error_rate(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """One minus `accuracy`, which can serve as an objective."""
    return 1 - accuracy(model, batch)


def _is_criterion(measure: Measure) -> bool:
    function = measure.func if isinstance(measure, partial) else measure
    return isinstance(function, _Loss) or getattr(function, "__module__", "").startswith(
        "torch.nn."
    )


def _pair(batch: Any, user: str) -> Any:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise LabError(
            f"{user} needs batches of (inputs, targets), and this {type(batch).__name__} is not; "
            "write a function of the model and the batch"
        )
    return batch
