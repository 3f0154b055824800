"""Orthogonalizes a batch of matrices with matrix products alone."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from headway.rules.matrices.polynomials import Quintic
from headway.rules.matrices.recipe import Recipe

_LEAST_NORM = 1e-30  # which only a matrix of zeros is below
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


def iterate(x: Tensor, recipe: Recipe) -> Tensor:
    """A fixed quintic needs singular values of at most one. Fitted ones find their own scale."""
    quintics, is_scaled = recipe.quintics, recipe.ns_coefficients is not None
    short, long = sorted(x.shape[-2:])
    # A leap's rounding can push a singular value to where a quintic diverges. The fitted ones have
    # room for a short leap's in bfloat16.
    length = 1 if long < 2 * short else 5 if _is_precise(x) else 1 if is_scaled else 2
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
    square = _symmetric(gram, gram)
    if not is_scaled:
        # The norm of G² bounds the largest singular value far more tightly than that of x does.
        wide = torch.promote_types(x.dtype, torch.float32)
        norm = torch.linalg.vector_norm(square, dim=-1, keepdim=True, dtype=wide)
        norm = torch.linalg.vector_norm(norm, dim=-2, keepdim=True).clamp_min_(_LEAST_NORM)
        gram *= (shrink := norm.rsqrt())
        square /= norm
    step = _polynomial(gram, square, quintics[0])
    total = step if is_scaled else (step * shrink.sqrt()).to(x.dtype)
    for quintic in quintics[1:]:
        gram = _symmetric(_symmetric(step, gram), step)
        step = _polynomial(gram, _symmetric(gram, gram), quintic)
        total = _symmetric(step, total)
    return torch.bmm(x, total) if is_tall else torch.bmm(total, x)


def _polynomial(gram: Tensor, square: Tensor, quintic: Quintic) -> Tensor:
    """a + b G + c G², in place of G²."""
    a, b, c = quintic
    square.mul_(c).add_(gram, alpha=b).diagonal(dim1=-2, dim2=-1).add_(a)
    return square


def _symmetric(left: Tensor, right: Tensor) -> Tensor:
    """A product that is known to be symmetric, so that up to 3/8 of a large one is copied."""
    side, is_narrow = left.size(-2), left.dtype == torch.bfloat16
    least = (_NARROW_CPU_PANEL if is_narrow else _CPU_PANEL) if left.is_cpu else _ACCELERATOR_PANEL
    if (panels := min(side // least, 4)) < 2:
        return torch.bmm(left, right)
    product, height = left.new_empty(len(left), side, side), -(-side // panels)
    for top in range(0, side, height):
        end = top + height
        product[:, top:end, top:] = panel = torch.bmm(left[:, top:end], right[:, :, top:])
        product[:, end:, top:end] = panel[:, :, height:].mT
    return product
