"""Muon (Jordan and others, 2024), with Holt's damped trend in place of Nesterov's momentum."""

from typing import Any

from headway.rules.adamt import ADAMT, adamt
from headway.rules.decay import add_decay
from headway.rules.holt import Holt
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import FLAG, Choice
from headway.rules.trace.symbols import Value, orthogonalized
from headway.rules.trace.tracing import State

# About AdamW's in each element, so that its lr carries over (Liu and others, 2025).
_STEP_SIZE = 0.2


def muont(
    param: Value,
    grad: Value,
    state: State,
    t: Value,
    *,
    orthogonalize: bool,
    precision: str | None,
    **settings: Any,
) -> Value:
    if not orthogonalize:
        return adamt(param, grad, state, t, **settings, amsgrad=False, decoupled=True)
    beta, gamma, phi = (settings[name][0] for name in ("betas", "gammas", "phis"))
    m = Holt(beta, gamma, phi, t, settings["trend"]).smooth(state, "exp_avg", grad)
    direction = _STEP_SIZE * orthogonalized(m, precision)
    lr: Value = settings["lr"]
    return param - lr * add_decay(direction, param, settings["weight_decay"])


MUONT = Rule(
    "MuonT",
    muont,
    ADAMT.ratios,
    **{name: kind for name, kind in ADAMT.settings.items() if name != "amsgrad"},
    orthogonalize=FLAG,
    precision=Choice((None, "float32", "bfloat16")),
)
