"""Peak memory over three training steps of GPT-2, each optimizer in a process of its own.

Linux only. The 8-bit peer needs `pip install torchao` and a C++ compiler.
"""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from time import perf_counter

import torch

import headway
from headway.lab.zoo import models


def in_backward(params):
    optimizer = headway.AdamWT(params, state_dtype=torch.int8)
    headway.StepInBackward(optimizer)
    return optimizer


OPTIMIZERS = {
    "AdamW fused": lambda params: torch.optim.AdamW(params, fused=True),
    "AdamWT": headway.AdamWT,
    "AdamWT, bfloat16 state": lambda params: headway.AdamWT(params, state_dtype=torch.bfloat16),
    "AdamWT, int8 state": lambda params: headway.AdamWT(params, state_dtype=torch.int8),
    "AdamWT, int8 state, in backward": in_backward,
    "torchao AdamW8bit": lambda params: import_module("torchao.optim").AdamW8bit(params),
}


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name):
    model = models.Transformer()
    optimizer = OPTIMIZERS[name](model.parameters())
    for _ in range(3):
        model(torch.randint(50257, (1, 16))).logsumexp(-1).mean().backward()
        start = perf_counter()
        optimizer.step()
        seconds = perf_counter() - start
        optimizer.zero_grad()
    print(f"{name}: peak {peak_bytes() / 1e9:.2f} GB, last step() {1e3 * seconds:.0f} ms")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        for name in OPTIMIZERS:
            subprocess.run([sys.executable, __file__, name], check=False)
