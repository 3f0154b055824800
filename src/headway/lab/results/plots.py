"""The report's charts. Each function draws on the axes that it is given."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from headway.lab.results.analysis import Analysis
from headway.lab.study import statistics
from headway.lab.study.protocol import best_run
from headway.lab.study.statistics import Floats
from headway.lab.train.records import Run

# Okabe and Ito's, which colour-blind readers can tell apart. The baseline is grey.
_COLOURS = ["#555555", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#D55E00", "#56B4E9"]


def colours(analysis: Analysis) -> dict[str, str]:
    return {
        name: _COLOURS[index]
        if index < len(_COLOURS)
        else to_hex(colormaps["tab20b"](3 * index % 20))
        for index, name in enumerate(analysis.plan.optimizers)
    }


def curves(axes: Axes, analysis: Analysis, key: str, against_time: bool = False) -> None:
    """Means over the fresh seeds, with 95% bands."""
    shown = []
    for name, colour in colours(analysis).items():
        runs = analysis.finals(name)
        steps, values = _stack(runs, key)
        seconds = np.mean([run.seconds[: len(steps)] for run in runs], axis=0)
        shown.append(_band(axes, seconds if against_time else steps, values, colour, name))
    _frame_the_end(axes, shown)
    axes.set(xlabel="training seconds" if against_time else "step", ylabel=key.replace("/", " "))


def differences(axes: Axes, analysis: Analysis, key: str) -> None:
    """The baseline minus each contender, seed by seed: above zero, the contender is ahead."""
    (baseline, grey), *others = colours(analysis).items()
    base_steps, base = _stack(analysis.finals(baseline), key)
    for name, colour in others:
        steps, values = _stack(analysis.finals(name), key)
        count = min(len(steps), len(base_steps))
        _band(axes, steps[:count], base[:, :count] - values[:, :count], colour, name)
    axes.axhline(0, color=grey, linewidth=1)
    axes.set(xlabel="step", ylabel=f"lead in {key.replace('/', ' ')}")


def sensitivity(axes: Axes, analysis: Analysis, knob: str) -> None:
    """Each trial's score against one knob. Those off the scale sit on the top edge."""
    palette = colours(analysis)
    entries = [entry for entry in analysis.plan.entries if knob in entry.scales]
    low, top = _trial_limits(analysis)
    is_numeric = all(
        type(trial[knob]) in (int, float) for entry in entries for trial in entry.trials
    )
    for entry in entries:
        x = np.array([trial[knob] if is_numeric else str(trial[knob]) for trial in entry.trials])
        y, colour = np.array(analysis.trial_scores(entry.name)), palette[entry.name]
        best = np.arange(len(y)) == best_run(analysis.plan, analysis.trials(entry.name)).spec.index
        styles: list[tuple[Any, dict[str, Any]]] = [
            (y <= top, {"s": 18, "alpha": 0.75, "linewidths": 0}),
            ((y > top) & np.isfinite(y), {"s": 16, "marker": "^"}),
            (np.isinf(y), {"s": 16, "marker": "x"}),
            (best, {"s": 80, "facecolors": "none"}),
        ]
        for chosen, style in styles:
            if chosen.any():
                axes.scatter(
                    x[chosen], y[chosen].clip(max=top), color=colour, clip_on=False, **style
                )
    if is_numeric and all(entry.scales[knob] == "log" for entry in entries):
        axes.set_xscale("log")
        plain_ticks(axes.xaxis)
    axes.set(xlabel=knob, ylabel=f"validation {analysis.plan.objective}", ylim=(low, top))


def tuning_budget(axes: Axes, analysis: Analysis) -> None:
    """The best score to expect from fewer trials. A diverged one counts as the worst."""
    scores = {name: np.array(analysis.trial_scores(name)) for name in analysis.plan.optimizers}
    everything = np.concatenate(list(scores.values()))
    untrained = analysis.trials(analysis.plan.optimizers[0])[0].curves[
        f"validation/{analysis.plan.objective}"
    ][0]
    worst = everything[np.isfinite(everything)].max(initial=untrained)
    shown = []
    for name, colour in colours(analysis).items():
        shown.append(best := statistics.expected_best(np.minimum(scores[name], worst)))
        axes.plot(
            np.arange(1, len(best) + 1), best, color=colour, marker="." if len(best) < 30 else ""
        )
    _frame_the_end(axes, shown)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="trials", ylabel=f"expected best validation {analysis.plan.objective}")


def run_length(axes: Axes, analysis: Analysis) -> None:
    """The final score of whole runs of each length."""
    lengths = [*analysis.plan.budgets, analysis.plan.steps]
    for name, colour in colours(analysis).items():
        scores = np.array([analysis.scores(name, steps) for steps in lengths]).T
        _band(axes, np.array(lengths), scores, colour, name, marker="o")
    axes.set(xlabel="steps in the run", ylabel=f"final {analysis.key.replace('/', ' ')}")


def plain_ticks(*log_axes: Axis) -> None:
    """Their usual labels are in maths notation, which is off so that names stay text."""
    for axis in log_axes:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def varied_knobs(analysis: Analysis) -> Iterator[str]:
    knobs = (
        knob
        for entry in analysis.plan.entries
        for knob in entry.scales
        if len({trial[knob] for trial in entry.trials}) > 1
    )
    return iter(dict.fromkeys(knobs))


def _stack(runs: Sequence[Run], key: str) -> tuple[Floats, Floats]:
    """Steps, and a line of values for each run, up to where the first of them diverged."""
    count = min(len(run.steps) for run in runs)
    return np.array(runs[0].steps[:count]), np.array(
        [run.curves[key][:count] for run in runs], float
    )


def _band(
    axes: Axes, x: Floats, values: Floats, colour: str, name: str, marker: str = ""
) -> Floats:
    mean: Floats = values.mean(axis=0)
    margins = statistics.margin(values)
    axes.fill_between(x, mean - margins, mean + margins, color=colour, alpha=0.16, linewidth=0)
    axes.plot(x, mean, color=colour, label=name, linewidth=1.6, marker=marker)
    return mean


def _frame_the_end(axes: Axes, lines: Sequence[Floats]) -> None:
    """Leave out the steep start, which would flatten all that tells the lines apart."""
    later = np.concatenate([line[len(line) // 6 :] for line in lines])
    later = later[np.isfinite(later)]
    if len(later) and (spread := np.ptp(later)):
        axes.set_ylim(later.min() - 0.12 * spread, later.max() + 0.12 * spread)


def _trial_limits(analysis: Analysis) -> tuple[float, float]:
    """Room for every winner and for the better two thirds of all trials."""
    scores = np.array([analysis.trial_scores(name) for name in analysis.plan.optimizers])
    if not len(finite := scores[np.isfinite(scores)]):
        return 0.0, 1.0
    winners = scores.min(axis=1)
    top = max(np.quantile(finite, 2 / 3), winners[np.isfinite(winners)].max())
    spread = (top - finite.min()) or 1.0
    return float(finite.min() - 0.06 * spread), float(top + 0.1 * spread)
