"""Times a jitted AdamWT update beside `optax.adamw`'s, on the shapes of the benchmark's models."""

import sys
from itertools import product

import jax
import jax.numpy as jnp
import optax
import torch

import headway.optax
from headway.lab.bench.steps import MODELS
from headway.lab.bench.timing import race


def stepper(optimizer, shapes, in_place):
    """The update alone, or as in a training loop: applied, with its buffers donated."""
    params, grads = ([jnp.full(shape, x, "float32") for shape in shapes] for x in (1.0, 0.01))
    carried = [params, optimizer.init(params)]

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates) if in_place else updates, state

    step = jax.jit(step, donate_argnums=(0, 1) if in_place else ())

    def run():
        carried[:] = jax.block_until_ready(step(*carried, grads))

    return run


def main(names):
    print("| Model | Timed | AdamWT, ms | `optax.adamw`, ms | Ratio |\n|---|---|--:|--:|--:|")
    for name, in_place in product(names, (False, True)):
        with torch.device("meta"):
            shapes = [tuple(p.shape) for p in MODELS[name][0]().parameters() if p.requires_grad]
        steps = [stepper(x(1e-6), shapes, in_place) for x in (headway.optax.adamwt, optax.adamw)]
        ours, theirs = race(dict(enumerate(steps)), rounds=5, turn=0.2).values()
        timed = "applied in place" if in_place else "update alone"
        print(f"| {name} | {timed} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ["logreg", "densenet", "resnet50", "gpt2"])
