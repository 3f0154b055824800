"""Whatever is done to the tensors between steps, a step is right or is refused."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    Subject,
    assert_follows,
    assert_same,
    noise,
    parameters,
    set_grads,
    snapshot,
    to_numpy,
    train,
    twins,
)

import headway
from headway.engines.fused.numba import cached_norms


def slots(optimizer, param):
    return [name for name in optimizer.state[param] if name != "step"]


def assert_refused(optimizer, message, watched):
    before = [(x.clone(), copy.deepcopy(optimizer.state.get(x))) for x in watched]
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same([(x, optimizer.state.get(x)) for x in watched], before)


@pytest.mark.parametrize("param_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("grad_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_memory_formats(make, param_format, grad_format):
    (plain,) = parameters([(4, 3, 5, 2)])
    param = plain.detach().clone(memory_format=param_format).requires_grad_()
    optimizer = make([param])
    for seed in range(3):
        param.grad = noise([plain.shape], seed)[0].contiguous(memory_format=grad_format)
        optimizer.step()
    assert_same(param, train(make([plain]))[0])


def test_columns_of_one_matrix(make):
    (base,) = noise([(40, 3)])
    before = base.clone()
    columns = [base[:, 0].requires_grad_(), base[:, 2].requires_grad_()]
    expected = train(make(twins(columns)))
    assert_same(train(make(columns)), expected)
    assert_same(base[:, 1], before[:, 1])


def test_an_unaligned_slice_leaves_its_neighbours_alone(make):
    (base,) = noise([(100,)])
    before, param = base.clone(), base[3:40].requires_grad_()
    expected = train(make(twins([param])))
    assert_same(train(make([param])), expected)
    assert_same([base[:3], base[40:]], [before[:3], before[40:]])


@pytest.mark.parametrize(
    "disguise",
    [
        lambda g: g[:1].expand(12),
        lambda g: torch.complex(g, g).conj().imag,
        lambda g: torch.complex(g, g).conj().imag.as_strided((12,), (1,), 0),
    ],
    ids=["expanded", "negated", "negated-dense"],
)
def test_gradients_that_are_not_what_their_memory_holds(make, disguise):
    param, twin = parameters([(12,)]) + parameters([(12,)])
    param.grad = disguise(noise([(12,)])[0])
    twin.grad = torch.empty(12).copy_(param.grad)
    make([param]).step()
    make([twin]).step()
    assert_same(param, twin)


def test_a_lazily_negated_parameter(make):
    (values,) = noise([(12,)])
    param = torch.complex(values, values).conj().imag.requires_grad_()
    expected = train(make(twins([param])))
    assert_same(train(make([param])), expected)


@pytest.mark.parametrize("which", ["param", "grad"])
def test_lazily_conjugated_tensors(make, which):
    def lazy(x):
        return x.detach().conj().resolve_conj().conj()

    (twin,) = parameters([(12,)], torch.complex64)
    param = (lazy(twin) if which == "param" else twin.detach().clone()).requires_grad_()
    set_grads([twin], 0)
    param.grad = lazy(twin.grad) if which == "grad" else twin.grad
    make([param]).step()
    make([twin]).step()
    assert_same(param.resolve_conj(), twin)


def test_new_data_and_new_state_tensors(make):
    params = parameters()
    optimizer, expected = make(params), train(make(twins(params)), 6)
    train(optimizer)
    old = []
    for param in params:
        old.append(param.data)
        param.data = param.data.clone()
        for name, value in optimizer.state[param].items():
            old.append(value)
            optimizer.state[param][name] = value.clone()
    untouched = copy.deepcopy(old)
    assert_same(train(optimizer, start=3), expected)
    assert_same(old, untouched)


@pytest.mark.parametrize(
    "change", [{"dtype": torch.float64}, {"memory_format": torch.channels_last}], ids=str
)
def test_converting_the_model_converts_its_state(make, change):
    model = torch.nn.Conv2d(3, 4, 3, bias=False)
    optimizer, paper = make(model.parameters()), make.paper(model.parameters())
    train(optimizer, paper=paper)
    model.to(**change)
    train(optimizer, start=3, paper=paper)
    np.testing.assert_allclose(to_numpy(model.weight), paper.xs[0], atol=1e-6)
    for name in slots(optimizer, model.weight):
        value = optimizer.state[model.weight][name]
        assert value.dtype == model.weight.dtype
        assert value.stride() == model.weight.stride() or name == "whitening"


@pytest.mark.parametrize("step", [3, 3.0, torch.tensor(3.0), torch.tensor([3])], ids=repr)
def test_a_step_count_written_in_another_form(make, step):
    params = parameters()
    optimizer, expected = make(params), train(make(twins(params)), 5)
    train(optimizer)
    optimizer.state[params[0]]["step"] = step
    assert_same(train(optimizer, 2, start=3), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:5].clone(), r"has shape \(33,\), but its '\w+' has shape \(5,\)"),
        (lambda x: x.view(3, 11), r"has shape \(3, 11\)"),
        (lambda x: x.resize_(2), r"has shape \(2,\)"),
        (lambda x: x.int(), "has dtype torch.int32"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.to("meta"), "meta device"),
        (lambda x: None, "NoneType"),
        (lambda x: (x.untyped_storage().resize_(0), x)[1], "freed or resized"),
        (lambda x: (x.untyped_storage().resize_(8), x)[1], "freed or resized"),
    ],
)
def test_state_that_cannot_fit_is_refused(make, spoil, message):
    optimizer = make(parameters())
    first, middle, last = train(optimizer)
    name = slots(optimizer, middle)[-1]
    optimizer.state[middle][name] = spoil(optimizer.state[middle][name])
    assert_refused(optimizer, f"parameter 1 of group 0 .*{message}", [first, last])


@pytest.mark.parametrize("step", [torch.tensor(-1), 2.5, None, torch.tensor([1, 2])], ids=repr)
def test_a_step_count_that_is_none_is_refused(make, step):
    optimizer = make(parameters())
    first, middle, last = train(optimizer)
    optimizer.state[middle]["step"] = step
    assert_refused(optimizer, "not a count", [first, last])


def test_a_step_count_in_freed_memory_is_refused(engine):
    optimizer = headway.AdamWT(parameters(), engine=engine)
    first, middle, last = train(optimizer)
    optimizer.state[middle]["step"].untyped_storage().resize_(0)
    assert_refused(optimizer, "parameter 1 of group 0 has a 'step' .* freed", [first, last])


def test_state_with_a_buffer_missing_is_refused(make):
    optimizer = make(parameters())
    params = train(optimizer)
    name = slots(optimizer, params[1])[0]
    del optimizer.state[params[1]][name]
    assert_refused(optimizer, f"parameter 1 of group 0 has state with no '{name}'", params)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: setattr(p, "data", torch.zeros(50)), r"\(50,\)"),
        (lambda p: setattr(p, "data", torch.zeros(1).expand(33)), "expanded view"),
        (lambda p: setattr(p, "data", torch.zeros(9).unfold(0, 3, 2)), "share memory"),
        (
            lambda p: setattr(p.grad, "data", torch.zeros(3)),
            r"its gradient is torch.float32 \(3,\)",
        ),
        (lambda p: p.untyped_storage().resize_(0), "freed or resized"),
        (lambda p: p.grad.untyped_storage().resize_(0), "gradient that is larger than its storage"),
    ],
)
def test_a_parameter_that_cannot_be_stepped_is_refused(make, spoil, message):
    optimizer = make(parameters())
    first, middle, last = train(optimizer)
    spoil(middle)
    assert_refused(optimizer, message, [first, last])


def test_sparse_gradients_are_refused_before_any_state_appears(make):
    model = torch.nn.ModuleDict(
        {"dense": torch.nn.Linear(2, 2), "table": torch.nn.Embedding(5, 2, sparse=True)}
    )
    model.dense(model.table(torch.tensor([1]))).sum().backward()
    optimizer = make(model.named_parameters())
    assert_refused(
        optimizer, "'table.weight' has a sparse gradient.*sparse=False", list(model.parameters())
    )
    assert not optimizer.state


def test_a_parameter_listed_twice_is_stepped_once(make):
    params = parameters([(100_000,), (5,)])
    expected = train(make(twins(params)))
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = make([*params, params[0]])
    for seed in range(3):
        set_grads(params, seed)
        optimizer.step()
    assert_same(params, expected)


def test_parameters_that_share_memory_are_stepped_in_turn(make):
    base = torch.zeros(150_000, dtype=torch.float64)
    params = [base[:100_000].requires_grad_(), base[50_000:].requires_grad_()]
    first, second = train(make(twins(params), weight_decay=0))
    train(make(params, weight_decay=0))
    pad = torch.nn.functional.pad
    torch.testing.assert_close(
        base, pad(first, (0, 50_000)) + pad(second, (50_000, 0)), rtol=0, atol=1e-14
    )


def test_parameters_that_share_memory_go_in_the_order_of_their_groups(engine):
    base = torch.ones(2, dtype=torch.float64)
    params = [torch.ones(2), base[:], base[:]]
    for param, sign in zip(params, (1, 1, -1), strict=True):
        param.grad = sign * torch.ones_like(param)
    groups = [{"params": [p], "lr": lr} for p, lr in zip(params, (0.1, 0.5, 0.1), strict=True)]
    headway.AdamWT(groups, eps=0, weight_decay=0.5, trend=False, engine=engine).step()
    assert base.tolist() == pytest.approx([(1 * 0.75 - 0.5) * 0.95 + 0.1] * 2)


class Subclass(torch.Tensor):
    """Its operations are its own, but its memory is an ordinary tensor's."""


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_state_in_a_gradients_memory_or_in_freed_memory_whatever_its_class(kind):
    (plain,) = train(headway.Acutum(parameters([(9,)])), 1)
    param = parameters([(9,)])[0].detach().as_subclass(kind)
    param.grad, optimizer = plain.grad.clone().as_subclass(kind), headway.Acutum([param])
    optimizer.state[param] = {"step": 0, "momentum_buffer": param.grad}
    optimizer.step()
    assert param.grad.tolist() == plain.grad.tolist()
    optimizer.state[param]["momentum_buffer"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        optimizer.step()


def test_state_that_shares_memory_is_given_its_own(make):
    params = parameters([(40,), (40,)])
    expected, optimizer = make(twins(params)), make(params)
    train(expected)
    zeros, count = torch.zeros(40), torch.tensor(0)
    for param in params:
        names = slots(expected, expected.param_groups[0]["params"][0])
        optimizer.state[param] = {"step": count, **dict.fromkeys(names, zeros)}
    train(optimizer)
    assert_same(snapshot(optimizer), snapshot(expected))


def test_a_shared_step_count_is_given_its_own(make):
    params = parameters()
    optimizer, expected = make(params), make(twins(params))
    train(expected)
    train(optimizer, 1)
    optimizer.state[params[1]]["step"] = optimizer.state[params[0]]["step"]
    train(optimizer, 2, start=1)
    assert_same(snapshot(optimizer), snapshot(expected))
    assert len({state["step"].data_ptr() for state in optimizer.state.values()}) == len(params)


def test_gradients_that_alias_parameters_are_read_first(make):
    params = parameters([(40,), (40,)])
    copies = twins(params)
    for param, twin, source in zip(params, copies, reversed(params), strict=True):
        param.grad, twin.grad = source.detach(), source.detach().clone()
    make(copies).step()
    make(params).step()
    assert_same(params, copies)


def test_one_gradient_may_serve_two_parameters(make):
    params = parameters([(40,), (40,)])
    paper = make.paper(params)
    params[0].grad = params[1].grad = torch.ones(40)
    make(params).step()
    paper.step([np.ones(40)] * 2)
    assert_follows(params, paper)


def test_state_made_in_inference_mode_serves_outside_it(make):
    params = parameters()
    optimizer, expected = make(params), train(make(twins(params)), 4)
    with torch.inference_mode():
        train(optimizer, 2)
    assert_same(train(optimizer, 2, start=2), expected)


def test_backward_through_a_stale_graph_raises(make):
    params = parameters()
    optimizer = make(params)
    train(optimizer, 1)
    buffer = optimizer.state[params[0]][slots(optimizer, params[0])[0]]
    losses = [params[0].square().sum(), (params[1].sum() * buffer).sum()]
    train(optimizer, 1)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_gradients_are_left_alone(make):
    params = parameters()
    train(make(params, weight_decay=0.5, maximize=True), 1)
    assert_same([p.grad for p in params], noise(seed=0))
    assert [p.grad._version for p in params] == [0, 0, 0]


def _swap_data(m, other):
    m.data, other.data = other.data, m.data


@pytest.mark.parametrize("norm", ["tensor", "global"])
@pytest.mark.parametrize(
    "change",
    [
        lambda m, other: None,
        lambda m, other: m.mul_(3),
        lambda m, other: m.data[5:6].fill_(1e4),
        lambda m, other: m.numpy().__setitem__(5, 1e4),
        lambda m, other: m.untyped_storage().copy_(other.untyped_storage()),
        _swap_data,
    ],
    ids=["nothing", "in-place", "data", "numpy", "storage", "swap"],
)
def test_acutum_sees_any_change_to_a_large_momentum(change, norm):
    params = parameters([(cached_norms.SMALLEST,), (cached_norms.SMALLEST,)])
    optimizer = headway.Acutum(params, norm=norm)
    train(optimizer, 2)
    buffers = [optimizer.state[p]["momentum_buffer"] for p in params]
    assert all(map(torch._C._is_cow_tensor, buffers))
    change(*buffers)
    reloaded = headway.Acutum(twins(params))
    reloaded.load_state_dict(optimizer.state_dict())
    assert_same(train(optimizer, 1, start=2), train(reloaded, 1, start=2))


def test_a_torch_without_the_mark_measures_every_time(monkeypatch):
    expected = train(headway.Acutum(parameters([(cached_norms.SMALLEST,)])))
    monkeypatch.delattr(torch._C, "_is_cow_tensor")
    monkeypatch.setattr(cached_norms, "is_reliable", cached_norms.is_reliable.__wrapped__)
    assert_same(train(headway.Acutum(parameters([(cached_norms.SMALLEST,)]))), expected)


@pytest.mark.cpu
def test_a_cached_norm_counts_once_when_its_row_needs_a_copy():
    params = parameters([(1024, cached_norms.SMALLEST // 1024), (9,)])
    make = Subject("Acutum", {"norm": "global"}, "numba")
    optimizer, paper = make(params), make.paper(params)
    train(optimizer, 2, paper=paper)
    params[0].grad = params[0].grad.T.contiguous().T
    paper.step([to_numpy(p.grad) for p in params])
    optimizer.step()
    assert_follows(params, paper)


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack, lambda m: m[:]])
def test_acutum_sees_writes_through_a_view_taken_steps_ago(export):
    (param,) = parameters([(cached_norms.SMALLEST,)])
    optimizer = headway.Acutum([param])
    train(optimizer, 1)
    view = export(optimizer.state[param]["momentum_buffer"])
    train(optimizer, 1, start=1)
    view[5] = 1e4
    reloaded = headway.Acutum(twins([param]))
    reloaded.load_state_dict(optimizer.state_dict())
    assert_same(train(optimizer, 1, start=2), train(reloaded, 1, start=2))
