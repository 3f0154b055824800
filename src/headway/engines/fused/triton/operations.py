"""The rules' vocabulary as Triton source. Rounding is IEEE's, so every path gives the same bits."""

from headway.rules.trace.symbols import Value

_SHARED = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}"}
_INTEGER = _SHARED | {
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "lshr": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
    "as_bits": "{0}.to(tl.int32, bitcast=True)",
}
_FLOAT64 = _SHARED | {
    "div": "{0} / {1}",
    "reciprocal": "1.0 / {0}",
    "sqrt": "tl.sqrt({0})",
    "neg": "{0} * -1.0",  # Triton's own minus takes it from zero, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "pow": "power({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "at_least": "tl.where({0} < {1}, {1}, {0})",
    "is_positive": "({0} > 0).to({0}.dtype)",
    "unless_overflowed": 'tl.where({0} < float("inf"), {0}, 0.0)',
    "if_less": "tl.where({0} < {1}, {2}, {3})",
    "lerp": "tl.where({2} < 0.5, {0}, {1}) + tl.where({2} < 0.5, {2}, {2} - 1.0) * ({1} - {0})",
}
_FLOAT32 = _FLOAT64 | {
    "div": "tl.div_rn({0}, {1})",
    "reciprocal": "tl.div_rn(1.0, {0})",
    "sqrt": "tl.sqrt_rn({0})",
    "as_float": "{0}.to(tl.float32, bitcast=True)",
}

# For each format: the element that memory holds, how it is widened, and how a result is narrowed.
FORMATS = {
    "float64": ("tl.float64", "{}", "{}"),
    "float32": ("tl.float32", "{}", "{}"),
    "float16": ("tl.float16", "{}.to(tl.float32)", "{}.to(tl.float16)"),
    "bfloat16": (
        "tl.int16",
        "({}.to(tl.int32) << 16).to(tl.float32, bitcast=True)",
        "({}.to(tl.int32, bitcast=True) >> 16).to(tl.int16)",
    ),
    "int8": ("tl.int8", "{}.to(tl.int32)", "{}.to(tl.int8)"),
}


def expression(value: Value, args: list[str], real: str) -> str:
    """`value` from its arguments' names, where floats have the dtype named `real`."""
    table = _INTEGER if value.integer else _FLOAT64 if real == "float64" else _FLOAT32
    return table[value.op].format(*args)


def constant(value: Value, real: str) -> str:
    if value.integer:
        return f"tl.full((), {int(value.constant)}, tl.int32)"
    return f'tl.full((), float("{value.constant!r}"), tl.{real})'
