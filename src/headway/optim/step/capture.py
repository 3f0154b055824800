"""Refuses to put a step in a graph that a replay would get wrong."""

from collections.abc import Sequence

from torch import Tensor

from headway.engines.dispatch.validation import Validated
from headway.engines.tensors.devices import is_capturing
from headway.optim.step.groups import Group


def check(groups: Sequence[Group], step: Validated, has_new_state: bool) -> None:
    """A replay repeats what ran on the device, and nothing that ran on the host."""
    if not is_capturing():
        return
    values = (x for group in groups for key, x in group.items() if key != "params")
    settings = (y for x in values for y in (x if isinstance(x, tuple | list) else [x]))
    engines = [kind for _, kind in step.rest]
    if not all(x.capturable for x in step.batches) or not all(
        x and x.is_capturable for x in engines
    ):
        remedy = "it needs capturable=True, and the Triton engine for every tensor (see engines())"
    elif has_new_state or step.repaired_state:
        remedy = "take one ordinary step first, or every replay would reset the state"
    elif any(isinstance(x, Tensor) and x.is_cpu for x in settings):
        remedy = "move the tensor among its settings to the GPU, where a replay can read it"
    else:
        return
    raise RuntimeError(f"this step cannot be captured in a CUDA graph: {remedy}")
