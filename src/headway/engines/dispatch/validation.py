"""Checks every row of a step and finds its engine, without changing any tensor."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from headway.engines.dispatch import choice
from headway.engines.state.aliasing import Addresses, any_overlap, untangle
from headway.engines.state.repair import Repair, find_repairs, repaired
from headway.engines.tensors.batch import Batch, rows_of

if TYPE_CHECKING:
    from headway.engines.fused.table import Table


class Validated(NamedTuple):
    """A step's rows, sorted by what can run them."""

    engine: str
    batches: Sequence[Batch]  # with the repairs in place
    table: "Table | None"  # the rows that a fused engine takes as they are
    rest: list[tuple[Batch, "type[Table] | None"]]  # sets of like rows, and their fused engine
    repaired_state: list[tuple[Tensor, str, Tensor]]  # a parameter, a name and its new tensor
    shared: Collection[int]  # the rows of parameters that share memory


def validate(batches: Sequence[Batch], engine: str, is_checked: bool = False) -> Validated:
    """Raise `MisfitError` for a row that cannot be stepped.

    A compiled survey accepts the usual rows, and Python looks at the others, unless they are made
    of tensors that this step has already checked. GPU kernels are compiled and checked here too.
    """
    step = _sort_rows(batches, engine, is_checked)
    fused = {type(step.table) if step.table else None, *(kind for _, kind in step.rest)}
    for kind in fused:
        if kind and kind.needs_self_check:
            from headway.engines.dispatch import trust  # which needs Numba, as the engine does

            others = [part for part, its_kind in step.rest if its_kind is kind]
            table = step.table if isinstance(step.table, kind) else None
            others += [batch for batch in batches if table and batch.program.stages]
            if not trust.passes(kind, table, others):
                return validate(batches, engine, is_checked)
    return step


def _sort_rows(batches: Sequence[Batch], engine: str, is_checked: bool) -> Validated:
    table, declined = _survey(batches, engine)
    if table and not declined and not any_overlap([table.spans]):  # the usual case
        return Validated(engine, batches, table, [], [], ())
    repairs: list[Repair] = []
    for index, rows in () if is_checked else declined.items():
        repairs += find_repairs(index, batches[index], rows)
    if repairs:
        table, declined = _survey(batches := repaired(batches, repairs), engine)

    shared: Collection[int] = ()
    rest, spans = list(_alike(batches, declined, shared)), [table.spans] if table else []
    addresses = Addresses()
    for part in rest:
        spans += map(addresses.spans_of, part.columns)
    if any_overlap(spans):
        copies, shared = untangle(batches)
        repairs += copies
        table, declined = _survey(batches := repaired(batches, copies), engine, shared)
        rest = list(_alike(batches, declined, shared))
    rest.sort(key=lambda part: [*part.seeds[:1]])
    engines = [(part, choice.required(part, engine)) for part in rest]
    state = [
        (batches[index].owners[row], name, tensor)
        for index, column, row, tensor in repairs
        if (name := batches[index].program.columns[column]) != "grad"
    ]
    return Validated(engine, batches, table, engines, state, shared)


def _survey(
    batches: Sequence[Batch], engine: str, shared: Collection[int] = ()
) -> tuple["Table | None", Mapping[int, Sequence[int]]]:
    """A fused engine's table, and for each batch, the rows that it leaves out."""
    if kind := choice.first_fused(batches, engine):
        table = kind(batches, shared)
        return table, table.declined
    return None, {index: range(len(batch.params)) for index, batch in enumerate(batches)}


def _alike(
    batches: Sequence[Batch], declined: Mapping[int, Sequence[int]], shared: Collection[int]
) -> Iterator[Batch]:
    """Parameters in `shared` memory stand alone, so that they are updated in turn."""
    numbers = rows_of(batches) if declined else []
    for index, rows in declined.items():
        batch, alike = batches[index]._replace(rows=numbers[index]), defaultdict(list)
        kinds = list(zip(*(map(type, column) for column in batch.operands), strict=True))
        for row in rows:
            param, alone = batch.params[row], row if batch.rows[row] in shared else None
            alike[kinds[row], param.device, param.dtype, alone].append(row)
        yield from map(batch.select, alike.values())
