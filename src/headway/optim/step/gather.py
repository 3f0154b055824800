"""Collects the parameters that have gradients, and their state, into batches for the engines."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engines.dispatch.choice import counts_on_device
from headway.engines.shards.wrappers import any_sharded
from headway.engines.state.creation import new_state, whitening_dtype, whitening_for
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.checks import MisfitError
from headway.optim.step.config import Config
from headway.optim.step.groups import Group, State, is_vector
from headway.rules.matrices.recipe import WHITENING, Recipe
from headway.rules.muon import FOR_ADAM
from headway.rules.trace.program import Program
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import NON_NEGATIVE

SEEDS_PER_GROUP = 1 << 20  # so that one group's rounding noise does not depend on another's length

_KNOWN: dict[tuple[Rule, Any], tuple[Program, list[Any]]] = {}
_UNCHANGING = {float, int, bool, str, type(None)}


class Gathered(NamedTuple):
    batches: list[Batch]
    fresh: State  # which the optimizer has yet to get


class _Rows(NamedTuple):
    """Parameters that share the settings of `group`, and each one's lr if those differ."""

    group: Group
    params: list[Tensor]
    seeds: list[int]
    rates: list[float]

    def only(self, is_kept: Callable[[Tensor], bool]) -> "_Rows":
        """A parameter that is listed twice is kept once."""
        kept: dict[Tensor, int] = {}
        for row, param in enumerate(self.params):
            if is_kept(param):
                kept.setdefault(param, row)
        rates = [self.rates[row] for row in kept.values()] if self.rates else []
        return _Rows(self.group, list(kept), [self.seeds[row] for row in kept.values()], rates)


def gather(
    config: Config, state: State, listed: Iterable[tuple[Group, list[Tensor], int]]
) -> Gathered:
    """Takes (a group, some of its parameters, the first one's seed), and changes nothing.

    Groups whose settings are equal, apart from `lr`, share their batches, so that a group for each
    parameter costs little.
    """
    first, *others = config.rule.settings
    has_rate = first == "lr" and config.rule.settings["lr"] is NON_NEGATIVE
    alike: dict[Any, _Rows] = {}
    for group, params, seed in listed:
        lead: Any = group.get(first)
        is_rate = has_rate and type(lead) is float and 0 <= lead < math.inf
        key: Any = None if is_rate else (lead,), group.get("capturable"), *map(group.get, others)
        # Shards stay apart, so that their order cannot hang on a setting that differs by rank.
        key = seed if any_sharded(params) else key
        try:
            rows = alike.get(key)
        except TypeError:  # a setting is a list
            rows, key = None, seed
        if rows is None:
            alike[key] = _Rows(group, [*params], [*range(seed, seed + len(params))], [])
            continue
        if is_rate and (rows.rates or lead != rows.group[first]):
            rows.rates.extend([rows.group[first]] * (len(rows.params) - len(rows.rates)))
            rows.rates.extend([lead] * len(params))
        rows.params.extend(params)
        rows.seeds.extend(range(seed, seed + len(params)))
    gathered = Gathered([], {})
    for key, rows in alike.items():
        _add(gathered, config, state, rows, key)
    return gathered


def _add(gathered: Gathered, config: Config, state: State, rows: _Rows, key: Any = None) -> None:
    group, params, seeds, rates = rows
    program, numbers = _read(config.rule, group, key)
    if config.state_dtype is torch.int8:
        program.check_8_bit(group)
    grads = [grad for param in params if (grad := param.grad) is not None]
    states = _states_in_order(state, params)
    if len(grads) < len(params) or (not states and len(set(map(id, params))) < len(params)):
        _add(gathered, config, state, rows.only(lambda param: param.grad is not None))
    elif exception := _exception(program, group, params):
        is_apart, settings = exception
        _add(gathered, config, state, rows.only(lambda x: not is_apart(x)))
        _add(gathered, config, state, rows.only(is_apart)._replace(group=group | settings))
    elif params:
        capturable = bool(group.get("capturable")) and counts_on_device(config.engine, params[0])
        states = states or list(map(state.get, params))
        try:
            *slots, steps = _columns(states, program)
        except (TypeError, KeyError):  # some state is missing, or a part of it
            for row, param in enumerate(params):
                if not states[row]:
                    fresh = new_state(param, program, config.state_dtype, capturable)
                    states[row] = gathered.fresh[param] = fresh
                elif missing := [x for x in (*program.slots, "step") if x not in states[row]]:
                    problem = f"has state with no {missing[0]!r}; clear its state to start afresh"
                    raise MisfitError(problem, param) from None
            *slots, steps = _columns(states, program)
        columns = [params, *slots, grads, steps]
        batch = Batch(
            program, numbers, columns, config.state_dtype, seeds, capturable, (), (), rates
        )
        if program.stages and (recipe := program.stages.recipe).whiten:
            factors = [_whitening(gathered, recipe, *x) for x in zip(params, states, strict=True)]
            batch = batch._replace(whitening=factors)
        gathered.batches.append(batch.to_shards())


def _read(rule: Rule, group: Group, key: Any) -> tuple[Program, list[Any]]:
    """From step to step, usually only `lr` changes. `gather` has checked it, if `key` omits it."""
    if type(key) is not tuple or key[0] is not None:
        return rule.read(group)
    if known := _KNOWN.get((rule, key)):
        return known[0], [group["lr"], *known[1]]
    program, numbers = rule.read(group)
    parts = (part for x in key for part in (x if type(x) is tuple else (x,)))
    if _UNCHANGING.issuperset(map(type, parts)):
        if len(_KNOWN) > 100:  # as when a schedule changes the momentum too
            _KNOWN.clear()
        _KNOWN[rule, key] = program, numbers[1:]
    return program, numbers


def _exception(
    program: Program, group: Group, params: list[Tensor]
) -> tuple[Callable[[Tensor], bool], Group] | None:
    """Which of a Muon's parameters need other settings than their group's, and those settings."""
    if program.stages:
        suits = program.stages.recipe.suits
        if not all(suits(param.shape) for param in params):
            return lambda param: not suits(param.shape), FOR_ADAM
    elif group.get("decay_vectors") is False and any(map(is_vector, params)):
        return is_vector, {"weight_decay": 0.0, "decay_vectors": True}
    return None


def _whitening(gathered: Gathered, recipe: Recipe, param: Tensor, own: dict[str, Any]) -> Tensor:
    """The parameter's factors, in a new tensor if it has moved or they have been taken away."""
    factors: Tensor = own.get(WHITENING)  # type: ignore[assignment]
    shape = recipe.whitening_shape(param.shape, param.is_complex())
    form = [getattr(factors, name, None) for name in ("shape", "dtype", "device")]
    if form != [shape, whitening_dtype(param), param.device] or factors.is_inference():
        factors = whitening_for(param, recipe, factors)
        gathered.fresh[param] = own | {WHITENING: factors}
    return factors


def _states_in_order(state: State, params: list[Tensor]) -> list[Any]:
    """Theirs, if they are just what `state` holds, which spares hashing each of them in Python."""
    is_all = len(state) == len(params) and all(map(is_, state, params))
    return list(state.values()) if is_all else []


def _columns(states: Sequence[Any], program: Program) -> list[list[Tensor]]:
    return [list(map(itemgetter(name), states)) for name in (*program.slots, "step")]
