"""A rule: one function of (param, grad, state, t), and the settings that it takes."""

from collections.abc import Callable, Hashable, Mapping
from itertools import count
from typing import Any

from headway.rules.program import Program, State, trace_step
from headway.rules.settings import FLAG, Setting
from headway.rules.symbols import Value


class Rule:
    """Pairs an update function with the kinds of its keyword arguments.

    `name` is stored in checkpoints, so it must never change. Every rule also takes `maximize`.
    """

    def __init__(self, name: str, update: Callable[..., Value], **settings: Setting) -> None:
        self.name = name
        self.update = update
        self.settings: dict[str, Setting] = {**settings, "maximize": FLAG}
        self._programs: dict[tuple[Hashable, ...], Program] = {}

    def read(self, values: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """The program for these settings and the numbers it takes; ValueError for a bad one."""
        numbers: list[Any] = []
        forms = tuple(
            [kind.read(name, values.get(name), numbers) for name, kind in self.settings.items()]
        )
        if forms not in self._programs:
            self._programs[forms] = self._trace(forms)
        return self._programs[forms], numbers

    def _trace(self, forms: tuple[Hashable, ...]) -> Program:
        symbols = (Value("number", index=index) for index in count())
        arguments = {
            name: kind.bind(form, symbols)
            for (name, kind), form in zip(self.settings.items(), forms, strict=True)
        }
        maximize = arguments.pop("maximize")

        def update(param: Value, grad: Value, state: State, t: Value) -> Value:
            return self.update(param, -grad if maximize else grad, state, t, **arguments)

        return trace_step(update)
