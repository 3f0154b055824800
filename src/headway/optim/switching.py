"""Carries a torch optimizer's settings, state and schedulers over to its counterpart here."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler

from headway.optim.step.groups import Group
from headway.rules.trace.rule import Rule

_TORCHS_ALONE = {"dampening", "nesterov", "decoupled_weight_decay"}
_SCHEDULED = "initial_lr", "max_lr", "min_lr"  # what schedulers keep in a group
_PASS_IT = "pass it too, as in from_torch(optimizer, scheduler)"


def check_counterpart(old: Optimizer, counterpart: type[Optimizer] | None, name: str) -> None:
    if counterpart is None or not isinstance(old, counterpart):
        wanted = f"torch.optim.{counterpart.__name__}" if counterpart else "none"
        raise TypeError(f"{name} can take over from {wanted}, not from {type(old).__name__}")


def schedulers_of(old: Optimizer, given: Any) -> list[Any]:
    """Those given and those inside them, as in `SequentialLR`."""
    if given is None and any("initial_lr" in group for group in old.param_groups):
        raise ValueError(f"this optimizer has a scheduler; {_PASS_IT}, or [] if it has ended")
    found: list[Any] = []
    for scheduler in given if isinstance(given, list | tuple) else filter(None, [given]):
        if getattr(scheduler, "optimizer", None) is not old:
            raise ValueError(f"this {type(scheduler).__name__} is no scheduler of that optimizer")
        found += _with_inner(scheduler)
    return list({id(scheduler): scheduler for scheduler in found}.values())


def _with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, LRScheduler):
                yield from _with_inner(item)


def groups_of(
    old: Optimizer, overrides: Group, rule: Rule, name: str, decouples: bool
) -> list[Group]:
    """Copies without the settings that are overridden; ValueError if a meaning would change."""
    for group in old.param_groups:
        is_decoupled = bool(group.get("decoupled_weight_decay", isinstance(old, torch.optim.Muon)))
        if group["weight_decay"] and is_decoupled != decouples:
            better = "AdamWT" if is_decoupled else "AdamT"
            raise ValueError(f"{name} would apply this weight decay in another way; use {better}")
        if group.get("dampening") and "lr" not in overrides:
            raise ValueError(f"{name} has no dampening; pass lr, times 1 − dampening")
        if "lr" in overrides and "initial_lr" in group and not group["lr"]:
            raise ValueError("a schedule that is now at zero cannot be rescaled to another lr")
    dropped = (_TORCHS_ALONE - rule.settings.keys()) | overrides.keys()
    return [{key: x for key, x in was.items() if key not in dropped} for was in old.param_groups]


def copy_state(old: Optimizer, new: Optimizer, rule: Rule) -> None:
    checkpoint = new.state_dict()
    for group, saved in zip(new.param_groups, checkpoint["param_groups"], strict=True):
        slots = rule.read(group)[0].slots
        for param, key in zip(group["params"], saved["params"], strict=True):
            if state := dict(old.state.get(param, {})):
                if "variance" in slots:  # centered RMSprop keeps the mean square instead
                    state["variance"] = _variance(state.pop("square_avg"), state["grad_avg"])
                levels = (x for x in state if f"{x}_trend" in slots)
                trends = {f"{x}_trend": torch.zeros_like(state[x]) for x in levels}
                checkpoint["state"][key] = {"step": 0, **state, **trends}
    new.load_state_dict(checkpoint)


def hand_over(schedulers: Sequence[Any], old: Optimizer, new: Optimizer, has_new_lr: bool) -> None:
    factors = [1.0] * len(new.param_groups)
    for index, (was, now) in enumerate(zip(old.param_groups, new.param_groups, strict=True)):
        if has_new_lr and "initial_lr" in now:
            factors[index] = float(now["lr"] / was["lr"])
            now.update({key: now[key] * factors[index] for key in _SCHEDULED if key in now})
    if all("initial_lr" in group for group in new.param_groups):
        ConstantLR(new, factor=1.0)  # which marks `step`, as the others did to the old one's
    for scheduler in schedulers:
        scheduler.optimizer = new
        for name in {"base_lrs", "max_lrs"} & vars(scheduler).keys():
            setattr(scheduler, name, list(map(mul, getattr(scheduler, name), factors)))


def watch_rates(old: Optimizer) -> Callable[[], None]:
    """A check for a scheduler that was left behind. `ReduceLROnPlateau` shows only when it acts."""
    reference, rates = weakref.ref(old), [group["lr"] for group in old.param_groups]

    def check() -> None:
        groups = getattr(reference(), "param_groups", ())
        if any(x["lr"] is not lr and x["lr"] != lr for x, lr in zip(groups, rates, strict=False)):
            raise RuntimeError(f"a scheduler still drives the optimizer from before; {_PASS_IT}")

    return check


def _variance(mean_square: Tensor, mean: Tensor) -> Tensor:
    if mean.is_complex():
        return torch.view_as_complex(_variance(*map(torch.view_as_real, (mean_square, mean))))
    return (mean_square - mean * mean).clamp_min(0)
