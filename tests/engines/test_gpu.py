"""What only a GPU can show. `make gpu` runs these, and the shared suite with its tensors there."""

import os

import pytest
import torch
from helpers import (
    Subject,
    assert_follows,
    assert_same,
    parameters,
    run_python,
    set_grads,
    train,
    twins,
)

import headway

pytestmark = pytest.mark.gpu

SHAPES = [(7, 5), (2**19 + 3,), (), (0,), (64, 64)]
EVERYTHING = {"max_grad_norm": 1.0, "projection": headway.Ball(50, "global")}


@pytest.fixture
def fused(make):
    if make.engine != "triton":
        pytest.skip("is about the Triton engine")
    return make


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_never_waits_for_the_device(make, dtype):
    optimizer = make(parameters(SHAPES, dtype), lr=torch.tensor(0.01), **EVERYTHING)
    train(optimizer, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.grad_norm.is_cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_graph_replays_with_its_counts_and_a_changing_lr(fused, dtype):
    params, lr = parameters(SHAPES, dtype), torch.tensor(0.01)
    eager = fused(twins(params), lr=lr, **EVERYTHING)
    captured = fused(params, lr=lr, capturable=True, **EVERYTHING)
    train(eager, 1)
    train(captured, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for seed in range(1, 6):
        lr.mul_(0.7)
        torch._foreach_copy_([p.grad for p in params], [p.grad for p in train(eager, 1, seed)])
        graph.replay()
    assert_same(params, eager.param_groups[0]["params"])
    assert [captured.state[p]["step"].item() for p in params] == [6] * len(SHAPES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_auto_means_triton_and_its_check_draws_no_random_number(dtype):
    from headway.engines.dispatch import trust

    trust.PASSED.clear()
    optimizer = headway.AdamWT(parameters(SHAPES, dtype), **EVERYTHING)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    train(optimizer, 1)
    assert_same((torch.get_rng_state(), torch.cuda.get_rng_state()), before)
    assert [use.engine for use in optimizer.engines()] == ["triton"]
    assert len(trust.PASSED) == 3


def test_a_graph_keeps_its_table_while_pinned_memory_is_reused():
    params = parameters(SHAPES)
    expected, optimizer = headway.AdamWT(twins(params)), headway.AdamWT(params, capturable=True)
    train(expected, 1)
    train(optimizer, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(3):
        torch.cuda.synchronize()
        others = [torch.zeros(2**n, device="cpu", pin_memory=True) for n in [*range(4, 12)] * 20]
        graph.replay()
        expected.step()
        del others
    assert_same(params, expected.param_groups[0]["params"])


def test_without_a_c_compiler_the_portable_engine_steps_in(tmp_path):
    script = """
        import torch, headway
        param = torch.zeros(1, device="cuda")
        param.grad = torch.ones_like(param)
        optimizer = headway.Acutum([param], lr=0.5)
        optimizer.step()
        print(param.item(), optimizer.engines())
    """
    bare = {"PATH": "", "TRITON_CACHE_DIR": str(tmp_path)}
    output = run_python(script, env={k: x for k, x in os.environ.items() if k != "CC"} | bare)
    assert output.startswith("-0.5 [<torch for 1 tensor: the Triton engine failed its self-check")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_temporaries_stay_under_256_mb(make, dtype):
    if "Muon" in make.name:
        pytest.skip("holds whole matrices")
    params = [torch.ones(size, dtype=dtype) for size in [70_000_000, *[300_000] * 100]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = make(params, **EVERYTHING)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256e6
    del params, param, optimizer
    torch.cuda.empty_cache()


def test_a_side_stream_orders_the_step_after_its_gradients(make):
    params = parameters(SHAPES)
    expected, optimizer = train(make(twins(params)), 4), make(params)
    train(optimizer, 2)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    for seed in (2, 3):
        set_grads(params, seed)
        late = [p.grad.clone() for p in params]
        torch._foreach_zero_([p.grad for p in params])
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            torch._foreach_copy_([p.grad for p in params], late)
            optimizer.step()
        torch.cuda.synchronize()
    assert_same(params, expected)


def test_runs_repeat_bit_for_bit(make):
    first, second = (train(make(parameters([(5_000_003,), (9,)]), **EVERYTHING)) for _ in range(2))
    assert_same(first, second)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_optimizer_over_two_devices(make):
    params = [x.detach().to(f"cuda:{i % 2}").requires_grad_() for i, x in enumerate(parameters())]
    paper = make.paper(params)
    assert_follows(train(make(params), paper=paper), paper)
    assert torch.cuda.current_device() == 0


def test_auto_serves_the_cpu_and_a_gpu_together():
    make = Subject("Acutum", {"norm": "global"}, "auto")
    params = parameters()
    params[1] = params[1].detach().cpu().requires_grad_()
    paper = make.paper(params)
    assert_follows(train(make(params), paper=paper), paper)


def test_more_than_two_billion_elements(engine):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB")
    param = torch.zeros(2**31 + 40, requires_grad=True)
    param.grad = torch.zeros_like(param)
    param.grad[[0, -1]] = 1
    optimizer = headway.Acutum([param], lr=0.5, engine=engine)
    optimizer.step()
    optimizer.step()
    ends = param[[0, 1, -2, -1]].tolist()
    del param, optimizer
    torch.cuda.empty_cache()
    assert ends == pytest.approx([-1.5, 0, 0, -1.5])


@pytest.mark.parametrize(("is_offloaded", "expected"), [(False, "triton"), (True, "numba")])
def test_fsdp2_on_one_gpu_with_and_without_offload(tmp_path, is_offloaded, expected):
    script = """
        import copy, os, sys, torch, headway
        from torch.distributed import fsdp
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
        plain = torch.nn.Linear(50, 30, device="cuda")
        policy = fsdp.CPUOffloadPolicy() if sys.argv[2] == "True" else fsdp.OffloadPolicy()
        sharded = fsdp.fully_shard(copy.deepcopy(plain), offload_policy=policy)
        for model in plain, sharded:
            optimizer = headway.AdamWT(model.parameters(), max_grad_norm=0.1)
            for _ in range(3):
                model(torch.ones(2, 50, device="cuda")).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(sharded.weight.to_local().cuda(), plain.weight)
        print(optimizer.engines()[0].engine)
        torch.distributed.destroy_process_group()
    """
    assert run_python(script, tmp_path / "meeting", is_offloaded).split()[-1] == expected
