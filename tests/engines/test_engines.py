"""Which engine runs, and how the engines live with threads and processes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_follows, assert_same, parameters, run_python, snapshot, train

import headway
from headway.optim import RuleOptimizer
from headway.rules.trace.rule import Rule

LARGE = [(300_001,), (7,), (613, 1021), (40_000,)]


class Watched(torch.Tensor):
    """A subclass whose operations go through `__torch_function__`."""


def test_the_cpu_gets_numba_and_no_torch_arithmetic():
    optimizer = headway.AdamWT(parameters())
    train(optimizer, 1)
    assert [(use.engine, len(use.params)) for use in optimizer.engines()] == [("numba", 3)]
    with torch.profiler.profile(acc_events=True) as profile:
        optimizer.step()
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]


@pytest.mark.cpu
def test_a_tensor_subclass_gets_the_portable_engine_beside_the_others(make):
    params = parameters()
    params[1] = params[1].detach().as_subclass(Watched).requires_grad_()
    optimizer, paper = make(params, engine="auto"), make.paper(params)
    assert_follows(train(optimizer, paper=paper), paper)
    fused, portable = optimizer.engines()
    assert (fused.engine, portable.engine, len(portable.params)) == ("numba", "torch", 1)
    assert "Watched is a tensor subclass" in portable.reason


@pytest.mark.cpu
def test_other_devices_are_never_waited_for(make):
    """Meta tensors hold no values, so any read back to the host would raise."""
    params = [torch.empty(5, 3, device="meta", requires_grad=True) for _ in range(2)]
    optimizer = make(params, engine="auto", projection=headway.Ball(1, "global"))
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2
    assert "device meta" in optimizer.engines()[0].reason


def test_a_named_engine_runs_or_raises():
    params = [*parameters(), torch.zeros(3).as_subclass(Watched).requires_grad_()]
    optimizer = headway.AdamT(params, engine="numba")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r'engine="numba" cannot run this step: Watched'):
        train(optimizer)
    assert_same(snapshot(optimizer), before)


@pytest.mark.slow
def test_without_numba_the_portable_engine_steps_in():
    output = run_python("""
        import os, sys, warnings, torch, headway
        sys.modules["numba"], os.environ["HEADWAY_KERNEL_CACHE"] = None, "off"
        param = torch.zeros(1, requires_grad=True)
        param.grad = torch.ones(1)
        optimizer = headway.Acutum([param], lr=0.5)
        with warnings.catch_warnings(record=True, action="always") as caught:
            optimizer.step()
            print(param.item(), optimizer.engines())
            optimizer.step()
        print(*(x.message for x in caught), sep="\\n")
    """)
    result, warning = output.splitlines()
    assert result.startswith("-0.5 [<torch for 1 tensor: the Numba engine cannot be loaded")
    assert warning.startswith("the Numba engine cannot be loaded (")
    assert "several times slower" in warning


@pytest.fixture
def products_on_one_thread(monkeypatch):
    """On Intel's processors, torch shares a thin product's sums among threads. All else is ours."""

    def alone(product):
        def call(*args, **keywords):
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            result = product(*args, **keywords)
            torch.set_num_threads(threads)
            return result

        return call

    for owner, name in (torch, "bmm"), (torch, "baddbmm"), (torch.Tensor, "__matmul__"):
        monkeypatch.setattr(owner, name, alone(getattr(owner, name)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.usefixtures("products_on_one_thread")
@pytest.mark.cpu
@pytest.mark.slow
def test_results_do_not_depend_on_the_thread_count(make, dtype, set_threads):
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        optimizer = make(parameters(LARGE, dtype))
        train(optimizer)
        results.append(snapshot(optimizer))
        assert torch.get_num_threads() == threads
    assert_same(results[1:], [results[0]] * 2)


@pytest.mark.long
def test_two_optimizers_in_two_threads(make):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, [make(parameters(LARGE)), make(parameters(LARGE))]))
    assert_same(results, [train(make(parameters(LARGE)))] * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_one_thread_starts_no_others_and_no_folder_is_needed(tmp_path):
    script = """
        import os, torch, headway
        torch.set_num_threads(1)
        param = torch.zeros(10**6, requires_grad=True)
        param.grad = torch.ones(10**6)
        optimizers = [headway.AdamT([param]), headway.Acutum([param])]
        before = len(os.listdir("/proc/self/task"))
        for optimizer in optimizers:
            optimizer.step()
        started = len(os.listdir("/proc/self/task")) - before
        print(started, torch.get_num_threads(), optimizer.engines())
    """
    unwritable = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], "/dev/null/nowhere")
    idle_blas = {"OPENBLAS_NUM_THREADS": "1"}  # Numba imports SciPy, if it is there
    assert run_python(script, env=os.environ | unwritable | idle_blas, cwd=tmp_path).startswith(
        "0 1 [<numba"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("first_step", ["parent", "child"])
@pytest.mark.slow
def test_forked_children_and_loader_workers(first_step):
    script = """
        import os, signal, sys, torch, headway
        torch.set_num_threads(2)
        param = torch.zeros(10**6, requires_grad=True)
        param.grad = torch.ones(10**6)
        optimizers = [headway.Acutum([param], engine=engine) for engine in ("numba", "torch")]
        def step_all():
            for optimizer in optimizers:
                optimizer.step()
        if sys.argv[1] == "parent":
            step_all()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            before = param[-1].item()
            step_all()
            os._exit(int(param[-1].item() == before))
        assert os.waitpid(child, 0)[1] == 0
        for _ in torch.utils.data.DataLoader(range(4), num_workers=1):
            step_all()
    """
    run_python(script, first_step)


def test_the_rules_and_the_package_import_no_framework():
    script = "import sys, headway, headway.rules.adamt, headway.rules.acutum; print(*sys.modules)"
    assert not {"torch", "numba", "numpy"} & set(run_python(script).split())


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_powers_do_not_depend_on_the_thread_count(engine, dtype, set_threads):
    class Power(RuleOptimizer):
        rule = Rule("Power", lambda param, grad, state, t: abs(grad) ** 0.3)

    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        params = parameters([(70_000 + size,) for size in range(24)], dtype)
        results.append(train(Power(params, {}, engine=engine), 1))
    assert_same(results[1:], [results[0]] * 2)
