"""Puts our optimizers through the inputs that torch tests its own with, and prints what differs.

A program of its own, since importing torch's test helpers changes global settings.
"""

import copy
import json
import warnings

import torch
from torch.testing._internal import common_optimizers as common

import headway

OURS = {
    "Adam": headway.AdamT,
    "AdamW": headway.AdamWT,
    "RMSprop": headway.RMSpropT,
    "Adamax": headway.AdamaxT,
    "Adadelta": headway.AdadeltaT,
    "SGD": headway.Acutum,
}


def run(kind, kwargs, schedulers=(), reload_at=None):
    torch.manual_seed(0)
    params = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    optimizer = kind(params, **copy.deepcopy(kwargs))
    schedules = [build(optimizer) for build in schedulers]

    def closure():
        optimizer.zero_grad()
        (loss := (params[0] @ params[1].T).sin().sum()).backward()
        return loss

    for step in range(12):
        if step == reload_at:
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer.state.clear()
            optimizer.load_state_dict(saved)
        loss = optimizer.step(closure)
        for schedule in schedules:
            watches = isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau)
            schedule.step(*[loss.item()] * watches)
    return params


def compare(theirs, info):
    """Yields the reason for each input that is not taken as torch takes it."""
    has_trend = info.optim_cls is not headway.Acutum
    for case in common._get_optim_inputs_including_global_cliquey_kwargs("cpu", None, info):
        kwargs = case.kwargs | ({"trend": False} if has_trend else {})
        try:
            info.optim_cls([torch.zeros(1)], **kwargs)
        except (TypeError, ValueError) as error:
            yield str(error).split("() ")[-1]
            continue
        for schedulers in (), *info.scheduler_inputs:
            actual = run(info.optim_cls, kwargs, schedulers, reload_at=5)
            same = (theirs, case.kwargs) if has_trend else (info.optim_cls, kwargs)
            # Torch works some settings out in float32 when they are given as tensors.
            torch.testing.assert_close(actual, run(*same, schedulers), rtol=1e-6, atol=1e-7)

    for case in info.optim_error_inputs_func("cpu", torch.float32):
        given = case.optimizer_error_input
        params = [torch.zeros(1)] if given.params is None else given.params
        try:
            with warnings.catch_warnings(action="error"):
                info.optim_cls(params, **given.kwargs)
        except case.error_type:
            continue
        except TypeError as error:
            yield str(error).split("() ")[-1]
        else:
            yield f"allowed: {given.desc}"


differences = set()
for info in common.optim_db:
    if info.name in OURS:
        ours = copy.copy(info)
        ours.optim_cls = OURS[info.name]
        differences.update(compare(info.optim_cls, ours))
print(json.dumps(sorted(differences)))
