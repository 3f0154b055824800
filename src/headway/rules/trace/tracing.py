"""Calls a rule once on symbols, which records its program."""

from collections.abc import Callable, Mapping
from typing import NoReturn

from headway.rules.trace.program import Program, Ratio, column
from headway.rules.trace.symbols import IS_TRACING, Value, lift

_VOCABULARY = (
    "A rule's arguments are symbols, not tensors or floats. They take + - * / ** and abs, and from "
    "headway.rules: sqrt, sign, maximum, minimum, lerp, l2_norm, and where with < or >."
)


class State:
    """A parameter's buffers, as a rule sees them. Reading a name declares a buffer of zeros."""

    def __init__(self) -> None:
        self._values: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            self[name] = column(name)
        return self._values[name]

    def __setitem__(self, name: str, value: Value) -> None:
        if not isinstance(name, str) or name in ("param", "grad", "step"):
            raise TypeError(f"a buffer cannot be called {name!r}")
        if not lift(value).elementwise:
            raise TypeError(f"state[{name!r}] must be element-wise, like the parameter")
        self._values[name] = value

    def _refuse_to_look(self, *_: object) -> NoReturn:
        raise TypeError(
            "a rule is traced once, so it cannot ask what its state holds: every buffer starts at "
            "zero, and where(t < 2, start, state[name]) gives it another start"
        )

    __contains__ = __iter__ = __len__ = get = setdefault = _refuse_to_look


def trace_step(
    rule: Callable[[Value, Value, State, Value], Value], ratios: Mapping[str, Ratio]
) -> Program:
    """Record `rule(param, grad, state, t)`, which sets new state and returns the new parameter."""
    state, token = State(), IS_TRACING.set(True)
    try:
        param = rule(column("param"), column("grad"), state, Value("step"))
    except (TypeError, AttributeError) as error:
        error.add_note(_VOCABULARY)
        raise
    finally:
        IS_TRACING.reset(token)
    if not isinstance(param, Value):
        raise TypeError(f"a rule must return the new parameter, got {param!r}")
    slots = state._values
    for name, value in slots.items():
        if (value.op, value.name) == ("tensor", name):
            raise TypeError(f"state[{name!r}] is read but never assigned, so it would stay zero")
    usable = {name: ratio for name, ratio in ratios.items() if {name, ratio.base} <= set(slots)}
    return Program((param, *slots.values()), tuple(slots), True, usable)


def trace_map(function: Callable[..., Value], count: int) -> Program:
    """Record `function(param, *numbers)`, which returns the new parameter."""
    numbers = (Value("number", index=index) for index in range(count))
    return Program((function(column("param"), *numbers),))
