"""Fair comparisons of optimizers, benchmarks, and the command line. Needs the `lab` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headway.lab.comparing import compare as compare
    from headway.lab.define.contenders import Contender as Contender
    from headway.lab.define.presets import built_in as built_in
    from headway.lab.define.space import Range as Range
    from headway.lab.define.torch_muon import MuonWithAdamW as MuonWithAdamW
    from headway.lab.define.workload import Workload as Workload
    from headway.lab.define.workload import accuracy as accuracy
    from headway.lab.define.workload import error_rate as error_rate
    from headway.lab.errors import LabError as LabError
    from headway.lab.results.comparison import Comparison as Comparison
    from headway.lab.results.comparison import load as load
    from headway.optim.groups import combine_groups as combine_groups

_HOMES = {
    "Comparison": "results.comparison",
    "Contender": "define.contenders",
    "LabError": "errors",
    "MuonWithAdamW": "define.torch_muon",
    "Range": "define.space",
    "Workload": "define.workload",
    "accuracy": "define.workload",
    "built_in": "define.presets",
    "combine_groups": ".optim.groups",
    "compare": "comparing",
    "error_rate": "define.workload",
    "load": "results.comparison",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `headway --help` imports nothing heavy.
    if name in _HOMES:
        import_module("headway.lab.errors").check_extra()
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module 'headway.lab' has no attribute {name!r}")
