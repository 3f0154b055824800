"""What Muon and MuonT have beyond the suite that all optimizers share."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    Subject,
    assert_same,
    noise,
    parameters,
    snapshot,
    through_a_file,
    to_numpy,
    train,
    twins,
)
from hypothesis import given
from hypothesis import strategies as st

import headway
from headway.engines.matrices import job as matrices
from headway.engines.matrices import newton_schulz, products
from headway.rules.matrices.polynomials import fitted
from headway.rules.matrices.quintic import JORDANS

SHAPES = [(6, 9), (9, 6), (4, 3, 2, 2), (6, 9), (5,), (1, 4, 3), (7, 1), ()]
MUONT = partial(headway.MuonT, orthogonalize=True)


def subject(settings, engine):
    return Subject("MuonT", {"orthogonalize": True} | settings, engine)


def assert_exact(params, paper):
    for param, x in zip(params, paper.xs, strict=True):
        assert np.linalg.norm(to_numpy(param) - x) <= 1e-12 * np.linalg.norm(x)


def zeros(shapes, dtype=torch.float64):
    return [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trend": False, "weight_decay": 0.0, "precision": "bfloat16"},
        {"betas": (0.3, 0.9), "gammas": (0.5, 0.8), "phis": (1.0, 0.2), "maximize": True},
        {"whiten": False},
        {"whiten": False, "ns_coefficients": JORDANS},
        {"orthogonalize": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_whole_runs_are_exact_in_float64(settings, dtype, engine, steps_for):
    make, params = subject(settings, engine), zeros(SHAPES, dtype)
    paper = make.paper(params)
    assert_exact(train(make(params), steps_for(100), paper=paper), paper)


@pytest.mark.parametrize("shape", [(3072, 768), (64, 40_000)], ids=str)
@pytest.mark.slow
def test_millions_of_elements_in_float32(shape):
    settings = {"precision": "float32", "whiten": False}
    make, params = subject(settings, "auto"), zeros([shape], torch.float32)
    paper = make.paper(params)
    (param,) = train(make(params), 1, paper=paper)
    assert np.linalg.norm(to_numpy(param) - paper.xs[0]) <= 1e-5 * np.linalg.norm(paper.xs[0])


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_a_float16_matrix_takes_a_momentum_beyond_its_range(engine, size):
    steps = []
    for dtype in torch.float32, torch.float16:
        (param,) = zeros([(16, 16)], dtype)
        param.grad_dtype = torch.float32
        param.grad = size * noise([(16, 16)])[0]
        MUONT([param], lr=0.1, engine=engine).step()
        steps.append(param.detach().float().flatten())
    assert torch.cosine_similarity(*steps, dim=0) > 0.99


@pytest.mark.parametrize("wave", [60, 1 << 20])
@pytest.mark.slow
def test_large_matrices_and_many_waves(monkeypatch, wave):
    monkeypatch.setattr(matrices, "_CPU_WAVE", wave)
    make, params = subject({}, "auto"), zeros([(257, 260), (522, 258), *SHAPES * 2])
    paper = make.paper(params)
    assert_exact(train(make(params), 2, paper=paper), paper)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.float32, {"state_dtype": torch.int8}),
        (torch.float32, {"precision": "bfloat16"}),
        (torch.bfloat16, {"precision": "bfloat16"}),
    ],
    ids=str,
)
def test_narrow_forms_follow_the_exact_run(engine, steps_for, dtype, settings):
    params = zeros([(20, 50), (50, 20)], dtype)
    paper = subject({}, engine).paper(params)
    train(MUONT(params, engine=engine, **settings), steps_for(20), paper=paper)
    for param, x in zip(params, paper.xs, strict=True):
        assert np.linalg.norm(to_numpy(param) - x) < 0.03 * np.linalg.norm(x)


def test_vectors_and_marked_groups_get_adamwt_to_the_bit(engine):
    params = parameters(SHAPES)
    expected = train(headway.AdamWT(twins(params), engine=engine))
    groups = [{"params": params[:1], "orthogonalize": False}, {"params": params[1:]}]
    train(optimizer := MUONT(groups, engine=engine))
    assert_same([params[0], *params[4:]], [expected[0], *expected[4:]])
    assert set(optimizer.state[params[1]]) == {"step", "exp_avg", "exp_avg_trend", "whitening"}


def test_autocast_does_not_reach_into_a_step():
    with torch.autocast("cpu"):
        inside = train(MUONT(parameters()))
    assert_same(inside, train(MUONT(parameters())))


def first_step(grad, build=MUONT, **settings):
    (param,) = zeros([grad.shape], grad.dtype)
    param.grad = grad
    build([param], lr=1.0, **settings).step()
    return -param.detach()


def assert_near(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


@given(st.integers(-33, 33), st.sampled_from([(16, 16), (8, 40), (40, 8)]), st.booleans())
def test_muonts_steps_do_not_depend_on_the_gradients_size(exponent, shape, whiten):
    def run(scale):
        optimizer = MUONT(params := zeros([shape], torch.float32), lr=1.0, whiten=whiten)
        for seed in range(2):
            params[0].grad = scale * noise([shape], seed)[0]
            optimizer.step()
        return params

    assert_near(run(10.0**exponent), run(1.0), 1e-4)


@pytest.mark.parametrize("steps", [3, 4, 5, 8])
def test_fitted_quintics_bring_a_wide_range_near_one_and_nothing_beyond(steps):
    sizes = start = np.geomspace(1e-6, 1.01, 20_000)
    for a, b, c in fitted(steps):
        sizes = a * sizes + b * sizes**3 + c * sizes**5
    assert 0 < sizes.min() < sizes.max() < 1.12
    assert sizes[start > {3: 0.02, 4: 0.005}.get(steps, 0.0013)].min() > 0.88


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(64, 64), (48, 192), (192, 48)], ids=str)
@pytest.mark.parametrize(("whiten", "spread"), [(True, 1), (False, 1), (False, 1e3)])
def test_singular_values_are_nearer_one_than_torchs(precision, shape, whiten, spread):
    u, sizes, v = torch.linalg.svd(noise([shape])[0], full_matrices=False)
    grad = u * (sizes * spread ** -torch.linspace(0, 1, len(sizes))) @ v
    theirs = torch.linalg.svdvals(
        first_step(grad, torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    )
    ours = torch.linalg.svdvals(first_step(grad, whiten=whiten, precision=precision))
    ours, theirs = (x / (0.2 * max(shape) ** 0.5) for x in (ours, theirs))
    assert ours.max() < 1.15
    assert (ours - 1).norm() < (theirs - 1).norm()


@given(st.integers(1, 8), st.integers(0, 99), st.sampled_from([3, 5]), st.sampled_from([64, 200]))
def test_rounding_to_bfloat16_lets_no_singular_value_run_away(rank, seed, steps, columns):
    left, right = noise([(64, rank), (rank, columns)], seed)
    step = first_step(left @ right, whiten=False, ns_steps=steps, precision="bfloat16")
    assert 0.85 < torch.linalg.matrix_norm(step, 2) / (0.2 * columns**0.5) < 1.2


def test_whitening_finds_the_inverse_fourth_root_of_the_covariance():
    optimizer = MUONT(params := zeros([(4, 256)]), betas=(0.0, 0.9), trend=False)
    rotation = torch.linalg.qr(noise([(4, 4)], 0, torch.float64)[0])[0]
    mixing = rotation * torch.tensor([1, 2, 3, 5])
    products = []
    for seed in range(1, 1000):
        params[0].grad = mixing @ noise([(4, 256)], seed, torch.float64)[0]
        optimizer.step()
        factor = optimizer.state[params[0]]["whitening"][:16].view(4, 4) + torch.eye(4)
        products.append(factor @ factor.T)
    assert torch.linalg.cond(sum(products[200:]) @ mixing) < 1.03  # each one is noisy


def test_directions_that_never_get_a_gradient_do_not_take_the_step_over():
    optimizer = MUONT(params := zeros([(16, 16)], torch.float32), lr=1.0, weight_decay=0)
    basis = torch.linalg.qr(noise([(16, 16)])[0])[0][:, :4]
    for seed in range(1500):
        params[0].detach().zero_()
        params[0].grad = basis @ noise([(4, 4)], seed)[0] @ basis.T
        optimizer.step()
    assert (basis.T @ params[0] @ basis).norm() > 0.99 * params[0].norm() > 1


def test_muon_has_torchs_arguments_and_defaults():
    ours, theirs = (inspect.signature(x.Muon).parameters.values() for x in (headway, torch.optim))
    assert [(x.name, x.default, x.kind) for x in ours][: len(theirs)] == [
        (x.name, x.default, x.kind) for x in theirs
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "nesterov": False,
            "momentum": 0.5,
            "weight_decay": 0.0,
            "adjust_lr_fn": "match_rms_adamw",
        },
        {"lr": 0.5, "ns_steps": 3, "ns_coefficients": (1.875, -1.25, 0.375), "eps": 100.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_gives_torchs_results(settings, precision, engine):
    ours, theirs = (zeros([(32, 48), (80, 16), (1, 9)], torch.float32) for _ in range(2))
    train(mine := headway.Muon(ours, engine=engine, precision=precision, **settings), 4)
    train(peer := torch.optim.Muon(theirs, **settings), 4)
    assert_near(ours, theirs, 0.02)  # torch rounds each product to bfloat16
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            mine.state[a]["momentum_buffer"], peer.state[b]["momentum_buffer"]
        )


def test_muon_takes_over_from_torchs_and_resumes():
    settings = {"lr": 0.1, "nesterov": False, "ns_steps": 4}
    train(peer := torch.optim.Muon(ours := zeros([(16, 24)], torch.float32), **settings))
    mine = headway.Muon.from_torch(peer)
    resumed = headway.Muon(twins(ours))
    resumed.load_state_dict(through_a_file(mine.state_dict()))
    expected = train(torch.optim.Muon(zeros([(16, 24)], torch.float32), **settings), 6)
    assert_near(train(mine, start=3), expected, 0.02)
    assert_same(train(resumed, start=3), ours)


def test_muon_gives_the_rest_torchs_adamw():
    settings = {"betas": (0.8, 0.9), "eps": 0.1}
    params = parameters(SHAPES)
    expected = train(torch.optim.AdamW(twins(params), 0.05, weight_decay=0.1, **settings))
    groups = [{"params": params[:4], "use_muon": False, **settings}]
    groups += [{"params": params[4:], "algorithm": "adamw", "adamw_betas": (0.8, 0.9)}]
    optimizer = headway.Muon(groups, adamw_lr=0.05, adamw_eps=0.1)
    torch.testing.assert_close(train(copy.deepcopy(optimizer)), expected)


def test_muon_clips_and_keeps_updates_that_bfloat16_would_lose():
    params = [torch.ones(32, 32, dtype=torch.bfloat16, requires_grad=True)]
    optimizer = headway.Muon(params, lr=1e-4, weight_decay=1.0, max_grad_norm=1.0, momentum=0.0)
    train(optimizer, 200)
    assert params[0].float().mean().item() == pytest.approx(0.9999**200, abs=2e-3)
    assert optimizer.state[params[0]]["momentum_buffer"].float().norm().item() == pytest.approx(
        1, 0.01
    )


@pytest.mark.parametrize("kind", [headway.Muon, headway.MuonT])
@pytest.mark.parametrize(
    ("shape", "layout", "cut"),
    [
        ((3, 6, 4), {"stacked": True}, lambda x: list(x)),
        ((12, 2, 3), {"blocks": 3}, lambda x: x.chunk(3)),
        (
            (2, 5, 9),
            {"stacked": True, "blocks": (6, 3), "transposed": True},
            lambda x: [y.T for matrix in x for y in matrix.split((6, 3), 1)],
        ),
    ],
    ids=["experts", "fused", "both"],
)
def test_stacks_and_blocks_step_as_separate_matrices_would(kind, shape, layout, cut, monkeypatch):
    monkeypatch.setattr(products, "_CPU_CHUNK", 100)
    wholes = parameters([shape] * 2, torch.float64)
    parts = twins([part for whole in wholes for part in cut(whole)])
    optimizers = (
        kind([{"params": wholes, **layout}], orthogonalize=True),
        kind(parts, orthogonalize=True),
    )
    for seed in range(6):
        wholes[0].grad, wholes[1].grad = grads = noise([shape] * 2, seed, torch.float64)
        for part, grad in zip(parts, [x for whole in grads for x in cut(whole)], strict=True):
            part.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_near([part for whole in wholes for part in cut(whole)], parts, 1e-13)


@pytest.mark.parametrize(
    ("kind", "group", "message"),
    [
        (headway.MuonT, {}, r"parameter 0 of group 0 is a bare matrix.*MuonT\(model\)"),
        (headway.Muon, {}, r"parameter 1 of group 0 has 1 dimensions.*Muon\(model\)"),
        (MUONT, {"momentum": 0.9}, "would ignore 'momentum'.*'betas'"),
        (MUONT, {"nesterov": True}, "would ignore 'nesterov'"),
        (MUONT, {"use_muon": False, "orthogonalize": True}, "says both"),
        (MUONT, {"algorithm": "lion"}, "'muon' or 'adamw'"),
        (MUONT, {"blocks": 2}, "parameter 0 of group 0 has 7 outputs"),
        (MUONT, {"blocks": (0, 7)}, "blocks must be"),
        (MUONT, {"ns_steps": 100}, "ns_steps must be"),
        (headway.Muon, {"use_muon": True, "betas": (0.9, 0.9)}, "would ignore 'betas'"),
    ],
)
def test_what_would_go_silently_wrong_is_refused(kind, group, message):
    with pytest.raises(ValueError, match=message):
        kind([{"params": parameters(), **group}])


def test_a_momentum_that_a_loop_writes_later_is_refused_too():
    train(optimizer := MUONT(parameters()))
    optimizer.param_groups[0]["momentum"] = 0.85
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="would ignore 'momentum'"):
        train(optimizer)
    assert_same(snapshot(optimizer), before)


@given(st.integers(2, 5000), st.integers(2, 5000))
def test_the_whitening_state_is_bounded_by_the_sides_and_by_the_size(rows, columns):
    recipe = headway.MuonT.rule.read(MUONT(parameters()).defaults)[0].stages.recipe
    (size,) = recipe.whitening_shape((rows, columns))
    assert size <= min(256 * (rows + columns), 5 * rows * columns)


@pytest.mark.slow
def test_whitening_keeps_its_schedule_when_steps_are_counted_on_the_device(engine):
    counted, usual = (
        train(MUONT(parameters([(4, 3)]), engine=engine, capturable=x), 6) for x in (True, False)
    )
    torch.testing.assert_close(counted, usual)


def test_after_pruning_the_whitening_must_start_afresh():
    (param,) = train(optimizer := MUONT(parameters([(6, 4)])))
    param.data, param.grad, state = param.data[:3], None, optimizer.state[param]
    state |= {key: state[key][:3] for key in ("exp_avg", "exp_avg_trend")}
    with pytest.raises(RuntimeError, match="set that to None"):
        train(optimizer)
    state["whitening"] = None
    train(optimizer)
    assert optimizer.state[param]["whitening"].shape == (3 * 3 + 4 * 4,)


@pytest.mark.parametrize("has_it", [False, True])
def test_the_default_precision_is_bfloat16_where_the_processor_has_it(has_it, monkeypatch):
    monkeypatch.setattr(newton_schulz, "cpu_has_bfloat16", lambda: has_it)
    (grad,) = noise([(128, 128)])
    assert_same(first_step(grad), first_step(grad, precision="bfloat16" if has_it else "float32"))
