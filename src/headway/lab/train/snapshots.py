"""Saves a long run part-way, so that a kill costs minutes of it and not hours."""

import pickle
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from headway.lab.files import writing_whole
from headway.lab.train.randomness import generator_states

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
        # Failing, as on a full disk, only costs time. Torch reports that as a RuntimeError.
        with suppress(OSError, RuntimeError), writing_whole(self._path) as file:
            torch.save(state | {"generators": generator_states(self._device)}, file)
        self._last = monotonic()

    def load(self) -> dict[str, Any] | None:
        """None if there is nothing usable, in which case the run starts again."""
        if self._path:
            with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
                return dict(torch.load(self._path, "cpu", weights_only=True))
        return None
