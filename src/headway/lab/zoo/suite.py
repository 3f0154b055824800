"""Six small workloads on real data, for asking which optimizer needs the fewest steps.

The first four are for developing on. The last two are for the final test alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from headway.lab.define.workload import Workload
from headway.lab.zoo import generative, models
from headway.lab.zoo.datasets import CIFAR_10, CIFAR_100, FASHION_MNIST, MNIST, ImageSet, Source
from headway.lab.zoo.images import image_workload
from headway.optim import muon_groups


def _cnn() -> nn.Module:
    stages = [
        [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
    ]
    return nn.Sequential(*stages[0], *stages[1], *stages[2], nn.Flatten(), nn.Linear(64 * 16, 10))


def _leaving_out(*names: str) -> Callable[[nn.Module], list[dict[str, object]]]:
    return partial(muon_groups, exclude=names)


def _images(
    kind: ImageSet,
    model: Callable[[], nn.Module],
    steps: int,
    batch: int,
    ends: tuple[str, ...],
    source: Source,
) -> Workload:
    workload = image_workload(source, kind, model, 1, batch=batch)
    return replace(workload, steps=steps, schedule="linear", metrics={}, groups=_leaving_out(*ends))


def _vae(source: Source) -> Workload:
    workload = _images(MNIST, partial(generative.Autoencoder, 96), 400, 64, (), source)
    return replace(workload, loss=generative.Autoencoder.negative_elbo)


def _text(source: Source) -> Workload:
    workload = generative.characters(source, width=64, depth=2, context=32, batch=16, steps=500)
    return replace(workload, groups=_leaving_out("tokens", "positions"))


def _large_batch_text(source: Source) -> Workload:
    workload = generative.characters(source, width=48, depth=1, context=16, batch=256, steps=250)
    return replace(workload, groups=_leaving_out("tokens", "positions"))


WORKLOADS: dict[str, Callable[[Source], Workload]] = {
    "suite-transformer": _text,
    "suite-cnn": partial(_images, CIFAR_10, _cnn, 400, 64, ("10",)),
    "suite-mlp": partial(
        _images, FASHION_MNIST, partial(models.mlp, 784, 96, 96, 10), 500, 128, ("5",)
    ),
    "suite-vae": _vae,
    "final-vit": partial(
        _images,
        CIFAR_100,
        partial(models.PatchTransformer, 48, 2, 100),
        500,
        64,
        ("positions", "head"),
    ),
    "final-large-batch": _large_batch_text,
}
