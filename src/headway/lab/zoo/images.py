"""Image workloads, held in memory and prepared a batch at a time on the run's device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway.lab.define.workload import Workload, accuracy
from headway.lab.zoo.datasets import ImageSet, Source

_MARGIN = 4  # pixels that a crop can move each way
_GREY = 128
_LOT = 1024  # examples


@dataclass(frozen=True)
class Batches:
    """Examples held in memory, which is many times faster than a DataLoader for small models.

    Images can stay as bytes, a quarter of the size, until `scale` makes floats of them.
    """

    inputs: Tensor
    targets: Tensor
    size: int
    shuffle: bool = False
    augment: bool = False
    scale: Callable[[Tensor], Tensor] | None = None

    def to(self, device: torch.device) -> "Batches":
        return replace(self, inputs=self.inputs.to(device), targets=self.targets.to(device))

    def __len__(self) -> int:
        return -(-len(self.inputs) // self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, targets in self._lots():
            inputs = crop_and_flip(inputs) if self.augment else inputs
            inputs = self.scale(inputs) if self.scale else inputs
            yield from zip(inputs.split(self.size), targets.split(self.size), strict=True)

    def _lots(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Several batches are prepared at once, since each operation has a fixed cost."""
        size = self.size * max(1, _LOT // self.size)
        if not self.shuffle:
            yield from zip(self.inputs.split(size), self.targets.split(size), strict=True)
            return
        for rows in torch.randperm(len(self.inputs), device=self.inputs.device).split(size):
            yield self.inputs.index_select(0, rows), self.targets[rows]


def crop_and_flip(images: Tensor) -> Tensor:
    """Shift each image of bytes within a grey margin, and mirror half of them."""
    count, _, height, width = images.shape
    padded = functional.pad(images.permute(0, 2, 3, 1), [0, 0] + [_MARGIN] * 4, value=_GREY)
    both = torch.stack([padded, padded.flip(2)]).flatten(3)
    # A crop's rows are runs of bytes, which are gathered far faster than single pixels.
    crops = both.unfold(2, height, 1).unfold(3, width * images.size(1), images.size(1))
    down, across = torch.randint(2 * _MARGIN + 1, (2, count), device=images.device)
    is_mirrored = torch.randint(2, (count,), device=images.device)
    chosen: Tensor = crops[is_mirrored, torch.arange(count, device=images.device), down, across]
    return chosen.reshape(count, height, width, -1).permute(0, 3, 1, 2)


def _to_signed_unit(pixels: Tensor) -> Tensor:
    return (pixels / 127.5).sub_(1)


def _to_unit(pixels: Tensor) -> Tensor:
    return pixels / 255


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

    def batches(pixels: Tensor, targets: Tensor, size: int, trains: bool = False) -> Batches:
        """Colour images go to [-1, 1], as in the AdamT paper, and grey ones to [0, 1]."""
        if grey:
            return Batches(pixels.float().mean(dim=1) / 255, targets, size, trains)
        scale = _to_signed_unit if kind.shape[0] == 3 else _to_unit
        return Batches(pixels, targets, size, trains, trains and augment, scale)

    note = ""
    if source.generated:
        note = "(generated data)"
    elif (len(chosen), len(test)) != (kind.sizes["train"], kind.sizes["test"]):
        note = f"(reduced to {len(chosen):,} + {len(test):,} images)"
    training = batches(images[train], labels[train], batch, trains=True)
    return Workload(
        name=note,
        model=lambda: model().to(memory_format=torch.channels_last),
        loss=functional.cross_entropy,
        train=training,
        validation=batches(images[validation], labels[validation], 500),
        test=batches(test_images[test], test_labels[test], 500),
        metrics={"accuracy": accuracy},
        steps=epochs * len(training),
    )
