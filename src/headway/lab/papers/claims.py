"""A paper's claim that one optimizer is ahead of others, and the test of it."""

import math
from dataclasses import dataclass

from headway.lab.define.workload import Workload
from headway.lab.papers.design import Effect, Finding, Verdict
from headway.lab.results.analysis import Analysis
from headway.lab.study.protocol import risk_at


@dataclass(frozen=True)
class Lower:
    """`contender`'s curve `key` is lower than each rival's, by more than `by`.

    `at` is how far through training. A difference within `margin` is too small to matter: that is
    in points for an error rate, and otherwise a share of the rival's value. Intervals are corrected
    for the number of rivals, and for each look.
    """

    text: str
    contender: str
    rivals: tuple[str, ...]
    key: str
    margin: float = 0.01
    at: float = 1.0
    by: float = 0.0
    parts: tuple[str, ...] | None = None
    is_papers: bool = True

    def __call__(
        self, part: str, analysis: Analysis, workload: Workload, look: int
    ) -> list[Finding]:
        if self.parts is not None and part not in self.parts:
            return []
        return [self._against(rival, part, analysis, look) for rival in self.rivals]

    def _against(self, rival: str, part: str, analysis: Analysis, look: int) -> Finding:
        risk = risk_at(look) / len(self.rivals)
        mean, low, high, *_ = analysis.contrast(self.contender, rival, self.key, risk, self.at)
        theirs = float(analysis.values(analysis.finals(rival), self.key, self.at).mean())
        margin = self.margin * (1 if self.key.endswith("/error") else abs(theirs))
        ours_failed, theirs_failed = (
            sum(bool(run.diverged_at) for run in analysis.finals(x))
            for x in (self.contender, rival)
        )
        verdict: Verdict = "undecided"
        if -margin <= low and high <= margin and not (self.by or ours_failed or theirs_failed):
            verdict = "equivalent within the margin"
        elif high < -self.by and ours_failed <= theirs_failed:
            verdict = "holds"
        elif low > -self.by:
            verdict = "does not hold"
        measured = f"{self.contender} − {rival}: {mean:+.2g} ({low:+.2g} to {high:+.2g})"
        least, most = (x if math.isfinite(x) else None for x in (low, high))
        effect = Effect(rival, mean, least, most, margin, theirs, -self.by)
        return Finding(self.text, part, measured, verdict, effect, self.is_papers)
