"""Whole optimizers: a building block, weight decay and a learning rate.

Each starts with its Optax counterpart's arguments, so that a swapped call still means the same.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any, Literal

import optax
from jax import Array
from jax.typing import DTypeLike

from headway.optax import transforms
from headway.optax.adapter import scale_by_rule
from headway.optax.formats import state_format
from headway.optax.rounding import rounding_stochastically
from headway.rules.momentum import MOMENTUM
from headway.rules.trace.settings import NON_NEGATIVE

type Mask = Any  # a tree of booleans like the parameters, or a function that makes one

# What only Optax's optimizers take is accepted with the one value that describes ours.
_ONLY: dict[str, Any] = {
    **dict.fromkeys(["eps_root", "initial_scale"], 0.0),
    **dict.fromkeys(["nesterov", "eps_in_sqrt", "bias_correction"], False),
}


def adamt(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float | None = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: Literal[False] | None = None,
    gamma1: float = 0.9,
    gamma2: float = 0.999,
    phi1: float = 0.5,
    phi2: float = 0.5,
    amsgrad: bool = False,
    trend: bool = True,
    trend_floor: bool = True,
    weight_decay: float | None = None,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The drop-in for `optax.adam`, with the settings of `scale_by_adamt` as keywords.

    `weight_decay` joins the gradient, wherever `mask` is true.
    """
    return _optimizer("adamt", transforms.scale_by_adamt, locals())


def adamwt(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float | None = None,
    mu_dtype: DTypeLike | None = None,
    weight_decay: float | None = 1e-4,
    mask: Mask = None,
    *,
    nesterov: Literal[False] | None = None,
    gamma1: float = 0.9,
    gamma2: float = 0.999,
    phi1: float = 0.5,
    phi2: float = 0.5,
    amsgrad: bool = False,
    trend: bool = True,
    trend_floor: bool = True,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The drop-in for `optax.adamw`, with the settings of `scale_by_adamt` as keywords.

    `weight_decay` is decoupled, and applies wherever `mask` is true.
    """
    return _optimizer("adamwt", transforms.scale_by_adamt, locals(), is_decoupled=True)


def acutum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float | None = 1.0,
    nesterov: Literal[False] | None = None,
    accumulator_dtype: DTypeLike | None = None,
    *,
    eps: float = 1e-8,
    norm: Literal["tensor", "global"] = "tensor",
    momentum_decay: float | Literal["1/t"] = 1.0,
    weight_decay: float | None = None,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The drop-in for `optax.sgd`, with the settings of `scale_by_acutum` as keywords.

    `weight_decay` joins the gradient, wherever `mask` is true.
    """
    return _optimizer("acutum", transforms.scale_by_acutum, locals())


def rmspropt(
    learning_rate: optax.ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float | None = None,
    eps_in_sqrt: Literal[False] | None = None,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: Literal[False] | None = None,
    bias_correction: Literal[False] | None = None,
    *,
    gamma: float = 0.9,
    phi: float = 0.5,
    trend: bool = True,
    trend_floor: bool = True,
    weight_decay: float | None = None,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The drop-in for `optax.rmsprop`, with the settings of `scale_by_rmspropt` as keywords.

    `weight_decay` joins the gradient, wherever `mask` is true. `eps` is added outside the root.
    """
    return _optimizer("rmspropt", transforms.scale_by_rmspropt, locals(), late_momentum=True)


def adamaxt(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    gamma: float = 0.9,
    phi: float = 0.5,
    trend: bool = True,
    weight_decay: float | None = None,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The drop-in for `optax.adamax`, with the settings of `scale_by_adamaxt` as keywords.

    `weight_decay` joins the gradient, wherever `mask` is true.
    """
    return _optimizer("adamaxt", transforms.scale_by_adamaxt, locals())


def adadeltat(
    learning_rate: optax.ScalarOrSchedule | None = None,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float | None = 0.0,
    weight_decay_mask: Mask = None,
    *,
    gamma: float = 0.9,
    phi: float = 0.5,
    trend: bool = True,
    trend_floor: bool = True,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The drop-in for `optax.adadelta`, with the settings of `scale_by_adadeltat` as keywords.

    `weight_decay` joins the gradient, wherever `weight_decay_mask`, or `mask`, is true.
    """
    return _optimizer("adadeltat", transforms.scale_by_adadeltat, locals())


def _optimizer(
    name: str,
    block: Callable[..., optax.GradientTransformation],
    given: dict[str, Any],
    is_decoupled: bool = False,
    late_momentum: bool = False,
) -> optax.GradientTransformationExtraArgs:
    for key, x in given.items():
        if key in _ONLY and x is not None and (isinstance(x, Array) or _ONLY[key] != x):
            raise ValueError(f"{name} has only {key}={_ONLY[key]}, so leave it out; got {x!r}")
        if key in ("learning_rate", "weight_decay") and isinstance(x, int | float):
            NON_NEGATIVE.read(key, x, [])
    settings = {key: given[key] for key in signature(block).parameters}
    settings["state_dtype"] = dtype = _state_dtype(name, given)
    steps = [optax.scale_by_learning_rate(given["learning_rate"])]
    if late_momentum and (momentum := settings.pop("momentum")) is not None:
        # After the learning rate, as in Optax, whose own `trace` would round it to nearest.
        own = "bfloat16" if dtype == "int8" else dtype
        steps.append(scale_by_rule(MOMENTUM, momentum=momentum, state_dtype=own))
    steps.insert(0, block(**settings))
    if (decay := given["weight_decay"]) is not None:
        mask = given.get("weight_decay_mask") if given["mask"] is None else given["mask"]
        steps.insert(1 if is_decoupled else 0, optax.add_decayed_weights(decay, mask))
    return rounding_stochastically(optax.chain(*steps))


def _state_dtype(name: str, given: dict[str, Any]) -> str | None:
    """Optax's names for the dtype of one slot stand here for that of them all."""
    keys = [x for x in ("state_dtype", "mu_dtype", "accumulator_dtype") if given.get(x) is not None]
    if len(asked := {state_format(given[key]) for key in keys}) > 1:
        raise ValueError(f"{name} was given different dtypes as {' and '.join(keys)}; give one")
    return asked.pop() if asked else None
