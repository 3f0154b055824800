"""Which engine takes a parameter, and why."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from headway.engines.tensors.batch import Batch
from headway.engines.tensors.memory import is_plain

if TYPE_CHECKING:
    from headway.engines.fused.table import Table

type Engine = Literal["auto", "torch", "numba", "triton"]

_AUTOMATIC = {"cpu": "numba", "cuda": "triton"}  # to torch, ROCm is "cuda" too
_DEVICE_NAMES = {"cpu": "the CPU", "cuda": "a GPU"}
_LOADED: dict[str, "type[Table] | str"] = {}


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
    if name == "torch":
        return "torch", f"no fused engine can reach device {device}"
    if isinstance(table := load(name), str):
        return "torch", table
    if device.type != table.device_type:
        return "torch", f"the {name.title()} engine cannot reach device {device}"
    if param.dtype == torch.float16 and not table.has_float16:
        return "torch", "this processor cannot convert float16"
    return name, f"plain tensors on {_DEVICE_NAMES[device.type]}"


def first_fused(batches: Sequence[Batch], engine: str) -> "type[Table] | None":
    """The fused engine of the first parameter that wants one, if it can be loaded."""
    for batch in batches:
        for param in batch.params:
            if (name := wanted(engine, param)) != "torch":
                return None if isinstance(table := load(name), str) else table
    return None


def required(alike: Batch, engine: str) -> "type[Table] | None":
    """The fused engine for these rows, or None for the portable one; a named one runs or raises."""
    name, reason = choose(alike.params[0], [type(x[0]) for x in alike.operands], engine)
    if name != "torch" and not isinstance(table := load(name), str):
        return table
    if engine not in ("auto", "torch"):
        raise RuntimeError(f'engine="{engine}" cannot run this step: {reason}; use engine="auto"')
    if engine == "auto" and reason in _LOADED.values():
        _warn_once(reason)
    return None


def counts_on_device(engine: str, param: Tensor) -> bool:
    """Whether `capturable` can be obeyed. Where it cannot, the counts stay on the host."""
    name = wanted(engine, param)
    return name != "torch" and not isinstance(table := load(name), str) and table.is_capturable


def load(name: str) -> "type[Table] | str":
    """A fused engine's kind of table, or why it cannot run in this process."""
    if name not in _LOADED:
        try:
            module = import_module(f"headway.engines.fused.{name}.job")
            _LOADED[name] = getattr(module, f"{name.title()}Table")
        except (ImportError, OSError) as error:  # the latter if a library lacks its binary
            withdraw(name, f"cannot be loaded ({error})")
    return _LOADED[name]


def withdraw(name: str, reason: str) -> None:
    _LOADED[name] = f"the {name.title()} engine {reason}"


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason}, so headway uses its portable engine, which is several times slower; "
        'pass engine="torch" to accept that',
        RuntimeWarning,
        stacklevel=1,
    )
