"""Runs the element-wise part of a program as in-place `torch._foreach` operations."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.rules.program import schedule
from headway.rules.symbols import Value


class _Instruction(NamedTuple):
    result: Value
    op: str
    args: tuple[Value, ...]
    alpha: Value | None  # for "add" and "sub": a scalar that multiplies the second argument
    in_place: bool
    last_uses: tuple[Value, ...]


def evaluate(
    roots: tuple[Value, ...],
    columns: Mapping[str, Sequence[Tensor]],
    scalars: Mapping[Value, Any],
    writable: tuple[str, ...] = (),
) -> list[Sequence[Tensor]]:
    """The `roots`, for lists of tensors. The `writable` columns may be overwritten on the way.

    A scalar is a float, a tensor with no dimensions, or a list of those tensors, one for each.
    """
    known = dict(scalars)
    for result, op, args, alpha, in_place, last_uses in _lower(roots, writable):
        if op == "tensor":
            known[result] = columns[result.name]
            continue
        first, *rest = (known[arg] for arg in args)
        keywords = {}
        if alpha is not None and isinstance(known[alpha], float):
            keywords["alpha"] = known[alpha]
        elif alpha is not None:
            rest = [torch._foreach_mul(rest[0], known[alpha])]
        if op in ("mul", "add") and isinstance(rest[0], float) and first[0].is_cpu:
            rest = [first[0].new_full((), rest[0])]  # torch would convert the float for each tensor
        elif op != "mul":  # the one operation that takes a lone tensor on every device
            rest = [[x] * len(first) if isinstance(x, Tensor) else x for x in rest]
        if op in ("maximum", "minimum"):
            op = "clamp_min" if op == "maximum" else "clamp_max"
        out = getattr(torch, f"_foreach_{op}{'_' * in_place}")(first, *rest, **keywords)
        known[result] = first if in_place else out
        for value in last_uses:
            del known[value]
    return [known[root] for root in roots]


@cache
def _lower(roots: tuple[Value, ...], writable: tuple[str, ...]) -> list[_Instruction]:
    """Fold `x ± scalar * y` into one operation, and overwrite each buffer at its last use."""
    values = [value for value in schedule(roots) if value.elementwise]
    uses = Counter([*roots, *(arg for value in values for arg in value.args)])

    def is_scaled(value: Value) -> bool:
        return (
            value.op == "mul"
            and value.elementwise
            and not value.args[1].elementwise
            and uses[value] == 1
        )

    operations: dict[Value, tuple[tuple[Value, ...], Value | None]] = {}
    for value in values:
        args, alpha = value.args, None
        if value.op in ("add", "sub") and is_scaled(args[1]):
            del operations[args[1]]
            args, alpha = (args[0], args[1].args[0]), args[1].args[1]
        operations[value] = args, alpha

    last_user = {arg: value for value, (args, _) in operations.items() for arg in args}
    instructions = []
    for value, (args, alpha) in operations.items():
        done = {a for a in args if a.elementwise and last_user[a] is value and a not in roots}
        free = {a for a in done if a.op != "tensor" or a.name in writable}
        in_place = bool(args) and args[0] in free
        instructions.append(_Instruction(value, value.op, args, alpha, in_place, tuple(done)))
    return instructions
