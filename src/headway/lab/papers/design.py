"""What an experiment consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from matplotlib.axes import Axes

from headway.lab.define.contenders import Contender
from headway.lab.define.space import Range
from headway.lab.define.workload import Workload
from headway.lab.results import plots
from headway.lab.results.analysis import Analysis
from headway.lab.study.plan import Search
from headway.lab.zoo.datasets import Source

type Panel = Callable[[Axes, Analysis, Workload], None]
type Verdict = Literal["holds", "does not hold", "equivalent within the margin", "undecided"]


@dataclass(frozen=True)
class Budget:
    length: int  # epochs, or steps where the data has no epochs
    trials: int
    seeds: int
    search: Search = "adaptive"
    images: int | None = None  # a subset of the training set
    small_model: bool = False
    evaluations: int = 4


SMOKE = Budget(length=2, trials=1, seeds=2, images=40, small_model=True, evaluations=2)


@dataclass(frozen=True)
class Effect:
    """A contender's value minus its rival's, with its interval and the claim's margin."""

    rival: str
    difference: float
    low: float | None  # None if there were too few trials to bound it
    high: float | None
    margin: float
    rivals_value: float
    target: float = 0.0  # the claim is that the difference is below this


@dataclass(frozen=True)
class Finding:
    claim: str
    part: str
    measured: str
    verdict: Verdict
    effect: Effect | None = None
    is_papers: bool = True  # and not a question of our own


class Claim(Protocol):
    def __call__(
        self, part: str, analysis: Analysis, workload: Workload, look: int
    ) -> list[Finding]:
        """`look` counts the times that the study has grown since the claim was first judged."""


@dataclass(frozen=True)
class Experiment:
    """One study for each part."""

    title: str
    parts: Mapping[str, Callable[[Source, Budget], Workload]]
    contenders: Callable[[str], Sequence[Contender]]  # for a part
    budgets: Mapping[str, Budget]
    claims: Sequence[Claim]
    panels: Sequence[Panel]
    # Tuned first, on each part: the best one's weight decay then goes to every contender.
    weight_decay_from: Sequence[Contender] = ()


def around(usual: float) -> Range:
    """Every contender's search for a rate has this width, and may go on past either end."""
    return Range(usual / 10, usual * 10, "log", usual, (1e-12, 1e6))


def curve(key: str) -> Panel:
    return lambda axes, analysis, _: plots.curves(axes, analysis, key)


def difference(key: str) -> Panel:
    return lambda axes, analysis, _: plots.differences(axes, analysis, key)
