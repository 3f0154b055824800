"""The two baselines of the Acutum paper that torch lacks, with Adam's bias corrections."""

from headway.rules.decay import add_decay
from headway.rules.holt import Holt, ratios_of_mean
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import (
    NON_NEGATIVE,
    POSITIVE,
    SMOOTHING,
    WEIGHT_DECAY,
    Number,
    Pair,
)
from headway.rules.trace.symbols import Value, lerp, maximum, minimum, sqrt
from headway.rules.trace.tracing import State


def _moments(
    grad: Value, state: State, t: Value, betas: tuple[Value, Value]
) -> tuple[Value, Value, Value]:
    """Adam's m and v, and the factor that corrects m / √v for their bias."""
    m = state["exp_avg"] = lerp(state["exp_avg"], grad, 1 - betas[0])
    v = Holt(betas[1], 0.0, 0.0, t, trend=False).smooth_square(state, "exp_avg_sq", grad)
    return m, v, sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)


def padam(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    betas: tuple[Value, Value],
    eps: Value,
    weight_decay: Value | None,
    partial: Value,
) -> Value:
    m, v, correction = _moments(add_decay(grad, param, weight_decay), state, t, betas)
    v = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], v)
    return param - lr * correction * (m / (sqrt(v) + eps) ** (2 * partial))


def adabound(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    betas: tuple[Value, Value],
    eps: Value,
    weight_decay: Value | None,
    final_ratio: Value,
    gamma: Value,
) -> Value:
    m, v, correction = _moments(add_decay(grad, param, weight_decay), state, t, betas)
    lower, upper = final_ratio * (1 - 1 / (gamma * t + 1)), final_ratio * (1 + 1 / (gamma * t))
    return param - lr * (minimum(maximum(correction / (sqrt(v) + eps), lower), upper) * m)


_RATIOS = ratios_of_mean("exp_avg", "exp_avg_sq")
_ADAM = {"lr": NON_NEGATIVE, "eps": NON_NEGATIVE, "weight_decay": WEIGHT_DECAY}
PADAM = Rule("Padam", padam, _RATIOS, **_ADAM, betas=Pair(SMOOTHING), partial=Number("[0, 0.5]"))
ADABOUND = Rule(
    "AdaBound",
    adabound,
    _RATIOS,
    **_ADAM,
    betas=Pair(SMOOTHING),
    final_ratio=NON_NEGATIVE,
    gamma=POSITIVE,
)
