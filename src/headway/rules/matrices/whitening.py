"""Learns, for each side of a matrix, a factor that evens out the momentum's covariance there.

With factors A and B, the aim is that A Aᵀ M B Bᵀ has uncorrelated rows and columns of one size, as
in Xi-Lin Li's PSGD. A and B then act as the inverse fourth roots do in Shampoo, but are found with
matrix products alone. Each is block-diagonal, with shape (matrices, squares, size, size).
"""

from typing import Any

type Array = Any

_RATE = 0.04
_DAMPING = 1e-3  # the variance of a noise that is imagined in M, so that no factor grows for ever


def whitened(x: Array, rows: Array, columns: Array) -> Array:
    """The transpose of Aᵀ x B."""
    return _times(columns.mT, _times(rows.mT, x).mT)


def coloured(x: Array, rows: Array, columns: Array) -> Array:
    """A xᵀ Bᵀ, which takes a direction among whitened matrices back to the weights."""
    return _times(rows, _times(columns, x).mT)


def refreshed(x: Array, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The factors after learning from a momentum whose mean square is one."""
    left, right = rows @ rows.mT, columns @ columns.mT
    white = whitened(x, left, right)
    return _shrunk(rows, white.mT, left, right), _shrunk(columns, white, right, left)


def squares(x: Array) -> Array:
    """Each matrix's sum of squares, in two stages since one long sum would lose digits."""
    for_rows = (x * x).sum(axis=-1, keepdims=True)
    return for_rows.sum(axis=tuple(range(1, x.ndim - 1)), keepdims=True)


def _shrunk(factor: Array, white: Array, own: Array, other: Array) -> Array:
    """Shorter along the directions in which `white` is still large, and then as large as before."""
    side = white.shape[1]
    parts = white.reshape(*factor.shape[:3], -1)
    noise = _DAMPING * squares(other)
    covariance = parts @ parts.mT + noise * (own @ own)
    trace = squares(parts) + noise * squares(own)
    covariance = covariance * (side / trace)
    # The norm bounds the eigenvalues, so no direction is shrunk as far as zero.
    norms = (covariance * covariance).sum(axis=(1, 2, 3), keepdims=True) ** 0.5
    factor = factor - _RATE / (1 + _RATE * norms) * (covariance @ factor)
    return factor * (side / squares(factor)) ** 0.5


def _times(factor: Array, x: Array) -> Array:
    return (factor @ x.reshape(*factor.shape[:3], -1)).reshape(x.shape)
