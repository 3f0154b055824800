"""Decides which rows the kernel can safely treat as flat arrays, and finds their addresses."""

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import njit

from headway.engines.numba import libtorch as lib
from headway.engines.numba.libtorch import HANDLE_OFFSET, LIST_ITEM, call, integers
from headway.engines.numba.variants import COLUMNS, KIND_OF, PARTS

Integers = npt.NDArray[np.int64]

# A table has one line for each row. VARIANT is the address of its line in `variants`, or zero if
# the row was declined. SIZE counts real numbers, and each column's address starts at ADDRESSES.
# The caller sets CARRIED, for norms that the last step left, and FIRST_ELEMENT, for rounding.
VARIANT, SIZE, BATCH, COUNTER, CARRIED, FIRST_ELEMENT, ADDRESSES = range(7)

_STRIDED, _CPU = lib.constant("layout_strided"), lib.constant("device_type_cpu")
_INT64 = lib.constant("dtype_int64")
_NONE = id(None)

# Leaving out wrappers and reference counting, which none of this needs, halves the compile time.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_helper = njit(no_cpython_wrapper=True, **OPTIONS)


@_helper
def _memory(tensor: int, dtype: int, itemsize: int, numel: int) -> int:
    """The address of `numel` ordinary elements of `dtype` that the tensor owns, or -1."""
    if lib.get_dtype(tensor) != dtype:
        return -1
    if lib.is_neg(tensor) | lib.is_conj(tensor) | lib.is_inference(tensor):
        return -1
    if numel == 0:
        return 0
    if lib.get_storage_size(tensor) < (lib.get_storage_offset(tensor) + numel) * itemsize:
        return -1
    return int(lib.get_data_ptr(tensor) or -1)


@_helper
def _handle(tensors: int, index: int) -> int:
    """The handle of an item in the list, or zero unless it is a strided tensor on the CPU."""
    item = call(LIST_ITEM, (tensors, index))
    tensor = item + HANDLE_OFFSET
    if item == _NONE or lib.get_layout(tensor) != _STRIDED or lib.get_device_type(tensor) != _CPU:
        return 0
    return int(tensor)


@_helper
def _is_dense(dims: int, sizes: Any, strides: Any, numel: int) -> bool:
    """Whether some order of the dimensions tiles the memory, with no gaps or repeats."""
    covered, dim = 1, dims - 1
    while dim >= 0 and covered < numel:
        if sizes[dim] > 1 and strides[dim] == covered:
            covered *= sizes[dim]
            dim = dims
        dim -= 1
    return covered >= numel


@_helper
def _has_layout(tensor: int, dims: int, sizes: Any, strides: Any) -> bool:
    address = lib.get_sizes(tensor)
    if address < 0 or lib.get_dim(tensor) != dims:
        return False
    own_sizes, own_strides = integers(address), integers(lib.get_strides(tensor))
    same = True
    for dim in range(dims):
        same &= (own_sizes[dim] == sizes[dim]) & (
            (own_strides[dim] == strides[dim]) | (sizes[dim] < 2)
        )
    return same


@njit(**OPTIONS)
def survey(
    tensors: int, layout: Integers, table: Integers, spans: Integers
) -> tuple[int, int, int]:
    """Fill a zeroed `table` and `spans`. Return the rows taken, their size, and their kinds' bits.

    `tensors` is the id of a list that holds each batch's columns in turn, with None for anything
    that is not a plain tensor. `layout` has each batch's rows, operands, `steps` and variants.
    """
    line = first = span = taken = size = kinds = 0
    for batch in range(len(layout) // 4):
        rows, operands, steps = layout[4 * batch], layout[4 * batch + 1], layout[4 * batch + 2]
        for position in range(first, first + rows):
            param = _handle(tensors, position)
            grad = _handle(tensors, position + (operands - 1) * rows) if steps else param
            kind = KIND_OF[lib.get_dtype(param), lib.get_dtype(grad)] if param and grad else -1
            shape = lib.get_sizes(param) if kind >= 0 else -1
            if shape > 0:
                variant = layout[4 * batch + 3] + 8 * kind * (COLUMNS + 2 * operands)
                formats = integers(variant + 8 * COLUMNS)
                dims, numel = lib.get_dim(param), lib.get_numel(param)
                sizes, strides = integers(shape), integers(lib.get_strides(param))
                fits = _is_dense(dims, sizes, strides, numel)
                for column in range(operands):
                    tensor, address = _handle(tensors, position + column * rows), -1
                    if tensor and _has_layout(tensor, dims, sizes, strides):
                        address = _memory(
                            tensor, formats[2 * column], formats[2 * column + 1], numel
                        )
                    table[line, ADDRESSES + column] = address
                    fits &= address >= 0
                if steps:
                    counter, address = _handle(tensors, position + operands * rows), -1
                    if counter and lib.get_dim(counter) == 0:
                        address = _memory(counter, _INT64, 8 * steps, steps)
                    table[line, COUNTER] = address
                    fits &= address > 0 and integers(address)[0] >= 0

                if fits:
                    table[line, VARIANT] = variant
                    table[line, SIZE] = numel * integers(variant)[PARTS]
                    table[line, BATCH] = batch
                    for column in range(operands):
                        spans[0, span] = table[line, ADDRESSES + column]
                        spans[1, span] = spans[0, span] + numel * formats[2 * column + 1]
                        span += 1
                    taken += 1
                    size += table[line, SIZE]
                    kinds |= 1 << kind
            line += 1
        first += rows * (operands + steps)
    return taken, size, kinds
