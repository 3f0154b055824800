"""Every way of spreading a model over ranks gives one process's result, or is refused."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import OPTIMIZERS, assert_same, noise, through_a_file, train
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import headway

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface"),
]

PLAIN = {label: partial(getattr(headway, x[0]), **x[1]) for label, x in OPTIMIZERS.items()}
EVERY_STAGE = partial(PLAIN["acutum-global"], max_grad_norm=0.5, projection=headway.Ball(1))
BUILDERS = PLAIN | {
    "clipped": partial(PLAIN["adamwt"], max_grad_norm=0.1, projection=headway.Box(-0.3, 0.3)),
    "ball": partial(PLAIN["acutum"], projection=headway.Ball(2, "global")),
    "every stage": EVERY_STAGE,
    "every stage, portable": partial(EVERY_STAGE, engine="torch"),
}


def network(dtype=torch.float64):
    """On four ranks its shards are even, uneven and empty."""
    torch.manual_seed(0)
    layers = nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.LayerNorm(7), nn.Linear(7, 2)
    return nn.Sequential(*layers).to(dtype)


def fit(model, optimizer, seeds=range(3), share=(0, 1)):
    for seed in seeds:
        inputs = noise([(12, 5)], seed, next(model.parameters()).dtype)[0][share[0] :: share[1]]
        (model(inputs) - inputs[:, :2].sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x.detach() for x in tensors]


def assert_equal_to_rounding(actual, expected, label=""):
    message = f"{label}: {{}}".format
    torch.testing.assert_close(whole(actual), whole(expected), rtol=1e-9, atol=1e-12, msg=message)


def collectives(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return sum(event.name.startswith("gloo:") for event in profile.events())


def my_share():
    return dist.get_rank(), dist.get_world_size()


def _every_layout():
    line = dist.init_device_mesh("cpu", (4,))
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def split_layers(model):
        return parallelize_module(
            model, grid["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )

    by_outer = grid.get_local_rank("outer"), 2
    layouts = {
        "DDP": (nn.parallel.DistributedDataParallel, my_share()),
        "FSDP2": (partial(fully_shard, mesh=line), my_share()),
        "hybrid": (partial(fully_shard, mesh=grid), my_share()),
        "tensor": (split_layers, (0, 1)),
        "both": (lambda model: fully_shard(split_layers(model), mesh=grid["outer"]), by_outer),
    }
    for label, build in BUILDERS.items():
        expected = fit(alone := network(), build(alone.parameters()))
        for layout, (spread, share) in layouts.items():
            optimizer = build((model := spread(network())).parameters())
            fit(model, optimizer, share=share)
            assert_equal_to_rounding(model.parameters(), expected.parameters(), (label, layout))
            engines = {use.engine for use in optimizer.engines()}
            assert engines == {"torch" if "portable" in label else "numba"}

            if label == "muont":
                continue  # it sends whole matrices
            model(torch.ones(2, 5, dtype=torch.float64)).sum().backward()
            stages = 3 if "every" in label else 2 if label == "ball" else 1
            has_norms = "acutum" in label or label not in PLAIN
            sent = collectives(optimizer.step)
            assert sent == stages * has_norms * (layout != "DDP"), (label, layout, sent)

    model = fully_shard(network(), mesh=line, offload_policy=CPUOffloadPolicy(pin_memory=False))
    fit(model, optimizer := EVERY_STAGE(model.parameters()), share=my_share())
    expected = fit(alone := network(), EVERY_STAGE(alone.parameters()))
    assert_equal_to_rounding(model.parameters(), expected.parameters(), "offload")
    assert {use.engine for use in optimizer.engines()} == {"numba"}


def test_every_layout_equals_one_process_with_one_collective_a_stage():
    on_ranks(4, _every_layout)


def _bare_dtensors():
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    places = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(1), Replicate()]),
        (grid, [Replicate(), Replicate()]),
        (grid["inner"], [Shard(0)]),
        (grid["outer"], [Shard(1)]),
        None,
    ]
    shapes = [(5, 3), (4, 1), (2, 3), (1, 4), (3, 3), (6,)]

    def spread(tensors, places):
        return [
            distribute_tensor(x.clone(), *at) if at else x.clone()
            for x, at in zip(tensors, places, strict=True)
        ]

    def run(build, places, grad_places):
        params = [x.requires_grad_() for x in spread(noise(shapes, 9, torch.float64), places)]
        optimizer = build(params)
        for seed in range(3):
            grads = spread(noise(shapes, seed, torch.float64), grad_places)
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()
        return params

    alone, others = [None] * len(shapes), [(grid, [Replicate(), Shard(0)])] * 3 + places[3:]
    # Ranks may end up on different engines, and Triton checks itself between their collectives.
    for engine in ("numba", "torch", "triton", ("numba", "torch", "triton")[dist.get_rank() % 3]):
        for build in PLAIN["acutum"], EVERY_STAGE, PLAIN["muont"]:
            expected = run(build, alone, alone)
            for grad_places in places, others:
                actual = run(partial(build, engine=engine), places, grad_places)
                assert_equal_to_rounding(actual, expected, engine)

    # Shards along the first dimension are rounded and projected as the whole would be.
    for engine in ("numba", "torch"):
        results = []
        for where in [None] * 2, [(grid["inner"], [Shard(0)])] * 2:
            values = noise(shapes[:2], 9, torch.bfloat16)
            params = [x.requires_grad_() for x in spread(values, where)]
            for param, grad in zip(params, spread(values, where), strict=True):
                param.grad = grad
            headway.AdamT(params, 0.1, engine=engine, projection=headway.Box(-0.5, 0.5)).step()
            results.append(whole(params))
        assert_same(*results)

    # Without a mesh that holds them both, each sub-mesh is summed over by itself.
    apart = [None, None, None, *places[3:]]
    assert_equal_to_rounding(run(EVERY_STAGE, apart, apart), run(EVERY_STAGE, alone, alone))

    # Gradients that tensor parallelism leaves as partial sums are added up in one collective.
    line = grid["inner"]
    params = [distribute_tensor(torch.zeros(3), line).requires_grad_() for _ in range(5)]
    for param in params:
        param.grad = DTensor.from_local(torch.ones(3) + line.get_local_rank(), line, [Partial()])
    assert collectives(headway.Acutum(params, lr=1.0).step) == 1
    assert_same(whole(params), [torch.full((3,), -3.0)] * 5)

    loss = params[0].square().sum()
    headway.AdamT(params).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_mixed_meshes_odd_gradients_and_every_engine():
    on_ranks(4, _bare_dtensors)


def _stacks_of_matrices():
    mesh = dist.init_device_mesh("cpu", (3,))

    def run(kind, shapes, dim=0, **layout):
        """Return the collectives in a step that learns no whitening."""
        alone = [x.requires_grad_() for x in noise(shapes, 9, torch.float64)]
        spread = [distribute_tensor(x.detach().clone(), mesh, [Shard(dim)]) for x in alone]
        one, many = (kind([{"params": x, **layout}], orthogonalize=True) for x in (alone, spread))
        for seed in range(2):
            for a, b, grad in zip(alone, spread, noise(shapes, seed, torch.float64), strict=True):
                a.grad, b.requires_grad_().grad = grad, distribute_tensor(grad, mesh, [Shard(dim)])
            one.step()
            sent = collectives(many.step)
        assert_equal_to_rounding(spread, alone)
        return sent

    for count in (2, 7):
        assert run(headway.Muon, [(4, 5)] * count) == 2
        assert run(headway.MuonT, [(4, 5)] * count, blocks=(1, 3)) == 3
    assert run(headway.MuonT, [(4, 6, 5)] * 2, stacked=True, blocks=2) == 0
    assert run(headway.MuonT, [(2, 6, 5)], dim=1, stacked=True) == 2


def test_matrices_of_one_shape_are_dealt_out_together_and_experts_stay_where_they_are():
    on_ranks(3, _stacks_of_matrices)


def _warm_up_with_an_empty_shard():
    mesh = dist.init_device_mesh("cpu", (2,))
    param = distribute_tensor(torch.zeros(1), mesh, [Shard(0)]).requires_grad_()
    param.grad = torch.ones_like(param)
    (optimizer := headway.Acutum([param], lr=0.0)).step()
    assert optimizer.state[param]["step"] == 1

    # A checkpoint from one process loads onto shards, and one of shards into one process.
    alone = network()
    fit(alone, source := headway.AdamWT(alone.parameters()))
    sharded = fully_shard(copy.deepcopy(alone), mesh=mesh)
    (target := headway.AdamWT(sharded.parameters())).load_state_dict(source.state_dict())
    before = copy.deepcopy(source.state_dict())
    source.load_state_dict(through_a_file(target.state_dict()))
    assert_same(source.state_dict(), before)
    fit(sharded, target, [5], my_share())
    assert_equal_to_rounding(sharded.parameters(), fit(alone, source, [5]).parameters())


def test_ranks_agree_on_a_first_step_and_take_whole_checkpoints():
    on_ranks(2, _warm_up_with_an_empty_shard)


FORMS = {
    "float32": PLAIN["adamwt"],
    "bfloat16 state": partial(PLAIN["adamt"], state_dtype=torch.bfloat16),
    "int8 state": partial(PLAIN["adamt"], state_dtype=torch.int8),
    "acutum": EVERY_STAGE,
    "muont": PLAIN["muont"],
}


def step_on_noise(model, optimizer, seeds):
    """The same gradients however the model is spread, so that runs can agree to the bit."""
    params = list(model.parameters())
    for seed in seeds:
        for param, grad in zip(params, noise([p.shape for p in params], seed), strict=True):
            is_sharded = isinstance(param, DTensor)
            param.grad = (
                distribute_tensor(grad, param.device_mesh, [Shard(0)]) if is_sharded else grad
            )
        optimizer.step()
        optimizer.zero_grad()


def _checkpoint(folder, is_saving):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for label, build in FORMS.items():
        model, alone = fully_shard(network(torch.float32), mesh=mesh), network(torch.float32)
        optimizer = build(model.parameters())
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        if is_saving:
            step_on_noise(model, optimizer, range(3))
            dcp.save(
                dict(zip(state, get_state_dict(model, optimizer), strict=True)),
                checkpoint_id=folder / label,
            )
        else:
            dcp.load(state, checkpoint_id=folder / label)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        step_on_noise(model, optimizer, range(3, 6))
        step_on_noise(alone, build(alone.parameters()), range(6))
        assert_same(whole(model.parameters()), whole(alone.parameters()))


def test_a_checkpoint_from_two_ranks_resumes_on_three_and_on_one(tmp_path):
    for ranks, is_saving in (2, True), (3, False), (1, False):
        on_ranks(ranks, _checkpoint, tmp_path, is_saving)


def _read_into_other_tensors(folder):
    for saved_as, read_as in (torch.int8, None), (None, torch.int8):
        model = network(torch.float32)
        source, target = (
            headway.AdamT(model.parameters(), state_dtype=x) for x in (saved_as, read_as)
        )
        fit(model, source)
        dcp.save(get_state_dict(model, source)[1], checkpoint_id=folder / str(saved_as))
        weights, state = get_state_dict(model, target)
        dcp.load(state, checkpoint_id=folder / str(saved_as))
        with pytest.raises(ValueError, match="the state_dtype that it was saved with"):
            set_state_dict(model, target, model_state_dict=weights, optim_state_dict=state)


def test_8_bit_codes_are_never_taken_for_values(tmp_path):
    on_ranks(1, _read_into_other_tensors, tmp_path)


def _zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def wrap(model, name, **settings):
        return ZeroRedundancyOptimizer(model.parameters(), getattr(headway, name), **settings)

    for name, settings in ("AdamWT", {}), ("Acutum", {"projection": headway.Ball(1)}):
        settings = {"lr": 0.01, **settings}
        model = nn.parallel.DistributedDataParallel(network())
        fit(model, optimizer := wrap(model, name, **settings), range(2), my_share())
        for rank in range(2):
            optimizer.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                saved = through_a_file(optimizer.state_dict())
        (optimizer := wrap(model, name, **settings)).load_state_dict(saved)
        fit(model, optimizer, range(2, 4), my_share())
        expected = fit(
            alone := network(), getattr(headway, name)(alone.parameters(), **settings), range(4)
        )
        assert_equal_to_rounding(model.parameters(), expected.parameters())

    model = network(torch.float32)
    train(optimizer := wrap(model, "AdamWT", state_dtype=torch.int8), 1)
    optimizer.consolidate_state_dict(0)
    if dist.get_rank() == 0:
        (plain := headway.AdamWT(model.parameters())).load_state_dict(optimizer.state_dict())
        assert_same(plain.state_dict()["state"], optimizer.state_dict()["state"])

    lone = nn.Linear(2, 2, bias=False)  # which leaves one rank with nothing
    for settings, remedy in (
        ({"norm": "global"}, 'norm="tensor"'),
        ({"max_grad_norm": 1.0}, "clip before"),
        ({"projection": headway.Ball(1, "global")}, "project after"),
        ({"projection": abs}, "project after"),
    ):
        with pytest.raises(RuntimeError, match=f"ZeroRedundancyOptimizer.*{remedy}"):
            wrap(lone, "Acutum", **settings)
    optimizer = wrap(lone, "Acutum")
    optimizer.param_groups[0]["norm"] = "global"
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        optimizer.step()


def test_zero_redundancy_is_right_or_refused_on_every_rank():
    on_ranks(2, _zero)


def _fsdp1():
    for use_orig_params in (False, True):
        wrap = partial(
            FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        model = wrap(network())
        fit(model, optimizer := headway.AdamWT(model.parameters()), range(2), my_share())
        saved, optimizer = optimizer, headway.AdamWT(model.parameters())
        if use_orig_params:  # on the CPU, FSDP1 gathers even torch's own optimizers' state wrongly
            saved = saved.state_dict()
        else:
            saved = FullyShardedDataParallel.optim_state_dict(model, saved)
            saved = FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, saved)
        optimizer.load_state_dict(saved)
        fit(model, optimizer, range(2, 4), my_share())
        expected = fit(alone := network(), headway.AdamWT(alone.parameters()), range(4))
        assert_equal_to_rounding(model.state_dict().values(), expected.parameters())

        for build, fault in (
            (headway.Acutum, "Acutum's norms"),
            (headway.MuonT, "cannot be orthogonalized"),
            (partial(headway.AdamT, max_grad_norm=1.0), "max_grad_norm"),
            (partial(headway.AdamT, projection=headway.Ball(1)), "projection"),
            (partial(headway.AdamT, state_dtype=torch.int8), "8-bit"),
        ):
            with pytest.raises(RuntimeError, match=f"FSDP1.*{fault}.*fully_shard"):
                build(model.parameters())
        with pytest.raises(RuntimeError, match=r"FSDP1.*cannot be orthogonalized"):
            headway.Muon(model)
        with pytest.raises(RuntimeError, match="cannot step in backward: FSDP1"):
            headway.StepInBackward(optimizer)


def test_fsdp1_is_right_or_refused_on_every_rank():
    on_ranks(2, _fsdp1)
