"""Heavy-ball momentum: a decaying sum, and so no average that could have a trend."""

from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import NON_NEGATIVE
from headway.rules.trace.symbols import Value
from headway.rules.trace.tracing import State


def accumulate(state: State, x: Value, momentum: Value) -> Value:
    total = state["momentum_buffer"] = momentum * state["momentum_buffer"] + x
    return total


def heavy_ball(param: Value, grad: Value, state: State, t: Value, *, momentum: Value) -> Value:
    return param - accumulate(state, grad, momentum)


MOMENTUM = Rule("Momentum", heavy_ball, momentum=NON_NEGATIVE)
