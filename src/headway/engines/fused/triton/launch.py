"""Runs the kernels on rows that share them and a device, on that device's current stream."""

import hashlib
import linecache
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from headway.engines.fused.survey import SIZE, Integers
from headway.engines.fused.triton.kernels import FIRST_BLOCK, NUMBERS, ROWS
from headway.engines.fused.triton.source import Source
from headway.engines.fused.variants import Variants

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
# Elements for each instance. The interpreter's time goes by the instance, not by the element.
BLOCK, PIECE = (1 << 14, 1 << 13) if IS_INTERPRETED else (1 << 11, 1 << 8)
# Without contraction into fused multiply-adds, an element's bits do not depend on its path.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


class Form(NamedTuple):
    """All that a batch's kernels depend on, apart from the kind of row."""

    variants: Variants
    pointers: tuple[str | None, ...]
    capturable: bool


@cache
def kernels_of(form: Form, kind: int) -> tuple[Source, dict[str, Any]]:
    source = Source(*form.variants[kind], form.pointers, form.capturable)
    return source, _define(source.text(BLOCK, PIECE))


@cache
def _define(text: str) -> dict[str, Any]:
    name = f"<headway kernels {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name  # Triton reads the source
    scope: dict[str, Any] = {"__name__": "headway_kernels"}
    exec(compile(text, name, "exec"), scope)
    return scope


class Launch:
    """Takes over `table`: some of the job's rows, with NUMBERS as indices into `words`."""

    def __init__(
        self, form: Form, kind: int, device: torch.device, table: Integers, words: Integers
    ) -> None:
        self.device = device
        source, self._kernels = kernels_of(form, kind)
        program, formats = form.variants[kind]
        self.norms, self._rows, table = len(program.norms), len(table), table[:, : source.width]
        ends = np.cumsum((table[:, SIZE] + (BLOCK - 1)) // BLOCK)
        self._blocks = int(ends[-1])
        table[0, FIRST_BLOCK.value], table[1:, FIRST_BLOCK.value] = 0, ends[:-1]
        table[:, NUMBERS.value] += table.size

        # From pinned memory the copy is not waited for, and a CUDA graph can repeat it.
        size, is_pinned = table.size + len(words), device.type == "cuda"
        staged = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        np.concatenate([table.ravel(), words], out=staged.numpy())
        self._table = staged.to(device, non_blocking=True)
        self._scalars = self.empty(self._rows * len(source.scalars), getattr(torch, formats[0]))
        self._sums = self.empty(self._blocks * self.norms, torch.float64)

    def measure(self, squares: Tensor) -> None:
        if self.norms:
            self._run("measure", self._blocks, squares)
            self._run("total", self._rows, squares)

    def update(self, squares: Tensor | None) -> None:
        self._run("prepare", triton.cdiv(self._rows, ROWS.value), squares)
        self._run("update", self._blocks, squares)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size or 1, dtype=dtype, device=self.device)

    def _run(self, name: str, instances: int, squares: Tensor | None) -> None:
        if not instances:
            return
        squares = self._sums if squares is None else squares  # which is then never read
        # The interpreter computes with NumPy, which warns where a GPU is silent.
        with np.errstate(all="ignore") if IS_INTERPRETED else torch.cuda.device(self.device):
            self._kernels[name][(instances,)](
                self._table, self._rows, self._sums, squares, self._scalars, **OPTIONS
            )
