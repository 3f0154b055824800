"""Learns, for each side of a matrix, a factor that evens out the momentum's covariance there.

With factors A and B, the aim is that A Aᵀ M B Bᵀ has uncorrelated rows and columns of one size, as
in Xi-Lin Li's PSGD. A and B then act as the inverse fourth roots do in Shampoo, but are found with
matrix products alone. Each is block-diagonal, with shape (matrices, squares, size, size).
"""

from collections.abc import Callable
from typing import Any

type Array = Any
type Norms = Callable[[Array], Array]  # over all axes but the first, which are kept

_RATE = 0.04
_DAMPING = 1e-3  # the variance of a noise that is imagined in M, so that no factor grows for ever


def whitened(x: Array, rows: Array, columns: Array) -> Array:
    """The transpose of Aᵀ x B."""
    return _times(columns.mT, _times(rows.mT, x).mT)


def coloured(x: Array, rows: Array, columns: Array) -> Array:
    """A xᵀ Bᵀ, which takes a direction among whitened matrices back to the weights."""
    return _times(rows, _times(columns, x).mT)


def refreshed(x: Array, rows: Array, columns: Array, norms: Norms) -> tuple[Array, Array]:
    """The factors after learning from a momentum whose mean square is one."""
    products = rows @ rows.mT, columns @ columns.mT
    white, sizes = whitened(x, *products), [norms(product) ** 2 for product in products]
    trace = norms(white)[..., None] ** 2 + _DAMPING * sizes[0] * sizes[1]

    def shrunk(factor: Array, white: Array, product: Array, noise: Array) -> Array:
        """Along the directions in which `white` is still large, and then as large as before."""
        side, parts = white.shape[1], white.reshape(*factor.shape[:3], -1)
        covariance = parts @ parts.mT + noise * (product @ product)
        # Its norm bounds its eigenvalues, so no direction is shrunk as far as zero.
        rate = 1 / (trace / (side * _RATE) + norms(covariance))
        factor = factor - rate * (covariance @ factor)
        return factor * (side**0.5 / norms(factor))

    return (
        shrunk(rows, white.mT, products[0], _DAMPING * sizes[1]),
        shrunk(columns, white, products[1], _DAMPING * sizes[0]),
    )


def _times(factor: Array, x: Array) -> Array:
    if factor.shape[1] == 1:  # which saves a copy, if x is transposed
        return factor[:, 0] @ x
    return (factor @ x.reshape(*factor.shape[:3], -1)).reshape(x.shape)
