"""Runs the element-wise part of a program as in-place `torch._foreach` operations."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engines.tensors.chunks import split
from headway.engines.tensors.memory import dense_strides, is_plain
from headway.rules.trace.program import schedule
from headway.rules.trace.symbols import Value

type Columns = Mapping[str, Sequence[Tensor]]

_FEW, _SMALL = 4, 1 << 19  # tensors; elements that a GPU passes over in about a launch's time

_INTEGER_OPS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "lshr": lambda x, count: (x >> count).bitwise_and_((1 << 32 - count) - 1),
    "as_bits": lambda x: x.view(torch.int32),
}


def if_less(*args: Tensor | float) -> Tensor:
    like = next(x for x in args if isinstance(x, Tensor))
    x, limit, *either = (x if isinstance(x, Tensor) else like.new_full((), x) for x in args)
    return torch.where(x < limit, either[0], either[1])


_UNFUSED_OPS: dict[str, Callable[..., Tensor]] = {
    "as_float": lambda x: x.view(torch.float32),
    "if_less": if_less,
}


class _Instruction(NamedTuple):
    result: Value
    op: str
    args: tuple[Value, ...]
    alpha: (
        Value | None
    )  # for "add", "sub" and "addcmul": a scalar that multiplies the second argument
    in_place: bool
    last_uses: tuple[Value, ...]


def evaluate(
    roots: tuple[Value, ...],
    columns: Columns,
    scalars: Mapping[Value, Any],
    writable: tuple[str, ...] = (),
) -> list[Sequence[Tensor]]:
    """The `roots`, for lists of tensors. The `writable` columns may be overwritten on the way.

    A scalar is a float, a tensor with no dimensions, or a list of those tensors, one for each.
    """
    known = dict(scalars)
    for result, op, args, alpha, in_place, last_uses in _lower(roots, writable):
        if not args:
            known[result] = columns[result.name or op]
            continue
        first, *rest = (known[arg] for arg in args)
        if result.integer or op in _UNFUSED_OPS:  # these have no foreach form
            count = next(len(known[arg]) for arg in args if arg.elementwise)
            lists = (x if isinstance(x, list | tuple) else [x] * count for x in (first, *rest))
            out = list(map((_INTEGER_OPS if result.integer else _UNFUSED_OPS)[op], *lists))
        else:
            out = _apply(op, first, rest, None if alpha is None else known[alpha], in_place)
        known[result] = first if in_place else out
        for value in last_uses:
            del known[value]
    return [known[root] for root in roots]


@cache
def most_temporaries(roots: tuple[Value, ...], writable: tuple[str, ...] = ()) -> int:
    """How many lists of tensors `evaluate` holds at once, besides the columns."""
    owned: set[Value] = set()
    most = 0
    for result, op, args, _, in_place, last_uses in _lower(roots, writable):
        is_view = in_place or op in ("as_bits", "as_float")
        if args and (not is_view or args[0] in owned):
            owned.add(result)
        if in_place:
            owned.discard(args[0])
        most = max(most, len(owned))
        owned -= set(last_uses)
    return most + 1  # an operation may need one of its own


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if any(x.is_conj() or x.is_neg() or not is_plain(type(x)) for x in targets):
        for target, source in zip(targets, sources, strict=True):  # foreach cannot write to these
            target.copy_(source)
    else:
        torch._foreach_copy_(list(targets), list(sources))


def _apply(op: str, first: Any, rest: list[Any], alpha: Any, in_place: bool) -> Any:
    if op == "is_positive":  # foreach has no comparisons
        torch._foreach_sign_(signs := torch._foreach_clamp_min(first, 0))
        return signs
    if op == "unless_overflowed":
        if not _is_worth_joining(first):
            return [x.nan_to_num_(0.0, 0.0) if in_place else x.nan_to_num(0.0, 0.0) for x in first]
        flat = first[0].new_empty(sum(map(Tensor.numel, first)))
        torch._foreach_copy_(parts := _parts_like(first, flat), first)
        flat.nan_to_num_(0.0, 0.0)
        if in_place:
            torch._foreach_copy_(first, parts)
        return parts
    keywords = {}
    if isinstance(alpha, float):
        keywords["value" if op == "addcmul" else "alpha"] = alpha
    elif alpha is not None:
        rest = [_apply("mul", rest[0], [alpha], None, False), *rest[1:]]
    if op in ("mul", "add") and isinstance(rest[0], float) and first[0].is_cpu:
        rest = [first[0].new_full((), rest[0])]  # torch would convert the float for each tensor
    elif op != "mul" or not isinstance(rest[0], Tensor):  # it alone takes a lone tensor everywhere
        rest = [_one_for_each(first, x) for x in rest]
    if op == "pow" and first[0].is_cpu:
        return _powers(first if in_place else [x.clone() for x in first], rest[0])
    name = "maximum" if op == "at_least" else op
    return getattr(torch, f"_foreach_{name}{'_' * in_place}")(first, *rest, **keywords)


def _one_for_each(tensors: Sequence[Tensor], operand: Any) -> Any:
    """A GPU's foreach launches once for each tensor, unless its lists' tensors are all alike."""
    if isinstance(operand, Tensor):
        operand = [operand] * len(tensors)
    if isinstance(operand, float) or not _is_worth_joining(tensors):
        return operand
    if all(x.ndim == like.ndim for x, like in zip(operand, tensors, strict=True)):
        return operand
    return _parts_like(tensors, spread(operand, list(map(Tensor.numel, tensors))))


def spread(scalars: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Each scalar repeated to its size, end to end."""
    return torch.cat(list(map(Tensor.expand, scalars, sizes)))


def _is_worth_joining(tensors: Sequence[Tensor]) -> bool:
    """Whether to spend another pass over them to save a launch for each."""
    is_many = len(tensors) > _FEW and not tensors[0].is_cpu
    return (
        is_many
        and is_plain(type(tensors[0]))
        and sum(map(Tensor.numel, tensors)) < _SMALL * len(tensors)
    )


def _parts_like(tensors: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    starts = accumulate(map(Tensor.numel, tensors), initial=0)
    return [
        flat.as_strided(x.shape, dense_strides(x), at)
        for x, at in zip(tensors, starts, strict=False)
    ]


def _powers(bases: Sequence[Tensor], exponents: Any) -> Sequence[Tensor]:
    """In pieces too small to share out, since torch rounds a thread's last few in another way."""
    for index, base in enumerate(bases):
        for (piece,) in split([base], 1 << 14):
            piece.pow_(exponents if isinstance(exponents, float) else exponents[index])
    return bases


@cache
def _lower(roots: tuple[Value, ...], writable: tuple[str, ...]) -> list[_Instruction]:
    """Fold `x ± a * y` and `x + a * y * z` into one operation, and overwrite at each last use."""
    values = [value for value in schedule(roots) if value.elementwise]
    uses = Counter([*roots, *(arg for value in values for arg in value.args)])

    def is_product(value: Value) -> bool:
        return value.op == "mul" and value.elementwise and not value.integer and uses[value] == 1

    def is_scaled(value: Value) -> bool:
        return is_product(value) and not value.args[1].elementwise

    operations: dict[Value, tuple[str, tuple[Value, ...], Value | None]] = {}
    for value in values:
        op, args, alpha = value.op, value.args, None
        if op in ("add", "sub") and is_scaled(args[1]):
            del operations[args[1]]
            args, alpha = (args[0], args[1].args[0]), args[1].args[1]
        elif op == "add" and is_product(args[1]) and is_scaled(scaled := args[1].args[0]):
            del operations[args[1]], operations[scaled]
            op, args, alpha = "addcmul", (args[0], scaled.args[0], args[1].args[1]), scaled.args[1]
        operations[value] = op, args, alpha

    last_user = {arg: value for value, (_, args, _) in operations.items() for arg in args}
    views = [value for value in values if value.op in ("as_bits", "as_float")]
    viewed = {*views, *(view.args[0] for view in views)}  # each pair shares its memory
    instructions = []
    for value, (op, args, alpha) in operations.items():
        done = {a for a in args if a.elementwise and last_user[a] is value and a not in roots}
        free = {a for a in done if a.op != "tensor" or a.name in writable}
        is_foreach = bool(args) and not (value.integer or value.op in _UNFUSED_OPS)
        is_foreach &= value.op != "is_positive"
        in_place = is_foreach and args[0] in free - viewed
        instructions.append(_Instruction(value, op, args, alpha, in_place, tuple(done)))
    return instructions
