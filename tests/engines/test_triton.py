"""What can be known of the Triton engine without a GPU, beyond the suite that all engines share."""

import os
from functools import partial

import pytest
import torch
from helpers import (
    OPTIMIZERS,
    Subject,
    assert_follows,
    assert_same,
    parameters,
    run_python,
    set_grads,
    snapshot,
    train,
    twins,
)

import headway
from headway.optim.step import capture as capturing

pytestmark = pytest.mark.slow
COMPILING = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


class OnDevice(torch.Tensor):
    """Stands for a setting on a GPU, which the host must not read."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.fixture
def launches(monkeypatch):
    """Every launch from now on, as a function that repeats it, as a CUDA graph would."""
    from headway.engines.fused.triton.launch import Launch

    run, seen = Launch._run, []

    def record(launch, squares, **instances):
        for name, count in instances.items():
            seen.append(partial(run, launch, squares, **{name: count}))
        run(launch, squares, **instances)

    monkeypatch.setattr(Launch, "_run", record)
    return seen


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("AdamWT", {}, 2),
        ("AdamWT", {"max_grad_norm": 1.0}, 4),
        ("Acutum", {}, 4),
        ("Acutum", {"norm": "global", "projection": headway.Ball(1)}, 8),
    ],
)
@pytest.mark.parametrize("tensors", [1, 12])
def test_launches_grow_with_neither_tensors_nor_groups(launches, name, settings, count, tensors):
    groups = [{"params": parameters([(5,)]), "lr": 0.1 / (1 + i)} for i in range(tensors)]
    train(getattr(headway, name)(groups, engine="triton", **settings), 1)
    assert len(launches) == count


def test_nor_do_they_with_strided_parameters(launches):
    params = [torch.ones(4, 2)[:, 0].requires_grad_() for _ in range(12)]
    train(headway.AdamT(params, engine="triton"), 1)
    assert len(launches) == 2


def test_more_rows_than_one_instance_prepares():
    params = parameters([(i % 3,) for i in range(140)])
    make = Subject("AdamT", {}, "triton")
    paper = make.paper(params)
    assert_follows(train(make(params), 1, paper=paper), paper)


@pytest.mark.parametrize("subject", ["adamwt", "acutum-global"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_repeating_the_launches_alone_takes_the_next_step(launches, subject, dtype):
    """So nothing that a step needs is left on the host, where a replay would miss it."""
    make = Subject(*OPTIMIZERS[subject], "triton")
    params, lr = parameters(dtype=dtype), torch.tensor(0.5).as_subclass(OnDevice)
    options = {"max_grad_norm": 1e9, "projection": headway.Box(-1, 2)}
    eager = make(twins(params), **options)
    captured = make(params, lr=lr, capturable=True, **options)
    train(captured, 1)
    recorded, grads = list(launches), [p.grad for p in params]
    for seed in range(4):
        eager.param_groups[0]["lr"] = lr.fill_(0.5 / 2**seed).item()
        torch._foreach_copy_(grads, [p.grad for p in train(eager, 1, seed)])
        for launch in recorded if seed and subject == "adamwt" else ():
            launch()
        if seed and subject != "adamwt":  # pooling is in torch's operations, which are not recorded
            captured.step()
    assert_same(params, eager.param_groups[0]["params"])
    assert [captured.state[p]["step"] for p in params] == [4, 4, 4]


def test_what_a_graph_could_not_replay_is_refused(monkeypatch):
    def capture(optimizer, message):
        before = snapshot(optimizer)
        set_grads(optimizer.param_groups[0]["params"], 0)
        with monkeypatch.context() as patch:
            patch.setattr(capturing, "is_capturing", lambda: True)
            with pytest.raises(RuntimeError, match=f"cannot be captured.*{message}"):
                optimizer.step()
        assert_same(snapshot(optimizer), before)

    capture(headway.AdamT(parameters(), capturable=True), "and the Triton engine")
    capture(headway.AdamT(parameters(), engine="triton"), "needs capturable=True")
    optimizer = headway.AdamT(parameters(), torch.tensor(0.1), engine="triton", capturable=True)
    capture(optimizer, "one ordinary step first")
    train(optimizer, 1)
    capture(optimizer, "move the tensor")


def test_powers_of_negative_numbers_and_zero(engine):
    from headway.rules.trace.rule import Rule
    from headway.rules.trace.settings import Number

    class Power(headway.RuleOptimizer):
        rule = Rule("Power", lambda param, grad, state, t, *, y: grad**y, y=Number("[-9, 9]"))

    x = torch.tensor([-2.0, -0.5, 0.0, 0.3, 1.0, 7.0, float("inf")], dtype=torch.float64)
    for y in (0.0, 1.0, 2.0, 3.0, -3.0, 0.25, 0.125, 0.3):
        param = torch.zeros_like(x, requires_grad=True)
        param.grad = x
        Power([param], {"y": y, "lr": 1.0}, engine=engine).step()
        torch.testing.assert_close(param.detach(), x**y, rtol=1e-14, atol=0, equal_nan=True)


def test_triton_is_not_needed_on_the_cpu():
    script = """
        import sys
        if sys.argv[1] == "missing":
            sys.modules["triton"] = None
        import torch, headway
        param = torch.zeros(1, requires_grad=True)
        param.grad = torch.ones(1)
        headway.AdamT([param]).step()
        assert "headway.engines.fused.triton" not in sys.modules
        try:
            headway.AdamT([param], engine="triton").step()
        except RuntimeError as error:
            print(error)
    """
    assert "the Triton engine cannot be loaded" in run_python(script, "missing", env=COMPILING)
    assert "the Triton engine cannot reach device cpu" in run_python(script, "-", env=COMPILING)
