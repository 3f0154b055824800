"""Generates the loop over elements from a program, as explicit vectors.

Nothing is left to the compiler's choice: no fused multiply-add, no reordered sums. So a result
depends neither on where a block starts nor on the width of the machine's registers.
"""

from collections.abc import Callable, Sequence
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

# (addresses of the columns, numbers, t, begin, end, norms): a measuring kernel writes sums of
# squares to `norms`, and an updating one reads the norms from there.
_SIGNATURE = types.int64(*[types.int64] * 6)


@cache
def compile_kernel(program: Program, width: int, measure: bool) -> Any:
    """The kernel for real numbers of `width` bytes. Its `address` is valid for good."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loop = _Loop(builder, program, F32 if width == 4 else F64, *args)
        loop.measure() if measure else loop.update()
        return I64(0)

    @intrinsic
    def body(_: Any, columns: int, numbers: int, t: int, begin: int, end: int, norms: int) -> Any:
        return _SIGNATURE, emit

    @cfunc(_SIGNATURE, _nrt=False)
    def kernel(columns: int, numbers: int, t: int, begin: int, end: int, norms: int) -> Any:
        return body(columns, numbers, t, begin, end, norms)

    return kernel


class _Loop:
    """Emits a program's scalars in float64, then its element-wise part over [begin, end)."""

    def __init__(self, builder: Any, program: Program, real: Any, *args: Any) -> None:
        self.builder, self.program, self.real = builder, program, real
        columns, self.numbers, self.t, self.begin, self.end, self.norms = args
        self.columns = {
            name: builder.load(self._cell(columns, I64, I64(index)))
            for index, name in enumerate(program.columns)
            if name != "step"
        }

    def update(self) -> None:
        def store(results: Sequence[Any], at: Any) -> None:
            for column, result in zip(self.columns.values(), results, strict=False):
                self.builder.store(result, self._cell(column, self.real, at, result.type), align=1)

        self._sweep(self.program.outputs, store)

    def measure(self) -> None:
        builder, wide = self.builder, ir.VectorType(F64, LANES)
        sums = {
            kind: [cgutils.alloca_once_value(builder, kind(None)) for _ in self.program.measured]
            for kind in (wide, F64)
        }

        def accumulate(results: Sequence[Any], at: Any) -> None:
            kind = wide if isinstance(results[0].type, ir.VectorType) else F64
            for total, result in zip(sums[kind], results, strict=True):
                x = builder.fpext(result, kind)
                builder.store(builder.fadd(builder.load(total), builder.fmul(x, x)), total)

        self._sweep(self.program.measured, accumulate)
        for index, (vector, tail) in enumerate(zip(sums[wide], sums[F64], strict=True)):
            lanes = [builder.extract_element(builder.load(vector), I32(i)) for i in range(LANES)]
            total = reduce(builder.fadd, lanes, builder.load(tail))
            builder.store(total, self._cell(self.norms, F64, I64(index)))

    def _sweep(self, roots: Sequence[Value], consume: Callable[[list[Any], Any], None]) -> None:
        builder, order = self.builder, schedule(roots)
        scalars: dict[Value, Any] = {}
        for value in order:
            if not value.elementwise:
                scalars[value] = self._scalar(value, [scalars.get(arg) for arg in value.args])

        tail = builder.sub(self.end, builder.urem(builder.sub(self.end, self.begin), I64(LANES)))
        for kind, lanes, start, stop in (
            (ir.VectorType(self.real, LANES), LANES, self.begin, tail),
            (self.real, 1, tail, self.end),
        ):
            known = {value: self._spread(scalar, kind) for value, scalar in scalars.items()}
            with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (at, _):
                for value in order:
                    if value.op == "tensor":
                        cell = self._cell(self.columns[value.name], self.real, at, kind)
                        known[value] = builder.load(cell, align=1)
                    elif value.elementwise:
                        known[value] = _apply(builder, value.op, [known[a] for a in value.args])
                consume([known[root] for root in roots], at)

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
                return self.builder.load(self._cell(self.norms, F64, index))
        return _apply(self.builder, value.op, args)

    def _spread(self, scalar: Any, kind: Any) -> Any:
        narrow = self.builder.fptrunc(scalar, self.real)
        if kind == self.real:
            return narrow
        first = self.builder.insert_element(kind(None), narrow, I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, LANES)(None))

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
    suffix = f"v{LANES}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    name = {"abs": "fabs", "sqrt": "sqrt", "pow": "pow"}[op]
    signature = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, args)
