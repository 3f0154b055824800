"""What one part of an experiment found, which is all that the manual's page is made from."""

from dataclasses import dataclass

from headway.lab.papers.design import Finding
from headway.lab.results.comparison import Comparison


@dataclass(frozen=True)
class Winner:
    """A contender at its best settings."""

    line: str  # that builds it
    score: float


@dataclass(frozen=True)
class Outcome:
    workload: str
    measure: str
    steps: int
    trials: int
    seeds: int
    runs: int
    device: str
    look: int  # how many times the study has grown
    winners: dict[str, Winner]
    findings: list[Finding]

    @property
    def is_open(self) -> bool:
        return any(x.is_papers and x.verdict == "undecided" for x in self.findings)


def outcome_of(study: Comparison, findings: list[Finding], look: int) -> Outcome:
    plan = study.analysis.plan
    return Outcome(
        plan.workload,
        plan.measure,
        plan.steps,
        plan.trials,
        plan.seeds,
        len(study.runs),
        study.runs[-1].environment["device"],
        look,
        {x.name: Winner(x.source, x.mean) for x in study.analysis.standings},
        findings,
    )
