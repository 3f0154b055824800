"""Everything that decides a study's results."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Entry:
    """A contender, as far as it can be written down."""

    name: str
    scales: dict[str, str]  # for each knob: its range's scale, or "choice"
    trials: list[dict[str, Any]]
    sources: list[str]  # the line that builds each trial's optimizer


@dataclass(frozen=True)
class Plan:
    """Everything that decides a study's results. A folder holds one plan for good."""

    workload: str
    optimizers: list[str]  # the first is the baseline
    trials: int
    search: str
    steps: int
    budgets: list[int]  # the lengths of shorter reruns
    evaluations: int
    tuning_seed: int
    final_seeds: list[int]
    objective: str
    judged_on: Literal["validation", "test"]
    device: str
    bfloat16: bool
    threads: int
    schedule: list[float]  # the learning rate's multiplier at evenly spaced points
    fingerprint: dict[str, Any]
    entries: list[Entry]
