"""The maths: small functions that import no framework, traced into programs that engines run."""

from headway.rules.decay import add_decay
from headway.rules.holt import Holt
from headway.rules.trace.program import Ratio
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import FLAG, WEIGHT_DECAY, Choice, Number, Pair
from headway.rules.trace.symbols import Value, l2_norm, lerp, maximum, minimum, sign, sqrt, where
from headway.rules.trace.tracing import State

__all__ = [
    "FLAG",
    "WEIGHT_DECAY",
    "Choice",
    "Holt",
    "Number",
    "Pair",
    "Ratio",
    "Rule",
    "State",
    "Value",
    "add_decay",
    "l2_norm",
    "lerp",
    "maximum",
    "minimum",
    "sign",
    "sqrt",
    "where",
]
