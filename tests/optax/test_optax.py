"""The Optax transformations, against the papers and against Optax's conventions."""

import inspect
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import run_python
from papers import paper_for

import headway.optax as ours

SHAPES = {"weight": (7, 5), "bias": (6,)}
RENAMED = {"betas": ("b1", "b2"), "gammas": ("gamma1", "gamma2"), "phis": ("phi1", "phi2")}
CASES = [
    ("AdamT", {}),
    ("AdamT", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.99, 0.9999)}),
    ("AdamT", {"betas": (0.3, 0.9), "gammas": (0.5, 0.8), "phis": (1.0, 1.0)}),
    ("AdamT", {"betas": (0.0, 0.0), "gammas": (0.0, 0.0), "phis": (0.0, 0.0)}),
    ("AdamWT", {"weight_decay": 0.3, "trend_floor": False}),
    ("Acutum", {"momentum_decay": "1/t"}),
    ("Acutum", {"norm": "global", "weight_decay": 0.1, "momentum_decay": 0.9}),
    ("RMSpropT", {"alpha": 0.99, "gamma": 0.99, "momentum": 0.5, "centered": True}),
    ("AdamaxT", {}),
    ("AdadeltaT", {"weight_decay": 0.1}),
]
NAMES = ["adamt", "adamwt", "acutum", "rmspropt", "adamaxt", "adadeltat"]


def tree(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    values = {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
    return {name: jnp.asarray(x, dtype) for name, x in values.items()}


def run(optimizer, steps=4, dtype=np.float32, wrap=jax.jit):
    params, update = tree(99, dtype), wrap(optimizer.update)
    state = optimizer.init(params)
    for seed in range(steps):
        updates, state = update(tree(seed, dtype), state, params)
        params = optax.apply_updates(params, updates)
    return params


def assert_close(actual, expected, tolerance=1e-6):
    check = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(check, actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_every_update_matches_the_paper_from_the_first(name, settings, dtype, tolerance):
    keywords = {}
    for key, value in settings.items():
        names = RENAMED.get(key)
        keywords |= dict(zip(names, value, strict=True)) if names else {key: value}
    if "alpha" in keywords:
        keywords["decay"] = keywords.pop("alpha")
    with jax.enable_x64(dtype == np.float64):
        optimizer, params = getattr(ours, name.lower())(1.0, **keywords), tree(99, dtype)
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        paper = paper_for(name, [np.array(x, float) for x in params.values()], lr=1.0, **settings)
        for seed in range(40):
            grads = tree(seed, dtype)
            start = {key: x.copy() for key, x in zip(SHAPES, paper.xs, strict=True)}
            updates, state = update(grads, state, {k: x.astype(dtype) for k, x in start.items()})
            paper.step([np.array(x, float) for x in grads.values()])
            for key, x in zip(SHAPES, paper.xs, strict=True):
                error = np.linalg.norm(np.array(updates[key], float) - (x - start[key]))
                assert error <= tolerance * np.linalg.norm(x - start[key]), seed


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (ours.adamt(0.1, trend=False), optax.adam(0.1)),
        (ours.adamwt(0.1, 0.8, 0.9, trend=False), optax.adamw(0.1, 0.8, 0.9)),
        (ours.adamaxt(0.1, trend=False), optax.adamax(0.1)),
        (ours.adadeltat(0.1, trend=False), optax.adadelta(0.1)),
        (ours.rmspropt(0.1, trend=False), optax.rmsprop(0.1, eps_in_sqrt=False)),
        (ours.acutum(0.1, None), optax.sgd(0.1)),
    ],
)
def test_without_the_trend_it_is_optaxs(mine, theirs):
    with jax.enable_x64():
        assert_close(run(mine, dtype=np.float64), run(theirs, dtype=np.float64), 1e-12)


RATE, MASK = optax.linear_schedule(0.1, 0.0, 4), {"weight": True, "bias": False}


@pytest.mark.parametrize(
    ("mine", "theirs", "arguments", "keywords"),
    [
        (
            ours.adamwt,
            optax.adamw,
            (RATE, 0.8, 0.9, 0.1, 0.0, None, 0.5, MASK),
            {"nesterov": False},
        ),
        (ours.rmspropt, optax.rmsprop, (RATE, 0.8, 0.1, 0.0, False), {"momentum": 0.9}),
        (ours.adadeltat, optax.adadelta, (), {}),
        (ours.adadeltat, optax.adadelta, (RATE, 0.8, 0.1, 0.5), {"weight_decay_mask": MASK}),
    ],
)
def test_a_swapped_call_means_the_same(mine, theirs, arguments, keywords):
    assert_close(
        run(mine(*arguments, **keywords, trend=False)), run(theirs(*arguments, **keywords))
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_signature_is_its_counterparts_and_then_its_blocks(name):
    counterpart = getattr(optax, "sgd" if name == "acutum" else name.removesuffix("t"))
    block = getattr(ours, f"scale_by_{name.replace('adamw', 'adam')}")
    mine, theirs, own = (
        inspect.signature(x).parameters for x in (getattr(ours, name), counterpart, block)
    )
    assert [(x.name, x.kind) for x in mine.values()][: len(theirs)] == [
        (x.name, x.kind) for x in theirs.values()
    ]
    assert all(mine[key].default == x.default for key, x in own.items())


def test_momentum_does_not_stall_in_16_bits():
    optimizer, grad = ours.rmspropt(1e-3, momentum=0.99), jnp.ones(1000, jnp.bfloat16)
    _, updates = jax.lax.scan(
        lambda state, _: optimizer.update(grad, state)[::-1], optimizer.init(grad), length=1500
    )
    assert float(updates[-1].astype("float32").mean()) == pytest.approx(-0.1, rel=2**-7)


@pytest.mark.parametrize("name", NAMES)
def test_settings_rounded_to_16_bits_are_refused(name):
    build, params = getattr(ours, name), tree(99, jnp.bfloat16)
    with pytest.raises(TypeError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(build)(0.1).init(params)
    wide = optax.inject_hyperparams(build, hyperparam_dtype=jnp.float32)(0.1)
    assert all(jnp.isfinite(x).all() for x in run(wide, dtype=jnp.bfloat16).values())


def test_a_leaf_without_a_gradient_is_left_as_it_is():
    optimizer = ours.scale_by_acutum(norm="global")
    _, before = optimizer.update(tree(0), optimizer.init(tree(0)))
    updates, after = optimizer.update(tree(1) | {"bias": None}, before)
    old, new = (state.slots["momentum_buffer"] for state in (before, after))
    grad, m = tree(1)["weight"], old["weight"]
    assert_close(updates["weight"], grad + np.linalg.norm(grad) / np.linalg.norm(m) * m)
    assert updates["bias"] is None
    assert new["bias"] is old["bias"]


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", ["adamt", "acutum"])
@pytest.mark.slow
def test_derivatives_through_updates_from_zero_state_and_zero_gradients(name, differentiate):
    def final(rate):
        optimizer, params = getattr(ours, name)(rate), [jnp.array([1.0, 2.0]), jnp.zeros(2)]

        def step(carried, _):
            updates, state = optimizer.update([x * x for x in carried[0]], carried[1])
            return (optax.apply_updates(carried[0], updates), state), None

        return sum(jax.lax.scan(step, (params, optimizer.init(params)), length=3)[0][0]).sum()

    with jax.enable_x64():
        slope = (final(0.1 + 1e-6) - final(0.1 - 1e-6)) / 2e-6
        assert_close(differentiate(final)(0.1), slope)


def test_a_small_update_of_float32_survives_float16_gradients():
    optimizer, param = ours.adamt(1e-8, trend=False), jnp.ones(())
    update, _ = optimizer.update(param.astype(jnp.float16), optimizer.init(param), param)
    assert update == pytest.approx(-1e-8, rel=1e-6, abs=0)


def test_strict_promotion():
    expected = run(ours.acutum(0.1), dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.tree.all(
            jax.tree.map(jnp.array_equal, run(ours.acutum(0.1), dtype=jnp.bfloat16), expected)
        )


def test_schedules_masks_and_chains():
    rate, mask = RATE, MASK
    blocks = (
        ours.scale_by_adamt(),
        optax.add_decayed_weights(0.5, mask),
        optax.scale_by_learning_rate(rate),
    )
    masked = run(ours.adamwt(rate, weight_decay=0.5, mask=lambda _: mask))
    assert_close(masked, run(optax.chain(*blocks)))
    assert_close(masked["bias"], run(ours.adamt(rate))["bias"])
    assert not np.allclose(masked["weight"], run(ours.adamt(rate))["weight"], atol=1e-2)
    split = optax.partition({0: ours.adamt(rate), 1: ours.acutum(0.1)}, {"weight": 1, "bias": 0})
    assert_close(run(split), {"weight": run(ours.acutum(0.1))["weight"], "bias": masked["bias"]})


@pytest.mark.parametrize("name", NAMES)
def test_injected_settings_and_no_jit(name):
    build = getattr(ours, name)
    injected = optax.inject_hyperparams(build)(learning_rate=0.01)
    assert {"learning_rate", "eps"} <= set(injected.init(tree(0)).hyperparams)
    assert_close(run(injected), run(build(0.01), wrap=lambda x: x))
    assert next(iter(inspect.signature(build).parameters)) == "learning_rate"


def test_an_injected_setting_can_change_under_jit():
    optimizer = optax.inject_hyperparams(ours.acutum)(learning_rate=1.0)
    state, update = optimizer.init(tree(0)), jax.jit(optimizer.update)
    _, state = update(tree(0), state)
    state.hyperparams["momentum"] *= 0
    assert_close(update(tree(1), state)[0], jax.tree.map(jnp.negative, tree(1)))


def test_multi_steps_averages_gradients():
    inner, params = ours.adamt(0.1), tree(99)
    mean = jax.tree.map(lambda a, b: (a + b) / 2, tree(0), tree(1))
    expected = optax.apply_updates(params, inner.update(mean, inner.init(params))[0])
    assert_close(run(optax.MultiSteps(inner, 2), 2), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.complex64])
@pytest.mark.parametrize("name", ["adamwt", "acutum"])
def test_dtypes_are_stable_under_scan_even_with_x64(name, dtype):
    with jax.enable_x64():
        optimizer, params = getattr(ours, name)(0.1), tree(99, dtype)

        def step(state, _):
            updates, state = optimizer.update(tree(0, dtype), state, params)
            return state, updates

        state, updates = jax.lax.scan(step, optimizer.init(params), length=2)
        assert {x.dtype for x in updates.values()} == {jnp.dtype(dtype)}
        assert optax.tree.get(state, "count") == 2
        assert {x.dtype for x in jax.tree.leaves(state) if x.ndim} == {jnp.dtype(dtype)}


def test_complex_parts_count_as_two_elements():
    optimizer, (real, imaginary) = ours.scale_by_adamt(), (tree(x)["bias"] for x in (0, 1))
    joined, apart = (
        optimizer.update(x, optimizer.init(x))[0]
        for x in (real + 1j * imaginary, [real, imaginary])
    )
    assert_close([joined.real, joined.imag], apart)


def test_donated_state_is_updated_without_copies():
    optimizer, params = ours.adamt(0.1), jnp.ones((512, 512))

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    update = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), params)
    assert update.compile().memory_analysis().temp_size_in_bytes < params.nbytes


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ours.adamt(0.1, b1=1.0), r"betas must be two numbers in \[0, 1\)"),
        (lambda: ours.adamt(float("nan")), "learning_rate must be"),
        (lambda: ours.acutum(0.1, norm="layer"), "norm must be"),
        (lambda: ours.acutum(0.1, 0.9, True), "acutum has only nesterov=False"),
        (lambda: ours.adamwt(0.1, mu_dtype=jnp.float16), "must be float32, bfloat16 or int8"),
        (lambda: ours.adamwt(0.1, mu_dtype="float32", state_dtype="int8"), "different dtypes"),
        (lambda: ours.acutum(0.1, state_dtype=jnp.int8), "cannot be int8 for Acutum"),
        (lambda: ours.adamt(0.1, b2=0.5, state_dtype=jnp.int8), "needs β₂"),
        (lambda: optax.inject_hyperparams(ours.adamt)(0.1, eps_root=1.0).init(0.0), "eps_root"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.slow
def test_sharded_arrays_and_an_orbax_round_trip_without_torch(tmp_path):
    script = """
        import sys, jax, numpy as np, optax, orbax.checkpoint as ocp, headway.optax as ours
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        rows = jax.NamedSharding(mesh, jax.P("rows"))
        grads = np.random.default_rng(0).normal(size=(5, 2, 8, 3)).astype("float32")

        def run(optimizer, place, folder=None):
            params, update = place(list(grads[-1])), jax.jit(optimizer.update)
            state = optimizer.init(params)
            for step in range(4):
                if step == 2 and folder:
                    with ocp.StandardCheckpointer() as saver:
                        saver.save(folder, state)
                        saver.wait_until_finished()
                        empty = jax.tree.map(lambda x: x * 0, state)
                        state = saver.restore(folder, empty)
                updates, state = update(place(list(grads[step])), state, params)
                params = optax.apply_updates(params, updates)
            return params, state

        spread = lambda x: jax.device_put(x, rows)
        for index, optimizer in enumerate([ours.adamwt(0.1), ours.acutum(0.1, norm="global")]):
            params, state = run(optimizer, spread, f"{sys.argv[1]}/{index}")
            np.testing.assert_array_equal(params, run(optimizer, spread)[0])
            np.testing.assert_allclose(params, run(optimizer, jax.device_put)[0], atol=1e-6)
            assert all(x.sharding == rows for x in jax.tree.leaves(state) if x.ndim)
        print(len(jax.devices()), "torch" in sys.modules)
    """
    devices = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    assert run_python(script, tmp_path, env=devices) == "4 False\n"


@pytest.mark.parametrize("name", NAMES)
def test_a_finite_spike_gives_finite_updates(name):
    optimizer, params = getattr(ours, name)(0.1), jnp.ones(3)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for grad in params, jnp.array([3e19, 1e21, 1e30]), params, params:
        updates, state = update(grad, state, params)
        assert jnp.isfinite(updates).all()


@pytest.mark.slow
def test_state_that_is_sharded_apart_and_norms_inside_shard_map():
    script = f"""
        import itertools, jax, numpy as np, headway.optax as ours
        grads = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")

        def run(optimizer, state_spec=None, grad_spec=None, wrap=jax.jit):
            state = optimizer.init(jax.device_put(grads[0], state_spec))
            for grad in jax.device_put(list(grads), grad_spec):
                updates, state = wrap(optimizer.update)(grad, state, grad)
            return updates

        expected = {{name: run(getattr(ours, name)(0.1)) for name in {NAMES}}}
        muont = ours.muont(0.1, weight_decay=None, orthogonalize=True)
        alone = run(muont)
        jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,)))
        rows = jax.P("rows")
        for name, specs in itertools.product(expected, itertools.permutations([rows, jax.P()])):
            for wrap in jax.jit, lambda x: x:
                actual = run(getattr(ours, name)(0.1), *specs, wrap)
                np.testing.assert_allclose(actual, expected[name], rtol=1e-5)

        np.testing.assert_allclose(run(muont, rows, rows), alone, atol=1e-6)

        def two_steps(first, second, optimizer=ours.acutum(0.1)):
            return optimizer.update(second, optimizer.update(first, optimizer.init(first))[1])[0]

        actual = jax.shard_map(two_steps, out_specs=rows)(*jax.device_put(list(grads), rows))
        np.testing.assert_allclose(actual, expected["acutum"], rtol=1e-5)
        with np.testing.assert_raises_regex(ValueError, "outside shard_map"):
            in_shards = jax.shard_map(lambda x: two_steps(x, x, muont), out_specs=rows)
            in_shards(jax.device_put(grads[0], rows))
    """
    run_python(script, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})
