"""AdamT and Acutum: exact, fused, drop-in optimizers for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headway.optim import (
        Acutum,
        AdaBound,
        AdadeltaT,
        AdamaxT,
        AdamT,
        AdamWT,
        Ball,
        Box,
        Muon,
        MuonT,
        Padam,
        RMSpropT,
        RuleOptimizer,
        StepInBackward,
        muon_groups,
        use_in_trainer,
    )

__all__ = [
    "Acutum",
    "AdaBound",
    "AdadeltaT",
    "AdamT",
    "AdamWT",
    "AdamaxT",
    "Ball",
    "Box",
    "Muon",
    "MuonT",
    "Padam",
    "RMSpropT",
    "RuleOptimizer",
    "StepInBackward",
    "muon_groups",
    "use_in_trainer",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Torch takes a second to import, and neither the rules nor `headway --help` need it.
    if name in __all__:
        return getattr(import_module("headway.optim"), name)
    if name in ("lab", "optax"):
        return import_module(f"headway.{name}")
    raise AttributeError(f"module 'headway' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
