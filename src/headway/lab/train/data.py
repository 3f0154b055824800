"""Reads a workload's data so that a seed alone decides what comes out."""

import multiprocessing
import random
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from headway.lab.define.batches import moved
from headway.lab.define.workload import Data
from headway.lab.errors import LabError
from headway.lab.train.randomness import seed_everything


def one_pass(data: Data, role: str, device: torch.device, is_first: bool = True) -> Iterator[Any]:
    """The batches, on `device`, in an order drawn from the global generators."""
    if isinstance(data, Iterator):
        raise LabError(
            f"the {role} data is an iterator, which one run would exhaust; "
            "pass a DataLoader, a list, or a function that returns a new iterator"
        )
    source = data() if callable(data) else data
    if isinstance(source, DataLoader):
        _reseed(source)
        if is_first:  # in this run: persistent workers have generators of their own
            stop_workers(source)
        source = _start(source)
    is_empty = True
    for batch in source:
        is_empty = False
        yield batch if device.type == "cpu" else moved(batch, device)
    if is_empty:
        raise LabError(f"the {role} data is empty or exhausted")


def endless(data: Data, seed: int, device: torch.device) -> Iterator[Any]:
    """Training batches. Each epoch is seeded anew, in case an optimizer draws random numbers."""
    for epoch in count(1):
        seed_everything(seed, epoch)
        yield from one_pass(data, "training", device, is_first=epoch == 1)


def stop_workers(data: object) -> None:
    if isinstance(data, DataLoader):
        data._iterator = None


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Fork the workers where Python would use a fork server, unless the loader says otherwise.

    A server's children cannot be sent a lambda, or a class from a notebook or from a worker's copy
    of the workload. They would also import torch anew on each epoch of each run.
    """
    if not loader.num_workers or loader.multiprocessing_context or start_method() != "forkserver":
        return iter(loader)
    loader.multiprocessing_context = "fork"
    try:
        return iter(loader)
    finally:
        loader.multiprocessing_context = None


def start_method() -> str:
    """How this process starts others. Unlike `get_start_method()`, this does not settle it."""
    return multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]


def _reseed(loader: DataLoader[Any]) -> None:
    """A loader's own generators would otherwise carry on from the run before."""
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    for owner in loader, loader.batch_sampler, *samplers:
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(random.getrandbits(63))
