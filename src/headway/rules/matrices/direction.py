"""From momenta to the directions of their steps. Every array holds a batch along its first axis."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from headway.rules.matrices import whitening
from headway.rules.matrices.recipe import SCALES, Piece, Recipe
from headway.rules.matrices.whitening import Array, squares


class Backend(NamedTuple):
    """What torch and JAX do in their own ways."""

    xp: Any  # the module of array functions
    narrow: Callable[[Array], Array]  # to the dtype of the matrix products
    iterate: Callable[[Array, Recipe], Array]  # Newton–Schulz steps


def directions(backend: Backend, recipe: Recipe, momenta: Array, state: Array | None) -> Array:
    """`state` holds the whitening factors, if the recipe has them."""
    xp, results = backend.xp, []
    for piece, x, factors in _pieces(xp, recipe, momenta, state):
        x, largest = _at_most_one(xp, x)
        if factors:
            factors = list(map(backend.narrow, factors))
            x = whitening.whitened(backend.narrow(x), *factors)
        if recipe.ns_coefficients:
            x = x / xp.maximum(squares(x) ** 0.5, _positive(xp, recipe.eps / largest))
        x, scale = backend.iterate(backend.narrow(x), recipe), SCALES[recipe.adjust_lr_fn]
        if factors:
            size, x = squares(x), whitening.coloured(x, *factors)
            x = x * ((size / _positive(xp, squares(x))) ** 0.5 * scale(*piece[1:]))
        else:
            x = x * scale(*piece[1:])
        results.append(x.reshape(-1, piece.blocks * piece.rows, piece.columns))

    whole = _joined(xp, results)
    if _is_complex(momenta):
        whole = xp.asarray(whole, dtype=momenta.real.dtype)
        whole = whole[..., ::2] + 1j * whole[..., 1::2]
    return (whole.mT if recipe.transposed else whole).reshape(momenta.shape)


def refreshed(xp: Any, recipe: Recipe, momenta: Array, state: Array) -> Array:
    """The whitening state after learning from these momenta."""
    results = []
    for piece, x, factors in _pieces(xp, recipe, momenta, state):
        x = _at_most_one(xp, x)[0]
        x = x / _positive(xp, squares(x) / (piece.rows * piece.columns)) ** 0.5
        for factor in whitening.refreshed(x, *factors):
            results.append((factor - _identity(xp, factor)).reshape(len(x) // piece.blocks, -1))
    return _joined(xp, results).reshape(state.shape)


def _pieces(
    xp: Any, recipe: Recipe, tensors: Array, state: Array | None
) -> Iterator[tuple[Piece, Array, list[Array]]]:
    """Each with its blocks, as a batch of real matrices whose rows are outputs, and their factors.

    The state holds each factor less the identity, so that it starts at zero as all state does.
    """
    shape = tuple(tensors.shape[1:])
    sides = recipe.sides_of(shape)
    x = tensors.reshape(-1, *sides[::-1]).mT if recipe.transposed else tensors.reshape(-1, *sides)
    if _is_complex(x):
        x = xp.stack([x.real, x.imag], -1).reshape(len(x), sides[0], -1)
    row = at = 0
    for piece in recipe.pieces_of(shape, _is_complex(tensors)):
        factors = []
        if state is not None:
            for form in piece.factors:
                first, at = at, at + piece.blocks * math.prod(form)
                factor = state[..., first:at].reshape(-1, *form)
                factors.append(factor + _identity(xp, factor))
        first, row = row, row + piece.blocks * piece.rows
        yield piece, x[:, first:row].reshape(-1, piece.rows, piece.columns), factors


def _at_most_one(xp: Any, x: Array) -> tuple[Array, Array]:
    """Divided by its largest element, after which no square overflows or vanishes."""
    extremes = (each(x, axis=(1, 2), keepdims=True) for each in (xp.amax, xp.amin))
    largest = _positive(xp, xp.maximum(*map(abs, extremes)))
    return x / largest, largest


def _positive(xp: Any, x: Array) -> Array:
    return xp.clip(x, min=xp.finfo(x.dtype).tiny)


def _identity(xp: Any, like: Array) -> Array:
    return xp.diag(xp.ones_like(like[0, 0, 0]))


def _joined(xp: Any, parts: list[Array]) -> Array:
    return xp.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def _is_complex(x: Array) -> bool:
    return "complex" in str(x.dtype)
