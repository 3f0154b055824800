"""Tries a workload for a moment, to catch mistakes before any long work and to know it again."""

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headway.lab.define.batches import condition_of, copy_of, digest
from headway.lab.define.contenders import Contender, set_mode, without_addresses
from headway.lab.define.presets import resolve
from headway.lab.define.space import middle
from headway.lab.define.workload import Data, Workload
from headway.lab.errors import LabError
from headway.lab.train.data import endless, one_pass
from headway.lab.train.loop import thread_count
from headway.lab.train.model import build_model, evaluating
from headway.lab.train.randomness import own_randomness, seed_everything
from headway.lab.train.records import are_close

_USE_GLOBAL = "draw from the global generators of torch, NumPy or random, which each run seeds"
_CALLED = "A loss or a metric is called with (model, batch), unless it is one of torch's criteria."
_WITHOUT_GRADIENTS = " If it needs gradients in evaluation, decorate it with @torch.enable_grad()."


class Findings(NamedTuple):
    fingerprint: dict[str, Any]  # what an edit to the workload would probably change
    writes_to_batches: bool  # whether the workload does, so that its runs need copies of them
    contenders: list[Contender]  # in a form that suits the model
    first_steps: dict[str, dict[str, Any]]  # a fingerprint of each of them


def preflight(
    workload: Workload, optimizers: Sequence[str | Contender] | str, device: torch.device
) -> Findings:
    """Raises LabError if runs could not be paired, and leaves the user's data as it was."""
    with own_randomness(device), thread_count(1), torch.enable_grad():
        return _Rehearsal(workload, device).findings(optimizers)


class _Rehearsal:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self._device, self._has_written = workload, device, False

    def findings(self, optimizers: Sequence[str | Contender] | str) -> Findings:
        workload = self.workload
        model, other = (build_model(workload, 0, self._device) for _ in range(2))
        batches, loss = self._start_twice(model, other)
        loss.backward()
        params = list(model.parameters())
        grads = [x.grad.to_dense().norm() for x in params if x.grad is not None]
        fingerprint: dict[str, Any] = {
            "model": digest([without_addresses(repr(model))]),
            "parameter count": sum(param.numel() for param in params),
            "parameter groups": _groups(workload, model),
            "metrics": list(workload.metrics),
            "training data": _summary(workload.train, batches),
            "first loss": loss.item(),
            "first gradient": torch.stack(grads).norm().item(),
            **self._evaluate(model, "validation", workload.validation),
            **({} if workload.test is None else self._evaluate(model, "test", workload.test)),
        }
        contenders = resolve(optimizers, params)
        steps = {x.name: self._first_steps(x) if x.is_users else {} for x in contenders}
        return Findings(fingerprint, self._has_written, contenders, steps)

    def _first_steps(self, contender: Contender) -> dict[str, float | str]:
        """What an optimizer makes of a few fixed gradients, by which an edit to it is noticed."""
        model = build_model(self.workload, 0, self._device)
        self._start(model)[1].backward()
        grads = {param: param.grad for param in model.parameters() if param.grad is not None}
        starts = [param.detach().clone() for param in grads]
        optimizer = contender.build(
            contender.params_of(model, self.workload), middle(contender.space)
        )
        set_mode(optimizer, "train")
        for step, scale in enumerate([1.0, 3.0, 0.1, 1.0]):
            for param, real in grads.items():  # whose last bits a GPU need not repeat
                made_up = torch.empty_like(param).copy_(scale * _wave(param, step))
                param.grad = real if real.is_sparse else made_up
            optimizer.step()
        movement = descent = 0.0
        for param, start in zip(grads, starts, strict=True):
            move = (start - param.detach()).cpu().real.double()
            movement += move.abs().sum().item()
            descent += (move * _wave(param, 0)).sum().item()
        return {"first movement": _storable(movement), "first descent": _storable(descent)}

    def _start_twice(self, model: nn.Module, other: nn.Module) -> tuple[list[Any], Tensor]:
        trained = {id(param) for param in model.parameters() if param.requires_grad}
        if not trained.isdisjoint(map(id, other.parameters())):
            raise LabError(
                "the model function returns the same parameters each time; build new ones"
            )
        if digest(model.parameters()) != digest(other.parameters()):
            raise LabError(f"the model's initial weights differ for one seed; {_USE_GLOBAL}")

        others = set(other.buffers())
        shared = {name: (x, x.clone()) for name, x in model.named_buffers() if x in others}
        (batches, loss), (other_batches, other_loss) = self._start(model), self._start(other)
        if changed := [name for name, (x, old) in shared.items() if digest([x]) != digest([old])]:
            for buffer, old in shared.values():
                buffer.copy_(old)
            raise LabError(
                f"all the models share {changed[0]!r}, which training changes; "
                "copy its module in the model function, or put it in eval mode"
            )
        if digest(batches) != digest(other_batches):
            raise LabError(f"the training batches differ for one seed; {_USE_GLOBAL}")
        if not are_close(loss.item(), other_loss.item()):
            raise LabError(
                f"the first loss differs for one seed; keep nothing between runs, and {_USE_GLOBAL}"
            )
        return batches, loss

    def _start(self, model: nn.Module) -> tuple[list[Any], Tensor]:
        batches = list(islice(endless(self.workload.train, 0, self._device), 2))
        with self._trying(batches[0], _CALLED) as batch:
            loss = self.workload.compute_loss(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise LabError("the loss must be a tensor of one number that depends on the parameters")
        if not loss.isfinite():
            raise LabError(f"the untrained model's loss on the first batch is {loss.item()}")
        return batches, loss

    def _evaluate(self, model: nn.Module, role: str, data: Data) -> dict[str, float | str]:
        seed_everything(0)
        first = next(one_pass(data, role, self._device))
        facts: dict[str, float | str] = {f"{role} data": _summary(data, [first])}
        with evaluating(model), self._trying(first, _CALLED + _WITHOUT_GRADIENTS) as batch:
            for name, weight in self.workload.weights_of(batch).items():
                value = self.workload.evaluate(name, model, batch) if weight else 0.0
                facts[f"first {role} {name}"] = _storable(weight * value)
        return facts

    @contextmanager
    def _trying(self, batch: Any, hint: str) -> Iterator[Any]:
        before = condition_of(copy := copy_of(batch))
        try:
            yield copy
        except Exception as error:
            if not isinstance(error, LabError):
                error.add_note(hint)
            raise
        self._has_written |= condition_of(copy) != before


def _storable(number: float) -> float | str:
    return number if math.isfinite(number) else "not finite"


def _wave(param: Tensor, step: int) -> Tensor:
    return 0.01 * (torch.arange(param.numel()).view(param.shape) % (7 + step) - 2.5)


def _groups(workload: Workload, model: nn.Module) -> str:
    groups = list(workload.groups(model)) if workload.groups else []
    settings, ours = [], set(map(id, model.parameters()))
    for group in groups:
        given = group["params"] if isinstance(group, dict) else [group]
        params = [given] if isinstance(given, Tensor) else list(given)
        if not ours.issuperset(id(x[1] if isinstance(x, tuple) else x) for x in params):
            raise LabError("groups must return parameters of the model that it is given")
        if isinstance(group, dict):
            settings.append({**group, "params": len(params)})
    if settings and all("lr" in group for group in settings):
        raise LabError("every parameter group has its own lr, so leave one out to be tuned")
    return without_addresses(repr(settings or len(groups)))


def _summary(data: Data, first: list[Any]) -> str:
    length = "unknown"
    if isinstance(data, Sized):
        with suppress(TypeError):  # a DataLoader over a stream has __len__, and raises in it
            length = str(len(data))
    return f"{length} batches that start with {digest(first)}"
