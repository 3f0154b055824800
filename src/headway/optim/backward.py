"""Updating each parameter as soon as its gradient is ready."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from headway.optim.base import RuleOptimizer
from headway.optim.naming import name_of
from headway.optim.partitions import is_flattened_by_fsdp1
from headway.optim.step import run_eagerly, update_one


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
        >>> model.weight.grad is None
        True
        >>> optimizer.step()

    Raises RuntimeError, before anything changes, for what needs every gradient at once. `step`
    raises if a setting has changed since `backward`, which is too late for it.
    """

    def __init__(self, optimizer: RuleOptimizer) -> None:
        if not isinstance(optimizer, RuleOptimizer):
            raise TypeError(
                f"StepInBackward needs a headway optimizer itself, got {type(optimizer).__name__}"
            )
        self._optimizer, self._is_paused = optimizer, False
        self._settings: list[Any] = []  # those that this step's early updates used
        self._check_optimizer()
        self._check_surroundings()
        self._is_first = True  # a wrapper or a scaler may yet be made before the first step
        places = {
            param: (index, position)
            for index, group in enumerate(optimizer.param_groups)
            for position, param in reversed(list(enumerate(group["params"])))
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

    def _step(self, index: int, position: int, param: Tensor) -> None:
        optimizer = self._optimizer
        if param in optimizer.stepped_early:
            raise RuntimeError(
                f"{name_of(param, optimizer.param_groups)} got a second gradient before step(); "
                "accumulate inside paused(), and use use_reentrant=False for checkpointing"
            )
        params = optimizer.param_groups[index]["params"]
        if self._is_paused or position >= len(params) or params[position] is not param:
            return  # step() will find the gradient
        if not optimizer.stepped_early:
            self._check_optimizer()
            self._settings = list(map(optimizer.rule.read, optimizer.param_groups))
        if self._is_first:
            self._check_surroundings()
            self._is_first = False
        run_eagerly(partial(update_one, index=index, position=position), optimizer)
        param.grad = None

    def _check_settings_held(self, *_: object) -> None:
        used, self._settings, optimizer = self._settings, [], self._optimizer
        if used != list(map(optimizer.rule.read, optimizer.param_groups[: len(used)])):
            _refuse("a setting such as lr changed after the update; set it before backward()")

    def _check_optimizer(self) -> None:
        self._optimizer._check_options()
        for group in self._optimizer.param_groups:
            if is_flattened_by_fsdp1(group):
                _refuse("FSDP1 averages gradients only after they are ready; use fully_shard")
            if group.get("max_grad_norm") is not None:
                _refuse("max_grad_norm needs every gradient at once")
            if self._optimizer.rule.read(group)[0].is_global:
                _refuse('a global norm needs every gradient at once; use norm="tensor"')
        if self._optimizer._optimizer_step_pre_hooks:
            _refuse("the optimizer's step pre-hooks would run after the update")

    def _check_surroundings(self) -> None:
        """Neither leaves a mark on the parameters, so the only way to know is to look for them."""
        ours = {param for group in self._optimizer.param_groups for param in group["params"]}
        gc.collect()
        for item in gc.get_objects():
            if issubclass(type(item), torch.amp.GradScaler) and item.is_enabled():
                _refuse("a GradScaler exists, and must see every gradient first; use bfloat16")
            if issubclass(type(item), DistributedDataParallel) and not ours.isdisjoint(
                item.parameters()
            ):
                _refuse("DistributedDataParallel averages gradients only after they are ready")


def _refuse(reason: str) -> None:
    raise RuntimeError(f"cannot step in backward: {reason}")
