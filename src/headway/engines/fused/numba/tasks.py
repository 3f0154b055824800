"""What the job, the compiled launcher and the kernels agree on."""

import platform
from enum import IntEnum

IS_X86 = platform.machine() in ("x86_64", "AMD64")
BLOCK = 1 << 14  # elements

# What the launcher is told of each batch. Its rows' numbers lie STRIDE apart.
NUMBERS, STRIDE, KERNELS, BATCH_FIELDS = range(4)
# An entry of `tasks`: one block of a row. OFFSET counts the elements in all the blocks before it.
OFFSET, MEASURER, UPDATER, COLUMNS, SETTINGS, TICK, BEGIN, END, SQUARES, SUMS = range(10)
TASK_FIELDS = 10
MEASURES, UPDATES, FLUSHES = 1, 2, 4  # the launcher's flags; the last zeroes denormals


class Pass(IntEnum):
    MEASURE = 0  # sum the squares for every norm
    MEASURE_UNCACHED = 1  # leave out those that the last step summed
    UPDATE = 2  # write the new values, and sum the squares that the next step can reuse
