"""Orthogonalizes a stack of matrices with matrix products alone."""

import torch
from torch import Tensor

# Keller Jordan's quintic, which trades convergence for a steep slope at zero.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
_WORTH_HALVING = 512  # rows, from which a symmetric product is worth a second call


def orthogonalize(stack: Tensor, precision: str | None) -> Tensor:
    """Each of the stack with singular values near √max(rows, columns), so elements near one."""
    if stack.is_complex():
        parts = orthogonalize(torch.view_as_real(stack), precision)
        return torch.complex(*parts.to(torch.promote_types(parts.dtype, torch.float32)).unbind(-1))
    dtype = getattr(torch, precision or ("float32" if stack.is_cpu else "bfloat16"))
    x = stack.flatten(2).to(torch.float64 if stack.dtype == torch.float64 else dtype).squeeze(0)
    by_row = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # one long sum would lose digits
    x = x / torch.linalg.vector_norm(by_row, dim=-2, keepdim=True).clamp_min_(_LEAST_NORM)

    short, long = sorted(x.shape[-2:])
    # In bfloat16, a leap's rounding could push a singular value to where the quintic diverges.
    *leaps, last = (3, 2) if long >= 2 * short and x.dtype != torch.bfloat16 else (1, 1, 1, 1, 1)
    with torch._C._DisableAutocast():
        for steps in leaps:
            x = _leap(x, steps)
        return _leap(x, last, long**0.5).reshape(stack.shape)


def _leap(x: Tensor, steps: int, scale: float = 1.0) -> Tensor:
    """Steps of x ← (A + B G + C G²) x, where G = x xᵀ is taken along the shorter side.

    Several are multiplied together at G's size, and only their product meets x.
    """
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    is_tall = x.size(-2) > x.size(-1)
    gram = _times_transpose(x.mT if is_tall else x)
    factor = _square_terms(gram)  # the steps' product is `diagonal` times the identity, plus this
    diagonal, step = _A, factor
    for _ in range(steps - 1):
        half = add_product(gram, step, gram, beta=_A)
        gram = add_product(half, half, step, beta=_A)
        step = _square_terms(gram)
        factor = add_product(factor, step, factor, beta=_A).add_(step, alpha=diagonal)
        diagonal *= _A
    pair = (x, factor.mT) if is_tall else (factor, x)
    return add_product(x, *pair, beta=diagonal * scale, alpha=scale)


def _square_terms(gram: Tensor) -> Tensor:
    """B G + C G²."""
    if gram.size(-1) >= _WORTH_HALVING:
        return _times_transpose(gram).mul_(_C).add_(gram, alpha=_B)
    return (torch.addmm if gram.ndim == 2 else torch.baddbmm)(gram, gram, gram, beta=_B, alpha=_C)


def _times_transpose(x: Tensor) -> Tensor:
    """x xᵀ. It is symmetric, so a quarter of a large one is copied instead of computed."""
    if x.size(-2) < _WORTH_HALVING:
        return x @ x.mT
    upper, lower = x.chunk(2, dim=-2)
    top = upper @ x.mT
    bottom = torch.cat([top[..., upper.size(-2) :].mT, lower @ lower.mT], dim=-1)
    return torch.cat([top, bottom], dim=-2)
