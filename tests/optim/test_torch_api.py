"""What scripts and frameworks expect of any torch optimizer."""

import pytest
import torch
from helpers import (
    assert_follows,
    assert_same,
    parameters,
    set_grads,
    snapshot,
    to_numpy,
    train,
    twins,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import headway
from headway.engines.fused.numba.job import compile_kernel

NAN = float("nan")


def test_groups_keep_their_own_settings(make):
    params = parameters()
    groups = [{"params": params[:1], "lr": 0.3, "weight_decay": 0.0}, {"params": params[1:2]}]
    scope = {"norm": "tensor"} if "norm" in make.settings else {}
    optimizer = make(groups, **scope)
    optimizer.add_param_group({"params": params[2:], "maximize": True})
    own = [{"lr": 0.3, "weight_decay": 0.0}, {}, {"maximize": True}]
    papers = [make.paper([p], **settings, **scope) for p, settings in zip(params, own, strict=True)]
    for seed in range(3):
        train(optimizer, 1, seed)
        for param, paper in zip(params, papers, strict=True):
            paper.step([to_numpy(param.grad)])
            assert_follows([param], paper)


def test_a_global_norm_spans_the_groups_that_ask_for_it(engine):
    a, b, c = params = parameters()
    groups = [{"params": [a]}, {"params": [b], "norm": "tensor"}, {"params": [c]}]
    x, y, z = copies = twins(params)
    optimizers = (
        headway.Acutum([x, z], norm="global", engine=engine),
        headway.Acutum([y], engine=engine),
    )
    for seed in range(3):
        set_grads(copies, seed)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(train(headway.Acutum(groups, norm="global", engine=engine)), copies)


def test_closures_and_hooks(make):
    (param,), calls = parameters([(3,)]), []
    optimizer, start = make([param]), param.detach().clone()
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == start.square().sum()
    assert calls == ["before", "closure", "after"]
    assert param.norm() < start.norm()


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_lone_hook_runs_while_it_is_registered(register):
    optimizer, calls = headway.AdamT(parameters()), []
    train(optimizer, 1)
    with register(optimizer, lambda *_: calls.append(1)):
        train(optimizer, 2)
    train(optimizer, 1)
    assert len(calls) == 2


def test_the_profiler_sees_a_step():
    optimizer = headway.AdamT(parameters())
    with torch.profiler.profile(acc_events=True) as profile:
        train(optimizer, 1)
    assert "Optimizer.step#AdamT.step" in [event.name for event in profile.events()]


@pytest.mark.parametrize("pair", [tuple, list])
def test_groups_that_are_alike_step_as_they_would_apart(make, pair):
    params, rates = parameters([(7, 5), (4, 3), (9,), (7, 5)]), [0.01, 0.02, 0.01, 0.01]
    groups = [{"params": [p], "lr": lr} for p, lr in zip(params, rates, strict=True)]
    own = {"norm": "tensor"} if make.name == "Acutum" else {}
    papers = [make.paper([p], lr=lr, **own) for p, lr in zip(params, rates, strict=True)]
    optimizer = make(groups, **own)
    for group in optimizer.param_groups:
        group["betas"] = pair(group.get("betas", ()))
    for seed in range(4):
        train(optimizer, 1, seed)
        for param, paper in zip(params, papers, strict=True):
            paper.step([to_numpy(param.grad)])
        optimizer.param_groups[seed]["lr"] = papers[seed].settings["lr"] = 0.02
    for param, paper in zip(params, papers, strict=True):
        assert_follows([param], paper)


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01), torch.tensor([0.01])], ids=repr)
def test_a_schedule_is_obeyed_at_once_with_no_compiling(make, lr):
    from headway.engines.fused.triton.launch import kernels_of

    params = parameters()
    optimizer = make(params, lr=lr.clone() if torch.is_tensor(lr) else lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.05, total_steps=12, base_momentum=0.3, cycle_momentum=make.name != "AdadeltaT"
    )
    paper, group, compiled = make.paper(params), optimizer.param_groups[0], set()
    for seed in range(10):
        paper.settings |= {name: group[name] for name in ("betas", "momentum") if name in group}
        paper.settings["lr"] = float(group["lr"])
        train(optimizer, 1, seed, paper)
        schedule.step()
        compiled.add((compile_kernel.cache_info().misses, kernels_of.cache_info().misses))
    assert_follows(params, paper)
    assert len(compiled) == 1


def test_grad_scaler_unscales_and_skips(make):
    (param,) = parameters([(5,)])
    (twin,), optimizer, scaler = (
        twins([param]),
        make([param]),
        torch.amp.GradScaler(param.device.type),
    )
    for factor in (float("inf"), 2.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    twin.grad = torch.full((5,), 2.0)
    make([twin]).step()
    assert_same(param, twin)


def test_a_step_inside_a_compiled_function(make):
    optimizer = make(parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for seed in range(3):
        set_grads(optimizer.param_groups[0]["params"], seed)
        step()
    assert_same(optimizer.param_groups[0]["params"], train(make(parameters())))


def test_torchs_own_switches_are_accepted(make):
    switched = make(parameters(), foreach=False, fused=True, capturable=True)
    assert_same(train(switched), train(make(parameters())))


BAD_SETTINGS = [
    *(
        (name, "lr", x, r"\[0, inf\)")
        for name in ("AdamT", "Acutum")
        for x in (-1, NAN, float("inf"), "1e-3", None)
    ),
    ("AdamWT", "lr", torch.tensor(-1.0), r"\[0, inf\)"),
    ("AdamWT", "lr", torch.ones(2), r"\[0, inf\)"),
    ("AdamT", "eps", -1e-8, r"\[0, inf\)"),
    ("AdamT", "weight_decay", NAN, r"\[0, inf\)"),
    *(
        ("AdamT", "betas", x, r"two numbers in \[0, 1\)")
        for x in ((1.0, 0.9), (0.9, NAN), 0.9, (0.9,) * 3)
    ),
    ("AdamT", "gammas", (0.9, 1), r"\[0, 1\)"),
    ("AdamT", "phis", (1.01, 0.5), r"\[0, 1\]"),
    ("AdamT", "trend", "no", "False or True"),
    ("Acutum", "maximize", None, "False or True"),
    ("Acutum", "momentum", 1.5, r"\[0, 1\]"),
    ("Acutum", "eps", 0.0, r"\(0, inf\)"),
    ("Acutum", "norm", "layer", "'tensor' or 'global'"),
    ("Acutum", "momentum_decay", "1/n", r"\[0, 1\] or '1/t'"),
]


@pytest.mark.parametrize(("name", "setting", "value", "allowed"), BAD_SETTINGS, ids=str)
def test_bad_settings_are_named_wherever_they_enter(name, setting, value, allowed):
    build, message = getattr(headway, name), f"^{setting} must be .*{allowed}, got"
    with pytest.raises(ValueError, match=message):
        build(parameters(), **{setting: value})

    optimizer = build([{"params": parameters()}, {"params": parameters()}])
    train(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": parameters(), setting: value})
    good, optimizer.param_groups[1][setting] = optimizer.param_groups[1][setting], value
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    optimizer.param_groups[1][setting] = good
    assert_same(snapshot(optimizer), before)


def test_settings_as_a_config_file_gives_them():
    ours = headway.AdamT(parameters(), lr=1, betas=[0, 0.5], amsgrad=0)
    assert_same(train(ours), train(headway.AdamT(parameters(), lr=1.0, betas=(0.0, 0.5))))


@pytest.mark.parametrize("option", [{"engine": "cuda"}, {"projection": 3}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        headway.AdamT(parameters(), **option)
    with pytest.raises(ValueError, match="belongs to the whole optimizer"):
        headway.AdamT([{"params": parameters(), **option}])


def test_a_schedule_that_ends_a_rounding_error_below_zero():
    optimizer = headway.AdamWT(parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=10)
    for _ in range(10):
        before = twins(train(optimizer, 1))
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    assert_same(train(optimizer, 1), before)


@pytest.mark.cpu
def test_defaults_build_the_same_optimizer_again(make):
    optimizer = make(parameters())
    again = type(optimizer)(parameters(), **optimizer.defaults, engine=make.engine)
    assert_same(train(again), train(optimizer))


def test_sgds_switches_are_accepted_when_off():
    plain = train(headway.Acutum(parameters()))
    assert_same(train(headway.Acutum(parameters(), dampening=0, nesterov=False)), plain)
    with pytest.raises(ValueError, match="no dampening or nesterov"):
        headway.Acutum(parameters(), nesterov=True)


def test_hooks_still_run_on_a_torch_that_renames_its_registries(monkeypatch):
    monkeypatch.setattr("headway.optim.step.hooks._TORCHS", object())
    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        train(headway.AdamT(parameters()), 2)
    assert calls == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_rate_for_each_tensor(make, dtype):
    """With one tensor that has no gradient, one that is strided, and another group among them."""
    params = parameters([(7, 5), (33,), (4, 6), (3, 8), (5, 5), (9, 2)], dtype)
    params[2] = torch.nn.Parameter(params[2].detach().repeat(1, 2)[:, ::2])
    settings = [{"lr": 0.01 / (1 + index // 2)} for index in range(len(params))]
    settings[3]["maximize"] = True
    papers = [make.paper([x], **own) for x, own in zip(params, settings, strict=True)]
    if make.settings.get("norm") == "global":
        pytest.skip("would pool the groups")
    optimizer = make([{"params": [x], **own} for x, own in zip(params, settings, strict=True)])
    for seed in range(3):
        set_grads(params, seed)
        params[seed].grad = None
        for param, paper in zip(params, papers, strict=True):
            paper.step([to_numpy(param.grad)])
        optimizer.step()
    for param, paper in zip(params, papers, strict=True):
        assert_follows([param], paper)
