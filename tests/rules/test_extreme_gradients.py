"""Gradients from 1e-30 to 1e30, mixed within a run."""

import pytest
import torch
from helpers import noise
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim

import headway

PAIRS = {
    "AdamT": (optim.Adam, {"amsgrad": True}),
    "AdamWT": (optim.AdamW, {"weight_decay": 0.0}),
    "RMSpropT": (optim.RMSprop, {}),
    "AdamaxT": (optim.Adamax, {}),
    "AdadeltaT": (optim.Adadelta, {}),
}
seeds, epsilons = st.integers(0, 1000), st.sampled_from([1e-8, 1e-30, 0.0])


def gradients(seed, steps):
    """Each element has a scale of its own, and leaps to any other on one step in five."""
    base, own, other, dice = noise([(steps, 8, 32)] * 4, seed)
    exponents = torch.where(dice > 0.84, other, own[0]).mul(0.5**0.5).erf()
    return base.clamp(-3, 3) * 10 ** (30 * exponents)


def moves(build, grads, dtype=torch.float32):
    """Each step's own, which a sum over steps of such different sizes would drown."""
    param = torch.zeros_like(grads[0], dtype=dtype, requires_grad=True)
    optimizer = build([param])
    for grad in grads:
        param.detach().zero_()
        param.grad = grad.to(dtype)
        optimizer.step()
        yield param.detach().clone(), optimizer.state[param]


@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=5)
@given(seed=seeds, eps=epsilons)
def test_without_the_trend_each_step_is_torchs(engine, steps_for, name, seed, eps):
    counterpart, options = PAIRS[name]
    grads, options = gradients(seed, steps_for(34)), options | {"eps": eps}
    ours = moves(lambda x: getattr(headway, name)(x, **options, trend=False, engine=engine), grads)
    is_sound = torch.ones_like(grads[0], dtype=torch.bool)
    for (move, _), (expected, state) in zip(
        ours, moves(lambda x: counterpart(x, **options), grads), strict=True
    ):
        is_sound &= expected.isfinite()
        for key in {"exp_avg_sq", "square_avg", "acc_delta"} & state.keys() if eps < 1e-8 else ():
            is_sound &= (state[key] == 0) | (state[key] > 1e-40)  # below that, few digits are left
        assert move[is_sound].isfinite().all()
        # A mean that nearly cancels keeps few digits too, so a small step has a floor of its own.
        torch.testing.assert_close(move[is_sound], expected[is_sound], rtol=1e-3, atol=1e-8)
    assert is_sound.any() or (name, eps) == ("AdadeltaT", 0)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, x) for x in (None, torch.bfloat16, torch.int8)] + [(torch.bfloat16, None)],
    ids=str,
)
@settings(max_examples=3)
@given(seed=seeds)
def test_every_rule_stays_finite_in_every_format(make, steps_for, dtype, state_dtype, seed):
    if state_dtype == torch.int8 and make.name == "Acutum":
        state_dtype = None
    for move, _ in moves(
        lambda x: make(x, state_dtype=state_dtype), gradients(seed, steps_for(34)), dtype
    ):
        assert move.isfinite().all()


@pytest.mark.parametrize("phi", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("trend_floor", [False, True])
@pytest.mark.cpu
def test_a_spike_is_followed_as_in_float64_until_its_square_overflows(engine, phi, trend_floor):
    def build(params):
        rates = {"betas": (0.9, 0.99), "gammas": (0.9, 0.9), "phis": (0.5, phi)}
        return headway.AdamT(params, **rates, trend_floor=trend_floor, engine=engine)

    grads = torch.ones(300, 3)
    grads[2] = torch.tensor([3e19, 1e21, 1e30])
    ours, exact = (
        torch.stack([x for x, _ in moves(build, grads, dtype)])
        for dtype in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(ours[:40, 0], exact[:40, 0].float(), rtol=1e-4, atol=0)
    assert not ours[2:, 1:].any()


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("eps", [0, 1e-30, torch.tensor(1e-30, device="cpu")], ids=repr)
def test_a_tiny_eps_with_tiny_gradients_takes_steps_of_the_usual_size(
    engine, steps_for, eps, state_dtype
):
    def build(params):
        return headway.AdamT(params, eps=eps, state_dtype=state_dtype, engine=engine)

    grads = torch.ones(steps_for(34), 64)
    tiny, usual = (sum(x for x, _ in moves(build, size * grads)).mean() for size in (1e-18, 1.0))
    assert tiny.item() == pytest.approx(usual.item(), rel=0.02)
