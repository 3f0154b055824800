"""What MuonT has beyond the suite that all optimizers share."""

import numpy as np
import pytest
import torch
from helpers import Subject, assert_same, noise, parameters, to_numpy, train, twins
from torch import nn

import headway
from headway.engines.matrices import job as matrices

SHAPES = [(6, 9), (9, 6), (4, 3, 2, 2), (6, 9), (5,), (1, 4, 3), (7, 1), ()]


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
        {"orthogonalize": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_whole_runs_are_exact_in_float64(settings, dtype, engine, steps_for):
    make, params = Subject("MuonT", settings, engine), zeros(SHAPES, dtype)
    paper = make.paper(params)
    assert_exact(train(make(params), steps_for(100), paper=paper), paper)


@pytest.mark.parametrize("shape", [(3072, 768), (64, 40_000)], ids=str)
@pytest.mark.slow
def test_millions_of_elements_in_float32(shape):
    make, params = Subject("MuonT", {"precision": "float32"}, "auto"), zeros([shape], torch.float32)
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
        headway.MuonT([param], lr=0.1, engine=engine).step()
        steps.append(param.detach().float().flatten())
    assert torch.cosine_similarity(*steps, dim=0) > 0.99


@pytest.mark.parametrize("wave", [60, 1 << 20])
@pytest.mark.slow
def test_large_matrices_and_many_waves(monkeypatch, wave):
    monkeypatch.setattr(matrices, "_CPU_WAVE", wave)
    make, params = Subject("MuonT", {}, "auto"), zeros([(513, 520), (530, 513), *SHAPES * 2])
    paper = make.paper(params)
    assert_exact(train(make(params), 2, paper=paper), paper)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.float32, {"state_dtype": torch.int8}),
        (torch.float32, {"precision": "bfloat16"}),
    ],
    ids=str,
)
def test_narrow_forms_follow_the_exact_run(engine, steps_for, dtype, settings):
    params = zeros([(20, 50), (50, 20)], dtype)
    paper = Subject("MuonT", {}, engine).paper(params)
    train(headway.MuonT(params, engine=engine, **settings), steps_for(20), paper=paper)
    for param, x in zip(params, paper.xs, strict=True):
        assert np.linalg.norm(to_numpy(param) - x) < 0.03 * np.linalg.norm(x)


def test_without_the_trend_it_is_torchs_muon_without_nesterov():
    ours, theirs = (zeros([(32, 48), (48, 32)], torch.float32) for _ in range(2))
    train(headway.MuonT(ours, betas=(0.95, 0.9), trend=False, precision="bfloat16"), 10)
    train(
        torch.optim.Muon(theirs, weight_decay=0.01, nesterov=False, adjust_lr_fn="match_rms_adamw"),
        10,
    )
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 0.02 * b.norm()  # each rounds to bfloat16 in its own places


def test_vectors_and_marked_groups_get_adamwt_to_the_bit(engine):
    params = parameters(SHAPES)
    expected = train(headway.AdamWT(twins(params), engine=engine))
    groups = [{"params": params[:1], "orthogonalize": False}, {"params": params[1:]}]
    train(optimizer := headway.MuonT(groups, engine=engine))
    assert_same([params[0], *params[4:]], [expected[0], *expected[4:]])
    assert set(optimizer.state[params[1]]) == {"step", "exp_avg", "exp_avg_trend"}


@pytest.mark.parametrize("shape", [(64, 64), (16, 256), (256, 16)])
def test_a_step_is_about_a_fifth_of_lr_in_each_element_whatever_the_gradients_size(shape):
    for scale in (1e-4, 1e6):
        (param,) = zeros([shape], torch.float32)
        param.grad = scale * noise([shape])[0]
        headway.MuonT([param], lr=1.0).step()
        assert 0.14 < param.square().mean().sqrt() < 0.23


def test_autocast_does_not_reach_into_a_step():
    with torch.autocast("cpu"):
        inside = train(headway.MuonT(parameters()))
    assert_same(inside, train(headway.MuonT(parameters())))


def test_groups_leave_out_embeddings_heads_and_what_is_named():
    layers = {name: nn.Linear(3, 3) for name in ("body", "gate", "head", "tied", "more")}
    model = nn.ModuleDict({"table": nn.Embedding(3, 3), **layers})
    model.tied.weight = model.table.weight
    model.get_output_embeddings = lambda: model.head
    kept, left_out = headway.muon_groups(model, exclude=["gate.weight", model.more])
    names = {param: name for name, param in model.named_parameters()}
    assert [names[p] for p in kept["params"]] == [
        "body.weight",
        "body.bias",
        "gate.bias",
        "tied.bias",
    ]
    assert (len(left_out["params"]), left_out["orthogonalize"]) == (6, False)
    assert len(headway.muon_groups(model, exclude="body")[0]["params"]) == 5
    for stranger, label in ("haed", "'haed'"), (nn.Linear(3, 3), "this Linear"):
        with pytest.raises(ValueError, match=f"cannot exclude {label}"):
            headway.muon_groups(model, exclude=[stranger])


def test_groups_find_heads_inside_wrappers_and_tell_stacks_from_kernels():
    layers = {name: nn.Linear(3, 3, bias=False) for name in ("body", "head", "classifier")}
    inner = nn.ModuleDict({**layers, "conv": nn.Conv1d(3, 3, 3, bias=False)})
    inner.get_output_embeddings = lambda: inner.head
    inner.experts = nn.Parameter(torch.ones(3, 3, 3))
    kept, _ = headway.muon_groups(nn.Sequential(inner))
    assert set(kept["params"]) == {inner.body.weight, inner.conv.weight}
