"""Generates the loop over elements from a program, as explicit vectors.

Nothing is left to the compiler's choice: no fused multiply-add, no reordered sums. So a result
depends neither on where a block starts nor on the width of the machine's registers.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cache, reduce
from typing import Any

from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from headway.rules.program import Program, schedule
from headway.rules.symbols import Value

LANES = 16
I32, I64, F32, F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()

# (addresses of the columns, numbers, t, begin, end, the row's squared norms, the block's sums)
_SIGNATURE = types.int64(*[types.int64] * 7)


class Pass(IntEnum):
    MEASURE = 0  # sum the squares for every norm
    MEASURE_UNCARRIED = 1  # leave out those that the last step summed
    UPDATE = 2  # write the new values, and sum the squares that are carried to the next step


@cache
def compile_kernel(program: Program, width: int, kind: Pass) -> Any:
    """The kernel for real numbers of `width` bytes. Its `address` is valid for good."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loop = _Loop(builder, program, F32 if width == 4 else F64, args[0])
        if kind == Pass.UPDATE:
            summed = {index: program.outputs[column] for index, column in program.carried.items()}
            loop.emit(program.outputs, summed)
        else:
            skipped = program.carried if kind == Pass.MEASURE_UNCARRIED else {}
            loop.emit((), {i: x for i, x in enumerate(program.measured) if i not in skipped})
        return I64(0)

    body = intrinsic(lambda context, args: (types.int64(args), emit))

    @cfunc(_SIGNATURE, _nrt=False)
    def kernel(at: int, numbers: int, t: int, begin: int, end: int, norms: int, sums: int) -> Any:
        return body((at, numbers, t, begin, end, norms, sums))

    return kernel


class _Loop:
    """Emits a program's scalars in float64, then its element-wise part over [begin, end)."""

    def __init__(self, builder: Any, program: Program, real: Any, args: Any) -> None:
        self.builder, self.program, self.real = builder, program, real
        at, self.numbers, self.t, self.begin, self.end, self.squares, self.sums = (
            cgutils.unpack_tuple(builder, args)
        )
        self.columns = {
            name: builder.load(self._cell(at, I64, I64(index)))
            for index, name in enumerate(program.columns)
            if name != "step"
        }

    def emit(self, stored: Sequence[Value], summed: Mapping[int, Value]) -> None:
        """Write `stored` to the first columns, and each `summed`'s sum of squares to its cell."""
        builder, order = self.builder, schedule([*stored, *summed.values()])
        scalars: dict[Value, Any] = {}
        for value in order:
            if not value.elementwise:
                scalars[value] = self._scalar(value, [scalars.get(arg) for arg in value.args])

        tail = builder.sub(self.end, builder.urem(builder.sub(self.end, self.begin), I64(LANES)))
        terms: dict[int, list[Any]] = {index: [] for index in summed}
        for lanes, start, stop in ((LANES, self.begin, tail), (1, tail, self.end)):
            kind, wide = ir.VectorType(self.real, lanes), ir.VectorType(F64, lanes)
            known = {value: self._spread(scalar, kind) for value, scalar in scalars.items()}
            totals = {index: cgutils.alloca_once_value(builder, wide(None)) for index in summed}
            with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (at, _):
                for value in order:
                    if value.op == "tensor":
                        cell = self._cell(self.columns[value.name], self.real, at, kind)
                        known[value] = builder.load(cell, align=1)
                    elif value.elementwise:
                        known[value] = _apply(builder, value.op, [known[a] for a in value.args])
                for column, value in zip(self.columns.values(), stored, strict=False):
                    builder.store(known[value], self._cell(column, self.real, at, kind), align=1)
                for index, total in totals.items():
                    x = builder.fpext(known[summed[index]], wide)
                    builder.store(builder.fadd(builder.load(total), builder.fmul(x, x)), total)
            for index, total in totals.items():
                terms[index] += [
                    builder.extract_element(builder.load(total), I32(i)) for i in range(lanes)
                ]
        for index, parts in terms.items():
            builder.store(reduce(builder.fadd, parts), self._cell(self.sums, F64, I64(index)))

    def _scalar(self, value: Value, args: list[Any]) -> Any:
        match value.op:
            case "constant":
                return F64(value.constant)
            case "step":
                return self.builder.sitofp(self.t, F64)
            case "number":
                return self.builder.load(self._cell(self.numbers, F64, I64(value.index)))
            case "norm":
                index = I64(self.program.norms.index(value))
                square = self.builder.load(self._cell(self.squares, F64, index))
                return _apply(self.builder, "sqrt", [square])
        return _apply(self.builder, value.op, args)

    def _spread(self, scalar: Any, kind: Any) -> Any:
        narrow = self.builder.fptrunc(scalar, self.real)
        first = self.builder.insert_element(kind(None), narrow, I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, kind.count)(None))

    def _cell(self, address: Any, element: Any, index: Any, kind: Any = None) -> Any:
        cell = self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])
        return self.builder.bitcast(cell, (kind or element).as_pointer())


def _apply(builder: Any, op: str, args: list[Any]) -> Any:
    """One word of the rules' vocabulary, on scalars or vectors."""
    x, kind = args[0], args[0].type
    match op:
        case "add" | "sub" | "mul" | "div" | "neg":
            return getattr(builder, f"f{op}")(*args)
        case "reciprocal":
            return builder.fdiv(kind(1.0), x)
        case "maximum" | "minimum":
            wins = builder.fcmp_ordered(">" if op == "maximum" else "<", *args)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("uno", x, x)), *args)
        case "lerp":
            start, end, weight = args
            near = builder.fcmp_ordered("<", weight, kind(0.5))
            share = builder.select(near, weight, builder.fsub(weight, kind(1.0)))
            offset = builder.fmul(share, builder.fsub(end, start))
            return builder.fadd(builder.select(near, start, end), offset)
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    name = {"abs": "fabs", "sqrt": "sqrt", "pow": "pow"}[op]
    signature = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, args)
