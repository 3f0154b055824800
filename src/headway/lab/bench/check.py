"""`headway check`: do the engines work on this machine, and how fast? It needs no extra."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from time import perf_counter

import torch

import headway
from headway.engines.dispatch import choice
from headway.lab.bench import devices
from headway.lab.errors import LabError
from headway.lab.zoo import models
from headway.optim import Acutum, AdamWT

_FORMS: dict[str, tuple[devices.Factory, torch.dtype]] = {
    **{label: (race.ours, torch.float32) for label, race in devices.RACES.items()},
    "AdamWT, bfloat16 parameters": (AdamWT, torch.bfloat16),
    "Acutum, float16 parameters": (Acutum, torch.float16),
}
_MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "densenet": models.densenet,
    "resnet50": models.resnet,
}


def check(device: str | None = None) -> int:
    """Print a block to paste into a bug report, and return 1 if anything failed."""
    place, has_failed = _usable(device), False
    print("```", *_machine(place), "", sep="\n")
    for label, (make, dtype) in _FORMS.items():
        start = perf_counter()
        engine, fault = _try(make, torch.zeros(1, dtype=dtype, device=place))
        outcome = f"FAILED: {fault}" if fault else f"passed in {perf_counter() - start:.1f} s"
        print(f"{label} ({engine}): {outcome}", flush=True)
        has_failed |= bool(fault)
    if not has_failed:
        bandwidth = devices.copy_bandwidth(place, 1 << 25)
        print(f"\nCopy bandwidth {bandwidth / 1e9:.0f} GB/s. The peers are fused AdamW and SGD.\n")
        shapes = {name: devices.shapes_of(build) for name, build in _MODELS.items()}
        for line in devices.table(shapes, devices.RACES, place, bandwidth, rounds=3):
            print(line, flush=True)
    print("```")
    return int(has_failed)


def _usable(name: str | None) -> torch.device:
    try:
        device = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        if (found := torch.zeros(1, device=device).device).type != "meta":
            return found
    except (RuntimeError, AssertionError, ImportError):
        pass
    raise LabError(f"this machine has no device {name}")


def _machine(device: torch.device) -> Iterator[str]:
    def installed(name: str) -> str:
        try:
            return f"{name} {version(name)}"
        except PackageNotFoundError:
            return f"no {name}"

    libraries = ", ".join(map(installed, ("numba", "triton")))
    yield f"headway {headway.__version__}, torch {torch.__version__}, {libraries}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    if device.type == "cpu":
        yield f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    else:
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        yield f"{device}: {name_of(device)}"


def _try(make: devices.Factory, like: torch.Tensor) -> tuple[str, str | None]:
    """The engine that `auto` wants for tensors like this one, and what is wrong with it."""
    name = choice.wanted("auto", like)
    if name == "torch":
        return name, _portable_fault(make, like)
    if isinstance(engine := choice.load(name), str):
        return name, engine
    from headway.engines.dispatch.trust import fault_of  # which needs Numba
    from headway.engines.fused.variants import KINDS, Form, variants_of

    optimizer = make([like])
    program = optimizer.rule.read(optimizer.defaults)[0]
    kind = KINDS.index((like.dtype, like.dtype))
    if like.dtype == torch.float16 and not engine.has_float16:
        return "torch", _portable_fault(make, like)
    return name, fault_of(
        engine, Form(variants_of(program, optimizer.state_dtype), kind, like.device)
    )


def _portable_fault(make: devices.Factory, like: torch.Tensor) -> str | None:
    """Compare a few steps on the device with the same steps on the CPU."""

    def trained(device: torch.device | str) -> torch.Tensor:
        draw = partial(torch.randn, 5000, generator=torch.Generator().manual_seed(0))
        params = [torch.zeros(5000, dtype=like.dtype, device=device) for _ in range(6)]
        optimizer = make(params, engine="torch")
        for _ in range(3):
            for param in params:
                param.grad = draw().to(param)
            optimizer.step()
        return torch.cat(params).cpu().float()

    try:
        actual, expected = trained(like.device), trained("cpu")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    gap = float((actual - expected).norm() / expected.norm())
    return None if gap < 1e-3 else f"it ends {gap:.2%} from where the CPU does"
