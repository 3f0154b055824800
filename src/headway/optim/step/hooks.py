"""Leaves out torch's wrapper around `step` when nobody is watching.

It runs the hooks and marks the step for the profiler, which is a third of a small model's step.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

_TORCHS: Any = sys.modules[Optimizer.__module__]


def wrap_if_watched(func: Callable[..., Any]) -> Callable[..., Any]:
    watched = Optimizer.profile_hook_step(func)

    @wraps(func)
    def wrapper(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        try:
            is_watched = (
                torch.compiler.is_compiling()
                or optimizer._optimizer_step_pre_hooks
                or optimizer._optimizer_step_post_hooks
                or _TORCHS._global_optimizer_pre_hooks
                or _TORCHS._global_optimizer_post_hooks
                or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
            )
        except AttributeError:  # these names are private, and torch's wrapper is always right
            is_watched = True
        return (watched if is_watched else func)(optimizer, *args, **kwargs)

    return wrapper


def has_pre_hooks(optimizer: Optimizer) -> bool:
    """Its own or global ones, as far as this torch shows them."""
    own = getattr(optimizer, "_optimizer_step_pre_hooks", None)
    return bool(own or getattr(_TORCHS, "_global_optimizer_pre_hooks", None))
