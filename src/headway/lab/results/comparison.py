"""A finished study, as its user sees it."""

import io
import os
from dataclasses import asdict
from pathlib import Path

from rich.console import Console, Group

from headway.lab.errors import LabError
from headway.lab.results import report, summary
from headway.lab.results.analysis import Analysis, Standing
from headway.lab.study import protocol
from headway.lab.study.plan import Plan
from headway.lab.study.store import FORMAT, Store
from headway.lab.train.records import Run, RunSpec


class Comparison:
    """Prints as a table, and shows as one in a notebook.

    Attributes:
        verdict: One sentence.
        standings: Each optimizer's result by its name, with the baseline first.
        best: The lowest of those that clearly beat the baseline, or else the baseline.
        plan: The study's settings.
        runs: Every run, with its curves.
        folder: Where `report.html`, `results.json` and `curves.png` are.
    """

    def __init__(self, plan: Plan, runs: list[Run], folder: Path) -> None:
        self.plan, self.runs, self.folder = plan, runs, folder
        self.analysis = Analysis(plan, runs)
        self.verdict = self.analysis.verdict
        self.standings: dict[str, Standing] = {x.name: x for x in self.analysis.standings}
        self.best = self.analysis.best

    def save(self) -> None:
        """Write the report, the results and the plot into the folder."""
        store = Store(self.folder)
        results = {
            "format": FORMAT,
            "verdict": self.verdict,
            "best": self.best.name,
            "standings": list(self.standings.values()),
            "notes": summary.notes(self.analysis),
            "environments": summary.environments(self.runs),
            "settings": asdict(self.plan),
            "runs": self.runs,
        }
        store.write_json("results.json", results)
        store.write("report.html", report.page(self.analysis, self.runs).encode())
        store.write("curves.png", report.headline_plot(self.analysis))

    def __rich__(self) -> Group:
        return summary.for_terminal(self.analysis)

    def __repr__(self) -> str:
        Console(file=(text := io.StringIO()), width=110, force_jupyter=False).print(
            self, crop=False
        )
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return report.notebook_cell(self.analysis)


def load(folder: str | os.PathLike[str]) -> Comparison:
    """Open a finished study. Its workload is not needed."""
    store = Store(folder)
    if not (plan := store.read_plan()):
        raise LabError(f"{store.folder} holds no study")

    def read(spec: RunSpec) -> Run:
        if not (run := store.read_run(plan, spec)):
            raise LabError(
                f"the study in {store.folder} is unfinished; run its command again to resume"
            )
        return run

    tuning = list(map(read, protocol.tuning_specs(plan)))
    return Comparison(plan, [*tuning, *map(read, protocol.final_specs(plan, tuning))], store.folder)
