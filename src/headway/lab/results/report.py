"""The self-contained HTML report, and its parts that stand alone."""

import base64
import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headway.lab.results import plots, summary, verdict
from headway.lab.results.analysis import Analysis
from headway.lab.train.records import Run

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("headway.lab.results"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.alpha": 0.25,
    "svg.hashsalt": "headway",  # the same study gives the same file
    "text.parse_math": False,  # names are the user's text
}


@dataclass(frozen=True)
class _Chart:
    description: str
    source: str


def page(analysis: Analysis, runs: Sequence[Run]) -> str:
    plan, key = analysis.plan, analysis.plan.key
    keys = list(dict.fromkeys([key, "train/loss"]))
    others = [
        name
        for name in analysis.finals(plan.optimizers[0])[0].curves
        if name.startswith(plan.judged_on) and name != key
    ]
    return _render(
        "report.html",
        analysis,
        environments=summary.environments(runs),
        curves=[
            *(_chart(plots.curves, analysis, name) for name in keys + others),
            _chart(plots.curves, analysis, key, True),
        ],
        differences=[_chart(plots.differences, analysis, name) for name in keys],
        sensitivity=[
            _chart(plots.sensitivity, analysis, knob) for knob in plots.varied_knobs(analysis)
        ],
        budget=[_chart(plots.tuning_progress, analysis)],
        searches=max(len(tuning.winners) for tuning in analysis.tunings.values()),
        lengths=[_chart(plots.run_length, analysis)] if plan.budgets else [],
    )


def experiment_page(title: str, results: dict[str, Any], png: bytes) -> str:
    template = _TEMPLATES.get_template("experiment.html")
    return template.render(title=title, results=results, figure=_data_url("png", png))


def notebook_cell(analysis: Analysis) -> str:
    charts = [
        _chart(draw, analysis, analysis.plan.key) for draw in (plots.curves, plots.differences)
    ]
    return _render("notebook.html", analysis, charts=charts)


def headline_plot(analysis: Analysis) -> bytes:
    """A PNG of the curves beside each contender's difference from the baseline."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 3.4), layout="constrained")
        left, right = figure.subplots(1, 2)
        plots.curves(left, analysis, analysis.plan.key)
        plots.differences(right, analysis, analysis.plan.key)
        left.legend(left.lines, analysis.plan.optimizers, frameon=False)
        figure.suptitle(textwrap.fill(summary.headline(analysis.plan), 100))
        figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def _render(template: str, analysis: Analysis, **more: Any) -> str:
    header, rows = summary.table(analysis)
    return _TEMPLATES.get_template(template).render(
        analysis=analysis,
        plan=analysis.plan,
        headline=summary.headline(analysis.plan),
        header=header,
        rows=rows,
        notes=verdict.notes(analysis),
        verdict=verdict.sentence(analysis),
        choice=verdict.choice(analysis),
        colours=plots.colours(analysis),
        **more,
    )


def _data_url(kind: str, image: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _chart(draw: Callable[..., None], *args: Any) -> _Chart:
    with matplotlib.rc_context(STYLE):
        figure = Figure((4.4, 3.1), layout="constrained")
        axes: Axes = figure.subplots()
        draw(axes, *args)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = _data_url("svg+xml", image.getvalue())
    return _Chart(f"{axes.get_ylabel()} against {axes.get_xlabel()}", source)
