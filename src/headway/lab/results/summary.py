"""The table and the notes that the terminal, the notebook and the report all show."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from headway.lab.results.analysis import Analysis, Standing
from headway.lab.study.plan import Plan
from headway.lab.train.records import Run

_STYLES = {"better": "green", "worse": "red"}


def headline(plan: Plan) -> str:
    return (
        f"{plan.workload}: {plan.trials} {plan.search} trials for each optimizer, "
        f"then {len(plan.final_seeds)} fresh seeds, of {plan.steps:,} steps"
    )


def table(analysis: Analysis) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each standing."""
    plan, baseline = analysis.plan, analysis.standings[0]
    header = [
        "optimizer",
        f"{plan.judged_on} {plan.objective}",
        *baseline.metrics,
        "difference (95% interval)",
        "outcome",
        "run time",
        f"to reach {baseline.name}",
    ]
    return header, [_row(standing) for standing in analysis.standings]


def _row(standing: Standing) -> list[str]:
    low, high = standing.interval
    difference = f"{standing.difference:+.2g} ({low:+.2g} to {high:+.2g})"
    cost = standing.to_baseline
    return [
        standing.name,
        "diverged" if standing.seconds is None else f"{standing.mean:#.4g}",
        *("" if value is None else f"{value:#.4g}" for value in standing.metrics.values()),
        "" if standing.outcome == "baseline" else difference,
        standing.outcome,
        "" if standing.seconds is None else f"{standing.seconds:.3g} s",
        f"{cost.steps:,.0f} steps, {cost.seconds:.3g} s" if cost else "not reached",
    ]


def notes(analysis: Analysis) -> list[str]:
    """What a careful reader must know before trusting the table."""
    plan, found = analysis.plan, []
    if _objective_rose(analysis):
        found.append(
            f"Training mostly raised {plan.objective}, yet the lowest was chosen. If more is "
            "better, these results are backwards: make its negative the objective."
        )
    for standing in analysis.standings:
        for knob, side in standing.edges.items():
            found.append(
                f"{standing.name}'s best {knob}, {standing.settings[knob]}, is the {side} tried, "
                "so a better one may lie beyond it."
            )
        if standing.diverged_trials or standing.diverged_seeds:
            found.append(
                f"{standing.name} diverged in {standing.diverged_trials} of {plan.trials} trials "
                f"and on {standing.diverged_seeds} of {len(plan.final_seeds)} seeds, "
                "which count as losses."
            )
    if plan.budgets:
        lengths = ", ".join(f"{steps:,}" for steps in plan.budgets)
        found.append(
            f"Steps to reach the baseline come from reruns of {lengths} steps with the same "
            "settings; the shortest stands for anything less."
        )
    elif plan.schedule[-1] < max(plan.schedule):
        found.append(
            "The learning rate decays, so steps to reach the baseline, read off one curve, "
            "understate any gain. Shorter reruns (budgets) measure it fairly."
        )
    return found


def _objective_rose(analysis: Analysis) -> bool:
    """In most of the trials whose loss fell."""
    curves = (run.curves for name in analysis.plan.optimizers for run in analysis.trials(name))
    learnt = [x for x in curves if x["validation/loss"][-1] < x["validation/loss"][0]]
    objectives = [x[f"validation/{analysis.plan.objective}"] for x in learnt]
    return 2 * sum(values[-1] > values[0] for values in objectives) > len(objectives)


def environments(runs: Sequence[Run]) -> list[dict[str, str]]:
    return list({tuple(run.environment.items()): run.environment for run in runs}.values())


def for_terminal(analysis: Analysis) -> Group:
    header, rows = table(analysis)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in header:
        grid.add_column(Text(title), overflow="fold")
    for standing, row in zip(analysis.standings, rows, strict=True):
        grid.add_row(*map(Text, row), style=_STYLES.get(standing.outcome))
    sources = [
        Text(
            f"{'*' if standing is analysis.best else ' '} {standing.source}",
            no_wrap=True,
            overflow="ignore",
        )
        for standing in analysis.standings
    ]
    return Group(
        Text(headline(analysis.plan)),
        grid,
        Text(analysis.verdict, style="bold"),
        *(Text(f"Note: {note}", style="yellow") for note in notes(analysis)),
        Text("\nThe best settings found, with * for the one to use:"),
        *sources,
    )
