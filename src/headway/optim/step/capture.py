"""Refuses to put a step in a CUDA graph that a replay would get wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headway.engines.tensors.batch import Batch
from headway.optim.step.groups import Group


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check(groups: Sequence[Group], batches: Sequence[Batch], changes_state: bool) -> None:
    """A replay repeats what ran on the device, and nothing that ran on the host."""
    if not is_capturing():
        return
    values = (x for group in groups for key, x in group.items() if key != "params")
    settings = (y for x in values for y in (x if isinstance(x, tuple | list) else [x]))
    if not all(batch.capturable for batch in batches):
        remedy = 'pass engine="triton" and capturable=True, which count steps on the GPU'
    elif changes_state:
        remedy = "take one ordinary step first, or every replay would reset the state"
    elif any(isinstance(x, Tensor) and x.is_cpu for x in settings):
        remedy = "move the tensor among its settings to the GPU, where a replay can read it"
    else:
        return
    raise RuntimeError(f"this step cannot be captured in a CUDA graph: {remedy}")
