"""The optimizers that can be compared, each with its search space."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

import headway
from headway.lab.define.space import MAX_KNOBS, Range, Space, fill, knobs
from headway.lab.define.torch_muon import MuonWithAdamW
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError, look_up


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
        if not 1 <= len(tuned) <= MAX_KNOBS:
            raise LabError(f"{self.name} must have 1 to {MAX_KNOBS} ranges or lists to tune")
        if empty := [name for name, knob in tuned.items() if knob == []]:
            raise LabError(f"{self.name} has no choices for {empty[0]}")

    @property
    def is_users(self) -> bool:
        """Whether its code is neither torch's nor ours, and so may be edited between runs."""
        factory = self.factory.func if isinstance(self.factory, partial) else self.factory
        return factory.__module__.partition(".")[0] not in ("torch", "headway")

    def build(self, params: Any, trial: Mapping[str, Any]) -> Optimizer:
        try:
            optimizer = self.factory(params, **fill(self.space, trial))
        except Exception as error:
            error.add_note(f"While building {self.source(trial, '...')}")
            raise
        if _needs_a_closure(optimizer):
            raise LabError(f"{self.name} needs a closure, but a study's step has one gradient")
        return optimizer

    def params_of(self, model: nn.Module, workload: Workload) -> Any:
        return (workload.groups or self.groups or nn.Module.parameters)(model)

    def source(self, trial: Mapping[str, Any], params: str | None = None) -> str:
        """The line of Python that builds this trial's optimizer."""
        factory, settings = self.factory, fill(self.space, trial)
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


# Families share their ranges, and all share one order: lr, momentum, weight decay, their own.
_BETA = Range(0.5, 0.98, "momentum", default=0.9)
_L2 = Range(1e-6, 1e-2, default=0.0)
_DECOUPLED = Range(1e-4, 1.0, default=0.01)
_ADAM: dict[str, Any] = {"lr": Range(1e-4, 1e-1), "betas": (_BETA, 0.999), "weight_decay": _L2}
_ADAMW = _ADAM | {"weight_decay": _DECOUPLED}
_SGD: dict[str, Any] = {"lr": Range(3e-3, 3.0), "momentum": _BETA, "weight_decay": _L2}
_RMSPROP: dict[str, Any] = _SGD | {
    "lr": Range(1e-5, 3e-2),
    "momentum": Range(0.0, 0.95, "momentum", default=0.0),
}
_ADADELTA: dict[str, Any] = {"lr": Range(0.03, 30.0), "rho": _BETA, "weight_decay": _L2}
_PHI = Range(0.0, 1.0, "linear", default=0.5)
_TREND = {"phis": (_PHI, 0.5)}
_FUSED, _FOREACH = {"fused": True}, {"foreach": True}

_ENTRIES: list[tuple[Any, ...]] = [
    ("adamt", headway.AdamT, _ADAM | _TREND),
    ("adamwt", headway.AdamWT, _ADAMW | _TREND),
    ("acutum", headway.Acutum, _SGD | {"momentum": Range(0.5, 1.0, "linear", default=1.0)}),
    ("muont", headway.MuonT, _ADAMW | _TREND, headway.muon_groups),
    ("muon", MuonWithAdamW, _ADAMW, headway.muon_groups),
    ("sgd", torch.optim.SGD, _SGD | _FUSED),
    ("adam", torch.optim.Adam, _ADAM | _FUSED),
    ("adamw", torch.optim.AdamW, _ADAMW | _FUSED),
    ("amsgrad", torch.optim.Adam, _ADAM | {"amsgrad": True} | _FUSED),
    ("nadam", torch.optim.NAdam, _ADAM | _FOREACH),
    ("nadamw", torch.optim.NAdam, _ADAMW | {"decoupled_weight_decay": True} | _FOREACH),
    ("rmsprop", torch.optim.RMSprop, _RMSPROP | _FOREACH),
    ("rmspropt", headway.RMSpropT, _RMSPROP | {"phi": _PHI}),
    ("adamax", torch.optim.Adamax, _ADAM | _FOREACH),
    ("adamaxt", headway.AdamaxT, _ADAM | {"phi": _PHI}),
    ("adadelta", torch.optim.Adadelta, _ADADELTA | _FOREACH),
    ("adadeltat", headway.AdadeltaT, _ADADELTA | {"phi": _PHI}),
    (
        "padam",
        headway.Padam,
        _ADAM | {"lr": _SGD["lr"], "partial": Range(0.0625, 0.25, default=0.125)},
    ),
    ("adabound", headway.AdaBound, _ADAM | {"final_ratio": Range(1.0, 1000.0, default=100.0)}),
]
BUILT_IN = {entry[0]: Contender(*entry) for entry in _ENTRIES}


def resolve(entries: Sequence[str | Contender] | str, params: Sequence[Tensor]) -> list[Contender]:
    """Look up the names, and give up torch's fused kernels where they would fail or be wrong."""
    if isinstance(entries, str):
        entries = [name.strip() for name in entries.split(",") if name.strip()]
    can_fuse = all(
        p.is_floating_point()
        and (p.is_contiguous() or p.is_contiguous(memory_format=torch.channels_last))
        for p in params
    )
    found = []
    for entry in entries:
        if isinstance(entry, str):
            entry = look_up("optimizer", entry.lower(), BUILT_IN)
            if any(p.grad is not None and p.grad.is_sparse for p in params):
                raise LabError(
                    f"{entry.name} needs dense gradients; build layers with sparse=False"
                )
            if "fused" in entry.space and not can_fuse:
                space = {key: value for key, value in entry.space.items() if key != "fused"}
                entry = replace(entry, space=space | _FOREACH)
        elif not isinstance(entry, Contender):
            raise LabError(f"an optimizer must be a name or a Contender, got {entry!r}")
        found.append(entry)
    names = [contender.name for contender in found]
    if len(names) < 2 or len(set(names)) < len(names):
        raise LabError(f"a comparison needs two or more optimizers, each named once, got {names}")
    return found
