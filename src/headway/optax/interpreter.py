"""Runs any program on JAX arrays."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from headway.optax import formats
from headway.rules.trace.formats import in_formats
from headway.rules.trace.program import Program, schedule
from headway.rules.trace.symbols import Value


@jax.custom_jvp
def _sqrt(x: Any) -> Any:
    """Has slope zero at zero, so that one can differentiate through an update from zero state."""
    return jnp.sqrt(x)


@_sqrt.defjvp
def _sqrt_and_slope(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    root = _sqrt(*primals)
    return root, jnp.where(root == 0, 0, tangents[0] / jnp.where(root == 0, 1, 2 * root))


# Python's operators where there is one, so that settings stay in float64 as long as they can.
_OPS: dict[str, Callable[..., Any]] = {
    **formats.INTEGER_OPS,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": _sqrt,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "at_least": jnp.maximum,
    "unless_overflowed": lambda x: jnp.where(jnp.isfinite(x), x, 0),
    "if_less": lambda x, limit, then, otherwise: jnp.where(x < limit, then, otherwise),
    "lerp": lambda start, end, weight: (
        jnp.where(weight < 0.5, start, end) + (weight - (weight >= 0.5)) * (end - start)
    ),
}


def step(
    program: Program,
    numbers: Sequence[Any],
    count: jax.Array,
    rows: list[tuple[Any, ...]],
    direct: Callable[[int, jax.Array], jax.Array] | None = None,
    first_format: str = "float32",
) -> list[list[jax.Array]]:
    """For each row of a parameter, its slots and its gradient, its direction and its new slots.

    `direct` orthogonalizes a value in the row with a given number, if the program asks for that.
    Slots are rounded to the dtypes that they have, and the first result to `first_format`.
    """
    scalars: dict[Any, dict[Value, Any]] = defaultdict(dict)  # by dtype, for all leaves
    leaves, numbers = [], list(numbers)
    for index, row in enumerate(rows):
        dtype, slots = _compute_dtype(row), [jnp.result_type(x).name for x in row[1:-1]]
        wide = [
            jnp.asarray(x, jnp.int32 if name == "int8" else dtype)
            for x, name in zip(row, ["", *slots, ""], strict=True)
        ]
        columns = dict(zip(program.columns, map(_as_real, _placed_alike(wide)), strict=False))
        stored = in_formats(program, (first_format, *slots))
        leaves.append(_Leaf(stored, index, columns, numbers, count, scalars[columns["grad"].dtype]))
    if program.clips:
        numbers.append(_sqrt(sum(_sum_of_squares(leaf.columns["grad"]) for leaf in leaves)))

    for index in range(len(program.norms)):
        squares = [_sum_of_squares(leaf[leaf.program.measured[index]]) for leaf in leaves]
        total = sum(squares) if program.is_global else None
        for leaf, own in zip(leaves, squares, strict=True):
            leaf[leaf.program.norms[index]] = _sqrt(own if total is None else total)

    results = []
    for index, (row, leaf) in enumerate(zip(rows, leaves, strict=True)):
        for cut in schedule(leaf.program.outputs) if direct else ():
            if direct and cut.op == "orthogonalized":
                momentum = _in_dtype(leaf[cut.args[0]], _compute_dtype(row))
                leaf[cut] = _as_real(direct(index, momentum))
        outputs = (leaf[value] for value in leaf.program.outputs)
        dtypes = jnp.result_type(row[0], row[-1]), *map(jnp.result_type, row[1:-1])
        results.append(list(map(_in_dtype, outputs, dtypes)))
        leaf.clear()  # outside `jit`, its temporaries are real
    return results


def _compute_dtype(row: Sequence[Any]) -> Any:
    return jnp.result_type(jnp.float32, *row[1:-1] or row)


class _Leaf(dict[Value, Any]):
    """The program's values for one array, each worked out when it is first asked for."""

    def __init__(
        self,
        program: Program,
        index: int,
        columns: Mapping[str, jax.Array],
        numbers: Sequence[Any],
        count: jax.Array,
        shared: dict[Value, Any],
    ) -> None:
        self.columns, self._numbers, self._count, self._shared = columns, numbers, count, shared
        self.program, self._index = program, index
        self._blends = {x.args[:2]: x for x in program.outputs if x.op == "lerp"}
        self._squares = dict(filter(None, map(_smoothed_square, program.outputs)))

    def __missing__(self, value: Value) -> Any:
        if value in self._shared:
            return self._shared[value]
        result = self._compute(value)
        if not (isinstance(result, float) or value.integer):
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
            case "element":
                return formats.element_numbers(self.columns["grad"].shape, self._index)
            case "tick":
                return self._count
            case "as_float" if (whole := formats.truncated(value)) is not None:
                return formats.with_slope_of(_OPS["as_float"](self[value.args[0]]), self[whole])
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
            case "mul" if value.args[0] in self._squares:
                # Likewise, a square's trend can have the old forecast from the new level.
                level, lost, added = self._squares[value.args[0]]
                weight = self[lost.args[1]]
                if value is not lost and isinstance(weight, float) and weight <= 0.5:
                    x, factor = (self[arg] for arg in added.args[0].args)
                    share = self[value.args[1]] / (1 - weight)
                    return share * self[level] - x * (share * factor) * x
        return _OPS[value.op](*(self[arg] for arg in value.args))


def _smoothed_square(level: Value) -> tuple[Value, tuple[Value, Value, Value]] | None:
    """If `Holt.smooth_square` made it: its forecast, and itself with what it lost and gained."""
    match level:
        case Value("add", (Value("sub", (_, Value("mul", (finite, _)) as lost)), added)):
            return (finite, (level, lost, added)) if finite.op == "unless_overflowed" else None
    return None


def _placed_alike(row: Sequence[Any]) -> Sequence[Any]:
    """On a mesh with explicit axes, `where` needs what arithmetic works out by itself."""
    if len({jax.typeof(x).sharding.spec for x in row}) == 1:
        return row
    common = jax.eval_shape(lambda *arrays: sum(arrays), *row).sharding
    return [jax.sharding.reshard(x, common) for x in row] if common.mesh.explicit_axes else row


def _sum_of_squares(x: jax.Array) -> jax.Array:
    """Inside `shard_map`, over all the shards."""
    axes = tuple(jax.typeof(x).manual_axis_type.varying)
    total: jax.Array = jax.lax.psum(jnp.sum(x**2), axes) if axes else jnp.sum(x**2)
    return total


def _is_bias(difference: Value) -> bool:
    one, power = difference.args
    is_power = power.op == "pow" and power.args[1].op == "step" and not power.elementwise
    return is_power and one.op == "constant" and one.constant == 1


def _log(x: Any) -> Any:
    return math.log(x) if isinstance(x, float) and x > 0 else jnp.log(x)


def _as_real(x: jax.Array) -> jax.Array:
    """Real and imaginary parts count as two elements, as they do in torch."""
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def _in_dtype(x: jax.Array, dtype: Any) -> jax.Array:
    return (jax.lax.complex(*x) if jnp.issubdtype(dtype, jnp.complexfloating) else x).astype(dtype)
