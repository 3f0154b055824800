"""Leaves out torch's wrapper around `step` when nobody is watching.

It runs the hooks and marks the step for the profiler, which is a third of a small model's step.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)


def wrap_if_watched(func: Callable[..., Any]) -> Callable[..., Any]:
    watched = Optimizer.profile_hook_step(func)

    @wraps(func)
    def wrapper(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            torch.compiler.is_compiling()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        )
        return (watched if is_watched else func)(optimizer, *args, **kwargs)

    return wrapper
