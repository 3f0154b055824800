"""The optimizers that can be compared, each with its search space."""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from headway.lab.define.space import MAX_KNOBS, Point, Space, fill, knobs
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError


@dataclass(frozen=True)
class Contender:
    """An optimizer, and the settings that it may be tuned over.

    Args:
        name: Shown in reports.
        factory: Called as `factory(params, **settings)`.
        space: The settings. A `Range` or a list of choices is tuned, also inside a tuple, and
            anything else is passed as it is. Put the most important first.
        groups: A function from the model to what the optimizer is given, if the workload has none.

    Examples:
        >>> Contender("radam", torch.optim.RAdam, {
        ...     "lr": Range(1e-4, 1e-1), "betas": (Range(0.5, 0.98, "momentum"), 0.999)}).name
        'radam'
    """

    name: str
    factory: Callable[..., Optimizer]
    space: Space
    groups: Callable[[Any], ParamsT] | None = None

    def __post_init__(self) -> None:
        tuned = knobs(self.space)
        if len(tuned) > MAX_KNOBS:
            raise LabError(f"{self.name} can have at most {MAX_KNOBS} ranges or lists to tune")
        if empty := [name for name, knob in tuned.items() if knob == []]:
            raise LabError(f"{self.name} has no choices for {empty[0]}")

    @property
    def is_users(self) -> bool:
        """Whether its code is neither torch's nor ours, and so may be edited between runs."""
        factory = self.factory.func if isinstance(self.factory, partial) else self.factory
        return factory.__module__.partition(".")[0] not in ("torch", "headway")

    def build(self, params: Any, point: Point) -> Optimizer:
        try:
            optimizer = self.factory(params, **fill(self.space, point))
        except Exception as error:
            error.add_note(f"While building {self.source(point, '...')}")
            raise
        if _needs_a_closure(optimizer):
            raise LabError(f"{self.name} needs a closure, but a study's step has one gradient")
        return optimizer

    def params_of(self, model: nn.Module, workload: Workload) -> Any:
        return (workload.groups or self.groups or nn.Module.parameters)(model)

    def line_for(self, workload: Workload, point: Point) -> str:
        """`source`, with the parameters as this workload gives them."""
        return without_addresses(
            self.source(point, "workload.groups(model)" if workload.groups else None)
        )

    def source(self, point: Point, params: str | None = None) -> str:
        """The line of Python that builds the optimizer at this point."""
        factory, settings = self.factory, fill(self.space, point)
        if isinstance(factory, partial):
            settings = factory.keywords | settings
            factory = factory.func
        own = f"{_name_of(self.groups, f'{self.name}.groups')}(model)"
        params = params or (own if self.groups else "model.parameters()")
        arguments = "".join(f", {key}={_literal(value)}" for key, value in settings.items())
        return f"{_name_of(factory, f'{self.name}.factory')}({params}{arguments})"


def set_mode(optimizer: Optimizer, mode: Literal["train", "eval"]) -> None:
    """A schedule-free optimizer is trained at one point, and evaluated at another."""
    if hasattr(optimizer, mode):
        getattr(optimizer, mode)()


def _needs_a_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _literal(value: Any) -> str:
    return f"torch.tensor({value.tolist()})" if isinstance(value, Tensor) else repr(value)


def _name_of(function: Any, otherwise: str) -> str:
    name = getattr(function, "__name__", "")
    for home in "headway", "headway.lab", "torch.optim":
        if getattr(sys.modules[home], name, None) is function:
            return f"{home}.{name}"
    return name if name.isidentifier() else otherwise


def without_addresses(text: str) -> str:
    """A repr that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
