"""The workloads that come with headway."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from headway.lab.define.workload import Workload, accuracy
from headway.lab.errors import LabError, look_up
from headway.lab.zoo import models, suite
from headway.lab.zoo.datasets import CIFAR_10, FASHION_MNIST, MNIST, Source
from headway.lab.zoo.images import Batches, image_workload, shuffled


def digits(source: Source) -> Workload:
    """A small network on the 1,797 handwritten digits (Alpaydin and Kaynak) in scikit-learn."""
    from sklearn.datasets import load_digits

    if source.folder:
        raise LabError("digits comes with scikit-learn, and takes no data folder")
    pixels, labels = load_digits(return_X_y=True)
    inputs, targets = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    train, validation, test = shuffled(len(inputs)).split([1077, 360, 360])
    return Workload(
        name="",
        model=partial(models.mlp, 64, 64, 64, 64, 10),
        loss=functional.cross_entropy,
        train=Batches(inputs[train], targets[train], 128, shuffle=True),
        validation=Batches(inputs[validation], targets[validation], 360),
        test=Batches(inputs[test], targets[test], 360),
        metrics={"accuracy": accuracy},
        schedule="cosine",
        steps=60,
    )


WORKLOADS: dict[str, Callable[[Source], Workload]] = {
    "digits": digits,
    "fashion-logreg": lambda source: image_workload(
        source, FASHION_MNIST, partial(models.mlp, 784, 10), 10
    ),
    "mnist-mlp": lambda source: image_workload(
        source, MNIST, partial(models.mlp, 784, 256, 256, 10), 3
    ),
    "cifar10-cnn": lambda source: image_workload(source, CIFAR_10, models.small_cnn, 5),
    **suite.WORKLOADS,
}


def workload(
    name: str, data: str | os.PathLike[str] | None = None, partial: bool = False
) -> Workload:
    """A built-in workload, with images from the folder `data` or else from the Hugging Face Hub.

    `partial` accepts a folder with part of the data set, and says so in the workload's name.
    """
    built = look_up("workload", name, WORKLOADS)(Source(Path(data) if data else None, partial))
    return replace(built, name=f"{name} {built.name}".strip())
