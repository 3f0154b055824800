"""Updating each parameter as soon as its gradient is ready."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.module_tracker import ModuleTracker

from headway.optim.base import RuleOptimizer
from headway.optim.step import hooks
from headway.optim.step.groups import name_of
from headway.optim.step.partitions import is_flattened_by_fsdp1
from headway.optim.step.run import run_eagerly, step_one

_TRACKER = ModuleTracker()  # which tells whether a backward pass is under way
_ACCUMULATE = "accumulate inside paused(), and use use_reentrant=False for checkpointing"


class StepInBackward:
    """Makes `backward()` update each parameter and free its gradient, so that few exist at once.

    Keep calling `optimizer.step()` after each backward pass: it ends the step, updates any
    parameter that still has a gradient, and projects. The result is that of ordinary steps.

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = headway.AdamWT(model.parameters())
        >>> stepping = headway.StepInBackward(optimizer)
        >>> with stepping.paused():  # to accumulate
        ...     model(torch.ones(4)).sum().backward()
        >>> model(torch.ones(4)).sum().backward()
        >>> model.weight.grad
        <a gradient that StepInBackward has used and freed>
        >>> optimizer.step()

    Until `step()`, a placeholder stands in each `grad`. It raises RuntimeError for code that needs
    the gradient, such as `clip_grad_norm_`, a `GradScaler` or `DistributedDataParallel`. Settings
    that need every gradient at once are refused before anything changes.
    """

    def __init__(self, optimizer: RuleOptimizer) -> None:
        if not isinstance(optimizer, RuleOptimizer):
            raise TypeError(
                f"StepInBackward needs a headway optimizer itself, got {type(optimizer).__name__}"
            )
        self._optimizer, self._is_paused = optimizer, False
        self._settings: list[Any] = []  # those that this step's early updates used
        self._check_optimizer()
        places = {
            param: (index, at)
            for index, group in enumerate(optimizer.param_groups)
            for at, param in reversed(list(enumerate(group["params"])))
            if param.requires_grad
        }
        self._handles = [
            param.register_post_accumulate_grad_hook(partial(self._step, *place))
            for param, place in places.items()
        ]
        self._handles.append(optimizer.register_step_post_hook(self._check_settings_held))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Backward passes inside this only accumulate gradients."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def remove(self) -> None:
        """Go back to ordinary steps."""
        for handle in self._handles:
            handle.remove()

    def _step(self, index: int, at: int, param: Tensor) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if param in optimizer.stepped_early:
            _refuse(f"{name_of(param, groups)} got a second gradient before step(); {_ACCUMULATE}")
        params = groups[index]["params"] if index < len(groups) else ()
        if self._is_paused or at >= len(params) or params[at] is not param:
            return  # step() will find the gradient
        if not optimizer.stepped_early:
            self._check_optimizer()
            self._settings = list(map(optimizer.rule.read, groups))
        run_eagerly(
            partial(step_one, optimizer._config(), groups, optimizer.state, index, at), optimizer
        )
        optimizer.stepped_early[param] = type(param)
        param.grad = _SpentGradient.like(param.grad)
        if type(param) is Parameter:
            param.__class__ = _UpdatedParameter

    def _check_settings_held(self, *_: object) -> None:
        used, self._settings, optimizer = self._settings, [], self._optimizer
        if used != list(map(optimizer.rule.read, optimizer.param_groups[: len(used)])):
            _refuse("a setting such as lr changed after the update; set it before backward()")

    def _check_optimizer(self) -> None:
        for group in self._optimizer.param_groups:
            if is_flattened_by_fsdp1(group):
                _refuse("FSDP1 averages gradients only after they are ready; use fully_shard")
            if group.get("max_grad_norm") is not None:
                _refuse("max_grad_norm needs every gradient at once")
            if self._optimizer.rule.read(group)[0].is_global:
                _refuse('a global norm needs every gradient at once; use norm="tensor"')
        if hooks.has_pre_hooks(self._optimizer):
            _refuse("step pre-hooks would run after the update; remove them, or this")


class _SpentGradient(Tensor):
    """Holds no values. Were `grad` None instead, code that needs it would silently do nothing."""

    @classmethod
    def like(cls, grad: Any) -> Tensor:
        return (
            torch.empty((), dtype=grad.dtype, device=grad.device)
            .expand(grad.shape)
            .as_subclass(cls)
        )

    @classmethod
    def __torch_dispatch__(cls, operation: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        if operation in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor):
            _refuse(f"a parameter got a second gradient before step(); {_ACCUMULATE}")
        _refuse(
            f"{operation} needs a gradient that backward() has already used for its update and "
            "freed. Clipping, a GradScaler and DistributedDataParallel all need every gradient "
            "first, so drop StepInBackward; max_grad_norm clips in an ordinary step"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that StepInBackward has used and freed>"


class _UpdatedParameter(Parameter):
    """A parameter's class from its early update until `step`.

    Autograd knows nothing of a use through `detach()`, so checkpointing could recompute that use
    after the update, with the new weights.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        is_value = isinstance(result, Tensor) and not isinstance(result, _SpentGradient)
        if is_value and _TRACKER.is_bw and torch.is_grad_enabled():
            _refuse(
                "a checkpointed region read a weight that backward() had already updated; use "
                "use_reentrant=False, and no detached weights inside the region"
            )
        return result


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"cannot step in backward: {reason}")
