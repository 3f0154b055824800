"""Refuses to step under a mode that records or fakes operations, which a step's kernels bypass."""

from importlib import import_module

import torch
from torch import Tensor

# Private, and only for speed: without the first, every step asks the slower questions below.
_is_in_any_mode = getattr(
    getattr(torch.utils, "_python_dispatch", None), "is_in_torch_dispatch_mode", lambda: True
)
# Without this one, a transform is still refused, when its tensors turn out to have no memory.
_is_in_transform = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)
_is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)  # torch is retiring its tracer


def check() -> None:
    if _is_in_transform():
        mode = "vmap or another transform of torch.func"
    elif _is_jit_tracing():
        mode = "torch.jit.trace"
    elif not _is_in_any_mode():
        return
    elif import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode():
        mode = "make_fx or torch.export"
    elif type(made := torch.empty(0)) is not Tensor:
        mode = f"{type(made).__name__}Mode"
    else:
        return
    raise RuntimeError(
        f"a step cannot run under {mode}, since it counts steps on the host and writes to memory "
        "directly; call step() outside it, or use torch.compile, which breaks the graph there"
    )
