"""Runs kernels over a surveyed table, on torch's thread pool.

Borrowing torch's pool means that `torch.set_num_threads` is obeyed, and that no second pool
competes with it for the cores. Rows are cut into blocks of a fixed size, and sums are added block
by block in order, so results do not depend on the number of threads.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from headway.engines.fused.libtorch import I32, PARALLEL_FOR, call, call_intrinsic, integers
from headway.engines.fused.numba.kernel import Pass
from headway.engines.fused.numba.operations import IS_X86
from headway.engines.fused.survey import (
    ADDRESSES,
    BATCH,
    KIND,
    OPTIONS,
    SIZE,
    STEP,
    Integers,
    count_step,
)

type Doubles = npt.NDArray[np.float64]

BLOCK = 1 << 14  # elements
GRAIN = 1 << 14  # fewer elements than this are not worth another thread
WAVE = 1 << 17  # elements for each thread that stay in its cache between measuring and updating

NUMBERS, KERNELS = range(2)  # each batch's pair in `batches`
_UPDATE, _PASSES = int(Pass.UPDATE), len(Pass)
# An entry of `tasks`: one block of a row. OFFSET counts the elements in all the blocks before it.
ROW, OFFSET, MEASURER, UPDATER, COLUMNS, SETTINGS, TICK, BEGIN, END, SQUARES, SUMS = range(11)
TASK_FIELDS = 11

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
            call_intrinsic(builder, f"llvm.x86.sse.{name}", [pointer])
        return builder.load(old)

    return types.int32(types.int32), emit


@cfunc(types.void(types.int64, types.int64, types.int64), _nrt=False)
def _worker(begin: int, end: int, context: int) -> None:
    """Run the tasks whose offsets lie in [begin, end). `context` is (first task, kernel, mode)."""
    mode = _swap_float_mode(np.int32(integers(context)[2]))
    address, kernel = integers(context)[0], integers(context)[1]
    task = integers(address)
    while task[OFFSET] < end:
        if task[OFFSET] >= begin and task[kernel]:
            where = task[COLUMNS], task[SETTINGS], task[TICK], task[BEGIN], task[END]
            call(task[kernel], where + (task[SQUARES], task[SUMS]))  # noqa: RUF005
        address += 8 * TASK_FIELDS
        task = integers(address)
    _swap_float_mode(mode)


_WORKER = _worker.address


@njit(nogil=True, **OPTIONS)
def launch(
    table: Integers,
    batches: Integers,
    numbers: Doubles,
    squares: Doubles,
    tasks: Integers,
    sums: Doubles,
    measure: bool,
    update: bool,
    flush: bool,
    threads: int,
) -> None:
    """Measure the rows, or update them and count the step, or both. `flush` zeroes denormals.

    `squares` has each row's squared norms. Before measuring, they are zero unless the last step
    left them, and an update leaves those that the next can reuse. `tasks` and the zeroed `sums` are
    scratch space, with an entry for each block and two to spare.
    """
    norms = squares.shape[1]
    count = offset = 0
    for row in range(len(table)):
        batch = table[row, BATCH]
        if table[row, KIND] < 0:
            continue
        kernels = integers(batches[2 * batch + KERNELS] + 8 * _PASSES * table[row, KIND])
        is_cached = False
        for norm in range(norms):
            is_cached |= squares[row, norm] != 0
        measurer = kernels[int(is_cached)] if measure else 0
        begin = 0
        while begin < table[row, SIZE]:
            end = min(begin + BLOCK, table[row, SIZE])
            task = integers(tasks.ctypes.data + 8 * count * TASK_FIELDS)
            task[ROW] = row
            task[OFFSET] = offset
            task[MEASURER] = measurer
            task[UPDATER] = kernels[_UPDATE]
            task[COLUMNS] = table.ctypes.data + 8 * (row * table.shape[1] + ADDRESSES)
            task[SETTINGS] = numbers.ctypes.data + 8 * batches[2 * batch + NUMBERS]
            task[TICK] = table[row, STEP]
            task[BEGIN] = begin
            task[END] = end
            task[SQUARES] = squares.ctypes.data + 8 * row * norms
            task[SUMS] = sums.ctypes.data + 8 * count * norms
            offset += end - begin
            count += 1
            begin = end
    tasks[count, OFFSET] = offset
    tasks[count, BEGIN] = 0

    # Rows that need measuring go in waves, so that updating them finds their data in the cache.
    context = tasks.ctypes.data + 8 * (count + 1) * TASK_FIELDS
    integers(context)[2] = _USUAL_MODE + _FLUSH_TO_ZERO * flush
    first = 0
    while first < count:
        start, last = tasks[first, OFFSET], first + 1
        measures = tasks[first, MEASURER] != 0
        limit = start + WAVE * threads if measures and update else offset
        while last < count and (tasks[last, BEGIN] or tasks[last, OFFSET] < limit):
            measures |= tasks[last, MEASURER] != 0
            last += 1
        integers(context)[0] = tasks.ctypes.data + 8 * first * TASK_FIELDS
        for kernel in range(UPDATER - measures, UPDATER + update):
            integers(context)[1] = kernel
            call(PARALLEL_FOR, (start, tasks[last, OFFSET], GRAIN, _WORKER, context))
            for block in range(first, last):
                for norm in range(norms):
                    if kernel == UPDATER and not tasks[block, BEGIN]:
                        squares[tasks[block, ROW], norm] = 0
                    squares[tasks[block, ROW], norm] += sums[block, norm]
                    sums[block, norm] = 0
        first = last
    if update:  # here, so that no interrupt can come between the two
        count_step(table)
