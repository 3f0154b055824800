"""Runs a function in several real processes, joined by Gloo over loopback."""

import multiprocessing
import os
import tempfile
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "headway.engines.fused.numba.job",
    ]
)


def _enter(rank, count, meeting, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    patience = timedelta(seconds=120)  # so that a hang is a failure
    dist.init_process_group("gloo", meeting, patience, count, rank)
    function(*args)
    dist.barrier()


def on_ranks(count, function, *args):
    with tempfile.TemporaryDirectory() as folder:
        arguments = count, f"file://{folder}/meeting", function, args
        torch.multiprocessing.start_processes(_enter, arguments, count, start_method="forkserver")
