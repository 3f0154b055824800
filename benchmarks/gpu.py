"""Times the Triton engine beside torch's fused optimizers. `make gpu` runs it."""

import sys
from functools import partial

import torch
from torch.optim import SGD, AdamW

import headway
from headway.lab.bench.timing import race
from headway.lab.zoo import models

MODELS = {
    "densenet": models.densenet,
    "resnet50": models.resnet,
    "gpt2": models.Transformer,
    "billion": partial(models.Transformer, width=2048, depth=20, heads=16),
}
_adamw, _sgd = partial(AdamW, fused=True), partial(SGD, momentum=0.9, fused=True)
_ours = partial(headway.AdamWT, engine="triton")
# Ours, its peer, and the bytes that ours moves for each float32 parameter.
RACES = {
    "AdamWT": (_ours, _adamw, 44),
    "AdamWT bfloat16": (partial(_ours, state_dtype=torch.bfloat16), _adamw, 28),
    "AdamWT int8": (partial(_ours, state_dtype=torch.int8), _adamw, 22),
    "Acutum": (partial(headway.Acutum, engine="triton"), _sgd, 24),
    "AdamWT portable": (partial(headway.AdamWT, engine="torch"), _adamw, 44),
}


def on_device(actions, device, rounds, repeats):
    """Each action's median wall time, the device's work included."""
    wait = torch.get_device_module(device).synchronize

    def repeated(action):
        for _ in range(repeats):
            action()
        wait()

    times = race(dict(enumerate(partial(repeated, x) for x in actions)), rounds, wait, turn=0)
    return [seconds / repeats for seconds in times.values()]


def report(builders, device="cuda", rounds=5, repeats=10, copied=1 << 28):
    source, target = torch.ones(2, copied, device=device)
    (seconds,) = on_device([partial(target.copy_, source)], device, rounds, repeats)
    bandwidth = 2 * source.nbytes / seconds
    print(f"Copy bandwidth {bandwidth / 1e9:.0f} GB/s\n")
    print(
        "| Model | Optimizer | ms | Peer's ms | Ratio | Share of bandwidth |\n" + "|---" * 6 + "|"
    )
    for name, build in builders.items():
        with torch.device(device):
            params = list(build().parameters())
        for param in params:
            param.grad = torch.randn_like(param)
        size = sum(param.numel() for param in params)
        for label, (*pair, moved) in RACES.items():
            ours, peer = on_device([x(params, lr=1e-6).step for x in pair], device, rounds, repeats)
            figures = f"{ours * 1e3:.3f} | {peer * 1e3:.3f} | {ours / peer:.2f}"
            print(f"| {name} | {label} | {figures} | {moved * size / ours / bandwidth:.0%} |")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report({name: MODELS[name] for name in sys.argv[1:] or MODELS})
