"""Compiles a form's kernels, and runs them on its device's current stream."""

import hashlib
import linecache
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from headway.engines.fused.cells import SIZE, Integers
from headway.engines.fused.triton.kernels import FIRST_BLOCK, NUMBERS, ROWS
from headway.engines.fused.triton.source import Source
from headway.engines.fused.variants import Form

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
# Elements and threads for each instance. The interpreter's time goes by the piece, not the element.
BLOCK, THREADS = (1 << 14, 1 << 13) if IS_INTERPRETED else (1 << 11, 1 << 7)
OPTIONS = {
    "num_warps": 4,
    "enable_fp_fusion": False,  # so that an element's bits do not depend on its path
    "sanitize_overflow": False,  # the rounding noise's hash is meant to wrap around
}
_REGISTERS = {"maxnreg": 64}  # which leaves room for half of the threads that an SM can hold
_CAPTURED: list[Tensor] = []  # tables that a graph reads again on each replay


class Kernels:
    """One form's, all compiled and loaded before any of them runs.

    They are then called directly, so that Triton can never choose another specialisation than the
    one that was checked, and spends no time looking.
    """

    def __init__(self, form: Form) -> None:
        program, formats = form.variants[form.kind]
        source = Source(program, formats)
        self.width, self.scalars, self.norms = source.width, len(source.scalars), len(program.norms)
        self.real: torch.dtype = getattr(torch, formats[0])
        scope = _define(source.text(BLOCK, THREADS))
        names = ["prepare", "update", *["measure", "total"] * bool(program.norms)]
        self.by_name = {name: scope[name] for name in names}
        if not IS_INTERPRETED:
            kinds = torch.int64, 0, torch.float64, torch.float64, self.real
            with _on(form.device):
                is_nvidias = triton.runtime.driver.active.get_current_target().backend == "cuda"
                for name in names:
                    is_capped = is_nvidias and name == "update" and self.real != torch.float64
                    limit = _REGISTERS if is_capped else {}
                    self.by_name[name] = scope[name].warmup(*kinds, grid=(1,), **OPTIONS, **limit)
                    self.by_name[name][1, 1, 1]  # which loads it


kernels_of = cache(Kernels)


@cache
def _define(text: str) -> dict[str, Any]:
    name = f"<headway kernels {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name  # Triton reads the source
    scope: dict[str, Any] = {"__name__": "headway_kernels"}
    exec(compile(text, name, "exec"), scope)
    return scope


def _on(device: torch.device) -> AbstractContextManager[Any]:
    # The interpreter computes with NumPy, which warns where a GPU is silent.
    return np.errstate(all="ignore") if device.type == "cpu" else torch.cuda.device(device.index)


class Launch:
    """Takes over `cells`: some of the job's rows, with NUMBERS as indices into `words`."""

    def __init__(self, form: Form, cells: Integers, words: Integers) -> None:
        self.device, self._kernels = form.device, kernels_of(form)
        self.norms, self._rows = self._kernels.norms, len(cells)
        cells = cells[:, : self._kernels.width]
        ends = ((cells[:, SIZE] + (BLOCK - 1)) // BLOCK).cumsum()
        self._blocks = int(ends[-1])
        cells[0, FIRST_BLOCK.value], cells[1:, FIRST_BLOCK.value] = 0, ends[:-1]
        cells[:, NUMBERS.value] += cells.size

        # From pinned memory the copy is not waited for, and a CUDA graph can repeat it.
        size, is_pinned = cells.size + len(words), self.device.type == "cuda"
        staged = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        np.concatenate([cells.ravel(), words], out=staged.numpy())
        self._table = staged.to(self.device, non_blocking=True)
        if is_pinned and torch.cuda.is_current_stream_capturing():
            _CAPTURED.append(staged)
        self._scalars = self.empty(self._rows * self._kernels.scalars, self._kernels.real)
        self._sums = self.empty(self._blocks * self.norms, torch.float64)

    def measure(self, squares: Tensor) -> None:
        if self.norms:
            self._run(squares, measure=self._blocks, total=self._rows)

    def update(self, squares: Tensor | None) -> None:
        squares = self._sums if squares is None else squares  # which is then never read
        self._run(squares, prepare=-(-self._rows // ROWS.value), update=self._blocks)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size or 1, dtype=dtype, device=self.device)

    def _run(self, squares: Tensor, **instances: int) -> None:
        arguments = self._table, self._rows, self._sums, squares, self._scalars
        with _on(self.device):
            for name, count in instances.items():
                if count:
                    self._kernels.by_name[name][count, 1, 1](*arguments)
