"""A finished study, as its user sees it."""

import io
import os
from dataclasses import asdict
from pathlib import Path

from rich.console import Console, Group

from headway.lab.results import report, summary, verdict
from headway.lab.results.analysis import Analysis, Standing
from headway.lab.results.rows import Row, as_csv, row_of
from headway.lab.study.plan import Conclusion
from headway.lab.study.store import Store
from headway.lab.train.records import Run


class Comparison:
    """Prints as a table, and shows as one in a notebook.

    Attributes:
        verdict: One sentence.
        standings: Each optimizer's result by its name, with the baseline first.
        best: The one to use. It is the lowest of those that clearly beat the baseline, or else of
            those that may beat it, or else the baseline.
        reason: Why that one.
        margin: The difference within which an optimizer counts as equivalent to the baseline.
        plan: The study's settings.
        runs: Every run, with its curves.
        folder: Where `report.html`, `results.json`, `runs.csv` and `curves.png` are.
    """

    def __init__(self, conclusion: Conclusion, runs: list[Run], folder: Path) -> None:
        self.plan, self.runs, self.folder = conclusion.plan, runs, folder
        self.analysis = Analysis(conclusion, runs)
        self.verdict = verdict.sentence(self.analysis)
        self.standings: dict[str, Standing] = {x.name: x for x in self.analysis.standings}
        self.best, self.reason = verdict.choice(self.analysis)
        self.margin = self.analysis.margin

    def rows(self) -> list[Row]:
        """One flat dictionary for each run, as `pandas.DataFrame` and `polars.DataFrame` take them.

        It has the run's optimizer, phase, seed, steps, status, seconds, tuned settings and final
        scores.
        """
        return [row_of(self.plan, run) for run in self.runs]

    def save(self) -> None:
        """Write the report, the results and the plot into the folder."""
        store, plan = Store(self.folder), self.plan
        results = {
            "format": plan.format,
            "verdict": self.verdict,
            "best": self.best.name,
            "reason": self.reason,
            "margin": self.margin,
            "standings": list(self.standings.values()),
            "notes": verdict.notes(self.analysis),
            "environments": summary.environments(self.runs),
            "settings": asdict(plan)
            | {"optimizers": plan.optimizers, "final_seeds": plan.final_seeds},
            "runs": self.runs,
        }
        store.write_json("results.json", results)
        store.write("runs.csv", as_csv(self.rows()))
        store.write("report.html", report.page(self.analysis, self.runs).encode())
        store.write("curves.png", report.headline_plot(self.analysis))

    def __rich__(self) -> Group:
        return summary.for_terminal(self.analysis)

    def __repr__(self) -> str:
        Console(file=(text := io.StringIO()), width=130, force_jupyter=False).print(
            self, crop=False
        )
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return report.notebook_cell(self.analysis)


def load(folder: str | os.PathLike[str]) -> Comparison:
    """Open a finished study. Its workload is not needed."""
    store = Store(folder)
    return Comparison(*store.load(), store.folder)
