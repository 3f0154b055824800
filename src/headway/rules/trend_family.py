"""The AdamT paper's scheme in three more optimizers. It gives no formulas, so these are ours."""

from headway.rules.decay import add_decay
from headway.rules.holt import Holt, ratios_of_mean, ratios_of_square
from headway.rules.momentum import accumulate
from headway.rules.restarts import restart_trends
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import (
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    SMOOTHING,
    WEIGHT_DECAY,
    Number,
    Pair,
)
from headway.rules.trace.symbols import Value, maximum, sqrt
from headway.rules.trace.tracing import State


def rmspropt(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    alpha: Value,
    eps: Value,
    weight_decay: Value | None,
    momentum: Value | None,
    centered: bool,
    gamma: Value,
    phi: Value,
    trend: bool,
    trend_floor: bool,
) -> Value:
    grad = add_decay(grad, param, weight_decay)
    if trend and trend_floor and not centered:
        restart_trends(state, "square_avg", "square_avg")
    holt = Holt(alpha, gamma, phi, t, trend)
    if centered:
        # Torch's E[g²] − E[g]² is the moving average of this square, which the floor can guard.
        surprise = grad - holt.forecast(state, "grad_avg")
        holt.smooth(state, "grad_avg", grad)
        v = holt.smooth_square(state, "variance", surprise, trend_floor, scale=alpha)
    else:
        v = holt.smooth_square(state, "square_avg", grad, trend_floor)
    direction = grad / (sqrt(abs(v)) + eps)
    if momentum is not None:
        direction = accumulate(state, direction, momentum)
    return param - lr * direction


def adamaxt(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    betas: tuple[Value, Value],
    eps: Value,
    weight_decay: Value | None,
    gamma: Value,
    phi: Value,
    trend: bool,
) -> Value:
    grad = add_decay(grad, param, weight_decay)
    if trend:
        restart_trends(state, "exp_inf", "exp_avg")
    holt = Holt(betas[0], gamma, phi, t, trend)
    m = holt.smooth(state, "exp_avg", grad)
    peak = state["exp_inf"] = maximum(betas[1] * state["exp_inf"], abs(grad) + eps)
    return param - lr / holt.bias * (m / peak)


def adadeltat(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    rho: Value,
    eps: Value,
    weight_decay: Value | None,
    gamma: Value,
    phi: Value,
    trend: bool,
    trend_floor: bool,
) -> Value:
    grad = add_decay(grad, param, weight_decay)
    if trend and trend_floor:
        restart_trends(state, "square_avg", "square_avg", "acc_delta")
    holt = Holt(rho, gamma, phi, t, trend)
    v = holt.smooth_square(state, "square_avg", grad, trend_floor)
    delta = sqrt(abs(holt.forecast(state, "acc_delta")) + eps) / sqrt(abs(v) + eps) * grad
    holt.smooth_square(state, "acc_delta", delta, trend_floor)
    return param - lr * delta


_SHARED = {
    "lr": NON_NEGATIVE,
    "eps": NON_NEGATIVE,
    "weight_decay": WEIGHT_DECAY,
    "gamma": SMOOTHING,
    "phi": FRACTION,
}
RMSPROPT = Rule(
    "RMSpropT",
    rmspropt,
    ratios_of_square("square_avg") | ratios_of_square("variance"),
    **_SHARED,
    alpha=SMOOTHING,
    momentum=Number("[0, inf)", skip_zero=True),
    centered=FLAG,
    trend=FLAG,
    trend_floor=FLAG,
)
ADAMAXT = Rule(
    "AdamaxT",
    adamaxt,
    ratios_of_mean("exp_avg", "exp_inf", root=False),
    **_SHARED,
    betas=Pair(SMOOTHING),
    trend=FLAG,
)
ADADELTAT = Rule(
    "AdadeltaT",
    adadeltat,
    ratios_of_square("square_avg") | ratios_of_square("acc_delta"),
    **_SHARED,
    rho=SMOOTHING,
    trend=FLAG,
    trend_floor=FLAG,
)
