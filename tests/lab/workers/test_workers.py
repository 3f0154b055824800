"""Which device each run gets, and what comes back from it."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import toy
from studies import compare

from headway.lab.train import loop
from headway.lab.workers import local

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.mark.parametrize(
    ("asked", "device", "threads", "expected"),
    [
        (99, "cpu", 2, ["cpu"] * 4),
        (3, "cpu", 1, ["cpu"] * 3),
        (4, "cuda", 1, ["cuda:0", "cuda:1"]),
        (3, "cuda:1", 1, ["cuda:1"] * 3),
    ],
)
def test_workers_do_not_oversubscribe(monkeypatch, asked, device, threads, expected):
    monkeypatch.setattr(local, "cores", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert list(map(str, local.devices_for(asked, torch.device(device), threads))) == expected


def test_a_runs_gpu_is_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", current := MagicMock())
    monkeypatch.setattr(loop, "own_randomness", MagicMock())
    with loop.isolated(torch.device("cuda:1"), 1):
        current.assert_called_once_with(torch.device("cuda:1"))
        current.return_value.__enter__.assert_called_once()


@pytest.mark.parametrize(("resources", "kind"), [({"CPU": 8}, "cpu"), ({"GPU": 2}, "cuda")])
def test_on_ray_the_cluster_decides_the_device(monkeypatch, tmp_path, resources, kind):
    ray = MagicMock(cluster_resources=lambda: resources)
    ray.wait.side_effect = KeyboardInterrupt
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr("headway.lab.comparing.check_ray", tuple)
    here = torch.device("cuda" if kind == "cpu" else "cpu")  # unlike the cluster
    monkeypatch.setattr("headway.lab.comparing.choose_device", lambda *_, **__: here)
    with pytest.raises(KeyboardInterrupt):
        compare(tmp_path, ray="mock")
    options = SimpleNamespace(**ray.remote.call_args.kwargs)
    assert (options.num_gpus, options.max_calls) == (kind == "cuda", 0)
    assert ray.remote.return_value.return_value.remote.call_args.args[2] == torch.device(kind)


@pytest.mark.slow
def test_an_error_that_cannot_be_unpickled_keeps_its_message(tmp_path):
    class BadBatchError(Exception):
        def __init__(self, what, where):
            super().__init__(f"{what} in {where}")

    def loss(model, batch):
        model.calls = getattr(model, "calls", 0) + model.training
        if model.calls > 5:
            raise BadBatchError("a corrupt record", "shard 7")
        return toy.workload.loss(model, batch)

    with pytest.raises(
        RuntimeError, match=r"BadBatchError: a corrupt record in shard 7\nAt step 6"
    ):
        compare(tmp_path, workload={"loss": loss}, workers=2)
