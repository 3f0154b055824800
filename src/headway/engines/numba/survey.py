"""Decides which rows the kernel can safely treat as flat arrays, and finds their addresses."""

import numpy as np
import numpy.typing as npt
from numba import njit

from headway.engines.numba import libtorch as lib
from headway.engines.numba.libtorch import HANDLE_OFFSET, LIST_ITEM, call, integers

Integers = npt.NDArray[np.int64]

# A table has one line for each row. SIZE counts real numbers of WIDTH bytes, and a WIDTH of zero
# means that the row was declined. The address of each of the row's columns starts at ADDRESSES.
WIDTH, SIZE, BATCH, COUNTER, ADDRESSES = range(5)

_STRIDED, _CPU = lib.constant("layout_strided"), lib.constant("device_type_cpu")
_FLOAT32, _FLOAT64 = lib.constant("dtype_float32"), lib.constant("dtype_float64")
_COMPLEX64, _COMPLEX128 = lib.constant("dtype_complex64"), lib.constant("dtype_complex128")
_INT64 = lib.constant("dtype_int64")
_NONE = id(None)

# Leaving out wrappers and reference counting, which none of this needs, halves the compile time.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_helper = njit(no_cpython_wrapper=True, **OPTIONS)


@_helper
def _memory(tensor: int, dtype: int, itemsize: int, numel: int) -> int:
    """The address of `numel` ordinary elements of `dtype` that the tensor owns, or zero."""
    if lib.get_dtype(tensor) != dtype or lib.get_numel(tensor) != numel:
        return 0
    if lib.is_neg(tensor) | lib.is_conj(tensor) | lib.is_inference(tensor):
        return 0
    if lib.get_storage_size(tensor) < (lib.get_storage_offset(tensor) + numel) * itemsize:
        return 0
    return int(lib.get_data_ptr(tensor))


@_helper
def _handle(tensors: int, index: int) -> int:
    """The handle of an item in the list, or zero unless it is a strided tensor on the CPU."""
    item = call(LIST_ITEM, (tensors, index))
    tensor = item + HANDLE_OFFSET
    if item == _NONE or lib.get_layout(tensor) != _STRIDED or lib.get_device_type(tensor) != _CPU:
        return 0
    return int(tensor)


@_helper
def _is_dense_like(tensor: int, param: int) -> bool:
    """Whether the two have one shape and one order in memory, with no gaps or repeats."""
    dims = lib.get_dim(param)
    if lib.get_dim(tensor) != dims or lib.get_sizes(tensor) < 0:
        return False
    sizes, strides = integers(lib.get_sizes(tensor)), integers(lib.get_strides(tensor))
    wanted, wanted_strides = integers(lib.get_sizes(param)), integers(lib.get_strides(param))
    covered, dim = 1, dims - 1
    while dim >= 0:
        if sizes[dim] != wanted[dim] or (sizes[dim] > 1 and strides[dim] != wanted_strides[dim]):
            return False
        dim -= 1
    dim = dims - 1
    while dim >= 0:  # dense means that some order of the dimensions tiles the memory
        if sizes[dim] > 1 and strides[dim] == covered:
            covered *= sizes[dim]
            dim = dims
        dim -= 1
    return bool(covered == lib.get_numel(tensor))


@njit(**OPTIONS)
def survey(tensors: int, layout: Integers, table: Integers, spans: Integers) -> tuple[int, int, int]:
    """Fill a zeroed `table` and `spans`. Return the rows taken, their size and their widths or-ed.

    `tensors` is the id of a list that holds each batch's columns in turn, with None for anything
    that is not a plain tensor. `layout` has (rows, operands, whether it steps) for each batch.
    """
    line = first = span = taken = size = widths = 0
    for batch in range(len(layout)):
        rows, operands, steps = layout[batch, 0], layout[batch, 1], layout[batch, 2]
        for position in range(first, first + rows):
            param = _handle(tensors, position)
            dtype = lib.get_dtype(param) if param else -1
            single = dtype == _FLOAT32 or dtype == _COMPLEX64  # noqa: SIM109
            double = dtype == _FLOAT64 or dtype == _COMPLEX128  # noqa: SIM109
            width = 4 * single + 8 * double
            parts = 1 + (dtype == _COMPLEX64) + (dtype == _COMPLEX128)
            numel = lib.get_numel(param) if width else 0

            column = 0
            while width and column < operands:
                tensor = _handle(tensors, position + column * rows)
                if tensor and _is_dense_like(tensor, param):
                    address = _memory(tensor, dtype, width * parts, numel)
                    table[line, ADDRESSES + column] = address
                width *= table[line, ADDRESSES + column] > 0
                column += 1
            if width and steps:
                counter = _handle(tensors, position + operands * rows)
                address = _memory(counter, _INT64, 8 * steps, steps) if counter else 0
                table[line, COUNTER] = address
                width *= address > 0 and integers(address)[0] >= 0

            if width:
                table[line, WIDTH] = width
                table[line, SIZE] = numel * parts
                table[line, BATCH] = batch
                for column in range(operands):
                    spans[0, span] = table[line, ADDRESSES + column]
                    spans[1, span] = spans[0, span] + numel * parts * width
                    span += 1
                taken += 1
                size += numel * parts
                widths |= width
            line += 1
        first += rows * (operands + steps)
    return taken, size, widths
