import pytest
import torch
from helpers import assert_same, noise, parameters, set_grads, train, twins
from torch.nn.utils import clip_grad_norm_

import headway


@pytest.mark.parametrize("limit", [0.5, 1e3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_it_equals_clipping_and_then_stepping(make, limit, dtype):
    ours = parameters(dtype=dtype)
    theirs = twins(ours)
    fused = make([{"params": ours[:1]}, {"params": ours[1:]}], max_grad_norm=limit)
    plain = make(theirs)
    for seed in range(4):
        set_grads(theirs, seed)
        unclipped = [p.grad.clone() for p in theirs]
        norm = clip_grad_norm_(theirs, limit)
        plain.step()
        train(fused, 1, seed)
        assert fused.grad_norm.item() == pytest.approx(norm.item(), rel=1e-12)
        assert_same([p.grad for p in ours], unclipped)
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-14)


def test_the_norm_covers_odd_gradients_and_only_the_groups_that_clip(engine):
    params = parameters([(6,), (6,), (6,), (6,)], torch.bfloat16)
    params[0].grad = params[1].grad = torch.ones(1, dtype=torch.bfloat16).expand(6)
    params[3].grad = noise([(6,)])[0].bfloat16()
    groups = [{"params": params[:3], "max_grad_norm": 1.0}, {"params": params[3:]}]
    optimizer = headway.AdamT(groups, engine=engine)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(12**0.5)


def test_a_nan_norm_reaches_every_parameter_as_in_torch(make):
    params = parameters()
    set_grads(params, 0)
    params[0].grad[0, 0] = float("nan")
    make(params, max_grad_norm=1.0).step()
    assert all(p.isnan().all() for p in params)


def test_the_norm_stays_on_another_device():
    param = torch.empty(4, device="meta", dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.empty_like(param)
    optimizer = headway.AdamT([param], max_grad_norm=1.0, state_dtype=torch.int8)
    optimizer.step()
    assert optimizer.grad_norm.is_meta


@pytest.mark.parametrize("limit", [0, -1, float("nan")])
def test_a_bad_limit(limit):
    with pytest.raises(ValueError, match=r"max_grad_norm must be a number in \(0, inf\] or None"):
        headway.AdamT(parameters(), max_grad_norm=limit)
