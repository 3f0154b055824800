"""Runs an experiment's studies through `compare`, and judges its paper's claims on them."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headway.lab.comparing import compare
from headway.lab.define.contenders import Contender
from headway.lab.define.space import middle
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError, look_up
from headway.lab.files import read_json
from headway.lab.papers import acutum, adamt
from headway.lab.papers.design import Finding
from headway.lab.papers.outcome import Outcome, outcome_of
from headway.lab.results import plots, report, summary, verdict
from headway.lab.results.analysis import Analysis
from headway.lab.study.store import OUTPUTS, Store
from headway.lab.train.loop import Setup
from headway.lab.train.records import RunSpec
from headway.lab.workers.worker import Worker
from headway.lab.zoo.datasets import Source

EXPERIMENTS = adamt.EXPERIMENTS | acutum.EXPERIMENTS
_GROWTH = 4  # with less, the wider interval of a second look would undo the gain


class Replication:
    """One experiment at one budget. Building it loads and checks all of its data."""

    def __init__(self, name: str, budget: str, source: Source) -> None:
        self.name, self.budget_name = name, budget
        self.experiment = look_up("experiment", name, EXPERIMENTS)
        self.budget = look_up("budget", budget, self.experiment.budgets)
        self.workloads: dict[str, Workload] = {}
        for part, build in self.experiment.parts.items():
            workload = build(source, self.budget)
            label = f"{name} {part} at {budget} budget {workload.name}".strip()
            self.workloads[part] = replace(workload, name=label)

    def cost(self, device: torch.device) -> tuple[int, float]:
        """The most runs before any growth, and their seconds one by one, from a few steps."""
        experiment, budget, total, seconds = self.experiment, self.budget, 0, 0.0
        for part, workload in self.workloads.items():
            first, *others = experiment.contenders(part)
            has_replicates = budget.search == "adaptive" and budget.trials > 1
            runs = (1 + len(others)) * (budget.trials + budget.seeds * (1 + has_replicates))
            runs += len(experiment.weight_decay_from) * (self._pilot_trials + 2)
            setup = Setup(workload, {first.name: first}, False, torch.get_num_threads())
            spec = RunSpec("final", first.name, middle(first.space), 0, min(10, workload.steps), 1)
            worker = Worker(setup, device)
            worker.warm_up(spec)
            start = perf_counter()
            training = worker.run(spec).seconds[-1]
            evaluation = (perf_counter() - start - training) / 2
            total += runs
            seconds += runs * (
                training * workload.steps / spec.steps + evaluation * budget.evaluations
            )
        return total, seconds

    def run(
        self, out: str | os.PathLike[str], grow: int = 0, **options: Any
    ) -> tuple[dict[str, Analysis], list[Finding]]:
        """Each part's study goes in a folder of its own under `out`; `options` go to `compare`."""
        store, analyses, outcomes = Store(out), {}, {}
        with store.locked():
            self._claim(store)
            for part in self.workloads:
                analyses[part], outcomes[part] = self.run_part(part, store, grow, **options)
            findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
            self._save(store, analyses, findings)
        return analyses, findings

    def run_part(
        self, part: str, store: Store, grow: int = 0, **options: Any
    ) -> tuple[Analysis, Outcome]:
        """Run one study, and grow it up to `grow` times while one of its claims is undecided."""
        budget, workload, path = self.budget, self.workloads[part], store.folder / f"{part}.json"
        options |= {"search": budget.search, "evaluations": budget.evaluations}
        options["stop_early"] = False  # the claims are about more than the objective
        contenders = self._contenders(part, store.folder / f"{part}-weight-decay", options)
        outcome = read_json(path, Outcome, "delete the folder") if path.exists() else None
        first = outcome.look if outcome else 0
        for look in range(first, max(first, grow) + 1):
            trials, seeds = (count * _GROWTH**look for count in (budget.trials, budget.seeds))
            counts: dict[str, Any] = {"trials": trials, "seeds": seeds, "out": store.folder / part}
            if outcome and look == outcome.look and outcome.is_open and look < grow:
                continue  # its study may have begun to grow, and cannot be asked to shrink
            study = compare(workload, contenders, **counts, **options)
            claims = self.experiment.claims
            findings = [x for claim in claims for x in claim(part, study.analysis, workload, look)]
            if outcome and look:  # a claim that was decided is not looked at again
                pairs = zip(outcome.findings, findings, strict=True)
                findings = [new if old.verdict == "undecided" else old for old, new in pairs]
            outcome = outcome_of(study, findings, look)
            store.write_json(path.name, outcome)
            if not outcome.is_open:
                break
        assert outcome
        return study.analysis, outcome

    @property
    def _pilot_trials(self) -> int:
        return math.ceil(self.budget.trials / 4)

    def _contenders(self, part: str, out: Path, options: dict[str, Any]) -> Sequence[Contender]:
        contenders, workload = self.experiment.contenders(part), self.workloads[part]
        if not (pilots := self.experiment.weight_decay_from):
            return contenders
        pilot = compare(workload, pilots, trials=self._pilot_trials, seeds=2, out=out, **options)
        best = min(pilots, key=lambda contender: min(pilot.analysis.trial_scores(contender.name)))
        return [each.with_settings(weight_decay=best.space["weight_decay"]) for each in contenders]

    def _claim(self, store: Store) -> None:
        marker, mine = store.folder / "experiment.txt", f"{self.name} at {self.budget_name} budget"
        if marker.exists():
            if (theirs := marker.read_text().strip()) != mine:
                raise LabError(f"{store.folder} holds {theirs}, not {mine}; use another folder")
        elif any((store.folder / name).exists() for name in (*OUTPUTS, "study.json")):
            raise LabError(f"{store.folder} holds other results; use another folder")
        store.write(marker.name, mine.encode())

    def _save(self, store: Store, analyses: dict[str, Analysis], findings: list[Finding]) -> None:
        parts = {
            part: {
                "headline": summary.headline(x.plan),
                "verdict": verdict.sentence(x),
                "standings": x.standings,
            }
            for part, x in analyses.items()
        }
        results = {
            "experiment": self.name,
            "budget": asdict(self.budget),
            "findings": findings,
            "parts": parts,
        }
        figure = self._figure(analyses)
        store.write_json("results.json", results)
        store.write("curves.png", figure)
        store.write(
            "report.html", report.experiment_page(self.experiment.title, results, figure).encode()
        )

    def _figure(self, analyses: dict[str, Analysis]) -> bytes:
        """The paper's figure: a row for each panel and a column for each part, or else one row."""
        cells = [(panel, part) for panel in self.experiment.panels for part in analyses]
        columns = len(analyses) if len(analyses) > 1 else len(cells)
        rows = len(cells) // columns
        with matplotlib.rc_context(report.STYLE):
            figure = Figure((4.2 * columns, 2.9 * rows + 0.5), layout="constrained")
            for axes, (panel, part) in zip(
                figure.subplots(rows, columns, squeeze=False).flat, cells, strict=True
            ):
                panel(axes, analyses[part], self.workloads[part])
                axes.set_title(part if len(analyses) > 1 else "")
            colours = plots.colours(max(analyses.values(), key=lambda x: len(x.standings)))
            lines = [Line2D([], [], color=colour) for colour in colours.values()]
            figure.legend(
                lines, colours, loc="outside lower center", ncols=len(lines), frameon=False
            )
            figure.suptitle(self._caption())
            figure.savefig(image := io.BytesIO(), format="png", dpi=110)
        return image.getvalue()

    def _caption(self) -> str:
        part, workload = next(iter(self.workloads.items()))
        return workload.name.replace(f" {part} ", " ", 1)
