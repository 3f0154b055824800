"""How a tensor lies in memory."""

from functools import cache

import torch
from torch import Tensor


@cache
def is_plain(kind: type) -> bool:
    """Whether operations on this class of tensor mean just what they do on its memory."""
    return kind is Tensor or (
        issubclass(kind, Tensor)
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    )


def is_addressed(tensor: Tensor) -> bool:
    """Whether it has memory to speak of, unlike a subclass that wraps other tensors."""
    is_own = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_own and (tensor.is_cpu or tensor.is_cuda or tensor.device.type not in ("xla", "lazy"))


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def repeats_elements(tensor: Tensor) -> bool:
    """Whether some step along a dimension falls within what the shorter steps have covered."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of a copy with no gaps, whose dimensions lie in the same order."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
