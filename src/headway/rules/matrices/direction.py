"""From momenta to the directions of their steps. Every array holds a batch along its first axis."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from headway.rules.matrices import whitening
from headway.rules.matrices.recipe import SCALES, Piece, Recipe
from headway.rules.matrices.whitening import Array, Norms


class Backend(NamedTuple):
    """What torch and JAX do in their own ways."""

    xp: Any  # the module of array functions
    norms: Norms
    identity: Callable[[int], Array]  # of a size
    narrow: Callable[[Array], Array]  # to the dtype of the matrix products
    iterate: Callable[[Array, Recipe], Array]  # Newton–Schulz steps


def directions(backend: Backend, recipe: Recipe, momenta: Array, state: Array | None) -> Array:
    """`state` holds the whitening factors, if the recipe has them."""
    (xp, norms, _, narrow, iterate), results = backend, []
    for piece, x, largest, factors in _pieces(backend, recipe, momenta, state):
        scale = SCALES[recipe.adjust_lr_fn](piece.rows, piece.columns)
        if factors := list(map(narrow, factors)):
            x = whitening.whitened(narrow(x), *factors)
        if recipe.ns_coefficients:
            x = x / xp.maximum(norms(x), _positive(xp, recipe.eps / largest))
        x = iterate(narrow(x), recipe)
        if factors:
            size, x = norms(x), whitening.coloured(x, *factors)
            scale = scale * size / _positive(xp, norms(x))
        results.append((x * scale).reshape(-1, piece.blocks * piece.rows, piece.columns))

    whole = _joined(xp, results)
    if _is_complex(momenta):
        whole = xp.asarray(whole, dtype=momenta.real.dtype)
        whole = whole[..., ::2] + 1j * whole[..., 1::2]
    return (whole.mT if recipe.transposed else whole).reshape(momenta.shape)


def refreshed(backend: Backend, recipe: Recipe, momenta: Array, state: Array) -> Array:
    """The whitening state after learning from these momenta."""
    (xp, norms, identity, *_), results = backend, []
    for piece, x, _, (rows, columns) in _pieces(backend, recipe, momenta, state):
        x = x / _positive(xp, norms(x) / math.sqrt(piece.rows * piece.columns))
        for factor in whitening.refreshed(x, rows, columns, norms):
            results.append(
                (factor - identity(factor.shape[-1])).reshape(len(x) // piece.blocks, -1)
            )
    return _joined(xp, results).reshape(state.shape)


def _pieces(
    backend: Backend, recipe: Recipe, tensors: Array, state: Array | None
) -> Iterator[tuple[Piece, Array, Array, list[Array]]]:
    """Each with its blocks, their largest elements, and their factors.

    The blocks are a batch of real matrices whose rows are outputs. Each is divided by its largest
    element, so that no square overflows or vanishes. The state holds each factor less the identity,
    so that it starts at zero as all state does.
    """
    xp, shape = backend.xp, tuple(tensors.shape[1:])
    sides = recipe.sides_of(shape)
    x = tensors.reshape(-1, *sides[::-1]).mT if recipe.transposed else tensors.reshape(-1, *sides)
    if is_complex := _is_complex(x):
        x = xp.stack([x.real, x.imag], -1).reshape(len(x), sides[0], -1)
    row = at = 0
    for piece in recipe.pieces_of(shape, is_complex):
        factors = []
        if state is not None:
            for form in piece.factors:
                first, at = at, at + piece.blocks * math.prod(form)
                factors.append(state[..., first:at].reshape(-1, *form) + backend.identity(form[-1]))
        first, row = row, row + piece.blocks * piece.rows
        blocks = x[:, first:row].reshape(-1, piece.rows, piece.columns)
        largest = _positive(xp, xp.amax(abs(blocks), axis=(1, 2), keepdims=True))
        yield piece, blocks / largest, largest, factors


def _positive(xp: Any, x: Array) -> Array:
    return xp.clip(x, min=xp.finfo(x.dtype).tiny)


def _joined(xp: Any, parts: list[Array]) -> Array:
    return xp.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def _is_complex(x: Array) -> bool:
    return "complex" in str(x.dtype)
