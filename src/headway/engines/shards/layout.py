"""How a tensor is spread over the ranks."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from headway.engines.shards.wrappers import dist, specs_of


@dataclass(frozen=True, eq=False)
class Split:
    """An axis is the process group along one dimension of the mesh, if that divides the tensor."""

    mesh: Any = None
    axes: frozenset[Any] = frozenset()
    offset: int = 0


_SPLITS = {id(None): Split()}  # by the id of a DTensor's spec, whose own hash is slow


def splits_of(tensors: Sequence[Tensor]) -> tuple[Split, ...]:
    return tuple([_SPLITS.get(id(spec)) or _new_split(spec) for spec in specs_of(tensors)])


def offsets(tensors: Sequence[Tensor]) -> list[int]:
    """Where each shard's first element stands among its whole tensor's."""
    return [split.offset for split in splits_of(tensors)]


def shard_count(tensor: Tensor) -> int:
    return math.prod(axis.size() for axis in splits_of([tensor])[0].axes)


def _new_split(spec: Any) -> Split:
    mesh, split = spec.mesh, _SPLITS[id(None)]
    if mesh.get_coordinate() is not None:
        locate = dist.tensor._utils.compute_local_shape_and_global_offset
        _, corner = locate(spec.shape, mesh, spec.placements)
        offset = sum(at * math.prod(spec.shape[dim + 1 :]) for dim, at in enumerate(corner))
        spread = zip(mesh.get_all_groups(), spec.placements, strict=True)
        axes = frozenset(x for x, how in spread if not how.is_replicate() and x.size() > 1)
        split = Split(mesh, axes, offset)
    _SPLITS[id(spec)] = split
    weakref.finalize(spec, _SPLITS.pop, id(spec), None)
    return split
