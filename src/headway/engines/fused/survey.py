"""Decides which rows the kernel can safely treat as flat arrays, and finds their addresses."""

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import njit

from headway.engines.fused import libtorch as lib
from headway.engines.fused.libtorch import HANDLE_OFFSET, LIST_ITEM, call, integers
from headway.engines.fused.variants import COLUMNS, KIND_OF, PARTS

type Integers = npt.NDArray[np.int64]

# The cells of a table's row. KIND is negative if the row was declined. SIZE counts real numbers.
# STEP is the number of the step to take, or zero if its COUNTER is on the device. FIRST_ELEMENT is
# set afterwards, for rounding. Each column's address starts at ADDRESSES.
KIND, DEVICE, SIZE, BATCH, COUNTER, STEP, FIRST_ELEMENT, ADDRESSES = range(8)

NOWHERE, ON_HOST, ON_DEVICE = range(3)  # where a batch's step counts are

_STRIDED, _CPU = lib.constant("layout_strided"), lib.constant("device_type_cpu")
_INT64 = lib.constant("dtype_int64")
_NONE = id(None)
_AHEAD = 32  # rows to prefetch at a time
_STORAGE, _VERSION = 2, 5  # words of a TensorImpl; if torch moves them, only speed is lost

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
def _handle(tensors: int, index: int, device_type: int) -> int:
    """The handle of an item in the list, or zero unless it is a strided tensor on such a device."""
    item = call(LIST_ITEM, (tensors, index))
    tensor = item + HANDLE_OFFSET
    if item == _NONE or lib.get_layout(tensor) != _STRIDED:
        return 0
    return int(tensor if lib.get_device_type(tensor) == device_type else 0)


@_helper
def _prefetch(tensors: int, first: int, last: int, rows: int, columns: int) -> None:
    """A backward pass evicts the tensors' descriptions. Asked for together, the misses overlap."""
    for depth in range(2):
        for column in range(columns):
            for at in range(first, last):
                item = call(LIST_ITEM, (tensors, at + column * rows))
                if item == _NONE:
                    continue
                impl = integers(item + HANDLE_OFFSET)[0]
                if depth == 0:
                    lib.prefetch((impl, impl + 64, impl + 128, impl + 176))
                else:
                    storage = integers(impl)[_STORAGE]
                    lib.prefetch((storage, storage + 64, integers(impl)[_VERSION]))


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


@_helper
def _find_operands(
    cells: Any, tensors: int, at: int, rows: int, operands: int, variants: int, device_type: int
) -> int:
    """Fill in a row's device, size and addresses, and return its kind, or -1 if it has none."""
    param = _handle(tensors, at, device_type)
    grad = _handle(tensors, at + (operands - 1) * rows, device_type)
    if not (param and grad):
        return -1
    kind, shape = KIND_OF[lib.get_dtype(param), lib.get_dtype(grad)], lib.get_sizes(param)
    if kind < 0 or shape <= 0:
        return -1
    dims, numel = lib.get_dim(param), lib.get_numel(param)
    sizes, strides = integers(shape), integers(lib.get_strides(param))
    if not _is_dense(dims, sizes, strides, numel):
        return -1
    variant = integers(variants + 8 * kind * (COLUMNS + 2 * operands))
    cells[DEVICE], cells[SIZE] = lib.get_device_index(param), numel * variant[PARTS]
    for column in range(operands):
        tensor = _handle(tensors, at + column * rows, device_type)
        if not (tensor and _has_layout(tensor, dims, sizes, strides)):
            return -1
        dtype, itemsize = variant[COLUMNS + 2 * column], variant[COLUMNS + 2 * column + 1]
        cells[ADDRESSES + column] = address = _memory(tensor, dtype, itemsize, numel)
        if address < 0 or (cells[DEVICE] >= 0 and lib.get_device_index(tensor) != cells[DEVICE]):
            return -1
    return int(kind)


@_helper
def _find_count(cells: Any, tensors: int, at: int, counts: int, device_type: int) -> bool:
    """Fill in a row's counter and step, and return whether they are sound."""
    counter = _handle(tensors, at, _CPU if counts == ON_HOST else device_type)
    if not counter or lib.get_dim(counter) != 0:
        return False
    cells[COUNTER] = address = _memory(counter, _INT64, 8, 1)
    if address < 0 or counts == ON_DEVICE:
        return bool(address > 0 and lib.get_device_index(counter) == cells[DEVICE])
    cells[STEP] = integers(address)[0] + 1
    return bool(cells[STEP] > 0)


@njit(**OPTIONS)
def survey(
    tensors: int, layout: Integers, device_type: int, allowed: int, table: Integers, spans: Integers
) -> tuple[int, int, int]:
    """Fill a zeroed `table` and `spans`. Return the rows taken, their size, and their kinds' bits.

    `tensors` is the id of a list that holds each batch's columns in turn, with None for anything
    that is not a plain tensor. `layout` has each batch's rows, operands, place of counts, and
    variants. `allowed` has a bit for each kind that may be taken.
    """
    row = first = span = taken = size = kinds = 0
    for batch in range(len(layout) // 4):
        rows, operands = layout[4 * batch], layout[4 * batch + 1]
        counts, variants = layout[4 * batch + 2], layout[4 * batch + 3]
        columns = operands + min(counts, 1)
        for at in range(first, first + rows):
            if (at - first) % _AHEAD == 0:
                _prefetch(tensors, at, min(at + _AHEAD, first + rows), rows, columns)
            cells = integers(table.ctypes.data + row * table.strides[0])
            cells[KIND], cells[BATCH] = -1, batch
            row += 1
            kind = _find_operands(cells, tensors, at, rows, operands, variants, device_type)
            if kind < 0 or not allowed >> kind & 1:
                continue
            if counts and not _find_count(
                cells, tensors, at + operands * rows, counts, device_type
            ):
                continue
            cells[KIND] = kind
            taken, size, kinds = taken + 1, size + cells[SIZE], kinds | 1 << kind
            variant = integers(variants + 8 * kind * (COLUMNS + 2 * operands))
            for column in range(operands):
                nbytes = cells[SIZE] // variant[PARTS] * variant[COLUMNS + 2 * column + 1]
                spans[0, span] = cells[ADDRESSES + column]
                spans[1, span] = cells[ADDRESSES + column] + nbytes
                span += 1
            spans[0, span], spans[1, span] = cells[COUNTER], cells[COUNTER] + 8 * min(counts, 1)
            span += 1
        first += rows * columns
    return taken, size, kinds


@njit(**OPTIONS)
def count_step(table: Integers) -> None:
    """Advance the counts that are on the host."""
    for row in range(len(table)):
        if table[row, KIND] >= 0 and table[row, STEP]:
            integers(table[row, COUNTER])[0] = table[row, STEP]
