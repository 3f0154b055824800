import math

import numpy as np
import pytest
import torch
from helpers import assert_follows, assert_same, parameters, set_grads, to_numpy, train, twins

import headway

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.mark.parametrize(
    "has_grad", [lambda t: t % 2 == 0, lambda t: t >= 5], ids=["alternate", "late"]
)
def test_missing_gradients(make, has_grad):
    params = parameters()
    optimizer, paper = make(params), make.paper(params)
    for t in range(8):
        set_grads(params, t)
        params[1].grad = params[1].grad if has_grad(t) else None
        optimizer.step()
        paper.step([to_numpy(p.grad) for p in params])
    assert_follows(params, paper)
    assert [optimizer.state[p]["step"] for p in params] == [8, sum(map(has_grad, range(8))), 8]


def test_no_gradients_no_state(make):
    optimizer = make(parameters())
    optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("place", [0, 1, 3])
def test_empty_tensors_and_groups_change_nothing_else(make, place):
    params, empty = parameters(), torch.zeros(0, 3, requires_grad=True)
    expected = train(make(twins(params)))
    optimizer = make([{"params": []}, {"params": [*params[:place], empty, *params[place:]]}])
    for seed in range(3):
        set_grads([*params, empty], seed)
        optimizer.step()
    assert_same(params, expected)


def test_an_empty_tensor_alone(make):
    optimizer = make(parameters([(0,)]))
    (param,) = train(optimizer)
    assert optimizer.state[param]["step"] == 3


@pytest.mark.parametrize("lr", [0.0, 0.1])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zero_gradients(make, dtype, lr):
    params = parameters(dtype=dtype)
    before, optimizer = twins(params), make(params, lr=lr, weight_decay=0)
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.step()
    assert_same(params, before)
    assert all(x.isfinite().all() for p in params for x in optimizer.state[p].values())
    assert all(len(optimizer.state[p]) > 1 for p in params)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_parameters_are_computed_in_float32_and_rounded_once(make, dtype):
    params = parameters(dtype=dtype)
    wide = [p.detach().float().requires_grad_() for p in params]
    set_grads(params, 0)
    for param, twin in zip(params, wide, strict=True):
        param.grad *= 1e-4  # its square underflows in float16
        twin.grad = param.grad.float()
    make(params).step()
    make(wide).step()
    for param, exact in zip(params, wide, strict=True):
        below, above = (
            param.nextafter(torch.tensor(x, dtype=dtype)) for x in (-math.inf, math.inf)
        )
        assert ((below < exact) & (exact < above)).all()


def test_the_step_that_only_creates_state_neither_counts_nor_projects(make):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    params, box = parameters(), headway.Box(-1, 1)
    before, optimizer = twins(params), make(params, projection=box)
    saved = get_optimizer_state_dict(torch.nn.ParameterList(params), optimizer)
    assert [state["step"] for state in saved["state"].values()] == [0, 0, 0]
    assert_same(params, before)
    assert_same(train(optimizer), train(make(before, projection=box)))


def test_a_warm_up_from_zero_counts_for_every_parameter(make):
    params = parameters()
    optimizer = make(params, lr=0.0)
    set_grads(params, 0)
    params[0].grad.zero_()
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in params] == [1, 1, 1]


def test_steps_count_past_float32s_integers(make):
    optimizer = make(parameters([(3,)]))
    (param,) = train(optimizer, 1)
    optimizer.state[param]["step"].fill_(2**24)
    train(optimizer, 1)
    assert optimizer.state[param]["step"].item() == 2**24 + 1


@pytest.mark.cpu
def test_state_never_settles_on_denormals(make):
    """They are what slows a CPU down once gradients stop, and rounding would keep them for good."""
    (param,) = parameters([(40,)])
    optimizer = make([param], weight_decay=0)
    param.grad = torch.logspace(-40, -15, 40)
    optimizer.step()
    param.grad.zero_()
    for _ in range(319):
        optimizer.step()
    for value in (x for x in optimizer.state[param].values() if x.ndim):
        assert not ((value != 0) & (value.abs() < torch.finfo().tiny)).any()
    assert torch.tensor(1e-30) * 1e-10 > 0, "the thread's floating-point mode was left changed"


def assert_norm_is_accurate(size, engine):
    """After one gradient of ones, m′ − g shows ‖g‖ / ‖m‖."""
    param = torch.zeros(size, requires_grad=True)
    optimizer = headway.Acutum([param], engine=engine)
    param.grad = torch.ones(size)
    optimizer.step()
    param.grad.uniform_(generator=torch.Generator(param.device).manual_seed(0))[0] = 0
    optimizer.step()
    norm = math.sqrt(
        math.fsum(
            np.square(x.cpu().numpy(), dtype=np.float64).sum() for x in param.grad.split(10**6)
        )
    )
    measured = optimizer.state[param]["momentum_buffer"][0].item() * math.sqrt(size)
    assert measured == pytest.approx(norm, rel=1e-6)


@pytest.mark.long
@pytest.mark.slow
def test_the_norm_of_a_hundred_million_elements(engine):
    assert_norm_is_accurate(10**8, engine)


@pytest.mark.huge
@pytest.mark.cpu
def test_both_ends_of_more_than_two_billion_elements(engine):
    size = 2**31 + 40
    # The gradient's pages are never written, so they take no memory.
    param, grad = (
        torch.zeros(size, requires_grad=True),
        torch.from_numpy(np.zeros(size, np.float32)),
    )
    grad[0] = grad[-1] = 1
    param.grad = grad
    headway.Acutum([param], lr=0.5, engine=engine).step()
    assert param[[0, 1, -2, -1]].tolist() == [-0.5, 0, 0, -0.5]
