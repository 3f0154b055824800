"""What a study stores: its plan, and one record for each run."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

type Curves = dict[
    str, list[Any]
]  # such as "validation/loss": a float, or None, for each evaluation


@dataclass(frozen=True)
class RunSpec:
    phase: Literal["tuning", "final"]
    contender: str
    index: int  # of the trial
    seed: int
    steps: int


@dataclass(frozen=True)
class Run:
    """Evaluations from step 0 on. A run that diverged keeps those from before it did."""

    spec: RunSpec
    steps: list[int]
    seconds: list[float]  # of training alone
    curves: Curves
    diverged_at: int | None
    environment: dict[str, str]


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


def are_close(first: float, second: float) -> bool:
    """A fingerprint's measured numbers move a little with the hardware."""
    return math.isclose(first, second, rel_tol=1e-4)


def without_addresses(text: str) -> str:
    """A repr that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
