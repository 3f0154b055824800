"""One step: gather each group's tensors, check them all, and only then change anything."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, repeat
from operator import itemgetter
from typing import TYPE_CHECKING

import torch

from headway.engines import matrices, planning
from headway.engines.checks import MisfitError
from headway.engines.forking import call_fork_safely
from headway.engines.shards import wrappers
from headway.engines.work import Batch
from headway.optim import capture, partitions
from headway.optim.gathering import Gathering
from headway.optim.naming import name_of
from headway.optim.projection import plan_projection

if TYPE_CHECKING:
    from headway.optim.base import RuleOptimizer


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_eagerly(update: Callable[["RuleOptimizer"], None], optimizer: "RuleOptimizer") -> None:
    try:
        with torch.set_grad_enabled(False):
            call_fork_safely(partial(update, optimizer))
    except MisfitError as misfit:
        raise RuntimeError(f"{name_of(misfit.param, optimizer.param_groups)} {misfit}") from None


def update_all(optimizer: "RuleOptimizer") -> None:
    groups = optimizer.param_groups
    if optimizer.is_partitioned or not optimizer.state:
        partitions.check(optimizer, groups)
    gathered = Gathering(optimizer, zip(count(), repeat(0), map(itemgetter("params"), groups)))
    if not gathered.batches and not optimizer.stepped_early:
        return
    project = plan_projection(optimizer.projection, groups, optimizer.engine)
    is_first = bool(gathered.fresh) and not any(optimizer.state.values())
    checked = _prepare(optimizer, gathered)
    optimizer.stepped_early.clear()
    if is_first and _is_state_probe(optimizer, gathered.batches):
        return
    if clipped := [batch for batch in gathered.batches if batch.program.clips]:
        optimizer.grad_norm = norm = planning.gradient_norm(clipped, optimizer.engine)
        for batch in clipped:
            batch.numbers.append(norm.item() if norm.is_cpu and not batch.capturable else norm)
    _run(checked, optimizer.engine)
    project()


def update_one(optimizer: "RuleOptimizer", index: int, position: int) -> None:
    """Do one parameter's share of the step ahead of the rest."""
    param = optimizer.param_groups[index]["params"][position]
    gathered = Gathering(optimizer, [(index, position, [param])])
    _run(_prepare(optimizer, gathered), optimizer.engine)
    optimizer.stepped_early.add(param)


def _prepare(optimizer: "RuleOptimizer", gathered: Gathering) -> planning.Plan:
    """Make the last checks, and only then take on new and mended state."""
    checked = planning.plan(gathered.batches, optimizer.engine)
    mended = [
        (batch.owners[position], name, batch.columns[column][position])
        for batch in gathered.batches
        for column, position in batch.mended
        if (name := batch.program.columns[column]) != "grad"
    ]
    capture.check(optimizer.param_groups, gathered.batches, bool(gathered.fresh or mended))
    optimizer.state.update(gathered.fresh)
    for param, name, new in mended:
        optimizer.state[param][name] = new if name == "step" else wrappers.wrap(new, param)
    return checked


def _run(checked: planning.Plan, engine: str) -> None:
    if any(batch.program.stages for batch in checked.batches):
        matrices.run(checked.batches, engine)
    else:
        checked.run()


def _is_state_probe(optimizer: "RuleOptimizer", batches: Sequence[Batch]) -> bool:
    """Whether a first step is the one that torch.distributed.checkpoint takes to get state."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    if not all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates):
        return False
    return bool(planning.gradient_norm(batches, optimizer.engine) == 0)
