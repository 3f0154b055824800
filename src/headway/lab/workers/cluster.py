"""Workers on a Ray cluster."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from headway.lab.errors import LabError
from headway.lab.train.loop import Setup
from headway.lab.train.records import Run, RunSpec
from headway.lab.workers.sending import pack, work
from headway.lab.workers.worker import Advance, Runner


@contextmanager
def connected(address: str) -> Iterator[torch.device]:
    """Gives the kind of device that the cluster has, whatever this machine has."""
    import ray

    was_connected = ray.is_initialized()
    try:
        ray.init(address, ignore_reinit_error=True, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise LabError(f"cannot reach a Ray cluster at {address}: {reason}") from None
    try:
        yield torch.device("cuda" if ray.cluster_resources().get("GPU") else "cpu")
    finally:
        if not was_connected:
            ray.shutdown()


@contextmanager
def ray_tasks(setup: Setup, device: torch.device) -> Iterator[Runner]:
    import ray

    gpus = int(device.type == "cuda")
    if gpus and not ray.cluster_resources().get("GPU"):  # which a cluster that scales may yet get
        print("The cluster has no GPU. Waiting for one to join it.", file=sys.stderr)
    # Ray repeats a task whose worker or node dies, but not one that raises. Without `max_calls`, it
    # would discard a worker that has a GPU after each task, along with all that it had loaded.
    task = ray.remote(num_cpus=setup.threads, num_gpus=gpus, max_retries=10, max_calls=0)(work)
    study, shared = os.urandom(8).hex(), ray.put(pack(setup))
    pending: list[Any] = []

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
