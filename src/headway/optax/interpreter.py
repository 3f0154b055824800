"""Runs any rule on a tree of JAX arrays."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from headway.rules.program import Program, column
from headway.rules.rule import Rule
from headway.rules.settings import Unread
from headway.rules.symbols import Value

# Python's operators where there is one, so that settings stay in float64 as long as they can.
_OPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": jnp.sqrt,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "at_least": jnp.maximum,
    "if_less": lambda x, limit, then, otherwise: jnp.where(x < limit, then, otherwise),
    "lerp": lambda start, end, weight: (
        jnp.where(weight < 0.5, start, end) + (weight - (weight >= 0.5)) * (end - start)
    ),
}


class RuleState(NamedTuple):
    """The number of updates so far, and a tree like the parameters for each of a rule's slots."""

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, optax.Params]


def scale_by_rule(rule: Rule, **settings: Any) -> optax.GradientTransformation:
    """What `rule` takes from the parameters, with `lr` 1 and `weight_decay` 0 unless given.

    Chained with `optax.scale_by_learning_rate`, that is the whole optimizer if its step is
    proportional to `lr`. `update` needs `params` only if the step depends on them. Settings can be
    JAX arrays, as under `optax.inject_hyperparams`, and are then not checked.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"scale_by_rule takes a Rule, such as an optimizer's `rule`, got {rule!r}")
    if unknown := settings.keys() - rule.settings.keys():
        raise TypeError(f"{rule.name} has no setting {min(unknown)!r}")
    given = jax.tree.map(lambda x: Unread(x) if isinstance(x, jax.Array) else x, settings)
    whole, numbers = rule.read({"lr": 1.0, "weight_decay": 0.0, "maximize": False} | given)
    if whole.stages:
        raise TypeError(f"{rule.name} orthogonalizes, which headway.optax cannot")
    program = replace(whole, outputs=(_descent(whole.outputs[0]), *whole.outputs[1:]))
    needs_params = "param" in program.columns_read

    def init(params: optax.Params) -> RuleState:
        def zeros(param: jax.Array) -> jax.Array:
            # Rounded to nearest in 16 bits, a second moment would never decay.
            return jnp.zeros_like(param, jnp.promote_types(jnp.result_type(param), jnp.float32))

        slots = {name: jax.tree.map(zeros, params) for name in program.slots}
        return RuleState(jnp.zeros([], jnp.int32), slots)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[optax.Updates, RuleState]:
        count = jnp.asarray(optax.safe_increment(state.count))
        tree: Any
        grads, tree = jax.tree.flatten(updates)
        slots = (tree.flatten_up_to(state.slots[name]) for name in program.slots)
        if needs_params and params is None:
            raise ValueError(f"{rule.name}'s step depends on the parameters: pass them to update")
        points = tree.flatten_up_to(params) if needs_params else grads  # which are then not read
        results = _step(program, numbers, count, list(zip(points, *slots, grads, strict=True)))
        directions, *new = (
            tree.unflatten([row[index] for row in results]) for index in range(len(program.outputs))
        )
        return directions, RuleState(count, dict(zip(program.slots, new, strict=True)))

    return optax.GradientTransformation(init, update)


def _descent(new: Value) -> Value:
    """The old parameter minus the `new` one, if possible without cancellation."""
    if new.op == "sub" and new.args[0].name == "param" and new.args[1].elementwise:
        return new.args[1]
    return column("param") - new


def _step(
    program: Program, numbers: Sequence[Any], count: jax.Array, rows: list[tuple[Any, ...]]
) -> list[list[jax.Array]]:
    """For each row of a parameter, its slots and its gradient, its direction and its new slots."""
    scalars: dict[Any, dict[Value, Any]] = defaultdict(dict)  # by dtype, for all leaves
    leaves, numbers = [], list(numbers)
    for row in rows:
        dtype = jnp.result_type(jnp.float32, *row[1:-1] or row)
        values = (_as_real(jnp.asarray(x, dtype)) for x in row)
        columns = dict(zip(program.columns, values, strict=False))
        leaves.append(_Leaf(program, columns, numbers, count, scalars[columns["grad"].dtype]))
    if program.clips:
        numbers.append(jnp.sqrt(sum(jnp.sum(leaf.columns["grad"] ** 2) for leaf in leaves)))

    for norm in program.norms:
        squares = [jnp.sum(leaf[norm.args[0]] ** 2) for leaf in leaves]
        total = sum(squares) if program.is_global else None
        for leaf, own in zip(leaves, squares, strict=True):
            leaf[norm] = jnp.sqrt(own if total is None else total)

    results = []
    for row, leaf in zip(rows, leaves, strict=True):
        outputs = (leaf[value] for value in program.outputs)
        results.append(list(map(_like, outputs, (row[-1], *row[1:-1]))))
        leaf.clear()  # outside `jit`, its temporaries are real
    return results


class _Leaf(dict[Value, Any]):
    """The program's values for one array, each worked out when it is first asked for."""

    def __init__(
        self,
        program: Program,
        columns: Mapping[str, jax.Array],
        numbers: Sequence[Any],
        count: jax.Array,
        shared: dict[Value, Any],
    ) -> None:
        self.columns, self._numbers, self._count, self._shared = columns, numbers, count, shared
        self._blends = {x.args[:2]: x for x in program.outputs if x.op == "lerp"}

    def __missing__(self, value: Value) -> Any:
        if value in self._shared:
            return self._shared[value]
        result = self._compute(value)
        if not isinstance(result, float):
            result = result.astype(self.columns["grad"].dtype)
        is_own = value.elementwise or any(arg in self for arg in value.args)
        (self if is_own else self._shared)[value] = result
        return result

    def _compute(self, value: Value) -> Any:
        match value.op:
            case "tensor":
                return self.columns[value.name]
            case "constant":
                return value.constant
            case "number":
                return self._numbers[value.index]
            case "step":
                return self._count
            case "sub" if _is_bias(value):
                # In float32, 1 − βᵗ would keep few digits on the first steps.
                base, exponent = value.args[1].args
                return -jnp.expm1(self[exponent] * _log(self[base]))
            case "sub" if value.args[::-1] in self._blends:
                # XLA copies two slots that each need the other's old value. The gap to where a
                # slot started also follows from where it ended, which lets both change in place.
                blend = self._blends[value.args[::-1]]
                if isinstance(weight := self[blend.args[2]], float) and weight <= 0.5:
                    return (self[value.args[0]] - self[blend]) * (1 / (1 - weight))
        return _OPS[value.op](*(self[arg] for arg in value.args))


def _is_bias(difference: Value) -> bool:
    one, power = difference.args
    is_power = power.op == "pow" and power.args[1].op == "step" and not power.elementwise
    return is_power and one.op == "constant" and one.constant == 1


def _log(x: Any) -> Any:
    return math.log(x) if isinstance(x, float) and x > 0 else jnp.log(x)


def _as_real(x: jax.Array) -> jax.Array:
    """Real and imaginary parts count as two elements, as they do in torch."""
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def _like(x: jax.Array, original: Any) -> jax.Array:
    whole = jax.lax.complex(*x) if jnp.iscomplexobj(original) else x
    return whole.astype(jnp.result_type(original))
