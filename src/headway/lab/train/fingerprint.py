"""Digests of all that decides a run, by which a study knows that its workload has been edited."""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from headway.lab.define.batches import digest
from headway.lab.define.workload import Data, Workload
from headway.lab.train.data import endless, one_pass
from headway.lab.train.randomness import seed_everything

_INSTALLED = tuple(map(sysconfig.get_path, ["stdlib", "platstdlib", "purelib", "platlib"]))
_CPU = torch.device("cpu")


def of_data(data: Data, role: str, batches: int) -> str:
    """Of all that it holds in memory, and of all that one run would read from it."""
    seed_everything(0)
    if isinstance(data, list | tuple):
        return f"{len(data)} batches, {digest(data)}"
    held = digest(_held(data))
    is_training = role == "training"
    read = islice(endless(data, 0, _CPU), batches) if is_training else one_pass(data, role, _CPU)
    return f"{held} {digest(read)}"


def of_schedule(workload: Workload, steps: int) -> str:
    rates = (workload.multiplier(step, steps) for step in range(1, steps + 1, 1 + steps // 10**6))
    return digest([np.fromiter(rates, np.float32)])  # in which machines do not differ


def of_code(roots: Iterable[Any]) -> str:
    """Of the user's own functions and classes that `roots` lead to, and the numbers that they read.

    Comments, layout and the names of files make no difference, but the version of Python does.
    """
    parts = list(_code_parts(roots, {}))
    whole = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return f"{whole} in Python {sys.version_info.major}.{sys.version_info.minor}" if parts else ""


def _held(data: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays and lists in a data set, since other seeds draw other examples from it."""
    data = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, Tensor | np.ndarray):
        yield data
    elif isinstance(data, list | tuple):
        has_sets = any(isinstance(item, Dataset) for item in data[:1])
        yield from chain(*(_held(x, depth + 1) for x in data)) if has_sets else data
    elif isinstance(data, Mapping):  # with other keys, it is more likely a cache
        yield from chain(*(_held(x, depth + 1) for key, x in data.items() if isinstance(key, str)))
    elif depth == 0 or isinstance(data, Dataset):
        public = {key: x for key, x in getattr(data, "__dict__", {}).items() if key[0] != "_"}
        yield getattr(data, "_fingerprint", "")  # by which Hugging Face's data sets know themselves
        yield from _held(public, depth + 1)


def _code_parts(items: Iterable[Any], seen: dict[int, Any]) -> Iterator[Any]:
    for item in items:
        if type(item) in (bool, int, float):
            yield item
        elif id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, FunctionType) and _is_users(item.__module__):
                yield from _instructions(item.__code__)
            yield from _code_parts(_reached_from(item), seen)


def _reached_from(item: Any) -> list[Any]:
    match item:
        case partial():
            return [item.func, *item.args, *item.keywords.values()]
        case MethodType() | staticmethod() | classmethod():
            return [item.__func__]
        case property():
            return [item.fget]
        case DataLoader():
            return [item.dataset, item.collate_fn, item.sampler, item.worker_init_fn]
        case FunctionType():
            return (
                _read_by(item)
                if _is_users(item.__module__)
                else [getattr(item, "__wrapped__", None)]
            )
        case type():
            members = (
                x for kind in item.__mro__ if _is_users(kind.__module__) for x in vars(kind).items()
            )
            return [x for _, x in members if type(x) is not int]  # which may be a count, or a line
    return [type(item), getattr(item, "dataset", None) if isinstance(item, Dataset) else None]


def _read_by(function: FunctionType) -> list[Any]:
    """Its defaults, and the variables outside it, apart from those that it keeps count in."""
    code = function.__code__
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    written = {x.argval for x in steps if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    outside = {
        x.argval: function.__globals__.get(x.argval) for x in steps if x.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not yet assigned
            outside[name] = cell.cell_contents
    values = [x for name, x in outside.items() if name not in written]
    modules = [x for x in values if isinstance(x, ModuleType) and _is_users(x.__name__)]
    members = (
        vars(x).get(name) for x in modules for each in _nested(code) for name in each.co_names
    )
    return [
        *values,
        *members,
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> Iterator[Any]:
    for each in _nested(code):
        for step in dis.get_instructions(each):
            if step.opname != "NOP":  # which, like a jump's length, depends on where lines break
                yield step.opname, None if step.opcode in dis.hasjrel else _constant(step.argval)


def _constant(value: Any) -> Any:
    if isinstance(value, frozenset):  # whose order differs between processes
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else value


def _is_users(module: str | None) -> bool:
    name = module or ""
    is_known = (top := name.partition(".")[0]) in (
        "headway",
        "torch",
    ) or top in sys.stdlib_module_names
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not is_known and not file.startswith(_INSTALLED)
