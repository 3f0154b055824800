"""What an experiment consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from matplotlib.axes import Axes

from headway.lab.define.contenders import Contender
from headway.lab.define.workload import Workload
from headway.lab.results import plots
from headway.lab.results.analysis import Analysis
from headway.lab.zoo.datasets import Source

type Panel = Callable[[Axes, Analysis, Workload], None]
type Verdict = Literal["holds", "does not hold", "unclear at this scale"]


@dataclass(frozen=True)
class Budget:
    length: int  # epochs, or steps where the data has no epochs
    trials: int
    seeds: int
    search: Literal["quasi-random", "grid"] = "quasi-random"
    images: int | None = None  # a subset of the training set
    small_model: bool = False
    evaluations: int = 20


SMOKE = Budget(length=2, trials=1, seeds=2, images=40, small_model=True, evaluations=2)


@dataclass(frozen=True)
class Finding:
    claim: str
    part: str
    measured: str
    verdict: Verdict


@dataclass(frozen=True)
class Experiment:
    """One study for each part, all with the same contenders."""

    title: str
    parts: Mapping[str, Callable[[Source, Budget], Workload]]
    contenders: Sequence[Contender]
    budgets: Mapping[str, Budget]
    claims: Sequence[Callable[[str, Analysis, Workload], list[Finding]]]
    panels: Sequence[Panel]
    # Tuned first, on each part: the best one's weight decay then goes to every contender.
    weight_decay_from: Sequence[Contender] = ()


def curve(key: str) -> Panel:
    return lambda axes, analysis, _: plots.curves(axes, analysis, key)


def difference(key: str) -> Panel:
    return lambda axes, analysis, _: plots.differences(axes, analysis, key)
