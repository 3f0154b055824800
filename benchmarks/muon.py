"""The time of a step of our Muons over torch's, and how near one the singular values come.

python benchmarks/muon.py [DEVICE]

A processor without bfloat16 instructions is very slow at torch's Muon, so the same steps in float32
are timed as a second peer. Torch's is left out once a step of it has taken over a second.
"""

import sys
from functools import partial

import torch

import headway
from headway.lab.bench.timing import race

SAME = {"lr": 1.0, "weight_decay": 0.0, "adjust_lr_fn": "match_rms_adamw"}
CYCLE = 4  # steps, of which one learns the whitening


class Float32Muon:
    """The operations of `torch.optim.Muon`, without the cast to bfloat16."""

    def __init__(self, params):
        self.params, self.buffers = params, [torch.zeros_like(x) for x in params]

    @torch.no_grad()
    def step(self):
        for param, buffer in zip(self.params, self.buffers, strict=True):
            x = param.grad.lerp(buffer.lerp_(param.grad, 0.05), 0.95)
            x = x.T if (is_tall := x.size(0) > x.size(1)) else x
            x /= x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            param.mul_(1.0).add_(x.T if is_tall else x, alpha=-0.2 * max(x.shape) ** 0.5)


OURS = {
    "MuonT": partial(headway.MuonT, orthogonalize=True, **SAME),
    "whiten=False": partial(headway.MuonT, orthogonalize=True, whiten=False, **SAME),
    "Muon": partial(headway.Muon, **SAME),
}
PEERS = {"torch's": partial(torch.optim.Muon, **SAME), "float32": Float32Muon}


def matrices(width, layers, device):
    """Those of a transformer, with Gaussian gradients."""
    torch.manual_seed(0)
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    params = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def steps(optimizer, count, device):
    for _ in range(count):
        optimizer.step()
    if device.type != "cpu":
        torch.accelerator.synchronize()


def distance_from_one(build, spread, device):
    """The root mean square over a first step, whose gradient's singular values span `spread`."""
    params = matrices(128, 1, device)
    for param in params:
        u, sizes, v = torch.linalg.svd(param.grad.cpu(), full_matrices=False)
        param.grad.copy_(u * (sizes * spread ** -torch.linspace(0, 1, len(sizes))) @ v)
    build(params).step()
    sizes = [torch.linalg.svdvals(x.detach().cpu()) / (0.2 * max(x.shape) ** 0.5) for x in params]
    return (torch.cat(sizes) - 1).square().mean().sqrt()


def main(device="cpu"):
    device, peers = torch.device(device), dict(PEERS)
    is_cpu = device.type == "cpu"
    if not is_cpu:
        del peers["float32"]
    print("| Width × layers | Peer | Its ms |", " | ".join(OURS), "|")
    print("|---|---" + "|--:" * (1 + len(OURS)) + "|")
    for width, layers in (32, 1), (64, 2), *((x, 1 if is_cpu else 12) for x in (256, 512, 1024)):
        counts = dict.fromkeys(OURS | peers, 1) | {"MuonT": CYCLE}
        actions = {
            name: partial(steps, build(matrices(width, layers, device)), counts[name], device)
            for name, build in (OURS | peers).items()
        }
        times = {name: x / counts[name] for name, x in race(actions, rounds=3).items()}
        for peer in list(peers):
            ratios = " | ".join(f"{times[name] / times[peer]:.2g}" for name in OURS)
            print(
                f"| {width} × {layers} | {peer} | {1e3 * times[peer]:,.1f} | {ratios} |", flush=True
            )
            if peer == "torch's" and times[peer] > 1:
                del peers[peer]

    builders = OURS | {"torch's": PEERS["torch's"]}
    print("\n| Added spread |", " | ".join(builders), "|\n|---" + "|--:" * len(builders) + "|")
    for spread in 1, 30, 1000:
        cells = (f"{distance_from_one(build, spread, device):.2f}" for build in builders.values())
        print(f"| {spread:,} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
