"""The contenders that come with headway, each with its search space."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import headway
from headway.lab.define.contenders import Contender
from headway.lab.define.space import Range
from headway.lab.define.torch_muon import MuonWithAdamW
from headway.lab.errors import LabError, look_up

# Families share their ranges, and all share one order: lr, momentum, weight decay, their own.
_ANY_SIZE, _ANY_RATE = (1e-12, 1e6), (0.0, 0.99999)  # limits, which stand in for (0, ∞) and [0, 1)


def _lr(high: float, default: float) -> Range:
    """From the rates that fine-tuning takes."""
    return Range(1e-6, high, "log", default, _ANY_SIZE)


_BETA = Range(0.5, 0.98, "momentum", 0.9, _ANY_RATE)
_BETAS = _BETA, Range(0.9, 0.999, "momentum", 0.999, _ANY_RATE)
_L2 = Range(1e-6, 1e-2, "log", 0.0, _ANY_SIZE)
_ADAM: dict[str, Any] = {"lr": _lr(0.1, 1e-3), "betas": _BETAS, "weight_decay": _L2}
_ADAMW = _ADAM | {"weight_decay": Range(1e-4, 1.0, "log", 0.01, _ANY_SIZE)}
_SGD: dict[str, Any] = {"lr": _lr(3.0, 0.03), "momentum": _BETA, "weight_decay": _L2}
_ACUTUM = _SGD | {"lr": _lr(3.0, 0.1), "momentum": Range(0.5, 1.0, "linear", 1.0, (0.0, 1.0))}
_RMSPROP: dict[str, Any] = {
    "lr": _lr(0.03, 1e-3),
    "momentum": Range(0.0, 0.95, "momentum", 0.0, _ANY_RATE),
    "alpha": replace(_BETAS[1], default=0.99),
    "weight_decay": _L2,
}
_ADADELTA: dict[str, Any] = {"lr": _lr(30.0, 1.0), "rho": _BETA, "weight_decay": _L2}
_PARTIAL = Range(0.0625, 0.25, "log", 0.125, (1e-3, 0.5))
_FINAL_RATIO = Range(1.0, 1000.0, "log", 100.0, _ANY_SIZE)
_PHI = Range(0.0, 1.0, "linear", 0.5, (0.0, 1.0))
_TREND = {"phis": (_PHI, 0.5)}
_FUSED, _FOREACH = {"fused": True}, {"foreach": True}

_ENTRIES: list[tuple[Any, ...]] = [
    ("adamt", headway.AdamT, _ADAM | _TREND),
    ("adamwt", headway.AdamWT, _ADAMW | _TREND),
    ("acutum", headway.Acutum, _ACUTUM),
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
    ("padam", headway.Padam, _ADAM | {"lr": _SGD["lr"], "partial": _PARTIAL}),
    ("adabound", headway.AdaBound, _ADAM | {"final_ratio": _FINAL_RATIO}),
]
BUILT_IN = {entry[0]: Contender(*entry) for entry in _ENTRIES}


def built_in(optimizer: str, /, name: str | None = None, **changes: Any) -> Contender:
    """One of the built-in contenders, with other ranges or with some settings fixed.

    Args:
        optimizer: Its name, such as "adamw".
        name: What to call it in reports, if it is compared with another form of itself.
        **changes: A `Range` or a list to tune, or a value to fix. `beta1` and `beta2` stand for the
            two parts of `betas`, and likewise for other pairs.

    Examples:
        >>> built_in("adamw", lr=Range(1e-5, 1e-3), beta2=0.95).space["betas"][1]
        0.95
    """
    contender = look_up("optimizer", optimizer.lower(), BUILT_IN).with_settings(**changes)
    return replace(contender, name=name or contender.name)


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
        elif not isinstance(entry, Contender):
            raise LabError(f"an optimizer must be a name or a Contender, got {entry!r}")
        if entry.space.get("fused") is True and not (can_fuse or entry.is_users):
            space = {key: value for key, value in entry.space.items() if key != "fused"}
            entry = replace(entry, space=space | _FOREACH)
        found.append(entry)
    names = [contender.name for contender in found]
    if len(names) < 2 or len(set(names)) < len(names):
        raise LabError(f"a comparison needs two or more optimizers, each named once, got {names}")
    return found
