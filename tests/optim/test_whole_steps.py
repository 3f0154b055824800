"""A step is taken whole or refused, whatever interrupts, traces or restores it."""

import signal
import sys
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, parameters, params_of, set_grads, snapshot, train
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint import state_dict as helper
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import headway
from headway.engines.matrices import job


def rows_of(optimizer):
    params, checkpoint = snapshot(optimizer)
    return [(param, checkpoint["state"][index]) for index, param in enumerate(params)]


def assert_each_is_whole(optimizer, before, after):
    """Return how many tensors have moved."""
    moved = [
        row[1]["step"] > old[1]["step"] for row, old in zip(rows_of(optimizer), before, strict=True)
    ]
    assert_same(
        rows_of(optimizer), [pair[int(x)] for x, *pair in zip(moved, before, after, strict=True)]
    )
    return int(sum(moved))


@pytest.fixture
def ctrl_c_interrupts():
    """A shell's background jobs start with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.parametrize("is_awkward", [False, True], ids=["plain", "strided-and-projected"])
@pytest.mark.long
@pytest.mark.usefixtures("ctrl_c_interrupts")
def test_ctrl_c_anywhere_leaves_a_step_taken_or_not(make, is_awkward):
    def ready():
        params = parameters()
        if is_awkward:
            params[1] = torch.stack([params[1].detach()] * 2, 1)[:, 0].requires_grad_()
        optimizer = make(params, projection=headway.Box(-1, 1) if is_awkward else None)
        set_grads(train(optimizer, 1), 1)
        return optimizer

    def interrupted(at):
        """At that return from a function, in Python or compiled."""
        optimizer, events = ready(), count()

        def watch(frame, event, arg):
            if event.endswith("return") and next(events) == at:
                signal.raise_signal(signal.SIGINT)

        try:
            with (
                torch.enable_grad()
            ):  # which an interrupt inside torch's own context could leave off
                sys.setprofile(watch)
                optimizer.step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return optimizer, next(events)

    before, (whole, events) = rows_of(ready()), interrupted(-1)
    places = {*range(0, events, max(1, events // 12)), *range(events - 60, events - 4, 4)}
    moved = {assert_each_is_whole(interrupted(at)[0], before, rows_of(whole)) for at in places}
    assert moved == {0, 3}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_running_out_of_memory_in_a_matrix_product_tears_no_tensor(engine, dtype, monkeypatch):
    monkeypatch.setattr(job, "_CPU_WAVE", 1)
    monkeypatch.setattr(job, "_ACCELERATOR_WAVE", 1)
    whole, broken = (
        headway.MuonT(parameters(dtype=dtype), orthogonalize=True, engine=engine) for _ in range(2)
    )
    train(whole, 2)
    train(broken, 1)
    before, calls, orthogonalize = rows_of(broken), count(), job.orthogonalize

    def failing(*args, **keywords):
        if next(calls):
            raise torch.OutOfMemoryError
        return orthogonalize(*args, **keywords)

    monkeypatch.setattr(job, "orthogonalize", failing)
    with pytest.raises(torch.OutOfMemoryError):
        train(broken, 1, start=1)
    assert assert_each_is_whole(broken, before, rows_of(whole)) == 2


def under_fake_tensors(step, *tensors):
    with FakeTensorMode() as mode:
        step(*map(mode.from_tensor, tensors))


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (lambda step, *tensors: make_fx(step)(*tensors), "make_fx"),
        (lambda step, *tensors: make_fx(step, pre_dispatch=True)(*tensors), "make_fx"),
        (lambda step, *tensors: make_fx(step, tracing_mode="fake")(*tensors), "make_fx"),
        (under_fake_tensors, "FakeTensorMode"),
        (lambda step, *tensors: torch.vmap(step)(*tensors), "vmap"),
        (lambda step, *tensors: torch.func.functionalize(step)(*tensors), "torch.func"),
    ],
)
def test_a_mode_that_would_miss_the_step_is_refused_by_name(make, run, name):
    def step(weight, grad):
        (param := weight.clone()).grad = grad
        make([param]).step()
        return param

    with pytest.raises(RuntimeError, match=f"cannot run under .*{name}"):
        run(step, torch.ones(2, 3), torch.ones(2, 3))


def test_a_mode_that_only_watches_is_no_obstacle(make):
    optimizer, expected = make(parameters()), train(make(parameters()), 1)
    with FlopCounterMode(display=False):
        train(optimizer, 1)
    torch.testing.assert_close(params_of(optimizer), expected)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "history", ["none", "gradients", "gradients, then cleared", "part of a step"]
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.cpu
def test_a_distributed_checkpoint_comes_back_whole_or_is_refused(make, tmp_path, history, flatten):
    source, target = (make(parameters()) for _ in range(2))
    models = {x: torch.nn.ParameterList(params_of(x)) for x in (source, target)}
    options = helper.StateDictOptions(strict=False, flatten_optimizer_state_dict=flatten)
    state_of = partial(helper.get_optimizer_state_dict, options=options)
    train(source)
    dcp.save(state_of(models[source], source), checkpoint_id=tmp_path)

    if history != "none":
        set_grads(params_of(target)[:1], 0)
    if history == "part of a step":
        target.step()
    dcp.load(loaded := state_of(models[target], target), checkpoint_id=tmp_path)
    if history == "gradients, then cleared":
        target.zero_grad()
    try:
        helper.set_optimizer_state_dict(models[target], target, loaded, options=options)
    except (ValueError, KeyError):
        assert history != "none"
    else:
        assert_same(target.state_dict()["state"], source.state_dict()["state"])
