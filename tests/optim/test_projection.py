import numpy as np
import pytest
import torch
from helpers import assert_follows, assert_same, parameters, to_numpy, train, twins

import headway


def onto_box(xs):
    return [x.clip(-0.5, 1) for x in xs]


def onto_balls(xs):
    return [x * min(1, 6 / np.linalg.norm(x)) for x in xs]


def onto_one_ball(xs):
    return [x * min(1, 6 / np.sqrt(sum(np.sum(y * y) for y in xs))) for x in xs]


def clamp_in_place(params):
    for param in params:
        param.clamp_(-0.5, 1)


@pytest.mark.parametrize(
    ("projection", "reference"),
    [
        (headway.Box(-0.5, 1), onto_box),
        (headway.Ball(6), onto_balls),
        (headway.Ball(6, norm="global"), onto_one_ball),
        (clamp_in_place, onto_box),
        (lambda params: [p.clamp(-0.5, 1) for p in params], onto_box),
    ],
)
def test_each_step_is_projected(make, projection, reference):
    params = parameters(dtype=torch.float64)
    optimizer = make([{"params": params[:1]}, {"params": params[1:]}], projection=projection)
    paper = make.paper(params)
    for seed in range(4):
        train(optimizer, 1, seed, paper)
        paper.xs = reference(paper.xs)
    assert_follows(params, paper)


@pytest.mark.parametrize(
    "projection", [headway.Box(), headway.Ball(1e6), headway.Ball(1e6, "global")]
)
def test_points_inside_stay_exactly(make, projection):
    assert_same(train(make(parameters(), projection=projection)), train(make(parameters())))


def test_idle_parameters_are_projected_and_frozen_ones_are_not(make):
    active, idle, frozen = params = parameters()
    before = twins(params)
    frozen.requires_grad_(False)
    active.grad = torch.ones_like(active)
    make(params, projection=headway.Ball(1, norm="global")).step()
    assert torch.cat([active.flatten(), idle]).norm().item() == pytest.approx(1)
    assert_same(frozen, before[2])


@pytest.mark.parametrize("tie", [lambda x: x, lambda x: x.T, lambda x: x[2:4]])
def test_memory_that_parameters_share_is_scaled_once(engine, tie):
    params = parameters()
    params.append(torch.nn.Parameter(tie(params[0].detach())))
    expected = onto_one_ball(list(map(to_numpy, params)))
    train(headway.Acutum(params, lr=0, projection=headway.Ball(6, "global"), engine=engine), 1)
    for param, x in zip(params, expected, strict=True):
        np.testing.assert_allclose(to_numpy(param), x, rtol=1e-6)


def test_a_function_that_returns_something_else_is_an_error():
    with pytest.raises(TypeError, match="a tensor of the same shape for each"):
        train(headway.Acutum(parameters(), projection=lambda params: params[0].clamp(0, 1)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: headway.Box(1, 0), "low must be at most high"),
        (lambda: headway.Box(float("nan"), 0), "low must be a number"),
        (lambda: headway.Ball(0), r"radius must be a number in \(0, inf\)"),
        (lambda: headway.Ball(1, "all"), "norm must be 'tensor' or 'global'"),
    ],
)
def test_bad_sets(build, message):
    with pytest.raises(ValueError, match=message):
        build()
