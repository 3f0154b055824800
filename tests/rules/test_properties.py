import numpy as np
import pytest
import torch
from helpers import Subject, assert_follows, assert_same, noise, parameters, to_numpy, train
from hypothesis import given
from hypothesis import strategies as st

import headway

smoothing = st.one_of(st.floats(0, 0.9999), st.sampled_from([0.0, 0.9, 0.99, 0.999]))
fraction = st.one_of(st.floats(0, 1), st.just(1.0))
seeds = st.integers(0, 1000)


def awkward_gradients(seed, steps=120):
    """Columns of noise that shrink, come rarely, spike, and stop."""
    base, dice = noise([(steps, 4, 8)] * 2, seed, torch.float64)
    t = torch.arange(steps, dtype=torch.float64)[:, None]
    envelopes = [
        0.9**t + 0 * dice[:, 0],
        dice[:, 1] > 1.5,
        1 + 1e3 * (dice[:, 2] > 2),
        (t < 30).expand(-1, 8),
    ]
    return (base * torch.stack([x.double() for x in envelopes], 1)).flatten(1)


def step_sizes(grads, **settings):
    param = torch.zeros_like(grads[0], requires_grad=True)
    optimizer = headway.AdamT([param], lr=1.0, **settings)
    for grad in grads:
        param.detach().zero_()
        param.grad = grad
        optimizer.step()
        yield param.detach().clone(), optimizer.state[param]


@pytest.mark.long
@given(smoothing, smoothing, fraction, seeds)
@pytest.mark.slow
def test_the_floor_holds_the_second_moment_up(engine, beta, gamma, phi, seed):
    """With no first moment to speak of, a step is g / √v̂, which shows v̂."""
    grads = awkward_gradients(seed)
    settings = {"betas": (0.0, beta), "gammas": (0.0, gamma), "phis": (0.0, phi), "eps": 1e-300}
    previous = 0
    for t, (step, state) in enumerate(step_sizes(grads, engine=engine, **settings), 1):
        level, m = state["exp_avg_sq"], 2 * grads[t - 1] - previous
        previous = grads[t - 1]
        assert (level >= 0).all()
        assert (state["exp_avg_sq_trend"] >= -(1 - beta) * level * (1 + 1e-12)).all()
        assert (step.abs() * (0.5 * level / (1 - beta**t)).sqrt() <= m.abs() * (1 + 1e-9)).all()


@given(st.floats(0.9, 0.9999), smoothing, fraction, seeds)
def test_the_floor_keeps_the_largest_step_near_adams(beta, gamma, phi, seed):
    grads, betas = awkward_gradients(seed), (0.9, beta)
    ours = step_sizes(grads, betas=betas, gammas=(0.9, gamma), phis=(0.5, phi))
    adams = step_sizes(grads, betas=betas, trend=False)
    assert max(step.abs().max() for step, _ in ours) <= 2 * max(
        step.abs().max() for step, _ in adams
    )


def test_without_the_floor_steps_can_blow_up():
    grads = awkward_gradients(0, steps=400)
    settings = {"betas": (0.9, 0.9), "gammas": (0.9, 0.9), "phis": (0.5, 1.0)}
    floored, bare = (
        max(step.abs().max() for step, _ in step_sizes(grads, trend_floor=on, **settings))
        for on in (True, False)
    )
    assert bare > 5 * floored


@given(seeds)
def test_the_floor_leaves_the_default_settings_alone(seed):
    grads = awkward_gradients(seed)
    floored, bare = (
        [step for step, _ in step_sizes(grads, trend_floor=on)] for on in (True, False)
    )
    assert_same(floored, bare)


@given(
    st.tuples(smoothing, smoothing), st.tuples(smoothing, smoothing), st.tuples(fraction, fraction)
)
def test_adamt_matches_its_paper_at_any_settings(engine, betas, gammas, phis):
    make = Subject("AdamT", {"betas": betas, "gammas": gammas, "phis": phis}, engine)
    params = parameters(dtype=torch.float64)
    paper = make.paper(params)
    for param, x in zip(train(make(params), 10, paper=paper), paper.xs, strict=True):
        np.testing.assert_allclose(to_numpy(param), x, rtol=0, atol=1e-11)


@given(fraction, st.sampled_from(["tensor", "global"]), seeds)
def test_acutums_step_is_acute_and_at_most_twice_the_gradient(engine, momentum, norm, seed):
    params = parameters([(2,), (3,)], torch.float64)
    optimizer = headway.Acutum(params, momentum=momentum, norm=norm, engine=engine)
    for step in range(10):
        train(optimizer, 1, seed + step)
        pairs = [(optimizer.state[p]["momentum_buffer"], p.grad) for p in params]
        for m, g in [map(torch.cat, zip(*pairs, strict=True))] if norm == "global" else pairs:
            assert m.norm() <= 2 * g.norm() * (1 + 1e-12)
            assert m @ g >= -1e-12


@given(st.lists(st.integers(0, 4), max_size=4), st.randoms(use_true_random=False))
def test_any_layout_matches_the_paper(make, shape, random):
    def scatter(values):
        order = random.sample(range(len(shape)), len(shape))
        gap = random.choice([1, 1, 2])
        base = torch.zeros([shape[dim] for dim in order] + [gap], dtype=values.dtype)
        return base[..., -1].permute([order.index(dim) for dim in range(len(shape))]).copy_(values)

    param = scatter(noise([shape], 7, torch.float64)[0]).requires_grad_()
    optimizer, paper = make([param]), make.paper([param])
    for seed in range(2):
        param.grad = scatter(noise([shape], seed, torch.float64)[0])
        optimizer.step()
        paper.step([to_numpy(param.grad)])
    assert_follows([param], paper)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_gradient_is_not_hidden(make, bad):
    (param,) = parameters([(40,)])
    param.grad = torch.ones(40).index_fill(0, torch.tensor([3, 39]), bad)
    make([param]).step()
    assert not param[[3, 39]].isfinite().any()
