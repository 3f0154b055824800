"""Our optimizers as Optax transformations, from the same rules as torch's."""

from importlib.util import find_spec

if find_spec("optax") is None:
    raise ImportError("optax is missing; run: pip install 'headway[jax]'")

from headway.optax.adapter import RuleState, scale_by_rule
from headway.optax.aliases import acutum, adadeltat, adamaxt, adamt, adamwt, rmspropt
from headway.optax.muons import Matrices, muon, muont
from headway.optax.transforms import (
    scale_by_acutum,
    scale_by_adadeltat,
    scale_by_adamaxt,
    scale_by_adamt,
    scale_by_rmspropt,
)

__all__ = [
    "Matrices",
    "RuleState",
    "acutum",
    "adadeltat",
    "adamaxt",
    "adamt",
    "adamwt",
    "muon",
    "muont",
    "rmspropt",
    "scale_by_acutum",
    "scale_by_adadeltat",
    "scale_by_adamaxt",
    "scale_by_adamt",
    "scale_by_rmspropt",
    "scale_by_rule",
]
