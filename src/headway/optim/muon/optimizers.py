"""Orthogonalized steps for a model's hidden matrices, and Adam for the rest of it."""

from typing import Literal, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from headway.optim.muon.base import MuonBase, MuonOptions
from headway.optim.step.groups import is_vector
from headway.rules.matrices.quintic import JORDANS
from headway.rules.muon import MUON, MUONT

type Scaling = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None
type Precision = Literal["float32", "bfloat16"] | None


class Muon(MuonBase):
    """The drop-in for `torch.optim.Muon`, which can also take a whole model.

    Given a model, it orthogonalizes the hidden layers' matrices and gives AdamW to the rest.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8, bias=False), torch.nn.Linear(8, 2))
        >>> print(headway.Muon(model, lr=0.02, adamw_lr=3e-4).explain())
        Parameter  Count  Shape  Update  Why
        0.weight   1      8 × 4  Muon    a hidden layer's matrix
        1.weight   1      2 × 8  AdamW   an output layer: no later layer reads it
        1.bias     1      2      AdamW   a vector, such as a gain or a bias

    Muon is by Keller Jordan, Yuchen Jin, Vlado Boza, Jiacheng You, Franz Cesista, Laker Newhouse
    and Jeremy Bernstein.

    Args:
        params: A model, groups such as those of `muon_groups`, or two-dimensional parameters.
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: Torch's.
        adamw_lr: The `lr` of groups with `orthogonalize=False` that have none. By default, `lr`.
        adamw_betas, adamw_eps: AdamW's `betas` and `eps`.
        orthogonalize: For bare parameters. True also takes kernels, and gives AdamW to vectors.
        precision: Of the matrix products. By default, "bfloat16" wherever the device is faster in
            it, and otherwise "float32". Float64 parameters always get float64.
        **options: `maximize`, `projection`, `engine` and the rest: see `RuleOptimizer`. Also
            `stacked`, `blocks`, `transposed` and `decay_vectors`, for groups that lack them.
    """

    rule, counterpart, has_decoupled_decay = MUON, torch.optim.Muon, True

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | None = JORDANS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Scaling = None,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        orthogonalize: bool | None = None,
        precision: Precision = None,
        **options: Unpack[MuonOptions],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), adamw_lr, **options)

    def _refusal(self, param: Tensor) -> str | None:
        return None if param.ndim == 2 else f"has {param.ndim} dimensions, and not a matrix's two"


class MuonT(MuonBase):
    """Muon with Holt's trend and whitening, for a whole model. AdamW's `lr` carries over.

    For a hidden layer's matrix, with m̂ as in `AdamT` and learned whitening factors A and B:

        direction = A · orthogonalize(Aᵀ m̂ B) · Bᵀ, at the norm that it had before A and Bᵀ
        p′ = p − lr · (0.2 √max(rows, columns) · direction + weight_decay · p)

    Everything else gets `AdamWT`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> optimizer = headway.MuonT(model, lr=3e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()

    The manual credits the sources of each part.

    Args:
        params: A model, groups such as those of `muon_groups`, or parameters and `orthogonalize`.
        lr, betas, eps, weight_decay, gammas, phis, trend, trend_floor: As for `AdamWT`. A matrix
            uses only the first of each pair.
        whiten: False leaves out A and B, with their time and memory.
        orthogonalize: For bare parameters, whose layers are unknown. Vectors always get `AdamWT`.
        ns_steps: Of Newton–Schulz: by default three after whitening, and otherwise five.
        ns_coefficients: Those of a quintic to repeat. By default, one is fitted to each step.
        adamw_lr, adjust_lr_fn, precision, **options: As for `Muon`.
    """

    rule = MUONT

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        adamw_lr: float | Tensor | None = None,
        gammas: tuple[float, float] = (0.9, 0.999),
        phis: tuple[float, float] = (0.5, 0.5),
        trend: bool = True,
        trend_floor: bool = True,
        whiten: bool = True,
        orthogonalize: bool | None = None,
        ns_steps: int | None = None,
        ns_coefficients: tuple[float, float, float] | None = None,
        adjust_lr_fn: Scaling = "match_rms_adamw",
        precision: Precision = None,
        **options: Unpack[MuonOptions],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), adamw_lr, **options)

    def _refusal(self, param: Tensor) -> str | None:
        if is_lazy(param) or not is_vector(param):
            return "is a bare matrix, which could be an embedding or an output layer"
        return None
