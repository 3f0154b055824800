"""The layout of the arrays that Python and the compiled code share."""

import numpy as np
import numpy.typing as npt

type Integers = npt.NDArray[np.int64]

# The cells of a table's row. KIND is negative if the row was declined. SIZE counts real numbers.
# STEP is the number of the step to take, or zero if its COUNTER is on the device. FIRST_ELEMENT is
# set afterwards, for rounding. Each column's address starts at ADDRESSES.
KIND, DEVICE, SIZE, BATCH, COUNTER, STEP, FIRST_ELEMENT, ADDRESSES = range(8)

NOWHERE, ON_HOST, ON_DEVICE = range(3)  # where a batch's step counts are
# What the survey is told of each batch, whose WRITTEN columns come first.
ROWS, OPERANDS, WRITTEN, COUNTS, VARIANTS, FIELDS = range(6)
AHEAD = 32  # rows that it prefetches at a time
