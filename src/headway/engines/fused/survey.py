"""Decides which rows the kernel can safely treat as flat arrays, and finds their addresses.

All of this is compiled. A column is the id of a list of tensors.
"""

from typing import Any

from headway.engines.fused.cells import (
    ADDRESSES,
    AHEAD,
    BATCH,
    COUNTER,
    COUNTS,
    DEVICE,
    FIELDS,
    KIND,
    ON_DEVICE,
    ON_HOST,
    OPERANDS,
    ROWS,
    SIZE,
    STEP,
    VARIANTS,
    WRITTEN,
)
from headway.engines.fused.native import intrinsics as lib
from headway.engines.fused.native.intrinsics import data_of, exported, helper, integers, size_of
from headway.engines.fused.native.libtorch import (
    COUNT_OFFSET,
    HANDLE_OFFSET,
    STORAGE,
    VERSION,
    constant,
)
from headway.engines.fused.variants import COLUMNS, KIND_OF, PARTS

_STRIDED, _CPU = constant("layout_strided"), constant("device_type_cpu")
_INT64 = constant("dtype_int64")


@helper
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


@helper
def _handle(column: int, row: int, classes: Any) -> int:
    """An item's handle, or zero unless it is of one of the `classes`, which end with a zero."""
    item, index = lib.get_item((column, row)), 0
    while item and classes[index]:
        if classes[index] == integers(item + HANDLE_OFFSET)[-1]:  # the header's last word
            return int(item + HANDLE_OFFSET)
        index += 1
    return 0


@helper
def _find_handles(
    handles: Any, columns: int, count: int, first: int, last: int, classes: Any
) -> None:
    """A backward pass evicts the tensors' descriptions. Asked for together, the misses overlap."""
    for index in range(count):
        column = lib.get_item((columns, index))
        for row in range(first, last):
            handles[(row - first) * count + index] = tensor = _handle(column, row, classes)
            if tensor:
                impl = integers(tensor)[0]
                lib.prefetch((impl, impl + 64, impl + 128, impl + 176))
    for index in range((last - first) * count):
        if handles[index]:
            words = integers(integers(handles[index])[0])
            lib.prefetch((words[STORAGE], words[STORAGE] + 64, words[VERSION]))


@helper
def _is_on(tensor: int, device_type: int) -> bool:
    is_strided = tensor != 0 and lib.get_layout(tensor) == _STRIDED
    return bool(is_strided and lib.get_device_type(tensor) == device_type)


@helper
def _is_dense(dims: int, sizes: Any, strides: Any, numel: int) -> bool:
    """Whether some order of the dimensions tiles the memory, with no gaps or repeats."""
    covered, dim = 1, dims - 1
    while dim >= 0 and covered < numel:
        if sizes[dim] > 1 and strides[dim] == covered:
            covered *= sizes[dim]
            dim = dims
        dim -= 1
    return covered >= numel


@helper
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


@helper
def _find_operands(cells: Any, tensors: Any, operands: int, variants: int, device_type: int) -> int:
    """Fill in a row's device, size and addresses, and return its kind, or -1 if it has none."""
    for column in range(operands):
        if not _is_on(tensors[column], device_type):
            return -1
    param, grad = tensors[0], tensors[operands - 1]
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
        tensor = tensors[column]
        if column and not _has_layout(tensor, dims, sizes, strides):
            return -1
        dtype, itemsize = variant[COLUMNS + 2 * column], variant[COLUMNS + 2 * column + 1]
        cells[ADDRESSES + column] = address = _memory(tensor, dtype, itemsize, numel)
        if address < 0 or (cells[DEVICE] >= 0 and lib.get_device_index(tensor) != cells[DEVICE]):
            return -1
    return int(kind)


@helper
def _find_count(cells: Any, counter: int, counts: int, device_type: int) -> bool:
    """Fill in a row's counter and step, and return whether they are sound."""
    if not _is_on(counter, _CPU if counts == ON_HOST else device_type) or lib.get_dim(counter) != 0:
        return False
    cells[COUNTER] = address = _memory(counter, _INT64, 8, 1)
    if address < 0 or counts == ON_DEVICE:
        return bool(address > 0 and lib.get_device_index(counter) == cells[DEVICE])
    cells[STEP] = integers(address)[0] + 1
    return bool(cells[STEP] > 0)


def _survey(
    batches: int,
    layout: int,
    classes: int,
    device_type: int,
    allowed: int,
    table: int,
    spans: int,
    notes: int,
    found: int,
) -> None:
    """Fill the zeroed arrays `table`, `spans` and `notes`, and the list `found`.

    `batches` lists each one's columns, and `layout` its fields. `allowed` has a bit for each kind
    that may be taken. `notes` starts with scratch space, and then gets the version counters of what
    will be written. `found` gets the rows taken, their size, the bits of their kinds and
    devices, and how many of their tensors have no counter.
    """
    width, plain = size_of(table, 1), integers(data_of(classes))
    starts, ends = integers(data_of(spans)), integers(data_of(spans) + 8 * size_of(spans, 1))
    handles, counters = data_of(notes), integers(data_of(notes) + 8 * AHEAD * width)
    address = data_of(table)
    span = counted = taken = size = kinds = devices = uncounted = 0
    for batch in range(size_of(layout, 0) // FIELDS):
        fields, columns = (
            integers(data_of(layout) + 8 * FIELDS * batch),
            lib.get_item((batches, batch)),
        )
        rows, operands, counts = fields[ROWS], fields[OPERANDS], fields[COUNTS]
        count = operands + min(counts, 1)
        for row in range(rows):
            if row % AHEAD == 0:
                _find_handles(integers(handles), columns, count, row, min(row + AHEAD, rows), plain)
            cells, tensors = integers(address), integers(handles + 8 * count * (row % AHEAD))
            cells[KIND], cells[BATCH] = -1, batch
            address += 8 * width
            kind = _find_operands(cells, tensors, operands, fields[VARIANTS], device_type)
            if kind < 0 or not allowed >> kind & 1:
                continue
            if counts and not _find_count(cells, tensors[operands], counts, device_type):
                continue
            cells[KIND] = kind
            taken, size = taken + 1, size + cells[SIZE]
            kinds, devices = kinds | 1 << kind, devices | 1 << (cells[DEVICE] & 63)
            variant = integers(fields[VARIANTS] + 8 * kind * (COLUMNS + 2 * operands))
            for column in range(operands):
                nbytes = cells[SIZE] // variant[PARTS] * variant[COLUMNS + 2 * column + 1]
                starts[span], ends[span] = (
                    cells[ADDRESSES + column],
                    cells[ADDRESSES + column] + nbytes,
                )
                span += 1
            starts[span], ends[span] = cells[COUNTER], cells[COUNTER] + 8 * min(counts, 1)
            span += 1
            for column in range(fields[WRITTEN]):
                counters[counted] = integers(integers(tensors[column])[0])[VERSION]
                uncounted += counters[counted] == 0
                counted += 1
    for index, result in enumerate((taken, size, kinds, devices, uncounted)):
        lib.set_item((found, index, lib.from_integer((result,))))


def _bump_versions(table: int, notes: int) -> None:
    counters, index = integers(data_of(notes) + 8 * AHEAD * size_of(table, 1)), 0
    while counters[index]:
        lib.increment(counters[index] + COUNT_OFFSET)
        index += 1


@helper
def advance_counts(table: int) -> None:
    """Those that are on the host."""
    for row in range(size_of(table, 0)):
        cells = integers(data_of(table) + 8 * row * size_of(table, 1))
        if cells[KIND] >= 0 and cells[STEP]:
            integers(cells[COUNTER])[0] = cells[STEP]


def survey() -> Any:
    return exported(_survey)


def bump_versions() -> Any:
    return exported(_bump_versions)


def count_step() -> Any:
    return exported(lambda table: advance_counts(table))
