"""Compact state and stochastic rounding, by the same rewrites of a program that torch's have."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from headway.rules.trace.formats import slot_formats
from headway.rules.trace.program import Program
from headway.rules.trace.symbols import Value, wrap_int32

_STATE_FORMATS = "float32", "bfloat16", "int8"

INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "shl": jnp.left_shift,
    "lshr": lambda x, count: jax.lax.shift_right_logical(x, jnp.int32(count)),
    "as_bits": partial(jax.lax.bitcast_convert_type, new_dtype=jnp.int32),
    "as_float": partial(jax.lax.bitcast_convert_type, new_dtype=jnp.float32),
}


def state_format(dtype: DTypeLike | None) -> str | None:
    try:
        if (name := None if dtype is None else jnp.dtype(dtype).name) in (None, *_STATE_FORMATS):
            return name
    except TypeError:
        pass
    raise ValueError(f"the state's dtype must be float32, bfloat16 or int8, got {dtype!r}")


def slot_dtype(program: Program, slot: str, param: Any, asked: str | None) -> Any:
    """Float64 and complex parameters keep state in their own dtype, whatever is `asked`."""
    own = jnp.result_type(param)
    if (wide := jnp.promote_types(own, jnp.float32)) != jnp.float32:
        return wide
    name = own.name if jnp.issubdtype(own, jnp.floating) else "float32"
    return jnp.dtype(slot_formats(program, name, asked)[program.slots.index(slot)])


def element_numbers(shape: tuple[int, ...], leaf: int) -> jax.Array:
    """For the rounding noise. Counted along each axis, they are split as the array is."""
    numbers = jnp.full(shape, wrap_int32(leaf * 0x9E3779B9), jnp.int32)
    for axis in range(len(shape)):
        stride = wrap_int32(math.prod(shape[axis + 1 :]))
        numbers += stride * jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    return numbers


def truncated(value: Value) -> Value | None:
    """The float whose low bits were dropped to make this one, if that is how it was made."""
    match value:
        case Value("as_float", (Value("and", (Value("as_bits", (whole,)), mask)),)):
            return whole if -(1 << 16) <= mask.constant < 0 else None
    return None


@jax.custom_jvp
def with_slope_of(rounded: jax.Array, whole: jax.Array) -> jax.Array:
    """Lets a derivative through a rounding, as a cast does."""
    return rounded


with_slope_of.defjvp(lambda values, slopes: (values[0], slopes[1]))
