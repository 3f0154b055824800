"""Times whole `step()` calls beside torch's optimizers, in one run."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from headway.lab.bench.timing import race, seconds
from headway.lab.zoo import models
from headway.optim import Acutum, AdamWT

type Factory = Callable[..., Optimizer]


def _images(batch: int, *shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randn(batch, *shape)


def _tokens() -> Tensor:
    return torch.randint(50257, (1, 16))


# Batches are small because only the step is timed: the passes are there to disturb the caches,
# the allocator and the threads as training does.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor]]] = {
    "logreg": (partial(models.mlp, 784, 10), _images(128, 784)),
    "densenet": (models.densenet, _images(2, 3, 32, 32)),
    "lora": (lambda: models.with_lora(models.Transformer()), _tokens),
    "resnet50": (models.resnet, _images(2, 3, 64, 64)),
    "gpt2": (models.Transformer, _tokens),
}

_LOOSE = 1e9  # clipping costs the same, and leaves the shared gradients as they are


def _clipped_adamw(params: list[Tensor], lr: float) -> Optimizer:
    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(params, _LOOSE, foreach=True)

    optimizer = AdamW(params, lr, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


_sgd = partial(SGD, momentum=0.9)
FAMILIES: tuple[dict[str, Factory], ...] = (
    {
        "AdamWT": AdamWT,
        "AdamWT portable": partial(AdamWT, engine="torch"),
        "AdamW default": AdamW,
        "AdamW foreach": partial(AdamW, foreach=True),
        "AdamW fused": partial(AdamW, fused=True),
        "AdamWT bfloat16": partial(AdamWT, state_dtype=torch.bfloat16),
        "AdamWT int8": partial(AdamWT, state_dtype=torch.int8),
        "AdamWT bfloat16 clip": partial(AdamWT, state_dtype=torch.bfloat16, max_grad_norm=_LOOSE),
        "AdamW fused clip": _clipped_adamw,
    },
    {
        "Acutum": Acutum,
        "Acutum global": partial(Acutum, norm="global"),
        "Acutum decay": partial(Acutum, weight_decay=5e-4),
        "Acutum portable": partial(Acutum, engine="torch"),
        "SGD default": _sgd,
        "SGD foreach": partial(_sgd, foreach=True),
        "SGD fused": partial(_sgd, fused=True),
        "SGD fused decay": partial(_sgd, fused=True, weight_decay=5e-4),
    },
)
RATIOS = (
    ("AdamWT", "AdamW fused"),
    ("AdamWT", "AdamW default"),
    ("AdamWT portable", "AdamW foreach"),
    ("AdamWT bfloat16", "AdamW fused"),
    ("AdamWT int8", "AdamW fused"),
    ("AdamWT bfloat16 clip", "AdamW fused clip"),
    ("Acutum", "SGD fused"),
    ("Acutum global", "SGD fused"),
    ("Acutum decay", "SGD fused decay"),
    ("Acutum portable", "SGD foreach"),
)
# What a step reads and writes for each float32 parameter. Acutum reads g twice.
BYTES_MOVED = {"AdamWT": 44, "AdamW fused": 28, "Acutum": 24, "SGD fused": 20}


@dataclass(frozen=True)
class Timing:
    """Each optimizer's median step on one model."""

    model: str
    in_loop: bool
    tensors: int
    parameters: int
    seconds: dict[str, float]
    bandwidth: float  # the machine's, measured at the same time


def time_model(
    name: str, rounds: int, families: Sequence[dict[str, Factory]] = FAMILIES
) -> Iterator[Timing]:
    """Time the steps on their own, and then inside a training loop."""
    torch.manual_seed(0)
    build, make_batch = MODELS[name]
    model, batch = build(), make_batch()
    params = [param for param in model.parameters() if param.requires_grad]

    def backward() -> None:
        model.zero_grad()
        model(batch).logsumexp(-1).mean().backward()

    backward()
    for in_loop in (False, True):
        times: dict[str, float] = {}
        for family in families:
            steps = {label: make(params, lr=1e-6).step for label, make in family.items()}
            times |= race(steps, rounds, backward if in_loop else tuple)
        yield Timing(
            name, in_loop, len(params), sum(map(Tensor.numel, params)), times, memory_bandwidth()
        )


def memory_bandwidth() -> float:
    """Bytes a second read and written by the best of torch's plainest loops, on 512 MB arrays."""
    x, y = torch.ones(2, 1 << 27)
    loops: Sequence[tuple[int, Callable[[], object]]] = (
        (2, partial(x.copy_, y)),
        (2, x.neg_),
        (3, partial(x.add_, y)),
    )
    size: int = x.nbytes
    return max(streams * size / seconds(loop) for streams, loop in loops for _ in range(5))


_FIRST_STEP = """
import sys, time, torch
param = torch.zeros(1000, requires_grad=True)
param.grad = torch.ones(1000)
torch.optim.SGD([param])  # any optimizer imports much of torch
start = time.perf_counter()
import headway
getattr(headway, sys.argv[1])([param]).step()
print(time.perf_counter() - start)
"""


def first_steps(name: str = "AdamWT") -> tuple[float, float]:
    """Seconds to import headway and take a step: with no kernel kept, and in the next process."""
    command = [sys.executable, "-c", _FIRST_STEP, name]
    with tempfile.TemporaryDirectory() as folder:
        empty = os.environ | {"XDG_CACHE_HOME": folder}
        cold, warm = (float(subprocess.check_output(command, env=empty)) for _ in range(2))
    return cold, warm
