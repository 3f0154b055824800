"""Builds an optimizer's Triton kernels for GPUs that are not here, and prints what they hold.

A program of its own, since a process that interprets Triton cannot also compile it.
"""

import json
import re
import sys
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget

import headway
from headway.engines.fused.triton.launch import OPTIONS, Form, kernels_of
from headway.engines.fused.variants import KINDS, variants_of

# The dtypes of the parameter, the gradient and the state. Complex ones use the real kernels.
FORMATS = {
    "float32": (torch.float32, torch.float32, None),
    "float64": (torch.float64, torch.float64, None),
    "bfloat16": (torch.bfloat16, torch.bfloat16, None),
    "float16": (torch.float16, torch.float32, None),
    "bfloat16-state": (torch.float32, torch.float32, torch.bfloat16),
    "int8-state": (torch.float32, torch.float32, torch.int8),
}


def instructions(kernel, real, capability):
    signature = {"table": "*i64", "rows": "i32", "sums": "*fp64", "squares": "*fp64"}
    source = triton.compiler.ASTSource(kernel, signature | {"scalars": real})
    built = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)
    assert built.asm["cubin"]
    return Counter(re.findall(r"^\s+(?:@!?%p\d+ +)?([a-z]\w+\.[\w.]+)", built.asm["ptx"], re.M))


def build(program, numbers, label, capturable=False):
    param, grad, state = FORMATS[label]
    pointers = ("float32" if capturable else None,) * numbers
    form = Form(variants_of(program, state), pointers, capturable)
    kernels = kernels_of(form, KINDS.index((param, grad)))[1]
    real = "*fp64" if param == torch.float64 else "*fp32"
    for name in ["prepare", "update"] + ["measure", "total"] * bool(program.norms):
        for capability in (80, 90):
            counts = instructions(kernels[name], real, capability)
            print(json.dumps([label, name, counts]))


def main(name, settings):
    if name == "projections":
        for projection in headway.Box(), headway.Ball(1):
            batch = projection.batch([])
            for label in ("float32", "bfloat16"):
                build(batch.program, len(batch.numbers), label)
        return
    optimizer = getattr(headway, name)([torch.zeros(1)], **json.loads(settings))
    for clips in (False, True):
        whole, numbers = optimizer.rule.read(
            optimizer.defaults | {"max_grad_norm": clips * 1.0 or None}
        )
        for program in whole.stages[:3] if whole.stages else [whole]:
            for label in ["float32"] if clips else FORMATS:
                if label != "int8-state" or program.ratios:
                    build(program, len(numbers) + clips, label, capturable=clips)


if __name__ == "__main__":
    main(*sys.argv[1:])
