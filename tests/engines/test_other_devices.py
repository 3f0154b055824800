"""What the portable engine asks of a GPU. Meta tensors take its branches for one."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import OPTIMIZERS, Subject, assert_follows, parameters, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import headway
from headway.engines.portable import foreach
from headway.engines.state.creation import new_state
from headway.engines.tensors import devices

EVERYTHING = {"max_grad_norm": 1.0, "projection": headway.Ball(1)}


class Watcher(TorchDispatchMode):
    """Counts a GPU's launches, and the most bytes that temporaries hold at once."""

    def __init__(self):
        super().__init__()
        self.launches, self.held, self.most, self.dtypes = 0, 0, 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0]
        if name.startswith("_foreach") and name != "_foreach_norm" and args[0][0].is_meta:
            result = None if name.endswith("_") else list(map(torch.empty_like, args[0]))  # quicker
        else:
            result = function(*args, **kwargs or {})
        given, made = (
            [x for x in tree_leaves(part) if isinstance(x, torch.Tensor) and x.is_meta]
            for part in (args, result)
        )
        old = {id(x.untyped_storage()) for x in given}
        for storage in {x.untyped_storage() for x in made if id(x.untyped_storage()) not in old}:
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        self.dtypes |= {x.dtype for x in made}
        if (given or made) and not function.is_view and "empty" not in name:
            lists = [
                x for x in args if isinstance(x, list) and x and isinstance(x[0], torch.Tensor)
            ]
            layouts = {tuple((x.shape, x.stride()) for x in each) for each in lists}
            self.launches += len(lists[0]) if "foreach" in name and len(layouts) > 1 else 1
        return result

    def _hold(self, size):
        self.held += size
        self.most = max(self.most, self.held)


def watch(subject, shapes, dtype=torch.float32, lr=0.1, **options):
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = Subject(*OPTIMIZERS[subject], "auto")(params, **options)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.state.update(_first_state(optimizer))
    with Watcher() as watcher:
        optimizer.step()
    return watcher


def _first_state(optimizer):
    program, dtype = optimizer.rule.read(optimizer.defaults)[0], optimizer.state_dtype
    return {x: new_state(x, program, dtype, False) for x in optimizer.param_groups[0]["params"]}


@pytest.mark.slow
@pytest.mark.parametrize("subject", [name for name in OPTIMIZERS if "muon" not in name])
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        (torch.float32, None),
        (torch.float64, None),
        (torch.float16, None),
        (torch.float32, torch.int8),
    ],
    ids=str,
)
def test_temporaries_stay_under_256_mb(subject, dtype, state_dtype):
    if not getattr(headway, OPTIMIZERS[subject][0]).rule.ratios and state_dtype:
        state_dtype = torch.bfloat16
    size = 30_000_000 if dtype == torch.float32 and not state_dtype else 9_000_000
    shapes = [(size // 100, 100), *[(400_000,)] * (size // 1_000_000)]
    assert 30e6 < watch(subject, shapes, dtype, state_dtype=state_dtype, **EVERYTHING).most < 256e6


@pytest.mark.parametrize("subject", ["adamwt", "acutum", "acutum-global"])
def test_launches_do_not_grow_with_the_tensors(subject):
    few, many = (watch(subject, [(3, 4), (5,)] * count, **EVERYTHING) for count in (4, 20))
    assert few.launches == many.launches < 100


@pytest.mark.parametrize("subject", OPTIMIZERS)
def test_joining_small_tensors_changes_no_result(subject, monkeypatch):
    monkeypatch.setattr(foreach, "_is_worth_joining", lambda tensors: True)
    params = parameters([(3, 4), (), (0,), (2, 3, 4, 5)])
    params[3] = params[3].detach().to(memory_format=torch.channels_last).requires_grad_()
    make = Subject(*OPTIMIZERS[subject], "torch")
    paper = make.paper(params)
    assert_follows(train(make(params), paper=paper), paper)


@pytest.mark.parametrize("subject", OPTIMIZERS)
def test_a_device_without_float64_is_asked_for_none(subject, monkeypatch):
    monkeypatch.setattr(devices, "_has_float64", lambda device: device.type != "meta")
    lr = torch.empty((), device="meta")
    dtypes = watch(subject, [(3, 4)] * 6, torch.bfloat16, lr=lr, **EVERYTHING).dtypes
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


def test_intels_gpus_say_whether_they_have_float64(monkeypatch):
    cards = [SimpleNamespace(has_fp64=False), SimpleNamespace(has_fp64=True)]
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: cards[device.index])
    widest = [devices.widest_dtype(torch.device(name)) for name in ("xpu:0", "xpu:1", "mps")]
    assert widest == [torch.float32, torch.float64, torch.float32]


def test_a_capture_on_any_accelerator_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(devices, "_backends_with_graphs", devices._backends_with_graphs.__wrapped__)
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        train(headway.AdamT(parameters(), capturable=True), 1)


def test_state_that_shares_memory_is_parted_on_any_device():
    params = [torch.empty(4, device="meta") for _ in range(3)]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer, memory = headway.Acutum(params), torch.empty(12, device="meta")
    optimizer.step()
    slots = memory[:4], memory[3:7], memory[7:11]
    for param, slot in zip(params, slots, strict=True):
        optimizer.state[param]["momentum_buffer"] = slot
    optimizer.step()
    kept = [optimizer.state[x]["momentum_buffer"] is y for x, y in zip(params, slots, strict=True)]
    assert kept == [False, False, True]
