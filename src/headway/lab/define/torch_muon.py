"""Torch's Muon as one optimizer for a whole model, so that it can be a contender."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.optimizer import ParamsT

from headway.engines.matrices.job import is_matrix


class MuonWithAdamW(Optimizer):
    """`torch.optim.Muon` where `MuonT` would orthogonalize, and fused AdamW for the rest."""

    def __init__(
        self, params: ParamsT, lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "orthogonalize": True})
        self._matrices: dict[Tensor, Tensor] = {}
        self._parts: list[tuple[int, Optimizer]] = []
        for index, group in enumerate(self.param_groups):
            shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            own = {p: _flat(p) for p in group["params"] if group["orthogonalize"] and is_matrix(p)}
            self._matrices |= own
            if own:
                muon = Muon(
                    own.values(), **shared, momentum=betas[0], adjust_lr_fn="match_rms_adamw"
                )
                self._parts.append((index, muon))
            if rest := [param for param in group["params"] if param not in own]:
                self._parts.append((index, AdamW(rest, **shared, betas=betas, fused=True)))

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for param, matrix in self._matrices.items():
            matrix.grad = None if param.grad is None else _flat(param.grad)
        for index, part in self._parts:
            part.param_groups[0]["lr"] = self.param_groups[index]["lr"]
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for _, part in self._parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for (_, part), saved in zip(self._parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)


def _flat(kernel: Tensor) -> Tensor:
    """Torch's Muon takes two dimensions only. The order of the columns makes no difference."""
    if kernel.ndim == 4 and kernel.is_contiguous(memory_format=torch.channels_last):
        kernel = kernel.permute(0, 2, 3, 1)
    return kernel.detach().view(len(kernel), -1)
