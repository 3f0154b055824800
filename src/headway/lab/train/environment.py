"""The versions and hardware that a result was measured with."""

import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

import headway


@cache
def describe(device: torch.device) -> dict[str, str]:
    return {
        "headway": headway.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # with its build, which the package's version can lack
        "numba": version("numba"),
        "system": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else _processor(device),
    }


def _processor(device: torch.device) -> str:
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")  # on Linux, platform.processor() says nothing
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "cpu")
