"""Saves a long run part-way, so that a kill costs minutes of it and not hours."""

import os
import pickle
import random
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch

INTERVAL = 300.0  # seconds


class Snapshots:
    """Does nothing where the study's folder cannot be reached, as on a remote node."""

    def __init__(self, path: Path | None, device: torch.device) -> None:
        self._path = path if path and path.parent.is_dir() else None
        self._device, self._last = device, monotonic()

    @property
    def is_due(self) -> bool:
        return self._path is not None and monotonic() - self._last >= INTERVAL

    def save(self, state: dict[str, Any]) -> None:
        assert self._path is not None
        kind, keys, *rest = np.random.get_state()
        generators = {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(keys).tolist(), *rest),
            "cpu": torch.get_rng_state(),
        }
        if self._device.type != "cpu":
            generators["device"] = torch.get_device_module(self._device).get_rng_state(self._device)
        unfinished = self._path.with_suffix(f".{os.getpid()}")
        torch.save(state | {"generators": generators}, unfinished)
        unfinished.replace(self._path)
        self._last = monotonic()

    def load(self) -> dict[str, Any] | None:
        """None if there is nothing usable, in which case the run starts again."""
        if self._path:
            with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
                return dict(torch.load(self._path, "cpu", weights_only=True))
        return None

    def restore_generators(self, state: dict[str, Any]) -> None:
        generators = state["generators"]
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])
        torch.set_rng_state(generators["cpu"])
        if "device" in generators:
            torch.get_device_module(self._device).set_rng_state(generators["device"], self._device)
