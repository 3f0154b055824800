"""The estimates behind a verdict."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from scipy import stats

type Floats = npt.NDArray[np.float64]
RISK = 0.05


def half_width(samples: Floats, risk: float = RISK, extra_variance: float = 0.0) -> Floats:
    """Of a t interval for the mean over axis 0, which misses it with the chance `risk`."""
    count = len(samples)
    if count < 2:
        return np.full(samples.shape[1:], np.inf)
    variance = samples.var(axis=0, ddof=1) / count + extra_variance
    return np.asarray(quantile(risk, count) * np.sqrt(variance))


def quantile(risk: float, count: int) -> float:
    return float(stats.t.isf(risk / 2, count - 1))


def tuning_variance(scores: Sequence[float], noise: float, outcomes: Sequence[float]) -> float:
    """How much the chosen trial's outcome would vary if the search on `scores` were redone.

    `noise` is the standard deviation of the difference between two runs that should be equal.
    It makes even two copies of one optimizer choose different trials, and enough seeds would
    then tell those apart. Counting this in keeps that from passing for a better optimizer.
    """
    if not (finished := np.isfinite(scores)).any():
        return 0.0
    draws = np.random.default_rng(0).standard_normal((500, finished.sum()))
    chosen = (np.array(scores)[finished] + noise * draws).argmin(axis=1)
    return float(np.array(outcomes)[finished][chosen].var())


def first_crossing(costs: Floats, values: Floats, target: float) -> float | None:
    """The cost at which `values` first falls to `target`, by linear interpolation."""
    reached = np.flatnonzero(values <= target)
    if not len(reached):
        return None
    if (at := reached[0]) == 0:
        return float(costs[0])
    return float(np.interp(target, values[[at, at - 1]], costs[[at, at - 1]]))
