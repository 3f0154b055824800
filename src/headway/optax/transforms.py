"""Each rule as a building block for `optax.chain`, with Optax's names for its settings."""

from typing import Literal

from jax.typing import DTypeLike
from optax import GradientTransformation

from headway.optax.adapter import scale_by_rule
from headway.rules.acutum import ACUTUM
from headway.rules.adamt import ADAMT
from headway.rules.trend_family import ADADELTAT, ADAMAXT, RMSPROPT


def scale_by_adamt(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    gamma1: float = 0.9,
    gamma2: float = 0.999,
    phi1: float = 0.5,
    phi2: float = 0.5,
    amsgrad: bool = False,
    trend: bool = True,
    trend_floor: bool = True,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """m̂ / (√|v̂| + eps), where both moments follow Holt's damped trend: see `headway.AdamT`."""
    rates = {"betas": (b1, b2), "gammas": (gamma1, gamma2), "phis": (phi1, phi2)}
    return scale_by_rule(
        ADAMT,
        **rates,
        eps=eps,
        amsgrad=amsgrad,
        trend=trend,
        trend_floor=trend_floor,
        state_dtype=state_dtype,
    )


def scale_by_acutum(
    momentum: float | None = 1.0,
    eps: float = 1e-8,
    *,
    norm: Literal["tensor", "global"] = "tensor",
    momentum_decay: float | Literal["1/t"] = 1.0,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """The gradient plus a momentum that is rescaled to its length: see `headway.Acutum`."""
    momentum = 0.0 if momentum is None else momentum  # as in `optax.sgd`
    return scale_by_rule(ACUTUM, **locals())


def scale_by_rmspropt(
    decay: float = 0.9,
    eps: float = 1e-8,
    *,
    centered: bool = False,
    momentum: float | None = None,
    gamma: float = 0.9,
    phi: float = 0.5,
    trend: bool = True,
    trend_floor: bool = True,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """`headway.RMSpropT`'s direction. `eps` is added outside the square root."""
    own = {"alpha": decay, "momentum": 0.0 if momentum is None else momentum, "centered": centered}
    return scale_by_rule(
        RMSPROPT,
        **own,
        eps=eps,
        gamma=gamma,
        phi=phi,
        trend=trend,
        trend_floor=trend_floor,
        state_dtype=state_dtype,
    )


def scale_by_adamaxt(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    gamma: float = 0.9,
    phi: float = 0.5,
    trend: bool = True,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """`headway.AdamaxT`'s direction."""
    return scale_by_rule(
        ADAMAXT, betas=(b1, b2), eps=eps, gamma=gamma, phi=phi, trend=trend, state_dtype=state_dtype
    )


def scale_by_adadeltat(
    rho: float = 0.9,
    eps: float = 1e-6,
    *,
    gamma: float = 0.9,
    phi: float = 0.5,
    trend: bool = True,
    trend_floor: bool = True,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """`headway.AdadeltaT`'s direction."""
    return scale_by_rule(ADADELTAT, **locals())
