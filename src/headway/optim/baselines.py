"""Padam and AdaBound, which the Acutum paper compares with and torch lacks."""

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from headway.optim.base import Options, RuleOptimizer
from headway.rules.baselines import ADABOUND, PADAM


class Padam(RuleOptimizer):
    """AMSGrad that divides by v̂ to the power `partial`: ½ is AMSGrad's, and 0 is momentum's.

    With Adam's m and v, and its bias correction c = √(1 − β₂ᵗ) / (1 − β₁ᵗ):

        p′ = p − lr · c · m / (√(the largest v so far) + eps)^(2 · partial)

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.Padam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.987

    Reference: Chen and Gu, "Closing the Generalization Gap of Adaptive Gradient Methods in
    Training Deep Neural Networks".
    """

    rule = PADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        partial: float = 0.125,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)


class AdaBound(RuleOptimizer):
    """Adam whose rate for each element is clipped into a band that closes in on SGD's.

    With m, v and c as in `Padam`, and r for `final_ratio`:

        p′ = p − lr · m · clip(c / (√v + eps), r (1 − 1 / (γt + 1)), r (1 + 1 / (γt)))

    The band closes on `final_ratio * lr`, so that a schedule for `lr` moves it too; the defaults
    give the paper's final rate of 0.1. `gamma` sets how fast it closes.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.AdaBound([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.9

    Reference: Luo and others, "Adaptive Gradient Methods with Dynamic Bound of Learning Rate".
    """

    rule = ADABOUND

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        final_ratio: float = 100.0,
        gamma: float = 1e-3,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)
