"""Small workloads on real data, for asking which optimizer needs the fewest steps.

Those named suite are for developing on. Those named final are for a final test alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway.lab.define.workload import Workload
from headway.lab.zoo import generative, models
from headway.lab.zoo.datasets import CIFAR_10, CIFAR_100, FASHION_MNIST, MNIST, ImageSet, Source
from headway.lab.zoo.images import image_workload


def _cnn() -> nn.Module:
    stages = [
        [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
    ]
    return nn.Sequential(*stages[0], *stages[1], *stages[2], nn.Flatten(), nn.Linear(64 * 16, 10))


class _GatedBlock(nn.Module):
    """As in Llama: rotary positions, a gated feed-forward layer, RMS norms and no biases."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        linear, self.heads = partial(nn.Linear, bias=False), heads
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.query, self.key, self.value, self.merge = (linear(width, width) for _ in range(4))
        self.gate, self.up = linear(width, 2 * width), linear(width, 2 * width)
        self.down = linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed, pairs = self.norms[0](x), x.size(2) // self.heads // 2
        places, rates = (torch.arange(count, device=x.device) for count in (x.size(1), pairs))
        turns = (1j * places[:, None, None] * 1000.0 ** (-rates / pairs)).exp()

        def rotated(y: Tensor) -> Tensor:
            numbers = torch.view_as_complex(y.float().unflatten(2, (self.heads, pairs, 2)))
            return torch.view_as_real(numbers * turns).flatten(3).to(y.dtype).transpose(1, 2)

        value = self.value(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(
            rotated(self.query(normed)), rotated(self.key(normed)), value, is_causal=True
        )
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        output: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return output


def _gated_transformer(vocabulary: int, width: int) -> nn.Module:
    blocks = (_GatedBlock(width, heads=2) for _ in range(2))
    head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head)


def _row_transformer() -> nn.Module:
    """Its tokens are 14 strips of a 28 × 28 image, and it is read at the last of them."""
    strips = nn.Flatten(), nn.Unflatten(1, (14, 56)), nn.Linear(56, 48)
    blocks = (_GatedBlock(48, heads=2) for _ in range(2))
    return nn.Sequential(*strips, *blocks, _Last(), nn.RMSNorm(48), nn.Linear(48, 10))


class _Last(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, -1]


def _images(
    kind: ImageSet,
    model: Callable[[], nn.Module],
    steps: int,
    batch: int,
    source: Source,
) -> Workload:
    workload = image_workload(source, kind, model, 1, batch=batch)
    return replace(workload, steps=steps, schedule="linear", metrics={})


def _vae(source: Source) -> Workload:
    workload = _images(MNIST, partial(generative.Autoencoder, 96), 400, 64, source)
    return replace(workload, loss=generative.Autoencoder.negative_elbo)


def _gated_text(source: Source) -> Workload:
    workload = generative.characters(source, width=64, depth=2, context=32, batch=48, steps=600)
    model = partial(_gated_transformer, len(set(source.shakespeare()[0])), 64)
    return replace(workload, model=model, warmup=0.1, max_grad_norm=1.0)


def _strips(source: Source) -> Workload:
    workload = _images(FASHION_MNIST, _row_transformer, 200, 96, source)
    return replace(workload, warmup=0.1, max_grad_norm=1.0)


WORKLOADS: dict[str, Callable[[Source], Workload]] = {
    "suite-transformer": partial(
        generative.characters, width=64, depth=2, context=32, batch=16, steps=500
    ),
    "suite-cnn": partial(_images, CIFAR_10, _cnn, 400, 64),
    "suite-mlp": partial(_images, FASHION_MNIST, partial(models.mlp, 784, 96, 96, 10), 500, 128),
    "suite-vae": _vae,
    "final-vit": partial(
        _images,
        CIFAR_100,
        partial(models.PatchTransformer, 48, 2, 100),
        500,
        64,
    ),
    "final-large-batch": partial(
        generative.characters, width=48, depth=1, context=16, batch=256, steps=250
    ),
    "final-gated": _gated_text,
    "final-strips": _strips,
}
