"""Runs a program that orthogonalizes: its element-wise stages, and matrix products between.

The products need the most memory, so they come before anything is written.

Matrices of one shape form a stack, and stacks go through in waves of bounded size. Both go by the
whole tensors, so that they are the same on every rank.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from headway.engines.matrices.products import orthogonalize
from headway.engines.shards.layout import shard_count
from headway.engines.shards.wrappers import place
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.chunks import pack
from headway.engines.tensors.memory import dense_strides
from headway.engines.tensors.norms import Squares
from headway.rules.matrices.recipe import Recipe
from headway.rules.trace.program import Program, Stages

# Elements on each rank. On the CPU, more would leave the cache between products.
_CPU_WAVE, _ACCELERATOR_WAVE = 1 << 19, 1 << 26
# A momentum can be far smaller or larger than any float16.
_IN_RANGE = {torch.float16: torch.bfloat16, torch.complex32: torch.complex64}


def stage_dtypes(
    program: Program, param: torch.dtype, grad: torch.dtype
) -> list[tuple[Program, torch.dtype, torch.dtype]]:
    """Each element-wise program that a step runs, with its parameter's and gradient's dtypes."""
    if not program.stages:
        return [(program, param, grad)]
    (before, state, after, _), matrix = program.stages, _IN_RANGE.get(param, param)
    return [(before, matrix, grad), (state, param, grad), (after, param, matrix)]


class MatrixJob(NamedTuple):
    """`run_stage` steps a batch whose program is element-wise."""

    batch: Batch
    stages: Stages
    run_stage: Callable[[Batch], None]

    def measure(self, squares: Squares) -> None:
        """A rule that orthogonalizes takes no norms."""

    def run(self, squares: Squares | None) -> None:
        batch, (before, state, after, recipe) = self.batch, self.stages
        for wave in _waves(batch, recipe):
            part = batch.select(list(chain(*wave)))
            params, *slots, grads, steps = part.columns
            with torch.inference_mode(False):
                stacks = [_empty_stack(batch.params[rows[0]], len(rows)) for rows in wave]
                matrices = [matrix for stack in stacks for matrix in stack.unbind()]
                early_counts = [list(torch._foreach_add(steps, 0)) for _ in range(2)]

            columns = [matrices, *slots, grads, early_counts[0]]
            self.run_stage(part._replace(program=before, columns=columns))
            learned = []
            for stack, rows in zip(stacks, wave, strict=True):
                learned += orthogonalize(stack, batch.select(rows), recipe)
            columns = [params, *slots, grads, early_counts[1]]
            self.run_stage(part._replace(program=state, columns=columns))
            self.run_stage(part._replace(program=after, columns=[params, matrices, steps]))
            for factors, new in learned:
                factors.copy_(new)


def _empty_stack(like: Tensor, count: int) -> Tensor:
    """Of tensors that lie in memory as `like` does."""
    shape, strides = (count, *like.shape), (like.numel(), *dense_strides(like))
    return like.new_empty_strided(shape, strides, dtype=_IN_RANGE.get(like.dtype, like.dtype))


def _waves(batch: Batch, recipe: Recipe) -> Iterator[list[list[int]]]:
    """Each is a list of stacks, and each stack a list of rows in the batch."""
    alike = defaultdict(list)
    for row, x in enumerate(batch.owners):
        alike[x.shape, x.stride(), x.dtype, x.device, type(x), place(x)].append(row)
    stacks, loads = [], []
    for rows in alike.values():
        first = batch.owners[rows[0]]
        share = first.numel() / (_CPU_WAVE if first.is_cpu else _ACCELERATOR_WAVE)
        ranks = shard_count(first)
        # Tensors that are stacks themselves give every rank work, however few of them there are.
        count = (
            max(1, int(ranks / share))
            if recipe.stack_of(first.shape)
            else max(1, int(1 / share)) * ranks
        )
        for at in range(0, len(rows), count):
            stacks.append(rows[at : at + count])
            loads.append(share * len(stacks[-1]) / ranks)
    return (stacks[wave] for wave in pack(loads, 1))
