"""Online linear losses on the box [−1, 1]ᵈ, and regret beside each theorem's bound.

The training loss of step t is fₜ(xₜ), so the ordinary loop measures what the theorems bound.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor, nn

from headway.lab.define.workload import Workload
from headway.lab.papers.design import Budget, Finding, Verdict
from headway.lab.results import plots
from headway.lab.results.analysis import Analysis
from headway.lab.study import statistics
from headway.lab.study.statistics import Floats
from headway.lab.train.data import one_pass
from headway.lab.train.randomness import own_randomness, seed_everything
from headway.lab.zoo.datasets import Source

DIAMETER = 2.0  # of the box, in each coordinate
_ROOT_T = 0.6  # the exponent ½, with room for the logarithm in Acutum's bound
RATE = 0.5  # η in AdamT's theorem
ADAMT = {"beta1": 0.9, "gamma1": 0.9, "phi1": 0.5, "beta2": 0.99}
ACUTUM = {"alpha": 0.02, "beta": 0.9, "decay": 0.999}
BUDGETS = {
    "smoke": Budget(202, trials=1, seeds=2, evaluations=2),
    "cpu": Budget(101_000, trials=1, seeds=3, evaluations=100),
    "full": Budget(1_010_000, trials=1, seeds=5, evaluations=100),
}


class _Point(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.x = nn.Parameter(torch.empty(size, dtype=torch.float64).uniform_(-1, 1))


def _linear_loss(point: _Point, gradient: Tensor) -> Tensor:
    return point.x @ gradient


def _workload(draw: Callable[[Tensor], Tensor], mean: Tensor, steps: int, scale: float) -> Workload:
    """`draw` gives the gradients for a column of step numbers."""

    def gradients() -> Iterator[Tensor]:
        for first in range(0, steps, 100):
            yield from draw(torch.arange(first, min(first + 100, steps))[:, None]).double()

    return Workload(
        name="",
        model=partial(_Point, len(mean)),
        loss=_linear_loss,
        train=gradients,
        validation=[mean],
        metrics={"mean x": lambda point, _: point.x.mean()},
        schedule=lambda progress: scale / math.sqrt(progress * steps + 0.5),  # scale / √t
        steps=steps,
    )


def coin_flips(source: Source, budget: Budget, root_d: bool = False) -> Workload:
    """Sixteen gradients of ±1, with biases from too small to learn up to ½."""
    bias = 0.5 ** torch.arange(1, 17, dtype=torch.float64)

    def gradients(t: Tensor) -> Tensor:
        return 2 * torch.bernoulli(((1 + bias) / 2).expand(len(t), -1)) - 1

    return _workload(gradients, bias, budget.length, math.sqrt(len(bias)) if root_d else 1)


def counter_example(source: Source, budget: Budget) -> Workload:
    """Reddi and others' kind: a gradient of 1010 every 101st step, else −10. The best x is −1."""

    def gradients(t: Tensor) -> Tensor:
        return torch.where(t % 101 == 0, 1010.0, -10.0)

    return _workload(gradients, torch.tensor([10 / 101], dtype=torch.float64), budget.length, 1)


def adamt_bound(gradients: Floats) -> float:
    """Theorem 3.1 as printed, with the mean squared gradient for v̂."""
    (steps, size), norms = gradients.shape, np.linalg.norm(gradients, axis=0).sum()
    beta1, gamma, phi, beta2 = ADAMT.values()
    damping = gamma * phi
    return float(
        DIAMETER**2 / (2 * RATE * (1 - beta1)) * norms
        + beta1 * (1 - beta1) * (1 + phi * (1 - gamma)) ** 2 * abs(gradients).max() ** 2 / 2
        + 2
        * DIAMETER**2
        * (1 - damping) ** 3
        / ((1 - beta1) * ((1 - gamma) * (1 - damping**steps)) ** 2)
        + RATE / (2 * (1 - beta1)) * (2 - beta1) ** 2 / math.sqrt(2 - beta2) * norms
        + size
        * size
        * DIAMETER**2
        * ((1 - gamma) * beta1 + 1 - damping)
        / (2 * (1 - gamma) * (1 - beta1))
    )


def acutum_bound(gradients: Floats) -> float:
    """Theorem 4.2, with the 1/α that its proof gives the first term."""
    (steps, size), norms = gradients.shape, np.linalg.norm(gradients, axis=0).sum()
    alpha, beta, decay = ACUTUM.values()
    return float(
        DIAMETER**2 * math.sqrt(size * steps) / alpha
        + 5 * abs(gradients).max() * alpha * math.sqrt((1 + math.log(steps)) * size) * norms
        + math.sqrt(size) * beta * DIAMETER**2 / (2 * alpha * (1 - decay) ** 2)
    )


@dataclass(frozen=True)
class Theorem:
    """The claim that the `covered` have regret that grows like √T, the first's under `bound`."""

    bound: Callable[[Floats], float]
    covered: tuple[str, ...]

    def __call__(
        self, part: str, analysis: Analysis, workload: Workload, look: int
    ) -> list[Finding]:
        steps, regrets, bounds = self._measure(analysis, workload)
        findings = []
        for name in self.covered:
            regret, late = regrets[name], steps >= steps[-1] / 10
            final, margin = regret[:, -1].mean(), statistics.half_width(regret[:, -1])
            measured = f"{name}: {final:,.0f} ± {margin:,.0f} against {bounds[:, -1].mean():,.0f}"
            is_under = (regret <= bounds).all()
            if name == self.covered[0]:
                holds: Verdict = "holds" if is_under else "does not hold"
                findings.append(Finding("Regret is under the bound", part, measured, holds))

            slopes = np.polyfit(np.log(steps[late]), np.log(regret[:, late].clip(min=1e-9)).T, 1)[0]
            mean, margin = slopes.mean(), statistics.half_width(slopes)
            verdict: Verdict = "undecided"
            # A steep stretch refutes nothing while the point is still on its way to the optimum.
            losses = np.array([run.curves["validation/loss"] for run in analysis.finals(name)])
            is_stuck = (losses[:, -1] >= losses[:, len(steps) // 2]).all()
            if mean + margin < _ROOT_T:
                verdict = "holds"
            elif mean - margin > _ROOT_T and is_stuck:
                verdict = "does not hold"
            end = analysis.standings[analysis.plan.optimizers.index(name)].metrics["mean x"]
            measured = f"{name}: exponent {mean:.2f} ± {margin:.2f}, mean x ends at {end:+.2f}"
            findings.append(Finding("Regret grows no faster than √T", part, measured, verdict))
        return findings

    def draw(self, axes: Axes, analysis: Analysis, workload: Workload) -> None:
        steps, regrets, bounds = self._measure(analysis, workload)
        for name, colour in plots.colours(analysis).items():
            axes.plot(steps, regrets[name].mean(axis=0), color=colour)
        axes.plot(steps, bounds.mean(axis=0), "k--", linewidth=1)
        axes.set(xlabel="step", ylabel="regret, and its bound (dashed)", xscale="log", yscale="log")
        plots.plain_ticks(axes.xaxis, axes.yaxis)

    def _measure(
        self, analysis: Analysis, workload: Workload
    ) -> tuple[Any, dict[str, Floats], Floats]:
        """The evaluations' steps, regrets by contender, and bounds, with a line for each seed."""
        steps = np.array(analysis.finals(analysis.plan.optimizers[0])[0].steps)
        hindsight, bounds = [], []
        for seed in analysis.plan.final_seeds:
            with own_randomness(cpu := torch.device("cpu")):
                seed_everything(seed, 1)  # as for the run's first, and only, epoch
                gradients = np.array([g.numpy() for g in one_pass(workload.train, "training", cpu)])
            hindsight.append(-abs(gradients.cumsum(axis=0)[steps[1:] - 1]).sum(axis=1))
            bounds.append([self.bound(gradients[:step]) for step in steps[1:]])
        regrets = {
            name: np.cumsum(
                [np.diff(steps) * run.curves["train/loss"][1:] for run in analysis.finals(name)],
                axis=1,
            )
            - hindsight
            for name in analysis.plan.optimizers
        }
        return steps[1:], regrets, np.array(bounds)
