"""Algorithm 1 of "Acutum: When Generalization Meets Adaptability"."""

from headway.rules.decay import add_decay
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    SCOPE,
    WEIGHT_DECAY,
    Number,
)
from headway.rules.trace.symbols import Value, l2_norm, minimum
from headway.rules.trace.tracing import State

# ‖g‖ / eps, the ratio while m is zero, must stay finite in float32, or ratio · m would be NaN.
_LARGEST_RATIO = 1e38


def acutum(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    lr: Value,
    momentum: Value,
    eps: Value,
    weight_decay: Value | None,
    norm: str,
    momentum_decay: Value | str,
) -> Value:
    grad = add_decay(grad, param, weight_decay)
    m = state["momentum_buffer"]
    beta = momentum / t if isinstance(momentum_decay, str) else momentum * momentum_decay ** (t - 1)
    ratio = minimum(l2_norm(grad, norm) / (l2_norm(m, norm) + eps), _LARGEST_RATIO)
    m = state["momentum_buffer"] = beta * ratio * m + grad
    return param - lr * m


ACUTUM = Rule(
    "Acutum",
    acutum,
    lr=NON_NEGATIVE,
    momentum=FRACTION,
    eps=POSITIVE,
    weight_decay=WEIGHT_DECAY,
    norm=SCOPE,
    momentum_decay=Number("[0, 1]", words=("1/t",)),
)
