"""Torch's Muon as one optimizer for a whole model, so that it can be a contender."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.optimizer import ParamsT

from headway.optim.step.groups import Group, is_vector


class MuonWithAdamW(Optimizer):
    """`torch.optim.Muon` where `MuonT` would orthogonalize, and fused AdamW for the rest."""

    def __init__(
        self, params: ParamsT, lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "orthogonalize": True})
        self._matrices: list[tuple[Tensor, Group, list[Tensor]]] = []
        self._parts: list[tuple[int, Optimizer]] = []
        for index, group in enumerate(self.param_groups):
            shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            matrices: list[Tensor] = []
            rest: list[Tensor] = []
            spared: list[Tensor] = []
            for param in group["params"]:
                if group["orthogonalize"] and not is_vector(param):
                    self._matrices.append((param, group, views := _views(param, group)))
                    matrices += views
                else:
                    is_spared = is_vector(param) and not group.get("decay_vectors", True)
                    (spared if is_spared else rest).append(param)
            if matrices:
                muon = Muon(matrices, **shared, momentum=betas[0], adjust_lr_fn="match_rms_adamw")
                self._parts.append((index, muon))
            for params, own in (rest, shared), (spared, shared | {"weight_decay": 0.0}):
                if params:
                    self._parts.append((index, AdamW(params, **own, betas=betas, fused=True)))

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for param, group, views in self._matrices:
            grads = [None] * len(views) if param.grad is None else _views(param.grad, group)
            for view, grad in zip(views, grads, strict=True):
                view.grad = grad
        for index, part in self._parts:
            part.param_groups[0]["lr"] = self.param_groups[index]["lr"]
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for _, part in self._parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for (_, part), saved in zip(self._parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)


def _views(tensor: Tensor, group: Group) -> list[Tensor]:
    """Torch's Muon takes single matrices only. The order of their columns makes no difference."""
    x = tensor.detach()
    if group.get("stacked"):
        x = x.view(-1, *x.shape[-2:])
    else:
        if x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
            x = x.permute(0, 2, 3, 1)
        x = x.view(1, len(x), -1)
    x, blocks = x.mT if group.get("transposed") else x, group.get("blocks", 1)
    sizes = x.size(1) // blocks if isinstance(blocks, int) else list(blocks)
    return [block for matrix in x for block in matrix.split(sizes)]
