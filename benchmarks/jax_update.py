"""Times a jitted AdamWT update beside `optax.adamw`'s, on the shapes of the benchmark's models."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import optax

import headway.optax
from headway.lab.bench.devices import shapes_of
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
    """The peer always has float32 state."""
    print("| Model | State | Timed | AdamWT, ms | `optax.adamw`, ms | Ratio |")
    print("|---|---|---|--:|--:|--:|")
    cases = ("float32", False), ("float32", True), ("bfloat16", True), ("int8", True)
    for name in names:
        shapes = list(map(tuple, shapes_of(MODELS[name][0])))
        for state, in_place in cases:
            pair = partial(headway.optax.adamwt, state_dtype=state), optax.adamw
            steps = [stepper(make(1e-6), shapes, in_place) for make in pair]
            ours, theirs = race(dict(enumerate(steps)), rounds=5, turn=0.2).values()
            timed = "applied in place" if in_place else "update alone"
            figures = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g} | {ours / theirs:.2f}"
            print(f"| {name} | {state} | {timed} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["logreg", "densenet", "resnet50", "gpt2"])
