"""Works out a program's scalars, without ever waiting for a device."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.engines.portable.foreach import if_less
from headway.engines.tensors.devices import widest_dtype
from headway.engines.tensors.dtypes import compute_dtype
from headway.rules.trace.program import scalar_inputs, schedule
from headway.rules.trace.symbols import Value

# On NumPy's floats, which give infinity or NaN where Python's would raise.
_FLOAT_OPS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": np.sqrt,
    "reciprocal": lambda x: 1 / x,
    "if_less": lambda x, limit, then, otherwise: then if x < limit else otherwise,
    "maximum": lambda x, y: x if x > y or x != x else y,
    "minimum": lambda x, y: x if x < y or x != x else y,
}


@np.errstate(all="ignore")
def scalars_of(
    roots: tuple[Value, ...],
    like: Tensor,
    t: int = 0,
    numbers: Sequence[Any] = (),
    norms: Mapping[Value, Tensor] | None = None,
) -> dict[Value, Any]:
    """The `scalar_inputs`: numbers, or tensors where they depend on something on a device."""

    def on_device(x: Tensor | float) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(like.device, widest_dtype(like.device))
        return torch.full((), x, dtype=widest_dtype(like.device), device=like.device)

    known: dict[Value, Any] = dict(norms or {})
    for value in _scalar_schedule(roots):
        args = [known.get(arg) for arg in value.args]
        if value.op == "constant":
            known[value] = value.constant if value.integer else np.float64(value.constant)
        elif value.op == "step":
            known[value] = np.float64(t)
        elif value.op == "number":
            number = numbers[value.index]
            is_float = isinstance(number, float)
            known[value] = np.float64(number) if is_float else on_device(number).reshape(())
        elif all(isinstance(arg, float) for arg in args):
            known[value] = _FLOAT_OPS[value.op](*args)
        else:
            function = if_less if value.op == "if_less" else getattr(torch, value.op)
            known[value] = function(*(on_device(known[arg]) for arg in value.args))
    real = compute_dtype(like.dtype).to_real()
    inputs = {value: known[value] for value in scalar_inputs(roots)}
    return {value: x.to(real) if isinstance(x, Tensor) else x for value, x in inputs.items()}


@cache
def _scalar_schedule(roots: tuple[Value, ...]) -> list[Value]:
    return [value for value in schedule(roots) if not value.elementwise and value.op != "norm"]
