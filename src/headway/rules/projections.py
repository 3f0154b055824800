"""Programs on tensors alone: projections onto the built-in feasible sets, and a norm."""

from functools import partial

from headway.rules.trace.symbols import Value, l2_norm, maximum, minimum
from headway.rules.trace.tracing import trace_map


def box(param: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(param, low), high)


def ball(param: Value, radius: Value, *, scope: str) -> Value:
    return param * (radius / maximum(l2_norm(param, scope), radius))


# Only ever measured: a global norm of any tensors.
TOTAL_NORM = trace_map(lambda x: x * l2_norm(x, "global"), 0)
BOX = trace_map(box, 2)
BALL = {scope: trace_map(partial(ball, scope=scope), 1) for scope in ("tensor", "global")}
