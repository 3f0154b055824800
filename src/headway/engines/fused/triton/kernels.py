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
def for_block(
    body: tl.constexpr,
    table: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    scalars: tl.tensor,
    width: tl.constexpr,
    norms: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    """`measure` and `update`: run `body` on this instance's elements, and store its `norms` sums.

    A block goes at once if it is whole and aligned, since a mask would rule out vector loads.
    Any other goes a `piece` at a time, which needs fewer registers.
    """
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
    left = tl.load(cells + SIZE) - start
    addresses = tl.load(cells + ADDRESSES)
    for column in tl.static_range(ADDRESSES + 1, width):
        addresses = addresses | tl.load(cells + column)

    totals = tl.full((lanes,), 0, tl.float64)
    if (left >= block) & (addresses & 15 == 0):
        totals = body(table, cells, scalars, row, start, tl.arange(0, block), None, totals)
    else:
        done = 0
        while done < tl.minimum(left, block):
            at = done + tl.arange(0, piece)
            totals = body(table, cells, scalars, row, start, at, at < left, totals)
            done += piece
    if norms:
        index = tl.arange(0, lanes)
        tl.store(sums + instance.to(tl.int64) * norms + index, totals, index < norms)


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
    capturable: tl.constexpr,
) -> None:
    """`prepare`: run `body` on this instance's rows."""
    first = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = first < rows
    row = tl.where(inside, first, rows - 1)
    cells = table + row * width
    body(table, cells, squares, scalars, row, inside)
    if capturable:
        t = next_step(cells, capturable)
        tl.debug_barrier()  # several threads may have been given the same row to read
        tl.store(tl.load(cells + COUNTER).to(tl.pointer_type(tl.int64)), t, inside)
        tl.store(cells + STEP, t, inside)


@triton.jit
def next_step(cells: tl.tensor, capturable: tl.constexpr) -> tl.tensor:
    if capturable:
        t = tl.load(tl.load(cells + COUNTER).to(tl.pointer_type(tl.int64))) + 1
    else:
        t = tl.load(cells + STEP)
    return t


@triton.jit
def add_squares(
    totals: tl.tensor, norm: tl.constexpr, x: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    wide = x.to(tl.float64)
    if inside is not None:
        wide = tl.where(inside, wide, 0.0)
    return totals + tl.where(tl.arange(0, totals.shape[0]) == norm, tl.sum(wide * wide), 0.0)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's interpreter has no libdevice, and what is tested there should be what a GPU runs."""
    size = tl.where(y == 0, 1.0, tl.exp(y * tl.log(tl.abs(x))))
    sign = tl.where(tl.floor(y) != y, float("nan"), 1.0 - 2.0 * (y - 2.0 * tl.floor(y * 0.5)))
    return tl.where(x < 0, sign * size, size)
