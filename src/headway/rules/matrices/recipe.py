"""Which matrices a tensor holds, and how they are to be orthogonalized."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from headway.rules.matrices.quintic import Quintic

type Shape = tuple[int, ...]

WHITENING = "whitening"  # the one piece of state that is not shaped like its parameter
LARGEST_FACTOR = 256  # a longer side is whitened in parts, which bounds the time and the memory
_MOST_OBLONG = 4  # or else a thin adapter's factor would be many times its own size
REFRESH_EVERY = 4  # steps

# What an orthogonal matrix with so many outputs and inputs is multiplied by, under torch's names.
SCALES: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys([None, "original"], lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class Piece(NamedTuple):
    """Consecutive blocks of equal size, in a matrix whose rows are its outputs."""

    blocks: int
    rows: int
    columns: int

    @property
    def factors(self) -> list[Shape]:
        """For a block's rows and for its columns, the squares on the diagonal of their factor."""
        limit = min(LARGEST_FACTOR, _MOST_OBLONG * min(self.rows, self.columns))
        sizes = [(side, _largest_divisor(side, limit)) for side in (self.rows, self.columns)]
        return [(side // size, size, size) for side, size in sizes]


@cache
def _largest_divisor(side: int, limit: int) -> int:
    return max(size for size in range(1, limit + 1) if side % size == 0)


@dataclass(frozen=True)
class Recipe:
    """The settings of `headway.Muon` and `headway.MuonT` that are not element-wise."""

    ns_steps: int | None
    ns_coefficients: Quintic | None  # None for a fitted one at each step
    adjust_lr_fn: str | None
    precision: str | None
    stacked: bool
    blocks: int | Shape
    transposed: bool
    whiten: bool = False
    eps: float = 0.0  # the least norm that a matrix is divided by
    least_side: int = 2

    @property
    def quintics(self) -> tuple[Quintic, ...]:
        """Whitened singular values lie closer together, so they need fewer fitted ones."""
        if self.ns_coefficients:
            return (self.ns_coefficients,) * (self.ns_steps or 5)
        from headway.rules.matrices.polynomials import fitted  # which needs NumPy

        return fitted(self.ns_steps or (3 if self.whiten else 5))

    def stack_of(self, shape: Shape) -> Shape:
        """The dimensions that count separate matrices."""
        return tuple(shape[:-2]) if self.stacked else ()

    def sides_of(self, shape: Shape) -> tuple[int, int]:
        """The outputs and the inputs of each matrix."""
        own = shape[len(self.stack_of(shape)) :]
        own = own[::-1] if self.transposed else own
        return own[0], math.prod(own[1:])

    def suits(self, shape: Shape) -> bool:
        return len(shape) > 1 and 0 not in shape and min(self.sides_of(shape)) >= self.least_side

    def pieces_of(self, shape: Shape, is_complex: bool = False) -> list[Piece]:
        """A complex number's parts count as two columns. ValueError if `blocks` does not fit."""
        rows, columns = self.sides_of(shape)
        columns *= 1 + is_complex
        if isinstance(self.blocks, int) and rows % self.blocks == 0:
            return [Piece(self.blocks, rows // self.blocks, columns)]
        if isinstance(self.blocks, tuple) and rows == sum(self.blocks):
            return [Piece(1, size, columns) for size in self.blocks]
        raise ValueError(f"has {rows} outputs, which cannot be split into blocks={self.blocks}")

    def whitening_shape(self, shape: Shape, is_complex: bool = False) -> Shape:
        """All of one matrix's factors lie end to end along the last dimension."""
        pieces = self.pieces_of(shape, is_complex)
        size = sum(piece.blocks * math.prod(x) for piece in pieces for x in piece.factors)
        return *self.stack_of(shape), size
