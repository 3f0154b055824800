"""Whole optimizers: a building block, weight decay and a learning rate.

Each has its Optax counterpart's signature, so that a swapped call still means the same, followed by
the rest of its block's. `optax.inject_hyperparams` finds the settings there.
"""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from headway.optax import transforms
from headway.optax.adapter import scale_by_rule
from headway.rules.momentum import MOMENTUM
from headway.rules.settings import NON_NEGATIVE

type _Factory = Callable[..., optax.GradientTransformation]

_AROUND = "learning_rate", "weight_decay", "mask", "weight_decay_mask"  # not the block's to take
# What only Optax's take is accepted at its default, unless another value describes ours.
_OURS = {"eps_in_sqrt": False} | dict.fromkeys(
    ["mu_dtype", "accumulator_dtype"], jnp.dtype("float32")
)


def _optimizer(name: str, scale: _Factory, counterpart: _Factory) -> _Factory:
    own, theirs = ({**signature(function).parameters} for function in (scale, counterpart))
    fixed = {
        key: _OURS.get(key, x.default) for key, x in theirs.items() if key not in (*own, *_AROUND)
    }
    defaults = {key: x.default for key, x in own.items()} | dict.fromkeys(fixed)
    whole, is_decoupled = _signature(theirs, defaults), counterpart is optax.adamw

    def build(*args: Any, **keywords: Any) -> optax.GradientTransformationExtraArgs:
        (call := whole.bind(*args, **keywords)).apply_defaults()
        given = call.arguments
        for key, x in given.items():
            if key in fixed and x is not None and (isinstance(x, Array) or fixed[key] != x):
                raise ValueError(f"{name} has only {key}={fixed[key]}, so leave it out; got {x!r}")
            if key in ("learning_rate", "weight_decay") and isinstance(x, int | float):
                NON_NEGATIVE.read(key, x, [])

        steps = [optax.scale_by_learning_rate(given["learning_rate"])]
        if counterpart is optax.rmsprop and (momentum := given.pop("momentum")) is not None:
            # After the learning rate, as in Optax, whose own `trace` could keep it in 16 bits.
            steps.append(scale_by_rule(MOMENTUM, momentum=momentum))
        steps.insert(0, scale(**{key: x for key, x in given.items() if key in own}))
        if (decay := given["weight_decay"]) is not None:
            mask = given.get("weight_decay_mask") if given["mask"] is None else given["mask"]
            steps.insert(1 if is_decoupled else 0, optax.add_decayed_weights(decay, mask))
        return optax.chain(*steps)

    build.__signature__ = whole  # type: ignore[attr-defined]
    build.__name__ = build.__qualname__ = name
    build.__doc__ = f"""The drop-in for `optax.{counterpart.__name__}`.

    Takes its arguments, and the settings of `{scale.__name__}` as keywords.
    `weight_decay` {"is decoupled" if is_decoupled else "joins the gradient"}, and
    applies where `mask`, a tree of booleans or a function that makes one, is true.
    """
    return build


def _signature(theirs: dict[str, Parameter], defaults: dict[str, Any]) -> Signature:
    first = [x.replace(default=defaults.get(name, x.default)) for name, x in theirs.items()]
    rest = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default)
        for name, default in (defaults | {"weight_decay": None, "mask": None}).items()
        if name not in theirs
    ]
    return Signature(first + rest)


adamt = _optimizer("adamt", transforms.scale_by_adamt, optax.adam)
adamwt = _optimizer("adamwt", transforms.scale_by_adamt, optax.adamw)
acutum = _optimizer("acutum", transforms.scale_by_acutum, optax.sgd)
rmspropt = _optimizer("rmspropt", transforms.scale_by_rmspropt, optax.rmsprop)
adamaxt = _optimizer("adamaxt", transforms.scale_by_adamaxt, optax.adamax)
adadeltat = _optimizer("adadeltat", transforms.scale_by_adadeltat, optax.adadelta)
