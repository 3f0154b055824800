"""Times steps on any device beside torch's fused optimizers, with the device's work included."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from headway.lab.bench.timing import Action, race
from headway.optim import Acutum, AdamWT, RuleOptimizer

type Factory = Callable[..., RuleOptimizer]


class Race(NamedTuple):
    ours: Factory
    peer: Callable[..., Optimizer]
    bytes_moved: int  # by ours, for each float32 parameter


_adamw, _sgd = partial(AdamW, fused=True), partial(SGD, momentum=0.9, fused=True)
RACES = {
    "AdamWT": Race(AdamWT, _adamw, 44),
    "AdamWT bfloat16": Race(partial(AdamWT, state_dtype=torch.bfloat16), _adamw, 28),
    "AdamWT int8": Race(partial(AdamWT, state_dtype=torch.int8), _adamw, 22),
    "Acutum": Race(Acutum, _sgd, 28),
}


def time_on(
    device: torch.device, actions: Sequence[Action], rounds: int = 5, repeats: int = 10
) -> list[float]:
    """Each action's median seconds, when it is queued several times and then waited for."""
    wait = partial(torch.get_device_module(device).synchronize, *[device] * (device.type == "cuda"))

    def repeated(action: Action) -> None:
        for _ in range(repeats):
            action()
        wait()

    times = race(dict(enumerate(partial(repeated, x) for x in actions)), rounds, wait, turn=0)
    return [seconds / repeats for seconds in times.values()]


def copy_bandwidth(device: torch.device, elements: int) -> float:
    """Bytes a second, read and written."""
    source, target = torch.ones(2, elements, device=device)
    (seconds,) = time_on(device, [partial(target.copy_, source)])
    return float(2 * source.nbytes / seconds)


def table(
    models: Mapping[str, Sequence[torch.Size]],
    races: Mapping[str, Race],
    device: torch.device,
    bandwidth: float,
    rounds: int = 5,
) -> Iterator[str]:
    """The lines of a Markdown table, for parameters with each of these lists of shapes."""
    yield "| Model | Optimizer | ms | Peer's ms | Ratio | Share of copy bandwidth |"
    yield "|---|---|--:|--:|--:|--:|"
    for name, shapes in models.items():
        params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        size = sum(map(Tensor.numel, params))
        for label, (*pair, moved) in races.items():
            ours, peer = time_on(device, [make(params, lr=1e-6).step for make in pair], rounds)
            figures = f"{ours * 1e3:.3f} | {peer * 1e3:.3f} | {ours / peer:.2f}"
            yield f"| {name} | {label} | {figures} | {moved * size / ours / bandwidth:.0%} |"


def shapes_of(build: Callable[[], torch.nn.Module]) -> list[torch.Size]:
    """Those of a model's trainable parameters, found without allocating them."""
    with torch.device("meta"):
        return [param.shape for param in build().parameters() if param.requires_grad]
