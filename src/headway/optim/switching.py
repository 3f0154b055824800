"""Carries a torch optimizer's settings and state over to its counterpart here."""

import gc
from operator import mul
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler

if TYPE_CHECKING:
    from headway.optim.base import RuleOptimizer

_TORCHS_ALONE = {"dampening", "nesterov", "decoupled_weight_decay"}
_SCHEDULED = "initial_lr", "max_lr", "min_lr"  # what schedulers keep in a group


def switch[T: "RuleOptimizer"](kind: type[T], old: Optimizer, overrides: dict[str, Any]) -> T:
    name = kind.__name__
    if kind.counterpart is None or not isinstance(old, kind.counterpart):
        wanted = f"torch.optim.{kind.counterpart.__name__}" if kind.counterpart else "none"
        raise TypeError(f"{name} can take over from {wanted}, not from {type(old).__name__}")

    groups = []
    for group in old.param_groups:
        is_decoupled = bool(group.get("decoupled_weight_decay"))
        if group["weight_decay"] and is_decoupled != kind.has_decoupled_decay:
            better = "AdamWT" if is_decoupled else "AdamT"
            raise ValueError(f"{name} would apply this weight decay in another way; use {better}")
        if group.get("dampening") and "lr" not in overrides:
            raise ValueError(f"{name} has no dampening; pass lr, times 1 − dampening")
        if "lr" in overrides and "initial_lr" in group and not group["lr"]:
            raise ValueError("a schedule that is now at zero cannot be rescaled to another lr")
        dropped = _TORCHS_ALONE | overrides.keys()
        groups.append({key: value for key, value in group.items() if key not in dropped})
    shared = {key: value for key, value in old.defaults.items() if key in kind.rule.settings}
    new = kind(groups, **shared | overrides)

    checkpoint = new.state_dict()
    for group, saved in zip(new.param_groups, checkpoint["param_groups"], strict=True):
        slots = kind.rule.read(group)[0].slots
        for param, key in zip(group["params"], saved["params"], strict=True):
            if state := dict(old.state.get(param, {})):
                if "variance" in slots:  # centered RMSprop keeps the mean square instead
                    state["variance"] = _variance(state.pop("square_avg"), state["grad_avg"])
                levels = (x for x in state if f"{x}_trend" in slots)
                trends = {f"{x}_trend": torch.zeros_like(state[x]) for x in levels}
                checkpoint["state"][key] = {"step": 0, **state, **trends}
    new.load_state_dict(checkpoint)
    _hand_over_schedulers(old, new, "lr" in overrides)
    return new


def _hand_over_schedulers(old: Optimizer, new: Optimizer, has_new_lr: bool) -> None:
    """An optimizer does not know its schedulers, and those inside another are easily missed."""
    factors = [1.0] * len(new.param_groups)
    for index, (was, now) in enumerate(zip(old.param_groups, new.param_groups, strict=True)):
        if has_new_lr and "initial_lr" in now:
            factors[index] = float(now["lr"] / was["lr"])
            now.update({key: now[key] * factors[index] for key in _SCHEDULED if key in now})
    if all("initial_lr" in group for group in new.param_groups):
        ConstantLR(new, factor=1.0)  # which marks `step`, as the others did to the old one's
    for item in gc.get_objects():
        if issubclass(type(item), LRScheduler) and getattr(item, "optimizer", None) is old:
            item.optimizer = new
            for name in {"base_lrs", "max_lrs"} & vars(item).keys():
                setattr(item, name, list(map(mul, getattr(item, name), factors)))


def _variance(mean_square: Tensor, mean: Tensor) -> Tensor:
    if mean.is_complex():
        return torch.view_as_complex(_variance(*map(torch.view_as_real, (mean_square, mean))))
    return (mean_square - mean * mean).clamp_min(0)
