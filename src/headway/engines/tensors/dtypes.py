"""Which dtype each column is kept in."""

from functools import cache

import torch

from headway.rules.trace.formats import in_formats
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
        asked = compute_dtype(param)
    elif asked is None:
        asked = torch.float32 if param == torch.float32 else torch.bfloat16
    return tuple(
        torch.bfloat16 if asked == torch.int8 and name not in program.ratios else asked
        for name in program.slots
    )


@cache
def stored_program(program: Program, param: torch.dtype, asked: torch.dtype | None) -> Program:
    """`program`, with the rounding that its columns' dtypes need."""
    return in_formats(program, format_names((param, *slot_dtypes(program, param, asked))))


def format_names(dtypes: tuple[torch.dtype, ...]) -> tuple[str, ...]:
    return tuple(str(dtype).removeprefix("torch.") for dtype in dtypes)
