"""What each of the command line's commands does."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from headway.lab import comparing
from headway.lab.bench import steps as benchmark
from headway.lab.cli import settings, user_code
from headway.lab.define.contenders import Contender
from headway.lab.define.presets import built_in
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError, check_count, look_up
from headway.lab.papers.running import EXPERIMENTS, Replication
from headway.lab.results import summary
from headway.lab.results.comparison import load
from headway.lab.study.store import Store
from headway.lab.train import environment
from headway.lab.zoo import workloads
from headway.lab.zoo.datasets import Source


def compare(
    workload: str,
    optimizers: str = ",".join(comparing.DEFAULT_OPTIMIZERS),
    changes: Sequence[str] = (),
    data: str | None = None,
    partial: bool = False,
    **options: Any,
) -> None:
    names = list(filter(None, map(str.strip, optimizers.split(","))))
    contenders: Sequence[Any] = [
        user_code.find(name, Contender) if user_code.is_reference(name) else name for name in names
    ]
    if changes:
        found = [built_in(each) if isinstance(each, str) else each for each in contenders]
        contenders = reduce(settings.changed, changes, found)
    if not user_code.is_reference(workload):
        problem = workloads.workload(workload, data, partial)
    elif data or partial:
        raise LabError(f"--data and --partial are for built-in workloads; {workload} loads its own")
    else:
        problem = user_code.find(workload, Workload)
        if problem.name == Workload.name:
            problem = replace(problem, name=Path(workload).name)
    comparison = comparing.compare(problem, contenders, **options)
    _console().print(comparison, "", crop=False)
    _show_files(comparison.folder)


def paper(
    name: str | None,
    budget: str = "cpu",
    data: str | None = None,
    partial: bool = False,
    stand_in: bool = False,
    estimate: bool = False,
    out: str | None = None,
    **options: Any,
) -> None:
    console = _console()
    if name is None:
        for known, experiment in EXPERIMENTS.items():
            console.print(f"{known:17}{experiment.title}", soft_wrap=True)
        return
    check_count("grow", options.get("grow", 0), 0, 3)
    generated = budget == "smoke" and not data
    replication = Replication(
        name, budget, Source(Path(data) if data else None, partial, stand_in, generated)
    )
    if estimate or budget == "full":
        device = comparing.choose_device(None if "ray" in options else options.get("device"), True)
        runs, seconds = replication.cost(device)
        hours = f"about {seconds / 3600:,.2f} hours"
        console.print(f"{runs:,} runs: {hours}, one at a time on this machine's {device}")
    if estimate:
        return

    folder = Path(out or f"studies/{name}-{budget}{'-generated' * generated}")
    analyses, findings = replication.run(folder, **options)
    for analysis in analyses.values():
        console.print(summary.for_terminal(analysis), "", crop=False)
    table = Table("claim", "part", "measured (95% interval)", "verdict", box=box.SIMPLE_HEAD)
    for finding in findings:
        table.add_row(finding.claim, finding.part, finding.measured, finding.verdict)
    console.print(table)
    _show_files(folder)


def report(folder: str) -> None:
    comparison = load(folder)
    _console().print(comparison, "", crop=False)
    try:
        with Store(folder).locked():
            comparison.save()
    except LabError as error:
        print(f"headway: the report was not written again: {error}", file=sys.stderr)
    else:
        _show_files(comparison.folder)


def bench(models: str = ",".join(benchmark.MODELS), rounds: int = 5) -> None:
    check_count("rounds", rounds, 1, 1000)
    names = [name.strip() for name in models.split(",")]
    for name in names:
        look_up("model", name, benchmark.MODELS)
    console, machine = _console(), environment.describe(torch.device("cpu"))
    console.print(
        f"{machine['device']}, {torch.get_num_threads()} threads, torch {machine['torch']}, float32"
    )
    cold, warm = benchmark.first_steps()
    console.print(f"First step in a new process: {warm:.2f} s, or {cold:.2f} s if it must compile")

    timings: list[benchmark.Timing] = []
    for name in names:
        with console.status(f"Timing {name}"):
            timings += benchmark.time_model(name, rounds)
    for in_loop, title in (False, "Steps alone"), (True, "Steps inside a training loop"):
        console.print(
            _bench_table(title, [timing for timing in timings if timing.in_loop == in_loop])
        )


def _bench_table(title: str, timings: list[benchmark.Timing]) -> Table:
    table = Table("", title=title, box=box.SIMPLE_HEAD)
    for timing in timings:
        size = f"{timing.tensors} tensors\n{timing.parameters / 1e6:.3g} M"
        table.add_column(f"{timing.model}\n{size}", justify="right")
    for label in timings[0].seconds:
        table.add_row(f"{label}, ms", *(f"{1e3 * x.seconds[label]:.4g}" for x in timings))
    table.add_section()
    for ours, peer in benchmark.RATIOS:
        table.add_row(
            f"{ours} / {peer}", *(f"{x.seconds[ours] / x.seconds[peer]:.2f}" for x in timings)
        )
    table.add_section()
    for label, size_each in benchmark.BYTES_MOVED.items():
        rates = (size_each * x.parameters / x.seconds[label] for x in timings)
        table.add_row(f"{label}, GB/s", *(f"{rate / 1e9:.0f}" for rate in rates))
    table.add_row("memory bandwidth, GB/s", *(f"{x.bandwidth / 1e9:.0f}" for x in timings))
    return table


def _show_files(folder: Path) -> None:
    print(f"Report: {folder / 'report.html'}\nPlot:   {folder / 'curves.png'}")


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 130
    return console
