"""Which engine takes a parameter, and why."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from headway.engines.work import is_plain

if TYPE_CHECKING:
    from headway.engines.flat.job import FlatJob

type Engine = Literal["auto", "torch", "numba", "triton"]

# What "auto" means on each device. Triton joins once its tests have passed on a GPU.
_AUTOMATIC = {"cpu": "numba"}
_DEVICE_NAMES = {"cpu": "the CPU", "cuda": "a GPU"}


def wanted(engine: str, param: Tensor) -> str:
    """The engine to try for a parameter."""
    if engine != "auto":
        return engine
    return _AUTOMATIC.get("cpu" if param.is_cpu else param.device.type, "torch")


def choose(param: Tensor, kinds: Iterable[type], engine: str) -> tuple[str, str]:
    """The engine for a parameter whose row holds these `kinds` of tensor, and the reason."""
    name, device = wanted(engine, param), param.device
    if engine == "torch":
        return "torch", 'engine="torch" was asked for'
    for kind in kinds:
        if not is_plain(kind):
            return "torch", f"{kind.__name__} is a tensor subclass with operations of its own"
    if name == "torch" and param.is_cuda:
        return "torch", 'the fused GPU engine runs only if engine="triton" is asked for'
    if name == "torch":
        return "torch", f"no fused engine can reach device {device}"
    if isinstance(job := load(name), str):
        return "torch", job
    if device.type != job.device_type:
        return "torch", f"the {name.title()} engine cannot reach device {device}"
    if param.dtype == torch.float16 and not job.has_float16:
        return "torch", "this processor cannot convert float16"
    return name, f"plain tensors on {_DEVICE_NAMES[device.type]}"


@cache
def load(name: str) -> "type[FlatJob] | str":
    """A fused engine's job class, or why it cannot run in this process."""
    try:
        module = import_module(f"headway.engines.{name}.job")
    except ImportError as error:
        return f"the {name.title()} engine cannot be loaded ({error})"
    job: type[FlatJob] = getattr(module, f"{name.title()}Job")
    return job
