"""Runs a program that orthogonalizes: its two element-wise stages, and matrix products between.

Matrices of one shape form a stack, and stacks go through in waves of bounded size. Both go by the
whole tensors, so that they are the same on every rank.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from headway.engines.chunks import pack
from headway.engines.memory import dense_strides
from headway.engines.newton_schulz import orthogonalize
from headway.engines.planning import plan
from headway.engines.shards.collectives import on_whole_tensors
from headway.engines.shards.layout import shard_count
from headway.engines.shards.wrappers import place
from headway.engines.work import Batch
from headway.rules.program import Stages

# Elements on each rank. On the CPU, more would leave the cache between products.
_CPU_WAVE, _ACCELERATOR_WAVE = 1 << 19, 1 << 26
# A momentum can be far smaller or larger than any float16.
_IN_RANGE = {torch.float16: torch.bfloat16, torch.complex32: torch.complex64}


def is_matrix(param: Tensor) -> bool:
    """Whether it has several rows and columns, once all but its first dimension are joined."""
    shape = param.shape
    return len(shape) > 1 and 1 < shape[0] < shape.numel()


def run(checked: Sequence[Batch], engine: str) -> None:
    """Step batches that a plan has already checked, of which some orthogonalize."""
    plan([batch for batch in checked if not batch.program.stages], engine, inspect=False).run()
    for batch in checked:
        if stages := batch.program.stages:
            _run_stages(batch, stages, engine)


def _run_stages(batch: Batch, stages: Stages, engine: str) -> None:
    whole = partial(orthogonalize, precision=stages.precision)
    for wave in _waves(batch):
        rows = batch.select(list(chain(*wave)))
        params, *slots, grads, steps = rows.columns
        with torch.inference_mode(False):
            stacks = [_empty_stack(batch.params[each[0]], len(each)) for each in wave]
            parts = [part for stack in stacks for part in stack.unbind()]
            spare_counts = list(torch._foreach_add(steps, 0))  # only the last stage may count

        before = replace(rows, program=stages.before, columns=[parts, *slots, grads, spare_counts])
        plan([before], engine, inspect=False).run()
        for stack, positions in zip(stacks, wave, strict=True):
            stack.copy_(on_whole_tensors(whole, stack, batch.owners[positions[0]]))
        after = replace(rows, program=stages.after, columns=[params, parts, steps])
        plan([after], engine, inspect=False).run()


def _empty_stack(like: Tensor, count: int) -> Tensor:
    """Of tensors that lie in memory as `like` does."""
    shape, strides = (count, *like.shape), (like.numel(), *dense_strides(like))
    return like.new_empty_strided(shape, strides, dtype=_IN_RANGE.get(like.dtype, like.dtype))


def _waves(batch: Batch) -> Iterator[list[list[int]]]:
    """Each is a list of stacks, and each stack a list of positions in the batch."""
    alike = defaultdict(list)
    for position, x in enumerate(batch.owners):
        alike[x.shape, x.stride(), x.dtype, x.device, type(x), place(x)].append(position)
    stacks, loads = [], []
    for positions in alike.values():
        first = batch.owners[positions[0]]
        share = first.numel() / (_CPU_WAVE if first.is_cpu else _ACCELERATOR_WAVE)
        ranks = shard_count(first)
        count = max(1, int(1 / share)) * ranks
        for at in range(0, len(positions), count):
            stacks.append(positions[at : at + count])
            loads.append(share * len(stacks[-1]) / ranks)
    return (stacks[wave] for wave in pack(loads, 1))
