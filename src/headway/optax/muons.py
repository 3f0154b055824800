"""Muon and MuonT for a whole tree of parameters."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from headway.optax.adapter import scale_by_rule
from headway.optax.aliases import Mask
from headway.optax.rounding import rounding_stochastically
from headway.rules.matrices.quintic import JORDANS, Quintic
from headway.rules.muon import MUON, MUONT
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import NON_NEGATIVE

type Precision = Literal["float32", "bfloat16"] | None


@dataclass(frozen=True)
class Matrices:
    """In place of True in `orthogonalize`, for an array that is not just one matrix.

    Args:
        stacked: All but the last two axes count separate matrices, as in a stack of experts.
        blocks: The number of equal blocks among the outputs, or their sizes, in a fused matrix.
        transposed: The last axis has the outputs, as in Flax. False is the first, as in Equinox.
    """

    stacked: bool = False
    blocks: int | tuple[int, ...] = 1
    transposed: bool = True


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Quintic | None = JORDANS,
    ns_steps: int | None = None,
    beta: float = 0.95,
    eps: float | None = None,
    weight_decay: float | None = 0.0,
    weight_decay_mask: Mask = None,
    *,
    orthogonalize: Any,
    nesterov: bool = True,
    adjust_lr_fn: str | None = None,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps: float = 1e-8,
    precision: Precision = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`headway.Muon`, with the names that `optax.contrib.muon` has for its settings.

    `orthogonalize` is a tree like the parameters or a prefix of one, or a function that makes it.
    It holds True or a `Matrices` for hidden layers, and False for embeddings and output layers.
    Those get AdamW, as vectors always do. `ns_steps` is 5 and `eps` 1e-7 unless given.
    """
    settings = {
        "momentum": beta,
        "nesterov": nesterov,
        "ns_coefficients": ns_coeffs,
        "eps": 1e-7 if eps is None else eps,
        "adamw_betas": (adam_b1, adam_b2),
        "adamw_eps": adam_eps,
    }
    return _optimizer(MUON, settings, weight_decay_mask, locals())


def muont(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float | None = 1e-4,
    mask: Mask = None,
    *,
    orthogonalize: Any,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    gamma1: float = 0.9,
    gamma2: float = 0.999,
    phi1: float = 0.5,
    phi2: float = 0.5,
    trend: bool = True,
    trend_floor: bool = True,
    whiten: bool = True,
    ns_steps: int | None = None,
    ns_coeffs: Quintic | None = None,
    adjust_lr_fn: str | None = "match_rms_adamw",
    precision: Precision = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`headway.MuonT`, with `adamwt`'s names for its settings, and `orthogonalize` as in `muon`."""
    settings = {
        "betas": (b1, b2),
        "gammas": (gamma1, gamma2),
        "phis": (phi1, phi2),
        "eps": eps,
        "trend": trend,
        "trend_floor": trend_floor,
        "whiten": whiten,
        "ns_coefficients": ns_coeffs,
    }
    return _optimizer(MUONT, settings, mask, locals())


def _optimizer(
    rule: Rule, settings: dict[str, Any], mask: Mask, given: dict[str, Any]
) -> optax.GradientTransformationExtraArgs:
    for key in "learning_rate", "adam_learning_rate", "weight_decay":
        if isinstance(given[key], int | float):
            NON_NEGATIVE.read(key, given[key], [])
    shared = {key: given[key] for key in ("ns_steps", "adjust_lr_fn", "precision", "state_dtype")}

    def scale_by(layout: Matrices | None) -> optax.GradientTransformation:
        own: dict[str, Any] = asdict(layout or Matrices()) | {
            "orthogonalize": bool(layout),
            "decay_vectors": True,
        }
        return scale_by_rule(rule, **settings, **shared, **own)

    def build(tree: Any) -> Any:
        layouts = _layouts(given["orthogonalize"], tree)
        structure: Any = jax.tree.structure(tree)
        labels = structure.unflatten([repr(x) if x else "adam" for x in layouts])
        blocks = {repr(x) if x else "adam": scale_by(x) for x in dict.fromkeys(layouts)}
        steps = [optax.partition(blocks, lambda _: labels)]
        if given["weight_decay"] is not None:
            steps.append(optax.add_decayed_weights(given["weight_decay"], mask))
        rates = given["learning_rate"], given["adam_learning_rate"]
        by_kind = {
            "matrices": optax.scale_by_learning_rate(rates[0]),
            "rest": optax.scale_by_learning_rate(rates[0] if rates[1] is None else rates[1]),
        }
        kinds = structure.unflatten(["matrices" if x else "rest" for x in layouts])
        return optax.chain(*steps, optax.partition(by_kind, lambda _: kinds))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return build(updates).update(updates, state, params, **extra)

    scale_by(Matrices())  # which refuses a bad setting now
    whole = optax.GradientTransformationExtraArgs(lambda x: build(x).init(x), update)
    return rounding_stochastically(whole)


def _layouts(orthogonalize: Callable[[Any], Any] | Any, tree: Any) -> list[Matrices | None]:
    """For each leaf, how it is orthogonalized, if it is."""
    # A tree can be callable itself, as an Equinox model is.
    is_function = callable(orthogonalize) and all(map(callable, jax.tree.leaves(orthogonalize)))
    words = jax.tree.broadcast(orthogonalize(tree) if is_function else orthogonalize, tree)
    layouts: list[Matrices | None] = []
    for word, leaf in zip(jax.tree.leaves(words), jax.tree.leaves(tree), strict=True):
        if not isinstance(word, bool | Matrices):
            raise TypeError(f"orthogonalize must hold True, False or Matrices, got {word!r}")
        is_matrix = sum(size > 1 for size in jnp.shape(leaf)) > 1
        layouts.append((Matrices() if word is True else word) if word and is_matrix else None)
    return layouts
