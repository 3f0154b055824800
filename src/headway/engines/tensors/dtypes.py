"""Which dtype each column is kept in."""

from functools import cache

import torch

from headway.rules.trace.formats import in_formats, slot_formats
from headway.rules.trace.program import Program

STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)
_WIDENED = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a parameter is updated in."""
    return _WIDENED.get(dtype, dtype)


@cache
def slot_dtypes(
    program: Program, param: torch.dtype, asked: torch.dtype | None
) -> tuple[torch.dtype, ...]:
    """Float64 and complex parameters keep state in their own dtype, whatever is `asked`."""
    if compute_dtype(param) != torch.float32:
        return (compute_dtype(param),) * len(program.slots)
    own, wanted = format_names((param, asked or param))
    names = slot_formats(program, own, wanted if asked else None)
    return tuple(getattr(torch, name) for name in names)


@cache
def stored_program(program: Program, param: torch.dtype, asked: torch.dtype | None) -> Program:
    """`program`, with the rounding that its columns' dtypes need."""
    return in_formats(program, format_names((param, *slot_dtypes(program, param, asked))))


def format_names(dtypes: tuple[torch.dtype, ...]) -> tuple[str, ...]:
    return tuple(str(dtype).removeprefix("torch.") for dtype in dtypes)
