"""Runs kernels over a surveyed table, on torch's thread pool.

Borrowing torch's pool means that `torch.set_num_threads` is obeyed, and that no second pool
competes with it for the cores. Rows are cut into blocks of a fixed size, and sums are added block
by block in order, so results do not depend on the number of threads.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headway.engines.fused.cells import ADDRESSES, BATCH, KIND, SIZE, STEP
from headway.engines.fused.native.intrinsics import (
    I32,
    call,
    call_by_name,
    data_of,
    doubles,
    exported,
    helper,
    integers,
    parallel_for,
    size_of,
)
from headway.engines.fused.numba.tasks import (
    BATCH_FIELDS,
    BEGIN,
    BLOCK,
    COLUMNS,
    END,
    FLUSHES,
    IS_X86,
    KERNELS,
    MEASURER,
    MEASURES,
    NUMBERS,
    OFFSET,
    SETTINGS,
    SQUARES,
    STRIDE,
    SUMS,
    TASK_FIELDS,
    TICK,
    UPDATER,
    UPDATES,
    Pass,
)
from headway.engines.fused.survey import advance_counts

GRAIN = 1 << 14  # fewer elements than this are not worth another thread
WAVE = 1 << 17  # elements for each thread that stay in its cache between measuring and updating

_UPDATE, _PASSES = int(Pass.UPDATE), len(Pass)
_USUAL_MODE, _FLUSH_TO_ZERO = 0x1F80, 0x8000  # of x86's MXCSR


@intrinsic
def _swap_float_mode(context: Any, mode: Any) -> Any:
    """Set this thread's MXCSR and return the old one. Only x86 is slowed down by denormals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not IS_X86:
            return args[0]
        old, new = cgutils.alloca_once(builder, I32), cgutils.alloca_once_value(builder, args[0])
        for name, cell in (("stmxcsr", old), ("ldmxcsr", new)):
            pointer = builder.bitcast(cell, cgutils.voidptr_t)
            call_by_name(builder, f"llvm.x86.sse.{name}", [pointer])
        return builder.load(old)

    return types.int32(types.int32), emit


def _worker(begin: int, end: int, context: int) -> None:
    """Run the tasks whose offsets lie in [begin, end). `context` is (first task, kernel, mode)."""
    mode = _swap_float_mode(np.int32(integers(context)[2]))
    address, kernel = integers(context)[0], integers(context)[1]
    task = integers(address)
    while task[OFFSET] < end:
        if task[OFFSET] >= begin and task[kernel]:
            call(
                (
                    task[kernel],
                    task[COLUMNS],
                    task[SETTINGS],
                    task[TICK],
                    task[BEGIN],
                    task[END],
                    task[SQUARES],
                    task[SUMS],
                )
            )
        address += 8 * TASK_FIELDS
        task = integers(address)
    _swap_float_mode(mode)


@helper
def _task(tasks: int, index: int) -> Any:
    return integers(tasks + 8 * TASK_FIELDS * index)


def _launch(
    table: int,
    batches: int,
    numbers: int,
    squares: int,
    scratch: int,
    flags: int,
    threads: int,
    worker: int,
) -> None:
    """Measure the rows, or update them and count the step, or both. The first five are arrays.

    `squares` has each row's squared norms. Before measuring, they are zero unless the last step
    left them, and an update leaves those that the next can reuse. `scratch` has room for a task
    and its sums for each block, and for two more.
    """
    norms, update = size_of(squares, 1), flags & UPDATES != 0
    tasks = data_of(scratch)
    sums = tasks + 8 * TASK_FIELDS * size_of(scratch, 0)
    count = offset = 0
    for row in range(size_of(table, 0)):
        address = data_of(table) + 8 * row * size_of(table, 1)
        cells = integers(address)
        if cells[KIND] < 0:
            continue
        batch = integers(data_of(batches) + 8 * BATCH_FIELDS * cells[BATCH])
        kernels, own = (
            integers(batch[KERNELS] + 8 * _PASSES * cells[KIND]),
            data_of(squares) + 8 * row * norms,
        )
        is_cached = False
        for norm in range(norms):
            is_cached |= doubles(own)[norm] != 0
        begin = 0
        while begin < cells[SIZE]:
            task, end = _task(tasks, count), min(begin + BLOCK, cells[SIZE])
            task[OFFSET] = offset
            task[MEASURER] = kernels[int(is_cached)] if flags & MEASURES else 0
            task[UPDATER] = kernels[_UPDATE]
            task[COLUMNS] = address + 8 * ADDRESSES
            task[SETTINGS] = data_of(numbers) + 8 * (batch[NUMBERS] + row * batch[STRIDE])
            task[TICK] = cells[STEP]
            task[BEGIN] = begin
            task[END] = end
            task[SQUARES] = own
            task[SUMS] = sums + 8 * count * norms
            for norm in range(norms):
                doubles(task[SUMS])[norm] = 0
            offset += end - begin
            count += 1
            begin = end
    _task(tasks, count)[OFFSET] = offset
    _task(tasks, count)[BEGIN] = 0

    # Rows that need measuring go in waves, so that updating them finds their data in the cache.
    context = tasks + 8 * (count + 1) * TASK_FIELDS
    integers(context)[2] = _USUAL_MODE + (_FLUSH_TO_ZERO if flags & FLUSHES else 0)
    first = 0
    while first < count:
        start, last = _task(tasks, first)[OFFSET], first + 1
        measures = _task(tasks, first)[MEASURER] != 0
        limit = start + WAVE * threads if measures and update else offset
        while last < count and (_task(tasks, last)[BEGIN] or _task(tasks, last)[OFFSET] < limit):
            measures |= _task(tasks, last)[MEASURER] != 0
            last += 1
        integers(context)[0] = tasks + 8 * first * TASK_FIELDS
        for kernel in range(UPDATER - measures, UPDATER + update):
            integers(context)[1] = kernel
            parallel_for((start, _task(tasks, last)[OFFSET], GRAIN, worker, context))
            for block in range(first, last):
                task = _task(tasks, block)
                for norm in range(norms):
                    if kernel == UPDATER and not task[BEGIN]:
                        doubles(task[SQUARES])[norm] = 0
                    doubles(task[SQUARES])[norm] += doubles(task[SUMS])[norm]
                    doubles(task[SUMS])[norm] = 0
        first = last
    if update:  # here, so that no interrupt can come between the two
        advance_counts(table)


def worker() -> Any:
    return exported(_worker)


def launch() -> Any:
    return exported(_launch)
