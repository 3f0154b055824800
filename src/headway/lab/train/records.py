"""What a run is asked to do, and the record that it leaves."""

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


def are_close(first: float, second: float) -> bool:
    """A fingerprint's measured numbers move a little with the hardware."""
    return math.isclose(first, second, rel_tol=1e-4)


def without_addresses(text: str) -> str:
    """A repr that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
