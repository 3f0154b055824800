"""Adam and AdamW with Holt's damped trend on both moments."""

from typing import Unpack

from torch import Tensor
from torch.optim import Adam
from torch.optim.optimizer import ParamsT

from headway.optim.base import Options, RuleOptimizer
from headway.rules.adamt import ADAMT, ADAMWT


class AdamT(RuleOptimizer):
    """Adam that follows the trend of each moment as well as its level.

    For x = g with (β₁, γ₁, φ₁), and for x = g² with (β₂, γ₂, φ₂), from zero state:

        level′   = β (level + φ trend) + (1 − β) x
        trend′   = γ φ trend + (1 − γ) (level′ − level)
        estimate = level′ / (1 − βᵗ) + (1 − γφ) trend′ / ((1 − γ) (1 − (γφ)ᵗ))

    With the estimates m̂ and v̂, the parameter moves by −lr · m̂ / (√|v̂| + eps).

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.AdamT([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.89

    Reference: "AdamT: A Stochastic Optimization with Trend Correction Scheme".

    Args:
        params: Parameters, named parameters, or groups of either.
        lr: The learning rate, as a number or a tensor that holds one.
        betas: The smoothing of each moment's level, in [0, 1).
        eps: Added to the denominator.
        weight_decay: An L2 penalty, added to the gradient as in `torch.optim.Adam`.
        amsgrad: Divide by the largest v̂ so far, as torch does.
        gammas: The smoothing of each moment's trend, in [0, 1).
        phis: The damping of each moment's trend, in [0, 1]. Zero is not Adam: see `trend`.
        trend: False drops the trend terms and their buffers, which leaves Adam.
        trend_floor: Keep a falling trend from pulling v̂ towards zero, where steps blow up. False
            is the paper to the letter.
        **options: `maximize`, `projection`, `engine` and the rest: see `RuleOptimizer`.
    """

    rule, counterpart = ADAMT, Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        gammas: tuple[float, float] = (0.9, 0.999),
        phis: tuple[float, float] = (0.5, 0.5),
        trend: bool = True,
        trend_floor: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)


class AdamWT(AdamT):
    """`AdamT` with decoupled weight decay: the drop-in for `torch.optim.AdamW`.

        p′ = p − lr · (m̂ / (√|v̂| + eps) + weight_decay · p)

    The moments never see the decay. They and the other arguments are `AdamT`'s.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.AdamWT([weight], lr=0.1, weight_decay=0.5)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.84
    """

    rule, has_decoupled_decay = ADAMWT, True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        gammas: tuple[float, float] = (0.9, 0.999),
        phis: tuple[float, float] = (0.5, 0.5),
        trend: bool = True,
        trend_floor: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, **self.settings_among(locals()), **options)
