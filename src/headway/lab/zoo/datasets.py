"""Data sets, checked before use. Images are in the Hub's Parquet layout, and decoded once."""

import hashlib
import io
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import numpy.typing as npt
import platformdirs
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image
from torch import Tensor

from headway.lab.errors import LabError
from headway.lab.files import writing_whole

type Split = Literal["train", "test"]
type Arrays = tuple[npt.NDArray[np.uint8], npt.NDArray[np.int64]]


@dataclass(frozen=True)
class ImageSet:
    title: str
    hub_id: str
    folder: str
    brightness: float  # the mean pixel, from 0 to 1: all that tells MNIST's files from Fashion's
    columns: tuple[str, str] = "image", "label"
    classes: int = 10
    shape: tuple[int, int, int] = 3, 32, 32  # channels, height, width
    sizes: dict[Split, int] = field(kw_only=True)


_LIKE_MNIST = partial(ImageSet, shape=(1, 28, 28), sizes={"train": 60_000, "test": 10_000})
_CIFAR = partial(ImageSet, sizes={"train": 50_000, "test": 10_000})
MNIST = _LIKE_MNIST("MNIST", "ylecun/mnist", "mnist", 0.131)
FASHION_MNIST = _LIKE_MNIST(
    "Fashion-MNIST", "zalando-datasets/fashion_mnist", "fashion_mnist", 0.286
)
CIFAR_10 = _CIFAR("CIFAR-10", "uoft-cs/cifar10", "plain_text", 0.473, ("img", "label"))
CIFAR_100 = _CIFAR("CIFAR-100", "uoft-cs/cifar100", "cifar100", 0.478, ("img", "fine_label"), 100)
SVHN = ImageSet(
    "SVHN", "ufldl-stanford/svhn", "cropped_digits", 0.451, sizes={"train": 73_257, "test": 26_032}
)
_SHAKESPEARE_LENGTH = 1_115_394


@dataclass(frozen=True)
class Source:
    """Where data comes from: a folder, or else the Hub."""

    folder: Path | None = None
    partial: bool = False  # accept part of a set
    stand_in: bool = False  # use grey CIFAR-10 in place of SVHN
    generated: bool = False  # noise of the right shape, for trying the machinery

    def shakespeare(self) -> tuple[str, str]:
        """The text, and a note if it is not the whole of Tiny Shakespeare."""
        if self.generated:
            return "".join(map(str, range(1000))), "(generated data)"
        path = (self.folder or Path()).expanduser() / "tinyshakespeare.txt"
        if not self.folder or not path.is_file():
            raise LabError(
                f"pass --data with a folder that holds {path.name}: karpathy/char-rnn's input.txt"
            )
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise LabError(
                f"{path} is not UTF-8 ({error.reason}); save it again as UTF-8"
            ) from None
        if "\0" in text:  # which UTF-16 and UTF-32 without a mark decode to
            raise LabError(
                f"{path} has zero bytes, so it is not UTF-8 text; save it again as UTF-8"
            )
        if len(text) == _SHAKESPEARE_LENGTH:
            return text, ""
        if not self.partial or len(text) < 3000:
            raise LabError(
                f"{path} has {len(text):,} characters, not the set's {_SHAKESPEARE_LENGTH:,}"
            )
        return text, f"(another text, of {len(text):,} characters)"

    def load(self, kind: ImageSet, split: Split) -> tuple[Tensor, Tensor]:
        """Images as bytes, shaped (count, channels, height, width), and their labels."""
        if self.generated:
            noise = torch.Generator().manual_seed(len(split))
            pixels = torch.randint(256, (40, *kind.shape), generator=noise, dtype=torch.uint8)
            return pixels, torch.arange(40) % kind.classes
        path, *others = paths = self._find(kind, split)
        images, labels = map(
            np.concatenate, zip(*(_decode_once(x, kind) for x in paths), strict=True)
        )
        path = path.with_name(f"{split}-*.parquet") if others else path
        problem = None
        if labels.min() < 0 or labels.max() >= kind.classes:
            problem = f"its labels run from {labels.min()} to {labels.max()}"
        elif abs((brightness := images.mean() / 255) - kind.brightness) > 0.04:
            problem = f"its mean pixel is {brightness:.3f}, not {kind.brightness}"
        elif len(images) > kind.sizes[split]:
            problem = f"it has {len(images):,} images, not {kind.sizes[split]:,}"
        if problem:
            raise LabError(f"{path} is not {kind.title}'s {split} set: {problem}")
        if len(images) < kind.sizes[split] and not self.partial:
            raise LabError(
                f"{path} has {len(images):,} of {kind.title}'s {kind.sizes[split]:,} {split} "
                "images; pass --partial to use it all the same"
            )
        return torch.from_numpy(images), torch.from_numpy(labels)

    def _find(self, kind: ImageSet, split: Split) -> list[Path]:
        """The split's shards, in order."""
        name = f"{split}-00000-of-00001.parquet"
        if self.folder is None:
            return [_download(kind, name)]
        root = self.folder.expanduser()
        for folder in root / kind.folder, root:
            if paths := sorted(folder.glob(f"{split}-[0-9]*-of-[0-9]*.parquet")):
                return _whole_set(paths)
        raise LabError(f"{kind.title} is missing: no {name} in {root} or in {root / kind.folder}")


def _whole_set(shards: list[Path]) -> list[Path]:
    """Their names may end in a hash, as older uploads' do."""
    numbered = {x: m for x in shards if (m := re.fullmatch(r"\w+-(\d+)-of-(\d+)(-\w+)?", x.stem))}
    places = [(int(match[1]), int(match[2])) for match in numbered.values()]
    if not places or places != [(index, len(places)) for index in range(len(places))]:
        names = ", ".join(shard.name for shard in shards)
        raise LabError(f"{shards[0].parent} lacks a shard, or mixes two sets of them: {names}")
    return list(numbered)


def _download(kind: ImageSet, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(kind.hub_id, f"{kind.folder}/{name}", repo_type="dataset"))
    except Exception as error:
        raise LabError(
            f"cannot download {kind.title} from {kind.hub_id} ({type(error).__name__}); "
            f"pass --data with a folder that holds its {name}"
        ) from None


def _decode_once(path: Path, kind: ImageSet) -> Arrays:
    content = path.read_bytes()
    key = hashlib.sha256(content + repr((kind.columns, kind.shape)).encode()).hexdigest()
    cached = platformdirs.user_cache_path("headway") / f"{key[:32]}.npz"
    unusable = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
    with suppress(*unusable), cached.open("rb") as file, np.load(file) as arrays:
        return arrays["images"], arrays["labels"]
    images, labels = _decode(path, content, kind)
    with suppress(OSError), writing_whole(cached) as output:  # failing only costs time
        np.savez(output, images=images, labels=labels)
    return images, labels


def _decode(path: Path, content: bytes, kind: ImageSet) -> Arrays:
    try:
        table = pyarrow.parquet.read_table(pyarrow.BufferReader(content))
    except (pyarrow.ArrowException, OSError):
        raise LabError(f"{path} is truncated, or is not a Parquet file") from None
    if not set(kind.columns) <= set(table.column_names) or not len(table):
        found = f"{len(table):,} rows with columns {', '.join(table.column_names)}"
        raise LabError(f"{path} is not {kind.title}: it has {found}, not {', '.join(kind.columns)}")

    images, labels = np.empty((len(table), *kind.shape), np.uint8), np.empty(len(table), np.int64)
    for row, (cell, label) in enumerate(
        zip(*(table[name].to_pylist() for name in kind.columns), strict=True)
    ):
        try:
            encoded = cell if isinstance(cell, bytes) else cell["bytes"]
            image = np.asarray(Image.open(io.BytesIO(encoded)))
            pixels = np.atleast_3d(image).transpose(2, 0, 1)
            labels[row] = label
        except (OSError, SyntaxError, TypeError, KeyError, ValueError):
            raise LabError(f"{path} has a damaged image or label in row {row}") from None
        if pixels.shape != kind.shape:
            raise LabError(
                f"{path} is not {kind.title}: row {row} has shape {pixels.shape}, not {kind.shape}"
            )
        images[row] = pixels
    return images, labels
