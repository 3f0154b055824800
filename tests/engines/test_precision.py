"""16-bit parameters and compact state."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    assert_same,
    noise,
    parameters,
    params_of,
    set_grads,
    snapshot,
    through_a_file,
    to_numpy,
    train,
    twins,
)

import headway

HALVES = [torch.bfloat16, torch.float16]
FORMS = {
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "bfloat16-state": (torch.float32, torch.bfloat16),
    "int8-state": (torch.float32, torch.int8),
    "bfloat16-int8-state": (torch.bfloat16, torch.int8),
}


@pytest.fixture(params=FORMS)
def narrow(request, make):
    """Builds `make`'s optimizer in a narrow form, on new parameters of some shapes."""
    dtype, state_dtype = FORMS[request.param]
    if make.name == "Acutum" and state_dtype == torch.int8:
        state_dtype = torch.bfloat16
    return lambda shapes, **more: make(parameters(shapes, dtype), state_dtype=state_dtype, **more)


def state_bytes(optimizer):
    (param,) = train(optimizer, 1)
    slots = [x for name, x in optimizer.state[param].items() if name != "step"]
    assert all(x.shape == param.shape for x in slots)
    return sum(x.element_size() for x in slots)


@pytest.mark.parametrize(
    ("dtype", "settings", "size"),
    [
        (torch.float32, {}, 16),
        (torch.bfloat16, {}, 8),
        (torch.float16, {}, 8),
        (torch.bfloat16, {"state_dtype": torch.float32}, 16),
        (torch.float32, {"state_dtype": torch.bfloat16}, 8),
        (torch.float32, {"state_dtype": torch.int8}, 5),
        (torch.float32, {"state_dtype": torch.int8, "amsgrad": True}, 7),
        (torch.float64, {"state_dtype": torch.int8}, 32),
    ],
)
def test_bytes_of_state(dtype, settings, size):
    assert state_bytes(headway.AdamT(parameters([(6, 5)], dtype), **settings)) == size


def test_unsound_forms_are_refused():
    with pytest.raises(ValueError, match=r"cannot be torch\.int8 for Acutum.*use torch\.bfloat16"):
        headway.Acutum(parameters(), state_dtype=torch.int8)
    with pytest.raises(ValueError, match="state_dtype must be None or"):
        headway.AdamT(parameters(), state_dtype=torch.float16)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("grad", "decay"), [(1.0, 0.0), (0.0, 1.0)], ids=["updates", "decay"])
@pytest.mark.long
@pytest.mark.slow
def test_small_changes_are_not_lost(engine, dtype, grad, decay):
    def run(dtype):
        param = torch.ones(2000, dtype=dtype, requires_grad=True)
        param.grad = torch.full_like(param, grad)
        optimizer = headway.AdamWT([param], lr=1e-4, weight_decay=decay, engine=engine)
        for _ in range(1000):
            optimizer.step()
        return param.double().mean().item()

    assert 1 - run(dtype) == pytest.approx(1 - run(torch.float32), rel=0.02)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((dtype, x) for dtype in HALVES for x in (1.0003, -0.7, 1.9999, 3.0, 6.1e-5, -1e-6, 2e-8)),
        (torch.bfloat16, 1e30),
    ],
)
def test_rounding_picks_a_neighbour_without_bias(engine, dtype, value):
    param = torch.zeros(200_000, dtype=dtype, requires_grad=True)
    param.grad = torch.full_like(param, -math.copysign(1, value))
    headway.Acutum([param], lr=abs(value), engine=engine).step()
    low, high, exact = param.min(), param.max(), float(np.float32(value))
    assert low.item() <= exact <= high.item()
    assert low.nextafter(high) == high
    assert abs(param.double().mean().item() - exact) <= 0.004 * (high.item() - low.item())


def test_noise_is_unrelated_across_elements_steps_and_parameters(engine):
    params = [torch.zeros(100_000, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer, coins = headway.Acutum(groups, lr=1 + 2**-8, momentum=0.0, engine=engine), []
    for _ in range(3):
        for param in params:
            param.grad = torch.full_like(param.detach().zero_(), -1)
        optimizer.step()
        coins += [(p > 1).roll(shift).cpu().numpy() for p in params for shift in (0, 1, 2, 64)]
    assert abs(np.corrcoef(coins) - np.eye(len(coins))).max() < 0.015


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.long
def test_a_compact_second_moment_decays(engine, state_dtype):
    param = torch.zeros(2000, requires_grad=True)
    optimizer = headway.AdamT([param], state_dtype=state_dtype, engine=engine)
    for step in range(700):
        param.grad = torch.full_like(param, float(step == 0))
        optimizer.step()
    level = optimizer.state[param]["exp_avg_sq"].double().mean().item()
    assert level == pytest.approx(0.001 * 0.999**699, rel=0.01)


def test_narrow_runs_follow_the_paper_without_bias(make, narrow):
    """Many elements with one history: their mean shows any bias, and their spread the noise."""
    by_element = {"orthogonalize": False} if make.name == "MuonT" else {}
    optimizer = narrow([(4, 5000)], **by_element)
    (param,) = params_of(optimizer)
    param.detach().zero_()
    paper = make.paper([param], **by_element)
    for seed in range(30):
        param.grad = (noise([(4, 1)], seed)[0] + 1).expand(4, 5000).to(param.dtype).contiguous()
        optimizer.step()
        paper.step([to_numpy(param.grad)])
    errors = to_numpy(param) / paper.xs[0] - 1
    assert abs(errors.mean(axis=1)).max() < 0.005
    assert errors.std() < 0.05


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("kind", ["rare", "spiking", "steady"])
@pytest.mark.long
def test_awkward_gradients_of_every_size(engine, state_dtype, kind):
    sizes = torch.logspace(-12, 12, 9)[:, None]
    params = [torch.zeros(9, 400, requires_grad=True) for _ in range(2)]
    optimizers = [
        headway.AdamT([param], eps=1e-20, state_dtype=dtype, engine=engine)
        for param, dtype in zip(params, (state_dtype, None), strict=True)
    ]
    for seed in range(200):
        base, dice = noise([(9, 400)] * 2, seed)
        shape = {"rare": dice > 2, "spiking": 1 + 1e3 * (dice > 2.5), "steady": 1}[kind]
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = sizes * (base + 0.5) * shape
            optimizer.step()
    compact, exact = params
    assert ((compact - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.06


@pytest.mark.parametrize(
    ("name", "refused", "allowed"),
    [
        ("AdamT", {"betas": (0.9, 0.8)}, {"betas": (0.9, 0.81)}),
        (
            "AdamT",
            {"betas": (0.9, 0.85), "phis": (1, 0.5)},
            {"betas": (0.9, 0.9), "phis": (1, 0.5)},
        ),
        ("AdamT", {"betas": (0.99, 0.95)}, {"betas": (0.99, 0.9801), "amsgrad": True}),
        ("AdamaxT", {"betas": (0.9, 0.85)}, {"betas": (0.9, 0.9)}),
        ("AdaBound", {"betas": (0.9, 0.5)}, {"betas": (0.7, 0.5)}),
    ],
)
@pytest.mark.long
def test_8_bits_follow_float32_up_to_the_betas_that_are_refused(engine, name, refused, allowed):
    build = partial(getattr(headway, name), engine=engine, eps=1e-20)
    with pytest.raises(ValueError, match=r"8-bit state needs β₂ to be at least.*bfloat16"):
        build(parameters(), **refused, state_dtype=torch.int8)
    params = [torch.zeros(2000, requires_grad=True) for _ in range(2)]
    compact, exact = (
        build([x], **allowed, state_dtype=y)
        for x, y in zip(params, (torch.int8, None), strict=True)
    )
    for seed in range(200):
        base, dice = noise([(2000,)] * 2, seed)
        params[0].grad = params[1].grad = (base + 1) * (1e-9 + (dice > 2.3))  # long silences
        compact.step()
        exact.step()
    assert (params[0] - params[1]).norm() < 0.15 * params[1].norm()
    compact.param_groups[0].update(refused)  # as a scheduler might
    with pytest.raises(ValueError, match="8-bit state needs"):
        compact.step()


def test_replicas_threads_and_resumes_agree_bit_for_bit(narrow, set_threads):
    shapes, results = [(7, 5), (300_001,), ()], []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(threads)
        generator, optimizer = torch.get_rng_state(), narrow(shapes)
        train(optimizer, 2)
        if threads > 1:
            checkpoint, old = through_a_file(optimizer.state_dict()), params_of(optimizer)
            optimizer = narrow(shapes)
            optimizer.param_groups[0]["params"] = twins(old)
            optimizer.load_state_dict(checkpoint)
            assert_same(optimizer.state_dict(), checkpoint)
        train(optimizer, 2, start=2)
        results.append(snapshot(optimizer))
        assert torch.equal(generator, torch.get_rng_state())
    assert_same(*results)


def test_noise_does_not_depend_on_which_others_have_gradients(engine):
    results = []
    for idle in (None, 0):
        params = parameters(dtype=torch.bfloat16)
        set_grads(params, 0)
        if idle is not None:
            params[idle].grad = None
        headway.AdamT(params, engine=engine).step()
        results.append(params[1:])
    assert_same(*results)


@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -1], ids=hex)
def test_nan_and_infinity_stay_visible(narrow, bits):
    optimizer = narrow([(70,)])
    (param,) = train(optimizer, 1)
    param.grad[[3, 69]] = torch.tensor(bits, dtype=torch.int32).view(torch.float32).to(param.dtype)
    optimizer.step()
    train(optimizer, 2)
    assert not param[[3, 69]].isfinite().any()
    assert any(not x[[3, 69]].isfinite().any() for x in optimizer.state[param].values() if x.ndim)


def test_a_strided_16_bit_parameter_with_a_float32_gradient(make):
    (base,) = noise([(40, 3)])
    base = base.bfloat16()
    before, column = base.clone(), base[:, 0].requires_grad_()
    (twin,) = twins([column])
    for param in column, twin:
        param.grad_dtype = torch.float32
        param.grad = noise([(40,)], 1)[0]
        make([param]).step()
    assert_same([column, base[:, 1:]], [twin, before[:, 1:]])


@pytest.mark.parametrize("new", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("old", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_loading_into_another_state_dtype_converts(engine, old, new):
    source = headway.AdamT(parameters([(5000,)]), state_dtype=old, engine=engine)
    start = train(source, 20)[0].detach().clone()
    target = headway.AdamT(twins([start]), state_dtype=new, engine=engine)
    before = copy.deepcopy(source.state_dict())
    target.load_state_dict(source.state_dict())
    assert target.state_dict()["state"][0]["exp_avg"].dtype == new
    assert_same(source.state_dict(), before)
    (theirs,), (ours,) = train(source, 1, start=20), train(target, 1, start=20)
    assert (ours - theirs).norm() < 0.06 * (theirs - start).norm()


def test_converting_to_8_bits_neither_hides_nan_nor_wraps(engine):
    source = headway.AdamT(parameters([(4,)]), engine=engine)
    (param,) = train(source)
    source.state[param]["exp_avg"][:3] = torch.tensor([math.nan, 1e30, -1e30])
    compact, wide = (headway.AdamT([param], state_dtype=x) for x in (torch.int8, torch.float32))
    compact.load_state_dict(source.state_dict())
    wide.load_state_dict(compact.state_dict())
    assert wide.state[param]["exp_avg_sq"].isnan().tolist() == [True, False, False, False]
    assert wide.state[param]["exp_avg"][1] > 1 > -1 > wide.state[param]["exp_avg"][2]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_projecting_16_bit_parameters(engine, dtype):
    free, boxed = (
        train(headway.AdamT(parameters(dtype=dtype), projection=box, engine=engine), 1)
        for box in (None, headway.Box(-0.3, 1))
    )
    assert_same(boxed, [p.clamp(-0.3, 1) for p in free])
