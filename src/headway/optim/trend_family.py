"""RMSprop, Adamax and Adadelta with Holt's damped trend in their moving averages.

Each takes its torch counterpart's arguments, and equals it with `trend=False`. `gamma`, `phi`,
`trend` and `trend_floor` mean what they do in `AdamT`, and `RuleOptimizer` has the other options.
"""

from typing import Unpack

from torch import Tensor
from torch.optim import Adadelta, Adamax, RMSprop
from torch.optim.optimizer import ParamsT

from headway.optim.base import Options, RuleOptimizer
from headway.rules.trend_family import ADADELTAT, ADAMAXT, RMSPROPT


class RMSpropT(RuleOptimizer):
    """`torch.optim.RMSprop` with a trend in its mean square, or in its mean and variance.

        v  = (1 − αᵗ) · smooth(g²), at the rate α
        p′ = p − lr · g / (√|v| + eps)

    `smooth` is `AdamT`'s estimate of a moment, with `gamma` and `phi` as its γ and φ.
    `trend` and `trend_floor` mean what they do there, and the other arguments are torch's.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.RMSpropT([weight], lr=0.01)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.9
    """

    rule, counterpart = RMSPROPT, RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        gamma: float = 0.99,
        phi: float = 0.5,
        trend: bool = True,
        trend_floor: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)


class AdamaxT(RuleOptimizer):
    """`torch.optim.Adamax` with a trend in its first moment. Its maximum is no average.

        u′ = max(β₂ u, |g| + eps)
        p′ = p − lr · smooth(g) / u′, smoothed at the rate β₁

    `smooth` is `AdamT`'s estimate of a moment, with `gamma` and `phi` as its γ and φ.
    `trend=False` leaves Adamax, and the other arguments are torch's.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.AdamaxT([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.89
    """

    rule, counterpart = ADAMAXT, Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        gamma: float = 0.9,
        phi: float = 0.5,
        trend: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)


class AdadeltaT(RuleOptimizer):
    """`torch.optim.Adadelta` with a trend in the mean squares of its gradients and its steps.

        v  = (1 − ρᵗ) · smooth(g²), at the rate ρ
        Δ  = g · √((|forecast of Δ²| + eps) / (|v| + eps))
        p′ = p − lr · Δ

    `smooth` is `AdamT`'s estimate of a moment, with `gamma` and `phi` as its γ and φ.
    `trend` and `trend_floor` mean what they do there, and the other arguments are torch's.
    The forecast is level + φ trend, from smoothing the squares of earlier steps in the same way.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.AdadeltaT([weight], lr=1.0)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.997
    """

    rule, counterpart = ADADELTAT, Adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        gamma: float = 0.9,
        phi: float = 0.5,
        trend: bool = True,
        trend_floor: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)
