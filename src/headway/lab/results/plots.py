"""The report's charts. Each function draws on the axes that it is given."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from headway.lab.define.space import Range, values_at
from headway.lab.results.analysis import Analysis
from headway.lab.study import statistics
from headway.lab.study.statistics import Floats
from headway.lab.train.records import Run, key_of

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
    """Each contender minus the baseline, seed by seed, as in the table: below zero it is ahead."""
    (baseline, grey), *others = colours(analysis).items()
    base_steps, base = _stack(analysis.finals(baseline), key)
    shown = [np.zeros(2)]
    for name, colour in others:
        steps, values = _stack(analysis.finals(name), key)
        count = min(len(steps), len(base_steps))
        gaps = values[:, :count] - base[: len(values), :count]
        shown.append(_band(axes, steps[:count], gaps, colour, name))
    _frame_the_end(axes, shown)
    axes.axhline(0, color=grey, linewidth=1)
    axes.set(xlabel="step", ylabel=f"{key.replace('/', ' ')} minus {baseline}'s")


def sensitivity(axes: Axes, analysis: Analysis, knob: str) -> None:
    """Each trial's score against one knob. Those off the scale sit on the top edge."""
    palette, (low, top) = colours(analysis), _trial_limits(analysis)
    entries = [entry for entry in analysis.plan.entries if knob in entry.knobs]
    tried = {
        entry.name: [
            values_at(entry.knobs, run.spec.point)[knob] for run in analysis.trials(entry.name)
        ]
        for entry in entries
    }
    is_numeric = all(type(x) in (int, float) for values in tried.values() for x in values)
    for name, values in tried.items():
        x = np.array(values if is_numeric else list(map(str, values)))
        y, best = np.array(analysis.trial_scores(name)), analysis.tunings[name].best
        styles: list[tuple[Any, dict[str, Any]]] = [
            (y <= top, {"s": 18, "alpha": 0.75, "linewidths": 0}),
            ((y > top) & np.isfinite(y), {"s": 16, "marker": "^"}),
            (np.isinf(y), {"s": 16, "marker": "x"}),
            (
                np.array([run.spec.point == best for run in analysis.trials(name)]),
                {"s": 80, "facecolors": "none"},
            ),
        ]
        for chosen, style in styles:
            if chosen.any():
                axes.scatter(
                    x[chosen], y[chosen].clip(max=top), color=palette[name], clip_on=False, **style
                )
    knobs = [entry.knobs[knob] for entry in entries]
    if all(isinstance(each, Range) and each.scale == "log" for each in knobs):
        axes.set_xscale("log")
        plain_ticks(axes.xaxis)
    axes.set(xlabel=knob, ylabel=_tuned_for(analysis), ylim=(low, top))


def tuning_progress(axes: Axes, analysis: Analysis) -> None:
    """The best score so far, with the searches' trials in the order of their rounds."""
    shown = []
    for name, colour in colours(analysis).items():
        shown.append(best := np.minimum.accumulate(np.array(analysis.trial_scores(name))))
        axes.plot(np.arange(len(best)) + 1, best, color=colour, marker="." * (len(best) < 30))
    _frame_the_end(axes, shown)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="trials", ylabel=f"best {_tuned_for(analysis)} so far")


def run_length(axes: Axes, analysis: Analysis) -> None:
    """The final score of whole runs of each length."""
    lengths = [*analysis.plan.budgets, analysis.plan.steps]
    for name, colour in colours(analysis).items():
        scores = np.array([analysis.scores(name, steps) for steps in lengths]).T
        _band(axes, np.array(lengths), scores, colour, name, marker="o")
    axes.set(xlabel="steps in the run", ylabel=f"final {analysis.plan.measure}")


def plain_ticks(*log_axes: Axis) -> None:
    """Their usual labels are in maths notation, which is off so that names stay text."""
    for axis in log_axes:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def varied_knobs(analysis: Analysis) -> Iterator[str]:
    knobs = (
        knob
        for entry in analysis.plan.entries
        for knob in entry.knobs
        if len({run.spec.point[knob] for run in analysis.trials(entry.name)}) > 1
    )
    return iter(dict.fromkeys(knobs))


def _tuned_for(analysis: Analysis) -> str:
    return key_of(analysis.plan.objective).replace("/", " ", 1)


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
    margins = statistics.half_width(values)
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
    each = [analysis.trial_scores(name) for name in analysis.plan.optimizers]
    scores, winners = np.concatenate(each), np.array([min(x, default=np.inf) for x in each])
    if not len(finite := scores[np.isfinite(scores)]):
        return 0.0, 1.0
    top = max(np.quantile(finite, 2 / 3), winners[np.isfinite(winners)].max())
    spread = (top - finite.min()) or 1.0
    return float(finite.min() - 0.06 * spread), float(top + 0.1 * spread)
