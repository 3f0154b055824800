"""Orthogonalizes a batch of matrices with matrix products alone."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from headway.rules.matrices.quintic import Quintic
from headway.rules.matrices.recipe import Recipe

_LEAST_NORM = 1e-30  # which only a matrix of zeros is below
_WORTH_LEAPING = 64  # the shorter side, below which a leap's extra calls cost more than it saves
_WORTH_NARROWING = 128  # the shorter side, below which a CPU spends longer converting than it saves
# The fewest rows that are worth a call of their own, in a symmetric product.
_CPU_PANEL, _NARROW_CPU_PANEL, _ACCELERATOR_PANEL = 128, 256, 1024


def product_dtype(like: Tensor, side: int, precision: str | None) -> torch.dtype:
    """For matrices whose shorter side is `side`."""
    if like.dtype.to_real() == torch.float64:
        return torch.float64
    if precision is None:
        is_narrow = not like.is_cpu or (side >= _WORTH_NARROWING and cpu_has_bfloat16())
        return torch.bfloat16 if is_narrow else torch.float32
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


@cache
def cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 products take ten to a hundred times float32's time."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get("avx512_bf16") and torch.backends.mkldnn.is_available())


def norms(x: Tensor) -> Tensor:
    """Over all but the first dimension. One long sum would lose digits, so it takes two."""
    if x.numel() > len(x) << 16:
        x = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    norm: Tensor = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
    return norm


def iterate(x: Tensor, recipe: Recipe) -> Tensor:
    """A fixed quintic needs singular values of at most one. Fitted ones find their own scale."""
    quintics, is_scaled = recipe.quintics, recipe.ns_coefficients is not None
    short, long = sorted(x.shape[-2:])
    # A leap's rounding can push a singular value to where a quintic diverges. The fitted ones have
    # room for a short leap's in bfloat16.
    is_oblong = long >= 2 * short >= 2 * _WORTH_LEAPING
    length = 1 if not is_oblong else 5 if _is_precise(x) else 1 if is_scaled else 2
    for at in range(0, len(quintics), length):
        x = _leap(x, quintics[at : at + length], is_scaled or at > 0)
    return x


def _is_precise(x: Tensor) -> bool:
    """Whether its products keep float32's digits, which a setting of torch's can trade away."""
    backend: Any = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    is_full = (x.is_cpu or x.is_cuda) and backend.matmul.fp32_precision in ("none", "ieee")
    return x.dtype == torch.float64 or (x.dtype == torch.float32 and is_full)


def _leap(x: Tensor, quintics: Sequence[Quintic], is_scaled: bool) -> Tensor:
    """Steps of x ← (a + b G + c G²) x, where G = x xᵀ is taken along the shorter side.

    Several are multiplied together at G's size, and only their product meets x.
    """
    is_tall = x.size(-2) > x.size(-1)
    gram = _symmetric(x.mT, x) if is_tall else _symmetric(x, x.mT)
    a, b, c = quintics[0]
    if is_scaled:
        total = _square_terms(gram, b, c)
    else:
        # The norm of G² bounds the largest singular value far more tightly than that of x does.
        norm = norms(square := _symmetric(gram, gram)).clamp_min_(_LEAST_NORM)
        total = square.div_(norm).mul_(c).add_(gram.div_(norm.sqrt_()), alpha=b)
        x = x * norm.rsqrt_()
    if len(quintics) == 1:
        return torch.baddbmm(x, *((x, total) if is_tall else (total, x)), beta=a)

    step = _plus_diagonal(total, a)
    for a, b, c in quintics[1:]:
        gram = _symmetric(_symmetric(step, gram), step)
        step = _plus_diagonal(_square_terms(gram, b, c), a)
        total = _symmetric(step, total)
    return torch.bmm(x, total) if is_tall else torch.bmm(total, x)


def _square_terms(gram: Tensor, b: float, c: float) -> Tensor:
    """b G + c G²."""
    if _panels(gram) > 1:
        return _symmetric(gram, gram).mul_(c).add_(gram, alpha=b)
    return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)


def _plus_diagonal(x: Tensor, value: float) -> Tensor:
    x.diagonal(dim1=-2, dim2=-1).add_(value)
    return x


def _panels(left: Tensor) -> int:
    if not left.is_cpu:
        return min(left.size(-2) // _ACCELERATOR_PANEL, 4)
    least = _NARROW_CPU_PANEL if left.dtype == torch.bfloat16 else _CPU_PANEL
    return min(left.size(-2) // least, 4)


def _symmetric(left: Tensor, right: Tensor) -> Tensor:
    """A product that is known to be symmetric, so that up to 3/8 of a large one is copied."""
    if (panels := _panels(left)) < 2:
        return torch.bmm(left, right)
    side = left.size(-2)
    product, height = left.new_empty(len(left), side, side), -(-side // panels)
    for top in range(0, side, height):
        end = top + height
        product[:, top:end, top:] = panel = torch.bmm(left[:, top:end], right[:, :, top:])
        product[:, end:, top:end] = panel[:, :, height:].mT
    return product
