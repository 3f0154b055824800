"""Lets no form of a GPU kernel touch a user's tensor until it has passed its self-check."""

from collections.abc import Iterator, Sequence

import torch

from headway.engines.dispatch import choice
from headway.engines.dispatch.self_check import find_fault
from headway.engines.fused.table import Table
from headway.engines.fused.variants import KINDS, Form, nearest_kind, variants_of
from headway.engines.matrices.job import stage_dtypes
from headway.engines.tensors.batch import Batch
from headway.engines.tensors.devices import is_capturing

PASSED: set[Form] = set()


def passes(engine: type[Table], table: Table | None, others: Sequence[Batch]) -> bool:
    """Check the forms of a table's rows, and of `others` that will go through copies or stages.

    An engine that fails once is not used again in this process.
    """
    forms = list(table.forms) if table else []
    for batch in others:
        forms += _forms_of(batch, engine.device_type)
    for form in forms:
        if form in PASSED:
            continue
        if is_capturing():
            raise RuntimeError(
                "this step cannot be captured in a CUDA graph: take one ordinary step first, "
                "which compiles and checks its kernels"
            )
        if fault := fault_of(engine, form):
            choice.withdraw(engine.name, f"failed its self-check on {form.device} ({fault})")
            return False
        PASSED.add(form)
    return True


def fault_of(engine: type[Table], form: Form) -> str | None:
    try:
        return find_fault(engine, form)
    except torch.OutOfMemoryError:  # which says nothing of the kernels
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps it once for each call, and quotes the source first
            cause = cause.__cause__
        return f"{type(cause).__name__}: {str(cause).strip().rpartition('\n')[2]}"


def _forms_of(batch: Batch, device_type: str) -> Iterator[Form]:
    grads = batch.grads if batch.program.steps else batch.params
    pairs = zip(batch.params, grads, strict=True)
    for param, grad, device in {(x.dtype, grad.dtype, x.device) for x, grad in pairs}:
        if device.type == device_type:
            for program, *dtypes in stage_dtypes(batch.program, param, grad):
                kind = KINDS.index(nearest_kind(*dtypes))
                yield Form(variants_of(program, batch.state_dtype), kind, device)
