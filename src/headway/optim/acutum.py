"""Adaptive momentum with no second moment."""

from typing import Literal, Unpack

from torch import Tensor
from torch.optim import SGD
from torch.optim.optimizer import ParamsT

from headway.optim.base import Options, RuleOptimizer
from headway.rules.acutum import ACUTUM


class Acutum(RuleOptimizer):
    """SGD whose momentum is rescaled to the gradient's length: the drop-in for `torch.optim.SGD`.

    From m = 0:

        m′ = g + βₜ ‖g‖ / (‖m‖ + eps) · m
        p′ = p − lr · m′

    So a step never makes an obtuse angle with the gradient, and is at most twice as long.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = headway.Acutum([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.8

    Reference: "Acutum: When Generalization Meets Adaptability".

    Args:
        params: Parameters, named parameters, or groups of either.
        lr: The learning rate, as a number or a tensor that holds one.
        momentum: β, in [0, 1].
        eps: Added to ‖m‖; positive.
        weight_decay: An L2 penalty, which joins g before its norm is taken.
        norm: Take norms over each "tensor", or "global"ly as the paper does: over every
            parameter with a gradient, in all the groups that have this setting.
        momentum_decay: λ in [0, 1] for βₜ = β λᵗ⁻¹, or "1/t" for βₜ = β / t.
        dampening, nesterov: SGD's, accepted only when they are off.
        **options: `maximize`, `projection`, `engine` and the rest: see `RuleOptimizer`.
    """

    rule, counterpart = ACUTUM, SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 1.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        norm: Literal["tensor", "global"] = "tensor",
        momentum_decay: float | Literal["1/t"] = 1.0,
        dampening: Literal[0] = 0,
        nesterov: Literal[False] = False,
        **options: Unpack[Options],
    ) -> None:
        if dampening or nesterov:
            raise ValueError("Acutum rescales its momentum, so it has no dampening or nesterov")
        super().__init__(params, self.settings_among(locals()), **options)
