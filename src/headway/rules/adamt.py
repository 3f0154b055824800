"""Algorithm 1 of "AdamT: A Stochastic Optimization with Trend Correction Scheme"."""

from functools import partial

from headway.rules.decay import add_decay
from headway.rules.holt import Holt, ratios_of_mean, ratios_of_square
from headway.rules.restarts import restart_trends
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import FLAG, FRACTION, NON_NEGATIVE, SMOOTHING, WEIGHT_DECAY, Pair
from headway.rules.trace.symbols import Value, maximum, sqrt
from headway.rules.trace.tracing import State


def adamt(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    betas: tuple[Value, Value],
    gammas: tuple[Value, Value],
    phis: tuple[Value, Value],
    eps: Value,
    weight_decay: Value | None,
    amsgrad: bool,
    trend: bool,
    trend_floor: bool,
    decoupled: bool = False,
) -> Value:
    grad = add_decay(grad, param, None if decoupled else weight_decay)
    if trend and trend_floor:
        restart_trends(state, "exp_avg_sq", "exp_avg", "exp_avg_sq")
    first, second = (Holt(*rates, t, trend) for rates in zip(betas, gammas, phis, strict=True))
    m = first.smooth(state, "exp_avg", grad)
    v = abs(second.smooth_square(state, "exp_avg_sq", grad, floor=trend_floor))
    if amsgrad:
        v = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], v)

    # m̂ / (√v̂ + eps), with the bias corrections gathered so that they cost nothing per element.
    root_bias = sqrt(second.bias)
    correction = root_bias / first.bias
    direction = m / (sqrt(v) + eps * root_bias)
    if weight_decay is not None and decoupled:
        direction = direction + weight_decay / correction * param
    return param - lr * correction * direction


ADAMT = Rule(
    "AdamT",
    adamt,
    ratios_of_mean("exp_avg", "exp_avg_sq") | ratios_of_square("exp_avg_sq"),
    lr=NON_NEGATIVE,
    betas=Pair(SMOOTHING),
    gammas=Pair(SMOOTHING),
    phis=Pair(FRACTION),
    eps=NON_NEGATIVE,
    weight_decay=WEIGHT_DECAY,
    amsgrad=FLAG,
    trend=FLAG,
    trend_floor=FLAG,
)
ADAMWT = Rule("AdamWT", partial(adamt, decoupled=True), ADAMT.ratios, **ADAMT.settings)
