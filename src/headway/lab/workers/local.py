"""Worker processes on this machine."""

import multiprocessing
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from typing import Any

import loky
import torch

from headway.lab.errors import LabError
from headway.lab.train.data import start_method
from headway.lab.train.loop import Setup
from headway.lab.train.records import Run, RunSpec
from headway.lab.workers.sending import pack, work
from headway.lab.workers.worker import Advance, Runner


def cores() -> int:
    """The physical cores that this process may use, within its affinity and its container."""
    return int(loky.cpu_count(only_physical_cores=True))


def devices_for(workers: int, device: torch.device, threads: int) -> list[torch.device]:
    """One for each worker that the machine has room for. They share a GPU only if it is named."""
    room = min(workers, max(1, cores() // threads))
    if device.type == "cuda" and device.index is None and workers > 1:
        count = min(room, torch.cuda.device_count())
        return [torch.device("cuda", index) for index in range(count)]
    return [device] * (room if device.type in ("cpu", "cuda") else 1)


@contextmanager
def local_processes(setup: Setup, devices: Sequence[torch.device]) -> Iterator[Runner]:
    payload = pack(setup)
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
                future = pool.submit(work, "local", unsent.pop(pool, None), device, waiting.pop())
                busy[future] = slot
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


def _follow(parent: int, method: str) -> None:
    """Start DataLoader workers as the study's process would, and exit when it does."""
    multiprocessing.set_start_method(method, force=True)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
