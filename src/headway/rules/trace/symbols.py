"""The vocabulary of rules. Arithmetic on a `Value` computes nothing: it records the operation."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from numbers import Real
from typing import NoReturn

from headway.rules.matrices.recipe import Recipe

IS_TRACING = ContextVar("IS_TRACING", default=False)

_CLOCK = count()
_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}


@dataclass(frozen=True, eq=False)
class Value:
    """One node of a rule's expression.

    An `elementwise` value has an entry for each element of the parameter. Any other is a scalar,
    which engines work out in float64, outside the loop over elements. In an element-wise
    operation the first argument is always element-wise, so engines need no reflected forms.
    """

    op: str
    args: tuple[Value, ...] = ()
    elementwise: bool = False
    name: str = ""  # a "tensor"'s column, or a "norm"'s scope
    index: int = 0  # of a "number" leaf among the group's settings
    constant: float = 0.0
    integer: bool = False  # 32 bits that wrap around, which only number formats use
    recipe: Recipe | None = None  # of an "orthogonalized"
    order: int = field(default_factory=_CLOCK.__next__)

    def __add__(self, other: Operand) -> Value:
        return _record("add", self, other)

    def __mul__(self, other: Operand) -> Value:
        return _record("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> Value:
        return _subtract(self, lift(other))

    def __rsub__(self, other: Operand) -> Value:
        return _subtract(lift(other), self)

    def __truediv__(self, other: Operand) -> Value:
        return _divide(self, lift(other))

    def __rtruediv__(self, other: Operand) -> Value:
        return _divide(lift(other), self)

    def __pow__(self, exponent: Operand) -> Value:
        if lift(exponent).elementwise:
            raise TypeError("an exponent in a rule must be a scalar")
        return _record("pow", self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return lift(base) ** self

    def __neg__(self) -> Value:
        return _record("neg", self)

    def __abs__(self) -> Value:
        return _record("abs", self)

    def __and__(self, other: Operand) -> Value:
        return _record("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _record("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _record("xor", self, other)

    def __lshift__(self, count: int) -> Value:
        return _record("shl", self, count)

    def __rshift__(self, count: int) -> Value:
        return _record("lshr", self, count)  # zeros come in from the left

    def __lt__(self, other: Operand) -> Less:
        return Less(self, lift(other))

    def __gt__(self, other: Operand) -> Less:
        return Less(lift(other), self)

    def __eq__(self, other: object) -> bool:
        if IS_TRACING.get():
            _refuse_to_branch()
        return self is other

    __hash__ = object.__hash__

    def with_args(self, *args: Value) -> Value:
        """The same operation on other arguments, recorded now."""
        return replace(self, args=args, order=next(_CLOCK))

    def __bool__(self) -> NoReturn:
        _refuse_to_branch()


@dataclass(frozen=True)
class Less:
    """A condition, for `where`."""

    small: Value
    large: Value

    def __bool__(self) -> NoReturn:
        _refuse_to_branch()


type Operand = Value | float


def sqrt(x: Operand) -> Value:
    """The square root."""
    return _record("sqrt", x)


def maximum(x: Operand, y: Operand) -> Value:
    """The larger of two values, or NaN if either is."""
    return _record("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    """The smaller of two values, or NaN if either is."""
    return _record("minimum", x, y)


def where(condition: Less, then: Operand, otherwise: Operand) -> Value:
    """`then` where a comparison by `<` or `>` holds, as it never does of NaN; else `otherwise`."""
    if not isinstance(condition, Less):
        raise TypeError("where's condition must compare a symbol by < or >")
    args = condition.small, condition.large, lift(then), lift(otherwise)
    return Value("if_less", args, elementwise=any(x.elementwise for x in args))


def sign(x: Value) -> Value:
    """1 or −1, or `x` itself if that is zero or NaN."""
    return where(x > 0, 1, where(x < 0, -1, x))


def at_least(x: Value, floor: Operand) -> Value:
    """A cheaper `maximum`, for a floor that is never NaN unless the element-wise `x` is."""
    return _record("at_least", x, floor)


def is_positive(x: Value) -> Value:
    """1 where the element-wise `x` is above zero, and otherwise 0. Only restarts use it."""
    return _record("is_positive", x)


def unless_overflowed(x: Value) -> Value:
    """The element-wise `x`, or zero where it is +∞ or NaN. It must never be −∞."""
    return _record("unless_overflowed", x)


def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """`start + weight * (end - start)`, measured from the nearer end so that both are exact."""
    if not (lift(start).elementwise and lift(end).elementwise):
        raise TypeError("lerp takes element-wise ends")
    return _record("lerp", start, end, weight)


def l2_norm(x: Value, scope: str = "tensor") -> Value:
    """The Euclidean norm of `x` over one "tensor", or over all that take it as "global"."""
    if scope not in ("tensor", "global"):
        raise ValueError(f"a norm's scope must be 'tensor' or 'global', got {scope!r}")
    return Value("norm", (x,), name=scope)


def orthogonalized(x: Value, recipe: Recipe) -> Value:
    """`x` as matrices with their singular values evened out."""
    return Value("orthogonalized", (x,), elementwise=True, recipe=recipe)


def as_bits(x: Value) -> Value:
    return Value("as_bits", (x,), elementwise=True, integer=True)


def as_float(bits: Value) -> Value:
    return Value("as_float", (bits,), elementwise=True)


def lift(x: Operand) -> Value:
    """`x` itself, or a constant that holds it."""
    if not isinstance(x, Value | Real):
        hint = ", which a setting with skip_zero, such as WEIGHT_DECAY, is at zero" * (x is None)
        raise TypeError(f"a rule cannot compute with {x!r}{hint}")
    return x if isinstance(x, Value) else Value("constant", constant=float(x))


def _refuse_to_branch() -> NoReturn:
    raise TypeError(
        "a rule cannot branch on a number or test it for equality: use where(x < y, ...) or a FLAG"
    )


def _record(op: str, *operands: Operand) -> Value:
    args = tuple(map(lift, operands))
    if op in _COMMUTATIVE and not args[0].elementwise:
        args = args[::-1]
    if args[0].integer:
        args = tuple(
            x if x.integer else replace(x, integer=True, constant=wrap_int32(x.constant))
            for x in args
        )
    return Value(op, args, elementwise=args[0].elementwise, integer=args[0].integer)


def wrap_int32(number: float) -> int:
    return (int(number) + 2**31) % 2**32 - 2**31


def _subtract(x: Value, y: Value) -> Value:
    return -y + x if y.elementwise and not x.elementwise else _record("sub", x, y)


def _divide(x: Value, y: Value) -> Value:
    if x.elementwise == y.elementwise:
        return _record("div", x, y)
    return x * _record("reciprocal", y)
