"""Runs programs that round to narrow formats, whose bit operations have no foreach form."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from headway.engines.portable.foreach import Columns, copy_all, evaluate, most_temporaries, spread
from headway.engines.portable.scalars import scalars_of
from headway.engines.tensors.chunks import chunk_size, split
from headway.engines.tensors.dtypes import format_names
from headway.rules.trace.formats import conversion
from headway.rules.trace.program import Program, scalar_inputs, schedule
from headway.rules.trace.symbols import Value, wrap_int32


def run_joined(
    roots: tuple[Value, ...],
    columns: Columns,
    targets: Sequence[Sequence[Tensor]],
    scalars: Mapping[Value, Any],
    firsts: Sequence[int],
    t: int,
) -> None:
    """Write the `roots` to `targets`, worked out on each column's tensors joined end to end.

    The rounding noise comes from `t` and the elements' numbers, which count up from `firsts`.
    """
    like, sizes = targets[0][0], list(map(Tensor.numel, targets[0]))
    joined = {name: [widen(_join(column))] for name, column in columns.items()}
    if firsts:
        elements = torch.arange(sum(sizes), dtype=torch.int32, device=like.device)
        shifts = map(lambda first, at: wrap_int32(first - at), firsts, accumulate([0, *sizes]))
        torch._foreach_add_(elements.split(sizes), list(shifts))
        joined |= {"element": [elements], "tick": [elements.new_full((), wrap_int32(t))]}
    known = {key: [spread(x, sizes)] if isinstance(x, tuple) else x for key, x in scalars.items()}
    for target, (result,) in zip(targets, evaluate(roots, joined, known), strict=True):
        parts = result.to(target[0].dtype).split(sizes)
        copy_all(target, [part.view(x.shape) for part, x in zip(parts, target, strict=True)])


@cache
def joined_temporaries(roots: tuple[Value, ...]) -> int:
    """How many copies of a chunk `run_joined` holds at once."""
    inputs = [x for x in schedule(roots) if x.op in ("tensor", "element")]
    by_row = [x for x in scalar_inputs(roots) if any(y.op == "norm" for y in schedule([x]))]
    return len(inputs) + len(by_row) + most_temporaries(roots) + 1  # and a result's narrow form


def convert(
    program: Program, slots: Sequence[Tensor], dtypes: tuple[torch.dtype, ...]
) -> list[Tensor]:
    """One parameter's slots in other dtypes."""
    roots = conversion(program, format_names(tuple(x.dtype for x in slots)), format_names(dtypes))
    scalars, first = scalars_of(roots, slots[0]), 0
    copies = [torch.empty_like(x, dtype=dtype) for x, dtype in zip(slots, dtypes, strict=True)]
    for piece in split([*slots, *copies], chunk_size(slots[0], joined_temporaries(roots))):
        columns = {name: [x] for name, x in zip(program.slots, piece, strict=False)}
        run_joined(roots, columns, [[x] for x in piece[len(slots) :]], scalars, [first], 0)
        first += piece[0].numel()
    return copies


def widen(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.to(torch.int32 if x.dtype == torch.int8 else dtype).resolve_neg()


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1) for x in tensors])
