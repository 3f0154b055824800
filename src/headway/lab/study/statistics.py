"""The estimates behind a verdict."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from scipy import stats

type Floats = npt.NDArray[np.float64]
CONFIDENCE = 0.95


def margin(samples: Floats, comparisons: int = 1, tuning_variance: float = 0.0) -> Floats:
    """Half the width of a t interval for the mean over axis 0, with Bonferroni's correction."""
    count = len(samples)
    quantile = stats.t.ppf(1 - (1 - CONFIDENCE) / (2 * comparisons), count - 1)
    return np.asarray(quantile * np.sqrt(samples.var(axis=0, ddof=1) / count + tuning_variance))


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


def expected_best(scores: Floats) -> Floats:
    """For each k from 1, the mean over all sets of k of the scores of the lowest in the set."""
    count, ordered = len(scores), np.sort(scores)
    ranks, all_worse, means = np.arange(count + 1), np.ones(count + 1), []
    for k in range(count):  # all_worse[r]: the chance that the set avoids the r best
        all_worse *= np.maximum(count - ranks - k, 0) / (count - k)
        means.append(-np.diff(all_worse) @ ordered)
    return np.array(means)


def first_crossing(costs: Floats, values: Floats, target: float) -> float | None:
    """The cost at which `values` first falls to `target`, by linear interpolation."""
    reached = np.flatnonzero(values <= target)
    if not len(reached):
        return None
    if (at := reached[0]) == 0:
        return float(costs[0])
    return float(np.interp(target, values[[at, at - 1]], costs[[at, at - 1]]))
