from contextlib import nullcontext

import pytest
import torch
from helpers import assert_same, noise, parameters, run_python, snapshot
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import headway


def has_gradient(param):
    return type(param.grad) is torch.Tensor


def tied_model(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.LayerNorm(6)).to(dtype)
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_it_equals_ordinary_steps(make, dtype):
    def run(in_backward):
        model, scope = tied_model(dtype), {"norm": "tensor"} if "norm" in make.settings else {}
        optimizer = make(model.parameters(), projection=headway.Ball(3, "global"), **scope)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        paused = headway.StepInBackward(optimizer).paused if in_backward else nullcontext
        for seed in range(4):
            first, second = (x.to(dtype) for x in noise([(5, 6)] * 2, seed))
            with paused():
                model(first).tanh().sum().backward()
            model[: 3 + seed % 2](second).tanh().sum().backward()  # the last layer, now and then
            assert has_gradient(model[0].weight) != in_backward
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return snapshot(optimizer)

    assert_same(run(True), run(False))


def test_each_gradient_is_gone_before_the_next_arrives():
    model, alive = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(4))), []
    headway.StepInBackward(headway.AdamT(model.parameters()))
    for param in model.parameters():
        param.register_hook(lambda _: alive.append(sum(map(has_gradient, model.parameters()))))
    model(torch.ones(3)).sum().backward()
    assert alive == [0] * 4


def test_removing_it_restores_ordinary_steps():
    model = tied_model()
    headway.StepInBackward(optimizer := headway.AdamT(model.parameters())).remove()
    model(torch.ones(6)).sum().backward()
    assert not optimizer.state


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_gradient_in_one_step_is_refused(reentrant):
    layer = nn.Linear(3, 3)
    headway.StepInBackward(headway.AdamT(layer.parameters()))
    x = torch.ones(3, requires_grad=True)
    if reentrant:
        x = checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True)
    else:
        layer(x).sum().backward()
        x = layer(x)
    cause = "already updated" if reentrant else "got a second gradient before step"
    with pytest.raises(RuntimeError, match=f"{cause}.*use_reentrant=False"):
        x.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stop", [torch.Tensor.detach, lambda weight: weight.data])
def test_recomputing_with_a_weight_that_has_been_updated_is_refused(reentrant, stop):
    weight, inputs = parameters([(3, 3), (3,)])
    headway.StepInBackward(optimizer := headway.AdamT([weight]))
    hidden = checkpoint(lambda x: (x @ stop(weight)).tanh(), inputs, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="already updated"):
        (hidden @ weight).sum().backward()
    assert weight.norm() > 0  # outside backward, it can be read
    optimizer.step()
    assert type(weight) is nn.Parameter


def test_loading_a_checkpoint_abandons_a_step_that_has_begun():
    (param,) = parameters([(3,)])
    headway.StepInBackward(optimizer := headway.AdamT([param]))
    saved = optimizer.state_dict()
    param.sum().backward()
    optimizer.load_state_dict(saved)
    param.sum().backward()
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_a_rate_that_is_set_after_backward_is_refused():
    (param,) = parameters([(3,)])
    headway.StepInBackward(optimizer := headway.AdamT([param]))
    param.sum().backward()
    optimizer.param_groups[0]["lr"] /= 10
    with pytest.raises(RuntimeError, match="set it before backward"):
        optimizer.step()


def test_a_bad_option_is_refused_before_the_first_parameter_moves():
    params = parameters()
    headway.StepInBackward(optimizer := headway.AdamT(params))
    optimizer.state_dtype = torch.float16
    with pytest.raises(ValueError, match="state_dtype must be"):
        params[0].sum().backward()
    assert_same(params, parameters())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"norm": "global"}, "a global norm"), ({"max_grad_norm": 1.0}, "max_grad_norm")],
)
def test_what_needs_every_gradient_is_refused_then_or_later(settings, reason):
    with pytest.raises(RuntimeError, match=f"cannot step in backward: {reason}"):
        headway.StepInBackward(headway.Acutum(parameters(), **settings))
    params = parameters()
    headway.StepInBackward(optimizer := headway.Acutum(params))
    optimizer.param_groups[0].update(settings)
    with pytest.raises(RuntimeError, match=reason):
        params[0].sum().backward()
    assert_same(params, parameters())


@pytest.mark.parametrize(
    "use",
    [
        lambda optimizer, params, scaler: nn.utils.clip_grad_norm_(params, 1.0),
        lambda optimizer, params, scaler: nn.utils.clip_grad_norm_(params, 1.0, foreach=True),
        lambda optimizer, params, scaler: nn.utils.clip_grad_value_(params, 1.0),
        lambda optimizer, params, scaler: params[0].grad.data.mul_(0.5),
        lambda optimizer, params, scaler: scaler.step(optimizer),
    ],
)
def test_code_that_needs_a_freed_gradient_is_refused(use):
    params, scaler = parameters(), torch.amp.GradScaler("cpu")
    headway.StepInBackward(optimizer := headway.AdamT(params))
    scaler.scale(sum(map(torch.sum, params))).backward()
    assert params[0].grad.untyped_storage().nbytes() == 4
    with pytest.raises(RuntimeError, match=r"already used.*drop StepInBackward"):
        use(optimizer, params, scaler)
    optimizer.step()
    assert [param.grad for param in params] == [None] * 3


def test_a_global_pre_hook_is_refused_before_anything_moves():
    headway.StepInBackward(headway.AdamT(params := parameters()))
    with register_optimizer_step_pre_hook(print), pytest.raises(RuntimeError, match="pre-hooks"):
        params[0].sum().backward()
    assert_same(params, parameters())


@pytest.mark.slow
def test_ddp_is_refused_even_if_made_afterwards_and_hidden_from_the_collector():
    output = run_python("""
        import gc, os, torch, headway
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        for as_view in False, True:
            model = torch.nn.Linear(2, 2)
            headway.StepInBackward(headway.AdamT(model.parameters()))
            wrapper = torch.nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=as_view
            )
            gc.freeze()
            try:
                wrapper(torch.ones(2)).sum().backward()
            except RuntimeError as error:
                print(error, flush=True)
        os._exit(0)  # Gloo's threads can abort an interpreter that is shutting down
    """)
    assert output.count("cannot step in backward") == output.count("DistributedDataParallel") == 2
