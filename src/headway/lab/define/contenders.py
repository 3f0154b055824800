"""The optimizers that can be compared, each with its search space."""

import inspect
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

import headway
from headway.lab.define.space import MAX_KNOBS, Point, Space, fill, knobs
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError, look_up
from headway.optim.groups import combine_groups


@dataclass(frozen=True)
class Contender:
    """An optimizer, and the settings that it may be tuned over.

    Args:
        name: Shown in reports.
        factory: Called as `factory(params, **settings)`.
        space: The settings. A `Range` or a list of choices is tuned, also inside a tuple, and
            anything else is passed as it is. With nothing to tune, it is a fixed baseline.
        groups: A function from the model to what the optimizer is given. If the workload has groups
            too, each parameter gets the settings of both.

    Examples:
        >>> from headway.lab import Range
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

    def with_settings(self, **changes: Any) -> "Contender":
        """A copy with other ranges or fixed values. `beta1` is the first of `betas`, and so on."""
        space, known = dict(self.space), self.settings()
        for key, value in changes.items():
            look_up(f"setting of {self.name}", key, known)
            pair = space.get(plural := f"{key[:-1]}s", known.get(plural))
            if key[-1] in "12" and isinstance(pair, tuple):
                space[plural] = (value, pair[1]) if key.endswith("1") else (pair[0], value)
            else:
                space[key] = value
        return replace(self, space=space)

    def settings(self) -> dict[str, Any]:
        """Each that the optimizer is known to take, with its range, its value or its default."""
        factory = self.factory
        is_ours = isinstance(factory, type) and issubclass(factory, headway.RuleOptimizer)
        owners: list[Any] = [headway.RuleOptimizer, factory] if is_ours else [factory]
        taken = (
            x for owner in owners for x in list(inspect.signature(owner).parameters.values())[1:]
        )
        known = {x.name: x.default for x in taken if x.kind != x.VAR_KEYWORD} | dict(self.space)
        pairs = {key: x for key, x in known.items() if isinstance(x, tuple) and len(x) == 2}
        return known | {
            f"{key[:-1]}{i + 1}": pair[i] for key, pair in pairs.items() for i in (0, 1)
        }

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
        if workload.groups and self.groups:
            return combine_groups(workload.groups(model), self.groups(model))
        return (workload.groups or self.groups or nn.Module.parameters)(model)

    def line_for(self, workload: Workload, point: Point) -> str:
        """`source`, with the parameters as `params_of` gives them."""
        params = "workload.groups(model)" if workload.groups else None
        if params and self.groups:
            params = f"headway.lab.combine_groups({params}, {self._own_params})"
        return without_addresses(self.source(point, params))

    @property
    def _own_params(self) -> str:
        if not self.groups:
            return "model.parameters()"
        return f"{_name_of(self.groups, f'{self.name}.groups')}(model)"

    def source(self, point: Point, params: str | None = None) -> str:
        """The line of Python that builds the optimizer at this point."""
        factory, settings = self.factory, fill(self.space, point)
        if isinstance(factory, partial):
            settings = factory.keywords | settings
            factory = factory.func
        params = params or self._own_params
        arguments = "".join(f", {key}={_literal(value)}" for key, value in settings.items())
        return f"{_name_of(factory, f'{self.name}.factory')}({params}{arguments})"


def set_mode(optimizer: Optimizer, mode: Literal["train", "eval"]) -> None:
    """A schedule-free optimizer is trained at one point, and evaluated at another."""
    if hasattr(optimizer, mode):
        getattr(optimizer, mode)()


def _needs_a_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def written(value: Any) -> Any:
    """As JSON can hold it: itself if it is plain, and otherwise its repr."""
    value = value.item() if isinstance(value, np.generic) else value
    is_plain = value is None or type(value) in (bool, int, str)
    is_finite = type(value) is float and math.isfinite(value)
    return value if is_plain or is_finite else without_addresses(repr(value))


def _literal(value: Any) -> str:
    match value:
        case Tensor():
            return f"torch.tensor({value.tolist()})"
        case np.generic():
            return _literal(value.item())
        case (first, second) if type(value) is tuple:
            return f"({_literal(first)}, {_literal(second)})"
        case float() if math.isinf(value):
            return f'float("{value}")'
    return repr(value)


def _name_of(function: Any, otherwise: str) -> str:
    name = getattr(function, "__name__", "")
    for home in "headway", "headway.lab", "torch.optim":
        if getattr(sys.modules[home], name, None) is function:
            return f"{home}.{name}"
    return name if name.isidentifier() else otherwise


def without_addresses(text: str) -> str:
    """A repr that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
