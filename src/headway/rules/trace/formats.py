"""Narrow number formats, written once as part of the program that every engine runs.

An engine only widens what it loads (floats to float32, bytes to sign-extended int32) and narrows
what it stores. All rounding is done here first, so that the narrowing is exact.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from headway.rules.trace.program import Program, Ratio, column, rewritten, without_restarts
from headway.rules.trace.symbols import Operand, Value, as_bits, as_float, maximum, minimum, where

NARROW = ("bfloat16", "float16", "int8")

_SIGN, _ONE, _SMALLEST_NORMAL = -(1 << 31), 0x3F800000, 0x00800000
_CODE_SHIFT = 20  # an 8-bit code keeps three bits of mantissa
_ODD = (0x2C1B3C6D, 0x297A2D39, 0x5F356495, 0x7FEB352D, 0x6A09E667)


def slot_formats(program: Program, param: str, asked: str | None) -> tuple[str, ...]:
    """For a parameter that is updated in float32. A slot with no 8-bit form gets 16 bits."""
    asked = asked or ("float32" if param == "float32" else "bfloat16")
    return tuple(
        "bfloat16" if asked == "int8" and name not in program.ratios else asked
        for name in program.slots
    )


@cache
def in_formats(program: Program, formats: tuple[str, ...]) -> Program:
    """The program for a parameter and slots that are stored in `formats`."""
    if not set(formats) & set(NARROW):
        return program
    if "int8" in formats:  # codes count from their base, and so vanish with it
        program = without_restarts(program)
    named = dict(zip(program.columns, formats, strict=False))
    known = _decode(program, named)
    outputs = rewritten(program.outputs, lambda x: known.get(x.name) if x.op == "tensor" else None)
    results = dict(zip(named, outputs, strict=True))
    return replace(program, outputs=_encode(program, named, results))


@cache
def conversion(program: Program, old: tuple[str, ...], new: tuple[str, ...]) -> tuple[Value, ...]:
    """The program's slots in the formats `new`, from their columns in the formats `old`."""
    values = _decode(program, dict(zip(program.slots, old, strict=True)))
    formats = dict(zip(program.slots, new, strict=True))
    for name, ratio in program.ratios.items():
        if formats[name] == "int8":  # which has no code for NaN, so its base must show it
            is_finite = abs(values[name]) < math.inf
            values[ratio.base] = where(is_finite, values[ratio.base], values[name])
    return _encode(program, formats, values)


def _decode(program: Program, formats: Mapping[str, str]) -> dict[str, Value]:
    values = {name: column(name) for name in formats}
    for name, ratio in program.ratios.items():
        if formats[name] == "int8":
            code, unit = column(name, integer=True), _unit(values[ratio.base], ratio)
            size = as_float(((code & 0x7F) << _CODE_SHIFT) + unit) - as_float(unit)
            values[name] = as_float(as_bits(size) | (code & _SIGN))
    return values


def _encode(
    program: Program, formats: Mapping[str, str], values: Mapping[str, Value]
) -> tuple[Value, ...]:
    # A projection rounds to nearest, which leaves the points inside its set where they are.
    chance, word = _noise() if program.steps else (0.5, None)
    stored = dict(values)
    for name, kind in formats.items():
        if kind == "bfloat16":
            stored[name] = _round(values[name], 16, chance, program.needs_denormals)
        elif kind == "float16":
            stored[name] = _round_to_half(values[name], chance)
    for name, ratio in program.ratios.items():
        if formats[name] == "int8":
            assert word is not None
            x, unit = values[name], _unit(stored[ratio.base], ratio)
            above = as_bits(abs(x) + as_float(unit)) + ((word >> 32 - _CODE_SHIFT) - unit)
            code = minimum(above >> _CODE_SHIFT, 0x7F)
            stored[name] = code | ((as_bits(x) >> 24) & 0x80)
    return tuple(stored[name] for name in formats)


def _unit(base: Value, ratio: Ratio) -> Value:
    """The bits of roughly 2ᵉ·|base|^power, from which a slot's codes count up.

    A code is a sign, and how many floats of three mantissa bits lie between the unit and the unit
    plus the slot's size. That is linear near zero, and then logarithmic over sixteen octaves. Any
    function of the stored base serves as a unit, so halving its exponent does for a square root.
    """
    bits, shift = as_bits(base), ratio.exponent << 23
    if ratio.root:
        return ((bits >> 1) & 0x3FF00000) + (_ONE // 2 + shift)
    return maximum((bits & 0x7FF00000) + shift, _SMALLEST_NORMAL)


def _round(x: Value, dropped: int, chance: Operand, has_denormals: bool = False) -> Value:
    """Drop low bits after adding `chance` times what the last bit kept is worth.

    Added as a float, it cannot carry a NaN into the sign bit as an integer could.
    """
    bits = as_bits(x) & -(1 << 23)
    if has_denormals:  # which are spaced as the smallest normal numbers are
        bits = maximum(bits & ~_SIGN, _SMALLEST_NORMAL) | (bits & _SIGN)
    power = as_float(bits)
    return as_float(as_bits(x + power * (chance * 2.0 ** (dropped - 23))) & -(1 << dropped))


def _round_to_half(x: Value, chance: Operand) -> Value:
    size, least_normal = abs(x), 2.0**-14
    lift = where(size < least_normal, least_normal, 0.0)  # below it, the spacing stays the same
    return as_float(as_bits(_round(size + lift, 13, chance) - lift) | (as_bits(x) & _SIGN))


def _noise() -> tuple[Value, Value]:
    """A number in (0, 1) and a word with random high bits, from the element and the step alone.

    Columns can share them, since each is still rounded without bias. The 8-bit codes get their
    own because their unit depends on how their base was rounded.
    """
    element, step = (Value(op, elementwise=True, integer=True) for op in ("element", "tick"))
    word = element * _ODD[0] + step * _ODD[1]
    word = (word ^ (word >> 16)) * _ODD[2]
    word = (word ^ (word >> 15)) * _ODD[3]
    return as_float(((word >> 9) & 0x7FFF00) | (_ONE + 0x80)) - 1, word * _ODD[4]
