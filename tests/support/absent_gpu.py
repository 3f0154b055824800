"""A Triton driver for a GPU that is not there.

Triton's own binder, specialisation, cache and compiler run as they would on that GPU, at the real
block size, and only the launch goes to the interpreter. A process that interprets Triton cannot
also compile it, so `install` belongs in a process of its own.
"""

import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Driver:
    """`launched` lists the kernels' names. With `executes` off, a launch does nothing else."""

    def __init__(self, target):
        self.target, self.launched, self.executes = target, [], True
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda *_: None,
            get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def launch(instances, *arguments):
            self.launched.append(source.fn.__name__)
            if self.executes:
                with _interpreting():
                    _interpreted(source.fn.fn)[(instances,)](*arguments[-len(source.fn.params) :])

        return launch


def install(target="sm_90"):
    """As in a new process, in which `auto` means Triton for tensors on the CPU."""
    triton.runtime.driver.set_active(driver := Driver(TARGETS[target]))
    from headway.engines.dispatch import choice, trust
    from headway.engines.fused.triton import launch

    for remembered in choice._warn_once, launch.kernels_of, launch._define:
        remembered.cache_clear()
    choice._LOADED.clear()
    trust.PASSED.clear()
    choice.load("triton").device_type = "cpu"
    choice._AUTOMATIC["cpu"] = "triton"
    return driver


def instructions(kernel):
    """How often each appears in a compiled kernel's PTX, or in its assembly for AMD."""
    if "ptx" in kernel.asm:
        return Counter(
            re.findall(r"^\s+(?:@!?%p\d+ +)?([a-z]\w+\.[\w.]+)", kernel.asm["ptx"], re.M)
        )
    return Counter(re.findall(r"^\t([a-z]+_\w+)", kernel.asm["amdgcn"], re.M))


def registers(kernel):
    """What each thread takes, and the bytes that it spills to memory."""
    if "amdgcn" in kernel.asm:
        pattern = r"private_segment_fixed_size: +(\d+).*?\.vgpr_count: +(\d+)"
        spilled, count = re.search(pattern, kernel.asm["amdgcn"], re.S).groups()
        return int(count), int(spilled)
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


_interpreted = cache(InterpretedFunction)


@contextmanager
def _interpreting():
    """The interpreter rewrites Triton's language, which the compiler needs back as it was."""
    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    before = {owner: dict(vars(owner)) for owner in owners}

    def call(function, *args, **kwargs):
        return _interpreted(function.fn)(*args, **kwargs)

    try:
        with patch.object(JITFunction, "__call__", call):
            yield
    finally:
        for owner, attributes in before.items():
            for name in set(vars(owner)) - set(attributes):
                delattr(owner, name)
            for name, value in attributes.items():
                if vars(owner).get(name) is not value:
                    setattr(owner, name, value)
