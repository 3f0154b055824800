"""What a parameter, its gradient and its state must be like, and how state is made to fit."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from headway.engines.memory import extent
from headway.engines.work import Row, compute_dtype, is_plain

_DTYPES = {torch.float32, torch.float64, torch.complex64, torch.complex128}
_FORM = attrgetter("shape", "dtype", "device", "layout")


class MisfitError(Exception):
    """Finishes a sentence that starts with a parameter's name, which the catcher knows."""


def new_state(param: Tensor, slots: Sequence[str]) -> dict[str, Tensor]:
    check_param(param)
    with torch.inference_mode(False):
        zeros = {name: _empty_slot(param, compute_dtype(param.dtype)).zero_() for name in slots}
    return {"step": step_count(0), **zeros}


def inspect_row(row: Row) -> None:
    """Refuse what cannot be stepped, and swap state that no longer fits for a converted copy."""
    batch, position = row
    param = row.param
    check_param(param)
    dtype = compute_dtype(param.dtype)
    form = param.shape, dtype, param.device, torch.strided
    for name, column in zip(batch.program.columns[1:], batch.columns[1:], strict=True):
        value = column[position]
        if name == "step":
            if not _is_step_count(value):
                column[position] = step_count(value)
            continue
        fits = type(value) is Tensor and _FORM(value) == form and _is_backed(value)
        if name == "grad":
            if not fits:
                _check_grad(value, param)
        elif not (fits and _lies_like(value, param)):
            check_slot(name, value, param)
            if _FORM(value) != form or not _lies_like(value, param):
                column[position] = copy_slot(value, param, dtype)


def check_param(param: Tensor) -> None:
    _check_memory("is", param)
    if compute_dtype(param.dtype) not in _DTYPES:
        raise MisfitError(f"has dtype {param.dtype}, which cannot be optimized")
    if _repeats_elements(param):
        raise MisfitError("is an expanded view, whose elements share memory; clone it first")
    if param.is_inference() and not torch.is_inference_mode_enabled():
        raise MisfitError("was made in inference mode, so it cannot be updated; clone it first")


def check_slot(name: str, value: Any, param: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise MisfitError(f"has a {type(value).__name__} as its {name!r}, not a tensor")
    _check_memory(f"has state {name!r} that is", value)
    if value.shape != param.shape:
        shapes = f"shape {tuple(param.shape)}, but its {name!r} has shape {tuple(value.shape)}"
        raise MisfitError(f"has {shapes}")
    if value.is_complex() != param.is_complex() or not (
        value.is_complex() or value.is_floating_point()
    ):
        raise MisfitError(f"has dtype {param.dtype}, but its {name!r} has dtype {value.dtype}")
    if value.is_meta and not param.is_meta:
        raise MisfitError(f"has state {name!r} on the meta device, which holds no values")


def copy_slot(value: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `value` on the parameter's device and in its order in memory."""
    with torch.inference_mode(False), torch.no_grad():
        return _empty_slot(param, dtype).copy_(value)


def step_count(value: Any) -> Tensor:
    """An int64 on the CPU: torch's float32 would stop counting at 2²⁴."""
    try:
        is_count = 0 <= (count := int(value)) == value
    except (TypeError, ValueError, RuntimeError, OverflowError):
        is_count = False
    if not is_count:
        raise MisfitError(f"has {value!r} as its 'step', which is not a count")
    with torch.inference_mode(False):
        return torch.tensor(count, dtype=torch.int64, device="cpu")


def _is_step_count(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.dtype == torch.int64
        and value.is_cpu
        and value.ndim == 0
        and not value.is_inference()
        and value.item() >= 0
    )


def _empty_slot(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(param.detach(), dtype=dtype)


def _check_grad(grad: Tensor, param: Tensor) -> None:
    if grad.layout != torch.strided:
        raise MisfitError(
            "has a sparse gradient; build its layer with sparse=False, "
            "or give it to torch.optim.SparseAdam"
        )
    _check_memory("has a gradient that is", grad)
    if (grad.shape, grad.device, grad.is_complex()) != (
        param.shape,
        param.device,
        param.is_complex(),
    ):
        mine, its = (f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (param, grad))
        raise MisfitError(f"is {mine}, but its gradient is {its}; run backward again")


def _check_memory(subject: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise MisfitError(f"{subject} sparse or nested, not an ordinary dense tensor")
    if is_plain(type(tensor)) and not _is_backed(tensor):
        raise MisfitError(f"{subject} larger than its storage, which was freed or resized")


def _is_backed(tensor: Tensor) -> bool:
    if not (tensor.is_cpu or tensor.is_cuda) or not (size := extent(tensor)):
        return True
    return tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + size


def _repeats_elements(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _lies_like(value: Tensor, param: Tensor) -> bool:
    if value.is_inference():
        return False
    if value.is_contiguous() and param.is_contiguous():
        return True
    return value.stride() == torch.empty_like(param, device="meta").stride()
