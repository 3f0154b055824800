"""Fits quintics that, one after another, take singular values towards one."""

from functools import cache

import numpy as np

from headway.rules.matrices.quintic import Quintic

_HEADROOM = 1.02  # for rounding, which must not push a value to where the next quintic diverges
_CUSHION = 0.03  # fitted to a wider range, a quintic would send some large values to near zero


@cache
def fitted(steps: int) -> tuple[Quintic, ...]:
    """Each is the nearest to one over the range that those before it leave.

    This is the method of "The Polar Express" (Amsel, Persson, Musco and Gower, 2025). A step
    spans a factor of about four, so fewer steps give up on more of the smallest values.
    """
    low, high = max(4.0**-steps * 1.25, 1e-3), 1.0
    quintics = []
    for _ in range(steps):
        high *= _HEADROOM
        a, b, c = _nearest_to_one(max(low, _CUSHION * high), high)
        sizes = np.linspace(low, high, 1001)
        reached = a * sizes + b * sizes**3 + c * sizes**5
        centre = float(reached.min() + reached.max()) / 2
        quintics.append((a / centre, b / centre, c / centre))
        low, high = reached.min() / centre, reached.max() / centre
    return tuple(quintics)


def _nearest_to_one(low: float, high: float) -> Quintic:
    """By Remez's exchange: the error is equal, and alternates, at both ends and both turns."""
    points = np.linspace(low, high, 4)
    for _ in range(12):
        system = np.stack([points, points**3, points**5, np.array([1, -1, 1, -1])], axis=1)
        a, b, c, _ = np.linalg.solve(system, np.ones(4)).tolist()
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return a, b, c
