"""The global generators of `random`, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_everything(*key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes a millisecond
    if torch.accelerator.is_available():
        torch.manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    """In a form that `torch.load(weights_only=True)` can read back."""
    kind, keys, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
    if device.type != "cpu":
        states["device"] = torch.get_device_module(device).get_rng_state(device)
    return states | {"cpu": torch.get_rng_state()}


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if "device" in states:
        torch.get_device_module(device).set_rng_state(states["device"], device)


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were found."""
    states = generator_states(device)
    try:
        yield
    finally:
        restore_generators(states, device)
