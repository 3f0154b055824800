"""For each pair of parameter and gradient dtypes: what a row's dtypes must be, and its kernels."""

import platform

import numpy as np
import torch
from numba.core.registry import cpu_target

from headway.engines.numba import libtorch as lib
from headway.engines.numba.kernel import Pass, compile_kernel
from headway.engines.storage import compute_dtype, format_names, slot_dtypes, stored_program
from headway.rules.program import Program

# An x86 without F16C would need a conversion routine that Numba does not link.
HAS_FLOAT16 = platform.machine() not in ("x86_64", "AMD64") or (
    "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]
)
_NARROW = [torch.bfloat16, *[torch.float16] * HAS_FLOAT16]
KINDS = [
    *(
        (dtype, dtype)
        for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    ),
    *((dtype, grad) for dtype in _NARROW for grad in (dtype, torch.float32)),
]
ROUNDED = (1 << len(KINDS)) - (1 << 4)  # a bit for each kind with a 16-bit parameter

# A line holds each pass's kernel, the real numbers in an element, and from COLUMNS on, each
# operand's dtype code and item size.
PARTS, COLUMNS = len(Pass), len(Pass) + 1


def _code(dtype: torch.dtype) -> int:
    return lib.constant(f"dtype_{format_names((dtype,))[0]}")


KIND_OF = np.full((128, 128), -1, np.int8)
for _kind, (_param, _grad) in enumerate(KINDS):
    KIND_OF[_code(_param), _code(_grad)] = _kind


class Variants:
    """Compiled code reads `address`, which stays valid because `variants_of` keeps this alive."""

    def __init__(self, program: Program, state_dtype: torch.dtype | None) -> None:
        self._program, self._state_dtype, self._compiled = program, state_dtype, 0
        self._dtypes = [
            (param, *slot_dtypes(program, param, state_dtype), *[grad] * program.steps)
            for param, grad in KINDS
        ]
        self._table = np.zeros((len(KINDS), COLUMNS + 2 * len(self._dtypes[0])), np.int64)
        for line, dtypes in zip(self._table, self._dtypes, strict=True):
            line[PARTS] = 1 + dtypes[0].is_complex
            line[COLUMNS:] = [x for dtype in dtypes for x in (_code(dtype), dtype.itemsize)]
        self.address: int = self._table.ctypes.data

    def compile(self, kinds: int) -> None:
        """Fill in the kernels for the kinds that have a bit set."""
        if not kinds & ~self._compiled:
            return
        for kind, dtypes in enumerate(self._dtypes):
            if kinds >> kind & 1:
                program = stored_program(self._program, dtypes[0], self._state_dtype)
                formats = format_names(
                    tuple(x.to_real() for x in (compute_dtype(dtypes[0]), *dtypes))
                )
                needed = program.norms, program.carried, True
                for each in filter(needed.__getitem__, Pass):
                    self._table[kind, each] = compile_kernel(program, formats, each).address
        self._compiled |= kinds


_KEPT: dict[tuple[Program, torch.dtype | None], Variants] = {}


def variants_of(program: Program, state_dtype: torch.dtype | None) -> Variants:
    key = program, state_dtype
    return _KEPT.get(key) or _KEPT.setdefault(key, Variants(*key))
