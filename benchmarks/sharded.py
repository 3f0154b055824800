"""Times a step on DTensors beside the same step on plain tensors.

There is one rank, so the shards are the whole tensors and nothing is sent.
"""

import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import headway
from headway.lab.bench.steps import MODELS
from headway.lab.bench.timing import race

OPTIMIZERS = {
    "AdamWT": headway.AdamWT,
    "AdamWT, bfloat16 state, clipping": partial(
        headway.AdamWT, state_dtype=torch.bfloat16, max_grad_norm=1.0
    ),
    "Acutum": headway.Acutum,
}


def with_gradients(name, wrap):
    build, make_batch = MODELS[name]
    model = wrap(build())
    model(make_batch()).logsumexp(-1).mean().backward()
    return list(model.parameters())


def main(names):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    shard = partial(fully_shard, mesh=dist.init_device_mesh("cpu", (1,)))
    print("| Model | Optimizer | DTensors, ms | Plain, ms | Ratio |\n|---|---|--:|--:|--:|")
    for name in names:
        params = {
            "sharded": with_gradients(name, shard),
            "plain": with_gradients(name, lambda x: x),
        }
        for label, build in OPTIMIZERS.items():
            steps = {form: build(each, lr=1e-6).step for form, each in params.items()}
            ours, plain = race(steps, rounds=7).values()
            print(
                f"| {name} | {label} | {ours * 1e3:.3g} | {plain * 1e3:.3g} | {ours / plain:.2f} |"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["densenet", "resnet50", "gpt2"])
