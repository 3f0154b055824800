from functools import cache, partial

import numpy as np
import pytest
import torch
from helpers import TOLERANCE, Subject, assert_follows, noise, parameters, to_numpy, train, twins

import headway

STEPS = 200
ADAMT_SETTINGS = [
    {},
    {"amsgrad": True},
    {"trend_floor": False},
    {"trend": False},
    {"weight_decay": 0.3, "maximize": True},
    {"betas": (0.3, 0.9), "gammas": (0.5, 0.8), "phis": (1.0, 1.0), "eps": 1e-4},
    {"betas": (0.0, 0.0), "gammas": (0.0, 0.0), "phis": (0.0, 0.0)},
]
ACUTUM_SETTINGS = [
    {},
    {"norm": "global"},
    {"momentum": 0.9, "momentum_decay": 0.98, "weight_decay": 0.01},
    {"momentum": 0.9, "momentum_decay": "1/t", "norm": "global", "maximize": True},
    {"momentum": 0.0},
]
CASES = [
    *((name, settings) for name in ("AdamT", "AdamWT") for settings in ADAMT_SETTINGS),
    *(("Acutum", settings) for settings in ACUTUM_SETTINGS),
    *((name, {}) for name in ("RMSpropT", "AdamaxT", "AdadeltaT", "Padam", "AdaBound")),
    ("RMSpropT", {"centered": True, "momentum": 0.9, "weight_decay": 0.1, "phi": 1.0}),
    ("RMSpropT", {"trend_floor": False, "maximize": True}),
    ("AdamaxT", {"betas": (0.5, 0.9), "gamma": 0.2, "phi": 1.0}),
    ("AdadeltaT", {"rho": 0.5, "gamma": 0.5, "phi": 1.0}),
    ("Padam", {"partial": 0.5, "lr": 1e-3, "betas": (0.9, 0.9)}),
    ("AdaBound", {"gamma": 0.1, "final_ratio": 500, "weight_decay": 0.1}),
]


@cache
def recorded_gradients():
    """From a small network that learns a teacher's labels: they shrink and turn as real ones do."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(20, 18), torch.nn.Tanh(), torch.nn.Linear(18, 6)
        )
        teacher, optimizer = torch.randn(20, 6), torch.optim.Adam(model.parameters(), 0.02)
        history = []
        for inputs in torch.randn(STEPS, 32, 20):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                model(inputs), (inputs @ teacher).argmax(1)
            ).backward()
            history.append([p.grad.clone() for p in model.parameters()])
            optimizer.step()
    return history


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_whole_runs(name, settings, dtype, engine, steps_for):
    def cast(grad):
        grad = torch.view_as_complex(grad.view(-1, 2)) if dtype.is_complex else grad
        return grad.to(torch.get_default_device(), dtype)

    history = [list(map(cast, grads)) for grads in recorded_gradients()[: steps_for(STEPS)]]
    params = [torch.zeros_like(grad, requires_grad=True) for grad in history[0]]
    make = Subject(name, settings, engine)
    optimizer, paper = make(params), make.paper(params)
    for grads in history:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        paper.step(list(map(to_numpy, grads)))
    for param, x in zip(params, paper.xs, strict=True):
        assert np.linalg.norm(to_numpy(param) - x) <= TOLERANCE[dtype] * np.linalg.norm(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tensors_that_span_blocks_chunks_and_threads(make, dtype):
    params = parameters([(3,), (1, 600_011), (), (16384,), (130, 127), (5, 300_000)], dtype)
    paper = make.paper(params)
    assert_follows(train(make(params), paper=paper), paper)


def test_mixed_dtypes_in_one_group(make):
    params = [p for dtype in TOLERANCE for p in parameters([(9, 4)], dtype)]
    paper = make.paper(params)
    for param, x in zip(train(make(params), paper=paper), paper.xs, strict=True):
        np.testing.assert_allclose(to_numpy(param), x, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"amsgrad": on}) for name in ("Adam", "AdamW") for on in (False, True)),
        ("RMSprop", {}),
        ("RMSprop", {"centered": True, "momentum": 0.9}),
        ("Adamax", {}),
        ("Adadelta", {}),
    ],
    ids=str,
)
def test_without_the_trend_it_is_torchs(name, settings, dtype, engine, steps_for):
    params, settings = parameters(dtype=dtype), {"weight_decay": 0.1, **settings}
    expected = train(getattr(torch.optim, name)(twins(params), **settings), steps_for(50))
    optimizer = getattr(headway, f"{name}T")(params, trend=False, engine=engine, **settings)
    torch.testing.assert_close(train(optimizer, steps_for(50)), expected, rtol=1e-12, atol=1e-14)
    assert not any("trend" in slot for slot in optimizer.state[params[0]])


def test_padam_at_one_half_is_torchs_amsgrad(engine):
    params, settings = parameters(dtype=torch.float64), {"lr": 0.01, "eps": 0, "betas": (0.9, 0.5)}
    expected = train(torch.optim.Adam(twins(params), amsgrad=True, **settings), 50)
    actual = train(headway.Padam(params, partial=0.5, engine=engine, **settings), 50)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def test_adabound_goes_from_torchs_adam_to_its_sgd(engine):
    settings = {"betas": (0.0, 0.999), "eps": 0}
    for gamma, peer in (
        (1e-15, partial(torch.optim.Adam, **settings)),
        (1e15, partial(torch.optim.SGD, lr=0.1)),
    ):
        params = parameters(dtype=torch.float64)
        expected = train(peer(twins(params)), 20)
        actual = train(headway.AdaBound(params, gamma=gamma, engine=engine, **settings), 20)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def test_a_one_element_tensor_step_by_step(engine):
    """Its momentum cancels to rounding noise when the gradient changes sign, so runs part ways."""
    (param,) = parameters([(1,)])
    make = Subject("Acutum", {}, engine)
    optimizer, paper = make([param]), make.paper([param])
    for seed in range(30):
        train(optimizer, 1, seed, paper)
        assert param.item() == pytest.approx(paper.xs[0][0], abs=1e-6)
        paper.xs[0], paper.ms[0] = (
            to_numpy(param),
            to_numpy(optimizer.state[param]["momentum_buffer"]),
        )


def test_a_second_moment_with_no_memory_survives_a_sudden_drop(engine):
    param = torch.zeros(1, requires_grad=True)
    optimizer = headway.AdamT([param], lr=1.0, betas=(0.0, 0.0), trend=False, eps=0, engine=engine)
    for grad in (1.0, 1e-6):
        param.grad = torch.tensor([grad])
        optimizer.step()
    assert param.item() == pytest.approx(-2)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_acutums_norms_neither_overflow_nor_vanish(scale, engine):
    param = torch.zeros(50, requires_grad=True)
    make = Subject("Acutum", {"eps": 1e-40, "lr": 1 / scale}, engine)
    optimizer, paper = make([param]), make.paper([param])
    for seed in range(3):
        param.grad = noise([(50,)], seed)[0] * scale
        optimizer.step()
        paper.step([to_numpy(param.grad)])
    assert_follows([param], paper)


@pytest.mark.parametrize(("name", "size"), [("AdamT", 16), ("AdamWT", 16), ("Acutum", 4)])
def test_bytes_of_state_for_each_parameter(name, size):
    optimizer = getattr(headway, name)(parameters([(1000,)]))
    (param,) = train(optimizer, 1)
    assert sum(x.nbytes for x in optimizer.state[param].values() if x.ndim) == size * 1000
