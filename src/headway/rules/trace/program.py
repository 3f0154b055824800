"""A traced rule: what engines run, without knowing which rule it came from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from headway.rules.matrices.recipe import Recipe
from headway.rules.trace.symbols import Value


def column(name: str, integer: bool = False) -> Value:
    return Value("tensor", elementwise=True, name=name, integer=integer)


@dataclass(frozen=True)
class Ratio:
    """Lets a slot be kept in 8 bits, measured against the slot `base`, or against its `root`.

    Sizes up to 2^(exponent + 15) times that are kept to about 6%, down to a step of
    2^(exponent − 3) times it near zero. Larger ones are clipped, so `objection` can refuse
    settings under which they would arise: it gives the reason, or else None.
    """

    base: str
    exponent: int
    root: bool = False
    objection: Callable[[Mapping[str, Any]], str | None] | None = None


class Stages(NamedTuple):
    """A program cut at the value that it orthogonalizes. Nothing is changed before that is done."""

    before: "Program"  # writes that value in place of the parameter
    state: "Program"  # updates the state alone
    after: "Program"  # updates the parameter, and reads the result in place of the gradient
    recipe: Recipe


@dataclass(frozen=True, eq=False)
class Program:
    """New values for a parameter and its state, as expressions in the old ones.

    A row holds one tensor for each of `columns`: the parameter, its state's `slots`, and, if the
    program `steps`, the gradient and the step count. Projections have the parameter alone.
    """

    outputs: tuple[Value, ...]  # one for the parameter, then one for each slot
    slots: tuple[str, ...] = ()
    steps: bool = False
    ratios: Mapping[str, Ratio] = field(default_factory=dict)
    clips: bool = False  # whether it takes the norm of all gradients, after its settings' numbers
    needs_denormals: bool = False  # whether its result could change if they were flushed to zero

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return ("param", *self.slots, *(("grad", "step") if self.steps else ()))

    @cached_property
    def columns_read(self) -> list[str]:
        return [x.name for x in schedule([*self.outputs, *self.measured]) if x.op == "tensor"]

    @cached_property
    def norms(self) -> tuple[Value, ...]:
        """The norms that must be known before the update can run."""
        return tuple(value for value in schedule(self.outputs) if value.op == "norm")

    @cached_property
    def measured(self) -> tuple[Value, ...]:
        """The element-wise values that `norms` are taken of."""
        return tuple(norm.args[0] for norm in self.norms)

    def as_text(self) -> str:
        """The same in any process for programs that compute the same, and only for those."""
        places = {x: index for index, x in enumerate(schedule([*self.outputs, *self.measured]))}
        lines = [
            (
                x.op,
                x.name,
                x.index,
                x.constant,
                x.integer,
                x.elementwise,
                [*map(places.get, x.args)],
            )
            for x in places
        ]
        return repr((lines, [places[x] for x in self.outputs], self.columns, list(self.ratios)))

    def check_8_bit(self, settings: Mapping[str, Any]) -> None:
        for ratio in self.ratios.values():
            if reason := ratio.objection and ratio.objection(settings):
                raise ValueError(f"8-bit state {reason}; use bfloat16 as the state_dtype")

    @cached_property
    def is_global(self) -> bool:
        """Whether the norms span all rows instead of one each."""
        return any(norm.name == "global" for norm in self.norms)

    @cached_property
    def stages(self) -> Stages | None:
        cuts = [value for value in schedule(self.outputs) if value.op == "orthogonalized"]
        if not cuts:
            return None
        (cut,), (param, *slots) = cuts, self.outputs
        leaves = {x.name: x for x in schedule(self.outputs) if x.op == "tensor"}
        before = replace(
            self, outputs=(*cut.args, *(leaves.get(name, column(name)) for name in self.slots))
        )
        state = replace(self, outputs=(column("param"), *slots))
        after = Program(tuple(rewritten([param], {cut: column("grad")}.get)), (), True)
        early, late = replace(self, outputs=(*cut.args, *slots)).columns_read, after.columns_read
        if self.norms or "param" in early or [name for name in late if name != "param"] != ["grad"]:
            raise TypeError(
                "a rule that orthogonalizes takes no norms, and reads the parameter only after "
                "that and all else only before"
            )
        assert cut.recipe
        return Stages(before, state, after, cut.recipe)

    def __post_init__(self) -> None:
        if not all(value.elementwise for value in (*self.outputs, *self.measured)):
            raise TypeError("a rule's results, and what it takes norms of, must be element-wise")
        if len({norm.name for norm in self.norms}) > 1:
            raise TypeError("all of a rule's norms must have one scope")
        if any(value.op == "norm" for value in schedule(self.measured)):
            raise TypeError("a rule's norm cannot depend on another norm")


def rewritten(roots: Iterable[Value], swap: Callable[[Value], Value | None]) -> list[Value]:
    """`roots` built anew, with whatever `swap` gives in place of the value that it was given."""
    new: dict[Value, Value] = {}

    def rebuild(roots: Iterable[Value]) -> list[Value]:
        for value in schedule(roots := list(roots)):
            if value not in new:
                args = rebuild(value.args) if value.op == "norm" else (new[x] for x in value.args)
                swapped = swap(value)
                new[value] = value.with_args(*args) if swapped is None else swapped
        return [new[root] for root in roots]

    return rebuild(roots)


def without_restarts(program: Program) -> Program:
    """The program with no factors of `is_positive`, for where they would only cost time."""

    def unmasked(x: Value) -> Value | None:
        return x.args[0] if x.op == "mul" and x.args[1].op == "is_positive" else None

    return replace(program, outputs=tuple(rewritten(program.outputs, unmasked)))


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


@cache
def scalar_inputs(roots: tuple[Value, ...]) -> tuple[Value, ...]:
    """The scalars that the element-wise part of `roots` reads."""
    read = (arg for value in schedule(roots) if value.elementwise for arg in value.args)
    return tuple(dict.fromkeys(arg for arg in read if not arg.elementwise))
