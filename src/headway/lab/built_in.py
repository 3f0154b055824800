"""The workloads that come with headway."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway.lab import models
from headway.lab.datasets import CIFAR_10, FASHION_MNIST, MNIST, ImageSet, Source
from headway.lab.errors import LabError, look_up
from headway.lab.workload import Workload, accuracy


@dataclass(frozen=True)
class Batches:
    """Examples held in memory, which is many times faster than a DataLoader for small models."""

    inputs: Tensor
    targets: Tensor
    size: int
    shuffle: bool = False

    def __len__(self) -> int:
        return -(-len(self.inputs) // self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if not self.shuffle:
            return zip(self.inputs.split(self.size), self.targets.split(self.size), strict=True)
        order = torch.randperm(len(self.inputs)).split(self.size)
        return ((self.inputs.index_select(0, rows), self.targets[rows]) for rows in order)


def digits(source: Source) -> Workload:
    """A small network on the 1,797 handwritten digits (Alpaydin and Kaynak) in scikit-learn."""
    from sklearn.datasets import load_digits

    if source.folder:
        raise LabError("digits comes with scikit-learn, and takes no data folder")
    pixels, labels = load_digits(return_X_y=True)
    inputs, targets = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    train, validation, test = _shuffled(len(inputs)).split([1077, 360, 360])
    return Workload(
        name="",
        model=partial(models.mlp, 64, 64, 10),
        loss=functional.cross_entropy,
        train=Batches(inputs[train], targets[train], 64, shuffle=True),
        validation=Batches(inputs[validation], targets[validation], 360),
        test=Batches(inputs[test], targets[test], 360),
        metrics={"accuracy": accuracy},
        steps=400,
    )


def _images(
    kind: ImageSet, model: Callable[[], nn.Module], epochs: int, source: Source
) -> Workload:
    """Classify in batches of 128, with a tenth of the training images held out for validation."""
    (images, labels), (test_images, test_labels) = (source.load(kind, x) for x in ("train", "test"))
    is_whole = (len(images), len(test_images)) == (kind.sizes["train"], kind.sizes["test"])
    validation, train = _shuffled(len(images)).tensor_split([len(images) // 10])

    def scaled(pixels: Tensor) -> Tensor:
        """Colour images to [-1, 1], as in the AdamT paper, and grey ones to [0, 1]."""
        return pixels / 127.5 - 1 if kind.shape[0] == 3 else pixels / 255

    batches = Batches(scaled(images[train]), labels[train], 128, shuffle=True)
    return Workload(
        name="" if is_whole else f"(reduced to {len(images):,} + {len(test_images):,} images)",
        model=model,
        loss=functional.cross_entropy,
        train=batches,
        validation=Batches(scaled(images[validation]), labels[validation], 1000),
        test=Batches(scaled(test_images), test_labels, 1000),
        metrics={"accuracy": accuracy},
        steps=epochs * len(batches),
    )


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


WORKLOADS: dict[str, Callable[[Source], Workload]] = {
    "digits": digits,
    "fashion-logreg": partial(_images, FASHION_MNIST, partial(models.mlp, 784, 10), 10),
    "mnist-mlp": partial(_images, MNIST, partial(models.mlp, 784, 256, 256, 10), 3),
    "cifar10-cnn": partial(_images, CIFAR_10, models.small_cnn, 5),
}


def workload(
    name: str, data: str | os.PathLike[str] | None = None, partial: bool = False
) -> Workload:
    """A built-in workload, with images from the folder `data` or else from the Hugging Face Hub.

    `partial` accepts a folder with part of the data set, and says so in the workload's name.
    """
    built = look_up("workload", name, WORKLOADS)(Source(Path(data) if data else None, partial))
    return replace(built, name=f"{name} {built.name}".strip())
