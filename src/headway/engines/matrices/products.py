"""Turns a stack of momenta into directions, on whichever ranks hold their shards."""

from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from headway.engines.matrices.newton_schulz import iterate, norms, product_dtype
from headway.engines.shards.collectives import dealt_back, dealt_out
from headway.engines.shards.wrappers import local, locals_of
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.dtypes import compute_dtype
from headway.rules.matrices.direction import Backend, directions, refreshed
from headway.rules.matrices.recipe import REFRESH_EVERY, Recipe

# Elements of a stack of experts that are multiplied at once, which bounds the temporaries.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 19, 1 << 26


def orthogonalize(stack: Tensor, rows: Batch, recipe: Recipe) -> list[tuple[Tensor, Tensor]]:
    """In place, for this rank's shards of the rows' momenta.

    Whitening factors that are due to change are returned with their new values, and not written.
    """
    like, count = rows.owners[0], len(stack)
    is_stack = bool(recipe.stack_of(like.shape))
    momenta, factors, learned = dealt_out(stack, like, is_stack), None, None
    if rows.whitening:
        factors = dealt_out(torch.stack(locals_of(rows.whitening)), rows.whitening[0], is_stack)
        # A count on the device cannot be read, so there the choice is made after the products.
        counts: list[Any] = rows.steps if rows.capturable else list(map(int, rows.steps))
        due = [taken % REFRESH_EVERY == 0 for taken in counts]
        if rows.capturable or any(due):
            learned = torch.empty_like(factors)

    with torch.autocast(stack.device.type, enabled=False) if _is_autocast(stack) else nullcontext():
        _multiply(momenta, factors, learned, recipe)
    if momenta is not stack:
        stack.copy_(dealt_back(momenta, like, count, is_stack))
    if learned is None:
        return []
    shards = dealt_back(learned, rows.whitening[0], count, is_stack)
    changes = zip(due, map(local, rows.whitening), shards, strict=True)
    if rows.capturable:
        return [(old, torch.where(is_due, new, old)) for is_due, old, new in changes]
    return [(old, new) for is_due, old, new in changes if is_due]


@torch.inference_mode()  # which makes each small operation cheaper
def _multiply(
    momenta: Tensor, factors: Tensor | None, learned: Tensor | None, recipe: Recipe
) -> None:
    """Directions replace the whole `momenta`, and `learned` is filled in."""
    if not momenta.numel():  # there were fewer than ranks
        return
    shape = momenta.shape[1:]
    side = min(min(piece.rows, piece.columns) for piece in recipe.pieces_of(shape))
    dtype = product_dtype(momenta, side, recipe.precision)
    backend = Backend(
        torch, norms, partial(_identity, device=momenta.device), lambda x: x.to(dtype), iterate
    )
    limit = _CPU_CHUNK if momenta.is_cpu else _ACCELERATOR_CHUNK
    length = max(1, limit * shape[0] // momenta.numel()) if recipe.stack_of(shape) else 0
    for at in range(0, shape[0], length) if length else [0]:
        part = slice(None), slice(at, at + length if length else None)
        x = momenta[part].to(compute_dtype(momenta.dtype))
        own = None if factors is None else factors[part]
        if learned is not None:
            learned[part] = refreshed(backend, recipe, x, own)
        momenta[part] = directions(backend, recipe, x, own)


def _identity(size: int, device: torch.device) -> Tensor:
    """One that is made while a CUDA graph is captured holds nothing yet, so it cannot be kept."""
    return (
        _cpu_identity(size)
        if device.type == "cpu"
        else torch.eye(size, dtype=torch.float32, device=device)
    )


@cache
def _cpu_identity(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float32, device="cpu")


def _is_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
