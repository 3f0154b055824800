"""Work that needs every shard of a tensor: sums of squares, and functions of whole matrices."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engines.shards.layout import Split, shard_count, splits_of
from headway.engines.shards.wrappers import arrived, dist, local


def sum_over_ranks(squares: Tensor, params: Sequence[Tensor]) -> None:
    """Add to each parameter's row what the ranks with its other shards have there."""
    for exchange in _exchanges(splits_of(params), squares.device):
        cells = squares.new_zeros(exchange.size, squares.size(1))
        cells.index_copy_(0, exchange.cells, squares.index_select(0, exchange.rows))
        cells = cells.to(exchange.device_type)
        for group in exchange.groups:
            dist.all_reduce(cells, group=group)
        squares.index_copy_(0, exchange.rows, cells.to(squares).index_select(0, exchange.cells))


def dealt_out(shards: Tensor, like: Any, is_stack: bool = False) -> Tensor:
    """From this rank's shards of several tensors like `like`, its share of the whole tensors.

    If each `is_stack`, the ranks share out its first dimension instead of the tensors. Experts
    that are sharded along it then stay where they are.
    """
    return _moved(shards, like, is_stack, is_return=False)


def dealt_back(wholes: Tensor, like: Any, count: int, is_stack: bool = False) -> Tensor:
    """The reverse of `dealt_out`, for `count` tensors."""
    return _moved(wholes, like, is_stack, is_return=True, count=count)


def _moved(part: Tensor, like: Any, is_stack: bool, is_return: bool, count: int = 0) -> Tensor:
    if shard_count(like) == 1:
        return part
    spread = [x if x.is_replicate() else _one_dimension_on(x) for x in like.placements]
    dealt = [x if x.is_replicate() else dist.tensor.Shard(int(is_stack)) for x in like.placements]
    source, target = (dealt, spread) if is_return else (spread, dealt)
    whole = torch.empty(count or len(part), *like.shape, device="meta")
    tensor = dist.tensor.DTensor.from_local(
        part.contiguous(), like.device_mesh, source, shape=whole.shape, stride=whole.stride()
    )
    moved: Tensor = arrived(local(tensor.redistribute(placements=target)))
    return moved


def _one_dimension_on(shard: Any) -> Any:
    strided = {"split_factor": shard.split_factor} if hasattr(shard, "split_factor") else {}
    return type(shard)(shard.dim + 1, **strided)


class _Exchange(NamedTuple):
    """One all-reduce's buffer, in which the ranks that share a tensor write to the same cell."""

    groups: list[Any]
    device_type: str
    size: int
    rows: Tensor
    cells: Tensor


@lru_cache(maxsize=16)
def _exchanges(splits: tuple[Split, ...], device: torch.device) -> list[_Exchange]:
    """One for each mesh, where a mesh also serves the tensors on its sub-meshes."""
    meshes = sorted(dict.fromkeys(x.mesh for x in splits if x.axes), key=lambda x: -x.size())
    axes_of = {mesh: mesh.get_all_groups() for mesh in meshes}
    served = defaultdict(list)
    for row, split in enumerate(splits):
        if split.axes:
            served[next(x for x in meshes if split.axes.issubset(axes_of[x]))].append(row)

    exchanges = []
    for mesh, rows in served.items():
        groups = axes = [x for x in axes_of[mesh] if any(x in splits[i].axes for i in rows)]
        if len(axes) > 1 and mesh.size() == dist.get_world_size():
            groups, axes = [dist.group.WORLD], axes_of[mesh]
        cells, size = [], 0
        for row in rows:
            cell, count = 0, 1  # ranks apart along any other axis hold other copies of the tensor
            for axis in axes:
                if axis not in splits[row].axes:
                    cell, count = cell * axis.size() + axis.rank(), count * axis.size()
            cells.append(size + cell)
            size += count
        indices = (torch.tensor(x, device=device) for x in (rows, cells))
        exchanges.append(_Exchange(groups, mesh.device_type, size, *indices))
    return exchanges
