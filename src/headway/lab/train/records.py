"""What a run is asked to do, and the record that it leaves."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headway.lab.define.space import Point
from headway.lab.define.workload import TRAINING_LOSS
from headway.lab.errors import LabError

# For keys such as "validation/loss", a value at each evaluation. None stands for no number.
type Curves = dict[str, list[Any]]

# A final run has the best settings and a fresh seed. Its replicate has one search's winner instead.
type Phase = Literal["tuning", "final", "replicate"]

REDO = "delete it to redo that run"


@dataclass(frozen=True)
class RunSpec:
    phase: Phase
    contender: str
    point: Point
    seed: int
    steps: int
    evaluations: int
    search: str = ""  # the adaptive search that chose a trial's point
    index: int = 0  # of the trial in its search
    # For each evaluation after step 0: by how much the objective must have fallen, to go on.
    least_gains: tuple[float | None, ...] = ()


@dataclass(frozen=True)
class Run:
    """Evaluations from step 0 on. A run that diverged or was stopped keeps those until then."""

    spec: RunSpec
    steps: list[int]
    seconds: list[float]  # of training alone
    curves: Curves
    diverged_at: int | None
    environment: dict[str, str]

    @property
    def was_stopped(self) -> bool:
        """Whether it was a trial that had fallen too far behind."""
        return not self.diverged_at and self.steps[-1] < self.spec.steps

    def rank(self, objective: str) -> tuple[float, int]:
        """Lower is better. Of runs that diverged, the one that lasted longest is best."""
        return self.score(objective), -(self.diverged_at or 0)

    def score(self, objective: str) -> float:
        """What tuning goes by, where it ended."""
        last = None if self.diverged_at else self.curves[key_of(objective)][-1]
        return math.inf if last is None else float(last)

    def start(self, key: str) -> Any:
        """A curve's value before training. The validation loss stands for the training loss."""
        return self.curves[key.replace("train/", "validation/", 1)][0]


def key_of(objective: str, role: str = "validation") -> str:
    return objective if objective == TRAINING_LOSS else f"{role}/{objective}"


def check_run(run: Run, path: Path, is_in_place: bool, objective: str, judged_on: str) -> None:
    """Refuse a record, read from `path`, that a report could not be made from."""
    roles = {"validation", "validation" if run.spec.phase == "tuning" else judged_on}
    names = "loss", "loss" if objective == TRAINING_LOSS else objective
    scores = [run.curves.get(f"{role}/{name}", [None]) for role in roles for name in names]
    scores.append(run.curves.get(TRAINING_LOSS, [0, None])[1:] * (objective == TRAINING_LOSS))
    lengths = {len(run.steps), len(run.seconds), *map(len, run.curves.values())}
    if not is_in_place:
        raise LabError(f"{path} is not the run that belongs there; {REDO}")
    if (
        len(lengths) > 1
        or not run.steps
        or not all(type(x) in (int, float) for y in scores for x in y)
    ):
        raise LabError(f"{path} is damaged (some of its scores are missing); {REDO}")


def are_close(first: float, second: float) -> bool:
    """A fingerprint's measured numbers move a little with the hardware."""
    return math.isclose(first, second, rel_tol=1e-4)
