"""Holt's damped trend, in place of an optimizer's exponential moving average."""

from dataclasses import dataclass

from headway.rules.program import State
from headway.rules.symbols import Operand, Value, lerp, maximum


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
            trend = maximum(trend, (beta - 1) * level)
        state[name], state[f"{name}_trend"] = level, trend

        trend_bias = (1 - gamma) * (1 - (gamma * phi) ** self.t) / (1 - gamma * phi)
        estimate = level + self.bias / trend_bias * trend
        return maximum(estimate, 0.5 * level) if floor else estimate
