"""Runs the part of a rule that orthogonalizes, on one JAX array."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from headway.rules.matrices.direction import Backend, directions, refreshed
from headway.rules.matrices.recipe import REFRESH_EVERY, Recipe


def new_whitening(param: jax.Array, recipe: Recipe) -> jax.Array:
    dtype = jnp.promote_types(jnp.result_type(jnp.real(param)), jnp.float32)
    return jnp.zeros(recipe.whitening_shape(param.shape, jnp.iscomplexobj(param)), dtype)


def orthogonalize(
    momentum: jax.Array, factors: jax.Array | None, count: jax.Array, recipe: Recipe
) -> tuple[jax.Array, jax.Array | None]:
    """The direction of step number `count`, and the whitening factors after it."""
    kind = jax.typeof(momentum)
    if kind.manual_axis_type.varying:
        raise ValueError("a shard cannot be orthogonalized by itself; update outside shard_map")
    is_explicit = any(kind.sharding.spec)  # on such a mesh, a product has to be told where to go
    if is_explicit:
        momentum = jax.sharding.reshard(momentum, kind.sharding.update(spec=jax.P()))

    x, own = momentum[None], None if factors is None else factors[None]
    precision = recipe.precision or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    dtype = x.real.dtype if x.real.dtype == jnp.float64 else precision
    backend = Backend(
        jnp, _norms, partial(jnp.eye, dtype=jnp.float32), lambda x: x.astype(dtype), _iterate
    )
    direction = directions(backend, recipe, x, own)[0].astype(momentum.dtype)
    if own is not None:
        is_due = (count - 1) % REFRESH_EVERY == 0
        factors = jax.lax.cond(is_due, lambda: refreshed(backend, recipe, x, own), lambda: own)[0]
    return jax.sharding.reshard(direction, kind.sharding) if is_explicit else direction, factors


def _norms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, axis=range(1, x.ndim), keepdims=True))


def _iterate(x: Any, recipe: Recipe) -> Any:
    """Newton–Schulz steps. Fitted ones scale by the norm of G², as torch's engine does."""
    if x.shape[1] > x.shape[2]:
        return _iterate(x.mT, recipe).mT
    for index, (a, b, c) in enumerate(recipe.quintics):
        gram = x @ x.mT
        square = gram @ gram
        if index == 0 and not recipe.ns_coefficients:
            norm = jnp.maximum(_norms(square), 1e-30)
            x, gram, square = x / norm**0.25, gram / norm**0.5, square / norm
        x = a * x + (b * gram + c * square) @ x
    return x
