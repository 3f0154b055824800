"""Muon (Jordan and others, 2024), and MuonT, which gives it Holt's trend and whitening."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headway.rules.adamt import ADAMT, adamt
from headway.rules.decay import add_decay
from headway.rules.holt import Holt
from headway.rules.matrices.recipe import SCALES, Recipe
from headway.rules.trace.program import Ratio
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import (
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    SMOOTHING,
    WEIGHT_DECAY,
    Choice,
    Exact,
    Pair,
    Setting,
)
from headway.rules.trace.symbols import Value, lerp, orthogonalized
from headway.rules.trace.tracing import State

FOR_ADAM = {"orthogonalize": False}  # what a vector gets in a group of matrices


def muon(param: Value, grad: Value, state: State, t: Value, **settings: Any) -> Value:
    if settings["orthogonalize"] is False:
        betas, eps = settings["adamw_betas"], settings["adamw_eps"]
        own = {"betas": betas, "gammas": betas, "phis": betas, "eps": eps}
        return _adamw(
            param, grad, state, t, settings | own | {"trend": False, "trend_floor": False}
        )
    momentum = settings["momentum"]
    m = state["momentum_buffer"] = lerp(state["momentum_buffer"], grad, 1 - momentum)
    m = lerp(grad, m, momentum) if settings["nesterov"] else m
    return _orthogonal_step(param, m, settings, eps=settings["eps"], least_side=1)


def muont(param: Value, grad: Value, state: State, t: Value, **settings: Any) -> Value:
    if settings["orthogonalize"] is False:
        return _adamw(param, grad, state, t, settings)
    beta, gamma, phi = (settings[name][0] for name in ("betas", "gammas", "phis"))
    m = Holt(beta, gamma, phi, t, settings["trend"]).smooth(state, "exp_avg", grad)
    return _orthogonal_step(param, m, settings, whiten=settings["whiten"])


def _orthogonal_step(param: Value, m: Value, settings: Mapping[str, Any], **own: Any) -> Value:
    direction = orthogonalized(m, Recipe(**{name: settings[name] for name in _RECIPE}, **own))
    lr: Value = settings["lr"]
    return param - lr * add_decay(direction, param, settings["weight_decay"])


def _adamw(param: Value, grad: Value, state: State, t: Value, settings: Mapping[str, Any]) -> Value:
    own = {name: settings[name] for name in _ADAMWT}
    return adamt(param, grad, state, t, **own, amsgrad=False, decoupled=True)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _with_adamw_betas(ratio: Ratio) -> Ratio:
    if not (objection := ratio.objection):
        return ratio
    return replace(ratio, objection=lambda settings: objection({"betas": settings["adamw_betas"]}))


_ADAMWT = {
    name: kind
    for name, kind in ADAMT.settings.items()
    if name not in ("amsgrad", "maximize", "max_grad_norm")
}
_RECIPE: dict[str, Setting] = {
    "ns_steps": Exact(
        "a whole number from 1 to 99, or None", lambda x: x is None or (_is_count(x) and x < 100)
    ),
    "ns_coefficients": Exact(
        "three numbers or None",
        lambda x: x is None or (type(x) is tuple and len(x) == 3 and all(map(_is_finite, x))),
    ),
    "adjust_lr_fn": Choice(tuple(SCALES)),
    "precision": Choice((None, "float32", "bfloat16")),
    "stacked": FLAG,
    "blocks": Exact(
        "a number of equal blocks, or a tuple of their sizes",
        lambda x: all(map(_is_count, x if type(x) is tuple and x else [x])),
    ),
    "transposed": FLAG,
}
_SHARED = _RECIPE | {"orthogonalize": Choice((False, True, None)), "decay_vectors": FLAG}

MUON = Rule(
    "Muon",
    muon,
    {name: _with_adamw_betas(ratio) for name, ratio in ADAMT.ratios.items()},
    lr=NON_NEGATIVE,
    weight_decay=WEIGHT_DECAY,
    momentum=FRACTION,
    nesterov=FLAG,
    eps=Exact("a number in [0, inf)", lambda x: _is_finite(x) and x >= 0),
    adamw_betas=Pair(SMOOTHING),
    adamw_eps=NON_NEGATIVE,
    **_SHARED,
)
MUONT = Rule("MuonT", muont, ADAMT.ratios, **_ADAMWT, whiten=FLAG, **_SHARED)
