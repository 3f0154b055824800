"""A step's stages. Each returns what the next one needs, and only the last changes anything."""

from collections.abc import Callable, Sequence
from itertools import count
from operator import itemgetter

import torch
from torch import Tensor

from headway.engines.dispatch.forking import call_fork_safely
from headway.engines.dispatch.planning import Plan, gradient_norm, plan
from headway.engines.dispatch.validation import Validated, validate
from headway.engines.shards import wrappers
from headway.engines.tensors.checks import MisfitError
from headway.optim.step import capture, modes, partitions
from headway.optim.step.config import Config
from headway.optim.step.gather import SEEDS_PER_GROUP, Gathered, gather
from headway.optim.step.groups import Group, State, name_of
from headway.optim.step.interrupts import signals_deferred
from headway.optim.step.projecting import plan_projection


def step_all(
    config: Config, groups: Sequence[Group], state: State, has_begun: bool
) -> Tensor | None:
    """Return the gradients' norm if they were clipped. `step_one` makes `has_begun` true."""
    if config.is_partitioned or not state:
        partitions.check(config, groups)
    listed = zip(groups, map(itemgetter("params"), groups), count(0, SEEDS_PER_GROUP))
    gathered = gather(config, state, listed)
    if not gathered.batches and not has_begun:
        return None

    step = validate(gathered.batches, config.engine)
    project = plan_projection(config.projection, groups, config.engine)
    capture.check(groups, step, bool(gathered.fresh))
    if gathered.fresh and not any(state.values()) and _is_request_for_state(groups, step):
        _adopt(state, gathered, step)
        return None

    clipped = [batch for batch in step.batches if batch.program.clips]
    grad_norm = gradient_norm(clipped, config.engine) if clipped else None
    planned = plan(step, grad_norm)

    _commit(state, gathered, step, planned, project)
    return grad_norm


def step_one(config: Config, groups: Sequence[Group], state: State, index: int, at: int) -> None:
    """Do the share of the step of one parameter, `at` some place in a group, ahead of the rest."""
    group = groups[index]
    gathered = gather(config, state, [(group, [group["params"][at]], SEEDS_PER_GROUP * index + at)])
    step = validate(gathered.batches, config.engine)
    capture.check(groups, step, bool(gathered.fresh))
    _commit(state, gathered, step, plan(step), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_eagerly(update: Callable[[], None], optimizer: torch.optim.Optimizer) -> None:
    """Outside the compiler and autograd, with a name for any parameter that is refused.

    It is not given the groups themselves, since the compiler would then guard on their settings.
    """
    modes.check()
    try:
        with torch.set_grad_enabled(False):
            call_fork_safely(update)
    except MisfitError as misfit:
        raise RuntimeError(f"{name_of(misfit.param, optimizer.param_groups)} {misfit}") from None


def _commit(
    state: State,
    gathered: Gathered,
    step: Validated,
    planned: Plan,
    project: Callable[[], None] | None,
) -> None:
    """Whatever interrupts it, each parameter moves together with its state and its count."""
    if planned.is_one_call and not (project or step.repaired_state):
        state.update(gathered.fresh)
        planned.run()
        return
    with signals_deferred():
        _adopt(state, gathered, step)
        planned.run()
        if project:
            project()


def _adopt(state: State, gathered: Gathered, step: Validated) -> None:
    """Give the optimizer its new and its repaired state."""
    state.update(gathered.fresh)
    for param, name, tensor in step.repaired_state:
        state[param][name] = tensor if name == "step" else wrappers.wrap(tensor, param)


def _is_request_for_state(groups: Sequence[Group], step: Validated) -> bool:
    """Whether a first step is the one that torch.distributed.checkpoint takes to get state."""
    rates = (group.get("lr") for group in groups)
    if not all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates):
        return False
    return bool(gradient_norm(step.batches, step.engine) == 0)
