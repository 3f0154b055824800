"""The Optax Muons, against the definition and against the torch classes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import noise
from papers import paper_for

import headway
import headway.optax as ours


def run(optimizer, shapes, steps=6, dtype=torch.float64):
    """From zero, on the gradients that `noise` gives."""
    params = [jnp.asarray(torch.zeros(shape, dtype=dtype).numpy()) for shape in shapes]
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for seed in range(steps):
        grads = [jnp.asarray(x.numpy()) for x in noise(shapes, seed, dtype)]
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def test_muont_follows_its_definition():
    shapes = [(4, 9), (5,)]
    paper = paper_for("MuonT", [np.zeros(x) for x in shapes], lr=0.1, weight_decay=0.2)
    for seed in range(6):
        paper.step([x.numpy() for x in noise(shapes, seed, torch.float64)])
    with jax.enable_x64():
        actual = run(ours.muont(0.1, weight_decay=0.2, orthogonalize=True), shapes)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-10), actual, paper.xs)


@pytest.mark.parametrize(("name", "dtype"), [("Muon", torch.float32), ("MuonT", torch.complex64)])
@pytest.mark.slow
def test_kernels_stacks_blocks_and_heads_step_as_in_torch(name, dtype):
    shapes = [(2, 3, 8), (2, 4, 6), (3, 5)]
    layouts = [{"transposed": True}, {"transposed": True, "stacked": True, "blocks": (4, 2)}]
    params = [torch.zeros(x, dtype=dtype, requires_grad=True) for x in shapes]
    groups = [
        {"params": [x], "orthogonalize": True, **y} for x, y in zip(params, layouts, strict=False)
    ]
    groups.append({"params": params[2:], "orthogonalize": False})
    optimizer = getattr(headway, name)(groups, lr=0.1, adamw_lr=0.01, weight_decay=0.2)
    for seed in range(6):
        for param, grad in zip(params, noise(shapes, seed, dtype), strict=True):
            param.grad = grad
        optimizer.step()

    words = [True, ours.Matrices(stacked=True, blocks=(4, 2)), False]
    inject = optax.inject_hyperparams(
        getattr(ours, name.lower()), static_args="orthogonalize", hyperparam_dtype=jnp.float32
    )
    in_jax = inject(0.1, weight_decay=0.2, adam_learning_rate=0.01, orthogonalize=lambda _: words)
    for actual, expected in zip(run(in_jax, shapes, dtype=dtype), params, strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("word", "message"),
    [("muon", "must hold True, False or Matrices"), (ours.Matrices(blocks=2), "'w'.* 5 outputs")],
)
def test_a_word_that_does_not_fit_is_refused(word, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours.muon(0.1, orthogonalize={"w": word}).init({"w": jnp.ones((4, 5))})
