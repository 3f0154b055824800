"""Holt's damped trend, in place of an optimizer's exponential moving average."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headway.rules.trace.program import Ratio
from headway.rules.trace.symbols import Operand, Value, at_least, lerp, unless_overflowed
from headway.rules.trace.tracing import State


def ratios_of_mean(name: str, base: str, root: bool = True) -> dict[str, Ratio]:
    """8-bit forms for a gradient's mean at β₁ and its trend, beside its size or square at β₂."""

    def objection(settings: Mapping[str, Any]) -> str | None:
        """A mean that outlasts its base would grow past the largest code."""
        first, second = settings["betas"]
        phi = settings["phis"][0] if "phis" in settings else settings.get("phi", 0)
        if not all(getattr(x, "is_cpu", True) for x in (first, second, phi)):
            return None  # reading it would wait for its device
        lasts = float(first * max(first, phi if settings.get("trend") else 0))  # its decay, squared
        if second >= (least := lasts if root else lasts**0.5) - 1e-9:
            return None
        return f"needs β₂ to be at least {least:.4g} with β₁ = {first:.4g}, but it is {second:.4g}"

    return {name: Ratio(base, -8, root, objection), f"{name}_trend": Ratio(base, -11, root)}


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

        `floor` is for series that are never negative: it keeps a falling trend from dragging the
        estimate through zero.
        """
        if not self.trend:
            state[name] = lerp(state[name], x, 1 - self.beta)
            return state[name]
        # The paper's recurrence in error-correction form, where `level′ − level` cannot cancel.
        level, damped = state[name], self.phi * state[f"{name}_trend"]
        forecast = level + damped
        trend = damped + (1 - self.beta) * (1 - self.gamma) * (x - forecast)
        return self._estimate(state, name, lerp(forecast, x, 1 - self.beta), trend, floor)

    def smooth_square(
        self, state: State, name: str, x: Value, floor: bool = False, scale: Operand = 1.0
    ) -> Value:
        """`smooth` for `scale` times x², which gives no NaN however large a finite `x` is.

        As in torch, the square is weighted before it can overflow, and a level that overflows all
        the same stays infinite, so that its element stops moving.
        """
        weight, forecast = 1 - self.beta, state[name]
        if self.trend:
            forecast += (damped := self.phi * state[f"{name}_trend"])
        finite = unless_overflowed(forecast)

        def corrected(start: Value, share: Value) -> Value:
            """By a share of the forecast's error, which is not formed as it could be ∞ − ∞."""
            return start - share * finite + share * scale * x * x

        level = state[name] = corrected(forecast, weight)
        if not self.trend:
            return level
        trend = unless_overflowed(corrected(damped, weight * (1 - self.gamma)))
        return self._estimate(state, name, level, trend, floor)

    def _estimate(self, state: State, name: str, level: Value, trend: Value, floor: bool) -> Value:
        beta, gamma, phi = self.beta, self.gamma, self.phi
        if floor:
            trend = at_least(trend, (beta - 1) * level)
        state[name], state[f"{name}_trend"] = level, trend
        trend_bias = (1 - gamma) * (1 - (gamma * phi) ** self.t) / (1 - gamma * phi)
        estimate = level + self.bias / trend_bias * trend
        return at_least(estimate, 0.5 * level) if floor else estimate
