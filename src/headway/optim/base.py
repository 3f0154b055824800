"""The optimizer that every rule shares."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from headway.engines import planning
from headway.engines.forking import call_fork_safely
from headway.engines.work import Batch, Row
from headway.optim import checkpoint
from headway.optim.naming import Group, name_of
from headway.optim.projection import Ball, Box, Projection, apply_function
from headway.optim.state import MisfitError, inspect_row, new_state
from headway.rules.rule import Rule
from headway.rules.settings import Choice

Engine = Literal["auto", "torch", "numba"]


class Options(TypedDict, total=False):
    """The keyword arguments of every optimizer, which `RuleOptimizer` describes."""

    maximize: bool
    projection: Projection | None
    engine: Engine
    foreach: bool | None
    fused: bool | None
    capturable: bool


@dataclass(frozen=True)
class EngineUse:
    """An engine, the parameters that it updates, and why it was chosen for them."""

    engine: str
    reason: str
    params: tuple[Tensor, ...]

    def __repr__(self) -> str:
        count = f"{len(self.params)} tensor{'s' * (len(self.params) != 1)}"
        return f"<{self.engine} for {count}: {self.reason}>"


class RuleOptimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs its class's `rule` on the best engine for each tensor.

    Args:
        params: Parameters, named parameters, or groups of either.
        settings: The default value of each of the rule's settings.
        maximize: Ascend the objective instead of descending it.
        projection: A `Box`, a `Ball`, or a function that takes the list of trainable parameters
            and changes them in place or returns their new values. Applied after each step.
        engine: "numba" (fused, CPU), "torch" (portable), or "auto" for the best that can take
            each tensor. A named engine runs or raises.
        foreach, fused, capturable: Torch's, accepted so that a swapped line still runs. They
            have no effect.
    """

    rule: ClassVar[Rule]

    def __init__(
        self,
        params: ParamsT,
        settings: dict[str, Any],
        *,
        maximize: bool = False,
        projection: Projection | None = None,
        engine: Engine = "auto",
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        torchs = {
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
        }
        defaults = settings | torchs | checkpoint.stamp(self.rule)
        self._check_settings(defaults)
        self.engine, self.projection = engine, projection
        self._check_options()
        super().__init__(params, defaults)

    @classmethod
    def settings_among(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's settings, picked from a constructor's `locals()`."""
        return {name: arguments[name] for name in cls.rule.settings if name in arguments}

    def engines(self) -> list[EngineUse]:
        """Which engine updates which parameters as they are now, and why.

        >>> headway.AdamWT(torch.nn.Linear(4, 2).parameters()).engines()
        [<numba for 2 tensors: plain tensors on the CPU>]
        """
        uses = defaultdict(list)
        for group in self.param_groups:
            for param in _distinct(group["params"]):
                related = param, param.grad, *self.state.get(param, {}).values()
                tensors = [item for item in related if isinstance(item, Tensor)]
                uses[planning.choose(tensors, self.engine)].append(param)
        return [EngineUse(*choice, tuple(params)) for choice, params in uses.items()]

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return the closure's loss, if any.

        Everything is checked first, so a step that is refused changes nothing.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _run_eagerly(self._update)
        return loss

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise ValueError if one of its settings is out of range."""
        if isinstance(param_group, dict):  # anything else gets torch's error
            self._check_settings(self.defaults | param_group)
            for name in ("engine", "projection"):
                if name in param_group:
                    raise ValueError(f"{name} belongs to the whole optimizer, not to a group")
        super().add_param_group(param_group)
        param_group.update(checkpoint.stamp(self.rule))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a checkpoint bit for bit, or raise ValueError and change nothing."""
        state: dict[Tensor, Any] = {}

        # Torch would cast the state and check no shapes, so it gets the groups alone. Going
        # through hooks puts this after the user's pre-hooks and before their post-hooks.
        def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            state.update(checkpoint.read_state(saved, self.rule, self.param_groups))
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"engine": self.engine, "projection": self.projection}

    def _check_settings(self, settings: Group) -> None:
        # Steps take a number on an accelerator on trust, so as not to wait for it.
        on_cpu = {
            k: v.cpu() for k, v in settings.items() if isinstance(v, Tensor) and k != "params"
        }
        self.rule.read(settings | on_cpu)

    def _check_options(self) -> None:
        _ENGINE.read("engine", self.engine, [])
        projection = self.projection
        if not (projection is None or isinstance(projection, Box | Ball) or callable(projection)):
            raise ValueError(f"projection must be a Box, a Ball or a function, got {projection!r}")

    def _update(self) -> None:
        self._check_options()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a step cannot be captured in a CUDA graph: it counts on the CPU")
        fresh: dict[Tensor, dict[str, Tensor]] = {}
        batches = [batch for group in self.param_groups if (batch := self._gather(group, fresh))]
        if not batches:
            return
        update = planning.plan(batches, self.engine, self._inspect)
        project = self._plan_projection()

        only_creates_state = bool(fresh) and self._is_state_probe(batches)
        self.state.update(fresh)
        for row in update.inspected:
            self._adopt(row)
        if not only_creates_state:
            update.run()
            project()

    def _gather(self, group: Group, fresh: dict[Tensor, dict[str, Tensor]]) -> Batch:
        """A group's parameters that have gradients. State that is new goes into `fresh`."""
        program, numbers = self.rule.read(group)
        params = _distinct(group["params"])
        grads = [grad for param in params if (grad := param.grad) is not None]
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        states: list[Any] = list(map(self.state.get, params))
        if not all(states):
            for position, param in enumerate(params):
                if not states[position]:
                    try:
                        states[position] = fresh[param] = new_state(param, program.slots)
                    except MisfitError as misfit:
                        raise self._refusal(param, misfit) from None
        try:
            *slots, steps = (
                list(map(itemgetter(name), states)) for name in (*program.slots, "step")
            )
        except KeyError as error:
            param = next(
                p for p in params if error.args[0] not in fresh.get(p, self.state.get(p, {}))
            )
            problem = f"has state with no {error}; clear its state to start afresh"
            raise self._refusal(param, problem) from None
        return Batch(program, numbers, [list(params), *slots, grads, steps])

    def _inspect(self, row: Row) -> None:
        try:
            inspect_row(row)
        except MisfitError as misfit:
            raise self._refusal(row.param, misfit) from None

    def _refusal(self, param: Tensor, problem: object) -> RuntimeError:
        return RuntimeError(f"{name_of(param, self.param_groups)} {problem}")

    def _adopt(self, row: Row) -> None:
        """Make the row's tensors, which may be converted copies, the parameter's state."""
        state = self.state[row.param]
        for name, column in zip(row.batch.program.columns, row.batch.columns, strict=True):
            if name not in ("param", "grad"):
                state[name] = column[row.position]

    def _is_state_probe(self, batches: Sequence[Batch]) -> bool:
        """Whether this is the step that torch.distributed.checkpoint takes to make state appear."""
        return (
            not any(self.state.values())
            and all(group["lr"] == 0 for group in self.param_groups)
            and not any(grad.any() for batch in batches for grad in batch.columns[-2])
        )

    def _plan_projection(self) -> Callable[[], None]:
        if (projection := self.projection) is None:
            return lambda: None
        everything = [param for group in self.param_groups for param in group["params"]]
        params = _distinct([p for p in everything if p.requires_grad or p.grad is not None])
        if isinstance(projection, Box | Ball):
            return planning.plan([projection.batch(params)], self.engine, self._inspect).run
        return lambda: apply_function(projection, params)


_ENGINE = Choice(planning.ENGINES)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(update: Callable[[], None]) -> None:
    with torch.set_grad_enabled(False):
        call_fork_safely(update)


def _distinct(params: list[Tensor]) -> list[Tensor]:
    """A parameter that is listed twice is updated once."""
    return params if len(set(map(id, params))) == len(params) else list(dict.fromkeys(params))
