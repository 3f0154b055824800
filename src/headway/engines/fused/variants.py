"""For each kind of row, a pair of parameter and gradient dtypes: what its columns must be."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from headway.engines.fused import libtorch as lib
from headway.engines.tensors.dtypes import compute_dtype, format_names, slot_dtypes, stored_program
from headway.rules.trace.program import Program

_WIDE = torch.float32, torch.float64, torch.complex64, torch.complex128
KINDS = [
    *((dtype, dtype) for dtype in _WIDE),
    *((x, grad) for x in (torch.bfloat16, torch.float16) for grad in (x, torch.float32)),
]


def nearest_kind(param: torch.dtype, grad: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes that a parameter and its gradient are copied to, if they are not of any kind."""
    param = param if (param, param) in KINDS else compute_dtype(param)
    return param, grad if grad == param else compute_dtype(param)


def _kinds_of(*dtypes: torch.dtype) -> int:
    """A bit for each kind whose parameter has one of `dtypes`."""
    return sum(1 << kind for kind, (param, _) in enumerate(KINDS) if param in dtypes)


ALL_KINDS, ROUNDED = (1 << len(KINDS)) - 1, _kinds_of(torch.bfloat16, torch.float16)
WITHOUT_FLOAT16 = ALL_KINDS - _kinds_of(torch.float16)

# A kind's entry holds the real numbers in an element, then each operand's dtype code and item size.
PARTS, COLUMNS = range(2)


def _code(dtype: torch.dtype) -> int:
    return lib.constant(f"dtype_{format_names((dtype,))[0]}")


KIND_OF = np.full((128, 128), -1, np.int8)
for _kind, (_param, _grad) in enumerate(KINDS):
    KIND_OF[_code(_param), _code(_grad)] = _kind


class Variants:
    """One program's entries. Compiled code reads them at `address`."""

    def __init__(self, program: Program, state_dtype: torch.dtype | None) -> None:
        self.program, self.state_dtype = program, state_dtype
        self.dtypes = [
            (param, *slot_dtypes(program, param, state_dtype), *[grad] * program.steps)
            for param, grad in KINDS
        ]
        entries = [
            [1 + dtypes[0].is_complex, *(x for d in dtypes for x in (_code(d), d.itemsize))]
            for dtypes in self.dtypes
        ]
        self._table = np.array(entries, np.int64)
        self.address: int = self._table.ctypes.data

    def __getitem__(self, kind: int) -> tuple[Program, tuple[str, ...]]:
        """The program for a kind, and the names of its dtype to compute in and each operand's."""
        dtypes = self.dtypes[kind]
        reals = tuple(x.to_real() for x in (compute_dtype(dtypes[0]), *dtypes))
        return stored_program(self.program, dtypes[0], self.state_dtype), format_names(reals)


variants_of = cache(Variants)


class Form(NamedTuple):
    """All that a row's kernels depend on."""

    variants: Variants
    kind: int
    device: torch.device
