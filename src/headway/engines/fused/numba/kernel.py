"""Generates the loop over elements from a program, as explicit vectors.

Sums are taken in a fixed order over a fixed number of lanes, so a result depends neither on where
a block starts nor on the width of the machine's registers.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headway.engines.fused.native.intrinsics import I32, I64, emit_prefetch, exported
from headway.engines.fused.native.loading import processor_features
from headway.engines.fused.numba.cached_norms import cacheable
from headway.engines.fused.numba.operations import F32, F64, apply
from headway.engines.fused.numba.tasks import Pass
from headway.rules.trace.program import Program, schedule
from headway.rules.trace.symbols import Value

# Elements at a time. Rounding makes long chains of operations, which need more to overlap with.
_LANES = {"int8": 64, "bfloat16": 32, "float16": 32}
_AHEAD = 256  # elements to prefetch, in those long loops
_STORED = {
    "float64": F64,
    "float32": F32,
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
    "int8": ir.IntType(8),
}


def kernel(program: Program, formats: tuple[str, ...], kind: Pass) -> Any:
    """`formats` names the dtype to compute in, and then each operand's."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loop = _Loop(builder, program, formats, args[0])
        if kind == Pass.UPDATE:
            summed = {
                index: program.outputs[column] for index, column in cacheable(program).items()
            }
            loop.emit(program.outputs, summed)
        else:
            skipped = cacheable(program) if kind == Pass.MEASURE_UNCACHED else {}
            loop.emit((), {i: x for i, x in enumerate(program.measured) if i not in skipped})
        return I64(0)

    body = intrinsic(lambda context, args: (types.int64(args), emit))

    def run(at: int, numbers: int, t: int, begin: int, end: int, norms: int, sums: int) -> None:
        """`at` has the columns' addresses, `norms` the row's squares, and `sums` the block's."""
        body((at, numbers, t, begin, end, norms, sums))

    return exported(run)


class _Loop:
    """Emits a program's scalars in float64, then its element-wise part over [begin, end)."""

    def __init__(self, builder: Any, program: Program, formats: tuple[str, ...], args: Any) -> None:
        self.builder, self.program, self.real = builder, program, _STORED[formats[0]]
        self.formats = dict(zip(program.columns, formats[1:], strict=False))
        at, self.numbers, self.t, self.begin, self.end, self.squares, self.sums = (
            cgutils.unpack_tuple(builder, args)
        )
        self.columns = {
            name: builder.load(self._cell(at, I64, I64(index)))
            for index, name in enumerate(program.columns)
            if name != "step"
        }
        self.first_element = builder.load(self._cell(at, I64, I64(-1)))  # the cell before them

    def emit(self, stored: Sequence[Value], summed: Mapping[int, Value]) -> None:
        """Write `stored` to the first columns, and each `summed`'s sum of squares to its cell."""
        builder, order = self.builder, schedule([*stored, *summed.values()])
        scalars: dict[Value, Any] = {}
        for value in order:
            if not value.elementwise:
                scalars[value] = self._scalar(value, [scalars.get(arg) for arg in value.args])

        width = max(_LANES.get(name, 16) for name in self.formats.values())
        if not summed and "+avx512f" not in processor_features():
            width = min(width, 32)  # more would spill from fewer and narrower registers
        tail = builder.sub(self.end, builder.urem(builder.sub(self.end, self.begin), I64(width)))
        terms: dict[int, list[Any]] = {index: [] for index in summed}
        for lanes, start, stop in ((width, self.begin, tail), (1, tail, self.end)):
            wide = ir.VectorType(F64, lanes)
            known = {value: self._spread(scalar, lanes) for value, scalar in scalars.items()}
            totals = {index: cgutils.alloca_once_value(builder, wide(None)) for index in summed}
            with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (at, _):
                if lanes > 16 and stored:
                    self._prefetch(at, lanes)
                for value in order:
                    if value.elementwise and value.args:
                        known[value] = apply(builder, value.op, [known[a] for a in value.args])
                    elif value.elementwise:
                        known[value] = self._input(value, at, lanes)
                for name, value in zip(self.columns, stored, strict=False):
                    self._store(name, at, known[value])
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
                return I32(value.constant) if value.integer else F64(value.constant)
            case "step":
                return self.builder.sitofp(self.t, F64)
            case "number":
                return self.builder.load(self._cell(self.numbers, F64, I64(value.index)))
            case "norm":
                index = I64(self.program.norms.index(value))
                square = self.builder.load(self._cell(self.squares, F64, index))
                return apply(self.builder, "sqrt", [square])
        return apply(self.builder, value.op, args)

    def _prefetch(self, at: Any, lanes: int) -> None:
        """A long loop body keeps the processor from running ahead to its next loads by itself."""
        for name, column in self.columns.items():
            element, size = _STORED[self.formats[name]], getattr(torch, self.formats[name]).itemsize
            for lane in range(0, lanes, 64 // size):
                ahead = self.builder.add(at, I64(_AHEAD + lane))
                emit_prefetch(self.builder, self._cell(column, element, ahead, ir.IntType(8)))

    def _input(self, value: Value, at: Any, lanes: int) -> Any:
        builder, words = self.builder, ir.VectorType(I32, lanes)
        if value.op == "tick":
            return self._spread(builder.trunc(self.t, I32), lanes)
        if value.op == "element":
            first = builder.trunc(builder.add(self.first_element, at), I32)
            return builder.add(self._spread(first, lanes), words(list(range(lanes))))
        stored = _STORED[name := self.formats[value.name]]
        cell = self._cell(self.columns[value.name], stored, at, ir.VectorType(stored, lanes))
        x, real = builder.load(cell, align=1), ir.VectorType(self.real, lanes)
        if name == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(x, words), words(16)), real)
        return builder.sext(x, words) if name == "int8" else builder.fpext(x, real)

    def _store(self, column: str, at: Any, x: Any) -> None:
        builder, element = self.builder, _STORED[name := self.formats[column]]
        kind, words = ir.VectorType(element, x.type.count), ir.VectorType(I32, x.type.count)
        if name == "bfloat16":
            halves = builder.bitcast(x, ir.VectorType(element, 2 * kind.count))
            x = builder.shuffle_vector(halves, halves, words(list(range(1, 2 * kind.count, 2))))
        x = builder.trunc(x, kind) if x.type == words else builder.fptrunc(x, kind)
        builder.store(x, self._cell(self.columns[column], element, at, kind), align=1)

    def _spread(self, scalar: Any, lanes: int) -> Any:
        narrow = scalar if scalar.type == I32 else self.builder.fptrunc(scalar, self.real)
        first = self.builder.insert_element(ir.VectorType(narrow.type, lanes)(None), narrow, I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def _cell(self, address: Any, element: Any, index: Any, kind: Any = None) -> Any:
        cell = self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])
        return self.builder.bitcast(cell, (kind or element).as_pointer())
