"""Image workloads, held in memory and prepared a batch at a time on the run's device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway.lab.define.workload import Workload, accuracy
from headway.lab.zoo.datasets import ImageSet, Source

_MARGIN = 4  # pixels that a crop can move each way


@dataclass(frozen=True)
class Batches:
    """Examples held in memory, which is many times faster than a DataLoader for small models."""

    inputs: Tensor
    targets: Tensor
    size: int
    shuffle: bool = False
    augment: bool = False

    def to(self, device: torch.device) -> "Batches":
        return replace(self, inputs=self.inputs.to(device), targets=self.targets.to(device))

    def __len__(self) -> int:
        return -(-len(self.inputs) // self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if not self.shuffle:
            yield from zip(self.inputs.split(self.size), self.targets.split(self.size), strict=True)
            return
        for rows in torch.randperm(len(self.inputs), device=self.inputs.device).split(self.size):
            inputs = self.inputs.index_select(0, rows)
            yield crop_and_flip(inputs) if self.augment else inputs, self.targets[rows]


def crop_and_flip(images: Tensor) -> Tensor:
    """Shift each image by up to four pixels each way, and mirror half of them."""
    count, _, height, width = images.shape
    crops = functional.pad(images, [_MARGIN] * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * _MARGIN + 1, (2, count), device=images.device)
    shifted = crops[torch.arange(count, device=images.device), :, down, across]
    is_mirrored = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
    return torch.where(is_mirrored, shifted.flip(3), shifted)


def shuffled(count: int) -> Tensor:
    """The same order every time, for splitting data."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def image_workload(
    source: Source,
    kind: ImageSet,
    model: Callable[[], nn.Module],
    epochs: int,
    subset: int | None = None,
    *,
    batch: int = 128,
    grey: bool = False,
    augment: bool = False,
) -> Workload:
    """Classification, with a tenth of the training images held out for validation.

    A `subset` of the training images comes with a fifth as many test images. The workload's name
    says how its data differs from the published set, and is empty if it does not.
    """
    (images, labels), (test_images, test_labels) = (source.load(kind, x) for x in ("train", "test"))
    chosen, test = (
        shuffled(len(images))[:subset],
        shuffled(len(test_images))[: subset and subset // 5],
    )
    validation, train = chosen.tensor_split([len(chosen) // 10])

    def scaled(pixels: Tensor) -> Tensor:
        """Colour images to [-1, 1], as in the AdamT paper, and grey ones to [0, 1]."""
        if grey:
            return pixels.float().mean(dim=1) / 255
        return pixels / 127.5 - 1 if kind.shape[0] == 3 else pixels / 255

    note = ""
    if source.generated:
        note = "(generated data)"
    elif (len(chosen), len(test)) != (kind.sizes["train"], kind.sizes["test"]):
        note = f"(reduced to {len(chosen):,} + {len(test):,} images)"
    batches = Batches(scaled(images[train]), labels[train], batch, shuffle=True, augment=augment)
    return Workload(
        name=note,
        model=lambda: model().to(memory_format=torch.channels_last),
        loss=functional.cross_entropy,
        train=batches,
        validation=Batches(scaled(images[validation]), labels[validation], 500),
        test=Batches(scaled(test_images[test]), test_labels[test], 500),
        metrics={"accuracy": accuracy},
        steps=epochs * len(batches),
    )
