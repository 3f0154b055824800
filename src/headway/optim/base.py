"""The optimizer that every rule shares."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypedDict, get_args, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from headway.engines.dispatch.choice import Engine, choose
from headway.engines.shards.wrappers import local
from headway.engines.tensors.dtypes import STATE_DTYPES
from headway.optim import checkpoint, switching
from headway.optim.projection import Ball, Box, Projection
from headway.optim.step import hooks, partitions
from headway.optim.step.config import Config
from headway.optim.step.groups import Group
from headway.optim.step.run import run_eagerly, step_all
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import Choice

_ENGINE, _STATE_DTYPE = Choice(get_args(Engine.__value__)), Choice(STATE_DTYPES)


class Options(TypedDict, total=False):
    """The keyword arguments of every optimizer, which `RuleOptimizer` describes."""

    maximize: bool
    projection: Projection | None
    engine: Engine
    state_dtype: torch.dtype | None
    max_grad_norm: float | None
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: Literal[False]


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
        engine: "numba" (fused, CPU), "triton" (fused, GPU), "torch" (portable), or "auto" for a
            fused one wherever it can run. A named one runs or raises.
        state_dtype: torch.float32, torch.bfloat16 or torch.int8. By default, bfloat16 for 16-bit
            parameters. Float64 and complex parameters always keep state in their own dtype.
        max_grad_norm: Scale the gradients as `clip_grad_norm_` would, without writing to them.
            `grad_norm` then holds the last step's norm from before clipping.
        capturable: On the Triton engine, count steps on the GPU, so that a CUDA graph can hold one.
        foreach, fused: Torch's, accepted so that a swapped line still runs. They have no effect.
        differentiable: Must be False: autograd cannot see into a step.
    """

    rule: ClassVar[Rule]
    counterpart: ClassVar[type[torch.optim.Optimizer] | None] = None  # for `from_torch`
    has_decoupled_decay: ClassVar[bool] = False  # which its counterpart's must match
    is_partitioned = False  # whether other ranks' optimizers hold the rest of the model
    _check_predecessor: Callable[[], None] | None = None  # set by `from_torch`
    profile_hook_step = staticmethod(hooks.wrap_if_watched)

    def __init__(
        self,
        params: ParamsT,
        settings: dict[str, Any],
        *,
        maximize: bool = False,
        projection: Projection | None = None,
        engine: Engine = "auto",
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: Literal[False] = False,
    ) -> None:
        Choice((False,)).read("differentiable", differentiable, [])
        shared = {
            "maximize": maximize,
            "max_grad_norm": max_grad_norm,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
        }
        defaults = settings | shared
        checkpoint.check_settings(self.rule, defaults)
        self.engine, self.projection, self.state_dtype = engine, projection, state_dtype
        self.grad_norm: Tensor | None = None
        # Those that `StepInBackward` has updated since the last `step`, each with its own class.
        self.stepped_early: dict[Tensor, type[Tensor]] = {}
        self.is_partitioned = partitions.is_built_by_zero()
        self._config()
        super().__init__(params, defaults)

    @classmethod
    def from_torch(
        cls, optimizer: torch.optim.Optimizer, scheduler: Any = None, **overrides: Any
    ) -> Self:
        """Take over in mid-run from torch's counterpart, which is left as it was.

        Groups, settings, averages and step counts are kept, and trends start at zero.

        Args:
            optimizer: The one to take over from.
            scheduler: Its scheduler, or a list of them, which drive the new optimizer from now on.
                A scheduled optimizer is refused without it. Give `[]` if its schedule has ended.
            **overrides: Constructor arguments, for every group. An `lr` rescales the schedule.

        Examples:
            >>> adamw = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters(), lr=3e-4)
            >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(adamw, 0.99)
            >>> headway.AdamWT.from_torch(adamw, scheduler) is scheduler.optimizer
            True
        """
        switching.check_counterpart(optimizer, cls.counterpart, cls.__name__)
        schedulers = switching.schedulers_of(optimizer, scheduler)
        groups = switching.groups_of(
            optimizer, overrides, cls.rule, cls.__name__, cls.has_decoupled_decay
        )
        shared = {key: x for key, x in optimizer.defaults.items() if key in cls.rule.settings}
        new = cls(groups, **shared | overrides)
        switching.copy_state(optimizer, new, cls.rule)
        switching.hand_over(schedulers, optimizer, new, "lr" in overrides)
        new._check_predecessor = switching.watch_rates(optimizer)
        return new

    @classmethod
    def settings_among(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's settings, picked from a constructor's `locals()`."""
        return {name: arguments[name] for name in cls.rule.settings if name in arguments}

    def engines(self) -> list[EngineUse]:
        """Which engine updates which parameters as they are now, and why.

        Examples:
            >>> headway.AdamWT(torch.nn.Linear(4, 2).parameters()).engines()
            [<numba for 2 tensors: plain tensors on the CPU>]
        """
        uses = defaultdict(list)
        for group in self.param_groups:
            for param in dict.fromkeys(group["params"]):
                related = param, param.grad, *self.state.get(param, {}).values()
                kinds = [type(local(item)) for item in related if isinstance(item, Tensor)]
                uses[choose(local(param), kinds, self.engine)].append(param)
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
        run_eagerly(self._update, self)
        return loss

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise ValueError if one of its settings is out of range."""
        if isinstance(param_group, dict):  # anything else gets torch's error
            checkpoint.check_settings(self.rule, settings := self.defaults | param_group)
            if self.state_dtype == torch.int8:
                self.rule.read(settings)[0].check_8_bit(settings)
            for name in ("engine", "projection", "state_dtype"):
                # ZeroRedundancyOptimizer repeats the constructor's arguments in each group.
                if param_group.pop(name, own := getattr(self, name)) != own:
                    raise ValueError(f"{name} belongs to the whole optimizer, not to a group")
        super().add_param_group(param_group)
        try:
            partitions.check(self._config(), [param_group])
        except RuntimeError:
            self.param_groups.pop()
            raise
        param_group.update(checkpoint.stamp(self.rule, self.state_dtype == torch.int8))

    def state_dict(self) -> dict[str, Any]:
        """Torch's form of checkpoint, which `torch.load(weights_only=True)` can read."""
        for group in self.param_groups:
            group["has_8_bit_state"] = checkpoint.has_8_bit_state(group, self.state)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a checkpoint bit for bit, or raise ValueError and change nothing."""
        state: dict[Any, Any] = {}

        # Torch would cast the state and check no shapes, so it gets the groups alone. Going
        # through hooks puts this after the user's pre-hooks and before their post-hooks.
        def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            state.update(
                checkpoint.read_state(saved, self._config(), self.param_groups, self.state)
            )
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)
        self._end_early_steps()

    def __getstate__(self) -> dict[str, Any]:
        kept = {
            name: getattr(self, name)
            for name in ("engine", "projection", "state_dtype", "grad_norm")
        }
        return super().__getstate__() | kept | {"stepped_early": {}}

    def _update(self) -> None:
        if self._check_predecessor:
            self._check_predecessor()
        config, has_begun = self._config(), self._end_early_steps()
        if (norm := step_all(config, self.param_groups, self.state, has_begun)) is not None:
            self.grad_norm = norm

    def _end_early_steps(self) -> bool:
        """Take away the guards that `StepInBackward` has set, and tell if there were any."""
        if not self.stepped_early:
            return False
        for param, kind in self.stepped_early.items():
            param.__class__, param.grad = kind, None
        self.stepped_early.clear()
        return True

    def _config(self) -> Config:
        """Checked each time, since the options are attributes that anyone can set."""
        if not (self.engine == "auto" and self.state_dtype is None):
            _ENGINE.read("engine", self.engine, [])
            _STATE_DTYPE.read("state_dtype", self.state_dtype, [])
        if self.state_dtype is torch.int8:
            self.rule.check_8_bit("torch.int8", "torch.bfloat16")
        projection = self.projection
        if not (projection is None or isinstance(projection, Box | Ball) or callable(projection)):
            raise ValueError(f"projection must be a Box, a Ball or a function, got {projection!r}")
        options = self.engine, self.state_dtype, projection, self.is_partitioned
        return Config(self.rule, *options)
