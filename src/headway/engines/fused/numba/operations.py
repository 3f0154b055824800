"""The rules' vocabulary as LLVM instructions."""

import math
from contextlib import ExitStack
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from headway.engines.fused.native.intrinsics import I32, call_by_name

F32, F64 = ir.FloatType(), ir.DoubleType()


def apply(builder: Any, op: str, args: list[Any]) -> Any:
    """One word of the rules' vocabulary, on scalars or vectors."""
    x, kind = args[0], args[0].type
    match op:
        case "as_bits" | "as_float":
            return builder.bitcast(x, ir.VectorType(I32 if op == "as_bits" else F32, kind.count))
        case "maximum" | "minimum" if getattr(kind, "element", None) == I32:
            return builder.select(
                builder.icmp_signed(">" if op == "maximum" else "<", *args), *args
            )
        case _ if getattr(kind, "element", None) == I32:
            return getattr(builder, f"{op}_" if op in ("and", "or") else op)(*args)
        case "if_less":
            return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])
        case "add" | "sub" | "mul" | "div" | "neg":
            return getattr(builder, f"f{op}")(*args, flags=["contract"])
        case "at_least":
            return builder.select(builder.fcmp_ordered("<", *args), args[1], x)
        case "is_positive":
            return builder.select(builder.fcmp_ordered(">", x, kind(0.0)), kind(1.0), kind(0.0))
        case "unless_overflowed":
            return builder.select(builder.fcmp_ordered("<", x, kind(math.inf)), x, kind(0.0))
        case "reciprocal":
            return builder.fdiv(kind(1.0), x)
        case "maximum" | "minimum":
            wins = builder.fcmp_ordered(">" if op == "maximum" else "<", *args)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("uno", x, x)), *args)
        case "lerp":
            start, end, weight = args
            near = builder.fcmp_ordered("<", weight, kind(0.5))
            share = builder.select(near, weight, builder.fsub(weight, kind(1.0)))
            offset = apply(builder, "mul", [share, apply(builder, "sub", [end, start])])
            return apply(builder, "add", [builder.select(near, start, end), offset])
        case "pow" if isinstance(kind, ir.VectorType):
            return _power(builder, *args)
    return _math(builder, {"abs": "fabs", "sqrt": "sqrt", "pow": "pow"}[op], args)


def _power(builder: Any, x: Any, y: Any) -> Any:
    """LLVM takes a power one lane at a time, so the usual exponents go by square roots."""
    exponent, result = builder.extract_element(y, I32(0)), cgutils.alloca_once(builder, x.type)
    with ExitStack() as otherwise:
        for roots in range(4):
            is_it = builder.fcmp_ordered("==", exponent, exponent.type(0.5**roots))
            then, other = otherwise.enter_context(builder.if_else(is_it))
            with then:
                builder.store(
                    reduce(lambda x, _: _math(builder, "sqrt", [x]), range(roots), x), result
                )
            otherwise.enter_context(other)
        builder.store(_math(builder, "pow", [x, y]), result)
    return builder.load(result)


def _math(builder: Any, name: str, args: list[Any]) -> Any:
    kind = args[0].type
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    return call_by_name(builder, f"llvm.{name}.{suffix}", args, kind)
