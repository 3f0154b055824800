"""16-bit and 8-bit state, and stochastic rounding, in the Optax forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import headway
import headway.optax as ours


def run(optimizer, params, grads, state=None):
    def step(carried, grad):
        updates, state = optimizer.update(grad, carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    start = params, optimizer.init(params) if state is None else state
    return jax.lax.scan(step, start, grads)[0]


def gradients(steps, size, dtype=np.float32):
    random = np.random.default_rng(0)
    return jnp.asarray(random.normal(0.3, 1, (steps, size)) * np.logspace(-4, 2, size), dtype)


@pytest.mark.parametrize(
    ("param", "options", "size"),
    [
        (jnp.float32, {}, 16),
        (jnp.bfloat16, {}, 8),
        (jnp.float16, {}, 8),
        (jnp.bfloat16, {"state_dtype": jnp.float32}, 16),
        (jnp.float32, {"mu_dtype": jnp.bfloat16}, 8),
        (jnp.float32, {"state_dtype": jnp.int8}, 5),
        (jnp.complex64, {"state_dtype": jnp.int8}, 32),
    ],
)
def test_bytes_for_each_parameter(param, options, size):
    state = ours.adamwt(0.1, **options).init(jnp.zeros(100, param))
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == 100 * size


@pytest.mark.parametrize(
    ("name", "dtype"), [("AdamT", "bfloat16"), ("AdamT", "int8"), ("Acutum", "bfloat16")]
)
def test_it_stays_as_near_the_float32_run_as_torchs_does(name, dtype):
    grads, build = gradients(200, 3000), getattr(ours, name.lower())
    exact, _ = run(build(1e-3), jnp.zeros(3000), grads)
    compact, _ = run(build(1e-3, state_dtype=dtype), jnp.zeros(3000), grads)
    param = torch.zeros(3000)
    optimizer = getattr(headway, name)([param], 1e-3, state_dtype=getattr(torch, dtype))
    for param.grad in torch.tensor(np.array(grads)):
        optimizer.step()
    mine, torchs = (np.linalg.norm(np.array(x) - exact) for x in (compact, param.tolist()))
    assert 0 < mine < 1.2 * torchs < 0.05 * np.linalg.norm(exact)


def test_a_16_bit_second_moment_still_decays():
    grads = jnp.zeros((1001, 2000), jnp.bfloat16).at[0].set(1)
    _, state = run(ours.scale_by_adamt(trend=False), jnp.zeros(2000, jnp.bfloat16), grads)
    mean = float(state.slots["exp_avg_sq"].astype("float32").mean())
    assert mean == pytest.approx(0.001 * 0.999**1000, rel=0.01)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_updates_too_small_for_the_parameters_add_up(dtype):
    start, grads = jnp.ones(4000, dtype), jnp.ones((500, 4000), dtype)
    moved, _ = run(ours.acutum(2**-13, momentum=0.0), start, grads)
    assert 1 - float(moved.astype("float32").mean()) == pytest.approx(500 * 2**-13, rel=0.02)
    assert (run(optax.sgd(2**-13), start, grads)[0] == 1).all()


def test_a_float32_state_of_16_bit_parameters_goes_on_as_it_is():
    params, grads = jnp.ones(50, jnp.bfloat16), gradients(6, 50, jnp.bfloat16)
    wide = ours.adamwt(0.1, state_dtype=jnp.float32)
    halfway, saved = run(wide, params, grads[:3])
    resumed, unbroken = run(ours.adamwt(0.1), halfway, grads[3:], saved), run(wide, params, grads)
    jax.tree.map(np.testing.assert_array_equal, resumed, unbroken)


def test_derivatives_pass_through_the_rounding():
    def total(scale, dtype):
        optimizer = ours.acutum(0.1, state_dtype=dtype)
        return run(optimizer, jnp.zeros(50), scale * gradients(3, 50))[0].sum()

    rounded, exact = (float(jax.grad(total)(1.0, dtype)) for dtype in ("bfloat16", None))
    assert rounded == pytest.approx(exact, rel=0.01)
