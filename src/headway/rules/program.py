"""A traced rule: what engines run, without knowing which rule it came from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from headway.rules.symbols import Value


def _column(name: str) -> Value:
    return Value("tensor", elementwise=True, name=name)


class State(dict[str, Value]):
    """A parameter's buffers, as a rule sees them. Reading a name declares a buffer of zeros."""

    def __missing__(self, name: str) -> Value:
        return self.setdefault(name, _column(name))


@dataclass(frozen=True, eq=False)
class Program:
    """New values for a parameter and its state, as expressions in the old ones.

    A row holds one tensor for each of `columns`: the parameter, its state's `slots`, and, if the
    program `steps`, the gradient and the step count. Projections have the parameter alone.
    """

    outputs: tuple[Value, ...]  # one for the parameter, then one for each slot
    slots: tuple[str, ...] = ()
    steps: bool = False

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return ("param", *self.slots, *(("grad", "step") if self.steps else ()))

    @cached_property
    def norms(self) -> tuple[Value, ...]:
        """The norms that must be known before the update can run."""
        return tuple(value for value in schedule(self.outputs) if value.op == "norm")

    @cached_property
    def measured(self) -> tuple[Value, ...]:
        """The element-wise values that `norms` are taken of."""
        return tuple(norm.args[0] for norm in self.norms)

    @cached_property
    def carried(self) -> dict[int, int]:
        """The norms of bare slots, which one step can sum for the next: {norm: its column}."""
        return {
            index: self.columns.index(value.name)
            for index, value in enumerate(self.measured)
            if value.op == "tensor" and value.name in self.slots
        }

    @cached_property
    def is_global(self) -> bool:
        """Whether the norms span all rows instead of one each."""
        return any(norm.name == "global" for norm in self.norms)

    def __post_init__(self) -> None:
        if not all(value.elementwise for value in (*self.outputs, *self.measured)):
            raise TypeError("a rule's results, and what it takes norms of, must be element-wise")
        if len({norm.name for norm in self.norms}) > 1:
            raise TypeError("all of a rule's norms must have one scope")
        if any(value.op == "norm" for value in schedule(self.measured)):
            raise TypeError("a rule's norm cannot depend on another norm")


def trace_step(rule: Callable[[Value, Value, State, Value], Value]) -> Program:
    """Record `rule(param, grad, state, t)`, which sets new state and returns the new parameter."""
    state = State()
    param = rule(_column("param"), _column("grad"), state, Value("step"))
    return Program((param, *state.values()), tuple(state), steps=True)


def trace_map(function: Callable[..., Value], count: int) -> Program:
    """Record `function(param, *numbers)`, which returns the new parameter."""
    numbers = (Value("number", index=index) for index in range(count))
    return Program((function(_column("param"), *numbers),))


def schedule(roots: Iterable[Value]) -> list[Value]:
    """All that `roots` depend on, in the order the rule wrote it. Norms count as inputs."""
    found: set[Value] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += () if value.op == "norm" else value.args
    return sorted(found, key=lambda value: value.order)
