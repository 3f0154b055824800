"""The table and the notes that the terminal, the notebook and the report all show."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from headway.lab.results import verdict
from headway.lab.results.analysis import Analysis, Standing
from headway.lab.study.plan import Plan
from headway.lab.train.records import Run

_STYLES = {"better": "green", "worse": "red"}


def headline(plan: Plan) -> str:
    most = "up to " * (plan.stop_early and plan.format > 1)
    return (
        f"{plan.workload}: {most}{plan.trials} {plan.search} trials for each optimizer, "
        f"then {most}{plan.seeds} fresh seeds, of {plan.steps:,} steps"
    )


def table(analysis: Analysis) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each standing."""
    plan, baseline = analysis.plan, analysis.standings[0]
    header = [
        "optimizer",
        plan.measure,
        *baseline.metrics,
        f"minus {baseline.name}'s (95% interval)",
        "outcome",
        "run time",
        f"steps to reach {baseline.name}",
        "and seconds",
    ]
    return header, [_row(standing) for standing in analysis.standings]


def _row(standing: Standing) -> list[str]:
    costs = ["not reached", ""]
    if cost := standing.to_baseline:
        costs = [
            _with_interval(cost.steps, cost.steps_interval, ",.0f"),
            _with_interval(
                cost.seconds, cost.seconds_interval, ".2g" if cost.seconds < 10 else ",.0f"
            ),
        ]
    is_baseline = standing.outcome == "baseline"
    return [
        standing.name,
        "diverged" if standing.seconds is None else f"{standing.mean:#.4g}",
        *("" if value is None else f"{value:#.4g}" for value in standing.metrics.values()),
        "" if is_baseline else _with_interval(standing.difference, standing.interval, "+.2g"),
        standing.outcome,
        "" if standing.seconds is None else f"{standing.seconds:.3g} s",
        *(["", ""] if is_baseline else costs),
    ]


def _with_interval(value: float, interval: tuple[float, float], form: str) -> str:
    return f"{value:{form}} ({interval[0]:{form}} to {interval[1]:{form}})".replace("inf", "∞")


def environments(runs: Sequence[Run]) -> list[dict[str, str]]:
    return list({tuple(run.environment.items()): run.environment for run in runs}.values())


def for_terminal(analysis: Analysis) -> Group:
    header, rows = table(analysis)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in header:
        grid.add_column(Text(title), overflow="fold")
    for standing, row in zip(analysis.standings, rows, strict=True):
        grid.add_row(*map(Text, row), style=_STYLES.get(standing.outcome))
    best, reason = verdict.choice(analysis)
    sources = [
        Text(
            f"{'*' if standing is best else ' '} {standing.source}",
            no_wrap=True,
            overflow="ignore",
        )
        for standing in analysis.standings
    ]
    return Group(
        Text(headline(analysis.plan)),
        grid,
        Text(verdict.sentence(analysis), style="bold"),
        *(Text(f"Note: {note}", style="yellow") for note in verdict.notes(analysis)),
        Text(f"\nThe best settings found. Use {best.name} (*), because {reason}."),
        *sources,
    )
