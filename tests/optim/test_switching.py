"""Taking over from one of torch's optimizers in mid-run."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import assert_same, noise, parameters, params_of, snapshot, train
from torch import nn, optim
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CosineAnnealingLR,
    CyclicLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
)

import headway

PAIRS = [
    (optim.Adam, headway.AdamT, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.AdamW, headway.AdamWT, {"betas": (0.8, 0.99), "fused": True}),
    (optim.RMSprop, headway.RMSpropT, {"momentum": 0.5}),
    (optim.RMSprop, headway.RMSpropT, {"centered": True}),
    (optim.Adamax, headway.AdamaxT, {"maximize": True}),
    (optim.Adadelta, headway.AdadeltaT, {}),
]


@pytest.mark.parametrize(("theirs", "ours", "settings"), PAIRS)
def test_without_the_trend_the_run_goes_on_as_torchs_would(theirs, ours, settings):
    first, *rest = parameters(dtype=torch.float64)
    old = theirs([{"params": [first], "lr": 0.05}, {"params": rest}], **settings)
    train(old, 5)
    unbroken, before = copy.deepcopy(old), copy.deepcopy(old.state_dict())
    new = ours.from_torch(old, trend=False)
    torch.testing.assert_close(train(new, 5, 5), train(unbroken, 5, 5), rtol=1e-12, atol=1e-14)
    assert_same(old.state_dict(), before)


def test_levels_and_counts_are_kept_and_trends_start_at_zero():
    old = optim.AdamW([("weight", parameters()[0]), ("idle", nn.Parameter(torch.ones(2)))])
    weight, idle = params_of(old)
    for grad in noise([weight.shape] * 3):
        weight.grad = grad
        old.step()
    new = headway.AdamWT.from_torch(old)
    zeros = dict.fromkeys(["exp_avg_trend", "exp_avg_sq_trend"], torch.zeros_like(weight))
    assert_same(new.state[weight], old.state[weight] | zeros | {"step": torch.tensor(3)})
    assert idle not in new.state
    assert new.param_groups[0]["param_names"] == ["weight", "idle"]


@pytest.mark.parametrize(
    ("theirs", "ours", "settings"),
    [
        (optim.AdamW, headway.AdamWT, {"lr": 0.01}),
        (optim.SGD, headway.Acutum, {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_the_loss_does_not_jump_and_the_schedule_goes_on(theirs, ours, settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer, inputs, losses = theirs(model.parameters(), **settings), torch.randn(512, 4), []
    schedule = ExponentialLR(optimizer, 0.995)

    def loss_on(x):
        return (model(x)[:, 0] - x.sum(1).sin()).square().mean()

    for step in range(200):
        if step == 150:
            optimizer = ours.from_torch(optimizer, schedule)
        optimizer.zero_grad()
        loss_on(inputs[torch.randint(512, (64,))]).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss_on(inputs).item())
    assert max(losses[150:]) <= max(losses[130:150]) < losses[0] / 2
    assert optimizer.param_groups[0]["lr"] == pytest.approx(settings["lr"] * 0.995**200)


@pytest.mark.parametrize("factor", [None, 3])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda x: SequentialLR(x, [LinearLR(x, 0.1, 1, 5), CosineAnnealingLR(x, 9)], [5]),
        lambda x: ChainedScheduler([LinearLR(x, 0.1, 1, 5), ExponentialLR(x, 0.9)]),
        lambda x: LambdaLR(x, lambda step: 1 / (1 + step)),
        lambda x: OneCycleLR(x, 0.1, 12),
        lambda x: CyclicLR(x, 0.01, 0.1, 2),
    ],
)
def test_schedulers_drive_the_new_optimizer(schedule, factor):
    def rates(is_switched):
        scheduler = schedule(optimizer := optim.AdamW(parameters(), 0.01))
        for step in range(10):
            if is_switched and step == 3:
                lr = {"lr": factor * optimizer.param_groups[0]["lr"]} if factor else {}
                optimizer = headway.AdamWT.from_torch(optimizer, scheduler, **lr)
            train(optimizer, 1)
            scheduler.step()
            yield optimizer.param_groups[0]["lr"]

    assert [*rates(True)][3:] == pytest.approx([(factor or 1) * x for x in rates(False)][3:])


def test_a_scheduled_optimizer_is_refused_without_its_scheduler():
    scheduler = ExponentialLR(old := optim.AdamW(parameters()), 0.9)
    with pytest.raises(ValueError, match=r"from_torch\(optimizer, scheduler\)"):
        headway.AdamWT.from_torch(old)
    with pytest.raises(ValueError, match="no scheduler of that optimizer"):
        headway.AdamWT.from_torch(old, [scheduler, ExponentialLR(optim.AdamW(parameters()), 0.9)])
    headway.AdamWT.from_torch(old, [])
    assert scheduler.optimizer is old


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_a_scheduler_that_leaves_no_mark_is_noticed_when_it_acts(is_handed_over):
    plateau = ReduceLROnPlateau(old := optim.AdamW(parameters(), 1.0), patience=0)
    new = headway.AdamWT.from_torch(old, plateau if is_handed_over else None)
    train(new, 1)
    for loss in 1.0, 2.0:
        plateau.step(loss)
    with nullcontext() if is_handed_over else pytest.raises(RuntimeError, match="still drives"):
        train(new, 1)
    assert new.param_groups[0]["lr"] == (0.1 if is_handed_over else 1.0)


def test_sgds_buffer_becomes_acutums():
    (param,) = train(old := optim.SGD(parameters([(5,)]), 0.1, momentum=0.9))
    new = headway.Acutum.from_torch(old)
    assert_same(new.state[param]["momentum_buffer"], old.state[param]["momentum_buffer"])


@pytest.mark.parametrize(
    ("theirs", "ours", "settings", "message"),
    [
        (optim.AdamW, headway.AdamT, {}, "use AdamWT"),
        (optim.Adam, headway.AdamWT, {"weight_decay": 0.1}, "use AdamT"),
        (optim.SGD, headway.AdamT, {}, "from torch.optim.Adam, not from SGD"),
        (optim.SGD, headway.Acutum, {"momentum": 0.9, "dampening": 0.9}, "no dampening"),
    ],
)
def test_a_switch_that_would_change_the_meaning_is_refused(theirs, ours, settings, message):
    train(old := theirs(parameters(), **settings))
    before = snapshot(old)
    with pytest.raises((TypeError, ValueError), match=message):
        ours.from_torch(old)
    assert_same(snapshot(old), before)
