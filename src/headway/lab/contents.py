"""Looks inside a batch, whatever it is made of."""

import copy
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

PADDING = -100  # the class index that torch's criteria and Transformers leave out


def arrays_in(batch: Any, depth: int = 6) -> Iterator[Any]:
    """Its tensors and NumPy arrays. The `depth` stops at objects that refer to each other."""
    if isinstance(batch, Tensor) or (isinstance(batch, np.ndarray) and not batch.dtype.hasobject):
        yield batch
    elif depth:
        for part in _parts(batch):
            yield from arrays_in(part, depth - 1)


def _parts(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, tuple | list):
        return batch
    if is_dataclass(batch):
        return [getattr(batch, field.name, None) for field in fields(batch)]
    return getattr(batch, "__dict__", {}).values()


def weight_of(batch: Any) -> int:
    """The class indices among its targets that are not padding, or else its examples."""
    targets = batch.get("labels") if isinstance(batch, Mapping) else getattr(batch, "labels", None)
    if isinstance(batch, tuple | list) and len(batch) == 2:
        targets = batch[1]
    if isinstance(targets, Tensor) and targets.dtype == torch.int64:
        return int((targets != PADDING).sum())
    return next((len(array) for array in arrays_in(batch) if array.ndim), 1)


def copy_of(batch: Any) -> Any:
    """Left to itself, `deepcopy` would copy all the data that a tensor is a view of."""
    clones = {id(x): x.clone() for x in arrays_in(batch) if isinstance(x, Tensor)}
    return copy.deepcopy(batch, clones)


def digest(content: Any) -> str:
    """Of the arrays in it, or of how it prints if it has none, as a batch of text does."""
    whole, arrays = hashlib.sha256(), list(arrays_in(content))
    for part in map(_bytes_of, arrays) if arrays else [without_addresses(str(content)).encode()]:
        whole.update(part)
    return whole.hexdigest()[:12]


def _bytes_of(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    flat = array.detach().cpu().to_dense().resolve_conj().contiguous().view(-1)
    return flat.view(torch.uint8).numpy()


def without_addresses(text: str) -> str:
    """A repr that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
