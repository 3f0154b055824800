"""Makes an Optax transformation of any rule."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from headway.optax import formats
from headway.optax.interpreter import step
from headway.optax.matrices import new_whitening, orthogonalize
from headway.rules.matrices.recipe import WHITENING
from headway.rules.trace.program import Program, column, without_restarts
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import Unread
from headway.rules.trace.symbols import Operand, Value


class RuleState(NamedTuple):
    """The number of updates so far, and a tree like the parameters for each of a rule's slots."""

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, optax.Params]


def scale_by_rule(
    rule: Rule, *, state_dtype: DTypeLike | None = None, **settings: Any
) -> optax.GradientTransformation:
    """What `rule` takes from the parameters, with `lr` 1 and `weight_decay` 0 unless given.

    Chained with `optax.scale_by_learning_rate`, that is the whole optimizer if its step is
    proportional to `lr`. `update` needs `params` only if the step depends on them. Settings can be
    JAX arrays, as under `optax.inject_hyperparams`, and are then not checked. `state_dtype` is
    float32, bfloat16 or int8; by default, bfloat16 for 16-bit parameters.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"scale_by_rule takes a Rule, such as an optimizer's `rule`, got {rule!r}")
    if unknown := settings.keys() - rule.settings.keys():
        raise TypeError(f"{rule.name} has no setting {min(unknown)!r}")
    given = jax.tree.map(_unread, settings)
    whole, numbers = rule.read({"lr": 1.0, "weight_decay": 0.0, "maximize": False} | given)
    recipe = whole.stages.recipe if whole.stages else None
    whitens = bool(recipe and recipe.whiten)
    if (asked := formats.state_format(state_dtype)) == "int8":
        rule.check_8_bit("int8", "bfloat16")
        if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(settings)):
            whole.check_8_bit(settings)
    program = _descending(whole)
    needs_params = "param" in program.columns_read

    def init(params: optax.Params) -> RuleState:
        def zeros(slot: str, param: jax.Array) -> jax.Array:
            return jnp.zeros_like(param, formats.slot_dtype(program, slot, param, asked))

        with jax.numpy_dtype_promotion("standard"):
            slots = {name: jax.tree.map(partial(zeros, name), params) for name in program.slots}
            for path, leaf in jax.tree.leaves_with_path(params) if recipe else ():
                _check_matrix(jax.tree_util.keystr(path), jnp.shape(leaf), recipe)
            if recipe and whitens:
                slots[WHITENING] = jax.tree.map(partial(new_whitening, recipe=recipe), params)
        return RuleState(jnp.zeros([], jnp.int32), slots)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[optax.Updates, RuleState]:
        count = jnp.asarray(optax.safe_increment(state.count))
        tree: Any
        grads, tree = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
        slots = (tree.flatten_up_to(state.slots[name]) for name in program.slots)
        if needs_params and params is None:
            raise ValueError(f"{rule.name}'s step depends on the parameters: pass them to update")
        points = grads if params is None else tree.flatten_up_to(params)
        rows = list(zip(points, *slots, grads, strict=True))
        factors = tree.flatten_up_to(state.slots[WHITENING]) if whitens else [None] * len(rows)
        live = [index for index, row in enumerate(rows) if row[-1] is not None]

        def direct(row: int, momentum: jax.Array) -> jax.Array:
            assert recipe
            at = live[row]
            direction, factors[at] = orthogonalize(momentum, factors[at], count, recipe)
            return direction

        with jax.numpy_dtype_promotion("standard"):
            stepped = iter(
                step(program, numbers, count, [rows[at] for at in live], direct if recipe else None)
            )
        results = [[None, *row[1:-1]] if row[-1] is None else next(stepped) for row in rows]
        directions, *new = (
            tree.unflatten([row[index] for row in results]) for index in range(len(program.outputs))
        )
        kept = {WHITENING: tree.unflatten(factors)} if whitens else {}
        return directions, RuleState(count, dict(zip(program.slots, new, strict=True)) | kept)

    return optax.GradientTransformation(init, update)


def _check_matrix(name: str, shape: tuple[int, ...], recipe: Any) -> None:
    try:
        if not recipe.suits(shape):
            raise ValueError(f"has shape {shape}, and so cannot be orthogonalized")
        recipe.pieces_of(shape)
    except ValueError as error:
        raise ValueError(f"the parameter {name} {error}") from None


def _unread(setting: Any) -> Any:
    if not isinstance(setting, jax.Array):
        return setting
    if jnp.issubdtype(setting.dtype, jnp.floating) and setting.dtype.itemsize < 4:
        raise TypeError(
            f"a setting is in {setting.dtype}, where 0.999 or 1e-8 rounds to a value that gives "
            "NaN; pass hyperparam_dtype=jnp.float32 to optax.inject_hyperparams"
        )
    return Unread(setting)


@cache
def _descending(program: Program) -> Program:
    program = without_restarts(program)  # for which XLA would copy a slot
    return replace(program, outputs=(_descent(program.outputs[0]), *program.outputs[1:]))


def _descent(new: Value) -> Value:
    """The old parameter minus the `new` one, if possible without cancellation."""
    direct = _less_than_param(new)
    return direct if isinstance(direct, Value) and direct.elementwise else column("param") - new


def _less_than_param(value: Value) -> Operand | None:
    """By how much, if `value` is a sum in which one term is the parameter or a multiple of it."""
    match value.op, value.args:
        case "tensor", _ if value.name == "param":
            return 0.0
        case "mul", (param, factor) if param.name == "param" and not factor.elementwise:
            return param * (1 - factor)
        case "sub", (kept, taken) if (less := _less_than_param(kept)) is not None:
            return less + taken if isinstance(less, Value) else taken
        case "add", terms:
            for kept, added in terms, terms[::-1]:
                if (less := _less_than_param(kept)) is not None:
                    return less - added
    return None
