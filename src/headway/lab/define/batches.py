"""Looks inside a batch, whatever it is made of."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

PADDING = -100  # the class index that torch's criteria and Transformers leave out


def count_examples(batch: Any) -> int:
    if (labels := _labels(batch)) is not None and labels.ndim == 1:  # inputs may be time-first
        return len(labels)
    return next((len(item) for item in _walk(batch) if _is_array(item) and item.ndim), 1)


def count_targets(batch: Any) -> int:
    """What a criterion's mean is over: the class indices that are not padding, if it has any."""
    labels = _labels(batch)
    return count_examples(batch) if labels is None else int((labels != PADDING).sum())


def copy_of(batch: Any) -> Any:
    """New containers and arrays, but the same other things, such as a tokenizer."""

    def clone(x: Any) -> Any:  # `deepcopy` would copy all that a tensor is a view of
        return (
            x.detach().clone().requires_grad_(x.requires_grad)
            if isinstance(x, Tensor)
            else x.copy()
        )

    return _rebuilt(batch, _is_array, clone)


def moved(batch: Any, device: torch.device) -> Any:
    """With all that has a `to` method on `device`."""
    return _rebuilt(batch, lambda x: hasattr(x, "to"), lambda x: x.to(device))


def condition_of(batch: Any) -> object:
    """Differs after any write to it, even one that happened to leave the values as they were."""
    versions = [(id(x), x._version if isinstance(x, Tensor) else 0) for x in _walk(batch)]
    return versions, digest([batch])


def digest(batches: Iterable[Any]) -> str:
    """Of their arrays, text and numbers. It holds one batch at a time."""
    whole = hashlib.sha256()
    for batch in batches:
        for item in _walk(batch):
            if _is_array(item):
                whole.update(_bytes_of(item))
            elif isinstance(item, str | int | float | bytes):
                whole.update(repr(item).encode())
    return whole.hexdigest()[:12]


def _rebuilt(batch: Any, is_converted: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    ready = {}
    for item in _walk(batch, is_leaf=is_converted):
        is_read_only = isinstance(item, Mapping) and not isinstance(item, MutableMapping)
        if is_converted(item):
            ready[id(item)] = convert(item)
        elif is_read_only or _parts(item, item is batch) is None:
            ready[id(item)] = item
    return copy.deepcopy(batch, ready)


def _labels(batch: Any) -> Tensor | None:
    found = batch.get("labels") if isinstance(batch, Mapping) else getattr(batch, "labels", None)
    if isinstance(batch, tuple | list) and len(batch) == 2:
        found = batch[1]
    return found if isinstance(found, Tensor) and found.dtype == torch.int64 else None


def _walk(item: Any, depth: int = 0, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """It and all that it holds, to a depth that ends any cycle."""
    yield item
    if depth < 8 and not (is_leaf and is_leaf(item)):
        for part in _parts(item, depth == 0) or ():
            yield from _walk(part, depth + 1, is_leaf)


def _parts(item: Any, is_batch: bool) -> list[Any] | None:
    """None unless it is a container. Any object is one if it is the batch itself."""
    if isinstance(item, Tensor | str | bytes):
        return None
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, Sequence):
        return list(item)
    if is_dataclass(item):
        return [getattr(item, field.name, None) for field in fields(item)]
    return list(vars(item).values()) if is_batch and hasattr(item, "__dict__") else None


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor) or (isinstance(item, np.ndarray) and not item.dtype.hasobject)


def _bytes_of(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    values = array if array.layout == torch.strided else array.to_sparse().coalesce().values()
    dense = values.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
