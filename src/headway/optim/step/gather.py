"""Collects the parameters that have gradients, and their state, into batches for the engines."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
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

SEEDS_PER_GROUP = 1 << 20  # so that one group's rounding noise does not depend on another's length


class Gathered(NamedTuple):
    batches: list[Batch]
    fresh: State  # which the optimizer has yet to get


def gather(
    config: Config, state: State, listed: Iterable[tuple[Group, list[Tensor], int]]
) -> Gathered:
    """Takes (a group, some of its parameters, the first one's seed), and changes nothing.

    Groups with equal settings share their batches, so a group for each parameter costs little.
    """
    names = "capturable", *config.rule.settings
    alike: dict[Any, tuple[Group, list[Tensor], list[int]]] = {}
    for group, params, seed in listed:
        rows = group, [*params], [*range(seed, seed + len(params))]
        # Shards stay apart, so that their order cannot hang on a setting that differs by rank.
        key = seed if any_sharded(params) else tuple(map(group.get, names))
        try:
            earlier = alike.setdefault(key, rows)
        except TypeError:  # a setting is a list
            earlier = alike[seed] = rows
        if earlier is not rows:
            earlier[1].extend(rows[1])
            earlier[2].extend(rows[2])
    gathered = Gathered([], {})
    for rows in alike.values():
        _add(gathered, config, state, *rows)
    return gathered


def _add(
    gathered: Gathered,
    config: Config,
    state: State,
    group: Group,
    params: list[Tensor],
    seeds: list[int],
) -> None:
    program, numbers = config.rule.read(group)
    if config.state_dtype is torch.int8:
        program.check_8_bit(group)
    grads = [grad for param in params if (grad := param.grad) is not None]
    if len(grads) < len(params) or len(set(map(id, params))) < len(params):
        params, seeds = _only(lambda param: param.grad is not None, params, seeds)
        grads = [grad for param in params if (grad := param.grad) is not None]
    if exception := _exception(program, group, params):
        is_apart, settings = exception
        _add(gathered, config, state, group, *_only(lambda x: not is_apart(x), params, seeds))
        _add(gathered, config, state, group | settings, *_only(is_apart, params, seeds))
    elif params:
        capturable = bool(group.get("capturable")) and counts_on_device(config.engine, params[0])
        states: list[Any] = list(map(state.get, params))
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
        batch = Batch(program, numbers, columns, config.state_dtype, seeds, capturable)
        if program.stages and (recipe := program.stages.recipe).whiten:
            factors = [_whitening(gathered, recipe, *x) for x in zip(params, states, strict=True)]
            batch = batch._replace(whitening=factors)
        gathered.batches.append(batch.to_shards())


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


def _columns(states: Sequence[Any], program: Program) -> list[list[Tensor]]:
    return [list(map(itemgetter(name), states)) for name in (*program.slots, "step")]


def _only(
    is_kept: Callable[[Tensor], bool], params: list[Tensor], seeds: list[int]
) -> tuple[list[Tensor], list[int]]:
    """A parameter that is listed twice is kept once."""
    kept: dict[Tensor, int] = {}
    for param, seed in zip(params, seeds, strict=True):
        if is_kept(param):
            kept.setdefault(param, seed)
    return list(kept), list(kept.values())
