"""Times steps on a GPU beside torch's fused optimizers. `make gpu` runs it."""

import sys
from functools import partial
from time import perf_counter

import torch

import headway
from headway.lab.bench import devices
from headway.lab.bench.timing import race
from headway.lab.zoo import models

MODELS = {
    "densenet": models.densenet,
    "lora": lambda: models.with_lora(models.Transformer()),
    "resnet50": models.resnet,
    "gpt2": models.Transformer,
    "billion": partial(models.Transformer, width=2048, depth=20, heads=16),
}
_, ADAMW, _ = devices.RACES["AdamWT"]
PORTABLE = {
    f"{label} portable": each._replace(ours=partial(each.ours, engine="torch"))
    for label, each in devices.RACES.items()
}


def clipped_adamw(params, lr):
    def clip(*_):
        torch.nn.utils.clip_grad_norm_(params, 1e9)

    optimizer = ADAMW(params, lr=lr)
    optimizer.register_step_pre_hook(clip)
    return optimizer


CLIPPED = {
    "AdamWT clip": devices.Race(partial(headway.AdamWT, max_grad_norm=1e9), clipped_adamw, 48)
}


def costs(shapes, races):
    """What the table leaves out: the first step, the host's time and the temporaries."""
    params = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    print("| Optimizer | First step, s | Host's ms | Peer's host's ms | Temporaries, MB |")
    print("|---|--:|--:|--:|--:|")
    for label, (ours, peer, _) in races.items():
        steps = {make: make(params, lr=1e-6).step for make in (ours, peer)}
        start = perf_counter()
        steps[ours]()
        first = perf_counter() - start
        host = race(steps, 3, torch.cuda.synchronize, turn=0.03)
        torch.cuda.reset_peak_memory_stats()
        steps[ours]()
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        times = f"{first:.2f} | {host[ours] * 1e3:.3f} | {host[peer] * 1e3:.3f}"
        print(f"| {label} | {times} | {extra / 1e6:.1f} |")
    print()


if __name__ == "__main__":
    device, fused = torch.device("cuda"), devices.RACES | CLIPPED
    shapes = {name: devices.shapes_of(MODELS[name]) for name in sys.argv[1:] or MODELS}
    bandwidth = devices.copy_bandwidth(device, 1 << 28)
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth / 1e9:.0f} GB/s\n"
    )
    some = {name: shapes[name] for name in ("densenet", "gpt2") if name in shapes}
    for name, its_shapes in some.items():
        print(f"{name}:")
        costs(its_shapes, fused | PORTABLE)
    print(*devices.table(shapes, fused, device, bandwidth), "", sep="\n")
    print(*devices.table(some, PORTABLE, device, bandwidth, rounds=2), sep="\n")
