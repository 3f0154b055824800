"""What a study is asked to do, and what it concludes."""

from dataclasses import dataclass
from typing import Any, Literal

from headway.lab.define.space import Knob, Point, Range
from headway.lab.train.records import key_of

type Search = Literal["adaptive", "quasi-random", "grid"]
type Outcome = Literal["baseline", "better", "worse", "equivalent", "undecided"]

FORMAT = 2
DEFAULT_TRIALS, DEFAULT_SEEDS = 40, 10
_SEEDS_APART = 100_000  # more than a study can have fresh seeds


@dataclass(frozen=True)
class Entry:
    """A contender, as far as it can be written down."""

    name: str
    knobs: dict[str, Range | list[Any]]  # with each choice as a plain value or else as its repr
    source: str  # the line that builds it at the start of its space
    fingerprint: dict[str, Any]  # what an edit to it would change


@dataclass(frozen=True)
class Plan:
    """Everything that decides a study's results."""

    workload: str
    entries: list[Entry]  # the first is the baseline
    trials: int
    seeds: int
    search: Search
    steps: int
    budgets: list[int]  # the lengths of shorter reruns
    evaluations: int
    seed: int
    objective: str
    judged_on: Literal["validation", "test"]
    device: str
    bfloat16: bool
    threads: int
    schedule: list[float]  # the learning rate's multiplier at evenly spaced points
    fingerprint: dict[str, Any]
    margin: float | None = None
    stop_early: bool = True
    format: int = FORMAT

    @property
    def optimizers(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def key(self) -> str:
        """The curve that is judged."""
        return key_of(self.objective, self.judged_on)

    @property
    def measure(self) -> str:
        """That curve, in words."""
        return self.key.replace("/", " ", 1)

    @property
    def final_seeds(self) -> list[int]:
        return list(range(self.seed + 1, self.seed + 1 + self.seeds))

    def tuning_seed(self, search: int = 0) -> int:
        return self.seed + _SEEDS_APART * search

    def knobs_of(self, name: str) -> dict[str, Knob]:
        return self.entries[self.optimizers.index(name)].knobs


@dataclass(frozen=True)
class Tuning:
    """What the trials found for one contender."""

    best: Point  # from all the trials together
    winners: list[Point]  # one from each independent search, if there were such searches
    # For each curve's last point: how much better more tuning might make it, beyond what the spread
    # among the winners shows. None means that there is no telling.
    shortfall: dict[str, float] | None
    was_cut_short: bool = False


@dataclass(frozen=True)
class Judgement:
    """How a contender was last compared with the baseline."""

    risk: float  # of a false verdict among all the contenders: one minus the intervals' level
    look: int = 0  # how many times before the study had grown and judged it anew
    outcome: Outcome = "baseline"


@dataclass(frozen=True)
class Conclusion:
    """With the runs that it names, all that a report needs."""

    plan: Plan
    tunings: dict[str, Tuning]
    judgements: dict[str, Judgement]
    sources: dict[str, str]  # the line that builds each optimizer at its best point
    runs: list[str]
