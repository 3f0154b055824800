"""Tells a run that has blown up from a workload that has a bug."""

import re
import traceback
from collections.abc import Callable

import torch
from torch import nn

_OF_NUMBERS = re.compile(r"\b(nan|inf|infinity|finite|overflow)s?\b|between 0 and 1", re.IGNORECASE)


def is_divergence(
    error: Exception,
    model: nn.Module,
    untrained: Callable[[], nn.Module],
    retry: Callable[[], object],
) -> bool:
    """Whether the error is about numbers, and goes away with the weights that training began with.

    That leaves `model` with those weights.
    """
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return False  # the device's own trouble, after which nothing can be tried on it
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    is_numerical = (
        isinstance(error, ArithmeticError | torch.linalg.LinAlgError)  # type: ignore[attr-defined]
        or any(name.startswith("torch.distributions") for name in modules)
        or _OF_NUMBERS.search(str(error))
        or not all(param.isfinite().all() for param in model.parameters())
    )
    if not is_numerical:
        return False
    try:
        model.load_state_dict(untrained().state_dict())
        retry()
    except Exception:
        return False
    return True
