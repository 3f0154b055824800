"""A paper's claim that one optimizer is ahead of others, and the test of it."""

from dataclasses import dataclass

from headway.lab.define.workload import Workload
from headway.lab.papers.design import Finding, Verdict
from headway.lab.results.analysis import Analysis


@dataclass(frozen=True)
class Lower:
    """`contender`'s curve `key` is lower than each rival's, by more than `by`.

    `at` is how far through training. Intervals are corrected for the number of rivals.
    """

    text: str
    contender: str
    rivals: tuple[str, ...]
    key: str
    at: float = 1.0
    by: float = 0.0
    parts: tuple[str, ...] | None = None

    def __call__(self, part: str, analysis: Analysis, workload: Workload) -> list[Finding]:
        if self.parts is not None and part not in self.parts:
            return []
        findings = []
        for rival in self.rivals:
            risk = analysis.conclusion.judgements[self.contender].risk / len(self.rivals)
            mean, low, high, *_ = analysis.contrast(self.contender, rival, self.key, risk, self.at)
            verdict: Verdict = "unclear at this scale"
            if high < -self.by:
                verdict = "holds"
            elif low > -self.by:
                verdict = "does not hold"
            interval = f"{low:+.2g} to {high:+.2g}"
            measured = f"{self.contender} − {rival}: {mean:+.2g} ({interval})"
            findings.append(Finding(self.text, part, measured, verdict))
        return findings
