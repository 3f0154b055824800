"""Runs the kernel on rows that the survey declined, through copies of the tensors at fault."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor

from headway.engines.fused.variants import nearest_kind
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.chunks import chunk_size, pack
from headway.engines.tensors.job import Job
from headway.engines.tensors.memory import dense_strides
from headway.engines.tensors.norms import Squares


class CopyingJob:
    """Parameters that are strided or in shared memory, or whose gradients differ from them.

    The copies are made when the job runs, for a bounded share of the rows at a time.
    """

    def __init__(self, batch: Batch, job_for: Callable[[Batch], Job]) -> None:
        self._batch, self._job_for = batch, job_for

    def measure(self, squares: Squares) -> None:
        for part in self._parts():
            self._job_for(_copied(part)).measure(squares)

    def run(self, squares: Squares | None) -> None:
        for part in self._parts():
            self._job_for(copied := _copied(part)).run(squares)
            for original, copy in zip(chain(*part.written), chain(*copied.written), strict=True):
                if copy is not original:
                    original.copy_(copy)

    def _parts(self) -> Iterator[Batch]:
        params = self._batch.params
        for rows in pack(list(map(Tensor.numel, params)), chunk_size(params[0], 2)):
            yield self._batch.select(range(rows.start, rows.stop))


def _copied(batch: Batch) -> Batch:
    copied = batch._replace(columns=[list(column) for column in batch.columns])
    with torch.inference_mode(False), torch.no_grad():
        for row, param in enumerate(batch.params):
            grad = batch.grads[row] if batch.program.steps else param
            dtypes = dict(
                zip(("param", "grad"), nearest_kind(param.dtype, grad.dtype), strict=True)
            )
            strides = dense_strides(param)
            for name, column in zip(batch.program.columns, copied.operands, strict=False):
                column[row] = _dense(column[row], dtypes.get(name, column[row].dtype), strides)
    return copied


def _dense(tensor: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    is_flagged = tensor.is_neg() or tensor.is_conj() or tensor.is_inference()
    if tensor.dtype == dtype and tensor.stride() == strides and not is_flagged:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)
