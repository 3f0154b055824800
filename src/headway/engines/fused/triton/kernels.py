"""What the four kernels do for any rule. `source` writes the rule's own part of them.

    measure   for each block of elements, sums the squares that the norms need
    total     for each row, adds up its blocks' sums, always in the same order
    prepare   for each row, works out the scalars in float64, and counts the step
    update    for each block of elements, writes the new values

They all read one table of 64-bit words: the cells of each row, and then each batch's numbers.
"""

import triton
import triton.language as tl

from headway.engines.fused import survey

# A row's cells are the survey's, with these in place of those that only the host needs. NUMBERS is
# the index of the batch's first number, and FIRST_SQUARE that of the row's first squared norm.
FIRST_BLOCK, FIRST_SQUARE, NUMBERS = map(tl.constexpr, (survey.KIND, survey.DEVICE, survey.BATCH))
SIZE, COUNTER, STEP = map(tl.constexpr, (survey.SIZE, survey.COUNTER, survey.STEP))
FIRST_ELEMENT, ADDRESSES = map(tl.constexpr, (survey.FIRST_ELEMENT, survey.ADDRESSES))

ROWS = tl.constexpr(128)  # that one instance of `prepare` takes
SUMS = tl.constexpr(1024)  # that `total` adds at a time


@triton.jit
def find_block(
    table: tl.tensor, rows: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This instance's row, its first element there, its size, and whether it is aligned."""
    instance = tl.program_id(0)
    row = 0
    after = rows
    while after - row > 1:  # find the last row that starts at or before this block
        middle = (row + after) >> 1
        has_started = tl.load(table + middle * width + FIRST_BLOCK) <= instance
        row = tl.where(has_started, middle, row)
        after = tl.where(has_started, after, middle)
    cells = table + row * width
    start = (instance - tl.load(cells + FIRST_BLOCK)) * block
    size = tl.minimum(tl.load(cells + SIZE) - start, block).to(tl.int32)
    addresses = tl.load(cells + ADDRESSES)
    for column in tl.static_range(ADDRESSES + 1, width):
        addresses = addresses | tl.load(cells + column)
    return row, start, size, addresses & 15 == 0


@triton.jit
def update_block(
    body: tl.constexpr,
    table: tl.tensor,
    rows: tl.tensor,
    scalars: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    piece: tl.constexpr,
    masked_piece: tl.constexpr,
) -> None:
    """`update`. A block goes in pieces, so that a thread holds few elements in its registers.

    Whole and aligned pieces have no mask, which would rule out vector loads.
    """
    row, start, size, is_aligned = find_block(table, rows, width, block)
    cells = table + row * width
    done = 0
    while is_aligned & (done + piece <= size):
        body(cells, scalars, row, start + done, tl.arange(0, piece), None)
        done += piece
    while done < size:
        at = tl.arange(0, masked_piece)
        body(cells, scalars, row, start + done, at, at < size - done)
        done += masked_piece


@triton.jit
def measure_block(
    body: tl.constexpr,
    table: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    width: tl.constexpr,
    norms: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`measure`."""
    row, start, size, is_aligned = find_block(table, rows, width, block)
    cells = table + row * width
    own = sums + tl.program_id(0).to(tl.int64) * norms
    if is_aligned & (size == block):
        body(table, cells, own, start, tl.arange(0, block), None)
    else:
        at = tl.arange(0, block)
        body(table, cells, own, start, at, at < size)


@triton.jit
def sum_of_squares(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """As a float64, but with no float64 work on narrower elements, which most cards do slowly.

    They are scaled to lie under 2¹¹, and their squares are summed in fixed point. So nothing
    overflows, and the sum does not depend on how the elements are dealt to the threads.
    """
    if inside is not None:
        x = tl.where(inside, x, 0.0)
    if x.dtype == tl.float64:
        total = tl.sum(x * x)
    else:
        # Taken of the bits, among which a NaN's are the highest.
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
        lift = tl.where(largest < 1e-20, 64, 0)  # since one factor cannot raise the smallest enough
        exponent = (largest * two_to(lift)).to(tl.int32, bitcast=True) >> 23 & 0xFF
        shift = tl.minimum(137 - exponent, 127)
        scaled = x * two_to(lift) * two_to(shift)
        square = scaled * scaled
        # Adding 2²³, or 3, leaves a number of ones, or of 2⁻²², in the sum's low bits.
        rounded = square + 8388608.0
        ones = rounded.to(tl.int32, bitcast=True) - 0x4B000000
        rest = (square - (rounded - 8388608.0) + 3.0).to(tl.int32, bitcast=True) - 0x40400000
        fixed = tl.sum((ones.to(tl.int64) << 22) + rest)
        unit = ((1023 - 22 - 2 * (lift + shift)).to(tl.int64) << 52).to(tl.float64, bitcast=True)
        total = tl.where(exponent < 255, fixed.to(tl.float64) * unit, largest.to(tl.float64))
    return total


@triton.jit
def two_to(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def add_blocks(
    table: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    width: tl.constexpr,
    norms: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`total`."""
    cells = table + tl.program_id(0) * width
    blocks = (tl.load(cells + SIZE) + block - 1) // block
    for norm in tl.static_range(norms):
        source = sums + tl.load(cells + FIRST_BLOCK) * norms + norm
        totals = tl.full((SUMS,), 0, tl.float64)
        done = blocks * 0
        while done < blocks:
            at = done + tl.arange(0, SUMS)
            totals += tl.load(source + at * norms, at < blocks, other=0.0)
            done += SUMS
        tl.store(squares + tl.load(cells + FIRST_SQUARE) + norm, tl.sum(totals))


@triton.jit
def for_rows(
    body: tl.constexpr,
    table: tl.tensor,
    rows: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    width: tl.constexpr,
) -> None:
    """`prepare`: run `body` on this instance's rows, and advance the counts on the device."""
    first = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = first < rows
    row = tl.where(inside, first, rows - 1)
    cells = table + row * width
    body(table, cells, squares, scalars, row, inside)
    t, counter = next_step(cells), tl.load(cells + COUNTER)
    tl.debug_barrier()  # several threads may have been given the same row to read
    tl.store(counter.to(tl.pointer_type(tl.int64)), t, inside & (counter != 0))
    tl.store(cells + STEP, t, inside)


@triton.jit
def next_step(cells: tl.tensor) -> tl.tensor:
    """COUNTER is zero unless the count is on the device."""
    counter = tl.load(cells + COUNTER)
    count = tl.load(counter.to(tl.pointer_type(tl.int64)), counter != 0, other=0)
    return tl.where(counter != 0, count + 1, tl.load(cells + STEP))


@triton.jit
def number(words: tl.tensor) -> tl.tensor:
    """Its two words are a float64's bits and zero, or a tensor's address and its size in bytes."""
    word, size = tl.load(words), tl.load(words + 1)
    single = tl.load(word.to(tl.pointer_type(tl.float32)), size == 4, other=0.0).to(tl.float64)
    double = tl.load(word.to(tl.pointer_type(tl.float64)), size == 8, other=0.0)
    return tl.where(size == 0, word.to(tl.float64, bitcast=True), single + double)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's interpreter has no libdevice, and what is tested there should be what a GPU runs."""
    size = tl.where(y == 0, 1.0, tl.exp(y * tl.log(tl.abs(x))))
    sign = tl.where(tl.floor(y) != y, float("nan"), 1.0 - 2.0 * (y - 2.0 * tl.floor(y * 0.5)))
    return tl.where(x < 0, sign * size, size)
