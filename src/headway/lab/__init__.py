"""Fair comparisons of optimizers, benchmarks, and the command line. Needs the `lab` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headway.lab.comparison import Comparison, load
    from headway.lab.contenders import Contender
    from headway.lab.errors import LabError
    from headway.lab.space import Range
    from headway.lab.study import compare
    from headway.lab.torch_muon import MuonWithAdamW
    from headway.lab.workload import Workload, accuracy, error_rate

__all__ = [
    "Comparison",
    "Contender",
    "LabError",
    "MuonWithAdamW",
    "Range",
    "Workload",
    "accuracy",
    "compare",
    "error_rate",
    "load",
]

_HOMES = {
    "Comparison": "comparison",
    "Contender": "contenders",
    "LabError": "errors",
    "MuonWithAdamW": "torch_muon",
    "Range": "space",
    "Workload": "workload",
    "accuracy": "workload",
    "compare": "study",
    "error_rate": "workload",
    "load": "comparison",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `headway --help` imports nothing heavy.
    if name in _HOMES:
        import_module("headway.lab.errors").check_extra()
        return getattr(import_module(f"headway.lab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'headway.lab' has no attribute {name!r}")
