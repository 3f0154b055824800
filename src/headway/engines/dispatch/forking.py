"""Keeps a step in a forked child off the thread pool.

A child inherits GNU OpenMP's bookkeeping but not its threads, so its first parallel operation
waits for ever if the parent has ever run one.
"""

import os
from collections.abc import Callable

import torch

_POOL_OWNER = os.getpid()


def call_fork_safely(action: Callable[[], None]) -> None:
    if os.getpid() == _POOL_OWNER or (threads := torch.get_num_threads()) == 1:
        action()
        return
    torch.set_num_threads(1)
    try:
        action()
    finally:
        torch.set_num_threads(threads)
