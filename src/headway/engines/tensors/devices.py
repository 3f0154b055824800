"""What differs from one kind of device to another."""

from functools import cache
from typing import Any

import torch


def widest_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums and scalars."""
    return torch.float64 if _has_float64(device) else torch.float32


@cache
def _has_float64(device: torch.device) -> bool:
    """Apple's GPUs lack it, and so do some of Intel's."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def is_capturing() -> bool:
    """Whether the current stream of any accelerator is being recorded as a graph."""
    for backend in _backends_with_graphs():
        if backend.is_initialized() and backend.is_current_stream_capturing():
            return True
    return False


@cache
def _backends_with_graphs() -> list[Any]:
    accelerator = torch.accelerator.current_accelerator()  # the one that torch was built for
    backends = [torch.get_device_module(accelerator)] if accelerator else []
    needed = "is_initialized", "is_current_stream_capturing"
    return [x for x in backends if all(hasattr(x, name) for name in needed)]
