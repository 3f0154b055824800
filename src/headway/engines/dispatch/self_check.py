"""Tries a form's kernels on scratch tensors, against the portable engine on the CPU.

It draws from no generator of torch's, and sends nothing between ranks.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headway.engines.fused.table import Table
from headway.engines.fused.variants import Form
from headway.engines.portable.job import portable_jobs
from headway.engines.tensors.batch import Batch, rows_of
from headway.engines.tensors.job import Job
from headway.engines.tensors.norms import Squares
from headway.rules.trace.program import schedule

_GUARD = 64  # elements around each tensor, which must not change
# How far the engines may differ, in an element's size plus its column's typical size. In a narrow
# format they round by the same noise, so few elements differ at all, and those by a step or two.
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_CODES_APART, _SHARE_ROUNDED_APART = 3, 0.02


@torch.inference_mode(False)
@torch.no_grad()
def find_fault(engine: type[Table], form: Form) -> str | None:
    """What is wrong with these kernels, if anything. An error in compiling them is raised."""
    expected = _Scratch(form, engine.block)
    for _ in range(2):  # which gives it state that the rule could have reached
        expected.draw_gradients()
        expected.step_portably()
    expected.draw_gradients()
    before, buffers = expected.copies("cpu"), expected.copies(form.device)

    batches = expected.batches(buffers, engine.is_capturable)
    if (table := engine(batches)).declined:
        return "it cannot address plain tensors"
    ours, theirs = _step(batches, [table.job(batches)]), expected.step_portably()
    if not torch.allclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True):
        return "its norms are wrong"
    program = form.variants.program
    for index, name in enumerate(program.columns):
        actual, is_kept = buffers[index].cpu(), expected.guards(index)
        if not actual[is_kept].equal(before[index][is_kept]):
            return f"it writes outside of {name!r}"
        if not _agree(actual[~is_kept], expected.buffers[index][~is_kept]):
            return f"it gets {name!r} wrong"
    return None


class _Scratch:
    """Each column is one buffer, in which guards part rows of whole, ragged and unaligned blocks.

    Its numbers are its own, since the user's, such as a learning rate of zero, could hide a fault.
    """

    def __init__(self, form: Form, block: int) -> None:
        self._program, self._state_dtype = form.variants.program, form.variants.state_dtype
        self._random = np.random.default_rng(0)
        sizes = block, block + block // 2 + 37, 0, block + 5, 1
        rooms = [size + -size % _GUARD + 2 * _GUARD for size in sizes]
        *starts, self._length = accumulate(rooms, initial=_GUARD)
        starts[3] += 1
        self._rows = [slice(at, at + size) for at, size in zip(starts, sizes, strict=True)]

        self.buffers = [self._noise(dtype) for dtype in form.variants.dtypes[form.kind]]
        for slot in self.buffers[1 : len(self._program.outputs)]:
            for row in self._rows:
                slot[row] = 0
        if self._program.steps:
            self.buffers.append(torch.zeros(2 * len(sizes) + 1, dtype=torch.int64, device="cpu"))
        values = schedule([*self._program.outputs, *self._program.measured])
        count = max([x.index + 1 for x in values if x.op == "number"], default=0)
        self._numbers = self._random.uniform(0.3, 0.9, (2, count)).astype(np.float32).tolist()

    def draw_gradients(self) -> None:
        if self._program.steps:
            self.buffers[-2] = self._noise(self.buffers[-2].dtype)

    def step_portably(self) -> Tensor:
        batches = self.batches(self.buffers, False)
        parts = (x._replace(rows=rows) for x, rows in zip(batches, rows_of(batches), strict=True))
        return _step(batches, [job for part in parts for job in portable_jobs(part)])

    def copies(self, device: torch.device | str) -> list[Tensor]:
        return [buffer.to(device, copy=True) for buffer in self.buffers]

    def guards(self, column: int) -> Tensor:
        is_guard = torch.ones_like(self.buffers[column], dtype=torch.bool)
        if column < len(self._program.outputs):
            for row in self._rows:
                is_guard[row] = False
        elif self._program.columns[column] == "step":
            is_guard[1::2] = False
        return is_guard

    def batches(self, buffers: list[Tensor], is_on_device: bool) -> list[Batch]:
        """Two. If `is_on_device`, the counts are, and so are the second one's numbers."""
        operands = buffers[:-1] if self._program.steps else buffers
        columns = [[buffer[row] for row in self._rows] for buffer in operands]
        if self._program.steps:
            columns.append(list(buffers[-1][1::2]))
        is_capturable = is_on_device and self._program.steps
        seeds = range(len(self._rows)) if self._program.steps else ()
        floats, others = self._numbers
        if is_on_device:
            dtypes = torch.float32, torch.float64
            others = [
                torch.full((), x, dtype=dtypes[index % 2], device=buffers[0].device)
                for index, x in enumerate(others)
            ]
        whole = Batch(self._program, floats, columns, self._state_dtype, seeds, is_capturable)
        return [whole.select(range(3)), whole.select(range(3, 5))._replace(numbers=others)]

    def _noise(self, dtype: torch.dtype) -> Tensor:
        parts = torch.from_numpy(self._random.standard_normal((self._length, 2)))
        return (torch.view_as_complex(parts) if dtype.is_complex else parts[:, 0].clone()).to(dtype)


def _step(batches: Sequence[Batch], jobs: Sequence[Job]) -> Tensor:
    """Return the squared norms."""
    squares = Squares(batches)
    squares.on(batches[0].params[0].device)
    for job in jobs:
        job.measure(squares)
    squares.pool()
    for job in jobs:
        job.run(squares if batches[0].program.norms else None)
    return squares.total.cpu()


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not expected.numel() or expected.dtype == torch.int64:
        return actual.equal(expected)
    if expected.is_complex():
        return _agree(torch.view_as_real(actual), torch.view_as_real(expected))
    are_apart = (actual != expected) & (expected == expected)
    if expected.itemsize < 4 and are_apart.sum() > _SHARE_ROUNDED_APART * expected.numel():
        return False
    if expected.dtype == torch.int8:  # a code is a sign and a size
        ours, theirs = ((x & 0x7F).int() * (x | 1).sign() for x in (actual, expected))
        return bool((ours - theirs).abs().max() <= _CODES_APART)
    tolerance, typical = _TOLERANCE[expected.dtype], float(expected.abs().nanmedian().nan_to_num())
    return torch.allclose(actual.double(), expected.double(), tolerance, tolerance * typical, True)
