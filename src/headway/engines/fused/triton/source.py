"""Writes a program's part of the `kernels`, for one kind of row."""

from collections.abc import Sequence

import torch

from headway.engines.fused.cells import ADDRESSES
from headway.engines.fused.triton.operations import FORMATS, constant, expression
from headway.rules.trace.program import Program, scalar_inputs, schedule
from headway.rules.trace.symbols import Value

_PER_THREAD = 4  # elements, or two of float64; more would not fit in the registers

_MODULE = """
import triton
import triton.language as tl
from headway.engines.fused.triton.kernels import *

kernel = triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["squares"])

@triton.jit
def store_scalars(table, cells, squares, scalars, row, inside):
    {store_scalars}
    return

@triton.jit
def sum_squares(table, cells, sums, start, at, inside):
    {sum_squares}
    return

@triton.jit
def store_results(cells, scalars, row, start, at, inside):
    {store_results}
    return

@kernel
def measure(table, rows, sums, squares, scalars):
    measure_block(sum_squares, table, rows, sums, {width}, {norms}, {block})

@kernel
def total(table, rows, sums, squares, scalars):
    add_blocks(table, sums, squares, {width}, {norms}, {block})

@kernel
def prepare(table, rows, sums, squares, scalars):
    for_rows(store_scalars, table, rows, squares, scalars, {width})

@kernel
def update(table, rows, sums, squares, scalars):
    update_block(store_results, table, rows, scalars, {width}, {block}, {piece}, {masked_piece})
"""


class Source:
    """`formats` names the dtype to compute in, and then each operand's."""

    def __init__(self, program: Program, formats: tuple[str, ...]) -> None:
        self._program, self._real = program, formats[0]
        self._formats = dict(zip(program.columns, formats[1:], strict=False))
        self._per_thread = _PER_THREAD // 2 if self._real == "float64" else _PER_THREAD
        everything = schedule([*program.outputs, *program.measured])
        self._names = {value: f"v{index}" for index, value in enumerate(everything)}
        self.width = ADDRESSES + len(self._formats)
        self.scalars = [x for x in scalar_inputs(program.outputs) if x.op != "constant"]

    def text(self, block: int, threads: int) -> str:
        return _MODULE.format(
            store_scalars="\n    ".join(self._store_scalars()),
            sum_squares="\n    ".join(self._sum_squares()),
            store_results="\n    ".join(self._store_results()),
            width=self.width,
            norms=len(self._program.norms),
            block=block,
            piece=min(block, threads * self._per_thread),
            masked_piece=threads,
        )

    def _store_scalars(self) -> list[str]:
        stores = [f"tl.store({self._cell(x)}, {self._narrowed(x)}, inside)" for x in self.scalars]
        return self._scalar_lines(self._program.outputs) + stores

    def _sum_squares(self) -> list[str]:
        measured = self._program.measured
        lines = self._scalar_lines(measured)
        lines += [f"{self._names[x]}n = {self._narrowed(x)}" for x in scalar_inputs(measured)]
        return lines + self._element_lines((), measured)

    def _store_results(self) -> list[str]:
        outputs, lines = self._program.outputs, []
        for x in scalar_inputs(outputs):
            value = f"tl.load({self._cell(x)})" if x in self.scalars else constant(x, self._real)
            lines.append(f"{self._names[x]}n = {value}")
        return lines + self._element_lines(outputs, ())

    def _scalar_lines(self, roots: Sequence[Value]) -> list[str]:
        """The scalars that `roots` need, in float64, for the row or rows at `cells`."""
        scalars = (value for value in schedule(roots) if not value.elementwise)
        lines = [f"{self._names[value]} = {self._scalar(value)}" for value in scalars]
        return ["numbers = table + tl.load(cells + NUMBERS)", *lines]

    def _scalar(self, value: Value) -> str:
        match value.op:
            case "constant":
                return constant(value, "float64")
            case "step":
                return "next_step(cells).to(tl.float64)"
            case "number":
                return f"number(numbers + {2 * value.index})"
            case "norm":
                index = self._program.norms.index(value)
                return f"tl.sqrt(tl.load(squares + tl.load(cells + FIRST_SQUARE) + {index}))"
        return expression(value, [self._names[arg] for arg in value.args], "float64")

    def _cell(self, scalar: Value) -> str:
        return f"scalars + row * {len(self.scalars)} + {self.scalars.index(scalar)}"

    def _narrowed(self, scalar: Value) -> str:
        return self._names[scalar] + ("" if scalar.integer else f".to(tl.{self._real})")

    def _element_lines(self, stored: Sequence[Value], summed: Sequence[Value]) -> list[str]:
        """Write `stored` to the first columns, and each `summed`'s sum of squares to `sums`."""
        values = [x for x in schedule([*stored, *summed]) if x.elementwise]
        used = {*self._program.columns[: len(stored)], *(x.name for x in values)}
        lines = [self._pointer(i, x) for i, x in enumerate(self._formats) if x in used]
        # All loads come first, so that they are in flight together.
        for value in sorted(values, key=lambda x: x.op != "tensor"):
            lines.append(f"{self._names[value]} = {self._element(value)}")
        for index, (value, name) in enumerate(zip(stored, self._formats.values(), strict=False)):
            lines.append(
                f"tl.store(p{index}, {FORMATS[name][2].format(self._names[value])}, inside)"
            )
        for norm, value in enumerate(summed):
            lines.append(f"tl.store(sums + {norm}, sum_of_squares({self._names[value]}, inside))")
        return lines

    def _pointer(self, index: int, column: str) -> str:
        name = self._formats[column]
        base = f"tl.load(cells + ADDRESSES + {index}).to(tl.pointer_type({FORMATS[name][0]}))"
        # Promise no more than a thread's own vector, or else the narrowest column would decide the
        # layout, and neighbouring threads would touch memory that is far apart.
        alignment = f"{self._per_thread * getattr(torch, name).itemsize} if inside is None else 1"
        return f"p{index} = tl.multiple_of({base} + start, {alignment}) + at"

    def _element(self, value: Value) -> str:
        match value.op:
            case "tensor":
                index = list(self._formats).index(value.name)
                return FORMATS[self._formats[value.name]][1].format(f"tl.load(p{index}, inside)")
            case "element":
                return "(tl.load(cells + FIRST_ELEMENT) + start).to(tl.int32) + at"
            case "tick":
                return "tl.load(cells + STEP).to(tl.int32)"
        args = [self._names[x] + "n" * (not x.elementwise) for x in value.args]
        return expression(value, args, self._real)
