"""Where runs happen: in this process, in local worker processes, or on a Ray cluster."""

import io
import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import loky
import torch

from headway.lab.errors import LabError
from headway.lab.train import loop
from headway.lab.train.data import start_method, stop_workers
from headway.lab.train.loop import Setup
from headway.lab.train.records import Run, RunSpec

type Advance = Callable[[int], object]
type Runner = Callable[[Sequence[RunSpec], Advance], Iterator[Run]]  # yields runs as they finish


class Worker:
    """Does runs on one device, each after an untimed step that pays for any compiling."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        parts = {role: getattr(setup.workload, role) for role in ("train", "validation", "test")}
        moved = {role: data.to(device) for role, data in parts.items() if hasattr(data, "to")}
        self._setup, self._device = (
            replace(setup, workload=replace(setup.workload, **moved)),
            device,
        )
        self._warm: set[str] = set()

    def warm_up(self, spec: RunSpec) -> None:
        if spec.contender not in self._warm:
            loop.run(self._setup, replace(spec, steps=1, least_gains=()), self._device)
            self._warm.add(spec.contender)

    def run(self, spec: RunSpec, advance: Advance = int) -> Run:
        self.warm_up(spec)
        return loop.run(self._setup, spec, self._device, advance)

    def run_all(self, specs: Sequence[RunSpec], advance: Advance) -> Iterator[Run]:
        return (self.run(spec, advance) for spec in specs)


def cores() -> int:
    """The physical cores that this process may use, within its affinity and its container."""
    return int(loky.cpu_count(only_physical_cores=True))


def devices_for(workers: int, device: torch.device, threads: int) -> list[torch.device]:
    """One for each worker that the machine has room for."""
    room = min(workers, max(1, cores() // threads))
    if device.type == "cpu":
        return [device] * room
    if device.type == "cuda" and device.index is None and workers > 1:
        return [
            torch.device("cuda", index) for index in range(min(room, torch.cuda.device_count()))
        ]
    return [device]


@contextmanager
def local_processes(setup: Setup, devices: Sequence[torch.device]) -> Iterator[Runner]:
    payload = _pack(setup)
    limits = dict.fromkeys(
        ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(setup.threads)
    )
    parent = os.getpid(), start_method()
    pools = [
        loky.ProcessPoolExecutor(1, initializer=_follow, initargs=parent, env=limits)
        for _ in devices
    ]
    unsent = dict.fromkeys(pools, payload)  # a process is sent the workload once

    def run_all(specs: Sequence[RunSpec], advance: Advance) -> Iterator[Run]:
        waiting, idle = list(reversed(specs)), list(zip(pools, devices, strict=True))
        busy: dict[Future[Run], Any] = {}
        while waiting or busy:
            while waiting and idle:
                pool, device = slot = idle.pop()
                busy[pool.submit(_work, "local", unsent.pop(pool, None), device, waiting.pop())] = (
                    slot
                )
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                idle.append(busy.pop(future))
                yield future.result()

    try:
        yield run_all
    except BrokenExecutor:
        raise LabError("a worker died, perhaps out of memory; run this again to resume") from None
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


@contextmanager
def ray_cluster(setup: Setup, device: torch.device, address: str) -> Iterator[Runner]:
    import ray

    payload, was_connected = _pack(setup), ray.is_initialized()
    try:
        ray.init(address, ignore_reinit_error=True, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise LabError(
            f"cannot reach a Ray cluster at {address}: {str(error).splitlines()[0]}"
        ) from None
    gpus = int(device.type == "cuda")
    pending: list[Any] = []
    # Ray repeats a task whose worker or node dies, but not one that raises.
    task = ray.remote(num_cpus=setup.threads, num_gpus=gpus, max_retries=10)(_work)
    study, shared = os.urandom(8).hex(), ray.put(payload)

    def run_all(specs: Sequence[RunSpec], advance: Advance) -> Iterator[Run]:
        pending[:] = [task.remote(study, shared, torch.device(device.type), spec) for spec in specs]
        while pending:
            (finished,), pending[:] = ray.wait(pending)
            yield ray.get(finished)

    try:
        yield run_all
    finally:
        for reference in pending:
            with suppress(ray.exceptions.RayError):
                ray.cancel(reference, force=True)
        if not was_connected:
            ray.shutdown()


def _pack(setup: Setup) -> bytes:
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


def _work(study: str, payload: bytes | None, device: torch.device, spec: RunSpec) -> Run:
    if study not in _workers:
        _workers.clear()
        _workers[study] = Worker(_unpack(payload), device)
    return _workers[study].run(spec)


def _follow(parent: int, method: str) -> None:
    """Start DataLoader workers as the study's process would, and exit when it does."""
    multiprocessing.set_start_method(method, force=True)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
