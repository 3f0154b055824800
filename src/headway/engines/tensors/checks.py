"""What a parameter, its gradient and its state must be like for any engine to take them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headway.engines.tensors.dtypes import compute_dtype
from headway.engines.tensors.memory import extent, is_addressed, repeats_elements

_DTYPES = {torch.float32, torch.float64, torch.complex64, torch.complex128}


class MisfitError(Exception):
    """Finishes a sentence that starts with the name of `param`, which only a front end knows."""

    def __init__(self, problem: str, param: Tensor | None = None) -> None:
        super().__init__(problem)
        self.param = param


def check_param(param: Tensor) -> None:
    _check_memory("is", param)
    if compute_dtype(param.dtype) not in _DTYPES:
        raise MisfitError(f"has dtype {param.dtype}, which cannot be optimized")
    if not param.is_contiguous() and repeats_elements(param):
        raise MisfitError("is an expanded view or the like, whose elements share memory; clone it")
    if param.is_inference() and not torch.is_inference_mode_enabled():
        raise MisfitError("was made in inference mode, so it cannot be updated; clone it first")


def check_grad(grad: Tensor, param: Tensor) -> None:
    if grad.layout != torch.strided:
        raise MisfitError(
            "has a sparse gradient; build its layer with sparse=False, "
            "or give it to torch.optim.SparseAdam"
        )
    _check_memory("has a gradient that is", grad)
    if len({(x.shape, x.device, x.is_complex()) for x in (param, grad)}) > 1:
        mine, its = (f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (param, grad))
        raise MisfitError(f"is {mine}, but its gradient is {its}; run backward again")


def check_slot(name: str, value: Any, param: Tensor, can_be_8_bit: bool) -> None:
    if not isinstance(value, Tensor):
        raise MisfitError(f"has a {type(value).__name__} as its {name!r}, not a tensor")
    _check_memory(f"has state {name!r} that is", value)
    if value.shape != param.shape:
        shapes = f"shape {tuple(param.shape)}, but its {name!r} has shape {tuple(value.shape)}"
        raise MisfitError(f"has {shapes}")
    is_real = value.is_floating_point() or (can_be_8_bit and value.dtype == torch.int8)
    if not (value.is_complex() if param.is_complex() else is_real):
        raise MisfitError(f"has dtype {param.dtype}, but its {name!r} has dtype {value.dtype}")
    if value.is_meta and not param.is_meta:
        raise MisfitError(f"has state {name!r} on the meta device, which holds no values")


def check_codes(slots: Sequence[Tensor]) -> None:
    """Slots that are to be kept in 8 bits. Real averages are never all small whole numbers."""
    are_whole = (x.is_floating_point() and x.equal(x.round().clamp(-128, 127)) for x in slots)
    if all(are_whole) and any(x.any() for x in slots):
        raise MisfitError("has 8-bit codes that were cast to floats, and must stay in torch.int8")


def checked_count(value: Any) -> int:
    if isinstance(value, Tensor):
        _check_memory("has a 'step' that is", value)
    try:
        if 0 <= (count := int(value)) == value and count < 2**62:
            return count
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise MisfitError(f"has {value!r} as its 'step', which is not a count")


def _check_memory(subject: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise MisfitError(f"{subject} sparse or nested, not an ordinary dense tensor")
    if is_addressed(tensor) and (size := extent(tensor)):
        room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
        if room < size:
            raise MisfitError(f"{subject} larger than its storage, which was freed or resized")
