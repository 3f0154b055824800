"""Builds a run's model ready for training, and switches it to evaluating and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from headway.lab.define.batches import copy_of
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError
from headway.lab.train.data import endless
from headway.lab.train.randomness import seed_everything


def build_model(workload: Workload, seed: int, device: torch.device) -> nn.Module:
    seed_everything(seed)
    model = workload.model()
    if not isinstance(model, nn.Module):
        raise LabError(
            f"the model function must return a torch.nn.Module, got {type(model).__name__}"
        )
    for name, param in model.named_parameters():
        if param.device.type not in ("cpu", device.type):
            raise LabError(
                f"the model's {name!r} is on {param.device}, but the study runs on {device}; "
                "build it on the CPU, and it will be moved"
            )
    if not model.to(device).training:  # as `from_pretrained` leaves it
        model.train()
    for part in model.modules():  # such as the pretrained model inside PEFT's wrapper
        is_pretrained = hasattr(part, "from_pretrained") and not part.training
        if is_pretrained and any(param.requires_grad for param in part.parameters()):
            part.train()
    if any(map(is_lazy, [*model.parameters(), *model.buffers()])):  # groups need their shapes
        workload.compute_loss(model, copy_of(next(endless(workload.train, seed, device))))
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards, a module that the user froze in eval mode is still in it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
