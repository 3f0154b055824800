"""A rule: one function of (param, grad, state, t), and the settings that it takes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from headway.rules.trace.program import Program, Ratio
from headway.rules.trace.settings import FLAG, TINY_EPS, Number, Setting
from headway.rules.trace.symbols import Value, minimum
from headway.rules.trace.tracing import State, trace_step

_MAX_NORM = Number("(0, inf]", words=(None,))


class Rule:
    """Pairs an update function with the kinds of its keyword arguments.

    `name` is stored in checkpoints, so it must never change. Every rule also takes `maximize`
    and `max_grad_norm`. A rule with no `ratios` has no 8-bit form.
    """

    def __init__(
        self,
        name: str,
        update: Callable[..., Value],
        ratios: Mapping[str, Ratio] | None = None,
        /,
        **settings: Setting,
    ) -> None:
        for key, kind in settings.items():
            if not isinstance(kind, Setting):
                raise TypeError(f'{key} needs a kind, such as Number("[0, 1)"), got {kind!r}')
        self.name = name
        self.update = update
        self.settings: dict[str, Setting] = {
            **settings,
            "maximize": FLAG,
            "max_grad_norm": _MAX_NORM,
        }
        self.ratios = ratios or {}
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

    def check_8_bit(self, name: str, remedy: str) -> None:
        if not self.ratios:
            raise ValueError(
                f"state_dtype cannot be {name} for {self.name}, whose state has no scale to be "
                f"measured against; use {remedy}"
            )

    def _trace(self, forms: tuple[Hashable, ...]) -> Program:
        symbols = (Value("number", index=index) for index in count())
        arguments = {
            name: kind.bind(form, symbols)
            for (name, kind), form in zip(self.settings.items(), forms, strict=True)
        }
        maximize, max_norm = arguments.pop("maximize"), arguments.pop("max_grad_norm")

        def update(param: Value, grad: Value, state: State, t: Value) -> Value:
            if max_norm is not None:  # as in torch.nn.utils.clip_grad_norm_
                grad = grad * minimum(max_norm / (next(symbols) + 1e-6), 1.0)
            return self.update(param, -grad if maximize else grad, state, t, **arguments)

        program = trace_step(update, self.ratios)
        return replace(program, clips=max_norm is not None, needs_denormals=TINY_EPS in forms)
