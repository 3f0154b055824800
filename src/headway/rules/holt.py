"""Holt's damped trend, in place of an optimizer's exponential moving average."""

from dataclasses import dataclass

from headway.rules.trace.program import Ratio
from headway.rules.trace.symbols import Operand, Value, at_least, lerp
from headway.rules.trace.tracing import State


def ratios_of_mean(name: str, base: str, root: bool = True) -> dict[str, Ratio]:
    """8-bit forms for a smoothed gradient and its trend, beside a slot that holds its size."""
    return {name: Ratio(base, -8, root), f"{name}_trend": Ratio(base, -11, root)}


def ratios_of_square(name: str) -> dict[str, Ratio]:
    """An 8-bit form for the trend of a smoothed square, which never exceeds about its level."""
    return {f"{name}_trend": Ratio(name, -15)}


@dataclass(frozen=True)
class Holt:
    """Smooths a series by its level (rate β) and, with `trend`, its slope (rate γ, damping φ)."""

    beta: Value
    gamma: Operand
    phi: Operand
    t: Value
    trend: bool

    @property
    def bias(self) -> Value:
        """What `smooth`'s result must be divided by, since the state starts at zero."""
        return 1 - self.beta**self.t

    def forecast(self, state: State, name: str) -> Value:
        """The next value that the state so far predicts, with no correction for bias."""
        return state[name] + self.phi * state[f"{name}_trend"] if self.trend else state[name]

    def smooth(self, state: State, name: str, x: Value, floor: bool = False) -> Value:
        """Fold `x` into `state[name]` and its trend, and return the estimate times `bias`.

        `floor` is for series of squares: it keeps a falling trend from dragging the estimate
        through zero.
        """
        beta, gamma, phi = self.beta, self.gamma, self.phi
        if not self.trend:
            state[name] = lerp(state[name], x, 1 - beta)
            return state[name]

        # The paper's recurrence in error-correction form, where `level′ − level` cannot cancel.
        level, damped = state[name], phi * state[f"{name}_trend"]
        forecast = level + damped
        trend = damped + (1 - beta) * (1 - gamma) * (x - forecast)
        level = lerp(forecast, x, 1 - beta)
        if floor:
            trend = at_least(trend, (beta - 1) * level)
        state[name], state[f"{name}_trend"] = level, trend

        trend_bias = (1 - gamma) * (1 - (gamma * phi) ** self.t) / (1 - gamma * phi)
        estimate = level + self.bias / trend_bias * trend
        return at_least(estimate, 0.5 * level) if floor else estimate
