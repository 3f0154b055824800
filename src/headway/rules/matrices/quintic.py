"""A Newton–Schulz step applies an odd quintic, a σ + b σ³ + c σ⁵, to the singular values."""

type Quintic = tuple[float, float, float]

JORDANS = 3.4445, -4.7750, 2.0315
"""Keller Jordan's, which is repeated. It trades convergence for a steep slope at zero."""
