"""Kinds of hyperparameter, each of which checks its own values.

`read` splits a value in two. Its numbers join a list that is handed to the program on each step,
so they can change freely. What is returned is its form, which decides the program that runs.
`bind` turns a form into the argument that the rule is traced with.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from headway.rules.trace.symbols import Value

# The form of an `eps` too small to hide the root of a second moment that is denormal.
TINY_EPS = object()


@runtime_checkable
class Setting(Protocol):
    def read(self, name: str, value: Any, numbers: list[Any]) -> Hashable: ...

    def bind(self, form: Any, symbols: Iterator[Value]) -> Any: ...


@dataclass(frozen=True)
class Unread:
    """A number that cannot be looked at yet, such as a traced one, and so is taken on trust."""

    number: Any


class Number:
    """A real number in an interval, such as `Number("[0, 1)")`, or a tensor that holds one.

    `words` are other values allowed, which reach the rule as they are. With `skip_zero`, zero
    reaches the rule as None, so that it can leave a term out.
    """

    def __init__(
        self, interval: str, words: tuple[str | None, ...] = (), skip_zero: bool = False
    ) -> None:
        if not re.fullmatch(r"[\[(][^,]+,[^,]+[])]", interval if isinstance(interval, str) else ""):
            raise ValueError(f'an interval is a string such as "[0, 1)", got {interval!r}')
        self.interval, self.words, self.skip_zero = interval, words, skip_zero
        low, high = map(float, interval[1:-1].split(","))
        self._low = math.nextafter(low, math.inf) if interval[0] == "(" else low
        self._high = math.nextafter(high, -math.inf) if interval[-1] == ")" else high

    def read(self, name: str, value: Any, numbers: list[Any]) -> Hashable:
        if type(number := value) is not float:
            if (value is None or isinstance(value, str)) and value in self.words:
                return value
            if isinstance(value, Unread):
                numbers.append(value.number)
                return True
            if not getattr(value, "is_cpu", True) and value.numel() == 1:
                numbers.append(value)  # reading it would wait for its device
                return True
            number = _to_float(value)
        if not self._low <= number <= self._high:
            if name == "lr" and -1e-12 < number < 0:  # where torch's LinearLR can end, by rounding
                return self.read(name, 0.0, numbers)
            allowed = " or ".join([f"a number in {self.interval}", *map(repr, self.words)])
            raise ValueError(f"{name} must be {allowed}, got {value!r}")
        if self.skip_zero and number == 0:
            return None
        numbers.append(number)
        return TINY_EPS if number < 1e-10 and name.endswith("eps") else True

    def bind(self, form: Any, symbols: Iterator[Value]) -> Any:
        return next(symbols) if form is True or form is TINY_EPS else form


@dataclass(frozen=True)
class Pair:
    """Two numbers: one for each moment."""

    each: Number

    def read(self, name: str, value: Any, numbers: list[Any]) -> Hashable:
        try:
            first, second = value
            return self.each.read(name, first, numbers), self.each.read(name, second, numbers)
        except (TypeError, ValueError):
            message = f"{name} must be two numbers in {self.each.interval}, got {value!r}"
            raise ValueError(message) from None

    def bind(self, form: Any, symbols: Iterator[Value]) -> Any:
        return tuple(self.each.bind(part, symbols) for part in form)


@dataclass(frozen=True)
class Choice:
    """One of a few values, which the rule may branch on."""

    options: tuple[Hashable, ...]

    def read(self, name: str, value: object, numbers: list[Any]) -> Hashable:
        for option in self.options:
            if value is option:
                return option
        if getattr(value, "ndim", 0) or value not in self.options:
            raise ValueError(
                f"{name} must be {' or '.join(map(repr, self.options))}, got {value!r}"
            )
        return self.options[self.options.index(value)]

    def bind(self, form: Any, symbols: Iterator[Value]) -> Any:
        return form


@dataclass(frozen=True)
class Exact:
    """A plain value, or a tuple of them, that the rule gets as it is. Each is traced afresh."""

    description: str
    allows: Callable[[Any], bool]

    def read(self, name: str, value: Any, numbers: list[Any]) -> Hashable:
        form: Hashable = tuple(value) if isinstance(value, list) else value
        if not self.allows(form):
            raise ValueError(f"{name} must be {self.description}, got {value!r}")
        return form

    def bind(self, form: Any, symbols: Iterator[Value]) -> Any:
        return form


def _to_float(value: Any) -> float:
    """NaN, which lies in no interval, stands for anything that is not one real number."""
    try:
        number = value.item() if hasattr(value, "item") else value
        return math.nan if isinstance(number, str | bytes | bool) else float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return math.nan


FLAG = Choice((False, True))
"""True or False, which the rule may branch on."""
SCOPE = Choice(("tensor", "global"))
POSITIVE = Number("(0, inf)")
NON_NEGATIVE = Number("[0, inf)")
FRACTION = Number("[0, 1]")
SMOOTHING = Number("[0, 1)")
WEIGHT_DECAY = Number("[0, inf)", skip_zero=True)
"""A number from zero up, which reaches the rule as None when it is zero."""
