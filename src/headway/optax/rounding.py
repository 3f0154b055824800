"""Keeps small updates of 16-bit parameters from being rounded away."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from headway.optax.adapter import RuleState
from headway.optax.interpreter import step
from headway.rules.trace.program import Program, column

_APPLIED = Program((column("param") + column("grad"),), (), True)


def rounding_stochastically(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Each update of such a parameter is moved so that it lands on a value that the dtype has.

    That is the one above or the one below, with the chances that leave no bias. The state is the
    `optimizer`'s own, whose count decides the noise.
    """

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        updates, state = optimizer.update(updates, state, params, **extra)
        if params is None:
            return updates, state
        tree: Any
        moves, tree = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
        points = tree.flatten_up_to(params)
        for name in "bfloat16", "float16":
            rows = [
                at
                for at, x in enumerate(moves)
                if x is not None and jnp.result_type(points[at]) == name
            ]
            with jax.numpy_dtype_promotion("standard"):
                pairs = [(points[at].astype("float32"), moves[at].astype("float32")) for at in rows]
                landed = step(_APPLIED, (), _count(state), pairs, first_format=name) if rows else []
            for at, (start, _), (end,) in zip(rows, pairs, landed, strict=True):
                moves[at] = jnp.where(jnp.isinf(start), 0, end - start).astype(moves[at].dtype)
        return tree.unflatten(moves), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _count(state: Any) -> jax.Array:
    parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, RuleState))
    return next(x.count for x in parts if isinstance(x, RuleState))
