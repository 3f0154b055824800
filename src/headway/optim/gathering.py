"""Collects the parameters that have gradients, and their state, into batches for the engines."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from headway.engines import fitting
from headway.engines.checks import MisfitError
from headway.engines.choice import wanted
from headway.engines.matrices import is_matrix
from headway.engines.shards.wrappers import any_sharded
from headway.engines.work import Batch
from headway.optim.naming import Group
from headway.rules.program import Program

if TYPE_CHECKING:
    from headway.optim.base import RuleOptimizer

_GROUP_ORDINALS = 1 << 20  # so that one group's rounding noise does not depend on another's length


class Gathering:
    """Takes (a group's index, a position in it, the parameters from there on). Changes nothing.

    Groups with equal settings share their batches, so a group for each parameter costs little.
    """

    def __init__(
        self, optimizer: "RuleOptimizer", listed: Iterable[tuple[int, int, list[Tensor]]]
    ) -> None:
        self._optimizer = optimizer
        self.fresh: dict[Tensor, dict[str, Tensor]] = {}  # state that the optimizer has yet to get
        self.batches: list[Batch] = []
        names = "capturable", *optimizer.rule.settings
        alike: dict[Any, tuple[Group, list[Tensor], list[int]]] = {}
        for index, position, params in listed:
            group, first = optimizer.param_groups[index], _GROUP_ORDINALS * index + position
            rows = group, [*params], [*range(first, first + len(params))]
            # Shards stay apart, so that their order cannot hang on a setting that differs by rank.
            key = index if any_sharded(params) else tuple(map(group.get, names))
            try:
                earlier = alike.setdefault(key, rows)
            except TypeError:  # a setting is a list
                earlier = alike[index] = rows
            if earlier is not rows:
                earlier[1].extend(rows[1])
                earlier[2].extend(rows[2])
        for rows in alike.values():
            self._add(*rows)

    def _add(self, group: Group, params: list[Tensor], ordinals: list[int]) -> None:
        optimizer = self._optimizer
        program, numbers = optimizer.rule.read(group)
        grads = [grad for param in params if (grad := param.grad) is not None]
        if len(grads) < len(params) or len(set(map(id, params))) < len(params):
            params, ordinals = _only(lambda param: param.grad is not None, params, ordinals)
            grads = [grad for param in params if (grad := param.grad) is not None]
        if program.stages and not all(map(is_matrix, params)):
            self._add(group, *_only(is_matrix, params, ordinals))
            vectors = _only(lambda param: not is_matrix(param), params, ordinals)
            self._add(group | optimizer.for_vectors, *vectors)
        elif params:
            capturable = bool(group.get("capturable"))
            capturable = capturable and wanted(optimizer.engine, params[0]) == "triton"
            *slots, steps = self._state_columns(params, program, capturable)
            columns = [params, *slots, grads, steps]
            batch = Batch(program, numbers, columns, optimizer.state_dtype, ordinals, capturable)
            self.batches.append(batch.to_shards())

    def _state_columns(
        self, params: Sequence[Tensor], program: Program, capturable: bool
    ) -> list[list[Tensor]]:
        """One for each slot, and then the step counts."""
        optimizer, names = self._optimizer, (*program.slots, "step")
        states: list[Any] = list(map(optimizer.state.get, params))
        try:
            return [list(map(itemgetter(name), states)) for name in names]
        except (TypeError, KeyError):
            pass  # some state is missing, or a part of it
        try:
            for position, param in enumerate(params):
                if not states[position]:
                    fresh = fitting.new_state(param, program, optimizer.state_dtype, capturable)
                    states[position] = self.fresh[param] = fresh
                elif missing := [name for name in names if name not in states[position]]:
                    problem = f"has state with no {missing[0]!r}; clear its state to start afresh"
                    raise MisfitError(problem)
        except MisfitError as misfit:
            misfit.param = param
            raise
        return [[state[name] for state in states] for name in names]


def _only(
    is_kept: Callable[[Tensor], bool], params: list[Tensor], ordinals: list[int]
) -> tuple[list[Tensor], list[int]]:
    """A parameter that is listed twice is kept once."""
    places: dict[Tensor, int] = {}
    for param, ordinal in zip(params, ordinals, strict=True):
        if is_kept(param):
            places.setdefault(param, ordinal)
    return list(places), list(places.values())
