"""Goes between a DTensor and this rank's shard of it."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

dist: Any = torch.distributed

_PLAIN = {Tensor, torch.nn.Parameter}
_PLACE = attrgetter("placements", "mesh")


def is_sharded(kind: type) -> bool:
    return "torch.distributed.tensor" in sys.modules and issubclass(kind, dist.tensor.DTensor)


def any_sharded(tensors: Sequence[Any]) -> bool:
    kinds = set(map(type, tensors))
    return not kinds <= _PLAIN and any(map(is_sharded, kinds))


def local(tensor: Any) -> Any:
    """This rank's shard of a DTensor, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    return _each("_local_tensor", tensors, tensors)


def specs_of(tensors: Sequence[Any]) -> list[Any]:
    return _each("_spec", tensors, repeat(None))


def place(tensor: Any) -> Hashable:
    """Equal for tensors that are spread alike."""
    return _PLACE(tensor._spec) if is_sharded(type(tensor)) else None


def wrap(shard: Tensor, like: Any) -> Any:
    """The tensor of which `shard` is to this rank what `local(like)` is."""
    if not is_sharded(type(like)):
        return shard
    meta = like._spec.tensor_meta._replace(dtype=shard.dtype)
    spec = like._spec.shallow_copy_with_tensor_meta(meta)
    return dist.tensor.DTensor(shard, spec, requires_grad=False)


def spread_zeros(shape: Sequence[int], dtype: torch.dtype, like: Any) -> Any:
    """Sharded along their first dimension, over the ranks that `like` is sharded over."""
    if not is_sharded(type(like)):
        return torch.zeros(shape, dtype=dtype, device=like.device)
    placements = [x if x.is_replicate() else dist.tensor.Shard(0) for x in like.placements]
    return dist.tensor.zeros(
        shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
    )


def local_like(tensor: Any, like: Any) -> Any:
    """The part of `tensor`, whole or sharded in any way, that goes with `local(like)`."""
    if not is_sharded(type(like)):
        return arrived(tensor.full_tensor()) if is_sharded(type(tensor)) else tensor
    mesh, placements = like.device_mesh, like.placements
    if not is_sharded(type(tensor)) or tensor.device_mesh != mesh:
        whole = local_like(tensor, None).detach()
        tensor = dist.tensor.distribute_tensor(whole, mesh, placements, src_data_rank=None)
    elif tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return arrived(local(tensor))


def local_grads(grads: Sequence[Any], params: Sequence[Any]) -> list[Any]:
    """The gradients' parts that go with the parameters' shards.

    Tensor parallelism leaves some as partial sums. Those that are alike are summed in one piece.
    """
    mine, theirs = specs_of(params), specs_of(grads)
    parts, partial_sums = locals_of(grads), defaultdict(list)
    if set(map(type, parts)) != {Tensor}:
        parts = list(map(arrived, parts))
    if all(map(is_, mine, theirs)):
        return parts
    for index, (a, b) in enumerate(zip(mine, theirs, strict=True)):
        if a is b or (a and b and _PLACE(a) == _PLACE(b)):
            continue
        pairs = zip(a.placements, b.placements, strict=True) if a and b and a.mesh == b.mesh else ()
        if pairs and all(x == y or (x.is_replicate() and y.is_partial()) for x, y in pairs):
            sums = tuple(y if y.is_partial() else dist.tensor.Replicate() for y in b.placements)
            partial_sums[b.mesh, sums, parts[index].dtype].append(index)
        else:
            parts[index] = local_like(grads[index], params[index])

    for (mesh, sums, _), indices in partial_sums.items():
        joined = torch.cat([parts[index].flatten() for index in indices])
        whole = arrived(dist.tensor.DTensor.from_local(joined, mesh, sums).full_tensor())
        pieces = whole.split([parts[index].numel() for index in indices])
        for index, piece in zip(indices, pieces, strict=True):
            parts[index] = piece.view(parts[index].shape)
    return parts


def arrived(tensor: Any) -> Any:
    """The result of a collective, which torch may hand over before it is complete."""
    is_pending = isinstance(tensor, dist._functional_collectives.AsyncCollectiveTensor)
    return tensor.wait() if is_pending else tensor


def _each(name: str, tensors: Sequence[Any], defaults: Iterable[Any]) -> list[Any]:
    return list(map(getattr, tensors, repeat(name), defaults))
