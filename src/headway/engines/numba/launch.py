"""Runs kernels over a surveyed table, on torch's thread pool.

Borrowing torch's pool means that `torch.set_num_threads` is obeyed, and that no second pool
competes with it for the cores. Rows are cut into blocks of a fixed size, and sums are added block
by block in order, so results do not depend on the number of threads.
"""

import platform
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from headway.engines.numba.libtorch import I32, PARALLEL_FOR, call, integers
from headway.engines.numba.survey import ADDRESSES, BATCH, COUNTER, OPTIONS, SIZE, WIDTH, Integers

Doubles = npt.NDArray[np.float64]

BLOCK = 1 << 14  # elements
GRAIN = 1 << 14  # fewer elements than this are not worth another thread
WAVE = 1 << 17  # elements for each thread that stay in its cache between measuring and updating

# A line of `batches`. Each kind of kernel has two addresses: for widths of 4 and of 8 bytes.
NUMBERS, NORM_COUNT, IS_GLOBAL, MEASURERS, UPDATERS, BATCH_FIELDS = 0, 1, 2, 3, 5, 7
# A line of `tasks`: one block. OFFSET counts the elements in all the blocks before it.
OFFSET, MEASURER, UPDATER, COLUMNS, SETTINGS, STEP, BEGIN, END, NORMS, TASK_FIELDS = range(10)

_FLUSH_TO_ZERO = 0x9F80  # x86's default MXCSR, plus FTZ


@intrinsic
def _swap_float_mode(context: Any, mode: Any) -> Any:
    """Set this thread's MXCSR and return the old one. Only x86 is slowed down by denormals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() not in ("x86_64", "AMD64"):
            return args[0]
        old, new = cgutils.alloca_once(builder, I32), cgutils.alloca_once_value(builder, args[0])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        for name, cell in (("stmxcsr", old), ("ldmxcsr", new)):
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
            builder.call(function, [builder.bitcast(cell, cgutils.voidptr_t)])
        return builder.load(old)

    return types.int32(types.int32), emit


@cfunc(types.void(types.int64, types.int64, types.int64), _nrt=False)
def _worker(begin: int, end: int, context: int) -> None:
    """Run the tasks whose offsets lie in [begin, end). `context` holds (first task, kernel)."""
    mode = _swap_float_mode(_FLUSH_TO_ZERO)
    address, kernel = integers(context)[0], integers(context)[1]
    task = integers(address)
    while task[OFFSET] < end:
        if task[OFFSET] >= begin and task[kernel]:
            args = task[COLUMNS], task[SETTINGS], task[STEP], task[BEGIN], task[END], task[NORMS]
            call(task[kernel], args)
        address += 8 * TASK_FIELDS
        task = integers(address)
    _swap_float_mode(mode)


_WORKER = _worker.address


@njit(nogil=True, **OPTIONS)
def launch(
    table: Integers,
    batches: Integers,
    numbers: Doubles,
    tasks: Integers,
    sums: Doubles,
    pooled: Doubles,
    update: bool,
    threads: int,
) -> None:
    """Without `update`, add the global rows' squares to `pooled`; with it, read their norms there.

    `tasks` and `sums` are scratch space, with a line for each block and two to spare.
    """
    context = tasks.ctypes.data + (len(tasks) - 1) * 8 * TASK_FIELDS
    count = offset = 0
    for line in range(len(table)):
        batch, wide = table[line, BATCH], table[line, WIDTH] // 8
        is_global = batches[batch, IS_GLOBAL]
        if not table[line, WIDTH] or not (update or is_global):
            continue
        t = 0
        if table[line, COUNTER]:
            t = integers(table[line, COUNTER])[0] + 1
            integers(table[line, COUNTER])[0] += update
        begin = 0
        while begin < table[line, SIZE]:
            end = min(begin + BLOCK, table[line, SIZE])
            task = integers(tasks.ctypes.data + count * 8 * TASK_FIELDS)
            known = update and is_global
            task[OFFSET] = offset
            task[MEASURER] = 0 if known else batches[batch, MEASURERS + wide]
            task[UPDATER] = batches[batch, UPDATERS + wide]
            task[COLUMNS] = table.ctypes.data + 8 * (line * table.shape[1] + ADDRESSES)
            task[SETTINGS] = numbers.ctypes.data + 8 * batches[batch, NUMBERS]
            task[STEP] = t
            task[BEGIN] = begin
            task[END] = end
            task[NORMS] = pooled.ctypes.data if known else sums.ctypes.data + 8 * count * len(pooled)
            offset += end - begin
            count += 1
            begin = end
    tasks[count, OFFSET] = offset
    tasks[count, BEGIN] = 0

    first = 0
    while first < count:
        start, last = tasks[first, OFFSET], first + 1
        measures = tasks[first, MEASURER] != 0
        limit = start + WAVE * threads if measures and update else offset
        while last < count and (tasks[last, BEGIN] or tasks[last, OFFSET] < limit):
            measures |= tasks[last, MEASURER] != 0
            last += 1
        stop = tasks[last, OFFSET]
        grain = GRAIN if threads > 1 else offset
        integers(context)[0] = tasks.ctypes.data + first * 8 * TASK_FIELDS
        if measures:
            integers(context)[1] = MEASURER
            call(PARALLEL_FOR, (start, stop, grain, _WORKER, context))
            for norm in range(len(pooled)):
                total, head = 0.0, first
                for block in range(first, last):
                    if tasks[block, MEASURER]:
                        total += sums[block, norm]
                    if update and not tasks[block + 1, BEGIN]:
                        while head <= block:
                            sums[head, norm] = np.sqrt(total)
                            head += 1
                        total = 0.0
                pooled[norm] += total
        if update:
            integers(context)[1] = UPDATER
            call(PARALLEL_FOR, (start, stop, grain, _WORKER, context))
        first = last
