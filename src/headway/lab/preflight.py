"""Tries a workload for a moment, to catch mistakes before any long work and to know it again."""

import hashlib
import math
import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from headway.lab.batches import endless, one_pass, own_randomness, seed_everything, tensors_in
from headway.lab.contenders import Contender
from headway.lab.errors import LabError
from headway.lab.search import Trial
from headway.lab.training import build_model, thread_count
from headway.lab.workload import Data, Workload


def examine(workload: Workload, device: torch.device) -> tuple[dict[str, Any], list[Tensor]]:
    """The workload's fingerprint and a model's parameters; LabError if runs cannot be paired."""
    with own_randomness(device), thread_count(1), torch.enable_grad():
        (model, batches, loss), (other, other_batches, _) = (
            _start(workload, device) for _ in range(2)
        )
        trained = {id(param) for param in model.parameters() if param.requires_grad}
        if not trained.isdisjoint(map(id, other.parameters())):
            raise LabError(
                "the model function returns the same parameters each time; build new ones"
            )
        if _digest(model.parameters()) != _digest(other.parameters()):
            raise LabError(f"the model's initial weights differ for one seed; {_USE_GLOBAL}")
        if _digest(tensors_in(batches)) != _digest(tensors_in(other_batches)):
            raise LabError(f"the training batches differ for one seed; {_USE_GLOBAL}")

        loss.backward()
        grads = [
            param.grad.to_dense().norm() for param in model.parameters() if param.grad is not None
        ]
        fingerprint = {
            "model": _hash(without_addresses(repr(model)).encode()),
            "parameter count": sum(param.numel() for param in model.parameters()),
            "parameter groups": _groups(workload, model),
            "metrics": list(workload.metrics),
            "training data": _summary(workload.train, batches),
            "first loss": loss.item(),
            "first gradient": torch.stack(grads).norm().item(),
        }
        for role, data in ("validation", workload.validation), ("test", workload.test):
            if data is not None:
                seed_everything(0)
                fingerprint[f"{role} data"] = _summary(data, next(one_pass(data, role, device)))
    return fingerprint, list(model.parameters())


def first_steps(
    workload: Workload, contender: Contender, trial: Trial, device: torch.device
) -> dict[str, float | str]:
    """What an optimizer makes of a few fixed gradients, by which an edit to it is noticed."""
    with own_randomness(device), thread_count(1), torch.enable_grad():
        model, _, loss = _start(workload, device)
        loss.backward()
        grads = {param: param.grad for param in model.parameters() if param.grad is not None}
        starts = [param.detach().clone() for param in grads]
        optimizer = contender.build(contender.params_of(model, workload), trial)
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
    totals = {"movement": movement, "descent": descent}
    return {
        f"{name} under {contender.name}": total if math.isfinite(total) else "not finite"
        for name, total in totals.items()
    }


def _wave(param: Tensor, step: int) -> Tensor:
    return 0.01 * (torch.arange(param.numel()).view(param.shape) % (7 + step) - 2.5)


def without_addresses(text: str) -> str:
    """A repr that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


_USE_GLOBAL = "draw from the global generators of torch, NumPy or random, which each run seeds"


def _start(workload: Workload, device: torch.device) -> tuple[torch.nn.Module, list[Any], Tensor]:
    model = build_model(workload, 0, device)
    batches = list(islice(endless(workload.train, 0, device), 2))
    loss = workload.compute_loss(model, batches[0])  # this also gives lazy modules their weights
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise LabError("the loss must be a tensor of one number that depends on the parameters")
    if not loss.isfinite():
        raise LabError(f"the untrained model's loss is {loss.item()}")
    return model, batches, loss


def _groups(workload: Workload, model: torch.nn.Module) -> str:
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


def _summary(data: Data, first: Any) -> str:
    length = "unknown"
    if isinstance(data, Sized):
        with suppress(TypeError):  # a DataLoader over a stream has __len__, and raises in it
            length = str(len(data))
    return f"{length} batches that start with {_digest(tensors_in(first))}"


def _digest(tensors: Iterable[Tensor]) -> str:
    flat = (x.detach().cpu().to_dense().resolve_conj().contiguous().view(-1) for x in tensors)
    return _hash(*(x.view(torch.uint8).numpy() for x in flat))


def _hash(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]
