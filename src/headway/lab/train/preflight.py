"""Tries a workload for a moment, to catch mistakes before any long work and to know it again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from headway.lab.define.batches import condition_of, copy_of, digest
from headway.lab.define.contenders import Contender, set_mode, without_addresses
from headway.lab.define.presets import resolve
from headway.lab.define.space import middle
from headway.lab.define.workload import Data, Workload
from headway.lab.errors import LabError
from headway.lab.train import fingerprint
from headway.lab.train.data import endless, one_pass
from headway.lab.train.loop import isolated
from headway.lab.train.model import build_model, evaluating
from headway.lab.train.randomness import seed_everything
from headway.lab.train.records import are_close
from headway.optim.groups import as_groups, param_of

_USE_GLOBAL = "draw from the global generators of torch, NumPy or random, which each run seeds"
_CALLED = "A loss or a metric is called with (model, batch), unless it is one of torch's criteria."
_WITHOUT_GRADIENTS = " If it needs gradients in evaluation, decorate it with @torch.enable_grad()."


class Findings(NamedTuple):
    fingerprint: dict[str, Any]  # what an edit to the workload would probably change
    writes_to_batches: bool  # whether the workload does, so that its runs need copies of them
    contenders: list[Contender]  # in a form that suits the model
    marks: dict[str, dict[str, Any]]  # a fingerprint of each of them


def preflight(
    workload: Workload,
    optimizers: Sequence[str | Contender] | str,
    steps: int,
    device: torch.device,
) -> Findings:
    """Raises LabError if runs could not be paired, and leaves the user's data as it was."""
    with isolated(device, 1):
        return _Rehearsal(workload, device).findings(optimizers, steps)


class _Rehearsal:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self._device, self._has_written = workload, device, False

    def findings(self, optimizers: Sequence[str | Contender] | str, steps: int) -> Findings:
        workload = self.workload
        model, other = (build_model(workload, 0, self._device) for _ in range(2))
        loss = self._start_twice(model, other)
        loss.backward()
        params = list(model.parameters())
        grads = [x.grad.to_dense().norm() for x in params if x.grad is not None]
        data = {
            "training": workload.train,
            "validation": workload.validation,
            "test": workload.test,
        }
        code = workload.model, *workload.measures.values(), workload.groups, workload.weight
        facts: dict[str, Any] = {
            "model": digest([without_addresses(repr(model))]),
            "parameter count": sum(param.numel() for param in params),
            "parameter groups": _groups(workload, model),
            "metrics": list(workload.metrics),
            "max_grad_norm": _storable(float(workload.max_grad_norm or math.inf)),
            "accumulate": workload.accumulate,
            "schedule": fingerprint.of_schedule(workload, steps),
        }
        for role, each in data.items():
            if each is not None:
                facts[f"{role} data"] = fingerprint.of_data(each, role, steps * workload.accumulate)
        facts |= {"first loss": loss.item(), "first gradient": torch.stack(grads).norm().item()}
        for role in "validation", "test":
            facts |= {} if (each := data[role]) is None else self._evaluate(model, role, each)
        facts["code"] = fingerprint.of_code([*code, *data.values(), *map(type, model.modules())])
        contenders = resolve(optimizers, params)
        marks = {x.name: self._marks_of(x, other) for x in contenders}
        return Findings(facts, self._has_written, contenders, marks)

    def _marks_of(self, contender: Contender, model: nn.Module) -> dict[str, Any]:
        marks: dict[str, Any] = self._first_steps(contender) if contender.is_users else {}
        if contender.groups:
            marks["groups"] = _described(contender.groups(model), model)
        return marks | {"code": fingerprint.of_code([contender.factory, contender.groups])}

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

    def _start_twice(self, model: nn.Module, other: nn.Module) -> Tensor:
        trained = {id(param) for param in model.parameters() if param.requires_grad}
        if not trained.isdisjoint(map(id, other.parameters())):
            raise LabError(
                "the model function returns the same parameters each time; build new ones"
            )
        if not all(map(torch.equal, model.parameters(), other.parameters())):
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
        return loss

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
        facts: dict[str, float | str] = {}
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
    groups = as_groups(workload.groups(model) if workload.groups else model.parameters())
    if groups and all("lr" in group for group in groups):
        raise LabError("every parameter group has its own lr, so leave one out to be tuned")
    return _described(groups, model)


def _described(params: ParamsT, model: nn.Module) -> str:
    """Each group's settings, and a digest of which parameters it has and which of them train."""
    names: dict[Tensor, Any] = {x: (name, x.requires_grad) for name, x in model.named_parameters()}
    described = []
    for group in as_groups(params):
        members = [names.get(param_of(item)) for item in group["params"]]
        if not all(members):
            raise LabError("groups must return parameters of the model that it is given")
        described.append(group | {"params": digest([members])})
    return without_addresses(repr(described))
