"""Takes a study's set-up to another process, and brings back a run or what went wrong with it."""

import io
import pickle
import sys
import traceback
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from headway.lab.errors import LabError
from headway.lab.train.data import stop_workers
from headway.lab.train.loop import Setup
from headway.lab.train.records import Run, RunSpec
from headway.lab.workers.worker import Worker


def pack(setup: Setup) -> bytes:
    for data in setup.workload.train, setup.workload.validation, setup.workload.test:
        stop_workers(data)
    try:
        (packer := _Packer(payload := io.BytesIO())).dump(setup)
        packer.dump(packer.definitions)
    except Exception as error:
        raise LabError(f"the workload cannot be sent to workers: {error}") from None
    return payload.getvalue()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the script's own classes and functions, which travel as code and not by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []

    def reducer_override(self, item: Any) -> Any:
        reduced = super().reducer_override(item)
        is_copied = isinstance(item, type | FunctionType) and reduced is not NotImplemented
        if is_copied and item is getattr(sys.modules.get(item.__module__), item.__name__, None):
            self.definitions.append(item)
        return reduced


def _unpack(payload: Any) -> Setup:
    """A DataLoader and its workers can exchange only what can be found by name."""
    setup: Setup = (unpacker := pickle.Unpickler(io.BytesIO(payload))).load()
    for item in unpacker.load():
        module = sys.modules.setdefault(item.__module__, ModuleType(item.__module__))
        setattr(module, item.__name__, item)
    return setup


_workers: dict[str, Worker] = {}


def work(study: str, payload: bytes | None, device: torch.device, spec: RunSpec) -> Run:
    try:
        if study not in _workers:
            _workers.clear()
            _workers[study] = Worker(_unpack(payload), device)
        return _workers[study].run(spec)
    except Exception as error:
        if _can_travel(error):
            raise
        told = "".join(traceback.format_exception_only(error)).strip()
        raise RuntimeError(told) from error


def _can_travel(error: Exception) -> bool:
    """One that cannot be unpickled would break the pool, and look like a worker's death."""
    try:
        return str(pickle.loads(cloudpickle.dumps(error))) == str(error)
    except Exception:
        return False
